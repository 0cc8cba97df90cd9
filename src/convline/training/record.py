"""The record of a training run, which later stages read without importing torch."""

import math
from typing import Any, Self

from pydantic import ConfigDict

from convline.models.settings import ModelSpec
from convline.schema import Record

METRIC_NAMES = ("train_loss", "val_loss", "val_accuracy", "val_balanced_accuracy")


class EpochMetrics(Record):
    """One row of the training history. A linear probe counts as one epoch.

    Its extra fields are the values that the user's callbacks logged.
    """

    model_config = ConfigDict(extra="allow")

    epoch: int  # from 1
    phase: str  # head, tail, all or scratch
    train_loss: float
    val_loss: float
    val_accuracy: float
    val_balanced_accuracy: float

    @classmethod
    def from_metrics(cls, epoch: int, phase: str, metrics: dict[str, float]) -> Self:
        """Return the row for the logged `metrics`, rounded to six decimals."""
        rounded = {name: round(metrics[name], 6) for name in METRIC_NAMES}
        return cls(epoch=epoch, phase=phase, **rounded)

    def with_extra_metrics(self, metrics: dict[str, float]) -> Self:
        """Return this row with those of `metrics` that are finite and not among its own fields."""
        extra_metrics = {
            name: value
            for name, value in metrics.items()
            if name not in type(self).model_fields and math.isfinite(value)
        }
        return self.model_copy(update=extra_metrics)


class EnvironmentInfo(Record):
    """What must match, besides data, settings and code, for bit-identical weights."""

    hardware: str
    threads: int
    version: dict[str, str]  # by library


class TrainingRecord(Record):
    """The content of training.json."""

    fingerprint: str
    model_spec: ModelSpec
    network: dict[str, Any]  # copied into the model's metadata
    resolved_settings: dict[str, int | float | str | list[int]]  # the value of each `auto`
    selection_log: list[str]  # one sentence for each model selection trial
    history: list[EpochMetrics]  # with cross-validation, that of the first fold
    best_epoch: EpochMetrics | None  # None with cross-validation, which keeps the last epoch
    environment: EnvironmentInfo
