"""Decide which columns of a table hold the labels, splits and groups, by name and by value.

A flag column is one whose cells mean yes or no, such as a 0/1 column for one class.
"""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from convline.data.settings import AmbiguousSourceError, DataSettings, format_override
from convline.data.sources.split_names import infer_split
from convline.data.sources.table_formats import normalize_column_name
from convline.data.sources.table_parser import MAX_SAMPLED_ROWS, Table
from convline.errors import UsageError, format_names
from convline.names import get_natural_sort_key, normalize_name, sample_evenly

CHECK_MARKS = ("x", "✓", "✔")
FLAG_VALUES: dict[str, bool | None] = {  # None means unknown
    **dict.fromkeys(("1", "true", "yes", "y", *CHECK_MARKS), True),
    **dict.fromkeys(("0", "false", "no", "n"), False),
    **dict.fromkeys(("-1", "?", "na", "nan", "null"), None),
}
# `NA`, `none` and `null` are not listed, since they may be classes.
_MISSING_VALUE = re.compile(r"#(N/A|[A-Z]+[!?]|DIV/0!)|nan|NaN|<NA>|N/A|n/a|NULL")

_ID = "(id|no|nr|num|number|code|uid)"
# Space-separated patterns, in order of priority.
_COMMON_COLUMN_NAMES = {
    "label": "label labels labelname classname classlabel class classes category target species "
    "breed diagnosis dx tag tags classid labelid categoryid choices? categories "
    "(finding|image|true)labels?",
    "split": "split set subset partition",
    "group": f"group group{_ID} patient patient{_ID} subject subject{_ID} "
    f"lesion{_ID} track track{_ID} (participant|case|study|slide|video){_ID}",
}
_METADATA_COLUMN_NAME = re.compile(
    r"|id|index|unnamed\d+|annotationid|(created|updated)at|leadtime|width|height"
)
_ANNOTATOR_COLUMN_NAME = re.compile(
    r"((annotat|rat|work|label+|review|read|grad|observ|vot)[eo]r|user|expert|judge"
    r"|(completed|annotated|label+ed)by)(id|name|email|\d+|[a-e])?"
)
_NUMBER = re.compile(r"([+-]?\d{1,30}(?:[.,]\d*)?(?:[eE][+-]?\d{1,2})?)(?: ?%| [a-zA-Zµ°]{1,3})?")
_SPLIT_FLAG_NAME = re.compile(r"is(train|val|test)(ing|id|idation)?(img|image|set)?")
_MAX_COLUMN_CHOICES = 8
_MAX_LISTED_COLUMNS = 40


class ColumnRoles(NamedTuple):
    """The indexes of a table's label, split and group columns."""

    labels: list[int]  # several if each class has a column; none in a file list
    split: int | None = None
    group: int | None = None
    is_label_guessed: bool = False  # neither a name, a setting nor the values confirm `labels`
    ambiguity: AmbiguousSourceError | None = None  # why no label column was selected


def has_value(cell: str) -> bool:
    """Return whether `cell` is not empty, a spreadsheet error or a marker such as `#N/A`."""
    return bool(cell) and not _MISSING_VALUE.fullmatch(cell)


def parse_number(cell: str) -> float | None:
    """Return the number in `cell`, which may have a decimal comma or a unit, or else None."""
    match = _NUMBER.fullmatch(cell)
    return float(match[1].replace(",", ".")) if match else None


def strip_decimal_zeros(cell: str) -> str:
    """Return `7` for `7.0`, which pandas writes for an integer column with missing values."""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", cell)


def normalize_flag(cell: str) -> str:
    """Return `cell` in the spelling of the keys of `FLAG_VALUES`: `1.00` and `1,0` become `1`."""
    number = parse_number(cell)
    if number is None or re.match(r"0\d", cell):
        return "?" if _MISSING_VALUE.fullmatch(cell) else normalize_name(cell)
    return f"{number:g}"


def is_numeric_column(counts: Counter[str]) -> bool:
    """Return whether most of the values in a column with these cell counts are numbers."""
    values = filter(has_value, counts)
    return sum(-counts[cell] if parse_number(cell) is None else counts[cell] for cell in values) > 0


def find_annotator_columns(table: Table, excluded_columns: Collection[int] = ()) -> list[int]:
    """Return the columns that have the name of an annotator, such as `worker_id` or `rater2`."""
    return [
        column
        for column, name in enumerate(table.header)
        if column not in excluded_columns
        and _ANNOTATOR_COLUMN_NAME.fullmatch(normalize_column_name(name))
    ]


def are_vote_counts(table: Table, columns: Sequence[int]) -> bool:
    """Return whether `columns` have one sum in nearly every row, as votes or probabilities do."""
    rows = zip(
        *(sample_evenly(table.columns[column], MAX_SAMPLED_ROWS) for column in columns),
        strict=True,
    )
    sums = Counter(round(sum(parse_number(cell) or 0 for cell in row), 1) for row in rows)
    del sums[0]  # an unlabelled row
    return len(columns) > 1 and max(sums.values(), default=0) > 0.9 * sums.total()


def is_flag_column(counts: Counter[str]) -> bool:
    """Return whether a column with these cell counts holds flags, allowing for two typos."""
    if len(counts) > 20 or all(FLAG_VALUES.get(normalize_flag(cell)) is None for cell in counts):
        return False
    invalid_count = sum(
        count for cell, count in counts.items() if cell and normalize_flag(cell) not in FLAG_VALUES
    )
    return invalid_count <= 2 and 10 * invalid_count <= counts.total()


def detect_column_roles(
    table: Table, settings: DataSettings, directory_classes: Collection[str] = ()
) -> ColumnRoles:
    """Return the columns that `data.columns` names, and detect those that it leaves at `auto`.

    A column whose values are all in `directory_classes` is taken as the label column.
    """
    selector = _ColumnSelector(table)
    configured = settings.columns
    selector.take("path", [table.path_column], is_by_name=isinstance(configured.path, str))
    label_keys = configured.label if isinstance(configured.label, list) else [configured.label]
    labels = [column for key in label_keys for column in selector.take_by_key("label", key)]
    split = selector.take_by_key("split", configured.split)
    group = selector.take_by_key("group", configured.group)
    labels = labels or selector.take_by_common_name("label")
    if configured.split == "auto":
        split = selector.take_split_column(needs_label_column=not labels)
    if configured.group == "auto":
        group = selector.take_by_common_name("group")
    # Without a named label column, any column may hold labels.
    table.validate_formulas([*labels, *split, *group] if labels else range(len(table.columns)))
    roles = (
        ColumnRoles(labels)
        if labels
        else selector.infer_label_roles(directory_classes, settings.multi_label is True)
    )
    return roles._replace(split=min(split, default=None), group=min(group, default=None))


def describe_column_roles(table: Table, roles: ColumnRoles) -> str:
    """Return a note that says which columns of `table` were used for what, and which were not."""
    columns_by_role = {
        "files": [table.path_column],
        "labels": roles.labels,
        "splits": [] if roles.split is None else [roles.split],
        "groups": [] if roles.group is None else [roles.group],
        "annotators": find_annotator_columns(table, roles.labels)[:1],
    }
    used = {column for columns in columns_by_role.values() for column in columns}
    ignored = [
        column for column, cells in enumerate(table.columns) if column not in used and any(cells)
    ]
    usage = "; ".join(
        f"{role} from {_format_columns(table, columns)}"
        for role, columns in columns_by_role.items()
        if columns
    )
    return (
        f"Read {format_names(table.file_names)}: {usage}. "
        f"Ignored columns: {_format_columns(table, ignored)}."
    ) + (f" Ignored sheets: {format_names(table.ignored_sheets)}." if table.ignored_sheets else "")


def parse_split_values(table: Table, column: int) -> dict[str, str | None]:
    """Return the split for each distinct cell of `column`: "" if empty, None if unrecognized."""
    cells = table.columns[column]
    name = _SPLIT_FLAG_NAME.fullmatch(normalize_column_name(table.get_column_name(column)))
    splits_by_flag: dict[bool | None, str] = (
        {True: name[1], False: "test" if name[1] == "train" else "train"} if name else {}
    )
    splits = {
        cell: splits_by_flag.get(FLAG_VALUES.get(normalize_flag(cell)))
        or (infer_split(cell) or None if has_value(cell) else "")
        for cell in set(cells)
    }
    unrecognized = [cell for cell, split in splits.items() if split is None]
    # Next to `test`, a single other value in most rows is `train`, perhaps in another language.
    if (
        len(unrecognized) == 1
        and "test" in splits.values()
        and "train" not in splits.values()
        and 2 * cells.count(unrecognized[0]) > len(cells)
    ):
        splits[unrecognized[0]] = "train"
    return splits


def _format_columns(table: Table, columns: list[int]) -> str:
    listed = ", ".join(map(table.format_column, columns[:_MAX_LISTED_COLUMNS])) or "none"
    omitted_count = len(columns) - _MAX_LISTED_COLUMNS
    return f"{listed} and {omitted_count:,} more" if omitted_count > 0 else listed


def _build_ambiguity_error(
    table: Table, single_columns: list[int], flags: list[int], numeric: list[int]
) -> AmbiguousSourceError:
    """Return an error that offers `flags` or else `numeric` together, and each single column."""
    choices = {}
    override = format_override("columns.label", list(map(table.get_column_key, flags or numeric)))
    if flags:
        choices[f"The 0/1 columns {_format_columns(table, flags)} are the labels"] = override
    elif len(numeric) > 1 and table.header:
        choices[f"The columns {_format_columns(table, numeric)} are vote counts"] = (
            f"{override} {format_override('multi_label', False)}"
        )
    for column in single_columns[:_MAX_COLUMN_CHOICES]:
        values = sorted(set(table.columns[column]), key=get_natural_sort_key)
        choices[f"The label is {table.format_column(column)}, with {format_names(values, 3)}"] = (
            format_override("columns.label", table.get_column_key(column))
        )
    return AmbiguousSourceError(f"The label column of {table.file_names[0]} is ambiguous.", choices)


class _ColumnSelector:
    """Assigns the columns of a table to roles.

    Each `take*` method returns a list of one column, which it makes unavailable, or of none.
    """

    def __init__(self, table: Table) -> None:
        self._table = table
        self._names = [
            normalize_column_name(table.get_column_name(column))
            for column in range(len(table.columns))
        ]
        self._available = {  # with the count of each distinct cell
            column: Counter(() if column == table.path_column else cells)
            for column, cells in enumerate(table.columns)
        }
        self._flags = [
            column for column, counts in self._available.items() if is_flag_column(counts)
        ]

    def take(self, role: str, columns: list[int], is_by_name: bool = True) -> list[int]:
        """Take the first of `columns`. If `is_by_name`, raise if another has the same name."""
        for column in columns[:1]:
            name = self._names[column]
            if is_by_name and name and self._names.count(name) > 1:
                raise AmbiguousSourceError(
                    f"{self._table.file_names[0]} has several columns named "
                    f"{self._table.format_column(column)}.",
                    {
                        f"Column {position}": format_override(f"columns.{role}", position)
                        for position, other_name in enumerate(self._names, start=1)
                        if other_name == name
                    },
                )
            del self._available[column]
        return columns[:1]

    def take_by_key(self, role: str, key: str | int | None) -> list[int]:
        """Take the column that `data.columns.<role>` gives, by name or by position from 1."""
        if key is None or key == "auto":
            return []
        columns = [
            column
            for column in self._available
            if (
                column + 1 == key
                if isinstance(key, int)
                else self._names[column] == normalize_column_name(key)
            )
        ]
        if not columns:
            raise UsageError(
                f"data.columns.{role} is {key!r}, but the unused columns of "
                f"{self._table.file_names[0]} are: "
                f"{_format_columns(self._table, list(self._available))}."
            )
        return self.take(role, columns, is_by_name=isinstance(key, str))

    def take_by_common_name(self, role: str) -> list[int]:
        """Take the column with the highest-priority common name for `role`."""
        # Among several flag columns, `track` or `set` is the name of a class.
        classes = self._flags if role != "label" and len(self._flags) > 2 else []
        return self.take(
            role,
            [
                column
                for pattern in _COMMON_COLUMN_NAMES[role].split()
                for column in self._available
                if re.fullmatch(pattern, self._names[column]) and column not in classes
            ],
        )

    def take_split_column(self, needs_label_column: bool) -> list[int]:
        """Take a column of values such as `train` and `test`, or else one with a common name."""
        common_names = _COMMON_COLUMN_NAMES["split"].split()
        # If only the label column can be left, `train` may be a vehicle.
        may_be_label = needs_label_column and len(self._available) == 1
        for column in sorted(
            self._available, key=lambda index: self._names[index] not in common_names
        ):
            counts = self._available[column]
            if len(counts) <= 12 and (
                not may_be_label or all(map(infer_split, filter(None, counts)))
            ):
                splits = parse_split_values(self._table, column)
                train, val, test, other = (
                    sum(count for cell, count in counts.items() if splits[cell] == split)
                    for split in ("train", "val", "test", None)
                )
                means_not_invalid = column in self._flags and val > train  # as `is_valid` may
                if train and val + test and train + val + test > other and not means_not_invalid:
                    return self.take("split", [column], is_by_name=False)
        return self.take_by_common_name("split")

    def infer_label_roles(
        self, directory_classes: Collection[str], is_multi_label: bool
    ) -> ColumnRoles:
        """Infer the label columns from the available ones, leaving `split` and `group` unset."""
        table, counts, row_count = self._table, self._available, len(self._table.path_cells)
        value_counts = {column: sum(map(has_value, counts[column])) for column in counts}
        annotators = [column for column in find_annotator_columns(table) if column in counts]
        if len(annotators) > 1 and len({self._names[column][:-1] for column in annotators}) == 1:
            return ColumnRoles(annotators, is_label_guessed=True)  # `rater1`, `rater2`
        # Among flag columns, `worker` is the name of a class.
        available = [
            column
            for column in counts
            if column not in annotators or (column in self._flags and len(self._flags) > 1)
        ]
        candidates = [
            column
            for column in available
            if any(counts[column])
            and not (table.header and _METADATA_COLUMN_NAME.fullmatch(self._names[column]))
        ] or [  # an `id` that many rows share identifies an individual
            column
            for column in available
            if len(counts) == 1 and 1 < value_counts[column] < 0.9 * row_count
        ]
        classes = set(map(normalize_name, directory_classes))
        class_columns = [
            column for column in candidates if set(map(normalize_name, counts[column])) <= classes
        ]
        if len(class_columns) == 1:
            return ColumnRoles(class_columns)
        flags = [column for column in candidates if column in self._flags]
        numeric = [
            column
            for column in candidates
            if value_counts[column] > 1 and is_numeric_column(counts[column])
        ]
        categorical = [
            column
            for column in candidates
            if column not in flags and 1 < value_counts[column] <= row_count / 2
        ]
        has_only_counts = set(categorical) <= set(numeric) and not set(numeric) <= set(flags)
        if table.header and has_only_counts and are_vote_counts(table, numeric):
            return ColumnRoles(numeric, is_label_guessed=True)
        if table.header and len(flags) > 1 and (is_multi_label or not categorical):
            return ColumnRoles(flags)
        if len(candidates) <= 1 and all(
            row_count <= 20 or column in numeric or value_counts[column] < 0.9 * row_count
            for column in candidates
        ):
            return ColumnRoles(candidates, is_label_guessed=True)
        ambiguity = (
            _build_ambiguity_error(table, categorical, flags, numeric)
            if len(flags) > 1
            else _build_ambiguity_error(table, categorical + flags or candidates, [], numeric)
        )
        return ColumnRoles([], is_label_guessed=True, ambiguity=ambiguity)
