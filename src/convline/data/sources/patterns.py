"""Capture labels and groups from image paths with regular expressions."""

import re
from collections import Counter

from convline.data.manifest import SourceIndex, SourceRow
from convline.data.settings import format_override
from convline.data.sources.split_names import get_directory, parse_directories
from convline.errors import UsageError, format_names
from convline.names import get_natural_sort_key

_COMMON_LABEL_PATTERNS = (
    r"(?:^|/)([^/\d]*[^\W\d_])[ ._(-]*\d[^/]*$",  # cat.12.jpg, great_dane_7.jpg
    r"(?:^|/)([^/_.-]+)[_.-][^/]+\.\w+$",  # 3_0012.jpg
    r"[_.-]([^\W_]+)\.\w+$",  # 0012_cat.jpg
)
_MAX_SAMPLED_PATHS = 5000


def capture_groups(pattern: str, path: str) -> str:
    """Return the groups that `pattern` captures in `path`, joined by `/`, or "" for no match."""
    match = re.search(pattern, path)
    return "/".join(filter(None, match.groups())) if match else ""


def read_pattern_labels(image_paths: list[str], pattern: str, skip_wrapper: bool) -> SourceIndex:
    """Label each image with what `pattern` captures. See `parse_directories` for `skip_wrapper`."""
    directories = parse_directories(image_paths, skip_wrapper)
    index = SourceIndex()
    for path in image_paths:
        directory = directories.get(get_directory(path))
        label = capture_groups(pattern, path)
        if directory and label:
            index.records.append(SourceRow(path, label, directory.split))
        else:
            reason = (
                "data.label_pattern does not match"
                if directory
                else "outside the split directories"
            )
            index.add_finding(path, "no_label", reason)
    if not index.records:
        raise _build_no_match_error("data.label_pattern", image_paths)
    test_labels = {row.path: row.label for row in index.records if row.split == "test"}
    other_labels = {row.label for row in index.records if row.split != "test"}
    # A single label that only the test split has is no class, such as `IMG` in test/IMG_1.jpg.
    if (
        other_labels
        and len({*test_labels.values()}) == 1
        and other_labels.isdisjoint(test_labels.values())
    ):
        index.drop_records(test_labels, "no_label", "the test file names contain no class")
    return index


def suggest_label_patterns(image_paths: list[str]) -> dict[str, str]:
    """Return `{description: override}` for each common pattern that captures plausible classes."""
    sample = image_paths[:: len(image_paths) // _MAX_SAMPLED_PATHS + 1]
    choices: dict[str, str] = {}
    for pattern in _COMMON_LABEL_PATTERNS:
        counts = Counter(capture_groups(pattern, path) for path in sample)
        unmatched_count = counts.pop("", 0)
        classes = sorted(counts, key=get_natural_sort_key)
        is_plausible = 2 <= len(classes) <= len(sample) / 3 and unmatched_count < len(sample) / 2
        # Numeric classes are suggested only if no earlier pattern matched.
        if is_plausible and not (choices and any(map(str.isdigit, classes))):
            choices.setdefault(
                f"The file names give the classes {format_names(classes)}",
                format_override("label_pattern", pattern),
            )
    return choices


def apply_group_pattern(index: SourceIndex, pattern: str) -> None:
    """Replace the group of every record with what `pattern` captures from its path."""
    index.assign_groups(
        lambda row: capture_groups(pattern, row.path), "data.group_pattern does not match"
    )
    if not any(row.group for row in index.records):
        raise _build_no_match_error("data.group_pattern", [row.path for row in index.records])


def _build_no_match_error(key: str, paths: list[str]) -> UsageError:
    return UsageError(f"{key} matches none of the paths, such as {format_names(paths, 3)}.")
