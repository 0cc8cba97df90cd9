"""Paired comparison of runs, the promotion policy, and the parsing of logged runs."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from convline.cli.compare import format_comparison
from convline.errors import ConvlineError
from convline.evaluation.comparison import (
    ImageOutcome,
    RunResult,
    compare_runs,
    compare_shared_classes,
    get_promotion_blocker,
)
from convline.lineage.provenance import find_run_result, parse_run_result


def make_run(labels, predictions, name="run", first_index=0, seen_count=0, **fields):
    """Return a run in which the first `seen_count` images are training images."""
    outcomes = [
        ImageOutcome(
            str(index), "train" if index < seen_count else "test", index, f"{index}.png", *pair
        )
        for index, pair in enumerate(zip(labels, predictions, strict=True), first_index)
    ]
    return replace(RunResult(name, False, [], {}, {}, outcomes), **fields)


def make_one_class_run(is_correct, **options):
    return make_run(["a"] * len(is_correct), np.where(is_correct, "a", "b").tolist(), **options)


def make_flower_run(name, correct_roses, correct_tulips, **options):
    """Return a run on 5 roses and 136 tulips."""
    counts = [correct_roses, 5 - correct_roses + correct_tulips, 136 - correct_tulips]
    predictions = np.repeat(["rose", "tulip", "rose"], counts).tolist()
    return make_run(["rose"] * 5 + ["tulip"] * 136, predictions, name, **options)


def format_runs(first, second):
    return "\n".join(format_comparison(compare_runs(first, second), first.name, second.name))


def get_paired_blocker(current, candidate):
    comparison = compare_runs(current, candidate)
    return get_promotion_blocker(current, candidate, comparison)


def parse_mlflow_run(positive, metrics, labels=()):
    """Parse a run as MLflow returns it, with `str(value)` for each param."""
    run_data = SimpleNamespace(
        params={"evaluate.positive": str(positive)},
        tags={"fingerprint.images": "0" * 32},
        metrics=metrics,
    )
    return parse_run_result("run", run_data, make_run(labels, labels).outcomes)


def test_compare_runs_separates_gain_from_noise():
    baseline = make_one_class_run(np.arange(400) >= 40)
    slightly_better = np.arange(400) >= 40
    slightly_better[:5] = True
    slightly_better[100:103] = False
    noise = compare_runs(baseline, make_one_class_run(slightly_better))
    assert (noise.is_significant, len(noise.fixed), len(noise.broken)) == (False, 5, 3)
    assert compare_runs(baseline, make_one_class_run(np.arange(400) >= 15)).winner_index == 1


def test_compare_runs_excludes_training_images():
    comparison = compare_runs(
        make_one_class_run(np.arange(400) >= 40),
        make_one_class_run(np.arange(400) >= 15, seen_count=40),
    )
    assert not comparison.is_significant
    assert (comparison.image_count, comparison.excluded_count) == (360, 40)


def test_paired_interval_has_95_percent_coverage():
    rng = np.random.default_rng(0)
    is_covered = []
    for _ in range(400):
        runs = [make_one_class_run(rng.random(150) < accuracy) for accuracy in (0.85, 0.9)]
        accuracy = compare_runs(*runs).metrics[0]
        is_covered.append(accuracy.low <= 0.05 <= accuracy.high)
    assert 0.93 <= np.mean(is_covered) <= 0.985


@pytest.mark.parametrize("positive_classes", [[], ["rose"]])
def test_higher_accuracy_with_missed_class_does_not_win(positive_classes):
    sensitive = make_flower_run("sensitive", 4, 73, positive_classes=positive_classes)
    accurate = make_flower_run("accurate", 0, 133)
    text = format_runs(sensitive, accurate)
    assert "is better" not in text
    assert all(part in text for part in ("no winner", "recall 4 of 5", "false alarms 63 of 136"))
    assert ("recall of 'rose'" in text) == bool(positive_classes)
    assert "'rose'" in get_paired_blocker(sensitive, accurate)
    assert get_paired_blocker(accurate, sensitive) is None


def test_multi_label_comparison_ignores_unknown_labels():
    labels = ["a;b", "", "a;?b", "b"] * 20
    perfect = make_run(labels, ["a;b", "", "a;b", "b"] * 20, is_multi_label=True)
    without_b = make_run(labels, ["a", "", "a", ""] * 20, is_multi_label=True)
    comparison = compare_runs(without_b, perfect)
    assert [(metric.name, metric.first, metric.second) for metric in comparison.metrics] == [
        ("exact match", 0.5, 1),
        ("balanced accuracy", pytest.approx(0.75), pytest.approx(1)),
    ]
    assert (comparison.winner_index, comparison.missed_classes) == (1, [["b"], []])


def test_promotion_blocks_worse_model(capsys):
    good, poor = make_flower_run("good", 4, 130), make_flower_run("poor", 3, 90)
    assert "good is better" in format_runs(poor, good)
    assert "worse" in get_paired_blocker(good, poor)
    assert get_paired_blocker(poor, good) is None
    assert capsys.readouterr().out == ""


def test_promotion_blocks_missed_class_without_shared_images():
    current = make_flower_run("current", 4, 73)
    candidate = make_flower_run("candidate", 0, 133, first_index=999)
    with pytest.raises(ConvlineError):
        compare_runs(current, candidate)
    assert "'rose'" in get_promotion_blocker(current, candidate, None)


@pytest.mark.parametrize(
    ("candidate_high", "candidate_balanced", "is_blocked"),
    [(0.7, 0.6, True), (0.85, 0.6, False), (0.7, 0.95, False)],
)
def test_promotion_compares_intervals_without_shared_images(
    candidate_high, candidate_balanced, is_blocked
):
    current = make_flower_run(
        "current", 4, 130, metrics={"test.accuracy_low": 0.8, "test.balanced_accuracy": 0.9}
    )
    metrics = {"test.accuracy_high": candidate_high, "test.balanced_accuracy": candidate_balanced}
    candidate = make_flower_run("candidate", 3, 90, first_index=999, metrics=metrics)
    assert bool(get_promotion_blocker(current, candidate, None)) == is_blocked


def test_promotion_blocks_removed_or_reordered_classes_and_changed_task():
    run = make_flower_run("run", 4, 130, classes=["rose", "tulip"])
    extended = replace(run, classes=["iris", "rose", "tulip"])
    assert get_promotion_blocker(run, extended, compare_runs(run, extended)) is None
    assert "iris" in get_promotion_blocker(extended, run, None)
    assert "order" in get_promotion_blocker(run, replace(run, classes=["tulip", "rose"]), None)
    assert "multi-label" in get_promotion_blocker(run, replace(run, is_multi_label=True), None)


def test_added_class_does_not_hide_loss_on_shared_classes():
    labels = ["a"] * 60 + ["b"] * 60 + ["c"] * 120
    current = make_run(labels, ["a"] * 60 + ["b"] * 180, classes=["a", "b"])
    candidate = make_run(labels, ["a"] * 90 + ["b"] * 30 + ["c"] * 120, classes=["a", "b", "c"])
    assert compare_runs(current, candidate).winner_index == 1
    shared_comparison = compare_shared_classes(current, candidate)
    assert shared_comparison.image_count == 120
    assert "worse" in get_promotion_blocker(current, candidate, shared_comparison)


def test_shared_class_comparison_ignores_added_label():
    labels = ["a;b", "", "a", "b"] * 10
    current = make_run(labels, ["a", "", "a", ""] * 10, is_multi_label=True, classes=["a"])
    candidate = make_run(labels, labels, is_multi_label=True, classes=["a", "b"])
    comparison = compare_shared_classes(current, candidate)
    assert (comparison.image_count, comparison.fixed, comparison.broken) == (40, [], [])


def test_compare_runs_excludes_group_of_other_runs_training_image():
    first = make_one_class_run([True] * 20, seen_count=1)
    second = make_one_class_run([True] * 20)
    grouped_outcomes = [outcome._replace(group=outcome.group // 5) for outcome in second.outcomes]
    comparison = compare_runs(first, replace(second, outcomes=grouped_outcomes))
    assert (comparison.image_count, comparison.excluded_count) == (15, 5)


@pytest.mark.parametrize(
    ("positive", "expected"),
    [
        ("rose", ["rose"]),
        ("None", ["None"]),
        ("wild 'rose'", ["wild 'rose'"]),
        (["primrose"], ["primrose"]),
        (["wild 'rose'", 'a "b", c', "it's"], ["wild 'rose'", 'a "b", c', "it's"]),
        ([1, 20], ["1", "20"]),
        ("[1]", ["[1]"]),
        ("[draft] rose", ["[draft] rose"]),
    ],
)
def test_parse_run_result_reads_positive_classes(positive, expected):
    labels = ["rose", "primrose", "wild 'rose'", "[1]"]
    assert parse_mlflow_run(positive, {"test.misses": 0}, labels).positive_classes == expected


def test_parse_run_result_reads_task_and_unset_positive():
    single_label = parse_mlflow_run(None, {}, ["None"])
    assert (single_label.is_multi_label, single_label.positive_classes) == (False, [])
    assert parse_mlflow_run(None, {"test.micro_f1": 1}).is_multi_label


@pytest.mark.parametrize("fixture_name", ["format_1_project", "format_2_project"])
def test_find_run_result_loads_released_runs(request, fixture_name):
    request.getfixturevalue(fixture_name)
    result = find_run_result("outputs/model.onnx")
    assert (result.is_multi_label, result.positive_classes) == (False, ["red"])
    assert compare_runs(result, result).metrics[-1].name == "recall of 'red'"
