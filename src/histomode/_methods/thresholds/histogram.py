"""The histogram type: exact at any bit depth, compact, and additive over tiles and images."""

import functools
import math
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from histomode._core.arrays import Array
from histomode._core.errors import InputError
from histomode._core.options import require_number
from histomode._methods.thresholds.blocks import Blocks, map_blocks, sample_pixels, validate_pixels
from histomode._methods.thresholds.counting import count_in_bins, count_short_integers

MAX_LEVELS = 65_536
_MAX_MAGNITUDE = 1e140  # Sums of squares of larger values overflow.
_SAMPLE_COUNT = 4096  # Enough for a rough estimate of the value range.


def subtract_levels(upper: Array, lower: Array) -> Array:
    """Return the non-negative ``upper - lower`` as floats, without overflow for 64-bit integers."""
    if upper.dtype.kind == "f":
        return upper - lower
    return (upper.view(np.uint64) - lower.view(np.uint64)).astype(np.float64)


@dataclass(frozen=True, eq=False)
class Histogram:
    """Pixel counts by value. Create one with `of` or `from_counts`, and pool histograms with ``+``.

    Up to 65,536 distinct values are kept exactly. More are merged into bins whose width is the smallest
    power of two that leaves at most 65,536 bins occupied. An outlier therefore costs no resolution, and the
    histograms of any tiles sum to the histogram of the whole image.

    Attributes
    ----------
    levels : ndarray
        The distinct values, ascending, as 64-bit integers or floats; with bins, the maximum of each.
    counts : ndarray
        The number of pixels at each level. All are positive.
    lows : ndarray
        The minimum value in each bin. Without bins, the levels.
    bin_width : float
        0 when every level is one exact value.

    Examples
    --------
    >>> import histomode as hm
    >>> pooled = hm.Histogram.of([3, 3, 7]) + hm.Histogram.of([7, 9])
    >>> pooled.levels.tolist(), pooled.counts.tolist()
    ([3, 7, 9], [2, 2, 1])
    """

    levels: Array
    counts: Array
    lows: Array = field(repr=False)
    bin_width: float = 0.0

    @classmethod
    def of(cls, image: ArrayLike, mask: ArrayLike | None = None, *, max_levels: int = MAX_LEVELS) -> Self:
        """Count the finite pixels of an array.

        Parameters
        ----------
        image : array_like
            Real numbers, of any dtype and shape.
        mask : array_like, optional
            Only pixels where this is not zero are counted.
        max_levels : int
            More distinct values than this are merged into bins.
        """
        require_number("max_levels", max_levels, min_value=2, integer=True)
        pixels, mask = validate_pixels(image, mask)
        if pixels.dtype.kind != "f" and pixels.dtype.itemsize <= 2:
            levels, counts = count_short_integers(pixels, mask)
            return cls(levels, counts, levels).coarsen(max_levels)
        binned = cls._count_by_binning(pixels, mask, max_levels)
        return (binned or cls._count_by_sorting(pixels, mask, max_levels)).coarsen(max_levels)

    @classmethod
    def from_counts(cls, counts: ArrayLike, levels: ArrayLike | None = None) -> Self:
        """Create a histogram from existing counts.

        Parameters
        ----------
        counts : array_like
            Non-negative counts or frequencies.
        levels : array_like, optional
            The value of each count, in any order. The default is 0, 1, 2...
        """
        weights = np.asarray(counts)
        values = np.arange(weights.size) if levels is None else np.asarray(levels)
        if weights.ndim != 1 or values.shape != weights.shape:
            raise InputError(
                f"the histogram has counts of shape {weights.shape} and levels of shape {values.shape}; "
                "pass one level for each count (bin centres, not edges)"
            )
        is_real = all(array.dtype.kind in "buif" and np.isfinite(array).all() for array in (weights, values))
        if not is_real or (weights < 0).any():
            raise InputError("the histogram has a negative count or a value that is not a finite number")
        values, weights = _to_64_bit(values[weights > 0]), weights[weights > 0]
        weights = weights.astype(np.float64 if weights.dtype.kind == "f" else np.int64)
        return cls(values, weights, values)._merge_levels(0.0).coarsen(MAX_LEVELS)

    def __len__(self) -> int:
        return self.levels.size

    def __getitem__(self, index: slice | Array) -> Self:
        """Select levels by a slice or a boolean mask."""
        return type(self)(self.levels[index], self.counts[index], self.lows[index], self.bin_width)

    def __add__(self, other: Self) -> Self:
        return self._merge(other).coarsen(MAX_LEVELS)

    def __radd__(self, zero: int) -> Self:
        """Support ``sum(histograms)``."""
        return self if zero == 0 else NotImplemented

    @property
    def total(self) -> float:
        """The number of pixels."""
        return self.counts.sum().item()

    @functools.cached_property
    def centres(self) -> Array:
        """The centre of each bin, as floats."""
        return self.lows + subtract_levels(self.levels, self.lows) / 2

    @functools.cached_property
    def offsets(self) -> Array:
        """The centres minus the minimum value, which preserves precision under a large constant offset."""
        return subtract_levels(self.lows, self.lows[:1]) + subtract_levels(self.levels, self.lows) / 2

    @functools.cached_property
    def gaps(self) -> Array:
        """The distance from each centre to the next, computed without cancellation."""
        gaps = subtract_levels(self.lows[1:], self.lows[:-1])
        return gaps + np.diff(subtract_levels(self.levels, self.lows)) / 2 if self.bin_width else gaps

    def quantile(self, share: ArrayLike) -> Array:
        """Return the lowest level whose cumulative fraction of the pixels is at least `share` (0 to 1)."""
        cumulative = np.cumsum(self.counts)
        return self.levels[np.searchsorted(cumulative, np.multiply(share, cumulative[-1]))]

    def coarsen(self, max_levels: int) -> Self:
        """Double the bin width until at most `max_levels` bins are occupied."""
        if len(self) <= max_levels:
            return self
        # Bins no wider than this gap leave too many levels, so the search starts above it.
        gaps = subtract_levels(self.lows[1:], self.levels[:-1])
        width_bound = max(np.partition(gaps, -max_levels)[-max_levels], self.bin_width, 1e-150)
        coarse = self._merge_levels(2.0 ** math.frexp(width_bound)[1])
        while len(coarse) > max_levels:
            coarse = coarse._merge_levels(2 * coarse.bin_width)
        return coarse

    def _merge_levels(self, width: float) -> Self:
        """Sort the levels, and merge those in the same bin of `width`."""
        if not len(self):
            return self
        levels, counts, lows = self.levels, self.counts, self.lows
        if (levels[1:] < levels[:-1]).any() or (lows[1:] < lows[:-1]).any():
            order = np.argsort(levels, kind="stable")
            # Sorting `lows` separately keeps each in its bin, and puts the bin's minimum first.
            levels, counts, lows = levels[order], counts[order], np.sort(lows, kind="stable")
        keys = levels
        if width:
            keys = np.floor(keys / width) if keys.dtype.kind == "f" else keys >> int(math.log2(width))
        ends = np.flatnonzero(np.append(keys[1:] != keys[:-1], True))
        starts = np.append(0, ends[:-1] + 1)
        if counts.dtype.kind == "f":
            return type(self)(levels[ends], np.add.reduceat(counts, starts), lows[starts], width)
        return type(self)(levels[ends], np.diff(np.cumsum(counts)[ends], prepend=0), lows[starts], width)

    def _merge(self, other: Self) -> Self:
        if not len(self) or not len(other):
            return self or other
        levels, lows = np.append(self.levels, other.levels), np.append(self.lows, other.lows)
        counts = np.append(self.counts, other.counts)
        return type(self)(levels, counts, lows)._merge_levels(max(self.bin_width, other.bin_width))

    @classmethod
    def _count_by_sorting(cls, pixels: Array, mask: Array | None, max_levels: int) -> Self:
        def count_blocks(blocks: Blocks) -> Any:
            pooled = cls.from_counts(np.zeros(0, int))
            for values, valid, _ in blocks:
                levels, counts = np.unique(values if valid is None else values[valid], return_counts=True)
                finite = np.isfinite(levels)
                levels = _to_64_bit(levels[finite])
                pooled = pooled._merge(cls(levels, counts[finite], levels).coarsen(max_levels))
                pooled = pooled.coarsen(max_levels)
            return pooled

        return functools.reduce(cls._merge, map_blocks(count_blocks, pixels, mask))

    @classmethod
    def _count_by_binning(cls, pixels: Array, mask: Array | None, max_levels: int) -> Self | None:
        """Count in bins over a sample's range, which is faster than sorting. None if they are too coarse."""
        if pixels.size < 16 * max_levels:
            return None
        sample = sample_pixels(pixels, mask, _SAMPLE_COUNT)
        sample = sample[np.abs(sample) < 2.0**50]
        span = float(np.ptp(sample)) if sample.size else 0.0
        if span < 1e-100:
            return None
        width = 2.0 ** math.floor(math.log2(span / max_levels / 1.5))
        width = width if pixels.dtype.kind == "f" else max(width, 1.0)
        first, bin_count = math.floor(sample.min() / width), math.ceil(span / width) + 1
        (lows, levels, counts), out_of_range = count_in_bins(pixels, mask, width, first, bin_count)
        is_exact = np.array_equal(lows, levels)
        lows, levels = (_to_64_bit(ends.astype(pixels.dtype)) for ends in (lows, levels))
        binned = cls(levels, counts.astype(np.int64), lows, 0.0 if is_exact else width)
        pooled = binned._merge(cls._count_by_sorting(out_of_range, None, max_levels))
        return pooled if is_exact or len(pooled) > max_levels else None


def _to_64_bit(levels: Array) -> Array:
    if levels.dtype.kind != "f":
        return levels.astype(np.uint64 if levels.size and int(levels.max()) >= 2**63 else np.int64)
    if levels.size and (magnitude := float(np.abs(levels).max())) > _MAX_MAGNITUDE:
        raise InputError(f"a pixel has magnitude {magnitude:.3g}; mask it, or scale below {_MAX_MAGNITUDE:g}")
    return levels.astype(np.float64)


def as_histogram(image: ArrayLike | Histogram, mask: ArrayLike | None, max_levels: int = MAX_LEVELS) -> Histogram:
    """Return `image` if it is a histogram, otherwise its histogram with at most `max_levels` levels."""
    if not isinstance(image, Histogram):
        return Histogram.of(image, mask, max_levels=max_levels)
    if mask is not None:
        raise InputError("mask cannot be applied to a histogram; pass it to Histogram.of instead")
    return image
