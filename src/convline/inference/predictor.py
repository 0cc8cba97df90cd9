"""`Predictor`, which runs a model file for the Python API, the CLI, the server and the check."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import batched, chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from convline.errors import ConvlineError, UnreadableImageError, UsageError
from convline.images import MAX_PIXELS, Pixels
from convline.inference.inputs import ImageInput, MissingFile, TreeFile, decode_input, iter_inputs
from convline.inference.runtime import Session, create_session
from convline.model_metadata import EMBEDDING_NAME, INPUT_NAME, OUTPUT_NAME, ModelMetadata
from convline.parallel import count_usable_cores, map_in_threads
from convline.storage.filesystem import validate_not_lfs_pointer
from convline.tasks import TASKS
from convline.typing import FloatArray


@dataclass(frozen=True)
class Prediction:
    """The prediction for one image. If it could not be read, only `path` and `error` are set.

    Attributes:
        path: The path of the image, or None if it was passed in memory.
        label: The predicted class. None for a multi-label model.
        confidence: The probability of `label`. None for a multi-label model.
        probabilities: The probability of each class.
        unsure: Whether the confidence is below `min_confidence`, or the image is `unfamiliar`.
        error: Why the image could not be read.
        labels: All predicted classes. For a multi-label model, it may be empty.
        unfamiliar: Whether the image is out-of-distribution.
    """

    path: str | None
    label: str | None = None
    confidence: float | None = None
    probabilities: dict[str, float] = field(default_factory=dict)
    unsure: bool = False
    error: str | None = None
    labels: list[str] = field(default_factory=list)
    unfamiliar: bool = False

    def top(self, k: int) -> list[tuple[str, float]]:
        """Return the `k` most probable classes with their probabilities, in descending order."""
        return sorted(self.probabilities.items(), key=lambda item: -item[1])[:k]

    def to_json(self, top_k: int | None = None) -> dict[str, Any]:
        """Return the prediction as JSON values, with the `top_k` classes under `top` if set."""
        values: dict[str, Any] = {"path": self.path}
        if self.error:
            return values | {"error": self.error}
        if self.label is None:
            values["labels"] = self.labels
        else:
            values |= {"label": self.label, "confidence": self.confidence}
        values |= {
            "probabilities": self.probabilities,
            "unsure": self.unsure,
            "unfamiliar": self.unfamiliar,
        }
        if top_k:
            values["top"] = [
                {"label": name, "probability": value} for name, value in self.top(top_k)
            ]
        return values


class Predictor:
    """Classifies images with a convline model file. It is thread-safe.

    It can be pickled, for a process pool. The pickle contains the model, not its path.

    Args:
        model: The path of the ONNX file.
        threads: The number of threads. The default is the number of usable cores.
        batch_size: The number of images per forward pass. The default is 1.
        min_confidence: The confidence below which a prediction is `unsure`. It overrides the
            value in the model file.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        threads: int | None = None,
        batch_size: int | None = None,
        min_confidence: float | None = None,
    ) -> None:
        if min_confidence is not None and not 0 <= min_confidence <= 1:
            raise UsageError(f"`min_confidence` must be in [0, 1], got {min_confidence:g}.")
        path = Path(model).expanduser()
        if not path.is_file():
            raise ConvlineError(f"There is no model file at {path}.")
        self.threads = threads or count_usable_cores()
        self.batch_size = batch_size or 1
        self._model = path.read_bytes()  # kept in memory, since training may replace the file
        validate_not_lfs_pointer(path, self._model)
        try:
            self._session = create_session(self._model, threads=1)
        except MemoryError:
            raise
        except Exception as error:  # onnxruntime's exceptions have no common base class
            raise ConvlineError(f"{path} is not an ONNX model, or it is corrupt.") from error
        self.metadata = ModelMetadata.from_onnx_properties(self._session.properties, path)
        if min_confidence is not None:
            decision_rule = replace(self.metadata.decision_rule, min_confidence=min_confidence)
            self.metadata = replace(self.metadata, decision_rule=decision_rule)
        self.classes = self.metadata.classes
        self.is_portable = self._session.is_portable
        self.task = TASKS[self.metadata.task](self.classes)

    def predict(self, images: Any) -> list[Prediction]:
        """Return a prediction for each image, in input order.

        `images` is a file, directory, zip, glob, bytes, open file, PIL image, array or tensor, or
        an iterable of them. An unreadable image gives a prediction with `error` set.
        """
        inputs = iter_inputs(images)
        first_inputs = list(islice(inputs, 2))
        if len(first_inputs) == 1:
            return self._predict_batch(self._low_latency_session, first_inputs)
        return list(self._stream_predictions(chain(first_inputs, inputs)))

    def stream(self, images: Any) -> Iterator[Prediction]:
        """Yield the predictions of `predict` as they become ready, in constant memory."""
        return self._stream_predictions(iter_inputs(images))

    def embed(self, images: Any) -> FloatArray:
        """Return the float32 features `[image_count, feature_count]` of `images`, in input order.

        `images` is as for `predict`. An unreadable image raises `ConvlineError`.
        """
        if EMBEDDING_NAME not in self._session.output_shapes:
            raise UsageError(
                "This model file has no embedding output. Set export.outputs=[embedding] in its "
                "project, and run `dvc repro`, which does not retrain."
            )

        def decode_image(index: int, image: ImageInput) -> Pixels:
            try:
                return decode_input(image, self.metadata.input_spec, MAX_PIXELS)
            except UnreadableImageError as error:
                name = image.path if isinstance(image, TreeFile | MissingFile) else f"Image {index}"
                raise UnreadableImageError(f"{name}: {error}.") from None

        def embed_batch(batch: Sequence[tuple[int, ImageInput]]) -> FloatArray:
            pixels = np.stack([decode_image(*item) for item in batch])
            return self._session.run([EMBEDDING_NAME], {INPUT_NAME: pixels})[0]

        batches = batched(enumerate(iter_inputs(images)), self.batch_size)
        no_rows = np.empty((0, self._session.output_shapes[EMBEDDING_NAME][1]), np.float32)
        return np.concatenate([no_rows, *map_in_threads(embed_batch, batches, self.threads)])

    def predict_file(self, content: bytes, max_pixels: int = MAX_PIXELS) -> Prediction:
        """Classify one encoded image on the calling thread, or raise UnreadableImageError."""
        pixels = decode_input(content, self.metadata.input_spec, max_pixels)
        return self._build_prediction(None, self.run_graph(pixels[None])[0])

    def run_graph(self, pixels: Pixels) -> FloatArray:
        """Return probabilities `[batch, class_count]` for `pixels` `[batch, height, width, 3]`."""
        return self._session.run([OUTPUT_NAME], {INPUT_NAME: pixels})[0]

    @cached_property
    def _low_latency_session(self) -> Session:
        """A session that uses all threads for one image. Many images take one thread each."""
        if self.threads == 1:
            return self._session
        return create_session(self._model, self.threads)

    def _stream_predictions(self, inputs: Iterator[ImageInput]) -> Iterator[Prediction]:
        predict_batch = partial(self._predict_batch, self._session)
        batches = batched(inputs, self.batch_size)
        return chain.from_iterable(map_in_threads(predict_batch, batches, self.threads))

    def _predict_batch(self, session: Session, images: Sequence[ImageInput]) -> list[Prediction]:
        """Decode `images`, and run the readable ones through `session` as one batch."""
        paths = [
            image.path if isinstance(image, TreeFile | MissingFile) else None for image in images
        ]
        predictions: dict[int, Prediction] = {}
        pixels: dict[int, Pixels] = {}
        for index, image in enumerate(images):
            try:
                pixels[index] = decode_input(image, self.metadata.input_spec, MAX_PIXELS)
            except UnreadableImageError as error:
                predictions[index] = Prediction(paths[index], error=str(error))
        if pixels:
            (outputs,) = session.run([OUTPUT_NAME], {INPUT_NAME: np.stack(list(pixels.values()))})
            for index, probabilities in zip(pixels, outputs, strict=True):
                predictions[index] = self._build_prediction(paths[index], probabilities)
        return [predictions[index] for index in range(len(images))]

    def _build_prediction(self, path: str | None, probabilities: FloatArray) -> Prediction:
        """Apply the decision rule to one image's `probabilities` `[class_count]`."""
        decision_rule = self.metadata.decision_rule
        batch = probabilities[None]
        predicted_targets = self.task.predict_targets(batch, decision_rule)
        labels = list(self.task.decode_targets(predicted_targets)[0].present)
        probability_by_class = dict(zip(self.classes, probabilities.tolist(), strict=True))
        return Prediction(
            path,
            label=None if self.task.is_multi_label else labels[0],
            confidence=None if self.task.is_multi_label else probability_by_class[labels[0]],
            probabilities=probability_by_class,
            unsure=not self.task.detect_confident(batch, predicted_targets, decision_rule)[0],
            labels=labels,
            unfamiliar=bool(self.task.detect_ood(batch, decision_rule)[0]),
        )
