"""The speed part of gpu.py. Each run is a whole process, cold, with the GPU to itself."""

import json
import statistics
import subprocess
import time
from itertools import pairwise
from typing import NamedTuple

from measure import (
    BENCHMARK_DIRECTORY,
    ENVIRONMENT,
    create_project,
    get_peer_python,
    measure_command,
    read_project_json,
)

FINE_TUNING_EPOCHS = 10
# The peers train on all training images, so few are held out here.
FINE_TUNING_SETTINGS = (
    "model.name=resnet50.a1_in1k",
    "model.depths=last",
    "data.size=224",
    "data.split_shares.val=0.05",
    "evaluate.folds=null",
    "train.tune=all",
    "train.batch_size=32",
    f"train.epochs={FINE_TUNING_EPOCHS}",
)
CIFAR10_SETTINGS = (
    "model=fastnet",
    "model.width=2",
    "data.split_shares.val=0.02",
    "train.epochs=20",
    "train.batch_size=1024",
    "train.augment.mirror=true",
    "train.augment.shift=0.0625",
)
PEER_TIMEOUT_SECONDS = 150
TIMEOUT_STATUS = 124  # of the `timeout` command


class TimedRun(NamedTuple):
    seconds: float
    epoch_seconds: float | None  # the median interval between lines that start with "Epoch"
    last_line: str


def compare_fine_tuning(directory, photos, accelerator):
    """Print the times of a ResNet-50 fine-tune by convline and by a plain Lightning script."""
    run = time_pipeline(directory / "fine-tune", photos, FINE_TUNING_SETTINGS, accelerator)
    script = BENCHMARK_DIRECTORY / "peers/plain_lightning.py"
    peer = time_command(get_peer_python(), script, photos, FINE_TUNING_EPOCHS, cwd=directory)
    print(
        f"plain Lightning: {json.loads(peer.last_line)['accuracy']:.1%} in {peer.seconds:.1f} s "
        f"({peer.seconds / run.seconds:.2f}x convline's), {peer.epoch_seconds:.2f} s an epoch "
        f"({peer.epoch_seconds / run.epoch_seconds:.2f}x convline's {run.epoch_seconds:.2f} s)"
    )


def compare_cifar10(directory, cifar10, airbench_checkout, accelerator):
    """Print the times of fastnet and of airbench, which starts from decoded images."""
    run = time_pipeline(directory / "cifar10-fastnet", cifar10, CIFAR10_SETTINGS, accelerator)
    script = (get_peer_python(), BENCHMARK_DIRECTORY / "peers/airbench_cifar10.py")
    measure_command(*script, "convert", cifar10, cwd=directory)
    caches = [f"{name}_CACHE_DIR={directory / name}" for name in ("TORCHINDUCTOR", "TRITON")]
    launcher = ("timeout", PEER_TIMEOUT_SECONDS, "env", *caches)
    for mode in ("eager", "compiled"):
        try:
            peer = time_command(*launcher, *script, mode, airbench_checkout, cwd=directory)
        except TimeoutError:
            print(f"airbench, {mode}: stopped after {PEER_TIMEOUT_SECONDS} s")
            continue
        scores = json.loads(peer.last_line)
        print(
            f"airbench, {mode}: {scores['accuracy']:.1%} ({scores['tta_accuracy']:.1%} with "
            f"test-time augmentation) in {peer.seconds:.1f} s "
            f"({peer.seconds / run.seconds:.2f}x convline's)"
        )


def time_pipeline(directory, source, settings, accelerator):
    """Time `dvc repro` in a new project, and print its test accuracy and each stage's time."""
    project = create_project(directory, source, *settings, f"train.accelerator={accelerator}")
    run = time_command("dvc", "repro", cwd=project)
    accuracy = read_project_json(project, "outputs/metrics.json")["test"]["accuracy"]
    hardware = read_project_json(project, "work/trained/training.json")["conditions"]["hardware"]
    stages = ", ".join(
        f"{name.removeprefix('seconds.')} {seconds:.1f}"
        for name, seconds in read_project_json(project, ".convline/timings.json").items()
    )
    print(f"convline, {project.name}, {hardware}: {accuracy:.1%} in {run.seconds:.1f} s ({stages})")
    return run


def time_command(*command, cwd):
    """Run `command`, and return its time and that of one epoch."""
    arguments = [str(argument) for argument in command]
    lines, epoch_times = [], []
    start_time = time.perf_counter()
    with subprocess.Popen(
        arguments,
        cwd=cwd,
        env=ENVIRONMENT | {"PYTHONUNBUFFERED": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        for line in process.stdout:
            lines.append(line)
            if line.startswith("Epoch"):
                epoch_times.append(time.perf_counter())
    seconds = time.perf_counter() - start_time
    if process.returncode == TIMEOUT_STATUS:
        raise TimeoutError(" ".join(arguments))
    if process.returncode:
        raise SystemExit(f"{' '.join(arguments)} failed:\n{''.join(lines[-30:])}")
    intervals = [end - start for start, end in pairwise(epoch_times)]
    return TimedRun(seconds, statistics.median(intervals) if intervals else None, lines[-1])
