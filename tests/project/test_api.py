"""`Project`, as a notebook uses it."""

import os
import shutil
import sys
from pathlib import Path

import nbformat
import pytest
from helpers import apply_overrides, read_metrics
from nbclient import NotebookClient

from convline import ConvlineError, Project
from convline.errors import UsageError
from convline.project.paths import ProjectPaths
from convline.storage.files import read_csv, write_csv

NOTEBOOK_SOURCE = """
import shutil
from pathlib import Path
from convline import ConvlineError, Predictor, Project
assert not shutil.which("convline") and not shutil.which("dvc")
settings = {"model": "fastnet", "model.width": 0.25, "train": {"epochs": 2}}
project = Project.init("pets", data=Path(SHAPES), settings=settings)

result = project.repro()

print(result.metrics["test"]["accuracy"], Predictor(result.model).classes)
test_rows = [row for row in result.predictions if row["split"] == "test"]
assert len(test_rows) == result.metrics["test"]["count"] and 0 < test_rows[0]["confidence"] <= 1

conf = Path("pets/conf/config.yaml")
conf.write_text(conf.read_text().replace("seed: 0", "seed: -1\\nsede: 1"))
try:
    Project("pets").repro()
except ConvlineError as error:
    caught = error
print(repr(caught))
"""


@pytest.mark.full
def test_notebook_trains_without_environment_on_path(tmp_path, shapes_directory, monkeypatch):
    tool_directories = {str(Path(shutil.which(name)).parent) for name in ("git", "sh")}
    monkeypatch.setenv("PATH", os.pathsep.join(tool_directories))
    monkeypatch.setenv("JUPYTER_PATH", str(Path(sys.prefix, "share/jupyter")))
    cells = NOTEBOOK_SOURCE.replace("SHAPES", repr(str(shapes_directory))).split("\n\n")
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    _, training_output, result_output, error_output = (
        "".join(output.text for output in cell.outputs) for cell in notebook.cells
    )
    assert "Epoch" in training_output
    accuracy = read_metrics(ProjectPaths.from_root(tmp_path / "pets"))["test"]["accuracy"]
    assert result_output == f"{accuracy} ['blue', 'green', 'red']\n"
    error = error_output.splitlines()[-1]
    assert error.startswith("UsageError(")
    assert "sede" in error
    assert "seed is -1" in error


def test_invalid_arguments_raise_and_create_no_files(tmp_path, shapes_directory):
    with pytest.raises(UsageError, match="not a convline project"):
        Project(tmp_path)
    with pytest.raises(ConvlineError, match=r"train\.epochs"):
        Project.init(tmp_path / "project", shapes_directory, {"train.epoch": 1})
    assert not (tmp_path / "project").exists()


def test_repro_raises_the_recorded_error_of_the_failing_stage(tmp_path, shapes_directory):
    project = Project.init(tmp_path / "project", shapes_directory)
    paths = ProjectPaths.from_root(project.root)
    apply_overrides(paths, "seed=-1", "train.epochs=0")
    with pytest.raises(UsageError) as raised:
        project.repro()
    assert [line.split()[0] for line in str(raised.value).splitlines()] == ["train.epochs", "seed"]

    # A later failure outside convline's stages must not raise the previous record.
    (project.root / "dvc.yaml").write_text(
        "stages: {custom: {cmd: exit 2, meta: {convline_format: 3}}}"
    )
    with pytest.raises(ConvlineError, match="custom") as raised:
        project.repro()
    assert not isinstance(raised.value, UsageError)


def test_read_csv_removes_formula_escapes(tmp_path):
    names = ["=1+1", "-x", "-1", "'tis", ""]
    write_csv(tmp_path / "table.csv", ("name", "count"), [(name, 0) for name in names])
    assert [row["name"] for row in read_csv(tmp_path / "table.csv")] == names
