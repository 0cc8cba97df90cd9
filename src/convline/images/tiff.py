"""TIFF readers: Pillow for the variants that it reads correctly, and tifffile for the others."""

import io
import math
import zlib
from contextlib import suppress
from importlib.util import find_spec
from itertools import islice, pairwise
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image
from PIL import TiffImagePlugin as tags

from convline.errors import ImageTooLargeError, UnreadableImageError
from convline.images.bit_depth import Samples, create_band_count_error, read_high_bit_depth_samples

_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = range(3)
_DEFLATE_COMPRESSIONS = (8, 32946)
_BUILT_IN_COMPRESSIONS = (1, 32773, *_DEFLATE_COMPRESSIONS)  # none, PackBits and Deflate
_MAX_DECODED_BYTES = 2**31
_MAX_INSPECTED_PAGES = 1000  # far more than the levels of any pyramid


def select_page(image: Image.Image, content: bytes) -> Image.Image:
    """Return the main page of the TIFF `content`, in a reader that gives all of its bands.

    `image` is the first page.
    """
    if isinstance(image, PillowTiff) and not (image.is_animated or image.drops_bands):
        return image
    if isinstance(image, PillowTiff) and image.tag_v2.next >= len(content):
        raise ValueError("the second page is beyond the end of the file")
    page_index = _find_main_page(content)
    if isinstance(image, PillowTiff):
        with suppress(SyntaxError):  # a layout that Pillow does not support
            image.seek(page_index)
            if not image.drops_bands:
                return image
    return TifffileTiff(io.BytesIO(content), page_index=page_index)


def _find_main_page(content: bytes) -> int:
    """Return the index of the largest page, or raise if another one is not derived from it.

    Masks, thumbnails and pyramid levels are derived: they are tagged so, or have at most half the
    area of the next larger page.
    """
    import tifffile

    tiff = tifffile.TiffFile(io.BytesIO(content))
    pages: Any = tiff.pages
    areas = [
        0
        if page.keyframe.is_reduced or page.keyframe.is_mask
        else page.keyframe.imagewidth * page.keyframe.imagelength
        for page in islice(pages, _MAX_INSPECTED_PAGES)
    ]
    if any(2 * smaller > larger for smaller, larger in pairwise(sorted(areas))):
        raise UnreadableImageError(
            f"a TIFF of {len(pages):,} pages; save each page as a file, or three channels as RGB"
        )
    return areas.index(max(areas))


class PillowTiff(tags.TiffImageFile):
    """Pillow's TIFF reader, with corrections for high bit depths."""

    def read_samples(self) -> Samples | None:
        """Return high-bit-depth samples, or None, fixing Pillow's byte order and uint32 sign."""
        if self.tile and self.use_load_libtiff and self.mode in ("I", "F"):
            # libtiff has already converted the data to native byte order.
            tile: Any = self.tile[0]
            self.tile = [tile._replace(args=(tile.args[0].replace("B", "N"), *tile.args[1:]))]
        samples = read_high_bit_depth_samples(self)
        is_uint32 = self._bit_depth == 32 and self._is_unsigned
        return samples.view(np.uint32) if samples is not None and is_uint32 else samples

    @property
    def drops_bands(self) -> bool:
        """Whether the file has more bands than Pillow would return."""
        return bool(self.tag_v2.get(tags.SAMPLESPERPIXEL, 1) > len(self.getbands()))

    @property
    def is_misread(self) -> bool:
        """Whether Pillow would misread int8 data, 16-bit planes or an uncompressed alpha plane."""
        is_planar = len(self.getbands()) > 1 and self.tag_v2.get(tags.PLANAR_CONFIGURATION) == 2
        if self._bit_depth > 8:
            return is_planar
        has_alpha_plane = is_planar and self.mode in ("LA", "RGBA")
        return not self._is_unsigned or (has_alpha_plane and not self.use_load_libtiff)

    @property
    def is_inverted(self) -> bool:
        """Whether zero is white in the samples. Up to 8 bits, Pillow inverts them itself."""
        return (
            self._bit_depth > 8
            and self.tag_v2.get(tags.PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO
        )

    @property
    def _is_unsigned(self) -> bool:
        return bool(self.tag_v2.get(tags.SAMPLEFORMAT, (1,))[0] == 1)

    @property
    def _bit_depth(self) -> int:
        return int(self.tag_v2.get(tags.BITSPERSAMPLE, (1,))[0])


class TifffileTiff(Image.Image):
    """One page of a TIFF, read by tifffile. Only `read_samples` provides its pixels."""

    format = "TIFF"

    def __init__(self, file: IO[bytes], _filename: str = "", page_index: int = 0) -> None:
        import tifffile

        super().__init__()
        file.seek(0)
        self._content = file.read()
        page: Any = tifffile.TiffFile(io.BytesIO(self._content)).pages[page_index]
        self._page = page
        orientation = ExifTags.Base.Orientation
        self.getexif()[orientation] = page.tags.valueof(orientation, 1)
        self.is_inverted = bool(page.photometric == _WHITE_IS_ZERO)
        self._mode = "F"
        self._size = (page.imagewidth, page.imagelength)
        self.info["icc_profile"] = page.tags.valueof(tags.ICCPROFILE)
        if page.imagedepth > 1:
            raise UnreadableImageError(f"a TIFF of {page.imagedepth:,} slices; save each as a file")
        if page.samplesperpixel > 4:
            raise create_band_count_error(page.samplesperpixel)
        if page.photometric > _RGB or page.dtype is None or page.dtype.kind not in "uif":
            raise UnreadableImageError(
                f"an unsupported TIFF (photometric {int(page.photometric)}, dtype {page.dtype}); "
                "save it as grey or RGB"
            )
        if max(page.nbytes, self._segment_bytes) > _MAX_DECODED_BYTES:
            raise ImageTooLargeError(
                f"larger than the limit of {_MAX_DECODED_BYTES >> 30} GiB when decoded"
            )
        if not page.nbytes:
            raise ValueError("the image has no pixels")

    def read_samples(self) -> Samples:
        """Return the samples `[height, width, channels]` in their stored dtype."""
        page = self._page
        is_built_in = page.compression in _BUILT_IN_COMPRESSIONS
        if not ((is_built_in and page.predictor <= 2) or find_spec("imagecodecs")):
            raise UnreadableImageError(
                f"a TIFF of {page.dtype.name} whose compression needs `pip install imagecodecs`"
            )
        self._validate_segments()
        planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]
        samples = np.moveaxis(planes, 0, -1).reshape(self.height, self.width, -1)
        if samples.shape[2] in (2, 4) and not any(page.extrasamples[-1:]):
            if (samples[..., -1] != samples[0, 0, -1]).any():
                raise create_band_count_error(samples.shape[2])
            return samples[..., :-1]  # a constant band is padding
        return samples

    @property
    def _segment_bytes(self) -> int:
        """The decoded size of one segment, which is a strip or a tile."""
        return math.prod(map(int, self._page.chunks)) * int(self._page.dtype.itemsize)

    def _validate_segments(self) -> None:
        """Raise ValueError for missing, truncated or oversized segments.

        tifffile would fill missing data with black, and decompress without a limit.
        """
        page = self._page
        max_bytes = self._segment_bytes
        if len(page.dataoffsets) < math.prod(page.chunked):
            raise ValueError("strips or tiles are missing")
        for offset, length in zip(page.dataoffsets, page.databytecounts, strict=True):
            if offset + length > len(self._content):
                raise ValueError("unexpected end of file")
            if page.compression in _DEFLATE_COMPRESSIONS:
                segment = self._content[offset : offset + length]
                if len(zlib.decompressobj().decompress(segment, max_bytes + 1)) > max_bytes:
                    raise ValueError(f"a strip or tile decompresses to over {max_bytes} bytes")
