"""The `model` settings, shape inference for `model.layers`, and `ModelSpec`. Needs no torch."""

import json
import math
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from convline.errors import UsageError
from convline.schema import Auto, PositiveCount, Record, Settings

Shape = tuple[int, ...]  # (channels, height, width) for feature maps, (length,) for a vector
Matrix = list[list[float]]

_MAX_WEIGHT_COUNT = 400_000_000  # an ONNX file holds at most 2 GB


def _make_edge_filters(outer_weight: float, centre_weight: float) -> list[Matrix]:
    """Return a 3x3 filter for vertical edges, and its transpose for horizontal ones."""
    vertical = [[-weight, 0, weight] for weight in (outer_weight, centre_weight, outer_weight)]
    return [vertical, [list(column) for column in zip(*vertical, strict=True)]]


_NAMED_FILTERS = {"sobel": _make_edge_filters(1, 2), "scharr": _make_edge_filters(3, 10)}


class Conv(Settings):
    """A convolution in `model.layers`."""

    type: Literal["conv"]
    filters: PositiveCount
    kernel: PositiveCount = 3
    stride: PositiveCount = 1
    padding: Annotated[int, Field(strict=True, ge=0, le=1024)] = 0
    start_from: Literal["sobel", "scharr"] | list[Matrix] | None = None
    frozen: bool = False

    @property
    def initial_filters(self) -> list[Matrix]:
        """The matrices that `start_from` lists or names."""
        if isinstance(self.start_from, str):
            return _NAMED_FILTERS[self.start_from]
        return self.start_from or []

    @model_validator(mode="after")
    def _validate_initial_filters(self) -> Self:
        matrices = self.initial_filters
        if any({len(matrix), *map(len, matrix)} != {self.kernel} for matrix in matrices):
            raise ValueError(f"each filter in start_from must be {self.kernel}x{self.kernel}")
        if len(matrices) > self.filters or (self.frozen and len(matrices) != self.filters):
            raise ValueError(
                f"start_from has {len(matrices)} filters, but filters is {self.filters}"
            )
        return self


class Pool(Settings):
    """A max or average pooling layer in `model.layers`."""

    type: Literal["max_pool", "avg_pool"]
    window: PositiveCount = 2
    stride: PositiveCount | None = None  # None: equal to `window`
    round_up: bool = False


class Dropout(Settings):
    """A dropout layer in `model.layers`."""

    type: Literal["dropout"]
    rate: Annotated[float, Field(ge=0, lt=1)] = 0.5


class Dense(Settings):
    """A fully connected layer in `model.layers`."""

    type: Literal["dense"]
    units: PositiveCount | None = None  # None: one for each class


class ArgumentlessLayer(Settings):
    """A layer in `model.layers` that has no setting but its type."""

    type: Literal["relu", "batch_norm", "flatten", "global_avg_pool", "global_max_pool"]


Layer = Annotated[Conv | Pool | Dropout | Dense | ArgumentlessLayer, Field(discriminator="type")]


def infer_shapes(layers: list[Layer], size: tuple[int, int], class_count: int) -> list[Shape]:
    """Return the shape of an image of `size`, followed by the output shape of each layer.

    Raise `UsageError` if the layers do not form a trainable classifier of `class_count` classes.
    """
    shapes: list[Shape] = [(3, *size)]
    weight_count = 0
    for index, layer in enumerate(layers):
        try:
            shapes.append(_infer_output_shape(layer, shapes[index], class_count))
            if isinstance(layer, Conv | Dense):
                kernel_area = layer.kernel**2 if isinstance(layer, Conv) else 1
                weight_count += shapes[index][0] * shapes[index + 1][0] * kernel_area
            if weight_count > _MAX_WEIGHT_COUNT:
                raise ValueError(f"the network exceeds the limit of {_MAX_WEIGHT_COUNT:,} weights")
        except ValueError as error:
            raise UsageError(
                f"Layer {index + 1} of model.layers ({layer.type}) does not fit its input of "
                f"{format_shape(shapes[index])}: {error}."
            ) from None
    if shapes[-1] != (class_count,):
        raise UsageError(
            f"model.layers has an output of {format_shape(shapes[-1])}, but the data has "
            f"{class_count} classes. End it with {{type: dense}}, after a flatten or a global "
            "pooling."
        )
    if not any(
        isinstance(layer, Dense) or (isinstance(layer, Conv) and not layer.frozen)
        for layer in layers
    ):
        raise UsageError("model.layers has no trainable layer. Add a dense layer.")
    return shapes


def format_shape(shape: Shape) -> str:
    """Return `shape` as height x width x channels, as textbooks write it."""
    return "x".join(map(str, (*shape[1:], shape[0])))


def _infer_output_shape(layer: Layer, input_shape: Shape, class_count: int) -> Shape:
    """Return the output shape of `layer`, or raise `ValueError` if it cannot take this input."""
    if layer.type in ("relu", "batch_norm", "dropout"):
        return input_shape
    if layer.type == "flatten":
        return (math.prod(input_shape),)
    channels, *sides = input_shape
    if isinstance(layer, Dense):
        if sides:
            raise ValueError("it needs a vector, so put a flatten or a global pooling before it")
        return (layer.units or class_count,)
    if not sides:
        raise ValueError("it needs feature maps, so put it before the flatten")
    if isinstance(layer, Conv):
        padded = (side + 2 * layer.padding for side in sides)
        return layer.filters, *(_count_windows(side, layer.kernel, layer.stride) for side in padded)
    if isinstance(layer, Pool):
        stride = layer.stride or layer.window
        return channels, *(
            _count_windows(side, layer.window, stride, layer.round_up) for side in sides
        )
    return (channels,)


def _count_windows(length: int, window: int, stride: int, round_up: bool = False) -> int:
    """Return the number of window positions along an axis. `round_up` counts a partial one too."""
    if window > length:
        raise ValueError(f"its {window}x{window} window is larger than the input")
    step_count, remainder = divmod(length - window, stride)
    has_partial_window = round_up and remainder > 0 and (step_count + 1) * stride < length
    return step_count + 1 + has_partial_window


def _require_json(arguments: dict[str, Any]) -> dict[str, Any]:
    try:
        json.dumps(arguments, allow_nan=False)
    except (TypeError, ValueError):
        raise ValueError(
            f"{arguments} has a value that is not a finite number, string, list or mapping"
        ) from None
    return arguments


Arguments = Annotated[dict[str, Any], AfterValidator(_require_json)]  # keyword arguments


def forbid_arguments(replacements: Mapping[str, str | None]) -> AfterValidator:
    """Return a validator that rejects the keys of `replacements`, and suggests their values."""

    def validate_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
        for name in arguments:
            if name in replacements:
                remedy = f"Use {replacements[name]} instead" if replacements[name] else "Remove it"
                raise ValueError(f"convline sets the argument {name} itself. {remedy}")
        return arguments

    return AfterValidator(validate_arguments)


def _require_format(pattern: str, description: str) -> AfterValidator:
    """Return a validator for strings that match `pattern`. Its error gives `description`."""

    def validate_format(value: str) -> str:
        if not re.fullmatch(pattern, value):
            raise ValueError(f"{value!r} is not {description}")
        return value

    return AfterValidator(validate_format)


_TimmName = Annotated[
    str, _require_format(r"[\w./-]+", "the name of a timm model, such as resnet18.tv_in1k")
]
_WeightsPath = Annotated[
    str,
    _require_format(
        r".*\.safetensors",
        "a .safetensors file. PyTorch's own format can run code when it is loaded, so convert "
        "the weights with safetensors.torch.save_file",
    ),
]
_RESERVED_TIMM_ARGUMENTS = {
    "model_name": "model.name",
    **dict.fromkeys(("pretrained", "checkpoint_path", "cache_dir"), "model.weights"),
    **dict.fromkeys(("pretrained_cfg", "pretrained_cfg_overlay"), "model.weights"),
    **dict.fromkeys(("num_classes", "in_chans", "features_only")),
}
_ClassReference = Annotated[
    str, _require_format(r"[\w.]+:\w+", "of the form module:Class, such as network:Network")
]


class PretrainedSettings(Settings):
    """A timm backbone with a linear head."""

    family: Literal["auto", "pretrained"]
    name: _TimmName
    weights: _WeightsPath | None
    depths: Literal["auto", "last", "several"] = "auto"
    arguments: Annotated[Arguments, forbid_arguments(_RESERVED_TIMM_ARGUMENTS)] = Field(
        default_factory=dict
    )

    def __hash__(self) -> int:
        return hash(self.model_dump_json())  # `arguments` is not hashable


class FastnetSettings(Settings):
    """fastnet, with a multiplier for its channel counts."""

    family: Literal["fastnet"]
    width: Annotated[float, Field(ge=0.125, le=8)] | Auto


class LayersSettings(Settings):
    """A sequential network that is listed layer by layer."""

    family: Literal["layers"]
    default_size: PositiveCount
    layers: Annotated[list[Layer], Field(min_length=1, max_length=1000)]


class CustomSettings(Settings):
    """The user's `nn.Module`, referenced as `module:Class`."""

    family: Literal["custom"]
    module: _ClassReference
    arguments: Arguments = Field(default_factory=dict)


ModelSettings = Annotated[
    PretrainedSettings | FastnetSettings | LayersSettings | CustomSettings,
    Field(discriminator="family"),
]


class ModelSpec(Record):
    """Everything needed to rebuild a network, with every `auto` resolved."""

    model: ModelSettings
    class_count: int
    size: tuple[int, int]  # the height and width of the input images
    inner_size: tuple[int, int]  # the height and width to which `Preprocessing` resizes them
