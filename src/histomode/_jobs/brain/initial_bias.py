"""Estimates of the bias field that need no tissue model.

A strong field broadens the histogram, and a model fitted to it can converge to a field that absorbs tissue
contrast. Two nearby voxels with low gradients usually belong to one tissue, so their ratio depends on the
field alone.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from histomode._core.arrays import Array
from histomode._jobs.brain.bias_field import evaluate_basis
from histomode._jobs.brain.head_intensities import compute_local_mean, require_voxels
from histomode._jobs.brain.region import BrainRegion

_MIN_CANDIDATE_PAIR_COUNT = 24_000
_FLAT_PAIR_FRACTION = 0.08  # In a brain, especially at low resolution, most other pairs touch an edge.
# Large enough for the field to exceed the noise, small enough to stay in one tissue.
_PAIR_DISTANCE_MM = 12.0
_ITERATIONS = 6
_RESIDUAL_SCALE = 2.0  # In median residuals: the residual at which a pair's weight is 1/4.
_COEFFICIENT_PRIOR_SD = 0.15  # Ridge prior. It matters only where noise dominates the pairs.
NORMAL_TISSUE_RANGE = (0.65, 1.3)  # Ratios to the local mean. CSF and lesions lie outside it.
_LOCAL_SIGMA_MM = 25.0  # Follows the coil, but not a tumour or a confluent lesion.
_LOCAL_ITERATIONS = 3


def estimate_local_field(region: BrainRegion, spacing_mm: Array) -> Array:
    """Return the local mean of the normal tissue, for scans whose tissues cannot be modelled."""
    signal, is_interior = region.signal, region.depth_mm > 0
    values = signal.ravel()[region.sample_indices]
    field = np.full(signal.shape, np.median(require_voxels(values[values > values.mean() / 2])), np.float32)
    for _ in range(_LOCAL_ITERATIONS):
        ratio = signal / field
        is_normal = is_interior & (ratio > NORMAL_TISSUE_RANGE[0]) & (ratio < NORMAL_TISSUE_RANGE[1])
        field *= compute_local_mean(ratio, is_normal, _LOCAL_SIGMA_MM / spacing_mm)
    return field


@dataclass(frozen=True)
class FlatPairs:
    """Pairs of low-gradient voxels: the log ratio of each, and the difference of each basis term."""

    log_ratios: Array
    design_matrix: Array

    @classmethod
    def from_region(cls, region: BrainRegion, signal: Array, powers: Array) -> Self:
        """Select the pairs with the lowest relative gradient. `powers` is as in `evaluate_basis`."""
        shape, flat_signal = signal.shape, signal.ravel()
        first = np.resize(region.sample_indices, max(_MIN_CANDIDATE_PAIR_COUNT, len(region.sample_indices)))
        offsets = np.ceil(_PAIR_DISTANCE_MM / region.spacing_mm).astype(np.intp) * region.strides
        # The number of offsets is odd, so each repetition of a small sample uses a different offset.
        second = first + np.resize(np.r_[offsets, -offsets, offsets.sum()], len(first))
        is_inside = region.mask.take(second, mode="clip") & (region.depth_mm.take(second, mode="clip") > 0)
        endpoints = np.array([first[is_inside], second[is_inside]])
        neighbourhoods = flat_signal[endpoints + np.r_[0, region.strides, -region.strides][:, None, None]]
        means = neighbourhoods.mean(axis=0).clip(0.02)
        gradients = neighbourhoods[1 : len(shape) + 1] - neighbourhoods[len(shape) + 1 :]
        roughness = ((gradients**2).sum(axis=0) / means**2).max(axis=0)
        roughness[~neighbourhoods.all(axis=(0, 1))] = np.inf
        flattest = np.argsort(roughness, kind="stable")[: int(_FLAT_PAIR_FRACTION * len(roughness))]
        first_basis, second_basis = (
            evaluate_basis(powers, np.unravel_index(indices[flattest], shape), shape) for indices in endpoints
        )
        return cls(np.log(means[0, flattest] / means[1, flattest]), first_basis - second_basis)

    def compute_median_residual(self, coefficients: Array) -> float:
        """Return the median absolute residual of the field with `coefficients`."""
        residuals = np.sort(np.abs(self._compute_residuals(coefficients)))
        return 1e-3 + (float(residuals[len(residuals) // 2]) if len(residuals) else 0)

    def fit_coefficients(self) -> Array:
        """Fit the field's coefficients by iteratively reweighted least squares."""
        design_matrix, term_count = self.design_matrix, len(self.design_matrix)
        coefficients = np.zeros(term_count)
        for _ in range(_ITERATIONS):
            scale = _RESIDUAL_SCALE * self.compute_median_residual(coefficients)
            weighted = design_matrix / (1 + (self._compute_residuals(coefficients) / scale) ** 2) ** 2
            normal_matrix = (
                np.einsum("in,jn->ij", weighted, design_matrix)
                + np.eye(term_count) * (scale / _COEFFICIENT_PRIOR_SD) ** 2
            )
            coefficients = np.linalg.solve(normal_matrix, np.einsum("in,n->i", weighted, self.log_ratios))
        return coefficients

    def _compute_residuals(self, coefficients: Array) -> Array:
        return self.log_ratios - np.einsum("i,in->n", coefficients.astype(np.float32), self.design_matrix)
