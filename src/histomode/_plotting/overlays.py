"""Renderings for checking a result. All are 8-bit RGB arrays."""

import numpy as np

from histomode._core.arrays import Array
from histomode._core.image import Image

OUTLINE_COLOUR = (0, 230, 60)  # Green is far from every usual stain, and from grey.
POSITIVE_COLOUR = (255, 0, 200)  # Of nuclei that are positive for a marker.
# The review page uses the same colours for edits.
REJECTED_COLOUR = (255, 59, 78)
MANUAL_COLOUR = (0, 200, 255)
EXCLUDED_COLOUR = (255, 176, 0)
LINE_COLOURS = (OUTLINE_COLOUR, POSITIVE_COLOUR, REJECTED_COLOUR, MANUAL_COLOUR, EXCLUDED_COLOUR)
"""The colours of thin lines, which a thumbnail must keep visible."""

_CLASS_RAMP = ((40, 45, 110), (35, 130, 190), (70, 180, 120), (240, 150, 60), (255, 240, 150))
_DISPLAY_PERCENTILES = (0.1, 99.9)  # A few hot pixels must not darken the rest.
_DISPLAY_SAMPLES = 200_000


def get_middle_plane(array: Array, axes: str) -> Array:
    """Return the middle Y-X plane of the first time point, with any colour samples."""
    indices = {"T": 0, "Z": array.shape[axes.find("Z")] // 2}
    return np.atleast_2d(array[tuple(indices.get(axis, slice(None)) for axis in axes)])


def orient_plane(rgb: Array, affine: Array | None) -> Array:
    """Turn an (X, Y) plane so that X is horizontal. With an `affine`, display it as radiologists do."""
    rgb = rgb.swapaxes(0, 1)
    if affine is not None:
        # Anterior or superior is at the top, and the patient's right or anterior on the left.
        x_direction, y_direction = (column[np.abs(column).argmax()] for column in affine[:3, :2].T)
        rgb = rgb[:: -1 if y_direction > 0 else 1, :: -1 if x_direction > 0 else 1]
    return np.ascontiguousarray(rgb)


def compute_display_range(pixels: Array) -> tuple[float, float]:
    """Return the values to display as black and as white."""
    flat = pixels.ravel() if pixels.flags.c_contiguous else pixels.flat  # `flat` never copies, but is slow.
    sample = flat[:: (pixels.size // _DISPLAY_SAMPLES) | 1].astype(np.float64)
    sample = sample[np.isfinite(sample)]
    if not sample.size:
        return 0.0, 1.0
    low, high = np.percentile(sample, _DISPLAY_PERCENTILES)
    if high <= low:
        low, high = sample.min(), sample.max()
    return float(low), float(high if high > low else low + max(abs(low), 1))


def to_display_rgb(plane: Array, limits: tuple[float, float] | None = None) -> Array:
    """Convert a grey or RGB plane to a new 8-bit RGB array. All but 8-bit RGB is rescaled to `limits`."""
    if plane.ndim == 3 and plane.dtype == np.uint8 and limits is None:
        return plane.copy()
    low, high = limits or compute_display_range(plane)
    levels = np.nan_to_num((plane - low) / (high - low) * 255).clip(0, 255).round().astype(np.uint8)
    return levels if plane.ndim == 3 else np.stack([levels] * 3, axis=-1)


def render_image(image: Image) -> Array:
    """Render the middle plane. The first three channels are displayed as red, green and blue."""
    if "C" not in image.axes:
        rgb = to_display_rgb(get_middle_plane(image.data, image.axes))
        return 255 - rgb if image.inverted else rgb
    planes = [to_display_rgb(get_middle_plane(plane, image.label_axes)) for plane in image.channels().values()]
    rgb = np.zeros_like(planes[0])
    for colour, plane in enumerate(planes[:3]):
        rgb[..., colour] = plane[..., 0]
    return rgb


def outline_objects(rgb: Array, labels: Array, colours: Array | None = None) -> Array:
    """Outline every object in place, on the pixels just outside it, so that thin objects stay visible.

    `colours` has a row for each label from 0. By default all outlines have `OUTLINE_COLOUR`.
    """
    neighbours = labels.copy()
    for view, plane in ((neighbours, labels), (neighbours.T, labels.T)):
        np.maximum(view[1:], plane[:-1], out=view[1:])
        np.maximum(view[:-1], plane[1:], out=view[:-1])
    index = np.divmod(np.flatnonzero(neighbours > labels), labels.shape[1])
    rgb[index] = OUTLINE_COLOUR if colours is None else colours[neighbours[index]]
    return rgb


def draw_objects(image: Image, labels: Array) -> Array:
    """Render the middle plane of `image` with the objects of `labels` outlined."""
    return outline_objects(render_image(image), get_middle_plane(labels, image.label_axes))


def make_class_colours(class_count: int) -> Array:
    """Return one colour per label: black for 0, then dark to light, so that the order survives in grey."""
    stops = np.linspace(0, 1, len(_CLASS_RAMP))
    ramp = [np.interp(np.linspace(0, 1, class_count), stops, levels) for levels in np.transpose(_CLASS_RAMP)]
    return np.vstack([(0, 0, 0), np.transpose(ramp)]).round().astype(np.uint8)
