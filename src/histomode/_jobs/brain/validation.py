"""Checks that reject scans which would give plausible but wrong volumes, or add notes to the result."""

import numpy as np

from histomode._core.arrays import Array
from histomode._core.errors import InputError
from histomode._core.notes import Note
from histomode._jobs.brain.background import subsample_scan
from histomode._jobs.brain.head_intensities import compute_quantiles
from histomode._jobs.brain.levels import LevelSample
from histomode._jobs.brain.model import GM, WM, count_levels

_MAX_LABEL_COUNT = 1000  # More than any parcellation has.
# Fraction of voxels that equal their next neighbour along every axis. A noise-free simulation stays below it.
_MIN_LABEL_CONSTANCY = 0.45
# The histogram between GM and WM, over its height at the rarer of them. Clinical T2 scans have 0.9 or more.
_MAX_VALLEY_RATIO = 0.7
_MAX_NOISE_RATIO = 0.6  # Noise SD divided by the GM-WM contrast.
_MIN_TISSUE_FRACTION = 0.1  # Fraction of the brain, for each of GM and WM.
_MAX_FIELD_RATIO = 3.0  # Maximum of the bias field divided by its minimum.


def reject_label_map(scan: Array, support: Array) -> None:
    """Raise `InputError` if `scan` is piecewise constant within `support` and has consecutive integers."""
    core = (slice(-1),) * scan.ndim
    is_sampled = subsample_scan(support[core])
    values = subsample_scan(scan[core])[is_sampled]
    is_constant = np.ones(len(values), bool)
    for axis in range(scan.ndim):
        shifted = scan[*core[:axis], 1:, *core[axis + 1 :]]
        is_constant &= subsample_scan(shifted)[is_sampled] == values
    if np.count_nonzero(is_constant) <= _MIN_LABEL_CONSTANCY * len(values):
        return
    distinct = np.unique(values).astype(np.float64)
    if len(distinct) <= _MAX_LABEL_COUNT and not (distinct % 1).any() and 1 in np.diff(distinct):
        raise InputError(f"the image is a label map with {len(distinct)} values; pass the MR scan itself")


def has_separate_peaks(sample: LevelSample) -> bool:
    """Return whether the histogram has a valley between the GM and WM means.

    In T2 and PD, GM differs from WM far less than from CSF, and a model without that valley is arbitrary.
    """
    gm_mean, wm_mean = sample.model.means[[GM, WM]]
    edges = gm_mean + (wm_mean - gm_mean) * (np.arange(4) - 0.5) / 2
    cumulative_counts = np.interp(edges, np.arange(256) + 0.5, count_levels(sample.levels).cumsum())
    gm_count, valley_count, wm_count = np.diff(cumulative_counts)
    return bool(valley_count < _MAX_VALLEY_RATIO * min(gm_count, wm_count))


def make_quality_notes(field_sample: Array, converged: bool, noise_ratio: float, voxel_counts: Array) -> list[Note]:
    """Return a note for each condition that makes the segmentation less reliable."""
    min_field, max_field = compute_quantiles(field_sample, (0.01, 0.99))
    notes = []
    if noise_ratio > _MAX_NOISE_RATIO:
        text = f"The noise is {noise_ratio:.0%} of the grey-white contrast, so that boundary is uncertain."
        notes.append(Note("high_noise", text))
    if not converged:
        notes.append(Note("bias_not_converged", "The bias field did not converge; check the overlay."))
    if max_field > _MAX_FIELD_RATIO * min_field:
        text = f"The bias field varies {max_field / min_field:.1f}-fold, too much for a reliable fit."
        notes.append(Note("strong_bias", f"{text} Check the overlay."))
    if voxel_counts[1:].min() < _MIN_TISSUE_FRACTION * voxel_counts.sum():
        text = "Very little grey or white matter was found; check the contrast and the mask."
        notes.append(Note("missing_tissue", text))
    return notes
