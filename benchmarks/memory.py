"""Run the pipeline under a memory limit that is smaller than its image cache. Linux only.

The limit is RLIMIT_DATA: all that a process allocates, but not files that it maps.
"""

import argparse
import tempfile
from pathlib import Path

from measure import create_project, measure_command, read_project_json

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path)
parser.add_argument("gigabytes", type=float)
parser.add_argument("overrides", nargs="*")
arguments = parser.parse_args()

with tempfile.TemporaryDirectory() as temporary_directory:
    project = create_project(
        Path(temporary_directory, "project"), arguments.data, *arguments.overrides
    )
    limit_option = f"--data={arguments.gigabytes * 1e9:.0f}"
    run = measure_command("prlimit", limit_option, "dvc", "repro", cwd=project)
    cache_bytes = sum(path.stat().st_size for path in project.glob(".convline/*/*/*"))
    accuracy = read_project_json(project, "outputs/metrics.json")["test"]["accuracy"]
print(f"{cache_bytes / 1e9:.1f} GB of images and features, {run.megabytes:.0f} MB resident at most")
print(f"{accuracy:.1%} in {run.seconds:.0f} s")
