"""Fitting decision thresholds that meet their recall and precision targets on unseen images."""

import math
from dataclasses import replace

import numpy as np

from convline.console import pluralize
from convline.data.dataset import Dataset
from convline.data.manifest import TRAIN
from convline.errors import ConvlineError, format_names
from convline.evaluation.settings import EvaluateSettings, Goal
from convline.metrics.scores import BinaryPredictions, PredictionSet
from convline.model_metadata import DecisionRule
from convline.typing import BoolArray, FloatArray, IntArray

_ROUNDING_MARGIN = 0.999  # scales a threshold, so that another runtime's rounding changes nothing
_EPSILON = 1e-9
_LOG_ODDS_GRID = np.linspace(-8, 8, 161)


def validate_goal_support(
    settings: EvaluateSettings, dataset: Dataset, held_out_indices: IntArray
) -> None:
    """Raise `ConvlineError` if too few images are held out to support a target with any model.

    `held_out_indices` are the validation images, and in cross-validation the training images too.
    No predictions are needed, so this can run before training.
    """
    task = dataset.task
    settings.validate_for_classes(task.classes, task.is_multi_label)
    has_folds = bool((dataset.splits[held_out_indices] == TRAIN).any())
    if settings.requires_cv_metric and not has_folds:
        raise ConvlineError(
            "evaluate.require names a cv metric, but this run uses no folds. "
            "Set evaluate.folds=5, or require the val metric."
        )
    targets = dataset.targets[held_out_indices]
    for goal in settings.resolve_goals(task.classes, task.is_multi_label):
        groups = dataset.groups[held_out_indices]
        if goal.classes:
            groups = groups[
                task.get_binary_targets(targets, task.get_class_indices(goal.classes)) == 1
            ]
        max_target = len(groups) / (len(groups) + _compute_expected_group_size(groups))
        if goal.setting != "threshold" and goal.value > max_target + _EPSILON:
            raise ConvlineError(_format_unsupported_goal(goal, groups, max_target, has_folds))


def fit_decision_rule(
    predictions: PredictionSet, settings: EvaluateSettings
) -> tuple[DecisionRule, list[str]]:
    """Return a rule fitted on held-out `predictions`, and a message for each unreachable target.

    For an unreachable target, the rule has the threshold that comes closest to it.
    """
    goals = settings.resolve_goals(predictions.task.classes, predictions.task.is_multi_label)
    positive = (
        settings.positive if isinstance(settings.positive, str) else settings.positive_classes
    )
    fit_rule = _fit_multi_label_rule if predictions.task.is_multi_label else _fit_single_label_rule
    return fit_rule(
        replace(predictions, decision_rule=DecisionRule(positive=positive or None)), goals
    )


def _fit_single_label_rule(
    predictions: PredictionSet, goals: list[Goal]
) -> tuple[DecisionRule, list[str]]:
    """Fit the positive threshold, and then the minimum confidence of the resulting predictions."""
    decision_rule = predictions.decision_rule
    messages = []
    for goal in goals:
        if goal.setting == "threshold":
            decision_rule = replace(
                decision_rule, positive_threshold=goal.value, is_strict_threshold=True
            )
        elif goal.setting == "target_recall":
            binary = BinaryPredictions.from_prediction_set(
                predictions, predictions.task.get_class_indices(goal.classes)
            )
            decision_rule = replace(
                decision_rule, positive_threshold=_fit_recall_threshold(binary, goal.value)
            )
        else:
            thresholded = replace(predictions, decision_rule=decision_rule)
            min_confidence, precision = _fit_precision_threshold(
                thresholded.confidence, thresholded.is_correct, thresholded.groups, goal.value
            )
            decision_rule = replace(decision_rule, min_confidence=min_confidence)
            messages += _check_precision(goal, precision)
    return decision_rule, messages


def _fit_multi_label_rule(
    predictions: PredictionSet, goals: list[Goal]
) -> tuple[DecisionRule, list[str]]:
    """Fit a threshold for each label. A recall target takes precedence over a precision target."""
    thresholds, messages = [], []
    for class_index, name in enumerate(predictions.task.classes):
        binary = BinaryPredictions.from_prediction_set(predictions, [class_index])
        label_goals = {goal.setting: goal for goal in goals if goal.classes == [name]}
        recall_goal = label_goals.get("target_recall")
        precision_goal = label_goals.get("target_precision")
        threshold = (
            label_goals["threshold"].value
            if "threshold" in label_goals
            else _fit_f1_threshold(binary)
        )
        max_threshold = _fit_recall_threshold(binary, recall_goal.value) if recall_goal else 1.0
        if precision_goal:
            min_threshold, precision = _fit_precision_threshold(
                binary.probabilities,
                binary.is_positive,
                binary.groups,
                precision_goal.value,
                max_threshold,
            )
            threshold = max(threshold, min_threshold)
            messages += _check_precision(precision_goal, precision, recall_goal)
        thresholds.append(min(threshold, max_threshold))
    return replace(predictions.decision_rule, thresholds=thresholds), messages


def _compute_expected_group_size(groups: IntArray) -> float:
    """Return the mean size of the group of a random image.

    The bounds allow for one unseen group of this size, in which every prediction is wrong.
    """
    sizes = np.unique(groups, return_counts=True)[1].astype(float)
    return float((sizes**2).sum() / sizes.sum()) if len(sizes) else 1.0


def _fit_recall_threshold(binary: BinaryPredictions, target: float) -> float:
    """Return the highest threshold whose expected recall is at least `target`.

    This is conformal risk control (Angelopoulos et al., 2024), with the group as the unit.
    """
    scores = np.sort(binary.probabilities[binary.is_positive])
    group_size = _compute_expected_group_size(binary.groups[binary.is_positive])
    max_misses = math.floor((len(scores) + group_size) * (1 - target) - group_size - _EPSILON)
    return float(scores[max(0, max_misses)]) * _ROUNDING_MARGIN if len(scores) else 0.0


def _fit_precision_threshold(
    scores: FloatArray,
    is_correct: BoolArray,
    groups: IntArray,
    target: float,
    max_threshold: float = 1,
) -> tuple[float, float]:
    """Return the lowest threshold whose precision bound reaches `target`, and that bound.

    If none up to `max_threshold` does, return the one with the best bound. The bound adds one
    standard deviation to the error count, since selecting among many thresholds is optimistic.
    """
    if not len(scores):
        return max_threshold, 0
    order = np.argsort(-scores, kind="stable")
    descending = np.append(scores[order].astype(np.float64), 0)
    group_size = _compute_expected_group_size(groups)
    error_counts = np.cumsum(~is_correct[order])
    accepted_counts = np.arange(1, len(order) + 1)
    max_error_counts = error_counts + group_size + np.sqrt(group_size * error_counts)
    bounds = 1 - max_error_counts / (accepted_counts + group_size)
    # A threshold must lie between two distinct scores, or below all of them.
    is_candidate = (descending[:-1] > descending[1:]) & (descending[1:] < max_threshold)
    bounds = np.where(is_candidate | (accepted_counts == len(order)), bounds.clip(min=0), -1)
    index = np.flatnonzero(bounds >= min(target - _EPSILON, bounds.max()))[-1]
    threshold = max(descending[index] * _ROUNDING_MARGIN, descending[index : index + 2].mean())
    return float(threshold), float(bounds[index])


def _fit_f1_threshold(binary: BinaryPredictions) -> float:
    """Return the threshold with the best F1, smoothed by a sigmoid to avoid overfitting."""
    if not binary.is_positive.any():
        return 0.5
    scores = binary.probabilities.astype(np.float64).clip(1e-6, 1 - 1e-6)
    bins = np.searchsorted(_LOG_ODDS_GRID[:-1], np.log(scores / (1 - scores)))
    positives, negatives = (
        np.bincount(bins, mask, len(_LOG_ODDS_GRID))
        for mask in (binary.is_positive, ~binary.is_positive)
    )
    acceptance = 1 / (1 + np.exp((_LOG_ODDS_GRID[:, None] - _LOG_ODDS_GRID) / 0.4))
    f1 = 2 * (acceptance @ positives) / (acceptance @ (positives + negatives) + positives.sum())
    return round(float(1 / (1 + np.exp(-_LOG_ODDS_GRID[f1.argmax()]))), 4)


def _format_unsupported_goal(
    goal: Goal, groups: IntArray, max_target: float, has_folds: bool
) -> str:
    """Return the error for a target above `max_target`, given the `groups` of its images."""
    images = pluralize(len(groups), "held-out image")
    if goal.classes:
        images += f" of {format_names(goal.classes)}"
    group_count = len(np.unique(groups))
    if group_count < len(groups):
        images += f", in {pluralize(group_count, 'group')},"
    remedies = [f"set it to {_format_rounded_down(max_target)}"] if len(groups) else []
    if not has_folds:
        remedies.append("set evaluate.folds=5, which holds out training images too")
    if goal.value < 1:
        required_count = math.ceil(goal.value / (1 - goal.value) - _EPSILON)
        remedies.append(f"add images: it takes {required_count:,} independent ones")
    remedy = ", or ".join(remedies or ["add images, and lower it"])
    return (
        f"evaluate.{goal.setting} is {goal.value:g}, but {images} can support at most "
        f"{_format_rounded_down(max_target)}. {remedy.capitalize()}."
    )


def _check_precision(
    goal: Goal, max_precision: float, recall_goal: Goal | None = None
) -> list[str]:
    """Return an error message if the target of `goal` is above `max_precision`, or else none."""
    scope = f" for {format_names(goal.classes)}" if goal.classes else ""
    constraint = f" at a recall of {recall_goal.value:g}" if recall_goal else ""
    message = (
        f"evaluate.target_precision is {goal.value:g}, but{scope} no threshold supports more than "
        f"{_format_rounded_down(max_precision)}{constraint}. Lower it, add images, or correct "
        "label errors."
    )
    return [message] if max_precision < goal.value - _EPSILON else []


def _format_rounded_down(fraction: float) -> str:
    """Return `fraction` rounded down, so that the text is a valid value for the setting."""
    scale = 10 ** (2 if fraction < 0.99 else 4)
    return f"{math.floor(fraction * scale + _EPSILON) / scale:g}"
