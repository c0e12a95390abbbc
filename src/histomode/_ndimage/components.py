"""Run-based connected-component labelling in 2-D and 3-D."""

import math

import numpy as np

from histomode._compiler.jit import kernel, to_int64
from histomode._compiler.simd import count_set_bits, find_lowest_set_bit, pack_flag_bits
from histomode._core.arrays import Array, as_read_only
from histomode._ndimage.run_length import Runs
from histomode._ndimage.union_find import relabel_sets, union_sets


def find_components(mask: Array, *, diagonal: bool) -> Runs:
    """Find the connected components of a mask.

    Parameters
    ----------
    mask : ndarray
        A 2-D or 3-D image whose nonzero pixels are foreground.
    diagonal : bool
        True for 8- or 26-connectivity, False for 4- or 6-connectivity.

    Returns
    -------
    Runs
        The components, labelled from 1 in raster order of their first pixels.
    """
    *outer_shape, width = mask.shape
    flags = as_read_only(np.ascontiguousarray(mask, bool).view(np.uint8).ravel())
    row_bounds = np.zeros(math.prod(outer_shape) + 1, np.int32)
    _find_edges(flags, width, row_bounds, np.empty(0, np.int32))
    edges = np.empty(2 * int(row_bounds[-1]), np.int32)
    _find_edges(flags, width, row_bounds, edges)
    component = np.arange(len(edges) // 2, dtype=np.int32)
    count = _connect_runs(edges, row_bounds, outer_shape[-1], int(diagonal), component)
    columns = np.empty((4, len(component)), np.int64)
    _sort_by_component(edges, row_bounds, component, np.zeros(count + 1, np.int32), columns)
    return Runs(mask.shape, *columns)


def label_components(mask: Array, *, diagonal: bool) -> tuple[Array, int]:
    """Return the label image and the count of the connected components, like `scipy.ndimage.label`."""
    components = find_components(mask, diagonal=diagonal)
    return components.to_labels(), components.count


def fill_holes(mask: Array) -> Array:
    """Return `mask` with the 4- or 6-connected background components that touch no border filled."""
    filled = np.array(mask, bool, order="C")
    background = find_components(~filled, diagonal=False)
    return background.take(~background.touches_border).rasterize(filled, True)


def connect_runs(
    row: Array, start: Array, stop: Array, *, diagonal: bool, parent: Array | None = None, height: int = 0
) -> Array:
    """Return the connected component of each run, indexed from 0 in order of first appearance.

    Parameters
    ----------
    row, start, stop : ndarray
        Disjoint runs in raster order.
    diagonal : bool
        True for 8-connectivity, False for 4-connectivity.
    parent : ndarray, optional
        For each run, the index of itself or of an earlier run that is known to be in the same component.
    height : int, optional
        For 3-D runs, the number of rows in a plane.
    """
    component = np.array(np.arange(len(row)) if parent is None else parent, np.int32)
    if len(row):
        row_bounds = np.cumsum(np.bincount(row + 1 - (0 if height else row[0])), dtype=np.int32)
        edges = np.stack([start, stop], axis=1, dtype=np.int32).ravel()
        _connect_runs(edges, row_bounds, height or len(row_bounds), int(diagonal), component)
    return component


@kernel
def _find_edges(flags: Array, width: int, row_bounds: Array, edges: Array) -> None:
    """Fill `row_bounds`, 64 pixels at a time. Unless `edges` is empty, store each run's start and stop."""
    edge_count = 0
    for row in range(len(row_bounds) - 1):
        carry = 0
        for x in range(0, width + 1, 64):
            bits = pack_flag_bits(flags, row * width + x, (row + 1) * width, True)
            changes, carry = bits ^ (bits << 1 | carry), bits >> 63 & 1
            if not len(edges):
                edge_count += count_set_bits(changes)
                continue
            while changes:
                edges[np.uint64(edge_count)] = x + find_lowest_set_bit(changes)
                changes &= changes - 1
                edge_count += 1
        row_bounds[row + 1] = edge_count // 2


@kernel
def _connect_runs(edges: Array, row_bounds: Array, height: int, diagonal: int, parent: Array) -> int:
    """Overwrite the union-find array `parent` with the component of each run, and return the count."""
    for row in range(len(row_bounds) - 1):
        y, end = row % height, row_bounds[row + 1]
        for run in range(row_bounds[row] + 1, end):
            if edges[np.uint64(2 * run - 1)] == edges[np.uint64(2 * run)]:
                union_sets(parent, to_int64(run - 1), to_int64(run))
        # The preceding neighbour rows: the row above, then three rows of the previous plane.
        for neighbour in range(4 if row >= height else 1):
            dy = -1 if neighbour == 0 else neighbour - 2
            if y + dy < 0 or y + dy >= height or (neighbour > 0 and dy != 0 and not diagonal):
                continue
            other_row = row + dy - (height if neighbour > 0 else 0)
            run, other = row_bounds[row], row_bounds[other_row]
            while run < end and other < row_bounds[other_row + 1]:
                start, stop = edges[np.uint64(2 * run)], edges[np.uint64(2 * run + 1)]
                other_start, other_stop = edges[np.uint64(2 * other)], edges[np.uint64(2 * other + 1)]
                if start < other_stop + diagonal and other_start < stop + diagonal:
                    union_sets(parent, to_int64(run), to_int64(other))
                if stop < other_stop:
                    run += 1
                else:
                    other += 1
    return relabel_sets(parent)


@kernel
def _sort_by_component(edges: Array, row_bounds: Array, component: Array, offsets: Array, columns: Array) -> None:
    """Write the `Runs` columns by a counting sort. `offsets` is a zero-filled buffer."""
    for run in range(len(component)):
        offsets[np.uint64(component[run] + 1)] += 1
    for label in range(1, len(offsets)):
        offsets[label] += offsets[label - 1]
    for row in range(len(row_bounds) - 1):
        for run in range(row_bounds[row], row_bounds[row + 1]):
            index = np.uint64(component[np.uint64(run)])
            target = np.uint64(offsets[index])
            offsets[index] += 1
            columns[0, target], columns[1, target] = np.int64(index) + 1, row
            columns[2, target], columns[3, target] = edges[np.uint64(2 * run)], edges[np.uint64(2 * run + 1)]
