"""The `evaluate` settings."""

from typing import Annotated, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from convline.errors import UsageError, format_names
from convline.schema import Auto, Fraction, Settings

_CLASS_PRIOR_TOLERANCE = 0.011  # three classes of 0.33 count as summing to 1

GoalSetting = Literal["threshold", "target_recall", "target_precision"]
GoalValue = Fraction | dict[str, Fraction] | None  # one number, or one for each label


class Goal(NamedTuple):
    """A recall target, a precision target or a manual threshold."""

    setting: GoalSetting
    classes: list[str]  # empty for a precision target over all confident predictions
    value: float


class EvaluateSettings(Settings):
    """The thresholds, class prior, fold count and required metrics of a run."""

    target_precision: GoalValue
    positive: str | Annotated[list[str], Field(min_length=1)] | None
    target_recall: GoalValue
    threshold: GoalValue
    class_mix: Literal["data", "equal"] | dict[str, Fraction]
    folds: Annotated[int, Field(strict=True, ge=2, le=20)] | Auto | None
    require: dict[str, Fraction | dict[str, Fraction]]

    @property
    def positive_classes(self) -> list[str]:
        names = [self.positive] if isinstance(self.positive, str) else self.positive or []
        return list(dict.fromkeys(names))

    @property
    def required_minimums(self) -> dict[tuple[str, str], float]:
        """Return the values of `require` by split and metric. The default split is test."""
        minimums = {}
        for key, value in self.require.items():
            for suffix, minimum in value.items() if isinstance(value, dict) else [("", value)]:
                split, _, metric = f"{key}.{suffix}".rstrip(".").rpartition(".")
                minimums[split or "test", metric] = minimum
        return minimums

    @property
    def requires_cv_metric(self) -> bool:
        return any(split == "cv" for split, _ in self.required_minimums)

    @property
    def _goal_values(self) -> dict[GoalSetting, GoalValue]:
        return {
            "threshold": self.threshold,
            "target_recall": self.target_recall,
            "target_precision": self.target_precision,
        }

    def resolve_goals(self, classes: list[str], is_multi_label: bool) -> list[Goal]:
        """Return the targets and manual thresholds, each with the classes that it applies to.

        In a multi-label task, a single number applies to each positive label, or to every label
        if `positive` is not set.
        """
        goals = []
        for setting, value in self._goal_values.items():
            if isinstance(value, dict):
                goals += [Goal(setting, [name], target) for name, target in value.items()]
            elif value and is_multi_label:
                goals += [Goal(setting, [name], value) for name in self.positive_classes or classes]
            elif value:
                names = [] if setting == "target_precision" else self.positive_classes
                goals.append(Goal(setting, names, value))
        return goals

    def validate_for_classes(self, classes: list[str], is_multi_label: bool) -> None:
        """Raise `UsageError` if a setting is invalid for these classes and this task."""
        self._validate_class_names(classes)
        goals = self.resolve_goals(classes, is_multi_label)
        manual_classes = [goal.classes for goal in goals if goal.setting == "threshold"]
        for goal in goals:
            if goal.setting != "threshold" and goal.classes and goal.classes in manual_classes:
                raise UsageError(
                    f"evaluate.threshold and evaluate.{goal.setting} both set the threshold of "
                    f"{format_names(goal.classes)}. Keep one of them."
                )
        if not is_multi_label:
            self._validate_single_label(classes)
        elif isinstance(self.class_mix, dict) and 1 in self.class_mix.values():
            raise UsageError(
                f"Each fraction in evaluate.class_mix must be below 1, got {self.class_mix}."
            )
        metrics = self._list_available_metrics(len(classes), is_multi_label)
        for split, metric in self.required_minimums:
            if split not in ("cv", "val", "test") or metric not in metrics:
                raise UsageError(
                    f"evaluate.require: there is no '{split}.{metric}' metric. Use cv, val or "
                    f"test, with one of {format_names(metrics, len(metrics))}."
                )

    @model_validator(mode="after")
    def _validate_cv_has_folds(self) -> Self:
        if self.folds is None and self.requires_cv_metric:
            raise ValueError("a cv metric in evaluate.require needs evaluate.folds, which is null")
        return self

    def _validate_class_names(self, classes: list[str]) -> None:
        for setting, value in (
            ("positive", self.positive_classes),
            *self._goal_values.items(),
            ("class_mix", self.class_mix),
        ):
            names = value if isinstance(value, list | dict) else ()
            unknown_names = [name for name in names if name not in classes]
            if unknown_names:
                raise UsageError(
                    f"evaluate.{setting} names {format_names(unknown_names)}, but the classes are "
                    f"{format_names(classes, 12)}."
                )

    def _validate_single_label(self, classes: list[str]) -> None:
        for setting, value in self._goal_values.items():
            if isinstance(value, dict):
                raise UsageError(
                    f"evaluate.{setting} must be one number in a single-label task, got {value}."
                )
            if value and setting != "target_precision" and not self.positive_classes:
                raise UsageError(
                    f"evaluate.{setting}={value:g} needs evaluate.positive, the class to detect."
                )
        if len(self.positive_classes) == len(classes):
            raise UsageError(
                f"evaluate.positive names every class ({format_names(classes)}). Remove the "
                "negative classes."
            )
        if isinstance(self.class_mix, dict):
            total = sum(self.class_mix.values())
            is_complete = len(self.class_mix) == len(classes)
            if abs(total - 1) > _CLASS_PRIOR_TOLERANCE if is_complete else total >= 1:
                raise UsageError(
                    f"The fractions in evaluate.class_mix sum to {total:g}. They must sum to 1, "
                    "or to less than 1 if some classes are not listed."
                )

    def _list_available_metrics(self, class_count: int, is_multi_label: bool) -> list[str]:
        """Return the metrics that `require` may name."""
        has_positives = bool(self.positive_classes)
        is_binary = not is_multi_label and (class_count == 2 or has_positives)
        availability = {
            ("accuracy", "balanced_accuracy", "macro_f1"): True,
            ("mean_average_precision", "micro_f1"): is_multi_label,
            ("top5_accuracy",): not is_multi_label and class_count > 5,
            ("roc_auc", "average_precision"): is_binary,
            ("coverage", "sure_precision"): not is_multi_label and bool(self.target_precision),
            ("positive_recall", "positive_precision"): has_positives,
        }
        return [name for names in availability if availability[names] for name in names]
