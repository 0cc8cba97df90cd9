"""Fitted thresholds meet their targets on unseen images, and invalid targets are rejected."""

import re
from dataclasses import replace

import numpy as np
import pytest
from simulated import (
    draw_multi_label,
    draw_single_label,
    make_class_names,
    make_dataset,
    make_evaluate_settings,
    make_prediction_set,
)

from convline.data.manifest import VAL
from convline.errors import ConvlineError, UsageError
from convline.evaluation.thresholds import fit_decision_rule, validate_goal_support
from convline.metrics.scores import BinaryPredictions
from convline.tasks import SingleLabelTask


def iter_unseen_predictions(draw, class_prior, image_count, settings, gap=2.0, trial_count=200):
    """Yield predictions on one large set, each under a rule fitted on `image_count` other images.

    Trials with an unreachable target are skipped.
    """
    rng = np.random.default_rng(0)
    unseen = make_prediction_set(*draw(rng, 20_000, class_prior, gap), class_prior)
    for _ in range(trial_count):
        held_out = make_prediction_set(*draw(rng, image_count, class_prior, gap), class_prior)
        decision_rule, messages = fit_decision_rule(held_out, settings)
        if not messages:
            yield replace(unseen, decision_rule=decision_rule)


def compute_recall(predictions, *class_indices):
    binary = BinaryPredictions.from_prediction_set(predictions, class_indices)
    return binary.is_predicted_positive[binary.is_positive].mean()


def compute_precision(predictions, class_index):
    binary = BinaryPredictions.from_prediction_set(predictions, [class_index])
    return binary.is_positive[binary.is_predicted_positive].mean()


@pytest.mark.parametrize(("target", "image_count"), [(0.8, 100), (0.9, 200), (0.98, 1200)])
def test_mean_recall_of_positive_classes_meets_target(target, image_count):
    settings = make_evaluate_settings(positive=["c1", "c2"], target_recall=target)
    trials = iter_unseen_predictions(draw_single_label, [0.9, 0.06, 0.04], image_count, settings)
    recalls = [compute_recall(predictions, 1, 2) for predictions in trials]
    assert target <= np.mean(recalls) <= 1 - (1 - target) / 3


def test_mean_recall_meets_target_with_grouped_images():
    rng = np.random.default_rng(0)
    task = SingleLabelTask(make_class_names(2))
    settings = make_evaluate_settings(positive="c1", target_recall=0.9)

    def draw_positive_groups(group_count):
        groups = np.repeat(np.arange(group_count), rng.integers(4, 12, group_count))
        scores = rng.normal(size=group_count)[groups] + 0.2 * rng.normal(size=len(groups))
        logits = np.column_stack([np.zeros_like(scores), scores])
        return make_prediction_set(task, logits, np.ones(len(groups), int), groups=groups)

    unseen = draw_positive_groups(3000)
    rules = [fit_decision_rule(draw_positive_groups(14), settings)[0] for _ in range(300)]
    recalls = [replace(unseen, decision_rule=rule).is_correct.mean() for rule in rules]
    assert 0.9 <= np.mean(recalls) <= 0.97


@pytest.mark.parametrize(
    ("target", "image_count"), [(0.9, 30), (0.95, 100), (0.99, 400), (0.95, 3000)]
)
def test_mean_precision_of_confident_predictions_meets_target(target, image_count):
    settings = make_evaluate_settings(target_precision=target)
    trials = iter_unseen_predictions(draw_single_label, [0.5, 0.3, 0.2], image_count, settings)
    precisions = [trial.is_correct[trial.is_confident].mean() for trial in trials]
    assert len(precisions) > 100
    assert target <= np.mean(precisions) <= 1 - (1 - target) / 3


def test_multi_label_thresholds_meet_per_label_targets():
    settings = make_evaluate_settings(
        target_recall={"c0": 0.95, "c2": 0.6}, target_precision={"c1": 0.9, "c2": 0.7}
    )
    scores = [
        (
            compute_recall(predictions, 0),
            compute_precision(predictions, 1),
            compute_recall(predictions, 2),
            compute_precision(predictions, 2),
        )
        for predictions in iter_unseen_predictions(
            draw_multi_label, [0.3, 0.2, 0.2], 400, settings, gap=2.5, trial_count=100
        )
    ]
    assert len(scores) > 90
    assert (np.mean(scores, axis=0) >= [0.95, 0.9, 0.6, 0.7]).all()


def test_default_multi_label_threshold_has_near_optimal_f1():
    rng = np.random.default_rng(0)

    def draw_predictions(image_count):
        """The logits lack the prior, so a threshold of 0.5 gives many false positives."""
        return make_prediction_set(*draw_multi_label(rng, image_count, [0.3, 0.05], 2))

    def compute_fitted_f1(image_count):
        rule, _ = fit_decision_rule(draw_predictions(image_count), make_evaluate_settings())
        return replace(unseen, decision_rule=rule).compute_metrics()["macro_f1"]

    unseen = draw_predictions(10_000)
    mean_f1 = np.mean([compute_fitted_f1(300) for _ in range(20)])
    assert mean_f1 > unseen.compute_metrics()["macro_f1"] + 0.05
    assert mean_f1 > compute_fitted_f1(50_000) - 0.02


def test_unreachable_precision_reports_highest_reachable_target():
    held_out = make_prediction_set(
        *draw_single_label(np.random.default_rng(0), 300, [0.5, 0.5], gap=0.6)
    )

    def get_messages(target):
        return fit_decision_rule(held_out, make_evaluate_settings(target_precision=target))[1]

    (message,) = get_messages(0.99)
    requested, reachable = map(float, re.findall(r"0\.\d+", message))
    assert requested == 0.99
    assert not get_messages(reachable)
    assert get_messages(reachable + 0.011)


@pytest.mark.parametrize(
    ("positive_count", "group_size", "key", "max_target"),
    [
        (2, 1, "target_recall", 0.66),
        (48, 1, "target_recall", 0.97),
        (60, 20, "target_recall", 0.75),
        (0, 1, "target_precision", 0.75),
    ],
)
def test_too_few_images_report_highest_supported_target(
    positive_count, group_size, key, max_target
):
    targets = np.repeat([1, 0], [positive_count, 3])
    indices = np.arange(len(targets))
    task = SingleLabelTask(make_class_names(2))
    dataset = make_dataset(task, targets, VAL, indices // group_size)
    with pytest.raises(ConvlineError, match=rf"{key} .*at most {max_target}\..* to {max_target},"):
        validate_goal_support(
            make_evaluate_settings(positive="c1", **{key: 0.98}), dataset, indices
        )
    validate_goal_support(
        make_evaluate_settings(positive="c1", **{key: max_target}), dataset, indices
    )


@pytest.mark.parametrize(
    ("overrides", "is_multi_label", "pattern"),
    [
        ({"threshold": 0.3}, False, "threshold=0.3 .*evaluate.positive"),
        (
            {"positive": "c0", "threshold": 0.3, "target_recall": 0.9},
            False,
            "threshold and evaluate.target_recall",
        ),
        (
            {"threshold": {"c0": 0.3}, "target_precision": 0.9},
            True,
            "threshold and evaluate.target_precision",
        ),
        ({"positive": make_class_names(3)}, False, "evaluate.positive .*every class"),
        ({"target_recall": {"c0": 0.9}}, False, "target_recall .*one number"),
        ({"target_recall": {"x": 0.9}}, True, "target_recall .*'x'"),
        ({"class_mix": {"c0": 0.5, "c1": 0.6}}, False, r"class_mix .*1\.1"),
        ({"class_mix": {"c0": 1.0}}, True, "class_mix .*below 1"),
        ({"require": {"micro_f1": 0.5}}, False, "'test.micro_f1'"),
        ({"require": {"roc_auc": 0.5}, "positive": "c0"}, True, "'test.roc_auc'"),
    ],
)
def test_invalid_settings_raise_usage_error(overrides, is_multi_label, pattern):
    settings = make_evaluate_settings(**overrides)
    with pytest.raises(UsageError, match=pattern):
        settings.validate_for_classes(make_class_names(3), is_multi_label)
