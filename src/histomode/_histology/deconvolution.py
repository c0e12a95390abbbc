"""Colour deconvolution (Ruifrok and Johnston, 2001): stains are additive in optical density."""

import math
from collections.abc import Sequence

import numpy as np

from histomode._core.arrays import Array

Colour = tuple[float, float, float]

# Stain vectors: the red, green and blue optical densities of one unit of each stain.
DAB: Colour = (0.268, 0.570, 0.776)
FAST_RED: Colour = (0.214, 0.851, 0.478)
COUNTERSTAINS: dict[str, Colour] = {"haematoxylin": (0.650, 0.704, 0.286), "methyl-green": (0.980, 0.144, 0.133)}
LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # ITU-R BT.601 luma weights, as in JPEG.

MIN_SEPARATION = 0.18  # The sine of 10°. Closer colours cannot be unmixed in 8 bits.
COLOUR_NOISE_OD = 0.06  # The hue of a pixel with less contrast is mostly noise.
BLACK_OD = 0.65  # The hue of a darker pixel, such as carbon or a blurred dense wall, is unreliable too.
MAX_BACKGROUND_OD = 0.35  # Diffuse stain and uneven light together stay below this.


def as_colour(values: Sequence[float] | Array) -> Colour:
    """Return three Python floats, rounded to four decimals for the saved result."""
    red, green, blue = (round(float(value), 4) for value in values)
    return red, green, blue


def normalize_vector(vector: Sequence[float] | Array) -> Array:
    """Return `vector` scaled to unit length."""
    return np.asarray(vector) / np.linalg.norm(vector)


def compute_optical_density(rgb: Array, white: Colour | Array) -> Array:
    """Return the decimal optical density of 8-bit samples relative to the `white` point."""
    # NumPy vectorizes the natural logarithm on more processors than the decimal one.
    return np.log(np.maximum(white, 1) / np.maximum(rgb, 1)) / math.log(10)


def make_unmixing_matrix(stain: Colour, counterstain: Colour) -> Array:
    """Return the matrix that maps a row of optical densities to (stain, counterstain, residual).

    The residual axis is orthogonal to both stains, and positive for pink and red dyes.
    """
    residual = normalize_vector(np.cross(stain, counterstain))
    return np.linalg.inv(
        [normalize_vector(stain), normalize_vector(counterstain), np.copysign(1, residual[1]) * residual]
    )
