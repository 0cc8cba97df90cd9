"""The check stage: publish the candidate if it matches PyTorch and meets `evaluate.require`."""

import tempfile
from pathlib import Path

from convline.console import log_info
from convline.data.dataset import Dataset
from convline.data.manifest import TEST
from convline.data.splits import OutOfFoldLogits
from convline.errors import ConvlineError
from convline.evaluation.evaluate import EvaluationRecord
from convline.evaluation.settings import EvaluateSettings
from convline.export.check import (
    MAX_CHECKED_IMAGES,
    CheckResult,
    ReferencePredictions,
    check_model,
    check_predictions,
)
from convline.export.graph import export_portable_model
from convline.export.settings import ExportSettings
from convline.inference.predictor import Predictor
from convline.ood.attenuation import select_unambiguous_rows
from convline.project import artifacts
from convline.project.image_cache import load_pixels
from convline.project.paths import ProjectPaths, StageSettings
from convline.project.sources import open_project_tree
from convline.storage.files import write_bytes


class _Settings(StageSettings):
    evaluate: EvaluateSettings
    export: ExportSettings


def run(project: ProjectPaths) -> None:
    """Check the candidate, and write the model with any portable and int8 copies.

    If the check fails, raise ConvlineError and leave the previous model unchanged.
    """
    settings = project.load_settings(_Settings)
    dataset = artifacts.DATASET.load(project, Dataset)
    reference = _load_reference_predictions(project, dataset)
    for artifact in (artifacts.INT8_CHECK, artifacts.PORTABLE_CHECK):  # DVC rejects empty outputs
        artifact.save(project, {"kept": False})

    result = check_model(artifacts.CANDIDATE_MODEL.get_path(project), reference)
    if result.passed:
        _check_required_metrics(project, settings.evaluate, result)
    if result.passed and settings.export.portable:
        portable_result = _write_portable_model(project, reference)
        if not portable_result.passed:
            result.record_failure(f"in its portable copy, {portable_result.reason}")
    artifacts.CHECK.save(project, result)
    if not result.passed:
        message = f"The new model failed the check: {result.reason}."
        if artifacts.MODEL.exists(project):
            message += f" {artifacts.MODEL.relative_path} is still the previous model."
        raise ConvlineError(message)

    log_info(
        f"Check passed on {result.images:,} test images: probabilities are within "
        f"{result.largest_difference:.0e} of PyTorch's."
    )
    if settings.export.portable:
        log_info(f"{artifacts.PORTABLE_MODEL.relative_path} passed it too.")
    if settings.export.int8:
        _write_int8_model(project, dataset)
    model = artifacts.CANDIDATE_MODEL.load(project)
    artifacts.MODEL.save(project, model)
    if not project.is_queued_experiment:
        write_bytes(project.model_backup, model)


def _load_reference_predictions(project: ProjectPaths, dataset: Dataset) -> ReferencePredictions:
    """Return PyTorch's probabilities for up to `MAX_CHECKED_IMAGES` test images."""
    paths = artifacts.IMAGE_PATHS.load(project)
    # Images are sorted by content hash, so a prefix is an unbiased and reproducible sample.
    rows = select_unambiguous_rows(artifacts.TEST_DISTANCES.load(project))[:MAX_CHECKED_IMAGES]
    indices = dataset.get_indices(TEST)[rows]
    return ReferencePredictions(
        tree=open_project_tree(project),
        paths=[paths[index] for index in indices],
        digests=[digest.decode() for digest in dataset.digests[indices]],
        classes=dataset.classes,
        probabilities=artifacts.TEST_PROBABILITIES.load(project)[rows],
    )


def _check_required_metrics(
    project: ProjectPaths, settings: EvaluateSettings, result: CheckResult
) -> None:
    """Record a failure in `result` for the first metric below its `evaluate.require` minimum."""
    metrics = artifacts.EVALUATION.load(project, EvaluationRecord).metrics
    for (split, name), minimum in settings.required_minimums.items():
        value = metrics[split].get(name, 0)
        if value < minimum:
            result.record_failure(
                f"{split}.{name} is {value:.4g}, below the evaluate.require minimum of {minimum:g}"
            )
            break


def _write_portable_model(project: ProjectPaths, reference: ReferencePredictions) -> CheckResult:
    """Export and check the portable copy, write it if it passes, and return the check's result."""
    metadata = Predictor(artifacts.CANDIDATE_MODEL.get_path(project)).metadata
    model = export_portable_model(artifacts.CANDIDATE_MODEL.load(project), metadata)
    with tempfile.TemporaryDirectory() as temporary_directory:
        model_path = Path(temporary_directory, "model.onnx")
        model_path.write_bytes(model)
        result = check_predictions(Predictor(model_path), reference)
    artifacts.PORTABLE_CHECK.save(project, {"kept": result.passed, **result.model_dump()})
    if result.passed:
        artifacts.PORTABLE_MODEL.save(project, model)
        artifacts.PORTABLE_METADATA.save(project, metadata.to_json())
    return result


def _write_int8_model(project: ProjectPaths, dataset: Dataset) -> None:
    """Quantize the candidate. If that keeps its accuracy, write it and log its size and latency."""
    from convline.export.int8 import measure_latency_ms, quantize_model

    candidate_path = artifacts.CANDIDATE_MODEL.get_path(project)
    pixels = load_pixels(project, dataset, Predictor(candidate_path).metadata.input_spec.size)
    trained_on_val = artifacts.HOLDOUT_LOGITS.load(project, OutOfFoldLogits).is_cross_validated
    int8_model, comparison = quantize_model(candidate_path, dataset, pixels, trained_on_val)
    artifacts.INT8_CHECK.save(project, comparison)
    if int8_model is None:
        log_info(f"No int8 model was kept: even the least quantized one {comparison['reason']}.")
        return
    artifacts.INT8_MODEL.save(project, int8_model)
    log_info(
        f"The int8 model agrees with the float model on {comparison['test_agreement']:.1%} of the "
        f"test images. Its test accuracy is {comparison['test_accuracy']:.1%}."
    )
    for name, model in {"float": candidate_path.read_bytes(), "int8": int8_model}.items():
        megabytes = len(model) / 1e6
        latency_ms = measure_latency_ms(model, pixels[:30])
        project.record_timing(f"{name}.megabytes", megabytes)
        project.record_timing(f"{name}.milliseconds", latency_ms)
        log_info(f"{name:>7}: {megabytes:.1f} MB, {latency_ms:.2f} ms per image on one core")
