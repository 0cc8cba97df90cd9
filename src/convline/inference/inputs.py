"""Conversion of a predictor's inputs (paths, bytes, PIL images, arrays, tensors) to pixels."""

import glob
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from convline.errors import ConvlineError, UnreadableImageError
from convline.images import InputSpec, IntensityRange, Pixels, decode_image, open_image
from convline.images.bit_depth import (
    IntensityStatistics,
    Samples,
    compute_intensity_statistics,
    rescale_intensity,
    validate_intensity_scale,
)
from convline.storage.filesystem import (
    DirectoryTree,
    FileTree,
    LfsPointerError,
    is_hidden,
    open_tree,
    validate_not_lfs_pointer,
)

_CHANNEL_COUNTS = (1, 3, 4)
_MAX_OVERSHOOT = 0.25  # the fraction by which values may exceed a range, as after bicubic resizing


@dataclass(frozen=True)
class TreeFile:
    """A file in a directory or a zip archive."""

    tree: FileTree
    name: str

    @property
    def path(self) -> str:
        return os.fspath(self.tree.path / self.name)


@dataclass(frozen=True)
class MissingFile:
    """A path that resolves to no image, with the error message to report for it."""

    path: str
    reason: str


ImageInput = TreeFile | MissingFile | bytes | Image.Image | NDArray[Any]


def iter_inputs(inputs: Any) -> Iterator[ImageInput]:
    """Yield the single images in `inputs`, expanding directories, zips, globs and iterables."""
    if isinstance(inputs, str | os.PathLike):
        yield from iter_files(os.fspath(inputs))
    elif isinstance(inputs, Image.Image):
        yield _copy_pil_image(inputs)
    elif isinstance(inputs, np.ndarray) and inputs.ndim < 4:
        yield inputs.copy()  # a camera loop may overwrite its buffer before this frame is decoded
    elif hasattr(inputs, "detach") and hasattr(inputs, "numpy"):  # avoids importing torch
        yield from iter_inputs(_convert_tensor(inputs))
    elif isinstance(inputs, bytes | bytearray | memoryview):
        yield bytes(inputs)
    elif hasattr(inputs, "read"):
        yield inputs.read()
    elif isinstance(inputs, TreeFile | MissingFile):
        yield inputs
    elif isinstance(inputs, Iterable):
        for item in inputs:
            yield from iter_inputs(item)
    else:
        raise TypeError(
            f"`images` must be paths, bytes, PIL images or arrays, got {type(inputs).__name__}."
        )


def iter_files(path: str) -> Iterator[TreeFile | MissingFile]:
    """Yield the images that a file, directory, zip or glob names, or a MissingFile for an error."""
    path = os.path.expanduser(path)
    if os.path.isfile(path) and not path.lower().endswith(".zip"):
        yield TreeFile(DirectoryTree(Path()), path)
        return
    is_tree = os.path.isdir(path) or os.path.isfile(path)
    files = _iter_tree_images(path) if is_tree else _iter_glob_images(path)
    reason_if_empty = "contains no images" if is_tree else "no such file or directory"
    try:
        yield next(files, MissingFile(path, reason_if_empty))
        yield from files
    except (ConvlineError, OSError) as error:
        yield MissingFile(path, str(error))


def _iter_tree_images(path: str) -> Iterator[TreeFile]:
    tree = open_tree(Path(path))
    return (TreeFile(tree, name) for name in tree.list_files() if tree.is_image(name))


def _iter_glob_images(pattern: str) -> Iterator[TreeFile]:
    """Yield the images that match `pattern`, and without `**`, those in matching directories."""
    working_directory = DirectoryTree(Path())
    for path in sorted(glob.iglob(pattern, recursive=True)):
        if is_hidden(os.path.basename(path)):
            continue
        if os.path.isfile(path) and working_directory.is_image(path):
            yield TreeFile(working_directory, path)
        elif "**" not in pattern and (os.path.isdir(path) or path.lower().endswith(".zip")):
            yield from _iter_tree_images(path)


def decode_input(image: ImageInput, input_spec: InputSpec, max_pixels: int) -> Pixels:
    """Return the model input `[height, width, 3]` for `image`, or raise UnreadableImageError."""
    if isinstance(image, MissingFile):
        raise UnreadableImageError(image.reason)
    try:
        if isinstance(image, TreeFile):
            image = image.tree.read_bytes(image.name)
        elif isinstance(image, bytes):
            validate_not_lfs_pointer("The file", image)
    except LfsPointerError as error:
        raise UnreadableImageError(error.reason) from None
    except UnreadableImageError:
        raise
    except ConvlineError as error:  # one input must not end a stream of predictions
        raise UnreadableImageError(str(error)) from None
    array_statistics = None
    if isinstance(image, bytes):
        image = open_image(image, max_pixels)
    elif isinstance(image, np.ndarray):
        image, array_statistics = _convert_array(image, input_spec)
    decoded = decode_image(image, input_spec)
    pixels = np.asarray(decoded.to_model_input(input_spec.size))
    validate_intensity_scale(array_statistics or decoded.intensity_statistics, pixels, input_spec)
    return pixels


def _copy_pil_image(image: Image.Image) -> ImageInput:
    """Return a copy of `image`, or its file's content if it is not decoded yet.

    Decoding modifies an image, and the caller's must stay unchanged. Of several frames, the caller
    has selected the current one.
    """
    file = getattr(image, "fp", None)
    is_undecoded = getattr(image, "tile", None) and not getattr(image, "decoderconfig", None)
    try:
        is_frame = getattr(image, "is_animated", False) and (image.format != "MPO" or image.tell())
        if file and is_undecoded and not is_frame:
            file.seek(0)
            return file.read()
        return image.copy()
    except (OSError, ValueError) as error:
        return MissingFile(getattr(image, "filename", ""), str(error))


def _convert_tensor(tensor: Any) -> NDArray[Any]:
    """Return a torch tensor as a channels-last array. torchvision's tensors are channels-first."""
    tensor = tensor.detach().cpu()
    array = (tensor.float() if tensor.is_floating_point() else tensor).numpy()
    shape = array.shape
    if array.ndim >= 3 and shape[-3] in _CHANNEL_COUNTS and shape[-1] not in _CHANNEL_COUNTS:
        return np.moveaxis(array, -3, -1)
    return array


def _convert_array(
    array: NDArray[Any], input_spec: InputSpec
) -> tuple[Image.Image, IntensityStatistics | None]:
    """Return a grey, RGB or RGBA `array` as an 8-bit image, and its statistics unless uint8."""
    samples = array[..., None] if array.ndim == 2 else array
    has_image_shape = samples.size and samples.ndim == 3 and samples.shape[2] in _CHANNEL_COUNTS
    if not has_image_shape or array.dtype.kind not in "uifb":
        raise UnreadableImageError(
            "an array must be grey [height, width] or RGB(A) [height, width, 3 or 4], "
            f"got {array.dtype} {list(array.shape)}"
        )
    if array.dtype == np.uint8:
        return Image.fromarray(samples[..., 0] if samples.shape[2] == 1 else samples), None
    samples = samples if array.dtype == np.uint16 else samples.astype(np.float32)
    statistics = compute_intensity_statistics(samples)
    intensity_range = _infer_intensity_range(samples, statistics, input_spec)
    return rescale_intensity(samples, intensity_range), statistics


def _infer_intensity_range(
    samples: Samples, statistics: IntensityStatistics, input_spec: InputSpec
) -> IntensityRange:
    """Return the values of black and white in an array that is not uint8.

    A high-bit-depth model treats the array as it would a file. Any other model expects a photo
    with values in [0, 1] or [0, 255].
    """
    minimum, _, _, maximum = statistics
    is_float = samples.dtype.kind == "f"
    is_unit_range = is_float and minimum >= -_MAX_OVERSHOOT and maximum <= 1 + _MAX_OVERSHOOT
    if input_spec.intensity_range:
        black, white = input_spec.intensity_range
        if is_unit_range and maximum > minimum and white - black > 255:
            raise UnreadableImageError(
                f"the array has values in [0, 1], but the model expects [{black:g}, {white:g}]; "
                "pass them unscaled"
            )
        return black, white
    if is_float and not input_spec.is_high_bit_depth:
        if is_unit_range:
            return 0, 1
        if minimum >= 0 and maximum <= 255 * (1 + _MAX_OVERSHOOT):
            return 0, 255
        if samples.shape[2] > 1:
            raise UnreadableImageError(
                f"the array has values in [{minimum:.3g}, {maximum:.3g}]; pass values in [0, 1] or "
                "[0, 255], since normalization is part of the model"
            )
    return minimum, maximum
