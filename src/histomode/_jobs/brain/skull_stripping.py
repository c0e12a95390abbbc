"""Separation of the brain from the rest of the head, by intensity and shape alone.

In every contrast the brain is a large region of similar intensities inside a dark shell of bone. Lengths are
anatomical, in mm, and intensities are relative to the brain's.
"""

from typing import NamedTuple

import numpy as np

from histomode._core.arrays import Array
from histomode._core.threads import map_threads
from histomode._jobs.brain.background import MIN_VOXEL_COUNT, compute_profiles, find_bounding_box
from histomode._jobs.brain.envelope import VOXEL_MM, add_surface_csf, build_envelope, resample_to_working_grid
from histomode._jobs.brain.head_intensities import HeadIntensities, require_voxels
from histomode._jobs.brain.slabs import list_slabs, run_concurrently
from histomode._jobs.brain.surface import Surface, find_surface
from histomode._ndimage.ball_morphology import (
    close_and_fill,
    dilate_by_ball,
    erode_by_ball,
    select_connected,
    select_largest,
)
from histomode._ndimage.components import fill_holes
from histomode._ndimage.filters import blur_gaussian
from histomode._ndimage.resample import downsample, resize, upsample

_COARSE_VOXEL_MM = 2 * VOXEL_MM
_AZIMUTH_COUNT = 80  # Rays are then 5 mm apart at the cortex.
_COARSE_AZIMUTH_COUNT = 40
_AIR_RATIO = 0.25  # Fraction of the head's median intensity: above noise and bone, below muscle.
_TEXTURE_SIGMA_MM = 4.0  # Spans the fat, muscle and bone that alternate in the face and neck.
_BRAIN_VARIATION = 0.2  # The coefficient of variation of brain tissue at that scale.
_CENTER_SIGMA_MM = 15.0  # Larger than any uniform structure outside the skull.
_CENTER_PEAK_FRACTION = 0.8
_INITIAL_RADIUS_MM = 50.0  # A ball of this radius at the centre of an adult brain contains little else.
_MIN_BRAIN_RADIUS_MM = 55.0  # A smaller surface is more probably a muscle or an eye, so it ranks lower.
_CROP_MARGIN_MM = 33.0  # Around the coarse surface, for the lobes that it misses.
# Barriers deeper than this below one estimate are sulci, ventricles or lesions, and the next ignores them.
_INTERIOR_DEPTH_MM = 10.0
_COARSE_INTERIOR_DEPTH_MM = 21.0  # A coarse surface can miss a thin skull and lie on the skin.
# Fraction of the lower quartile, by number of dimensions. Thick slices blur the inner table, which is then no darker
# than this. In a single slice, sulci enclose whole gyri, and must not count as much as bone.
_LIKELIHOOD_FLOORS = {2: 0.0, 3: 0.35}
_MAX_ITERATIONS = 6
_CONVERGED_GROWTH = 0.01  # Fraction of the volume. Only atrophied brains need more than two iterations.
# The blurred mask falls to this 0.3 mm outside its surface. That adds the dark CSF that is mixed with bone.
_DARK_CSF_BRAIN_LEVEL = 0.42
_MAX_SKULL_THICKNESS_MM = 15.0
_CORTEX_LIMIT_LEVEL = 0.08  # The blurred envelope falls to this 2 mm outside its surface.
_CERTAIN_BONE_FRACTION = 0.75  # Of the bone threshold. Bias and noise put some CSF just below that.
_NEAR_DISTANCE_MM = 3.0  # Tissue this close to the brain is dura or vessel rather than scalp.
_FULL_COVERAGE = 0.99  # The fraction of a working voxel that a mask covers, above which it is unmixed.
_SCALP_AND_SKULL_MM = 15.0  # Part of the skull lies within this distance of the skin.
_MAX_STRIPPED_VOLUME_MM3 = 2e6  # More than nearly every brain, and less than an adult head.
_MIN_CORE_RADIUS_MM = 3.0  # Bridges between the brain and the scalp are thinner than a ball of this radius.
_MAX_CORE_DISTANCE_MM = 12.0  # Cortex and its CSF lie within this distance of the centres of such balls.
# Fractions of a stripped scan's volume. A mask that is 4 mm too wide exceeds the first, and one with dura the second.
_MAX_STRIPPED_BONE_AND_FAT = 0.007
_MAX_STRIPPED_DISTANT = 0.0005


class Extraction(NamedTuple):
    """The result of skull stripping. The masks have the shape of the scan.

    Attributes
    ----------
    envelope : ndarray of bool
        GM and WM, with the sulci and ventricles that they enclose.
    cortex_limit : ndarray of bool
        `envelope` with a margin for its own error. No GM or WM lies outside it.
    brain : ndarray of bool
        `envelope` and the CSF around it.
    bone_and_fat_ratio, scalp_ratio : float
        The volume outside `envelope` of bone and fat, and of distant soft tissue, over the brain's volume.
    has_ventricles : bool
        Whether `envelope` contains CSF that differs from tissue.
    outline_ratio : float
        The median intensity just outside `envelope`, over the lower quartile of the tissue inside.
    """

    envelope: Array
    cortex_limit: Array
    brain: Array
    bone_and_fat_ratio: float
    scalp_ratio: float
    has_ventricles: bool
    outline_ratio: float


def strip_skull(signal: Array, support: Array, spacing_mm: Array, outline: Array | None = None) -> Extraction:
    """Find the brain in a slice or a volume, which may be a whole head or already partly stripped.

    Parameters
    ----------
    signal : ndarray of float32
        Finite intensities, with 0 for no signal.
    support : ndarray of bool
        The voxels in which bone, fat and scalp are measured.
    spacing_mm : ndarray
        The voxel size along each axis.
    outline : ndarray of bool, optional
        The voxels left by any earlier stripping. If they include no skull, they are the brain.
    """
    uncropped = resample_to_working_grid(signal, spacing_mm)
    if outline is not None and (extraction := _accept_outline(uncropped, outline, spacing_mm)):
        return extraction
    box, envelope = _find_coarse_mask(uncropped)
    head = np.ascontiguousarray(uncropped[box])

    for iteration in range(_MAX_ITERATIONS):
        intensities = HeadIntensities.from_mask(head, envelope, VOXEL_MM)
        likelihood = intensities.compute_likelihood(_LIKELIHOOD_FLOORS[head.ndim])
        depth_mm = _INTERIOR_DEPTH_MM if iteration else _COARSE_INTERIOR_DEPTH_MM
        likelihood[erode_by_ball(envelope, depth_mm / VOXEL_MM)] = 1
        surface = find_surface(likelihood, VOXEL_MM, _compute_centroid(envelope), _AZIMUTH_COUNT)
        previous_count = np.count_nonzero(envelope)
        envelope = build_envelope(intensities, surface.rasterize(head.shape))
        if iteration and np.count_nonzero(envelope) < (1 + _CONVERGED_GROWTH) * previous_count:
            break

    def restore_grid(mask: Array, *levels: float) -> Array:
        blurred = np.zeros(uncropped.shape, np.float32)
        blurred[box] = blur_gaussian(mask, 1)
        return _resize_and_threshold(blurred, signal.shape, levels)

    def complete_brain() -> tuple[Array, float, float]:
        brain = add_surface_csf(intensities, envelope)
        is_covered = np.ones(head.shape, bool)
        if not support.all():
            is_covered = resample_to_working_grid(support, spacing_mm)[box] > _FULL_COVERAGE
        ratios = _measure_non_brain(intensities, envelope, brain, is_covered)
        level = _DARK_CSF_BRAIN_LEVEL if intensities.has_dark_csf and signal.ndim == 3 else 0.5
        return restore_grid(brain, level)[0], *ratios

    (brain_mask, bone_and_fat_ratio, scalp_ratio), (envelope_mask, cortex_limit) = run_concurrently(
        complete_brain, lambda: restore_grid(envelope, 0.5, _CORTEX_LIMIT_LEVEL)
    )
    surroundings = intensities.ratio[dilate_by_ball(envelope, _NEAR_DISTANCE_MM / VOXEL_MM) & ~envelope]
    if intensities.has_dark_csf and scalp_ratio < _MAX_STRIPPED_DISTANT and support.all():
        # A stripped brain on a noisy background. Its CSF borders air, at any distance from the cortex.
        csf_level = intensities.bone_threshold * np.median(head[envelope]) / np.median(intensities.ratio[envelope])
        brain_mask = fill_holes(select_connected(envelope_mask | (signal > csf_level / 2), envelope_mask))
    return Extraction(
        envelope_mask,
        cortex_limit,
        brain_mask,
        bone_and_fat_ratio,
        scalp_ratio,
        intensities.has_ventricles,
        float(np.median(surroundings)) / intensities.lower_quartile if surroundings.size else 1,
    )


def _accept_outline(head: Array, outline: Array, spacing_mm: Array) -> Extraction | None:
    """Return `outline` as the extraction if it has no skull or scalp. `head` is on the working grid."""
    is_inside = resample_to_working_grid(outline, spacing_mm) > _FULL_COVERAGE
    inside_count = np.count_nonzero(is_inside)
    if not MIN_VOXEL_COUNT <= inside_count <= _MAX_STRIPPED_VOLUME_MM3 / VOXEL_MM**3:
        return None
    filled = fill_holes(is_inside)  # Bone and CSF can have the fill value.
    intensities, is_outer = run_concurrently(
        lambda: HeadIntensities.from_mask(head, filled, VOXEL_MM),
        lambda: filled & ~erode_by_ball(filled, _SCALP_AND_SKULL_MM / VOXEL_MM),
    )

    def find_distant_voxels() -> Array:
        is_tissue = (intensities.ratio > intensities.tissue_threshold) & (intensities.ratio < intensities.fat_threshold)
        core = select_largest(erode_by_ball(is_tissue, _MIN_CORE_RADIUS_MM / VOXEL_MM))
        return is_inside & ~fill_holes(dilate_by_ball(core, _MAX_CORE_DISTANCE_MM / VOXEL_MM))

    masks = run_concurrently(find_distant_voxels, lambda: _find_bone_and_fat(intensities) & is_outer)
    counts = [np.count_nonzero(mask) for mask in masks]
    limits = np.multiply(inside_count, (_MAX_STRIPPED_DISTANT, _MAX_STRIPPED_BONE_AND_FAT))
    if np.any(counts > limits) or not intensities.has_ventricles:
        return None
    return Extraction(outline, outline, outline, 0, 0, True, 0)


def _find_bone_and_fat(intensities: HeadIntensities) -> Array:
    is_bone = intensities.ratio < _CERTAIN_BONE_FRACTION * intensities.bone_threshold
    # Unless CSF is dark, a bright voxel may be CSF.
    return is_bone | (intensities.ratio > intensities.fat_threshold) if intensities.has_dark_csf else is_bone


def _resize_and_threshold(array: Array, shape: tuple[int, ...], levels: tuple[float, ...]) -> Array:
    """Return one mask of `shape` for each of `levels`: where the interpolated `array` exceeds it."""
    planes, masks = resize(array, (shape[0], *array.shape[1:])), np.zeros((len(levels), *shape), bool)

    def threshold_slab(slab: slice) -> None:
        if not planes[slab].any():
            return
        values = resize(planes[slab], masks[0, slab].shape)
        for mask, level in zip(masks, levels, strict=True):
            np.greater(values, level, out=mask[slab])

    map_threads(threshold_slab, list_slabs(shape))
    return masks


def _find_coarse_mask(head: Array) -> tuple[tuple[slice, ...], Array]:
    """Return a box around the brain and a rough mask of that box, from surfaces on a coarser grid."""
    coarse = downsample(head, 2)
    indices: tuple[Array, ...] = np.indices(coarse.shape, np.float32, sparse=True)

    def fit_surface(center: Array, mask: Array) -> Surface:
        likelihood = HeadIntensities.from_mask(coarse, mask, _COARSE_VOXEL_MM).compute_likelihood()
        likelihood[erode_by_ball(mask, _COARSE_INTERIOR_DEPTH_MM / _COARSE_VOXEL_MM)] = 1
        return find_surface(likelihood, _COARSE_VOXEL_MM, center, _COARSE_AZIMUTH_COUNT)

    def fit_initial_surface(center: Array) -> Surface:
        squares = [(index - np.float32(offset)) ** 2 for index, offset in zip(indices, center, strict=True)]
        return fit_surface(center, np.sqrt(sum(squares)) < _INITIAL_RADIUS_MM / _COARSE_VOXEL_MM)

    def rank_surface(surface: Surface) -> float:
        return surface.cost * min(surface.radii.mean() * _COARSE_VOXEL_MM / _MIN_BRAIN_RADIUS_MM, 1) ** 2

    surfaces = map_threads(fit_initial_surface, _propose_centers(coarse))
    mask = min(surfaces, key=rank_surface).rasterize(coarse.shape)
    mask = fit_surface(_compute_centroid(mask), mask).rasterize(coarse.shape)
    margin = round(_CROP_MARGIN_MM / VOXEL_MM)
    box = tuple(
        slice(max(2 * span.start - margin, 0), 2 * (span.stop - 1) + margin) for span in find_bounding_box(mask)
    )
    return box, upsample(mask, 2, head.shape)[box] > 0.5


def _propose_centers(head: Array) -> list[Array]:
    """Return the centre of the largest uniform region, which a neck does not move, and that of the head."""
    air_threshold = _AIR_RATIO * np.median(require_voxels(head[head >= head.mean()]))
    mean = blur_gaussian(head, _TEXTURE_SIGMA_MM / _COARSE_VOXEL_MM)
    variance = blur_gaussian(head**2, _TEXTURE_SIGMA_MM / _COARSE_VOXEL_MM) - mean**2
    expected_variance = (_BRAIN_VARIATION * np.maximum(mean, air_threshold)) ** 2
    uniformity = (mean > air_threshold) / (1 + variance.clip(0) / expected_variance)
    uniformity = blur_gaussian(uniformity, _CENTER_SIGMA_MM / _COARSE_VOXEL_MM)
    largest = select_largest(uniformity >= _CENTER_PEAK_FRACTION * uniformity.max())
    return [_compute_centroid(largest), _compute_centroid(head > air_threshold)]


def _measure_non_brain(
    intensities: HeadIntensities, envelope: Array, brain: Array, support: Array
) -> tuple[float, float]:
    """Return `Extraction.bone_and_fat_ratio` and `Extraction.scalp_ratio`."""
    ratio = intensities.ratio
    is_scalp = support & (ratio > intensities.tissue_threshold)
    is_scalp &= ~dilate_by_ball(brain, _NEAR_DISTANCE_MM / VOXEL_MM)
    # Bone inside the scalp can have the fill value. The scalp is open at the neck, so planes are tested.
    center = np.rint(_compute_centroid(brain)).astype(int)
    planes = [(slice(None),) * axis + (index,) for axis, index in enumerate(center)] if brain.ndim == 3 else [()]
    if not support.all() and any((fill_holes(is_scalp[plane]) & brain[plane]).any() for plane in planes):
        support = close_and_fill(support, _MAX_SKULL_THICKNESS_MM / 2 / VOXEL_MM)
    is_bone_or_fat = _find_bone_and_fat(intensities) & support & ~dilate_by_ball(envelope, 1)
    brain_count = max(int(np.count_nonzero(brain)), 1)
    return int(np.count_nonzero(is_bone_or_fat)) / brain_count, int(np.count_nonzero(is_scalp)) / brain_count


def _compute_centroid(mask: Array) -> Array:
    profiles = compute_profiles(mask)
    return np.array([profile @ np.arange(len(profile)) / max(profile.sum(), 1) for profile in profiles])
