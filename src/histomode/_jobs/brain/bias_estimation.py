"""Joint estimation of the multiplicative bias field and the tissue model.

The log field is a polynomial, fitted to pure GM and WM. Anatomy also varies smoothly, and two measures keep
it out of the field: each tissue has a separate term for darkening towards the surface, and curvature is
retained only where it exceeds the regional variation within the tissues.
"""

import itertools

import numpy as np

from histomode._compiler.jit import kernel
from histomode._core.arrays import Array
from histomode._core.threads import map_threads
from histomode._jobs.brain.bias_field import DEGREE, MAX_LOG_FIELD, BiasField, evaluate_basis
from histomode._jobs.brain.initial_bias import FlatPairs
from histomode._jobs.brain.levels import LevelSample, LevelScale
from histomode._jobs.brain.model import GM, LEVELS, WM, TissueModel, count_levels
from histomode._jobs.brain.region import BrainRegion

_SURFACE_DECAY_MM = 4.0  # Decay length, in depth, of partial-volume mixing with CSF and cortex.
# Minimum axis length per polynomial degree. In a thin slab, bias and anatomy are confounded.
_VOXELS_PER_DEGREE = 4
# Lower bound of the CSF-GM contrast divided by the GM-WM contrast: about half of the typical ratio.
_MIN_CSF_CONTRAST_RATIOS = {"T1": 0.6, "T2": 0.6, "PD": 0.15}
_MAX_ITERATIONS = 40
# RMS change of the log field. At twice this value, the stopping point affects the labels.
_CONVERGENCE_TOLERANCE = 5e-4
_EM_ITERATIONS = 4  # Expectation-maximisation iterations per update of the field.
# Over-relaxation limit. The purity weights favour the current field, so unit steps are too short.
_MAX_STEP_SIZE = 3.0
# Maximum median residual of the flat pairs, relative to that of the initial field. Real brains reach 1.07.
# Above the limit, the field is absorbing tissue contrast, which the histogram cannot reveal.
_MAX_RESIDUAL_RATIO = 1.12
_BLOCKS_PER_AXIS = 5  # A block is then about as large as a lobe, the cerebellum or the deep nuclei.
# Curvature caused by anatomy alone, divided by the SD between blocks, by number of dimensions.
_ANATOMY_CURVATURE_RATIOS = {2: 3.0, 3: 2.0}
_SURFACE_TERM_COUNT = 4  # An intercept and a surface-decay term for each of GM and WM.
_VOXELS_PER_TASK = 6000  # Fixed, so that the sums are independent of the thread count.


def estimate_bias_field(fit: JointFit, contrast: str) -> tuple[BiasField, LevelSample, bool]:
    """Estimate the bias field by alternating between the field and the tissue model.

    Parameters
    ----------
    fit : JointFit
        A new fit, which this function changes.
    contrast : {"T1", "T2", "PD"}

    Returns
    -------
    bias : BiasField
    sample : LevelSample
        The corrected sample voxels and their tissue model.
    converged : bool
    """
    fit.contrast, pairs, initial_coefficients = contrast, fit.pairs, fit.initial_coefficients
    fit.reset_coefficients(initial_coefficients)
    converged = fit.iterate_to_convergence(DEGREE)
    if pairs.compute_median_residual(fit.coefficients) > _MAX_RESIDUAL_RATIO * pairs.compute_median_residual(
        initial_coefficients
    ):
        fit.reset_coefficients(initial_coefficients)
        converged = True
    fit.shrink_anatomical_terms()
    converged &= fit.iterate_to_convergence(1)
    fit.reset_model()

    terms = np.zeros((DEGREE + 1,) * fit.powers.shape[1])
    terms[tuple(fit.powers.T)] = fit.coefficients
    terms.flat[0] = -fit.coefficients @ fit.basis_means
    # The field is smooth, so a voxel's gain also applies to its neighbours.
    neighbour_levels = fit.scale.to_levels(fit.neighbours * fit.gain) * fit.is_neighbour_inside
    sample = LevelSample(fit.scale.to_levels(fit.corrected), neighbour_levels, fit.scale, fit.model)
    return BiasField(terms), sample, converged


class JointFit:
    """The current bias field and tissue model, evaluated at the sample voxels of a region.

    The constructor does the work that needs no contrast. Its `signal` is ``region.signal``, or a denoised version.
    """

    contrast: str
    scale: LevelScale
    model: TissueModel

    def __init__(self, region: BrainRegion, signal: Array) -> None:
        self.signal = signal.ravel()[region.sample_indices]
        self.neighbours = region.gather_neighbours(signal)
        self.is_neighbour_inside = region.gather_neighbours(region.mask)
        self.neighbour_means = self.neighbours.mean(axis=0)
        self.surface_decay = np.exp(region.depth_mm.ravel()[region.sample_indices] / -_SURFACE_DECAY_MM)
        shape = signal.shape
        max_powers = [min(DEGREE, (length - 2) // _VOXELS_PER_DEGREE) for length in shape]
        powers = itertools.product(*(range(power + 1) for power in max_powers))
        self.powers = np.array(sorted((p for p in powers if sum(p) <= DEGREE), key=sum))[1:]
        self.degrees = self.powers.sum(axis=1)
        indices = np.unravel_index(region.sample_indices, shape)
        # The blocks divide the sample, not the box, which depends on the mask.
        self.block_indices = np.ravel_multi_index(
            [(index - index.min()) * _BLOCKS_PER_AXIS // (np.ptp(index) + 1) for index in indices],
            [_BLOCKS_PER_AXIS] * len(shape),
        )
        self.basis = evaluate_basis(self.powers, indices, shape)
        self.basis_means = self.basis.mean(axis=1)
        self.basis -= self.basis_means[:, None]
        self.gram_matrix = np.einsum("in,jn->ij", *[self.basis[:, ::5].astype(float)] * 2) / len(self.signal[::5])
        self.gram_matrix += 1e-6 * np.eye(len(self.gram_matrix))
        self.coefficients = np.zeros(len(self.powers))
        self.pairs = FlatPairs.from_region(region, signal, self.powers)
        self.initial_coefficients = self.pairs.fit_coefficients()

    def reset_coefficients(self, coefficients: Array) -> None:
        self.update_coefficients(coefficients - self.coefficients)
        self.reset_model()

    def reset_model(self) -> None:
        self.scale = LevelScale.from_signal(self.corrected, csf_is_bright=self.contrast != "T1")
        counts = count_levels(self.scale.to_levels(self.corrected))
        model = TissueModel.from_histogram(counts, _MIN_CSF_CONTRAST_RATIOS[self.contrast])
        self.model = model.refine_low_contrast(counts)

    def iterate_to_convergence(self, degree: int) -> bool:
        """Alternately fit the model and the field terms up to `degree`; return whether they converged."""
        term_count = int(np.count_nonzero(self.degrees <= degree))
        gram_matrix, update, step_size = self.gram_matrix[:term_count, :term_count], np.zeros(term_count), 1.0
        for _ in range(_MAX_ITERATIONS):
            levels = self.scale.to_levels(self.corrected)
            self.model = self.model.run_em(count_levels(levels), _EM_ITERATIONS)
            full_update = self._solve_regression(self._mask_inconsistent_levels(levels), term_count)[
                _SURFACE_TERM_COUNT:
            ]
            step_size = (
                step_size / 2 if full_update @ gram_matrix @ update < 0 else min(1.3 * step_size, _MAX_STEP_SIZE)
            )
            update = step_size * full_update
            self.update_coefficients(update)
            if update @ gram_matrix @ update < _CONVERGENCE_TOLERANCE**2:
                return True
        return False

    def shrink_anatomical_terms(self) -> None:
        """Shrink the terms of each degree above 1 by the fraction that anatomy could explain."""
        levels = self._mask_inconsistent_levels(self.scale.to_levels(self.corrected))
        tissues, weights, residuals = (table[levels] for table in self._tabulate_regression_inputs())
        surface = self._solve_regression(levels, 0).reshape(2, 2)[tissues]
        residuals = residuals - surface[:, 0] - surface[:, 1] * self.surface_decay
        groups = 2 * self.block_indices + tissues
        weight_sums, residual_sums, noise_terms = (
            np.bincount(groups, terms) for terms in (weights, weights * residuals, (weights * residuals) ** 2)
        )
        between_block_variance = max(
            np.sum((residual_sums**2 - noise_terms) / (weight_sums + 1e-9)) / (weight_sums.sum() + 1e-9), 0
        )

        to_orthonormal = np.linalg.cholesky(self.gram_matrix).T
        orthonormal_coefficients = to_orthonormal @ self.coefficients
        energies = np.bincount(self.degrees, orthonormal_coefficients**2)[self.degrees] + 1e-12
        anatomy_fractions = np.minimum(
            _ANATOMY_CURVATURE_RATIOS[self.powers.shape[1]] ** 2 * between_block_variance / energies, 1
        )
        # Squaring the fraction leaves a strong field almost unchanged.
        self.update_coefficients(
            np.linalg.solve(to_orthonormal, -(anatomy_fractions**2) * orthonormal_coefficients * (self.degrees > 1))
        )

    def update_coefficients(self, update: Array) -> None:
        self.coefficients = self.coefficients + np.pad(update, (0, len(self.powers) - len(update)))
        log_field = np.einsum("i,in->n", self.coefficients.astype(np.float32), self.basis)
        self.gain = np.exp(-log_field.clip(-MAX_LOG_FIELD, MAX_LOG_FIELD))
        self.corrected = self.signal * self.gain

    def _mask_inconsistent_levels(self, levels: Array) -> Array:
        """Set `levels` to 0 where the neighbourhood mean is of another tissue (noise or an edge)."""
        tissues = np.searchsorted(self.model.midpoints, LEVELS).astype(np.uint8)
        neighbour_levels = self.scale.to_levels(self.neighbour_means * self.gain)
        return levels * (tissues.take(levels) == tissues.take(neighbour_levels))

    def _tabulate_regression_inputs(self) -> tuple[Array, Array, Array]:
        """Return, per level, the likelier tissue (0 GM, 1 WM), its weight and the log ratio to its mean."""
        pure_probabilities = self.model.compute_pure_probabilities()[:, [GM, WM]]
        tissues = pure_probabilities.argmax(axis=1)
        means = np.maximum(self.scale.to_signal(self.model.means[[GM, WM]]), 0.01)[tissues]
        weights = pure_probabilities.max(axis=1) * means**2 / self.model.variances[[GM, WM]][tissues]
        weights[:2] = weights[-1] = 0
        residuals = np.log(np.maximum(self.scale.to_signal(LEVELS), 0.01) / means)
        return tissues, weights / (weights.max() + 1e-30), residuals

    def _solve_regression(self, levels: Array, term_count: int) -> Array:
        """Regress the log ratios on the surface terms and the first `term_count` terms of the field."""
        tables = self._tabulate_regression_inputs()

        def sum_chunk(start: int) -> Array:
            sums = np.zeros((_SURFACE_TERM_COUNT + term_count + 1,) * 2)
            stop = min(start + _VOXELS_PER_TASK, len(levels))
            _sum_products(self.basis, self.surface_decay, levels, *tables, start, stop, sums)
            return sums

        sums = np.sum(map_threads(sum_chunk, range(0, len(levels), _VOXELS_PER_TASK)), axis=0)
        normal_matrix = sums[:-1, :-1]
        return np.linalg.solve(
            normal_matrix + (1e-5 * normal_matrix.max() + 1e-9) * np.eye(len(normal_matrix)), sums[:-1, -1]
        )


@kernel(fastmath={"reassoc", "contract"})
def _sum_products(
    basis: Array,
    surface_decay: Array,
    levels: Array,
    tissues: Array,
    weights: Array,
    residuals: Array,
    start: int,
    stop: int,
    sums: Array,
) -> None:
    """Write the weighted normal equations of the sample voxels ``start:stop`` to `sums`.

    The rows of `sums` are the surface terms, the field's terms and the residual. `tissues`, `weights` and
    `residuals` are indexed by level.
    """
    size, count = len(sums), stop - start
    rows = np.zeros((size + 1, count), np.float32)
    sqrt_weights = rows[size]
    for n in range(count):
        level = levels[start + n]
        sqrt_weights[n] = np.sqrt(weights[level])
        rows[2 * tissues[level], n] = sqrt_weights[n]
        rows[2 * tissues[level] + 1, n] = sqrt_weights[n] * surface_decay[start + n]
        rows[size - 1, n] = sqrt_weights[n] * residuals[level]
    for i in range(_SURFACE_TERM_COUNT, size - 1):
        for n in range(count):
            rows[i, n] = sqrt_weights[n] * basis[i - _SURFACE_TERM_COUNT, np.uint64(start + n)]
    for i in range(size):
        for j in range(i + 1):
            total = np.float32(0)
            for n in range(count):
                total += rows[i, n] * rows[j, n]
            sums[i, j] = sums[j, i] = total
