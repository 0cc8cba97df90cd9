"""Normalization, tokenization, sampling and natural ordering of file and class names."""

import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache


def normalize_name(name: str) -> str:
    """Return `name` NFKC-normalized, stripped and case-folded, for comparison."""
    return unicodedata.normalize("NFKC", name).strip().casefold()


def get_stem(path: str) -> str:
    """Return the file name of a POSIX `path` without its suffix, much faster than `Path.stem`."""
    return path.rpartition("/")[2].rpartition(".")[0]


def split_words(name: str) -> list[str]:
    """Return the normalized words of `name`: `SegTrain_2` gives `seg`, `train` and `2`."""
    return re.findall(r"\d+|[^\W\d_]+", normalize_name(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)))


def sample_evenly(names: Sequence[str], count: int) -> list[str]:
    """Return up to `count` of `names`, at evenly spaced indices."""
    count = min(count, len(names))
    return [names[index * len(names) // count] for index in range(count)]


@lru_cache(maxsize=2**15)  # the same class names are sorted for each distinct multi-label
def get_natural_sort_key(name: str) -> tuple[tuple[str | int, ...], str]:
    """Return a case-insensitive sort key that orders digit runs by value: 1, 2, 10."""
    tokens = re.split(r"(\d{1,600})", name.casefold())  # `int` rejects very long digit runs
    return tuple(int(token) if index % 2 else token for index, token in enumerate(tokens)), name
