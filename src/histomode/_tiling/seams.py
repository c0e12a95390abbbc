"""Merging of per-tile detections across seams, for objects that never touch each other.

A tile reports each object that intersects its core: complete if it lies in the valid region of the window,
and otherwise as a fragment. Fragments that no tile reported complete are detected again in a window that fits
them. Only objects that exceed the largest window are assembled from their fragments.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
lazy import shapely

from histomode._core.arrays import Array
from histomode._core.boxes import Box
from histomode._measure.object_set import ObjectSet, gather_objects, join_objects
from histomode._ndimage.run_length import Runs
from histomode._ndimage.run_sets import count_overlap, find_overlapping_pairs, group_touching_objects
from histomode._tiling.holes import Holes, TileContext, classify_holes
from histomode._tiling.plan import Tile, Tiling
from histomode._tiling.tasks import TaskRunner
from histomode._tiling.windows import WindowDetector, compute_box_areas, enclose_boxes, group_into_windows


@dataclass(frozen=True, eq=False)
class TileDetections:
    """The objects of one tile. The runs of `fragments` are clipped to `core`; their table is not."""

    core: Box
    complete: ObjectSet
    fragments: ObjectSet
    context: TileContext


def partition_objects(objects: ObjectSet, tile: Tile, tiling: Tiling) -> TileDetections:
    """Split the `objects` that intersect the core of `tile` into complete objects and fragments."""
    runs, core = objects.runs, tile.core
    start, stop = np.maximum(runs.start, core.left), np.minimum(runs.stop, core.right)
    in_core = (runs.row >= core.top) & (runs.row < core.bottom) & (stop > start)
    intersects_core = np.logical_or.reduceat(in_core, runs.bounds[:-1])
    valid_region = tiling.get_valid_region(tile.window)
    is_complete = objects.is_inside(valid_region)
    is_fragment = intersects_core & ~is_complete
    in_core &= is_fragment[runs.label - 1]
    label = np.cumsum(is_fragment)[runs.label[in_core] - 1]
    fragments = Runs(runs.shape, label, runs.row[in_core], start[in_core], stop[in_core])
    in_halo = is_fragment[runs.label - 1] & ~(in_core & (start == runs.start) & (stop == runs.stop))
    return TileDetections(
        core,
        objects.take(intersects_core & is_complete).pack(),
        ObjectSet(fragments, objects.table[is_fragment]),
        TileContext(valid_region, Runs(runs.shape, *(column[in_halo] for column in runs.columns))),
    )


def stitch_tiles(
    detections: list[TileDetections],
    tiling: Tiling,
    detect: WindowDetector,
    assemble: Callable[[ObjectSet, Holes], ObjectSet],
    max_window_pixels: int,
    runner: TaskRunner,
) -> ObjectSet:
    """Merge the detections of all tiles into the objects of the whole image.

    Parameters
    ----------
    detections : list of TileDetections
        The output of `partition_objects` for each tile. The list is emptied, to release its memory.
    tiling : Tiling
        The tiling that produced them.
    detect : callable
        Returns the objects of a window, in image coordinates.
    assemble : callable
        Builds one object from the fragments and holes of an object that fits in no window.
    max_window_pixels : int
        The maximum area of a window.
    runner : TaskRunner
        Runs the calls to `detect`.
    """
    object_sets = [tile.complete for tile in detections]
    crosses_seam = [~tile.complete.is_inside(tile.core) for tile in detections]
    known = join_objects(list(map(ObjectSet.take, object_sets, crosses_seam, strict=True)))
    fragments = join_objects([tile.fragments for tile in detections])
    groups = _group_fragments(fragments, count_overlap(fragments.runs, known.runs) < fragments.runs.areas())
    contexts = [tile.context for tile in detections]
    detections.clear()

    batches = group_into_windows([enclose_boxes(group.boxes) for group in groups], tiling, max_window_pixels)
    oversized = []
    for completed, unresolved in runner.with_progress_range(0, 0.7).map(
        partial(_complete_fragments, detect, tiling, max_window_pixels),
        [join_objects([groups[index] for index in batch]) for batch in batches],
    ):
        object_sets += completed
        oversized += _group_fragments(unresolved, np.ones(len(unresolved), bool))
    for index, group in enumerate(oversized):
        progress_range = index / len(oversized), (index + 1) / len(oversized)
        hole_runner = runner.with_progress_range(0.7, 1).with_progress_range(*progress_range)
        holes = classify_holes(group.runs, contexts, tiling, detect, max_window_pixels, hole_runner)
        object_sets.append(assemble(group, holes))
    crosses_seam += [np.ones(len(objects), bool) for objects in object_sets[len(crosses_seam) :]]
    return gather_objects(object_sets, _select_unique_objects(object_sets, np.concatenate(crosses_seam)))


def _group_fragments(fragments: ObjectSet, is_pending: Array) -> list[ObjectSet]:
    """Return the groups of touching fragments that contain at least one pending fragment."""
    groups = group_touching_objects(fragments.runs)
    return [fragments.take(groups == group) for group in np.unique(groups[is_pending])]


def _complete_fragments(
    detect: WindowDetector, tiling: Tiling, max_window_pixels: int, fragments: ObjectSet
) -> tuple[list[ObjectSet], ObjectSet]:
    """Return the complete objects that contain `fragments`, and the fragments that fit in no window."""
    completed, box = [], enclose_boxes(fragments.boxes)
    while compute_box_areas(np.array(window := tiling.add_halo(box))) <= max_window_pixels:
        objects = detect(window)
        objects = objects.take(count_overlap(objects.runs, fragments.runs) > 0)
        is_complete = objects.is_inside(tiling.get_valid_region(window))
        completed.append(objects.take(is_complete))
        clipped = objects.take(~is_complete)
        fragments = fragments.take(count_overlap(fragments.runs, clipped.runs) > 0)
        if not len(fragments):
            break
        # The window never shrinks and grows geometrically, so the loop ends after few iterations.
        box = enclose_boxes(clipped.boxes)
        box = enclose_boxes(np.transpose([box.grow(max(box.shape) // 4), window]))
    return completed, fragments


def _select_unique_objects(object_sets: Sequence[ObjectSet], crosses_seam: Array) -> Array:
    """Return the mask of objects to keep. Of two that overlap, the smaller is a duplicate or is enclosed."""
    top, left, bottom, right = np.concatenate([objects.boxes for objects in object_sets], axis=1)
    boxes = shapely.box(left, top, right, bottom)
    is_candidate = np.zeros(len(boxes), bool)
    is_candidate[shapely.STRtree(boxes).query(boxes[crosses_seam])[1]] = True
    masks = np.split(is_candidate, np.cumsum([len(objects) for objects in object_sets[:-1]], dtype=int))
    candidates = join_objects(list(map(ObjectSet.take, object_sets, masks, strict=True)))
    order = np.argsort(-candidates.sizes, kind="stable")
    candidates, indices = candidates.take(order), np.flatnonzero(is_candidate)[order]
    keep_mask = np.ones(len(boxes), bool)
    while len(pairs := np.sort(find_overlapping_pairs(candidates.runs), axis=1)):
        is_kept = np.ones(len(candidates), bool)
        for larger, smaller in sorted(pairs.tolist()):
            is_kept[smaller] &= not is_kept[larger]
        keep_mask[indices[~is_kept]] = False
        candidates, indices = candidates.take(is_kept), indices[is_kept]
    return keep_mask
