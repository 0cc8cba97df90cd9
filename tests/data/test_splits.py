"""Split assignment, duplicate detection and the choice of the input size."""

import re
import shutil
from typing import NamedTuple

import numpy as np
import pytest
from helpers import (
    REPOSITORY_ROOT,
    make_photo,
    make_project,
    read_output_table,
    run_stages,
    save_image,
    write_photos,
)
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from scipy.sparse import coo_array, csgraph

from convline.data.image_cache import compute_input_size, make_thumbnail
from convline.data.leakage import similarity
from convline.data.leakage.duplicates import (
    cluster_pairs,
    find_connected_components,
    find_first_indices,
)
from convline.data.manifest import TEST, TRAIN, VAL, ImageRecord
from convline.data.settings import SplitShares
from convline.data.splits import assign_splits, compute_group_hashes
from convline.labels import Label
from convline.storage.files import hash_bytes
from convline.tasks import create_task


class Example(NamedTuple):
    content: int
    target: int | np.ndarray
    group: int = 0  # 0 is no group


def compute_splits(examples, seed=0, val=0.15, test=0.15, is_multi_label=False):
    records = [
        ImageRecord("", Label(), group=str(group or ""), digest=hash_bytes(str(content).encode()))
        for content, _, group in examples
    ]
    groups = find_first_indices(
        np.array([-example.group or 1 + index for index, example in enumerate(examples)])
    )
    return assign_splits(
        create_task(list("abcdefgh"), is_multi_label),
        np.array([example.target for example in examples]),
        np.full(len(examples), TRAIN),
        groups,
        compute_group_hashes(records, groups, seed),
        SplitShares(val=val, test=test),
    )


def generate_examples(group_count):
    examples = st.builds(
        Example, st.integers(0, 10**9), st.integers(0, 3), st.integers(0, group_count)
    )
    return st.lists(examples, min_size=1, max_size=60, unique_by=lambda example: example.content)


def prepare_project(root, source, *overrides):
    """Run the prepare stage, and return the splits and the kinds of finding, each by path."""
    project = run_stages(make_project(root, source, *overrides), "prepare")
    splits = {row["path"]: row["split"] for row in read_output_table(project, "splits.csv")}
    return splits, {row["path"]: row["finding"] for row in read_output_table(project, "audit.csv")}


def find_scored_pairs(images):
    thumbnails = np.stack([make_thumbnail(image) for image in images])
    pairs, scores = similarity.find_duplicate_pairs(
        thumbnails,
        similarity.compute_dct_descriptors(thumbnails),
        checksums=np.arange(len(images)),
        short_sides=np.full(len(images), 72),
    )
    return pairs.tolist(), scores.tolist()


@pytest.fixture
def source(tmp_path):
    return tmp_path / "images"


@given(generate_examples(group_count=8))
def test_group_is_in_one_split(examples):
    group_splits = {
        (example.group, split)
        for example, split in zip(examples, compute_splits(examples), strict=True)
        if example.group
    }
    assert len(group_splits) == len({group for group, _ in group_splits})


@given(generate_examples(group_count=0))
def test_each_class_fills_train_then_test_then_val(examples):
    splits = compute_splits(examples)
    targets = np.array([example.target for example in examples])
    for target, count in zip(*np.unique(targets, return_counts=True), strict=True):
        assert set(splits[targets == target]) == set([TRAIN, TEST, VAL][:count])


@given(generate_examples(group_count=8), st.randoms())
def test_splits_do_not_depend_on_order(examples, rng):
    shuffled = rng.sample(examples, len(examples))
    expected = dict(zip(examples, compute_splits(examples), strict=True))
    assert dict(zip(shuffled, compute_splits(shuffled), strict=True)) == expected


@given(st.integers(0, 10**6), st.integers(1, 200), st.integers(0, 399))
def test_splits_are_stable_under_adding_and_relabelling(start, added_count, relabelled_index):
    examples = [Example(start + index, index % 2) for index in range(400 + added_count)]
    expected = compute_splits(examples[:400])
    examples[relabelled_index] = Example(start + relabelled_index, 1 - relabelled_index % 2)
    assert np.array_equal(compute_splits(examples)[:400], expected)


def test_default_split_fractions_and_split_seed():
    examples = [Example(index, index % 4) for index in range(20_000)]
    splits = compute_splits(examples)
    assert np.bincount(splits) / 20_000 == pytest.approx([0.7, 0.15, 0.15], abs=0.01)
    assert (compute_splits(examples, seed=1) != splits).mean() > 0.3


@pytest.mark.parametrize(("val", "test"), [(0.3, 0.15), (0.15, 0.3), (0.45, 0.45), (0.05, 0.2)])
def test_larger_split_fraction_gives_superset(val, test):
    examples = [Example(index, index % 4) for index in range(10_000)]
    default, changed = compute_splits(examples), compute_splits(examples, val=val, test=test)
    assert np.bincount(changed)[1:] / 10_000 == pytest.approx([val, test], abs=0.015)
    for split, fraction in ((VAL, val), (TEST, test)):
        smaller, larger = (default, changed) if fraction > 0.15 else (changed, default)
        assert (larger[smaller == split] == split).all()


@pytest.mark.parametrize("seed", range(10))
def test_multi_label_rare_labels_are_in_every_split(seed):
    rng = np.random.default_rng(seed)
    targets = (rng.random((300, 8)) < 0.3).astype(np.int8)
    for label, count in enumerate([3, 4, 6, 9]):
        targets[:, label] = rng.permutation([1] * count + [-1] * 50 + [0] * (250 - count))
    examples = [Example(1000 * seed + index, target) for index, target in enumerate(targets)]
    splits = compute_splits(examples, is_multi_label=True)
    assert all((targets[splits == split] == 1).any(axis=0).all() for split in (TRAIN, VAL, TEST))


@pytest.mark.parametrize("is_multi_label", [False, True])
def test_long_tail_of_rare_classes_leaves_training_its_fraction(is_multi_label):
    targets = np.arange(1800) % 600
    if is_multi_label:
        targets = np.eye(600, dtype=np.int8)[targets]
    examples = [Example(index, target) for index, target in enumerate(targets)]
    splits = compute_splits(examples, is_multi_label=is_multi_label)
    assert np.bincount(splits) / 1800 == pytest.approx([0.7, 0.15, 0.15], abs=0.03)
    assert len(set(np.flatnonzero(splits == TRAIN) % 600)) == 600


@pytest.mark.parametrize(
    ("original_sizes", "expected"),
    [
        ([(1260, 500), (1240, 500)], (352, 128)),
        ([(256, 512)] * 19 + [(300, 300)], (160, 320)),
        ([(3000, 4000)], (192, 256)),
        ([(3000, 4000)] * 3 + [(4000, 3000)], (224, 224)),
        ([(240, 320), (180, 320), (320, 320)], (224, 224)),
        ([(500, 560)], (224, 224)),
        ([(32, 64)], (48, 88)),
    ],
)
def test_input_size_keeps_common_aspect_ratio(original_sizes, expected):
    assert compute_input_size(np.array(original_sizes)) == expected


@given(st.lists(st.tuples(st.integers(0, 29), st.integers(0, 29)), max_size=40))
def test_connected_components_match_scipy(edge_list):
    edges = np.array(edge_list, int).reshape(-1, 2)
    graph = coo_array((np.ones(len(edges)), edges.T), shape=(30, 30))
    expected = find_first_indices(csgraph.connected_components(graph, directed=False)[1])
    assert np.array_equal(find_connected_components(30, edges), expected)


def test_oversized_cluster_is_divided_at_low_scores():
    pairs = np.array([[index, index + 1] for index in range(999)])
    scores = np.where(np.arange(999) % 100 == 0, 0.99, 0.91)
    cluster_ids = cluster_pairs(1000, pairs, scores)
    assert np.bincount(cluster_ids).max() == 2
    assert cluster_ids[100] == cluster_ids[101]


def test_splits_do_not_depend_on_file_names_or_training_seed(tmp_path, source):
    write_photos(source, [f"{label}/{index}.png" for label in "ab" for index in range(30)])
    expected, _ = prepare_project(tmp_path / "first", source)
    (source / "a/0.png").rename(source / "a/zz.png")
    expected["a/zz.png"] = expected.pop("a/0.png")
    assert prepare_project(tmp_path / "second", source, "seed=5")[0] == expected


def test_resized_recompressed_and_cropped_duplicates_are_in_one_split(tmp_path, source):
    for seed in range(60):
        image = make_photo(seed, (200, 150))
        directory = source / "ab"[seed % 2]
        save_image(image, directory / f"{seed}.png")
        save_image(image.resize((110, 82)), directory / f"{seed} small.png")
        save_image(image, directory / f"{seed} saved.jpg", quality=40)
        save_image(image.crop((8, 4, 194, 144)), directory / f"{seed} cropped.png")
    splits, _ = prepare_project(tmp_path / "project", source)
    assert len({(path.split(".")[0].split()[0], split) for path, split in splits.items()}) == 60


def test_reoriented_duplicates_are_in_one_split(tmp_path, source):
    for seed in range(20):
        image = make_photo(seed)
        for index, variant in enumerate([image, *map(image.transpose, Image.Transpose)]):
            save_image(variant, source / "ab"[seed % 2] / f"{8 * seed + index}.jpg")
    splits, _ = prepare_project(tmp_path / "project", source)
    assert len({(int(path[2:-4]) // 8, split) for path, split in splits.items()}) == 20


def test_reoriented_duplicate_leaks_only_with_same_label(tmp_path, source):
    for seed in range(24):
        split_name = "test" if seed < 6 else "train"
        save_image(make_photo(seed), source / f"{split_name}/left/{seed}.png")
        save_image(ImageOps.mirror(make_photo(seed)), source / f"train/right/{seed}.png")
    save_image(make_photo(0).rotate(90, expand=True), source / "train/left/rotated.jpg")
    _, findings = prepare_project(tmp_path / "project", source)
    assert findings == {"train/left/rotated.jpg": "leak"}


def test_prefilter_removes_unrelated_pairs_and_keeps_duplicates(monkeypatch):
    originals = [make_photo(seed) for seed in range(60)]
    cropped = [image.crop((4, 3, 96, 72)) for image in originals[:30]]
    faded = [image.point(lambda value: 90 + value / 2) for image in originals[30:]]
    images = [*originals, *cropped, *faded]
    compute_scores = similarity._compute_scores
    batch_sizes = []

    def count_and_compute_scores(first, second, is_tiny):
        batch_sizes.append(len(first))
        return compute_scores(first, second, is_tiny)

    monkeypatch.setattr(similarity, "_compute_scores", count_and_compute_scores)
    monkeypatch.setattr(similarity, "_MIN_DESCRIPTOR_SIMILARITY", 0.1)  # admits unrelated pairs
    expected_pairs = [[index, index + 60] for index in range(60)]
    assert find_scored_pairs(images)[0] == expected_pairs
    unfiltered_count = sum(batch_sizes)

    batch_sizes.clear()
    monkeypatch.setattr(similarity, "_MAX_UNFILTERED_PAIRS", 0)
    assert find_scored_pairs(images)[0] == expected_pairs
    assert sum(batch_sizes) < unfiltered_count / 2


def test_duplicate_scores_do_not_depend_on_core_count(monkeypatch):
    originals = [make_photo(seed, (48, 48)) for seed in range(300)]
    images = [*originals, *(image.crop((1, 1, 48, 48)) for image in originals)]
    monkeypatch.setattr(similarity, "_MAX_UNFILTERED_PAIRS", 0)
    monkeypatch.setattr("convline.parallel.count_usable_cores", lambda: 1)
    pairs, scores = find_scored_pairs(images)
    assert len(pairs) > 256  # more than one batch
    monkeypatch.setattr("convline.parallel.count_usable_cores", lambda: 5)
    assert find_scored_pairs(images) == (pairs, scores)


def test_similar_symmetric_parts_are_not_reoriented_duplicates():
    half = np.asarray(make_photo(0, (16, 32)).convert("L"))
    wear = [np.asarray(make_photo(seed, (32, 32)).convert("L")) for seed in range(1, 101)]
    parts = (0.85 * np.hstack([half, half[:, ::-1]]) + 0.15 * np.array(wear)).astype(np.uint8)
    thumbnails = np.concatenate([parts, parts[:1, :, ::-1]])  # the last is a true mirror image
    pairs, _ = similarity.find_reoriented_pairs(
        thumbnails,
        similarity.compute_dct_descriptors(thumbnails),
        short_sides=np.full(101, 300),
        labels=np.zeros(101, int),
    )
    assert pairs.tolist() == [[0, 100]]


def test_leaks_and_label_conflicts_are_dropped_from_training(tmp_path, source, capsys):
    directories = ["train/a", "train/b", "test/a", "test/b"]
    write_photos(source, [f"{name}/{index}.png" for name in directories for index in range(8)])
    part = make_photo(100, (600, 450))
    cracked = part.copy()
    cracked.putpixel((300, 200), (0, 0, 0))
    shutil.copy(source / "test/a/0.png", source / "train/a/exact.png")
    save_image(part, source / "test/a/part.png")
    save_image(part.resize((300, 225)), source / "train/a/resized.jpg")
    save_image(cracked, source / "train/b/cracked.png")
    save_image(Image.open(source / "train/a/1.png"), source / "train/b/same pixels.bmp")

    splits, findings = prepare_project(tmp_path / "project", source)
    assert {path: kind for path, kind in findings.items() if path not in splits} == {
        "train/a/exact.png": "leak",
        "train/a/resized.jpg": "leak",
        "train/a/1.png": "label_conflict",
        "train/b/same pixels.bmp": "label_conflict",
    }
    assert splits["test/a/0.png"] == splits["test/a/part.png"] == "test"
    assert findings["train/b/cracked.png"] == "near_duplicate"
    assert "`convline review`" in capsys.readouterr().out


def test_fashion_mnist_has_few_false_duplicates(tmp_path):
    splits, findings = prepare_project(tmp_path, REPOSITORY_ROOT / "data/fashion_sample.zip")
    assert len(splits) == 4000
    assert len(findings) < 80


def test_near_identical_parts_with_mixed_labels_are_split_normally(tmp_path, source):
    rng = np.random.default_rng(0)
    part = np.asarray(make_photo(0, (64, 64)))
    for index in range(120):
        noisy = (part + rng.normal(0, 2, part.shape)).clip(0, 255).astype(np.uint8)
        save_image(Image.fromarray(noisy), source / "ab"[index % 2] / f"{index}.png")
    splits, _ = prepare_project(tmp_path / "project", source)
    assert 0.5 < list(splits.values()).count("train") / 120 < 0.85


def test_only_true_duplicate_leaks_among_similar_parts(tmp_path, source):
    for index in range(120):
        part = make_photo(1000 + index % 15, (96, 96))
        pixels = np.average([part, make_photo(index, (96, 96))], axis=0, weights=[5, 1])
        directory = source / ("test" if index < 40 else "train") / "ab"[index % 2]
        save_image(Image.fromarray(pixels.astype(np.uint8)), directory / f"{index}.png")
    save_image(Image.open(source / "test/a/0.png"), source / "train/a/copy.jpg")
    _, findings = prepare_project(tmp_path / "project", source)
    assert [path for path, kind in findings.items() if kind == "leak"] == ["train/a/copy.jpg"]


@pytest.mark.full
def test_duplicates_of_real_photos_are_detected(extract_real_data, tmp_path, source):
    originals = sorted(extract_real_data("cats_dogs").glob("train/*/*"))[::5]
    for index, path in enumerate(originals):
        image = Image.open(path).convert("RGB")
        stem = f"{path.parent.name}/{index}"
        save_image(image, source / f"test/{stem}.png", compress_level=1)
        save_image(image.reduce(2), source / f"train/{stem} small.jpg")
        save_image(image, source / f"train/{stem} saved.jpg", quality=40)
    for path in sorted(extract_real_data("cats_dogs").glob("validation/*/*")):
        shutil.copy(path, source / "train" / path.parent.name)
    _, findings = prepare_project(tmp_path / "project", source)
    is_inserted = [" " in path for path, kind in findings.items() if kind == "leak"]
    assert is_inserted.count(True) >= 0.95 * 2 * len(originals)
    assert is_inserted.count(False) <= 2


def test_median_size_of_mixed_orientations_is_an_actual_size(tmp_path, source, capsys):
    for seed in range(12):
        size = (60, 40) if seed % 2 else (40, 60)
        save_image(make_photo(seed, size), source / "ab"[seed // 6] / f"{seed}.png")
    prepare_project(tmp_path / "project", source)
    assert re.search("typically (60x40|40x60) ", capsys.readouterr().out)
