"""Summary lines and warnings about a model's scores, for the terminal and the report."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice

from convline.console import pluralize
from convline.errors import format_names
from convline.evaluation.scorecard import ClassScores, Scorecard, is_significant_difference
from convline.evaluation.settings import Goal
from convline.metrics.intervals import Proportion
from convline.metrics.scores import Estimate
from convline.model_metadata import DecisionRule

_MAX_LINES_PER_TOPIC = 5
_MAX_SPLIT_GAP = 0.03  # between held-out and test scores; no warning up to it, even if significant
_MAX_OVERCONFIDENCE = 0.1
_MAX_OOD_RATE = 0.05


@dataclass(frozen=True)
class Diagnostics:
    """A model's scorecards, and the settings that they are judged against."""

    test: Scorecard
    decision_rule: DecisionRule
    goals: Sequence[Goal] = ()
    val: Scorecard | None = None
    cv: Scorecard | None = None
    is_on_new_images: bool = False  # `test` is an external set, so no setting is suggested
    stored_estimate: Estimate | None = None  # the model's test score, if `test` may have leakage
    # If `test` omits the images of classes that the model lacks: the accuracy with those as errors.
    overall_accuracy: Proportion | None = None

    def format_headlines(self) -> Iterator[str]:
        """Yield the primary metric with its interval, on test and in cross-validation."""
        test_title = "Test"
        if self.overall_accuracy:
            _, image_count, low, high = self.overall_accuracy
            yield (
                f"Test accuracy {self.overall_accuracy.value:.1%} on all {image_count:,} images "
                f"(95% interval {low:.1%} to {high:.1%})"
            )
            test_title = "On the model's classes alone,"
        for title, scorecard in ((test_title, self.test), ("Cross-validated", self.cv)):
            if scorecard:
                value, low, high = scorecard.primary_estimate
                yield (
                    f"{title} {scorecard.primary_metric_name} {value:.1%} on "
                    f"{scorecard.size_description} (95% interval {low:.1%} to {high:.1%})"
                )

    def get_monitored_scores(self) -> dict[str, ClassScores]:
        """Return the scores of the monitored target by split description, if there is just one.

        They are then more informative than accuracy.
        """
        rows_by_split = {
            split: self._select_monitored_rows(scorecard)
            for split, scorecard in self._get_reported_scorecards().items()
        }
        return {split: rows[0] for split, rows in rows_by_split.items() if len(rows) == 1}

    def format_rates(self) -> Iterator[str]:
        """Yield lines on the thresholds, and on the recall, false alarms and coverage they give."""
        if self.decision_rule.positive_threshold is not None:
            yield (
                f"The decision threshold for {format_names(self.decision_rule.positive_classes)} "
                f"is a probability of {self.decision_rule.positive_threshold:.3g}."
            )
        if self.test.ood_rate:
            yield f"Out-of-distribution images are marked unsure: on test, {self.test.ood_rate}."
        min_confidence = self.decision_rule.get_effective_min_confidence(len(self.test.classes))
        if min_confidence is not None:
            yield f"Predictions below {min_confidence:.1%} confidence are marked unsure."
        for split, scorecard in self._get_reported_scorecards().items():
            for row in self._select_monitored_rows(scorecard)[:_MAX_LINES_PER_TOPIC]:
                yield f"{split.capitalize()}, {row}."
            # Without `min_confidence`, this line would repeat the out-of-distribution rate.
            if scorecard.confident_accuracy and min_confidence is not None:
                count = int(scorecard.metrics["count"])
                yield (
                    f"{split.capitalize()}, {count - scorecard.confident_accuracy.total:,} of "
                    f"{pluralize(count, 'prediction')} are marked unsure. Of the rest, "
                    f"{scorecard.confident_accuracy} are correct."
                )

    def collect_warnings(self) -> Iterator[str]:
        """Return the warnings about the scores, most serious first."""
        return chain(
            self._check_baseline(),
            self._check_zero_recall(),
            islice(self._check_targets(), _MAX_LINES_PER_TOPIC),
            self._check_split_gap(),
            self._check_stored_score(),
            self._check_overconfidence(),
            self._check_ood_rate(),
        )

    def _get_reported_scorecards(self) -> dict[str, Scorecard]:
        """Return the test and cross-validation scorecards, by split description."""
        return {"on test": self.test} | ({"in cross-validation": self.cv} if self.cv else {})

    def _select_monitored_rows(self, scorecard: Scorecard) -> list[ClassScores]:
        """Return the detection targets that the settings name, or a sole target if it is rare."""
        names = set(self.decision_rule.positive_classes).union(
            *(goal.classes for goal in self.goals)
        )
        rows = scorecard.detection_targets
        is_rare = len(rows) == 1 and 2 * rows[0].recall.total < rows[0].false_alarms.total
        return [row for row in rows if is_rare or names.intersection(row.names)]

    def _check_baseline(self) -> Iterator[str]:
        """Yield a warning if the test score is not significantly above the baseline."""
        test = self.test
        value, low, _ = test.primary_estimate
        class_count = sum(bool(row.recall.total) for row in test.classes)
        chance_level = 0.5 if test.is_multi_label else 1 / class_count
        min_score = test.baseline if test.is_multi_label else max(test.baseline, chance_level)
        if chance_level == 1 or low > min_score:  # 1: the test images have a single class
            return
        if not test.is_multi_label and self.decision_rule.positive_classes:
            # A recall target trades accuracy for recall on purpose.
            (positive,) = test.detection_targets
            if positive.recall.total and positive.recall.low > positive.false_alarms.high:
                return
        strategy = "random ranking" if test.is_multi_label else "predicting the majority class"
        relation = "no better than" if value <= test.baseline + 1e-6 else "not significantly above"
        yield (
            f"The test {test.primary_metric_name}, {value:.1%}, is {relation} the baseline of "
            f"{test.baseline:.1%}, from {strategy}. {self._explain_low_score(chance_level)}"
        )

    def _explain_low_score(self, chance_level: float) -> str:
        """Return the likely cause of a score near the baseline.

        `chance_level` is the balanced accuracy of random predictions.
        """
        if (
            self.cv
            and self.cv.primary_estimate.low > self.cv.baseline
            and self.test.primary_estimate.value > self.test.baseline
        ):
            return "Cross-validation is above its baseline, so test is probably too small."
        balanced_accuracy = self.test.get_estimate("balanced_accuracy")
        if balanced_accuracy.low > chance_level:
            return (
                "The model does separate the classes (balanced accuracy "
                f"{balanced_accuracy.value:.1%}), so judge it by its recall and false alarms."
            )
        if self.is_on_new_images:
            return "These images or their labels may differ in distribution from the training data."
        return (
            "Likely causes are label errors, too few images, or a data.size too small for the "
            "relevant detail."
        )

    def _check_zero_recall(self) -> Iterator[str]:
        """Yield a warning for the first split in which a class has no true positive."""
        for split, scorecard in self._get_reported_scorecards().items():
            rows = sorted(
                (row for row in scorecard.classes if row.recall.total and not row.recall.successes),
                key=lambda row: -row.recall.total,
            )
            if rows:
                remedy = (
                    ""
                    if self.is_on_new_images
                    else " A rare class needs more images, or a lower threshold: see "
                    "evaluate.positive and evaluate.target_recall."
                )
                yield (
                    f"Zero recall {split}: {format_names(row.name for row in rows)} (0 of "
                    f"{pluralize(sum(row.recall.total for row in rows), 'image')}).{remedy}"
                )
                return

    def _check_targets(self) -> Iterator[str]:
        """Yield a warning for each recall or precision target that the test split does not meet."""
        rows = {tuple(row.names): row for row in (*self.test.classes, *self.test.detection_targets)}
        for setting, classes, target in self.goals:
            if setting == "threshold":
                continue
            rate = self.test.confident_accuracy
            if classes:
                row = rows[tuple(classes)]
                rate = row.recall if setting == "target_recall" else row.precision
            subject = (
                f"The {setting.removeprefix('target_')} of "
                f"{format_names(classes) or 'confident predictions'}"
            )
            if rate is None or not rate.total:
                yield f"{subject} could not be measured: the test split has no such case."
            elif rate.value < target:
                cause = (
                    "With so few images, that can be sampling error."
                    if rate.high >= target
                    else "That is significant: test may differ in distribution from the rest."
                )
                yield f"{subject} misses evaluate.{setting}={target:g} on test: {rate}. {cause}"

    def _check_split_gap(self) -> Iterator[str]:
        """Yield a warning if the test score differs significantly from the held-out score."""
        scorecard = self.cv or self.val
        if scorecard is None:
            return
        held_out, test = scorecard.primary_estimate, self.test.primary_estimate
        if not is_significant_difference(held_out, test):
            return
        if held_out.value - test.value > _MAX_SPLIT_GAP:
            yield (
                f"{'Cross-validation' if self.cv else 'Validation'} is far above test: "
                f"{held_out.value:.1%} against {test.value:.1%}. Trust test. The cause is "
                "distribution shift or, more often, data leakage: images of one object or burst "
                "in both training and validation. data.group_pattern keeps those in one split."
            )
        elif self.cv and test.value - held_out.value > _MAX_SPLIT_GAP:
            yield (
                f"Test is far above cross-validation: {test.value:.1%} against "
                f"{held_out.value:.1%}. Its {self.test.size_description} may be easier than "
                "average, so quote the lower score."
            )

    def _check_stored_score(self) -> Iterator[str]:
        """Yield a warning of data leakage if the score is significantly above the stored one."""
        stored, actual = self.stored_estimate, self.test.primary_estimate
        if stored and actual.value > stored.value and is_significant_difference(stored, actual):
            yield (
                f"The {self.test.primary_metric_name}, {actual.value:.1%}, is significantly above "
                f"the model's stored test score of {stored.value:.1%}, so it was probably trained "
                "on some of these images. Use only new images, or run this command in the model's "
                "project, where the training images are known and excluded."
            )

    def _check_overconfidence(self) -> Iterator[str]:
        """Yield a warning for the class whose confidence exceeds its precision most, if by much."""
        row = max(self.test.classes, key=lambda row: row.confidence - row.precision.high)
        if row.confidence > row.precision.high + _MAX_OVERCONFIDENCE:
            cause = (
                "It may be rarer here than in training, or the images may differ in distribution."
                if self.is_on_new_images
                else "Its class prior on test may differ from evaluate.class_mix."
            )
            yield (
                f"Predictions of '{row.name}' have a mean confidence of {row.confidence:.0%}, but "
                f"on test only {row.precision.successes:,} of {row.precision.total:,} are "
                f"correct. {cause}"
            )

    def _check_ood_rate(self) -> Iterator[str]:
        """Yield a warning if many test images are out-of-distribution."""
        if self.test.ood_rate and self.test.ood_rate.low > _MAX_OOD_RATE:
            yield (
                f"{self.test.ood_rate.value:.0%} of the test images are out-of-distribution. If "
                "the model will be used on such images, add some to the training data."
            )
