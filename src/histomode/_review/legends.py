"""A result's statistics, regions and charts as JSON."""

import base64
import io
from collections.abc import Sequence
from typing import Any
from xml.etree import ElementTree

import numpy as np
import PIL.Image
import shapely

from histomode._core.arrays import Array
from histomode._output.job import Job
from histomode._output.record import Record
from histomode._output.report import format_column_name, format_value, render_chart
from histomode._plotting.charts import Chart, ReferenceLine, Series
from histomode._plotting.density import DensityMap, choose_max_density, colourize_density
from histomode._results.roi import Roi
from histomode._review.outlines import encode_polygons

_RAMP_STOP_COUNT = 9
_MAX_BIN_COUNT = 96
_LABEL_STRIP_FRACTION = 0.04  # Of a region's height. A label nearer to the middle would hide more objects.
_REGION_COLUMNS = {
    "count": "Count",
    "density_per_mm2": "per mm²",
    "density_per_mm3": "per mm³",
    "positive_fraction": "Positive",
}


def encode_statistics(job: Job, record: Record, corrected: Record) -> dict[str, Any]:
    """Return each statistic's name, automatic value and corrected value, and the corrected protocols."""
    names = job.corrected_columns if job.is_editable(record) else record.summary
    return {
        "statistics": [
            [format_column_name(name), format_value(value), format_value(corrected.summary.get(name))]
            for name in names
            if isinstance(value := record.summary.get(name), int | float) and not name.startswith("class_")
        ],
        "protocols": [
            f"{format_column_name(name)}: {text}"
            for name, text in corrected.summary.items()
            if name.endswith("_protocol") and text
        ],
    }


def encode_region_table(record: Record, roi: Roi | None) -> dict[str, Any]:
    """Return the main statistics of each ROI class, with its bounding box."""
    regions = record.details.get("regions", ())
    names = [n for n in _REGION_COLUMNS if any(region["summary"].get(n) is not None for region in regions)]
    rows = []
    for region in regions:
        polygon = roi and roi.get_included(name=region["region"])
        values = [format_value(region["summary"].get(name)) for name in names]
        rows.append({"name": region["region"], "box": polygon.bounds if polygon else None, "values": values})
    return {"columns": [_REGION_COLUMNS[name] for name in names], "rows": rows}


def encode_roi(roi: Roi | None, frame: int) -> dict[str, Any] | None:
    """Return the area outside `roi` in `frame`, and each class's polygon with a point for its label."""
    if roi is None:
        return None
    regions = {name: polygon for name in roi.names if (polygon := roi.get_included(frame, name))}
    parts = (max(shapely.get_parts(polygon), key=shapely.area) for polygon in regions.values())
    properties = {"name": list(regions), "label_point": list(map(_find_label_point, parts))}
    return {
        "outside": encode_polygons([roi.get_excluded(frame)]),
        "regions": encode_polygons(list(regions.values())) | {"properties": properties},
    }


def _find_label_point(polygon: Any) -> list[float]:
    """Return a point just inside the top of `polygon`. Adjacent regions share their vertices, but not this point."""
    left, top, right, bottom = polygon.bounds
    strip = polygon & shapely.box(left, top, right, top + _LABEL_STRIP_FRACTION * (bottom - top))
    return shapely.get_coordinates(strip.point_on_surface())[0].tolist()


def make_log_histogram(values: Array, thresholds: Sequence[float]) -> Chart:
    """Chart `values` on a logarithmic count axis, which keeps a background peak from flattening the rest."""
    low, high = (values.min().item(), values.max().item()) if values.size else (0, 1)
    if values.dtype.kind == "f":
        edges = np.histogram_bin_edges(values.astype(float), _MAX_BIN_COUNT)
    else:  # Each bin must span the same number of integers.
        width = (high - low) // _MAX_BIN_COUNT + 1
        edges = np.arange(low - 0.5, high + width, width)
    counts = np.histogram(values.astype(float), edges)[0]
    bars = Series.from_arrays("bars", (edges[1:] + edges[:-1]) / 2, np.log10(1 + counts))
    lines = [ReferenceLine(float(threshold), "threshold") for threshold in thresholds]
    return Chart("Histogram of this plane", "Value", "log₁₀ (1 + count)", [bars], lines)


def encode_chart(chart: Chart) -> Any:
    """Return the report's SVG of `chart` as nested lists, so that the page never parses markup."""

    def convert_node(node: ElementTree.Element) -> list[Any]:
        children = [item for child in node for item in (convert_node(child), (child.tail or "").strip())]
        return [node.tag, node.attrib, *filter(None, [(node.text or "").strip(), *children])]

    return convert_node(ElementTree.fromstring(render_chart(chart).strip()))


def encode_density_map(density_map: DensityMap) -> dict[str, Any]:
    """Return the map as a PNG that is transparent outside the tissue, with its colour scale."""
    density, buffer = density_map.values, io.BytesIO()
    max_density = choose_max_density(density)
    rgb, alpha = colourize_density(np.nan_to_num(density) / max_density), np.isfinite(density) * np.uint8(255)
    ramp = colourize_density(np.linspace(0, 1, _RAMP_STOP_COUNT))
    PIL.Image.fromarray(np.dstack([rgb, alpha])).save(buffer, "PNG", compress_level=1)
    return {
        "png": base64.b64encode(buffer.getvalue()).decode(),
        "block_px": density_map.block_px,
        "max_density": max_density,
        "ramp": [f"#{colour.tobytes().hex()}" for colour in ramp],
    }
