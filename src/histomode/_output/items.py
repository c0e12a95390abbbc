"""Each input's record, review status and notes, as the tables and the report use them."""

import functools
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path, PurePath
from typing import Self

from histomode._core.options import FILE_OPTIONS
from histomode._core.version import VERSION
from histomode._output.entries import Entry
from histomode._output.job import Job
from histomode._output.record import EDITS_FILE, RECORD_FILE, Record, ReviewStatus
from histomode._output.result_directory import CORRECTED_RECORD_FILE
from histomode._output.run_file import Run
lazy from histomode._output.review_status import update_review_status

MAX_CACHED_RESULTS = 2048  # Saving in a loop rewrites the tables each time, and must not reread every result.

_ABSOLUTE_DIRECTORY = re.compile(r"(?<![^\s'\"(])(?:[A-Za-z]:)?(?:[/\\][^/\\\s]+)+[/\\]")
_FAILED = ReviewStatus(None, edits=None)


@dataclass(frozen=True)
class Item:
    """One input. If it failed, `record` is None and `notes` has its error."""

    entry: Entry
    record: Record | None
    notes: list[str]
    review: ReviewStatus = _FAILED
    record_stat: tuple[int, ...] = ()
    """Changes whenever the result is replaced."""

    @property
    def summary_line(self) -> str:
        """The automatic statistics in a few words, followed by the corrected ones."""
        line, (corrected, _, edit_count, _) = self.record.summary_line if self.record else "", self.review
        if not (edit_count and corrected):
            return line
        return f"{line}; after {edit_count} edit{'' if edit_count == 1 else 's'}: {corrected.summary_line}"

    def iterate_regions(self) -> Iterator[tuple[str, Self]]:
        """Yield each ROI class, with an item whose records have the statistics of that class alone."""

        def select(record: Record, index: int) -> Record:
            region = record.details["regions"][index]
            return replace(record, summary=region["summary"], details=region["details"])

        if record := self.record:
            for index, region in enumerate(record.details.get("regions", ())):
                review = self.review._replace(corrected=(one := self.review.corrected) and select(one, index))
                yield region["region"], replace(self, record=select(record, index), review=review)


def collect_items(job: Job, directory: Path, run: Run, export_limit: float) -> list[Item]:
    """Read the item of each input of `run`, and bring its corrected files up to date."""
    items = [_read_item(job, directory, entry, export_limit) for entry in run.inputs]
    finished = [(item.notes, item.record) for item in items if item.record]
    comparisons = job.compare_inputs([record for _, record in finished])
    for (notes, record), comparison in zip(finished, comparisons, strict=True):
        notes += comparison
        if record.histomode_version != VERSION:
            notes.append(f"This result was made by histomode {record.histomode_version}.")
    for item in items:
        item.notes[:] = [_remove_directories(note, item.entry, directory) for note in item.notes]
    return items


def has_edits(directory: str | Path) -> bool:
    """Return whether a result directory has edits, or the corrected statistics of edits that are gone."""
    return any(os.access(f"{directory}/{name}", os.F_OK) for name in (EDITS_FILE, CORRECTED_RECORD_FILE))


def _read_item(job: Job, output_directory: Path, entry: Entry, export_limit: float) -> Item:
    if entry.error:
        return Item(entry, None, [entry.error])
    directory = f"{output_directory}/{entry.name}"  # Building a Path takes longer than the system calls.
    try:
        stat = os.stat(f"{directory}/{RECORD_FILE}")  # noqa: PTH116
    except OSError:
        return Item(entry, None, ["is not finished"])
    record_stat = stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    if not (record := _read_record(directory, record_stat)):
        return Item(entry, None, ["is not finished"])
    review = ReviewStatus(record)
    if has_edits(directory):
        review = update_review_status(job, Path(directory), record, export_limit)
    return Item(entry, record, [*review.notes, *record.notes], review, record_stat)


@functools.lru_cache(MAX_CACHED_RESULTS)
def _read_record(directory: str, record_stat: tuple[int, ...]) -> Record | None:
    return Record.find(Path(directory))


def _remove_directories(text: str, entry: Entry, output_directory: Path) -> str:
    """Shorten the paths in `text` to file names. Directory names can identify a patient."""
    if "/" not in text and "\\" not in text:
        return text
    paths = [*entry.paths, *(PurePath(entry.options[name]) for name in entry.options.keys() & FILE_OPTIONS)]
    parents = {output_directory, *(parent for path in paths for parent in path.parents[:-1])}
    for parent in sorted(map(str, parents), key=len, reverse=True):  # These may contain spaces.
        text = text.replace(f"{parent}{os.sep}", os.sep * 2 + "\0")
    return _ABSOLUTE_DIRECTORY.sub("", re.sub(r"[/\\]{2}\0(?:[^/\\\s]+[/\\])*", "", text))
