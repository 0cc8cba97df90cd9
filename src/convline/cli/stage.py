"""Running a stage for DVC: selecting its code, tuning the process, and recording a failure."""

import atexit
import ctypes
import gc
import importlib
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from threading import Event

import convline
from convline.errors import ConvlineError, UsageError
from convline.project import artifacts
from convline.project.paths import ProjectPaths
from convline.project.stage_inputs import compute_stage_hash
from convline.storage.files import write_json
from convline.training.distributed import is_rank_zero

_POST_TRAINING_STAGES = ("evaluate", "export", "check")
_GC_THRESHOLD = 100_000  # importing torch allocates a million objects, and none is garbage
_MALLOC_THRESHOLD_BYTES = 2**28
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # parameters of mallopt, from glibc's malloc.h


def run_stage(name: str) -> None:
    """Run the stage `name` in the current project, and record its duration."""
    if name not in ("configure", *artifacts.HASHED_STAGES):
        raise UsageError(f"Unknown stage '{name}'.")
    project = ProjectPaths.find_current()
    _delegate_to_experiment_code(project, name)
    project.validate_format()
    start_time = time.monotonic()
    gc.set_threshold(_GC_THRESHOLD)
    if sys.platform == "linux" and name in ("train", "evaluate"):
        _raise_malloc_thresholds()
    succeeded = Event()
    atexit.register(_skip_interpreter_teardown, succeeded)  # registered first, so it runs last
    try:
        importlib.import_module(f"convline.stages.{name}").run(project)
        # The report stage changes its own hash when it cannot reach MLflow.
        if name not in ("configure", "report"):
            _validate_code_hash(project, name)
    except Exception:
        if name in _POST_TRAINING_STAGES:
            _mark_mlflow_run_failed(project, name)
        raise
    if name != "train" or is_rank_zero():
        project.record_timing(f"seconds.{name}", time.monotonic() - start_time)
    succeeded.set()


def record_stage_error(message: str | None, exit_code: int) -> None:
    """Save a stage's error for `Project.repro` to raise. A bug has no `message`, and no record."""
    project = ProjectPaths.find(Path.cwd())
    if project and message:
        with suppress(OSError):  # the error may be a full disk
            write_json(project.stage_error_file, {"message": message, "exit_code": exit_code})


def _delegate_to_experiment_code(project: ProjectPaths, name: str) -> None:
    """Run the stage with a queued experiment's copy of convline and exit, if it has such a copy.

    In a checkout of convline, the experiment would otherwise import the workspace's code.
    """
    package = project.root / "src" / "convline"
    if (
        project.is_queued_experiment
        and package.is_dir()
        and not package.samefile(*convline.__path__)
    ):
        command = [sys.executable, "-m", "convline", "stage", name]
        sys.exit(subprocess.call(command, env=os.environ | {"PYTHONPATH": str(package.parent)}))


def _raise_malloc_thresholds() -> None:
    """Stop glibc from unmapping each large activation, which causes page faults at every step."""
    with suppress(AttributeError):  # another C library
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, _MALLOC_THRESHOLD_BYTES)
        libc.mallopt(_M_TRIM_THRESHOLD, _MALLOC_THRESHOLD_BYTES)


def _skip_interpreter_teardown(succeeded: Event) -> None:
    """Exit after the libraries' exit handlers without freeing each object, which takes a second."""
    if succeeded.is_set():
        sys.stdout.flush()
        os._exit(0)


def _validate_code_hash(project: ProjectPaths, name: str) -> None:
    """Raise if the stage's code changed, since DVC would cache its outputs under the old hash."""
    current_hash = compute_stage_hash(name, project, project.load_params()["model"])
    if current_hash != artifacts.CODE_HASHES[name].load(project):
        raise ConvlineError(f"The code of {name} changed during the run. Run `dvc repro` again.")


def _mark_mlflow_run_failed(project: ProjectPaths, name: str) -> None:
    from convline.lineage.mlflow_sync import get_store
    from convline.tracking.runs import mark_run_failed
    from convline.training.record import TrainingRecord

    with suppress(ConvlineError, OSError):  # these must not mask the stage's error
        training = artifacts.TRAINING.load(project, TrainingRecord)
        mark_run_failed(get_store(project), training.fingerprint, name)
