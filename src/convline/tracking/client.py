"""Connecting to an MLflow store, and creating, migrating and relocating a project's SQLite one."""

import logging
import os
import re
import socket
import sqlite3
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import mlflow
import requests
from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import LifecycleStage, Run

from convline.errors import ConvlineError
from convline.storage.files import make_untracked_directory, write_atomically, write_text
from convline.tracking.store import TrackingStore, mask_passwords, to_sqlite_uri

_CONNECT_TIMEOUT_SECONDS = 4
_MIN_SERVER_MAJOR_VERSION = 3  # the first with logged models
_ENVIRONMENT_DEFAULTS = {
    # MLflow's defaults would wait for many minutes on a server that is down.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "60",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_RECORD_ENV_VARS_IN_MODEL_LOGGING": "false",
}
_POOL_CLASS_VARIABLE = "MLFLOW_SQLALCHEMYSTORE_POOLCLASS"
# Left in the environment, these would send the next project in this process to the same store.
_RESTORED_VARIABLES = ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI", _POOL_CLASS_VARIABLE)
_CREDENTIAL_VARIABLES = (
    "MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or MLFLOW_TRACKING_TOKEN"
)
# The description of an error, by a pattern in MLflow's message. The first match applies.
_ERROR_DESCRIPTIONS = {
    "Invalid Host header": (
        "rejected the host name. Add {host} to --allowed-hosts of `mlflow server`."
    ),
    "error code 401|UNAUTHENTICATED|password authentication failed": (
        f"rejected the credentials. Check {_CREDENTIAL_VARIABLES}."
    ),
    "error code 403|PERMISSION_DENIED": (
        "denied access. Check the rules of any proxy, and the permissions of the account in "
        f"{_CREDENTIAL_VARIABLES}."
    ),
    "error code 404|ENDPOINT_NOT_FOUND": (
        "lacks an API endpoint (status 404). Check the path in its URI, and that it runs MLflow "
        f"{_MIN_SERVER_MAJOR_VERSION} or later."
    ),
}


class TrackingError(ConvlineError):
    """The store is unavailable. This never discards a finished training run."""


@contextmanager
def connect_client(store: TrackingStore) -> Iterator[MlflowClient]:
    """Yield a client for `store`, and convert any other error in the block to `TrackingError`."""
    for name, default in _ENVIRONMENT_DEFAULTS.items():
        os.environ.setdefault(name, default)
    for name in ("mlflow", "alembic", "urllib3"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    saved_variables = {name: os.environ[name] for name in _RESTORED_VARIABLES if name in os.environ}
    try:
        if store.database:
            # The file may be replaced, so no connection to it is kept open.
            os.environ[_POOL_CLASS_VARIABLE] = "NullPool"
            _prepare_database(store.database, store.directory)
        else:
            _check_server(store)
        mlflow.set_tracking_uri(store.uri)
        mlflow.set_registry_uri(store.uri)
        yield MlflowClient(store.uri, store.uri)
    except ConvlineError:
        raise
    except Exception as error:  # from MLflow, HTTP, SQL or S3, with no common base class
        raise TrackingError(_describe_store_error(error, store)) from error
    finally:
        for name in _RESTORED_VARIABLES:
            os.environ.pop(name, None)
        os.environ.update(saved_variables)


def get_experiment_id(client: MlflowClient, store: TrackingStore) -> str:
    """Return the id of `store.experiment`, creating it if it is missing or was deleted."""
    with FileLock(make_untracked_directory(store.directory) / ".lock"):
        experiment = client.get_experiment_by_name(store.experiment)
        if experiment:
            experiment_id = experiment.experiment_id
            if experiment.lifecycle_stage != LifecycleStage.DELETED:
                return experiment_id
            # A deleted experiment reserves its name, and must be restored to be renamed.
            client.restore_experiment(experiment_id)
            client.rename_experiment(experiment_id, f"{store.experiment} (deleted {experiment_id})")
            client.delete_experiment(experiment_id)
        artifact_uri = None if store.is_server else (store.directory / "artifacts").as_uri()
        return client.create_experiment(store.experiment, artifact_uri)


def find_runs(client: MlflowClient, experiment_ids: list[str], query: str = "") -> Iterator[Run]:
    """Yield the runs that match the MLflow filter `query`, newest first."""
    return iter_search_results(partial(client.search_runs, experiment_ids, query))


def iter_search_results(search: Callable[..., Any]) -> Iterator[Any]:
    """Yield the results on all pages of one of MLflow's paginated `search_*` methods."""
    page = search()
    yield from page
    while page.token:
        page = search(page_token=page.token)
        yield from page


def _check_server(store: TrackingStore) -> None:
    """Raise if the server is unreachable or too old, before any request with a long timeout."""
    url = urlsplit(store.uri)
    if url.scheme in ("http", "https"):
        is_insecure = os.environ.get("MLFLOW_TRACKING_INSECURE_TLS", "").lower() in ("true", "1")
        server_certificate = os.environ.get("MLFLOW_TRACKING_SERVER_CERT_PATH", True)
        response = requests.get(
            f"{store.uri.rstrip('/')}/version",
            timeout=_CONNECT_TIMEOUT_SECONDS,
            verify=False if is_insecure else server_certificate,
            cert=os.environ.get("MLFLOW_TRACKING_CLIENT_CERT_PATH"),
        )
        version = re.fullmatch(r"(\d+)\.[\w.]+", response.text)  # or a request for credentials
        if version and int(version[1]) < _MIN_SERVER_MAJOR_VERSION:
            raise TrackingError(
                f"MLflow at {store} has version {version[0]}, but convline requires "
                f"{_MIN_SERVER_MAJOR_VERSION} or later. Upgrade the server, or set tracking.uri "
                "to another."
            )
    elif url.hostname and url.scheme.startswith(("postgres", "mysql")):
        port = url.port or (3306 if url.scheme.startswith("mysql") else 5432)
        socket.create_connection((url.hostname, port), timeout=_CONNECT_TIMEOUT_SECONDS).close()


def _describe_store_error(error: Exception, store: TrackingStore) -> str:
    """Return a message for `error` without passwords, with a remedy where one is known."""
    message = mask_passwords(str(error))
    for pattern, description in _ERROR_DESCRIPTIONS.items():
        if re.search(pattern, message):
            return f"MLflow at {store} {description.format(host=urlsplit(store.server_url).netloc)}"
    is_tls_aborted = store.uri.startswith("https:") and "Connection aborted" in message
    if isinstance(error, requests.exceptions.SSLError) or "SSLError" in message or is_tls_aborted:
        return (
            f"The TLS connection to MLflow at {store} failed. If it requires a client certificate, "
            "set MLFLOW_TRACKING_CLIENT_CERT_PATH. If its certificate has a private authority, "
            "set MLFLOW_TRACKING_SERVER_CERT_PATH."
        )
    if isinstance(error, OSError) and not store.database:
        return f"MLflow at {store} cannot be reached ({type(error).__name__})."
    reason = message.strip().splitlines()[0] if message else repr(error)
    return f"MLflow at {store} failed: {reason}"


def _prepare_database(database: Path, store_directory: Path) -> None:
    """Create an SQLite store if it is missing, and update it after an MLflow upgrade or a move.

    A database outside the project's `store_directory` may be shared, so it is only ever created.
    """
    is_in_project = database.parent == store_directory
    if is_in_project:
        make_untracked_directory(store_directory)
    version_path = database.with_name(f".{database.name}.version")  # of the last MLflow to open it
    with FileLock(database.with_name(f".{database.name}.lock")):
        is_new = not database.exists()
        if is_new:  # atomically, because a store whose creation was interrupted never opens
            with write_atomically(database) as temporary_path:
                MlflowClient(to_sqlite_uri(temporary_path)).search_experiments(max_results=1)
        if not is_in_project:
            return
        if not version_path.exists() or version_path.read_text("utf-8") != mlflow.__version__:
            if not is_new:
                _migrate_database(database)
            write_text(version_path, mlflow.__version__)
        _relocate_artifacts(database, (store_directory / "artifacts").as_uri())


def _migrate_database(database: Path) -> None:
    """Upgrade the schema on a copy. MLflow would reject an older store, or alter it in place."""
    with write_atomically(database) as copy_path:
        with (
            closing(sqlite3.connect(database)) as source,
            closing(sqlite3.connect(copy_path)) as destination,
        ):
            source.backup(destination)
        command = [sys.executable, "-P", "-m", "mlflow", "db", "upgrade", to_sqlite_uri(copy_path)]
        if subprocess.run(command, capture_output=True).returncode:
            raise RuntimeError(
                f"MLflow {mlflow.__version__} cannot upgrade this store, which is unchanged. "
                "If a newer MLflow created it, install that version."
            )


def _relocate_artifacts(database: Path, artifact_uri: str) -> None:
    """Replace the artifact URIs of a project's former locations with `artifact_uri`.

    This is the only write to MLflow's private tables. MLflow stores the artifact location of each
    experiment, run, logged model and model version as an absolute URI, and has no API or command
    that changes one: `mlflow db move-resources` retargets only an experiment's future runs.
    Logging the runs again would change their ids. Columns are found by their names' suffixes, so
    that no schema is assumed.
    """
    with closing(sqlite3.connect(database, timeout=60)) as connection, connection:
        uri_columns = connection.execute(
            "SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c "
            "WHERE t.type = 'table' AND (c.name LIKE '%location' OR c.name LIKE '%uri')"
        ).fetchall()
        stored_uris = {
            uri
            for table, column in uri_columns
            for (uri,) in connection.execute(
                f'SELECT "{column}" FROM "{table}" WHERE "{column}" LIKE ?',
                ["file:%/mlruns/artifacts"],
            )
        }
        for stale_uri, (table, column) in product(stored_uris - {artifact_uri}, uri_columns):
            connection.execute(
                f'UPDATE "{table}" SET "{column}" = replace("{column}", ?, ?)',
                [stale_uri, artifact_uri],
            )
