"""Logging one MLflow run for each model, from the project's files."""

import posixpath
import re
import shutil
import tempfile
import time
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, RunTag
from mlflow.utils.validation import MAX_PARAM_VAL_LENGTH

from convline.console import log_info
from convline.errors import describe_root_cause
from convline.storage.files import hash_bytes, hash_values, make_untracked_directory
from convline.tracking.client import connect_client, find_runs, get_experiment_id
from convline.tracking.store import FinishedRun, TrackingStore, mask_passwords

MODEL_TAG = "convline.model"  # the file's digest; set last, so it also marks a complete run
MODEL_URI_TAG = "convline.model_uri"
_TRAINING_TAG = "convline.training"
_FAILED_STAGE_TAG = "convline.failed_stage"
_MAX_KEY_LENGTH = 240
# These are measured before calibration and thresholds, and on the first fold only. Under their own
# names, they would be mistaken for the final scores `val.accuracy` and `val.balanced_accuracy`.
_CURVE_KEYS = {name: f"epoch/{name}" for name in ("val_accuracy", "val_balanced_accuracy")}
_MODEL_FILE_NAME = "model.onnx"
_PENDING_RECORD_NAME = "run.json"


def sync_run(store: TrackingStore, finished_run: FinishedRun, paths: list[Path]) -> str:
    """Log any pending runs and then `finished_run`, and return its id. This is idempotent.

    `paths` are its `model.onnx` and its artifacts. On failure, a copy of the run becomes pending,
    since the next run replaces these files.
    """
    try:
        with connect_client(store) as client:
            _log_pending_runs(client, store)
            return _log_run(client, store, finished_run, paths)
    except BaseException:
        try:
            _save_pending_run(store, finished_run, paths)
        except OSError as error:
            log_info(f"Warning: cannot keep the run in {store.pending_directory}: {error}.")
        raise


def sync_pending_runs(store: TrackingStore) -> None:
    """Log the runs that `sync_run` could not log. Without any, this makes no connection."""
    if _list_pending_directories(store):
        with connect_client(store) as client:
            _log_pending_runs(client, store)


def mark_run_failed(store: TrackingStore, training_fingerprint: str, stage: str) -> None:
    """Record on the training's unfinished runs that the later `stage` failed."""
    with connect_client(store) as client:
        experiment_id = get_experiment_id(client, store)
        for run in _list_unfinished_runs(client, experiment_id, training_fingerprint):
            client.set_tag(run.info.run_id, _FAILED_STAGE_TAG, stage)
            client.set_terminated(run.info.run_id, "FAILED")


def open_run(
    client: MlflowClient,
    experiment_id: str,
    training_fingerprint: str,
    params: dict[str, Any],
    name: str | None,
    start_time_ms: int | None = None,
) -> Run:
    """Resume the training's unfinished run or create one, log `params`, and return the run."""
    string_params = {_sanitize_key(key): _format_param(value) for key, value in params.items()}
    for run in _list_unfinished_runs(client, experiment_id, training_fingerprint):
        # A logged param is immutable, so a run with a different value cannot be resumed.
        if all(string_params.get(key, value) == value for key, value in run.data.params.items()):
            client.update_run(run.info.run_id, "RUNNING")
            if _FAILED_STAGE_TAG in run.data.tags:
                client.delete_tag(run.info.run_id, _FAILED_STAGE_TAG)
            break
    else:
        tags = {_TRAINING_TAG: training_fingerprint}
        run = client.create_run(experiment_id, start_time_ms, tags, name)
        if not name:
            client.update_run(run.info.run_id, name=_format_run_name(run.info.run_id, params))
            run = client.get_run(run.info.run_id)
    client.log_batch(run.info.run_id, params=[Param(*item) for item in string_params.items()])
    return run


def log_history(client: MlflowClient, run_id: str, history: list[dict[str, Any]]) -> None:
    """Log the epochs that the run does not have yet."""
    logged_epochs = {metric.step for metric in client.get_metric_history(run_id, "train_loss")}
    timestamp_ms = int(1000 * time.time())
    metrics = [
        Metric(_sanitize_key(_CURVE_KEYS.get(name, name)), value, timestamp_ms, row["epoch"])
        for row in history
        if row["epoch"] not in logged_epochs
        for name, value in row.items()
        if name != "epoch" and isinstance(value, int | float)
    ]
    client.log_batch(run_id, metrics)


def _save_pending_run(store: TrackingStore, finished_run: FinishedRun, paths: list[Path]) -> None:
    """Copy a run to `store.pending_directory` atomically, unless its model is already there."""
    key = hash_values(finished_run.experiment, finished_run.record.model_digest)
    with _lock_pending_runs(store):
        if any(path.name.endswith(key) for path in _list_pending_directories(store)):
            return
        with tempfile.TemporaryDirectory(dir=store.directory) as temporary_directory:
            copy_directory = Path(temporary_directory, "run")
            finished_run.save(copy_directory / _PENDING_RECORD_NAME)
            for path in paths:
                shutil.copyfile(path, copy_directory / path.name)
            copy_directory.rename(store.pending_directory / f"{finished_run.time_ms}-{key}")


def _log_pending_runs(client: MlflowClient, store: TrackingStore) -> None:
    """Log and delete each pending run, oldest first. One that fails is reported, and is kept."""
    if not _list_pending_directories(store):
        return
    get_experiment_id(client, store)  # raises once if the store refuses every request
    with _lock_pending_runs(store):
        for directory in _list_pending_directories(store):
            record_path = directory / _PENDING_RECORD_NAME
            try:
                paths = [path for path in directory.iterdir() if path != record_path]
                _log_run(client, store, FinishedRun.load(record_path), paths)
            except Exception as error:  # from MLflow, HTTP, SQL or a damaged file
                reason = mask_passwords(describe_root_cause(error))
                log_info(f"Warning: the pending run in {directory} was not logged. {reason}.")
            else:
                shutil.rmtree(directory)


def _list_pending_directories(store: TrackingStore) -> list[Path]:
    return sorted(store.pending_directory.glob("*/"))


def _lock_pending_runs(store: TrackingStore) -> FileLock:
    """Return the lock that keeps parallel experiments from logging one pending run twice."""
    make_untracked_directory(store.directory)
    return FileLock(store.pending_directory / ".lock")


def _log_run(
    client: MlflowClient, store: TrackingStore, finished_run: FinishedRun, paths: list[Path]
) -> str:
    """Log a finished run unless its model already has one, and return the MLflow run's id."""
    record = finished_run.record
    artifact_paths = {path.name: path for path in paths}
    model_path = artifact_paths.pop(_MODEL_FILE_NAME)
    experiment_id = get_experiment_id(client, replace(store, experiment=finished_run.experiment))
    query = f"tags.`{MODEL_TAG}` = '{record.model_digest}'"
    complete_run = next(find_runs(client, [experiment_id], query), None)
    if complete_run:
        for run in _list_unfinished_runs(client, experiment_id, record.training_fingerprint):
            client.delete_run(run.info.run_id)  # it retrained the same model
        _log_artifacts(client, complete_run.info.run_id, artifact_paths.values())  # a newer report
        return complete_run.info.run_id

    params = record.params | record.resolved_settings
    run = open_run(
        client,
        experiment_id,
        record.training_fingerprint,
        params,
        finished_run.name,
        finished_run.time_ms,
    )
    run_id = run.info.run_id
    try:
        log_history(client, run_id, record.history)
        _log_metrics_and_tags(client, run_id, finished_run)
        name = run.info.run_name
        if name == _format_run_name(run_id, record.params):  # not the user's name
            name = _format_run_name(run_id, params)
            client.update_run(run_id, name=name)
        _log_artifacts(client, run_id, artifact_paths.values())
        model_uri = _log_model(run_id, name, model_path, record.class_count)
        client.set_tag(run_id, MODEL_URI_TAG, model_uri)
    except BaseException:
        client.set_terminated(run_id, "FAILED")
        raise
    client.set_terminated(run_id, end_time=max(finished_run.time_ms, run.info.start_time))
    client.set_tag(run_id, MODEL_TAG, record.model_digest)
    return run_id


def _list_unfinished_runs(
    client: MlflowClient, experiment_id: str, training_fingerprint: str
) -> list[Run]:
    runs = find_runs(client, [experiment_id], f"tags.`{_TRAINING_TAG}` = '{training_fingerprint}'")
    return [run for run in runs if MODEL_TAG not in run.data.tags]


def _format_run_name(run_id: str, params: dict[str, Any]) -> str:
    """Return a name such as `3fa2-resnet18-fast`: an id prefix, the network and the recipe.

    The id comes first, since the UI truncates long names.
    """
    family = params.get("model.family")
    network = params.get("chosen.model", family) if family in ("auto", "pretrained") else family
    return f"{run_id[:4]}-{str(network).partition('.')[0]}-{params.get('train.recipe')}"


def _sanitize_key(key: str) -> str:
    """Return `key` if MLflow accepts it, or else a unique key that it does.

    An invalid class name or metric name would fail the whole batch. A key must be a normalized
    relative path.
    """
    is_normalized = posixpath.normpath(key) == key and not key.startswith((".", "/"))
    if is_normalized and re.fullmatch(r"[\w./ -]+", key) and len(key) <= _MAX_KEY_LENGTH:
        return key
    sanitized = re.sub(r"^\.|[^\w. -]", "_", key)[:_MAX_KEY_LENGTH]
    return f"{sanitized}_{hash_bytes(ascii(key).encode())[:6]}"


def _format_param(value: object) -> str:
    """Return `str(value)`. Past MLflow's limit it ends in a hash, so that values stay distinct."""
    text = str(value)
    if len(text) <= MAX_PARAM_VAL_LENGTH:
        return text
    suffix = f"... {hash_bytes(ascii(text).encode())}"
    return text[: MAX_PARAM_VAL_LENGTH - len(suffix)] + suffix


def _log_metrics_and_tags(client: MlflowClient, run_id: str, finished_run: FinishedRun) -> None:
    """Log scores as metrics, the check's results as tags, and timings as system metrics.

    That keeps the UI's page of metrics for scores and training curves.
    """
    record, timestamp_ms = finished_run.record, finished_run.time_ms
    metrics = [
        Metric(f"system/{name}", value, timestamp_ms, 0) for name, value in record.costs.items()
    ]
    tags = [RunTag(_sanitize_key(name), value) for name, value in record.tags.items()]
    for name, value in record.metrics.items():
        if name.startswith("check."):
            tags.append(RunTag(name, str(value)))
        elif isinstance(value, int | float):
            metrics.append(Metric(_sanitize_key(name), value, timestamp_ms, 0))
    client.log_batch(run_id, metrics, tags=tags)


def _log_artifacts(client: MlflowClient, run_id: str, paths: Iterable[Path]) -> None:
    for path in paths:
        client.log_artifact(run_id, str(path))


def _log_model(run_id: str, run_name: str, model_path: Path, class_count: int) -> str:
    """Log the ONNX file as an MLflow model with a signature, and return its URI."""
    import mlflow.onnx
    import numpy as np
    import onnx
    from mlflow.models import ModelSignature
    from mlflow.types import Schema, TensorSpec

    from convline.model_metadata import INPUT_NAME, OUTPUT_NAME

    signature = ModelSignature(
        Schema([TensorSpec(np.dtype(np.uint8), (-1, -1, -1, 3), INPUT_NAME)]),
        Schema([TensorSpec(np.dtype(np.float32), (-1, class_count), OUTPUT_NAME)]),
    )
    with mlflow.start_run(run_id):
        model_info = mlflow.onnx.log_model(
            onnx.load(model_path),
            name=re.sub(r"[/:.%\"']", "_", run_name),  # MLflow rejects these characters
            signature=signature,
            onnx_execution_providers=["CPUExecutionProvider"],
            pip_requirements=["onnx", "onnxruntime"],  # inferring them takes seconds
            save_as_external_data=False,
        )
    return model_info.model_uri
