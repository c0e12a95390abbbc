"""Label relaxation under a Potts prior, by iterated conditional modes (Besag, 1986).

Every change increases the joint probability, so the sweeps terminate. Only non-adjacent lines are updated
concurrently, which makes the result independent of the thread count.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from histomode._compiler.jit import kernel
from histomode._compiler.simd import find_lowest_set_bit, pack_flag_bits
from histomode._core.arrays import Array
from histomode._core.errors import InputError
from histomode._core.options import require_number
from histomode._core.threads import map_threads, split_range

# Total neighbour weight in nats. A line one pixel wide survives it if its contrast exceeds three standard
# deviations of the noise.
DEFAULT_STRENGTH = 8.0
_FIXED_POINT_SCALE = 2.0**20  # Units per nat. Integer weights sum quickly and exactly.
_PIXELS_PER_TASK = 50_000
_PADDING_FLOATS = 8  # Padding that prevents false sharing between threads.


class Relaxation(NamedTuple):
    """The converged labels, and the number of sweeps that changed a label."""

    labels: Array
    sweeps: int


@kernel
def _sweep_lines(
    lines: Array,
    starts: Array,
    rows: Array,
    scores: Array,
    offsets: Array,
    weights: Array,
    labels: Array,
    dirty: Array,
    changed: Array,
    totals: Array,
) -> None:
    """Relabel the dirty pixels of `lines`. `labels` and `dirty` are flat, with a border of zeros."""
    total_weight = 0
    for weight in weights:
        total_weight += weight
    for line in lines:
        next_index, end = starts[line], starts[line] + rows.shape[1]
        while next_index < end:
            if not dirty[np.uint64(next_index)]:
                dirty_bits = pack_flag_bits(dirty, next_index, end, True)
                next_index += find_lowest_set_bit(dirty_bits) if dirty_bits else 64
                continue
            index, next_index = next_index, next_index + 1
            dirty[index] = False
            label = labels[index]
            if label == 0:
                continue
            row, best_other = rows[line, np.uint64(index - starts[line])], -np.inf
            for k in range(1, totals.size):
                totals[k] = scores[row, k - 1] * _FIXED_POINT_SCALE
                best_other = max(best_other, -np.inf if k == label else totals[k])
            # For most pixels, the margin exceeds the weight of all disagreeing neighbours.
            margin = totals[label] - best_other
            if margin >= total_weight:
                continue
            agreeing_weight = 0
            for n in range(offsets.size):
                agreeing_weight += weights[n] * (labels[np.uint64(index + offsets[n])] == label)
            if margin + agreeing_weight >= total_weight - agreeing_weight:
                continue
            for n in range(offsets.size):
                totals[labels[np.uint64(index + offsets[n])]] += weights[n]
            best, best_total = np.int64(label), totals[label] + 0.5  # Ties keep the current label.
            for k in range(1, totals.size):
                if totals[k] > best_total:
                    best, best_total = np.int64(k), totals[k]
            if best != label:
                labels[index] = best
                changed[line] = True
                for offset in offsets:
                    if labels[np.uint64(index + offset)] != best:
                        dirty[np.uint64(index + offset)] = True


def _list_neighbours(shape: Sequence[int], spacing: Sequence[float], strength: float) -> tuple[Array, Array]:
    """Return the (z, y, x) shift of each neighbour, and its weight, inverse to its squared distance."""
    ranges = [(-1, 0, 1) if length > 1 else (0,) for length in shape]
    shifts = np.array([shift for shift in itertools.product(*ranges) if any(shift)], np.intp).reshape(-1, 3)
    weights = 1 / ((shifts * np.divide(spacing, max(spacing))) ** 2).sum(axis=1)
    return shifts, np.rint(_FIXED_POINT_SCALE * strength * weights / weights.sum()).astype(np.int64)


def relax_scores(
    scores: Array,
    labels: Array,
    *,
    rows: Array | None = None,
    spacing: Sequence[float] | None = None,
    strength: float = DEFAULT_STRENGTH,
) -> Relaxation:
    """Assign each pixel the label of maximum log-likelihood plus neighbour weight, until none changes.

    Parameters
    ----------
    scores : ndarray of shape (rows, K)
        Log-likelihoods of the K classes.
    labels : ndarray
        The initial labels, in up to three dimensions: 1 to K, and 0 for excluded pixels.
    rows : ndarray of int, optional
        Each pixel's row of `scores`. By default, the rows are in the order of ``image[labels > 0]``.
    spacing : sequence of float, optional
        The pixel spacing along each axis.
    strength : float
        The total weight of all neighbours, in nats.
    """
    require_number("strength", strength, min_value=0, max_value=1e6)
    if not 1 <= labels.ndim <= 3:
        raise InputError(f"the image has {labels.ndim} dimensions; relax one plane or volume at a time")
    if spacing is not None and np.shape(spacing) != (labels.ndim,):
        raise InputError(f"spacing is {spacing}; pass one value for each of the {labels.ndim} axes")
    for distance in () if spacing is None else spacing:
        require_number("spacing", distance, greater_than=0)
    if not labels.any():
        return Relaxation(labels, 0)
    if rows is None:
        rows = np.zeros(labels.shape, np.int32)
        rows[labels > 0] = np.arange(len(scores))

    missing_axes = 3 - labels.ndim
    shape = depth, height, width = (1,) * missing_axes + labels.shape
    axis_spacing = (1.0,) * labels.ndim if spacing is None else tuple(spacing)
    shifts, weights = _list_neighbours(shape, axis_spacing[:1] * missing_axes + axis_spacing, strength)
    border = [int(length > 1) for length in shape]
    inner = tuple(slice(edge, edge + length) for edge, length in zip(border, shape, strict=True))
    padded = np.zeros([length + 2 * edge for edge, length in zip(border, shape, strict=True)], np.uint16)
    padded[inner] = labels
    strides = np.array(padded.strides) // padded.itemsize
    z, y = np.divmod(np.arange(depth * height), height)
    starts = z * strides[0] + y * strides[1] + strides @ border
    scores = np.ascontiguousarray(scores, np.float32)
    arguments = (
        starts,
        np.ascontiguousarray(rows, np.uint8 if len(scores) <= 256 else np.int32).reshape(-1, width),
        scores,
        shifts @ strides,
        weights,
        padded.ravel(),
        (padded.ravel() > 0).view(np.uint8),
    )

    is_pending, changed, sweeps = np.ones((depth, height), bool), np.zeros((depth, height), bool), 0

    def sweep_chunk(lines: Array) -> None:
        totals = np.zeros(scores.shape[1] + 1 + 2 * _PADDING_FLOATS)[_PADDING_FLOATS:-_PADDING_FLOATS]
        _sweep_lines(lines, *arguments, changed.ravel(), totals)

    colours = [np.flatnonzero(z % 2 * 2 + y % 2 == colour) for colour in range(4)]
    while True:
        for lines in (coloured[is_pending.ravel()[coloured]] for coloured in colours):
            chunks = split_range(lines.size, _PIXELS_PER_TASK // width, chunks_per_thread=4)
            map_threads(sweep_chunk, [lines[start:stop] for start, stop in chunks])
        if not changed.any():
            return Relaxation(padded[inner].reshape(labels.shape).astype(labels.dtype), sweeps)
        sweeps += 1
        flags = np.pad(changed, 1)
        is_pending = np.any([flags[i : i + depth, j : j + height] for i in range(3) for j in range(3)], axis=0)
        changed[:] = False
