"""Copying images into one directory per predicted class, for `predict --copy-to`."""

import os
import re
from itertools import count
from pathlib import Path

from convline.errors import ConvlineError, UsageError
from convline.inference.inputs import MissingFile, TreeFile, iter_files
from convline.inference.predictor import Prediction
from convline.names import normalize_name
from convline.storage.files import hash_bytes

# What at least one common file system rejects in a name.
_INVALID_CHARACTERS = re.compile(r'[\x00-\x1f\x7f/\\:*?"<>|]|^[. ]|[. ]$')
_WINDOWS_DEVICE_NAME = re.compile(r"(?i)(con|prn|aux|nul|com\d|lpt\d)(\.|$)")
_MAX_NAME_BYTES = 200


class ImageSorter:
    """Copies images into class directories under `root`.

    It never overwrites a file or writes outside `root`, whatever the class and file names are.
    """

    def __init__(self, root: Path, classes: list[str]) -> None:
        self.root = root.expanduser().resolve()
        if self.root.is_file():
            raise UsageError(f"--copy-to must be a directory, got the file {root}.")
        self.root.mkdir(parents=True, exist_ok=True)
        self.copied_count = self.unsure_count = 0
        self._reserved_names: set[str] = set()
        # Valid names are reserved first, so that a sanitized name cannot displace them.
        valid_first = sorted(classes, key=lambda name: _sanitize_name(name) != name)
        self._directory_names = {name: self._reserve_name(name) for name in valid_first}
        self.unsure_directory_name = self._reserve_name("unsure")
        self._no_label_directory_name = self._reserve_name("no_label")

    def list_inputs(self, paths: list[str]) -> list[TreeFile | MissingFile]:
        """Return the images that `paths` name, as a list, so that later copies are not among them.

        Images under `root` are skipped, unless the path that names them is itself under `root`.
        """
        return [
            file
            for path in paths
            for file in iter_files(path)
            if not self._is_under_root(file.path) or self._is_under_root(os.path.expanduser(path))
        ]

    def copy_image(self, file: TreeFile, prediction: Prediction) -> None:
        """Copy `file` into the directory of each predicted class, or into that of unsure images."""
        if prediction.unsure:
            directory_names = [self.unsure_directory_name]
        else:
            directory_names = [self._directory_names[label] for label in prediction.labels]
        content = file.tree.read_bytes(file.name)
        for directory_name in directory_names or [self._no_label_directory_name]:
            directory = self.root / directory_name
            if not self._is_under_root(directory):
                raise ConvlineError(f"{directory} is a symlink that points outside {self.root}.")
            directory.mkdir(exist_ok=True)
            _write_without_overwriting(directory, os.path.basename(file.name), content)
        self.copied_count += 1
        self.unsure_count += prediction.unsure

    def _is_under_root(self, path: str | Path) -> bool:
        return Path(os.path.realpath(path)).is_relative_to(self.root)

    def _reserve_name(self, name: str) -> str:
        """Return a valid directory name that is unique even on a case-insensitive file system."""
        name = _sanitize_name(name)
        while normalize_name(name) in self._reserved_names:
            name = f"_{name}"
        self._reserved_names.add(normalize_name(name))
        return name


def _sanitize_name(name: str) -> str:
    """Return `name` as a file name that is valid on all common file systems."""
    name = _INVALID_CHARACTERS.sub("_", os.fsencode(name)[:_MAX_NAME_BYTES].decode(errors="ignore"))
    return f"_{name}" if not name or _WINDOWS_DEVICE_NAME.match(name) else name


def _write_without_overwriting(directory: Path, file_name: str, content: bytes) -> None:
    """Write `content` as `file_name`, adding a content hash to the name if another file has it.

    The hash lets a second run recognize its earlier copies, however many images have one name.
    """
    stem, suffix = os.path.splitext(file_name)
    stem = _sanitize_name(stem)
    suffix = _INVALID_CHARACTERS.sub("_", suffix[1:20])
    unique_stem = stem
    for attempt in count():
        if _ensure_content(directory / f"{unique_stem}.{suffix}".rstrip("."), content):
            return
        unique_stem = f"{stem}_{hash_bytes(content + bytes(attempt))[:8]}"


def _ensure_content(path: Path, content: bytes) -> bool:
    """Create `path` with `content` unless it exists, and return whether it now has `content`."""
    try:
        file = path.open("xb")
    except FileExistsError:
        has_same_size = path.is_file() and path.stat().st_size == len(content)
        return has_same_size and path.read_bytes() == content
    try:
        with file:
            file.write(content)
    except BaseException:  # a truncated file must not be mistaken for a copy
        path.unlink()
        raise
    return True
