"""Patterns by which a path can name the patient, video or object that an image shows.

A pattern only proposes candidate groups, which `groups` then tests against the pixels.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import NamedTuple

import numpy as np

from convline.names import split_words
from convline.storage.filesystem import UNLABELLED_PREFIX
from convline.typing import BoolArray, IntArray

# The leading directories of a path, and the key that names its group. Both are empty if none does.
GroupName = tuple[str, str]
_NO_NAME = ("", "")

# Where in a path a pattern finds the key. Messages show these.
FILE_NAMES, SUBDIRECTORIES, TIMESTAMPS = "file names", "subdirectories", "timestamps"

_MAX_SAMPLED_PATHS = 2000
_MAX_BURST_GAP_SECONDS = 20
_NUMBERED_WORD = r"[^/\d]*+\d[^\W_]*+"  # a word that contains a digit, and all text before it
_TIMESTAMP = re.compile(r"(?<!\d)(20\d\d)\D?(\d\d)\D?(\d\d)\D{0,4}(\d\d?)\D?(\d\d)\D?(\d\d)[^/]*$")


class GroupNamePattern(NamedTuple):
    """One way to extract a group name from each of some paths without extensions."""

    origin: str  # FILE_NAMES, SUBDIRECTORIES or TIMESTAMPS
    extract_names: Callable[[Sequence[str]], list[GroupName]]
    is_conventional: bool = False  # warn of such groups even if the pixels do not confirm them
    is_fallback: bool = False  # try it only if no other pattern has a result


def _compile_pattern(
    origin: str, regex: str, is_conventional: bool = False, is_fallback: bool = False
) -> GroupNamePattern:
    """Return a pattern whose key is what `regex` captures, after any leading directories."""
    extract_names = partial(_extract_by_regex, re.compile(rf"((?:.*/)?){regex}"))
    return GroupNamePattern(origin, extract_names, is_conventional, is_fallback)


def _extract_by_regex(regex: re.Pattern[str], stems: Sequence[str]) -> list[GroupName]:
    return [(match[1], match[2]) if match else _NO_NAME for match in map(regex.fullmatch, stems)]


def _extract_bursts(stems: Sequence[str]) -> list[GroupName]:
    """Name each burst of timestamped file names after the time of its first image."""
    timestamps = []
    for index, match in enumerate(map(_TIMESTAMP.search, stems)):
        if match:
            with suppress(ValueError):  # a long number that is not a date
                timestamps.append((datetime(*map(int, match.groups())), index))  # type: ignore[arg-type]
    names = [_NO_NAME] * len(stems)
    burst_start = previous_time = datetime.min
    for time, index in sorted(timestamps):
        if (time - previous_time).total_seconds() > _MAX_BURST_GAP_SECONDS:
            burst_start = time
        previous_time = time
        names[index] = stems[index][: stems[index].rfind("/") + 1], str(burst_start)
    return names


# After the first two, patterns with smaller groups come first. Do not reorder them: a split is
# hashed from the first confirmed name, and projects store indices into this list.
GROUP_NAME_PATTERNS = [
    # 00004_00012
    _compile_pattern(FILE_NAMES, r"([^/]*\d[_-][a-z]*)\d+", is_conventional=True),
    # patient7/a
    _compile_pattern(SUBDIRECTORIES, r"([^/]*\d[^/]*)/[^/]+", is_conventional=True),
    # colour/leaf7, grey/leaf7
    _compile_pattern(FILE_NAMES, r"([^/]+)"),
    # rose_jpg.rf.<hash>
    _compile_pattern(FILE_NAMES, r"([^/]*[^\W_])[-_. (]+[^\W_]+\)?"),
    # IMG_20240131_154502
    GroupNamePattern(TIMESTAMPS, _extract_bursts),
    # clip3_frame_0007, IMG_12 (2), 017_left
    _compile_pattern(FILE_NAMES, rf"((?:{_NUMBERED_WORD}){{3}})[^/]*"),
    _compile_pattern(FILE_NAMES, rf"((?:{_NUMBERED_WORD}){{2}})[^/]*"),
    _compile_pattern(FILE_NAMES, rf"((?:{_NUMBERED_WORD}){{1}})[^/]*", is_conventional=True),
    # s01e05, 12b
    _compile_pattern(FILE_NAMES, r"([^/\d]*+\d++)[^/]*"),
    # leaf12, blurred_leaf12
    _compile_pattern(FILE_NAMES, r"[^/\d]*+(\d++)[^/]*"),
    # patient7/scans/a, patient7/scans/left/a
    _compile_pattern(SUBDIRECTORIES, r"([^/]*\d[^/]*)(?:/[^/]+){2}"),
    _compile_pattern(SUBDIRECTORIES, r"([^/]*\d[^/]*)(?:/[^/]+){3}"),
    # 0031_patient7. The last number is as likely to be a position: part9_view2, scan4_slice31.
    _compile_pattern(FILE_NAMES, r"[^/]*\d[^/\d]++(\d++)[^/\d]*", is_fallback=True),
]


def _strip_extensions(paths: Iterable[str]) -> list[str]:
    return [path[: dot if (dot := path.rfind(".")) > path.rfind("/") else None] for path in paths]


def extract_candidate_names(
    paths: Sequence[str],
) -> Iterator[tuple[GroupNamePattern, list[GroupName]]]:
    """Yield each pattern with its name for each path.

    A pattern is skipped if, on a sample of `paths`, it matches none or repeats an earlier one.
    """
    stems = _strip_extensions(paths)
    sample = stems[:: 1 + len(stems) // _MAX_SAMPLED_PATHS]
    seen_results = [[_NO_NAME] * len(sample)]
    for pattern in GROUP_NAME_PATTERNS:
        names = pattern.extract_names(sample)
        if names not in seen_results:
            seen_results.append(names)
            yield pattern, names if len(sample) == len(stems) else pattern.extract_names(stems)


class LabelledPaths(NamedTuple):
    """The paths of some images, with their targets."""

    paths: list[str]
    targets: IntArray

    @property
    def class_indices(self) -> list[int]:
        """The class of each image. As in group inference, multi-label data is one class."""
        return self.targets.tolist() if self.targets.ndim == 1 else [0] * len(self.paths)


class _NamedGroup(NamedTuple):
    """The existing images that have one directory, key and class."""

    directory: str
    class_index: int
    image_index: int  # of one member
    group_id: int


def match_existing_groups(
    pattern_indices: Iterable[int],
    existing: LabelledPaths,
    group_ids: IntArray,
    is_held_out: BoolArray,
    new: LabelledPaths,
) -> IntArray:
    """Return for each `new` image the index of an `existing` image of its group, or -1.

    `group_ids` and `is_held_out` describe the existing images. Of several matches, a held-out one
    takes precedence. Only names are compared, since a few new images are too few to test pixels.
    """
    existing_count = len(existing.paths)
    stems = _strip_extensions(
        path.removeprefix(UNLABELLED_PREFIX) for path in (*existing.paths, *new.paths)
    )
    matches_by_image: list[list[int]] = [[] for _ in new.paths]
    for pattern_index in dict.fromkeys(pattern_indices):
        names = GROUP_NAME_PATTERNS[pattern_index].extract_names(stems)
        groups_by_key = _index_groups(names[:existing_count], existing.class_indices, group_ids)
        for matches, (directory, key), class_index in zip(
            matches_by_image, names[existing_count:], new.class_indices, strict=True
        ):
            matches += _disambiguate_groups(
                groups_by_key.get(tuple(split_words(key)), []), directory, class_index
            )
    return np.array(
        [max(matches, key=is_held_out.__getitem__, default=-1) for matches in matches_by_image], int
    )


def _index_groups(
    names: list[GroupName], class_indices: list[int], group_ids: IntArray
) -> dict[tuple[str, ...], list[_NamedGroup]]:
    """Return the existing groups by the words of their key."""
    members = defaultdict(list)
    for index, ((directory, key), class_index) in enumerate(zip(names, class_indices, strict=True)):
        members[directory, key, class_index].append(index)
    groups_by_key = defaultdict(list)
    for (directory, key, class_index), indices in members.items():
        # A key that several groups of one directory have, such as `IMG`, identifies none of them.
        if split_words(key) and not np.ptp(group_ids[indices]):
            group = _NamedGroup(directory, class_index, indices[0], group_ids[indices[0]])
            parent_name = directory.rstrip("/").rpartition("/")[2]
            for alias in (key, f"{parent_name} {key}"):  # 33/4_1.png may be added as 33_4_1.png
                groups_by_key[tuple(split_words(alias))].append(group)
    return groups_by_key


def _disambiguate_groups(groups: list[_NamedGroup], directory: str, class_index: int) -> list[int]:
    """Return a member of each of `groups` that fits a new image's directory and class.

    Several groups can have one key, since numbering may restart in each directory or class.
    """
    groups = [group for group in groups if group.directory == directory] or groups
    is_unique = len({group.group_id for group in groups}) == 1
    return [group.image_index for group in groups if is_unique or group.class_index == class_index]
