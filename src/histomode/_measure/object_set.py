"""Run-length encoded objects together with their table."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from histomode._core.arrays import Array, copy_to_mapping, expand_ranges
from histomode._core.boxes import Box
from histomode._core.tables import get_columns, make_table
from histomode._ndimage.run_length import Runs, concatenate_runs


@dataclass(frozen=True, eq=False)
class ObjectSet:
    """Objects labelled from 1, and a table with one row each and at least the `measure_objects` columns."""

    runs: Runs
    table: Array

    def __len__(self) -> int:
        return len(self.table)

    @property
    def boxes(self) -> Array:
        """The bounding boxes, as four rows: top, left, bottom and right."""
        return np.array([self.table[f"{axis}_{end}_px"] for end in ("start", "stop") for axis in "yx"])

    @property
    def sizes(self) -> Array:
        """The pixel count of each object."""
        return self.table["area_px" if len(self.runs.shape) == 2 else "volume_px"]

    def is_inside(self, box: Box) -> Array:
        """Return whether each object lies entirely inside `box`."""
        return box.contains(self.boxes)

    def has_centre_in(self, box: Box) -> Array:
        """Return whether the centre of each object's bounding box is inside `box`."""
        y, x = (self.boxes[:2] + self.boxes[2:]) // 2
        return (y >= box.top) & (x >= box.left) & (y < box.bottom) & (x < box.right)

    def take(self, selection: Array) -> Self:
        """Select objects by an index array or a boolean mask, and relabel them from 1."""
        table = self.table[selection]
        table["label"] = np.arange(1, len(table) + 1)
        return type(self)(self.runs.take(selection), table)

    def pack(self) -> Self:
        """Store the runs as int32, which halves their memory, until `gather_objects` converts them."""
        runs = self.runs
        return type(self)(Runs(runs.shape, *(column.astype(np.int32) for column in runs.columns)), self.table)

    def copy_to_mappings(self) -> Self:
        """Return a copy whose memory goes back to the system as soon as `gather_objects` has read it."""
        columns = copy_to_mapping(np.stack(self.runs.columns))
        return type(self)(Runs(self.runs.shape, *columns), copy_to_mapping(self.table))

    def translate(
        self, window: Box, bounds: Box, spacing_um: Sequence[float] | None, first_plane: int = 0, depth: int = 0
    ) -> Self:
        """Convert runs and table from the coordinates of `window` to those of the image `bounds`.

        A window of some of a stack's planes also needs its `first_plane`, and the stack's `depth`.
        """
        table, ndim = self.table.copy(), len(self.runs.shape)
        origin, shape = ((first_plane, *window[:2])[-ndim:], (depth or self.runs.shape[0], *bounds.shape)[-ndim:])
        for axis, offset, spacing in zip("zyx"[-ndim:], origin, spacing_um or (np.nan,) * ndim, strict=True):
            for column in (f"{axis}_px", f"{axis}_start_px", f"{axis}_stop_px"):
                table[column] += offset
            table[f"{axis}_um"] = table[f"{axis}_px"] * spacing
        table["touches_border"] = False
        for axis, length in zip("zyx"[-len(shape) :], shape, strict=True):
            table["touches_border"] |= (table[f"{axis}_start_px"] == 0) | (table[f"{axis}_stop_px"] == length)
        return type(self)(self.runs.translate(origin, shape), table)


def join_objects(object_sets: Sequence[ObjectSet]) -> ObjectSet:
    """Concatenate one or more object sets of the same image shape, and relabel them from 1."""
    table = np.concatenate([object_set.table for object_set in object_sets])
    table["label"] = np.arange(1, len(table) + 1)
    label = table["label"].repeat(np.concatenate([np.diff(object_set.runs.bounds) for object_set in object_sets]))
    return ObjectSet(replace(concatenate_runs([objects.runs for objects in object_sets]), label=label), table)


def join_time_points(frames: Sequence[ObjectSet], axis: int = 0) -> ObjectSet:
    """Stack the objects of each time point along a new T axis at `axis`, and add the column ``frame``."""
    shape = (len(frames), *frames[0].runs.shape)
    object_sets = []
    for index, frame in enumerate(frames):
        runs = replace(frame.runs, shape=shape, row=frame.runs.row + index * math.prod(shape[1:-1]))
        columns = {"label": frame.table["label"], "frame": np.full(len(frame), index)}
        object_sets.append(ObjectSet(runs, make_table(columns | get_columns(frame.table))))
    series = join_objects(object_sets)
    if axis:  # Runs follow the last axis and are sorted by row, so another axis order needs a new encoding.
        return ObjectSet(Runs.from_labels(np.moveaxis(series.runs.to_labels(), 0, axis)), series.table)
    return series


def gather_objects(object_sets: list[ObjectSet], keep_mask: Array, run_dtype: Any = np.int64) -> ObjectSet:
    """Concatenate the objects selected by `keep_mask`, labelled in raster order of their first pixels.

    `object_sets` is emptied during the copy, so that the runs and the table of a slide are in memory only once.
    """
    shape = object_sets[0].runs.shape
    run_counts = np.concatenate([np.diff(object_set.runs.bounds) for object_set in object_sets]) * keep_mask
    first_pixels = np.concatenate(
        [
            (object_set.runs.row * np.int64(shape[-1]) + object_set.runs.start)[object_set.runs.bounds[:-1]]
            for object_set in object_sets
        ]
    )
    order = np.flatnonzero(keep_mask)[np.argsort(first_pixels[keep_mask], kind="stable")]
    offsets = np.zeros(len(keep_mask), np.int64)
    offsets[order] = np.cumsum(run_counts[order]) - run_counts[order]
    row, start, stop = (np.empty(run_counts.sum(), run_dtype) for _ in range(3))
    table, ranks = np.empty(len(order), object_sets[0].table.dtype), np.zeros(len(keep_mask), np.int64)
    ranks[order], stop_row = np.arange(len(order)), len(keep_mask)
    while object_sets:
        object_set = object_sets.pop()
        rows, stop_row = slice(stop_row - len(object_set), stop_row), stop_row - len(object_set)
        source = expand_ranges(object_set.runs.bounds[:-1], object_set.runs.bounds[:-1] + run_counts[rows])
        target = expand_ranges(offsets[rows], offsets[rows] + run_counts[rows])
        row[target], start[target] = object_set.runs.row[source], object_set.runs.start[source]
        stop[target] = object_set.runs.stop[source]
        table[ranks[rows][keep_mask[rows]]] = object_set.table[keep_mask[rows]]
    table["label"] = np.arange(1, len(table) + 1)
    label = table["label"].astype(run_dtype).repeat(run_counts[order])
    return ObjectSet(Runs(shape, label, row, start, stop), table)
