"""Validation of a project's settings, with one error message for each invalid key."""

import difflib
from collections.abc import Iterator
from typing import Any

from pydantic import ValidationError

from convline.config.params import flatten_params
from convline.data.settings import DataSettings
from convline.errors import UsageError
from convline.evaluation.settings import EvaluateSettings
from convline.export.settings import ExportSettings
from convline.models.settings import ModelSettings, PretrainedSettings
from convline.schema import Seed, Settings
from convline.tracking.store import TrackingSettings
from convline.training.settings import TrainSettings


class ProjectSettings(Settings):
    """The validated contents of `params.yaml`."""

    data: DataSettings
    model: ModelSettings
    train: TrainSettings
    evaluate: EvaluateSettings
    export: ExportSettings
    tracking: TrackingSettings
    seed: Seed


def validate_params(params: dict[str, Any]) -> ProjectSettings:
    """Return `params` as typed settings. Raises `UsageError` for an invalid or ignored one."""
    try:
        settings = ProjectSettings.model_validate(params)
    except ValidationError as error:
        raise UsageError("\n".join(_describe_errors(error, params))) from None
    if settings.train.tune != "auto" and not isinstance(settings.model, PretrainedSettings):
        raise UsageError(
            f"train.tune={settings.train.tune} requires a pretrained backbone, but model.family is "
            f"{settings.model.family}. Set train.tune=auto."
        )
    if settings.train.launcher and settings.train.devices * settings.train.nodes == 1:
        raise UsageError("train.launcher has no effect with train.devices=1 and train.nodes=1.")
    return settings


def _describe_errors(error: ValidationError, params: dict[str, Any]) -> Iterator[str]:
    """Yield one message for each key, where pydantic has one for each member of a union."""
    reasons_by_subject: dict[str, list[str]] = {}
    for details in error.errors():
        key = _format_key(details["loc"], params)
        if details["type"] == "extra_forbidden":
            yield _describe_unknown_key(key, params)
        elif details["type"] == "value_error":  # from our validators; the value may be a password
            yield f"{key}: {details['msg'].removeprefix('Value error, ')}."
        elif details["type"] == "missing":
            yield f"{key}.{details['loc'][-1]} is missing.".lstrip(".")
        else:
            reason = details["msg"].removeprefix("Input ")
            reasons_by_subject.setdefault(f"{key} is {details['input']!r}", []).append(reason)
    for subject, reasons in reasons_by_subject.items():
        yield f"{subject}, but {', or '.join(dict.fromkeys(reasons))}."


def _describe_unknown_key(key: str, params: dict[str, Any]) -> str:
    suggestions = difflib.get_close_matches(key, flatten_params(params).keys() - {key}, 1, 0.75)
    if suggestions:
        return f"{key} is not a setting. Did you mean {suggestions[0]}?"
    if key.startswith("model."):
        return f"{key} is not a setting of this model, which would ignore it."
    return f"{key} is not a setting."


def _format_key(location: tuple[int | str, ...], value: Any) -> str:
    """Return the dotted key of a pydantic error location, without the names of union members."""
    key = ""
    for step in location:
        if isinstance(value, dict) and step in value:
            key += f".{step}"
            value = value[step]
        elif isinstance(value, list) and isinstance(step, int) and step < len(value):
            key += f"[number {step + 1}]"
            value = value[step]
    return key.lstrip(".")
