"""Grad-CAM, layer tracing, and the page that `convline explain` writes."""

import re

import numpy as np
import pytest
import torch
from helpers import COLOURS, REPOSITORY_ROOT, make_disc, run_command, save_image
from PIL import Image
from torch import nn

from convline import Predictor
from convline.cli.explain import explain
from convline.explain.activations import (
    compute_feature_maps,
    compute_grad_cam,
    compute_logit_terms,
    get_traced_layers,
)
from convline.explain.explanation import describe_layer
from convline.explain.summary import summarize_layers
from convline.models.build import build_network
from convline.models.classifier import ChannelStatistics, Classifier, GlobalMaxPool, Preprocessing
from convline.models.settings import ModelSpec
from convline.project import artifacts
from convline.report.rendering import overlay_heatmap

SIZE = (64, 96)
FALLBACK_DESCRIPTION = "A layer of type"


def make_spec(backbone_name="unused", depths="auto"):
    model = {"family": "pretrained", "name": backbone_name, "weights": None, "depths": depths}
    return ModelSpec(model=model, class_count=2, size=SIZE, inner_size=SIZE)


def make_surface(seed, defect_intensity=None):
    """Return the pixels of a bright, noisy surface, and the centre `(y, x)` of its 4x4 defect."""
    rng = np.random.default_rng(seed)
    pixels = rng.normal(180, 4, (*SIZE, 1)).repeat(3, axis=2).astype(np.uint8)
    y, x = rng.integers(8, np.subtract(SIZE, 8))
    if defect_intensity is not None:
        pixels[y - 2 : y + 2, x - 2 : x + 2] = defect_intensity
    return pixels, (y, x)


def measure_peak_offset(network, seed, defect_intensity):
    """Return the distance in pixels between a defect and the peak of class 1's heatmap."""
    pixels, centre = make_surface(seed, defect_intensity)
    heatmap = compute_grad_cam(network, pixels, 1, side=max(SIZE))
    return np.abs(np.subtract(np.unravel_index(heatmap.argmax(), SIZE), centre)).max()


def run_explain(project, image_path, capsys):
    """Run `explain` in-process, and return its stdout and its page."""
    capsys.readouterr()
    explain(image_path, project.output_directory / "explain.html")
    return capsys.readouterr().out, (project.output_directory / "explain.html").read_text(
        encoding="utf-8"
    )


@pytest.mark.parametrize("colour", ["yellow", "orange", "purple", "white", "black"])
def test_overlay_is_coloured_only_under_heatmap(colour):
    heatmap = np.zeros((10, 40))
    heatmap[:, 30:] = 1
    overlay = overlay_heatmap(Image.new("RGB", (80, 20), colour), heatmap)
    assert overlay.width == 4 * overlay.height
    saturation = np.asarray(overlay.convert("HSV"))[..., 1]
    assert saturation[:, : overlay.width // 2].max() == 0
    assert saturation[:, -overlay.width // 5 :].min() > 150


@pytest.mark.parametrize("defect_intensity", [140, 220], ids=["dark", "light"])
def test_grad_cam_locates_defect_through_standard_deviation(defect_intensity):
    head = nn.Linear(6, 2)
    head.weight.data = torch.tensor([[0.0] * 6, [0, 0, 0, 1, 1, 1]])
    network = Classifier(Preprocessing(make_spec()), ChannelStatistics(), head)
    assert measure_peak_offset(network, 0, defect_intensity) <= 2


def test_grad_cam_stays_aligned_through_unpadded_convolutions():
    convolutions = [nn.Conv2d(3, 3, 7, bias=False) for _ in range(2)]
    for convolution in convolutions:
        nn.init.dirac_(convolution.weight)
    head = nn.Linear(3, 2)
    head.weight.data = torch.tensor([[0.0] * 3, [1.0] * 3])
    body = nn.Sequential(*convolutions, nn.MaxPool2d(2), GlobalMaxPool())
    network = Classifier(Preprocessing(make_spec()), body, head)
    assert max(measure_peak_offset(network, seed, 255) for seed in range(10)) <= 3


def test_grad_cam_locates_defect_with_multi_depth_head():
    torch.manual_seed(0)
    network = build_network(make_spec("resnet10t", "several"), REPOSITORY_ROOT)
    network.requires_grad_(False)
    pixels = np.stack([make_surface(seed, 90 if seed % 2 else None)[0] for seed in range(32)])
    features = network.body(network.preprocessing(torch.tensor(pixels)))
    network.head.fit_scaler(features, torch.ones(len(features)))
    standardized = (features - network.head.mean) * network.head.scale
    network.head.linear.weight[1] = standardized[1::2].mean(dim=0) - standardized[::2].mean(dim=0)
    assert max(measure_peak_offset(network, seed, 90) for seed in range(100, 108)) <= 8


@pytest.mark.parametrize("name", ["mobilenetv3_small_050", "convnext_atto", "hrnet_w18_small"])
def test_every_backbone_block_is_traced_and_described(name):
    network = build_network(make_spec(name), REPOSITORY_ROOT).requires_grad_(False)
    network.head.linear.weight.normal_()
    pixels, _ = make_surface(0)
    summaries = summarize_layers(network)
    parameter_count = sum(parameter.numel() for parameter in network.parameters())
    assert sum(summary.weights for summary in summaries) == parameter_count
    layer_names = list(compute_feature_maps(network, pixels))
    assert layer_names == [summary.name for summary in summaries]
    descriptions = [describe_layer(get_traced_layers(network)[key]).text for key in layer_names]
    assert all(text and FALLBACK_DESCRIPTION not in text for text in descriptions)
    assert compute_grad_cam(network, pixels, 0, side=24).shape == (16, 24)
    features, weights = compute_logit_terms(network, pixels, 0)
    logit = network(torch.tensor(pixels)[None])[0, 0].item()
    assert features @ weights + network.head.linear.bias[0].item() == pytest.approx(logit, rel=1e-3)


def test_unknown_layer_gets_fallback_description():
    assert describe_layer(nn.Softplus()).text.startswith(FALLBACK_DESCRIPTION)


def test_explain_command_writes_page(project_copy, shapes_directory):
    result = run_command("convline", "explain", shapes_directory / "blue/b1.png")
    assert result.stdout.startswith("blue")
    page = (project_copy.output_directory / "explain.html").read_text(encoding="utf-8")
    assert all(text in page for text in ("The first filters", "stage1.pool", "15x15x8", "Softmax"))


def test_explain_rejects_non_image(project_copy):
    assert "dvc.yaml" in run_command("convline", "explain", "dvc.yaml", expected_status=1).stderr


def test_explain_matches_predictor_and_logit_terms_add_up(project_copy, tmp_path, capsys):
    image_path = save_image(make_disc(1, (130, 125, 50)), tmp_path / "<i>.png")
    (prediction,) = Predictor(artifacts.MODEL.get_path(project_copy)).predict(image_path)
    stdout, page = run_explain(project_copy, image_path, capsys)
    assert stdout.startswith(f"{prediction.label} ({prediction.confidence:.1%})")
    assert "<i>.png" not in page
    assert FALLBACK_DESCRIPTION not in page
    table = page.partition("From features to a logit")[2].partition("</table>")[0]
    *terms, logit = map(float, re.findall(r">([+-][\d.]+)</td></tr>", table))
    assert sum(terms) == pytest.approx(logit, abs=0.05)


def test_explain_handles_multi_label_non_square_image(train_project, tmp_path, monkeypatch, capsys):
    rows = ["path,red,blue"]
    for seed in range(120):
        has_red, has_blue = seed % 2, seed // 2 % 2
        left = make_disc(seed, COLOURS["red"] if has_red else (128,) * 3)
        right = make_disc(seed + 500, COLOURS["blue"] if has_blue else (128,) * 3)
        save_image(Image.fromarray(np.hstack([left, right])), tmp_path / f"images/{seed}.png")
        rows.append(f"{seed}.png,{has_red},{has_blue}")
    (tmp_path / "images/labels.csv").write_text("\n".join(rows))
    project = train_project(
        tmp_path / "images/labels.csv",
        "data.size=[16,40]",
        "train.epochs=8",
        "evaluate.folds=null",
        "export.portable=true",
        "export.int8=true",
    )
    monkeypatch.chdir(project.root)

    for seed, expected_labels in ((0, []), (3, ["blue", "red"])):
        image_path = tmp_path / f"images/{seed}.png"
        (prediction,) = Predictor(project.output_directory / "portable/model.onnx").predict(
            image_path
        )
        stdout, page = run_explain(project, image_path, capsys)
        assert sorted(prediction.labels) == expected_labels
        for name in expected_labels:
            assert f"{name} ({prediction.probabilities[name]:.1%})" in stdout
        assert page.count("Its activation map") == max(1, len(expected_labels))
        assert all(text in page for text in ("16x40x3", "Sigmoid"))


def test_explain_reports_ood_input(project_copy, tmp_path, shapes_directory, capsys):
    noise = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    for image_path, is_ood in (
        (save_image(Image.fromarray(noise), tmp_path / "noise.png"), True),
        (save_image(Image.new("RGB", (32, 32)), tmp_path / "black.png"), True),
        (shapes_directory / "red/r1.png", False),
    ):
        for output in run_explain(project_copy, image_path, capsys):
            assert ("out of distribution" in output) == is_ood
