"""Decoding an opened image to upright 8-bit sRGB."""

import io
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from convline.images.bit_depth import (
    IntensityStatistics,
    Samples,
    compute_intensity_statistics,
    read_high_bit_depth_samples,
    rescale_intensity,
)
from convline.images.formats import guard_decoding
from convline.images.spec import (
    BACKGROUND_RGB,
    DECODER_VERSION,
    InputSpec,
    IntensityRange,
    Size,
    get_equivalent_square,
)

# libjpeg downscales almost for free but coarsely, so a proper filter does at least this factor.
_DRAFT_MARGIN = 1.5
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class DecodedImage:
    """Opaque 8-bit pixels in the file's orientation and colour space.

    Both are corrected after downscaling, where that is cheaper.
    """

    pixels: Image.Image
    orientation: int  # the EXIF value
    icc_profile: bytes | None
    intensity_statistics: IntensityStatistics | None  # None for an 8-bit image

    def make_upright(self, size: Size | None = None) -> Image.Image:
        """Return the upright image, resized to `size`, in mode L, RGB or CMYK."""
        pixels = self.pixels
        if size:
            stored_size = _convert_size(size, self.orientation)
            pixels = pixels.resize(stored_size, Image.Resampling.BILINEAR, reducing_gap=3)
        method = _TRANSPOSE_BY_ORIENTATION.get(self.orientation)
        return pixels if method is None else pixels.transpose(method)

    def convert_to_srgb(self, pixels: Image.Image) -> Image.Image:
        """Return `pixels`, a result of `make_upright`, in mode RGB with the ICC profile applied."""
        transform = (
            _build_srgb_transform(self.icc_profile, pixels.mode) if self.icc_profile else None
        )
        if transform:
            return transform(pixels)
        return pixels if pixels.mode == "RGB" else pixels.convert("RGB")

    def to_model_input(self, size: Size) -> Image.Image:
        """Return the whole image in upright sRGB, resized to `size`."""
        return self.convert_to_srgb(self.make_upright(size))


def decode_model_input(image: Image.Image, input_spec: InputSpec) -> Image.Image:
    """Return the whole image in upright sRGB, at `input_spec.size`. This consumes `image`."""
    return decode_image(image, input_spec).to_model_input(input_spec.size)


def decode_preview(image: Image.Image, input_spec: InputSpec, max_side: int) -> Image.Image:
    """Decode as `decode_model_input` does, but keep the aspect ratio and fit within `max_side`."""
    size = get_upright_size(image)
    height, width = (math.ceil(side * min(max_side, max(size)) / max(size)) for side in size)
    return decode_model_input(image, replace(input_spec, size=(height, width)))


def decode_full_size(
    image: Image.Image, intensity_range: IntensityRange | None = None
) -> Image.Image:
    """Return the image in upright sRGB, at its original size."""
    decoded = _decode_pixels(image, intensity_range, DECODER_VERSION)
    return decoded.convert_to_srgb(decoded.make_upright())


def decode_image(image: Image.Image, input_spec: InputSpec) -> DecodedImage:
    """Decode at a resolution that suffices for `input_spec.size` and for its equivalent square."""
    if image.format in ("JPEG", "MPO"):
        height, width = input_spec.size
        side = get_equivalent_square(input_spec.size)[0]
        min_width, min_height = _convert_size(
            (max(height, side), max(width, side)), _read_orientation(image)
        )
        with guard_decoding():
            image.draft(None, (round(min_width * _DRAFT_MARGIN), round(min_height * _DRAFT_MARGIN)))
    return _decode_pixels(image, input_spec.intensity_range, input_spec.decoder_version)


def get_upright_size(image: Image.Image) -> Size:
    """Return the height and width after EXIF orientation, without decoding any pixels."""
    # Pillow already orients a TIFF's size, and would decode a whole PNG in search of its EXIF.
    if hasattr(image, "tag_v2") or (image.format == "PNG" and "exif" not in image.info):
        return image.height, image.width
    return _convert_size(image.size, _read_orientation(image))


def _decode_pixels(
    image: Image.Image, intensity_range: IntensityRange | None, decoder_version: int
) -> DecodedImage:
    """Decode `image`, rescale it to 8 bits, and composite it over the background colour."""
    with guard_decoding():
        profile = image.info.get("icc_profile")
        profile = profile if decoder_version >= 2 and isinstance(profile, bytes) else None
        image, samples, is_inverted = _read_samples(image, decoder_version)
        pixels = image
        statistics = None
        if samples is not None:
            statistics = compute_intensity_statistics(samples)
            intensity_range = intensity_range or (statistics.minimum, statistics.maximum)
            pixels = rescale_intensity(samples, intensity_range, is_inverted)
        pixels.load()
        if pixels.has_transparency_data:
            background = Image.new("RGBA", pixels.size, BACKGROUND_RGB)
            pixels = Image.alpha_composite(background, pixels.convert("RGBA"))
        is_managed_cmyk = (
            pixels.mode == "CMYK" and profile and _build_srgb_transform(profile, "CMYK")
        )
        if pixels.mode not in ("L", "RGB") and not is_managed_cmyk:
            pixels = pixels.convert("RGB")
        return DecodedImage(pixels, _read_orientation(image), profile, statistics)


def _read_samples(
    image: Image.Image, decoder_version: int
) -> tuple[Image.Image, Samples | None, bool]:
    """Return the image, its samples if they need rescaling, and whether they are inverted.

    A TIFF that Pillow would misread is replaced with an image from tifffile.
    """
    if image.format == "TIFF":
        from convline.images.tiff import PillowTiff, TifffileTiff

        if isinstance(image, PillowTiff) and decoder_version >= 2:
            if not (image.fp and image.is_misread):
                return image, image.read_samples(), image.is_inverted
            image = TifffileTiff(image.fp, page_index=image.tell())
        if isinstance(image, TifffileTiff):
            samples = image.read_samples()
            if samples.dtype == np.uint8:  # only its layout is unsupported by Pillow
                converted = rescale_intensity(samples, (0, 255), image.is_inverted)
                converted.getexif()[ExifTags.Base.Orientation] = _read_orientation(image)
                return converted, None, False
            return image, samples, image.is_inverted
    return image, read_high_bit_depth_samples(image), False


def _read_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation, or 1 (upright) if it is missing or corrupt."""
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # the pixels are still usable
        return 1


def _convert_size(size: tuple[int, int], orientation: int) -> tuple[int, int]:
    """Convert an upright (height, width) to Pillow's stored (width, height), or the reverse."""
    return size if 5 <= orientation <= 8 else (size[1], size[0])


@lru_cache(maxsize=16)
def _build_srgb_transform(
    icc_profile: bytes, mode: str
) -> Callable[[Image.Image], Image.Image] | None:
    """Return a function that converts images of `mode` from `icc_profile` to sRGB.

    Return None if the profile is equivalent to sRGB, is corrupt, or does not match `mode`.
    """
    from PIL import ImageCms

    if mode not in ("RGB", "CMYK"):
        return None
    try:
        transform: Any = ImageCms.buildTransform(
            io.BytesIO(icc_profile),
            ImageCms.createProfile("sRGB"),
            mode,
            "RGB",
            flags=ImageCms.Flags.NOCACHE,  # makes the transform thread-safe
        )
    except ImageCms.PyCMSError:
        return None
    if mode == "RGB":
        colours = np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)
        differences = np.asarray(transform.apply(Image.fromarray(colours))).astype(int) - colours
        if np.abs(differences).max() <= 2:
            return None
    return transform.apply
