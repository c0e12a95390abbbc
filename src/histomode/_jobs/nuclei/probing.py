"""A trial detection on a small window, which tells how well a calibration suits an image."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from histomode._core.arrays import Array
from histomode._jobs.nuclei.decoding import AREA, SUM_QUALITY
from histomode._jobs.nuclei.detection import Calibration, find_candidates

# The quality is averaged with this many working pixels of the quality that the network gives to non-nuclei,
# so that one or two chance objects do not decide it.
_PRIOR_AREA_PX, _PRIOR_QUALITY = 400, 0.4


@dataclass(frozen=True, eq=False)
class Probe:
    """The objects of a trial detection that have a confidence of at least 0.5.

    Attributes
    ----------
    centres : ndarray
        The (y, x) of each in the plane.
    coverage : float
        Their fraction of the window.
    relative_diameter : float
        Their median diameter over the calibration's. 1 if `count` is 0.
    quality : float
        The network's mean certainty of the centres, over all of its foreground, from 0 to 1.
    """

    centres: Array
    coverage: float
    relative_diameter: float
    quality: float

    @property
    def count(self) -> int:
        return len(self.centres)


def crop_probe_window(
    plane: Array, centre: Sequence[float] | Array, calibration: Calibration, size_px: int
) -> tuple[Array, Array]:
    """Return `size_px` working pixels square around the (y, x) `centre` of a (Y, X[, S]) `plane`, and their corner."""
    sizes = np.minimum(size_px * calibration.pixel_sizes[1:], plane.shape[:2]).astype(int)
    top, left = corner = np.clip(centre - sizes / 2, 0, plane.shape[:2] - sizes).astype(int)
    return plane[top : top + sizes[0], left : left + sizes[1]], corner


def probe_window(plane: Array, centre: Sequence[float] | Array, calibration: Calibration, size_px: int) -> Probe:
    """Detect in the window of `crop_probe_window`."""
    calibration = replace(calibration, diameter_px=calibration.diameter_px[-2:])
    window, corner = crop_probe_window(plane, centre, calibration, size_px)
    candidates = find_candidates(window[None], calibration)
    sections = candidates.sections[1:, 0]
    quality = (sections[:, SUM_QUALITY].sum() + _PRIOR_QUALITY * _PRIOR_AREA_PX) / (
        sections[:, AREA].sum() + _PRIOR_AREA_PX
    )
    is_nucleus = candidates.confidence[1:] >= 0.5
    nuclei, centres = sections[is_nucleus], corner + candidates.modes[1:][is_nucleus, 1:] * calibration.pixel_sizes[1:]
    if not len(nuclei):
        return Probe(centres, 0, 1, quality)
    return Probe(
        centres=centres,
        coverage=nuclei[:, AREA].sum() / candidates.labels.size,
        relative_diameter=math.sqrt(np.median(nuclei[:, AREA]) / calibration.typical_area_px),
        quality=quality,
    )
