"""The exported ONNX files, and the check stage that verifies them."""

import json
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
from helpers import (
    COLOURS,
    REPOSITORY_ROOT,
    apply_overrides,
    make_disc,
    read_output_table,
    run_stages,
    save_image,
)
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper, numpy_helper

from convline import Predictor
from convline.errors import ConvlineError
from convline.export.graph import export_portable_model
from convline.export.int8 import compare_with_float
from convline.export.resize import build_resize_graph, measure_resize_error
from convline.labels import Label
from convline.metrics.scores import PredictionSet
from convline.project import artifacts
from convline.stages import check
from convline.storage.files import read_json
from convline.tasks import TASKS


def swap_channels(model):
    model.graph.initializer.append(numpy_helper.from_array(np.array([2, 1, 0]), "bgr"))
    for node in model.graph.node:
        node.input[:] = ["swapped" if name == "image" else name for name in node.input]
    model.graph.node.insert(0, helper.make_node("Gather", ["image", "bgr"], ["swapped"], axis=3))


def change_normalization(model):
    (offset,) = (
        tensor for tensor in model.graph.initializer if tensor.name.endswith("preprocessing.offset")
    )
    offset.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(offset) * 0.95, offset.name))


def shuffle_classes(model):
    (item,) = (item for item in model.metadata_props if item.key == "classes")
    item.value = json.dumps(json.loads(item.value)[::-1])


@pytest.mark.parametrize("corrupt_model", [swap_channels, change_normalization, shuffle_classes])
def test_corrupted_model_fails_check_and_keeps_previous_model(project_copy, corrupt_model):
    previous_model = artifacts.MODEL.load(project_copy)
    model = onnx.load(artifacts.CANDIDATE_MODEL.get_path(project_copy))
    corrupt_model(model)
    onnx.save(model, artifacts.CANDIDATE_MODEL.get_path(project_copy))
    with pytest.raises(ConvlineError, match="differs from PyTorch's"):
        check.run(project_copy)
    assert artifacts.MODEL.load(project_copy) == previous_model
    assert read_json(artifacts.CHECK.get_path(project_copy))["passed"] is False


def get_resize_branch(model, name):
    (if_node,) = (node for node in model.graph.node if node.op_type == "If")
    return helper.get_node_attr_value(if_node, name)


def drop_antialiasing(model):
    resize = get_resize_branch(model, "then_branch").node[-1]
    for name in ("antialias", "exclude_outside"):
        resize.attribute.remove(helper.make_attribute(name, 1))


def shift_filter_matrix(model):
    """Corrupt the fallback branch, which onnxruntime does not take."""
    (positions,) = (
        tensor
        for tensor in model.graph.initializer
        if tensor.name == "resize_width_output_odd_numbers"
    )
    positions.CopyFrom(
        numpy_helper.from_array(numpy_helper.to_array(positions) - 1, positions.name)
    )


@pytest.mark.parametrize("corrupt_model", [drop_antialiasing, shift_filter_matrix])
def test_wrong_resizing_fails_check(project_copy, corrupt_model):
    model = onnx.load(artifacts.CANDIDATE_MODEL.get_path(project_copy))
    corrupt_model(model)
    onnx.save(model, artifacts.CANDIDATE_MODEL.get_path(project_copy))
    with pytest.raises(ConvlineError, match="resizing differs from Pillow's"):
        check.run(project_copy)


@given(st.tuples(st.integers(1, 120), st.integers(1, 120)))
def test_both_resize_branches_match_pillow(size):
    opsets = [helper.make_opsetid("", 18)]
    model = helper.make_model(build_resize_graph(size), ir_version=8, opset_imports=opsets)
    assert measure_resize_error(model, size) <= 1


def test_check_names_modified_or_deleted_image(project_copy, shapes_directory, tmp_path):
    images = shutil.copytree(shapes_directory, tmp_path / "images")
    apply_overrides(project_copy, f"data.source={images}")
    run_stages(project_copy, "configure")
    path = next(
        row["path"]
        for row in read_output_table(project_copy, "splits.csv")
        if row["split"] == "test"
    )
    save_image(make_disc(5, (0, 0, 0)), images / path)
    with pytest.raises(ConvlineError, match=f"^{path} was modified"):
        check.run(project_copy)
    (images / path).unlink()
    with pytest.raises(ConvlineError, match=f"^{path} can no longer be read"):
        check.run(project_copy)


def test_portable_model_has_documented_interface(project_copy, shapes_directory):
    apply_overrides(project_copy, "export.portable=true")
    check.run(run_stages(project_copy, "configure"))
    directory = project_copy.output_directory / "portable"
    session = onnxruntime.InferenceSession(directory / "model.onnx")
    height, width = Predictor(artifacts.MODEL.get_path(project_copy)).metadata.input_spec.size
    assert [
        (value.name, value.type, value.shape)
        for value in (*session.get_inputs(), *session.get_outputs())
    ] == [
        ("image", "tensor(float)", [1, 3, height, width]),
        ("probabilities", "tensor(float)", [1, 3]),
    ]
    metadata = session.get_modelmeta().custom_metadata_map
    assert read_json(directory / "model.json") == {
        key: json.loads(text) for key, text in metadata.items()
    }
    assert read_json(directory / "check.json")["passed"]
    operators = {node.op_type for node in onnx.load(directory / "model.onnx").graph.node}
    assert not operators & {"If", "Shape", "Cast", "Transpose", "Resize"}
    assert (
        Predictor(directory / "model.onnx").predict(shapes_directory / "red/r0.png")[0].label
        == "red"
    )


def test_corrupted_portable_model_fails_check_and_is_not_written(project_copy, monkeypatch):
    def export_corrupted_model(content, metadata):
        model = onnx.load_from_string(content)
        change_normalization(model)
        return export_portable_model(model.SerializeToString(), metadata)

    monkeypatch.setattr(check, "export_portable_model", export_corrupted_model)
    apply_overrides(project_copy, "export.portable=true")
    with pytest.raises(ConvlineError, match=r"portable copy.*probability differs"):
        check.run(run_stages(project_copy, "configure"))
    assert not (project_copy.output_directory / "portable/model.onnx").exists()


def test_metric_below_required_minimum_keeps_previous_model(project_copy):
    artifacts.MODEL.get_path(project_copy).write_bytes(b"old")
    evaluation_path = artifacts.EVALUATION.get_path(project_copy)
    evaluation = read_json(evaluation_path)
    evaluation["metrics"]["val"]["accuracy"] = 0.6
    evaluation_path.write_text(json.dumps(evaluation))
    apply_overrides(project_copy, "evaluate.require={val.accuracy: 0.7}")
    with pytest.raises(ConvlineError, match=r"val\.accuracy is 0\.6"):
        check.run(run_stages(project_copy, "configure"))
    assert artifacts.MODEL.load(project_copy) == b"old"


def test_model_has_standard_opset_and_no_local_paths(trained_project):
    model = onnx.load(artifacts.MODEL.get_path(trained_project))
    onnx.checker.check_model(model, full_check=True)
    assert model.ir_version <= 9
    assert [(item.domain, item.version) for item in model.opset_import] == [("", 18)]
    for path in (trained_project.root.parent, REPOSITORY_ROOT, "site-packages"):
        assert str(path).encode() not in artifacts.MODEL.load(trained_project)
    metadata = {item.key: json.loads(item.value) for item in model.metadata_props}
    assert metadata["classes"] == sorted(COLOURS)


@pytest.mark.parametrize("size", [(7, 9), (32, 32), (33, 70), (640, 480)])
def test_onnxruntime_accepts_any_image_size(trained_project, size):
    images = [make_disc(seed, colour, size) for seed, colour in enumerate(COLOURS.values())]
    (actual,) = onnxruntime.InferenceSession(artifacts.MODEL.get_path(trained_project)).run(
        None, {"image": np.stack(images)}
    )
    expected = [
        [*prediction.probabilities.values()]
        for prediction in Predictor(artifacts.MODEL.get_path(trained_project)).predict(images)
    ]
    assert actual.dtype == np.float32
    assert actual == pytest.approx(np.array(expected), abs=0.03)


def test_int8_model_is_kept_only_if_accurate(project_copy, monkeypatch, shapes_directory):
    apply_overrides(project_copy, "export.int8=true")
    check.run(run_stages(project_copy, "configure"))
    int8_path = project_copy.output_directory / "int8/model.onnx"
    assert int8_path.stat().st_size < 0.7 * artifacts.MODEL.get_path(project_copy).stat().st_size
    labels = [
        [prediction.label for prediction in Predictor(path).predict(shapes_directory)]
        for path in (int8_path, artifacts.MODEL.get_path(project_copy))
    ]
    assert np.mean(np.equal(*labels)) > 0.95
    assert read_json(int8_path.with_name("int8.json"))["test_agreement"] > 0.9
    assert {"int8.milliseconds", "float.megabytes"} < read_json(project_copy.timings).keys()

    int8_path.unlink()  # as DVC does before a stage
    monkeypatch.setattr("convline.export.int8.MAX_ACCURACY_DROP", -1)
    check.run(project_copy)
    assert not int8_path.exists()


def make_predictions(task_name, true_names, predicted_names):
    """Return a PredictionSet from one true and one predicted class name for each image."""
    task = TASKS[task_name](["common", "rare"])
    targets, predicted_targets = (
        task.encode_labels([Label((name,)) for name in names])
        for names in (true_names, predicted_names)
    )
    probabilities = task.compute_soft_targets(predicted_targets, smoothing=0.1)
    return PredictionSet(task, probabilities, targets, np.arange(len(targets)))


@pytest.mark.parametrize("task_name", TASKS)
def test_int8_is_rejected_if_rare_class_loses_recall(task_name):
    labels = ["rare"] * 4 + ["common"] * 996
    baseline = make_predictions(task_name, labels, labels)
    assert compare_with_float(baseline, baseline, 1000, trained_on_val=False)["kept"]
    comparison = compare_with_float(
        make_predictions(task_name, labels, ["common", *labels[1:]]), baseline, 1000, False
    )
    assert not comparison["kept"]
    assert "1 more of 4 images of 'rare'" in comparison["reason"]


@pytest.mark.parametrize("task_name", TASKS)
def test_int8_requires_agreement_if_validation_is_trained_on_or_small(task_name):
    labels = ["common"] * 300
    baseline = make_predictions(task_name, labels, ["rare"] * 5 + labels[5:])
    equally_accurate = make_predictions(task_name, labels, labels[5:] + ["rare"] * 5)
    assert compare_with_float(equally_accurate, baseline, 300, trained_on_val=False)["kept"]
    assert not compare_with_float(equally_accurate, baseline, 300, trained_on_val=True)["kept"]
    assert not compare_with_float(equally_accurate, baseline, 50, trained_on_val=False)["kept"]
