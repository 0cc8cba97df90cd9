"""Measure how many labels active learning saves, by hiding the labels of a data set.

Each round fits a linear probe on a frozen backbone, whose features are computed only once.
"""

import argparse
import re
from pathlib import Path

import numpy as np
import torch

from convline.active_learning.ranking import rank_pool
from convline.active_learning.scoring import compute_uncertainty, project_features
from convline.data.dataset import Dataset
from convline.images import InputSpec, decode_model_input, open_image
from convline.inference.runtime import create_session
from convline.models.classifier import LinearHead, make_blank_batch
from convline.models.forward import export_onnx
from convline.models.pretrained import build_pretrained, download_weights
from convline.models.settings import ModelSpec, PretrainedSettings
from convline.storage.arrays import IndexedArray
from convline.tasks import TASKS
from convline.training.linear_probe import fit_linear_probe
from convline.training.plan import RECIPES

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="its images lie in directories named after their class")
parser.add_argument("--size", type=int, default=128)
parser.add_argument("--images", type=int, default=3000, help="a third of them is for scoring")
parser.add_argument("--start", type=int, default=5, help="labels of each class to begin with")
parser.add_argument("--step", type=int, default=25, help="labels in a round")
parser.add_argument("--rounds", type=int, default=12)
parser.add_argument("--seeds", type=int, default=10)
parser.add_argument("--group", help="what stays on one side of the split, as data.group_pattern")
parser.add_argument("--features", type=Path, help="an .npy file that keeps them for another run")
arguments = parser.parse_args()
torch.set_num_threads(1)

paths = sorted(path for path in arguments.data.rglob("*") if path.suffix in (".jpg", ".png"))
paths = np.random.default_rng(0).permutation(paths)[: arguments.images]
classes, targets = np.unique([path.parent.name for path in paths], return_inverse=True)
names = [re.search(arguments.group or "(.*)", path.as_posix())[1] for path in paths]
groups = np.unique(names, return_inverse=True)[1]
task, input_spec = TASKS["single_label"](classes.tolist()), InputSpec((arguments.size,) * 2)
dataset = Dataset(task, input_spec, False, paths, targets, np.zeros_like(targets), groups)


def extract_features():
    name = RECIPES["balanced"].backbone
    model = PretrainedSettings(family="pretrained", name=name, weights=None, depths="last")
    model_spec = ModelSpec(
        model=model, class_count=len(classes), size=input_spec.size, inner_size=input_spec.size
    )
    network = build_pretrained(model, model_spec, download_weights(name)).eval()
    network.head = torch.nn.Identity()
    session = create_session(
        export_onnx(network, make_blank_batch(input_spec.size), "pixels", ["features"]), 1
    )
    images = (
        np.asarray(decode_model_input(open_image(path.read_bytes()), input_spec)) for path in paths
    )
    return np.concatenate([session.run(None, {"pixels": image[None]})[0] for image in images])


features_path = arguments.features
features = (
    np.load(features_path) if features_path and features_path.exists() else extract_features()
)
if features_path:
    np.save(features_path, features)
embeddings = project_features(features)


def simulate_rounds(seed, is_ranked):
    rng = np.random.default_rng(seed)
    is_test = rng.random(groups.max() + 1)[groups] < 1 / 3
    pool = rng.permutation(np.flatnonzero(~is_test))
    initial_indices = [
        pool[targets[pool] == class_index][: arguments.start] for class_index in range(len(classes))
    ]
    labelled, scores = np.concatenate(initial_indices), []
    for _ in range(arguments.rounds + 1):
        head = LinearHead(features.shape[1], features.shape[1], len(classes))
        fit_linear_probe(head, IndexedArray(features, np.arange(len(features))), dataset, labelled)
        logits = head(torch.from_numpy(features)).detach().numpy()
        scores.append(np.mean(logits[is_test].argmax(axis=1) == targets[is_test]))
        pool = pool[~np.isin(pool, labelled)]
        if is_ranked:
            uncertainty = compute_uncertainty(task, logits[pool])
            pool = pool[rank_pool(uncertainty, embeddings[pool], embeddings[labelled])]
        labelled = np.concatenate([labelled, pool[: arguments.step]])
    return scores


random_accuracies, ranked_accuracies = (
    np.mean([simulate_rounds(seed, is_ranked) for seed in range(arguments.seeds)], axis=0)
    for is_ranked in (False, True)
)
counts = arguments.start * len(classes) + arguments.step * np.arange(arguments.rounds + 1)
print("labels  random  ranked")
for row in zip(counts, random_accuracies, ranked_accuracies, strict=True):
    print("{:6}  {:6.1%}  {:6.1%}".format(*row))
if ranked_accuracies.max() >= random_accuracies[-1]:
    required_count = np.interp(
        random_accuracies[-1], np.maximum.accumulate(ranked_accuracies), counts
    )
    print(
        f"Ranked, {required_count:.0f} labels do as well as {counts[-1]} "
        f"({required_count / counts[-1]:.0%})."
    )
