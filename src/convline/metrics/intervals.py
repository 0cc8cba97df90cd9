"""95% confidence intervals that stay valid for grouped images, such as patients or videos."""

import math
from typing import NamedTuple, Self

import numpy as np

from convline.typing import BoolArray, FloatArray, IntArray

Z_95 = 1.959964
# The strength of the small-sample margin: the lowest that gives 93% coverage in simulations.
_MARGIN_GROUP_COUNT = 5


class Proportion(NamedTuple):
    """A count of successes out of a total, with the 95% interval of their ratio."""

    successes: int
    total: int
    low: float
    high: float

    @classmethod
    def from_outcomes(cls, is_success: BoolArray, groups: IntArray) -> Self:
        return cls(
            int(is_success.sum()), len(is_success), *compute_wilson_interval(is_success, groups)
        )

    @property
    def value(self) -> float:
        return self.successes / max(1, self.total)

    def __str__(self) -> str:
        counts = f"{self.successes:,} of {self.total:,}"
        interval = f"95% interval {self.low:.1%} to {self.high:.1%}"
        return f"{counts} ({self.value:.1%}, {interval})" if self.total else counts


def _compute_effective_sample_size(
    values: FloatArray | BoolArray, groups: IntArray, weights: FloatArray | None
) -> float:
    """Return the number of independent images whose mean is as precise as that of `values`.

    For ten frames of one video it is between one and ten. Only groups with a value other than the
    mode, such as an error, show which. While those are few, each group counts as about one image.
    """
    weights = np.full(len(values), 1 / len(values)) if weights is None else weights / weights.sum()
    group_indices = np.unique(groups, return_inverse=True)[1]
    # Variances are those of the mean, for values with a variance of 1.
    min_variance = (weights**2).sum()  # if all images are independent
    max_variance = (np.bincount(group_indices, weights) ** 2).sum()  # if identical in each group
    unique_values, counts = np.unique(values, return_counts=True)
    informative_count = len(np.unique(group_indices[values != unique_values[counts.argmax()]]))
    if not informative_count:
        return float(1 / max_variance)
    deviations = values - weights @ values
    group_deviations = np.bincount(group_indices, weights * deviations)
    variance = max((group_deviations**2).sum() / (weights @ deviations**2), min_variance)
    # What groups add to the variance is itself an estimate, so it gets a margin, like Student's t.
    shrinkage = (_MARGIN_GROUP_COUNT / (_MARGIN_GROUP_COUNT + informative_count - 1)) ** 2
    margin = (variance - min_variance) * _MARGIN_GROUP_COUNT / informative_count
    margin += (max_variance - variance) * shrinkage
    return float(1 / max(variance, min(max_variance, variance + margin)))


def compute_wilson_interval(
    values: FloatArray | BoolArray, groups: IntArray, weights: FloatArray | None = None
) -> tuple[float, float]:
    """Return the 95% Wilson interval of the mean of `values` in [0, 1]."""
    if not len(values):
        return 0.0, 1.0
    mean = min(1.0, float(np.average(values, weights=weights)))
    correction = Z_95**2 / _compute_effective_sample_size(values, groups, weights)
    center = mean + correction / 2
    radius = math.sqrt(mean * (1 - mean) * correction + correction**2 / 4)
    scale = 1 + correction
    return max(0.0, (center - radius) / scale), min(1.0, (center + radius) / scale)


def compute_paired_interval(
    differences: FloatArray, groups: IntArray, weights: FloatArray | None = None
) -> tuple[float, float]:
    """Return the 95% interval of the mean of paired `differences`, each 1, 0 or -1."""
    count = _compute_effective_sample_size(differences, groups, weights)
    fractions = (np.average(differences == sign, weights=weights) for sign in (1, -1))
    # A pseudo-count for each sign keeps the coverage when few pairs differ (Bonett and Price).
    gains, losses = ((float(fraction) * count + 1) / (count + 2) for fraction in fractions)
    radius = Z_95 * math.sqrt((gains + losses - (gains - losses) ** 2) / (count + 2))
    return max(-1.0, gains - losses - radius), min(1.0, gains - losses + radius)
