"""Scanning a project's images without decoding them: labels, corrections and validation."""

import os
import shutil
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path

from convline.config.settings import ProjectSettings
from convline.data.classes import validate_trainable
from convline.data.corrections import Correction, CorrectionsFile, escape_surrogates
from convline.data.manifest import ImageRecord, Manifest, SourceRow, fill_digests
from convline.data.relabel import apply_corrections, match_corrections, validate_matches
from convline.data.settings import DEFAULT_HOLDOUT_FRACTION, DataSettings
from convline.data.sources.patterns import capture_groups
from convline.data.sources.source import Source
from convline.errors import UsageError
from convline.labels import Label
from convline.models.settings import LayersSettings, infer_shapes
from convline.project.paths import ProjectPaths
from convline.project.sources import attach_unlabelled, open_project_source
from convline.storage.files import hash_values
from convline.storage.filesystem import UNLABELLED_PREFIX, FileTree, TreeWithUnlabelled


@dataclass(frozen=True)
class SourceScan:
    """The images of a project, with their digests, after corrections."""

    manifest: Manifest
    tree: FileTree  # includes the files of `data.unlabelled`
    files_fingerprint: str  # of all images, labelled or not, before corrections
    unlabelled: list[ImageRecord]
    completed_corrections: dict[Correction, Correction]  # adds the digest to each row without one


def scan_source(project: ProjectPaths, settings: ProjectSettings) -> tuple[Manifest, FileTree]:
    """Return the validated manifest and its files.

    Digests are computed only if there are corrections, which identify images by content.
    """
    if open_corrections(project).read_rows():
        scan = scan_with_digests(project, settings)
        return scan.manifest, scan.tree
    source = open_project_source(project, settings.data)
    return _validate_manifest(source.build_manifest(), settings), attach_unlabelled(project, source)


def scan_with_digests(project: ProjectPaths, settings: ProjectSettings) -> SourceScan:
    """Return every image with its digest and its corrected label."""
    source = open_project_source(project, settings.data)
    tree = attach_unlabelled(project, source)
    corrections = open_corrections(project).read_rows()
    manifest = source.build_manifest()
    fill_digests(manifest.records, tree, project.get_digest_cache_path(tree.path))
    unlabelled = []
    roots_by_prefix = {"": tree.original_path}
    if isinstance(tree, TreeWithUnlabelled):
        roots_by_prefix[UNLABELLED_PREFIX] = tree.unlabelled.original_path
        unlabelled = _scan_unlabelled(project, source, manifest, tree.unlabelled)
    fingerprint = hash_values(manifest.fingerprint, Manifest([], unlabelled, [], None).fingerprint)

    matches = []
    if corrections:
        list_candidates = partial(_list_candidate_paths, project.workspace, roots_by_prefix)
        records = [*manifest.records, *unlabelled]
        matches = match_corrections(corrections, records, list_candidates)
        if not all(match.copies for match in matches):  # the source may have unlabelled images too
            labelled_paths = {record.path for record in manifest.records}
            other_paths = [path for path in source.tree.list_files() if path not in labelled_paths]
            records += _build_unlabelled_records(
                project, other_paths, source.tree, source.settings, manifest.unlabelled_rows
            )
            matches = match_corrections(corrections, records, list_candidates)
        validate_matches(matches, records)
        manifest = apply_corrections(manifest, matches, source.settings.classes)
    if unlabelled:
        decided_records = chain(manifest.records, *(match.copies for match in matches))
        decided_digests = {record.digest for record in decided_records}
        unlabelled = [
            record
            for record in unlabelled
            if record.digest and record.digest not in decided_digests
        ]
    completed_corrections = {
        correction: correction._replace(path=escape_surrogates(record.path), digest=record.digest)
        for correction, (matched_row, record, _) in zip(corrections, matches, strict=True)
        if record and not matched_row.digest
    }
    manifest = _validate_manifest(manifest, settings)
    return SourceScan(manifest, tree, fingerprint, unlabelled, completed_corrections)


def open_corrections(project: ProjectPaths) -> CorrectionsFile:
    """Open `corrections.csv`, copying it into a queued experiment if git does not track it."""
    workspace_path = project.workspace / "corrections.csv"
    if not project.corrections.exists() and workspace_path.exists():
        shutil.copyfile(workspace_path, project.corrections)
    return CorrectionsFile(project.corrections, project.corrections_lock)


def save_completed_corrections(
    project: ProjectPaths, completed_corrections: dict[Correction, Correction]
) -> None:
    """Add digests to the rows that the user wrote, so that they still match a renamed image."""
    if completed_corrections and not project.is_queued_experiment:
        # A spreadsheet program may have locked the file.
        with suppress(PermissionError), open_corrections(project).edit_rows() as rows:
            rows[:] = [completed_corrections.get(row, row) for row in rows]


def _validate_manifest(manifest: Manifest, settings: ProjectSettings) -> Manifest:
    """Validate `settings` against `manifest`, and return it with any input size that they fix."""
    validate_trainable(manifest, settings.data)
    _validate_split_fractions(manifest, settings.data)
    settings.evaluate.validate_for_classes(manifest.classes, manifest.is_multi_label)
    size = None if settings.data.size == "auto" else settings.data.size
    size = (size, size) if isinstance(size, int) else size
    if isinstance(settings.model, LayersSettings):
        size = size or (settings.model.default_size, settings.model.default_size)
        infer_shapes(settings.model.layers, size, len(manifest.classes))
    return replace(manifest, size=size)


def _validate_split_fractions(manifest: Manifest, settings: DataSettings) -> None:
    for split_name, fraction in settings.split_shares:
        is_default = fraction == DEFAULT_HOLDOUT_FRACTION
        if not is_default and any(record.split == split_name for record in manifest.records):
            raise UsageError(
                f"data.split_shares.{split_name}={fraction} has no effect, since the source "
                "defines that split. To create new splits, set data.keep_splits=false."
            )


def _scan_unlabelled(
    project: ProjectPaths, source: Source, manifest: Manifest, tree: FileTree
) -> list[ImageRecord]:
    """Return a record for each image in `tree`, which is that of `data.unlabelled`."""
    paths = list(tree.list_files())
    prefix = source.unlabelled_prefix  # of those paths in the source
    if prefix is not None:
        excluded_paths = manifest.excluded_paths
        paths = [path for path in paths if prefix + path not in excluded_paths]
    else:
        try:
            prefix = Path(os.path.relpath(tree.path, source.tree.path.resolve())).as_posix() + "/"
        except ValueError:  # on another Windows drive, for which a table has absolute paths
            prefix = tree.path.as_posix() + "/"
    table_rows = {
        path.removeprefix(prefix): row
        for path, row in manifest.unlabelled_rows.items()
        if path.startswith(prefix)
    }
    records = _build_unlabelled_records(project, paths, tree, source.settings, table_rows)
    return [record._replace(path=UNLABELLED_PREFIX + record.path) for record in records]


def _build_unlabelled_records(
    project: ProjectPaths,
    paths: list[str],
    tree: FileTree,
    settings: DataSettings,
    table_rows: dict[str, SourceRow],
) -> list[ImageRecord]:
    """Return records with the split and group from `table_rows` or `data.group_pattern`."""
    pattern = None if settings.group_pattern == "auto" else settings.group_pattern
    records = []
    for path in filter(tree.is_image, paths):
        row = table_rows.get(path, SourceRow("", ""))
        group = capture_groups(pattern, path) if pattern else row.group
        records.append(ImageRecord(path, Label(), row.split, group))
    fill_digests(records, tree, project.get_digest_cache_path(tree.path).with_suffix(".unlabelled"))
    return records


def _list_candidate_paths(
    workspace: Path, roots_by_prefix: dict[str, Path], correction_path: str
) -> list[str]:
    """Return the manifest paths that a path in `corrections.csv` may refer to.

    It may be relative to the source, to `data.unlabelled` or to the project, or be absolute.
    """
    posix_path = correction_path.replace("\\", "/").strip()
    absolute_path = os.path.abspath(os.path.join(workspace, os.path.expanduser(posix_path)))
    candidates = [correction_path]
    candidates += (prefix + posix_path.removeprefix("./") for prefix in roots_by_prefix)
    for prefix, root in roots_by_prefix.items():
        root_prefix = os.path.join(os.path.abspath(root), "")
        if absolute_path.startswith(root_prefix):
            candidates.append(prefix + absolute_path.removeprefix(root_prefix).replace(os.sep, "/"))
    return candidates
