"""Train a CNN on labelled images, and export it as one verified ONNX file."""

import getpass
import importlib
import os
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

# These libraries send telemetry unless it is disabled before they are imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("DVC_NO_ANALYTICS", "1")

# DVC and PyTorch require a user name and a home directory. A user with no passwd entry lacks them.
try:
    getpass.getuser()
except (KeyError, OSError):
    os.environ["USER"] = os.environ["CONVLINE_ASSIGNED_USER"] = f"user{os.getuid()}"
if os.path.expanduser("~") == "~":
    os.environ["HOME"] = "/"  # as Docker sets it

if TYPE_CHECKING:
    from convline.errors import ConvlineError
    from convline.inference.predictor import Prediction, Predictor
    from convline.project.api import Project as Project

__all__ = ["ConvlineError", "Prediction", "Predictor"]  # not Project, which needs convline[train]
_LAZY_EXPORTS = {
    "ConvlineError": "errors",
    "Prediction": "inference.predictor",
    "Predictor": "inference.predictor",
    "Project": "project.api",
}


def __getattr__(name: str) -> Any:
    """Import a public class on first use, so that `--help` loads no NumPy or onnxruntime."""
    if name not in _LAZY_EXPORTS:
        raise AttributeError(f"module 'convline' has no attribute {name!r}")
    try:
        return getattr(importlib.import_module(f"convline.{_LAZY_EXPORTS[name]}"), name)
    except ModuleNotFoundError as error:
        if name == "Project":
            error.add_note("Project needs convline with its extra: convline[train]")
        raise
