"""Cached Grad-CAM maps of the worst test errors. They are all that evaluation needs PyTorch for."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from convline.data.dataset import Dataset
from convline.data.manifest import TEST
from convline.data.splits import OutOfFoldLogits
from convline.evaluation.error_analysis import Misclassification, find_worst_errors
from convline.evaluation.evaluate import predict_test_split
from convline.evaluation.settings import EvaluateSettings
from convline.metrics.scores import PredictionSet
from convline.project import artifacts
from convline.project.image_cache import load_pixels
from convline.project.paths import ProjectPaths
from convline.storage.files import hash_file
from convline.training.record import TrainingRecord
from convline.typing import FloatArray

_MAP_SIDE = 56


def cache_error_maps(project: ProjectPaths, dataset: Dataset, settings: EvaluateSettings) -> None:
    """Compute the maps that the evaluate stage will ask for, while PyTorch is still loaded."""
    predictions, _ = predict_test_split(
        dataset,
        artifacts.HOLDOUT_LOGITS.load(project, OutOfFoldLogits),
        artifacts.TEST_LOGITS.load(project),
        artifacts.TEST_DISTANCES.load(project),
        settings,
    )
    load_error_maps(project, dataset, find_test_errors(project, dataset, predictions))


def find_test_errors(
    project: ProjectPaths, dataset: Dataset, test_predictions: PredictionSet
) -> list[Misclassification]:
    """Return the worst errors among `test_predictions`, with the paths of their images."""
    paths = artifacts.IMAGE_PATHS.load(project)
    return find_worst_errors(test_predictions, [paths[i] for i in dataset.get_indices(TEST)])


def load_error_maps(
    project: ProjectPaths, dataset: Dataset, errors: Sequence[Misclassification]
) -> FloatArray:
    """Return a map `[error_count, height, width]` for each of `errors`, computed if not cached."""
    if not errors:
        return np.empty(0, np.float16)
    training = artifacts.TRAINING.load(project, TrainingRecord)
    weights_path = artifacts.WEIGHTS.get_path(project)
    test_indices = dataset.get_indices(TEST)
    requests = [(int(test_indices[error.row]), error.class_index) for error in errors]

    def write_maps(directory: Path) -> None:
        from convline.explain.activations import compute_grad_cam
        from convline.models.build import load_network

        network = load_network(training.model_spec, weights_path, project.root)
        pixels = load_pixels(project, dataset, training.model_spec.size)
        maps = [
            compute_grad_cam(
                network,
                pixels[image_index],
                class_index,
                _MAP_SIDE,
                is_multi_label=dataset.task.is_multi_label,
            )
            for image_index, class_index in requests
        ]
        np.save(directory / "maps.npy", np.array(maps, np.float16))

    key = [training.fingerprint, hash_file(weights_path), requests]
    return np.load(project.get_cache("maps", write_maps).get_or_build(key, write_maps) / "maps.npy")
