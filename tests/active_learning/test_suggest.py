"""Ranking unlabelled images, and the suggest stage."""

import shutil
from itertools import product
from pathlib import PurePosixPath

import numpy as np
from helpers import (
    COLOURS,
    apply_overrides,
    make_disc,
    make_photo,
    make_project,
    read_output_table,
    run_stages,
    run_stages_untracked,
    save_image,
)
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from convline import Predictor
from convline.active_learning.ranking import limit_ood_density, rank_pool
from convline.active_learning.scoring import compute_uncertainty
from convline.project import artifacts
from convline.tasks import MultiLabelTask, SingleLabelTask

CLUSTER_SIZE = 50


def make_clustered_embeddings(cluster_count=6):
    rng = np.random.default_rng(0)
    centers = rng.standard_normal((cluster_count, 32)).repeat(CLUSTER_SIZE, axis=0)
    return centers + 0.1 * rng.standard_normal(centers.shape)


def run_suggest_stage(project):
    """Run the configure and suggest stages alone, and return the labelling queue."""
    run_stages(project, "suggest", skip=("prepare", "train", "evaluate", "export", "check"))
    return read_output_table(project, "to_label.csv")


def get_scene_id(row):
    return PurePosixPath(row["path"]).stem.partition("_")[0]


def test_rank_pool_starts_with_one_image_per_unlabelled_cluster():
    embeddings = make_clustered_embeddings()
    uncertainties = np.linspace(1, 0.8, len(embeddings))  # alone, it would exhaust cluster 0 first
    order = rank_pool(uncertainties, embeddings, labelled_embeddings=embeddings[:1])
    assert sorted(order) == list(range(len(embeddings)))
    assert sorted(order[:5] // CLUSTER_SIZE) == [1, 2, 3, 4, 5]


def test_rank_pool_starts_with_uncertain_cluster():
    embeddings = make_clustered_embeddings()
    uncertainties = np.where(np.arange(len(embeddings)) // CLUSTER_SIZE == 4, 0.9, 0.001)
    assert rank_pool(uncertainties, embeddings, embeddings[:0])[0] // CLUSTER_SIZE == 4


def test_uncertainty_follows_smallest_margin():
    logits = np.array([[5, 5, -9], [9, 0.0, -9], [9, -8, -9]])
    classes = ["a", "b", "c"]
    assert np.argsort(-compute_uncertainty(SingleLabelTask(classes), logits)).tolist() == [0, 1, 2]
    assert np.argsort(-compute_uncertainty(MultiLabelTask(classes), logits)).tolist() == [1, 0, 2]


@given(st.lists(st.booleans(), max_size=80))
def test_limit_ood_density_allows_one_in_ten(ood_flags):
    is_ood = np.array(ood_flags, bool)
    order = limit_ood_density(np.arange(len(is_ood)), is_ood)
    assert sorted(order) == list(range(len(is_ood)))
    assert (np.diff(order[~is_ood[order]]) > 0).all()
    for rank in np.flatnonzero(~is_ood[order]):
        assert is_ood[order[:rank]].sum() <= rank / 10


def test_suggest_lists_each_new_image_once(project_copy, shapes_directory, tmp_path, capsys):
    assert read_output_table(project_copy, "to_label.csv") == []
    pool = tmp_path / "pool"
    held_out = read_output_table(project_copy, "predictions.csv")
    colour_by_path = {
        f"{name}{index}.png": colour for name, colour in COLOURS.items() for index in range(8)
    }
    for seed, (path, colour) in enumerate(colour_by_path.items(), 7000):
        save_image(make_disc(seed, colour), pool / path)
    shutil.copy(pool / "red0.png", pool / "red0_again.png")
    shutil.copy(shapes_directory / held_out[0]["path"], pool / "exact.png")
    save_image(Image.open(shapes_directory / held_out[1]["path"]), pool / "resaved.jpg", quality=95)
    (pool / "broken.png").write_text("not an image")
    apply_overrides(project_copy, f"data.unlabelled={shutil.make_archive(pool, 'zip', pool)}")

    rows = run_suggest_stage(project_copy)
    assert sorted(row["path"] for row in rows) == sorted(colour_by_path)
    predictor = Predictor(artifacts.MODEL.get_path(project_copy))
    assert [(row["suggested"], row["unfamiliar"]) for row in rows] == [
        (prediction.label, str(prediction.unfamiliar).lower())
        for prediction in predictor.predict([pool / row["path"] for row in rows])
    ]
    assert "1 unreadable file" in capsys.readouterr().out

    project_copy.corrections.write_text(f"path,label\n{rows[0]['path']},\n")
    remaining_paths = {row["path"] for row in run_suggest_stage(project_copy)}
    assert remaining_paths == {row["path"] for row in rows[1:]}


def test_suggest_excludes_held_out_groups(tmp_path, monkeypatch):
    for scene, frame in product(range(16), range(5)):
        class_name = ("red", "blue")[scene % 2]
        layers = [
            make_disc(9000 + scene, COLOURS[class_name], (48, 48)),
            make_photo(10 * scene + frame, (48, 48)),
        ]
        image = Image.fromarray(np.average(layers, axis=0, weights=[3, 2]).astype(np.uint8))
        directory = tmp_path / ("pool" if frame == 4 else f"in/{class_name}")
        save_image(image, directory / f"{scene}_{frame}.png")
    project = make_project(tmp_path / "p", tmp_path / "in", f"data.unlabelled={tmp_path / 'pool'}")
    run_stages_untracked(project, monkeypatch, last_stage="suggest")
    split_rows = read_output_table(project, "splits.csv")
    training_scenes = {get_scene_id(row) for row in split_rows if row["split"] == "train"}
    assert 0 < len(training_scenes) < 16
    assert set(map(get_scene_id, read_output_table(project, "to_label.csv"))) == training_scenes
