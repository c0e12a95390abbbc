"""Tracing of the paths that start in a tile to their modes.

Points are shifted breadth-first, not path by path, so that consecutive shifts have no data dependency.
"""

from typing import Any, NamedTuple

import numpy as np

from histomode._compiler import simd
from histomode._compiler.jit import inline_kernel, kernel
from histomode._core.arrays import Array
from histomode._methods.mean_shift.bands import BandLayout, get_band_height
from histomode._methods.mean_shift.graph import NO_HINT, Graph, assign_point_ids, find_modes, reset_graph
from histomode._methods.mean_shift.points import BATCH_SIZE, Batch, make_batch, shift_points
from histomode._methods.mean_shift.rows import RowLayout, shift_row

# In pixels. Larger tiles share more paths; this size keeps the graph in the L2 cache.
TILE_SIZE = 8192
# Few paths are longer. The interval doubles with each rehash, so it eventually exceeds any cycle length.
_BATCHES_BEFORE_REHASH = 32


class Workspace(NamedTuple):
    """One thread's buffers for a tile."""

    tile_width: int
    """A power of two and a multiple of the lane count."""
    states: Array
    """The output of `shift_row` for each pixel."""
    active_pixels: Array
    """The pixels whose paths have not converged after `shift_row`."""
    batch: Batch


def make_workspace(rows: RowLayout, tile_width: int) -> Workspace:
    """Allocate the buffers for one tile."""
    channels, axes = len(rows.channels), len(rows.extent)
    return Workspace(
        tile_width,
        states=np.empty((axes + channels, TILE_SIZE), rows.pixels.dtype),
        active_pixels=np.empty(TILE_SIZE, np.uint32),
        batch=make_batch(rows),
    )


@kernel(_nrt=False)
def filter_tiles(
    rows: RowLayout, bands: BandLayout, workspace: Workspace, graph: Graph, tiles: Array, filtered: Array
) -> int:
    """Filter `tiles` (z, y, x, height, width). Return the number completed before `graph` overflowed."""
    channels, axes = len(rows.channels), len(rows.extent)
    for tile in range(len(tiles)):
        z, y, x = tiles[tile, 0], tiles[tile, 1], tiles[tile, 2]
        height, width = tiles[tile, 3], tiles[tile, 4]
        path_count = _start_paths(rows, bands, workspace, graph, tiles[tile])
        if path_count:
            count = _trace_paths(bands, workspace, graph, path_count)
            if not count:
                return tile
            find_modes(graph, path_count, count)
        for channel in range(channels):
            levels = workspace.states[axes + channel]
            for index in range(np.uint64(path_count)):
                mode = graph.modes[graph.point_ids[index]]
                levels[workspace.active_pixels[index]] = graph.visits[1 + channel, mode]
            for line in range(height):
                target = filtered[channel, z, y + line]
                for column in range(np.uint64(width)):
                    target[np.uint64(x) + column] = levels[np.uint64(line * workspace.tile_width) + column]
    return len(tiles)


@inline_kernel
def _start_paths(rows: RowLayout, bands: BandLayout, workspace: Workspace, graph: Graph, tile: Array) -> int:
    """Run the first iterations by rows, and log the unconverged points. Return their count."""
    channels, axes = len(rows.channels), len(rows.extent)
    z, y, x, height, width = tile[0], tile[1], tile[2], tile[3], tile[4]
    _, _, padded_height, padded_width = rows.pixels.shape
    lanes = _get_lane_count(rows.pixels)
    centre_z = z + rows.extent[0] if axes == 3 else z
    count = 0
    for line in range(height):
        start = (centre_z * padded_height + y + line + rows.extent[-2]) * padded_width + x + rows.extent[-1]
        for column in range(0, width, lanes):
            first = line * workspace.tile_width + column
            unfinished = shift_row(rows, start + column, workspace.states, first, TILE_SIZE)
            while unfinished:
                workspace.active_pixels[np.uint64(count)] = first + simd.find_lowest_set_bit(unfinished)
                unfinished &= unfinished - 1
                count += 1

    band_height, line_bits = _get_band_height(bands.pixels), simd.find_lowest_set_bit(workspace.tile_width)
    for index in range(np.uint64(count)):
        pixel = workspace.active_pixels[index]
        new_z = z + np.int64(workspace.states[0, pixel]) if axes == 3 else z
        new_y = y + (pixel >> line_bits) + np.int64(workspace.states[axes - 2, pixel])
        new_x = x + (pixel & workspace.tile_width - 1) + np.int64(workspace.states[axes - 1, pixel])
        band = new_z * bands.strides[1] + new_y // band_height * bands.strides[0]
        graph.point_ids[index] = NO_HINT
        graph.visits[0, index] = band + new_x * band_height + new_y % band_height
        for channel in range(channels):
            graph.visits[1 + channel, index] = workspace.states[axes + channel, pixel]
    return count


@simd.simd_intrinsic
def _get_lane_count(code: simd.Code, pixels: simd.Memory) -> simd.Value:
    """Return a compile-time constant, which an expression of ``pixels.itemsize`` is not."""
    return code.constant(pixels.lanes)


@simd.simd_intrinsic
def _get_band_height(code: simd.Code, pixels: simd.Memory) -> simd.Value:
    return code.constant(get_band_height(pixels.bits))


@inline_kernel
def _trace_paths(bands: BandLayout, workspace: Workspace, graph: Graph, path_count: int) -> int:
    """Shift every point reachable from the path starts. Return the point count, or 0 on overflow."""
    zero: Any = np.int64(0)  # With a literal, Numba would compile the callees twice.
    started = shifted = salt = batch_count = zero
    count = reset_graph(graph)
    while shifted < count or started < path_count:
        if count - shifted < BATCH_SIZE and started < path_count:
            # Starting one batch of paths at a time keeps the active ones close together in memory.
            first, length = started, min(path_count - started, BATCH_SIZE)
            started, batch_count = started + length, 0
        else:
            first, length = path_count + shifted, min(count - shifted, BATCH_SIZE)
            if first + length > len(graph.modes):
                return 0
            points = graph.first_visits[shifted:]
            shift_points(bands, points, length, workspace.batch, graph.visits, first, graph.point_ids)
            shifted, batch_count = shifted + length, batch_count + 1
            # The points of a cycle can keep evicting each other from the table; a new salt separates them.
            salt += batch_count == _BATCHES_BEFORE_REHASH << salt
        count = assign_point_ids(graph, first, first + length, count, salt)
    return count
