"""The holes of objects that exceed the largest window. A tile can fill only holes inside its window."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from histomode._core.arrays import Array
from histomode._core.boxes import Box
from histomode._ndimage.run_length import Runs
from histomode._ndimage.run_sets import count_overlap, find_holes
from histomode._tiling.plan import Tiling
from histomode._tiling.tasks import TaskRunner
from histomode._tiling.windows import WindowDetector, compute_box_areas, enclose_boxes, group_into_windows


@dataclass(frozen=True, eq=False)
class TileContext:
    """The valid region of a tile's window, and the runs of its fragments that extend into the halo."""

    valid_region: Box
    halo_runs: Runs


@dataclass(frozen=True, eq=False)
class Holes:
    """The holes of an object. A hole is filled by the detector, left unfilled, or too large to resolve."""

    runs: Runs
    is_filled: Array
    is_unresolved: Array


def classify_holes(
    fragments: Runs,
    contexts: Sequence[TileContext],
    tiling: Tiling,
    detect: WindowDetector,
    max_window_pixels: int,
    runner: TaskRunner,
) -> Holes:
    """Classify each hole enclosed by `fragments` as filled, unfilled or unresolved.

    A hole inside a tile's valid region reuses that tile's result. Any other hole is detected again in its own
    window, or is unresolved if that window would exceed `max_window_pixels`.
    """
    holes = find_holes(fragments)
    areas, boxes = holes.areas(), holes.boxes.T
    is_filled, is_unresolved = np.zeros(holes.count, bool), np.ones(holes.count, bool)
    for context in contexts:
        is_inside = context.valid_region.contains(holes.boxes)
        if is_inside.any():
            is_unresolved &= ~is_inside
            is_filled[is_inside] |= count_overlap(holes.take(is_inside), context.halo_runs) == areas[is_inside]

    windows = np.array([tiling.add_halo(Box(*box)) for box in boxes[is_unresolved].tolist()]).reshape(-1, 4)
    pending = np.flatnonzero(is_unresolved)[compute_box_areas(windows) <= max_window_pixels]
    is_unresolved[pending] = False
    pending_boxes = [Box(*box) for box in boxes[pending].tolist()]
    batches = [pending[batch] for batch in group_into_windows(pending_boxes, tiling, max_window_pixels)]
    counts = runner.map(partial(_count_filled, detect, tiling), [holes.take(batch) for batch in batches])
    for batch, filled_counts in zip(batches, counts, strict=True):
        is_filled[batch] = filled_counts == areas[batch]
    return Holes(holes, is_filled, is_unresolved)


def _count_filled(detect: WindowDetector, tiling: Tiling, holes: Runs) -> Array:
    """Count the pixels of each hole that belong to an object, in one window that contains all `holes`."""
    return count_overlap(holes, detect(tiling.add_halo(enclose_boxes(holes.boxes))).runs)
