"""`compare` and `promote` where the models must predict images that their runs did not test."""

import re
import shutil

import pytest
from helpers import (
    FIXTURES,
    apply_overrides,
    make_disc,
    read_output_table,
    run_command,
    run_stages_untracked,
    save_image,
    search_mlflow_runs,
    write_shapes,
)
from PIL import Image

from convline import ConvlineError, Predictor
from convline.cli.compare import compare, promote
from convline.errors import UsageError
from convline.project.paths import ProjectPaths
from convline.stages import report

CHAMPION = "models:/shapes@champion"
MODEL = "outputs/model.onnx"


def get_split_paths(project, *splits):
    rows = read_output_table(project, "splits.csv")
    return {row["path"] for row in rows if row["split"] in splits}


def parse_accuracies(stdout):
    """Return the image count and both accuracies of the first comparison in `stdout`."""
    count = int(re.search(r"On the (\d+) test image", stdout)[1])
    percentages = re.search(r"^accuracy +([\d.]+)% +([\d.]+)%", stdout, re.MULTILINE).groups()
    return count, *(pytest.approx(float(text) / 100, abs=6e-4) for text in percentages)


def compute_accuracy(model, source, paths):
    predictions = Predictor(model).predict([source / path for path in paths])
    labels = [path.partition("/")[0] for path in paths]
    return sum(map(str.__eq__, labels, (row.label for row in predictions))) / len(paths)


@pytest.fixture(scope="module")
def retrained_project(tmp_path_factory, trained_project, shapes_directory):
    """Return a project with a champion, retrained with a new class, and the new source.

    Each of the champion's blue images was saved again in place of its original.
    """
    directory = tmp_path_factory.mktemp("retrained")
    source = shutil.copytree(shapes_directory, directory / "images")
    for seed in range(40):
        save_image(make_disc(9000 + seed, (240, 240, 30)), source / f"yellow/y{seed}.png")
    for path in list(source.glob("blue/*")):
        save_image(Image.open(path), path.with_suffix(".bmp"))
        path.unlink()
    project = ProjectPaths.from_root(shutil.copytree(trained_project.root, directory / "shapes"))
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(project.root)
        promote(None, "champion", force=False)
        apply_overrides(project, f"data.source={source}", "train.epochs=6", "export.portable=true")
        report.run(run_stages_untracked(project, monkeypatch))
    return project, source


@pytest.fixture
def retrained(retrained_project, monkeypatch):
    monkeypatch.chdir(retrained_project[0].root)
    return retrained_project


def test_compare_uses_every_test_image_that_neither_model_has_seen(
    retrained, trained_project, capsys
):
    project, source = retrained
    seen_paths = {
        path.replace(".png", ".bmp") if path.startswith("blue") else path
        for path in get_split_paths(trained_project, "train", "val")
    }
    paths = sorted(get_split_paths(project, "test") - seen_paths)
    assert any(path.startswith("yellow") for path in paths)
    expected = [compute_accuracy(p.root / MODEL, source, paths) for p in (trained_project, project)]
    compare([CHAMPION, MODEL])
    stdout = capsys.readouterr().out
    assert parse_accuracies(stdout) == (len(paths), *expected)
    assert "classes that both models have" in stdout
    compare([MODEL, CHAMPION])
    assert parse_accuracies(capsys.readouterr().out) == (len(paths), *expected[::-1])


def test_compare_runs_portable_file_on_test_images(retrained, capsys):
    project, source = retrained
    paths = sorted(get_split_paths(project, "test"))
    accuracy = compute_accuracy(MODEL, source, paths)
    compare([MODEL, "outputs/portable/model.onnx"])
    assert parse_accuracies(capsys.readouterr().out) == (len(paths), accuracy, accuracy)
    with pytest.raises(UsageError, match="portable"):
        compare([MODEL, MODEL, "outputs/portable/model.onnx"])


def test_compare_on_source_excludes_training_images_of_either_model(
    retrained, trained_project, tmp_path, capsys
):
    project, images = retrained
    source = write_shapes(tmp_path / "new", count_per_class=4, first_seed=5000)
    save_image(make_disc(9900, (240, 240, 30)), source / "yellow/new.png")
    paths = [path.relative_to(source).as_posix() for path in source.glob("*/*")]
    expected = [compute_accuracy(p.root / MODEL, source, paths) for p in (trained_project, project)]
    old_path = max(get_split_paths(trained_project, "train"))
    new_path = max(get_split_paths(project, "train"))
    shutil.copy(images / old_path, source / "red/copy.png")
    save_image(Image.open(images / new_path), source / "yellow/saved.jpg", quality=95)
    _, (latest_run, _) = search_mlflow_runs(project)
    compare([CHAMPION, latest_run.info.run_name], str(source))
    assert parse_accuracies(capsys.readouterr().out) == (13, *expected)


def test_promote_requires_allow_new_classes(retrained, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(retrained[0].root, tmp_path / "shapes"))
    with pytest.raises(ConvlineError, match=r"'yellow'.*--allow-new-classes"):
        promote(None, "champion", force=False)
    source = write_shapes(tmp_path / "new", count_per_class=4, first_seed=5000)
    capsys.readouterr()
    promote(None, "champion", force=False, allow_new_classes=True, data=str(source))
    stdout = capsys.readouterr().out
    assert parse_accuracies(stdout)[0] == 12
    assert "version 2." in stdout
    with pytest.raises(ConvlineError, match=r"'yellow'.*--force"):
        promote("models:/shapes/1", "champion", force=False, allow_new_classes=True)


def test_compare_released_files_on_source_without_project(tmp_path):
    source = write_shapes(tmp_path / "new", count_per_class=4, first_seed=5000)
    models = (FIXTURES / "0.1.0/model.onnx", FIXTURES / "0.2.0/single_label.onnx")
    models = [shutil.copy(model, tmp_path) for model in models]
    arguments = ("compare", *models, "--data", source, "data.classes.green=leaf")
    stdout = run_command("convline", *arguments, cwd=tmp_path).stdout
    assert parse_accuracies(stdout)[0] == 12
    assert "No run was found" in stdout


@pytest.mark.parametrize("fixture_name", ["format_1_project", "format_2_project"])
def test_compare_released_runs_on_source(request, fixture_name, tmp_path, capsys):
    _, (latest, _) = search_mlflow_runs(request.getfixturevalue(fixture_name))
    source = write_shapes(tmp_path / "new", count_per_class=4, first_seed=5000)
    compare(["models:/discs@champion", latest.info.run_name], str(source))
    stdout = capsys.readouterr().out
    assert parse_accuracies(stdout)[0] == 12
    # The runs' data.classes maps 'green' to 'leaf'. Without that, 8 of 12 is the maximum.
    assert parse_accuracies(stdout)[2].expected > 0.7


@pytest.mark.parametrize(
    ("names", "data", "overrides"),
    [([], ".", []), (["a", "b"], "missing", []), (["a", "b"], None, ["data.label_level=1"])],
)
def test_compare_rejects_invalid_data_arguments(names, data, overrides):
    with pytest.raises(UsageError, match="--data"):
        compare(names, data, overrides)
