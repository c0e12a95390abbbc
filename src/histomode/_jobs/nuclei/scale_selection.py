"""Selection of the blob size that corresponds to the nuclei of an image."""

import math
from collections.abc import Sequence

import numpy as np

from histomode._core.arrays import Array
from histomode._core.threads import map_threads
from histomode._jobs.nuclei.blobs import BLOB_DTYPE, find_blobs

# Noise blobs rarely exceed the first quality; nuclei reach the second.
_NOISE_QUALITY, _NUCLEUS_QUALITY = 0.4, 0.7
# A very round, sharp blob needs less than the usual strength of 1.
_HIGH_QUALITY, _MIN_HIGH_QUALITY_STRENGTH = 0.8, 0.6
_MIN_QUANTUM_COUNT = 10  # Contrast in grey levels times diameter in pixels. Less is shot noise.
_MIN_BRIGHT_EXCESS_SD = 4.0  # Noise has as many dark blobs as bright ones; this excess indicates crowded nuclei.
# Quantization contours are significant too, but give as many dark blobs as bright ones.
_DARK_BLOB_PENALTY = 2.0
# Weighted by area (2), colonies would dominate; by perimeter (1), chromocentres would.
_DIAMETER_EXPONENT = 1.5
# Many similar blobs are likelier to be nuclei than one, which may be a well or a colony.
_COUNT_EXPONENT = 0.25
_MAX_WEIGHTED_DIAMETER_PX = 160  # Caps the weight, or the data area of a padded image would outweigh its nuclei.
_SIZES_PER_OCTAVE = 4
_SIZE_TOLERANCE = 1.45  # Blobs within this factor of a size contribute to its score.
_MAX_DIAMETER_PX = 400  # Limit of the estimate: a 25 µm nucleus at 0.06 µm per pixel.
_MIN_DIAMETER_PX = 4.8  # Smaller blobs are the dust and warm pixels of an empty field.
# Octave 0 costs more than all others together, and is skipped for larger nuclei.
_SMALL_NUCLEUS_PX = 16
# With this many blobs it is skipped down to this diameter, which the next octave still resolves.
_AMPLE_BLOB_COUNT, _SMALLEST_COARSE_PX = 25, 9.5
_MIN_COARSE_QUALITY = 0.48  # It is never skipped if all blobs are poorer, as groups of small nuclei are.


def select_blob_scale(
    pyramids: list[list[Array]], valid_masks: list[Array], quantum: float, diameter_px: float | None
) -> tuple[Array, Array]:
    """Search all octaves for blobs, and select those of the dominant size.

    Parameters
    ----------
    pyramids, valid_masks : list
        One pyramid and one full-resolution mask per plane.
    quantum : float
        The difference between adjacent grey levels.
    diameter_px : float or None
        The user-specified diameter.

    Returns
    -------
    blobs, weights : ndarray
        Both are empty if there are no nuclei.
    """

    def search_plane(task: tuple[int, int]) -> Array:
        index, octave = task
        blobs = find_blobs(pyramids[index], valid_masks[index][:: 2**octave, :: 2**octave], octave, quantum)
        blobs["plane_index"] = index
        return blobs[blobs["contrast"] * blobs["diameter"] > _MIN_QUANTUM_COUNT * quantum]

    def search_octaves(octaves: Sequence[int]) -> Array:
        tasks = [
            (index, octave) for octave in octaves for index, pyramid in enumerate(pyramids) if octave < len(pyramid)
        ]
        return np.concatenate([np.zeros(0, BLOB_DTYPE), *map_threads(search_plane, tasks)])

    blobs = search_octaves(range(1, max(map(len, pyramids))))
    selected, weights = _select_dominant_size(blobs, diameter_px)
    min_diameter = _SMALL_NUCLEUS_PX if len(selected) < _AMPLE_BLOB_COUNT else _SMALLEST_COARSE_PX
    is_convincing = (selected["quality"] > _MIN_COARSE_QUALITY).any()
    if not is_convincing or compute_weighted_median(selected["diameter"], weights) < min_diameter:
        blobs = np.concatenate([blobs, search_octaves([0])])
        selected, weights = _select_dominant_size(blobs, diameter_px)
    # Blobs of another size still give the contrast and edge width.
    if diameter_px and not len(selected):
        return _select_dominant_size(blobs, None)
    if not diameter_px and len(selected) and compute_weighted_median(selected["diameter"], weights) < _MIN_DIAMETER_PX:
        return selected[:0], weights[:0]
    return selected, weights


def _select_dominant_size(blobs: Array, diameter_px: float | None) -> tuple[Array, Array]:
    """Return the bright blobs, with weights, of the best-scoring size at which they exceed the noise."""
    max_diameter = max(_MAX_DIAMETER_PX, 2 * (diameter_px or 0))
    blobs = blobs[(blobs["quality"] > _NOISE_QUALITY) & (blobs["diameter"] < max_diameter)]
    is_bright, quality, log_size = blobs["sign"] > 0, blobs["quality"], np.log2(blobs["diameter"])
    quality_weight = np.minimum((quality - _NOISE_QUALITY) / (_NUCLEUS_QUALITY - _NOISE_QUALITY), 1) ** 2
    is_significant = blobs["strength"] > np.where(quality > _HIGH_QUALITY, _MIN_HIGH_QUALITY_STRENGTH, 1)
    sizes = np.log2([diameter_px]) if diameter_px else np.arange(2, log_size.max(initial=3) + 1, 1 / _SIZES_PER_OCTAVE)
    matches_size = np.abs(log_size - sizes[:, None]) < math.log2(_SIZE_TOLERANCE)
    has_bright_excess = (matches_size * quality_weight * blobs["sign"]).sum(axis=1) > _MIN_BRIGHT_EXCESS_SD * np.sqrt(
        (matches_size * quality_weight**2).sum(axis=1)
    )
    has_significant_blobs = (
        matches_size * is_significant * quality_weight * np.where(is_bright, 1, -_DARK_BLOB_PENALTY)
    ).sum(axis=1) > 0
    is_eligible = is_bright & (has_bright_excess[:, None] | (has_significant_blobs[:, None] & is_significant))
    weights = matches_size * is_eligible * quality_weight * blobs["diameter"] ** _DIAMETER_EXPONENT
    # A nucleus at the border merges with its reflection into a larger blob.
    weights *= (2 * blobs["visible_fraction"] - 1) ** 2
    scores = weights.sum(axis=1) * (weights > 0).sum(axis=1) ** _COUNT_EXPONENT
    coarse_size = sizes[(scores * np.minimum(_MAX_WEIGHTED_DIAMETER_PX / 2**sizes, 1) ** _DIAMETER_EXPONENT).argmax()]
    # Within one octave, the uncapped scores are unbiased.
    best_weights = weights[(scores * (np.abs(sizes - coarse_size) < 1)).argmax()]
    # Favour the best outlines; the others are often pairs or fragments of nuclei.
    return blobs[best_weights > 0], (best_weights * quality**4)[best_weights > 0]


def compute_weighted_median(values: Array, weights: Array) -> float:
    """Return the smallest of `values` at which the cumulative weight reaches half of the total."""
    order = np.argsort(values)
    cumulative_weights = np.cumsum(weights[order])
    return float(values[order[np.searchsorted(cumulative_weights, cumulative_weights[-1] / 2)]])
