"""Measure scores over several seeds, and the time of a cold run, for any source and settings."""

import argparse
import statistics
import tempfile
from pathlib import Path

from measure import (
    BENCHMARK_DIRECTORY,
    create_project,
    get_peer_python,
    measure_command,
    read_project_json,
)

METRIC_NAMES = (
    "accuracy",
    "balanced_accuracy",
    "average_precision",
    "mean_average_precision",
    "macro_f1",
)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path)
parser.add_argument("overrides", nargs="*")
parser.add_argument("--seeds", type=int, default=3)
parser.add_argument("--vary", choices=["seed", "data.split_seed"], default="seed")
parser.add_argument("--fastai", action="store_true", help="its multi-label quick start as well")
arguments = parser.parse_args()

with tempfile.TemporaryDirectory() as temporary_directory:
    project = create_project(
        Path(temporary_directory, "project"), arguments.data, *arguments.overrides
    )
    cold = measure_command("dvc", "repro", cwd=project)
    print(
        f"{cold.seconds:.0f} s, {cold.megabytes:.0f} MB",
        read_project_json(project, ".convline/timings.json"),
    )
    print(read_project_json(project, "work/trained/training.json")["chosen"], flush=True)
    runs = [read_project_json(project, "outputs/metrics.json")]
    if arguments.fastai:
        script, splits = (
            BENCHMARK_DIRECTORY / "peers/fastai_multi_label.py",
            project / "outputs/splits.csv",
        )
        peer = measure_command(
            get_peer_python(),
            script,
            arguments.data.resolve().parent,
            splits,
            cwd=temporary_directory,
        )
        print(f"fastai: {peer.seconds:.0f} s ({peer.seconds / cold.seconds:.1f}x)", peer.result)
    for seed in range(1, arguments.seeds):
        measure_command(
            "dvc", "exp", "run", "evaluate", "-S", f"{arguments.vary}={seed}", cwd=project
        )
        runs.append(read_project_json(project, "outputs/metrics.json"))

for split in ("cv", "test"):
    for name in METRIC_NAMES:
        if values := [run[split][name] for run in runs if name in run.get(split, {})]:
            print(f"{split}.{name}: {statistics.mean(values):.4f}", [round(v, 4) for v in values])
