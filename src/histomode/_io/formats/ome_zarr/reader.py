"""Build headers from OME-Zarr metadata, versions 0.1 to 0.6."""

import itertools
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any
lazy from xml.etree import ElementTree

import numpy as np
import zarr

from histomode._core.arrays import Array
from histomode._core.boxes import Box
from histomode._core.errors import InputError
from histomode._core.image import Image
from histomode._io.formats.ome_zarr.store import CheckedStore
from histomode._io.header import Header, is_associated_image_name, split_extra_axes
from histomode._io.levels import Level, Planes, make_window_index
from histomode._io.units import convert_to_um, is_print_resolution

_MAX_VERSION = (0, 6)
_AXIS_CODES = {"time": "T", "channel": "C"}
_RGB_CHANNEL_NAMES = (["red", "green", "blue"], ["r", "g", "b"])


def read_headers(path: Path) -> list[Header]:
    root = zarr.open(CheckedStore(path), mode="r")
    groups = list(_find_image_groups(root)) if isinstance(root, zarr.Group) else []
    if not groups:
        raise InputError("Zarr store has no OME metadata, so its axes are unknown; specify an OME-Zarr image")
    names = _read_image_names(path, groups)
    groups = [group for group, name in zip(groups, names, strict=True) if not is_associated_image_name(name)] or groups
    return [header for group in groups for header in _build_headers(group)]


def _read_image_names(path: Path, groups: list[Any]) -> list[str]:
    """Return each image's name from bioformats2raw's OME-XML, or else from its multiscales metadata."""
    if len(groups) > 1 and (xml_path := path / "OME" / "METADATA.ome.xml").is_file():
        images = ElementTree.parse(xml_path).findall("{*}Image")
        if len(images) == len(groups):
            return [image.get("Name", "") for image in images]
    return [str(_get_ome_metadata(group)["multiscales"][0].get("name") or "") for group in groups]


def _get_ome_metadata(group: Any) -> Any:
    metadata = group.attrs.get("ome", group.attrs)
    version = str(metadata.get("version") or metadata.get("multiscales", [{}])[0].get("version"))
    if tuple(map(int, re.findall(r"\d+", version)[:2])) > _MAX_VERSION:
        raise InputError(f"OME-Zarr version {version} is unsupported; upgrade histomode or export version 0.6")
    return metadata


def _find_image_groups(group: Any) -> Iterator[Any]:
    metadata = _get_ome_metadata(group)
    if "multiscales" in metadata:
        yield group
        return
    if "plate" in metadata:
        names = [well["path"] for well in metadata["plate"]["wells"]]
    elif "well" in metadata:
        names = [image["path"] for image in metadata["well"]["images"]]
    elif "scene" in metadata:
        names = sorted(group.group_keys())
    elif "OME" in group and "series" in _get_ome_metadata(group["OME"]):
        names = _get_ome_metadata(group["OME"])["series"]
    else:  # bioformats2raw numbers the images of a file from 0.
        names = list(itertools.takewhile(group.__contains__, map(str, itertools.count())))
    for child in (group[name] for name in names):
        if isinstance(child, zarr.Group) and child.path != group.path:
            yield from _find_image_groups(child)


def _build_headers(group: Any) -> list[Header]:
    metadata = _get_ome_metadata(group)
    multiscale = metadata["multiscales"][0]
    arrays = [group.store.register_array(group[dataset["path"]]) for dataset in multiscale["datasets"]]
    base = arrays[0]
    axis_records, scale, translation = _parse_coordinates(multiscale, base.ndim)
    axes = "".join(map(_get_axis_code, axis_records))
    spacing_um = {
        axis: convert_to_um(size, record.get("unit"))
        for axis, size, record in zip(axes, scale, axis_records, strict=True)
    }
    names = [str(channel.get("label") or "") for channel in metadata.get("omero", {}).get("channels", ())]
    if list(map(str.lower, names)) in _RGB_CHANNEL_NAMES and "C" in axes and base.shape[axes.index("C")] == 3:
        axes = axes.replace("C", "S")
    level_shapes = [(array.shape[axes.index("Y")], array.shape[axes.index("X")]) for array in arrays]

    def read_window(array: Any, box: Box, planes: Planes) -> Image:
        return header.make_image(np.asarray(array[make_window_index(axes, box, planes)]))

    def get_outer_shape(array: Any) -> list[int]:
        return [size for axis, size in zip(axes, array.shape, strict=True) if axis not in "YX"]

    def open_levels() -> list[Level]:
        # A level that is also downsampled along Z does not contain the same planes.
        return [
            Level(shape, partial(read_window, array))
            for shape, array in zip(level_shapes, arrays, strict=True)
            if array.ndim == base.ndim and get_outer_shape(array) == get_outer_shape(base)
        ]

    header = Header(
        format="OME-Zarr",
        stored_shape=tuple(base.shape),
        stored_axes=axes,
        dtype=np.dtype(base.dtype),
        load_pixels=lambda: np.asarray(base[...]),
        open_levels=list if "?" in axes else open_levels,
        name=group.path,
        axis_spacing_um={} if is_print_resolution(spacing_um["X"]) else spacing_um,
        translation_px={
            axis: float(f"{offset / size:.15g}")
            for axis, offset, size in zip(axes, translation, scale, strict=True)
            if axis in "ZYX" and offset and size
        },
        spacing_source="OME-Zarr metadata",
        channel_names=tuple(names) if any(names) else (),
        level_shapes=tuple(level_shapes),
    )
    return split_extra_axes(header, lambda index: np.asarray(base[index]))


def _get_axis_code(axis: dict[str, str]) -> str:
    name = axis["name"].upper()
    return name if name in tuple("TCZYX") else _AXIS_CODES.get(axis.get("type", ""), "?")


def _parse_coordinates(multiscale: Any, ndim: int) -> tuple[list[Any], Array, Array]:
    """Return the axes, and the scale and translation of the full-resolution level along them."""
    transforms = multiscale["datasets"][0].get("coordinateTransformations") or []
    shared_transforms = multiscale.get("coordinateTransformations") or []
    if "coordinateSystems" not in multiscale:
        axes = multiscale.get("axes", "tczyx"[-ndim:])
        axes = [axis if isinstance(axis, dict) else {"name": axis} for axis in axes]
        return axes, *_compose_transforms(transforms + shared_transforms, ndim)
    # From version 0.6, the levels map to the "intrinsic" system. Other systems, such as an atlas, can have
    # another scale, so one of them is used only if the intrinsic system is not calibrated.
    systems = {system["name"]: system["axes"] for system in multiscale["coordinateSystems"]}
    name = _get_system_name(transforms[0].get("output")) or list(systems)[-1]
    if (_compose_transforms(transforms, ndim)[0] == 1).all():
        for transform in shared_transforms:
            source, target = (_get_system_name(transform.get(key)) for key in ("input", "output"))
            steps = transform.get("transformations", [transform])
            if source == name and target in systems and all(s["type"] in ("scale", "translation") for s in steps):
                return systems[target], *_compose_transforms([*transforms, transform], ndim)
    return systems[name], *_compose_transforms(transforms, ndim)


def _get_system_name(reference: Any) -> str | None:
    return reference.get("name") if isinstance(reference, dict) else reference


def _compose_transforms(transforms: list[Any], ndim: int) -> tuple[Array, Array]:
    """Return the scale and translation that equal applying `transforms` in order."""
    scale, translation = np.ones(ndim), np.zeros(ndim)
    for transform in transforms:
        for step in transform.get("transformations", [transform]):
            factor = step.get("scale", 1)
            scale, translation = scale * factor, translation * factor + step.get("translation", 0)
    return scale, translation
