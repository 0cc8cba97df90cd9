"""Locating a project's MLflow store, and syncing its finished runs to it."""

import os
import shutil
import tempfile
import time
from pathlib import Path

from convline.config.params import apply_defaults, drop_location_params, get_common_defaults
from convline.errors import UsageError
from convline.lineage.snapshots import create_git_tags
from convline.project import artifacts
from convline.project.paths import ProjectPaths
from convline.storage.files import hash_file, read_json, write_csv, write_text
from convline.tracking.store import FinishedRun, RunRecord, TrackingSettings, TrackingStore


def get_store(project: ProjectPaths) -> TrackingStore:
    """Return the project's store. Defaults are applied, since the params may predate a setting."""
    settings = TrackingSettings(**apply_defaults(project.load_params())["tracking"])
    return TrackingStore.from_settings(project.workspace, settings)


def find_store() -> TrackingStore:
    """Return the store of the current project, or else the one in `MLFLOW_TRACKING_URI`."""
    project = ProjectPaths.find(Path.cwd())
    if project:
        return get_store(project)
    if not os.environ.get("MLFLOW_TRACKING_URI"):
        raise UsageError("To reach MLflow, run this in a project or set MLFLOW_TRACKING_URI.")
    settings = TrackingSettings(**get_common_defaults()["tracking"])
    return TrackingStore.from_settings(Path.cwd(), settings)


def get_synced_store() -> TrackingStore:
    """Return `find_store()`, after syncing the current project's last run to it."""
    project = ProjectPaths.find(Path.cwd())
    if project:
        sync_project(project)
    return find_store()


def load_last_run(project: ProjectPaths) -> RunRecord | None:
    if not artifacts.RUN_RECORD.exists(project):
        return None
    return artifacts.RUN_RECORD.load(project, RunRecord)


def sync_project(project: ProjectPaths) -> str | None:
    """Log any pending runs and the run that produced `outputs/model.onnx`, and return its id.

    Returns None if the last run did not finish, or if its files have changed since.
    """
    from convline.tracking.runs import sync_pending_runs, sync_run

    record = load_last_run(project)
    if record is None or not _has_recorded_files(project, record):
        if project.params_file.is_file():
            sync_pending_runs(get_store(project))
        return None

    store = get_store(project)
    params = project.load_params()
    record.tags.update(_collect_tags(project, record.model_digest))
    record.costs.update(read_json(project.timings) if project.timings.exists() else {})
    uploads = {Path(name).name: project.root / name for name in record.files}
    if drop_location_params(params) == record.params:
        uploads["params.yaml"] = project.params_file
        record.params["data.source"] = params["data"]["source"]
    with tempfile.TemporaryDirectory() as temporary_directory:
        uploads["images.csv"] = Path(temporary_directory, "images.csv")
        _write_image_table(project, uploads["images.csv"])
        may_send_images = store.database or params["tracking"]["send_pictures"]
        if may_send_images and artifacts.REPORT.exists(project):
            uploads["report.html"] = artifacts.REPORT.get_path(project)
        else:
            uploads["report.html"] = shutil.copyfile(
                artifacts.REPORT_WITHOUT_IMAGES.get_path(project),
                Path(temporary_directory, "report.html"),
            )
        finished_run = FinishedRun(
            record=record,
            experiment=store.experiment,
            name=os.environ.get("DVC_EXP_NAME"),
            time_ms=time.time_ns() // 10**6,
        )
        return sync_run(store, finished_run, [*uploads.values()])


def mark_sync_failed(project: ProjectPaths) -> None:
    """Invalidate the report stage, so that the next `dvc repro` retries the sync."""
    write_text(project.failed_sync_marker, str(time.time_ns()))


def _has_recorded_files(project: ProjectPaths, record: RunRecord) -> bool:
    digests = {project.root / name: digest for name, digest in record.files.items()}
    return all(path.is_file() and hash_file(path) == digest for path, digest in digests.items())


def _collect_tags(project: ProjectPaths, model_digest: str) -> dict[str, str]:
    """Return the MLflow tags for the run's source code and its counts of corrections."""
    # Read as plain JSON, since the summary of format 1 has other fields.
    corrections = read_json(artifacts.AUDIT_SUMMARY.get_path(project)).get("corrections", {})
    return {
        "mlflow.source.name": "dvc repro",
        **create_git_tags(project, model_digest),
        **{f"corrections.{kind}": str(count) for kind, count in corrections.items()},
    }


def _write_image_table(project: ProjectPaths, output_path: Path) -> None:
    paths = artifacts.IMAGE_PATHS.load(project)
    outcomes = artifacts.OUTCOMES.load(project)  # each starts with the digest and the split
    rows = sorted((path, *outcome[:2]) for path, outcome in zip(paths, outcomes, strict=True))
    write_csv(output_path, ("path", "sha256", "split"), rows)
