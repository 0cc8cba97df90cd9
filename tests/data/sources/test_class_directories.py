"""Detection of class directories, split directories, and directories that are neither."""

import subprocess
import sys

import pytest
from helpers import make_project
from source_helpers import (
    CLASSES,
    compose_data_settings,
    get_finding_paths,
    get_labels,
    get_note_override,
    get_splits,
    read_error,
    read_manifest,
    read_suggested_overrides,
    write_directories,
    write_files,
    write_images,
)

from convline.data.sources.source import open_source
from convline.storage.cache import DirectoryCache


def expand_templates(*templates):
    """Return each template filled with each of `CLASSES`."""
    return [template.format(class_name) for template in templates for class_name in CLASSES]


@pytest.mark.parametrize(
    "expected",
    [
        {"all/{}": ""},
        {"download/v2/data/{}": ""},
        {"images_part_1/{}": "", "images_part_2/{}": ""},
        {"a/b/c/d/train/{}": "train", "a/b/c/d/test/{}": "test"},
        {"train_images/{}": "train", "test_images/{}": "test"},
        {"TrainData/{}": "train", "eval/{}": "val", "holdout/{}": "test"},
        {"cars_train/{}": "train", "cars_test/{}": "test"},
        {"s_train/s_train/{}": "train", "s_test/s_test/{}": "test", "s_pred/s_pred": None},
        {"train/images/{}": "train", "valid/images/{}": "test"},
        {"train/{}": "train", "predict": None},
        {"train/{}": "train", "test1": None},
        {"train/{}/images": "train", "val/images": None, "test/images": None},
        {"train/{}": "train", "test/{}": "test", "train_aug/{}": None, "test2/{}": None},
        {"{}": "", "no_label": None},
        {"labelled/{}": "", "unlabelled/2025": None},
        {"train_{}": "train", "{} (test)": "test"},
        {"{}/photos": ""},
        {"{}": "", "Unlabeled images": None},
        {"set/{}/train": "train", "set/{}/test": "test"},
    ],
)
def test_directory_layout_gives_classes_and_splits(tmp_path, expected):
    """`expected` maps a directory template to its split, or to None if it is skipped."""
    directories = {
        template.format(class_name): (class_name, split)
        for template, split in expected.items()
        for class_name in CLASSES
    }
    manifest = read_manifest(write_directories(tmp_path, *directories))
    actual = {
        record.path.rpartition("/")[0]: (str(record.label), record.split)
        for record in manifest.records
    }
    assert actual == {
        directory: label_and_split
        for directory, label_and_split in directories.items()
        if label_and_split[1] is not None
    }


@pytest.mark.parametrize(
    "classes",
    [
        ["bus", "train"],
        ["freight_train", "test_tube", "cup"],
        ["cat_images", "dog_images"],
        ["part_1", "part_2"],
        ["expired", "fake", "valid"],
        ["control", "test"],
        ["cooked", "raw", "unknown"],
        ["drawings", "photos", "docs"],
    ],
)
def test_class_names_may_resemble_splits_or_containers(tmp_path, classes):
    assert read_manifest(write_directories(tmp_path, *classes)).classes == sorted(classes)


@pytest.mark.parametrize(
    "directories",
    [
        [*CLASSES, "images"],
        [*CLASSES, "test"],
        [*CLASSES, *expand_templates("it's all, [2]: copy/{}")],
        [*expand_templates("images/{}"), "plots"],
        [*expand_templates("insects/{}"), "doc"],
        expand_templates("2025-01/{}", "2025-02/{}"),
        expand_templates("set/color/{}", "set/grey/{}"),
        [*expand_templates("train/{}"), "misc"],
        expand_templates("one/set/{}", "two/set/{}"),
    ],
)
def test_ambiguous_layout_suggests_likeliest_override_first(tmp_path, directories):
    first, *_, last = read_suggested_overrides(write_directories(tmp_path, *directories))
    assert read_manifest(tmp_path, first).classes == list(CLASSES)
    assert read_manifest(tmp_path, last).classes != list(CLASSES)


def test_unevenly_nested_classes_suggest_both_levels(tmp_path):
    directories = [
        "Fruit/Apple/Gala",
        "Fruit/Apple/Fuji",
        "Fruit/Kiwi",
        "Veg/Leek",
        "Veg/Onion/Red",
    ]
    leaf_override, top_override = read_suggested_overrides(
        write_directories(tmp_path, *directories)
    )
    assert read_manifest(tmp_path, leaf_override).classes == ["Fuji", "Gala", "Kiwi", "Leek", "Red"]
    assert read_manifest(tmp_path, top_override).classes == ["Fruit", "Veg"]


def test_evenly_nested_subdirectories_add_label_level_note(tmp_path):
    manifest = read_manifest(write_directories(tmp_path, "ill/p1", "ill/p2", "well/p3", "well/p4"))
    assert manifest.classes == ["ill", "well"]
    assert read_manifest(tmp_path, get_note_override(manifest)).classes == ["p1", "p2", "p3", "p4"]


def test_no_label_directory_can_be_negative_class(tmp_path):
    overrides = read_suggested_overrides(write_directories(tmp_path, "label", "no_label"))
    assert read_manifest(tmp_path, *overrides).classes == ["label", "no_label"]


def test_skipped_unlabelled_directory_can_be_restored_as_class(tmp_path):
    manifest = read_manifest(write_directories(tmp_path, "barcode", "logo", "no_label"))
    assert read_manifest(tmp_path, get_note_override(manifest)).classes == [
        "barcode",
        "logo",
        "no_label",
    ]


@pytest.mark.parametrize(
    ("template", "classes"),
    [
        ("train/{}.{}.jpg", ["cat", "dog"]),
        ("images/{}_{}.jpg", ["Maine_Coon", "great_dane"]),
        ("{} ({}).png", ["good", "scratched lid"]),
        ("{}_{}.jpg", ["0", "1"]),
        ("{1}_{0}.jpg", ["bad", "ok"]),
    ],
)
def test_labels_in_file_names_suggest_label_pattern(tmp_path, template, classes):
    expected = {template.format(name, n + 10): name for name in classes for n in range(9)}
    write_images(tmp_path, expected)
    if template.startswith("train"):
        write_images(tmp_path, ["test1/7.jpg", "test1/IMG_8.jpg"])
    assert get_labels(read_manifest(tmp_path, read_suggested_overrides(tmp_path)[0])) == expected


def test_class_missing_from_training_suggests_pooling_or_dropping(tmp_path):
    write_directories(tmp_path, "train/a", "train/b", "test/a", "test/c: 7%")
    pool_override, drop_override = read_suggested_overrides(tmp_path)
    assert set(get_splits(read_manifest(tmp_path, pool_override)).values()) == {""}
    assert read_manifest(tmp_path, drop_override).classes == ["a", "b"]


@pytest.mark.parametrize(
    ("glob", "excluded"),
    [
        ("*_depth.png", ["a/1_depth.png", "b/old/2_depth.png"]),
        ("old", ["b/old/2_depth.png"]),
        ("old/*", ["b/old/2_depth.png"]),
        ("**/old/**", ["b/old/2_depth.png"]),
        ("b/**_depth.png", ["b/old/2_depth.png"]),
        ("/a/[2-9].png", ["a/2.png"]),
        ("b/*.png", ["b/1.png", "b/bold.png"]),
    ],
)
def test_exclude_glob_removes_matching_images(tmp_path, glob, excluded):
    files = ["a/1.png", "a/2.png", "a/1_depth.png", "b/1.png", "b/bold.png", "b/old/2_depth.png"]
    manifest = read_manifest(write_images(tmp_path, files), f"data.exclude=['{glob}']")
    assert (
        get_finding_paths(manifest, "excluded")
        == set(excluded)
        == set(files) - set(get_labels(manifest))
    )


def test_exclude_glob_without_match_is_rejected(tmp_path):
    assert "'*.bmp' in data.exclude" in read_error(
        write_directories(tmp_path, "a", "b"), "data.exclude=['*.bmp']"
    )


@pytest.mark.parametrize(("held_out_split", "has_note"), [("val", True), ("test", False)])
def test_validation_split_used_as_test_set_adds_note(tmp_path, held_out_split, has_note):
    manifest = read_manifest(
        write_directories(tmp_path, *expand_templates("train/{}", f"{held_out_split}/{{}}"))
    )
    assert any("validation images are the test set" in note for note in manifest.notes) == has_note


@pytest.mark.parametrize("directories", [["cat"], ["test/cat"], ["val/cat", "test/cat"]])
def test_build_manifest_accepts_single_class_without_project(tmp_path, directories):
    source = write_directories(tmp_path / "new", *directories)
    settings = compose_data_settings()
    manifest = open_source(source, settings, DirectoryCache(tmp_path / "cache")).build_manifest()
    assert (manifest.classes, len(manifest.records)) == (["cat"], 3 * len(directories))


def test_configure_does_not_import_numpy(tmp_path):
    source = write_directories(tmp_path / "images", "a", "b")
    write_files(source, {"LICENSE": "free", "notes.txt": "hello", "labels.csv": ["path,label"]})
    make_project(tmp_path / "p", write_images(source, ["a/0x0_mask.png"]))
    code = (
        "import sys; from convline.project.paths import ProjectPaths; "
        "from convline.stages.configure import run; "
        "run(ProjectPaths.find_current()); sys.exit('numpy' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path / "p", check=True)
