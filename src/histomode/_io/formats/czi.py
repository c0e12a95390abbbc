"""Zeiss CZI. Each scene is one image, with its mosaic tiles stitched."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
lazy from xml.etree import ElementTree

import numpy as np
lazy from czifile import CziDirectoryEntryDV, CziFile, CziImage

from histomode._core.arrays import Array
from histomode._io.colour import get_white_value
from histomode._io.file_format import FileFormat, match_signature
from histomode._io.header import Header
from histomode._io.units import convert_to_um

_IMAGE_AXES = "TCZYXS"
# Each block, view, illumination, rotation and phase is a separate image.
_SERIES_AXES = "BVIRH"


@contextlib.contextmanager
def open_headers(path: Path) -> Iterator[list[Header]]:
    with CziFile(path) as file:
        scenes: dict[int, dict[tuple[int, ...], list[CziDirectoryEntryDV]]] = defaultdict(dict)
        for entry in file.filtered_subblock_directory:
            start = dict(zip(entry.dims, entry.start, strict=True))
            position = tuple(start.get(axis, 0) for axis in _SERIES_AXES)
            scenes[entry.scene_index].setdefault(position, []).append(entry)
        metadata = ElementTree.fromstring(file.metadata() or "<ImageDocument/>")
        headers = []
        for _, positions in sorted(scenes.items()):
            for index, (_, entries) in enumerate(sorted(positions.items())):
                header = _build_header(CziImage(file, tuple(entries), squeeze=False), metadata)
                name = f"{header.name} position {index}".strip() if len(positions) > 1 else header.name
                headers.append(replace(header, name=name))
        yield headers


def _build_header(image: CziImage, metadata: ElementTree.Element) -> Header:
    sizes = {axis: image.sizes.get(axis, 1) for axis in _IMAGE_AXES}
    # Unscanned brightfield area is filled with white, because black would be measured as stain.
    fill_value = get_white_value(image.dtype) if sizes["S"] > 1 else 0

    def load_pixels() -> Array:
        # With several workers, the order in which overlapping tiles are drawn is not deterministic.
        pixels = image.asarray(fillvalue=fill_value, maxworkers=1)
        source = [image.dims.index(axis) for axis in _IMAGE_AXES if axis in image.dims]
        return np.moveaxis(pixels, source, range(-len(source), 0)).reshape(tuple(sizes.values()))

    dimensions = "Metadata/Information/Image/Dimensions"
    first_channel = dict(zip(image.dims, image.start, strict=True)).get("C", 0)
    channels = metadata.findall(f"{dimensions}/Channels/Channel")[first_channel:][: sizes["C"]]
    channel_names = tuple(channel.get("Name", "") for channel in channels)
    scene = metadata.find(f"{dimensions}/S/Scenes/Scene[@Index='{image.directory_entries[0].scene_index}']")
    distances = metadata.iterfind("Metadata/Scaling/Items/Distance")
    return Header(
        format="CZI",
        stored_shape=tuple(sizes.values()),
        stored_axes=_IMAGE_AXES,
        dtype=image.dtype,
        load_pixels=load_pixels,
        load_mask=lambda: _compute_coverage(image),
        has_alpha=sizes["S"] == 4,
        name="" if scene is None else scene.get("Name", ""),
        axis_spacing_um={
            distance.get("Id", ""): convert_to_um(distance.findtext("Value"), "m") for distance in distances
        },
        spacing_source="CZI metadata",
        channel_names=channel_names if any(channel_names) else (),
    )


def _compute_coverage(image: CziImage) -> Array | None:
    """Return the TZYX mask of pixels that a subblock covers, or None if all are covered.

    It excludes the gaps of a mosaic and the planes that an interrupted acquisition did not record.
    """
    origin = dict(zip(image.dims, image.start, strict=True))
    shape = [image.sizes.get(axis, 1) for axis in "TZYX"]
    extents = set()
    for entry in image.directory_entries:
        ranges = {
            axis: slice(start - origin.get(axis, 0), stop - origin.get(axis, 0))
            for axis, start, stop in zip(entry.dims, entry.start, entry.stop, strict=True)
        }
        extents.add(tuple(ranges.get(axis, slice(0, 1)) for axis in "TZYX"))
    if all(extent[2:] == (slice(0, shape[2]), slice(0, shape[3])) for extent in extents):
        shape[2:] = 1, 1  # Every subblock is a complete plane, so one flag per plane is enough.
    coverage = np.zeros(shape, bool)
    for extent in extents:
        coverage[extent] = True
    return None if coverage.all() else coverage


FORMAT = FileFormat("CZI", (".czi",), open_headers, match_signature(b"ZISRAWFILE"), optional_library="czifile")
