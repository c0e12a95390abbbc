"""Exact outlines: valid polygons that follow the pixel edges."""

from typing import NamedTuple

import numpy as np
lazy import shapely

from histomode._compiler.jit import kernel
from histomode._core.arrays import Array
from histomode._ndimage.components import connect_runs
from histomode._ndimage.run_length import Runs


class Polygons(NamedTuple):
    """The outlines of objects, in Shapely's ragged layout for multipolygons.

    `vertices` has the (x, y) of closed rings. The offsets delimit the vertices of each ring, the rings of each
    polygon, and the polygons of each object.
    """

    vertices: Array
    offsets: tuple[Array, Array, Array]


def trace_outlines(runs: Runs) -> Array:
    """Return one Shapely geometry per 2-D object, in label order, as (x, y) from the top left corner.

    An object with several 4-connected components is a MultiPolygon.
    """
    if not len(runs.label):
        return np.empty(0, object)
    vertices, offsets = trace_polygons(runs)
    polygons = shapely.from_ragged_array(shapely.GeometryType.POLYGON, vertices.astype(float), offsets[:2])
    polygon_counts = np.diff(offsets[2])
    outlines, object_index = polygons[offsets[2][:-1]], np.arange(len(polygon_counts)).repeat(polygon_counts)
    if (is_multipart := polygon_counts[object_index] > 1).any():
        shapely.multipolygons(polygons[is_multipart], indices=object_index[is_multipart], out=outlines)
    return outlines


def trace_polygons(runs: Runs) -> Polygons:
    """Return one polygon per 4-connected component of one or more 2-D objects, in label order."""
    # Stack the objects vertically, with an empty row between them, so that they cannot connect.
    row_strides = np.diff(runs.row, prepend=0).clip(0, 2)
    row_strides[runs.bounds[:-1]] = 2
    component = connect_runs(np.cumsum(row_strides), runs.start, runs.stop, diagonal=False)
    order = np.argsort(component, kind="stable")
    component, row = component[order], runs.row[order]
    xs = np.stack([runs.start[order], runs.stop[order]], axis=1).ravel()  # Two vertical edges per run.

    vertices = np.empty((3 * len(xs), 2), np.int64)
    ring_starts, ring_runs = np.empty((2, len(xs)), np.int64)
    ring_count = _trace_rings(_link_edges(component, row, xs), row, xs, vertices, ring_starts, ring_runs)
    # The first ring of a component starts at its top left pixel, so it is the shell; the rest are holes.
    ring_components = component[ring_runs[:ring_count]]
    shells = np.flatnonzero(np.diff(ring_components, prepend=-1))
    first_polygons = np.flatnonzero(np.diff(runs.label[order[ring_runs[shells]]], prepend=-1))
    offsets = ring_starts[: ring_count + 1], np.append(shells, ring_count), np.append(first_polygons, len(shells))
    return Polygons(vertices[: ring_starts[ring_count]], offsets)


def _link_edges(component: Array, row: Array, xs: Array) -> Array:
    """Return, for each vertical edge of a run, the index of the next edge clockwise."""
    # The rows of a component are consecutive. Number the horizontal grid lines, component by component.
    is_first_run = np.diff(component, prepend=-1) != 0
    line = np.cumsum(np.where(is_first_run, 2, np.diff(row, prepend=0)))
    # On a grid line, arriving and leaving edges pair up in x order. Left edges sort first in a tie, which
    # keeps every ring simple where a component touches itself at a corner.
    width = 2 * (xs.max() + 1)
    top_keys = np.repeat(line * width, 2) + 2 * xs
    top_keys[1::2] += 1
    arriving_keys, leaving_keys = top_keys.copy(), top_keys
    arriving_keys[1::2] += width  # A right edge arrives at the bottom line of its run,
    leaving_keys[::2] += width  # and a left edge leaves from it.
    arriving, leaving = np.argsort(arriving_keys, kind="stable"), np.argsort(leaving_keys, kind="stable")
    next_edge = np.empty(len(xs), np.int64)
    next_edge[arriving] = leaving
    return next_edge


@kernel
def _trace_rings(next_edge: Array, row: Array, xs: Array, vertices: Array, ring_starts: Array, ring_runs: Array) -> int:
    ring_count = count = 0
    for first in range(len(next_edge)):
        if next_edge[first] < 0:
            continue
        ring_starts[ring_count], ring_runs[ring_count] = count, first >> 1
        edge = first
        while next_edge[edge] >= 0:
            successor = next_edge[edge]
            next_edge[edge] = -1
            if xs[successor] != xs[edge]:
                vertices[count, 0], vertices[count + 1, 0] = xs[edge], xs[successor]
                vertices[count, 1] = vertices[count + 1, 1] = row[edge >> 1] + (edge & 1)
                count += 2
            edge = successor
        for axis in range(2):
            vertices[count, axis] = vertices[ring_starts[ring_count], axis]
        count += 1
        ring_count += 1
    ring_starts[ring_count] = count
    return ring_count
