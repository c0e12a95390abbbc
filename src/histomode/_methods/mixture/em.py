"""Expectation-maximization on a histogram."""

import math
from typing import NamedTuple

import numpy as np

from histomode._compiler.jit import inline_kernel, kernel
from histomode._core.arrays import Array
from histomode._methods.thresholds.clipping import classify_ends
from histomode._methods.thresholds.histogram import Histogram
from histomode._methods.thresholds.uniform_bins import estimate_grey_level

_GROUPS_PER_SCALE = 256
# Minimum log-likelihood gain per pixel and accelerated cycle, in nats. Gives about five digits.
_TOLERANCE = 1e-12
_MAX_CENSORED_DEVIATIONS = 2  # A mean this far beyond a clipped end has 2% of its class observed.
_MIN_WEIGHT = 1e-300
_LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2


class GroupedLevels(NamedTuple):
    """The input of EM. Values are offsets from the minimum, in units of `scale`."""

    groups: Array  # Per group: probability, mean, variance, and the direction (±1) of a clipped tail or 0.
    scale: float
    min_variance: float


def group_levels(histogram: Histogram, classes: int, *, with_tails: bool = True) -> GroupedLevels:
    """Merge levels into narrow groups that keep their exact mean and variance.

    Group boundaries are uniform in value, in rank and in cumulative count, which preserves gaps, tails and
    narrow peaks.
    """
    scale = max(float(histogram.offsets[-1]), 1e-50)
    positions, probabilities = histogram.offsets / scale, histogram.counts / histogram.total
    starts = np.arange(len(histogram))
    group_count = max(_GROUPS_PER_SCALE, 8 * classes)
    if starts.size > 3 * group_count:
        # The factor avoids ties with levels.
        fractions = np.arange(1, group_count) / group_count * (1 + 1e-7)
        by_value = np.searchsorted(positions, fractions * positions[-1])
        by_count = np.searchsorted(np.cumsum(probabilities), fractions)
        by_rank = fractions * starts.size
        starts = np.unique(np.r_[0, 1, by_value, by_count, by_rank, starts[-1]].astype(np.intp))
    groups = np.zeros((starts.size, 4))
    groups[:, 0] = np.add.reduceat(probabilities, starts)
    groups[:, 1] = np.add.reduceat(probabilities * positions, starts) / groups[:, 0]
    residuals = positions - np.repeat(groups[:, 1], np.diff(starts, append=len(histogram)))
    groups[:, 2] = np.add.reduceat(probabilities * residuals * residuals, starts) / groups[:, 0]
    level = estimate_grey_level(histogram) / scale
    for row, direction, end in zip((0, -1), (-1, 1), classify_ends(histogram), strict=True):
        if with_tails and end == "clipped tail":
            groups[row, 1] -= direction * level / 2
            groups[row, 3] = direction
    return GroupedLevels(groups, scale, max(level**2 / 12, 1e-200))


@inline_kernel
def _compute_log_tail(z: float) -> float:
    """Return the logarithm of the standard normal's mass above `z`."""
    if z < 30:
        return math.log(math.erfc(z / math.sqrt(2)) / 2)
    return -z * z / 2 - math.log(z + 1 / z) - _LOG_ROOT_TWO_PI


@kernel
def _update_state(groups: Array, min_variance: float, state: Array, scratch: Array, updated: Array) -> float:
    classes = state.shape[1]
    log_scales, inverses, posteriors = scratch[0], scratch[1], scratch[2]
    masses, moments_1, moments_2 = scratch[3], scratch[4], scratch[5]
    for k in range(classes):
        log_scales[k] = state[0, k] - state[2, k] - _LOG_ROOT_TWO_PI
        inverses[k] = math.exp(-state[2, k])
    likelihood = 0.0
    for group in range(len(groups)):
        probability, value = groups[group, 0], groups[group, 1]
        variance, direction = groups[group, 2], groups[group, 3]
        max_log, total = -np.inf, 0.0
        for k in range(classes):
            z = (value - state[1, k]) * inverses[k]
            posteriors[k] = log_scales[k] - (z * z + variance * inverses[k] ** 2) / 2
            if direction:
                posteriors[k] = state[0, k] + _compute_log_tail(direction * z)
            max_log = max(max_log, posteriors[k])
        for k in range(classes):
            posteriors[k] = math.exp(posteriors[k] - max_log) if posteriors[k] > max_log - 40 else 0.0
            total += posteriors[k]
        likelihood += probability * (max_log + math.log(total))
        for k in range(classes):
            z = (value - state[1, k]) * inverses[k]
            first, second = z, z * z + variance * inverses[k] ** 2
            if direction:  # Moments of the normal distribution truncated at the clipped end.
                first = direction * math.exp(-z * z / 2 - _LOG_ROOT_TWO_PI - _compute_log_tail(direction * z))
                second = 1 + z * first
            responsibility = probability * posteriors[k] / total
            masses[k] += responsibility
            moments_1[k] += responsibility * first
            moments_2[k] += responsibility * second
    for k in range(classes):
        mass = max(masses[k], _MIN_WEIGHT)
        shift = moments_1[k] / mass
        updated[0, k] = math.log(mass)
        updated[1, k] = state[1, k] + shift / inverses[k]
        updated[2, k] = math.log(max((moments_2[k] / mass - shift**2) / inverses[k] ** 2, min_variance)) / 2
    return likelihood


def make_state(grouped: GroupedLevels, weights: Array, offsets: Array, variances: Array) -> Array:
    """Return the EM state: rows of log weights, means and log deviations, in the units of `grouped`."""
    scaled = np.maximum(variances / grouped.scale**2, grouped.min_variance)
    return np.array([np.log(weights / weights.sum()), offsets / grouped.scale, np.log(scaled) / 2])


def has_censored_class(grouped: GroupedLevels, state: Array) -> bool:
    """Return whether a class has drifted beyond a clipped end, which shows that the spike is not a tail."""
    for _, clip, _, direction in grouped.groups[[0, -1]]:
        distances = direction * (state[1] - clip) / np.exp(state[2])
        if (distances > 0).sum() > 1 or distances.max() > _MAX_CENSORED_DEVIATIONS:
            return True
    return False


def run_em_iteration(grouped: GroupedLevels, state: Array) -> tuple[float, Array]:
    """Return the mean log-likelihood of `state`, and the state after one unaccelerated iteration."""
    updated, scratch = np.empty_like(state), np.zeros((6, state.shape[1]))
    return _update_state(grouped.groups, grouped.min_variance, state, scratch, updated), updated


def run_em(grouped: GroupedLevels, state: Array, max_iterations: int) -> tuple[Array, int, bool]:
    """Run EM with the squared extrapolation of Varadhan and Roland (2008). The likelihood is monotone.

    Returns the state, the iteration count, and whether the likelihood converged.
    """
    previous, max_step_size, iterations = -math.inf, 1.0, 0
    while iterations + 3 <= max_iterations:
        likelihood, once = run_em_iteration(grouped, state)
        if likelihood - previous < _TOLERANCE:
            return once, iterations + 1, True
        previous = likelihood
        plain_likelihood, twice = run_em_iteration(grouped, once)
        change, curvature = once - state, twice - 2 * once + state
        # The metric weights each parameter by its effect on the density.
        metric = np.exp([state[0], state[0] - 2 * state[2], state[0]])
        step_size = math.sqrt(np.vdot(metric, change**2) / (np.vdot(metric, curvature**2) + 1e-300))
        step_size = min(max(step_size, 1.0), max_step_size)
        extrapolated = state + 2 * step_size * change + step_size**2 * curvature
        extrapolated[0] -= np.logaddexp.reduce(extrapolated[0])
        extrapolated[2] = extrapolated[2].clip(math.log(grouped.min_variance) / 2, 10)
        extrapolated_likelihood, stabilized = run_em_iteration(grouped, extrapolated)
        iterations += 3
        if extrapolated_likelihood >= plain_likelihood and stabilized[0].min() > math.log(_MIN_WEIGHT):
            state = stabilized
            max_step_size *= 4 if step_size == max_step_size else 1
        else:
            state, max_step_size = twice, max(step_size / 4, 1.0)
    return state, iterations, False
