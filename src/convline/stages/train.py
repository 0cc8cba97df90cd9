"""The train stage: fits a network, selected on the validation split or by cross-validation."""

from contextlib import nullcontext, suppress
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING

from convline.config.params import drop_location_params
from convline.data.dataset import Dataset
from convline.data.manifest import TRAIN, VAL
from convline.data.settings import DataSettings
from convline.data.splits import resolve_fold_count
from convline.errors import ConvlineError, UsageError
from convline.evaluation.settings import EvaluateSettings
from convline.evaluation.thresholds import validate_goal_support
from convline.lineage.mlflow_sync import get_store
from convline.models.settings import ModelSettings
from convline.project import artifacts
from convline.project.activation_maps import cache_error_maps
from convline.project.image_cache import get_sized_cache, load_pixels
from convline.project.paths import ProjectPaths, StageSettings
from convline.project.stage_inputs import save_backbone_revision
from convline.storage.cache import DirectoryCache
from convline.storage.files import hash_values
from convline.tracking.live import stream_run
from convline.training.distributed import is_rank_zero, run_launcher
from convline.training.plan import DatasetStatistics, make_plans
from convline.training.settings import TrainSettings

if TYPE_CHECKING:
    from convline.training.train import TrainingResult, TrainingRun

# A linear probe is cheap to refit, and with more folds each fit is closer to the final model.
_PROBE_FOLD_COUNT = 10


class _Settings(StageSettings):
    data: DataSettings
    model: ModelSettings
    train: TrainSettings
    evaluate: EvaluateSettings
    seed: int


def run(project: ProjectPaths) -> None:
    """Train on the prepared data set, and save the weights, the history and the held-out logits."""
    settings = project.load_settings(_Settings)
    if run_launcher(settings.train):
        return
    dataset = artifacts.DATASET.load(project, Dataset)
    fold_count = _choose_fold_count(dataset, settings)
    holdout_indices = dataset.get_indices(TRAIN, VAL) if fold_count else dataset.get_indices(VAL)
    validate_goal_support(settings.evaluate, dataset, holdout_indices)
    statistics = DatasetStatistics(
        train_count=len(holdout_indices if fold_count else dataset.get_indices(TRAIN)),
        class_count=len(dataset.classes),
        size=dataset.input_spec.size,
        is_tiny_and_grey=dataset.is_tiny_and_grey,
        max_size=dataset.original_size if settings.data.size == "auto" else None,
        is_cross_validated=bool(fold_count),
    )
    plans = make_plans(settings.model, settings.train, statistics)
    is_probe_only = not any(plan.schedule.epochs for plan in plans)
    if fold_count and settings.evaluate.folds == "auto" and is_probe_only:
        fold_count = resolve_fold_count(dataset, _PROBE_FOLD_COUNT)

    params = project.load_params()
    stage_params = drop_location_params({key: params[key] for key in ("model", "train", "seed")})
    code_hash = artifacts.CODE_HASHES["train"].load(project)
    fingerprint = hash_values(dataset.fingerprint, stage_params, statistics, fold_count, code_hash)
    weights = params["model"].get("weights")
    tracking = stream_run(get_store(project), fingerprint, stage_params)
    with tracking if is_rank_zero() else nullcontext(len) as on_epoch:
        # Imported here, so that torch loads while the tracking process loads MLflow.
        from convline.training.feature_cache import TrainingStorage
        from convline.training.train import TrainingRun, delete_checkpoints, train_network

        storage = TrainingStorage(
            load_pixels=partial(load_pixels, project, dataset),
            get_feature_cache=partial(get_sized_cache, project, dataset, "features"),
            code_directory=project.root,
            weights_path=project.resolve_path(weights) if weights else None,
            checkpoint_directory=project.cache_directory / "resume",
        )
        training_run = TrainingRun(
            dataset, settings.train, fold_count, settings.seed, fingerprint, storage, on_epoch
        )
        result = train_network(training_run, plans)
        if not is_rank_zero():
            return
        _save_outputs(project, training_run, result, code_hash)
        # With these maps cached, the evaluate stage does not import torch. It reports any error.
        with suppress(ConvlineError):
            cache_error_maps(project, dataset, settings.evaluate)
    delete_checkpoints(training_run)


def _choose_fold_count(dataset: Dataset, settings: _Settings) -> int | None:
    """Return the number of folds, or None to use the validation split.

    Early stopping selects an epoch on the held-out images, which cross-validation must not do.
    """
    folds, monitor_key = settings.evaluate.folds, settings.train.find_validation_monitor()
    if monitor_key and isinstance(folds, int):
        raise UsageError(
            f"{monitor_key} follows a validation metric, which evaluate.folds={folds} rules out. "
            "Set evaluate.folds to auto."
        )
    return None if monitor_key else resolve_fold_count(dataset, folds)


def _save_outputs(
    project: ProjectPaths, training_run: "TrainingRun", result: "TrainingResult", code_hash: str
) -> None:
    """Finalize the trained network, and write every artifact of this stage."""
    from convline.models.build import serialize_weights
    from convline.training.train import create_sample_images, finalize_network

    output_cache = DirectoryCache(project.cache_directory / "outputs", code_hash)
    finalized = finalize_network(training_run, result, output_cache)
    artifacts.WEIGHTS.save(project, serialize_weights(result.candidate.network))
    artifacts.OOD_DETECTOR.save(project, finalized.ood_detector)
    artifacts.TRACED_NETWORK.save(project, finalized.onnx_graph)
    artifacts.TEST_LOGITS.save(project, finalized.test_logits)
    artifacts.TEST_DISTANCES.save(project, finalized.test_distances)
    artifacts.SAMPLE_IMAGES.save(project, create_sample_images(training_run, result.candidate))
    artifacts.TRAINING.save(project, result.record)
    weights_info = result.weights_info
    if weights_info and weights_info["revision"]:
        save_backbone_revision(project, weights_info["name"], weights_info["revision"])
    artifacts.HOLDOUT_LOGITS.save(project, result.holdout_logits)
    if result.train_logits:
        artifacts.TRAINING_LOGITS.save(project, result.train_logits)
    columns = artifacts.HISTORY.header
    artifacts.HISTORY.save(project, map(attrgetter(*columns), result.record.history))
