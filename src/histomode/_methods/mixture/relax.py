"""Contextual Bayesian relaxation under a normal mixture."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from histomode._core.arrays import Array
from histomode._core.errors import InputError
from histomode._methods.mixture.fit import Mixture
from histomode._methods.relaxation import DEFAULT_STRENGTH, relax_scores
from histomode._methods.thresholds.blocks import Blocks, get_kernel_dtype, map_blocks, validate_pixels
from histomode._methods.thresholds.labelling import get_label_dtype

_TABLE_DEVIATIONS = 8  # Deviations around each mean within which likelihoods are tabulated finely.
_TABLE_ROWS = 32_768


def tabulate_scores(pixels: Array, mixture: Mixture) -> tuple[Array, Array]:
    """Return a table of class log-likelihoods, and the row index of each pixel."""
    radius = _TABLE_DEVIATIONS * np.sqrt(mixture.variances)
    knots = np.unique(np.r_[mixture.means - radius, mixture.means + radius, mixture.means])
    knot_rows = np.linspace(0, _TABLE_ROWS - 1, knots.size)
    scores = mixture.log_densities(np.interp(np.arange(_TABLE_ROWS), knot_rows, knots))
    # Force the log odds of each class against the one below to be monotone in intensity. They would otherwise
    # decrease where the tail of a wide class exceeds that of a narrow one.
    increments = np.diff(np.diff(scores, axis=1), axis=0).clip(min=0)
    log_odds = np.zeros_like(scores)
    for k, anchor in enumerate(np.interp(mixture.means[:-1], knots, knot_rows).round().astype(int)):
        log_odds[anchor + 1 :, k + 1] = np.cumsum(increments[anchor:, k])
        log_odds[:anchor, k + 1] = -np.cumsum(increments[:anchor, k][::-1])[::-1]
        log_odds[:, k + 1] += scores[anchor, k + 1] - scores[anchor, k]
    scores = np.cumsum(log_odds.clip(-1e4, 1e4), axis=1)
    rows = np.empty(pixels.shape, np.int32)

    def find_rows(values: Array) -> Array:
        return np.fmax(np.interp(values, knots, knot_rows + 0.5), 0).astype(np.int32)

    dtype, code_dtype = get_kernel_dtype(pixels.dtype), f"u{pixels.itemsize}"
    is_short = dtype.kind != "f" and 256**dtype.itemsize < pixels.size
    lookup = find_rows(np.arange(256**dtype.itemsize, dtype=code_dtype).view(dtype)) if is_short else None

    def look_up_rows(blocks: Blocks) -> None:
        for values, _, out in blocks:
            out[:] = find_rows(values) if lookup is None else lookup.take(values.view(code_dtype))

    map_blocks(look_up_rows, pixels, None, rows)
    return scores - scores.max(axis=1, keepdims=True), rows


def relax_labels(
    image: ArrayLike,
    mixture: Mixture,
    *,
    mask: ArrayLike | None = None,
    spacing: Sequence[float] | None = None,
    strength: float = DEFAULT_STRENGTH,
) -> Array:
    """Label an image by each pixel's likelihood and its neighbours' labels, until no label changes.

    It starts from the labels given by the mixture's thresholds. This follows the description of contextual
    Bayesian relaxation labelling in Wang, Adalı and Lo (1997), which gives no formula; ours is Besag's.

    Parameters
    ----------
    image : array_like
        A plane or a volume.
    mixture : Mixture
        From `fit_mixture`, on this image or on others like it.
    mask : array_like, optional
        Pixels where this is zero get the label 0 and do not influence their neighbours.
    spacing : sequence of float, optional
        The pixel spacing along each axis. A neighbour's weight is inverse to its squared distance.
    strength : float
        The total weight of all neighbours, in nats. Lower values keep finer detail.

    Returns
    -------
    ndarray
        Labels 1 to K by ascending mean, and 0 where the image is masked out or not finite.

    References
    ----------
    Wang, Adalı and Lo (1997); Besag (1986), for iterated conditional modes.

    Examples
    --------
    >>> import histomode as hm
    >>> import numpy as np
    >>> truth = np.repeat([1, 2], 5000).reshape(100, 100)
    >>> image = np.random.default_rng(0).normal(truth, 0.35)
    >>> labels = hm.relax_labels(image, hm.fit_mixture(image, classes=2))
    >>> bool((labels == truth).mean() > 0.99)
    True
    """
    if not isinstance(mixture, Mixture):
        raise InputError(f"the mixture is a {type(mixture).__name__}; pass the result of fit_mixture")
    pixels, valid_mask = validate_pixels(image, mask)
    if not mixture.classes:
        return np.zeros(pixels.shape, get_label_dtype(0))
    scores, rows = tabulate_scores(pixels, mixture)
    start = mixture.quantize().apply(pixels, valid_mask)
    return relax_scores(scores, start, rows=rows, spacing=spacing, strength=strength).labels
