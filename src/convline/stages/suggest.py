"""The suggest stage: ranks the images of `data.unlabelled` by how much a label would help."""

from convline.console import log_info, pluralize
from convline.data.manifest import ImageRecord, Manifest
from convline.project import artifacts
from convline.project.paths import ProjectPaths


def run(project: ProjectPaths) -> None:
    unlabelled = artifacts.UNLABELLED_MANIFEST.load(project, Manifest).records
    if unlabelled:
        _rank_images(project, unlabelled)
    else:
        artifacts.LABELLING_QUEUE.save(project, [])


def _rank_images(project: ProjectPaths, unlabelled: list[ImageRecord]) -> None:
    # Imported here, since most projects have no unlabelled images.
    from convline.active_learning.ranking import LabelledData, suggest_labels
    from convline.active_learning.scoring import score_pool
    from convline.data.audit import AuditSummary
    from convline.data.dataset import Dataset
    from convline.project.image_cache import open_project_image_cache
    from convline.project.sources import open_project_tree

    dataset = artifacts.DATASET.load(project, Dataset)
    manifest = artifacts.MANIFEST.load(project, Manifest)
    tree = open_project_tree(project)
    labelled = LabelledData(
        dataset,
        manifest,
        artifacts.IMAGE_PATHS.load(project),
        open_project_image_cache(project, manifest, tree, dataset.input_spec),
        artifacts.AUDIT_SUMMARY.load(project, AuditSummary).group_pattern_indices,
    )
    cache = project.get_cache("pool-scores", score_pool)
    rows, notes = suggest_labels(artifacts.MODEL.load(project), unlabelled, labelled, tree, cache)
    artifacts.LABELLING_QUEUE.save(project, rows)
    summary = f"outputs/to_label.csv ranks {pluralize(len(rows), 'unlabelled image')}"
    log_info("\n".join([f"{summary}; `convline review` shows them.", *notes]))
