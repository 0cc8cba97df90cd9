"""Versioning a project's images without letting DVC delete them.

A forced checkout, as in `dvc exp apply`, deletes every file that a tracked directory has gained.
So `data/NAME.dvc` tracks a mirror, `data/.versioned/NAME`, and DVC never writes to `data/NAME`.
That directory relates to HEAD as a git working tree does: it gets the changes of a pull or a
branch switch, and keeps uncommitted ones. Only files that a commit has are removed or replaced.
"""

import filecmp
import hashlib
import logging
import os
import shutil
import stat
import tempfile
import time
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any

from filelock import FileLock
from ruamel.yaml.error import YAMLError

from convline.config.params import create_yaml_editor, format_yaml
from convline.console import log_info, pluralize
from convline.errors import ConvlineError
from convline.project import git
from convline.project.paths import ProjectPaths, get_mirror_path, get_pin_path
from convline.schema import Record
from convline.storage.files import (
    add_ignore_patterns,
    copy_file,
    hash_values,
    make_untracked_directory,
    read_json,
    write_atomically,
    write_bytes,
    write_text,
)
from convline.storage.filesystem import open_tree

_TIMESTAMP_RESOLUTION_NS = 2 * 10**9  # of the coarsest file systems


class _State(Record):
    """How the images relate to git. A version is the MD5 in a `.dvc` file, or "" for none."""

    base_version: str = ""  # the committed version that the images derive from
    recorded_version: str = ""  # the one in the `.dvc` file, when convline last wrote or merged it
    reflog_key: str = ""  # of the last entry that `base_version` accounts for


@dataclass(frozen=True)
class VersionedImages:
    """A directory or archive of a project, with the `.dvc` file beside it."""

    project: ProjectPaths
    dvc_file: Path

    @property
    def path(self) -> Path:
        return self.dvc_file.with_suffix("")

    @property
    def name(self) -> str:
        return self.path.relative_to(self.project.root).as_posix()

    @property
    def mirror(self) -> Path:
        return get_mirror_path(self.dvc_file)

    @property
    def is_mirrored(self) -> bool:
        return self._load_document()["outs"][0].get("path") == self._mirror_name

    @property
    def is_pushed(self) -> bool:
        output = self._load_document()["outs"][0]
        return bool(output.get("cache", True) and output.get("push", True))

    @property
    def is_pinned(self) -> bool:
        """Whether stages read the mirror, because HEAD is detached at an earlier version."""
        return get_pin_path(self.dvc_file).exists()

    def create(self, source: Path) -> None:
        """Write the `.dvc` file, and record the files of `source` as its first version."""
        self._save_document({"outs": [{"hash": "md5"}]})
        self.record_version(source)

    def convert_to_mirror(self, restore_recorded: bool = False) -> bool:
        """Make a `.dvc` file from `dvc add` track the mirror, and return whether it changed.

        `restore_recorded` undoes what a checkout of such a file did to the last recorded version.
        """
        document = self._load_document()
        output, *other_outputs = document["outs"]
        is_direct = output.get("path") == self.path.name and output.get("cache", True)
        if not is_direct or other_outputs or "deps" in document:  # as from `dvc import`
            return False
        make_untracked_directory(self.mirror.parent)
        version = self._get_version()
        state = self._load_state()
        if self.path.exists():
            self._replace_inode()
            if restore_recorded and state.recorded_version:
                self._merge_versions(version, state.recorded_version, "the last recorded version")
        if not (restore_recorded and state.recorded_version):
            self._save_state(self._read_versions(["HEAD"])[0], version)
        self._save_document(document)
        if self.path.exists():
            with self._open_repository() as repository:  # so that `dvc status` finds the mirror
                repository.checkout([str(self.dvc_file)], force=True, allow_missing=True)
        return True

    def follow_head(self) -> None:
        """Apply HEAD's changes to the images, or copy them from DVC's cache if they are missing."""
        with FileLock(make_untracked_directory(self.mirror.parent) / ".lock"):
            state = self._load_state()
            version = self._get_version()
            (head_version,) = self._read_versions(["HEAD"])
            if not self.path.exists() and version:
                self._copy_from_cache(version)
                state = self._save_state(head_version, version)
            base_version = self._find_base_version(state, head_version)
            if self._is_head_historical(is_other_version=base_version != head_version):
                get_pin_path(self.dvc_file).touch()
                return
            get_pin_path(self.dvc_file).unlink(missing_ok=True)
            if head_version and base_version != head_version:
                self._merge_versions(base_version, head_version, "the checked-out commit")
                self._save_state(head_version, version)
            else:
                self._save_state(base_version, state.recorded_version)

    def check_out(self) -> None:
        """Make the path that DVC tracks match the `.dvc` file."""
        with self._open_repository() as repository:
            repository.checkout([str(self.dvc_file)], force=True)

    def record_version(self, source: Path, fingerprint: str = "") -> None:
        """Update the mirror and the `.dvc` file from `source`, if `fingerprint` has changed."""
        version = self._get_version()
        cached_version, cached_fingerprint = self._load_cached_version()
        if fingerprint and (cached_version, cached_fingerprint) == (version, fingerprint):
            return
        max_ctime_ns = time.time_ns() - _TIMESTAMP_RESOLUTION_NS
        files = _list_files(source)
        self._cache_path.unlink(missing_ok=True)  # so that an interrupted commit is repeated
        is_changed = self._update_mirror(source, files, self._load_comparison(self.mirror))
        if is_changed or not version or version != cached_version:
            self.commit_mirror()

        new_version = self._get_version()
        state = self._load_state()
        if state.recorded_version and version not in (state.recorded_version, new_version):
            log_info(
                f"{self.name}.dvc named another version of the images, as after `dvc exp apply`. "
                f"{self.name} has kept your images, and this run uses and records them."
            )
        state.model_copy(update={"recorded_version": new_version}).save(self._state_path)
        signatures = (
            _compute_signature(file_stat, self.mirror / name)
            for name, file_stat in files.items()
            if file_stat.st_ctime_ns < max_ctime_ns
        )
        write_bytes(self._cache_path.with_suffix(".files"), array("q", signatures).tobytes())
        write_text(self._cache_path, f"{new_version} {fingerprint}")

    def record_queued_version(self, original: "VersionedImages") -> None:
        """Add to a queued experiment the changes to `original` that were unrecorded at queueing."""
        arguments = ("rev-list", "--timestamp", "--max-count=1", "refs/exps/exec/EXEC_MERGE")
        timestamp, stash = git.run_git(self.project.root, *arguments).split()
        queued_ns = git.get_commit_time_ns(self.project.workspace, stash, int(timestamp))

        is_same_version = self._load_cached_version()[0] == self._get_version()
        is_mirrored = self._load_comparison(original.mirror)

        def should_skip(name: str, file_stat: os.stat_result | None) -> bool:
            if file_stat and is_same_version and is_mirrored(name, file_stat):
                return True
            path = original.path / name
            changed_path = next(filter(Path.exists, (path, *path.parents)))
            return changed_path.stat().st_ctime_ns > queued_ns

        if self._update_mirror(original.path, _list_files(original.path), should_skip):
            self.commit_mirror()

    @property
    def _mirror_name(self) -> str:
        return self.mirror.relative_to(self.dvc_file.parent).as_posix()

    @property
    def _state_path(self) -> Path:
        return self.mirror.with_name(f".{self.mirror.name}.json")

    @property
    def _cache_path(self) -> Path:
        return self.project.cache_directory / "versions" / hash_values(self.name)

    def _load_document(self) -> Any:
        document = _parse_dvc_file(self.dvc_file.read_bytes())
        if document is None:
            raise ConvlineError(
                f"{self.name}.dvc is not a valid DVC file. Resolve its merge conflict, or run "
                f"`git checkout HEAD -- {self.name}.dvc`."
            )
        return document

    def _save_document(self, document: Any) -> None:
        """Write `document` to the `.dvc` file, with the mirror as its path."""
        document["outs"][0]["path"] = self._mirror_name
        add_ignore_patterns(self.dvc_file.parent, self.path.name, self.mirror.parent.name)
        write_text(self.dvc_file, format_yaml(document))

    def _get_version(self) -> str:
        return str(self._load_document()["outs"][0].get("md5", ""))

    def _read_versions(self, revisions: list[str]) -> list[str]:
        """Return the version that each git revision has."""
        specifiers = [f"{revision or '-'}:./{self.name}.dvc" for revision in revisions]
        with suppress(git.GitError):
            documents = map(_parse_dvc_file, git.read_git_files(self.project.root, specifiers))
            return [str(item["outs"][0].get("md5", "")) if item else "" for item in documents]
        return [""] * len(revisions)

    def _load_state(self) -> _State:
        """Return the saved state. Without one a merge only adds files, and if damaged, none."""
        if not self._state_path.exists():
            return _State()
        with suppress(ConvlineError):
            return _State.load(self._state_path)
        return _State(base_version=self._read_versions(["HEAD"])[0])

    def _save_state(self, base_version: str, recorded_version: str) -> _State:
        reflog = git.read_reflog(self.project.root)
        state = _State(
            base_version=base_version,
            recorded_version=recorded_version,
            reflog_key=reflog[-1].key if reflog else "",
        )
        if state != self._load_state():
            state.save(self._state_path)
        return state

    def _load_cached_version(self) -> tuple[str, str]:
        """Return the version and the fingerprint of the last `record_version`, if still cached."""
        content = self._cache_path.read_bytes() if self._cache_path.exists() else b""
        version, _, fingerprint = content.decode(errors="replace").partition(" ")
        return version, fingerprint

    def _load_comparison(self, mirror: Path) -> Callable[[str, os.stat_result | None], bool]:
        """Return a predicate for files that, like their copy in `mirror`, are as last recorded."""
        signatures = array("q")
        with suppress(FileNotFoundError, ValueError):
            signatures.frombytes(self._cache_path.with_suffix(".files").read_bytes())
        known_signatures = set(signatures) - {0}
        return lambda name, file_stat: (
            file_stat is not None
            and _compute_signature(file_stat, mirror / name) in known_signatures
        )

    def _find_base_version(self, state: _State, head_version: str) -> str:
        """Return `state.base_version`, advanced by the updates of HEAD that change no file."""
        if head_version == state.recorded_version:
            return head_version
        reflog = git.read_reflog(self.project.root)
        entries = git.select_entries_after(reflog, state.reflog_key) if state.reflog_key else reflog
        if not (entries and state.recorded_version):
            return state.base_version
        is_soft_reset = self._get_version() == state.recorded_version
        base_version = state.base_version
        for entry, next_entry in zip_longest(entries, entries[1:]):
            action = entry.subject.partition(":")[0]
            is_experiment = next_entry and next_entry.subject.startswith("dvc: Restore HEAD")
            is_commit = action in ("commit", "commit (amend)", "commit (initial)")
            if (is_commit and not is_experiment) or (action == "reset" and is_soft_reset):
                old_version, version = self._read_versions([entry.previous_commit, entry.commit])
                if old_version == base_version:
                    base_version = version
        return base_version

    def _is_head_historical(self, is_other_version: bool) -> bool:
        """Return whether the user detached HEAD at a snapshot, or at another version."""
        root = self.project.root
        if git.query_git(root, "rev-parse", "--symbolic-full-name", "HEAD") != "HEAD":
            return False
        refs = git.query_git(root, "for-each-ref", "--points-at=HEAD", "--format=%(refname)")
        if "DVC_EXP_NAME" in os.environ and "refs/heads/" in refs:  # DVC detached it
            return False
        return is_other_version or "refs/convline/" in refs

    def _merge_versions(self, old_version: str, new_version: str, description: str) -> None:
        """Apply the differences between two versions to the files that the user has not changed."""
        with self._open_repository() as repository:
            old_files = self._list_version(repository, old_version)
            new_files = self._list_version(repository, new_version)
            updates = {
                name: name in new_files and self._find_cached_file(repository, new_files[name])
                for name in sorted(old_files.keys() | new_files.keys())
                if old_files.get(name) != new_files.get(name)
                and _compute_md5(self.path / name) == old_files.get(name)
            }
        for name, cached_path in updates.items():
            if cached_path:
                with write_atomically(self.path / name) as temporary_path:
                    shutil.copyfile(cached_path, temporary_path)
            else:
                _remove_file(self.path, name)
        if updates:
            removed_count = sum(not cached_path for cached_path in updates.values())
            log_info(
                f"Updated {self.name} to {description}: "
                f"{pluralize(len(updates) - removed_count, 'file')} added or replaced, and "
                f"{removed_count:,} removed. DVC's cache keeps the previous version."
            )

    def _copy_from_cache(self, version: str) -> None:
        with self._open_repository() as repository, self._stage_path() as staging_path:
            files = self._list_version(repository, version)
            for name, md5 in files.items():
                copy_file(self._find_cached_file(repository, md5), staging_path / name)
            if not files:
                staging_path.mkdir()
            staging_path.rename(self.path)
        log_info(f"Copied {pluralize(len(files), 'file')} from DVC's cache to {self.name}.")

    def _replace_inode(self) -> None:
        """Replace the path by a copy, since `dvc checkout` deletes a former output by its inode."""
        with self._stage_path() as staging_path:
            if self.path.is_dir():
                shutil.copytree(self.path, staging_path, symlinks=True)
            else:
                shutil.copy2(self.path, staging_path)
            try:
                self.path.rename(staging_path.with_name("previous"))
            finally:
                if not os.path.lexists(self.path):
                    staging_path.rename(self.path)

    @contextmanager
    def _stage_path(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix=".", dir=self.mirror.parent) as directory:
            yield Path(directory, "staging")

    def _update_mirror(
        self,
        source: Path,
        files: dict[str, os.stat_result],
        should_skip: Callable[[str, os.stat_result | None], bool],
    ) -> bool:
        """Make the mirror equal the `files` of `source`, and return whether it changed.

        A changed file gets a new inode and mtime, so DVC cannot reuse its previous hash.
        """
        make_untracked_directory(self.mirror.parent)
        filecmp.clear_cache()
        mirrored_names = _list_files(self.mirror).keys()
        removed_names = [name for name in mirrored_names - files if not should_skip(name, None)]
        copied_names = [
            name
            for name, file_stat in files.items()
            if not should_skip(name, file_stat)
            and not (
                name in mirrored_names and filecmp.cmp(source / name, self.mirror / name, False)
            )
        ]
        for name in removed_names:
            _remove_file(self.mirror, name)
        if source.is_dir():
            self.mirror.mkdir(exist_ok=True)
        for name in copied_names:
            (self.mirror / name).unlink(missing_ok=True)  # it may be a hard link to DVC's cache
            copy_file(source / name, self.mirror / name)
        return bool(removed_names or copied_names)

    def commit_mirror(self) -> None:
        """Add the mirror to DVC's cache, and write its version to the `.dvc` file."""
        with self._open_repository() as repository:
            repository.commit(str(self.dvc_file), force=True)

    @contextmanager
    def _open_repository(self) -> Iterator[Any]:
        # Hard links let the mirror share its disk space with DVC's cache.
        with open_dvc_repository(self.project.root, {"cache": {"type": "hardlink,copy"}}) as repo:
            yield repo

    def _list_version(self, repository: Any, version: str) -> dict[str, str]:
        """Return the MD5 of each file of `version` by its relative path, which is "" for a file."""
        if not version.endswith(".dir"):
            return {"": version} if version else {}
        entries = read_json(self._find_cached_file(repository, version))
        return {entry["relpath"]: entry["md5"] for entry in entries}

    def _find_cached_file(self, repository: Any, md5: str) -> Path:
        path = Path(repository.cache.local.oid_to_path(md5))
        if not path.is_file():
            raise ConvlineError(f"DVC's cache lacks files of {self.name}.dvc. Run `dvc pull`.")
        return path


def find_versioned_images(project: ProjectPaths, source: str) -> VersionedImages | None:
    """Return the images that contain `source`, a path from the settings, if DVC versions them."""
    dvc_file = project.find_dvc_file(source)
    return VersionedImages(project, dvc_file) if dvc_file else None


@contextmanager
def open_dvc_repository(
    root: Path, config: dict[str, Any] | None = None, should_create: bool = False
) -> Iterator[Any]:
    """Yield DVC's `Repo` for `root`, with `config` applied. Its errors become `ConvlineError`."""
    from dvc.exceptions import DvcException
    from dvc.repo import Repo

    logging.getLogger("dvc").setLevel(logging.ERROR)  # it would tell the user to commit
    try:
        if should_create:
            Repo.init(str(root)).close()
        with Repo(str(root), config=config) as repository:
            yield repository
    except DvcException as error:
        raise ConvlineError(f"DVC failed in {root}: {error}") from error


def _parse_dvc_file(content: bytes | None) -> Any:
    """Return the document of a `.dvc` file, or None if it has no valid output."""
    with suppress(YAMLError, LookupError, TypeError):
        document = create_yaml_editor().load(content or b"")
        if isinstance(document["outs"][0], dict):
            return document
    return None


def _list_files(path: Path) -> dict[str, os.stat_result]:
    """Return the status of each regular file by its path in `path`, which is "" for an archive."""
    files = {}
    for name in open_tree(path).list_files() if path.is_dir() else [""]:
        with suppress(FileNotFoundError):  # a broken link
            files[name] = (path / name).stat()
    return {name: status for name, status in files.items() if stat.S_ISREG(status.st_mode)}


def _compute_signature(file_stat: os.stat_result, copy_path: Path) -> int:
    """Return a hash of the status of a file and of its copy, or 0 if the copy is missing."""
    try:
        copy_stat = copy_path.stat()
    except OSError:
        return 0
    fields = [(item.st_ino, item.st_size, item.st_mtime_ns) for item in (file_stat, copy_stat)]
    return hash((*fields, file_stat.st_ctime_ns))


def _compute_md5(path: Path) -> str | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()


def _remove_file(root: Path, name: str) -> None:
    """Remove `root / name`, and the directories under `root` that this leaves empty."""
    (root / name).unlink()
    with suppress(OSError):
        for parent in Path(name).parents[:-1]:
            (root / parent).rmdir()
