"""The examples in docs/deploy.md, other runtimes, and installs outside the checkout."""

import json
import re
import shutil
import sys
import sysconfig
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    COLOURS,
    QUICK_OVERRIDES,
    REPOSITORY_ROOT,
    find_free_port,
    make_disc,
    make_photo,
    run_command,
    save_image,
    start_process,
)
from PIL import Image

from convline import Predictor
from convline.cli.model_file import inspect
from convline.export.graph import export_model, export_portable_model
from convline.images import InputSpec
from convline.model_metadata import DecisionRule, ModelMetadata
from convline.models.build import build_network
from convline.models.settings import ModelSpec
from convline.ood.attenuation import attenuate_probabilities
from convline.ood.detector import ClassifierWithFeatures, MahalanobisDetector, export_network
from convline.project import artifacts
from convline.storage.files import write_bytes, write_json
from convline.tasks import TASKS

RUNTIMES = {
    "opencv4": "opencv-python-headless==4.14.0.94",
    "opencv5": "opencv-python-headless==5.1.0.95",
    "openvino": "openvino==2026.5.1",
    "onnxruntime": "onnxruntime==1.24.1",
}
LAYERS = [
    {"type": "conv", "filters": 6},
    {"type": "relu"},
    {"type": "avg_pool", "window": 3, "stride": 2, "round_up": True},
    {"type": "batch_norm"},
    {"type": "max_pool", "round_up": True},
    {"type": "flatten"},
    {"type": "dense"},
]
BACKBONE = {"family": "pretrained", "weights": None}
FAMILIES = [  # the model settings, the input size, and the network's internal size
    ({"family": "fastnet", "width": 0.25}, (75, 141), (32, 60)),
    ({"family": "layers", "default_size": 32, "layers": LAYERS}, (32, 44), (32, 44)),
    (BACKBONE | {"name": "mobilenetv3_small_050", "depths": "several"}, (32, 48), (64, 96)),
    (BACKBONE | {"name": "convnext_atto", "depths": "last"}, (96, 64), (96, 64)),
]


def read_examples(language):
    """Return the code blocks of `language` in docs/deploy.md."""
    text = (REPOSITORY_ROOT / "docs/deploy.md").read_text(encoding="utf-8")
    examples = re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)
    assert examples
    return examples


def find_python_examples(substring):
    return [example for example in read_examples("python") if substring in example]


@pytest.fixture(scope="module")
def install_runtime(tmp_path_factory):
    """Return a function that installs a runtime into a separate directory, and returns that.

    Dependencies are omitted, which also removes OpenVINO's telemetry.
    """

    @cache
    def install_once(runtime):
        directory = tmp_path_factory.mktemp(runtime)
        options = ("--no-deps", "--no-compile", "--target", directory)
        run_command(sys.executable, "-m", "pip", "install", *options, RUNTIMES[runtime])
        return directory

    return install_once


def fit_ood_detector(network, pixels):
    """Return a detector that flags the second half of `pixels` as OOD, and its distances."""
    *_, features, widths = ClassifierWithFeatures(network).forward_features(pixels)
    detector = MahalanobisDetector.fit(features[:4].repeat(3, 1), widths, rank=3)
    detector.weights /= detector(features)[4:].min() / 2
    distances = detector(features).numpy()
    assert distances[:4].max() < 0.5
    return detector, distances


@pytest.fixture(scope="module")
def family_models(tmp_path_factory):
    """Return a directory of models of each family, each with inputs and PyTorch's probabilities."""
    directory = tmp_path_factory.mktemp("family_models")
    for index, (model, size, inner_size) in enumerate(FAMILIES):
        torch.manual_seed(0)
        model_spec = ModelSpec(model=model, class_count=3, size=size, inner_size=inner_size)
        network = build_network(model_spec, REPOSITORY_ROOT).requires_grad_(False)
        large_images = [make_photo(seed, (3 * size[1] + 1, 2 * size[0] - 1)) for seed in range(8)]
        pixels = np.stack([image.resize(size[::-1], Image.BILINEAR) for image in large_images])
        for weights in network.head.parameters():
            weights.normal_()
        for _ in range(8):  # adapts the batch norm statistics, so that the images' outputs differ
            network.train()(torch.tensor(pixels))
        logits = network.eval()(torch.tensor(pixels))
        temperature = float(logits.std(dim=0).mean())
        bias = -logits.mean(dim=0)
        task = [*TASKS.values()][index % 2](list("abc"))
        expected = task.compute_probabilities(((logits + bias) / temperature).numpy())
        detector, distances = fit_ood_detector(network, torch.tensor(pixels))
        expected = attenuate_probabilities(task, expected, distances, DecisionRule())
        metadata = ModelMetadata(
            task.classes,
            InputSpec(size),
            DecisionRule(),
            temperature,
            {},
            {},
            {},
            task.name,
            (bias / temperature).tolist(),
        )
        exported = export_model(export_network(network, detector), metadata)
        planes = pixels.transpose(0, 3, 1, 2).astype(np.float32, order="C")
        for case, content, batches in (
            ("input_size", exported, pixels.reshape(4, 2, *size, 3)),
            ("resized", exported, np.stack(large_images)[:, None]),
            ("portable", export_portable_model(exported, metadata), planes[:, None]),
        ):
            write_bytes(directory / f"{index}_{case}.onnx", content)
            np.savez(directory / f"{index}_{case}.npz", batches=batches, expected=expected)
    return directory


@pytest.fixture
def deployment(trained_project, tmp_path):
    """Return a directory with the model files and the photo that the examples use."""
    shutil.copy(artifacts.MODEL.get_path(trained_project), tmp_path)
    metadata = Predictor(artifacts.MODEL.get_path(trained_project)).metadata
    write_bytes(
        tmp_path / "portable/model.onnx",
        export_portable_model(artifacts.MODEL.load(trained_project), metadata),
    )
    write_json(tmp_path / "portable/model.json", metadata.to_json())
    save_image(make_disc(7, COLOURS["green"], (320, 260)), tmp_path / "photo.jpg")
    return tmp_path


def test_python_examples_predict_correct_class(deployment):
    for example in find_python_examples("import Predictor") + find_python_examples(
        "import onnxruntime"
    ):
        assert run_command(sys.executable, "-c", example, cwd=deployment).stdout.startswith("green")


@pytest.mark.parametrize(
    ("task_name", "decision_rule"),
    [
        ("single_label", DecisionRule()),
        ("single_label", DecisionRule(positive="b", positive_threshold=0.2)),
        (
            "single_label",
            DecisionRule(positive=["a", "b"], positive_threshold=0.9, is_strict_threshold=True),
        ),
        ("single_label", DecisionRule(positive="b", positive_threshold=0.6, ood_tolerance=0.2)),
        ("multi_label", DecisionRule()),
        ("multi_label", DecisionRule(thresholds=[0.1, 0.3, 0.6])),
    ],
)
def test_opencv_example_matches_decision_rule(task_name, decision_rule, capsys):
    (example,) = find_python_examples("import cv2")
    task = TASKS[task_name](list("abc"))
    metadata = ModelMetadata(
        task.classes, InputSpec((8, 8)), decision_rule, 1, {}, {}, {}, task.name
    ).to_json()
    rows = np.random.default_rng(0).dirichlet([1] * 3, 50)
    labels = task.decode_targets(task.predict_targets(rows, decision_rule))
    for row, label in zip(rows, labels, strict=True):
        exec(example.rpartition("\n\n")[2], {"metadata": metadata, "probabilities": row, "np": np})
        assert capsys.readouterr().out.split() == list(label.present)


def test_inspect_reports_input_type_of_standard_and_portable_files(deployment, capsys):
    inspect(str(deployment / "model.onnx"), as_json=False)
    assert "uint8 RGB [batch, height, width, 3]" in capsys.readouterr().out
    inspect(str(deployment / "portable/model.onnx"), as_json=False)
    assert "float32 RGB from 0 to 255 [1, 3, 32, 32]" in capsys.readouterr().out


@pytest.mark.full
def test_shell_and_http_examples_predict_correct_class(deployment):
    port = find_free_port()
    command = ("convline", "serve", "model.onnx", "--port", port)
    with start_process(*command, ready_url=f"http://127.0.0.1:{port}/health", cwd=deployment):
        for line in "".join(read_examples("sh")).splitlines():
            shell_command = line.replace("8000", str(port))
            assert "green" in run_command("sh", "-c", shell_command, cwd=deployment).stdout


@pytest.mark.full
def test_javascript_example_predicts_correct_class(deployment):
    if not shutil.which("npm"):
        pytest.skip("needs Node")
    run_command(
        "npm",
        "install",
        "--no-audit",
        "--ignore-scripts",
        "--prefix",
        deployment,
        "onnxruntime-web",
        "sharp",
    )
    (deployment / "model.json").write_text(
        run_command("convline", "inspect", "model.onnx", "--json", cwd=deployment).stdout
    )
    (deployment / "example.mjs").write_text(read_examples("js")[0])
    for name, colour in COLOURS.items():
        save_image(make_disc(7, colour, (320, 260)), deployment / "photo.jpg")
        assert run_command("node", "example.mjs", cwd=deployment).stdout.strip() == name


@pytest.mark.full
@pytest.mark.parametrize("runtime", RUNTIMES)
def test_other_runtime_matches_pytorch_for_every_family(runtime, family_models, install_runtime):
    """OpenCV 4 must reject the standard file, since it cannot run its resizing."""
    script = Path(__file__).with_name("run_in_runtime.py")
    result = run_command(
        sys.executable, script, runtime, family_models, PYTHONPATH=install_runtime(runtime)
    )
    version, *lines = result.stdout.splitlines()
    assert version.startswith(RUNTIMES[runtime].partition("==")[2][:4])
    errors = dict(map(json.loads, lines))
    assert len(errors) == len([*family_models.glob("*.npz")])
    for case, error in errors.items():
        if runtime == "opencv4" and "portable" not in case:
            assert error == "rejected", case
        else:  # a resized pixel that lies half way between two levels may be rounded either way
            assert error < (5e-3 if "resized" in case else 1e-4), case


@pytest.mark.full
@pytest.mark.parametrize("runtime", RUNTIMES)
def test_other_runtime_example_predicts_correct_class(runtime, deployment, install_runtime):
    (example,) = find_python_examples(f"import {runtime.rstrip('45').replace('opencv', 'cv2')}")
    for name, colour in COLOURS.items():
        save_image(make_disc(7, colour, (320, 260)), deployment / "photo.jpg")
        result = run_command(
            sys.executable, "-c", example, cwd=deployment, PYTHONPATH=install_runtime(runtime)
        )
        assert result.stdout.split() == [name]


@pytest.mark.full
def test_cpp_example_predicts_correct_class(deployment):
    if not (shutil.which("g++") and Path("/usr/include/opencv4/opencv2/dnn.hpp").exists()):
        pytest.skip("needs g++, libopencv-dnn-dev and libopencv-imgcodecs-dev")
    (source,) = read_examples("cpp")
    (deployment / "classify.cpp").write_text(source)
    build = source.splitlines()[0].removeprefix("// ")
    run_command("sh", "-c", build, cwd=deployment)
    for name, colour in COLOURS.items():
        save_image(make_disc(7, colour, (320, 260)), deployment / "photo.jpg")
        assert run_command("./classify", "photo.jpg", cwd=deployment).stdout.split() == [name]


@pytest.mark.full
def test_git_and_wheel_installs_work_outside_checkout(deployment, shapes_directory):
    run_command(sys.executable, "-m", "venv", deployment / "env")
    bin_directory = deployment / "env/bin"
    run_command(bin_directory / "pip", "install", f"git+{REPOSITORY_ROOT.as_uri()}")
    assert sum(path.lstat().st_size for path in (deployment / "env").rglob("*")) < 300e6

    def run_convline(*arguments, **options):
        return run_command(bin_directory / "convline", *arguments, cwd=deployment, **options)

    assert "green" in run_convline("predict", "model.onnx", "photo.jpg").stdout
    assert "green" in run_convline("inspect", "model.onnx").stdout
    for arguments, extra in (
        (["init", "p"], "[train]"),
        (["serve", "model.onnx"], "[serve]"),
        (["evaluate", "model.onnx", shapes_directory], "[evaluate]"),
    ):
        assert extra in run_convline(*arguments, expected_status=1).stderr
    (deployment / "photo.heic").write_bytes(b"....ftypheic....")
    assert (
        "convline[heic]"
        in run_convline("predict", "model.onnx", "photo.heic", expected_status=1).stdout
    )

    # Symlink the training libraries into the environment, since installing them takes gigabytes.
    (site,) = (deployment / "env").glob("lib/*/site-packages")
    for library in Path(sysconfig.get_path("purelib")).iterdir():
        if not (site / library.name).exists() and not re.match(
            "_*(editable|convline|pip)", library.name
        ):
            (site / library.name).symlink_to(library)
    run_command(
        bin_directory / "pip", "wheel", "--no-deps", "--wheel-dir", deployment, REPOSITORY_ROOT
    )
    (wheel,) = deployment.glob("*.whl")
    run_command(bin_directory / "pip", "install", "--force-reinstall", "--no-deps", wheel)
    run_convline("init", "p", "--data", shapes_directory, *QUICK_OVERRIDES)
    result = run_command(
        bin_directory / "python",
        "-m",
        "dvc",
        "repro",
        cwd=deployment / "p",
        PATH=f"{bin_directory}:/usr/bin:/bin",
    )
    assert "accuracy" in result.stdout
    assert (deployment / "p/outputs/model.onnx").exists()
