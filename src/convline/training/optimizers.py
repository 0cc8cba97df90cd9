"""The optimizer and the learning rate scheduler of a training plan."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from convline.models.fastnet import append_flipped_filters, flip_filters
from convline.training.components import create_factory, report_errors, require_type
from convline.training.plan import MUON_TARGET, TrainingPlan, get_optimizer_config
from convline.training.settings import TrainSettings

ParameterGroup = dict[str, Any]

_DEFAULT_SCHEDULER = {"_target_": "convline.training.optimizers.LinearWarmupDecay"}
# The names under which the schedulers of PyTorch and of Transformers take the number of steps.
_STEP_COUNT_ARGUMENTS = ("total_steps", "T_max", "total_iters", "num_training_steps")
_MUON_MOMENTUM = 0.85


def create_optimizer(
    plan: TrainingPlan,
    settings: TrainSettings,
    unfrozen: nn.Module,
    head: nn.Module,
    code_directory: Path,
) -> Optimizer:
    """Return `train.optimizer` for the trainable parameters.

    `unfrozen` is the whole network when training from scratch. When fine-tuning, it is the
    trainable part of the backbone, and the default optimizer gives `head` a higher learning rate.
    """
    family, lr = plan.model_spec.model.family, plan.schedule.lr
    config = get_optimizer_config(settings, family)
    weight_decay = settings.get_explicit_value("weight_decay")
    arguments = {"lr": lr}
    with report_errors("train.optimizer", config):
        if config["_target_"] == MUON_TARGET:
            if family != "fastnet":
                raise ValueError("it works only with model=fastnet")
            groups = _group_for_muon(unfrozen, plan, weight_decay)
        elif settings.optimizer == "auto":
            default_decay = 0.01 if plan.tune else 0.05
            arguments["weight_decay"] = default_decay if weight_decay is None else weight_decay
            groups = _group_by_decay(unfrozen, lr)
            if plan.tune:
                groups += _group_by_decay(head, lr if plan.tune == "head" else 10 * lr)
        else:
            if weight_decay is not None:
                arguments["weight_decay"] = weight_decay
            groups = _group_by_decay(nn.ModuleList([unfrozen, head]), lr)
        groups = [group for group in groups if group["params"]]
        optimizer = create_factory(config | arguments, code_directory)(groups)
        require_type(optimizer, Optimizer, "a torch.optim.Optimizer")
    return optimizer


def create_scheduler(
    plan: TrainingPlan,
    settings: TrainSettings,
    optimizer: Optimizer,
    step_count: int,
    code_directory: Path,
) -> LRScheduler:
    """Return `train.scheduler` for `step_count` steps of `optimizer`."""
    config = _DEFAULT_SCHEDULER if settings.scheduler == "auto" else settings.scheduler
    # A number in `max_lr` is already the plan's rate, from which each group's is derived.
    group_lrs = [group["lr"] for group in optimizer.param_groups]
    if isinstance(config.get("max_lr"), int | float):
        config = config | {"max_lr": group_lrs}
    with report_errors("train.scheduler", config):
        factory = create_factory(
            config,
            code_directory,
            max_lr=group_lrs,
            warmup_fraction=plan.warmup_fraction,
            **dict.fromkeys(_STEP_COUNT_ARGUMENTS, step_count),
        )
        scheduler = factory(optimizer)
        require_type(scheduler, LRScheduler, "a torch.optim.lr_scheduler.LRScheduler")
    return scheduler


class LinearWarmupDecay(LambdaLR):
    """A linear warmup over `warmup_fraction` of the steps, then a linear decay to zero."""

    def __init__(self, optimizer: Optimizer, total_steps: int, warmup_fraction: float) -> None:
        warmup_steps = warmup_fraction * total_steps + 1
        decay_steps = max(1, total_steps - warmup_steps + 1)
        super().__init__(
            optimizer,
            lambda step: min((step + 1) / warmup_steps, (total_steps - step) / decay_steps),
        )


def _group_for_muon(
    network: nn.Module, plan: TrainingPlan, weight_decay: float | None
) -> list[ParameterGroup]:
    """Return the groups of fastnet's filters, head and biases. Filters have a fixed norm.

    An explicit `weight_decay` shrinks the head as AdamW would, by `lr * weight_decay` per step.
    """
    _, batch_size, lr = plan.schedule
    summed_lr = lr * batch_size  # SGD updates sum over a batch; orthogonalized ones do not
    head_lr = 3.75 * summed_lr
    head_decay, bias_decay = 3e-6, 4e-5
    if weight_decay is not None:
        head_decay, bias_decay = weight_decay * (1 - _MUON_MOMENTUM) / (3.75 * batch_size), 0
    return [
        _group_by_ndim(network, 4, lr=lr, momentum=0.8),
        _group_by_ndim(network, 2, lr=head_lr, weight_decay=head_decay),
        _group_by_ndim(network, 1, lr=0.3 * summed_lr, weight_decay=bias_decay),
    ]


def _group_by_ndim(module: nn.Module, ndim: int, **options: float) -> ParameterGroup:
    """Return a group of the trainable parameters with `ndim` dimensions."""
    parameters = [p for p in module.parameters() if p.requires_grad and p.ndim == ndim]
    return {"params": parameters, **options}


def _group_by_decay(module: nn.Module, lr: float) -> list[ParameterGroup]:
    """Return a group of trainable matrices and filters, and one of vectors without decay."""
    parameters = [p for p in module.parameters() if p.requires_grad]
    return [
        {"params": [p for p in parameters if p.ndim > 1], "lr": lr},
        {"params": [p for p in parameters if p.ndim <= 1], "lr": lr, "weight_decay": 0.0},
    ]


class Muon(Optimizer):
    """Nesterov momentum with orthogonalized updates for filters (Jordan et al., 2024).

    A filter and its flipped copy share one update, so fastnet's layers remain plain convolutions.
    PyTorch's Muon accepts only matrices, and uses bfloat16, which most CPUs emulate slowly.
    """

    def __init__(self, groups: list[ParameterGroup], lr: float = 0.1) -> None:
        super().__init__(groups, {"lr": lr, "momentum": _MUON_MOMENTUM, "weight_decay": 0.0})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """Update every parameter, and return the loss that `closure` computes."""
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for weight in group["params"]:
                gradient = weight.grad.add(weight, alpha=group["weight_decay"])
                velocity = self.state[weight].setdefault("velocity", torch.zeros_like(weight))
                velocity.mul_(group["momentum"]).add_(gradient)
                update = gradient.add_(velocity, alpha=group["momentum"])
                if weight.ndim == 4:
                    # Batch norm cancels any scale, so a fixed norm fixes the effective rate.
                    weight.mul_(len(weight) ** 0.5 / weight.norm())
                    original, flipped = update.chunk(2)
                    shared = _orthogonalize_filters(original + flip_filters(flipped))
                    update = append_flipped_filters(shared)
                weight.sub_(update, alpha=group["lr"])
        return loss


def _orthogonalize_filters(filters: Tensor) -> Tensor:
    """Return `filters` with all singular values near 1, by three Newton-Schulz iterations."""
    channels_last = filters.permute(0, 2, 3, 1)
    matrix = channels_last.flatten(1) / (filters.norm() + 1e-7)
    for _ in range(3):
        gram = matrix @ matrix.T
        polynomial = torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        matrix = torch.addmm(matrix, polynomial, matrix, beta=3.4445)
    return matrix.view(channels_last.shape).permute(0, 3, 1, 2)
