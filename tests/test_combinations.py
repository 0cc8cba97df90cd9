"""Features together: every pair with several labels, and each in a project from 0.1.0."""

import os
import random
import subprocess
import sys
from itertools import combinations

import pytest
from helpers import (
    QUICK_OVERRIDES,
    apply_overrides,
    make_project,
    read_metrics,
    read_output_table,
    run_command,
    run_stages,
    write_shapes,
    write_spots,
)

from convline import Predictor
from convline.labels import Label
from convline.project import artifacts
from convline.project.upgrade import upgrade_project
from convline.storage.files import read_json

FEATURES = ("backbone", "oblong", "folds", "corrections", "int8", "portable", "ddp", "resume")
# Any two sets of three runs in five share a run, so five runs hold every pair of features.
RUNS_BY_FEATURE = random.Random(0).sample([*combinations(range(5), 3)], len(FEATURES))
RUNS = [
    [feature for feature, runs in zip(FEATURES, RUNS_BY_FEATURE, strict=True) if run_index in runs]
    for run_index in range(5)
]
LOOPBACK = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
CRASHING_TRAIN_SCRIPT = """
import contextlib, os, sys
from convline.cli import main
from convline.stages import train

train.stream_run = lambda *_: contextlib.nullcontext(lambda epochs: epochs[2:] and os._exit(9))
main()
"""


def assert_exported_files_match_predictions(project, image_directory, settings):
    rows = [row for row in read_output_table(project, "predictions.csv") if row["split"] == "test"]
    files = [artifacts.MODEL.get_path(project)]
    if "portable" in settings:
        files.append(artifacts.PORTABLE_MODEL.get_path(project))
    for file in files:
        predictions = Predictor(file).predict(image_directory / row["path"] for row in rows)
        assert [str(Label.from_names(prediction.labels)) for prediction in predictions] == [
            row["prediction"] for row in rows
        ]
    assert ("cv" in read_metrics(project)) == ("folds" in settings)
    assert ("agreement" in read_json(project.output_directory / "int8/int8.json")) == (
        "int8" in settings
    )
    height, width = Predictor(artifacts.MODEL.get_path(project)).metadata.input_spec.size
    assert (width > height) == ("oblong" in settings)


def add_correction(project, label):
    rows = read_output_table(run_stages(project, "prepare"), "splits.csv")
    path = next(row["path"] for row in rows if row["split"] == "train" and row["label"] != label)
    project.corrections.write_text(f"path,label\n{path},{label}\n")
    return path


def read_labels(project):
    return {row["path"]: row["label"] for row in read_output_table(project, "splits.csv")}


@pytest.mark.full
@pytest.mark.parametrize("features", RUNS, ids="-".join)
def test_multi_label_works_with_feature_pairs(features, tmp_path, backbone_overrides):
    labels = write_spots(tmp_path / "images", 160, (64, 26) if "oblong" in features else (32, 32))
    settings = {
        "evaluate.folds": 2 if "folds" in features else "null",
        "export.int8": "int8" in features,
        "export.portable": "portable" in features,
        "train.devices": 1 + ("ddp" in features),
        "train.epochs": 5,
    }
    overrides = (f"{key}={str(value).lower()}" for key, value in settings.items())
    base = backbone_overrides if "backbone" in features else QUICK_OVERRIDES
    project = make_project(tmp_path / "project", labels, *overrides, base_overrides=base)
    corrected_path = "corrections" in features and add_correction(project, "blue;red")
    run_stages(project, "prepare")
    if "resume" in features:
        (script := tmp_path / "die.py").write_text(CRASHING_TRAIN_SCRIPT)
        command = [sys.executable, script, "stage", "train"]
        crashed = subprocess.run(
            command, cwd=project.root, env=os.environ | LOOPBACK, capture_output=True
        )
        assert crashed.returncode == 9
    trained = run_command("convline", "stage", "train", cwd=project.root, **LOOPBACK)
    assert ("Resuming" in trained.stdout) == ("resume" in features)

    run_stages(project, skip=("configure", "prepare", "train"))
    assert_exported_files_match_predictions(project, labels.parent, features)
    assert read_metrics(project)["test"]["mean_average_precision"] > 0.85
    assert not corrected_path or read_labels(project)[corrected_path] == "blue;red"


@pytest.mark.parametrize("is_multi_label", [False, True])
def test_upgraded_format_1_project_supports_later_features(
    format_1_project, tmp_path, is_multi_label
):
    upgrade_project(format_1_project)
    image_directory = format_1_project.root / "images"
    if is_multi_label:
        image_directory = write_spots(tmp_path / "spots", 120).parent
        apply_overrides(
            format_1_project, f"data.source={image_directory / 'labels.csv'}", "data.classes={}"
        )
    apply_overrides(
        format_1_project,
        *("data.size=[24, 40]", "evaluate.folds=2", "export.int8=true", "export.portable=true"),
        f"data.unlabelled={write_shapes(tmp_path / 'inbox', count_per_class=4, first_seed=50_000)}",
        "data.exclude=['*11.png']",
    )
    corrected_path = add_correction(format_1_project, "red")
    run_stages(format_1_project)
    assert_exported_files_match_predictions(
        format_1_project, image_directory, ("oblong", "folds", "int8", "portable")
    )
    assert read_labels(format_1_project)[corrected_path] == "red"
    assert len(read_output_table(format_1_project, "to_label.csv")) == 12
