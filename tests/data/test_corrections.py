"""Reading corrections.csv, and applying it in the configure and prepare stages."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest
from helpers import (
    apply_overrides,
    make_photo,
    make_project,
    read_output_table,
    run_stages,
    save_image,
    write_photos,
)
from hypothesis import given
from hypothesis import strategies as st

from convline.data.audit import AuditSummary
from convline.data.corrections import Correction, CorrectionsFile
from convline.data.manifest import Manifest
from convline.errors import ConvlineError, UsageError
from convline.project import artifacts
from convline.project.paths import ProjectPaths

IMAGE_PATHS = [f"{name}/{name}{index}.png" for name in ("cat", "dog") for index in range(20)]


@pytest.fixture
def image_directory(tmp_path):
    return write_photos(tmp_path / "images", IMAGE_PATHS)


@pytest.fixture
def project(tmp_path, image_directory):
    return make_project(tmp_path / "project", image_directory)


def run_with_corrections(project, *rows, header="path,label", last_stage="configure"):
    """Write corrections.csv, run the stages, and return the labels by path."""
    project.corrections.write_text("\n".join([header, *rows, ""]), encoding="utf-8")
    return read_labels(run_stages(project, last_stage))


def read_labels(project):
    return {
        record.path: str(record.label)
        for record in artifacts.MANIFEST.load(project, Manifest).records
    }


def read_splits(project):
    return {row["path"]: row["split"] for row in read_output_table(project, "splits.csv")}


def read_finding_kinds(project):
    return [row["finding"] for row in read_output_table(project, "audit.csv")]


def write_new_photos(directory, count):
    for index in range(count):
        save_image(make_photo(1000 + index, (40, 30)), directory / f"new{index}.png")
    return directory


def write_label_table(directory, paths):
    table_path = directory / "labels.csv"
    table_path.write_text("path,label\n" + "".join(f"{path},{path[:3]}\n" for path in paths))
    return table_path


def open_corrections(directory):
    return CorrectionsFile(directory / "corrections.csv", directory / "lock")


@pytest.mark.parametrize("source_type", ["directory", "zip", "table"])
def test_corrections_relabel_and_drop_without_modifying_source(
    tmp_path, image_directory, source_type
):
    source = image_directory
    if source_type == "zip":
        source = shutil.make_archive(tmp_path / "images", "zip", image_directory)
    if source_type == "table":
        source = write_label_table(image_directory, IMAGE_PATHS)
    contents = {path: path.read_bytes() for path in image_directory.rglob("*.*")}
    project = make_project(tmp_path / "project", source)
    labels = run_with_corrections(
        project, "cat/cat1.png, Dog", "dog\\dog2.png,", last_stage="prepare"
    )
    assert labels["cat/cat1.png"] == "dog"
    assert set(IMAGE_PATHS) - set(labels) == {"dog/dog2.png"}
    assert [tuple(row.values()) for row in read_output_table(project, "audit.csv")] == [
        ("cat/cat1.png", "relabelled", "'cat' to 'dog'"),
        ("dog/dog2.png", "dropped", "was 'dog'"),
    ]
    assert contents == {path: path.read_bytes() for path in image_directory.rglob("*.*")}


def test_correction_matches_renamed_image_by_digest(project, image_directory):
    run_with_corrections(project, "cat/cat1.png,dog,why", "cat/cat2.png,", header="path,label,note")
    assert ",dog,why," in project.corrections.read_text()
    (image_directory / "cat/cat1.png").rename(image_directory / "cat/other.png")
    (image_directory / "cat/cat3.png").rename(image_directory / "cat/cat1.png")
    (image_directory / "cat/cat2.png").rename(image_directory / "dog/moved.png")
    labels = read_labels(run_stages(project, "configure"))
    assert (labels["cat/other.png"], labels["cat/cat1.png"]) == ("dog", "cat")
    assert "dog/moved.png" not in labels


def test_correction_is_unused_after_content_changes(project, image_directory):
    run_with_corrections(project, "cat/cat1.png,dog")
    save_image(make_photo(999), image_directory / "cat/cat1.png")
    assert read_labels(run_stages(project, "prepare"))["cat/cat1.png"] == "cat"
    assert read_finding_kinds(project) == ["correction_unused"]


def test_copied_row_with_stale_digest_matches_by_path(project):
    run_with_corrections(project, "cat/cat1.png,dog")
    header, row = project.corrections.read_text().splitlines()
    labels = run_with_corrections(project, row, row.replace("cat1", "cat2"), header=header)
    assert labels["cat/cat1.png"] == labels["cat/cat2.png"] == "dog"


def test_identical_files_are_relabelled_together_but_dropped_separately(project, image_directory):
    for stem in ("cat/cat1", "cat/cat2"):
        shutil.copy(image_directory / f"{stem}.png", image_directory / f"{stem} copy.png")
    labels = run_with_corrections(project, "cat/cat1.png,dog", "cat/cat2.png,")
    assert (labels["cat/cat1 copy.png"], labels["cat/cat2 copy.png"]) == ("dog", "cat")
    assert labels == read_labels(run_stages(project, "configure"))  # the rows now have digests


def test_later_row_takes_precedence_and_keep_changes_nothing(project):
    run_with_corrections(project)
    expected_manifest = artifacts.MANIFEST.get_path(project).read_bytes()
    rows = ("cat/cat1.png,dog", "cat/cat1.png,cat", "cat/cat2.png,dog,keep")
    run_with_corrections(project, *rows, header="path,label,action")
    assert artifacts.MANIFEST.get_path(project).read_bytes() == expected_manifest


def test_added_images_go_to_training_and_change_no_split(tmp_path, project):
    splits = read_splits(run_stages(project, "prepare"))
    pool = write_new_photos(tmp_path / "pool", 30)
    test_path = next(path for path, split in splits.items() if split == "test")
    save_image(make_photo(IMAGE_PATHS.index(test_path), (40, 30)), pool / "copy.bmp")
    apply_overrides(project, f"data.unlabelled={pool}")
    rows = [f"new{index}.png,cat" for index in range(29)]
    run_with_corrections(
        project, *rows, f"{pool}/new29.png,dog", f"copy.bmp,{test_path[:3]}", last_stage="prepare"
    )
    added_splits = {f"(unlabelled)/new{index}.png": "train" for index in range(30)}
    assert read_splits(project) == splits | added_splits
    audit = read_output_table(project, "audit.csv")
    assert [row["path"] for row in audit if row["finding"] == "leak"] == ["(unlabelled)/copy.bmp"]


def test_unlabelled_directory_inside_source_does_not_change_manifest(project, image_directory):
    manifest_path = artifacts.MANIFEST.get_path(run_stages(project, "configure"))
    expected_manifest = manifest_path.read_bytes()
    apply_overrides(project, f"data.unlabelled={write_new_photos(image_directory / 'inbox', 5)}")
    run_stages(project, "configure")
    assert manifest_path.read_bytes() == expected_manifest
    assert len(artifacts.UNLABELLED_MANIFEST.load(project, Manifest).records) == 5
    run_with_corrections(project, "new0.png,cat", "new1.png,")
    assert len(artifacts.UNLABELLED_MANIFEST.load(project, Manifest).records) == 3


def test_correction_labels_image_missing_from_table(tmp_path, image_directory):
    source = write_label_table(image_directory, IMAGE_PATHS[1:])
    project = make_project(tmp_path / "project", source)
    run_with_corrections(project, "cat/cat0.png,dog")
    (image_directory / "cat/cat0.png").rename(image_directory / "renamed.png")
    assert read_splits(run_stages(project, "prepare"))["renamed.png"] == "train"
    assert read_finding_kinds(project) == ["added"]


def test_table_directory_can_be_unlabelled_directory(tmp_path, image_directory):
    source = write_label_table(image_directory, IMAGE_PATHS[3:])
    project = make_project(
        tmp_path / "project",
        source,
        *(f"data.unlabelled={image_directory}", "data.exclude=[cat0.png]"),
    )
    run_with_corrections(project, "cat/cat1.png,dog", last_stage="prepare")
    unlabelled = artifacts.UNLABELLED_MANIFEST.load(project, Manifest).records
    assert [record.path for record in unlabelled] == ["(unlabelled)/cat/cat2.png"]
    assert read_finding_kinds(project) == ["added", "excluded"]


def test_added_image_of_held_out_group_is_dropped(tmp_path, project):
    apply_overrides(project, r"data.group_pattern='(\d+)\.png'")
    splits = read_splits(run_stages(project, "prepare"))
    apply_overrides(project, f"data.unlabelled={write_new_photos(tmp_path / 'pool', 20)}")
    rows = [f"new{index}.png,cat" for index in range(20)]
    run_with_corrections(project, *rows, last_stage="prepare")
    assert read_splits(project) == splits | {
        f"(unlabelled)/new{index}.png": "train"
        for index in range(20)
        if splits[f"cat/cat{index}.png"] == "train"
    }


@pytest.mark.parametrize("layout", ["table", "table and pool", "side table"])
def test_unlabelled_table_row_keeps_its_group(tmp_path, image_directory, layout):
    pool = {
        "table": image_directory / "pool",
        "table and pool": tmp_path / "pool",
        "side table": image_directory / "no_label",
    }[layout]
    write_new_photos(pool, 20)
    relative_pool = os.path.relpath(pool, image_directory)
    rows = [f"{path},{path[:3]},P{index % 20}" for index, path in enumerate(IMAGE_PATHS)]
    rows += [f"{relative_pool}/new{index}.png,,P{index}" for index in range(20)]
    table_path = image_directory / "t.csv"
    table_path.write_text("\n".join(["path,label,patient", *rows]))
    source = image_directory if layout == "side table" else table_path
    project = make_project(tmp_path / "project", source)
    apply_overrides(project, f"data.unlabelled={'null' if layout == 'table' else pool}")
    splits = read_splits(run_stages(project, "prepare"))

    corrections = [f"{pool}/new{index}.png,cat" for index in range(20)]
    run_with_corrections(project, *corrections, last_stage="prepare")
    added = {path.rpartition("new")[2] for path in read_splits(project).keys() - splits.keys()}
    assert added == {f"{index}.png" for index in range(20) if splits[IMAGE_PATHS[index]] == "train"}
    assert splits.items() < read_splits(project).items()


@pytest.mark.parametrize("split", ["test", "train"])
def test_unlabelled_test_row_stays_in_test_only_if_source_has_test_split(
    tmp_path, image_directory, split
):
    unlabelled_path, *paths = IMAGE_PATHS
    rows = [f"{path},{path[:3]},{split if '3' in path else 'train'}" for path in paths]
    table_path = image_directory / "t.csv"
    table_path.write_text("\n".join(["path,label,split", f"{unlabelled_path},,test", *rows]))
    project = make_project(tmp_path / "project", table_path)
    splits = read_splits(run_stages(project, "prepare"))
    run_with_corrections(project, f"{unlabelled_path},cat", last_stage="prepare")
    assert read_splits(project) == splits | {unlabelled_path: split}
    summary = artifacts.AUDIT_SUMMARY.load(project, AuditSummary)
    assert summary.corrections["in_test"] == (split == "test")


def test_audit_counts_corrections_to_test_images(project):
    splits = read_splits(run_stages(project, "prepare"))
    test_paths = [path for path in splits if splits[path] == "test"]
    train_paths = [path for path in splits if splits[path] == "train"]
    other_class = {"cat": "dog", "dog": "cat"}
    rows = [f"{path},{other_class[path[:3]]}" for path in (test_paths[0], *train_paths[:2])]
    run_with_corrections(
        project, *rows, f"{test_paths[1]},", f"{train_paths[2]},", last_stage="prepare"
    )
    summary = artifacts.AUDIT_SUMMARY.load(project, AuditSummary)
    assert summary.corrections == {"relabelled": 3, "dropped": 2, "added": 0, "in_test": 2}
    assert "5 corrections, 2 of them" in summary.notes[0]


def test_relabelled_frame_stays_in_its_inferred_group(tmp_path):
    for seed, (name, video) in enumerate(product(("cat", "dog"), range(10))):
        scene = make_photo(seed, (80, 60))
        for frame in range(4):
            crop = scene.crop((9 * frame, 6 * frame, 50 + 9 * frame, 40 + 6 * frame))
            save_image(crop, tmp_path / f"videos/{name}/{video:03}_{frame:03}.png")
    project = run_stages(make_project(tmp_path / "project", tmp_path / "videos"), "prepare")
    splits = read_splits(project)
    assert all(split == splits[f"{path[:-5]}0.png"] for path, split in splits.items())
    rows = [f"cat/{video:03}_001.png,dog" for video in range(10)]
    run_with_corrections(project, *rows, last_stage="prepare")
    assert read_splits(project) == splits


def test_corrections_create_and_remove_classes(project):
    apply_overrides(project, "data.classes={dog: hound}")
    rows = [f"{path},bird" for path in IMAGE_PATHS[:19]]
    labels = run_with_corrections(project, *rows, "cat/cat19.png,dog")
    assert artifacts.MANIFEST.load(project, Manifest).classes == ["bird", "hound"]
    assert labels["cat/cat19.png"] == "hound"
    labels = run_with_corrections(project, "cat/cat0.png,cats,new", header="path,label,action")
    assert labels["cat/cat0.png"] == "cats"


def test_multi_label_corrections(project):
    apply_overrides(project, "data.multi_label=true")
    rows = ("cat/cat0.png,dog; Cat", "cat/cat1.png,", "cat/cat2.png,,drop", "cat/cat3.png,?dog")
    labels = run_with_corrections(project, *rows, header="path,label,action", last_stage="prepare")
    assert [labels.get(path) for path in IMAGE_PATHS[:4]] == ["cat;dog", "", None, "?dog"]


def test_dvc_experiment_uses_untracked_corrections_file(project, monkeypatch):
    (project.root / ".dvc/tmp").mkdir(parents=True)
    experiment_root = shutil.copytree(project.root, project.root.parent / "copy").rename(
        project.root / ".dvc/tmp/experiment"
    )
    project.corrections.write_text("path,label\ncat/cat1.png,dog\n")
    monkeypatch.setenv("DVC_ROOT", str(project.root))
    assert (
        read_labels(run_stages(ProjectPaths.from_root(experiment_root), "configure"))[
            "cat/cat1.png"
        ]
        == "dog"
    )


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (b"cat/cat1.png,dog", "header .* 'cat/cat1.png,dog'"),
        (b"cat/cat1.png,\npath,label\ncat/cat2.png,dog", "header above its rows"),
        (b"path;label\ncat/cat1.png,dog", "Line 2 .* needs a path"),
        (b"path,label\n<<<<<<< HEAD", "Line 2 .* needs a path"),
        (b"path,label\n\ncat/cat1.png,cat,dog", "Line 3 .* more cells"),
        (b'path,label\n"cat/cat1.png,dog', "Line 2 .* not valid CSV"),
        (b"path,label,action\ncat/cat1.png,cat,dog", "action 'dog'"),
        (b"path,label\ncat/cat1.png,caf\xe9", "UTF-8"),
        (b"path,label\ncat1.png,dog", "Did you mean 'cat/cat1.png'"),
        (b"path,label\n../outside.png,dog", "no such image"),
        (b"\xef\xbb\xbfPath,Label\r\ncat/cat1.png,dogs\r\n", "Did you mean 'dog'"),
        (b"path,label\ncat/cat1.png,drop", "leave its label empty"),
    ],
)
def test_invalid_corrections_file_is_rejected_and_preserved(
    tmp_path, project, content, expected_message
):
    save_image(make_photo(999), tmp_path / "outside.png")
    project.corrections.write_bytes(content)
    with pytest.raises(UsageError, match=expected_message):
        run_stages(project, "configure")
    assert project.corrections.read_bytes() == content


@given(st.text("ab ,\"'\n=+-@é", min_size=1).filter(str.strip))
def test_corrections_file_round_trips_special_characters(tmp_path_factory, text):
    directory = tmp_path_factory.mktemp("round_trip")
    row = Correction(text, text.strip(), "", "a" * 32, (("note", text),))
    with open_corrections(directory).edit_rows() as rows:
        rows.append(row)
    assert open_corrections(directory).read_rows() == (row,)


def test_concurrent_edits_preserve_all_rows(tmp_path):
    def append_row(index):
        with open_corrections(tmp_path).edit_rows() as rows:
            rows.append(Correction(f"{index}.png", "cat"))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(append_row, range(24)))
    assert len(set(open_corrections(tmp_path).read_rows())) == 24


@pytest.mark.parametrize("preamble", ["", "\ufeff", "sep={0}\r\n", "Second pass{0}{0}\r\n\r\n"])
@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
def test_spreadsheet_dialect_is_read_and_preserved(tmp_path, preamble, delimiter):
    corrections = open_corrections(tmp_path)
    header = (preamble + "Label{0}note{0}Path").format(delimiter)
    corrections.path.write_bytes((header + f'\r\n"a;b"{delimiter}n{delimiter}1.png\r\n').encode())
    with corrections.edit_rows() as rows:
        assert rows == [Correction("1.png", "a;b", extra_cells=(("note", "n"),))]
        rows.append(Correction("2.png", "c", "new"))
    with corrections.path.open("a", encoding="utf-8") as file:
        file.write(f"d{delimiter}{delimiter}3.png\n")
    assert corrections.path.read_bytes().lower().startswith(header.lower().encode())
    assert [row[:3] for row in open_corrections(tmp_path).read_rows()] == [
        ("1.png", "a;b", ""),
        ("2.png", "c", "new"),
        ("3.png", "d", ""),
    ]


def test_columns_with_empty_header_cells_are_read_and_preserved(tmp_path):
    corrections = open_corrections(tmp_path)
    corrections.path.write_text("path;label;;\n1.png;cat;;\n;;;\n2.png;dog;;blurred\n")
    with corrections.edit_rows() as rows:
        assert rows[0] == Correction("1.png", "cat")
        rows[0] = Correction("1.png", "dog")
    expected_lines = ["path;label;;;action;digest", "1.png;dog;;;;", "2.png;dog;;blurred;;"]
    assert corrections.path.read_text().splitlines() == expected_lines


@pytest.mark.parametrize("kept_count", [0, 1, 3], ids=["shrinks", "same_size", "grows"])
def test_rows_appended_during_an_edit_are_kept(tmp_path, kept_count):
    corrections = open_corrections(tmp_path)
    corrections.path.write_text("path,label,action,digest\n9.png,cat,,\n")
    with corrections.path.open("ab", buffering=0) as script_file:
        with corrections.edit_rows() as rows:
            script_file.write(b"during.png,dog\n")
            rows[:] = [Correction(f"{index}.png", "cat") for index in range(kept_count)]
        script_file.write(b"after.png,dog\n")
    assert [row.path for row in corrections.read_rows()] == [
        *(f"{index}.png" for index in range(kept_count)),
        "during.png",
        "after.png",
    ]


def test_file_rewritten_during_an_edit_is_not_overwritten(tmp_path):
    corrections = open_corrections(tmp_path)
    corrections.path.write_text("path,label\n1.png,cat\n")

    def edit_during_rewrite():
        with corrections.edit_rows() as rows:
            corrections.path.write_text("path,label\n2.png,dog\n")
            rows.append(Correction("3.png", "cat"))

    with pytest.raises(ConvlineError, match="Another program"):
        edit_during_rewrite()
    assert corrections.read_rows() == (Correction("2.png", "dog"),)


def test_saving_keeps_symlink_and_mode(tmp_path):
    corrections = open_corrections(tmp_path)
    target = tmp_path / "shared.csv"
    target.touch(0o600)
    corrections.path.symlink_to(target)
    with corrections.edit_rows() as rows:
        rows.append(Correction("1.png", "cat"))
    assert corrections.path.is_symlink()
    assert target.stat().st_mode & 0o777 == 0o600
    assert target.read_text() == "path,label,action,digest\n1.png,cat,,\n"
