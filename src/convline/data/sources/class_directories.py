"""Read labels from directory names, and detect directories that are not classes.

A level is counted from 1, as in `data.label_level`. Split directories are not levels.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable

from convline.data.manifest import SourceIndex, SourceRow
from convline.data.settings import (
    AmbiguousSourceError,
    DataSettings,
    format_exclude_override,
    format_override,
    format_rename_override,
)
from convline.data.sources.patterns import suggest_label_patterns
from convline.data.sources.split_names import (
    ParsedDirectory,
    count_wrapper_levels,
    get_directory,
    get_names_at_depth,
    infer_split,
    is_unlabelled_name,
    parse_directories,
    parse_name,
)
from convline.errors import format_names
from convline.names import get_natural_sort_key, normalize_name, split_words

# Generic directories that only contain files, as in `cat/images/` or `scans_images_part_1/`.
_CONTAINER_NAME = re.compile(
    r"((all|jpe?g|png|raw|input) ?)?(images|imgs?|data|dataset)( (part|batch|set))?( \d+)?"
    r"|.* images part \d+"
)
_AUXILIARY_NAMES = {
    "doc",
    "docs",
    "assets",
    "figures",
    "examples",
    "samples",
    "previews",
    "thumbnails",
}
_MAX_SPLIT_DIRECTORIES = 4


class NoClassDirectoriesError(AmbiguousSourceError):
    """The directory names give no classes."""


def read_directory_labels(
    image_paths: list[str], settings: DataSettings, skip_wrapper: bool
) -> SourceIndex:
    """Label each image with its class directory. See `parse_directories` for `skip_wrapper`."""
    directories = parse_directories(image_paths, skip_wrapper)
    index = SourceIndex()
    if settings.label_level is None:
        labels = _detect_labels(directories, settings, index.notes)
    else:
        labels = _get_labels_at_level(directories, settings.label_level)
    unlabelled_names = _find_unlabelled_names(labels.values(), settings)
    labels = {
        directory: label
        for directory, label in _drop_unlabelled_splits(labels, directories).items()
        if label not in unlabelled_names
    }
    if not labels:
        test_directories = {name for name, (split, _) in directories.items() if split == "test"}
        raise NoClassDirectoriesError(
            "No image is inside a class directory, and no table labels them. Create one directory "
            "for each class, set data.source to a label table, or capture the labels from the "
            "file names with data.label_pattern.",
            suggest_label_patterns(
                [path for path in image_paths if get_directory(path) not in test_directories]
            ),
        )
    if unlabelled_names:
        index.notes.append(
            f"Skipped as unlabelled: {format_names(unlabelled_names)}. If that is a class, add "
            + format_rename_override({name: name for name in unlabelled_names}, settings)
        )
    for path in image_paths:
        directory = get_directory(path)
        if directory in labels:
            index.records.append(SourceRow(path, labels[directory], directories[directory].split))
        elif directory in directories:
            index.add_finding(path, "no_label", "not inside a class directory")
        else:
            index.add_finding(path, "no_label", "outside the split directories")
    return index


def _detect_labels(
    directories: dict[str, ParsedDirectory], settings: DataSettings, notes: list[str]
) -> dict[str, str]:
    """Return `{directory: label}` for the first level that is not a wrapper.

    Raise `AmbiguousSourceError` if another level, or a subset of this one, may be the classes.
    """
    unlabelled_names = _find_unlabelled_names(
        (name for _, names in directories.values() for name in names), settings
    )
    unlabelled = set(unlabelled_names)
    labelled = [parsed for parsed in directories.values() if unlabelled.isdisjoint(parsed.names)]
    training_paths = [names for split, names in labelled if split in ("", "train")]
    level, class_names = _find_class_level(
        training_paths or [names for _, names in labelled], settings
    )
    if not class_names:
        return {}
    if (
        unlabelled
        and len(class_names) == 1
        and re.search("label|sorted", normalize_name(min(class_names)))
    ):
        raise NoClassDirectoriesError(
            f"{format_names(unlabelled_names)} may contain unlabelled images, or be the negative "
            f"class of {format_names(class_names)}.",
            {
                "Both are classes": format_rename_override(
                    {name: name for name in unlabelled_names}, settings
                )
            },
        )
    labels = {
        directory: label
        for directory, label in _get_labels_at_level(directories, level).items()
        # `unlabelled/2025` is not a class either.
        if unlabelled.isdisjoint(directories[directory].names[: level - 1])
    }
    class_paths = {
        directory: directories[directory].names[level - 1 :]
        for directory in _drop_unlabelled_splits(labels, directories)
        if unlabelled.isdisjoint(directories[directory].names)
    }
    _validate_no_recurring_names(class_paths.values(), level)
    _validate_class_names(class_paths, level, settings)
    _check_nested_classes(class_paths.values(), level, notes)
    return labels


def _find_class_level(paths: list[list[str]], settings: DataSettings) -> tuple[int, set[str]]:
    """Return the first level that is not a wrapper or a container, and the names at that level."""
    wrapper_count = count_wrapper_levels(paths)
    level = 1
    while names := get_names_at_depth(paths, level - 1):
        is_wrapper = level <= wrapper_count or all(map(_is_container, names))
        if not is_wrapper or any(_is_configured_class(name, settings) for name in names):
            break
        level += 1
    return level, names


def _get_labels_at_level(
    directories: dict[str, ParsedDirectory], level: int | str
) -> dict[str, str]:
    """Return `{directory: label}` for a numbered level, or the innermost one for "last"."""
    if isinstance(level, int):
        return {
            directory: names[level - 1]
            for directory, (_, names) in directories.items()
            if len(names) >= level
        }
    paths = {directory: _remove_containers(names) for directory, (_, names) in directories.items()}
    return {directory: names[-1] for directory, names in paths.items() if names}


def _drop_unlabelled_splits(
    labels: dict[str, str], directories: dict[str, ParsedDirectory]
) -> dict[str, str]:
    """Return `labels` without held-out splits whose only directory is generic: `test/unknown/`."""
    classes_by_split = defaultdict(set)
    for directory, label in labels.items():
        classes_by_split[directories[directory].split or "train"].add(normalize_name(label))
    training_classes = classes_by_split.pop("train", set())
    unlabelled_splits = {
        split
        for split, (name, *other_names) in classes_by_split.items()
        if not other_names
        and name not in training_classes
        and (name == "unknown" or _is_container(name) or infer_split(name))
    }
    return {
        directory: label
        for directory, label in labels.items()
        if directories[directory].split not in unlabelled_splits
    }


def _validate_no_recurring_names(class_paths: Collection[list[str]], level: int) -> None:
    """Raise if subdirectories recur, since in `2025-01/good` either level may be the label."""
    depth = 1
    while len(set(map(normalize_name, get_names_at_depth(class_paths, depth)))) == 1:
        depth += 1  # a name that all paths have is not a label
    subdirectories = _group_subdirectories(class_paths, depth)
    counts = Counter(
        name for names in subdirectories.values() for name in names - {"unknown", "test"}
    )
    recurring = [name for name, count in counts.items() if count > max(1, len(subdirectories) / 2)]
    if recurring:
        parent_names = format_names(sorted(subdirectories))
        raise AmbiguousSourceError(
            f"The subdirectories {format_names(sorted(recurring))} recur under {parent_names}, so "
            "either level may be the label.",
            {
                f"The classes are {format_names(sorted(counts))}": format_override(
                    "label_level", level + depth
                ),
                f"The classes are {parent_names}": format_override("label_level", level),
            },
        )


def _validate_class_names(
    class_paths: dict[str, list[str]], level: int, settings: DataSettings
) -> None:
    """Raise if a class directory looks like `images/`, a split or a second copy of the dataset."""
    subdirectories = _group_subdirectories(class_paths.values())
    classes = set(map(normalize_name, subdirectories))
    may_be_splits = len(subdirectories) <= _MAX_SPLIT_DIRECTORIES
    has_nested_dataset = may_be_splits and any(
        _count_names_without_digits(names) > 1 for names in subdirectories.values()
    )

    def is_suspect(name: str) -> bool:
        children = subdirectories[name]
        if len(children & classes) > max(1, len(children) / 2):
            return True
        if parse_name(name).split == "train":
            return may_be_splits and len(children) > 1
        if normalize_name(name) in _AUXILIARY_NAMES:
            return has_nested_dataset and not children
        # `test` may be the class opposite `control`, and `valid` the one opposite `invalid`.
        return _is_container(name) or (
            infer_split(name) == "test" and (len(subdirectories) > 2 or has_nested_dataset)
        )

    def format_exclusion(class_names: Collection[str]) -> str:
        class_directories = {
            directory.removesuffix("".join(f"/{name}" for name in names[1:]))
            for directory, names in class_paths.items()
            if names[0] in class_names
        }
        return format_exclude_override(sorted(class_directories), settings)

    suspects = sorted(
        name
        for name in subdirectories
        if is_suspect(name) and not _is_configured_class(name, settings)
    )
    if not suspects or len(subdirectories) == 1:
        return
    other_names = sorted(subdirectories.keys() - suspects, key=get_natural_sort_key)
    choices = {}
    if len(other_names) > 1 or any(len(subdirectories[name]) > 1 for name in other_names):
        choices[f"Exclude {format_names(suspects)}"] = format_exclusion(suspects)
    for name in suspects:
        if len(subdirectories[name]) > 1 and parse_name(name).split in ("", "train"):
            choice = {
                f"Use only the directories in '{name}'": format_exclusion(
                    subdirectories.keys() - {name}
                )
            }
            # The likeliest choice is listed first, and a copy of the classes is not that.
            choices = choices | choice if subdirectories[name] & classes else choice | choices
    choices["All of them are classes"] = format_override("label_level", level)
    raise AmbiguousSourceError(
        f"The directories {format_names(suspects)} do not look like classes, but are at the same "
        f"level as {format_names(other_names or suspects)}. If they are splits, name them train, "
        "val and test.",
        choices,
    )


def _check_nested_classes(class_paths: Iterable[list[str]], level: int, notes: list[str]) -> None:
    """Raise if the directories form a class hierarchy, and add a note for any other nesting.

    `Fruit/Apple/Gala` with `Fruit/Kiwi` is a hierarchy; `tumor/patient7` is not.
    """
    paths = {(names[0], *_remove_containers(names[1:])) for names in class_paths}
    top_names = sorted({path[0] for path in paths}, key=get_natural_sort_key)
    leaf_names = sorted({path[-1] for path in paths}, key=get_natural_sort_key)
    if len(leaf_names) <= len(top_names):
        return
    leaves = f"the {len(leaf_names):,} innermost directories ({format_names(leaf_names, 3)})"
    leaf_override = format_override("label_level", "last")
    has_word_leaves = 2 * _count_names_without_digits(leaf_names) > len(leaf_names)
    has_images_mostly_in_leaves = 10 * len(paths & {path[:-1] for path in paths}) < len(paths)
    has_uneven_depth = len({len(path) for path in paths}) > 1
    if (
        has_word_leaves
        and has_images_mostly_in_leaves
        and has_uneven_depth
        and len(leaf_names) >= 2 * len(top_names)
    ):
        raise AmbiguousSourceError(
            "The class directories are nested to uneven depths.",
            {
                f"The classes are {leaves}": leaf_override,
                f"The classes are {format_names(top_names)}": format_override("label_level", level),
            },
        )
    notes.append(
        f"The classes are the {len(top_names):,} top directories. For {leaves} instead, "
        f"add {leaf_override}"
    )


def _group_subdirectories(class_paths: Iterable[list[str]], depth: int = 1) -> dict[str, set[str]]:
    """Return the normalized names at `depth` below each class directory, without containers."""
    subdirectories: dict[str, set[str]] = defaultdict(set)
    for names in class_paths:
        subdirectories[names[0]].update(
            map(normalize_name, _remove_containers(names[depth : depth + 1]))
        )
    return subdirectories


def _find_unlabelled_names(names: Iterable[str], settings: DataSettings) -> list[str]:
    """Return the sorted names that mean "no label", except those listed in `data.classes`."""
    return sorted(
        name
        for name in set(names)
        if is_unlabelled_name(name) and not _is_configured_class(name, settings)
    )


def _is_configured_class(name: str, settings: DataSettings) -> bool:
    return normalize_name(name) in map(normalize_name, settings.classes)


def _is_container(name: str) -> bool:
    return bool(_CONTAINER_NAME.fullmatch(" ".join(split_words(name))))


def _remove_containers(names: list[str]) -> list[str]:
    return [name for name in names if not _is_container(name)]


def _count_names_without_digits(names: Iterable[str]) -> int:
    return sum(not re.search(r"\d", name) for name in names)
