"""Segmentation of an image that fits in memory."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from histomode._core.arrays import Array
from histomode._core.errors import InputError
from histomode._core.image import Image
from histomode._core.notes import Note
from histomode._core.options import format_option_name
from histomode._core.threads import map_threads
from histomode._jobs.segment.model import Model, fit_model
from histomode._jobs.segment.options import SegmentOptions
from histomode._methods.thresholds.histogram import Histogram
from histomode._methods.thresholds.texture import Patch
lazy from histomode._jobs.segment.channel_model import ChannelModel, count_channels, estimate_scales, fit_channel_model
lazy from histomode._methods.mean_shift.filter import filter_mean_shift
lazy from histomode._methods.mean_shift.window import compute_axis_radii

AXIS_NAMES = {"T": "frame", "Z": "slice"}
_LUMA_WEIGHTS = (77, 150, 29)  # Red, green and blue in 256ths, after ITU-R BT.601.


@dataclass(frozen=True, eq=False)
class Subvolume:
    """A part of an image with its own model: the whole image, a frame or a slice."""

    position: dict[str, int]  # Its frame and slice index, for the axes that are split.
    model: Model | ChannelModel
    class_histograms: list[Histogram]  # The histogram of each channel of each class, class by class.


@dataclass(frozen=True, eq=False)
class Segmentation:
    """The labels, the segmented channel or channels, and the subvolumes."""

    labels: Array
    channel: Image
    subvolumes: list[Subvolume]
    notes: tuple[Note, ...]


@dataclass(frozen=True, eq=False)
class Classifier:
    """The steps of the job on one subvolume or tile. With ``options.channels``, pixels have a leading C axis.

    Attributes
    ----------
    spacing : list of float or None
        The spacing along each spatial axis, if all are known.
    scales : ndarray or None
        The weight of each channel. None for a single channel.
    range_radii : sequence of float, optional
        The mean-shift range radius of each channel, in place of ``options.range_radius``.
    """

    options: SegmentOptions
    spacing: list[float] | None
    scales: Array | None = None
    range_radii: Sequence[float] = ()

    def calibrate(self, patches: Iterable[Patch]) -> Classifier:
        return replace(self, scales=estimate_scales(patches)) if self.options.channels else self

    def split_channels(self, pixels: Array) -> list[Array]:
        return list(pixels) if self.options.channels else [pixels]

    def smooth(self, pixels: Array, mask: Array | None) -> Array:
        """Apply the optional mean-shift pass, with a physically round window and without masked pixels."""
        if self.options.mean_shift_radius is None:
            return pixels
        planes, smoothed = self.split_channels(pixels), []
        radii = compute_axis_radii(self.options.mean_shift_radius, self.spacing or [1.0] * planes[0].ndim)
        for index, plane in enumerate(planes):
            masked = plane if mask is None else np.ma.masked_array(plane, ~mask)
            range_radius = self.range_radii[index] if self.range_radii else self.options.range_radius
            smoothed.append(filter_mean_shift(masked, radii, range_radius))
        return np.stack(smoothed) if self.options.channels else smoothed[0]

    def count(self, pixels: Array, mask: Array | None) -> Any:
        """Return the histogram, or the joint histogram, that `fit` takes."""
        if self.scales is None:
            return Histogram.of(pixels, mask)
        return count_channels(pixels, mask, self.scales, self.options)

    def fit(self, histogram: Any, patches: Iterable[Patch]) -> Model | ChannelModel:
        return (fit_channel_model if self.options.channels else fit_model)(histogram, patches, self.options)

    def label(self, model: Model | ChannelModel, pixels: Array, mask: Array | None) -> Array:
        if self.options.refine == "relax" and model.mixture:
            return model.relax(pixels, mask, self.spacing, self.options.relax_strength)
        return model.label(pixels, mask)

    def count_classes(self, model: Model | ChannelModel, pixels: Array, labels: Array) -> list[Histogram]:
        """Return `Subvolume.class_histograms`."""
        masks = (labels == k + 1 for k in range(model.classes))
        return [Histogram.of(plane, mask) for mask in masks for plane in self.split_channels(pixels)]

    def split_histogram(self, model: Model | ChannelModel, histogram: Any) -> list[Histogram] | None:
        """Return `Subvolume.class_histograms` if they are slices of `histogram`, otherwise None."""
        if self.options.refine == "relax" or not isinstance(model, Model):
            return None
        bounds = [0, *np.searchsorted(histogram.levels, model.quantization.thresholds, "right"), len(histogram)]
        return [histogram[bounds[k] : bounds[k + 1]] for k in range(model.classes)]


def segment_image(image: Image, mask: Array | None, options: SegmentOptions) -> Segmentation:
    """Label each frame, or each slice. `mask` has the shape of the labels."""
    channel = select_channels(image, options)
    channel = replace(channel, mask=intersect_masks(channel, mask))
    independent_axes = list_independent_axes(channel, options)
    positions = list_positions(channel, independent_axes)
    uncalibrated = Classifier(options, get_subvolume_spacing(channel, independent_axes))

    def get_index(position: dict[str, int]) -> tuple[int | slice, ...]:
        return tuple(position.get(AXIS_NAMES.get(axis, ""), slice(None)) for axis in channel.label_axes)

    def segment_subvolume(position: dict[str, int]) -> tuple[Subvolume, Array]:
        index = get_index(position)
        valid_mask = None if channel.mask is None else channel.mask[index]
        original = channel.data[..., *index]
        classifier = uncalibrated.calibrate([(original, valid_mask)])
        pixels = classifier.smooth(original, valid_mask)
        histogram = classifier.count(pixels, valid_mask)
        model = classifier.fit(histogram, [(original, valid_mask)])
        labels = classifier.label(model, pixels, valid_mask)
        histograms = classifier.split_histogram(model, histogram) or classifier.count_classes(model, pixels, labels)
        return Subvolume(position, model, histograms), labels

    subvolumes, planes = zip(*map_threads(segment_subvolume, positions), strict=True)
    labels = planes[0]
    if independent_axes:
        labels = np.empty_like(
            uncalibrated.split_channels(channel.data)[0], np.result_type(*{plane.dtype for plane in planes})
        )
        for position, plane in zip(positions, planes, strict=True):
            labels[get_index(position)] = plane
    return Segmentation(labels, channel, list(subvolumes), channel.notes + collect_notes(subvolumes))


def select_channels(image: Image, options: SegmentOptions) -> Image:
    """Return the channels of `options`; by default, the only non-empty one or the luma of an RGB image."""
    if options.channels:
        names = [_find_channel_name(image, channel) for channel in options.channels]
        if len(set(names)) < len(names):
            raise InputError(f"{format_option_name('channels')} repeats a channel: {', '.join(names)}")
        data = np.stack([image.channels()[name] for name in names])
        return replace(image, data=data, axes=f"C{image.label_axes}", channel_names=tuple(names))
    try:
        return image.select_channel(options.channel)
    except InputError:
        if options.channel is not None or "S" not in image.axes or "C" in image.axes:
            raise
    return convert_to_luma(image)


def _find_channel_name(image: Image, channel: int | str) -> str:
    names = list(image.channels())
    if len(names) < 2:
        raise InputError(f"{format_option_name('channels')} needs several channels; for an array, pass channel_axis=")
    indices = np.arange(len(names)).reshape(-1, 1)
    return names[Image(indices, "CX", channel_names=tuple(names)).select_channel(channel).data[0]]


def convert_to_luma(image: Image) -> Image:
    """Return the luma of an RGB image, with a note."""
    dtype = image.data.dtype
    wide_dtype = np.uint16 if dtype == np.uint8 else np.float64
    weighted = sum(np.multiply(image.data[..., n], w, dtype=wide_dtype) for n, w in enumerate(_LUMA_WEIGHTS))
    luma: Any = weighted / 256 if dtype.kind == "f" else (weighted + 128) // 256
    text = f"The image is RGB, so its brightness is used; {format_option_name('channel')} selects a colour."
    note = Note("rgb_brightness", text)
    return replace(image, data=luma.astype(dtype), axes=image.label_axes, notes=(*image.notes, note))


def get_subvolume_spacing(image: Image, independent_axes: Sequence[str]) -> list[float] | None:
    """Return the spacing along each axis of a subvolume, or None if any is unknown."""
    spacing = dict(zip(image.spatial_axes, image.spacing_um or (), strict=False))
    within: list[Any] = [spacing.get(axis) for axis in image.spatial_axes if axis not in independent_axes]
    return None if None in within else within


def intersect_masks(image: Image, mask: Array | None, index: Any = ...) -> Array | None:
    """Return the intersection of the mask of `image` with ``mask[index]``. None selects every pixel."""
    if mask is None:
        return image.mask
    return mask[index] if image.mask is None else mask[index] & image.mask


def list_independent_axes(image: Image, options: SegmentOptions) -> list[str]:
    """Return the axes along which each index has its own model."""
    return [axis for axis in ("TZ" if options.per_slice else "T") if axis in image.axes]


def list_positions(image: Image, independent_axes: Sequence[str]) -> list[dict[str, int]]:
    """Return the `Subvolume.position` of each subvolume."""
    names, shape = [AXIS_NAMES[a] for a in independent_axes], [image.sizes[a] for a in independent_axes]
    return [dict(zip(names, index, strict=True)) for index in np.ndindex(*shape)]


def format_position(position: dict[str, int]) -> str:
    return ", ".join(f"{name} {index}" for name, index in position.items())


def collect_notes(subvolumes: Sequence[Subvolume]) -> tuple[Note, ...]:
    """Return the notes of the first subvolume that has any, and a count of the others."""
    with_notes = [subvolume for subvolume in subvolumes if subvolume.model.notes]
    if len(subvolumes) == 1:
        return subvolumes[0].model.notes
    notes = []
    if with_notes:
        location = format_position(with_notes[0].position).capitalize()
        notes += [Note(note.code, f"{location}: {note}") for note in with_notes[0].model.notes]
    if len(with_notes) > 1:
        text = f"{len(with_notes) - 1} more of the {len(subvolumes)} frames or slices have notes"
        notes.append(Note("more_subvolume_notes", f"{text}, in classes.csv."))
    counts = {subvolume.model.classes for subvolume in subvolumes}
    if len(counts) > 1:
        text = f"The frames or slices have from {min(counts)} to {max(counts)} classes"
        notes.append(Note("varying_class_count", f"{text}, so their labels are not comparable."))
    return tuple(notes)
