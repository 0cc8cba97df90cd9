"""Verification that an exported file reproduces PyTorch's probabilities on the original files."""

from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
import onnx
from pydantic import ConfigDict

from convline.console import track_progress
from convline.errors import ConvlineError, UnreadableImageError
from convline.export.resize import measure_resize_error
from convline.images import decode_full_size, open_image
from convline.inference.predictor import Predictor
from convline.parallel import map_in_threads
from convline.schema import Record
from convline.storage.files import hash_bytes
from convline.storage.filesystem import FileTree
from convline.typing import FloatArray

MAX_CHECKED_IMAGES = 2000
_PROBABILITY_TOLERANCE = 1e-3
_MAX_RESIZE_ERROR = 2  # intensity levels: one rounding error for each axis
_ODD_BATCH_SIZE = 7
_MAX_BATCHED_IMAGES = 10 * _ODD_BATCH_SIZE + 3  # the last batch is incomplete
_MAX_FULL_SIZE_IMAGES = 200
_RERUN_HINT = "Run `dvc repro` again to use the current images."


@dataclass(frozen=True)
class ReferencePredictions:
    """PyTorch's `probabilities` `[image_count, class_count]` for the files `paths` in `tree`."""

    tree: FileTree
    paths: list[str]
    digests: list[str]
    classes: list[str]
    probabilities: FloatArray

    def read_file(self, index: int) -> bytes:
        """Return the content of a file, and raise ConvlineError if it changed since training."""
        path = self.paths[index]
        try:
            content = self.tree.read_bytes(path)
        except UnreadableImageError as error:
            raise ConvlineError(f"{path} can no longer be read: {error}. {_RERUN_HINT}") from None
        if hash_bytes(content) != self.digests[index]:
            raise ConvlineError(f"{path} was modified during this run. {_RERUN_HINT}")
        return content


class FullSizeResult(Record):
    """The agreement with PyTorch where the graph, rather than the decoder, resizes the images."""

    images: int
    agreement: float


class CheckResult(Record):
    """The content of `check.json`."""

    model_config = ConfigDict(frozen=False)  # each step of the check adds its result

    passed: bool = True
    reason: str | None = None
    images: int = 0
    batch_sizes: tuple[int, int] = (1, _ODD_BATCH_SIZE)
    agreement: float = 0  # the fraction of predictions that equal PyTorch's
    largest_difference: float = 1
    tolerance: float = _PROBABILITY_TOLERANCE
    resize_error: int | None = None  # in levels from 0 to 255; a portable file does not resize
    full_size: FullSizeResult | None = None

    def record_failure(self, reason: str) -> None:
        self.passed = False
        self.reason = reason


def check_model(model_path: Path, reference: ReferencePredictions) -> CheckResult:
    """Check the model's probabilities at its input size, and then its resizing of other sizes."""
    predictor = Predictor(model_path)
    result = check_predictions(predictor, reference)
    if not result.passed:
        return result
    size = predictor.metadata.input_spec.size
    result.resize_error = measure_resize_error(onnx.load(model_path), size)
    if result.resize_error > _MAX_RESIZE_ERROR:
        result.record_failure(
            f"its resizing differs from Pillow's by {result.resize_error} levels of 255"
        )
    else:
        result.full_size = _measure_full_size_agreement(predictor, reference)
    return result


def check_predictions(predictor: Predictor, reference: ReferencePredictions) -> CheckResult:
    """Compare the probabilities with `reference`: for every image singly, and some in batches."""
    if sorted(predictor.classes) != sorted(reference.classes):
        return CheckResult(passed=False, reason="its classes differ from the trained classes")
    batched_predictor = copy(predictor)
    batched_predictor.batch_size = _ODD_BATCH_SIZE
    image_count = len(reference.paths)
    batched_count = min(image_count, _MAX_BATCHED_IMAGES)
    rows = []
    with track_progress("Checking", image_count + batched_count) as advance_progress:
        for row in chain(
            _iter_probabilities(predictor, reference, image_count),
            _iter_probabilities(batched_predictor, reference, batched_count),
        ):
            rows.append(row)
            advance_progress(1)
    actual = np.array(rows)
    expected = np.concatenate([reference.probabilities, reference.probabilities[:batched_count]])

    difference = float(np.nan_to_num(np.abs(actual - expected), nan=1).max())
    result = CheckResult(
        images=image_count,
        agreement=_compute_agreement(predictor, actual, expected),
        largest_difference=difference,
    )
    # Within the tolerance only a near tie can change a prediction, so agreement needs no limit.
    if difference > _PROBABILITY_TOLERANCE:
        result.record_failure(f"a probability differs from PyTorch's by {difference:.2g}")
    return result


def _iter_probabilities(
    predictor: Predictor, reference: ReferencePredictions, image_count: int
) -> Iterator[list[float]]:
    """Yield the probabilities of the first `image_count` images, in the reference's class order.

    They are looked up by class name, so that a permuted class list fails the check.
    """
    contents = map_in_threads(reference.read_file, range(image_count))
    for path, prediction in zip(reference.paths, predictor.stream(contents), strict=False):
        if prediction.error:
            raise ConvlineError(f"{path} can no longer be read: {prediction.error}")
        yield [prediction.probabilities[name] for name in reference.classes]


def _measure_full_size_agreement(
    predictor: Predictor, reference: ReferencePredictions
) -> FullSizeResult:
    """Pass images to the graph at their original size, and compare predictions with `reference`."""

    def predict_full_size(index: int) -> FloatArray:
        image = open_image(reference.read_file(index))
        decoded = decode_full_size(image, predictor.metadata.input_spec.intensity_range)
        return predictor.run_graph(np.asarray(decoded)[None])[0]

    expected = reference.probabilities[:_MAX_FULL_SIZE_IMAGES]
    threads = min(4, predictor.threads)  # each may need a GB of memory
    actual = np.array(list(map_in_threads(predict_full_size, range(len(expected)), threads)))
    return FullSizeResult(
        images=len(expected), agreement=_compute_agreement(predictor, actual, expected)
    )


def _compute_agreement(predictor: Predictor, actual: FloatArray, expected: FloatArray) -> float:
    """Return the fraction of images for which both probability arrays give the same prediction."""
    actual_labels, expected_labels = (
        predictor.task.predict_targets(probabilities, predictor.metadata.decision_rule)
        for probabilities in (actual, expected)
    )
    return float((actual_labels == expected_labels).reshape(len(actual), -1).all(axis=1).mean())
