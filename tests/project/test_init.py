"""`convline init`."""

import errno
import os
import shutil
import sys
from unittest.mock import Mock

import pytest
from dvc.repo import Repo
from helpers import run_command, write_photos

from convline.lineage.mlflow_sync import get_store
from convline.project.git import update_experiment_identity
from convline.project.paths import ProjectPaths
from convline.project.scaffold import create_project
from convline.storage.files import write_text

# Runs the command line as a user whom the passwd database lacks.
NO_PASSWD_SCRIPT = """
import os, pwd
for name in ("LOGNAME", "USER", "LNAME", "USERNAME", "HOME"):
    os.environ.pop(name, None)
pwd.getpwuid = {}.__getitem__
from convline.cli import main
main()
"""


@pytest.fixture
def image_directory(tmp_path):
    return write_photos(
        tmp_path / "my images", [f"{label}/{index}.png" for label in "ab" for index in range(3)]
    )


def read_tree(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def test_init_needs_no_user_and_leaves_no_git_identity(tmp_path, image_directory, monkeypatch):
    for name in ("HOME", "XDG_CONFIG_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    for name in [name for name in os.environ if name.startswith(("GIT_AUTHOR", "GIT_COMMITTER"))]:
        monkeypatch.delenv(name)
    monkeypatch.delenv("GIT_CONFIG_GLOBAL", raising=False)
    overrides = ("train=fast", "train.lr=1e-3", "tracking.experiment=no")
    result = run_command(
        sys.executable,
        "-c",
        NO_PASSWD_SCRIPT,
        "init",
        "p",
        "--data",
        "my images",
        *overrides,
        cwd=tmp_path,
    )
    root = tmp_path / "p"
    assert "not versioned" in result.stdout
    assert "export USER=" in result.stdout
    assert "export HOME=" in result.stdout
    assert run_command("git", "status", "--porcelain", cwd=root).stdout == ""
    assert "params.yaml" in run_command("git", "show", "--name-only", cwd=root).stdout
    for name in ("outputs/report.html", "outputs/model.onnx", "work/trained"):
        run_command("git", "check-ignore", name, cwd=root)
    assert "analytics = false" in (root / ".dvc/config").read_text().lower()
    params = ProjectPaths.from_root(root).load_params()
    assert (params["train"]["recipe"], params["train"]["lr"]) == ("fast", 0.001)
    assert (params["data"]["source"], params["tracking"]["experiment"]) == (
        image_directory.as_posix(),
        "no",
    )

    run_command("git", "config", "user.name", cwd=root, expected_status=1)
    (root / "corrections.csv").write_text("path,label\na/0.png,b\n")  # which DVC must stash
    run_command("dvc", "exp", "run", "--queue", cwd=root)
    (tmp_path / ".gitconfig").write_text("[user]\nname = t\nemail = t@localhost\n")
    run_command("git", "commit", "--all", "--message", "Work", cwd=root)
    assert run_command("git", "log", "--format=%an", cwd=root).stdout.split() == ["t", "convline"]
    update_experiment_identity(root)
    assert "convline" not in (root / ".git/config").read_text()


@pytest.mark.parametrize(
    ("destination", "function", "error"),
    [
        ("new/p", "convline.project.image_versions.copy_file", OSError(errno.ENOSPC, "full")),
        ("directory", "convline.project.git.update_experiment_identity", KeyboardInterrupt()),
        ("repository", "convline.project.git.update_experiment_identity", SystemExit(143)),
    ],
)
def test_failed_init_changes_nothing_and_can_be_retried(
    tmp_path, image_directory, monkeypatch, destination, function, error
):
    root = tmp_path / destination
    if destination != "new/p":
        write_text(root / "data/.gitignore", "/original")
        write_text(root / "corrections.csv", "path,label\n")
    if destination == "repository":
        run_command("git", "init", cwd=root)
        Repo.init(str(root)).close()
    original_files = read_tree(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(function, Mock(side_effect=error))
        with pytest.raises(type(error)):
            create_project(root, image_directory, {}, copy=True)
    files = read_tree(tmp_path)
    assert {path: files[path] for path in files if ".dvc" not in path.parts} == {
        path: original_files[path] for path in original_files if ".dvc" not in path.parts
    }

    write_text(root / ".convline-init-killed/conf/config.yaml", "")
    create_project(root, image_directory, {}, copy=True)
    assert not list(root.glob(".convline-init-*"))
    status = run_command("git", "status", "--porcelain", "--untracked-files=all", cwd=root).stdout
    assert ".png" not in status
    with Repo(str(root)) as repository:
        assert repository.status(str(root / "data/my images.dvc")) == {}


def test_identity_survives_renaming_and_differs_between_projects(
    tmp_path, image_directory, monkeypatch
):
    def get_names(root):
        store = get_store(ProjectPaths.from_root(root))
        return {store.experiment, store.model_name}

    for name in "ab":
        create_project(tmp_path / name / "pets", image_directory, {}, copy=False)
    run_command("git", "clone", "a/pets", "clone", cwd=tmp_path)
    assert get_names(tmp_path / "clone") == {"pets"}
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/shared.db")
    assert get_names(tmp_path / "clone") == get_names(tmp_path / "a/pets")
    assert get_names(tmp_path / "a/pets").isdisjoint(get_names(tmp_path / "b/pets"))


def test_paths_in_the_repository_are_relative(tmp_path, image_directory, monkeypatch):
    repository = tmp_path / "repository"
    shutil.copytree(image_directory, repository / "images")
    write_photos(repository / "inbox", ["new.png"])
    run_command("git", "init", cwd=repository)
    (tmp_path / "link").symlink_to(repository)
    root = repository / "models/p"
    create_project(root, tmp_path / "link/images", {"data.unlabelled": repository / "inbox"}, False)
    data_params = ProjectPaths.from_root(root).load_params()["data"]
    assert (data_params["source"], data_params["unlabelled"]) == ("../../images", "../../inbox")

    (repository / "images.dvc").touch()  # of another DVC repository
    monkeypatch.setenv("DVC_ROOT", str(root))
    experiment = ProjectPaths.from_root(root / ".dvc/tmp/exps/x/models/p")
    assert experiment.resolve_path("../../images").samefile(repository / "images")


def test_init_in_existing_repository_commits_and_overwrites_nothing(tmp_path, image_directory):
    run_command("git", "init", cwd=tmp_path)
    (tmp_path / "p").mkdir()
    (tmp_path / "p/.gitignore").write_text("original")
    run_command("convline", "init", "p", "--data", image_directory, cwd=tmp_path)
    assert run_command("git", "rev-list", "--all", cwd=tmp_path).stdout == ""
    assert not (tmp_path / "p/.git").exists()
    assert (tmp_path / "p/.gitignore").read_text() == "original"

    (tmp_path / "p/conf/config.yaml").write_text("edited")
    error_output = run_command("convline", "init", "p", cwd=tmp_path, expected_status=2).stderr
    assert "never overwrites" in error_output
    assert "Project('p')" in error_output
    assert (tmp_path / "p/conf/config.yaml").read_text() == "edited"


def test_copy_versions_a_table_with_its_images(tmp_path, image_directory):
    rows = [
        f"{path.relative_to(image_directory)},{path.parent.name}"
        for path in image_directory.glob("*/*")
    ]
    (image_directory / "labels.csv").write_text("\n".join(["path,label", *rows]))
    run_command(
        "convline", "init", "p", "--data", image_directory / "labels.csv", "--copy", cwd=tmp_path
    )
    image_directory.rename(tmp_path / "moved")
    assert ".dvc" in run_command("git", "ls-files", "data", cwd=tmp_path / "p").stdout
    (dvc_file,) = tmp_path.glob("p/data/*.dvc")
    original_text = dvc_file.read_text()
    run_command("dvc", "repro", "configure", cwd=tmp_path / "p")
    assert dvc_file.read_text() == original_text
    shutil.copy(tmp_path / "moved/a/0.png", dvc_file.with_suffix("") / "b/0.png")
    run_command("dvc", "repro", "configure", cwd=tmp_path / "p")
    assert dvc_file.read_text() != original_text


def test_copy_versions_the_unlabelled_images(tmp_path, image_directory):
    write_photos(tmp_path / "2025-01-08", ["new.png"])
    run_command(
        "convline",
        "init",
        "p",
        "--data",
        image_directory,
        "--copy",
        "data.unlabelled=2025-01-08",
        cwd=tmp_path,
    )
    root = tmp_path / "p"
    assert ProjectPaths.from_root(root).load_params()["data"]["unlabelled"] == "data/2025-01-08"
    assert "data/2025-01-08.dvc" in run_command("git", "ls-files", cwd=root).stdout
    assert run_command("git", "status", "--porcelain", cwd=root).stdout == ""


@pytest.mark.parametrize("override", ["trian=fast", "train=fats", "epochs", "data.source=nowhere"])
def test_invalid_override_creates_no_files(tmp_path, override):
    run_command("convline", "init", "p", override, cwd=tmp_path, expected_status=2)
    assert not (tmp_path / "p").exists()
