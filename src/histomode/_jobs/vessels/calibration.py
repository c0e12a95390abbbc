"""The estimates that are made once per brightfield image: colours, stain density and threshold."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from histomode._core.arrays import Array
from histomode._core.errors import InputError
from histomode._core.options import format_option_name
from histomode._core.threads import map_threads
from histomode._histology.colours import MIN_STAIN_FRACTION, Palette, estimate_palette_and_tissue, estimate_white_point
from histomode._histology.deconvolution import COUNTERSTAINS, DAB, FAST_RED, MIN_SEPARATION, as_colour, normalize_vector
from histomode._histology.ink import remove_ink
from histomode._histology.pixels import (
    Patch,
    choose_block_size,
    choose_coarse_factor,
    estimate_full_scale,
    reduce_pixels,
)
from histomode._histology.tissue import TEXTURE_OD
from histomode._histology.unmixing import LEVELS_PER_OD, StainContrast, measure_stain_contrast
from histomode._jobs.vessels.options import VesselOptions
from histomode._ndimage.components import find_components
from histomode._ndimage.moments import fit_ellipses
from histomode._ndimage.morphology import dilate

# The threshold is half of the wall density, within these limits. Weaker stain is non-specific, and denser
# stain is a vessel, whatever else the image contains.
MIN_THRESHOLD_OD, MAX_THRESHOLD_OD = 0.11, 0.25
WEAK_STAIN_OD = 0.33  # Non-specific stain can reach this wall density.

_DIFFUSE_THRESHOLD_OD = WEAK_STAIN_OD + MIN_THRESHOLD_OD  # Above the peaks of non-specific stain.
_WORKING_PIXEL_UM = 0.5  # Resolves a capillary wall. Finer images are averaged down to about this.
# Median stain in the halo around the walls, over the wall density. Endothelium has a sharp edge and stays below
# the first value. Non-specific stain fades out gradually and exceeds the second.
_HALO_FRACTIONS = (0.06, 0.1)
_WALL_CENTRE_FRACTION = 0.7  # Of the wall density. The halo is measured around pixels that are this dense.
_HALO_DISTANCES_UM = (2.0, 5.0)  # Beyond the blur of a wall, and within one cell of it.
_MAX_NON_SPECIFIC_FRACTION = 0.06  # Of the pixels. Among more stain than this, the halo is other vessels.
_MAX_GLASS_BLUENESS = 1.03  # Blue over red or green. Glass is white or yellowish, and a counterstain is not.
_NUCLEAR_PEAK_QUANTILE = 0.98  # Of the counterstain in tissue. The centres of nuclei cover more than 2% of it.
_MIN_ELLIPSE_FILL = 0.85  # Area over that of the fitted ellipse. Touching nuclei have less.
_MIN_NUCLEUS_COUNT = 30  # Their median width is then accurate to about 10%.
_MEAN_SHIFT_RADII = (1.6, 0.04)  # Pixels and OD: a window that is narrower than a wall and than its contrast.


@dataclass(frozen=True)
class VesselCalibration:
    """The estimates of a whole brightfield image, which every tile of it uses.

    Attributes
    ----------
    pixel_size_um : float
        The size of the input's pixels.
    binning : int
        The side of the block of input pixels that makes one working pixel.
    full_scale : float
        The stored value that corresponds to 255.
    palette : Palette
        The white point and the stain vectors.
    counterstain : str
        The nearest named counterstain, or "custom".
    detects_glass : bool
        Whether tissue can be told from glass: there are nuclei, or the image is evidently bare glass.
    stain_od : float
        The typical density of stained walls above their surroundings; 0 if there are none.
    is_diffuse : bool
        Whether the stain is so weak and diffuse that the automatic threshold is above `stain_od`.
    cut_od : float
        The threshold: the density above its surroundings that a vessel must reach.
    tissue_od : float
        The median density of the brightness of unstained tissue.
    nucleus_od, nuclear_fraction : float
        The counterstain above its surroundings that marks a nucleus, and the fraction of tissue that has it.
    nucleus_width_um : float or None
        The typical minor axis of the nuclei, if there are enough of them.
    spatial_radius_px, range_radius_od : float or None
        The mean-shift window, in working pixels and in optical density. None if the filter is not used.
    min_size_um : float
        The diameter of the disc with the minimum area that counts.
    """

    pixel_size_um: float
    binning: int
    full_scale: float
    palette: Palette
    counterstain: str
    detects_glass: bool
    stain_od: float
    is_diffuse: bool
    cut_od: float
    tissue_od: float
    nucleus_od: float
    nuclear_fraction: float
    nucleus_width_um: float | None
    spatial_radius_px: float | None
    range_radius_od: float | None
    min_size_um: float

    @property
    def working_pixel_um(self) -> float:
        """The size of a working pixel."""
        return self.pixel_size_um * self.binning

    @property
    def alignment_px(self) -> int:
        """A tile agrees with the whole image if it starts at a multiple of this many input pixels."""
        return self.binning * choose_block_size(self.working_pixel_um)


def choose_binning(pixel_size_um: float) -> int:
    """Return the side of the block of input pixels that makes one working pixel."""
    return max(1, round(_WORKING_PIXEL_UM / pixel_size_um))


def calibrate_stain(patches: Sequence[Patch], pixel_size_um: float, options: VesselOptions) -> VesselCalibration:
    """Calibrate on a whole field, or on `patches` of a slide that are each 100 µm wide or more.

    Estimates are made at about 1 µm per pixel, so that they do not depend on the magnification.

    Raises
    ------
    InputError
        If the section is stained with H&E, or the stain vectors are nearly parallel.
    """
    full_scale = estimate_full_scale([rgb for rgb, _ in patches])
    longest = max(max(rgb.shape[:2]) for rgb, _ in patches)
    factor = min(choose_coarse_factor(pixel_size_um), longest)
    coarse_um = pixel_size_um * factor
    coarse = map_threads(lambda patch: reduce_pixels(*patch, full_scale, factor), patches)
    white = estimate_white_point(coarse)
    stain = options.assumed_stain_vector
    corrections = map_threads(lambda patch: remove_ink(patch, white, [stain], coarse_um), coarse)
    corrected = [_mask_ink(*correction) for correction in corrections]
    if any(new[0] is not old[0] or new[1] is not old[1] for new, old in zip(corrected, coarse, strict=True)):
        # Dense H&E can pass for ink, and is no longer recognized once that is divided out.
        _reject_routine_stain(estimate_palette_and_tissue(coarse, white, coarse_um)[0], options)
        coarse, white = corrected, estimate_white_point(corrected)
    palette, tissue_masks = estimate_palette_and_tissue(coarse, white, coarse_um)
    _reject_routine_stain(palette, options)
    palette = _apply_colour_options(palette, options)
    contrasts = map_threads(lambda patch: measure_stain_contrast(*patch, palette, coarse_um), coarse)
    wall_level, stained_fraction = _estimate_wall_level(contrasts)
    stain_od = wall_level / LEVELS_PER_OD
    threshold_od = min(max(stain_od / 2, MIN_THRESHOLD_OD), MAX_THRESHOLD_OD)
    if 0 < stain_od < WEAK_STAIN_OD and stained_fraction < _MAX_NON_SPECIFIC_FRACTION:
        halo_fraction = _measure_halo(contrasts, wall_level, coarse_um) / wall_level
        threshold_od = float(np.interp(halo_fraction, _HALO_FRACTIONS, (threshold_od, _DIFFUSE_THRESHOLD_OD)))
    tissue_level, nucleus_level, nuclear_fraction = _measure_tissue(contrasts, tissue_masks)
    red, green, blue = palette.white
    is_bare = stained_fraction < MIN_STAIN_FRACTION and blue < _MAX_GLASS_BLUENESS * min(red, green)
    is_filtered = options.spatial_radius is not None or options.range_radius is not None
    nearest = max(COUNTERSTAINS, key=lambda name: np.dot(COUNTERSTAINS[name], palette.counterstain))
    return VesselCalibration(
        pixel_size_um=pixel_size_um,
        binning=min(choose_binning(pixel_size_um), longest),
        full_scale=full_scale,
        palette=palette,
        counterstain="custom" if options.counterstain_vector else nearest,
        detects_glass=palette.has_nuclei or is_bare,
        stain_od=round(stain_od, 4),
        is_diffuse=threshold_od > max(stain_od, WEAK_STAIN_OD / 2),
        cut_od=options.cut_od or round(threshold_od, 4),
        tissue_od=round(tissue_level / LEVELS_PER_OD, 4),
        nucleus_od=round(nucleus_level / LEVELS_PER_OD, 4),
        nuclear_fraction=round(nuclear_fraction, 4),
        nucleus_width_um=_measure_nuclei(contrasts, nucleus_level, coarse_um) if palette.has_nuclei else None,
        spatial_radius_px=(options.spatial_radius or _MEAN_SHIFT_RADII[0]) if is_filtered else None,
        range_radius_od=(options.range_radius or _MEAN_SHIFT_RADII[1]) if is_filtered else None,
        min_size_um=options.min_size_um,
    )


def _mask_ink(patch: Patch, ink_mask: Array | None) -> Patch:
    rgb, valid_mask = patch
    if ink_mask is None or ink_mask.mean() > 0.5:
        return patch
    return rgb, ~ink_mask if valid_mask is None else valid_mask & ~ink_mask


def _reject_routine_stain(palette: Palette, options: VesselOptions) -> None:
    if palette.staining == "h&e" and not options.stain_vector:
        raise InputError(
            "the section is stained with H&E, which does not mark vessels; pass a CD34 or CD31 section, or "
            f"if the pink is a chromogen, specify {format_option_name('stain_vector')} as "
            f"{' '.join(f'{density:.2f}' for density in palette.stain)}"
        )


def _apply_colour_options(palette: Palette, options: VesselOptions) -> Palette:
    if options.stain_vector or options.chromogen not in ("auto", palette.staining):
        stain = as_colour(normalize_vector(options.assumed_stain_vector))
        is_red = normalize_vector(FAST_RED) @ stain > normalize_vector(DAB) @ stain
        palette = replace(palette, stain=stain, staining="red" if is_red else "dab")
    if counterstain := options.counterstain_vector or COUNTERSTAINS.get(options.counterstain):
        palette = replace(palette, counterstain=as_colour(normalize_vector(counterstain)))
    if np.linalg.norm(np.cross(palette.stain, palette.counterstain)) < MIN_SEPARATION:
        raise InputError(
            f"the stain {palette.stain} and the counterstain {palette.counterstain} have nearly the same "
            f"colour; change {format_option_name('stain_vector')} or {format_option_name('counterstain_vector')}"
        )
    return palette


def _estimate_wall_level(contrasts: Sequence[StainContrast]) -> tuple[float, float]:
    """Return the typical level of the stained pixels, and the fraction of all pixels that they are."""
    min_level = round(MIN_THRESHOLD_OD * LEVELS_PER_OD)
    counts = _count_levels([each.stain[(each.stain >= min_level) & ~each.off_hue] for each in contrasts])
    # Weighting by density discounts the blurred edges of the walls and any faint stroma.
    wall_level = _compute_quantile(counts * np.arange(256), 0.5)
    return wall_level, float(counts.sum() / sum(each.stain.size for each in contrasts))


def _measure_halo(contrasts: Sequence[StainContrast], wall_level: float, pixel_um: float) -> float:
    """Return the median stain level at `_HALO_DISTANCES_UM` from the walls."""
    samples = []
    inner, outer = (max(1, round(distance_um / pixel_um)) for distance_um in _HALO_DISTANCES_UM)
    for contrast in contrasts:
        near = dilate((contrast.stain >= int(_WALL_CENTRE_FRACTION * wall_level)) & ~contrast.off_hue, inner)
        samples.append(contrast.stain[dilate(near, max(1, outer - inner)) & ~near])
    return _compute_quantile(_count_levels(samples), 0.5)


def _measure_tissue(contrasts: Sequence[StainContrast], tissue_masks: Sequence[Array]) -> tuple[float, int, float]:
    """Return the median luma level of unstained tissue, the level of nuclei, and their area fraction."""
    lumas, counterstains = [], []
    for contrast, tissue_mask in zip(contrasts, tissue_masks, strict=True):
        is_unstained = tissue_mask[::4] & (contrast.stain[::4] < int(MIN_THRESHOLD_OD * LEVELS_PER_OD))
        lumas.append(contrast.luma[::4][is_unstained])
        counterstains.append(contrast.counterstain[::4][is_unstained])
    counts = _count_levels(counterstains)
    # A nucleus ends at half of its height.
    nucleus_level = max(
        round(_compute_quantile(counts, _NUCLEAR_PEAK_QUANTILE) / 2), math.ceil(TEXTURE_OD * LEVELS_PER_OD)
    )
    nuclear_fraction = float(counts[nucleus_level + 1 :].sum() / max(counts.sum(), 1))
    return _compute_quantile(_count_levels(lumas), 0.5), nucleus_level, nuclear_fraction


def _measure_nuclei(contrasts: Sequence[StainContrast], nucleus_level: int, pixel_um: float) -> float | None:
    """Return the area-weighted median width in µm of the nuclei that are not in clumps."""
    widths, areas = [], []
    for contrast in contrasts:
        nuclei = find_components(contrast.counterstain > nucleus_level, diagonal=False)
        major, minor, _ = fit_ellipses(nuclei)
        is_single = nuclei.areas() > _MIN_ELLIPSE_FILL * np.pi * major * minor
        widths.append(2 * pixel_um * minor[is_single])
        areas.append(nuclei.areas()[is_single])
    all_widths = np.concatenate(widths)
    if len(all_widths) < _MIN_NUCLEUS_COUNT:
        return None
    median = np.quantile(all_widths, 0.5, weights=np.concatenate(areas), method="inverted_cdf")
    return round(float(median), 2)


def _count_levels(samples: Sequence[Array]) -> Array:
    return np.bincount(np.concatenate(samples), minlength=256)


def _compute_quantile(counts: Array, fraction: float) -> float:
    """Return a quantile of a histogram of levels, interpolated so that it changes continuously."""
    if not counts.any():
        return 0.0
    return float(np.interp(fraction * counts.sum(), np.cumsum(counts), np.arange(len(counts)) + 0.5))
