"""Smoothing of an image with any axes: colours jointly, channels and frames separately, stacks in 3-D."""

from dataclasses import dataclass, replace

import numpy as np

from histomode._core.arrays import Array
from histomode._core.image import Image
from histomode._core.notes import Note
from histomode._jobs.smooth.options import SmoothOptions
from histomode._methods.mean_shift.filter_input import FilterInput
from histomode._methods.mean_shift.recursive import filter_mean_shift_recursive
from histomode._methods.mean_shift.window import compute_axis_radii


@dataclass(frozen=True)
class SubvolumeFit:
    """The statistics of one channel of one frame. `frame` or `channel` is None if that axis is not split."""

    frame: int | None
    channel: str | None
    range_radius: float
    entropies: tuple[float, ...]
    converged: bool | None
    """None after a single pass."""


@dataclass(frozen=True, eq=False)
class Smoothing:
    """The smoothed image, the input channels that it came from, and the statistics of each subvolume."""

    image: Image
    original: Image
    parts: tuple[SubvolumeFit, ...]
    notes: tuple[Note, ...]


def smooth_image(image: Image, options: SmoothOptions) -> Smoothing:
    """Filter each channel of each frame. A channel's frames share one range radius, to stay comparable."""
    if options.channel is not None:
        image = image.select_channel(options.channel)
    output = np.empty_like(image.data, order="C")
    sources = _view_grouped(image, _mask_transparent(image), options)
    targets = _view_grouped(image, output, options)
    radii = _compute_spatial_radii(image, options)
    names = _list_group_names(image, len(sources))

    parts: list[SubvolumeFit] = []
    notes: list[Note] = []
    for name, frames, smoothed_frames in zip(names, sources, targets, strict=True):
        sample_count = frames.shape[-2] * frames.shape[-1]
        frames = frames.reshape(*frames.shape[:-2], sample_count)
        range_radius = FilterInput.from_array(frames, -1).resolve_range_radius(options.range_radius)
        for index, (frame, target) in enumerate(zip(frames, smoothed_frames, strict=True)):
            smoothed = filter_mean_shift_recursive(
                frame,
                radii,
                range_radius,
                tolerance=options.tolerance,
                max_passes=options.max_passes if options.recursive else 1,
                channel_axis=-1,
            )
            target[...] = smoothed.image.reshape(target.shape)
            converged = smoothed.converged if options.recursive else None
            frame_index = index if "T" in image.axes else None
            parts.append(SubvolumeFit(frame_index, name, range_radius, smoothed.entropies, converged))
            notes += smoothed.notes if options.recursive else ()

    if image.mask is not None and not image.mask.all():
        text = "Transparent pixels were excluded and keep their values; the saved image is opaque."
        notes.append(Note("transparent_pixels", text))
    if np.array_equal(output, image.data, equal_nan=True):
        notes.append(Note("unchanged", "No pixel changed: the image is constant or the radii are too small."))
    return Smoothing(replace(image, data=output, mask=None), image, tuple(parts), tuple(dict.fromkeys(notes)))


def _mask_transparent(image: Image) -> Array:
    if image.mask is None:
        return image.data
    transparent = np.expand_dims(~image.mask, tuple(i for i, axis in enumerate(image.axes) if axis in "CS"))
    return np.ma.masked_array(image.data, np.broadcast_to(transparent, image.data.shape))


def _view_grouped(image: Image, data: Array, options: SmoothOptions) -> Array:
    """View `data` with the axes: separate channel, T, three spatial axes, joined channel, S."""
    separate, joined = ("-", "C") if options.join_channels else ("C", "-")
    order = f"{separate}T{image.spatial_axes:->3}{joined}S"
    ordered = data.transpose([image.axes.index(axis) for axis in order if axis in image.axes])
    return ordered[tuple(slice(None) if axis in image.axes else None for axis in order)]


def _list_group_names(image: Image, count: int) -> list[str | None]:
    if count == 1:
        return [None]
    has_names = len(image.channel_names) == count
    return [image.channel_names[index] if has_names else f"channel {index}" for index in range(count)]


def _compute_spatial_radii(image: Image, options: SmoothOptions) -> list[float]:
    """Return the radius along each of the three spatial axes of `_view_grouped`."""
    spacing = dict(zip(image.spatial_axes, image.spacing_um or (), strict=False))
    axes = image.spatial_axes.replace("Z", "") if options.per_slice else image.spatial_axes
    radii = compute_axis_radii(options.spatial_radius, [spacing.get(axis) for axis in axes])
    by_axis = dict(zip(axes, radii, strict=True))
    return [by_axis.get(axis, 0.0) for axis in f"{image.spatial_axes:->3}"]
