"""Measure a trained project's out-of-distribution (OOD) detection, and what it costs.

    python benchmarks/ood.py PROJECT DIRECTORY...

Each DIRECTORY is an OOD set, of which up to 150 images are used. For a held-out class of the same
set, train with `data.classes={tulips: null}` and give that class's directory. "By confidence" is
what a minimum confidence would catch instead, if it marked 2% of the test images.
"""

import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter

from convline import Predictor
from convline.data.dataset import Dataset
from convline.data.manifest import TEST
from convline.export.graph import export_model
from convline.images import MAX_PIXELS
from convline.inference.inputs import decode_input, iter_inputs
from convline.inference.runtime import create_session
from convline.metrics.scores import PredictionSet
from convline.model_metadata import INPUT_NAME
from convline.models import build
from convline.names import sample_evenly
from convline.ood.detector import export_network
from convline.project import artifacts
from convline.project.image_cache import load_pixels
from convline.project.paths import ProjectPaths
from convline.training.record import TrainingRecord

MAX_OOD_IMAGES, MAX_TEST_IMAGES, TIMING_ROUNDS = 150, 2000, 200

project = ProjectPaths.from_root(Path(sys.argv[1]).resolve())
predictor, dataset = (
    Predictor(artifacts.MODEL.get_path(project)),
    artifacts.DATASET.load(project, Dataset),
)
metadata, task, rng = predictor.metadata, predictor.task, np.random.default_rng(1)
model_spec = artifacts.TRAINING.load(project, TrainingRecord).model_spec
files = [
    export_model(
        export_network(
            build.load_network(model_spec, artifacts.WEIGHTS.get_path(project), project.root)
        ),
        metadata,
    )
]
files.append(artifacts.MODEL.load(project))
without_detector, with_detector = (create_session(content, threads=1) for content in files)


def decode_images(images):
    return [decode_input(image, metadata.input_spec, MAX_PIXELS) for image in images]


def predict_probabilities(session, images):
    return np.concatenate([session.run(None, {INPUT_NAME: image[None]})[0] for image in images])


def compute_confidence(probabilities):
    return task.get_confidences(
        probabilities, task.predict_targets(probabilities, metadata.decision_rule)
    ).min(axis=1)


test = dataset.get_indices(TEST)[:MAX_TEST_IMAGES]
test_images = load_pixels(project, dataset, metadata.input_spec.size)[test]
test_sample = [*map(Image.fromarray, test_images[:MAX_OOD_IMAGES])]
blur = ImageFilter.GaussianBlur(max(metadata.input_spec.size) / 224)
sets = {
    "own test images": test_images,
    "  a quarter darker": decode_images(
        ImageEnhance.Brightness(image).enhance(0.75) for image in test_sample
    ),
    "  slightly blurred": decode_images(image.filter(blur) for image in test_sample),
    "blank": decode_images(
        np.full((8, 8, 3), colour, np.uint8)
        for colour in [*range(0, 256, 17), *rng.integers(0, 256, (16, 3))]
    ),
    "noise": decode_images(rng.integers(0, 256, (n, n, 3), np.uint8) for n in range(32, 512, 15)),
    **{
        name: decode_images(sample_evenly([*iter_inputs(name)], MAX_OOD_IMAGES))
        for name in sys.argv[2:]
    },
}
probabilities_by_set = {
    name: (
        predict_probabilities(without_detector, images),
        predict_probabilities(with_detector, images),
    )
    for name, images in sets.items()
}
before, after = probabilities_by_set["own test images"]
min_confidence = np.quantile(compute_confidence(before), 0.02)
print("images    OOD rate  by confidence")
for name, (unattenuated, probabilities) in probabilities_by_set.items():
    ood_rate = task.detect_ood(probabilities, metadata.decision_rule).mean()
    low_confidence_rate = np.mean(compute_confidence(unattenuated) < min_confidence)
    print(f"{len(probabilities):6}  {ood_rate:10.1%}  {low_confidence_rate:13.1%}  {name}")

predictions = PredictionSet(
    task, after, dataset.targets[test], dataset.groups[test], metadata.decision_rule
)
scores = replace(predictions, probabilities=before).compute_metrics(), predictions.compute_metrics()
for key in ("accuracy", "roc_auc", "average_precision", "mean_average_precision", "log_loss"):
    if key in scores[0]:
        print(f"{key}: {scores[0][key]:.4f} without the detector, {scores[1][key]:.4f} with it")

seconds = np.zeros((TIMING_ROUNDS, 2))
for round_index, column in np.ndindex(seconds.shape):  # in turns, so that a busy spell slows both
    start_time = time.process_time()
    predict_probabilities(
        (without_detector, with_detector)[column], [test_images[round_index % len(test_images)]] * 3
    )
    seconds[round_index, column] = (time.process_time() - start_time) / 3
sizes, times = [len(content) / 1e6 for content in files], 1000 * np.median(seconds, axis=0)
for unit, (first, second) in (("MB", sizes), ("ms of CPU time in the graph", times)):
    print(f"{first:.3f} to {second:.3f} {unit}: {second / first - 1:+.1%}")
