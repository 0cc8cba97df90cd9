"""The settings and location of a store, and a run's record. It avoids MLflow's slow import."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self
from urllib.parse import unquote

from pydantic import Field, field_validator

from convline.schema import Record, Settings

COMMIT_TAG = "mlflow.source.git.commit"
DIRTY_TAG = "mlflow.source.git.dirty"
SNAPSHOT_TAG = "convline.snapshot"  # a commit that includes the uncommitted changes

_PASSWORD_PATTERN = re.compile(
    r"(://[^/:\s]*:)\S+(?=@)|([?&](?:password|pwd|token)=)[^&\s]+", re.IGNORECASE
)
_SQLITE_PREFIX = "sqlite:///"

MlflowName = Annotated[str, Field(min_length=1, max_length=256)]


class TrackingSettings(Settings):
    """The `tracking` settings."""

    uri: str | None
    experiment: MlflowName | None
    model_name: MlflowName | None
    send_pictures: bool
    project_name: MlflowName | None = None
    project_id: MlflowName | None = None

    @field_validator("uri")
    @classmethod
    def _reject_password(cls, uri: str | None) -> str | None:
        if uri and _PASSWORD_PATTERN.search(uri):
            raise ValueError(
                "it contains a password, which would be committed with conf/. Put the whole URI in "
                "the variable MLFLOW_TRACKING_URI, or the password in MLFLOW_TRACKING_PASSWORD"
            )
        return uri


class RunRecord(Record):
    """Everything that is logged to MLflow for a run. Those of earlier releases must still load."""

    training_fingerprint: str
    metadata_fingerprint: str
    class_count: int
    params: dict[str, Any]
    resolved_settings: dict[str, Any]
    tags: dict[str, str]
    history: list[dict[str, Any]]
    metrics: dict[str, Any]
    files: dict[str, str]  # the digest of each, by its path in the project
    costs: dict[str, float] = Field(default_factory=dict)  # timings, which no cached file has

    @property
    def model_digest(self) -> str:
        return self.files["outputs/model.onnx"]


class FinishedRun(Record):
    """A run's record, with the context that a later process needs to log it."""

    record: RunRecord
    experiment: str
    name: str | None  # of its DVC experiment
    time_ms: int


@dataclass(frozen=True, repr=False)  # the URI may hold a password
class TrackingStore:
    """An MLflow tracking store, and the names that a project uses in it."""

    uri: str
    experiment: str
    model_name: str
    directory: Path  # for the default SQLite file, and for artifacts unless a server stores them

    @classmethod
    def from_settings(cls, workspace: Path, settings: TrackingSettings) -> Self:
        root = workspace.resolve()
        uri = settings.uri or os.environ.get("MLFLOW_TRACKING_URI") or "sqlite:///mlruns/mlflow.db"
        if uri.startswith(_SQLITE_PREFIX):  # relative to the project, wherever the stage runs
            uri = to_sqlite_uri(root / os.path.expanduser(uri.removeprefix(_SQLITE_PREFIX)))
        name = settings.project_name or root.name
        # Other projects with this name may use any store outside the project.
        if settings.project_id and not uri.startswith(f"{to_sqlite_uri(root)}/"):
            name = f"{name}-{settings.project_id}"
        return cls(uri, settings.experiment or name, settings.model_name or name, root / "mlruns")

    @property
    def is_server(self) -> bool:
        return self.uri.startswith(("http:", "https:", "databricks"))

    @property
    def database(self) -> Path | None:
        """The path of an SQLite store, or None for any other kind."""
        is_sqlite = self.uri.startswith(_SQLITE_PREFIX)
        return Path(unquote(self.uri.removeprefix(_SQLITE_PREFIX))) if is_sqlite else None

    @property
    def pending_directory(self) -> Path:
        """The directory of the runs that could not be logged yet.

        It does not depend on a server's URI, since a corrected URI may be what ends an outage.
        """
        return self.directory / "pending" / ("sqlite" if self.database else "remote")

    @property
    def server_url(self) -> str:
        """The URI of a tracking server, without any credentials."""
        return re.sub(r"://\S*@", "://", self.uri).rstrip("/")

    def __str__(self) -> str:
        return str(self.database or mask_passwords(self.uri))


def to_sqlite_uri(database: Path) -> str:
    return _SQLITE_PREFIX + database.as_posix().replace("%", "%25").replace("?", "%3F")


def mask_passwords(text: str) -> str:
    return _PASSWORD_PATTERN.sub(r"\1\2***", text)
