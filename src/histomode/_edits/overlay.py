"""The corrected overlay: the automatic overlay with the edits drawn on it."""

from collections.abc import Callable

import numpy as np
import PIL.Image
import PIL.ImageDraw
import shapely

from histomode._core.arrays import Array
from histomode._edits.state import EditState, ObjectStatus
from histomode._measure.outlines import trace_outlines
from histomode._plotting.overlays import EXCLUDED_COLOUR, MANUAL_COLOUR, REJECTED_COLOUR

_LINE_WIDTH_PX = 3  # Covers the automatic outline.

type EditOutlines = dict[tuple[int, int, int], Array]


def trace_edit_outlines(state: EditState, is_transposed: bool) -> EditOutlines:
    """Return the polygons to draw in each colour, in the plane of the overlay, whose rows are X if `is_transposed`."""
    leading_axes = zip(state.axes[:-2], state.shape, strict=False)
    plane = [0 if axis == "T" else length // 2 for axis, length in leading_axes]
    manual = len(state.objects) + np.flatnonzero(state.status[len(state.objects) :] == ObjectStatus.COUNTED)
    removed = np.flatnonzero((state.status > 0) & (state.status < ObjectStatus.REPLACED))
    outlines = {
        REJECTED_COLOUR: trace_outlines(state.get_plane_runs(removed, plane)),
        MANUAL_COLOUR: trace_outlines(state.get_plane_runs(manual, plane)),
        EXCLUDED_COLOUR: np.array(state.excluded_regions, object),
    }
    stride = -1 if is_transposed else 1
    return {colour: shapely.transform(group, lambda xy: xy[:, ::stride]) for colour, group in outlines.items()}


def draw_edit_overlay(draw_overlay: Callable[[], Array], outlines: EditOutlines, shape: tuple[int, ...]) -> Array:
    """Draw `outlines` on the overlay, unless it is a slide's overview and so does not have `shape`."""
    overlay = draw_overlay()
    if overlay.shape[:2] != shape:
        return overlay
    image = PIL.Image.fromarray(overlay)
    draw = PIL.ImageDraw.Draw(image)
    for colour, polygons in outlines.items():
        for ring in shapely.get_rings(shapely.get_parts(polygons)):
            draw.line(shapely.get_coordinates(ring).ravel().tolist(), colour, _LINE_WIDTH_PX)
    return np.array(image)
