"""Time training from scratch, beside this machine's rate for a plain 3x3 convolution."""

import argparse
import tempfile
import time
from pathlib import Path

import torch
from measure import create_project, measure_command, read_project_json

# airbench, moved to the CPU in float32 for 2 epochs: 86.0% on CIFAR-10 in this time, at this rate.
AIRBENCH_SECONDS, AT_GFLOPS = 686, 181


@torch.no_grad()
def measure_convolution_gflops():
    maps = torch.randn(32, 128, 28, 28).to(memory_format=torch.channels_last)
    layer = torch.nn.Conv2d(128, 128, 3, padding=1).to(memory_format=torch.channels_last)
    times = []
    for _ in range(30):
        start_time = time.perf_counter()
        layer(maps)
        times.append(time.perf_counter() - start_time)
    return 2 * maps.numel() * 128 * 9 / sorted(times)[15] / 1e9


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path)
parser.add_argument("overrides", nargs="*", default=["model=fastnet"])
arguments = parser.parse_args()

rate = measure_convolution_gflops()
with tempfile.TemporaryDirectory() as temporary_directory:
    project = create_project(
        Path(temporary_directory, "project"), arguments.data, *arguments.overrides
    )
    measure_command("dvc", "repro", "prepare", cwd=project)
    train = measure_command("dvc", "repro", "train", cwd=project)
    measure_command("dvc", "repro", "check", cwd=project)
    multiply_adds = int(
        measure_command("convline", "summary", cwd=project).output.split()[-1].replace(",", "")
    )
    images = (project / "outputs/splits.csv").read_text().count(",train\n")
    epochs = read_project_json(project, "work/trained/training.json")["chosen"]["epochs"]
    scores = read_project_json(project, "outputs/metrics.json")

# Two operations for each multiply-add of the forward pass, and twice that for the backward pass.
achieved = 6 * multiply_adds * images * epochs / train.seconds / 1e9
print(f"validation {scores['val']['accuracy']:.1%}, test {scores['test']['accuracy']:.1%}")
print(f"train stage: {epochs} epochs, {train.seconds:.0f} s, {train.megabytes:.0f} MB")
print(f"{achieved:.0f} GFLOP/s, {achieved / rate:.0%} of this machine's {rate:.0f}")
print(f"airbench on CIFAR-10, scaled to this machine: {AIRBENCH_SECONDS * AT_GFLOPS / rate:.0f} s")
