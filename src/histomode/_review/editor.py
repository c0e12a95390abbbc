"""Transactions on one image's edit log, safe against concurrent tabs and servers."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from histomode._core.errors import InputError
from histomode._edits.actions import compute_median_radii
from histomode._edits.edit import Edit
from histomode._edits.replay import Replay
from histomode._io.pyramid import Pyramid
from histomode._output.edit_log import Discard, EditLog, lock_edits
from histomode._output.record import EDITS_FILE
from histomode._output.review_status import compute_summary_digest, get_input_digest
from histomode._results.object_result import ObjectResult
from histomode._results.result import Result


class ConflictError(InputError):
    """The edit log or the result has changed since the client last read it."""


class Editor:
    """Each change re-reads the log under a lock and is on disk when its method returns. Not thread-safe.

    Attributes
    ----------
    replay : Replay or None
        None if the result has no objects.
    """

    def __init__(
        self, directory: Path, result: Result, open_source: Callable[[], Pyramid | None] | None = None
    ) -> None:
        self.directory, self.record, self.log = directory, result.record, EditLog()
        self.replay: Replay | None = None
        self._log_bytes: bytes | None = None
        with contextlib.suppress(InputError):  # `reload_log` reports it.
            self.reload_log()
        if isinstance(result, ObjectResult):
            self.replay = result.start_replay(self.log.edits + self.log.undone[::-1], open_source)

    def reload_log(self) -> None:
        """Read changes by other processes. A corrupt or newer file raises, so it is never overwritten."""
        log_bytes = self._read_log_bytes()
        if log_bytes != self._log_bytes:
            self.log, self._log_bytes = EditLog.read(self.directory), log_bytes
        self._sync_replay()

    def add_edit(
        self,
        action: Any,
        points: Any,
        tolerance_px: float = 0,
        candidates: Collection[int] | None = None,
        is_positive: Any = None,
    ) -> None:
        """Append an edit, as in `Replay.append_edit`. It refers to positions, so it needs no revision."""
        if (replay := self.replay) is None:
            raise InputError("this result has no objects to edit")
        if action == "exclude" and replay.edit_axes:
            raise InputError(f"regions cannot be excluded from an image with the axes {self.record.axes}")
        fields = {"action": action, "points": points, "is_positive": is_positive, "axes": replay.edit_axes}
        fields |= compute_median_radii(replay.state) if action == "add" else {}
        edit = Edit.from_json(fields | {"job": self.record.job, "shape": replay.state.shape})
        with self._lock_log() as log:
            edits = (*log.edits, replay.append_edit(edit, tolerance_px, candidates))
            input_sha256 = log.input_sha256 if log.edits else get_input_digest(self.record)
            self._save_log(edits=edits, undone=(), input_sha256=input_sha256)

    def undo_edit(self, revision: int) -> tuple[Edit | None, bool]:
        """Reverse the last edit or discard of `revision`. Return the edit, and whether it had been discarded."""
        with self._lock_log(revision) as log:
            if log.discarded and log.discarded[-1].edit_count == len(log.edits):
                index, _, edit = log.discarded[-1]
                self._save_log(edits=(*log.edits[:index], edit, *log.edits[index:]), discarded=log.discarded[:-1])
                return edit, True
            self._save_log(edits=log.edits[:-1], undone=log.undone + log.edits[-1:])
            return log.edits[-1] if log.edits else None, False

    def redo_edit(self, revision: int) -> Edit | None:
        """Reapply and return the top of the redo stack of `revision`."""
        with self._lock_log(revision) as log:
            self._save_log(edits=log.edits + log.undone[-1:], undone=log.undone[:-1])
            return log.undone[-1] if log.undone else None

    def discard_edit(self, revision: int, index: int) -> None:
        """Remove the unapplied edit at `index` of `revision`."""
        with self._lock_log(revision) as log:
            if not (self.replay and 0 <= index < len(log.edits) and self.replay.errors[index]):
                raise InputError("only an edit that no longer applies can be discarded")
            edits = log.edits[:index] + log.edits[index + 1 :]
            self._save_log(edits=edits, discarded=(*log.discarded, Discard(index, len(edits), log.edits[index])))

    def set_reviewed(self, is_reviewed: bool) -> None:
        with self._lock_log() as log:
            input_sha256 = get_input_digest(self.record) if is_reviewed else log.input_sha256
            digest = compute_summary_digest(self.record) if is_reviewed else None
            self._save_log(reviewed=digest, input_sha256=input_sha256)

    @contextlib.contextmanager
    def _lock_log(self, revision: int | None = None) -> Iterator[EditLog]:
        """Yield the current log, which must be at `revision`. On exit, the replay matches the saved log."""
        with lock_edits(self.directory.parent):
            self.reload_log()
            if revision not in (None, self.log.revision):
                raise ConflictError("this image has been edited meanwhile; check it and try again")
            try:
                yield self.log
            finally:
                self._sync_replay()

    def _save_log(self, **changes: Any) -> None:
        log = replace(self.log, revision=self.log.revision + 1, **changes)
        log.write(self.directory)
        self.log, self._log_bytes = log, self._read_log_bytes()

    def _sync_replay(self) -> None:
        if self.replay:
            self.replay.sync_edits(self.log.edits)

    def _read_log_bytes(self) -> bytes | None:
        path = self.directory / EDITS_FILE
        return path.read_bytes() if path.exists() else None
