"""Paired comparison of two models on their shared test images, and the promotion policy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, compress
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from convline.errors import ConvlineError, format_names
from convline.labels import Label
from convline.metrics.intervals import Proportion, compute_paired_interval
from convline.metrics.scores import get_detection_targets
from convline.model_metadata import DecisionRule
from convline.tasks import UNKNOWN, MultiLabelTask, SingleLabelTask, Task
from convline.typing import BoolArray, FloatArray, IntArray

_MIN_SHARED_IMAGES = 30  # with fewer, promotion also compares each model's own test scores

# Given a file's path in the project and a download directory, returns a run's version of the file.
FileFetcher = Callable[[str, Path], Path]


class ImageOutcome(NamedTuple):
    """One image's split in a run and, for a test image, its path, label and prediction."""

    digest: str
    split: str
    group: int
    path: str = ""
    label: str = ""
    prediction: str = ""


@dataclass(frozen=True)
class RunResult:
    """The settings, metrics and per-image outcomes of a finished run."""

    name: str
    is_multi_label: bool
    positive_classes: list[str]
    params: dict[str, str]  # for display
    metrics: dict[str, float]  # by `split.metric`
    outcomes: list[ImageOutcome]
    classes: list[str] = field(default_factory=list)  # loaded with `outcomes`
    fetch_file: FileFetcher | None = None
    # True for a file that no run logged, such as an int8 copy. `outcomes` then come from a run
    # with the same splits, so their predictions are not this model's.
    has_proxy_outcomes: bool = False

    @property
    def task_type(self) -> type[Task]:
        return MultiLabelTask if self.is_multi_label else SingleLabelTask

    @property
    def test_outcomes(self) -> list[ImageOutcome]:
        return [outcome for outcome in self.outcomes if outcome.split == "test"]

    @property
    def seen_digests(self) -> set[str]:
        """Return the digests of the training and validation images."""
        return {outcome.digest for outcome in self.outcomes if outcome.split != "test"}


class PairedRuns(NamedTuple):
    """Two runs with outcomes on the same images, and notes on the images that were omitted."""

    first: RunResult
    second: RunResult
    notes: list[str]


class PairedMetric(NamedTuple):
    """One metric of both models. Higher is better."""

    name: str
    first: float
    second: float
    low: float  # with `high`, the 95% interval of `second - first`
    high: float

    @classmethod
    def from_outcomes(
        cls, name: str, is_correct: BoolArray, groups: IntArray, weights: FloatArray | None = None
    ) -> Self:
        """Return the weighted means of `is_correct`, which is `[2, prediction_count]`."""
        first, second = np.average(is_correct, axis=1, weights=weights).tolist()
        differences = is_correct[1].astype(float) - is_correct[0]
        return cls(name, first, second, *compute_paired_interval(differences, groups, weights))

    @property
    def sign(self) -> int:
        """Return 1 if the second model is ahead, -1 if the first is, and 0 for a tie."""
        return int(np.sign(round(self.second - self.first, 9)))


class DetectionRates(NamedTuple):
    """The recall and the false alarm rate of each model, for one detection target."""

    classes: list[str]
    recalls: list[Proportion]
    false_alarms: list[Proportion]


@dataclass(frozen=True)
class Comparison:
    """The result of `compare_runs`."""

    image_count: int
    group_count: int
    excluded_count: int  # test images that leak from either model's training or validation
    relabelled_count: int
    metrics: list[PairedMetric]
    detection_rates: list[DetectionRates]
    missed_classes: list[list[str]]  # for each model, the classes that only the other detects
    fixed: list[tuple[ImageOutcome, ImageOutcome]]  # only the second model is correct
    broken: list[tuple[ImageOutcome, ImageOutcome]]  # only the first model is correct

    @property
    def is_significant(self) -> bool:
        return any(metric.low > 0 or metric.high < 0 for metric in self.metrics)

    @property
    def winner_index(self) -> int | None:
        """Return 0 or 1 for the better model, or None if neither is.

        The winner is significantly ahead in one metric, behind in none, and misses no class.
        """
        signs = {metric.sign for metric in self.metrics} - {0}
        if not self.is_significant or len(signs) != 1:
            return None
        leader_index = int(signs.pop() > 0)
        return None if self.missed_classes[leader_index] else leader_index


def validate_same_task(first: RunResult, second: RunResult) -> None:
    """Raise `ConvlineError` if only one of the runs is multi-label."""
    if first.is_multi_label != second.is_multi_label:
        raise ConvlineError(f"Only one of {first.name} and {second.name} is a multi-label model.")


def compare_runs(first: RunResult, second: RunResult) -> Comparison:
    """Compare two runs on the test images that they share and that neither was trained on.

    The labels and groups are those of `second`. So are the positive classes, if it has any.
    Raises `ConvlineError` if the tasks differ or there is no such image.
    """
    validate_same_task(first, second)
    pairs, excluded_count = _pair_test_outcomes(first, second)
    positive_classes = second.positive_classes or first.positive_classes
    label_columns = [
        [after.label for _, after in pairs],
        [before.prediction for before, _ in pairs],
        [after.prediction for _, after in pairs],
    ]
    task, (targets, *predictions) = _encode_labels(
        label_columns, second.task_type, positive_classes
    )
    groups = np.array([after.group for _, after in pairs])
    is_known = (targets != UNKNOWN).reshape(len(pairs), -1)
    is_match = np.equal(predictions, targets).reshape(2, *is_known.shape)
    is_correct = (is_match | ~is_known).all(axis=2)  # [2, image_count]
    metrics = [
        PairedMetric.from_outcomes(task.accuracy_name, is_correct, groups),
        PairedMetric.from_outcomes(
            "balanced accuracy",
            is_match[:, is_known],
            groups[is_known.nonzero()[0]],
            task.compute_balancing_weights(targets)[is_known],
        ),
    ]

    detection_rates = []
    for class_indices in get_detection_targets(
        task, DecisionRule(positive=positive_classes), task.compute_class_prior(targets)
    ):
        classes = [task.classes[index] for index in class_indices]
        actual = task.get_binary_targets(targets, class_indices)
        predicted = np.array([task.get_binary_targets(p, class_indices) == 1 for p in predictions])
        is_positive = actual == 1
        recalls, false_alarms = (
            [Proportion.from_outcomes(row[mask], groups[mask]) for row in predicted]
            for mask in (is_positive, actual == 0)
        )
        detection_rates.append(DetectionRates(classes, recalls, false_alarms))
        if positive_classes and is_positive.any():
            metrics.append(
                PairedMetric.from_outcomes(
                    f"recall of {format_names(classes)}",
                    predicted[:, is_positive],
                    groups[is_positive],
                )
            )

    first_detects, second_detects = (task.count_true_positives(p, targets) > 0 for p in predictions)
    return Comparison(
        image_count=len(pairs),
        group_count=len(np.unique(groups)),
        excluded_count=excluded_count,
        relabelled_count=sum(before.label != after.label for before, after in pairs),
        metrics=metrics,
        detection_rates=detection_rates,
        missed_classes=[
            list(compress(task.classes, second_detects & ~first_detects)),
            list(compress(task.classes, first_detects & ~second_detects)),
        ],
        fixed=list(compress(pairs, is_correct[1] & ~is_correct[0])),
        broken=list(compress(pairs, is_correct[0] & ~is_correct[1])),
    )


def compare_shared_classes(first: RunResult, second: RunResult) -> Comparison | None:
    """Return `compare_runs` on the classes that both models have, or None without such an image.

    On all images, the gain on an added class can hide a loss on the others.
    """
    classes = set(first.classes) & set(second.classes)
    if not classes:
        return None
    try:
        return compare_runs(_select_classes(first, classes), _select_classes(second, classes))
    except ConvlineError:
        return None


def find_leaked_digests(first: RunResult, second: RunResult) -> set[str]:
    """Return the images that either run has seen, and those that either run groups with them."""
    seen_digests = first.seen_digests | second.seen_digests
    leaked_digests = set()
    for outcomes in (first.outcomes, second.outcomes):
        # A run's own training groups are omitted: a source's fixed splits may divide a group.
        groups = {
            outcome.group
            for outcome in outcomes
            if outcome.split == "test" and outcome.digest in seen_digests
        }
        leaked_digests |= {outcome.digest for outcome in outcomes if outcome.group in groups}
    return seen_digests | leaked_digests


def get_promotion_blocker(
    current: RunResult, candidate: RunResult, comparison: Comparison | None
) -> str | None:
    """Return the reason why `candidate` must not replace `current`, or None if it may.

    `comparison` is on the classes that both have, or None if the runs cannot be compared.
    An added class is no reason here: the caller decides whether to accept it.
    """
    current_classes = set(current.classes)
    if current.classes != [name for name in candidate.classes if name in current_classes]:
        removed_classes = sorted(current_classes - set(candidate.classes))
        change = (
            f"lacks {format_names(removed_classes)}" if removed_classes else "has another order"
        )
        return f"its class list {change}, which can break its callers"
    if current.is_multi_label != candidate.is_multi_label:
        return "only one of the two is a multi-label model, which can break its callers"
    if comparison and comparison.winner_index == 0:
        return "it is clearly worse"
    missed_classes = comparison.missed_classes[1] if comparison else []
    is_unpaired = comparison is None or comparison.image_count < _MIN_SHARED_IMAGES
    if is_unpaired and not missed_classes:
        missed_classes = _find_missed_classes_unpaired(current, candidate)
    if missed_classes:
        return f"it never detects {format_names(missed_classes)}, which the current model does"
    return "it is clearly worse" if is_unpaired and _is_worse_unpaired(current, candidate) else None


def _pair_test_outcomes(
    first: RunResult, second: RunResult
) -> tuple[list[tuple[ImageOutcome, ImageOutcome]], int]:
    """Return both runs' outcomes for each comparable test image, in path order.

    Also return the number of test images that are excluded as data leakage.
    """
    first_tests, second_tests = (
        {outcome.digest: outcome for outcome in run.test_outcomes} for run in (first, second)
    )
    seen_digests = find_leaked_digests(first, second)
    pairs = [
        (first_tests[digest], outcome)
        for digest, outcome in second_tests.items()
        if digest in first_tests and digest not in seen_digests
    ]
    if not pairs:
        raise ConvlineError(
            f"{first.name} and {second.name} share no test image that neither was trained on."
        )
    pairs.sort(key=lambda pair: pair[1].path)
    return pairs, len(seen_digests & (first_tests.keys() | second_tests.keys()))


def _select_classes(run: RunResult, classes: set[str]) -> RunResult:
    """Return `run` without the test images of other classes or, if multi-label, those labels."""

    def select_names(text: str) -> str:
        return str(Label.from_names(*map(classes.intersection, Label.parse(text, True))))

    if run.is_multi_label:
        outcomes = [
            outcome._replace(
                label=select_names(outcome.label), prediction=select_names(outcome.prediction)
            )
            for outcome in run.outcomes
        ]
    else:
        outcomes = [
            outcome
            for outcome in run.outcomes
            if outcome.split != "test" or outcome.label in classes
        ]
    positive_classes = [name for name in run.positive_classes if name in classes]
    return replace(run, outcomes=outcomes, positive_classes=positive_classes)


def _encode_labels(
    columns: list[list[str]], task_type: type[Task], extra_classes: Sequence[str] = ()
) -> tuple[Task, list[IntArray]]:
    """Return a task with every class that is named, and each column of label text as targets."""
    labels = [
        [Label.parse(text, task_type.is_multi_label) for text in column] for column in columns
    ]
    task = task_type.from_labels(chain([Label.from_names(extra_classes)], *labels))
    return task, [task.encode_labels(column) for column in labels]


def _find_missed_classes_unpaired(current: RunResult, candidate: RunResult) -> list[str]:
    """Return the classes that only `current` detects, each model on its own test images."""
    current_counts = _count_true_positives(current)
    return [
        name
        for name, count in _count_true_positives(candidate).items()
        if current_counts.get(name) and not count
    ]


def _count_true_positives(run: RunResult) -> dict[str, int]:
    """Return the number of true positives of each class that has a test image in `run`."""
    task, (targets, predictions) = _encode_labels(
        [
            [outcome.label for outcome in run.test_outcomes],
            [outcome.prediction for outcome in run.test_outcomes],
        ],
        run.task_type,
    )
    counts = zip(task.classes, task.count_true_positives(predictions, targets), strict=True)
    return dict(compress(counts, task.count_by_class(targets)))


def _is_worse_unpaired(current: RunResult, candidate: RunResult) -> bool:
    """Return whether `candidate` has a wholly lower interval, and no better balanced accuracy."""
    key = f"test.{candidate.task_type.primary_metric}"
    return (
        candidate.metrics[f"{key}_high"] < current.metrics[f"{key}_low"]
        and candidate.metrics["test.balanced_accuracy"] <= current.metrics["test.balanced_accuracy"]
    )
