"""The change that each action makes. An edit that cannot be applied raises an InputError with the cause."""

from collections.abc import Callable

import numpy as np
import shapely

from histomode._core.arrays import Array
from histomode._core.boxes import Box
from histomode._core.errors import InputError
from histomode._edits.edit import Edit, Point
from histomode._edits.patches import Patch, make_ellipsoid, make_polygon, rasterize_polygon, replace_plane, split_patch
from histomode._edits.state import Change, EditState, ObjectStatus
from histomode._edits.targets import require_object
from histomode._measure.outlines import trace_outlines

_DEFAULT_RADIUS_PX = 8.0  # The radius of an added object in an image that has no objects.


def plan_change(state: EditState, edit: Edit) -> Change:
    """Return the change that `edit` would make, without modifying `state`."""
    return _PLANNERS[edit.action](state, edit)


def compute_median_radii(state: EditState) -> dict[str, float]:
    """Return the `radius_px` of the median automatic object, and its `z_radius_px` if that is needed."""
    if not len(state.objects):
        return {"radius_px": _DEFAULT_RADIUS_PX}
    spacing = state.spacing_um
    if not spacing and "Z" in state.axes[:-2]:  # The objects are the only evidence of the voxels' shape.
        radii = np.median((state.box_stop - state.box_start)[:, : len(state.objects)], axis=1) / 2
        return {"radius_px": float(radii[-2:].mean()), "z_radius_px": float(radii[state.axes.index("Z")])}
    diameters = state.objects["equivalent_diameter_um" if spacing else "equivalent_diameter_px"]
    return {"radius_px": round(float(np.median(diameters)) / 2 / (spacing[-1] if spacing else 1), 1)}


def _plan_reject(state: EditState, edit: Edit) -> Change:
    return Change(toggled=[require_object(state, edit.points[0])])


def _plan_restore(state: EditState, edit: Edit) -> Change:
    index = require_object(state, edit.points[0], ObjectStatus.REJECTED)
    if state.manual_objects and _measure_overlaps(state, state.make_patch([index])):
        raise InputError("an object that was added later overlaps it; reject that object first")
    return Change(toggled=[index])


def _plan_classify(state: EditState, edit: Edit) -> Change:
    if not state.has_classes:
        raise InputError("this result has no marker classes")
    return Change(classes={require_object(state, edit.points[0]): bool(edit.is_positive)})


def _plan_add(state: EditState, edit: Edit) -> Change:
    centre = _to_pixel_index(state, edit.points[0])
    if (centre < 0).any() or (centre >= state.shape).any():
        raise InputError("the point is outside the image")
    if (state.status[state.list_nearest(edit.points[0])] == ObjectStatus.COUNTED).any():
        raise InputError("an object is already counted there")
    spacing = np.array(state.spacing_um or [1.0] * len(state.axes.replace("T", "")))
    radii = (edit.radius_px or 0) * spacing[-1] / spacing
    if "T" in state.axes:
        radii = np.insert(radii, state.axes.index("T"), 0.5)
    if edit.z_radius_px and "Z" in state.axes:
        radii[state.axes.index("Z")] = edit.z_radius_px
    patch = make_ellipsoid(centre, radii, state.shape)
    return Change(added=[_subtract_objects(state, patch, list(_measure_overlaps(state, patch)))])


def _plan_draw(state: EditState, edit: Edit) -> Change:
    """The polygon replaces objects whose section is at least half inside it, and keeps their other slices."""
    plane = _to_pixel_index(state, edit.points[0])[:-2].tolist()
    drawn = rasterize_polygon(make_polygon(_get_vertices(edit)), plane, state.shape)
    if not drawn.mask.any():
        raise InputError("the outline encloses no pixel of the image")
    overlaps = _measure_overlaps(state, drawn)
    section_sizes = state.get_plane_runs(list(overlaps), plane).areas()
    replaced = [index for index, size in zip(overlaps, section_sizes, strict=True) if 2 * overlaps[index] >= size]
    remainder = _subtract_objects(state, drawn, [index for index in overlaps if index not in replaced])
    if 2 * remainder.mask.sum() < drawn.mask.sum():
        raise InputError("an object is already counted there")
    added = replace_plane(state.make_patch(replaced), remainder) if replaced and "Z" in state.axes else remainder
    return Change(replaced=replaced, added=[added])


def _plan_merge(state: EditState, edit: Edit) -> Change:
    indices = sorted({require_object(state, point) for point in edit.points})
    if len(indices) < 2:
        raise InputError("the points are all in the same object")
    if "T" in state.axes and np.ptp(state.box_start[state.axes.index("T"), indices]):
        raise InputError("the objects belong to different time points")
    return Change(replaced=indices, added=[state.make_patch(indices)])


def _plan_split(state: EditState, edit: Edit) -> Change:
    """Of the objects that the stroke would split, only the one with the longest intersection is split."""
    stroke, plane = shapely.LineString(_get_vertices(edit)), _to_pixel_index(state, edit.points[0])[:-2]
    left, top, right, bottom = stroke.bounds
    indices = state.query_box(np.array([*plane, top, left]), np.array([*(plane + 1), bottom + 1, right + 1]))
    indices = indices[state.status[indices] == ObjectStatus.COUNTED]
    boxes = shapely.box(*state.box_start[:-3:-1, indices], *state.box_stop[:-3:-1, indices])
    runs = state.get_plane_runs(indices[shapely.intersects(stroke, boxes)], plane.tolist())
    lengths = shapely.length(shapely.intersection(shapely.convex_hull(trace_outlines(runs)), stroke))
    order = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]
    for index in (runs.label[runs.bounds[order]] - 1).tolist():
        if halves := split_patch(state.make_patch([index]), stroke):
            return Change(replaced=[index], added=halves)
    raise InputError("the line does not cross a counted object completely")


def _plan_exclude(state: EditState, edit: Edit) -> Change:
    region = make_polygon(_get_vertices(edit))
    if not region.intersects(shapely.box(0, 0, state.shape[-1], state.shape[-2])):
        raise InputError("the region is outside the image")
    return Change(excluded_regions=(*state.excluded_regions, region))


def _plan_include(state: EditState, edit: Edit) -> Change:
    remaining = tuple(r for r in state.excluded_regions if not shapely.intersects_xy(r, *edit.points[0][:2]))
    if len(remaining) == len(state.excluded_regions):
        raise InputError("no region is excluded there")
    return Change(excluded_regions=remaining)


_PLANNERS: dict[str, Callable[[EditState, Edit], Change]] = {
    "reject": _plan_reject,
    "restore": _plan_restore,
    "classify": _plan_classify,
    "add": _plan_add,
    "draw": _plan_draw,
    "merge": _plan_merge,
    "split": _plan_split,
    "exclude": _plan_exclude,
    "include": _plan_include,
}


def _get_vertices(edit: Edit) -> Array:
    return np.array(edit.points, float)[:, :2]


def _to_pixel_index(state: EditState, point: Point) -> Array:
    pixel = np.floor(point[::-1]).astype(np.int64)
    if (pixel[:-2] < 0).any() or (pixel[:-2] >= state.shape[:-2]).any():
        raise InputError("the slice or time index is out of range")
    return pixel


def _measure_overlaps(state: EditState, patch: Patch) -> dict[int, int]:
    """Map the index of each unrejected object that overlaps `patch` to the number of shared pixels."""
    candidates = state.query_box(patch.origin, patch.origin + patch.mask.shape)
    pixel_counts = {}
    for index in candidates[state.status[candidates] & ObjectStatus.REJECTED == 0].tolist():
        runs, start = state.get_runs([index]), np.maximum(patch.origin, state.box_start[:, index])
        box = tuple(map(slice, start - patch.origin, state.box_stop[:, index] - patch.origin, strict=False))
        crop = Patch(start, patch.mask[box])
        if pixel_count := np.count_nonzero(crop.rasterize(runs) & crop.mask):
            pixel_counts[index] = int(pixel_count)
    return pixel_counts


def _subtract_objects(state: EditState, patch: Patch, indices: list[int]) -> Patch:
    """Return `patch` without the objects at `indices`, after checking that the remainder would be counted."""
    mask = patch.mask & ~patch.rasterize(state.get_runs(indices))
    if not mask.any():
        raise InputError("other objects cover it completely")
    x, y = (np.nonzero(mask)[axis].mean() + patch.origin[axis] + 0.5 for axis in (-1, -2))
    if any(shapely.intersects_xy(region, x, y) for region in state.excluded_regions):
        raise InputError("it is in an excluded region")
    frame = int(patch.origin[state.axes.index("T")]) if "T" in state.axes else 0
    if not state.is_sampled(Box(*patch.origin[-2:], *(patch.origin + mask.shape)[-2:]), (x, y, frame)):
        raise InputError("its centre is outside the regions of interest")
    return Patch(patch.origin, mask)
