"""Turning a plan into a candidate network, and comparing models by their held-out losses.

For a pretrained backbone, trials choose the input size, the feature depths and the flips. Each
option is scored by the out-of-fold loss of a linear probe, which takes a fraction of a second.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from convline.console import pluralize
from convline.data.dataset import Dataset
from convline.errors import UsageError
from convline.images import Size
from convline.metrics.calibration import compute_calibrated_losses
from convline.metrics.scores import compute_accuracies
from convline.model_metadata import DecisionRule
from convline.models.build import build_network
from convline.models.classifier import Classifier, LinearHead, make_blank_batch
from convline.models.forward import export_onnx
from convline.storage.arrays import IndexedArray
from convline.tasks import Task
from convline.training.distributed import Workers, log_rank_zero
from convline.training.feature_cache import FeatureCache, Features, TrainingStorage
from convline.training.linear_probe import (
    LinearProbeResult,
    fit_linear_probe,
    sample_class_balanced,
)
from convline.training.plan import MAX_PROBE_ROWS, Depths, TrainingPlan
from convline.typing import BoolArray, FloatArray, IntArray


class Margin(NamedTuple):
    """The reduction of the mean loss that counts as an improvement. Both bounds must be passed."""

    fraction: float
    standard_errors: float


_SIZE_MARGIN = Margin(fraction=0.1, standard_errors=1.5)  # each step doubles the prediction time
_DEPTHS_MARGIN = Margin(fraction=0.02, standard_errors=0.5)  # further depths cost little
_SEARCH_MARGIN = Margin(fraction=0.05, standard_errors=0.5)  # for a search to continue
_CLASS_HARM_MARGIN = Margin(fraction=0.5, standard_errors=2)  # for one class to rule out a flip
_MAX_PAIR_CONFUSION = 0.3
_MIN_LOSS_FOR_LARGER_SIZE = 0.05
_MIN_LOSS_FOR_FINE_TUNING = 0.08  # an error rate of about 1 in 40
_MAX_SIZE_TRIAL_IMAGES = 500
_MAX_DEPTHS_TRIAL_IMAGES = 1000
_MAX_FLIP_TRIAL_ROWS = 2000
_FLIP_NAMES = {1: "none", 2: "horizontal", 4: "horizontal and vertical"}  # by view count


@dataclass(eq=False)
class Candidate:
    """A network with its plan and its inputs, which can be fitted repeatedly."""

    plan: TrainingPlan
    network: Classifier
    pixels: IndexedArray
    # These are None for a network that is trained from scratch.
    features: Features | None = None
    weights_info: dict[str, Any] | None = None  # the source of the pretrained weights
    selector: "BackboneSelector | None" = None  # which chose the size, depths and flips

    def __post_init__(self) -> None:
        self._initial_weights = {name: w.clone() for name, w in self.network.state_dict().items()}

    def reset_weights(self) -> None:
        """Undo any earlier fit, so that no fold learns from another."""
        self.network.cpu().load_state_dict(self._initial_weights)


def create_candidate(
    plan: TrainingPlan, dataset: Dataset, storage: TrainingStorage, workers: Workers, seed: int
) -> Candidate:
    """Build the network of `plan`. For a pretrained backbone, run and log the trials first."""
    if plan.family_reason:
        log_rank_zero(f"model=auto {plan.family_reason}.")
    torch.manual_seed(seed)
    if plan.tune is None:
        network = build_network(plan.model_spec, storage.code_directory)
        if plan.model_spec.model.family == "custom":
            _validate_export(network)
        return Candidate(plan, network, storage.load_pixels(plan.model_spec.size, None))

    selector = BackboneSelector(FeatureCache(plan, dataset, storage, workers))
    candidate = selector.select_candidate(np.ones(len(dataset), bool))
    if workers.devices[0].type != "cpu":  # on a CPU, feature extraction has already exported it
        _validate_export(candidate.network)
    for sentence in selector.describe_trials(candidate.plan):
        log_rank_zero(sentence)
    return candidate


def _validate_export(network: Classifier) -> None:
    """Raise `UsageError` before training if `network` cannot be exported to ONNX."""
    export_onnx(network, make_blank_batch(network.preprocessing.size), "pixels", ["logits"])


@dataclass(frozen=True)
class _Trial[Option]:
    """The options for one hyperparameter, cheapest first, with their out-of-fold losses."""

    indices: IntArray  # of the images that are scored
    options: list[Option]
    losses: list[FloatArray] = field(default_factory=list)  # may be empty with a single option


class BackboneSelector:
    """Chooses the input size, the depths and the flips for a pretrained backbone.

    Trials are memoized, so that cross-validation can repeat the selection without each fold.
    """

    def __init__(self, feature_cache: FeatureCache) -> None:
        self.feature_cache = feature_cache
        self.plan = feature_cache.plan
        self.dataset = feature_cache.dataset
        self.depths_sample = self._sample_images(_MAX_DEPTHS_TRIAL_IMAGES)
        self._get_probe_losses = cache(self._compute_probe_losses)
        self._get_flip_trial = cache(self._run_flip_trial)
        self._get_candidate = cache(self._build_candidate)

    def select_candidate(self, is_included: BoolArray) -> Candidate:
        """Return the best candidate on the images where `is_included` `[image_count]` is set.

        Equal choices return the same object.
        """
        size = self._select_option(self._size_trial, _SIZE_MARGIN, is_included)
        depths = self._select_option(self._run_depths_trial(size), _DEPTHS_MARGIN, is_included)
        view_count = self._select_view_count(self._get_flip_trial(size, depths), is_included)
        plan = self.plan.with_input(size, depths)
        if plan.may_skip_fine_tuning:
            losses = self._get_probe_losses(size, depths)[is_included[self.depths_sample]]
            if losses.mean() < _MIN_LOSS_FOR_FINE_TUNING:
                plan = plan.without_fine_tuning()
        # Without gradient steps, only the views that fit beside every image are trained on.
        image_count = len(self.feature_cache.indices)
        while not plan.schedule.epochs and view_count > max(1, MAX_PROBE_ROWS // image_count):
            view_count //= 2
        return self._get_candidate(replace(plan, view_count=view_count))

    def describe_trials(self, selected: TrainingPlan) -> list[str]:
        """Return a sentence for each trial with several options, with its outcome and losses."""
        size, depths = selected.model_spec.size, selected.depths
        trials: dict[str, _Trial[Any]] = {
            f"data.size=auto chose {_format_option(size)}": self._size_trial,
            f"model.depths=auto chose {depths}": self._run_depths_trial(size),
            f"Flips added: {_FLIP_NAMES[selected.view_count]}": self._get_flip_trial(size, depths),
        }
        sentences = [
            f"{outcome}. {_format_trial(trial)}"
            for outcome, trial in trials.items()
            if len(trial.losses) > 1
        ]
        if selected.tune != self.plan.tune:
            loss = self._get_probe_losses(size, depths).mean()
            sentences.append(
                f"train.tune=auto chose head: the linear probe's loss of {loss:.3f} leaves little "
                "for fine-tuning to gain."
            )
        return sentences

    def _select_option[Option](
        self, trial: _Trial[Option], margin: Margin, is_included: BoolArray
    ) -> Option:
        groups = self.dataset.groups[trial.indices]
        return trial.options[select_model(trial.losses, margin, groups, is_included[trial.indices])]

    def _select_view_count(self, trial: _Trial[str], is_included: BoolArray) -> int:
        """Return 1, doubled for each flip that raises the loss neither overall nor for a class."""
        groups = self.dataset.groups[trial.indices]
        is_included = is_included[trial.indices]
        class_masks = self._get_label_mask(trial.indices).T & is_included
        checks = [(is_included, _SEARCH_MARGIN), *((m, _CLASS_HARM_MARGIN) for m in class_masks)]
        view_count = 1
        for without_flip, with_flip in pairwise(trial.losses):
            if any(
                has_improved_loss(without_flip[mask], with_flip[mask], groups[mask], margin)
                for mask, margin in checks
                if mask.sum() > 2
            ):
                break
            view_count *= 2
        return view_count

    @cached_property
    def _size_trial(self) -> _Trial[Size]:
        """The trial of ascending input sizes, which ends once a step does not lower the loss."""
        trial = _Trial(self._sample_images(_MAX_SIZE_TRIAL_IMAGES), [self.plan.model_spec.size])
        if not self.plan.larger_sizes:
            return trial
        depths = self._depths_options[-1]
        features = self.feature_cache.get_features(self.plan.model_spec.size, 1)
        trial.losses.append(self._fit_probe(features, depths, trial.indices).losses)
        if trial.losses[0].mean() <= _MIN_LOSS_FOR_LARGER_SIZE:
            return trial
        for size in self.plan.larger_sizes:
            try:
                features = self.feature_cache.load_sample_features(size, trial.indices)
            except UsageError:  # some backbones run or export only at their native size
                break
            trial.options.append(size)
            trial.losses.append(self._fit_probe(features, depths, trial.indices).losses)
            if not self._has_last_option_improved(trial):
                break
        return trial

    @property
    def _depths_options(self) -> list[Depths]:
        if self.plan.depths and self.plan.depths != "auto":
            return [self.plan.depths]
        has_stages = self.feature_cache.get_network(self.plan.model_spec.size).get_depth_branches()
        return ["last", "several"] if has_stages else ["last"]

    def _run_depths_trial(self, size: Size) -> _Trial[Depths]:
        options = self._depths_options
        losses = [self._get_probe_losses(size, depths) for depths in options if len(options) > 1]
        return _Trial(self.depths_sample, options, losses)

    def _run_flip_trial(self, size: Size, depths: Depths) -> _Trial[str]:
        """Try horizontal flips, and only if they help, vertical ones, which seldom suit photos."""
        max_view_count = self.plan.count_affordable_views(size, len(self.feature_cache.indices))
        indices = self._sample_images(_MAX_FLIP_TRIAL_ROWS // max(2, max_view_count))
        trial: _Trial[str] = _Trial(indices, [])
        for view_count, name in _FLIP_NAMES.items():
            if max(2, view_count) > max_view_count:
                break
            probe = self._fit_probe(
                self.feature_cache.get_features(size, view_count), depths, indices
            )
            # A frozen backbone may be invariant to flips, and then its loss shows no harm. Classes
            # that differ only in orientation are still confused half of the time.
            confusion = compute_max_pair_confusion(probe.logits, self._get_label_mask(indices))
            if view_count > 1 and confusion > _MAX_PAIR_CONFUSION:
                break
            trial.options.append(name)
            trial.losses.append(probe.losses)
            if view_count > 1 and not self._has_last_option_improved(trial):
                break
        return trial

    def _has_last_option_improved(self, trial: _Trial[Any]) -> bool:
        groups = self.dataset.groups[trial.indices]
        return has_improved_loss(trial.losses[-1], trial.losses[-2], groups, _SEARCH_MARGIN)

    def _sample_images(self, max_count: int) -> IntArray:
        return sample_class_balanced(self.dataset, self.feature_cache.indices, max_count)

    def _get_label_mask(self, indices: IntArray) -> BoolArray:
        """Return whether each image has each class, as `[len(indices), class_count]`."""
        return self.dataset.task.compute_soft_targets(self.dataset.targets[indices], 0) == 1

    def _compute_probe_losses(self, size: Size, depths: Depths) -> FloatArray:
        """Return the out-of-fold loss of each image in `depths_sample`, without flips."""
        return self._fit_probe(
            self.feature_cache.get_features(size, 1), depths, self.depths_sample
        ).losses

    def _fit_probe(
        self, features: Features, depths: Depths, indices: IntArray
    ) -> LinearProbeResult:
        """Fit a temporary head to `indices`, and return its out-of-fold results."""
        inputs = features.get_head_inputs(depths)
        head = LinearHead(inputs.shape[1], features.last_layer.shape[1], len(self.dataset.classes))
        return fit_linear_probe(head, inputs, self.dataset, indices)

    def _build_candidate(self, plan: TrainingPlan) -> Candidate:
        size = plan.model_spec.size
        features = self.feature_cache.get_features(size, plan.view_count)
        network = self.feature_cache.build_network(size, plan.depths)
        network.body.requires_grad_(False)
        pixels = self.feature_cache.storage.load_pixels(size, None)
        return Candidate(plan, network, pixels, features, self.feature_cache.weights_info, self)


def _format_trial(trial: _Trial[Any]) -> str:
    results = ", ".join(
        f"{_format_option(option)} {losses.mean():.3f}"
        for option, losses in zip(trial.options, trial.losses, strict=True)
    )
    return f"Out-of-fold linear probe loss on {pluralize(len(trial.indices), 'image')}: {results}."


def _format_option(option: Size | str) -> str:
    """Return a size as width x height, and any other option unchanged."""
    return f"{option[1]}x{option[0]}" if isinstance(option, tuple) else option


def compute_validation_metrics(
    task: Task, logits: FloatArray, targets: IntArray, class_prior: FloatArray
) -> dict[str, float]:
    """Return the loss and the accuracies of `logits` `[image_count, class_count]`.

    The loss is taken at the best temperature, since the exported model is calibrated too.
    """
    if not np.isfinite(logits).all():
        return {"val_loss": math.nan}

    def score_logits(logits: FloatArray) -> tuple[float, float]:
        predictions = task.predict_targets(task.compute_probabilities(logits), DecisionRule())
        return compute_accuracies(task, predictions, targets)

    return {
        "val_loss": float(compute_calibrated_losses(task, logits, targets).mean()),
        "val_accuracy": score_logits(logits + task.compute_logit_bias(class_prior))[0],
        "val_balanced_accuracy": score_logits(logits)[1],
    }


def has_improved_loss(
    losses: FloatArray, baseline_losses: FloatArray, groups: IntArray, margin: Margin
) -> bool:
    """Return whether the per-image `losses` are lower than `baseline_losses` by `margin`.

    The standard error is clustered by `groups`, whose images are not independent.
    """
    gains = baseline_losses - losses
    group_residuals = np.bincount(np.unique(groups, return_inverse=True)[1], gains - gains.mean())
    error = np.linalg.norm(group_residuals) / len(gains)
    min_gain = max(margin.fraction * baseline_losses.mean(), margin.standard_errors * error)
    return bool(gains.mean() > min_gain)


def select_model(
    losses: Sequence[FloatArray], margin: Margin, groups: IntArray, mask: BoolArray
) -> int:
    """Return the index of the best model, by the per-image `losses` of the images in `mask`.

    Models are ordered by cost, and a costlier one must be better by `margin`.
    """
    best = 0
    for index, loss in enumerate(losses):
        if mask.any() and has_improved_loss(loss[mask], losses[best][mask], groups[mask], margin):
            best = index
    return best


def compute_max_pair_confusion(logits: FloatArray, has_label: BoolArray) -> float:
    """Return the highest rate at which two classes are confused, averaged over both directions.

    Both arguments are `[image_count, class_count]`.
    """
    absent_logits = np.where(has_label, -np.inf, logits)
    rows, labels = np.nonzero(has_label)
    top_absent = absent_logits.argmax(axis=1)[rows]
    counts = np.zeros((has_label.shape[1],) * 2)
    np.add.at(counts, (labels, top_absent), absent_logits[rows, top_absent] > logits[rows, labels])
    rates = counts / has_label.sum(axis=0).clip(min=1)[:, None]
    return float((rates + rates.T).max() / 2)
