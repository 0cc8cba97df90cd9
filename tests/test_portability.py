"""Independence from the shell and the locale, and the libraries that each command imports."""

import re
import sys
import warnings
from pathlib import Path

import pytest
from helpers import (
    COLOURS,
    QUICK_OVERRIDES,
    REPOSITORY_ROOT,
    STAGES,
    make_disc,
    run_command,
    save_image,
)
from ruamel.yaml import YAML

import convline

PACKAGE_DIRECTORY = Path(convline.__file__).parent
HEAVY_LIBRARIES = {
    *("numpy", "onnxruntime", "onnx", "torch", "timm", "pytorch_lightning"),
    *("mlflow", "dvc", "hydra", "matplotlib", "fastapi"),
}
INFERENCE_LIBRARIES = {"numpy", "onnxruntime"}


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("--help", set()),
        ("predict outputs/model.onnx red.png", INFERENCE_LIBRARIES),
        ("inspect --json", INFERENCE_LIBRARIES),
        ("compare outputs/model.onnx outputs/model.onnx", {"numpy"}),
        ("summary", {"numpy", "torch", "hydra"}),
        ("explain red.png", {"numpy", "torch"}),
        ("stage configure", {"hydra"}),
        ("stage prepare", {"numpy"}),
        ("stage evaluate", {"numpy"}),
        ("stage export", {*INFERENCE_LIBRARIES, "onnx"}),
        ("stage check", {*INFERENCE_LIBRARIES, "onnx"}),
    ],
)
def test_command_imports_only_libraries_it_uses(project_copy, command, expected):
    save_image(make_disc(0, COLOURS["red"]), project_copy.root / "red.png")
    result = run_command(sys.executable, "-X", "importtime", "-m", "convline", *command.split())
    assert HEAVY_LIBRARIES & set(result.stderr.split()) == expected


def test_stage_commands_need_no_shell():
    stages = YAML(typ="safe").load(REPOSITORY_ROOT / "dvc.yaml")["stages"]
    assert [stage["cmd"] for stage in stages.values()] == [
        f"convline stage {name}" for name in STAGES
    ]


def find_encoding_warnings(stderr):
    """Return the path of each convline module that caused an `EncodingWarning` in `stderr`."""
    paths = map(Path, re.findall(r"^(.*?):\d+: EncodingWarning", stderr, re.MULTILINE))
    return [path for path in paths if path.is_relative_to(PACKAGE_DIRECTORY)]


def test_file_io_never_uses_default_encoding(tmp_path):
    """The default is UTF-8 on Linux, but not on Windows."""
    for seed in range(24):
        name, colour = [("красный", "red"), ("青", "blue")][seed % 2]
        save_image(make_disc(seed, COLOURS[colour]), tmp_path / "données" / name / f"{seed}.png")
    environment = {"PYTHONWARNDEFAULTENCODING": 1, "PYTHONWARNINGS": "default::EncodingWarning"}
    init_result = run_command(
        "convline",
        "init",
        "été",
        "--data",
        "données",
        *QUICK_OVERRIDES,
        cwd=tmp_path,
        **environment,
    )
    repro_result = run_command("dvc", "repro", cwd=tmp_path / "été", **environment)
    assert "青" in repro_result.stdout
    assert find_encoding_warnings(init_result.stderr + repro_result.stderr) == []


def test_encoding_check_covers_modules_at_every_depth():
    modules = ["console.py", "storage/files.py", "data/sources/tables.py"]
    package_paths = [PACKAGE_DIRECTORY / module for module in modules]
    library_path = PACKAGE_DIRECTORY.parent / "library/files.py"
    stderr = "".join(
        warnings.formatwarning("no encoding", EncodingWarning, str(path), 1)
        for path in (*package_paths, library_path)
    )
    assert find_encoding_warnings(stderr) == package_paths
