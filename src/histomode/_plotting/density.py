"""The colour scale of density maps."""

import math
from typing import NamedTuple

import numpy as np

from histomode._core.arrays import Array

# Monotonic in lightness, so the order is preserved in greyscale and with colour vision deficiency.
_DENSITY_COLOURS = ((255, 250, 200), (150, 215, 175), (50, 165, 195), (35, 80, 160), (10, 20, 75))


class DensityMap(NamedTuple):
    """Objects per mm² around each block of `block_px` pixels square. NaN is outside the sampled area."""

    values: Array
    block_px: int


def choose_max_density(density: Array) -> float:
    """Return the upper limit of the colour scale for `density`."""
    finite = density[np.isfinite(density)]
    return _round_up(float(np.quantile(finite, 0.999))) if finite.size else 1


def colourize_density(fractions: Array) -> Array:
    """Return the RGB colour of each of `fractions`, the densities divided by the upper limit."""
    stops = np.linspace(0, 255, len(_DENSITY_COLOURS))
    ramp = np.array([np.interp(np.arange(256), stops, sample) for sample in np.transpose(_DENSITY_COLOURS)])
    return ramp.T.astype(np.uint8)[(255 * fractions.clip(0, 1)).astype(np.uint8)]


def _round_up(value: float) -> float:
    """Round up to a multiple of half the unit of the leading digit: 312 becomes 350."""
    unit = 10 ** math.floor(math.log10(max(value, 1))) / 2
    return math.ceil(max(value, 1) / unit) * unit
