"""A result's objects as outlines for other tools."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
lazy import shapely

from histomode._core.arrays import Array
from histomode._core.processes import map_workers
from histomode._core.tables import get_columns
from histomode._io.geojson import Features, format_features
from histomode._io.geojson_polygons import format_polygons
from histomode._measure.outlines import trace_polygons
from histomode._ndimage.run_length import Runs
from histomode._plotting.overlays import POSITIVE_COLOUR
lazy from histomode._io.imagej_rois import write_imagej_rois

_OBJECTS_PER_CHUNK = 1000  # Tens of milliseconds of work.


def format_outlines(
    runs: Runs, objects: Array, axes: str, classification: str, origin_px: Sequence[int]
) -> Iterator[str]:
    """Yield the GeoJSON of `make_outline_features` in chunks, which are formatted concurrently."""

    def get_chunk(first: int) -> tuple[Runs, Array]:
        table = objects[first : first + _OBJECTS_PER_CHUNK]
        indices = slice(runs.bounds[first], runs.bounds[first + len(table)])
        return Runs(runs.shape, *(column[indices].astype(np.int64) for column in runs.columns)), table

    chunks = map(get_chunk, range(0, len(objects), _OBJECTS_PER_CHUNK))
    return map_workers(partial(_format_chunk, axes, classification, origin_px), chunks)


def _format_chunk(axes: str, classification: str, origin_px: Sequence[int], chunk: tuple[Runs, Array]) -> str:
    return format_features(make_outline_features(*chunk, axes, classification, origin_px))


def make_outline_features(
    runs: Runs, objects: Array, axes: str, classification: str, origin_px: Sequence[int] = (0, 0)
) -> Iterator[Features]:
    """Yield, for each class, one feature per object and plane, with the object's measurements.

    Coordinates are relative to the (x, y) of `origin_px`.
    """
    if not len(objects):
        return
    (plane, row), stack_shape = np.divmod(runs.row, runs.shape[-2]), runs.shape[:-2]
    is_first = (np.diff(runs.label, prepend=0) != 0) | (np.diff(plane, prepend=0) != 0)
    sections = Runs(runs.shape[-2:], np.cumsum(is_first), row, runs.start, runs.stop)
    indices = np.unravel_index(plane[is_first], stack_shape) if stack_shape else ()
    position = dict(zip(axes, indices, strict=False))
    vertices, offsets = trace_polygons(sections)
    outlines = np.array(format_polygons(vertices - origin_px, offsets), object)
    rows = objects[np.searchsorted(objects["label"], runs.label[is_first])]
    classes: list[tuple[str, Any, Any]] = [(classification, Features.colour, slice(None))]
    if "is_positive" in get_columns(rows):  # These two are among QuPath's own classes.
        is_positive = rows["is_positive"]
        classes = [("Negative", Features.colour, ~is_positive), ("Positive", POSITIVE_COLOUR, is_positive)]
    for name, colour, selection in classes:
        yield Features(
            outlines[selection].tolist(),
            classification=name,
            colour=colour,
            measurements=_select_measurements(rows[selection]),
            z=position["Z"][selection] if "Z" in position else None,
            t=position["T"][selection] if "T" in position else None,
        )


def write_rois(path: Path, chunks: Sequence[Features]) -> None:
    """Write the features for ImageJ, each named by its label."""

    def concatenate(columns: list[Array | Sequence[int] | None]) -> Array | None:
        known = [column for column in columns if column is not None]
        return np.concatenate(known) if known else None

    write_imagej_rois(
        path,
        [shapely.from_geojson(outline) for chunk in chunks for outline in chunk.geometries],
        [str(label) for chunk in chunks for label in chunk.measurements["label"]],
        z=concatenate([chunk.z for chunk in chunks]),
        t=concatenate([chunk.t for chunk in chunks]),
    )


def _select_measurements(table: Array) -> dict[str, Array]:
    """Omit the columns that the outline implies: the position, and the sizes in pixels."""
    return {
        name: column
        for name, column in get_columns(table).items()
        if not name.endswith("_px") and name not in ("x_um", "y_um", "z_um")
    }
