"""Restoring what DVC and git commands removed from a project, before a convline command runs."""

import filecmp
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ruamel.yaml.error import YAMLError

from convline.console import log_info
from convline.errors import UsageError
from convline.project import artifacts, git
from convline.project.paths import FORMAT_VERSION, ProjectPaths
from convline.storage.files import (
    add_ignore_patterns,
    hash_file,
    hash_values,
    write_atomically,
    write_bytes,
    write_text,
)

_APPLY_SUBJECT = "scm: Restore HEAD"  # in the reflog; `dvc exp run` writes "dvc: Restore HEAD"
_STASH_MESSAGE = "dvc-exp-apply:"


class _Stash(NamedTuple):
    timestamp: int
    commit: str
    message: str


def restore_outputs_and_corrections(project: ProjectPaths) -> None:
    """Restore `corrections.csv`, the last good model and the report."""
    if not project.is_queued_experiment:
        _restore_model(project)
        _restore_corrections(project)
    _restore_report(project)


def restore_images(project: ProjectPaths) -> None:
    """Bring the versioned images that `params.yaml` names up to date with HEAD."""
    sources: list[str] = []
    with suppress(UsageError, YAMLError, LookupError, TypeError):  # a run rewrites the file
        data_params = project.load_params()["data"]
        sources += filter(None, (data_params["source"], data_params.get("unlabelled")))
    for dvc_file in dict.fromkeys(filter(None, map(project.find_dvc_file, sources))):
        from convline.project.image_versions import VersionedImages

        images = VersionedImages(project, dvc_file)
        if images.is_mirrored:
            images.follow_head()


def _restore_model(project: ProjectPaths) -> None:
    """Back the model up, or restore it: `dvc exp run` deletes outputs that `dvc.lock` lacks."""
    path, backup_path = artifacts.MODEL.get_path(project), project.model_backup
    if path.exists():
        if not (backup_path.exists() and filecmp.cmp(path, backup_path)):
            _copy_atomically(path, backup_path)
    elif backup_path.exists() and "DVC_EXP_NAME" in os.environ:
        _copy_atomically(backup_path, path)
        log_info(f"Restored {artifacts.MODEL.relative_path}, the last model that passed the check.")


def _restore_report(project: ProjectPaths) -> None:
    """Write the report of the current outputs, which DVC does not check out itself."""
    if not artifacts.REPORT_DIGEST.exists(project):
        return
    digest = artifacts.REPORT_DIGEST.load(project)
    path = artifacts.REPORT.get_path(project)
    if path.exists() and hash_file(path) == digest:
        return
    candidates = (
        artifacts.SHARED_REPORT.get_path(project),
        project.get_private_path(digest, ".html"),
        artifacts.REPORT_WITHOUT_IMAGES.get_path(project),
    )
    source = next(filter(Path.exists, candidates), None)
    if source and not (path.exists() and hash_file(path) == hash_file(source)):
        add_ignore_patterns(path.parent, path.name)
        artifacts.REPORT.save(project, source.read_text(encoding="utf-8"))


def _copy_atomically(source: Path, target: Path) -> None:
    with write_atomically(target) as temporary_path:
        shutil.copyfile(source, temporary_path)
        status = source.stat()
        os.utime(temporary_path, ns=(status.st_atime_ns, status.st_mtime_ns))


def _restore_corrections(project: ProjectPaths) -> None:
    """Revert what each `dvc exp apply` since the last command did to `corrections.csv`."""
    reflog = git.read_reflog(project.root)
    if not reflog:
        return
    locations = git.run_git(project.root, "rev-parse", "--absolute-git-dir", "--show-prefix")
    git_directory, _, prefix = locations.partition("\n")
    state_path = Path(git_directory, "convline", hash_values(prefix))
    last_key = state_path.read_text("utf-8", "replace") if state_path.exists() else ""
    entries = git.select_entries_after(reflog, last_key)
    if entries is None:  # earlier entries may predate the upgrade, which a pull can bring too
        entries = []
        for entry in reflog if project.format_version == FORMAT_VERSION else ():
            is_pull = entry.subject.startswith(("pull", "merge", "rebase"))
            entries = [] if is_pull else [*entries, entry]
    applications = [entry for entry in entries if entry.subject.startswith(_APPLY_SUBJECT)]
    if applications:
        _revert_changes(project, _find_changes(project.root, reflog, applications))
    if entries or not last_key:
        write_text(state_path, reflog[-1].key)


def _find_changes(
    root: Path, reflog: list[git.ReflogEntry], applications: list[git.ReflogEntry]
) -> list[tuple[bytes, bytes]]:
    """Return the content of `corrections.csv` before and after each of `applications`."""
    stashes = _list_stashes(root, include_unreachable=len(applications) > 1)
    changes = []
    for entry in applications:
        head, experiment = entry.commit, entry.previous_commit
        start_time = reflog[max(reflog.index(entry) - 2, 0)].timestamp
        matches = (
            stash
            for stash in stashes
            if f"{_STASH_MESSAGE}{head}:{experiment}:" in stash.message
            and start_time <= stash.timestamp <= entry.timestamp
        )
        stash = next(matches, None)  # there is none if nothing was uncommitted
        revisions = [stash.commit, f"{stash.commit}^3"] if stash else [head, head]
        if stash:
            stashes.remove(stash)
        tracked, untracked, applied = git.read_git_files(
            root, [f"{revision}:./corrections.csv" for revision in (*revisions, experiment)]
        )
        previous = untracked if tracked is None else tracked
        # DVC itself restores a stashed file that the experiment lacks.
        if previous is not None and not (stash and applied is None):
            changes.append((previous, applied or b""))
    return changes


def _list_stashes(root: Path, include_unreachable: bool) -> list[_Stash]:
    """Return the stashes of `dvc exp apply`, oldest first. Each unreferences the one before."""
    commits = git.query_git(root, "for-each-ref", "--format=%(objectname)", "refs/exps/apply/stash")
    if include_unreachable:
        listing = git.run_git(
            root,
            *("cat-file", "--batch-all-objects", "--unordered"),
            "--batch-check=%(objecttype) %(objectname)",
        )
        commits = "\n".join(line[7:] for line in listing.split("\n") if line.startswith("commit "))
    if not commits:
        return []
    output = git.run_git(
        root,
        *("rev-list", "--no-walk", "--stdin", "--no-commit-header", f"--grep={_STASH_MESSAGE}"),
        "--format=%ct %H %s",
        stdin=commits,
    )
    fields = (line.split(" ", 2) for line in output.split("\n") if line)
    return sorted(
        (_Stash(int(timestamp), commit, message) for timestamp, commit, message in fields),
        key=lambda stash: git.get_commit_time_ns(root, stash.commit, stash.timestamp),
    )


def _revert_changes(project: ProjectPaths, changes: list[tuple[bytes, bytes]]) -> None:
    """Revert `changes`, latest first, and keep the rows that were added or deleted since each."""
    from convline.data.corrections import CorrectionsFile

    corrections = CorrectionsFile(project.corrections, project.corrections_lock)
    is_restored = False
    for previous, applied in reversed(changes):
        try:
            is_restored |= corrections.revert_change(previous, applied)
        except UsageError as error:
            path = project.root / f"corrections.{hash_values(previous.hex())[:6]}.csv"
            write_bytes(path, previous)
            log_info(
                f"`dvc exp apply` reset corrections.csv, and the two versions cannot be merged: "
                f"{error} {path.name} has the earlier one."
            )
    if is_restored:
        log_info("Restored your decisions in corrections.csv, which `dvc exp apply` had reset.")
