"""Time the prepare stage, audit included, beside one pass of torchvision's ImageFolder."""

import argparse
import os
import random
import sys
import tempfile
from pathlib import Path

from measure import (
    BENCHMARK_DIRECTORY,
    create_project,
    measure_command,
    read_project_json,
    write_large_photos,
)
from PIL import Image

TIMED_STAGE = """
import pathlib, time
from convline.project.paths import ProjectPaths
from convline.stages.prepare import run
started = time.perf_counter()
run(ProjectPaths.from_root(pathlib.Path.cwd()))
print(time.perf_counter() - started)
"""


def write_small_mosaics(data, directory, indices):
    """Write 32x32 JPEGs, each made of four images from one class, so that no two are copies."""
    tiles = {}
    for path in sorted(data.rglob("*.jpg")):
        tile = Image.open(path).convert("RGB").resize((16, 16))
        tiles.setdefault(path.parent.name, []).append(tile)
    for name in tiles:
        (directory / name).mkdir(parents=True, exist_ok=True)
    for index in indices:
        name, mosaic = [*tiles][index % len(tiles)], Image.new("RGB", (32, 32))
        for tile_index, tile in enumerate(random.Random(index).sample(tiles[name], 4)):
            mosaic.paste(tile, (16 * (tile_index % 2), 16 * (tile_index // 2)))
        mosaic.save(directory / name / f"{index}.jpg")
    return directory


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path)
parser.add_argument("--large", type=int, help="time this many 12 MP photos, made from the data")
parser.add_argument("--mosaics", type=int, help="time this many 32x32 mosaics of the data")
parser.add_argument("--no-peer", action="store_true")
arguments = parser.parse_args()

with tempfile.TemporaryDirectory() as temporary_directory:
    data = arguments.data.resolve()
    if arguments.large:
        data = write_large_photos(data, Path(temporary_directory, "large"), arguments.large)
    if arguments.mosaics:
        data = write_small_mosaics(
            data, Path(temporary_directory, "mosaics"), range(arguments.mosaics)
        )
    project = create_project(Path(temporary_directory, "project"), data)
    cold_run, warm_run = (
        measure_command("convline", "stage", "configure", cwd=project, count_mapped_files=False)
        for _ in range(2)
    )
    convline_run = measure_command(
        sys.executable, "-c", TIMED_STAGE, cwd=project, count_mapped_files=False
    )
    print(
        f"configure: {cold_run.seconds:.2f} s, then {warm_run.seconds:.2f} s, "
        f"{max(cold_run.megabytes, warm_run.megabytes):.0f} MB"
    )
    print(
        f"prepare: {convline_run.result:.2f} s + "
        f"{convline_run.seconds - convline_run.result:.2f} s start-up, "
        f"{convline_run.megabytes:.0f} MB"
    )

    size = read_project_json(project, "work/prepared/dataset.json")["rule"]["size"][0]
    directories = (
        [path for path in data.iterdir() if path.is_dir()] if (data / "train").exists() else [data]
    )
    for workers in () if arguments.no_peer else (0, os.cpu_count()):
        peer = measure_command(
            sys.executable,
            BENCHMARK_DIRECTORY / "peers/image_folder.py",
            workers,
            size,
            *directories,
        )
        seconds = peer.result["seconds"]
        print(
            f"ImageFolder, {workers} workers: {seconds:.2f} s + {peer.seconds - seconds:.2f} s "
            f"start-up; prepare is {seconds / convline_run.result:.1f}x as fast"
        )
