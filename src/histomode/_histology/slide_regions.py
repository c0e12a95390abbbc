"""Detection of possible tissue and of pen marks in the overview of a slide."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from histomode._core.arrays import Array
from histomode._histology.colours import estimate_white_point
from histomode._histology.deconvolution import Colour
from histomode._histology.ink import MIN_STROKE_LENGTH_UM, detect_ink
from histomode._histology.pixels import BLACK_LEVEL, compute_block_densities
from histomode._histology.tissue import MIN_ISLAND_UM2, detect_stained_blocks
from histomode._ndimage.components import find_components
from histomode._ndimage.morphology import dilate

OVERVIEW_BLOCK_UM = 8.0  # One nucleus still darkens a block, so tissue has texture and ink has none.

_GLASS_MARGIN_UM = 64.0  # Glass read around the tissue, so that a tile detects its edge as a field would.
_STROKE_RADIUS_UM = 28.0  # A pen draws 200 µm or more, of which a dry one covers a quarter.
_SENSITIVITY = 1.5  # Relative to tissue detection in tiles, which makes the final decision.


@dataclass(frozen=True, eq=False)
class SlideRegions:
    """Masks of the overview blocks that must be read at full resolution, and of those under ink."""

    candidate_mask: Array
    ink: Array


def detect_slide_regions(rgb: Array, mask: Array | None, block_um: float, stains: Sequence[Colour]) -> SlideRegions:
    """Detect possible tissue and ink in a (Y, X, 3) overview of any dtype, with pixels of `block_um`.

    `mask` is false where the slide was not scanned, and `stains` are the colours that are never ink.
    """
    if rgb.dtype != np.uint8:
        rgb = np.nan_to_num(rgb, posinf=0, neginf=0)
        rgb = (rgb * (250 / (np.quantile(rgb, 0.999) or 1))).clip(0, 255).round().astype(np.uint8)
    is_valid = np.maximum(np.maximum(rgb[..., 0], rgb[..., 1]), rgb[..., 2]) > BLACK_LEVEL
    if mask is not None:
        is_valid &= mask
    densities = compute_block_densities(rgb, estimate_white_point([(rgb, is_valid)]))
    radius = max(1, int(_STROKE_RADIUS_UM / block_um))
    # Ink lies on the coverslip, out of focus, so its edge is blurred.
    ink = dilate(detect_ink(densities, is_valid, stains, radius, MIN_STROKE_LENGTH_UM / block_um), radius + 1)
    is_stained = detect_stained_blocks(densities, is_valid, _SENSITIVITY) & ~ink
    islands = find_components(dilate(is_stained, max(1, round(_GLASS_MARGIN_UM / block_um))), diagonal=True)
    is_large = islands.count_true(is_stained) * block_um**2 > MIN_ISLAND_UM2 / _SENSITIVITY
    return SlideRegions(islands.take(is_large).to_mask(), ink)
