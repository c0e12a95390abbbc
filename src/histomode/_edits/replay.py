"""Applying a list of edits to the automatic objects."""

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from histomode._core.arrays import Array
from histomode._core.errors import InputError
from histomode._core.notes import Note
from histomode._core.tables import get_columns, make_table
from histomode._edits.actions import plan_change
from histomode._edits.axes import transpose_runs
from histomode._edits.edit import Edit, Measurements
from histomode._edits.state import EditState, ObjectStatus
from histomode._edits.targets import describe_targets, require_same_targets, snap_to_objects
from histomode._ndimage.run_length import Runs

_MAX_LISTED_EDIT_COUNT = 5  # Keeps the note on unapplied edits short enough for a table cell.
_MISSING_VALUES = {"b": False, "U": ""}  # By dtype kind. Numbers are NaN.


class Measurer(Protocol):
    """Measures manual objects, whose runs have the labels' own `axes`."""

    axes: str
    digest: str  # Changes with the image, the options and the calibration.

    def measure_shapes(self, runs: Runs) -> dict[str, Array]: ...
    def measure_pixels(self, runs: Runs) -> Measurements | None: ...


class Replay:
    """An `EditState` and the list of edits that produced it.

    Attributes
    ----------
    errors : list of str or None
        For each edit, why it was not applied.
    """

    def __init__(self, job: str, state: EditState, measurer: Measurer) -> None:
        self.job, self.state, self._measurer = job, state, measurer
        self.edit_axes = None if state.axes == measurer.axes else state.axes
        self.edits: list[Edit] = []
        self.errors: list[str | None] = []
        self._measurements: dict[str, Measurements | None] = {}

    def sync_edits(self, edits: Sequence[Edit]) -> None:
        """Update the state to the result of `edits`, replaying only those after the common prefix."""
        pairs = enumerate(zip(self.edits, edits, strict=False))
        prefix_length = next((n for n, (old, new) in pairs if old is not new and old != new), len(edits))
        while len(self.edits) > prefix_length:
            self.edits.pop()
            if self.errors.pop() is None:
                self.state.undo_change()
        for edit in edits[len(self.edits) :]:
            self.errors.append(self._apply_edit(edit))
            self.edits.append(edit)

    def append_edit(self, edit: Edit, tolerance_px: float, candidates: Collection[int] | None) -> Edit:
        """Apply a new edit or raise an InputError, and return it with its targets and measurements.

        Its points may be `tolerance_px` from their objects. `candidates` are the indices of the objects that
        it may change, or None for all.
        """
        edit = snap_to_objects(self.state, edit, tolerance_px, candidates)
        change = plan_change(self.state, edit)
        if candidates is not None and not set(change.indices) <= set(candidates):
            raise InputError("the objects there have just changed; check them and try again")
        # A drawn outline replaces whatever it encloses, so it does not depend on particular objects.
        targets = None if edit.action == "draw" else describe_targets(self.state, change.indices)
        added = (patch.to_runs(self.state.shape, 1) for patch in change.added)
        measurements = {digest: values for digest, values in map(self._measure_pixels, added) if values}
        edit = replace(edit, targets=targets or None, measurements=measurements or None)
        self.state.apply_change(change)
        self.edits.append(edit)
        self.errors.append(None)
        return edit

    def _apply_edit(self, edit: Edit) -> str | None:
        if edit.job != self.job:
            return "it was made on the result of another job"
        if (edit.shape, edit.axes) != (self.state.shape, self.edit_axes):
            return "it was made on an image of another size"
        try:
            change = plan_change(self.state, edit)
            if edit.targets:
                require_same_targets(describe_targets(self.state, change.indices), edit.targets)
        except InputError as error:
            return str(error)
        self.state.apply_change(change)
        self._measurements |= edit.measurements or {}
        return None

    def list_notes(self) -> list[Note]:
        """Return notes on unapplied edits, and on manual objects that could not be measured."""
        failures = [
            f"{edit.action} at x {edit.points[0][0]:.0f}, y {edit.points[0][1]:.0f} ({error})"
            for edit, error in zip(self.edits, self.errors, strict=True)
            if error
        ]
        notes = []
        if failures:
            subject = f"{len(failures)} of {len(self.edits)} edits no longer appl{'y' if failures[1:] else 'ies'}"
            failures[_MAX_LISTED_EDIT_COUNT:] = ["and others"] if failures[_MAX_LISTED_EDIT_COUNT:] else []
            text = f"{subject}: {'; '.join(failures)}. They stay in edits.json, and histomode review shows them."
            notes.append(Note("unapplied_edits", text))
        if any(self._get_measurements(index) is None for index in self._split_counted()[1]):
            text = "The source image was not found, so manually edited objects have no intensity measurements."
            notes.append(Note("unmeasured_objects", text))
        return notes

    def compute_classes(self) -> Array:
        """Return the column ``is_positive`` for every object of the state."""
        manual = range(len(self.state.objects), len(self.state.status))
        measured = [bool((self._get_measurements(index) or {}).get("is_positive")) for index in manual]
        is_positive = np.append(self.state.objects["is_positive"], measured).astype(bool)
        is_positive[list(self.state.classes)] = list(self.state.classes.values())
        return is_positive

    def collect_objects(self) -> tuple[Runs, Array]:
        """Return the runs and the table of the counted objects. Manual ones get labels above the others."""
        state, (automatic, manual) = self.state, self._split_counted()
        counted = np.append(automatic, manual)
        manual_labels = state.objects["label"].max(initial=0) + 1 + np.arange(len(state.manual_objects))
        labels = np.append(state.objects["label"], manual_labels).astype(np.int64)
        columns = get_columns(state.objects[automatic])
        if len(manual):
            shapes = self._measurer.measure_shapes(self._to_label_axes(state.get_runs(manual)))
            shapes["label"], rows = labels[manual], [self._get_measurements(index) or {} for index in manual]
            for name, column in columns.items():
                missing = _MISSING_VALUES.get(column.dtype.kind, np.nan)
                values = np.array([missing if row.get(name) is None else row[name] for row in rows])
                columns[name] = np.append(column, shapes.get(name, values))
        is_edited = counted >= len(state.objects)
        if state.has_classes:
            columns["is_positive"] = self.compute_classes()[counted]
            is_edited |= np.isin(counted, list(state.classes))
        runs = self._to_label_axes(state.get_runs(counted))
        return replace(runs, label=labels[runs.label - 1]), make_table(columns | {"edited": is_edited})

    def _split_counted(self) -> list[Array]:
        """Return the indices of the counted automatic objects, and of the counted manual ones."""
        counted = np.flatnonzero(self.state.status == ObjectStatus.COUNTED)
        return np.split(counted, [np.searchsorted(counted, len(self.state.objects))])

    def _get_measurements(self, index: int) -> Measurements | None:
        return self._measure_pixels(self.state.manual_objects[index - len(self.state.objects)])[1]

    def _measure_pixels(self, runs: Runs) -> tuple[str, Measurements | None]:
        """Return the digest of one object, and its stored or new measurements."""
        pixels = np.array([runs.row, runs.start, runs.stop], "<i8").tobytes()
        digest = hashlib.sha256(self._measurer.digest.encode() + pixels).hexdigest()[:16]
        if digest not in self._measurements:
            self._measurements[digest] = self._measurer.measure_pixels(self._to_label_axes(runs))
        return digest, self._measurements[digest]

    def _to_label_axes(self, runs: Runs) -> Runs:
        return transpose_runs(runs, self.state.axes, self._measurer.axes)
