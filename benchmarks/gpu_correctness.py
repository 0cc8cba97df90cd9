"""The correctness part of gpu.py. Its runs are concurrent, so their times mean nothing."""

import os
import re
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

from measure import ENVIRONMENT, create_project, measure_command, read_project_json

REPRO = ("env", "OMP_NUM_THREADS=2", "dvc", "repro")
AUGMENTATIONS = ("mirror=true", "rotate=10", "zoom=0.1", "brightness=0.1", "hue=5", "erase=0.2")
CASES = {
    "fast": ["train=fast"],
    "balanced": ["train=balanced"],
    "best": ["train=best", "train.tune=tail"],
    "multi-label": ["train.tune=tail"],
    "tune-all": ["train.tune=all", "train.epochs=6"]
    + [f"train.augment.{setting}" for setting in AUGMENTATIONS],
    "fastnet": ["model=fastnet", "data.size=64", "train.epochs=10"],
    "float32": ["model=textbook", "train.precision=float32", "train.epochs=3"],
}
RERUN_CASES = ("balanced", "tune-all", "fastnet")
RESUMED_CASES = ("tune-all", "fastnet")
COMPARED_FILES = ("outputs/model.onnx", "outputs/metrics.json")


def check_correctness(directory, photos, multi_label, accelerator, job_count):
    """Print one line for each check, and return whether none failed."""

    def create_case_project(case, suffix):
        source = multi_label if case == "multi-label" else photos
        overrides = [*CASES[case], f"train.accelerator={accelerator}"]
        return create_project(directory / f"{case}-{suffix}", source, *overrides)

    def check_pipeline(case):
        project = create_case_project(case, "first")
        measure_command(*REPRO, cwd=project)
        return describe_check(project)

    def compare_with_first_run(case, project):
        first_runs[case].result()
        require_same_bytes(project, directory / f"{case}-first")
        return "same bytes"

    def check_rerun(case):
        project = create_case_project(case, "second")
        measure_command(*REPRO, cwd=project)
        return compare_with_first_run(case, project)

    def check_resumption(case):
        project = create_case_project(case, "killed")
        kill_after_checkpoint(project)
        summary = describe_resumption(measure_command(*REPRO, cwd=project).output)
        return f"{summary}, {compare_with_first_run(case, project)}"

    with ThreadPoolExecutor(max_workers=job_count) as pool:
        first_runs = {case: pool.submit(check_pipeline, case) for case in CASES}
        checks = {
            **first_runs,
            **{f"{case}, rerun": pool.submit(check_rerun, case) for case in RERUN_CASES},
            **{f"{case}, killed": pool.submit(check_resumption, case) for case in RESUMED_CASES},
        }
        for name, check in checks.items():
            error = check.exception()
            print(f"FAILED {name}: {error}" if error else f"passed {name}: {check.result()}")
    return not any(check.exception() for check in checks.values())


def describe_check(project):
    """Return the result of the check stage, with the test accuracy."""
    check = read_project_json(project, "outputs/check.json")
    if not check["passed"]:
        raise AssertionError(check["reason"])
    accuracy = read_project_json(project, "outputs/metrics.json")["test"]["accuracy"]
    return (
        f"the ONNX file is within {check['largest_difference']:.0e} of PyTorch, "
        f"test accuracy {accuracy:.1%}"
    )


def kill_after_checkpoint(project):
    """Run the pipeline, and send SIGKILL to its process group once it has a checkpoint."""
    with subprocess.Popen(
        REPRO, cwd=project, env=ENVIRONMENT, stdout=subprocess.DEVNULL, start_new_session=True
    ) as process:
        while not any(project.glob(".convline/resume/*.ckpt")):
            if process.poll() is not None:
                raise AssertionError(f"exit status {process.returncode} before any checkpoint")
            time.sleep(0.01)
        os.killpg(process.pid, signal.SIGKILL)


def describe_resumption(output):
    """Return the epoch after which a run resumed. It must have trained further epochs."""
    resumed = re.search(r"Resuming after epoch (\d+)", output)
    if not resumed:
        raise AssertionError("the run did not resume from its checkpoint")
    last_epoch = max(map(int, re.findall(r"Epoch (\d+)", output)))
    if int(resumed[1]) >= last_epoch:
        raise AssertionError("the run was killed after its last epoch")
    return f"resumed after epoch {resumed[1]} of {last_epoch}"


def require_same_bytes(project, reference_project):
    for name in COMPARED_FILES:
        if (project / name).read_bytes() != (reference_project / name).read_bytes():
            raise AssertionError(f"{name} differs from the first run's")
