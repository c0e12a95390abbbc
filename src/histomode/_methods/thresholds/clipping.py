"""Classification of a spike at either end of a histogram: a clipped tail, or saturation or padding."""

from typing import Literal

import numpy as np

from histomode._core.arrays import Array
from histomode._methods.thresholds.histogram import Histogram

type EndType = Literal["no spike", "clipped tail", "separate class"]

_MIN_LEVEL_COUNT = 8  # With fewer levels, an end level has no neighbourhood for comparison.
# Fraction of the value range over which the density next to an end is measured.
_NEIGHBOURHOOD_FRACTION = 0.03
_MIN_SPIKE_RATIO = 3  # Relative to the count of an adjacent level; noise and steep slopes stay below it.
_MIN_SPIKE_PIXELS = 10


def _classify_end(distances: Array, counts: Array) -> EndType:
    """Classify the first level, given each level's distance from it."""
    radius = max(_NEIGHBOURHOOD_FRACTION * distances[-1], 1.01 * np.median(np.diff(distances)))
    adjacent_counts = counts[1 : np.searchsorted(distances, radius, "right")]
    local_count = adjacent_counts[:3].mean() if adjacent_counts.size else 0
    if counts[0] < max(_MIN_SPIKE_RATIO * local_count, _MIN_SPIKE_PIXELS):
        return "no spike"
    # A tail has at most as many pixels as the adjacent density, extended over the whole value range.
    return "clipped tail" if counts[0] <= adjacent_counts.sum() / radius * distances[-1] else "separate class"


def classify_ends(histogram: Histogram) -> tuple[EndType, EndType]:
    """Classify the minimum and the maximum level of `histogram`."""
    if len(histogram) < _MIN_LEVEL_COUNT:
        return "no spike", "no spike"
    offsets, counts = histogram.offsets, histogram.counts
    low_end = _classify_end(offsets - offsets[0], counts)
    return low_end, _classify_end(offsets[-1] - offsets[::-1], counts[::-1])


def trim_constant_ends(histogram: Histogram) -> Histogram:
    """Remove the end spikes that are separate classes, such as padding."""
    low_end, high_end = classify_ends(histogram)
    return histogram[int(low_end == "separate class") : len(histogram) - (high_end == "separate class")]
