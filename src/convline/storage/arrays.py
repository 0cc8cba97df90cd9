"""Memory-mapped arrays with one row per image, cached so that only new images are computed."""

import mmap
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convline.console import track_progress
from convline.parallel import map_in_threads
from convline.storage.cache import DirectoryCache
from convline.storage.files import hash_bytes, hash_values, read_json, write_json
from convline.typing import IntArray

RowErrors = list[tuple[int, str]]  # the index and error message of each row that failed

_ERRORS_FILE_NAME = "failures"
_COPY_CHUNK_BYTES = 2**24
_MAX_RESIDENT_BYTES = 2**28
_FAULT_AROUND_BYTES = 2**16  # what the kernel maps around each page that is read


@dataclass(frozen=True)
class IndexedArray:
    """A view of `array` that is indexed by image index. Indexing returns a copy."""

    array: NDArray[Any]
    rows: IntArray  # the row of `array` for each image index, or -1 if the image is absent

    @property
    def view_count(self) -> int:
        """The number of augmented views that are stored for each image."""
        return 1

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.rows), *self.array.shape[1:]

    def __getitem__(self, indices: Any) -> NDArray[Any]:
        """Return the rows for `indices`, or raise IndexError if one of the images is absent."""
        rows = self.rows[indices]
        if (rows < 0).any():
            index = np.extract(rows < 0, np.arange(len(self.rows))[indices])[0]
            raise IndexError(
                f"Image index {index} has no row: it was not requested for this cache."
            )
        return _take_rows(self.array, rows)


@dataclass(frozen=True)
class ConcatenatedArray(IndexedArray):
    """Several `IndexedArray`s as one. It is indexed by an array of indices.

    Index `view * image_count + image_index` selects an augmented view of an image.
    """

    parts: list[IndexedArray]
    part_indices: IntArray  # [view_count * image_count]: the part that holds each index

    @classmethod
    def from_parts(cls, parts: list[IndexedArray], part_indices: IntArray) -> IndexedArray:
        """Return the concatenation of `parts`, or the part itself if there is only one."""
        first = parts[0]
        return cls(first.array, first.rows, parts, part_indices) if len(parts) > 1 else first

    @property
    def view_count(self) -> int:
        return len(self.part_indices) // len(self.rows)

    def __getitem__(self, indices: Any) -> NDArray[Any]:
        values = np.empty((len(indices), *self.shape[1:]), self.array.dtype)
        for part_index, part in enumerate(self.parts):
            is_in_part = self.part_indices[indices] == part_index
            values[is_in_part] = part[indices[is_in_part] % len(self.rows)]
        return values


class _TrackedMmap(mmap.mmap):
    """A memory map that counts the bytes accessed since its pages were last released."""

    accessed_bytes = 0


@dataclass(frozen=True)
class MemmapStore:
    """A directory of headerless array files with the same number of rows."""

    directory: Path
    row_dtypes: Mapping[str, np.dtype[Any]]  # the dtype of one row, by file name

    def write_rows(self, name: str, rows: IntArray, content: bytes) -> None:
        """Write `content`, the concatenated bytes of `rows`, into the file `name`.

        This avoids a writable memory map, with which a full disk would crash the process.
        """
        row_bytes = self.row_dtypes[name].itemsize
        run_starts = np.flatnonzero(np.diff(rows, prepend=-2) != 1).tolist()  # consecutive rows
        with (self.directory / name).open("r+b") as file:
            for start, stop in pairwise([*run_starts, len(rows)]):
                file.seek(int(rows[start]) * row_bytes)
                file.write(memoryview(content)[start * row_bytes : stop * row_bytes])

    def open_array(self, name: str) -> NDArray[Any]:
        """Return the file `name` as a read-only memory-mapped array `[row_count, *row_shape]`."""
        dtype = self.row_dtypes[name]
        with (self.directory / name).open("rb") as file:
            memory = _TrackedMmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return np.ndarray((len(memory) // dtype.itemsize, *dtype.shape), dtype.base, memory)

    def load_errors(self) -> dict[int, str]:
        """Return the error message of each row that could not be computed, by row index."""
        return dict(read_json(self.directory / _ERRORS_FILE_NAME))


def load_or_compute_rows(
    cache: DirectoryCache,
    key: object,
    digests: NDArray[np.bytes_],
    row_dtypes: Mapping[str, np.dtype[Any]],
    compute_rows: Callable[[MemmapStore, IntArray], RowErrors],
) -> MemmapStore:
    """Return a cached store with one row for each of the image `digests`.

    Rows are reused from the latest store with the same `key`. `compute_rows(store, rows)` writes
    the others, and each row must depend on nothing but `key` and its image.
    """
    index_name = f"digests-{hash_values(cache.code_hash, key, repr(row_dtypes))}.npy"

    def build_store(directory: Path) -> None:
        store = MemmapStore(directory, row_dtypes)
        for name, dtype in row_dtypes.items():
            with (directory / name).open("wb") as file:
                file.truncate(len(digests) * dtype.itemsize)
        missing_rows = np.arange(len(digests))
        previous_directory = cache.find_latest_entry(index_name)
        if previous_directory:
            previous_digests = np.load(previous_directory / index_name)
            _, rows, previous_rows = np.intersect1d(digests, previous_digests, return_indices=True)
            _copy_rows(MemmapStore(previous_directory, row_dtypes), previous_rows, store, rows)
            missing_rows = np.delete(missing_rows, rows)
        errors = compute_rows(store, missing_rows) if len(missing_rows) else []
        write_json(directory / _ERRORS_FILE_NAME, errors)
        reusable_digests = digests.copy()
        reusable_digests[[row for row, _ in errors]] = b""
        np.save(directory / index_name, reusable_digests)

    required_bytes = len(digests) * sum(dtype.itemsize for dtype in row_dtypes.values())
    store_key = [index_name, hash_bytes(digests.tobytes())]
    return MemmapStore(cache.get_or_build(store_key, build_store, required_bytes), row_dtypes)


def _copy_rows(
    source: MemmapStore, source_rows: IntArray, target: MemmapStore, target_rows: IntArray
) -> None:
    """Copy rows of every array from `source` to `target`, in chunks of bounded size."""
    for name, dtype in source.row_dtypes.items():
        array = source.open_array(name)
        chunk_size = 1 + _COPY_CHUNK_BYTES // dtype.itemsize
        for start in range(0, len(target_rows), chunk_size):
            chunk = slice(start, start + chunk_size)
            content = _take_rows(array, source_rows[chunk]).tobytes()
            target.write_rows(name, target_rows[chunk], content)


def _take_rows(array: NDArray[Any], rows: Any) -> NDArray[Any]:
    """Return a copy of `array[rows]`.

    The pages of a large memory map are periodically released to the page cache, which bounds the
    resident memory of this process.
    """
    values = array.take(rows, axis=0)
    memory = array.base
    if isinstance(memory, _TrackedMmap) and len(memory) > _MAX_RESIDENT_BYTES:
        memory.accessed_bytes += values.nbytes + np.size(rows) * _FAULT_AROUND_BYTES
        if memory.accessed_bytes > _MAX_RESIDENT_BYTES / 4 and hasattr(memory, "madvise"):
            memory.accessed_bytes = 0
            memory.madvise(mmap.MADV_DONTNEED)
    return values


def map_batches[Result](
    function: Callable[[IntArray], Result],
    indices: IntArray,
    batch_size: int,
    description: str,
    threads: int | None = None,
) -> Iterator[Result]:
    """Yield `function(batch)` for consecutive batches of `indices`, and report progress.

    Batches run in parallel threads, which is faster than parallelism within each layer.
    """
    batches = (indices[start : start + batch_size] for start in range(0, len(indices), batch_size))
    with track_progress(description, len(indices)) as advance_progress:
        for result in map_in_threads(function, batches, threads):
            yield result
            advance_progress(batch_size)
