"""Rebinning to uniform bins, for the methods that depend on the histogram's shape."""

import math
from typing import NamedTuple

import numpy as np

from histomode._core.arrays import Array
from histomode._methods.thresholds.histogram import MAX_LEVELS, Histogram

DEFAULT_BIN_COUNT = 256
_LATTICE_TOLERANCE = 0.05  # Fraction of the spacing; above the rounding error of 16-bit values in float32.


class UniformBins(NamedTuple):
    """Counts in uniform bins; the first and last are occupied. `start` is an offset from the minimum."""

    counts: Array
    start: float
    width: float

    @property
    def edges(self) -> Array:
        return self.start + self.width * np.arange(self.counts.size + 1)


def find_lattice_spacing(histogram: Histogram) -> float:
    """Return the spacing of which all gaps between levels are multiples, as in scaled integers, or 0."""
    if len(histogram) < 2 or histogram.bin_width:
        return 0.0
    gaps = histogram.gaps
    if gaps.sum() < 2.0**53 and (gaps == np.rint(gaps)).all():
        spacing = float(np.gcd.reduce(gaps.astype(np.int64)))
    else:
        spacing = float(gaps[gaps < 1.5 * gaps.min()].mean())
    if gaps.sum() >= (MAX_LEVELS - 0.5) * spacing:
        return 0.0
    return spacing if np.abs(gaps / spacing - np.rint(gaps / spacing)).max() < _LATTICE_TOLERANCE else 0.0


def rebin_uniformly(histogram: Histogram, max_bin_count: int = MAX_LEVELS) -> UniformBins:
    """Rebin to the smallest multiple of the lattice spacing that fits `max_bin_count` bins, else to 256 bins.

    Such bins cannot alias: a rescaled 8-bit image does not produce a comb pattern.
    """
    span = histogram.offsets[-1]
    if spacing := find_lattice_spacing(histogram):
        start, width = -spacing / 2, spacing * math.ceil((round(span / spacing) + 1) / max_bin_count)
    else:
        start, width = 0.0, span / min(max_bin_count, DEFAULT_BIN_COUNT) * (1 + 1e-12) or 1.0
    bins = ((histogram.offsets - start) / width).astype(np.intp)
    return UniformBins(np.bincount(bins, histogram.counts), start, width)


def estimate_grey_level(histogram: Histogram) -> float:
    """Estimate the width of one grey level, assuming at least 8 bits over the value range."""
    if len(histogram) < 2:
        return 0.0
    return float(min(np.median(histogram.gaps), histogram.offsets[-1] / 255))
