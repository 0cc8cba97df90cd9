"""Run a network without training it: device selection, batching, precision and ONNX export."""

import io
import math
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from convline.errors import UsageError
from convline.models.classifier import Preprocessing
from convline.storage.arrays import IndexedArray, map_batches
from convline.typing import FloatArray, IntArray

_OPSET_VERSION = 18  # the first with antialiased Resize
_PIXELS_PER_CPU_BATCH = 210_000  # small enough for the activations to stay in the CPU cache
_PIXELS_PER_GPU_BATCH = 16 * _PIXELS_PER_CPU_BATCH


def select_device(accelerator: str) -> torch.device:
    """Return the device for `accelerator`, which is `auto`, `cpu` or `gpu`.

    `auto` never selects Apple's MPS, whose results may not be reproducible.
    """
    gpu = torch.accelerator.current_accelerator(check_available=True)
    if gpu and gpu.type == "cuda" and accelerator != "cpu":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # deterministic cuBLAS
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    if accelerator != "gpu":
        return torch.device("cpu")
    if gpu and gpu.type == "mps":
        return gpu
    raise UsageError("train.accelerator is gpu, but PyTorch finds no GPU. Set it to auto or cpu.")


def get_inference_batch_size(preprocessing: Preprocessing, device: torch.device) -> int:
    """Return a batch size that takes about the same memory at any image size."""
    image_area = max(math.prod(preprocessing.size), math.prod(preprocessing.inner_size))
    pixel_count = _PIXELS_PER_CPU_BATCH if device.type == "cpu" else _PIXELS_PER_GPU_BATCH
    return max(1, pixel_count // image_area)


def run_on_features(head: nn.Module, features: IndexedArray, image_indices: IntArray) -> FloatArray:
    """Return the outputs of `head` on the cached `features` of `image_indices`, on the CPU."""

    @torch.no_grad()
    def run_batch(batch_indices: IntArray) -> FloatArray:
        return head(torch.from_numpy(features[batch_indices])).numpy()

    outputs = map_batches(run_batch, image_indices, 4096, "Running the head", threads=1)
    return np.concatenate(list(outputs))


@contextmanager
def use_exact_arithmetic(device: torch.device) -> Iterator[int | None]:
    """Disable TF32 and intra-op threads, and yield how many threads may submit batches.

    None means no limit. TF32 results would fail the export check, which runs on a CPU.
    """
    previous_thread_count = torch.get_num_threads()
    previous_precision = torch.get_float32_matmul_precision()
    torch.set_num_threads(1)
    torch.set_float32_matmul_precision("highest")
    try:
        with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
            # On CUDA a second thread loads data while the first waits. On MPS it would abort.
            yield {"cpu": None, "cuda": 2}.get(device.type, 1)
    finally:
        torch.set_num_threads(previous_thread_count)
        torch.set_float32_matmul_precision(previous_precision)


def export_onnx(
    module: nn.Module, example_input: Tensor, input_name: str, output_names: list[str]
) -> bytes:
    """Trace `module` on `example_input`, and return an ONNX model with a dynamic batch size."""
    buffer = io.BytesIO()
    try:
        with warnings.catch_warnings(action="ignore"), _MeanToPoolingMode():
            # The tracing exporter is deprecated, but several times as fast as its successor.
            # pyproject.toml bounds torch at the last release known to have it.
            torch.onnx.export(
                module.eval(),
                (example_input,),
                buffer,  # type: ignore[arg-type]
                dynamo=False,
                opset_version=_OPSET_VERSION,
                input_names=[input_name],
                output_names=output_names,
                dynamic_axes={name: {0: "batch"} for name in [input_name, *output_names]},
            )
    except torch.onnx.OnnxExporterError as error:
        reason = str(error).partition("\n")[0].partition(" Please feel free")[0][:200]
        raise UsageError(
            f"This network cannot be exported to ONNX for an input of shape "
            f"{list(example_input.shape)}. {reason}\nSet data.size to the network's native input "
            "size, often 224, or choose another network."
        ) from error
    return buffer.getvalue()


class _MeanToPoolingMode(TorchFunctionMode):
    """Replace a spatial `Tensor.mean` with global average pooling.

    onnxruntime runs pooling in the memory layout of its convolutions, but not `ReduceMean`.
    """

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        is_mean = function is Tensor.mean and args[0].ndim == 4
        if is_mean and args[1:] == ((2, 3),) and kwargs == {"keepdim": True}:
            return functional.adaptive_avg_pool2d(args[0], 1)
        return function(*args, **(kwargs or {}))
