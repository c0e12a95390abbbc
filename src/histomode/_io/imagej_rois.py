"""Write outlines as a zip archive for ImageJ's ROI Manager."""

import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from roifile import ROI_OPTIONS, ROI_TYPE, ImagejRoi

from histomode._core.arrays import Array
from histomode._core.files import write_atomically

_MOVE_TO, _LINE_TO, _CLOSE = 0, 1, 4  # The segment types of java.awt.geom.PathIterator.
# The bounding box is stored in 16-bit fields, which ImageJ interprets as -5,000 to 60,535.
_MIN_COORDINATE, _MAX_COORDINATE = -5000, 60_535
_FIXED_DATE = (1980, 1, 1, 0, 0, 0)


def write_imagej_rois(
    path: Path,
    geometries: Sequence[Any] | Array,
    names: Sequence[str],
    *,
    z: Sequence[int] | Array | None = None,
    t: Sequence[int] | Array | None = None,
) -> None:
    """Write one ROI per geometry, including holes and multiple polygons. `z` and `t` are zero-based."""
    with write_atomically(path) as temporary, zipfile.ZipFile(temporary, "w") as archive:
        used_names = set()
        for index, (geometry, name) in enumerate(zip(geometries, names, strict=True)):
            roi = _build_roi(geometry)
            roi.name = name
            roi.z_position = 0 if z is None else int(z[index]) + 1
            roi.t_position = 0 if t is None else int(t[index]) + 1
            if not (roi.z_position and roi.t_position):  # A stack that is not a hyperstack has one index.
                roi.position = roi.z_position or roi.t_position
            entry = f"{name}-{index}" if name in used_names else name
            used_names.add(name)
            archive.writestr(zipfile.ZipInfo(f"{entry}.roi", _FIXED_DATE), roi.tobytes())


def _build_roi(geometry: Any) -> ImagejRoi:
    rings = [shapely.get_coordinates(ring)[:-1] for ring in shapely.get_rings(shapely.get_parts(geometry))]
    bounds = np.array(geometry.bounds)
    box = np.concatenate([np.floor(bounds[:2]), np.ceil(bounds[2:])]).astype(int)
    roi = ImagejRoi()
    roi.left, roi.top, roi.right, roi.bottom = box.clip(_MIN_COORDINATE, _MAX_COORDINATE).tolist()
    if len(rings) == 1 and box.max() < 2**15 and box.min() >= 0 and len(rings[0]) < 2**15:
        roi.roitype = ROI_TYPE.POLYGON
        roi.n_coordinates = len(rings[0])
        roi.integer_coordinates = np.rint(rings[0] - box[:2]).astype(np.int32)
        if (rings[0] % 1).any():
            roi.options |= ROI_OPTIONS.SUB_PIXEL_RESOLUTION
            roi.subpixel_coordinates = rings[0].astype(np.float32)
        return roi
    # A composite ROI (a float path with even-odd fill) supports holes, multiple polygons and any coordinate.
    segments = []
    for ring in rings:
        commands = np.column_stack([np.full(len(ring), _LINE_TO), ring])
        commands[0, 0] = _MOVE_TO
        segments += [commands.ravel(), np.array([_CLOSE])]
    roi.roitype = ROI_TYPE.RECT
    roi.multi_coordinates = np.concatenate(segments).astype(np.float32)
    roi.shape_roi_size = len(roi.multi_coordinates)
    return roi
