"""Pen strokes, and the dark surround of an eyepiece photograph or a rotated image."""

from collections.abc import Sequence

import numpy as np

from histomode._core.arrays import Array
from histomode._histology.deconvolution import Colour, normalize_vector
from histomode._histology.pixels import (
    BLACK_LEVEL,
    Patch,
    choose_block_size,
    compute_block_densities,
    downsample_rgb,
    downsample_valid_mask,
)
from histomode._ndimage.components import find_components
from histomode._ndimage.morphology import dilate, erode
from histomode._ndimage.resample import repeat_pixels

MIN_STROKE_LENGTH_UM = 200.0  # Longer than a cluster of pigment or a capillary's black wall.
H_AND_E_COLOURS = (0.52, 0.78, 0.35), (0.2, 0.9, 0.38)  # Purple and pink tissue, which can be as dense as ink.

_VIVID_OD = 0.3  # Between the highest and lowest of red, green and blue density. Counterstains have less.
_OPAQUE_OD = 0.45  # In any channel. Tissue that is this dense throughout is not smooth.
_STAIN_ANGLE_DEGREES = 14.0  # A colour this close to the stain vector is stain.
_MAX_ROUGHNESS = 0.25  # Local range of the density of ink, as a fraction of that density.
_MIN_SMOOTH_FRACTION = 1 / 3  # Of a stroke. Nuclei and walls show through the rest.
_NOISE_FLOOR_LEVEL = np.float32(8)  # Limits the gain, which would amplify the noise under opaque ink.
_MIN_SURROUND_BLOCKS = 8  # Along the border. A clipped nucleus or pigment granule is shorter.
_SURROUND_TINT_DIVISOR = 4  # The channels of a surround differ by less than its level over this.
_SURROUND_LEVEL = 0.45  # Of the white point. A surround is darker than this in every channel.


def detect_ink(
    densities: Array, valid_mask: Array | None, stains: Sequence[Colour], radius: int, min_length: float
) -> Array:
    """Mark the blocks under ink, which is wide, long, smooth, and more vivid or dense than tissue.

    Parameters
    ----------
    densities : ndarray
        The output of `compute_block_densities`.
    valid_mask : ndarray of bool or None
        False at invalid blocks.
    stains : sequence of tuple of float
        The vectors of the colours that are never ink: the chromogen, or `H_AND_E_COLOURS`.
    radius, min_length : int, float
        A stroke's minimum half-width and length, in blocks.
    """
    darkest = densities.max(axis=0)
    is_ink = (darkest - densities.min(axis=0).clip(0) > _VIVID_OD) | (darkest > _OPAQUE_OD)
    if valid_mask is not None:
        is_ink &= valid_mask
    colours = densities[:, is_ink]
    max_cosine = np.cos(np.radians(_STAIN_ANGLE_DEGREES))
    projections = np.max([normalize_vector(stain) @ colours for stain in stains], axis=0)
    is_ink[is_ink] = projections < max_cosine * np.hypot.reduce(colours)
    interior = erode(is_ink, radius)
    lines = _detect_crossing_lines(is_ink, radius)
    if not interior.any():
        return lines
    # The closing restores the parts of a stroke that have a vessel's colour because they cross one.
    strokes = find_components(erode(dilate(interior, 2 * radius + 2), radius + 2), diagonal=True)
    boxes = strokes.boxes
    is_smooth = interior & (dilate(darkest, 1) - erode(darkest, 1) < _MAX_ROUGHNESS * darkest)
    is_stroke = np.hypot(*(boxes[2:] - boxes[:2])) >= min_length
    is_stroke &= strokes.count_true(is_smooth) >= _MIN_SMOOTH_FRACTION * strokes.count_true(interior)
    return strokes.take(is_stroke).to_mask() | lines


def _detect_crossing_lines(is_ink: Array, radius: int) -> Array:
    """Mark the lines that are too narrow to have a smooth interior, but run from border to border."""
    lines = find_components(dilate(is_ink, 1), diagonal=True)
    border_counts = (lines.boxes == np.array([0, 0, *is_ink.shape])[:, None]).sum(axis=0)
    lengths = np.hypot(*(lines.boxes[2:] - lines.boxes[:2]))
    is_line = (border_counts >= 2) & (2 * lengths > min(is_ink.shape))
    is_line &= lines.count_true(is_ink) < (4 * radius + 3) * lengths
    return erode(lines.take(is_line).to_mask(), 1)


def remove_ink(
    patch: Patch, white: Colour, stains: Sequence[Colour], pixel_size_um: float
) -> tuple[Patch, Array | None]:
    """Mark a dark surround as invalid, and divide the colour of pen strokes out of 8-bit pixels.

    Returns
    -------
    patch : (ndarray, ndarray or None)
        The corrected pixels and their valid mask. Opaque ink becomes white.
    ink_mask : ndarray of bool or None
        The corrected pixels, if there are any.
    """
    rgb, valid_mask = patch
    block_size = choose_block_size(pixel_size_um)
    valid_mask = _mask_surround(rgb, valid_mask, white, block_size)
    densities = compute_block_densities(downsample_rgb(rgb, block_size), white)
    min_length = min(MIN_STROKE_LENGTH_UM / (block_size * pixel_size_um), max(densities.shape[1:]) - 1)
    blocks = detect_ink(densities, downsample_valid_mask(valid_mask, block_size), stains, 1, min_length)
    if not blocks.any():
        return (rgb, valid_mask), None
    ink_mask = repeat_pixels(dilate(blocks, 2), block_size, rgb.shape)
    corrected = rgb.copy()
    for channel, level in enumerate(white):
        plane = np.ascontiguousarray(rgb[..., channel])
        # A grey closing removes the walls and nuclei under a stroke, and keeps the stroke with its edges.
        ink = erode(dilate(plane, block_size), block_size)[ink_mask]
        corrected[..., channel][ink_mask] = level * (plane[ink_mask] + _NOISE_FLOOR_LEVEL) / (ink + _NOISE_FLOOR_LEVEL)
    return (corrected, valid_mask), ink_mask


def _mask_surround(rgb: Array, valid_mask: Array | None, white: Colour, block_size: int) -> Array | None:
    """Remove from `valid_mask` each dark neutral region that lies along the image border."""

    def is_dark_and_neutral(pixels: Array) -> Array:
        red, green, blue = np.moveaxis(pixels, -1, 0)
        high, low = np.maximum(np.maximum(red, green), blue), np.minimum(np.minimum(red, green), blue)
        return np.asarray(
            (high <= _SURROUND_LEVEL * max(white)) & (high - low <= high // _SURROUND_TINT_DIVISOR + BLACK_LEVEL)
        )

    edges = (np.s_[0], np.s_[-1], np.s_[:, 0], np.s_[:, -1])
    min_contact = min(_MIN_SURROUND_BLOCKS * block_size, *rgb.shape[:2])
    is_dark = is_dark_and_neutral(np.concatenate([rgb[edge] for edge in edges]))
    if not is_dark.any() or not erode(is_dark[None], min_contact // 4).any():
        return valid_mask
    on_border = np.zeros(rgb.shape[:2], bool)
    for edge in edges:
        on_border[edge] = is_dark_and_neutral(rgb[edge])
    regions = find_components(is_dark_and_neutral(rgb), diagonal=False)
    boxes = regions.boxes
    # A stroke meets the border only with its ends, which are short compared with its bounding box.
    half_perimeter = (boxes[2:] - boxes[:2]).sum(axis=0)
    is_surround = regions.count_true(on_border) >= np.maximum(min_contact, half_perimeter / 2)
    if not is_surround.any():
        return valid_mask
    # Defocus and resampling blend the surround into the image.
    inside = ~dilate(regions.take(is_surround).to_mask(), block_size // 2)
    return inside if valid_mask is None else inside & valid_mask
