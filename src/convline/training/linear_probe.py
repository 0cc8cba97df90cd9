"""A linear probe on frozen features, fitted in closed form by ridge regression.

It was as accurate as cross-entropy, and ranked rare defects better. One matrix inverse also gives
the exact out-of-fold predictions (An, Liu and Venkatesh, 2007).
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from convline.data.dataset import Dataset
from convline.data.splits import OutOfFoldLogits, assign_folds
from convline.metrics.calibration import compute_calibrated_losses
from convline.models.classifier import LinearHead
from convline.models.forward import run_on_features
from convline.storage.arrays import IndexedArray
from convline.tasks import Task
from convline.training.plan import LABEL_SMOOTHING, MAX_PROBE_ROWS
from convline.typing import FloatArray, IntArray

_PENALTIES = (1, 0.3, 0.1)  # for features of unit norm
_FOLD_COUNT = 10
_MIN_KNOWN_FRACTION_TO_SHARE = 0.7  # of the rows, for a class to use the shared inverse
_DEFAULT_LOGIT_SCALE = 8  # the typical inverse temperature of a regression on zeros and ones


class LinearProbeResult(NamedTuple):
    """The out-of-fold results of a linear probe, with one row for each image."""

    folds: IntArray
    logits: FloatArray
    losses: FloatArray  # calibrated


def sample_class_balanced(dataset: Dataset, indices: IntArray, max_count: int) -> IntArray:
    """Return up to `max_count` of `indices`, sorted, with about equally many of each class."""
    weights = dataset.task.compute_balancing_weights(dataset.targets[indices]).max(axis=1)
    # Images are ordered by content hash, so an index serves as a random number.
    order = np.argsort((indices + 1) / weights.clip(min=1e-9), kind="stable")
    return np.sort(indices[order[:max_count]])


def fit_head(
    head: LinearHead, features: IndexedArray, dataset: Dataset, train_indices: IntArray
) -> OutOfFoldLogits:
    """Fit `head` as a linear probe, and return out-of-fold logits for all of `train_indices`.

    Past `MAX_PROBE_ROWS`, it is fitted to a class-balanced sample, and the rest form one more fold.
    """
    sample = sample_class_balanced(dataset, train_indices, MAX_PROBE_ROWS)
    probe = fit_linear_probe(head, features, dataset, sample)
    is_sampled = np.isin(train_indices, sample)
    logits = run_on_features(head, features, train_indices)
    logits[is_sampled] = probe.logits
    folds = np.full(len(train_indices), probe.folds.max() + 1)
    folds[is_sampled] = probe.folds
    return OutOfFoldLogits.from_single_model(train_indices, logits, folds)


@torch.no_grad()
def fit_linear_probe(
    head: LinearHead, features: IndexedArray, dataset: Dataset, indices: IntArray
) -> LinearProbeResult:
    """Set all parameters of `head` from the `features` of `indices` and of their flipped views.

    Every image is used, with as many views as fit into `MAX_PROBE_ROWS`. The ridge penalty is
    chosen by the out-of-fold squared error.
    """
    task = dataset.task
    targets = dataset.targets[indices]
    folds = assign_folds(dataset, indices, _FOLD_COUNT)
    view_count = np.clip(MAX_PROBE_ROWS // len(indices), 1, features.view_count)
    # Each row is one view of the image at one position in `indices`.
    views, positions = np.divmod(np.arange(view_count * len(indices)), len(indices))
    inputs = torch.from_numpy(features[indices[positions] + views * len(dataset)]).float()
    # The square root is halfway between weighting images and classes equally. Both extremes were
    # worse on rare classes.
    weights = (
        torch.tensor(task.compute_balancing_weights(targets).mean(axis=1)).float().sqrt() + 1e-3
    )
    weights = weights[torch.from_numpy(positions)] / weights.mean()
    head.fit_scaler(inputs, weights)
    inputs = (inputs - head.mean) * head.scale
    kernel = inputs @ inputs.T
    responses = torch.tensor(task.compute_soft_targets(targets, 0)[positions]).float()
    known_weights = (weights @ (~responses.isnan()).float()).clamp(min=1e-9)
    responses -= (weights @ responses.nan_to_num()) / known_weights

    def compute_error(solution: tuple[Tensor, Tensor]) -> float:
        return (weights @ (responses - solution[1]).nan_to_num().square().sum(dim=1)).item()

    solutions = (
        solve_ridge(kernel + torch.diag(penalty / weights), responses, folds[positions])
        for penalty in _PENALTIES
    )
    coefficients, predictions = min(solutions, key=compute_error)
    predictions = predictions[: len(indices)]  # of the unflipped view
    scale, bias = _fit_scale_and_bias(task, predictions, targets)
    head.linear.weight.copy_(scale * coefficients.T @ inputs)
    head.linear.bias.copy_(bias)
    logits = (scale * predictions + bias).numpy()
    return LinearProbeResult(folds, logits, compute_calibrated_losses(task, logits, targets))


def solve_ridge(kernel: Tensor, responses: Tensor, folds: IntArray) -> tuple[Tensor, Tensor]:
    """Return the dual coefficients and the out-of-fold predictions, both `[rows, classes]`.

    `kernel` `[rows, rows]` includes the penalty. Each class omits the rows where `responses` is
    NaN. All classes share one inverse, except those that omit so many rows that inverting the
    remainder is cheaper.
    """

    def invert_kernel(rows: Tensor) -> Tensor:
        return torch.cholesky_inverse(torch.linalg.cholesky(kernel[rows][:, rows]))

    coefficients, predictions = torch.zeros_like(responses), torch.zeros_like(responses)
    masks, mask_indices = np.unique(~responses.isnan().numpy(), axis=1, return_inverse=True)
    shared_rows = torch.from_numpy(np.flatnonzero(masks.any(axis=1)))
    get_shared_inverse = cache(lambda: invert_kernel(shared_rows))
    for mask_index, is_known in enumerate(masks.T):
        if is_known.sum() >= _MIN_KNOWN_FRACTION_TO_SHARE * len(shared_rows):
            rows, inverse = shared_rows, get_shared_inverse()
        else:
            rows = torch.from_numpy(np.flatnonzero(is_known))
            inverse = invert_kernel(rows)
        columns = torch.from_numpy(np.flatnonzero(mask_indices == mask_index))
        cells = (rows[:, None], columns)
        coefficients[cells], predictions[cells] = _solve_with_inverse(
            inverse, responses[cells], torch.from_numpy(folds)[rows]
        )
    return coefficients, predictions


def _solve_with_inverse(inverse: Tensor, responses: Tensor, folds: Tensor) -> tuple[Tensor, Tensor]:
    """Return the results of `solve_ridge` for classes whose `responses` are NaN in the same rows.

    The inverse of the kernel without those rows is the Schur complement
    `inverse - factor.T @ factor`, of which only the diagonal block of each fold is computed.
    """
    is_unknown = responses[:, 0].isnan()
    unknown_rows = inverse[is_unknown]
    cholesky = torch.linalg.cholesky(unknown_rows[:, is_unknown])
    factor = torch.linalg.solve_triangular(cholesky, unknown_rows, upper=False)
    values = responses.nan_to_num()
    solution = inverse @ values - factor.T @ (factor @ values)
    solution[is_unknown] = 0
    for fold in folds.unique():
        rows = torch.nonzero((folds == fold) & ~is_unknown)[:, 0]
        block = inverse[rows[:, None], rows] - factor[:, rows].T @ factor[:, rows]
        # Subtracting the out-of-fold residuals turns the responses into predictions.
        values[rows] -= torch.linalg.solve(block, solution[rows])
    return solution, values


@torch.enable_grad()
def _fit_scale_and_bias(
    task: Task, predictions: Tensor, targets: IntArray
) -> tuple[Tensor, Tensor]:
    """Return the scale `[1]` and the bias `[classes]` that map ridge `predictions` to logits.

    They minimize the training loss, so that fine-tuning starts near its optimum. A penalty shrinks
    them towards their defaults when there are few images.
    """
    log_scale = torch.zeros(1, requires_grad=True)
    bias = torch.zeros(predictions.shape[1], requires_grad=True)
    class_prior = torch.tensor(task.compute_class_prior(targets)).float()
    optimizer = torch.optim.LBFGS([log_scale, bias], max_iter=15, line_search_fn="strong_wolfe")

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        logits = _DEFAULT_LOGIT_SCALE * log_scale.exp() * predictions + bias
        loss = task.compute_loss(logits, torch.from_numpy(targets), class_prior, LABEL_SMOOTHING)
        penalty = log_scale.square().sum() + bias.var(correction=0) * len(bias) / 4
        loss = loss + penalty / len(targets)
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    return _DEFAULT_LOGIT_SCALE * log_scale.detach().exp(), bias.detach()
