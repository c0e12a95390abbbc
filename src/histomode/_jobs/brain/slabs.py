"""Parallel array operations. Slab by slab, they use every core and their temporaries stay in the cache."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from histomode._core.arrays import Array
from histomode._core.threads import map_threads

_VOXELS_PER_SLAB = 150_000  # With fewer, passing the GIL between threads costs more than the cache saves.


def list_slabs(shape: Sequence[int]) -> list[slice]:
    """Split the first axis of an array of `shape`, independently of the thread count."""
    thickness = max(_VOXELS_PER_SLAB // max(math.prod(shape[1:]), 1), 1)
    return [slice(start, min(start + thickness, shape[0])) for start in range(0, shape[0], thickness)]


def map_slabs(
    function: Callable[..., Array], *arrays: Array, dtype: DTypeLike, shape: Sequence[int] | None = None
) -> Array:
    """Return ``function(*arrays)``, for a `function` that treats the planes of the first axis independently.

    The result has `dtype`, and `shape` if that differs from the shape of the first array.
    """
    out = np.empty(arrays[0].shape if shape is None else shape, dtype)

    def fill_slab(slab: slice) -> None:
        out[slab] = function(*(array[slab] for array in arrays))

    map_threads(fill_slab, list_slabs(max(out.shape, arrays[0].shape, key=math.prod)))
    return out


def run_concurrently[First, Second](first: Callable[[], First], second: Callable[[], Second]) -> tuple[First, Second]:
    """Return the results of two independent steps. Each uses the other's thread once that one is idle."""
    steps: list[Callable[[], Any]] = [first, second]
    first_result, second_result = map_threads(operator.call, steps)
    return first_result, second_result


def make_contiguous(array: Array) -> Array:
    """Like `numpy.ascontiguousarray`, but several times faster for a transposed or reversed `array`."""
    if array.flags.c_contiguous:
        return array
    if array.ndim == 3 and abs(array.strides[0]) < np.abs(array.strides[1:]).min():
        # The source's contiguous axis must lie within the planes, which are transposed in the cache.
        array = map_slabs(np.asarray, array.swapaxes(0, 1), dtype=array.dtype).swapaxes(0, 1)
    return map_slabs(np.asarray, array, dtype=array.dtype)
