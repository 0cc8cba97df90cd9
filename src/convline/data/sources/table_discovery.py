"""Find the tables among a source's files, and decide what each contributes.

One table may be the label source. The others are side tables: they add splits, groups, or the
labels of held-out images.
"""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from convline.console import pluralize
from convline.data.manifest import HELD_OUT_SPLITS, SourceIndex, SourceRow
from convline.data.settings import (
    AmbiguousSourceError,
    DataSettings,
    format_exclude_override,
    format_override,
)
from convline.data.sources.class_directories import NoClassDirectoriesError
from convline.data.sources.column_roles import ColumnRoles
from convline.data.sources.image_locator import ImageLocator
from convline.data.sources.split_names import ParsedName, get_directory, parse_name
from convline.data.sources.table_formats import (
    DELIMITERS,
    WORKBOOK_SUFFIXES,
    NotAnImageTableError,
)
from convline.data.sources.table_labels import LabelTable, read_table_labels
from convline.data.sources.table_parser import Table, concat_tables, parse_table
from convline.errors import UsageError, format_names
from convline.names import get_stem, normalize_name
from convline.storage.filesystem import TABLE_SUFFIXES

_IGNORED_FILE_NAME = re.compile(r"submission|readme|licen[cs]e|credits|attribution", re.IGNORECASE)
_LABEL_FILE_NAME = re.compile(r"label|anno|split|class|truth", re.IGNORECASE)
_BINARY_CONTENT = re.compile(rb"[\x01-\x08\x0e-\x19]")
_MAX_TABLES_PER_DIRECTORY = 1000  # more files of one type are sidecar files of single images
_MAX_SCANNED_BYTES = 2**16
_MAX_TABLE_CHOICES = 6


def find_table_names(paths: list[str]) -> list[str]:
    """Return the `paths` that may be label tables, the shallowest first."""
    file_types = {
        path: (get_directory(path), posixpath.splitext(path)[1])
        for path in paths
        if path.lower().endswith(TABLE_SUFFIXES)
        and not _IGNORED_FILE_NAME.search(posixpath.basename(path))
    }
    counts = Counter(file_types.values())
    return [
        path
        for path in sorted(file_types, key=lambda name: name.count("/"))
        if counts[file_types[path]] <= _MAX_TABLES_PER_DIRECTORY or _has_label_file_name(path)
    ]


def find_held_out_tables(table_path: Path) -> list[str]:
    """Return the validation and test tables next to `table_path`, as `val.txt` for `train.txt`."""
    return [
        name
        for name in find_table_names(sorted(path.name for path in table_path.parent.iterdir()))
        if parse_name(name).split in HELD_OUT_SPLITS
        and parse_name(name).other_words == parse_name(table_path.name).other_words
    ]


def discover_tables(
    table_names: list[str], locator: ImageLocator, needs_labels: bool
) -> tuple[list[LabelTable], list[UsageError]]:
    """Parse `table_names`, and return the tables that refer to images, and the others' errors.

    Files whose names differ only in the split or the directory are a family, and are returned as
    one table: `train.txt` and `val.txt`, or every `metadata.csv`. Unless `needs_labels`, a `.txt`
    file is read only if its name suggests labels or splits. Raise for a file that may refer to
    images but cannot be parsed, since it may hold their splits or groups.
    """
    families = defaultdict(list)
    for name in table_names:
        stem = get_stem(name)
        is_sidecar = not locator.files.image_stems.isdisjoint([stem, get_stem(stem)])
        if (
            not (is_sidecar and re.search(r"\d", stem))  # `train_7.txt` beside `train_7.jpg`
            if _has_label_file_name(name)
            else not is_sidecar and (needs_labels or not name.lower().endswith(".txt"))
        ):
            families[_parse_file_name(name).other_words].append(name)
    label_tables = []
    errors: list[UsageError] = []
    for names in map(_drop_trainval_files, families.values()):
        with _offer_to_exclude(names, locator.settings):
            tables = [
                table for name in names for table in _parse_image_table(name, locator, errors)
            ]
            if any(len(table.columns) > 1 for table in tables):
                label_tables.append(LabelTable.from_tables(tables, locator))
            elif tables:  # a file list has none of the columns that `data.columns` may name
                label_tables.append(LabelTable(concat_tables(tables), ColumnRoles([]), locator))
    return label_tables, errors


def read_best_table(
    candidates: list[LabelTable],
    all_tables: list[LabelTable],
    path_error: AmbiguousSourceError | None,
) -> SourceIndex:
    """Read the labels from the best of `candidates`. Raise if that choice is ambiguous.

    `path_error` is why the paths gave no labels. Its choices are offered too where they may apply.
    """
    max_image_count = max(candidate.table.image_count for candidate in candidates)
    ranks = [
        (
            2 * item.table.image_count >= max_image_count,
            not item.roles.is_label_guessed,
            len(item.table.files) > 1,
        )
        for item in candidates
    ]
    best_rank = max(ranks)
    best, *_ = tied = [
        item for item, rank in zip(candidates, ranks, strict=True) if rank == best_rank
    ]
    choices = _build_table_choices(tied, all_tables)
    is_weak = best.roles.is_label_guessed or 2 * max_image_count < len(best.locator.files.images)
    if path_error and is_weak and not isinstance(path_error, NoClassDirectoriesError):
        raise AmbiguousSourceError(path_error.problem, {**choices, **path_error.choices})
    if len(tied) == 1 and best.roles.ambiguity:
        choices = {**best.roles.ambiguity.choices, **(path_error.choices if path_error else {})}
        raise AmbiguousSourceError(best.roles.ambiguity.problem, choices)
    if not any(candidate.roles.ambiguity for candidate in tied):
        index, *others = map(read_table_labels, tied)
        # One export in two formats gives the same labels twice.
        if all(
            set(other.records) == set(index.records) and other.tags == index.tags
            for other in others
        ):
            return index
    names = format_names(name for candidate in tied for name in candidate.table.file_names)
    raise AmbiguousSourceError(f"Several tables could label the images: {names}.", choices)


def compare_with_directories(
    index: SourceIndex, candidates: list[LabelTable], all_tables: list[LabelTable]
) -> None:
    """Compare each candidate table with the labels in `index`, which come from class directories.

    A table that agrees labels the held-out images outside those directories. One that disagrees
    raises `AmbiguousSourceError`, or only adds a note if its label column is a guess.
    """
    directory_labels = {row.path: row.label for row in index.records} if candidates else {}
    classes = set(directory_labels.values())
    are_classes_numbered = len({re.sub(r"\d+", "", name) for name in classes}) == 1  # `batch1`
    for candidate in candidates:
        label_table = LabelTable.from_tables([candidate.table], candidate.locator, classes)
        table, roles = label_table.table, label_table.roles
        try:
            with _offer_to_exclude(table.file_names, candidate.locator.settings):
                table_index = read_table_labels(label_table)
        except UsageError:
            if roles.is_label_guessed:
                continue  # its splits and groups are read later, without the labels
            raise
        shared_rows = [row for row in table_index.records if row.path in directory_labels]
        class_by_label = _map_labels_to_classes(shared_rows, directory_labels)
        coverage = len(shared_rows) / len(directory_labels)
        if roles.labels and not table_index.tags and class_by_label is not None:
            class_by_label = {normalize_name(name): name for name in classes} | class_by_label
            _label_held_out_images(index, table_index, class_by_label, table.files[0].split)
        elif coverage >= 0.5:
            choices = _build_table_choices([candidate], all_tables)
            covers_one_class = (
                coverage >= 0.95 and len({directory_labels[row.path] for row in shared_rows}) == 1
            )
            if (
                not roles.is_label_guessed
                or (are_classes_numbered and roles.labels)
                or covers_one_class
            ):
                raise AmbiguousSourceError(
                    f"The labels in {table.file_names[0]} disagree with the class directories.",
                    {
                        **(roles.ambiguity.choices if roles.ambiguity else choices),
                        f"The classes are {format_names(sorted(classes))}": format_override(
                            "tables", []
                        ),
                    },
                )
            index.notes += [
                "The labels come from the class directories. To use "
                f"{table.format_column(column)} instead, add {next(iter(choices.values()))}"
                for column in roles.labels[:1]
            ]


def apply_side_tables(
    index: SourceIndex,
    side_tables: list[LabelTable],
    table_names: list[str],
    settings: DataSettings,
) -> None:
    """Add the splits and groups that `index` lacks from `side_tables`, and report unused tables.

    `table_names` are all files that may be tables, including those that match no image.
    """
    split_tables = [
        item
        for item in side_tables
        if item.roles.split is not None or any(file.split for file in item.table.files)
    ]
    apply_table_splits(index, map(_read_side_table, split_tables))
    group_tables = [item for item in side_tables if item.roles.group is not None]
    if (
        group_tables
        and settings.group_pattern in (None, "auto")
        and not all(row.group for row in index.records)
    ):
        _apply_table_groups(index, list(map(_read_side_table, group_tables)), settings)
    split_files = [name for name in table_names if "split" in posixpath.basename(name).lower()]
    if split_files and not any(row.split for row in index.records):
        index.notes.append(f"No splits could be read from {format_names(split_files)}.")
    names = {name for item in side_tables for name in item.table.file_names}.difference(
        index.tables
    )
    if names:
        index.notes.append(f"Unused tables that refer to images: {format_names(sorted(names))}.")


def apply_table_splits(index: SourceIndex, table_indexes: Iterable[SourceIndex]) -> None:
    """Set the splits from `table_indexes` if `index` has no held-out image. Raise on conflict."""
    if any(row.split in HELD_OUT_SPLITS for row in index.records):
        return
    paths = {row.path for row in index.records}
    assignments = []
    for table_index in table_indexes:
        splits = {
            row.path: row.split for row in table_index.records if row.split and row.path in paths
        }
        if 0 < sum(split in HELD_OUT_SPLITS for split in splits.values()) < len(paths):
            assignments.append((table_index, splits))
    if not assignments:
        return
    table_index, splits = assignments[0]
    if any(other_splits != splits for _, other_splits in assignments):
        choices = {
            f"Use {format_names(other.tables)}": format_override(
                "tables", index.tables + other.tables
            )
            for other, _ in assignments[:_MAX_TABLE_CHOICES]
        }
        choices["Generate new splits"] = format_override("tables", index.tables)
        raise AmbiguousSourceError("Several tables give the images different splits.", choices)
    if "train" in splits.values():  # otherwise, every image that is not held out is for training
        unlisted_paths = paths.difference(row.path for row in table_index.records)
        index.drop_records(unlisted_paths, "no_split", f"not in {format_names(table_index.tables)}")
    index.records = [row._replace(split=splits.get(row.path, row.split)) for row in index.records]
    _record_table_use(index, table_index)


def _apply_table_groups(
    index: SourceIndex, table_indexes: list[SourceIndex], settings: DataSettings
) -> None:
    """Give each record without a group that of its first row in `table_indexes`, or a finding.

    Raise if a row is unusable and an image has no row: that image may have lost its group.
    """
    rows = [row for table_index in reversed(table_indexes) for row in table_index.records]
    groups = {row.path: row.group for row in sorted(rows, key=lambda row: bool(row.group))}
    names = [name for table_index in table_indexes for name in table_index.tables]
    index.assign_groups(
        lambda row: row.group or groups.get(row.path, ""), f"no group in {format_names(names)}"
    )
    listed_splits = {row.split for row in index.records if row.path in groups}
    unlisted_paths = [
        row.path
        for row in index.records
        if not (row.group or row.path in groups) and row.split in listed_splits
    ]
    for table_index in table_indexes:
        lost_rows = [finding for finding in table_index.findings if finding.kind != "no_group"]
        if lost_rows and unlisted_paths:
            with _offer_to_exclude(table_index.tables, settings):
                raise UsageError(
                    f"{lost_rows[0].detail} has no usable image path or split, and "
                    f"{pluralize(len(unlisted_paths), 'image')} without a row could leak between "
                    f"the splits: {format_names(unlisted_paths, 3)}. Correct the row, or add a row "
                    "for each such image; its group may be empty."
                )
        _record_table_use(index, table_index)


def _read_side_table(side_table: LabelTable) -> SourceIndex:
    with _offer_to_exclude(side_table.table.file_names, side_table.locator.settings):
        return side_table.unlabelled_index


def _parse_file_name(path: str) -> ParsedName:
    return parse_name(posixpath.basename(path))


def _has_label_file_name(path: str) -> bool:
    """Return whether the file name in `path` suggests labels or a split."""
    return bool(_parse_file_name(path).split or _LABEL_FILE_NAME.search(posixpath.basename(path)))


def _drop_trainval_files(names: list[str]) -> list[str]:
    """Return `names` without files such as `trainval.txt`, if a `train.txt` has the same rows."""
    kept = [
        name for name in names if not re.search(r"train.?val", posixpath.basename(name).lower())
    ]
    return kept if any(_parse_file_name(name).split == "train" for name in kept) else names


def _parse_image_table(name: str, locator: ImageLocator, errors: list[UsageError]) -> list[Table]:
    """Return the table in the file `name` if it matches an image, and otherwise no table.

    If parsing fails, raise unless the file is known to name no images; then append to `errors`.
    """
    content = locator.files.tree.read_bytes(name)
    try:
        table = parse_table(name, content, locator)
    except NotAnImageTableError:
        if _mentions_images(name, content[:_MAX_SCANNED_BYTES], locator):
            raise
        return []
    except UsageError as error:
        is_binary = name.lower().endswith(WORKBOOK_SUFFIXES) or _BINARY_CONTENT.search(content)
        if is_binary or _mentions_images(name, content, locator):
            raise
        errors.append(error)
        return []
    return [table] if table.image_count else []


def _mentions_images(name: str, content: bytes, locator: ImageLocator) -> bool:
    """Return whether `content`, the text of the file `name`, lists images, without parsing it.

    ASCII file names are found in spite of a wrong encoding or an unclosed quote.
    """
    text = content.replace(b"\0", b"").decode(errors="ignore")
    cells = {cell.strip() for cell in re.split(f'[{DELIMITERS}"\r\n]', text)}
    cells.update([word for cell in cells for word in cell.split()])
    matches = [cell for cell in cells if locator.has_match(cell, get_directory(name))]
    # A sidecar file names an image or two, and arbitrary numbers match some numbered images.
    name_count = sum(not cell.isdigit() for cell in matches)
    return name_count > 2 or len(matches) >= max(10, len(locator.files.images) / 10)


def _build_table_choices(
    candidates: list[LabelTable], all_tables: list[LabelTable]
) -> dict[str, str]:
    """Return `{description: override}` for each candidate, keeping file lists that give splits."""
    split_lists = [
        item.table.file_names
        for item in all_tables
        if len(item.table.columns) == 1 and item.table.files[0].split
    ]
    split_files = split_lists[0] if len(split_lists) == 1 else []
    return {
        f"The labels are in {format_names(names)}": format_override("tables", names + split_files)
        for names in (candidate.table.file_names for candidate in candidates[:_MAX_TABLE_CHOICES])
    }


def _map_labels_to_classes(
    rows: list[SourceRow], directory_labels: dict[str, str]
) -> dict[str, str] | None:
    """Return `{normalized table label: directory class}`, or None if the two disagree on `rows`."""
    counts_by_class: dict[str, Counter[str]] = defaultdict(Counter)
    for row in rows:
        counts_by_class[directory_labels[row.path]][normalize_name(row.label)] += 1
    majorities = {name: counts.most_common(1)[0] for name, counts in counts_by_class.items()}
    class_counts = Counter(label for label, _ in majorities.values())
    agreement_count = sum(count for _, count in majorities.values())
    label_count = len({normalize_name(row.label) for row in rows})
    if agreement_count < 0.9 * len(rows) or len(class_counts) < 0.8 * label_count:
        return None
    return {label: name for name, (label, _) in majorities.items() if class_counts[label] == 1}


def _label_held_out_images(
    index: SourceIndex, table_index: SourceIndex, class_by_label: dict[str, str], default_split: str
) -> None:
    """Add to `index` the held-out images that have a table row but no class directory."""
    unlabelled_paths = {finding.path for finding in index.findings if finding.kind == "no_label"}
    new_rows = {
        path: SourceRow(path, class_by_label[normalize_name(label)], split or default_split, group)
        for path, label, split, group in table_index.records
        if path in unlabelled_paths
        and normalize_name(label) in class_by_label
        and (split or default_split) in HELD_OUT_SPLITS
    }
    if new_rows:
        index.records += new_rows.values()
        index.findings = [finding for finding in index.findings if finding.path not in new_rows]
        _record_table_use(index, table_index)


@contextmanager
def _offer_to_exclude(names: list[str], settings: DataSettings) -> Iterator[None]:
    """Add to a `UsageError` the choices to ignore `names`, tables that the user did not select."""
    try:
        yield
    except UsageError as error:
        cause = (
            error
            if isinstance(error, AmbiguousSourceError)
            else AmbiguousSourceError(str(error), {})
        )
        raise AmbiguousSourceError(
            cause.problem,
            {
                **cause.choices,
                f"Ignore {format_names(names)}": format_exclude_override(names, settings),
                "Read no table": format_override("tables", []),
            },
        ) from None


def _record_table_use(index: SourceIndex, table_index: SourceIndex) -> None:
    """Add a side table's unlabelled and unmatched rows, file names and column note to `index`."""
    index.add_unlabelled_rows(table_index.records)
    if not set(table_index.tables) <= set(index.tables):
        index.tables += table_index.tables
        index.notes += table_index.notes[:1]
        index.findings += [finding for finding in table_index.findings if finding.kind == "no_file"]
