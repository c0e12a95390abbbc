"""The global minimum of the distortion, by dynamic programming.

The squared error of a range of levels satisfies the quadrangle inequality, so the optimal start of the last
class is monotone in the number of levels and of classes. This bounds each search: O(K n log n) in total.
"""

import numpy as np

from histomode._compiler.jit import kernel
from histomode._core.arrays import Array
from histomode._methods.thresholds.histogram import Histogram
from histomode._methods.thresholds.quantization import compute_class_moments


@kernel
def _compute_prefix_sums(gaps: Array, max_gap: float, counts: Array, weights: Array, sums: Array, gains: Array) -> None:
    """Fill the prefix counts, the prefix sums (about the mean, for precision) and the one-class gains."""
    position, total, weight, scale = 0.0, 0.0, float(counts[0]), 1 / max_gap
    weights[1] = weight
    for index in range(1, counts.size):
        position += gaps[index - 1] * scale
        total += counts[index] * position
        weight += counts[index]
        weights[index + 1] = weight
    position, total = -total / weight, 0.0
    for index in range(counts.size):
        position += gaps[index - 1] * scale if index else 0.0
        total += counts[index] * position
        sums[index + 1], gains[index + 1] = total, total**2 / weights[index + 1]


@kernel
def _add_class(
    weights: Array,
    sums: Array,
    previous_gains: Array,
    min_starts: Array,
    first: int,
    last: int,
    gains: Array,
    starts: Array,
) -> None:
    """For each end index from `first` to `last`, find the start of one more class that maximizes the gain."""
    count = last - first + 1
    stride = 1
    while 2 * stride <= count:
        stride *= 2
    while stride:
        for end in range(first + stride - 1, last + 1, 2 * stride):
            low = max(min_starts[end], starts[end - stride] if end - stride >= first else 0)
            high = min(end - 1, starts[end + stride] if end + stride <= last else end)
            best_gain, best_start = -1.0, np.uint64(0)
            weight, total = weights[end], sums[end]
            for start in range(np.uint64(min(low, high)), np.uint64(high + 1)):
                gain = previous_gains[start] + (total - sums[start]) ** 2 / (weight - weights[start])
                if gain > best_gain:
                    best_gain, best_start = gain, np.uint64(start)
            gains[end], starts[end] = best_gain, best_start
        stride //= 2


def _solve_partition(gaps: Array, counts: Array, classes: int) -> Array:
    size = counts.size
    weights, sums, gains, previous_gains = np.zeros((4, size + 1))
    _compute_prefix_sums(gaps, gaps.max(), counts, weights, sums, gains)
    starts = np.zeros((classes, size + 1), np.int32)
    for class_index in range(1, classes):
        gains, previous_gains = previous_gains, gains
        last = size - (classes - 1 - class_index)
        min_starts = np.maximum(starts[class_index - 1], class_index)
        first = size if last == size else class_index + 1
        _add_class(weights, sums, previous_gains, min_starts, first, last, gains, starts[class_index])
    ends = [size]
    for row in starts[:0:-1]:
        ends.append(row[ends[-1]])
    return np.array(ends[:0:-1], np.intp)


def find_optimal_splits(histogram: Histogram, classes: int) -> Array:
    """Return the first level index of each class after the first. Requires more levels than `classes`."""
    gaps, counts = histogram.gaps, np.ascontiguousarray(histogram.counts)
    while True:
        splits = _solve_partition(gaps, counts, classes)
        # A huge gap causes cancellation in the other sums. A class that spans `max_useful_gap` costs more
        # than this whole solution, so clamping the gaps to it preserves the optimum and restores precision.
        max_useful_gap = 2 * np.sqrt(compute_class_moments(histogram, splits)[2].sum() / counts.min())
        if not 0 < 4 * max_useful_gap < gaps.max():
            return splits
        gaps = np.minimum(gaps, max_useful_gap)
