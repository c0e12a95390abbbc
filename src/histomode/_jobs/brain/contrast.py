"""Detection of the MR contrast from the appearance of the ventricles and of the cortex."""

from histomode._core.arrays import Array
from histomode._core.errors import InputError
from histomode._core.notes import Note
from histomode._core.options import format_option_name
from histomode._jobs.brain.envelope import VOXEL_MM, resample_to_working_grid
from histomode._jobs.brain.head_intensities import HeadIntensities, compute_quantiles
from histomode._jobs.brain.region import BrainRegion
from histomode._ndimage.filters import compute_distance_transform

_MAX_TISSUE_RATIO = 1.45  # Multiple of the upper quartile. Brighter voxels are lesion, or CSF in T2.
_CORTEX_RANGE_MM = (1.6, 3.1)  # Distances from CSF at which a voxel is cortex and not mixed with CSF.
_MIN_WM_DISTANCE_MM = 5.5  # Nearly all tissue this far from CSF is WM.
_MIN_WM_FRACTION = 0.05  # Of the tissue. In a thin slab or a severe atrophy, the furthest voxels are used.
# WM over cortex is above 1.06 in T1 and below 0.97 in the other contrasts. Nearer to 1 it decides nothing.
_MIN_RATIO_DISTANCE = 0.02
# The same two limits for a second attempt, on a phantom whose cortex is much thicker than a real one.
_PHANTOM_WM_DISTANCE_MM = 30.0
_MIN_PHANTOM_RATIO_DISTANCE = 0.1


def resolve_contrast(region: BrainRegion, option: str, named: str | None) -> tuple[str, list[Note]]:
    """Return the contrast to use, and a note if the image contradicts it.

    Parameters
    ----------
    region : BrainRegion
    option : str
        The user's choice, which is always used, or "auto".
    named : str or None
        The contrast in the file's BIDS name. It is used unless the image contradicts it.
    """
    detected = detect_contrast(region)
    advice = f"specify the contrast with {format_option_name('contrast')}"
    contrast = (named or detected) if option == "auto" else option
    if contrast is None:
        raise InputError(f"the contrast cannot be detected, since cortex resembles white matter; {advice}")
    # T2 and PD form a continuum, and FLAIR looks like PD in a slice without ventricles.
    if detected in (None, contrast) or ("PD" in (detected, contrast) and "T1" not in (detected, contrast)):
        return contrast, []
    if option == "auto":
        raise InputError(f"the file name says {contrast}, but the scan looks like {detected}; {advice}")
    text = f"The scan looks like {detected}, not {contrast}, so its labels may be wrong."
    return contrast, [Note("wrong_contrast", text)]


def detect_contrast(region: BrainRegion) -> str | None:
    """Return "T1", "T2", "PD" or "FLAIR", or None if the image does not decide."""
    interior = resample_to_working_grid(region.depth_mm > 0, region.spacing_mm) > 0.5
    signal = resample_to_working_grid(region.signal, region.spacing_mm)
    intensities = HeadIntensities.from_mask(signal, interior, VOXEL_MM)
    ratio = intensities.ratio
    is_tissue = interior & (ratio > intensities.tissue_threshold)
    is_normal = is_tissue & (ratio < _MAX_TISSUE_RATIO * intensities.upper_quartile)
    difference = _compute_wm_ratio(ratio, is_normal, _MIN_WM_DISTANCE_MM) - 1
    if abs(difference) < _MIN_RATIO_DISTANCE:
        difference = _compute_wm_ratio(ratio, is_tissue, _PHANTOM_WM_DISTANCE_MM) - 1
        if abs(difference) < _MIN_PHANTOM_RATIO_DISTANCE:
            return "T2" if intensities.has_bright_csf else None
    if difference > 0:
        return "T1"
    return "T2" if intensities.has_bright_csf else "FLAIR" if intensities.has_dark_csf else "PD"


def _compute_wm_ratio(ratio: Array, is_tissue: Array, wm_distance_mm: float) -> float:
    """Return the median of `ratio` far from the border of `is_tissue`, over its median near that border."""
    distances, values = (compute_distance_transform(is_tissue, wm_distance_mm, VOXEL_MM)[is_tissue], ratio[is_tissue])
    is_cortex = (distances > _CORTEX_RANGE_MM[0]) & (distances < _CORTEX_RANGE_MM[1])
    if not is_cortex.any():
        return 1
    is_wm = distances >= compute_quantiles(distances, [1 - _MIN_WM_FRACTION])[0]
    return compute_quantiles(values[is_wm], [0.5])[0] / compute_quantiles(values[is_cortex], [0.5])[0]
