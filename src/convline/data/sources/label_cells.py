"""Read the label columns of a table: class names, lists of them, flags, vectors or vote counts."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cache
from statistics import median_low

from convline.data.manifest import Tags
from convline.data.settings import (
    AmbiguousSourceError,
    DataSettings,
    format_override,
    format_rename_override,
)
from convline.data.sources.column_roles import (
    CHECK_MARKS,
    FLAG_VALUES,
    are_vote_counts,
    find_annotator_columns,
    has_value,
    is_flag_column,
    is_numeric_column,
    normalize_flag,
    parse_number,
    strip_decimal_zeros,
)
from convline.data.sources.table_formats import normalize_column_name
from convline.data.sources.table_parser import MAX_SAMPLED_ROWS, Table
from convline.data.votes import Votes
from convline.errors import UsageError, format_names
from convline.names import normalize_name, sample_evenly

_RowParser = Callable[[tuple[str, ...]], Votes]  # takes the label cells of one row

UNLABELLED_COLUMN = "Unlabeled"  # Roboflow sets it in the rows where it sets no other flag
_LIST_ITEM = re.compile(r"""\s*(?:'([^']*)'|"([^"]*)"|([^,]+))\s*,?""")
_CLASS_NUMBER_COLUMN_NAME = re.compile(r"label|class|categ|species|(id|idx|index|code)$")
_QUANTITY_COLUMN_NAME = re.compile(r"age|.*count|years?")
_MAX_NUMERIC_LEVELS = 10  # more distinct numbers may be a measurement


def read_label_cells(table: Table, columns: list[int], settings: DataSettings) -> list[Votes]:
    """Return the votes in each row of `columns`. Most tables have one for each labelled row.

    Raise `AmbiguousSourceError` if the cells have two readings and `data.multi_label` is `auto`.
    """
    if len(columns) == 1:
        table, columns = _expand_vectors(table, columns[0], settings)
    counts = [Counter(table.columns[column]) for column in columns]
    is_flag = list(map(is_flag_column, counts))
    is_per_class = len(columns) > 1 and not set(columns) <= set(find_annotator_columns(table))
    is_numeric = is_per_class and not all(is_flag) and all(map(is_numeric_column, counts))
    if is_numeric and (settings.multi_label is False or are_vote_counts(table, columns)):
        parse_row = _build_count_parser(table, columns)
    elif is_per_class and any(is_flag):
        parse_row = _build_flag_parser(table, columns)
    elif is_numeric and settings.multi_label == "auto":
        raise AmbiguousSourceError(
            f"The label columns of {table.file_names[0]} hold numbers other than 0 and 1.",
            {
                "They are vote counts; take the majority": format_override("multi_label", False),
                "Each number is a class of the image": format_override("multi_label", True),
            },
        )
    else:
        parse_row = _build_name_parser(table, columns, settings, is_per_class or len(columns) == 1)
    rows = zip(*(table.columns[column] for column in columns), strict=True)
    return list(map(cache(parse_row), rows))


# One column for each class


def _expand_vectors(table: Table, column: int, settings: DataSettings) -> tuple[Table, list[int]]:
    """Return a table with a column for each position if `column` holds vectors such as `[0, 1]`.

    Unlike lists of class numbers, vectors have one length, and binary or recurring items or a
    constant sum.
    """
    sample = list(
        map(
            _parse_vector, filter(has_value, sample_evenly(table.columns[column], MAX_SAMPLED_ROWS))
        )
    )
    length = median_low(map(len, sample)) if sample else 0
    if length < 2 or 2 * sum(len(items) == length for items in sample) <= len(sample):
        return table, [column]
    vectors = {
        cell: _parse_vector(cell)
        for cell in dict.fromkeys(table.columns[column])
        if has_value(cell)
    }
    numbers = {
        cell: list(map(parse_number, items))
        for cell, items in vectors.items()
        if len(items) == length
    }
    expanded = replace(
        table,
        header=list(map(str, range(length))),
        columns=[
            [vectors[cell][index] if cell in numbers else "?" for cell in table.columns[column]]
            for index in range(length)
        ],
    )
    is_binary = all(set(values) <= {0, 1} for values in numbers.values())
    has_repeats = 10 * sum(len(set(values)) < length for values in numbers.values()) > len(numbers)
    if len(numbers) < 2 or not (
        is_binary or has_repeats or are_vote_counts(expanded, range(length))
    ):
        return table, [column]
    for cell in vectors:
        if cell not in numbers:
            raise UsageError(f"{table.describe_cell(column, cell)}; expected {length} numbers.")
        if is_binary and numbers[cell].count(1) > 1 and settings.multi_label is not True:
            raise AmbiguousSourceError(
                f"{table.describe_cell(column, cell)}, a multi-hot vector without class names. Use "
                "one column for each class, or list the names of the classes that apply.",
                {"The positions, from 0, are the classes": format_override("multi_label", True)},
            )
    return expanded, list(range(length))


def _parse_vector(cell: str) -> list[str]:
    """Return the items of `cell` if all are numbers, unless its comma is a decimal one."""
    items = re.findall(r"[^\s,;|\[\]()]+", cell.lower().replace("true", "1").replace("false", "0"))
    return items if parse_number(cell) is None and None not in map(parse_number, items) else []


def _validate_cells(
    table: Table, columns: list[int], is_valid: Callable[[str], bool], expected: str
) -> list[str]:
    """Raise for the first invalid cell of `columns`, and return their class names."""
    for column in columns:
        for cell in dict.fromkeys(table.columns[column]):
            if cell and not is_valid(cell):
                keys = [table.get_column_key(other) for other in columns if other != column]
                raise AmbiguousSourceError(
                    f"{table.describe_cell(column, cell)}; expected {expected}. Correct the cell.",
                    {
                        f"{table.format_column(column)} is not a label": format_override(
                            "columns.label", keys
                        )
                    },
                )
    return [table.get_column_name(column) or str(column + 1) for column in columns]


def _build_count_parser(table: Table, columns: list[int]) -> _RowParser:
    """Return a parser for vote counts or probabilities. An empty cell counts as 0."""

    def is_count(cell: str) -> bool:
        return normalize_flag(cell) == "?" or (parse_number(cell) is not None and cell[0] != "-")

    names = _validate_cells(table, columns, is_count, "a vote count")
    return lambda row: {
        Tags(frozenset([name])): count
        for name, count in zip(names, map(parse_number, row), strict=True)
        if count
    }


def _build_flag_parser(table: Table, columns: list[int]) -> _RowParser:
    """Return a parser for flags. A row whose flags are all unknown is unlabelled."""
    names = _validate_cells(
        table, columns, lambda cell: normalize_flag(cell) in FLAG_VALUES, "1, 0, or -1 for unknown"
    )
    flags_by_column = [
        {cell: FLAG_VALUES.get(normalize_flag(cell)) for cell in set(table.columns[column])}
        for column in columns
    ]
    has_negatives = any(False in flags.values() for flags in flags_by_column)
    for flags in flags_by_column:
        # Among zeros and ones, an empty cell is unknown. Next to check marks only, it means no.
        has_marks = any(normalize_flag(cell) in CHECK_MARKS for cell in flags)
        if "" in flags and (not has_negatives or (has_marks and False not in flags.values())):
            flags[""] = False
    if not any(False in flags.values() for flags in flags_by_column):
        raise UsageError(
            f"{table.file_names[0]} has no negative label cell, since -1 means unknown. "
            "Where it means no, write 0."
        )

    def parse_row(row: tuple[str, ...]) -> Votes:
        values = [flags[cell] for flags, cell in zip(flags_by_column, row, strict=True)]
        pairs = [pair for pair in zip(names, values, strict=True) if pair[0] != UNLABELLED_COLUMN]
        tags = Tags(
            present=frozenset(name for name, value in pairs if value),
            unknown=frozenset(name for name, value in pairs if value is None),
        )
        return {} if set(values) == {None} else {tags: 1}

    return parse_row


# Class names


def _build_name_parser(
    table: Table, columns: list[int], settings: DataSettings, is_one_vote: bool
) -> _RowParser:
    """Return a parser for class names or lists of them. Each cell is a vote, unless `is_one_vote`.

    A cell that is a key of `data.classes` is always exactly one label.
    """
    cells = {cell for column in columns for cell in table.columns[column]}
    lists = {cell: _parse_explicit_list(cell) for cell in cells if has_value(cell) or not cell}
    lists |= {cell: [cell] for cell in cells.intersection(settings.classes)}
    free_cells = lists.keys() - {"", *settings.classes}
    if settings.multi_label is False:
        lists |= {cell: [cell] for cell in lists if len(lists[cell]) > 1}
    elif all(lists[cell] == [cell] for cell in free_cells):
        lists |= _split_plain_cells(table, columns, free_cells, settings)
    integers = {name: strip_decimal_zeros(name) for names in lists.values() for name in names}
    spellings = {name: text if text in integers else name for name, text in integers.items()}

    def parse_row(row: tuple[str, ...]) -> Votes:
        sets = [frozenset(map(spellings.__getitem__, lists[cell])) for cell in row if cell in lists]
        return (
            {Tags(frozenset().union(*sets)): 1}
            if is_one_vote and sets
            else Counter(map(Tags, sets))
        )

    return parse_row


def _split_plain_cells(
    table: Table, columns: list[int], cells: Collection[str], settings: DataSettings
) -> dict[str, list[str]]:
    """Return the labels in those of the distinct `cells` that are lists with commas or spaces.

    Raise if they may be class names too, or are a measurement.
    """
    # Several labels may also come from repeated rows or further columns, rather than lists.
    expects_lists = (
        settings.multi_label is True
        and len(columns) == 1
        and len(set(table.path_cells)) >= 0.97 * len(table.path_cells)
    )
    lists, is_certain = _find_plain_lists(cells, expects_lists)
    if lists and (is_certain or settings.multi_label is True):
        return lists
    _validate_categorical(table, columns[0], cells)
    if lists:
        column = next(column for column in columns if min(lists) in table.columns[column])
        raise AmbiguousSourceError(
            f"{table.describe_cell(column, min(lists))}, which may be several labels or the name "
            "of one class.",
            {
                "The data is multi-label": format_override("multi_label", True),
                f"Each of {format_names(sorted(lists))} is one class": (
                    format_rename_override({cell: cell for cell in sorted(lists)}, settings)
                    if len(lists) <= 5
                    else format_override("multi_label", False)
                ),
            },
        )
    return {}


def _validate_categorical(table: Table, column: int, cells: Collection[str]) -> None:
    """Raise if the distinct `cells` of `column` are a measurement, rather than class numbers.

    Class numbers are integers in a column that is named for them, or that recur and, if the column
    has another name, count from 0 or 1.
    """
    values = {value for value in map(parse_number, cells) if value is not None}
    name = normalize_column_name(table.get_column_name(column))
    if len(values) <= _MAX_NUMERIC_LEVELS or not is_numeric_column(Counter(table.columns[column])):
        return
    is_numbering = (
        min(values) in (0, 1)
        and max(values) < 2 * len(values)
        and not _QUANTITY_COLUMN_NAME.fullmatch(name)
    )
    are_classes = _CLASS_NUMBER_COLUMN_NAME.search(name) or (
        len(values) < 0.9 * len(table.path_cells) and (is_numbering or not name)
    )
    if any(value % 1 for value in values) or not are_classes:
        choices = {"Each number is a class": format_override("multi_label", False)}
        if any("," in cell for cell in cells):
            choices["Commas separate labels"] = format_override("multi_label", True)
        raise AmbiguousSourceError(
            f"{table.format_column(column)} of {table.file_names[0]} looks like a measurement: it "
            f"has {len(values):,} distinct numbers from {min(values):g} to {max(values):g}. "
            "Regression is not supported. Bin the values into a few classes, or set "
            "data.columns.label to another column.",
            choices,
        )


def _find_plain_lists(
    cells: Collection[str], expects_lists: bool
) -> tuple[dict[str, list[str]], bool]:
    """Return the parts of the `cells` that commas or spaces may split, and whether they surely do.

    A word of a class name has a fixed position from the start or the end, as in `dent` and
    `minor dent`. Labels occur alone, and at varying positions, since each is optional.
    """
    separator = "," if any("," in cell for cell in cells) else " "
    parts = {cell: _strip_names(cell.split(separator)) for cell in cells}
    words_by_cell = {cell: list(map(normalize_name, names)) for cell, names in parts.items()}
    word_sets = set(map(frozenset, words_by_cell.values()))
    positions = defaultdict(set)  # from the start, and from the end
    for words in words_by_cell.values():
        for index, word in enumerate(words):
            positions[word].add((index, index - len(words)))
    movable_words = {
        word
        for word, pairs in positions.items()
        if all(len(set(offsets)) > 1 for offsets in zip(*pairs, strict=True))
    }
    standalone_words = {words[0] for words in words_by_cell.values() if len(words) == 1}
    candidates = {cell: set(words) for cell, words in words_by_cell.items() if len(words) > 1}
    confirmed = [cell for cell, words in candidates.items() if words <= standalone_words]
    are_mostly_movable, are_mostly_standalone = (
        2 * sum(bool(words & subset) for words in candidates.values()) > len(candidates)
        for subset in (movable_words, standalone_words)
    )
    is_likely = 2 * len(confirmed) > len(candidates) or (
        are_mostly_movable and len(word_sets) > len(positions)
    )
    if separator == " ":
        is_certain = (expects_lists and sum(map(len, word_sets)) > len(positions)) or (
            bool(movable_words)
            and (
                2 * len(confirmed) > max(len(candidates), 4)
                or all(map(str.isdigit, positions))
                # Three words of one cell can each be left out.
                or any(
                    sum(words - {word} in word_sets for word in words) > 2 for words in word_sets
                )
            )
        )
    elif all(parse_number(cell) is not None for cell in candidates):  # with a decimal comma
        is_certain, is_likely = expects_lists, False
    else:
        is_certain, is_likely = expects_lists or is_likely, are_mostly_standalone
    return {
        cell: parts[cell] for cell in (candidates if is_certain or is_likely else confirmed)
    }, is_certain


def _parse_explicit_list(cell: str) -> list[str]:
    """Return the items of a JSON, Python or NumPy list, or of a list separated by `;` or `|`.

    Any other cell is a list of one item, or of none if it is empty.
    """
    if not (cell.startswith(("[", "{")) and cell.endswith(("]", "}"))):
        return _strip_names(re.split("[;|]", cell))
    with suppress(ValueError, KeyError, TypeError, RecursionError):
        value = json.loads(cell)
        items = value["choices"] if isinstance(value, dict) else value  # Label Studio's form
        return _strip_names(str(item) for item in items if item is not None)
    content = re.sub(r"""(?<=['"\d]) +(?=['"\d])""", ",", cell[1:-1])  # NumPy prints no commas
    return _strip_names(map("".join, _LIST_ITEM.findall(content)))


def _strip_names(names: Iterable[str]) -> list[str]:
    """Return `names` without outer whitespace, omitting the empty ones."""
    return list(filter(None, map(str.strip, names)))
