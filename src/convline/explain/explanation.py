"""Explain one prediction: the output of each layer, with a description for learners."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from convline.console import pluralize
from convline.explain.activations import (
    REPEATED_CALL_SUFFIX,
    LogitTerms,
    compute_feature_maps,
    compute_grad_cam,
    compute_logit_terms,
    get_first_filters,
    get_traced_layers,
)
from convline.images import Pixels, Size
from convline.model_metadata import DecisionRule
from convline.models.classifier import (
    ChannelStatistics,
    Classifier,
    GlobalAvgPool,
    GlobalMaxPool,
    LinearHead,
)
from convline.models.fastnet import Residual
from convline.ood.attenuation import attenuate_probabilities
from convline.ood.detector import ClassifierWithFeatures, MahalanobisDetector
from convline.tasks import Task
from convline.typing import FloatArray

_HEATMAP_SIDE = 224
_MAX_HEATMAPS = 7

_NONLINEARITY = "Without such a nonlinearity, all the layers together could do no more than one."
_DESCRIPTIONS_BY_TYPE: dict[type[nn.Module], str] = {
    GlobalAvgPool: "Each feature map becomes one number, its mean: how much of its pattern there "
    "is, wherever it is.",
    GlobalMaxPool: "Each feature map becomes one number, its maximum: whether its pattern is "
    "anywhere in the image.",
    Residual: "A skip connection adds this block's input to its output, so that it only has to "
    "learn a correction.",
    ChannelStatistics: "A direct path to the head: the mean and standard deviation of each feature "
    "map of an earlier stage, where small details have not been pooled away yet.",
    LinearHead: "The features are centred and scaled. Their weighted sum, with separate weights "
    "for each class, is that class's logit.",
}
# By lower-case class name, since timm and users define classes of these names too.
_DESCRIPTIONS_BY_NAME = {
    "relu6": f"Negative values become zero, and those above 6 become 6. {_NONLINEARITY}",
    "relu": f"Negative values become zero. {_NONLINEARITY}",
    **dict.fromkeys(
        ("gelu", "silu", "swish", "hardswish", "mish", "leakyrelu", "elu"),
        f"Negative values are pushed towards zero, and large ones pass. {_NONLINEARITY}",
    ),
    "dropout": "In training this zeroes values at random, so that the network relies on no single "
    "one. In inference it changes nothing.",
    "flatten": "All the values are laid out in one vector. None is changed.",
}


class LayerDescription(NamedTuple):
    """What a layer does, in a sentence or two."""

    text: str
    mixes_channels: bool = False  # if False, each output channel comes from the same input channel
    is_block: bool = False


@dataclass(frozen=True)
class Explanation:
    """The intermediate values of one prediction. Logits and probabilities are `[class_count]`."""

    pixels: Pixels
    inner_size: Size  # the height and width to which the network resizes `pixels`
    first_filters: FloatArray | None
    layers: dict[str, tuple[LayerDescription, FloatArray]]  # with each layer's output, by name
    task: Task
    logits: FloatArray
    calibrated_logits: FloatArray
    probabilities: FloatArray
    output_probabilities: FloatArray  # as the model file gives them: attenuated for an OOD image
    predicted_indices: list[int]  # the predicted classes, most probable first
    is_ood: bool
    heatmaps: dict[int, FloatArray]  # for the predicted classes, or else for the most probable one
    logit_terms: LogitTerms | None  # for the first class of `heatmaps`


def explain_image(
    network: Classifier,
    ood_detector: MahalanobisDetector,
    pixels: Pixels,
    *,
    task: Task,
    temperature: float,
    logit_bias: list[float] | None,
    decision_rule: DecisionRule,
) -> Explanation:
    """Classify `pixels` `[height, width, 3]` as the model file does, and return every step."""
    outputs = ClassifierWithFeatures(network, ood_detector)(torch.tensor(pixels)[None])
    logits, distances = (output.numpy() for output in outputs)
    calibrated_logits = logits / temperature + np.array(logit_bias or 0)
    probabilities = task.compute_probabilities(calibrated_logits)
    attenuated = attenuate_probabilities(task, probabilities, distances, decision_rule)
    (label,) = task.decode_targets(task.predict_targets(attenuated, decision_rule))
    predicted_indices = sorted(
        task.get_class_indices(label.present), key=lambda index: -probabilities[0, index]
    )
    explained_indices = predicted_indices[:_MAX_HEATMAPS] or [int(probabilities.argmax())]
    modules = get_traced_layers(network)
    return Explanation(
        pixels=pixels,
        inner_size=network.preprocessing.inner_size,
        first_filters=get_first_filters(network),
        layers={
            name: (describe_layer(modules[name.rstrip(REPEATED_CALL_SUFFIX)]), output)
            for name, output in compute_feature_maps(network, pixels).items()
        },
        task=task,
        logits=logits[0],
        calibrated_logits=calibrated_logits[0],
        probabilities=probabilities[0],
        output_probabilities=attenuated[0],
        predicted_indices=predicted_indices,
        is_ood=bool(distances > 1),
        heatmaps={
            index: compute_grad_cam(
                network, pixels, index, _HEATMAP_SIDE, is_multi_label=task.is_multi_label
            )
            for index in explained_indices
        },
        logit_terms=compute_logit_terms(network, pixels, explained_indices[0]),
    )


def describe_layer(module: nn.Module) -> LayerDescription:
    """Return the description of any layer or block, including timm's and the user's."""
    match module:
        case nn.Conv2d():
            return LayerDescription(
                _describe_convolution(module), mixes_channels=module.groups != module.out_channels
            )
        case nn.Linear():
            return LayerDescription(
                f"Each of {module.out_features:,} units computes a weighted sum of all "
                f"{module.in_features:,} inputs, with separate weights."
            )
        case nn.MaxPool2d() | nn.AvgPool2d():
            reduction = "maximum" if isinstance(module, nn.MaxPool2d) else "mean"
            return LayerDescription(
                f"Each {_format_kernel_size(module.kernel_size)} window keeps only its "
                f"{reduction}. The maps shrink, and a pattern's exact position matters less."
            )
        case nn.AdaptiveMaxPool2d(output_size=1 | (1, 1)):
            return describe_layer(GlobalMaxPool())
        case nn.AdaptiveAvgPool2d(output_size=1 | (1, 1)):
            return describe_layer(GlobalAvgPool())
    class_name = type(module).__name__
    if class_name == "SelectAdaptivePool2d":  # timm's wrapper
        return describe_layer(module.get_submodule("pool"))
    if "Norm" in class_name and hasattr(module, "weight"):
        text = "Values are shifted and scaled into a stable range, which makes training easier."
        activation = getattr(module, "act", nn.Identity())  # as in timm's BatchNormAct2d
        if not isinstance(activation, nn.Identity):
            text += f" {describe_layer(activation).text}"
        return LayerDescription(text)
    text = _DESCRIPTIONS_BY_TYPE.get(
        type(module), _DESCRIPTIONS_BY_NAME.get(class_name.lower(), "")
    )
    if text:
        return LayerDescription(text)
    if any(module.children()):
        return LayerDescription(_describe_block(module), mixes_channels=True, is_block=True)
    return LayerDescription(f"A layer of type {class_name}.", mixes_channels=True)


def _describe_convolution(layer: nn.Conv2d) -> str:
    filters = pluralize(layer.out_channels, "filter")
    if layer.kernel_size == (1, 1):
        return f"A 1x1 convolution: each of {filters} mixes the channels at one position."
    text = (
        f"A convolution with {filters}, each {_format_kernel_size(layer.kernel_size)} across "
        f"{pluralize(layer.in_channels // layer.groups, 'channel')}. A filter slides over its "
        "input and makes one feature map, which is large where the input looks like the filter."
    )
    stride = max(layer.stride)
    return f"{text} Its stride is {stride}, so the maps shrink." if stride > 1 else text


def _describe_block(block: nn.Module) -> str:
    convolutions = [module for module in block.modules() if isinstance(module, nn.Conv2d)]
    if not convolutions:
        return " ".join(
            describe_layer(layer).text
            for layer in block.children()
            if type(layer) is not nn.Identity
        )
    text = (
        f"A block of {pluralize(len(convolutions), 'convolution')}, which combines the patterns "
        "found so far into new ones."
    )
    if any(layer.groups == layer.in_channels > 1 for layer in convolutions):
        text += " To save work, depthwise filters see one channel each, and 1x1 filters mix them."
    if any(max(layer.stride) > 1 for layer in convolutions):
        text += " Its stride shrinks the maps, so each value sees more of the image."
    if getattr(block, "has_skip", False):  # as in timm's inverted residual blocks
        text += f" {_DESCRIPTIONS_BY_TYPE[Residual]}"
    return text


def _format_kernel_size(kernel_size: Any) -> str:
    height, width = (kernel_size, kernel_size) if isinstance(kernel_size, int) else kernel_size
    return f"{height}x{width}"
