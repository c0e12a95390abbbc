"""The rows of the tables: one per input or region, or pooled over patients or wells."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from histomode._core.options import InputOptions
from histomode._output.csv_files import list_column_names
from histomode._output.items import Item
from histomode._output.job import Job
from histomode._output.record import CORRECTED_PREFIX

type Row = dict[str, Any]
type Keyed = Iterable[tuple[Row, Item]]
"""Items, each with the leading columns of its row."""


class CarriedName(str):
    """The name of a column that comes from the manifest, which the report omits unless asked.

    Attributes
    ----------
    original : str
        Its name in the manifest, before any prefix that avoids a collision.
    """

    original: str = ""


def make_input_rows(job: Job, keyed: Keyed) -> list[Row]:
    """Return one row per item."""
    keyed = list(keyed)
    names = list_column_names(item.record.summary for _, item in keyed if item.record) or ["count"]
    rows = []
    for key, item in keyed:
        entry, record, corrected = item.entry, item.record, item.review.corrected
        row = {"image": entry.image, **({"patient": entry.patient} if entry.patient else {}), **key}
        row["status"] = "ok" if record else "failed"
        automatic = dict.fromkeys(names) | (record.summary if record else {})
        row |= _merge_statistics(job, automatic, corrected.summary if corrected else {}, [item] if record else [])
        row |= {"folder": entry.name if record else None, "notes": " ".join(item.notes)}
        rows.append(_add_columns(row, entry.columns, entry.is_from_manifest))
    return rows


def make_pooled_rows(job: Job, options: InputOptions, keyed: Keyed) -> list[Row]:
    """Return one row per distinct key, with the statistics of its items pooled."""
    groups: dict[tuple[tuple[str, Any], ...], list[Item]] = defaultdict(list)
    for key, item in keyed:
        groups[tuple(key.items())].append(item)
    # A column such as age describes the patient. One that differs within a patient does not.
    items = [item for group in groups.values() for item in group]
    constant_names = [
        name
        for name in list_column_names(item.entry.columns for item in items)
        if all(len(_collect_cells(group, name)) <= 1 for group in groups.values())
    ]
    is_from_manifest = any(item.entry.is_from_manifest for item in items)
    rows, run_versions = [], _list_versions(items)
    for pairs, group in groups.items():
        key, finished = dict(pairs), [item for item in group if item.record]
        failed_count = len(group) - len(finished)
        automatic = corrected = job.pool_records([item.record for item in group if item.record], options)
        if any(item.review.edits != 0 for item in finished):
            records = [item.review.corrected for item in finished if item.review.corrected]
            corrected = job.pool_records(records, options) if len(records) == len(finished) else {}
        row = key | {"images": len(finished), "failed_images": failed_count}
        row |= _merge_statistics(job, automatic, corrected, finished)
        notes = [f"{failed_count} of {len(group)} images failed and are left out."] if failed_count else []
        if len(run_versions) > 1 and (versions := _list_versions(finished)):
            notes.append(f"Made by histomode {' and '.join(versions)}; this table mixes versions.")
        row["notes"] = " ".join(notes)
        cells = {name: "".join(_collect_cells(group, name)) for name in constant_names if name not in key}
        rows.append(_add_columns(row, cells, is_from_manifest))
    return rows


def _merge_statistics(
    job: Job, automatic: Mapping[str, Any], corrected: Mapping[str, Any], finished: Sequence[Item]
) -> Row:
    """Return each statistic followed by its corrected value, then the edit count and the reviewed flag."""
    row, corrected_columns = {}, job.corrected_columns
    for name, value in automatic.items():
        row[name] = value
        if name in corrected_columns:
            row[CORRECTED_PREFIX + name] = corrected.get(name)
    if len(row) > len(automatic):
        counts = [item.review.edits for item in finished if item.review.edits is not None]
        row["edits"] = sum(counts) if counts and len(counts) == len(finished) else None
    row["reviewed"] = all(item.review.reviewed for item in finished) if finished else None
    return row


def _list_versions(items: Sequence[Item]) -> list[str]:
    return sorted({item.record.histomode_version for item in items if item.record})


def _collect_cells(group: Sequence[Item], column: str) -> set[str]:
    return {item.entry.columns.get(column, "") for item in group} - {""}


def _add_columns(row: Row, cells: Mapping[str, str], is_from_manifest: bool) -> Row:
    """Append `cells` to `row`, with a prefix on a name that a result column has."""
    for original, text in cells.items():
        name = original
        while name in row:
            name = f"manifest_{name}"
        if is_from_manifest:
            name = CarriedName(name)
            name.original = original
        row[name] = text
    return row
