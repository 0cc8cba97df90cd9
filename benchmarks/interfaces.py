"""Time every stage, command and interface as a whole process, on a small and a large set."""

import argparse
import json
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import urlopen

from measure import ENVIRONMENT, Measurement, PeakMemory, measure_command
from PIL import Image

STAGES = ("configure", "prepare", "train", "evaluate", "export", "check", "suggest", "report")
PREDICTOR_SCRIPT = "import sys, convline; convline.Predictor(sys.argv[1]).predict(sys.argv[2])"


def write_mosaics(data, directory, indices):
    """Write web-sized photos, each made of four from one class, so that no two are copies."""
    classes = {}
    for path in sorted(data.rglob("*.jpg")):
        classes.setdefault(path.parent.name, []).append(path)
    tiles = {
        name: [Image.open(path).convert("RGB").resize((200, 150)) for path in paths[:400]]
        for name, paths in classes.items()
    }
    for index in indices:
        name, mosaic = [*tiles][index % len(tiles)], Image.new("RGB", (400, 300))
        for tile_index, tile in enumerate(random.Random(index).sample(tiles[name], 4)):
            mosaic.paste(tile, (200 * (tile_index % 2), 150 * (tile_index // 2)))
        (directory / name).mkdir(parents=True, exist_ok=True)
        mosaic.save(directory / name / f"{index}.jpg")


@contextmanager
def start_server(*command, cwd):
    """Yield the URL once the command has printed it, and a function that measures a lap."""
    start_time = time.perf_counter()
    options = {"cwd": cwd, "env": ENVIRONMENT, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **options) as server:
        peak = PeakMemory(server.pid)

        def measure_lap():
            nonlocal start_time
            seconds, start_time = time.perf_counter() - start_time, time.perf_counter()
            return Measurement(seconds, peak.sample() / 1e6, "")

        try:
            yield re.search(r"http://\S+", server.stdout.readline())[0], measure_lap
        finally:
            server.terminate()


def post_images(port, paths):
    connection = HTTPConnection("127.0.0.1", port)
    for path in paths:
        connection.request("POST", "/predict", path.read_bytes())
        assert "label" in json.loads(connection.getresponse().read())


def measure_interfaces(data, temporary_directory, count):
    images, project = temporary_directory / "images", temporary_directory / "project"
    write_mosaics(data, images, range(count))
    directory, model = min(images.iterdir()), "outputs/model.onnx"
    photos = sorted(directory.iterdir())

    def run_convline(*arguments):
        return measure_command("convline", *arguments, cwd=project)

    yield "--help", measure_command("convline", "--help")
    yield "init", measure_command("convline", "init", project, "--data", images)
    for stage in STAGES:
        yield f"stage {stage}", run_convline("stage", stage)
    measure_command("dvc", "commit", "--force", cwd=project)
    yield "dvc repro, nothing changed", measure_command("dvc", "repro", cwd=project)
    yield "summary", run_convline("summary")
    yield "explain", run_convline("explain", photos[0])
    yield "inspect", run_convline("inspect")
    yield "compare", run_convline("compare", model, model)
    yield "promote", run_convline("promote")
    with start_server("convline", "ui", "--no-browser", "--port", "5987", cwd=project) as (
        url,
        measure_lap,
    ):
        urlopen(url).read()
        yield "ui, until it responds", measure_lap()
    with start_server("convline", "review", "--no-browser", "--port", "0", cwd=project) as (
        url,
        measure_lap,
    ):
        urlopen(f"{url}api/items?queue=suspects").read()
        yield "review, until its first response", measure_lap()
    # Inside its project, evaluating the model would exclude its training images.
    detached_model = shutil.copy(project / model, temporary_directory)
    yield "predict, all images", measure_command("convline", "predict", detached_model, images)
    yield (
        "evaluate, all images",
        measure_command("convline", "evaluate", detached_model, images, cwd=temporary_directory),
    )
    yield "predict, one photo", run_convline("predict", model, photos[0])
    for name, path in (("one photo", photos[0]), ("one class", directory)):
        yield (
            f"Predictor, {name}",
            measure_command(sys.executable, "-c", PREDICTOR_SCRIPT, project / model, path),
        )
    with start_server("convline", "serve", "--port", "0", cwd=project) as (url, measure_lap):
        port = urlsplit(url).port
        post_images(port, photos[:1])
        yield "serve, until its first response", measure_lap()
        with ThreadPoolExecutor(8) as clients:
            list(clients.map(post_images, [port] * 8, [photos[start::8] for start in range(8)]))
        yield "HTTP, one class from 8 clients", measure_lap()
    write_mosaics(data, images, range(count, count + count // 100))
    yield (
        "dvc repro prepare, 1% more images",
        measure_command("dvc", "repro", "prepare", cwd=project),
    )


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="holds JPEG photos in class directories")
parser.add_argument("--images", type=int, nargs="+", default=[370, 37_000])
arguments = parser.parse_args()
for count in arguments.images:
    print(f"{count:,} images")
    with tempfile.TemporaryDirectory() as temporary_directory:
        for name, run in measure_interfaces(arguments.data, Path(temporary_directory), count):
            print(f"  {name:36}{run.seconds:8.2f} s{run.megabytes:7.0f} MB", flush=True)
