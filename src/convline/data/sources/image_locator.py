"""Map the path cells of a label table to the image files of a source."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, cached_property
from pathlib import Path
from urllib.parse import unquote

from convline.data.settings import AmbiguousSourceError, DataSettings, format_exclude_override
from convline.data.sources.file_listing import SourceFiles
from convline.data.sources.split_names import get_directory, infer_split, parse_name
from convline.errors import format_names
from convline.names import normalize_name
from convline.storage.filesystem import IMAGE_SUFFIXES, DirectoryTree

_EXTERNAL_PATH_PREFIX = re.compile(r"/|~/|\.\./|[A-Za-z]:/")
_LABEL_STUDIO_PREFIX = re.compile(r"^[0-9a-f]{8}-")  # prepended to the name of an uploaded file
_MAX_SCANNED_MATCHES = 16


class ImageLocator:
    """Finds the file that a path cell refers to. Its lookup tables are built on first use.

    In all methods, `directory` is the directory of the table within the source. With `is_fuzzy`,
    only the file name must match: the directories, the extension and an enclosing URL may differ.
    """

    def __init__(self, files: SourceFiles, settings: DataSettings) -> None:
        self.files = files
        self.settings = settings
        self._skipped_paths = files.masks | files.excluded
        self._get_tail_index = cache(self._build_tail_index)

    @cached_property
    def _paths(self) -> set[str]:
        return {*self.files.images, *self._skipped_paths}

    @cached_property
    def _is_test_directory(self) -> dict[str, bool]:
        """Whether each directory that directly contains images, except the root, is for testing."""
        directories = set(map(get_directory, self._paths)) - {""}
        return {name: "test" in map(infer_split, name.split("/")) for name in directories}

    def has_match(self, cell: str, directory: str) -> bool:
        """Return whether `cell` matches any image, strictly or fuzzily."""
        return bool(cell) and any(
            self.find_matches(cell, directory, is_fuzzy) for is_fuzzy in (False, True)
        )

    def find_image(
        self, cell: str, directory: str, is_fuzzy: bool, hints: Sequence[str]
    ) -> str | None:
        """Return the image that `cell` refers to, or None. Raise if several match equally well.

        `hints` are directory names to prefer, in order. The first is the split of the row.
        """
        matches = self.find_matches(cell, directory, is_fuzzy, hints)
        # If the file for a bare name is missing, one of that name elsewhere must not replace it.
        if "/" not in cell and "\\" not in cell:
            if directory in self._is_test_directory:
                matches = [path for path in matches if path.startswith(f"{directory}/")]
            elif hints[0] == "train":
                matches = [
                    path for path in matches if not self._is_test_directory.get(get_directory(path))
                ]
        if len(matches) > 1:
            matches = [path for path in matches if path not in self._skipped_paths] or matches[:1]
            matches = [path for path in matches if path.startswith(f"{directory}/")] or matches
            for hint in filter(None, hints):
                matches = [path for path in matches if _is_inside(path, hint)] or matches
        if len(matches) > 1:
            raise self._build_ambiguity_error(cell, sorted(matches))
        return matches[0] if matches else None

    def find_matches(
        self, cell: str, directory: str, is_fuzzy: bool, hints: Sequence[str] = ()
    ) -> list[str]:
        """Return every image that `cell` may refer to. The cheapest lookups are tried first."""
        path = f"{directory}/{cell}" if directory else cell
        if path in self._paths:
            return [path]
        if "/" not in cell:  # an id, the most common case
            matches = self._get_tail_index(1).get(normalize_name(cell), [])
            if len(matches) == 1:
                return matches
        cell = posixpath.normpath(cell.replace("\\", "/"))
        path = posixpath.normpath(posixpath.join(directory, cell))
        if path in self._paths:
            return [path]
        if is_fuzzy:
            return self._match_file_name(cell)
        if not _EXTERNAL_PATH_PREFIX.match(cell):
            return [cell] if cell in self._paths else self._match_partial_path(cell, hints)
        if self.settings.images is not None:  # `data.images` overrides the location in the cell
            return self._match_external_path(cell) or self._match_on_disk(path)
        return self._match_on_disk(path) or self._match_external_path(cell)

    def _match_partial_path(self, cell: str, hints: Sequence[str]) -> list[str]:
        """Return the images whose path ends in `cell`, with or without the extension."""
        query = normalize_name(cell)
        depth = 2 if "/" in query else 1
        paths = self._find_by_tail(query, depth)
        if depth == 1 and len(paths) > _MAX_SCANNED_MATCHES:  # the numbering restarts in each class
            hinted = (self._find_by_tail(f"{normalize_name(hint)}/{query}", 2) for hint in hints)
            paths = next(filter(None, hinted), paths)
        return [
            path
            for path in paths
            if any(f"/{variant}".endswith(f"/{query}") for variant in _get_variants(path))
        ]

    def _match_external_path(self, cell: str) -> list[str]:
        """Return the images whose path is a suffix of `cell`, a path from another machine."""
        names, query = cell.split("/"), normalize_name(cell)
        tails = ("/".join(names[start:]) for start in range(1, len(names)))
        return [tail for tail in tails if tail in self._paths][:1] or [
            path
            for path in self._find_by_tail(query, 1)
            if any(query.endswith(f"/{variant}") for variant in _get_variants(path))
        ]

    def _match_file_name(self, cell: str) -> list[str]:
        """Return the images with the file name in `cell`, which may be a URL or a DICOM name."""
        # Label Studio serves a local file as `?d=path`. Any other query string is dropped.
        query = normalize_name(unquote(re.sub(r"\?(?!d=).*", "", cell).replace("?d=", "")))
        query = re.sub(r"\.(dcm|dicom|0)$", "", query)
        return (
            ("/" in query and self._find_by_tail(query, 2))
            or self._find_by_tail(query, 1)
            or self._get_tail_index(1).get(_LABEL_STUDIO_PREFIX.sub("", _get_tail(query, 1)), [])
        )

    def _match_on_disk(self, path: str) -> list[str]:
        """Return `path` relative to the source if it is an existing file, even one outside it."""
        tree = self.files.tree
        file_path = tree.path / os.path.expanduser(path)
        if not (isinstance(tree, DirectoryTree) and os.path.isfile(file_path)):
            return []
        if file_path.drive != tree.path.drive:
            return [file_path.as_posix()]  # no relative path leads to another drive
        relative_path = Path(os.path.relpath(file_path, tree.path)).as_posix()
        if relative_path in self._paths:
            return [relative_path]
        return [Path(os.path.relpath(file_path, tree.path.resolve())).as_posix()]

    def _find_by_tail(self, query: str, depth: int) -> list[str]:
        return self._get_tail_index(depth).get(_get_tail(query, depth), [])

    def _build_tail_index(self, depth: int) -> dict[str, list[str]]:
        """Return the images by their last `depth` path components, normalized."""
        paths_by_tail = defaultdict(list)
        for path in self._paths:
            paths_by_tail[_get_tail(normalize_name(path), depth)].append(path)
        return paths_by_tail

    def _build_ambiguity_error(self, cell: str, matches: list[str]) -> AmbiguousSourceError:
        """Return an error that offers to keep one of the subtrees in which `matches` diverge."""
        common_path = posixpath.commonpath(matches)
        depth = common_path.count("/") + 1 if common_path else 0
        subtrees = {path: "/".join(path.split("/")[: depth + 1]) for path in matches}
        choices = {
            f"Use '{subtree}'": format_exclude_override(
                sorted({*subtrees.values()} - {subtree}), self.settings
            )
            for path, subtree in subtrees.items()
            if subtree != path and len(matches) <= 4
        }
        return AmbiguousSourceError(
            f"'{cell}' in the label table matches several files: {format_names(matches)}. Write "
            "the full path, or remove the other files with data.exclude.",
            choices,
        )


def _remove_image_suffix(path: str) -> str:
    return path.rpartition(".")[0] if path.endswith(IMAGE_SUFFIXES) else path


def _get_tail(path: str, depth: int) -> str:
    """Return the last `depth` components of `path`, without an image extension."""
    return "/".join(_remove_image_suffix(path).rsplit("/", depth)[-depth:])


def _get_variants(path: str) -> tuple[str, str]:
    """Return the normalized `path` with and without its extension."""
    return normalize_name(path), _remove_image_suffix(normalize_name(path))


def _is_inside(path: str, hint: str) -> bool:
    """Return whether a directory above `path` has the name or the split `hint`."""
    return any(
        normalize_name(hint) in (normalize_name(name), parse_name(name).split)
        for name in path.split("/")[:-1]
    )
