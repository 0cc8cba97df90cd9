"""The configure stage, which always runs. It writes the other stages' inputs for DVC to compare."""

from pathlib import Path

from convline.config.compose import resolve_params
from convline.config.params import select_stage_params
from convline.config.settings import ProjectSettings, validate_params
from convline.console import log_info
from convline.data.manifest import Manifest
from convline.lineage.snapshots import check_out_images, commit_images
from convline.project import artifacts
from convline.project.paths import ProjectPaths
from convline.project.scan import save_completed_corrections, scan_with_digests
from convline.project.stage_inputs import compute_stage_hash, get_revision_settings
from convline.storage.cache import DirectoryCache
from convline.storage.files import write_text


def run(project: ProjectPaths) -> None:
    """Validate the settings, scan the images, and save each stage's settings and code hash."""
    resolved = resolve_params(project.conf_directory, project.params_file)
    settings = validate_params(resolved.params)
    if resolved.notice:
        log_info(resolved.notice)
    source_paths = [*filter(None, (settings.data.source, settings.data.unlabelled))]
    for source_path in source_paths:
        check_out_images(project, source_path)
    scan = scan_with_digests(project, settings)
    save_completed_corrections(project, scan.completed_corrections)
    for source_path in source_paths:
        commit_images(project, source_path, scan.files_fingerprint)

    write_text(project.params_file, resolved.to_yaml())
    artifacts.MANIFEST.save(project, scan.manifest)
    artifacts.UNLABELLED_MANIFEST.save(project, Manifest([], scan.unlabelled, [], None))
    for stage in artifacts.HASHED_STAGES:
        code_hash = compute_stage_hash(stage, project, resolved.params["model"])
        artifacts.CODE_HASHES[stage].save(project, code_hash)
        stage_settings = select_stage_params(stage, resolved.params)
        if stage == "train":
            stage_settings |= get_revision_settings(project)
        artifacts.STAGE_SETTINGS[stage].save(project, stage_settings)
    if settings.train.has_components or resolved.params["model"].get("arguments"):
        _validate_components(project, settings, scan.manifest)


def _validate_components(
    project: ProjectPaths, settings: ProjectSettings, manifest: Manifest
) -> None:
    """Build the user's components. That imports torch, so a success is cached."""

    def validate(_directory: Path) -> None:
        from convline.training.component_check import validate_components

        validate_components(
            settings.model, settings.train, manifest.classes, manifest.is_multi_label, project.root
        )

    code_hash = artifacts.CODE_HASHES["train"].load(project)
    key = [
        artifacts.STAGE_SETTINGS["train"].load(project),
        manifest.classes,
        manifest.is_multi_label,
    ]
    DirectoryCache(project.cache_directory / "components", code_hash).get_or_build(key, validate)
