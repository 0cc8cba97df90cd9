"""Out-of-distribution (OOD) images are flagged, and other predictions are unchanged."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from helpers import COLOURS, make_disc, read_output_table
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch import nn

from convline import ConvlineError, Predictor
from convline.export.int8 import compare_with_float
from convline.labels import Label
from convline.metrics.scores import PredictionSet
from convline.model_metadata import DecisionRule
from convline.models.classifier import Classifier, Preprocessing
from convline.models.settings import ModelSpec
from convline.ood.attenuation import ATTENUATION, attenuate_probabilities
from convline.ood.detector import ClassifierWithFeatures, MahalanobisDetector
from convline.ood.fit import fit_detector_to_features
from convline.project import artifacts
from convline.tasks import MultiLabelTask, SingleLabelTask, create_task

OOD_TOLERANCE = 1.001 * ATTENUATION


@pytest.fixture
def model_path(trained_project):
    return artifacts.MODEL.get_path(trained_project)


@pytest.fixture
def outliers():
    """Return pixels `[10, 32, 32, 3]` of solid greys, stripes and noise."""
    rows = np.indices((32, 32))[0]
    greys = [np.full((32, 32), grey, np.uint8) for grey in (0, 128, 255)]
    stripes = [(255 * (rows // width % 2)).astype(np.uint8) for width in (1, 2, 4)]
    noise = np.random.default_rng(5).integers(0, 256, (4, 32, 32, 3), np.uint8)
    return np.stack([Image.fromarray(array).convert("RGB") for array in (*greys, *stripes, *noise)])


def test_predictor_flags_only_ood_images(model_path, outliers):
    predictor = Predictor(model_path)
    assert all(result.unsure and result.unfamiliar for result in predictor.predict(outliers))
    assert predictor.predict(outliers[0])[0].to_json()["unfamiliar"] is True
    inliers = [make_disc(9000 + seed, colour) for seed in range(100) for colour in COLOURS.values()]
    assert np.mean([result.unsure for result in predictor.predict(inliers)]) <= 0.03


def test_onnx_file_attenuates_ood_probabilities_and_keeps_top_class(model_path, outliers):
    model = onnx.load(model_path)
    decision = next(json.loads(p.value) for p in model.metadata_props if p.key == "decision")
    assert [output.name for output in model.graph.output] == ["probabilities"]
    model.graph.output.append(onnx.ValueInfoProto(name="logits"))
    session = onnxruntime.InferenceSession(model.SerializeToString())
    probabilities, logits = session.run(None, {"image": outliers})
    assert probabilities.max() < decision["unsure_below"] < 0.34
    assert probabilities.sum(axis=1) == pytest.approx(1, abs=1e-5)
    metadata = Predictor(model_path).metadata
    calibrated_logits = logits / metadata.temperature + metadata.logit_bias
    assert (probabilities.argmax(axis=1) == calibrated_logits.argmax(axis=1)).all()


def test_detector_adds_under_ten_percent_to_file_size(model_path):
    model = onnx.load(model_path)
    detector_bytes = sum(
        tensor.ByteSize()
        for tensor in model.graph.initializer
        if tensor.name.startswith("ood_detector.")
    )
    assert 0 < detector_bytes < 0.1 * (model.ByteSize() - detector_bytes)


def test_min_confidence_argument_sets_unsure_threshold(
    trained_project, model_path, shapes_directory
):
    rows = read_output_table(trained_project, "predictions.csv")
    test_rows = [row for row in rows if row["split"] == "test"]
    min_confidence = np.mean(sorted(float(row["confidence"]) for row in test_rows)[9:11])
    predictor = Predictor(model_path, min_confidence=min_confidence)
    predictions = predictor.predict(shapes_directory / row["path"] for row in test_rows)
    assert sum(prediction.unsure for prediction in predictions) == 10


def test_ood_image_is_unsure_with_zero_min_confidence(model_path, outliers):
    assert Predictor(model_path, min_confidence=0).predict(outliers[0])[0].unsure


@pytest.mark.parametrize("min_confidence", [90, -0.1, float("nan")])
def test_out_of_range_min_confidence_is_rejected(model_path, min_confidence):
    with pytest.raises(ConvlineError, match=str(min_confidence)):
        Predictor(model_path, min_confidence=min_confidence)


@given(st.booleans(), st.integers(2, 40), st.integers(0, 1000))
def test_attenuation_flags_ood_rows_and_preserves_predictions(is_multi_label, class_count, seed):
    rng = np.random.default_rng(seed)
    task = create_task([str(index) for index in range(class_count)], is_multi_label)
    thresholds = rng.uniform(0.01, 0.99, class_count).tolist() if is_multi_label else None
    decision_rule = DecisionRule(thresholds=thresholds, ood_tolerance=OOD_TOLERANCE)
    original = task.compute_probabilities(rng.normal(0, 8, (20, class_count)).astype(np.float32))
    distances = rng.choice([0.2, 0.999, 1.001, 9], (20, 1)).astype(np.float32)
    is_ood = distances[:, 0] > 1

    attenuated = attenuate_probabilities(task, original, distances, decision_rule)
    predicted = task.predict_targets(attenuated, decision_rule)
    assert (attenuated[~is_ood] == original[~is_ood]).all()
    assert (task.detect_ood(attenuated, decision_rule) == is_ood).all()
    assert (predicted == task.predict_targets(original, decision_rule)).all()
    assert (task.detect_confident(attenuated, predicted, decision_rule) == ~is_ood).all()


def test_ood_image_is_predicted_positive_under_positive_threshold():
    task = SingleLabelTask(["crack", "dent", "ok"])
    decision_rule = DecisionRule(None, ["crack", "dent"], 0.9, True, ood_tolerance=OOD_TOLERANCE)
    original = np.array([[0.01, 0.04, 0.95]] * 2)
    attenuated = attenuate_probabilities(task, original, np.array([[0.5], [2]]), decision_rule)
    labels = task.decode_targets(task.predict_targets(attenuated, decision_rule))
    assert labels == [Label(("ok",)), Label(("dent",))]


def test_int8_model_is_rejected_for_higher_ood_rate():
    task = MultiLabelTask(["a", "b"])
    decision_rule = DecisionRule(ood_tolerance=OOD_TOLERANCE)
    targets = task.encode_labels([Label(("a",)), Label(("b",))] * 150)
    float_probabilities = task.compute_soft_targets(targets, smoothing=0.1)
    distances = 2.0 * (np.arange(300) < 9)[:, None]  # 3% of the images are OOD
    int8_probabilities = attenuate_probabilities(
        task, float_probabilities, distances, decision_rule
    )
    int8_predictions, float_predictions = (
        PredictionSet(task, probabilities, targets, np.arange(300), decision_rule)
        for probabilities in (int8_probabilities, float_probabilities)
    )
    assert "3.0%" in compare_with_float(int8_predictions, float_predictions, 300, False)["reason"]


@pytest.mark.parametrize(("group_count", "group_size"), [(30, 1), (200, 1), (60, 4)])
def test_false_alarm_rate_holds_for_grouped_images(group_count, group_size):
    rng = np.random.default_rng(0)

    def sample_features(count, repeat_count):
        std = rng.lognormal(0, 0.2, (count, 1)) / np.arange(1, 101) ** 0.5
        rows = (1 + rng.normal(0, std)).repeat(repeat_count, axis=0)
        return torch.tensor(rows + rng.normal(0, 0.02, rows.shape)).float()

    groups = np.arange(group_count).repeat(group_size)
    is_unseen = np.zeros(len(groups), bool)
    false_alarm_rates = []
    for _ in range(20):
        features = sample_features(group_count, group_size)
        # The features serve as the outliers too, so that the threshold gets no drift margin.
        detector = fit_detector_to_features(features, groups, is_unseen, features, [100], 16)
        false_alarm_rates.append((detector(sample_features(500, 1)) > 1).float().mean())
    assert 0.002 < np.mean(false_alarm_rates) < 0.03


def test_detector_matches_reference_mahalanobis_distance():
    features = torch.tensor(np.random.default_rng(0).normal(3, 1, (60, 8))).float()
    detector = MahalanobisDetector.fit(features, [8], rank=3)
    normalized = nn.functional.normalize(features).double()
    standardized = ((normalized - detector.mean) * detector.scale).numpy()
    variances, components = np.linalg.eigh(standardized.T @ standardized)
    variances[:5] = variances[:5].mean()
    expected = ((standardized @ components) ** 2 / variances).sum(axis=1) * variances[0] / 8
    assert detector(features)[:, 0].numpy() == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("layers", "expected_width"),
    [
        ([nn.Conv2d(3, 2, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten()], 2),
        ([nn.Flatten(), nn.Linear(3 * 40 * 40, 2)], 2),
        ([nn.Conv2d(3, 5, 1), nn.Conv2d(5, 7, 40), nn.Flatten(), nn.Linear(7, 2)], 12),
    ],
    ids=["no_hidden_layer", "input_too_wide", "two_hidden_layers"],
)
def test_features_are_extracted_from_any_network(layers, expected_width):
    model = {"family": "fastnet", "width": 1}
    model_spec = ModelSpec(model=model, class_count=2, size=(40, 40), inner_size=(40, 40))
    network = Classifier(Preprocessing(model_spec), nn.Sequential(*layers), nn.Identity())
    pixels = torch.full((3, 40, 40, 3), 9)
    for _ in range(2):  # a second wrapper must not register its hooks again
        logits, features = ClassifierWithFeatures(network)(pixels)
        assert torch.equal(logits, network(pixels))
        assert features.shape == (3, expected_width)
