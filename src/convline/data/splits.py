"""Assigning images to splits and to cross-validation folds, and storing out-of-fold logits.

A split follows from a hash of content, so it is stable when other images are added or renamed.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

import numpy as np

from convline.data.dataset import Dataset
from convline.data.manifest import ADDED, TEST, TRAIN, VAL, ImageRecord
from convline.data.settings import DEFAULT_HOLDOUT_FRACTION, SplitShares
from convline.storage.files import hash_bytes
from convline.tasks import Task
from convline.typing import BoolArray, FloatArray, IntArray

# By default, a validation split with fewer groups than these is replaced by cross-validation.
_MIN_VAL_GROUPS = 150  # the 95% interval is then about ten points wide
_MIN_VAL_GROUPS_PER_CLASS = 20
_MAX_CLASSES_FOR_RARITY_CHECK = 20  # with more, a rare class is only part of a long tail
MAX_SMALL_DATASET_SIZE = 1000  # images, on which five folds take seconds
_MAX_AUTO_CROSS_VALIDATION_SIZE = 10_000
# A held-out split that lacks more classes than both of these is filled for the most frequent only.
_MAX_MISSING_CLASSES = 100
_MAX_MISSING_CLASSES_PER_GROUP = 0.05
_LONG_TAIL_MOVES_PER_GROUP = 0.01


def compute_group_hashes(records: Sequence[ImageRecord], groups: IntArray, seed: int) -> FloatArray:
    """Return a hash in [0, 1) for each group, indexed by group ID.

    `groups` has an ID below `len(records)` for each record. A hash depends only on `seed` and on
    the lowest group name in the group or, if there is none, on the lowest digest.
    """
    group_keys: dict[int, str] = {}
    for record, group in zip(records, groups.tolist(), strict=True):
        if record.split != ADDED:  # an added image must not change the split of any other
            key = f"\0{record.group}" if record.group else record.digest  # names sort first
            group_keys[group] = min(key, group_keys.get(group, key))
    hashes = np.zeros(len(records))
    for group, key in group_keys.items():
        hashes[group] = int(hash_bytes(f"{seed} {key!a}".encode())[:13], 16) / 16**13
    return hashes


def is_in_test_range(hashes: FloatArray, fractions: SplitShares) -> BoolArray:
    """Return whether each hash is in the range of the test split."""
    start = DEFAULT_HOLDOUT_FRACTION
    return (hashes >= start) & (hashes < start + fractions.test)


def assign_splits(
    task: Task,
    targets: IntArray,
    source_splits: IntArray,
    groups: IntArray,
    group_hashes: FloatArray,
    fractions: SplitShares,
) -> IntArray:
    """Return the split of each image, taking those that `source_splits` lacks from training.

    Each split has a fixed range of hashes, whatever the size or origin of the other. The test
    range grows upwards and the validation range down from 1, so both grow only into training.
    """
    hashes = group_hashes[groups]
    is_in_range = {
        TEST: is_in_test_range(hashes, fractions),
        VAL: (hashes < min(fractions.val, DEFAULT_HOLDOUT_FRACTION))
        | (hashes >= 1 - (fractions.val - DEFAULT_HOLDOUT_FRACTION)),
    }
    new_splits = [split for split in is_in_range if not (source_splits == split).any()]
    is_movable = source_splits == TRAIN
    splits = source_splits.copy()
    for split in new_splits:
        splits[is_movable & is_in_range[split]] = split
    splits[is_movable] = _fill_empty_splits(
        task,
        targets[is_movable],
        groups[is_movable],
        hashes[is_movable],
        splits[is_movable],
        splits_by_priority=[TRAIN, *new_splits],
    )
    return splits


def _fill_empty_splits(
    task: Task,
    targets: IntArray,
    groups: IntArray,
    hashes: FloatArray,
    splits: IntArray,
    splits_by_priority: list[int],
) -> IntArray:
    """Move whole groups until each class is in every split, and return the updated `splits`.

    A move may remove a class from a split only to fill a split of higher priority. A long tail
    of rare classes is left out of the held-out splits, since it would take most of training.
    """
    # One (image, class) pair for each class that an image has.
    image_indices, class_indices = (
        np.nonzero(targets == 1) if task.is_multi_label else (np.arange(len(targets)), targets)
    )
    counts = np.zeros((class_indices.max(initial=0) + 1, 3), int)
    np.add.at(counts, (class_indices, splits[image_indices]), 1)
    totals = counts.sum(axis=1)
    group_count = len(np.unique(groups))
    max_missing_count = max(_MAX_MISSING_CLASSES, _MAX_MISSING_CLASSES_PER_GROUP * group_count)
    for rank, split in enumerate(splits_by_priority):
        missing_classes = np.flatnonzero((counts[:, split] == 0) & (totals > 0))
        if split != TRAIN and (totals[missing_classes] > 1).sum() > max_missing_count:
            most_frequent_first = np.argsort(-totals[missing_classes], kind="stable")
            move_count = math.ceil(_LONG_TAIL_MOVES_PER_GROUP * group_count)
            missing_classes = missing_classes[most_frequent_first[:move_count]]
        for class_index in missing_classes:
            candidates = image_indices[class_indices == class_index]
            donor_counts = counts[class_index, splits[candidates]]
            for image_index in candidates[np.lexsort([hashes[candidates], -donor_counts])]:
                if counts[class_index, split]:
                    break
                donor_split = splits[image_index]
                is_member = groups == groups[image_index]
                moved = np.bincount(class_indices[is_member[image_indices]], minlength=len(counts))
                empties_class = ((moved > 0) & (moved == counts[:, donor_split])).any()
                if not empties_class or splits_by_priority.index(donor_split) > rank:
                    splits[is_member] = split
                    counts[:, donor_split] -= moved
                    counts[:, split] += moved
    return splits


def resolve_fold_count(dataset: Dataset, requested: int | Literal["auto"] | None) -> int | None:
    """Return the number of cross-validation folds, or None to use the validation split.

    "auto" cross-validates where the validation split has too few groups, in all or of one class.
    """
    indices = dataset.get_indices(TRAIN, VAL)
    groups, first_members = np.unique(dataset.groups[indices], return_index=True)
    if requested == "auto":
        # Expected counts, so that the groups that happen to be in validation decide nothing.
        val_fraction = len(dataset.get_indices(VAL)) / len(indices)
        group_counts = dataset.task.count_by_class(dataset.targets[indices[first_members]])
        has_rare_class = (
            val_fraction * group_counts.min() < _MIN_VAL_GROUPS_PER_CLASS
            and len(dataset.classes) <= _MAX_CLASSES_FOR_RARITY_CHECK
        )
        is_val_too_small = has_rare_class or val_fraction * len(groups) < _MIN_VAL_GROUPS
        if not is_val_too_small or len(indices) > _MAX_AUTO_CROSS_VALIDATION_SIZE:
            return None
        requested = 5 if len(indices) <= MAX_SMALL_DATASET_SIZE else 3
    return requested and min(requested, len(groups))


def assign_folds(dataset: Dataset, indices: IntArray, fold_count: int) -> IntArray:
    """Return the fold of each image in `indices`, stratified by label and keeping groups whole.

    Groups are assigned round-robin, those with the rarest labels first.
    """
    targets = dataset.targets[indices]
    rarities = dataset.task.compute_balancing_weights(targets).max(axis=1)
    label_ids = np.unique(targets, axis=0, return_inverse=True)[1].ravel()
    _, groups, sizes = np.unique(dataset.groups[indices], return_inverse=True, return_counts=True)
    order = np.lexsort([-sizes[groups], label_ids, -rarities])
    group_ranks = np.unique(groups[order], return_index=True)[1].argsort().argsort()
    return group_ranks[groups] % fold_count


@dataclass(frozen=True)
class OutOfFoldLogits:
    """Logits for some images, each from a model that did not train on that image's fold.

    With a single validation split there is one fold and one candidate model.
    """

    indices: IntArray  # into the dataset
    folds: IntArray  # of each image, from 0
    candidates: FloatArray  # [candidate_count, image_count, class_count]; the selected one first
    candidate_by_fold: IntArray  # for each fold, the candidate that the other folds would select

    @classmethod
    def from_single_model(
        cls, indices: IntArray, logits: FloatArray, folds: IntArray | None = None
    ) -> Self:
        """Wrap the `logits` of a model that was not selected among candidates."""
        folds = np.zeros(len(indices), int) if folds is None else folds
        return cls(indices, folds, logits[None], np.zeros(folds.max() + 1, int))

    @property
    def logits(self) -> FloatArray:
        """The logits `[image_count, class_count]` of the selected candidate."""
        return self.candidates[0]

    @property
    def is_cross_validated(self) -> bool:
        return len(self.candidate_by_fold) > 1

    def get_nested_logits(self, fold: int) -> FloatArray:
        """Return the logits for all images of the candidate that is selected without `fold`."""
        return self.candidates[self.candidate_by_fold[fold]]

    def save(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        np.save(directory / "images.npy", self.indices)
        np.save(directory / "folds.npy", self.folds)
        np.save(directory / "candidates.npy", self.candidates)
        np.save(directory / "chosen_without.npy", self.candidate_by_fold)

    @classmethod
    def load(cls, directory: Path) -> Self:
        return cls(
            indices=np.load(directory / "images.npy"),
            folds=np.load(directory / "folds.npy"),
            candidates=np.load(directory / "candidates.npy"),
            candidate_by_fold=np.load(directory / "chosen_without.npy"),
        )
