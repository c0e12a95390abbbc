"""Cropping of a scan to the brain, and normalization of its intensities."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from histomode._core.arrays import Array
from histomode._core.errors import InputError
from histomode._core.threads import map_threads
from histomode._jobs.brain.background import choose_scale, find_bounding_box
from histomode._jobs.brain.localization import BrainLocation
from histomode._jobs.brain.slabs import list_slabs, run_concurrently
from histomode._ndimage.components import fill_holes
from histomode._ndimage.filters import compute_distance_transform

# Lengths are scaled to a brain of this length, so labels depend only on the voxel's aspect ratio.
BRAIN_LENGTH_MM = 170.0
MAX_DEPTH_MM = 10.0  # No later step distinguishes greater depths.
_SAMPLE_VOXEL_COUNT = 48_000
# With the smaller sample, the choice of voxels alone moves the WM volume of a low-contrast scan by 10%.
_NOISY_SAMPLE_VOXEL_COUNT = 160_000
_MARGIN_MM = 5.0  # Includes the CSF around the interior.
_MAX_SIGNAL = 1e3  # Multiple of bright tissue. Clipping here prevents float32 overflow.


@dataclass(frozen=True)
class BrainRegion:
    """The bounding box of a brain, padded by one background voxel on every side.

    Attributes
    ----------
    box : tuple of slice
        The unpadded box within the scan.
    signal : ndarray of float32
        The normalized intensity: 0 is no signal and 1 is bright tissue.
    offset, gain : float
        A value of the scan is ``offset + gain * signal``.
    mask : ndarray of bool
        The voxels that have a signal: the brain, and any of the sampled interior that the user masked out.
    brain, cortex_limit : ndarray of bool
        The voxels to label, and those of them that can be GM, WM or lesion.
    interior : ndarray of bool
        The voxels that can be sampled.
    spacing_mm : ndarray
        The voxel size, scaled so that the brain is `BRAIN_LENGTH_MM` long.
    depth_mm : ndarray
        The distance to the brain's surface, up to `MAX_DEPTH_MM`.
    sample_indices : ndarray
        Flat indices of the voxels that models are fitted to, a sample of `interior`.
    """

    box: tuple[slice, ...]
    signal: Array
    offset: float
    gain: float
    mask: Array
    brain: Array
    cortex_limit: Array
    interior: Array
    spacing_mm: Array
    depth_mm: Array
    sample_indices: Array

    @property
    def strides(self) -> Array:
        """The flat-index stride of each axis."""
        return np.array(self.mask.strides)

    def enlarge_sample(self) -> Self:
        """Return the region with the larger sample that a noisy scan needs."""
        if len(self.sample_indices) < _SAMPLE_VOXEL_COUNT / 2:  # It has every voxel already.
            return self
        indices = _sample_mask(self.interior, _NOISY_SAMPLE_VOXEL_COUNT)
        return replace(self, sample_indices=indices[self.signal.ravel()[indices] != 0])

    def gather_neighbours(self, array: Array) -> Array:
        """Return `array` at the face neighbours of the sample voxels, one row per neighbour."""
        offsets = np.outer(self.strides, [-1, 1]).reshape(-1, 1)
        return array.ravel()[self.sample_indices + offsets]


def crop_to_brain(location: BrainLocation) -> BrainRegion:
    """Crop the scan of `location` to its brain, normalize it, and sample its interior."""
    scan, spacing, fill_value = location.scan, location.spacing, location.fill_value
    box = find_bounding_box(location.interior)
    if location.interior is not location.brain:
        # With a margin, the box and so the fit are the same for every reasonable mask.
        margins = np.ceil(_MARGIN_MM / spacing).astype(int)
        spans = zip(box, find_bounding_box(location.brain), margins, scan.shape, strict=True)
        box = tuple(
            slice(max(min(inner.start - margin, outer.start), 0), min(max(inner.stop + margin, outer.stop), length))
            for inner, outer, margin, length in spans
        )
    brain, interior, cortex_limit = map_threads(
        lambda mask: np.pad(mask[box], 1), (location.brain, location.interior, location.cortex_limit)
    )
    brain_mask = brain | interior
    length = (spacing * interior[find_bounding_box(interior)].shape).max()
    spacing_mm = np.round(spacing * BRAIN_LENGTH_MM / length, 3).clip(1e-3)
    clipped_faces = np.array(
        [(span.start == 0, span.stop == length) for span, length in zip(box, scan.shape, strict=True)]
    )
    normalized, depth_mm = run_concurrently(
        lambda: _normalize_and_sample(scan[box], brain_mask, interior, fill_value),
        lambda: _measure_depth(interior, spacing_mm, clipped_faces),
    )
    signal, offset, gain, sample_indices = normalized
    return BrainRegion(
        box, signal, offset, gain, brain_mask, brain, cortex_limit, interior, spacing_mm, depth_mm, sample_indices
    )


def _normalize_and_sample(
    values: Array, brain_mask: Array, interior: Array, fill_value: float | None
) -> tuple[Array, float, float, Array]:
    """Return the signal, offset, gain and sample indices of a `BrainRegion`. Only the masks are padded."""
    sample_indices = _sample_mask(interior, _SAMPLE_VOXEL_COUNT)
    sample_coordinates = tuple(index - 1 for index in np.unravel_index(sample_indices, interior.shape))
    sample_values = values[sample_coordinates].astype(np.float64)
    # Masked voxels at the fill value are labelled, but excluded from the fits.
    has_signal = sample_values != fill_value
    if not has_signal.any():
        raise InputError("the brain has only blank voxels; check the scan and its mask")
    offset, gain = choose_scale(sample_values[has_signal], fill_value)
    signal, unpadded = np.zeros(brain_mask.shape, np.float32), (slice(1, -1),) * values.ndim

    def rescale_slab(slab: slice) -> None:
        with np.errstate(all="ignore"):
            scaled = (values[slab].astype(np.result_type(values, np.float32)) - offset) / gain
        np.copyto(signal[unpadded][slab], scaled.clip(-1, _MAX_SIGNAL), where=brain_mask[unpadded][slab])

    map_threads(rescale_slab, list_slabs(values.shape))
    return signal, offset, gain, sample_indices[has_signal]


def _sample_mask(mask: Array, count: int) -> Array:
    """Return the flat indices of up to `count` evenly spread voxels of `mask`."""
    indices = np.flatnonzero(mask)
    return indices[np.linspace(0, indices.size - 1, min(indices.size, count)).astype(np.intp)]


def _measure_depth(brain_mask: Array, spacing_mm: Array, clipped_faces: Array) -> Array:
    """Return the distance to the brain's surface. Holes and `clipped_faces` do not count as surface."""
    filled_mask = fill_holes(brain_mask)
    for axis, (at_start, at_stop) in enumerate(clipped_faces):
        layers = np.moveaxis(filled_mask, axis, 0)
        layers[0], layers[-1] = layers[1] & at_start, layers[-2] & at_stop
    return compute_distance_transform(filled_mask, MAX_DEPTH_MM, spacing_mm)
