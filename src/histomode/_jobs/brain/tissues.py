"""The division of a brain into CSF, GM and WM."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from histomode._core.arrays import Array
from histomode._core.notes import Note
from histomode._jobs.brain.anatomy import relabel_false_cortex
from histomode._jobs.brain.bias_estimation import JointFit, estimate_bias_field
from histomode._jobs.brain.levels import align_levels
from histomode._jobs.brain.maps import build_maps, tabulate_mixing_coordinates
from histomode._jobs.brain.model import COMPONENT_CLASSES, CSF, GM, LEVELS, WM, TissueModel, count_levels
from histomode._jobs.brain.noise import (
    FULLY_FILTERED_NOISE_RATIO,
    MIN_FILTERED_NOISE_RATIO,
    denoise_signal,
    estimate_noise_sd,
)
from histomode._jobs.brain.orientation import Orientation
from histomode._jobs.brain.region import MAX_DEPTH_MM, BrainRegion
from histomode._jobs.brain.thresholds import compute_thresholds
from histomode._jobs.brain.validation import has_separate_peaks, make_quality_notes
from histomode._methods.relaxation import relax_scores

# In nats, for a neighbourhood of a single label. Weak, because sulci are often one voxel wide.
_RELAXATION_STRENGTH = 2.5
_MIN_WM_RATIO = 0.5  # Of the WM mean in T2 and PD. Even iron-rich nuclei are brighter.


@dataclass(frozen=True)
class TissueSegmentation:
    """The segmentation of a scan. Intensities are bias-corrected and in the scan's units.

    Attributes
    ----------
    labels, five_classes, bias_field : ndarray
        In the shape of the scan.
    build_fractions : callable
        Returns the tissue fractions in that shape, with an extra first axis for CSF, GM and WM.
    voxel_counts, partial_voxel_counts, means : ndarray
        Per tissue: the number of labelled voxels, the sum of the fractions and the mean intensity.
    thresholds : ndarray
        The CSF/GM and GM/WM intensities.
    noise_sd : float
    intensities, histogram, class_densities : ndarray
        Per level: the intensity, the fraction of the brain, and the fitted density of each of the five
        classes.
    """

    labels: Array
    five_classes: Array
    build_fractions: Callable[[], Array]
    bias_field: Array
    voxel_counts: Array
    partial_voxel_counts: Array
    means: Array
    thresholds: Array
    noise_sd: float
    intensities: Array
    histogram: Array
    class_densities: Array
    notes: tuple[Note, ...]


def segment_tissues(
    region: BrainRegion, fit: JointFit, orientation: Orientation, contrast: str
) -> TissueSegmentation | None:
    """Segment a brain of the `contrast` T1, T2 or PD. The maps are in the original `orientation`.

    The result is None for a T2 or PD scan in which GM and WM do not form two peaks. `fit` is a new `JointFit`
    of ``region.signal``.
    """
    signal = region.signal
    bias, sample, converged = estimate_bias_field(fit, contrast)
    noise_sd = estimate_noise_sd(sample)
    noise_in_scan_units = noise_sd * abs(sample.scale.slope) * region.gain
    noise_ratio = noise_sd / (sample.model.means[WM] - sample.model.means[GM])
    if noise_ratio > MIN_FILTERED_NOISE_RATIO:
        blend_fraction = (noise_ratio - MIN_FILTERED_NOISE_RATIO) / (
            FULLY_FILTERED_NOISE_RATIO - MIN_FILTERED_NOISE_RATIO
        )
        signal = denoise_signal(region, bias, sample, noise_sd, min(blend_fraction, 1))
        region = region.enlarge_sample()
        bias, sample, converged = estimate_bias_field(JointFit(region, signal), contrast)
    if contrast != "T1" and not has_separate_peaks(sample):
        return None
    is_deep = region.depth_mm.ravel()[region.sample_indices] >= MAX_DEPTH_MM
    scale, model, thresholds = align_levels(sample, compute_thresholds(sample, is_deep))
    field, levels = bias.correct_signal(signal, region.mask, scale)
    labels = _relax_labels(region, levels, model, thresholds)
    is_non_tissue = region.brain & ~region.cortex_limit
    if contrast != "T1":  # WM is the darkest tissue, so bone and vessels would be labelled as WM.
        is_non_tissue |= region.brain & (signal < _MIN_WM_RATIO * scale.to_signal(model.means)[WM] * field)
    labels[is_non_tissue] = CSF + 1
    relabel_false_cortex(region, labels, levels, (model.means[CSF] + model.means[WM]) / 2)
    labels *= region.brain
    coordinates = tabulate_mixing_coordinates(model, thresholds)
    maps, voxel_counts, partial_voxel_counts = build_maps(orientation, region.box, labels, levels, field, coordinates)
    notes = make_quality_notes(field.ravel()[region.sample_indices], converged, noise_ratio, voxel_counts)

    def to_scan_units(levels: Array) -> Array:
        return region.offset + region.gain * scale.to_signal(levels)

    return TissueSegmentation(
        labels=maps.labels,
        five_classes=maps.five_classes,
        build_fractions=maps.build_fractions,
        bias_field=maps.field,
        voxel_counts=voxel_counts,
        partial_voxel_counts=partial_voxel_counts,
        means=to_scan_units(model.means),
        thresholds=to_scan_units(thresholds),
        noise_sd=noise_in_scan_units,
        intensities=to_scan_units(LEVELS),
        histogram=count_levels(levels.ravel()[region.sample_indices]) / len(region.sample_indices),
        class_densities=np.eye(5)[COMPONENT_CLASSES].T @ model.compute_densities().T,
        notes=tuple(notes),
    )


def _relax_labels(region: BrainRegion, levels: Array, model: TissueModel, thresholds: Array) -> Array:
    """Label `levels` by `thresholds`, then let the neighbourhood decide the voxels near a threshold."""
    slopes = np.diff(model.means) / ((model.variances[1:] + model.variances[:-1]) / 2)
    csf_log_odds, wm_log_odds = (slopes * (LEVELS[:, None] - thresholds)).T
    scores = np.column_stack([-csf_log_odds, np.zeros(256), wm_log_odds])
    initial_labels = (levels > 0).view(np.uint8)
    for level in thresholds:
        initial_labels += levels > int(level)
    spacing = region.spacing_mm.tolist()
    return relax_scores(scores, initial_labels, rows=levels, spacing=spacing, strength=_RELAXATION_STRENGTH).labels
