"""fastnet: a small CNN that trains from random weights on small images in a few epochs on a CPU.

The whitening first layer, identity initialization and fixed batch-norm scales follow Jordan,
"94% on CIFAR-10 in 3.29 Seconds on a Single GPU" (arXiv:2404.00498). The layers are narrow where
the feature maps are large, since a CPU is limited by memory bandwidth there.

The second half of each layer's filters are horizontal flips of the first half, so the body is
equivariant to a horizontal flip (group convolutions; Cohen and Welling, arXiv:1602.07576). The
head has separate weights for both halves, so it can still tell left from right.
"""

from collections import OrderedDict

import torch
from torch import Tensor, nn
from torch.nn import functional

from convline.models.classifier import Classifier, GlobalMaxPool, Preprocessing
from convline.models.settings import ModelSpec

_STAGE_CHANNELS = (32, 96, 256, 256)
_PATCH_SIZE = 2
# Each whitened component appears with both signs, so that GELU loses no information.
_WHITENING_CHANNELS = 2 * 3 * _PATCH_SIZE**2


class Residual(nn.Sequential):
    """Add the input of a sequence of layers to its output."""

    def forward(self, feature_maps: Tensor) -> Tensor:
        return feature_maps + super().forward(feature_maps)


class ScaledLinear(nn.Linear):
    """Divide the logits by the fan-in, so that one learning rate suits any width."""

    def __init__(self, feature_count: int, class_count: int) -> None:
        super().__init__(feature_count, class_count, bias=False)
        nn.init.normal_(self.weight)

    def forward(self, features: Tensor) -> Tensor:
        return super().forward(features) / self.in_features


def build_fastnet(width: float, model_spec: ModelSpec) -> Classifier:
    """Return an untrained fastnet, with its channel counts multiplied by `width`."""
    in_channels = _WHITENING_CHANNELS
    map_size = [side - _PATCH_SIZE + 1 for side in model_spec.inner_size]
    whitening = nn.Conv2d(3, in_channels, _PATCH_SIZE, bias=False).requires_grad_(False)
    layers: dict[str, nn.Module] = {"whiten": whitening, "gelu": nn.GELU()}
    stage_count = 4 if max(map_size) > 48 else 3
    for stage, base_channels in enumerate(_STAGE_CHANNELS[:stage_count], start=1):
        out_channels = 8 * max(1, round(width * base_channels / 8))
        # Windows that cover the map exactly treat its left and right edges alike.
        kernel_size = [2 + side % 2 if side > 3 else 1 for side in map_size]
        stride = [min(2, side) for side in kernel_size]
        pool = nn.MaxPool2d((*kernel_size,), (*stride,)) if max(kernel_size) > 1 else None
        layers[f"stage{stage}"] = nn.Sequential(_build_block(in_channels, out_channels, pool))
        if stage > 1:
            layers[f"residual{stage}"] = Residual(_build_block(out_channels, out_channels))
        in_channels = out_channels
        map_size = [side // 2 if side > 3 else side for side in map_size]
    body = nn.Sequential(OrderedDict(layers, pool=GlobalMaxPool()))
    head = ScaledLinear(in_channels, model_spec.class_count)
    return Classifier(Preprocessing(model_spec), body, head)


def flip_filters(filters: Tensor) -> Tensor:
    """Return the horizontal flips of `filters` `[out_channels, in_channels, height, width]`.

    The two halves of the input channels are flips of each other too, so they are swapped.
    """
    return filters.flip(3).roll(filters.shape[1] // 2, dims=1)


def append_flipped_filters(filters: Tensor) -> Tensor:
    return torch.cat([filters, flip_filters(filters)])


@torch.no_grad()
def init_whitening(network: Classifier, pixels: Tensor) -> None:
    """Set the first layer to whiten the patches of `pixels` `[batch, height, width, 3]`."""
    patches = functional.unfold(network.preprocessing(pixels), _PATCH_SIZE)
    patches = patches.transpose(1, 2).flatten(end_dim=1).double()
    left, right = patches[:, 0::2], patches[:, 1::2]
    # A horizontal flip preserves the sum of a patch's two columns, and negates their difference.
    even, odd = _compute_whitening_matrix(left + right), _compute_whitening_matrix(left - right)
    filters = torch.stack([even + odd, even - odd], dim=2).view(-1, 3, _PATCH_SIZE, _PATCH_SIZE)
    filters = torch.cat([filters, -filters]) / 2**0.5
    network.get_parameter("body.whiten.weight").copy_(torch.cat([filters, filters.flip(3)]))


def _compute_whitening_matrix(samples: Tensor) -> Tensor:
    """Return the PCA whitening matrix `[width, width]` of `samples` `[sample_count, width]`."""
    variances, components = torch.linalg.eigh(samples.T @ samples / len(samples))
    # A component without variance, such as colour in greyscale images, is zeroed, not amplified.
    return (components * (variances > 1e-9) / (variances + 1e-3).sqrt()).T


def _build_block(
    in_channels: int, out_channels: int, pool: nn.Module | None = None
) -> OrderedDict[str, nn.Module]:
    """Return the named layers of one block: convolution, `pool`, batch norm and GELU."""
    convolution = nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False)
    unflipped_filters = convolution.weight.data[: out_channels // 2]
    nn.init.dirac_(unflipped_filters[: in_channels // 2])
    convolution.weight.data = append_flipped_filters(unflipped_filters)
    norm = nn.BatchNorm2d(out_channels, momentum=0.4)
    norm.weight.requires_grad_(False)
    # Pooling first leaves a quarter of the values to normalize.
    pooling = {"pool": pool} if pool else {}
    return OrderedDict(conv=convolution, **pooling, norm=norm, gelu=nn.GELU())
