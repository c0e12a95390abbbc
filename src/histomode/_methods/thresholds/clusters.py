"""Detection of clusters from the curvature of the log histogram.

The log density is concave within a cluster, even a skewed one, and convex between two clusters. Three
adjacent windows of equal width with A, B and C pixels are *concave* if B² > AC and *convex* if B² < AC. The
clusters are the longest alternating sequence of concave and convex triples, over all window widths. Unlike
peak detection, this finds a cluster on the shoulder of a larger one. Unlike AIC or MDL, it does not split a
cluster that is merely not normal.
"""

from typing import NamedTuple

import numpy as np

from histomode._core.arrays import Array
from histomode._methods.thresholds.clipping import classify_ends, trim_constant_ends
from histomode._methods.thresholds.histogram import Histogram
from histomode._methods.thresholds.iterative import compute_midpoints
from histomode._methods.thresholds.outliers import get_max_outlier_count, remove_outliers
from histomode._methods.thresholds.texture import Texture, is_solid
from histomode._methods.thresholds.uniform_bins import find_lattice_spacing

# Log convexity, in nats, between two equally wide normal clusters 2.5 deviations apart, whatever their sizes.
# That is about the distance at which two clusters become visible.
_MIN_CURVATURE = 0.05
_STANDARD_ERRORS = 2.3  # Confidence margin per count; nearly 4 standard errors for the triple.
_RANDOM_FIELD_CURVATURE = 4.0  # A smooth field of n features has chance convexity of this / √n nats.
_FINE_SCALE_CURVATURE = 0.3  # Extra nats required of windows much narrower than 1/4 deviation.
_DECORRELATION_RATIO = 2.0  # Correlation length: window width / RMS neighbour difference / this.
_MIN_SHOULDER_FRACTION = 0.05  # Among other clusters, a smaller one must be a local maximum.

_MAX_ALIASING_LEVELS = 1.25  # Rescaling can add a level to a window or remove one.
_MIN_COMMON_LEVEL_PIXELS = 16  # Between two levels with more pixels, no level is empty by chance.
_MIN_WINDOW_LEVELS = 3
_WIDTH_RATIO = 1.25
_CENTRE_COUNT = 192  # Window centres, evenly spaced in each of value, rank and cumulative count.

_MAX_DISCRETE_LEVELS, _MAX_PIECEWISE_CONSTANT_LEVELS = 8, 32
_MAX_TAIL_FRACTION = 0.05  # Fraction of the peak count; rounded noise ends in rarer levels.


class _Windows(NamedTuple):
    """Triples of adjacent windows, one column per triple."""

    edges: Array  # Shape (4, n).
    cumulative: Array  # Shape (4, n): the pixel count below each edge.
    sample_counts: Array  # Shape (3, n): the texture samples in each window.
    roughness: Array  # Shape (3, n): their mean squared neighbour difference; inf without samples.

    @property
    def centre(self) -> Array:
        return (self.edges[1] + self.edges[2]) / 2

    @property
    def width(self) -> Array:
        return self.edges[2] - self.edges[1]


def find_valleys(histogram: Histogram, texture: Texture) -> Array:
    """Return the values that separate the clusters of `histogram`. Scattered outliers form no cluster."""
    inliers = remove_outliers(histogram)
    if len(inliers) < 2 or _has_discrete_levels(inliers, texture):
        return compute_midpoints(histogram.centres[_find_class_levels(histogram, inliers, texture)])
    spacing = max(float(np.median(inliers.gaps)), 1e-9 * inliers.offsets[-1], 1e-100)
    windows = _build_windows(histogram, texture, spacing)
    counts, width = np.diff(windows.cumulative, axis=0).clip(min=0), windows.width

    # In a smooth image, many pixels make one independent observation. 1-D input has no spatial order.
    dimensions = texture.dimensions if texture.dimensions > 1 else 0
    correlation_size = np.maximum(width / np.sqrt(windows.roughness) / _DECORRELATION_RATIO, 1) ** dimensions
    aliasing = _estimate_aliasing_width(inliers, spacing) / width
    lower, upper = _compute_log_count_bounds(counts, correlation_size[1])
    is_concave = lower[1] - (upper[0] + upper[2]) / 2 > _MIN_CURVATURE + aliasing
    lower, upper = _compute_log_count_bounds(counts, correlation_size)
    unpadded = trim_constant_ends(inliers)  # Padding must not inflate the deviation.
    deviation = np.sqrt(np.cov(unpadded.offsets, aweights=unpadded.counts, bias=True))
    fine_scale = _FINE_SCALE_CURVATURE * np.maximum(1 - 4 * width / max(deviation, spacing), 0)
    feature_count = texture.count_features(unpadded.total, unpadded.lows[0], unpadded.levels[-1])
    random_field = _RANDOM_FIELD_CURVATURE / np.sqrt(feature_count)
    convexity = (lower[0] + lower[2]) / 2 - upper[1] - _MIN_CURVATURE - aliasing - random_field - fine_scale

    is_frequent = counts[1] > get_max_outlier_count(histogram.total)
    height = windows.centre - float(inliers.quantile(0.5))
    solid = is_solid(windows.sample_counts[1], windows.roughness[1], height)
    is_peak = lower[1] > np.maximum(upper[0], upper[2])
    prominent = (counts[1] > _MIN_SHOULDER_FRACTION * histogram.total) | (is_peak & (is_frequent | solid))
    valleys = _search_both_directions(windows, is_concave & prominent, convexity)
    is_concave &= is_frequent | solid
    return valleys if valleys.size else _search_both_directions(windows, is_concave, convexity)[:1]


def _find_alternating_valleys(edges: Array, cumulative: Array, is_concave: Array, convexity: Array) -> Array:
    """Return the most convex window between successive concave ones, selected by earliest end."""
    centre = (edges[1] + edges[2]) / 2
    valleys: list[float] = []
    concave_mask, convex_mask, count_at_valley = is_concave, np.zeros_like(is_concave), -np.inf
    while concave_mask.any():
        first_concave = np.where(concave_mask, edges[3], np.inf).argmin()
        if convex_mask.any():
            valley = np.where(convex_mask & (centre <= edges[0, first_concave]), convexity, -np.inf).argmax()
            valleys.append(centre[valley])
            count_at_valley = (cumulative[1, valley] + cumulative[2, valley]) / 2
        # Discount the convexity that comes from pixels below the previous valley.
        unclaimed = cumulative[1] - np.maximum(cumulative[0], count_at_valley)
        fraction = unclaimed / np.maximum(cumulative[1] - cumulative[0], 1e-9)
        convex_mask = (convexity + np.log(fraction.clip(1e-30)) / 2 > 0) & (centre >= edges[3, first_concave])
        concave_mask = is_concave & (edges[0] >= centre.min(where=convex_mask, initial=np.inf))
    return np.array(valleys)


def _search_both_directions(windows: _Windows, is_concave: Array, convexity: Array) -> Array:
    """Search upward and downward, and return the result with fewer valleys."""
    is_significant = is_concave | (convexity > 0)
    edges, cumulative = windows.edges[:, is_significant], windows.cumulative[:, is_significant]
    is_concave, convexity = is_concave[is_significant], convexity[is_significant]
    upward = _find_alternating_valleys(edges, cumulative, is_concave, convexity)
    downward = _find_alternating_valleys(-edges[::-1], -cumulative[::-1], is_concave, convexity)
    return min(upward, -downward[::-1], key=len)


def _estimate_aliasing_width(histogram: Histogram, spacing: float) -> float:
    """Estimate the effective shift of a window edge that the comb pattern of a rescaled image causes."""
    lattice_spacing, counts = find_lattice_spacing(histogram), histogram.counts
    if not lattice_spacing or counts.size < 5:
        return _MAX_ALIASING_LEVELS * spacing
    local_median = np.median([counts[:-2], counts[1:-1], counts[2:]], axis=0)
    larger = np.maximum(local_median, counts[1:-1]) + 1
    spike_heights = (np.abs(counts[1:-1] - local_median) - 4 * np.sqrt(larger)) / larger
    # Two spikes may be real peaks.
    merged_levels = np.clip(2.5 * np.sort(spike_heights)[-3], 0, _MAX_ALIASING_LEVELS)
    common = np.minimum(counts[:-1], counts[1:]) > _MIN_COMMON_LEVEL_PIXELS
    is_stretched = np.ptp(histogram.gaps[common]) > lattice_spacing / 2 if common.any() else False
    return float(max(merged_levels * spacing, is_stretched * _MAX_ALIASING_LEVELS * lattice_spacing))


def _build_windows(histogram: Histogram, texture: Texture, spacing: float) -> _Windows:
    values, fractions = histogram.centres, np.linspace(0, 1, _CENTRE_COUNT)
    knots, cumulative = _compute_cumulative_counts(histogram, spacing)
    by_rank = values[(fractions * (values.size - 1)).astype(np.intp)]
    by_count = np.interp(fractions * histogram.total, cumulative, knots)
    centres = np.unique(np.r_[np.linspace(values[0], values[-1], _CENTRE_COUNT), by_rank, by_count])
    min_width = _MIN_WINDOW_LEVELS * spacing
    width_count = np.log(max(histogram.offsets[-1] / min_width, _WIDTH_RATIO)) / np.log(_WIDTH_RATIO)
    width, centre = np.meshgrid(min_width * _WIDTH_RATIO ** np.arange(width_count), centres, indexing="ij")
    edges = centre.ravel() + np.c_[[-1.5, -0.5, 0.5, 1.5]] * width.ravel()
    edges = edges[:, edges[2] > edges[1]]  # Next to a huge value, a narrow window rounds to zero width.

    order = np.argsort(texture.values)
    ranks = np.searchsorted(texture.values[order], edges)
    sums = np.diff(np.r_[0, np.cumsum(texture.roughness[order])][ranks], axis=0)
    counts = np.diff(ranks, axis=0)
    roughness = np.where(counts, np.maximum(sums / np.maximum(counts, 1), 1e-12 * spacing**2), np.inf)
    return _Windows(edges, np.interp(edges, knots, cumulative), counts, roughness)


def _compute_cumulative_counts(histogram: Histogram, spacing: float) -> tuple[Array, Array]:
    """Return the knots of the piecewise linear cumulative count, with clipped tails extrapolated."""
    counts, values = histogram.counts.astype(np.float64), histogram.centres
    half_gaps = np.minimum(np.diff(values, prepend=-np.inf, append=np.inf), spacing) / 2
    knots = np.c_[values - half_gaps[:-1], values + half_gaps[1:]].ravel()
    cumulative = np.repeat(np.r_[0, np.cumsum(counts)], 2)[1:-1]
    low_end, high_end = classify_ends(histogram)
    decays = np.linspace(0, 12, 49)[1:]
    radius = max(histogram.offsets[-1] / 32, 2 * spacing)
    if high_end == "clipped tail":
        density = (cumulative[-2] - np.interp(knots[-2] - radius, knots, cumulative)) / radius
        knots = np.r_[knots[:-1], knots[-2] + decays * counts[-1] / density]
        cumulative = np.r_[cumulative[:-1], cumulative[-1] - counts[-1] * np.exp(-decays)]
    if low_end == "clipped tail":
        density = (np.interp(knots[1] + radius, knots, cumulative) - cumulative[1]) / radius
        knots = np.r_[knots[1] - decays[::-1] * counts[0] / density, knots[1:]]
        cumulative = np.r_[counts[0] * np.exp(-decays[::-1]), cumulative[1:]]
    return knots, cumulative


def _compute_log_count_bounds(counts: Array, correlation_size: Array) -> tuple[Array, Array]:
    """Return the logarithms of the lower and upper confidence bounds of each count."""
    margin = _STANDARD_ERRORS / 2 * np.sqrt(correlation_size)
    lower, upper = np.maximum(np.sqrt(counts) - margin, 1e-9), np.sqrt(counts + correlation_size) + margin
    return 2 * np.log(lower), 2 * np.log(upper)


def _find_class_levels(histogram: Histogram, inliers: Histogram, texture: Texture) -> Array:
    """Return a mask of the levels that are frequent or solid enough to be classes."""
    edges = np.r_[-np.inf, compute_midpoints(histogram.centres)]
    indices = np.searchsorted(edges, texture.values, "right") - 1
    counts, sums = (np.bincount(indices, weights, len(histogram)) for weights in (None, texture.roughness))
    heights = histogram.centres - float(inliers.quantile(0.5))
    solid = is_solid(counts, sums / np.maximum(counts, 1), heights)
    is_class = solid | (histogram.counts > get_max_outlier_count(histogram.total))
    return is_class if is_class.sum() > 1 else np.isin(histogram.levels, inliers.levels)


def _has_discrete_levels(histogram: Histogram, texture: Texture) -> bool:
    """Return whether the image has a few constant values, as a mask does, and is not rounded noise."""
    is_piecewise_constant = bool(texture.values.size and np.mean(texture.roughness == 0) > 0.5)
    max_levels = _MAX_PIECEWISE_CONSTANT_LEVELS if is_piecewise_constant else _MAX_DISCRETE_LEVELS
    if len(histogram) > min(max_levels, max(histogram.total / 2, 2)):
        return False
    gaps = histogram.gaps
    for run in np.split(histogram.counts, np.flatnonzero(gaps > 1.5 * gaps.min()) + 1):
        rare_counts = gaps.min() == 1 and run.min() < get_max_outlier_count(histogram.total)
        if run.size < (3 if rare_counts else 5):
            continue
        ends = run[:2], run[:-3:-1]
        has_tail = any(end < min(_MAX_TAIL_FRACTION * run.max(), inner / 2) for end, inner in ends)
        one_peak = (np.diff(np.sign(np.diff(run[run > run.max() / 1000]))) <= 0).all()
        if has_tail and (one_peak or not is_piecewise_constant):
            return False
    return True
