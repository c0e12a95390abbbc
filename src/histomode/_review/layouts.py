"""The mapping from image axes to screen rows and columns."""

from dataclasses import dataclass

import numpy as np

from histomode._core.image import Image

# For each anatomical view, the world axis (0 right, 1 anterior, 2 superior) along its rows and its columns.
_ANATOMICAL_VIEWS = {"Axial": (1, 0), "Coronal": (2, 0), "Sagittal": (2, 1)}
_ORIENTATION_LABELS = ("RL", "AP", "SI")
_MAX_PIXEL_ASPECT_RATIO = 50.0  # Bounds the displayed size when a spacing is wrong.


@dataclass(frozen=True)
class Layout:
    """One view of an image. Each pair is in the order (screen rows, screen columns).

    Attributes
    ----------
    axes : str
        The two image axes in the plane.
    flipped : tuple of bool
        Whether the index decreases down or across the screen.
    size : tuple of int
        The displayed height and width, which differ from the image's if its pixels are not square.
    pixel_size_um : float or None
        The size of a displayed pixel.
    orientation_labels : str
        For an anatomical view, the letters at the top, bottom, left and right.
    """

    name: str
    axes: str
    flipped: tuple[bool, bool]
    size: tuple[int, int]
    pixel_size_um: float | None
    orientation_labels: str = ""


def make_pixel_layout(image: Image, axes: str) -> Layout:
    """Return the plane of the two `axes` without resampling, as outlines and edits have it."""
    size = image.sizes[axes[0]], image.sizes[axes[1]]
    labels = ""
    if image.affine is not None:
        for direction in (image.affine[:3, image.spatial_axes.index(axis)] for axis in axes):
            world_axis = np.abs(direction).argmax()
            labels += _ORIENTATION_LABELS[world_axis][:: -1 if direction[world_axis] > 0 else 1]
    return Layout("Plane", axes, (False, False), size, _get_spacing_um(image, axes[1]), labels)


def make_physical_layouts(image: Image) -> list[Layout]:
    """Return views with square pixels: the radiological ones if `image` has an affine, or else Y by X."""
    if image.affine is not None:
        directions = image.affine[:3, : len(image.spatial_axes)]
        world_axes = np.abs(directions).argmax(axis=0).tolist()
        views = {name: pair for name, pair in _ANATOMICAL_VIEWS.items() if set(pair) <= set(world_axes)}
        if views and len(set(world_axes)) == len(world_axes):
            return [
                _make_layout(
                    image,
                    name,
                    "".join(image.spatial_axes[world_axes.index(axis)] for axis in pair),
                    [bool(directions[axis, world_axes.index(axis)] > 0) for axis in pair],
                    _ORIENTATION_LABELS[pair[0]] + _ORIENTATION_LABELS[pair[1]],
                )
                for name, pair in views.items()
            ]
    axes = "YX" if {"Y", "X"} <= set(image.axes) else image.spatial_axes[-2:]
    return [_make_layout(image, "Plane", axes, [False, False])]


def _make_layout(image: Image, name: str, axes: str, flipped: list[bool], labels: str = "") -> Layout:
    known = [spacing for axis in axes if (spacing := _get_spacing_um(image, axis))]
    spacings = known if len(known) == 2 else [1.0, 1.0]
    pixel_size = max(min(spacings), max(spacings) / _MAX_PIXEL_ASPECT_RATIO)
    extents = (image.sizes[axis] * spacing for axis, spacing in zip(axes, spacings, strict=True))
    height, width = (max(1, round(extent / pixel_size)) for extent in extents)
    pixel_size_um = pixel_size if len(known) == 2 else None
    return Layout(name, axes, (flipped[0], flipped[1]), (height, width), pixel_size_um, labels)


def _get_spacing_um(image: Image, axis: str) -> float | None:
    return dict(zip(image.spatial_axes, image.spacing_um or (), strict=False)).get(axis)
