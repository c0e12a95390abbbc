"""The intraclass correlation of several raters."""

from typing import NamedTuple

import numpy as np
from scipy import special

from histomode._core.arrays import Array


class Icc(NamedTuple):
    """An intraclass correlation and its 95% confidence interval."""

    estimate: float
    lower: float
    upper: float


def compute_icc(ratings: Array) -> Icc | None:
    """Return ICC(2,1) of Shrout and Fleiss (1979): two-way random effects, absolute agreement, one rating.

    `ratings` has one row per target and one column per rater. The result is None if it is undefined.
    """
    n, k = ratings.shape
    target_means, rater_means = ratings.mean(axis=1), ratings.mean(axis=0)
    residuals = ratings - target_means[:, None] - rater_means + ratings.mean()
    # The mean squares of a two-way analysis of variance.
    targets, raters = k * target_means.var(ddof=1), n * rater_means.var(ddof=1)
    error = np.square(residuals).sum() / ((n - 1) * (k - 1))
    disagreement = k * raters + (k * n - k - n) * error

    def estimate_icc(f_ratio: float) -> float:
        return float(n * (targets - f_ratio * error) / (f_ratio * disagreement + n * targets))

    if not disagreement + targets:
        return None
    icc = estimate_icc(1)
    terms = k * icc * raters, (n * (1 + (k - 1) * icc) - k * icc) * error
    if not sum(terms):  # The raters agree exactly, or the targets do not differ.
        return Icc(icc, icc, icc)
    # Satterthwaite's degrees of freedom.
    freedom = sum(terms) ** 2 / (terms[0] ** 2 / (k - 1) + terms[1] ** 2 / ((n - 1) * (k - 1)))
    f_ratios = special.fdtri(n - 1, freedom, 0.975), 1 / special.fdtri(freedom, n - 1, 0.975)
    return Icc(icc, *map(estimate_icc, f_ratios))
