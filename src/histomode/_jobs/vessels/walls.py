"""Detection of stained walls in a brightfield image. Every step is local, so it also runs on tiles."""

from dataclasses import dataclass

import numpy as np

from histomode._compiler.jit import kernel
from histomode._compiler.pixelwise import LANES, map_pixels, pixel_intrinsic
from histomode._compiler.simd import Value
from histomode._core.arrays import Array
from histomode._histology.deconvolution import BLACK_OD
from histomode._histology.ink import MIN_STROKE_LENGTH_UM, remove_ink
from histomode._histology.pixels import BLOCK_UM, Patch, choose_block_size, choose_coarse_factor, downsample_valid_mask
from histomode._histology.tissue import detect_tissue
from histomode._histology.unmixing import (
    BACKGROUND_SIGMA_UM,
    BLUR_SIGMA_UM,
    LEVELS_PER_OD,
    StainContrast,
    measure_stain_contrast,
)
from histomode._jobs.vessels.calibration import VesselCalibration
from histomode._ndimage.components import find_components
from histomode._ndimage.filters import blur_gaussian, compute_local_mean
from histomode._ndimage.morphology import close_along_lines, dilate
from histomode._ndimage.resample import downsample, repeat_pixels
lazy from histomode._methods.mean_shift.filter import filter_mean_shift
lazy from histomode._methods.thresholds.histogram import Histogram

_CROWDING_SIGMA_UM = 36.0  # Gaussian neighbourhood of the crowding: several times the size of a capillary.
_FAINT_FRACTION = 0.3  # Of the threshold. A wall is followed down to this, plus the local mean stain.
_SUPPORT_FRACTION = 0.65  # Of the threshold. Blur lowers a thin wall or the edge of a core to this.
_SATURATION = 1.6  # Times the threshold. Denser granules would hide the faint wall beside them.
_RIDGE_GAIN = 3  # Unsharp masking that restores the valley between two walls 1 to 2 µm apart.
_RIDGE_RADIUS_UM = 2.0  # A wall ends at half of the highest stain within this distance.
_BRIDGE_UM = 6.0  # Half of the longest stretch of very faint wall that is followed: one nucleus.
# Where vessels are crowded, walls are more often close by chance. A bridge therefore needs a multiple of the
# local mean stain, and a fraction of the walls that it connects. The fraction rises with the square of that
# mean, as chance meetings do, until the mean is `_CROWDED_MEAN` of the threshold.
_BRIDGE_MARGIN, _MAX_BRIDGE_FRACTION, _CROWDED_MEAN = 2.5, 0.4, 0.16
_MIN_TRACE_LEVEL = 2  # One level is rounding error.
_MIN_STAINED_RIM_FRACTION = 0.1  # Black stain has this much chromogen around it, and tangent pigment less.
_MAX_WALL_CIRCULARITY = 1 / 3  # That of a bar 7 times as long as it is wide. Pigment is rounder.
_CLEAR_OD = 0.04  # Luma. Empty space is lighter than this, or than half of the tissue's density.

SUPPORT_RADIUS_UM = 9 * BACKGROUND_SIGMA_UM + 3 * _CROWDING_SIGMA_UM + 4 * _BRIDGE_UM
"""No pixel further away influences a pixel's result, except through the extent of ink or pigment."""


@dataclass(frozen=True, eq=False)
class WallMaps:
    """The per-pixel results on the working grid, which is the input's divided by the binning.

    Attributes
    ----------
    stain : ndarray of uint8
        The smoothed stain above its surroundings, in `LEVELS_PER_OD` levels per unit of density.
    stained : ndarray of bool
        Stain that may belong to a vessel.
    walls : ndarray of bool
        `stained`, and the faint bridges between its parts.
    excess : ndarray of uint8
        In `walls`, the stain above the support level, which is below the local threshold. Otherwise 0.
    cores : ndarray of bool
        The part of `walls` that reaches the local threshold.
    traces : ndarray of bool
        Stain above the local mean, however faint.
    off_hue, clear, nuclear : ndarray of bool
        Pixels that lack the chromogen's colour, that are empty space, and that are in a nucleus.
    valid_mask : ndarray of bool or None
        False where the image is transparent or a dark surround. None if it is nowhere.
    tissue : ndarray of bool
        The section, without the lumens of large vessels.
    entropies : tuple of float
        The entropy in bits after each mean-shift pass, if the filter is used.
    """

    stain: Array
    stained: Array
    walls: Array
    excess: Array
    cores: Array
    traces: Array
    off_hue: Array
    clear: Array
    nuclear: Array
    valid_mask: Array | None
    tissue: Array
    entropies: tuple[float, ...]


def detect_walls(patch: Patch, calibration: VesselCalibration) -> WallMaps:
    """Detect the walls in a field or tile of 8-bit working pixels."""
    pixel_um, palette = calibration.working_pixel_um, calibration.palette
    threshold = calibration.cut_od * LEVELS_PER_OD
    (rgb, valid_mask), _ = remove_ink(patch, palette.white, [palette.stain], pixel_um)
    contrast = measure_stain_contrast(rgb, valid_mask, palette, pixel_um)
    filtered, entropies = _apply_mean_shift(contrast.stain, calibration)
    stain = blur_gaussian(filtered, BLUR_SIGMA_UM / pixel_um, np.uint8)
    crowding = _measure_crowding(stain, contrast.off_hue, valid_mask, threshold, choose_block_size(pixel_um))
    stained, pigment, ridges = _detect_ridges(stain, crowding, contrast.off_hue, calibration)
    _remove_pigment(stained, pigment, contrast, pixel_um)
    flanks = close_along_lines(stain * stained.view(np.uint8), max(1, round(_BRIDGE_UM / pixel_um)))
    walls, cores, traces, excess = map_pixels(_trace_walls, (threshold,), (stain, crowding, stained, ridges, flanks), 4)
    return WallMaps(
        stain=stain,
        stained=stained,
        walls=walls.view(bool),
        excess=excess,
        cores=cores.view(bool),
        traces=traces.view(bool),
        off_hue=contrast.off_hue,
        clear=contrast.luma <= _to_level(max(calibration.tissue_od / 2, _CLEAR_OD) * LEVELS_PER_OD),
        nuclear=contrast.counterstain > _to_level(calibration.nucleus_od * LEVELS_PER_OD),
        valid_mask=valid_mask,
        tissue=detect_tissue(rgb, valid_mask, palette.white, pixel_um),
        entropies=entropies,
    )


def _to_level(value: float) -> np.uint8:
    return np.uint8(min(round(value), 255))


def _apply_mean_shift(stain: Array, calibration: VesselCalibration) -> tuple[Array, tuple[float, ...]]:
    """Return `stain` after two passes, if the user asked for the filter, and the entropy after each."""
    if calibration.spatial_radius_px is None or calibration.range_radius_od is None:
        return stain, ()
    range_radius, entropies = max(1, round(calibration.range_radius_od * LEVELS_PER_OD)), []
    for _ in range(2):
        stain = filter_mean_shift(stain, calibration.spatial_radius_px, range_radius)
        fractions = Histogram.of(stain).counts / stain.size
        entropies.append(float(fractions @ np.log2(1 / fractions)))
    return stain, tuple(entropies)


def _measure_crowding(
    stain: Array, off_hue: Array, valid_mask: Array | None, threshold: float, block_size: int
) -> Array:
    """Return the local mean of `stain`, clipped to `threshold` and without pigment, in 255ths of `threshold`."""
    clipped = _clip_levels(stain, _to_level(threshold))
    clipped *= (~off_hue).view(np.uint8)
    blocks, sigma = downsample(clipped, block_size, np.uint8), _CROWDING_SIGMA_UM / BLOCK_UM
    valid_blocks = downsample_valid_mask(valid_mask, block_size)
    means = blur_gaussian(blocks, sigma) if valid_blocks is None else compute_local_mean(blocks, valid_blocks, sigma)
    return repeat_pixels(np.rint(means * (255 / threshold)).clip(0, 255).astype(np.uint8), block_size, stain.shape)


def _clip_levels(levels: Array, limit: np.uint8) -> Array:
    """NumPy vectorizes the minimum only between arrays, so the limit is repeated along a row."""
    return np.minimum(levels, np.full(levels.shape[1], limit))


def _detect_ridges(stain: Array, crowding: Array, off_hue: Array, calibration: VesselCalibration) -> tuple[Array, ...]:
    """Return the mask of the upper half of each wall, the mask of off-hue stain, and the sharpened stain."""
    pixel_um, threshold = calibration.working_pixel_um, calibration.cut_od * LEVELS_PER_OD
    saturation = _to_level(_SATURATION * threshold)
    blurred = blur_gaussian(_clip_levels(stain, saturation), _RIDGE_RADIUS_UM / 2 / pixel_um, np.uint8)
    peaks = dilate(stain, max(1, round(_RIDGE_RADIUS_UM / pixel_um)))
    levels = threshold, int(saturation), int(_to_level(calibration.stain_od * LEVELS_PER_OD or 255))
    stained, pigment, ridges = map_pixels(_sharpen_ridges, levels, (stain, crowding, off_hue, blurred, peaks), 3)
    return stained.view(bool), pigment.view(bool), ridges


def _remove_pigment(stained: Array, off_hue: Array, contrast: StainContrast, pixel_um: float) -> None:
    """Remove the `off_hue` regions from `stained`, except stain that is so dense that it is black.

    Such stain is surrounded by chromogen, or is thin and long like a wall. Pigment is compact.
    """
    rim_width = choose_coarse_factor(pixel_um)
    regions = find_components(dilate(off_hue, rim_width), diagonal=True)
    areas = regions.count_true(off_hue)
    rim_areas = regions.areas() - areas
    is_stain = regions.count_true(stained > off_hue) > _MIN_STAINED_RIM_FRACTION * rim_areas
    circularity = 4 * np.pi * areas / np.maximum(rim_areas / rim_width, 1) ** 2
    is_short = np.hypot(*(regions.boxes[2:] - regions.boxes[:2])) * pixel_um < MIN_STROKE_LENGTH_UM
    is_black = regions.compute_sum_and_max(contrast.luma)[1] >= BLACK_OD * LEVELS_PER_OD
    is_stain |= is_black & is_short & (circularity < _MAX_WALL_CIRCULARITY)
    np.greater(stained, regions.take(is_stain).rasterize(off_hue, False), out=stained)


@pixel_intrinsic
def _sharpen_vector(levels: tuple[Value, ...], planes: list[Value]) -> tuple[Value, ...]:
    (threshold, saturation, wall_level), (stain, crowding, off_hue, blurred, peak) = levels, planes
    sharpened = stain.minimum(saturation).resize(16) * (1 + _RIDGE_GAIN)
    ridge = sharpened.subtract_saturating(blurred.resize(16) * _RIDGE_GAIN).minimum(255).resize(8)
    # The limits on the peak keep a faint wall beside a dense granule.
    is_ridge = (ridge > peak.minimum(saturation) >> 1) & (stain > peak.minimum(wall_level) >> 1)
    is_faint = ~(stain < _round_level((crowding.to_float() * (1 / 255) + _FAINT_FRACTION) * threshold))
    return is_faint & is_ridge, is_faint & (off_hue > 0), ridge


@pixel_intrinsic
def _trace_vector(levels: tuple[Value, ...], planes: list[Value]) -> tuple[Value, ...]:
    """Return the `WallMaps` fields walls, cores, traces and excess."""
    (threshold,), (stain, crowding, stained, ridge, flank) = levels, planes
    crowding = crowding.to_float() * (1 / 255)
    is_trace = ~(stain < _round_level(crowding * threshold * _BRIDGE_MARGIN).maximum(_MIN_TRACE_LEVEL))
    fraction = (crowding * crowding * _CROWDED_MEAN**-2).minimum(1) * _MAX_BRIDGE_FRACTION
    is_continuous = ~(ridge < (flank.to_float().minimum(threshold * _SATURATION) * fraction).resize(8))
    is_wall = (stained > 0) | (is_trace & (flank > 0) & is_continuous)
    local_threshold = (crowding + 1) * threshold
    excess = stain.subtract_saturating(_round_level(local_threshold * _SUPPORT_FRACTION))
    return is_wall, is_wall & ~(stain < _round_level(local_threshold)), is_trace, is_wall.select(excess, 0)


def _round_level(level: Value) -> Value:
    return (level + 0.5).resize(32).clip_signed(1, 255).resize(8)


@kernel(_nrt=False)
def _sharpen_ridges(levels: tuple[float, ...], planes: tuple[Array, ...], outputs: Array) -> None:
    for index in range(0, outputs.shape[1], LANES):
        _sharpen_vector(levels, planes, outputs, index)


@kernel(_nrt=False)
def _trace_walls(levels: tuple[float, ...], planes: tuple[Array, ...], outputs: Array) -> None:
    for index in range(0, outputs.shape[1], LANES):
        _trace_vector(levels, planes, outputs, index)
