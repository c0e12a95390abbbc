"""The voxels of a scan that contain a measurement, and the value that means no signal."""

from typing import NamedTuple

import numpy as np

from histomode._core.arrays import Array
from histomode._core.errors import InputError
from histomode._core.notes import Note
from histomode._jobs.brain.head_intensities import compute_quantiles
from histomode._jobs.brain.slabs import map_slabs

MIN_VOXEL_COUNT = 100
_SAMPLE_VOXEL_COUNT = 30_000
# Minimum fraction of the array's edge voxels that have the fill value. Noise repeats one value this often
# only if it is near zero.
_MIN_EDGE_FILL_FRACTION = 0.25
# Maximum fraction of a mask at the fill value. Clipped CSF stays below it; an oversized mask does not.
_MAX_MASK_FILL_FRACTION = 0.1
# In intensity ranges of the brain. A fill value further below it is a sentinel, not zero signal.
_MAX_OFFSET_DISTANCE = 1.5


class Support(NamedTuple):
    """The voxels of a scan that can be brain.

    Attributes
    ----------
    measured : ndarray of bool
        The finite voxels that differ from `fill_value`.
    selected : ndarray of bool
        The finite voxels of the user's mask, or `measured` if there is none.
    fill_value : float or None
        The constant around a stripped brain.
    """

    measured: Array
    selected: Array
    fill_value: float | None
    notes: tuple[Note, ...]


def find_support(scan: Array, mask: Array | None) -> Support:
    """Exclude the background of `scan`, and raise `InputError` if too little is left."""
    fill_value = _find_fill_value(scan)
    # An integer scan is compared with an integer, which avoids converting it to float64.
    typed_fill_value = int(fill_value) if fill_value is not None and scan.dtype.kind in "iu" else fill_value

    def find_measured(slab: Array) -> Array:
        return np.isfinite(slab) if fill_value is None else np.isfinite(slab) & (slab != typed_fill_value)

    selected = measured = map_slabs(find_measured, scan, dtype=bool)
    notes: tuple[Note, ...] = ()
    if mask is not None:
        selected = map_slabs(lambda inside, slab: inside & np.isfinite(slab), mask, scan, dtype=bool)
        is_fill = ~subsample_scan(measured)[subsample_scan(selected)]
        if is_fill.sum() > _MAX_MASK_FILL_FRACTION * is_fill.size:
            text = f"{is_fill.mean():.0%} of the mask covers blank background, which was excluded."
            selected, notes = selected & measured, (Note("mask_covers_background", text),)
    if not (count := np.count_nonzero(measured if mask is None else selected & measured)):
        raise InputError("there is no brain: the scan is blank, or its mask is empty")
    if count < MIN_VOXEL_COUNT:
        raise InputError(f"the brain has only {count} voxels with a signal; check the scan and its mask")
    return Support(measured, selected, fill_value, notes)


def subsample_scan(scan: Array) -> Array:
    """Return a strided view of `scan` that has roughly `_SAMPLE_VOXEL_COUNT` brain voxels."""
    stride = max(1, round((scan.size / (8 * _SAMPLE_VOXEL_COUNT)) ** (1 / scan.ndim)))
    return scan[(slice(None, None, stride),) * scan.ndim]


def choose_scale(values: Array, fill_value: float | None) -> tuple[float, float]:
    """Return the offset and gain of `values`. Bias is multiplicative, so the offset must be zero signal."""
    low, high = compute_quantiles(values, (0.01, 0.98))
    if low == high:
        raise InputError("nearly all of the brain has one value; pass the scan, not a mask or labels")
    # For example, -1 for "outside".
    is_sentinel = fill_value is not None and fill_value < 0 < low and fill_value.is_integer()
    if fill_value is not None and not is_sentinel and low - _MAX_OFFSET_DISTANCE * (high - low) <= fill_value <= low:
        offset = fill_value
    else:
        offset = 0.0 if low >= 0 else low - (high - low) / 4
    return offset, high - offset


def find_bounding_box(mask: Array) -> tuple[slice, ...]:
    """Return the smallest box around a `mask` that is not empty."""
    layers = np.flatnonzero(mask.any(axis=tuple(range(1, mask.ndim))))
    span = slice(int(layers[0]), int(layers[-1]) + 1)
    return (span,) if mask.ndim == 1 else (span, *find_bounding_box(np.asarray(mask[span].any(axis=0))))


def compute_profiles(mask: Array) -> list[Array]:
    """Return, for each axis, the number of true voxels of `mask` at each index."""
    projection: Array = mask.view(np.uint8).sum(axis=0, dtype=np.uint16 if len(mask) < 2**16 else np.uint32)
    axes = range(mask.ndim - 1)
    profiles = [projection.sum(axis=tuple(set(axes) - {axis}), dtype=np.int64) for axis in axes]
    return [np.array([np.count_nonzero(plane) for plane in mask]), *profiles]


def _find_fill_value(scan: Array) -> float | None:
    """Return the constant (possibly NaN) that skull stripping left around the brain, or None.

    It is read from the 4 sides of a slice or the 12 edges of a volume, which even a tight crop leaves empty.
    """
    edges = []
    for axis in range(scan.ndim):
        edge_index = [
            slice(None, None, 1 if other_axis == axis else length - 1) for other_axis, length in enumerate(scan.shape)
        ]
        edges.append(scan[tuple(edge_index)].ravel())
    values, counts = np.unique(np.concatenate(edges).astype(np.float64), return_counts=True)
    return values[counts.argmax()].item() if counts.max() >= _MIN_EDGE_FILL_FRACTION * counts.sum() else None
