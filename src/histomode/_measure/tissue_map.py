"""A block-wise map of tissue area, small enough to store with every result."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from histomode._compiler.jit import kernel
from histomode._core.arrays import Array
from histomode._core.boxes import Box
from histomode._ndimage.resample import reduce_blocks
from histomode._ndimage.run_length import Runs
lazy from histomode._measure.rasterize import compute_region_box, rasterize_region

_MAX_BLOCK_COUNT = 6_000_000  # Summing this many takes a few milliseconds, which keeps edits interactive.


@dataclass(frozen=True, eq=False)
class TissueMap:
    """The tissue pixel `counts` in square blocks of `block_px` pixels, for an image of size `shape`."""

    counts: Array
    block_px: int
    shape: tuple[int, int]

    @classmethod
    def from_mask(cls, tissue: Array) -> Self:
        """Build the map from a mask, or from the per-pixel count of time points with tissue."""
        block_px = choose_block_px(tissue.shape)
        return cls(reduce_blocks(tissue, block_px, np.add, np.uint32), block_px, tissue.shape)

    @cached_property
    def area_px(self) -> int:
        return int(np.count_nonzero(self.counts) if self.counts.dtype == bool else self.counts.sum(dtype=np.int64))

    def exclude_region(self, region: Any) -> Self:
        """Return a copy without the blocks whose centre is in the Shapely `region`."""
        box = compute_region_box(region, self.block_px).clip(Box(0, 0, *self.counts.shape))
        counts = self.counts.copy()
        counts[box.slices] *= ~rasterize_region(region, box, self.block_px)
        return replace(self, counts=counts)

    def count_overlap(self, runs: Runs) -> Array:
        """Return, for each object of `runs`, its number of pixels in blocks that contain tissue."""
        has_tissue = np.pad(self.counts > 0, ((0, 0), (0, 1)))
        blocks_before = np.cumsum(has_tissue, axis=1, dtype=np.int32) - has_tissue
        row = runs.row % runs.shape[-2] // self.block_px

        def count_before(x: Array) -> Array:
            column, remainder = np.divmod(x, self.block_px)
            return np.asarray(blocks_before[row, column] * self.block_px + has_tissue[row, column] * remainder)

        return np.add.reduceat(count_before(runs.stop) - count_before(runs.start), runs.bounds[:-1])

    def coarsen(self, block_px: float) -> Self:
        """Merge blocks to a size of approximately `block_px` pixels."""
        factor = max(1, round(block_px / self.block_px))
        return replace(
            self, counts=reduce_blocks(self.counts, factor, np.add, np.uint32), block_px=self.block_px * factor
        )

    def compute_fraction_within(self, radius_px: float) -> Array:
        """Return the tissue fraction of the circle of `radius_px` around each block."""
        radius, (height, width) = radius_px / self.block_px, self.counts.shape
        margin = int(radius)
        half_widths = [int(math.sqrt(radius**2 - row**2)) for row in range(-margin, margin + 1)]
        circle_px = sum(2 * half_width + 1 for half_width in half_widths) * self.block_px**2
        # The prefix sums may overflow; their differences are exact if the total of a circle fits `dtype`.
        max_multiplicity = max(1, self.counts.max(initial=0) / self.block_px**2)
        dtype = np.uint32 if circle_px * max_multiplicity < 2**32 else np.uint64
        prefix_sums = np.zeros((height + 2 * margin, width + 2 * margin + 1), dtype)
        prefix_sums[margin : margin + height, margin + 1 : margin + 1 + width] = self.counts
        np.cumsum(prefix_sums, axis=1, out=prefix_sums)
        total = np.zeros((height, width), dtype)
        _sum_chords(prefix_sums, np.array(half_widths), total)
        return total / circle_px


@kernel
def _sum_chords(prefix_sums: Array, half_widths: Array, total: Array) -> None:
    margin = len(half_widths) // 2
    for y in range(len(total)):
        line = total[y]
        for row in range(len(half_widths)):
            ends, starts = (
                prefix_sums[y + row, margin + half_widths[row] + 1 :],
                prefix_sums[y + row, margin - half_widths[row] :],
            )
            for x in range(len(line)):
                line[x] += ends[x] - starts[x]


def choose_block_px(shape: tuple[int, ...]) -> int:
    """Return the smallest power of two that gives at most `_MAX_BLOCK_COUNT` blocks."""
    return 1 << max(0, math.ceil(math.log(math.prod(shape) / _MAX_BLOCK_COUNT, 4)))


def count_in_blocks(runs: Runs, block_px: int, origin: tuple[int, int] = (0, 0)) -> tuple[Box, Array]:
    """Return the bounding box of `runs` in blocks, and the pixel count of each block in it.

    `origin` is the (y, x) offset of `runs` in the image.
    """
    dtype = np.min_scalar_type(block_px**2)
    if not len(runs.row):
        return Box(0, 0, 0, 0), np.zeros((0, 0), dtype)
    row, start, stop = runs.row + origin[0], runs.start + origin[1], runs.stop + origin[1]
    box = Box(int(row.min()), int(start.min()), int(row.max()) + 1, int(stop.max())).downscale(block_px)
    deltas = np.zeros((box.shape[0], box.shape[1] + 2), np.int32)
    for edge, sign in ((start, 1), (stop, -1)):
        column, remainder = np.divmod(edge, block_px)
        index = (row // block_px - box.top) * deltas.shape[1] + column - box.left
        np.add.at(deltas.ravel(), index, (sign * (block_px - remainder)).astype(np.int32))
        np.add.at(deltas.ravel(), index + 1, (sign * remainder).astype(np.int32))
    return box, np.cumsum(deltas, axis=1, out=deltas)[:, :-2].astype(dtype)
