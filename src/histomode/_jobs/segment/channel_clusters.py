"""Detection of clusters in several channels, by applying the 1-D rule to projections recursively."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from histomode._core.arrays import Array
from histomode._core.threads import map_threads
from histomode._jobs.segment.model import separate_clusters
from histomode._jobs.segment.options import SegmentOptions
from histomode._methods.thresholds.class_count import MIN_RELATIVE_GAIN, MIN_SEPARATION, refine_thresholds
from histomode._methods.thresholds.histogram import Histogram
from histomode._methods.thresholds.texture import Patch
from histomode._methods.thresholds.uniform_bins import find_lattice_spacing
from histomode._methods.vector_quantization.lloyd import find_principal_axes

_MAX_SAMPLE_PIXELS = 1 << 17
_MAX_CLUSTER_COUNT = 32  # Bounds the time on images with a great many modes.
_VALLEY_RADIUS = 0.05  # Density is measured within this many standard deviations of a threshold.
_MIN_CORRELATION = 0.1  # Below this, the principal axes add nothing to the channels.
_FRAGMENT_MARGIN = 1.2  # Cutting off a fragment makes the rest of its cluster this much narrower.
_MAX_FRAGMENT_FRACTION = 0.1  # A larger part may be a shoulder, such as nuclei beside background.
_EXPLAINED_FRACTION = 0.25  # A split that removes this much of a channel's variance accounts for its tail.


class _Sample:
    """Subsampled patches, concatenated into one column of `values` per pixel."""

    def __init__(self, patches: Sequence[Patch], scales: Array, bounds: Array) -> None:
        arrays = [
            np.where(np.isfinite(pixels).all(axis=0) & (True if mask is None else mask), pixels, np.nan)
            for pixels, mask in map(_subsample, patches, itertools.repeat(_MAX_SAMPLE_PIXELS / len(patches)))
        ]
        self.shapes = [array.shape[1:] for array in arrays]
        self.values = np.hstack([array.reshape(len(array), -1) for array in arrays]) * scales[:, None]
        self.is_valid = ((self.values >= bounds[0, :, None]) & (self.values <= bounds[1, :, None])).all(axis=0)
        marginals = [Histogram.of(channel, self.is_valid) for channel in self.values]
        # In an oblique projection, clipped pixels form false modes and the integer lattice a comb pattern.
        lows, highs = np.transpose([(m.levels.min(initial=np.inf), m.levels.max(initial=-np.inf)) for m in marginals])
        is_constant = (lows == highs)[:, None]
        self.is_unclipped = ((self.values > lows[:, None]) & (self.values < highs[:, None]) | is_constant).all(axis=0)
        dither = np.random.default_rng(0).uniform(-0.5, 0.5, self.values.shape)
        self.dithered = self.values + dither * np.c_[[find_lattice_spacing(marginal) for marginal in marginals]]

    def find_thresholds(self, projection: Array, mask: Array, options: SegmentOptions, with_tail: bool) -> Array:
        ends = np.cumsum([np.prod(shape) for shape in self.shapes])[:-1].tolist()
        pieces = zip(np.split(projection, ends), np.split(mask, ends), self.shapes, strict=True)
        patches: list[Patch] = [(values.reshape(shape), valid.reshape(shape)) for values, valid, shape in pieces]
        histogram = Histogram.of(projection, mask, max_levels=4096)
        return refine_thresholds(histogram, separate_clusters(histogram, patches, options, with_tail=with_tail))


def find_cluster_means(patches: Sequence[Patch], scales: Array, bounds: Array, options: SegmentOptions) -> Array:
    """Return the mean of each cluster of `patches`, in coordinates scaled by `scales`.

    Pixels are ignored if they are outside `bounds`, the rows of minimum and maximum coordinates.
    """
    sample = _Sample(patches, scales, bounds)
    pending = [(sample.is_valid, np.ones(len(scales), bool), -1)] if sample.is_valid.any() else []
    clusters: list[Array] = []
    while pending:
        mask, may_have_tail, last_direction = pending.pop(0)
        is_full = len(clusters) + len(pending) >= _MAX_CLUSTER_COUNT
        splits = [] if is_full else list(_propose_splits(sample, mask, may_have_tail, last_direction, options))
        values = sample.values[:, mask]
        if not splits:
            clusters.append(values)
            continue
        _, labels, direction = min(splits, key=lambda split: split[0])
        gains = _compute_gains(values, labels[mask])
        is_unexplained = gains <= _EXPLAINED_FRACTION * values.shape[1] * values.var(axis=1)
        pending += [
            (mask & (labels == label), may_have_tail & is_unexplained, direction) for label in np.unique(labels[mask])
        ]
    return _merge_clusters(clusters).reshape(-1, len(scales))


def _subsample(patch: Patch, max_pixel_count: float) -> Patch:
    pixels, mask = patch
    stride = int(np.ceil((pixels[0].size / max_pixel_count) ** (1 / (pixels.ndim - 1))))
    index = (slice(None, None, stride),) * (pixels.ndim - 1)
    return pixels[:, *index].astype(np.float64), None if mask is None else mask[index]


def _propose_splits(
    sample: _Sample, mask: Array, may_have_tail: Array, last_direction: int, options: SegmentOptions
) -> Iterator[tuple[float, Array, int]]:
    """Yield a cost, labels and an index for each channel, then each principal axis in `mask`, with a valley.

    The cost is the density at the thresholds over the size of the smallest part: a shallow valley would slice
    a cluster that another direction leaves whole.
    """
    trials = [(values, values, mask, tail) for values, tail in zip(sample.values, may_have_tail, strict=True)]
    points = sample.values[:, unclipped := mask & sample.is_unclipped].T
    if len(points) > 1 and _is_correlated(points):
        axes = find_principal_axes(points, np.ones(len(points)))
        trials += [(axis @ sample.values, axis @ sample.dithered, unclipped, False) for axis in axes]
    # The last split found all thresholds of its channel. A second would cut off the rest of a tail.
    directions = [n for n in range(len(trials)) if n != last_direction or n >= len(sample.values)]
    results = map_threads(lambda n: sample.find_thresholds(*trials[n][1:3], options, trials[n][3]), directions)
    for direction, thresholds in zip(directions, results, strict=True):
        projection = trials[direction][0]
        labels, values = np.searchsorted(thresholds, projection), projection[mask]
        counts = np.bincount(labels[mask], minlength=thresholds.size + 1)
        if thresholds.size and counts.all() and not _is_negligible(values, labels[mask], sample.is_valid.sum()):
            near_count = (np.abs(values - thresholds[:, None]) < _VALLEY_RADIUS * values.std()).sum()
            yield near_count / counts.min(), labels, direction


def _is_negligible(values: Array, labels: Array, pixel_count: int) -> bool:
    """Return whether `_merge_clusters` would undo a split of part of the sample, if all had its variance."""
    counts = np.bincount(labels)
    means = np.bincount(labels, values) / counts
    variances = np.bincount(labels, np.square(values - means[labels])) / counts
    overlaps = np.diff(means) < MIN_SEPARATION * (np.sqrt(variances[:-1]) + np.sqrt(variances[1:]))
    error = counts @ variances / len(values)
    is_weak = len(values) * (values.var() - error) < MIN_RELATIVE_GAIN * pixel_count * error
    return bool(len(values) < pixel_count and overlaps.all() and is_weak)


def _is_correlated(points: Array) -> bool:
    covariance = np.cov(points.T)
    limits = _MIN_CORRELATION * np.sqrt(np.outer(covariance.diagonal(), covariance.diagonal()))
    return bool(np.triu(np.abs(covariance) > limits, 1).any())


def _compute_gains(values: Array, labels: Array) -> Array:
    """Return the reduction of each channel's squared error by the partition into `labels`."""
    sums = np.array([np.bincount(labels, channel - channel.mean()) for channel in values])
    return (sums**2 / np.bincount(labels).clip(1)).sum(axis=1)


def _merge_clusters(clusters: list[Array]) -> Array:
    """Merge clusters that a split cut apart, or that fail the 1-D rule on the line between them.

    Returns the means of the remaining clusters.
    """
    means = np.array([cluster.mean(axis=1) for cluster in clusters])
    covariances = np.array([np.cov(cluster, bias=True) for cluster in clusters])
    counts = np.array([cluster.shape[1] for cluster in clusters])
    while len(counts) > 2 and (pair := _find_weakest_pair(counts, means, covariances)):
        (first, second), weights = pair, counts[pair] / counts[pair].sum()
        offset = means[first] - means[second]
        covariances[first] = np.tensordot(weights, covariances[pair], 1) + weights.prod() * np.outer(offset, offset)
        means[first], counts[first] = weights @ means[pair], counts[pair].sum()
        counts, means, covariances = (np.delete(moments, second, axis=0) for moments in (counts, means, covariances))
    return means


def _find_weakest_pair(counts: Array, means: Array, covariances: Array) -> list[int]:
    """Return the indices of the mergeable pair that explains the least squared error, or an empty list."""
    pairs = np.transpose(np.triu_indices(len(counts), 1))
    axes, pair_counts = means[pairs[:, 0]] - means[pairs[:, 1]], counts[pairs]
    distances = np.linalg.norm(axes, axis=1)
    # The variance of every cluster along the line between each pair.
    variances = (
        np.einsum("cij,pi,pj->pc", covariances, axes, axes).clip(0) / np.c_[np.where(distances, distances**2, 1)]
    )
    deviations = np.sqrt(np.take_along_axis(variances, pairs, axis=1))
    gains = distances**2 / (1 / pair_counts).sum(axis=1)
    overlaps = distances < MIN_SEPARATION * deviations.sum(axis=1)
    # The tail fraction p of a normal distribution has its mean within √(−2 ln p) deviations.
    fractions = pair_counts.min(axis=1) / pair_counts.sum(axis=1)
    tail_distances = np.sqrt(-2 * np.log(fractions)) * deviations[np.arange(len(pairs)), pair_counts.argmax(axis=1)]
    is_fragment = (distances * (1 - fractions) < _FRAGMENT_MARGIN * tail_distances) & (
        fractions < _MAX_FRAGMENT_FRACTION
    )
    is_weak = is_fragment | overlaps & (gains < MIN_RELATIVE_GAIN * variances @ counts)
    return pairs[np.where(is_weak, gains, np.inf).argmin()].tolist() if is_weak.any() else []
