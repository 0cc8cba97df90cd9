"""The manifest, which lists each image with its label and digest, and the types that build it."""

import json
import sys
import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from functools import cache, partial
from hashlib import blake2b
from itertools import batched
from pathlib import Path
from typing import NamedTuple, Self

from convline.console import track_progress
from convline.errors import UnreadableImageError
from convline.labels import Label
from convline.parallel import map_in_threads
from convline.storage.files import hash_bytes, hash_values, write_atomically, write_bytes
from convline.storage.filesystem import FileTree

SPLIT_NAMES = ("train", "val", "test")
TRAIN, VAL, TEST = range(3)
MAX_UNREADABLE_FRACTION = 0.05  # of the images of a source; with more, the run stops
HELD_OUT_SPLITS = ("val", "test")
ADDED = "added"  # the split of an image that only a correction labels, and no table row holds out

# File timestamps are coarse, so a younger file could change again and keep its modification time.
_MIN_CACHEABLE_AGE_NS = 2 * 10**9
_MIN_THREADED_FILE_BYTES = 50_000  # for smaller files, threads lose more to the GIL than they gain


class SourceRow(NamedTuple):
    """One image as its source lists it. An empty string means that the source has no value."""

    path: str
    label: str  # raw text, before classes are resolved
    split: str = ""
    group: str = ""


class ImageRecord(NamedTuple):
    """One image of a manifest. An empty string means that the source has no value."""

    path: str
    label: Label
    split: str = ""
    group: str = ""
    digest: str = ""


class Finding(NamedTuple):
    """One row of the data audit."""

    path: str
    kind: str
    detail: str
    related_path: str = ""  # the file that this one duplicates, or has a group in common with

    def to_row(self) -> tuple[str, str, str]:
        detail = f"{self.detail}: {self.related_path}" if self.related_path else self.detail
        return self.path, self.kind, detail


class Tags(NamedTuple):
    """The raw label names of one image in a multi-label source."""

    present: frozenset[str] = frozenset()
    unknown: frozenset[str] = frozenset()


@dataclass
class SourceIndex:
    """The result of reading a source, with its raw labels."""

    records: list[SourceRow] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    tables: list[str] = field(default_factory=list)  # the label tables that were used
    tags: dict[str, Tags] | None = None  # by path; they replace the labels of a multi-label source
    unlabelled_rows: dict[str, SourceRow] = field(default_factory=dict)  # by path
    voted_labels: set[str] = field(default_factory=set)  # they may be in no record, if outvoted

    def add_finding(self, path: str, kind: str, detail: str) -> None:
        self.findings.append(Finding(path, kind, detail))

    def assign_splits(self, get_split: Callable[[SourceRow], str]) -> None:
        """Set the split of each record and each unlabelled row to `get_split` of it."""
        self.records = [row._replace(split=get_split(row)) for row in self.records]
        self.unlabelled_rows = {
            path: row._replace(split=get_split(row)) for path, row in self.unlabelled_rows.items()
        }

    def resolve_splits(self, keep_splits: bool) -> None:
        """Clear all splits unless `keep_splits`, and rename `val` to `test` if there is none."""
        source_splits = {row.split for row in self.records}
        if not keep_splits:
            self.assign_splits(lambda _: "")
        elif "val" in source_splits and "test" not in source_splits:
            self.assign_splits(lambda row: {"val": "test", "test": ""}.get(row.split, row.split))
            self.notes.append(
                "The source has no test split, so its validation images are the test set. "
                "The validation split is drawn from its training images."
            )
        # An unlabelled row keeps only a held-out split that labelled rows have too. Otherwise,
        # labelling a few rows would create a tiny split that replaces the generated one.
        held_out = {row.split for row in self.records}.intersection(HELD_OUT_SPLITS)
        self.unlabelled_rows = {
            path: row if row.split in held_out else row._replace(split="")
            for path, row in self.unlabelled_rows.items()
        }

    def assign_groups(self, get_group: Callable[[SourceRow], str], detail: str) -> None:
        """Set the group of each record to `get_group` of it, and report those that get none."""
        self.records = [row._replace(group=get_group(row)) for row in self.records]
        self.report_ungrouped(detail)

    def report_ungrouped(self, detail: str) -> None:
        """Replace the `no_group` findings with one for each record without a group."""
        self.findings = [finding for finding in self.findings if finding.kind != "no_group"]
        self.findings += [
            Finding(row.path, "no_group", detail) for row in self.records if not row.group
        ]

    def drop_records(self, paths: Collection[str], kind: str, detail: str) -> None:
        """Replace the records of `paths` with findings."""
        self.findings += [
            Finding(row.path, kind, detail) for row in self.records if row.path in paths
        ]
        self.records = [row for row in self.records if row.path not in paths]

    def add_unlabelled_rows(self, rows: Iterable[SourceRow]) -> None:
        """Store the split and group of each row that has no record: a correction may label it."""
        labelled_paths = {record.path for record in self.records}
        for path, _, split, group in rows:
            if path not in labelled_paths:
                previous = self.unlabelled_rows.get(path, SourceRow(path, ""))
                self.unlabelled_rows[path] = SourceRow(
                    path, "", previous.split or split, previous.group or group
                )


@dataclass(frozen=True)
class Manifest:
    """The classes and images of a source, with the findings from reading it."""

    classes: list[str]
    records: list[ImageRecord]  # the digest is empty where the file could not be read
    findings: list[Finding]
    size: tuple[int, int] | None  # the input size, or None to choose it from the images
    is_multi_label: bool = False
    notes: list[str] = field(default_factory=list)  # sentences on how the source was read
    # The original records of the images that corrections relabelled or dropped.
    uncorrected_records: list[ImageRecord] = field(default_factory=list)
    # As in `SourceIndex`. They are not saved.
    unlabelled_rows: dict[str, SourceRow] = field(default_factory=dict)

    @property
    def fingerprint(self) -> str:
        return hash_values([hash_values(_to_rows(batch)) for batch in batched(self.records, 1000)])

    @property
    def excluded_paths(self) -> set[str]:
        """The paths of images that must not be used, whether or not they have a label."""
        return {finding.path for finding in self.findings if finding.kind in ("excluded", "mask")}

    def save(self, path: Path) -> None:
        """Write JSON Lines, so that a million records are never in memory twice."""
        task_name = "multi_label" if self.is_multi_label else "single_label"
        header = [
            self.classes,
            self.findings,
            self.size,
            task_name,
            self.notes,
            _to_rows(self.uncorrected_records),
        ]
        with (
            write_atomically(path) as temporary_path,
            temporary_path.open("w", encoding="ascii", newline="\n") as file,
        ):
            file.write(json.dumps(header) + "\n")
            for batch in batched(self.records, 1000):
                file.write(json.dumps(_to_rows(batch)) + "\n")

    @classmethod
    def load(cls, path: Path) -> Self:
        with path.open(encoding="ascii") as file:
            classes, findings, size, task_name, notes, uncorrected_rows = json.loads(next(file))
            is_multi_label = task_name == "multi_label"
            parse_label = cache(partial(Label.parse, is_multi_label=is_multi_label))

            def parse_rows(rows: list[list[str]]) -> list[ImageRecord]:
                return [
                    ImageRecord(
                        name, parse_label(label), sys.intern(split), sys.intern(group), digest
                    )
                    for name, label, split, group, digest in rows
                ]

            return cls(
                classes=classes,
                records=[record for line in file for record in parse_rows(json.loads(line))],
                findings=[Finding(*finding) for finding in findings],
                size=size and tuple(size),
                is_multi_label=is_multi_label,
                notes=notes,
                uncorrected_records=parse_rows(uncorrected_rows),
            )


def _to_rows(records: Iterable[ImageRecord]) -> list[tuple[str, ...]]:
    format_label = cache(str)
    return [
        (path, format_label(label), split, group, digest)
        for path, label, split, group, digest in records
    ]


def fill_digests(records: list[ImageRecord], tree: FileTree, cache_path: Path) -> None:
    """Set the digest of each record in the list, reading only files that `cache_path` lacks.

    The cache is keyed by a file's path, size and timestamps. An unreadable file gets no digest.
    """
    cache_content = cache_path.read_bytes() if cache_path.exists() else b""
    cached_digests = _parse_digest_cache(cache_content)
    max_modified_ns = time.time_ns() - _MIN_CACHEABLE_AGE_NS
    cache_body = bytearray()
    misses: list[tuple[int, bytes]] = []  # record index and cache key, empty if not cacheable
    miss_bytes = 0
    for index, record in enumerate(records):
        try:
            signature = tree.get_signature(record.path)  # (size, modification time, ...)
        except OSError:
            continue
        key = blake2b(ascii((record.path, signature)).encode(), digest_size=16).digest()
        cached_digest = cached_digests.pop(key, None)
        if cached_digest:
            records[index] = ImageRecord(*record[:4], cached_digest.hex())
            cache_body += key + cached_digest
        else:
            misses.append((index, key if signature[1] < max_modified_ns else b""))
            miss_bytes += signature[0]

    def hash_files(chunk: tuple[tuple[int, bytes], ...]) -> list[tuple[int, bytes, str]]:
        tree.prefetch(records[index].path for index, _ in chunk)
        return [(index, key, _hash_file(tree, records[index].path)) for index, key in chunk]

    thread_count = None if miss_bytes > _MIN_THREADED_FILE_BYTES * len(misses) else 1
    with track_progress("Hashing new files", len(misses)) as advance:
        for results in map_in_threads(hash_files, batched(misses, 32), thread_count):
            for index, key, digest in results:
                records[index] = ImageRecord(*records[index][:4], digest)
                if key and digest:
                    cache_body += key + bytes.fromhex(digest)
            advance(len(results))
    if cache_body != cache_content[32:]:
        write_bytes(cache_path, hash_bytes(bytes(cache_body)).encode() + cache_body)


def _hash_file(tree: FileTree, path: str) -> str:
    """Return the digest of a file, or "" if it cannot be read."""
    try:
        return hash_bytes(tree.read_bytes(path))
    except UnreadableImageError:
        return ""


def _parse_digest_cache(content: bytes) -> dict[bytes, bytes]:
    """Return the digests by cache key, or none if the cache is corrupt.

    `content` is a 32-byte checksum, followed by pairs of a 16-byte key and a 16-byte digest.
    """
    if content[:32] != hash_bytes(content[32:]).encode():
        return {}
    return {
        content[offset : offset + 16]: content[offset + 16 : offset + 32]
        for offset in range(32, len(content), 32)
    }
