"""The first nodes of a model file, which resize an image of any size as Pillow does.

ONNX's antialiased Resize is fast and needs no float copy, but some runtimes accept that operator
and compute a wrong result. The graph therefore tests it on a tiny probe image with a known result,
and falls back to multiplying by filter matrices. The test is constant, so onnxruntime folds it when
it loads the file.
"""

import numpy as np
import onnx
from onnx import helper, numpy_helper, parser
from PIL import Image

from convline.images import Pixels, Size
from convline.inference.runtime import create_session
from convline.model_metadata import INPUT_NAME, RESIZED_NAME

_RESIZE_OPERATOR = 'Resize <mode = "linear", antialias = 1, exclude_outside = 1>'


def build_resize_graph(size: Size) -> onnx.GraphProto:
    """Return a graph that resizes uint8 `[batch, height, width, 3]` images to `size`.

    It maps `INPUT_NAME` to `RESIZED_NAME`. In its source text, `$` abbreviates `resize_`, the
    prefix of all other value names.
    """
    height, width = size
    output_type = f"uint8[batch, {height}, {width}, 3]"
    text = f"""
    resizing (uint8[batch, height, width, 3] {INPUT_NAME}) => ({output_type} {RESIZED_NAME}) {{
        # Tools that insert nodes before the input do not update subgraphs.
        $input = Identity ({INPUT_NAME})
        $probe_result = {_RESIZE_OPERATOR} ($probe, , , $probe_sizes)
        $probe_values = Cast <to = 1> ($probe_result)
        $total = ReduceSum <keepdims = 0> ($probe_values)
        $error = Sub ($total, $expected_total)
        $distance = Abs ($error)
        $operator_works = Less ($distance, $tolerance)
        $selected = If ($operator_works) <
            then_branch = with_operator () => ({output_type} $by_operator) {{
                $batch = Shape <end = 1> ($input)
                $sizes = Concat <axis = 0> ($batch, $image_shape)
                $by_operator = {_RESIZE_OPERATOR} ($input, , , $sizes)
            }},
            else_branch = with_matrices () => ({output_type} $by_matrices) {{
                $shape = Shape ($input)
                {_format_filter_matrix_nodes("height", axis=1)}
                {_format_filter_matrix_nodes("width", axis=2)}
                $floats = Cast <to = 1> ($input)
                $planes = Transpose <perm = [0, 3, 1, 2]> ($floats)
                $width_transposed = Transpose ($width_matrix)
                $horizontal = MatMul ($planes, $width_transposed)
                {_format_rounding_nodes("horizontal")}
                $vertical = MatMul ($height_matrix, $horizontal_rounded)
                {_format_rounding_nodes("vertical")}
                $pixels = Transpose <perm = [0, 2, 3, 1]> ($vertical_rounded)
                $by_matrices = Cast <to = 2> ($pixels)
            }}>
        # A no-op that declares the static shape, so that a runtime can optimize the network.
        {RESIZED_NAME} = Reshape ($selected, $batch_shape)
    }}"""
    graph = parser.parse_graph(text.replace("$", "resize_"))
    for name, value in _build_constants(size).items():
        graph.initializer.append(numpy_helper.from_array(np.asarray(value), f"resize_{name}"))
    return graph


def measure_resize_error(model: onnx.ModelProto, size: Size) -> int:
    """Return the largest difference between the model's resizing and Pillow's, in 8-bit levels.

    Both branches are measured: the Resize operator and the filter matrices.
    """
    height, width = size
    shapes = [size, (2 * height, 2 * width), (3 * height + 1, width // 2 + 1), (5, 4 * width + 3)]
    rng = np.random.default_rng(0)  # noise exposes a wrong filter, which a photo would hide
    batches = [rng.integers(0, 256, (2, *shape, 3), np.uint8) for shape in shapes]
    errors = []
    for use_operator in (True, False):
        session = create_session(_extract_resize_model(model, use_operator), threads=1)
        for batch in batches:
            (actual,) = session.run([RESIZED_NAME], {INPUT_NAME: batch})
            expected = np.array([_resize_with_pillow(image, size) for image in batch], int)
            errors.append(np.abs(actual - expected).max())
    return int(max(errors))


def _extract_resize_model(model: onnx.ModelProto, use_operator: bool) -> bytes:
    """Return a model of only the resize nodes, with the branch fixed by `use_operator`."""
    output_names = [node.output[0] for node in model.graph.node]
    graph = helper.make_graph(
        model.graph.node[: output_names.index(RESIZED_NAME) + 1],
        "resizing",
        model.graph.input,
        [helper.make_tensor_value_info(RESIZED_NAME, onnx.TensorProto.UINT8, None)],
        model.graph.initializer,
    )
    graph.initializer.append(numpy_helper.from_array(np.array(use_operator), "forced"))
    for node in graph.node:
        if node.op_type == "If":
            node.input[0] = "forced"
    extracted = helper.make_model(
        graph, ir_version=model.ir_version, opset_imports=model.opset_import
    )
    return extracted.SerializeToString()


def _resize_with_pillow(image: Pixels, size: Size) -> Pixels:
    return np.asarray(Image.fromarray(image).resize(size[::-1], Image.Resampling.BILINEAR))


def _format_filter_matrix_nodes(side: str, axis: int) -> str:
    """Return ONNX text that computes `{side}_matrix` `[target, length]` for the input's `axis`.

    Each row is a triangle filter with a sum of 1. Positions are integers, in units of
    1 / (2 * length * target) of the side, so that they stay exact in a runtime that computes in
    float16. `@` abbreviates the name prefix of `side`.
    """
    return f"""
        @length = Gather ($shape, ${axis})
        @max_length = Max (@length, @target)
        @support = Mul (@max_length, $2)
        @end = Mul (@length, $2)
        @input_odd_numbers = Range ($1, @end, $2)
        @input_centres = Mul (@input_odd_numbers, @target)
        @output_centres = Mul (@output_odd_numbers, @length)
        @offsets = Sub (@input_centres, @output_centres)
        @distances = Abs (@offsets)
        @slopes = Sub (@support, @distances)
        @integer_weights = Max (@slopes, $0)
        @float_weights = Cast <to = 1> (@integer_weights)
        @peak = Cast <to = 1> (@support)
        @weights = Div (@float_weights, @peak)
        @sums = ReduceSum (@weights, $last_axis)
        @matrix = Div (@weights, @sums)
    """.replace("@", f"${side}_")


def _format_rounding_nodes(name: str) -> str:
    """Return ONNX text that rounds the value `name` half up, as Pillow does after each axis."""
    return f"""
        ${name}_shifted = Add (${name}, $half)
        ${name}_floored = Floor (${name}_shifted)
        ${name}_rounded = Min (${name}_floored, $white)
    """


def _build_constants(size: Size) -> dict[str, object]:
    """Return the initializers of the resize graph, by name without the `resize_` prefix."""
    # A white border, which vanishes without antialiasing and grows if edge pixels are replicated.
    probe = np.full((8, 12, 3), 255, np.uint8)
    probe[1:-1, 1:-1] = 0
    expected = _resize_with_pillow(probe, (2, 2))[None]
    constants: dict[str, object] = {
        "probe": probe[None],
        "probe_sizes": expected.shape,
        "expected_total": np.float32(expected.sum()),
        "tolerance": np.float32(expected.size + 1),
        "image_shape": [*size, 3],
        "batch_shape": [0, *size, 3],  # 0 keeps the batch size
        "last_axis": [1],
        "half": np.float32(0.5),
        "white": np.float32(255),
        **{str(number): number for number in range(3)},
    }
    for side, length in zip(("height", "width"), size, strict=True):
        constants[f"{side}_target"] = length
        constants[f"{side}_output_odd_numbers"] = np.arange(1, 2 * length, 2)[:, None]
    return constants
