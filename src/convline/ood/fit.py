"""Fit the out-of-distribution (OOD) detector, and calibrate its distance threshold."""

import math

import numpy as np
import torch
from PIL import Image

from convline.data.dataset import Dataset
from convline.data.manifest import TRAIN, VAL
from convline.data.splits import OutOfFoldLogits
from convline.images import Pixels, Size
from convline.models.classifier import Classifier
from convline.models.forward import use_exact_arithmetic
from convline.ood.detector import ClassifierWithFeatures, MahalanobisDetector
from convline.typing import BoolArray, FloatArray, IntArray

_SAMPLE_PIXEL_BUDGET = 400 * 224**2
_MIN_SAMPLE_SIZE, _MAX_SAMPLE_SIZE = 128, 800
_MAX_RANK = 64
_MAX_SIZE_FRACTION = 0.07  # the detector's size, as a fraction of the network's
_RESERVED_VECTOR_COUNT = 4  # for the detector's buffers other than `directions` and `parts`
_FOLD_COUNT = 5
_MAX_FALSE_ALARM_RATE = 0.025  # the final fit on all folds is tighter, which leaves about 2%


def fit_ood_detector(
    network: Classifier,
    dataset: Dataset,
    sample_indices: IntArray,
    features: FloatArray,
    holdout: OutOfFoldLogits,
) -> MahalanobisDetector:
    """Return a detector for `network`, whose squared distance exceeds 1 for an OOD image.

    `features` `[sample_size, width]` belong to `sample_indices`, from `sample_detector_images`.
    """
    with torch.no_grad(), use_exact_arithmetic(torch.device("cpu")):
        outliers = torch.from_numpy(_make_synthetic_outliers(network.preprocessing.size))
        outputs = list(map(ClassifierWithFeatures(network).forward_features, outliers.split(2)))
        widths = outputs[0].widths
        parameter_count = sum(parameter.numel() for parameter in network.parameters())
        max_vector_count = int(_MAX_SIZE_FRACTION * parameter_count / sum(widths))
        return fit_detector_to_features(
            features=torch.from_numpy(features),
            groups=dataset.groups[sample_indices],
            is_unseen=_get_unseen_mask(dataset, holdout)[sample_indices],
            outlier_features=torch.cat([batch.features for batch in outputs]),
            widths=widths,
            rank=min(_MAX_RANK, max_vector_count - len(widths) - _RESERVED_VECTOR_COUNT),
        )


def fit_detector_to_features(
    features: torch.Tensor,
    groups: IntArray,
    is_unseen: BoolArray,
    outlier_features: torch.Tensor,
    widths: list[int],
    rank: int,
) -> MahalanobisDetector:
    """Fit a detector to `features` `[image_count, width]`, scaled so that its threshold is 1.

    The threshold comes from out-of-fold distances, with folds by group, since a new image's group
    is not in the fit either. `is_unseen` marks the images that the network did not train on.
    """
    folds = np.unique(groups, return_inverse=True)[1] % _FOLD_COUNT
    squared_distances = np.empty(len(features))
    for fold in np.unique(folds):
        in_fold = torch.from_numpy(folds == fold)
        fold_detector = MahalanobisDetector.fit(features[~in_fold], widths, rank)
        squared_distances[folds == fold] = fold_detector(features[in_fold])[:, 0].numpy()
    distances = np.sqrt(squared_distances)
    # The network's training images may be closer than new ones, so they can only raise the result.
    conformal_threshold = max(
        _compute_conformal_quantile(distances, groups),
        _compute_conformal_quantile(distances[is_unseen], groups[is_unseen]),
    )
    # Allow for drift between capture sessions and for new kinds of defect, by a threshold of at
    # least a third of the way from the median distance to the outliers' lower quartile.
    detector = MahalanobisDetector.fit(features, widths, rank)
    outlier_distance = np.quantile(detector(outlier_features).sqrt().numpy(), 0.25)
    drift_threshold = (2 * np.median(distances) + outlier_distance) / 3
    detector.weights /= max(conformal_threshold, drift_threshold, 1e-3) ** 2
    return detector


def _compute_conformal_quantile(distances: FloatArray, groups: IntArray) -> float:
    """Return the distance that new images exceed at a rate of at most `_MAX_FALSE_ALARM_RATE`.

    The finite-sample correction counts groups, not images. With too few groups for that quantile,
    the result is the largest distance times the correction.
    """
    if not len(distances):
        return 0
    correction = 1 + 1 / len(np.unique(groups))
    rank = math.ceil(len(distances) * correction * (1 - _MAX_FALSE_ALARM_RATE))
    if rank > len(distances):
        return float(distances.max()) * correction
    return float(np.sort(distances)[rank - 1])


def sample_detector_images(dataset: Dataset, holdout: OutOfFoldLogits, size: Size) -> IntArray:
    """Return the indices of the training and validation images to fit the detector to.

    Images that the network did not train on come first, and rare classes are oversampled.
    """
    # Index order is content-hash order, which is effectively random.
    candidates = np.sort(dataset.get_indices(TRAIN, VAL))
    class_weights = dataset.task.compute_balancing_weights(dataset.targets[candidates]).max(axis=1)
    is_seen = ~_get_unseen_mask(dataset, holdout)[candidates]
    order = np.lexsort([np.arange(1, len(candidates) + 1) / np.sqrt(class_weights + 1e-9), is_seen])
    count = np.clip(_SAMPLE_PIXEL_BUDGET // math.prod(size), _MIN_SAMPLE_SIZE, _MAX_SAMPLE_SIZE)
    # Cross-validating the detector takes at least two groups.
    rows_of_two_groups = np.unique(dataset.groups[candidates], return_index=True)[1][:2]
    return candidates[np.union1d(order[:count], rows_of_two_groups)]


def _get_unseen_mask(dataset: Dataset, holdout: OutOfFoldLogits) -> BoolArray:
    """Return which images are in `holdout` and were not trained on: none after cross-validation."""
    return np.isin(np.arange(len(dataset)), holdout.indices) & (not holdout.is_cross_validated)


def _make_synthetic_outliers(size: Size) -> Pixels:
    """Return pixels `[16, *size, 3]`: solid colours, then noise from coarse to fine."""
    rng = np.random.default_rng(0)
    noise_grids = (
        rng.integers(0, 256, (side, side, 3), np.uint8)
        for side in (1, 1, 1, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128, 256)
    )
    return np.stack([np.asarray(Image.fromarray(grid).resize(size[::-1])) for grid in noise_grids])
