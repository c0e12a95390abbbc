"""Watershed segmentation by steepest ascent."""

import itertools

import numpy as np

from histomode._compiler.jit import kernel
from histomode._core.arrays import Array

_CHUNK_PIXELS = 2048  # Pixels per neighbour-comparison pass; the buffers fit in the L1 cache.


def label_basins(height: Array, mask: Array) -> tuple[Array, Array]:
    """Label each pixel of `mask` by the local maximum of `height` that steepest ascent reaches.

    The ascent moves between 8- or 26-connected pixels of `mask`. Ties go to the higher flat index.

    Returns
    -------
    labels : ndarray of int32
        Basin labels from 1; 0 outside `mask`.
    maxima : ndarray
        The flat index of each basin's maximum.
    """
    inner = (slice(1, -1),) * height.ndim
    padded = np.full([length + 2 for length in height.shape], -np.inf, np.float32)
    padded[inner] = height
    in_mask = np.zeros(padded.shape, bool)
    in_mask[inner] = mask
    directions = np.array(list(itertools.product((-1, 0, 1), repeat=height.ndim)))
    offsets = directions @ (np.array(padded.strides) // padded.itemsize)
    labels = np.zeros(padded.shape, np.int32)
    maxima = np.empty(np.count_nonzero(mask), np.intp)
    count = _label_by_ascent(padded.ravel(), in_mask.ravel(), offsets, labels.ravel(), maxima)
    del padded
    coordinates = np.array(np.unravel_index(maxima[:count], labels.shape)) - 1
    return np.ascontiguousarray(labels[inner]), np.ravel_multi_index(tuple(coordinates), height.shape)


@kernel
def _label_by_ascent(height: Array, in_mask: Array, offsets: Array, labels: Array, maxima: Array) -> int:
    """Fill `labels` and `maxima`, and return the basin count. All arrays are flat and padded.

    An unlabelled pixel stores the offset to its highest neighbour plus `zero_code`, which is negative.
    """
    first, last = offsets[-1], len(height) - offsets[-1]
    zero_code = -first - 1  # The code of a local maximum, whose offset is 0.
    for i in range(len(height)):
        value = height[i]
        height[i] = value if in_mask[i] else np.float32(-np.inf)
    best_heights, codes = np.empty(_CHUNK_PIXELS, np.float32), np.zeros(_CHUNK_PIXELS, np.int32)
    for start in range(first, last, _CHUNK_PIXELS):
        size = min(_CHUNK_PIXELS, last - start)
        for i in range(size):
            best_heights[i] = -np.inf
        for neighbour in range(1, len(offsets), 3):  # Three adjacent neighbours share one load.
            offset = offsets[neighbour]
            for i in range(size):
                best_height, code = best_heights[i], codes[i]
                for dx in range(-1, 2):
                    value = height[np.uint64(start + i + offset + dx)]
                    code = np.int32(code + (value >= best_height) * (zero_code + offset + dx - code))
                    best_height = max(best_height, value)
                best_heights[i], codes[i] = best_height, code
        for i in range(size):
            labels[np.uint64(start + i)] = codes[i] * in_mask[np.uint64(start + i)]

    count = 0
    for start in range(last - 1, first - 1, -1):
        if labels[np.uint64(start)] >= 0:
            continue
        end = start
        while labels[np.uint64(end)] < 0 and labels[np.uint64(end)] != zero_code:
            end += labels[np.uint64(end)] - zero_code
        if labels[np.uint64(end)] == zero_code:
            maxima[count] = end
            count += 1
            labels[end] = count
        index = start
        while index != end:
            offset = labels[np.uint64(index)] - zero_code
            labels[np.uint64(index)] = labels[np.uint64(end)]
            index += offset
    return count
