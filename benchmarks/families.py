"""Check that `model=auto` selects the family that is better on test, on a set or its subsets."""

import argparse
import importlib
import io
import random
import shutil
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

from measure import create_project, read_project_json

from convline.config.overrides import write_overrides
from convline.data.dataset import Dataset
from convline.data.manifest import TRAIN
from convline.data.splits import OutOfFoldLogits
from convline.metrics.calibration import compute_calibrated_losses
from convline.models.settings import PretrainedSettings
from convline.project import artifacts
from convline.project.paths import ProjectPaths
from convline.training.plan import DatasetStatistics, make_plans
from convline.training.settings import TrainSettings

FAMILIES = ("pretrained", "fastnet")


def run_stages(project, *stages):
    with redirect_stdout(io.StringIO()):
        for stage in stages:
            importlib.import_module(f"convline.stages.{stage}").run(project)


def write_subset(project, source, directory, count_per_class):
    """Copy at most `count_per_class` images of each class for training, and 100 for testing."""
    run_stages(project, "configure", "prepare")
    rows = (project.output_directory / "splits.csv").read_text().splitlines()[1:]
    random.Random(0).shuffle(rows)
    for index, (path, label, split) in enumerate(row.split(",") for row in rows):
        target = directory / ("test" if split == "test" else "train") / label
        target.mkdir(parents=True, exist_ok=True)
        if len([*target.iterdir()]) < (100 if split == "test" else count_per_class):
            shutil.copy(source / path, target / f"{index}{Path(path).suffix}")


def compute_holdout_loss(project):
    data, holdout = (
        artifacts.DATASET.load(project, Dataset),
        artifacts.HOLDOUT_LOGITS.load(project, OutOfFoldLogits),
    )
    return compute_calibrated_losses(
        data.task, holdout.logits, data.targets[holdout.indices]
    ).mean()


def compare_families(project):
    losses, accuracies = {}, {}
    for family in FAMILIES:
        write_overrides(project.conf_directory, {"model": family})
        run_stages(project, "configure", "prepare", "train", "evaluate")
        losses[family] = compute_holdout_loss(project)
        accuracies[family] = read_project_json(project.root, "outputs/metrics.json")["test"][
            "accuracy"
        ]
    data = artifacts.DATASET.load(project, Dataset)
    count = len(data.get_indices(TRAIN))
    images = DatasetStatistics(
        count, len(data.classes), data.input_spec.size, data.is_tiny_and_grey
    )
    auto = PretrainedSettings(family="auto", name="auto", weights=None)
    plans = make_plans(auto, TrainSettings(**project.load_params()["train"]), images)
    selected_family = min((plan.model_spec.model.family for plan in plans), key=losses.get)
    scores = ", ".join(f"{family} {accuracy:.1%}" for family, accuracy in accuracies.items())
    return f"{count:,} training images: {scores}; auto takes {selected_family}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a directory")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--each", type=int, nargs="+", default=[0], help="images a class; 0: all")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        full_project = ProjectPaths.from_root(
            create_project(Path(temporary_directory, "p"), arguments.data, *arguments.overrides)
        )
        for count_per_class in arguments.each:
            project, subset_directory = (
                full_project,
                Path(temporary_directory, f"cut{count_per_class}"),
            )
            if count_per_class:
                write_subset(full_project, arguments.data, subset_directory, count_per_class)
                project = ProjectPaths.from_root(
                    create_project(
                        Path(temporary_directory, f"p{count_per_class}"), subset_directory
                    )
                )
            print(f"{arguments.data.name}, {compare_families(project)}", flush=True)
