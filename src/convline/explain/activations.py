"""Inspect one forward pass: feature maps, Grad-CAM, and the terms of a logit."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from convline.explain.summary import ForwardProfiler, get_blocks, get_first_tensor
from convline.images import Pixels
from convline.models.classifier import Classifier
from convline.models.fastnet import Residual
from convline.typing import FloatArray

REPEATED_CALL_SUFFIX = "'"  # appended to a layer's name for each further call of that layer
_MAX_TRACED_LAYERS = 40  # a deeper network is traced by block


class _ModuleCall(NamedTuple):
    module: nn.Module
    input: Tensor
    output: Tensor


class LogitTerms(NamedTuple):
    """The vectors `[feature_count]` whose dot product, plus a bias, is one class's logit."""

    features: FloatArray
    weights: FloatArray


@contextmanager
def _record_calls(
    modules: Iterable[nn.Module], clone_outputs: bool = False
) -> Iterator[list[_ModuleCall]]:
    """Yield a list that receives each call of `modules`, in the order in which they return.

    Without `clone_outputs`, a later in-place operation may overwrite a recorded output.
    """
    calls: list[_ModuleCall] = []

    def append_call(module: nn.Module, inputs: tuple[object, ...], outputs: object) -> None:
        first_input, output = get_first_tensor(inputs), get_first_tensor(outputs)
        if first_input is not None and output is not None:
            calls.append(
                _ModuleCall(module, first_input, output.clone() if clone_outputs else output)
            )

    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_hook(append_call))
        yield calls


def get_traced_layers(network: Classifier) -> dict[str, nn.Module]:
    """Return each layer of a small network, or each block of a deep one, by name."""
    blocks = get_blocks(network)
    if sum(not any(module.children()) for module in network.modules()) > _MAX_TRACED_LAYERS:
        return blocks
    layers = {
        name: module
        for prefix, block in blocks.items()
        for name, module in block.named_modules(prefix=prefix)
        if type(module) is not nn.Identity
    }
    return layers | {
        name: module
        for name, module in network.body.named_modules()
        if isinstance(module, Residual)
    }


@torch.no_grad()
def compute_feature_maps(network: Classifier, pixels: Pixels) -> dict[str, FloatArray]:
    """Return the output of each traced layer for `pixels` `[height, width, 3]`, by layer name.

    Each is `[channels, height, width]`, or else flattened to a vector.
    """
    names = {module: name for name, module in get_traced_layers(network).items()}
    with _record_calls(names, clone_outputs=True) as calls:
        network(torch.tensor(pixels)[None])
    outputs: dict[str, FloatArray] = {}
    for previous, (module, _, output) in zip([None, *calls], calls, strict=False):
        descendants = list(module.modules())[1:]
        if previous and previous.module in descendants and torch.equal(output, previous.output):
            continue  # a container that returns its last child's output
        name = names[module]
        while name in outputs:
            name += REPEATED_CALL_SUFFIX
        outputs[name] = (output[0] if _is_feature_map(output) else output.flatten()).numpy()
    return outputs


@torch.enable_grad()
def compute_grad_cam(
    network: Classifier,
    pixels: Pixels,
    class_index: int,
    side: int,
    *,
    is_multi_label: bool = False,
) -> FloatArray:
    """Return the Grad-CAM heatmap of a class in [0, 1] (Selvaraju et al., 2017).

    It has the aspect ratio of `pixels` `[height, width, 3]`, with a longer side of `side`. Softmax
    is shift-invariant, so the single-label target is the logit minus the mean logit.
    """
    branches = network.get_depth_branches()
    profiler = ForwardProfiler()
    with network.preprocessing.register_forward_hook(profiler.track_input), profiler:
        logits, calls = _run_with_gradients(network, pixels, branches or network.modules())
    outputs = [call.output for call in calls if _is_feature_map(call.output)]
    target_maps = outputs if branches else outputs[-1:]
    score = logits[class_index] if is_multi_label else logits[class_index] - logits.mean()
    size = [max(1, round(side * length / max(pixels.shape[:2]))) for length in pixels.shape[:2]]
    inner_size = network.preprocessing.inner_size
    heatmap = torch.zeros(size)
    for maps, gradient in zip(target_maps, torch.autograd.grad(score, target_maps), strict=True):
        # Convolutions without padding leave a border of the image that the maps do not cover.
        _, stride = profiler.receptive_fields.get(maps, (None, inner_size[0]))
        border = max(0, inner_size[0] - stride * maps.shape[2])
        coverage = [max(0.1, 1 - border / length) for length in inner_size]
        if branches:
            # The gradient of a standard deviation is proportional to the centred activation, so
            # centring makes the product each position's contribution to the variance.
            maps = maps - maps.mean(dim=(2, 3), keepdim=True)
        # An element-wise product stays faithful after a flatten or a max pool (HiResCAM).
        attribution = (gradient * maps).sum(dim=1, keepdim=True).detach()
        # Scale to a density, so that maps of different resolutions can be added.
        heatmap += _resize_attribution(attribution * attribution.numel(), size, coverage)
    return (heatmap.relu() / heatmap.max().clamp(min=1e-12)).numpy()


@torch.enable_grad()
def compute_logit_terms(network: Classifier, pixels: Pixels, class_index: int) -> LogitTerms | None:
    """Return the terms of a class's logit, or None if the last layer is not linear."""
    leaf_modules = (
        module
        for module in network.modules()
        if not any(module.children()) and type(module) is not nn.Identity
    )
    logits, calls = _run_with_gradients(network, pixels, leaf_modules)
    last_layer, features, _ = calls[-1]
    if not isinstance(last_layer, nn.Linear) or features.ndim != 2:
        return None
    (weights,) = torch.autograd.grad(logits[class_index], features)
    return LogitTerms(features[0].detach().numpy(), weights[0].numpy())


def get_first_filters(network: Classifier) -> FloatArray | None:
    """Return the weights `[filter_count, 3, height, width]` of the first RGB convolution."""
    for module in network.modules():
        if isinstance(module, nn.Conv2d) and module.weight.shape[1] == 3:
            return module.weight.detach().numpy()
    return None


def _run_with_gradients(
    network: Classifier, pixels: Pixels, modules: Iterable[nn.Module]
) -> tuple[Tensor, list[_ModuleCall]]:
    """Return the logits `[class_count]` of one image, and the recorded calls of `modules`."""
    with _record_calls(modules) as calls:
        return network(torch.tensor(pixels)[None].float().requires_grad_())[0], calls


def _resize_attribution(attribution: Tensor, size: list[int], coverage: list[float]) -> Tensor:
    """Resize `attribution` `[1, 1, height, width]` to a heatmap of `size`.

    It spans the central `coverage` fractions of the height and width, and fades to 0 outside them.
    """
    if min(coverage) == 1:
        return functional.interpolate(attribution, size, mode="bilinear", antialias=True)[0, 0]
    rows, columns = (
        (2 * (torch.arange(length) + 0.5) / length - 1) / fraction
        for length, fraction in zip(size, coverage, strict=True)
    )
    grid = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), dim=-1)
    return functional.grid_sample(attribution, grid[None], align_corners=False)[0, 0]


def _is_feature_map(tensor: Tensor) -> bool:
    return tensor.ndim == 4 and min(tensor.shape[2:]) > 1
