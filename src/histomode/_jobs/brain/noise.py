"""Noise estimation and mean-shift denoising."""

import numpy as np

from histomode._core.arrays import Array
from histomode._jobs.brain.bias_field import BiasField
from histomode._jobs.brain.levels import LevelSample
from histomode._jobs.brain.model import GM, WM
from histomode._jobs.brain.region import BrainRegion
from histomode._methods.mean_shift.filter import filter_mean_shift
from histomode._methods.mean_shift.window import compute_axis_radii

# Noise SD divided by the GM-WM contrast. Below the first ratio, relaxation alone suppresses the noise; from
# the second, the filtered signal replaces the original entirely.
MIN_FILTERED_NOISE_RATIO, FULLY_FILTERED_NOISE_RATIO = 0.12, 0.25
_RANGE_RADIUS_SD = 3.0  # The range window then covers nearly all of the noise around a mode.
_SPATIAL_RADIUS_VOXELS = 1.5  # Along the finest axis: covers the face and edge neighbours.
_NORMAL_MAD = 0.6745  # Median absolute deviation of the standard normal distribution.


def estimate_noise_sd(sample: LevelSample) -> float:
    """Estimate the standard deviation of the noise, in levels, from second differences within WM."""
    means, neighbour_means = sample.model.means, sample.neighbour_levels.mean(axis=0, dtype=np.float32)
    is_wm = (neighbour_means > (means[GM] + 3 * means[WM]) / 4) & sample.neighbour_levels.all(axis=0)
    differences = np.sort(np.abs(sample.levels - neighbour_means)[is_wm])
    if not differences.size:
        return 0.0
    difference_sd = differences[differences.size // 2] / _NORMAL_MAD
    return float(difference_sd / np.sqrt(1 + 1 / len(sample.neighbour_levels)))


def denoise_signal(
    region: BrainRegion, bias: BiasField, sample: LevelSample, noise_sd: float, blend_fraction: float
) -> Array:
    """Return ``region.signal`` moved towards its mean-shift modes by `blend_fraction` (0 to 1)."""
    field, levels = bias.correct_signal(region.signal, region.mask, sample.scale)
    radii = compute_axis_radii(_SPATIAL_RADIUS_VOXELS, region.spacing_mm.tolist())
    modes = filter_mean_shift(levels, radii, _RANGE_RADIUS_SD * noise_sd)
    change = np.subtract(modes, levels, dtype=np.float32)
    return region.signal + change * field * np.float32(blend_fraction * sample.scale.slope)
