"""The training loss. Under any loss, the network's logits must stay free of the class prior."""

import math
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

from convline.tasks import UNKNOWN, Task
from convline.training.components import (
    create_factory,
    instantiate_config,
    report_errors,
    require_type,
)
from convline.training.settings import TrainSettings
from convline.typing import IntArray

_DEFAULT_TARGET = "convline.training.losses.LogitAdjustedLoss"
_MASKED_LOGIT = -30.0  # with a target of 0, it gives no loss
_MAX_BIAS_FIT_LOGITS = 200_000
_BIAS_FIT_STEPS = 60
_MAX_CONVERGED_STEP_SIZE = 0.05


class LogitAdjustedLoss(nn.Module):
    """The task's cross-entropy, with label smoothing and logit adjustment."""

    class_prior: Tensor

    def __init__(self, task: Task, class_prior: Tensor, label_smoothing: float) -> None:
        super().__init__()
        self.task = task
        self.label_smoothing = label_smoothing
        self.register_buffer("class_prior", class_prior)

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        return self.task.compute_loss(logits, targets, self.class_prior, self.label_smoothing)


class BiasAdjustedLoss(nn.Module):
    """Calls a user's loss on `logits + logit_bias`, with targets as PyTorch's losses take them.

    These are int64 class indices, or float32 zeros and ones in a multi-label task.
    """

    logit_bias: Tensor

    def __init__(self, loss: Callable[[Tensor, Tensor], Tensor], logit_bias: Tensor) -> None:
        super().__init__()
        self.loss = loss
        self.register_buffer("logit_bias", logit_bias)

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        logits = logits + self.logit_bias
        if targets.ndim == 1:
            return self.loss(logits, targets.long()).mean()
        masked_logits = logits.masked_fill(targets == UNKNOWN, _MASKED_LOGIT)
        return self.loss(masked_logits, (targets == 1).float()).mean()


def create_loss(
    settings: TrainSettings,
    label_smoothing: float,
    task: Task,
    train_targets: IntArray,
    code_directory: Path,
) -> nn.Module:
    """Return `train.loss` as a module from logits and targets to a scalar.

    `label_smoothing` is the plan's. Another loss than the default gets it only if it is explicit.
    """
    config = {"_target_": _DEFAULT_TARGET} if settings.loss == "auto" else settings.loss
    class_prior = task.compute_class_prior(train_targets)
    with report_errors("train.loss", config):
        if config["_target_"] == _DEFAULT_TARGET:
            factory = create_factory(config, code_directory, label_smoothing=label_smoothing)
            return factory(task, torch.tensor(class_prior).float())
        if settings.label_smoothing != "auto":
            config = config | {"label_smoothing": label_smoothing}
        # A loss may have state, so the bias is fitted with a separate instance.
        loss, trial_loss = (instantiate_config(config, code_directory) for _ in range(2))
        require_type(loss, Callable, "a callable")
        prior_bias = torch.tensor(task.compute_logit_bias(class_prior)).float()
        offset = _fit_constant_logits(BiasAdjustedLoss(trial_loss, prior_bias), train_targets)
        return BiasAdjustedLoss(loss, prior_bias + offset)


def _fit_constant_logits(loss: BiasAdjustedLoss, targets: IntArray) -> Tensor:
    """Return the logits `[class_count]` that minimize `loss` if all images have the same ones.

    They are what the network would otherwise learn from class frequencies and class weights alone.
    Adding them in the loss generalizes logit adjustment, for which they are zero. A class without
    a finite optimum gets zero too.
    """
    class_count = len(loss.logit_bias)
    stride = math.ceil(len(targets) * class_count / _MAX_BIAS_FIT_LOGITS)
    sample = torch.from_numpy(targets[::stride].copy())
    logits = torch.zeros(class_count, requires_grad=True)
    # Rprop uses only the gradient's sign, so it suits any scale of loss, and rare classes.
    optimizer = torch.optim.Rprop([logits], lr=0.1, step_sizes=(1e-6, 0.5))
    for _ in range(_BIAS_FIT_STEPS):
        optimizer.zero_grad()
        loss(logits.expand(len(sample), -1), sample).backward()
        optimizer.step()
    has_converged = optimizer.state[logits]["step_size"] < _MAX_CONVERGED_STEP_SIZE
    return torch.where(has_converged, logits.detach(), 0)
