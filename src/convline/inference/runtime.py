"""Inference sessions and graph simplification with onnxruntime."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from convline.model_metadata import INPUT_NAME

_CPU_PROVIDER = "CPUExecutionProvider"
_LOG_LEVEL_FATAL = 4  # errors are raised as exceptions, so they need not be logged too


class Session:
    """An onnxruntime session that runs standard and portable model files on the same input."""

    def __init__(self, model: bytes, threads: int) -> None:
        self._arguments = (model, threads)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = _LOG_LEVEL_FATAL
        # Without this, an idle session's threads spin and starve the decoding of the next image.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = onnxruntime.InferenceSession(model, options, providers=[_CPU_PROVIDER])
        input_types = {value.name: value.type for value in self._session.get_inputs()}
        self.is_portable = input_types == {INPUT_NAME: "tensor(float)"}
        self.output_shapes = {value.name: value.shape for value in self._session.get_outputs()}
        self.properties: dict[str, str] = self._session.get_modelmeta().custom_metadata_map

    def __reduce__(self) -> tuple[type["Session"], tuple[bytes, int]]:
        """Pickle the constructor's arguments, since onnxruntime cannot restore all options."""
        return Session, self._arguments

    def run(
        self, output_names: Sequence[str] | None, inputs: Mapping[str, NDArray[Any]]
    ) -> list[NDArray[Any]]:
        """Return the outputs `output_names` (None: all of them) for `inputs`.

        For a portable file, a uint8 NHWC batch is converted to float32 NCHW, and run one image at
        a time.
        """
        if not self.is_portable:
            return self._session.run(output_names, inputs)
        batch = inputs[INPUT_NAME].transpose(0, 3, 1, 2).astype(np.float32, order="C")
        results = [self._session.run(output_names, {INPUT_NAME: image[None]}) for image in batch]
        return [np.concatenate(outputs) for outputs in zip(*results, strict=True)]


def create_session(model: bytes, threads: int) -> Session:
    """Return a thread-safe session for the serialized `model`, with `threads` intra-op threads.

    For throughput, call a single-threaded session from several Python threads.
    """
    return Session(model, threads)


def simplify_graph(model: bytes) -> bytes:
    """Return `model` with constants folded and redundant nodes removed, in standard operators."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _LOG_LEVEL_FATAL
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    with tempfile.TemporaryDirectory() as temporary_directory:
        output_path = Path(temporary_directory, "model.onnx")
        options.optimized_model_filepath = str(output_path)
        onnxruntime.InferenceSession(model, options, providers=[_CPU_PROVIDER])
        return output_path.read_bytes()
