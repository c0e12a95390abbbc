"""Windows in which objects that cross seams are detected again."""

from collections.abc import Callable, Sequence

import numpy as np

from histomode._core.arrays import Array
from histomode._core.boxes import Box
from histomode._measure.object_set import ObjectSet
from histomode._tiling.plan import Tiling

type WindowDetector = Callable[[Box], ObjectSet]
"""Detects the objects of a window and returns them in image coordinates."""


def compute_box_areas(boxes: Array) -> Array:
    """Return the areas of `boxes`, whose last axis is (top, left, bottom, right)."""
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def enclose_boxes(boxes: Array) -> Box:
    """Return the bounding box of `boxes`, whose four rows are top, left, bottom and right."""
    return Box(*boxes[:2].min(axis=1).tolist(), *boxes[2:].max(axis=1).tolist())


def group_into_windows(boxes: Sequence[Box], tiling: Tiling, max_window_pixels: int) -> list[list[int]]:
    """Group the indices of `boxes`, largest first, where a common window has fewer pixels than two."""
    box_windows = np.array([tiling.add_halo(box) for box in boxes], np.int64).reshape(-1, 4)
    windows, batches = np.empty_like(box_windows), list[list[int]]()
    for index in np.argsort(-compute_box_areas(box_windows), kind="stable").tolist():
        window, others = box_windows[index], windows[: len(batches)]
        merged = np.hstack([np.minimum(others[:, :2], window[:2]), np.maximum(others[:, 2:], window[2:])])
        # Using half of the limit lets a common window grow later.
        savings = np.where(
            compute_box_areas(merged) <= max_window_pixels // 2,
            compute_box_areas(others) + compute_box_areas(window) - compute_box_areas(merged),
            0,
        )
        if savings.max(initial=0) > 0:
            best = int(savings.argmax())
            windows[best] = merged[best]
            batches[best].append(index)
        else:
            windows[len(batches)] = window
            batches.append([index])
    return batches
