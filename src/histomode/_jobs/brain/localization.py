"""The choice between the user's mask, the outline of a stripped scan, and skull stripping."""

from typing import NamedTuple

import numpy as np

from histomode._core.arrays import Array
from histomode._core.errors import InputError
from histomode._core.notes import Note
from histomode._core.options import format_option_name
from histomode._core.threads import map_threads
from histomode._jobs.brain.background import (
    MIN_VOXEL_COUNT,
    choose_scale,
    find_bounding_box,
    find_support,
    subsample_scan,
)
from histomode._jobs.brain.head_intensities import compute_quantiles
from histomode._jobs.brain.orientation import Orientation
from histomode._jobs.brain.skull_stripping import Extraction, strip_skull
from histomode._jobs.brain.slabs import make_contiguous, map_slabs
from histomode._jobs.brain.validation import reject_label_map
from histomode._ndimage.components import fill_holes

_PLAUSIBLE_LENGTHS_MM = (100.0, 600.0)  # From a newborn's brain to a field of view with the shoulders.
_ASSUMED_LENGTH_MM = {"stripped": 170.0, "head": 240.0}  # An adult brain, and the usual field of view.
_MAX_ASPECT_RATIO = 100  # Clinical voxels reach about 30.
_MAX_SIGNAL = 1.5  # Multiple of the bright level. Clipped here, a hot voxel does not pass for fat.
_MAX_AIR_LEVEL = 0.2  # Fraction of the bright level. Air that is brighter than this has an offset.
_MAX_OUTLINE_RATIO = 0.8  # Of brain tissue. Bone, air and dark CSF are well below it.
# Limits of `Extraction.bone_and_fat_ratio` and `scalp_ratio` in a brain mask, by number of dimensions. In a
# slice, CSF at the vertex resembles bone and a separate lobe resembles scalp.
_MAX_BONE_AND_FAT_RATIOS = {2: 0.06, 3: 0.03}
_MAX_SCALP_RATIOS = {2: 0.08, 3: 0.025}
# With less bone and fat, distant tissue is brain that the extraction missed.
_MIN_SKULL_RATIOS = {2: 0.04, 3: 0.01}
_MIN_MASKED_FRACTION = 0.8  # Of the extracted brain. With less in the user's mask, the two disagree.
_MAX_UNSAMPLED_RATIO = 0.15  # Leaving this much tissue out of the sample does not change the model.


class BrainLocation(NamedTuple):
    """A scan in its canonical orientation, and masks of the same shape.

    Attributes
    ----------
    scan, spacing : ndarray
    orientation : Orientation
    fill_value : float or None
    brain : ndarray of bool
        The voxels to label.
    interior : ndarray of bool
        The voxels that models are fitted to. They do not depend on a reasonable mask, and can lie outside it.
    cortex_limit : ndarray of bool
        The part of `brain` that can be GM, WM or lesion.
    is_extracted : bool
        Whether `brain` is the result of skull stripping.
    """

    scan: Array
    spacing: Array
    orientation: Orientation
    fill_value: float | None
    brain: Array
    interior: Array
    cortex_limit: Array
    is_extracted: bool
    notes: tuple[Note, ...]


def locate_brain(scan: Array, mask: Array | None, spacing_mm: Array | None) -> BrainLocation:
    """Find the brain in a slice or a volume.

    A `mask`, or the outline of a stripped scan, is used as it is unless it includes skull or scalp. Then, as
    in a whole head, the brain is extracted from it. `spacing_mm` is None if the voxel size is unknown.
    """
    if scan.ndim not in (2, 3) or min(scan.shape) < 2:
        raise InputError(f"the scan has the shape {scan.shape}; pass one slice or one volume")
    scan, mask = make_contiguous(scan), None if mask is None else make_contiguous(mask)
    measured, selected, fill_value, notes = find_support(scan, mask)
    # Affines store 32-bit numbers, whose last digits change when a file is reoriented.
    spacing = np.ones(scan.ndim) if spacing_mm is None else np.array([float(f"{x:.4g}") for x in spacing_mm])
    if spacing.max() > _MAX_ASPECT_RATIO * spacing.min():
        raise InputError(
            f"the voxel's sides differ over {_MAX_ASPECT_RATIO}-fold; check {format_option_name('spacing_mm')}"
        )
    orientation = Orientation.from_content(scan, measured, selected, spacing)
    arrays = map_threads(orientation.apply, [scan, measured] if mask is None else [scan, measured, selected])
    scan, measured, selected = arrays[0], arrays[1], arrays[-1]
    spacing = spacing[[*orientation.axes]]
    reject_label_map(scan, selected)

    # The extraction ignores the mask if it can, so that every mask leads to the same tissue model.
    for visible in [measured, selected][int(mask is not None and scan.ndim == 2) :]:
        has_air = visible is measured and fill_value is None
        scaled_spacing = _choose_spacing(visible, spacing, has_air, is_known=spacing_mm is not None)
        extraction = _extract(scan, visible, selected, scaled_spacing, fill_value, has_air)
        envelope = extraction.envelope
        if mask is None or np.count_nonzero(envelope & selected) > _MIN_MASKED_FRACTION * np.count_nonzero(envelope):
            break

    brain = interior = cortex_limit = selected
    is_extracted = (mask is None and has_air) or _includes_skull(extraction)
    if is_extracted:
        brain = extraction.brain & selected
        if mask is None and fill_value is not None:  # Clipped CSF has the fill value too.
            brain |= extraction.envelope & fill_holes(brain) & np.isfinite(scan)
        elif mask is not None:
            fraction = 1 - np.count_nonzero(brain) / np.count_nonzero(selected)
            text = f"The mask includes skull or scalp, so {fraction:.0%} of it was excluded."
            notes += (Note("skull_in_mask", text),)
        if extraction.outline_ratio > _MAX_OUTLINE_RATIO or np.count_nonzero(brain) < MIN_VOXEL_COUNT:
            raise InputError(
                "no brain was found: the scan has no uniform region with a dark outline; "
                f"check the scan, or specify a brain mask with {format_option_name('mask')}"
            )
        interior = cortex_limit = brain
    # In a slice, or in a mask of separate pieces, the extraction can miss brain that the user included.
    missed_ratio = 0 if is_extracted else extraction.scalp_ratio if scan.ndim == 3 else np.inf
    if extraction.has_ventricles and missed_ratio <= _MAX_UNSAMPLED_RATIO:
        interior = extraction.brain & visible
    if extraction.has_ventricles and missed_ratio <= _MAX_SCALP_RATIOS[3]:
        cortex_limit = extraction.cortex_limit & brain
    return BrainLocation(
        scan, scaled_spacing, orientation, fill_value, brain, interior, cortex_limit, is_extracted, notes
    )


def _choose_spacing(visible: Array, spacing: Array, has_air: bool, *, is_known: bool) -> Array:
    """Return `spacing`, scaled to an adult's size if it is unknown or gives `visible` no human size."""
    length_mm = (spacing * visible[find_bounding_box(visible)].shape).max()
    if is_known and _PLAUSIBLE_LENGTHS_MM[0] <= length_mm <= _PLAUSIBLE_LENGTHS_MM[1]:
        return spacing
    return spacing * _ASSUMED_LENGTH_MM["head" if has_air else "stripped"] / length_mm


def _extract(
    scan: Array, visible: Array, selected: Array, spacing: Array, fill_value: float | None, has_air: bool
) -> Extraction:
    """Apply `strip_skull` to the `visible` voxels of `scan`, and measure non-brain in the `selected` ones."""
    signal = _normalize_signal(scan, visible, fill_value, has_air)
    return strip_skull(signal, selected, spacing, None if has_air or scan.ndim == 2 else visible)


def _normalize_signal(scan: Array, support: Array, fill_value: float | None, has_air: bool) -> Array:
    """Return `scan` as float32, with 0 for no signal and outside `support`, and 1 for bright tissue."""
    values = subsample_scan(scan)[subsample_scan(support)]
    values = (values if len(values) >= MIN_VOXEL_COUNT else scan[support]).astype(np.float64)
    offset, gain = choose_scale(values, fill_value)
    if has_air and not 0 <= (air_level := compute_quantiles(values, [0.05])[0]) <= _MAX_AIR_LEVEL * (offset + gain):
        offset, gain = air_level, offset + gain - air_level

    def normalize_slab(slab: Array, is_inside: Array) -> Array:
        with np.errstate(all="ignore"):
            scaled = np.subtract(slab, offset, dtype=np.result_type(scan, np.float32))
            scaled /= gain
        return np.where(is_inside, scaled.clip(0, _MAX_SIGNAL, out=scaled), 0)

    return map_slabs(normalize_slab, scan, support, dtype=np.float32)


def _includes_skull(extraction: Extraction) -> bool:
    ndim = extraction.brain.ndim
    if extraction.scalp_ratio > _MAX_SCALP_RATIOS[ndim]:
        return extraction.bone_and_fat_ratio > _MIN_SKULL_RATIOS[ndim]
    # Without ventricles to compare with, CSF can be mistaken for bone.
    return extraction.has_ventricles and extraction.bone_and_fat_ratio > _MAX_BONE_AND_FAT_RATIOS[ndim]
