"""The statistics of the objects of a segmentation, and their totals over a patient."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from histomode._core.arrays import Array
from histomode._measure.tissue_map import TissueMap
from histomode._output.record import Record
from histomode._plotting.charts import Chart, make_distribution_chart
from histomode._results.arithmetic import divide_or_none, sum_column
from histomode._results.object_statistics import ObjectStatistics

_EXTENT_COLUMNS = {2: ("area_mm2", "density_per_mm2"), 3: ("volume_mm3", "density_per_mm3")}


@dataclass(frozen=True, kw_only=True, eq=False)
class SegmentObjectStatistics(ObjectStatistics):
    """The statistics of one image's objects, followed by those of its classes, which edits do not change.

    `pixel_extent` is a pixel's area in mm² or volume in mm³. `class_rows` are the rows of ``classes.csv``.
    """

    tissue: TissueMap
    axes: str
    pixel_extent: float | None
    class_summary: Mapping[str, Any]
    class_rows: Sequence[Mapping[str, Any]]

    @property
    def extent(self) -> float | None:
        return self.pixel_extent and self.pixel_extent * self._sampled_pixel_count

    @property
    def density_unit(self) -> str:
        return "per mm²" if self._ndim == 2 else "per mm³"

    @property
    def summary(self) -> dict[str, Any]:
        return self._summarise(self.objects[self.is_counted], self._sampled_pixel_count) | {**self.class_summary}

    @property
    def summary_line(self) -> str:
        count, frame_count = int(self.is_counted.sum()), len(self._frame_pixel_counts)
        return f"{count} object{'s' * (count != 1)}{f' in {frame_count} frames' * (frame_count > 1)}"

    @property
    def details(self) -> dict[str, Any]:
        if "T" not in self.axes:
            return {}
        objects, fraction = (self.objects[self.is_counted], self._sampled_pixel_count / max(self.tissue.area_px, 1))
        frames = [
            {"frame": index, **self._summarise(objects[objects["frame"] == index], fraction * pixel_count)}
            for index, pixel_count in enumerate(self._frame_pixel_counts)
        ]
        return {"frames": frames}

    @property
    def charts(self) -> list[Chart]:
        suffix, unit = ("px", "pixels") if self.pixel_extent is None else ("um", "µm")
        diameters = self.get_column(f"equivalent_diameter_{suffix}")
        chart = make_distribution_chart("Object size", f"Equivalent diameter ({unit})", "Objects", diameters)
        return [chart] if chart.has_points else []

    @property
    def _ndim(self) -> int:
        return len(self.axes.replace("T", ""))

    @cached_property
    def _sampled_pixel_count(self) -> int:
        is_whole = self.excluded is None or self.excluded.is_empty
        return (self.tissue if is_whole else self.tissue.exclude_region(self.excluded)).area_px

    @property
    def _frame_pixel_counts(self) -> list[int]:
        counts: Counter[int] = Counter()
        for row in self.class_rows:
            counts[row.get("frame", 0)] += row["pixels"]
        return [counts[index] for index in range(self.runs.shape[self.axes.find("T")] if "T" in self.axes else 1)]

    def _summarise(self, objects: Array, pixel_count: float) -> dict[str, Any]:
        extent_column, density_column = _EXTENT_COLUMNS[self._ndim]
        extent = self.pixel_extent and self.pixel_extent * pixel_count
        sizes = objects["area_px" if self._ndim == 2 else "volume_px"]
        return {
            "count": len(objects),
            density_column: divide_or_none(len(objects), extent),
            extent_column: extent,
            "object_fraction": divide_or_none(int(sizes.sum()), pixel_count),
            **{
                f"median_diameter_{unit}": np.median(objects[f"equivalent_diameter_{unit}"]) if len(objects) else None
                for unit in ("um", "px")
            },
        }


def pool_counts(records: Sequence[Record]) -> dict[str, Any]:
    """Sum the counts and extents of one patient's images before dividing."""
    totals = {"count": sum_column(records, "count")}
    for extent_column, density_column in _EXTENT_COLUMNS.values():
        if any(extent_column in record.summary for record in records):
            extent = sum_column(records, extent_column)
            totals |= {density_column: divide_or_none(totals["count"], extent), extent_column: extent}
    return totals
