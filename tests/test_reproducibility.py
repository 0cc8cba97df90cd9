"""Bit-identical results, and recovery from interruptions and failures."""

import errno
import importlib
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import nullcontext, suppress

import psutil
import pytest
import torch
from helpers import (
    QUICK_OVERRIDES,
    STAGES,
    apply_overrides,
    copy_package,
    make_disc,
    make_project,
    parse_executed_stages,
    run_command,
    run_stages,
    run_stages_untracked,
    save_image,
    search_mlflow_runs,
    start_process,
    wait_until,
)

from convline.cli import describe_error
from convline.errors import ConvlineError
from convline.project import artifacts
from convline.project.paths import ProjectPaths
from convline.stages import prepare

DROPOUT_OVERRIDES = (
    "model=textbook",
    "model.layers=[{type: conv, filters: 8}, {type: batch_norm}, {type: relu}, "
    "{type: global_max_pool}, {type: dropout}, {type: dense}]",
    "train.augment.rotate=10",
)


def read_results(project):
    """Return the bytes of the model and of metrics.json."""
    return artifacts.MODEL.load(project), artifacts.METRICS.get_path(project).read_bytes()


def test_results_depend_on_seed_but_not_on_paths_or_file_order(
    trained_project, shapes_directory, tmp_path, monkeypatch
):
    source = tmp_path / "renamed"
    for path in sorted(shapes_directory.glob("*/*"), reverse=True):
        (source / path.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, source / path.parent.name / path.name[::-1])
    project = run_stages_untracked(make_project(tmp_path / "other", source), monkeypatch)
    assert read_results(project) == read_results(trained_project)
    apply_overrides(project, "seed=1")
    run_stages_untracked(project, monkeypatch, "train")
    assert artifacts.WEIGHTS.load(project) != artifacts.WEIGHTS.load(trained_project)


def interrupt_training(project, monkeypatch, after_epoch):
    """Run the train stage until `after_epoch` has been checkpointed."""

    def on_epoch(history):
        if len(history) == after_epoch:
            raise InterruptedError

    with monkeypatch.context() as patch:
        patch.setattr("convline.stages.train.stream_run", lambda *_: nullcontext(on_epoch))
        with pytest.raises(InterruptedError):
            run_stages(project, "train")


@pytest.mark.parametrize("overrides", [QUICK_OVERRIDES, DROPOUT_OVERRIDES])
@pytest.mark.parametrize("after_epoch", [2, 4])
def test_resumed_run_gives_identical_results(
    tmp_path, shapes_directory, monkeypatch, capsys, overrides, after_epoch
):
    reference, resumed = (
        make_project(tmp_path / name, shapes_directory, "train.epochs=4", base_overrides=overrides)
        for name in ("reference", "resumed")
    )
    interrupt_training(resumed, monkeypatch, after_epoch)
    run_stages_untracked(resumed, monkeypatch)
    if after_epoch == 2:
        assert "Resuming after epoch 2" in capsys.readouterr().out
    assert read_results(resumed) == read_results(run_stages_untracked(reference, monkeypatch))


def test_resume_ignores_corrupt_files_and_checkpoints_of_other_settings(
    trained_project, tmp_path, shapes_directory, monkeypatch, capsys
):
    project = make_project(tmp_path, shapes_directory, "seed=9")
    interrupt_training(project, monkeypatch, after_epoch=1)
    apply_overrides(project, "seed=0")
    interrupt_training(project, monkeypatch, after_epoch=2)
    corrupt_paths = [
        *project.cache_directory.glob("resume/*.ckpt"),
        *project.cache_directory.glob("images/*/pixels"),
    ]
    assert len(corrupt_paths) == 3
    for path in corrupt_paths:
        with path.open("r+b") as file:
            file.seek(path.stat().st_size // 2)
            file.write(b"\xff" * 4000)
    assert read_results(run_stages_untracked(project, monkeypatch)) == read_results(trained_project)
    assert "Resuming" not in capsys.readouterr().out


def test_image_edited_during_run_raises(tmp_path, shapes_directory):
    source = shutil.copytree(shapes_directory, tmp_path / "images")
    project = run_stages(make_project(tmp_path / "project", source), "configure")
    save_image(make_disc(1, "white"), source / "red/r0.png")
    with pytest.raises(ConvlineError, match=r"r0\.png.*dvc repro"):
        prepare.run(project)


def test_code_edited_during_run_fails_stage(tmp_path, shapes_directory):
    package = copy_package(tmp_path / "site")
    project = make_project(tmp_path / "project", shapes_directory)
    options = {"cwd": project.root, "PYTHONPATH": package.parent}
    run_command("convline", "stage", "configure", **options)
    with (package / "data/splits.py").open("a") as file:
        file.write("EDITED = True\n")
    result = run_command("convline", "stage", "prepare", expected_status=1, **options)
    assert re.search("prepare.*dvc repro", result.stderr)


def test_describe_error_covers_out_of_memory_and_full_disk():
    with pytest.raises(RuntimeError) as raised:
        torch.empty(2**60, dtype=torch.uint8)
    assert "train.batch_size" in describe_error(raised.value)
    assert "disk" in describe_error(OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)))
    assert describe_error(KeyError("a bug")) is None


def test_describe_error_suggests_extra_only_for_convline_imports(tmp_path, monkeypatch):
    (tmp_path / "my_network.py").write_text("import my_layers")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "pydantic", None)
    monkeypatch.delitem(sys.modules, "convline.schema")
    for module, expected_pattern in (
        ("my_network", r"my_layers.*my_network\.py, line 1"),
        ("my_netwrk", "my_netwrk"),
        ("convline.schema", r"convline\[train\]"),
    ):
        with pytest.raises(ModuleNotFoundError) as raised:
            importlib.import_module(module)
        message = describe_error(raised.value)
        assert re.search(expected_pattern, message)
        assert ("convline[" in message) == (module == "convline.schema")


def init_dvc_project(root, source, *overrides):
    run_command("convline", "init", root, "--data", source, *overrides)
    return ProjectPaths.from_root(root)


def find_stage_processes(dvc_process, stage):
    children = psutil.Process(dvc_process.pid).children(recursive=True)
    return [c for c in children if c.is_running() and c.cmdline()[-2:] == ["stage", stage]]


def kill_current_stage(dvc_process):
    """Kill the stage that is running, if any. Killing DVC could corrupt its own lock file."""
    with suppress(psutil.NoSuchProcess):
        for stage in STAGES:
            for process in find_stage_processes(dvc_process, stage):
                process.kill()
                return True
    return False


def get_run_statuses(project):
    return [run.info.status for run in search_mlflow_runs(project)[1]]


@pytest.mark.full
def test_signals_stop_training_and_next_run_resumes(tmp_path, shapes_directory):
    overrides = (*DROPOUT_OVERRIDES, "train.epochs=80", "evaluate.folds=null")
    reference = init_dvc_project(tmp_path / "reference", shapes_directory, *overrides)
    project = init_dvc_project(tmp_path / "resumed", shapes_directory, *overrides)
    options = {
        "cwd": project.root,
        "stdout": subprocess.PIPE,
        "stderr": subprocess.PIPE,
        "text": True,
        # A shell starts background jobs with SIGINT ignored, and pytest may run as one.
        "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    }
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL):
        with start_process("dvc", "repro", **options) as dvc:
            next(line for line in dvc.stdout if line.startswith("Epoch"))
            find_stage_processes(dvc, "train")[-1].send_signal(signal_number)
            assert "Traceback" not in dvc.communicate(timeout=60)[1]
            assert dvc.returncode != 0
        wait_until(lambda: get_run_statuses(project) == ["KILLED"], timeout=30)
    assert "Resuming after epoch" in run_command("dvc", "repro", cwd=project.root).stdout
    run_command("dvc", "repro", "check", cwd=reference.root)
    assert read_results(project) == read_results(reference)
    client, (run,) = search_mlflow_runs(project)
    assert run.info.status == "FINISHED"
    steps = [metric.step for metric in client.get_metric_history(run.info.run_id, "val_loss")]
    assert sorted(steps) == list(range(1, 81))


@pytest.mark.full
def test_pipeline_recovers_from_kill_in_each_stage(tmp_path, shapes_directory, trained_project):
    project = init_dvc_project(tmp_path / "project", shapes_directory, *QUICK_OVERRIDES)
    rng = random.Random(0)
    typical_seconds = {"train": 8, "evaluate": 2, "export": 2.5, "report": 5}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    for stage in STAGES:
        with start_process("dvc", "repro", cwd=project.root, **options) as dvc:
            if f"> convline stage {stage}\n" in dvc.stdout:
                time.sleep(rng.uniform(0.4, 1) * typical_seconds.get(stage, 0.4))
                wait_until(lambda dvc=dvc: kill_current_stage(dvc) or dvc.poll() is not None)
            dvc.communicate(timeout=240)
    run_command("dvc", "repro", cwd=project.root)
    assert read_results(project) == read_results(trained_project)
    assert get_run_statuses(project) == ["FINISHED"]
    assert parse_executed_stages(run_command("dvc", "repro", cwd=project.root)) == ["configure"]


@pytest.mark.full
def test_stage_on_full_filesystem_reports_disk_space(tmp_path, shapes_directory):
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("needs a mount namespace")
    run_stages(make_project(tmp_path / "project", shapes_directory), "prepare")
    (tmp_path / "small").mkdir()
    script = "mount -t tmpfs -o size=2m none small && cp -r project small && cd small/project && "
    script += f"(cat /dev/zero > ../filler; exec {sys.executable} -m convline stage prepare)"
    result = run_command("unshare", "-rm", "sh", "-c", script, cwd=tmp_path, expected_status=1)
    assert re.search("Free .*space", result.stderr)
