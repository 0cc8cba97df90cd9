"""Evaluating a network's logits: calibration, thresholds, metrics and label issues."""

from dataclasses import dataclass, replace

import numpy as np

from convline.data.dataset import Dataset
from convline.data.manifest import TEST, TRAIN, VAL
from convline.data.splits import OutOfFoldLogits
from convline.errors import ConvlineError
from convline.evaluation.error_analysis import LabelIssue, find_label_issues
from convline.evaluation.settings import EvaluateSettings
from convline.evaluation.thresholds import fit_decision_rule, validate_goal_support
from convline.metrics.calibration import Calibration, fit_calibration
from convline.metrics.scores import PredictionSet
from convline.model_metadata import DecisionRule
from convline.ood.attenuation import apply_ood_detection, raise_min_confidence
from convline.schema import Record
from convline.typing import FloatArray, IntArray

_MAX_REPORTED_TARGETS = 5


class EvaluationRecord(Record):
    """The calibration, decision rule and metrics that are exported into the model file."""

    dataset_fingerprint: str
    temperature: float
    logit_bias: list[float] | None = None
    decision_rule: DecisionRule
    metrics: dict[str, dict[str, int | float]]  # by split: "val", "test" and, with folds, "cv"


@dataclass(frozen=True)
class EvaluationResult:
    """An `EvaluationRecord`, with the predictions that it was computed from."""

    record: EvaluationRecord
    predictions: dict[str, PredictionSet]  # by split, as `record.metrics`
    indices: dict[str, IntArray]  # the image of each prediction, for "val" and "test"
    label_issues: list[LabelIssue]


def evaluate_logits(
    dataset: Dataset,
    held_out: OutOfFoldLogits,
    test_logits: FloatArray,
    test_distances: FloatArray,
    settings: EvaluateSettings,
    training_logits: OutOfFoldLogits | None = None,
) -> EvaluationResult:
    """Fit the calibration and thresholds on `held_out`, then score it and the test split.

    `training_logits` extend the search for label issues to training images that `held_out` lacks.
    """
    test_predictions, calibration = predict_test_split(
        dataset, held_out, test_logits, test_distances, settings
    )
    postprocessor = _Postprocessor(dataset, settings)
    # Held-out images have no OOD distances.
    without_ood = replace(test_predictions.decision_rule, ood_tolerance=None)
    held_out_predictions = postprocessor.predict(
        held_out.indices, held_out.logits, calibration, without_ood
    )
    predictions = {}
    if held_out.is_cross_validated:
        held_out_predictions = postprocessor.cross_validate(held_out, held_out_predictions)
        predictions["cv"] = held_out_predictions
    is_val = dataset.splits[held_out.indices] == VAL
    predictions |= {"val": held_out_predictions.select(is_val), "test": test_predictions}
    indices = {"val": held_out.indices[is_val], "test": dataset.get_indices(TEST)}
    record = EvaluationRecord(
        dataset_fingerprint=dataset.fingerprint,
        temperature=calibration.temperature,
        logit_bias=calibration.logit_bias,
        decision_rule=raise_min_confidence(dataset.task, test_predictions.decision_rule),
        metrics={split: predictions[split].compute_metrics() for split in predictions},
    )

    # The logit sets stay separate, since each comes from a model with its own logit scale.
    logit_sets = [(held_out.indices, held_out.logits), (indices["test"], test_logits)]
    if training_logits:
        logit_sets.append((training_logits.indices, training_logits.logits))
    return EvaluationResult(
        record, predictions, indices, find_label_issues(dataset.task, dataset.targets, logit_sets)
    )


def predict_test_split(
    dataset: Dataset,
    held_out: OutOfFoldLogits,
    test_logits: FloatArray,
    test_distances: FloatArray,
    settings: EvaluateSettings,
) -> tuple[PredictionSet, Calibration]:
    """Return the model file's predictions on the test split, and their calibration.

    The calibration and the decision rule are fitted on `held_out` alone.
    """
    validate_goal_support(settings, dataset, held_out.indices)
    postprocessor = _Postprocessor(dataset, settings)
    calibration, decision_rule, messages = postprocessor.fit(held_out.indices, held_out.logits)
    if messages:
        raise ConvlineError("\n".join(messages[:_MAX_REPORTED_TARGETS]))
    predictions = postprocessor.predict(
        dataset.get_indices(TEST), test_logits, calibration, decision_rule
    )
    return apply_ood_detection(predictions, test_distances), calibration


class _Postprocessor:
    """Fits and applies the steps that follow the network: calibration and the decision rule."""

    def __init__(self, dataset: Dataset, settings: EvaluateSettings) -> None:
        self.dataset = dataset
        self.task = dataset.task
        self.settings = settings
        self.class_prior = self.task.compute_class_prior(
            dataset.targets[dataset.get_indices(TRAIN, VAL)]
        )

    def fit(
        self, indices: IntArray, logits: FloatArray
    ) -> tuple[Calibration, DecisionRule, list[str]]:
        """Return the calibration, the decision rule and a message for each unreachable target."""
        calibration = fit_calibration(
            self.task,
            logits,
            self.dataset.targets[indices],
            self.class_prior,
            self.settings.class_mix,
        )
        predictions = self.predict(indices, logits, calibration, DecisionRule())
        return calibration, *fit_decision_rule(predictions, self.settings)

    def predict(
        self,
        indices: IntArray,
        logits: FloatArray,
        calibration: Calibration,
        decision_rule: DecisionRule,
    ) -> PredictionSet:
        """Return the predictions for the images at `indices`, from logits `[images, classes]`."""
        return PredictionSet(
            self.task,
            calibration.compute_probabilities(self.task, logits),
            self.dataset.targets[indices],
            self.dataset.groups[indices],
            decision_rule,
            self.class_prior,
        )

    def cross_validate(
        self, held_out: OutOfFoldLogits, predictions: PredictionSet
    ) -> PredictionSet:
        """Return `predictions` with each fold predicted by nested cross-validation.

        The model is selected, and the calibration and decision rule are fitted, without that fold.
        """
        probabilities = np.empty_like(predictions.probabilities)
        decision_rules = []
        for fold in range(len(held_out.candidate_by_fold)):
            in_fold = held_out.folds == fold
            logits = held_out.get_nested_logits(fold)
            calibration, decision_rule, _ = self.fit(held_out.indices[~in_fold], logits[~in_fold])
            probabilities[in_fold] = calibration.compute_probabilities(self.task, logits[in_fold])
            decision_rules.append(decision_rule)
        return replace(
            predictions,
            probabilities=probabilities,
            folds=held_out.folds,
            fold_decision_rules=decision_rules,
        )
