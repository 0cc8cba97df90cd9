"""The export stage: write the candidate ONNX file, which the check stage verifies."""

from dataclasses import replace

from convline.data.dataset import Dataset
from convline.evaluation.evaluate import EvaluationRecord
from convline.export.graph import export_model
from convline.export.settings import ExportSettings
from convline.model_metadata import ModelMetadata
from convline.project import artifacts
from convline.project.paths import ProjectPaths, StageSettings
from convline.storage.files import hash_file
from convline.training.record import TrainingRecord


class _Settings(StageSettings):
    export: ExportSettings


def run(project: ProjectPaths) -> None:
    """Combine the traced network with its calibration, decision rule and metadata."""
    dataset = artifacts.DATASET.load(project, Dataset)
    training = artifacts.TRAINING.load(project, TrainingRecord)
    evaluation = artifacts.EVALUATION.load(project, EvaluationRecord)
    metadata = ModelMetadata(
        task=dataset.task.name,
        classes=dataset.classes,
        input_spec=replace(dataset.input_spec, size=training.model_spec.size),
        decision_rule=evaluation.decision_rule,
        temperature=evaluation.temperature,
        logit_bias=evaluation.logit_bias,
        metrics=evaluation.metrics["test"],
        network=training.network,
        fingerprints={
            "data": evaluation.dataset_fingerprint,
            "training": training.fingerprint,
            "weights": hash_file(artifacts.WEIGHTS.get_path(project)),
        },
    )
    extra_outputs = project.load_settings(_Settings).export.outputs
    model = export_model(artifacts.TRACED_NETWORK.load(project), metadata, extra_outputs)
    artifacts.CANDIDATE_MODEL.save(project, model)
