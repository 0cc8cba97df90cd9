"""Instantiating the Hydra `_target_` entries of the `train` settings.

Entries come only from the project's settings, never from a model file or from MLflow.
"""

import inspect
import os
import random
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from convline.errors import ConvlineError, UsageError, describe_root_cause
from convline.models.build import add_import_directory

# Albumentations contacts a server when it is imported, unless these are set.
os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")
os.environ.setdefault("ALBUMENTATIONS_NO_TELEMETRY", "1")


def instantiate_config(config: Mapping[str, Any], code_directory: Path) -> Any:
    """Return `config` with each `_target_` entry, at any depth, replaced by its instance."""
    from hydra.utils import instantiate  # which a linear probe does not need

    with add_import_directory(code_directory), warnings.catch_warnings():
        # Albumentations only warns about an unknown argument.
        warnings.filterwarnings("error", r"Argument\(s\) .* not valid")
        return instantiate(dict(config), _convert_="all")


def create_factory(
    config: Mapping[str, Any], code_directory: Path, **optional_arguments: Any
) -> partial[Any]:
    """Return the target of `config` with its arguments bound.

    It also gets each of `optional_arguments` that it takes and that `config` does not set.
    """
    factory = instantiate_config({**config, "_partial_": True}, code_directory)
    names = inspect.signature(factory).parameters.keys() - config.keys()
    return partial(
        factory, **{name: optional_arguments[name] for name in optional_arguments if name in names}
    )


@contextmanager
def report_errors(key: str, config: Mapping[str, Any] | None = None) -> Iterator[None]:
    """Convert an error in a component to a `UsageError` that names its setting `key` and target."""
    try:
        yield
    except (ConvlineError, MemoryError, OSError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # the user's code may raise anything
        subject = f"{key}: {config['_target_']}" if config else key
        raise UsageError(f"{subject} failed. {describe_root_cause(error)}.") from error


def require_type(component: object, expected_type: Any, name: str) -> None:
    """Raise `TypeError` unless `component` is an `expected_type`, which users know as `name`."""
    if not isinstance(component, expected_type):
        raise TypeError(f"it must create {name}, got {type(component).__name__}")


def seed_cpu_generators(seed: int) -> None:
    """Seed the global generators of Python, NumPy and PyTorch's CPU, which components draw from."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
