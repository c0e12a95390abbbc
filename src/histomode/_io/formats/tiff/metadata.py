"""Parse the pixel size and channel names of each TIFF dialect."""

import contextlib
import math
import re
from dataclasses import dataclass, field, replace
from typing import Any
from xml.etree import ElementTree

from histomode._io.units import convert_to_um, is_print_resolution, parse_generic_resolution

_RESOLUTION_UNITS = {2: "inch", 3: "cm", 4: "mm", 5: "um"}
_TIFFFILE_IMAGEJ_VERSION = "1.11a"  # The version that tifffile writes into ImageJ headers.


@dataclass(frozen=True)
class TiffMetadata:
    axis_spacing_um: dict[str, float | None] = field(default_factory=dict)
    spacing_source: str | None = None
    channel_names: tuple[str, ...] = ()
    translation_px: dict[str, float] = field(default_factory=dict)
    is_macro: bool = False
    """Whether the series is a preview of the complete glass slide."""


def parse_metadata(tiff: Any, all_series: list[Any]) -> list[TiffMetadata]:
    """Return the metadata of each series. The dialect's calibration takes precedence over resolution tags."""
    ome_images = _find_ome_pixels(tiff.ome_metadata) if all_series and all_series[0].kind == "ome" else []
    results = []
    for index, series in enumerate(all_series):
        page = series.keyframe
        parsed = TiffMetadata()
        with contextlib.suppress(LookupError, ValueError, TypeError, ElementTree.ParseError):
            if len(ome_images) == len(all_series):
                parsed = _parse_ome(ome_images[index])
            elif series.kind == "scn":
                parsed = _parse_scn(tiff.scn_metadata, index)
            elif tiff.is_imagej:
                parsed = _parse_imagej(tiff.imagej_metadata, page, series)
            else:
                parsed = _parse_vendor(tiff, page, series)
        unit = _RESOLUTION_UNITS.get(page.resolutionunit)
        generic_spacing = parse_generic_resolution(_read_resolution(page), unit)
        # Bio-Formats writes 1 µm as a placeholder for an unknown pixel size.
        is_placeholder = tiff.is_ome and math.isclose(generic_spacing.get("X") or 0, 1)
        if generic_spacing and not is_placeholder and not parsed.axis_spacing_um.get("X"):
            spacing = parsed.axis_spacing_um | generic_spacing
            parsed = replace(parsed, axis_spacing_um=spacing, spacing_source="TIFF resolution tag")
        results.append(parsed)
    return results


def _read_resolution(page: Any) -> tuple[float, float]:
    """Return the pixels per resolution unit along X and Y, or zeros if undefined."""
    x = page.tags.valueof("XResolution", (0, 1))
    y = page.tags.valueof("YResolution", x)
    x, y = (ratio if isinstance(ratio, tuple) else (ratio, 1) for ratio in (x, y))
    return (x[0] / x[1], y[0] / y[1]) if x[1] and y[1] else (0, 0)


def _find_ome_pixels(xml: str) -> list[ElementTree.Element]:
    """Return the Pixels element of each image for which tifffile creates a series."""
    elements = ElementTree.fromstring(xml).iterfind("{*}Image/{*}Pixels")
    return [pixels for pixels in elements if pixels.find("{*}TiffData") is not None]


def _parse_ome(pixels: ElementTree.Element) -> TiffMetadata:
    spacing = {
        axis: convert_to_um(pixels.get(f"PhysicalSize{axis}"), pixels.get(f"PhysicalSize{axis}Unit", "µm"))
        for axis in "ZYX"
    }
    names = tuple(c.get("Name") or c.get("Fluor") or "" for c in pixels.iterfind("{*}Channel"))
    return TiffMetadata({} if is_print_resolution(spacing["X"]) else spacing, "OME metadata", names)


def _parse_imagej(metadata: dict[str, Any], page: Any, series: Any) -> TiffMetadata:
    unit = metadata.get("unit")
    x, y = _read_resolution(page)
    spacing = {"Z": convert_to_um(metadata.get("spacing"), metadata.get("zunit", unit))}
    # ImageJ omits a spacing of 1. tifffile omits an unknown spacing.
    if "spacing" not in metadata and metadata.get("ImageJ") != _TIFFFILE_IMAGEJ_VERSION and unit not in ("inch", "cm"):
        spacing["Z"] = convert_to_um(1, metadata.get("zunit", unit))
    if unit in ("inch", "cm"):  # ImageJ derives these units from a photograph's dpi.
        spacing = spacing | generic_spacing if (generic_spacing := parse_generic_resolution((x, y), unit)) else {}
    elif x and y and not is_print_resolution(convert_to_um(1 / x, unit)):
        spacing |= {"Y": convert_to_um(1 / y, metadata.get("yunit", unit)), "X": convert_to_um(1 / x, unit)}
    origin = {axis: metadata.get(f"{axis.lower()}origin") for axis in "ZYX"}
    translation = {axis: -float(offset) for axis, offset in origin.items() if offset}
    return TiffMetadata(spacing, "ImageJ calibration", _parse_imagej_channel_names(metadata, series), translation)


def _parse_imagej_channel_names(metadata: dict[str, Any], series: Any) -> tuple[str, ...]:
    """Derive channel names from ImageJ's per-plane labels, if all planes of each channel share a label."""
    channel_count = dict(zip(series.axes, series.shape, strict=True)).get("C", 0)
    labels = [str(label).partition("\n")[0] for label in metadata.get("Labels") or ()]
    names = labels[:channel_count]
    # Bio-Formats labels each plane with its indices and the file name.
    if (
        not channel_count
        or labels != names * (len(labels) // channel_count)
        or any(re.match(r"c:\d", name) for name in names)
    ):
        return ()
    return tuple(names)


def _parse_scn(xml: str, index: int) -> TiffMetadata:
    """Parse image `index` of a Leica SCN file. As in OpenSlide, a macro image spans the whole collection."""
    root = ElementTree.fromstring(xml)
    collection, view = root.findall("{*}collection")[0], root.findall("{*}collection/{*}image/{*}view")[index]
    is_macro = all(view.get(f"size{axis}") == collection.get(f"size{axis}") for axis in "XY")
    channels = collection.findall("{*}image")[index].iterfind(".//{*}channelSettings/{*}channel")
    return TiffMetadata(channel_names=tuple(channel.get("name", "") for channel in channels), is_macro=is_macro)


def _parse_vendor(tiff: Any, page: Any, series: Any) -> TiffMetadata:
    if tiff.is_lsm:
        info = tiff.lsm_metadata
        spacing = {axis: convert_to_um(info[f"VoxelSize{axis}"], "m") for axis in "ZYX"}
        return TiffMetadata(spacing, "LSM metadata", tuple(info.get("ChannelColors", {}).get("ColorNames", ())))
    if tiff.is_stk and (info := tiff.stk_metadata)["SpatialCalibration"]:
        spacing = {axis: convert_to_um(info[f"{axis}Calibration"], info["CalibrationUnits"]) for axis in "YX"}
        return TiffMetadata(spacing | {"Z": float(info["ZDistance"][0])}, "MetaMorph calibration")
    if tiff.is_metaseries and (info := tiff.metaseries_metadata["PlaneInfo"])["spatial-calibration-state"]:
        unit = info["spatial-calibration-units"]
        spacing = {axis: convert_to_um(info[f"spatial-calibration-{axis.lower()}"], unit) for axis in "YX"}
        return TiffMetadata(spacing, "MetaMorph calibration")
    if tiff.is_qpi and "C" in series.axes:
        descriptions = [ElementTree.fromstring(plane.aspage().description) for plane in series]
        return TiffMetadata(channel_names=tuple(description.findtext("Name", "") for description in descriptions))
    if match := re.search(r"^Aperio.*\|MPP = ([\d.,]+)", page.description, re.DOTALL):
        return TiffMetadata(dict.fromkeys("YX", float(match[1].replace(",", "."))), "Aperio metadata")
    return TiffMetadata()
