"""The first iterations of the paths, vectorized over a row of adjacent pixels, one per lane.

This applies while the points remain on their own pixels, which in smooth regions is until convergence.
"""

from typing import Any, NamedTuple

import numpy as np

from histomode._compiler import simd
from histomode._compiler.simd import Code, Memory, Value, Variable
from histomode._methods.mean_shift.levels import Levels
from histomode._methods.mean_shift.range_window import RangeSums, get_range_limits, make_range_window
from histomode._methods.mean_shift.window import Window

# Levels rarely change for more iterations than this; those points continue individually.
_MAX_ROW_ITERATIONS = 8
# Shifting one point costs this many vector loads, plus 1.5 per vector of its window.
_POINT_SHIFT_OVERHEAD = 20


class RowLayout(NamedTuple):
    """The image with a margin that is out of range. In intrinsics the fields are `Value` or `Memory`."""

    pixels: Any
    """Axes C, Z, Y, X, in a dtype wide enough for the sums over a window."""
    channels: Any
    """The flat index at which each channel starts. Kernels are specialized on the length of this tuple."""
    extent: Any
    """The window's extent along ([Z,] Y, X). Kernels are specialized on this length too."""
    spans: Any
    """For each row of the window: its flat offset, its length, then for each axis the weight of the
    count up to the end of that row."""
    range_window: Any
    limit: Any
    max_level: Any
    min_active_points: Any
    """A row iteration is faster than individual shifts only with at least this many active points."""


def make_row_layout(levels: Levels, window: Window) -> RowLayout:
    """Allocate the padded image, and compute the spans of `window` in it."""
    channels, *shape = levels.values.shape
    max_sum = max(window.size, 2) * max(2 * levels.radius + 1, 2 * max(window.extent))
    max_value = max(max_sum, levels.max_level + 2 * levels.radius + 1, 2**16 - 1)
    dtype = np.promote_types(np.min_scalar_type(max_value), levels.values.dtype)
    lanes = simd.VECTOR_BYTES // dtype.itemsize
    depth, height, width = (length + 2 * half for length, half in zip(shape, window.extent, strict=True))
    height, width = height + -height % 8, width + lanes  # Pad to full bands and a full last vector.
    pixels = np.empty((channels, depth, height, width), dtype)

    dz, dy, half = window.rows.T
    extent_z, extent_y, extent_x = window.extent
    lengths = 2 * half + 1
    # `_sum_windows` adds each pixel once for itself and once for every later one, and subtracts that from x.
    end_x = half + 1 + extent_x + lengths.sum() - lengths.cumsum()
    # Summation by parts turns the weights of each row's count into those of the running count.
    weights = -np.diff([dz + extent_z, dy + extent_y, end_x][-window.spatial_ndim :], append=0)
    spans = np.column_stack([(dz * height + dy) * width - half, lengths, *weights])
    point_cost = _POINT_SHIFT_OVERHEAD + 1.5 * window.size * levels.values.itemsize / simd.VECTOR_BYTES
    return RowLayout(
        pixels,
        channels=tuple(range(0, pixels.size, pixels[0].size)),
        extent=window.extent[-window.spatial_ndim :],
        spans=np.ascontiguousarray(spans),
        range_window=make_range_window(levels),
        limit=get_range_limits(levels)[1],
        max_level=levels.max_level,
        min_active_points=1 + int((window.size + _POINT_SHIFT_OVERHEAD) / point_cost),
    )


@simd.simd_intrinsic
def shift_row(code: Code, rows: RowLayout, start: Value, states: Memory, index: Value, stride: Value) -> Value:
    """Shift the points of one vector of pixels from flat index `start`. Return the unconverged lanes' bits.

    The points are stored in `states` from `index`: one field per axis (the shift plus the extent), then
    one per channel.
    """
    levels = [Variable(rows.pixels.vector(start + plane)) for plane in rows.channels]
    zero = levels[0].value.like(0)
    shifts = [Variable(zero + half) for half in rows.extent]
    unfinished = Variable(code.constant(0))
    with code.when(_has_varying_windows(code, rows, start)):
        unfinished.value = _shift_in_place(code, rows, start, shifts, levels).as_bits()
    for field, variable in enumerate(shifts + levels):
        states[index + stride * field] = variable.value
    return unfinished.value


def _has_varying_windows(code: Code, rows: RowLayout, start: Value) -> Value:
    """Return whether the windows of this row contain more than one value. If not, no point moves."""
    is_constant = Variable(~code.false)
    with code.loop(code.constant(0), rows.spans.size, 2 + len(rows.extent), condition=is_constant) as span:
        last = rows.spans[span + 1] - 1
        with code.loop(code.constant(0), last + rows.pixels.lanes, rows.pixels.lanes) as x:
            for plane in rows.channels:
                pixels = rows.pixels.vector(start + plane + rows.spans[span] + x.minimum(last))
                is_constant.value &= ~pixels.not_equal(rows.pixels[start + plane]).as_bits().not_equal(0)
    return ~is_constant.value


def _shift_in_place(code: Code, rows: RowLayout, start: Value, shifts: list[Variable], levels: list[Variable]) -> Value:
    """Shift the points until they converge or leave their pixels. Return the unconverged lanes."""
    active = Variable(levels[0].value < rows.max_level + 1)
    no_lanes = active.value.like(0)
    departed, has_enough_active = Variable(no_lanes), Variable(code.false)
    with code.loop(code.constant(0), code.constant(_MAX_ROW_ITERATIONS), condition=has_enough_active):
        count, totals = _sum_windows(code, rows, start, [level.value for level in levels])
        active.value &= count.not_equal(0)
        means = simd.divide_rounding(totals, count.not_equal(0).select(count, 1))
        moved = changed = no_lanes
        for shift, half, mean in zip(shifts, rows.extent, means, strict=False):
            moved |= mean.not_equal(half)
            shift.value = active.value.select(mean, shift.value)
        for level, mean in zip(levels, means[len(shifts) :], strict=True):
            changed |= mean.not_equal(rows.range_window.offset)
            level.add_where(active.value, mean - rows.range_window.offset)
        departed.value |= active.value & moved
        active.value &= changed & ~moved
        has_enough_active.value = ~(active.value.count() < rows.min_active_points)
    return departed.value | active.value


def _sum_windows(code: Code, rows: RowLayout, start: Value, levels: list[Value]) -> tuple[Value, list[Value]]:
    """Return each lane's count of pixels in range, and their sums along each axis and channel."""
    zero, sums = levels[0].like(0), RangeSums(rows.range_window, levels)
    positions = [Variable(zero) for _ in rows.extent]

    def add_pixel(index: Value) -> None:
        sums.add([rows.pixels.vector(index + plane) for plane in rows.channels], zero + rows.limit)
        positions[-1].value -= sums.count.value

    with code.loop(code.constant(0), rows.spans.size, 2 + len(positions)) as span:
        first, length = start + rows.spans[span], rows.spans[span + 1]
        # The length is odd: one pixel, and then pairs.
        add_pixel(first)
        with code.when(length.not_equal(1)), code.loop(code.constant(1), length, 2) as x:
            add_pixel(first + x)
            add_pixel(first + x + 1)
        for axis, total in enumerate(positions):
            total.value += sums.count.value * rows.spans[span + 2 + axis]
    return sums.count.value, [*(total.value for total in positions), *(total for (total,) in sums.get_sums())]
