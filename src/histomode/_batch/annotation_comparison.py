"""Scoring detected objects against points and polygons from QuPath."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from histomode._core.arrays import Array
from histomode._core.errors import InputError
from histomode._edits.axes import select_plane
from histomode._io.geojson import Feature, read_geojson
from histomode._measure.compare import score_matches
from histomode._measure.matching import compute_median_diameter, match_pairs, pair_points_with_outlines
from histomode._measure.outlines import trace_outlines
from histomode._ndimage.run_length import Runs
from histomode._results.roi import HOT_SPOT_CLASS

type _Plane = tuple[int, ...]


class Annotations:
    """The true objects of a GeoJSON file, by plane, in the pixels of labels with `axes` and `shape`.

    An annotation that encloses a point, a detection or several other annotations is not an object. It is a
    region, and if there are any, the comparison is limited to their union, `region`.
    """

    def __init__(self, path: Path, axes: str, shape: tuple[int, ...], origin_px: Sequence[int]) -> None:
        features = [f for f in read_geojson(path) if f.class_names != (HOT_SPOT_CLASS,) and f.object_type != "tile"]
        geometries = shapely.transform(np.array([f.geometry for f in features], object), lambda xy: xy + origin_px)
        dimensions = shapely.get_dimensions(geometries)
        if not features or (dimensions == 1).any():
            raise InputError(f"{path}: it has {'lines' if features else 'no objects'}; export points or polygons")
        planes = [_get_plane(feature, axes) for feature in features]
        is_annotation = (dimensions == 2) & [f.object_type in ("annotation", "tmaCore") for f in features]
        outer, inner = shapely.STRtree(geometries).query(geometries, "intersects")
        is_enclosed = (
            (outer != inner)
            & is_annotation[outer]
            & np.array([planes[i] == planes[j] for i, j in zip(outer, inner, strict=True)])
        )
        is_enclosed[is_enclosed] = (dimensions[inner[is_enclosed]] == 0) | shapely.contains(
            geometries[outer[is_enclosed]], geometries[inner[is_enclosed]]
        )
        weights = np.where(is_annotation[inner], 1, 2)
        is_region = np.bincount(outer, weights * is_enclosed, len(features)) >= 2
        self.region = shapely.union_all(geometries[is_region]) if is_region.any() else None
        self.objects: dict[_Plane, list[Any]] = defaultdict(list)
        for index in np.flatnonzero(~is_region):
            geometry = geometries[index]
            self.objects[planes[index]] += [geometry] if dimensions[index] else list(shapely.get_parts(geometry))
        self.has_points = bool((dimensions == 0).any())
        if "Z" in axes and (dimensions[~is_region] == 2).any():
            raise InputError(f"{path}: its polygons cannot be compared with 3-D objects; export one point per object")
        is_outside = shapely.disjoint(geometries, shapely.box(0, 0, shape[-1], shape[-2]))
        if is_outside.any() or any(np.greater_equal(plane, shape[:-2]).any() for plane in self.objects):
            raise InputError(f"{path}: some objects are outside labels of shape {shape}; export those of this image")


def compare_annotations(runs: Runs, axes: str, truth: Annotations, min_iou: float) -> dict[str, Any]:
    """Match each true point to an object at it, and each true polygon to one with at least `min_iou`.

    Time points without true objects are left out. Dice is None if any true object is a point.
    """
    labels, pairs, overlap_area = runs.label[runs.bounds[:-1]], [], 0.0
    true_objects: list[Any] = []
    for plane, geometries in truth.objects.items():
        section, objects = select_plane(runs, plane), np.array(geometries, object)
        outlines, indices = (trace_outlines(section), np.searchsorted(labels, section.label[section.bounds[:-1]]))
        points, polygons = (np.flatnonzero(shapely.get_dimensions(objects) == n) for n in (0, 2))
        rows, columns, costs = pair_points_with_outlines(objects[points], outlines, compute_median_diameter(outlines))
        pairs.append((points[rows] + len(true_objects), indices[columns], costs))
        rows, columns = shapely.STRtree(outlines).query(objects[polygons], "intersects")
        areas = shapely.area(shapely.intersection(objects[polygons[rows]], outlines[columns]))
        iou = areas / (shapely.area(objects[polygons[rows]]) + shapely.area(outlines[columns]) - areas)
        is_match = (iou >= min_iou) & (iou > 0)
        pairs.append((polygons[rows[is_match]] + len(true_objects), indices[columns[is_match]], 1 - iou[is_match]))
        true_objects += geometries
        overlap_area += areas.sum()
    rows, columns, costs = map(np.concatenate, zip(*pairs, strict=True))
    matches = match_pairs((rows, columns, costs), len(true_objects))
    is_compared = _select_compared(runs, axes, truth)
    is_compared[matches[matches >= 0]] = True
    scores = score_matches(int((matches >= 0).sum()), int(is_compared.sum()), len(true_objects))
    total_area = shapely.area(true_objects).sum() + runs.areas()[is_compared].sum()
    return scores | {"dice": None if truth.has_points else min(float(2 * overlap_area / total_area), 1.0)}


def _select_compared(runs: Runs, axes: str, truth: Annotations) -> Array:
    """Return whether each object is in a time point with true objects, with its box's centre in the region."""
    start, stop = np.split(runs.boxes, 2)
    is_compared = np.ones(runs.count, bool)
    if "T" in axes:
        is_compared &= np.isin(start[axes.index("T")], [plane[axes.index("T")] for plane in truth.objects])
    if truth.region is not None:
        is_compared &= shapely.intersects_xy(truth.region, *(start + stop)[:-3:-1] / 2)
    return is_compared


def _get_plane(feature: Feature, axes: str) -> _Plane:
    return tuple((feature.t if axis == "T" else feature.z) or 0 for axis in axes[:-2])
