"""How a model file's single output signals an out-of-distribution (OOD) image.

The file moves such an image's probabilities almost onto the neutral ones, which keeps their order.
`Task.detect_ood` decodes that. The NumPy and ONNX versions here must compute the same values.
"""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from convline.metrics.scores import PredictionSet
from convline.model_metadata import DISTANCE_NAME, OUTPUT_NAME, DecisionRule
from convline.tasks import Task
from convline.typing import FloatArray, IntArray

if TYPE_CHECKING:
    import onnx

# The fraction of their distance from the neutral probabilities that an OOD image's keep.
ATTENUATION = 0.001
# The range of squared distances above 1 over which attenuation sets in: in effect, a step.
_TRANSITION_WIDTH = 1e-4


def attenuate_probabilities(
    task: Task, probabilities: FloatArray, distances: FloatArray, decision_rule: DecisionRule
) -> FloatArray:
    """Return `probabilities` `[image_count, class_count]` as the model file gives them.

    `distances` `[image_count, 1]` are the detector's squared distances, above 1 for an OOD image.
    """
    strength = ((distances - 1) / _TRANSITION_WIDTH).clip(0, 1) * (1 - ATTENUATION)
    neutral = task.get_neutral_probabilities(decision_rule).astype(probabilities.dtype)
    return probabilities - strength * (probabilities - neutral)


def append_attenuation_nodes(
    graph: "onnx.GraphProto", task: Task, decision_rule: DecisionRule
) -> None:
    """Apply `attenuate_probabilities` to the output of `graph`, and remove its distance output."""
    from onnx.helper import make_node
    from onnx.numpy_helper import from_array

    graph.node[-1].output[0] = "unattenuated"
    neutral = task.get_neutral_probabilities(decision_rule)[None]
    max_strength = np.full_like(neutral, 1 - ATTENUATION)
    for name, value in (("limit", 1), ("neutral", neutral), ("max_strength", max_strength)):
        graph.initializer.append(from_array(np.array(value, np.float32), name))
    slope = 1 / _TRANSITION_WIDTH
    graph.node.extend(
        [
            make_node("Sub", [DISTANCE_NAME, "limit"], ["above_limit"]),
            make_node("HardSigmoid", ["above_limit"], ["is_ood"], alpha=slope, beta=0.0),
            make_node("MatMul", ["is_ood", "max_strength"], ["strength"]),
            make_node("Sub", ["unattenuated", "neutral"], ["deviation"]),
            make_node("Mul", ["strength", "deviation"], ["reduction"]),
            make_node("Sub", ["unattenuated", "reduction"], [OUTPUT_NAME]),
        ]
    )
    del graph.output[1:]


def apply_ood_detection(predictions: PredictionSet, distances: FloatArray) -> PredictionSet:
    """Return `predictions` with attenuated probabilities, and a decision rule that detects them."""
    tolerance = 1.001 * ATTENUATION  # with a margin for rounding
    decision_rule = replace(predictions.decision_rule, ood_tolerance=tolerance)
    probabilities = attenuate_probabilities(
        predictions.task, predictions.probabilities, distances, decision_rule
    )
    return replace(predictions, probabilities=probabilities, decision_rule=decision_rule)


def raise_min_confidence(task: Task, decision_rule: DecisionRule) -> DecisionRule:
    """Return `decision_rule` with a `min_confidence` that every OOD image falls below.

    Where the top class is the prediction, a caller then has to check only its confidence.
    """
    tolerance = decision_rule.ood_tolerance
    if tolerance is None or task.is_multi_label or decision_rule.positive_threshold is not None:
        return decision_rule
    ood_confidence = round(1 / len(task.classes) + tolerance, 7)
    min_confidence = max(decision_rule.min_confidence or 0, ood_confidence)
    return replace(decision_rule, min_confidence=min_confidence)


def select_unambiguous_rows(distances: FloatArray) -> IntArray:
    """Return the rows of `distances` `[image_count, 1]` whose OOD flag rounding cannot change."""
    return np.flatnonzero(np.abs(distances[:, 0] - 1) > 3 * _TRANSITION_WIDTH)
