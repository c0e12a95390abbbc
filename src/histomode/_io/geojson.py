"""Read and write QuPath's GeoJSON. Coordinates are in pixels, with the origin at the top left."""

import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
lazy import gzip
lazy import zipfile

import numpy as np
lazy import shapely

from histomode._core.arrays import Array
from histomode._core.errors import InputError
from histomode._core.files import write_atomically
from histomode._io.error_translation import format_cause, translate_read_errors

# Each object type of QuPath, by its current name and by the names that older versions wrote.
_OBJECT_TYPES = {
    name: names[0]
    for names in (
        ("detection", "PathDetectionObject"),
        ("cell", "PathCellObject"),
        ("tile", "PathTileObject"),
        ("tmaCore", "TMACoreObject", "tma_core"),
        ("root", "PathRootObject"),
    )
    for name in names
}


@dataclass(frozen=True)
class Features:
    """Objects of one type and class, as columns."""

    geometries: Sequence[str]
    """The GeoJSON text of each geometry."""
    object_type: str = "detection"
    """Either "detection" or "annotation" for objects that are editable in QuPath."""
    classification: str | None = None
    colour: tuple[int, int, int] = (0, 200, 80)
    measurements: Mapping[str, Array] = field(default_factory=dict)
    """Non-numeric columns and non-finite values are omitted."""
    names: Sequence[str] | None = None
    z: Sequence[int] | Array | None = None
    t: Sequence[int] | Array | None = None


@dataclass(frozen=True)
class Feature:
    """One object read from a GeoJSON file.

    Attributes
    ----------
    geometry : shapely.Geometry
        The valid geometry, in QuPath's pixel coordinates.
    object_type : str
        "annotation", "detection", "cell", "tile" or "tmaCore". As in QuPath, the default is "annotation".
    class_names : tuple of str
        The base class followed by its derived classes. Empty if the object is unclassified.
    name : str or None
        The object's name.
    measurements : dict
        The measurements by name.
    is_missing : bool
        Whether the object is a TMA core that is marked as missing.
    z, t : int or None
        The zero-based slice and frame, or None if the object has no plane. QuPath omits the plane of an
        object at z = 0 and t = 0.
    """

    geometry: Any
    object_type: str
    class_names: tuple[str, ...]
    name: str | None
    measurements: dict[str, float]
    is_missing: bool
    z: int | None
    t: int | None

    @property
    def classification(self) -> str | None:
        """The class as QuPath displays it, such as "Tumor: Necrosis"."""
        return ": ".join(self.class_names) or None


def write_geojson(path: Path, chunks: Iterable[str]) -> None:
    """Write a FeatureCollection of the outputs of `format_features`. A generator bounds the memory."""
    with write_atomically(path) as temporary, temporary.open("w", encoding="utf-8", newline="\n") as file:
        file.write('{"type":"FeatureCollection","features":[')
        for index, chunk in enumerate(filter(None, chunks)):
            file.writelines((",\n" if index else "\n", chunk))
        file.write("\n]}\n")


def format_features(groups: Iterable[Features]) -> str:
    """Return one line of GeoJSON per feature."""
    return ",\n".join(line for group in groups for line in _format_lines(group))


def _format_lines(group: Features) -> Iterator[str]:
    shapes = group.geometries
    count = len(shapes)
    if group.z is not None or group.t is not None:
        zs, ts = ([0] * count if planes is None else planes for planes in (group.z, group.t))
        planes = zip(shapes, zs, ts, strict=True)
        shapes = [f'{shape[:-1]},"plane":{{"c":-1,"z":{int(z)},"t":{int(t)}}}}}' for shape, z, t in planes]
    common_properties: dict[str, Any] = {"objectType": group.object_type}
    if group.classification:
        common_properties["classification"] = {"name": group.classification, "color": list(group.colour)}
    prefix = json.dumps(common_properties, separators=(",", ":"))[:-1]
    names = [""] * count if group.names is None else [f',"name":{json.dumps(n)}' for n in group.names]
    columns = [
        _format_measurements(name, values)
        for name, column in group.measurements.items()
        if (values := np.asarray(column)).dtype.kind in "buif"
    ]
    for shape, name, *entries in zip(shapes, names, *columns, strict=True):
        properties = f'{prefix}{name},"measurements":{{{"".join(entries)[1:]}}}}}'
        yield f'{{"type":"Feature","geometry":{shape},"properties":{properties}}}'


def _format_measurements(name: str, values: Array) -> list[str]:
    key = f",{json.dumps(name)}:"
    if values.dtype.kind != "f":
        return [f"{key}{value:d}" for value in values.tolist()]
    return [f"{key}{value:.8g}" if math.isfinite(value) else "" for value in values.tolist()]


def read_geojson(path: str | os.PathLike[str]) -> list[Feature]:
    """Read a FeatureCollection, a list, one feature or a bare geometry, optionally gzipped or zipped.

    Self-intersecting polygons, which freehand drawing produces, are repaired.
    """
    path = Path(path)
    with translate_read_errors(path):
        if not path.is_file():
            raise InputError("no such file; check the path")
        try:
            return list(_parse_features(json.loads(_read_json_bytes(path))))
        except (ValueError, KeyError, TypeError, AttributeError, shapely.errors.ShapelyError) as error:
            raise InputError(
                f"invalid GeoJSON ({format_cause(error)}); export the objects from QuPath again"
            ) from error


def _read_json_bytes(path: Path) -> bytes:
    if path.suffix.lower() == ".gz":
        return gzip.decompress(path.read_bytes())
    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as archive:
            names = [name for name in archive.namelist() if name.endswith("json") and "__MACOSX" not in name]
            return b"[" + b",".join(map(archive.read, names)) + b"]"
    return path.read_bytes()


def _parse_features(node: Any) -> Iterator[Feature]:
    if isinstance(node, list):
        for child in node:
            yield from _parse_features(child)
    elif "root" in node or "features" in node:  # A serialized hierarchy, or a FeatureCollection.
        yield from _parse_features(node["root"] if "root" in node else node["features"])
    elif "geometry" not in node and node["type"] != "Feature":
        yield _parse_feature(node, {}, "annotation")
    else:
        properties = node.get("properties") or {}
        # QuPath 0.2 stored the type in "id".
        type_names = *map(properties.get, ("objectType", "object_type", "type")), node.get("id")
        object_type = _OBJECT_TYPES.get(str(next(filter(None, type_names), None)), "annotation")
        if node.get("geometry") and object_type != "root":
            yield _parse_feature(node["geometry"], properties, object_type)
        children = properties.get("childObjects", properties.get("children"))
        yield from _parse_features(children if isinstance(children, list) else [])


def _parse_feature(shape: dict[str, Any], properties: dict[str, Any], object_type: str) -> Feature:
    geometry = shapely.geometry.shape(shape)
    if not np.isfinite(shapely.get_coordinates(geometry)).all():
        raise ValueError("a coordinate is not finite")
    if not geometry.is_valid:
        geometry = shapely.make_valid(geometry, method="structure", keep_collapsed=False)
    measurements = properties.get("measurements") or {}
    if isinstance(measurements, list):  # Before QuPath 0.4.
        measurements = {entry["name"]: entry["value"] for entry in measurements}
    plane = shape.get("plane")
    return Feature(
        geometry=geometry,
        object_type=object_type,
        class_names=_parse_class_names(properties.get("classification")),
        name=None if properties.get("name") is None else str(properties["name"]),
        measurements={name: float(value) for name, value in measurements.items() if value is not None},
        is_missing=object_type == "tmaCore" and str(properties.get("isMissing")).lower() == "true",
        z=int(plane.get("z", 0)) if plane else None,
        t=int(plane.get("t", 0)) if plane else None,
    )


def _parse_class_names(node: Any) -> tuple[str, ...]:
    """Parse a class given as "A: B", a list of names, or an object with "names", "name" or "parentClass"."""
    if isinstance(node, dict):
        node = node.get("names") or [node.get("parentClass"), node.get("name")]
    if isinstance(node, list):
        return tuple(name for item in node for name in _parse_class_names(item))
    return () if node is None else tuple(filter(None, map(str.strip, str(node).split(":"))))
