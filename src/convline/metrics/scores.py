"""Classification metrics for both tasks, in NumPy, since scikit-learn takes a second to import."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from convline.metrics.intervals import Proportion, compute_wilson_interval
from convline.model_metadata import DecisionRule
from convline.tasks import UNKNOWN, Task
from convline.typing import BoolArray, FloatArray, IntArray

_CALIBRATION_BIN_COUNT = 10


@dataclass(frozen=True)
class PredictionSet:
    """A model's probabilities for some images, with their targets."""

    task: Task
    probabilities: FloatArray  # [image_count, class_count]
    targets: IntArray
    groups: IntArray  # an ID that duplicates, and images of one patient or part, have in common
    decision_rule: DecisionRule = field(default_factory=DecisionRule)
    training_prior: FloatArray | None = None  # the class prior in training, if known
    # In cross-validation: each image's fold, and the decision rule fitted without each fold.
    folds: IntArray | None = None
    fold_decision_rules: Sequence[DecisionRule] = ()

    def __len__(self) -> int:
        return len(self.targets)

    def select(self, mask: BoolArray) -> Self:
        """Return the subset of the images where `mask` is true."""
        return replace(
            self,
            probabilities=self.probabilities[mask],
            targets=self.targets[mask],
            groups=self.groups[mask],
            folds=None if self.folds is None else self.folds[mask],
        )

    @cached_property
    def predictions(self) -> IntArray:
        """The predicted targets, with the shape of `targets`."""
        return self._apply_decision_rules(
            lambda rows, decision_rule: self.task.predict_targets(
                self.probabilities[rows], decision_rule
            )
        )

    @cached_property
    def is_correct(self) -> BoolArray:
        """Whether all known labels of each image are predicted correctly."""
        return _compare_targets(self.predictions, self.targets).all(axis=1)

    @cached_property
    def confidence(self) -> FloatArray:
        """The confidence of each prediction; if multi-label, that of the least certain label."""
        return self.task.get_confidences(self.probabilities, self.predictions).min(axis=1)

    @cached_property
    def is_confident(self) -> BoolArray:
        return self._apply_decision_rules(
            lambda rows, decision_rule: self.task.detect_confident(
                self.probabilities[rows], self.predictions[rows], decision_rule
            )
        )

    @cached_property
    def is_ood(self) -> BoolArray:
        return self.task.detect_ood(self.probabilities, self.decision_rule)

    @cached_property
    def class_prior(self) -> FloatArray:
        """The class prior in training if that is known, or else that of these images."""
        if self.training_prior is None:
            return self.task.compute_class_prior(self.targets)
        return self.training_prior

    def compute_metrics(self) -> dict[str, float]:
        """Return the metrics of one split, by their keys in `metrics.json`."""
        metrics = _compute_common_metrics(self)
        if self.task.is_multi_label:
            metrics |= _compute_multi_label_metrics(self)
        else:
            metrics |= _compute_single_label_metrics(self)
        if self.decision_rule.positive_classes:
            positive_indices = self.task.get_class_indices(self.decision_rule.positive_classes)
            metrics |= _compute_positive_metrics(
                BinaryPredictions.from_prediction_set(self, positive_indices)
            )
        return {
            key: value if isinstance(value, int) else round(float(value), 6)
            for key, value in metrics.items()
        }

    def _apply_decision_rules[Array: (IntArray, BoolArray)](
        self, decide: Callable[[BoolArray | slice, DecisionRule], Array]
    ) -> Array:
        """Return `decide(rows, decision_rule)` for all images, each by the rule of its fold."""
        results = decide(np.s_[:], self.decision_rule)
        for fold, decision_rule in enumerate(self.fold_decision_rules):
            is_in_fold = np.asarray(self.folds == fold)
            results[is_in_fold] = decide(is_in_fold, decision_rule)
        return results


class Estimate(NamedTuple):
    """A metric with its 95% interval."""

    value: float
    low: float
    high: float


class MetricTerms(NamedTuple):
    """A metric written as a weighted mean over images, so that it has a Wilson interval."""

    values: FloatArray | BoolArray
    groups: IntArray
    weights: FloatArray


@dataclass(frozen=True)
class BinaryPredictions:
    """One class, or the union of several, against the rest, on images whose target is known."""

    is_positive: BoolArray  # whether each image is positive
    is_predicted_positive: BoolArray  # whether it is predicted to be positive
    probabilities: FloatArray  # its probability of being positive
    groups: IntArray

    @classmethod
    def from_prediction_set(
        cls, prediction_set: PredictionSet, class_indices: Sequence[int]
    ) -> Self:
        """Binarize `prediction_set`, with any of `class_indices` as positive."""
        task = prediction_set.task
        targets = task.get_binary_targets(prediction_set.targets, class_indices)
        predictions = task.get_binary_targets(prediction_set.predictions, class_indices)
        is_known = targets != UNKNOWN
        return cls(
            targets[is_known] == 1,
            predictions[is_known] == 1,
            prediction_set.probabilities[:, class_indices].sum(axis=1)[is_known],
            prediction_set.groups[is_known],
        )

    @property
    def recall(self) -> Proportion:
        return Proportion.from_outcomes(
            self.is_predicted_positive[self.is_positive], self.groups[self.is_positive]
        )

    @property
    def precision(self) -> Proportion:
        return Proportion.from_outcomes(
            self.is_positive[self.is_predicted_positive], self.groups[self.is_predicted_positive]
        )

    @property
    def false_alarms(self) -> Proportion:
        """The false positive rate."""
        return Proportion.from_outcomes(
            self.is_predicted_positive[~self.is_positive], self.groups[~self.is_positive]
        )

    @property
    def f1_terms(self) -> MetricTerms:
        """The terms of F1: a true positive has weight 2, a false positive or negative weight 1."""
        is_counted = self.is_positive | self.is_predicted_positive
        is_true_positive = (self.is_positive & self.is_predicted_positive)[is_counted]
        return MetricTerms(is_true_positive, self.groups[is_counted], 1.0 + is_true_positive)

    @property
    def average_precision_terms(self) -> MetricTerms:
        """The terms of average precision: the precision at each positive image's probability."""
        true_positives, false_positives = self._cumulative_counts
        values = (true_positives / (true_positives + false_positives))[
            self._ranks[self.is_positive]
        ]
        return MetricTerms(values, self.groups[self.is_positive], np.ones(len(values)))

    def compute_curves(self) -> dict[str, FloatArray]:
        """Return the ROC and precision-recall curves, from the highest threshold down.

        The result is empty unless there are both positive and negative images.
        """
        if self.is_positive.all() or not self.is_positive.any():
            return {}
        true_positives, false_positives = self._cumulative_counts
        return {
            "recall": np.append(0, true_positives / true_positives[-1]),
            "false_alarm_rate": np.append(0, false_positives / false_positives[-1]),
            "precision": np.append(1, true_positives / (true_positives + false_positives)),
        }

    @cached_property
    def _ranks(self) -> IntArray:
        """The dense rank of each image, from 0 for the highest probability."""
        return np.unique(-self.probabilities, return_inverse=True)[1]

    @property
    def _cumulative_counts(self) -> list[FloatArray]:
        """The counts of true positives and of false positives, with each rank as the threshold."""
        return [
            np.cumsum(np.bincount(self._ranks, mask))
            for mask in (self.is_positive, ~self.is_positive)
        ]


def estimate_mean(class_terms: Sequence[MetricTerms], macro: bool = False) -> Estimate:
    """Return the micro average of `class_terms` or, if `macro`, their macro average."""
    if not any(len(terms.values) for terms in class_terms):
        return Estimate(0, 0, 1)
    if macro:
        class_terms = [
            terms._replace(weights=terms.weights / terms.weights.sum()) for terms in class_terms
        ]
    values, groups, weights = map(np.concatenate, zip(*class_terms, strict=True))
    return Estimate(
        float(np.average(values, weights=weights)),
        *compute_wilson_interval(values, groups, weights),
    )


def compute_reliability_bins(prediction_set: PredictionSet) -> list[tuple[float, float, int]]:
    """Return (mean confidence, accuracy, count) for each confidence bin that is not empty."""
    targets, predictions = prediction_set.targets, prediction_set.predictions
    confidences = _select_known(
        prediction_set.task.get_confidences(prediction_set.probabilities, predictions), targets
    )
    is_correct = _select_known(predictions == targets, targets)
    bins = np.searchsorted(np.linspace(0, 1, _CALIBRATION_BIN_COUNT + 1)[1:-1], confidences)
    return [
        (float(confidences[mask].mean()), float(is_correct[mask].mean()), int(mask.sum()))
        for mask in (bins == index for index in np.unique(bins))
    ]


def get_detection_targets(
    task: Task, decision_rule: DecisionRule, class_prior: FloatArray
) -> list[list[int]]:
    """Return the class indices of each target whose recall and false alarms are reported.

    That is each (positive) label of a multi-label task. Otherwise it is the positive classes as
    one target, or the rarer of two classes.
    """
    if task.is_multi_label:
        return [
            [index]
            for index in task.get_class_indices(decision_rule.positive_classes or task.classes)
        ]
    if decision_rule.positive_classes:
        return [task.get_class_indices(decision_rule.positive_classes)]
    return [[int(class_prior[1] <= class_prior[0])]] if len(class_prior) == 2 else []


def compute_baseline(task: Task, targets: IntArray, class_prior: FloatArray) -> float:
    """Return the primary metric of a model that ignores the images."""
    if task.is_multi_label:
        # Under a random ranking, a label's average precision is its fraction of the images.
        counts = task.count_by_class(targets)
        fractions = counts / (targets != UNKNOWN).sum(axis=0).clip(min=1)
        return float(fractions.sum() / ((counts > 0).sum() or 1))
    return float(np.mean(targets == class_prior.argmax()))


def compute_accuracies(task: Task, predictions: IntArray, targets: IntArray) -> tuple[float, float]:
    """Return the accuracy (exact match, if multi-label) and the balanced accuracy."""
    is_correct = _compare_targets(predictions, targets)
    balanced_accuracy = (is_correct * task.compute_balancing_weights(targets)).mean()
    return float(is_correct.all(axis=1).mean()), float(balanced_accuracy)


def _compare_targets(predictions: IntArray, targets: IntArray) -> BoolArray:
    """Return whether each target is matched or unknown: `[image_count, 1 or class_count]`."""
    return ((predictions == targets) | (targets == UNKNOWN)).reshape(len(targets), -1)


def _select_known(values: NDArray[Any], targets: IntArray) -> NDArray[Any]:
    """Return a flat array with a value for each known target, from one per image or per target."""
    is_known = (targets != UNKNOWN).reshape(len(targets), -1)
    return np.broadcast_to(values.reshape(len(targets), -1), is_known.shape)[is_known]


def _to_metrics(key: str, estimate: Estimate | Proportion) -> dict[str, float]:
    return {key: estimate.value, f"{key}_low": estimate.low, f"{key}_high": estimate.high}


def _compute_common_metrics(prediction_set: PredictionSet) -> dict[str, float]:
    """Return the accuracies, log loss, expected calibration error and counts."""
    task, targets, groups = prediction_set.task, prediction_set.targets, prediction_set.groups
    likelihoods = _select_known(
        task.get_confidences(prediction_set.probabilities, targets), targets
    )
    log_likelihood = np.log(likelihoods.astype(np.float64).clip(min=1e-15)).sum()
    balanced_terms = MetricTerms(
        _select_known(prediction_set.predictions == targets, targets),
        _select_known(groups, targets),
        _select_known(task.compute_balancing_weights(targets), targets),
    )
    return {
        **_to_metrics("accuracy", Proportion.from_outcomes(prediction_set.is_correct, groups)),
        **_to_metrics("balanced_accuracy", estimate_mean([balanced_terms])),
        "log_loss": -log_likelihood / (len(likelihoods) or 1),
        "calibration_error": sum(
            count * abs(confidence - accuracy) / len(likelihoods)
            for confidence, accuracy, count in compute_reliability_bins(prediction_set)
        ),
        "count": len(prediction_set),
        "groups": len(np.unique(groups)),
    }


def _compute_positive_metrics(binary: BinaryPredictions) -> dict[str, float]:
    """Return the detection metrics of the union of the positive classes."""
    recall, false_alarms = binary.recall, binary.false_alarms
    return {
        **_to_metrics("positive_recall", recall),
        **_to_metrics("false_alarm_rate", false_alarms),
        "positive_precision": binary.precision.value,
        "misses": recall.total - recall.successes,
        "false_alarms": false_alarms.successes,
    }


def _compute_single_label_metrics(prediction_set: PredictionSet) -> dict[str, float]:
    """Return macro F1 and, where they apply, top-5 accuracy, coverage and ranking metrics."""
    task, targets = prediction_set.task, prediction_set.targets
    target_counts = task.count_by_class(targets)
    predicted_counts = task.count_by_class(prediction_set.predictions)
    true_positives = task.count_true_positives(prediction_set.predictions, targets)
    f1_scores = 2 * true_positives / (target_counts + predicted_counts).clip(min=1)
    metrics: dict[str, float] = {"macro_f1": f1_scores[target_counts > 0].mean()}
    if len(task.classes) > 5:
        likelihoods = task.get_confidences(prediction_set.probabilities, targets)
        target_ranks = (prediction_set.probabilities > likelihoods).sum(axis=1)
        metrics["top5_accuracy"] = (target_ranks < 5).mean()
    if prediction_set.decision_rule.min_confidence is not None:
        is_correct = prediction_set.is_correct[prediction_set.is_confident]
        metrics["coverage"] = prediction_set.is_confident.mean()
        metrics["sure_precision"] = is_correct.sum() / (len(is_correct) or 1)
    for class_indices in get_detection_targets(
        task, prediction_set.decision_rule, prediction_set.class_prior
    ):
        binary = BinaryPredictions.from_prediction_set(prediction_set, class_indices)
        curve = binary.compute_curves()
        if curve:
            metrics["roc_auc"] = float(np.trapezoid(curve["recall"], curve["false_alarm_rate"]))
            metrics["average_precision"] = float(binary.average_precision_terms.values.mean())
    return metrics


def _compute_multi_label_metrics(prediction_set: PredictionSet) -> dict[str, float]:
    """Return mAP and F1. Macro averages include only the labels that have a positive image."""
    labels = [
        BinaryPredictions.from_prediction_set(prediction_set, [index])
        for index in range(len(prediction_set.task.classes))
    ]
    present = [label for label in labels if label.is_positive.any()]
    mean_average_precision = estimate_mean(
        [label.average_precision_terms for label in present], macro=True
    )
    return {
        **_to_metrics("mean_average_precision", mean_average_precision),
        **_to_metrics("macro_f1", estimate_mean([label.f1_terms for label in present], macro=True)),
        **_to_metrics("micro_f1", estimate_mean([label.f1_terms for label in labels])),
    }
