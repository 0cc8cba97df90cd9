"""Calibration, cross-validated scores, diagnostics and label issues, on simulated logits."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from simulated import draw_multi_label, draw_single_label, make_dataset, make_evaluate_settings

from convline.data.manifest import TEST, TRAIN, VAL
from convline.data.splits import OutOfFoldLogits
from convline.errors import ConvlineError
from convline.evaluation.diagnostics import Diagnostics
from convline.evaluation.error_analysis import find_label_issues
from convline.evaluation.evaluate import evaluate_logits
from convline.evaluation.scorecard import Scorecard
from convline.metrics.calibration import fit_calibration

SPLIT_CYCLE = [TRAIN, TRAIN, TRAIN, VAL, TEST]
TEST_ROWS = np.s_[4::5]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def evaluate_simulation(task, logits, targets, folds=None, groups=None, **settings):
    """Return the `EvaluationResult` of images that are split by `SPLIT_CYCLE`."""
    dataset = make_dataset(task, targets, np.resize(SPLIT_CYCLE, len(targets)), groups)
    indices = dataset.get_indices(TRAIN, VAL) if folds else dataset.get_indices(VAL)
    held_out = OutOfFoldLogits.from_single_model(
        indices, logits[indices], np.arange(len(indices)) % folds if folds else None
    )
    test_logits = logits[TEST_ROWS]
    distances = np.zeros((len(test_logits), 1))
    return evaluate_logits(
        dataset, held_out, test_logits, distances, make_evaluate_settings(**settings)
    )


def make_diagnostics(task, logits, targets, folds=None, groups=None, **settings):
    result = evaluate_simulation(task, logits, targets, folds, groups, **settings)
    scorecards = {
        split: Scorecard.from_predictions(predictions)
        for split, predictions in result.predictions.items()
    }
    goals = make_evaluate_settings(**settings).resolve_goals(task.classes, task.is_multi_label)
    return Diagnostics(decision_rule=result.record.decision_rule, goals=goals, **scorecards)


def format_warnings(*simulation, **settings):
    return "\n".join(make_diagnostics(*simulation, **settings).collect_warnings())


def find_all_label_issues(task, logits, targets):
    return find_label_issues(task, targets, [(np.arange(len(targets)), logits)])


@pytest.mark.parametrize(
    ("draw", "class_prior"),
    [
        (draw_single_label, [0.95, 0.05]),
        (draw_single_label, [0.8, 0.15, 0.05]),
        (draw_multi_label, [0.4, 0.05]),
    ],
)
@pytest.mark.parametrize("bias", [0, 1.5])
def test_calibrated_confidence_matches_class_precision(rng, draw, class_prior, bias):
    task, logits, targets = draw(rng, 30_000, class_prior, gap=1.8)
    logits[:, -1] += bias  # as when training overcompensates for the rare class
    predictions = evaluate_simulation(task, 2 * logits, targets).predictions["test"]
    for row in Scorecard.from_predictions(predictions).classes:
        assert row.precision.low - 0.02 < row.confidence < row.precision.high + 0.02


@pytest.mark.parametrize(
    ("class_mix", "deployment_prior"),
    [("equal", [0.5, 0.5]), ({"c1": 0.01}, [0.99, 0.01]), ("data", [0.8, 0.2])],
)
def test_calibration_follows_class_mix(rng, class_mix, deployment_prior):
    task, logits, targets = draw_single_label(rng, 4000, [0.8, 0.2], gap=1.5)
    class_prior = task.compute_class_prior(targets)
    calibration = fit_calibration(task, logits, targets, class_prior, class_mix)
    _, deployment_logits, _ = draw_single_label(rng, 50_000, deployment_prior, gap=1.5)
    probabilities = calibration.compute_probabilities(task, deployment_logits)
    assert probabilities.mean(axis=0) == pytest.approx(deployment_prior, rel=0.1)
    assert (calibration.logit_bias is None) == (class_mix == "equal")


def test_logit_bias_from_few_images_preserves_accuracy(rng):
    task, logits, targets = draw_single_label(rng, 20_200, [0.025] * 40)
    calibration = fit_calibration(
        task, logits[:200], targets[:200], task.compute_class_prior(targets), "data"
    )
    is_correct = calibration.compute_probabilities(task, logits).argmax(axis=1) == targets
    assert is_correct.mean() > (logits.argmax(axis=1) == targets).mean() - 0.003


def test_cross_validation_includes_val_and_ignores_test(rng):
    task, logits, targets = draw_single_label(rng, 400, [0.85, 0.15])
    settings = {"folds": 4, "positive": "c1", "target_recall": 0.95}
    first = evaluate_simulation(task, logits, targets, **settings).record
    assert [first.metrics[split]["count"] for split in ("cv", "val", "test")] == [320, 80, 80]
    assert first.metrics["cv"].keys() == first.metrics["test"].keys()
    logits[TEST_ROWS] = targets[TEST_ROWS] = 0
    second = evaluate_simulation(task, logits, targets, **settings).record
    assert (second.logit_bias, second.decision_rule) == (first.logit_bias, first.decision_rule)
    assert second.metrics["cv"] == first.metrics["cv"]


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({"positive": "c1", "target_recall": 0.95}, "target_recall"),
        ({"require": {"cv.accuracy": 0.5}}, "require"),
    ],
)
def test_settings_that_need_folds_raise_without_them(rng, settings, key):
    with pytest.raises(ConvlineError, match=rf"evaluate\.{key} .*evaluate\.folds=5"):
        evaluate_simulation(*draw_single_label(rng, 400, [0.85, 0.15]), **settings)


def test_cv_score_has_no_model_selection_bias(rng):
    biased_scores, cv_scores = [], []
    for _ in range(30):
        task, _, targets = draw_single_label(rng, 100, [0.5, 0.5])
        dataset = make_dataset(task, targets, np.resize(SPLIT_CYCLE, 100))
        indices = dataset.get_indices(TRAIN, VAL)
        folds = np.arange(80) % 4
        random_logits = rng.normal(size=(30, 80, 2))  # of 30 candidate models
        is_correct = random_logits.argmax(axis=2) == targets[indices]
        order = np.argsort(-is_correct.mean(axis=1))
        candidate_by_fold = np.array(
            [is_correct[order][:, folds != fold].mean(axis=1).argmax() for fold in range(4)]
        )
        held_out = OutOfFoldLogits(indices, folds, random_logits[order], candidate_by_fold)
        result = evaluate_logits(
            dataset, held_out, random_logits[0, :20], np.zeros((20, 1)), make_evaluate_settings()
        )
        biased_scores.append(is_correct.mean(axis=1).max())
        cv_scores.append(result.record.metrics["cv"]["accuracy"])
    assert np.mean(biased_scores) > 0.6
    assert np.mean(cv_scores) < 0.53


def test_cv_thresholds_are_fitted_out_of_fold(rng):
    settings = {"folds": 4, "positive": "c1", "target_recall": 0.9}
    results = [
        evaluate_simulation(*draw_single_label(rng, 100, [0.7, 0.3], gap=1), **settings)
        for _ in range(20)
    ]
    assert min(result.record.metrics["cv"]["positive_recall"] for result in results) < 0.9


@pytest.mark.filterwarnings("error::RuntimeWarning")
@given(
    st.integers(0, 999).map(np.random.default_rng),
    st.sampled_from([draw_single_label, draw_multi_label]),
    st.integers(5, 30),
    st.sampled_from([None, 2, 4]),
    st.sampled_from([0, 1, 100]),
    st.sampled_from([{}, {"class_mix": "equal"}, {"positive": "c2", "threshold": 0.3}]),
)
def test_tiny_datasets_get_finite_metrics(generator, draw, image_count, folds, scale, settings):
    """Splits and folds lack whole classes here, and the logits are constant or extreme."""
    task, logits, targets = draw(generator, image_count, [0.7, 0.25, 0.05])
    logits = (scale * logits).astype(np.float32)
    diagnostics = make_diagnostics(task, logits, targets, folds, **settings)
    metrics = [*diagnostics.val.metrics.values(), *diagnostics.test.metrics.values()]
    assert np.isfinite(metrics).all()
    lines = [
        *diagnostics.format_headlines(),
        *diagnostics.format_rates(),
        *diagnostics.collect_warnings(),
    ]
    assert "nan" not in " ".join(lines).split()


def test_diagnostics_of_good_model_have_counts_and_no_warning(rng):
    diagnostics = make_diagnostics(
        *draw_single_label(rng, 2000, [0.8, 0.2]), folds=5, positive="c1", target_recall=0.5
    )
    assert not list(diagnostics.collect_warnings())
    *_, test_line, cv_line = diagnostics.format_rates()
    recall = diagnostics.test.detection_targets[0].recall
    assert test_line.startswith(f"On test, 'c1': recall {recall.successes} of {recall.total} (")
    assert "false alarms" in cv_line


def test_headline_includes_group_count(rng):
    simulation = draw_multi_label(rng, 500, [0.5, 0.3])
    diagnostics = make_diagnostics(*simulation, groups=np.arange(500) // 50)
    assert "100 images in 10 groups" in next(diagnostics.format_headlines())


def test_diagnostics_warn_of_baseline_score_and_zero_recall(rng):
    imbalanced = format_warnings(*draw_single_label(rng, 1000, [0.95, 0.05], gap=0.1))
    assert "no better than the baseline" in imbalanced
    assert "Zero recall on test: 'c1'" in imbalanced
    assert "baseline" in format_warnings(*draw_single_label(rng, 500, [0.5, 0.5], gap=0.01))
    assert "random ranking" in format_warnings(*draw_multi_label(rng, 500, [0.5, 0.2], gap=0.01))


def test_diagnostics_warn_of_distribution_shift_and_missed_target(rng):
    task, logits, targets = draw_single_label(rng, 2000, [0.5, 0.5])
    logits[TEST_ROWS] += rng.normal(0, 6, (400, 2))
    warnings = format_warnings(task, logits, targets, positive="c1", target_recall=0.98)
    assert "Validation is far above test" in warnings
    assert "'c1' misses evaluate.target_recall=0.98" in warnings


def test_diagnostics_warn_of_test_score_above_cv(rng):
    task, logits, targets = draw_single_label(rng, 1000, [0.5, 0.5], gap=1)
    assert not format_warnings(task, logits, targets, folds=5)
    logits[TEST_ROWS] += 2 * np.eye(2)[targets[TEST_ROWS]]
    (warning,) = make_diagnostics(task, logits, targets, folds=5).collect_warnings()
    assert warning.startswith("Test is far above cross-validation")


def test_baseline_warning_allows_for_recall_target(rng):
    settings = {"positive": "c1", "target_recall": 0.95}
    useful = make_diagnostics(*draw_single_label(rng, 5000, [0.95, 0.05], gap=2), **settings)
    assert useful.test.primary_estimate.value < useful.test.baseline
    assert "baseline" not in "".join(useful.collect_warnings())
    uninformative = draw_single_label(rng, 5000, [0.95, 0.05], gap=0.01)
    assert "baseline" in format_warnings(*uninformative, **settings)


@pytest.mark.parametrize(
    ("class_prior", "gap"), [([1 / 81] * 81, 3.3), ([0.5, 0.5], 1), ([0.87, 0.13], 1.5)]
)
def test_label_issues_are_rare_in_clean_hard_data(rng, class_prior, gap):
    task, logits, targets = draw_single_label(rng, 2000, class_prior, gap)
    logits *= rng.lognormal(0, 0.5, (2000, 1))  # a network is confident in some of its errors
    assert (logits.argmax(axis=1) != targets).mean() > 0.12
    assert len(find_all_label_issues(task, logits, targets)) <= 20


@pytest.mark.parametrize("class_prior", [[0.5, 0.5], [0.85, 0.15], [0.1] * 10])
@pytest.mark.parametrize("noise_rate", [0.01, 0.1])
def test_label_issues_recover_injected_errors(rng, class_prior, noise_rate):
    task, logits, targets = draw_single_label(rng, 4000, class_prior, gap=4)
    is_noisy = rng.random(4000) < noise_rate
    class_count = len(class_prior)
    noisy_targets = (targets + is_noisy * rng.integers(1, class_count, 4000)) % class_count
    issues = find_all_label_issues(task, logits, noisy_targets)
    correct_count = sum(
        is_noisy[index] and suggestion == targets[index] for index, suggestion, _ in issues
    )
    assert correct_count >= 0.85 * max(len(issues), is_noisy.sum())


@pytest.mark.parametrize("gap", [2.2, 2.3, 2.4])
def test_label_issues_are_precise_with_weak_model(rng, gap):
    """The model's error rate is about one in six."""
    task, logits, targets = draw_single_label(rng, 3000, [0.2] * 5, gap)
    is_noisy = rng.random(3000) < 0.11
    noisy_targets = (targets + is_noisy * rng.integers(1, 5, 3000)) % 5
    issues = find_all_label_issues(task, logits, noisy_targets)
    correct_count = sum(is_noisy[issue.image_index] for issue in issues)
    assert correct_count >= max(0.85 * len(issues), is_noisy.sum() / 3)


def test_multi_label_issue_changes_only_the_wrong_label(rng):
    task, logits, targets = draw_multi_label(rng, 2000, [0.5, 0.3, 0.2], gap=5, unknown=0.1)
    is_noisy = (rng.random(targets.shape) < 0.02) & (targets >= 0)
    issues = find_all_label_issues(task, logits, np.where(is_noisy, 1 - targets, targets))
    correct_count = sum((suggestion == targets[index]).all() for index, suggestion, _ in issues)
    assert correct_count >= 0.85 * max(len(issues), is_noisy.any(axis=1).sum())
