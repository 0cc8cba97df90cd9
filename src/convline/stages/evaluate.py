"""The evaluate stage: fits the calibration and thresholds, and scores each held-out split."""

import numpy as np

from convline.console import log_info
from convline.data.dataset import Dataset
from convline.data.manifest import SPLIT_NAMES
from convline.data.splits import OutOfFoldLogits
from convline.evaluation.comparison import ImageOutcome
from convline.evaluation.error_analysis import LabelIssue
from convline.evaluation.evaluate import EvaluationResult, evaluate_logits
from convline.evaluation.scorecard import EvaluationDetails, LabelIssueSummary, Scorecard
from convline.evaluation.settings import EvaluateSettings
from convline.project import artifacts
from convline.project.activation_maps import find_test_errors, load_error_maps
from convline.project.paths import ProjectPaths, StageSettings

_MAX_SHOWN_LABEL_ISSUES = 24
_SPLIT_DESCRIPTIONS = {"cv": "in cross-validation", "val": "on validation", "test": "on test"}


class _Settings(StageSettings):
    evaluate: EvaluateSettings


def run(project: ProjectPaths) -> None:
    dataset = artifacts.DATASET.load(project, Dataset)
    paths = artifacts.IMAGE_PATHS.load(project)
    has_training_logits = artifacts.TRAINING_LOGITS.exists(project)
    result = evaluate_logits(
        dataset,
        artifacts.HOLDOUT_LOGITS.load(project, OutOfFoldLogits),
        artifacts.TEST_LOGITS.load(project),
        artifacts.TEST_DISTANCES.load(project),
        project.load_settings(_Settings).evaluate,
        artifacts.TRAINING_LOGITS.load(project, OutOfFoldLogits) if has_training_logits else None,
    )
    metrics = result.record.metrics
    errors = find_test_errors(project, dataset, result.predictions["test"])
    artifacts.EVALUATION.save(project, result.record)
    artifacts.METRICS.save(project, metrics)
    artifacts.TEST_PROBABILITIES.save(project, result.predictions["test"].probabilities)
    artifacts.ACTIVATION_MAPS.save(project, load_error_maps(project, dataset, errors))
    _save_predictions(project, dataset, paths, result)
    covers_training = has_training_logits or "cv" in metrics
    details = EvaluationDetails(
        scorecards={
            split: Scorecard.from_predictions(predictions)
            for split, predictions in result.predictions.items()
        },
        errors=errors,
        label_issues=_save_label_issues(
            project, dataset, paths, result.label_issues, covers_training
        ),
    )
    artifacts.EVALUATION_DETAILS.save(project, details)
    key = dataset.task.primary_metric
    scores = (f"{metrics[split][key]:.1%} {_SPLIT_DESCRIPTIONS[split]}" for split in metrics)
    log_info(f"{key.replace('_', ' ').capitalize()}: {', '.join(scores)}")


def _save_predictions(
    project: ProjectPaths, dataset: Dataset, paths: list[str], result: EvaluationResult
) -> None:
    """Save the table of validation and test predictions, and each image's `ImageOutcome`."""
    outcomes = [
        ImageOutcome(digest.decode(), SPLIT_NAMES[split_index], group)
        for digest, split_index, group in zip(
            dataset.digests, dataset.splits, dataset.groups.tolist(), strict=True
        )
    ]
    rows = []
    for split, indices in result.indices.items():
        predictions = result.predictions[split]
        for index, label, prediction, confidence in zip(
            indices.tolist(),
            map(str, dataset.task.decode_targets(predictions.targets)),
            map(str, dataset.task.decode_targets(predictions.predictions)),
            predictions.confidence.astype(float).round(6).tolist(),
            strict=True,
        ):
            rows.append((paths[index], split, label, prediction, confidence))
            if split == "test":
                outcomes[index] = outcomes[index]._replace(
                    path=paths[index], label=label, prediction=prediction
                )
    artifacts.PREDICTIONS.save(project, sorted(rows))
    artifacts.OUTCOMES.save(project, outcomes)


def _save_label_issues(
    project: ProjectPaths,
    dataset: Dataset,
    paths: list[str],
    issues: list[LabelIssue],
    covers_training: bool,
) -> LabelIssueSummary:
    """Save the table of label issues, and return its summary.

    Test images come last and get no suggestion, since accepting it would inflate the test score.
    """
    rows, test_rows = [], []
    for index, suggested_target, score in issues:
        label, suggestion = map(
            str, dataset.task.decode_targets(np.array([dataset.targets[index], suggested_target]))
        )
        split = SPLIT_NAMES[dataset.splits[index]]
        if split == "test":
            test_rows.append((paths[index], label, "", round(score, 4), split))
        else:
            rows.append((paths[index], label, suggestion, round(score, 4), split))
    artifacts.LABEL_ISSUES.save(project, rows + test_rows)
    return LabelIssueSummary(
        examples=[row[:3] for row in rows[:_MAX_SHOWN_LABEL_ISSUES]],
        count=len(rows),
        test_count=len(test_rows),
        covers_training=covers_training,
    )
