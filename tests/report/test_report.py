"""The content and layout of the single-label report."""

import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
from helpers import (
    apply_overrides,
    encode_image,
    make_photo,
    make_project,
    read_metrics,
    run_stages_untracked,
)
from markupsafe import Markup, escape
from PIL import Image
from simulated import draw_single_label, make_prediction_set

from convline.data.audit import AuditSummary
from convline.evaluation.diagnostics import Diagnostics
from convline.evaluation.error_analysis import find_worst_errors
from convline.evaluation.scorecard import Scorecard
from convline.images import InputSpec
from convline.model_metadata import DecisionRule, ModelMetadata
from convline.project import artifacts
from convline.report.context import ReportContext
from convline.report.page import render_report
from convline.report.project_report import write_report

SPECIAL_NAMES = {"red": "<img src=x onerror=alert(1)>", "green": "緑色 $x_1$", "blue": "أزرق"}


@pytest.fixture(scope="module")
def special_names_project(tmp_path_factory, shapes_directory):
    """Return a small reported project with markup in its names, and two kinds of duplicate."""
    directory = tmp_path_factory.mktemp("special_names")
    source = shutil.copytree(
        shapes_directory, directory / "images", ignore=shutil.ignore_patterns("?[2-5]?.png")
    )
    shutil.copy(source / "red/r0.png", source / "red/<b>copy.png")
    near_duplicate = Image.open(source / "red/r1.png")
    near_duplicate.putpixel((3, 3), (0, 0, 0))
    near_duplicate.save(source / "green/near_duplicate.png")
    renames = ", ".join(f"{old}: '{new}'" for old, new in SPECIAL_NAMES.items())
    project = make_project(directory / "project", source, f"data.classes={{{renames}}}")
    with pytest.MonkeyPatch.context() as monkeypatch:
        write_report(run_stages_untracked(project, monkeypatch))
    return project


@pytest.fixture(scope="module")
def sixty_class_predictions():
    return make_prediction_set(*draw_single_label(np.random.default_rng(0), 3000, [1 / 60] * 60))


@pytest.fixture(scope="module")
def sixty_class_page(sixty_class_predictions):
    return render_predictions(sixty_class_predictions)


def render_predictions(predictions):
    """Return a report on `predictions` without a project, in which every image is 90x30."""
    decision_rule = predictions.decision_rule
    network = {"name": "net", "weights": 1, "pretrained": None}
    context = ReportContext(
        title="title",
        source_name="source",
        metadata=ModelMetadata(
            predictions.task.classes, InputSpec((32, 32)), decision_rule, 1, {}, network, {}
        ),
        model_bytes=1,
        diagnostics=Diagnostics(Scorecard.from_predictions(predictions), decision_rule),
        errors=find_worst_errors(predictions, ["wide.png"] * len(predictions)),
        read_image=lambda _: encode_image(make_photo(0, (90, 30))),
    )
    return render_report(context)[0]


def read_report(project):
    return artifacts.REPORT.get_path(project).read_text(encoding="utf-8")


def test_positive_class_rates_precede_accuracy(sixty_class_page):
    predictions = replace(
        make_prediction_set(*draw_single_label(np.random.default_rng(0), 500, [0.8, 0.1, 0.1])),
        decision_rule=DecisionRule(positive="c2", positive_threshold=0.1),
    )
    cards = re.findall(
        r"<div>(Recall|False alarms|Test accuracy).*?<b>(.*?)</b>", render_predictions(predictions)
    )
    metrics = predictions.compute_metrics()
    assert cards == [
        ("Recall", f"{metrics['positive_recall']:.1%}"),
        ("False alarms", f"{metrics['false_alarm_rate']:.1%}"),
        ("Test accuracy", f"{metrics['accuracy']:.1%}"),
    ]
    assert "<div>Recall" not in sixty_class_page


def test_truncated_confusion_matrix_keeps_row_totals(sixty_class_page, sixty_class_predictions):
    rows = re.findall(r'<tr><th><bdi title="c(\d+)">(.*)', sixty_class_page)
    assert len(rows) == 25
    for class_index, cells in rows:
        expected_total = sum(sixty_class_predictions.targets == int(class_index))
        assert sum(map(int, re.findall(r">(\d+)</td>", cells))) == expected_total


def test_summary_and_table_agree_on_weakest_class(sixty_class_page):
    summary = sixty_class_page.split("Weakest on test")[1]
    table = sixty_class_page.split("<th>Recall")[1]
    assert re.search(r"<bdi>\w+", summary)[0] == re.search(r"<bdi>\w+", table)[0]


def test_report_shows_accuracy_and_warnings(special_names_project):
    page = read_report(special_names_project)
    assert f"{read_metrics(special_names_project)['test']['accuracy']:.1%}" in page
    warnings = page.partition('<div class="warnings">')[2].partition("</div>")[0]
    assert "under 10 test images" in warnings
    finding = artifacts.AUDIT_SUMMARY.load(special_names_project, AuditSummary).findings["twins"]
    assert (
        escape(finding).replace("`convline review`", Markup("<code>convline review</code>"))
        in warnings
    )


def test_report_escapes_names_and_embeds_all_resources(special_names_project):
    page = read_report(special_names_project)
    assert "&lt;img src=x" in page
    assert "&lt;b&gt;copy.png" in page
    assert "<img src=x" not in page
    assert all(uri.startswith("data:") for uri in re.findall(r' (?:src|href)="([^"]*)"', page))


def test_report_without_images_has_only_charts(special_names_project):
    path = artifacts.REPORT_WITHOUT_IMAGES.get_path(special_names_project)
    assert set(re.findall(r"data:image/(\w+)", path.read_text(encoding="utf-8"))) == {"svg"}


def test_binary_report_has_roc_curve(project_copy, monkeypatch):
    apply_overrides(project_copy, "data.classes={red: null}")
    write_report(run_stages_untracked(project_copy, monkeypatch))
    assert 'alt="ROC curve"' in read_report(project_copy)


def test_possible_group_leakage_is_returned_as_warning(project_copy):
    summary = artifacts.AUDIT_SUMMARY.load(project_copy, AuditSummary)
    changes = {"groups": "9 sets were split.", "groups_may_leak": True, "findings": {}}
    artifacts.AUDIT_SUMMARY.save(project_copy, summary.model_copy(update=changes))
    _, warnings = write_report(project_copy)
    assert "9 sets were split." in warnings
    assert "The audit found no unreadable files or duplicates." in read_report(project_copy)


@pytest.mark.full
def test_report_fits_phone_viewport(special_names_project, browser):
    page = browser.new_page(viewport={"width": 360, "height": 700})
    page.goto(artifacts.REPORT.get_path(special_names_project).as_uri())
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert all(name in page.inner_text("body") for name in SPECIAL_NAMES.values())


@pytest.mark.full
def test_phone_layout_clips_no_cell_and_keeps_aspect_ratio(sixty_class_page, browser):
    page = browser.new_page(viewport={"width": 390, "height": 700})
    page.set_content(sixty_class_page)
    has_clipped_cell = """() => [...document.querySelectorAll('.matrix, .scroll')].some(frame => {
        const edge = frame.getBoundingClientRect().right;
        const cells = [...frame.querySelectorAll('td')].map(cell => cell.getBoundingClientRect());
        return cells.some(cell => cell.left < edge - 1 && cell.right > edge + 1);
    })"""
    assert not page.evaluate(has_clipped_cell)
    row_header = page.locator(".matrix tbody th").first
    box_before_scroll = row_header.bounding_box()
    page.evaluate("document.querySelector('.matrix').scrollLeft = 107")
    assert not page.evaluate(has_clipped_cell)
    assert row_header.bounding_box() == box_before_scroll
    image_box = page.locator(".gallery img").first.bounding_box()
    assert image_box["width"] / image_box["height"] == pytest.approx(3, abs=0.05)
