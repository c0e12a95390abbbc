"""Access to a file's images without loading them, for viewers."""

import itertools
from dataclasses import replace
from pathlib import Path

from histomode._core.arrays import Array
from histomode._core.boxes import Box
from histomode._core.files import PathLike
from histomode._core.image import Image
from histomode._core.options import InputOptions
from histomode._core.threads import map_threads
from histomode._io.pyramid import Pyramid, open_pyramid
from histomode._io.read import open_headers, read_image
from histomode._ndimage.lazy_labels import LazyArray

_TILE_PX = 2048  # A strided read holds one tile of this size per thread, whatever area it spans.


def list_series(path: PathLike) -> list[str]:
    """Describe each image in a file by its name, axes and shape, in the order of ``series``."""
    with open_headers(path) as headers:
        return [f"{header.name} {header.axes} {header.shape_text}".strip() for header in headers]


def open_multiscale(path: PathLike, *, series: int | None = None) -> list[Image]:
    """Open each stored resolution level of an image, to be read on demand.

    Parameters
    ----------
    path : path
        A file or directory that `read_image` supports.
    series : int, optional
        The zero-based index of the image to open, if the file contains several.

    Returns
    -------
    list of Image
        The levels from full resolution down, each with its own spacing. For a slide, TIFF or OME-Zarr, `data`
        reads the pixels that integers and slices select, and `mask` is None. Other formats are loaded whole.
    """
    InputOptions(series=series)
    if not (pyramid := open_pyramid(Path(path), series)):
        return [read_image(path, series=series)]
    image, levels = pyramid.metadata, []
    for level, factor in enumerate(pyramid.downsamples):
        spacing = zip(image.spatial_axes, image.spacing_um or (), strict=False)
        scaled = tuple(size * factor if size and axis != "Z" else size for axis, size in spacing)
        levels.append(replace(image, data=_LevelArray(pyramid, level), spacing_um=scaled or None))  # type: ignore[arg-type]
    return levels


class _LevelArray(LazyArray):
    def __init__(self, pyramid: Pyramid, level: int) -> None:
        sizes = pyramid.metadata.sizes | dict(zip("YX", pyramid.levels[level], strict=True))
        super().__init__(tuple(sizes.values()), pyramid.metadata.data.dtype)
        self._pyramid, self._level = pyramid, level

    def fill(self, window: Array, ranges: list[range]) -> None:
        axes = self._pyramid.axes

        def split_axis(axis: str, indices: range) -> list[slice]:
            count = len(indices) if axis in "CS" else 1 if axis in "TZ" else max(1, _TILE_PX // indices.step)
            return [slice(start, start + count) for start in range(0, len(indices), count)]

        def read_tile(target: tuple[slice, ...]) -> None:
            tile = {axis: indices[key] for axis, indices, key in zip(axes, ranges, target, strict=True)}
            box = Box(tile["Y"][0], tile["X"][0], tile["Y"][-1] + 1, tile["X"][-1] + 1)
            planes = {axis: slice(tile[axis][0], tile[axis][0] + 1) for axis in "TZ" if axis in tile}
            source = (slice(r.start if a in "CS" else 0, r.stop, r.step) for a, r in tile.items())
            window[target] = self._pyramid.read(self._level, box, planes).data[tuple(source)]

        map_threads(read_tile, itertools.product(*map(split_axis, axes, ranges, strict=True)))
