"""Find the header and the path column in the rows of a file, and build a `Table` of columns."""

import re
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched, chain, groupby, islice, zip_longest
from typing import NamedTuple

from convline.data.sources.image_locator import ImageLocator
from convline.data.sources.split_names import get_directory, infer_split, parse_name
from convline.data.sources.table_formats import (
    DELIMITERS,
    JSON_SUFFIXES,
    MISSING_CELL,
    UNCOMPUTED_CELL,
    Dialect,
    NotAnImageTableError,
    Row,
    iter_dialects,
    normalize_column_name,
)
from convline.errors import UsageError, format_names
from convline.names import sample_evenly
from convline.storage.filesystem import IMAGE_SUFFIXES

# In order of priority.
_PATH_COLUMN_NAMES = (
    "path filepath filepaths imagepath imgpath relativepath filename filenames fname imagefile "
    "imagefilename file imagename imgname image images img photo picture imageid imgid id idcode "
    "name"
)
_MAX_SEARCHED_COLUMNS = 100
MAX_SAMPLED_ROWS = 200


class TableFile(NamedTuple):
    """One of the files, or of the sheets of a workbook, that the rows of a `Table` come from."""

    name: str  # its path within the source
    sheet: str
    line_numbers: Sequence[int]  # one for each row
    is_fuzzy: bool  # its path cells match images by file name only

    @property
    def split(self) -> str:
        """The split in the file name, the sheet name or the nearest directory above it, or ""."""
        *directories, file_name = self.name.split("/")
        splits = [parse_name(file_name).split, *map(infer_split, [self.sheet, *directories[::-1]])]
        return next(filter(None, splits), "")

    def format_location(self, line_number: int) -> str:
        """Return a location for a message, such as `labels.csv, line 7`."""
        unit = "record" if self.name.lower().endswith(JSON_SUFFIXES) else "line"
        return ", ".join(filter(None, (self.name, self.sheet, f"{unit} {line_number}")))


@dataclass(frozen=True)
class Table:
    """The cells of one or more table files, stored by column. Columns are indexed from 0."""

    files: list[TableFile]
    header: list[str]  # empty if there is none; may be shorter than `columns`
    columns: list[list[str]]
    path_column: int
    image_count: int  # an estimate of the rows that match an image
    ignored_sheets: Sequence[str] = ()  # those that refer to images too

    @property
    def file_names(self) -> list[str]:
        return list(dict.fromkeys(file.name for file in self.files))

    @property
    def path_cells(self) -> list[str]:
        return self.columns[self.path_column]

    def format_location(self, row_index: int) -> str:
        """Return the location of a row for a message, such as `labels.csv, line 7`."""
        locations = ((file, number) for file in self.files for number in file.line_numbers)
        return TableFile.format_location(*next(islice(locations, row_index, None)))

    def describe_cell(self, column: int, cell: str) -> str:
        """Return where `cell` first occurs in `column`: `t.csv, line 7 has 'x' in 'label'`."""
        location = self.format_location(self.columns[column].index(cell))
        return f"{location} has {format_names([cell])} in {self.format_column(column)}"

    def get_column_name(self, column: int) -> str:
        """Return the header cell of `column`, or "" if it has none."""
        return _get_cell(self.header, column)

    def get_column_key(self, column: int) -> str | int:
        """Return the `data.columns` value for `column`: its name if unique, or its position."""
        name = self.get_column_name(column)
        names = list(map(normalize_column_name, self.header))
        return name if name and names.count(names[column]) == 1 else column + 1

    def format_column(self, column: int) -> str:
        """Return `column` for a message: its quoted name, or else its position."""
        name = self.get_column_name(column)
        return f"'{name}'" if name else f"column {column + 1}"

    def validate_formulas(self, columns: Iterable[int]) -> None:
        """Raise `UsageError` if one of `columns` has a formula without a stored value."""
        for column in columns:
            if UNCOMPUTED_CELL in self.columns[column]:
                raise UsageError(
                    f"{self.format_location(self.columns[column].index(UNCOMPUTED_CELL))} has a "
                    f"formula in {self.format_column(column)} with no cached value. Open the "
                    "workbook in a spreadsheet program and save it, or write the values."
                )


class _Layout(NamedTuple):
    """A candidate for the path column in the first rows of a file, and the evidence for it."""

    dialect: Dialect
    path_column: int
    header_row: int  # -1 if there is no header
    column_score: tuple[int, ...]  # compares the columns of one dialect
    dialect_score: tuple[int, ...]  # compares the best columns of several dialects


def parse_table(name: str, content: bytes, locator: ImageLocator) -> Table:
    """Parse the table file `name`, a path within the source.

    Of a workbook, return the first sheet that refers to images, with each further sheet that has
    the same header and other images. Raise `NotAnImageTableError` if no column refers to images,
    and `UsageError` if the file is malformed.
    """
    has_match = partial(locator.has_match, directory=get_directory(name))
    layouts = (
        _select_layout(dialects, locator.settings.columns.path, has_match)
        for _, dialects in groupby(iter_dialects(name, content), lambda dialect: dialect.sheet)
    )
    tables = [_build_table(name, layout, locator, has_match) for layout in layouts if layout]
    if not tables:
        raise NotAnImageTableError(
            f"{name} is empty, or none of its columns matches an image in "
            f"{locator.files.tree.original_path}. Set data.columns.path to the column's name or "
            "its position counted from 1, or data.images to the image directory."
        )
    first, *others = [table for table in tables if table.image_count] or tables[:1]
    sheets, ignored_sheets = [first], []
    for table in others:
        path_cells = set(filter(has_match, table.path_cells))
        if table.header == first.header and all(
            path_cells.isdisjoint(sheet.path_cells) for sheet in sheets
        ):
            sheets.append(table)
        else:
            ignored_sheets.append(table.files[0].sheet)
    return replace(concat_tables(sheets), ignored_sheets=ignored_sheets)


def concat_tables(tables: list[Table]) -> Table:
    """Concatenate the rows of `tables`, training tables first, matching columns by name."""
    if len(tables) == 1:
        return tables[0]
    tables = sorted(tables, key=lambda table: table.files[0].split not in ("train", ""))
    names: dict[str, str] = {}
    cells: dict[tuple[str, int], list[str]] = {}  # by column key and table index
    for index, table in enumerate(tables):
        for column, column_cells in enumerate(table.columns):
            # The path columns match whatever their names are.
            key = "" if column == table.path_column else str(table.get_column_key(column))
            names.setdefault(normalize_column_name(key), table.get_column_name(column))
            cells[normalize_column_name(key), index] = column_cells
    header_length = max((index + 1 for index, name in enumerate(names.values()) if name), default=0)
    return Table(
        [file for table in tables for file in table.files],
        list(names.values())[:header_length],
        [
            [
                cell
                for index, table in enumerate(tables)
                for cell in cells.get((key, index))
                or [MISSING_CELL if name or not header_length else ""] * len(table.path_cells)
            ]
            for key, name in names.items()
        ],
        tables[0].path_column,
        sum(table.image_count for table in tables),
        [sheet for table in tables for sheet in table.ignored_sheets],
    )


def _select_layout(
    dialects: Iterable[Dialect], path_setting: str | int, has_match: Callable[[str], bool]
) -> _Layout | None:
    """Return the best column of the dialect that best matches the images, if any is plausible."""
    names = (
        _PATH_COLUMN_NAMES if path_setting == "auto" else normalize_column_name(str(path_setting))
    )
    layouts = []
    for dialect in dialects:
        name_cells = dialect.find_header_cells(names.split())
        score_column = partial(_score_column, dialect, name_cells, has_match)
        columns = (
            [path_setting - 1]
            if isinstance(path_setting, int)
            else [column for _, column in name_cells]
        )
        candidates = list(map(score_column, columns))
        if path_setting == "auto" and not any(item.column_score[0] for item in candidates):
            width = max((len(cells) for _, cells in dialect.first_rows), default=0)
            candidates += map(score_column, range(min(width, _MAX_SEARCHED_COLUMNS)))
        layout = max(candidates, key=lambda item: item.column_score, default=None)
        match_count, is_multi_column, is_named = layout.dialect_score if layout else (0, 0, 0)
        if layout and (
            match_count or (is_multi_column and (is_named or isinstance(path_setting, int)))
        ):
            layouts.append(layout)
        if match_count and is_multi_column and (is_named or match_count == len(dialect.first_rows)):
            break  # no other dialect can be better
    return max(layouts, key=lambda item: item.dialect_score, default=None)


def _score_column(
    dialect: Dialect,
    name_cells: list[tuple[int, int]],
    has_match: Callable[[str], bool],
    column: int,
) -> _Layout:
    """Return the layout with `column` as the path column. `name_cells` hold names for one."""
    preview = [cells for _, cells in dialect.first_rows]
    cells = [_get_cell(row_cells, column) for row_cells in preview]
    # A name that is alone in its row, above several columns, is a title.
    name_rows = [
        row
        for row, name_column in name_cells
        if name_column == column and len(preview[row]) >= min(len(preview[-1]), 2)
    ]
    start_row = min(name_rows, default=-1) + 1
    rows = [row for row in range(start_row, len(cells)) if has_match(cells[row])]
    data_row = min(rows, default=start_row)
    # The header is the last name above the data or else, if it has enough cells, the last row that
    # cannot be one of a missing image.
    other_rows = [
        row
        for row in range(data_row)
        if not (_is_image_name(cells[row]) or re.search(r"[/\d]", cells[row]))
    ]
    header_row = max(
        [row for row in name_rows if row < data_row]
        or [row for row in other_rows[-1:] if len(preview[row]) >= len(preview[data_row])],
        default=-1,
    )
    matches = {cells[row] for row in rows}
    is_named = bool(name_rows)
    # Any number, such as a row counter, matches numbered images, so text is better evidence.
    is_text = not all(map(str.isdigit, matches))
    widths = [len(row_cells) for row_cells in preview[data_row:]]
    return _Layout(
        dialect,
        column,
        header_row,
        column_score=(
            is_named and is_text,
            any(map(_is_image_name, matches)),
            is_named and bool(matches),
            is_text,
            is_named,
            # The names in one row keep their order of priority.
            header_row if is_named and matches else len(matches),
        ),
        dialect_score=(
            len(rows),
            2 * sum(width > max(column, 1) for width in widths) >= len(widths) > 0,
            is_named,
        ),
    )


def _build_table(
    name: str, layout: _Layout, locator: ImageLocator, has_match: Callable[[str], bool]
) -> Table:
    """Return the rows of `layout`, without the header and the title rows above it."""
    dialect, path_column, header_row, *_ = layout
    directory = get_directory(name)
    top_rows = list(islice(dialect.rows, header_row + 1))
    header = top_rows.pop()[1] if top_rows else []
    # Sorting a sheet may have moved the header below some rows.
    top_rows = [row for row in top_rows if has_match(_get_cell(row[1], path_column))]
    line_numbers, columns = _transpose_rows(
        (row for row in chain(top_rows, dialect.rows) if row[1] != header),
        max(len(header), path_column + 1),
    )
    path_cells = columns[path_column]
    sample = sample_evenly(path_cells, MAX_SAMPLED_ROWS)
    strict_count, fuzzy_count = (
        sum(bool(cell and locator.find_matches(cell, directory, is_fuzzy)) for cell in sample)
        for is_fuzzy in (False, True)
    )
    is_fuzzy = fuzzy_count > 0 and 10 * strict_count <= fuzzy_count
    image_count = (
        (fuzzy_count if is_fuzzy else strict_count) * len(path_cells) // max(len(sample), 1)
    )
    file = TableFile(name, dialect.sheet, line_numbers, is_fuzzy)
    table = Table([file], header, columns, path_column, image_count)
    table.validate_formulas([path_column])
    if dialect.delimiter:
        _validate_quotes(table, has_match)
    # A first row of units, or last rows of totals, must not affect what the columns are taken for.
    for row in (0, -2, -1) if image_count and len(path_cells) > 2 else ():
        if not has_match(path_cells[row]):
            for cells in columns:
                cells[row] = cells[row] if cells is path_cells else ""
    return table


def _get_cell(cells: list[str], column: int) -> str:
    return cells[column] if column < len(cells) else ""


def _is_image_name(cell: str) -> bool:
    return cell.lower().endswith(IMAGE_SUFFIXES)


def _transpose_rows(
    rows: Iterator[Row], min_column_count: int
) -> tuple[Sequence[int], list[list[str]]]:
    """Return the line numbers and the columns of `rows`. Short rows are padded with ""."""
    line_numbers = array("L")
    columns: list[list[str]] = [[] for _ in range(min_column_count)]
    for batch in batched(rows, 10_000):
        batch_columns = list(zip_longest(*(cells for _, cells in batch), fillvalue=""))
        columns += [[""] * len(line_numbers) for _ in range(len(batch_columns) - len(columns))]
        for column, cells in zip_longest(columns, batch_columns, fillvalue=[""] * len(batch)):
            interned: dict[str, str] = {}  # saves memory, since most columns repeat a few values
            column += map(interned.setdefault, cells, cells)
        line_numbers.extend(line_number for line_number, _ in batch)
    return line_numbers, columns


def _validate_quotes(table: Table, has_match: Callable[[str], bool]) -> None:
    """Raise `UsageError` if a multi-line cell contains table rows, due to an unclosed quote."""
    inner_lines = (
        (row, line)
        for cells in table.columns
        if "\n" in "".join(cells)
        for row, cell in enumerate(cells)
        for line in cell.split("\n")[1:]
    )
    for row, line in inner_lines:
        fields = [field.strip(' "') for field in re.split(f"[{DELIMITERS}]", line)]
        if len(fields) >= min(len(table.columns), 2) and has_match(
            _get_cell(fields, table.path_column)
        ):
            raise UsageError(
                f"{table.format_location(row)} has an unclosed quote, so the rows from "
                f"'{line[:60]}' on are read as one cell. Close the quote or remove it."
            )
