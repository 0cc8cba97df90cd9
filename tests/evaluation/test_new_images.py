"""`convline evaluate`: scoring a model file on images from outside its project."""

import json
import re
import shutil
import sys

import numpy as np
import onnx
import pytest
from helpers import (
    COLOURS,
    FIXTURES,
    make_disc,
    read_metrics,
    read_output_table,
    run_command,
    save_image,
    write_photos,
    write_shapes,
)
from PIL import Image
from simulated import draw_single_label, make_prediction_set

from convline import ConvlineError, Predictor
from convline.cli.compare import promote
from convline.cli.evaluate import evaluate
from convline.data.image_cache import open_image_cache
from convline.data.manifest import ImageRecord, Manifest, fill_digests
from convline.errors import UsageError
from convline.evaluation.new_images import ClassMapping, find_leaks, format_stored_comparison
from convline.evaluation.scorecard import Scorecard
from convline.images import InputSpec
from convline.labels import Label
from convline.model_metadata import DecisionRule, ModelMetadata
from convline.project import artifacts
from convline.storage.cache import DirectoryCache
from convline.storage.files import read_csv, read_json
from convline.storage.filesystem import open_tree
from convline.tasks import MultiLabelTask, SingleLabelTask

TRAINING_LIBRARIES = ("torch", "timm", "onnx", "mlflow", "dvc", "hydra", "scipy")


@pytest.fixture
def project_model(trained_project):
    return artifacts.MODEL.get_path(trained_project)


@pytest.fixture
def run_evaluate(project_model, tmp_path, monkeypatch, capsys):
    """Return a function that runs the command, and returns its metrics, predictions and stdout.

    Its default model is a copy outside any project.
    """
    monkeypatch.chdir(tmp_path)
    shutil.copy(project_model, tmp_path)

    def run(source, *overrides, model="model.onnx", output_directory=tmp_path / "out"):
        evaluate(str(model), str(source), list(overrides), output_directory, 1)
        rows = list(read_csv(output_directory / "predictions.csv"))
        return read_json(output_directory / "metrics.json")["test"], rows, capsys.readouterr().out

    return run


def get_split_paths(project, split):
    rows = read_output_table(project, "splits.csv")
    return [row["path"] for row in rows if row["split"] == split]


def test_evaluate_excludes_training_images(
    run_evaluate, trained_project, project_model, shapes_directory
):
    metrics, rows, stdout = run_evaluate(shapes_directory, model=project_model)
    expected = read_metrics(trained_project)["test"]
    assert {key: metrics[key] for key in expected} == pytest.approx(expected, abs=1e-4)
    assert sorted(row["path"] for row in rows) == get_split_paths(trained_project, "test")
    assert f"Excluded {180 - len(rows)} images" in stdout
    assert "the same" in stdout


def test_evaluate_excludes_near_duplicates_of_training_images(
    run_evaluate, trained_project, project_model, shapes_directory, tmp_path
):
    train_paths = get_split_paths(trained_project, "train")
    test_path = get_split_paths(trained_project, "test")[0]
    first, second, third = (Image.open(shapes_directory / path) for path in train_paths[:3])
    source = write_shapes(tmp_path / "new", count_per_class=4, first_seed=5000)
    save_image(first, source / "blue/saved.jpg", quality=95)
    save_image(second.resize((64, 52), Image.Resampling.BICUBIC), source / "blue/larger.png")
    save_image(Image.open(shapes_directory / test_path), source / "blue/tested.bmp")
    third.putpixel((3, 3), (0, 0, 0))
    save_image(third, source / "red/other_label.png")

    metrics, _, stdout = run_evaluate(source, model=project_model)
    audit = {
        row["path"]: (row["finding"], row["detail"].rpartition(": ")[2])
        for row in read_csv(tmp_path / "out/audit.csv")
    }
    assert audit == {
        "blue/saved.jpg": ("trained_on_copy", train_paths[0]),
        "blue/larger.png": ("trained_on_copy", train_paths[1]),
    }
    assert metrics["count"] == 14
    assert "2 images with a near duplicate" in stdout


def test_evaluate_reports_missing_training_images(run_evaluate, project_copy, tmp_path):
    params = project_copy.params_file.read_text()
    project_copy.params_file.write_text(
        params.replace(project_copy.load_params()["data"]["source"], "missing")
    )
    source = write_shapes(tmp_path / "new", count_per_class=4, first_seed=5000)
    metrics, _, stdout = run_evaluate(source, model=artifacts.MODEL.get_path(project_copy))
    assert metrics["count"] == 12
    assert "training images were not found" in stdout


def test_find_leaks_detects_training_group(tmp_path):
    tree = open_tree(write_photos(tmp_path / "in", ["0.png", "1.png", "2.png", "3.png"]))
    records = [
        ImageRecord(f"{index}.png", Label(("a",)), group=group)
        for index, group in enumerate(("p1", "p1", "p2", ""))
    ]
    fill_digests(records, tree, tmp_path / "digests")
    image_cache = open_image_cache(
        records, tree, InputSpec((32, 32)), DirectoryCache(tmp_path / "cache")
    )
    mapping = ClassMapping(SingleLabelTask(["a", "b"]), {"a": "a"})
    (leak,) = find_leaks(records[1:], image_cache, mapping, records[:1], image_cache)
    assert (leak.path, leak.kind) == ("1.png", "trained_on_group")


def test_stored_comparison_reports_drop_in_positive_recall():
    rule = DecisionRule(positive="c1")
    class_prior = [0.97, 0.03]
    task, logits, targets = draw_single_label(np.random.default_rng(0), 1000, class_prior, gap=4)
    stored = make_prediction_set(task, logits, targets, class_prior, rule).compute_metrics()
    metadata = ModelMetadata(task.classes, InputSpec((32, 32)), rule, 1, stored, {}, {})
    logits[np.flatnonzero(targets)[:9], 1] = -50
    scorecard = Scorecard.from_predictions(
        make_prediction_set(task, logits[:500], targets[:500], class_prior, rule)
    )
    _, recall_line, false_alarm_line, _ = format_stored_comparison(scorecard, metadata)
    assert re.search(r"recall of 'c1'.* lower, which is significant", recall_line)
    assert "significant" not in false_alarm_line


def test_evaluate_without_project_warns_of_leakage(
    run_evaluate, project_model, shapes_directory, tmp_path
):
    assert "probably trained on" not in run_evaluate(shapes_directory)[2]
    model = onnx.load(project_model)
    (stored,) = (item for item in model.metadata_props if item.key == "metrics")
    lower_scores = {"accuracy": 0.6, "accuracy_low": 0.5, "accuracy_high": 0.7}
    stored.value = json.dumps(json.loads(stored.value) | lower_scores)
    onnx.save(model, tmp_path / "model.onnx")
    assert re.search(r"Warning: .*60.0%.*probably trained on", run_evaluate(shapes_directory)[2])
    assert "probably trained on" in (tmp_path / "out/report.html").read_text(encoding="utf-8")


def test_evaluate_traces_registered_model_to_its_run(
    run_evaluate, project_copy, trained_project, shapes_directory
):
    promote(None, "champion", force=False)
    shutil.rmtree(artifacts.EVALUATION.get_path(project_copy).parent)
    model_uri = f"models:/{project_copy.root.name}@champion"
    metrics, _, _ = run_evaluate(shapes_directory, model=model_uri)
    assert metrics["count"] == read_metrics(trained_project)["test"]["count"]


def test_evaluate_single_class_has_no_baseline_warning(run_evaluate, tmp_path):
    for seed in range(8):
        save_image(make_disc(6000 + seed, COLOURS["red"]), tmp_path / f"new/red/{seed}.png")
    metrics, _, stdout = run_evaluate(tmp_path / "new")
    assert metrics["count"] == 8
    assert "baseline" not in stdout


def test_evaluate_matches_classes_by_name(run_evaluate, tmp_path):
    source = write_shapes(tmp_path / "new", count_per_class=12, first_seed=5000)
    (source / "red").rename(source / "RED")
    shutil.rmtree(source / "blue")
    for index in range(3):
        save_image(Image.new("L", (32, 26), 90 * index), source / f"<blank>/{index}.png")
        save_image(Image.new("L", (32, 26), 90 * index + 40), source / f"green/blank{index}.png")
    (source / "green/broken.png").write_text("not an image")
    metrics, rows, stdout = run_evaluate(source)

    scored_paths = [row["path"] for row in rows if row["label"] != "<blank>"]
    predictions = Predictor("model.onnx").predict(source / path for path in scored_paths)
    correct_count = sum(
        prediction.label == path.split("/")[0].lower()
        for prediction, path in zip(predictions, scored_paths, strict=True)
    )
    ood_count = sum(prediction.unfamiliar for prediction in predictions)
    known_metrics = read_json(tmp_path / "out/metrics.json")["known_classes"]
    assert (known_metrics["count"], metrics["count"], len(rows)) == (27, 30, 30)
    assert known_metrics["accuracy"] == pytest.approx(correct_count / 27, abs=1e-6)
    assert metrics["accuracy"] == pytest.approx(correct_count / 30, abs=1e-6)
    headline = f"accuracy {correct_count / 30:.1%}"
    assert headline in stdout.splitlines()[0]
    assert metrics["unfamiliar"] == pytest.approx(ood_count / 27, abs=1e-6)
    assert metrics["unfamiliar"] > 0.1
    for expected in ("lacks '<blank>'", "3 marked unsure", "labelled 'blue'", "unreadable (1)"):
        assert expected in stdout
    page = (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert "lacks &#39;&lt;blank&gt;&#39;" in page
    assert f"{headline}</title>" in page


def test_evaluate_applies_column_and_class_overrides(run_evaluate, tmp_path):
    lines = ["file,kind,patient"]
    for seed in range(12):
        save_image(make_disc(7000 + seed, COLOURS["red"]), tmp_path / f"in/{seed}.png")
        lines.append(f"{seed}.png,{'rot' if seed % 2 else 'blau'},{seed // 4}")
    table_path = tmp_path / "in/labels.csv"
    table_path.write_text("\n".join(lines))
    columns = ("data.columns.label=kind", "data.columns={group: patient}")
    with pytest.raises(UsageError, match=r"'blau', 'rot'.*data\.classes"):
        run_evaluate(table_path, *columns)
    metrics, _, stdout = run_evaluate(table_path, *columns, "data.classes={rot: red, blau: blue}")
    assert (metrics["count"], metrics["groups"]) == (12, 3)
    assert metrics["accuracy"] <= 0.6
    assert "points lower" in stdout
    assert "Zero recall on test: 'blue'" in stdout
    assert "data.size" not in stdout
    assert "evaluate.positive" not in stdout


@pytest.mark.parametrize(
    "override", ["data.size=64", "data.label_pattern=x", "data.columns.colour=1", "data.images.x=1"]
)
def test_evaluate_rejects_invalid_override(run_evaluate, shapes_directory, tmp_path, override):
    with pytest.raises(UsageError, match=override.partition("=")[0]):
        run_evaluate(shapes_directory, override)
    assert not (tmp_path / "out").exists()


def test_evaluate_rejects_invalid_paths(run_evaluate, trained_project, shapes_directory, tmp_path):
    with pytest.raises(UsageError, match=r"missing\.zip"):
        run_evaluate(tmp_path / "missing.zip")
    with pytest.raises(UsageError, match=r"--output .* the source"):
        run_evaluate(shapes_directory, output_directory=shapes_directory / "out")
    with pytest.raises(UsageError, match=r"--output .* project's own"):
        run_evaluate(shapes_directory, output_directory=trained_project.output_directory)
    assert not (tmp_path / "out").exists()


def test_evaluate_rejects_source_with_only_training_images(
    run_evaluate, trained_project, project_model, shapes_directory, tmp_path
):
    train_path = get_split_paths(trained_project, "train")[0]
    class_directory = (tmp_path / "old" / train_path).parent
    class_directory.mkdir(parents=True)
    shutil.copy(shapes_directory / train_path, class_directory / "renamed.png")
    with pytest.raises(ConvlineError, match="Excluded 1 image"):
        run_evaluate(tmp_path / "old", model=project_model)
    assert not (tmp_path / "out").exists()


def test_class_mapping_marks_absent_labels_unknown():
    records = [
        ImageRecord(f"{index}.png", Label.parse(text, is_multi_label=True))
        for index, text in enumerate(("Rust;mould", "?Rust", ""))
    ]
    manifest = Manifest(["Rust", "mould"], records, [], None, is_multi_label=True)
    mapping = ClassMapping.from_manifest(MultiLabelTask(["miner", "rust"]), manifest, {})
    assert list(map(str, mapping.map_labels(records))) == ["rust;?miner", "?miner;?rust", "?miner"]
    assert mapping.count_unmapped_classes(records) == {"mould": 1}


def test_evaluate_released_model_on_zip_without_training_libraries(tmp_path):
    source = write_shapes(tmp_path / "new", count_per_class=5, first_seed=5000)
    archive = shutil.make_archive(source, "zip", source)
    program = (
        f"import sys, pathlib; sys.modules.update(dict.fromkeys({TRAINING_LIBRARIES}));"
        "from convline.cli.evaluate import evaluate;"
        "evaluate(*sys.argv[1:], ['data.classes.green=leaf'], pathlib.Path('out'), None)"
    )
    model = FIXTURES / "0.1.0/model.onnx"
    stdout = run_command(sys.executable, "-c", program, model, archive, cwd=tmp_path).stdout
    metrics = read_json(tmp_path / "out/metrics.json")["test"]
    assert (metrics["count"], "unfamiliar" in metrics) == (15, False)
    assert metrics["accuracy"] > 0.7
    assert "no out-of-distribution detection" in stdout


@pytest.mark.parametrize("unreadable_paths", [["red/x.png", "red/y.png"], ["other/x.png"]])
def test_evaluate_stops_if_many_images_or_whole_class_are_unreadable(tmp_path, unreadable_paths):
    source = write_shapes(tmp_path / "new", 8, first_seed=5000)
    for path in unreadable_paths:
        (source / path).parent.mkdir(exist_ok=True)
        (source / path).write_text(path)
    model_path = str(FIXTURES / "0.2.0/single_label.onnx")
    with pytest.raises(ConvlineError, match=r"x\.png.*data\.exclude"):
        evaluate(model_path, str(source), [], tmp_path / "out", 1)
