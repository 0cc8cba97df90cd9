"""Reading and writing `corrections.csv`: per-image label decisions, which users may also edit."""

import codecs
import errno
import io
import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from convline.data.sources.table_formats import (
    iter_dialects,
    normalize_column_name,
    read_delimited_rows,
)
from convline.errors import ConvlineError, UsageError
from convline.storage.files import unescape_formula, write_csv_stream
from convline.storage.filesystem import IMAGE_SUFFIXES

CORRECTION_COLUMNS = ("path", "label", "action", "digest")
DROP, KEEP, NEW = "drop", "keep", "new"  # the actions; NEW makes the label a new class
_DIGEST_PATTERN = re.compile("[0-9a-f]{32}")
_FILE_NAME = "corrections.csv"
_QUOTING_HINT = "Put quotes around a name that has a comma, and ';' between several labels."

_ColumnKey = str | int  # the name of a column, or its index if the header cell is empty


class Correction(NamedTuple):
    """One row of `corrections.csv`."""

    path: str
    label: str
    action: str = ""
    digest: str = ""  # of the file's content, which identifies it after a rename
    extra_cells: tuple[tuple[_ColumnKey, str], ...] = ()  # non-empty cells of users' own columns


class _Dialect(NamedTuple):
    """How a `corrections.csv` is laid out. Saving keeps it, so that scripts can still append."""

    preamble: str = ""  # the byte order mark and the lines above the header
    delimiter: str = ","
    header: tuple[_ColumnKey, ...] = ()


class _ParsedFile(NamedTuple):
    content: bytes
    dialect: _Dialect
    rows: tuple[Correction, ...]


class CorrectionsFile:
    """A `corrections.csv` that threads and processes edit under a lock, and scripts append to."""

    def __init__(self, path: Path, lock_path: Path) -> None:
        self.path = path
        self._lock_path = lock_path
        # One tuple, so that threads always see content and rows that belong together.
        self._cached = _ParsedFile(b"", _Dialect(), ())

    def read_rows(self) -> tuple[Correction, ...]:
        """Return the rows, parsing the file only if it has changed. A missing file has none."""
        return self._read_file().rows

    @contextmanager
    def edit_rows(self) -> Iterator[list[Correction]]:
        """Lock the file and yield its rows as a mutable list. Changes are on disk on exit."""
        with FileLock(self._lock_path):
            original = self._read_file()
            rows = list(original.rows)
            yield rows
            if tuple(rows) != original.rows:
                self._write_rows(original, rows)

    def revert_change(self, old_content: bytes, new_content: bytes) -> bool:
        """Undo the replacement of `old_content` by `new_content`, and return whether rows changed.

        Rows that were added or deleted after the replacement stay added or deleted.
        """
        if old_content == new_content:
            return False
        with FileLock(self._lock_path):
            if self._read_content() == new_content:
                _rewrite_lines(self.path, new_content, old_content)
                return True
        old_rows, new_rows = _parse_file(old_content).rows, set(_parse_file(new_content).rows)
        with self.edit_rows() as rows:
            current_rows = list(rows)
            edited_rows = new_rows.symmetric_difference(rows)
            rows[:] = [row for row in old_rows if row not in edited_rows]
            rows += (row for row in current_rows if row not in new_rows)
        return rows != current_rows

    def _read_content(self) -> bytes:
        return self.path.read_bytes() if self.path.exists() else b""

    def _read_file(self) -> _ParsedFile:
        content = self._read_content()
        parsed_file = self._cached
        if content != parsed_file.content:
            parsed_file = self._cached = _parse_file(content)
        return parsed_file

    def _write_rows(self, original: _ParsedFile, rows: list[Correction]) -> None:
        dialect = original.dialect
        extra_columns = (name for row in rows for name, _ in row.extra_cells)
        header = tuple(dict.fromkeys([*dialect.header, *CORRECTION_COLUMNS, *extra_columns]))
        records = (
            dict((*zip(CORRECTION_COLUMNS, row[:4], strict=True), *row.extra_cells)) for row in rows
        )
        buffer = io.StringIO()
        cells = ([record.get(name, "") for name in header] for record in records)
        names = [name if isinstance(name, str) else "" for name in header]
        write_csv_stream(buffer, names, cells, dialect.delimiter)
        content = (dialect.preamble + buffer.getvalue()).encode()
        _rewrite_lines(self.path, original.content, content)
        self._cached = _ParsedFile(content, dialect._replace(header=header), tuple(rows))


def escape_surrogates(path: str) -> str:
    """Return `path` as CSV files spell it: with backslash escapes where it is invalid Unicode."""
    return path if path.isascii() else path.encode(errors="backslashreplace").decode()


def _rewrite_lines(path: Path, old_content: bytes, new_content: bytes) -> None:
    """Replace the lines `old_content` at the start of `path`, in place.

    Lines that another process appends meanwhile are kept, as are the file's links and mode. The
    file first grows by blank lines, so a full disk leaves its content intact.
    """
    with path.open("ab", buffering=0) as appender, path.open("r+b") as file:
        padding = b"\n" * (len(new_content) - len(old_content))
        padding_start = len(old_content)
        if padding:  # one atomic append, which reserves the space
            if appender.write(padding) != len(padding):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))
            padding_start = appender.tell() - len(padding)
        content = file.read(padding_start)
        if not content.startswith(old_content):
            raise ConvlineError(f"Another program changed {path} while it was being saved.")
        content = new_content + content.removeprefix(old_content)
        file.seek(0)
        file.write(content.ljust(padding_start, b"\n"))
        file.flush()
        if len(content) < os.fstat(file.fileno()).st_size == padding_start:
            file.truncate(len(content))
        os.fsync(file.fileno())


def _parse_file(content: bytes) -> _ParsedFile:
    """Parse `content`, or raise `UsageError` at the first invalid line."""
    for dialect in iter_dialects(_FILE_NAME, content):
        if not dialect.first_rows:
            return _ParsedFile(content, _Dialect(), ())
        header_rows = Counter(row for row, _ in dialect.find_header_cells(("path", "label")))
        for row, name_count in header_rows.items():
            if name_count == 2 and dialect.delimiter:
                return _parse_lines(content, dialect.first_rows[row][0], dialect.delimiter)
    raise _build_header_error(content)


def _parse_lines(content: bytes, header_line_number: int, delimiter: str) -> _ParsedFile:
    """Parse `content` from its header on. The lines above may hold a title, but no image name."""
    lines = list(io.StringIO(content.decode("utf-8-sig"), newline=""))
    title = "".join(lines[: header_line_number - 1])
    lines[: header_line_number - 1] = ["\n"] * (header_line_number - 1)  # keeps the line numbers
    (_, names), *rows = (
        (line_number, cells)
        for line_number, cells in read_delimited_rows(_FILE_NAME, lines, delimiter, is_strict=True)
        if "".join(cells).strip()
    )
    header = tuple(
        key if key in CORRECTION_COLUMNS else names[index] if key.strip() else index
        for index, key in enumerate(map(normalize_column_name, names))
    )
    title_names_image = any(suffix in title.lower() for suffix in IMAGE_SUFFIXES)
    if title_names_image or len(set(header)) < len(header):
        raise _build_header_error(content)
    corrections = tuple(
        _parse_row(header, cells, f"Line {line_number} of {_FILE_NAME}")
        for line_number, cells in rows
    )
    byte_order_mark = "\ufeff" if content.startswith(codecs.BOM_UTF8) else ""
    return _ParsedFile(content, _Dialect(byte_order_mark + title, delimiter, header), corrections)


def _build_header_error(content: bytes) -> UsageError:
    first_line = content.decode("utf-8-sig").strip().splitlines()[0]
    return UsageError(
        f"{_FILE_NAME} needs a header above its rows that names each column once, as in "
        f"`path,label`; its first line is {first_line[:100]!r}."
    )


def _parse_row(header: tuple[_ColumnKey, ...], cells: list[str], location: str) -> Correction:
    """Validate the `cells` of one line and return its correction. Errors start with `location`."""
    row = {name: unescape_formula(cell) for name, cell in zip(header, cells, strict=False)}
    if not row.get("path") or "label" not in row:
        raise UsageError(f"{location} needs a path and a label, separated as in the header.")
    if any(cells[len(header) :]):
        raise UsageError(f"{location} has more cells than the header. {_QUOTING_HINT}")
    path, label, action, digest = (row.pop(name, "") for name in CORRECTION_COLUMNS)
    if action.strip().lower() not in ("", DROP, KEEP, NEW):
        raise UsageError(
            f"{location} has the action '{action}', which must be drop, keep, new or empty. "
            + _QUOTING_HINT
        )
    # A spreadsheet may have reformatted the digest as a number.
    digest = digest if _DIGEST_PATTERN.fullmatch(digest) else ""
    extra_cells = tuple((key, cell) for key, cell in row.items() if cell)
    return Correction(path, label.strip(), action.strip().lower(), digest, extra_cells)
