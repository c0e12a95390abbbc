"""Identifying the objects of an edit: from a click when it is made, and again after a rerun."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import shapely

from histomode._core.errors import InputError
from histomode._edits.edit import Edit, Point, Target
from histomode._edits.state import EditState, Indices, ObjectStatus
from histomode._measure.outlines import trace_outlines

# Moving the outline of a typical object by one pixel changes its size by less than this factor. Joining it to
# a neighbour of half its size, or splitting off a third, changes it by more.
_MAX_SIZE_RATIO = 1.5
_MIN_BOX_IOU = 0.5  # The usual criterion for two detections of the same object.


def snap_to_objects(state: EditState, edit: Edit, tolerance_px: float, candidates: Collection[int] | None) -> Edit:
    """Move each point to the innermost point of the nearest of `candidates` within `tolerance_px`.

    That point is the most likely to remain inside the object when a rerun moves its outline.
    """
    if edit.action not in ("reject", "restore", "classify", "merge"):
        return edit
    status = ObjectStatus.REJECTED if edit.action == "restore" else ObjectStatus.COUNTED
    indices = []
    for point in edit.points:
        # Objects of any status compete. Otherwise a repeated click would move on to a neighbour.
        nearest = state.list_nearest(point, tolerance_px, candidates)
        indices.append(next((index for index in nearest if state.status[index] == status), None))
        if indices[-1] is None and nearest:
            raise InputError(f"that object is {'not' if status else 'no longer'} {_describe_status(status)}")
    points = [None if index is None else find_innermost_point(state, index) for index in dict.fromkeys(indices)]
    if None in points:
        raise InputError(f"no object is {_describe_status(status)} there")
    return replace(edit, points=tuple(filter(None, points)))


def require_object(state: EditState, point: Point, status: int = ObjectStatus.COUNTED) -> int:
    """Return the index of the object with `status` that contains `point`."""
    for index in state.list_nearest(point):
        if state.status[index] == status:
            return index
    raise InputError(f"no object is {_describe_status(status)} there")


def find_innermost_point(state: EditState, index: int) -> Point:
    """Return the point farthest from the outline of object `index`, in the plane where it is largest."""
    runs = state.get_runs([index])
    flat_index = np.bincount(runs.row // state.shape[-2], runs.stop - runs.start).argmax()
    plane = [int(position) for position in np.unravel_index(flat_index, (1, *state.shape[:-2]))[1:]]
    circle = shapely.maximum_inscribed_circle(trace_outlines(state.get_plane_runs([index], plane))[0], 0.25)
    return (*(int(value) + 0.5 for value in circle.coords[0]), *plane[::-1])


def describe_targets(state: EditState, indices: Indices) -> list[Target]:
    """Return the size and box of the objects at ascending `indices`."""
    sizes = state.get_runs(indices).areas().tolist()
    return [Target(size_px=size, box=state.get_box(index)) for index, size in zip(indices, sizes, strict=True)]


def require_same_targets(actual: Sequence[Target], expected: Sequence[Target]) -> None:
    """Raise an InputError unless each `expected` object resembles one of as many `actual` ones."""
    if len(actual) != len(expected) or not all(any(_is_similar(a, e) for a in actual) for e in expected):
        before, after = (" and ".join(f"{t['size_px']:,}" for t in targets) for targets in (expected, actual))
        raise InputError(f"the object has changed, from {before} px to {after} px")


def _is_similar(first: Target, second: Target) -> bool:
    smaller, larger = sorted([first["size_px"], second["size_px"]])
    a, b = shapely.box(*first["box"]), shapely.box(*second["box"])
    return larger < _MAX_SIZE_RATIO * smaller and (a & b).area >= _MIN_BOX_IOU * (a | b).area


def _describe_status(status: int) -> str:
    return "rejected" if status else "counted"
