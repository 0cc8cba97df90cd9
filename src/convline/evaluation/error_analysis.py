"""Error analysis: the model's worst misclassifications, and likely label errors."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from convline.metrics.scores import PredictionSet
from convline.model_metadata import DecisionRule
from convline.tasks import UNKNOWN, Task
from convline.typing import BoolArray, FloatArray, IntArray

_MAX_SINGLE_LABEL_ERRORS = 12
_MAX_MULTI_LABEL_ERRORS = 72  # the Grad-CAM map of each takes a backward pass
_MAX_ERRORS_PER_LABEL_AND_KIND = 4

_TEMPERATURES = np.geomspace(0.05, 10, 32)
_TEMPERATURE_WINDOW = 5  # adjacent temperatures are averaged, since images vary in difficulty
_NOISE_RATES = np.geomspace(0.005, 0.5, 24)
_MAX_FITTED_LOGITS = 200_000
_MIN_FITTED_IMAGES = 2000
_MIN_ISSUE_SCORE = 0.4  # reviewing a correct label costs less than keeping a wrong one
# A weak model is confident in some of its own errors, which then look like label errors. In
# simulations, their fraction is at most about this factor times the squared error rate.
_FALSE_ISSUE_FACTOR = 1.5
_MIN_KEPT_ISSUE_FRACTION = 0.01  # of the images; the list is never truncated below this


class Misclassification(NamedTuple):
    """One prediction error, as the report shows it."""

    row: int  # in the `PredictionSet`
    class_index: int  # the class to explain with Grad-CAM
    kind: str  # "confusion", "miss" or "false alarm"
    probability: float  # of that class
    path: str
    label: str


class LabelIssue(NamedTuple):
    """An image whose label is probably wrong."""

    image_index: int
    suggested_target: IntArray
    score: float  # the posterior probability of a label error


def find_worst_errors(predictions: PredictionSet, paths: Sequence[str]) -> list[Misclassification]:
    """Return the most confident errors, worst first. `paths` has one path for each prediction."""
    iter_errors = (
        _iter_multi_label_errors if predictions.task.is_multi_label else _iter_single_label_errors
    )
    return [
        Misclassification(
            row=int(row),
            class_index=int(class_index),
            kind=kind,
            probability=round(float(predictions.probabilities[row, class_index]), 4),
            path=paths[row],
            label=str(predictions.task.decode_targets(predictions.targets[[row]])[0]),
        )
        for row, class_index, kind in iter_errors(predictions)
    ]


def _iter_single_label_errors(predictions: PredictionSet) -> Iterator[tuple[int, int, str]]:
    """Yield the row, predicted class and kind of the most confident errors."""
    for row in _select_top_rows(
        predictions.confidence, ~predictions.is_correct, _MAX_SINGLE_LABEL_ERRORS
    ):
        yield row, predictions.predictions[row], "confusion"


def _iter_multi_label_errors(predictions: PredictionSet) -> Iterator[tuple[int, int, str]]:
    """Yield the row, class and kind of the worst errors of the labels with the most errors."""
    false_negatives = (predictions.targets == 1) & (predictions.predictions == 0)
    false_positives = (predictions.targets == 0) & (predictions.predictions == 1)
    error_counts = (false_negatives | false_positives).sum(axis=0)
    class_indices = np.argsort(-error_counts, kind="stable")[: _MAX_MULTI_LABEL_ERRORS // 2]
    limit = min(_MAX_ERRORS_PER_LABEL_AND_KIND, _MAX_MULTI_LABEL_ERRORS // (2 * len(class_indices)))
    for class_index in class_indices:
        probabilities = predictions.probabilities[:, class_index]
        for kind, severity, is_error in (
            ("miss", -probabilities, false_negatives),
            ("false alarm", probabilities, false_positives),
        ):
            for row in _select_top_rows(severity, is_error[:, class_index], limit):
                yield row, class_index, kind


def _select_top_rows(values: FloatArray, mask: BoolArray, limit: int) -> IntArray:
    """Return up to `limit` of the rows in `mask`, in descending order of `values`."""
    rows = np.flatnonzero(mask)
    return rows[np.argsort(-values[rows], kind="stable")[:limit]]


def find_label_issues(
    task: Task, targets: IntArray, logit_sets: Sequence[tuple[IntArray, FloatArray]]
) -> list[LabelIssue]:
    """Return the likely label errors, in descending order of score.

    Each of `logit_sets` has image indices, and their logits from a model that was not trained on
    them. All sets share one noise rate, and each has its own temperature.
    """
    class_prior = task.compute_class_prior(targets)
    models = [
        _LabelNoiseModel(task, class_prior, indices, logits, targets[indices])
        for indices, logits in logit_sets
    ]
    likelihoods = [model.compute_log_likelihoods() for model in models]
    rate_index = np.sum([grid.max(axis=1) for grid in likelihoods], axis=0).argmax()
    issues = [
        issue
        for model, grid in zip(models, likelihoods, strict=True)
        for issue in model.iter_issues(_NOISE_RATES[rate_index], int(grid[rate_index].argmax()))
    ]
    return sorted(issues, key=lambda issue: -issue.score)


class _LabelNoiseModel:
    """A mixture in which most labels follow the model's probabilities, and the rest are random.

    The two can be separated because a model errs less when it is confident, while a label error
    is as likely on an easy image as on a hard one.
    """

    def __init__(
        self,
        task: Task,
        class_prior: FloatArray,
        image_indices: IntArray,
        logits: FloatArray,
        targets: IntArray,
    ) -> None:
        self.task = task
        self.class_prior = class_prior
        self.image_indices = image_indices
        self.logits = logits
        self.targets = targets
        self.logit_bias = task.compute_logit_bias(class_prior).astype(logits.dtype)
        self.chance_level = float(task.compute_probabilities(np.zeros((1, len(class_prior))))[0, 0])

    def compute_log_likelihoods(self) -> FloatArray:
        """Return the log-likelihood `[noise_rates, temperature_windows]` of the labels."""
        stride = max(
            1, min(self.logits.size // _MAX_FITTED_LOGITS, len(self.logits) // _MIN_FITTED_IMAGES)
        )
        is_known = (self.targets != UNKNOWN).reshape(len(self.targets), -1)[::stride]
        by_temperature = [
            self._compute_label_probabilities(temperature, np.s_[::stride])[is_known]
            for temperature in _TEMPERATURES
        ]
        by_window = np.lib.stride_tricks.sliding_window_view(
            np.array(by_temperature), _TEMPERATURE_WINDOW, axis=0
        ).mean(axis=2)
        mixtures = ((1 - rate) * by_window + rate * self.chance_level for rate in _NOISE_RATES)
        return stride * np.array(
            [np.log(mixture).sum(axis=1, dtype=np.float64) for mixture in mixtures]
        )

    def iter_issues(self, noise_rate: float, window_index: int) -> Iterator[LabelIssue]:
        """Yield the label issues under this noise rate and temperature window, likeliest first."""
        targets = self.targets
        temperatures = _TEMPERATURES[window_index : window_index + _TEMPERATURE_WINDOW]
        probabilities = self._compute_probabilities(np.median(temperatures), np.s_[:])
        predictions = self.task.predict_targets(probabilities, DecisionRule())
        is_mismatch = ((predictions != targets) & (targets != UNKNOWN)).reshape(len(targets), -1)
        rows = np.flatnonzero(is_mismatch.any(axis=1))
        clean_likelihood = (1 - noise_rate) * np.mean(
            [self._compute_label_probabilities(value, rows) for value in temperatures], axis=0
        )
        # A model errs most on a rare class, so overruling such a label takes more evidence.
        prior = np.broadcast_to(self.class_prior, (len(rows), len(self.class_prior)))
        label_prior = self.task.get_confidences(prior, targets[rows])
        prior_ratio = label_prior / self.task.get_confidences(prior, predictions[rows])
        noise_likelihood = (
            noise_rate * self.chance_level * prior_ratio.clip(max=1) * is_mismatch[rows]
        )
        scores = noise_likelihood / (noise_likelihood + clean_likelihood).clip(min=1e-30)

        order = np.argsort(-scores.max(axis=1), kind="stable")
        for index in order[: _estimate_issue_count(scores, is_mismatch)]:
            row = rows[index]
            is_label_error = (scores[index] > _MIN_ISSUE_SCORE).reshape(targets[row].shape)
            yield LabelIssue(
                image_index=int(self.image_indices[row]),
                suggested_target=np.where(is_label_error, predictions[row], targets[row]),
                score=float(scores[index].max()),
            )

    def _compute_probabilities(self, temperature: float, rows: IntArray | slice) -> FloatArray:
        return self.task.compute_probabilities(
            self.logits[rows] / float(temperature) + self.logit_bias
        )

    def _compute_label_probabilities(
        self, temperature: float, rows: IntArray | slice
    ) -> FloatArray:
        """Return the probability that the model assigns to each label in `rows`."""
        return self.task.get_confidences(
            self._compute_probabilities(temperature, rows), self.targets[rows]
        )


def _estimate_issue_count(scores: FloatArray, is_mismatch: BoolArray) -> int:
    """Return the number of flagged images, less those expected from the model's own errors.

    `is_mismatch` has a row for each image, and `scores` one for each image with a mismatch.
    """
    image_count = len(is_mismatch)
    error_rate = (is_mismatch.sum() - scores.sum()) / is_mismatch.size
    flagged_count = int((scores > _MIN_ISSUE_SCORE).any(axis=1).sum())
    return max(
        round(flagged_count - _FALSE_ISSUE_FACTOR * error_rate**2 * image_count),
        min(flagged_count, int(_MIN_KEPT_ISSUE_FRACTION * image_count)),
    )
