"""Scoring a pool of unlabelled images with a model file: predictions, uncertainty, embeddings."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray

from convline.data.image_cache import decode_row, get_digests, get_row_dtypes
from convline.data.manifest import ImageRecord
from convline.errors import UnreadableImageError
from convline.images import Pixels
from convline.inference.runtime import create_session
from convline.model_metadata import INPUT_NAME, LOGITS_NAME, OUTPUT_NAME, ModelMetadata
from convline.storage.arrays import MemmapStore, RowErrors, load_or_compute_rows, map_batches
from convline.storage.cache import DirectoryCache
from convline.storage.files import hash_bytes
from convline.storage.filesystem import FileTree
from convline.tasks import TASKS, Task
from convline.typing import BoolArray, FloatArray, IntArray

BATCH_SIZE = 16
_EMBEDDING_SIZE = 256
_IMAGE_CACHE_ARRAYS = ("thumbnails", "checksums", "shapes")  # those that `PoolScores` keeps


class ModelOutputs(NamedTuple):
    """The outputs of a `PoolScorer`. Each array has one row for each image."""

    predictions: IntArray  # encoded as targets
    confidences: FloatArray
    uncertainties: FloatArray
    is_ood: BoolArray
    embeddings: FloatArray


@dataclass(frozen=True)
class PoolScores:
    """The model's outputs for a pool, with the arrays that duplicate detection needs.

    Pixels are not stored, so a million images take about 2 GB of disk.
    """

    outputs: ModelOutputs
    errors: dict[int, str]  # by row, the reason why the image is unreadable
    thumbnails: Pixels  # this and the next two are as in `ImageCache`
    checksums: NDArray[np.bytes_]
    shapes: IntArray


class PoolScorer:
    """Runs an ONNX model with its logits and penultimate features as extra outputs."""

    def __init__(self, model_bytes: bytes) -> None:
        model = onnx.load_from_string(model_bytes)
        self.model_digest = hash_bytes(model_bytes)
        self.metadata = ModelMetadata.from_onnx_properties(
            {item.key: item.value for item in model.metadata_props}, "model"
        )
        self.task = TASKS[self.metadata.task](self.metadata.classes)
        self._output_names = [OUTPUT_NAME, LOGITS_NAME, _find_feature_name(model.graph)]
        model.graph.output.extend(
            onnx.ValueInfoProto(name=name) for name in sorted(set(self._output_names[1:]))
        )
        self._session = create_session(model.SerializeToString(), threads=1)

    def score_batch(self, pixels: Pixels) -> ModelOutputs:
        """Return the outputs for uint8 `pixels` of shape `[batch, height, width, 3]`."""
        # Each image runs alone, since rounding can depend on the batch size.
        rows = [
            self._session.run(self._output_names, {INPUT_NAME: image[None]}) for image in pixels
        ]
        probabilities, logits, features = map(np.concatenate, zip(*rows, strict=True))
        predictions = self.task.predict_targets(probabilities, self.metadata.decision_rule)
        return ModelOutputs(
            predictions=predictions,
            confidences=self.task.get_confidences(probabilities, predictions).min(axis=1),
            # From the logits, since the probabilities are flattened for an OOD image, and their
            # logit bias penalizes a rare class.
            uncertainties=compute_uncertainty(self.task, logits / self.metadata.temperature),
            is_ood=self.task.detect_ood(probabilities, self.metadata.decision_rule),
            embeddings=project_features(features.reshape(len(pixels), -1)),
        )


def score_pool(
    scorer: PoolScorer, records: list[ImageRecord], tree: FileTree, cache: DirectoryCache
) -> PoolScores:
    """Return the scores of `records`, computing only those that `cache` lacks.

    `records` must have distinct digests, in ascending order.
    """
    input_spec = scorer.metadata.input_spec
    image_dtypes = get_row_dtypes(input_spec)
    example = scorer.score_batch(np.zeros((1, *input_spec.size, 3), np.uint8))
    row_dtypes = {
        name: np.dtype((array.dtype, array.shape[1:])) for name, array in example._asdict().items()
    }
    row_dtypes |= {name: image_dtypes[name] for name in _IMAGE_CACHE_ARRAYS}

    def write_batch(store: MemmapStore, rows: IntArray) -> RowErrors:
        decoded, errors = {}, []
        for row in rows.tolist():
            try:
                decoded[row] = decode_row(tree, records[row].path, records[row].digest, input_spec)
            except UnreadableImageError as error:
                errors.append((row, str(error)))
        if decoded:
            buffers = {
                name: b"".join(image[name] for image in decoded.values()) for name in image_dtypes
            }
            outputs = scorer.score_batch(np.frombuffer(buffers["pixels"], image_dtypes["pixels"]))
            buffers |= {name: array.tobytes() for name, array in outputs._asdict().items()}
            for name in row_dtypes:
                store.write_rows(name, np.array(list(decoded)), buffers[name])
        return errors

    def write_rows(store: MemmapStore, rows: IntArray) -> RowErrors:
        batch_errors = map_batches(
            lambda batch: write_batch(store, batch), rows, BATCH_SIZE, "Scoring unlabelled images"
        )
        return [error for errors in batch_errors for error in errors]

    store = load_or_compute_rows(
        cache, scorer.model_digest, get_digests(records), row_dtypes, write_rows
    )
    return PoolScores(
        ModelOutputs._make(map(store.open_array, ModelOutputs._fields)),
        store.load_errors(),
        *map(store.open_array, _IMAGE_CACHE_ARRAYS),
    )


def compute_uncertainty(task: Task, logits: FloatArray) -> FloatArray:
    """Return `exp(-margin)` for each row of `logits`, which is 1 on a decision boundary."""
    if task.is_multi_label:
        return np.exp(-np.abs(logits).min(axis=1))
    second_highest, highest = np.partition(logits, -2, axis=1)[:, -2:].T
    return np.exp(second_highest - highest)


def project_features(features: FloatArray) -> FloatArray:
    """Return embeddings `[images, 256]` by a random projection, which preserves distances."""
    projection = _make_projection(features.shape[1])
    return np.array([row @ projection for row in features])  # so no row depends on its batch


@cache
def _make_projection(feature_count: int) -> FloatArray:
    return np.random.default_rng(0).standard_normal((feature_count, _EMBEDDING_SIZE), np.float32)


def _find_feature_name(graph: onnx.GraphProto) -> str:
    """Return the name of the last linear layer's input, or of the logits if there is none."""
    producers = {name: node for node in graph.node for name in node.output}
    node = producers.get(LOGITS_NAME)
    while node and node.op_type not in ("Gemm", "MatMul"):
        node = next((producers[name] for name in node.input if name in producers), None)
    return node.input[0] if node else LOGITS_NAME
