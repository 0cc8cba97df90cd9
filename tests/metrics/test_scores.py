"""Metrics against scikit-learn, the coverage of their intervals, and temperature scaling."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest
from simulated import draw_multi_label, draw_single_label, make_prediction_set
from sklearn import metrics as sklearn_metrics
from sklearn.calibration import calibration_curve

from convline.evaluation.scorecard import Scorecard
from convline.metrics.calibration import fit_temperature
from convline.metrics.intervals import compute_paired_interval, compute_wilson_interval
from convline.metrics.scores import compute_reliability_bins
from convline.model_metadata import DecisionRule
from convline.tasks import UNKNOWN, SingleLabelTask

RANDOM_GENERATORS = st.integers(0, 999).map(np.random.default_rng)


@given(RANDOM_GENERATORS, st.sampled_from([[0.2, 0.8], [0.8, 0.2], [0.5, 0.3, 0.2], [0.125] * 8]))
def test_single_label_metrics_match_scikit_learn(rng, class_prior):
    task, logits, targets = draw_single_label(rng, 300, class_prior, 1.5)
    is_binary = len(class_prior) == 2
    # Rounding creates ties, which the ranking metrics must handle.
    prediction_set = make_prediction_set(task, logits.round() if is_binary else logits, targets)
    probabilities = prediction_set.probabilities
    predictions = probabilities.argmax(axis=1)
    wilson = binomtest(int((predictions == targets).sum()), 300).proportion_ci(method="wilson")
    accuracies, confidences = calibration_curve(
        predictions == targets, probabilities.max(axis=1), n_bins=10, strategy="uniform"
    )
    bin_counts = [count for *_, count in compute_reliability_bins(prediction_set)]
    expected = {
        "accuracy": sklearn_metrics.accuracy_score(targets, predictions),
        "accuracy_low": wilson.low,
        "accuracy_high": wilson.high,
        "balanced_accuracy": sklearn_metrics.balanced_accuracy_score(targets, predictions),
        "macro_f1": sklearn_metrics.f1_score(targets, predictions, average="macro"),
        "log_loss": sklearn_metrics.log_loss(targets, probabilities),
        "calibration_error": np.average(abs(accuracies - confidences), weights=bin_counts),
        "count": 300,
    }
    if is_binary:
        rare_class = np.argmin(class_prior)
        ranking = targets == rare_class, probabilities[:, rare_class]
        expected["roc_auc"] = sklearn_metrics.roc_auc_score(*ranking)
        expected["average_precision"] = sklearn_metrics.average_precision_score(*ranking)
    if len(class_prior) > 5:
        expected["top5_accuracy"] = sklearn_metrics.top_k_accuracy_score(
            targets, probabilities, k=5
        )
    scorecard = Scorecard.from_predictions(prediction_set)
    assert {key: scorecard.metrics[key] for key in expected} == pytest.approx(expected, abs=2e-6)
    class_metrics = [
        (row.precision.value, row.recall.value, row.f1.value, row.recall.total)
        for row in scorecard.classes
    ]
    assert np.allclose(
        np.array(class_metrics).T,
        sklearn_metrics.precision_recall_fscore_support(targets, predictions, average=None),
    )


@given(RANDOM_GENERATORS, st.sampled_from([0, 0.2]))
def test_multi_label_metrics_match_scikit_learn_on_known_targets(rng, unknown_fraction):
    task, logits, targets = draw_multi_label(rng, 200, [0.5, 0.3, 0.15], 1.5, unknown_fraction)
    decision_rule = DecisionRule(thresholds=[0.4, 0.6, 0.8])
    prediction_set = make_prediction_set(task, logits.round(), targets, None, decision_rule)
    predictions = prediction_set.probabilities >= decision_rule.thresholds
    is_known = targets != UNKNOWN

    def compute_macro_average(metric, outputs):
        columns = zip(targets.T, outputs.T, is_known.T, strict=True)
        return np.mean([metric(target[mask], output[mask]) for target, output, mask in columns])

    expected = {
        "mean_average_precision": compute_macro_average(
            sklearn_metrics.average_precision_score, logits.round()
        ),
        "macro_f1": compute_macro_average(sklearn_metrics.f1_score, predictions),
        "micro_f1": sklearn_metrics.f1_score(targets[is_known], predictions[is_known]),
        "balanced_accuracy": compute_macro_average(
            sklearn_metrics.balanced_accuracy_score, predictions
        ),
        "accuracy": sklearn_metrics.accuracy_score(targets * is_known, predictions * is_known),
        "log_loss": sklearn_metrics.log_loss(
            targets[is_known], prediction_set.probabilities[is_known]
        ),
    }
    metrics = prediction_set.compute_metrics()
    assert {key: metrics[key] for key in expected} == pytest.approx(expected, abs=2e-6)


@pytest.mark.parametrize("target", [UNKNOWN, 0, 1])
def test_metrics_of_constant_labels_are_finite(target):
    task, logits, targets = draw_multi_label(np.random.default_rng(0), 5, [0.5, 0.5])
    prediction_set = make_prediction_set(task, logits, np.full_like(targets, target))
    scorecard = Scorecard.from_predictions(prediction_set)
    assert np.isfinite([*scorecard.metrics.values(), scorecard.baseline]).all()


def test_positive_classes_are_detected_jointly_and_predicted_separately():
    task = SingleLabelTask(["crack", "dent", "ok"])
    logits = np.log([[0.1, 0.15, 0.75], [0.1, 0.05, 0.85], [0.6, 0.1, 0.3]])
    decision_rule = DecisionRule(positive=["crack", "dent"], positive_threshold=0.2)
    prediction_set = make_prediction_set(task, logits, np.array([0, 1, 2]), None, decision_rule)
    assert [task.classes[index] for index in prediction_set.predictions] == ["dent", "ok", "crack"]
    assert [prediction_set.compute_metrics()[key] for key in ("misses", "false_alarms")] == [1, 1]


@pytest.mark.parametrize(("is_strict", "expected"), [(False, [0, 0]), (True, [1, 0])])
def test_only_strict_threshold_rejects_positive_class_below_it(is_strict, expected):
    decision_rule = DecisionRule(
        positive="bad", positive_threshold=0.9, is_strict_threshold=is_strict
    )
    probabilities = np.array([[0.7, 0.3], [0.95, 0.05]])
    assert (
        SingleLabelTask(["bad", "ok"]).predict_targets(probabilities, decision_rule).tolist()
        == expected
    )


def test_identical_frames_do_not_narrow_interval():
    is_correct = np.arange(50) < 40
    videos = np.repeat(np.arange(50), 10)
    assert compute_wilson_interval(is_correct[videos], videos) == pytest.approx(
        compute_wilson_interval(is_correct, np.arange(50))
    )


def test_one_error_in_few_groups_decreases_lower_bound():
    patients = np.repeat(np.arange(3), 30)
    low_with_error, _ = compute_wilson_interval(np.arange(90) > 0, patients)
    assert low_with_error < compute_wilson_interval(np.ones(90, bool), patients)[0]


@pytest.mark.parametrize("group_count", [2, 3, 5, 10, 30])
def test_grouped_intervals_have_nominal_coverage(group_count):
    rng = np.random.default_rng(group_count)
    is_covered = []
    for _ in range(500):
        groups = np.repeat(np.arange(group_count), rng.integers(10, 50, group_count))
        # The outcomes of two models, whose accuracies vary by group around 0.8 and 0.9.
        first, second = (
            rng.random(len(groups)) < rng.beta(*shape, group_count)[groups]
            for shape in ((1.6, 0.4), (1.8, 0.2))
        )
        low, high = compute_wilson_interval(first, groups)
        paired_low, paired_high = compute_paired_interval(second - first.astype(float), groups)
        is_covered.append([low <= 0.8 <= high, paired_low <= 0.1 <= paired_high])
    assert np.mean(is_covered, axis=0).min() >= 0.93


@pytest.mark.parametrize(
    ("draw_logits", "class_prior", "keys"),
    [
        (draw_single_label, [0.8, 0.15, 0.05], ["balanced_accuracy"]),
        (draw_multi_label, [0.5, 0.2, 0.08], ["mean_average_precision", "macro_f1", "micro_f1"]),
    ],
)
def test_class_averaged_intervals_have_nominal_coverage_and_bounded_width(
    draw_logits, class_prior, keys
):
    rng = np.random.default_rng(0)
    population, *samples = (
        make_prediction_set(*draw_logits(rng, count, class_prior), class_prior).compute_metrics()
        for count in [100_000, *[250] * 300]
    )
    for key in keys:
        values, lows, highs = (
            np.array([sample[key + suffix] for sample in samples])
            for suffix in ("", "_low", "_high")
        )
        assert np.mean((lows <= population[key]) & (population[key] <= highs)) >= 0.93
        assert np.mean(highs - lows) < 1.7 * 3.92 * values.std()  # an exact one spans 3.92 std


@pytest.mark.parametrize("temperature", [0.4, 1, 3])
def test_fit_temperature_recovers_true_temperature(temperature):
    task, logits, targets = draw_single_label(np.random.default_rng(0), 5000, [0.2] * 5, 2)
    assert fit_temperature(task, logits * temperature, targets) == pytest.approx(
        temperature, rel=0.05
    )


@pytest.mark.parametrize("count", [2, 8, 100])
def test_error_free_validation_set_gives_smoothed_confidence(count):
    task = SingleLabelTask(["a", "b"])
    targets = np.arange(count) % 2
    logits = 3.0 * np.eye(2)[targets]
    confidence = task.compute_probabilities(logits / fit_temperature(task, logits, targets)).max()
    assert confidence == pytest.approx((count + 1) / (count + 2), abs=1e-3)
