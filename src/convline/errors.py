"""Errors that are shown to the user as one message, without a traceback."""

from collections.abc import Iterable

_MAX_NAME_LENGTH = 300  # in a message


class ConvlineError(Exception):
    """The base class of all errors that the user can resolve."""

    exit_code = 1


class UsageError(ConvlineError):
    """An argument or a setting is invalid. It is raised before any work starts."""

    exit_code = 2


class UnreadableImageError(ConvlineError):
    """An image cannot be decoded. The message gives the reason, and the caller adds the path."""


class ImageTooLargeError(UnreadableImageError):
    """An image exceeds the limit on bytes or pixels."""


def describe_root_cause(error: BaseException) -> str:
    """Return the type and first line of the exception at the end of `error`'s chain of causes."""
    while error.__cause__:
        error = error.__cause__
    return f"{type(error).__name__}: {str(error).strip().partition('\n')[0].rstrip('.')}"


def format_names(names: Iterable[object], max_count: int = 5) -> str:
    """Return the first `max_count` names in quotes, followed by the number of omitted ones."""
    quoted = [
        f"'{name[:_MAX_NAME_LENGTH]}...'" if len(name) > _MAX_NAME_LENGTH else f"'{name}'"
        for name in map(str, names)
    ]
    suffix = f" and {len(quoted) - max_count:,} more" if len(quoted) > max_count else ""
    return ", ".join(quoted[:max_count]) + suffix
