"""Resolving the raw labels of a source into a list of classes, and validating that list."""

import unicodedata
from collections import Counter
from collections.abc import Mapping
from functools import cache

from convline.data.manifest import ADDED, ImageRecord, Manifest, SourceIndex, Tags
from convline.data.settings import (
    AmbiguousSourceError,
    DataSettings,
    format_override,
    format_rename_override,
)
from convline.errors import UsageError, format_names
from convline.labels import Label
from convline.names import get_natural_sort_key, normalize_name

MAX_CLASSES = 30_000
_MAX_CLASS_NAME_LENGTH = 1000
_MAX_CLASSES_TO_SUGGEST_DROPPING = 10


def resolve_labels(
    source_index: SourceIndex, settings: DataSettings
) -> tuple[list[str], list[ImageRecord]]:
    """Return the classes in natural order, and the records sorted by path.

    The rows of a class that `data.classes` drops become unlabelled rows of `source_index`.
    """
    rows = source_index.records = sorted(source_index.records)
    if source_index.tags is None and settings.multi_label is True:
        source_index.tags = {row.path: Tags(frozenset([row.label])) for row in rows}
    if source_index.tags is not None:
        return _resolve_multi_labels(source_index, source_index.tags, settings)
    classes, records = _resolve_single_labels(source_index, settings)
    if len(records) < len(rows):
        kept_paths = {record.path for record in records}
        source_index.records = [row for row in rows if row.path in kept_paths]
        source_index.add_unlabelled_rows(rows)
    return classes, records


def _resolve_single_labels(
    source_index: SourceIndex, settings: DataSettings
) -> tuple[list[str], list[ImageRecord]]:
    """Return the classes in natural order, and the records whose class is not dropped."""
    counts = Counter(row.label for row in source_index.records)
    class_names = _resolve_class_names(counts, source_index, settings)
    labels = {raw_name: Label((name,)) for raw_name, name in class_names.items() if name}
    records = [
        ImageRecord(path, labels[raw_name], split, group)
        for path, raw_name, split, group in source_index.records
        if raw_name in labels
    ]
    classes = {name for name in class_names.values() if name}
    return sorted(classes, key=get_natural_sort_key), records


def _resolve_multi_labels(
    source_index: SourceIndex, tags_by_path: Mapping[str, Tags], settings: DataSettings
) -> tuple[list[str], list[ImageRecord]]:
    """Return the classes in natural order, and all records: dropping a class keeps its images."""
    counts = Counter(
        name for row in source_index.records for name in tags_by_path[row.path].present
    )
    counts.update({name: 0 for tags in set(tags_by_path.values()) for name in tags.unknown})
    class_names = _resolve_class_names(counts, source_index, settings)
    classes = {name for raw_name, name in class_names.items() if name and counts[raw_name]}
    suggested_names = {
        raw_name: name.replace(";", ",").lstrip("? ") or "question mark"
        for raw_name, name in sorted(class_names.items())
        if name and (";" in name or name.startswith("?"))
    }
    if suggested_names:
        raise AmbiguousSourceError(
            "Where an image has several labels, a class name must not contain ';' or start with "
            f"'?', got {format_names(suggested_names)}.",
            {"Rename it": format_rename_override(suggested_names, settings)},
        )

    @cache
    def resolve_label(tags: Tags) -> Label:
        present, unknown = (classes.intersection(map(class_names.get, names)) for names in tags)
        return Label.from_names(present, unknown)

    records = [
        ImageRecord(path, resolve_label(tags_by_path[path]), split, group)
        for path, _, split, group in source_index.records
    ]
    return sorted(classes, key=get_natural_sort_key), records


def validate_trainable(manifest: Manifest, settings: DataSettings) -> None:
    """Raise `UsageError` unless there are 2 to `MAX_CLASSES` classes, each with training images."""
    classes = manifest.classes
    if len(classes) < 2:
        description = f"only the class {format_names(classes)}" if classes else "no class"
        raise UsageError(
            f"The data has {description}, and a classifier needs at least two. Set data.source to "
            "a directory with one subdirectory for each class, or to a label table."
        )
    if len(classes) > MAX_CLASSES:
        raise UsageError(f"The data has {len(classes):,} classes; the limit is {MAX_CLASSES:,}.")
    longest_name = max(classes, key=len)
    if len(longest_name) > _MAX_CLASS_NAME_LENGTH:
        path = next(
            record.path for record in manifest.records if longest_name in record.label.present
        )
        raise UsageError(
            f"The label of {path}, '{longest_name[:40]}...', has {len(longest_name):,} characters; "
            f"the limit is {_MAX_CLASS_NAME_LENGTH:,}. Correct it, or set data.columns.label to "
            "another column."
        )

    choices = {"Pool the splits and create new ones": format_override("keep_splits", False)}
    training_labels = {
        record.label for record in manifest.records if record.split in ("", "train", ADDED)
    }
    if not training_labels:
        raise AmbiguousSourceError(
            "The data has validation or test images, but no training images.", choices
        )
    training_classes = {name for label in training_labels for name in label.present}
    missing_classes = [name for name in classes if name not in training_classes]
    if not missing_classes:
        return
    if len(training_classes) > 1 and len(missing_classes) <= _MAX_CLASSES_TO_SUGGEST_DROPPING:
        # data.classes is keyed by raw names, so a renamed class is dropped under those.
        raw_names = [old for old, new in settings.classes.items() if new in missing_classes]
        raw_names += [name for name in missing_classes if name not in settings.classes.values()]
        choices["Drop them"] = format_rename_override(dict.fromkeys(raw_names), settings)
    raise AmbiguousSourceError(
        f"There are test or validation images of {format_names(missing_classes)}, "
        "but none to train on.",
        choices,
    )


def _resolve_class_names(
    counts: Counter[str], source_index: SourceIndex, settings: DataSettings
) -> dict[str, str | None]:
    """Map each raw name in `counts` to its class, or to None if dropped, and record the changes."""
    class_names = _merge_spellings(
        _apply_renames(counts, source_index.voted_labels, settings.classes), counts
    )
    for raw_name, name in sorted(class_names.items()):
        if name is None:
            source_index.add_finding(raw_name, "class_dropped", f"{counts[raw_name]} images")
        elif name != raw_name:
            source_index.add_finding(
                raw_name, "class_merged", f"{counts[raw_name]} images into '{name}'"
            )
    return class_names


def _apply_renames(
    counts: Counter[str], voted_labels: set[str], renames: Mapping[str, str | None]
) -> dict[str, str | None]:
    """Map each raw name in `counts` to its name after `renames`, which is `data.classes`."""
    known_names = {normalize_name(name) for name in (*counts, *voted_labels)}
    unknown_names = [old for old in renames if normalize_name(old) not in known_names]
    if unknown_names:
        raise UsageError(
            f"data.classes names {format_names(unknown_names)}, which is not among the labels: "
            f"{format_names(sorted(counts, key=get_natural_sort_key), 12)}. "
            "Put names such as '007' in quotes."
        )
    normalized_renames = {normalize_name(old): new for old, new in renames.items()}
    # An exact match takes precedence, so that `a` and `A` can be renamed differently.
    return {
        name: renames.get(name, normalized_renames.get(normalize_name(name), name))
        for name in counts
    }


def _merge_spellings(
    class_names: dict[str, str | None], counts: Counter[str]
) -> dict[str, str | None]:
    """Unify names that differ only in case, outer spaces or Unicode form, by majority."""
    spelling_counts: Counter[str] = Counter()
    for raw_name, name in class_names.items():
        if name and name.strip():
            spelling_counts[unicodedata.normalize("NFC", name).strip()] += counts[raw_name]
    rarest_first = sorted(spelling_counts, key=lambda name: (spelling_counts[name], name))
    canonical_names = {normalize_name(name): name for name in rarest_first}
    return {
        raw_name: canonical_names.get(normalize_name(name or ""))
        for raw_name, name in class_names.items()
    }
