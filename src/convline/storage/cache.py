"""An on-disk cache for large files that can be rebuilt, and so stay out of DVC's cache."""

import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from convline.errors import ConvlineError
from convline.storage.files import hash_values

_SIGNATURE_FILE_NAME = "seal"
_MAX_PREVIOUS_ENTRIES = 2  # enough to alternate between experiments


@dataclass(frozen=True)
class DirectoryCache:
    """A least-recently-used cache of directories, named by the hash of their key and code."""

    root: Path
    code_hash: str = ""

    def get_or_build(
        self, key: object, build: Callable[[Path], None], required_bytes: int = 0
    ) -> Path:
        """Return the directory for `key`. If it is missing or corrupt, `build` first fills it.

        Raise ConvlineError if less than `required_bytes` of disk space is free after eviction.
        """
        directory = self.root / hash_values(self.code_hash, key)
        self.root.mkdir(parents=True, exist_ok=True)
        with FileLock(self.root / ".lock"):  # parallel experiments wait, then reuse the result
            if not _is_intact(directory):
                shutil.rmtree(directory, ignore_errors=True)
                self._evict_entries(required_bytes)
                with tempfile.TemporaryDirectory(dir=self.root) as temporary_directory:
                    staging = Path(temporary_directory, "staging")
                    staging.mkdir()
                    build(staging)
                    (staging / _SIGNATURE_FILE_NAME).write_bytes(_compute_signature(staging))
                    staging.rename(directory)
            directory.touch()
        return directory

    def find_latest_entry(self, file_name: str) -> Path | None:
        """Return the most recently used intact directory that contains `file_name`, if any.

        Call this from a `build` function, during which the lock prevents eviction.
        """
        paths = reversed(self._list_oldest_first())
        return next(
            (path for path in paths if (path / file_name).exists() and _is_intact(path)), None
        )

    def _list_oldest_first(self) -> list[Path]:
        directories = (path for path in self.root.iterdir() if path.is_dir())
        return sorted(directories, key=lambda path: path.stat().st_mtime)

    def _evict_entries(self, required_bytes: int) -> None:
        """Delete corrupt and surplus directories, and more until `required_bytes` are free."""
        directories = self._list_oldest_first()
        for index, directory in enumerate(directories):
            is_surplus = index < len(directories) - _MAX_PREVIOUS_ENTRIES
            is_disk_full = shutil.disk_usage(self.root).free < required_bytes
            if is_surplus or is_disk_full or not _is_intact(directory):
                shutil.rmtree(directory, ignore_errors=True)
        free_bytes = shutil.disk_usage(self.root).free
        if free_bytes < required_bytes:
            raise ConvlineError(
                f"The cache needs {required_bytes / 1e9:.2f} GB of disk space in {self.root}, and "
                f"{free_bytes / 1e9:.2f} GB is free. Free some space, or lower `data.size`."
            )


def _compute_signature(directory: Path) -> bytes:
    """Hash the sizes and modification times of the files, since checksums would read every byte."""
    stats = {
        path.name: path.stat() for path in directory.iterdir() if path.name != _SIGNATURE_FILE_NAME
    }
    versions = {name: (stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()}
    return hash_values(versions).encode()


def _is_intact(directory: Path) -> bool:
    """Return whether `directory` was built completely and has not been modified since."""
    signature_path = directory / _SIGNATURE_FILE_NAME
    return signature_path.is_file() and signature_path.read_bytes() == _compute_signature(directory)
