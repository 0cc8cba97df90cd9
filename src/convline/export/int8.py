"""Static int8 quantization of a model. The result is kept only if it is as accurate."""

import logging
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

from convline.data.dataset import Dataset
from convline.data.manifest import TEST, TRAIN, VAL
from convline.export.graph import list_classifier_layers
from convline.images import Pixels
from convline.inference.runtime import create_session
from convline.metrics.scores import PredictionSet
from convline.model_metadata import INPUT_NAME, OUTPUT_NAME, ModelMetadata
from convline.storage.arrays import IndexedArray, map_batches
from convline.typing import IntArray

MAX_ACCURACY_DROP = 0.005
MAX_RECALL_DROP = 0.03
MIN_AGREEMENT = 0.995
MAX_OOD_RATE_INCREASE = 0.01
_MAX_COMPARED_TRAINING_IMAGES = 500
_MAX_CALIBRATION_IMAGES = 128
_BATCH_SIZE = 4
# The fractions of leading layers that stay in float, tried in order. Early layers have few weights
# and wide activation ranges, so quantizing them saves the least and costs the most accuracy.
_FLOAT_LAYER_FRACTIONS = (0, 0.25, 0.5, 0.75)


class _CalibrationReader(CalibrationDataReader):  # type: ignore[misc]
    """Feeds calibration images to the quantizer, one at a time."""

    def __init__(self, pixels: Pixels) -> None:
        self._inputs = ({INPUT_NAME: image[None]} for image in pixels)

    def get_next(self) -> dict[str, Pixels] | None:
        return next(self._inputs, None)


def quantize_model(
    model_path: Path, dataset: Dataset, pixels: IndexedArray, trained_on_val: bool
) -> tuple[bytes | None, dict[str, Any]]:
    """Return the most quantized model that passes `compare_with_float`, and that comparison.

    If none passes, return None and the comparison of the least quantized model.
    """
    float_model = onnx.load(model_path)
    properties = {item.key: item.value for item in float_model.metadata_props}
    metadata = ModelMetadata.from_onnx_properties(properties, model_path)
    prior = dataset.task.compute_class_prior(dataset.targets[dataset.get_indices(TRAIN, VAL)])

    def predict_images(model: onnx.ModelProto, indices: IntArray) -> PredictionSet:
        session = create_session(model.SerializeToString(), threads=1)
        batches = map_batches(
            lambda batch: session.run([OUTPUT_NAME], {INPUT_NAME: pixels[batch]})[0],
            indices,
            _BATCH_SIZE,
            "Evaluating int8",
        )
        return PredictionSet(
            dataset.task,
            np.concatenate(list(batches)),
            dataset.targets[indices],
            dataset.groups[indices],
            metadata.decision_rule,
            prior,
        )

    val_indices = dataset.get_indices(VAL)
    train_indices = _interleave_training_images(dataset)
    # Training images reveal changes in the classes that have few validation images.
    compared_indices = np.concatenate([val_indices, train_indices[:_MAX_COMPARED_TRAINING_IMAGES]])
    baseline = predict_images(float_model, compared_indices)
    calibration_pixels = pixels[train_indices[:_MAX_CALIBRATION_IMAGES]]
    layers = [node.name for node in list_classifier_layers(float_model.graph)]
    for float_fraction in _FLOAT_LAYER_FRACTIONS:
        # The first layer reads raw pixels and the last produces the logits: both stay in float.
        int8_layers = layers[max(1, round(float_fraction * len(layers))) : -1] or layers[-1:]
        candidate = _quantize_layers(model_path, int8_layers, calibration_pixels)
        comparison = compare_with_float(
            predict_images(candidate, compared_indices), baseline, len(val_indices), trained_on_val
        )
        if comparison["kept"]:
            test_indices = dataset.get_indices(TEST)
            test_predictions = predict_images(candidate, test_indices)
            test_baseline = predict_images(float_model, test_indices)
            metrics = test_predictions.compute_metrics()
            network = metadata.network | {"int8_layers": len(int8_layers)}
            int8_metadata = replace(metadata, metrics=metrics, network=network)
            helper.set_model_props(candidate, int8_metadata.to_onnx_properties())
            return candidate.SerializeToString(deterministic=True), comparison | {
                "test_accuracy": metrics["accuracy"],
                "test_agreement": _compute_agreement(test_predictions, test_baseline),
                "int8_layers": len(int8_layers),
                "layers": len(layers),
            }
    return None, comparison


def compare_with_float(
    int8: PredictionSet, baseline: PredictionSet, val_count: int, trained_on_val: bool
) -> dict[str, Any]:
    """Decide whether to keep an int8 model, and return the content of `int8.json`.

    `int8` and `baseline`, the float model's predictions, cover the same images, of which the first
    `val_count` are validation images.
    """
    task = baseline.task
    agreement = _compute_agreement(int8, baseline)
    accuracy = float(int8.is_correct[:val_count].mean())
    float_accuracy = float(baseline.is_correct[:val_count].mean())
    class_sizes = task.count_by_class(baseline.targets)
    float_true_positives = task.count_true_positives(baseline.predictions, baseline.targets)
    lost_counts = float_true_positives - task.count_true_positives(
        int8.predictions, baseline.targets
    )
    worst_class = np.argmax(lost_counts / class_sizes.clip(min=1))
    # Accuracy is weak evidence on training images, or on too few to resolve MAX_ACCURACY_DROP.
    needs_agreement = trained_on_val or val_count * MAX_ACCURACY_DROP < 1
    ood_rate_increase = int8.is_ood.mean() - baseline.is_ood.mean()
    reason = None
    if needs_agreement and agreement < MIN_AGREEMENT:
        reason = f"agrees with the float model on only {agreement:.1%} of the images"
    elif accuracy < float_accuracy - MAX_ACCURACY_DROP:
        reason = (
            f"has a validation accuracy of {accuracy:.1%}, against {float_accuracy:.1%} in float"
        )
    elif lost_counts[worst_class] > MAX_RECALL_DROP * class_sizes[worst_class]:
        reason = (
            f"misses {lost_counts[worst_class]} more of {class_sizes[worst_class]} images of "
            f"'{task.classes[worst_class]}'"
        )
    elif ood_rate_increase > MAX_OOD_RATE_INCREASE:
        reason = f"flags {ood_rate_increase:.1%} more of the images as out-of-distribution"
    return {
        "kept": reason is None,
        "reason": reason,
        "images": len(baseline.targets),
        "agreement": agreement,
        "val_accuracy": accuracy,
        "float_val_accuracy": float_accuracy,
    }


def measure_latency_ms(model: bytes, pixels: Pixels) -> float:
    """Return the median time per image of `pixels`, in milliseconds on one thread."""
    session = create_session(model, threads=1)
    durations = []
    for image in pixels:
        start_time = time.perf_counter()
        session.run([OUTPUT_NAME], {INPUT_NAME: image[None]})
        durations.append(time.perf_counter() - start_time)
    return 1000 * float(np.median(durations))


def _interleave_training_images(dataset: Dataset) -> IntArray:
    """Return the training indices round-robin by label, so that a prefix includes rare labels."""
    indices = dataset.get_indices(TRAIN)
    _, label_ids = np.unique(dataset.targets[indices], axis=0, return_inverse=True)
    order = np.argsort(label_ids, kind="stable")
    rank_in_label = np.arange(len(order)) - np.searchsorted(label_ids[order], label_ids[order])
    return indices[order[np.argsort(rank_in_label, kind="stable")]]


def _quantize_layers(
    model_path: Path, layer_names: list[str], calibration_pixels: Pixels
) -> onnx.ModelProto:
    """Return the model with the nodes `layer_names` quantized per channel."""
    logging.getLogger().setLevel(logging.ERROR)  # the quantizer logs advice on the root logger
    with tempfile.TemporaryDirectory() as temporary_directory:
        output_path = Path(temporary_directory, "model.onnx")
        quantize_static(
            onnx.load(model_path),
            output_path,
            _CalibrationReader(calibration_pixels),
            nodes_to_quantize=layer_names,
            per_channel=True,
            reduce_range=True,  # without VNNI, full-range weights overflow a 16-bit accumulator
            activation_type=QuantType.QUInt8,
            weight_type=QuantType.QInt8,
            # Average the ranges over images, so that one outlier does not coarsen the scale.
            extra_options={"CalibMovingAverage": True},
        )
        return onnx.load(output_path)


def _compute_agreement(int8: PredictionSet, baseline: PredictionSet) -> float:
    """Return the fraction of the images for which `int8` predicts as `baseline` does."""
    return float(replace(int8, targets=baseline.predictions).is_correct.mean())
