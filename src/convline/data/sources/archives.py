"""Open zip and tar archives as file trees.

A tar archive is converted once to an uncompressed zip, which allows random access.
"""

from contextlib import suppress
from pathlib import Path

from convline.data.settings import AmbiguousSourceError, format_override
from convline.errors import ConvlineError, UsageError
from convline.storage.cache import DirectoryCache
from convline.storage.conversion import build_cached_zip, read_tar_members
from convline.storage.filesystem import (
    DirectoryTree,
    FileTree,
    ZipTree,
    validate_not_lfs_pointer,
)

_TAR_SUFFIXES = (
    ".tar",
    ".tgz",
    ".tar.gz",
    ".tbz2",
    ".tar.bz2",
    ".txz",
    ".tar.xz",
    ".tzst",
    ".tar.zst",
)
_CODE_PAGES = {
    "cp850": "Western European",
    "cp852": "Central European",
    "cp866": "Cyrillic",
    "cp737": "Greek",
    "cp857": "Turkish",
    "cp862": "Hebrew",
    "cp720": "Arabic",
    "cp874": "Thai",
    "cp932": "Japanese",
    "cp936": "Simplified Chinese",
    "cp949": "Korean",
    "cp950": "Traditional Chinese",
}


def is_archive(path: Path) -> bool:
    """Return whether `path` has the suffix of a zip or tar archive."""
    return path.name.lower().endswith((".zip", *_TAR_SUFFIXES))


def open_image_tree(path: Path, encoding: str | None, cache: DirectoryCache) -> FileTree:
    """Open a directory or an archive. `encoding` is that of an archive's member names."""
    if path.is_dir() and encoding:
        raise UsageError(f"data.zip_encoding has no effect on a directory: {path}")
    if path.is_dir() or not path.name.lower().endswith(_TAR_SUFFIXES):
        return DirectoryTree(path) if path.is_dir() else ZipTree(path, encoding=encoding)
    validate_not_lfs_pointer(path, DirectoryTree(path.parent).read_header(path.name))
    status = path.stat()
    key = [str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns, encoding]
    try:
        members = read_tar_members(path, encoding or "utf-8")
        return ZipTree(build_cached_zip(cache, key, members, status.st_size), original_path=path)
    except UnicodeError:
        raise UsageError(
            f"The file names in {path} are not valid {encoding or 'UTF-8'}. Set their code page, "
            f"as in {format_override('zip_encoding', 'cp850')}"
        ) from None
    except (ConvlineError, MemoryError):
        raise
    except Exception as error:  # the errors of the decompressors have no common base class
        raise ConvlineError(
            f"{path} could not be unpacked: {str(error).partition('\n')[0].rstrip(':.')}. If it is "
            "corrupt, copy or download it again. Otherwise extract it, and use that directory."
        ) from None


def validate_name_encoding(tree: FileTree) -> None:
    """Raise `AmbiguousSourceError` if `tree` is a zip with names in an undeclared code page.

    The error shows one name in each code page that decodes them all, since only the user can
    tell which is correct.
    """
    if not (isinstance(tree, ZipTree) and tree.non_utf8_names):
        return
    raw_names = [name.encode("cp437") for name in tree.non_utf8_names]
    choices = {}
    for encoding, script in _CODE_PAGES.items():
        with suppress(UnicodeDecodeError):
            example, *_ = (name.decode(encoding) for name in raw_names)
            choices[f"{script}, if a name is '{example}'"] = format_override(
                "zip_encoding", encoding
            )
    raise AmbiguousSourceError(
        f"The file names in {tree.path.name} are in an undeclared Windows code page.", choices
    )
