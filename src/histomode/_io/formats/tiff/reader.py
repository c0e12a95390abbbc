"""Build headers from the series that tifffile finds in a file."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from histomode._core.arrays import Array
from histomode._core.errors import InputError
from histomode._core.notes import Note
from histomode._core.threads import get_thread_count
from histomode._io.colour import make_orientation_notes
from histomode._io.error_translation import make_corrupt_file_error
from histomode._io.formats import slide
from histomode._io.formats.tiff.metadata import TiffMetadata, parse_metadata
from histomode._io.formats.tiff.ome_sets import open_tiff, require_set_files
from histomode._io.formats.tiff.samples import interpret_samples
from histomode._io.formats.tiff.slides import open_slide_levels
from histomode._io.formats.tiff.windows import open_levels
from histomode._io.header import Header, is_associated_image_name, split_extra_axes

_MAX_LEADING_PAGES = 4
# These series types locate their planes by following the IFD chain. Other types list them in metadata.
_CHAINED_SERIES_KINDS = ("generic", "uniform", "shaped", "imagej")


@contextlib.contextmanager
def open_headers(path: Path) -> Iterator[list[Header]]:
    with open_tiff(path) as tiff:
        if not tiff.pages:
            raise make_corrupt_file_error("no pages")
        is_vendor_slide = _may_be_slide(tiff) and slide.is_vendor_slide(path)
        if is_vendor_slide and _is_8_bit_rgb(max((p.keyframe for p in tiff.pages), key=_count_pixels)):
            with slide.open_headers(path) as (header,):
                yield [replace(header, open_levels=partial(open_slide_levels, tiff, header))]
        else:  # OpenSlide converts every other pixel type to 8-bit RGB, or fails.
            yield _read_headers(tiff)


def _may_be_slide(tiff: Any) -> bool:
    """Avoid importing OpenSlide for files that it cannot read as a vendor slide: OME, or without tiles."""
    # The first pages can be untiled label and preview images.
    pages = (page.keyframe for page in itertools.islice(tiff.pages, _MAX_LEADING_PAGES))
    return not tiff.is_ome and (tiff.is_ndpi or any(page.is_tiled for page in pages))


def _count_pixels(page: Any) -> int:
    return page.imagelength * page.imagewidth


def _is_8_bit_rgb(page: Any) -> bool:
    return page.dtype == np.uint8 and page.photometric in (tifffile.PHOTOMETRIC.RGB, tifffile.PHOTOMETRIC.YCBCR)


def _read_headers(tiff: Any) -> list[Header]:
    all_series = list(tiff.series)
    _validate_page_count(tiff, all_series)
    pairs = list(zip(all_series, parse_metadata(tiff, all_series), strict=True))
    pairs = [pair for pair in pairs if not _is_associated_image(*pair)] or pairs
    if len(pairs) > 1 and _are_planes_of_one_stack([series for series, _ in pairs]):
        pages = [series.keyframe for series, _ in pairs]
        shape, axes = (len(pages), *pages[0].shape), "I" + pages[0].axes
        stack = tifffile.TiffPageSeries(pages, shape, pages[0].dtype, axes, kind="generic")
        pairs = [(stack, pairs[0][1])]
    return [header for series, metadata in pairs for header in _build_headers(tiff, series, metadata)]


def _validate_page_count(tiff: Any, all_series: list[Any]) -> None:
    """Detect truncated and missing files, for which tifffile returns fewer planes or planes of zeros."""
    if not all_series:
        raise make_corrupt_file_error("no pages")
    first = all_series[0]
    if first.kind == "ome" and any(page is None for series in all_series for page in series):
        require_set_files(Path(tiff.filehandle.path), tiff.ome_metadata)
    if first.kind not in _CHAINED_SERIES_KINDS or (first.kind == "imagej" and first.dataoffset is not None):
        return
    tiff.filehandle.seek(tiff.pages.next_page_offset)
    if any(tiff.filehandle.read(tiff.tiff.offsetsize)):
        raise make_corrupt_file_error(f"truncated after page {len(tiff.pages)}")
    expected = (tiff.imagej_metadata or {}).get("images", 0)
    if first.kind != "imagej" and expected > len(tiff.pages) * first.keyframe.samplesperpixel:
        raise make_corrupt_file_error(f"ImageJ header lists {expected} planes, file has {len(tiff.pages)}")


def _is_associated_image(series: Any, metadata: TiffMetadata) -> bool:
    return metadata.is_macro or bool(series.keyframe.is_reduced) or is_associated_image_name(series.name or "")


def _are_planes_of_one_stack(all_series: list[Any]) -> bool:
    """Detect a stack written with ``append=True``, in which tifffile finds one series per plane."""
    first = all_series[0]
    return all(
        series.kind in ("shaped", "generic")
        and series.size == series.keyframe.size
        and (series.keyframe.shape, series.dtype) == (first.keyframe.shape, first.dtype)
        and series.keyframe.photometric == first.keyframe.photometric
        for series in all_series
    )


def _build_headers(tiff: Any, series: Any, metadata: TiffMetadata) -> list[Header]:
    page = series.keyframe
    if page.dtype is None:
        raise InputError(f"{page.bitspersample}-bit samples are unsupported; export with 8, 16 or 32 bits")
    axes, notes = _assign_unnamed_axes(series.axes, series.shape)
    if series.kind == "shaped" and axes == "SYX" and page.photometric == tifffile.PHOTOMETRIC.RGB:
        text = "The file declares its planes as RGB; if they are slices, save it as greyscale."
        notes.append(Note("planes_read_as_rgb", text))
    if series.kind == "generic" and series.is_pyramidal and not page.is_tiled:
        text = "The file's smaller pages were treated as reduced-resolution copies and were not read."
        notes.append(Note("smaller_pages_skipped", text))
    imagej_channel_count = (tiff.imagej_metadata or {}).get("channels")
    if "C" not in axes and imagej_channel_count == page.samplesperpixel > 1 and page.bitspersample > 8:
        axes = axes.replace("S", "C")  # ImageJ has no RGB type over 8 bits, so these samples are channels.

    def load_pixels() -> Array:
        _validate_pixel_data(series)
        return series.asarray(maxworkers=get_thread_count() if page.compression != 1 else 1)

    header = Header(
        format="OME-TIFF" if series.kind == "ome" else "ImageJ TIFF" if tiff.is_imagej else "TIFF",
        stored_shape=tuple(series.shape),
        stored_axes=axes,
        dtype=np.dtype(np.uint8 if page.dtype == bool else page.dtype),
        load_pixels=load_pixels,
        name=series.name or "",
        axis_spacing_um=metadata.axis_spacing_um,
        spacing_source=metadata.spacing_source,
        translation_px=metadata.translation_px,
        channel_names=metadata.channel_names if any(metadata.channel_names) else (),
        level_shapes=tuple((level.keyframe.imagelength, level.keyframe.imagewidth) for level in series.levels),
        notes=(*notes, *make_orientation_notes(page.tags.valueof("Orientation"))),
    )
    header = interpret_samples(header, page, ignore_palette=tiff.is_imagej or series.kind in ("ome", "lsm"))
    if page.is_tiled and header.axes == "YXS":
        header = replace(header, load_mask=partial(_compute_tile_mask, page))
        # QuPath opens OME-TIFF and images other than 8-bit RGB with Bio-Formats, which does not crop.
        if page.index == 0 and not tiff.is_ome and _is_8_bit_rgb(page) and not all(page.databytecounts):
            header = replace(header, scanned_box=slide.read_scanned_box(Path(tiff.filehandle.path)))
    headers = split_extra_axes(header, partial(_load_subarray, header, series))
    if len(headers) > 1:
        return headers
    return [replace(headers[0], open_levels=partial(open_levels, series, headers[0]))]


def _assign_unnamed_axes(axes: str, shape: tuple[int, ...]) -> tuple[str, list[Note]]:
    """Replace tifffile's placeholder axes Q and I with the unused ones among Z, T and C."""
    unnamed = [index for index, axis in enumerate(axes) if axis in "QI" and shape[index] > 1]
    unused = [axis for axis in "ZTC" if axis not in axes][: len(unnamed)]
    if not unused:
        return axes, []
    assigned = dict(zip(unnamed[-len(unused) :], sorted(unused, key="TZC".index), strict=True))
    text = f"The file does not name the axes of its pages; they were read as {', '.join(assigned.values())}."
    return "".join(assigned.get(index, axis) for index, axis in enumerate(axes)), [Note("axes_assumed", text)]


def _validate_pixel_data(series: Any) -> None:
    compression = series.keyframe.compression
    if compression not in tifffile.TIFF.DECOMPRESSORS:
        name = getattr(compression, "name", compression)
        raise InputError(f"compression {name} is unsupported; export with LZW, Deflate or no compression")
    if len(series.keyframe.dataoffsets) < math.prod(series.keyframe.chunked):
        raise make_corrupt_file_error("too few strips or tiles for the image size")
    if series.dataoffset is not None:
        ends = [(series.dataoffset + series.nbytes, series.keyframe.parent)]
    elif any(page is None for page in series):
        raise make_corrupt_file_error("planes listed in the metadata are missing")
    else:
        # Some decoders pad a truncated strip without an error.
        ends = [(max(map(sum, zip(p.dataoffsets, p.databytecounts, strict=True))), p.parent) for p in series]
    if any(end > file.filehandle.size for end, file in ends):
        raise make_corrupt_file_error()


def _compute_tile_mask(page: Any) -> Array | None:
    """Return the YX mask of stored tiles, or None if all are stored. Scanners omit unscanned tiles."""
    if all(page.databytecounts):
        return None
    rows = np.arange(page.imagelength) // page.tilelength
    columns = np.arange(page.imagewidth) // page.tilewidth
    is_stored: Any = np.reshape(page.databytecounts, (-1, rows[-1] + 1, columns[-1] + 1)).any(axis=0)
    return is_stored[rows][:, columns]


def _load_subarray(header: Header, series: Any, index: tuple[Any, ...]) -> Array:
    """Load the stored array at `index`. If `index` selects complete pages, read only those."""
    outer_shape = series.shape[: series.ndim - series.keyframe.ndim]
    is_unconverted = header.stored_shape == series.shape and header.load_indices is None
    selects_pages = all(isinstance(item, slice) for item in index[len(outer_shape) :])
    if is_unconverted and selects_pages and math.prod(outer_shape) == len(series):
        _validate_pixel_data(series)
        page_indices = np.arange(len(series)).reshape(outer_shape)[index[: len(outer_shape)]]
        return series.asarray(key=np.ravel(page_indices).tolist())
    return header.load_pixels().reshape(header.stored_shape)[index].copy()
