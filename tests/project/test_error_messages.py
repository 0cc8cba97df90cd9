"""The command line's messages for errors that convline does not raise itself."""

import os
from concurrent.futures.process import BrokenProcessPool

import pytest

from convline.cli import describe_error
from convline.parallel import create_process_pool


def test_dead_worker_is_not_reported_as_out_of_memory():
    with create_process_pool(1) as pool, pytest.raises(BrokenProcessPool) as raised:
        pool.submit(os._exit, 3).result()
    message = describe_error(raised.value)
    assert "worker process" in message
    assert "train.batch_size" not in message
    assert "train.batch_size" in describe_error(MemoryError())
