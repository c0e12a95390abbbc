"""The three methods of Rodríguez (2008), which use grey levels and pixel units."""

import numpy as np

from histomode._core.arrays import Array
from histomode._core.image import Image
from histomode._core.notes import Note
from histomode._histology.deconvolution import LUMA
from histomode._jobs.vessels.measurement import add_vessel_columns
from histomode._jobs.vessels.options import PAPER_RADIUS_PX, VesselOptions
from histomode._measure.object_set import ObjectSet
from histomode._measure.objects import measure_runs
from histomode._methods.mean_shift.recursive import filter_mean_shift_recursive
from histomode._methods.thresholds.find import find_thresholds
from histomode._ndimage.components import find_components
from histomode._ndimage.filters import blur_gaussian
from histomode._ndimage.morphology import dilate, erode
lazy from histomode._methods.region_merging import merge_regions


def segment_by_published_method(
    image: Image, options: VesselOptions
) -> tuple[ObjectSet, tuple[float, ...], tuple[Note, ...]]:
    """Return the vessels, entropies and notes. Each dark component is a vessel; no lumen is filled."""
    grey = _to_grey(image)
    valid = np.isfinite(grey) if image.mask is None else np.isfinite(grey) & image.mask
    entropies: tuple[float, ...] = ()
    notes: tuple[Note, ...] = ()
    radii = options.spatial_radius or PAPER_RADIUS_PX, options.range_radius
    if not valid.any():
        levels = np.zeros(grey.shape)
    elif options.method == "recursive":
        smoothed = filter_mean_shift_recursive(grey, *radii, tolerance=options.tolerance)
        levels, entropies = _take_logarithm(smoothed.image, valid, options.logarithm), smoothed.entropies
        notes = (
            ()
            if smoothed.converged
            else (Note("not_converged", f"The entropy did not converge in {len(entropies)} passes."),)
        )
    elif options.method == "graph":
        smoothed = filter_mean_shift_recursive(grey, *radii, max_passes=1)
        filtered = np.where(valid, smoothed.image, smoothed.image[valid].max())
        levels, entropies = (merge_regions(filtered, smoothed.range_radius, options.min_region_px), smoothed.entropies)
    else:
        levels = np.where(valid, grey, grey[valid].max())
        levels = blur_gaussian(levels, options.gaussian_px) if options.gaussian_px else levels

    dark, darkness = _binarize(levels, valid)
    if options.method == "otsu":
        dark = dilate(erode(dark, options.opening_px), options.opening_px)
    if not dark.any():
        notes += (Note("no_vessels", "No pixel is darker than the background."),)
    components = find_components(dark, diagonal=True)
    columns = measure_runs(components, image.known_spacing_um)
    confidence = components.compute_sum_and_max(darkness)[0] / components.areas() / 255
    objects = add_vessel_columns(columns, np.zeros(components.count), np.full(components.count, np.nan), confidence)
    return ObjectSet(components, objects), entropies, notes


def _to_grey(image: Image) -> Array:
    planes = list(image.channels().values())
    if len(planes) != 3:
        grey = image.select_channel(None).data
    else:
        luma = np.stack(planes, axis=-1) @ LUMA
        grey = luma if image.data.dtype.kind == "f" else np.rint(luma).astype(image.data.dtype)
    return grey.astype(np.uint8) if grey.dtype == bool else grey


def _take_logarithm(grey: Array, valid: Array, parameter: float) -> Array:
    """Apply a logarithm that expands the dark levels. The paper does not define its parametric logarithm."""
    values = grey[valid].astype(np.float64)
    black = min(values.min(), 0)
    normalized = np.zeros(grey.shape)
    normalized[valid] = (values - black) / (values.max() - black or 1)
    return np.log1p(parameter * normalized) / np.log1p(parameter)


def _binarize(levels: Array, valid: Array) -> tuple[Array, Array]:
    """Return the dark class of the optimal threshold, and the darkness from threshold (0) to mean (255)."""
    classes = find_thresholds(levels, 2, mask=valid) if valid.any() else None
    if classes is None or not len(classes.thresholds):
        return np.zeros(levels.shape, bool), np.zeros(levels.shape, np.uint8)
    midpoint = np.mean(classes.means)
    darkness = np.where(valid, (midpoint - levels) / (midpoint - classes.means[0]), 0).clip(0, 1)
    return classes.apply(levels, valid) == 1, np.rint(255 * darkness).astype(np.uint8)
