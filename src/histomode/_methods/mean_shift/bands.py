"""A memory layout in which a few vector loads cover a whole window.

The image is stored in bands of rows, column by column, so that one register holds a block 8 columns wide. For
bytes, the paper's disc takes 12 blocks of 8 rows with AVX-512, or 20 of 4 rows, against 25 loads by rows.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from histomode._compiler import simd
from histomode._compiler.jit import kernel
from histomode._compiler.simd import Code, Value
from histomode._core.arrays import Array
from histomode._methods.mean_shift.levels import Levels
from histomode._methods.mean_shift.range_window import get_range_limits
from histomode._methods.mean_shift.rows import RowLayout
from histomode._methods.mean_shift.window import Window

BLOCK_WIDTH = 8
# A block's weight packs 1, y and x, so that one multiplication by its pixel count gives three sums.
COUNT_BITS, AXIS_BITS = 12, 26


class BandLayout(NamedTuple):
    """The image in bands, and the window as blocks. In intrinsics the fields are `Value` or `Memory`."""

    pixels: Any
    """Axes: copy, C, Z, band, X, row in the band. A point's position is its flat index in channel 0."""
    channels: Any
    extent: Any
    strides: Any
    """The element strides of the band, Z and copy axes."""
    split_level: Any
    """Points at or above this level read the second copy.

    If the levels span their dtype, no value is left for the margin, and differences would wrap into range.
    Low points then read a copy with the high levels clipped, and high points one with the low levels clipped.
    """
    blocks: Any
    """For a centre on each row of a band: each block's flat offset, weight and z."""
    limits: Any
    """The range limit for each lane of each block; see `get_range_limits`."""
    block_count: Any
    blocks_per_run: Any
    """The number of blocks that can be summed before a lane or a weight overflows."""
    range_window: Any


def get_band_height(bits: int) -> int:
    """Return the number of rows with which a block of `bits`-bit pixels fills a register."""
    return max((64 if simd.has_avx512() else 32) // bits, 1)


def get_group_size(channel_count: int) -> int:
    """Return the number of blocks per loop iteration. In colour, more would exceed the 16 AVX2 registers."""
    return 1 if channel_count > 1 else 2 if simd.has_avx512() else 4


def make_band_layout(levels: Levels, window: Window, rows: RowLayout) -> BandLayout:
    """Allocate the banded image, and compute the blocks of `window` in it."""
    dtype = levels.values.dtype
    band_height, max_value = get_band_height(8 * dtype.itemsize), int(np.iinfo(dtype).max)
    channel_count, depth, height, width = rows.pixels.shape
    copy_count = 1 if levels.max_level + 2 * levels.radius < max_value else 2
    pixels = np.empty((copy_count, channel_count, depth, height // band_height, width, band_height), dtype)
    copy_stride, channel_stride, z_stride, band_stride, *_ = (s // dtype.itemsize for s in pixels.strides)

    group_size = get_group_size(channel_count)
    corners, in_window = _cover_with_blocks(window, band_height, group_size)
    dz, dy, dx = np.moveaxis(corners, -1, 0)
    centre_row = np.arange(band_height)[:, None]
    offsets = dz * z_stride + (dy + centre_row) // band_height * band_stride + dx * band_height - centre_row
    y, x = dy + window.extent[1] + band_height, dx + window.extent[2]  # Never negative.
    weights = 1 + (y << COUNT_BITS) + (x << COUNT_BITS + AXIS_BITS)

    lanes = BLOCK_WIDTH * band_height
    max_weight = lanes * (int(max(y.max(), x.max())) + BLOCK_WIDTH)
    blocks_per_run = min(
        (2**COUNT_BITS - 1) // lanes,
        (2**AXIS_BITS - 1) // max_weight,
        max_value // (BLOCK_WIDTH - 1),
        max_value // (2 * levels.radius + 1) * group_size,
    )
    limits = np.array([limit & max_value for limit in get_range_limits(levels)], dtype)
    return BandLayout(
        pixels,
        channels=tuple(range(0, copy_stride, channel_stride)),
        extent=rows.extent,
        strides=(band_stride, z_stride, copy_stride),
        split_level=levels.max_level + 1 if copy_count == 1 else max_value // 2 + 1,
        blocks=np.stack([offsets, weights, dz + window.extent[0]], axis=-1),
        limits=simd.aligned_copy(limits[in_window.astype(np.intp)]),
        block_count=corners.shape[1],
        blocks_per_run=blocks_per_run - blocks_per_run % group_size,
        range_window=rows.range_window,
    )


@functools.lru_cache(maxsize=4)
def _cover_with_blocks(window: Window, band_height: int, group_size: int) -> tuple[Array, Array]:
    """For a centre on each row of a band, return each block's corner (dz, dy, dx) and its lane mask."""
    extent_z = window.extent[0]
    covers = []
    for centre_row in range(band_height):
        band, row = np.divmod(window.rows[:, 1] + centre_row, band_height)
        first_band = band.min()
        half_widths = np.full((2 * extent_z + 1, band.max() - first_band + 1, band_height), -1)
        half_widths[window.rows[:, 0] + extent_z, band - first_band, row] = window.rows[:, 2]
        max_half_widths = half_widths.max(axis=-1)
        starts = np.arange(0, 2 * max_half_widths.max() + 1, BLOCK_WIDTH)
        z, band, block = np.nonzero(starts <= 2 * max_half_widths[..., None])
        dx = starts[block] - max_half_widths[z, band]
        in_window = abs(dx[:, None] + np.arange(BLOCK_WIDTH))[..., None] <= half_widths[z, band][:, None]
        dy = (band + first_band) * band_height - centre_row
        covers.append((np.column_stack([z - extent_z, dy, dx]), in_window.reshape(len(z), -1)))
    # Padding to equal block counts makes the loop exit predictable.
    max_block_count = max(len(corners) + -len(corners) % group_size for corners, _ in covers)
    return (
        np.array([np.pad(corners, ((0, max_block_count - len(corners)), (0, 0)), "edge") for corners, _ in covers]),
        np.array([np.pad(in_window, ((0, max_block_count - len(in_window)), (0, 0))) for _, in_window in covers]),
    )


@kernel(_nrt=False)
def fill_bands(rows: RowLayout, bands: BandLayout, values: Array, start: int, stop: int) -> None:
    """Copy `values` into bands `start` to `stop` of both layouts, indexed across channels and planes."""
    _, depth, height, width = values.shape
    copies, _, padded_depth, band_count, padded_width, band_height = bands.pixels.shape
    for index in range(start, stop):
        plane, band = divmod(index, band_count)
        channel, padded_z = divmod(plane, padded_depth)
        z = padded_z - (padded_depth - depth) // 2
        for padded_y in range(band * band_height, (band + 1) * band_height):
            y = padded_y - rows.extent[-2]
            target = rows.pixels[channel, padded_z, padded_y]
            for x in range(np.uint64(padded_width)):
                target[x] = rows.max_level + rows.range_window.offset  # The margin: out of every range.
            if 0 <= z < depth and 0 <= y < height:
                source = values[channel, z, y]
                for x in range(np.uint64(width)):
                    target[np.uint64(rows.extent[-1]) + x] = source[x]
        _fill_band(rows, bands, index, padded_width, copies)


@simd.simd_intrinsic
def _fill_band(code: Code, rows: RowLayout, bands: BandLayout, band: Value, width: Value, copies: Value) -> None:
    band_height, lanes = get_band_height(bands.pixels.bits), rows.pixels.lanes
    first = band * width * band_height
    with code.loop(code.constant(0), copies) as copy, code.loop(code.constant(0), width, lanes) as start:
        x = start.minimum(width - lanes)
        is_high_copy = copy.not_equal(0)
        min_value = is_high_copy.select(bands.split_level - bands.range_window.offset, 0)
        max_value = is_high_copy.select(rows.max_level, bands.split_level + bands.range_window.offset - 1)
        lines = []
        for row in range(band_height):
            line = rows.pixels.vector(first + width * row + x)
            line = (line < rows.max_level + 1).select(line, is_high_copy.select(min_value, max_value))
            lines.append((line < min_value).select(line.like(min_value), line.minimum(max_value)))
        lines = [line.resize(bands.pixels.bits) for line in lines]
        while len(lines) > 1:
            count, half = lines[0].lanes, len(lines) // 2
            order = [lane + side for lane in range(count) for side in (0, count)]
            lines = [a.shuffle(order, b) for a, b in zip(lines[:half], lines[half:], strict=True)]
        bands.pixels[copy * bands.strides[2] + first + x * band_height] = lines[0]
