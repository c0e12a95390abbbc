"""One input's directory inside an output directory: publishing and removing its files."""

import contextlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from histomode._core.errors import InputError
from histomode._output.json_files import read_stored, require_relative_name
from histomode._output.migrations import migrate_corrected_record
from histomode._output.ownership import publish_file, remove_owned_files
from histomode._output.record import CORRECTED_PREFIX, RECORD_FILE, Record

CORRECTED_RECORD_FILE = CORRECTED_PREFIX + RECORD_FILE


@dataclass(frozen=True, kw_only=True)
class CorrectedRecord:
    """``corrected_result.json``: a cache, so that writing the tables does not replay every input's edits."""

    key: str = ""
    """A digest of all that the corrected statistics depend on."""
    changes: dict[str, Any] = field(default_factory=dict)
    """The fields of the record that the edits change."""
    notes: list[str] = field(default_factory=list)
    files: dict[str, str] = field(default_factory=dict)
    """The signature of each corrected export."""
    is_exported: bool = False
    """Whether `files` are up to date."""

    @classmethod
    def find(cls, directory: Path) -> Self:
        """Read the cache of a result directory. A missing or corrupt one is empty."""
        path = directory / CORRECTED_RECORD_FILE
        with contextlib.suppress(InputError, TypeError):
            stored = read_stored(path, migrate_corrected_record)
            stored.pop("histomode_version", None)
            for name in stored.get("files", ()):
                require_relative_name(name, path)
            return cls(**stored)
        return cls()


def is_result_directory(directory: Path) -> bool:
    """Return whether `directory` has a record, so that its images are outputs rather than inputs."""
    try:
        return "histomode_version" in json.loads((directory / RECORD_FILE).read_bytes())
    except OSError, ValueError, TypeError:
        return False


def list_owned_files(directory: Path) -> dict[str, str]:
    """Return the signatures of the files that histomode wrote beside the record in `directory`."""
    record = Record.find(directory)
    return {**(record.signatures if record else {}), **CorrectedRecord.find(directory).files}


def publish_result(staging: Path, directory: Path) -> None:
    """Move a result from `staging` to `directory`. The record moves last, so it implies the other files."""
    remove_result(directory)
    for path in sorted(staging.iterdir(), key=lambda path: path.name == RECORD_FILE):
        publish_file(path, directory / path.name, None)
    staging.rmdir()


def remove_result(directory: Path) -> None:
    """Remove what a job wrote for one input. Edits and the user's files stay."""
    remove_owned_files(directory, list_owned_files(directory))
    for name in (CORRECTED_RECORD_FILE, RECORD_FILE):
        (directory / name).unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        directory.rmdir()
