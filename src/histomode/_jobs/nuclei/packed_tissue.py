"""Calibration by trial detections, for packed tissue, whose blobs are often clumps or chromocentres."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from histomode._core.arrays import Array
from histomode._core.threads import map_threads
from histomode._jobs.nuclei.decoding import CROWDING_COVERAGES
from histomode._jobs.nuclei.features import subtract_background
from histomode._jobs.nuclei.fluorescence import PACKED_WORKING_DIAMETER_PX, FluorescenceCalibration
from histomode._jobs.nuclei.probing import Probe, crop_probe_window, probe_window
from histomode._ndimage.filters import apply_minimum_filter, blur_gaussian

_PROBE_PX = 96  # Side of a trial detection, in working pixels: about fifty packed nuclei.
_SURROUNDINGS_DIAMETERS = 4  # The radius within which crowding is measured.
_MAX_PACKED_QUALITY = 0.8  # A dense culture, whose nuclei only touch, has a higher quality.
_MIN_PACKED_COUNT = 12  # Enough nuclei for a median.
_BRIGHT_QUANTILE, _BRIGHT_CONTRASTS = 0.95, 2.2  # The level of the brighter nuclei, and its multiple of the contrast.
_MIN_CONTRAST_FACTOR = 0.4  # Factor of the earlier contrast. In a sparse window, the bright level is noise.
_TRIAL_DIAMETERS_PX = (10, 17, 29, 49, 84)  # Each trial recognises nuclei within a factor of 1.3.
_MAX_SEARCH_ERROR = 1.5  # A factor of the diameter.
_MIN_TRIAL_COUNT, _MIN_TRIAL_QUALITY = 5, 0.48
_MIN_SIGNIFICANCE = 0.8  # The best of several trials on smooth noise stays under this.
_MIN_CLUSTER_SIGNIFICANCE = 1.35  # Debris and the chromatin of a large nucleus stay under this.
_MIN_CLUSTER_DIAMETERS = 4  # A cluster is this many nuclei wide.
_QUALITY_PER_OCTAVE = 0.045  # Offsets the high quality of trials that split large nuclei in two.


class Trial(NamedTuple):
    """A calibration for packed tissue, with the size and the quality that its `probe` measured."""

    calibration: FluorescenceCalibration
    probe: Probe

    @property
    def is_packed(self) -> bool:
        return _is_crowded(self.probe, _MIN_PACKED_COUNT) and self.probe.quality < _MAX_PACKED_QUALITY


def _is_crowded(probe: Probe, min_count: int) -> bool:
    return probe.coverage > CROWDING_COVERAGES[0] and probe.count >= min_count


def try_as_packed(calibration: FluorescenceCalibration, plane: Array, centre: Array, *, is_size_fixed: bool) -> Trial:
    """Detect around the (y, x) `centre` of `plane`, at the diameter of `calibration` and the window's own contrast."""
    calibration = replace(calibration, working_diameter_px=PACKED_WORKING_DIAMETER_PX, edge_width=None)
    flat = replace(calibration, diameter_px=calibration.diameter_px[-2:])
    window, _ = crop_probe_window(plane, centre, flat, _PROBE_PX)
    level = float(np.quantile(subtract_background(flat.resample(window[None])[0]), _BRIGHT_QUANTILE))
    factor = max(level / _BRIGHT_CONTRASTS, _MIN_CONTRAST_FACTOR)
    calibration = replace(calibration, contrast=calibration.contrast * factor)
    probe = probe_window(plane, centre, calibration, _PROBE_PX)
    scale = 1 if is_size_fixed else probe.relative_diameter
    diameters = (*calibration.diameter_px[:-2], *(scale * length for length in calibration.diameter_px[-2:]))
    return Trial(replace(calibration, quality=probe.quality, diameter_px=diameters), probe)


def search_packed_scale(
    plane: Array, aspect: float, diameter_px: float | None, cluster_px: float | None
) -> Trial | None:
    """Return the trial at the best-rated scale, or None if no trial has significant nuclei.

    `plane` is normalized, with no invalid pixels, and its pixels are `aspect` times as wide as high. With
    `cluster_px`, the diameter of blobs that may be clusters of nuclei, only much smaller nuclei are sought.
    """
    stride = max(1, math.isqrt(plane.size) // 64)
    texture = blur_gaussian(np.abs(np.diff(plane[::stride, ::stride], append=plane[::stride, -1:])), 6)
    centre = stride * np.array(np.unravel_index(texture.argmax(), texture.shape))

    def try_diameter(width: float) -> Trial:
        calibration = FluorescenceCalibration(
            diameter_px=(max(width * aspect, 1), width),
            working_diameter_px=PACKED_WORKING_DIAMETER_PX,
            quality=0,
            edge_width=None,
            offset=0,
            contrast=1,
            noise=0,
            nuclear_noise=0,
        )
        return try_as_packed(calibration, plane, centre, is_size_fixed=bool(diameter_px))

    max_width = cluster_px / _MIN_CLUSTER_DIAMETERS if cluster_px else math.sqrt(plane.size) / 2
    widths = [diameter_px] if diameter_px else [width for width in _TRIAL_DIAMETERS_PX if width < max_width]
    trials = [trial for trial in map_threads(try_diameter, widths) if _is_crowded(trial.probe, _MIN_TRIAL_COUNT)]
    if not trials:
        return None
    trial = max(trials, key=lambda trial: _rate_scale(trial.calibration))
    if trial.probe.quality < _MIN_TRIAL_QUALITY:
        return None
    min_significance = _MIN_CLUSTER_SIGNIFICANCE if cluster_px else _MIN_SIGNIFICANCE
    return trial if measure_significance(trial, plane, centre) > min_significance else None


def measure_significance(trial: Trial, plane: Array, centre: Array) -> float:
    """Return the loss of quality when `trial` is repeated on the negative of `plane`, times the root of its count.

    Noise and fibres resemble nuclei as much as their negatives do, but the gaps between nuclei do not.
    """
    negative = replace(trial.calibration, contrast=-trial.calibration.contrast)
    loss = trial.probe.quality - probe_window(plane, centre, negative, _PROBE_PX).quality
    return loss * math.sqrt(trial.probe.count)


def is_better_scale(searched: FluorescenceCalibration, current: FluorescenceCalibration) -> bool:
    """Return whether `searched` is more likely than `current`, and further from it than the search's own error."""
    octaves = math.log2(searched.diameter_px[-1] / current.diameter_px[-1])
    advantage = searched.quality - current.quality + _QUALITY_PER_OCTAVE * min(max(octaves, -1), 1)
    return abs(octaves) > math.log2(_MAX_SEARCH_ERROR) and advantage > 0


def _rate_scale(calibration: FluorescenceCalibration) -> float:
    """Return the score by which calibrations of one image at different diameters are compared."""
    return calibration.quality + _QUALITY_PER_OCTAVE * math.log2(calibration.diameter_px[-1])


def find_typical_surroundings(plane: Array, blobs: Array, diameter: float, contrast: float) -> tuple[Array, float]:
    """Return the (y, x) of the blob with the median fraction of bright pixels around it, and that fraction."""
    stride = max(1, round(diameter / 2))
    levels = plane[::stride, ::stride]
    radius = round(_SURROUNDINGS_DIAMETERS * diameter / stride)
    coverage = blur_gaussian(
        levels > apply_minimum_filter(blur_gaussian(levels, 0.7), radius) + contrast / 3, radius / 2
    )
    centres = np.column_stack([blobs["y"], blobs["x"]])
    coverages = coverage[*np.minimum(centres // stride, np.subtract(levels.shape, 1)).astype(int).T]
    index = np.argsort(coverages)[len(blobs) // 2]
    return centres[index], float(coverages[index])
