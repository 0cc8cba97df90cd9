"""Read-only access to the files of a directory or a zip archive, by relative path."""

import os
import posixpath
import stat
import sys
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path
from typing import IO, Self

from convline.errors import ConvlineError, ImageTooLargeError, UnreadableImageError, UsageError

MAX_FILE_BYTES = 2**30
MAX_DEPTH = 64
MAX_NAME_BYTES = 4096
HEADER_BYTES = 512
# A zip member whose comment has this prefix holds only a file's header. The reason follows.
STUB_COMMENT_PREFIX = b"convline stub: "
SYMLINK_ATTRIBUTES = stat.S_IFLNK << 16  # of a zip member whose content is a link's target
# The prefix of unlabelled images' paths, which makes them independent of the real location.
UNLABELLED_PREFIX = "(unlabelled)/"
_MAX_LINK_HOPS = 40
_ZIP_ENCRYPTED_FLAG = 0x1
_ZIP_UTF8_FLAG = 0x800
_LFS_POINTER_PREFIX = b"version https://git-lfs.github.com/spec/"

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".avif", ".avifs"),
    *(".heic", ".heif", ".hif", ".tif", ".tiff", ".bmp", ".gif", ".pnm", ".ppm", ".pgm", ".pbm"),
)
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".tab", ".xlsx", ".xlsm", ".json", ".jsonl", ".ndjson")
# These are never probed for image content, which would also import the decoders.
_DOCUMENT_SUFFIXES = (
    *(*TABLE_SUFFIXES, ".xml", ".yaml", ".yml", ".toml"),
    *(".md", ".html", ".pdf", ".py", ".ipynb", ".zip", ".npy", ".mat", "license", "readme"),
)
_SYSTEM_NAMES = {
    *("__macosx", "__pycache__", "thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r", "@eadir"),
    *("$recycle.bin", "#recycle", "system volume information", "lost+found"),
}


class LfsPointerError(ConvlineError):
    """A file holds a Git LFS pointer in place of its content."""

    reason = "a Git LFS pointer, not the content. Run `git lfs pull` in its repository"


def validate_not_lfs_pointer(name: object, content: bytes) -> None:
    """Raise LfsPointerError if `content`, or its first 64 bytes, is that of a Git LFS pointer."""
    if content.startswith(_LFS_POINTER_PREFIX):
        raise LfsPointerError(f"{name} is {LfsPointerError.reason}.")


def is_hidden(name: str) -> bool:
    """Return whether `name` is a hidden file, a lock file or operating system metadata."""
    return name.startswith((".", "~$")) or name.lower() in _SYSTEM_NAMES


def normalize_member_name(name: str, archive_path: Path) -> str:
    """Return the relative POSIX path of an archive member, or raise if it exceeds a limit."""
    name = name.replace("\\", "/")
    if name.startswith("/") or "./" in name or "//" in name:
        *directories, file_name = name.split("/")
        name = "/".join([*(part for part in directories if part not in ("", ".", "..")), file_name])
    if name.count("/") > MAX_DEPTH:
        raise ConvlineError(f"{archive_path} has directories nested more than {MAX_DEPTH} deep.")
    if len(name.encode()) > MAX_NAME_BYTES:
        raise ConvlineError(
            f"{archive_path} has a path of more than {MAX_NAME_BYTES:,} bytes, which starts with "
            f"{name[:40]!r}. Rename that file."
        )
    return name


class FileTree(ABC):
    """A collection of files, each named by a relative POSIX path.

    If `path` was converted from the user's file, such as a tar archive, that is `original_path`.
    """

    def __init__(self, path: Path, original_path: Path | None = None) -> None:
        self.path = path
        self.original_path = original_path or path

    @abstractmethod
    def list_files(self) -> Iterator[str]:
        """Yield the name of each visible file, in an order that is the same on every platform.

        An empty directory is listed too, with a trailing `/`.
        """

    @abstractmethod
    def get_signature(self, name: str) -> tuple[int, ...]:
        """Return values that change when the file does: size, modification time, and others."""

    @abstractmethod
    def _open(self, name: str) -> IO[bytes]: ...

    def _validate_size(self, name: str) -> None:
        """Raise ImageTooLargeError if the file `name` is too large to be read."""
        if self.get_signature(name)[0] > MAX_FILE_BYTES:
            raise ImageTooLargeError(f"larger than the limit of {MAX_FILE_BYTES >> 30} GiB")

    def read_bytes(self, name: str) -> bytes:
        """Return the content of the file `name`, or raise UnreadableImageError.

        Callers may skip such a file. So a Git LFS pointer, or an unreadable table, which may hold
        labels or groups, raises another ConvlineError.
        """
        try:
            self._validate_size(name)
            with self._open(name) as file:
                content = file.read()
        except MemoryError:
            raise
        except Exception as error:  # each compression method raises different exception types
            if name.lower().endswith(TABLE_SUFFIXES):
                raise ConvlineError(
                    f"The table {name} in {self.original_path} cannot be read: "
                    f"{_describe_error(error)}. Repair it, or add it to data.exclude."
                ) from error
            if isinstance(error, UnreadableImageError):
                raise
            raise UnreadableImageError(_describe_error(error)) from error
        validate_not_lfs_pointer(name, content)
        return content

    def read_header(self, name: str) -> bytes:
        """Return the first `HEADER_BYTES` of the file `name`, or b"" if it cannot be read."""
        with suppress(Exception), self._open(name) as file:
            return file.read(HEADER_BYTES)
        return b""

    def prefetch(self, names: Iterable[str]) -> None:  # noqa: B027
        """Hint that the files `names` will be read next."""

    def clone(self) -> Self:
        """Return a picklable tree of the same files that shares no file handle with this one."""
        return self

    def is_image(self, name: str, strict: bool = False) -> bool:
        """Return whether the file is an image, by its suffix or else by its header.

        A file with no suffix and no accessible content may be an image, or a link to a whole class
        directory. It counts as an image, so that reading it reports the reason, or with `strict`
        raises ConvlineError.
        """
        if name.lower().endswith(IMAGE_SUFFIXES):
            return True
        if name.lower().endswith((*_DOCUMENT_SUFFIXES, "/")):
            return False
        from convline.images import is_image

        has_suffix = "." in posixpath.basename(name)
        try:
            with self._open(name) as file:
                if is_image(file):
                    return True
                file.seek(0)
                return not has_suffix and file.read(HEADER_BYTES).startswith(_LFS_POINTER_PREFIX)
        except Exception as error:
            if strict and not has_suffix:
                raise ConvlineError(
                    f"{name} in {self.original_path} may hold images, but cannot be opened: "
                    f"{_describe_error(error)}. Repair it, or add it to data.exclude."
                ) from error
            return not has_suffix


def _describe_error(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


class DirectoryTree(FileTree):
    """The files under a directory. Symlinks are followed."""

    def list_files(self) -> Iterator[str]:
        return self._walk_directory("", ancestors=())

    def _walk_directory(self, prefix: str, ancestors: tuple[str, ...]) -> Iterator[str]:
        """Yield the names under `prefix`. `ancestors` are the real paths of its parents."""
        directory = os.path.realpath(os.path.join(self.path, prefix))
        if directory in ancestors:  # a symlink cycle
            return
        if len(ancestors) > MAX_DEPTH:
            raise ConvlineError(f"{self.path} has directories nested more than {MAX_DEPTH} deep.")
        with os.scandir(directory) as children:
            # A broken symlink is listed, to be reported. A pipe is not, since reading would block.
            visible_children = sorted(
                (child.name, child.is_dir())
                for child in children
                if not is_hidden(child.name)
                and (child.is_file() or child.is_dir() or not os.path.exists(child))
            )
        if prefix and not visible_children:
            yield prefix
        for name, is_directory in visible_children:
            if is_directory:
                yield from self._walk_directory(f"{prefix}{name}/", (*ancestors, directory))
            else:
                yield prefix + name

    def get_signature(self, name: str) -> tuple[int, ...]:
        status = os.stat(os.path.join(self.path, name))
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def _open(self, name: str) -> IO[bytes]:
        return open(os.path.join(self.path, name), "rb")

    def prefetch(self, names: Iterable[str]) -> None:
        """Start kernel readahead, since reading small files serially is slower than decoding."""
        if sys.platform != "linux":
            return
        for name in names:
            with suppress(OSError):  # reading the file will report it
                descriptor = os.open(os.path.join(self.path, name), os.O_RDONLY)
                try:
                    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_WILLNEED)
                finally:
                    os.close(descriptor)


class ZipTree(FileTree):
    """The members of a zip archive. `encoding` applies to names without the UTF-8 flag."""

    def __init__(
        self, path: Path, original_path: Path | None = None, encoding: str | None = None
    ) -> None:
        super().__init__(path, original_path)
        self._encoding = encoding

    @property
    def non_utf8_names(self) -> list[str]:
        """The names that are not UTF-8. They are listed as cp437, which may be wrong."""
        names = [
            member.filename
            for member in self._archive.infolist()  # opening the archive detects `_encoding`
            if not member.flag_bits & _ZIP_UTF8_FLAG and not member.filename.isascii()
        ]
        return [] if self._encoding else names

    @cached_property
    def _archive(self) -> zipfile.ZipFile:
        try:
            try:  # macOS writes UTF-8 names without setting the UTF-8 flag
                archive = zipfile.ZipFile(self.path, metadata_encoding=self._encoding or "utf-8")
                self._encoding = self._encoding or "utf-8"
            except UnicodeDecodeError:
                archive = zipfile.ZipFile(self.path)
                if self._encoding:
                    raise UsageError(
                        f"The file names in {self.path} are not valid {self._encoding}. Set "
                        "data.zip_encoding to their code page, as in data.zip_encoding=cp850"
                    ) from None
        except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
            with self.path.open("rb") as file:
                validate_not_lfs_pointer(self.path, file.read(HEADER_BYTES))
            raise ConvlineError(f"{self.path} is not a valid zip file, or is truncated.") from error
        # zipfile ignores the member count, so a corrupt entry can hide those after it. Some
        # programs store only its low 16 bits, or the maximum.
        member_count = zipfile._EndRecData(archive.fp)[4]  # type: ignore[attr-defined]
        if member_count != 0xFFFF and (member_count - len(archive.infolist())) % 2**16:
            raise self._create_corruption_error(
                f"it lists {len(archive.infolist()):,} of its {member_count:,} members"
            )
        if any(member.flag_bits & _ZIP_ENCRYPTED_FLAG for member in archive.infolist()):
            raise ConvlineError(f"{self.path} is protected by a password. Extract it first.")
        return archive

    @cached_property
    def _members(self) -> dict[str, zipfile.ZipInfo]:
        """The members by normalized name. A link to a file is replaced with that file."""
        members: dict[str, zipfile.ZipInfo] = {}
        for member in self._archive.infolist():
            name = normalize_member_name(member.filename, self.original_path)
            if members.setdefault(name, member).CRC != member.CRC and _is_visible(name):
                raise ConvlineError(
                    f"{self.original_path} has different files with the name {name}. To use the "
                    "last one, extract the archive, and use that directory."
                )
        for name in [name for name, member in members.items() if _is_link(member)]:
            path = name
            for _ in range(_MAX_LINK_HOPS):
                if not _is_link(members.get(path)):
                    members[name] = members.get(path, members[name])
                    break
                target = self._read_link(members[path])
                path = posixpath.normpath(posixpath.join(posixpath.dirname(path), target))
                path = path.lstrip("/")
        return members

    def _read_link(self, member: zipfile.ZipInfo) -> str:
        try:
            with self._archive.open(member) as file:
                return file.read(MAX_NAME_BYTES).decode(errors="replace")
        except Exception as error:
            raise self._create_corruption_error(_describe_error(error)) from error

    def _create_corruption_error(self, reason: str) -> ConvlineError:
        return ConvlineError(
            f"{self.path} is corrupt: {reason.rstrip('.')}. Copy or download it again."
        )

    @cached_property
    def _timestamps(self) -> tuple[int, int]:
        status = self.path.stat()
        return status.st_mtime_ns, status.st_ctime_ns

    def list_files(self) -> Iterator[str]:
        names = sorted(self._members, key=lambda name: name.replace("/", "\0"))
        for name, next_name in zip(names, [*names[1:], ""], strict=False):
            is_nonempty_directory = name.endswith("/") and next_name.startswith(name)
            is_listed = name and not is_nonempty_directory and _is_visible(name)
            if not (is_listed and name.lower().endswith(IMAGE_SUFFIXES)):
                self._validate_header(self._members[name])
            if is_listed:
                yield name

    def _validate_header(self, member: zipfile.ZipInfo) -> None:
        """Raise ConvlineError unless both copies of the name of `member` agree.

        Names have no checksum, and a corrupt one can make an image or a table look irrelevant.
        """
        try:
            with suppress(NotImplementedError):  # its compression method
                self._archive.open(member).close()
        except Exception as error:
            raise self._create_corruption_error(_describe_error(error)) from error

    def get_signature(self, name: str) -> tuple[int, ...]:
        return self._members[name].file_size, *self._timestamps

    def clone(self) -> Self:
        return type(self)(self.path, self.original_path, self._encoding)

    def _validate_size(self, name: str) -> None:
        comment = self._members[name].comment
        if comment.startswith(STUB_COMMENT_PREFIX):
            raise UnreadableImageError(comment.removeprefix(STUB_COMMENT_PREFIX).decode())
        super()._validate_size(name)

    def _open(self, name: str) -> IO[bytes]:
        member = self._members[name]
        if _is_link(member):
            raise OSError(f"a link to {self._read_link(member)}, which is no file in the archive")
        return self._archive.open(member)


def _is_link(member: zipfile.ZipInfo | None) -> bool:
    return member is not None and stat.S_ISLNK(member.external_attr >> 16)


def _is_visible(path: str) -> bool:
    directory, _, name = path.rpartition("/")
    return not is_hidden(name) and _is_visible_directory(directory)


@lru_cache(maxsize=1)  # the files of a directory are listed consecutively
def _is_visible_directory(directory: str) -> bool:
    return not any(map(is_hidden, directory.split("/")))


def open_tree(path: Path) -> FileTree:
    """Return the tree for a directory or a zip file."""
    return DirectoryTree(path) if path.is_dir() else ZipTree(path)


class TreeWithUnlabelled(FileTree):
    """The files of `source`, and those of `unlabelled` under `UNLABELLED_PREFIX`."""

    def __init__(self, source: FileTree, unlabelled: FileTree) -> None:
        super().__init__(source.path, source.original_path)
        self.source = source
        self.unlabelled = unlabelled

    def list_files(self) -> Iterator[str]:
        yield from self.source.list_files()
        yield from (UNLABELLED_PREFIX + name for name in self.unlabelled.list_files())

    def get_signature(self, name: str) -> tuple[int, ...]:
        tree, name = self._resolve_name(name)
        return tree.get_signature(name)

    def prefetch(self, names: Iterable[str]) -> None:
        for tree, name in map(self._resolve_name, names):
            tree.prefetch([name])

    def clone(self) -> Self:
        return type(self)(self.source.clone(), self.unlabelled.clone())

    def _validate_size(self, name: str) -> None:
        tree, name = self._resolve_name(name)
        tree._validate_size(name)

    def _open(self, name: str) -> IO[bytes]:
        tree, name = self._resolve_name(name)
        return tree._open(name)

    def _resolve_name(self, name: str) -> tuple[FileTree, str]:
        """Return the tree that contains `name`, and the name within that tree."""
        tree = self.unlabelled if name.startswith(UNLABELLED_PREFIX) else self.source
        return tree, name.removeprefix(UNLABELLED_PREFIX)
