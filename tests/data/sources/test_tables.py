"""Label tables in exported and hand-written forms, as the source or inside a directory."""

import json

import pytest
from source_helpers import (
    CLASSES,
    get_finding_paths,
    get_labels,
    get_note_override,
    get_splits,
    read_error,
    read_manifest,
    read_suggested_overrides,
    write_files,
    write_images,
)

ROWS = [(f"i{n:02}", CLASSES[n % 3], "test" if n >= 18 else "train") for n in range(24)]
LABELS = {f"pics/{name}.png": class_name for name, class_name, _ in ROWS}
SPLITS = {f"pics/{name}.png": split for name, _, split in ROWS}


def format_rows(template, *header, only_split=None):
    """Return the `header` lines, then `template` filled from each of `ROWS` in `only_split`."""
    lines = [
        template.format(n=n, id=name, label=class_name, split=split)
        for n, (name, class_name, split) in enumerate(ROWS)
        if only_split in (None, split)
    ]
    return [*header, *lines]


@pytest.fixture
def source(tmp_path):
    """Return a directory with the images of `LABELS`, and no table yet."""
    return write_images(tmp_path / "set", LABELS)


def make_label_studio_task(name, class_name):
    result = [{"from_name": "insect", "type": "choices", "value": {"choices": [class_name]}}]
    return {
        "data": {"image": f"/data/upload/3/0a1b2c3d-{name}.png"},
        "annotations": [{"completed_by": 1, "result": result}],
    }


COCO = {
    "images": [{"id": n, "file_name": path, "width": 40} for n, path in enumerate(LABELS)],
    "categories": [{"id": index, "name": class_name} for index, class_name in enumerate(CLASSES)],
    "annotations": [{"image_id": n, "category_id": n % 3} for n in range(24)],
}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.txt", format_rows("pics/{id}.png {label}")),
        ("t.txt", format_rows("{label} {id}.png")),
        ("t.txt", format_rows("{id} {label}", "# made by hand", "# name, then class")),
        ("t.csv", format_rows("{id}.png,{label}", "gone.png,ant")),
        ("t.csv", format_rows("{id}.png;{label}", "Bild;Art")),
        ("t.csv", format_rows("{n},{id},{label}", ",Image Index,Finding Labels")),
        ("t.csv", format_rows("{id}.dcm,{label}", "file,label")),
        ("t.csv", format_rows("../input/my-set/all/{id}.png,{label}", "path,label")),
        ("t.csv", format_rows("https://example.com/a%20b/{id}.png?token=1,{label}", "url,label")),
        ("t.csv", format_rows('{id},{label},"a note, on\ntwo lines, even"', "id,label,comment")),
        (
            "t.csv",
            format_rows(
                "{n},1,/data/local-files/?d=x/{id}.png,{label}", "id,annotator,image,insect"
            ),
        ),
        ("t.csv", format_rows("{id}.png,{label}", "Image,Id")),
        ("t.csv", [*format_rows("{id},{label},valid", "id,label,status")[:-1], "i23,cat,invalid"]),
        ("t.jsonl", format_rows('{{"file_name": "pics/{id}.png", "label": "{label}"}}')),
        ("t.json", json.dumps(LABELS)),
        ("t.json", json.dumps({path: [class_name] for path, class_name in LABELS.items()})),
        (
            "t.json",
            json.dumps(
                {
                    class_name: [path for path in LABELS if LABELS[path] == class_name]
                    for class_name in CLASSES
                }
            ),
        ),
        ("t.json", json.dumps({"version": 1, "labels": list(LABELS.items())})),
        (
            "t.json",
            json.dumps(
                [make_label_studio_task(name, class_name) for name, class_name, _ in ROWS], indent=1
            ),
        ),
        ("t.json", json.dumps(COCO)),
    ],
)
def test_table_is_read_as_source_and_discovered_in_directory(source, name, content):
    write_files(source, {name: content})
    assert get_labels(read_manifest(source / name)) == get_labels(read_manifest(source)) == LABELS


@pytest.mark.parametrize(
    "files",
    [
        {"t.csv": format_rows("{id},{label},{split}", "id,label,data set")},
        {"t.csv": format_rows("{id},{split},{label}")},
        {
            "t.csv": [
                row.replace("train", "lernen")
                for row in format_rows("{id},{label},{split}", "id,label,Satz")
            ]
        },
        {"t.csv": format_rows("{id},A,{label},{split}ing", "id,set,label,Usage")},
        {
            "t.csv": [
                row.replace("train", "False").replace("test", "True")
                for row in format_rows("{id},{label},{split}", "id,label,is_valid")
            ]
        },
        {
            f"{split}.txt": format_rows("pics/{id}.png {label}", only_split=split)
            for split in ("train", "test")
        },
        {
            f"meta/{split}_labels.csv": format_rows("{id},{label}", "id,kind", only_split=split)
            for split in ("train", "test")
        },
        {
            "train.csv": format_rows("{id},{label}", "id,label", only_split="train"),
            "val.csv": format_rows("{label},x,{id}", "Label,note,id", only_split="test"),
            "trainval.csv": format_rows("{id},{label}", "id,label"),
        },
        {
            "entries.csv": format_rows("{id},{label}", "id,label"),
            "train_val_list.txt": format_rows("{id}.png", only_split="train"),
            "test_list.txt": format_rows("{id}.png", only_split="test"),
        },
    ],
)
def test_table_splits_are_preserved(source, files):
    manifest = read_manifest(write_files(source, files))
    assert (get_labels(manifest), get_splits(manifest)) == (LABELS, SPLITS)


def test_sibling_validation_table_is_suggested_in_note(source):
    write_files(
        source,
        {
            "train.txt": format_rows("{id} {label}", only_split="train"),
            "val.txt": format_rows("{id} {label}", only_split="test"),
        },
    )
    manifest = read_manifest(source / "train.txt")
    assert len(manifest.records) == 18
    assert get_splits(read_manifest(source / "train.txt", get_note_override(manifest))) == SPLITS


@pytest.mark.parametrize(
    ("image_template", "files"),
    [
        ("{split}/{id}.png", {"t.csv": format_rows("{split}/{id}.png,{label}", "path,label")}),
        ("{split}_images/{id}.png", {"t.csv": format_rows("{id},{label}", "id,label")}),
        (
            "{split}/{id}.png",
            {
                f"{split}/metadata.csv": format_rows(
                    "{id}.png,{label}", "file_name,label", only_split=split
                )
                for split in ("train", "test")
            },
        ),
        (
            "images/{label}/{id}.png",
            {
                f"meta/{split}.txt": format_rows("{label}/{id}", only_split=split)
                for split in ("train", "test")
            },
        ),
        ("{label}/{id}.png", {"test.txt": format_rows("{label}/{id}.png", only_split="test")}),
        ("{label}/{id}.png", {"info.csv": format_rows("{id},{split}", "id,fold")}),
    ],
)
def test_labels_and_splits_combine_from_tables_and_directories(tmp_path, image_template, files):
    write_files(write_images(tmp_path, format_rows(image_template)), files)
    manifest = read_manifest(tmp_path)
    assert get_labels(manifest) == dict(
        zip(format_rows(image_template), LABELS.values(), strict=True)
    )
    test_images = {path for path, split in get_splits(manifest).items() if split == "test"}
    assert test_images == set(format_rows(image_template, only_split="test"))


def test_flat_held_out_directory_is_labelled_by_table(tmp_path):
    write_images(tmp_path, format_rows("train/{label}/images/{id}.png", only_split="train"))
    write_images(tmp_path, format_rows("val/images/{id}.png", only_split="test"))
    write_files(
        tmp_path,
        {"val/annotations.txt": format_rows("{id}.png\t{label}\t0\t{n}", only_split="test")},
    )
    test_images = {
        record.path[-7:-4]: str(record.label)
        for record in read_manifest(tmp_path).records
        if record.split == "test"
    }
    assert test_images == {name: class_name for name, class_name, split in ROWS if split == "test"}


@pytest.mark.parametrize(
    "test_table",
    [
        format_rows("{n},{n}", "id,age"),
        format_rows("{n},-1", "id,target"),
        format_rows("{n},ant", "id,target"),
    ],
)
def test_placeholder_test_labels_are_skipped(tmp_path, test_table):
    write_images(
        tmp_path, [f"{split}_images/{n}.png" for split in ("train", "test") for n in range(24)]
    )
    files = {
        "train.csv": format_rows("{n},{n},{label}", "id,age,target"),
        "test.csv": test_table,
        "sample_submission.csv": format_rows("{n},ant", "id,target"),
    }
    expected = {f"train_images/{n}.png": CLASSES[n % 3] for n in range(24)}
    assert get_labels(read_manifest(write_files(tmp_path, files))) == expected


@pytest.mark.parametrize("name", ["train.csv", "train/metadata.csv"])
def test_missing_training_file_does_not_match_test_file_of_same_name(tmp_path, name):
    write_images(tmp_path, [*format_rows("train/{id}.png")[:-1], "test/i23.png"])
    manifest = read_manifest(
        write_files(tmp_path, {name: format_rows("{id}.png,{label}", "file_name,label")})
    )
    assert (len(manifest.records), get_finding_paths(manifest, "no_file")) == (23, {"i23.png"})


@pytest.mark.parametrize("header", ["id,label", "id,verdict"])
def test_table_conflicting_with_directories_is_ambiguous(tmp_path, header):
    write_images(tmp_path, [f"batch{n // 12}/{name}.png" for n, (name, _, _) in enumerate(ROWS)])
    table_override, directory_override = read_suggested_overrides(
        write_files(tmp_path, {"t.csv": format_rows("{id},{label}", header)})
    )
    assert read_manifest(tmp_path, table_override).classes == list(CLASSES)
    assert read_manifest(tmp_path, directory_override).classes == ["batch0", "batch1"]


def test_guessed_label_column_only_adds_note(tmp_path):
    write_images(
        tmp_path, [f"{'up' if n < 12 else 'down'}/{row[0]}.png" for n, row in enumerate(ROWS)]
    )
    manifest = read_manifest(
        write_files(tmp_path, {"t.csv": format_rows("{id},{label}", "id,photographer")})
    )
    assert manifest.classes == ["down", "up"]
    assert read_manifest(tmp_path, get_note_override(manifest)).classes == list(CLASSES)


def test_table_agreeing_with_directories_adds_groups(tmp_path):
    lines = [f"{name},{n % 3},P{n // 6}" for n, (name, _, _) in enumerate(ROWS)]
    write_files(
        write_images(tmp_path, format_rows("{label}/{id}.png")),
        {"t.csv": ["id,label,patient_id", *lines]},
    )
    manifest = read_manifest(tmp_path)
    assert manifest.classes == list(CLASSES)
    assert {record.group for record in manifest.records} == {"P0", "P1", "P2", "P3"}


@pytest.mark.parametrize(
    ("lines", "encoding", "expected_text"),
    [
        (format_rows("{label}/{id}.png,Zoë{n}", "file,patient"), "cp1252", "not UTF-8"),
        (format_rows("{id};{split}", "id;split"), "utf-16", "not UTF-8"),
        (format_rows("{id},P{n}", "id,patient", 'i00,"P0'), "utf-8", "unclosed quote"),
        (format_rows("{id},P{n}", "id,patient", "i01,P0"), "utf-8", "different split or group"),
        (format_rows("{id},P{n},Q{n}", "id,patient,Patient"), "utf-8", "patient"),
    ],
)
def test_malformed_table_that_mentions_images_is_fatal(tmp_path, lines, encoding, expected_text):
    write_files(
        write_images(tmp_path, format_rows("{label}/{id}.png")),
        {"metadata.csv": "\n".join(lines).encode(encoding)},
    )
    assert expected_text in read_error(tmp_path)
    assert read_suggested_overrides(tmp_path)[-1] == "data.tables=[]"
    assert len(read_manifest(tmp_path, "data.tables=[]").records) == 24


def test_malformed_unrelated_table_only_adds_note(tmp_path):
    write_files(
        write_images(tmp_path, format_rows("{label}/{n}.png")),
        {"names.csv": "0,Käfer\n1,Biene".encode("cp1252")},
    )
    assert "names.csv is not UTF-8" in read_manifest(tmp_path).notes[0]


def test_class_directories_label_unflagged_rows(tmp_path):
    lines = [
        f"{name},{int(class_name == 'ant')},{int(class_name == 'bee')},P{name}"
        for name, class_name, _ in ROWS
    ]
    write_files(
        write_images(tmp_path, format_rows("{label}/{id}.png")),
        {"t.csv": ["id,ant,bee,patient", *lines]},
    )
    assert [bool(record.group) for record in read_manifest(tmp_path).records] == [True] * 24


def test_deeply_nested_table_is_discovered(tmp_path):
    write_images(tmp_path, ["manual/logo.png", *format_rows("src/data/images/{id}.png")])
    write_files(
        tmp_path, {"src/data/labels.csv": format_rows("images/{id}.png  {label}  {split:.2}x")}
    )
    assert read_manifest(tmp_path, read_suggested_overrides(tmp_path)[0]).classes == list(CLASSES)


def test_several_label_tables_are_ambiguous(source):
    files = {
        "a.csv": format_rows("{id},{label}", "id,label"),
        "b.csv": format_rows("{id},is {label}", "id,label"),
    }
    first_override, second_override = read_suggested_overrides(
        write_files(source, files | {"test.txt": format_rows("{id}", only_split="test")})
    )
    assert get_labels(read_manifest(source, first_override)) == LABELS
    manifest = read_manifest(source, second_override)
    assert manifest.classes[0] == "is ant"
    assert list(get_splits(manifest).values()).count("test") == 6


def test_conflicting_split_lists_are_ambiguous(tmp_path):
    paths = format_rows("{label}/{id}.png")
    write_images(tmp_path, paths)
    for fold in (1, 2):
        test_images = paths[6 * fold :][:6]
        training_images = [path for path in paths if path not in test_images]
        write_files(tmp_path, {f"test{fold}.txt": test_images, f"train{fold}.txt": training_images})
    _, second_override, no_table_override = read_suggested_overrides(tmp_path)
    fold_splits = get_splits(read_manifest(tmp_path, second_override))
    assert {path for path, split in fold_splits.items() if split == "test"} == set(test_images)
    assert set(get_splits(read_manifest(tmp_path, no_table_override)).values()) == {""}


def test_duplicate_image_directories_are_ambiguous(source):
    write_files(
        write_images(source, format_rows("small/{id}.png")),
        {"t.csv": format_rows("{id},{label}", "id,label")},
    )
    assert get_labels(read_manifest(source, read_suggested_overrides(source)[0])) == LABELS


def test_absolute_paths_become_relative_to_table(source, tmp_path):
    lines = [f"{source / path},{class_name}" for path, class_name in LABELS.items()]
    manifest = read_manifest(
        write_files(tmp_path / "lists", {"t.csv": ["path,label", *lines]}) / "t.csv"
    )
    assert get_labels(manifest) == {
        f"../set/{path}": class_name for path, class_name in LABELS.items()
    }


def test_note_lists_column_roles(source):
    write_files(
        source,
        {
            "t.csv": format_rows(
                "{id},{n},{label},{split},{n},x", "image,age,dx,phase,Patient No,note"
            )
        },
    )
    assert read_manifest(source).notes == [
        "Read 't.csv': files from 'image'; labels from 'dx'; splits from 'phase'; "
        "groups from 'Patient No'. Ignored columns: 'age', 'note'."
    ]


def test_group_cells_are_normalized(source):
    cells = ["P7", "p7", "P7 ", "7", "7.0", "007", "NA", "", "#N/A", "unknown", "8", "8.5"] * 2
    lines = [f"{row},{cell}" for row, cell in zip(format_rows("{id},{label}"), cells, strict=True)]
    groups = [
        record.group
        for record in read_manifest(
            write_files(source, {"t.csv": ["id,label,patient", *lines]})
        ).records
    ]
    assert groups[:12] == ["P7"] * 3 + [groups[3]] * 3 + [""] * 4 + ["8", "8.5"]
    assert groups[3]


def test_label_cells_merge_integers_and_skip_missing_values(source):
    cells = ["1", "1.0", "2.5", "007", "7", "#N/A", "#REF!", "nan"] * 3
    lines = [f"{name},{cell}" for (name, _, _), cell in zip(ROWS, cells, strict=True)]
    manifest = read_manifest(write_files(source, {"t.csv": ["id,label", *lines]}))
    assert sorted(manifest.classes) == ["007", "1", "2.5", "7"]
    assert len(get_finding_paths(manifest, "no_label")) == 9


@pytest.mark.parametrize("closing_line", [None, 4, 20])
def test_unclosed_quote_error_names_line(source, closing_line):
    lines = format_rows("{id}.png,{label},fine", "file,label,note")
    lines[3] = lines[3].replace("fine", '"5 inch')
    if closing_line:
        lines[closing_line] += '"'
    write_files(source, {"t.csv": lines})
    assert "t.csv, line 4 has an unclosed quote" in read_error(source / "t.csv")
    assert "t.csv, line 4 has an unclosed quote" in read_error(source)


def test_row_with_unrecognized_split_is_skipped(source):
    lines = format_rows("{id},{label},{split}", "id,label,split")
    lines[-1] = lines[-1].replace("test", "tset")
    assert get_finding_paths(read_manifest(write_files(source, {"t.csv": lines})), "no_split") == {
        "pics/i23.png"
    }


def test_non_split_column_named_set_can_be_disabled(source):
    write_files(source, {"t.csv": format_rows("{id},{label},S{n}", "id,label,set")})
    assert get_labels(read_manifest(source, *read_suggested_overrides(source))) == LABELS


@pytest.mark.parametrize("text", ["[", "[1, 2]", '{"a": {"b": 1}}', "[" * 100_000, "", '"x"'])
def test_json_without_records_is_rejected(source, text):
    assert "t.json" in read_error(write_files(source, {"t.json": text}) / "t.json")
