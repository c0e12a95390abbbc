"""A mixture of multivariate normal densities, fitted to a joint histogram."""

import math
from dataclasses import dataclass

import numpy as np

from histomode._compiler.jit import kernel
from histomode._core.arrays import Array
from histomode._methods.thresholds.labelling import get_label_dtype
from histomode._methods.vector_quantization.joint_histogram import JointHistogram
from histomode._methods.vector_quantization.pixels import BLOCK_PIXELS, ChannelPixels, load_block, map_chunks
from histomode._methods.vector_quantization.quantize import order_classes

_MAX_ITERATIONS = 500
_TOLERANCE = 1e-6  # EM stops at a smaller gain in log-likelihood, in nats per pixel.
_RIDGE = 1e-10  # Fraction of the trace that keeps a covariance of collinear points positive definite.
_MIN_SCORE = -1e4  # Relative to the best class. Keeps the scores of outliers finite in float32.


@dataclass(frozen=True, eq=False)
class ChannelMixture:
    """Normal densities with full covariances, in the coordinates of a `JointHistogram`."""

    weights: Array
    means: Array
    covariances: Array
    converged: bool = True

    def compute_whitening(self) -> tuple[Array, Array]:
        """Return each class's whitening matrix, and the logarithm of its density at its mean."""
        matrices = np.linalg.inv(np.linalg.cholesky(self.covariances))
        return matrices, np.log(matrices.diagonal(axis1=1, axis2=2) / math.sqrt(2 * math.pi)).sum(axis=1)

    def classify(self, pixels: ChannelPixels, *, with_scores: bool = False) -> tuple[Array, Array]:
        """Return the flat labels of maximum posterior and, if requested, each pixel's log-likelihoods."""
        classes, channel_count = self.means.shape
        labels = np.empty(pixels.pixel_count, get_label_dtype(classes))
        scores = np.empty((labels.size * with_scores, classes), np.float32)
        model = np.log(self.weights), self.means, *self.compute_whitening()

        def classify_chunk(start: int, stop: int) -> None:
            block, densities = np.empty((channel_count + 1, BLOCK_PIXELS)), np.empty((classes, BLOCK_PIXELS))
            _classify_pixels(pixels, start, stop, model, block, densities, labels, scores)

        map_chunks(classify_chunk, pixels)
        return labels, scores


def fit_channel_mixture(histogram: JointHistogram, labels: Array) -> ChannelMixture:
    """Run EM from the partition of the bins into `labels`. Each bin is uniform over its width."""
    masses = (labels == np.unique(labels)[:, None]) * histogram.counts
    points, bin_covariance = histogram.means.T, np.diag(histogram.bin_widths**2 / 12)
    previous, converged = -np.inf, False
    for _ in range(_MAX_ITERATIONS):
        totals = masses.sum(axis=1)
        means = masses @ points.T / totals[:, None]
        residuals = points - means[..., None]
        covariances = (residuals * masses[:, None]) @ residuals.mT / totals[:, None, None] + bin_covariance
        covariances += np.trace(covariances, axis1=1, axis2=2)[:, None, None] * _RIDGE * np.eye(len(points))
        mixture = ChannelMixture(totals / totals.sum(), means, covariances)
        matrices, log_peaks = mixture.compute_whitening()
        # The second term is the mean of the squared Mahalanobis distance within a bin.
        offsets = np.log(mixture.weights) + log_peaks - (matrices**2 @ bin_covariance).sum(axis=(1, 2)) / 2
        log_joint = offsets[:, None] - np.square(matrices @ residuals).sum(axis=1) / 2
        masses = np.exp((log_joint - log_joint.max(axis=0)).clip(-200))
        likelihood = (np.log(masses.sum(axis=0)) + log_joint.max(axis=0)) @ histogram.counts / totals.sum()
        masses *= histogram.counts / masses.sum(axis=0)
        converged, previous = bool(likelihood - previous < _TOLERANCE), likelihood
        if converged:
            break
    order = order_classes(means)
    return ChannelMixture(mixture.weights[order], means[order], covariances[order], converged)


@kernel(_nrt=False)
def _classify_pixels(
    pixels: ChannelPixels,
    start: int,
    stop: int,
    model: tuple[Array, ...],
    block: Array,
    densities: Array,
    labels: Array,
    scores: Array,
) -> None:
    log_weights, means, matrices, log_peaks = model
    points, whitened = block[:-1], block[-1]
    for first in range(start, stop, BLOCK_PIXELS):
        load_block(pixels, first, min(BLOCK_PIXELS, stop - first), points)
        count = np.uint64(min(BLOCK_PIXELS, stop - first))
        for k in range(len(means)):
            for index in range(count):
                densities[k, index] = log_peaks[k]
            for row in range(len(points)):
                for index in range(count):
                    whitened[index] = 0
                for channel in range(row + 1):  # The matrices are lower triangular.
                    factor, mean = matrices[k, row, channel], means[k, channel]
                    for index in range(count):
                        whitened[index] += factor * (points[channel, index] - mean)
                for index in range(count):
                    densities[k, index] -= whitened[index] ** 2 / 2
        for index in range(count):
            pixel, label, best = np.uint64(first) + index, 0, -np.inf
            for k in range(len(means)):
                posterior = densities[k, index] + log_weights[k]
                label, best = (k + 1, posterior) if posterior > best else (label, best)
            labels[pixel] = label
            for k in range(len(means) if scores.size else 0):
                scores[pixel, k] = max(densities[k, index] - best, _MIN_SCORE) if label else 0
