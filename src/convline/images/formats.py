"""Format detection and opening of image files, without changing Pillow's global settings.

Pillow's pixel limit rejects a 200 MP phone photo, and its public setting is process-wide. So its
check is wrapped: it applies convline's limit inside `guard_decoding`, and Pillow's elsewhere.
"""

import importlib
import io
import struct
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from typing import IO, Any

from PIL import Image, ImageFile, UnidentifiedImageError

from convline.errors import ImageTooLargeError, UnreadableImageError

MAX_PIXELS = 250_000_000

# An allowlist, because some Pillow plugins run external programs.
_PLUGINS = ("Jpeg", "Png", "Bmp", "Gif", "Ppm", "WebP", "Avif")
_ANIMATION_FORMATS = ("GIF", "PNG", "WEBP", "AVIF")
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+", b"II\0*", b"MM*\0")
_HEIC_BRANDS = (b"hei", b"hev", b"mif1", b"msf1")
_HEADER_SIZE = 16

_max_pixels: ContextVar[int | None] = ContextVar("max_pixels", default=None)
_check_pillow_limit = Image._decompression_bomb_check


def _check_size(size: tuple[int, int], **options: Any) -> None:
    """Raise if `size` exceeds the pixel limit of the current thread."""
    max_pixels = _max_pixels.get()
    if max_pixels is None:
        _check_pillow_limit(size, **options)
    elif size[0] * size[1] > max_pixels:
        raise ImageTooLargeError(f"larger than the limit of {max_pixels / 1e6:g} megapixels")


Image._decompression_bomb_check = _check_size


def open_image(content: bytes, max_pixels: int = MAX_PIXELS) -> Image.Image:
    """Parse the header of an encoded image, and return it with its pixels not yet decoded.

    Raise UnreadableImageError if the file holds several images and designates none as primary.
    """
    if content.startswith(_PNG_SIGNATURE) and (b"iTXt" in content or b"zTXt" in content):
        content = _strip_oversized_text_chunks(content)
    with guard_decoding(max_pixels):
        image = _open_file(io.BytesIO(content))
        # An MPO or HEIC file designates its primary image.
        frame_count = getattr(image, "n_frames", 1) if image.format in _ANIMATION_FORMATS else 1
        if frame_count > 1:
            raise UnreadableImageError(
                f"an animation of {frame_count:,} frames; save each frame as a file"
            )
        if image.format == "TIFF":
            from convline.images.tiff import select_page

            image = select_page(image, content)
        _check_size(image.size)
    return image


def is_image(file: IO[bytes]) -> bool:
    """Return whether the content of `file` is an image in a supported format.

    A TIFF that only tifffile can open does not count, since camera raw files are such TIFFs.
    """
    try:
        header = file.read(_HEADER_SIZE)
        if header.startswith(_PNG_SIGNATURE) or _is_heic(header):
            return True
        with guard_decoding():
            return isinstance(_open_file(file), ImageFile.ImageFile)
    except Exception as error:
        return isinstance(error, ImageTooLargeError)


def has_image_signature(header: bytes) -> bool:
    """Return whether `header`, the first bytes of a file, is that of a supported format."""
    return _is_heic(header) or any(_iter_readers(header[:_HEADER_SIZE]))


@contextmanager
def guard_decoding(max_pixels: int = MAX_PIXELS) -> Iterator[None]:
    """Apply the limit `max_pixels`, and convert decoding errors to UnreadableImageError."""
    token = _max_pixels.set(max_pixels)
    try:
        yield
    except (UnreadableImageError, MemoryError):
        raise
    except UnidentifiedImageError:
        raise UnreadableImageError("not an image in a supported format") from None
    except Exception as error:  # decoders raise arbitrary exception types for corrupt data
        raise UnreadableImageError(
            f"corrupt, truncated or unsupported ({str(error).strip()})"
        ) from error
    finally:
        _max_pixels.reset(token)


def _open_file(file: IO[bytes]) -> Image.Image:
    """Open `file` with the first reader that accepts it."""
    file.seek(0)
    for reader in _iter_readers(file.read(_HEADER_SIZE)):
        # Pillow's readers raise these errors for a file of another format.
        with suppress(SyntaxError, IndexError, TypeError, struct.error):
            file.seek(0)
            return reader(file, "")
    raise UnidentifiedImageError


def _iter_readers(header: bytes) -> Iterator[Callable[[IO[bytes], str], Image.Image]]:
    """Yield the readers that recognize `header`. Each is imported when it is first needed."""
    if header.startswith(_TIFF_SIGNATURES):
        from convline.images.tiff import PillowTiff, TifffileTiff

        yield from (PillowTiff, TifffileTiff)
    for name in _PLUGINS:
        _import_plugin(name)
        reader, accepts = Image.OPEN[name.upper()]
        result = accepts and accepts(header)
        if result and not isinstance(result, str):  # a string reports a missing codec
            yield reader
    if _is_heic(header):
        try:
            from pillow_heif import HeifImageFile
        except ModuleNotFoundError:
            raise UnreadableImageError(
                "a HEIC file, which needs the extra convline[heic]"
            ) from None
        yield HeifImageFile


def _is_heic(header: bytes) -> bool:
    return header[4:8] == b"ftyp" and header[8:12].startswith(_HEIC_BRANDS)


@cache
def _import_plugin(name: str) -> None:
    importlib.import_module(f"PIL.{name}ImagePlugin")


def _strip_oversized_text_chunks(png: bytes) -> bytes:
    """Return `png` without the compressed text chunks for which Pillow would reject the file.

    An editor's history, for example, can exceed Pillow's limit.
    """
    from PIL.PngImagePlugin import MAX_TEXT_CHUNK

    chunks = [_PNG_SIGNATURE]
    offset = len(_PNG_SIGNATURE)
    remaining_bytes = 16 * MAX_TEXT_CHUNK  # for all text chunks together
    while offset < len(png):
        # A chunk has a 4-byte length, a 4-byte type, its data and a 4-byte CRC.
        chunk_type = png[offset + 4 : offset + 8]
        data_length = int.from_bytes(png[offset : offset + 4])
        end = offset + 12 + data_length if chunk_type.isalpha() else len(png)
        max_length = min(remaining_bytes, MAX_TEXT_CHUNK)
        text_length = _measure_compressed_text(png[offset:end], chunk_type, max_length)
        if text_length <= max_length:
            chunks.append(png[offset:end])
        offset = end
        remaining_bytes = max(0, remaining_bytes - text_length)
    return b"".join(chunks)


def _measure_compressed_text(chunk: bytes, chunk_type: bytes, max_length: int) -> int:
    """Return the decompressed length of a chunk's text, capped at `max_length + 1`.

    Return 0 if the chunk holds no valid compressed text.
    """
    if chunk_type not in (b"iTXt", b"zTXt"):
        return 0
    _, _, payload = chunk[8:].partition(b"\0")  # after the keyword
    if chunk_type == b"iTXt" and not payload.startswith(b"\1"):
        return 0
    stream = payload[2:].split(b"\0", 2)[-1] if chunk_type == b"iTXt" else payload[1:]
    try:
        return len(zlib.decompressobj().decompress(stream, max_length + 1))
    except zlib.error:
        return 0
