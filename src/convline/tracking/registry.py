"""Looking up finished runs, and registering their models in MLflow's model registry."""

import io
import json
import re
from collections.abc import Callable, Iterator
from contextlib import redirect_stderr, suppress
from functools import partial, reduce
from operator import getitem
from pathlib import Path
from typing import Any

import mlflow.artifacts
from mlflow import MlflowClient
from mlflow.entities import Run
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException
from mlflow.utils.validation import MAX_PARAM_VAL_LENGTH
from ruamel.yaml import YAML

from convline.errors import ConvlineError, UsageError, format_names
from convline.tracking.client import find_runs, get_experiment_id, iter_search_results
from convline.tracking.runs import MODEL_TAG, MODEL_URI_TAG
from convline.tracking.store import TrackingStore

ALIAS_TAG = "alias"
_MIN_ID_PREFIX_LENGTH = 6


def list_finished_runs(client: MlflowClient, store: TrackingStore) -> list[Run]:
    """Return the experiment's runs whose model passed the check, newest first."""
    runs = find_runs(client, [get_experiment_id(client, store)])
    return [run for run in runs if MODEL_TAG in run.data.tags]


def find_run_by_model_digest(client: MlflowClient, digest: str) -> Run | None:
    """Return the newest run, in any experiment, whose model has `digest`."""
    return find_run_by_digest_tag(client, MODEL_TAG, digest)


def find_run_by_digest_tag(client: MlflowClient, tag: str, digest: str) -> Run | None:
    """Return the newest finished run, in any experiment, whose `tag` is `digest`."""
    if not digest.isalnum():  # it may come from a model file, and becomes part of a query
        return None
    experiments = iter_search_results(client.search_experiments)
    experiment_ids = [experiment.experiment_id for experiment in experiments]
    runs = find_runs(client, experiment_ids, f"tags.`{tag}` = '{digest}'")
    return next((run for run in runs if MODEL_TAG in run.data.tags), None)


def find_run_by_name(client: MlflowClient, store: TrackingStore, name: str) -> Run | None:
    """Return the finished run for `name`: a run name, an id, an id prefix or a `models:/` URI."""
    if name.startswith("models:/"):
        run = find_version_run(client, resolve_model_uri(client, name))
        if run is None:
            raise ConvlineError(
                f"MLflow has no convline run for {name}, as after `mlflow gc`, so its results are "
                f"unknown. `convline compare` with --data, and `convline evaluate`, score it on "
                "labelled images."
            )
        return run
    can_be_id_prefix = len(name) >= _MIN_ID_PREFIX_LENGTH
    runs = [
        run
        for run in find_runs(client, [get_experiment_id(client, store)])
        if run.info.run_name == name or (can_be_id_prefix and run.info.run_id.startswith(name))
    ]
    if not runs and re.fullmatch(r"[0-9a-f]{32}", name):  # a full id may be in another experiment
        runs = [*filter(None, [_get_or_none(client.get_run, name)])]
    finished_runs = [run for run in runs if MODEL_TAG in run.data.tags]
    if runs and not finished_runs:
        raise UsageError(f"Run '{name}' has no model that passed the check.")
    if len(finished_runs) > 1:
        run_ids = format_names(run.info.run_id for run in finished_runs)
        raise UsageError(f"Several runs match '{name}'. Use one of their ids: {run_ids}.")
    return finished_runs[0] if finished_runs else None


def find_version_run(client: MlflowClient, version: ModelVersion) -> Run | None:
    """Return the finished run of a model version or, if that is gone, another with its model."""
    run = _get_or_none(client.get_run, version.run_id) if version.run_id else None
    if run and MODEL_TAG in run.data.tags:
        return run
    digest = version.tags.get(MODEL_TAG)
    return find_run_by_model_digest(client, digest) if digest else None


def resolve_model_uri(client: MlflowClient, uri: str) -> ModelVersion:
    """Return the model version at `uri`, or raise `UsageError`."""
    match = re.fullmatch(r"models:/(.+)(?:@([^/]+)|/(\d+))", uri)
    if match is None:
        raise UsageError(f"'{uri}' is not of the form models:/NAME@ALIAS or models:/NAME/VERSION.")
    name, alias, version_number = match.groups()
    if alias:
        version = get_alias_version(client, name, alias)
    else:
        version = _get_or_none(client.get_model_version, name, version_number)
    if version is None:
        raise UsageError(f"MLflow's registry has no model at {uri}.")
    return version


def read_artifact(run: Run, name: str) -> Any:
    """Return the parsed content of one of the run's JSON or YAML artifacts."""
    try:
        text = mlflow.artifacts.load_text(f"{run.info.artifact_uri}/{name}")
    except (MlflowException, OSError) as error:
        raise _create_artifact_error(run, name) from error
    return YAML(typ="safe").load(text) if name.endswith(".yaml") else json.loads(text)


def download_artifact(run: Run, name: str, output_directory: Path) -> Path:
    """Download one of the run's artifacts, or its `model.onnx`, and return the file's path."""
    try:
        if name == "model.onnx":
            return download_model(run.data.tags[MODEL_URI_TAG], output_directory)
        uri = f"{run.info.artifact_uri}/{name}"
        return Path(mlflow.artifacts.download_artifacts(uri, dst_path=str(output_directory)))
    except (MlflowException, OSError) as error:
        raise _create_artifact_error(run, name) from error


def read_full_param(run: Run, key: str) -> str:
    """Return a param of `run`, from its `params.yaml` if MLflow's limit has truncated it."""
    text = run.data.params[key]
    if len(text) < MAX_PARAM_VAL_LENGTH:
        return text
    return str(reduce(getitem, key.split("."), read_artifact(run, "params.yaml")))


def download_model(uri: str, output_directory: Path) -> Path:
    """Download `models:/NAME@ALIAS` or `models:/NAME/VERSION`, and return the ONNX file's path."""
    model_directory = mlflow.artifacts.download_artifacts(uri, dst_path=str(output_directory))
    return Path(model_directory, "model.onnx")


def get_alias_version(client: MlflowClient, name: str, alias: str) -> ModelVersion | None:
    """Return the version of the registered model `name` that has `alias`, if any."""
    registered_model = _get_or_none(client.get_registered_model, name)
    version_number = registered_model.aliases.get(alias) if registered_model else None
    return client.get_model_version(name, version_number) if version_number else None


def register_model(client: MlflowClient, name: str, run: Run) -> ModelVersion:
    """Return the version of `name` with the run's model, creating it only if there is none."""
    digest = run.data.tags[MODEL_TAG]
    for version in _find_versions(client, f"tags.`{MODEL_TAG}` = '{digest}'"):
        if version.name == name:
            return version
    # Unlike the client's method, this also links the logged model to its version. It prints.
    with redirect_stderr(io.StringIO()):
        return mlflow.register_model(run.data.tags[MODEL_URI_TAG], name, tags={MODEL_TAG: digest})


def assign_alias(client: MlflowClient, version: ModelVersion, alias: str) -> None:
    """Point `alias` of the version's registered model at `version`."""
    client.set_registered_model_alias(version.name, alias, version.version)
    sync_alias_tags(client, version.name)


def sync_alias_tags(client: MlflowClient, name: str) -> None:
    """Tag the runs of the registered model `name` with their aliases, for the UI's runs table."""
    registered_model = _get_or_none(client.get_registered_model, name)
    if registered_model is None:
        return
    quoted_name = f'"{name}"' if "'" in name else f"'{name}'"
    for version in _find_versions(client, f"name = {quoted_name}"):
        aliases = sorted(
            alias
            for alias, version_number in registered_model.aliases.items()
            if str(version_number) == str(version.version)
        )
        with suppress(MlflowException):  # the run may be deleted, or the user's access read-only
            if aliases:
                client.set_tag(version.run_id, ALIAS_TAG, ", ".join(aliases))
            elif ALIAS_TAG in client.get_run(version.run_id).data.tags:
                client.delete_tag(version.run_id, ALIAS_TAG)


def _create_artifact_error(run: Run, name: str) -> ConvlineError:
    return ConvlineError(
        f"Cannot read the artifact {name} of run '{run.info.run_name}' from "
        f"{run.info.artifact_uri}. Check that it exists, and that you have access to it."
    )


def _find_versions(client: MlflowClient, query: str) -> Iterator[Any]:
    return iter_search_results(partial(client.search_model_versions, query))


def _get_or_none(getter: Callable[..., Any], *arguments: str) -> Any:
    """Return `getter(*arguments)`, or None if MLflow reports that the resource does not exist."""
    try:
        return getter(*arguments)
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return None
