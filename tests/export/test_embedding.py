"""`export.outputs=[embedding]` and `Predictor.embed`."""

import numpy as np
import onnx
import pytest
import torch
from helpers import apply_overrides, make_photo, run_stages

from convline import ConvlineError, Predictor, Project
from convline.errors import UsageError
from convline.project import artifacts


def test_default_file_has_one_output_and_embed_names_setting(trained_project):
    path = artifacts.MODEL.get_path(trained_project)
    assert [output.name for output in onnx.load(path).graph.output] == ["probabilities"]
    with pytest.raises(UsageError, match=r"export\.outputs"):
        Predictor(path).embed(make_photo(0))


def test_embedding_matches_pytorch_in_every_copy(project_copy, trained_project):
    overrides = ("export.outputs=[embedding]", "export.portable=true", "export.int8=true")
    apply_overrides(project_copy, *overrides)
    run_stages(project_copy, "check", skip=("prepare", "train", "evaluate"))
    for stage in ("train", "export"):
        old, new = map(artifacts.STAGE_SETTINGS[stage].load, (trained_project, project_copy))
        assert (old == new) == (stage == "train")

    network = Project(project_copy.root).load_network()
    images = [make_photo(seed, network.preprocessing.size[::-1]) for seed in range(5)]
    expected = network.body(network.preprocessing(torch.from_numpy(np.stack(images)))).numpy()
    tolerances = {artifacts.MODEL: 1e-4, artifacts.PORTABLE_MODEL: 1e-4, artifacts.INT8_MODEL: 0.2}
    for artifact, tolerance in tolerances.items():
        actual = Predictor(artifact.get_path(project_copy), batch_size=2).embed(images)
        assert actual.dtype == np.float32
        assert np.linalg.norm(actual - expected) < tolerance * np.linalg.norm(expected)

    predictor = Predictor(artifacts.MODEL.get_path(project_copy))
    default_predictor = Predictor(artifacts.MODEL.get_path(trained_project))
    assert predictor.predict(images) == default_predictor.predict(images)
    assert predictor.embed([]).shape == (0, expected.shape[1])
    with pytest.raises(ConvlineError, match=r"missing\.png"):
        predictor.embed([images[0], "missing.png"])
