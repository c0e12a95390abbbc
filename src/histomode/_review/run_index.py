"""The list of a run's images, refreshed from the output directory."""

import hashlib
import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from histomode._batch.registry import get_job
from histomode._core.errors import InputError
from histomode._output.edit_log import EditLog
from histomode._output.entries import Entry
from histomode._output.record import CORRECTED_PREFIX, EDITS_FILE, RECORD_FILE, Record, ReviewStatus
from histomode._output.review_status import describe_unreadable_log, read_review_status
from histomode._output.run_file import RUN_FILE, Run

type StatSignature = tuple[int, ...] | None


def get_stat_signature(path: str | Path) -> StatSignature:
    """Return a value that changes whenever the file is replaced, or None if it does not exist."""
    try:
        stat = os.stat(path)  # noqa: PTH116 (A Path for each of 3,000 files would cost more than the call.)
    except OSError:
        return None
    return stat.st_ino, stat.st_size, stat.st_mtime_ns


def compute_digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:12]


@dataclass(frozen=True)
class _Row:
    signatures: tuple[StatSignature, ...]
    record: Record | None
    status: ReviewStatus


class RunIndex:
    """Gives each input an opaque ID that is stable when a run adds other inputs."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._lock = threading.Lock()
        self._rows: dict[str, _Row] = {}
        self._listing: dict[str, Any] = {"version": None}
        self._read_run()

    def get_run(self) -> Run:
        with self._lock:
            self._refresh_run()
            return self.run

    def find_entry(self, image_id: str) -> tuple[Run, Entry] | None:
        with self._lock:
            self._refresh_run()
            return (self.run, self._entries[image_id]) if image_id in self._entries else None

    def list_images(self) -> dict[str, Any]:
        """Return the image list as JSON. Only files that changed since the previous call are read."""
        with self._lock:
            self._refresh_run()
            rows = [self._read_row(entry) for entry in self._entries.values()]
            version = compute_digest((self._run_signature, [row.signatures for row in rows]))
            if version != self._listing["version"]:
                cohort_notes = iter(get_job(self.run.job).compare_inputs([r.record for r in rows if r.record]))
                images = [
                    _encode_row(image_id, entry, row, next(cohort_notes) if row.record else [])
                    for (image_id, entry), row in zip(self._entries.items(), rows, strict=True)
                ]
                self._listing = {"version": version, "job": self.run.job, "name": self.directory.name, "images": images}
            return self._listing

    def _read_run(self) -> None:
        self._run_signature = get_stat_signature(self.directory / RUN_FILE)
        self.run = Run.read(self.directory / RUN_FILE)
        self._entries = {compute_digest(entry.name): entry for entry in self.run.inputs}

    def _refresh_run(self) -> None:
        if get_stat_signature(self.directory / RUN_FILE) != self._run_signature:
            self._read_run()

    def _read_row(self, entry: Entry) -> _Row:
        names = (RECORD_FILE, EDITS_FILE, CORRECTED_PREFIX + RECORD_FILE)
        signatures = tuple(
            None if entry.error else get_stat_signature(f"{self.directory}/{entry.name}/{name}") for name in names
        )
        row = self._rows.get(entry.name)
        if row is None or row.signatures != signatures:
            directory = self.directory / entry.name
            record = None if entry.error else Record.find(directory)
            try:
                status = (
                    read_review_status(get_job(record.job), directory, record, EditLog.read(directory))
                    if record
                    else ReviewStatus(None)
                )
            except InputError as error:
                status = describe_unreadable_log(error, directory)
            row = self._rows[entry.name] = _Row(signatures, record, status)
        return row


def _encode_row(image_id: str, entry: Entry, row: _Row, cohort_notes: Sequence[str]) -> dict[str, Any]:
    record, status = row.record, row.status
    notes = [*status.notes, *record.notes, *cohort_notes] if record else [entry.error or "It has no result yet."]
    return {
        "id": image_id,
        "name": entry.image,
        "patient": entry.patient,
        "is_failed": record is None,
        "summary_line": record and (status.corrected or record).summary_line,
        "count": status.corrected and status.corrected.summary.get("count"),
        "edit_count": status.edits,
        "is_reviewed": status.reviewed,
        "notes": notes,
        "cohort_notes": cohort_notes,
    }
