"""Time `convline serve` beside the bare Predictor, then under 32 clients for a minute."""

import argparse
import itertools
import subprocess
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path

from measure import ENVIRONMENT, PeakMemory

from convline import Predictor

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", type=Path)
parser.add_argument("data", type=Path, help="holds JPEG photos")
arguments = parser.parse_args()
photos = [path.read_bytes() for path in sorted(arguments.data.rglob("*.jpg"))[:1000]]


def generate_load(port, clients, seconds):
    """Send requests from `clients` threads for `seconds`, and return the count of each status."""
    deadline = time.perf_counter() + seconds

    def run_client(_):
        connection, statuses = HTTPConnection("127.0.0.1", port, timeout=30), Counter()
        for photo in itertools.takewhile(
            lambda _: time.perf_counter() < deadline, itertools.cycle(photos)
        ):
            connection.request("POST", "/predict", photo)
            response = connection.getresponse()
            response.read()
            statuses[response.status] += 1
        return statuses

    with ThreadPoolExecutor(clients) as pool:
        return sum(pool.map(run_client, range(clients)), Counter())


predictor = Predictor(arguments.model)
start_time = time.perf_counter()
predictor_rate = len(predictor.predict(photos)) / (time.perf_counter() - start_time)

command = ["convline", "serve", arguments.model, "--port", "0"]
with subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.PIPE, text=True) as server:
    try:
        port = int(server.stdout.readline().split(" (")[-2].rpartition(":")[2])
        generate_load(port, 8, 1)
        rate = generate_load(port, 8, 10)[200] / 10
        print(
            f"Predictor {predictor_rate:.0f}/s; "
            f"HTTP with 8 clients {rate:.0f}/s, {rate / predictor_rate:.0%}"
        )
        for quarter in range(1, 5):
            statuses = dict(generate_load(port, 32, 15))
            megabytes = PeakMemory(server.pid).sample() / 1e6
            print(f"32 clients, {15 * quarter} s: {statuses}, {megabytes:.0f} MB")
    finally:
        server.terminate()
