"""Segmentation of fluorescent vessels, plane by plane. It needs no pixel size."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from histomode._core.arrays import Array
from histomode._core.threads import map_threads
from histomode._ndimage.components import find_components
from histomode._ndimage.filters import blur_gaussian
from histomode._ndimage.resample import downsample, fill_invalid, repeat_pixels, upsample

type Plane = tuple[Array, Array | None]
"""2-D intensities, and a mask that is false at invalid pixels, or None if all are valid."""

# Lengths are in working pixels, which are binned until a typical vessel is narrower than the maximum.
BACKGROUND_SIGMA_PX = 40  # Gaussian neighbourhood of the background: several vessel widths.

_MAX_WIDTH_PX = 30
_BLOCK_PX = 8  # Grid of the background and of the local vessel contrast: one capillary width.
_BLUR_SIGMA_PX = 0.7  # Suppresses shot noise, and keeps vessels that are 2 pixels apart separate.
_SEED_NOISE_RATIO = 5.0  # Contrast over noise that part of each vessel must reach. Noise alone does not.
# The threshold is this weighted sum of the noise, the mean contrast of all vessels, and that of the vessels
# nearby. People draw an outline at about a quarter of a vessel's height.
_NOISE_WEIGHT, _GLOBAL_WEIGHT, _LOCAL_WEIGHT = 0.75, 0.11, 0.13
_RIDGE_GAIN = 0.4  # Unsharp masking that raises thin vessels, and lowers the glow beside bright ones.
_MIN_AREA_PX = 30  # Smaller spots are noise or autofluorescent granules.


@dataclass(frozen=True)
class FluorescenceCalibration:
    """The estimates of a whole fluorescence image, in its own intensity units.

    Attributes
    ----------
    channel : int
        The index of the channel that shows the vessels.
    binning : int
        The side of the block of input pixels that makes one working pixel.
    noise : float
        The root mean square of the background's fluctuation.
    contrast : float
        The mean intensity of the vessels above the background; 0 if there are none.
    """

    channel: int
    binning: int
    noise: float
    contrast: float

    @property
    def threshold(self) -> float:
        """The intensity above the background at which a faint vessel ends."""
        return _NOISE_WEIGHT * self.noise + _GLOBAL_WEIGHT * self.contrast

    @property
    def alignment_px(self) -> int:
        """A tile agrees with the whole image if it starts at a multiple of this many input pixels."""
        return self.binning * _BLOCK_PX


class _Separation:
    """One plane, with the current estimates of its vessel `mask` and its `contrast` to the background."""

    def __init__(self, plane: Plane, binning: int) -> None:
        intensities, valid_mask = plane
        if intensities.dtype.kind == "f" and not (is_finite := np.isfinite(intensities)).all():
            valid_mask = is_finite if valid_mask is None else valid_mask & is_finite
        if valid_mask is not None:
            intensities = fill_invalid(intensities.astype(np.float32), valid_mask)
            valid_mask = downsample(valid_mask, binning) > 0.999
        self.valid_mask = valid_mask
        self.smooth = blur_gaussian(downsample(intensities, binning), _BLUR_SIGMA_PX)
        # A band-pass filter at the scale of a capillary. Uneven light and glow give no response.
        self.edges = blur_gaussian(self.smooth, 2 * _BLUR_SIGMA_PX) - blur_gaussian(self.smooth, _BLOCK_PX)
        # Rounding errors in a constant image must not count as contrast.
        self.min_noise = 1e-5 * float(np.abs(self.smooth).max())
        self.mask = np.zeros(self.smooth.shape, bool)
        self.update_background()
        self.mask = self._restrict(self.contrast > np.maximum(self.contrast, 0).mean())

    def update_background(self) -> None:
        background = _interpolate(self.smooth, self._restrict(~self.mask), BACKGROUND_SIGMA_PX)
        self.contrast = self.smooth - background

    def update_mask(self, calibration: FluorescenceCalibration, local_contrast: Array | float) -> None:
        """Keep the regions above the threshold that are large enough and contain a significant pixel."""
        threshold = calibration.threshold + _LOCAL_WEIGHT * local_contrast
        regions = find_components(self._restrict(self.contrast > threshold), diagonal=True)
        is_seed = self.contrast > _SEED_NOISE_RATIO * calibration.noise
        is_seed &= self.edges > max(_SEED_NOISE_RATIO / 2 * calibration.noise, self.min_noise)
        self.mask = regions.take((regions.areas() >= _MIN_AREA_PX) & (regions.count_true(is_seed) > 3)).to_mask()

    def finish(self, calibration: FluorescenceCalibration) -> Array:
        """Raise the threshold beside bright vessels, whose glow would otherwise widen them."""
        local_contrast = _interpolate(self.contrast, self.mask, _BLOCK_PX)
        self.contrast += _RIDGE_GAIN * (self.smooth - blur_gaussian(self.smooth, 4 * _BLUR_SIGMA_PX))
        self.update_mask(calibration, local_contrast)
        return self.mask

    def sample(self) -> tuple[Array, Array]:
        """Return samples of the contrast below the background, and in the vessels."""
        contrast = self.contrast[::2]
        return contrast[self._restrict(self.contrast < 0)[::2]], contrast[self.mask[::2]]

    def _restrict(self, mask: Array) -> Array:
        return mask if self.valid_mask is None else mask & self.valid_mask


def calibrate_fluorescence(planes: Sequence[Plane], channel: int) -> FluorescenceCalibration:
    """Choose the binning, and estimate noise and contrast, on `planes` that sample one image."""
    return _calibrate(planes, channel)[0]


def calibrate_and_segment(plane: Plane, channel: int) -> tuple[FluorescenceCalibration, Array, Array]:
    """Return the calibration of one `plane`, and the masks of `segment_plane`, without iterating twice."""
    calibration, (separation,) = _calibrate([plane], channel)
    return calibration, *_extract_masks(plane, separation, calibration)


def _calibrate(planes: Sequence[Plane], channel: int) -> tuple[FluorescenceCalibration, list[_Separation]]:
    calibration = FluorescenceCalibration(channel, 1, 0.0, 0.0)
    while True:
        separations = [_Separation(plane, calibration.binning) for plane in planes]
        calibration = _iterate(separations, calibration, estimate=True)
        width = _measure_width([separation.mask for separation in separations])
        is_noisy = calibration.contrast < 0.8 * _SEED_NOISE_RATIO * calibration.noise
        if not (width > _MAX_WIDTH_PX or is_noisy) or min(separations[0].mask.shape) < 5 * BACKGROUND_SIGMA_PX:
            return calibration, separations
        calibration = replace(calibration, binning=2 * calibration.binning)


def segment_plane(plane: Plane, calibration: FluorescenceCalibration, *, estimate: bool) -> tuple[Array, Array]:
    """Segment one plane or tile.

    Parameters
    ----------
    plane : (ndarray, ndarray or None)
        Intensities at full resolution, and their valid mask.
    calibration : FluorescenceCalibration
    estimate : bool
        Whether to estimate noise and contrast in this plane. Both fall with depth in a stack.

    Returns
    -------
    stained, lumen : ndarray of bool
        The labelled wall or lumen, and the dark space inside rings.
    """
    separation = _Separation(plane, calibration.binning)
    return _extract_masks(plane, separation, _iterate([separation], calibration, estimate=estimate))


def _extract_masks(plane: Plane, separation: _Separation, calibration: FluorescenceCalibration) -> tuple[Array, Array]:
    stained = separation.finish(calibration)
    stained, lumen = (
        repeat_pixels(mask, calibration.binning, plane[0].shape) for mask in (stained, _find_lumens(stained))
    )
    return stained, lumen if plane[1] is None else lumen & plane[1]


def _iterate(
    separations: Sequence[_Separation], calibration: FluorescenceCalibration, *, estimate: bool
) -> FluorescenceCalibration:
    """Alternate between estimating the background outside the vessels and thresholding above it.

    The mask has nearly converged after five iterations, or after three with a fixed threshold.
    """
    for _ in range(5 if estimate else 3):
        map_threads(_Separation.update_background, separations)
        if estimate:
            below, inside = map(np.concatenate, zip(*(each.sample() for each in separations), strict=True))
            # Vessels only add light, so the values below the background measure the noise alone.
            noise = math.sqrt(_compute_mean(np.square(below)))
            # Where vessels are sparse, the mask can be mostly background, and only the seeds are reliable.
            seeds = inside[inside > _SEED_NOISE_RATIO * noise]
            contrast = max(_compute_mean(inside), 0.7 * _compute_mean(seeds))
            calibration = replace(calibration, noise=noise, contrast=contrast)
        for separation in separations:
            separation.update_mask(calibration, calibration.contrast / 2)
    return calibration


def _compute_mean(values: Array) -> float:
    return float(values.sum(dtype=np.float64) / max(len(values), 1))


def _interpolate(values: Array, mask: Array, sigma_px: float) -> Array:
    """Return the Gaussian local mean of `values` over `mask`, extended to the pixels that are far from it."""
    sums, weights = (blur_gaussian(downsample(each, _BLOCK_PX), sigma_px / _BLOCK_PX) for each in (values * mask, mask))
    return upsample(fill_invalid(sums / np.maximum(weights, 1e-6), weights > 1e-3), _BLOCK_PX, values.shape)


def _measure_width(masks: Sequence[Array]) -> float:
    """Return the mean width of long shapes, which is twice their area over their perimeter."""
    area = sum(np.count_nonzero(mask) for mask in masks)
    edge_count = sum(np.count_nonzero(np.diff(mask, axis=axis)) for mask in masks for axis in (0, 1))
    return float(2 * area / max(np.pi / 4 * edge_count, 1))


def _find_lumens(stained: Array) -> Array:
    """Return the holes that are tiny or are the inside of a ring, as opposed to the meshes of a network."""
    holes = find_components(~stained, diagonal=False)
    holes = holes.take(~holes.touches_border)
    vessels = find_components(stained, diagonal=True)
    # The pixel above a hole's first pixel belongs to the vessel that encloses it.
    first_runs = holes.bounds[:-1]
    hosts = vessels.to_labels()[holes.row[first_runs] - 1, holes.start[first_runs]] - 1
    hole_sizes, host_sizes = (holes.boxes[2:] - holes.boxes[:2], (vessels.boxes[2:] - vessels.boxes[:2])[:, hosts])
    is_small = holes.areas() < _MIN_AREA_PX / 2
    # A ring has one hole, which is nearly as long as the ring.
    is_only_hole = np.bincount(hosts[~is_small], minlength=vessels.count)[hosts] == 1
    is_ring = is_only_hole & (host_sizes - hole_sizes <= _MAX_WIDTH_PX).all(axis=0)
    return holes.take(is_small | is_ring).to_mask()
