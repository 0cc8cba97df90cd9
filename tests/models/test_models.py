"""Building, summarizing, splitting and exporting the networks of each model family."""

import json

import numpy as np
import pytest
import torch
from helpers import REPOSITORY_ROOT, make_project, run_command, run_stages
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from convline.config.settings import ProjectSettings
from convline.errors import ConvlineError, UsageError
from convline.explain.activations import compute_feature_maps, compute_grad_cam
from convline.explain.summary import summarize_layers
from convline.export.graph import export_model
from convline.images import InputSpec
from convline.inference.runtime import create_session
from convline.model_metadata import DecisionRule, ModelMetadata
from convline.models.build import build_network
from convline.models.fastnet import init_whitening
from convline.models.forward import export_onnx
from convline.models.graph_split import split_backbone
from convline.models.pretrained import download_weights
from convline.models.settings import ModelSpec, infer_shapes
from convline.ood.detector import export_network
from convline.training.optimizers import Muon

FLATTEN = {"type": "flatten"}
DENSE = {"type": "dense"}
FASTNET = {"family": "fastnet", "width": 0.25}


def make_spec(model, size, class_count=3):
    """Return the `ModelSpec` of `model`, which is a dict of settings or a list of layers."""
    if isinstance(model, list):
        model = {"family": "layers", "default_size": 32, "layers": model}
    size = (size, size) if isinstance(size, int) else size
    return ModelSpec(model=model, class_count=class_count, size=size, inner_size=size)


def make_network(model, size, class_count=3):
    return build_network(make_spec(model, size, class_count), REPOSITORY_ROOT)


def make_conv(filters, **options):
    return {"type": "conv", "filters": filters, **options}


def make_backbone_settings(name, depths="last"):
    return {"family": "pretrained", "name": name, "weights": None, "depths": depths}


def assert_onnx_matches_torch(model_spec):
    """Check the export and Grad-CAM of a randomly initialized network, and return the network."""
    torch.manual_seed(0)
    network = build_network(model_spec, REPOSITORY_ROOT).requires_grad_(False)
    for weight in network.head.parameters():
        weight.normal_(std=weight.shape[-1] ** -0.5)
    pixels = torch.randint(0, 256, (3, *model_spec.size, 3), dtype=torch.uint8)
    metadata = ModelMetadata(
        list("abc"), InputSpec(model_spec.size), DecisionRule(), 2.0, {}, {}, {}
    )
    session = create_session(export_model(export_network(network), metadata), 1)
    (actual,) = session.run(None, {"image": pixels.numpy()})
    expected = (network(pixels) / metadata.temperature).softmax(dim=1).numpy()
    assert actual == pytest.approx(expected, abs=1e-4)
    assert max(compute_grad_cam(network, pixels[0].numpy(), 0, side=8).shape) == 8
    return network


def assert_splits_at_low_resolution(body, images):
    trunk, tail = split_backbone(body, images[:1])
    trunk_outputs = trunk(images)
    assert torch.allclose(tail(*trunk_outputs), body(images), atol=1e-4)
    assert 0 < len(list(tail.parameters())) < len(list(body.parameters()))
    assert min(maps.shape[2] for maps in trunk_outputs if maps.ndim == 4) <= images.shape[2] / 16


@pytest.mark.parametrize(
    ("layers", "size", "expected_shapes"),
    [
        ([make_conv(1)], 7, [(1, 5, 5)]),
        ([make_conv(1, padding=1)], 7, [(1, 7, 7)]),
        (
            [make_conv(3), *[{"type": "max_pool", "round_up": True}] * 2, FLATTEN],
            9,
            [(3, 7, 7), (3, 4, 4), (3, 2, 2), (12,)],
        ),
    ],
)
def test_layer_output_shapes(layers, size, expected_shapes):
    summaries = summarize_layers(make_network([*layers, FLATTEN, DENSE], size))
    assert [summary.shape for summary in summaries[: len(layers)]] == expected_shapes


def test_summary_command_measures_textbook_network(tmp_path):
    project = make_project(
        tmp_path, REPOSITORY_ROOT / "data/fashion_sample.zip", "model=textbook", base_overrides=()
    )
    result = run_command("convline", "summary", cwd=project.root)
    rows = [line.split() for line in result.stdout.splitlines()]
    shapes_and_fields = [(row[2], row[-1]) for row in rows if row[1] in ("conv", "max_pool")]
    assert shapes_and_fields == [
        ("30x30x64", "3"),
        ("15x15x64", "4"),
        ("13x13x32", "8"),
        ("6x6x32", "10"),
        ("4x4x32", "18"),
    ]
    multiply_adds = 30 * 30 * 64 * 27 + 13 * 13 * 32 * 576 + 4 * 4 * 32 * 288 + 512 * 64 + 640
    assert rows[-1] == ["total", "62,986", f"{multiply_adds:,}"]


def test_summary_accounts_for_skip_connections():
    network = make_network(make_backbone_settings("resnet18.tv_in1k"), 224, class_count=1000)
    summaries = summarize_layers(network)
    assert sum(summary.weights for summary in summaries) == 11_689_512
    assert sum(summary.multiply_adds for summary in summaries) == pytest.approx(1.814e9, rel=0.001)
    assert max(summary.receptive_field or 0 for summary in summaries) == 435


@pytest.mark.parametrize(
    ("layers", "message_pattern"),
    [
        ([make_conv(4), make_conv(4, kernel=7)], r"Layer 2 .*\(conv\).* 6x6x4"),
        ([make_conv(4), DENSE], r"Layer 2 .*\(dense\).* 6x6x4.*flatten"),
        ([FLATTEN, {"type": "max_pool"}], r"Layer 2 .*\(max_pool\).* 192"),
        ([FLATTEN, {"type": "dense", "units": 7}], r"model\.layers .* 7, .* 3 classes"),
        ([FLATTEN, {"type": "dense", "units": 10**8}, DENSE], "Layer 2 .* limit"),
    ],
)
def test_invalid_layer_error_names_layer_and_shape(layers, message_pattern):
    with pytest.raises(UsageError, match=message_pattern):
        make_network(layers, 8)


SMALL_INTEGERS = st.integers(1, 3)
SHAPE_PRESERVING_LAYERS = st.fixed_dictionaries(
    {"type": st.sampled_from(["relu", "batch_norm", "dropout"])}
)
SPATIAL_LAYERS = st.one_of(
    SHAPE_PRESERVING_LAYERS,
    st.builds(
        make_conv,
        SMALL_INTEGERS,
        kernel=SMALL_INTEGERS,
        stride=SMALL_INTEGERS,
        padding=st.integers(0, 2),
    ),
    st.fixed_dictionaries(
        {
            "type": st.sampled_from(["max_pool", "avg_pool"]),
            "window": SMALL_INTEGERS,
            "stride": st.none() | SMALL_INTEGERS,
            "round_up": st.booleans(),
        }
    ),
)


@settings(max_examples=100)
@given(
    st.lists(SPATIAL_LAYERS, max_size=4),
    st.sampled_from(["flatten", "global_avg_pool", "global_max_pool"]),
    st.lists(SHAPE_PRESERVING_LAYERS | st.just({"type": "dense", "units": 4}), max_size=2),
    st.tuples(st.integers(5, 14), st.integers(5, 14)),
)
def test_valid_layer_list_exports_with_inferred_shapes(
    spatial_layers, reduction_type, vector_layers, size
):
    model_spec = make_spec([*spatial_layers, {"type": reduction_type}, *vector_layers, DENSE], size)
    try:
        shapes = infer_shapes(model_spec.model.layers, size, 3)
    except UsageError:
        assume(False)
    network = assert_onnx_matches_torch(model_spec)
    assert [summary.shape for summary in summarize_layers(network)] == shapes[1:]


def test_frozen_sobel_filters_detect_edges():
    network = make_network([make_conv(2, start_from="sobel", frozen=True), FLATTEN, DENSE], 6)
    pixels = np.zeros((6, 6, 3), np.uint8)
    pixels[:, 3:] = 255
    vertical, horizontal = compute_feature_maps(network, pixels)["1 conv"]
    assert vertical[0] == pytest.approx([0, 16, 16, 0], abs=1e-5)
    assert horizontal == pytest.approx(0, abs=1e-5)
    assert not any(weight.requires_grad for weight in network.body[0].parameters())


@pytest.mark.parametrize("size", [9, 28, 32])
def test_fastnet_body_stays_flip_equivariant_after_optimizer_step(size):
    torch.manual_seed(0)
    network = make_network(FASTNET, size)
    pixels = torch.randint(256, (8, size, size, 3))
    init_whitening(network, pixels)
    network(pixels).square().sum().backward()
    filters = [weight for weight in network.parameters() if weight.ndim == 4]
    Muon([{"params": filters[1:], "lr": 0.1}]).step()
    features = network.body(network.preprocessing(pixels))
    flipped_features = network.body(network.preprocessing(pixels.flip(2)))
    assert torch.allclose(features, flipped_features.roll(features.shape[1] // 2, 1), atol=1e-3)
    assert not torch.allclose(network(pixels), network(pixels.flip(2)), atol=1e-3)


@pytest.mark.parametrize("size", [4, 9, 28, 64, (6, 64), (40, 17)])
def test_fastnet_exports_at_any_size(size):
    assert_onnx_matches_torch(make_spec(FASTNET, size))


@pytest.mark.parametrize(
    "name",
    [
        "mobilenetv3_small_050",
        "mobilenetv4_conv_small_050",
        "tf_efficientnet_lite0",
        "convnext_atto",
        "resnet10t",
        "regnety_002",
    ],
)
def test_multi_depth_backbone_exports_and_splits(name):
    model_spec = make_spec(make_backbone_settings(name, "several"), (64, 128))
    network = assert_onnx_matches_torch(model_spec)
    assert_splits_at_low_resolution(network.body, torch.randn(2, 3, 64, 128))


@pytest.mark.parametrize("name", ["resnest14d", "dpn48b", "hrnet_w18_small", "densenet121"])
def test_backbone_with_parallel_branches_splits_at_low_resolution(name):
    network = make_network(make_backbone_settings(name, "auto"), 64).requires_grad_(False)
    assert_splits_at_low_resolution(network.body, torch.randn(2, 3, 64, 64))


@pytest.mark.parametrize(
    "name", ["test_vit", "swin_tiny_patch4_window7_224", "vit_small_patch14_dinov2"]
)
def test_transformer_backbone_is_rejected(name):
    with pytest.raises(UsageError, match=rf"model\.name: {name} .*CNN"):
        make_network(make_backbone_settings(name), 224)


def test_onnx_export_error_suggests_data_size():
    pool = torch.nn.AdaptiveAvgPool2d(7)  # as in VGG, on feature maps of another size
    with pytest.raises(UsageError, match=r"ONNX(?s:.*)data\.size"):
        export_onnx(pool, torch.zeros(2, 3, 4, 4), "images", ["maps"])


def test_offline_download_error_suggests_alternatives(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(ConvlineError, match=r"model\.weights.*model=fastnet"):
        download_weights("resnet18.tv_in1k")


def test_unknown_backbone_error_suggests_close_match():
    with pytest.raises(UsageError, match=r"model\.name.*resnet18\.tv_in1k"):
        download_weights("resnet18.tv_in1")


def test_failed_download_reports_root_cause(monkeypatch, tmp_path):
    def fail_download(*_):
        raise OSError("no local entry") from OverflowError("timeout too large")

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", fail_download)
    with pytest.raises(ConvlineError, match="OverflowError: timeout too large"):
        download_weights("resnet18.tv_in1k")


@pytest.mark.parametrize(
    ("option", "key", "value"),
    [
        ("pretrained", "model.weights", "x.bin"),
        ("pretrained", "model.name", "res net"),
        ("custom", "model.module", "network.py"),
    ],
)
def test_format_error_names_setting_and_value(tmp_path, option, key, value):
    project = make_project(tmp_path, None, f"model={option}", f"{key}={value}", base_overrides=())
    with pytest.raises(UsageError, match=rf"^{key}: '{value}' is not [^\\$]+$"):
        run_stages(project, "configure")


def test_no_setting_is_validated_by_pydantic_pattern():
    """Pydantic's error would show the regular expression."""
    assert '"pattern"' not in json.dumps(ProjectSettings.model_json_schema())
