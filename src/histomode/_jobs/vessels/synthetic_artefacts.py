"""Artefacts that can be added to any 8-bit brightfield image, for tests and benchmarks."""

import numpy as np

from histomode._core.arrays import Array
from histomode._histology.deconvolution import Colour
from histomode._ndimage.filters import blur_gaussian

# The fraction of red, green and blue light that each marker pen transmits.
INK_TRANSMITTANCES: dict[str, Colour] = {
    "black": (0.15, 0.15, 0.17),
    "green": (0.15, 0.6, 0.3),
    "blue": (0.15, 0.3, 0.8),
    "red": (0.85, 0.15, 0.2),
}


def add_carbon(rgb: Array, pixel_um: float, seed: int = 0, per_mm2: float = 250) -> Array:
    """Add neutral spots of 3 to 10 µm, with optical densities from 0.5 to 2."""
    random, density = np.random.default_rng(seed), np.zeros(rgb.shape[:2], np.float32)
    y, x = np.ogrid[: rgb.shape[0], : rgb.shape[1]]
    for _ in range(round(per_mm2 * density.size * pixel_um**2 / 1e6)):
        centre_y, centre_x = random.random(2) * density.shape
        radius = random.uniform(1.5, 5) / pixel_um
        density[(y - centre_y) ** 2 + (x - centre_x) ** 2 < radius**2] = random.uniform(0.5, 2)
    return _attenuate(rgb, blur_gaussian(10**-density, 0.35 / pixel_um)[..., None])


def add_ink_stroke(rgb: Array, pixel_um: float, transmittance: Colour, width_um: float = 40) -> Array:
    """Add a curved pen stroke from the left to the right border."""
    y, x = np.ogrid[: rgb.shape[0], : rgb.shape[1]]
    centre = rgb.shape[0] * (0.4 + 0.15 * np.sin(3 * x / rgb.shape[1]))
    coverage = blur_gaussian(np.abs(y - centre) * pixel_um < width_um / 2, 1.5 / pixel_um)
    return _attenuate(rgb, 1 - coverage[..., None] * np.subtract(1, transmittance))


def add_eyepiece_surround(rgb: Array, transmittance: float = 0.2) -> Array:
    """Replace everything outside the inscribed circle by dark grey."""
    height, width = rgb.shape[:2]
    y, x = np.ogrid[:height, :width]
    inside = blur_gaussian(np.hypot(y - height / 2, x - width / 2) < min(height, width) / 2, 2)[..., None]
    return np.asarray(np.rint(inside * rgb + (1 - inside) * 255 * transmittance), np.uint8)


def _attenuate(rgb: Array, transmittance: Array) -> Array:
    return np.asarray(np.rint(rgb * transmittance), np.uint8)
