"""Convert the rows of a label table to images, each with its labels, split and group."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import repeat
from typing import Self

from convline.console import pluralize
from convline.data.manifest import HELD_OUT_SPLITS, SourceIndex, SourceRow, Tags
from convline.data.settings import (
    AmbiguousSourceError,
    DataSettings,
    format_exclude_override,
    format_override,
)
from convline.data.sources.column_roles import (
    ColumnRoles,
    describe_column_roles,
    detect_column_roles,
    find_annotator_columns,
    has_value,
    is_flag_column,
    parse_split_values,
    strip_decimal_zeros,
)
from convline.data.sources.image_locator import ImageLocator
from convline.data.sources.label_cells import UNLABELLED_COLUMN, read_label_cells
from convline.data.sources.split_names import get_directory, parse_directories
from convline.data.sources.table_formats import normalize_column_name
from convline.data.sources.table_parser import Table, concat_tables
from convline.data.votes import Votes, collect_votes, is_systematic, resolve_votes
from convline.errors import UsageError, format_names
from convline.names import normalize_name

_MISSING_GROUP = re.compile(r"|na|nan|n/a|n\.a\.|none|null|unknown|missing|\?|-1?")
# With such a column, a further row for an image may be a negative.
_QUALIFIER_COLUMN_NAME = re.compile(r"confidence|present|value")
# With such a column, each row is an object, so an image may have one label several times.
_BOX_COLUMN_NAME = re.compile(r"b?box.*|x(min|1|center)?|minx|left")
_MIN_PLACEHOLDER_ROWS = 10
_NO_TAGS = Tags()


@dataclass(frozen=True)
class LabelTable:
    """A parsed table with the roles of its columns, and the context needed to read it."""

    table: Table
    roles: ColumnRoles
    locator: ImageLocator
    directory_classes: Collection[str] = ()  # set when it is compared with class directories

    @classmethod
    def from_tables(
        cls, tables: list[Table], locator: ImageLocator, directory_classes: Collection[str] = ()
    ) -> Self:
        """Concatenate `tables`, and detect the roles of the columns."""
        table = concat_tables(tables)
        return cls(
            table,
            detect_column_roles(table, locator.settings, directory_classes),
            locator,
            directory_classes,
        )

    @property
    def may_have_labels(self) -> bool:
        """Whether this table is a candidate for the label source.

        A class list such as `0 cat` is not: it matches a few numbered images by coincidence.
        """
        matches_few_images = 10 * self.table.image_count < len(self.locator.files.images)
        is_coincidence = self.roles.is_label_guessed and matches_few_images
        return bool(self.roles.labels or self.roles.ambiguity) and not is_coincidence

    @cached_property
    def unlabelled_index(self) -> SourceIndex:
        """The listed images with their splits and groups, and with empty labels."""
        return read_table_labels(replace(self, roles=self.roles._replace(labels=[])))


def read_table_labels(label_table: LabelTable) -> SourceIndex:
    """Return the images that the table lists, and a finding for each row that is not usable.

    `tags` is set in the result if the table is multi-label.
    """
    table, roles, settings = label_table.table, label_table.roles, label_table.locator.settings
    index = SourceIndex(notes=[describe_column_roles(table, roles)], tables=table.file_names)
    columns = roles.labels + _find_overflow_columns(table, roles, settings)
    row_votes = (
        read_label_cells(table, columns, settings)
        if columns
        else [{_NO_TAGS: 1}] * len(table.path_cells)
    )
    rows_by_path = _match_rows(label_table, row_votes, index)
    if columns:
        _assign_labels(
            label_table, _decide_labels(label_table, rows_by_path, row_votes, index), index
        )
    if roles.group is not None:
        index.report_ungrouped(f"no value in {table.format_column(roles.group)}")
    if not any(row.split in HELD_OUT_SPLITS for row in index.records):
        directories = parse_directories(row.path for row in index.records)
        splits = {directory: parsed.split for directory, parsed in directories.items()}
        if len(set(splits.values())) > 1:
            index.notes.append("The splits come from the image directories.")
            index.assign_splits(lambda row: splits.get(get_directory(row.path), ""))
    return index


def _match_rows(
    label_table: LabelTable, row_votes: Sequence[Votes], index: SourceIndex
) -> dict[str, list[int]]:
    """Return the indexes of the labelled rows of each image.

    Add a record without a label to `index` for each such image, and a finding for each other row.
    """
    table, roles, locator = label_table.table, label_table.roles, label_table.locator
    # A label table that is read alone is the whole dataset, even if it is named `train.csv`.
    uses_file_splits = len(table.files) > 1 or not roles.labels
    rows = enumerate(
        zip(
            table.path_cells,
            row_votes,
            repeat("") if roles.split is None else _read_splits(table, roles.split),
            repeat("") if roles.group is None else _read_groups(table.columns[roles.group]),
            strict=False,
        )
    )
    images: dict[str, SourceRow] = {}
    rows_by_path: dict[str, list[int]] = {}
    for file in table.files:
        directory, file_split, stem = (
            get_directory(file.name),
            file.split,
            file.name.partition(".")[0],
        )
        for line_number, (row, (cell, votes, split, group)) in zip(
            file.line_numbers, rows, strict=False
        ):
            hints = (split or file_split, stem, *next(iter(votes), _NO_TAGS).present)
            path = locator.find_image(cell, directory, file.is_fuzzy, hints) if cell else None
            image = SourceRow(
                path or "", "", split or (file_split if uses_file_splits else ""), group
            )
            if path is None:
                index.add_finding(cell, "no_file", file.format_location(line_number))
            elif path in locator.files.excluded:
                continue
            elif not votes:
                index.add_finding(path, "no_label", file.format_location(line_number))
                index.unlabelled_rows[path] = image
            elif split is None:
                index.add_finding(path, "no_split", file.format_location(line_number))
            elif images.setdefault(path, image) == image:
                rows_by_path.setdefault(path, []).append(row)
            else:
                raise UsageError(
                    f"{file.format_location(line_number)} gives {path} a different split or group "
                    "than an earlier row."
                )
    # An annotator who gave no label does not make the image unlabelled.
    index.findings = [
        item for item in index.findings if item.kind != "no_label" or item.path not in images
    ]
    index.records = list(images.values())
    return rows_by_path


def _decide_labels(
    label_table: LabelTable,
    rows_by_path: dict[str, list[int]],
    row_votes: Sequence[Votes],
    index: SourceIndex,
) -> dict[str, Tags]:
    """Return the labels of each image without a tie, and set `index.tags` if it is multi-label.

    Raise if several labels for an image may be mistakes or votes.
    """
    table, roles, settings = label_table.table, label_table.roles, label_table.locator.settings
    annotator_columns = find_annotator_columns(table, roles.labels)
    votes_by_path, may_be_votes = collect_votes(
        rows_by_path,
        row_votes,
        annotators=table.columns[annotator_columns[0]] if annotator_columns else None,
        multi_label=settings.multi_label,
        are_rows_objects=_has_column(table, _BOX_COLUMN_NAME),
    )
    multi_labelled = {
        path: tags
        for path, votes in votes_by_path.items()
        for tags in votes
        if len(tags.present) > 1
    }
    if settings.multi_label is True or (
        settings.multi_label == "auto"
        and not may_be_votes
        and is_systematic(len(multi_labelled), len(rows_by_path))
        and not _has_other_reading(
            table, {tags.present for votes in votes_by_path.values() for tags in votes}
        )
    ):
        index.tags = {}
    elif multi_labelled:
        path, tags = next(iter(multi_labelled.items()))
        choices = {"The data is multi-label": format_override("multi_label", True)}
        if may_be_votes:
            choices["The rows of an image are votes; take the majority"] = format_override(
                "multi_label", False
            )
        elif len(roles.labels) == 1 and tags in row_votes[rows_by_path[path][-1]]:
            choices["Each cell is the name of one class"] = format_override("multi_label", False)
        if len(multi_labelled) <= 5 and not any(path.startswith("../") for path in multi_labelled):
            choices["Exclude those images"] = format_exclude_override(multi_labelled, settings)
        raise AmbiguousSourceError(
            f"{table.format_location(rows_by_path[path][-1])} gives {path} several labels: "
            f"{format_names(sorted(tags.present))}. This affects {len(multi_labelled):,} of "
            f"{pluralize(len(rows_by_path), 'image')}. If it is a mistake, correct the rows.",
            choices,
        )
    return resolve_votes(votes_by_path, index, settings.classes)


def _assign_labels(label_table: LabelTable, labels: dict[str, Tags], index: SourceIndex) -> None:
    """Give the records of `index` their `labels`, and make the others unlabelled rows."""
    table, images = label_table.table, index.records
    test_labels = {
        row.path: labels[row.path] for row in images if row.split == "test" and row.path in labels
    }
    is_flag_table = len(label_table.roles.labels) > 1
    if (
        not is_flag_table
        and len(test_labels) < len(labels)
        and _are_placeholders(table, test_labels.values())
    ):
        labels |= dict.fromkeys(test_labels, _NO_TAGS)
    labelled_splits = {
        row.split for row in images if row.path in labels and labels[row.path].present
    }
    index.records, empty_count = [], 0
    for row in images:
        tags = labels.get(row.path)
        empty_count += tags is not None and not tags.present and row.split in labelled_splits
        if tags is not None and index.tags is not None and row.split in labelled_splits:
            index.tags[row.path] = tags
            index.records.append(row)
        elif tags is not None and tags.present:
            index.records.append(SourceRow(row.path, min(tags.present), row.split, row.group))
        else:
            index.unlabelled_rows[row.path] = row
            if tags is not None:  # a tie has its own finding
                index.add_finding(row.path, "no_label", "its row has no label, or a placeholder")
    if index.tags is not None:
        index.notes.append(
            f"The data is multi-label: {sum(len(tags.present) > 1 for tags in labels.values()):,} "
            f"images have several labels, and {empty_count:,} have none."
        )
    elif (
        empty_count
        and is_flag_table
        and label_table.locator.settings.multi_label == "auto"
        and not label_table.directory_classes
    ):
        _check_unflagged_images(table, empty_count, index)


# Single-label or multi-label


def _has_other_reading(table: Table, label_sets: set[frozenset[str]]) -> bool:
    """Return whether the distinct `label_sets` may be taxonomy paths, or come from negative rows.

    The parts of a taxonomy path, such as `bird;owl`, never occur alone or combine in other ways.
    """
    is_taxonomy = min(map(len, label_sets)) > 1 and len(label_sets) < len(
        frozenset().union(*label_sets)
    )
    return is_taxonomy or (
        _has_column(table, _QUALIFIER_COLUMN_NAME)
        and len(set(table.path_cells)) < len(table.path_cells)
    )


def _check_unflagged_images(table: Table, unflagged_count: int, index: SourceIndex) -> None:
    """Raise if many rows of a one-hot table have no flag set, and otherwise add a note.

    Such a row is either a negative example or not labelled yet.
    """
    image_count = len(index.records) + unflagged_count
    if is_systematic(unflagged_count, image_count) and UNLABELLED_COLUMN not in table.header:
        raise AmbiguousSourceError(
            f"In {format_names(table.file_names)}, {unflagged_count:,} of {image_count:,} "
            "images have no positive label.",
            {
                "They are negative examples, such as good parts": format_override(
                    "multi_label", True
                ),
                "They are not labelled yet, so skip them": format_override("multi_label", False),
            },
        )
    index.notes.append(
        f"The data is single-label. To keep the {pluralize(unflagged_count, 'image')} with no "
        f"positive label as negative examples, add {format_override('multi_label', True)}"
    )


def _are_placeholders(table: Table, test_labels: Collection[Tags]) -> bool:
    """Return whether `test_labels` are withheld: all the same, and `-1` or in a separate table."""
    is_separate_table = len(table.files) > 1 and len(test_labels) >= _MIN_PLACEHOLDER_ROWS
    return len(set(test_labels)) == 1 and (
        is_separate_table or Tags(frozenset(["-1"])) in test_labels
    )


def _has_column(table: Table, name_pattern: re.Pattern[str]) -> bool:
    """Return whether a column that is not constant has a name that matches `name_pattern`."""
    return any(
        name_pattern.fullmatch(normalize_column_name(name)) and len(set(cells)) > 1
        for name, cells in zip(table.header, table.columns, strict=False)
    )


# The values of a column


def _find_overflow_columns(table: Table, roles: ColumnRoles, settings: DataSettings) -> list[int]:
    """Return the non-empty columns beyond the header, which continue an unquoted list of labels.

    Raise unless `data.multi_label` is true and the header ends with a label column. In a text
    file, an extra delimiter may have shifted a class name or a group; a flag would be invalid.
    """
    is_label_last = len(table.header) - 1 in roles.labels
    overflow_columns = [
        column
        for column in range(len(table.header) or len(table.columns), len(table.columns))
        if any(table.columns[column])
        and column not in (*roles.labels, roles.split, roles.group, table.path_column)
        and (is_label_last or not table.files[0].sheet)
        and (
            roles.group is not None
            or any(
                len(roles.labels) == 1 or not is_flag_column(Counter(table.columns[label]))
                for label in roles.labels
            )
        )
    ]
    if overflow_columns and not (is_label_last and settings.multi_label is True):
        row = min(
            next(row for row, cell in enumerate(table.columns[column]) if cell)
            for column in overflow_columns
        )
        raise AmbiguousSourceError(
            f"{table.format_location(row)} has more cells than the header. Put quotes around a "
            "value that contains the delimiter, or name the further column.",
            {"They are further labels": format_override("multi_label", True)}
            if is_label_last
            else {},
        )
    return overflow_columns


def _read_splits(table: Table, column: int) -> list[str | None]:
    """Return the split of each row, or None for an unrecognized value among valid splits."""
    splits = parse_split_values(table, column)
    distinct = set(splits.values())
    if None in distinct and not (
        distinct.intersection(HELD_OUT_SPLITS) and distinct & {"train", ""}
    ):
        cell = next(cell for cell in table.columns[column] if splits[cell] is None)
        raise AmbiguousSourceError(
            f"{table.describe_cell(column, cell)}, which is not train, val or test. If the column "
            "gives the splits, use those values.",
            {
                f"{table.format_column(column)} is not a split column": format_override(
                    "columns.split", None
                )
            },
        )
    return [splits[cell] for cell in table.columns[column]]


def _read_groups(cells: list[str]) -> list[str]:
    """Return the group of each row in its most common spelling, or "" for a missing value."""
    counts = Counter(cells)
    keys = {
        cell: re.sub(r"^0+(?=\d+$)", "", strip_decimal_zeros(normalize_name(cell)))
        for cell in counts
        if has_value(cell)
    }
    spellings = {keys[cell]: cell for cell in sorted(keys, key=lambda cell: (counts[cell], cell))}
    groups = {
        cell: spellings[key] for cell, key in keys.items() if not _MISSING_GROUP.fullmatch(key)
    }
    return [groups.get(cell, "") for cell in cells]
