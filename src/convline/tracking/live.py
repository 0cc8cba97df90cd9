"""Live logging of training curves from a subprocess, so that no store can slow or stop training.

The subprocess reads lines of JSON: the run's description, then lists of epochs, then its status.
"""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from queue import SimpleQueue
from threading import Thread
from typing import Any

from pydantic import TypeAdapter

from convline.tracking.store import TrackingStore

_FLUSH_TIMEOUT_SECONDS = 20


@contextmanager
def stream_run(
    store: TrackingStore, training_fingerprint: str, params: dict[str, Any]
) -> Iterator[Callable[[list[Any]], None]]:
    """Yield a function that logs the history so far. The final sync adds any missing epochs."""
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # so that it survives, and records, a kill of the process group
    )
    messages: SimpleQueue[Any] = SimpleQueue()
    sent_count = 0

    def forward_messages() -> None:
        assert process.stdin
        with suppress(OSError), process.stdin as pipe:
            for message in iter(messages.get, None):
                pipe.write(json.dumps(message, default=str).encode() + b"\n")
                pipe.flush()

    def send_history(history: list[Any]) -> None:
        nonlocal sent_count
        messages.put([dict(epoch) for epoch in history[sent_count:]])
        sent_count = len(history)

    Thread(target=forward_messages, daemon=True).start()
    messages.put([asdict(store), training_fingerprint, params])
    status = "KILLED"
    try:
        yield send_history
        status = "SCHEDULED"  # until the final sync logs the scores
    except Exception:
        status = "FAILED"
        raise
    finally:
        messages.put(status)
        messages.put(None)
        try:
            process.wait(_FLUSH_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()


def _log_messages_from_stdin() -> None:
    from convline.tracking.client import connect_client, get_experiment_id
    from convline.tracking.runs import log_history, open_run

    store_fields, training_fingerprint, params = json.loads(sys.stdin.readline())
    store = TypeAdapter(TrackingStore).validate_python(store_fields)
    with connect_client(store) as client:
        experiment_id = get_experiment_id(client, store)
        name = os.environ.get("DVC_EXP_NAME")
        run = open_run(client, experiment_id, training_fingerprint, params, name)
        status = "KILLED"  # unless the training process sends another before the pipe closes
        try:
            for message in map(json.loads, sys.stdin):
                if isinstance(message, str):
                    status = message
                else:
                    log_history(client, run.info.run_id, message)
        finally:
            client.set_terminated(run.info.run_id, status)


if __name__ == "__main__":
    _log_messages_from_stdin()
    os._exit(0)  # training waits for this exit, and unloading MLflow would take 1 to 2 seconds
