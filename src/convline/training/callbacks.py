"""The Lightning callbacks and the logger of a fit."""

import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import Logger
from torch import Tensor, nn

from convline.console import log_info, track_progress
from convline.errors import ConvlineError, UsageError
from convline.training.record import METRIC_NAMES, EpochMetrics

_MAX_LOGGED_EPOCHS = 10


class LatestValueLogger(Logger):
    """Collects the latest value of each metric, for `BestWeightsCallback` to add to the history."""

    name = "convline"
    version = 0

    def __init__(self) -> None:
        self.values: dict[str, float] = {}

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        self.values |= {name: float(value) for name, value in metrics.items()}

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        if params:
            raise UsageError("train.callbacks cannot log hyperparameters. Use log_metrics instead.")


class ResumeCheckpoint(ModelCheckpoint):
    """Saves the state to `path` after each epoch.

    Without `saves_last_epoch`, a finished fit is resumed before its last epoch. Lightning would
    otherwise skip the hooks in which a callback stops the fit or replaces the weights.
    """

    def __init__(self, path: Path, saves_last_epoch: bool) -> None:
        super().__init__(
            path.parent, path.stem, save_on_train_epoch_end=True, enable_version_counter=False
        )
        self.saves_last_epoch = saves_last_epoch

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        is_last_epoch = trainer.should_stop or trainer.current_epoch + 1 == trainer.max_epochs
        if self.saves_last_epoch or not is_last_epoch:
            super().on_train_epoch_end(trainer, module)


class BestWeightsCallback(Callback):
    """Appends each validated epoch to `history`, stops early, and restores the best weights.

    `best_epoch` may start as the linear probe's, which Lightning's own callbacks cannot take as a
    baseline. Epochs are compared by loss, since accuracy is too noisy on a few hundred images.
    Without `restore_best`, the last epoch counts as the best.
    """

    def __init__(
        self,
        history: list[EpochMetrics],
        best_epoch: EpochMetrics | None,
        patience: int | None,
        restore_best: bool,
    ) -> None:
        self.history = history
        self.first_epoch = len(history)
        self.patience = patience or math.inf
        self.restore_best = restore_best
        self.best_epoch = best_epoch
        self.best_weights: dict[str, Tensor] = {}
        self.best_logits: Tensor | None = None  # None until an epoch of this fit is the best
        self.validated_weights: dict[str, Tensor] = {}  # empty without the user's callbacks

    def setup(self, trainer: Trainer, module: Any, stage: str) -> None:
        if self.restore_best:
            self.best_weights = _copy_weights(module.network)

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        trainer.should_stop = self._should_stop()  # a resumed fit may have stopped already

    def on_validation_batch_start(
        self, trainer: Trainer, module: Any, batch: Any, batch_index: int, loader_index: int = 0
    ) -> None:
        # A weight averaging callback swaps other weights in for the validation alone.
        if module.settings.callbacks and batch_index == 0:
            self.validated_weights = _copy_weights(module.network)

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        metrics = {name: value.item() for name, value in trainer.callback_metrics.items()}
        self._record_epoch(trainer, module, metrics)
        trainer.should_stop |= self._should_stop()

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        """Record one more epoch if a callback has changed the weights since their validation."""
        if not self.validated_weights:
            return
        weights = _copy_weights(module.network)
        if not all(map(torch.equal, weights.values(), self.validated_weights.values())):
            self.validated_weights = weights
            metrics = {"train_loss": self.history[-1].train_loss, **module.validate_network()}
            self._record_epoch(trainer, module, metrics)
        self.history[-1] = self.history[-1].with_extra_metrics(_pop_logged_values(trainer))

    def on_fit_end(self, trainer: Trainer, module: Any) -> None:
        if self.restore_best:
            module.network.load_state_dict(self.best_weights)

    def state_dict(self) -> dict[str, Any]:
        return {
            "history": [epoch.model_dump() for epoch in self.history],
            "best_epoch": self.best_epoch and self.best_epoch.epoch,
            "best_weights": self.best_weights,
            "best_logits": self.best_logits,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.history[:] = [EpochMetrics(**epoch) for epoch in state["history"]]
        self.best_epoch = state["best_epoch"] and self.history[state["best_epoch"] - 1]
        self.best_weights, self.best_logits = state["best_weights"], state["best_logits"]

    def _record_epoch(self, trainer: Trainer, module: Any, metrics: dict[str, float]) -> None:
        """Append `metrics` to the history, if they include a validation, and keep a best epoch."""
        if not math.isfinite(sum(metrics.get(name, 0) for name in METRIC_NAMES)):
            raise ConvlineError(
                f"Training diverged in epoch {trainer.current_epoch + 1}: the loss is not finite "
                f"with train.lr={module.plan.schedule.lr:g}. Lower train.lr, or set it to auto."
            )
        if "val_loss" not in metrics:
            return
        phase = module.plan.tune or "scratch"
        epoch = EpochMetrics.from_metrics(len(self.history) + 1, phase, metrics)
        self.history.append(epoch.with_extra_metrics(_pop_logged_values(trainer) | metrics))
        best = self.best_epoch
        if not self.restore_best or best is None or epoch.val_loss < best.val_loss:
            self.best_epoch = epoch
            self.best_logits = torch.from_numpy(module.val_logits)
            if self.restore_best:
                self.best_weights = self.validated_weights or _copy_weights(module.network)

    def _should_stop(self) -> bool:
        last_improvement = max(self.first_epoch, self.best_epoch.epoch if self.best_epoch else 0)
        return len(self.history) - last_improvement >= self.patience


def _copy_weights(network: nn.Module) -> dict[str, Tensor]:
    return {name: weight.clone() for name, weight in network.state_dict().items()}


def _pop_logged_values(trainer: Trainer) -> dict[str, float]:
    """Return the values that were logged since the last call."""
    if not isinstance(trainer.logger, LatestValueLogger):
        return {}
    values, trainer.logger.values = trainer.logger.values, {}
    return values


class ProgressCallback(Callback):
    """Shows a progress bar. With `on_epoch`, also reports each epoch once it is checkpointed."""

    def __init__(
        self, history: list[EpochMetrics], on_epoch: Callable[[list[EpochMetrics]], object] | None
    ) -> None:
        self.history = history
        self.first_epoch = len(history)
        self.on_epoch = on_epoch
        self.exit_stack = ExitStack()

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        batch_count = int(trainer.num_training_batches)
        completed_epochs = trainer.global_step // math.ceil(
            batch_count / trainer.accumulate_grad_batches
        )
        if completed_epochs:
            log_info(f"Resuming after epoch {self.first_epoch + completed_epochs}.")
        step_count = (module.plan.schedule.epochs - completed_epochs) * batch_count
        self.advance = self.exit_stack.enter_context(track_progress("Training", step_count))

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self.advance(1)

    def on_train_epoch_start(self, trainer: Trainer, module: Any) -> None:
        if trainer.current_epoch:
            self._report_epoch(module.plan.schedule.epochs, is_last=False)

    def on_fit_end(self, trainer: Trainer, module: Any) -> None:
        self._report_epoch(module.plan.schedule.epochs, is_last=True)

    def teardown(self, *_: Any, **__: Any) -> None:
        self.exit_stack.close()

    on_exception = teardown

    def _report_epoch(self, max_epochs: int, is_last: bool) -> None:
        """Pass the history to `on_epoch`, and log the latest epoch at regular intervals."""
        if self.on_epoch is None:
            return
        self.on_epoch(self.history)
        epoch = self.history[-1]
        completed_epochs = epoch.epoch - self.first_epoch
        if is_last or completed_epochs % math.ceil(max_epochs / _MAX_LOGGED_EPOCHS) == 0:
            log_info(
                f"Epoch {epoch.epoch} ({epoch.phase}, {completed_epochs} of {max_epochs}): "
                f"loss {epoch.train_loss:.3f}, validation accuracy {epoch.val_accuracy:.1%}"
            )
