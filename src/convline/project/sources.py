"""Opening a project's original images, and copying them into the project."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from convline.data.settings import DataSettings
from convline.data.sources.archives import is_archive, open_image_tree
from convline.data.sources.builtin import build_builtin_dataset
from convline.data.sources.source import Source, open_source
from convline.errors import UsageError
from convline.project.paths import ProjectPaths, StageSettings
from convline.storage.files import copy_file
from convline.storage.filesystem import DirectoryTree, FileTree, TreeWithUnlabelled, open_tree


class _SourceSettings(StageSettings):
    data: DataSettings


def open_project_source(project: ProjectPaths, settings: DataSettings) -> Source:
    """Open `data.source`, or the built-in data set `data.dataset`."""
    path = project.resolve_path(settings.source)
    if settings.dataset:
        cache = project.get_cache("datasets", build_builtin_dataset)
        tree = open_tree(build_builtin_dataset(settings.dataset, path, cache))
        return Source(tree, None, settings)
    if path.is_dir() and project.workspace.resolve().is_relative_to(path.resolve()):
        raise UsageError(
            f"data.source ({path}) contains the project, whose directories would be read as "
            "classes. Keep the project beside the images, or the images in a subdirectory of it."
        )
    source = open_source(path, settings, project.get_cache("archives", open_image_tree))
    if settings.unlabelled:
        source_root = source.tree.path.resolve()
        unlabelled_path = project.resolve_path(settings.unlabelled).resolve()
        if unlabelled_path.is_relative_to(source_root):
            prefix = "".join(f"{part}/" for part in unlabelled_path.relative_to(source_root).parts)
            return replace(source, unlabelled_prefix=prefix)
    return source


def attach_unlabelled(project: ProjectPaths, source: Source) -> FileTree:
    """Return a tree of the files in `source` and, if it is set, in `data.unlabelled`."""
    if not source.settings.unlabelled:
        return source.tree
    path = project.resolve_path(source.settings.unlabelled)
    if not (path.is_dir() or (path.is_file() and is_archive(path))):
        raise UsageError(f"data.unlabelled must be a directory, or a zip or tar archive: {path}")
    if project.workspace.resolve().is_relative_to(path.resolve()):
        raise UsageError(f"data.unlabelled ({path}) contains the project. Use another directory.")
    cache = project.get_cache("unlabelled-archives", open_image_tree)
    return TreeWithUnlabelled(source.tree, open_image_tree(path, None, cache))


def open_project_tree(project: ProjectPaths) -> FileTree:
    """Return a tree of the labelled and unlabelled images that `params.yaml` specifies."""
    settings = project.load_settings(_SourceSettings).data
    return attach_unlabelled(project, open_project_source(project, settings))


def get_copy_destination(source: Path) -> str:
    """Return the project-relative path for a copy of `source`. A table gets a directory."""
    is_table = source.is_file() and not is_archive(source)
    return f"data/{source.stem if is_table else source.name}"


def copy_source(project: ProjectPaths, settings: DataSettings, root: Path) -> dict[str, Any]:
    """Copy all images into `project`, and return the overrides that refer to them.

    `project` is a draft that will be moved to `root`. Images that are already there are not copied.
    """
    source = open_project_source(project, settings)
    source_path = project.resolve_path(settings.source)
    if not settings.unlabelled:
        return _copy_labelled(source, source_path, project.root, root)
    labelled_destination = get_copy_destination(source_path)
    unlabelled_path = project.resolve_path(settings.unlabelled)
    if source.unlabelled_prefix is not None and isinstance(source.tree, DirectoryTree):
        destination = f"{labelled_destination}/{source.unlabelled_prefix}".rstrip("/")
    else:
        destination = f"data/{unlabelled_path.name}"
        if get_copy_destination(unlabelled_path) == labelled_destination:
            destination = f"data/unlabelled_{unlabelled_path.name}"
        if os.path.lexists(root / destination) and root / destination != unlabelled_path:
            raise UsageError(
                f"{root} already has '{destination}', and init never overwrites anything."
            )
    overrides = _copy_labelled(source, source_path, project.root, root)
    if root / destination != unlabelled_path:
        _copy_missing_files(unlabelled_path, project.root / destination)
    return overrides | {"data.unlabelled": destination}


def _copy_missing_files(source: Path, destination: Path) -> None:
    """Copy an archive, or a directory without its hidden files, and overwrite nothing."""
    if source.is_dir():
        destination.mkdir(parents=True, exist_ok=True)
    for name in open_tree(source).list_files() if source.is_dir() else [""]:
        if (source / name).is_file() and not (destination / name).exists():  # skips broken links
            copy_file(source / name, destination / name)


def _copy_labelled(source: Source, source_path: Path, draft: Path, root: Path) -> dict[str, Any]:
    """Copy `source` into the directory `draft`, and return the overrides that refer to the copy."""
    destination = get_copy_destination(source_path)
    if source.table is None:
        if source_path != root / destination:
            _copy_missing_files(source_path, draft / destination)
        return {"data.source": destination}
    extra_tables = [] if source.settings.tables == "auto" else source.settings.tables
    for table_path in (source_path, *(source_path.parent / name for name in extra_tables)):
        copy_file(table_path, draft / destination / table_path.name)
    overrides: dict[str, Any] = {
        "data.source": f"{destination}/{source_path.name}",
        "data.images": _copy_table_images(source, draft / destination),
    }
    if extra_tables:
        overrides["data.tables"] = [Path(name).name for name in extra_tables]
    return overrides


def _copy_table_images(source: Source, destination: Path) -> str:
    """Copy the images that a table lists, from any directory, and return `data.images`."""
    tree = source.tree
    if not isinstance(tree, DirectoryTree):
        copy_file(tree.original_path, destination / tree.original_path.name)
        return tree.original_path.name
    index = source.build_index()
    skipped = [
        f for f in index.findings if f.kind in ("no_label", "label_tie", "no_split", "excluded")
    ]
    names = [*(record.path for record in index.records), *(finding.path for finding in skipped)]
    common_root = tree.path.resolve()
    paths = [Path(os.path.normpath(common_root / name)) for name in names]
    if not all(path.is_relative_to(common_root) for path in paths):
        common_root = Path(os.path.commonpath([path.parent for path in paths]))
    for path in filter(Path.is_file, paths):
        copy_file(path, destination / path.relative_to(common_root))
    return "."
