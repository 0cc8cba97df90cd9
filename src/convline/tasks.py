"""Single-label and multi-label classification behind one interface.

Inference uses this module too, so it must not import torch at run time.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, compress
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np

from convline.labels import Label
from convline.model_metadata import DecisionRule
from convline.typing import BoolArray, FloatArray, IntArray

if TYPE_CHECKING:
    from torch import Tensor

UNKNOWN = -1  # the target value where it is not known whether a class applies


@dataclass(frozen=True)
class Task(ABC):
    """The operations that differ between single-label and multi-label classification.

    Logits and probabilities have the shape `[image_count, class_count]`. Targets are class indices
    `[image_count]` in a single-label task, and `[image_count, class_count]` values of 1, 0 or
    UNKNOWN in a multi-label task. `decision_count` is the number of independent decisions per
    image: 1 in a single-label task, and `class_count` in a multi-label task.
    """

    classes: list[str]
    name: ClassVar[str]  # as stored in the model metadata
    activation: ClassVar[str]  # the ONNX operator from logits to probabilities
    is_multi_label: ClassVar[bool]
    primary_metric: ClassVar[str]  # the key of the metric that is reported first
    accuracy_name: ClassVar[str]  # the display name of the fraction of fully correct predictions

    # Labels and targets

    @classmethod
    def from_labels(cls, labels: Iterable[Label]) -> Self:
        """Return the task whose classes are those that `labels` name, in sorted order."""
        return cls(sorted({name for label in set(labels) for name in chain(*label)}))

    def get_class_indices(self, names: Sequence[str]) -> list[int]:
        """Return the index of each of `names` in `classes`."""
        return [self.classes.index(name) for name in names]

    @abstractmethod
    def encode_labels(self, labels: Sequence[Label]) -> IntArray:
        """Return the targets for `labels`, which has one label per image."""

    @abstractmethod
    def decode_targets(self, targets: IntArray) -> list[Label]:
        """Return the label of each image. This is the inverse of `encode_labels`."""

    @abstractmethod
    def get_binary_targets(self, targets: IntArray, class_indices: Sequence[int]) -> IntArray:
        """Return whether any of `class_indices` applies: `[image_count]` of 1, 0 or UNKNOWN."""

    @abstractmethod
    def count_by_class(self, targets: IntArray) -> IntArray:
        """Return the number of images of each class, `[class_count]`."""

    def count_true_positives(self, predictions: IntArray, targets: IntArray) -> IntArray:
        """Return the number of true positives of each class, `[class_count]`."""
        return self.count_by_class(np.where(predictions == targets, targets, UNKNOWN))

    # Class prior

    @abstractmethod
    def compute_class_prior(self, targets: IntArray) -> FloatArray:
        """Return the relative frequency of each class in `targets`, `[class_count]`."""

    @abstractmethod
    def override_class_prior(self, prior: FloatArray, fractions: Mapping[str, float]) -> FloatArray:
        """Return a copy of `prior` in which the classes named in `fractions` have those values."""

    @abstractmethod
    def compute_logit_bias(self, prior: FloatArray) -> FloatArray:
        """Return the bias `[class_count]` that adjusts prior-free logits to the class `prior`."""

    # Losses, for training and calibration

    @abstractmethod
    def compute_loss(
        self, logits: "Tensor", targets: "Tensor", prior: "Tensor", smoothing: float
    ) -> "Tensor":
        """Return the mean training loss of a batch, with label smoothing of `smoothing`.

        The loss adds the bias of the class `prior` to `logits`, so a network need not learn it.
        """

    @abstractmethod
    def compute_soft_targets(self, targets: IntArray, smoothing: float) -> FloatArray:
        """Return label-smoothed targets `[image_count, class_count]`, with NaN for UNKNOWN."""

    @abstractmethod
    def compute_log_losses(self, logits: FloatArray, targets: IntArray) -> FloatArray:
        """Return negative log-likelihoods `[image_count, decision_count]`, with 0 for UNKNOWN."""

    @abstractmethod
    def compute_balancing_weights(self, targets: IntArray) -> FloatArray:
        """Return class-balancing weights `[image_count, decision_count]` with a mean of 1.

        Under log losses with these weights, prior-free logits need no bias.
        """

    # Prediction

    @abstractmethod
    def compute_probabilities(self, logits: FloatArray) -> FloatArray:
        """Apply the task's activation, softmax or sigmoid, to `logits`."""

    @abstractmethod
    def predict_targets(self, probabilities: FloatArray, decision_rule: DecisionRule) -> IntArray:
        """Return the predictions under `decision_rule`, encoded as targets."""

    @abstractmethod
    def get_confidences(self, probabilities: FloatArray, targets: IntArray) -> FloatArray:
        """Return the probability assigned to each of `targets`, `[image_count, decision_count]`."""

    def detect_confident(
        self, probabilities: FloatArray, predictions: IntArray, decision_rule: DecisionRule
    ) -> BoolArray:
        """Return a mask `[image_count]` of in-distribution images that reach `min_confidence`.

        In a multi-label task, the least confident decision of an image counts.
        """
        confidences = self.get_confidences(probabilities, predictions).min(axis=1)
        is_confident = confidences >= (decision_rule.min_confidence or 0)
        return is_confident & ~self.detect_ood(probabilities, decision_rule)

    # Out-of-distribution (OOD) detection

    def get_neutral_probabilities(self, decision_rule: DecisionRule) -> FloatArray:
        """Return the probabilities `[class_count]` that lie on every decision boundary."""
        if decision_rule.thresholds:
            return np.array(decision_rule.thresholds)
        return self.compute_probabilities(np.zeros((1, len(self.classes))))[0]

    def detect_ood(self, probabilities: FloatArray, decision_rule: DecisionRule) -> BoolArray:
        """Return a mask `[image_count]` of the images that the model file flagged as OOD.

        The file flags an image by moving its probabilities almost onto the neutral ones.
        """
        if decision_rule.ood_tolerance is None:
            return np.zeros(len(probabilities), bool)
        deviations = np.abs(probabilities - self.get_neutral_probabilities(decision_rule))
        return deviations.max(axis=1) <= decision_rule.ood_tolerance


class SingleLabelTask(Task):
    """Each image has exactly one class."""

    name = "single_label"
    activation = "Softmax"
    is_multi_label = False
    primary_metric = accuracy_name = "accuracy"

    def encode_labels(self, labels: Sequence[Label]) -> IntArray:
        index_by_name = {name: index for index, name in enumerate(self.classes)}
        return np.array([index_by_name[label.present[0]] for label in labels], np.int32)

    def decode_targets(self, targets: IntArray) -> list[Label]:
        return [Label((self.classes[target],)) for target in targets]

    def get_binary_targets(self, targets: IntArray, class_indices: Sequence[int]) -> IntArray:
        return np.isin(targets, class_indices).astype(np.int8)

    def count_by_class(self, targets: IntArray) -> IntArray:
        return np.bincount(targets[targets != UNKNOWN], minlength=len(self.classes))

    def compute_class_prior(self, targets: IntArray) -> FloatArray:
        return self.count_by_class(targets) / len(targets)

    def override_class_prior(self, prior: FloatArray, fractions: Mapping[str, float]) -> FloatArray:
        """Set the named classes, and rescale the others proportionally so that the sum is 1."""
        class_indices = self.get_class_indices(list(fractions))
        new_prior = prior.copy()
        new_prior[class_indices] = 0
        new_prior *= (1 - sum(fractions.values())) / (new_prior.sum() or 1)
        new_prior[class_indices] = list(fractions.values())
        return new_prior / new_prior.sum()

    def compute_logit_bias(self, prior: FloatArray) -> FloatArray:
        return np.log(prior.clip(min=1e-9))

    def compute_loss(
        self, logits: "Tensor", targets: "Tensor", prior: "Tensor", smoothing: float
    ) -> "Tensor":
        """Return the cross-entropy with logit adjustment (Menon et al., 2020).

        Labels are smoothed towards `prior`, since uniform smoothing would bias every image towards
        the rare classes.
        """
        one_hot = logits.new_zeros(logits.shape).scatter_(1, targets.long()[:, None], 1)
        adjusted = logits + prior.clamp(min=1e-9).log()  # a fold may lack a class
        return -(adjusted.log_softmax(dim=1) * one_hot.lerp(prior, smoothing)).sum() / len(logits)

    def compute_soft_targets(self, targets: IntArray, smoothing: float) -> FloatArray:
        is_target = targets[:, None] == np.arange(len(self.classes))
        return np.where(is_target, 1 - smoothing, smoothing / (len(self.classes) - 1))

    def compute_log_losses(self, logits: FloatArray, targets: IntArray) -> FloatArray:
        target_logits = np.take_along_axis(logits, targets[:, None], axis=1)
        return np.logaddexp.reduce(logits, axis=1, keepdims=True) - target_logits

    def compute_balancing_weights(self, targets: IntArray) -> FloatArray:
        weights = 1 / self.count_by_class(targets)[targets, None]
        return weights / weights.mean()

    def compute_probabilities(self, logits: FloatArray) -> FloatArray:
        exponentials = np.exp(logits - logits.max(axis=1, keepdims=True))
        return exponentials / exponentials.sum(axis=1, keepdims=True)

    def predict_targets(self, probabilities: FloatArray, decision_rule: DecisionRule) -> IntArray:
        """Return the top class, or the top positive class where `positive_threshold` is reached.

        An OOD image always counts as positive, since it may show an unseen kind of defect.
        """
        if decision_rule.positive_threshold is None:
            return probabilities.argmax(axis=1)
        positive_indices = self.get_class_indices(decision_rule.positive_classes)
        is_positive = np.isin(np.arange(len(self.classes)), positive_indices)
        positive_scores = probabilities[:, is_positive].sum(axis=1)
        is_flagged = positive_scores >= decision_rule.positive_threshold
        is_flagged |= self.detect_ood(probabilities, decision_rule)
        is_excluded = np.where(
            is_flagged[:, None], ~is_positive, is_positive & decision_rule.is_strict_threshold
        )
        return np.where(is_excluded, -1, probabilities).argmax(axis=1)

    def get_confidences(self, probabilities: FloatArray, targets: IntArray) -> FloatArray:
        return np.take_along_axis(probabilities, targets[:, None], axis=1)


class MultiLabelTask(Task):
    """Each class applies to an image independently of the others."""

    name = "multi_label"
    activation = "Sigmoid"
    is_multi_label = True
    primary_metric = "mean_average_precision"
    accuracy_name = "exact match"

    def encode_labels(self, labels: Sequence[Label]) -> IntArray:
        index_by_name = {name: index for index, name in enumerate(self.classes)}
        targets = np.zeros((len(labels), len(self.classes)), np.int8)
        for row, label in zip(targets, labels, strict=True):
            row[[index_by_name[name] for name in label.present]] = 1
            row[[index_by_name[name] for name in label.unknown]] = UNKNOWN
        return targets

    def decode_targets(self, targets: IntArray) -> list[Label]:
        return [
            Label.from_names(
                compress(self.classes, row == 1), compress(self.classes, row == UNKNOWN)
            )
            for row in targets
        ]

    def get_binary_targets(self, targets: IntArray, class_indices: Sequence[int]) -> IntArray:
        selected = targets[:, class_indices]
        return np.where(selected.max(axis=1) == 1, 1, selected.min(axis=1))

    def count_by_class(self, targets: IntArray) -> IntArray:
        return (targets == 1).sum(axis=0)

    def compute_class_prior(self, targets: IntArray) -> FloatArray:
        """Return the frequencies among known targets, with pseudocounts that exclude 0 and 1."""
        return (self.count_by_class(targets) + 0.5) / ((targets != UNKNOWN).sum(axis=0) + 1)

    def override_class_prior(self, prior: FloatArray, fractions: Mapping[str, float]) -> FloatArray:
        prior_by_class = zip(self.classes, prior, strict=True)
        return np.array([fractions.get(name, fraction) for name, fraction in prior_by_class])

    def compute_logit_bias(self, prior: FloatArray) -> FloatArray:
        return np.log(prior / (1 - prior))

    def compute_loss(
        self, logits: "Tensor", targets: "Tensor", prior: "Tensor", smoothing: float
    ) -> "Tensor":
        """Return the binary cross-entropy over the known targets, with logit adjustment."""
        adjusted = logits + prior.logit()
        soft_targets = targets.float().lerp(prior, smoothing)
        losses = adjusted.logaddexp(adjusted.new_zeros(())) - soft_targets * adjusted
        return (losses * (targets != UNKNOWN)).mean()

    def compute_soft_targets(self, targets: IntArray, smoothing: float) -> FloatArray:
        return np.where(targets == UNKNOWN, np.nan, np.where(targets, 1 - smoothing, smoothing))

    def compute_log_losses(self, logits: FloatArray, targets: IntArray) -> FloatArray:
        return (np.logaddexp(0, logits) - targets * logits) * (targets != UNKNOWN)

    def compute_balancing_weights(self, targets: IntArray) -> FloatArray:
        """Give the positives and the negatives of each class the same total weight."""
        negative, positive = (
            mask / mask.sum(axis=0).clip(min=1) for mask in (targets == 0, targets == 1)
        )
        return (negative + positive) / (np.mean(negative + positive) or 1)

    def compute_probabilities(self, logits: FloatArray) -> FloatArray:
        return np.exp(-np.logaddexp(0, -logits))

    def predict_targets(self, probabilities: FloatArray, decision_rule: DecisionRule) -> IntArray:
        return (probabilities >= (decision_rule.thresholds or 0.5)).astype(np.int8)

    def get_confidences(self, probabilities: FloatArray, targets: IntArray) -> FloatArray:
        return np.where(targets == 1, probabilities, 1 - probabilities)


TASKS: dict[str, type[Task]] = {task.name: task for task in (SingleLabelTask, MultiLabelTask)}


def create_task(classes: list[str], is_multi_label: bool) -> Task:
    """Return a multi-label or a single-label task over `classes`."""
    return MultiLabelTask(classes) if is_multi_label else SingleLabelTask(classes)
