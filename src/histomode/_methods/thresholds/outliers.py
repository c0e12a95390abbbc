"""Removal of rare extreme values, such as hot pixels, that would otherwise get their own class."""

import numpy as np

from histomode._methods.thresholds.histogram import Histogram

_OUTLIER_FRACTION = 0.002  # Fraction of the pixels at each end; above the defect rate of a working camera.
# In a small image, this many pixels may be outliers, up to this fraction of the image.
_SMALL_IMAGE_COUNT, _SMALL_IMAGE_FRACTION = 8, 0.02


def get_max_outlier_count(total: float) -> float:
    """Return the maximum number of outliers at each end of a histogram of `total` pixels."""
    return max(_OUTLIER_FRACTION * total, min(_SMALL_IMAGE_COUNT, _SMALL_IMAGE_FRACTION * total))


def remove_outliers(histogram: Histogram) -> Histogram:
    """Remove the values that are both rare and extreme.

    The core is the value range without the `get_max_outlier_count` most extreme pixels at each end. An
    outlier is farther from the core than the core is wide, so the tails of a cluster are kept, and so is a
    saturated foreground with more pixels than that. Nothing is removed if the core has a single value.
    """
    if len(histogram) < 3:
        return histogram
    max_count = get_max_outlier_count(histogram.total)
    low = histogram.centres[np.searchsorted(np.cumsum(histogram.counts), max_count, "right")]
    high = histogram.centres[-1 - np.searchsorted(np.cumsum(histogram.counts[::-1]), max_count, "right")]
    if low == high:
        return histogram
    return histogram[(histogram.centres >= low - (high - low)) & (histogram.centres <= high + (high - low))]
