"""The `Classifier` that wraps every network, and the layers that model families share."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from convline.images import Size
from convline.models.settings import ModelSpec

# The square root is steep near zero, where it would amplify rounding differences between runtimes.
_VARIANCE_EPSILON = 1e-3


class Preprocessing(nn.Module):
    """Normalize pixels, and resize them from the spec's `size` to its `inner_size`.

    The input is `[batch, height, width, 3]` in [0, 255]. The output is `[batch, 3, *inner_size]`.
    """

    scale: Tensor
    offset: Tensor

    def __init__(
        self,
        model_spec: ModelSpec,
        mean: Sequence[float] = (0.5, 0.5, 0.5),
        std: Sequence[float] = (0.25, 0.25, 0.25),
    ) -> None:
        super().__init__()
        self.size = model_spec.size
        self.inner_size = model_spec.inner_size
        channel_std = torch.tensor(std).view(3, 1, 1)
        self.register_buffer("scale", 1 / (255 * channel_std))
        self.register_buffer("offset", -torch.tensor(mean).view(3, 1, 1) / channel_std)

    def forward(self, pixels: Tensor) -> Tensor:
        # The permutation copies nothing: it leaves the batch channels-last, the fastest layout.
        images = pixels.permute(0, 3, 1, 2).float() * self.scale + self.offset
        downscale_factor = max(self.size) // max(self.inner_size)
        if downscale_factor > 1:  # bilinear interpolation alone would alias
            images = functional.avg_pool2d(images, downscale_factor, ceil_mode=True)
        if self.size == self.inner_size:
            return images
        return functional.interpolate(images, self.inner_size, mode="bilinear")


class BackboneBody(nn.Module):
    """The base of a body that wraps a timm model. It can be imported without timm."""

    model: nn.Module


class Classifier(nn.Module):
    """Map pixels `[batch, height, width, 3]` to logits `[batch, class_count]`."""

    def __init__(self, preprocessing: Preprocessing, body: nn.Module, head: nn.Module) -> None:
        super().__init__()
        self.preprocessing = preprocessing
        self.body = body
        self.head = head

    def forward(self, pixels: Tensor) -> Tensor:
        return self.head(self.body(self.preprocessing(pixels)))

    def get_backbone(self) -> nn.Module | None:
        """Return the pretrained timm model inside `body`, or None if there is none."""
        return self.body.model if isinstance(self.body, BackboneBody) else None

    def get_depth_branches(self) -> list[nn.Module]:
        """Return the `Branch` of each depth that a multi-depth head reads, or an empty list."""
        return [module for module in self.modules() if isinstance(module, Branch)]


class Branch(nn.Module):
    """Return a view of the input, whose gradient excludes the input's other consumers."""

    def forward(self, feature_maps: Tensor) -> Tensor:
        return feature_maps[...]


class GlobalMaxPool(nn.Module):
    """Pool `[batch, channels, height, width]` to its maximum `[batch, channels]`.

    Unlike `nn.AdaptiveMaxPool2d`, this has a deterministic gradient on a GPU.
    """

    def forward(self, feature_maps: Tensor) -> Tensor:
        return feature_maps.amax(dim=(2, 3))


class GlobalAvgPool(nn.Module):
    """Pool `[batch, channels, height, width]` to its mean `[batch, channels]`."""

    def forward(self, feature_maps: Tensor) -> Tensor:
        return feature_maps.mean(dim=(2, 3))


class ChannelStatistics(nn.Module):
    """Pool feature maps to each channel's mean and standard deviation, `[batch, 2 * channels]`.

    The standard deviation responds to small, localized patterns that the mean dilutes.
    """

    def __init__(self) -> None:
        super().__init__()
        self.branch = Branch()

    def forward(self, feature_maps: Tensor) -> Tensor:
        feature_maps = self.branch(feature_maps).float()
        mean = self._compute_spatial_mean(feature_maps)
        variance = self._compute_spatial_mean(feature_maps * feature_maps) - mean * mean
        return torch.cat([mean, (variance.relu() + _VARIANCE_EPSILON).sqrt()], dim=1)

    def _compute_spatial_mean(self, feature_maps: Tensor) -> Tensor:
        if self.training:  # the same values, but the gradient stays channels-last, which is faster
            return functional.avg_pool2d(feature_maps, (*feature_maps.shape[2:],)).flatten(1)
        return feature_maps.mean((2, 3), keepdim=True).flatten(1)


class LinearHead(nn.Module):
    """Apply a linear layer to standardized features, so that one recipe suits any backbone.

    The first `last_layer_width` features come from the backbone's last layer, and the rest from
    `ChannelStatistics`.
    """

    mean: Tensor
    scale: Tensor

    def __init__(self, feature_count: int, last_layer_width: int, class_count: int) -> None:
        super().__init__()
        self.last_layer_width = last_layer_width
        self.register_buffer("mean", torch.zeros(feature_count))
        self.register_buffer("scale", torch.ones(feature_count))
        self.linear = nn.Linear(feature_count, class_count)

    def fit_scaler(self, features: Tensor, sample_weights: Tensor) -> None:
        """Fit `mean` and `scale`, so that `features` `[image_count, feature_count]` have a
        weighted mean of 0 and a typical norm of 1.

        The last layer's features share one scale. The channel statistics, whose units differ by
        stage, are scaled individually, and together get the same norm as the last layer.
        """
        feature_std = features.std(dim=0, correction=0)
        last_layer_std, statistics_std = feature_std.tensor_split([self.last_layer_width])
        scales = [torch.ones_like(last_layer_std) / last_layer_std.norm().clamp(min=1e-6)]
        if len(statistics_std):
            # Add `median(std) / 4`, so that low-variance channels are not amplified.
            inverse_std = 1 / (statistics_std + statistics_std.median() / 4 + 1e-3)
            scales.append(inverse_std / (inverse_std * statistics_std).norm().clamp(min=1))
        self.mean.copy_(sample_weights @ features / sample_weights.sum())
        self.scale.copy_(torch.cat(scales) / len(scales) ** 0.5)

    def forward(self, features: Tensor) -> Tensor:
        return self.linear((features - self.mean) * self.scale)


def make_blank_batch(size: Size, batch_size: int = 2) -> Tensor:
    """Return black uint8 pixels `[batch_size, *size, 3]`, as an example input for tracing."""
    return torch.zeros(batch_size, *size, 3, dtype=torch.uint8)
