"""Render the model report: build the views and charts that its templates show."""

import json
from collections import Counter
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from PIL import Image

from convline import __version__
from convline.errors import UnreadableImageError
from convline.evaluation.scorecard import ClassScores, Scorecard
from convline.images import decode_model_input, get_upright_size, open_image
from convline.metrics.intervals import Proportion
from convline.metrics.scores import Estimate
from convline.model_metadata import ModelMetadata
from convline.report.context import ReportContext, TrainingProvenance
from convline.report.rendering import (
    GREY,
    encode_image_uri,
    overlay_heatmap,
    render_chart_uri,
    render_template,
)
from convline.tasks import TASKS
from convline.training.record import TrainingRecord

if TYPE_CHECKING:
    from matplotlib.axes import Axes

View = dict[str, Any]  # built-in values, by the names that a template uses

_MAX_MATRIX_CLASSES = 50
_MAX_LISTED_CONFUSIONS = 8
_THUMBNAIL_AREA = 170**2
_MAX_THUMBNAIL_SIDE = 320
_MAX_SAMPLE_SIDE = 128

_BLUE, _ORANGE = "#2563c9", "#d9730d"
_CURVE_COLOURS = (_BLUE, _ORANGE, "#1a9870", "#c2379a", "#6f4bc4", "#8c6239", "#22aed1", "#1c2430")
_PHASE_SHADING = {  # the legend label and the colour
    "tail": ("fine-tuning", "#e6eefb"),
    "all": ("fine-tuning", "#e6eefb"),
    "scratch": ("fastnet, from scratch", "#fdf1e0"),
}


def render_report(context: ReportContext) -> tuple[str, str]:
    """Return the report as HTML, and a copy without any of the user's images."""
    diagnostics, provenance = context.diagnostics, context.provenance
    test = diagnostics.test
    scorecards = {"Folds": diagnostics.cv, "Validation": diagnostics.val, "Test": test}
    variables = {
        "title": context.title,
        "source_name": context.source_name,
        "model": _build_model_view(context.metadata, context.model_bytes),
        "provenance": provenance and _build_provenance_view(provenance),
        "test": _build_scorecard_view(test),
        "overall": diagnostics.overall_accuracy and _build_rate_view(diagnostics.overall_accuracy),
        "cv": diagnostics.cv and _build_scorecard_view(diagnostics.cv),
        "monitored": {
            split: _build_class_view(scores)
            for split, scores in diagnostics.get_monitored_scores().items()
        },
        "metrics_by_split": {
            name: scorecard.metrics for name, scorecard in scorecards.items() if scorecard
        },
        "notes": [*context.notes, *diagnostics.format_rates()],
        "warnings": list(context.collect_warnings()),
        "matrix": _build_confusion_view(test),
        "curves": _build_curves_view(test),
        "calibration_chart": render_chart_uri(
            "confidence", "accuracy", partial(_draw_reliability, test)
        ),
        "errors": [
            {
                "index": index,
                "path": error.path,
                "label": error.label,
                "class_index": error.class_index,
                "kind": error.kind,
                "probability": error.probability,
            }
            for index, error in enumerate(context.errors)
        ],
    }
    return (
        render_template("report.html", images=_build_images_view(context), **variables),
        render_template("report.html", images=None, **variables),
    )


def _build_images_view(context: ReportContext) -> View:
    """Return the templates' only access to the user's pixels, so that it can be left out."""

    @cache
    def load_thumbnail(path: str) -> Image.Image:
        """Decode an image as for the model, but in its original aspect ratio."""
        try:
            image = open_image(context.read_image(path))
            height, width = get_upright_size(image)
            scale = min(1, (_THUMBNAIL_AREA / (height * width)) ** 0.5)
            size = max(1, round(height * scale)), max(1, round(width * scale))
            return decode_model_input(image, replace(context.metadata.input_spec, size=size))
        except UnreadableImageError:  # deleted since the prepare stage
            return Image.new("RGB", (1, 1), "lightgrey")

    samples = context.provenance.sample_images if context.provenance else ()
    return {
        "get_uri": lambda path: encode_image_uri(load_thumbnail(path), _MAX_THUMBNAIL_SIDE),
        "sample_uris": [encode_image_uri(sample, _MAX_SAMPLE_SIDE) for sample in samples],
        "heatmap_uris": [
            encode_image_uri(
                overlay_heatmap(load_thumbnail(error.path), heatmap), _MAX_THUMBNAIL_SIDE
            )
            for error, heatmap in zip(context.errors, context.heatmaps, strict=False)
        ],
    }


def _build_model_view(metadata: ModelMetadata, model_bytes: int) -> View:
    return {
        "name": metadata.network["name"],
        "parameter_count": metadata.network["weights"],
        "pretrained": metadata.network["pretrained"],
        "megabytes": model_bytes / 1e6,
        "classes": metadata.classes,
        "is_multi_label": TASKS[metadata.task].is_multi_label,
        "input_size": metadata.input_spec.size,
        "thresholds": metadata.decision_rule.thresholds or [0.5] * len(metadata.classes),
        "temperature": metadata.temperature,
        "has_logit_bias": metadata.logit_bias is not None,
        "fingerprints": metadata.fingerprints,
    }


def _build_provenance_view(provenance: TrainingProvenance) -> View:
    audit, training, check = provenance.audit, provenance.training, provenance.check
    return {
        "settings": {
            key: json.dumps(value, ensure_ascii=False) for key, value in provenance.params.items()
        },
        "uses_data_prior": provenance.params.get("evaluate.class_mix") == "data",
        "split_sizes": provenance.split_sizes,
        "class_counts": provenance.class_counts.tolist(),
        "audit": {
            "median_size": audit.median_shape,
            "notes": audit.notes,
            "grouping": audit.groups,
            "groups_may_leak": audit.groups_may_leak,
            "findings": list(audit.findings.values()),
            "duplicate_pairs": audit.pairs,
        },
        "training": {
            "selection_log": training.selection_log,
            "resolved_settings": training.resolved_settings,
            "epoch_count": len(training.history),
            "best_epoch": training.best_epoch and training.best_epoch.epoch,
            "charts": _render_learning_curves(training),
        },
        "label_issues": {
            "count": provenance.label_issues.count,
            "test_count": provenance.label_issues.test_count,
            "covers_training": provenance.label_issues.covers_training,
            "examples": provenance.label_issues.examples,
        },
        "check": {
            "passed": check.passed,
            "image_count": check.images,
            "max_difference": check.largest_difference,
            "tolerance": check.tolerance,
            "agreement": check.agreement,
            "full_size_count": check.full_size and check.full_size.images,
            "full_size_agreement": check.full_size and check.full_size.agreement,
        },
        "environment": {
            "hardware": training.environment.hardware,
            "thread_count": training.environment.threads,
            "versions": {"convline": __version__, **training.environment.version},
        },
    }


def _build_scorecard_view(scorecard: Scorecard) -> View:
    return {
        "metrics": scorecard.metrics,
        "primary_name": scorecard.primary_metric_name,
        "primary": _build_score_view(scorecard.primary_estimate),
        "accuracy_name": scorecard.accuracy_name,
        "baseline": scorecard.baseline,
        "size_description": scorecard.size_description,
        "classes_by_f1": [
            {"index": index, **_build_class_view(scores)}
            for index, scores in scorecard.classes_by_f1
        ],
    }


def _build_class_view(scores: ClassScores) -> View:
    return {
        "name": scores.name,
        "recall": _build_rate_view(scores.recall),
        "precision": _build_rate_view(scores.precision),
        "false_alarms": _build_rate_view(scores.false_alarms),
        "f1": _build_score_view(scores.f1),
        "average_precision": _build_score_view(scores.average_precision),
        "mean_confidence": scores.confidence,
    }


def _build_score_view(score: Estimate | Proportion) -> View:
    return {"value": score.value, "low": score.low, "high": score.high}


def _build_rate_view(rate: Proportion) -> View:
    return {"count": rate.successes, "total": rate.total, **_build_score_view(rate)}


def _build_confusion_view(scorecard: Scorecard) -> View:
    """Return the confusion matrix, with `counts` by `(true class, predicted class)`.

    Above `_MAX_MATRIX_CLASSES` it keeps the most confused classes, and a last column, None, counts
    all other predictions.
    """
    confusions = sorted(
        (cell for cell in scorecard.confusion if cell[0] != cell[1]), key=lambda cell: -cell[2]
    )
    rows = list(range(len(scorecard.classes)))
    if len(rows) > _MAX_MATRIX_CLASSES:
        confused_classes = dict.fromkeys(index for *pair, _ in confusions for index in pair)
        rows = sorted(list(confused_classes)[: _MAX_MATRIX_CLASSES // 2])
    counts: Counter[tuple[int, int | None]] = Counter()
    for true_index, predicted_index, count in scorecard.confusion:
        counts[true_index, predicted_index if predicted_index in rows else None] += count
    return {
        "row_totals": {index: scorecard.classes[index].recall.total for index in rows},
        "columns": [*rows, None] if len(rows) < len(scorecard.classes) else rows,
        "counts": counts,
        "digit_count": len(str(max(counts.values(), default=0))),
        "error_count": sum(count for *_, count in confusions),
        "top_confusions": confusions[:_MAX_LISTED_CONFUSIONS],
    }


def _build_curves_view(scorecard: Scorecard) -> View | None:
    """Return the ROC and precision-recall charts with their legend, if there are any curves."""
    series = [
        (curve, colour, scores)
        for curve, colour, scores in zip(
            scorecard.curves, _CURVE_COLOURS, scorecard.detection_targets, strict=False
        )
        if curve
    ]
    if not series:
        return None

    def draw_roc(axes: "Axes") -> None:
        _format_unit_axes(axes, has_diagonal=True)
        for curve, colour, _ in series:
            axes.plot(curve["false_alarm_rate"], curve["recall"], color=colour)

    def draw_precision_recall(axes: "Axes") -> None:
        _format_unit_axes(axes, has_diagonal=False)
        for curve, colour, _ in series:
            axes.step(curve["recall"], curve["precision"], color=colour)

    return {
        "roc": render_chart_uri("false alarm rate", "recall", draw_roc),
        "precision_recall": render_chart_uri("recall", "precision", draw_precision_recall),
        "legend": [{"colour": colour, **_build_class_view(scores)} for _, colour, scores in series],
        "count": len(scorecard.curves),
        "target_count": len(scorecard.detection_targets),
    }


def _draw_reliability(scorecard: Scorecard, axes: "Axes") -> None:
    """Draw a reliability diagram, whose markers grow with the number of predictions in a bin."""
    _format_unit_axes(axes, has_diagonal=True)
    for confidence, accuracy, count in scorecard.reliability:
        size = 10 + 200 * (count / max(n for *_, n in scorecard.reliability)) ** 0.5
        axes.scatter(confidence, accuracy, size, _BLUE, alpha=0.8, clip_on=False, zorder=3)


def _format_unit_axes(axes: "Axes", has_diagonal: bool) -> None:
    """Show both axes from 0 to 100%."""
    axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:.0%}")
    if has_diagonal:
        axes.plot([0, 1], [0, 1], color=GREY, linestyle=":")


def _render_learning_curves(training: TrainingRecord) -> View | None:
    """Return the loss and accuracy charts, or None for a single fit, such as a linear probe."""
    history = training.history
    if len(history) < 2:
        return None
    losses = {
        "training": [metrics.train_loss for metrics in history],
        "validation": [metrics.val_loss for metrics in history],
    }
    accuracies = {
        "accuracy": [metrics.val_accuracy for metrics in history],
        "balanced accuracy": [metrics.val_balanced_accuracy for metrics in history],
    }

    def draw_accuracies(axes: "Axes") -> None:
        _draw_history(training, accuracies, axes)
        axes.yaxis.set_major_formatter("{x:.1%}")

    return {
        "loss": render_chart_uri("epoch", "loss", partial(_draw_history, training, losses)),
        "accuracy": render_chart_uri("epoch", "validation accuracy", draw_accuracies),
    }


def _draw_history(training: TrainingRecord, series: dict[str, list[float]], axes: "Axes") -> None:
    """Draw two `series` by epoch, shade the later phases, and mark the best epoch."""
    epochs = [metrics.epoch for metrics in training.history]
    for (label, values), colour in zip(series.items(), (_ORANGE, _BLUE), strict=True):
        axes.plot(epochs, values, ".-", color=colour, label=label)
    for phase, (label, colour) in _PHASE_SHADING.items():
        span = [metrics.epoch for metrics in training.history if metrics.phase == phase]
        if 0 < len(span) < len(epochs):
            axes.axvspan(span[0] - 0.5, span[-1] + 0.5, color=colour, zorder=0, label=label)
    if training.best_epoch:
        axes.axvline(training.best_epoch.epoch, color=GREY, linestyle=":", label="best epoch")
    axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    axes.legend()
