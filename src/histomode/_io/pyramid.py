"""Windowed access to each resolution level of an image that may not fit in memory."""

import contextlib
import functools
import os
import weakref
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from histomode._core.arrays import Array
from histomode._core.boxes import Box
from histomode._core.errors import InputError
from histomode._core.image import Image
from histomode._io.error_translation import translate_read_errors
from histomode._io.header import Header
from histomode._io.levels import Level, Planes, make_window_index
from histomode._io.read import open_file, select_series
from histomode._io.registry import require_format

_MAX_SIZE_GB = 4000  # Dozens of whole slides at 40×. Processing a larger image would take days.
_LEVEL_ROUNDING_PX = 2  # Writers round each level's size, and compute the next level from the rounded size.


class Pyramid:
    """An image that is read one window at a time. Reading is thread-safe.

    Attributes
    ----------
    metadata : Image
        The axes, shape, dtype, spacing and notes at full resolution. Its data is a broadcast zero.
    levels : tuple
        The height and width of each level, starting at full resolution.
    """

    def __init__(self, metadata: Image, levels: tuple[tuple[int, int], ...]) -> None:
        self.metadata, self.levels = metadata, levels

    @staticmethod
    def from_image(image: Image) -> Pyramid:
        """Wrap an in-memory image as a pyramid with one level."""
        return _MemoryPyramid(image)

    @property
    def axes(self) -> str:
        return self.metadata.axes

    @property
    def shape(self) -> tuple[int, ...]:
        return self.metadata.data.shape

    @property
    def spacing_um(self) -> tuple[float | None, ...] | None:
        return self.metadata.spacing_um

    @property
    def downsamples(self) -> tuple[float, ...]:
        """The downsampling factor of each level. It is an integer if one explains the level's shape."""
        return tuple(_compute_downsample(self.levels[0], shape) for shape in self.levels)

    def find_level(self, downsample: float) -> int:
        """Return the index of the coarsest level whose factor does not exceed `downsample` by over 1%."""
        factors = enumerate(self.downsamples)
        return max(level for level, factor in factors if level == 0 or factor <= 1.01 * downsample)

    def read(self, level: int, box: Box, planes: Planes | None = None) -> Image:
        """Read `box`, which must lie inside `level`, from `planes`. The result has the level's spacing."""
        raise NotImplementedError

    def select_planes(self, **indices: int) -> Pyramid:
        """Select one time point or slice, as in ``select_planes(T=3)``. Absent axes are ignored."""
        indices = {axis: index for axis, index in indices.items() if axis in self.axes}
        return _PlaneView(self, indices) if indices else self


class _PlaneView(Pyramid):
    def __init__(self, parent: Pyramid, indices: dict[str, int]) -> None:
        self._parent, self._indices = parent, indices
        super().__init__(self._drop_axes(parent.metadata), parent.levels)

    def __reduce__(self) -> tuple[Any, ...]:
        return _PlaneView, (self._parent, self._indices)

    def read(self, level: int, box: Box, planes: Planes | None = None) -> Image:
        selected = {axis: slice(index, index + 1) for axis, index in self._indices.items()}
        return self._drop_axes(self._parent.read(level, box, {**(planes or {}), **selected}))

    def _drop_axes(self, image: Image) -> Image:
        def take_first(array: Array, axes: str) -> Array:
            return array[tuple(0 if axis in self._indices else slice(None) for axis in axes)]

        spacing = zip(image.spatial_axes, image.spacing_um or (), strict=False)
        return replace(
            image,
            data=take_first(image.data, image.axes),
            axes="".join(axis for axis in image.axes if axis not in self._indices),
            mask=None if image.mask is None else take_first(image.mask, image.label_axes),
            spacing_um=tuple(size for axis, size in spacing if axis not in self._indices) or None,
        )


class _MemoryPyramid(Pyramid):
    def __init__(self, image: Image) -> None:
        self._image = image
        shape = image.sizes.get("Y", 1), image.sizes.get("X", 1)
        super().__init__(_strip_pixels(image, image.data.shape), (shape,))

    def __reduce__(self) -> tuple[Any, ...]:
        return _MemoryPyramid, (self._image,)

    def read(self, level: int, box: Box, planes: Planes | None = None) -> Image:
        image = self._image
        mask = None if image.mask is None else image.mask[make_window_index(image.label_axes, box, planes)]
        return replace(image, data=image.data[make_window_index(image.axes, box, planes)], mask=mask)


class _FilePyramid(Pyramid):
    def __init__(self, path: Path, series: int | None, header: Header, levels: list[Level]) -> None:
        self._path, self._series, self._levels = path, series, levels
        status = path.stat()
        self._stat_signature = status.st_size, status.st_mtime_ns
        pixel_shape = [1 if axis in "TZYX" else size for axis, size in header.stored_sizes.items()]
        one_pixel = header.make_image(np.zeros(pixel_shape, header.dtype))
        super().__init__(_strip_pixels(one_pixel, header.shape), tuple(level.shape for level in levels))

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen_pyramid, (self._path, self._series, self._stat_signature)

    def read(self, level: int, box: Box, planes: Planes | None = None) -> Image:
        with translate_read_errors(self._path):
            image = self._levels[level].read_window(box, planes or {})
        if level and image.spacing_um:
            factor = self.downsamples[level]
            spacing = zip(image.spatial_axes, image.spacing_um, strict=True)
            scaled = tuple(size * factor if size and axis != "Z" else size for axis, size in spacing)
            image = replace(image, spacing_um=scaled)
        return image


def open_pyramid(path: str | os.PathLike[str], series: int | None = None) -> Pyramid | None:
    """Open a slide, TIFF or OME-Zarr image. Return None if the image cannot be read in windows.

    The pyramid is pickled as its path, and closes its file when it is garbage-collected.
    """
    path = Path(path).absolute()
    with translate_read_errors(path), contextlib.ExitStack() as stack:
        if not require_format(path).supports_windows(path):
            return None
        header = select_series(stack.enter_context(open_file(path)), series)
        levels = header.open_levels()
        if not levels or not {"Y", "X"} <= set(header.axes) or header.dtype.kind not in "buif":
            return None
        if header.size_gb > _MAX_SIZE_GB:
            raise InputError(f"image of shape {header.shape_text} exceeds {_MAX_SIZE_GB} GB; crop it")
        pyramid = _FilePyramid(path, series, header, sorted(levels, key=lambda level: -level.shape[1]))
        weakref.finalize(pyramid, stack.pop_all().close)
        return pyramid


# A worker opens a slide once for all its tiles. `stat_signature` invalidates the cache if the file changes.
@functools.lru_cache(maxsize=1)
def _reopen_pyramid(path: Path, series: int | None, stat_signature: tuple[int, int]) -> Pyramid | None:
    return open_pyramid(path, series)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reopen_pyramid.cache_clear)  # A child must not share file offsets.


def _strip_pixels(image: Image, shape: tuple[int, ...]) -> Image:
    return replace(image, data=np.broadcast_to(image.data.dtype.type(0), shape), mask=None)


def _compute_downsample(full_shape: tuple[int, int], level_shape: tuple[int, int]) -> float:
    ratio = max(full_shape) / max(level_shape)
    errors = (abs(full / round(ratio) - size) for full, size in zip(full_shape, level_shape, strict=True))
    return float(round(ratio)) if max(errors) < _LEVEL_ROUNDING_PX else ratio
