"""Reading a window of any plane at any zoom, in a time that is independent of the image size."""

import math
import threading
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from histomode._core.arrays import Array
from histomode._core.boxes import Box
from histomode._core.image import Image
from histomode._core.options import InputOptions
from histomode._io.pyramid import Pyramid, open_pyramid
from histomode._io.read import read_image
from histomode._review.layouts import Layout
from histomode._tiling.overview import read_overview
from histomode._tiling.tasks import TaskRunner

_MAX_IN_MEMORY_BYTES = 100_000_000  # Up to this size, loading an image is faster than reading its tiles.
_MAX_IN_MEMORY_STACK_BYTES = 4_000_000_000  # Higher, because a window is read from all planes.
_MAX_OVERVIEW_SIZE_PX = 4096  # An overview is computed for a file whose smallest level is larger.

type Position = Mapping[str, int]  # The index along each axis that is not displayed.
type Window = tuple[float, float, float, float]  # Left, top, right and bottom.


class PixelReader:
    """Reads an image that is in memory, or lazily rasterized labels."""

    def __init__(self, image: Image) -> None:
        self.image = image

    def get_pyramid(self) -> Pyramid:
        return Pyramid.from_image(self.image)

    @classmethod
    def open(
        cls, path: Path, series: int | None = None, size_limit_gb: float = InputOptions.size_limit_gb
    ) -> PixelReader:
        """Load the file, unless it is large and its format supports windowed reads."""
        if pyramid := open_pyramid(path, series):
            max_bytes = _MAX_IN_MEMORY_STACK_BYTES if set(pyramid.axes) & set("ZT") else _MAX_IN_MEMORY_BYTES
            if pyramid.metadata.data.nbytes > min(max_bytes, size_limit_gb * 1e9):
                return _PyramidReader(pyramid)
        return cls(read_image(path, series=series, size_limit_gb=size_limit_gb))

    def read_window(
        self, layout: Layout, position: Position, window: Window, downsample: float
    ) -> tuple[Array, Window]:
        """Read `window` of `layout` with enough detail for `downsample` layout pixels per screen pixel.

        Returns
        -------
        pixels : ndarray
            Rows, columns and channels that cover the window.
        window : tuple of float
            The window in the coordinates of `pixels`.
        """
        key: dict[str, int | slice] = {
            axis: slice(None) if axis in "CS" else min(position.get(axis, 0), length - 1)
            for axis, length in self.image.sizes.items()
        }
        ranges = []
        for axis, is_flipped, displayed_length, edges in zip(
            layout.axes, layout.flipped, layout.size, (window[1::2], window[::2]), strict=True
        ):
            length = self.image.sizes[axis]
            start, stop = (edge * length / displayed_length for edge in edges)
            stride = max(1, int(downsample * length / displayed_length / 2))  # Oversampled against aliasing.
            indices = range(length)[:: -1 if is_flipped else 1]
            indices = indices[min(int(start), length - 1) : math.ceil(stop) : stride]
            key[axis] = slice(indices.start, indices.stop if indices.stop >= 0 else None, indices.step)
            ranges.append([min((edge - int(start)) / stride, len(indices)) for edge in (start, stop)])
        axes = [axis for axis, index in key.items() if isinstance(index, slice)]
        pixels = self.image.data[tuple(key.values())]
        pixels = np.moveaxis(pixels, [axes.index(axis) for axis in layout.axes], [0, 1])
        (top, bottom), (left, right) = ranges
        return pixels.reshape(*pixels.shape[:2], -1), (left, top, right, bottom)


class _PyramidReader(PixelReader):
    """Reads each window from the file."""

    def __init__(self, pyramid: Pyramid) -> None:
        super().__init__(pyramid.metadata)
        self._pyramid, self._overview_lock = pyramid, threading.Lock()
        factor = 1 << max(0, math.ceil(math.log2(max(pyramid.levels[-1]) / _MAX_OVERVIEW_SIZE_PX)))
        self._overview_block_px = round(pyramid.downsamples[-1] * factor) if factor > 1 else None
        self._overview: PixelReader | None = None

    def get_pyramid(self) -> Pyramid:
        return self._pyramid

    def read_window(
        self, layout: Layout, position: Position, window: Window, downsample: float
    ) -> tuple[Array, Window]:
        pyramid, block_px = self._pyramid, self._overview_block_px
        if block_px and 2 * downsample >= block_px:
            with self._overview_lock:
                self._overview = self._overview or PixelReader(read_overview(pyramid, block_px, TaskRunner()))
            return self._overview.read_window(layout, position, window, downsample)
        level = pyramid.find_level(downsample)
        y_scale, x_scale = np.divide(pyramid.levels[0], layout.size) / pyramid.downsamples[level]
        left, top, right, bottom = np.multiply(window, [x_scale, y_scale] * 2).tolist()
        height, width = pyramid.levels[level]
        box = Box(min(int(top), height - 1), min(int(left), width - 1), math.ceil(bottom), math.ceil(right))
        box = box.clip(Box(0, 0, height, width))
        window = left - box.left, top - box.top, right - box.left, bottom - box.top
        return PixelReader(pyramid.read(level, box)).read_window(
            replace(layout, size=box.shape), position, window, downsample * min(y_scale, x_scale)
        )
