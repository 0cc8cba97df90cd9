"""Multi-label tables, and single-label tables that resemble them."""

import json
from itertools import combinations

import pytest
from source_helpers import (
    CLASSES,
    get_labels,
    get_note_override,
    read_error,
    read_manifest,
    read_suggested_overrides,
    write_files,
    write_images,
)

LABEL_SETS = [list(names) for size in range(4) for names in combinations(CLASSES, size)] * 3
EXPECTED_LABELS = {f"i{n:02}.png": ";".join(names) for n, names in enumerate(LABEL_SETS)}


@pytest.fixture
def write_table(tmp_path):
    """Return a function that writes a CSV table, and one image for each item of `cells`."""

    def write_labelled_images(header, cells):
        lines = [f"i{n:02}.png,{cell}" for n, cell in enumerate(cells)]
        write_images(tmp_path, [line[: line.index(",")] for line in lines])
        return write_files(tmp_path, {"t.csv": [f"file,{header}", *lines]}) / "t.csv"

    return write_labelled_images


def format_flags(yes="1", no="0", label_sets=LABEL_SETS):
    """Return one row of flags for each label set, such as `1,0,1`."""
    return [
        ",".join(yes if class_name in names else no for class_name in CLASSES)
        for names in label_sets
    ]


def quote_cell(text):
    return '"' + text.replace('"', '""') + '"'


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        *(
            ("ant,bee,cat", format_flags(*pair))
            for pair in (("1", "0"), ("TRUE", "False"), ("x", ""))
        ),
        *(
            ("ant,bee,cat", format_flags(*pair))
            for pair in (("1.0", "0.0"), ("yes", "no"), ("1", ""))
        ),
        *(
            ("tags", [quote_cell(separator.join(names)) for names in LABEL_SETS])
            for separator in (";", " | ", " ", ",", ", ")
        ),
        ("labels", [quote_cell(json.dumps(names)) for names in LABEL_SETS]),
        ("labels", [quote_cell(str(names)) for names in LABEL_SETS]),
        (
            "choice",
            [
                quote_cell(json.dumps({"choices": names})) if names[1:] else "".join(names)
                for names in LABEL_SETS
            ],
        ),
    ],
)
def test_multi_label_format_is_detected_without_settings(write_table, header, cells):
    manifest = read_manifest(write_table(header, cells))
    assert (manifest.is_multi_label, manifest.classes) == (True, list(CLASSES))
    assert get_labels(manifest) == EXPECTED_LABELS


def test_tab_delimited_table_may_list_labels_with_semicolons(write_table):
    source = write_table("tags", map(";".join, LABEL_SETS))
    source.write_text(source.read_text().replace(",", "\t"))
    assert get_labels(read_manifest(source)) == EXPECTED_LABELS


def test_totals_row_is_ignored(write_table):
    source = write_table("ant,bee,cat", format_flags("1.00E+00", "0.00"))
    source.write_text(source.read_text() + "Total,12,12,12\n")
    assert get_labels(read_manifest(source)) == EXPECTED_LABELS


def test_invalid_flag_error_names_line_and_column(write_table):
    assert "line 2 has 'l' in 'bee'" in read_error(
        write_table("ant,bee,cat", ["0,l,0", *format_flags()])
    )


def test_one_row_per_image_and_label_is_merged(tmp_path):
    pairs = [
        f"{path},big {name}"
        for path, text in EXPECTED_LABELS.items()
        for name in text.split(";")
        if name
    ]
    write_files(
        write_images(tmp_path, EXPECTED_LABELS), {"t.csv": ["file,label", *pairs, "i00.png,"]}
    )
    for override in ("data.multi_label=auto", "data.multi_label=true"):
        actual = get_labels(read_manifest(tmp_path, override))
        assert (actual["i00.png"], actual["i07.png"]) == ("", "big ant;big bee;big cat")


def test_space_separated_labels_need_not_occur_alone(write_table):
    cells = [" ".join([sky, *names]) for sky in ("clear", "haze") for names in LABEL_SETS[:8]]
    assert read_manifest(write_table("tags", cells)).classes == [*CLASSES, "clear", "haze"]


@pytest.mark.parametrize(
    "names",
    [
        ["tench, Tinca tinca", "goldfish, Carassius auratus"],
        [f"{rank} of {suit}" for rank in ("ace", "two", "ten") for suit in "wxyz"] + ["joker"],
        ["apple", "apple scab", "apple rust", "corn", "corn rust"],
        ["Tomato, healthy", "Potato, healthy", "Tomato, blight", "Potato, blight"],
        ["1,5", "2,5", "3"],
        ["1", "1,5", "2", "2,5", "3"],
        [f"{grade}{kind}" for grade in ("", "minor ", "severe ") for kind in ("dent", "scratch")],
        [f"{size}{side}dent" for size in ("", "big ", "small ") for side in ("", "top ", "rear ")],
    ],
)
def test_multi_word_class_names_stay_single_label(write_table, names):
    manifest = read_manifest(write_table("label", map(quote_cell, names * 4)))
    assert (manifest.is_multi_label, sorted(manifest.classes)) == (False, sorted(names))


def test_class_name_made_of_other_classes_is_ambiguous(write_table):
    source = write_table("label", ["orange", "juice", "orange juice"] * 6)
    multi_label_override, single_class_override = read_suggested_overrides(source)
    assert read_manifest(source, multi_label_override).classes == ["juice", "orange"]
    assert read_manifest(source, single_class_override).classes == [
        "juice",
        "orange",
        "orange juice",
    ]
    assert len(read_manifest(source, "data.multi_label=false").classes) == 3


@pytest.mark.parametrize(
    "names",
    [
        ["apple", "orange", "juice", "pie", "apple juice", "orange juice", "apple pie"],
        ["coffee", "table", "lamp", "coffee table", "table lamp"],
        ["cell", "lymphoma", "t cell", "b cell", "t cell lymphoma", "b cell lymphoma"],
        ["Tomato", "Potato", "Tomato, blight", "Potato, blight"],
        ["1", "1,5", "2", "2,5", "5"],
    ],
)
def test_cells_with_two_readings_are_ambiguous(write_table, names):
    source = write_table("label", map(quote_cell, names * 4))
    multi_label_override, single_label_override = read_suggested_overrides(source)
    assert read_manifest(source, multi_label_override).is_multi_label
    assert sorted(read_manifest(source, single_label_override).classes) == sorted(names)


@pytest.mark.parametrize(
    "cells",
    [
        [f"{n % 30 / 10:.1f}" for n in range(60)],
        [f'"{n // 10},{n % 10}"' for n in range(60)],
        [f"{n / 7:.2f} kg" for n in range(60)],
        [f"{18 + n % 25}" for n in range(60)],
    ],
)
def test_measurement_is_rejected_unless_declared_as_classes(write_table, cells):
    source = write_table("weight", cells)
    assert "Regression is not supported" in read_error(source)
    manifest = read_manifest(source, read_suggested_overrides(source)[0])
    assert len(manifest.classes) == len(set(cells))


@pytest.mark.parametrize(("header", "step"), [("sign", 1), ("landmark_id", 7), ("label", 7)])
def test_class_numbers_are_not_a_measurement(write_table, header, step):
    source = write_table(header, [n % 20 * step for n in range(60)])
    assert len(read_manifest(source).classes) == 20


@pytest.mark.parametrize(
    "vectors",
    [
        ["[1, 0]", "[0, 1]"],
        ["[true, false]", "[false, true]"],
        ["[1. 0. 0.]", "[0. 1. 0.]", "[0. 0. 1.]"],
        ["1 0 0", "0 1 0", "0 0 1"],
        ["[0.9, 0.1]", "[0.3, 0.7]"],
        ["[7, 2, 1]", "[0, 6, 4]"],
    ],
)
def test_vector_gives_position_of_its_maximum(write_table, vectors):
    manifest = read_manifest(write_table("label", map(quote_cell, vectors * 6)))
    assert not manifest.is_multi_label
    assert list(get_labels(manifest).values()) == list(map(str, range(len(vectors)))) * 6


@pytest.mark.parametrize("lists", [[[0], [1], [0, 1]], [[3, 12], [4, 12], [3, 15], [4, 15]]])
def test_lists_of_class_numbers_are_not_vectors(write_table, lists):
    manifest = read_manifest(write_table("label", [quote_cell(str(item)) for item in lists * 6]))
    assert list(get_labels(manifest).values()) == [";".join(map(str, item)) for item in lists * 6]


def test_taxonomy_paths_can_be_read_as_single_classes(write_table):
    names = [f"{order}|{order}{n}" for order in ("bird", "fish") for n in range(3)]
    source = write_table("label", names * 3)
    assert read_manifest(source, read_suggested_overrides(source)[1]).classes == names


def test_roboflow_multi_label_export_is_read(tmp_path):
    for split in ("train", "valid"):
        rows = [
            f"{path}, {row}, {int(not text)}"
            for (path, text), row in zip(EXPECTED_LABELS.items(), format_flags(), strict=True)
        ]
        write_images(tmp_path / split, EXPECTED_LABELS)
        write_files(
            tmp_path / split, {"_classes.csv": ["filename, ant, bee, cat, Unlabeled", *rows]}
        )
    test_labels = {
        record.path: str(record.label)
        for record in read_manifest(tmp_path).records
        if record.split == "test"
    }
    assert test_labels == {f"valid/{path}": text for path, text in EXPECTED_LABELS.items()}


def test_few_duplicate_rows_with_different_labels_are_ambiguous(write_table):
    source = write_table("label", CLASSES * 12)
    source.write_text(source.read_text() + "i00.png,bee\ni01.png,cat\ni02.png,CAT\n")
    assert "line 38 gives i00.png" in read_error(source)
    multi_label_override, exclude_override = read_suggested_overrides(source)
    assert get_labels(read_manifest(source, multi_label_override))["i00.png"] == "ant;bee"
    assert len(read_manifest(source, exclude_override).records) == 34


def test_annotator_disagreement_is_not_merged_into_multi_label(write_table):
    source = write_table("label,annotator", [f"{class_name},1" for class_name in CLASSES * 4])
    source.write_text(source.read_text() + "".join(f"i{n:02}.png,ant,2\n" for n in range(12)))
    assert "data.multi_label" in read_error(source)


def test_unknown_flags_are_not_negatives(write_table):
    actual = get_labels(
        read_manifest(write_table("ant,bee,cat", ["1,,0", "-1,0,1", "0,0,", ",,", *format_flags()]))
    )
    assert [actual.get(f"i0{n}.png") for n in range(4)] == ["ant;?bee", "cat;?ant", "?cat", None]


def test_flag_table_without_negatives_is_rejected(write_table):
    assert "-1 means unknown" in read_error(write_table("ant,bee,cat", format_flags("1", "-1")))


def test_categorical_column_among_flags_is_ambiguous(write_table):
    # Sorted, so that the first rows show only zeros and ones.
    cells = [f"{n // 17},{row}" for n, row in enumerate(format_flags() * 2)]
    source = write_table("severity,ant,bee,cat", cells)
    flags_override, severity_override = read_suggested_overrides(source)
    assert read_manifest(source, flags_override).classes == list(CLASSES)
    assert read_manifest(source, "data.multi_label=true").classes == list(CLASSES)
    assert read_manifest(source, severity_override).classes == ["0", "1", "2"]
    assert "'2' in 'severity'" in read_error(source, "data.columns.label=[severity,ant]")


def test_flag_columns_may_have_split_or_group_names(write_table):
    assert read_manifest(write_table("train,track,set", format_flags())).classes == [
        "set",
        "track",
        "train",
    ]


def test_several_columns_of_class_names_are_combined(write_table):
    source = write_table(
        "first,second,third", [",".join([*names, "", "", ""][:3]) for names in LABEL_SETS]
    )
    assert (
        get_labels(read_manifest(source, "data.columns.label=[first,second,4]")) == EXPECTED_LABELS
    )


def test_one_hot_table_is_single_label(write_table):
    source = write_table("ant,bee,cat", format_flags(label_sets=LABEL_SETS[:4] * 3))
    manifest = read_manifest(source)
    assert (manifest.is_multi_label, len(manifest.records)) == (False, 9)
    assert len(read_manifest(source, get_note_override(manifest)).records) == 12


def test_many_unflagged_rows_are_ambiguous(write_table):
    source = write_table("crack,dent", ["1,0", "0,1", *["0,0"] * 8] * 4)
    assert "32 of 40" in read_error(source)
    as_negatives, as_unlabelled = (
        read_manifest(source, override) for override in read_suggested_overrides(source)
    )
    assert (as_negatives.is_multi_label, len(as_negatives.records)) == (True, 40)
    assert (as_unlabelled.is_multi_label, len(as_unlabelled.records)) == (False, 8)


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("crack,dent,Unlabeled", ["1,0,0", "0,1,0", "0,0,1"]),
        ("crack,dent,split", ["1,0,train", "0,1,train", "0,0,test"]),
    ],
)
def test_explicitly_unlabelled_rows_are_skipped(write_table, header, cells):
    assert len(read_manifest(write_table(header, cells * 8)).records) == 16


def test_classes_setting_merges_renames_and_drops_labels(write_table):
    source = write_table("ant,bee,cat", ["1,,0", *format_flags()[1:]])
    actual = get_labels(read_manifest(source, "data.classes={ant: insect, bee: insect, cat: pet}"))
    assert (actual["i00.png"], actual["i07.png"]) == ("insect", "insect;pet")
    actual = get_labels(read_manifest(source, "data.classes={cat: null}"))
    assert (actual["i03.png"], actual["i07.png"], len(actual)) == ("", "ant;bee", 24)


def test_labels_with_reserved_characters_suggest_renaming(write_table):
    source = write_table("ant;worker,?bee,cat", format_flags())
    (rename_override,) = read_suggested_overrides(source, "data.classes={cat: pet}")
    assert read_manifest(source, rename_override).classes == ["ant,worker", "bee", "pet"]


def test_unlabelled_test_split_is_skipped(write_table):
    cells = [f"{';'.join(names)},train" for names in LABEL_SETS] + [",test"] * 4
    assert get_labels(read_manifest(write_table("tags,split", cells))) == EXPECTED_LABELS


def test_multi_hot_vectors_without_names_are_rejected(write_table):
    source = write_table("labels", [f'"[{row}]"' for row in format_flags()])
    assert "line 6 has '[1,1,0]' in 'labels', a multi-hot" in read_error(source)
    assert get_labels(read_manifest(source, *read_suggested_overrides(source)))["i04.png"] == "0;1"
