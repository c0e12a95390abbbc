"""The state of an input's review, and the corrected files beside its automatic ones."""

import hashlib
import json
import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from histomode._core.errors import InputError
from histomode._core.notes import Note
from histomode._core.version import VERSION
from histomode._output.edit_log import EditLog
from histomode._output.job import Job
from histomode._output.json_files import to_json_value, write_stored
from histomode._output.ownership import (
    compute_signatures,
    is_complete,
    open_staging_directory,
    publish_file,
    remove_owned_files,
)
from histomode._output.record import CORRECTED_PREFIX, Record, ReviewStatus
from histomode._output.result_directory import CORRECTED_RECORD_FILE, CorrectedRecord
from histomode._plotting.charts import Chart

_CORRECTED_FIELDS = ("summary_line", "summary", "details", "charts")


def compute_summary_digest(record: Record) -> str:
    """Return a digest that changes when a rerun changes what a reviewer saw."""
    return _compute_digest(record.job, record.shape, record.summary)


def get_input_digest(record: Record) -> str | None:
    """Return the SHA-256 of the image, which its edits follow."""
    return (record.fingerprint.image_sha256 or record.fingerprint.sha256) if record.fingerprint else None


def describe_log(job: Job, log: EditLog, record: Record) -> ReviewStatus:
    """Return the part of the status that needs no replay."""
    is_reviewed, notes = log.reviewed == compute_summary_digest(record), []
    if log.reviewed and not is_reviewed:
        text = "The result has changed since it was marked as reviewed; look at it again."
        notes.append(Note("changed_since_review", text))
    # Format 1 stored the digest of the image together with its regions.
    digests = (get_input_digest(record), record.fingerprint and record.fingerprint.sha256)
    if log.edits and log.input_sha256 not in digests:
        text = "The input has changed since it was edited; check the edits, and mark it as reviewed."
        notes.append(Note("input_changed", text))
    if log.edits and not job.is_editable(record):
        text = f"Its {len(log.edits)} edits were made on the result of another job, and do not apply."
        notes.append(Note("edits_of_other_job", text))
    return ReviewStatus(record, is_reviewed, len(log.edits), tuple(notes))


def describe_unreadable_log(error: InputError, directory: Path) -> ReviewStatus:
    """Return the status of an input whose edits cannot be read or applied. Its note contains no path."""
    cause = str(error).replace(f"{directory}{os.sep}", "").replace(": ", " ", 1)
    note = Note("unreadable_edits", f"There are no corrected figures: {cause}. The file is left as it is.")
    return ReviewStatus(None, False, None, (note,))


def update_review_status(job: Job, directory: Path, record: Record, export_limit: float = math.inf) -> ReviewStatus:
    """Bring an input's corrected files up to date with its edits. The caller holds the run's lock.

    The exports of a result with more than `export_limit` objects are left for a later call.
    """
    try:
        log, cache = EditLog.read(directory), CorrectedRecord.find(directory)
        status = describe_log(job, log, record)
        if not log.edits or not job.is_editable(record):
            remove_owned_files(directory, cache.files)
            (directory / CORRECTED_RECORD_FILE).unlink(missing_ok=True)
            return status
        should_export = record.summary["count"] <= export_limit
        is_exported = cache.is_exported and is_complete(directory, cache.files)
        if cache.key != _compute_cache_key(record, log) or (should_export and not is_exported):
            cache = _write_corrected_files(job, directory, record, log, cache, should_export)
    except InputError as error:
        return describe_unreadable_log(error, directory)
    return _apply_cache(status, record, cache)


def read_review_status(job: Job, directory: Path, record: Record, log: EditLog) -> ReviewStatus:
    """Return the status without writing anything. Corrected statistics that are out of date are unknown."""
    status = describe_log(job, log, record)
    if not log.edits:
        return status
    cache = CorrectedRecord.find(directory)
    is_current = cache.key == _compute_cache_key(record, log)
    return _apply_cache(status, record, cache) if is_current else status._replace(corrected=None)


def _apply_cache(status: ReviewStatus, record: Record, cache: CorrectedRecord) -> ReviewStatus:
    charts = [Chart.from_json(chart) for chart in cache.changes["charts"]]
    changes: dict[str, Any] = cache.changes | {"charts": charts}
    changes["notes"] = [Note(*pair) for pair in cache.changes["notes"]]
    return status._replace(corrected=replace(record, **changes), notes=(*status.notes, *cache.notes))


def _write_corrected_files(
    job: Job, directory: Path, record: Record, log: EditLog, old: CorrectedRecord, should_export: bool
) -> CorrectedRecord:
    result = job.load(directory, record).apply_edits(log.edits)
    files = old.files
    if should_export:
        with open_staging_directory(directory.parent) as staging:
            result.write_exports(staging)
            files = {CORRECTED_PREFIX + name: value for name, value in compute_signatures(staging).items()}
            remove_owned_files(directory, {name: old.files[name] for name in old.files.keys() - files})
            for name in files:
                publish_file(staging / name.removeprefix(CORRECTED_PREFIX), directory / name, old.files.get(name))
    cache = CorrectedRecord(
        key=_compute_cache_key(record, log),
        changes={name: to_json_value(getattr(result.record, name)) for name in _CORRECTED_FIELDS}
        | {"notes": [(note.code, note) for note in result.record.notes]},
        notes=[note for note in result.record.notes if note not in record.notes],
        files=files,
        is_exported=should_export,
    )
    write_stored(directory / CORRECTED_RECORD_FILE, vars(cache), indent=None)
    return cache


def _compute_cache_key(record: Record, log: EditLog) -> str:
    basis = record.options, record.summary, record.details, get_input_digest(record)
    return _compute_digest(VERSION, basis, [edit.text for edit in log.edits])


def _compute_digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:16]
