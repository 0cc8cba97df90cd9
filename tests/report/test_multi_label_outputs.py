"""The outputs of a multi-label project: model file, predictions, scores and report."""

import csv
import io
import json

import numpy as np
import pytest
from helpers import make_project, read_metrics, read_output_table, run_stages_untracked, write_spots

from convline import Predictor
from convline.cli.compare import compare
from convline.cli.evaluate import evaluate
from convline.cli.predict import predict
from convline.labels import Label
from convline.report.project_report import write_report
from convline.storage.files import read_json

CLASSES = ["blue", "red"]


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    """Return a directory of 240 images and their labels.csv, with 10% of the red labels wrong."""
    directory = tmp_path_factory.mktemp("spots") / "images"
    write_spots(directory, 240, mislabelled=range(0, 240, 10))
    return directory


@pytest.fixture(scope="module")
def project(image_directory):
    """Return a trained project with its report, and a recall target for blue."""
    overrides = ("evaluate.positive=[blue]", "evaluate.target_recall=0.8")
    root = image_directory.with_name("spotted")
    project = make_project(root, image_directory / "labels.csv", *overrides)
    with pytest.MonkeyPatch.context() as monkeypatch:
        write_report(run_stages_untracked(project, monkeypatch))
    return project


@pytest.fixture
def model_path(project):
    return str(project.output_directory / "model.onnx")


def test_predictor_matches_stored_predictions(project, model_path, image_directory):
    rows = [row for row in read_output_table(project, "predictions.csv") if row["split"] == "test"]
    predictor = Predictor(model_path)
    predictions = predictor.predict(image_directory / row["path"] for row in rows)
    labels = [str(Label.from_names(prediction.labels)) for prediction in predictions]
    assert labels == [row["prediction"] for row in rows]
    assert {len(prediction.labels) for prediction in predictions} == {0, 1, 2}
    assert len(predictor.metadata.decision_rule.thresholds) == 2
    assert read_metrics(project)["test"]["mean_average_precision"] > 0.8


def test_predict_output_formats_agree(model_path, image_directory, capsys):
    paths = [str(image_directory / f"{index}.png") for index in range(12)]

    def run_predict(output_format):
        predict(model_path, paths, output_format, None, 1, None, None)
        return capsys.readouterr().out

    records = [json.loads(line) for line in run_predict("jsonl").splitlines()]
    rows = csv.DictReader(io.StringIO(run_predict("csv")))
    lines = run_predict("table").splitlines()[1:]
    for record, row, line in zip(records, rows, lines, strict=True):
        assert record.keys() - {"unfamiliar"} == {"path", "labels", "probabilities", "unsure"}
        assert row["labels"] == ";".join(record["labels"])
        expected_probability = record["probabilities"]["red"]
        assert float(row["probability_red"]) == pytest.approx(expected_probability, abs=1e-6)
        assert [name for name in CLASSES if f"{name} " in line] == record["labels"]
        assert line.startswith("(none)") == (not record["labels"])


def test_blank_image_is_flagged_as_ood(model_path):
    (prediction,) = Predictor(model_path).predict(np.zeros((26, 32), np.uint8))
    assert prediction.unsure
    assert prediction.unfamiliar


def test_evaluate_reproduces_stored_metrics(model_path, image_directory, tmp_path):
    evaluate(model_path, str(image_directory), [], tmp_path, 1)
    metrics = read_json(tmp_path / "metrics.json")
    for key in ("count", "mean_average_precision", "macro_f1", "accuracy"):
        assert metrics["test"][key] == pytest.approx(metrics["stored"][key], abs=1e-4)


def test_report_shows_positive_label_and_heatmap_for_each_error(project):
    page = (project.output_directory / "report.html").read_text(encoding="utf-8")
    assert all(text in page for text in ("spotted", "labels.csv", "&#39;blue&#39;", "Recall "))
    error_count = page.count("<b>Miss") + page.count("<b>False")
    assert page.count('<div class="pair">') >= error_count > 0


def test_compare_reports_exact_match(model_path, capsys):
    compare([model_path, model_path])
    assert "exact match" in capsys.readouterr().out
