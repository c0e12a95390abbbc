"""The visible objects as JSON, simplified to the screen's resolution."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import shapely

from histomode._core.arrays import Array
from histomode._edits.replay import Replay
from histomode._edits.state import EditState, ObjectStatus
from histomode._edits.targets import find_innermost_point
from histomode._measure.outlines import trace_outlines
from histomode._review.pixels import Window

# Above either limit, outlines are too small to inspect and too slow to draw while panning.
_MAX_OUTLINE_COUNT = 2500
_MAX_ROW_COUNT = 120_000
_MAX_DOT_COUNT = 12_000
_MIN_VERTEX_COUNT = 8
_GOLDEN_RATIO = (1 + 5**0.5) / 2  # Its multiples modulo 1 do not alias with regular rows of objects.

COUNTED, REJECTED, EXCLUDED, MANUAL = range(4)


def encode_visible_objects(replay: Replay, plane: Sequence[int], window: Window, downsample: float) -> dict[str, Any]:
    """Return the outlines of the objects in `window`, or their centroids if there are too many.

    `plane` indexes the leading axes, and `downsample` is the number of image pixels per screen pixel.
    """
    state, (left, top, right, bottom) = replay.state, window
    indices = state.query_box(np.array([*plane, top, left]), np.array([*plane, bottom, right]) + 1)
    row_count = int((state.box_stop[-2, indices] - state.box_start[-2, indices]).sum())
    if len(indices) <= _MAX_OUTLINE_COUNT and (row_count <= _MAX_ROW_COUNT or downsample <= 2):
        runs = state.get_plane_runs(indices, plane)
        indices = runs.label[runs.bounds[:-1]] - 1
        outlines, properties = trace_outlines(runs), _list_properties(replay, indices)
        properties["component_count"] = shapely.get_num_geometries(outlines).tolist()
        return encode_polygons(outlines, downsample) | {"properties": properties}
    # Subsampling by index keeps the same dots while panning. Edited objects are always included.
    factor = 1 << ((len(indices) - 1) // _MAX_DOT_COUNT).bit_length()
    is_edited = (state.status[indices] == ObjectStatus.REJECTED) | (indices >= len(state.objects))
    indices = indices[(indices * _GOLDEN_RATIO % 1 * factor < 1) | is_edited]
    dots = state.centroids[:, indices].T.astype(np.int64).ravel().tolist()
    return {"dots": dots, "properties": _list_properties(replay, indices), "subsampling": factor}


def encode_polygons(polygons: Sequence[Any] | Array, downsample: float = 0) -> dict[str, Any]:
    """Return flat lists: the x and y of all vertices, and each ring's vertex count and polygon index."""
    components, polygon_indices = shapely.get_parts(np.array(polygons, object), return_index=True)
    rings, component_indices = shapely.get_rings(components, return_index=True)
    vertices, ring_indices = shapely.get_coordinates(rings, return_index=True)
    # Keep one vertex per `spacing` of arc length, and both ends of any longer edge, which are corners.
    spacing = np.minimum(2 * downsample, shapely.length(rings) / _MIN_VERTEX_COUNT).clip(1e-6)[ring_indices]
    edge_lengths = np.hypot(*np.diff(vertices, axis=0, prepend=vertices[:1]).T) / spacing
    edge_lengths[np.diff(ring_indices, prepend=-1) > 0] = 1
    keep = (np.diff(np.cumsum(edge_lengths.clip(max=1)) // 1, prepend=-1) > 0) | (np.roll(edge_lengths, -1) >= 1)
    return {
        "vertices": (vertices[keep].astype(np.int64) if downsample else vertices[keep]).ravel().tolist(),
        "ring_lengths": np.bincount(ring_indices[keep], minlength=len(rings)).tolist(),
        "polygon_indices": polygon_indices[component_indices].tolist(),
    }


def find_next_by_confidence(state: EditState, order: Array, rank: int, direction: int) -> dict[str, Any] | None:
    """Return the first counted object after (`direction` 1) or before position `rank` of `order`."""
    ranks = np.flatnonzero(state.status[order] == ObjectStatus.COUNTED)
    ranks = ranks[ranks > rank] if direction > 0 else ranks[ranks < rank][::-1]
    if not len(ranks):
        return None
    index = int(order[ranks[0]])
    return {
        "rank": int(ranks[0]),
        "total": len(order),
        "id": index,
        "point": find_innermost_point(state, index),
        "box": state.get_box(index),
        "confidence": float(np.nan_to_num(state.objects["confidence"][index])),
    }


def _list_properties(replay: Replay, indices: Array) -> dict[str, list[int]]:
    state = replay.state
    flags = [state.status[indices] & flag > 0 for flag in (ObjectStatus.EXCLUDED, ObjectStatus.REJECTED)]
    categories = np.select([*flags, indices >= len(state.objects)], [EXCLUDED, REJECTED, MANUAL], COUNTED)
    classes = {"is_positive": replay.compute_classes()[indices]} if state.has_classes else {}
    columns = {"id": indices, "category": categories} | classes
    return {name: column.astype(int).tolist() for name, column in columns.items()}
