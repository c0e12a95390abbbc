"""Vessel detection in one field of view."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from histomode._core.arrays import Array
from histomode._core.errors import InputError
from histomode._core.image import Image
from histomode._core.notes import Note
from histomode._core.threads import map_threads
from histomode._histology.colours import Palette
from histomode._histology.pixels import reduce_pixels
from histomode._jobs.vessels.calibration import VesselCalibration, calibrate_stain
from histomode._jobs.vessels.fluorescence import (
    FluorescenceCalibration,
    Plane,
    calibrate_and_segment,
    calibrate_fluorescence,
    segment_plane,
)
from histomode._jobs.vessels.measurement import (
    compute_stain_od,
    make_lumen_columns,
    measure_fluorescent_vessels,
    measure_vessels,
)
from histomode._jobs.vessels.options import VesselOptions
from histomode._jobs.vessels.quality import make_quality_notes
from histomode._jobs.vessels.segmentation import segment_vessels
from histomode._jobs.vessels.validation import find_marker_channel, is_fluorescence, require_colour, require_pixel_size
from histomode._jobs.vessels.walls import detect_walls
from histomode._measure.object_set import ObjectSet
from histomode._measure.objects import measure_runs
from histomode._measure.padding import exclude_padding
from histomode._measure.tissue_map import TissueMap
from histomode._ndimage.resample import repeat_pixels
from histomode._ndimage.run_length import Runs
lazy from histomode._jobs.vessels.published_methods import segment_by_published_method
lazy from histomode._results.roi import Roi


@dataclass(frozen=True, eq=False)
class SlideOverview:
    """A slide's overview `image` and `ink` mask in blocks of `block_px`, and the `level` that was counted."""

    image: Image
    ink: Array
    block_px: int
    level: int


@dataclass(frozen=True, eq=False)
class VesselDetection:
    """The vessels and the tissue of a field, a time series or a slide, in full-resolution pixels.

    Attributes
    ----------
    vessels : ObjectSet
        The vessels, including their lumens.
    tissue : TissueMap
        The section, including the vessels. For fluorescence and the published methods it is the whole
        field. For a stack it is summed along the first axis.
    pixel_size_um : float or None
        The pixel size, if it is known.
    calibration : VesselCalibration, FluorescenceCalibration or None
        The estimates of the default method.
    notes : tuple of str
        Conditions that the user should check.
    entropies : tuple of float
        For a field, the entropy in bits after each mean-shift pass.
    frame_tissue_px : sequence of int
        For a time series, the tissue area of each time point.
    overview : SlideOverview or None
        Present if the image was processed in tiles.
    roi : Roi or None
        The regions of interest to which `vessels` and `tissue` are restricted.
    """

    vessels: ObjectSet
    tissue: TissueMap
    pixel_size_um: float | None
    calibration: VesselCalibration | FluorescenceCalibration | None
    notes: tuple[Note, ...]
    entropies: tuple[float, ...] = ()
    frame_tissue_px: Sequence[int] = ()
    overview: SlideOverview | None = None
    roi: Roi | None = None


def find_vessels(image: Image, options: VesselOptions) -> VesselDetection:
    """Detect the vessels of one time point in memory, with the method that `options` selects."""
    image = image.with_pixel_size(options.pixel_size_um)
    if not image.data.size or not {"X", "Y"} <= set(image.label_axes):
        raise InputError(f"the image has the axes {image.axes} and the shape {image.data.shape}; pass a plane")
    if is_fluorescence(image, options):
        return _find_fluorescent_vessels(image, options)
    if len(image.label_axes) > 2:
        raise InputError(
            f"the image has the axes {image.axes} and the shape {image.data.shape}; brightfield vessels are "
            "counted in one 2-D section, so save a single plane"
        )
    if options.method != "auto":
        vessels, entropies, notes = segment_by_published_method(image, options)
        tissue = _map_valid_pixels(image, vessels.runs.shape)
        return VesselDetection(vessels, tissue, get_pixel_size(image), None, notes, entropies)
    return _find_stained_vessels(image, options)


def _find_stained_vessels(image: Image, options: VesselOptions) -> VesselDetection:
    rgb = require_colour(image)
    calibration = calibrate_stain([(rgb, image.mask)], require_pixel_size(image.known_spacing_um), options)
    maps = detect_walls(reduce_pixels(rgb, image.mask, calibration.full_scale, calibration.binning), calibration)
    masks = segment_vessels(maps, calibration)
    vessels = measure_vessels(masks, maps, calibration, rgb.shape[:2])
    tissue_mask = masks.components.rasterize(np.array(maps.tissue), True)
    tissue = TissueMap.from_mask(repeat_pixels(tissue_mask, calibration.binning, rgb.shape))
    notes = make_quality_notes(calibration, vessels.table, tissue.area_px)
    return VesselDetection(vessels, tissue, calibration.pixel_size_um, calibration, notes, maps.entropies)


def _find_fluorescent_vessels(image: Image, options: VesselOptions) -> VesselDetection:
    channel = find_marker_channel(image, options.channel)
    image = exclude_padding(image)
    planes = _split_planes(image, channel)
    if "Z" in image.axes:
        calibration = calibrate_fluorescence(planes[len(planes) // 8 :: len(planes) // 4 + 1], channel)
        stained, lumen = _segment_planes(image, calibration)
    else:
        calibration, stained, lumen = calibrate_and_segment(planes[0], channel)
    vessels = measure_fluorescent_vessels(stained, lumen, image.known_spacing_um)
    tissue = _map_valid_pixels(image, stained.shape)
    notes = make_quality_notes(calibration, vessels.table, tissue.area_px)
    return VesselDetection(vessels, tissue, get_pixel_size(image), calibration, notes)


def _split_planes(image: Image, channel: int) -> list[Plane]:
    intensities = image.select_channel(channel).data
    if (z_axis := image.label_axes.find("Z")) < 0:
        return [(intensities, image.mask)]
    planes = np.moveaxis(intensities, z_axis, 0)
    masks = [None] * len(planes) if image.mask is None else np.moveaxis(image.mask, z_axis, 0)
    return list(zip(planes, masks, strict=True))


def _segment_planes(image: Image, calibration: FluorescenceCalibration) -> tuple[Array, Array]:
    """Return the masks of stain and of lumens, on the label axes of `image`."""
    z_axis = image.label_axes.find("Z")
    segment = partial(segment_plane, calibration=calibration, estimate=z_axis >= 0)
    stained, lumen = zip(*map_threads(segment, _split_planes(image, calibration.channel)), strict=True)
    return (stained[0], lumen[0]) if z_axis < 0 else (np.stack(stained, z_axis), np.stack(lumen, z_axis))


def measure_edited_vessel(window: Image, runs: Runs, stored: Mapping[str, Any]) -> dict[str, Array]:
    """Return the lumen and stain columns of the object `runs` in `window`, with a `stored` calibration."""
    columns = measure_runs(runs, window.known_spacing_um)
    if "contrast" in stored:
        _, lumen = _segment_planes(window, FluorescenceCalibration(**stored))
        return make_lumen_columns(columns, runs.count_true(lumen) / runs.areas())
    colours: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value for name, value in stored["palette"].items()
    }
    calibration = VesselCalibration(**{**stored, "palette": Palette(**colours)})
    rgb = np.stack(list(window.channels().values()), axis=-1)
    maps = detect_walls(reduce_pixels(rgb, window.mask, calibration.full_scale, calibration.binning), calibration)
    stained, stain = (repeat_pixels(plane, calibration.binning, runs.shape) for plane in (maps.stained, maps.stain))
    lumen_columns = make_lumen_columns(columns, 1 - runs.count_true(stained) / runs.areas())
    return lumen_columns | {"stain_od": compute_stain_od(runs, stain, stained)}


def get_pixel_size(image: Image) -> float | None:
    """Return the side in µm of the square with a pixel's area, if it is known."""
    sizes = [size for axis, size in zip(image.spatial_axes, image.spacing_um or (), strict=False) if axis != "Z"]
    return float(np.sqrt(sizes[0] * sizes[1])) if sizes and sizes[0] and sizes[1] else None


def _map_valid_pixels(image: Image, shape: tuple[int, ...]) -> TissueMap:
    valid_mask = np.broadcast_to(True, shape) if image.mask is None else image.mask
    return TissueMap.from_mask(valid_mask.reshape(-1, *shape[-2:]).sum(axis=0, dtype=np.uint32))
