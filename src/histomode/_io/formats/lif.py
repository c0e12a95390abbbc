"""Leica LIF."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
lazy import liffile

from histomode._core.arrays import Array
from histomode._io.error_translation import make_corrupt_file_error
from histomode._io.file_format import FileFormat, match_signature
from histomode._io.header import Header, split_extra_axes
from histomode._io.units import convert_to_um

_SPATIAL_DIMENSIONS = {"1": "X", "2": "Y", "3": "Z"}
_WAVELENGTH_AXES = "λΛ"  # Emission and excitation wavelength.


@contextlib.contextmanager
def open_headers(path: Path) -> Iterator[list[Header]]:
    with liffile.LifFile(path) as file:
        # Raw FLIM data is a proprietary photon stream. The images derived from it are listed separately.
        images = [image for image in file.images if not isinstance(image, liffile.LifFlimImage)]
        yield [header for image in images for header in _build_headers(image, path)]


def _build_headers(image: Any, path: Path) -> list[Header]:
    sizes = dict(image.sizes)
    axes, names = "".join(axis[0] for axis in sizes), _parse_channel_names(image)
    spectral_axes = [axis for axis in axes if axis in _WAVELENGTH_AXES]
    if spectral_axes and "C" not in axes:
        axes = axes.replace(spectral_axes[0], "C")
        names = tuple(f"{metres * 1e9:g} nm" for metres in image.coords[spectral_axes[0]])

    def load_pixels(out: str | None = None) -> Array:
        block = image.memory_block
        if block.size < image.nbytes or block.offset + block.size > path.stat().st_size:
            raise make_corrupt_file_error()
        return image.asarray(out=out)

    absent_axes = [axis for axis in "YX" if axis not in axes]
    header = Header(
        format="LIF",
        stored_shape=(*sizes.values(), *[1] * len(absent_axes)),
        stored_axes=axes + "".join(absent_axes),
        dtype=image.dtype,
        load_pixels=load_pixels,
        name=image.path,
        axis_spacing_um=_parse_spacing(image),
        spacing_source="LIF metadata",
        channel_names=names,
    )
    return split_extra_axes(header, lambda index: np.array(load_pixels("memmap")[index]))


def _parse_spacing(image: Any) -> dict[str, float | None]:
    """Return the spacing in µm. `Length` is the distance between the first and last pixel centres."""
    return {
        axis: convert_to_um(float(dimension.get("Length", 0)) / (count - 1), dimension.get("Unit"))
        for dimension in image.xml_element.iterfind("./Data/Image/ImageDescription/Dimensions/*")
        if (axis := _SPATIAL_DIMENSIONS.get(dimension.get("DimID")))
        and (count := int(dimension.get("NumberOfElements"))) > 1
    }


def _parse_channel_names(image: Any) -> tuple[str, ...]:
    """Return each channel's dye name, or else its display colour."""
    channels = image.xml_element.findall("./Data/Image/ImageDescription/Channels/*")
    channels.sort(key=lambda channel: int(channel.get("BytesInc", 0)))
    dyes = [channel.findtext("ChannelProperty[Key='DyeName']/Value") for channel in channels]
    bands = image.xml_element.iterfind("./Data/Image/Attachment/ATLConfocalSettingDefinition//MultiBand")
    if not any(dyes) and len(detector_dyes := list(filter(None, (b.get("DyeName") for b in bands)))) == len(dyes):
        dyes = detector_dyes  # Older confocal files name the dyes only in the detector settings.
    names = [dye or channel.get("LUTName", "") for dye, channel in zip(dyes, channels, strict=True)]
    return tuple(name.removeprefix("Leica/") for name in names)


FORMAT = FileFormat("LIF", (".lif",), open_headers, match_signature(rb"p\0\0\0.{4}\*"), optional_library="liffile")
