"""Calibrating probabilities by temperature scaling, with an optional bias for each class."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from convline.tasks import Task
from convline.typing import FloatArray, IntArray

_MIN_TEMPERATURE, _MAX_TEMPERATURE = 0.1, 10.0
_MAX_LOGIT_COUNT = 1_000_000  # far more than so few parameters need


class Calibration(NamedTuple):
    """The parameters of `logits / temperature + logit_bias`."""

    temperature: float
    logit_bias: list[float] | None

    def compute_probabilities(self, task: Task, logits: FloatArray) -> FloatArray:
        """Return calibrated probabilities, as the exported model computes them."""
        logit_bias = np.array(self.logit_bias or 0, logits.dtype)
        return task.compute_probabilities(logits / self.temperature + logit_bias)


def fit_calibration(
    task: Task,
    logits: FloatArray,
    targets: IntArray,
    class_prior: FloatArray,
    class_mix: str | Mapping[str, float],
) -> Calibration:
    """Fit a calibration to held-out `logits` `[image_count, class_count]`.

    `class_prior` is that of the data. `class_mix` is `evaluate.class_mix`, the prior to calibrate
    for: "equal", "data", or fractions by class name.
    """
    if class_mix == "equal":
        return Calibration(fit_temperature(task, logits, targets, balanced=True), None)
    temperature, biases = _fit_temperature_and_biases(task, logits, targets)
    if not isinstance(class_mix, str):
        class_prior = task.override_class_prior(class_prior, class_mix)
    logit_bias = biases + task.compute_logit_bias(class_prior)
    return Calibration(round(temperature, 4), logit_bias.round(4).tolist())


def fit_temperature(
    task: Task, logits: FloatArray, targets: IntArray, balanced: bool = False
) -> float:
    """Return the temperature with the lowest log loss (Guo et al., 2017).

    If `balanced`, all classes have the same weight.
    """
    logits, targets, soft_targets = _sample_calibration_data(task, logits, targets)
    weighted_logits = logits * task.compute_balancing_weights(targets) if balanced else logits
    low, high = _MIN_TEMPERATURE, _MAX_TEMPERATURE
    for _ in range(20):  # bisection: the loss is convex in 1 / temperature
        middle = math.sqrt(low * high)
        residuals = task.compute_probabilities(logits / middle) - soft_targets
        is_overconfident = np.nansum(residuals * weighted_logits) > 0
        low, high = (middle, high) if is_overconfident else (low, middle)
    return round(math.sqrt(low * high), 4)


def compute_calibrated_losses(task: Task, logits: FloatArray, targets: IntArray) -> FloatArray:
    """Return each image's class-balanced log loss after temperature scaling.

    Model selection minimizes their mean.
    """
    temperature = fit_temperature(task, logits, targets, balanced=True)
    losses = task.compute_log_losses(logits / temperature, targets)
    return (losses * task.compute_balancing_weights(targets)).mean(axis=1)


def _sample_calibration_data(
    task: Task, logits: FloatArray, targets: IntArray
) -> tuple[FloatArray, IntArray, FloatArray]:
    """Return the float64 logits, targets and smoothed targets of evenly spaced images.

    After n correct predictions, the probability of an error is 1 / (n + 2), not zero. Smoothing by
    that, as in Platt scaling, keeps a small or error-free validation set from forcing certainty.
    """
    stride = math.ceil(logits.size / _MAX_LOGIT_COUNT)
    targets = targets[::stride]
    soft_targets = task.compute_soft_targets(targets, smoothing=1 / (len(targets) + 2))
    return logits[::stride].astype(np.float64), targets, soft_targets


def _fit_temperature_and_biases(
    task: Task, logits: FloatArray, targets: IntArray
) -> tuple[float, FloatArray]:
    """Fit bias-corrected temperature scaling (Alexandari et al., 2020), with an L2 penalty.

    The biases are relative to those of the class prior. Training removes the prior from the logits
    only roughly, and least for a rare class, so the penalty is weaker the further a class's
    frequency is from uniform.
    """
    from scipy.optimize import minimize  # slow to import, and later stages need only the result

    logits, targets, soft_targets = _sample_calibration_data(task, logits, targets)
    class_prior = task.compute_class_prior(targets).clip(min=0.5 / len(targets))
    prior_bias = task.compute_logit_bias(class_prior)
    uniform_bias = task.compute_logit_bias(task.compute_probabilities(np.zeros_like(logits[:1]))[0])
    bias_std = 0.2 + 0.4 * np.abs(prior_bias - uniform_bias)
    smoothing = np.nan_to_num(task.compute_soft_targets(targets, smoothing=0) - soft_targets)

    def compute_loss_and_gradient(parameters: FloatArray) -> tuple[float, FloatArray]:
        scale, biases = parameters[0], parameters[1:]
        calibrated = scale * logits + prior_bias + biases
        loss = task.compute_log_losses(calibrated, targets).sum() + (smoothing * calibrated).sum()
        residuals = np.nan_to_num(task.compute_probabilities(calibrated) - soft_targets)
        bias_gradient = residuals.sum(axis=0) + biases / bias_std**2
        gradient = np.append((residuals * logits).sum(), bias_gradient)
        return loss + ((biases / bias_std) ** 2).sum() / 2, gradient

    optimum = minimize(
        compute_loss_and_gradient,
        np.append(1, np.zeros(len(prior_bias))),
        jac=True,
        method="L-BFGS-B",
        bounds=[(1 / _MAX_TEMPERATURE, 1 / _MIN_TEMPERATURE), *[(None, None)] * len(prior_bias)],
    ).x
    return float(1 / optimum[0]), optimum[1:]
