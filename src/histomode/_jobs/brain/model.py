"""The five-class mixture of Wang et al. (1997), with each mixed class tied to its two tissues.

Intensities are 8-bit levels that ascend from CSF to WM in every contrast. Level 0 is outside the brain.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from histomode._compiler.jit import kernel
from histomode._core.arrays import Array
from histomode._core.errors import InputError
from histomode._core.threads import map_threads
from histomode._methods.thresholds.find import find_thresholds
from histomode._methods.thresholds.histogram import Histogram

CSF, GM, WM = range(3)
LEVELS = np.arange(256.0)
_COMPONENTS_PER_MIXED_CLASS = 6  # Gaussians that approximate a uniform distribution of tissue fractions.
_MIXING_FRACTIONS = (np.arange(_COMPONENTS_PER_MIXED_CLASS) + 0.5) / _COMPONENTS_PER_MIXED_CLASS
# Per Gaussian component: its mixing coordinate (0 CSF, 1 GM, 2 WM), its class among the five, its fraction of
# each tissue, and its weight within its class.
_MIXING_COORDINATES = np.r_[0, _MIXING_FRACTIONS, 1, 1 + _MIXING_FRACTIONS, 2]
COMPONENT_CLASSES = np.repeat(np.arange(5), [1, _COMPONENTS_PER_MIXED_CLASS, 1, _COMPONENTS_PER_MIXED_CLASS, 1])
_TISSUE_FRACTIONS = np.maximum(0, 1 - np.abs(_MIXING_COORDINATES[:, None] - np.arange(3)))
_WEIGHTS_IN_CLASS = 1 / np.bincount(COMPONENT_CLASSES)[COMPONENT_CLASSES]
# Per level. A uniform component keeps vessels and fat from biasing the classes.
_OUTLIER_DENSITY = 1e-5
_MIN_VARIANCE = 1.0  # Levels². Keeps a noise-free class from collapsing between two levels.
_INITIAL_EM_ITERATIONS = 30  # Enough for the means; more iterations only shift weight to the mixed classes.
# The GM-WM contrast over the CSF-GM contrast, above which those iterations suffice. Spin-echo T1 scans have 0.25.
_RESOLVED_CONTRAST_RATIO = 0.5
_EXTRA_EM_ITERATIONS = 150  # Added each time that the square of that ratio over the scan's grows by 1.
_MAX_EXTRA_EM_ITERATIONS = 500  # Enough for a spin-echo scan.
# Nats per voxel. Many models fit a histogram without valleys to within this.
_MIN_LIKELIHOOD_GAIN = 0.015
_TYPICAL_QUANTILES = (0.02, 0.35, 0.8)  # Where the means of CSF, GM and WM lie in a usual brain.
# WM as a fraction of GM and WM. It is about 0.4 in a brain and up to 0.6 in a slice. It is about 0.85 if the WM
# class has both tissues, and under 0.1 if it has only fat or an enhancing tumour.
_WM_FRACTION_RANGE = (0.15, 0.7)


@dataclass(frozen=True)
class TissueModel:
    """A partial-volume Gaussian mixture of CSF, GM and WM.

    Attributes
    ----------
    means, variances : ndarray of shape (3,)
        Per tissue, in levels.
    weights : ndarray of shape (5,)
        Per class: CSF, CSF/GM, GM, GM/WM and WM.
    min_csf_contrast_ratio : float
        Lower bound of the CSF-GM contrast divided by the GM-WM contrast. Without it, the GM of a brain with
        little CSF would be split into two classes.
    """

    means: Array
    variances: Array
    weights: Array
    min_csf_contrast_ratio: float

    @classmethod
    def from_histogram(cls, counts: Array, min_csf_contrast_ratio: float) -> Self:
        """Fit a model to the level histogram `counts`, starting from its optimal thresholds.

        With little CSF, the three-class thresholds split the GM, and with little contrast they merge GM and
        WM. A second model therefore starts from the two-class means and the darkest voxels, and is selected
        if it is clearly likelier. A third starts from typical quantiles, in case neither is plausible.
        """
        histogram = Histogram.from_counts(counts)
        if len(histogram) < 3:
            raise InputError("the brain has fewer than three intensities; pass the scan, not a mask")
        three_means, two_means = (find_thresholds(histogram, classes).means for classes in (3, 2))
        initial_means = (
            np.array(three_means),
            np.r_[min(histogram.quantile(0.005), two_means[0] - np.ptp(two_means) / 2), two_means],
            np.array([histogram.quantile(fraction) for fraction in _TYPICAL_QUANTILES]) + np.arange(3),
        )
        initial_models = [
            cls(means, np.full(3, (np.ptp(means) / 8) ** 2), np.full(5, 0.2), min_csf_contrast_ratio)
            for means in initial_means
        ]
        models = map_threads(lambda model: model.run_em(counts, _INITIAL_EM_ITERATIONS), initial_models)
        is_plausible = [model.is_plausible(counts) for model in models]
        if any(is_plausible) and not all(is_plausible[:2]):
            return models[is_plausible.index(True)]
        gain = models[1].compute_log_likelihood(counts) - models[0].compute_log_likelihood(counts)
        return models[int(gain > _MIN_LIKELIHOOD_GAIN)]

    def refine_low_contrast(self, counts: Array) -> Self:
        """Return the model after the extra iterations that it needs if GM is close to WM.

        The initial variances span the whole range of intensities. The time that EM takes to resolve GM from WM
        grows with the square of that range over their contrast.
        """
        csf_contrast, wm_contrast = np.diff(self.means)
        excess = (_RESOLVED_CONTRAST_RATIO * csf_contrast / max(wm_contrast, 1)) ** 2 - 1
        return self.run_em(counts, round(np.clip(_EXTRA_EM_ITERATIONS * excess, 0, _MAX_EXTRA_EM_ITERATIONS)))

    def is_plausible(self, counts: Array) -> bool:
        """Return whether the model divides the histogram `counts` into GM and WM as a brain is divided."""
        tissue_count, wm_count = (counts[midpoint < LEVELS].sum() for midpoint in self.midpoints)
        return bool(_WM_FRACTION_RANGE[0] < wm_count / max(tissue_count, 1) < _WM_FRACTION_RANGE[1])

    def compute_log_likelihood(self, counts: Array) -> float:
        """Return the mean log density of the voxels in the histogram `counts`."""
        return float(counts @ np.log(self.compute_densities().sum(axis=1) + _OUTLIER_DENSITY) / counts.sum())

    @property
    def midpoints(self) -> Array:
        """The levels of equal mixtures of adjacent tissues."""
        return (self.means[1:] + self.means[:-1]) / 2

    def run_em(self, counts: Array, iterations: int) -> Self:
        """Return the model after `iterations` of expectation-maximisation on the histogram `counts`."""
        model = type(self)(self.means.copy(), self.variances.copy(), self.weights.copy(), self.min_csf_contrast_ratio)
        _iterate_em(counts, model.means, model.variances, model.weights, self.min_csf_contrast_ratio, iterations)
        return model

    def compute_densities(self) -> Array:
        """Return the weighted density, indexed by level and Gaussian component."""
        return np.exp(self._compute_log_densities())

    def compute_pure_probabilities(self) -> Array:
        """Return the posterior probability of each pure tissue, indexed by level and tissue."""
        densities = self.compute_densities()
        return densities[:, COMPONENT_CLASSES % 2 == 0] / (densities.sum(axis=1, keepdims=True) + _OUTLIER_DENSITY)

    def compute_expected_coordinates(self) -> Array:
        """Return the expected mixing coordinate (0 CSF, 1 GM, 2 WM) at each level."""
        log_densities = self._compute_log_densities()
        odds = np.exp(log_densities - log_densities.max(axis=1, keepdims=True))
        coordinates = odds @ _MIXING_COORDINATES / odds.sum(axis=1)
        # In the tails the wider Gaussian dominates on both sides, so monotonicity is enforced.
        gm_level = int(np.clip(self.means[GM], 1, 254))
        below = np.minimum.accumulate(coordinates[gm_level::-1])[:0:-1]
        return np.r_[below, np.maximum.accumulate(coordinates[gm_level:])]

    def _compute_log_densities(self) -> Array:
        variances = _TISSUE_FRACTIONS @ self.variances
        amplitudes = self.weights[COMPONENT_CLASSES] * _WEIGHTS_IN_CLASS / np.sqrt(2 * np.pi * variances)
        return np.log(amplitudes) - (LEVELS[:, None] - _TISSUE_FRACTIONS @ self.means) ** 2 / (2 * variances)


def count_levels(levels: Array) -> Array:
    """Return the histogram of `levels`, with zero counts for the background and the two clipped levels."""
    counts = np.bincount(levels, minlength=256).astype(np.float64)
    counts[:2] = counts[-1] = 0
    return counts


@kernel
def _iterate_em(
    counts: Array, means: Array, variances: Array, weights: Array, min_csf_contrast_ratio: float, iterations: int
) -> None:
    """Update `means`, `variances` and `weights` in place by expectation-maximisation."""
    component_count = len(_MIXING_COORDINATES)
    buffer = np.zeros((7, component_count))
    centre, precision, amplitude, density = buffer[0], buffer[1], buffer[2], buffer[3]
    mass, first_moment, second_moment = buffer[4], buffer[5], buffer[6]
    for _ in range(iterations):
        for component in range(component_count):
            centre[component] = variance = mass[component] = first_moment[component] = second_moment[component] = 0.0
            for tissue in range(3):
                centre[component] += _TISSUE_FRACTIONS[component, tissue] * means[tissue]
                variance += _TISSUE_FRACTIONS[component, tissue] * variances[tissue]
            precision[component] = 1 / variance
            amplitude[component] = (
                weights[COMPONENT_CLASSES[component]] * _WEIGHTS_IN_CLASS[component] / np.sqrt(2 * np.pi * variance)
            )
        total_mass = 0.0
        for level in range(len(counts)):
            mixture = _OUTLIER_DENSITY
            for component in range(component_count):
                exponent = (level - centre[component]) ** 2 * precision[component] / 2
                density[component] = amplitude[component] * np.exp(-exponent) if exponent < 16 else 0.0
                mixture += density[component]
            for component in range(component_count):
                voxel_count = counts[level] * density[component] / mixture
                mass[component] += voxel_count
                first_moment[component] += voxel_count * (level - centre[component])
                second_moment[component] += voxel_count * (level - centre[component]) ** 2
                total_mass += voxel_count

        # The means solve a tridiagonal system. One Gauss-Seidel sweep per iteration suffices, and preserves
        # their order.
        for tissue in range(3):
            gradient, curvature = 0.0, 1e-9
            for component in range(component_count):
                gradient += _TISSUE_FRACTIONS[component, tissue] * precision[component] * first_moment[component]
                curvature += _TISSUE_FRACTIONS[component, tissue] ** 2 * precision[component] * mass[component]
            min_mean = means[tissue - 1] + 1 if tissue > CSF else -np.inf
            max_mean = means[tissue + 1] - 1 if tissue < WM else np.inf
            if tissue == CSF:
                max_mean = min(max_mean, means[GM] - min_csf_contrast_ratio * (means[WM] - means[GM]))
            shift = min(max(means[tissue] + gradient / curvature, min_mean), max_mean) - means[tissue]
            means[tissue] += shift
            for component in range(component_count):
                first_moment[component] -= mass[component] * _TISSUE_FRACTIONS[component, tissue] * shift
        # Each variance is pooled over all components that contain the tissue, because the maximum-likelihood
        # estimate would collapse onto the WM peak. Pure CSF is often too scarce, so it uses the GM variance.
        wm_squares = wm_mass = other_squares = other_mass = 1e-9
        for index in range(5):
            weights[index] = 1e-6
        for component in range(component_count):
            wm_fraction = _TISSUE_FRACTIONS[component, WM]
            wm_squares += wm_fraction * second_moment[component]
            wm_mass += wm_fraction * mass[component]
            other_squares += (1 - wm_fraction) * second_moment[component]
            other_mass += (1 - wm_fraction) * mass[component]
            weights[COMPONENT_CLASSES[component]] += mass[component] / (total_mass + 1e-9)
        variances[CSF] = variances[GM] = max(other_squares / other_mass, _MIN_VARIANCE)
        variances[WM] = max(wm_squares / wm_mass, _MIN_VARIANCE)
