"""Choosing the input size, and decoding each image once into memory-mapped files."""

import heapq
import math
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import batched, product
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from convline.console import track_progress
from convline.data.manifest import ImageRecord
from convline.errors import ConvlineError, UnreadableImageError
from convline.images import (
    InputSpec,
    Pixels,
    Size,
    decode_image,
    decode_model_input,
    get_upright_size,
    open_image,
)
from convline.images.spec import get_equivalent_square, round_to_standard_side
from convline.parallel import count_usable_cores, create_process_pool, map_with_prefetch
from convline.storage.arrays import MemmapStore, RowErrors, load_or_compute_rows
from convline.storage.cache import DirectoryCache
from convline.storage.files import hash_bytes
from convline.storage.filesystem import FileTree
from convline.typing import FloatArray, IntArray

THUMBNAIL_SIDE = 32
_SAMPLE_SIZE = 101
_MAX_TINY_SIDE = 48
_MIN_OBLONG_ASPECT_RATIO = 1.3
_ASPECT_RATIO_TOLERANCE = 1.15  # a factor around the median, which 90% of the images must be within
_MAX_CHUNK_BYTES = 2_000_000
_MAX_WORKERS = 61  # the limit of a process pool on Windows

_DecodeJob = tuple[int, str, str]  # row, path, digest
_worker_tree: FileTree  # set in each worker process


@dataclass(frozen=True)
class ImageCache:
    """Decoded images, with one row for each distinct file.

    Rows are ordered by digest, so renaming or relabelling an image does not change the cache.
    """

    input_spec: InputSpec
    digests: NDArray[np.bytes_]  # of the files
    pixels: Pixels  # [row_count, height, width, 3]
    thumbnails: Pixels  # [row_count, 32, 32], grey
    checksums: NDArray[np.bytes_]  # of the decoded pixels
    shapes: NDArray[np.int32]  # [row_count, 2]: height and width of the upright original
    intensity_statistics: FloatArray  # [row_count, 4]; NaN unless the image is 16-bit or float
    errors: dict[int, str]  # by row, for files that could not be decoded

    def find_rows(self, digests: NDArray[np.bytes_]) -> NDArray[np.intp]:
        """Return the row of each digest, or raise `ConvlineError` if one is missing."""
        order = np.argsort(digests)  # searching in sorted order avoids CPU cache misses
        rows = np.empty_like(order)
        rows[order] = np.searchsorted(self.digests, digests[order]).clip(max=len(self.digests) - 1)
        if not np.array_equal(self.digests[rows], digests):
            raise ConvlineError(
                "The images have changed since they were prepared. Run `dvc repro`."
            )
        return rows


def get_digests(records: list[ImageRecord]) -> NDArray[np.bytes_]:
    return np.fromiter((record.digest for record in records), "S32", len(records))


def are_tiny_and_grey(records: list[ImageRecord], tree: FileTree) -> bool:
    """Return whether all images of a sample are grey, with no side over `_MAX_TINY_SIDE`."""
    for record in _sample_records(records):
        with suppress(UnreadableImageError):
            image = open_image(tree.read_bytes(record.path))
            if max(image.size) > _MAX_TINY_SIDE or not _is_grey(image):
                return False
    return True


def choose_input_size(records: list[ImageRecord], tree: FileTree) -> Size:
    """Return the initial input size for `data.size=auto`, from a sample of the images."""
    sizes = []
    for record in _sample_records(records):
        with suppress(UnreadableImageError):
            sizes.append(get_upright_size(open_image(tree.read_bytes(record.path))))
    return compute_input_size(np.array(sizes or [(1, 1)]))


def compute_input_size(original_sizes: IntArray) -> Size:
    """Return the input size for images of `original_sizes` `[image_count, 2]`, as (height, width).

    That is the nearest standard square or, if nearly all images have the same oblong aspect
    ratio, a size with that ratio and about the area of the square.
    """
    side = round_to_standard_side(float(np.median(original_sizes.max(axis=1))))
    log_ratios = np.log(original_sizes[:, 0] / original_sizes[:, 1])
    log_ratio = np.median(log_ratios)
    is_near_median = np.abs(log_ratios - log_ratio) <= math.log(_ASPECT_RATIO_TOLERANCE)
    if is_near_median.mean() < 0.9 or abs(log_ratio) < math.log(_MIN_OBLONG_ASPECT_RATIO):
        return side, side

    def compute_size_error(size: Size) -> float:
        height, width = size
        return math.hypot(math.log(height / width) - log_ratio, math.log(height * width / side**2))

    step = 32 if side >= 128 else 8  # backbones have a total stride of 32
    lengths = range(step, 4 * side + 1, step)
    return min(
        (size for size in product(lengths, lengths) if get_equivalent_square(size)[0] == side),
        key=compute_size_error,
    )


def _sample_records(records: list[ImageRecord]) -> list[ImageRecord]:
    """Return a sample that depends only on the images' content."""
    return heapq.nlargest(_SAMPLE_SIZE, records, key=lambda record: record.digest)


def _is_grey(image: Image.Image) -> bool:
    pixels = np.asarray(decode_model_input(image, InputSpec((16, 16))))
    return bool(np.ptp(pixels, axis=2).mean() < 1)


def open_image_cache(
    records: list[ImageRecord], tree: FileTree, input_spec: InputSpec, cache: DirectoryCache
) -> ImageCache:
    """Return the decoded images of `records`, decoding only those that `cache` lacks."""
    digests, record_indices = np.unique(get_digests(records), return_index=True)

    def compute_rows(store: MemmapStore, rows: IntArray) -> RowErrors:
        jobs = (
            (int(row), records[record_indices[row]].path, digests[row].decode()) for row in rows
        )
        return _decode_in_processes(jobs, len(rows), tree, input_spec, store)

    store = load_or_compute_rows(
        cache,
        [input_spec.size, input_spec.intensity_range, input_spec.decoder_version],
        digests,
        get_row_dtypes(input_spec),
        compute_rows,
    )
    return ImageCache(
        input_spec=input_spec,
        digests=digests,
        pixels=store.open_array("pixels"),
        thumbnails=store.open_array("thumbnails"),
        checksums=store.open_array("checksums"),
        shapes=store.open_array("shapes"),
        intensity_statistics=store.open_array("intensity_statistics"),
        errors=store.load_errors(),
    )


def get_row_dtypes(input_spec: InputSpec) -> dict[str, np.dtype[Any]]:
    """Return the dtype of one row of each cached array, by the array's name."""
    return {
        "pixels": np.dtype((np.uint8, (*input_spec.size, 3))),
        "thumbnails": np.dtype((np.uint8, (THUMBNAIL_SIDE, THUMBNAIL_SIDE))),
        "checksums": np.dtype("S32"),
        "shapes": np.dtype((np.int32, (2,))),
        "intensity_statistics": np.dtype((np.float64, (4,))),
    }


def make_thumbnail(image: Image.Image) -> Image.Image:
    """Return the grey 32 x 32 thumbnail by which duplicates and groups are detected."""
    return image.convert("L").resize(
        (THUMBNAIL_SIDE, THUMBNAIL_SIDE), Image.Resampling.BILINEAR, reducing_gap=2
    )


def decode_row(
    tree: FileTree, path: str, expected_digest: str, input_spec: InputSpec
) -> dict[str, bytes]:
    """Decode one image, and return its row of each array in `get_row_dtypes`."""
    content = tree.read_bytes(path)
    if hash_bytes(content) != expected_digest:
        raise ConvlineError(f"{path} changed during the run. Run `dvc repro` again.")
    image = open_image(content)
    decoded = decode_image(image, input_spec)
    resized = decoded.make_upright(input_spec.size)
    # The thumbnail affects the splits, so it ignores the input's aspect ratio and colour profiles.
    square_size = get_equivalent_square(input_spec.size)
    square = resized if square_size == input_spec.size else decoded.make_upright(square_size)
    thumbnail = make_thumbnail(square).tobytes()
    pixels = decoded.convert_to_srgb(resized).tobytes()
    statistics = np.array(decoded.intensity_statistics or [np.nan] * 4, np.float64).tobytes()
    return {
        "pixels": pixels,
        "thumbnails": thumbnail,
        "checksums": hash_bytes(thumbnail + statistics + zlib.crc32(pixels).to_bytes(4)).encode(),
        "shapes": np.array(get_upright_size(image), np.int32).tobytes(),
        "intensity_statistics": statistics,
    }


def _decode_in_processes(
    jobs: Iterator[_DecodeJob],
    job_count: int,
    tree: FileTree,
    input_spec: InputSpec,
    store: MemmapStore,
) -> RowErrors:
    """Decode `jobs` into `store`, and return the errors of unreadable images.

    With small images, threads would spend most of their time waiting for the GIL.
    """
    worker_count = min(count_usable_cores(), job_count, _MAX_WORKERS)
    max_chunk_size = _MAX_CHUNK_BYTES // store.row_dtypes["pixels"].itemsize
    chunk_size = max(1, min(max_chunk_size, job_count // (16 * worker_count)))
    decode_chunk = partial(_decode_chunk, input_spec, store)
    errors = []
    with create_process_pool(worker_count, _initialize_worker, tree.clone()) as pool:
        pool.submit(int).result()  # forks before the progress bar starts its thread
        with track_progress("Decoding images", job_count) as advance:
            for chunk_errors in map_with_prefetch(
                pool, decode_chunk, batched(jobs, chunk_size), 4 * worker_count
            ):
                errors += chunk_errors
                advance(chunk_size)
    return errors


def _initialize_worker(tree: FileTree) -> None:
    global _worker_tree
    _worker_tree = tree


def _decode_chunk(
    input_spec: InputSpec, store: MemmapStore, jobs: tuple[_DecodeJob, ...]
) -> RowErrors:
    """Decode `jobs` into `store`, in a worker process. An unreadable image gets a row of zeros."""
    decoded_rows = []
    errors = []
    _worker_tree.prefetch(path for _, path, _ in jobs)
    for row, path, digest in jobs:
        try:
            decoded_rows.append(decode_row(_worker_tree, path, digest, input_spec))
        except UnreadableImageError as error:
            errors.append((row, str(error)))
            decoded_rows.append(
                {name: bytes(dtype.itemsize) for name, dtype in store.row_dtypes.items()}
            )
    rows = np.array([row for row, _, _ in jobs])
    for name in store.row_dtypes:
        store.write_rows(name, rows, b"".join(decoded[name] for decoded in decoded_rows))
    return errors
