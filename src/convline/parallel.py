"""Thread and process pools, sized to the cores that are available to this process."""

import math
import os
import signal
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

_QUOTA_FILES = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])  # cgroup v2, v1


def count_usable_cores(cgroup_directory: Path = Path("/sys/fs/cgroup")) -> int:
    """Return the number of cores that the affinity mask and the cgroup CPU quota allow.

    Libraries ignore the quota, and so start too many threads in a container.
    """
    has_affinity = hasattr(os, "sched_getaffinity")
    core_count = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    for file_names in _QUOTA_FILES:
        with suppress(OSError, ValueError):  # the file is missing, or the quota is "max"
            content = b" ".join((cgroup_directory / name).read_bytes() for name in file_names)
            quota, period = map(int, content.split())
            if quota > 0:
                return min(core_count, math.ceil(quota / period))
    return core_count


def map_with_prefetch[Item, Result](
    pool: Executor, function: Callable[[Item], Result], items: Iterable[Item], prefetch_count: int
) -> Iterator[Result]:
    """Yield `function(item)` in order, with at most `prefetch_count` items submitted in advance.

    Memory use is therefore constant. The `buffersize` of `pool.map` does the same, but Python 3.12
    lacks it.
    """
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > prefetch_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], threads: int | None = None
) -> Iterator[Result]:
    """Yield `function(item)` in order, computed in a thread pool (default: one thread per core)."""
    threads = threads or count_usable_cores()
    with ThreadPoolExecutor(threads) as pool:
        yield from map_with_prefetch(pool, function, items, prefetch_count=4 * threads)


def create_process_pool(
    worker_count: int, initializer: Callable[..., None] | None = None, *initargs: Any
) -> Executor:
    """Return a process pool whose workers exit with this process, even if it is killed.

    Each worker first calls `initializer(*initargs)`.
    """
    import multiprocessing
    from concurrent.futures import ProcessPoolExecutor

    # Forking is much faster than spawning, but is safe only while torch has started no threads.
    can_fork = sys.platform == "linux" and "torch" not in sys.modules
    context = multiprocessing.get_context("fork" if can_fork else "spawn")
    return ProcessPoolExecutor(worker_count, context, _initialize_worker, (initializer, initargs))


def _initialize_worker(initializer: Callable[..., None] | None, initargs: tuple[Any, ...]) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    warnings.simplefilter("ignore")  # such as Pillow's warnings about malformed metadata
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    if initializer:
        initializer(*initargs)


def _exit_with_parent() -> None:
    """Block until the parent process ends, and then terminate this one."""
    import multiprocessing

    parent = multiprocessing.parent_process()
    if parent:
        parent.join()
        os._exit(1)
