"""The pipeline through the real `dvc`."""

import json
import shutil

import pytest
from helpers import (
    QUICK_OVERRIDES,
    REPOSITORY_ROOT,
    STAGES,
    apply_overrides,
    copy_package,
    make_disc,
    parse_executed_stages,
    read_metrics,
    read_output_table,
    run_command,
    save_image,
    search_mlflow_runs,
    write_shapes,
)

from convline import Predictor
from convline.project import artifacts
from convline.project.paths import ProjectPaths


@pytest.mark.full
def test_dvc_reruns_only_invalidated_stages_and_runs_experiments(tmp_path):
    image_directory = write_shapes(tmp_path / "images", count_per_class=30)
    package = copy_package(tmp_path / "site")
    overrides = ("model=textbook", "data.size=32", "train.epochs=1")
    run_command("convline", "init", "p", "--data", image_directory, *overrides, cwd=tmp_path)
    project = ProjectPaths.from_root(tmp_path / "p")

    def run_dvc(*arguments):
        return run_command("dvc", *arguments, cwd=project.root, PYTHONPATH=package.parent)

    def find_stale_stages():
        run_dvc("repro", "configure")
        return set(json.loads(run_dvc("status", "--json").stdout)) - {"configure"}

    def find_stages_invalidated_by(name):
        original_source = (package / name).read_text()
        (package / name).write_text(original_source + "\n\n")
        stale_stages = find_stale_stages()
        (package / name).write_text(original_source)
        return stale_stages

    first_run = run_dvc("repro")
    assert parse_executed_stages(first_run) == list(STAGES)
    assert first_run.stderr == ""
    assert "accuracy" in first_run.stdout
    assert parse_executed_stages(run_dvc("repro")) == ["configure"]
    run_command("git", "add", "--all", cwd=project.root)
    run_command("git", "commit", "--message", "Train", cwd=project.root)

    for name in ("report/rendering.py", "report/templates/base.html", "tracking/runs.py"):
        assert find_stages_invalidated_by(name) == {"report"}
    for name in ("evaluation/thresholds.py", "data/sources/class_directories.py"):
        assert "train" not in find_stages_invalidated_by(name)
    assert find_stages_invalidated_by("training/module.py") == {"train"}
    assert find_stages_invalidated_by("data/prepare.py") == {"prepare", "suggest", "report"}
    assert find_stages_invalidated_by("__init__.py") == {"export", "check", "report"}
    assert find_stale_stages() == set()

    experiment = run_dvc("exp", "run", "-n", "small", "-S", "model=fastnet", "-S", "train.epochs=3")
    assert parse_executed_stages(experiment) == ["configure", *STAGES[2:]]
    assert len(read_output_table(project, "history.csv")) == 3
    rerun = run_dvc("repro")
    assert parse_executed_stages(rerun) == ["configure"]
    assert "Active overrides: model.family=fastnet" in rerun.stdout
    assert "train.epochs" in run_dvc("params", "diff").stdout
    assert "test.accuracy" in run_dvc("metrics", "show").stdout
    assert "small" in run_dvc("exp", "show", "--csv").stdout
    assert {"Accuracy", "Loss"} < json.loads(run_dvc("plots", "show", "--json").stdout)[
        "data"
    ].keys()
    comparison = run_command("convline", "compare", "HEAD", "small", cwd=project.root).stdout
    assert "HEAD" in comparison
    assert "small" in comparison

    save_image(make_disc(5555, "red"), image_directory / "red/new.png")
    assert "prepare" in find_stale_stages()
    shutil.rmtree(shutil.copytree(image_directory, tmp_path / "other") / "red")
    apply_overrides(project, f"data.source={tmp_path / 'other'}", "train.epochs=2")
    assert parse_executed_stages(run_dvc("repro")) == list(STAGES)
    assert Predictor(artifacts.MODEL.get_path(project)).classes == ["blue", "green"]
    assert len(read_output_table(project, "history.csv")) == 2

    _, runs = search_mlflow_runs(project)
    assert [run.info.status for run in runs] == ["FINISHED"] * 3
    assert runs[1].info.run_name == "small"


@pytest.mark.full
def test_queued_sweep_uses_one_store_and_applies_without_retraining(tmp_path, shapes_directory):
    run_command("convline", "init", "p", "--data", shapes_directory, *QUICK_OVERRIDES, cwd=tmp_path)
    project = ProjectPaths.from_root(tmp_path / "p")
    # The project contains the package, as a checkout does. Each experiment must run its own copy.
    package = shutil.copytree(
        REPOSITORY_ROOT / "src/convline",
        project.root / "src/convline",
        ignore=shutil.ignore_patterns("__pycache__"),
    )

    def run_dvc(*arguments):
        return run_command(
            "dvc",
            *arguments,
            cwd=project.root,
            PYTHONPATH=package.parent,
            PYTHONDONTWRITEBYTECODE=1,
        )

    run_command("git", "add", "src", cwd=project.root)
    project.corrections.write_text("path,label\nred/r1.png,blue\n")
    run_dvc("exp", "run", "--queue", "-n", "sweep", "-S", "train.lr=0.05,0.1")
    plan_source = (package / "training/plan.py").read_text()
    (package / "training/plan.py").write_text("raise SystemExit('the workspace was imported')")
    run_dvc("exp", "run", "--run-all", "--jobs", "2")
    (package / "training/plan.py").write_text(plan_source)

    _, runs = search_mlflow_runs(project)
    assert {run.info.run_name: run.data.params["train.lr"] for run in runs} == {
        "sweep-1": "0.05",
        "sweep-2": "0.1",
    }
    assert [run.data.tags["corrections.relabelled"] for run in runs] == ["1", "1"]
    run_dvc("exp", "apply", "sweep-2")
    assert parse_executed_stages(run_dvc("repro")) == ["configure"]
    assert read_metrics(project)["test"]["count"] > 0
    ranking = run_command("convline", "compare", cwd=project.root).stdout
    assert "train.lr=0.05" in ranking
    assert "test" not in ranking


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "overrides", "min_accuracy"),
    [
        ("cats_dogs", ["train=fast"], 0.96),
        # Its own training split lacks three of the classes.
        ("waste_roboflow", ["train=fast", "data.keep_splits=false"], 0.8),
        ("signs", ["model=fastnet", "train.epochs=3", "evaluate.folds=null"], 0.3),
    ],
)
def test_real_data_trains_a_checked_model(
    extract_real_data, tmp_path, name, overrides, min_accuracy
):
    run_command(
        "convline", "init", "p", "--data", extract_real_data(name), *overrides, cwd=tmp_path
    )
    project = ProjectPaths.from_root(tmp_path / "p")
    assert run_command("dvc", "repro", cwd=project.root).stderr == ""
    check = json.loads((project.output_directory / "check.json").read_text())
    assert check["passed"]
    assert read_metrics(project)["test"]["accuracy"] >= min_accuracy
    if name == "cats_dogs":
        assert check["full_size"]["agreement"] >= 0.99
    if name == "signs":
        tracks = {
            (row["path"].split("_")[0], row["split"])
            for row in read_output_table(project, "splits.csv")
        }
        assert len(tracks) == len({track for track, _ in tracks}) == 215
