"""Split any backbone with `torch.fx` into a frozen trunk and a trainable tail."""

from collections.abc import Iterator
from typing import Any

import torch
from timm.layers import get_notrace_functions, get_notrace_modules
from torch import Tensor, fx, nn

from convline.errors import UsageError
from convline.models.classifier import ChannelStatistics

_MIN_TAIL_PARAMETER_FRACTION = 0.25


class _BackboneTracer(fx.Tracer):
    """Trace a backbone, with `ChannelStatistics` and timm's untraceable modules as leaves."""

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        is_leaf = type(module) in (*get_notrace_modules(), ChannelStatistics)
        return is_leaf or super().is_leaf_module(module, name)


@torch.no_grad()
def split_backbone(body: nn.Module, images: Tensor) -> tuple[nn.Module, nn.Module]:
    """Return `(trunk, tail)`, such that `tail(*trunk(images))` equals `body(images)`.

    Both share their parameters with `body`. The split point is within the two lowest resolutions,
    where the trunk's outputs are smallest, and so cheapest to cache. That is usually just after
    the last downsampling.
    """
    try:
        tracer = _BackboneTracer(autowrap_functions=tuple(get_notrace_functions()))
        graph = tracer.trace(body.eval())
        for node in list(graph.nodes):
            if isinstance(_get_called_module(body, node), ChannelStatistics):
                # Pool right after the stage, so that the trunk outputs statistics, not maps.
                node.all_input_nodes[0].append(node)
        interpreter = fx.Interpreter(fx.GraphModule(body, graph), garbage_collect_values=False)
        interpreter.run(images)
        values = interpreter.env
        *nodes, output_node = graph.nodes
        split_index, boundary_nodes = min(
            _find_split_points(body, nodes, values),
            key=lambda split_point: sum(values[node].numel() for node in split_point[1]),
        )
    except Exception as error:  # tracing runs the backbone's code on proxies, which may raise
        raise UsageError(
            "This backbone cannot be split before its last blocks. Set train.tune to head or all."
        ) from error
    for node in nodes[split_index:]:
        if _is_global_mean(body, node):
            # The same values, but the gradient stays channels-last, which is faster.
            input_node = node.all_input_nodes[0]
            node.op, node.target = "call_function", nn.functional.avg_pool2d
            node.args, node.kwargs = (input_node, tuple(values[input_node].shape[2:])), {}
    boundary_nodes.sort(key=lambda node: -values[node].ndim)  # feature maps before vectors
    trunk = _extract_subgraph(body, nodes[:1], nodes[1:split_index], tuple(boundary_nodes))
    return trunk, _extract_subgraph(body, boundary_nodes, nodes[split_index:], output_node.args[0])


def _find_split_points(
    body: nn.Module, nodes: list[fx.Node], values: dict[fx.Node, Any]
) -> Iterator[tuple[int, list[fx.Node]]]:
    """Yield, for each valid tail, the index of its first node and the earlier nodes it reads."""
    map_heights = {
        node: value.shape[2]
        for node, value in values.items()
        if isinstance(value, Tensor) and value.ndim == 4 and min(value.shape[1:]) > 1
    }
    lowest_heights = sorted(set(map_heights.values()))[:2]
    tail_parameter_count = _count_parameters(body)
    min_parameter_count = _MIN_TAIL_PARAMETER_FRACTION * tail_parameter_count
    pending_uses: dict[fx.Node, int] = {}  # of each node whose value a later node reads
    for split_index, node in enumerate(nodes, start=1):
        module = _get_called_module(body, node)
        if module is not None:
            tail_parameter_count -= _count_parameters(module)
        for input_node in node.all_input_nodes:
            pending_uses[input_node] -= 1
        pending_uses[node] = len(node.users)
        pending_uses = {live: count for live, count in pending_uses.items() if count}
        is_cacheable = all(
            isinstance(values[live], Tensor) and values[live].ndim > 1 and live.op != "get_attr"
            for live in pending_uses
        )
        is_low_resolution = any(map_heights.get(live) in lowest_heights for live in pending_uses)
        if is_cacheable and is_low_resolution and tail_parameter_count >= min_parameter_count:
            yield split_index, list(pending_uses)


def _count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _get_called_module(body: nn.Module, node: fx.Node) -> nn.Module | None:
    return body.get_submodule(str(node.target)) if node.op == "call_module" else None


def _is_global_mean(body: nn.Module, node: fx.Node) -> bool:
    module = _get_called_module(body, node)
    if module is not None:
        return isinstance(module, nn.AdaptiveAvgPool2d) and module.output_size == 1
    return (node.target, node.args[1:], node.kwargs) == ("mean", ((2, 3),), {"keepdim": True})


def _extract_subgraph(
    body: nn.Module, input_nodes: list[fx.Node], nodes: list[fx.Node], outputs: Any
) -> nn.Module:
    """Return a module that takes the values of `input_nodes`, runs `nodes` and gives `outputs`."""
    graph = fx.Graph()
    copies = {node: graph.placeholder(f"input{index}") for index, node in enumerate(input_nodes)}
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(fx.map_arg(outputs, copies.__getitem__))
    return fx.GraphModule(body, graph)
