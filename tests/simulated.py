"""Logits and labels whose true probabilities are known, for checking statistical claims."""

import numpy as np

from convline.data.dataset import Dataset
from convline.evaluation.settings import EvaluateSettings
from convline.images import InputSpec
from convline.metrics.scores import PredictionSet
from convline.model_metadata import DecisionRule
from convline.tasks import UNKNOWN, MultiLabelTask, SingleLabelTask


def make_class_names(class_count):
    return [f"c{index}" for index in range(class_count)]


def draw_single_label(rng, image_count, class_prior, gap=2.5):
    """Return a task, logits `[images, classes]` and targets. `gap` separates the classes.

    As after training, the logits exclude the prior, and are calibrated once it is added.
    """
    class_count = len(class_prior)
    targets = rng.choice(class_count, image_count, p=class_prior)
    features = rng.normal(size=(image_count, class_count)) + gap * np.eye(class_count)[targets]
    return SingleLabelTask(make_class_names(class_count)), gap * features, targets


def draw_multi_label(rng, image_count, class_prior, gap=2.5, unknown=0):
    """Return a task, logits and targets, of which the fraction `unknown` is `UNKNOWN`."""
    targets = (rng.random((image_count, len(class_prior))) < class_prior).astype(np.int8)
    logits = gap * (rng.normal(size=targets.shape) + gap * (targets - 0.5))
    targets[rng.random(targets.shape) < unknown] = UNKNOWN
    return MultiLabelTask(make_class_names(len(class_prior))), logits, targets


def make_prediction_set(task, logits, targets, class_prior=None, decision=None, groups=None):
    """Return the predictions for `logits`, with `class_prior` added if it is set."""
    logit_bias = 0 if class_prior is None else task.compute_logit_bias(np.array(class_prior))
    groups = np.arange(len(targets)) if groups is None else groups
    probabilities = task.compute_probabilities(logits + logit_bias)
    return PredictionSet(task, probabilities, targets, groups, decision or DecisionRule())


def make_evaluate_settings(**overrides):
    defaults = dict.fromkeys(("target_precision", "positive", "target_recall", "threshold"))
    defaults |= {"require": {}, "class_mix": "data", "folds": "auto"}
    return EvaluateSettings(**defaults | overrides)


def make_dataset(task, targets, splits, groups=None):
    return Dataset(
        task=task,
        input_spec=InputSpec((8, 8)),
        is_tiny_and_grey=False,
        digests=np.arange(len(targets)).astype("S32"),
        targets=targets,
        splits=np.broadcast_to(splits, len(targets)),
        groups=np.arange(len(targets)) if groups is None else groups,
    )
