"""Set operations on 2-D run-length encoded objects, without rasterizing them."""

import numpy as np

from histomode._core.arrays import Array
from histomode._ndimage.components import connect_runs
from histomode._ndimage.run_length import Runs


def compute_union(runs: Runs) -> Runs:
    """Return all pixels of `runs`, which may overlap and be in any order, as one object."""
    start, stop, _ = _sort_ranges(runs)
    running_stop = np.maximum.accumulate(stop)
    is_first = np.ones(len(start) + 1, bool)
    is_first[1:-1] = start[1:] > running_stop[:-1]
    start, stop = start[is_first[:-1]], running_stop[is_first[1:]]
    row, column = np.divmod(start, runs.shape[-1] + 1)
    return Runs(runs.shape, np.ones_like(row), row, column, column + stop - start)


def count_overlap(runs: Runs, cover: Runs) -> Array:
    """Return, for each object of `runs`, the number of its pixels that are in any object of `cover`."""
    start, stop = (np.append(0, edge) for edge in _to_ranges(compute_union(cover)))
    cumulative_length = np.cumsum(stop - start)

    def count_preceding(position: Array) -> Array:
        index = np.searchsorted(start, position, side="right") - 1
        return cumulative_length[index] - (stop[index] - position).clip(0)

    run_start, run_stop = _to_ranges(runs)
    return np.add.reduceat(count_preceding(run_stop) - count_preceding(run_start), runs.bounds[:-1])


def find_overlapping_pairs(runs: Runs) -> Array:
    """Return (n, 2) indices of overlapping objects, which must be labelled consecutively from 1.

    Where more than two objects contain a pixel, each is paired with at least one other.
    """
    start, stop, index = _sort_ranges(runs)
    running_stop = np.maximum.accumulate(stop)
    furthest = np.maximum.accumulate(np.where(stop == running_stop, np.arange(len(stop)), 0))
    previous = np.flatnonzero(start[1:] < running_stop[:-1])
    pair_codes = np.unique(index[furthest[previous]] * runs.count + index[previous + 1])
    return np.transpose(np.divmod(pair_codes, runs.count))


def group_touching_objects(runs: Runs) -> Array:
    """Return, for each object, the lowest index of the objects that are 8-connected to it transitively.

    The objects must be disjoint and labelled consecutively from 1.
    """
    order = np.argsort(_to_ranges(runs)[0], kind="stable")
    first_runs = np.argsort(order)[runs.bounds[:-1]]
    label, row, start, stop = (column[order] for column in runs.columns)
    groups = connect_runs(row, start, stop, diagonal=True, parent=first_runs[label - 1])[first_runs]
    return np.unique(groups, return_index=True)[1][groups]


def find_holes(runs: Runs) -> Runs:
    """Return the 4-connected background components that the union of `runs` (not empty) encloses."""
    union, width = compute_union(runs), runs.shape[-1]
    # A background frame, one pixel wide, connects the whole exterior to the first gap.
    stride, rows = width + 3, np.arange(union.row[0] - 1, union.row[-1] + 2)
    origin = union.row * stride + 1
    row, start = np.divmod(np.sort(np.append(origin + union.stop, rows * stride)), stride)
    stop = np.sort(np.append(origin + union.start, rows * stride + width + 2)) - row * stride
    label = connect_runs(row, start, stop, diagonal=False).astype(np.int64)
    order = np.argsort(label, kind="stable")[np.count_nonzero(label == 0) :]
    return Runs(runs.shape, label[order], row[order], start[order] - 1, stop[order] - 1)


def _to_ranges(runs: Runs) -> tuple[Array, Array]:
    """Return the runs as flat index ranges, with one pixel of padding that keeps rows from touching."""
    origin = runs.row.astype(np.int64) * (runs.shape[-1] + 1)
    return origin + runs.start, origin + runs.stop


def _sort_ranges(runs: Runs) -> tuple[Array, Array, Array]:
    """Return the flat start, flat stop and object index of the runs, in raster order."""
    start, stop = _to_ranges(runs)
    order = np.argsort(start, kind="stable")
    return start[order], stop[order], runs.label[order] - 1
