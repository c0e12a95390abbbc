"""``run.json``: the job, options, inputs and top-level files of an output directory."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self

from histomode._core.errors import InputError
from histomode._core.options import PER_INPUT_OPTIONS
from histomode._output.entries import Entry
from histomode._output.json_files import read_stored, require_relative_name, write_stored
from histomode._output.migrations import migrate_run

RUN_FILE = "run.json"
SUMMARY_FILE = "summary.csv"
PATIENTS_FILE = "patients.csv"
REGIONS_FILE = "regions.csv"
PATIENT_REGIONS_FILE = "patient_regions.csv"
WELLS_FILE = "wells.csv"
AGREEMENT_FILE = "agreement.csv"
VALIDATION_FILE = "validation.csv"
VALIDATION_FIELDS_FILE = "validation_fields.csv"
STUDY_FILE = "validation.json"  # The observers' marks: user data, which no run removes.
REPORT_FILE = "report.html"
TABLE_FILES = (
    SUMMARY_FILE,
    PATIENTS_FILE,
    REGIONS_FILE,
    PATIENT_REGIONS_FILE,
    WELLS_FILE,
    AGREEMENT_FILE,
    VALIDATION_FILE,
    VALIDATION_FIELDS_FILE,
    REPORT_FILE,
)


@dataclass(kw_only=True)
class Run:
    """The content of ``run.json``."""

    job: str
    options: dict[str, Any]
    """The job's options. One of `PER_INPUT_OPTIONS` is None unless all inputs have the same value."""
    directory: str
    """The output directory's path when this was written, to find images that have moved along with it."""
    manifest: str | None = None
    name_pattern: str | None = None
    manual_counts: str | None = None
    report_columns: list[str] = field(default_factory=list)
    inputs: list[Entry]
    unlisted: list[Entry] = field(default_factory=list)
    """Inputs of earlier runs that are in no table. They keep their result directories and edits."""
    files: dict[str, str] = field(default_factory=dict)
    """The signature of each file that the run wrote outside the result directories."""

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read the ``run.json`` at `path`."""
        stored = read_stored(path, partial(migrate_run, path.parent))
        try:
            del stored["histomode_version"]
            for group in ("inputs", "unlisted"):
                stored[group] = [Entry.from_json(entry) for entry in stored[group]]
            run = cls(**stored)
            for name in (*run.files, *(entry.name for entry in (*run.inputs, *run.unlisted))):
                require_relative_name(name, path)
        except (KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{path}: is corrupt, or is not the {RUN_FILE} of an output directory") from error
        return run

    def write(self, directory: Path) -> None:
        """Write ``run.json`` into `directory`."""
        entries = {group: [entry.to_json() for entry in vars(self)[group]] for group in ("inputs", "unlisted")}
        write_stored(directory / RUN_FILE, vars(self) | entries)

    def get_options(self, entry: Entry) -> dict[str, Any]:
        """Return the options of one input."""
        return self.options | dict.fromkeys(self.options.keys() & PER_INPUT_OPTIONS) | entry.options

    def list_table_files(self) -> list[str]:
        """Return the names of the tables that these inputs can produce."""
        has_patients = any(entry.patient for entry in self.inputs)
        has_regions = any(entry.options.get("roi") for entry in self.inputs)
        conditions = {
            PATIENTS_FILE: has_patients,
            REGIONS_FILE: has_regions,
            PATIENT_REGIONS_FILE: has_patients and has_regions,
            WELLS_FILE: any(entry.well for entry in self.inputs),
            AGREEMENT_FILE: self.manual_counts,
        } | dict.fromkeys([VALIDATION_FILE, VALIDATION_FIELDS_FILE], Path(self.directory, STUDY_FILE).exists())
        return [name for name in TABLE_FILES if conditions.get(name, True)]
