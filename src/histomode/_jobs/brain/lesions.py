"""Hyperintense lesions and tumours in FLAIR.

Cortex is the brightest normal tissue in FLAIR, so it sets the scale: a score of 0 is the median of the tissue
and 1 is typical cortex. A lesion has a peak that no cortex reaches, and is either deep or thicker than cortex.
"""

import numpy as np

from histomode._core.arrays import Array
from histomode._jobs.brain.head_intensities import require_voxels
from histomode._jobs.brain.initial_bias import NORMAL_TISSUE_RANGE
from histomode._jobs.brain.region import BrainRegion
from histomode._ndimage.ball_morphology import dilate_by_ball, erode_by_ball, select_connected
from histomode._ndimage.components import fill_holes, find_components
from histomode._ndimage.filters import apply_maximum_filter, blur_gaussian

_NOISE_SIGMA_MM = 0.8  # Removes most noise, and little of the contrast of a 3 mm lesion.
_CORTEX_QUANTILE = 0.85  # Unmixed cortex is about the brightest 30% of the tissue.
_MAX_NORMAL_SCORE = 2.5  # Brighter voxels are left out when the scale is estimated.
_SCALE_ITERATIONS = 4
_MIN_CORTEX_CONTRAST = 0.06  # Fraction of the local mean. Real scans have 0.06 to 0.13.
_SEED_SCORE = 3.3  # The hippocampus and the insula, which are the brightest cortex, peak at about 3.
# The seed score grows by this multiple of the fraction of CSF nearby, since bright cortex borders CSF.
_CSF_PENALTY = 2.0
_CSF_SIGMA_MM = 5.0
# A spot that is surrounded by WM is not cortex, so its seed score is lower: the first value, plus the second times
# the fraction of its surroundings that is not WM. Peaks in normal cortex stay under that line.
_ISOLATED_SEED_SCORE = 1.4
_NON_WM_PENALTY = 5.0
_NOISE_PEAK_DEVIATIONS = 8.0  # In median deviations from the neighbours. Normal noise does not reach this.
_MAX_WM_SCORE = 0.7  # Between WM and cortex, and above the noise of WM.
_SURROUNDINGS_SIGMA_MM = 4.0  # Wider than a small lesion, so that the lesion itself counts little.
_MIN_SEED_DEPTH_MM = 8.0  # Shallower bright spots are mostly vessels, meninges or coil artefacts.
_MIN_EXTENT_SCORE = 1.5  # Above nearly all cortex.
_PEAK_RADIUS_MM = 3.0
_EXTENT_FRACTION = 0.5  # A blurred edge lies at half of the peak's height.
_MAX_EXTENT_MM = 4.0  # The furthest that a lesion extends from its seed, so that it cannot follow the cortex.
_MIN_SEED_FRACTION = 0.15  # Of a lesion. A component with fewer seeds is bright cortex with a noise peak.
_MIN_LESION_DIAMETER_MM = 3.0  # The smallest size that counts as a lesion in multiple sclerosis.
_MIN_MASS_RADIUS_MM = 4.0  # Two apposed layers of cortex are thinner than a ball of this radius.
_MIN_MASS_BRIDGE_RADIUS_MM = 2.0  # One layer is thinner than a ball of this radius.
_MASS_EXTENT_FRACTION = 0.4  # Of the core's median. Oedema is dimmer than the core, so this is under half.


def segment_lesions(region: BrainRegion, field: Array, spacing_mm: Array) -> Array:
    """Return the lesion mask of a FLAIR scan, given the `field` from `estimate_local_field`."""
    ratio = blur_gaussian(region.signal / field, _NOISE_SIGMA_MM / spacing_mm)
    values = ratio.ravel()[region.sample_indices]
    values = require_voxels(values[values > NORMAL_TISSUE_RANGE[0]])
    median, unit = float(np.median(values)), np.inf
    for _ in range(_SCALE_ITERATIONS):
        normal_values = values[values < median + _MAX_NORMAL_SCORE * unit]
        unit = max(float(np.quantile(normal_values, _CORTEX_QUANTILE)) - median, _MIN_CORTEX_CONTRAST)
    score = (ratio - median) * region.cortex_limit / unit

    is_csf = ratio < NORMAL_TISSUE_RANGE[0]
    csf_fraction = blur_gaussian(is_csf, _CSF_SIGMA_MM / spacing_mm)
    non_wm_fraction = blur_gaussian(is_csf | (score > _MAX_WM_SCORE), _SURROUNDINGS_SIGMA_MM / spacing_mm)
    differences = score.ravel()[region.sample_indices] - region.gather_neighbours(score).mean(axis=0)
    noise_score = _NOISE_PEAK_DEVIATIONS * np.median(np.abs(differences))
    isolated_score = np.maximum(_ISOLATED_SEED_SCORE + _NON_WM_PENALTY * non_wm_fraction, noise_score)
    seed_score = np.minimum(_SEED_SCORE * (1 + _CSF_PENALTY * csf_fraction), isolated_score)
    seeds = (score > seed_score) & (region.depth_mm > _MIN_SEED_DEPTH_MM)
    return (_grow_seeds(score, seeds, spacing_mm) | _find_masses(score, spacing_mm)) & region.brain


def _grow_seeds(score: Array, seeds: Array, spacing_mm: Array) -> Array:
    """Grow the `seeds` to half of their height, and discard the components that are too small."""
    peaks = apply_maximum_filter(score, np.rint(_PEAK_RADIUS_MM / spacing_mm).astype(int))
    extent = score > np.maximum(_EXTENT_FRACTION * peaks, _MIN_EXTENT_SCORE)
    components = find_components(extent & dilate_by_ball(seeds, _MAX_EXTENT_MM, spacing_mm), diagonal=False)
    areas = components.areas()
    min_area = np.prod(_MIN_LESION_DIAMETER_MM / spacing_mm) * np.pi / (2 * score.ndim)
    is_lesion = (components.count_true(seeds) > _MIN_SEED_FRACTION * areas) & (areas >= max(min_area, 2))
    return components.rasterize(np.zeros(score.shape, bool), is_lesion)


def _find_masses(score: Array, spacing_mm: Array) -> Array:
    """Return the thick hyperintense regions at any depth, with their necrotic centres."""
    cores = erode_by_ball(score > _SEED_SCORE, _MIN_MASS_RADIUS_MM, spacing_mm)
    if not cores.any():
        return cores
    median_score = np.median(score[select_connected(score > _SEED_SCORE, cores)])
    extent = score > max(_MASS_EXTENT_FRACTION * median_score, _MIN_EXTENT_SCORE)
    thick = select_connected(erode_by_ball(extent, _MIN_MASS_BRIDGE_RADIUS_MM, spacing_mm), cores)
    return fill_holes(extent & dilate_by_ball(thick, _MIN_MASS_BRIDGE_RADIUS_MM + 1, spacing_mm))
