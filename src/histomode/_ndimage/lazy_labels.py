"""Label images that are too large for memory and are computed one window at a time."""

import math
import operator
from functools import cached_property
from typing import Any

import numpy as np

from histomode._compiler.jit import kernel
from histomode._core.arrays import Array, allocate_zeros
from histomode._core.errors import InputError
from histomode._ndimage.run_length import Runs

CHUNK_PX, SLAB_PLANES = 1024, 16
"""The chunk size along Y and X, and along Z, in which large label images are computed and stored."""

_MAX_WINDOW_GB = 8.0


class LazyArray:
    """A read-only array that supports integer and slice indices. ``numpy.asarray`` computes all of it."""

    def __init__(self, shape: tuple[int, ...], dtype: Any) -> None:
        self.shape, self.dtype = shape, np.dtype(dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of shape {self.shape}, {self.dtype}: slice it to get an array>"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[...], dtype)

    # By default, `labels == 3` would evaluate to a scalar False.
    def __eq__(self, other: object) -> Any:
        return self[...] == other

    def __ne__(self, other: object) -> Any:
        return self[...] != other

    def __gt__(self, other: Any) -> Any:
        return self[...] > other

    def __getitem__(self, index: Any) -> Any:
        keys = list(index) if isinstance(index, tuple) else [index]
        ellipsis = next((n for n, key in enumerate(keys) if key is Ellipsis), len(keys))
        keys[ellipsis : ellipsis + 1] = [slice(None)] * (self.ndim - len(keys) + (ellipsis < len(keys)))
        if len(keys) != self.ndim or not all(isinstance(key, slice | int | np.integer) for key in keys):
            raise IndexError(f"expected at most {self.ndim} integer or slice indices")
        ranges, final_index = [], []
        for key, length in zip(keys, self.shape, strict=True):
            selected = range(length)[key if isinstance(key, slice) else operator.index(key)]
            indices = range(selected, selected + 1) if isinstance(selected, int) else selected
            ranges.append(indices if indices.step > 0 else indices[::-1])
            final_index.append(0 if isinstance(selected, int) else slice(None, None, 1 if indices.step > 0 else -1))
        shape = [len(indices) for indices in ranges]
        if (size_gb := math.prod(shape) * self.dtype.itemsize / 1e9) > _MAX_WINDOW_GB:
            raise InputError(f"the labels would need {size_gb:.3g} GB; use a smaller slice or a larger stride")
        window = allocate_zeros(shape, self.dtype)
        if window.size:
            self.fill(window, ranges)
        return window[tuple(final_index)]

    def fill(self, window: Array, ranges: list[range]) -> None:
        """Write the values at `ranges` (one ascending range per axis) into the zero-filled `window`."""
        raise NotImplementedError


class LazyLabels(LazyArray):
    """The label image of run-length encoded objects."""

    def __init__(self, runs: Runs) -> None:
        super().__init__(runs.shape, np.uint32)
        self._runs = runs

    def max(self) -> int:
        """Return the highest label."""
        return int(self._runs.label[-1]) if len(self._runs.label) else 0

    @cached_property
    def _extents(self) -> Array:
        """The first row, start, last row and stop of each object."""
        runs, first_runs = self._runs, self._runs.bounds[:-1]
        left, right = np.minimum.reduceat(runs.start, first_runs), np.maximum.reduceat(runs.stop, first_runs)
        return np.stack([runs.row[first_runs], left, runs.row[runs.bounds[1:] - 1], right], axis=1)

    def fill(self, window: Array, ranges: list[range]) -> None:
        *stack_ranges, rows, columns = ranges
        plane_indices = np.full(self.shape[:-2], -1)
        plane_indices[np.ix_(*stack_ranges)] = np.arange(math.prod(window.shape[:-2])).reshape(window.shape[:-2])
        first_row, last_row = np.ravel_multi_index([[one[0], one[-1]] for one in ranges[:-1]], self.shape[:-1])
        _fill_window(
            window.reshape(-1, len(rows), len(columns)),
            plane_indices.ravel(),
            (int(first_row), int(last_row), int(self.shape[-2]), rows.start, rows.step, columns.start, columns.step),
            self._extents,
            self._runs.bounds,
            *self._runs.columns,
        )


@kernel
def _fill_window(
    window: Array,
    plane_indices: Array,
    grid: tuple[int, ...],
    extents: Array,
    bounds: Array,
    label: Array,
    row: Array,
    start: Array,
    stop: Array,
) -> None:
    """Draw the runs on `grid`. `plane_indices` maps each plane of the image to one of `window`, or to -1."""
    first_row, last_row, height, y_start, y_step, x_start, x_step = grid
    _, row_count, column_count = window.shape
    x_stop = x_start + column_count * x_step
    for index in range(len(extents)):
        box = extents[index]
        if box[0] > last_row or box[2] < first_row or box[1] >= x_stop or box[3] <= x_start:
            continue
        for run in range(bounds[index], bounds[index + 1]):
            plane, offset = plane_indices[row[run] // height], row[run] % height - y_start
            if plane < 0 or offset < 0 or offset % y_step or offset >= row_count * y_step:
                continue
            line = window[plane, offset // y_step]
            first, end = -((x_start - start[run]) // x_step), -((x_start - stop[run]) // x_step)
            for x in range(max(first, 0), min(end, column_count)):
                line[x] = label[run]
