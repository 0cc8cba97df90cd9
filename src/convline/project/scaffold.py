"""Creating a project: its files, its git repository and its DVC configuration."""

import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from convline.config.compose import resolve_params
from convline.config.overrides import expand_sections, write_overrides
from convline.config.params import create_yaml_editor, get_template_directory
from convline.config.settings import validate_params
from convline.console import log_info
from convline.data.corrections import CORRECTION_COLUMNS
from convline.errors import ConvlineError, UsageError, format_names
from convline.project import git
from convline.project.image_versions import VersionedImages, open_dvc_repository
from convline.project.paths import ProjectPaths
from convline.project.scan import scan_source
from convline.project.sources import copy_source, get_copy_destination
from convline.storage.files import (
    add_ignore_patterns,
    append_missing_lines,
    copy_file,
    make_absolute,
    write_csv,
    write_text,
)

PATH_KEYS = ("data.source", "data.unlabelled", "model.weights")
_SAMPLE_FILES = ("data/fashion_sample.zip", "data/README.md")
_RESERVED_PATHS = ("conf", "dvc.yaml", "dvc.lock", "params.yaml", "work", "outputs")
_DRAFT_PREFIX = ".convline-init-"


def create_project(
    directory: str | Path, data: str | Path | None, overrides: Mapping[str, Any], copy: bool
) -> None:
    """Create a project in `directory` for the image source `data`, which `copy` copies into it.

    The project is built in a temporary subdirectory and then moved, so a failure leaves no files.
    """
    root = make_absolute(directory)
    identity = {f"tracking.{key}": value for key, value in create_identity(root.name).items()}
    overrides = identity | _resolve_path_overrides(overrides, data)
    source = Path(overrides["data.source"]) if overrides.get("data.source") else None
    if not shutil.which("git"):
        raise ConvlineError("DVC requires git, which is not installed.")
    if copy and (source is None or overrides["data"] != "folder"):
        raise UsageError("--copy requires --data, with a directory, an archive or a label table.")
    if source and source.is_dir() and root.is_relative_to(source):
        raise UsageError(f"The project {root} cannot be inside data.source, {source}.")
    copy_destination = get_copy_destination(source) if copy and source else None
    sample_files = _SAMPLE_FILES if overrides.get("data", "sample") == "sample" else ()
    new_paths = [*_RESERVED_PATHS, *sample_files]
    if copy_destination:
        new_paths.append(f"{copy_destination}.dvc")
    if copy_destination and source != root / copy_destination:
        new_paths.append(copy_destination)
    _validate_destination(directory, new_paths)

    with ExitStack() as rollback:
        _create_directories(root, rollback)
        existing_repository = git.query_git(root, "rev-parse", "--show-toplevel")
        with _create_draft(root) as draft:
            template = get_template_directory()
            shutil.copytree(template / "conf", draft.conf_directory, copy_function=shutil.copyfile)
            for name in ("dvc.yaml", *sample_files):
                copy_file(template / name, draft.root / name)
            image_names = _write_settings(draft, root, overrides, copy)
            # The file is created so that git tracks it from the start.
            if not os.path.lexists(root / "corrections.csv"):
                write_csv(draft.corrections, CORRECTION_COLUMNS[:2], [])
            _initialize_draft(draft, root, image_names, should_commit=not existing_repository)
            if existing_repository:
                _remove_path(draft.root / ".git")
            _install_draft(draft.root, root, image_names, rollback)
        git.update_experiment_identity(root)
        rollback.pop_all()
    if existing_repository:
        log_info(f"Using the git repository at {existing_repository}. Nothing was committed.")


def create_identity(directory_name: str) -> dict[str, str]:
    """Return the `tracking` settings that name a new project in MLflow."""
    name = directory_name.replace(":", "-")[:200] or "project"  # as MLflow's registry requires
    return {"project_name": name, "project_id": secrets.token_hex(4)}


def make_portable(path: Path, root: Path) -> str:
    """Return `path` relative to the project at `root` if they share a repository, else as it is."""
    repository = git.query_git(root, "rev-parse", "--show-toplevel") or root.resolve()
    if path.is_relative_to(root):
        return path.relative_to(root).as_posix()
    # A link in the repository stays in the path, unless the repository itself is behind one.
    for parent in reversed(path.parents):
        resolved_path = parent.resolve() / path.relative_to(parent)
        if resolved_path.is_relative_to(repository):
            return Path(os.path.relpath(resolved_path, root.resolve())).as_posix()
    return path.as_posix()


def _resolve_path_overrides(
    overrides: Mapping[str, Any], data: str | Path | None
) -> dict[str, Any]:
    """Return `overrides` with `data` as `data.source`, and with absolute paths.

    The user's paths are relative to the working directory, and those in `conf/` to the project.
    """
    resolved = expand_sections(overrides)
    if data is not None:
        resolved["data.source"] = data
    for key in PATH_KEYS:
        if resolved.get(key):
            resolved[key] = make_absolute(resolved[key]).as_posix()
    if "data.source" in resolved:
        resolved.setdefault("data", "folder")
    return resolved


def _validate_destination(directory: str | Path, new_paths: list[str]) -> None:
    """Raise `UsageError` if creating `new_paths` in `directory` would overwrite anything."""
    root = make_absolute(directory)
    if root.is_file():
        raise UsageError(f"{root} is a file, not a directory.")
    if ProjectPaths.from_root(root).is_project:
        raise UsageError(
            f"{root} is already a project, and init never overwrites anything. Edit its conf/ and "
            f"run `dvc repro` there, or open it in Python with Project({str(directory)!r})."
        )
    existing_paths = [path for path in new_paths if os.path.lexists(root / path)]
    if existing_paths:
        raise UsageError(
            f"{root} already has {format_names(existing_paths)}, and init never overwrites "
            "anything."
        )


def _create_directories(root: Path, rollback: ExitStack) -> None:
    """Create `root` and its missing parents, which `rollback` removes if they are empty."""

    def remove_directory(path: Path) -> None:
        with suppress(OSError):
            path.rmdir()

    for path in (*reversed(root.parents), root):
        if not path.exists():
            rollback.callback(remove_directory, path)
            path.mkdir()


@contextmanager
def _create_draft(root: Path) -> Iterator[ProjectPaths]:
    """Yield an empty temporary project in `root`, after removing any that a killed process left."""
    for path in root.glob(f"{_DRAFT_PREFIX}*"):
        _remove_path(path)
    with tempfile.TemporaryDirectory(prefix=_DRAFT_PREFIX, dir=root) as directory:
        yield ProjectPaths(Path(directory).resolve(), Path(directory).resolve())


def _write_settings(
    draft: ProjectPaths, root: Path, overrides: dict[str, Any], copy: bool
) -> list[str]:
    """Validate and write the settings, and return the paths of the images that `copy` copies."""
    write_overrides(draft.conf_directory, overrides)
    settings = validate_params(resolve_params(draft.conf_directory, draft.params_file).params)
    path_overrides = {
        key: make_portable(Path(overrides[key]), root) for key in PATH_KEYS if overrides.get(key)
    }
    image_names = []
    if overrides.get("data.source") and not settings.data.dataset:
        manifest, _ = scan_source(draft, settings)
        for note in manifest.notes:
            log_info(note)
        log_info(f"Found {len(manifest.records):,} images in {len(manifest.classes)} classes.")
        if copy:
            path_overrides |= copy_source(draft, settings.data, root)
            image_names.append(get_copy_destination(Path(overrides["data.source"])))
        else:
            log_info(
                "The images are read in place, and are not versioned. --copy would version them."
            )
    if image_names and settings.data.unlabelled:
        unlabelled_name = path_overrides["data.unlabelled"]
        if not Path(unlabelled_name).is_relative_to(image_names[0]):
            image_names.append(unlabelled_name)
        log_info(f"data.unlabelled is now {root / unlabelled_name}. Add new images there.")
    write_overrides(draft.conf_directory, path_overrides)
    write_text(draft.params_file, resolve_params(draft.conf_directory, draft.params_file).to_yaml())
    shutil.rmtree(draft.cache_directory)  # filled by scanning the source
    return image_names


def _initialize_draft(
    draft: ProjectPaths, root: Path, image_names: list[str], should_commit: bool
) -> None:
    """Set up git and DVC in `draft`, and version its images, or those already in `root`."""
    git.run_git(draft.root, "init", "--quiet")
    _configure_dvc(draft.root, should_create=True)
    _ignore_outputs(draft)
    for name in image_names:
        source = draft.root / name if (draft.root / name).exists() else root / name
        VersionedImages(draft, draft.root / f"{name}.dvc").create(source)
    if should_commit:
        options = [f"{key}={value}" for key, value in git.get_missing_identity(draft.root).items()]
        git.run_git(draft.root, "add", "--all")
        git.run_git(
            draft.root,
            *(argument for option in options for argument in ("-c", option)),
            *("commit", "--quiet", "--message", "Start a convline project"),
        )


def _ignore_outputs(draft: ProjectPaths) -> None:
    """Make git ignore the stages' outputs. DVC does not when it applies a queued experiment."""
    for stage in create_yaml_editor().load(draft.root / "dvc.yaml")["stages"].values():
        for output in (*stage["outs"], *stage.get("metrics", ())):
            path = draft.root / (output if isinstance(output, str) else next(iter(output)))
            if path != draft.params_file:
                add_ignore_patterns(path.parent, path.name)


def _configure_dvc(root: Path, should_create: bool = False) -> None:
    with (
        open_dvc_repository(root, should_create=should_create) as repo,
        repo.config.edit() as config,
    ):
        config["core"].update(analytics="false", check_update="false")
        config["hydra"].update(enabled="true")


def _install_draft(draft: Path, root: Path, image_names: list[str], rollback: ExitStack) -> None:
    """Move the files of `draft` into `root`. A DVC repository that `root` already has is kept."""
    has_dvc = (root / ".dvc").exists()
    if has_dvc:
        _remove_path(draft / ".dvc")
    _move_entries(draft, root, rollback)
    if has_dvc:
        _restore_on_rollback(root / ".dvc/config", rollback)
        _configure_dvc(root)
        for name in image_names:  # into the existing cache
            VersionedImages(ProjectPaths(root, root), root / f"{name}.dvc").commit_mirror()


def _move_entries(source: Path, target: Path, rollback: ExitStack) -> None:
    """Merge the directory `source` into `target`, whose files are kept. `rollback` undoes it."""
    for path in sorted(source.iterdir()):
        target_path = target / path.name
        if not os.path.lexists(target_path):
            rollback.callback(_remove_path, target_path)
            shutil.move(path, target_path)
        elif path.is_dir():
            _move_entries(path, target_path, rollback)
        elif path.name == ".gitignore":
            _restore_on_rollback(target_path, rollback)
            append_missing_lines(target_path, path.read_bytes().splitlines())


def _restore_on_rollback(path: Path, rollback: ExitStack) -> None:
    def restore_content(content: bytes) -> None:
        if path.read_bytes() != content:
            path.write_bytes(content)

    if path.exists():
        rollback.callback(restore_content, path.read_bytes())


def _remove_path(path: Path) -> None:
    """Remove a file or a directory. Unlike `rmtree`, this removes read-only files on Windows."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, onexc=_remove_read_only)
    else:
        path.unlink(missing_ok=True)


def _remove_read_only(remove: Any, path: str, _: BaseException) -> None:
    os.chmod(path, 0o700)
    remove(path)
