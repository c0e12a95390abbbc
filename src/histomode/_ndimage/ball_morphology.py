"""Binary morphology with Euclidean balls, on 2-D and 3-D masks."""

import math

import numpy as np

from histomode._compiler.jit import inline_kernel, kernel
from histomode._core.arrays import Array, as_read_only
from histomode._core.threads import map_threads, split_range
from histomode._ndimage.components import fill_holes, find_components
from histomode._ndimage.filters import compute_distance_transform

_RADIUS_TOLERANCE = 1e-3  # A pixel at exactly the radius is in the ball, whatever the rounding.
_MAX_BYTE_SQUARE = 254  # Up to this squared radius, distances are bytes, which are much faster than floats.
_TAPS_PER_TASK = 1 << 20  # A smaller task costs less than dispatching it to a thread.


def erode_by_ball(mask: Array, radius: float, spacing: float | Array = 1.0) -> Array:
    """Keep the pixels with no background within `radius`, in the unit of `spacing`.

    The outside of the array is not background.
    """
    return _spread_value(mask, False, radius, spacing)


def dilate_by_ball(mask: Array, radius: float, spacing: float | Array = 1.0) -> Array:
    """Add the pixels within `radius` of `mask`, in the unit of `spacing`."""
    return _spread_value(mask, True, radius, spacing)


def close_and_fill(mask: Array, radius: float) -> Array:
    """Add every pixel that a ball of `radius` pixels cannot reach from outside the array."""
    margin = math.ceil(radius) + 1
    closed = erode_by_ball(fill_holes(dilate_by_ball(np.pad(mask, margin), radius)), radius)
    return closed[(slice(margin, -margin),) * mask.ndim]


def select_connected(mask: Array, seeds: Array) -> Array:
    """Keep the face-connected components of `mask` that contain a pixel of `seeds`."""
    components = find_components(mask, diagonal=False)
    return components.rasterize(np.zeros(mask.shape, bool), components.count_true(seeds) > 0)


def select_largest(mask: Array) -> Array:
    """Keep the largest face-connected component of `mask`, or all of those that tie."""
    components = find_components(mask, diagonal=False)
    areas = components.areas()
    return components.rasterize(np.zeros(mask.shape, bool), areas == areas.max(initial=0))


def _spread_value(mask: Array, value: bool, radius: float, spacing: float | Array) -> Array:
    """Return `mask` with `value` at every pixel within `radius` of a pixel that has `value`."""
    limit = radius + _RADIUS_TOLERANCE
    max_square = int(limit**2)
    if np.any(spacing != 1) or max_square > _MAX_BYTE_SQUARE:
        distances = compute_distance_transform(mask != value, limit + _RADIUS_TOLERANCE, spacing)
        return distances <= limit if value else distances > limit
    planes = as_read_only(np.ascontiguousarray(mask, bool).view(np.uint8).reshape((1, *mask.shape)[-3:]))
    out = np.empty(planes.shape, np.uint8)
    chunks = split_range(len(planes), _TAPS_PER_TASK // (planes[0].size * math.ceil(limit)), chunks_per_thread=2)
    map_threads(lambda chunk: _spread_in_planes(planes, np.uint8(value), max_square, out, *chunk), chunks)
    return out.view(bool).reshape(mask.shape)


@inline_kernel
def _add_axis_distances(source: Array, stride: int, radius: int, out: Array) -> None:
    """Extend the squared distances in `source` by an axis whose neighbours are `stride` apart. Sums saturate."""
    for index in range(len(source)):
        out[index] = source[index]
    margin = radius * stride
    for offset in range(1, radius + 1):
        square, ceiling = np.uint8(offset * offset), np.uint8(255 - offset * offset)
        before, after, target = source[margin - offset * stride :], source[margin + offset * stride :], out[margin:]
        for index in range(len(source) - 2 * margin):
            target[index] = min(target[index], np.uint8(min(before[index], after[index], ceiling) + square))


@kernel
def _spread_in_planes(planes: Array, value: np.uint8, max_square: int, out: Array, start: int, stop: int) -> None:
    """Compute the planes ``start:stop`` of `_spread_value`, each from squared distances that stay in the cache."""
    depth, height, width = planes.shape
    radius = int(np.sqrt(max_square))
    stride = width + radius  # The padding separates the rows.
    nearest, padded = np.empty(height * width, np.uint8), np.full((height + 2 * radius) * stride, 255, np.uint8)
    row_squares, squares = np.empty_like(padded), np.empty_like(padded)
    for z in range(start, stop):
        nearest[:] = 255
        for other in range(max(z - radius, 0), min(z + radius + 1, depth)):
            plane, square = planes[other].reshape(-1), np.uint8((other - z) ** 2)
            for index in range(len(nearest)):
                nearest[index] = min(nearest[index], square if plane[index] == value else np.uint8(255))
        for y in range(height):
            source, target = nearest[y * width :], padded[(y + radius) * stride :]
            for x in range(width):
                target[x] = source[x]
        _add_axis_distances(padded, 1, radius, row_squares)
        _add_axis_distances(row_squares, stride, radius, squares)
        for y in range(height):
            source, target = squares[(y + radius) * stride :], out[z, y]
            for x in range(width):
                target[x] = np.uint8(source[x] > np.uint8(max_square)) ^ value
