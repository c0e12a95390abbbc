"""Changing an output directory: starting a planned run, and adding a computed result."""

import contextlib
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from histomode._core.errors import InputError
from histomode._core.files import resolve_path
from histomode._output.identity import update_fingerprint
from histomode._output.job import Job, JobResult
from histomode._output.locking import LOCK_FILE, lock_directory
from histomode._output.ownership import open_staging_directory, publish_file, remove_owned_files, remove_temporary_files
from histomode._output.planning import Plan, make_entry, plan_run
from histomode._output.record import EDITS_FILE, Record
from histomode._output.result_directory import publish_result, remove_result
from histomode._output.run_file import TABLE_FILES, Run
from histomode._output.tables import write_tables


@contextlib.contextmanager
def start_run(directory: Path, make_plan: Callable[[], Plan]) -> Iterator[Plan]:
    """Lock `directory`, and carry out the preparations of the plan. If `make_plan` raises, nothing changes."""
    if not (directory / LOCK_FILE).exists():
        make_plan()  # A refused call must not leave a directory or a lock file behind.
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{directory}: cannot be an output directory ({error.strerror})") from error
    with lock_directory(directory):
        plan = make_plan()
        run = plan.run
        remove_temporary_files(directory)
        # Tables that outlived an interrupted run would be mistaken for its result.
        remove_owned_files(directory, {name: run.files[name] for name in run.files.keys() & TABLE_FILES})
        for name in plan.obsolete:
            remove_result(directory / name)
        run.files = {name: signature for name, signature in run.files.items() if (directory / name).exists()}
        run.write(directory)
        try:
            for name, source in plan.edit_sources.items():
                _copy_edits(source, directory / name)
            yield plan
        except BaseException:
            run.write(directory)
            raise
        finally:
            remove_temporary_files(directory)


def save_result(
    job: Job, result: JobResult, directory: Path, name: str | None, overwrite: bool, source: Path | None
) -> Path:
    """Add `result` to the output `directory`, with the edits of the result directory `source` if any."""
    record, directory = result.record, resolve_path(directory) or directory
    entry = make_entry(record, name)
    if entry.fingerprint is None:
        update_fingerprint(entry)
    request = Run(job=record.job, options=record.options, directory=str(directory), inputs=[entry])
    edits = source and _read_edits(source)

    def make_plan() -> Plan:
        plan = plan_run(job, request, "save", overwrite)
        target = directory / plan.requested[0].name
        old = Record.find(target)
        has_other_result = old and (old.summary, old.details) != (record.summary, record.details)
        has_other_edits = edits and _read_edits(target) not in (None, edits)
        if (has_other_result or has_other_edits) and not overwrite:
            raise InputError(f"{target}: holds another result; pass another name= or overwrite=True")
        if source and edits:
            plan.edit_sources[target.name] = source
        return plan

    with start_run(directory, make_plan) as plan:
        target = directory / plan.requested[0].name
        try:
            with open_staging_directory(directory) as staging:
                result.write(staging, record.fingerprint)
                publish_result(staging, target)
        finally:
            write_tables(job, directory, plan.run)
    return target


def _read_edits(directory: Path) -> bytes | None:
    path = directory / EDITS_FILE
    return path.read_bytes() if path.exists() else None


def _copy_edits(source: Path, target: Path) -> None:
    if _read_edits(source) not in (None, _read_edits(target)):
        with open_staging_directory(target.parent) as staging:
            publish_file(Path(shutil.copy(source / EDITS_FILE, staging)), target / EDITS_FILE, None)
