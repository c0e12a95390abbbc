"""Selection of intensity classes from the clusters of a histogram.

A large image has more clusters than classes, because every shade of its background is statistically
significant. An image of spots or fibres has fewer: their intensities form a tail, not a mode.
"""

import numpy as np

from histomode._core.arrays import Array
from histomode._methods.thresholds.clipping import trim_constant_ends
from histomode._methods.thresholds.clusters import find_valleys
from histomode._methods.thresholds.find import find_thresholds
from histomode._methods.thresholds.histogram import Histogram
from histomode._methods.thresholds.outliers import get_max_outlier_count, remove_outliers
from histomode._methods.thresholds.quantization import compute_class_moments
from histomode._methods.thresholds.texture import Texture, is_solid
from histomode._methods.thresholds.uniform_bins import DEFAULT_BIN_COUNT, estimate_grey_level

MIN_SEPARATION = 2.4  # Distance between means over the sum of deviations; 1.7 for a uniform density.
MIN_RELATIVE_GAIN = 0.25  # Fraction of the total within-class squared error.
_TAIL_DEVIATIONS = 6.0  # From the median; smooth noise and uneven illumination stay below it.
_IQR_DEVIATIONS = 1.349  # Interquartile range of a normal distribution.


def find_class_boundaries(histogram: Histogram, texture: Texture, *, with_tail: bool = True) -> Array:
    """Return the thresholds between the classes of an image.

    A threshold that only separates constant padding does not count as splitting the rest of the image.
    `with_tail` allows a class for a tail without a mode.
    """
    inliers, unpadded = remove_outliers(histogram), trim_constant_ends(histogram)
    thresholds = _remove_weak_thresholds(inliers, unpadded, find_valleys(histogram, texture))
    in_range = _is_in_range(unpadded, thresholds)
    if not with_tail or (in_range & np.isinf(_compute_weak_gains(inliers, thresholds))).any():
        return thresholds
    candidates = np.sort(np.r_[thresholds, _find_tail_threshold(unpadded, texture)])
    extended = _remove_weak_thresholds(inliers, unpadded, candidates)
    is_weak = np.isfinite(_compute_weak_gains(inliers, extended)).any()
    return thresholds if in_range.any() and is_weak else extended


def refine_thresholds(histogram: Histogram, thresholds: Array) -> Array:
    """Move each threshold to the optimum between its two classes, if the density is lower there.

    Neither candidate is always right: the valley beside a sharp peak lies on the peak's flank, while the
    least-squares optimum may bisect a large cluster or isolate outliers.
    """
    refined, max_outlier_count = thresholds.copy(), get_max_outlier_count(histogram.total)
    bounds = np.r_[0, np.searchsorted(histogram.centres, thresholds, "right"), len(histogram)]
    for index, threshold in enumerate(thresholds):
        pair = histogram[bounds[index] : bounds[index + 2]]
        optimum = find_thresholds(pair, 2)
        if optimum.classes < 2 or optimum.weights.min() * pair.total <= max_outlier_count:
            continue
        radius = max(np.sqrt(optimum.mse) / 8, estimate_grey_level(pair))
        candidates = optimum.thresholds[0], threshold
        nearby_counts = [pair.counts[np.abs(pair.centres - value) <= radius].sum() for value in candidates]
        if nearby_counts[0] < nearby_counts[1]:
            refined[index] = optimum.thresholds[0]
    return np.sort(refined)


def _is_in_range(histogram: Histogram, thresholds: Array) -> Array:
    return (thresholds >= histogram.centres[0]) & (thresholds < histogram.centres[-1])


def _compute_weak_gains(histogram: Histogram, thresholds: Array) -> Array:
    """Return each threshold's reduction of the squared error; inf unless it is a weak threshold."""
    splits = np.searchsorted(histogram.centres, thresholds, "right")
    is_effective = _is_in_range(histogram, thresholds) & (np.diff(splits, prepend=0) > 0)
    counts, means, errors = compute_class_moments(histogram, splits[is_effective])
    distances = np.diff(means + histogram.offsets[np.r_[0, splits[is_effective]]])
    deviations = np.maximum(np.sqrt(errors / counts), histogram.offsets[-1] / DEFAULT_BIN_COUNT)
    gains = distances**2 / (1 / counts[:-1] + 1 / counts[1:])
    overlaps = distances < MIN_SEPARATION * (deviations[:-1] + deviations[1:])
    weak_gains = np.full(thresholds.size, np.inf)
    weak_gains[is_effective] = np.where(overlaps & (gains < MIN_RELATIVE_GAIN * errors.sum()), gains, np.inf)
    return weak_gains


def _remove_weak_thresholds(inliers: Histogram, unpadded: Histogram, thresholds: Array) -> Array:
    """Merge classes in order of ascending gain, but keep at least one threshold inside `unpadded`."""
    while thresholds.size > 1:
        gains, in_range = _compute_weak_gains(inliers, thresholds), _is_in_range(unpadded, thresholds)
        gains[in_range & (in_range.sum() == 1)] = np.inf
        if np.isinf(gains).all():
            break
        thresholds = np.delete(thresholds, gains.argmin())
    return thresholds


def _find_tail_threshold(histogram: Histogram, texture: Texture) -> list[float]:
    """Return the start of a cluster's far tail if its pixels form solid objects, unlike skewed noise."""
    lower, median, upper = histogram.quantile([0.25, 0.5, 0.75]).astype(float)
    if texture.dimensions < 2 or lower == upper:
        return []
    radius = _TAIL_DEVIATIONS * (upper - lower) / _IQR_DEVIATIONS
    distances = histogram.centres - median
    tail_offset = max((radius, -radius), key=lambda offset: histogram.counts[distances / offset > 1].sum())
    heights = (texture.values - median) / tail_offset
    in_tail = (heights > 1) & (texture.values >= histogram.lows[0]) & (texture.values <= histogram.levels[-1])
    # Each octave of height is tested separately, so that hot pixels do not mask the objects.
    octaves = np.log2(heights[in_tail]).astype(np.intp)
    counts = np.bincount(octaves)
    sums = np.bincount(octaves, texture.roughness[in_tail] / (texture.values[in_tail] - median) ** 2)
    return [median + tail_offset] if is_solid(counts, sums / np.maximum(counts, 1), 1.0).any() else []
