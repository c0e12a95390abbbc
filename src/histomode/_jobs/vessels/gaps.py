"""Joining of collinear fragments of collapsed or tangentially sectioned vessels, which enclose no lumen."""

import numpy as np

from histomode._core.arrays import Array, expand_ranges
from histomode._jobs.vessels.class_map import BACKGROUND, WALL
from histomode._ndimage.moments import fit_ellipses
from histomode._ndimage.run_length import Runs

MAX_GAP_UM = 28.0  # The maximum gap that is bridged, between collinear fragments or around a lumen.

_TOLERANCE_UM = 4.0  # The length of a gap that may lack any trace of stain, and the offset of an end.
_MIN_ELONGATION = 3.0  # A rounder component has no reliable axis, and is a vessel in cross-section.
_MAX_ANGLE = np.radians(25)  # Between the axis of each fragment and the gap.


def join_fragments(class_map: Array, fragments: Runs, traces: Array, pixel_um: float) -> None:
    """Draw a wall in `class_map` between collinear fragment ends that the mask `traces` connects."""
    major, minor, directions = fit_ellipses(fragments)
    is_elongated = major >= _MIN_ELONGATION * minor
    ends, end_directions, lengths = _find_ends(fragments.take(is_elongated), directions[is_elongated])
    max_distance = MAX_GAP_UM / pixel_um
    pairs = _find_near_pairs(ends, max_distance)
    offsets = ends[pairs[1]] - ends[pairs[0]]
    gaps, (direction, other_direction) = np.hypot(*offsets.T), end_directions[pairs]
    axial = np.minimum((direction * offsets).sum(axis=1), -(other_direction * offsets).sum(axis=1))
    lateral = np.sqrt(np.maximum(gaps**2 - axial**2, 0))
    is_collinear = lateral <= np.tan(_MAX_ANGLE) * axial + _TOLERANCE_UM / pixel_um
    is_collinear &= (direction * other_direction).sum(axis=1) < -np.cos(2 * _MAX_ANGLE)
    is_candidate = is_collinear & (gaps <= np.minimum(max_distance, lengths[pairs].sum(axis=0)))

    fractions = np.linspace(0, 1, int(max_distance) + 2)[:, None, None]
    y, x = (ends[pairs[0, is_candidate]] + np.rint(fractions * offsets[is_candidate]).astype(np.intp)).T
    is_joined = gaps[is_candidate] * (~traces[y, x]).mean(axis=1) <= _TOLERANCE_UM / pixel_um
    # A gap that passes through a third vessel has more than one stretch of background.
    is_joined &= np.count_nonzero(np.diff(class_map[y, x] == BACKGROUND), axis=1) <= 2
    y, x = y[is_joined], x[is_joined]
    class_map[y, x] = np.where(class_map[y, x] == BACKGROUND, WALL, class_map[y, x])


def _find_ends(fragments: Runs, axes: Array) -> tuple[Array, Array, Array]:
    """Return the position, outward direction and fragment length of both ends of each fragment."""
    fragment_index = np.tile(fragments.label - 1, 2)
    pixels = np.stack([np.tile(fragments.row, 2), np.append(fragments.start, fragments.stop - 1)], axis=1)
    origins = pixels[fragments.bounds[:-1]]  # Makes the rounding translation invariant.
    projection = ((pixels - origins[fragment_index]) * axes[fragment_index]).sum(axis=1)
    order = np.lexsort([projection, fragment_index])
    bounds = 2 * fragments.bounds
    back, front = order[bounds[:-1]], order[bounds[1:] - 1]
    return (
        pixels[np.append(back, front)],
        np.concatenate([-axes, axes]),
        np.tile(projection[front] - projection[back], 2),
    )


def _find_near_pairs(points: Array, max_distance: float) -> Array:
    """Return the (2, n) indices of all pairs of `points` within `max_distance` along both axes."""
    order = np.argsort(points[:, 0], kind="stable")
    rows = points[order, 0]
    indices, stops = np.arange(len(rows)), np.searchsorted(rows, rows + max_distance, side="right")
    first, second = indices.repeat(stops - indices - 1), expand_ranges(indices + 1, stops)
    pairs = order[np.stack([first, second])]
    return pairs[:, np.abs(points[pairs[0], 1] - points[pairs[1], 1]) <= max_distance]
