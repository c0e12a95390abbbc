"""Exhaustive search for the circular fields that contain the most objects."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
lazy import shapely

from histomode._compiler.jit import kernel
from histomode._core.arrays import Array
from histomode._core.boxes import Box
from histomode._measure.tissue_map import TissueMap
from histomode._ndimage.lazy_labels import LazyLabels

# The upper bound of a block is then about 4% above its best count, which prunes most blocks.
_BLOCKS_PER_RADIUS = 32
_MAX_SEARCHED_BLOCKS = 3000  # Per hot spot. Only objects on a regular lattice reach this limit.


@dataclass(frozen=True)
class HotSpot:
    """A circular field in object table coordinates: (0, 0) is the centre of the top left pixel.

    Attributes
    ----------
    count : int
        The number of objects whose centre is in the circle.
    tissue_share : float
        The fraction of the circle that is tissue.
    points_hit : int or None
        For a Chalkley-style field, the number of graticule points that lie on an object.
    """

    x_px: float
    y_px: float
    radius_px: float
    count: int
    tissue_share: float
    points_hit: int | None = None

    def outline(self) -> Any:
        """Return the circle as a Shapely polygon, with (0, 0) at the top left corner of the image."""
        return shapely.Point(self.x_px + 0.5, self.y_px + 0.5).buffer(self.radius_px, quad_segs=64)


def compute_valid_centres(shape: tuple[int, int], radius_px: float) -> Box:
    """Return the box, possibly empty, of the centres for which a circle lies inside the image."""
    return Box(0, 0, *shape).grow(-math.ceil(radius_px - 0.5)).clip(Box(0, 0, *shape))


def count_within_radius(y: Array, x: Array, box: Box, block_px: int, radius_px: float) -> Array:
    """Count the points (`y`, `x`) within `radius_px` of the centre of each block in `box`.

    `box` is in blocks of `block_px` pixels, and the points are in pixels.
    """
    deltas = np.zeros((box.shape[0], box.shape[1] + 1), np.int32)
    top, left = (edge * block_px + (block_px - 1) / 2 for edge in box[:2])
    _accumulate_chords(y, x, top, left, 1 / block_px, radius_px / block_px, deltas)
    return np.cumsum(deltas[:, :-1], axis=1, dtype=np.int32)


def find_hot_spots(
    y: Array, x: Array, tissue: TissueMap, radius_px: float, max_count: int, min_tissue_fraction: float
) -> list[HotSpot]:
    """Greedily select up to `max_count` non-overlapping circles, in descending order of point count.

    Every pixel is a candidate centre. The search is branch and bound: a block of centres is evaluated only if
    a circle that covers all of its circles contains more points than the best one so far.

    Parameters
    ----------
    y, x : ndarray
        The object centres in pixels.
    tissue : TissueMap
        The tissue of the image.
    radius_px : float
        The radius of a hot spot.
    max_count : int
        The maximum number of hot spots.
    min_tissue_fraction : float
        The minimum fraction of a hot spot that is tissue.
    """
    if not max_count or not all(compute_valid_centres(tissue.shape, radius_px).shape):
        return []
    search = _HotSpotSearch(y, x, tissue.coarsen(radius_px / _BLOCKS_PER_RADIUS), radius_px, min_tissue_fraction)
    while len(search.hot_spots) < max_count and len(search.queue):
        search.add_densest()
    return search.hot_spots


class _HotSpotSearch:
    def __init__(self, y: Array, x: Array, blocks: TissueMap, radius_px: float, min_tissue_fraction: float) -> None:
        order = np.argsort(y)
        self._y, self._x = y[order], x[order]
        self._radius, self._block_px = radius_px, blocks.block_px
        self._block_radius = (self._block_px - 1) / math.sqrt(2)  # From its centre to a corner pixel.
        self._valid_centres = compute_valid_centres(blocks.shape, radius_px)
        self._tissue_fraction = blocks.compute_fraction_within(radius_px)
        self._is_candidate = np.zeros(self._tissue_fraction.shape, bool)
        inner = self._valid_centres.downscale(self._block_px).slices
        self._is_candidate[inner] = (self._tissue_fraction[inner] >= min_tissue_fraction) & (
            self._tissue_fraction[inner] > 0
        )
        all_blocks = Box(0, 0, *self._tissue_fraction.shape)
        self._upper_bound = count_within_radius(
            self._y, self._x, all_blocks, self._block_px, radius_px + self._block_radius
        ).ravel()
        queue = np.flatnonzero(self._is_candidate)
        sort_key = self._upper_bound.max() - self._upper_bound[queue]  # NumPy radix-sorts 16-bit keys.
        self.queue = queue[np.argsort(sort_key.astype(np.min_scalar_type(sort_key.max(initial=0))), kind="stable")]
        self.hot_spots: list[HotSpot] = []

    def add_densest(self) -> None:
        """Add the densest remaining circle, and remove the candidate blocks that would overlap it."""
        best, searched_count = (-1, 0, 0), 0
        for block in self.queue:
            if self._upper_bound[block] <= best[0] or (searched_count >= _MAX_SEARCHED_BLOCKS and best[0] >= 0):
                break
            row, column = divmod(int(block), self._tissue_fraction.shape[1])
            candidate = self._find_best_centre(Box(row, column, row + 1, column + 1).upscale(self._block_px))
            best, searched_count = candidate if candidate[0] > best[0] else best, searched_count + 1
        if best[0] < 0:
            self.queue = self.queue[:0]
            return
        count, y, x = self._move_towards_centroid(*best)
        fraction = float(self._tissue_fraction[y // self._block_px, x // self._block_px])
        self.hot_spots.append(HotSpot(float(x), float(y), self._radius, count, fraction))
        near = Box(y, x, y + 1, x + 1).grow(math.ceil(2 * self._radius)).downscale(self._block_px)
        near = near.clip(Box(0, 0, *self._tissue_fraction.shape))
        rows, columns = (n * self._block_px + (self._block_px - 1) / 2 for n in np.ogrid[near.slices])
        min_distance = 2 * self._radius - self._block_radius
        self._is_candidate[near.slices] &= (rows - y) ** 2 + (columns - x) ** 2 >= min_distance**2
        self.queue = self.queue[self._is_candidate.ravel()[self.queue]]

    def _get_points_near_rows(self, top: int, bottom: int) -> tuple[Array, Array]:
        near = slice(*np.searchsorted(self._y, (top - self._radius - 1, bottom + self._radius + 1)))
        return self._y[near], self._x[near]

    def _find_best_centre(self, box: Box) -> tuple[int, int, int]:
        """Return (count, row, column) of the best centre in `box`. The count is -1 if none is valid."""
        box = box.clip(self._valid_centres)
        if not all(box.shape):
            return -1, 0, 0
        counts = count_within_radius(*self._get_points_near_rows(box.top, box.bottom), box, 1, self._radius)
        for hot_spot in self.hot_spots:
            if math.dist((hot_spot.y_px, hot_spot.x_px), box[:2]) < 2 * (self._radius + self._block_radius):
                rows, columns = np.ogrid[box.slices]
                counts[(rows - hot_spot.y_px) ** 2 + (columns - hot_spot.x_px) ** 2 < (2 * self._radius) ** 2] = -1
        row, column = divmod(int(counts.argmax()), box.shape[1])
        return int(counts[row, column]), box.top + row, box.left + column

    def _move_towards_centroid(self, count: int, y: int, x: int) -> tuple[int, int, int]:
        """Break ties between centres of equal `count` by moving towards the centroid of the points."""
        ys, xs = self._get_points_near_rows(y, y)
        is_inside = (ys - y) ** 2 + (xs - x) ** 2 <= self._radius**2
        for fraction in np.linspace(1, 0, 16, endpoint=False) if is_inside.any() else ():
            row, column = (round(old + fraction * (new[is_inside].mean() - old)) for old, new in ((y, ys), (x, xs)))
            moved = self._find_best_centre(Box(row, column, row + 1, column + 1))
            if moved[0] >= count and self._is_candidate[row // self._block_px, column // self._block_px]:
                return moved
        return count, y, x


def make_graticule(point_count: int) -> Array:
    """Return a Fermat spiral of `point_count` points in the unit disc, as complex numbers."""
    index = np.arange(point_count)
    return np.sqrt((index + 0.5) / point_count) * np.exp(1j * np.pi * (3 - np.sqrt(5)) * index)


def rotate_graticule(hot_spot: HotSpot, point_count: int, labels: LazyLabels, counted_labels: Array) -> int:
    """Return the maximum number of graticule points on `counted_labels`, over rotations in 1° steps."""
    positions = np.outer(np.exp(1j * np.radians(np.arange(360))), make_graticule(point_count)) * hot_spot.radius_px
    rows, columns = np.rint([positions.imag + hot_spot.y_px, positions.real + hot_spot.x_px]).astype(np.int64)
    box = Box(int(rows.min()), int(columns.min()), int(rows.max()) + 1, int(columns.max()) + 1)
    hit_labels = labels[box.slices][rows - box.top, columns - box.left]
    return int(np.isin(hit_labels, counted_labels, kind="table").sum(axis=1).max())


@kernel
def _accumulate_chords(y: Array, x: Array, top: float, left: float, scale: float, radius: float, deltas: Array) -> None:
    """In each row of `deltas`, add 1 where the circle around a point starts and -1 where it stops."""
    height, width = deltas.shape[0], deltas.shape[1] - 1
    for point in range(len(y)):
        centre_y, centre_x = (y[point] - top) * scale, (x[point] - left) * scale
        if centre_x + radius < 0 or centre_x - radius > width:
            continue
        for row in range(max(math.ceil(centre_y - radius), 0), min(math.floor(centre_y + radius) + 1, height)):
            half_width = math.sqrt(max(radius * radius - (row - centre_y) ** 2, 0.0))
            deltas[row, min(max(math.ceil(centre_x - half_width), 0), width)] += 1
            deltas[row, min(max(math.floor(centre_x + half_width) + 1, 0), width)] -= 1
