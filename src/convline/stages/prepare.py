"""The prepare stage: decode each image once, audit the data, and assign the splits."""

from convline.console import log_info
from convline.data.audit import (
    CONFLICTING_NEAR_DUPLICATES,
    build_audit_summary,
    format_audit_summary,
)
from convline.data.image_cache import choose_input_size
from convline.data.manifest import Finding, Manifest
from convline.data.prepare import DataAuditError, prepare_dataset
from convline.data.settings import DataSettings
from convline.images import DECODER_VERSION, InputSpec
from convline.project import artifacts
from convline.project.image_cache import open_project_image_cache
from convline.project.paths import ProjectPaths, StageSettings
from convline.project.sources import open_project_tree

_AUDIT_HINT = f"{artifacts.AUDIT.relative_path} lists each affected file."


class _Settings(StageSettings):
    data: DataSettings


def run(project: ProjectPaths) -> None:
    """Build the dataset from the manifest, and save it with its splits and its audit."""
    settings = project.load_settings(_Settings).data
    manifest = artifacts.MANIFEST.load(project, Manifest)
    tree = open_project_tree(project)
    input_spec = InputSpec(
        manifest.size or choose_input_size(manifest.records, tree),
        None if settings.levels == "each" else settings.levels,
        DECODER_VERSION,
    )
    image_cache = open_project_image_cache(project, manifest, tree, input_spec)
    findings = list(manifest.findings)
    try:
        prepared = prepare_dataset(manifest, tree, image_cache, settings, findings)
    except DataAuditError as error:
        raise DataAuditError(f"{error} {_AUDIT_HINT}") from None
    finally:  # the audit explains why the data was rejected
        artifacts.AUDIT.save(project, sorted(map(Finding.to_row, findings)))

    # A shared intensity range depends on the training split, and requires decoding again.
    if prepared.dataset.input_spec.intensity_range != input_spec.intensity_range:
        open_project_image_cache(project, manifest, tree, prepared.dataset.input_spec)
    artifacts.SPLITS.save(project, prepared.to_split_rows())
    artifacts.DATASET.save(project, prepared.dataset)
    artifacts.IMAGE_PATHS.save(project, [record.path for record in prepared.records])
    artifacts.LABEL_CONFLICTS.save(project, prepared.label_conflicts)

    summary = build_audit_summary(prepared, findings, manifest, settings)
    if summary.conflicting_near_duplicates:
        summary.findings[CONFLICTING_NEAR_DUPLICATES] += ": `convline review` shows each pair"
    artifacts.AUDIT_SUMMARY.save(project, summary)
    log_info(format_audit_summary(prepared.dataset, summary))
    if summary.findings:
        log_info(_AUDIT_HINT)
