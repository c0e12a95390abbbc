"""Running a job on many inputs, into one output directory that can be resumed."""

import shutil
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor
from functools import partial
from pathlib import Path
from typing import Any

from histomode._batch.inputs import (
    list_manifest_entries,
    list_path_entries,
    list_paths,
    list_repeated_entries,
    read_config,
)
from histomode._batch.manifest import find_column
from histomode._batch.registry import get_job
from histomode._batch.tasks import Task, run_tasks, translate_executor_errors
from histomode._core.errors import InputError
from histomode._core.files import PathLike, resolve_path
from histomode._core.options import InputOptions, format_option_name
from histomode._core.processes import map_workers
from histomode._output.agreement import parse_manual_count
from histomode._output.entries import Entry
from histomode._output.job import Job, JobResult
from histomode._output.json_files import to_json_value
from histomode._output.ownership import make_staging_directory
from histomode._output.planning import Plan, plan_run
from histomode._output.record import Record
from histomode._output.result_directory import publish_result
from histomode._output.run_file import Run
from histomode._output.saving import start_run
from histomode._output.tables import Tables, write_tables
lazy from histomode._results.roi import require_known_exclusions


def run_batch(
    job: str,
    inputs: PathLike | Iterable[PathLike] = (),
    *,
    output: PathLike,
    manifest: PathLike | None = None,
    config: PathLike | None = None,
    name_pattern: str | None = None,
    manual_counts: str | None = None,
    report_columns: str | Iterable[str] = (),
    overwrite: bool = False,
    executor: Executor | None = None,
    progress: Callable[[float], None] | None = None,
    **options: Any,
) -> Tables:
    """Run a job on many images and write an output directory, as the command line does.

    An input that cannot be processed becomes a failed row, and the others finish. A rerun keeps the finished
    results and recomputes those whose input has changed.

    Parameters
    ----------
    job : {"vessels", "nuclei", "segment", "brain", "smooth"}
    inputs : path or paths
        Image files, or directories of them.
    output : path
        The output directory.
    manifest : path, optional
        In place of `inputs`, a CSV, TSV or Excel file with the columns ``image`` and ``patient``.
    config : path, optional
        An earlier run's ``run.json``. It supplies the options, and the inputs if there are no others.
    name_pattern : str, optional
        The fields of the file names, such as ``"{well}_s{site}_w{channel}.tif"``. Files that differ only in
        ``{channel}`` become one image, and the other fields become columns.
    manual_counts : str, optional
        The manifest's column of counts to compare with. By default ``manual_count``, if it exists.
    report_columns : str or iterable of str
        The manifest's columns that the report may show, as a list or separated by commas. By default none.
    overwrite : bool
        Recompute these inputs, and remove results that have other options. Edits are kept.
    executor : concurrent.futures.Executor, optional
        Runs one task per input or, for a single slide, one per tile. Its workers must see the same files.
        By default the work runs on this process's threads.
    progress : callable, optional
        Called with the completed fraction of the work, from 0 to 1.
    **options
        The keyword parameters of the job's function, such as `count_vessels`.

    Returns
    -------
    Tables
        Its attributes ``summary``, ``patients``, ``regions``, ``patient_regions`` and ``wells`` are the rows
        of those CSV files.
    """
    registered, paths, manifest = get_job(job), list_paths(inputs), resolve_path(manifest)
    earlier, earlier_directory = read_config(Path(config).expanduser(), job) if config else (None, None)
    job_options = registered.options_type.from_mapping((earlier.options if earlier else {}) | options)
    directory = list_paths(output)[0]
    request = Run(job=job, options=to_json_value(job_options), directory=str(directory), inputs=[])
    if name_pattern and not paths:
        raise InputError(f"{format_option_name('name_pattern')} applies to image files and directories only")
    if paths and not manifest:
        request.name_pattern = name_pattern or (earlier.name_pattern if earlier else None)
        request.inputs = list_path_entries(registered, paths, request.options, request.name_pattern)
    elif manifest and not paths:
        request.inputs = list_manifest_entries(registered, manifest, request.options)
        request.manifest = str(manifest)
    elif earlier and not manifest:
        request.inputs = list_repeated_entries(earlier, request.options)
        request.manifest, manual_counts = earlier.manifest, manual_counts or earlier.manual_counts
        request.name_pattern, report_columns = earlier.name_pattern, report_columns or earlier.report_columns
    else:
        raise InputError(f"pass either image files and directories, or {format_option_name('manifest')}")
    request.manual_counts = _find_manual_counts(request.inputs, manual_counts)
    request.report_columns = _find_report_columns(request.inputs, report_columns)
    input_paths = [path for entry in request.inputs for path in entry.paths]
    if overwrite and input_paths and not any(path.exists() for path in input_paths):
        raise InputError(f"{input_paths[0]}: does not exist, so nothing was overwritten")
    repeated_directory = None if paths or manifest else earlier_directory

    def make_plan() -> Plan:
        plan = plan_run(registered, request, "extend" if paths else "replace", overwrite)
        if lost := next((e for e in plan.requested if not e.path and e.name in plan.obsolete), None):
            raise InputError(
                f"{lost.image}: was saved from an array, so it cannot be recomputed with other options; "
                "choose another output directory"
            )
        if request.options.get("roi_exclude"):
            roi_paths = [entry.options.get("roi") for entry in plan.run.inputs]
            require_known_exclusions(request.options["roi_exclude"], roi_paths)
        if repeated_directory:
            for old, new in zip(request.inputs, plan.requested, strict=True):
                if not (directory / new.name).exists():
                    plan.edit_sources[new.name] = repeated_directory / old.name
        return plan

    with start_run(directory, make_plan) as plan, translate_executor_errors():
        if repeated_directory:
            _copy_saved_results(plan.edit_sources, directory)
        requested = {entry.name for entry in plan.requested}
        tasks = [
            Task(
                job=registered,
                options=job_options,
                output_directory=directory,
                entry=entry,
                overwrite=overwrite and entry.name in requested,
                keeps_saved_result=bool(repeated_directory) or entry.name not in requested,
            )
            for entry in plan.run.inputs
        ]
        run_tasks(tasks, executor, progress or (lambda fraction: None))
        _harmonise_results(registered, job_options, directory, plan.run.inputs)
        return write_tables(registered, directory, plan.run)


def _find_manual_counts(entries: Sequence[Entry], name: str | None) -> str | None:
    """Return the manifest's column of manual counts, after checking its cells."""
    column = find_column(entries, name, "manual_counts") if name else find_column(entries, "manual_count")
    for entry in entries if column else ():
        parse_manual_count(entry, column or "")
    return column


def _find_report_columns(entries: Sequence[Entry], names: str | Iterable[str]) -> list[str]:
    names = [name.strip() for name in names.split(",")] if isinstance(names, str) else names
    return [column for name in names if name and (column := find_column(entries, name, "report_columns"))]


def _copy_saved_results(sources: dict[str, Path], directory: Path) -> None:
    """Copy the results of a repeated run that `Result.save` wrote, since their arrays are not stored."""
    for name, source in sources.items():
        if (record := Record.find(source)) and record.fingerprint is None:
            shutil.copytree(source, directory / name, dirs_exist_ok=True)


def _harmonise_results(job: Job, options: InputOptions, directory: Path, entries: Sequence[Entry]) -> None:
    """Rewrite the results that must change once the values that a run shares are known."""
    if not job.shares_estimates(options):
        return
    finished = ((path := directory / entry.name, Record.read(path)) for entry in entries if not entry.error)
    # A result that `Result.save` wrote keeps the values that its caller saw.
    computed = {path: record for path, record in finished if record.fingerprint}
    directories, records = list(computed), list(computed.values())
    if not records:
        return
    updates = zip(directories, records, job.harmonise_results(records, options), strict=True)
    changed = [(one, record, update) for one, record, update in updates if update]
    stagings = map_workers(partial(_stage_update, job, directory), changed)
    for (result_directory, _, _), staging in zip(changed, stagings, strict=True):
        publish_result(staging, result_directory)


def _stage_update(job: Job, directory: Path, change: tuple[Path, Record, Callable[[Any], JobResult]]) -> Path:
    """Write an updated result to a staging directory in `directory`, and return that."""
    result_directory, record, update = change
    staging = make_staging_directory(directory)
    update(job.load(result_directory, record)).write(staging, record.fingerprint)
    return staging
