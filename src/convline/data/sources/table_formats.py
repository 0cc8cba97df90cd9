"""Read CSV, TSV, text, JSON and xlsx files as rows of text cells."""

import csv
import io
import json
import re
import zipfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any

from convline.errors import UsageError
from convline.names import normalize_name
from convline.storage.filesystem import validate_not_lfs_pointer

Row = tuple[int, list[str]]  # the line or record number, and the cells

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
DELIMITERS = ",;\t|"
MISSING_CELL = "#N/A"  # what a spreadsheet shows for a missing value
UNCOMPUTED_CELL = "#UNCOMPUTED!"  # a formula whose value the workbook does not store

_MAX_PREVIEW_ROWS = 30
_MAX_JSON_KEYS = 2000
_MAX_UNPACKED_XLSX_BYTES = 2**31
_JSON_TOKEN = re.compile(r"\S")
# In read-only mode, openpyxl returns None for both of these, as it does for an empty cell.
_MERGED_RANGE = re.compile(r'mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"')
_UNCOMPUTED_FORMULA = re.compile(
    r"""c\ r="([A-Z]+\d+)"(?![^>]*t="str")[^>]*>  # a cell, unless its value may be empty text
    \s*<(?:\w+:)?f\b[^>]*(?:/>|>[^<]*</[^>]*>)    # its formula
    (?!\s*<(?:\w+:)?v>[^<])                       # and no value""",
    re.VERBOSE,
)


class NotAnImageTableError(UsageError):
    """The file is well-formed, but has no column that refers to the source's images."""


class Dialect:
    """One way to read a table file: a delimiter, or a sheet of a workbook."""

    def __init__(self, rows: Iterable[Row], delimiter: str = "", sheet: str = "") -> None:
        self.delimiter, self.sheet = delimiter, sheet
        clean_rows = _clean_rows(rows)
        self.first_rows = list(islice(clean_rows, _MAX_PREVIEW_ROWS))  # the header is among them
        self.rows = chain(self.first_rows, clean_rows)

    def find_header_cells(self, names: Sequence[str]) -> list[tuple[int, int]]:
        """Return `(row, column)` of each normalized name in `first_rows`, by row and then name."""
        rows = [list(map(normalize_column_name, cells)) for _, cells in self.first_rows]
        return [
            (row, cells.index(name))
            for row, cells in enumerate(rows)
            for name in names
            if name in cells
        ]


def normalize_column_name(name: str) -> str:
    """Return `name` without case, spaces and punctuation, unless nothing would be left."""
    return re.sub(r"[\W_]", "", normalize_name(name)) or name


def iter_dialects(name: str, content: bytes) -> Iterator[Dialect]:
    """Yield each way to read the file `name`: each sheet, or each common delimiter."""
    validate_not_lfs_pointer(name, content)
    if name.lower().endswith(WORKBOOK_SUFFIXES):
        yield from _read_workbook(name, content)
        return
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError(f"{name} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    if name.lower().endswith(JSON_SUFFIXES):
        yield Dialect(_read_json_rows(name, text))
    else:
        for delimiter in DELIMITERS:
            lines = io.StringIO(text, newline=None)
            yield Dialect(read_delimited_rows(name, lines, delimiter), delimiter)
        yield Dialect(_read_space_separated_rows(text))


def _clean_rows(rows: Iterable[Row]) -> Iterator[Row]:
    """Strip each cell, and drop trailing empty cells and empty rows."""
    for line_number, raw_cells in rows:
        cells = [cell.strip().strip("\0\u200b\ufeff") for cell in raw_cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield line_number, cells


# Text


def read_delimited_rows(
    name: str, lines: Iterable[str], delimiter: str, is_strict: bool = False
) -> Iterator[Row]:
    """Yield the rows in `lines`. With `is_strict`, keep leading spaces and reject stray quotes."""
    csv.field_size_limit(2**31 - 1)  # the default is 128 kB
    reader = csv.reader(
        lines, delimiter=delimiter, skipinitialspace=not is_strict, strict=is_strict
    )
    line_number = 1
    try:
        for cells in reader:
            yield line_number, cells
            line_number = reader.line_num + 1
    except csv.Error as error:
        raise UsageError(f"Line {line_number} of {name} is not valid CSV: {error}.") from None


def _read_space_separated_rows(text: str) -> Iterator[Row]:
    """Yield the words of each line that is not a `#` comment.

    If the word count varies, the words after the path are joined: they are one name or one list.
    """
    rows = (
        (line_number, _split_line(line))
        for line_number, line in enumerate(text.splitlines(), start=1)
        if line.strip() and not line.startswith("#")
    )
    first_rows = list(islice(rows, 1000))
    is_ragged = len({len(cells) for _, cells in first_rows[len(first_rows) // 10 + 1 :]} - {1}) > 1
    for line_number, cells in chain(first_rows, rows):
        yield line_number, [cells[0], " ".join(cells[1:])] if is_ragged else cells


def _split_line(line: str) -> list[str]:
    """Split `line` at whitespace, except in a leading path, which ends at its first extension."""
    match = re.match(r"\s*([^\d\s].*?\.[A-Za-z]{3,4}|\S+)\s+(.*)", line)
    return [match[1], *match[2].split()] if match else [line]


# Workbooks


@contextmanager
def _translate_workbook_errors(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # zipfile, zlib, the XML parser and openpyxl each have their own
        raise UsageError(f"{name} is not a readable xlsx workbook ({error}).") from None


def _read_workbook(name: str, content: bytes) -> Iterator[Dialect]:
    """Return each visible sheet of an xlsx workbook."""
    import openpyxl

    with _translate_workbook_errors(name):
        archive = zipfile.ZipFile(io.BytesIO(content))
        if sum(member.file_size for member in archive.infolist()) > _MAX_UNPACKED_XLSX_BYTES:
            raise ValueError("it unpacks to more than 2 GiB, so save it as CSV")
        workbook = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
    return (
        Dialect(_read_sheet_rows(name, archive, sheet), sheet=sheet.title)
        for sheet in workbook.worksheets
        if sheet.sheet_state == "visible"
    )


def _read_sheet_rows(name: str, archive: zipfile.ZipFile, sheet: Any) -> Iterator[Row]:
    """Yield the rows of `sheet`. A merged cell has its value in each row that it spans."""
    from openpyxl.utils.cell import coordinate_to_tuple, range_boundaries

    # By line number and column: the text of a cell that openpyxl reads as empty, and the last line
    # of the merged cell that it is part of.
    texts: dict[int, dict[int, str]] = defaultdict(dict)
    last_lines: dict[int, dict[int, int]] = defaultdict(dict)
    with _translate_workbook_errors(name):
        xml = archive.read(sheet._worksheet_path).decode(errors="replace")
        if b'fullCalcOnLoad="1"' in archive.read("xl/workbook.xml"):  # no spreadsheet saved it
            xml = xml.replace("<v>0</v>", "")  # XlsxWriter's placeholder for a formula's value
        for line, column in map(coordinate_to_tuple, _UNCOMPUTED_FORMULA.findall(xml)):
            texts[line][column] = UNCOMPUTED_CELL
        for column, line, _, last_line in map(range_boundaries, _MERGED_RANGE.findall(xml)):
            last_lines[line][column] = last_line
        sheet.reset_dimensions()  # some programs record wrong dimensions
        for line, row in enumerate(sheet.iter_rows(), start=1):
            cells = dict(enumerate(map(_format_sheet_cell, row), start=1)) | texts.pop(line, {})
            for column, last_line in last_lines.pop(line, {}).items():
                if line < last_line:
                    texts[line + 1][column] = cells.get(column, "")
                    last_lines[line + 1][column] = last_line
            yield line, [cells.get(column + 1, "") for column in range(max(cells, default=0))]


def _format_sheet_cell(cell: Any) -> str:
    """Return a cell as displayed: an integer has no `.0`, and keeps its format's leading zeros."""
    value = cell.value
    if type(value) in (int, float) and value % 1 == 0:
        width = len(cell.number_format) if set(cell.number_format) == {"0"} else 0
        return f"{int(value):0{width}}"
    return "" if value is None else str(value)


# JSON


def _read_json_rows(name: str, text: str) -> Iterator[Row]:
    """Yield a header of the records' keys, unless the records are lists, and then each record."""
    try:
        records = [
            (number, _flatten_record(record))
            for number, record in _extract_records(_parse_json(text))
        ]
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{name} is not a valid JSON table: {error}.") from None
    keys = list({key: None for _, record in records for key in record})
    if not 0 < len(keys) <= _MAX_JSON_KEYS:
        raise NotAnImageTableError(
            f"{name} contains neither a list of records nor a label for each file."
        )
    if not all(isinstance(key, int) for key in keys):
        yield 0, list(map(str, keys))
    for number, record in records:
        yield number, [_format_json_value(record.get(key)) for key in keys]


def _parse_json(text: str) -> Any:
    """Return the JSON value in `text`, or a list of values if there are several (JSON Lines)."""
    # Only where keys are files or classes would a duplicate lose a row. The check is slow.
    is_keyed = text.lstrip()[:1] == "{" and '"annotations"' not in text and "}\n{" not in text
    decoder = json.JSONDecoder(object_pairs_hook=_build_json_object if is_keyed else None)
    values = []
    end = 0
    while token := _JSON_TOKEN.search(text, end):
        value, end = decoder.raw_decode(text, token.start())
        values.append(value)
    return values[0] if len(values) == 1 and isinstance(values[0], dict | list) else values


def _build_json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return `pairs` as a dict. Raise `ValueError` if that would lose a value."""
    members = dict(pairs)
    if len(members) < len(pairs) and any(members[key] != value for key, value in pairs):
        raise ValueError(f"the key '{Counter(key for key, _ in pairs).most_common()[0][0]}' recurs")
    return members


def _extract_records(document: dict[str, Any] | list[Any]) -> Iterable[tuple[int, Any]]:
    """Return a number and a record for each table row, from any supported JSON structure."""
    if isinstance(document, list):
        if any(
            isinstance(task, dict) and "annotations" in task and "data" in task for task in document
        ):
            tasks = _convert_records("the tasks", document, _convert_label_studio_task)
            return [(number, record) for number, task in enumerate(tasks, 1) for record in task]
        return enumerate(document, start=1)
    lists = {key: value for key, value in document.items() if isinstance(value, list)}
    record_lists = {
        key: items for key, items in lists.items() if {dict, list} & set(map(type, items))
    }
    if lists.keys() >= {"images", "annotations"}:
        records: list[Any] = _extract_coco_records(lists)
    elif len(record_lists) == 1:  # next to metadata, such as a version
        (records,) = record_lists.values()
    elif record_lists:  # one list for each split
        records = [
            {"key": key, **_flatten_record(record)}
            for key, items in record_lists.items()
            for record in items
        ]
    # `{class: files}` has more distinct items than keys, and `{file: labels}` has fewer.
    elif len(lists) == len(document) and len(set(chain(*lists.values()))) > len(lists):
        records = [{"path": path, "key": key} for key, paths in lists.items() for path in paths]
    else:
        records = [
            {"path": path, **(value if isinstance(value, dict) else {"label": value})}
            for path, value in document.items()
        ]
    return enumerate(records, start=1)


def _convert_records(
    list_name: str, records: list[Any], convert: Callable[[Any], Any]
) -> Iterator[Any]:
    """Yield `convert` of each record. Raise `ValueError` for one that has another structure."""
    for number, record in enumerate(records, start=1):
        try:
            yield convert(record)
        except (AttributeError, KeyError, TypeError) as error:
            problem = f"has no {error}" if isinstance(error, KeyError) else "is irregular"
            raise ValueError(
                f"record {number} of {list_name} {problem}: {json.dumps(record)[:100]}"
            ) from None


def _convert_label_studio_task(task: dict[str, Any]) -> list[dict[str, Any]]:
    """Return one record for each annotation, as in Label Studio's JSON-MIN, and at least one."""
    return [
        {**task["data"], "annotator": number}
        | {
            result.get("from_name", "choice"): result["value"]["choices"]
            for result in annotation["result"]
            if "choices" in result.get("value", ())
        }
        for number, annotation in enumerate(task.get("annotations", ()), start=1)
        if not annotation.get("was_cancelled")
    ] or [task["data"]]


def _extract_coco_records(lists: dict[str, list[Any]]) -> list[dict[str, Any]]:
    """Return one record for each COCO image, with the categories of its annotations as `label`.

    An annotation without a known category makes the label missing. One without a known image is a
    record without a path.
    """

    def convert_list(key: str, convert: Callable[[Any], Any]) -> Iterator[Any]:
        return _convert_records(f"'{key}'", lists.get(key, []), convert)

    names = dict(convert_list("categories", lambda item: (str(item["id"]), item["name"])))
    labels = defaultdict(list)
    for image_id, category_id in convert_list(
        "annotations", lambda item: (str(item["image_id"]), item.get("category_id"))
    ):
        labels[image_id].append(names.get(str(category_id)) if names else category_id)
    images = list(convert_list("images", lambda item: (str(item["id"]), item)))
    images += [(image_id, {}) for image_id in labels.keys() - dict(images).keys()]
    return [
        image | {"label": None if None in labels[image_id] else labels[image_id]}
        for image_id, image in images
    ]


def _flatten_record(record: Any) -> dict[str | int, Any]:
    """Return `record` as a flat dict. A nested key is prefixed with its parent on collision."""
    if not isinstance(record, dict):
        return dict(enumerate(record if isinstance(record, list) else [record]))
    flat: dict[str | int, Any] = {}
    for key, value in record.items():
        if isinstance(value, dict) and "choices" not in value:
            flat |= {
                f"{key}.{child}" if child in record or child in flat else child: child_value
                for child, child_value in _flatten_record(value).items()
            }
        else:
            flat[key] = value
    return flat


def _format_json_value(value: Any) -> str:
    text = MISSING_CELL if value is None else value
    return text if isinstance(text, str) else json.dumps(value, ensure_ascii=False)
