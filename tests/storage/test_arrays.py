"""The row cache, which computes rows only for new images, and the arrays that index it."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from convline.storage.arrays import ConcatenatedArray, IndexedArray, load_or_compute_rows
from convline.storage.cache import DirectoryCache

ROW_DTYPES = {"pairs": np.dtype((np.int64, (2,)))}


def load_pairs(directory, values, key="default", failing_values=()):
    """Return cached rows `[value, value]`, and the values whose rows had to be computed."""
    values = np.array(sorted(values))
    computed_values = []

    def compute_rows(store, rows):
        computed_values.extend(values[rows].tolist())
        store.write_rows("pairs", rows, values[rows].repeat(2).tobytes())
        return [(int(row), "failed") for row in rows if values[row] in failing_values]

    cache = DirectoryCache(Path(directory))
    store = load_or_compute_rows(cache, key, values.astype("S32"), ROW_DTYPES, compute_rows)
    return store.open_array("pairs").tolist(), computed_values


@given(st.sets(st.integers(10, 40), min_size=1), st.sets(st.integers(10, 40), min_size=1))
def test_row_cache_computes_only_new_rows(old_values, new_values):
    with tempfile.TemporaryDirectory() as directory:
        load_pairs(directory, old_values)
        rows, computed_values = load_pairs(directory, new_values)
    assert rows == [[value, value] for value in sorted(new_values)]
    assert computed_values == sorted(new_values - old_values)


def test_row_cache_recomputes_after_failure_key_change_or_corruption(tmp_path):
    load_pairs(tmp_path, [1, 2], failing_values=[2])
    assert load_pairs(tmp_path, [1, 2, 3])[1] == [2, 3]
    assert load_pairs(tmp_path, [1, 2, 3], key="other")[1] == [1, 2, 3]
    for path in tmp_path.glob("*/pairs"):
        path.write_bytes(bytes(8))
    assert load_pairs(tmp_path, [1, 2, 3, 4], key="other")[1] == [1, 2, 3, 4]


@pytest.mark.parametrize("indices", [2, [0, 2], np.array([3, 2]), slice(1, None)])
def test_indexing_absent_image_raises_index_error(indices):
    array = IndexedArray(np.array([10, 20, 30]), rows=np.array([2, 0, -1, 1]))
    assert array[[0, 1, 3]].tolist() == [30, 10, 20]
    with pytest.raises(IndexError, match="index 2 "):
        array[indices]


def test_concatenated_array_raises_index_error_only_for_absent_image():
    shards = [
        IndexedArray(np.array([10]), rows=np.array([0, -1, -1])),
        IndexedArray(np.array([20]), rows=np.array([-1, 0, -1])),
    ]
    array = ConcatenatedArray.from_parts(shards, part_indices=np.array([0, 1, 1]))
    assert array[np.array([1, 0])].tolist() == [20, 10]
    with pytest.raises(IndexError, match="index 2 "):
        array[np.array([0, 2])]
