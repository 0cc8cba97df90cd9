"""Augmentation of batches `[batch, height, width, 3]`: `train.augment` and `train.transforms`."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from convline.errors import UsageError
from convline.images import Pixels
from convline.training.components import (
    instantiate_config,
    report_errors,
    require_type,
    seed_cpu_generators,
)
from convline.training.settings import AugmentSettings
from convline.typing import IntArray

_DEFAULT_SHIFT = 1 / 32


class ImageTransforms:
    """Applies `train.transforms` on the CPU, to one image at a time.

    A torchvision transform that is given a batch would draw the same parameters for all images.
    """

    def __init__(self, configs: list[dict[str, Any]], code_directory: Path) -> None:
        self.configs = configs
        self.transforms = []
        for config in configs:
            with report_errors("train.transforms", config):
                self.transforms.append(instantiate_config(config, code_directory))
                require_type(self.transforms[-1], Callable, "a callable")

    def transform_batch(self, pixels: Pixels, indices: IntArray, seed: int, epoch: int) -> Pixels:
        """Return `pixels` transformed. The draws depend on `seed`, `epoch` and `indices` alone."""
        images = []
        with torch.random.fork_rng(devices=[]):
            for image, index in zip(pixels, indices, strict=True):
                seed_cpu_generators(
                    int(np.random.SeedSequence([seed, epoch, index]).generate_state(1)[0])
                )
                images.append(self._transform_image(torch.tensor(image).permute(2, 0, 1)))
        return torch.stack([image.permute(1, 2, 0) for image in images]).numpy()

    def _transform_image(self, image: Tensor) -> Tensor:
        """Return the transformed uint8 `image` `[3, height, width]`, resized to its own shape."""
        shape = image.shape
        image = image.contiguous()
        for config, transform in zip(self.configs, self.transforms, strict=True):
            with report_errors("train.transforms", config):
                image = _apply_transform(transform, image)
        is_uint8 = isinstance(image, Tensor) and image.dtype == torch.uint8
        if not (is_uint8 and image.ndim == 3 and len(image) in (1, 3)):
            actual = (
                f"{image.dtype} {list(image.shape)}"
                if isinstance(image, Tensor)
                else type(image).__name__
            )
            raise UsageError(
                f"train.transforms must return a uint8 tensor [3, height, width], got {actual} "
                f"from {self.configs[-1]['_target_']}. Leave out conversion and normalization, "
                "which the network does itself."
            )
        if image.shape[1:] != shape[1:]:
            batch = functional.interpolate(image[None], shape[1:], mode="bilinear", antialias=True)
            image = batch[0]
        return image.expand(shape)


def _apply_transform(transform: Any, image: Tensor) -> Tensor:
    """Call `transform` on `image` `[3, height, width]`, or on an array for Albumentations."""
    if not hasattr(transform, "set_random_seed"):
        return transform(image)
    transform.set_random_seed(int(torch.randint(2**31, ())))  # it has its own generators
    array = transform(image=image.permute(1, 2, 0).contiguous().numpy())["image"]
    return torch.from_numpy(np.atleast_3d(array).copy()).permute(2, 0, 1)


def augment_batch(
    pixels: Tensor, settings: AugmentSettings, generator: torch.Generator, flip_counters: Tensor
) -> Tensor:
    """Return `pixels` with a random augmentation of each image, in the range 0 to 255.

    `flip_counters` `[batch]` increases by one per epoch for each image, from any start value.
    A flip that is set to `auto` is off, since only cached flips are tested for changing a class.
    """

    def sample_uniform(bound: float | Tensor, *shape: int) -> Tensor:
        # Sampled on the CPU, so that a seed gives the same values on any device.
        values = (2 * torch.rand(len(pixels), *shape, generator=generator) - 1) * bound
        return values.to(pixels.device, non_blocking=pixels.is_cuda)

    size = torch.tensor(pixels.shape[1:3])
    shift = _DEFAULT_SHIFT if settings.shift == "auto" else settings.shift
    max_offsets = (shift * size - 0.25).ceil()
    # Alternating flips is more accurate than flipping at random (Jordan, arXiv:2404.00498).
    if settings.mirror is True:
        pixels = _flip_images(pixels, flip_counters % 2 == 1, axis=2)
    if settings.flip is True:
        pixels = _flip_images(pixels, flip_counters // 2 % 2 == 1, axis=1)
    if settings.rotate or settings.zoom:
        angles = sample_uniform(math.radians(settings.rotate))
        pixels = _rotate_and_zoom(pixels, angles, 1 + sample_uniform(settings.zoom))
    if max_offsets.any():
        pixels = _shift_images(pixels, sample_uniform(max_offsets + 0.499, 2).round().long())
    if settings.brightness:
        pixels = _adjust_brightness(pixels, 1 + sample_uniform(settings.brightness, 2, 1, 1, 1))
    if settings.hue:
        pixels = _rotate_hue(pixels, sample_uniform(math.radians(settings.hue)))
    if settings.erase:
        side = settings.erase * int(size.min())
        pixels = _erase_square(pixels, sample_uniform(size / 2, 2), side)
    return pixels


def _flip_images(pixels: Tensor, is_flipped: Tensor, axis: int) -> Tensor:
    return torch.where(is_flipped.to(pixels.device).view(-1, 1, 1, 1), pixels.flip(axis), pixels)


def _shift_images(pixels: Tensor, offsets: Tensor) -> Tensor:
    """Translate each image by its integer `offsets` `[batch, 2]`, replicating the border."""
    batch_size, height, width, _ = pixels.shape
    rows, columns = (
        (torch.arange(side, device=pixels.device) + offset[:, None]).clamp(0, side - 1)
        for side, offset in zip((height, width), offsets.T, strict=True)
    )
    image_indices = torch.arange(batch_size, device=pixels.device).view(-1, 1, 1)
    flat_indices = (image_indices * height + rows[:, :, None]) * width + columns[:, None, :]
    return pixels.reshape(-1, 3).index_select(0, flat_indices.view(-1)).view(pixels.shape)


def _rotate_and_zoom(pixels: Tensor, angles: Tensor, zooms: Tensor) -> Tensor:
    """Rotate each image by `angles` `[batch]` in radians, and scale it by `zooms` `[batch]`."""
    cos, sin = angles.cos() / zooms, angles.sin() / zooms
    zero = torch.zeros_like(angles)
    aspect_ratio = pixels.shape[1] / pixels.shape[2]  # the grid spans [-1, 1] along both axes
    matrices = torch.stack([cos, -sin * aspect_ratio, zero, sin / aspect_ratio, cos, zero], dim=1)
    images = pixels.permute(0, 3, 1, 2).float()
    grid = functional.affine_grid(matrices.view(-1, 2, 3), list(images.shape), align_corners=False)
    warped = functional.grid_sample(
        images, grid.float(), padding_mode="border", align_corners=False
    )
    return warped.permute(0, 2, 3, 1).contiguous()


def _adjust_brightness(pixels: Tensor, factors: Tensor) -> Tensor:
    """Scale the brightness and the contrast of each image by `factors` `[batch, 2, 1, 1, 1]`."""
    brightness, contrast = factors.unbind(dim=1)
    mean = pixels.float().mean(dim=(1, 2, 3), keepdim=True)
    return (((pixels - mean) * contrast + mean) * brightness).clamp(0, 255)


def _rotate_hue(pixels: Tensor, angles: Tensor) -> Tensor:
    """Rotate RGB values about the grey axis by `angles` `[batch]`, with Rodrigues' formula."""
    rgb = pixels.float()
    angles = angles.view(-1, 1, 1, 1)
    grey = rgb.mean(dim=3, keepdim=True)
    cross_product = (rgb.roll(1, dims=3) - rgb.roll(-1, dims=3)) / math.sqrt(3)
    return (grey + (rgb - grey) * angles.cos() + cross_product * angles.sin()).clamp(0, 255)


def _erase_square(pixels: Tensor, offsets: Tensor, side: float) -> Tensor:
    """Fill a square with grey, centred at `offsets` `[batch, 2]` from each image's centre."""
    rows, columns = (
        (torch.arange(length, device=pixels.device) - length / 2 - offset[:, None]).abs() < side / 2
        for length, offset in zip(pixels.shape[1:3], offsets.T, strict=True)
    )
    return pixels.masked_fill((rows[:, :, None] & columns[:, None, :])[..., None], 128)
