"""The overlay of a nucleus count, in the colours of the classes."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from histomode._core.arrays import Array
from histomode._core.tables import get_columns
from histomode._plotting.overlays import OUTLINE_COLOUR, POSITIVE_COLOUR, get_middle_plane, outline_objects


def draw_nuclei(render: Callable[[], Array], labels: Any, axes: str, objects: Array) -> Array:
    """Mark the nuclei of the middle plane on the output of `render`, which may be an earlier overlay.

    On the overview of a tiled image an outline would cover its nucleus, so each gets a dot.
    """
    rendering, columns = render(), get_columns(objects)
    is_positive = columns.get("is_positive", np.zeros(len(objects), bool))
    colours = np.array([OUTLINE_COLOUR, POSITIVE_COLOUR], np.uint8)[np.append(0, is_positive)]
    if isinstance(labels, np.ndarray):
        return outline_objects(rendering, get_middle_plane(labels, axes), colours)
    is_visible = columns.get("frame", np.zeros(len(objects))) == 0
    if "Z" in axes:
        middle_z = labels.shape[axes.index("Z")] // 2
        is_visible &= (columns["z_start_px"] <= middle_z) & (middle_z < columns["z_stop_px"])
    block_px = 1 << round(math.log2(max(labels.shape[-2:]) / max(rendering.shape[:2])))
    y, x = (columns[name][is_visible].astype(np.intp) // block_px for name in ("y_px", "x_px"))
    rendering[y, x] = colours[1:][is_visible]
    return rendering
