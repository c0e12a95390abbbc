"""The class map on which walls are joined and lumens filled: one code per pixel, with a border."""

import numpy as np

from histomode._core.arrays import Array
from histomode._ndimage.morphology import pad_constant
from histomode._ndimage.run_length import Runs

BACKGROUND, BORDER, WALL, SMALL_HOLE, LUMEN = range(5)
"""Codes from WALL up belong to a vessel. SMALL_HOLE is a hole that is too small to be a lumen."""


def make_class_map(walls: Runs, valid_mask: Array | None) -> Array:
    """Rasterize `walls` inside a one-pixel BORDER, so that neighbour lookups stay in bounds."""
    class_map = pad_constant(walls.rasterize(np.zeros(walls.shape, np.uint8), WALL), BORDER)
    if valid_mask is not None:
        np.copyto(class_map[1:-1, 1:-1], BORDER, where=~valid_mask)
    return class_map
