"""What each stage depends on besides files: its code, and the pretrained weights."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from convline.errors import UsageError
from convline.project import artifacts
from convline.project.code_hash import compute_code_hash, find_imports
from convline.project.paths import ProjectPaths
from convline.schema import Record
from convline.storage.files import hash_file, hash_values

# Code that only observes, validates or locates cannot change a result, so it is not hashed.
_OBSERVER_MODULES = ("convline.tracking", "convline.data.sources")
_EXCLUDED_MODULES = {
    "report": (),
    "train": (*_OBSERVER_MODULES, "convline.evaluation", "convline.project.activation_maps"),
}
_CACHE_KEY_NAME = "backbone_revision"  # among the settings that the train stage depends on


class BackboneRevision(Record):
    """The downloaded weights that the last training used.

    The train stage depends on `cache_key`, which changes only when the cached weights do. It
    cannot depend on the revision itself, which is unknown until the stage has downloaded it.
    """

    repository: str
    revision: str
    cache_key: str


def compute_stage_hash(stage: str, project: ProjectPaths, model_params: dict[str, str]) -> str:
    """Return a hash of the stage's code, and of the files that `model_params` names for it."""
    excluded = _EXCLUDED_MODULES.get(stage, _OBSERVER_MODULES)
    hashes = [compute_code_hash(f"convline.stages.{stage}", excluded=excluded)]
    if stage in ("train", "evaluate", "export") and model_params.get("module"):
        hashes.append(compute_code_hash(model_params["module"].partition(":")[0], project.root))
    if stage == "train":
        target_modules = _list_target_modules(project.load_params())
        hashes += (compute_code_hash(module, project.root) for module in target_modules)
    if stage == "train" and model_params.get("weights"):
        weights_path = project.resolve_path(model_params["weights"])
        if not weights_path.is_file():
            raise UsageError(f"model.weights does not exist: {weights_path}")
        hashes.append(hash_file(weights_path))
    if stage == "report" and project.failed_sync_marker.exists():
        hashes.append(hash_file(project.failed_sync_marker))
    return hash_values(hashes)


def list_project_sources(project: ProjectPaths) -> list[Path]:
    """Return the project's Python files that the settings name, and all that those import."""
    params = project.load_params()
    pending = [(params["model"].get("module") or "").partition(":")[0]]
    pending += _list_target_modules(params)
    visited = {""}
    paths = []
    while pending:
        name = pending.pop()
        if name in visited:
            continue
        visited.add(name)
        parent_name = name.rpartition(".")[0]
        pending.append(parent_name)  # whose `__init__.py` runs first
        stem = project.root.joinpath(*name.split("."))
        for path, package in ((Path(f"{stem}.py"), parent_name), (stem / "__init__.py", name)):
            if path.is_file():
                paths.append(path)
                pending += find_imports(path.read_text("utf-8-sig", "replace"), package)
    return paths


def _list_target_modules(params: dict[str, Any]) -> list[str]:
    """Return each dotted prefix of each `_target_` in `params`, since any may be the module."""
    targets = (target.split(".") for target in _iter_targets(params))
    return sorted(
        {
            ".".join(parts[:length])
            for parts in targets
            if parts[0] != "convline"  # the stage's own imports cover it
            for length in range(1, len(parts))
        }
    )


def _iter_targets(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        if isinstance(value.get("_target_"), str):
            yield value["_target_"]
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _iter_targets(item)


def get_revision_settings(project: ProjectPaths) -> dict[str, Any]:
    """Return the items of the train stage's settings that make a new revision retrain."""
    if not artifacts.BACKBONE_REVISION.exists(project):
        return {}
    previous = artifacts.BACKBONE_REVISION.load(project, BackboneRevision)
    cached_revision = _get_cached_revision(previous.repository)
    cache_key = (
        previous.cache_key if cached_revision in (None, previous.revision) else cached_revision
    )
    return {_CACHE_KEY_NAME: cache_key} if cache_key else {}


def save_backbone_revision(project: ProjectPaths, repository: str, revision: str) -> None:
    cache_key = artifacts.STAGE_SETTINGS["train"].load(project).get(_CACHE_KEY_NAME, "")
    record = BackboneRevision(repository=repository, revision=revision, cache_key=cache_key)
    artifacts.BACKBONE_REVISION.save(project, record)


def _get_cached_revision(repository: str) -> str | None:
    """Return the commit hash of `repository` in the Hugging Face cache, if it is there."""
    # The documented cache layout is read directly, since the hub's client is slow to import.
    from huggingface_hub.constants import HF_HUB_CACHE

    reference = Path(HF_HUB_CACHE, "--".join(["models", *repository.split("/")]), "refs/main")
    return reference.read_text(encoding="utf-8").strip() if reference.is_file() else None
