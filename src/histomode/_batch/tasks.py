"""One task per input, on threads or on an executor."""

import contextlib
import operator
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, CancelledError, Executor, as_completed
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from histomode._core.arrays import raise_mmap_threshold
from histomode._core.errors import InputError
from histomode._core.image import Image
from histomode._core.options import PER_INPUT_OPTIONS, InputOptions, format_option_name
from histomode._core.processes import AdaptiveWorkers
from histomode._core.progress import subscribe_to_progress
from histomode._core.threads import map_threads
from histomode._io.discover import list_input_files
from histomode._output.entries import Entry
from histomode._output.fingerprint import compute_fingerprint
from histomode._output.job import Job
from histomode._output.json_files import to_json_value
from histomode._output.ownership import is_complete, make_staging_directory
from histomode._output.planning import get_effective_options
from histomode._output.record import Record
from histomode._output.result_directory import publish_result
lazy from histomode._results.sources import read_channel_files

_EXECUTOR_ERRORS = (BrokenExecutor, CancelledError)  # These are no fault of an input.


@dataclass(frozen=True, kw_only=True)
class Task:
    """The work for one input. It is sent to workers, so it has paths and no pixels."""

    job: Job
    options: InputOptions
    """The run's options, which the entry's override."""
    output_directory: Path
    entry: Entry
    overwrite: bool = False
    keeps_saved_result: bool = False
    """Whether a result that `Result.save` wrote is kept. Its call may have had arrays that are not stored."""

    @property
    def directory(self) -> Path:
        return self.output_directory / self.entry.name

    def measure_input_bytes(self) -> int:
        """Return the size of the input's files, or 0 if they cannot be read."""
        try:
            return sum(file.stat().st_size for path in self.entry.paths for file in _list_files_quickly(path))
        except OSError, InputError:
            return 0

    def compute_result(self, executor: Executor | None = None) -> Path | None:
        """Write the result to a staging directory and return it, or return None if the stored one is current."""
        entry = self.entry
        if entry.rejection:
            raise InputError(entry.rejection)
        cleared: dict[str, Any] = dict.fromkeys(vars(self.options).keys() & PER_INPUT_OPTIONS)
        options = replace(self.options, **cleared | entry.options)
        record = None if self.overwrite and entry.path else self._find_reusable_record(options)
        is_saved = record is not None and record.fingerprint is None and self.keeps_saved_result
        if not entry.path:
            if is_saved:
                return None
            raise InputError("it was saved from an array, so it cannot be computed again; save it again")
        # Computed before reading, so that the next run redoes a file that changes meanwhile.
        stored = entry.fingerprint if is_saved or record is None else record.fingerprint
        fingerprint = compute_fingerprint(entry.paths, vars(options), entry.fingerprint or stored)
        if record and stored and stored.sha256 == fingerprint.sha256:
            entry.fingerprint = fingerprint  # If only its times changed, the next run need not read it again.
            return None
        if is_saved:
            raise InputError("the file has changed since this result was saved; save it again")
        raise_mmap_threshold()
        source: Path | Image = (
            read_channel_files(entry.channel_paths, options) if entry.channel_paths else Path(entry.path)
        )
        result = self.job.compute(source, options, executor)
        staging = make_staging_directory(self.output_directory)
        result.write(staging, fingerprint)
        return staging

    def commit(self, get_staging: Callable[[], Path | None]) -> None:
        """Publish what `get_staging` returns, or record why it raised. Only the holder of the lock calls this."""
        try:
            if staging := get_staging():
                publish_result(staging, self.directory)
            if staging or self.entry.fingerprint is None:
                self.entry.fingerprint = Record.read(self.directory).fingerprint
            self.entry.error = None
        except _EXECUTOR_ERRORS:
            raise
        except Exception as error:  # Whatever one input raises, the others must finish.
            self.entry.error = re.sub(r"\s+", " ", _describe_error(error).removeprefix(f"{self.entry.path}: "))

    def _find_reusable_record(self, options: InputOptions) -> Record | None:
        """Return the stored record, if its files are complete and only a changed input could outdate it."""
        record, job = Record.find(self.directory), self.job
        if not record or record.job != job.name or not is_complete(self.directory, record.signatures):
            return None
        # Format 1 read regions by other rules, and a job may take metadata from the file's name.
        is_outdated = bool(record.options.get("roi")) and not record.roi_line
        is_renamed = record.path and Path(record.path).name != Path(self.entry.path or "").name
        old, new = (get_effective_options(job, one) for one in (record.options, to_json_value(options)))
        return record if old == new and not (is_outdated or is_renamed) else None


def run_tasks(tasks: Sequence[Task], executor: Executor | None, progress: Callable[[float], None]) -> None:
    """Run and commit `tasks`, and call `progress` with the completed fraction of their bytes."""
    sizes = [task.measure_input_bytes() + 1 for task in tasks]
    completed_sizes, lock = [0.0] * len(tasks), threading.Lock()
    completed_size, total_size = 0.0, sum(sizes)

    def report_progress(index: int, fraction: float) -> None:
        nonlocal completed_size
        with lock:
            increment = int(fraction * sizes[index]) - completed_sizes[index]
            completed_sizes[index] += increment
            completed_size += increment
            progress(completed_size / total_size)

    def run_locally(index: int, compute: Callable[[], Path | None]) -> None:
        with subscribe_to_progress(partial(report_progress, index)):
            tasks[index].commit(compute)
        report_progress(index, 1)

    futures = {}
    try:
        if executor is None or isinstance(executor, AdaptiveWorkers) or len(tasks) == 1:
            # Small inputs run side by side. A large one, or the only one, passes its tiles to the executor.
            limit = tasks[0].job.max_concurrent_input_bytes if len(tasks) > 1 else 0
            small = [index for index, size in enumerate(sizes) if size <= limit]
            call: Callable[..., Any] = (
                executor.make_caller(len(small)) if isinstance(executor, AdaptiveWorkers) else operator.call
            )
            map_threads(lambda index: run_locally(index, partial(call, tasks[index].compute_result)), small)
            for index in (index for index, size in enumerate(sizes) if size > limit):
                run_locally(index, partial(tasks[index].compute_result, executor))
        else:
            futures = {executor.submit(task.compute_result): index for index, task in enumerate(tasks)}
        for future in as_completed(futures):
            tasks[futures[future]].commit(future.result)
            report_progress(futures[future], 1)
    finally:
        for future in futures:
            future.cancel()


@contextlib.contextmanager
def translate_executor_errors() -> Iterator[None]:
    """Raise the failure of an executor as an `InputError`."""
    try:
        yield
    except _EXECUTOR_ERRORS as error:
        raise InputError(
            "the scheduler or executor stopped before the run was complete; the finished results are kept, "
            "so run the same command again to resume"
        ) from error


def _list_files_quickly(path: Path) -> list[Path]:
    """Parsing a TIFF header takes a millisecond of serial time, and only an OME-TIFF names other files."""
    is_single_tiff = path.suffix.lower() in (".tif", ".tiff") and ".ome" not in path.name.lower()
    return [path] if is_single_tiff else list_input_files(path)


def _describe_error(error: Exception) -> str:
    if isinstance(error, InputError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    if isinstance(error, MemoryError):
        return f"there is not enough memory; lower {format_option_name('workers')} or use a larger machine"
    return f"unexpected {type(error).__name__}: {error}"
