"""Time `convline predict` beside Ultralytics, as whole processes."""

import argparse
import shutil
import tempfile
from pathlib import Path

from measure import BENCHMARK_DIRECTORY, get_peer_python, measure_command, write_large_photos

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", type=Path)
parser.add_argument("data", type=Path, help="holds web-sized JPEG photos")
parser.add_argument("--large", type=int, default=100, help="the number of 12 MP photos")
arguments = parser.parse_args()

with tempfile.TemporaryDirectory() as temporary_directory:
    web, large = Path(temporary_directory, "web"), Path(temporary_directory, "large")
    photos = {web: sorted(arguments.data.rglob("*.jpg"))[:2000]}
    photos[large] = sorted(
        write_large_photos(
            arguments.data, Path(temporary_directory, "made"), arguments.large
        ).rglob("*.jpg")
    )
    for directory, paths in photos.items():
        directory.mkdir()
        for index, path in enumerate(paths):
            shutil.copy(path, directory / f"{index}.jpg")
    peer_command = (get_peer_python(), BENCHMARK_DIRECTORY / "peers/ultralytics_predict.py")
    measure_command(*peer_command, cwd=temporary_directory)

    cases = {
        "one 12 MP photo, cold": (large / "0.jpg", 1),
        "a directory of 12 MP photos": (large, len(photos[large])),
        "a directory of web-sized photos": (web, len(photos[web])),
    }
    for name, (path, count) in cases.items():
        convline_run, peer = (
            min(
                measure_command(*command, path, cwd=temporary_directory)
                for _ in range(3 if count == 1 else 1)
            )
            for command in (("convline", "predict", arguments.model.resolve()), peer_command)
        )
        figures = [
            f"{1000 * run.seconds / count:.1f} ms each, {run.megabytes:.0f} MB"
            for run in (convline_run, peer)
        ]
        print(
            f"{name} ({count}): {figures[0]}; Ultralytics {figures[1]}; "
            f"{peer.seconds / convline_run.seconds:.1f}x"
        )
