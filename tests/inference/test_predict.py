"""`Predictor`, and the `predict` and `inspect` commands."""

import csv
import io
import itertools
import json
import multiprocessing
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor
from operator import attrgetter

import numpy as np
import onnx
import pytest
from helpers import (
    COLOURS,
    FIXTURES,
    apply_overrides,
    encode_image,
    make_disc,
    read_output_table,
    run_command,
    save_image,
    search_mlflow_runs,
)
from PIL import Image

from convline import ConvlineError, Predictor
from convline.cli.predict import predict
from convline.parallel import count_usable_cores
from convline.project import artifacts


@pytest.fixture(scope="module")
def model_path(trained_project):
    return artifacts.MODEL.get_path(trained_project)


@pytest.fixture(scope="module")
def predictor(model_path):
    return Predictor(model_path)


def test_predictions_match_evaluate_stage(trained_project, predictor, shapes_directory):
    rows = [
        row
        for row in read_output_table(trained_project, "predictions.csv")
        if row["split"] == "test"
    ]
    predictions = predictor.predict(shapes_directory / row["path"] for row in rows)
    for prediction, row in zip(predictions, rows, strict=True):
        assert prediction.labels == [prediction.label] == [row["prediction"]]
        assert prediction.confidence == pytest.approx(float(row["confidence"]), abs=1e-4)
    assert np.mean([row["label"] == row["prediction"] for row in rows]) > 0.8


def test_input_types_give_same_prediction(predictor, tmp_path):
    path = save_image(make_disc(1, COLOURS["red"], (400, 300)), tmp_path / "in/a [1].jpg")
    shutil.make_archive(tmp_path / "all", "zip", path.parent)
    image = Image.open(path)
    paths = [path, str(path), path.parent, tmp_path / "all.zip", tmp_path / "**/*.jpg"]
    expected, *others = predictor.predict(
        [*paths, path.read_bytes(), io.BytesIO(path.read_bytes()), image]
    )
    assert [prediction.probabilities for prediction in others] == [expected.probabilities] * 7
    assert image.size == (400, 300)
    array = np.asarray(image)
    for prediction in predictor.predict([image, array, array[None]]) + predictor.predict(array):
        assert prediction.confidence == pytest.approx(expected.confidence, abs=0.03)


def test_invalid_inputs_give_errors_in_input_order(predictor, tmp_path):
    valid = encode_image(make_disc(1, COLOURS["blue"]))
    (tmp_path / "bad.zip").write_text("no zip")
    inputs = [
        b"junk",
        valid,
        tmp_path / "none.png",
        np.zeros((3, 8, 8)),
        tmp_path / "bad.zip",
        valid,
    ]
    has_error = [bool(prediction.error) for prediction in predictor.predict(inputs)]
    assert has_error == [True, False, True, True, True, False]


def test_lfs_pointer_gives_error_for_that_image_only(predictor, tmp_path):
    pointer = b"version https://git-lfs.github.com/spec/v1\n"
    (tmp_path / "a.jpg").write_bytes(pointer)
    (tmp_path / "a.zip").write_bytes(pointer)
    *failures, success = predictor.predict(
        [pointer, tmp_path / "a.jpg", tmp_path / "a.zip", make_disc(1, COLOURS["blue"])]
    )
    assert ["git lfs pull" in prediction.error for prediction in failures] == [True] * 3
    assert success.label


def test_stream_prefetch_is_bounded(predictor):
    frame_counter = itertools.count()
    frames = (np.zeros((8, 8), np.uint8) for _ in frame_counter)
    assert len(list(itertools.islice(predictor.stream(frames), 50))) == 50
    assert next(frame_counter) <= 52 + 4 * predictor.threads


def test_invalid_model_files_are_rejected(model_path, tmp_path):
    def assert_rejected(content, pattern):
        (tmp_path / "model.onnx").write_bytes(content)
        with pytest.raises(ConvlineError, match=pattern):
            Predictor(tmp_path / "model.onnx")

    assert_rejected(b"hello", "not an ONNX model")
    assert_rejected(b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull")
    model = onnx.load(model_path)
    model.metadata_props[0].value = "99"
    assert_rejected(model.SerializeToString(), "`convline_format` is 99")
    del model.metadata_props[:]
    assert_rejected(model.SerializeToString(), "no `convline_format`")


def test_predictor_is_picklable_for_spawned_process_pool(tmp_path):
    temporary_model = tmp_path / "model.onnx"
    shutil.copy(FIXTURES / "0.2.0/single_label.onnx", temporary_model)
    predictor = Predictor(temporary_model, threads=2, batch_size=3, min_confidence=1)
    content = encode_image(make_disc(1, COLOURS["blue"]))
    expected = predictor.predict(content)
    temporary_model.write_bytes(b"replaced")
    get_options = attrgetter("threads", "batch_size", "metadata.decision_rule.min_confidence")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(predictor.predict, content).result() == expected
        assert pool.submit(get_options, predictor).result() == (2, 3, 1)


def test_cgroup_quota_limits_core_count(tmp_path):
    (tmp_path / "cpu.max").write_text("max 100000\n")
    assert count_usable_cores(tmp_path) == count_usable_cores(tmp_path / "none")
    (tmp_path / "cpu.max").write_text("50000 100000\n")
    assert count_usable_cores(tmp_path) == 1


def test_predict_command_continues_after_unreadable_file_without_torch(
    model_path, shapes_directory, tmp_path
):
    (tmp_path / "bad.jpg").write_text("junk")
    command = (
        "-m",
        "convline",
        "predict",
        model_path,
        tmp_path / "bad.jpg",
        shapes_directory / "red",
    )
    result = run_command(
        sys.executable, "-X", "importtime", *command, "--format", "jsonl", expected_status=1
    )
    assert not {"torch", "mlflow", "hydra"} & set(result.stderr.split())
    failure, *predictions = map(json.loads, result.stdout.splitlines())
    assert (failure.keys(), len(predictions)) == ({"path", "error"}, 60)
    assert list(predictions[0]["probabilities"]) == ["blue", "green", "red"]

    result = run_command(
        sys.executable, *command, "--format", "csv", "--top-k", 2, expected_status=1
    )
    rows = list(csv.DictReader(io.StringIO(result.stdout)))
    assert [row["label"] for row in rows[1:]] == [prediction["label"] for prediction in predictions]
    assert rows[1]["label_2"] not in ("", rows[1]["label"])
    assert len(run_command(sys.executable, *command, expected_status=1).stdout.splitlines()) == 62


def test_csv_reports_ood_flag_in_last_column(model_path, shapes_directory, tmp_path, capsys):
    blank_path = save_image(Image.new("RGB", (32, 26)), tmp_path / "blank.png")
    paths = [str(shapes_directory / "red/r0.png"), str(blank_path)]
    predict(str(model_path), paths, "csv", 2, 1, None, None)
    header, *rows = csv.reader(io.StringIO(capsys.readouterr().out))
    assert ",".join(header) == "path,label,confidence,unsure,error,label_2,confidence_2,unfamiliar"
    assert [row[-1] for row in rows] == ["false", "true"]


@pytest.mark.parametrize(("top_k", "rank_count"), [(None, 0), (1, 1), (5, 2)])
def test_multi_label_csv_lists_top_k_classes(top_k, rank_count, shapes_directory, capsys):
    model_path = FIXTURES / "0.2.0/multi_label.onnx"  # it has two classes
    image_path = shapes_directory / "red/r0.png"
    predict(str(model_path), [str(image_path)], "csv", top_k, 1, None, None)
    _, row = csv.reader(io.StringIO(capsys.readouterr().out))
    ranked_cells = row[6:-1]  # between the probabilities and `unfamiliar`
    expected = Predictor(model_path).predict(image_path)[0].top(rank_count)
    assert ranked_cells[::2] == [name for name, _ in expected]
    assert list(map(float, ranked_cells[1::2])) == pytest.approx(
        [probability for _, probability in expected], abs=1e-5
    )


def test_inspect_reports_source_run_and_staleness(project_copy):
    fresh_output = run_command("convline", "inspect").stdout
    assert "'blue', 'green', 'red'" in fresh_output
    _, runs = search_mlflow_runs(project_copy)
    assert any(run.info.run_id in fresh_output for run in runs)
    assert "dvc repro`" not in fresh_output

    apply_overrides(project_copy, "seed=1", "data.classes={red: null}")
    stale_lines = run_command("convline", "inspect").stdout.splitlines()
    (changed_line,) = set(stale_lines) - set(fresh_output.splitlines())
    for keyword in ("seed", "labels", "dvc repro`"):
        assert keyword in changed_line
