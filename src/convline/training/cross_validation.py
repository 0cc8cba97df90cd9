"""Cross-validation over the training and validation images, with nested model selection."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from convline.data.dataset import Dataset
from convline.data.manifest import TRAIN, VAL
from convline.data.splits import OutOfFoldLogits, assign_folds
from convline.metrics.calibration import compute_calibrated_losses
from convline.training.distributed import log_rank_zero
from convline.training.model_selection import Candidate, Margin, select_model
from convline.training.record import EpochMetrics
from convline.typing import BoolArray, FloatArray, IntArray

_NO_MARGIN = Margin(fraction=0, standard_errors=0)


@dataclass
class FitResult:
    """The outcome of one fit. A field is None if the step that produces it did not run."""

    train_logits: OutOfFoldLogits | None = None  # of the linear probe
    probe_logits: FloatArray | None = None  # of the linear probe, on the validation images
    trained_logits: FloatArray | None = None  # after gradient steps, unless the probe was kept
    best_epoch: EpochMetrics | None = None
    is_probe: bool = False  # whether model selection kept the linear probe


class Selection(NamedTuple):
    """A candidate, either after its gradient steps or as its linear probe alone."""

    candidate: Candidate
    probe_only: bool


def cross_validate(
    fit: Callable[[Candidate, IntArray, IntArray, bool], FitResult],
    candidates: list[Candidate],
    dataset: Dataset,
    fold_count: int,
) -> tuple[Selection, OutOfFoldLogits]:
    """Return the model with the lowest out-of-fold loss, and the out-of-fold logits.

    Model selection is repeated without each fold, to avoid selection bias in that fold's score.
    `fit` takes a candidate, training indices, validation indices and whether to log its epochs.
    """
    indices = np.sort(dataset.get_indices(TRAIN, VAL))
    folds = assign_folds(dataset, indices, fold_count)
    log_rank_zero(
        f"Cross-validating over {len(indices):,} training and validation images, "
        f"in {fold_count} folds."
    )
    logits: dict[Selection, FloatArray] = {}  # each [len(indices), class_count]

    def fit_folds(candidate: Candidate, log_first_fold: bool) -> None:
        for fold in range(fold_count):
            in_fold = folds == fold
            is_logged = log_first_fold and fold == 0
            result = fit(candidate, indices[~in_fold], indices[in_fold], is_logged)
            for probe_only, values in ((True, result.probe_logits), (False, result.trained_logits)):
                if values is not None:
                    zeros = np.zeros((len(indices), len(dataset.classes)), np.float32)
                    logits.setdefault(Selection(candidate, probe_only), zeros)[in_fold] = values

    def select_best(among: list[Candidate], mask: BoolArray) -> Selection:
        options = [option for option in logits if option.candidate in among]
        losses = [
            compute_calibrated_losses(dataset.task, logits[option], dataset.targets[indices])
            for option in options
        ]
        return options[select_model(losses, _NO_MARGIN, dataset.groups[indices], mask)]

    def select_without_fold(fold: int) -> Selection:
        # The family is selected first, so that variants of a losing family are never fitted.
        candidate = select_best(candidates, folds != fold).candidate
        if candidate.selector:
            is_included = ~np.isin(np.arange(len(dataset)), indices[folds == fold])
            candidate = candidate.selector.select_candidate(is_included)
        if not any(option.candidate is candidate for option in logits):
            fit_folds(candidate, log_first_fold=False)
        return select_best([candidate], folds != fold)

    for candidate in candidates:
        fit_folds(candidate, log_first_fold=True)
    best = select_best(candidates, np.ones(len(indices), bool))
    best_by_fold = [select_without_fold(fold) for fold in range(fold_count)]
    selections = list(dict.fromkeys([best, *best_by_fold]))
    return best, OutOfFoldLogits(
        indices,
        folds,
        np.stack([logits[selection] for selection in selections]),
        np.array([selections.index(selection) for selection in best_by_fold]),
    )
