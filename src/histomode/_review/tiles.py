"""The tiles of the deep-zoom viewer: the source image, the classes and the smoothed image."""

import io
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
from scipy import ndimage

from histomode._core.arrays import Array
from histomode._core.boxes import Box
from histomode._core.errors import InputError
from histomode._core.image import Image
from histomode._io.pyramid import Pyramid
from histomode._output.job import RGB_CHANNEL
from histomode._output.record import ZARR_LABELS
from histomode._output.source_search import SourceLocation
from histomode._plotting.overlays import compute_display_range, to_display_rgb
from histomode._results.result import Result
from histomode._results.sources import read_channel_files
from histomode._review.layouts import Layout, make_physical_layouts, make_pixel_layout
from histomode._review.pixels import PixelReader, Position, Window

_TILE_SIZE_PX = 512
_JPEG_QUALITY = 90
_SAMPLE_SIZE_PX = 512  # The initial contrast is estimated on planes reduced to this size.
_SAMPLE_PLANE_COUNT = 5


class TileRequest(NamedTuple):
    """`level` 0 is full resolution, and each level halves it. `limits` are the black and white values."""

    layout: int
    position: Position
    level: int
    column: int
    row: int
    channel: int
    limits: tuple[float, float] | None


class EncodedTile(NamedTuple):
    content: bytes
    media_type: str


class TileRenderer:
    """Renders the layers of one result. `edit_axes` is None unless it has objects.

    `warning` describes a missing or unverified source image.
    """

    def __init__(self, directory: Path, result: Result, location: SourceLocation, edit_axes: str | None) -> None:
        self._result, labels = result, result.label_image
        if len(labels.spatial_axes) < 2:
            raise InputError("a one-dimensional image cannot be displayed")
        self._axes = edit_axes or labels.label_axes
        self.layouts = [make_pixel_layout(labels, edit_axes[-2:])] if edit_axes else make_physical_layouts(labels)
        # Only the file has the reduced levels of tiled class labels.
        is_tiled = result.record.files[0] == ZARR_LABELS and not edit_axes
        self._labels = PixelReader.open(directory / ZARR_LABELS) if is_tiled else PixelReader(labels)
        self.warning, self._source, self.is_fallback = location.warning, None, False
        if location.path:
            try:
                self._source = self._open_source(location.path, location.channel_paths)
            except InputError as error:
                self.warning = f"The source image cannot be shown. {error}."
        if not self._source and edit_axes and result.overlay.shape[:2] == labels.data.shape:
            self._source, self.is_fallback = PixelReader(Image(result.overlay, f"{labels.axes}S")), True
            self.warning = f"{self.warning} The saved overlay is shown instead, with its outlines."

    def get_source_pyramid(self) -> Pyramid | None:
        return self._source.get_pyramid() if self._source else None

    def get_metadata(self) -> dict[str, Any]:
        """Return the values that the page needs to request tiles."""
        labels, channel, names = self._result.label_image, 0, []
        if self._source:
            channel, names = self._select_channel(self._source), list(self._source.image.channels())
        return {
            "tile_size_px": _TILE_SIZE_PX,
            "layouts": [vars(layout) for layout in self.layouts],
            "sizes": {axis: labels.sizes[axis] for axis in self._axes},
            "has_source": self._source is not None,
            "channels": [] if channel == RGB_CHANNEL else names,
            "channel": channel,
            "warning": self.warning,
        }

    def render_source(self, request: TileRequest) -> EncodedTile:
        """Render the source image, or a black tile if it is missing."""
        if self._source:
            return self._render_intensities(self._source, request)
        return _encode_tile(PIL.Image.new("L", self._read_tile(self._labels, request)[2]), "JPEG")

    def render_output(self, request: TileRequest) -> EncodedTile:
        """Render the output of a job that filters its input."""
        return self._render_intensities(self._labels, request)

    def render_classes(self, request: TileRequest, colours: Sequence[Sequence[int]]) -> EncodedTile:
        """Render labels from 1 in `colours`. Label 0 is transparent."""
        pixels, window, size = self._read_tile(self._labels, request)
        palette = np.array([(0, 0, 0, 0), *((*colour, 255) for colour in colours)], np.uint8)
        tile = PIL.Image.fromarray(palette.take(pixels[..., 0], axis=0, mode="clip"))
        return _encode_tile(tile.resize(size, PIL.Image.Resampling.NEAREST, window), "PNG", compress_level=1)

    def render_mask(self, request: TileRequest, mask: Array, colour: Sequence[int]) -> EncodedTile:
        """Render the inner boundary of `mask`, which has the labels' shape."""
        pixels, window, size = self._read_tile(PixelReader(replace(self._labels.image, data=mask)), request)
        tile = np.array(PIL.Image.fromarray(pixels[..., 0] > 0).resize(size, PIL.Image.Resampling.NEAREST, window))
        is_boundary = tile & ~ndimage.binary_erosion(tile, border_value=True)
        rgba = is_boundary[..., None] * np.array([*colour, 255], np.uint8)
        return _encode_tile(PIL.Image.fromarray(rgba), "PNG", compress_level=1)

    def sample_plane(self, layout: int, position: Position) -> Array | None:
        """Return a sample of one plane of the analysed channel, or None without a single such channel."""
        if not self._source or (channel := self._select_channel(self._source)) == RGB_CHANNEL:
            return None
        return self._sample_values(channel, self._get_layout(layout), [position])

    def measure_contrast(self, channel: int) -> dict[str, Any] | None:
        """Return the value range and the default display range of `channel`, or None for 8-bit RGB."""
        if not self._source and not self._result.job.outputs_intensities:
            return None
        dtype = (self._source or self._labels).image.data.dtype
        if channel == RGB_CHANNEL and dtype == np.uint8:
            return None
        values = self._sample_values(channel)
        low, high = compute_display_range(values)
        extremes = [low, high, *([values.min().item(), values.max().item()] if values.size else [])]
        value_range = {"min": float(min(extremes)), "max": float(max(extremes))}
        return value_range | {"low": low, "high": high, "dtype": dtype.name}

    def _open_source(self, path: Path, channel_paths: dict[str, Path] | None) -> PixelReader:
        record, options = self._result.record, self._result.options
        if channel_paths:
            source = PixelReader(read_channel_files(channel_paths, options))
        else:
            source = PixelReader.open(path, options.series, options.size_limit_gb)
        if [source.image.sizes.get(axis, 1) for axis in record.axes] != record.shape:
            shape = source.image.data.shape
            raise InputError(f"{path}: has the shape {shape}, but the result has {tuple(record.shape)}")
        return source

    def _select_channel(self, source: PixelReader) -> int:
        if self.is_fallback:
            return RGB_CHANNEL
        names = list(source.image.channels())
        channel = self._result.job.select_display_channel(source.image, self._result.options)
        if channel is None:  # The job used the only non-empty channel.
            return max(range(len(names)), key=lambda index: self._sample_values(index).any())
        indices = {name.casefold(): index for index, name in enumerate(names)}
        return int(indices.get(channel.casefold(), channel) if isinstance(channel, str) else channel)

    def _sample_values(self, channel: int, layout: Layout | None = None, positions: Sequence[Position] = ()) -> Array:
        """Return finite values from the planes at `positions`, or from planes spread over the stack."""
        source, layout = self._source or self._labels, layout or self.layouts[0]
        count = _SAMPLE_PLANE_COUNT if len(source.image.label_axes) > 2 else 1
        sizes = source.image.sizes.items()
        positions = positions or [{axis: int((n + 0.5) / count * size) for axis, size in sizes} for n in range(count)]
        window, downsample = (0, 0, *layout.size[::-1]), max(layout.size) / _SAMPLE_SIZE_PX
        planes = (source.read_window(layout, position, window, downsample)[0] for position in positions)
        samples = [_take_channel(plane, channel).ravel() for plane in planes]
        values = np.concatenate(samples)
        return values[np.isfinite(values)]

    def _render_intensities(self, reader: PixelReader, request: TileRequest) -> EncodedTile:
        pixels, window, size = self._read_tile(reader, request)
        rendering = to_display_rgb(_take_channel(pixels, request.channel), request.limits)
        rendering = rendering if request.channel == RGB_CHANNEL else rendering[..., 0]
        tile = PIL.Image.fromarray(255 - rendering if reader.image.inverted else rendering)
        tile = tile.resize(size, PIL.Image.Resampling.BOX, window)
        if request.channel == RGB_CHANNEL:
            return _encode_tile(tile, "JPEG", quality=_JPEG_QUALITY, subsampling=0)
        return _encode_tile(tile, "PNG", compress_level=0)  # JPEG artefacts could pass for faint signal.

    def _get_layout(self, index: int) -> Layout:
        if index >= len(self.layouts):
            raise InputError(f"layout must be less than {len(self.layouts)}")
        return self.layouts[index]

    def _read_tile(self, reader: PixelReader, request: TileRequest) -> tuple[Array, Window, tuple[int, int]]:
        """Return the result of `reader.read_window` for a tile, and the tile's width and height."""
        layout, downsample = self._get_layout(request.layout), 1 << request.level
        box = Box(request.row, request.column, request.row + 1, request.column + 1)
        box = box.upscale(_TILE_SIZE_PX * downsample).clip(Box(0, 0, *layout.size))
        if 0 in box.shape:
            raise InputError(f"tile ({request.column}, {request.row}) is outside the image")
        window: Window = box.left, box.top, box.right, box.bottom
        pixels, window = reader.read_window(layout, request.position, window, downsample)
        return pixels, window, box.downscale(downsample).shape[::-1]


def _take_channel(pixels: Array, channel: int) -> Array:
    if channel >= pixels.shape[-1] or (channel == RGB_CHANNEL and pixels.shape[-1] != 3):
        raise InputError(f"the image has no channel {channel}")
    return pixels if channel == RGB_CHANNEL else pixels[..., channel]


def _encode_tile(tile: PIL.Image.Image, image_format: str, **options: int) -> EncodedTile:
    buffer = io.BytesIO()
    tile.save(buffer, image_format, **options)
    return EncodedTile(buffer.getvalue(), f"image/{image_format.lower()}")
