"""Resampling of images."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from histomode._compiler.jit import kernel
from histomode._compiler.simd import Code, Memory, Value, Variable, simd_intrinsic
from histomode._core.arrays import Array, as_read_only

_LANES = 32


def downsample(array: Array, factors: int | Sequence[int] | Array, dtype: type = np.float32) -> Array:
    """Return the mean of each block of pixels.

    Parameters
    ----------
    array : ndarray
        The image.
    factors : int or sequence of int
        The block size, for all axes or for each.
    dtype : {numpy.float32, numpy.uint8}
        The type of the result. uint8 needs a uint8 `array`, and rounds the means.

    Notes
    -----
    A block that extends past the border repeats the last pixel. Square uint8 blocks of a (Y, X) or (Y, X, S)
    image are clipped instead, and use a faster integer kernel.
    """
    sizes = np.full(array.ndim, factors).tolist()
    if dtype is np.uint8 and sizes[1:] in (sizes[:1], [sizes[0], 1]):
        return _downsample_uint8(array, sizes[0])
    result = np.require(array, np.float32, ["C", "W", "E"])
    for axis, (length, factor) in enumerate(zip(array.shape, sizes, strict=True)):
        if factor > 1 and length > 1:
            taps = np.minimum(np.arange(0, length, factor)[:, None] + np.arange(factor), length - 1)
            result = _resample_axis(result, axis, taps, np.full(taps.shape, 1 / factor))
    return np.rint(result).astype(np.uint8) if dtype is np.uint8 else result


def reduce_blocks(array: Array, factor: int, reduce: np.ufunc, dtype: type | None = None) -> Array:
    """Reduce the square blocks of a 2-D `array` with a binary ufunc, such as `np.add`, in `dtype`."""
    if factor == 1:
        return array
    # A column of a mask sums to at most `factor`, and bytes add without a cast.
    is_small_sum = array.dtype == bool and reduce is np.add and dtype is not None and factor < 256
    array = array.view(np.uint8) if is_small_sum else array
    for pass_dtype in (np.uint8 if is_small_sum else dtype, dtype):
        reduced = array[::factor].astype(pass_dtype or array.dtype)
        for offset in range(1, min(factor, len(array))):
            rows = array[offset::factor]
            reduce(reduced[: len(rows)], rows, out=reduced[: len(rows)])
        array = reduced.T
    return np.ascontiguousarray(array)


def upsample(array: Array, factors: int | Sequence[int] | Array, shape: Sequence[int]) -> Array:
    """Interpolate the output of `downsample` linearly back to `shape`, as float32."""
    result = np.require(array, np.float32, ["C", "W", "E"])
    # The last axis is the slowest to resample, so do it first, while the array is small.
    for axis, factor in reversed(list(enumerate(np.broadcast_to(factors, array.ndim).tolist()))):
        if factor > 1 and shape[axis] > 1:
            last = array.shape[axis] - 1
            position = np.clip((np.arange(shape[axis]) + 0.5) / factor - 0.5, 0, last)
            lower = position.astype(np.intp)
            taps = np.stack([lower, np.minimum(lower + 1, last)], axis=1)
            result = _resample_axis(result, axis, taps, np.stack([1 + lower - position, position - lower], axis=1))
    return result


def resize(array: Array, shape: Sequence[int] | Array) -> Array:
    """Resample to `shape` over the same extent: area means where it shrinks, linear where it grows."""
    result = np.require(array, np.float32, ["C", "W", "E"])
    # In this order, the last axis, which is the slowest, is resampled while the array is smallest.
    shrinking = [axis for axis in range(array.ndim) if shape[axis] < array.shape[axis]]
    growing = [axis for axis in reversed(range(array.ndim)) if shape[axis] > array.shape[axis]]
    for axis in shrinking + growing:
        result = _rescale_axis(result, axis, array.shape[axis] / shape[axis], shape[axis])
    return result


def rescale(array: Array, pixel_sizes: Sequence[float] | Array) -> Array:
    """Like `resize`, for the leading axes, to pixels of exactly `pixel_sizes`. The last one may overhang."""
    result = np.require(array, np.float32, ["C", "W", "E"])
    for axis, size in enumerate(pixel_sizes):
        if size != 1:
            result = _rescale_axis(result, axis, size, math.ceil(array.shape[axis] / size))
    return result


def _rescale_axis(array: Array, axis: int, scale: float, count: int) -> Array:
    centers = (np.arange(count)[:, None] + 0.5) * scale - 0.5
    radius = (max(scale, 1) + 1) / 2
    taps = np.ceil(centers - radius) + np.arange(math.ceil(2 * radius))
    weights = np.clip(radius - np.abs(taps - centers), 0, 1)
    return _resample_axis(array, axis, taps.clip(0, array.shape[axis] - 1), weights / weights.sum(axis=1)[:, None])


def fill_invalid(array: Array, valid: Array) -> Array:
    """Replace the pixels where `valid` is false by a multiscale mean of the nearest valid pixels."""
    if valid.all():
        return array
    if not valid.any():
        return np.zeros_like(array)
    valid_fraction = downsample(valid, 2)
    coarse = downsample(np.where(valid, array, 0), 2) / np.maximum(valid_fraction, np.float32(1e-6))
    return np.where(valid, array, upsample(fill_invalid(coarse, valid_fraction > 0), 2, array.shape))


def _resample_axis(array: Array, axis: int, taps: Array, weights: Array) -> Array:
    source = array.reshape(math.prod(array.shape[:axis]), array.shape[axis], -1)
    out = np.empty((source.shape[0], len(taps), source.shape[2]), np.float32)
    _sum_weighted_taps(source, out, taps.astype(np.uint32), weights.astype(np.float32))
    return out.reshape(*array.shape[:axis], len(taps), *array.shape[axis + 1 :])


@kernel
def _sum_weighted_taps(source: Array, out: Array, taps: Array, weights: Array) -> None:
    """Set ``out[:, i]`` to the sum of ``source[:, taps[i]]`` weighted by ``weights[i]``."""
    slabs, length, width = out.shape
    for slab in range(slabs):
        if width == 1:
            for position in range(length):
                total = np.float32(0)
                for tap in range(taps.shape[1]):
                    total += weights[position, tap] * source[slab, taps[position, tap], 0]
                out[slab, position, 0] = total
            continue
        for position in range(length):
            for i in range(width):
                out[slab, position, i] = 0
            for tap in range(taps.shape[1]):
                weight, row = weights[position, tap], taps[position, tap]
                for i in range(width):
                    out[slab, position, i] += weight * source[slab, row, i]


def _downsample_uint8(image: Array, factor: int) -> Array:
    if factor == 1:
        return image
    height, width = image.shape[:2]
    out = np.empty((-(-height // factor), -(-width // factor), *image.shape[2:]), np.uint8)
    rows = as_read_only(np.ascontiguousarray(image).reshape(height, -1))
    sample_count = rows.shape[1] // width
    sums = np.zeros((2, (out.shape[1] + 1) * factor * sample_count + _LANES), np.uint32)
    _average_blocks(rows, sample_count, factor, sums[0], sums[1], out.reshape(len(out), -1))
    return out


def _make_strided_sum(lanes: int) -> Callable[..., int]:
    """Return an intrinsic that sums `count` vectors of `lanes` elements, `stride` apart, in registers."""

    @simd_intrinsic
    def sum_strided(
        code: Code, out: Memory, index: Value, source: Memory, origin: Value, stride: Value, count: Value
    ) -> None:
        total = Variable(code.constant(0).resize(32).broadcast(lanes))
        with code.loop(origin + index, origin + index + stride * count, stride) as position:
            total.value += source.vector(position, lanes)
        out[index] = total.value

    return sum_strided


_sum_vectors, _sum_scalars = _make_strided_sum(_LANES), _make_strided_sum(1)


@kernel(_nrt=False)
def _average_blocks(
    rows: Array, sample_count: int, factor: int, column_sums: Array, block_sums: Array, out: Array
) -> None:
    """Compute the block sum at every x, which vectorizes, and keep every `factor`-th sum."""
    height, length = rows.shape
    last = out.shape[1] // sample_count - 1
    for block_y in range(len(out)):
        origin, row_count = block_y * factor * length, min(factor, height - block_y * factor)
        for index in range(0, length - _LANES + 1, _LANES):
            _sum_vectors(column_sums, index, rows, origin, length, row_count)
        for index in range(length - length % _LANES, length):
            _sum_scalars(column_sums, index, rows, origin, length, row_count)
        for index in range(0, length, _LANES):
            _sum_vectors(block_sums, index, column_sums, 0, sample_count, factor)
        # Fixed-point reciprocals of the block areas. They are exact for blocks of up to 512 by 512 pixels.
        scale = (1 << 48) // (factor * row_count) + 1
        last_scale = (1 << 48) // ((length // sample_count - last * factor) * row_count) + 1
        means = out[block_y]
        for sample in range(sample_count):
            for x in range(last):
                total = block_sums[np.uint64(x * factor * sample_count + sample)]
                means[np.uint64(x * sample_count + sample)] = total * scale + (1 << 47) >> 48
            total = block_sums[last * factor * sample_count + sample]
            means[last * sample_count + sample] = total * last_scale + (1 << 47) >> 48


def repeat_pixels(image: Array, factor: int, shape: tuple[int, ...]) -> Array:
    """Upsample a 2-D `image` by repeating each pixel `factor` times per axis, and crop to `shape`."""
    if factor == 1:
        return image
    out = np.empty(shape[:2], image.dtype)
    unsigned = f"u{image.itemsize}"
    _repeat_blocks(as_read_only(np.ascontiguousarray(image).view(unsigned)), factor, out.view(unsigned))
    return out


@kernel
def _repeat_blocks(small: Array, factor: int, large: Array) -> None:
    """Equivalent to `numpy.repeat` on both axes, but releases the GIL."""
    height, width = large.shape
    for top in range(0, height, factor):
        source, first = small[top // factor], large[top]
        for offset in range(factor):
            for x in range((width - offset + factor - 1) // factor):
                first[np.uint64(x * factor + offset)] = source[x]
        for y in range(top + 1, min(top + factor, height)):
            line = large[y]
            for x in range(width):
                line[x] = first[x]
