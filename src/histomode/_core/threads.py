"""The shared thread pool."""

import functools
import itertools
import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from contextvars import ContextVar, copy_context
from typing import Any

from histomode._core.options import require_number

_MAX_THREADS = 1024

_requested_thread_count: int | None = None
# The stop signals of the enclosing `map_threads` calls, so that an interrupt reaches nested work.
_stop_events: ContextVar[tuple[threading.Event, ...]] = ContextVar("stop_events", default=())


@functools.cache
def _get_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max(get_thread_count() - 1, 1), thread_name_prefix="histomode")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_get_pool.cache_clear)  # Threads do not survive a fork.


def set_thread_count(count: int | None) -> None:
    """Set how many threads histomode uses. Results never depend on it.

    Parameters
    ----------
    count : int or None
        None, the default, uses every core that this process may run on.
    """
    require_number("workers", count, min_value=1, max_value=_MAX_THREADS, integer=True)
    global _requested_thread_count
    _requested_thread_count = count
    _get_pool.cache_clear()


def get_thread_count() -> int:
    """Return the number of threads that a job may use."""
    if _requested_thread_count:
        return _requested_thread_count
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_threads[Item, Output](function: Callable[[Item], Output], items: Iterable[Item]) -> list[Output]:
    """Apply `function` to every item on all cores, and return the outputs in order.

    The calling thread takes items too. Calls may nest: an inner call uses only idle threads. The first
    exception, or Ctrl-C, cancels the items that have not started, including those of nested calls.
    """
    queue = list(items)
    outputs: list[Any] = [None] * len(queue)
    indices = itertools.count()
    stop = threading.Event()
    outer_stop_events = _stop_events.get()

    def process_queue() -> None:
        _stop_events.set((*outer_stop_events, stop))
        try:
            while not stop.is_set() and (index := next(indices)) < len(queue):
                if any(outer.is_set() for outer in outer_stop_events):
                    raise CancelledError
                outputs[index] = function(queue[index])
        except BaseException:
            stop.set()
            raise

    worker_count = min(get_thread_count(), len(queue)) - 1
    # A cancelled task stays queued while the pool is busy, and must not keep the items alive.
    references = [process_queue]
    futures = [_get_pool().submit(copy_context().run, lambda: references[0]()) for _ in range(worker_count)]
    errors: list[BaseException | None] = []
    try:
        copy_context().run(process_queue)
        # Waiting only for tasks that have started prevents nested calls from deadlocking.
        wait([future for future in futures if not future.cancel()])
    except BaseException as error:
        stop.set()
        errors.append(error)
    errors += [future.exception() for future in futures if not future.cancel()]
    references.clear()
    # A cancellation is caused by another exception, so that one is raised first.
    for raised in sorted(filter(None, errors), key=lambda error: isinstance(error, CancelledError)):
        raise raised
    return outputs


def split_range(length: int, min_length: int = 1, chunks_per_thread: int = 1) -> list[tuple[int, int]]:
    """Split ``range(length)`` into equal (start, stop) chunks of at least `min_length`, for `map_threads`."""
    chunk_count = max(1, min(get_thread_count() * chunks_per_thread, length // max(min_length, 1)))
    return list(itertools.pairwise(length * index // chunk_count for index in range(chunk_count + 1)))
