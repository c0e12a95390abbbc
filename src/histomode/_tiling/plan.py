"""The tile planner."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from histomode._core.arrays import Array
from histomode._core.boxes import Box

# A plane up to this size is processed in memory. No microscope camera has more pixels.
MAX_FIELD_PIXEL_COUNT = 40_000_000


@dataclass(frozen=True)
class Tile:
    """A `core` for which a task returns results, and the `window` (core plus halo) that it reads.

    `core_z` and `window_z` are the same ranges along Z, or None if the tiling does not split Z.
    """

    core: Box
    window: Box
    core_z: slice | None = None
    window_z: slice | None = None

    @property
    def core_slices(self) -> tuple[slice, ...]:
        """The ([Z,] Y, X) index of the core in the image."""
        return (self.core_z, *self.core.slices) if self.core_z else self.core.slices

    @property
    def window_slices(self) -> tuple[slice, ...]:
        """The ([Z,] Y, X) index of the window in the image."""
        return (self.window_z, *self.window.slices) if self.window_z else self.window.slices

    @property
    def core_in_window(self) -> tuple[slice, ...]:
        """The ([Z,] Y, X) index of the core in the window."""
        pairs = zip(self.core_slices, self.window_slices, strict=True)
        return tuple(slice(core.start - window.start, core.stop - window.start) for core, window in pairs)


@dataclass(frozen=True)
class Tiling:
    """A partition of an image into tiles, independent of the worker count and of the file's storage tiles.

    Attributes
    ----------
    bounds : Box
        The image plane.
    tile_size, halo : int
        The side of a core and the width of the halo around it, in pixels. Both are multiples of `alignment`.
    alignment : int
        Cores and windows start at multiples of this.
    border_margin : int
        Objects within this many pixels of a window edge are unreliable, unless it is also an image edge.
    depth : int or None
        The number of Z planes. None leaves Z unsplit.
    tile_depth, z_halo : int
        The number of planes in a core, and in the halo on either side of it.
    """

    bounds: Box
    tile_size: int
    halo: int = 0
    alignment: int = 1
    border_margin: int = 1
    depth: int | None = None
    tile_depth: int = 1
    z_halo: int = 0

    def align_box(self, box: Box) -> Box:
        """Expand `box` to multiples of `alignment`, clipped to the image."""
        return box.downscale(self.alignment).upscale(self.alignment).clip(self.bounds)

    def add_halo(self, box: Box) -> Box:
        """Return the aligned window that contains `box` and its halo."""
        return self.align_box(box.grow(self.halo))

    def get_valid_region(self, window: Box) -> Box:
        """Return the part of `window` in which detection gives the same objects as on the whole image."""
        edges = zip(window, self.bounds, window.grow(-self.border_margin), strict=True)
        return Box(*(edge if edge == limit else inner for edge, limit, inner in edges))

    def make_tile(self, core_slices: Sequence[slice]) -> Tile:
        """Return the tile whose core has the ([Z,] Y, X) index `core_slices`."""
        *planes, rows, columns = core_slices
        core = Box(rows.start, columns.start, rows.stop, columns.stop)
        if self.depth is None:
            return Tile(core, self.add_halo(core))
        (core_z,) = planes
        window_z = slice(max(core_z.start - self.z_halo, 0), min(core_z.stop + self.z_halo, self.depth))
        return Tile(core, self.add_halo(core), core_z, window_z)

    def split_axes(self, counts: Sequence[int] | None = None) -> list[list[slice]]:
        """Return the core ranges along each of ([Z,] Y, X). See `tiles` for `counts`."""
        edges = [[*range(0, length, self.tile_size), length] for length in self.bounds.shape]
        for axis, count in enumerate(counts or ()):
            length = self.bounds.shape[axis]
            inner = (length * index // count // self.alignment * self.alignment for index in range(1, count))
            edges[axis] = [0, *inner, length]
        if self.depth is not None:
            edges.insert(0, [*range(0, self.depth, self.tile_depth), self.depth])
        return [list(itertools.starmap(slice, itertools.pairwise(axis_edges))) for axis_edges in edges]

    def tiles(self, counts: Sequence[int] | None = None) -> list[Tile]:
        """Return all tiles in raster order.

        With `counts`, the plane is split evenly into that many (rows, columns) of tiles, at least one each,
        and `tile_size` is ignored.
        """
        return [self.make_tile(slices) for slices in itertools.product(*self.split_axes(counts))]

    def cover_mask(self, mask: Array, block_px: int) -> list[Tile]:
        """Return 2-D tiles that cover the true elements of `mask`, each `block_px` pixels wide.

        A box is cropped to the mask and bisected, at a wide gap if there is one, until it has at most
        ``tile_size ** 2`` pixels. A needle biopsy then has no lengthwise seam.
        """
        tiles, boxes = [], [self.bounds]
        while boxes:
            core = self._crop_to_mask(boxes.pop(), mask, block_px)
            if core and (halves := self._bisect(core, mask, block_px)):
                boxes += reversed(halves)
            elif core:
                tiles.append(Tile(core, self._crop_to_mask(self.add_halo(core), mask, block_px) or core))
        return tiles

    def _crop_to_mask(self, box: Box, mask: Array, block_px: int) -> Box | None:
        rows, columns = _find_occupied_lines(box, mask, block_px)
        if not len(rows):
            return None
        occupied = Box(int(rows[0]), int(columns[0]), int(rows[-1]) + 1, int(columns[-1]) + 1)
        return self.align_box(occupied.upscale(block_px)).clip(box)

    def _bisect(self, box: Box, mask: Array, block_px: int) -> tuple[Box, Box] | None:
        for axis, lines in enumerate(_find_occupied_lines(box, mask, block_px)):
            gaps = np.diff(lines) * block_px
            if gaps.max(initial=0) > 2 * max(self.halo, self.alignment, block_px):
                return self._split_box(box, axis, int(lines[gaps.argmax()] * block_px + gaps.max() // 2))
        count, axis = -(-math.prod(box.shape) // self.tile_size**2), int(np.argmax(box.shape))
        if count <= 1:
            return None
        return self._split_box(box, axis, box[axis] + box.shape[axis] * (count // 2) // count)

    def _split_box(self, box: Box, axis: int, position: int) -> tuple[Box, Box]:
        position = max(position - position % self.alignment, box[axis] + self.alignment)
        if axis:
            return box._replace(right=position), box._replace(left=position)
        return box._replace(bottom=position), box._replace(top=position)


def _find_occupied_lines(box: Box, mask: Array, block_px: int) -> tuple[Array, Array]:
    """Return the rows and the columns of `mask` that have a true element inside `box`."""
    blocks = box.downscale(block_px)
    crop = mask[blocks.slices]
    return np.flatnonzero(crop.any(axis=1)) + blocks.top, np.flatnonzero(crop.any(axis=0)) + blocks.left
