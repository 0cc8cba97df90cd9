"""Images, corrections and the last model survive the real DVC and git commands."""

import os
import shutil
from contextlib import chdir

import pytest
from dvc.repo import Repo
from helpers import make_photo, run_command, save_image, write_photos

from convline.errors import ConvlineError
from convline.lineage.snapshots import check_out_images, commit_images
from convline.project import artifacts
from convline.project.paths import ProjectPaths
from convline.project.recovery import restore_images, restore_outputs_and_corrections
from convline.project.scaffold import create_project
from convline.report.project_report import write_report
from convline.storage.files import hash_values, write_text

SOURCE = "data/images"
NAMES = {f"{label}/{index}.bmp" for label in "ab" for index in range(3)}
# One stage with no outputs, so that an experiment trains nothing.
PIPELINE = "stages: {noop: {cmd: exit 0, meta: {convline_format: 3}}}\n"


@pytest.fixture(scope="module")
def initial_root(tmp_path_factory):
    directory = tmp_path_factory.mktemp("versioned")
    root = directory / "p"
    create_project(root, write_photos(directory / "images", sorted(NAMES)), {}, copy=True)
    (root / "dvc.yaml").write_text(PIPELINE)
    with chdir(root):
        run_command("git", "config", "user.name", "t")
        run_command("git", "config", "user.email", "t@localhost")
        run_command("git", "branch", "--move", "main")
        commit_all()
        call_dvc(lambda repository: repository.experiments.save(name="first"))
    return root


@pytest.fixture
def project(initial_root, tmp_path, monkeypatch):
    """Return a project with versioned images and the experiment `first`."""
    root = shutil.copytree(initial_root, tmp_path / "p")
    monkeypatch.chdir(root)
    return ProjectPaths.from_root(root)


def call_dvc(function):
    with Repo() as repository:
        return function(repository)


def apply_experiment():
    call_dvc(lambda repository: repository.experiments.apply("first"))


def check_out_outputs():
    call_dvc(lambda repository: repository.checkout(force=True))


def commit_all():
    run_command("git", "add", "--all")
    run_command("git", "commit", "--message", "Work")


def read_images(directory):
    paths = filter(os.path.isfile, directory.rglob("*"))
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def add_image(project, name, seed=100):
    return save_image(make_photo(seed, (40, 30)), project.root / SOURCE / name)


def configure(project):
    """Do the versioning of the configure stage, and return the images that the run reads."""
    restore_outputs_and_corrections(project)
    check_out_images(project, SOURCE)
    images = read_images(project.resolve_path(SOURCE))
    commit_images(project, SOURCE, hash_values(repr(sorted(images.items()))))
    return images


def append_row(project, row):
    with project.corrections.open("a") as file:
        file.write(f"{row}\n")


@pytest.mark.parametrize("saved_by", ["nothing", "run", "commit"])
def test_apply_keeps_added_and_deleted_images_and_rows(project, saved_by, capsys):
    add_image(project, "a/new.bmp")
    (project.root / SOURCE / "b/0.bmp").unlink()
    append_row(project, "a/1.bmp,b")
    images, corrections = read_images(project.root / SOURCE), project.corrections.read_bytes()
    if saved_by != "nothing":
        configure(project)
    if saved_by == "commit":
        commit_all()

    apply_experiment()
    apply_experiment()
    check_out_outputs()
    assert read_images(project.root / SOURCE) == images
    if saved_by == "commit":
        commit_all()
    assert configure(project) == images == read_images(project.root / "data/.versioned/images")
    assert project.corrections.read_bytes() == corrections
    assert "corrections.csv" in capsys.readouterr().out

    project.corrections.write_text("path,label\n")
    configure(project)
    assert project.corrections.read_text() == "path,label\n"


def test_edits_before_between_and_after_applies_are_merged(project):
    append_row(project, "a/0.bmp,b\na/1.bmp,b\na/2.bmp,b")
    call_dvc(lambda repository: repository.experiments.save(name="first", force=True))
    project.corrections.write_text("path;label\na/1.bmp;b\na/2.bmp;b\nb/0.bmp;a\n")
    apply_experiment()
    append_row(project, "b/1.bmp,a")
    apply_experiment()
    project.corrections.write_text("path,label\na/0.bmp,b\na/2.bmp,b\nb/2.bmp,a\n")
    restore_outputs_and_corrections(project)
    paths = [line.split(",")[0] for line in project.corrections.read_text().split()]
    assert paths == ["path", "a/2.bmp", "b/0.bmp", "b/1.bmp", "b/2.bmp"]


def test_invalid_corrections_are_saved_beside_the_current_ones(project):
    project.corrections.write_text("no header, a/0.bmp\n")
    apply_experiment()
    append_row(project, "b/1.bmp,a")
    restore_outputs_and_corrections(project)
    (path,) = project.root.glob("corrections.*.csv")
    assert path.read_text() == "no header, a/0.bmp\n"
    assert "b/1.bmp" in project.corrections.read_text()


def test_branch_switch_applies_committed_changes_and_keeps_others(project):
    run_command("git", "switch", "--create", "other")
    add_image(project, "c/committed.bmp")
    (project.root / SOURCE / "a/0.bmp").unlink()
    configure(project)
    commit_all()
    add_image(project, "a/uncommitted.bmp", seed=101)
    (project.root / SOURCE / "b/0.bmp").unlink()

    run_command("git", "switch", "main")
    restore_images(project)
    expected_names = NAMES - {"b/0.bmp"} | {"a/uncommitted.bmp"}
    assert read_images(project.root / SOURCE).keys() == expected_names
    assert not (project.root / SOURCE / "c").exists()
    run_command("git", "switch", "other")
    assert configure(project).keys() == expected_names - {"a/0.bmp"} | {"c/committed.bmp"}


@pytest.mark.parametrize(
    "command", ["reset --soft HEAD~", "checkout --force HEAD~ -- data", "stash"]
)
def test_reverting_the_dvc_file_removes_no_image(project, command):
    add_image(project, "a/committed.bmp")
    configure(project)
    commit_all()
    add_image(project, "a/recorded.bmp", seed=101)
    images = configure(project)
    run_command("git", *command.split())
    check_out_outputs()
    assert configure(project) == images


@pytest.mark.parametrize("is_snapshot", [True, False])
def test_earlier_commit_reads_its_images_and_leaves_the_directory(project, is_snapshot):
    old_images = configure(project)
    if is_snapshot:
        run_command("git", "update-ref", "refs/convline/digest", "HEAD")
    else:
        (project.root / SOURCE / "a/0.bmp").unlink()
        configure(project)
    append_row(project, "a/1.bmp,b")
    commit_all()
    add_image(project, "a/unrecorded.bmp")
    new_images = read_images(project.root / SOURCE)

    run_command("git", "checkout", "HEAD~")
    assert configure(project) == old_images
    assert read_images(project.root / SOURCE) == new_images
    run_command("git", "checkout", "main")
    assert configure(project) == new_images


def test_clone_gets_the_images_and_later_changes(project, tmp_path, monkeypatch):
    run_command("git", "clone", project.root, tmp_path / "clone")
    clone = ProjectPaths.from_root(tmp_path / "clone")
    monkeypatch.chdir(clone.root)
    with pytest.raises(ConvlineError, match="dvc pull"):
        configure(clone)
    (clone.root / ".dvc/config.local").write_text(f"[cache]\ndir = {project.root}/.dvc/cache")
    assert configure(clone).keys() == NAMES
    assert run_command("git", "status", "--porcelain").stdout == ""

    with chdir(project.root):
        add_image(project, "a/0.bmp")
        (project.root / SOURCE / "a/1.bmp").unlink()
        images = configure(project)
        commit_all()
    local_image = add_image(clone, "b/local.bmp", seed=101).read_bytes()
    run_command("git", "pull")
    assert configure(clone) == images | {"b/local.bmp": local_image}


def test_edit_preserving_size_and_mtime_is_versioned(project, monkeypatch):
    monkeypatch.setattr("convline.project.image_versions._TIMESTAMP_RESOLUTION_NS", 0)
    configure(project)
    path = project.root / SOURCE / "a/0.bmp"
    status = path.stat()
    add_image(project, "a/0.bmp")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    images = configure(project)
    assert path.stat().st_mtime_ns == status.st_mtime_ns
    shutil.rmtree(project.root / SOURCE)
    assert configure(project) == images


@pytest.mark.parametrize("content", [b"", b"\xff\x00{", b"[]"])
def test_damaged_state_files_are_rebuilt(project, content):
    configure(project)
    for pattern in (".convline/versions/*", "data/.versioned/.*.json", ".git/convline/*"):
        paths = list(project.root.glob(pattern))
        assert paths
        for path in paths:
            path.write_bytes(content)
    add_image(project, "a/new.bmp")
    (project.root / SOURCE / "a/0.bmp").unlink()
    assert configure(project).keys() == NAMES - {"a/0.bmp"} | {"a/new.bmp"}


def test_merge_conflict_in_dvc_file_is_reported(project):
    (project.root / "data/images.dvc").write_text("outs:\n<<<<<<< HEAD\n- md5: a\n=======\n")
    with pytest.raises(ConvlineError, match=r"data/images\.dvc"):
        configure(project)


def test_failed_experiment_without_lock_file_keeps_the_model(project):
    write_text(
        project.root / "dvc.yaml",
        "stages:\n"
        "  configure: {cmd: convline stage configure, meta: {convline_format: 3}}\n"
        "  check: {cmd: exit 1, outs: [outputs/model.onnx: {persist: true}]}\n",
    )
    artifacts.MODEL.save(project, b"model")
    restore_outputs_and_corrections(project)
    result = run_command("dvc", "exp", "run", "-S", "seed=-1", expected_status=None)
    assert "seed" in result.stderr
    assert artifacts.MODEL.load(project) == b"model"


@pytest.mark.parametrize("send_pictures", [False, True])
def test_report_is_restored_with_the_images_that_are_available(project_copy, send_pictures):
    project = project_copy
    if send_pictures:
        project.params_file.write_text(
            project.params_file.read_text().replace("send_pictures: false", "send_pictures: true")
        )
        write_report(project)
    page = artifacts.REPORT.load(project)
    assert "Training samples" in page
    assert artifacts.SHARED_REPORT.exists(project) == send_pictures
    artifacts.REPORT.save(project, "of another experiment")
    restore_outputs_and_corrections(project)
    assert artifacts.REPORT.load(project) == page

    shutil.rmtree(project.cache_directory)  # as in a clone
    artifacts.REPORT.get_path(project).unlink()
    restore_outputs_and_corrections(project)
    expected = page if send_pictures else artifacts.REPORT_WITHOUT_IMAGES.load(project)
    assert artifacts.REPORT.load(project) == expected
    assert len(artifacts.SAMPLE_IMAGES.load(project)) == 0
