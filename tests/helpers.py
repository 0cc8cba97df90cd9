import csv
import importlib
import io
import os
import re
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
from PIL import Image, ImageDraw

from convline.config.overrides import parse_overrides, write_overrides
from convline.project.paths import ProjectPaths
from convline.storage.files import read_json

REPOSITORY_ROOT = Path(__file__).parents[1]
FIXTURES = REPOSITORY_ROOT / "tests/fixtures"
STAGES = ("configure", "prepare", "train", "evaluate", "export", "check", "suggest", "report")
QUICK_OVERRIDES = ("model=fastnet", "model.width=0.25", "train.epochs=3")
COLOURS = {"red": (220, 50, 40), "green": (40, 200, 60), "blue": (50, 70, 230)}


def make_photo(seed, size=(96, 72)):
    """Return an image with detail at every scale, as in a photograph."""
    rng = np.random.default_rng(seed)
    layers = [
        Image.fromarray(rng.integers(0, 256, (side, side, 3), np.uint8)).resize(size, 3)
        for side in (3, 6, 12, 24)
    ]
    blended = np.average(layers, axis=0, weights=[4, 3, 2, 1.5])
    return Image.fromarray(((blended - 128) * 1.6 + 128).clip(0, 255).astype(np.uint8))


def make_disc(seed, colour, size=(32, 26)):
    image = make_photo(seed, size)
    x, y = np.random.default_rng(seed).uniform(0.25, 0.75, 2) * size
    ImageDraw.Draw(image).circle((x, y), min(size) / 4, colour)
    return image


def encode_image(image, image_format="PNG", **options):
    file = io.BytesIO()
    image.save(file, image_format, **options)
    return file.getvalue()


def save_image(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return path


def write_shapes(directory, count_per_class=60, first_seed=0):
    for class_index, (name, colour) in enumerate(COLOURS.items()):
        for index in range(count_per_class):
            image = make_disc(first_seed + 1000 * class_index + index, colour)
            save_image(image, directory / name / f"{name[0]}{index}.png")
    return directory


def write_spots(directory, count, size=(32, 26), mislabelled=()):
    """Write images with a blue spot, a red one, both or neither, and return their label table."""
    rows, (width, height) = ["path,blue,red"], size
    for index, (blue, red) in enumerate(
        (np.random.default_rng(0).random((count, 2)) < 0.5).tolist()
    ):
        image = make_photo(index, size)
        for name, centre_x, is_present in (("blue", 9, blue), ("red", width - 9, red)):
            if is_present:
                ImageDraw.Draw(image).circle((centre_x, height // 2), 7, COLOURS[name])
        save_image(image, directory / f"{index}.png")
        rows.append(f"{index}.png,{blue:d},{red != (index in mislabelled):d}")
    (directory / "labels.csv").write_text("\n".join(rows))
    return directory / "labels.csv"


def write_photos(directory, paths):
    for seed, path in enumerate(paths):
        save_image(make_photo(seed, (40, 30)), directory / path)
    return directory


def make_project(root, source, *overrides, base_overrides=QUICK_OVERRIDES):
    """Return a project whose stages can run in-process, without git or DVC."""
    shutil.copytree(REPOSITORY_ROOT / "conf", root / "conf")
    shutil.copy(REPOSITORY_ROOT / "dvc.yaml", root)
    project = ProjectPaths.from_root(root)
    source_overrides = ["data=folder", f"data.source={source}"] if source else []
    apply_overrides(project, *source_overrides, *base_overrides, *overrides)
    return project


def copy_package(site):
    """Copy the package into `site`, as an installation that a test may edit."""
    ignore = shutil.ignore_patterns("__pycache__")
    package = shutil.copytree(REPOSITORY_ROOT / "src/convline", site / "convline", ignore=ignore)
    shutil.copytree(REPOSITORY_ROOT / "conf", package / "template/conf")
    return package


def apply_overrides(project, *overrides):
    write_overrides(project.conf_directory, parse_overrides(list(overrides)))


def run_stages(project, last_stage="report", skip=()):
    for stage in STAGES[: STAGES.index(last_stage) + 1]:
        if stage not in skip:
            importlib.import_module(f"convline.stages.{stage}").run(project)
    return project


def run_stages_untracked(project, monkeypatch, last_stage="check"):
    """Run the stages without live tracking, which saves starting MLflow."""
    from contextlib import nullcontext

    monkeypatch.setattr("convline.stages.train.stream_run", lambda *_: nullcontext(len))
    return run_stages(project, last_stage)


def read_output_table(project, name):
    with (project.output_directory / name).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def read_metrics(project):
    return read_json(project.output_directory / "metrics.json")


def run_command(*command, cwd=None, expected_status=0, **environment):
    result = subprocess.run(
        [str(argument) for argument in command],
        cwd=cwd,
        env=os.environ | {name: str(value) for name, value in environment.items()},
        capture_output=True,
        encoding="utf-8",
        stdin=subprocess.DEVNULL,
    )
    assert "Traceback" not in result.stderr, result.stderr
    assert result.returncode == expected_status or (
        expected_status is None and result.returncode
    ), result.stdout + result.stderr
    return result


def parse_executed_stages(result):
    return re.findall(r"^> convline stage (\w+)", result.stdout, re.MULTILINE)


def search_mlflow_runs(project):
    from convline.lineage.mlflow_sync import get_store
    from convline.tracking.client import connect_client, get_experiment_id

    store = get_store(project)
    with connect_client(store) as client:
        return client, client.search_runs([get_experiment_id(client, store)])


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        with suppress(OSError):
            if result := condition():
                return result
        time.sleep(0.05)
    raise TimeoutError


@contextmanager
def start_process(*command, ready_url=None, **options):
    """Yield a running process, and kill it and its descendants on exit."""
    process = subprocess.Popen([str(argument) for argument in command], **options)
    try:
        if ready_url:
            wait_until(
                lambda: process.poll() is not None or urllib.request.urlopen(ready_url, timeout=2)
            )
            assert process.poll() is None
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            for member in [process, *psutil.Process(process.pid).children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
        process.wait()
