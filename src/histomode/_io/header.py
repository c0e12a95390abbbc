"""The metadata of one image in a file, with functions that load its pixels."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from histomode._core.arrays import Array
from histomode._core.boxes import Box
from histomode._core.image import SPATIAL_AXES, Image
from histomode._core.notes import Note
from histomode._io.levels import Level

# tifffile's codes for the wavelength and lifetime axes.
_CHANNEL_LIKE_AXES = "EH"
_ASSOCIATED_IMAGE_NAMES = ("thumbnail", "label", "macro", "overview")


@dataclass(frozen=True, kw_only=True, eq=False)
class Header:
    """One image of an open file. Constructing a header reads no pixels.

    `stored_shape`, `stored_axes` and `dtype` describe the array that `load_pixels` returns, in which axes
    can have length 1 and S can be at any position. `shape`, `axes` and `spacing_um` describe the `Image`.
    """

    format: str
    stored_shape: tuple[int, ...]
    stored_axes: str
    dtype: np.dtype[Any]
    load_pixels: Callable[[], Array]
    load_indices: Callable[[], Array] | None = None
    """Returns the palette indices, without the S axis."""
    load_mask: Callable[[], Array | None] | None = None
    """Returns the mask of valid pixels, broadcastable to `stored_shape` without C and S."""
    open_levels: Callable[[], list[Level]] = list
    """Returns the resolution levels that can be read in windows."""
    has_alpha: bool = False
    """Whether the last sample along S is opacity."""
    name: str = ""
    axis_spacing_um: Mapping[str, float | None] = field(default_factory=dict)
    spacing_source: str | None = None
    channel_names: tuple[str, ...] = ()
    affine_xyz: Array | None = None
    """The voxel-to-RAS affine in mm, with columns in the order X, Y, Z."""
    nifti_geometry: Mapping[str, Any] | None = None
    scanned_box: Box | None = None
    """The bounds of the scanned area, if OpenSlide reports them."""
    translation_px: Mapping[str, float] = field(default_factory=dict)
    inverted: bool = False
    level_shapes: tuple[tuple[int, int], ...] = ()
    """The height and width of each pyramid level, starting at full resolution."""
    notes: tuple[Note, ...] = ()

    @property
    def stored_sizes(self) -> dict[str, int]:
        return dict(zip(self.stored_axes, self.stored_shape, strict=True))

    @functools.cached_property
    def sizes(self) -> dict[str, int]:
        """The length of each image axis. Axes of length 1 are dropped, but two spatial axes remain."""
        sizes = self.stored_sizes
        if "S" in sizes:
            sizes["S"] = sizes.pop("S") - self.has_alpha
        image_axes = {axis for axis, size in sizes.items() if size > 1}
        for axis in "XY":
            if len(image_axes.intersection(SPATIAL_AXES)) < 2:
                image_axes.add(axis)
        return {axis: size for axis, size in sizes.items() if axis in image_axes}

    @property
    def axes(self) -> str:
        return "".join(self.sizes)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.sizes.values())

    @property
    def shape_text(self) -> str:
        return "×".join(map(str, self.shape))

    @property
    def size_gb(self) -> float:
        return math.prod(self.stored_shape) * self.dtype.itemsize / 1e9

    @property
    def spacing_um(self) -> tuple[float | None, ...] | None:
        spacing = [_normalize_spacing(self.axis_spacing_um.get(a)) for a in self.sizes if a in SPATIAL_AXES]
        return tuple(spacing) if any(spacing) else None

    def add_note(self, note: Note) -> Header:
        return replace(self, notes=(*self.notes, note))

    def make_image(self, pixels: Array, mask: Array | None = None) -> Image:
        """Wrap the stored array, or a window of it with all stored axes, in an Image without copying."""
        if pixels.dtype == bool:
            pixels = pixels.astype(np.uint8)
        pixels = pixels.astype(pixels.dtype.newbyteorder("="), copy=False)
        sizes = dict(zip(self.stored_axes, pixels.shape, strict=True))
        axes, spacing_um = self.axes, self.spacing_um
        if mask is not None:
            mask = np.broadcast_to(mask, [size for axis, size in sizes.items() if axis not in "CS"])
        if "S" in self.stored_axes[:-1]:
            pixels = np.moveaxis(pixels, self.stored_axes.index("S"), -1)
        if self.has_alpha:
            pixels, alpha = pixels[..., :-1], pixels[..., -1]
            sizes["S"] -= 1
            if "C" in sizes:
                alpha = alpha.max(axis=self.stored_axes.replace("S", "").index("C"))
            mask = alpha > 0
        return Image(
            pixels.reshape([sizes[axis] for axis in axes]),
            axes,
            spacing_um=spacing_um,
            spacing_source=self.spacing_source if spacing_um else None,
            channel_names=self.channel_names if "C" in axes else (),
            mask=None if mask is None or mask.all() else mask.reshape([sizes[a] for a in axes if a not in "CS"]),
            affine=None if self.affine_xyz is None else self.affine_xyz[:, get_affine_columns(axes)],
            format=self.format,
            notes=self.notes,
            inverted=self.inverted,
            nifti_geometry=self.nifti_geometry,
            qupath_origin_px=(self.scanned_box.left, self.scanned_box.top) if self.scanned_box else (0, 0),
            translation_px=self.translation_px,
        )


def _normalize_spacing(spacing_um: float | None) -> float | None:
    """Map a zero or non-finite spacing to None, and remove the rounding error of a unit conversion."""
    return float(f"{abs(spacing_um):.9g}") if spacing_um and math.isfinite(spacing_um) else None


def is_associated_image_name(name: str) -> bool:
    """Test for the names that scanners and Bio-Formats give to a slide's label and preview images."""
    return name.lower().removesuffix(" image") in _ASSOCIATED_IMAGE_NAMES


def get_affine_columns(axes: str) -> list[int]:
    """Return the column indices that reorder an XYZ affine to match an image with `axes`."""
    return ["XYZ".index(axis) for axis in dict.fromkeys(axes + "XYZ") if axis in SPATIAL_AXES] + [3]


def split_extra_axes(header: Header, load_subarray: Callable[[tuple[Any, ...]], Array]) -> list[Header]:
    """Return one header per position along the axes other than TZCYXS, such as stage positions or tiles.

    `load_subarray` loads the pixels at an index into the stored array. The index has an integer for each
    extra axis and a complete slice for every other axis.
    """
    axes = header.stored_axes
    long_axes = {axis for axis, size in zip(axes, header.stored_shape, strict=True) if size > 1}
    channel_like = [axis for axis in _CHANNEL_LIKE_AXES if axis in long_axes]
    if channel_like and "C" not in long_axes:
        axes = axes.replace("C", "?").replace(channel_like[0], "C")
        header = replace(header, stored_axes=axes, channel_names=())
    sizes = list(zip(axes, header.stored_shape, strict=True))
    image_sizes = {axis: size for axis, size in sizes if axis in "TZCYXS"}
    if len(image_sizes) == len(axes):
        return [header]
    shape = tuple(image_sizes.values())
    indices = list(itertools.product(*([slice(None)] if a in image_sizes else range(n) for a, n in sizes)))

    def load_position(index: tuple[Any, ...]) -> Array:
        return load_subarray(index).reshape(shape)

    return [
        replace(
            header,
            stored_shape=shape,
            stored_axes="".join(image_sizes),
            load_pixels=functools.partial(load_position, index),
            open_levels=header.open_levels if len(indices) == 1 else list,
            name=f"{header.name} position {number}".strip() if len(indices) > 1 else header.name,
        )
        for number, index in enumerate(indices)
    ]
