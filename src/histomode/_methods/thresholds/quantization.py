"""A partition of a histogram, with the statistics in Table 1 of Wang, Adalı and Lo (1997)."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from histomode._compiler.jit import kernel
from histomode._core.arrays import Array
from histomode._core.notes import Note
from histomode._methods.thresholds.histogram import Histogram, subtract_levels
from histomode._methods.thresholds.labelling import apply_thresholds


@dataclass(frozen=True, eq=False, kw_only=True)
class Quantization:
    """Thresholds and the classes that they define.

    Attributes
    ----------
    thresholds : ndarray
        The K − 1 thresholds, ascending, in the image's units; integers for an integer image. A value equal
        to a threshold belongs to the lower class.
    means, variances, weights : ndarray
        Each class's mean, variance and fraction of the pixels. No class is empty.
    mse : float
        The mean squared distance of a pixel from its class's mean: the paper's distortion D.
    method : str
        How the thresholds were chosen.
    iterations : int
        The iteration count of an iterative method; 0 for the others.
    converged : bool
        Whether the method met its stopping criterion.
    notes : tuple of str
        Messages about the result, such as why there are fewer classes than requested.
    histogram : Histogram
        The histogram that was partitioned.
    """

    thresholds: Array
    means: Array
    variances: Array
    weights: Array
    mse: float
    method: str
    iterations: int = 0
    converged: bool = True
    notes: tuple[Note, ...] = ()
    histogram: Histogram = field(repr=False)

    @property
    def classes(self) -> int:
        """The number of classes."""
        return self.means.size

    @property
    def compression_ratio(self) -> float:
        """The entropy of the histogram over that of the classes; infinite for one class of many levels."""
        before, after = compute_entropy_bits(self.histogram.counts), compute_entropy_bits(self.weights)
        return before / after if after else np.inf if before else 1.0

    def apply(self, image: ArrayLike, mask: ArrayLike | None = None) -> Array:
        """Label an image 1 to K by ascending intensity, and 0 where it is not finite or `mask` is zero."""
        return apply_thresholds(image, self.thresholds, mask)


def compute_entropy_bits(counts: Array) -> float:
    """Return the entropy of a distribution given as positive counts."""
    probabilities = counts / counts.sum()
    return float(-(probabilities * np.log2(probabilities)).sum()) + 0.0


@kernel
def _accumulate_moments(gaps: Array, counts: Array, bounds: Array, moments: Array) -> None:
    for k in range(bounds.size - 1):
        first, stop = bounds[k], bounds[k + 1]
        count, total, position = float(counts[first]), 0.0, 0.0
        for index in range(first + 1, stop):
            position += gaps[index - 1]
            count += counts[index]
            total += counts[index] * position
        mean = total / count
        errors, position = counts[first] * mean**2, 0.0
        for index in range(first + 1, stop):
            position += gaps[index - 1]
            errors += counts[index] * (position - mean) ** 2
        moments[0, k], moments[1, k], moments[2, k] = count, mean, errors


def compute_class_moments(histogram: Histogram, splits: Array) -> tuple[Array, Array, Array]:
    """Return the count, the mean minus the class minimum, and the sum of squared errors of each class.

    `splits` contains the first level index of each class after the first. Moments are taken about each
    class's minimum, so distant classes cause no cancellation.
    """
    bounds = np.concatenate([[0], splits, [len(histogram)]]).astype(np.intp)
    moments = np.empty((3, bounds.size - 1))
    _accumulate_moments(histogram.gaps, np.ascontiguousarray(histogram.counts), bounds, moments)
    counts, means, errors = moments
    starts = bounds[:-1]
    return counts, means + subtract_levels(histogram.levels[starts], histogram.lows[starts]) / 2, errors


def quantize(histogram: Histogram, splits: Array, method: str, targets: Array | None = None) -> Quantization:
    """Build the `Quantization` whose classes start at the level indices `splits`.

    Every threshold in the gap between two classes gives the same partition. The reported one is the nearest
    to `targets` (offsets from the minimum value) or, by default, to the midpoint of the two means, which
    generalizes best to other images.
    """
    if not len(histogram):
        arrays = dict.fromkeys(("thresholds", "means", "variances", "weights"), np.zeros(0))
        return Quantization(**arrays, mse=0.0, method=method, histogram=histogram)  # type: ignore[arg-type]
    splits = np.asarray(splits, np.intp)
    counts, mean_offsets, errors = compute_class_moments(histogram, splits)
    minima = histogram.lows[np.concatenate([[0], splits])]
    below, above = histogram.levels[splits - 1], histogram.lows[splits]
    gaps = subtract_levels(above, below)
    if targets is None:
        gap_offsets = (mean_offsets[:-1] - subtract_levels(below, minima[:-1]) + gaps + mean_offsets[1:]) / 2
    else:
        gap_offsets = targets - subtract_levels(below, histogram.lows[:1])
    gap_offsets = np.clip(gap_offsets, 0, gaps)
    if below.dtype.kind == "f":
        thresholds = np.where(below + gap_offsets < above, below + gap_offsets, below)
    else:
        candidates = zip(below.tolist(), gap_offsets.tolist(), above.tolist(), strict=True)
        thresholds = np.array([min(low + int(gap), high - 1) for low, gap, high in candidates], below.dtype)
    return Quantization(
        thresholds=thresholds,
        means=minima + mean_offsets,
        variances=errors / counts,
        weights=counts / counts.sum(),
        mse=float(errors.sum() / counts.sum()),
        method=method,
        histogram=histogram,
    )
