"""Recognition, calibration and unmixing of brightfield sections."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from histomode._compiler.jit import kernel
from histomode._core.arrays import Array, as_read_only
from histomode._core.errors import InputError
from histomode._core.image import Image
from histomode._core.options import format_option_name
from histomode._histology.colours import estimate_palette, estimate_white_point
from histomode._histology.deconvolution import (
    DAB,
    FAST_RED,
    LUMA,
    Colour,
    compute_optical_density,
    make_unmixing_matrix,
)
from histomode._histology.pixels import (
    Patch,
    compute_sampling_stride,
    downsample_rgb,
    estimate_full_scale,
    reduce_pixels,
)
from histomode._jobs.nuclei import features
from histomode._jobs.nuclei.decoding import AREA, SUM_SIGNAL
from histomode._jobs.nuclei.detection import WORKING_DIAMETER_PX, Calibration
from histomode._jobs.nuclei.options import Modality
from histomode._jobs.nuclei.probing import Probe, probe_window
from histomode._jobs.nuclei.recolouring import Recolouring
from histomode._ndimage.filters import blur_gaussian
from histomode._ndimage.resample import rescale

TYPICAL_DIAMETER_UM = 7.0  # Of a sectioned nucleus. It stands in for an unknown pixel size in tissue detection.
STAIN_NAMES = {"dab": "DAB", "red": "red", "h&e": "eosin"}

_CHROMOGEN_VECTORS = {"dab": DAB, "red": FAST_RED}
_DIAMETER_RANGE_UM = (4.5, 13.0)  # From lymphocytes to large tumour nuclei.
_TRIAL_DIAMETERS_PX = (13, 26, 52, 104)  # An octave apart. Refinement covers the gaps.
_MIN_DIAMETER_PX = 6.0
# Input diameters, and their working diameters. Well-resolved nuclei are reduced further, so that the largest fit the
# network's range and granules in the cytoplasm fall below it.
_WORKING_DIAMETERS_PX = (12.0, 20.0), (WORKING_DIAMETER_PX, 11.5)
_SUFFICIENT_COUNT, _SUFFICIENT_QUALITY = 10, 0.4  # Chromatin and fibres do not give a trial so many objects this good.
_REFINEMENT_COUNT, _MIN_REFINEMENT_NUCLEI, _DIAMETER_TOLERANCE = 3, 3, 0.15  # The tolerance is a log ratio.
_MAX_PROBED_PATCH_COUNT, _PROBE_PX = 6, 128  # The side of a trial detection is in working pixels.
# Carbon absorbs this much blue, and this fraction of the red; the densest haematoxylin stays bluish.
_MIN_CARBON_ABSORBANCE, _MIN_CARBON_BLUE_RATIO = 1.5, 0.9
_MAX_CARBON_FRACTION = 0.35  # Fraction of the pixels of a nucleus.
# In transmitted light this fraction of the pixels has over that fraction of the white level in every colour.
_MIN_LIT_FRACTION, _MIN_LIT_LEVEL = 0.15, 0.3
# Otherwise its brightest pixels are nearly neutral, and one colour of the median pixel has this fraction of them.
_GLASS_QUANTILE, _MIN_GLASS_NEUTRALITY, _MIN_TISSUE_LEVEL = 0.99, 0.6, 0.4
_MIN_GREY_MEDIAN = 0.25  # Of the range of grey levels. A lower median is the dark background of fluorescence.
_MIN_RECOLOURED_QUALITY = 0.44  # Noise and fibres give about 0.4.
_MIN_HUE_BLOCK_PX = 3  # Averages the colour noise of a camera.


@dataclass(frozen=True)
class BrightfieldCalibration(Calibration):
    """The calibration of stained nuclei in transmitted light.

    Attributes
    ----------
    full_scale : float
        The stored value that corresponds to 255.
    white, stain, counterstain, staining
        Those of `Palette`. `staining` is "grey" for an image with no colour.
    stain_level : float
        The red absorbance of the densest haematoxylin.
    recolouring : Recolouring or None
        What the network sees of an image whose counterstain has no hue. It does not affect measurements.
    pixel_size_um : float
        The pixel size or, if it is unknown, its estimate from the size of the nuclei.
    """

    modality = "brightfield"

    full_scale: float
    white: Colour
    stain_level: float
    recolouring: Recolouring | None = None
    pixel_size_um: float = math.nan
    staining: str = "grey"
    stain: Colour | None = None
    counterstain: Colour | None = None

    def resample(self, pixels: Array) -> Array:
        _, height, width = self.pixel_sizes
        return rescale(np.moveaxis(rescale(pixels, (1, height)), 3, 1), (1, 1, 1, width))

    def compute_features(self, plane: Array) -> tuple[Array, Array]:
        absorbance = features.compute_absorbance(plane, np.array(self.white))
        is_black = absorbance[2] > np.maximum(_MIN_CARBON_BLUE_RATIO * absorbance[0], _MIN_CARBON_ABSORBANCE)
        if self.recolouring:
            absorbance = self.recolouring.apply(absorbance)
        return is_black.astype(np.float32), features.compute_brightfield_features(absorbance, self.stain_level)

    def is_plausible(self, sections: Array) -> Array | bool:
        """Reject black objects in H&E, which are carbon. In IHC they may be saturated with DAB."""
        return self.staining != "h&e" or sections[..., SUM_SIGNAL] <= _MAX_CARBON_FRACTION * sections[..., AREA]

    def convert_pixels(self, image: Image) -> Patch:
        """Return the 8-bit RGB pixels of a plane, with white in place of invalid ones, and its valid mask."""
        return _whiten(reduce_pixels(*get_rgb_pixels(image), self.full_scale, 1), self.white)

    def assume_chromogen(self, marker: int | str | None) -> Self:
        """Take the chromogen that `marker` names. Its hue is unreliable in a field that has little of it."""
        staining = str(marker).casefold()
        if staining == self.staining or not {staining, self.staining} <= _CHROMOGEN_VECTORS.keys():
            return self
        return replace(self, staining=staining, stain=_CHROMOGEN_VECTORS[staining])

    def unmix(self, rgb: Array) -> dict[str, Array]:
        """Return each stain's decimal optical density in 8-bit `rgb`, by name."""
        names, matrix = ["density"], LUMA[:, None]
        if self.stain and self.counterstain:
            names = ["haematoxylin", STAIN_NAMES[self.staining]]
            matrix = make_unmixing_matrix(self.stain, self.counterstain)[:, 1::-1]
        tables = compute_optical_density(np.arange(256)[:, None], self.white).T * matrix.T[..., None]
        amounts = np.empty((len(names), *rgb.shape[:2]), np.float32)
        pixels = as_read_only(np.ascontiguousarray(rgb).reshape(-1, 3))
        for table, plane in zip(tables, amounts, strict=True):
            _sum_table_entries(pixels, table.astype(np.float32, order="C"), plane.ravel())
        return dict(zip(names, amounts, strict=True))


def get_rgb_pixels(image: Image) -> Patch:
    """Return a grey or RGB plane as (Y, X, 3), with its valid mask."""
    planes, axes = list(image.channels().values()), image.label_axes
    if len(planes) not in (1, 3) or image.sizes.get("Z", 1) > 1 or not {"Y", "X"} <= set(axes):
        raise InputError(
            f"a brightfield image must be one grey or RGB plane, but this one has the axes {image.axes} and the "
            f"shape {image.data.shape}; save one plane, or set {format_option_name('modality')} to fluorescence"
        )
    if image.axes == "YXS":
        return image.data, image.mask

    def orient(plane: Array) -> Array:
        return np.moveaxis(plane, [axes.index("Y"), axes.index("X")], [0, 1]).reshape(image.sizes["Y"], -1)

    rgb = np.stack([orient(plane) for plane in planes * (3 // len(planes))], axis=-1)
    return rgb, None if image.mask is None else orient(image.mask)


def guess_modality(image: Image) -> Modality:
    """Return "brightfield" or "fluorescence" if the grey levels of `image` tell, and otherwise "auto"."""
    planes = list(image.channels().values())
    if len(planes) not in (1, 3) or ("S" not in image.axes and image.sizes.get("Z", 1) > 1):
        return "fluorescence"
    samples = _sample_pixels(image)
    darkest, brightest = samples.min(axis=0), samples.max(axis=0)
    if not len(darkest) or darkest.min() < 0 or image.data.dtype == bool:
        return "fluorescence"
    if (darkest == brightest).all():
        return "auto" if measure_median_level(image) > _MIN_GREY_MEDIAN else "fluorescence"
    if "S" not in image.axes:
        return "fluorescence"
    full_scale = 255 if image.data.dtype == np.uint8 else np.quantile(brightest, 0.999)
    is_lit = darkest > _MIN_LIT_LEVEL * full_scale
    return "brightfield" if is_lit.mean() > _MIN_LIT_FRACTION or _has_glass(darkest, brightest) else "fluorescence"


def _has_glass(darkest: Array, brightest: Array) -> bool:
    """Recognise a dense or underexposed section, from each pixel's `darkest` and `brightest` colour."""
    is_glass = darkest >= np.quantile(darkest, _GLASS_QUANTILE)
    level = np.median(brightest[is_glass])
    is_white = np.median(darkest[is_glass]) > _MIN_GLASS_NEUTRALITY * level
    return bool(is_white and np.median(brightest) > _MIN_TISSUE_LEVEL * max(level, np.quantile(brightest, 0.999)))


def measure_median_level(image: Image) -> float:
    """Return the position of the median within the range of grey levels, from 0 to 1."""
    levels = np.sort(_sample_pixels(image)[0])
    low, median, high = levels[(np.array([0.01, 0.5, 0.99]) * len(levels)).astype(int)]
    return float((median - low) / (high - low)) if high > low else 0.0


def _sample_pixels(image: Image) -> Array:
    """Return (channel, sample) values of the valid pixels on a lattice of about 64×64."""
    planes = list(image.channels().values())
    stride = np.s_[:: max(1, math.isqrt(planes[0].size) // 64)]
    index = tuple(stride if axis in "YX" else slice(None) for axis in image.label_axes)
    samples = np.array([plane[index].ravel() for plane in planes], np.float64)
    return samples[:, np.isfinite(samples).all(axis=0) & (True if image.mask is None else image.mask[index].ravel())]


def calibrate_brightfield(
    images: Sequence[Image], diameter_px: float | None, pixel_size_um: float | None
) -> BrightfieldCalibration:
    """Calibrate on one plane, or on windows of a slide. `diameter_px` is estimated if it is None."""
    patches = [get_rgb_pixels(image) for image in images]
    full_scale = estimate_full_scale([rgb for rgb, _ in patches])
    patches = [reduce_pixels(*patch, full_scale, 1) for patch in patches]
    white = estimate_white_point(patches)
    planes = [_whiten(patch, white)[0] for patch in patches]
    stride = compute_sampling_stride(planes)
    absorbances = [
        features.compute_absorbance(np.moveaxis(rgb[::stride, ::stride], 2, 0), np.array(white)) for rgb in planes
    ]
    stains = list(map(features.isolate_haematoxylin, absorbances))
    calibration = BrightfieldCalibration((), WORKING_DIAMETER_PX, 0, None, full_scale, white, _measure_level(stains))
    blocks = np.concatenate([downsample_rgb(rgb, max(stride, _MIN_HUE_BLOCK_PX)).reshape(-1, 1, 3) for rgb in planes])
    recolouring = Recolouring.estimate(features.compute_absorbance(blocks.T, np.array(white))[:, 0])
    if recolouring:
        stains = [features.isolate_haematoxylin(recolouring.apply(absorbance)) for absorbance in absorbances]

    # Nuclei are where the haematoxylin changes most from one sample to the next.
    textures = [
        blur_gaussian(np.diff(stain, axis=1, append=stain[:, -1:]) ** 2, max(stain.shape) / 12) for stain in stains
    ]
    windows = [
        (planes[index], stride * np.array(np.unravel_index(textures[index].argmax(), textures[index].shape)))
        for index in np.argsort([-texture.mean() for texture in textures])[:_MAX_PROBED_PATCH_COUNT]
    ]
    if recolouring:
        recoloured = replace(calibration, stain_level=_measure_level(stains), recolouring=recolouring)
        diameter, _ = _estimate_diameter(windows, recoloured, diameter_px, pixel_size_um)
        # Recoloured, any texture resembles nuclei, so the evidence for them comes from the original.
        _, quality = _estimate_diameter(windows, calibration, diameter, pixel_size_um)
        calibration = recoloured if quality > _MIN_RECOLOURED_QUALITY else calibration
    else:
        diameter, quality = _estimate_diameter(windows, calibration, diameter_px, pixel_size_um)
    pixel_size_um = pixel_size_um or TYPICAL_DIAMETER_UM / diameter
    calibration = replace(
        calibration,
        diameter_px=(diameter,) * 2,
        working_diameter_px=float(np.interp(diameter, *_WORKING_DIAMETERS_PX)),
        quality=quality,
        pixel_size_um=pixel_size_um,
    )
    if not any(np.diff(rgb[::stride, ::stride]).any() for rgb in planes):
        return calibration
    palette = estimate_palette(patches, pixel_size_um)
    return replace(calibration, staining=palette.staining, stain=palette.stain, counterstain=palette.counterstain)


def _measure_level(stains: Sequence[Array]) -> float:
    return features.measure_stain_level(np.concatenate(stains, axis=None))


def _estimate_diameter(
    windows: Sequence[tuple[Array, Array]],
    calibration: Calibration,
    diameter_px: float | None,
    pixel_size_um: float | None,
) -> tuple[float, float]:
    """Return the diameter at which the network finds nuclei of that size most confidently, and its quality there."""

    def probe_diameter(diameter: float) -> tuple[float, Probe]:
        stride = max(1, int(diameter / 26))  # Two samples per working pixel are enough for a trial.
        trial = replace(calibration, diameter_px=(diameter / stride,) * 2)
        probes = [probe_window(rgb[::stride, ::stride], centre / stride, trial, _PROBE_PX) for rgb, centre in windows]
        return diameter, sorted(probes, key=lambda probe: (probe.count > 0, probe.relative_diameter))[len(probes) // 2]

    limits = np.array([_MIN_DIAMETER_PX, np.inf])
    trials: Sequence[float] = [d for d in _TRIAL_DIAMETERS_PX if d <= max(26, max(windows[0][0].shape) / 6)]
    if diameter_px:
        trials, limits = [diameter_px], np.array([diameter_px] * 2)
    elif pixel_size_um:
        limits = np.maximum(np.divide(_DIAMETER_RANGE_UM, pixel_size_um), _MIN_DIAMETER_PX)
        trials = [max(TYPICAL_DIAMETER_UM / pixel_size_um, _MIN_DIAMETER_PX)]
    diameter, probe = probe_diameter(trials[0])
    for trial in map(probe_diameter, trials[1:]):
        if trial[1].quality > probe.quality:
            diameter, probe = trial
        elif probe.count >= _SUFFICIENT_COUNT and probe.quality >= _SUFFICIENT_QUALITY:
            break  # At a still coarser scale, glands would pass for nuclei.
    for remaining_count in reversed(range(_REFINEMENT_COUNT + 1)):
        if probe.count < _MIN_REFINEMENT_NUCLEI:
            break
        previous, diameter = diameter, float(np.clip(diameter * probe.relative_diameter, *limits))
        if not remaining_count or abs(math.log(diameter / previous)) < _DIAMETER_TOLERANCE:
            break
        probe = probe_diameter(diameter)[1]
    return diameter, probe.quality


def _whiten(patch: Patch, white: Colour) -> Patch:
    rgb, valid_mask = patch
    return (
        patch if valid_mask is None else (np.where(valid_mask[..., None], rgb, np.array(white, np.uint8)), valid_mask)
    )


@kernel
def _sum_table_entries(pixels: Array, table: Array, sums: Array) -> None:
    for index in range(len(sums)):
        sums[index] = table[0, pixels[index, 0]] + table[1, pixels[index, 1]] + table[2, pixels[index, 2]]
