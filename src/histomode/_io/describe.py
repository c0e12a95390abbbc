"""Describe the images in a file from its headers."""

from pathlib import Path
from typing import Any

import numpy as np

from histomode._io.header import Header
from histomode._io.read import open_headers

_DIRECTION_CODES = ("LR", "PA", "IS")


def describe_file(path: Path) -> list[dict[str, Any]]:
    """Return a JSON-serializable dict per image. No pixel is loaded, so no size limit applies."""
    with open_headers(path) as headers:
        return [_describe_header(header, series) for series, header in enumerate(headers)]


def _describe_header(header: Header, series: int) -> dict[str, Any]:
    channel_count = header.sizes.get("C", 0)
    has_names = len(header.channel_names) == channel_count
    return {
        "series": series,
        "name": header.name,
        "format": header.format,
        "axes": header.axes,
        "shape": header.shape,
        "dtype": header.dtype.name,
        "size_gb": header.size_gb,
        "spacing_um": header.spacing_um,
        "spacing_source": header.spacing_source if header.spacing_um else None,
        "channels": header.channel_names if has_names else ("",) * channel_count,
        "orientation": _get_orientation(header),
        "levels": header.level_shapes if len(header.level_shapes) > 1 else (),
        "notes": header.notes,
    }


def _get_orientation(header: Header) -> dict[str, str]:
    """Return the anatomical direction in which the index increases along each spatial axis."""
    geometry = header.nifti_geometry
    if header.affine_xyz is None or (geometry and not (geometry["qform_code"] or geometry["sform_code"])):
        return {}
    directions = {}
    for axis, column in zip("XYZ", header.affine_xyz[:3].T, strict=False):
        world_axis = int(np.abs(column).argmax())
        directions[axis] = _DIRECTION_CODES[world_axis][int(column[world_axis] > 0)]
    return {axis: directions[axis] for axis in header.axes if axis in directions}
