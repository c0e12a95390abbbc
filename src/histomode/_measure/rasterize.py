"""Rasterization of Shapely regions."""

from typing import Any

import numpy as np
import shapely

from histomode._core.arrays import Array, expand_ranges
from histomode._core.boxes import Box


def rasterize_region(region: Any, box: Box, block_px: float = 1) -> Array:
    """Return the mask of the blocks in `box` whose centre is inside `region`.

    Parameters
    ----------
    region : shapely.Geometry
        A valid polygonal region in pixels, as (x, y) from the top left corner of the image.
    box : Box
        The extent of the mask, in blocks.
    block_px : float
        The side of a block in pixels.
    """
    height, width = box.shape
    rings = shapely.get_rings(shapely.get_parts(shapely.get_parts(region)))
    vertices, ring = shapely.get_coordinates(rings, return_index=True)
    x, y = (vertices / block_px - (box.left + 0.5, box.top + 0.5)).T
    edge = np.flatnonzero(ring[1:] == ring[:-1])
    first, last = np.sort(np.ceil([y[edge], y[edge + 1]]).clip(0, height).astype(np.int64), axis=0)
    row, edge = expand_ranges(first, last), edge.repeat(last - first)
    crossing = x[edge] + (row - y[edge]) / (y[edge + 1] - y[edge]) * (x[edge + 1] - x[edge])
    crossings = np.zeros((height, width + 1), bool)
    np.logical_xor.at(crossings, (row, np.ceil(crossing).clip(0, width).astype(np.int64)), True)
    return np.logical_xor.accumulate(crossings[:, :-1], axis=1)


def compute_region_box(region: Any, block_px: float = 1) -> Box:
    """Return the bounding box of `region`, in blocks of `block_px` pixels."""
    left, top, right, bottom = np.nan_to_num(np.array(region.bounds) / block_px).clip(-(2**40), 2**40)
    return Box(int(np.floor(top)), int(np.floor(left)), int(np.ceil(bottom)), int(np.ceil(right)))
