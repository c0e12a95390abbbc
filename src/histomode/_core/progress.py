"""Progress reports from long-running work to its caller."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

_listener: ContextVar[Callable[[float], None] | None] = ContextVar("listener", default=None)


@contextlib.contextmanager
def subscribe_to_progress(listener: Callable[[float], None]) -> Iterator[None]:
    """Return a context manager that reports the progress of the jobs that are called inside it.

    Parameters
    ----------
    listener : callable
        Called, on any thread, with the completed fraction from 0 to 1. Only files that are processed in tiles
        report progress. An exception that it raises stops the job and propagates to the caller.
    """
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def report_progress(fraction: float) -> None:
    """Report the completed fraction of the current input, from 0 to 1."""
    if listener := _listener.get():
        listener(fraction)
