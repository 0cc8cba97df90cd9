"""Running two models on the same images, none of which leaks from the training of either."""

import posixpath
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from convline.console import pluralize
from convline.data.leakage.duplicates import encode_keys, unite_groupings
from convline.data.manifest import ImageRecord, Manifest, fill_digests
from convline.errors import ConvlineError
from convline.evaluation.comparison import (
    ImageOutcome,
    PairedRuns,
    RunResult,
    find_leaked_digests,
)
from convline.evaluation.new_images import (
    ClassMapping,
    ModelProvenance,
    compute_groups,
    find_leaks,
    format_leak_notes,
    predict_images,
    predict_unseen_images,
)
from convline.inference.predictor import Predictor
from convline.labels import Label
from convline.lineage.provenance import ProjectImages, load_project_images, load_run_provenance
from convline.project import artifacts
from convline.storage.cache import DirectoryCache
from convline.storage.files import read_csv
from convline.storage.filesystem import FileTree
from convline.typing import FloatArray


class LoadedModel(NamedTuple):
    """A model that is ready to predict, with what is known about its training."""

    run: RunResult
    predictor: Predictor
    provenance: ModelProvenance | None


def load_run_model(run: RunResult) -> LoadedModel:
    """Return the model of `run`, which is downloaded if necessary."""
    assert run.fetch_file
    with tempfile.TemporaryDirectory() as directory:
        predictor = Predictor(run.fetch_file(artifacts.MODEL.relative_path, Path(directory)))
    return LoadedModel(run, predictor, load_run_provenance(run))


def pair_on_test_images(first: RunResult, second: RunResult) -> PairedRuns:
    """Return both runs with an outcome for each test image of either that neither has seen.

    A stored prediction is used where there is one. For the others, the model runs on the
    project's images.
    """
    leaked_digests = find_leaked_digests(first, second)
    notes: list[str] = []
    runs = []
    for run, other in ((first, second), (second, first)):
        outcomes = {outcome.digest: outcome for outcome in run.outcomes}
        pending = {
            outcome.digest: _transfer_outcome(outcome, other, run)
            for outcome in other.test_outcomes
            if outcome.digest not in outcomes
        }
        if run.has_proxy_outcomes:
            pending |= {outcome.digest: outcome for outcome in run.test_outcomes}
        pending = {digest: pending[digest] for digest in pending.keys() - leaked_digests}
        if pending:
            outcomes = {digest: outcomes[digest] for digest in outcomes.keys() - pending.keys()}
            try:
                new_outcomes = _predict_outcomes(run, other, pending, notes)
            except ConvlineError as error:
                new_outcomes = []
                notes.append(f"Skipped {pluralize(len(pending), 'test image')}. {error}")
            outcomes |= {outcome.digest: outcome for outcome in new_outcomes}
        runs.append(replace(run, outcomes=sorted(outcomes.values())))
    return PairedRuns(runs[0], _unite_groups(*runs), notes)


def pair_on_source(
    models: Sequence[LoadedModel],
    manifest: Manifest,
    tree: FileTree,
    cache: DirectoryCache,
    should_infer_groups: bool,
) -> PairedRuns:
    """Return the runs of two `models` with their outcomes on the unseen images of `manifest`."""
    records = manifest.records
    notes = list(manifest.notes)
    mappings, predictions, findings = [], [], []
    for run, predictor, provenance in models:
        notes += _format_provenance_notes(run.name, provenance)
        provenance = provenance or ModelProvenance(set(), {}, None)
        mappings.append(
            ClassMapping.from_manifest(predictor.task, manifest, provenance.class_renames)
        )
        records, probabilities, model_findings = predict_unseen_images(
            predictor, records, tree, provenance, mappings[-1], cache
        )
        paths = (record.path for record in records)
        predictions.append(
            dict(zip(paths, _decode_predictions(predictor, probabilities), strict=True))
        )
        findings += model_findings
    notes += format_leak_notes(findings, "either model")
    unreadable_paths = [
        finding.path for finding in (*manifest.findings, *findings) if finding.kind == "unreadable"
    ]
    if unreadable_paths:
        notes.append(
            f"Skipped {pluralize(len(unreadable_paths), 'unreadable image')}, such as "
            f"{unreadable_paths[0]}."
        )

    first, second = (model.run for model in models)
    # A class that the models name differently gets the name that the second one has for it.
    first_names, second_names = (mapping.model_names for mapping in mappings)
    renames = {
        first_names[name]: second_names[name]
        for name in manifest.classes
        if first_names[name] and second_names[name] and first_names[name] not in second.classes
    }

    def rename(names: Sequence[str]) -> list[str]:
        return [renames.get(name) or name for name in names]

    first = replace(
        first, classes=rename(first.classes), positive_classes=rename(first.positive_classes)
    )
    predictions[0] = {
        path: Label.from_names(rename(label.present)) for path, label in predictions[0].items()
    }
    joint_mapping = ClassMapping(
        second.task_type(sorted({*first.classes, *second.classes})),
        {name: second_names[name] or first_names[name] for name in manifest.classes},
    )
    labels = joint_mapping.map_labels(records)
    groups = compute_groups(records, tree, cache, should_infer_groups).tolist()
    first, second = (
        replace(
            run,
            # The path replaces the digest as the key, so that copies count as in `evaluate`.
            outcomes=[
                ImageOutcome(path, "test", group, path, str(label or source_label), str(rows[path]))
                for (path, source_label, *_), label, group in zip(
                    records, labels, groups, strict=True
                )
            ],
        )
        for run, rows in zip((first, second), predictions, strict=True)
    )
    return PairedRuns(first, second, notes)


def _transfer_outcome(outcome: ImageOutcome, origin: RunResult, target: RunResult) -> ImageOutcome:
    """Return a test image of `origin` as one of `target`, with a group ID that is unused there."""
    label = Label.parse(outcome.label, origin.is_multi_label)
    if origin.is_multi_label:
        unknown_classes = set(target.classes) - set(origin.classes)
        label = Label.from_names(label.present, [*label.unknown, *unknown_classes])
    return outcome._replace(group=-1 - outcome.group, label=str(label))


def _predict_outcomes(
    run: RunResult, other: RunResult, pending: dict[str, ImageOutcome], notes: list[str]
) -> list[ImageOutcome]:
    """Return the outcomes in `pending` with the predictions of `run`, and extend `notes`.

    An image that leaks from the run's training is returned as one of its training images.
    """
    images = load_project_images(other.name, set(pending))
    images = images or load_project_images(run.name, set(pending))
    records = _select_unchanged_records(images) if images else []
    if not (images and records):
        raise ConvlineError(
            f"They are not among the project's current images, so {run.name} cannot predict them."
        )
    if len(records) < len(pending):
        notes.append(
            f"Skipped {pluralize(len(pending) - len(records), 'test image')} that the project no "
            "longer has."
        )
    _, predictor, provenance = load_run_model(run)
    assert provenance
    run_digests = {outcome.digest for outcome in run.outcomes}  # its splits have checked these
    foreign_records = [record for record in records if record.digest not in run_digests]
    leaked_paths = set()
    if foreign_records:
        if provenance.seen_images:
            names = {name for record in records for name in sum(record.label, ())}
            identity = ClassMapping(run.task_type(sorted(names)), {name: name for name in names})
            leaks = find_leaks(
                foreign_records, images.image_cache, identity, *provenance.seen_images
            )
            leaked_paths = {leak.path for leak in leaks}
        provenance_notes = list(_format_provenance_notes(run.name, provenance))
        if provenance_notes:
            # An image that was saved again has replaced its original, but still has its name.
            seen_stems = _load_seen_stems(run)
            leaked_paths |= {
                record.path
                for record in foreign_records
                if posixpath.splitext(record.path)[0] in seen_stems
            }
            notes += provenance_notes
    leaked = [record for record in records if record.path in leaked_paths]
    unseen = [record for record in records if record.path not in leaked_paths]
    unseen, probabilities, _ = predict_images(predictor, unseen, images.tree)
    return [
        *(pending[record.digest]._replace(split="train") for record in leaked),
        *(
            pending[record.digest]._replace(prediction=str(prediction))
            for record, prediction in zip(
                unseen, _decode_predictions(predictor, probabilities), strict=True
            )
        ),
    ]


def _select_unchanged_records(images: ProjectImages) -> list[ImageRecord]:
    """Return one record for each digest whose file still has that content."""
    current_records = [record._replace(digest="") for record in images.records]
    with tempfile.TemporaryDirectory() as directory:
        fill_digests(current_records, images.tree, Path(directory, "digests"))
    pairs = zip(images.records, current_records, strict=True)
    return list({record.digest: record for record, current in pairs if record == current}.values())


def _load_seen_stems(run: RunResult) -> set[str]:
    """Return the paths of the run's training and validation images, without their extensions."""
    assert run.fetch_file
    with tempfile.TemporaryDirectory() as directory:
        rows = read_csv(run.fetch_file(artifacts.SPLITS.relative_path, Path(directory)))
        return {posixpath.splitext(row["path"])[0] for row in rows if row["split"] != "test"}


def _unite_groups(first: RunResult, second: RunResult) -> RunResult:
    """Return `second`, with its test images in one group wherever either run links them."""
    first_groups = {outcome.digest: outcome.group for outcome in first.outcomes}
    outcomes = second.test_outcomes
    if not outcomes:
        return second
    groups = unite_groupings(
        encode_keys(outcome.group for outcome in outcomes),
        encode_keys(first_groups.get(outcome.digest, outcome.digest) for outcome in outcomes),
    )
    united = [
        outcome._replace(group=outcomes[index].group)
        for outcome, index in zip(outcomes, groups.tolist(), strict=True)
    ]
    seen = [outcome for outcome in second.outcomes if outcome.split != "test"]
    return replace(second, outcomes=[*seen, *united])


def _decode_predictions(predictor: Predictor, probabilities: FloatArray) -> list[Label]:
    """Return the model's prediction for each row of `probabilities`."""
    task = predictor.task
    return task.decode_targets(
        task.predict_targets(probabilities, predictor.metadata.decision_rule)
    )


def _format_provenance_notes(name: str, provenance: ModelProvenance | None) -> Iterator[str]:
    """Yield a note if some training images of the model `name` cannot be checked for leakage."""
    if provenance is None:
        yield f"No run was found for {name}, so any of its training images are compared too."
        return
    records = provenance.seen_images[0] if provenance.seen_images else []
    missing_count = len(provenance.seen_digests - {record.digest for record in records})
    if missing_count:
        yield (
            f"The project lacks {pluralize(missing_count, 'training image')} of {name}, so near "
            "duplicates of those may be compared too."
        )
