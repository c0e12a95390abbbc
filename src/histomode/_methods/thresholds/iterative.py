"""Shared code of the iterative methods, and the baselines of Wang, Adalı and Lo (1997): SOM and CM."""

import bisect
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from histomode._core.arrays import Array
from histomode._methods.thresholds.blocks import make_golden_ratio_sequence
from histomode._methods.thresholds.histogram import Histogram
from histomode._methods.thresholds.quantization import compute_class_moments
from histomode._methods.thresholds.uniform_bins import estimate_grey_level

_MAX_ITERATIONS = 2000
_SOM_DRAWS_PER_CLASS = 2000  # Enough for a mean to cross the histogram and then converge.
_SOM_RATES = (0.1, 0.001)  # The learning rate decays geometrically between these.


class ThresholdSearch(NamedTuple):
    """The result of a method: thresholds as offsets from the minimum value."""

    offsets: Array
    iterations: int = 0
    converged: bool = True


def find_splits(histogram: Histogram, thresholds: Array) -> Array:
    """Return the first level index of each class after the first, for thresholds given as offsets.

    For each class that would be empty, the class with the largest squared error is split at its mean.
    """
    splits = np.unique(np.searchsorted(histogram.offsets, thresholds, "right").clip(1, len(histogram) - 1))
    while splits.size < len(thresholds):
        _, means, errors = compute_class_moments(histogram, splits)
        bounds = np.r_[0, splits, len(histogram)]
        worst = np.where(np.diff(bounds) > 1, errors, -1).argmax()
        split = np.searchsorted(histogram.offsets, histogram.offsets[bounds[worst]] + means[worst], "right")
        splits = np.insert(splits, worst, np.clip(split, bounds[worst] + 1, bounds[worst + 1] - 1))
    return splits


def compute_class_statistics(histogram: Histogram, thresholds: Array) -> tuple[Array, Array, Array]:
    """Return the count, the mean (as an offset) and the variance of each class."""
    splits = find_splits(histogram, thresholds)
    counts, means, errors = compute_class_moments(histogram, splits)
    low_offsets = histogram.offsets - (histogram.centres - histogram.lows)
    return counts, low_offsets[np.r_[0, splits]] + means, errors / counts


def iterate_thresholds(
    histogram: Histogram, thresholds: Array, update: Callable[[Array, Array, Array], Array]
) -> ThresholdSearch:
    """Apply ``update(counts, means, variances)`` to the thresholds until a partition repeats."""
    visited = [find_splits(histogram, thresholds).tobytes()]
    while len(visited) <= _MAX_ITERATIONS:
        thresholds = update(*compute_class_statistics(histogram, thresholds))
        state = find_splits(histogram, thresholds).tobytes()
        if state in visited:
            return ThresholdSearch(thresholds, len(visited), state == visited[-1])
        visited.append(state)
    return ThresholdSearch(thresholds, _MAX_ITERATIONS, converged=False)


def compute_midpoints(means: Array) -> Array:
    """Return the midpoints of adjacent means (equation 4)."""
    return (means[:-1] + means[1:]) / 2


def find_normal_crossings(weights: Array, means: Array, variances: Array) -> Array:
    """Return where adjacent weighted normal densities cross; if they do not, the midpoint of the means."""
    distance = np.diff(means)
    with np.errstate(all="ignore"):
        lower, upper = variances[:-1] / distance**2, variances[1:] / distance**2
        # With u from 0 at one mean to 1 at the next, solve u²/lower − (u − 1)²/upper = log_ratio.
        log_ratio = 2 * np.log(weights[:-1] / weights[1:]) + np.log(upper / lower)
        constant = 1 + upper * log_ratio
        fraction = constant / (1 + np.sqrt(1 + (upper / lower - 1) * constant))
    return means[:-1] + distance * np.where(np.isfinite(fraction), fraction, 0.5)


def _split_by_quantiles(histogram: Histogram, classes: int) -> Array:
    cumulative = np.cumsum(histogram.counts)
    return histogram.offsets[np.searchsorted(cumulative, cumulative[-1] * np.arange(1, classes) / classes)]


def threshold_som(histogram: Histogram, classes: int) -> ThresholdSearch:
    """Competitive learning: each value drawn from the histogram moves the nearest mean toward it."""
    means = compute_class_statistics(histogram, _split_by_quantiles(histogram, classes))[1].tolist()
    draw_count = _SOM_DRAWS_PER_CLASS * classes
    cumulative = np.cumsum(histogram.counts)
    ranks = make_golden_ratio_sequence(draw_count) * cumulative[-1]
    values = histogram.offsets[np.searchsorted(cumulative, ranks)]
    for value, rate in zip(values.tolist(), np.geomspace(*_SOM_RATES, draw_count).tolist(), strict=True):
        above = bisect.bisect(means, value, 1, classes - 1)
        winner = above - (value - means[above - 1] <= means[above] - value)
        means[winner] += rate * (value - means[winner])
    return ThresholdSearch(compute_midpoints(np.array(means)), draw_count)


def threshold_cm(histogram: Histogram, classes: int) -> ThresholdSearch:
    """Classification-maximization: assign each level to the class of maximum likelihood, without priors."""
    min_variance = estimate_grey_level(histogram) ** 2 / 12

    def update(counts: Array, means: Array, variances: Array) -> Array:
        crossings = find_normal_crossings(np.ones(classes), means, np.maximum(variances, min_variance))
        return crossings.clip(means[:-1], means[1:])

    return iterate_thresholds(histogram, _split_by_quantiles(histogram, classes), update)
