"""Lloyd–Max iteration on a joint histogram, from deterministic starts and with a local search."""

from typing import NamedTuple

import numpy as np

from histomode._compiler.jit import kernel
from histomode._core.arrays import Array
from histomode._methods.thresholds.blocks import make_golden_ratio_sequence
from histomode._methods.thresholds.histogram import Histogram
from histomode._methods.thresholds.optimal import find_optimal_splits
from histomode._methods.vector_quantization.joint_histogram import JointHistogram
from histomode._methods.vector_quantization.nearest import find_nearest
from histomode._methods.vector_quantization.pixels import LANES

_MAX_ITERATIONS = 300
_TOLERANCE = 2e-5  # Iteration stops at a smaller relative decrease of the squared error.
_TRIAL_TOLERANCE = 2e-3  # The same for a trial of the local search.
_TRIAL_MARGIN = 1.02  # A trial within this ratio of the best error is iterated to convergence.
_TRIALS_PER_CLASS, _MAX_TRIALS = 6, 64
_SEARCH_BINS_PER_CLASS, _MAX_SEARCH_BINS = 208, 16_384  # The local search uses a coarser histogram.


class _Points(NamedTuple):
    """The bins as weighted points, one per column, padded with zero weights for `find_nearest`."""

    coordinates: Array
    weights: Array
    errors: Array  # Each point's weighted squared distance from its centre, after `_iterate`.
    labels: Array  # A row of current and a row of previous labels.


def find_centers(histogram: JointHistogram, classes: int) -> Array:
    """Return `classes` centres of near-minimal squared error. There must be more bins than classes."""
    coarse = histogram.coarsen(min(_SEARCH_BINS_PER_CLASS * classes, _MAX_SEARCH_BINS))
    points = _make_points(coarse)
    centers = _search_swaps(points, _bisect_repeatedly(coarse, classes))
    return refine_centers(histogram, centers)


def refine_centers(histogram: JointHistogram, centers: Array) -> Array:
    """Run Lloyd's iteration from `centers` to convergence."""
    centers = np.array(centers, order="C")
    _iterate(_make_points(histogram), centers, _TOLERANCE)
    return centers


def find_principal_axes(points: Array, weights: Array) -> Array:
    """Return the principal axes of weighted `points` as rows, by descending variance."""
    residuals = points - weights @ points / weights.sum()
    axes = np.linalg.eigh((residuals.T * weights) @ residuals).eigenvectors
    return (axes * np.where(axes.sum(axis=0) < 0, -1, 1)).T[::-1]


def _bisect_repeatedly(histogram: JointHistogram, classes: int) -> Array:
    """Return initial centres: repeatedly split the class of largest error at the exact 1-D optimum."""
    groups, errors = [histogram], [0.0]
    while len(groups) < classes:
        index = int(np.argmax(errors))
        group = groups[index]
        projection = group.means @ find_principal_axes(group.means, group.counts)[0]
        order = np.argsort(projection, kind="stable")
        marginal = Histogram(projection[order], group.counts[order], projection[order])
        splits = find_optimal_splits(marginal, 2) if np.ptp(projection) and len(group) > 2 else [1]
        groups[index : index + 1] = halves = [group[half] for half in np.split(order, splits)]
        errors[index : index + 1] = [half.squared_error if len(half) > 1 else -1 for half in halves]
    return np.array([group.centroid for group in groups])


def _search_swaps(points: _Points, centers: Array) -> Array:
    """Escape local minima by moving one centre at a time to a point of large error, and iterating again."""
    best_error = _iterate(points, centers, _TOLERANCE)
    cumulative_errors = np.cumsum(points.errors)
    fractions = make_golden_ratio_sequence(1 + min(_TRIALS_PER_CLASS * (len(centers) - 1), _MAX_TRIALS))[1:]
    for trial, fraction in enumerate(fractions.tolist()):
        candidate, target = centers.copy(), cumulative_errors.searchsorted(fraction * cumulative_errors[-1])
        candidate[trial % len(centers)] = points.coordinates[:, target]
        if _iterate(points, candidate, _TRIAL_TOLERANCE) > _TRIAL_MARGIN * best_error:
            continue
        if (error := _iterate(points, candidate, _TOLERANCE)) < (1 - _TOLERANCE) * best_error:
            centers, best_error, cumulative_errors = candidate, error, np.cumsum(points.errors)
    return centers


def _make_points(histogram: JointHistogram) -> _Points:
    rows = np.zeros((histogram.scales.size + 2, -(-len(histogram) // LANES) * LANES))
    rows[:-2, : len(histogram)], rows[-2, : len(histogram)] = histogram.means.T, histogram.counts
    return _Points(rows[:-2], rows[-2], rows[-1], np.empty((2, rows.shape[1]), np.uint32))


@kernel(fastmath={"reassoc"})
def _iterate(points: _Points, centers: Array, tolerance: float) -> float:
    """Run Lloyd's iteration on `centers` in place, and return the squared error."""
    coordinates, weights, errors = points.coordinates, points.weights, points.errors
    labels, previous_labels = points.labels[0], points.labels[1]
    previous_labels[:] = 0
    class_weights, sums = np.zeros(1 + len(centers)), np.zeros((1 + len(centers), len(coordinates)))
    previous_error = np.inf
    for _ in range(_MAX_ITERATIONS):
        find_nearest(coordinates, centers, labels, errors)
        error, has_empty_class = 0.0, False
        for index in range(np.uint64(errors.size)):
            errors[index] *= weights[index]
            error += errors[index]
        for index in range(np.uint64(errors.size)):
            new, old = labels[index], previous_labels[index]
            if new != old:  # Few points change class, so the sums are updated rather than recomputed.
                previous_labels[index] = new
                class_weights[new] += weights[index]
                class_weights[old] -= weights[index]
                for channel in range(len(coordinates)):
                    sums[new, channel] += weights[index] * coordinates[channel, index]
                    sums[old, channel] -= weights[index] * coordinates[channel, index]
        for k in range(len(centers)):
            weight, worst = class_weights[k + 1], 0
            if not weight:  # An empty class moves to the point with the largest error.
                for other in range(errors.size):
                    worst = other if errors[other] > errors[worst] else worst
                errors[worst], has_empty_class = 0, True
            for channel in range(len(coordinates)):
                centers[k, channel] = sums[k + 1, channel] / weight if weight else coordinates[channel, worst]
        if not has_empty_class and error >= (1 - tolerance) * previous_error:
            break
        previous_error = error
    return error
