"""Measure how far an image's features are from those of the training images.

The score is the Mahalanobis distance of L2-normalized features (Müller and Hein, 2025) under one
Gaussian with a low-rank covariance. Its principal components span the class means, so a mean for
each class would add nothing.
"""

import math
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple, Self

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional

from convline.model_metadata import DISTANCE_NAME, LOGITS_NAME, RESIZED_NAME
from convline.models.build import serialize_weights
from convline.models.classifier import ChannelStatistics, Classifier, make_blank_batch
from convline.models.forward import export_onnx
from convline.storage.files import write_bytes

_MAX_HOOKED_CONVOLUTIONS = 6
_MAX_LAYER_WIDTH = 4096
_EPSILON = 1e-12
# The square root is steep near zero, where it would amplify rounding differences between runtimes.
_SQRT_EPSILON = 3e-3

# What the forward hooks collect during one forward pass. Each thread has a separate list.
_hooked_features: ContextVar[list[Tensor]] = ContextVar("hooked_features")


class MahalanobisDetector(nn.Module):
    """Map features `[batch, width]` to squared Mahalanobis distances `[batch, 1]`.

    Sums and broadcasts are written as matrix products, which every ONNX runtime supports. The
    buffers' names are the keys of the stored file.
    """

    parts: Tensor  # [group_count, width]: a 0/1 mask of each separately normalized feature group
    mean: Tensor  # [width]
    scale: Tensor  # [width]
    directions: Tensor  # [rank, width]: principal components, scaled so that `forward` whitens
    weights: Tensor  # [width, 1]: the weight of each squared, whitened feature

    def __init__(self, **buffers: Tensor) -> None:
        super().__init__()
        for name, value in buffers.items():
            self.register_buffer(name, value.float().contiguous())

    @classmethod
    def fit(cls, features: Tensor, widths: list[int], rank: int) -> Self:
        """Fit to `features` `[image_count, sum(widths)]`, with at most `rank` components.

        `widths` are the sizes of the feature groups, each of which is L2-normalized separately.
        """
        group_masks = torch.block_diag(*(torch.ones(1, width) for width in widths))
        normalized = _normalize_groups(features, group_masks).double()
        image_count, width = normalized.shape
        mean, std = normalized.mean(dim=0), normalized.std(dim=0, correction=0)
        # Add `mean(std) / 4`, so that low-variance channels are not amplified.
        scale = 1 / (std + std.mean() / 4 + 1e-4)
        standardized = (normalized - mean) * scale
        rank = max(1, min(rank, image_count // 3, width // 2))
        # The Gram matrix is smaller than the covariance, since images are fewer than features.
        eigenvalues, eigenvectors = torch.linalg.eigh(standardized @ standardized.T)
        residual_variance = eigenvalues[:-rank].sum().clamp(min=_EPSILON) / max(1, width - rank)
        top_variances = eigenvalues[-rank:].clamp(min=residual_variance)
        factors = ((1 - (residual_variance / top_variances).sqrt()) / top_variances).sqrt()
        directions = factors[:, None] * (eigenvectors[:, -rank:].T @ standardized)
        weights = torch.ones(width, 1) / width
        return cls(
            parts=group_masks, mean=mean, scale=scale, directions=directions, weights=weights
        )

    def forward(self, features: Tensor) -> Tensor:
        standardized = (_normalize_groups(features, self.parts) - self.mean) * self.scale
        whitened = standardized - _project_rows(standardized, self.directions)
        return (whitened * whitened) @ self.weights

    def save(self, path: Path) -> None:
        write_bytes(path, serialize_weights(self))

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls(**safetensors.torch.load_file(path))


def _normalize_groups(features: Tensor, group_masks: Tensor) -> Tensor:
    """Return `features` with each group of columns scaled to an L2 norm of 1."""
    return features / (_project_rows(features * features, group_masks) + _EPSILON).sqrt()


def _project_rows(rows: Tensor, basis: Tensor) -> Tensor:
    """Return `rows @ basis.T @ basis`. Without the zero bias, ONNX would store `basis` twice."""
    return functional.linear(rows, basis, torch.zeros(len(basis)).to(basis)) @ basis


class ForwardOutputs(NamedTuple):
    """The result of `ClassifierWithFeatures.forward_features`."""

    head_input: Tensor  # [batch, feature_count]: the input of the classifier's head
    logits: Tensor  # [batch, class_count]
    features: Tensor  # [batch, sum(widths)]: the input of the detector
    widths: list[int]  # of the feature groups: one for each layer, or one for a whole backbone


class ClassifierWithFeatures(Classifier):
    """Map pixels to logits and the distances of `ood_detector`, or, without one, its features.

    A trained network's last layer encodes little but its classes, so the features come from a
    backbone's last stages, or from layers at all depths of any other network.
    """

    def __init__(self, network: Classifier, ood_detector: nn.Module | None = None) -> None:
        super().__init__(network.preprocessing, network.body, network.head)
        self.ood_detector = ood_detector or nn.Identity()
        self.stages = _get_last_stages(network)
        hook = _collect_output_statistics if self.stages else _collect_pooled_input
        for layer in self.stages or _select_feature_layers(network):
            if hook not in layer._forward_hooks.values():  # wrappers share the network's layers
                layer.register_forward_hook(hook)

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        outputs = self.forward_features(pixels)
        return outputs.logits, self.ood_detector(outputs.features)

    def forward_features(self, pixels: Tensor) -> ForwardOutputs:
        """Run the network once on `pixels` `[batch, height, width, 3]`, collecting features."""
        collected: list[Tensor] = []
        token = _hooked_features.set(collected)
        try:
            head_input = self.body(self.preprocessing(pixels))
            logits = self.head(head_input)
        finally:
            _hooked_features.reset(token)
        groups = [group for group in collected if len(group) == len(logits)] or [logits]
        features = torch.cat(groups, dim=1) if len(groups) > 1 else groups[0]
        widths = [group.shape[1] for group in ([features] if self.stages else groups)]
        # A signed square root keeps a few large activations from dominating the distance.
        compressed = features / (features.abs() + _SQRT_EPSILON).sqrt()
        return ForwardOutputs(head_input, logits, compressed, widths)


def export_network(network: Classifier, ood_detector: MahalanobisDetector | None = None) -> bytes:
    """Return an ONNX model from resized pixels to logits, and to the distances of any detector."""
    module = ClassifierWithFeatures(network, ood_detector) if ood_detector else network
    output_names = [LOGITS_NAME, DISTANCE_NAME] if ood_detector else [LOGITS_NAME]
    example_input = make_blank_batch(network.preprocessing.size)
    return export_onnx(module, example_input, RESIZED_NAME, output_names)


def _get_last_stages(network: Classifier) -> list[nn.Module]:
    """Return the last two stages of the timm backbone, if there is one.

    Earlier stages are sensitive to lighting, and slower to pool.
    """
    timm_model = network.get_backbone()
    if timm_model is None:
        return []
    modules = dict(timm_model.named_modules())
    names = [stage["module"] for stage in getattr(timm_model, "feature_info", [])][-2:]
    return [modules[name] for name in names if name and name in modules]


def _select_feature_layers(network: Classifier) -> list[nn.Module]:
    """Return evenly spaced convolutions, excluding the first, and the last linear layer."""
    convolutions = [
        module
        for module in network.modules()
        if isinstance(module, nn.Conv2d) and module.in_channels <= _MAX_LAYER_WIDTH
    ][1:]
    step = math.ceil(len(convolutions) / _MAX_HOOKED_CONVOLUTIONS) or 1
    last_linear = [module for module in network.modules() if isinstance(module, nn.Linear)][-1:]
    return [
        *convolutions[::step],
        *(layer for layer in last_linear if layer.in_features <= _MAX_LAYER_WIDTH),
    ]


def _collect_output_statistics(_module: nn.Module, _inputs: object, output: object) -> None:
    """Collect the channel statistics of a stage's output, as a forward hook."""
    collected = _hooked_features.get(None)
    if collected is not None and isinstance(output, Tensor) and output.ndim == 4:
        collected.append(ChannelStatistics().eval().forward(output))


def _collect_pooled_input(_module: nn.Module, inputs: tuple[Tensor, ...], _output: object) -> None:
    """Collect a layer's input, averaged over its height and width, as a forward hook."""
    collected = _hooked_features.get(None)
    if collected is None or not inputs:
        return
    if inputs[0].ndim == 4:
        collected.append(functional.adaptive_avg_pool2d(inputs[0], 1).flatten(1))
    elif inputs[0].ndim == 2:
        collected.append(inputs[0])
