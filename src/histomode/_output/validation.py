"""The agreement of the automatic result with each observer's blind count, and between observers."""

import itertools
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely

from histomode._core.arrays import Array
from histomode._core.errors import InputError
from histomode._edits.axes import choose_edit_axes, select_plane, transpose_runs
from histomode._measure.compare import score_matches
from histomode._measure.matching import compute_median_diameter, match_pairs, pair_points_with_outlines
from histomode._measure.outlines import trace_outlines
from histomode._output.agreement import MIN_PAIR_COUNT, measure_agreement
from histomode._output.items import Item
from histomode._output.job import Job
from histomode._output.rows import Row
from histomode._output.validation_file import SampledField, Study
from histomode._plotting.charts import Chart

METHOD_NAME = "automatic"
_MARGIN_FRACTION = 0.25  # Of a field's size. Objects this far outside it can take a mark from its margin.


@dataclass
class Validation:
    """The rows of ``validation.csv`` and ``validation_fields.csv``, and the rest of the report's section."""

    rows: list[Row] = field(default_factory=list)
    field_rows: list[Row] = field(default_factory=list)
    charts: list[Chart] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    seed: int = 0


class _FieldObjects(NamedTuple):
    """The `outlines` in and around a field, the `region` in which objects count, and their typical diameter."""

    outlines: Array
    region: Any
    diameter_px: float


def score_validation(job: Job, directory: Path, items: Sequence[Item]) -> Validation:
    """Compare each pair of raters on the fields that both have completed."""
    try:
        study = Study.read(directory)
        objects = dict(_load_field_objects(job, directory, study, items)) if study.job == job.name else {}
    except InputError as error:
        return Validation(notes=[f"There is no validation: {str(error).replace(f'{directory}{os.sep}', '')}."])
    validation = Validation(seed=study.seed)
    if missing_count := len(set(_list_counted_fields(study)) - objects.keys()):
        text = "counted fields are omitted, because their images have changed or have no result of that job."
        validation.notes.append(f"{missing_count} {text}")
    for rater, reference in itertools.combinations([None, *study.observers], 2):
        assert reference is not None
        names, tallies = {"rater": rater or METHOD_NAME, "reference": reference}, []
        for index, (name, field_objects) in sorted(objects.items()):
            counts = [study.observers[observer][index] for observer in (rater, reference) if observer]
            if all(count.is_complete for count in counts):
                marks = [shapely.points(np.reshape(count.marks, (-1, 2))) for count in counts]
                tallies.append(tally := _tally_field(field_objects, *marks[::-1]))
                row = {"field": index + 1, "image": name, "count": tally[1], "reference_count": tally[2]}
                validation.field_rows.append(names | row | {"true_positives": tally[0]})
        if not tallies:
            continue
        match_count, count, reference_count = np.sum(tallies, axis=0).tolist()
        row = {"fields": len(tallies), "count": count, "reference_count": reference_count}
        row |= score_matches(match_count, count, reference_count)
        if len(tallies) >= MIN_PAIR_COUNT:
            agreement, chart = measure_agreement([tally[1:] for tally in tallies])
            row |= {name: value for name, value in asdict(agreement).items() if name != "pairs"}
            title = f"Bland-Altman plot: {names['rater']} − {reference}"
            validation.charts.append(replace(chart, title=title, y_label="Difference per field"))
        validation.rows.append(names | row)
    return validation


def _list_counted_fields(study: Study) -> list[int]:
    indices = range(len(study.fields))
    return [index for index in indices if any(counts[index].is_complete for counts in study.observers.values())]


def _load_field_objects(
    job: Job, directory: Path, study: Study, items: Sequence[Item]
) -> Iterator[tuple[int, tuple[str, _FieldObjects]]]:
    """Yield the index, image name and objects of each counted field. Each result is loaded once."""
    entries, indices_by_name = [item.entry for item in items if item.record], defaultdict(list)
    for index in _list_counted_fields(study):
        if entry := study.fields[index].find_entry(entries):
            indices_by_name[entry.name].append(index)
    for item in items:
        if item.record and (indices := indices_by_name[item.entry.name]):
            result = job.load(directory / item.entry.name, item.record)
            for index in indices:
                yield index, (item.entry.image, _trace_field(result, study.fields[index]))


def _trace_field(result: Any, sampled: SampledField) -> _FieldObjects:
    axes, region = choose_edit_axes(result.record.axes, ()), shapely.box(*sampled.box)
    runs = transpose_runs(result.runs, result.record.axes, axes)
    runs = select_plane(runs, [sampled.position.get(axis, 0) for axis in axes[:-2]])
    (left, top, right, bottom), margin = sampled.box, _MARGIN_FRACTION * region.area**0.5
    is_near = ((bottom + margin, right + margin) > runs.boxes[:2].T) & (
        (top - margin, left - margin) < runs.boxes[2:].T
    )
    outlines = trace_outlines(runs.take(is_near.all(axis=1)))
    if sampled.region:
        region &= shapely.from_wkb(sampled.region)
    if result.statistics.roi and axes == result.record.axes:
        region &= result.statistics.roi.get_included(sampled.position.get("T", 0))
    # Without objects, the field's size gives the scale, since it was chosen to be tens of diameters.
    return _FieldObjects(outlines, region, compute_median_diameter(outlines) or margin / 5)


def _tally_field(objects: _FieldObjects, reference: Array, marks: Array | None = None) -> tuple[int, int, int]:
    """Return the numbers of matches, of `marks` (or automatic objects) and of `reference` marks in a field.

    Both members of a match are counted or neither is, so the border of the field causes no disagreement.
    """
    outlines, region, diameter_px = objects
    pairs = pair_points_with_outlines(reference, outlines, diameter_px)
    if marks is None:
        positions = shapely.centroid(outlines)
    else:
        # Two clicks on one large object can be farther apart than a typical diameter.
        other_pairs = pair_points_with_outlines(marks, outlines, 0)
        is_candidate = (distances := shapely.distance(reference[:, None], marks)) <= diameter_px / 2
        rows, columns = np.nonzero((pairs[1][:, None] == other_pairs[1]) & (pairs[2] == 0)[:, None])
        is_candidate[pairs[0][rows], other_pairs[0][columns]] = True
        positions, pairs = marks, (*np.nonzero(is_candidate), distances[is_candidate])  # type: ignore[assignment]
    matches = match_pairs(pairs, len(reference))
    is_inside = shapely.intersects(region, positions)
    match_count = int(is_inside[matches[matches >= 0]].sum())
    missed_count = int(shapely.intersects(region, reference[matches < 0]).sum())
    return match_count, int(is_inside.sum()), match_count + missed_count
