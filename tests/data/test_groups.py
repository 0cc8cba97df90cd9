"""Inferring undeclared groups from paths and pixels."""

from collections import defaultdict
from itertools import product

import numpy as np
import pytest
from helpers import make_photo, make_project, read_output_table, run_stages, save_image
from PIL import Image

from convline.data.dataset import Dataset
from convline.data.image_cache import ImageCache, make_thumbnail
from convline.data.leakage.groups import infer_groups
from convline.data.manifest import TEST, TRAIN
from convline.data.prepare import DataAuditError
from convline.errors import ConvlineError
from convline.images import InputSpec
from convline.project import artifacts

ONE_GROUP_PER_SUBJECT = [[pair] for pair in product(range(2), range(10))]
WORDS = ["oak", "elm", "ash", "fir", "yew", "box", "bay", "fig", "gum", "may"]


def write_scenes(
    directory, template="{scene}_{shot}.png", scene_count=8, shot_count=4, are_similar=True
):
    """Write shots of each scene of two classes.

    If `are_similar`, shots of one scene are closer than others, but are not near duplicates.
    """
    for (class_index, label), scene, shot in product(
        enumerate("ab"), range(scene_count), range(shot_count)
    ):
        seed = 1000 * class_index + 10 * scene
        layers = [make_photo(seed + 500 + (0 if are_similar else shot)), make_photo(seed + shot)]
        image = Image.fromarray(np.average(layers, 0, [3, 2]).astype(np.uint8))
        path = template.format(scene=scene + 50 * class_index, shot=shot, word=label * (scene + 2))
        save_image(image, directory / label / path)
    return directory


def write_split_table(source, is_test_stem):
    rows = [
        f"{path.relative_to(source)},{path.parent.name},"
        + ("test" if is_test_stem(path.stem) else "train")
        for path in sorted(source.glob("*/*"))
    ]
    (source / "labels.csv").write_text("\n".join(["path,label,split", *rows]))
    return source / "labels.csv"


def prepare_splits(project):
    rows = read_output_table(run_stages(project, "prepare"), "splits.csv")
    return {row["path"]: row["split"] for row in rows}


def count_scene_leaks(directory, source, *overrides):
    """Prepare a new project, and count each scene once for every split beyond its first."""
    splits = prepare_splits(make_project(directory / "project", source, *overrides))
    scene_splits = {(path[:-5], split) for path, split in splits.items()}
    return len(scene_splits) - len({scene for scene, _ in scene_splits})


@pytest.mark.parametrize("template", ["{scene}_{shot}.png", "patient {scene}/{shot}.png"])
def test_inferred_groups_stay_in_one_split_by_default(tmp_path, template, capsys):
    source = write_scenes(tmp_path / "images", template)
    assert count_scene_leaks(tmp_path / "auto", source) == 0
    assert "16 groups" in capsys.readouterr().out
    assert count_scene_leaks(tmp_path / "off", source, "data.group_pattern=null") > 4


@pytest.mark.parametrize(
    ("template", "options", "expects_warning"),
    [
        ("{scene}_{shot}.png", {"are_similar": False}, True),
        ("{word}_{shot}.png", {"scene_count": 2, "shot_count": 8}, True),
        ("{word}_{shot}.png", {"are_similar": False}, False),
        ("{word}/{shot}.png", {}, False),  # subcategories, each of which must be trained on
    ],
)
def test_unconfirmed_names_create_no_groups(tmp_path, template, options, expects_warning, capsys):
    assert count_scene_leaks(tmp_path, write_scenes(tmp_path / "images", template, **options)) > 0
    assert ("data.group_pattern" in capsys.readouterr().out) == expects_warning


@pytest.mark.parametrize("scene_count", [3, 4])
def test_three_groups_per_class_suffice(tmp_path, scene_count):
    source = write_scenes(tmp_path / "images", scene_count=scene_count)
    assert count_scene_leaks(tmp_path, source) == 0


def test_too_few_groups_raise_unless_inference_is_off(tmp_path):
    source = write_scenes(tmp_path / "images", scene_count=2, shot_count=8)
    with pytest.raises(ConvlineError, match=r"4 groups .* too few .* data\.group_pattern=null"):
        count_scene_leaks(tmp_path / "auto", source)
    assert count_scene_leaks(tmp_path / "off", source, "data.group_pattern=null") > 0


def test_two_training_groups_suffice_with_source_test_split(tmp_path):
    source = write_scenes(tmp_path / "images", scene_count=3, shot_count=8)
    table_path = write_split_table(source, lambda stem: stem.startswith(("0_", "50_")))
    assert count_scene_leaks(tmp_path, table_path) == 0


@pytest.mark.parametrize("template", ["{label}/{name}", "{label}_{name}", "{other_name}/{name}"])
def test_added_images_join_inferred_groups(tmp_path, template):
    source = write_scenes(tmp_path / "images", shot_count=5)
    for path in list(source.glob("b/*")):  # restart the scene numbers in the second class
        path.rename(path.with_name(f"{int(path.name[:2]) - 50}{path.name[2:]}"))
    pool = tmp_path / "pool"
    first_shots = {}  # of each added image's scene
    for path in list(source.glob("*/*_4.png")):
        label = path.parent.name
        new_path = template.format(label=label, other_name=label.upper() * 2, name=path.name)
        (pool / new_path).parent.mkdir(parents=True, exist_ok=True)
        path.rename(pool / new_path)
        first_shots[f"(unlabelled)/{new_path}"] = f"{label}/{path.name[:-5]}0.png"
    project = make_project(tmp_path / "project", source, f"data.unlabelled={pool}")
    splits = prepare_splits(project)

    rows = (f"{path},{first_shot[0]}" for path, first_shot in first_shots.items())
    project.corrections.write_text("\n".join(["path,label", *rows]))
    added_splits = {path: "train" for path, shot in first_shots.items() if splits[shot] == "train"}
    assert 0 < len(added_splits) < len(first_shots)
    assert prepare_splits(project) == splits | added_splits
    assert len(set(artifacts.DATASET.load(project, Dataset).groups.tolist())) == 16


def make_shot(subject, shot):
    """Return pixels that are closest to other shots of `subject`, but no duplicate of them."""
    layers = [make_photo(10_000 + subject, (48, 48)), make_photo(100 * subject + shot, (48, 48))]
    return np.average(layers, 0, [3, 2]).astype(np.uint8)


def make_class_shot(label, subject, shot):
    return make_shot(50 * label + subject, shot)


def make_unrelated_shot(label, subject, shot):
    return make_shot(1000 * label + 10 * subject + shot, 0)


def make_hex_id(*seed):
    return np.random.default_rng(seed).bytes(16).hex()


def infer_subject_groups(make_path, make_pixels=make_class_shot, subject_count=10, shot_count=4):
    """Return the confirmed groups as sorted lists of (label, subject), or None if there are none.

    `make_path` and `make_pixels` take the label, the subject and the shot of an image.
    """
    images = sorted(
        product(range(2), range(subject_count), range(shot_count)),
        key=lambda image: make_path(*image),
    )
    paths = [make_path(*image) for image in images]
    pixels = np.stack([make_pixels(*image) for image in images])
    thumbnails = np.stack([make_thumbnail(Image.fromarray(array)) for array in pixels])
    image_cache = ImageCache(InputSpec((48, 48)), None, pixels, thumbnails, None, None, None, {})
    splits = np.array([TEST if path.startswith("test/") else TRAIN for path in paths])
    groups = infer_groups(paths, np.array(images)[:, 0], splits, image_cache, np.arange(len(paths)))
    if not (groups and groups.is_confirmed):
        return None
    members = defaultdict(set)
    for index, (name, (label, subject, _)) in enumerate(zip(groups.names, images, strict=True)):
        members[name or index].add((label, subject))
    return sorted(map(sorted, members.values()))


@pytest.mark.parametrize(
    "make_path",
    [
        lambda label, subject, shot: f"{label}/clip{subject}_frame_{shot:04}.jpg",
        lambda label, subject, shot: f"{label}/{subject:03}_{WORDS[shot]}.jpg",
        lambda label, subject, shot: f"{label}/P{subject}-visit{shot}-{7 * shot + subject}.jpg",
        lambda label, subject, shot: f"{label}/s{subject:02}e{shot:02}.jpg",
        lambda label, subject, shot: (
            f"{label}/{WORDS[subject]}_jpg.rf.{make_hex_id(label, subject, shot)}.jpg"
        ),
        lambda label, subject, shot: f"{label}/{WORDS[subject]}_{shot}.jpg",
        lambda label, subject, shot: f"{label}/IMG_{subject}{f' ({shot})' if shot else ''}.jpg",
        lambda label, subject, shot: (
            f"{label}/IMG_20240131_12{5 * subject:02}00_BURST{shot:03}.jpg"
        ),
        lambda label, subject, shot: (
            f"{label}/PXL_20240131_1{label}{5 * subject + shot // 2:02}{(58 + shot) % 60:02}123.jpg"
        ),
        lambda label, subject, shot: f"{label}/{WORDS[shot]}_leaf{subject}.jpg",
        lambda label, subject, shot: f"{label}/{4 * subject + shot:04}_patient{subject}.jpg",
        lambda label, subject, shot: f"{label}/patient{subject}/{WORDS[shot]}/scan.jpg",
        lambda label, subject, shot: f"{label}/patient{subject}/study{shot // 2}/view{shot}.jpg",
        lambda label, subject, shot: f"{WORDS[shot]}/{label}/{WORDS[subject]}.jpg",
        lambda label, subject, shot: f"camera{shot}/{label}/{subject}.jpg",
        lambda label, subject, shot: (
            f"{'test' if shot == 3 else 'train'}/{label}/clip{subject}_{shot}.jpg"
        ),
        lambda label, subject, shot: (
            f"{'test' if shot == 3 else 'train'}/{label}/patient{subject}/{shot}.jpg"
        ),
        lambda label, subject, shot: (
            f"{'test' if shot == subject == 3 else 'train'}/{label}/clip{subject}_{shot}.jpg"
        ),
        # The numbering restarts in the test split.
        lambda label, subject, shot: (
            f"{'test' if subject > 5 else 'train'}/{label}/clip{subject % 6}_{shot}.jpg"
        ),
    ],
)
def test_path_pattern_gives_groups_only_if_images_are_similar(make_path):
    assert infer_subject_groups(make_path) == ONE_GROUP_PER_SUBJECT
    assert infer_subject_groups(make_path, make_unrelated_shot) is None


@pytest.mark.parametrize(
    "make_path",
    [
        lambda label, subject, shot: f"{label}/IMG_{4 * subject + shot:04}.jpg",
        lambda label, subject, shot: f"{label}/{WORDS[label]}.{4 * subject + shot}.jpg",
        lambda label, subject, shot: f"{label}/{4 * subject + shot}.jpg",
        lambda label, subject, shot: f"{label}/{make_hex_id(label, subject, shot)}.jpg",
        lambda label, subject, shot: (
            f"{'test' if subject > 4 else 'train'}/{label}/{4 * (subject % 5) + shot}.jpg"
        ),
    ],
)
def test_sequential_numbering_gives_no_groups_despite_similar_neighbours(make_path):
    assert infer_subject_groups(make_path) is None


def test_large_subcategories_are_not_groups():
    def make_path(label, subject, shot):
        return f"{label}/{WORDS[subject]}_{shot}.jpg"

    assert infer_subject_groups(make_path, subject_count=6, shot_count=12) is None


@pytest.mark.parametrize("separator", ["_", "/"])
def test_camera_views_common_to_all_parts_are_not_groups(separator):
    groups = infer_subject_groups(
        lambda label, part, view: f"{label}/part{part}{separator}view{view}.jpg",
        lambda label, part, view: make_shot(view, 10 * label + part),
        shot_count=6,
    )
    assert groups is None


def test_subject_in_several_classes_is_one_group():
    groups = infer_subject_groups(
        lambda label, subject, shot: f"{label}/{subject}_{WORDS[shot]}.jpg",
        lambda label, subject, shot: make_shot(subject, 4 * label + shot),
    )
    assert groups == [[(0, subject), (1, subject)] for subject in range(10)]


def test_rotated_and_darkened_augmentations_are_grouped():
    def make_path(label, subject, shot):
        return f"{label}/{subject}_png.rf.{make_hex_id(label, subject, shot)}.jpg"

    def make_pixels(label, subject, shot):
        rotated = np.rot90(make_class_shot(label, subject, shot), shot)
        return (rotated * (1 - shot / 8)).astype(np.uint8)

    assert infer_subject_groups(make_path, make_pixels) == ONE_GROUP_PER_SUBJECT


def test_training_images_of_source_test_group_are_dropped(tmp_path, capsys):
    source = write_scenes(tmp_path / "images")
    table_path = write_split_table(source, lambda stem: stem in ("0_0", "50_0"))
    project = make_project(tmp_path / "project", table_path)
    assert len(prepare_splits(project)) == 64 - 6
    audit = read_output_table(project, "audit.csv")
    assert {row["path"] for row in audit if row["finding"] == "leak"} == {
        f"{scene}_{shot}.png" for scene in ("a/0", "b/50") for shot in (1, 2, 3)
    }
    assert "outputs/audit.csv" in capsys.readouterr().out


def test_leaking_source_splits_raise_with_working_remedies(tmp_path):
    source = write_scenes(tmp_path / "images")
    table_path = write_split_table(source, lambda stem: stem.endswith("_0"))
    with pytest.raises(
        DataAuditError, match=r"48 of 48 .*data\.keep_splits=false.*outputs/audit\.csv"
    ):
        count_scene_leaks(tmp_path / "default", table_path)
    assert count_scene_leaks(tmp_path / "pooled", table_path, "data.keep_splits=false") == 0
    assert count_scene_leaks(tmp_path / "off", table_path, "data.group_pattern=null") >= 16
