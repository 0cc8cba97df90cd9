"""Terminal output: log messages, progress reporting and text formatting."""

import logging
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_PROGRESS_LOG_INTERVAL_SECONDS = 10

_logger = logging.getLogger("convline")


def escape_control_characters(text: str) -> str:
    """Escape control characters except newline, so that a file name cannot drive the terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], text)


def print_line(text: str) -> None:
    """Write a command's result to stdout. The library calls `log_info` instead."""
    print(escape_control_characters(text), flush=True)


def log_info(text: str) -> None:
    """Log `text` at level INFO on the `convline` logger."""
    _logger.info(text)


class _ConsoleHandler(logging.Handler):
    """Looks `sys.stdout` up for each record, since notebooks and progress bars replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        print_line(record.getMessage())


def enable_console_logging() -> None:
    """Show log messages and progress on stdout. Until this is called, the library is silent."""
    _logger.handlers[:] = [_ConsoleHandler()]
    _logger.setLevel(logging.INFO)
    _logger.propagate = False


def pluralize(count: int, noun: str) -> str:
    """Return `count` followed by the matching form of `noun`, such as `1 class` or `2 classes`."""
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun}{'es' if noun.endswith('s') else 's'}"


@contextmanager
def track_progress(description: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances the progress by a number of items, out of `total`.

    Progress is shown as a bar on a terminal, and as periodic log messages otherwise.
    """
    if not (_logger.handlers and sys.stdout.isatty()):
        yield _create_progress_logger(description, total)
        return
    from rich.progress import Progress

    with Progress(*Progress.get_default_columns(), "left", transient=True) as progress:
        task_id = progress.add_task(description, total=total)
        yield lambda item_count: progress.advance(task_id, item_count)


def _create_progress_logger(description: str, total: int) -> Callable[[int], None]:
    """Return a function that counts completed items and periodically logs the remaining time."""
    start_time = last_log_time = time.monotonic()
    completed = 0

    def advance_progress(item_count: int) -> None:
        nonlocal completed, last_log_time
        completed += item_count
        now = time.monotonic()
        if now - last_log_time >= _PROGRESS_LOG_INTERVAL_SECONDS and 0 < completed < total:
            last_log_time = now
            remaining_seconds = round((now - start_time) * (total - completed) / completed)
            minutes, seconds = divmod(remaining_seconds, 60)
            log_info(f"{description}: {completed / total:.0%}, {minutes}:{seconds:02} left")

    return advance_progress
