"""Conversion of a traced network to a standalone ONNX model, and to its portable copy."""

from collections.abc import Collection
from contextlib import suppress

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper, version_converter

from convline import __version__
from convline.export.resize import build_resize_graph
from convline.images import Size
from convline.inference.runtime import create_session, simplify_graph
from convline.model_metadata import (
    DISTANCE_NAME,
    EMBEDDING_NAME,
    INPUT_NAME,
    LOGITS_NAME,
    OUTPUT_NAME,
    RESIZED_NAME,
    ModelMetadata,
)
from convline.ood.attenuation import append_attenuation_nodes
from convline.tasks import TASKS

_PORTABLE_OPSET = (
    17  # from opset 18, ReduceMean takes its axes as an input, which OpenCV 4.6 ignores
)


def export_model(
    traced_network: bytes, metadata: ModelMetadata, extra_outputs: Collection[str] = ()
) -> bytes:
    """Return a model from uint8 images of any size to calibrated probabilities.

    It adds resizing, calibration, out-of-distribution attenuation and `metadata` to the network.
    `extra_outputs` is `export.outputs`.
    """
    model = onnx.load_from_string(traced_network)
    _disable_unused_count_include_pad(model.graph)
    _prepend_resize_nodes(model.graph, metadata.input_spec.size)
    _append_calibration_nodes(model.graph, metadata)
    if any(output.name == DISTANCE_NAME for output in model.graph.output):
        task = TASKS[metadata.task](metadata.classes)
        append_attenuation_nodes(model.graph, task, metadata.decision_rule)
    if EMBEDDING_NAME in extra_outputs:
        _append_embedding_output(model, metadata.input_spec.size)
    model.producer_name = "convline"
    model.producer_version = __version__
    model.doc_string = "Input: upright uint8 RGB images of any size, NHWC. See the metadata."
    helper.set_model_props(model, metadata.to_onnx_properties())
    return _validate_and_serialize(model)


def export_portable_model(exported_model: bytes, metadata: ModelMetadata) -> bytes:
    """Return a copy of `exported_model` without resizing, for runtimes with fewer operators.

    Its input is float32 `[1, 3, height, width]`.
    """
    model = onnx.load_from_string(exported_model)
    size = metadata.input_spec.size
    network_nodes = model.graph.node[len(build_resize_graph(size).node) :]
    # The network starts with the inverse transposition, and simplification cancels the two.
    to_nhwc = helper.make_node("Transpose", [INPUT_NAME], [RESIZED_NAME], perm=[0, 2, 3, 1])
    for output in model.graph.output:
        output.type.tensor_type.shape.dim[0].dim_value = 1
    graph = helper.make_graph(
        [to_nhwc, *network_nodes],
        model.graph.name,
        [helper.make_tensor_value_info(INPUT_NAME, TensorProto.FLOAT, [1, 3, *size])],
        model.graph.output,
        model.graph.initializer,
    )
    model.graph.CopyFrom(graph)
    model.graph.CopyFrom(onnx.load_from_string(simplify_graph(model.SerializeToString())).graph)
    _remove_default_beta(model.graph)
    with suppress(RuntimeError):  # the opset stays if an operator has no older version
        model = version_converter.convert_version(model, _PORTABLE_OPSET)
    model.doc_string = "Input: one upright float32 RGB image in [0, 255], NCHW. See the metadata."
    return _validate_and_serialize(model)


def list_classifier_layers(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Return the linear layers that the logits depend on, in order. That omits the OOD detector."""
    required_values = {LOGITS_NAME}
    layers = []
    for node in reversed(graph.node):  # nodes are sorted topologically
        if not required_values.isdisjoint(node.output):
            required_values.update(node.input)
            if node.op_type in ("Conv", "MatMul", "Gemm"):
                layers.append(node)
    return layers[::-1]


def _append_embedding_output(model: onnx.ModelProto, size: Size) -> None:
    """Output the input of the last linear layer, as `[batch, feature_count]`.

    If that layer is a convolution, its input is averaged over all positions.
    """
    graph = model.graph
    last_layer = list_classifier_layers(graph)[-1]
    features = last_layer.input[0]
    if last_layer.op_type == "Conv":
        graph.node.append(helper.make_node("GlobalAveragePool", [features], ["pooled_features"]))
        features = "pooled_features"
    graph.node.append(helper.make_node("Flatten", [features], [EMBEDDING_NAME]))
    graph.output.append(helper.make_tensor_value_info(EMBEDDING_NAME, TensorProto.FLOAT, None))
    # Shape inference cannot follow every network, so the width is measured.
    session = create_session(model.SerializeToString(), threads=1)
    (embedding,) = session.run([EMBEDDING_NAME], {INPUT_NAME: np.zeros((1, *size, 3), np.uint8)})
    shape = ["batch", embedding.shape[1]]
    graph.output[-1].CopyFrom(
        helper.make_tensor_value_info(EMBEDDING_NAME, TensorProto.FLOAT, shape)
    )


def _validate_and_serialize(model: onnx.ModelProto) -> bytes:
    onnx.checker.check_model(model, full_check=True)
    return model.SerializeToString(deterministic=True)


def _prepend_resize_nodes(graph: onnx.GraphProto, size: Size) -> None:
    """Make `graph` accept images of any size, by resizing them to `size`."""
    resize_graph = build_resize_graph(size)
    for index, node in enumerate(resize_graph.node):
        graph.node.insert(index, node)
    graph.initializer.extend(resize_graph.initializer)
    graph.input[0].CopyFrom(resize_graph.input[0])


def _append_calibration_nodes(graph: onnx.GraphProto, metadata: ModelMetadata) -> None:
    """Replace the logits output with `activation(logits / temperature + logit_bias)`."""
    constants = {"temperature": metadata.temperature, "logit_bias": metadata.logit_bias or 0}
    for name, value in constants.items():
        graph.initializer.append(numpy_helper.from_array(np.array(value, np.float32), name))
    graph.node.extend(
        [
            helper.make_node("Div", [LOGITS_NAME, "temperature"], ["scaled_logits"]),
            helper.make_node("Add", ["scaled_logits", "logit_bias"], ["calibrated_logits"]),
            helper.make_node(TASKS[metadata.task].activation, ["calibrated_logits"], [OUTPUT_NAME]),
        ]
    )
    shape: list[str | int] = ["batch", len(metadata.classes)]
    graph.output[0].CopyFrom(helper.make_tensor_value_info(OUTPUT_NAME, TensorProto.FLOAT, shape))


def _disable_unused_count_include_pad(graph: onnx.GraphProto) -> None:
    """Clear `count_include_pad` on pooling nodes without padding.

    An older onnxruntime would otherwise count the part of a window that lies outside the input.
    """
    for node in graph.node:
        attributes = {attribute.name: attribute for attribute in node.attribute}
        if "count_include_pad" in attributes and not any(attributes["pads"].ints):
            attributes["count_include_pad"].i = 0


def _remove_default_beta(graph: onnx.GraphProto) -> None:
    """Remove an explicit default `beta` from HardSigmoid nodes.

    With it, OpenCV wrongly fuses `x * HardSigmoid(y)` into `HardSwish(y)`.
    """
    default_beta = helper.make_attribute("beta", 0.5)
    for node in graph.node:
        if node.op_type == "HardSigmoid" and default_beta in node.attribute:
            node.attribute.remove(default_beta)
