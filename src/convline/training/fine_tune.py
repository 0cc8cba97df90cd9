"""Fine-tuning: which layers of a network take gradient steps, and on which inputs."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from convline.models.classifier import Classifier
from convline.storage.arrays import IndexedArray
from convline.training.feature_cache import split_body
from convline.training.model_selection import Candidate


class TrainableNetwork(NamedTuple):
    """The layers that run in a training step. They share their weights with the candidate's."""

    network: nn.Module  # from `inputs` to logits
    inputs: list[IndexedArray]
    unfrozen: nn.Module  # the trainable part of the backbone, or all of a network from scratch
    head: nn.Module


def unfreeze_layers(candidate: Candidate) -> TrainableNetwork:
    """Unfreeze the layers that `train.tune` names, and return the part of the network to run.

    Without augmentation, the frozen layers are replaced by their cached outputs.
    """
    plan, network, features = candidate.plan, candidate.network, candidate.features
    unfrozen: nn.Module
    match plan.tune:
        case None:
            unfrozen = network
        case "all":
            unfrozen = network.body.requires_grad_()
        case "tail":
            unfrozen = _unfreeze_tail(network)
        case "head":
            unfrozen = nn.Identity()
    if features is None or plan.augment:
        return TrainableNetwork(network, [candidate.pixels], unfrozen, network.head)
    if not isinstance(unfrozen, torch.fx.GraphModule):
        return TrainableNetwork(
            network.head, [features.get_head_inputs(plan.depths)], unfrozen, network.head
        )
    # With `model.depths=last`, the tail does not take the cached statistics of earlier stages.
    inputs = features.tail_inputs[: len(unfrozen.graph.find_nodes(op="placeholder"))]
    return TrainableNetwork(_TailClassifier(unfrozen, network.head), inputs, unfrozen, network.head)


def _unfreeze_tail(network: Classifier) -> nn.Module:
    """Unfreeze and return the backbone's last blocks.

    Depthwise convolutions stay frozen: they have few weights, and slow gradients on a CPU.
    """
    tail = split_body(network)[1].requires_grad_()
    for layer in tail.modules():
        if isinstance(layer, nn.Conv2d) and layer.groups == layer.in_channels:
            layer.requires_grad_(False)
    return tail


class _TailClassifier(nn.Module):
    """Maps the cached float16 outputs of the frozen trunk to logits."""

    def __init__(self, tail: nn.Module, head: nn.Module) -> None:
        super().__init__()
        self.tail = tail
        self.head = head

    def forward(self, *cached: Tensor) -> Tensor:
        # Convolutions are fastest in the channels-last memory format.
        formats = {4: torch.channels_last, 2: torch.preserve_format}
        inputs = (x.to(torch.float32, memory_format=formats[x.ndim]) for x in cached)
        return self.head(self.tail(*inputs))
