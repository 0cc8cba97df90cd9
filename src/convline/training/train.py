"""A training run: `train_network` selects a model, and `fit_candidate` is one fit of it."""

import platform
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from importlib import metadata
from typing import Any, NamedTuple

import numpy as np
import onnxruntime
import PIL
import torch

from convline.data.dataset import Dataset
from convline.data.manifest import TEST, TRAIN, VAL
from convline.data.splits import OutOfFoldLogits
from convline.images import Pixels
from convline.models.build import serialize_weights
from convline.models.classifier import LinearHead
from convline.models.fastnet import init_whitening
from convline.models.forward import run_on_features, select_device
from convline.ood.detector import ClassifierWithFeatures, MahalanobisDetector, export_network
from convline.ood.fit import fit_ood_detector, sample_detector_images
from convline.storage.arrays import IndexedArray
from convline.storage.cache import DirectoryCache
from convline.storage.files import hash_bytes, hash_values
from convline.training.augment import ImageTransforms, augment_batch
from convline.training.components import report_errors, seed_cpu_generators
from convline.training.cross_validation import FitResult, cross_validate
from convline.training.distributed import is_rank_zero, log_rank_zero, setup_workers
from convline.training.feature_cache import FeatureExtractor, TrainingStorage
from convline.training.fine_tune import unfreeze_layers
from convline.training.linear_probe import fit_head
from convline.training.model_selection import (
    Candidate,
    compute_validation_metrics,
    create_candidate,
)
from convline.training.plan import LABEL_SMOOTHING, MAX_PROBE_ROWS, TrainingPlan
from convline.training.record import EnvironmentInfo, EpochMetrics, TrainingRecord
from convline.training.settings import TrainSettings
from convline.typing import FloatArray, IntArray

_MAX_SAMPLE_IMAGES = 24
_WHITENING_PIXEL_COUNT = 1_000_000
_MAX_CHECKPOINT_AGE_SECONDS = 30 * 24 * 3600
_PROBE_KEPT_NOTICE = (
    "The model is the linear probe, which uses none of the provided components: the gradient "
    "steps with them did not lower the held-out loss. Try another train.lr, or more train.epochs."
)


@dataclass
class TrainingRun:
    """The inputs and the state that all fits of one run share."""

    dataset: Dataset
    settings: TrainSettings
    fold_count: int | None  # None: select the model and the epoch on the validation split
    seed: int
    fingerprint: str  # of the data, settings and code; a run with the same one is resumed
    storage: TrainingStorage
    on_epoch: Callable[[list[EpochMetrics]], object]  # receives `history` after a logged epoch
    history: list[EpochMetrics] = field(default_factory=list, init=False)
    checkpoint_prefix: str = field(default="", init=False)
    checkpoint_count: int = field(default=0, init=False)


@dataclass(frozen=True)
class TrainingResult:
    """The selected network, and what later stages need of its training."""

    candidate: Candidate
    record: TrainingRecord
    holdout_logits: OutOfFoldLogits  # on which calibration and thresholds are fitted
    train_logits: OutOfFoldLogits | None  # of a linear probe; None with cross-validation
    weights_info: dict[str, Any] | None  # of the backbone that was tried, even if not selected


def train_network(run: TrainingRun, plans: list[TrainingPlan]) -> TrainingResult:
    """Fit a network for each of `plans`, and return the one with the lowest held-out loss."""
    device = select_device(run.settings.accelerator)
    workers = setup_workers(device, run.settings)
    environment = _get_environment_info(device)
    candidates = [create_candidate(p, run.dataset, run.storage, workers, run.seed) for p in plans]
    # Only the first plan can be pretrained.
    weights_info, selector = candidates[0].weights_info, candidates[0].selector
    run.checkpoint_prefix = hash_values(run.fingerprint, environment.model_dump(), weights_info)

    if run.fold_count:
        candidate, holdout_logits, fit = _select_by_folds(run, candidates, run.fold_count)
    else:
        candidate, holdout_logits, fit = _select_by_validation(run, candidates)

    plan = candidate.plan
    selection_log = selector.describe_trials(candidates[0].plan) if selector else []
    if run.settings.has_components and fit.is_probe:
        selection_log.append(_PROBE_KEPT_NOTICE)
        log_rank_zero(_PROBE_KEPT_NOTICE)
    weight_count = sum(weight.numel() for weight in candidate.network.cpu().parameters())
    record = TrainingRecord(
        fingerprint=run.fingerprint,
        model_spec=plan.model_spec,
        network={"name": plan.name, "weights": weight_count, "pretrained": candidate.weights_info},
        resolved_settings=plan.get_resolved_settings()
        | ({"folds": run.fold_count} if run.fold_count else {}),
        selection_log=selection_log,
        history=run.history,
        best_epoch=fit.best_epoch,
        environment=environment,
    )
    return TrainingResult(candidate, record, holdout_logits, fit.train_logits, weights_info)


def fit_candidate(
    run: TrainingRun,
    candidate: Candidate,
    train_indices: IntArray,
    val_indices: IntArray,
    is_logged: bool,
    probe_only: bool = False,
) -> FitResult:
    """Fit `candidate` from its initial weights: any linear probe, then any gradient steps.

    With `is_logged`, every epoch is validated, logged and appended to `run.history`.
    """
    plan, network = candidate.plan, candidate.network
    result = FitResult()
    if is_logged:
        log_rank_zero(str(plan))
    candidate.reset_weights()
    if candidate.features:
        assert isinstance(network.head, LinearHead)
        features = candidate.features.get_head_inputs(plan.depths)
        result = _fit_probe(run, network.head, features, train_indices, val_indices, is_logged)
    elif plan.model_spec.model.family == "fastnet":
        sample = train_indices[: _WHITENING_PIXEL_COUNT // np.prod(plan.model_spec.size) + 8]
        init_whitening(network, torch.from_numpy(candidate.pixels[sample]))
    if plan.schedule.epochs and not probe_only:
        result.best_epoch, result.trained_logits = _fit_with_lightning(
            run, candidate, train_indices, val_indices, is_logged, result.best_epoch
        )
    return result


def _fit_with_lightning(
    run: TrainingRun,
    candidate: Candidate,
    train_indices: IntArray,
    val_indices: IntArray,
    is_logged: bool,
    probe_epoch: EpochMetrics | None,
) -> tuple[EpochMetrics | None, FloatArray | None]:
    """Take the gradient steps of one fit, and return the kept epoch and its validation logits.

    Cross-validation keeps the last epoch, so that a held-out fold selects nothing. Otherwise the
    best one is kept. If that is `probe_epoch`, the logits are None.
    """
    from convline.training.callbacks import BestWeightsCallback, ProgressCallback
    from convline.training.datamodule import ImageDataModule
    from convline.training.module import ClassifierModule
    from convline.training.trainer import create_trainer, is_checkpoint_usable

    plan, settings, code_directory = candidate.plan, run.settings, run.storage.code_directory
    seed_cpu_generators(run.seed)  # a component may draw random numbers when it is created
    history = run.history if is_logged else []
    trainable = unfreeze_layers(candidate)
    datamodule = ImageDataModule(
        trainable.inputs,
        run.dataset.targets,
        train_indices,
        val_indices,
        plan.schedule.batch_size,
        plan.augment,
        run.seed,
        first_epoch=len(history),
        transforms=_create_transforms(run),
    )
    task, train_targets = run.dataset.task, run.dataset.targets[train_indices]
    module = ClassifierModule(plan, settings, trainable, task, train_targets, code_directory)
    best = BestWeightsCallback(
        history, probe_epoch, settings.patience, restore_best=not run.fold_count
    )
    progress = ProgressCallback(history, run.on_epoch if is_logged else None)
    run.checkpoint_count += 1
    checkpoint_path = (
        run.storage.checkpoint_directory / f"{run.checkpoint_prefix}-{run.checkpoint_count}.ckpt"
    )
    trainer = create_trainer(
        settings,
        plan.schedule,
        [best, progress] if is_rank_zero() else [best],
        checkpoint_path,
        code_directory,
        has_val_images=len(val_indices) > 0,
        validate_every_epoch=is_logged,
    )
    resume_path = checkpoint_path if is_checkpoint_usable(checkpoint_path) else None
    with (
        report_errors("Training with the provided components")
        if settings.has_components
        else nullcontext()
    ):
        trainer.fit(module, datamodule, ckpt_path=resume_path, weights_only=True)
    trainable.network.eval()
    return best.best_epoch, None if best.best_logits is None else best.best_logits.numpy()


def _create_transforms(run: TrainingRun) -> ImageTransforms | None:
    configs = run.settings.transforms
    return ImageTransforms(configs, run.storage.code_directory) if configs else None


def _fit_probe(
    run: TrainingRun,
    head: LinearHead,
    features: IndexedArray,
    train_indices: IntArray,
    val_indices: IntArray,
    is_logged: bool,
) -> FitResult:
    """Fit `head` in closed form. With `is_logged`, record that as one epoch."""
    result = FitResult(fit_head(head, features, run.dataset, train_indices))
    if not len(val_indices):
        return result
    result.probe_logits = run_on_features(head, features, val_indices)
    if not is_logged:
        return result
    task, targets = run.dataset.task, run.dataset.targets
    class_prior = task.compute_class_prior(targets[train_indices])
    metrics = compute_validation_metrics(
        task, result.probe_logits, targets[val_indices], class_prior
    )
    metrics["train_loss"] = task.compute_loss(
        torch.from_numpy(run_on_features(head, features, train_indices)),
        torch.from_numpy(targets[train_indices]),
        torch.from_numpy(class_prior).float(),
        LABEL_SMOOTHING,
    ).item()
    result.best_epoch = epoch = EpochMetrics.from_metrics(len(run.history) + 1, "head", metrics)
    run.history.append(epoch)
    run.on_epoch(run.history)
    log_rank_zero(f"Epoch {epoch.epoch} (head): validation accuracy {epoch.val_accuracy:.1%}")
    return result


def _select_by_validation(
    run: TrainingRun, candidates: list[Candidate]
) -> tuple[Candidate, OutOfFoldLogits, FitResult]:
    """Fit each candidate to the training split, and return the best on the validation split."""
    train_indices, val_indices = run.dataset.get_indices(TRAIN), run.dataset.get_indices(VAL)
    results = []
    for candidate in candidates:
        fit = fit_candidate(run, candidate, train_indices, val_indices, is_logged=True)
        assert fit.best_epoch
        results.append((fit.best_epoch, candidate, fit))
    epoch, candidate, fit = min(results, key=lambda result: result[0].val_loss)
    log_rank_zero(f"Kept epoch {epoch.epoch} of {candidate.plan.name}, the best on validation.")
    fit.is_probe = fit.trained_logits is None
    logits = fit.probe_logits if fit.is_probe else fit.trained_logits
    assert logits is not None
    return candidate, OutOfFoldLogits.from_single_model(val_indices, logits), fit


def _select_by_folds(
    run: TrainingRun, candidates: list[Candidate], fold_count: int
) -> tuple[Candidate, OutOfFoldLogits, FitResult]:
    """Cross-validate the candidates, and refit the best to the training and validation splits."""
    fit = partial(fit_candidate, run)
    (candidate, probe_only), logits = cross_validate(fit, candidates, run.dataset, fold_count)
    indices = logits.indices
    name = f"the linear probe of {candidate.plan.name}" if probe_only else candidate.plan.name
    extent = f"{MAX_PROBE_ROWS:,} of" if probe_only and len(indices) > MAX_PROBE_ROWS else "all"
    log_rank_zero(f"Fitting {name} to {extent} {len(indices):,} images.")
    fit(candidate, indices, indices[:0], is_logged=False, probe_only=probe_only)
    return candidate, logits, FitResult(is_probe=probe_only)


def _get_environment_info(device: torch.device) -> EnvironmentInfo:
    processor = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    # Read from the modules, since a distribution can have another name, such as onnxruntime-gpu.
    modules = {"torch": torch, "numpy": np, "pillow": PIL, "onnxruntime": onnxruntime}
    versions = {name: str(module.__version__) for name, module in modules.items()}
    versions |= {name: metadata.version(name) for name in ("pytorch-lightning", "timm")}
    return EnvironmentInfo(
        hardware=torch.cuda.get_device_name() if device.type == "cuda" else processor,
        threads=torch.get_num_threads(),
        version={"python": platform.python_version(), **versions},
    )


def delete_checkpoints(run: TrainingRun) -> None:
    """Delete the checkpoints of `run`, and those of other runs that were never resumed."""
    for path in run.storage.checkpoint_directory.glob("*.ckpt"):
        with suppress(OSError):  # a parallel experiment has it open, or has just deleted it
            is_expired = time.time() - path.stat().st_mtime > _MAX_CHECKPOINT_AGE_SECONDS
            if is_expired or path.name.startswith(run.checkpoint_prefix):
                path.unlink()


def create_sample_images(run: TrainingRun, candidate: Candidate) -> Pixels:
    """Return the first training images as the network receives them, with any augmentation."""
    indices = run.dataset.get_indices(TRAIN)[:_MAX_SAMPLE_IMAGES]
    images = candidate.pixels[indices]
    transforms = _create_transforms(run)
    if transforms:
        images = transforms.transform_batch(images, indices, run.seed, epoch=0)
    pixels = torch.from_numpy(images)
    if candidate.plan.augment:
        generator = torch.Generator().manual_seed(run.seed)
        pixels = augment_batch(pixels, candidate.plan.augment, generator, torch.arange(len(pixels)))
    return pixels.byte().numpy()


class FinalizedNetwork(NamedTuple):
    """Everything else that needs PyTorch, so that no later stage has to import it."""

    ood_detector: MahalanobisDetector
    onnx_graph: bytes  # which the export stage completes
    test_logits: FloatArray  # [test_count, class_count], the reference for the exported model
    test_distances: FloatArray  # [test_count, 1]


def finalize_network(
    run: TrainingRun, result: TrainingResult, directory_cache: DirectoryCache
) -> FinalizedNetwork:
    """Fit the out-of-distribution detector, run the test split, and trace the network to ONNX."""
    dataset = run.dataset
    network, pixels = result.candidate.network, result.candidate.pixels
    size = network.preprocessing.size
    devices = [select_device(run.settings.accelerator)]
    cache_key = [asdict(dataset.input_spec), size, hash_bytes(serialize_weights(network.body))]

    def extract_features(indices: IntArray, is_exact: bool) -> list[IndexedArray]:
        extractor = FeatureExtractor(
            _BodyOutputs(network), network.preprocessing, devices, is_exact
        )
        return extractor.extract_features(
            pixels, dataset.digests, indices, directory_cache, cache_key
        )

    sample = sample_detector_images(dataset, result.holdout_logits, size)
    sample_features = extract_features(sample, is_exact=False)[1][sample].astype(np.float32)
    detector = fit_ood_detector(network, dataset, sample, sample_features, result.holdout_logits)
    test_indices = dataset.get_indices(TEST)
    head_inputs, detector_inputs = extract_features(test_indices, is_exact=True)
    logits = run_on_features(network.head, head_inputs, test_indices)
    distances = run_on_features(detector, detector_inputs, test_indices)
    return FinalizedNetwork(detector, export_network(network, detector), logits, distances)


class _BodyOutputs(ClassifierWithFeatures):
    """Maps pixels to the inputs of the head and of the out-of-distribution detector.

    With a frozen backbone they do not depend on the labels, so their cache survives corrections.
    """

    def forward(self, pixels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:  # type: ignore[override]
        outputs = self.forward_features(pixels)
        return outputs.head_input, outputs.features
