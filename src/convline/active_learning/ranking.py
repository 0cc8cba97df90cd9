"""Ranking unlabelled images for labelling, by uncertainty and diversity.

The method is uncertainty herding (Bae, Oliveira and Sutherland, 2025). An image covers its
neighbours in embedding space, and each step selects the one that covers the most remaining
uncertainty.
"""

import heapq
from dataclasses import dataclass
from itertools import compress

import numpy as np

from convline.active_learning.scoring import BATCH_SIZE, PoolScorer, PoolScores, score_pool
from convline.console import pluralize
from convline.data.dataset import Dataset
from convline.data.image_cache import ImageCache
from convline.data.leakage.duplicates import find_near_duplicates
from convline.data.leakage.group_names import LabelledPaths, match_existing_groups
from convline.data.manifest import TRAIN, ImageRecord, Manifest
from convline.storage.arrays import IndexedArray, map_batches
from convline.storage.cache import DirectoryCache
from convline.storage.filesystem import UNLABELLED_PREFIX, FileTree
from convline.typing import BoolArray, FloatArray, IntArray

_MAX_HERDED_IMAGES = 1000  # the model is retrained long before more than these are labelled
_MAX_CANDIDATES = 5000  # the most uncertain images; memory grows with the square of this
_MAX_TRAINING_EMBEDDINGS = 2000  # that measure what the training split already covers
_MIN_OOD_SPACING = 10  # in ranks


@dataclass(frozen=True)
class LabelledData:
    """The images that the model was trained, validated and tested on."""

    dataset: Dataset
    manifest: Manifest
    paths: list[str]  # by image index
    image_cache: ImageCache
    group_pattern_indices: tuple[int, ...]  # of the patterns by which groups were inferred


def suggest_labels(
    model_bytes: bytes,
    unlabelled: list[ImageRecord],
    labelled: LabelledData,
    tree: FileTree,
    cache: DirectoryCache,
) -> tuple[list[tuple[str, str, float, str]], list[str]]:
    """Return the labelling queue, most useful first, and notes on the excluded images.

    Each row has the path, the predicted label, its confidence, and "true" for an OOD image.
    """
    first_by_digest = {record.digest: record for record in reversed(unlabelled)}
    records = sorted(first_by_digest.values(), key=lambda record: record.digest)
    scorer = PoolScorer(model_bytes)
    scores = score_pool(scorer, records, tree, cache)
    outputs = scores.outputs
    cache_rows = labelled.image_cache.find_rows(labelled.dataset.digests)

    # Images are ordered by content hash, so a prefix is a random sample.
    training_embeddings = map_batches(
        lambda rows: scorer.score_batch(labelled.image_cache.pixels[rows]).embeddings,
        cache_rows[labelled.dataset.get_indices(TRAIN)[:_MAX_TRAINING_EMBEDDINGS]],
        BATCH_SIZE,
        "Embedding training images",
    )
    is_duplicate = _detect_duplicates(scores, labelled.dataset, labelled.image_cache, cache_rows)
    is_held_out = _detect_held_out(records, outputs.predictions, labelled)
    eligible = np.setdiff1d(np.flatnonzero(~is_duplicate & ~is_held_out), list(scores.errors))
    ranking = rank_pool(
        outputs.uncertainties[eligible],
        IndexedArray(outputs.embeddings, eligible),
        np.concatenate(list(training_embeddings)),
    )
    order = limit_ood_density(eligible[ranking], outputs.is_ood)

    labelled_paths = {record.path for record in labelled.manifest.records}
    queue = zip(
        [_shorten_path(records[index].path, labelled_paths) for index in order],
        map(str, scorer.task.decode_targets(outputs.predictions[order])),
        outputs.confidences[order].astype(float).round(4).tolist(),
        np.where(outputs.is_ood[order], "true", "false").tolist(),
        strict=True,
    )
    notes = []
    excluded_count = len(unlabelled) - len(eligible) - len(scores.errors)
    if excluded_count:
        notes.append(
            f"Excluded {pluralize(excluded_count, 'image')}: duplicates, or in a held-out group "
            "or split."
        )
    if scores.errors:
        row, reason = min(scores.errors.items())
        notes.append(
            f"Excluded {pluralize(len(scores.errors), 'unreadable file')}. For example, "
            f"{records[row].path} is {reason}."
        )
    return list(queue), notes


def rank_pool(
    uncertainties: FloatArray,
    embeddings: FloatArray | IndexedArray,
    labelled_embeddings: FloatArray,
) -> IntArray:
    """Return all row indices of `embeddings` `[images, features]`, most useful first."""
    order = np.argsort(-uncertainties, kind="stable")
    candidates = order[:_MAX_CANDIDATES]
    if not len(candidates):
        return order
    points: FloatArray = embeddings[candidates].astype(np.float32)
    center = points.mean(axis=0)
    points = _normalize_rows(points - center)
    labelled_points = _normalize_rows(labelled_embeddings - center)
    coverage = _compute_kernel(points, labelled_points).max(axis=1, initial=0)
    selected = candidates[
        _select_greedily(_compute_kernel(points, points), uncertainties[candidates], coverage)
    ]
    return np.concatenate([selected, order[~np.isin(order, selected)]])


def limit_ood_density(order: IntArray, is_ood: BoolArray) -> IntArray:
    """Return `order` with OOD images delayed to at most one in ten, while others remain.

    Some OOD images show a missing class, but most are irrelevant to the task.
    """
    is_ranked_ood = is_ood[order]
    # A position is the number of in-distribution images up to that rank.
    min_positions = (_MIN_OOD_SPACING - 1) * np.cumsum(is_ranked_ood) * is_ranked_ood
    positions = np.maximum(np.cumsum(~is_ranked_ood), min_positions)
    return order[np.lexsort([is_ranked_ood, positions])]


def _normalize_rows(vectors: FloatArray) -> FloatArray:
    return vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-12)


def _compute_kernel(first: FloatArray, second: FloatArray) -> FloatArray:
    """Return the Gaussian kernel `[len(first), len(second)]` of unit vectors."""
    return np.exp(2 * (first @ second.T - 1))


def _select_greedily(kernel: FloatArray, weights: FloatArray, coverage: FloatArray) -> list[int]:
    """Return indices in the order of their weighted gain in `coverage`, by lazy greedy search.

    A gain can only shrink, so a stale one is an upper bound, and few need to be recomputed.
    """

    def compute_gain(index: int) -> float:
        return float(np.maximum(kernel[index] - coverage, 0) @ weights)

    heap = [(-compute_gain(index), index) for index in range(len(weights))]
    heapq.heapify(heap)
    selected: list[int] = []
    while heap and len(selected) < _MAX_HERDED_IMAGES:
        _, index = heapq.heappop(heap)
        updated_item = (-compute_gain(index), index)
        if heap and updated_item > heap[0]:
            heapq.heappush(heap, updated_item)
        else:
            selected.append(index)
            coverage = np.maximum(coverage, kernel[index])
    return selected


def _detect_duplicates(
    scores: PoolScores, dataset: Dataset, image_cache: ImageCache, cache_rows: IntArray
) -> BoolArray:
    """Return whether each pool image is a near duplicate of a labelled or an earlier pool image.

    `cache_rows` are the rows of the labelled images in `image_cache`.
    """
    targets = np.concatenate([dataset.targets, scores.outputs.predictions])
    original_indices = find_near_duplicates(
        np.concatenate([image_cache.thumbnails[cache_rows], scores.thumbnails]),
        np.concatenate([image_cache.checksums[cache_rows], scores.checksums]),
        np.concatenate([image_cache.shapes[cache_rows], scores.shapes]).min(axis=1),
        np.unique(targets, axis=0, return_inverse=True)[1].ravel(),
    )
    return (original_indices != np.arange(len(original_indices)))[len(cache_rows) :]


def _detect_held_out(
    records: list[ImageRecord], predictions: IntArray, labelled: LabelledData
) -> BoolArray:
    """Return whether each of `records` has a declared split, or is in a held-out group.

    Inferred groups are matched within a class, so `predictions` are used in place of labels.
    """
    is_held_out = labelled.dataset.splits != TRAIN
    held_out_paths = set(compress(labelled.paths, is_held_out))
    held_out_groups = {
        record.group for record in labelled.manifest.records if record.path in held_out_paths
    } - {""}
    matches = match_existing_groups(
        labelled.group_pattern_indices,
        LabelledPaths(labelled.paths, labelled.dataset.targets),
        labelled.dataset.groups,
        is_held_out,
        LabelledPaths([record.path for record in records], predictions),
    )
    is_declared = [bool(record.split) or record.group in held_out_groups for record in records]
    return np.array(is_declared) | ((matches >= 0) & is_held_out[matches])


def _shorten_path(path: str, labelled_paths: set[str]) -> str:
    """Return `path` relative to `data.unlabelled`, unless a labelled image has that path."""
    relative_path = path.removeprefix(UNLABELLED_PREFIX)
    return path if relative_path in labelled_paths else relative_path
