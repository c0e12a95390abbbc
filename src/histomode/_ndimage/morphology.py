"""Morphology of 2-D images with an octagonal footprint, in any dtype."""

import numpy as np

from histomode._compiler.jit import kernel
from histomode._compiler.simd import VECTOR_BYTES, Code, Memory, Value, Variable, simd_intrinsic
from histomode._core.arrays import Array


def pad_constant(image: Array, value: int = 0, width: int = 1) -> Array:
    """Pad a 2-D image with `value`. On small images `numpy.pad` is ten times slower."""
    padded = np.empty((image.shape[0] + 2 * width, image.shape[1] + 2 * width), image.dtype)
    padded[:width] = padded[-width:] = padded[:, :width] = padded[:, -width:] = value
    padded[width:-width, width:-width] = image
    return padded


def dilate(image: Array, radius: int) -> Array:
    """Return the maximum of a 2-D image over an octagon of `radius` pixels, in the same dtype."""
    return _filter_octagon(image, radius, np.maximum)


def erode(image: Array, radius: int) -> Array:
    """Return the minimum of a 2-D image over an octagon of `radius` pixels, in the same dtype."""
    return _filter_octagon(image, radius, np.minimum)


def close_along_lines(image: Array, radius: int) -> Array:
    """Return the highest value that a uint8 2-D `image` reaches on both sides of each pixel.

    The sides are opposite rays of 1 to `radius` pixels, along a row, a column or a diagonal.
    """
    height, width = image.shape
    # The margins hold the part of the last vector of a row that lies beyond the row.
    padded = np.zeros((height + 2 * radius, width + 2 * radius + VECTOR_BYTES), np.uint8)
    padded[radius:-radius, radius : radius + width] = image
    closed = np.empty(image.size + VECTOR_BYTES, np.uint8)
    _close_rows(padded, radius, max(1, round(radius / 2**0.5)), width, closed)
    return closed[: image.size].reshape(image.shape)


@simd_intrinsic
def _close_vector(
    code: Code,
    out: Memory,
    out_index: Value,
    source: Memory,
    index: Value,
    row_stride: Value,
    lengths: tuple[Value, ...],
) -> None:
    closed = source.vector(index).like(0)
    for direction, stride in enumerate((code.constant(1), row_stride, row_stride + 1, row_stride - 1)):
        before, after = Variable(closed.like(0)), Variable(closed.like(0))
        with code.loop(stride, stride * lengths[direction // 2] + 1, stride) as offset:
            before.value = before.value.maximum(source.vector(index - offset))
            after.value = after.value.maximum(source.vector(index + offset))
        closed = closed.maximum(before.value.minimum(after.value))
    out[out_index] = closed


@kernel(_nrt=False)
def _close_rows(padded: Array, radius: int, diagonal_length: int, width: int, closed: Array) -> None:
    row_stride = padded.shape[1]
    for y in range(len(padded) - 2 * radius):
        for x in range(0, width, VECTOR_BYTES):
            index = (y + radius) * row_stride + x + radius
            _close_vector(closed, y * width + x, padded, index, row_stride, (radius, diagonal_length))


def _filter_octagon(image: Array, radius: int, reduce: np.ufunc) -> Array:
    """Decompose the octagon into four line segments, and reduce each by doubling its length."""
    if radius == 0:
        return image
    diagonal_radius = round(0.29 * radius) if radius > 2 else 0  # 1 - 1/√2 gives a regular octagon.
    # Edge replication is equivalent to clipping the footprint at the border.
    padded = pad_constant(image, width=radius)
    padded[:radius, radius:-radius], padded[-radius:, radius:-radius] = image[0], image[-1]
    padded[:, :radius], padded[:, -radius:] = padded[:, radius, None], padded[:, -radius - 1, None]
    row_stride = padded.shape[1]
    flat, buffer = padded.ravel(), np.empty(padded.size, image.dtype)
    size = flat.size
    axial_radius = radius - 2 * diagonal_radius
    for stride, segment_radius in (
        (1, axial_radius),
        (row_stride, axial_radius),
        (row_stride + 1, diagonal_radius),
        (row_stride - 1, diagonal_radius),
    ):
        length = 1
        while length <= 2 * segment_radius:
            shift = min(length, 2 * segment_radius + 1 - length)
            size -= shift * stride
            reduce(flat[:size], flat[shift * stride : shift * stride + size], out=buffer[:size])
            flat, buffer = buffer, flat
            length += shift
    return flat.reshape(padded.shape)[: image.shape[0], 2 * diagonal_radius : 2 * diagonal_radius + image.shape[1]]
