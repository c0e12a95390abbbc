"""Self-organizing Lloyd–Max histogram quantization (Wang, Adalı and Lo, 1997, section 2.2).

The rule estimates the first mean, derives every threshold and mean from it, and corrects the estimate by the
residual between the last mean and its centroid. As published it often cycles or diverges, so three safeguards
are added: counts are interpolated between levels, which makes the residual continuous; the estimate is
bracketed; and if the bracket collapses before the residual is small, Lloyd's iteration continues from there.
"""

import bisect
import math

import numpy as np

from histomode._methods.thresholds.histogram import Histogram
from histomode._methods.thresholds.iterative import ThresholdSearch, compute_midpoints, iterate_thresholds
from histomode._methods.thresholds.uniform_bins import estimate_grey_level

_MAX_LEARNING_ITERATIONS = 200  # After this many updates of the paper's size, only bisection is used.


class _Density:
    """A piecewise constant density: each level's mass extends halfway to its neighbours."""

    def __init__(self, histogram: Histogram) -> None:
        offsets, probabilities = histogram.offsets, histogram.counts / histogram.total
        margin = estimate_grey_level(histogram) / 2
        edges = np.r_[-margin, compute_midpoints(offsets), offsets[-1] + margin]
        self.edges: list[float] = edges.tolist()
        self.heights: list[float] = (probabilities / np.maximum(np.diff(edges), 1e-300)).tolist()
        self.masses: list[float] = np.r_[0, np.cumsum(probabilities)].tolist()
        self.moments: list[float] = np.r_[0, np.cumsum(probabilities * compute_midpoints(edges))].tolist()

    def integrate_below(self, threshold: float) -> tuple[float, float]:
        """Return the mass and the first moment below `threshold`."""
        bin_index = bisect.bisect(self.edges, threshold, 1, len(self.heights)) - 1
        partial_mass = self.heights[bin_index] * (threshold - self.edges[bin_index])
        partial_moment = partial_mass * (threshold + self.edges[bin_index]) / 2
        return self.masses[bin_index] + partial_mass, self.moments[bin_index] + partial_moment

    def compute_centroid_above(self, threshold: float) -> float:
        mass, moment = self.integrate_below(threshold)
        remaining_mass = self.masses[-1] - mass
        return (self.moments[-1] - moment) / remaining_mass if remaining_mass > 0 else threshold

    def find_class_end(self, start: float, mean: float) -> float:
        """Return the end of the class from `start` that has this `mean` (equation 6). One must exist."""
        mass, moment = self.integrate_below(start)

        def compute_excess(edge: int) -> float:
            return self.moments[edge] - moment - mean * (self.masses[edge] - mass)

        bin_count = len(self.heights)
        first = bisect.bisect(self.edges, mean, 1, bin_count)
        bin_index = bisect.bisect(range(bin_count), 0.0, first, key=compute_excess) - 1
        excess_area = 2 * compute_excess(bin_index) / self.heights[bin_index]
        return mean + math.sqrt(max((self.edges[bin_index] - mean) ** 2 - excess_area, 0))


def _derive_thresholds(density: _Density, mean: float, classes: int) -> tuple[list[float], float]:
    """Return the thresholds that follow from the first `mean`, and the residual of the last (step 2)."""
    thresholds = [density.edges[0]]
    while len(thresholds) < classes:
        # No mass is left: the estimate is too high.
        if mean >= density.compute_centroid_above(thresholds[-1]):
            return thresholds[1:] + density.edges[-1:] * (classes - len(thresholds)), -math.inf
        thresholds.append(density.find_class_end(thresholds[-1], mean))
        mean = 2 * thresholds[-1] - mean
    return thresholds[1:], density.compute_centroid_above(thresholds[-1]) - mean


def threshold_slmhq(histogram: Histogram, classes: int, alpha: float | None, epsilon: float | None) -> ThresholdSearch:
    """Update the first mean at the rate `alpha` until the last mean's residual is below `epsilon`."""
    alpha = classes**-3 if alpha is None else alpha
    epsilon = estimate_grey_level(histogram) / 2 if epsilon is None else epsilon
    density = _Density(histogram)
    low, high = density.edges[0], density.compute_centroid_above(density.edges[0])
    estimate = low + (high - low) / classes
    iterations = 0
    while low < estimate < high:
        thresholds, residual = _derive_thresholds(density, estimate, classes)
        if abs(residual) < epsilon:
            return ThresholdSearch(np.array(thresholds), iterations)
        iterations += 1
        low, high = (estimate, high) if residual > 0 else (low, estimate)
        estimate += alpha * residual
        if iterations > _MAX_LEARNING_ITERATIONS or not low < estimate < high:
            estimate = (low + high) / 2
    start = np.array(_derive_thresholds(density, low, classes)[0])
    lloyd = iterate_thresholds(histogram, start, lambda _counts, means, _variances: compute_midpoints(means))
    return ThresholdSearch(lloyd.offsets, iterations + lloyd.iterations, converged=False)
