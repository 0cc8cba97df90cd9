"""Atomic file writes, JSON and CSV input and output, and content hashes."""

import csv
import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from numbers import Number
from pathlib import Path
from typing import Any, TextIO

# The start of a cell that a spreadsheet would evaluate. A signed number is not a formula.
# Leading apostrophes match too, so that a cell that looks escaped is escaped again.
_FORMULA = re.compile(r"'*(?:[=@\t\r]|[+-](?![\d.+-]*$))")


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    """Write `content` to `path` atomically, creating its parent directories."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    """Write `text` atomically as UTF-8, with surrogates from file names escaped."""
    write_bytes(path, text.encode(errors="backslashreplace"))


def write_json(path: Path, value: object, indent: int | None = 2) -> None:
    """Write `value` atomically as JSON. Raise ValueError for NaN and infinity."""
    write_text(path, json.dumps(value, indent=indent, allow_nan=False) + "\n")


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write a UTF-8 CSV file atomically, with formulas escaped."""
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        write_csv_stream(file, header, rows)


def write_csv_stream(
    file: TextIO, header: Sequence[str], rows: Iterable[Sequence[object]], delimiter: str = ","
) -> None:
    """Write CSV to `file`, prefixing with `'` each cell that a spreadsheet would evaluate."""
    writer = csv.writer(file, delimiter=delimiter, lineterminator="\n")
    writer.writerow(header)
    writer.writerows(map(_escape_formula, row) for row in rows)


def _escape_formula(cell: object) -> object:
    """Prefix `cell` with `'` if its text starts a formula. Numbers, such as -1e-05, are exempt."""
    if isinstance(cell, Number) or not _FORMULA.match(str(cell)):
        return cell
    return f"'{cell}"


def read_csv(path: Path) -> Iterator[dict[str, str]]:
    """Yield the rows of a file from `write_csv`, with formulas unescaped."""
    with path.open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            yield {name: unescape_formula(cell) for name, cell in row.items()}


def unescape_formula(cell: str) -> str:
    """Return `cell` without the `'` that `write_csv_stream` puts before a formula."""
    return cell[1:] if cell[:1] == "'" and _FORMULA.match(cell, 1) else cell


def copy_file(source: Path, target: Path) -> None:
    """Copy `source` to `target`, creating its parent directories."""
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)


def make_absolute(path: str | Path) -> Path:
    """Return `path` as an absolute path, with `~` expanded and symlinks left unresolved."""
    return Path(os.path.abspath(os.path.expanduser(path)))


def make_untracked_directory(path: Path) -> Path:
    """Create a directory that git ignores, without editing the user's `.gitignore`."""
    if not (path / ".gitignore").exists():
        write_text(path / ".gitignore", "*\n")
    return path


def add_ignore_patterns(directory: Path, *names: str) -> None:
    """Make git ignore `names` in `directory`, by appending what its `.gitignore` lacks."""
    patterns = ["/" + re.sub(r"([][*?\\]| $)", r"\\\1", name) for name in names]
    append_missing_lines(directory / ".gitignore", [os.fsencode(line) for line in patterns])


def append_missing_lines(path: Path, lines: Iterable[bytes]) -> None:
    """Append to the text file at `path` those of `lines` that it lacks."""
    content = path.read_bytes() if path.exists() else b""
    missing_lines = [line for line in lines if line not in content.splitlines()]
    if missing_lines:
        separator = b"\n" if content and not content.endswith(b"\n") else b""
        write_bytes(path.resolve(), content + separator + b"\n".join([*missing_lines, b""]))


def hash_bytes(content: bytes) -> str:
    """Return the first 32 hexadecimal digits of the SHA-256 digest of `content`."""
    return hashlib.sha256(content).hexdigest()[:32]


def hash_file(path: Path) -> str:
    """Return `hash_bytes` of the content of `path`, without loading it into memory."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def hash_values(*values: object) -> str:
    """Return one hash of JSON-serializable `values`, independent of the order of dict keys."""
    return hash_bytes(json.dumps(values, sort_keys=True).encode())
