"""Single objects as cropped masks: rasterizing and splitting them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import shapely
from scipy import ndimage

from histomode._core.arrays import Array
from histomode._core.errors import InputError
from histomode._ndimage.run_length import Runs

_MAX_PATCH_SIZE_PX = 25_000_000  # An accidental stroke across a slide must not exhaust memory.
_STROKE_SPACING_PX = 0.25  # Samples every pixel under a stroke.
_MIN_FRAGMENT_SIZE_PX = 4  # A smaller fragment means that the stroke only touched the boundary.


@dataclass(frozen=True, eq=False)
class Patch:
    """A `mask` with the axes of the labels, and the index of its first pixel in them (`origin`)."""

    origin: Array
    mask: Array

    @classmethod
    def allocate(cls, start: Array, stop: Array) -> Self:
        """Return an empty patch for the box from index `start` up to `stop`."""
        shape = np.maximum(stop - start, 0)
        if math.prod(shape.tolist()) > _MAX_PATCH_SIZE_PX:
            raise InputError(f"the object's bounding box exceeds {_MAX_PATCH_SIZE_PX:,} pixels")
        return cls(start, np.zeros(shape, bool))

    def rasterize(self, runs: Runs) -> Array:
        """Return the mask of `runs` within this patch's box."""
        shape = np.array(self.mask.shape)
        rows = np.array(np.unravel_index(runs.row, runs.shape[:-1])) - self.origin[:-1, None]
        in_box = ((rows >= 0) & (rows < shape[:-1, None])).all(axis=0)
        deltas = np.zeros((*shape[:-1], shape[-1] + 1), np.int8)
        for x, delta in ((runs.start, 1), (runs.stop, -1)):
            np.add.at(deltas, (*rows[:, in_box], (x[in_box] - self.origin[-1]).clip(0, shape[-1])), delta)
        return deltas.cumsum(axis=-1, dtype=np.int8)[..., :-1] > 0

    def to_runs(self, shape: tuple[int, ...], label: int) -> Runs:
        """Encode the mask as the object `label` of a label image of `shape`."""
        local, left = Runs.from_labels(self.mask), self.origin[-1]
        rows = np.array(np.unravel_index(local.row, self.mask.shape[:-1])) + self.origin[:-1, None]
        row = np.ravel_multi_index(tuple(rows), shape[:-1]).astype(np.int64)
        return Runs(shape, local.label * label, row, local.start + left, local.stop + left)


def make_ellipsoid(centre: Array, radii: Array, shape: tuple[int, ...]) -> Patch:
    """Rasterize an ellipsoid, clipped to `shape`. Along an axis with a radius below 1 it is 1 pixel thick."""
    margin = radii.astype(np.int64)
    patch = Patch.allocate(np.maximum(centre - margin, 0), np.minimum(centre + margin + 1, shape))
    indices: Sequence[Array] = np.indices(patch.mask.shape, sparse=True)
    terms = zip(indices, patch.origin - centre, radii, strict=True)
    patch.mask[...] = sum(((index + offset) / radius) ** 2 for index, offset, radius in terms) <= 1
    return patch


def make_polygon(vertices: Array) -> shapely.Geometry:
    """Return the valid polygon inside a freehand line of (x, y) `vertices`, which may self-intersect."""
    polygon = shapely.make_valid(shapely.Polygon(vertices), method="structure", keep_collapsed=False)
    if polygon.area < 1:
        raise InputError("the line encloses no area")
    shapely.prepare(polygon)
    return polygon


def rasterize_polygon(polygon: shapely.Geometry, plane: Sequence[int], shape: tuple[int, ...]) -> Patch:
    """Return the pixels whose centres are in `polygon`. `plane` indexes the leading axes of `shape`."""
    left, top, right, bottom = map(int, polygon.bounds)
    start = np.array([*plane, max(top, 0), max(left, 0)])
    patch = Patch.allocate(start, np.minimum([*(index + 1 for index in plane), bottom + 1, right + 1], shape))
    y, x = np.ogrid[: patch.mask.shape[-2], : patch.mask.shape[-1]]
    patch.mask[...] = shapely.contains_xy(polygon, x + start[-1] + 0.5, y + start[-2] + 0.5)
    return patch


def replace_plane(volume: Patch, section: Patch) -> Patch:
    """Return `volume` with the single-plane `section` in place of that plane."""
    ends = np.array([patch.origin + patch.mask.shape for patch in (volume, section)])
    result = Patch.allocate(np.minimum(volume.origin, section.origin), ends.max(axis=0))
    for patch, end in zip((volume, section), ends, strict=True):
        index = tuple(map(slice, patch.origin - result.origin, end - result.origin, strict=True))
        result.mask[index[:-2]] = False
        result.mask[index] = patch.mask
    return result


def split_patch(patch: Patch, stroke: shapely.LineString) -> list[Patch]:
    """Partition `patch`, in all planes, into the pixels on either side of `stroke`.

    Returns an empty list unless the stroke disconnects the object or passes between its components.
    """
    projection = np.pad(patch.mask.any(axis=tuple(range(patch.mask.ndim - 2))), 1)
    on_stroke, direction = _rasterize_stroke(stroke, patch.origin[:-3:-1] - 1, projection.shape)
    if not on_stroke.any():
        return []
    distance, nearest = ndimage.distance_transform_edt(~on_stroke, return_indices=True)
    y, x = np.ogrid[: projection.shape[0], : projection.shape[1]]
    dx, dy = direction[:, nearest[0], nearest[1]]
    side = np.sign(dx * (y - nearest[0]) - dy * (x - nearest[1]))
    # Each component goes to the side where it is nearest the stroke, so a bent object splits only there.
    components, count = ndimage.label(projection & ~on_stroke, ndimage.generate_binary_structure(2, 1))
    scores = np.bincount(components.ravel(), (side / (1 + distance) ** 4).ravel(), count + 1)
    right = (components > 0) & (scores[components] > 0)
    left = (components > 0) & ~right
    if min(right.sum(), left.sum()) < _MIN_FRAGMENT_SIZE_PX:
        return []
    is_right = (right | (on_stroke & ndimage.maximum_filter(right, 3)))[1:-1, 1:-1]
    return [Patch(patch.origin, patch.mask & half) for half in (is_right, ~is_right)]


def _rasterize_stroke(stroke: shapely.LineString, corner: Array, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """Return the mask of `stroke` in a box of `shape` at the (x, y) `corner`, and (dx, dy) per pixel."""
    on_stroke, direction = np.zeros(shape, bool), np.zeros((2, *shape), np.float32)
    clipped = shapely.clip_by_rect(stroke, *corner, *(corner + shape[::-1]))
    for line in shapely.get_parts(shapely.segmentize(clipped, _STROKE_SPACING_PX)):
        points = shapely.get_coordinates(line) - corner
        x, y = np.minimum(points[:-1].astype(np.int64), np.subtract(shape[::-1], 1)).T
        on_stroke[y, x] = True
        direction[:, y, x] = np.diff(points, axis=0).T
    return on_stroke, direction
