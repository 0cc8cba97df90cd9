"""Build a network from a `ModelSpec`, and serialize and load its weights."""

import importlib
import sys
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

from convline.errors import UsageError, describe_root_cause
from convline.models.classifier import Classifier, GlobalAvgPool, GlobalMaxPool, Preprocessing
from convline.models.fastnet import build_fastnet
from convline.models.settings import (
    Conv,
    CustomSettings,
    Dense,
    Dropout,
    FastnetSettings,
    Layer,
    LayersSettings,
    ModelSpec,
    Pool,
    PretrainedSettings,
    Shape,
    infer_shapes,
)

_ARGUMENTLESS_LAYERS: dict[str, type[nn.Module]] = {
    "relu": nn.ReLU,
    "flatten": nn.Flatten,
    "global_avg_pool": GlobalAvgPool,
    "global_max_pool": GlobalMaxPool,
}
# The source file and its modification time, for each module imported from a code directory.
_imported_files: dict[str, tuple[Path, int]] = {}


def build_network(
    model_spec: ModelSpec, code_directory: Path, backbone_weights: Path | None = None
) -> Classifier:
    """Return the network of `model_spec`, channels-last and in evaluation mode.

    A custom network is imported from `code_directory`. A timm backbone is loaded from
    `backbone_weights`, or else initialized randomly.
    """
    match model_spec.model:
        case PretrainedSettings() as settings:
            from convline.models.pretrained import build_pretrained  # timm takes seconds to import

            network = build_pretrained(settings, model_spec, backbone_weights)
        case FastnetSettings(width=width):
            network = build_fastnet(float(width), model_spec)
        case LayersSettings(layers=layers):
            body = _build_sequential(layers, model_spec)
            network = Classifier(Preprocessing(model_spec), body, nn.Identity())
        case CustomSettings() as custom_settings:
            body = _build_custom_body(custom_settings, code_directory, model_spec)
            network = Classifier(Preprocessing(model_spec), body, nn.Identity())
    return network.to(memory_format=torch.channels_last).eval()


def serialize_weights(module: nn.Module) -> bytes:
    """Return the `state_dict` of `module` in safetensors format."""
    state = {key: value.cpu().contiguous().clone() for key, value in module.state_dict().items()}
    return safetensors.torch.save(state)


def load_network(model_spec: ModelSpec, weights_path: Path, code_directory: Path) -> Classifier:
    """Return the network of `model_spec` with its trained weights, frozen."""
    network = build_network(model_spec, code_directory)
    network.load_state_dict(safetensors.torch.load_file(weights_path))
    return network.requires_grad_(False)


@contextmanager
def add_import_directory(code_directory: Path) -> Iterator[None]:
    """Make the modules in `code_directory` importable inside the block.

    Modules from an earlier block are imported again if they came from another directory or have
    been edited, as happens when a notebook loads several projects.
    """
    if not all(
        path.is_relative_to(code_directory) and path.exists() and path.stat().st_mtime_ns == mtime
        for path, mtime in _imported_files.values()
    ):
        for name in _imported_files:
            sys.modules.pop(name, None)
        _imported_files.clear()
    importlib.invalidate_caches()
    previous_names = set(sys.modules)
    sys.path.insert(0, str(code_directory))
    try:
        yield
    finally:
        sys.path.remove(str(code_directory))
        for name in sys.modules.keys() - previous_names:
            stem = code_directory.joinpath(*name.split("."))
            for path in filter(Path.is_file, (stem.with_suffix(".py"), stem / "__init__.py")):
                _imported_files[name] = (path, path.stat().st_mtime_ns)


def create_custom_module(
    settings: CustomSettings, code_directory: Path, class_count: int
) -> nn.Module:
    """Return an instance of the user's `module:Class`, in evaluation mode."""
    module_name, class_name = settings.module.split(":")
    try:
        with add_import_directory(code_directory):
            module_class = getattr(importlib.import_module(module_name), class_name)
            return module_class(class_count, **settings.arguments).eval()
    except Exception as error:  # the user's code may raise anything
        raise UsageError(
            f"model.module: {settings.module} failed for {class_count} classes and "
            f"model.arguments={settings.arguments}. {describe_root_cause(error)}."
        ) from error


def _build_custom_body(
    settings: CustomSettings, code_directory: Path, model_spec: ModelSpec
) -> nn.Module:
    """Instantiate the user's network, and validate its output shape on a blank batch."""
    class_count = model_spec.class_count
    body = create_custom_module(settings, code_directory, class_count)
    images = torch.zeros(2, 3, *model_spec.size)
    try:
        with add_import_directory(code_directory), torch.no_grad():
            output_shape = list(body(images).shape)
    except Exception as error:
        raise UsageError(
            f"model.module: {settings.module} failed on an input of shape {list(images.shape)}. "
            f"{describe_root_cause(error)}."
        ) from error
    if output_shape != [len(images), class_count]:
        raise UsageError(f"model.module must return [batch, {class_count}], got {output_shape}.")
    return body


def _build_sequential(layers: list[Layer], model_spec: ModelSpec) -> nn.Module:
    """Return `layers` as an `nn.Sequential`, with child names such as `1 conv`."""
    shapes = infer_shapes(layers, model_spec.size, model_spec.class_count)
    return nn.Sequential(
        OrderedDict(
            (f"{index + 1} {layer.type}", _build_layer(layer, shapes[index], shapes[index + 1]))
            for index, layer in enumerate(layers)
        )
    )


def _build_layer(layer: Layer, input_shape: Shape, output_shape: Shape) -> nn.Module:
    in_channels = input_shape[0]
    match layer:
        case Conv():
            return _build_convolution(layer, in_channels)
        case Pool():
            # Runtimes disagree on a last window that starts past the edge, so `ceil_mode` is set
            # only if the inferred output shape needs it.
            stride = layer.stride or layer.window
            ceil_mode = any(
                (output_shape[axis] - 1) * stride + layer.window > input_shape[axis]
                for axis in (1, 2)
            )
            if layer.type == "max_pool":
                return nn.MaxPool2d(layer.window, stride, ceil_mode=ceil_mode)
            return nn.AvgPool2d(layer.window, stride, ceil_mode=ceil_mode, count_include_pad=False)
        case Dropout():
            return nn.Dropout(layer.rate)
        case Dense():
            return nn.Linear(in_channels, output_shape[0])
    if layer.type == "batch_norm":
        return nn.BatchNorm2d(in_channels) if len(input_shape) > 1 else nn.BatchNorm1d(in_channels)
    return _ARGUMENTLESS_LAYERS[layer.type]()


@torch.no_grad()
def _build_convolution(layer: Conv, in_channels: int) -> nn.Conv2d:
    """Return the convolution of `layer`. Each initial filter applies to the channel mean."""
    convolution = nn.Conv2d(
        in_channels, layer.filters, layer.kernel, layer.stride, layer.padding, bias=not layer.frozen
    )
    for index, matrix in enumerate(layer.initial_filters):
        convolution.weight[index] = torch.tensor(matrix) / in_channels
        if convolution.bias is not None:
            convolution.bias[index] = 0
    return convolution.requires_grad_(not layer.frozen)
