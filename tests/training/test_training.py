"""Batching, augmentation, and training runs from scratch."""

import shutil

import numpy as np
import pytest
import torch
from helpers import (
    COLOURS,
    apply_overrides,
    make_disc,
    make_photo,
    make_project,
    read_metrics,
    read_output_table,
    run_stages,
    run_stages_untracked,
    save_image,
    write_photos,
)
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageOps

from convline import Predictor
from convline.errors import ConvlineError
from convline.project import artifacts
from convline.storage.arrays import ConcatenatedArray, IndexedArray
from convline.training.augment import augment_batch
from convline.training.datamodule import ImageDataModule
from convline.training.settings import AugmentSettings

NO_AUGMENTATION = {"mirror": False, "flip": False} | dict.fromkeys(
    ("shift", "rotate", "zoom", "brightness", "hue", "erase"), 0.0
)


@given(st.integers(6, 200), st.integers(2, 64), st.integers(1, 3))
def test_epoch_uses_each_image_once_in_batches_of_two_or_more(count, batch_size, world_size):
    indices = np.arange(count)
    train_batches, val_batches = [], []
    for rank in range(world_size):
        datamodule = ImageDataModule(
            [IndexedArray(indices, indices)], indices, indices, indices, batch_size, None, seed=0
        )
        datamodule.rank, datamodule.world_size = rank, world_size
        train_batches += [inputs for (inputs,), _ in datamodule.train_dataloader()]
        val_batches += [inputs for (inputs,), _ in datamodule.val_dataloader()]
    assert sorted(torch.cat(train_batches).tolist()) == list(range(count))
    assert min(map(len, train_batches)) >= 2
    assert torch.cat(val_batches).tolist()[:count] == list(range(count))


def test_preloading_reads_only_train_and_val_images():
    rows = np.array([-1, 0, 1, -1, 2, 3, 4])  # images 0 and 3 are in the test split
    views = [IndexedArray(np.flatnonzero(rows >= 0) + offset, rows) for offset in (0, 100)]
    inputs = ConcatenatedArray.from_parts(views, np.arange(2).repeat(7))
    datamodule = ImageDataModule(
        [inputs], np.arange(7), np.array([1, 4, 5, 6]), np.array([2]), 2, None, seed=0
    )

    def read_batches():
        batches = [*datamodule.train_dataloader(), *datamodule.val_dataloader()]
        return [(values.tolist(), targets.tolist()) for (values,), targets in batches]

    expected = read_batches()
    datamodule.preload_inputs(max_bytes=1000)
    assert datamodule.preloaded_inputs[0].tolist() == [1, 2, 4, 5, 6, 101, 102, 104, 105, 106]
    assert read_batches() == expected


@pytest.mark.parametrize("name", NO_AUGMENTATION)
def test_augmentation_applies_only_when_enabled(name):
    pixels = torch.from_numpy(np.stack([make_photo(seed, (16, 16)) for seed in range(8)]))

    def apply_settings(values):
        generator = torch.Generator().manual_seed(0)
        return augment_batch(pixels, AugmentSettings(**values), generator, torch.arange(8))

    assert torch.equal(apply_settings(NO_AUGMENTATION), pixels)
    strength = {"mirror": True, "flip": True, "rotate": 20.0, "hue": 40.0}.get(name, 0.3)
    values = NO_AUGMENTATION | {name: strength}
    augmented = apply_settings(values)
    assert augmented.shape == pixels.shape
    assert (augmented.float() - pixels).abs().mean() > 1
    assert torch.equal(apply_settings(values), augmented)


def test_fastnet_separates_classes_that_differ_by_horizontal_flip(train_project, tmp_path):
    for seed in range(200):
        image = make_photo(seed, (24, 24))
        x, y = np.random.default_rng(seed).integers(2, 10, 2)
        ImageDraw.Draw(image).polygon([(x, y), (x + 12, y + 6), (x, y + 12)], "white", "black")
        class_name = ["left", "right"][seed % 2]
        if class_name == "left":
            image = ImageOps.mirror(image)
        save_image(image, tmp_path / f"arrows/{class_name}/{seed}.png")
    project = train_project(tmp_path / "arrows", "train.epochs=8", last_stage="evaluate")
    assert read_metrics(project)["test"]["accuracy"] > 0.9


def test_training_learns_rare_class(train_project, tmp_path):
    for split, first_seed, common_count, rare_count in (
        ("train", 0, 600, 12),
        ("test", 10_000, 40, 40),
    ):
        for index in range(common_count + rare_count):
            class_name, colour = ("rare", "red") if index < rare_count else ("common", "blue")
            image = make_disc(first_seed + index, COLOURS[colour], (16, 16))
            save_image(image, tmp_path / f"skewed/{split}/{class_name}/{index}.png")
    project = train_project(
        tmp_path / "skewed", "train.epochs=6", "evaluate.folds=2", last_stage="evaluate"
    )
    assert read_metrics(project)["test"]["balanced_accuracy"] > 0.9


@pytest.mark.parametrize("class_count", [2, 1000])
def test_pipeline_runs_with_three_images_per_class(train_project, tmp_path, class_count):
    rng = np.random.default_rng(0)
    for index in range(class_count * 3):
        image = Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8))
        save_image(image, tmp_path / f"images/{index // 3}/{index}.png")
    project = train_project(tmp_path / "images", "train.epochs=1", "data.size=8")
    run_stages(project, skip=("train", "evaluate", "export", "check"))
    assert len(Predictor(artifacts.MODEL.get_path(project)).classes) == class_count
    assert 0.4 * class_count < read_metrics(project)["test"]["count"] <= class_count
    assert artifacts.REPORT.get_path(project).stat().st_size < 5e6


def test_textbook_model_learns_builtin_xo_data(train_project):
    layers = "[{type: conv, filters: 8}, {type: relu}, {type: max_pool}, "
    layers += "{type: conv, filters: 16}, {type: relu}, {type: global_max_pool}, {type: dense}]"
    overrides = ("data=xo", "model=textbook", f"model.layers={layers}", "train.epochs=10")
    project = train_project(None, *overrides, base_overrides=())
    assert read_metrics(project)["test"]["accuracy"] >= 0.99


def test_early_stopping_ends_patience_epochs_after_best(train_project, tmp_path):
    source = write_photos(tmp_path / "noise", [f"{c}/{i}.png" for c in "ab" for i in range(20)])
    project = train_project(source, "train.epochs=60", "train.patience=2", last_stage="train")
    history = read_output_table(project, "history.csv")
    best_row = min(history, key=lambda row: float(row["val_loss"]))
    assert len(history) == int(best_row["epoch"]) + 2 < 60


def test_diverging_loss_error_names_learning_rate(train_project, shapes_directory):
    with pytest.raises(ConvlineError, match=r"train\.lr=1e\+12"):
        train_project(shapes_directory, "model=textbook", "train.lr=1e12", base_overrides=())


def test_custom_network_trains_and_edit_changes_train_hash(tmp_path, shapes_directory, monkeypatch):
    project = make_project(
        tmp_path, shapes_directory, "model=custom", "train.epochs=2", base_overrides=()
    )
    (tmp_path / "network.py").write_text(
        "from torch import nn\n"
        "def Network(classes):\n"
        "    layer = nn.Conv2d(3, classes, 5)\n"
        "    return nn.Sequential(layer, nn.AdaptiveMaxPool2d(1), nn.Flatten())\n"
    )
    run_stages_untracked(project, monkeypatch)
    assert Predictor(artifacts.MODEL.get_path(project)).metadata.network["weights"] == 228
    prepare_hash = artifacts.CODE_HASHES["prepare"].load(project)
    train_hash = artifacts.CODE_HASHES["train"].load(project)
    (tmp_path / "network.py").write_text("# edited")
    run_stages(project, "configure")
    assert artifacts.CODE_HASHES["prepare"].load(project) == prepare_hash
    assert artifacts.CODE_HASHES["train"].load(project) != train_hash


def test_predictor_applies_fitted_thresholds(project_copy, shapes_directory):
    apply_overrides(
        project_copy,
        "evaluate.target_precision=0.9",
        "evaluate.positive=red",
        "evaluate.target_recall=0.9",
    )
    run_stages(project_copy, "check", skip=("train",))
    rows = read_output_table(project_copy, "predictions.csv")
    test_rows = [row for row in rows if row["split"] == "test"]
    predictor = Predictor(artifacts.MODEL.get_path(project_copy))
    predictions = predictor.predict(shapes_directory / row["path"] for row in test_rows)
    assert predictor.metadata.decision_rule.positive == "red"
    assert [p.label for p in predictions] == [row["prediction"] for row in test_rows]
    coverage = np.mean([not p.unsure for p in predictions])
    assert coverage == pytest.approx(read_metrics(project_copy)["test"]["coverage"])


@pytest.mark.full
def test_auto_tries_both_families_on_small_colour_images(train_project, shapes_directory):
    project = train_project(
        shapes_directory, "train.epochs=2", "evaluate.folds=null", base_overrides=()
    )
    history = read_output_table(project, "history.csv")
    assert [row["phase"] for row in history[-5:]] == ["head", "tail", "tail", "scratch", "scratch"]
    best_row = min(history, key=lambda row: float(row["val_loss"]))
    is_fastnet = Predictor(artifacts.MODEL.get_path(project)).metadata.network["name"] == "fastnet"
    assert is_fastnet == (best_row["phase"] == "scratch")


@pytest.mark.full
def test_label_errors_are_flagged_and_features_are_reused(
    extract_real_data, train_project, tmp_path, monkeypatch
):
    source = tmp_path / "pets"
    mislabelled = set()
    for index, path in enumerate(sorted(extract_real_data("cats_dogs").glob("train/*/*"))):
        label = path.parent.name
        if index % 20 == 0:
            label = {"cats": "dogs", "dogs": "cats"}[label]
            mislabelled.add(f"{label}/{path.name}")
        (source / label).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, source / label)
    project = train_project(source, "train.tune=head", last_stage="evaluate", base_overrides=())
    flagged = {row["path"] for row in read_output_table(project, "suspect_labels.csv")}
    assert len(flagged & mislabelled) >= 0.8 * max(len(mislabelled), len(flagged))

    monkeypatch.setattr("convline.training.feature_cache.export_onnx", None)
    apply_overrides(project, "train.lr=0.01", "train.epochs=2")
    run_stages_untracked(project, monkeypatch, "train")
    assert len(read_output_table(project, "history.csv")) == 1 + 2
