"""The polynomial bias field, and the correction of a scan with it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from histomode._core.arrays import Array
from histomode._core.threads import map_threads, split_range
from histomode._jobs.brain.levels import LevelScale

DEGREE = 3  # A coil's field is mainly a gradient and a bright centre.
MAX_LOG_FIELD = 2.0  # Clipping limit: a polynomial diverges in corners that contain no tissue.


def tabulate_polynomials(length: int) -> Array:
    """Return the Legendre polynomials up to `DEGREE` at `length` positions, one row per degree."""
    return np.polynomial.legendre.legvander(np.linspace(-1, 1, length), DEGREE).T.astype(np.float32, order="C")


def evaluate_basis(powers: Array, indices: Sequence[Array], shape: tuple[int, ...]) -> Array:
    """Evaluate products of Legendre polynomials at selected voxels.

    Parameters
    ----------
    powers : ndarray of shape (term_count, ndim)
        The degree of each term along each axis.
    indices : sequence of ndarray
        The voxel indices along each axis of an array of `shape`.

    Returns
    -------
    ndarray of shape (term_count, voxel_count)
    """
    basis = np.ones((len(powers), len(indices[0])), np.float32)
    for length, index, power in zip(shape, indices, powers.T, strict=True):
        basis *= tabulate_polynomials(length).take(index, axis=1)[power]
    return basis


@dataclass(frozen=True)
class BiasField:
    """The Legendre coefficients of the log field, indexed by the degree along each axis."""

    terms: Array

    def correct_signal(self, signal: Array, mask: Array, scale: LevelScale) -> tuple[Array, Array]:
        """Return the field at every voxel, and ``signal / field`` as levels that are 0 outside `mask`."""
        terms = self.terms.astype(np.float32)
        for length in signal.shape[:-1]:
            terms = np.einsum("p...,pn->...n", terms, tabulate_polynomials(length))
        row_coefficients, row_basis = terms.reshape(DEGREE + 1, -1).T, tabulate_polynomials(signal.shape[-1])
        field, levels = np.empty(signal.shape, np.float32), np.empty(signal.shape, np.uint8)
        rows = [array.reshape(len(row_coefficients), -1) for array in (field, levels, signal, mask)]

        def correct_chunk(chunk: tuple[int, int]) -> None:
            field, levels, signal, mask = (array[slice(*chunk)] for array in rows)
            np.einsum("rp,pn->rn", row_coefficients[slice(*chunk)], row_basis, out=field)
            np.exp(field.clip(-MAX_LOG_FIELD, MAX_LOG_FIELD, out=field), out=field)
            np.multiply(scale.to_levels(signal / field), mask, out=levels)

        map_threads(correct_chunk, split_range(len(row_coefficients), 500, chunks_per_thread=16))
        return field, levels
