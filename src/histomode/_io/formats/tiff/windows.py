"""Windowed reading of TIFF series. Decoding tiles directly is several times faster than OpenSlide."""

import functools
import itertools
import math
import threading
from dataclasses import replace
from typing import Any

import numpy as np
from tifffile import TIFF

from histomode._core.arrays import Array
from histomode._core.boxes import Box
from histomode._core.image import Image
from histomode._io.error_translation import make_corrupt_file_error
from histomode._io.formats.tiff.samples import interpret_samples
from histomode._io.header import Header
from histomode._io.levels import Level, Planes, make_window_index

_TILE_CACHE_BYTES = 32 << 20  # Adjacent windows overlap, so they share tiles.
_STRIP_CACHE_BYTES = 400 << 20  # All windows in a row share their strips.
_MAX_ROW_GAP_BYTES = 16_000  # Reading through a smaller gap between rows is faster than a separate read.
_ROWS_PER_READ = 64


def open_levels(series: Any, header: Header, lock: threading.Lock | None = None) -> list[Level]:
    """Return the levels of `series` that support windowed reading, or [] if the full resolution does not.

    Pass the same `lock` for all series that are read from one open file.
    """
    if not _supports_windows(series):
        return []
    lock = lock or threading.Lock()
    levels = [level for level in series.levels if _supports_windows(level) and len(level) == len(series)]
    readers = [_LevelReader(level, header, lock) for level in levels]
    return [Level(reader.shape, reader.read_window) for reader in readers]


def _supports_windows(series: Any) -> bool:
    page, sizes = series.keyframe, dict(zip(series.axes, series.shape, strict=True))
    return (
        page.compression in TIFF.DECOMPRESSORS
        and page.imagedepth == 1
        and (page.is_final or math.prod(page.chunks) * page.dtype.itemsize <= _STRIP_CACHE_BYTES)
        and series.transform is None
        and (sizes.get("Y", 1), sizes.get("X", 1)) == page.shaped[2:4]
        and (series.size == len(series) * page.size or (series.is_truncated and page.is_final))
        and all(plane is not None for plane in series)
    )


class _LevelReader:
    """Reads windows from the pages of one level, which consist of tiles, strips or uncompressed rows."""

    def __init__(self, series: Any, header: Header, lock: threading.Lock) -> None:
        self._header, self._lock = header, lock
        self._pages = list(series)
        page = self._keyframe = series.keyframe
        outer_shape = [size for size in series.shape if size > 1]
        outer_shape = outer_shape[: len(outer_shape) - sum(size > 1 for size in page.shape)]
        self._page_indices = np.arange(math.prod(outer_shape)).reshape(outer_shape)
        long_axes = [axis for axis, size in header.stored_sizes.items() if size > 1]
        self._outer_axes = "".join(long_axes[: len(outer_shape)])
        self._sample_plane_count, _, height, width, self._sample_count = page.shaped
        self.shape = height, width
        segment_shape = (page.tilelength, page.tilewidth) if page.is_tiled else (page.rowsperstrip, width)
        self._segment_shape = segment_shape
        self._segment_counts = -(-height // segment_shape[0]), -(-width // segment_shape[1])
        self._is_raw = page.is_final and not page.is_tiled
        cache_bytes = _TILE_CACHE_BYTES if page.is_tiled else _STRIP_CACHE_BYTES
        segment_bytes = math.prod(segment_shape) * self._sample_count * page.dtype.itemsize
        cache = functools.lru_cache(max(cache_bytes // segment_bytes, self._sample_plane_count))
        # `page.decode` reads from the file on first access, so it is resolved before any thread uses it.
        # The cache does not reference `self`, so it is freed together with the reader.
        self._decode_segment = cache(functools.partial(_decode_segment, self._pages, page.decode, lock))

    def read_window(self, box: Box, planes: Planes) -> Image:
        page_indices = np.asarray(self._page_indices[make_window_index(self._outer_axes, box, planes)])
        shape = page_indices.size, self._sample_plane_count, *box.shape, self._sample_count
        pixels = np.empty(shape, self._keyframe.dtype)
        missing_boxes: list[Box] = []
        for index, sample_plane in np.ndindex(pixels.shape[:2]):
            page_index, target = int(page_indices.flat[index]), pixels[index, sample_plane]
            if self._is_raw:
                self._copy_rows(page_index, sample_plane, box, target)
            else:
                missing_boxes += self._copy_segments(page_index, sample_plane, box, target)
        mask = None
        # A missing tile is unscanned area in an RGB plane, and a tile of zeros in any other image.
        if missing_boxes and self._header.axes == "YXS":
            mask = np.ones(box.shape, bool)
            for missing_box in missing_boxes:
                mask[missing_box.slices] = False
        return self._header.make_image(self._convert_samples(pixels, page_indices.shape, box, planes), mask)

    def _convert_samples(self, pixels: Array, outer_shape: tuple[int, ...], box: Box, planes: Planes) -> Array:
        """Apply the palette, colour conversion and sample order that a read of the complete image applies."""
        header, page = self._header, self._keyframe
        sizes = dict(zip(page.axes, page.shape, strict=True)) | dict(zip("YX", box.shape, strict=True))
        raw_header = replace(
            header,
            stored_axes=self._outer_axes + page.axes,
            stored_shape=(*outer_shape, *sizes.values()),
            load_pixels=lambda: pixels.reshape(*outer_shape, *sizes.values()),
        )
        converted = interpret_samples(raw_header, page, ignore_palette=header.load_indices is None)
        slices = zip(header.stored_shape, make_window_index(header.stored_axes, box, planes), strict=True)
        return converted.load_pixels().reshape([len(range(size)[selection]) for size, selection in slices])

    def _copy_segments(self, page_index: int, sample_plane: int, box: Box, target: Array) -> list[Box]:
        """Fill `target` from tiles or strips. Return the boxes in `target` whose segments are not stored."""
        height, width = self._segment_shape
        row_count, column_count = self._segment_counts
        rows = range(box.top // height, -(-box.bottom // height))
        columns = range(box.left // width, -(-box.right // width))
        missing_boxes = []
        for row, column in itertools.product(rows, columns):
            segment_box = Box(row * height, column * width, (row + 1) * height, (column + 1) * width)
            overlap = segment_box.clip(box)
            target_box = overlap.relative_to(box)
            segment = self._decode_segment(page_index, (sample_plane * row_count + row) * column_count + column)
            if segment is None:
                missing_boxes.append(target_box)
            target[target_box.slices] = 0 if segment is None else segment[overlap.relative_to(segment_box).slices]
        return missing_boxes

    def _copy_rows(self, page_index: int, sample_plane: int, box: Box, target: Array) -> None:
        # An ImageJ stack over 4 GB has an IFD only for its first page. The other pages follow contiguously.
        page, preceding_count = (self._pages[page_index], 0) if self._pages[1:2] else (self._pages[0], page_index)
        height, width = self.shape
        stored_dtype = target.dtype.newbyteorder(page.parent.byteorder)
        pixel_bytes = self._sample_count * stored_dtype.itemsize
        row_bytes = width * pixel_bytes
        offset = page.dataoffsets[0] + preceding_count * self._keyframe.nbytes
        offset += (sample_plane * height + box.top) * row_bytes + box.left * pixel_bytes
        row_count = _ROWS_PER_READ if row_bytes - target[0].nbytes < _MAX_ROW_GAP_BYTES else 1
        for top in range(0, len(target), row_count):
            rows = target[top : top + row_count]
            byte_count = (len(rows) - 1) * row_bytes + rows[0].nbytes
            data = _read_bytes(page, offset + top * row_bytes, byte_count, self._lock)
            rows[...] = np.ndarray(rows.shape, stored_dtype, data, strides=(row_bytes, *rows.strides[1:]))


def _decode_segment(pages: list[Any], decode: Any, lock: threading.Lock, page_index: int, index: int) -> Array | None:
    """Return a tile or strip as a YXS array, or None if it is not stored."""
    page = pages[page_index]
    if not (page.databytecounts[index] and page.dataoffsets[index]):
        return None
    data = _read_bytes(page, page.dataoffsets[index], page.databytecounts[index], lock)
    return decode(data, index, jpegtables=page.jpegtables, jpegheader=page.keyframe.jpegheader)[0][0]


def _read_bytes(page: Any, offset: int, byte_count: int, lock: threading.Lock) -> bytes:
    file = page.parent.filehandle
    with lock:
        if offset + byte_count > file.size:
            raise make_corrupt_file_error()
        if file.closed:  # The other files of an OME set are opened on demand.
            file.open()
        file.seek(offset)
        return file.read(byte_count)
