"""Iteration over an array of any layout, byte order and real dtype, in contiguous native blocks."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from histomode._core.arrays import Array
from histomode._core.errors import InputError
from histomode._core.threads import map_threads, split_range

# A block is (values, mask or None, output or None), each flat and contiguous.
type Blocks = Iterator[tuple[Array, Any, Any]]

_GOLDEN_RATIO = (5**0.5 - 1) / 2
_BLOCK_BYTES = 1 << 21  # Amortizes the kernel call, while a converted copy still fits in the L2 cache.


def validate_pixels(image: ArrayLike, mask: ArrayLike | None) -> tuple[Array, Array | None]:
    """Return `image` as a real array, and a boolean mask that combines `mask` with a masked array's own."""
    try:
        pixels, valid_mask = np.asarray(image), None if mask is None else np.asarray(mask)
    except ValueError as error:
        raise InputError("the image or mask has rows of unequal length; pass a rectangular array") from error
    if pixels.dtype.kind not in "buif":
        raise InputError(f"the image has dtype {pixels.dtype}; pass an array of real numbers")
    if valid_mask is not None:
        if valid_mask.dtype.kind not in "buif" or valid_mask.shape != pixels.shape:
            raise InputError(
                f"the mask is {valid_mask.dtype} of shape {valid_mask.shape}; "
                f"pass booleans or numbers in the image's shape, {pixels.shape}"
            )
        is_float = valid_mask.dtype.kind == "f"
        valid_mask = (valid_mask != 0) & np.isfinite(valid_mask) if is_float else np.asarray(valid_mask, bool)
    if hasattr(image, "filled"):  # np.ma.isMaskedArray would import np.ma, which is slow.
        unmasked = ~np.ma.getmaskarray(np.asanyarray(image))
        valid_mask = unmasked if valid_mask is None else valid_mask & unmasked
    return pixels, valid_mask


def sample_pixels(pixels: Array, mask: Array | None, count: int) -> Array:
    """Sample up to `count` evenly distributed values as floats. They may affect speed, never a result."""
    indices = (make_golden_ratio_sequence(count) * pixels.size).astype(np.intp)
    return pixels.flat[indices if mask is None else indices[mask.flat[indices]]].astype(np.float64)


def make_golden_ratio_sequence(count: int) -> Array:
    """Return `count` numbers of a deterministic low-discrepancy sequence in [0, 1)."""
    return np.modf(np.arange(count) * _GOLDEN_RATIO)[0]


def get_kernel_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the native dtype in which kernels receive values of `dtype`."""
    if dtype.kind == "f":
        return np.dtype(np.float32 if dtype.itemsize <= 4 else np.float64)
    return np.dtype(np.uint8) if dtype.kind == "b" else dtype.newbyteorder("=")


def map_blocks[Result](
    function: Callable[[Blocks], Result], pixels: Array, mask: Array | None, out: Array | None = None
) -> list[Result]:
    """Call `function` once per thread, with an iterator over a shared queue of blocks.

    Nothing larger than a block is copied. The assignment of blocks to threads varies between calls, so the
    results must be combined with an order-independent operation.
    """
    operands = [array for array in (pixels, mask, out) if array is not None]

    block_size = _BLOCK_BYTES // pixels.itemsize
    starts = iter(range(0, pixels.size, block_size))

    def iterate_blocks() -> Blocks:
        flags: Any = [["writeonly" if a is out else "readonly", "contig", "aligned"] for a in operands]
        with np.nditer(
            operands,
            ["external_loop", "buffered", "ranged", "zerosize_ok", "delay_bufalloc"],
            flags,
            [get_kernel_dtype(pixels.dtype), *(array.dtype for array in operands[1:])],
            casting="same_kind",
            buffersize=min(block_size, pixels.size),
        ) as iterator:
            for start in starts:
                iterator.iterrange = start, min(start + block_size, pixels.size)  # type: ignore[misc]
                for item in iterator:
                    arrays: Any = item if len(operands) > 1 else (item,)
                    yield arrays[0], None if mask is None else arrays[1], None if out is None else arrays[-1]

    return map_threads(lambda _: function(iterate_blocks()), split_range(pixels.size, block_size))
