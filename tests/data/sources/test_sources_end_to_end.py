"""Each kind of source, run through the configure and prepare stages."""

import os
import shutil
import struct
import unicodedata
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from helpers import (
    make_photo,
    make_project,
    read_output_table,
    run_stages,
    save_image,
    write_photos,
)

from convline.data.dataset import Dataset
from convline.errors import ConvlineError, UsageError
from convline.project import artifacts


@pytest.fixture
def prepare_project(tmp_path):
    """Return a function that creates a project for a source, and runs it up to prepare."""

    def run_prepare(source, *overrides):
        root = tmp_path / f"project{len(list(tmp_path.glob('project*')))}"
        return run_stages(make_project(root, source, *overrides), "prepare")

    return run_prepare


@pytest.fixture
def write_source(tmp_path):
    """Return a function that writes distinct photos to directories, and returns their root."""

    def write_directories(*directories, image_count=5):
        paths = [
            f"{directory}/{directory[-1].strip()}{n}.png"
            for directory in directories
            for n in range(image_count)
        ]
        return write_photos(tmp_path / "images", paths)

    return write_directories


def read_labels(project):
    return {row["path"]: row["label"] for row in read_output_table(project, "splits.csv")}


def read_findings(project):
    return {(row["path"], row["finding"]) for row in read_output_table(project, "audit.csv")}


def read_splits_by_top_directory(project):
    splits = {}
    for row in read_output_table(project, "splits.csv"):
        splits.setdefault(row["path"].split("/")[0], set()).add(row["split"])
    return splits


def load_dataset(project):
    return artifacts.DATASET.load(project, Dataset)


def read_classes(project):
    return load_dataset(project).classes


def test_nested_class_directories_ignore_system_files_and_report_others(
    write_source, prepare_project
):
    directory = write_source("10", "2", "1/deep/er")
    for system_file in (
        ".DS_Store",
        "2/._20.png",
        "2/Thumbs.db",
        "__MACOSX/2/x.png",
        "2/.ipynb_checkpoints/a.png",
    ):
        (directory / system_file).parent.mkdir(parents=True, exist_ok=True)
        (directory / system_file).write_bytes(b"junk")
    (directory / "empty").mkdir()
    (directory / "2/notes.txt").write_text("no image")
    save_image(make_photo(99), directory / "2/no_extension", format="JPEG")
    save_image(make_photo(98), directory / "loose.png")
    project = prepare_project(directory)
    assert read_classes(project) == ["1", "2", "10"]
    assert read_labels(project)["1/deep/er/r0.png"] == "1"
    assert read_labels(project)["2/no_extension"] == "2"
    expected = {
        ("empty", "empty_folder"),
        ("2/notes.txt", "not_an_image"),
        ("loose.png", "no_label"),
    }
    assert read_findings(project) == expected


@pytest.mark.parametrize(
    "expected",
    [
        {"train": {"train"}, "Valid": {"val"}, "TEST": {"test"}},
        {"Training": {"train", "val"}, "Testing": {"test"}},
        {"train": {"train", "val"}, "validation": {"test"}},
        {"train": {"train", "val", "test"}},
    ],
)
def test_split_directories_are_preserved(write_source, prepare_project, expected):
    project = prepare_project(
        write_source(*(f"{split}/{name}" for split in expected for name in "ab"))
    )
    assert read_splits_by_top_directory(project) == expected


def test_keep_splits_false_pools_source_splits(write_source, prepare_project):
    project = prepare_project(write_source("train/a", "test/b"), "data.keep_splits=false")
    assert read_splits_by_top_directory(project)["test"] == {"train", "val", "test"}


def test_split_directories_below_classes_are_detected(write_source, prepare_project):
    rows = read_output_table(
        prepare_project(write_source("a/train", "a/test", "b/train", "b/test")), "splits.csv"
    )
    assert all((row["split"] == "test") == ("/test/" in row["path"]) for row in rows)
    assert {row["label"] for row in rows} == {"a", "b"}


def test_class_may_be_named_train(write_source, prepare_project):
    assert read_classes(prepare_project(write_source("bus", "car", "train"))) == [
        "bus",
        "car",
        "train",
    ]


@pytest.mark.parametrize("unlabelled", ["test", "test/unknown"])
def test_unlabelled_test_directory_is_skipped(write_source, prepare_project, unlabelled):
    project = prepare_project(write_source("train/a", "train/b", unlabelled))
    assert read_splits_by_top_directory(project) == {"train": {"train", "val", "test"}}
    assert [kind for _, kind in read_findings(project)] == ["no_label"] * 5


def test_recurring_subdirectories_require_label_level(write_source, prepare_project):
    directory = write_source("2025-01/good", "2025-01/bad", "2025-02/good", "2025-02/bad")
    with pytest.raises(UsageError, match=r"data\.label_level"):
        prepare_project(directory)
    assert read_classes(prepare_project(directory, "data.label_level=2")) == ["bad", "good"]
    assert read_classes(prepare_project(directory, "data.label_level=1")) == ["2025-01", "2025-02"]


@pytest.mark.parametrize("wrapper", ["", "export/"])
def test_zip_gives_same_dataset_as_directory(write_source, prepare_project, tmp_path, wrapper):
    directory = write_source("train/a", "train/猫", "test/a", "test/猫")
    with zipfile.ZipFile(tmp_path / "all.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("__MACOSX/._train", b"junk")
        for path in directory.rglob("*"):
            archive.write(path, wrapper + path.relative_to(directory).as_posix())
    zipped = prepare_project(tmp_path / "all.zip")
    unzipped = prepare_project(directory)
    assert load_dataset(zipped).fingerprint == load_dataset(unzipped).fingerprint
    assert not read_findings(zipped)


def test_oversized_zip_member_is_rejected_by_header(write_source, prepare_project, tmp_path):
    path = shutil.make_archive(tmp_path / "all", "zip", write_source("a", "b", image_count=15))
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("a/bomb.png", b"0")
        archive.getinfo("a/bomb.png").file_size = 2**31 - 2
    (row,) = read_output_table(prepare_project(path), "audit.csv")
    assert row["path"] == "a/bomb.png"
    assert "1 GiB" in row["detail"]


def test_patterns_capture_labels_and_groups(prepare_project, tmp_path):
    names = [
        f"{name}.{track}_{frame}.jpg"
        for name in ("cat", "dog")
        for track in range(6)
        for frame in range(4)
    ]
    directory = write_photos(tmp_path / "flat", names)
    with pytest.raises(UsageError, match="label_pattern"):
        prepare_project(directory)
    project = prepare_project(
        directory, r"data.label_pattern=([a-z]+)\.\d", r"data.group_pattern=(.*)_\d"
    )
    assert read_classes(project) == ["cat", "dog"]
    rows = read_output_table(project, "splits.csv")
    assert len({(row["path"][:5], row["split"]) for row in rows}) == 12  # one split for each track


def test_classes_setting_merges_renames_and_drops_classes(write_source, prepare_project):
    directory = write_source("cat", "kitten", "007", "no", "blurry")
    project = prepare_project(
        directory, "data.classes={kitten: cat, 007: bond, no: none, blurry: null}"
    )
    assert read_classes(project) == ["bond", "cat", "none"]
    assert len(read_labels(project)) == 20
    with pytest.raises(UsageError, match="'dgo'"):
        prepare_project(directory, "data.classes={dgo: cat}")


def test_case_and_unicode_variants_merge_into_one_class(write_source, prepare_project):
    decomposed = unicodedata.normalize("NFD", "CAFÉ")
    project = prepare_project(
        write_source("train/café", "train/b", f"val/{decomposed}", "val/b", "test/café", "test/ b")
    )
    assert read_classes(project) == ["b", "café"]


@pytest.mark.parametrize(
    ("directories", "message"),
    [
        (["only"], "'only'"),
        (["train/a", "train/b", "test/c", "test/a"], "'c'"),
    ],
)
def test_untrainable_class_error_names_class(write_source, prepare_project, directories, message):
    with pytest.raises(UsageError, match=message):
        prepare_project(write_source(*directories))


def test_paths_with_special_characters_are_read(prepare_project, tmp_path, monkeypatch):
    names = ["it's", "=1+1", "мяч и ${label}"]
    directory = tmp_path / "my 'photos' ${home} 写真"
    write_photos(directory, [f"{name}/a, {n}.png" for name in names for n in range(4)])
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    for source in (f"~/{directory.name}", f"../{directory.name}"):
        project = prepare_project(source)
        assert sorted(read_classes(project)) == sorted(names)
        assert "'=1+1" in read_labels(project).values()  # text, not a formula, in a spreadsheet


def test_change_behind_symlink_updates_manifest(write_source, prepare_project, tmp_path):
    directory = write_source("a", "b")
    elsewhere = Path(shutil.move(directory / "b", tmp_path / "elsewhere"))
    os.symlink(elsewhere, directory / "b")
    os.symlink(directory, directory / "a/loop")
    project = prepare_project(directory)
    before = artifacts.MANIFEST.get_path(project).read_bytes()
    save_image(make_photo(77), elsewhere / "b0.png")
    run_stages(project, "configure")
    assert artifacts.MANIFEST.get_path(project).read_bytes() != before


def test_unreadable_files_are_skipped_up_to_limit(write_source, prepare_project):
    directory = write_source("a", "b", image_count=20)
    (directory / "a/a0.png").write_bytes((directory / "a/a0.png").read_bytes()[:200])
    os.symlink(directory / "gone.png", directory / "a/link.png")
    assert read_findings(prepare_project(directory)) == {
        ("a/a0.png", "unreadable"),
        ("a/link.png", "unreadable"),
    }
    (directory / "b/b0.png").write_bytes(b"")
    with pytest.raises(ConvlineError, match="3 of 41"):
        prepare_project(directory)


def test_mostly_unreadable_class_is_rejected(write_source, prepare_project):
    directory = write_source("a", "b", image_count=30)
    save_image(make_photo(500), directory / "c/good.png")
    for name in "xy":
        (directory / f"c/{name}.jpg").write_text(name)
    with pytest.raises(ConvlineError, match="'c'"):
        prepare_project(directory)


def test_disk_space_is_checked_before_decoding(write_source, prepare_project, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(ConvlineError, match="disk space"):
        prepare_project(write_source("a", "b"))


ROWS = [(f"pics/im {n}.png", ["NA", "007", "1.0"][n % 3]) for n in range(12)]


def format_table(template, header="", line_ending="\n"):
    rows = (
        template.format(
            path=path,
            label=label,
            stem=Path(path).stem,
            name=Path(path).name,
            windows_path=path.replace("/", "\\"),
        )
        for path, label in ROWS
    )
    return header + line_ending.join(rows) + line_ending


@pytest.fixture
def image_directory(tmp_path):
    return write_photos(tmp_path / "set", [path for path, _ in ROWS])


@pytest.mark.parametrize(
    ("text", "overrides"),
    [
        (format_table("{path},{label}", "path,label\n"), []),
        (format_table("{label}\t{path}", "Class Name\tFile_Name\n"), []),
        (format_table("{windows_path};{label};;", "\ufeffimage;category;;\r\n", "\r\n"), []),
        (
            format_table(
                ' "{path}" , {label} '.replace('" ,', '",'),
                "My labels, 2026\n\n path , label \n",
                "\n,\n",
            ),
            [],
        ),
        (format_table("{stem},{label}", "id,breed\n"), []),
        (format_table("5,{name},{label}", "sep=,\nid,filename,label\n"), []),
        (format_table("C:\\Users\\me\\{windows_path},{label}", "path,verdict\n"), []),
        (
            format_table("{path},no,{label}", "bild,label,art\n"),
            ["data.columns.path=bild", "data.columns.label=art"],
        ),
        (format_table("{label},{path}"), ["data.columns.path=2", "data.columns.label=1"]),
        (format_table("{path}  {label}"), ["data.columns.path=1", "data.columns.label=2"]),
    ],
)
def test_csv_dialects_give_same_labels(image_directory, prepare_project, text, overrides):
    (image_directory / "labels.csv").write_text(text, encoding="utf-8", newline="")
    project = prepare_project(image_directory / "labels.csv", *overrides)
    assert read_labels(project) == dict(ROWS)
    assert not read_findings(project)


def test_xlsx_workbook_is_read_as_displayed(image_directory, prepare_project):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Read me"])
    sheet = workbook.create_sheet()
    for row in [
        ["Labels"],
        [],
        ["File", "Label"],
        *([path, 7 if label == "007" else label] for path, label in ROWS),
    ]:
        sheet.append(row)
    for cell in sheet["B"]:
        cell.number_format = "000"
    workbook.save(image_directory / "labels.xlsx")
    assert read_labels(prepare_project(image_directory / "labels.xlsx")) == dict(ROWS)


def test_table_with_splits_and_groups_reports_unusable_rows(
    image_directory, prepare_project, tmp_path
):
    rows = [
        f"{Path(path).name},{n % 2},{'test' if n > 7 else 'train'},{n}"
        for n, (path, _) in enumerate(ROWS)
    ]
    rows[:3] = ["gone.png,0,train,0", "im 1.png,,train,1", "im 2.png,0,train,8"]
    (tmp_path / "t.csv").write_text("\n".join(["file,label,split,patient", *rows]))
    project = prepare_project(tmp_path / "t.csv", "data.images=set/pics")
    assert read_findings(project) == {
        ("gone.png", "no_file"),
        ("im 0.png", "no_row"),
        ("im 1.png", "no_label"),
        ("im 2.png", "leak"),
    }
    assert sum(row["split"] == "test" for row in read_output_table(project, "splits.csv")) == 4


@pytest.mark.parametrize(
    ("last_row", "message"),
    [
        ("pics/im 0.png,007", "several labels"),
        ("extra.png,NA;007", "several labels"),
        ("extra.png,NA 007", "several labels"),
        ("extra.png,NA,007", "more cells"),
        ("twin,NA", "x/twin.png"),
    ],
)
def test_ambiguous_table_row_is_rejected(image_directory, prepare_project, last_row, message):
    write_photos(image_directory, ["extra.png", "x/twin.png", "y/twin.jpg"])
    (image_directory / "labels.csv").write_text(
        format_table("{path},{label}", "path,label\n") + last_row
    )
    with pytest.raises(UsageError, match=message):
        prepare_project(image_directory / "labels.csv")


def test_roboflow_single_label_export_is_read(write_source, prepare_project):
    directory = write_source("train", "valid", "test", image_count=4)
    for split in directory.iterdir():
        rows = [
            f"{path.name}, {n % 2}, {1 - n % 2}" for n, path in enumerate(sorted(split.iterdir()))
        ]
        (split / "_classes.csv").write_text("\n".join(["filename, odd, even", *rows]))
    project = prepare_project(directory)
    assert read_labels(project)["valid/d1.png"] == "odd"
    assert read_splits_by_top_directory(project) == {
        "train": {"train"},
        "valid": {"val"},
        "test": {"test"},
    }
    (directory / "test/_classes.csv").write_text("filename,odd,even\nt0.png,1,1")
    with pytest.raises(UsageError, match="several labels"):
        prepare_project(directory)


def write_idx(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    header = struct.pack(f">BBBB{values.ndim}I", 0, 0, 8, values.ndim, *values.shape)
    path.write_bytes(header + values.astype(np.uint8).tobytes())


@pytest.mark.parametrize(
    ("name", "directory", "first_class"),
    [("mnist", "MNIST", "0"), ("fashion_mnist", "FashionMNIST", "Ankle boot")],
)
def test_mnist_datasets_use_local_files(prepare_project, tmp_path, name, directory, first_class):
    generator = np.random.default_rng(0)
    for prefix, count in (("train", 50), ("t10k", 20)):
        raw = tmp_path / "root" / directory / "raw"
        write_idx(raw / f"{prefix}-images-idx3-ubyte", generator.integers(0, 256, (count, 28, 28)))
        write_idx(raw / f"{prefix}-labels-idx1-ubyte", np.arange(count) % 10)
    project = prepare_project(tmp_path / "root", f"data={name}")
    assert (read_classes(project)[0], len(read_classes(project))) == (first_class, 10)
    assert load_dataset(project).count_by_class_and_split().sum(axis=0)[2] == 20


def test_cifar10_uses_local_files(prepare_project, tmp_path, monkeypatch):
    import pickle

    from torchvision.datasets import cifar

    directory = tmp_path / "root/cifar-10-batches-py"
    generator = np.random.default_rng(0)
    directory.mkdir(parents=True)
    for name, _ in cifar.CIFAR10.train_list + cifar.CIFAR10.test_list:
        batch = {"data": generator.integers(0, 256, (6, 3072), np.uint8), "labels": [0, 1] * 3}
        (directory / name).write_bytes(pickle.dumps(batch))
    (directory / "batches.meta").write_bytes(pickle.dumps({"label_names": ["plane", "car"]}))
    # torchvision unpickles only files with the published checksums, which these small ones lack.
    monkeypatch.setattr(cifar, "check_integrity", lambda *_: True)
    project = prepare_project(tmp_path / "root", "data=cifar10")
    assert read_classes(project) == ["car", "plane"]
    assert len(read_labels(project)) == 36


def test_split_share_for_predefined_split_is_rejected(tmp_path):
    paths = [
        f"{split}/{label}/{n}.png" for split in ("train", "test") for label in "ab" for n in "123"
    ]
    source = write_photos(tmp_path / "images", paths)
    run_stages(make_project(tmp_path / "cut", source, "data.split_shares.val=0.3"), "configure")
    with pytest.raises(UsageError, match=r"split_shares\.test"):
        run_stages(make_project(tmp_path / "p", source, "data.split_shares.test=0.3"), "configure")
