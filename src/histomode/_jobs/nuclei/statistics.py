"""The statistics of a nucleus count, and their totals over a patient or a well."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NotRequired, TypedDict

import numpy as np
lazy import shapely

from histomode._core.arrays import Array
from histomode._core.boxes import Box
from histomode._jobs.nuclei.positivity import MarkerHistogram, compute_h_score, compute_hot_spot_fraction
from histomode._measure.tissue_map import TissueMap
from histomode._output.record import Record
from histomode._plotting.charts import Chart, ReferenceLine, make_distribution_chart
from histomode._results.arithmetic import divide_or_none, sum_column
from histomode._results.object_statistics import ObjectStatistics


class SampleExtent(TypedDict):
    """The summary columns that do not depend on the objects. Results of format 1 have no `modality`."""

    area_mm2: float | None
    volume_mm3: float | None
    typical_diameter_px: float | None
    pixel_size_um: float | None
    modality: NotRequired[str]
    marker_threshold: NotRequired[float | None]


class Positivity(TypedDict, total=False):
    """The columns of a count with a marker."""

    positive_count: int
    positive_fraction: float | None
    h_score: float | None
    hot_spot_positive_fraction: float | None


class NucleusTotals(Positivity):
    """The columns that add up over images."""

    count: int
    density_per_mm2: float | None
    area_mm2: float | None
    density_per_mm3: float | None
    volume_mm3: float | None


class NucleusSummary(NucleusTotals, SampleExtent):
    """The job's columns of ``summary.csv``."""

    median_diameter_um: float | None


class FrameDetails(TypedDict):
    frames: NotRequired[list[dict[str, Any]]]


class NucleusDetails(FrameDetails):
    calibration: Any
    marker_histogram: NotRequired[MarkerHistogram]


@dataclass(frozen=True, kw_only=True, eq=False)
class NucleusStatistics(ObjectStatistics[NucleusSummary]):
    """The statistics of one image.

    `frame_samples` is empty unless it is a time series, and `sample_map` is None if every pixel was sampled.
    """

    sample: SampleExtent
    frame_samples: Sequence[SampleExtent]
    sample_map: TissueMap | None
    axes: str

    @property
    def extent(self) -> float | None:
        return self._scale_extent(self.sample["area_mm2"] or self.sample["volume_mm3"])

    @property
    def density_unit(self) -> str:
        return "per mm²" if len(self.axes.replace("T", "")) == 2 else "per mm³"

    @cached_property
    def summary(self) -> NucleusSummary:
        return self._summarise(self.sample, self.is_counted)

    @property
    def summary_line(self) -> str:
        count, frame_count = int(self.is_counted.sum()), len(self.frame_samples)
        line = f"{count} nucle{'us' if count == 1 else 'i'}"
        if frame_count > 1:
            line += f" in {frame_count} frames"
        if "marker_threshold" in self.sample and count:
            line += f", {self.get_column('is_positive').mean():.1%} positive"
        return line

    @property
    def details(self) -> FrameDetails:
        if not self.frame_samples:
            return {}
        return {
            "frames": [
                {"frame": index, **self._summarise(sample, self.is_counted & (self.objects["frame"] == index))}
                for index, sample in enumerate(self.frame_samples)
            ]
        }

    @property
    def charts(self) -> list[Chart]:
        suffix, unit = ("px", "pixels") if self.extent is None else ("um", "µm")
        diameters = self.get_column(f"equivalent_diameter_{suffix}")
        charts = [make_distribution_chart("Nucleus size", f"Equivalent diameter ({unit})", "Nuclei", diameters)]
        if "marker_threshold" in self.sample:
            intensities, threshold = self.get_column("marker_intensity"), self.sample["marker_threshold"]
            chart = make_distribution_chart("Marker", "Mean above background", "Nuclei", intensities)
            lines = [] if threshold is None else [ReferenceLine(threshold, "threshold")]
            charts.append(replace(chart, reference_lines=lines))
        return [chart for chart in charts if chart.has_points]

    def overlaps_sample(self, box: Box) -> bool:
        return not self.roi or self.roi.get_included().intersects(shapely.box(*box[1::-1], *box[:1:-1]))

    @cached_property
    def _included_fraction(self) -> float:
        if self.excluded is None or self.excluded.is_empty:
            return 1.0
        if self.sample_map:
            return self.sample_map.exclude_region(self.excluded).area_px / max(self.sample_map.area_px, 1)
        plane = shapely.box(0, 0, *self.runs.shape[:-3:-1])
        return plane.difference(self.excluded).area / plane.area

    def _scale_extent(self, extent: float | None) -> float | None:
        return extent and extent * self._included_fraction

    def _summarise(self, sample: SampleExtent, rows: Array) -> NucleusSummary:
        diameters_um = self.objects["equivalent_diameter_um"][rows]
        extents = self._scale_extent(sample["area_mm2"]), self._scale_extent(sample["volume_mm3"])
        summary: NucleusSummary = {
            **_make_totals(len(diameters_um), *extents),  # type: ignore[typeddict-item]
            "median_diameter_um": float(np.median(diameters_um)) if len(diameters_um) else None,
            "typical_diameter_px": sample["typical_diameter_px"],
            "pixel_size_um": sample["pixel_size_um"],
            "modality": self.sample.get("modality", "fluorescence"),
        }
        if "marker_threshold" in self.sample:
            is_positive, threshold = self.objects["is_positive"][rows], self.sample["marker_threshold"]
            summary["positive_count"] = positive_count = int(is_positive.sum())
            summary["positive_fraction"] = divide_or_none(positive_count, len(is_positive))
            summary["marker_threshold"] = threshold
            summary["h_score"] = summary["hot_spot_positive_fraction"] = None
            if summary["modality"] == "brightfield" and threshold is not None:
                intensities, y, x = (self.objects[name][rows] for name in ("marker_intensity", "y_px", "x_px"))
                summary["h_score"] = compute_h_score(intensities, is_positive, threshold)
                summary["hot_spot_positive_fraction"] = compute_hot_spot_fraction(y, x, is_positive)
        return summary


def pool_statistics(records: Sequence[Record], *, has_marker: bool) -> NucleusTotals:
    """Sum the counts and extents of several images before dividing. The hot spot is the highest of theirs."""
    totals = _make_totals(*(sum_column(records, name) for name in ("count", "area_mm2", "volume_mm3")))
    if has_marker:
        scored = [record.summary for record in records if record.summary.get("h_score") is not None]
        totals["positive_count"] = sum_column(records, "positive_count")
        totals["positive_fraction"] = divide_or_none(totals["positive_count"], totals["count"])
        totals["h_score"] = divide_or_none(
            sum(summary["h_score"] * summary["count"] for summary in scored),
            sum(summary["count"] for summary in scored),
        )
        fractions = (summary["hot_spot_positive_fraction"] for summary in scored)
        totals["hot_spot_positive_fraction"] = max(fractions, default=None)
    return totals


def _make_totals(count: int, area_mm2: float | None, volume_mm3: float | None) -> NucleusTotals:
    return {
        "count": count,
        "density_per_mm2": divide_or_none(count, area_mm2),
        "area_mm2": area_mm2,
        "density_per_mm3": divide_or_none(count, volume_mm3),
        "volume_mm3": volume_mm3,
    }
