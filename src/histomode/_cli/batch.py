"""The commands that run a job into an output directory."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from cyclopts import Group, Parameter

from histomode._cli.terminal import print_error, print_message, print_result, show_progress
from histomode._core.options import InputOptions
from histomode._output.job import Job
lazy from histomode._batch.cluster import connect_to_scheduler
lazy from histomode._batch.run import run_batch
lazy from histomode._compiler.jit import notify_on_compile
lazy from histomode._core.processes import AdaptiveWorkers
lazy from histomode._core.threads import set_thread_count
lazy from histomode._output.tables import Tables

_Inputs = Annotated[list[Path] | None, Parameter(name="INPUT", help="Image files, or directories of them.")]
_JOB_OPTIONS = Parameter(name="*", group=Group("Options", sort_key=2), consume_multiple=True)


@Parameter(name="*", group=Group("Run", sort_key=1), negative_bool=())
@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """Where the inputs and outputs are, and how the work is distributed."""

    output: Annotated[Path, Parameter(alias="-o")]
    """The output directory. Running into it again keeps the finished results."""
    manifest: Path | None = None
    """In place of inputs, a CSV, TSV or Excel file with the columns image and patient."""
    name_pattern: str | None = None
    """The fields of the file names, such as `{well}_s{site}_w{channel}.tif`. Files that differ only in
    `{channel}` become one image, and the other fields become columns."""
    manual_counts: str | None = None
    """The manifest's column of counts to compare with. By default manual_count, if it exists."""
    report_columns: str = ""
    """Comma-separated columns of the manifest that report.html may show. By default none."""
    config: Path | None = None
    """An earlier run's run.json. It supplies the options, and the inputs if there are no others."""
    overwrite: bool = False
    """Recompute the inputs, and remove results that have other options. Edits are kept."""
    workers: int | None = None
    """The number of threads. By default one per core."""
    scheduler: str | None = None
    """Address of a Dask scheduler to run on. Its workers must see the same files."""


def make_job_command(job: Job) -> Callable[..., int]:
    """Return the command of `job`, with one flag per field of its options."""

    def run_command(
        inputs: _Inputs = None,
        /,
        *,
        run: RunOptions,
        options: Annotated[job.options_type | None, _JOB_OPTIONS] = None,  # type: ignore[name-defined]
    ) -> int:
        return get_exit_code(run_job(job.name, inputs or [], run, options))

    run_command.__doc__ = job.__doc__
    return run_command


def get_exit_code(tables: Tables) -> int:
    """Return 1 if an input failed, and otherwise 0."""
    return int(any(item.record is None for item in tables.items))


def run_job(job: str, inputs: list[Path], run: RunOptions, options: InputOptions | None = None) -> Tables:
    """Run a job with a progress bar, and print its results."""
    set_thread_count(run.workers)
    with (
        connect_to_scheduler(run.scheduler, print_message) if run.scheduler else AdaptiveWorkers() as executor,
        notify_on_compile(lambda: print_message("Compiling for this processor. Later runs start sooner.")),
        show_progress(job) as progress,
    ):
        settings = {name: value for name, value in vars(run).items() if name not in ("workers", "scheduler")}
        values = vars(options) if options else {}
        tables = run_batch(job, inputs, executor=executor, progress=progress, **settings, **values)
    _print_tables(tables)
    if run.manifest and not tables.patients:
        print_message("note: the manifest has no column named patient, so there is no patients.csv")
    if any(item.record for item in tables.items):
        print_message(f"Report: {run.output / 'report.html'}")
    return tables


def _print_tables(tables: Tables) -> None:
    for item in tables.items:
        image = item.entry.image
        if item.record is None:
            print_error(f"{image}: {item.entry.error or ' '.join(item.notes)}")
            continue
        print_result(f"{image}: {item.summary_line}")
        if item.record.roi_line:
            print_message(f"regions: {image}: {item.record.roi_line}")
        for note in item.notes:
            print_message(f"note: {image}: {note}")
    if (agreement := tables.agreement) and agreement.icc is not None:
        scores = f"ICC {agreement.icc:.3f}, mean difference {agreement.mean_difference:+.1f}"
        print_result(f"Against {agreement.pairs} manual counts: {scores}")
