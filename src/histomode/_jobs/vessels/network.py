"""Measures of connected tubular objects: skeleton length, branch points and distance from the tissue."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from histomode._core.arrays import Array
from histomode._core.boxes import Box
from histomode._core.processes import map_workers
from histomode._core.threads import map_threads
from histomode._measure.tissue_map import TissueMap
from histomode._ndimage.distance import compute_distance_map
from histomode._ndimage.run_length import Runs
from histomode._ndimage.skeleton import compute_neighbour_offsets, thin_labels
from histomode._tiling.plan import Tile, Tiling

_TILE_PX = 1024  # Blocks. A tile's labels then stay in the cache.
_HALO_PX = 64  # Blocks. Thinning is exact across tiles for objects up to about this thick.


@dataclass(frozen=True, eq=False)
class Network:
    """The 2-D or 3-D objects `runs`, whose skeleton and distance map are computed once for all regions.

    Attributes
    ----------
    runs : Runs
    spacing : tuple of float
        The size of a pixel along each axis, in the unit of the results.
    skeleton_block_px, distance_block_px : int
        The block sizes, along the last two axes, of the grids of the skeleton and of the distance map.
    """

    runs: Runs
    spacing: tuple[float, ...]
    skeleton_block_px: int
    distance_block_px: int

    def measure_skeleton(self, tissue: TissueMap) -> tuple[float, int]:
        """Return the length and the number of branch points of the skeleton within `tissue`."""
        y, x, lengths, is_branch_point = self._skeleton
        is_sampled = tissue.counts[y // tissue.block_px, x // tissue.block_px] > 0
        return float(lengths[is_sampled].sum()), int(np.count_nonzero(is_branch_point & is_sampled))

    def sample_distances(self, tissue: TissueMap) -> tuple[Array, Array]:
        """Return the distance to the nearest object, and the tissue area, of each block outside the objects."""
        if not self.runs.count:
            return np.empty(0), np.empty(0)
        counts = tissue.coarsen(self.distance_block_px).counts
        is_sampled = (self._distances > 0) & (counts > 0)
        return self._distances[is_sampled], np.broadcast_to(counts, is_sampled.shape)[is_sampled]

    @cached_property
    def _skeleton(self) -> tuple[Array, ...]:
        return _compute_skeleton(self.runs, self.spacing, self.skeleton_block_px)

    @cached_property
    def _distances(self) -> Array:
        runs, block_px = self.runs, self.distance_block_px
        plane, row, start, stop = _downscale_runs(runs, block_px)
        shape = (*runs.shape[:-2], *Box(0, 0, *runs.shape[-2:]).downscale(block_px).shape)
        is_outside = ~Runs(shape, runs.label, plane * shape[-2] + row, start, stop).to_mask()
        return compute_distance_map(is_outside, _scale_spacing(self.spacing, block_px))


def _scale_spacing(spacing: Sequence[float], block_px: int) -> Array:
    return np.multiply(spacing, [1] * (len(spacing) - 2) + [block_px] * 2)


def _compute_skeleton(runs: Runs, spacing: Sequence[float], block_px: int) -> tuple[Array, ...]:
    """Return the y, the x, the length of centre line and the branch point flag of each skeleton point."""
    plane, row, start, stop = _downscale_runs(runs, block_px)
    tiles = Tiling(Box(0, 0, *runs.shape[-2:]).downscale(block_px), _TILE_PX, _HALO_PX).tiles()

    def select_band(band_tiles: list[Tile]) -> tuple[list[Tile], list[Array]]:
        index = np.flatnonzero((row >= band_tiles[0].window.top) & (row < band_tiles[0].window.bottom))
        return band_tiles, [column[index] for column in (runs.label, plane, row, start, stop)]

    bands = (select_band([*group]) for _, group in itertools.groupby(tiles, lambda tile: tile.core.top))
    traced = map_workers(partial(_trace_band, runs.shape[:-2], _scale_spacing(spacing, block_px)), bands)
    y, x, lengths, is_branch_point = map(np.concatenate, zip(*itertools.chain.from_iterable(traced), strict=True))
    return y * block_px, x * block_px, lengths, is_branch_point


def _trace_band(
    stack_shape: tuple[int, ...], spacing: Array, band: tuple[list[Tile], list[Array]]
) -> list[tuple[Array, ...]]:
    """Return the skeleton points of each tile in one row of tiles, given the runs in that row."""
    tiles, (label, plane, row, start, stop) = band

    def trace_tile(tile: Tile) -> tuple[Array, ...]:
        top, left, _, right = tile.window
        index = np.flatnonzero((start < right) & (stop > left))
        if not len(index):
            return np.empty(0, int), np.empty(0, int), np.empty(0), np.empty(0, bool)
        shape = tuple(size + 2 for size in (*stack_shape, *tile.window.shape))
        rows = (plane[index] + len(shape) - 2) * shape[-2] + row[index] - top + 1
        columns = (np.clip(edge[index], left, right) - left + 1 for edge in (start, stop))
        points, lengths, is_branch_point = _trace(Runs(shape, label[index], rows, *columns).to_labels(), spacing)
        y, x = points[-2] + top - 1, points[-1] + left - 1
        in_core = tile.core.contains(np.array([y, x, y + 1, x + 1]))
        return y[in_core], x[in_core], lengths[in_core], is_branch_point[in_core]

    return map_threads(trace_tile, tiles)


def _downscale_runs(runs: Runs, block_px: int) -> tuple[Array, Array, Array, Array]:
    """Return the plane of each run, and the row, start and stop of the blocks that it intersects."""
    plane, row = np.divmod(runs.row, runs.shape[-2])
    return plane, row // block_px, runs.start // block_px, -(-runs.stop // block_px)


def _trace(labels: Array, spacing: Array) -> tuple[Array, Array, Array]:
    """Thin `labels`, and return the coordinates, lengths and branch points of the skeleton."""
    pixels, flat = thin_labels(labels), labels.ravel()
    offsets = compute_neighbour_offsets(labels.shape)
    neighbours = pixels[:, None] + offsets[offsets > 0]
    first, direction = np.nonzero(flat[neighbours] == flat[pixels, None])
    second = np.searchsorted(pixels, neighbours[first, direction])

    def sum_per_point(at_first: Array | None, at_second: Array | None) -> Array:
        return np.bincount(first, at_first, len(pixels)) + np.bincount(second, at_second, len(pixels))

    degrees, points = sum_per_point(None, None), np.array(np.unravel_index(pixels, labels.shape))
    # The pixel staircase is up to 8% longer than the curve. Averaging with both neighbours removes that.
    positions = points * spacing[:, None]
    for _ in range(2):
        sums = np.array([sum_per_point(axis[second], axis[first]) for axis in positions])
        positions = np.where(degrees == 2, (positions + sums) / 3, positions)
    half_lengths = np.linalg.norm(positions[:, first] - positions[:, second], axis=0) / 2
    # Adjacent junction pixels are one branch point, and the edges between them are no centre line.
    is_branch_point = degrees > 2
    within_junction = is_branch_point[first] & is_branch_point[second]
    is_branch_point[second[within_junction]] = False
    half_lengths[within_junction] /= 2
    return points, sum_per_point(half_lengths, half_lengths), is_branch_point
