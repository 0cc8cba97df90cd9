"""Git, DVC and MLflow record the exact inputs of a model."""

import copy
import hashlib
import re
import shutil
from functools import partial

import pytest
from helpers import (
    QUICK_OVERRIDES,
    apply_overrides,
    make_disc,
    make_project,
    parse_executed_stages,
    run_command,
    save_image,
    search_mlflow_runs,
    write_shapes,
)

from convline.config.compose import ResolvedParams, resolve_params
from convline.lineage.snapshots import create_git_tags
from convline.project import artifacts
from convline.project.paths import ProjectPaths
from convline.storage.files import read_csv, write_text


@pytest.fixture
def versioned_project(tmp_path, monkeypatch):
    """Return a project whose images DVC versions, as the working directory."""
    image_directory = write_shapes(tmp_path / "images", count_per_class=20)
    save_image(make_disc(1, "red"), image_directory / "red/edited.bmp")
    run_command(
        "convline", "init", "p", "--data", image_directory, "--copy", *QUICK_OVERRIDES, cwd=tmp_path
    )
    monkeypatch.chdir(tmp_path / "p")
    return ProjectPaths.from_root(tmp_path / "p")


def commit_all():
    """Commit all changes, and return the commit hash."""
    run_command("git", "add", "--all")
    run_command("git", "commit", "--message", "Work")
    return run_command("git", "rev-parse", "HEAD").stdout.strip()


def test_snapshot_takes_only_the_files_that_the_run_used(tmp_path):
    repository = tmp_path / "repository"
    overrides = ("model=custom", "model.module=nets.custom:Net")
    project = make_project(repository / "p", "../images", *overrides)
    committed_names = [
        "README.md",
        "p/staged.py",
        "p/edited.py",
        "p/layers.py",
        "images/labels.csv",
    ]
    for name in committed_names:
        write_text(repository / name, "")
    run_git = partial(
        run_command, "git", "-c", "user.name=t", "-c", "user.email=t@localhost", cwd=repository
    )
    run_git("init")
    run_git("add", *committed_names, "p/conf", "p/dvc.yaml")
    run_git("commit", "--message", "Start")

    config_text = (project.conf_directory / "config.yaml").read_text()
    pipeline_text = (project.root / "dvc.yaml").read_text()
    used_files = {
        "images/labels.csv": "edited",
        "p/conf/config.yaml": config_text.replace("  - _self_", "  - extra: one\n  - _self_"),
        "p/conf/extra/one.yaml": "# @package _global_\nseed: 3",
        "p/dvc.yaml": pipeline_text.replace("deps:\n", "deps:\n      - notes.txt\n", 1),
        "p/notes.txt": "",
        "p/layers.py": "edited = True",
        "p/losses.py": "def create():\n    import weights",
        "p/weights.py": "",
        "p/nets/__init__.py": "",
        "p/nets/blocks.py": "import layers",
        "p/nets/custom.py": "from . import blocks",
    }
    unused_names = [
        *("README.md", "p/staged.py", "p/edited.py", "p/my_credentials.py", "p/nets/unused.py"),
        *("p/conf/.env", "p/conf/secrets.yaml", "p/other.dvc", "images/new.png"),
    ]
    for name, text in (used_files | dict.fromkeys(unused_names, "secret: 1")).items():
        write_text(repository / name, text)
    run_git("add", "p/staged.py", "p/my_credentials.py")
    resolved = resolve_params(project.conf_directory, project.params_file)
    params = copy.deepcopy(resolved.params)
    params["train"]["loss"] = {"_target_": "losses.create"}
    project.params_file.write_text(ResolvedParams(params, resolved.conf_hash).to_yaml())
    status = run_git("status", "--short").stdout

    tags = create_git_tags(project, "digest")
    assert tags["mlflow.source.git.dirty"] == "true"
    assert tags["mlflow.source.git.commit"] == run_git("rev-parse", "HEAD").stdout.strip()
    changed_names = run_git("diff", "--name-only", "HEAD", tags["convline.snapshot"]).stdout.split()
    assert set(changed_names) == {*used_files, "p/params.yaml"}
    assert run_git("status", "--short").stdout == status
    (project.conf_directory / "secrets.yaml").unlink()
    assert resolve_params(project.conf_directory, project.params_file).params == params


@pytest.mark.full
@pytest.mark.parametrize("target", [(), ("prepare",)])
def test_queued_experiment_reads_images_as_of_queueing(versioned_project, target):
    for index in range(2):
        save_image(
            make_disc(index + 90, "red"), versioned_project.root / f"data/images/red/{index}.png"
        )
    (versioned_project.root / "data/images/blue/b0.png").unlink()
    run_command("dvc", "exp", "run", "--queue", "-n", "queued", *target)
    for index in range(8):
        (versioned_project.root / f"data/images/red/r{index}.png").unlink()
    run_command("dvc", "exp", "run", "--run-all")
    counts = re.search(r"([\d ]+)\(all\)", run_command("dvc", "queue", "logs", "queued").stdout)[1]
    assert sum(map(int, counts.split())) == 62
    if not target:
        tags = search_mlflow_runs(versioned_project)[1][0].data.tags
        snapshot_content = run_command(
            "git", "show", f"{tags['convline.snapshot']}:data/images.dvc"
        ).stdout
        assert "nfiles: 62" in snapshot_content


@pytest.mark.full
def test_restore_command_reproduces_registered_model(versioned_project, tmp_path):
    initial_commit = run_command("git", "rev-parse", "HEAD").stdout.strip()
    apply_overrides(versioned_project, "seed=5")
    run_command("dvc", "repro")
    run_command("convline", "promote")
    model_bytes = artifacts.MODEL.load(versioned_project)
    assert run_command("git", "diff", "--cached", "--name-only", initial_commit).stdout == ""

    (versioned_project.root / "data/images/red/r0.png").unlink()
    apply_overrides(versioned_project, "seed=6")
    run_command("dvc", "repro")
    latest_commit = commit_all()
    run_command("convline", "promote", "--force")
    run_command("convline", "promote", "models:/p/1", "--force")
    new_image = save_image(make_disc(90, "red"), versioned_project.root / "data/images/red/new.png")
    client, _ = search_mlflow_runs(versioned_project)
    assert int(client.get_model_version_by_alias("p", "champion").version) == 1
    description = run_command("convline", "inspect", "models:/p/1").stdout
    assert f"{initial_commit[:12]}, with uncommitted changes" in description

    restore_result = run_command("sh", "-c", re.search(r"Restore +(.*)", description)[1])
    assert set(parse_executed_stages(restore_result)) <= {"configure", "report"}
    assert artifacts.MODEL.load(versioned_project) == model_bytes
    assert versioned_project.load_params()["seed"] == 5
    assert new_image.exists()
    client, (_, first_run) = search_mlflow_runs(versioned_project)
    client.download_artifacts(first_run.info.run_id, "", str(tmp_path))
    assert (tmp_path / "params.yaml").read_bytes() == versioned_project.params_file.read_bytes()
    rows = list(read_csv(tmp_path / "images.csv"))
    assert "red/r0.png" in [row["path"] for row in rows]
    for row in rows:
        content = (versioned_project.resolve_path("data/images") / row["path"]).read_bytes()
        assert hashlib.sha256(content).hexdigest().startswith(row["sha256"])

    shutil.rmtree(versioned_project.root / ".dvc/cache")
    assert (
        "dvc push"
        in run_command("convline", "compare", latest_commit, "HEAD", expected_status=1).stderr
    )
