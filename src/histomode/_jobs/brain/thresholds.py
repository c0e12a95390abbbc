"""The CSF/GM and GM/WM thresholds."""

import numpy as np

from histomode._core.arrays import Array
from histomode._jobs.brain.levels import LevelSample
from histomode._jobs.brain.model import CSF, GM, LEVELS, WM, TissueModel, count_levels

_MIN_INTERIOR_VOXEL_COUNT = 30  # With fewer, a standard deviation is too uncertain to use.
# Upper limit of the threshold between the GM mean (0) and the WM mean (1). Brighter voxels are mostly WM.
_MAX_GM_WM_FRACTION = 2 / 3
# Limits of the threshold between the CSF mean (0) and the GM mean (1). Outside them it would split a pure
# tissue.
_CSF_GM_FRACTION_RANGE = (0.2, 0.8)
# Upper limit of that threshold between ventricular CSF (0) and the GM mean (1). Where a tight mask leaves
# little CSF, the model's CSF class is really the darkest GM, and only the ventricles show pure CSF.
_MAX_VENTRICLE_GM_FRACTION = 0.57
_VENTRICLE_QUANTILE = 0.005
_EM_ITERATIONS = 60


def compute_thresholds(sample: LevelSample, is_deep: Array) -> Array:
    """Return two levels: CSF is at or below the first, and WM is above the second.

    `is_deep` selects the voxels of `sample` that are far from the brain's surface.
    """
    levels, model = sample.levels, sample.model
    wm_threshold = _compute_wm_threshold(levels, sample.neighbour_levels, model)
    csf_threshold = _compute_csf_threshold(
        count_levels(levels) * (wm_threshold + 0.5 - LEVELS).clip(0, 1), model.midpoints[CSF]
    )
    limits = model.means[CSF] + np.array(_CSF_GM_FRACTION_RANGE) * (model.means[GM] - model.means[CSF])
    csf_threshold = np.clip(csf_threshold, *limits)
    if is_deep.any() and len(sample.neighbour_levels) == 6:  # A slice may miss the ventricles.
        smoothed_levels = (levels + sample.neighbour_levels.mean(axis=0, dtype=np.float32)) / 2
        ventricle_level = np.quantile(smoothed_levels[is_deep], _VENTRICLE_QUANTILE)
        limit = ventricle_level + _MAX_VENTRICLE_GM_FRACTION * (model.means[GM] - ventricle_level)
        csf_threshold = min(csf_threshold, limit)
    return np.array([max(csf_threshold, 1.5), wm_threshold])


def _compute_wm_threshold(levels: Array, neighbour_levels: Array, model: TissueModel) -> float:
    """Return the level that is equally many standard deviations from the GM and WM means.

    The deviations are measured on voxels whose neighbours are all of the same tissue. With noise alone, the
    result is the midpoint; real GM varies more than WM, from cortex to thalamus.
    """
    tissues = np.searchsorted(model.midpoints, LEVELS).astype(np.uint8)
    is_interior = (tissues[neighbour_levels] == tissues[levels]).all(axis=0) & (levels < 255)
    gm_levels, wm_levels = (levels[is_interior & (tissues[levels] == tissue)] for tissue in (GM, WM))
    fraction = 0.5
    if min(gm_levels.size, wm_levels.size) >= _MIN_INTERIOR_VOXEL_COUNT:
        fraction = np.clip((gm_levels.std() + 1) / (gm_levels.std() + wm_levels.std() + 2), 0.5, _MAX_GM_WM_FRACTION)
    return float(model.means[GM] + fraction * (model.means[WM] - model.means[GM]))


def _compute_csf_threshold(counts: Array, initial_threshold: float) -> float:
    """Return the Bayes threshold of two equal-variance Gaussians, fitted to the non-WM histogram `counts`.

    The model's CSF mean is unreliable here, because the class also contains vessels, membranes and bone.
    """
    moments = np.array([counts, counts * LEVELS, counts * LEVELS**2])
    totals = moments.sum(axis=1)
    threshold, gm_posterior = initial_threshold, (initial_threshold < LEVELS).astype(np.float64)
    for _ in range(_EM_ITERATIONS):
        gm_count, gm_sum, _ = (moments @ gm_posterior).tolist()
        csf_count, csf_sum = totals[0] - gm_count, totals[1] - gm_sum
        if min(gm_count, csf_count) < 1:
            break
        csf_mean, gm_mean = csf_sum / csf_count, gm_sum / gm_count
        variance = max((totals[2] - csf_mean * csf_sum - gm_mean * gm_sum) / totals[0], 1.0)
        slope = max(gm_mean - csf_mean, 1.0) / variance
        threshold = (csf_mean + gm_mean) / 2 + np.log(csf_count / gm_count) / slope
        gm_posterior = (1 + np.tanh(slope * (LEVELS - threshold) / 2)) / 2
    return float(threshold)
