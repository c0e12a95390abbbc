"""The exact Euclidean distance transform without a limit, in linear time."""

from collections.abc import Sequence

import numpy as np

from histomode._compiler.jit import kernel
from histomode._core.arrays import Array


def compute_distance_map(mask: Array, spacing: Sequence[float] | Array) -> Array:
    """Return the float32 distance to the nearest false pixel of `mask`, in the unit of `spacing`.

    For short distances, `filters.compute_distance_transform` is faster.
    """
    squares = np.where(mask, np.float32(np.inf), np.float32(0))
    for axis_spacing in spacing[::-1]:
        _transform_rows(squares.reshape(-1, squares.shape[-1]), float(axis_spacing) ** 2)
        squares = np.ascontiguousarray(np.moveaxis(squares, -1, 0))
    return np.sqrt(squares, out=squares)


@kernel
def _transform_rows(rows: Array, scale: float) -> None:
    """Replace each row by its lower envelope of parabolas, one for each finite value."""
    width = rows.shape[1]
    vertices, heights, starts = np.empty((3, width))
    for y in range(len(rows)):
        count = 0
        for x in range(width):
            if rows[y, x] == np.inf:
                continue
            height, start = rows[y, x] / scale + x * x, -np.inf
            while count:
                start = (height - heights[count - 1]) / (2 * (x - vertices[count - 1]))
                if start > starts[count - 1]:
                    break
                count -= 1
            vertices[count], heights[count], starts[count] = x, height, start
            count += 1
        index = 0
        for x in range(width if count else 0):
            while index + 1 < count and starts[index + 1] < x:
                index += 1
            rows[y, x] = max(scale * (heights[index] + x * (x - 2 * vertices[index])), 0)
