"""Assignment of points to their nearest centre."""

import numpy as np

from histomode._compiler import simd
from histomode._compiler.jit import kernel
from histomode._compiler.simd import Code, Memory, Variable
from histomode._core.arrays import Array
from histomode._methods.thresholds.labelling import get_label_dtype
from histomode._methods.thresholds.names import MAX_CHANNELS
from histomode._methods.vector_quantization.pixels import BLOCK_PIXELS, LANES, ChannelPixels, load_block, map_chunks


@simd.simd_intrinsic
def find_nearest(code: Code, points: Memory, centers: Memory, labels: Memory, distances: Memory) -> None:
    """Store the label, from 1, of each point's nearest centre, and the squared distance to it.

    `points` has one row per channel, whose length is a multiple of `LANES`, and `centers` one row per class.
    Ties go to the lower label. A point that is not finite gets the label 0 and the distance 0.
    """
    zero = code.constant(0)
    for channel_count in range(2, MAX_CHANNELS + 1):
        has_channel_count = points.size.equal(labels.size * channel_count)
        with code.when(has_channel_count), code.loop(zero, labels.size, LANES) as index:
            point = [points.vector(index + labels.size * c, LANES) for c in range(channel_count)]
            best = Variable(point[0].like(np.inf))
            label, best_label = (Variable(zero.resize(points.bits).broadcast(LANES)) for _ in range(2))
            with code.loop(zero, centers.size, channel_count) as center:
                first, *others = (x - centers[center + c] for c, x in enumerate(point))
                distance = first * first
                for difference in others:
                    distance = difference.multiply_add(difference, distance)
                label.value += 1
                best_label.value = (distance < best.value).select(label.value, best_label.value)
                best.value = distance.minimum(best.value)
            labels[index] = best_label.value
            distances[index] = best_label.value.not_equal(0).select(best.value, 0)


@kernel(_nrt=False)
def _label_pixels(
    pixels: ChannelPixels, start: int, stop: int, centers: Array, block: Array, errors: Array, labels: Array
) -> None:
    """Fill ``labels[start:stop]``, and add the squared distances to `errors`. `labels` is padded to whole blocks."""
    points, distances = block[:-1], block[-1]
    for first in range(start, stop, BLOCK_PIXELS):
        count = min(BLOCK_PIXELS, stop - first)
        load_block(pixels, first, count, points)
        find_nearest(points, centers, labels[first : first + BLOCK_PIXELS], distances)
        for index in range(np.uint64(count)):
            errors[index] += distances[index]


def label_nearest(pixels: ChannelPixels, centers: Array) -> tuple[Array, float]:
    """Return the flat labels of `pixels`, and the sum of their squared distances from their centres."""
    labels = np.empty(pixels.pixel_count + BLOCK_PIXELS, get_label_dtype(len(centers)))
    if not len(centers):
        return np.zeros(pixels.pixel_count, labels.dtype), 0.0

    def label_chunk(start: int, stop: int) -> float:
        block, errors = pixels.make_block(centers.shape[1] + 1), np.zeros(BLOCK_PIXELS)
        _label_pixels(pixels, start, stop, np.array(centers, block.dtype, order="C"), block, errors, labels)
        return float(errors.sum())

    return labels[: pixels.pixel_count], sum(map_chunks(label_chunk, pixels))
