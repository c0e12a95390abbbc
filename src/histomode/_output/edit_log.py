"""``edits.json``: the manual corrections of one image."""

import contextlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

from histomode._core.errors import InputError
from histomode._core.files import write_atomically
from histomode._core.version import VERSION
from histomode._edits.edit import Edit
from histomode._output.json_files import FORMAT_VERSION, read_stored
from histomode._output.locking import acquire_lock
from histomode._output.record import EDITS_FILE

_LOCK_TIMEOUT_S = 10.0


class Discard(NamedTuple):
    """An `edit` that was removed from `position`, which left `edit_count` edits."""

    position: int
    edit_count: int
    edit: Edit

    @property
    def text(self) -> str:
        return f"[{self.position}, {self.edit_count}, {self.edit.text}]"


@dataclass(frozen=True, kw_only=True)
class EditLog:
    """The content of ``edits.json``."""

    revision: int = 0
    """Incremented by every change."""
    input_sha256: str | None = None
    """The digest of the input that was edited."""
    reviewed: str | None = None
    """The digest of the automatic summary that was marked as reviewed."""
    edits: tuple[Edit, ...] = ()
    undone: tuple[Edit, ...] = ()
    """The redo stack. Its top is the last element."""
    discarded: tuple[Discard, ...] = ()
    """The discarded edits, which undo can restore."""

    @classmethod
    def read(cls, directory: Path) -> Self:
        """Read the log of a result directory. A missing file is an empty log."""
        path = directory / EDITS_FILE
        if not path.exists():
            return cls()
        stored = read_stored(path)
        try:
            del stored["histomode_version"]
            stored |= {name: tuple(map(Edit.from_json, stored[name])) for name in ("edits", "undone")}
            rows = stored.get("discarded", ())
            stored["discarded"] = tuple(Discard(int(i), int(n), Edit.from_json(edit)) for i, n, edit in rows)
            stored["revision"] = int(stored["revision"])
            return cls(**stored)
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise InputError(f"{path}: is corrupt, or was not written by histomode") from error

    def write(self, directory: Path) -> None:
        """Replace the file, with one edit per line."""
        header = {"format_version": FORMAT_VERSION, "histomode_version": VERSION}
        entries = [f'"{name}": {_format_value(value)}' for name, value in (header | vars(self)).items()]
        write_durably(directory / EDITS_FILE, "{\n  " + ",\n  ".join(entries) + "\n}\n")


def write_durably(path: Path, text: str) -> None:
    """Replace `path` atomically, and return after the change has been synced to disk."""
    with write_atomically(path) as temporary, temporary.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    if os.name == "posix":  # Windows cannot open a directory, and its rename needs no sync.
        descriptor = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _format_value(value: Any) -> str:
    if value and isinstance(value, tuple):
        return "[\n    " + ",\n    ".join(item.text for item in value) + "\n  ]"
    return json.dumps(value)


def lock_edits(output_directory: Path) -> contextlib.AbstractContextManager[None]:
    """Lock out other processes during a read-modify-write of an edit log or of the validation marks."""
    return acquire_lock(output_directory / ".edits.lock", _LOCK_TIMEOUT_S)
