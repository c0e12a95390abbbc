"""Classification of nuclei by a marker, and the scores that follow from the classes."""

import math
from collections.abc import Sequence
from typing import TypedDict

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
lazy from scipy import spatial

from histomode._core.arrays import Array

CHROMOGEN_THRESHOLD_OD = 0.2  # The customary lower limit of weak (1+) nuclear DAB, and QuPath's default.
HOT_SPOT_COUNT = 500  # Nuclei in a hot spot, as Ki-67 grading guidelines ask.

_GRADE_STEP_OD = 0.2  # From the threshold to moderate (2+) staining, and from there to strong (3+).
_BINS_PER_OCTAVE = 32  # Of the intensity histogram: a threshold is resolved to 2%.
_MIN_POSITIVE_SD = 3.0  # A positive nucleus exceeds its background by this many of the background's SD.
# The dimmer of two classes is negative if its median is under this fraction of the brighter class's.
_MAX_NEGATIVE_RATIO = 0.25
_MIN_POSITIVE_CLASS_SD = 4.0  # With a lower median, the brighter class is the tail of the negative nuclei.
# A single population is autofluorescence or bleed-through if its median is under the first fraction of the
# background. It is positive above the second. In between it needs this many SD of the background, much of which may
# be the camera's offset.
_MIN_UNIFORM_CONTRAST, _SUFFICIENT_UNIFORM_CONTRAST, _SUFFICIENT_UNIFORM_SD = 0.3, 0.8, 20.0
_MIN_OUTLIER_RATIO = 3.0  # Nuclei of a negative population vary by less than this factor above their median.
_HOT_SPOT_BLOCK_COUNT, _MAX_HOT_SPOT_TRIALS = 100, 2000  # Nuclei per block of the screening; exact trials.
_LEAF_SIZE = 100  # With fewer nuclei per leaf, the k-d tree of a slide takes more memory than its points.


class MarkerHistogram(TypedDict):
    """What a threshold is estimated from. Histograms of several images add up.

    `bins` are the occupied logarithmic bins of the positive corrected intensities, and `counts` their
    nuclei. `background` and `background_sd` are medians over all `count` nuclei.
    """

    bins: list[int]
    counts: list[int]
    count: int
    background: float
    background_sd: float


def make_marker_histogram(objects: Array) -> MarkerHistogram:
    """Summarize the ``marker_`` columns of a table."""
    is_known = np.isfinite(objects["marker_intensity"])
    intensities = objects["marker_intensity"][is_known]
    bins, counts = np.unique(np.floor(np.log2(intensities[intensities > 0]) * _BINS_PER_OCTAVE), return_counts=True)
    background, background_sd = (
        float(np.median(objects[name][is_known])) if len(intensities) else 0.0
        for name in ("marker_background", "marker_background_sd")
    )
    return {
        "bins": bins.astype(int).tolist(),
        "counts": counts.tolist(),
        "count": len(intensities),
        "background": background,
        "background_sd": background_sd,
    }


def estimate_threshold(histograms: Sequence[MarkerHistogram]) -> tuple[float | None, bool]:
    """Return the threshold of a fluorescent marker, and whether negative nuclei determined it.

    It is Otsu's threshold of the square roots of the intensities, provided that the dimmer class looks
    negative and the brighter one positive. Otherwise there is one population, and the background decides
    whether it is positive. The threshold is None if there are no nuclei.
    """
    if not (histograms := [histogram for histogram in histograms if histogram["count"]]):
        return None, True
    noise = float(np.median([histogram["background_sd"] for histogram in histograms]))
    floor = _MIN_POSITIVE_SD * noise
    bins, indices = np.unique([b for histogram in histograms for b in histogram["bins"]], return_inverse=True)
    counts = np.bincount(indices, [n for histogram in histograms for n in histogram["counts"]], len(bins))
    counts = np.append(sum(histogram["count"] for histogram in histograms) - counts.sum(), counts)
    values = np.append(0, 2 ** ((bins + 0.5) / _BINS_PER_OCTAVE))[counts > 0]
    counts = counts[counts > 0]
    if values[-1] <= floor:
        return floor, True
    if len(values) > 1:
        # Noise is no evidence for a split.
        roots, ranks = np.sqrt(np.maximum(values, noise)), np.cumsum(counts)
        sums = np.cumsum((roots - np.average(roots, weights=counts)) * counts)
        split = int((sums[:-1] ** 2 / (ranks[:-1] * (ranks[-1] - ranks[:-1]))).argmax())
        dim, bright = values[np.searchsorted(ranks, [ranks[split] / 2, (ranks[split] + ranks[-1]) / 2])]
        if dim < _MAX_NEGATIVE_RATIO * bright and bright > _MIN_POSITIVE_CLASS_SD * noise:
            return max(floor, float(roots[split : split + 2].mean() ** 2)), True
    background = float(np.median([histogram["background"] for histogram in histograms]))
    threshold = max(floor, _MIN_UNIFORM_CONTRAST * background)
    sufficient_level = max(threshold, min(_SUFFICIENT_UNIFORM_CONTRAST * background, _SUFFICIENT_UNIFORM_SD * noise))
    median = float(values[np.searchsorted(np.cumsum(counts), counts.sum() / 2)])
    return threshold if median > sufficient_level else max(sufficient_level, _MIN_OUTLIER_RATIO * median), False


def compute_h_score(intensities: Array, is_positive: Array, threshold: float) -> float | None:
    """Return the percentage of weak nuclei, plus twice that of moderate and thrice that of strong ones."""
    grades = 1 + sum(intensities > threshold + step * _GRADE_STEP_OD for step in (1, 2))
    return 100 * float(np.mean(grades * is_positive)) if len(intensities) else None


def compute_hot_spot_fraction(y: Array, x: Array, is_positive: Array) -> float | None:
    """Return the highest positive fraction among the `HOT_SPOT_COUNT` nuclei nearest to any one nucleus.

    With many nuclei, only those whose surroundings on a coarse grid are most positive are tried.
    """
    if len(y) <= HOT_SPOT_COUNT:
        return float(is_positive.mean()) if len(y) else None
    points = np.column_stack([y, x])
    tree, trials = spatial.KDTree(points, _LEAF_SIZE, balanced_tree=False), np.arange(len(y))
    if len(y) > _MAX_HOT_SPOT_TRIALS:
        radii = tree.query(points[:: len(y) // 100], [_HOT_SPOT_BLOCK_COUNT])[0]
        row, column = (points // max(math.sqrt(math.pi) * np.median(radii), 1)).astype(np.intp).T
        sums = np.zeros((2, row.max() + 3, column.max() + 3))
        np.add.at(sums, (is_positive.astype(np.intp), row + 1, column + 1), 1)
        negative, positive = sliding_window_view(sums, (3, 3), (1, 2)).sum(axis=(3, 4))
        scores = (positive / np.maximum(positive + negative, HOT_SPOT_COUNT))[row, column]
        trials = np.argsort(-scores, kind="stable")[:_MAX_HOT_SPOT_TRIALS]
    return float(is_positive[tree.query(points[trials], HOT_SPOT_COUNT)[1]].mean(axis=1).max())
