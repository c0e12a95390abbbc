"""Read the levels of a vendor slide directly from its TIFF tiles, where that agrees with OpenSlide.

Direct reads are several times faster. They are also exact crops, whereas OpenSlide resamples a window of
any level whose downsampling factor is not an integer.
"""

import threading
from dataclasses import replace
from typing import Any

import numpy as np
import tifffile

from histomode._core.arrays import Array
from histomode._core.boxes import Box
from histomode._core.image import Image
from histomode._io.formats.tiff.windows import open_levels
from histomode._io.header import Header
from histomode._io.levels import Level, Planes

# JPEG 2000 decoders round the conversion from YCbCr differently, by up to this many grey levels.
_MAX_DECODER_DIFFERENCE = 3
_MAX_LEVEL_SHAPE_ERROR_PX = 2


def open_slide_levels(tiff: Any, header: Header) -> list[Level]:
    """Return the levels of the OpenSlide `header`, with a direct reader for each that has one TIFF page."""
    levels = header.open_levels()
    pages = [page for page in (p.aspage() for p in tiff.pages) if page.is_tiled and page.shape[2:] == (3,)]
    # A level is either one page, or (Leica) one page at an offset on an otherwise unscanned slide.
    scanned_box = Box(0, 0, *levels[0].shape)
    if header.scanned_box and not _find_page(pages, scanned_box.shape, 0):
        scanned_box = header.scanned_box
    if tiff.is_ndpi or not (base_page := _find_page(pages, scanned_box.shape, 0)):
        return levels
    rgb_header = replace(header, stored_shape=(*levels[0].shape, 3), has_alpha=False)
    lock = threading.Lock()
    readers: list[_PageReader] = []
    for level in levels:
        if scanned_box.shape == levels[0].shape:
            page = _find_page(pages, level.shape, 0)
        else:
            shape = np.multiply(scanned_box.shape, level.shape) / levels[0].shape
            page = _find_page(pages, shape, _MAX_LEVEL_SHAPE_ERROR_PX)
        if not page or (page.compression, page.photometric) != (base_page.compression, base_page.photometric):
            break
        page.is_jfif = False  # OpenSlide takes the colour space from the photometric tag, not from JFIF.
        series = tifffile.TiffPageSeries([page], page.shape, page.dtype, page.axes)
        if not (page_levels := open_levels(series, rgb_header, lock)):
            break
        top = scanned_box.top * page.imagelength // base_page.imagelength
        left = scanned_box.left * page.imagewidth // base_page.imagewidth
        box = Box(top, left, top + page.imagelength, left + page.imagewidth)
        missing_tiles = _find_missing_tiles(page, readers[-1].missing_tiles if readers else None)
        readers.append(_PageReader(page, box, missing_tiles, page_levels[0], level))
    if readers and (difference := readers[0].measure_difference()) <= _MAX_DECODER_DIFFERENCE:
        # Full resolution needs no resampling, and must equal what `read_image` returns.
        for index in range(difference > 0, len(readers)):
            levels[index] = replace(levels[index], read_window=readers[index].read_window)
    return levels


def _find_page(pages: list[Any], shape: Any, tolerance_px: float) -> Any:
    """Return the only page of `shape`, or None if there are none or several, as in a focal stack."""
    matches = [page for page in pages if np.abs(np.subtract(page.shape[:2], shape)).max() <= tolerance_px]
    return matches[0] if len(matches) == 1 else None


def _find_missing_tiles(page: Any, finer_missing_tiles: Array | None) -> Array:
    """Flag the tiles that are empty or, as OpenSlide assumes for Aperio, computed from an empty tile."""
    is_missing = np.reshape(page.databytecounts, page.chunked[:2]) == 0
    if finer_missing_tiles is not None:
        ratios = np.floor(np.divide(finer_missing_tiles.shape, is_missing.shape) + 0.5).clip(1).astype(int)
        indices = np.argwhere(finer_missing_tiles) // ratios
        is_missing[*np.minimum(indices, np.subtract(is_missing.shape, 1)).T] = True
    return is_missing


class _PageReader:
    """Reads windows of the page at `box` of a level. OpenSlide renders any window with a missing tile."""

    def __init__(self, page: Any, box: Box, missing_tiles: Array, direct: Level, fallback: Level) -> None:
        self._page, self._box, self.missing_tiles = page, box, missing_tiles
        self._direct, self._fallback = direct, fallback

    def read_window(self, box: Box, planes: Planes) -> Image:
        overlap = box.clip(self._box)
        page_box = overlap.relative_to(self._box)
        rows = slice(page_box.top // self._page.tilelength, -(-page_box.bottom // self._page.tilelength))
        columns = slice(page_box.left // self._page.tilewidth, -(-page_box.right // self._page.tilewidth))
        if not min(overlap.shape) or self.missing_tiles[rows, columns].any():
            return self._fallback.read_window(box, planes)
        image = self._direct.read_window(page_box, planes)
        if overlap == box:
            return image
        pixels, mask = np.full((*box.shape, 3), 255, np.uint8), np.zeros(box.shape, bool)
        pixels[overlap.relative_to(box).slices], mask[overlap.relative_to(box).slices] = image.data, True
        return replace(image, data=pixels, mask=mask)

    def measure_difference(self) -> int:
        """Return the maximum difference from OpenSlide in the tile with the most compressed bytes."""
        row, column = divmod(int(np.argmax(self._page.databytecounts)), self.missing_tiles.shape[1])
        height, width = self._page.tilelength, self._page.tilewidth
        top, left = self._box.top + row * height, self._box.left + column * width
        box = Box(top, left, top + height, left + width).clip(self._box)
        actual, expected = self.read_window(box, {}).data, self._fallback.read_window(box, {}).data
        return int(np.abs(actual.astype(np.int16) - expected).max())
