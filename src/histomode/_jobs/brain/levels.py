"""Quantization of the signal to 8-bit levels, so that later steps are look-ups in 256-row tables."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from histomode._core.arrays import Array
from histomode._jobs.brain.head_intensities import compute_quantiles
from histomode._jobs.brain.model import TissueModel

_INLIER_QUANTILES = (0.002, 0.995)  # Vessels, fat and hot voxels lie above and must not set the scale.
# Fraction of the inlier range added on each side, for the tails and for later bias correction.
_MARGIN_FRACTION = 0.2


@dataclass(frozen=True)
class LevelScale:
    """The map ``signal = origin + slope * level``. `slope` is negative if CSF is bright."""

    origin: float
    slope: float

    @classmethod
    def from_signal(cls, signal: Array, csf_is_bright: bool) -> Self:
        low, high = compute_quantiles(signal, _INLIER_QUANTILES)
        margin = max(_MARGIN_FRACTION * (high - low), 1e-6)
        first, last = (high + margin, low - margin) if csf_is_bright else (low - margin, high + margin)
        return cls(first, (last - first) / 255)

    def to_levels(self, signal: Array) -> Array:
        """Round `signal` to the levels 1 to 255."""
        return ((signal - self.origin) / self.slope + 0.5).clip(1, 255).astype(np.uint8)

    def to_signal(self, levels: Array) -> Array:
        return self.origin + self.slope * levels


@dataclass(frozen=True)
class LevelSample:
    """The bias-corrected levels of the sample voxels and their neighbours, and the fitted tissue model."""

    levels: Array
    neighbour_levels: Array
    scale: LevelScale
    model: TissueModel


def align_levels(sample: LevelSample, thresholds: Array) -> tuple[LevelScale, TissueModel, Array]:
    """Rescale the levels so that both thresholds are half-integers and rounding cannot move a voxel across.

    Returns the new scale, and the model and thresholds expressed on it.
    """
    csf_threshold, wm_threshold = thresholds.tolist()
    aligned = np.floor(csf_threshold) + 0.5 + np.array([0, max(round(wm_threshold - csf_threshold), 1)])
    gain = float(aligned[1] - aligned[0]) / (wm_threshold - csf_threshold)
    shift = float(aligned[0]) - gain * csf_threshold
    slope, model = sample.scale.slope / gain, sample.model
    return (
        LevelScale(sample.scale.origin - shift * slope, slope),
        replace(model, means=shift + gain * model.means, variances=gain**2 * model.variances),
        aligned,
    )
