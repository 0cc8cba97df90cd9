"""Inferring undeclared groups: candidates that the paths suggest and the pixels confirm.

A name is tested within its directory, then across the directories and source splits of its class,
and then across classes. Each scope needs separate evidence, since numbering often restarts in
each directory.

A grouping is an array with an ID for each image. The ID is the index of the group's first image,
so an ungrouped image has its own index.
"""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from convline.console import pluralize
from convline.data.image_cache import ImageCache
from convline.data.leakage.duplicates import encode_keys, find_first_indices, unite_groupings
from convline.data.leakage.group_names import (
    GROUP_NAME_PATTERNS,
    SUBDIRECTORIES,
    GroupName,
    GroupNamePattern,
    extract_candidate_names,
)
from convline.data.leakage.similarity import ORIENTATION_COUNT, reorient_images
from convline.data.manifest import SPLIT_NAMES, TRAIN, ImageRecord
from convline.typing import BoolArray, FloatArray, IntArray

_MIN_SUBJECT_DIRECTORIES = 5  # numbered directories in a class, for each to count as one subject
_MAX_SAMPLES, _MAX_GROUPS_PER_SAMPLE, _MAX_MEMBERS_PER_GROUP = 50, 10, 8
_MIN_GROUPS_WITHOUT_DISTRACTORS = 5
# The significance levels: to confirm the first groups, and to extend confirmed ones.
_MAX_INITIAL_P_VALUE, _MAX_EXTENSION_P_VALUE = 1e-5, 0.02
_MIN_SUBCATEGORY_SIZE = 5
_CHROMA_BIN_EDGES = (-64, -32, -16, -6, 6, 16, 32, 64)
_DIGIT = re.compile(r"\d")


@dataclass(frozen=True)
class InferredGroups:
    """Groups that the paths suggest. Only confirmed ones are used for splitting."""

    origin: str  # where in the paths the names are, as in `GroupNamePattern`
    names: list[str]  # of each image's group; empty for an ungrouped image
    is_confirmed: bool  # by the pixels
    pattern_indices: tuple[int, ...] = ()  # of the confirmed patterns in GROUP_NAME_PATTERNS
    has_too_few_groups: bool = False  # to give each split some

    @property
    def description(self) -> str:
        names = set(self.names) - {""}
        return (
            f"{pluralize(len(names), 'group')} inferred from {self.origin}, such as '{min(names)}'"
        )

    def assign_groups(self, records: list[ImageRecord]) -> list[ImageRecord]:
        """Return `records` with their group names, or unchanged if the groups are unconfirmed."""
        if not self.is_confirmed:
            return records
        return [
            record._replace(group=name) for record, name in zip(records, self.names, strict=True)
        ]

    def __str__(self) -> str:
        if self.is_confirmed:
            return f"{self.description}, each appear to show one subject, and stay in one split."
        return (
            f"Possible data leakage: {self.description}, were not kept within one split. If each "
            "shows one patient, object or video, the score is too high: set data.group_pattern."
        )


def infer_groups(
    paths: list[str],
    labels: IntArray,
    source_splits: IntArray,
    image_cache: ImageCache,
    cache_rows: IntArray,
) -> InferredGroups | None:
    """Return the confirmed groups of the images, or else the suspected ones, or else None."""
    search = _GroupSearch(paths, labels, source_splits, image_cache, cache_rows)
    for pattern, names in extract_candidate_names(paths):
        if not (pattern.is_fallback and search.result):
            search.apply_pattern(pattern, names)
    return search.result


class _GroupSearch:
    """Tests the candidate groups of one pattern after another, and merges the confirmed ones."""

    def __init__(
        self,
        paths: list[str],
        labels: IntArray,
        source_splits: IntArray,
        image_cache: ImageCache,
        cache_rows: IntArray,
    ) -> None:
        self.labels = find_first_indices(labels)
        self.source_splits = source_splits
        self.is_training = source_splits == TRAIN
        self.image_cache = image_cache
        self.cache_rows = cache_rows
        self.indices = np.arange(len(paths))
        self.directory_ids = encode_keys(path.rpartition("/")[0] for path in paths)
        self.group_ids: IntArray = self.indices  # the confirmed grouping
        self.confirmed: InferredGroups | None = None
        self.unsplittable: InferredGroups | None = None
        self.suspected: InferredGroups | None = None
        # Many numbered directories in a class are patients or parts, which reuse file names.
        directory_counts = Counter(
            self.labels[index]
            for index in np.unique(_intersect_groupings(self.labels, self.directory_ids))
            if _DIGIT.search(paths[index].rpartition("/")[0])
        )
        self.has_subject_directory = np.isin(
            self.labels,
            [
                label
                for label, count in directory_counts.items()
                if count >= _MIN_SUBJECT_DIRECTORIES
            ],
        )

    @property
    def result(self) -> InferredGroups | None:
        return self.confirmed or self.unsplittable or self.suspected

    def apply_pattern(self, pattern: GroupNamePattern, names: list[GroupName]) -> None:
        """Test the groups that `names` suggest: per directory, per class, and across classes."""
        by_key = encode_keys(key or index for index, (_, key) in enumerate(names))
        if np.array_equal(by_key, self.indices):
            return
        prefix_ids = encode_keys(prefix for prefix, _ in names)
        by_directory = _intersect_groupings(by_key, prefix_ids)
        if pattern.is_fallback:
            by_directory = _intersect_groupings(by_directory, self.source_splits)

        def merge_if_confirmed(
            candidates: IntArray, is_eligible: BoolArray, strata: IntArray, partitions: IntArray
        ) -> bool:
            candidates = self._drop_class_wide_groups(candidates)
            candidates = self._drop_subcategories(candidates, pattern, names)
            is_coherent = self._are_groups_coherent(candidates, is_eligible, strata, partitions)
            return is_coherent and self._merge_groups(candidates, pattern, names)

        is_merged = merge_if_confirmed(by_directory, self.is_training, self.labels, self.indices)
        if pattern.is_fallback:
            return
        if not (self.confirmed or self.suspected):
            self._record_if_suspected(self._drop_class_wide_groups(by_directory), pattern, names)

        by_class = _intersect_groupings(by_key, self.labels)
        if pattern.origin != SUBDIRECTORIES:
            subject_ids = np.where(self.has_subject_directory, prefix_ids, -1)
            by_class = _intersect_groupings(by_class, subject_ids)
        all_images = np.ones(len(by_key), bool)
        locations = _intersect_groupings(self.directory_ids, self.source_splits)
        is_merged |= merge_if_confirmed(by_class, all_images, self.labels, locations)
        if is_merged:
            merge_if_confirmed(by_key, all_images, np.zeros_like(by_key), self.labels)

    def _drop_class_wide_groups(self, candidates: IntArray) -> IntArray:
        """Ungroup candidates that hold over half of a class: such a key only names the class."""
        # A candidate is measured in its lowest split, since a test split may hold a single video.
        lowest_splits = np.full(len(candidates), self.source_splits.max())
        np.minimum.at(lowest_splits, candidates, self.source_splits)
        strata = _intersect_groupings(self.labels, self.source_splits)
        sizes = _get_group_sizes(_intersect_groupings(candidates, strata))
        is_majority = sizes / _get_group_sizes(strata) > 0.5
        is_in_lowest_split = self.source_splits == lowest_splits[candidates]
        return self._ungroup_images(candidates, is_majority & is_in_lowest_split)

    def _drop_subcategories(
        self, candidates: IntArray, pattern: GroupNamePattern, names: list[GroupName]
    ) -> IntArray:
        """Ungroup candidates that are subcategories of a class, as in dog/poodle_12.

        Subjects are many, with few images each. Subcategories are few and large, and their keys
        have no digit, unless the pattern is a fallback.
        """
        ambiguous_ids = [
            group_id
            for group_id in np.unique(candidates[_get_group_sizes(candidates) > 1]).tolist()
            if pattern.is_fallback or not _DIGIT.search(names[group_id][1])
        ]
        is_ambiguous = np.isin(candidates, ambiguous_ids)
        by_class = _intersect_groupings(candidates, self.labels)
        group_counts = np.bincount(self.labels, is_ambiguous & (by_class == self.indices))
        sizes = _get_group_sizes(by_class)
        is_large = (sizes > group_counts[self.labels]) & (sizes >= _MIN_SUBCATEGORY_SIZE)
        subcategory_ids = candidates[is_ambiguous & is_large]
        return self._ungroup_images(candidates, np.isin(candidates, subcategory_ids))

    def _ungroup_images(self, group_ids: IntArray, mask: BoolArray) -> IntArray:
        return find_first_indices(np.where(mask, -1 - self.indices, group_ids))

    def _merge_groups(
        self, candidates: IntArray, pattern: GroupNamePattern, names: list[GroupName]
    ) -> bool:
        """Merge `candidates` into the confirmed groups and return True, if enough groups remain."""
        group_ids = unite_groupings(self.group_ids, candidates)
        is_grouped = _get_group_sizes(group_ids) > 1
        previous = self.confirmed or InferredGroups(pattern.origin, [""] * len(candidates), True)
        # A group takes the lowest name of its members, and a member keeps a confirmed name.
        group_names: dict[int, str] = {}
        for index in np.flatnonzero(is_grouped).tolist():
            name = previous.names[index] or "".join(names[index])
            group_names[group_ids[index]] = min(name, group_names.get(group_ids[index], name))
        merged = replace(
            previous,
            names=[group_names.get(group_id, "") for group_id in group_ids.tolist()],
            pattern_indices=(*previous.pattern_indices, GROUP_NAME_PATTERNS.index(pattern)),
        )
        if self._is_splittable(group_ids):
            self.group_ids = group_ids
            self.confirmed = merged
        elif is_grouped.mean() >= 0.5:
            self.unsplittable = self.unsplittable or replace(merged, has_too_few_groups=True)
        elif not self.suspected:
            self.suspected = InferredGroups(merged.origin, merged.names, is_confirmed=False)
        return self.confirmed is merged

    def _record_if_suspected(
        self, candidates: IntArray, pattern: GroupNamePattern, names: list[GroupName]
    ) -> None:
        """Record `candidates` if they cover half of the images and are conventional or coherent."""
        is_grouped = _get_group_sizes(candidates) > 1
        if is_grouped.mean() < 0.5 or np.median(self._count_groups_by_class(candidates)[0]) < 2:
            return
        if pattern.is_conventional or self._are_groups_coherent(
            candidates, self.is_training, self.labels, self.indices
        ):
            group_names = [
                "".join(name) if has_group else ""
                for name, has_group in zip(names, is_grouped, strict=True)
            ]
            self.suspected = InferredGroups(pattern.origin, group_names, is_confirmed=False)

    def _is_splittable(self, group_ids: IntArray) -> bool:
        """Return whether a typical class has a group for training and for each split to create."""
        required_count = len(SPLIT_NAMES) - len(np.unique(self.source_splits[~self.is_training]))
        counts, effective_counts = self._count_groups_by_class(group_ids)
        is_divisible = (counts == 0) | (np.maximum(counts, effective_counts) >= required_count)
        return bool(np.median(counts) >= required_count or is_divisible.all())

    def _count_groups_by_class(self, group_ids: IntArray) -> tuple[FloatArray, FloatArray]:
        """Return, for each class in training, its number of groups and their effective number.

        The first ignores ungrouped images. The second includes them, and is the number of
        equally large groups that would be as diverse (the inverse Simpson index).
        """
        labels = np.unique(self.labels[self.is_training], return_inverse=True)[1]
        sizes = _get_group_sizes(_intersect_groupings(group_ids[self.is_training], labels))
        counts = np.bincount(labels, (sizes > 1) / sizes).round()
        return counts, np.bincount(labels) ** 2 / np.bincount(labels, sizes)

    def _are_groups_coherent(
        self, candidates: IntArray, is_eligible: BoolArray, strata: IntArray, partitions: IntArray
    ) -> bool:
        """Return whether nearest neighbours are mostly in the same candidate, far above chance.

        Eligible images are sampled and compared within each of `strata`. Two images of one
        confirmed group, or of one of `partitions`, are no new evidence and are not compared.
        """
        adds_link = (self.group_ids != self.group_ids[candidates]) & (
            partitions != partitions[candidates]
        )
        is_testable = np.bincount(candidates[adds_link], minlength=len(candidates)) > 0  # by ID
        samples = _draw_samples(
            candidates, np.flatnonzero(is_eligible), is_testable, strata, partitions
        )
        sample_hits = []
        sample_chances = []
        for sample in islice(samples, _MAX_SAMPLES):
            is_compared = ~(
                _compare_pairwise(self.group_ids[sample]) | _compare_pairwise(partitions[sample])
            )
            is_same_group = _compare_pairwise(candidates[sample]) & is_compared
            chances = is_same_group.sum(axis=1) / is_compared.sum(axis=1).clip(min=1)
            queries = np.flatnonzero((chances > 0) & (chances < 0.5))
            similarities = _compute_similarities(self.image_cache, self.cache_rows[sample])
            neighbours = np.where(is_compared, similarities, -np.inf)[:, queries].argmax(axis=2)
            sample_hits.append(is_same_group[queries, neighbours])
            sample_chances.append(chances[queries])
        if not sample_hits:
            return False
        hits = max(np.hstack(sample_hits), key=np.sum)  # of the best similarity measure
        chances = np.hstack(sample_chances)
        max_p_value = _MAX_EXTENSION_P_VALUE if self.confirmed else _MAX_INITIAL_P_VALUE
        is_significant = chances[hits].prod() < max_p_value
        return bool(is_significant and hits.sum() > max(len(hits) / 2, 2 * chances.sum()))


def _draw_samples(
    candidates: IntArray,
    eligible_indices: IntArray,
    is_testable: BoolArray,
    strata: IntArray,
    partitions: IntArray,
) -> Iterator[IntArray]:
    """Yield image indices for each stratum: some members of some of its testable candidates.

    A sole stratum gives up to five samples. A sample of few groups is padded with other images.
    """
    stratum_ids = np.unique(strata[eligible_indices][is_testable[candidates[eligible_indices]]])
    samples_per_stratum = 5 if len(stratum_ids) == 1 else 1
    for stratum_id in stratum_ids:
        indices = eligible_indices[strata[eligible_indices] == stratum_id]
        group_ids, sizes = np.unique(candidates[indices], return_counts=True)
        group_ids = group_ids[is_testable[group_ids] & (sizes > 1)]
        for start in range(0, len(group_ids), _MAX_GROUPS_PER_SAMPLE)[:samples_per_stratum]:
            batch = group_ids[start : start + _MAX_GROUPS_PER_SAMPLE]
            sample = [
                _sample_members(indices[candidates[indices] == group_id], partitions)
                for group_id in batch
            ]
            if len(batch) < _MIN_GROUPS_WITHOUT_DISTRACTORS:
                distractors = indices[~np.isin(candidates[indices], batch)]
                sample.append(distractors[:: 1 + len(distractors) // 40])
            yield np.concatenate(sample)


def _sample_members(members: IntArray, partitions: IntArray) -> IntArray:
    """Return a few evenly spaced `members`, from more than one partition if possible."""
    sample = members[:: -(-len(members) // _MAX_MEMBERS_PER_GROUP)]
    in_other_partitions = members[partitions[members] != partitions[members[0]]]
    return sample if np.ptp(partitions[sample]) else np.append(sample, in_other_partitions[:1])


def _compute_similarities(image_cache: ImageCache, cache_rows: IntArray) -> list[FloatArray]:
    """Return three similarity matrices `[image_count, image_count]`.

    They compare raw intensities, layout regardless of orientation and exposure, and colours.
    """
    thumbnails = image_cache.thumbnails[cache_rows].astype(np.float64)
    vectors = thumbnails.reshape(len(cache_rows), -1)
    by_intensity = 2 * vectors @ vectors.T - (vectors**2).sum(axis=1)  # ranks as -distance does

    layouts = thumbnails.reshape(len(cache_rows), 16, 2, 16, 2).sum(axis=(2, 4))
    layouts -= layouts.mean(axis=(1, 2), keepdims=True)
    layouts /= np.linalg.norm(layouts, axis=(1, 2), keepdims=True) + 1
    by_orientation = [
        np.tensordot(layouts, reorient_images(layouts, orientation), ((1, 2), (1, 2)))
        for orientation in range(ORIENTATION_COUNT)
    ]

    stride = 1 + max(image_cache.input_spec.size) // 32
    red, green, blue = np.moveaxis(
        image_cache.pixels[cache_rows, ::stride, ::stride].astype(np.int16), -1, 0
    )
    bin_count = len(_CHROMA_BIN_EDGES) + 1
    red_bins, blue_bins = np.digitize([red - green, blue - green], _CHROMA_BIN_EDGES)
    histograms = np.sqrt(
        [
            np.bincount(bins.ravel(), minlength=bin_count**2)
            for bins in red_bins * bin_count + blue_bins
        ]
    )
    return [by_intensity, np.max(by_orientation, axis=0), histograms @ histograms.T]


def _intersect_groupings(first: IntArray, second: IntArray) -> IntArray:
    """Return the grouping of images that are together in both. `second` may contain -1."""
    return find_first_indices(first * (int(second.max()) + 2) + second)


def _get_group_sizes(group_ids: IntArray) -> IntArray:
    """Return the size of each image's group."""
    return np.bincount(group_ids)[group_ids]


def _compare_pairwise(keys: IntArray) -> BoolArray:
    """Return the equality matrix `[key_count, key_count]`."""
    return keys[:, None] == keys
