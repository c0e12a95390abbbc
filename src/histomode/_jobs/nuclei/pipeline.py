"""The nucleus pipeline for one time point, or one tile of it, in memory."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from histomode._core.arrays import Array
from histomode._core.boxes import Box
from histomode._core.errors import InputError
from histomode._core.image import Image
from histomode._core.notes import Note
from histomode._core.options import format_option_name
from histomode._core.tables import make_table
from histomode._jobs.nuclei.brightfield import (
    BrightfieldCalibration,
    calibrate_brightfield,
    guess_modality,
    measure_median_level,
)
from histomode._jobs.nuclei.calibration import calibrate_on_samples
from histomode._jobs.nuclei.detection import Calibration
from histomode._jobs.nuclei.fluorescence import FluorescenceCalibration
from histomode._jobs.nuclei.measurement import measure_nuclei
from histomode._jobs.nuclei.normalization import make_valid_mask
from histomode._jobs.nuclei.options import Modality, NucleusOptions, get_pixel_size_um, resolve_length_px
from histomode._jobs.nuclei.windows import detect_in_windows, select_calibration_batches
from histomode._measure.object_set import ObjectSet
from histomode._measure.tissue_map import TissueMap
from histomode._ndimage.run_length import Runs
lazy from histomode._histology.ink import H_AND_E_COLOURS, remove_ink
lazy from histomode._histology.tissue import detect_tissue
lazy from histomode._measure.rasterize import rasterize_region

_DNA_STAIN_PATTERN = re.compile(
    r"dapi|hoechst|draq|to-?pro|sytox|h2b|(?<![a-z])dna(?![a-z])|nucle(i|us|ar)", re.IGNORECASE
)
_MAX_COLOUR_SAMPLE_COUNT = 4
# One batch of windows contains too few large nuclei for a median.
_LARGE_NUCLEUS_PX, _MAX_BATCH_COUNT = 64, 4
_MIN_RELIABLE_DIAMETER_PX = 8  # Smaller outlines are too coarse for shape analysis.
_MAX_RELIABLE_NOISE = 0.5  # Per-pixel noise SD, as a fraction of the contrast, above which counts degrade.
_SATURATION_SAMPLE_COUNT = 100_000
# Fraction of nuclear pixels at the maximum value. Chance explains only a few.
_MAX_SATURATED_FRACTION = 0.01
# The qualities of trial detections that decide the modality of a grey image, as functions of its median level from 0
# to 1: the brighter it is, the likelier is brightfield. The first suffices for fluorescence, and the second is
# subtracted before the two trials are compared. The third is the minimum for brightfield; noise gives 0.4.
_SUFFICIENT_QUALITIES = (0, 0.6, 1), (0.42, 0.6, 0.85)
_FLUORESCENCE_PENALTIES = (0.5, 1), (0, 0.35)
_MIN_BRIGHTFIELD_QUALITIES = (0.5, 0.6), (0.5, 0.42)


@dataclass(frozen=True)
class Nuclei:
    """The nuclei of one time point.

    Attributes
    ----------
    objects : ObjectSet
        The table has the columns of `measure_nuclei`, and ``confidence``.
    calibration : Calibration or None
        None if nothing in a fluorescence image resembles a nucleus.
    sample_count : int
        The number of sampled pixels: those that are valid, in the ROI and, in brightfield, tissue.
    sample_map : TissueMap or None
        Where they are, summed along Z. None if they are all pixels.
    """

    objects: ObjectSet
    calibration: Calibration | None
    sample_count: int
    sample_map: TissueMap | None
    notes: tuple[Note, ...]

    @property
    def modality(self) -> Modality:
        return self.calibration.modality if self.calibration else "fluorescence"


def find_nuclei(image: Image, calibration: Calibration | None, options: NucleusOptions, region: Any) -> Nuclei:
    """Find and measure the nuclei of a plane or a stack. The sample is restricted to a Shapely `region`."""
    objects, sample_mask, notes = detect_nuclei(image, calibration, options)
    if options.exclude_border:
        starts, stops = np.split(objects.runs.boxes, 2)
        is_clipped = (starts == 0) | (stops == np.array(objects.runs.shape)[:, None])
        objects = objects.take(~is_clipped[[axis in "YX" for axis in image.label_axes]].any(axis=0))
    if region is None and sample_mask.all():
        return Nuclei(objects, calibration, sample_mask.size, None, tuple(notes))
    sample_map = TissueMap.from_mask(count_samples(sample_mask, Box(0, 0, *sample_mask.shape[1:]), region))
    return Nuclei(objects, calibration, sample_map.area_px, sample_map, tuple(notes))


def count_samples(sample_mask: Array, box: Box, region: Any) -> Array:
    """Sum the (Z, Y, X) `sample_mask` of `box` along Z, inside the Shapely `region` if there is one."""
    counts = sample_mask.sum(axis=0, dtype=np.min_scalar_type(len(sample_mask)))
    return counts if region is None else counts * rasterize_region(region, box)


def calibrate_nuclei(images: Sequence[Image], options: NucleusOptions) -> Calibration | None:
    """Recognise the modality of, and calibrate on, one image or windows of one that is too large to load."""
    modality = guess_modality(images[0]) if options.modality == "auto" else options.modality
    diameter_px, width = resolve_length_px(options, "diameter", images[0]), images[0].sizes.get("X", 1)
    if diameter_px and diameter_px > 2 * (width := max(width, images[0].sizes.get("Y", 1))):
        raise InputError(
            f"the specified diameter is {diameter_px:g} pixels, but the image is {width} "
            "pixels wide; specify a smaller one, or omit it"
        )
    if modality == "brightfield":
        calibration = calibrate_brightfield(images, diameter_px, get_pixel_size_um(images[0]))
        return calibration.assume_chromogen(options.marker)
    fluorescence = _calibrate_fluorescence(
        [image.select_channel(options.channel) for image in images], diameter_px, needs_quality=modality == "auto"
    )
    if modality == "fluorescence":
        return fluorescence
    level, quality = measure_median_level(images[0]), fluorescence.quality if fluorescence else 0
    if quality >= np.interp(level, *_SUFFICIENT_QUALITIES):
        return fluorescence
    brightfield = calibrate_brightfield(images, diameter_px, get_pixel_size_um(images[0]))
    min_quality = max(
        quality - np.interp(level, *_FLUORESCENCE_PENALTIES), np.interp(level, *_MIN_BRIGHTFIELD_QUALITIES)
    )
    return brightfield if brightfield.quality > min_quality else fluorescence


def _calibrate_fluorescence(
    planes: Sequence[Image], diameter_px: float | None, *, needs_quality: bool
) -> Calibration | None:
    first_plane, arrays = planes[0], [_get_zyx_pixels(plane) for plane in planes]
    spacing = [first_plane.spacing_um[axis] if first_plane.spacing_um else None for axis in _get_zyx_order(first_plane)]
    batches = select_calibration_batches(arrays, diameter_px)
    calibrate_on = partial(
        calibrate_on_samples, spacing=spacing[-arrays[0].ndim :], diameter_px=diameter_px, needs_quality=needs_quality
    )
    # If the highest-contrast windows contain only uneven illumination, a nucleus may be in any other window.
    calibration = next(filter(None, map(calibrate_on, batches)), None)
    if calibration and calibration.diameter_px[-1] > _LARGE_NUCLEUS_PX and len(batches) > 1:
        return calibrate_on([window for batch in batches[:_MAX_BATCH_COUNT] for window in batch]) or calibration
    return calibration


def detect_nuclei(
    image: Image, calibration: Calibration | None, options: NucleusOptions, *, has_ink: bool = True
) -> tuple[ObjectSet, Array, list[Note]]:
    """Return the measured nuclei of an image or a tile, its (Z, Y, X) mask of sampled pixels, and notes.

    `has_ink` is false for the tiles of a slide, whose pen marks are already masked.
    """
    stains, notes = None, []
    if isinstance(calibration, BrightfieldCalibration):
        plane = replace(image, data=next(iter(image.channels().values())), axes=image.label_axes)
        pixels, mask = calibration.convert_pixels(image)
        white, pixel_size_um = calibration.white, calibration.pixel_size_um
        if has_ink and calibration.stain:  # Without colour, dense tissue would pass for ink.
            colours = [calibration.stain, *(H_AND_E_COLOURS if calibration.staining == "h&e" else ())]
            (pixels, mask), _ = remove_ink((pixels, mask), white, colours, pixel_size_um)
        valid_mask = np.ones(pixels.shape[:2], bool) if mask is None else mask
        sample_mask, stains = detect_tissue(pixels, mask, white, pixel_size_um), calibration.unmix(pixels)
    else:
        plane = image.select_channel(options.channel)
        pixels = _get_zyx_pixels(plane)
        sample_mask = valid_mask = make_valid_mask(pixels)
    shape = (1, *valid_mask.shape)[-3:]
    labels, confidence = (
        detect_in_windows(pixels.reshape(*shape, *pixels.shape[valid_mask.ndim :]), calibration, options.min_confidence)
        if calibration
        else (np.zeros(shape, np.int32), np.zeros(0))
    )
    if not valid_mask.all():
        labels *= valid_mask
    if stains:  # A lone cell is too small for tissue detection, but it is counted, so it is sampled.
        sample_mask |= labels[0] > 0

    order = _get_zyx_order(plane)

    def restore_axes(array: Array) -> Array:
        return array.reshape([plane.data.shape[axis] for axis in order]).transpose(np.argsort(order))

    labels = np.ascontiguousarray(restore_axes(labels))
    stains = stains and {name: restore_axes(amounts) for name, amounts in stains.items()}
    runs = Runs.from_labels(labels)
    columns = measure_nuclei(image, labels, runs, restore_axes(valid_mask), stains, options)
    objects = ObjectSet(runs, make_table(columns | {"confidence": confidence[columns["label"] - 1]}))
    if len(objects) < len(confidence):  # Some labels have no pixels left.
        objects = objects.take(np.arange(len(objects)))
    if not stains and _is_saturated(plane.data, labels):
        notes.append(Note("saturation", "Some nuclei are saturated, so their intensities are too low."))
    return objects, sample_mask.reshape(shape), notes


def select_nuclear_channel(image: Image, options: NucleusOptions) -> tuple[int | str | None, list[Note]]:
    """Return ``options.channel`` or, if it is None, the one that names or the marker imply, and any notes."""
    names = list(image.channels())
    indices = [index for index, name in enumerate(names) if _DNA_STAIN_PATTERN.search(name)]
    if len(indices) != 1 and options.marker is not None:
        marker = str(options.marker).casefold()
        indices = [index for index, name in enumerate(names) if marker not in (str(index), name.casefold())]
        if len(indices) > 1 and len(indices) < len(names):
            planes = list(image.channels().values())
            indices = [index for index in indices if planes[index].any()]
    if options.channel is None and len(indices) == 1 < len(names):
        text = f"Nuclei were counted in the channel {names[indices[0]]}."
        return indices[0], [Note("channel_selected", text)]
    return options.channel, []


def make_calibration_notes(nuclei: Nuclei) -> list[Note]:
    """Return the notes on an empty field, very small nuclei and noise."""
    calibration, notes = nuclei.calibration, []
    if calibration is None or not len(nuclei.objects):
        text = (
            "Nothing in the image resembles a nucleus. "
            f"Diameters below 6 pixels must be specified with {format_option_name('diameter_px')}."
        )
        return [Note("no_nuclei", text)]
    if calibration.diameter_px[-1] < _MIN_RELIABLE_DIAMETER_PX:
        text = (
            f"The objects are less than {_MIN_RELIABLE_DIAMETER_PX} pixels wide. Check that they are nuclei "
            "and not debris; touching objects may be counted as one."
        )
        notes.append(Note("small_nuclei", text))
    if isinstance(calibration, FluorescenceCalibration) and calibration.nuclear_noise > _MAX_RELIABLE_NOISE:
        notes.append(Note("high_noise", "The signal-to-noise ratio is low, so dim nuclei may be missed."))
    return notes


def _get_zyx_order(plane: Image) -> list[int]:
    shape = plane.data.shape
    if len(shape) < 2:
        raise InputError(f"the image is a line of shape {shape}; nuclei need a plane or a stack")
    if plane.axes == "ZYX" and shape[-1] <= _MAX_COLOUR_SAMPLE_COUNT < min(shape[:-1]):
        raise InputError(
            f"the shape {shape} would be a stack {shape[-1]} pixels wide; "
            "if the last axis contains colours or channels, pass channel_axis=-1"
        )
    return [plane.axes.index(axis) for axis in "ZYX" if axis in plane.axes]


def _get_zyx_pixels(plane: Image) -> Array:
    """Return the pixels as (Y, X) or (Z, Y, X), as a masked array if the image has transparency."""
    order = _get_zyx_order(plane)
    pixels = plane.data.transpose(order)
    if plane.mask is not None:
        pixels = np.ma.masked_array(pixels, ~plane.mask.transpose(order))
    return pixels[0] if pixels.shape[:-2] == (1,) else pixels  # Squeeze a single-plane stack.


def _is_saturated(pixels: Array, labels: Array) -> bool:
    stride = math.isqrt(labels.size // _SATURATION_SAMPLE_COUNT) + 1
    values = pixels[..., ::stride, ::stride][labels[..., ::stride, ::stride] > 0]
    saturated_count = np.count_nonzero(values == values.max()) if len(values) else 0
    return bool(1 + _MAX_SATURATED_FRACTION * len(values) < saturated_count < len(values))
