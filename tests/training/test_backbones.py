"""Training on a pretrained backbone: fine-tuning, the feature cache and the `auto` trials."""

import shutil
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import (
    copy_package,
    make_photo,
    make_project,
    read_metrics,
    read_output_table,
    run_command,
    run_stages,
    run_stages_untracked,
    save_image,
    write_photos,
    write_shapes,
)
from PIL import Image
from safetensors.torch import load_file

from convline import Predictor
from convline.project import artifacts, code_hash
from convline.storage.arrays import IndexedArray
from convline.storage.cache import DirectoryCache
from convline.storage.files import copy_file, write_text
from convline.training.distributed import Workers
from convline.training.feature_cache import FeatureCache, FeatureExtractor
from convline.training.record import TrainingRecord


@pytest.fixture(scope="module")
def small_source(tmp_path_factory):
    return write_shapes(tmp_path_factory.mktemp("small"), count_per_class=16)


@pytest.fixture
def train_backbone(train_project, backbone_overrides):
    return partial(train_project, base_overrides=backbone_overrides)


@pytest.fixture
def backbone_weights_path(backbone_overrides):
    return Path(backbone_overrides[2].removeprefix("model.weights="))


def load_record(project):
    return artifacts.TRAINING.load(project, TrainingRecord)


def get_last_phase(project):
    return read_output_table(project, "history.csv")[-1]["phase"]


@pytest.mark.parametrize(
    ("tune", "overrides"),
    [
        ("head", ["model.depths=several"]),
        ("tail", ["model.depths=last"]),
        ("tail", ["model.depths=several", "data.size=[64, 160]"]),
        ("all", ["model.depths=several"]),
        ("tail", ["train.augment.mirror=true"]),
    ],
)
def test_each_tune_mode_trains_and_passes_check(
    train_backbone, small_source, backbone_weights_path, tune, overrides
):
    project = train_backbone(
        small_source, "train.epochs=1", "evaluate.folds=null", f"train.tune={tune}", *overrides
    )
    if tune != "all":
        stem = load_file(artifacts.WEIGHTS.get_path(project))["body.model.conv1.0.weight"]
        assert stem.equal(load_file(backbone_weights_path)["conv1.0.weight"])
    assert get_last_phase(project) == tune
    assert read_metrics(project)["test"]["accuracy"] > 0.6


def test_added_images_give_same_weights_as_new_project(train_backbone, tmp_path, monkeypatch):
    source = write_shapes(tmp_path / "images", count_per_class=8)
    existing = train_backbone(source, last_stage="train")
    write_shapes(source, count_per_class=11)
    run_stages_untracked(existing, monkeypatch, "train")
    new = train_backbone(source, last_stage="train")
    assert artifacts.WEIGHTS.load(existing) == artifacts.WEIGHTS.load(new)


@pytest.mark.parametrize(("overrides", "expected"), [([], "head"), (["train.tune=tail"], "tail")])
def test_auto_skips_fine_tuning_when_probe_loss_is_low(
    train_backbone, tmp_path, overrides, expected
):
    for seed in range(120):
        pixels = np.asarray(make_photo(seed, (32, 32))) // 4 + 180 * (seed % 2)
        save_image(Image.fromarray(pixels), tmp_path / "easy" / "ab"[seed % 2] / f"{seed}.png")
    project = train_backbone(tmp_path / "easy", "evaluate.folds=null", *overrides)
    assert load_record(project).resolved_settings["tune"] == expected
    assert get_last_phase(project) == expected


def test_label_correction_reuses_cached_features(train_backbone, small_source, monkeypatch):
    # With model.depths=auto, the correction could select another network, which must be run.
    overrides = ("train=fast", "model.depths=several")
    cached = train_backbone(small_source, *overrides)
    uncached = train_backbone(small_source, *overrides, last_stage="prepare")
    original_model = artifacts.MODEL.load(cached)
    row = next(row for row in read_output_table(cached, "splits.csv") if row["split"] == "train")
    for project in (cached, uncached):
        project.corrections.write_text(f"path,label\n{row['path']},red\n")
    run_stages_untracked(uncached, monkeypatch)
    monkeypatch.setattr("convline.training.feature_cache.map_batches", None)
    run_stages_untracked(cached, monkeypatch)
    assert artifacts.MODEL.load(cached) == artifacts.MODEL.load(uncached) != original_model


def test_new_revision_of_cached_weights_retrains_once(
    train_project, small_source, backbone_overrides, backbone_weights_path, tmp_path, monkeypatch
):
    repository = tmp_path / "hub/models--timm--test_resnet.r160_in1k"
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))

    def cache_revision(revision):
        write_text(repository / "refs/main", revision)
        copy_file(backbone_weights_path, repository / "snapshots" / revision / "model.safetensors")

    def configure_train_stage():
        return artifacts.STAGE_SETTINGS["train"].load(run_stages(project, "configure"))

    cache_revision("a" * 40)
    project = train_project(
        small_source, "train=fast", last_stage="train", base_overrides=backbone_overrides[:2]
    )
    assert load_record(project).network["pretrained"]["revision"] == "a" * 40
    first_settings = artifacts.STAGE_SETTINGS["train"].load(project)
    assert configure_train_stage() == first_settings

    cache_revision("b" * 40)
    second_settings = configure_train_stage()
    assert second_settings != first_settings
    run_stages_untracked(project, monkeypatch, "train")
    assert load_record(project).network["pretrained"]["revision"] == "b" * 40
    assert configure_train_stage() == second_settings
    shutil.rmtree(repository)  # as in a fresh clone on another machine
    assert configure_train_stage() == second_settings


def list_imported_libraries(project, stage):
    """Run `stage` in a new process, and return the deep learning libraries that it imports."""
    command = (sys.executable, "-X", "importtime", "-m", "convline", "stage", stage)
    modules = run_command(*command, cwd=project.root).stderr.split()
    return {"torch", "timm", "pytorch_lightning"} & set(modules)


def test_linear_probe_skips_lightning_and_later_stages_skip_torch(tmp_path, backbone_overrides):
    source = write_photos(tmp_path / "noise", [f"{'ab'[i % 2]}/{i}.png" for i in range(90)])
    project = make_project(tmp_path / "project", source, base_overrides=backbone_overrides)
    run_stages(project, "prepare")
    assert list_imported_libraries(project, "train") == {"torch", "timm"}
    assert list_imported_libraries(project, "evaluate") == set()
    assert list_imported_libraries(project, "export") == set()
    maps = artifacts.ACTIVATION_MAPS.load(project)
    assert len(maps) > 0
    shutil.rmtree(project.cache_directory)
    assert list_imported_libraries(project, "evaluate") == {"torch", "timm"}
    assert np.array_equal(artifacts.ACTIVATION_MAPS.load(project), maps)


def test_training_from_scratch_skips_timm(tmp_path, small_source):
    project = run_stages(make_project(tmp_path, small_source, "evaluate.folds=null"), "prepare")
    assert list_imported_libraries(project, "train") == {"torch", "pytorch_lightning"}


def test_feature_cache_hash_covers_backbone_code(tmp_path):
    package = copy_package(tmp_path)
    script = "from convline.project import code_hash\n"
    script += f"print(code_hash.compute_code_hash('{FeatureCache.__module__}'))"

    def compute_hash():
        return run_command(sys.executable, "-c", script, PYTHONPATH=tmp_path).stdout

    previous_hash = compute_hash()
    for module in (
        "models/build",
        "models/graph_split",
        "models/pretrained",
        "training/feature_cache",
    ):
        path = package / f"{module}.py"
        path.write_bytes(path.read_bytes() + b"EDITED = True\n")
        current_hash = compute_hash()
        assert current_hash != previous_hash, module
        previous_hash = current_hash


def test_feature_cache_hash_covers_timm_version(monkeypatch):
    original_hash = code_hash.compute_code_hash(FeatureCache.__module__)
    get_version = code_hash.get_library_version
    monkeypatch.setattr(
        code_hash, "get_library_version", lambda name: "99" if name == "timm" else get_version(name)
    )
    assert code_hash.compute_code_hash(FeatureCache.__module__) != original_hash


@pytest.mark.parametrize("folds", ["null", "2"])
def test_resumed_fine_tuning_gives_identical_weights(
    tmp_path, small_source, backbone_overrides, monkeypatch, capsys, folds
):
    overrides = ("train.tune=tail", "train.epochs=3", f"evaluate.folds={folds}")
    reference, resumed = (
        make_project(tmp_path / name, small_source, *overrides, base_overrides=backbone_overrides)
        for name in ("reference", "resumed")
    )

    def on_epoch(history):
        if len(history) == 3:
            raise InterruptedError

    monkeypatch.setattr("convline.stages.train.stream_run", lambda *_: nullcontext(on_epoch))
    with pytest.raises(InterruptedError):
        run_stages(resumed, "train")
    for project in (resumed, reference):
        run_stages_untracked(project, monkeypatch, "train")
    assert "Resuming after epoch 3" in capsys.readouterr().out
    assert artifacts.WEIGHTS.load(resumed) == artifacts.WEIGHTS.load(reference)
    assert load_record(resumed) == load_record(reference)


def test_failure_after_last_epoch_repeats_no_epoch(
    train_project, small_source, monkeypatch, capsys
):
    reference = train_project(small_source, "evaluate.folds=null", last_stage="train")
    resumed = train_project(small_source, "evaluate.folds=null", last_stage="prepare")
    with monkeypatch.context() as patch:
        patch.setattr("convline.training.train.finalize_network", None)
        with pytest.raises(TypeError):
            run_stages_untracked(resumed, patch, "train")
    capsys.readouterr()
    run_stages_untracked(resumed, monkeypatch, "train")
    assert "Epoch 1 " not in capsys.readouterr().out
    assert artifacts.TRACED_NETWORK.load(resumed) == artifacts.TRACED_NETWORK.load(reference)
    assert not list((resumed.cache_directory / "resume").glob("*.ckpt"))


def test_fine_tuning_in_two_processes(tmp_path, small_source, backbone_overrides):
    overrides = ("train.devices=2", "train.epochs=2", "evaluate.folds=2")
    project = make_project(tmp_path, small_source, *overrides, base_overrides=backbone_overrides)
    run_stages(project, "prepare")
    # The ranks of a surrounding job must be ignored.
    job_ranks = {"SLURM_PROCID": 1, "SLURM_NTASKS": 1, "RANK": 1}
    loopback = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    result = run_command("convline", "stage", "train", cwd=project.root, **job_ranks, **loopback)
    assert result.stdout.count("Epoch 3") == 1
    assert "val_loss" not in result.stdout
    assert read_metrics(run_stages(project, "check", skip=("train",)))["test"]["accuracy"] > 0.6


def test_single_process_ignores_inherited_rank(train_project, small_source, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    project = train_project(
        small_source, "train.epochs=1", "evaluate.folds=null", last_stage="train"
    )
    assert artifacts.WEIGHTS.exists(project)


def test_nodes_shard_feature_extraction_with_identical_weights(
    tmp_path, small_source, backbone_overrides, monkeypatch
):
    reference, sharded = (
        make_project(tmp_path / name, small_source, base_overrides=backbone_overrides)
        for name in ("reference", "sharded")
    )
    run_stages_untracked(reference, monkeypatch, "train")
    requested_indices = []
    extract_features = FeatureExtractor.extract_features

    def record_indices(extractor, pixels, digests, indices, *arguments):
        requested_indices.append(set(indices))
        return extract_features(extractor, pixels, digests, indices, *arguments)

    monkeypatch.setattr(FeatureExtractor, "extract_features", record_indices)
    first_shards = []
    for rank in (0, 1):
        monkeypatch.setattr(
            "convline.training.train.setup_workers",
            lambda device, _, rank=rank: Workers(rank, 2, [device]),
        )
        requested_indices.clear()
        run_stages_untracked(sharded, monkeypatch, "train")
        first_shards.append(requested_indices[0])
        assert artifacts.WEIGHTS.load(sharded) == artifacts.WEIGHTS.load(reference)
    assert first_shards[0].isdisjoint(first_shards[1])
    assert min(map(len, first_shards)) > 10


def write_fine_stripes(directory, side):
    """Write two classes that differ only in the direction of stripes one pixel wide."""
    stripes = np.tile([-20, 20], (side, side // 2))
    for seed in range(80):
        pixels = np.asarray(make_photo(seed, (side, side))) * 0.6 + 50
        pixels += (stripes.T if seed % 2 else stripes)[..., None]
        path = directory / "ab"[seed % 2] / f"{seed}.png"
        save_image(Image.fromarray(pixels.astype(np.uint8)), path, compress_level=0)
    return directory


def test_auto_selects_larger_size_only_if_loss_improves(train_backbone, tmp_path):
    source = write_fine_stripes(tmp_path / "stripes", 320)
    project = train_backbone(source)
    assert Predictor(artifacts.MODEL.get_path(project)).metadata.input_spec.size == (320, 320)
    assert "224x224" in load_record(project).selection_log[0]
    assert read_metrics(project)["test"]["accuracy"] > 0.9

    # Make the labels independent of the stripes.
    for path in list(source.glob("*/*")):
        path.rename(source / "ab"[int(path.stem) // 2 % 2] / path.name)
    assert load_record(train_backbone(source, last_stage="train")).model_spec.size == (224, 224)


def write_lines(directory, is_diagonal):
    """Write two classes of lines: horizontal and vertical, or two diagonals that a flip swaps."""
    rows, columns = np.indices((64, 64))
    phases = [rows + columns, rows - columns] if is_diagonal else [rows, columns]
    for seed in range(120):
        pixels = np.asarray(make_photo(seed, (64, 64))) * 0.3 + 90
        pixels += 60 * np.sin(phases[seed % 2])[..., None]
        path = directory / "ab"[seed % 2] / f"{seed}.png"
        save_image(Image.fromarray(pixels.astype(np.uint8)), path)
    return directory


@pytest.mark.parametrize("is_diagonal", [False, True])
def test_auto_adds_flips_only_if_classes_are_preserved(train_backbone, tmp_path, is_diagonal):
    source = write_lines(tmp_path / "lines", is_diagonal)
    project = train_backbone(source, last_stage="evaluate")
    assert (load_record(project).resolved_settings["views"] == 1) == is_diagonal
    assert read_metrics(project)["test"]["accuracy"] > 0.9
    without_flips = train_backbone(source, "train.augment.mirror=false", last_stage="train")
    assert load_record(without_flips).resolved_settings["views"] == 1


def test_linear_probe_records_only_flips_that_fit_beside_all_images(
    train_backbone, tmp_path, monkeypatch
):
    source = write_lines(tmp_path / "lines", is_diagonal=False)
    for module in ("linear_probe", "model_selection"):
        monkeypatch.setattr(f"convline.training.{module}.MAX_PROBE_ROWS", 150)
    project = train_backbone(source, last_stage="train")
    assert load_record(project).resolved_settings["views"] == 1


def test_auto_adds_no_flips_if_probe_confuses_two_classes(train_backbone, tmp_path):
    """The two classes may differ in orientation, which fine-tuning could still learn."""
    for seed in range(120):
        class_name = ("left", "right", "dark")[seed % 3]
        image = make_photo(seed, (64, 64))
        if class_name == "dark":
            image = image.point(lambda value: value // 4)
        save_image(image, tmp_path / "images" / class_name / f"{seed}.png")
    project = train_backbone(tmp_path / "images", last_stage="train")
    assert load_record(project).resolved_settings["views"] == 1


@pytest.mark.parametrize(("tune", "is_stem_changed"), [("tail", False), ("all", True)])
def test_fine_tuning_updates_only_unfrozen_backbone_weights(
    train_backbone, small_source, backbone_weights_path, monkeypatch, tune, is_stem_changed
):
    # A falling validation loss makes the fine-tuned epoch replace the linear probe.
    metrics = {"val_loss": -1.0, "val_accuracy": 1.0, "val_balanced_accuracy": 1.0}
    monkeypatch.setattr("convline.training.module.compute_validation_metrics", lambda *_: metrics)
    overrides = (f"train.tune={tune}", "train.epochs=1", "evaluate.folds=null")
    project = train_backbone(small_source, *overrides, last_stage="train")
    trained = load_file(artifacts.WEIGHTS.get_path(project))
    original = load_file(backbone_weights_path)

    def compute_max_change(name):
        return (trained[f"body.model.{name}"] - original[name]).abs().max().item()

    # Weight decay alone would move a weight by less than 1e-5.
    assert compute_max_change("layer4.0.downsample.1.weight") > 1e-4
    if is_stem_changed:
        assert compute_max_change("conv1.0.weight") > 1e-4
    else:
        assert compute_max_change("conv1.0.weight") == 0


def test_feature_extractor_marks_unrequested_images_as_absent(tmp_path):
    class MeanColour(torch.nn.Module):
        def forward(self, pixels):
            return (pixels.float().mean(dim=(1, 2)),)

    images = np.arange(4, dtype=np.uint8).repeat(8 * 8 * 3).reshape(4, 8, 8, 3)
    preprocessing = SimpleNamespace(size=(8, 8), inner_size=(8, 8))
    extractor = FeatureExtractor(MeanColour(), preprocessing, [torch.device("cpu")], is_exact=True)
    pixels = IndexedArray(images, np.arange(4))
    digests = np.arange(4).astype("S32")
    indices = np.array([1, 3])
    (features,) = extractor.extract_features(pixels, digests, indices, DirectoryCache(tmp_path), "")
    assert features[indices][:, 0].tolist() == [1, 3]
    assert features.rows[[0, 2]].tolist() == [-1, -1]
