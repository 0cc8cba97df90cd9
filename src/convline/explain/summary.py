"""Measure each layer's output shape, parameter count, multiply-adds and receptive field."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from convline.models.classifier import Branch, Classifier, make_blank_batch
from convline.models.settings import Shape


class LayerSummary(NamedTuple):
    """The measurements of one layer or block, for one image."""

    name: str
    shape: Shape  # of the output
    weights: int  # the number of parameters
    multiply_adds: int
    receptive_field: int | None  # None after global pooling or flattening


@torch.no_grad()
def summarize_layers(network: Classifier) -> list[LayerSummary]:
    """Return a summary of each call of a module of `get_blocks`, in execution order."""
    summaries: list[LayerSummary] = []
    profiler = ForwardProfiler()
    counted_parameters: set[Tensor] = set()  # a shared layer's parameters count only once

    def append_summary(name: str, module: nn.Module, _inputs: object, outputs: object) -> None:
        output = get_first_tensor(outputs)
        if output is None:
            return
        new_parameters = set(module.parameters()) - counted_parameters
        counted_parameters.update(new_parameters)
        summaries.append(
            LayerSummary(
                name,
                tuple(output.shape[1:]),
                sum(parameter.numel() for parameter in new_parameters),
                profiler.multiply_adds - sum(summary.multiply_adds for summary in summaries),
                profiler.receptive_fields.get(output, (None, None))[0],
            )
        )

    with ExitStack() as hooks, profiler:
        hooks.enter_context(network.preprocessing.register_forward_hook(profiler.track_input))
        for name, module in get_blocks(network).items():
            hooks.enter_context(module.register_forward_hook(partial(append_summary, name)))
        network(make_blank_batch(network.preprocessing.size, batch_size=1))
    return summaries


def get_blocks(network: Classifier) -> dict[str, nn.Module]:
    """Return the top-level modules by name, with `Sequential` and `ModuleList` expanded.

    A body's `model` attribute is expanded too, without a prefix, so that a backbone's blocks have
    timm's names. That also applies to a custom network that wraps another.
    """
    wrapped_model = getattr(network.body, "model", None)
    blocks = _expand_containers(wrapped_model) if isinstance(wrapped_model, nn.Module) else {}
    for name, module in _expand_containers(network.body).items():
        if module is not wrapped_model:
            blocks[name] = module
    blocks["classifier" if "head" in blocks else "head"] = network.head
    return {
        name: block for name, block in blocks.items() if not isinstance(block, nn.Identity | Branch)
    }


def get_first_tensor(value: object) -> Tensor | None:
    """Return `value` if it is a tensor, or the first of a sequence, such as HRNet's branches."""
    if isinstance(value, list | tuple) and value:
        return get_first_tensor(value[0])
    return value if isinstance(value, Tensor) else None


def _expand_containers(module: nn.Module, name: str = "") -> dict[str, nn.Module]:
    """Return the children of `module` by dotted name, recursing into containers only."""
    is_container = not name or isinstance(module, nn.Sequential | nn.ModuleList)
    if not (is_container and any(module.children())):
        return {name or "network": module}
    prefix = f"{name}." if name else ""
    return {
        block_name: block
        for child_name, child in module.named_children()
        for block_name, block in _expand_containers(child, prefix + child_name).items()
    }


class ForwardProfiler(TorchFunctionMode):
    """Count multiply-adds and track receptive fields during a forward pass.

    It intercepts tensor operations, not modules, so that skip connections and branches count.
    """

    def __init__(self) -> None:
        super().__init__()
        self.multiply_adds = 0
        # The (receptive field, cumulative stride) of each feature map, in input pixels.
        self.receptive_fields = WeakTensorKeyDictionary()

    def track_input(self, _preprocessing: nn.Module, _inputs: object, images: Tensor) -> None:
        """Measure receptive fields relative to `images`, as a forward hook of `Preprocessing`."""
        self.receptive_fields[images] = (1, 1)

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        output = function(*args, **(kwargs or {}))
        if not isinstance(output, Tensor):
            return output
        operation = function.__name__
        if operation in ("conv2d", "linear"):
            self.multiply_adds += output.numel() * args[1][0].numel()
        input_fields = [
            self.receptive_fields[value]
            for argument in args
            for value in (argument if isinstance(argument, list | tuple) else [argument])
            if isinstance(value, Tensor) and value in self.receptive_fields
        ]
        is_global = operation in ("mean", "amax") or operation.startswith("adaptive")
        if input_fields and output.ndim == 4 and not is_global:
            field, input_stride = max(input_fields)
            kernel_size, stride = _get_kernel_and_stride(operation, args, kwargs or {})
            output_field = field + (kernel_size - 1) * input_stride
            self.receptive_fields[output] = (output_field, input_stride * stride)
        return output


def _get_kernel_and_stride(operation: str, args: Any, kwargs: dict[str, Any]) -> tuple[int, int]:
    """Return the dilated kernel size and the stride of a torch call, along the height."""

    def get_argument(position: int, keyword: str, default: int) -> int:
        value = (args[position] if len(args) > position else kwargs.get(keyword)) or default
        return value if isinstance(value, int) else value[0]

    if operation == "conv2d":
        kernel_size = (args[1].shape[2] - 1) * get_argument(5, "dilation", 1) + 1
        return kernel_size, get_argument(3, "stride", 1)
    if "pool2d" in operation:
        kernel_size = get_argument(1, "kernel_size", 1)
        return kernel_size, get_argument(2, "stride", kernel_size)
    return 1, 1
