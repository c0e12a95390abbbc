"""``result.json``: one input's result, without its arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

from histomode._core.errors import InputError
from histomode._core.notes import Note
from histomode._core.version import VERSION
from histomode._output.fingerprint import Fingerprint
from histomode._output.json_files import read_stored, require_relative_name, to_json_value, write_stored
from histomode._output.migrations import migrate_record
from histomode._plotting.charts import Chart

RECORD_FILE = "result.json"
OVERLAY_FILE = "overlay.png"
THUMBNAIL_FILE = "thumbnail.jpg"
ZARR_LABELS = "labels.ome.zarr"
EDITS_FILE = "edits.json"
CORRECTED_PREFIX = "corrected_"


@dataclass(frozen=True, kw_only=True)
class Record[Summary: Mapping[str, Any] = Any, Details: Mapping[str, Any] = Any]:
    """All that the tables and the report need of one input. On disk, it marks the input as finished."""

    histomode_version: str = VERSION
    job: str
    options: dict[str, Any]
    path: str | None
    fingerprint: Fingerprint | None = None
    """None if the result was computed in Python, where the file may have changed before it was saved."""
    axes: str
    """The axes of the labels, to which `shape` and `spacing_um` refer."""
    shape: list[int]
    spacing_um: list[float | None] | None
    qupath_origin_px: Sequence[int] = (0, 0)
    """The (x, y) pixel of the labels at which the coordinates of GeoJSON files start."""
    translation_px: Mapping[str, float] = field(default_factory=dict)
    """The image's offset in its file's coordinate system, which exported labels copy."""
    summary_line: str
    """The main statistics in a few words."""
    roi_line: str | None = None
    """The included and excluded regions."""
    summary: Summary
    """The job's columns of ``summary.csv``."""
    notes: list[Note]
    methods: str
    """A paragraph for a paper. It depends on the options, so the inputs of a run mostly share it."""
    details: Details
    """The job's other values, such as its estimates."""
    charts: Sequence[Chart] = ()
    files: Sequence[str] = ()
    """The files beside the record, the labels first."""
    signatures: Mapping[str, str] = field(default_factory=dict)
    """The signature of each of `files`."""

    @classmethod
    def read(cls, directory: Path) -> Self:
        """Read the record of a result directory."""
        path = directory / RECORD_FILE
        stored = read_stored(path, migrate_record)
        try:
            stored["fingerprint"] = stored["fingerprint"] and Fingerprint(**stored["fingerprint"])
            stored["charts"] = [Chart.from_json(chart) for chart in stored["charts"]]
            stored["notes"] = [Note(*pair) for pair in stored["notes"]]
            record = cls(**stored)
            for name in {*record.files, *record.signatures}:
                require_relative_name(name, path)
        except (KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{path}: is corrupt; run the job again") from error
        return record

    @classmethod
    def find(cls, directory: Path) -> Self | None:
        """Return the record of a result directory, or None if it is missing or corrupt."""
        try:
            return cls.read(directory)
        except InputError:
            return None

    def write(self, directory: Path) -> None:
        """Write the record into a result directory."""
        notes = [(note.code, note) for note in self.notes]
        write_stored(directory / RECORD_FILE, to_json_value(self) | {"notes": notes}, indent=None)


class ReviewStatus(NamedTuple):
    """The state of an input's review. `corrected` and `edits` are None if they are unknown."""

    corrected: Record | None
    reviewed: bool = False
    edits: int | None = 0
    notes: tuple[str, ...] = ()
