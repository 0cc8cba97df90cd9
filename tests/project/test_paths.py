"""A project's paths, and their agreement with `dvc.yaml`."""

from pathlib import PurePosixPath

from helpers import REPOSITORY_ROOT
from ruamel.yaml import YAML

from convline.project import artifacts
from convline.project.paths import ProjectPaths

ARTIFACT_NAMES_BY_STAGE = {
    "configure": "MANIFEST UNLABELLED_MANIFEST CODE_HASHES STAGE_SETTINGS",
    "prepare": "DATASET DATASET_HEADER IMAGE_PATHS LABEL_CONFLICTS AUDIT_SUMMARY SPLITS AUDIT",
    "train": (
        "TRAINING WEIGHTS TRACED_NETWORK OOD_DETECTOR BACKBONE_REVISION HOLDOUT_LOGITS "
        "TRAINING_LOGITS TEST_LOGITS TEST_DISTANCES HISTORY"
    ),
    "evaluate": (
        "EVALUATION EVALUATION_DETAILS TEST_PROBABILITIES ACTIVATION_MAPS OUTCOMES METRICS "
        "PREDICTIONS LABEL_ISSUES"
    ),
    "export": "CANDIDATE_MODEL",
    "check": "MODEL CHECK INT8_MODEL INT8_CHECK PORTABLE_MODEL PORTABLE_METADATA PORTABLE_CHECK",
    "suggest": "LABELLING_QUEUE",
    "report": "REPORT REPORT_DIGEST SHARED_REPORT REPORT_WITHOUT_IMAGES RUN_RECORD",
}


def find_producing_stages(artifact, stages):
    """Return the names of the `stages`, from `dvc.yaml`, with an output that has `artifact`."""
    path = PurePosixPath(artifact.relative_path)
    return [
        name
        for name, stage in stages.items()
        for output in [*stage["outs"], *stage.get("metrics", [])]
        if path.is_relative_to(output if isinstance(output, str) else next(iter(output)))
    ]


def test_every_artifact_is_an_output_of_its_stage():
    stages = YAML(typ="safe").load(REPOSITORY_ROOT / "dvc.yaml")["stages"]
    expected = {
        name: [stage] for stage, names in ARTIFACT_NAMES_BY_STAGE.items() for name in names.split()
    }
    checked_names = set()
    for name, value in vars(artifacts).items():
        for artifact in value.values() if isinstance(value, dict) else [value]:
            if isinstance(artifact, artifacts.Artifact):
                assert find_producing_stages(artifact, stages) == expected[name], name
                checked_names.add(name)
    assert checked_names == expected.keys()


def test_only_a_queued_experiment_has_a_separate_workspace(tmp_path, monkeypatch):
    monkeypatch.setenv("DVC_ROOT", str(tmp_path))
    assert ProjectPaths.from_root(tmp_path / ".dvc/tmp/exps/x").workspace == tmp_path
    assert ProjectPaths.from_root(tmp_path / "other").workspace == tmp_path / "other"
