"""The array type of annotations, and small array utilities."""

import functools
from collections.abc import Sequence
from typing import Any
lazy import mmap

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]

_MMAP_THRESHOLD_BYTES = 31 << 20  # glibc adapts its threshold to blocks of up to 32 MiB.


@functools.cache
def raise_mmap_threshold() -> None:
    """Make glibc reuse image-sized blocks, by freeing one untouched block that is larger.

    Otherwise each temporary image of a job is mapped anew and faulted in one page at a time.
    """
    np.empty(_MMAP_THRESHOLD_BYTES, np.uint8)


def allocate_zeros(shape: int | Sequence[int], dtype: Any) -> Array:
    """Return zeros. `numpy.zeros` holds the GIL while it clears a reused block, so it gets only new pages."""
    array = np.empty(shape, dtype)
    if array.nbytes > _MMAP_THRESHOLD_BYTES:
        return np.zeros(shape, dtype)
    np.copyto(array, np.zeros((), dtype))
    return array


def copy_to_mapping(array: Array) -> Array:
    """Return a copy in a memory mapping of its own. Freed heap blocks stay resident, but a mapping does not."""
    copy = np.ndarray(array.shape, array.dtype, mmap.mmap(-1, max(array.nbytes, 1), access=mmap.ACCESS_COPY))
    copy[...] = array
    return copy


def as_read_only(array: Array) -> Array:
    """Return a read-only view, so that a kernel is compiled once for writable and read-only inputs."""
    view = array.view()
    view.flags.writeable = False
    return view


def expand_ranges(starts: Array, stops: Array) -> Array:
    """Return the concatenation of ``range(start, stop)`` for each pair of `starts` and `stops`."""
    lengths = stops - starts
    return np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())
