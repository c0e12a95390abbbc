"""Updates of the tables after edits, in a worker process so that requests do not wait for them."""

import contextlib
import math
import threading
from concurrent.futures import BrokenExecutor
from pathlib import Path
from typing import Literal

from histomode._batch.registry import get_job
from histomode._core.errors import InputError
from histomode._core.processes import make_process_pool
from histomode._output.locking import DirectoryBusyError, lock_directory
from histomode._output.ownership import remove_temporary_files
from histomode._output.run_file import RUN_FILE, Run
from histomode._output.tables import write_tables

_MAX_IMMEDIATE_EXPORT_COUNT = 2000  # More objects take seconds to export, so that is deferred.
_EXPORT_DELAY_S = 5.0
_RETRY_INTERVAL_S = 2.0

State = Literal["current", "updating", "waiting", "failed"]


def update_tables(directory: Path, export_limit: float = math.inf) -> bool:
    """Write the tables, the report and the corrected exports. Return False if any export was deferred."""
    with lock_directory(directory, briefly=True):
        try:
            run = Run.read(directory / RUN_FILE)
            tables = write_tables(get_job(run.job), directory, run, export_limit)
        finally:
            remove_temporary_files(directory)
    return not any(row.get("edits") and row["count"] > export_limit for row in tables.summary)


class TableUpdater:
    """Updates the tables of an output directory on request, and on `close` if they are stale.

    Attributes
    ----------
    state : {"current", "updating", "waiting", "failed"}
        "waiting" means that a run has locked the directory. For "failed", `error` has the cause.
    """

    def __init__(self, directory: Path) -> None:
        self.state: State = "current"
        self.error = ""
        self._directory, self._pool = directory, make_process_pool(1)
        self._condition = threading.Condition()
        self._is_requested = self._is_stale = self._is_closing = False
        self._thread = threading.Thread(target=self._run_loop, name="histomode-tables", daemon=True)
        self._thread.start()

    def request_update(self) -> None:
        """Schedule an update, because an edit log has changed."""
        with self._condition:
            self._is_requested = self._is_stale = True
            if self.state == "current":
                self.state = "updating"
            self._condition.notify()

    def close(self) -> None:
        """Update stale tables, unless a run has locked the directory and will write them itself."""
        with self._condition:
            self._is_closing = True
            self._condition.notify()
        self._thread.join()
        self._pool.shutdown()
        if self._is_stale:
            with contextlib.suppress(DirectoryBusyError):
                update_tables(self._directory)

    def _run_loop(self) -> None:
        self._pool.submit(int)  # Starts the process, whose imports would delay the first update.
        while True:
            with self._condition:
                timeout_s = _EXPORT_DELAY_S if self.state == "current" else _RETRY_INTERVAL_S
                self._condition.wait_for(
                    lambda: self._is_requested or self._is_closing, timeout_s if self._is_stale else None
                )
                if self._is_closing:
                    return
                is_requested, self._is_requested = self._is_requested, False
            state, is_complete = self._run_update(_MAX_IMMEDIATE_EXPORT_COUNT if is_requested else math.inf)
            with self._condition:
                self.state = "updating" if self._is_requested and state == "current" else state
                self._is_stale = self._is_requested or not is_complete

    def _run_update(self, export_limit: float) -> tuple[State, bool]:
        try:
            return "current", self._pool.submit(update_tables, self._directory, export_limit).result()
        except DirectoryBusyError:
            return "waiting", False
        except BrokenExecutor:
            self._pool, self.error = make_process_pool(1), "the worker process was terminated"
        except OSError as error:
            self.error = f"{Path(error.filename2 or error.filename or '').name}: {error.strerror}"
        except Exception as error:  # The page must report every failure.
            self.error = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        return "failed", False
