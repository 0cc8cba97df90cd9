"""Tracing a model to the run that made it, and to the images that it was trained on."""

import ast
import json
import posixpath
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

from convline.errors import ConvlineError, UsageError
from convline.evaluation.comparison import FileFetcher, ImageOutcome, RunResult
from convline.lineage.mlflow_sync import get_synced_store, load_last_run
from convline.model_metadata import ModelMetadata
from convline.project import artifacts
from convline.project.paths import ProjectPaths
from convline.storage.files import hash_file, read_json, write_bytes
from convline.tracking.store import RunRecord, TrackingStore

if TYPE_CHECKING:  # `convline compare` loads neither onnxruntime nor the data package
    from convline.data.image_cache import ImageCache
    from convline.data.manifest import ImageRecord
    from convline.evaluation.new_images import ModelProvenance
    from convline.storage.filesystem import FileTree

_POSITIVE_KEY = "evaluate.positive"
_RENAME_KEY_PREFIX = "data.classes."
_DATA_TAG = "fingerprint.data"  # it covers each image and its split


class ProjectImages(NamedTuple):
    """Some images of a project, with their decoded pixels and their files."""

    records: "list[ImageRecord]"
    image_cache: "ImageCache"
    tree: "FileTree"


def find_run_result(name: str) -> RunResult:
    """Return the result of a registered model, an ONNX file, a git revision or an MLflow run."""
    if name.startswith("models:/"):
        result = _load_from_mlflow(name)
    elif Path(name).is_file():
        result = _load_from_project(Path(name)) or _load_for_file(name)
    else:
        result = _load_from_dvc(name) or _load_from_mlflow(name)
    if result is None:
        raise UsageError(f"'{name}' is not a file, an MLflow run, or a finished DVC experiment.")
    return result


def load_run_result(store: TrackingStore, run: Any, name: str | None = None) -> RunResult:
    """Return the result of an MLflow run. The connection to `store` must be open."""
    from convline.tracking.client import connect_client
    from convline.tracking.registry import download_artifact, read_artifact, read_full_param

    def fetch_file(relative_path: str, output_directory: Path) -> Path:
        with connect_client(store):
            return download_artifact(run, posixpath.basename(relative_path), output_directory)

    run_data = SimpleNamespace(
        params=run.data.params | {_POSITIVE_KEY: read_full_param(run, _POSITIVE_KEY)},
        metrics=run.data.metrics,
        tags=run.data.tags,
    )
    outcome_rows = read_artifact(run, "outcomes.json")
    return replace(
        parse_run_result(name or run.info.run_name, run_data, outcome_rows),
        classes=read_artifact(run, "dataset.json")["classes"],
        fetch_file=fetch_file,
    )


def create_file_result(name: str, metadata: ModelMetadata) -> RunResult:
    """Return what a model file says about itself, with no outcomes."""
    return RunResult(
        name=name,
        is_multi_label=metadata.task == "multi_label",
        positive_classes=list(metadata.decision_rule.positive_classes),
        params={},
        metrics={f"test.{key}": value for key, value in metadata.metrics.items()},
        outcomes=[],
        classes=metadata.classes,
        has_proxy_outcomes=True,
    )


def parse_run_result(
    name: str, run_data: Any, outcome_rows: Sequence[Sequence[Any]] = ()
) -> RunResult:
    """Return the typed result of `run_data`, which is a `RunRecord` or an MLflow `RunData`.

    No run logs its task, and an unset `evaluate.positive` is logged as "None", which is a valid
    class name. So both are read from the presence of a metric, which holds for every release.
    """
    outcomes = [ImageOutcome(*row) for row in outcome_rows]
    params = {key: str(value) for key, value in run_data.params.items()}
    return RunResult(
        name=name,
        is_multi_label="test.micro_f1" in run_data.metrics,
        positive_classes=(
            _parse_class_names(params[_POSITIVE_KEY], outcomes)
            if "test.misses" in run_data.metrics
            else []
        ),
        params=params | {"images": run_data.tags["fingerprint.images"][:6]},
        metrics=run_data.metrics,
        outcomes=outcomes,
    )


def find_provenance(model: str, metadata: ModelMetadata) -> "ModelProvenance | None":
    """Return what is known about the training data of `model`, a path or a registry URI.

    It comes from the project around the file or the working directory, or else from MLflow.
    """
    for project in _list_projects(model):
        with suppress(FileNotFoundError, ConvlineError):
            # The fingerprint covers each image and its split, so it matches a copied file too.
            if (
                read_json(artifacts.EVALUATION.get_path(project)).get("data")
                == metadata.fingerprints["data"]
            ):
                outcomes = map(ImageOutcome._make, artifacts.OUTCOMES.load(project))
                digests = {outcome.digest for outcome in outcomes if outcome.split != "test"}
                classes = project.load_params()["data"]["classes"] or {}
                renames = {str(old): new and str(new) for old, new in classes.items()}
                return _create_provenance(model, digests, renames)
    if find_spec("mlflow") and (model.startswith("models:/") or ProjectPaths.find(Path.cwd())):
        with suppress(ConvlineError):
            return load_run_provenance(find_run_result(model))
    return None


def load_run_provenance(run: RunResult) -> "ModelProvenance":
    """Return what `run` and the projects at hand know about the run's training data."""
    renames = {
        key.removeprefix(_RENAME_KEY_PREFIX): None if value == "None" else value
        for key, value in run.params.items()
        if key.startswith(_RENAME_KEY_PREFIX)
    }
    return _create_provenance(run.name, run.seen_digests, renames)


def load_project_images(model: str, digests: set[str]) -> ProjectImages | None:
    """Return the images with these `digests`, from the first project of `model` that has any."""
    from convline.data.dataset import Dataset
    from convline.data.manifest import Manifest
    from convline.project.image_cache import open_project_image_cache
    from convline.project.sources import open_project_tree

    for project in _list_projects(model):
        with suppress(OSError, ValueError, ConvlineError):  # ValueError: files of format 1
            manifest = artifacts.MANIFEST.load(project, Manifest)
            records = [record for record in manifest.records if record.digest in digests]
            if records:
                input_spec = artifacts.DATASET.load(project, Dataset).input_spec
                tree = open_project_tree(project)
                image_cache = open_project_image_cache(project, manifest, tree, input_spec)
                return ProjectImages(records, image_cache, tree)
    return None


def _list_projects(model: str) -> list[ProjectPaths]:
    """Return the projects around the file `model` and around the working directory."""
    directories = (Path(model).expanduser().parent, Path.cwd())
    return list(filter(None, map(ProjectPaths.find, directories)))


def _create_provenance(
    model: str, digests: set[str], renames: dict[str, str | None]
) -> "ModelProvenance":
    from convline.evaluation.new_images import ModelProvenance

    images = load_project_images(model, digests)
    return ModelProvenance(digests, renames, images and (images.records, images.image_cache))


def _parse_class_names(text: str, outcomes: list[ImageOutcome]) -> list[str]:
    """Return the names in `text`, which is `str(value)` of one name or of a list of names.

    A name that looks like a list, such as `[1]`, is recognized by being a label in `outcomes`.
    """
    if text.startswith("[") and all(outcome.label != text for outcome in outcomes):
        with suppress(SyntaxError, TypeError, ValueError):
            return [str(name) for name in ast.literal_eval(text)]
    return [text]


def _load_from_project(model_path: Path) -> RunResult | None:
    """Return the last run of the project around `model_path`, if that run made the file."""
    project = ProjectPaths.find(model_path.parent)
    record = load_last_run(project) if project else None
    if project and record and record.model_digest == hash_file(model_path):
        return _load_last_result(project, record, model_path)
    return None


def _load_last_result(
    project: ProjectPaths, record: RunRecord, model_path: Path
) -> RunResult | None:
    """Return the project's last run under `model_path`, or None if its files have changed since."""
    for artifact in (artifacts.OUTCOMES, artifacts.DATASET_HEADER):
        digest = artifact.exists(project) and hash_file(artifact.get_path(project))
        if digest != record.files[artifact.relative_path]:
            return None
    return replace(
        parse_run_result(str(model_path), record, artifacts.OUTCOMES.load(project)),
        classes=artifacts.DATASET_HEADER.load(project)["classes"],
        fetch_file=_with_model_path(lambda name, _: project.root / name, model_path),
    )


def _with_model_path(fetch_file: FileFetcher, model_path: Path) -> FileFetcher:
    """Return a fetcher that gives `model_path` for the model, and uses `fetch_file` otherwise."""
    return lambda relative_path, output_directory: (
        model_path
        if relative_path == artifacts.MODEL.relative_path
        else fetch_file(relative_path, output_directory)
    )


def _load_for_file(name: str) -> RunResult:
    """Return the MLflow run of a model file, or else the file with a run's outcomes on its data.

    An int8 or portable copy has no run, but has the data fingerprint of its original.
    """
    from convline.inference.predictor import Predictor

    path = Path(name)
    predictor = Predictor(path)
    metadata = predictor.metadata
    fingerprint = metadata.fingerprints["data"]
    run = None
    if predictor.is_portable or "int8_layers" in metadata.network:
        for project in _list_projects(name):
            record = load_last_run(project)
            if run is None and record and record.tags[_DATA_TAG] == fingerprint:
                run = _load_last_result(project, record, path)
    if run is None:
        from convline.tracking.client import connect_client
        from convline.tracking.registry import find_run_by_digest_tag, find_run_by_model_digest

        store = get_synced_store()
        with connect_client(store) as client:
            model_run = find_run_by_model_digest(client, hash_file(path))
            if model_run:
                return load_run_result(store, model_run, name)
            other_run = find_run_by_digest_tag(client, _DATA_TAG, fingerprint)
            run = load_run_result(store, other_run, name) if other_run else None
    if run is None:
        raise ConvlineError(
            f"No run was found for {name}, so its training images are unknown and could leak "
            "into a comparison. Use the file in its own project, set MLFLOW_TRACKING_URI to the "
            "store that has its run, or compare on new images with --data."
        )
    assert run.fetch_file
    return replace(
        create_file_result(name, metadata),
        params=run.params,
        outcomes=run.outcomes,
        fetch_file=_with_model_path(run.fetch_file, path),
    )


def _load_from_dvc(revision: str) -> RunResult | None:
    """Return the run at a git revision or DVC experiment, or None if there is none."""
    from dvc.api import DVCFileSystem
    from dvc.exceptions import DvcException
    from scmrepo.exceptions import SCMError

    project = ProjectPaths.find(Path.cwd())
    record_path = artifacts.RUN_RECORD.relative_path
    try:
        filesystem = project and DVCFileSystem(str(project.root), rev=revision)
        if not filesystem or not filesystem.exists(posixpath.dirname(record_path)):
            return None
    except (DvcException, SCMError, OSError):
        return None

    def read_file(relative_path: str) -> bytes:
        try:
            return filesystem.read_bytes(relative_path)
        except Exception as error:  # from DVC's index, its cache or a remote, with no common base
            raise ConvlineError(
                f"The results of {revision} are neither in DVC's cache nor on a remote. Run "
                "`dvc push --all-commits` where they were made, or name their MLflow run."
            ) from error

    def fetch_file(relative_path: str, output_directory: Path) -> Path:
        path = output_directory / posixpath.basename(relative_path)
        write_bytes(path, read_file(relative_path))
        return path

    record, outcome_rows, header = (
        json.loads(read_file(artifact.relative_path))
        for artifact in (artifacts.RUN_RECORD, artifacts.OUTCOMES, artifacts.DATASET_HEADER)
    )
    return replace(
        parse_run_result(revision, RunRecord(**record), outcome_rows),
        classes=header["classes"],
        fetch_file=fetch_file,
    )


def _load_from_mlflow(name: str) -> RunResult | None:
    """Return the MLflow run `name`, or None if there is none."""
    from convline.tracking.client import connect_client
    from convline.tracking.registry import find_run_by_name

    store = get_synced_store()
    with connect_client(store) as client:
        run = find_run_by_name(client, store, name)
        return load_run_result(store, run, name) if run else None
