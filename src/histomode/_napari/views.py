"""Views of an image's pixels in napari's axis order, which read nothing until they are indexed."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

import histomode as hm

_MAX_SINGLE_SCALE_PX = 8192  # Every desktop graphics driver accepts a texture of this size.
_MAX_CACHED_LEVEL_SIZE = 2**25  # Elements. Coarse levels stay in memory, since each spans the whole file.
_MAX_THUMBNAIL_LEVEL_PX = 1024


@dataclass(frozen=True)
class Layout:
    """How a layer shows an image: its `axes` in order, the `flipped` ones, and one `channel` if it has no C."""

    axes: str
    flipped: str = ""
    channel: int | None = None
    repeats: dict[str, int] = field(default_factory=dict)
    """The length of each of `axes` along which an image that lacks it is repeated."""

    @classmethod
    def from_image(cls, image: hm.Image) -> Self:
        """Order the axes as TZYXS or, for a scan with an affine, as radiological axial slices."""
        spatial, flipped = sorted(image.spatial_axes, reverse=True), ""
        if image.affine is not None:
            directions = dict(zip(image.spatial_axes, image.affine[:3].T, strict=False))
            world_axes = {axis: int(np.abs(direction).argmax()) for axis, direction in directions.items()}
            spatial.sort(key=world_axes.__getitem__, reverse=True)
            flipped = "".join(axis for axis in spatial if directions[axis][world_axes[axis]] > 0)
        return cls("".join(axis for axis in ("T", *spatial, "S") if axis in image.axes), flipped)

    def apply(self, image: hm.Image) -> Any:
        """Return the pixels of `image` in this layout. Only an image in memory gives an ndarray."""
        axes = [axis for axis in self.axes if axis in image.axes or axis in self.repeats]
        index: list[int | range] = [
            range(size)[:: -1 if axis in self.flipped else 1] if axis in axes else self.channel or 0
            for axis, size in image.sizes.items()
        ]
        kept = [axis for axis in image.axes if axis in axes]
        view = ArrayView(image.data, tuple(index), tuple(kept.index(axis) for axis in axes if axis in kept))
        if not isinstance(image.data, np.ndarray):
            return view
        if len(axes) == len(kept):
            return view[...]
        expanded = view[...][tuple(slice(None) if axis in kept else None for axis in axes)]
        return np.broadcast_to(expanded, [(self.repeats | image.sizes)[axis] for axis in axes])

    def restore(self, pixels: Any, stored_axes: str) -> Any:
        """Undo `apply` for labels, whose axes are the last of this layout's."""
        if "C" in self.axes and pixels.ndim == len(self.axes.removesuffix("S")):
            pixels = pixels.max(axis=self.axes.index("C"))
        axes = self.axes.replace("C", "").replace("S", "")[-pixels.ndim :]
        if len(axes) != pixels.ndim:
            return pixels
        unflipped = np.flip(pixels, tuple(axes.index(axis) for axis in self.flipped if axis in axes))
        return unflipped.transpose([axes.index(axis) for axis in stored_axes if axis in axes])


@dataclass(frozen=True, eq=False)
class ArrayView:
    """``source[index].transpose(order)``, for a `source` that supports only integer and slice indices."""

    source: Any
    index: tuple[int | range, ...]
    order: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        lengths = [len(indices) for indices in self.index if isinstance(indices, range)]
        return tuple(lengths[axis] for axis in self.order)

    @property
    def dtype(self) -> Any:
        return self.source.dtype

    @property
    def ndim(self) -> int:
        return len(self.order)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.asarray(self[...], dtype)

    def __getitem__(self, key: Any) -> Any:
        view = self.select(key)
        index = (
            slice(i.start, i.stop if i.stop >= 0 or not i else None, i.step) if isinstance(i, range) else i
            for i in view.index
        )
        return np.asarray(self.source[tuple(index)]).transpose(view.order)

    def select(self, key: Any) -> Self:
        """Return the view of the elements that the integers and slices of `key` select."""
        keys = list(key) if isinstance(key, tuple) else [key]
        if ellipses := [position for position, item in enumerate(keys) if item is Ellipsis]:
            keys[ellipses[0] : ellipses[0] + 1] = [slice(None)] * (self.ndim - len(keys) + 1)
        index: list[Any] = list(self.index)
        positions = [position for position, indices in enumerate(index) if isinstance(indices, range)]
        for axis, item in zip(self.order, keys, strict=False):
            index[positions[axis]] = index[positions[axis]][item]
        kept = [axis for axis in self.order if isinstance(index[positions[axis]], range)]
        return replace(self, index=tuple(index), order=tuple(map(sorted(kept).index, kept)))


def build_levels(stored_levels: list[Any], axes: str) -> list[Any]:
    """Return the levels of a layer, with subsampled ones where `stored_levels` are too few for zooming.

    Parameters
    ----------
    stored_levels : list
        What `Layout.apply` returns for each stored level, from full resolution down.
    axes : str
        Their axes. The last two besides S are subsampled.
    """
    plane = slice(-3, -1) if axes.endswith("S") else slice(-2, None)

    def get_extent(level: Any) -> int:
        return int(max(level.shape[plane]))

    if len(stored_levels) == 1 and get_extent(stored_levels[0]) <= _MAX_SINGLE_SCALE_PX:
        return stored_levels
    key: Any = (..., *[slice(None, None, 2)] * 2, *[slice(None)] * axes.endswith("S"))
    levels = []
    # A gap of 4 between stored levels is usual, so only a larger one is filled.
    min_extents = [5 * get_extent(level) for level in stored_levels[1:]] + [_MAX_THUMBNAIL_LEVEL_PX]
    for level, min_extent in zip(stored_levels, min_extents, strict=True):
        while True:
            levels.append(level := np.asarray(level) if level.size <= _MAX_CACHED_LEVEL_SIZE else level)
            if get_extent(level) <= min_extent or min(level.shape[plane]) < 2:
                break
            level = level.select(key) if isinstance(level, ArrayView) else level[key]
    return levels
