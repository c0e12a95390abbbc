"""DICOM whole-slide images. OpenSlide reads 8-bit RGB, and any other slide is assembled from its frames."""

import contextlib
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from pydicom.encaps import parse_basic_offsets, parse_fragments
from pydicom.pixels.decoders.base import get_decoder
from pydicom.pixels.utils import as_pixel_options
lazy from openslide import OpenSlideError

from histomode._core.arrays import Array
from histomode._core.boxes import Box
from histomode._core.errors import InputError
from histomode._core.image import Image
from histomode._io.colour import get_white_value
from histomode._io.error_translation import make_corrupt_file_error
from histomode._io.formats import slide
from histomode._io.formats.dicom.codecs import select_plugin
from histomode._io.formats.dicom.geometry import Frame, list_frames
from histomode._io.formats.dicom.series import read_attributes, read_dataset, sort_concatenation
from histomode._io.header import Header
from histomode._io.levels import Level, Planes

_TILE_CACHE_BYTES = 32 << 20  # Adjacent windows overlap, so they share tiles.


@contextlib.contextmanager
def open_slide_headers(paths: Sequence[Path]) -> Iterator[list[Header]]:
    """Yield the header of the slide whose levels and associated images are the files `paths`."""
    files_by_shape = defaultdict(list)
    for dataset in map(read_attributes, paths):
        if "VOLUME" in dataset.get("ImageType", ()):
            files_by_shape[dataset.TotalPixelMatrixRows, dataset.TotalPixelMatrixColumns].append(dataset)
    if not files_by_shape:
        raise InputError("slide has only label or overview images; put all its files in one directory")
    levels = [_FrameLevel(files_by_shape[shape]) for shape in sorted(files_by_shape, reverse=True)]
    base = levels[0]
    with contextlib.ExitStack() as stack:
        headers = []
        if base.dtype == np.uint8 and base.sample_count == 3:
            # OpenSlide rejects some valid files, such as those with several focal planes.
            with contextlib.suppress(OpenSlideError):
                headers = stack.enter_context(slide.open_headers(Path(base.attributes.filename)))
        if headers:
            yield [replace(headers[0], open_levels=functools.partial(_open_rgb_levels, headers[0], levels))]
        else:
            yield [_build_header(levels)]


def _open_rgb_levels(header: Header, frame_levels: list[_FrameLevel]) -> list[Level]:
    """Return OpenSlide's levels, except those that it would resample because their factor is fractional."""
    shape = frame_levels[0].shape
    rgb_header = replace(header, stored_shape=(*shape, 3), has_alpha=False)
    readers = {
        level.shape: functools.partial(level.read_window, rgb_header)
        for level in frame_levels
        if level.is_single_plane and (np.divide(shape, level.shape) != shape[0] // level.shape[0]).any()
    }
    return [Level(level.shape, readers.get(level.shape, level.read_window)) for level in header.open_levels()]


def _build_header(levels: list[_FrameLevel]) -> Header:
    base = levels[0]
    levels = [level for level in levels if level.plane_counts == base.plane_counts]
    frame = list_frames(base.attributes, max_count=1)[0]
    spacing_mm = frame.get_numbers("PixelSpacing", 2)
    spacing_um = {} if spacing_mm is None else dict(zip("YX", spacing_mm * 1000, strict=True))
    load = functools.cache(lambda: base.read_pixels(Box(0, 0, *base.shape), {}))
    header = Header(
        format="DICOM slide",
        stored_shape=(*base.plane_counts, *base.shape, base.sample_count),
        stored_axes="CZYXS",
        dtype=base.dtype,
        load_pixels=lambda: load()[0],
        load_mask=lambda: load()[1],
        open_levels=lambda: [Level(each.shape, functools.partial(each.read_window, header)) for each in levels],
        axis_spacing_um={"Z": (frame.get_number("SpacingBetweenSlices") or 0) * 1000, **spacing_um},
        spacing_source="DICOM metadata",
        channel_names=tuple(base.channel_names.values()),
        level_shapes=tuple(level.shape for level in levels),
    )
    return header


class _FrameLevel:
    """One resolution level. Its files are the parts of a concatenation, or contain different channels."""

    def __init__(self, files: list[Any]) -> None:
        self._files = list({dataset.SOPInstanceUID: dataset for dataset in files}.values())
        first = self.attributes = files[0]
        self.shape = int(first.TotalPixelMatrixRows), int(first.TotalPixelMatrixColumns)
        self._tile_shape = int(first.Rows), int(first.Columns)
        self.sample_count = int(first.SamplesPerPixel)
        self.dtype = np.dtype(f"{'i' if first.get('PixelRepresentation') else 'u'}{first.BitsAllocated // 8}")
        self.channel_names = {
            identifier: name for dataset in self._files for identifier, name in _list_optical_paths(dataset)
        }
        tile_bytes = math.prod(self._tile_shape) * self.sample_count * self.dtype.itemsize
        self._decode_tile = functools.lru_cache(_TILE_CACHE_BYTES // tile_bytes)(_FrameDecoder.decode)

    @property
    def is_single_plane(self) -> bool:
        return len(self.channel_names) == int(self.attributes.get("TotalPixelMatrixFocalPlanes") or 1) == 1

    @property
    def plane_counts(self) -> tuple[int, int]:
        """The number of channels and of focal planes."""
        return len(self.channel_names), int(self._tiles[0][:, 1].max()) + 1

    @functools.cached_property
    def _tiles(self) -> tuple[Array, list[tuple[_FrameDecoder, int]]]:
        """The channel, focal plane, top and left of each tile, and its decoder and frame index."""
        positions: list[tuple[Any, ...]] = []
        sources = []
        instances = defaultdict(list)
        for attributes in self._files:
            instances[attributes.get("ConcatenationUID") or attributes.filename].append(attributes)
        for parts in instances.values():
            datasets = [read_dataset(Path(part.filename)) for part in sort_concatenation(parts)]
            decoders = map(_FrameDecoder, datasets)
            sources += [(decoder, index) for decoder in decoders for index in range(decoder.frame_count)]
            positions += itertools.islice(self._iterate_positions(datasets), len(sources) - len(positions) + 1)
            if len(positions) != len(sources):
                raise make_corrupt_file_error("the number of frames does not match the size of a level")
        table = np.array(positions, float)
        has_planes = self.attributes.get("TotalPixelMatrixFocalPlanes", 2) > 1
        table[:, 1] = np.unique(table[:, 1], return_inverse=True)[1] if has_planes else 0
        return table.astype(np.int64), sources

    def _iterate_positions(self, datasets: list[Any]) -> Iterator[tuple[Any, ...]]:
        first, channels = datasets[0], list(self.channel_names)
        paths = [channels.index(identifier) for identifier, _ in _list_optical_paths(first)]
        if first.get("DimensionOrganizationType") == "TILED_FULL":
            # The order is implicit (DICOM PS3.3 C.7.6.17.3): optical path, focal plane, row, column.
            tops, lefts = (range(0, size, step) for size, step in zip(self.shape, self._tile_shape, strict=True))
            planes = range(int(first.get("TotalPixelMatrixFocalPlanes") or 1))
            return ((c, z, top, left) for c in paths for z in planes for top in tops for left in lefts)

        def get_position(frame: Frame) -> tuple[Any, ...]:
            identifier = frame.get("OpticalPathIdentifier")
            return (
                channels.index(identifier) if identifier in channels else paths[0],
                frame.get_number("ZOffsetInSlideCoordinateSystem") or 0,
                frame.get("RowPositionInTotalImagePixelMatrix") - 1,
                frame.get("ColumnPositionInTotalImagePixelMatrix") - 1,
            )

        return (get_position(frame) for dataset in datasets for frame in list_frames(dataset))

    def read_pixels(self, box: Box, planes: Planes) -> tuple[Array, Array]:
        """Return the CZYXS pixels of `box`, and the ZYX mask of pixels that have a tile."""
        (table, sources), (height, width) = self._tiles, self._tile_shape
        channel_count, plane_count = self.plane_counts
        z_range = range(plane_count)[planes.get("Z", slice(None))]
        fill_value = get_white_value(self.dtype) if self.sample_count == 3 else 0
        pixels = np.full((channel_count, len(z_range), *box.shape, self.sample_count), fill_value, self.dtype)
        mask = np.zeros(pixels.shape[1:-1], bool)
        _, zs, tops, lefts = table.T
        overlaps = (tops < box.bottom) & (tops + height > box.top) & (lefts < box.right) & (lefts + width > box.left)
        for index in np.flatnonzero(overlaps & np.isin(zs, z_range)):
            channel, z, top, left = table[index].tolist()
            tile_box = Box(top, left, top + height, left + width)
            overlap = tile_box.clip(box)
            target = z_range.index(z), *overlap.relative_to(box).slices
            tile = self._decode_tile(*sources[index]).reshape(height, width, -1)
            pixels[channel][target], mask[target] = tile[overlap.relative_to(tile_box).slices], True
        return pixels, mask

    def read_window(self, header: Header, box: Box, planes: Planes) -> Image:
        pixels, mask = self.read_pixels(box, planes)
        if header.stored_axes == "YXS":
            pixels, mask = pixels[0, 0], mask[0]
        return header.make_image(pixels, mask)


def _list_optical_paths(dataset: Any) -> list[tuple[str, str]]:
    """Return the identifier and the name of each channel in a file."""
    paths = dataset.get("OpticalPathSequence") or [{}]
    identifiers = [str(path.get("OpticalPathIdentifier") or "") for path in paths]
    return [(key, str(path.get("OpticalPathDescription") or key)) for key, path in zip(identifiers, paths, strict=True)]


class _FrameDecoder:
    """Decodes single frames of one file without loading its pixel data. It is thread-safe."""

    def __init__(self, dataset: Any) -> None:
        self._path, self._syntax = Path(dataset.filename), dataset.file_meta.TransferSyntaxUID
        self.frame_count = int(dataset.get("NumberOfFrames") or 1)
        element = dataset.get_item("PixelData", keep_deferred=True)
        if element is None or self.frame_count > self._path.stat().st_size:
            raise make_corrupt_file_error(f"{self._path.name} is truncated")
        self._offset = element.value_tell
        self._options = as_pixel_options(dataset, pixel_keyword="PixelData", pixel_vr=element.VR)
        self._options["decoding_plugin"] = select_plugin(self._syntax)
        if self._syntax.is_compressed and "extended_offsets" not in self._options:
            # Without an offset table, pydicom would scan all preceding fragments for every frame.
            with self._path.open("rb") as file:
                file.seek(self._offset)
                parse_basic_offsets(file)
                fragment_count, offsets = parse_fragments(file)
                if fragment_count == self.frame_count:
                    file.seek(offsets[-1] + 4)
                    lengths = [*(np.diff(offsets) - 8).tolist(), int.from_bytes(file.read(4), "little")]
                    self._options["extended_offsets"] = [offset - offsets[0] for offset in offsets], lengths

    def decode(self, index: int) -> Array:
        with self._path.open("rb") as file:
            file.seek(self._offset)
            return get_decoder(self._syntax).as_array(file, index=index, **self._options)[0]
