"""Time a cold `dvc repro` for each recipe, and then each peer, on the same photos."""

import argparse
import csv
import statistics
import sys
import tempfile
from pathlib import Path

from huggingface_hub import hf_hub_download
from measure import (
    BENCHMARK_DIRECTORY,
    create_project,
    get_peer_python,
    measure_command,
    read_project_json,
)

from convline.training.plan import RECIPES

PEERS = {
    "script": "linear_probe.py",
    "fastai": "fastai_quick_start.py",
    "autogluon": "autogluon_medium.py",
}


def read_splits(project):
    with (project / "outputs/splits.csv").open(encoding="utf-8") as file:
        return [*csv.DictReader(file)]


def correct_labels(project, count):
    rows = [row for row in read_splits(project) if row["split"] == "train"]
    with (project / "corrections.csv").open("w", encoding="utf-8") as file:
        changed = [(row["path"], rows[-1]["label"]) for row in rows[:count]]
        csv.writer(file).writerows([("path", "label"), *changed])


def link_splits(project, data, directory):
    """Link convline's test images into test/, and its other images into train/, for the peers."""
    for index, row in enumerate(read_splits(project)):
        link = directory / ("test" if row["split"] == "test" else "train") / row["label"]
        link.mkdir(parents=True, exist_ok=True)
        (link / f"{index}{Path(row['path']).suffix}").symlink_to(data.resolve() / row["path"])


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="class directories, which may lie in train/ and test/")
parser.add_argument("--recipes", nargs="+", default=["fast", "balanced", "best"])
parser.add_argument("--seeds", type=int, nargs="+", default=[3], help="for all recipes, or each")
parser.add_argument("--peers", nargs="*", choices=PEERS, default=[*PEERS])
arguments = parser.parse_args()
for backbone in {"resnet18.tv_in1k", *(recipe.backbone for recipe in RECIPES.values())}:
    hf_hub_download(f"timm/{backbone}", "model.safetensors")

rows = {}
with tempfile.TemporaryDirectory() as temporary_directory:
    imports = measure_command(sys.executable, "-c", "import torch, timm, pytorch_lightning")
    print(f"importing torch, timm and Lightning: {imports.seconds:.1f} s")
    for recipe, seeds in zip(arguments.recipes, arguments.seeds * 3, strict=False):
        project = create_project(
            Path(temporary_directory, recipe), arguments.data, f"train={recipe}"
        )
        cold = measure_command("dvc", "repro", cwd=project)
        print(
            recipe,
            f"{cold.seconds:.1f} s",
            read_project_json(project, ".convline/timings.json"),
            flush=True,
        )
        accuracies = [read_project_json(project, "outputs/metrics.json")["test"]["accuracy"]]
        if not rows:
            link_splits(project, arguments.data, Path(temporary_directory, "images"))
        for seed in range(1, seeds):
            measure_command("dvc", "exp", "run", "evaluate", "-S", f"seed={seed}", cwd=project)
            accuracies.append(
                read_project_json(project, "outputs/metrics.json")["test"]["accuracy"]
            )
        print(
            recipe,
            accuracies,
            read_project_json(project, "work/trained/training.json")["chosen"],
            flush=True,
        )
        rows[f"train={recipe}"] = statistics.mean(accuracies), cold
        if recipe == "fast":
            correct_labels(project, 20)
            rerun = measure_command("dvc", "repro", cwd=project)
            timings = read_project_json(project, ".convline/timings.json")
            print(f"again after 20 corrected labels: {rerun.seconds:.1f} s", timings, flush=True)
    for peer in arguments.peers:
        python = get_peer_python("autogluon" if peer == "autogluon" else "")
        run = measure_command(
            python,
            BENCHMARK_DIRECTORY / "peers" / PEERS[peer],
            Path(temporary_directory, "images"),
            cwd=temporary_directory,
        )
        print(peer, f"{run.seconds:.1f} s", run.result, flush=True)
        rows[peer] = run.result["accuracy"], run

for name, (accuracy, run) in rows.items():
    ratios = (f"{rows[peer][1].seconds / run.seconds:5.1f}x {peer}" for peer in arguments.peers)
    print(f"{name:16}{accuracy:7.1%}{run.seconds:7.1f} s{run.megabytes:7.0f} MB", *ratios)
