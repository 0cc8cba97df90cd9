"""The files that convline 0.2.0 stored still open. `fixtures/freeze_release.py` wrote them."""

import json
import re

import pytest
from dvc.repo import Repo
from helpers import FIXTURES, apply_overrides, read_output_table, run_command, search_mlflow_runs

from convline import Predictor
from convline.lineage.mlflow_sync import get_store
from convline.project import artifacts
from convline.project.paths import FORMAT_VERSION, ProjectPaths
from convline.project.upgrade import upgrade_project


@pytest.mark.parametrize("name", ["single_label", "multi_label", "threshold"])
def test_format_2_model_gives_released_predictions(format_2_project, name):
    model = FIXTURES / f"0.2.0/{name}.onnx"
    released_lines = model.with_suffix(".jsonl").read_text().splitlines()
    output = run_command("convline", "predict", model, "data/images", "--format", "jsonl").stdout
    predictions = Predictor(model).predict("data/images")
    assert len(released_lines) == 90
    for released_line, line, prediction in zip(
        released_lines, output.splitlines(), predictions, strict=True
    ):
        expected = json.loads(released_line)
        actual = json.loads(line)
        for key, value in expected.items():
            is_numeric = key in ("confidence", "probabilities")
            expected_value = pytest.approx(value, abs=1e-4) if is_numeric else value
            assert actual[key] == expected_value
            assert getattr(prediction, key) == expected_value


def test_format_2_runs_champion_and_snapshot_open(format_2_project):
    _, (latest, champion) = search_mlflow_runs(format_2_project)
    ranking = run_command("convline", "compare").stdout
    assert latest.info.run_name in ranking
    assert champion.info.run_name in ranking
    run_command("convline", "compare", "models:/discs@champion", "HEAD")
    description = run_command("convline", "inspect", "models:/discs@champion").stdout
    snapshot = champion.data.tags["convline.snapshot"]
    assert champion.info.run_id in description
    assert "1 relabelled, 1 dropped, 1 added" in description
    assert snapshot[:12] in description
    assert "matches the current data" in run_command("convline", "inspect").stdout
    run_command("convline", "promote", "--force")
    client, _ = search_mlflow_runs(format_2_project)
    assert int(client.get_model_version_by_alias("discs", "champion").version) == 2

    run_command("git", "checkout", snapshot)
    run_command("dvc", "checkout", "--allow-missing")
    assert champion.info.run_id in run_command("convline", "inspect").stdout


def test_format_2_project_retrains_with_its_edits_and_corrections(format_2_project):
    project = format_2_project
    splits = read_output_table(project, "splits.csv")
    corrections = project.corrections.read_bytes()
    run_command("convline", "explain", "data/images/red/r1.png")
    run_command("convline", "upgrade")
    run_command("dvc", "repro")
    assert read_output_table(project, "splits.csv") == splits
    labels = {row["path"]: row["label"] for row in splits}
    assert labels["red/r0.png"] == "blue"
    assert "blue/b0.png" not in labels
    assert project.corrections.read_bytes() == corrections
    assert project.load_params()["train"]["lr"] == 0.05
    assert (project.root / "delivered.onnx").read_bytes() == artifacts.MODEL.load(project)
    assert len(search_mlflow_runs(project)[1]) == 3


def test_upgrade_keeps_edits_runs_and_images_of_a_renamed_project(format_2_project, monkeypatch):
    root = format_2_project.root.rename(format_2_project.root.with_name("renamed"))
    monkeypatch.chdir(root)
    project = ProjectPaths.from_root(root)
    run_command("git", "config", "user.name", "convline")
    run_command("git", "config", "user.email", "own@localhost")
    apply_overrides(project, f"model.weights={root}/weights.safetensors")
    with Repo() as repository:  # which records data/images as a path that DVC may remove
        repository.checkout(["data/images.dvc"], relink=True)
    comments = re.findall("#.*", (root / "dvc.yaml").read_text())
    images = {path: path.read_bytes() for path in root.glob("data/[ip]*/**/*.png")}

    assert {"data/images.dvc", "data/pool.dvc", ".git/config"} < set(upgrade_project(project))
    assert upgrade_project(project) == []
    assert project.format_version == FORMAT_VERSION
    assert re.findall("#.*", (root / "dvc.yaml").read_text()) == comments
    assert "- outputs/report.html: {cache: false}\n" in (root / "dvc.yaml").read_text()
    assert "lr: 0.05  # ours: steadier" in (root / "conf/train/base.yaml").read_text()
    assert project.load_params()["model"]["weights"] == "weights.safetensors"
    assert "convline" not in run_command("git", "config", "--local", "--get-regexp", "user").stdout
    assert run_command("git", "config", "user.email").stdout.strip() == "own@localhost"
    store = get_store(project)
    assert (store.experiment, store.model_name) == ("discs", "discs")

    images[root / "data/images/red/new.png"] = b"new"
    (root / "data/images/red/new.png").write_bytes(b"new")
    with Repo() as repository:
        repository.checkout(force=True, allow_missing=True)
    assert {path: path.read_bytes() for path in images} == images
    assert ".png" not in run_command("git", "status", "--untracked-files=all").stdout


def test_upgrade_keeps_the_names_in_a_shared_store(format_2_project, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/shared.db")
    upgrade_project(format_2_project)
    root = format_2_project.root.rename(tmp_path / "renamed")
    store = get_store(ProjectPaths.from_root(root))
    assert (store.experiment, store.model_name) == ("discs", "discs")
