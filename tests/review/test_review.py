"""The review session, its HTTP server, and the page in a browser."""

import io
import json
import re
import shutil
import stat
import subprocess
import sys
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
import requests
from helpers import (
    COLOURS,
    apply_overrides,
    find_free_port,
    make_disc,
    make_project,
    read_output_table,
    run_stages,
    save_image,
    start_process,
)
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image

from convline.cli.servers import serve_review_page
from convline.errors import UsageError
from convline.project.paths import ProjectPaths
from convline.review.session import ReviewSession
from convline.storage.files import hash_file, read_csv, write_csv

LABELLING_QUEUE_COLUMNS = ("path", "suggested", "confidence", "unfamiliar")


def make_review_project(directory, classes, *overrides):
    """Return a prepared project with made-up queues, so that no model has to be trained.

    Every red image is a suspect, with green suggested. One has an exact duplicate in green. Of 50
    unlabelled images, all with red suggested, `new5.png` is out of distribution.
    """
    for class_index, name in enumerate(classes):
        colour = COLOURS.get(name, (3 * class_index, 0, 0))
        for index in range(14 if len(classes) < 10 else 4):
            image = make_disc(100 * class_index + index, colour)
            save_image(image, directory / f"images/{name}/{index}.png")
    save_image(make_disc(0, COLOURS["red"]), directory / "images/green/duplicate.bmp")
    unlabelled_names = ["=<b>.tif", *(f"new{index}.png" for index in range(49))]
    for seed, name in enumerate(unlabelled_names, 9000):
        save_image(make_disc(seed, COLOURS["red"]), directory / "pool" / name)
    overrides = (f"data.unlabelled={directory / 'pool'}", *overrides)
    project = make_project(directory / "project", directory / "images", *overrides)
    splits = read_output_table(run_stages(project, "prepare"), "splits.csv")
    write_csv(
        project.output_directory / "suspect_labels.csv",
        ("path", "label", "suggested", "score", "split"),
        [(r["path"], "red", "green", 0.9, r["split"]) for r in splits if r["label"] == "red"],
    )
    rows = [(name, "red", 0.6, str(name == "new5.png").lower()) for name in unlabelled_names]
    write_csv(project.output_directory / "to_label.csv", LABELLING_QUEUE_COLUMNS, rows)
    return project


@pytest.fixture(scope="module")
def template_project(tmp_path_factory):
    return make_review_project(tmp_path_factory.mktemp("review"), list(COLOURS))


@pytest.fixture
def project(template_project, tmp_path):
    return ProjectPaths.from_root(shutil.copytree(template_project.root, tmp_path / "project"))


@pytest.fixture
def near_duplicates_project(tmp_path):
    """Return a project in which two red images each differ from a green one by a single pixel."""
    for index in (3, 4):
        image = make_disc(index, COLOURS["red"])
        image.putpixel((3, 3), (0, 0, 0))
        save_image(image, tmp_path / f"images/green/near{index}.png")
    return make_review_project(tmp_path, list(COLOURS))


@contextmanager
def start_review_server(project, port=0):
    """Run `convline review` in `project`, and yield its URL without the final slash."""
    command = (sys.executable, "-m", "convline", "review", "--port", port)
    with start_process(*command, cwd=project.root, stdout=subprocess.PIPE, text=True) as server:
        yield re.search(r"(http://\S+)/", server.stdout.readline())[1]


def read_corrections(project):
    rows = read_csv(project.corrections) if project.corrections.exists() else ()
    return [(row["path"], row["label"], row["action"]) for row in rows]


def prepare_labels(project):
    """Run the prepare stage, and return the label of each image by path."""
    rows = read_output_table(run_stages(project, "prepare"), "splits.csv")
    return {row["path"]: row["label"] for row in rows}


def list_suspect_paths(project):
    return [item.files[0].path for item in ReviewSession(project).list_open_items()["suspects"]]


def list_near_duplicate_items(session):
    return [item for item in session.list_open_items()["conflicts"] if item.near_duplicate]


def test_suspects_exclude_test_images(project):
    rows = read_output_table(project, "suspect_labels.csv")
    paths = list_suspect_paths(project)
    assert paths == [row["path"] for row in rows if row["split"] != "test"]
    assert len(paths) < len(rows)


def test_decisions_apply_to_next_run(project):
    session = ReviewSession(project)
    suspects, (conflict,), unlabelled = session.list_open_items().values()
    items = [*suspects[:3], conflict, *unlabelled[:3]]
    labels = ["green", "red", None, "green", "red", "Violet", None]
    session.save_decisions({item.digest: label for item, label in zip(items, labels, strict=True)})
    assert set(items).isdisjoint(chain(*ReviewSession(project).list_open_items().values()))

    labels_by_path = prepare_labels(project)
    for item, label in zip(items, labels, strict=True):
        assert {labels_by_path.get(file.path) for file in item.files} == {label}
    assert ReviewSession(project).data.queues["conflicts"] == []


def test_relabelling_near_duplicate_closes_its_pair(near_duplicates_project):
    session = ReviewSession(near_duplicates_project)
    items = list_near_duplicate_items(session)
    expected_paths = {"red/3.png", "green/near3.png", "red/4.png", "green/near4.png"}
    assert {item.files[0].path for item in items} == expected_paths
    suspects = session.list_open_items()["suspects"]
    assert {item.digest for item in items}.isdisjoint(item.digest for item in suspects)

    relabelled, relabelled_partner, kept, kept_partner = items
    session.save_decisions(
        {relabelled.digest: str(relabelled.suggested), kept.digest: str(kept.label)}
    )
    assert list_near_duplicate_items(session) == [kept_partner]
    assert not session.save_decisions(
        {relabelled_partner.digest: str(relabelled_partner.suggested)}
    )
    session.save_decisions({kept_partner.digest: str(kept_partner.label)})

    labels_by_path = prepare_labels(near_duplicates_project)
    for file in (relabelled.files[0], relabelled.near_duplicate):
        assert labels_by_path[file.path] == str(relabelled.near_duplicate.label)
    assert labels_by_path[kept.files[0].path] != labels_by_path[kept.near_duplicate.path]
    assert list_near_duplicate_items(ReviewSession(near_duplicates_project)) == []


def test_concurrent_review_sessions_preserve_corrections(project):
    session, other_session = ReviewSession(project), ReviewSession(project)
    first, second, third = session.list_open_items()["unlabelled"][1:4]
    saved_rows = session.save_decisions({first.digest: "red"})
    assert len(other_session.save_decisions({first.digest: "blue", second.digest: "blue"})) == 1
    with project.corrections.open("a") as file:
        file.write("new2.png,green\n")
    assert third not in session.list_open_items()["unlabelled"]
    session.undo_decisions(saved_rows)
    expected_rows = [(second.files[0].path, "blue", ""), ("new2.png", "green", "")]
    assert read_corrections(project) == expected_rows
    assert first in other_session.list_open_items()["unlabelled"]


def test_review_requires_prepared_project(tmp_path, shapes_directory):
    with pytest.raises(UsageError, match="dvc repro"):
        ReviewSession(make_project(tmp_path, shapes_directory))


@pytest.fixture(scope="module")
def server_url(template_project):
    """Yield the URL of a server for `template_project`, to which no test saves a decision."""
    with start_review_server(template_project) as url:
        yield url
    assert read_corrections(template_project) == []


def get_unlabelled_digest(url):
    return requests.get(f"{url}/api/items?queue=unlabelled").json()["items"][0]["digest"]


def test_server_requires_token_and_sets_no_cookie(server_url):
    origin, _, token = server_url.rpartition("/")
    digest = get_unlabelled_digest(server_url)
    for prefix in ("", f"/{token[:-1]}", f"/{token}0", "/é", f"/api/{token}"):
        for path in ("/", "/page.js", "/api/items", f"/images/{digest}"):
            response = requests.get(f"{origin}{prefix}{path}")
            assert response.status_code == 403
            assert token not in f"{response.headers}{response.text}"
        assert requests.post(f"{origin}{prefix}/api/decide", json={digest: None}).status_code == 403
    page = requests.get(server_url, headers={"Sec-Fetch-Site": "cross-site"})
    assert (page.status_code, page.url) == (200, f"{server_url}/")
    assert page.headers["Referrer-Policy"] == "same-origin"
    assert not page.cookies


def test_browser_gets_token_through_private_file(project, monkeypatch, capsys):
    opened_files = []

    def open_browser(uri):
        path = Path(unquote(urlsplit(uri).path))
        opened_files.append((path, stat.S_IMODE(path.stat().st_mode), path.read_text()))

    monkeypatch.chdir(project.root)
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    monkeypatch.setattr("webbrowser.open", open_browser)
    monkeypatch.setattr("uvicorn.Server.run", lambda *_: None)
    for _ in range(2):
        serve_review_page(0, use_browser=True)
    tokens = re.findall(r"http://\S+/(\w+)/", capsys.readouterr().out)
    assert len(set(tokens)) == 2
    for token, (path, mode, content) in zip(tokens, opened_files, strict=True):
        assert token in content
        assert token not in str(path)
        assert (mode, path.exists()) == (0o600, False)


def test_server_rejects_other_files_other_origins_and_invalid_labels(server_url, template_project):
    digest = get_unlabelled_digest(server_url)
    image_url = f"{server_url}/images/{digest}"
    assert Image.open(io.BytesIO(requests.get(image_url).content)).size == (32, 26)  # a TIFF
    for name in (hash_file(template_project.params_file), "..%2Fparams.yaml", "red/1.png"):
        assert requests.get(f"{server_url}/images/{name}").status_code == 404
    assert requests.get(f"{server_url}/..%2Fsession.py").status_code == 404

    def post_label(label, headers=None):
        return requests.post(f"{server_url}/api/decide", json={digest: label}, headers=headers)

    for headers in ({"Host": "example.test"}, {"Origin": "null"}, {"Sec-Fetch-Site": "same-site"}):
        assert requests.get(image_url, headers=headers).status_code == 403
        assert requests.get(f"{server_url}/api/items", headers=headers).status_code == 403
        assert post_label("red", headers).status_code == 403
    assert not post_label("red", {"Content-Type": "text/plain"}).ok  # as a form would send it
    for label in ("", "a\nb", "\ud800", "x" * 201, 7):
        assert post_label(label).status_code in (409, 422)


def post_body(url, body):
    return requests.post(url, body, headers={"Content-Type": "application/json"})


def test_server_limits_body_size(server_url):
    body = b"[]".ljust(4_000_000)
    assert post_body(f"{server_url}/api/undo", body + b" ").status_code == 413
    assert post_body(f"{server_url}/api/undo", iter([body, b" "])).status_code == 413  # chunked
    assert post_body(f"{server_url}/api/decide", body).status_code == 422


JSON_TEXT = st.text(st.characters(exclude_categories=()))  # with lone surrogates
JSON_VALUES = st.recursive(
    st.none() | st.floats() | st.integers() | JSON_TEXT,
    lambda values: st.lists(values) | st.dictionaries(JSON_TEXT, values),
    max_leaves=5,
)


@given(JSON_VALUES.map(json.dumps).map(str.encode) | st.binary())
@example(b'{"a": NaN}')
@example(b'[{"path": -Infinity, "label": 1e999}]')
@example(b'{"\\ud800": 1}')
@example(b'{"%s": 1}' % (b"a" * 100_000))
@example(b"[" * 100_000)
@example(b"[" * 900 + b"]" * 900)
@example(b"9" * 10_000)
def test_server_answers_any_body_with_short_message(server_url, body):
    for endpoint in ("decide", "undo"):
        response = post_body(f"{server_url}/api/{endpoint}", body)
        assert response.status_code in (200, 400, 422)
        assert response.ok or 0 < len(response.json()["detail"].encode()) < 1000


def press_keys(page, *keys):
    """Press `keys`, wait until the page is idle, and return it."""
    for key in keys:
        page.keyboard.press(key)
    page.wait_for_selector("main[aria-busy=false]")
    return page


def open_page(browser, url):
    page = browser.new_page()
    page.goto(url)
    return press_keys(page)


def select_queue(page, title):
    page.click(f"nav >> text={title}")
    return press_keys(page)


@pytest.mark.full
def test_keyboard_shortcuts_save_and_undo_decisions(project, browser):
    paths = list_suspect_paths(project)
    with start_review_server(project) as url:
        page = open_page(browser, url)
        assert page.locator("aside h2").all_inner_texts() == ["red", "green"]
        press_keys(page, "a", "k", "d", "ArrowRight", "1", "a", "u")
        press_keys(page, "c", *"pink", "Enter")
        assert read_corrections(project) == [
            (paths[0], "green", ""),
            (paths[1], "red", "keep"),
            (paths[2], "", "drop"),
            (paths[4], "blue", ""),
            (paths[5], "pink", "new"),
        ]
        assert "pink" in page.inner_text("#shortcuts")

        assert select_queue(page, "Unlabelled").inner_text("#files") == "(unlabelled)/=<b>.tif"
        page.locator("#image").evaluate("image => image.decode()")
        press_keys(page, "g").locator(".tile").nth(2).click()
        press_keys(page, "a")
        # The grid has 40 tiles, of which one was unchecked and one is out of distribution.
        assert len(read_corrections(project)) == 5 + 38
        assert page.locator(".tile").count() == 10
        press_keys(page, "u")
        assert len(read_corrections(project)) == 5


@pytest.mark.full
def test_near_duplicate_is_shown_beside_image(near_duplicates_project, browser):
    item = list_near_duplicate_items(ReviewSession(near_duplicates_project))[0]
    with start_review_server(near_duplicates_project) as url:
        page = select_queue(open_page(browser, url), "Conflicts")
        near_duplicate = page.locator("#near-duplicate")
        assert near_duplicate.count() == 0  # the first conflict is an exact duplicate
        press_keys(page, "ArrowRight")
        assert item.near_duplicate.digest in near_duplicate.get_attribute("src")
        near_duplicate.evaluate("image => image.decode()")
        left, right = page.locator("#image").bounding_box(), near_duplicate.bounding_box()
        assert left["x"] + left["width"] <= right["x"]
        press_keys(page, "a")
    expected_row = (item.files[0].path, str(item.near_duplicate.label), "")
    assert read_corrections(near_duplicates_project) == [expected_row]


@pytest.mark.full
def test_decisions_survive_second_tab_and_server_restart(project, browser):
    port = find_free_port()
    with start_review_server(project, port) as url:
        context = browser.new_context()
        first_tab, second_tab = open_page(context, url), open_page(context, url)
        press_keys(first_tab, "d")
        assert "decided elsewhere" in press_keys(second_tab, "a").inner_text("#status")
        current_path = press_keys(second_tab, "a").inner_text("#files")
    assert "Not saved" in press_keys(second_tab, "a", "a").inner_text("#status")
    assert second_tab.inner_text("#files") == current_path
    with start_review_server(project, port) as new_url:
        assert "token" in press_keys(second_tab, "k").inner_text("#status")
        open_page(context, new_url)
        for tab in (first_tab, second_tab):
            tab.wait_for_url(f"{new_url}/")
        press_keys(second_tab, "k")
        press_keys(first_tab, "u")
    assert [action for _, _, action in read_corrections(project)] == ["", "keep"]


@pytest.mark.full
def test_multi_label_picker_handles_81_classes_on_phone(tmp_path, browser):
    classes = [*COLOURS, *(f"kind {index}" for index in range(78))]
    project = make_review_project(tmp_path, classes, "data.multi_label=true")
    with start_review_server(project) as url:
        page = select_queue(open_page(browser, url), "Unlabelled")
        page.set_viewport_size({"width": 360, "height": 700})
        press_keys(page, "c", *"kind 7", "ArrowDown", "Enter")
        assert page.inner_text("#suggested h2") == "red, kind 70"
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        press_keys(page, "a")
        press_keys(page, "c", *"red", "Enter")
        press_keys(page, "a", "1", "2", "a")
    assert [label for _, label, _ in read_corrections(project)] == ["kind 70;red", "", "kind 70"]


@pytest.mark.full
def test_page_shows_heic_and_16_bit_tiff(project, extract_real_data, browser, tmp_path):
    formats_directory = extract_real_data("formats")
    paths = [next(formats_directory.rglob(pattern)) for pattern in ("*.heic", "16_bit_noise.tif")]
    pool_directory = tmp_path / "pool"
    pool_directory.mkdir()
    for path in paths:
        shutil.copy(path, pool_directory)
    apply_overrides(project, f"data.unlabelled={pool_directory}")
    rows = [(path.name, "red", 0.5, False) for path in paths]
    write_csv(project.output_directory / "to_label.csv", LABELLING_QUEUE_COLUMNS, rows)
    with start_review_server(run_stages(project, "configure")) as url:
        page = select_queue(open_page(browser, url), "Unlabelled")
        for path in paths:
            assert page.inner_text("#files").endswith(path.name)
            page.locator("#image").evaluate("image => image.decode()")
            press_keys(page, "ArrowRight")
