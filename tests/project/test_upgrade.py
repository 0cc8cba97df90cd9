"""Opening and upgrading the files of convline 0.1.0. `fixtures/freeze_release.py` wrote them."""

import json
import re
import shutil
from pathlib import Path

import pytest
import requests
from dvc.repo import Repo
from helpers import (
    FIXTURES,
    REPOSITORY_ROOT,
    STAGES,
    find_free_port,
    parse_executed_stages,
    read_output_table,
    run_command,
    search_mlflow_runs,
    start_process,
)
from ruamel.yaml import YAML

from convline import Predictor
from convline.cli.compare import compare, promote
from convline.cli.model_file import inspect
from convline.config.compose import resolve_params
from convline.config.params import flatten_params
from convline.errors import UsageError
from convline.lineage.mlflow_sync import sync_project
from convline.project import artifacts
from convline.project.paths import FORMAT_VERSION, ProjectPaths
from convline.project.upgrade import upgrade_project


def read_project_files(project):
    """Return the content of each file outside hidden directories, by its relative path."""
    paths = [path.relative_to(project.root) for path in project.root.rglob("*") if path.is_file()]
    names = [path.as_posix() for path in paths]
    return {name: (project.root / name).read_bytes() for name in names if not name.startswith(".")}


def test_format_1_model_gives_released_predictions(format_1_project, capsys):
    model = FIXTURES / "0.1.0/model.onnx"
    released = [json.loads(line) for line in model.with_suffix(".jsonl").read_text().splitlines()]
    output = run_command("convline", "predict", model, "images", "--format", "jsonl").stdout
    predictions = Predictor(model).predict([row["path"] for row in released])
    for expected, line, prediction in zip(released, output.splitlines(), predictions, strict=True):
        actual = json.loads(line)
        assert actual.keys() == {*expected, "unfamiliar"}
        assert actual["label"] == prediction.label == expected["label"]
        assert actual["probabilities"] == pytest.approx(expected["probabilities"], abs=1e-4)

    port = find_free_port()
    url = f"http://127.0.0.1:{port}"
    with start_process("convline", "serve", model, "--port", port, ready_url=f"{url}/health"):
        response = requests.post(f"{url}/predict", Path(released[0]["path"]).read_bytes()).json()
    assert response["probabilities"] == pytest.approx(released[0]["probabilities"], abs=1e-4)

    inspect(str(model), as_json=False)
    description = capsys.readouterr().out
    assert "'blue', 'leaf', 'red'" in description
    assert "not the model of" not in description


@pytest.mark.parametrize("is_upgraded", [False, True])
def test_format_1_runs_and_champion_open(format_1_project, capsys, is_upgraded):
    project = format_1_project
    if is_upgraded:
        upgrade_project(project)
    client, (latest, champion) = search_mlflow_runs(project)
    assert sync_project(project) == latest.info.run_id
    compare([])
    assert champion.info.run_name in capsys.readouterr().out
    compare([champion.info.run_name, "outputs/model.onnx"])
    compare(["HEAD", latest.info.run_name])
    inspect("models:/discs@champion", as_json=False)
    assert champion.info.run_id in capsys.readouterr().out
    promote(None, "champion", force=True)
    assert int(client.get_model_version_by_alias("discs", "champion").version) == 2

    shutil.rmtree(project.root / "mlruns")
    assert sync_project(project)
    _, (rebuilt,) = search_mlflow_runs(project)
    assert rebuilt.data.metrics["val.accuracy"] == latest.data.metrics["val.accuracy"]


def test_upgrade_preserves_user_edits(format_1_project):
    project = format_1_project
    pipeline_path = project.root / "dvc.yaml"
    line = "    params: [model, train, seed]\n"
    pipeline_path.write_text(pipeline_path.read_text().replace(line, f"{line}    # a comment\n"))
    params_text = project.params_file.read_text()
    project.params_file.write_text(params_text.replace("epochs: 6", "epochs: 9"))
    old_files = read_project_files(project)
    old_params = flatten_params(project.load_params())

    changed_paths = upgrade_project(project)
    new_files = read_project_files(project)
    assert {name for name, _ in new_files.items() - old_files.items()} == set(changed_paths)
    assert all(name.endswith(".yaml") for name in changed_paths)
    for name in ("dvc.yaml", "conf/config.yaml"):
        assert re.findall(b"#.*", new_files[name]) == re.findall(b"#.*", old_files[name])
    new_params = flatten_params(resolve_params(project.conf_directory, project.params_file).params)
    assert new_params.pop("tracking.project_name") == "discs"
    assert new_params.items() >= old_params.items()

    yaml = YAML(typ="safe")
    old_pipeline = yaml.load(old_files["dvc.yaml"])
    new_pipeline = yaml.load(new_files["dvc.yaml"])
    template = yaml.load(REPOSITORY_ROOT / "dvc.yaml")
    assert new_pipeline["plots"] == old_pipeline["plots"]
    assert new_pipeline["stages"].pop("deliver") == old_pipeline["stages"]["deliver"]
    new_pipeline["stages"]["train"]["deps"].remove("notes.txt")
    for stage in (*new_pipeline["stages"].values(), *template["stages"].values()):
        for field in stage.keys() & {"deps", "outs"}:
            stage[field].sort(key=str)
    assert new_pipeline["stages"] == template["stages"]

    assert upgrade_project(project) == []
    assert read_project_files(project) == new_files


def test_format_1_project_requires_upgrade_then_trains_on_same_splits(format_1_project):
    project = format_1_project
    old_files = read_project_files(project)
    splits = read_output_table(project, "splits.csv")
    assert "`convline upgrade`" in run_command("dvc", "repro", expected_status=None).stderr
    changed_paths = {name for name, _ in old_files.items() ^ read_project_files(project).items()}
    # DVC deletes a stage's outputs before running it.
    assert all(name.startswith("work/configured/") for name in changed_paths)

    run_command("convline", "upgrade")
    assert "folds" not in (project.conf_directory / "config.yaml").read_text()
    result = run_command("dvc", "exp", "run", "-S", "evaluate.folds=null")
    assert parse_executed_stages(result) == list(STAGES)
    assert project.load_params()["evaluate"]["folds"] is None
    assert read_output_table(project, "splits.csv") == splits
    assert (project.root / "delivered.onnx").read_bytes() == artifacts.MODEL.load(project)
    assert "export.portable" in run_command("dvc", "params", "diff").stdout
    compare(["HEAD", "outputs/model.onnx"])
    promote(None, "champion", force=True)
    assert len(search_mlflow_runs(project)[1]) == 3

    # These images are not versioned, so no pixel may reach the remote or git.
    remote = project.root.with_name("remote")
    with Repo(
        config={"core": {"remote": "r"}, "remote": {"r": {"url": str(remote)}}}
    ) as repository:
        repository.push(run_cache=True)
    pages = [path for path in remote.rglob("*") if path.is_file() and b"<html" in path.read_bytes()]
    assert [path.read_text() for path in pages] == [artifacts.REPORT_WITHOUT_IMAGES.load(project)]
    assert not any(
        b"'|u1', 'fortran" in path.read_bytes()
        for path in remote.rglob("*/*/*/*")
        if path.is_file()
    )
    assert run_command("git", "log", "--all", "--", "outputs/report.html").stdout == ""


def test_newer_project_format_is_rejected(project_copy):
    pipeline_path = project_copy.root / "dvc.yaml"
    format_line = f"convline_format: {FORMAT_VERSION}"
    pipeline_path.write_text(pipeline_path.read_text().replace(format_line, "convline_format: 99"))
    with pytest.raises(UsageError, match=r"convline_format.* 99"):
        ProjectPaths.find_current()
    assert "99" in run_command("convline", "upgrade", expected_status=2).stderr
