"""Pixels with their metadata."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from histomode._core.arrays import Array
from histomode._core.errors import InputError
from histomode._core.notes import Note
from histomode._core.options import format_option_name

SPATIAL_AXES = "ZYX"
_SPACING_TOLERANCE = 0.01  # Relative. A smaller difference is rounding.
_SAMPLE_NAMES = ("red", "green", "blue")


@dataclass(frozen=True, eq=False)
class Image:
    """An array of pixels with its axes, spacing and other metadata.

    Attributes
    ----------
    data : ndarray
        The pixels, in their stored order and units.
    axes : str
        One letter per axis: T, Z, C, Y, X, and last S for the red, green and blue of a pixel.
    spacing_um : tuple or None
        The spacing along each spatial axis, in the order of `axes`. None if unknown; one element is None if
        only that axis's is unknown.
    spacing_source : str or None
        Where the spacing came from.
    channel_names : tuple of str
        The names along C, if the file has them.
    mask : ndarray of bool or None
        False where the image is transparent, with the shape of the labels (no C or S axis).
    affine : ndarray or None
        The 4×4 map from voxel indices to RAS millimetres, for NIfTI and DICOM. Its columns follow the
        spatial axes of `data`; for a single slice, the third is the slice normal.
    format : str or None
        The file format.
    notes : tuple of str
        Notes on how the file was read.
    inverted : bool
        Whether the file displays its minimum as white. `data` has the stored values either way.
    nifti_geometry : mapping or None
        The NIfTI header fields that position the image in space and time. Its labels copy them.
    qupath_origin_px : tuple of int
        The pixel (x, y) at which QuPath's coordinates start. QuPath crops a slide to its scanned area.
    translation_px : mapping
        The offset of the image in its file's coordinate system, in pixels, by spatial axis. Labels copy it.
    """

    data: Array = field(repr=False)
    axes: str
    spacing_um: tuple[float | None, ...] | None = None
    spacing_source: str | None = None
    channel_names: tuple[str, ...] = ()
    mask: Array | None = field(default=None, repr=False)
    affine: Array | None = field(default=None, repr=False)
    format: str | None = None
    notes: tuple[Note, ...] = ()
    inverted: bool = False
    nifti_geometry: Mapping[str, Any] | None = field(default=None, repr=False)
    qupath_origin_px: tuple[int, int] = field(default=(0, 0), repr=False)
    translation_px: Mapping[str, float] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        if len(self.axes) != self.data.ndim or len(set(self.axes) & set("TZCYXS")) != self.data.ndim:
            raise InputError(
                f"the axes {self.axes!r} do not match the shape {self.data.shape}; "
                "name each axis with one of the letters T, Z, C, Y, X and S"
            )
        if self.spacing_um is not None and len(self.spacing_um) != len(self.spatial_axes):
            raise InputError(f"spacing_um is {self.spacing_um}; pass one value for each of {self.spatial_axes}")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.data, dtype=dtype, copy=copy)

    @property
    def sizes(self) -> dict[str, int]:
        """The length of each axis, by its letter."""
        return dict(zip(self.axes, self.data.shape, strict=True))

    @property
    def spatial_axes(self) -> str:
        """The letters of the spatial axes, in stored order."""
        return "".join(axis for axis in self.axes if axis in SPATIAL_AXES)

    @property
    def label_axes(self) -> str:
        """The axes that labels of this image have: all but C and S."""
        return self.axes.replace("C", "").replace("S", "")

    @property
    def known_spacing_um(self) -> tuple[float, ...] | None:
        """The spacing, if it is known along every spatial axis."""
        known = tuple(value for value in self.spacing_um or () if value is not None)
        return known if len(known) == len(self.spatial_axes) else None

    def with_pixel_size(self, pixel_size_um: float | None) -> Self:
        """Return the image with this spacing along Y and X. None changes nothing."""
        return self.with_spacing(dict.fromkeys("YX", pixel_size_um), "pixel_size_um")

    def with_spacing(self, spacing_um: Mapping[str, float | None], option: str) -> Self:
        """Return the image with the spacing of some axes, by letter, replaced by the value of `option`.

        A note states the conflict if the image had another spacing.
        """
        old = dict(zip(self.spatial_axes, self.spacing_um or (None,) * len(self.spatial_axes), strict=True))
        new = {axis: float(value) for axis, value in spacing_um.items() if axis in old and value is not None}
        if not new:
            return self
        notes = self.notes
        for axis, value in reversed(new.items()):
            if (stated := old[axis]) and not math.isclose(stated, value, rel_tol=_SPACING_TOLERANCE):
                text = f"The image states a spacing of {stated:g} µm along {axis}, but {option} sets {value:g} µm."
                notes = (*notes, Note("spacing_conflict", f"{text} The option was used."))
                break
        return replace(self, spacing_um=tuple((old | new).values()), spacing_source="given", notes=notes)

    def frames(self) -> Iterator[Self]:
        """Yield each time point, or the image itself if it has no T axis."""
        if "T" not in self.axes:
            yield self
            return
        for index, data in enumerate(np.moveaxis(self.data, self.axes.index("T"), 0)):
            mask = None if self.mask is None else self.mask.take(index, self.label_axes.index("T"))
            yield replace(self, data=data, axes=self.axes.replace("T", ""), mask=mask)

    def channels(self) -> dict[str, Array]:
        """Return a view of each channel or colour sample, by name, with the shape of the labels."""
        planes = {"": self.data}
        axes = self.axes
        for letter, names in (("C", self.channel_names), ("S", _SAMPLE_NAMES)):
            if letter in axes:
                count = self.sizes[letter]
                if len(set(names)) != count or not all(names):
                    names = tuple(f"channel {index}" for index in range(count))
                planes = {
                    f"{outer} {name}".strip(): plane
                    for outer, data in planes.items()
                    for name, plane in zip(names, np.moveaxis(data, axes.index(letter), 0), strict=True)
                }
                axes = axes.replace(letter, "")
        return planes

    def select_channel(self, channel: int | str | None) -> Self:
        """Return one channel, selected by zero-based index or case-insensitive name.

        With None, all non-empty channels must be equal.
        """
        planes = self.channels()
        names, arrays = list(planes), list(planes.values())
        if channel is None:
            used = [array for array in arrays if len(arrays) == 1 or array.any()] or arrays[:1]
            selected = used[:1] if all(np.array_equal(used[0], other) for other in used[1:]) else []
        else:
            requested = str(channel).casefold()
            by_name = [a for name, a in planes.items() if name.casefold() == requested]
            by_index = [a for index, a in enumerate(arrays) if str(index) == requested]
            selected = by_index if not isinstance(channel, str) else by_name or by_index
        if not selected:
            listed = ", ".join(f"{index} ({name or 'grey'})" for index, name in enumerate(names))
            problem = "has several channels" if channel is None else f"has no channel {channel!r}"
            raise InputError(f"the image {problem}; choose from {listed} with {format_option_name('channel')}")
        return replace(self, data=selected[0], axes=self.label_axes, channel_names=())
