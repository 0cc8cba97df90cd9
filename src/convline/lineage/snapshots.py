"""Recording the exact inputs of a run: its images in DVC, and its settings and code in git."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from ruamel.yaml import YAML

from convline.config.params import list_conf_files
from convline.console import log_info
from convline.project import git
from convline.project.image_versions import find_versioned_images
from convline.project.paths import ProjectPaths
from convline.project.stage_inputs import list_project_sources
from convline.tracking.store import COMMIT_TAG, DIRTY_TAG, SNAPSHOT_TAG

_PROJECT_FILES = (
    *("dvc.yaml", "dvc.lock", "params.yaml", "corrections.csv", ".dvcignore"),
    *(".gitignore", "outputs/.gitignore", "work/.gitignore", ".dvc/.gitignore"),
)
# Identifies snapshot commits, also those of earlier releases.
_SNAPSHOT_SUBJECT = "Keep the project as it was at the end of a run"


def check_out_images(project: ProjectPaths, source: str) -> None:
    """Prepare the images that this run reads for `source`, if DVC versions them."""
    images = find_versioned_images(project, source)
    if images is None:
        return
    if project.is_queued_experiment:
        if not project.resolve_path(source).exists():  # DVC omits it if given a target stage
            images.check_out()
        original = find_versioned_images(ProjectPaths(project.workspace, project.workspace), source)
        if images.is_mirrored and original and original.is_mirrored:
            original.follow_head()
            if not original.is_pinned:
                images.record_queued_version(original)
        return
    if images.convert_to_mirror():
        log_info(f"{images.name}.dvc now tracks a copy, so that DVC cannot delete your images.")
    if images.is_mirrored:
        images.follow_head()
    if images.is_pinned:
        images.check_out()
        log_info(
            f"HEAD is detached, so this run reads the images of that commit, and not those in "
            f"{images.name}. `git switch --create NAME` continues from here, with both merged."
        )


def commit_images(project: ProjectPaths, source: str, images_fingerprint: str) -> None:
    """Record a new version of `source` if DVC versions it and its images have changed.

    Making them a stage's dependency would also record them, but DVC would traverse them three
    times a run.
    """
    images = find_versioned_images(project, source)
    if images and images.is_mirrored and not (project.is_queued_experiment or images.is_pinned):
        images.record_version(images.path, images_fingerprint)


def create_git_tags(project: ProjectPaths, model_digest: str) -> dict[str, str]:
    """Return the MLflow tags for a model's commit, creating its snapshot if it has none.

    Users commit after a run, so HEAD alone would identify the inputs of the previous model.
    """
    run_git = partial(git.run_git, project.workspace)
    with suppress(git.GitError, OSError):  # no git, or no commit yet
        head = run_git("rev-parse", os.environ.get("DVC_EXP_BASELINE_REV", "HEAD"))
        ref = f"refs/convline/{model_digest}"
        snapshot = run_git("for-each-ref", "--format=%(objectname)", ref)
        if not snapshot:
            snapshot = _create_snapshot(project, head)
            run_git("update-ref", ref, snapshot)
        parent, _, subject = run_git("log", "-1", "--format=%P:%s", snapshot).partition(":")
        is_dirty = subject == _SNAPSHOT_SUBJECT
        return {
            COMMIT_TAG: parent if is_dirty else snapshot,
            DIRTY_TAG: str(is_dirty).lower(),
            SNAPSHOT_TAG: snapshot,
        }
    return {}


def _create_snapshot(project: ProjectPaths, head: str) -> str:
    """Return a commit of `head` with the files that the run used, or `head` if it has them.

    It uses a temporary index, so the user's branch and index are not modified.
    """
    locations = git.run_git(project.workspace, "rev-parse", "--absolute-git-dir", "--show-prefix")
    git_directory, _, project_prefix = locations.partition("\n")
    work_tree = [project.root, *project.root.parents][len(Path(project_prefix).parts)]
    with tempfile.TemporaryDirectory() as temporary_directory:
        environment = {
            "GIT_DIR": git_directory,
            "GIT_WORK_TREE": str(work_tree),
            # A copy has the status of each file, so git reads only those that have changed.
            "GIT_INDEX_FILE": shutil.copy2(Path(git_directory, "index"), temporary_directory),
            "GIT_LITERAL_PATHSPECS": "1",
            **{f"GIT_{role}_NAME": "convline" for role in ("AUTHOR", "COMMITTER")},
            **{f"GIT_{role}_EMAIL": "convline@localhost" for role in ("AUTHOR", "COMMITTER")},
        }
        run_git = partial(git.run_git, work_tree, environment=environment)

        def list_files(option: str, paths: Iterable[Path]) -> str:
            normalized_paths = (Path(os.path.normpath(path)) for path in paths)
            pathspecs = [str(path) for path in normalized_paths if path.is_relative_to(work_tree)]
            return run_git("ls-files", "-z", option, "--exclude-standard", "--", *pathspecs)

        run_git("read-tree", "--reset", head)
        used_files, used_if_tracked = _list_used_paths(project)
        # The run reads no remote from DVC's configuration, so it is taken only if `head` has none.
        names = list_files("--others", [*used_files, project.root / ".dvc/config"])
        names += list_files("--modified", [*used_files, *used_if_tracked])
        names += list_files("--deleted", [project.conf_directory])
        run_git("update-index", "--add", "--remove", "-z", "--stdin", stdin=names)
        tree = run_git("write-tree")
        if tree == run_git("rev-parse", f"{head}^{{tree}}"):
            return head
        return run_git("commit-tree", "--no-gpg-sign", "-p", head, "-m", _SNAPSHOT_SUBJECT, tree)


def _list_used_paths(project: ProjectPaths) -> tuple[list[Path], list[Path]]:
    """Return the files that the run used, and the paths of which only tracked files are taken.

    The latter hold images and weights, which git gets only if the user has committed them.
    """
    params = project.load_params()
    data_params = params["data"]
    locations = [
        data_params["source"],
        data_params.get("unlabelled"),
        params["model"].get("weights"),
    ]
    if data_params.get("images"):
        locations.append(str(Path(data_params["source"]).parent / data_params["images"]))
    dependencies = list(_iter_dependencies(project))
    used_files = [
        *(project.root / name for name in _PROJECT_FILES),
        *(project.root / name for name in dependencies if (project.root / name).is_file()),
        *list_conf_files(project.conf_directory),
        *list_project_sources(project),
    ]
    used_if_tracked = [Path(__file__).parents[1]]  # in a checkout of convline
    for location in filter(None, (*locations, *dependencies)):
        used_if_tracked.append(project.root / os.path.expanduser(location))
        dvc_file = project.find_dvc_file(location)
        if dvc_file:
            used_files += (dvc_file, dvc_file.with_name(".gitignore"))
    return used_files, used_if_tracked


def _iter_dependencies(project: ProjectPaths) -> Iterator[str]:
    """Yield the path of each dependency and params file in `dvc.yaml`, outside convline's own."""
    for stage in YAML(typ="safe").load(project.root / "dvc.yaml")["stages"].values():
        params_files = [
            name for item in stage.get("params", ()) if isinstance(item, dict) for name in item
        ]
        for name in (*stage.get("deps", ()), *params_files):
            path = Path(stage.get("wdir", ""), str(name))
            if path.parts[:1] not in (("work",), ("outputs",)):
                yield str(path)
