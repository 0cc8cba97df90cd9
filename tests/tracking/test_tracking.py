"""Logging runs to MLflow, the model registry, and the SQLite store."""

import json
import re
import shutil
import sqlite3
import ssl
import subprocess
import sys
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import urljoin

import mlflow
import numpy as np
import onnx
import psutil
import pytest
import requests
from helpers import (
    COLOURS,
    REPOSITORY_ROOT,
    apply_overrides,
    find_free_port,
    make_disc,
    read_metrics,
    run_command,
    run_stages,
    run_stages_untracked,
    search_mlflow_runs,
    start_process,
    wait_until,
)
from mlflow.cli import gc
from ruamel.yaml import YAML

from convline import Predictor
from convline.cli.compare import promote
from convline.cli.model_file import open_model_file
from convline.config.params import drop_location_params
from convline.errors import ConvlineError
from convline.lineage.mlflow_sync import get_store, load_last_run, sync_project
from convline.lineage.provenance import find_run_result
from convline.project import artifacts
from convline.project.paths import ProjectPaths
from convline.stages import report
from convline.storage.files import hash_file
from convline.tracking.client import TrackingError, connect_client, get_experiment_id
from convline.tracking.live import stream_run
from convline.tracking.registry import download_model
from convline.tracking.runs import log_history, open_run


def test_run_has_params_metrics_artifacts_and_loadable_model(project_copy):
    """The copy is also a moved project, whose store was created in another directory."""
    run_id = sync_project(project_copy)
    client, (run,) = search_mlflow_runs(project_copy)
    assert (run.info.run_id, run.info.status) == (run_id, "FINISHED")
    assert run.info.artifact_uri.startswith(project_copy.root.as_uri())
    assert run.data.params["train.epochs"] == "3"
    assert run.data.metrics["test.accuracy"] == read_metrics(project_copy)["test"]["accuracy"]
    assert [metric.step for metric in client.get_metric_history(run_id, "val_loss")] == [1, 2, 3]
    assert (
        run.data.tags["fingerprint.data"]
        == Predictor(artifacts.MODEL.get_path(project_copy)).metadata.fingerprints["data"]
    )
    assert run.data.tags["version.torch"]
    assert run.info.run_name == f"{run_id[:4]}-fastnet-balanced"
    assert client.get_logged_model(run.outputs.model_outputs[0].model_id).name == run.info.run_name
    assert len({name.replace(".", "_") for name in run.data.metrics}) == len(run.data.metrics)
    assert run.data.tags["check.agreement"] == "1.0"
    assert not [name for name in run.data.metrics if name.startswith(("check", "seconds"))]
    assert "report.html" in [file.path for file in client.list_artifacts(run_id)]

    mlflow.set_tracking_uri(client.tracking_uri)
    model = mlflow.pyfunc.load_model(run.data.tags["convline.model_uri"])
    pixels = np.asarray(make_disc(0, COLOURS["red"], (32, 32)))
    (prediction,) = Predictor(artifacts.MODEL.get_path(project_copy)).predict(pixels)
    assert model.metadata.signature.inputs.input_names() == ["image"]
    mlflow_probabilities = model.predict({"image": pixels[None]})["probabilities"][0]
    assert mlflow_probabilities == pytest.approx([*prediction.probabilities.values()], abs=1e-5)


@pytest.mark.parametrize("deleted", ["run", "experiment", "store"])
def test_sync_recreates_deleted_run(project_copy, deleted):
    client, (original_run,) = search_mlflow_runs(project_copy)
    if deleted == "store":
        shutil.rmtree(project_copy.root / "mlruns")
    elif deleted == "run":
        client.delete_run(original_run.info.run_id)
    else:
        client.delete_experiment(original_run.info.experiment_id)
    assert sync_project(project_copy) == sync_project(project_copy) != original_run.info.run_id
    _, (recreated_run,) = search_mlflow_runs(project_copy)
    assert (recreated_run.data.params, recreated_run.data.metrics) == (
        original_run.data.params,
        original_run.data.metrics,
    )


def test_retraining_identical_model_creates_no_second_run(project_copy):
    run_stages(project_copy)
    assert len(search_mlflow_runs(project_copy)[1]) == 1


def test_unreachable_server_schedules_retry_and_hides_password(project_copy, monkeypatch, capsys):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:hunter2@127.0.0.1:{find_free_port()}")
    report_hash = artifacts.CODE_HASHES["report"].load(project_copy)
    run_stages(project_copy, skip=("train", "evaluate", "export"))
    output = capsys.readouterr().out
    assert "cannot be reached" in output
    assert "hunter2" not in output
    assert not [
        path
        for path in project_copy.root.rglob("*")
        if path.is_file() and b"hunter2" in path.read_bytes()
    ]
    assert (
        artifacts.CODE_HASHES["report"].load(run_stages(project_copy, "configure")) != report_hash
    )


@pytest.mark.parametrize(
    ("version", "status", "expected"),
    [
        (None, 401, "MLFLOW_TRACKING_PASSWORD"),
        ("3.19.0", 403, "permissions"),
        ("2.22.0", 404, "version 2.22.0"),
        (None, 404, "MLflow 3"),
    ],
)
def test_server_error_is_reported_with_its_cause(
    project_copy, monkeypatch, version, status, expected
):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if not (version and self.path == "/version"):
                self.send_error(status)
                return
            self.send_response(200)
            self.end_headers()
            self.wfile.write(version.encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{server.server_port}")
        with pytest.raises(TrackingError, match=expected):
            sync_project(project_copy)
        server.shutdown()


def record_variant(project, index, **params):
    """Replace the last run's outputs with those of another model, without training."""
    model_path = artifacts.MODEL.get_path(project)
    model = onnx.load(model_path)
    model.doc_string = f"variant {index}"
    onnx.save(model, model_path)
    record = load_last_run(project)
    record.files[artifacts.MODEL.relative_path] = hash_file(model_path)
    record.params.update({"seed": index, **params})
    record.metrics["val.accuracy"] = index / 10
    artifacts.RUN_RECORD.save(project, record)


def fail_sync_of_variants(project, monkeypatch, indices):
    """Try twice to log each variant as the DVC experiment `variant.INDEX`."""
    for index in indices:
        record_variant(project, index)
        with monkeypatch.context() as patch:
            patch.setenv("DVC_EXP_NAME", f"variant.{index}")
            for _ in range(2):
                with pytest.raises(TrackingError):
                    sync_project(project)


def assert_variants_are_logged(project, indices, output_directory):
    """Assert that the newest runs are those of the variants, and return the number of runs."""
    client, runs = search_mlflow_runs(project)
    for index, run in zip(reversed(indices), runs[: len(indices)], strict=True):
        assert (run.info.run_name, run.info.status) == (f"variant.{index}", "FINISHED")
        assert run.data.params["seed"] == str(index)
        assert run.data.metrics["val.accuracy"] == index / 10
        assert len(client.get_metric_history(run.info.run_id, "val_loss")) == 3
        with connect_client(get_store(project)):
            uri = run.data.tags["convline.model_uri"]
            model_path = download_model(uri, output_directory / str(index))
        assert onnx.load(model_path).doc_string == f"variant {index}"
    return len(runs)


def test_pending_runs_are_logged_once_despite_damaged_one(
    project_copy, monkeypatch, tmp_path, capsys
):
    store = get_store(project_copy)
    with monkeypatch.context() as patch:
        patch.setattr("convline.tracking.client._prepare_database", lambda *_: 1 / 0)
        fail_sync_of_variants(project_copy, monkeypatch, [1, 2, 3])
    damaged_directory = min(store.pending_directory.glob("*/"))
    (damaged_directory / "run.json").write_text("")
    shutil.rmtree(project_copy.cache_directory)
    artifacts.RUN_RECORD.get_path(project_copy).unlink()  # as after a failed run
    for _ in range(2):
        assert sync_project(project_copy) is None
    assert assert_variants_are_logged(project_copy, [2, 3], tmp_path) == 3
    assert [*store.pending_directory.glob("*/")] == [damaged_directory]
    assert str(damaged_directory) in capsys.readouterr().out


@pytest.mark.full
def test_server_gets_every_run_after_outage_and_rejected_host(project_copy, monkeypatch, tmp_path):
    apply_overrides(project_copy, "tracking.experiment=team")
    run_stages(project_copy, "configure")
    port = find_free_port()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{port}")
    fail_sync_of_variants(project_copy, monkeypatch, [1, 2])
    monkeypatch.setenv("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
    monkeypatch.setenv("MLFLOW_MODEL_CATALOG_URI", "")
    database = shutil.copy(project_copy.root / "mlruns/mlflow.db", tmp_path)  # saves creating one
    command = [sys.executable, "-m", "mlflow", "server", "--port", port, "--workers", 1]
    command += ["--backend-store-uri", f"sqlite:///{database}"]
    command += ["--allowed-hosts", f"localhost:{port}", "--uvicorn-opts", "--lifespan off"]
    with start_process(*command, ready_url=f"http://127.0.0.1:{port}/health", cwd=tmp_path):
        with pytest.raises(TrackingError, match=f"127.0.0.1:{port} to --allowed-hosts"):
            sync_project(project_copy)
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://localhost:{port}")
        assert sync_project(project_copy) == sync_project(project_copy)
        assert assert_variants_are_logged(project_copy, [1, 2], tmp_path) == 2
    assert not [*(project_copy.root / "mlruns").rglob("run.json")]


def test_client_certificate_is_requested_and_used(project_copy, tmp_path, monkeypatch):
    if not shutil.which("openssl"):
        pytest.skip("openssl is not on the PATH")
    key, certificate, key_and_certificate = (
        tmp_path / name for name in ("key.pem", "cert.pem", "both.pem")
    )
    subject = ("-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1")
    run_command("openssl", "req", "-x509", "-nodes", "-keyout", key, "-out", certificate, *subject)
    key_and_certificate.write_bytes(key.read_bytes() + certificate.read_bytes())
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=certificate)
    context.load_cert_chain(key_and_certificate)
    context.verify_mode = ssl.CERT_REQUIRED

    with HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"https://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("MLFLOW_TRACKING_SERVER_CERT_PATH", str(certificate))
        with (
            pytest.raises(ConvlineError, match="CLIENT_CERT_PATH"),
            connect_client(get_store(project_copy)),
        ):
            pass
        monkeypatch.setenv("MLFLOW_TRACKING_CLIENT_CERT_PATH", str(key_and_certificate))
        with connect_client(get_store(project_copy)) as client:
            assert client.tracking_uri.startswith("https:")
        server.shutdown()


def test_live_run_accepts_any_class_name_and_ends_as_scheduled(project_copy, monkeypatch):
    # On a busy machine, importing MLflow alone can take longer than the default.
    monkeypatch.setattr("convline.tracking.live._FLUSH_TIMEOUT_SECONDS", 120)
    names = ["Cherry_(including_sour)", "Cherry_[including_sour]", "a/../b", "é,+", "x" * 300]
    params = {f"data.classes.{name}": index for index, name in enumerate(names)}
    with stream_run(get_store(project_copy), "other", params):
        pass
    wait_until(lambda: search_mlflow_runs(project_copy)[1][0].info.status == "SCHEDULED", 60)
    assert sorted(search_mlflow_runs(project_copy)[1][0].data.params.values()) == [*"01234"]


def test_moved_store_has_no_stale_uris_or_open_temporary_files(project_copy, trained_project):
    promote(None, "champion", force=False)
    moved_project = ProjectPaths.from_root(
        shutil.copytree(project_copy.root, project_copy.root.with_name("moved"))
    )
    search_mlflow_runs(moved_project)
    with closing(sqlite3.connect(moved_project.root / "mlruns/mlflow.db")) as connection:
        sql_dump = "".join(connection.iterdump())
    assert moved_project.root.as_uri() in sql_dump
    assert not any(
        f"{old_project.root.as_uri()}/" in sql_dump
        for old_project in (trained_project, project_copy)
    )
    assert not [file for file in psutil.Process().open_files() if ".partial" in file.path]


def test_promote_gates_versions_and_tags_models(project_copy, monkeypatch, shapes_directory):
    def retrain(*overrides):
        apply_overrides(project_copy, *overrides)
        report.run(run_stages_untracked(project_copy, monkeypatch))

    def get_version_count_and_champion():
        client, _ = search_mlflow_runs(project_copy)
        champion = client.get_model_version_by_alias("shapes", "champion")
        return len(client.search_model_versions()), int(champion.version)

    promote(None, "champion", force=False)
    promote(None, "champion", force=False)
    assert get_version_count_and_champion() == (1, 1)
    outputs = [
        run_command(
            "convline", "predict", model, shapes_directory / "red/r0.png", "--format", "jsonl"
        ).stdout
        for model in ("models:/shapes@champion", artifacts.MODEL.get_path(project_copy))
    ]
    assert json.loads(outputs[0]) == json.loads(outputs[1])

    retrain("train.lr=1e-9", "train.epochs=1")
    with pytest.raises(ConvlineError, match="--force"):
        promote(None, "champion", force=False)
    retrain("data.classes={red: null}")
    with pytest.raises(ConvlineError, match=r"\bred\b"):
        promote(None, "champion", force=False)
    promote(None, "champion", force=True)
    assert get_version_count_and_champion() == (2, 2)
    promote("models:/shapes/1", "champion", force=True)
    assert get_version_count_and_champion() == (2, 1)
    client, runs = search_mlflow_runs(project_copy)
    assert [run.data.tags.get("alias") for run in runs] == [None, None, "champion"]
    model = client.get_logged_model(runs[2].data.tags["convline.model_uri"].rpartition("/")[2])
    assert json.loads(model.tags["mlflow.modelVersions"]) == [{"name": "shapes", "version": 1}]
    for invalid_uri in (
        "models:/shapes/9",
        "models:/shapes@none",
        "models:/none/1",
        "models:/shapes",
    ):
        with pytest.raises(ConvlineError, match=invalid_uri):
            promote(invalid_uri, "champion", force=True)

    (project_copy.output_directory / "check.json").write_text('{"passed": false}')
    with pytest.raises(ConvlineError, match="check"):
        promote(None, "other", force=True)


def collect_run(project, run_id):
    """Delete a run permanently with `mlflow gc`."""
    with connect_client(get_store(project)) as client:
        client.delete_run(run_id)
        uri = client.tracking_uri
        gc.main(["--backend-store-uri", uri, "--tracking-uri", uri], standalone_mode=False)


def test_promote_handles_versions_whose_runs_were_collected(project_copy, tmp_path):
    def get_champion_version():
        client, _ = search_mlflow_runs(project_copy)
        return int(client.get_model_version_by_alias("shapes", "champion").version)

    promote(None, "champion", force=False)
    collect_run(project_copy, sync_project(project_copy))
    promote(None, "champion", force=False)  # the last run is logged again, with the same model
    assert get_champion_version() == 1

    collect_run(project_copy, sync_project(project_copy))
    record_variant(project_copy, 1)
    with pytest.raises(ConvlineError, match="mlflow gc"):
        find_run_result("models:/shapes@champion")
    for name, expected_version in ((None, 2), ("models:/shapes/1", 1)):
        with pytest.raises(ConvlineError, match="--force"):
            promote(name, "champion", force=False)
        promote(name, "champion", force=True)
        assert get_champion_version() == expected_version
    with open_model_file("models:/shapes@champion") as model_path:
        assert "red" in Predictor(model_path).metadata.classes


def test_forced_promotion_needs_no_artifacts_of_champion(project_copy):
    promote(None, "champion", force=False)
    next((project_copy.root / "mlruns").rglob("outcomes.json")).unlink()
    record_variant(project_copy, 1)
    with pytest.raises(ConvlineError, match=r"outcomes\.json.*--force"):
        promote(None, "champion", force=False)
    promote(None, "champion", force=True)
    assert search_mlflow_runs(project_copy)[1][0].data.tags["alias"] == "champion"


def test_positive_classes_longer_than_param_limit_are_read_whole(project_copy):
    names = [f"class with a long name, {index}" for index in range(300)]
    params = project_copy.load_params()
    params["evaluate"]["positive"] = names
    YAML(typ="safe").dump(params, project_copy.params_file)
    record = load_last_run(project_copy)
    record.metrics["test.misses"] = 0
    artifacts.RUN_RECORD.save(project_copy, record)
    record_variant(project_copy, 1, **drop_location_params(params))
    assert find_run_result(sync_project(project_copy)).positive_classes == names


def test_history_accepts_any_metric_name_and_params_stay_distinct(project_copy):
    names = ["val/f1", "recall (é, +)", "..", "../a", "/a", "a//b", "a/", "", "a\n", "x" * 300]
    row = {name: index for index, name in enumerate(names)}
    params = {"first": "x" * 7000, "second": "x" * 7001}
    store = get_store(project_copy)
    with connect_client(store) as client:
        run_id = open_run(client, get_experiment_id(client, store), "a", params, None).info.run_id
        log_history(client, run_id, [{"epoch": 1, "phase": "all", **row}])
        run_data = client.get_run(run_id).data
    assert sorted(run_data.metrics.values()) == [*range(len(names))]
    assert run_data.metrics["val/f1"] == 0
    assert len(set(run_data.params.values())) == 2


@pytest.mark.full
def test_ui_shows_runs_only_with_token_and_ends_with_its_process(project_copy, browser):
    promote(None, "champion", force=False)
    _, (run,) = search_mlflow_runs(project_copy)
    port = find_free_port()
    with start_process("convline", "ui", "--port", port, stdout=subprocess.PIPE, text=True) as ui:
        url = ui.stdout.readline().split()[-1]
        page = browser.new_page()

        def wait_for_runs_table():
            page.get_by_text(run.info.run_name).first.wait_for(timeout=60_000)
            for text in ("champion", "balanced", "Model registry"):
                page.get_by_text(text, exact=True).first.wait_for()
            page.get_by_role("columnheader", name="cv.balanced_accuracy").first.wait_for()

        page.goto(url)
        wait_for_runs_table()
        page.get_by_text(run.info.run_name).first.click()
        page.get_by_role("tab", name="Artifacts").wait_for()
        assert page.get_by_text("Model registry").first.is_visible()  # not in the GenAI mode
        page.go_back()
        wait_for_runs_table()
        page.reload()
        wait_for_runs_table()
        assert not page.context.cookies()

        report_path = f"get-artifact?run_uuid={run.info.run_id}&path=report.html"
        assert requests.get(urljoin(url, report_path)).ok
        assert requests.get(urljoin(url, f"/{report_path}")).status_code == 403
        delete_url = urljoin(url, "/api/2.0/mlflow/runs/delete")
        assert requests.post(delete_url, json={"run_id": run.info.run_id}).status_code == 403

        process = psutil.Process(ui.pid)
        assert not process.children()
        sockets = process.net_connections()
        assert [entry.laddr.port for entry in sockets if entry.status == "LISTEN"] == [port]
        ui.terminate()
        assert ui.wait(30) == 143
    client, _ = search_mlflow_runs(project_copy)
    assert client.get_experiment(run.info.experiment_id).tags == {}


def test_failed_migration_leaves_store_unchanged(project_copy):
    database = project_copy.root / "mlruns/mlflow.db"
    (project_copy.root / "mlruns/.mlflow.db.version").write_text("99.0.0")
    with closing(sqlite3.connect(database)) as connection, connection:
        connection.execute("UPDATE alembic_version SET version_num = 'future'")
    original_bytes = database.read_bytes()
    with pytest.raises(ConvlineError, match="newer MLflow"):
        sync_project(project_copy)
    assert database.read_bytes() == original_bytes


@pytest.mark.full
def test_migration_from_oldest_mlflow_preserves_runs_and_champion(project_copy, tmp_path):
    oldest_version = re.search(r'"mlflow>=(.*)"', (REPOSITORY_ROOT / "pyproject.toml").read_text())[
        1
    ]
    old_site = tmp_path / "old"
    install_command = (sys.executable, "-m", "pip", "install", "--target", old_site)
    run_command(*install_command, "--no-deps", f"mlflow=={oldest_version}")
    run_command(*install_command, "importlib_metadata<10")  # only the old release requires it
    shutil.rmtree(project_copy.root / "mlruns")
    run_command("convline", "promote", PYTHONPATH=old_site)
    with closing(sqlite3.connect(project_copy.root / "mlruns/mlflow.db")) as connection:
        (run_id,) = connection.execute("SELECT run_uuid FROM runs").fetchone()
    assert (project_copy.root / "mlruns/.mlflow.db.version").read_text().startswith(oldest_version)
    ranking = run_command("convline", "compare").stdout
    assert "red" in run_command("convline", "inspect", "models:/shapes@champion").stdout
    _, (run,) = search_mlflow_runs(project_copy)
    assert run.info.run_id == run_id
    assert run.info.run_name in ranking
