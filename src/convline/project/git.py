"""Running git, reading its history, and providing the identity that DVC's experiments require."""

import io
import os
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from convline.errors import ConvlineError
from convline.storage.files import write_text

FALLBACK_IDENTITY = {"user.name": "convline", "user.email": "convline@localhost"}
# DVC creates stashes with libgit2, which resolves this include within the git directory. git
# expands `%(prefix)` to its installation, finds no file, and so never commits with this identity.
_IDENTITY_INCLUDE = "%(prefix)/convline-identity"
_MAX_REFLOG_ENTRIES = 2000


class GitError(ConvlineError):
    """A git command failed, or git is not installed."""


class ReflogEntry(NamedTuple):
    """One update of HEAD."""

    previous_commit: str  # empty if unknown
    commit: str
    timestamp: int
    subject: str

    @property
    def key(self) -> str:
        """The text by which a saved state refers to this entry."""
        return f"{self.commit} {self.timestamp} {self.subject}"


def run_git(
    directory: Path, *arguments: str, stdin: str = "", environment: dict[str, str] | None = None
) -> str:
    """Run git in `directory`, and return its output. Raises `GitError` on failure."""
    return os.fsdecode(_capture_output(directory, arguments, stdin, environment)).rstrip("\n")


def query_git(directory: Path, *arguments: str) -> str:
    """Return the output of `run_git`, or "" on failure, as outside a repository."""
    with suppress(GitError):
        return run_git(directory, *arguments)
    return ""


def read_git_files(directory: Path, specifiers: Sequence[str]) -> list[bytes | None]:
    """Return the content of each `REVISION:PATH`, or None if it is not a file in the repository."""
    stdin = "".join(f"{specifier}\n" for specifier in specifiers)
    output = io.BytesIO(
        _capture_output(directory, ("cat-file", "--batch", "--follow-symlinks"), stdin, None)
    )
    contents: list[bytes | None] = []
    for _ in specifiers:
        *_, object_type, size = output.readline().split()
        content = output.read(int(size) + 1)[:-1] if size.isdigit() else None
        contents.append(content if object_type == b"blob" else None)
    return contents


def read_reflog(directory: Path) -> list[ReflogEntry]:
    """Return the latest updates of HEAD, oldest first."""
    output = query_git(
        directory,
        *("log", "--walk-reflogs", f"--max-count={_MAX_REFLOG_ENTRIES}", "--no-show-signature"),
        *("--date=unix", "--format=%H %gd %gs", "HEAD", "--"),
    )
    entries: list[ReflogEntry] = []
    for line in filter(None, reversed(output.split("\n"))):
        commit, selector, subject = line.split(" ", 2)
        timestamp = int(selector.partition("{")[2].rstrip("}"))
        entries.append(
            ReflogEntry(entries[-1].commit if entries else "", commit, timestamp, subject)
        )
    return entries


def select_entries_after(reflog: list[ReflogEntry], key: str) -> list[ReflogEntry] | None:
    """Return the entries after the one with `key`, or None if `reflog` has no such entry."""
    indices = [index for index, entry in enumerate(reflog) if entry.key == key]
    return reflog[indices[-1] + 1 :] if indices else None


def get_commit_time_ns(directory: Path, commit: str, timestamp: int) -> int:
    """Return the exact time of `commit`, or its `timestamp` in whole seconds once git packs it."""
    object_name = f"objects/{commit[:2]}/{commit[2:]}"
    path = directory / run_git(directory, "rev-parse", "--git-path", object_name)
    return path.stat().st_mtime_ns if path.exists() else timestamp * 10**9


def get_missing_identity(directory: Path) -> dict[str, str]:
    """Return the items of `FALLBACK_IDENTITY` that git's configuration lacks."""
    keys = query_git(directory, "config", "--name-only", "--get-regexp", r"^user\.").split()
    return {key: value for key, value in FALLBACK_IDENTITY.items() if key not in keys}


def update_experiment_identity(directory: Path) -> None:
    """Give DVC's experiments an identity if the user has none, and remove it once they have one."""
    git_directory = query_git(directory, "rev-parse", "--git-common-dir")
    if not git_directory:
        return
    path = directory / git_directory / _IDENTITY_INCLUDE
    missing_identity = get_missing_identity(directory)
    text = "".join(
        f"[user]\n\t{key.removeprefix('user.')} = {value}\n"
        for key, value in missing_identity.items()
    )
    if text == (path.read_text(encoding="utf-8") if path.exists() else ""):
        return
    include = ("--fixed-value", "include.path", _IDENTITY_INCLUDE)
    if missing_identity:
        run_git(directory, "config", "--local", "--replace-all", *include, _IDENTITY_INCLUDE)
        write_text(path, text)
    else:
        query_git(directory, "config", "--local", "--unset-all", *include)
        path.unlink()


def _capture_output(
    directory: Path, arguments: Sequence[str], stdin: str, environment: dict[str, str] | None
) -> bytes:
    try:
        result = subprocess.run(
            ["git", *arguments],
            cwd=directory,
            env=os.environ | (environment or {}),
            input=os.fsencode(stdin),
            capture_output=True,
        )
    except OSError as error:
        raise GitError(f"Cannot run git in {directory}: {error.strerror}.") from None
    if result.returncode:
        reason = os.fsdecode(result.stderr).strip()
        raise GitError(f"`git {' '.join(arguments)}` failed: {reason}")
    return result.stdout
