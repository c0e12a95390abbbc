"""The named two-class methods, each from its published definition.

Methods that use only means and variances work on the exact levels. Those that depend on the histogram's shape
work on uniform bins. The references are in docs/methods/thresholds.md.
"""

import math
from collections.abc import Callable

import numpy as np

from histomode._core.arrays import Array
from histomode._methods.thresholds import uniform_bins
from histomode._methods.thresholds.histogram import MAX_LEVELS, Histogram
from histomode._methods.thresholds.iterative import ThresholdSearch, find_normal_crossings, iterate_thresholds
from histomode._methods.thresholds.optimal import find_optimal_splits
from histomode._methods.thresholds.uniform_bins import DEFAULT_BIN_COUNT, estimate_grey_level, rebin_uniformly

_MAX_ITERATIONS = 10_000


def _make_result(threshold: float, iterations: int = 0, converged: bool = True) -> ThresholdSearch:
    return ThresholdSearch(np.array([threshold], float), iterations, converged)


def _sum_both_sides(terms: Array) -> tuple[Array, Array]:
    """Return the sums below and above each possible split of `terms`."""
    return np.cumsum(terms)[:-1], np.cumsum(terms[::-1])[-2::-1]


def _compute_side_means(positions: Array, counts: Array) -> tuple[Array, Array]:
    lower, upper = np.divide(_sum_both_sides(counts * positions), _sum_both_sides(counts))
    return lower, upper


def _threshold_otsu(histogram: Histogram) -> ThresholdSearch:
    return ThresholdSearch(histogram.offsets[find_optimal_splits(histogram, 2) - 1])


def _threshold_mean(histogram: Histogram) -> ThresholdSearch:
    return _make_result(np.average(histogram.offsets, weights=histogram.counts))


def _threshold_percentile(histogram: Histogram) -> ThresholdSearch:
    """Select the threshold that most nearly halves the pixels."""
    return _make_result(histogram.offsets[np.abs(np.subtract(*_sum_both_sides(histogram.counts))).argmin()])


def _threshold_isodata(histogram: Histogram) -> ThresholdSearch:
    """Select the lowest threshold that is the midpoint of the two class means."""
    halfway = np.mean(_compute_side_means(histogram.offsets, histogram.counts), axis=0)
    return _make_result(halfway[(halfway < histogram.offsets[1:]).argmax()])


def _threshold_li(histogram: Histogram) -> ThresholdSearch:
    """Minimize cross-entropy by moving the threshold to the logarithmic mean of the two class means."""
    lower, upper = _compute_side_means(histogram.offsets, histogram.counts)
    tolerance = estimate_grey_level(histogram) / 2
    threshold = _threshold_mean(histogram).offsets[0]
    for iteration in range(1, _MAX_ITERATIONS):
        last = min(np.searchsorted(histogram.offsets, threshold, "right"), lower.size) - 1
        if not 0 < lower[last] < upper[last] * (1 - 1e-9):
            return _make_result(threshold, iteration)
        previous = threshold
        threshold = (upper[last] - lower[last]) / (math.log(upper[last]) - math.log(lower[last]))
        if abs(threshold - previous) <= tolerance:
            return _make_result(threshold, iteration)
    return _make_result(threshold, _MAX_ITERATIONS, converged=False)


def _threshold_moments(histogram: Histogram) -> ThresholdSearch:
    """Match the class fractions of the two-valued image with the same first three moments."""
    probabilities = histogram.counts / histogram.total
    centred = (histogram.offsets - _threshold_mean(histogram).offsets) / histogram.offsets[-1]
    skewness = (probabilities * centred**3).sum() / (probabilities * centred**2).sum() ** 1.5
    lower_fraction = (1 + skewness / math.hypot(2, skewness)) / 2
    return _make_result(histogram.offsets[np.searchsorted(np.cumsum(probabilities)[:-1], lower_fraction)])


def _threshold_min_error(histogram: Histogram) -> ThresholdSearch:
    """Starting at the mean, move the threshold to where the two fitted normal densities cross."""
    min_variance = estimate_grey_level(histogram) ** 2 / 12
    return iterate_thresholds(
        histogram,
        _threshold_mean(histogram).offsets,
        lambda counts, means, variances: find_normal_crossings(counts, means, np.maximum(variances, min_variance)),
    )


def _find_max_entropy_bin(probabilities: Array, order: float) -> int:
    """Maximize the sum of the two classes' Rényi entropies of `order`."""
    sides = np.array(_sum_both_sides(probabilities))
    if order == 1:
        terms = probabilities * np.log(np.where(probabilities > 0, probabilities, 1))
        entropies = np.log(sides) - _sum_both_sides(terms) / sides
    else:
        entropies = np.log(_sum_both_sides(probabilities**order) / sides**order) / (1 - order)
    return int(entropies.sum(axis=0).argmax())


def _find_renyi_bin(probabilities: Array) -> int:
    """Take a weighted mean of the maximum-entropy bins for the orders 1/2, 1 and 2."""
    indices = np.sort([_find_max_entropy_bin(probabilities, order) for order in (0.5, 1, 2)])
    # 5 of 256 levels.
    low_pair, high_pair = np.diff(indices) <= 5 * max(probabilities.size / DEFAULT_BIN_COUNT, 1)
    coefficients = np.array((1, 2, 1) if low_pair == high_pair else (0, 1, 3) if low_pair else (3, 1, 0))
    below, _, up_to = np.cumsum(probabilities)[indices]
    weights = np.array([below, 0, 1 - up_to]) + (up_to - below) * coefficients / 4
    return int(indices @ weights + 1e-9)


def _find_triangle_bin(probabilities: Array) -> int:
    """Find the bin farthest below the line from the peak to the end of the longer tail."""
    peak, last = int(probabilities.argmax()), probabilities.size - 1
    tail = probabilities[:peak] if peak >= last - peak else probabilities[:peak:-1]
    farthest = int((probabilities[peak] * np.arange(tail.size) - tail.size * tail).argmax())
    return farthest if peak >= last - peak else last - farthest


def _find_huang_bin(probabilities: Array) -> int:
    """Minimize fuzzy entropy, with a membership that decreases with distance from the class mean."""
    bins = np.arange(probabilities.size)
    lower, upper = _compute_side_means(bins, probabilities)
    means = np.where(bins <= bins[:-1, None], lower[:, None], upper[:, None])
    membership = np.minimum(1 / (1 + np.abs(bins - means) / bins[-1]), 1 - 1e-15)
    fuzziness = -membership * np.log(membership) - (1 - membership) * np.log1p(-membership)
    return int((fuzziness * probabilities).sum(axis=1).argmin())


def _find_shanbhag_bin(probabilities: Array) -> int:
    """Minimize the difference between the two classes' fuzzy information."""

    def compute_information(side: Array) -> Array:
        cumulative = np.cumsum(side)
        relative_mass = np.tril((cumulative - side) / cumulative[:-1, None])
        return -(side * np.log1p(-relative_mass / 2)).sum(axis=1) / cumulative[:-1]

    lower, upper = compute_information(probabilities), compute_information(probabilities[::-1])[::-1]
    return int(np.abs(lower - upper).argmin())


def _get_bin_threshold(histogram: Histogram, binned: uniform_bins.UniformBins, index: int) -> float:
    """Return a value just above the bin's last level, so that rounding cannot move it to the upper class."""
    return binned.edges[index + 1] - 0.49 * uniform_bins.find_lattice_spacing(histogram)


def _threshold_bimodal(histogram: Histogram, at_valley: bool) -> ThresholdSearch:
    """Smooth until two peaks remain, and use their valley or midpoint. With one peak, use the mean."""
    binned = rebin_uniformly(histogram, DEFAULT_BIN_COUNT)
    counts = binned.counts
    for iteration in range(_MAX_ITERATIONS):
        slopes = np.diff(counts, prepend=0, append=0)
        sloped_bins = np.flatnonzero(slopes)
        peaks = sloped_bins[:-1][(slopes[sloped_bins[:-1]] > 0) & (slopes[sloped_bins[1:]] < 0)]
        if peaks.size == 2:
            valley = peaks[0] + counts[peaks[0] : peaks[1]].argmin()
            index = int(valley if at_valley else peaks.sum() // 2)
            return _make_result(_get_bin_threshold(histogram, binned, index), iteration)
        if peaks.size < 2:
            break
        counts = np.convolve(counts, np.ones(3) / 3, "same")
    return _make_result(_threshold_mean(histogram).offsets[0], iteration, converged=False)


def _make_binned_method(
    select_bin: Callable[[Array], int], max_bin_count: int = MAX_LEVELS
) -> Callable[[Histogram], ThresholdSearch]:
    """Wrap `select_bin`, which maps the probabilities of uniform bins to the last bin of the lower class."""

    def method(histogram: Histogram) -> ThresholdSearch:
        binned = rebin_uniformly(histogram, max_bin_count)
        index = select_bin(binned.counts / binned.counts.sum())
        return _make_result(_get_bin_threshold(histogram, binned, index))

    return method


TWO_CLASS_FUNCTIONS: dict[str, Callable[[Histogram], ThresholdSearch]] = {
    "otsu": _threshold_otsu,
    "li": _threshold_li,
    "yen": _make_binned_method(lambda probabilities: _find_max_entropy_bin(probabilities, 2)),
    "triangle": _make_binned_method(_find_triangle_bin),
    "isodata": _threshold_isodata,
    "mean": _threshold_mean,
    "minimum": lambda histogram: _threshold_bimodal(histogram, at_valley=True),
    "intermodes": lambda histogram: _threshold_bimodal(histogram, at_valley=False),
    # Quadratic in the bin count, like Shanbhag.
    "huang": _make_binned_method(_find_huang_bin, DEFAULT_BIN_COUNT),
    "max_entropy": _make_binned_method(lambda probabilities: _find_max_entropy_bin(probabilities, 1)),
    "renyi": _make_binned_method(_find_renyi_bin),
    "min_error": _threshold_min_error,
    "moments": _threshold_moments,
    "percentile": _threshold_percentile,
    "shanbhag": _make_binned_method(_find_shanbhag_bin, DEFAULT_BIN_COUNT),
}
