"""The output maps, in the shape of the uncropped scan."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from histomode._compiler.jit import kernel
from histomode._core.arrays import Array
from histomode._core.threads import map_threads
from histomode._jobs.brain.model import LEVELS, TissueModel
from histomode._jobs.brain.orientation import Orientation
from histomode._jobs.brain.slabs import list_slabs, map_slabs

# Fractions are integer multiples of this, so they sum to exactly 1 and their files compress well.
_FRACTION_QUANTUM = 1 / 256
_FIELD_QUANTA_PER_UNIT = 1024.0  # Finer than the error of any estimate; rounding improves compression.


class TissueMaps(NamedTuple):
    """Arrays in the shape of the scan, and a function that returns the fractions of the three tissues.

    The fractions take twice the memory of the rest, and volumes do not need them, so they are built on demand.
    """

    labels: Array
    five_classes: Array
    field: Array
    build_fractions: Callable[[], Array]


def build_maps(
    orientation: Orientation, box: tuple[slice, ...], labels: Array, levels: Array, field: Array, coordinates: Array
) -> tuple[TissueMaps, Array, Array]:
    """Return the label, five-class label, tissue fractions and bias field of each voxel of the scan.

    Parameters
    ----------
    orientation : Orientation
        The maps have its original shape and axis order.
    box : tuple of slice
        `BrainRegion.box`.
    labels, levels, field : ndarray
        In the shape of the `BrainRegion`.
    coordinates : ndarray
        The table from `tabulate_mixing_coordinates`.

    Returns
    -------
    maps : TissueMaps
    voxel_counts, partial_voxel_counts : ndarray
        Per tissue, the number of labelled voxels and the sum of the fractions.
    """
    fractions = np.maximum(0, 1 - np.abs(coordinates[..., None] - np.arange(3))).astype(np.float32)
    fractions[0] = 0
    classes = (np.floor(2 * coordinates + 0.5) + 1).astype(np.uint8)
    unpadded, scan_box = (slice(1, -1),) * labels.ndim, orientation.restore_box(box)
    field, labels, levels = map_threads(lambda array: orientation.restore(array[unpadded]), [field, labels, levels])
    maps = TissueMaps(
        np.zeros(orientation.shape, np.uint8),
        np.zeros(orientation.shape, np.uint8),
        map_slabs(np.asarray, np.broadcast_to(np.float32(1), orientation.shape), dtype=np.float32),
        partial(_build_fractions, orientation.shape, scan_box, fractions, labels, levels),
    )

    def fill_slab(slab: slice) -> Array:
        maps.labels[scan_box][slab] = labels[slab]
        np.copyto(maps.field[scan_box][slab], round_field(field[slab]), where=labels[slab] > 0)
        counts, five_classes = np.zeros((4, 256), np.int64), np.zeros(labels[slab].shape, np.uint8)
        _count_and_classify(labels[slab].ravel(), levels[slab].ravel(), classes, counts, five_classes.ravel())
        maps.five_classes[scan_box][slab] = five_classes
        return counts

    counts = np.sum(map_threads(fill_slab, list_slabs(labels.shape)), axis=0)
    return maps, counts.sum(axis=1)[1:], np.einsum("ln,lnt->t", counts, fractions.astype(np.float64))


def _build_fractions(
    shape: tuple[int, ...], box: tuple[slice, ...], table: Array, labels: Array, levels: Array
) -> Array:
    """Return an array of shape ``(3, *shape)`` that has ``table[labels, levels]`` in `box`, and 0 elsewhere."""
    fractions = np.zeros((3, *shape), np.float32)
    tissue_tables = table.reshape(-1, 3).T.copy()

    def fill_slab(slab: slice) -> None:
        indices = labels[slab].astype(np.intp) * 256 + levels[slab]
        for tissue_fractions, tissue_table in zip(fractions, tissue_tables, strict=True):
            tissue_fractions[box][slab] = tissue_table.take(indices, mode="clip")

    map_threads(fill_slab, list_slabs(labels.shape))
    return fractions


def embed_map(array: Array, fill_value: int, orientation: Orientation, box: tuple[slice, ...]) -> Array:
    """Return `array`, which is the `box` of a canonical array, in the shape and axis order of the scan."""
    embedded = np.full(orientation.shape, fill_value, array.dtype)
    embedded[orientation.restore_box(box)] = orientation.restore(array)
    return embedded


def round_field(field: Array) -> Array:
    return np.rint(field * _FIELD_QUANTA_PER_UNIT) / _FIELD_QUANTA_PER_UNIT


def tabulate_mixing_coordinates(model: TissueModel, thresholds: Array) -> Array:
    """Return the mixing coordinate (0 CSF, 1 GM, 2 WM), indexed by label and level.

    The model's expected coordinate is rescaled to give equal fractions at each threshold, then clipped so
    that the labelled tissue has the largest fraction.
    """
    expected = model.compute_expected_coordinates()
    csf_coordinate, wm_coordinate = np.interp(thresholds, LEVELS, expected).clip([0.05, 1.05], [0.95, 1.95])
    coordinates = np.interp(expected, [0, csf_coordinate, 1, wm_coordinate, 2], [0, 0.5, 1, 1.5, 2])
    pure_coordinates = np.array([[0], [0], [1], [2]])
    max_distance = 0.5 - _FRACTION_QUANTUM
    return np.clip(
        np.round(coordinates / _FRACTION_QUANTUM) * _FRACTION_QUANTUM,
        pure_coordinates - max_distance,
        pure_coordinates + max_distance,
    )


@kernel
def _count_and_classify(labels: Array, levels: Array, classes: Array, counts: Array, out: Array) -> None:
    """Count the labelled voxels by label and level, and write their five-class labels to `out`."""
    for index in range(len(labels)):
        label = labels[index]
        if label:
            counts[label, levels[index]] += 1
            out[index] = classes[label, levels[index]]
