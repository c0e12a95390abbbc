"""Run-length encoded label images, whose memory is proportional to the object perimeters."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from histomode._compiler.jit import kernel
from histomode._compiler.simd import count_set_bits, pack_flag_bits
from histomode._core.arrays import Array, allocate_zeros, as_read_only, expand_ranges
from histomode._core.threads import map_threads

_PIXELS_PER_TASK = 1 << 20  # Keeps the temporary arrays of one task in cache.


@dataclass(frozen=True, eq=False)
class Runs:
    """Objects as runs of pixels along the last axis, sorted by label, row and start.

    Per-object arrays are in ascending label order.

    Attributes
    ----------
    shape : tuple of int
        The shape of the label image.
    label, row, start, stop : ndarray of int64
        Each run stands for ``labels.reshape(-1, shape[-1])[row, start:stop] = label``. Two runs of one
        object are never adjacent in a row. The nuclei of a tiled image, which are only drawn, selected and
        written, use int32.
    """

    shape: tuple[int, ...]
    label: Array
    row: Array
    start: Array
    stop: Array

    @classmethod
    def from_labels(cls, labels: Array) -> Self:
        """Encode the nonzero pixels of `labels`."""
        width = labels.shape[-1]
        rows = labels.reshape(-1, width)
        rows_per_task = max(1, _PIXELS_PER_TASK // width)

        def encode_rows(top: int) -> Array:
            pixels = rows[top : top + rows_per_task].ravel()
            is_edge = _mark_changes(pixels)
            is_edge[::width] = True
            edges = np.flatnonzero(is_edge)
            nonzero = np.flatnonzero(pixels[edges[:-1]])
            row, start = np.divmod(edges[nonzero], width)
            label = pixels[edges[nonzero]].astype(np.int64)
            return np.stack([label, row + top, start, edges[nonzero + 1] - row * width])

        table = np.concatenate(map_threads(encode_rows, range(0, len(rows), rows_per_task)), axis=1)
        return cls(labels.shape, *table.take(np.argsort(table[0], kind="stable"), axis=1))

    @property
    def columns(self) -> tuple[Array, Array, Array, Array]:
        """The arrays `label`, `row`, `start` and `stop`."""
        return self.label, self.row, self.start, self.stop

    @cached_property
    def bounds(self) -> Array:
        """Object `i` has the runs ``bounds[i]:bounds[i + 1]``."""
        return np.flatnonzero(_mark_changes(self.label))

    @property
    def count(self) -> int:
        """The number of objects."""
        return len(self.bounds) - 1

    @cached_property
    def boxes(self) -> Array:
        """The bounding boxes, one column per object: the start along each axis, then the exclusive stop."""
        first_runs = self.bounds[:-1]
        rows = np.unravel_index(self.row, self.shape[:-1]) if len(self.shape) > 2 else (self.row,)
        low = np.minimum.reduceat([*rows, self.start], first_runs, axis=1)
        high = np.maximum.reduceat([*rows, self.stop - 1], first_runs, axis=1) + 1
        return np.concatenate([low, high])

    @property
    def touches_border(self) -> Array:
        """Whether each object has a pixel on the image border."""
        on_border = (self.start == 0) | (self.stop == self.shape[-1])
        rows = np.unravel_index(self.row, self.shape[:-1]) if len(self.shape) > 2 else (self.row,)
        for position, length in zip(rows, self.shape[:-1], strict=True):
            on_border |= (position == 0) | (position == length - 1)
        return np.logical_or.reduceat(on_border, self.bounds[:-1])

    def areas(self) -> Array:
        """Return the pixel count of each object."""
        return np.add.reduceat(self.stop - self.start, self.bounds[:-1])

    def count_true(self, mask: Array) -> Array:
        """Return the number of true pixels of the boolean `mask` in each object."""
        flags, counts = as_read_only(mask.ravel().view(np.uint8)), np.empty(self.count, np.int64)
        _count_true(flags, self.shape[-1], self.bounds, self.row, self.start, self.stop, counts)
        return counts

    def compute_sum_and_max(self, image: Array) -> Array:
        """Return the sum and the maximum of the uint8 `image` over each object, as two rows."""
        rows = np.ascontiguousarray(image).reshape(-1, self.shape[-1])
        totals = np.empty((2, self.count), np.int64)
        _compute_sum_and_max(rows, self.bounds, self.row, self.start, self.stop, totals)
        return totals

    def list_pixel_indices(self) -> Array:
        """Return the flat index of every pixel, grouped by object."""
        origin = self.row * self.shape[-1]
        return expand_ranges(origin + self.start, origin + self.stop)

    def take(self, selection: Array) -> Self:
        """Select objects by an index array or a boolean mask, and relabel them from 1."""
        first_runs, stop_runs = self.bounds[:-1][selection], self.bounds[1:][selection]
        index = expand_ranges(first_runs, stop_runs)
        label = np.arange(1, len(first_runs) + 1).repeat(stop_runs - first_runs)
        return type(self)(self.shape, label, self.row[index], self.start[index], self.stop[index])

    def split(self, run_count: int) -> list[Self]:
        """Split between objects into one or more chunks of approximately `run_count` runs."""
        starts = self.bounds[np.searchsorted(self.bounds, np.arange(run_count, len(self.label), run_count))]
        indices = sorted({*starts.tolist()} - {len(self.label)})
        columns = (np.split(column, indices) for column in self.columns)
        return [type(self)(self.shape, *chunk) for chunk in zip(*columns, strict=True)]

    def upscale(self, factor: int, shape: tuple[int, ...]) -> Self:
        """Replace each pixel of 2-D objects by a square of side `factor`, and crop to `shape`."""
        if factor == 1:
            return self
        row = (self.row[:, None] * factor + np.arange(factor)).ravel()
        order = np.argsort(self.label.repeat(factor) * (shape[0] + factor) + row, kind="stable")
        order = order[row[order] < shape[0]]
        source = order // factor
        stop = np.minimum(self.stop[source] * factor, shape[1])
        return type(self)(shape, self.label[source], row[order], self.start[source] * factor, stop)

    def translate(self, origin: Sequence[int], shape: tuple[int, ...]) -> Self:
        """Move the runs of a window whose first pixel is at `origin` into an image of `shape`."""
        indices = np.unravel_index(self.row, self.shape[:-1])
        row = np.ravel_multi_index(tuple(map(np.add, indices, origin[:-1], strict=True)), shape[:-1])
        return type(self)(shape, self.label, row, self.start + origin[-1], self.stop + origin[-1])

    def rasterize(self, image: Array, values: Array | int) -> Array:
        """Write `values` (a scalar, or one per object) into the C-contiguous `image`, and return it."""
        target = image.view(np.uint8) if image.dtype == bool else image
        if self.count:
            values = np.full(self.count, values, target.dtype)
            _fill_runs(target.reshape(-1, self.shape[-1]), self.bounds, *self.columns[1:], values)
        return image

    def to_labels(self) -> Array:
        """Return the int32 label image."""
        return self.rasterize(allocate_zeros(self.shape, np.int32), self.label[self.bounds[:-1]])

    def to_mask(self) -> Array:
        """Return the boolean mask of all objects."""
        return self.rasterize(np.zeros(self.shape, bool), True)


def concatenate_runs(run_sets: Sequence[Runs]) -> Runs:
    """Concatenate one or more `Runs` of the same shape as int64, without relabelling."""
    columns = zip(*(runs.columns for runs in run_sets), strict=True)
    return Runs(run_sets[0].shape, *(np.concatenate(column, dtype=np.int64) for column in columns))


def _mark_changes(values: Array) -> Array:
    """Return a mask, one longer than `values`, that is true at both ends and where the value changes."""
    is_change = np.ones(len(values) + 1, bool)
    np.not_equal(values[1:], values[:-1], out=is_change[1:-1])
    return is_change


@kernel
def _fill_runs(image: Array, bounds: Array, row: Array, start: Array, stop: Array, values: Array) -> None:
    for index in range(len(values)):
        value = values[index]
        for run in range(np.uint64(bounds[index]), np.uint64(bounds[index + 1])):
            line = image[row[run]]
            for x in range(np.uint64(start[run]), np.uint64(stop[run])):
                line[x] = value


@kernel
def _count_true(flags: Array, width: int, bounds: Array, row: Array, start: Array, stop: Array, counts: Array) -> None:
    for index in range(len(counts)):
        count = 0
        for run in range(np.uint64(bounds[index]), np.uint64(bounds[index + 1])):
            end = row[run] * width + stop[run]
            for position in range(row[run] * width + start[run], end, 64):
                count += count_set_bits(pack_flag_bits(flags, position, end, True))
        counts[index] = count


@kernel
def _compute_sum_and_max(image: Array, bounds: Array, row: Array, start: Array, stop: Array, totals: Array) -> None:
    for index in range(len(bounds) - 1):
        total = maximum = np.int64(0)
        for run in range(np.uint64(bounds[index]), np.uint64(bounds[index + 1])):
            line = image[row[run]]
            for x in range(np.uint64(start[run]), np.uint64(stop[run])):
                total += np.int64(line[x])
                maximum = max(maximum, np.int64(line[x]))
        totals[0, index], totals[1, index] = total, maximum
