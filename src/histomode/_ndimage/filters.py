"""Separable filters: Gaussian blur, minimum and maximum filters, and the distance transform."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from histomode._compiler.jit import inline_kernel, kernel
from histomode._compiler.simd import Code, Memory, Value, Variable, simd_intrinsic
from histomode._core.arrays import Array
from histomode._core.threads import map_threads, split_range

_SUM, _MINIMUM, _MAXIMUM = range(3)
_LANES = 32  # Two AVX-512 registers, to hide the latency of the accumulation.
_TRUNCATE_SIGMAS = 3.0  # The truncated tails have 0.3% of the weight.
_TAPS_PER_TASK = 1 << 20  # A smaller task costs less than dispatching it to a thread.


def blur_gaussian(array: Array, sigma: float | Sequence[float] | Array, dtype: type = np.float32) -> Array:
    """Apply a Gaussian filter, with reflection at the borders.

    Parameters
    ----------
    array : ndarray
        The image.
    sigma : float or sequence of float
        The standard deviation in pixels, for all axes or for each.
    dtype : {numpy.float32, numpy.uint8}
        The type of the result. uint8 selects a faster fixed-point approximation, which needs a 2-D uint8
        `array` and a scalar `sigma`.
    """
    sigmas = _broadcast_to_axes(sigma, array)
    if dtype is np.uint8:
        return _blur_uint8(array, sigmas[0])
    return _filter_separably(array, [_make_gaussian_weights(each) for each in sigmas], _SUM)


def compute_local_mean(planes: Array, weights: Array, sigma: float) -> Array:
    """Return the local mean of (..., Y, X) `planes`, weighted by the 2-D `weights` and a Gaussian of `sigma`.

    The result is 0 where no weight is in range.
    """
    sums = blur_gaussian(planes * weights, [0.0] * (planes.ndim - 2) + [sigma, sigma])
    return sums / np.maximum(blur_gaussian(weights, sigma), np.float32(1e-12))


def apply_minimum_filter(array: Array, radius: int | Sequence[int] | Array) -> Array:
    """Return the float32 minimum over a box of `radius` pixels (scalar or per axis)."""
    return _filter_separably(array, [np.zeros(r + 1) for r in _broadcast_to_axes(radius, array)], _MINIMUM)


def apply_maximum_filter(array: Array, radius: int | Sequence[int] | Array) -> Array:
    """Return the float32 maximum over a box of `radius` pixels (scalar or per axis)."""
    return _filter_separably(array, [np.zeros(r + 1) for r in _broadcast_to_axes(radius, array)], _MAXIMUM)


def compute_distance_transform(mask: Array, limit: float, spacing: float | Sequence[float] | Array = 1.0) -> Array:
    """Return the Euclidean distance to the nearest false pixel of `mask`, clipped to `limit`.

    This is an erosion by a parabola, so its time is proportional to `limit`, which is in the unit of
    `spacing`. Pixels beyond the image border count as true.
    """
    axis_weights = [np.arange(0, limit, pixel_size) ** 2 for pixel_size in np.broadcast_to(spacing, mask.ndim)]
    squared = _filter_separably(mask * np.float32(limit**2), axis_weights, _MINIMUM)
    return np.sqrt(squared, out=squared)


def _broadcast_to_axes(sizes: Any, array: Array) -> list[Any]:
    return list(sizes) if np.ndim(sizes) else [sizes] * array.ndim


@functools.lru_cache(64)
def _make_gaussian_weights(sigma: float) -> Array:
    """Return the weights from the centre outwards. The centre is applied twice, so its weight is halved."""
    offsets = np.arange(int(_TRUNCATE_SIGMAS * sigma + 0.5) + 1)
    weights = np.exp(-0.5 * (offsets / (sigma or 1)) ** 2)
    weights[0] /= 2
    return weights / (2 * weights.sum())


def _filter_separably(array: Array, axis_weights: list[Array], operation: int) -> Array:
    result = np.require(array, np.float32, ["C", "W", "E"])
    for axis, weights in enumerate(axis_weights):
        if len(weights) > 1 and result.shape[axis] > 1 and result.size:
            result = _filter_axis(result, axis, weights.astype(np.float32), operation)
    return result.copy() if result is array else result


def _filter_axis(array: Array, axis: int, weights: Array, operation: int) -> Array:
    length, width = array.shape[axis], math.prod(array.shape[axis + 1 :])
    out = np.empty_like(array)
    line_length = length if width == 1 else width
    filter_lines = functools.partial(_filter_lines, array.ravel(), out.ravel(), length, width, weights, operation)
    if array.size * len(weights) < 2 * _TAPS_PER_TASK:
        filter_lines(0, array.size // line_length)
    else:
        chunks = split_range(array.size // line_length, _TAPS_PER_TASK // (line_length * len(weights)))
        map_threads(lambda chunk: filter_lines(*chunk), chunks)
    return out


@inline_kernel
def _reflect_index(position: int, length: int) -> int:
    while not 0 <= position < length:
        position = -1 - position if position < 0 else 2 * length - 1 - position
    return position


def _make_block_filter(lanes: int) -> Callable[..., int]:
    """Return an intrinsic that filters `lanes` adjacent pixels, with the accumulators in registers."""
    accumulate: dict[int, Callable[[Value, Value, Value, Value], Value]] = {
        _SUM: lambda total, a, b, weight: total + (a + b) * weight,
        _MINIMUM: lambda total, a, b, weight: total.minimum(a.minimum(b) + weight),
        _MAXIMUM: lambda total, a, b, weight: total.maximum(a.maximum(b)),
    }

    @simd_intrinsic
    def filter_block(
        code: Code,
        out: Memory,
        out_index: Value,
        source: Memory,
        index: Value,
        offsets: Memory,
        weights: Memory,
        operation: Value,
    ) -> None:
        for operation_code, update in accumulate.items():
            with code.when(operation.equal(operation_code)):
                centre = source.vector(index + offsets[code.constant(0)], lanes)
                total = Variable(centre.like(0.0) if operation_code == _SUM else centre)
                with code.loop(code.constant(0), weights.size) as tap:
                    before, after = (source.vector(index + offsets[tap * 2 + i], lanes) for i in range(2))
                    total.value = update(total.value, before, after, weights[tap])
                out[out_index] = total.value

    return filter_block


_filter_vector, _filter_scalar = _make_block_filter(_LANES), _make_block_filter(1)


@kernel
def _filter_lines(
    source: Array, out: Array, length: int, width: int, weights: Array, operation: int, start: int, stop: int
) -> None:
    """Filter the lines `start` to `stop` of an array of shape (-1, `length`, `width`) along its middle axis.

    If `width` is 1, a line runs along that axis and is copied to a padded buffer; otherwise it has `width`
    elements.
    """
    radius = len(weights) - 1
    line_length = length if width == 1 else width
    padded, offsets = np.empty(line_length + 2 * radius, np.float32), np.empty(2 * len(weights), np.int64)
    buffer = padded if width == 1 else source
    for line in range(start, stop):
        line_start, position = line * line_length, line % length
        if width == 1:
            for i in range(line_length):
                padded[np.uint64(radius + i)] = source[np.uint64(line_start + i)]
            for i in range(radius):
                padded[i] = source[line_start + _reflect_index(i - radius, line_length)]
                padded[radius + line_length + i] = source[line_start + _reflect_index(line_length + i, line_length)]
        for i in range(len(offsets)):
            shift = i // 2 if i % 2 else -(i // 2)
            offsets[i] = (
                radius + shift
                if width == 1
                else line_start + (_reflect_index(position + shift, length) - position) * width
            )
        if line_length < _LANES:
            for i in range(line_length):
                _filter_scalar(out, line_start + i, buffer, i, offsets, weights, operation)
        else:
            for block in range(0, line_length, _LANES):
                i = min(block, line_length - _LANES)  # The last block overlaps the previous one.
                _filter_vector(out, line_start + i, buffer, i, offsets, weights, operation)


def _blur_uint8(image: Array, sigma: float) -> Array:
    """Approximate a Gaussian by repeated passes of a separable three-tap integer filter."""
    # Outer weights of k/16 give a variance of k/8, and variances add. Above k = 5 the filter is not unimodal.
    eighths = round(8 * sigma**2)
    pass_count = -(-eighths // 5)
    for outer_weight in ((eighths + index) // pass_count for index in range(pass_count)):
        blurred = np.empty_like(image)
        _blur_three_taps(image, outer_weight, np.empty(image.shape[1] + 2, np.uint16), blurred)
        image = blurred
    return image


@kernel(_nrt=False)
def _blur_three_taps(image: Array, outer_weight: int, sums: Array, blurred: Array) -> None:
    height, width = image.shape
    outer, inner = np.uint16(outer_weight), np.uint16(16 - 2 * outer_weight)
    left, centre, right = sums[:width], sums[1 : width + 1], sums[2:]
    for y in range(height):
        above, line, below, out = image[max(y - 1, 0)], image[y], image[min(y + 1, height - 1)], blurred[y]
        # Each cast keeps the vector lanes 16 bits wide.
        for x in range(width):
            centre[x] = np.uint16(outer * np.uint16(above[x] + below[x])) + np.uint16(inner * line[x])
        sums[0], sums[width + 1] = sums[1], sums[width]
        for x in range(width):
            total = np.uint16(outer * np.uint16(left[x] + right[x])) + np.uint16(inner * centre[x])
            out[x] = np.uint16(total + np.uint16(128)) >> np.uint16(8)
