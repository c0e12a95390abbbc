"""Writing the tables and the report of a run."""

import math
import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from histomode._output.agreement import MIN_PAIR_COUNT, Agreement, list_count_pairs, measure_agreement
from histomode._output.csv_files import write_rows
from histomode._output.items import Item, collect_items
from histomode._output.job import Job
from histomode._output.ownership import (
    compute_signature,
    compute_signatures,
    open_staging_directory,
    publish_file,
    remove_owned_files,
)
from histomode._output.record import CORRECTED_PREFIX
from histomode._output.report import write_report
from histomode._output.rows import Row, make_input_rows, make_pooled_rows
from histomode._output.run_file import (
    AGREEMENT_FILE,
    PATIENT_REGIONS_FILE,
    PATIENTS_FILE,
    REGIONS_FILE,
    REPORT_FILE,
    RUN_FILE,
    STUDY_FILE,
    SUMMARY_FILE,
    VALIDATION_FIELDS_FILE,
    VALIDATION_FILE,
    WELLS_FILE,
    Run,
)
from histomode._plotting.charts import make_distribution_chart
lazy from histomode._output.validation import score_validation


@dataclass(frozen=True)
class Tables:
    """The tables of a run.

    Attributes
    ----------
    summary, patients, regions, patient_regions, wells : list of dict
        The rows of the CSV files of these names. ``pandas.DataFrame`` accepts them.
    agreement : Agreement or None
        The agreement of the counts with the manifest's manual counts.
    """

    summary: list[Row]
    patients: list[Row]
    regions: list[Row]
    patient_regions: list[Row]
    wells: list[Row]
    agreement: Agreement | None
    items: list[Item] = field(repr=False)


def write_tables(job: Job, directory: Path, run: Run, export_limit: float = math.inf) -> Tables:
    """Write the tables, the report and ``run.json``, with the edits applied. The caller holds the lock.

    The corrected exports of a result with more than `export_limit` objects are left for a later call.
    """
    job = job.specialise(run.options)
    items = collect_items(job, directory, run, export_limit)
    rows = _make_rows(job, run, items)
    charts, agreement = [], None
    if column := job.cohort_column:
        values = [
            value
            for row in rows[PATIENTS_FILE] or rows[SUMMARY_FILE]
            if (value := row.get(CORRECTED_PREFIX + column, row.get(column))) is not None
        ]
        if len(values) > 1:
            unit = "Patients" if rows[PATIENTS_FILE] else "Images"
            charts.append(make_distribution_chart("The cohort", column, unit, values))
    if len(pairs := list_count_pairs(items, run.manual_counts)) >= MIN_PAIR_COUNT:
        agreement, chart = measure_agreement(pairs)
        charts.append(chart)
    scores = {AGREEMENT_FILE: [asdict(agreement)] if agreement else []}
    if validation := score_validation(job, directory, items) if (directory / STUDY_FILE).exists() else None:
        scores |= {VALIDATION_FILE: validation.rows, VALIDATION_FIELDS_FILE: validation.field_rows}
    with open_staging_directory(directory) as staging:
        for name, table in (rows | scores).items():
            if table:
                write_rows(staging / name, table)
        write_report(staging / REPORT_FILE, job, directory, run, items, rows, agreement, charts, validation)
        signatures = compute_signatures(staging)
        signatures |= _stage_derived_files(job, directory, staging, run, items, [RUN_FILE, *signatures])
        old, run.files = run.files, signatures
        remove_owned_files(directory, {name: old[name] for name in old.keys() - signatures})
        run.write(directory)  # First, so that a crash leaves no file of ours unrecorded.
        for name in signatures:
            if (staging / name).exists():
                publish_file(staging / name, directory / name, old.get(name))
    return Tables(
        **{name.removesuffix(".csv"): table for name, table in rows.items()}, agreement=agreement, items=items
    )


def _make_rows(job: Job, run: Run, items: Sequence[Item]) -> dict[str, list[Row]]:
    """Return the rows of each table by file name."""
    options = job.options_type.from_mapping(run.options)
    regions = [({"region": name}, region) for item in items for name, region in item.iterate_regions()]

    def get_patient_key(item: Item) -> Row:
        values = {**(item.record.summary if item.record else {}), **item.entry.columns}
        return {"patient": item.entry.patient} | {name: values[name] for name in job.group_columns if name in values}

    def get_well_key(item: Item) -> Row:
        return {name: item.entry.columns[name] for name in ("plate", "well") if name in item.entry.columns}

    patients = [(get_patient_key(item), item) for item in items if item.entry.patient]
    patient_regions = [(get_patient_key(item) | key, item) for key, item in regions if item.entry.patient]
    wells = [(get_well_key(item), item) for item in items if item.entry.well]
    return {
        SUMMARY_FILE: make_input_rows(job, [({}, item) for item in items]),
        PATIENTS_FILE: make_pooled_rows(job, options, patients),
        REGIONS_FILE: make_input_rows(job, regions),
        PATIENT_REGIONS_FILE: make_pooled_rows(job, options, patient_regions),
        WELLS_FILE: make_pooled_rows(job, options, wells),
    }


def _stage_derived_files(
    job: Job, directory: Path, staging: Path, run: Run, items: Sequence[Item], top_level_names: list[str]
) -> dict[str, str]:
    """Stage those of the job's derived files that have changed, and return the signatures of all."""
    results = ((Path(i.entry.path), directory / i.entry.name) for i in items if i.record and i.entry.path)
    names = [*top_level_names, *(entry.name for entry in (*run.inputs, *run.unlisted))]
    signatures = {}
    for name, source in job.list_derived_files(results, names).items():
        path, target = staging / name, directory / name
        if isinstance(source, Path) and name in run.files and target.exists() and target.samefile(source):
            signatures[name] = run.files[name]
            continue
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(source, str):
            path.write_text(source, encoding="utf-8")
        else:
            try:
                path.hardlink_to(source)
            except OSError:  # The file system has no hard links.
                shutil.copyfile(source, path)
        signatures[name] = compute_signature(path)
    return signatures
