"""A Dask cluster as a standard executor."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future
from typing import Any

lazy from distributed import Client

from histomode._core.errors import InputError

_CONNECT_TIMEOUT_S = 10
_POLL_INTERVAL_S = 1.0


@contextlib.contextmanager
def connect_to_scheduler(address: str, print_message: Callable[[str], None]) -> Iterator[Executor]:
    """Yield an executor on the scheduler at `address`, and call `print_message` whenever it has no workers.

    Dask reassigns the tasks of a worker that dies. If the scheduler dies, the futures raise BrokenExecutor.
    """
    try:
        client = Client(address, timeout=_CONNECT_TIMEOUT_S, set_as_default=False)
    except ImportError as error:
        raise InputError("--scheduler requires Dask; in the checkout, run: pip install '.[dask]'") from error
    except (OSError, ValueError) as error:
        raise InputError(f"no Dask scheduler answers at {address}; check the address that it printed") from error
    stop = threading.Event()
    threading.Thread(target=_watch_workers, args=(client, stop, print_message), daemon=True).start()
    disabled_level = logging.root.manager.disable
    logging.disable()  # Dask logs a traceback for each message that a dead scheduler does not receive.
    try:
        with client:
            try:
                yield _DaskExecutor(client)
            finally:
                stop.set()
    finally:
        logging.disable(disabled_level)


def _watch_workers(client: Any, stop: threading.Event, print_message: Callable[[str], None]) -> None:
    had_workers = True
    with contextlib.suppress(Exception):  # The futures report a lost scheduler.
        while not stop.is_set():
            has_workers = bool(client.nthreads())
            if had_workers and not has_workers:
                print_message("The Dask scheduler has no workers; waiting for one. Ctrl-C stops the run.")
            had_workers = has_workers
            stop.wait(_POLL_INTERVAL_S)


class _DaskExecutor(Executor):
    """Dask's own executor, with a lost scheduler reported as BrokenExecutor."""

    def __init__(self, client: Any) -> None:
        self._executor = client.get_executor(pure=False)

    def submit[Output](self, function: Callable[..., Output], /, *args: Any, **kwargs: Any) -> Future[Output]:
        try:
            return self._executor.submit(function, *args, **kwargs)
        except (CancelledError, OSError, RuntimeError) as error:
            raise BrokenExecutor from error
