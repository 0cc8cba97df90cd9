"""On a CUDA GPU: correctness of each kind of training, then speed beside two peers.

Exits with status 1 if a correctness case fails. The peers are a plain Lightning script and
airbench, from a checkout of github.com/KellerJordan/cifar10-airbench.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from gpu_correctness import check_correctness
from gpu_speed import compare_cifar10, compare_fine_tuning

PARTS = ("correctness", "fine-tune", "cifar10")

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("photos", type=Path, help="holds train/ and test/, with class directories")
parser.add_argument("multi_label", type=Path, help="a table with several labels for an image")
parser.add_argument("cifar10", type=Path, help="holds train/ and test/, with class directories")
parser.add_argument("airbench", type=Path, help="a checkout of airbench")
parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
parser.add_argument("--accelerator", choices=["gpu", "cpu"], default="gpu", help="cpu: a dry run")
parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="concurrent correctness runs")
arguments = parser.parse_args()

has_passed = True
with tempfile.TemporaryDirectory() as temporary_directory:
    directory = Path(temporary_directory)
    photos = arguments.photos.resolve()
    if "correctness" in arguments.parts:
        has_passed = check_correctness(
            directory,
            photos,
            arguments.multi_label,
            arguments.accelerator,
            arguments.jobs,
        )
    if "fine-tune" in arguments.parts:
        compare_fine_tuning(directory, photos, arguments.accelerator)
    if "cifar10" in arguments.parts:
        compare_cifar10(
            directory,
            arguments.cifar10.resolve(),
            arguments.airbench.resolve(),
            arguments.accelerator,
        )
sys.exit(0 if has_passed else 1)
