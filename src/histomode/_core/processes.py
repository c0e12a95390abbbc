"""Worker processes on this machine, for work that the GIL would limit on threads."""

import contextlib
import itertools
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Self
lazy import multiprocessing
lazy from concurrent.futures import ProcessPoolExecutor

from histomode._core.threads import get_thread_count, map_threads, set_thread_count

_MIN_GAIN_S = 2.0  # Twice the time that a worker takes to import its libraries and load its kernels.
_MIN_MEMORY_PER_WORKER_BYTES = 1_000_000_000
_ASSUMED_MEMORY_BYTES = 8_000_000_000  # On Windows, where the standard library does not report it.
_CONTAINER_MEMORY_FILES = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_BUFFERED_TASKS_PER_WORKER = 4

_active_workers: ContextVar[AdaptiveWorkers | None] = ContextVar("active_workers", default=None)


def map_workers[Item, Output](
    function: Callable[[Item], Output], items: Iterable[Item], items_per_task: int = 1
) -> Iterator[Output]:
    """Yield ``function(item)`` for each item in order, with few outputs in memory at a time.

    The work runs on the processes of the enclosing `AdaptiveWorkers` if they have started, and otherwise on
    threads, so `function` and `items` must be picklable.
    """
    task_count = _BUFFERED_TASKS_PER_WORKER * get_thread_count()
    if (workers := _active_workers.get()) and workers.pool:
        yield from workers.pool.map(function, items, chunksize=items_per_task, buffersize=task_count)
    else:
        for batch in itertools.batched(items, task_count * items_per_task, strict=False):
            yield from map_threads(function, batch)


def make_process_pool(worker_count: int) -> ProcessPoolExecutor:
    """Return a pool of single-threaded processes that ignore Ctrl-C and exit with this process."""

    class ProcessPool(ProcessPoolExecutor):  # Local, so that multiprocessing is imported only on demand.
        def submit(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Future[Any]:
            with _block_interrupts():  # A submission may start a process, which inherits the signal mask.
                return super().submit(function, *arguments, **keywords)

    return ProcessPool(worker_count, multiprocessing.get_context("spawn"), _initialise_worker)


@contextlib.contextmanager
def _block_interrupts() -> Iterator[None]:
    """Defer SIGINT on this thread, on systems that have signal masks."""
    with contextlib.ExitStack() as stack:
        if hasattr(signal, "pthread_sigmask"):
            previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, previous_mask)
        yield


def _initialise_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    set_thread_count(1)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


class AdaptiveWorkers(Executor):
    """Runs tasks on the calling threads, and moves to worker processes once that would save time.

    The processes import the main module, so only a program that guards its entry point may use this class.
    """

    def __init__(self, min_gain_s: float = _MIN_GAIN_S) -> None:
        self._min_gain_s, self._lock = min_gain_s, threading.Lock()
        self.pool: ProcessPoolExecutor | None = None

    def __enter__(self) -> Self:
        self._token = _active_workers.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _active_workers.reset(self._token)
        self.shutdown()

    def make_caller[Output](self, task_count: int) -> Callable[[Callable[[], Output]], Output]:
        """Return a function for `map_threads`'s threads to call with each of `task_count` picklable tasks."""
        completions: list[tuple[float, float]] = []

        def call(task: Callable[[], Output]) -> Output:
            if self.pool:
                return self.pool.submit(task).result()
            output = task()
            with self._lock:
                completions.append((time.perf_counter(), time.process_time()))
                if not self.pool and estimate_gain_s(completions, task_count) > self._min_gain_s and _has_memory():
                    self.pool = make_process_pool(get_thread_count())
            return output

        return call

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        if self.pool:
            self.pool.kill_workers()  # They have no state, and a normal exit takes each a third of a second.


def estimate_gain_s(completions: Sequence[tuple[float, float]], task_count: int) -> float:
    """Return the seconds that the remaining tasks would save if no core were idle.

    `completions` has the wall time and the process's CPU time at the end of each finished task. Each
    thread's first task is ignored, since it imports and may compile.
    """
    thread_count = get_thread_count()
    if thread_count == 1 or len(completions) < 3 * thread_count:
        return 0
    (first_wall, first_cpu), (last_wall, last_cpu) = completions[thread_count - 1], completions[-1]
    idle_s = last_wall - first_wall - (last_cpu - first_cpu) / thread_count
    return idle_s / (len(completions) - thread_count) * (task_count - len(completions))


def _has_memory() -> bool:
    """Return whether the machine, and the container if there is one, has memory for one worker per thread."""
    has_sysconf = hasattr(os, "sysconf")
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if has_sysconf else _ASSUMED_MEMORY_BYTES]
    for path in _CONTAINER_MEMORY_FILES:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_bytes()))
    return min(limits) >= _MIN_MEMORY_PER_WORKER_BYTES * get_thread_count()
