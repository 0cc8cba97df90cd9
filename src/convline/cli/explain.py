"""`convline explain`: write a page that follows one image through the trained network."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from convline.console import print_line
from convline.data.dataset import Dataset
from convline.errors import ConvlineError, UnreadableImageError
from convline.evaluation.evaluate import EvaluationRecord
from convline.explain.explanation import explain_image
from convline.images import decode_model_input, open_image
from convline.models.build import load_network
from convline.ood.detector import MahalanobisDetector
from convline.project import artifacts
from convline.project.paths import ProjectPaths
from convline.report.explanation import render_explanation
from convline.storage.files import write_text
from convline.storage.filesystem import DirectoryTree
from convline.training.record import TrainingRecord


def explain(image_path: Path, output_path: Path) -> None:
    """Write the explanation of `image_path` to `output_path`, and print the prediction."""
    project = ProjectPaths.find_current()
    if not artifacts.EVALUATION.exists(project):
        raise ConvlineError("This project has no trained network yet. Run `dvc repro`.")
    dataset = artifacts.DATASET.load(project, Dataset)
    model_spec = artifacts.TRAINING.load(project, TrainingRecord).model_spec
    evaluation = artifacts.EVALUATION.load(project, EvaluationRecord)
    if evaluation.dataset_fingerprint != dataset.fingerprint:
        raise ConvlineError("The data has changed since the network was trained. Run `dvc repro`.")
    try:
        image = open_image(DirectoryTree(Path()).read_bytes(str(image_path)))
        image = decode_model_input(image, replace(dataset.input_spec, size=model_spec.size))
    except UnreadableImageError as error:
        raise ConvlineError(f"{image_path}: {error}.") from None

    explanation = explain_image(
        load_network(model_spec, artifacts.WEIGHTS.get_path(project), project.root),
        artifacts.OOD_DETECTOR.load(project, MahalanobisDetector),
        np.asarray(image),
        task=dataset.task,
        temperature=evaluation.temperature,
        logit_bias=evaluation.logit_bias,
        decision_rule=evaluation.decision_rule,
    )
    write_text(output_path, render_explanation(explanation, image_path.name))
    predictions = ", ".join(
        f"{dataset.classes[index]} ({explanation.output_probabilities[index]:.1%})"
        for index in explanation.predicted_indices
    )
    print_line(f"{predictions or 'None of the labels'}. The page is {output_path}")
    if explanation.is_ood:
        print_line("This image is out of distribution, so the model file marks it unsure.")
