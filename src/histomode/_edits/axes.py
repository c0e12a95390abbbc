"""The axis order in which objects are edited. Edits are drawn in the plane of its last two axes."""

import math
from collections.abc import Sequence

import numpy as np

from histomode._edits.edit import Edit
from histomode._ndimage.run_length import Runs


def choose_edit_axes(label_axes: str, edits: Sequence[Edit]) -> str:
    """Return `label_axes`, reordered to end in YX if it is a stack that does not, as in NIfTI.

    Existing `edits` keep the order that they were made in, which in format 1 is always `label_axes`.
    """
    reordered = "".join(axis for axis in "TZYX" if axis in label_axes)
    is_format_1 = bool(edits) and edits[0].axes is None and "T" not in label_axes[-2:]
    return label_axes if is_format_1 or len(label_axes) == 2 or label_axes.endswith("YX") else reordered


def select_plane(runs: Runs, plane: Sequence[int]) -> Runs:
    """Return the 2-D runs at the index `plane` of the leading axes."""
    if not plane:
        return runs
    height = runs.shape[-2]
    row = runs.row - height * sum(index * math.prod(runs.shape[axis + 1 : -2]) for axis, index in enumerate(plane))
    keep = (row >= 0) & (row < height)
    return Runs(runs.shape[-2:], runs.label[keep], row[keep], runs.start[keep], runs.stop[keep])


def transpose_runs(runs: Runs, axes: str, new_axes: str) -> Runs:
    """Encode `runs`, whose axes are `axes`, along `new_axes`."""
    if axes == new_axes:
        return runs
    order = [axes.index(axis) for axis in new_axes]
    shape = tuple(runs.shape[axis] for axis in order)
    indices = np.unravel_index(runs.list_pixel_indices(), runs.shape)
    flat = np.ravel_multi_index([indices[axis] for axis in order], shape)
    label = runs.label.repeat(runs.stop - runs.start)
    row, x = np.divmod(flat[np.lexsort((flat, label))], shape[-1])
    firsts = np.flatnonzero(np.diff(label, prepend=0) | np.diff(row, prepend=-1) | (np.diff(x, prepend=0) != 1))
    return Runs(shape, label[firsts], row[firsts], x[firsts], x[firsts] + np.diff(firsts, append=len(x)))
