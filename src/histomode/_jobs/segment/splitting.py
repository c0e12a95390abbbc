"""Separation of touching objects by a watershed of their distance transform."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from histomode._compiler.jit import kernel
from histomode._core.arrays import Array
from histomode._core.threads import map_threads
from histomode._ndimage.components import find_components
from histomode._ndimage.filters import blur_gaussian, compute_distance_transform
from histomode._ndimage.run_length import Runs, concatenate_runs
from histomode._ndimage.union_find import find_root
from histomode._ndimage.watershed import label_basins

# Two maxima are separate objects if the neck between them is narrower than the smaller by this fraction.
# Equal discs reach it when their centres are about one radius apart.
_MIN_NECK_DEPTH = 0.12
_MIN_NECK_DEPTH_PX = 0.3  # Pixelation alone makes shallower necks.
_SMOOTHING_PX = 0.8  # Removes the staircase of a pixelated outline.
_MAX_NOISE_HOLE_PIXELS = 4  # Noise leaves such holes, and each would start a watershed line.
_MAX_DISTANCE_PX = 256  # Bounds the time of the distance transform.
_GROUP_PX = 1024  # Objects are processed in groups whose boxes start in one square of this side.
MAX_SPLIT_BOX_PIXELS = 1 << 26  # An object with a larger bounding box is left as it is, to bound memory.


def get_box_sizes(runs: Runs) -> Array:
    """Return the pixel count of each object's bounding box."""
    return np.abs(np.subtract(*np.split(runs.boxes, 2))).prod(axis=0)


def split_touching(runs: Runs, spacing: Sequence[float] | None) -> Runs:
    """Split objects at their necks, and relabel them from 1 in raster order of their first pixels."""
    relative_spacing = np.divide(spacing, min(spacing)) if spacing else np.ones(len(runs.shape))
    is_huge = get_box_sizes(runs) > MAX_SPLIT_BOX_PIXELS
    squares = runs.boxes[: len(runs.shape)] // _GROUP_PX
    groups = np.where(is_huge, -1, np.ravel_multi_index(tuple(squares), runs.shape))

    def split_group(group: int) -> Runs:
        members = runs.take(groups == group)
        return members if group < 0 else _split_in_window(members, relative_spacing)

    pieces = map_threads(split_group, np.unique(groups).tolist())
    offsets = np.cumsum([0, *(piece.count for piece in pieces)])
    joined = concatenate_runs([replace(p, label=p.label + n) for p, n in zip(pieces, offsets, strict=False)])
    first_runs = joined.bounds[:-1]
    return joined.take(np.lexsort([joined.start[first_runs], joined.row[first_runs]]))


def _split_in_window(runs: Runs, spacing: Array) -> Runs:
    starts, stops = np.split(runs.boxes, 2)
    origin, end = (starts.min(axis=1) - 1).clip(0), np.minimum(stops.max(axis=1) + 1, runs.shape)
    mask = _translate(runs, -origin, tuple((end - origin).tolist())).to_mask()
    background = find_components(~mask, diagonal=False)
    filled = background.take(background.areas() <= _MAX_NOISE_HOLE_PIXELS).rasterize(mask.copy(), True)
    limit = min(((stops - starts).T * spacing).min(axis=1).max() + 1, _MAX_DISTANCE_PX)
    distance = blur_gaussian(compute_distance_transform(filled, limit, spacing), _SMOOTHING_PX / spacing)
    basins, maxima = label_basins(distance, mask)
    pairs, saddles = _list_saddles(basins, distance)
    roots, order = np.arange(len(maxima) + 1), np.argsort(-saddles, kind="stable")
    _merge_basins(
        np.ascontiguousarray(pairs[order]), saddles[order], np.append(np.float32(0), distance.flat[maxima]), roots
    )
    labels = np.unique(roots, return_inverse=True)[1].astype(np.int32)[basins]
    return _translate(Runs.from_labels(labels), origin, runs.shape)


def _translate(runs: Runs, offset: Array, shape: tuple[int, ...]) -> Runs:
    position = np.add(np.unravel_index(runs.row, runs.shape[:-1]), offset[:-1, None])
    row = np.ravel_multi_index(tuple(position), shape[:-1])
    return Runs(shape, runs.label, row, runs.start + offset[-1], runs.stop + offset[-1])


def _list_saddles(basins: Array, height: Array) -> tuple[Array, Array]:
    """Return the labels, and the lower height, of each pair of adjacent pixels in different basins."""
    pairs, saddles = [], []
    for shift in list(itertools.product((-1, 0, 1), repeat=basins.ndim))[: 3**basins.ndim // 2]:
        here, there = (tuple(slice(max(sign * s, 0), min(sign * s, 0) or None) for s in shift) for sign in (1, -1))
        index = np.nonzero((basins[here] != basins[there]) & (np.minimum(basins[here], basins[there]) > 0))
        pairs.append(np.column_stack([basins[here][index], basins[there][index]]))
        saddles.append(np.minimum(height[here][index], height[there][index]))
    return np.vstack(pairs), np.concatenate(saddles)


@kernel
def _merge_basins(pairs: Array, saddles: Array, peaks: Array, roots: Array) -> None:
    """Merge basins at descending `saddles` unless the lower peak is prominent. Fill `roots` for each."""
    for edge in range(len(pairs)):
        low, high = find_root(roots, pairs[edge, 0]), find_root(roots, pairs[edge, 1])
        low, high = (low, high) if peaks[low] <= peaks[high] else (high, low)
        if peaks[low] - saddles[edge] < max(_MIN_NECK_DEPTH * peaks[low], _MIN_NECK_DEPTH_PX):
            roots[low] = high
    for basin in range(len(roots)):
        roots[basin] = find_root(roots, basin)
