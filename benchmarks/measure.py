"""Shared code of the benchmarks: timing a whole process, and finding the peers."""

import json
import os
import re
import subprocess
import sysconfig
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

BENCHMARK_DIRECTORY = Path(__file__).parent
ENVIRONMENT = os.environ | {
    "PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"],
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "YOLO_OFFLINE": "true",
    "YOLO_AUTOINSTALL": "false",
    "YOLO_CONFIG_DIR": tempfile.gettempdir(),
}


class Measurement(NamedTuple):
    seconds: float
    megabytes: float  # the peak of the process and its children together
    output: str

    @property
    def result(self):
        """Return the JSON value on the last line of the output."""
        return json.loads(self.output.splitlines()[-1])


def measure_command(*command, cwd=None, count_mapped_files=True):
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as output:
        start_time = time.perf_counter()
        arguments = [str(argument) for argument in command]
        process = subprocess.Popen(
            arguments, cwd=cwd, env=ENVIRONMENT, stdout=output, stderr=output
        )
        peak, is_finished = PeakMemory(process.pid, count_mapped_files), threading.Event()

        def sample_memory():
            # Often at first, so that a short command's peak is seen too.
            while not is_finished.wait(min(0.25, 0.005 + (time.perf_counter() - start_time) / 20)):
                peak.sample()

        threading.Thread(target=sample_memory).start()
        try:
            status = process.wait()
        finally:
            is_finished.set()
        seconds = time.perf_counter() - start_time
        output.seek(0)
        text = output.read()
    if status:
        raise SystemExit(f"{' '.join(arguments)} failed:\n{text[-3000:]}")
    return Measurement(seconds, peak.bytes / 1e6, text)


class PeakMemory:
    """The peak memory of a process and its children, with shared pages counted once. Linux only."""

    def __init__(self, pid, count_mapped_files=True):
        self.pid, self.count_mapped_files = pid, count_mapped_files
        self.bytes = self._resident = 0

    def sample(self):
        with suppress(psutil.Error, OSError, TypeError):  # a process has just ended
            processes = [
                psutil.Process(self.pid),
                *psutil.Process(self.pid).children(recursive=True),
            ]
            usages = [member.memory_info() for member in processes]
            private_bytes = [usage.rss - usage.shared for usage in usages]
            mapped = self.count_mapped_files * max(usage.shared for usage in usages)
            # Apportioning forked pages takes milliseconds, so it is done only near a new peak.
            if (
                sum(private_bytes) + mapped > 1.01 * self.bytes
                and abs(sum(private_bytes) - self._resident) > 2e6
            ):
                self._resident = sum(private_bytes)
                private_bytes = (
                    private_bytes
                    if len(processes) == 1
                    else map(_read_proportional_bytes, processes)
                )
                self.bytes = max(self.bytes, sum(private_bytes) + mapped)
        return self.bytes


def _read_proportional_bytes(process):
    rollup = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
    return 1024 * int(re.search(r"Pss_Anon: +(\d+)", rollup)[1])


def get_peer_python(environment_name=""):
    python = Path(
        os.environ.get("CONVLINE_PEERS", BENCHMARK_DIRECTORY / ".peers"),
        environment_name,
        "bin",
        "python",
    )
    if not python.exists():
        raise SystemExit("Install the peers first: make peers")
    return python


def create_project(directory, data, *overrides):
    measure_command("convline", "init", directory, "--data", Path(data).resolve(), *overrides)
    return Path(directory)


def read_project_json(project, name):
    return json.loads((project / name).read_text())


def write_large_photos(data, directory, count):
    """Write `count` 12 MP JPEGs with sensor noise, by enlarging photos from `data`."""
    import numpy as np
    from PIL import Image, ImageChops

    grain = np.random.default_rng(0).normal(128, 3, (3000, 4000, 1)).repeat(3, axis=2)
    grain = Image.fromarray(grain.astype(np.uint8))
    photos = sorted(Path(data).rglob("*.jpg"))
    for index, path in enumerate(photos[:: len(photos) // count][:count]):
        target = directory / "ab"[index % 2] / f"{index}.jpg"
        target.parent.mkdir(parents=True, exist_ok=True)
        enlarged = Image.open(path).convert("RGB").resize((4000, 3000), Image.Resampling.BILINEAR)
        ImageChops.add(enlarged, grain, offset=-128).save(target, quality=90)
    return directory
