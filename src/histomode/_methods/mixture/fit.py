"""The finite normal mixture of a histogram."""

import math
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from histomode._core.arrays import Array
from histomode._core.errors import InputError
from histomode._core.notes import Note
from histomode._core.options import require_number
from histomode._methods.mixture import em
from histomode._methods.thresholds.find import find_thresholds
from histomode._methods.thresholds.histogram import Histogram, as_histogram
from histomode._methods.thresholds.iterative import find_normal_crossings
from histomode._methods.thresholds.quantization import Quantization, quantize
from histomode._methods.thresholds.uniform_bins import DEFAULT_BIN_COUNT, rebin_uniformly

_MAX_FIT_LEVELS = 8192  # Finer bins change no parameter by more than 1e-4 deviations.
_MAX_START_LEVELS = 1024  # One EM iteration removes any finer detail of the start.
_erfc = np.vectorize(math.erfc, otypes=[float])  # The arrays are small, and SciPy is slow to import.


@dataclass(frozen=True, eq=False, kw_only=True)
class Mixture:
    """A mixture of normal densities fitted to a histogram.

    Attributes
    ----------
    weights, means, variances : ndarray
        One entry per class, by ascending mean.
    relative_entropy : float
        From the histogram to the mixture, in bits, over at most 256 uniform bins: the paper's GRE.
    log_likelihood : float
        The sum over all pixels, in nats, with densities in the image's units.
    iterations : int
        The number of EM iterations.
    converged : bool
        Whether the likelihood converged.
    notes : tuple of str
        Messages about the fit.
    histogram : Histogram
        The histogram that was fitted.
    """

    weights: Array
    means: Array
    variances: Array
    relative_entropy: float = 0.0
    log_likelihood: float = 0.0
    iterations: int = 0
    converged: bool = True
    notes: tuple[Note, ...] = ()
    histogram: Histogram = field(repr=False)

    @property
    def classes(self) -> int:
        """The number of classes."""
        return self.means.size

    @property
    def aic(self) -> float:
        """Akaike's criterion, −2 log L + 2p, with p = 3K − 1 parameters. Lower is better."""
        return -2 * self.log_likelihood + 2 * (3 * self.classes - 1)

    @property
    def mdl(self) -> float:
        """The description length, −log L + (p/2) log N, in nats. Lower is better."""
        return -self.log_likelihood + (3 * self.classes - 1) / 2 * math.log(max(self.histogram.total, 1))

    def log_densities(self, values: ArrayLike) -> Array:
        """Return each class's unweighted log density at `values`, along a new last axis."""
        variances = np.maximum(self.variances, 1e-100)
        return -(np.subtract.outer(values, self.means) ** 2 / variances + np.log(2 * np.pi * variances)) / 2

    def quantize(self) -> Quantization:
        """Return the thresholds that minimize the expected number of mislabelled pixels.

        Classes are intervals of intensity: a wide class is not assigned values on the far side of a narrow
        one.
        """
        histogram, classes = self.histogram, self.classes
        if len(histogram) <= classes or classes == 1:
            return quantize(histogram, np.arange(1, classes), "mixture")
        scores = self.log_densities(histogram.centres).T + np.log(self.weights)[:, None]
        scores -= scores.max(axis=0)
        np.exp(scores, out=scores)
        scores *= histogram.counts / scores.sum(axis=0)
        np.cumsum(scores, axis=1, out=scores)
        # Dynamic programming: row k becomes the best score of ending class k at each level.
        best = scores[0].copy()
        for k in range(classes - 1):
            scores[k] = best - scores[k + 1]
            best = scores[k + 1] + np.r_[-np.inf, np.maximum.accumulate(scores[k])[:-1]]
        splits = [len(histogram) - 1]
        for row in scores[-2::-1]:
            splits.append(int(row[: splits[-1]].argmax()))
        crossings = find_normal_crossings(self.weights, self.means - histogram.lows[0], self.variances)
        return quantize(histogram, np.array(splits[:0:-1]) + 1, "mixture", crossings)


def compute_relative_entropy(histogram: Histogram, weights: Array, means: Array, variances: Array) -> float:
    """Return the relative entropy in bits. The end bins include the mixture's tails, as with clipping."""
    binned = rebin_uniformly(histogram, DEFAULT_BIN_COUNT)
    edges = np.r_[-np.inf, binned.edges[1:-1], np.inf]
    z = np.subtract.outer(edges, means - histogram.lows[0]) / np.sqrt(2 * np.maximum(variances, 1e-100))
    outer_tail = _erfc(np.abs(z)) / 2  # Differences of the nearer tail avoid cancellation.
    masses = np.diff(np.where(z > 0, -outer_tail, outer_tail), axis=0) + np.diff(z > 0, axis=0)
    occupied = binned.counts > 0
    probabilities = binned.counts[occupied] / histogram.total
    expected = (masses[occupied] * weights).sum(axis=1)
    return max(float((probabilities * np.log2(probabilities / np.maximum(expected, 1e-300))).sum()), 0.0)


def unpack_state(histogram: Histogram, grouped: em.GroupedLevels, state: Array) -> tuple[Array, Array, Array]:
    """Return the weights, means and variances of an EM state, in the image's units, by ascending mean."""
    log_weights, means, log_deviations = state[:, np.argsort(state[1])]
    variances = (np.exp(log_deviations) * grouped.scale) ** 2
    return np.exp(log_weights), histogram.lows[0] + means * grouped.scale, variances


def fit_mixture(
    image: ArrayLike | Histogram,
    classes: int | None = None,
    *,
    mask: ArrayLike | None = None,
    start: Quantization | Mixture | None = None,
    max_iterations: int | None = None,
) -> Mixture:
    """Fit a mixture of normal densities to an image's values, by EM on its histogram.

    A spike at an end of the range that comes from a clipped cluster is treated as censored data: its values
    lie at or beyond that end. It neither biases the cluster nor attracts a class.

    Parameters
    ----------
    image : array_like or Histogram
        Real numbers in any shape, of which those not finite are ignored; or a histogram.
    classes : int, optional
        From 1 to 256; by default 3, or as many as `start` has. An image with too few distinct values gets
        fewer classes and a note.
    mask : array_like, optional
        Only pixels where this is not zero are counted.
    start : Quantization or Mixture, optional
        The initial classes. The default is the optimal thresholds; the paper starts from SLMHQ.
    max_iterations : int, optional
        The EM iteration limit. By default 20,000, and proportionally fewer above 16 classes.

    Returns
    -------
    Mixture
        With ``weights``, ``means``, ``variances``, ``relative_entropy``, ``aic`` and ``mdl``.

    References
    ----------
    Wang, Adalı and Lo (1997).

    Examples
    --------
    >>> import histomode as hm
    >>> import numpy as np
    >>> random = np.random.default_rng(0)
    >>> values = np.r_[random.normal(100, 10, 80_000), random.normal(130, 10, 20_000)]
    >>> mixture = hm.fit_mixture(values, classes=2)
    >>> mixture.means.round().tolist(), mixture.weights.round(2).tolist()
    ([100.0, 130.0], [0.8, 0.2])
    """
    require_number("classes", classes, min_value=1, integer=True)
    require_number("max_iterations", max_iterations, min_value=0, integer=True)
    if start is not None and not (isinstance(start, Quantization | Mixture) and start.classes):
        raise InputError("start has no classes; pass the result of find_thresholds or fit_mixture")
    if start is not None and classes not in (None, start.classes):
        raise InputError(f"start has {start.classes} classes, not {classes}; omit classes")
    histogram = as_histogram(image, mask, _MAX_FIT_LEVELS)
    classes = start.classes if start else classes or 3
    if start is None or len(histogram) < max(classes, 2):
        start = find_thresholds(histogram.coarsen(_MAX_START_LEVELS), classes)
    notes = start.notes if start.classes < classes else ()
    if len(histogram) < 2:
        weights, means, variances = start.weights, start.means, start.variances
        return Mixture(weights=weights, means=means, variances=variances, notes=notes, histogram=histogram)

    if max_iterations is None:
        max_iterations = 20_000 * 16 // max(start.classes, 16)
    for with_tails in (True, False):
        grouped = em.group_levels(histogram, start.classes, with_tails=with_tails)
        state = em.make_state(grouped, start.weights, start.means - histogram.lows[0], start.variances)
        state, iterations, converged = em.run_em(grouped, state, max_iterations)
        if not em.has_censored_class(grouped, state):
            break
    weights, means, variances = unpack_state(histogram, grouped, state)
    unclipped_fraction = grouped.groups[grouped.groups[:, 3] == 0, 0].sum()
    likelihood = em.run_em_iteration(grouped, state)[0] - unclipped_fraction * math.log(grouped.scale)
    if grouped.groups[:, 3].any():
        notes += (Note("clipped_tail", "The mixture treats a spike at the end of the range as clipping."),)
    if not converged:
        text = f"The mixture had not converged after {iterations} iterations; it may have too many classes."
        notes += (Note("mixture_not_converged", text),)
    return Mixture(
        weights=weights,
        means=means,
        variances=variances,
        relative_entropy=compute_relative_entropy(histogram, weights, means, variances),
        log_likelihood=float(likelihood * histogram.total),
        iterations=iterations,
        converged=converged,
        notes=notes,
        histogram=histogram,
    )
