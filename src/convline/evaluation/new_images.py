"""Evaluating a model file on labelled images from outside its project."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple, Self

import numpy as np

from convline.console import pluralize, track_progress
from convline.data.image_cache import THUMBNAIL_SIDE, ImageCache, get_digests, open_image_cache
from convline.data.leakage.duplicates import (
    find_cached_near_duplicates,
    find_clusters,
    find_near_duplicates,
)
from convline.data.leakage.groups import infer_groups
from convline.data.manifest import MAX_UNREADABLE_FRACTION, Finding, ImageRecord, Manifest
from convline.errors import ConvlineError, UsageError, format_names
from convline.evaluation.diagnostics import Diagnostics
from convline.evaluation.error_analysis import Misclassification, find_worst_errors
from convline.evaluation.scorecard import Scorecard, get_estimate, is_significant_difference
from convline.images import InputSpec
from convline.inference.inputs import TreeFile
from convline.inference.predictor import Predictor
from convline.labels import Label
from convline.metrics.intervals import Proportion
from convline.metrics.scores import Estimate, PredictionSet
from convline.model_metadata import ModelMetadata
from convline.names import normalize_name
from convline.storage.cache import DirectoryCache
from convline.storage.filesystem import FileTree
from convline.tasks import TASKS, Task
from convline.typing import BoolArray, FloatArray, IntArray

# The kinds of finding that exclude an image as data leakage, each with its description.
LEAK_DESCRIPTIONS = {
    "trained_on": "that {model} was trained or validated on",
    "trained_on_copy": "with a near duplicate that {model} was trained or validated on",
    "trained_on_group": "in a group that {model} was trained or validated on. If the group "
    "names match only by coincidence, omit data.group_pattern or set data.columns.group=null",
}
_THUMBNAIL_SPEC = InputSpec((THUMBNAIL_SIDE, THUMBNAIL_SIDE))

CachedImages = tuple[list[ImageRecord], ImageCache]


class ModelProvenance(NamedTuple):
    """What is known about the data that a model was trained and validated on."""

    seen_digests: set[str]
    class_renames: dict[str, str | None]  # its `data.classes`
    seen_images: CachedImages | None  # those that are still available


@dataclass(frozen=True)
class NewImageEvaluation:
    """The result of `evaluate_new_images`."""

    paths: list[str]  # of the readable images that the model has not seen
    labels: list[Label]  # in the model's class names, or the source's if the model lacks the class
    predictions: PredictionSet  # a row for each of `paths`, whether or not it was scored
    diagnostics: Diagnostics
    errors: list[Misclassification]
    findings: list[Finding]
    notes: list[str]


@dataclass(frozen=True)
class ClassMapping:
    """A mapping from the class names of a source to those of a model."""

    task: Task
    model_names: dict[str, str | None]  # None for a class that the model lacks

    @classmethod
    def from_manifest(
        cls, task: Task, manifest: Manifest, class_renames: Mapping[str, str | None]
    ) -> Self:
        """Match each name exactly, or else normalized, or else through `class_renames`.

        `class_renames` is the `data.classes` that the model was trained with.
        """
        if manifest.is_multi_label != task.is_multi_label:
            raise UsageError(
                "The source is multi-label, but the model is single-label. Select one column "
                "with data.columns.label."
            )
        lookup = {normalize_name(name): name for name in task.classes}
        lookup |= {name: name for name in task.classes}
        renamed = {
            normalize_name(old_name): lookup.get(normalize_name(new_name or ""))
            for old_name, new_name in class_renames.items()
        }
        model_names = {
            name: lookup.get(name)
            or lookup.get(normalize_name(name))
            or renamed.get(normalize_name(name))
            for name in manifest.classes
        }
        if not any(model_names.values()):
            raise UsageError(
                f"None of the labels ({format_names(manifest.classes, 12)}) is among the model's "
                f"classes ({format_names(task.classes, 12)}). Rename them, as in "
                "'data.classes={old: new}'."
            )
        return cls(task, model_names)

    @property
    def absent_classes(self) -> list[str]:
        """Return the model's classes that the source does not name."""
        mapped_names = set(self.model_names.values())
        return [name for name in self.task.classes if name not in mapped_names]

    def map_labels(self, records: list[ImageRecord]) -> list[Label | None]:
        """Return each label in the model's class names, or None if it cannot be scored."""
        mapped = {label: self._map_label(label) for label in {record.label for record in records}}
        return [mapped[record.label] for record in records]

    def count_unmapped_classes(self, records: list[ImageRecord]) -> Counter[str]:
        """Return the image count of each class that the model lacks."""
        return Counter(
            name
            for record in records
            for name in record.label.present
            if not self.model_names[name]
        )

    def _map_label(self, label: Label) -> Label | None:
        present, unknown = (list(filter(None, map(self.model_names.get, names))) for names in label)
        if self.task.is_multi_label:
            return Label.from_names(present, [*unknown, *self.absent_classes])
        return Label.from_names(present) if present else None


def evaluate_new_images(
    predictor: Predictor,
    manifest: Manifest,
    tree: FileTree,
    provenance: ModelProvenance | None,
    cache: DirectoryCache,
    should_infer_groups: bool,
) -> NewImageEvaluation:
    """Score `predictor` on the images of `manifest`, except those that leak from its training.

    Leakage is detected as far as `provenance` allows. `cache` receives the images' thumbnails.
    """
    task, metadata = predictor.task, predictor.metadata
    provenance = provenance or ModelProvenance(set(), {}, None)
    mapping = ClassMapping.from_manifest(task, manifest, provenance.class_renames)
    records, probabilities, findings = predict_unseen_images(
        predictor, manifest.records, tree, provenance, mapping, cache
    )

    labels = mapping.map_labels(records)
    is_scored = np.array([label is not None for label in labels])
    if not is_scored.any():
        raise UsageError("No remaining image is labelled with one of the model's classes.")
    placeholder = Label((task.classes[0],))  # the target of the rows that are not scored
    predictions = PredictionSet(
        task,
        probabilities,
        task.encode_labels([label or placeholder for label in labels]),
        compute_groups(records, tree, cache, should_infer_groups),
        metadata.decision_rule,
    )
    scored_predictions = predictions.select(is_scored)
    scorecard = Scorecard.from_predictions(scored_predictions)
    overall_accuracy = Proportion.from_outcomes(
        predictions.is_correct & is_scored, predictions.groups
    )
    paths = [record.path for record in records]
    return NewImageEvaluation(
        paths=paths,
        labels=[label or record.label for label, record in zip(labels, records, strict=True)],
        predictions=predictions,
        diagnostics=Diagnostics(
            scorecard,
            metadata.decision_rule,
            is_on_new_images=True,
            stored_estimate=(
                None
                if provenance.seen_images
                else get_estimate(metadata.metrics, task.primary_metric)
            ),
            overall_accuracy=None if is_scored.all() else overall_accuracy,
        ),
        errors=find_worst_errors(scored_predictions, list(compress(paths, is_scored))),
        findings=sorted([*manifest.findings, *findings]),
        notes=[
            *_format_class_notes(mapping, records, predictions.is_confident[~is_scored]),
            *format_stored_comparison(scorecard, metadata),
            *format_leak_notes(findings),
        ],
    )


def predict_unseen_images(
    predictor: Predictor,
    records: list[ImageRecord],
    tree: FileTree,
    provenance: ModelProvenance,
    mapping: ClassMapping,
    cache: DirectoryCache,
) -> tuple[list[ImageRecord], FloatArray, list[Finding]]:
    """Return the readable records that do not leak from training, with their probabilities.

    Also return a finding for each of the other records.
    """
    leaks = [
        Finding(record.path, "trained_on", "a training or validation image of the model")
        for record in records
        if record.digest in provenance.seen_digests
    ]
    records = list(compress(records, _mask_leaks(records, leaks)))
    records, probabilities, unreadable = predict_images(predictor, records, tree)
    if provenance.seen_images:
        image_cache = open_image_cache(records, tree, _THUMBNAIL_SPEC, cache)
        leaks += find_leaks(records, image_cache, mapping, *provenance.seen_images)
        is_unseen = _mask_leaks(records, leaks)
        records, probabilities = list(compress(records, is_unseen)), probabilities[is_unseen]
    return records, probabilities, [*leaks, *unreadable]


def find_leaks(
    records: list[ImageRecord],
    image_cache: ImageCache,
    mapping: ClassMapping,
    seen_records: list[ImageRecord],
    seen_image_cache: ImageCache,
) -> Iterator[Finding]:
    """Yield a finding for each of `records` that is a near duplicate or in a group of a seen image.

    As in a project's splits, a near duplicate with another label is not a leak: it may be the
    same part with a crack.
    """
    labels = [record.label for record in seen_records]
    labels += [label or Label() for label in mapping.map_labels(records)]
    # A multi-label source says nothing about the classes that it does not name.
    ignored_classes = set(mapping.absent_classes) if mapping.task.is_multi_label else set()
    label_texts = [str(Label.from_names(set(label.present) - ignored_classes)) for label in labels]
    label_ids = np.unique(label_texts, return_inverse=True)[1]
    sources = [
        (seen_image_cache, seen_image_cache.find_rows(get_digests(seen_records))),
        (image_cache, image_cache.find_rows(get_digests(records))),
    ]
    cluster_ids = find_near_duplicates(
        np.concatenate([source.thumbnails[rows] for source, rows in sources]),
        np.concatenate([source.checksums[rows] for source, rows in sources]),
        np.concatenate([source.shapes[rows].min(axis=1) for source, rows in sources]),
        label_ids,
    )
    keys = list(zip(cluster_ids.tolist(), label_ids.tolist(), strict=True))
    path_by_key = {key: record.path for key, record in zip(keys, seen_records, strict=False)}
    path_by_group = {record.group: record.path for record in seen_records if record.group}
    for record, key in zip(records, keys[len(seen_records) :], strict=True):
        if key in path_by_key:
            yield Finding(
                record.path, "trained_on_copy", "near duplicate of a seen image", path_by_key[key]
            )
        elif record.group in path_by_group:
            yield Finding(
                record.path,
                "trained_on_group",
                "same group as a seen image",
                path_by_group[record.group],
            )


def format_stored_comparison(scorecard: Scorecard, metadata: ModelMetadata) -> Iterator[str]:
    """Yield sentences that compare `scorecard` with the test metrics stored in the model file."""
    stored = get_estimate(metadata.metrics, TASKS[metadata.task].primary_metric)
    yield (
        f"The model's stored test {scorecard.primary_metric_name}, on "
        f"{pluralize(metadata.metrics['count'], 'image')}, is "
        f"{_format_change(stored, scorecard.primary_estimate)}"
    )
    # Accuracy barely changes when the recall of a rare class collapses.
    if metadata.decision_rule.positive_classes and not scorecard.is_multi_label:
        row = scorecard.detection_targets[0]
        for key, name, rate in (
            ("positive_recall", f"recall of {format_names(row.names)}", row.recall),
            ("false_alarm_rate", "false alarm rate", row.false_alarms),
        ):
            if f"{key}_low" in metadata.metrics and rate.total:
                stored = get_estimate(metadata.metrics, key)
                yield f"Its stored {name} is {_format_change(stored, scorecard.get_estimate(key))}"
    if scorecard.ood_rate is None:
        yield "This model file has no out-of-distribution detection. Retrain it to add that."


def _mask_leaks(records: list[ImageRecord], leaks: list[Finding]) -> list[bool]:
    """Return True for each record that is not in `leaks`. Raise if there is none."""
    leaked_paths = {leak.path for leak in leaks}
    is_unseen = [record.path not in leaked_paths for record in records]
    if not any(is_unseen):
        raise ConvlineError(
            "Every image overlaps the model's training data, so none can be scored. Provide new "
            f"images. {' '.join(format_leak_notes(leaks))}"
        )
    return is_unseen


def predict_images(
    predictor: Predictor, records: list[ImageRecord], tree: FileTree
) -> tuple[list[ImageRecord], FloatArray, list[Finding]]:
    """Return the readable records, their probabilities `[images, classes]`, and the failures.

    Raise ConvlineError if so many fail that the scores of the others would be misleading.
    """
    probabilities = np.empty((len(records), len(predictor.classes)), np.float32)
    readable: list[ImageRecord] = []
    failures = []
    predictions = predictor.stream(TreeFile(tree, record.path) for record in records)
    with track_progress("Predicting", len(records)) as advance:
        for record, prediction in zip(records, predictions, strict=True):
            if prediction.error:
                failures.append(Finding(record.path, "unreadable", prediction.error))
            else:
                probabilities[len(readable)] = list(prediction.probabilities.values())
                readable.append(record)
            advance(1)
    lost_classes = _list_classes(records) - _list_classes(readable)
    if lost_classes or len(failures) > MAX_UNREADABLE_FRACTION * len(records):
        raise ConvlineError(
            f"{len(failures):,} of {len(records):,} images cannot be scored, which is more than "
            f"{MAX_UNREADABLE_FRACTION:.0%} or a whole class. For example, {failures[0].path} is "
            f"{failures[0].detail}. Repair them, or add them to data.exclude."
        )
    return readable, probabilities[: len(readable)], failures


def _list_classes(records: list[ImageRecord]) -> set[str]:
    return {name for record in records for name in record.label.present}


def compute_groups(
    records: list[ImageRecord], tree: FileTree, cache: DirectoryCache, should_infer_groups: bool
) -> IntArray:
    """Return a group id for each record, as in a project, so that intervals allow for copies."""
    image_cache = open_image_cache(records, tree, _THUMBNAIL_SPEC, cache)
    rows = image_cache.find_rows(get_digests(records))
    label_ids = np.unique([str(record.label) for record in records], return_inverse=True)[1]
    if should_infer_groups and not any(record.group for record in records):
        inferred = infer_groups(
            [record.path for record in records],
            label_ids,
            np.zeros_like(label_ids),
            image_cache,
            rows,
        )
        records = inferred.assign_groups(records) if inferred else records
    cluster_ids = find_cached_near_duplicates(image_cache, rows, label_ids)
    return find_clusters(
        records, label_ids, rows, cluster_ids, lambda record: record.digest
    ).compute_split_groups()


def _format_change(stored: Estimate, actual: Estimate) -> str:
    """Return the stored score with its interval, and a sentence on how `actual` differs."""
    text = f"{stored.value:.1%} (95% interval {stored.low:.1%} to {stored.high:.1%}). Here it is"
    gap = actual.value - stored.value
    if abs(gap) < 5e-4:
        return f"{text} the same."
    direction = "lower" if gap < 0 else "higher"
    significance = "significant" if is_significant_difference(stored, actual) else "within noise"
    return f"{text} {abs(gap) * 100:.1f} points {direction}, which is {significance}."


def _format_class_notes(
    mapping: ClassMapping, records: list[ImageRecord], is_confident: BoolArray
) -> Iterator[str]:
    """Yield notes on the classes that only the source or only the model has.

    `is_confident` has a value for each image that was not scored.
    """
    unmapped_counts = mapping.count_unmapped_classes(records)
    if unmapped_counts:
        names = format_names((name for name, _ in unmapped_counts.most_common()), 12)
        if mapping.task.is_multi_label:
            yield f"The model lacks {names}. Its own labels are scored on those images too."
        else:
            yield (
                f"The model lacks {names}: {pluralize(len(is_confident), 'image')}, with "
                f"{(~is_confident).sum():,} marked unsure. The accuracy on all images counts them "
                "as errors. Every other score covers the model's classes alone."
            )
    if mapping.absent_classes:
        yield (
            f"No image here is labelled {format_names(mapping.absent_classes, 12)}, so no score "
            "covers that."
        )


def format_leak_notes(findings: list[Finding], model: str = "the model") -> list[str]:
    """Return a sentence for each kind of leakage among `findings`."""
    counts = Counter(finding.kind for finding in findings)
    return [
        f"Excluded {pluralize(counts[kind], 'image')} {description.format(model=model)}."
        for kind, description in LEAK_DESCRIPTIONS.items()
        if counts[kind]
    ]
