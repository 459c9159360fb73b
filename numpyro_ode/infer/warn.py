"""Warnings that point at the caller's line, and that a fit keeps in its result."""

import contextlib
import warnings
from collections.abc import Iterator
from contextvars import ContextVar

_pending: ContextVar[list[str]] = ContextVar("pending warnings")


def warn(message: str) -> None:
    """Add a message to those that the running fit gives when it ends."""
    if message not in (messages := _pending.get([])):
        messages.append(message)


@contextlib.contextmanager
def collected_warnings() -> Iterator[list[str]]:
    """Hold warnings until the block ends, so that they print below the progress bar."""
    messages: list[str] = []
    token = _pending.set(messages)
    try:
        yield messages
    finally:
        _pending.reset(token)
        for message in messages:
            warnings.warn(message, stacklevel=4)  # Here, `contextlib`, the engine, its caller.
