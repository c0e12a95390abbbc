"""Low-resolution overviews of large images."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from histomode._core.arrays import Array
from histomode._core.boxes import Box
from histomode._core.image import Image
from histomode._io.levels import make_window_index
from histomode._io.pyramid import Pyramid
from histomode._ndimage.resample import downsample
from histomode._tiling.plan import Tiling
from histomode._tiling.tasks import TaskRunner

_TILE_PX = 2048
_PREVIEW_PX = 2048


def read_overview(pyramid: Pyramid, block_px: int, runner: TaskRunner) -> Image:
    """Return the means of blocks of `block_px` pixels, read from the coarsest sufficient level.

    The mask is false for a block that contains any unscanned pixel.
    """
    level = pyramid.find_level(block_px)
    bounds = Box(0, 0, *pyramid.levels[0]).downscale(block_px)
    tile_size = max(1, int(_TILE_PX * pyramid.downsamples[level] / block_px))
    cores = [tile.core for tile in Tiling(bounds, tile_size).tiles()]
    results = runner.map(partial(_read_tile, pyramid, level, block_px), cores)
    sizes = dict(zip(pyramid.axes, pyramid.shape, strict=True)) | dict(zip("YX", bounds.shape, strict=True))
    data = np.empty(list(sizes.values()), results[0][0].dtype)
    mask = np.ones([sizes[axis] for axis in pyramid.metadata.label_axes], bool)
    for core, (pixels, valid_mask) in zip(cores, results, strict=True):
        data[make_window_index(pyramid.axes, core)] = pixels
        mask[make_window_index(pyramid.metadata.label_axes, core)] = True if valid_mask is None else valid_mask
    return replace(pyramid.metadata, data=data, mask=None if mask.all() else mask, spacing_um=None)


def _read_tile(pyramid: Pyramid, level: int, block_px: int, core: Box) -> tuple[Array, Array | None]:
    scale, shape = block_px / pyramid.downsamples[level], pyramid.levels[level]
    top, left = (min(int(edge * scale), length - 1) for edge, length in zip(core[:2], shape, strict=True))
    bottom, right = (int(np.ceil(edge * scale)) for edge in core[2:])
    window = pyramid.read(level, Box(top, left, bottom, right).clip(Box(0, 0, *shape)))
    factor = max(1, int(scale + 0.01))

    def reduce_window(pixels: Array, axes: str) -> Array:
        dtype = np.uint8 if pixels.dtype == np.uint8 else np.float32
        pixels = downsample(pixels, [factor if axis in "YX" else 1 for axis in axes], dtype)
        # The remaining scale factor is below 2, so nearest-neighbour sampling is sufficient.
        for axis, length in zip(map(axes.index, "YX"), core.shape, strict=True):
            pixels = pixels.take(((np.arange(length) + 0.5) * scale / factor).astype(int), axis, mode="clip")
        return pixels

    valid_mask = None if window.mask is None else reduce_window(window.mask * np.uint8(255), window.label_axes) == 255
    return reduce_window(window.data, window.axes), valid_mask


def choose_preview_block_px(pyramid: Pyramid) -> int:
    """Return the power-of-two block size that makes an overview at most `_PREVIEW_PX` pixels wide."""
    return 1 << max(0, math.ceil(math.log2(max(pyramid.levels[0]) / _PREVIEW_PX)))


def select_middle_plane(pyramid: Pyramid) -> Pyramid:
    """Select the plane that previews show: the middle Z plane of the first time point."""
    return pyramid.select_planes(T=0, Z=pyramid.shape[pyramid.axes.find("Z")] // 2)


def resolve_channel_index(overview: Image, channel: int | str | None) -> int:
    """Return the index of `channel` in `overview`, or of its only non-empty channel if `channel` is None.

    Resolve it once per image: a channel that is empty in one tile may have data in another.
    """
    selected_plane = overview.select_channel(channel).data
    return next(
        index for index, plane in enumerate(overview.channels().values()) if np.shares_memory(plane, selected_plane)
    )
