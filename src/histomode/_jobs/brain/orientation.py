"""A canonical axis order, so that results do not depend on the order in which a scan was stored."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from histomode._core.arrays import Array
from histomode._core.threads import map_threads
from histomode._jobs.brain.background import compute_profiles, find_bounding_box
from histomode._jobs.brain.slabs import list_slabs, make_contiguous, map_slabs

_MARGIN_FRACTION = 0.06  # Of the longest side: at least 6 mm of background, so that the outline is an edge.


@dataclass(frozen=True)
class Orientation:
    """A crop of arrays of `shape` to `box`, a reversal of some axes, and then the permutation `axes`."""

    shape: tuple[int, ...]
    box: tuple[slice, ...]
    axes: tuple[int, ...]
    is_reversed: tuple[bool, ...]

    @classmethod
    def from_content(cls, scan: Array, support: Array, selected: Array, spacing: Array) -> Self:
        """Choose the orientation from the voxels alone, since an array has no header and a header can lie.

        The axes are sorted by spacing, length and moments, and each points away from the side with more of
        the mask `support`. The brighter half of `scan` breaks ties. Moments are integers, so they are exact.
        The box contains the masks `support` and `selected`, with a margin.
        """
        inner_box = find_bounding_box(support)
        box = tuple(
            slice(
                max(min(inner.start - margin, outer.start - 1), 0),
                min(max(inner.stop + margin, outer.stop + 1), length),
            )
            for inner, outer, margin, length in zip(
                inner_box,
                inner_box if selected is support else find_bounding_box(selected),
                np.ceil(_MARGIN_FRACTION * (spacing * support[inner_box].shape).max() / spacing).astype(int).tolist(),
                scan.shape,
                strict=True,
            )
        )
        values, support = scan[inner_box], support[inner_box]
        moments = _compute_moments(support)
        keys = np.column_stack([-spacing, support.shape, np.abs(moments)])
        if not moments[:, 0].all() or len(np.unique(keys, axis=0)) < scan.ndim:
            sums = map_threads(
                lambda slab: values[slab].sum(where=support[slab], dtype=float), list_slabs(values.shape)
            )
            mean = sum(sums) / np.count_nonzero(support)
            is_bright = map_slabs(lambda slab, is_inside: is_inside & (slab > mean), values, support, dtype=bool)
            moments = np.hstack([moments, _compute_moments(is_bright)])
            keys = np.column_stack([keys, np.abs(moments)])
        first_moments = np.where(moments[:, 0], moments[:, 0], moments[:, -2])
        axes = np.lexsort(keys.T[::-1])
        return cls(scan.shape, box, tuple(axes.tolist()), tuple((first_moments > 0).tolist()))

    def apply(self, array: Array) -> Array:
        """Return the box of `array` in the canonical orientation, C-contiguous."""
        return make_contiguous(self._reverse_axes(array[self.box]).transpose(self.axes))

    def restore(self, array: Array) -> Array:
        """Return a box of a canonical array in the original orientation, C-contiguous."""
        return make_contiguous(self._reverse_axes(array.transpose(np.argsort(self.axes))))

    def restore_box(self, box: tuple[slice, ...]) -> tuple[slice, ...]:
        """Return the position in the original array of `box` in the canonical one."""
        spans = [box[axis] for axis in np.argsort(self.axes)]
        return tuple(
            slice(crop.stop - span.stop, crop.stop - span.start)
            if is_reversed
            else slice(crop.start + span.start, crop.start + span.stop)
            for span, crop, is_reversed in zip(spans, self.box, self.is_reversed, strict=True)
        )

    def _reverse_axes(self, array: Array) -> Array:
        return np.flip(array, tuple(np.flatnonzero(self.is_reversed)))


def _compute_moments(mask: Array) -> Array:
    """Return the first and second moment of `mask` about the array's centre, one row per axis."""
    moments = []
    for profile in compute_profiles(mask):
        positions = np.arange(1 - len(profile), len(profile), 2)
        moments.append([profile @ positions, profile @ positions**2])
    return np.array(moments)
