"""The objects of one image after a sequence of edits."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from enum import IntFlag
from typing import NamedTuple

import numpy as np
import shapely

from histomode._core.arrays import Array, expand_ranges
from histomode._core.boxes import Box
from histomode._edits.axes import select_plane
from histomode._edits.patches import Patch
from histomode._ndimage.run_length import Runs, concatenate_runs

type Indices = Sequence[int] | Array


class ObjectStatus(IntFlag):
    """The reasons why an object is not counted."""

    COUNTED = 0
    REJECTED = 1
    EXCLUDED = 2
    REPLACED = 4


class Change(NamedTuple):
    """The effect of one edit. Objects are identified by their index in the `EditState`."""

    toggled: Sequence[int] = ()  # Rejected or restored.
    replaced: Sequence[int] = ()
    added: Sequence[Patch] = ()
    excluded_regions: tuple[shapely.Geometry, ...] | None = None
    classes: Mapping[int, bool] = {}  # The new `is_positive` of objects.

    @property
    def indices(self) -> list[int]:
        """The existing objects that change, in ascending order."""
        return sorted([*self.toggled, *self.replaced, *self.classes])


class _UndoRecord(NamedTuple):
    object_count: int
    excluded_regions: tuple[shapely.Geometry, ...]
    classes: dict[int, bool]
    changed_indices: Array
    previous_status: Array


class EditState:
    """The automatic objects followed by the manual ones. A change does not copy the automatic runs.

    Attributes
    ----------
    status : ndarray
        The `ObjectStatus` of each object.
    box_start, box_stop : ndarray
        The bounding boxes, with one row per axis and one column per object.
    centroids : ndarray
        A row of x and a row of y.
    excluded_regions : tuple of shapely.Geometry
        An object whose centroid is in one of these is not counted.
    classes : dict
        The manually assigned `is_positive`, by object index.
    is_sampled : callable
        Whether a new object with this box, and this (x, y, frame) as its centroid, is in the sampled area.
    """

    def __init__(
        self,
        runs: Runs,
        objects: Array,
        axes: str,
        spacing_um: tuple[float, ...] | None,
        is_sampled: Callable[[Box, tuple[float, float, int]], bool],
        has_classes: bool,
    ) -> None:
        self.runs, self.objects, self.is_sampled, self.has_classes = runs, objects, is_sampled, has_classes
        self.axes, self.shape, self.spacing_um = axes, runs.shape, spacing_um
        self.manual_objects: list[Runs] = []
        self.excluded_regions: tuple[shapely.Geometry, ...] = ()
        self.classes: dict[int, bool] = {}
        self.status = np.zeros(len(objects), np.uint8)
        self.box_start, self.box_stop, self.centroids = _locate_objects(runs)
        self._history: list[_UndoRecord] = []

    @property
    def count(self) -> int:
        return len(self.status) - int(np.count_nonzero(self.status))

    @property
    def excluded(self) -> shapely.Geometry | None:
        """The union of the excluded regions, or None without any."""
        return shapely.union_all(self.excluded_regions) if self.excluded_regions else None

    def apply_change(self, change: Change) -> None:
        old_status, old_regions = self.status.copy(), self.excluded_regions
        self.status[list(change.toggled)] ^= np.uint8(ObjectStatus.REJECTED)
        self.status[list(change.replaced)] |= np.uint8(ObjectStatus.REPLACED)
        for patch in change.added:
            self._append_object(patch)
        self.excluded_regions = old_regions if change.excluded_regions is None else change.excluded_regions
        if len(self.excluded_regions) < len(old_regions):
            self.status &= ~np.uint8(ObjectStatus.EXCLUDED)
            self._flag_excluded(self.excluded_regions, 0)
        else:
            self._flag_excluded(self.excluded_regions[len(old_regions) :], 0)
            self._flag_excluded(old_regions, len(old_status))
        changed = np.flatnonzero(self.status[: len(old_status)] != old_status)
        self._history.append(_UndoRecord(len(old_status), old_regions, self.classes, changed, old_status[changed]))
        if change.classes:
            self.classes = {**self.classes, **change.classes}

    def undo_change(self) -> None:
        object_count, self.excluded_regions, self.classes, changed, previous_status = self._history.pop()
        del self.manual_objects[object_count - len(self.objects) :]
        arrays = self.status, self.box_start, self.box_stop, self.centroids
        self.status, self.box_start, self.box_stop, self.centroids = (a[..., :object_count] for a in arrays)
        self.status[changed] = previous_status

    def query_box(self, start: Array, stop: Array) -> Array:
        """Return the indices of the objects, except replaced ones, whose boxes intersect the given box."""
        intersects = self.status < ObjectStatus.REPLACED
        for axis in range(len(self.shape)):
            intersects &= (self.box_stop[axis] > int(start[axis])) & (self.box_start[axis] < int(stop[axis]))
        return np.flatnonzero(intersects)

    def list_nearest(
        self, point: Sequence[float], tolerance_px: float = 0, candidates: Collection[int] | None = None
    ) -> list[int]:
        """Return the objects, of any status, at the least distance from `point` in its plane.

        Only `candidates` within `tolerance_px` are considered. None means all objects.
        """
        pixel = np.floor(point[::-1]).astype(np.int64)
        margin = np.array([0] * (len(pixel) - 2) + [math.ceil(tolerance_px)] * 2)
        indices = self.query_box(pixel - margin, pixel + margin + 1).tolist()
        indices = indices if candidates is None else [index for index in indices if index in candidates]
        runs = self.get_plane_runs(indices, pixel[:-2].tolist())
        dx = np.maximum(np.maximum(runs.start - pixel[-1], pixel[-1] + 1 - runs.stop), 0)
        distance = np.hypot(dx, runs.row - pixel[-2])
        return np.unique(runs.label[distance <= distance.min(initial=tolerance_px)] - 1).tolist()

    def get_box(self, index: int) -> list[int]:
        """Return the left, top, right and bottom of object `index`."""
        return [*self.box_start[:-3:-1, index].tolist(), *self.box_stop[:-3:-1, index].tolist()]

    def get_runs(self, indices: Indices) -> Runs:
        """Return the runs of the objects at ascending `indices`. Each is labelled with its index plus 1."""
        indices = np.asarray(indices, np.int64)
        automatic, manual = np.split(indices, [np.searchsorted(indices, len(self.objects))])
        first, last = self.runs.bounds[automatic], self.runs.bounds[automatic + 1]
        rows, label = expand_ranges(first, last), np.repeat(automatic + 1, last - first)
        runs = Runs(self.shape, label, self.runs.row[rows], self.runs.start[rows], self.runs.stop[rows])
        return concatenate_runs([runs, *(self.manual_objects[index] for index in manual - len(self.objects))])

    def get_plane_runs(self, indices: Indices, plane: Sequence[int]) -> Runs:
        """Return the 2-D runs of `get_runs` at the index `plane` of the leading axes."""
        return select_plane(self.get_runs(indices), plane)

    def make_patch(self, indices: Sequence[int]) -> Patch:
        """Return the union of the objects at `indices`."""
        patch = Patch.allocate(self.box_start[:, indices].min(axis=1), self.box_stop[:, indices].max(axis=1))
        return Patch(patch.origin, patch.rasterize(self.get_runs(sorted(indices))))

    def _append_object(self, patch: Patch) -> None:
        runs = patch.to_runs(self.shape, len(self.status) + 1)
        self.manual_objects.append(runs)
        self.status = np.append(self.status, np.uint8(ObjectStatus.COUNTED))
        pairs = zip((self.box_start, self.box_stop, self.centroids), _locate_objects(runs), strict=True)
        self.box_start, self.box_stop, self.centroids = (np.concatenate(pair, axis=1) for pair in pairs)

    def _flag_excluded(self, regions: Sequence[shapely.Geometry], first_index: int) -> None:
        x, y = self.centroids[:, first_index:]
        for region in regions if len(x) else ():
            left, top, right, bottom = region.bounds
            in_box = np.flatnonzero((x >= left) & (x <= right) & (y >= top) & (y <= bottom))
            inside = in_box[shapely.intersects_xy(region, x[in_box], y[in_box])]
            self.status[first_index + inside] |= np.uint8(ObjectStatus.EXCLUDED)


def _locate_objects(runs: Runs) -> tuple[Array, Array, Array]:
    """Return the `box_start`, `box_stop` and `centroids` of `runs`."""
    offsets, lengths = runs.bounds[:-1], runs.stop - runs.start
    doubled_centres = runs.start + runs.stop, 2 * (runs.row % runs.shape[-2]) + 1
    sums = np.array([np.add.reduceat(lengths * doubled, offsets) for doubled in doubled_centres])
    box_start, box_stop = np.split(runs.boxes.astype(np.int32), 2)
    return box_start, box_stop, sums / (2 * np.add.reduceat(lengths, offsets))
