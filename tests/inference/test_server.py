"""The HTTP server and its page."""

import asyncio
import io
import re
import select
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from urllib.parse import urlsplit

import pytest
import requests
from fastapi import HTTPException, Request
from helpers import COLOURS, encode_image, find_free_port, make_disc, start_process, wait_until
from PIL import ExifTags, Image

from convline import Predictor
from convline.inference.server import UploadLimiter, UploadLimits
from convline.project import artifacts

IMAGE_BYTES = encode_image(make_disc(3, COLOURS["green"]))


@pytest.fixture(scope="module")
def server_url(trained_project):
    """Yield the URL of a running `convline serve` with low limits."""
    port = find_free_port()
    url = f"http://127.0.0.1:{port}"
    limits = ("--max-upload-mb", 1, "--max-megapixels", 1, "--max-requests", 40)
    options = ("--port", port, "--min-confidence", 0.4)
    command = ("convline", "serve", artifacts.MODEL.get_path(trained_project), *options, *limits)
    with start_process(*command, ready_url=f"{url}/health", stdout=subprocess.DEVNULL):
        yield url


def post_predict(server_url, query="", **options):
    return requests.post(f"{server_url}/predict{query}", timeout=30, **options)


def test_server_flags_ood_image_and_applies_min_confidence(server_url):
    prediction = post_predict(server_url, data=encode_image(Image.new("RGB", (32, 26)))).json()
    assert (prediction["unsure"], prediction["unfamiliar"]) == (True, True)
    assert requests.get(f"{server_url}/model").json()["decision"]["unsure_below"] == 0.4


def test_body_and_form_uploads_match_predictor(server_url, trained_project):
    (expected,) = Predictor(artifacts.MODEL.get_path(trained_project)).predict(IMAGE_BYTES)
    for response in (
        post_predict(server_url, data=IMAGE_BYTES),
        post_predict(server_url, files={"file": IMAGE_BYTES}),
    ):
        assert response.json()["probabilities"] == pytest.approx(expected.probabilities, abs=1e-5)
        assert response.json()["unfamiliar"] is False
    assert len(post_predict(server_url, "?top_k=2", data=IMAGE_BYTES).json()["top"]) == 2
    assert requests.get(f"{server_url}/model").json()["classes"] == ["blue", "green", "red"]
    assert "/predict" in requests.get(f"{server_url}/openapi.json").json()["paths"]


@pytest.mark.parametrize(
    ("options", "status"),
    [
        ({"data": b"no image"}, 415),
        ({"data": b""}, 415),
        ({"data": IMAGE_BYTES[:200]}, 415),
        ({"data": bytes(1_100_000)}, 413),
        ({"data": iter([bytes(100_000)] * 11)}, 413),
        ({"data": encode_image(Image.new("L", (1100, 1000)))}, 413),
        ({"files": {"note": (None, "text")}}, 400),
        ({"files": {"a": IMAGE_BYTES, "b": IMAGE_BYTES}}, 400),
        ({"data": b"x", "headers": {"content-type": "multipart/form-data; boundary=b"}}, 400),
    ],
)
def test_invalid_upload_is_rejected(server_url, options, status):
    response = post_predict(server_url, **options)
    assert response.status_code == status
    assert response.json()["detail"]


def test_32_concurrent_clients_succeed(server_url):
    with ThreadPoolExecutor(32) as pool:
        assert set(
            pool.map(lambda _: post_predict(server_url, data=IMAGE_BYTES).status_code, range(320))
        ) == {200}


def begin_upload(stack, server_url, length):
    """Send only the headers of an upload of `length` bytes, and return the socket."""
    client = stack.enter_context(socket.create_connection(("127.0.0.1", urlsplit(server_url).port)))
    client.sendall(b"POST /predict HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % length)
    return client


def test_overload_returns_503_until_slow_upload_is_evicted(server_url):
    with ExitStack() as stack:
        clients = [begin_upload(stack, server_url, 9999) for _ in range(40)]
        wait_until(lambda: post_predict(server_url, data=IMAGE_BYTES).status_code == 503, 10)
        assert requests.get(f"{server_url}/health").ok

        def send_byte_and_predict():
            for client in clients:
                client.sendall(b"x")
            return post_predict(server_url, data=IMAGE_BYTES).ok

        wait_until(send_byte_and_predict, 15)
        (evicted_client, *_), _, _ = select.select(clients, [], [], 10)
        assert evicted_client.recv(12) == b"HTTP/1.1 408"


@pytest.mark.parametrize(("chunk_sizes", "is_accepted"), [([1] * 99, False), ([9000] * 30, True)])
def test_upload_below_minimum_rate_times_out(chunk_sizes, is_accepted):
    """Each chunk arrives well within `stall_seconds`, but the whole upload takes longer."""

    async def receive():
        await asyncio.sleep(0.02)
        return {
            "type": "http.request",
            "body": bytes(remaining_sizes.pop()),
            "more_body": bool(remaining_sizes),
        }

    async def receive_upload():
        request = Request({"type": "http", "headers": []}, receive)
        limiter = UploadLimiter(UploadLimits(10**6, 1, 1, stall_seconds=0.5))
        async with limiter.receive_file(request) as content:
            return len(content)

    remaining_sizes = list(chunk_sizes)
    with nullcontext() if is_accepted else pytest.raises(HTTPException, match="408"):
        assert asyncio.run(receive_upload()) == sum(chunk_sizes)


def test_preview_is_upright_and_keeps_aspect_ratio(server_url):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    tiff = encode_image(Image.new("RGB", (800, 400)), "TIFF", exif=exif)
    response = requests.post(f"{server_url}/preview", data=tiff)
    assert Image.open(io.BytesIO(response.content)).size == (160, 320)
    assert requests.post(f"{server_url}/preview", data=b"text").status_code == 415


def drop_files(page, files):
    transfer = page.evaluate_handle(
        "files => { const transfer = new DataTransfer(); for (const [name, bytes] of files)"
        "transfer.items.add(new File([new Uint8Array(bytes)], name)); return transfer }",
        [(name, list(content)) for name, content in files.items()],
    )
    page.dispatch_event("#drop", "drop", {"dataTransfer": transfer})


def wait_for_headlines(page):
    page.wait_for_function("!document.querySelector('[aria-busy=true]')")
    return [text.split(" (")[0] for text in page.locator("#predictions h2").all_inner_texts()]


@pytest.mark.full
def test_page_shows_result_for_every_dropped_file(server_url, browser):
    page = browser.new_page()
    requested_urls = []
    page.on("request", lambda request: requested_urls.append(request.url))
    page.goto(server_url)
    tiff = encode_image(make_disc(4, COLOURS["red"]), "TIFF")
    drop_files(page, {"<b>a.png": IMAGE_BYTES, "b.tif": tiff, "c.txt": b"text"})
    assert wait_for_headlines(page)[:2] == ["green", "red"]
    assert "not an image" in wait_for_headlines(page)[2]
    assert page.locator("#predictions .name").all_inner_texts() == ["<b>a.png", "b.tif", "c.txt"]
    page.wait_for_function("[...document.images].filter((img) => img.naturalWidth).length == 2")
    assert "POST /predict" in page.inner_text("#api")
    assert f"{server_url}/predict" in page.inner_text("#example")
    assert all(url.removeprefix("blob:").startswith(server_url) for url in requested_urls)


@pytest.mark.full
def test_page_never_shows_stale_prediction(server_url, browser):
    page = browser.new_page()
    page.goto(server_url)
    page.set_input_files(
        "#file", {"name": "old.png", "mimeType": "image/png", "buffer": IMAGE_BYTES}
    )
    assert wait_for_headlines(page) == ["green"]
    pending_routes = []
    page.route("**/predict*", lambda route: pending_routes.append(route))
    drop_files(page, {"new.png": IMAGE_BYTES})
    wait_until(lambda: page.inner_text("body") and pending_routes)
    assert not re.search(
        "green|old.png", page.inner_text("#predictions") + page.input_value("#file")
    )
    pending_routes[0].fulfill(status=502, content_type="text/html", body="<h1>Bad Gateway</h1>")
    assert "502" in wait_for_headlines(page)[0]
