"""Cross-validation, the linear probe and model selection."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Ridge

from convline.data.dataset import Dataset
from convline.data.manifest import TEST, TRAIN, VAL
from convline.data.splits import OutOfFoldLogits, assign_folds, resolve_fold_count
from convline.images import InputSpec
from convline.metrics.scores import compute_accuracies
from convline.models.classifier import LinearHead
from convline.project import artifacts
from convline.storage.arrays import ConcatenatedArray, IndexedArray
from convline.tasks import SingleLabelTask
from convline.training.linear_probe import fit_head, fit_linear_probe, solve_ridge
from convline.training.model_selection import Margin, has_improved_loss, select_model


def make_dataset(targets, groups=None):
    """Return a single-label data set with five of every seven groups in the training split."""
    groups = np.arange(len(targets)) if groups is None else groups
    return Dataset(
        task=SingleLabelTask([str(index) for index in range(targets.max() + 1)]),
        input_spec=InputSpec((8, 8)),
        is_tiny_and_grey=False,
        digests=np.arange(len(targets)).astype("S32"),
        targets=targets,
        splits=np.array([TRAIN] * 5 + [VAL, TEST])[groups % 7],
        groups=groups,
    )


@pytest.mark.parametrize(
    ("class_sizes", "group_size", "expected"),
    [
        ([350, 50], 1, 5),
        ([700] * 5, 1, None),
        ([3000, 60], 1, 3),
        ([1500, 1500], 30, 3),
        ([30] * 81, 1, None),
        ([50_000, 60], 1, None),
    ],
)
def test_auto_uses_folds_for_small_validation_split(class_sizes, group_size, expected):
    targets = np.repeat(range(len(class_sizes)), class_sizes)
    dataset = make_dataset(targets, np.arange(len(targets)) // group_size)
    assert resolve_fold_count(dataset, "auto") == expected
    assert resolve_fold_count(dataset, None) is None
    assert resolve_fold_count(dataset, 4) == 4


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(1, 4)), min_size=5, max_size=60))
def test_folds_are_grouped_and_stratified(groups):
    labels, sizes = np.array(groups).T
    dataset = make_dataset(labels.repeat(sizes), np.arange(len(groups)).repeat(sizes))
    folds = assign_folds(dataset, np.arange(len(dataset)), 5)
    group_folds = folds[np.cumsum(sizes) - 1]
    assert np.array_equal(folds, group_folds.repeat(sizes))
    for label in set(labels):
        assert np.ptp(np.bincount(group_folds[labels == label], minlength=5)) <= 1


@given(st.integers(0, 999))
def test_ridge_out_of_fold_predictions_match_refitting(seed):
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(30, 6))
    weights = rng.uniform(0.5, 2, 30)
    responses = rng.integers(0, 2, (30, 4)).astype(float)
    responses[rng.random((30, 4)) < [0, 0.05, 0.2, 0.5]] = np.nan
    responses[0] = np.nan
    folds = np.arange(30) % 3
    kernel = features @ features.T + np.diag(0.3 / weights)
    coefficients, predictions = solve_ridge(torch.tensor(kernel), torch.tensor(responses), folds)
    for label, fold in np.ndindex(4, 3):
        is_known = ~np.isnan(responses[:, label])
        is_train, is_val = is_known & (folds != fold), is_known & (folds == fold)
        ridge = Ridge(0.3, fit_intercept=False)
        ridge.fit(features[is_train], responses[is_train, label], weights[is_train])
        assert predictions[is_val, label].numpy() == pytest.approx(features[is_val] @ ridge.coef_)
        ridge.fit(features[is_known], responses[is_known, label], weights[is_known])
        assert coefficients[:, label].numpy() @ features == pytest.approx(ridge.coef_)


def test_ridge_inverts_kernel_once_with_few_unknown_cells(monkeypatch):
    inverse_spy = Mock(wraps=torch.cholesky_inverse)
    monkeypatch.setattr(torch, "cholesky_inverse", inverse_spy)
    responses = torch.ones(100, 40).fill_diagonal_(torch.nan)
    solve_ridge(torch.eye(100), responses, np.arange(100) % 10)
    assert inverse_spy.call_count == 1


def test_linear_probe_learns_rare_class_and_scores_chance_on_noise():
    rng = np.random.default_rng(0)
    targets = (rng.random(4400) < 0.06).astype(int)
    noise = rng.normal(size=(4400, 300)).astype(np.float32)
    dataset = make_dataset(targets)

    def compute_balanced_accuracies(features):
        """Fit to 400 images. Return their out-of-fold score, and the score on the rest."""
        head = LinearHead(300, 300, 2)
        indexed_features = IndexedArray(features, np.arange(4400))
        probe = fit_linear_probe(head, indexed_features, dataset, np.arange(400))
        test_logits = head(torch.from_numpy(features[400:])).detach().numpy()
        return [
            compute_accuracies(dataset.task, logits.argmax(axis=1), expected)[1]
            for logits, expected in ((probe.logits, targets[:400]), (test_logits, targets[400:]))
        ]

    assert compute_balanced_accuracies(noise) == pytest.approx([0.5, 0.5], abs=0.12)
    signal = (0.35 * targets[:, None]).astype(np.float32)
    assert min(compute_balanced_accuracies(noise + signal)) > 0.9


def test_linear_probe_drops_views_before_images(monkeypatch):
    requested_indices = set()
    read_rows = ConcatenatedArray.__getitem__

    def record_indices(array, indices):
        requested_indices.update(indices.tolist())
        return read_rows(array, indices)

    monkeypatch.setattr(ConcatenatedArray, "__getitem__", record_indices)
    indices = np.arange(990)
    view = IndexedArray(np.random.default_rng(0).normal(size=(990, 8)).astype(np.float32), indices)
    features = ConcatenatedArray.from_parts([view] * 4, np.arange(4).repeat(990))
    result = fit_head(LinearHead(8, 8, 2), features, make_dataset(indices % 2), indices)
    assert requested_indices == set(range(3 * 990))
    assert len(set(result.folds)) == 10  # images that were left out would form an eleventh


def test_model_selection_rarely_prefers_equal_model_on_few_groups():
    rng = np.random.default_rng(0)
    groups = np.arange(300) // 15
    margin = Margin(fraction=0.1, standard_errors=1.5)

    def sample_losses():
        return rng.exponential(0.2, 20)[groups] * rng.uniform(0.5, 1.5, 300)

    wins = [has_improved_loss(sample_losses(), sample_losses(), groups, margin) for _ in range(500)]
    assert np.mean(wins) < 0.1
    losses = sample_losses()
    mask = np.ones(300, bool)
    assert select_model([losses, losses, losses / 2], margin, groups, mask) == 2
    assert select_model([losses, losses], Margin(0, 0), groups, mask) == 0


def test_folds_cover_train_and_val_but_not_test(
    train_project, shapes_directory, backbone_overrides
):
    project = train_project(
        shapes_directory, "evaluate.folds=4", last_stage="train", base_overrides=backbone_overrides
    )
    dataset = artifacts.DATASET.load(project, Dataset)
    holdout = artifacts.HOLDOUT_LOGITS.load(project, OutOfFoldLogits)
    assert sorted(holdout.indices) == sorted(dataset.get_indices(TRAIN, VAL))
    assert len(holdout.candidate_by_fold) == 4
    assert (holdout.logits.argmax(axis=1) == dataset.targets[holdout.indices]).mean() > 0.8
