"""The paths of a project's settings and caches. `artifacts.py` has those of its outputs."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ValidationError
from ruamel.yaml import YAML

from convline.errors import UsageError
from convline.project.code_hash import compute_code_hash
from convline.storage.cache import DirectoryCache
from convline.storage.files import hash_values, make_untracked_directory, read_json, write_json

FORMAT_VERSION = 3  # of dvc.yaml and conf/. Increment it for a new output, not a new setting.


class StageSettings(BaseModel):
    """The base of a stage's settings, with a field for each section of `params.yaml` that it reads.

    A stage imports only the types of those sections, and so depends only on their code.
    """


@dataclass(frozen=True)
class ProjectPaths:
    """Locates the files of a project, also from the temporary copy of a queued DVC experiment."""

    root: Path  # where the stages run: the temporary copy, in a queued experiment
    workspace: Path  # the original project, with its images, caches and MLflow store

    @classmethod
    def from_root(cls, root: Path) -> Self:
        dvc_root = Path(os.environ.get("DVC_ROOT", root)).resolve()
        is_temporary_copy = root.resolve().is_relative_to(dvc_root / ".dvc" / "tmp")
        return cls(root, dvc_root if is_temporary_copy else root)

    @classmethod
    def find(cls, path: Path) -> Self | None:
        """Return the innermost project that contains `path`, if any."""
        candidates = map(cls.from_root, (path.resolve(), *path.resolve().parents))
        return next((project for project in candidates if project.is_project), None)

    @classmethod
    def find_current(cls) -> Self:
        """Return the project that contains the working directory, or raise `UsageError`."""
        project = cls.find(Path.cwd())
        if project is None:
            raise UsageError(
                f"{Path.cwd()} is not in a convline project. Create one with `convline init`."
            )
        project.validate_format(min_version=1)
        return project

    def validate_format(self, min_version: int = FORMAT_VERSION) -> None:
        """Raise `UsageError` unless the project's format is in [min_version, FORMAT_VERSION]."""
        version = self.format_version
        if version > FORMAT_VERSION:
            raise UsageError(
                f"convline_format in dvc.yaml is {version}, but this convline supports at most "
                f"{FORMAT_VERSION}. Install the newer convline that created the project."
            )
        if version < min_version:
            raise UsageError(
                f"This project has format {version}, but format {min_version} is required. "
                "Run `convline upgrade`, which keeps your settings, stages, runs and model."
            )

    @property
    def format_version(self) -> int:
        match = re.search(rb"convline_format: *(\d+)", (self.root / "dvc.yaml").read_bytes())
        return int(match[1]) if match else 1

    @property
    def is_project(self) -> bool:
        return all((self.root / name).is_file() for name in ("dvc.yaml", "conf/config.yaml"))

    @property
    def is_queued_experiment(self) -> bool:
        return self.root != self.workspace

    @property
    def conf_directory(self) -> Path:
        return self.root / "conf"

    @property
    def params_file(self) -> Path:
        return self.root / "params.yaml"

    @property
    def output_directory(self) -> Path:
        return self.root / "outputs"

    @property
    def corrections(self) -> Path:
        return self.root / "corrections.csv"

    @property
    def cache_directory(self) -> Path:
        """The directory of files that can be deleted at any time. Experiments share it."""
        return make_untracked_directory(self.workspace / ".convline")

    @property
    def corrections_lock(self) -> Path:
        return self.cache_directory / "corrections.lock"

    @property
    def model_backup(self) -> Path:
        return self.cache_directory / "last_model.onnx"

    @property
    def timings(self) -> Path:
        return make_untracked_directory(self.root / ".convline") / "timings.json"

    @property
    def stage_error_file(self) -> Path:
        """The JSON file in which a failing stage saves its `message` and `exit_code`."""
        return make_untracked_directory(self.root / ".convline") / "stage_error.json"

    @property
    def failed_sync_marker(self) -> Path:
        return self.cache_directory / "missed-sync"

    def record_timing(self, name: str, value: float) -> None:
        """Add a measurement to `timings`. `configure` resets them, so a skipped stage has none."""
        is_same_run = self.timings.exists() and name != "seconds.configure"
        timings = read_json(self.timings) if is_same_run else {}
        write_json(self.timings, timings | {name: round(value, 3)})

    def get_digest_cache_path(self, source: Path) -> Path:
        """Return the file that caches the content digests of the images in `source`."""
        parent = self.root if source.is_relative_to(self.root) else self.workspace
        return make_untracked_directory(parent / ".convline") / "digests" / hash_values(str(source))

    def get_private_path(self, digest: str, suffix: str) -> Path:
        """Return the path for a file with the user's pixels, which neither git nor DVC pushes."""
        return self.cache_directory / "private" / f"{digest}{suffix}"

    def get_cache(self, kind: str, producer: Callable[..., object]) -> DirectoryCache:
        """Return a cache that any change to `producer`'s module, or its imports, invalidates."""
        return DirectoryCache(self.cache_directory / kind, compute_code_hash(producer.__module__))

    def resolve_path(self, path: str) -> Path:
        """Resolve a path from the settings.

        Queued experiments and earlier commits read what DVC has checked out for them.
        """
        workspace_path = self.workspace / os.path.expanduser(path)
        dvc_file = self.find_dvc_file(path)
        if dvc_file is None:
            return workspace_path
        local_path = self.root / os.path.relpath(workspace_path, self.workspace)
        mirror = get_mirror_path(dvc_file)
        if get_pin_path(dvc_file).exists() or (self.is_queued_experiment and mirror.exists()):
            return mirror / local_path.relative_to(dvc_file.with_suffix(""))
        return local_path

    def find_dvc_file(self, path: str) -> Path | None:
        """Return the `.dvc` file that versions a path from the settings, or one of its parents."""
        workspace_path = Path(os.path.normpath(self.workspace / os.path.expanduser(path)))
        if not workspace_path.is_relative_to(self.workspace):
            return None
        relative_path = workspace_path.relative_to(self.workspace)
        targets = (relative_path, *relative_path.parents)
        return next(filter(Path.is_file, (self.root / f"{target}.dvc" for target in targets)), None)

    def load_params(self) -> dict[str, Any]:
        if not self.params_file.is_file():
            raise UsageError("params.yaml does not exist yet. Run `dvc repro`.")
        return YAML(typ="safe").load(self.params_file)

    def load_settings[Sections: StageSettings](self, sections: type[Sections]) -> Sections:
        """Return the sections of `params.yaml` that `sections` has fields for."""
        try:
            return sections.model_validate(self.load_params())
        except ValidationError:
            raise UsageError("params.yaml is out of date. Run `dvc repro`.") from None


def get_mirror_path(dvc_file: Path) -> Path:
    """Return the copy of the user's images that `dvc_file` tracks. See `image_versions.py`."""
    return dvc_file.parent / ".versioned" / dvc_file.stem


def get_pin_path(dvc_file: Path) -> Path:
    """Return the file that exists while stages read the mirror in place of the user's images."""
    return get_mirror_path(dvc_file).with_name(f".{dvc_file.stem}.pinned")
