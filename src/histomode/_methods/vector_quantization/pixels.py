"""Multichannel pixels of any dtype and layout, in the form that the kernels read."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from histomode._compiler import simd
from histomode._compiler.jit import inline_kernel
from histomode._compiler.simd import Code, Memory, Value
from histomode._core.arrays import Array, as_read_only
from histomode._core.errors import InputError
from histomode._core.options import require_number
from histomode._core.threads import map_threads
from histomode._methods.thresholds.blocks import get_kernel_dtype, validate_pixels
from histomode._methods.thresholds.names import MAX_CHANNELS

LANES = 16
BLOCK_PIXELS = 512  # Four channels of float64 fit in the L1 cache.
_CHUNK_PIXELS = 1 << 19  # Fixed, so that float sums do not depend on the thread count.


class ChannelPixels(NamedTuple):
    """Flat pixel data. A pixel's coordinates are its values times `scales`, which has one per channel."""

    values: Array
    is_interleaved: bool  # The order of `values` is (pixel, channel) rather than (channel, pixel).
    is_signed: bool
    mask: Array  # Empty if no pixel is masked.
    scales: Array

    @property
    def pixel_count(self) -> int:
        return self.values.size // self.scales.size

    def make_block(self, row_count: int) -> Array:
        """Allocate rows for `load_block`. float32 represents integers of up to 16 bits exactly."""
        return np.ones((row_count, BLOCK_PIXELS), np.float32 if self.values.itemsize <= 2 else np.float64)


def flatten_pixels(
    image: ArrayLike, mask: ArrayLike | None, channel_axis: int, scales: Array | None = None
) -> tuple[ChannelPixels, tuple[int, ...]]:
    """Validate `image` and `mask`. Return them flat, and the image's shape without the channel axis."""
    pixels, unmasked = validate_pixels(image, None)
    channel_axis = -1 if channel_axis is None else channel_axis
    require_number("channel_axis", channel_axis, min_value=-pixels.ndim, max_value=pixels.ndim - 1, integer=True)
    planes = np.moveaxis(pixels, channel_axis, 0)
    if not 2 <= len(planes) <= MAX_CHANNELS or (scales is not None and len(planes) != len(scales)):
        expected = f"2 to {MAX_CHANNELS}" if scales is None else len(scales)
        raise InputError(f"axis {channel_axis} of shape {pixels.shape} must have {expected} channels; set channel_axis")
    valid_mask = validate_pixels(planes[0], mask)[1]
    if unmasked is not None:
        valid_mask = unmasked.all(axis=channel_axis) & (True if valid_mask is None else valid_mask)
    interleaved = np.moveaxis(planes, 0, -1)
    is_interleaved = interleaved.flags.c_contiguous
    values = np.require(interleaved if is_interleaved else planes, get_kernel_dtype(pixels.dtype), ["C", "A"]).ravel()
    flat_mask = np.zeros(0, bool) if valid_mask is None else np.ravel(valid_mask)
    scales = np.ones(len(planes)) if scales is None else scales
    flat = ChannelPixels(
        as_read_only(values), is_interleaved, values.dtype.kind == "i", as_read_only(flat_mask), scales
    )
    return flat, planes.shape[1:]


def map_chunks[Result](function: Callable[[int, int], Result], pixels: ChannelPixels) -> list[Result]:
    """Call ``function(start, stop)`` on consecutive ranges of pixels, in parallel. There is at least one."""
    count = pixels.pixel_count
    starts = range(0, max(count, 1), _CHUNK_PIXELS)
    return map_threads(lambda start: function(start, min(start + _CHUNK_PIXELS, count)), starts)


@simd.simd_intrinsic
def _load_vectors(code: Code, pixels: Any, start: Value, count: Value, block: Memory) -> None:
    """Load `count` pixels, a positive multiple of `LANES`."""

    def store(channel: Value, index: Value, values: Value) -> None:
        signed, unsigned = (values.to_float(block.bits, signed=signed) for signed in (True, False))
        coordinates = pixels.is_signed.not_equal(0).select(signed, unsigned)
        block[channel * BLOCK_PIXELS + index] = coordinates * pixels.scales[channel]

    zero, is_interleaved = code.constant(0), pixels.is_interleaved.not_equal(0)
    with code.when(~is_interleaved), code.loop(zero, pixels.scales.size) as channel:
        first = pixels.values.size // pixels.scales.size * channel + start
        with code.loop(zero, count, LANES) as index:
            store(channel, index, pixels.values.vector(first + index, LANES))
    for stride in range(2, MAX_CHANNELS + 1):
        with code.when(is_interleaved & pixels.scales.size.equal(stride)), code.loop(zero, count, LANES) as index:
            values = pixels.values.vector((start + index) * stride, LANES * stride)
            for offset in range(stride):
                store(code.constant(offset), index, values.shuffle(range(offset, values.lanes, stride)))


@inline_kernel
def load_block(pixels: ChannelPixels, start: int, count: int, block: Array) -> None:
    """Fill the rows of `block` with the coordinates of `count` pixels. Masked pixels get NaN in row 0."""
    channel_count, vector_count = pixels.scales.size, count - count % LANES
    if vector_count:
        _load_vectors(pixels, start, vector_count, block)
    for channel in range(channel_count):
        for index in range(vector_count, count):
            source = pixels.values.size // channel_count * channel + start + index
            block[channel, index] = pixels.values[
                (start + index) * channel_count + channel if pixels.is_interleaved else source
            ]
            block[channel, index] *= block.dtype.type(pixels.scales[channel])
    if pixels.mask.size:
        for index in range(np.uint64(count)):
            block[0, index] += np.float32(0 if pixels.mask[np.uint64(start) + index] else np.nan)
