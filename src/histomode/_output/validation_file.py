"""``validation.json``: the sampled fields of a blind count, and each observer's marks."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from histomode._core.errors import InputError
from histomode._core.version import VERSION
from histomode._output.edit_log import write_durably
from histomode._output.entries import Entry
from histomode._output.json_files import FORMAT_VERSION, read_stored
from histomode._output.run_file import STUDY_FILE


@dataclass(frozen=True)
class SampledField:
    """The `box` (left, top, right, bottom) at `position` (T and Z) of the image in the result `directory`.

    `region` is the part of the box inside the regions of interest when it was drawn, as hexadecimal WKB, or None
    for all of it. Observers mark nothing outside it.
    """

    directory: str
    image_sha256: str | None
    box: list[int]
    position: dict[str, int]
    series: int = 0
    region: str | None = None

    def find_entry(self, entries: Sequence[Entry]) -> Entry | None:
        """Return the finished input with this field's image, preferring the one in the same directory."""
        matches = [
            entry
            for entry in entries
            if entry.fingerprint and not entry.error and (entry.options.get("series") or 0) == self.series
            # Format 1 stored the digest of the image together with its regions.
            if self.image_sha256 in (entry.fingerprint.image_sha256, entry.fingerprint.sha256)
        ]
        return max(matches, key=lambda entry: entry.name == self.directory, default=None)


@dataclass
class FieldCount:
    """One observer's (x, y) marks in one field."""

    marks: list[list[float]] = field(default_factory=list)
    is_complete: bool = False


@dataclass
class Study:
    """The content of ``validation.json``. Each observer has one `FieldCount` per field."""

    job: str
    seed: int
    requested_field_count: int
    fields: list[SampledField]
    observers: dict[str, list[FieldCount]] = field(default_factory=dict)

    @classmethod
    def read(cls, directory: Path) -> Self:
        """Read the study of an output directory. A corrupt or newer file raises, so it is never overwritten."""
        stored = read_stored(path := directory / STUDY_FILE)
        try:
            del stored["histomode_version"]
            stored["fields"] = [SampledField(**values) for values in stored["fields"]]
            for name, counts in stored["observers"].items():
                rows = zip(counts, stored["fields"], strict=True)
                stored["observers"][name] = [
                    FieldCount(list(map(parse_mark, count["marks"])), count["is_complete"]) for count, _ in rows
                ]
            return cls(**stored)
        except (KeyError, TypeError, ValueError, AttributeError, InputError) as error:
            raise InputError(f"{path}: is corrupt, or was not written by histomode") from error

    def write(self, directory: Path) -> None:
        versions = {"format_version": FORMAT_VERSION, "histomode_version": VERSION}
        write_durably(directory / STUDY_FILE, json.dumps(versions | asdict(self)) + "\n")


def parse_mark(value: object) -> list[float]:
    """Validate an (x, y) from a file or a request."""
    match value:
        case [int() | float() as x, int() | float() as y] if abs(x) + abs(y) < 2**31:
            return [x, y]
    raise InputError("a mark must be two finite numbers, x and y")


def get_image_digest(entry: Entry) -> str | None:
    return entry.fingerprint.image_sha256 or entry.fingerprint.sha256 if entry.fingerprint else None
