"""Distributed training and a team's remote servers, all on the loopback interface."""

import glob
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from helpers import (
    QUICK_OVERRIDES,
    find_free_port,
    make_project,
    parse_executed_stages,
    read_metrics,
    read_output_table,
    run_command,
    run_stages,
    search_mlflow_runs,
    start_process,
    wait_until,
)

from convline.project import artifacts
from convline.project.paths import ProjectPaths
from convline.training.record import TrainingRecord

pytestmark = pytest.mark.full
LOOPBACK = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
DISCARD_OUTPUT = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


def assert_matches_single_process(project, reference):
    """Run the remaining stages, and compare the results with those of `reference`."""
    run_stages(project, "check", skip=("train",))
    assert len(read_output_table(project, "history.csv")) == 3
    # The evaluate stage counts each validation image once, in one process.
    metrics = read_metrics(project)
    best_epoch = artifacts.TRAINING.load(project, TrainingRecord).best_epoch
    assert best_epoch.val_accuracy == pytest.approx(metrics["val"]["accuracy"], abs=1e-5)
    assert metrics["test"]["accuracy"] >= read_metrics(reference)["test"]["accuracy"] - 0.1
    assert len(search_mlflow_runs(project)[1]) == 1


def test_two_processes_match_single_process(tmp_path, shapes_directory, trained_project):
    project = make_project(tmp_path, shapes_directory, "train.devices=2", "evaluate.folds=null")
    run_stages(project, "prepare")
    result = run_command("convline", "stage", "train", cwd=project.root, **LOOPBACK)
    assert result.stdout.count("Epoch 3") == 1
    assert_matches_single_process(project, trained_project)


def test_two_torchrun_nodes_match_single_process(tmp_path, shapes_directory, trained_project):
    launcher = "train.launcher=[torchrun, --nnodes=2, --node-rank=$NODE_RANK, "
    launcher += f"--master-addr=127.0.0.1, --master-port={find_free_port()}]"
    overrides = ("train.nodes=2", "evaluate.folds=null", launcher)
    first, second = (
        run_stages(make_project(tmp_path / name, shapes_directory, *overrides), "prepare")
        for name in ("first", "second")
    )
    command = ("convline", "stage", "train")
    environment = os.environ | LOOPBACK | {"NODE_RANK": "1"}
    with start_process(*command, cwd=second.root, env=environment) as second_node:
        run_command(*command, cwd=first.root, NODE_RANK=0, **LOOPBACK)
        assert second_node.wait(60) == 0
    assert not artifacts.WEIGHTS.get_path(second).parent.exists()
    assert_matches_single_process(first, trained_project)


@pytest.fixture
def postgres_uri():
    """Yield the SQLAlchemy URI of a temporary PostgreSQL server."""
    initdb_paths = glob.glob("/usr/lib/postgresql/*/bin/initdb")
    if not initdb_paths:
        pytest.skip("needs PostgreSQL")
    initdb = Path(initdb_paths[0])
    port = find_free_port()
    with ExitStack() as stack:
        # PostgreSQL refuses to run as root, and its user cannot enter pytest's directories.
        directory = stack.enter_context(tempfile.TemporaryDirectory())
        options = dict(DISCARD_OUTPUT)
        if os.geteuid() == 0:
            shutil.chown(directory, "postgres")
            options |= {"user": "postgres", "cwd": directory}
        subprocess.run([initdb, "-D", directory, "-U", "team", "--no-sync"], check=True, **options)
        arguments = ("-D", directory, "-k", directory, "-h", "127.0.0.1", "-p", port)
        stack.enter_context(start_process(initdb.with_name("postgres"), *arguments, **options))
        yield f"postgresql+psycopg://team@127.0.0.1:{port}/postgres"


@pytest.fixture
def s3_url(tmp_path, monkeypatch):
    """Yield the URL of a SeaweedFS server with the S3 bucket `team`."""
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS")
    boto3 = pytest.importorskip("boto3")
    ports = {service: find_free_port() for service in ("s3", "master", "volume", "filer")}
    url = f"http://127.0.0.1:{ports['s3']}"
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "team")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    command = ["weed", "server", f"-dir={tmp_path}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3"]
    command += ["-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-volume.max=30"]
    command += ["-s3.port.iceberg=0"]
    for service, port in ports.items():
        command += [f"-{service}.port={port}", f"-{service}.port.grpc={find_free_port()}"]
    with start_process(*command, cwd=tmp_path, **DISCARD_OUTPUT):
        wait_until(lambda: socket.create_connection(("127.0.0.1", ports["s3"])))
        boto3.client("s3", endpoint_url=url).create_bucket(Bucket="team")
        yield url


@pytest.fixture
def mlflow_server(s3_url, postgres_uri, tmp_path, monkeypatch):
    """Run `mlflow server` on PostgreSQL and S3, and point MLFLOW_TRACKING_URI at it."""
    monkeypatch.setenv("MLFLOW_S3_ENDPOINT_URL", s3_url)
    monkeypatch.setenv("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
    monkeypatch.setenv("MLFLOW_MODEL_CATALOG_URI", "")
    port = find_free_port()
    url = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "mlflow", "server", "--port", port, "--workers", 1]
    command += ["--backend-store-uri", postgres_uri, "--artifacts-destination", "s3://team/mlflow"]
    command += ["--allowed-hosts", f"127.0.0.1:{port}", "--cors-allowed-origins", url]
    command += ["--uvicorn-opts", "--lifespan off"]  # its start-up hook removes Docker containers
    with start_process(*command, ready_url=f"{url}/health", cwd=tmp_path, **DISCARD_OUTPUT):
        monkeypatch.setenv("MLFLOW_TRACKING_URI", url)
        yield


@pytest.mark.usefixtures("mlflow_server")
def test_push_clone_pull_and_predict_from_registry(s3_url, tmp_path, shapes_directory):
    original = ProjectPaths.from_root(tmp_path / "original")
    clone = ProjectPaths.from_root(tmp_path / "clone")
    overrides = (*QUICK_OVERRIDES, "tracking.model_name=discs")
    run_command("convline", "init", original.root, "--data", shapes_directory, "--copy", *overrides)
    for command in (
        "dvc remote add --default team s3://team/dvc",
        f"dvc remote modify team endpointurl {s3_url}",
        "dvc repro",
        "convline promote",
        "git add --all",
        "git commit -m Train",
        "dvc push",
    ):
        run_command(*command.split(), cwd=original.root)
    client, (run,) = search_mlflow_runs(original)
    assert run.data.tags["mlflow.source.git.commit"]
    report_path = Path(client.download_artifacts(run.info.run_id, "report.html", str(tmp_path)))
    assert "data:image/png" not in report_path.read_text(encoding="utf-8")

    run_command("git", "clone", original.root, clone.root)
    run_command("dvc", "pull", cwd=clone.root)
    assert parse_executed_stages(run_command("dvc", "repro", cwd=clone.root)) == ["configure"]
    assert artifacts.MODEL.load(clone) == artifacts.MODEL.load(original)
    image_path = shapes_directory / "red/r1.png"
    result = run_command("convline", "predict", "models:/discs@champion", image_path, cwd=tmp_path)
    assert result.stdout.splitlines()[1].startswith("red")
