"""Comparing a model file with the current state of its project, for `convline inspect`."""

from pathlib import Path

from convline.config.compose import resolve_params
from convline.config.params import apply_defaults, drop_location_params
from convline.config.settings import validate_params
from convline.errors import ConvlineError
from convline.lineage.mlflow_sync import get_store, load_last_run
from convline.model_metadata import ModelMetadata
from convline.project.paths import ProjectPaths
from convline.project.scan import scan_with_digests
from convline.tracking.store import COMMIT_TAG, DIRTY_TAG, SNAPSHOT_TAG

_CORRECTION_KINDS = ("relabelled", "dropped", "added", "in_test")


def describe_staleness(metadata: ModelMetadata, digest: str, model_path: Path) -> dict[str, str]:
    """Return labelled lines on whether a model is up to date, and on the run that produced it.

    The project is the current one, or else the one that contains `model_path`.
    Without a project, the result is empty.
    """
    project = ProjectPaths.find(Path.cwd()) or ProjectPaths.find(model_path.parent)
    if project is None:
        return {}
    try:
        lines = {"Project": _describe_changes(project, metadata, digest)}
    except ConvlineError as error:
        lines = {"Project": f"unknown. {error}"}
    try:
        return lines | _describe_run(project, digest)
    except ConvlineError as error:
        return lines | {"MLflow run": f"unknown. {error}"}


def _describe_changes(project: ProjectPaths, metadata: ModelMetadata, digest: str) -> str:
    """Compare the model's inputs with the current images and `conf/`, not with `params.yaml`."""
    record = load_last_run(project)
    # An int8 copy has another digest, but the same metadata.
    if not record or (
        record.model_digest != digest and record.metadata_fingerprint != metadata.fingerprint
    ):
        return "does not match: this is not the model of the project's last finished run"
    params = resolve_params(project.conf_directory, project.params_file).params
    manifest = scan_with_digests(project, validate_params(params)).manifest
    current = drop_location_params(params)
    # The defaults stand in for settings that are newer than the run.
    defaults = drop_location_params(
        apply_defaults({"model": {"family": params["model"]["family"]}})
    )
    recorded = {key: defaults[key] for key in current.keys() & defaults.keys()} | record.params
    changes = [key for key in sorted(recorded | current) if recorded.get(key) != current.get(key)]
    if manifest.fingerprint != record.tags["fingerprint.images"]:
        changes.append("the images or their labels")
    if changes:
        return f"does not match; changed since: {', '.join(changes)}. Run `dvc repro`."
    return "matches the current data and settings"


def _describe_run(project: ProjectPaths, digest: str) -> dict[str, str]:
    """Return labelled lines on the MLflow run whose model has `digest`."""
    from convline.tracking.client import connect_client
    from convline.tracking.registry import find_run_by_model_digest

    with connect_client(get_store(project)) as client:
        run = find_run_by_model_digest(client, digest)
    if run is None:
        return {"MLflow run": "none produced this file"}
    tags = run.data.tags
    lines = {"MLflow run": f"{run.info.run_name} ({run.info.run_id})"}
    counts = [tags.get(f"corrections.{kind}", "0") for kind in _CORRECTION_KINDS]
    if any(count != "0" for count in counts):
        lines["Corrections"] = "{} relabelled, {} dropped, {} added; {} in test".format(*counts)
    if SNAPSHOT_TAG in tags:
        suffix = ", with uncommitted changes" if tags[DIRTY_TAG] == "true" else ""
        lines["Commit"] = tags[COMMIT_TAG][:12] + suffix
        # The snapshot predates DVC's record of the report, so `dvc repro` regenerates that.
        lines["Restore"] = (
            f"git checkout {tags[SNAPSHOT_TAG][:12]} && dvc checkout --allow-missing && dvc repro"
        )
        lines["Inputs"] = f"params.yaml and images.csv in {run.info.artifact_uri}"
    return lines
