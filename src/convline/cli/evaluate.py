"""The `evaluate` command: scores a model file on new images, without a project or PyTorch."""

import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from pydantic import ValidationError

from convline.cli.model_file import open_model_file
from convline.config.overrides import merge_overrides, parse_overrides
from convline.config.params import get_common_defaults, is_in_sections
from convline.console import print_line
from convline.data.manifest import Finding, Manifest, fill_digests
from convline.data.settings import AmbiguousSourceError, DataSettings
from convline.data.sources.source import open_source
from convline.errors import UsageError, format_names
from convline.evaluation.new_images import (
    LEAK_DESCRIPTIONS,
    ModelProvenance,
    NewImageEvaluation,
    evaluate_new_images,
)
from convline.evaluation.scorecard import Scorecard
from convline.inference.predictor import Predictor
from convline.lineage.provenance import find_provenance
from convline.metrics.intervals import Proportion
from convline.model_metadata import ModelMetadata
from convline.project.paths import ProjectPaths
from convline.report.context import ReportContext
from convline.report.page import render_report
from convline.storage.cache import DirectoryCache
from convline.storage.files import make_absolute, write_csv, write_json, write_text
from convline.storage.filesystem import FileTree

# The settings that control how a source is read. Any other would have no effect.
_SOURCE_SETTINGS = tuple(
    f"data.{name}"
    for name in (
        *("classes", "exclude", "label_level", "label_pattern", "group_pattern"),
        *("tables", "images", "columns", "multi_label", "zip_encoding"),
    )
)
_MAX_LISTED_CLASSES = 50


def evaluate(
    model: str, source: str, overrides: list[str], output: Path, threads: int | None
) -> None:
    """Score `model` on the labelled images at `source`, and write the results to `output`."""
    source_path = make_absolute(source)
    output_directory = output.expanduser()
    _validate_paths(source_path.resolve(), output_directory.resolve())
    with open_model_file(model) as model_path:
        predictor = Predictor(model_path, threads=threads)
        model_size = model_path.stat().st_size
    settings = parse_source_settings(source_path, overrides, predictor.task.is_multi_label)
    with tempfile.TemporaryDirectory() as temporary_directory:
        manifest, tree = read_source(source_path, settings, Path(temporary_directory))
        provenance = find_provenance(model, predictor.metadata)
        result = evaluate_new_images(
            predictor,
            manifest,
            tree,
            provenance,
            DirectoryCache(Path(temporary_directory, "images")),
            should_infer_groups=settings.group_pattern == "auto",
        )
        notes = [*result.notes, *_format_audit_notes(result.findings, provenance), *manifest.notes]
        context = ReportContext(
            Path(model).name,
            source_path.name,
            predictor.metadata,
            model_size,
            result.diagnostics,
            result.errors,
            tree.read_bytes,
            notes=notes,
        )
        write_text(output_directory / "report.html", render_report(context)[0])
    _write_results(output_directory, result, predictor.metadata)

    diagnostics = result.diagnostics
    for lines in (
        diagnostics.format_headlines(),
        _format_class_table(diagnostics.test),
        [*notes, *diagnostics.format_rates()],
    ):
        print_line("\n".join(lines) + "\n")
    for warning in diagnostics.collect_warnings():
        print_line(f"Warning: {warning}\n")
    print_line(
        f"Wrote report.html, metrics.json, predictions.csv and audit.csv to {output_directory}."
    )


def _validate_paths(source_path: Path, output_directory: Path) -> None:
    """Raise `UsageError` if the source is missing, or the output could overwrite other files."""
    if not source_path.exists():
        raise UsageError(f"The source {source_path} does not exist.")
    if output_directory.is_file():
        raise UsageError(f"--output must be a directory, but {output_directory} is a file.")
    if output_directory.is_relative_to(source_path) or source_path in (
        output_directory / "predictions.csv",
        output_directory / "audit.csv",
    ):
        raise UsageError(
            f"--output {output_directory} would write into the source {source_path}. Choose "
            "another directory."
        )
    project = ProjectPaths.find(output_directory)
    if project and output_directory == project.output_directory:
        raise UsageError(
            f"--output {output_directory} holds the project's own results. Choose another "
            "directory."
        )


def parse_source_settings(
    source_path: Path, arguments: list[str], is_multi_label: bool
) -> DataSettings:
    """Return the default `data` settings with the overrides in `arguments` applied."""
    overrides = parse_overrides(arguments)
    for key in overrides:
        if not is_in_sections(key, _SOURCE_SETTINGS):
            raise UsageError(
                f"This command does not take {key}. It takes {format_names(_SOURCE_SETTINGS, 20)}."
            )
    defaults = get_common_defaults()["data"] | {
        "source": str(source_path),
        "keep_splits": False,  # every image is scored, whatever its split
        "multi_label": True if is_multi_label else "auto",
    }
    values = merge_overrides({"data": defaults}, overrides)["data"]
    try:
        return DataSettings.model_validate(values | {"classes": values["classes"] or {}})
    except ValidationError as error:
        problem = error.errors()[0]
        reason = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
        raise UsageError(f"data.{problem['loc'][0]} is {problem['input']!r}: {reason}.") from None


def read_source(
    source_path: Path, settings: DataSettings, temporary_directory: Path
) -> tuple[Manifest, FileTree]:
    """Return the source's manifest, with digests, and its files."""
    try:
        source = open_source(
            source_path, settings, DirectoryCache(temporary_directory / "archives")
        )
        manifest = source.build_manifest()
    except AmbiguousSourceError as error:  # its own message refers to `convline init`
        choices = [f"\n  {meaning}:\n    {override}" for meaning, override in error.choices.items()]
        remedy = " Add the setting that fits to this command." if choices else ""
        raise UsageError("".join([error.problem, remedy, *choices])) from None
    if not manifest.records:
        raise UsageError(
            f"No image in {source_path} has a label. For unlabelled images, use `convline predict`."
        )
    fill_digests(manifest.records, source.tree, temporary_directory / "digests")
    return manifest, source.tree


def _write_results(
    output_directory: Path, result: NewImageEvaluation, metadata: ModelMetadata
) -> None:
    """Write `predictions.csv`, `metrics.json` and `audit.csv`."""
    predictions = result.predictions
    columns = {
        "path": result.paths,
        "label": map(str, result.labels),
        "prediction": map(str, predictions.task.decode_targets(predictions.predictions)),
        "confidence": predictions.confidence.astype(float).round(6),
        "unsure": np.where(predictions.is_confident, "false", "true"),
        "unfamiliar": np.where(predictions.is_ood, "true", "false"),
    }
    write_csv(
        output_directory / "predictions.csv", list(columns), zip(*columns.values(), strict=True)
    )
    scorecard = result.diagnostics.test
    ood_metrics = {"unfamiliar": round(scorecard.ood_rate.value, 6)} if scorecard.ood_rate else {}
    metrics = {"test": scorecard.metrics | ood_metrics, "stored": metadata.metrics}
    accuracy = result.diagnostics.overall_accuracy
    if accuracy:
        metrics["known_classes"] = metrics["test"]
        metrics["test"] = metrics["test"] | {
            "accuracy": round(accuracy.value, 6),
            "accuracy_low": round(accuracy.low, 6),
            "accuracy_high": round(accuracy.high, 6),
            "count": accuracy.total,
            "groups": len(np.unique(predictions.groups)),
        }
    write_json(output_directory / "metrics.json", metrics)
    write_csv(
        output_directory / "audit.csv",
        ("path", "finding", "detail"),
        map(Finding.to_row, result.findings),
    )


def _format_audit_notes(
    findings: list[Finding], provenance: ModelProvenance | None
) -> Iterator[str]:
    """Yield notes on the leakage checks that could not run, and on the other findings."""
    if provenance is None:
        yield "The model's project was not found, so any of its training images are scored too."
    elif provenance.seen_images is None:
        yield "The model's training images were not found, so any near duplicates are scored too."
    counts = Counter(finding.kind for finding in findings if finding.kind not in LEAK_DESCRIPTIONS)
    if counts:
        kinds = (f"{kind.replace('_', ' ')} ({count:,})" for kind, count in counts.most_common())
        yield f"audit.csv lists what else was excluded or changed: {', '.join(kinds)}."


def _format_class_table(scorecard: Scorecard) -> Iterator[str]:
    """Yield the lines of a table of each class's recall and precision, lowest F1 first."""
    rows = [row for _, row in scorecard.classes_by_f1 if row.recall.total or row.precision.total]
    yield f"{'images':>7}  {'recall':22}  {'precision':22}  class"
    for row in rows[:_MAX_LISTED_CLASSES]:
        yield (
            f"{row.recall.total:7,}  {_format_rate(row.recall):22}  "
            f"{_format_rate(row.precision):22}  {row.name}"
        )
    if len(rows) > _MAX_LISTED_CLASSES:
        yield f"The report has the other {len(rows) - _MAX_LISTED_CLASSES:,}."


def _format_rate(rate: Proportion) -> str:
    return f"{rate.value:6.1%} ({rate.low:.0%} to {rate.high:.0%})" if rate.total else f"{'-':>6}"
