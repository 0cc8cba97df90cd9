import os
import sysconfig
import tarfile
from pathlib import Path

import pytest
from helpers import (
    FIXTURES,
    make_project,
    run_command,
    run_stages,
    run_stages_untracked,
    write_shapes,
)
from hypothesis import settings

import convline  # noqa: F401  (turns telemetry off before any library loads)
from convline.console import enable_console_logging
from convline.project.paths import ProjectPaths

enable_console_logging()
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")

# dvc.yaml calls `convline`, also when the environment was not activated.
os.environ["PATH"] = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]
os.environ.pop("MLFLOW_TRACKING_URI", None)


@pytest.fixture(autouse=True)
def clear_tracking_uri():
    yield
    os.environ.pop("MLFLOW_TRACKING_URI", None)  # mlflow.set_tracking_uri sets it


@pytest.fixture(scope="session")
def shapes_directory(tmp_path_factory):
    return write_shapes(tmp_path_factory.mktemp("images") / "shapes")


@pytest.fixture(scope="session")
def trained_project(tmp_path_factory, shapes_directory):
    """Return a project that has run every stage. Tests that change it use `project_copy`."""
    project = make_project(tmp_path_factory.mktemp("finished") / "shapes", shapes_directory)
    run_stages(project)
    return project


@pytest.fixture
def project_copy(trained_project, tmp_path, monkeypatch):
    import shutil

    root = shutil.copytree(trained_project.root, tmp_path / trained_project.root.name)
    monkeypatch.chdir(root)
    return ProjectPaths.from_root(root)


@pytest.fixture(scope="session")
def backbone_overrides(tmp_path_factory):
    """Return the overrides for a small timm architecture with random weights from a local file."""
    import timm
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(0)
    weights = tmp_path_factory.mktemp("backbone") / "weights.safetensors"
    save_file(timm.create_model("test_resnet").state_dict(), weights)
    return "model=pretrained", "model.name=test_resnet", f"model.weights={weights}"


def extract_frozen_project(version, directory):
    with tarfile.open(FIXTURES / version / "project.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    return ProjectPaths.from_root(directory / "discs")


@pytest.fixture
def format_1_project(tmp_path, monkeypatch):
    """Return a trained project of convline 0.1.0, as the working directory."""
    project = extract_frozen_project("0.1.0", tmp_path)
    monkeypatch.chdir(project.root)
    run_command("git", "init")
    run_command("git", "config", "user.name", "t")
    run_command("git", "config", "user.email", "t@localhost")
    run_command("git", "add", "--all")
    run_command("git", "commit", "--message", "With 0.1.0")
    return project


@pytest.fixture
def format_2_project(tmp_path, monkeypatch):
    """Return a trained project of convline 0.2.0, as the working directory."""
    project = extract_frozen_project("0.2.0", tmp_path)
    monkeypatch.chdir(project.root)
    return project


@pytest.fixture(scope="session")
def extract_real_data(tmp_path_factory):
    """Return a function that extracts a public data set from the CONVLINE_TEST_DATA directory."""
    output_directory = tmp_path_factory.mktemp("real")

    def extract(name):
        archive = Path(os.environ.get("CONVLINE_TEST_DATA", ""), f"{name}.tar.xz")
        if not archive.is_file():
            pytest.skip(f"CONVLINE_TEST_DATA has no {archive.name}")
        if not (output_directory / name).exists():
            with tarfile.open(archive) as files:
                files.extractall(output_directory, filter="data")
        return output_directory / name

    return extract


@pytest.fixture(scope="session")
def browser():
    import shutil

    from playwright.sync_api import sync_playwright

    if not (executable := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


@pytest.fixture
def train_project(tmp_path, monkeypatch):
    def train(source, *overrides, last_stage="check", **options):
        root = tmp_path / f"project{len(list(tmp_path.glob('project*')))}"
        return run_stages_untracked(
            make_project(root, source, *overrides, **options), monkeypatch, last_stage
        )

    return train
