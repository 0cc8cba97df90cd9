"""Hydra components, `model.arguments`, and the examples in docs/extending.md."""

import re
import shlex
import shutil
import sys
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from dvc.utils.hydra import compose_and_dump, get_hydra_sweeps
from helpers import (
    REPOSITORY_ROOT,
    apply_overrides,
    make_photo,
    make_project,
    read_output_table,
    run_stages,
    run_stages_untracked,
    search_mlflow_runs,
    write_shapes,
)
from ruamel.yaml import YAML

from convline import Predictor, Project
from convline.config.compose import resolve_params
from convline.config.overrides import write_overrides
from convline.config.settings import validate_params
from convline.data.dataset import Dataset
from convline.data.splits import OutOfFoldLogits
from convline.errors import ConvlineError, UsageError
from convline.project import artifacts
from convline.project.image_cache import load_pixels
from convline.project.upgrade import upgrade_project
from convline.tasks import UNKNOWN, create_task
from convline.training.augment import ImageTransforms
from convline.training.losses import create_loss
from convline.training.optimizers import create_optimizer, create_scheduler
from convline.training.plan import DatasetStatistics, make_plans
from convline.training.record import TrainingRecord

MANUAL = (REPOSITORY_ROOT / "docs/extending.md").read_text(encoding="utf-8")
TINY_OVERRIDES = (
    "model=textbook",
    "model.layers=[{type: conv, filters: 8}, {type: batch_norm}, {type: relu}, "
    "{type: global_max_pool}, {type: dense}]",
    "data.size=16",
    "train.epochs=3",
    "evaluate.folds=null",
)
CALLBACKS = "pytorch_lightning.callbacks"


def find_examples(language, text=""):
    blocks = re.findall(rf"```{language}\n(.*?)```", MANUAL, re.DOTALL)
    return [block for block in blocks if text in block]


def apply_examples(project):
    """Write the manual's files and settings, except Albumentations', into `project`."""
    for source in find_examples("python", ".py\n"):
        (project.root / source.split()[1]).write_text(source)
    for text in find_examples("yaml"):
        if "albumentations" not in text:
            write_overrides(project.conf_directory, {"train": YAML(typ="safe").load(text)})


def load_settings(root, *overrides):
    project = make_project(root, None, *overrides, base_overrides=())
    return validate_params(resolve_params(project.conf_directory, project.params_file).params)


def load_record(project):
    return artifacts.TRAINING.load(project, TrainingRecord)


@pytest.fixture(scope="module")
def small_source(tmp_path_factory):
    return write_shapes(tmp_path_factory.mktemp("small"), count_per_class=16)


@pytest.fixture
def train_tiny(train_project, small_source):
    return lambda *overrides: train_project(
        small_source, *overrides, last_stage="train", base_overrides=TINY_OVERRIDES
    )


def test_manual_examples_train_log_and_embed(project_copy, shapes_directory, monkeypatch):
    project = project_copy
    default_samples = artifacts.SAMPLE_IMAGES.load(project)
    apply_examples(project)
    apply_overrides(project, "export.outputs=[embedding]", "evaluate.folds=null")
    run_stages_untracked(project, monkeypatch, "report")

    client, (run, _) = search_mlflow_runs(project)
    assert run.data.params["train.loss.gamma"] == "2"
    assert run.data.params["chosen.lr"] == "0.01"
    for name in ("gradient_norm", "lr-SGD/pg1"):
        history = client.get_metric_history(run.info.run_id, name)
        assert [metric.step for metric in history if metric.value > 0] == [1, 2, 3]
    assert not np.array_equal(artifacts.SAMPLE_IMAGES.load(project), default_samples)

    shutil.copytree(shapes_directory, "photos")
    shutil.copy("photos/red/r5.png", "query.png")
    namespace = {}
    for source in find_examples("python", "from convline import"):
        exec(source, namespace)
    assert namespace["logits"].shape == (1, 3)
    assert namespace["matches"][0].name == "r5.png"

    train_hash = artifacts.CODE_HASHES["train"].load(project)
    (project.root / "losses.py").write_text("class Renamed: ...")
    with pytest.raises(UsageError, match=r"train\.loss: losses\.FocalLoss"):
        run_stages(project, "configure")
    assert artifacts.CODE_HASHES["train"].load(project) != train_hash


@pytest.mark.parametrize("is_upgraded", [False, True])
def test_manual_sweeps_compose_with_dvc(request, tmp_path, is_upgraded):
    if is_upgraded:
        project = request.getfixturevalue("format_2_project")
        upgrade_project(project)
    else:
        project = make_project(tmp_path, None)
    results = []
    for command in find_examples("sh")[0].splitlines():
        for sweep in get_hydra_sweeps({"params": shlex.split(command)[5::2]}):
            directory = str(project.conf_directory)
            compose_and_dump(project.params_file, directory, None, "config", "", sweep["params"])
            results.append(validate_params(project.load_params()).train)
    assert len({settings.model_dump_json() for settings in results}) == 10
    assert results[4].optimizer == {
        "_target_": "torch.optim.SGD",
        "momentum": 0.8,
        "nesterov": True,
    }
    assert results[6].loss == {"_target_": "losses.FocalLoss", "gamma": 1}


def test_init_overrides_select_groups_and_set_arguments(tmp_path):
    settings = load_settings(
        tmp_path,
        *("train.optimizer.momentum=0.5", "train/optimizer=sgd", "model.arguments.drop_rate=0.1"),
        *("train.loss._target_=losses.Loss", "train.loss.gamma=2", "train.trainer.min_epochs=2"),
    )
    assert settings.train.get_argument("optimizer", "_target_") == "torch.optim.SGD"
    assert settings.train.get_argument("optimizer", "momentum") == 0.5
    assert settings.train.loss == {"_target_": "losses.Loss", "gamma": 2}
    assert settings.train.trainer == {"min_epochs": 2}
    assert settings.model.arguments == {"drop_rate": 0.1}


@pytest.mark.parametrize(
    ("overrides", "pattern"),
    [
        ("train.optimizer=sgd", r"train\.optimizer.*_target_"),
        ("train.optimizer._target_=torch.optim.SDG", r"train\.optimizer: torch\.optim\.SDG"),
        ("train/optimizer=sgd train.optimizer.momentun=1", r"train\.optimizer.*momentun"),
        ("train/optimizer=sgd train.optimizer.lr=0.1 train.lr=0.2", r"train\.lr.*optimizer\.lr"),
        ("train.optimizer._target_=torch.optim.Rprop train.weight_decay=0.1", "weight_decay"),
        ("train.scheduler._target_=torch.optim.lr_scheduler.StepLR", "scheduler.*step_size"),
        ("train/loss=binary_cross_entropy", r"train\.loss: torch\.nn\.BCE"),
        ("train.loss._target_=torch.nn.NLLLoss train.label_smoothing=0.1", "label_smoothing"),
        ("train.transforms=[{_target_:missing.Blur}]", r"train\.transforms: missing\.Blur"),
        ("train.callbacks=[{_target_:torch.nn.ReLU}]", r"train\.callbacks.*Callback"),
        ("train.trainer.max_epochs=3", r"max_epochs.*train\.epochs"),
        ("train.trainer.gradient_clip=1", r"train\.trainer.*gradient_clip"),
        ("train.trainer.gradient_clip_val=.inf", r"train\.trainer.*finite"),
        ("model.arguments.checkpoint_path=x.pt", r"checkpoint_path.*model\.weights"),
        ("model.name=test_resnet model.arguments.dropp=1", r"model\.arguments.*dropp"),
        ("model=fastnet model.arguments.depth=1", r"model\.arguments"),
    ],
)
def test_invalid_component_stops_configure(tmp_path, small_source, overrides, pattern):
    project = make_project(tmp_path, small_source, *overrides.split(), base_overrides=())
    with pytest.raises(UsageError, match=pattern) as raised:
        run_stages(project, "configure")
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    "override",
    [
        *("train/optimizer=adamw", "train/scheduler=cosine", "train/loss=cross_entropy"),
        *("train.transforms=[{_target_: a.B}]", "train.callbacks=[{_target_: a.B}]"),
        *("train.trainer.gradient_clip_val=1", "train.weight_decay=0", "train.label_smoothing=0"),
        "model.arguments.drop_rate=0.1",
    ],
)
def test_any_component_makes_backbone_take_gradient_steps(tmp_path, override):
    settings = load_settings(tmp_path, "train=fast", override)
    (plan,) = make_plans(settings.model, settings.train, DatasetStatistics(99, 2, (96, 96), False))
    assert plan.schedule.epochs
    assert not plan.may_skip_fine_tuning
    assert bool(plan.augment) == bool(settings.train.transforms or settings.model.arguments)


@pytest.mark.parametrize(
    ("overrides", "expected_lr", "expected_decay"),
    [
        ("train.weight_decay=0.3 train/scheduler=cosine", 0.003, 0.3),
        ("train/optimizer=sgd train/scheduler=one_cycle", 0.03, 0),
        ("train/optimizer=sgd train.optimizer.lr=0.2 train.weight_decay=0.1", 0.2, 0.1),
        ("train/scheduler=one_cycle train.scheduler.max_lr=0.5", 0.5, 0.05),
    ],
)
def test_schedule_peaks_at_lr_and_ends_near_zero(tmp_path, overrides, expected_lr, expected_decay):
    settings = load_settings(tmp_path, "model=textbook", *overrides.split())
    (plan,) = make_plans(settings.model, settings.train, DatasetStatistics(99, 2, (32, 32), False))
    layer = torch.nn.Linear(2, 2)
    optimizer = create_optimizer(plan, settings.train, layer, layer, tmp_path)
    scheduler = create_scheduler(plan, settings.train, optimizer, 100, tmp_path)
    rates = []
    for _ in range(100):
        rates += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    assert max(rates) == pytest.approx(expected_lr, rel=0.01)
    assert rates[-1] < 0.02 * expected_lr
    assert [group["weight_decay"] for group in optimizer.param_groups] == [expected_decay, 0]


@pytest.mark.parametrize(
    ("loss", "is_multi_label"),
    [
        ("{_target_: torch.nn.functional.cross_entropy, _partial_: true}", False),
        (
            "{_target_: torch.nn.CrossEntropyLoss, "
            "weight: {_target_: torch.tensor, data: [1., 30]}}",
            False,
        ),
        (
            "{_target_: torch.nn.BCEWithLogitsLoss, "
            "pos_weight: {_target_: torch.tensor, data: [9, 1]}}",
            True,
        ),
        ("{_target_: losses.FocalLoss, gamma: 2}", False),
    ],
)
def test_logits_stay_free_of_class_prior_under_any_loss(tmp_path, loss, is_multi_label):
    """Two unit Gaussians, of which one is rare, have a prior-free log odds of zero midway."""
    (tmp_path / "losses.py").write_text(find_examples("python", "# losses.py")[0])
    rng = np.random.default_rng(0)
    labels = (rng.random(20_000) < 0.05).astype(int)
    inputs = torch.tensor(rng.normal(labels - 0.5), dtype=torch.float32)[:, None]
    targets = labels
    if is_multi_label:
        targets = np.where(
            rng.random((len(labels), 2)) < 0.2, UNKNOWN, np.eye(2, dtype=int)[labels]
        )
    settings = load_settings(tmp_path, f"train.loss={loss}").train
    loss_module = create_loss(
        settings, 0, create_task(["a", "b"], is_multi_label), targets, tmp_path
    )
    layer = torch.nn.Linear(1, 2)
    optimizer = torch.optim.Rprop(layer.parameters(), lr=0.1)
    for _ in range(40):
        optimizer.zero_grad()
        loss_module(layer(inputs), torch.from_numpy(targets)).backward()
        optimizer.step()
    log_odds = layer.bias if is_multi_label else layer.bias.diff()
    assert log_odds.abs().max() < 0.2  # the prior alone would give 2.9


@pytest.mark.parametrize("library", ["torchvision", "albumentations"])
def test_transforms_vary_by_image_and_epoch_but_not_by_batch(tmp_path, library):
    configs = YAML(typ="safe").load(find_examples("yaml", library)[0])["transforms"]
    configs.append({"_target_": "torchvision.transforms.v2.RandomCrop", "size": 14})
    pixels = np.stack([make_photo(0, (20, 16))] * 12)
    torch_state = torch.get_rng_state()

    def transform(indices, epoch):
        transforms = ImageTransforms(configs, tmp_path)
        return transforms.transform_batch(pixels[indices], indices, 0, epoch)

    batch = transform(np.arange(12), epoch=0)
    assert batch.shape == pixels.shape
    assert len(np.unique(batch, axis=0)) > 9
    assert np.array_equal(transform(np.arange(12)[::-2], epoch=0), batch[::-2])
    assert not np.array_equal(transform(np.arange(12), epoch=1), batch)
    assert torch.equal(torch.get_rng_state(), torch_state)


def test_transform_that_returns_floats_is_rejected(train_tiny):
    with pytest.raises(UsageError, match=r"train\.transforms.*uint8.*ConvertImageDtype"):
        train_tiny("train.transforms=[{_target_: torchvision.transforms.v2.ConvertImageDtype}]")


@pytest.mark.parametrize(
    "override",
    [
        "train.transforms=[{_target_: torchvision.transforms.v2.RandomInvert, p: 1}]",
        f"train.callbacks=[{{_target_: {CALLBACKS}.EMAWeightAveraging, decay: 0.5}}]",
        f"train.callbacks=[{{_target_: {CALLBACKS}.StochasticWeightAveraging, "
        "swa_lrs: 0.02, swa_epoch_start: 1}]",
    ],
)
def test_holdout_logits_come_from_saved_weights_and_original_images(train_tiny, override):
    project = train_tiny(override)
    network = Project(project.root).load_network()
    holdout = artifacts.HOLDOUT_LOGITS.load(project, OutOfFoldLogits)
    dataset = artifacts.DATASET.load(project, Dataset)
    pixels = load_pixels(project, dataset, network.preprocessing.size)[holdout.indices]
    assert network(torch.from_numpy(pixels)).numpy() == pytest.approx(holdout.logits, abs=1e-4)


def test_validation_monitor_stops_training_and_rules_out_folds(train_tiny):
    callback = (
        f"{{_target_: {CALLBACKS}.EarlyStopping, monitor: val_loss, min_delta: 9, patience: 1}}"
    )
    scheduler = "train.scheduler._target_=torch.optim.lr_scheduler.ReduceLROnPlateau"
    project = train_tiny(f"train.callbacks=[{callback}]", scheduler, "evaluate.folds=auto")
    assert len(read_output_table(project, "history.csv")) == 2
    with pytest.raises(UsageError, match=r"train\.callbacks.*evaluate\.folds"):
        train_tiny(f"train.callbacks=[{callback}]", "evaluate.folds=2")


def test_resumed_folds_with_components_give_same_weights(
    tmp_path, small_source, monkeypatch, capsys
):
    projects = [
        make_project(
            tmp_path / name, small_source, "evaluate.folds=2", base_overrides=TINY_OVERRIDES
        )
        for name in ("resumed", "reference")
    ]
    for project in projects:
        apply_examples(project)

    interrupted_epochs = [3, 1]

    def interrupt(history):
        if len(history) == interrupted_epochs[-1]:
            raise InterruptedError(interrupted_epochs.pop())

    monkeypatch.setattr("convline.stages.train.stream_run", lambda *_: nullcontext(interrupt))
    while interrupted_epochs:
        with pytest.raises(InterruptedError):
            run_stages(projects[0], "train")
    for project in projects:
        run_stages_untracked(project, monkeypatch, "train")
    assert re.findall(r"Resuming after epoch (\d)", capsys.readouterr().out) == ["1", "2"]
    assert load_record(projects[0]).history == load_record(projects[1]).history
    assert artifacts.WEIGHTS.load(projects[0]) == artifacts.WEIGHTS.load(projects[1])
    logits = [artifacts.HOLDOUT_LOGITS.load(p, OutOfFoldLogits).logits for p in projects]
    assert np.array_equal(*logits)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("", 0.1),
        ("train.label_smoothing=0", 0),
        ("train/loss=cross_entropy", 0),
        ("train/loss=cross_entropy train.label_smoothing=0.3", 0.3),
    ],
)
def test_label_smoothing_reaches_loss(tmp_path, overrides, expected):
    settings = load_settings(tmp_path, *overrides.split())
    (plan,) = make_plans(settings.model, settings.train, DatasetStatistics(99, 2, (96, 96), False))
    task, targets = create_task(["a", "b"], is_multi_label=False), np.arange(2)
    loss = create_loss(settings.train, plan.label_smoothing, task, targets, tmp_path)
    value = loss(20 * torch.eye(2), torch.from_numpy(targets))
    assert value.item() == pytest.approx(20 * expected / 2, abs=1e-3)


def test_backbone_arguments_act_in_frozen_layers(train_project, small_source, backbone_overrides):
    overrides = ("train.tune=head", "train.epochs=1", "train.lr=1e-9", "evaluate.folds=null")
    records = [
        load_record(
            train_project(
                small_source,
                *overrides,
                f"model.arguments.drop_rate={rate}",
                "train/optimizer=adamw",
                last_stage="train",
                base_overrides=backbone_overrides,
            )
        )
        for rate in (0, 0.5)
    ]
    assert records[1].model_spec.model.arguments == {"drop_rate": 0.5}
    assert records[1].history[0] == records[0].history[0]
    assert records[1].history[1].train_loss > records[0].history[1].train_loss


def test_load_network_builds_each_projects_own_custom_class(tmp_path, small_source, monkeypatch):
    projects = []
    for activation in ("ReLU", "Tanh"):
        overrides = ("model=custom", "model.arguments.width=5", "export.outputs=[embedding]")
        project = make_project(
            tmp_path / activation, small_source, *overrides, base_overrides=TINY_OVERRIDES[2:]
        )
        with pytest.raises(ConvlineError, match="dvc repro"):
            Project(project.root).load_network()
        (project.root / "network.py").write_text(
            "from torch import nn\n"
            "def Network(classes, width):\n"
            f"    layers = nn.Conv2d(3, width, 3), nn.{activation}()\n"
            "    layers += nn.Conv2d(width, classes, 1),\n"
            "    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())\n"
        )
        projects.append(run_stages_untracked(project, monkeypatch))
    networks = [Project(project.root).load_network() for project in projects]
    assert [type(network.body[1]).__name__ for network in networks] == ["ReLU", "Tanh"]
    assert str(project.root) not in sys.path
    assert Predictor(artifacts.MODEL.get_path(project)).embed(make_photo(0)).shape == (1, 5)
