"""Every row of a table is used or reported, and a loss that could change the result is an error."""

import io
import json
import random
import zipfile

import openpyxl
import pytest
from source_helpers import (
    CLASSES,
    get_finding_paths,
    get_splits,
    read_error,
    read_manifest,
    read_suggested_overrides,
    write_files,
    write_images,
)

from convline.errors import ConvlineError
from convline.storage.filesystem import DirectoryTree, LfsPointerError

HEADER = ["file", "label", "patient"]
ROWS = [[f"i{n:02}.png", CLASSES[n // 12], f"P{n // 4}"] for n in range(36)]
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 48213\n"


@pytest.fixture
def flat_directory(tmp_path):
    """Return a directory with the images of `ROWS`, which only a table can label."""
    return write_images(tmp_path / "flat", [name for name, _, _ in ROWS])


@pytest.fixture
def class_directories(tmp_path):
    """Return a directory with the images of `ROWS` by class, so that a table only adds groups."""
    return write_images(tmp_path / "classes", [f"{label}/{name}" for name, label, _ in ROWS])


def read_rows(source, *overrides):
    """Return the manifest of `source` in the form of `ROWS`."""
    records = read_manifest(source, *overrides).records
    return [[record.path[-7:], str(record.label), record.group] for record in records]


def encode_csv(rows):
    return "".join(",".join(row) + "\n" for row in rows).encode()


def encode_workbook(rows, merged_ranges=(), **other_sheets):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    for cell_range in merged_ranges:
        workbook.active.merge_cells(cell_range)
    for title, sheet_rows in other_sheets.items():
        sheet = workbook.create_sheet(title)
        for row in sheet_rows:
            sheet.append(row)
    buffer = io.BytesIO()
    workbook.save(buffer)
    return buffer.getvalue()


def replace_in_sheet(content, old, new):
    """Return the workbook `content` with `old` replaced by `new` in the XML of its sheets."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as source, zipfile.ZipFile(buffer, "w") as target:
        for name in source.namelist():
            xml = source.read(name)
            target.writestr(name, xml.replace(old, new) if "worksheets" in name else xml)
    return buffer.getvalue()


def make_coco_document():
    return {
        "images": [{"id": n, "file_name": row[0], "patient": row[2]} for n, row in enumerate(ROWS)],
        "annotations": [{"image_id": n, "category_id": n // 12} for n in range(len(ROWS))],
        "categories": [{"id": n, "name": name} for n, name in enumerate(CLASSES)],
    }


def damage_record(records, rng):
    """Replace one of `records` with a value of another structure."""
    index = rng.randrange(len(records))
    record = records[index]
    key = rng.choice(list(record))
    records[index] = rng.choice(
        [
            *(None, 7, "text", [], {}, [record], {"nested": [record]}),
            {name: value for name, value in record.items() if name != key},
            record | {key: None},
            {name.upper() + "?x" if name == key else name: record[name] for name in record},
        ]
    )
    return records


def damage_rows(rng, can_shift_cells):
    """Return the header and `ROWS`, with one row damaged."""
    rows = [HEADER, *ROWS]
    index = rng.randrange(1, len(rows))
    name, label, patient = rows[index]
    replacements = [
        *([], [name], [name, label], ["", label, patient], [name[1:], label, patient]),
        *([name, "#REF!", patient], [name, label, "#N/A"], [";".join(rows[index])]),
    ]
    if can_shift_cells:
        replacements += [[name, label, "Jr", patient], [f'"{name}', label, patient]]
    else:
        replacements += [["=A1", label, patient], [name, "=B1", patient], [name, label, "=C1"]]
    if rng.random() < 0.1:  # as after sorting a sheet with its header
        rows.insert(min(index, 20), rows.pop(0))
    else:
        rows[index] = rng.choice(replacements)
    return rows


def generate_damaged_table(rng):
    """Return the name and the content of a table of `ROWS`, with a record or its bytes damaged."""
    name = rng.choice(["t.csv", "t.xlsx", "t.json", "t.jsonl", "coco.json"])
    records = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
    if name == "t.csv":
        content = encode_csv(damage_rows(rng, can_shift_cells=True))
    elif name == "t.xlsx":
        content = encode_workbook(damage_rows(rng, can_shift_cells=False))
    elif name == "t.json":
        damage_record(records, rng)
        content = json.dumps(rng.choice([records, {"version": 1, "rows": records}])).encode()
    elif name == "t.jsonl":
        content = "\n".join(map(json.dumps, damage_record(records, rng))).encode()
    else:
        document = make_coco_document()
        damage_record(document[rng.choice(list(document))], rng)
        content = json.dumps(document).encode()
    offset = content.find(b".", rng.randrange(len(content) // 2, len(content) - 100))
    damaged_contents = [
        content[:offset],
        content[:offset] + b"\xff" + content[offset + 1 :],
        content.decode("latin-1").encode("utf-16"),
        rng.randbytes(len(content)),
        LFS_POINTER,
    ]
    return name, rng.choice(damaged_contents) if rng.random() < 0.3 else content


@pytest.mark.parametrize("source_name", ["flat_directory", "class_directories"])
def test_damaged_table_gives_right_values_or_findings_or_error(request, source_name):
    source = request.getfixturevalue(source_name)
    expected = {name: (label, patient) for name, label, patient in ROWS}
    manifest_count = 0
    for seed in range(120):
        name, content = generate_damaged_table(random.Random(seed))
        (source / name).write_bytes(content)
        try:
            manifest = read_manifest(source)
        except ConvlineError as error:
            assert name in str(error), seed  # noqa: PT017
            continue
        finally:
            (source / name).unlink()
        manifest_count += 1
        reported_names = {finding.path[-7:] for finding in manifest.findings}
        used_names = {record.path[-7:] for record in manifest.records}
        assert used_names | reported_names >= expected.keys(), seed
        for record in manifest.records:
            label, patient = expected[record.path[-7:]]
            is_ungrouped = record.path in get_finding_paths(manifest, "no_group")
            assert (str(record.label), record.group) == (label, "" if is_ungrouped else patient), (
                seed
            )
    assert 30 < manifest_count < 100


def test_annotation_without_category_keeps_groups(class_directories, flat_directory):
    document = make_coco_document()
    del document["annotations"][7]["category_id"]
    files = {"meta.json": json.dumps(document)}
    assert read_rows(write_files(class_directories, files)) == ROWS
    manifest = read_manifest(write_files(flat_directory, files))
    assert get_finding_paths(manifest, "no_label") == {"i07.png"}


def test_irregular_record_error_names_record(class_directories):
    document = make_coco_document()
    document["images"][7] = None
    write_files(class_directories, {"meta.json": json.dumps(document)})
    assert "record 8 of 'images'" in read_error(class_directories)


def test_unmatched_row_is_fatal_only_if_an_image_lacks_a_row(class_directories):
    write_files(class_directories, {"t.csv": encode_csv([HEADER, *ROWS, ["x.png", "ant", "P0"]])})
    assert get_finding_paths(read_manifest(class_directories), "no_file") == {"x.png"}
    write_images(class_directories, ["ant/y.png"])
    assert "t.csv, line 38" in read_error(class_directories)
    for override in read_suggested_overrides(class_directories):
        assert len(read_manifest(class_directories, override).records) == 37


def test_duplicate_json_key_is_rejected(flat_directory):
    text = json.dumps({name: label for name, label, _ in ROWS}).replace("}", ', "i03.png": "cat"}')
    assert "'i03.png'" in read_error(write_files(flat_directory, {"t.json": text}))


def test_merged_cells_apply_to_all_their_rows(flat_directory):
    ranges = [f"C{line}:C{line + 3}" for line in range(4, 40, 4)]
    ranges += [f"B{line}:B{line + 11}" for line in range(4, 40, 12)]
    content = encode_workbook(
        [["Image"], HEADER, [], *ROWS], ["A1:C1", "A2:A3", "B2:B3", "C2:C3", *ranges]
    )
    assert read_rows(write_files(flat_directory, {"t.xlsx": content})) == ROWS


@pytest.mark.parametrize("column", range(3), ids=HEADER)
def test_formula_without_cached_value_is_rejected(class_directories, column):
    rows = [[*row[:column], "=Z1", *row[column + 1 :]] for row in ROWS]
    write_files(class_directories, {"t.xlsx": encode_workbook([HEADER, *rows])})
    assert f"line 2 has a formula in '{HEADER[column]}'" in read_error(class_directories)


def test_formula_with_placeholder_value_is_rejected(flat_directory):
    rows = [[name, label, "=Z1"] for name, label, _ in ROWS]
    content = encode_workbook([HEADER, *rows])
    content = replace_in_sheet(content, b"<f>Z1</f>", b"<f>Z1</f><v>0</v>")
    write_files(flat_directory, {"t.xlsx": content})
    assert f"formula in '{HEADER[2]}'" in read_error(flat_directory)


def test_formula_with_cached_value_or_in_unused_column_is_accepted(flat_directory):
    rows = [[name, label, "=Z1", "=Z2"] for name, label, _ in ROWS]
    content = encode_workbook([[*HEADER, "note"], *rows])
    content = replace_in_sheet(content, b"<f>Z1</f>", b"<f>Z1</f><v>7</v>")
    assert {row[2] for row in read_rows(write_files(flat_directory, {"t.xlsx": content}))} == {"7"}


def test_sheets_with_other_images_are_joined_and_copies_are_reported(flat_directory):
    content = encode_workbook(
        [["Read me"]],
        train=[HEADER, *ROWS[::2]],
        backup=[HEADER, *([name, "old", patient] for name, _, patient in ROWS)],
        test=[HEADER, *ROWS[1::2]],
    )
    manifest = read_manifest(write_files(flat_directory, {"t.xlsx": content}))
    assert read_rows(flat_directory) == ROWS
    assert list(get_splits(manifest).values()) == ["train", "test"] * 18
    assert "'backup'" in manifest.notes[0]


def test_unreadable_side_table_is_fatal(class_directories, monkeypatch):
    write_files(class_directories, {"t.csv": encode_csv([HEADER, *ROWS])})
    open_file = DirectoryTree._open

    def deny_table(tree, name):
        if name == "t.csv":
            raise PermissionError(13, "Permission denied")
        return open_file(tree, name)

    monkeypatch.setattr(DirectoryTree, "_open", deny_table)
    with pytest.raises(ConvlineError, match=r"t\.csv .* Permission denied"):
        read_manifest(class_directories)


def test_lfs_pointer_table_is_rejected(class_directories):
    write_files(class_directories, {"t.csv": LFS_POINTER})
    for source in (class_directories, class_directories / "t.csv"):
        with pytest.raises(LfsPointerError, match=r"t\.csv"):
            read_manifest(source)


def test_group_table_is_found_among_many_tables(class_directories):
    files = {f"a{n}.csv": "x,y\n1,2\n" for n in range(60)}
    write_files(class_directories, files | {"z.csv": encode_csv([HEADER, *ROWS])})
    assert read_rows(class_directories) == ROWS


def test_groups_are_taken_from_every_side_table(class_directories):
    files = {
        f"{name}.csv": encode_csv([HEADER, *(row for row in ROWS if row[1] == name)])
        for name in CLASSES
    }
    assert read_rows(write_files(class_directories, files)) == ROWS


def test_long_cell_is_read(flat_directory):
    rows = [[*HEADER, "note"], [*ROWS[0], "1 " * 80_000], *ROWS[1:]]
    assert read_rows(write_files(flat_directory, {"t.csv": encode_csv(rows)})) == ROWS


def test_long_label_error_names_image(flat_directory):
    write_files(
        flat_directory, {"t.csv": encode_csv([HEADER, ["i00.png", "1" * 10_000], *ROWS[1:]])}
    )
    message = read_error(flat_directory)
    assert "i00.png" in message
    assert len(message) < 300
