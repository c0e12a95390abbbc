"""The sparse joint histogram of several channels."""

import functools
import math
import operator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike

from histomode._compiler import simd
from histomode._compiler.jit import inline_kernel, kernel
from histomode._compiler.simd import Code, Memory, Value
from histomode._core.arrays import Array
from histomode._core.errors import InputError
from histomode._methods.thresholds.blocks import make_golden_ratio_sequence
from histomode._methods.thresholds.names import MAX_CHANNELS
from histomode._methods.vector_quantization.pixels import BLOCK_PIXELS, LANES, ChannelPixels, load_block, map_chunks

_MAX_MAGNITUDE = 1e70  # Products of variances of larger values overflow.
_SAMPLE_COUNT = 1024  # Enough to estimate the finest useful bin width.
_SUM_COLUMNS = 8  # A row of sums is one cache line.
_SLOTS_PER_BIN = 8  # At this load, few hash lookups need a second probe.
# The multiplier and shift of two hashes. Their shifts differ so that they collide on different inputs.
_HASH_PARAMETERS = (0x9E3779B1, 15), (0x85EBCA6B, 13)


@dataclass(frozen=True, eq=False)
class JointHistogram:
    """The occupied bins of a lattice, each with its pixel count and the sum of its pixels' coordinates.

    Bins are widened, by doubling along one channel at a time, until at most `max_bin_count` are occupied. An
    outlier therefore costs no resolution, and the histograms of tiles sum to that of the whole image.

    Attributes
    ----------
    sums : ndarray of shape (bins, 1 + channels)
        Each bin's count, then its sum in each channel.
    exponent : int
        The base-2 logarithm of a bin's volume.
    scales : ndarray
        The factor from each channel's values to coordinates.
    """

    sums: Array = field(repr=False)
    exponent: int
    scales: Array
    max_bin_count: int

    @classmethod
    def from_pixels(cls, pixels: ChannelPixels, max_bin_count: int) -> JointHistogram:
        """Count the pixels that are unmasked and finite in every channel."""
        min_exponent = _estimate_min_exponent(pixels)

        def count_chunk(start: int, stop: int) -> JointHistogram:
            nonlocal min_exponent
            block = pixels.make_block(1 + pixels.scales.size)
            table = _make_table(max_bin_count + 1, pixels.scales.size, block.dtype)
            bin_count, exponent = _count_pixels(pixels, start, stop, min_exponent, table, block)
            if pixels.values.itemsize <= 2:  # These sums are exact, so timing cannot affect the result.
                min_exponent = max(min_exponent, exponent)
            return cls(table.get_sums(bin_count), exponent, pixels.scales, max_bin_count)

        histogram = functools.reduce(operator.add, map_chunks(count_chunk, pixels))
        if not (np.abs(histogram.means) < _MAX_MAGNITUDE).all():
            raise InputError(f"a pixel's magnitude exceeds {_MAX_MAGNITUDE:g}; mask it, or scale the image")
        return histogram

    def __len__(self) -> int:
        return len(self.sums)

    def __getitem__(self, selection: Array) -> Self:
        return replace(self, sums=self.sums[selection])

    def __add__(self, other: Self) -> Self:
        if not len(self) or not len(other):
            return self or other
        sums, exponent = np.vstack([self.sums, other.sums]), max(self.exponent, other.exponent)
        return replace(self, sums=sums, exponent=exponent).coarsen(self.max_bin_count)

    @property
    def counts(self) -> Array:
        return self.sums[:, 0]

    @functools.cached_property
    def means(self) -> Array:
        """The mean coordinates of each bin, with shape (bins, channels)."""
        return self.sums[:, 1:] / self.sums[:, :1]

    @property
    def centroid(self) -> Array:
        return self.sums[:, 1:].sum(axis=0) / self.counts.sum()

    @property
    def squared_error(self) -> float:
        """The sum of squared distances from the centroid, without the spread within bins."""
        return float(self.counts @ np.square(self.means - self.centroid).sum(axis=1))

    @property
    def bin_widths(self) -> Array:
        return 2.0 ** ((self.exponent + np.arange(self.scales.size)) // self.scales.size)

    def coarsen(self, max_bin_count: int) -> Self:
        """Widen the bins until at most `max_bin_count` are occupied."""
        table = _make_table(len(self), self.scales.size)
        table.sums[1:, : self.sums.shape[1]] = self.sums
        bin_count, exponent = _merge_bins(table, len(self), self.exponent, max_bin_count)
        return type(self)(table.get_sums(bin_count), exponent, self.scales, max_bin_count)

    def sort(self) -> Self:
        """Put the bins in an order that does not depend on that of the pixels."""
        return self[np.lexsort(self.means.T)]


class _Table(NamedTuple):
    """An open-addressing hash table of bins, indexed from 1 and identified by a 64-bit hash."""

    slots: Array  # A bin index, or 0 for an empty slot.
    shift: np.uint64  # From a key to its first slot.
    keys: Array
    sums: Array  # Row 0 receives the pixels that are not counted.
    inverse_widths: Array
    means: Array  # The remaining fields are buffers for one block of points.
    block_keys: Array
    block_bins: Array

    def get_sums(self, bin_count: int) -> Array:
        return self.sums[1 : 1 + bin_count, : 1 + len(self.means)].copy()


def _make_table(capacity: int, channel_count: int, dtype: DTypeLike = np.float64) -> _Table:
    bits = max(_SLOTS_PER_BIN * (capacity - 1) - 1, 2).bit_length()
    return _Table(
        slots=np.empty(1 << bits, np.uint32),
        shift=np.uint64(64 - bits),
        keys=np.zeros(1 + capacity, np.uint64),
        sums=simd.aligned_copy(np.zeros((1 + capacity, _SUM_COLUMNS))).reshape(-1, _SUM_COLUMNS),
        inverse_widths=np.empty(channel_count),
        means=np.zeros((channel_count, BLOCK_PIXELS), dtype),
        block_keys=np.empty(BLOCK_PIXELS, np.uint64),
        block_bins=np.empty(BLOCK_PIXELS, np.uint32),
    )


def _estimate_min_exponent(pixels: ChannelPixels) -> int:
    """Return an exponent at which bins are too narrow to merge values that matter."""
    width = float(pixels.scales.min())
    if pixels.values.dtype.kind == "f" and pixels.values.size:
        sample = pixels.values[(make_golden_ratio_sequence(_SAMPLE_COUNT) * pixels.values.size).astype(np.intp)]
        gaps = np.diff(np.unique(sample[np.isfinite(sample)]).astype(np.float64))
        # A sample with few distinct values says little about the rarer ones.
        width *= float(np.median(gaps)) / (16 if gaps.size > _SAMPLE_COUNT // 4 else 2**30) if gaps.size else 0
    return pixels.scales.size * math.floor(math.log2(max(width, 1e-100)))


def _hash_words(words: list[Value]) -> Value:
    """Concatenate two 32-bit hashes of `words`. AVX2 has no 64-bit vector multiplication."""
    hashes = []
    for factor, shift in _HASH_PARAMETERS:
        state = words[0].like(0)
        for word in words:
            state = (state ^ word) * factor
            state ^= state >> shift
        hashes.append(state * factor)
    return hashes[0].resize(64) << 32 | hashes[1]


@simd.simd_intrinsic
def _hash_points(code: Code, points: Memory, inverse_widths: Memory, keys: Memory) -> None:
    """Hash the bin of each point to a nonzero key. A point that is not finite gets the key 0."""
    zero = code.constant(0)
    for channel_count in range(2, MAX_CHANNELS + 1):
        with code.when(inverse_widths.size.equal(channel_count)):
            factors = [inverse_widths[code.constant(c)].to_float(points.bits) for c in range(channel_count)]
            with code.loop(zero, keys.size, LANES) as index:
                point = [points.vector(index + c * BLOCK_PIXELS, LANES) for c in range(channel_count)]
                # Adding 0 removes negative zeros.
                lattice = [((x * f).floor() + 0).view_as_integer() for x, f in zip(point, factors, strict=True)]
                key = _hash_words([(x >> shift).resize(32) for x in lattice for shift in range(0, x.bits, 32)])
                is_finite = functools.reduce(operator.add, (x - x for x in point)).equal(0)
                keys[index] = is_finite.select(key | 1, 0)


@inline_kernel
def _find_slot(table: _Table, key: np.uint64) -> np.uint64:
    """Return the slot that has `key`, or the empty slot where it belongs."""
    slot = key >> table.shift
    while table.keys[table.slots[slot]] != key and table.slots[slot]:
        slot = (slot + np.uint64(1)) & np.uint64(table.slots.size - 1)
    return slot


@inline_kernel
def _assign_bins(table: _Table, start: int, stop: int, bin_count: int) -> tuple[int, int]:
    """Fill `block_bins` from `start` until `stop` or a full table. Return the end index and the bin count."""
    for index in range(np.uint64(BLOCK_PIXELS)):
        table.block_bins[index] = 0
    for index in range(np.uint64(start), np.uint64(stop)):
        key = table.block_keys[index]
        table.block_bins[index] = bin_index = table.slots[key >> table.shift]
        if table.keys[bin_index] == key:
            continue
        slot = _find_slot(table, key)
        table.block_bins[index] = table.slots[slot]
        if key and not table.slots[slot]:
            bin_count += 1
            table.keys[bin_count] = key
            table.block_bins[index] = table.slots[slot] = bin_count
            if bin_count == len(table.keys) - 1:
                return int(np.int64(index)) + 1, bin_count
    return stop, bin_count


@kernel(_nrt=False)
def _merge_bins(table: _Table, bin_count: int, exponent: int, max_bin_count: int) -> tuple[int, int]:
    """Rehash the bins, raising `exponent` until at most `max_bin_count` remain. Return both values."""
    sums, means, channel_count = table.sums, table.means, table.inverse_widths.size
    while True:
        for channel in range(channel_count):
            table.inverse_widths[channel] = 0.5 ** float((exponent + channel) // channel_count)
        for slot in range(table.slots.size):
            table.slots[slot] = 0
        zero: Any = np.int64(0)  # With a literal, callees would be compiled twice.
        merged_count = zero
        for first in range(1, 1 + bin_count, BLOCK_PIXELS):
            count = min(BLOCK_PIXELS, 1 + bin_count - first)
            for index in range(np.uint64(count)):
                source = np.uint64(first) + index
                for channel in range(channel_count):
                    means[channel, index] = sums[source, 1 + channel] / sums[source, 0]
            _hash_points(means, table.inverse_widths, table.block_keys)
            merged_count = _assign_bins(table, zero, count, merged_count)[1]
            for index in range(np.uint64(count)):
                _move_row(sums, first + np.int64(index), table.block_bins[index])
        if merged_count <= max_bin_count:
            return merged_count, exponent
        bin_count, exponent = merged_count, exponent + 1


@simd.simd_intrinsic
def _sum_columns(code: Code, columns: Memory, targets: Memory, sums: Memory) -> None:
    """Add ``columns[:, i]``, of 3 to 5 rows, to ``sums[targets[i]]``. `sums` has `_SUM_COLUMNS` columns."""
    group = range(8)
    for row_count in range(3, MAX_CHANNELS + 2):
        has_row_count, width = columns.size.equal(targets.size * row_count), 4 if row_count <= 4 else 8
        with code.when(has_row_count), code.loop(code.constant(0), targets.size, len(group)) as index:
            # A load may wait for the address of every earlier store, so the addresses are loaded first.
            offsets = [targets[index + i].resize(64) * _SUM_COLUMNS for i in group]
            rows = [columns.vector(index + targets.size * row, len(group)) for row in range(row_count)]
            rows += [rows[0].like(0)] * (width - row_count)
            while len(rows) > 1:
                rows = [a.shuffle(range(2 * a.lanes), b) for a, b in zip(rows[::2], rows[1::2], strict=True)]
            for i, offset in enumerate(offsets):
                sums[offset] = sums.vector(offset, width) + rows[0].shuffle(range(i, rows[0].lanes, len(group)))


@simd.simd_intrinsic
def _move_row(code: Code, sums: Memory, source: Value, target: Value) -> None:
    """Clear row `source`, and add its former values to row `target`."""
    row = sums.vector(source * _SUM_COLUMNS)
    sums[source * _SUM_COLUMNS] = row.like(0)
    sums[target * _SUM_COLUMNS] = sums.vector(target * _SUM_COLUMNS) + row


@kernel(_nrt=False)
def _count_pixels(
    pixels: ChannelPixels, start: int, stop: int, exponent: int, table: _Table, block: Array
) -> tuple[int, int]:
    """Count the pixels from `start` to `stop` into `table`. Return the bin count and the final exponent.

    `block` has a row of ones, then one row per channel.
    """
    zero: Any = np.int64(0)
    max_bin_count, points = len(table.keys) - 2, block[1:]
    bin_count, exponent = _merge_bins(table, zero, exponent, max_bin_count)
    for first in range(start, stop, BLOCK_PIXELS):
        count, index = min(BLOCK_PIXELS, stop - first), zero
        load_block(pixels, first, count, points)
        while index < count:
            _hash_points(points, table.inverse_widths, table.block_keys)
            index, bin_count = _assign_bins(table, index, count, bin_count)
            _sum_columns(block, table.block_bins, table.sums)
            if bin_count > max_bin_count:
                bin_count, exponent = _merge_bins(table, bin_count, exponent + 1, max_bin_count)
    return bin_count, exponent
