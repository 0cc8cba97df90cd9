"""Write a project's report and run record from the artifacts of the earlier stages."""

import os
from pathlib import PurePath

import numpy as np

from convline.config.params import drop_location_params, flatten_params
from convline.data.audit import AuditSummary
from convline.data.dataset import Dataset
from convline.evaluation.diagnostics import Diagnostics
from convline.evaluation.scorecard import EvaluationDetails
from convline.evaluation.settings import EvaluateSettings
from convline.export.check import CheckResult
from convline.inference.predictor import Predictor
from convline.model_metadata import ModelMetadata
from convline.project import artifacts
from convline.project.image_versions import find_versioned_images
from convline.project.paths import ProjectPaths, StageSettings
from convline.project.sources import open_project_tree
from convline.report.context import ReportContext, TrainingProvenance
from convline.report.page import render_report
from convline.storage.files import add_ignore_patterns, hash_file, write_text
from convline.tasks import TASKS
from convline.tracking.store import RunRecord
from convline.training.record import TrainingRecord

_LOGGED_ARTIFACTS = (
    artifacts.MODEL,
    artifacts.METRICS,
    artifacts.CHECK,
    artifacts.PREDICTIONS,
    artifacts.SPLITS,
    artifacts.AUDIT,
    artifacts.LABEL_ISSUES,
    artifacts.OUTCOMES,
    artifacts.DATASET_HEADER,
)


class _ReportStageSettings(StageSettings):
    evaluate: EvaluateSettings


def write_report(project: ProjectPaths) -> tuple[list[str], list[str]]:
    """Write both reports and the run record, and return the summary lines and warnings to print."""
    details = artifacts.EVALUATION_DETAILS.load(project, EvaluationDetails)
    provenance = _load_provenance(project, details)
    context = _load_context(project, details, provenance)
    page, page_without_images = render_report(context)
    _save_report(project, page)
    artifacts.REPORT_WITHOUT_IMAGES.save(project, page_without_images)
    artifacts.RUN_RECORD.save(
        project, _build_run_record(project, context.metadata, details, provenance)
    )

    diagnostics = context.diagnostics
    warnings = list(diagnostics.collect_warnings())
    if provenance.audit.groups_may_leak:
        warnings.append(str(provenance.audit.groups))
    return [*diagnostics.format_headlines(), *diagnostics.format_rates()], warnings


def _save_report(project: ProjectPaths, page: str) -> None:
    """Save the report that has images, and a copy from which it is restored after a checkout."""
    path = artifacts.REPORT.get_path(project)
    add_ignore_patterns(path.parent, path.name)
    artifacts.REPORT.save(project, page)
    digest = hash_file(path)
    artifacts.REPORT_DIGEST.save(project, digest)
    if _can_push_pixels(project):
        artifacts.SHARED_REPORT.save(project, page)
    else:
        write_text(project.get_private_path(digest, ".html"), page)


def _can_push_pixels(project: ProjectPaths) -> bool:
    """Return whether `tracking.send_pictures` is set, or `dvc push` uploads every image anyway."""
    params = project.load_params()
    if params["tracking"]["send_pictures"]:
        return True
    data_params = params["data"]
    sources = list(filter(None, (data_params["source"], data_params["unlabelled"])))
    if data_params["images"]:
        sources.append(str(PurePath(data_params["source"]).parent / data_params["images"]))
    versioned_images = (find_versioned_images(project, source) for source in sources)
    # A table can list images outside its directory.
    return all(images and images.is_pushed for images in versioned_images) and not any(
        os.path.isabs(path) or os.path.normpath(path).startswith(os.pardir)
        for path in artifacts.IMAGE_PATHS.load(project)
    )


def _load_provenance(project: ProjectPaths, details: EvaluationDetails) -> TrainingProvenance:
    dataset = artifacts.DATASET.load(project, Dataset)
    return TrainingProvenance(
        params=drop_location_params(project.load_params()),
        split_sizes=np.bincount(dataset.splits).tolist(),
        class_counts=dataset.count_by_class_and_split(),
        audit=artifacts.AUDIT_SUMMARY.load(project, AuditSummary),
        training=artifacts.TRAINING.load(project, TrainingRecord),
        sample_images=artifacts.SAMPLE_IMAGES.load(project),
        label_issues=details.label_issues,
        check=artifacts.CHECK.load(project, CheckResult),
    )


def _load_context(
    project: ProjectPaths, details: EvaluationDetails, provenance: TrainingProvenance
) -> ReportContext:
    model_path = artifacts.MODEL.get_path(project)
    metadata = Predictor(model_path).metadata
    params = project.load_params()
    tracking = params["tracking"]
    goals = project.load_settings(_ReportStageSettings).evaluate.resolve_goals(
        metadata.classes, TASKS[metadata.task].is_multi_label
    )
    return ReportContext(
        title=tracking["experiment"] or tracking["project_name"] or project.workspace.name,
        # The report is cached and shared, so it must not contain the source's absolute path.
        source_name=params["data"].get("dataset") or PurePath(params["data"]["source"]).name,
        metadata=metadata,
        model_bytes=model_path.stat().st_size,
        diagnostics=Diagnostics(
            details.scorecards["test"],
            metadata.decision_rule,
            goals,
            details.scorecards["val"],
            details.scorecards.get("cv"),
        ),
        errors=details.errors,
        read_image=open_project_tree(project).read_bytes,
        heatmaps=list(artifacts.ACTIVATION_MAPS.load(project)),
        provenance=provenance,
    )


def _build_run_record(
    project: ProjectPaths,
    metadata: ModelMetadata,
    details: EvaluationDetails,
    provenance: TrainingProvenance,
) -> RunRecord:
    """Return all that MLflow shows, so that a lost run can be recreated from cached outputs."""
    training = provenance.training
    metrics = {split: scorecard.metrics for split, scorecard in details.scorecards.items()}
    metrics["check"] = {
        "agreement": provenance.check.agreement,
        "largest_difference": provenance.check.largest_difference,
    }
    fingerprints = metadata.fingerprints | {"images": provenance.audit.manifest}
    tags = flatten_params({"fingerprint": fingerprints, **training.environment.model_dump()})
    return RunRecord(
        training_fingerprint=training.fingerprint,
        metadata_fingerprint=metadata.fingerprint,
        class_count=len(metadata.classes),
        params=provenance.params,
        resolved_settings=flatten_params({"chosen": training.resolved_settings}),
        tags={name: str(value) for name, value in tags.items()},
        history=[epoch.model_dump() for epoch in training.history],
        metrics=flatten_params(metrics),
        files={
            artifact.relative_path: hash_file(artifact.get_path(project))
            for artifact in _LOGGED_ARTIFACTS
        },
    )
