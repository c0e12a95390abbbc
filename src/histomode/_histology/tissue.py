"""Detection of the section against the glass."""

import numpy as np

from histomode._core.arrays import Array
from histomode._histology.deconvolution import MAX_BACKGROUND_OD, Colour
from histomode._histology.pixels import (
    choose_block_size,
    compute_block_densities,
    downsample_rgb,
    downsample_valid_mask,
)
from histomode._ndimage.components import find_components
from histomode._ndimage.morphology import dilate, erode
from histomode._ndimage.resample import repeat_pixels

TEXTURE_OD = 0.025  # A block this much darker than a neighbour contains a nucleus or a fibre.
_TINT_OD = 0.04  # A block whose red, green and blue densities differ this much is stained. Shadows are grey.
_CLOSING_RADIUS_BLOCKS = 7  # Unstained spaces under 60 µm wide are part of the tissue.
_OPENING_RADIUS_BLOCKS = 2  # Removes single particles, which are under 20 µm wide.
MIN_ISLAND_UM2 = 5000.0  # A separate patch under 80 µm across is dust or debris.
_MIN_ISLAND_FRACTION = 0.1  # Of the image. It replaces that limit in an image of a few cells.


def detect_stained_blocks(densities: Array, valid_mask: Array | None, sensitivity: float = 1.0) -> Array:
    """Mark the blocks that have texture or colour, which glass lacks under any illumination.

    `densities` comes from `compute_block_densities`. `sensitivity` divides the thresholds.
    """
    darkest = densities.max(axis=0) * np.float32(sensitivity)
    tint = darkest - densities.min(axis=0).clip(0) * np.float32(sensitivity)
    is_valid = np.True_ if valid_mask is None else valid_mask
    texture = darkest - erode(np.where(is_valid, darkest, darkest.max()), 1)
    return is_valid & ((texture > TEXTURE_OD) | (tint > _TINT_OD) | (darkest > MAX_BACKGROUND_OD))


def detect_tissue(rgb: Array, valid_mask: Array | None, white: Colour, pixel_size_um: float) -> Array:
    """Return the mask of the section in 8-bit RGB pixels, without its spaces over 60 µm wide."""
    block_size = choose_block_size(pixel_size_um)
    densities = compute_block_densities(downsample_rgb(rgb, block_size), white)
    stained = detect_stained_blocks(densities, downsample_valid_mask(valid_mask, block_size))
    closed = erode(dilate(stained, _CLOSING_RADIUS_BLOCKS), _CLOSING_RADIUS_BLOCKS + _OPENING_RADIUS_BLOCKS)
    islands = find_components(dilate(closed, _OPENING_RADIUS_BLOCKS), diagonal=True)
    min_area = min(MIN_ISLAND_UM2 / (block_size * pixel_size_um) ** 2, _MIN_ISLAND_FRACTION * closed.size)
    blocks = islands.take(islands.areas() >= min_area).to_mask()
    tissue = repeat_pixels(blocks, block_size, rgb.shape)
    return tissue if valid_mask is None else tissue & valid_mask
