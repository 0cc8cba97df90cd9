"""Building a dataset from a manifest, so that no image or group leaks between its splits."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from convline.data.dataset import Dataset
from convline.data.image_cache import ImageCache, are_tiny_and_grey, get_digests
from convline.data.leakage.duplicates import (
    Clusters,
    find_cached_near_duplicates,
    find_clusters,
    find_first_indices,
    find_label_conflicts,
    screen_images,
)
from convline.data.leakage.group_names import LabelledPaths, match_existing_groups
from convline.data.leakage.groups import InferredGroups, infer_groups
from convline.data.manifest import (
    ADDED,
    MAX_UNREADABLE_FRACTION,
    SPLIT_NAMES,
    TEST,
    TRAIN,
    VAL,
    Finding,
    ImageRecord,
    Manifest,
)
from convline.data.settings import DataSettings, SplitShares
from convline.data.splits import assign_splits, compute_group_hashes
from convline.errors import ConvlineError, UnreadableImageError, UsageError, format_names
from convline.images import decode_full_size, open_image
from convline.images.bit_depth import compute_peak_range, compute_shared_intensity_range
from convline.names import get_natural_sort_key
from convline.storage.files import hash_bytes
from convline.storage.filesystem import UNLABELLED_PREFIX, FileTree
from convline.tasks import Task, create_task
from convline.typing import BoolArray, FloatArray, IntArray

_MAX_UNREADABLE_CLASS_FRACTION = 0.5


class DataAuditError(ConvlineError):
    """The data is unusable, because of images that are listed in the findings."""


@dataclass(frozen=True)
class PreparedData:
    """A dataset, with the paths and the audit results that `Dataset` itself omits."""

    dataset: Dataset
    records: list[ImageRecord]  # by dataset index
    manifest_order: IntArray  # the dataset indices, in the order of the manifest
    inferred_groups: InferredGroups | None
    label_conflicts: list[list[str]]  # sets of paths with the same pixels but different labels

    @property
    def uses_inferred_groups(self) -> bool:
        return bool(self.inferred_groups and self.inferred_groups.is_confirmed)

    def to_split_rows(self) -> list[tuple[str, str, str]]:
        """Return (path, label, split name) for each image, sorted by path."""
        splits = self.dataset.splits.tolist()
        return sorted(
            (self.records[index].path, str(self.records[index].label), SPLIT_NAMES[splits[index]])
            for index in self.manifest_order  # nearly sorted already, which makes sorting fast
        )


@dataclass(frozen=True)
class _ImageTable:
    """The per-image columns of data preparation. Each has one item for each image."""

    task: Task
    records: list[ImageRecord]
    manifest_ranks: IntArray  # ascending in the order of the manifest
    cache_rows: IntArray  # in the image cache, so identical files have the same row
    targets: IntArray
    label_ids: IntArray  # the class, or an ID of the combination of classes if multi-label
    is_added: BoolArray  # whether only a correction labels the image
    splits: IntArray  # the source's split (TRAIN if it has none), until `_assign_splits`
    split_groups: IntArray  # images with the same ID must be in the same split

    @classmethod
    def from_records(cls, records: list[ImageRecord], task: Task, image_cache: ImageCache) -> Self:
        """Return a table with the source's splits, and each image in a separate split group."""
        targets = label_ids = task.encode_labels([record.label for record in records])
        if task.is_multi_label:
            label_ids = np.unique(targets, axis=0, return_inverse=True)[1]
        split_indices = {name: index for index, name in enumerate(SPLIT_NAMES)}
        indices = np.arange(len(records))
        return cls(
            task=task,
            records=records,
            manifest_ranks=indices,
            cache_rows=image_cache.find_rows(get_digests(records)),
            targets=targets,
            label_ids=label_ids,
            is_added=np.array([record.split == ADDED for record in records]),
            splits=np.array([split_indices.get(record.split, TRAIN) for record in records]),
            split_groups=indices,
        )

    @property
    def labelled_paths(self) -> LabelledPaths:
        return LabelledPaths([record.path for record in self.records], self.targets)

    @property
    def is_in_held_out_group(self) -> BoolArray:
        """Whether each image's split group has a validation or test image."""
        return np.isin(self.split_groups, self.split_groups[self.splits != TRAIN])

    def select(self, indices: IntArray) -> Self:
        """Return a table of the images at `indices`, in that order."""
        return type(self)(
            task=self.task,
            records=[self.records[index] for index in indices],
            manifest_ranks=self.manifest_ranks[indices],
            cache_rows=self.cache_rows[indices],
            targets=self.targets[indices],
            label_ids=self.label_ids[indices],
            is_added=self.is_added[indices],
            splits=self.splits[indices],
            split_groups=self.split_groups[indices],
        )


def prepare_dataset(
    manifest: Manifest,
    tree: FileTree,
    image_cache: ImageCache,
    settings: DataSettings,
    findings: list[Finding],
) -> PreparedData:
    """Return the usable images of `manifest`, split so that none leaks into validation or test.

    Each dropped or duplicate image is appended to `findings`, even if an error is raised later.
    """
    task = create_task(manifest.classes, manifest.is_multi_label)
    records = _drop_unreadable(manifest.records, task, tree, image_cache, findings)
    images = _ImageTable.from_records(records, task, image_cache)
    if settings.levels and np.isnan(image_cache.intensity_statistics[images.cache_rows]).all():
        raise UsageError("data.levels has no effect, since no image has 16 bits or float values.")

    # 1. Link the images that must be in one split: declared or inferred groups, and duplicates.
    inferred_groups = _infer_source_groups(images, manifest, image_cache, settings)
    if inferred_groups:
        images = replace(images, records=inferred_groups.assign_groups(images.records))
    clusters = _cluster_images(images, tree, image_cache)
    images = replace(images, split_groups=clusters.compute_split_groups())
    group_hashes = compute_group_hashes(images.records, images.split_groups, settings.split_seed)

    # 2. Drop label conflicts, and images that leak between the source's splits.
    label_conflicts = find_label_conflicts(images.records, images.label_ids, clusters)
    is_kept = screen_images(images.records, images.label_ids, images.splits, clusters, findings)
    if inferred_groups and inferred_groups.is_confirmed:
        _validate_source_splits(images, clusters, inferred_groups)
    images = _select_in_digest_order(images, is_kept)

    # 3. Create the splits that the source lacks, from whole split groups.
    images = _assign_splits(images, group_hashes, settings.split_shares)

    # 4. Images added by corrections are for training only, so drop those of a held-out group.
    if images.is_added.any():
        images = _link_added_images(images, inferred_groups)
        images = _drop_leaking_added_images(images, findings)

    dataset = _build_dataset(images, image_cache, settings, are_tiny_and_grey(records, tree))
    _validate_split_coverage(dataset, findings)
    return PreparedData(
        dataset, images.records, np.argsort(images.manifest_ranks), inferred_groups, label_conflicts
    )


def _drop_unreadable(
    records: list[ImageRecord],
    task: Task,
    tree: FileTree,
    image_cache: ImageCache,
    findings: list[Finding],
) -> list[ImageRecord]:
    """Return the readable `records`, or raise `DataAuditError` if too many are unreadable."""
    errors = {image_cache.digests[row].decode(): error for row, error in image_cache.errors.items()}
    unreadable = [record for record in records if record.digest in errors or not record.digest]
    if not unreadable:
        return records
    new_findings = [
        Finding(
            record.path, "unreadable", errors.get(record.digest) or _get_read_error(record, tree)
        )
        for record in unreadable
    ]
    findings += new_findings

    counts, totals = (
        task.count_by_class(task.encode_labels([record.label for record in subset]))
        for subset in (unreadable, records)
    )
    exceeds_limit = counts > _MAX_UNREADABLE_CLASS_FRACTION * totals
    if exceeds_limit.any():
        worst_class = np.argmax(counts * exceeds_limit)
        amount = (
            f"{counts[worst_class]} of the {totals[worst_class]} files of the class "
            f"'{task.classes[worst_class]}', more than {_MAX_UNREADABLE_CLASS_FRACTION:.0%},"
        )
    elif len(unreadable) > MAX_UNREADABLE_FRACTION * len(records):
        amount = (
            f"{len(unreadable):,} of {len(records):,} files, "
            f"more than {MAX_UNREADABLE_FRACTION:.0%},"
        )
    else:
        return [record for record in records if record.digest and record.digest not in errors]
    raise DataAuditError(
        f"{amount} cannot be read. For example, {new_findings[0].path} is "
        f"{new_findings[0].detail}. Repair or remove them."
    )


def _get_read_error(record: ImageRecord, tree: FileTree) -> str:
    """Return the reason why a file that has no digest cannot be read."""
    try:
        tree.read_bytes(record.path)
    except UnreadableImageError as error:
        return f"not readable ({error})"
    raise ConvlineError(f"{record.path} changed while it was being read. Start the run again.")


def _infer_source_groups(
    images: _ImageTable, manifest: Manifest, image_cache: ImageCache, settings: DataSettings
) -> InferredGroups | None:
    """Return the groups that the paths suggest, unless groups are declared or inference is off.

    Inference uses the source as it was before corrections. Names are compared within a class, so
    a new label would otherwise remove an image from its group. Added images get no group here.
    """
    if settings.group_pattern != "auto" or any(record.group for record in images.records):
        return None
    is_original = ~images.is_added
    records = [record for record in images.records if record.split != ADDED]
    groups = infer_groups(
        [record.path.removeprefix(UNLABELLED_PREFIX) for record in records],
        _encode_uncorrected_labels(records, manifest),
        images.splits[is_original],
        image_cache,
        images.cache_rows[is_original],
    )
    if groups is None:
        return None
    if groups.has_too_few_groups:
        raise ConvlineError(
            f"{groups.description}, each appear to show one subject, and are too few to train, "
            "validate and test on different ones. If they are patients, objects or videos, add "
            "more, so that a class has at least 3. If they are not, or to split them anyway and "
            "accept an inflated score, set data.group_pattern=null."
        )
    names = iter(groups.names)
    return replace(groups, names=["" if is_added else next(names) for is_added in images.is_added])


def _encode_uncorrected_labels(records: list[ImageRecord], manifest: Manifest) -> IntArray:
    """Return each record's class index before corrections, or 0 for all if multi-label."""
    if manifest.is_multi_label:
        return np.zeros(len(records), int)
    uncorrected_labels = {record.path: record.label for record in manifest.uncorrected_records}
    names = [str(uncorrected_labels.get(record.path, record.label)) for record in records]
    class_indices = {
        name: index for index, name in enumerate(sorted(set(names), key=get_natural_sort_key))
    }
    return np.array([class_indices[name] for name in names], int)


def _cluster_images(images: _ImageTable, tree: FileTree, image_cache: ImageCache) -> Clusters:
    """Return the clusters of exact duplicates, of near duplicates and of groups."""

    def hash_full_size_pixels(record: ImageRecord) -> str:
        decoded = decode_full_size(
            open_image(tree.read_bytes(record.path)), image_cache.input_spec.intensity_range
        )
        statistics = image_cache.intensity_statistics[image_cache.find_rows(get_digests([record]))]
        return f"{decoded.size} {statistics.tolist()} {hash_bytes(decoded.tobytes())}"

    near_duplicates = find_cached_near_duplicates(image_cache, images.cache_rows, images.label_ids)
    return find_clusters(
        images.records, images.label_ids, images.cache_rows, near_duplicates, hash_full_size_pixels
    )


def _validate_source_splits(
    images: _ImageTable, clusters: Clusters, groups: InferredGroups
) -> None:
    """Raise `DataAuditError` if over half of training, or a whole class, is in held-out groups.

    A few leaking images are simply dropped, but that many mean that the splits are wrong.
    """
    is_training = images.splits == TRAIN
    is_leaking = is_training & np.isin(clusters.group_ids, clusters.group_ids[~is_training])
    leak_counts = images.task.count_by_class(images.targets[is_leaking])
    training_counts = images.task.count_by_class(images.targets[is_training])
    loses_class = ((leak_counts == training_counts) & (leak_counts > 0)).any()
    if loses_class or is_leaking.sum() > is_training.sum() / 2:
        raise DataAuditError(
            f"The source's splits have data leakage. {groups.description}, each appear to show "
            f"one subject, and {is_leaking.sum():,} of {is_training.sum():,} training images are "
            "in a group that is also held out. Set data.keep_splits=false to create new splits "
            "from whole groups. If the groups are not patients, objects or videos, set "
            "data.group_pattern=null."
        )


def _select_in_digest_order(images: _ImageTable, is_kept: BoolArray) -> _ImageTable:
    """Return the kept images sorted by digest and then label, an order that ignores their paths."""
    indices = np.flatnonzero(is_kept)
    order = np.lexsort([images.label_ids[indices], images.cache_rows[indices]])
    return images.select(indices[order])


def _assign_splits(
    images: _ImageTable, group_hashes: FloatArray, fractions: SplitShares
) -> _ImageTable:
    """Return `images` with their final splits. Added images stay in TRAIN, and move no other."""
    is_original = ~images.is_added
    splits = images.splits.copy()
    splits[is_original] = assign_splits(
        images.task,
        images.targets[is_original],
        images.splits[is_original],
        images.split_groups[is_original],
        group_hashes,
        fractions,
    )
    return replace(images, splits=splits)


def _link_added_images(images: _ImageTable, groups: InferredGroups | None) -> _ImageTable:
    """Return `images` with each added image in the inferred group that its path names.

    An image that is already linked to a held-out group, as a duplicate, stays in that group.
    """
    if not (groups and groups.is_confirmed):
        return images
    added_indices = np.flatnonzero(images.is_added)
    originals = images.select(np.flatnonzero(~images.is_added))
    matches = match_existing_groups(
        groups.pattern_indices,
        originals.labelled_paths,
        originals.split_groups,
        originals.splits != TRAIN,
        images.select(added_indices).labelled_paths,
    )
    should_link = (matches >= 0) & ~images.is_in_held_out_group[added_indices]
    split_groups = images.split_groups.copy()
    split_groups[added_indices[should_link]] = originals.split_groups[matches[should_link]]
    return replace(images, split_groups=split_groups)


def _drop_leaking_added_images(images: _ImageTable, findings: list[Finding]) -> _ImageTable:
    """Return `images` without the added ones whose split group is held out."""
    is_leaking = images.is_added & images.is_in_held_out_group
    findings += [
        Finding(images.records[index].path, "leak", "dropped, as a copy or its group is held out")
        for index in np.flatnonzero(is_leaking)
    ]
    return images.select(np.flatnonzero(~is_leaking))


def _build_dataset(
    images: _ImageTable, image_cache: ImageCache, settings: DataSettings, is_tiny_and_grey: bool
) -> Dataset:
    """Return the dataset of `images`, with an intensity range from the training split alone."""
    statistics = image_cache.intensity_statistics[images.cache_rows[images.splits == TRAIN]]
    input_spec = replace(image_cache.input_spec, is_high_bit_depth=not np.isnan(statistics).all())
    if not settings.levels:  # until now, each image was rescaled by its individual range
        input_spec = replace(input_spec, intensity_range=compute_shared_intensity_range(statistics))
    if input_spec.intensity_range:
        peak_range = compute_peak_range(
            image_cache.intensity_statistics[images.cache_rows], images.splits == TEST
        )
        input_spec = replace(input_spec, peak_range=peak_range)
    # The size of the image with the median area, since no image may have both median sides.
    sizes = image_cache.shapes[images.cache_rows]
    height, width = sizes[np.argsort(sizes.prod(axis=1), kind="stable")[len(sizes) // 2]]
    return Dataset(
        task=images.task,
        input_spec=input_spec,
        is_tiny_and_grey=is_tiny_and_grey,
        digests=image_cache.digests[images.cache_rows],
        targets=images.targets,
        splits=images.splits,
        groups=find_first_indices(images.split_groups),
        original_size=(int(height), int(width)),
    )


def _validate_split_coverage(dataset: Dataset, findings: list[Finding]) -> None:
    """Raise an error if a class has no training image, or if a held-out split is empty."""
    counts = dataset.count_by_class_and_split()
    missing_classes = [dataset.classes[index] for index in np.flatnonzero(counts[:, TRAIN] == 0)]
    if missing_classes:
        dropped_count = sum(finding.kind in ("leak", "label_conflict") for finding in findings)
        raise DataAuditError(
            f"The class {format_names(missing_classes)} has no training image left: "
            f"{dropped_count:,} images have a duplicate or their group in a held-out split, or "
            "the same pixels as an image of another class."
        )
    if not counts[:, [VAL, TEST]].any(axis=0).all():
        raise ConvlineError(
            "There are too few images to train, validate and test. A class needs at least 3 that "
            "are neither duplicates of each other nor in one group."
        )
