"""Conversion of tar archives and generated files to cached zips, which `ZipTree` reads."""

import tarfile
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from convline.console import log_info
from convline.storage.cache import DirectoryCache
from convline.storage.filesystem import (
    HEADER_BYTES,
    MAX_FILE_BYTES,
    STUB_COMMENT_PREFIX,
    SYMLINK_ATTRIBUTES,
    TABLE_SUFFIXES,
    normalize_member_name,
)

_CACHED_ZIP_NAME = "images.zip"
# The images and tables of a tar archive may take this multiple of its size, or else 256 MiB.
_MAX_EXPANSION_RATIO = 1000


def build_cached_zip(
    cache: DirectoryCache,
    key: object,
    members: Iterable[tuple[zipfile.ZipInfo, bytes]],
    required_bytes: int = 0,
) -> Path:
    """Return the path of the zip for `key`. If `cache` lacks it, write `members` uncompressed."""

    def write_zip(directory: Path) -> None:
        with (
            zipfile.ZipFile(directory / _CACHED_ZIP_NAME, "w") as archive,
            warnings.catch_warnings(action="ignore"),  # `ZipTree` reports duplicate names
        ):
            for entry, content in members:
                archive.writestr(entry, content)

    return cache.get_or_build(key, write_zip, required_bytes) / _CACHED_ZIP_NAME


class _StrictTarInfo(tarfile.TarInfo):
    """A tar header that raises if it is invalid, where tarfile would end the archive silently."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if isinstance(error, tarfile.EOFHeaderError):  # type: ignore[attr-defined]
                raise
            raise tarfile.ReadError(f"no valid header at byte {archive.offset:,}") from None

    def _proc_member(self, archive: tarfile.TarFile) -> Any:
        """Reject an oversized extended header, which tarfile would read into memory."""
        if self.type in b"LKxgX" and self.size > 2**24:
            raise tarfile.ReadError(f"the header at byte {self.offset:,} exceeds 16 MiB")
        return super()._proc_member(archive)  # type: ignore[misc]


def read_tar_members(path: Path, encoding: str) -> Iterator[tuple[zipfile.ZipInfo, bytes]]:
    """Yield a zip entry and its content for each member, in one pass over the whole archive.

    Links stay links, and a file that convline would never read becomes a stub with its header.
    """
    from convline.images.formats import has_image_signature

    log_info(f"Unpacking {path.name}.")
    remaining_bytes = max_bytes = max(2**28, _MAX_EXPANSION_RATIO * path.stat().st_size)
    with tarfile.open(path, encoding=encoding, errors="strict", tarinfo=_StrictTarInfo) as archive:
        for member in archive:
            entry = zipfile.ZipInfo(
                normalize_member_name(f"{member.name}/" if member.isdir() else member.name, path)
            )
            content = b""
            if member.islnk() or member.issym():
                entry.external_attr = SYMLINK_ATTRIBUTES
                target = member.linkname  # a hard link's is relative to the root
                content = (
                    f"/{normalize_member_name(target, path)}" if member.islnk() else target
                ).encode()
                if content == f"/{entry.filename}".encode():  # GNU tar was given the file twice
                    continue
            elif file := archive.extractfile(member):
                content = file.read(HEADER_BYTES)
                if member.size > MAX_FILE_BYTES:
                    entry.comment = STUB_COMMENT_PREFIX + b"larger than the limit of 1 GiB"
                elif not (
                    has_image_signature(content)
                    or b"\0" not in content
                    or member.name.lower().endswith(TABLE_SUFFIXES)
                ):
                    entry.comment = STUB_COMMENT_PREFIX + b"not an image in a supported format"
                elif member.size > remaining_bytes:
                    raise tarfile.ReadError(f"it expands to more than {max_bytes >> 20:,} MiB")
                else:
                    content += file.read()
                    remaining_bytes -= member.size
            yield entry, content
        # Reading to the end also makes the decompressor verify its checksum.
        if any(chunk.strip(b"\0") for chunk in iter(partial(archive.fileobj.read, 2**20), b"")):
            raise tarfile.ReadError(f"data follows the end marker at byte {archive.offset:,}")
