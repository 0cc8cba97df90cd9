"""Reading high-bit-depth (16-bit and float) images, and rescaling them to 8 bits."""

import math
import sys
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile

from convline.errors import ConvlineError, UnreadableImageError
from convline.images.spec import InputSpec, IntensityRange, Pixels
from convline.typing import BoolArray, FloatArray

Samples = NDArray[Any]  # [height, width, channels]: grey or RGB, optionally followed by alpha

_MAX_PERCENTILE_SAMPLES = 20_000
# The factor by which an image's peak may exceed, or fall short of, all those of the dataset.
# The usual bit depths (8, 10, 12, 14 and 16) are a factor of at least 4 apart.
_MAX_PEAK_RATIO = 2


class IntensityStatistics(NamedTuple):
    """The distribution of one image's finite colour values."""

    minimum: float
    low_percentile: float  # 0.5%
    high_percentile: float  # 99.5%
    maximum: float


def read_high_bit_depth_samples(image: Image.Image) -> Samples | None:
    """Return the samples of `image` at full precision, or None if it has at most 8 bits."""
    if image.mode.startswith(("I", "F")):
        return np.asarray(image)[..., None]
    return _read_16_bit_colour(image)


def compute_intensity_statistics(samples: Samples) -> IntensityStatistics:
    """Return the extremes of the colour values, and their percentiles in a strided subsample."""
    values = _drop_alpha(samples).ravel()
    values = values[np.isfinite(values)] if values.dtype.kind == "f" else values
    if not values.size:
        return IntensityStatistics(0, 0, 0, 0)
    subsample = values[:: 1 + len(values) // _MAX_PERCENTILE_SAMPLES].astype(np.float64)
    low, high = np.percentile(subsample, (0.5, 99.5))
    return IntensityStatistics(float(values.min()), low, high, float(values.max()))


def rescale_intensity(
    samples: Samples, intensity_range: IntensityRange, is_inverted: bool = False
) -> Image.Image:
    """Return an 8-bit image in which `intensity_range` maps to [0, 255], clipping other values.

    With `is_inverted`, the lowest value is white. A second or fourth band must be alpha.
    """
    black, white = intensity_range
    float_dtype = np.float64 if samples.itemsize == 8 else np.float32
    values: Samples = _drop_alpha(samples).astype(float_dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        values -= black
        values *= 255 / ((white - black) or 1)
    pixels = np.nan_to_num(values, copy=False).clip(0, 255).round().astype(np.uint8)
    if is_inverted:
        pixels = 255 - pixels
    if samples.shape[2] > pixels.shape[2]:
        pixels = np.dstack([pixels, _rescale_alpha(samples)])
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def create_band_count_error(band_count: int) -> UnreadableImageError:
    """Return the error for an image whose bands do not fit into grey or RGB."""
    return UnreadableImageError(
        f"an image of {band_count} bands of data; keep one band, or three as RGB"
    )


def _rescale_alpha(samples: Samples) -> NDArray[np.uint8]:
    """Return the last band as 8-bit alpha, or raise UnreadableImageError if it holds other data.

    Programs tag any fourth band as alpha, also near infrared. So a band that never reaches the
    opaque value of its dtype is alpha only if most of its non-zero values are its maximum.
    """
    band = np.nan_to_num(samples[..., -1])
    peak = float(band.max())
    opaque_value: float = 1 if band.dtype.kind == "f" else np.iinfo(band.dtype).max + 1
    reaches_opaque = band.dtype == np.uint8 or 0.99 * opaque_value <= peak <= opaque_value
    if not reaches_opaque and 2 * np.count_nonzero(band == peak) < np.count_nonzero(band):
        raise create_band_count_error(samples.shape[2])
    if peak <= 0:  # an unused band
        return np.full(band.shape, 255, np.uint8)
    if not (reaches_opaque or opaque_value / 4 < peak <= opaque_value):
        opaque_value = peak  # such as 12-bit alpha in 16-bit samples
    return (band * np.float32(256 / opaque_value)).clip(0, 255).astype(np.uint8)


def _drop_alpha(samples: Samples) -> Samples:
    return samples[..., : 1 if samples.shape[2] < 3 else 3]


def _read_16_bit_colour(image: Image.Image) -> NDArray[np.uint16] | None:
    """Return all 16 bits of a multi-channel image, or None if it is not such an image.

    Pillow keeps only the high byte, which reduces 12-bit data to 16 dark levels. Decoding again
    with the opposite byte order gives the low byte.
    """
    if image.format not in ("PNG", "TIFF", "PPM") or not isinstance(image, ImageFile.ImageFile):
        return None
    tiles: list[Any] = list(image.tile)
    file = image.fp
    if not tiles or file is None:
        return None
    codec_arguments = tiles[0].args
    stored_mode = codec_arguments if isinstance(codec_arguments, str) else codec_arguments[0]
    if tiles[0].codec_name == "ppm" and codec_arguments[-1] > 255:
        tiles = [tiles[0]._replace(codec_name="raw", args="")]
        stored_mode = "RGB;16B"
    channels, _, byte_order = stored_mode.partition(";16")
    if channels not in ("RGB", "RGBA", "RGBa", "LA") or not byte_order:
        return None

    def decode_with_raw_mode(raw_mode: str) -> NDArray[np.uint16]:
        file.seek(0)
        reopened = type(image)(file)
        reopened.seek(image.tell())
        reopened.tile = [
            tile._replace(
                args=raw_mode if isinstance(tile.args, str) else (raw_mode, *tile.args[1:])
            )
            for tile in tiles
        ]
        return np.asarray(reopened).astype(np.uint16)

    if channels == "LA":  # four bytes per pixel, which the raw mode RGBA leaves unchanged
        raw_bytes = decode_with_raw_mode("RGBA")
        high, low = raw_bytes[..., [0, 0, 0, 2]], raw_bytes[..., [1, 1, 1, 3]]
    else:
        high, low = (decode_with_raw_mode(f"{channels.upper()};16{order}") for order in "BL")
        if byte_order == "L" or (byte_order == "N" and sys.byteorder == "little"):
            high, low = low, high
    image.load()  # a TIFF applies and clears its orientation here, so it is not applied twice
    samples = (high * 256 + low).astype(np.uint16)
    if channels == "RGBa":
        colours, alpha = samples[..., :3], samples[..., 3:]
        if alpha.max() >= 2**14 and (colours <= alpha).all():
            return None  # it is premultiplied 16-bit alpha, which Pillow handles
    return samples


def compute_shared_intensity_range(statistics: FloatArray) -> IntensityRange | None:
    """Return one intensity range for all training images, or None if all of them have 8 bits.

    `statistics` `[image_count, 4]` holds each image's `IntensityStatistics`, or NaN for 8 bits.
    """
    minima, lows, highs, maxima = statistics[~np.isnan(statistics[:, 0])].T
    if not minima.size:
        return None
    # Limit outliers, so that a hot pixel or a no-data value does not compress all other values.
    robust_min = np.quantile(lows, 0.01, method="higher")
    robust_max = np.quantile(highs, 0.99, method="lower")
    margin = (robust_max - robust_min) / 2 if robust_max > robust_min else math.inf
    black = max(minima.min(), robust_min - margin)
    white = min(maxima.max(), robust_max + margin)

    is_unit_range = (minima >= 0) & (maxima <= 1) & (highs % 1 > 0)
    if white > 255 and is_unit_range.mean() > 0.01:
        raise ConvlineError(
            f"{is_unit_range.sum():,} training images have values in [0, 1], while others reach "
            f"{white:g}, so a shared intensity range would make them black. Convert them to one "
            "scale, or set data.levels=each to rescale each image by its minimum and maximum."
        )
    # Round outwards, so that a few new images seldom change how all the others are decoded.
    step = 2.0 ** math.floor(math.log2((white - black) / 64 or 1))
    black = step * math.floor(black / step)
    return black, max(step * math.ceil(white / step), black + step)


def compute_peak_range(statistics: FloatArray, is_test: BoolArray) -> IntensityRange:
    """Return the lowest and the highest peak of a dataset's images, for `InputSpec.peak_range`.

    `statistics` is as in `compute_shared_intensity_range`. Raise ConvlineError if most test images
    have another scale than the others.
    """
    peaks = _compute_peaks(statistics)
    low, high = float(peaks[~is_test].min()), float(peaks[~is_test].max())
    mismatches = peaks[is_test & _is_outside_peak_range(peaks, (low, high))]
    if 2 * len(mismatches) > is_test.sum():
        raise ConvlineError(
            f"{len(mismatches):,} of {is_test.sum():,} test images have values up to about "
            f"{np.median(mismatches):.5g}, and the training images up to between {low:.5g} and "
            f"{high:.5g}. Convert them to one bit depth, or set data.levels=each to rescale each "
            "image by its minimum and maximum."
        )
    return float(peaks.min()), float(peaks.max())


def validate_intensity_scale(
    statistics: IntensityStatistics | None, pixels: Pixels, input_spec: InputSpec
) -> None:
    """Raise UnreadableImageError if an image has another scale than the model's images.

    `pixels` is the decoded image, and `statistics` is None if it had 8 bits.
    """
    if not input_spec.intensity_range:
        return
    black, white = input_spec.intensity_range
    peak = _compute_peaks(np.array([statistics or [np.nan] * 4]))
    if input_spec.peak_range:
        is_mismatch = _is_outside_peak_range(peak, input_spec.peak_range)[0]
    else:  # an older model file, whose range may be a narrow window of its images' values
        is_too_high = statistics and peak[0] > _MAX_PEAK_RATIO * max(abs(black), abs(white))
        is_mismatch = is_too_high and (pixels == 255).mean() > 0.5
    if is_mismatch:
        description = (
            f"an image with values up to {peak[0]:.5g}" if statistics else "an 8-bit image"
        )
        raise UnreadableImageError(
            f"{description}, but the model expects the scale of its training images, "
            f"[{black:g}, {white:g}]; convert it to their bit depth"
        )


def _compute_peaks(statistics: FloatArray) -> FloatArray:
    """Return each image's peak: its largest magnitude but for outliers, or 255 if it has 8 bits."""
    return np.nan_to_num(np.abs(statistics[:, 1:3]).max(axis=1), nan=255)


def _is_outside_peak_range(peaks: FloatArray, peak_range: IntensityRange) -> BoolArray:
    low, high = peak_range
    return (peaks * _MAX_PEAK_RATIO < low) | (peaks > _MAX_PEAK_RATIO * high)
