"""Kernels that accumulate histogram counts."""

import functools
from typing import Any

import numpy as np

from histomode._compiler.jit import inline_kernel, kernel
from histomode._core.arrays import Array
from histomode._methods.thresholds.blocks import Blocks, get_kernel_dtype, map_blocks

_RUN_LENGTH = 64  # Codes tested together for being equal, as in a constant background.
_MIN_TWO_TABLE_CODES = 1 << 19
_MIN_DISTINCT_CODES = 210  # Among 256 samples; about what 600 equally likely codes give.
_TABLE_PADDING = 528  # Keeps the two counters of a code in different cache sets.
_MIN_PAIRED_PIXELS = 1 << 17  # Below this, reducing the table of pairs costs more than it saves.
# One 32-bit counter is skipped after this many codes. Otherwise byte pairs near the diagonal, which is where
# an image's are, would compete for a few cache sets.
_CODES_PER_GROUP = 16
_BLOCKS_PER_TABLE = 1024  # At most 2**31 codes, so that a 32-bit counter cannot overflow.


@inline_kernel
def _add_to_counter(code: int, amount: Any, counters: Array, carries: Array | None) -> None:
    if carries is None:
        counters[np.uint64(code) + np.uint64(code) // np.uint64(_CODES_PER_GROUP)] += amount
    else:
        carries[code] += amount


@inline_kernel
def _increment_counter(code: int, counters: Array, carries: Array | None) -> None:
    """Increment a 32-bit counter or, if `carries` is an array, an 8-bit one that overflows into it."""
    if carries is None:
        _add_to_counter(code, np.uint8(1), counters, carries)
    else:
        counters[code] += 1
        if counters[code] == 0:
            carries[code] += 256


@kernel(_nrt=False)  # Reference counting of the slices would make this ten times slower.
def _count_codes(codes: Array, mask: Array | None, even: Array, odd: Array, carries: Array | None) -> None:
    full_length = codes.size - codes.size % _RUN_LENGTH
    for start in range(0, full_length, _RUN_LENGTH):
        run = codes[start : start + _RUN_LENGTH]
        differences, valid_count = np.uint16(0), np.uint8(_RUN_LENGTH)
        for index in range(_RUN_LENGTH):
            differences = np.uint16(differences | (run[index] ^ run[0]))
        if mask is not None:
            valid_mask, valid_count = mask[start : start + _RUN_LENGTH], np.uint8(0)
            for index in range(_RUN_LENGTH):
                valid_count = np.uint8(valid_count + valid_mask[index])
        if differences == 0 or valid_count == 0:
            _add_to_counter(run[0], valid_count, even, carries)
        elif mask is None or valid_count == _RUN_LENGTH:
            for index in range(0, _RUN_LENGTH, 4):
                for lane in range(0, 4, 2):
                    _increment_counter(run[index + lane], even, carries)
                    _increment_counter(run[index + lane + 1], odd, carries)
        else:
            for index in range(_RUN_LENGTH):
                _add_to_counter(run[index], np.uint8(mask[start + index]), even, carries)
    for index in range(full_length, codes.size):
        _add_to_counter(codes[index], np.uint8(1 if mask is None else mask[index]), even, carries)


def _make_counters(codes: Array, itemsize: int) -> tuple[Array, Array, Array | None]:
    """Allocate the counters for the `codes` at even and at odd indices, and their carries.

    32-bit counters are the fastest to store, but the diverse values of an image with an `itemsize` of 2 stay
    in the L1 cache only as 8-bit ones. If a few codes dominate, each increment depends on the previous store,
    so two tables alternate.
    """
    size = 256**codes.itemsize
    is_large = codes.size >= _MIN_TWO_TABLE_CODES
    has_few_codes = is_large and np.unique(codes[:: codes.size >> 8 | 1][:256]).size < _MIN_DISTINCT_CODES
    if itemsize == 2 and not has_few_codes:
        table = np.zeros(size, np.uint8)
        return table, table, np.zeros(size, np.int64)
    size += size // _CODES_PER_GROUP
    even, *others = np.zeros((1 + has_few_codes, size + _TABLE_PADDING), np.uint32)[:, :size]
    return even, others[0] if others else even, None


def _count_blocks(blocks: Blocks, itemsize: int, in_pairs: bool) -> Array:
    """Count one thread's blocks. Reading byte pairs as 16-bit codes halves the number of stores."""
    counts, counters = np.zeros(256**itemsize, np.int64), None
    for block_count, (values, valid_mask, _) in enumerate(blocks, 1):
        codes = values.view(f"u{itemsize}")
        if in_pairs:
            counts[codes[-1]] += codes.size % 2
            codes = codes[: codes.size & ~1].view(np.uint16)
        counters = counters or _make_counters(codes, itemsize)
        _count_codes(codes, valid_mask, *counters)
        if block_count % _BLOCKS_PER_TABLE == 0:
            counts += _reduce_counters(*counters, in_pairs)
            counters = None
    return np.add(counts, _reduce_counters(*counters, in_pairs), out=counts) if counters else counts


def _reduce_counters(even: Array, odd: Array, carries: Array | None, in_pairs: bool) -> Array:
    """Return the count of each pixel value."""
    if carries is not None:
        return np.add(carries, even, out=carries)
    table = even if odd is even else np.add(even, odd, out=even)
    high_counts: Array | int = 0
    if in_pairs:
        rows = table.reshape(256, -1)
        table, high_counts = rows.sum(axis=0, dtype=np.uint32), rows.sum(axis=1, dtype=np.uint32)
    return table.reshape(-1, _CODES_PER_GROUP + 1)[:, :-1].ravel() + high_counts


def count_short_integers(pixels: Array, mask: Array | None) -> tuple[Array, Array]:
    """Return the distinct values of an 8- or 16-bit image, and their counts."""
    dtype = get_kernel_dtype(pixels.dtype)
    in_pairs = dtype.itemsize == 1 and mask is None and pixels.size >= _MIN_PAIRED_PIXELS
    tables = map_blocks(lambda blocks: _count_blocks(blocks, dtype.itemsize, in_pairs), pixels, mask)
    table, min_value = functools.reduce(np.add, tables), int(np.iinfo(dtype).min)
    table = np.roll(table, -min_value) if min_value else table
    occupied = np.flatnonzero(table > 0)
    return occupied + min_value, table[occupied]


@kernel
def _clear_bins(bins: Array) -> None:
    for bin_index in range(len(bins)):
        bins[bin_index, 0], bins[bin_index, 1], bins[bin_index, 2] = np.inf, -np.inf, 0


@inline_kernel
def _add_to_bin(bins: Array, bin_index: Any, low: float, high: float, count: float) -> None:
    old_low, old_high = bins[bin_index, 0], bins[bin_index, 1]
    bins[bin_index, 0] = low if low < old_low else old_low
    bins[bin_index, 1] = high if high > old_high else old_high
    bins[bin_index, 2] += count


@kernel
def _count_bins(values: Array, mask: Array | None, scale: float, first: float, bins: Array, overflow: Array) -> int:
    overflow_count, size = 0, float(len(bins))
    for index in range(values.size):
        if mask is None or mask[index]:
            value = np.float64(values[index])
            bin_index = np.floor(value * scale) - first
            if 0 <= bin_index < size:
                _add_to_bin(bins, np.uint32(bin_index), value, value, 1.0)
            elif value - value == 0:
                overflow[overflow_count] = values[index]
                overflow_count += 1
    return overflow_count


@kernel
def _merge_bins(bins: Array, others: Array) -> None:
    for bin_index in range(len(bins)):
        _add_to_bin(bins, bin_index, others[bin_index, 0], others[bin_index, 1], others[bin_index, 2])


def count_in_bins(pixels: Array, mask: Array | None, width: float, first: int, bin_count: int) -> tuple[Array, Array]:
    """Count pixels in `bin_count` bins, where bin i starts at ``(first + i) * width``.

    Returns the minimum, maximum and count of each occupied bin as three rows, and the finite values outside
    all bins.
    """
    out_of_range: list[Array] = []

    def count_blocks(blocks: Blocks) -> Array:
        bins = np.empty((bin_count, 3))
        _clear_bins(bins)
        for values, valid_mask, _ in blocks:
            overflow = np.empty_like(values)
            overflow_count = _count_bins(values, valid_mask, 1 / width, float(first), bins, overflow)
            out_of_range.append(overflow[:overflow_count].copy())
        return bins

    bins, *others = map_blocks(count_blocks, pixels, mask)
    for other in others:
        _merge_bins(bins, other)
    return bins.take(np.flatnonzero(bins[:, 2] > 0), axis=0).T, np.concatenate(out_of_range)
