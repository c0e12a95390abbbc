"""One mean-shift iteration for a batch of points at arbitrary positions.

Each stage is a separate loop. The loop over windows is then short enough for out-of-order execution to
overlap its iterations, and the other stages process eight points per vector.
"""

from typing import Any, NamedTuple

import numpy as np

from histomode._compiler import simd
from histomode._compiler.simd import Code, Memory, Value, Variable
from histomode._methods.mean_shift.bands import (
    AXIS_BITS,
    BLOCK_WIDTH,
    COUNT_BITS,
    BandLayout,
    get_band_height,
    get_group_size,
)
from histomode._methods.mean_shift.range_window import RangeSums
from histomode._methods.mean_shift.rows import RowLayout

BATCH_SIZE = 64
_WORDS = simd.VECTOR_BYTES // 8


class Batch(NamedTuple):
    """Buffers between the stages. Each array has one row of `BATCH_SIZE` per field."""

    windows: Any
    """The window's origin, its first block, and each channel's level."""
    run_sums: Any
    """A run's packed count and sums along Y and X, its sum along Z, and its sum in each channel."""
    totals: Any
    """The count of pixels in range, and their sums along each axis and channel."""


def make_batch(rows: RowLayout) -> Batch:
    """Allocate the buffers for one batch."""
    channels = len(rows.channels)
    return Batch(
        windows=np.empty((2 + channels, BATCH_SIZE), np.uint64),
        run_sums=np.empty((2 + channels, BATCH_SIZE), np.uint64),
        totals=np.empty((1 + len(rows.extent) + channels, BATCH_SIZE), rows.pixels.dtype),
    )


@simd.simd_intrinsic
def shift_points(
    code: Code,
    bands: BandLayout,
    points: Memory,
    length: Value,
    batch: Batch,
    visits: Memory,
    first: Value,
    hints: Memory,
) -> None:
    """Shift the visits that `points` lists, and store the results in `visits` from index `first`.

    The hint of a new visit is its source visit if the point did not move, otherwise `NO_HINT`.
    """
    zero, fields = code.constant(0), 1 + len(bands.channels)
    starts = [visits.size // fields * field for field in range(fields)]
    with code.loop(zero, length) as index:
        source = points[index]
        for start in starts:
            visits[start + first + index] = visits[start + source]
    with code.loop(zero, length, _WORDS) as index:
        _locate_windows(bands, [visits.vector(start + first + index) for start in starts], batch, index)
    with code.loop(zero, bands.block_count, bands.blocks_per_run) as run_start:
        run_length = (bands.block_count - run_start).minimum(bands.blocks_per_run)
        with code.loop(zero, length) as index:
            _sum_run(code, bands, run_start, run_length, batch, index)
        with code.loop(zero, length, _WORDS) as index:
            _add_run(bands, batch, index)
    with code.loop(zero, length, _WORDS) as index:
        point = [visits.vector(start + first + index) for start in starts]
        is_nonempty, mean = _compute_means(bands, point, batch, index)
        has_moved = is_nonempty.like(0)
        for start, new, old in zip(starts, mean, point, strict=True):
            visits[start + first + index] = is_nonempty.select(new, old)
            has_moved |= is_nonempty & new.not_equal(old)
        sources = points.vector(index, _WORDS)
        hints[first + index] = has_moved.select(sources.like(-1), sources)


def _locate_windows(bands: BandLayout, point: list[Value], batch: Batch, index: Value) -> None:
    position, *levels = point
    origin = (levels[0] < bands.split_level).select(position, position + bands.strides[2])
    first_block = (position & get_band_height(bands.pixels.bits) - 1) * bands.block_count
    for field, value in enumerate([origin, first_block, *levels]):
        batch.windows[index + field * BATCH_SIZE] = value
    for field in range(len(bands.extent) + len(point)):
        batch.totals[index + field * BATCH_SIZE] = position.like(0)


def _sum_run(code: Code, bands: BandLayout, start: Value, length: Value, batch: Batch, index: Value) -> None:
    """Sum the in-range pixels of one run of a point's blocks."""
    bits, group_size = bands.pixels.bits, get_group_size(len(bands.channels))
    lanes = BLOCK_WIDTH * get_band_height(bits)
    origin, first, *levels = (batch.windows[index + f * BATCH_SIZE] for f in range(2 + len(bands.channels)))
    sums = RangeSums(bands.range_window, [level.resize(bits).broadcast(lanes) for level in levels], group_size)
    weighted, z = Variable(code.constant(0)), Variable(code.constant(0))
    with code.loop(first + start, first + start + length, group_size) as first_block:
        for block in (first_block + offset for offset in range(group_size)):
            corner = origin + bands.blocks[block * 3]
            pixels = [bands.pixels.vector(corner + plane, lanes) for plane in bands.channels]
            count = sums.add(pixels, bands.limits.vector(block * lanes, lanes)).count(bits)
            weighted.value += count * bands.blocks[block * 3 + 1]
            z.value += count * bands.blocks[block * 3 + 2]

    y, x = _sum_lane_positions(code, sums.count.value)
    batch.run_sums[index] = weighted.value + ((y + (x << AXIS_BITS)).sum_lanes() << COUNT_BITS)
    if len(bands.extent) == 3:
        batch.run_sums[index + BATCH_SIZE] = z.value
    for field, partial_sums in enumerate(sums.get_sums(), 2):
        batch.run_sums[index + field * BATCH_SIZE] = simd.sum_words(*partial_sums).sum_lanes()


def _sum_lane_positions(code: Code, counts: Value) -> tuple[Value, Value]:
    """Return the sums of y and x within a block, by 64-bit word, given each lane's count of pixels."""
    x, y = np.divmod(range(counts.lanes), counts.lanes // BLOCK_WIDTH)
    if counts.bits > 8:
        y_terms, x_terms = (counts * code.vector(axis.tolist(), counts.bits) for axis in (y, x))
    else:
        # x86 cannot multiply bytes, so pairs are multiplied by the first's position. The second is a row lower.
        pairs = counts.reinterpret(16)
        y_terms, x_terms = (pairs * code.vector(axis[::2].tolist(), 16) for axis in (y, x))
        y_terms, x_terms = (y_terms + (pairs >> 8)).reinterpret(8), x_terms.reinterpret(8)
    return simd.sum_words(y_terms), simd.sum_words(x_terms)


def _add_run(bands: BandLayout, batch: Batch, index: Value) -> None:
    """Unpack the sums of a run into the totals."""
    packed, z, *level_sums = (
        batch.run_sums.vector(index + field * BATCH_SIZE) for field in range(2 + len(bands.channels))
    )
    count, x = packed & 2**COUNT_BITS - 1, packed >> COUNT_BITS + AXIS_BITS
    y = (packed >> COUNT_BITS & 2**AXIS_BITS - 1) - count * get_band_height(
        bands.pixels.bits
    )  # Remove the band offset.
    run_sums = [count, *[z, y, x][-len(bands.extent) :], *level_sums]
    for field, run_sum in enumerate(run_sums):
        offset = index + field * BATCH_SIZE
        batch.totals[offset] = batch.totals.vector(offset, _WORDS) + run_sum


def _compute_means(bands: BandLayout, point: list[Value], batch: Batch, index: Value) -> tuple[Value, list[Value]]:
    """Return whether each window is non-empty, and the position and levels of its mean."""
    axes, band_height = len(bands.extent), get_band_height(bands.pixels.bits)
    count, *totals = (batch.totals.vector(index + f * BATCH_SIZE, _WORDS) for f in range(axes + len(point)))
    is_nonempty = count.not_equal(0)
    means = [mean.resize(64) for mean in simd.divide_rounding(totals, is_nonempty.select(count, 1))]

    (position, *levels), (band_stride, z_stride, _) = point, bands.strides
    *dz, dy, dx = (mean - half for mean, half in zip(means, bands.extent, strict=False))
    row = position & band_height - 1
    band_shift = (row + dy).shift_signed(band_height.bit_length() - 1)
    position += (row + dy & band_height - 1) - row + band_shift * band_stride + dx * band_height
    shifted = [old + mean - bands.range_window.offset for old, mean in zip(levels, means[axes:], strict=True)]
    return is_nonempty, [position + dz[0] * z_stride if dz else position, *shifted]
