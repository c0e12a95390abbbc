"""Vendor whole-slide formats, read with OpenSlide."""

import contextlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
lazy import openslide

from histomode._core.arrays import Array
from histomode._core.boxes import Box
from histomode._core.image import Image
from histomode._core.threads import map_threads
from histomode._io.directories import list_entries, list_files_recursively
from histomode._io.file_format import FileFormat
from histomode._io.header import Header
from histomode._io.levels import Level, Planes
from histomode._io.units import is_print_resolution

# A complete slide is loaded in square blocks of this size, which bounds OpenSlide's temporary buffers.
_BLOCK_SIZE_PX = 1024
# The main file of these formats is an index or a database with no distinctive signature.
_INDEX_SUFFIXES = (".mrxs", ".vms", ".vmu", ".svslide")


def is_vendor_slide(path: Path) -> bool:
    """Test whether OpenSlide detects a vendor format. It opens generic TIFF too, but loses the metadata."""
    return openslide.OpenSlide.detect_format(path) not in (None, "generic-tiff")


@contextlib.contextmanager
def open_headers(path: Path) -> Iterator[list[Header]]:
    with openslide.OpenSlide(path) as slide:
        yield [_build_header(slide)]


def _build_header(slide: Any) -> Header:
    width, height = slide.dimensions
    spacing_um = {axis: float(slide.properties.get(f"openslide.mpp-{axis.lower()}", 0)) for axis in "YX"}
    vendor = slide.properties["openslide.vendor"]
    vendor = vendor.upper() if vendor in ("argos", "dicom", "mirax") else vendor.capitalize()
    level_shapes = tuple((rows, columns) for columns, rows in slide.level_dimensions)

    def load_pixels() -> Array:
        pixels = np.empty((height, width, 4), np.uint8)
        bounds = Box(0, 0, height, width)

        def load_block(index: tuple[int, ...]) -> None:
            row, column = index
            box = Box(row, column, row + 1, column + 1).upscale(_BLOCK_SIZE_PX).clip(bounds)
            pixels[box.slices] = _read_rgba(slide, 0, box)

        map_threads(load_block, np.ndindex(bounds.downscale(_BLOCK_SIZE_PX).shape))
        return pixels

    def read_window(level: int, box: Box, planes: Planes) -> Image:
        return header.make_image(_read_rgba(slide, level, box))

    header = Header(
        format=f"{vendor} slide",
        stored_shape=(height, width, 4),
        stored_axes="YXS",
        dtype=np.dtype(np.uint8),
        load_pixels=load_pixels,
        open_levels=lambda: [Level(shape, partial(read_window, i)) for i, shape in enumerate(level_shapes)],
        has_alpha=True,
        axis_spacing_um={} if is_print_resolution(spacing_um["X"]) else spacing_um,
        spacing_source=f"{vendor} metadata",
        level_shapes=level_shapes,
        scanned_box=_get_scanned_box(slide),
    )
    return header


def read_scanned_box(path: Path) -> Box | None:
    """Return the bounds that OpenSlide reports for a generic TIFF, or None if it cannot open the file."""
    with contextlib.suppress(openslide.OpenSlideError), openslide.OpenSlide(path) as slide:
        return _get_scanned_box(slide)
    return None


def _get_scanned_box(slide: Any) -> Box | None:
    bounds = [slide.properties.get(f"openslide.bounds-{name}") for name in ("y", "x", "height", "width")]
    if None in bounds:
        return None
    top, left, height, width = map(int, bounds)
    return Box(top, left, top + height, left + width)


def _read_rgba(slide: Any, level: int, box: Box) -> Array:
    """Read `box` of `level`. Unscanned pixels are transparent white; black would be measured as stain."""
    downsample = slide.level_downsamples[level]
    origin = round(box.left * downsample), round(box.top * downsample)
    pixels = np.array(slide.read_region(origin, level, box.shape[::-1]))
    packed = pixels.view("<u4")
    packed[packed < 1 << 24] = 0x00FFFFFF
    return pixels


def _list_files(path: Path) -> list[Path]:
    """MIRAX stores its tiles in a directory named after the slide. A Hamamatsu index names sibling files."""
    if path.suffix.lower() == ".mrxs":
        return [path, *list_files_recursively(path.with_suffix(""))]
    if path.suffix.lower() in (".vms", ".vmu"):
        names = {line.partition("=")[2].strip() for line in path.read_text(errors="replace").splitlines()}
        return [path, *(entry for entry in list_entries(path.parent) if entry.name in names)]
    return [path]


FORMAT = FileFormat(
    name="vendor slide",
    suffixes=(".svs", ".ndpi", ".scn", ".bif", ".avs", *_INDEX_SUFFIXES),
    matches_file=lambda path, _: path.suffix.lower() in _INDEX_SUFFIXES,
    open_headers=open_headers,
    supports_windows=lambda _: True,
    list_files=_list_files,
    multi_file_markers=_INDEX_SUFFIXES,
)
