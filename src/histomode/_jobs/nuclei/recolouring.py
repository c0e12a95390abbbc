"""Recolouring of sections whose counterstain has no hue: grey images, and faded or desaturated IHC.

The network relies on hue to tell nuclei from cytoplasm. In these images only density does, so the absorbance above
the tissue's background is given the hue of haematoxylin.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from histomode._core.arrays import Array
from histomode._jobs.nuclei.features import DENSITY_FLOOR

_HAEMATOXYLIN = (1.17, 1.29, 0.54)  # Absorbances with a mean of 1.
# The background becomes eosin in a grey image. The network has not seen eosin beside DAB, so in IHC it stays neutral.
_EOSIN, _PALE_GREY = (0.55, 1.35, 0.8), (0.3, 0.3, 0.3)
_MIN_TISSUE_ABSORBANCE, _MIN_SAMPLE_COUNT = 0.06, 50
_CHROMOGEN_HUES = (0.2, 0.4)  # Between these values of `_compute_hue`, a pixel regains its own colour.
# A counterstain has no hue if this quantile of the tissue's hues is above this one. Haematoxylin gives -0.3 to -0.9.
_BLUEST_QUANTILE, _MIN_NEUTRAL_HUE = 0.005, -0.26
_MAX_GREEN_EXCESS, _MAX_CHROMOGEN_FRACTION = 0.12, 0.3  # Tissue that is pinker or warmer than this is not neutral.
_BACKGROUND_QUANTILE, _PEAK_QUANTILE = 0.55, 0.999
_MAX_BACKGROUND_FRACTION = 0.55  # Fraction of the peak. In a smear, most of the stained pixels are nuclei.
_MIN_PEAK_ABSORBANCE, _MAX_GAIN = 0.85, 2.5  # A fainter image is amplified to this peak, by at most this factor.


@dataclass(frozen=True)
class Recolouring:
    """The mean absorbance of the tissue's `background`, the absorbances of its `tint`, and an overall `gain`."""

    background: float
    tint: tuple[float, float, float]
    gain: float

    @classmethod
    def estimate(cls, absorbance: Array) -> Self | None:
        """Estimate it from (3, n) samples of `absorbance`. Return None if their counterstain has a hue."""
        tissue = absorbance[:, absorbance.mean(axis=0) > _MIN_TISSUE_ABSORBANCE]
        (red, green, blue), densities = tissue, tissue.mean(axis=0)
        hues = _compute_hue(tissue, densities)
        is_neutral = hues < np.mean(_CHROMOGEN_HUES)
        if (
            np.count_nonzero(is_neutral) < max(_MIN_SAMPLE_COUNT, (1 - _MAX_CHROMOGEN_FRACTION) * len(hues))
            or np.quantile(hues, _BLUEST_QUANTILE) < _MIN_NEUTRAL_HUE
            or np.median((green - (red + blue) / 2) / (densities + DENSITY_FLOOR)) > _MAX_GREEN_EXCESS
        ):
            return None
        background, peak = np.quantile(densities[is_neutral], [_BACKGROUND_QUANTILE, _PEAK_QUANTILE]).tolist()
        return cls(
            background=min(background, _MAX_BACKGROUND_FRACTION * peak),
            tint=_PALE_GREY if hues.any() else _EOSIN,
            gain=min(max(_MIN_PEAK_ABSORBANCE / peak, 1), _MAX_GAIN),
        )

    def apply(self, absorbance: Array) -> Array:
        """Return the recoloured float32 `absorbance`, whose first axis is red, green and blue."""
        density = absorbance.mean(axis=0)
        background = np.minimum(density, self.background)
        tints = np.array([self.tint, _HAEMATOXYLIN], np.float32) * self.gain
        recoloured = np.multiply.outer(tints[0], background) + np.multiply.outer(tints[1], density - background)
        hue = _compute_hue(absorbance, density)
        chromogen_fraction = ((hue - _CHROMOGEN_HUES[0]) / (_CHROMOGEN_HUES[1] - _CHROMOGEN_HUES[0])).clip(0, 1)
        return recoloured + chromogen_fraction * (absorbance - recoloured)


def _compute_hue(absorbance: Array, density: Array) -> Array:
    """Return the blue minus the red `absorbance`, relative to `density`, which is the mean of all three."""
    return (absorbance[2] - absorbance[0]) / (np.maximum(density, 0) + DENSITY_FLOOR)
