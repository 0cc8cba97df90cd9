"""Clustering duplicate images, and deciding which to drop for leakage or conflicting labels."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from convline.data.image_cache import ImageCache
from convline.data.leakage.similarity import (
    MIN_DUPLICATE_SCORE,
    compute_dct_descriptors,
    find_duplicate_pairs,
    find_reoriented_pairs,
)
from convline.data.manifest import SPLIT_NAMES, TEST, Finding, ImageRecord
from convline.images import Pixels
from convline.parallel import map_in_threads
from convline.typing import BoolArray, FloatArray, IntArray

# The thresholds to try in turn. Where distinct images score high, true duplicates score higher.
_SCORE_THRESHOLDS = (MIN_DUPLICATE_SCORE, 0.95, 0.97, 0.985)


@dataclass(frozen=True)
class Clusters:
    """Three clusterings of the images. A cluster's ID is the index of one of its images."""

    exact_duplicate_ids: IntArray  # the same pixels
    near_duplicate_ids: IntArray  # the same image, perhaps resized, re-encoded, cropped or rotated
    group_ids: IntArray  # the same group, declared or inferred

    def compute_split_groups(self) -> IntArray:
        """Return for each image an ID that all images linked by duplicates or groups have."""
        return unite_groupings(self.near_duplicate_ids, self.group_ids)


def unite_groupings(first: IntArray, second: IntArray) -> IntArray:
    """Return the grouping of images that are linked by either. Each ID is a member's index."""
    edges = [np.column_stack([np.arange(len(ids)), ids]) for ids in (first, second)]
    return find_connected_components(len(first), np.concatenate(edges))


def find_connected_components(node_count: int, edges: IntArray) -> IntArray:
    """Return for each node the lowest node that `edges` `[edge_count, 2]` connect it to.

    SciPy does this too, but importing it takes longer than preparing a small dataset.
    """
    roots = np.arange(node_count)
    while True:
        low_roots, high_roots = np.sort(roots[edges], axis=1).T
        if np.array_equal(low_roots, high_roots):
            return roots
        np.minimum.at(roots, high_roots, low_roots)
        while not np.array_equal(roots, roots[roots]):
            roots = roots[roots]


def find_first_indices(keys: IntArray) -> IntArray:
    """Return for each key the index of its first occurrence."""
    _, first_indices, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return first_indices[inverse]


def encode_keys(keys: Iterable[Hashable]) -> IntArray:
    """Return for each key the index of its first occurrence, for keys that are not an array."""
    first_indices: dict[Hashable, int] = {}
    return np.array([first_indices.setdefault(key, index) for index, key in enumerate(keys)], int)


def find_near_duplicates(
    thumbnails: Pixels, checksums: NDArray[np.bytes_], short_sides: IntArray, labels: IntArray
) -> IntArray:
    """Return for each thumbnail the lowest index in its cluster of near duplicates.

    `checksums` are of the decoded pixels, and `short_sides` are those of the original images.
    """
    with threadpool_limits(1, "blas"):  # idle BLAS threads would spin, and compete with our pool
        descriptors = compute_dct_descriptors(thumbnails)
        upright = find_duplicate_pairs(thumbnails, descriptors, checksums, short_sides)
        reoriented = find_reoriented_pairs(thumbnails, descriptors, short_sides, labels)
    pairs, scores = map(np.concatenate, zip(upright, reoriented, strict=True))
    is_duplicate = scores >= _choose_score_threshold(*upright, labels)
    return cluster_pairs(len(thumbnails), pairs[is_duplicate], scores[is_duplicate])


def find_cached_near_duplicates(
    image_cache: ImageCache, cache_rows: IntArray, labels: IntArray
) -> IntArray:
    """Return a near-duplicate cluster ID for each image, given its cache row and its label."""
    row_labels = np.zeros(len(image_cache.digests), int)
    np.maximum.at(row_labels, cache_rows, labels)
    return find_near_duplicates(
        image_cache.thumbnails, image_cache.checksums, image_cache.shapes.min(axis=1), row_labels
    )[cache_rows]


def _choose_score_threshold(pairs: IntArray, scores: FloatArray, labels: IntArray) -> float:
    """Return the lowest threshold just above which few pairs have different labels.

    Parts from one production line are as similar as duplicates, but their labels differ. So a
    range of scores with many such pairs is no evidence of duplicates.
    """
    for low, high in pairwise(_SCORE_THRESHOLDS):
        is_in_range = (low <= scores) & (scores < high)
        mismatch_count = np.count_nonzero(np.diff(labels[pairs[is_in_range]]))
        if mismatch_count < max(10, is_in_range.sum() / 10):
            return low
    return _SCORE_THRESHOLDS[-1]


def cluster_pairs(image_count: int, pairs: IntArray, scores: FloatArray) -> IntArray:
    """Return the connected components of `pairs`, dividing oversized ones at their lowest scores.

    Without a size limit, a chain of merely similar images could link the whole dataset.
    """
    max_cluster_size = int(np.clip(image_count // 20, 12, 200))
    for iteration in range(1, 8):
        cluster_ids = find_connected_components(image_count, pairs)
        is_oversized = np.bincount(cluster_ids)[cluster_ids[pairs[:, 0]]] > max_cluster_size
        is_kept = ~is_oversized | (scores >= 1 - (1 - MIN_DUPLICATE_SCORE) / 2**iteration)
        pairs, scores = pairs[is_kept], scores[is_kept]
    return find_connected_components(image_count, pairs)


def find_clusters(
    records: list[ImageRecord],
    labels: IntArray,
    cache_rows: IntArray,
    near_duplicate_ids: IntArray,
    hash_pixels: Callable[[ImageRecord], str],
) -> Clusters:
    """Return the clusters of exact duplicates, of near duplicates and of groups.

    Identical files have the same cache row. Only `hash_pixels`, at full size, can tell a
    re-encoded duplicate from a part with a hairline crack. That matters only for near duplicates
    with different labels, which are rare, so only those are hashed.
    """
    exact_duplicate_ids = find_first_indices(cache_rows)
    ambiguous_indices = np.flatnonzero(_has_mixed_labels(labels, near_duplicate_ids))
    digests = map_in_threads(hash_pixels, (records[index] for index in ambiguous_indices))
    exact_duplicate_ids[ambiguous_indices] = ambiguous_indices[encode_keys(digests)]
    first_by_group: dict[str, int] = {}
    group_ids = [
        first_by_group.setdefault(record.group, index) if record.group else index
        for index, record in enumerate(records)
    ]
    return Clusters(
        exact_duplicate_ids, find_first_indices(near_duplicate_ids), np.array(group_ids)
    )


def find_label_conflicts(
    records: list[ImageRecord], labels: IntArray, clusters: Clusters
) -> list[list[str]]:
    """Return the paths of each cluster of exact duplicates whose labels differ."""
    cluster_paths: dict[int, list[str]] = {}
    for index in np.flatnonzero(_has_mixed_labels(labels, clusters.exact_duplicate_ids)):
        cluster_paths.setdefault(clusters.exact_duplicate_ids[index], []).append(
            records[index].path
        )
    return list(cluster_paths.values())


def screen_images(
    records: list[ImageRecord],
    labels: IntArray,
    source_splits: IntArray,
    clusters: Clusters,
    findings: list[Finding],
) -> BoolArray:
    """Return which images to keep, and append conflicts, leaks and duplicates to `findings`.

    `source_splits` is TRAIN where the source has no split. Of a cluster that spans several
    splits, only the images in the highest are kept, in the order TRAIN < VAL < TEST.
    """
    is_kept = np.ones(len(records), bool)

    def add_findings(mask: BoolArray, related_indices: IntArray, kind: str, template: str) -> None:
        for index in np.flatnonzero(mask & is_kept):
            related = records[related_indices[index]]
            split_name = SPLIT_NAMES[source_splits[related_indices[index]]]
            detail = template.format(label=related.label, split=split_name)
            findings.append(Finding(records[index].path, kind, detail, related.path))

    conflict_indices = _find_differently_labelled(labels, clusters.exact_duplicate_ids)
    is_conflict = labels != labels[conflict_indices]
    add_findings(is_conflict, conflict_indices, "label_conflict", "same pixels, labelled {label}")
    is_kept &= ~is_conflict | (source_splits == TEST)

    # A near duplicate with another label is new evidence, not leakage.
    same_label_duplicate_ids = clusters.near_duplicate_ids * (labels.max() + 1) + labels
    for cluster_ids, template in (
        (same_label_duplicate_ids, "dropped, as a copy is in {split}"),
        (clusters.group_ids, "dropped, as its group is also in {split}"),
    ):
        highest_indices = _find_cluster_argmax(source_splits, cluster_ids)
        is_leaking = source_splits < source_splits[highest_indices]
        add_findings(is_leaking, highest_indices, "leak", template)
        is_kept &= ~is_leaking

    original_indices = _find_cluster_argmax(is_kept, clusters.near_duplicate_ids)
    is_duplicate = (original_indices != np.arange(len(records))) & ~is_conflict
    is_exact = clusters.exact_duplicate_ids == clusters.exact_duplicate_ids[original_indices]
    add_findings(is_duplicate & is_exact, original_indices, "duplicate", "same content")
    add_findings(is_duplicate & ~is_exact, original_indices, "near_duplicate", "labelled {label}")
    return is_kept


def _find_cluster_argmax(values: IntArray | BoolArray, cluster_ids: IntArray) -> IntArray:
    """Return for each image the index of the first maximum of `values` in its cluster."""
    order = np.argsort(-values.astype(int), kind="stable")
    argmax = np.empty_like(order)
    argmax[order] = order[find_first_indices(cluster_ids[order])]
    return argmax


def _find_differently_labelled(labels: IntArray, cluster_ids: IntArray) -> IntArray:
    """Return for each image a member of its cluster, with a different label if there is one."""
    argmax = _find_cluster_argmax(labels, cluster_ids)
    return np.where(labels == labels[argmax], _find_cluster_argmax(-labels, cluster_ids), argmax)


def _has_mixed_labels(labels: IntArray, cluster_ids: IntArray) -> BoolArray:
    """Return whether each image's cluster has more than one label."""
    return labels != labels[_find_differently_labelled(labels, cluster_ids)]
