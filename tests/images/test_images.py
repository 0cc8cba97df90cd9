"""Decoding of image files and arrays."""

import io
import struct
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from importlib.util import find_spec

import numpy as np
import pytest
import tifffile
from helpers import encode_image, make_photo, run_command
from PIL import Image, ImageCms, ImageOps, PngImagePlugin

from convline.errors import ImageTooLargeError, UnreadableImageError
from convline.images import (
    DECODER_VERSION,
    InputSpec,
    decode_full_size,
    decode_model_input,
    get_upright_size,
    open_image,
)
from convline.inference.inputs import decode_input, iter_inputs


def decode_pixels(content, size=48, intensity_range=None, decoder_version=DECODER_VERSION):
    """Return the model input for an encoded image, as signed integers."""
    input_spec = InputSpec((size, size), intensity_range, decoder_version)
    return np.asarray(decode_model_input(open_image(content), input_spec)).astype(int)


def compute_mean_error(first, second):
    return np.abs(first - second).mean()


def build_png(width, height, depth, colour_type, rows):
    """Return a PNG of the raw `rows`, for headers and bit depths that Pillow cannot write."""

    def build_chunk(chunk_type, body):
        return (
            struct.pack(">I", len(body))
            + chunk_type
            + body
            + struct.pack(">I", zlib.crc32(chunk_type + body))
        )

    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    body = zlib.compress(b"".join(b"\0" + row for row in rows))
    return (
        b"\x89PNG\r\n\x1a\n"
        + build_chunk(b"IHDR", header)
        + build_chunk(b"IDAT", body)
        + build_chunk(b"IEND", b"")
    )


@pytest.mark.parametrize(
    ("image_format", "mode", "options"),
    [
        ("JPEG", "RGB", {"progressive": True}),
        ("JPEG", "CMYK", {}),
        ("MPO", "RGB", {"save_all": True, "append_images": [make_photo(9)]}),
        ("PNG", "RGBA", {}),
        ("PNG", "P", {}),
        ("WEBP", "RGB", {}),
        ("AVIF", "RGB", {}),
        ("TIFF", "RGB", {"compression": "tiff_lzw"}),
        ("BMP", "RGB", {}),
        ("GIF", "RGB", {}),
        ("PPM", "RGB", {}),
    ],
)
def test_formats_decode_to_same_pixels(image_format, mode, options):
    content = encode_image(make_photo(1).convert(mode), image_format, **options)
    assert (
        compute_mean_error(decode_pixels(content), decode_pixels(encode_image(make_photo(1)))) < 6
    )


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_once(image_format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = make_photo(2)
    stored.info["exif"] = exif.tobytes()
    upright = ImageOps.exif_transpose(stored)
    content = encode_image(make_photo(2), image_format, exif=exif)
    assert compute_mean_error(decode_pixels(content), decode_pixels(encode_image(upright))) < 6
    assert decode_full_size(open_image(content)).size == upright.size
    assert get_upright_size(open_image(content)) == upright.size[::-1]
    non_square = np.asarray(decode_model_input(open_image(content), InputSpec((32, 64)))).astype(
        int
    )
    assert compute_mean_error(non_square, upright.resize((64, 32), Image.Resampling.BILINEAR)) < 6


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("exif", [b"Exif\0\0II*\0\xff\xff\xff\x7f", b"Exif\0\0nonsense"])
def test_corrupt_exif_is_ignored(exif):
    plain = encode_image(make_photo(3), "JPEG")
    assert (
        compute_mean_error(
            decode_pixels(encode_image(make_photo(3), "JPEG", exif=exif)), decode_pixels(plain)
        )
        == 0
    )


@pytest.mark.parametrize("grey_level", [0, 255])
def test_transparency_is_composited_over_grey(grey_level):
    drawing = Image.new("RGBA", (48, 48), (grey_level, grey_level, grey_level, 0))
    drawing.paste((grey_level, grey_level, grey_level, 255), (0, 0, 24, 48))
    actual = decode_pixels(encode_image(drawing))
    assert (actual[0, 0, 0], actual[0, -1, 0]) == (grey_level, 128)


RAMP = np.tile(np.linspace(0, 1, 48), (48, 1))


@pytest.mark.parametrize(
    ("values", "image_format"),
    [
        ((RAMP * 4095).astype(np.uint16), "PNG"),
        ((RAMP * 65535).astype(np.uint16), "TIFF"),
        ((RAMP * 3000 - 1000).astype(np.int32), "TIFF"),
        (RAMP.astype(np.float32) / 100, "TIFF"),
    ],
)
def test_high_bit_depth_images_keep_contrast(values, image_format):
    assert (
        compute_mean_error(
            decode_pixels(encode_image(Image.fromarray(values), image_format))[..., 0], RAMP * 255
        )
        < 0.5
    )


def test_12_bit_colour_keeps_full_precision():
    expected = np.dstack([RAMP, RAMP.T, RAMP / 2])
    samples = (expected * 4095).astype(">u2")
    as_ppm = b"P6 48 48 65535\n" + samples.tobytes()
    for content in (build_png(48, 48, 16, 2, [row.tobytes() for row in samples]), as_ppm):
        assert compute_mean_error(decode_pixels(content), expected * 255) < 0.5


def encode_tiff(values, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, values, **options)
    return file.getvalue()


@pytest.mark.parametrize("dtype", ["i1", "u2", "i2", "u4", "i4", "f2", "f4", "f8"])
@pytest.mark.parametrize("byte_order", "<>")
@pytest.mark.parametrize("compression", [None, "zlib"])
def test_tiff_variants_decode_to_same_pixels(dtype, byte_order, compression):
    def convert_to_dtype(fractions):
        if dtype[0] == "f":
            return fractions.astype(dtype)
        limits = np.iinfo(dtype)
        return (limits.min + fractions * (limits.max - limits.min)).astype(dtype)

    colour = np.dstack([RAMP, RAMP.T, RAMP / 2])
    planes = np.moveaxis(colour, 2, 0)
    opaque = np.dstack([colour, np.ones_like(RAMP)])
    for values, expected, options in (
        (RAMP, RAMP[..., None], {}),
        (1 - RAMP, RAMP[..., None], {"photometric": "miniswhite"}),
        (colour, colour, {"photometric": "rgb", "tile": (32, 32)}),
        (planes, colour, {"photometric": "rgb", "planarconfig": "separate"}),
        (opaque, colour, {"photometric": "rgb", "extrasamples": ["unassalpha"]}),
        (colour[::-1], colour, {"photometric": "rgb", "extratags": [(274, "H", 1, 4)]}),
    ):
        content = encode_tiff(
            convert_to_dtype(values), byteorder=byte_order, compression=compression, **options
        )
        assert compute_mean_error(decode_pixels(content), expected * 255) < 1, options


def test_unsupported_or_truncated_tiff_is_rejected():
    with pytest.raises(UnreadableImageError, match="5 bands"):
        decode_pixels(
            encode_tiff(np.zeros((8, 8, 5), "u2"), photometric="minisblack", planarconfig="contig")
        )
    for compression in (None, "zlib"):
        content = encode_tiff(np.random.default_rng(0).random((48, 48)), compression=compression)
        with pytest.raises(UnreadableImageError, match="end of file"):
            decode_pixels(content[:-100])
    with pytest.raises(UnreadableImageError, match="second page"):
        decode_pixels(encode_tiff(np.stack([RAMP] * 2).astype("f4"))[:12_000])


COLOUR_RAMP = np.dstack([RAMP, RAMP.T, RAMP / 2])
BIT_DEPTHS = [("u1", 255), ("u2", 4095), ("f4", 0.2)]


def encode_bands(bands, planarconfig, **options):
    """Return a TIFF of `bands` `[height, width, band_count]`."""
    values = np.moveaxis(bands, 2, 0) if planarconfig == "separate" else bands
    return encode_tiff(values, planarconfig=planarconfig, **options)


@pytest.mark.parametrize(("dtype", "peak"), BIT_DEPTHS)
@pytest.mark.parametrize("planarconfig", ["separate", "contig"])
@pytest.mark.parametrize("compression", [None, "zlib"])
def test_every_tiff_band_is_read_or_reported(dtype, peak, planarconfig, compression):
    def decode_bands(*bands, **options):
        values = (np.dstack(bands) * peak).astype(dtype)
        return decode_pixels(encode_bands(values, planarconfig, compression=compression, **options))

    padding = np.ones_like(RAMP)
    for bands, options in (
        ([COLOUR_RAMP], {"photometric": "minisblack"}),
        ([COLOUR_RAMP, padding], {"photometric": "rgb", "extrasamples": ["unspecified"]}),
        ([COLOUR_RAMP, padding], {"photometric": "rgb", "extrasamples": ["unassalpha"]}),
        ([COLOUR_RAMP, padding], {"photometric": "rgb", "extrasamples": ["assocalpha"]}),
    ):
        assert compute_mean_error(decode_bands(*bands, **options), COLOUR_RAMP * 255) < 1, options
    for band_count in (2, 4, 5):
        with pytest.raises(UnreadableImageError, match=f"{band_count} bands"):
            decode_bands(*[RAMP] * band_count, photometric="minisblack")
    for extra in ["unspecified"] if dtype == "u1" else ["unspecified", "unassalpha", "assocalpha"]:
        with pytest.raises(UnreadableImageError, match="4 bands"):
            decode_bands(COLOUR_RAMP, RAMP, photometric="rgb", extrasamples=[extra])
    masked = decode_bands(COLOUR_RAMP, RAMP > 0.5, photometric="rgb", extrasamples=["unassalpha"])
    assert compute_mean_error(masked, np.where(RAMP[..., None] > 0.5, COLOUR_RAMP * 255, 128)) < 1


def test_fourth_12_bit_band_of_png_or_array_is_not_alpha():
    samples = (np.dstack([COLOUR_RAMP, RAMP]) * 4095).astype(np.uint16)
    png = build_png(48, 48, 16, 6, [row.tobytes() for row in samples.astype(">u2")])
    for inputs in (samples, png):
        with pytest.raises(UnreadableImageError, match="4 bands"):
            decode_array(inputs)


@pytest.mark.parametrize("image_format", ["TIFF", "GIF", "PNG", "WEBP", "AVIF"])
def test_file_of_several_frames_is_reported_unless_caller_selects_one(image_format):
    first, *others = frames = [make_photo(seed) for seed in range(3)]
    content = encode_image(first, image_format, save_all=True, append_images=others)
    with pytest.raises(UnreadableImageError, match=r"3 (pages|frames)"):
        decode_pixels(content)
    image = Image.open(io.BytesIO(content))
    for index, frame in enumerate(frames):
        image.seek(index)
        assert compute_mean_error(decode_array(image), decode_array(frame)) < 10


@pytest.mark.parametrize(("dtype", "peak"), BIT_DEPTHS)
@pytest.mark.parametrize(
    "pages",  # the stride and the NewSubfileType tag of each
    [[(1, 0), (2, 0), (4, 0)], [(1, 0), (1, 1)], [(4, 1), (1, 0)], [(4, 0), (1, 0)]],
)
def test_tiff_thumbnails_and_pyramid_levels_are_skipped(dtype, peak, pages):
    values = (COLOUR_RAMP * peak).astype(dtype)
    with tifffile.TiffWriter(file := io.BytesIO()) as writer:
        for stride, page_type in pages:
            writer.write(values[::stride, ::stride], photometric="rgb", subfiletype=page_type)
    assert compute_mean_error(decode_pixels(file.getvalue()), COLOUR_RAMP * 255) < 1


@pytest.mark.skipif(find_spec("imagecodecs") is not None, reason="imagecodecs is installed")
def test_missing_tiff_codec_error_names_package():
    uncompressed, lzw = (struct.pack("<HHIH", 259, 3, 1, code) for code in (1, 5))
    with pytest.raises(UnreadableImageError, match="pip install imagecodecs"):
        decode_pixels(encode_tiff(RAMP, byteorder="<").replace(uncompressed, lzw))


def make_swapped_profile():
    """Return an sRGB profile with its red and green primaries swapped."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return profile.replace(b"rXYZ", b"tXYZ").replace(b"gXYZ", b"rXYZ").replace(b"tXYZ", b"gXYZ")


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_icc_profile_is_applied(image_format):
    red, green, blue = make_photo(5).split()
    content = encode_image(
        Image.merge("RGB", (green, red, blue)), image_format, icc_profile=make_swapped_profile()
    )
    assert (
        compute_mean_error(decode_pixels(content), decode_pixels(encode_image(make_photo(5)))) < 6
    )
    assert (
        compute_mean_error(
            np.asarray(decode_full_size(open_image(content))).astype(int), make_photo(5)
        )
        < 6
    )


@pytest.mark.parametrize(
    ("mode", "profile"),
    [("RGB", b"nonsense"), ("L", make_swapped_profile())],
    ids=["corrupt", "grey"],
)
def test_invalid_icc_profile_is_ignored(mode, profile):
    image = make_photo(5).convert(mode)
    plain = encode_image(image, "JPEG")
    with_profile = encode_image(image, "JPEG", icc_profile=profile)
    assert compute_mean_error(decode_pixels(with_profile), decode_pixels(plain)) == 0


def test_decoder_version_1_ignores_profiles_and_tiff_inversion():
    input_spec = InputSpec.from_json({"size": 48, "levels": None})
    with_profile = encode_image(make_photo(5), icc_profile=make_swapped_profile())
    assert (
        compute_mean_error(
            decode_pixels(with_profile, decoder_version=input_spec.decoder_version),
            decode_pixels(encode_image(make_photo(5))),
        )
        == 0
    )
    negative = encode_tiff((RAMP * 4095).astype("u2"), photometric="miniswhite")
    assert (
        compute_mean_error(
            decode_pixels(negative, decoder_version=input_spec.decoder_version)[..., 0], RAMP * 255
        )
        < 0.5
    )


@pytest.mark.parametrize(
    "add_text", [PngImagePlugin.PngInfo.add_itxt, PngImagePlugin.PngInfo.add_text]
)
def test_png_with_oversized_text_chunk_is_decoded(add_text):
    texts = PngImagePlugin.PngInfo()
    add_text(texts, "XML:com.adobe.xmp", "<history/>" * 500_000, zip=True)
    content = encode_image(make_photo(6), pnginfo=texts)
    assert (
        compute_mean_error(decode_pixels(content), decode_pixels(encode_image(make_photo(6)))) == 0
    )
    with pytest.raises(UnreadableImageError):
        decode_pixels(content[:-5000])


def decode_array(inputs, **spec_fields):
    (image,) = iter_inputs(inputs)
    return decode_input(image, InputSpec((48, 48), **spec_fields), 10**6).astype(int)


@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_arrays_and_tensors_decode_alike_at_any_scale(mode):
    import torch

    low_contrast = np.asarray(make_photo(7).convert(mode)) // 4 + 40
    channels_first = torch.from_numpy(np.atleast_3d(low_contrast)).permute(2, 0, 1)
    for inputs in (
        low_contrast / 255,
        low_contrast.astype(np.float32),
        low_contrast.astype(np.int64),
        torch.from_numpy(low_contrast),
        channels_first,
        (channels_first[None] / 255).requires_grad_(),
    ):
        assert compute_mean_error(decode_array(inputs), decode_array(low_contrast)) == 0


def test_array_decodes_like_file_for_high_bit_depth_model():
    values = (RAMP / 4).astype(np.float32)
    for spec_fields in ({"intensity_range": (0, 0.5)}, {"is_high_bit_depth": True}):
        assert (
            compute_mean_error(
                decode_array(values, **spec_fields),
                decode_array(encode_tiff(values), **spec_fields),
            )
            == 0
        )


def test_array_with_wrong_scale_is_rejected():
    with pytest.raises(UnreadableImageError, match="0, 4096"):
        decode_array(RAMP, intensity_range=(0, 4096))
    with pytest.raises(UnreadableImageError, match="normalization"):
        decode_array(np.asarray(make_photo(7)) / 60 - 2)


@pytest.mark.parametrize(
    ("intensity_range", "peak_range", "accepted_peaks", "rejected_peaks"),
    [
        ((0, 4096), (3000, 4095), [1600, 4095, 6000], [1000, 16383, 65535]),
        ((0, 65536), (40000, 65535), [25000, 65535], [4095, 16383]),
        ((1000, 1080), (2500, 3000), [2800], [45000]),  # a window, as for CT
        ((0, 4096), None, [100, 6000], [65535]),  # an older model file
    ],
)
def test_image_of_another_bit_depth_is_rejected(
    intensity_range, peak_range, accepted_peaks, rejected_peaks
):
    for peak in accepted_peaks + rejected_peaks:
        values = (RAMP * peak).astype(np.uint16)
        image = Image.fromarray(values)
        for inputs in (values, image, encode_image(image)):
            is_rejected = peak in rejected_peaks
            with (
                pytest.raises(UnreadableImageError, match="bit depth")
                if is_rejected
                else nullcontext()
            ):
                decode_array(inputs, intensity_range=intensity_range, peak_range=peak_range)


def test_8_bit_image_is_rejected_unless_dataset_had_some():
    photo = make_photo(0)
    decode_array(photo, intensity_range=(0, 4096), peak_range=(255, 4095))
    with pytest.raises(UnreadableImageError, match="8-bit"):
        decode_array(photo, intensity_range=(0, 4096), peak_range=(3000, 4095))


def test_fixed_intensity_range_preserves_brightness():
    dim = encode_image(Image.fromarray((RAMP * 1000).astype(np.uint16)))
    assert decode_pixels(dim, intensity_range=(0, 4000)).max() == 64


def test_float_image_tolerates_nan_and_infinity():
    values = RAMP.astype(np.float32)
    values[0, 0], values[1, 1] = np.nan, np.inf
    assert (
        compute_mean_error(
            decode_pixels(encode_image(Image.fromarray(values), "TIFF"))[..., 0], RAMP * 255
        )
        < 1
    )


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF"])
def test_truncated_file_is_unreadable(image_format):
    content = encode_image(make_photo(4, (640, 480)), image_format)
    with pytest.raises(UnreadableImageError):
        decode_pixels(content[: len(content) // 2])


def test_pillow_global_settings_are_unchanged():
    program = """
import io
from PIL import Image, ImageFile, PngImagePlugin
def get_settings():
    return Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK, "HEIF" in Image.OPEN
before = get_settings()
from convline import Predictor
from convline.images import is_image, open_image
import pillow_heif
pillow_heif.from_pillow(Image.new("RGB", (8, 8))).save(file := io.BytesIO())
HEIC = file.getvalue()
assert not is_image(io.BytesIO(b"plain text"))
assert Predictor and open_image(HEIC).size == (8, 8)
assert get_settings() == before
"""
    run_command(sys.executable, "-c", program)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("image_format", "options"),
    [("JPEG", {}), ("PNG", {}), ("TIFF", {}), ("TIFF", {"compression": "tiff_lzw"})],
)
def test_pixel_limit_is_independent_of_pillow_limit(image_format, options, monkeypatch):
    content = encode_image(make_photo(8), image_format, **options)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)

    def open_with_alternating_limits(index):
        if index % 2:
            return decode_pixels(content).shape
        with pytest.raises(Image.DecompressionBombError):
            Image.open(io.BytesIO(content))
        return None

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(open_with_alternating_limits, range(40))) == {None, (48, 48, 3)}


@pytest.mark.filterwarnings("error")
def test_pixel_limit_is_checked_from_header():
    # A 200 MP phone photo.
    assert open_image(build_png(16320, 12240, 8, 0, [])).size == (16320, 12240)
    for side in (16_000, 60_000):
        with pytest.raises(ImageTooLargeError, match="250 megapixels"):
            open_image(build_png(side, side, 8, 0, []))


@pytest.mark.filterwarnings("error")
def test_200_megapixel_jpeg_is_decoded():
    content = encode_image(Image.new("L", (16320, 12240), 90), "JPEG")
    assert np.unique(decode_pixels(content)).tolist() == [90]


def test_heic_error_names_missing_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(UnreadableImageError, match=r"convline\[heic\]"):
        open_image(b"....ftypheic....")
    with pytest.raises(UnreadableImageError, match="not an image"):
        open_image(b"....ftypisom....")  # an MP4 video


@pytest.mark.full
def test_real_files_of_every_format_are_decoded(extract_real_data):
    directory = extract_real_data("formats")
    for path in directory.rglob("*"):
        if path.name == "rgb32bf.bmp":  # a bit field layout that Pillow does not support
            with pytest.raises(UnreadableImageError, match="Unsupported BMP"):
                decode_pixels(path.read_bytes())
        elif path.stem in ("multipage", "iss634") or path.name == "star.avifs":
            with pytest.raises(UnreadableImageError, match=r"pages|frames"):
                decode_pixels(path.read_bytes())
        elif path.is_file() and not path.name.startswith(("LICENSE", "README")):
            is_blank = path.name.startswith("uint16_1")
            assert is_blank or np.ptp(decode_pixels(path.read_bytes())) > 60, path

    def compute_max_error(pattern, reference):
        expected = decode_pixels((directory / reference).read_bytes())
        return max(
            compute_mean_error(decode_pixels(path.read_bytes()), expected)
            for path in directory.glob(pattern)
        )

    high_bytes = np.asarray(Image.open(directory / "pillow/tiff_16bit_RGB_target.png"))[..., :3]
    rescaled = (high_bytes - high_bytes.min()) / np.ptp(high_bytes) * 255
    decoded = decode_full_size(open_image((directory / "pillow/tiff_16bit_RGB.tiff").read_bytes()))
    assert compute_mean_error(np.asarray(decoded), rescaled) < 1.5
    assert (
        compute_max_error("exif*/Landscape_*.jpg", "exif-orientation-examples/Landscape_1.jpg") < 3
    )
    assert compute_max_error("pillow/g4_orientation_*.tif", "pillow/g4_orientation_1.tif") < 3
    assert compute_max_error("pillow/pil_sample_cmyk.jpg", "pillow/pil_sample_rgb.jpg") < 15
    assert (
        compute_max_error("*/heif/RGBA_1?__128*", "pillow_heif/non_heif/RGBA_16__128x128.png") < 2
    )
    assert compute_max_error("*/heif/RGBA_8__128*", "pillow_heif/non_heif/RGBA_8__128x128.png") < 2
    with_alpha = directory / "pillow_heif/non_heif/LA_16__128x128.png"
    in_8_bits = encode_image(Image.open(with_alpha))
    assert compute_mean_error(decode_pixels(with_alpha.read_bytes()), decode_pixels(in_8_bits)) < 2
