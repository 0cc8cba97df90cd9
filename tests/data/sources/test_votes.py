"""Labels from several annotators: as rows, as columns, as vote counts and from Label Studio."""

import json

import pytest
from helpers import make_project, read_output_table, run_stages, write_photos
from source_helpers import (
    CLASSES,
    get_finding_paths,
    get_labels,
    read_error,
    read_manifest,
    read_suggested_overrides,
    write_files,
    write_images,
)

from convline.review.session import ReviewSession

# Image 0 has a tie, and every fourth other image has one dissenting vote.
VOTES = {
    f"i{n:02}.png": [CLASSES[(n + (n % 4 == 0)) % 3], *[CLASSES[n % 3]] * 2] for n in range(24)
}
VOTES["i00.png"] = list(CLASSES)
MAJORITY_LABELS = {path: names[1] for path, names in list(VOTES.items())[1:]}
DISPUTED_PATHS = {f"i{n:02}.png" for n in range(4, 24, 4)}


@pytest.fixture
def source(tmp_path):
    return write_images(tmp_path, VOTES)


def format_vote_rows(header, template, votes=VOTES):
    rows = [
        template.format(path, voter, name)
        for path, names in votes.items()
        for voter, name in enumerate(names)
    ]
    return [header, *rows]


def format_count_rows(format_count):
    rows = [
        ",".join([path, *(format_count(names.count(name), index) for name in CLASSES)])
        for index, (path, names) in enumerate(VOTES.items())
    ]
    return ["file,ant,bee,cat", *rows]


def format_label_studio_export(choices_by_path):
    tasks = [
        {
            "data": {"image": f"/data/upload/1/0a1b2c3d-{path}"},
            "annotations": [
                {
                    "completed_by": {"id": voter},
                    "result": [{"from_name": "kind", "value": {"choices": names}}],
                }
                for voter, names in enumerate(choices)
            ]
            + [{"was_cancelled": True, "result": []}],
        }
        for path, choices in choices_by_path.items()
    ]
    return json.dumps(tasks)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv", format_vote_rows("image,annotator,choice", "{0},{1},{2}")),
        (
            "t.csv",
            [
                *format_vote_rows("image,WorkerId,kind", "{0},W{1},{2}"),
                "i01.png,W9,",
                "i02.png,W9,#N/A",
            ],
        ),
        ("t.csv", format_vote_rows("image,label", "{0},{2}")),
        ("t.csv", format_vote_rows("image,Arzt,label", "{0},{1},{2}")),
        (
            "t.csv",
            ["file,rater1,rater2,rater3", *(",".join([path, *VOTES[path]]) for path in VOTES)],
        ),
        ("t.csv", format_count_rows(lambda count, _: str(count))),
        ("t.csv", format_count_rows(lambda count, _: f"{count / 3:.2f}")),
        (
            "t.json",
            format_label_studio_export({path: [[name] for name in VOTES[path]] for path in VOTES}),
        ),
    ],
)
def test_majority_is_taken_and_disputes_are_reported(source, name, content):
    manifest = read_manifest(write_files(source, {name: content}))
    assert (manifest.is_multi_label, get_labels(manifest)) == (False, MAJORITY_LABELS)
    assert get_finding_paths(manifest, "label_disagreement") == DISPUTED_PATHS
    assert get_finding_paths(manifest, "label_tie") == {"i00.png"}
    assert len(manifest.findings) == 6


def test_counts_with_varying_sums_need_a_setting(source):
    write_files(source, {"t.csv": format_count_rows(lambda count, index: str(count * (index + 1)))})
    columns_override, majority_override, *_ = read_suggested_overrides(source)
    assert read_suggested_overrides(source, columns_override)[0] == majority_override
    assert get_labels(read_manifest(source, columns_override, majority_override)) == MAJORITY_LABELS


def test_invalid_count_error_names_cell(source):
    lines = format_count_rows(lambda count, _: str(count))
    lines[2] = "i01.png,0,three,0"
    assert "line 3 has 'three' in 'bee'" in read_error(write_files(source, {"t.csv": lines}))


def test_uneven_rows_without_annotators_are_ambiguous(source):
    write_files(source, {"t.csv": [*format_vote_rows("image,label", "{0},{2}"), "i01.png,bee"]})
    multi_label_override, majority_override = read_suggested_overrides(source)
    assert get_labels(read_manifest(source, majority_override)) == MAJORITY_LABELS
    assert get_labels(read_manifest(source, multi_label_override))["i04.png"] == "bee;cat"


def test_rows_of_bounding_boxes_are_not_votes(source):
    write_files(source, {"t.csv": format_vote_rows("image,xmin,label", "{0},{1},{2}")})
    assert get_labels(read_manifest(source))["i04.png"] == "bee;cat"


def test_rows_of_one_annotator_are_several_labels(source):
    write_files(source, {"t.csv": format_vote_rows("image,annotator,label", "{0},{0},{2}")})
    assert get_labels(read_manifest(source))["i04.png"] == "bee;cat"


def test_multi_label_votes_are_counted_by_class(source):
    choices = {path: [["ant", "bee"], ["ant", "bee", "cat"], ["ant"]] for path in VOTES}
    choices["i00.png"] = [["cat", "ant"], ["cat"]]
    manifest = read_manifest(write_files(source, {"t.json": format_label_studio_export(choices)}))
    assert list(get_labels(manifest).values()) == ["cat;?ant", *["ant;bee"] * 23]


def test_votes_are_counted_after_renaming(source):
    votes = VOTES | {"i00.png": ["bee", "Kitten", "CAT"], "i01.png": ["unsure", "bee", "bee"]}
    write_files(source, {"t.csv": format_vote_rows("image,rater,label", "{0},{1},{2}", votes)})
    manifest = read_manifest(source, "data.classes={kitten: cat, unsure: null}")
    assert get_labels(manifest) == MAJORITY_LABELS | {"i00.png": "cat"}


def test_review_decides_ties_and_disagreements(tmp_path):
    source = write_photos(tmp_path / "images", VOTES)
    write_files(source, {"t.csv": format_vote_rows("image,annotator,choice", "{0},{1},{2}")})
    project = run_stages(make_project(tmp_path / "project", source / "t.csv"), "prepare")
    assert "i00.png" not in {row["path"] for row in read_output_table(project, "splits.csv")}
    session = ReviewSession(project)
    tie, dispute, *others = session.list_open_items()["conflicts"]
    assert (tie.files[0].path, tie.label, len(others)) == ("i00.png", None, 4)
    assert (str(dispute.label), str(dispute.suggested)) == ("bee", "cat")
    assert dispute.votes == "bee: 2, cat: 1"

    session.save_decisions({tie.digest: "bee", dispute.digest: "cat"})
    rows = read_output_table(run_stages(project, "prepare"), "splits.csv")
    expected_labels = MAJORITY_LABELS | {"i00.png": "bee", "i04.png": "cat"}
    assert {row["path"]: row["label"] for row in rows} == expected_labels
    assert ReviewSession(project).list_open_items()["conflicts"] == others
