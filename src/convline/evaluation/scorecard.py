"""The metrics, per-class scores and curves of a set of predictions, in serializable form."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np

from convline.console import pluralize
from convline.errors import format_names
from convline.evaluation.error_analysis import Misclassification
from convline.metrics.intervals import Proportion
from convline.metrics.scores import (
    BinaryPredictions,
    Estimate,
    PredictionSet,
    compute_baseline,
    compute_reliability_bins,
    estimate_mean,
    get_detection_targets,
)
from convline.schema import Record
from convline.tasks import TASKS
from convline.typing import FloatArray

_MAX_CURVE_POINTS = 200
_MAX_CURVES = 8


class ClassScores(NamedTuple):
    """The one-vs-rest scores of a class, or of several positive classes treated as one."""

    names: list[str]
    recall: Proportion
    precision: Proportion
    false_alarms: Proportion
    f1: Estimate
    average_precision: Estimate
    confidence: float  # the mean probability of the class, where it was predicted

    @classmethod
    def from_predictions(
        cls, predictions: PredictionSet, class_indices: list[int], is_detailed: bool
    ) -> Self:
        """Return the scores of `class_indices`.

        `false_alarms` and `average_precision` are computed only if `is_detailed`, since they sort
        every image, which is too slow for thousands of classes.
        """
        binary = BinaryPredictions.from_prediction_set(predictions, class_indices)
        return cls(
            names=[predictions.task.classes[index] for index in class_indices],
            recall=binary.recall,
            precision=binary.precision,
            false_alarms=binary.false_alarms if is_detailed else Proportion(0, 0, 0, 1),
            f1=estimate_mean([binary.f1_terms]),
            average_precision=estimate_mean(
                [binary.average_precision_terms] if is_detailed else []
            ),
            confidence=float(
                binary.probabilities[binary.is_predicted_positive].sum()
                / (binary.is_predicted_positive.sum() or 1)
            ),
        )

    @property
    def name(self) -> str:
        return " or ".join(self.names)

    def __str__(self) -> str:
        return f"{format_names(self.names)}: recall {self.recall}; false alarms {self.false_alarms}"


class Scorecard(Record):
    """All scores of one split. They are computed from predictions alone, without the network."""

    task: str
    metrics: dict[str, int | float]
    baseline: float
    classes: list[ClassScores]
    detection_targets: list[ClassScores]  # see `get_detection_targets`
    curves: list[dict[str, list[float]]]  # of the first `_MAX_CURVES` detection targets
    confident_accuracy: Proportion | None  # of the predictions that are not marked unsure
    ood_rate: Proportion | None = None  # None if the model has no OOD detector
    confusion: list[tuple[int, int, int]]  # target, prediction and count; empty if multi-label
    reliability: list[tuple[float, float, int]]  # see `compute_reliability_bins`

    @classmethod
    def from_predictions(cls, predictions: PredictionSet) -> Self:
        task = predictions.task
        decision_rule = predictions.decision_rule
        detection_targets = get_detection_targets(task, decision_rule, predictions.class_prior)
        return cls(
            task=task.name,
            metrics=predictions.compute_metrics(),
            baseline=compute_baseline(task, predictions.targets, predictions.class_prior),
            classes=[
                ClassScores.from_predictions(predictions, [index], is_detailed=task.is_multi_label)
                for index in range(len(task.classes))
            ],
            detection_targets=[
                ClassScores.from_predictions(predictions, class_indices, is_detailed=True)
                for class_indices in detection_targets
            ],
            curves=[
                _downsample_curve(
                    BinaryPredictions.from_prediction_set(
                        predictions, class_indices
                    ).compute_curves()
                )
                for class_indices in detection_targets[:_MAX_CURVES]
            ],
            confident_accuracy=(
                None
                if decision_rule.min_confidence is None
                else Proportion.from_outcomes(
                    predictions.is_correct[predictions.is_confident],
                    predictions.groups[predictions.is_confident],
                )
            ),
            ood_rate=(
                None
                if decision_rule.ood_tolerance is None
                else Proportion.from_outcomes(predictions.is_ood, predictions.groups)
            ),
            confusion=[] if task.is_multi_label else _count_confusions(predictions),
            reliability=compute_reliability_bins(predictions),
        )

    @property
    def is_multi_label(self) -> bool:
        return TASKS[self.task].is_multi_label

    @property
    def primary_metric_name(self) -> str:
        return TASKS[self.task].primary_metric.replace("_", " ")

    @property
    def accuracy_name(self) -> str:
        return TASKS[self.task].accuracy_name

    @property
    def primary_estimate(self) -> Estimate:
        return self.get_estimate(TASKS[self.task].primary_metric)

    @property
    def size_description(self) -> str:
        """Return the sample size as text, such as "120 images in 30 groups"."""
        images = pluralize(int(self.metrics["count"]), "image")
        groups = pluralize(int(self.metrics["groups"]), "group")
        return f"{images} in {groups}" if self.metrics["groups"] < self.metrics["count"] else images

    @property
    def classes_by_f1(self) -> list[tuple[int, ClassScores]]:
        """Return each class's index and scores, lowest F1 first. Classes with no image are last."""
        keys = [(not row.recall.total, row.f1.value, -row.recall.total) for row in self.classes]
        return sorted(enumerate(self.classes), key=lambda item: keys[item[0]])

    def get_estimate(self, name: str) -> Estimate:
        return get_estimate(self.metrics, name)


class LabelIssueSummary(Record):
    """The label issues as the report shows them. Test images appear only in `test_count`."""

    examples: list[tuple[str, str, str]]  # path, label and suggested label
    count: int
    test_count: int
    covers_training: bool  # whether the training labels were checked too


class EvaluationDetails(Record):
    """The results of the evaluate stage that only the report needs."""

    scorecards: dict[str, Scorecard]  # by split
    errors: list[Misclassification]
    label_issues: LabelIssueSummary


def get_estimate(metrics: Mapping[str, float], name: str) -> Estimate:
    """Return the metric `name` with its 95% interval."""
    return Estimate(metrics[name], metrics[f"{name}_low"], metrics[f"{name}_high"])


def is_significant_difference(first: Estimate, second: Estimate) -> bool:
    """Return whether two scores on independent images differ, by Newcombe's interval."""
    lower, higher = sorted((first, second))
    margin = math.hypot(lower.high - lower.value, higher.value - higher.low)
    return higher.value - lower.value > margin


def _count_confusions(predictions: PredictionSet) -> list[tuple[int, int, int]]:
    """Return the nonzero cells of the confusion matrix, as target, prediction and count."""
    cells = zip(predictions.targets.tolist(), predictions.predictions.tolist(), strict=True)
    return [(*cell, count) for cell, count in sorted(Counter(cells).items())]


def _downsample_curve(curve: Mapping[str, FloatArray]) -> dict[str, list[float]]:
    """Return at most `_MAX_CURVE_POINTS` evenly spaced points of each series in `curve`."""
    last_index = len(curve.get("recall", [0])) - 1
    indices = np.unique(np.linspace(0, last_index, _MAX_CURVE_POINTS).astype(int))
    return {name: values[indices].round(4).tolist() for name, values in curve.items()}
