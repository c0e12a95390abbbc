"""Fitting a new run to the content of its output directory. Planning only reads, so it can refuse safely."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal

from histomode._core.errors import InputError
from histomode._core.options import (
    AFFECTS_FILES_ONLY,
    AFFECTS_NO_OUTPUT,
    FILE_OPTIONS,
    PER_INPUT_OPTIONS,
    format_option_name,
)
from histomode._output.entries import Entry, assign_directory_names, disambiguate_images
from histomode._output.identity import find_edit_sources, get_image_digest, match_entries
from histomode._output.job import Job
from histomode._output.json_files import to_json_value
from histomode._output.ownership import UNKNOWN_SIGNATURE
from histomode._output.record import RECORD_FILE, Record
from histomode._output.result_directory import list_owned_files
from histomode._output.run_file import REPORT_FILE, RUN_FILE, STUDY_FILE, SUMMARY_FILE, TABLE_FILES, Run
from histomode._output.source_search import relocate_run

type Mode = Literal["replace", "extend", "save"]
"""The inputs of a manifest or a config replace the earlier ones. Named files extend them. A saved result is
added without examining the other inputs."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What a run will do to its output directory."""

    run: Run
    requested: list[Entry]
    """The entries of `run.inputs` that were requested now, rather than retained from earlier runs."""
    obsolete: list[str] = field(default_factory=list)
    """The result directories whose results have other options."""
    edit_sources: dict[str, Path] = field(default_factory=dict)
    """For new result directories, one that has edits of the same image."""


def plan_run(job: Job, request: Run, mode: Mode, overwrite: bool) -> Plan:
    """Merge `request` with the earlier run in its directory, or raise InputError if something would be lost."""
    directory = Path(request.directory)
    names = set(os.listdir(directory)) if directory.is_dir() else set()  # noqa: PTH208
    earlier = _read_earlier_run(request, names, overwrite)
    known = [*earlier.inputs, *earlier.unlisted]
    obsolete = []
    if conflict := _describe_conflict(job, earlier, request):
        obsolete = [entry.name for entry in known if (directory / entry.name / RECORD_FILE).exists()]
        if obsolete and not overwrite:
            raise InputError(
                f"{directory}: its results were made with {conflict}; choose another directory, or pass "
                f"{format_option_name('overwrite')} to remove them all and start again (edits are kept)"
            )
    listed = {} if conflict or mode == "replace" else {entry.name: entry for entry in earlier.inputs}
    requested = [replace(entry) for entry in request.inputs]
    if mode == "extend":
        requested = list(_apply_manifest_rows(requested, listed))
    requested_by_path = {entry.path: entry for entry in requested}

    def is_dropped(old: Entry) -> bool:
        return old.name not in listed or not _exists(old) or (overwrite and old.path in requested_by_path)

    def is_superseded(old: Entry) -> bool:
        new = requested_by_path.get(old.path)
        return is_dropped(old) or (new is not None and get_image_digest(new) != get_image_digest(old))

    matches = match_entries(requested, known, is_superseded)
    for index, old in matches.items():
        new = requested[index]
        new.name, new.fingerprint = old.name, new.fingerprint or old.fingerprint
        if old.is_from_manifest and old.name in listed:
            new.patient, new.columns, new.is_from_manifest = old.patient, old.columns, True
            new.options = old.options | new.options
        # An unchanged region file keeps the coordinates in which format 1 read it.
        is_unchanged = new.fingerprint and old.fingerprint and new.fingerprint.sha256 == old.fingerprint.sha256
        if is_unchanged and old.options.get("uncropped") and not overwrite:
            new.options = new.options | {"uncropped": True}
    unmatched = [entry for index, entry in enumerate(requested) if index not in matches]
    assign_directory_names(unmatched, {RUN_FILE, STUDY_FILE, *TABLE_FILES, *names, *(entry.name for entry in known)})

    def is_retained(old: Entry) -> bool:
        if mode == "save" or old.is_from_manifest:
            return True
        return not old.error and (directory / old.name / RECORD_FILE).exists() and not is_dropped(old)

    requested_by_name = {entry.name: entry for entry in requested}
    inputs = {name: old for name, old in listed.items() if name in requested_by_name or is_retained(old)}
    inputs |= requested_by_name
    run = replace(
        request,
        inputs=list(inputs.values()),
        unlisted=[entry for entry in known if entry.name not in inputs and entry.name in names],
        files=dict(earlier.files),
    )
    if listed:
        run.manual_counts = run.manual_counts or earlier.manual_counts
        run.report_columns = run.report_columns or earlier.report_columns
        run.name_pattern = run.name_pattern or earlier.name_pattern
    if mode == "extend":
        _require_distinct_fields(run)
    if mode != "replace":
        disambiguate_images(run.inputs)
    run.options = request.options | _find_common_options(run)
    _require_inputs_outside_outputs(run, requested)
    _require_free_names(run, names)
    for name in names.intersection(job.exclusive_names) - run.files.keys():
        raise InputError(f"{directory}: has another dataset's {name}; choose a new output directory")
    edit_sources = {} if mode == "save" else find_edit_sources(unmatched, known, directory)
    return Plan(run=run, requested=requested, obsolete=obsolete, edit_sources=edit_sources)


def get_effective_options(job: Job, options: dict[str, Any]) -> dict[str, Any]:
    """Return the options that affect one input's files. Region files count by content, in the fingerprint."""
    values = to_json_value(job.options_type.from_mapping(options))
    ignored = {option.name for option in fields(job.options_type) if option.metadata == AFFECTS_NO_OUTPUT}
    return {
        name: bool(value) if name in FILE_OPTIONS else value for name, value in values.items() if name not in ignored
    }


def _read_earlier_run(request: Run, names: set[str], overwrite: bool) -> Run:
    """Read ``run.json``, and add the result directories that it does not list, so that their edits are found."""
    directory = Path(request.directory)
    earlier, is_lost = replace(request, inputs=[], unlisted=[], files={}), RUN_FILE not in names
    try:
        earlier = earlier if is_lost else relocate_run(Run.read(directory / RUN_FILE), directory)
    except InputError as error:
        if not _is_truncated(directory / RUN_FILE):
            raise
        if not overwrite:
            advice = f"pass {format_option_name('overwrite')} to start again (edits are kept)"
            raise InputError(f"{directory / RUN_FILE}: is corrupt; {advice}") from error
        is_lost = True
    known = {entry.name: entry for entry in (*earlier.inputs, *earlier.unlisted)}
    for name in sorted(names - {*TABLE_FILES, RUN_FILE}):
        # A killed run did not record the fingerprints of the inputs that it finished.
        entry = known.get(name)
        if name.startswith(".") or (entry and (entry.fingerprint or not entry.path)):
            continue
        if record := Record.find(directory / name):
            if entry is None:
                earlier.unlisted.append(entry := make_entry(record, None if record.path else name))
            entry.name, entry.fingerprint = name, record.fingerprint
    if is_lost and overwrite and (earlier.unlisted or RUN_FILE in names):
        earlier.files = dict.fromkeys((SUMMARY_FILE, REPORT_FILE), UNKNOWN_SIGNATURE)
    return earlier


def make_entry(record: Record, name: str | None) -> Entry:
    """Return the entry of a computed result, which `name` names if it is not None."""
    file_name = Path(record.path).name if record.path else None
    return Entry(
        image=name or file_name or "array",
        path=record.path,
        is_named=file_name is None or (name or file_name) != file_name,
        fingerprint=record.fingerprint,
        options={key: record.options[key] for key in PER_INPUT_OPTIONS if record.options.get(key) is not None},
    )


def _is_truncated(path: Path) -> bool:
    """Return whether `path` is the remains of a ``run.json`` of ours, rather than some other file."""
    content = path.read_bytes().strip(b"\0").strip()
    return not content or (b'"format_version"' in content[:40] and not content.endswith(b"\n}"))


def _describe_conflict(job: Job, earlier: Run, request: Run) -> str | None:
    """Return how the earlier run differs in a way that changes the measurements."""
    if earlier.job != request.job:
        return f"the job {earlier.job}, not {request.job}"
    old, new = (get_effective_options(job, run.options) for run in (earlier, request))
    exempt = [option.name for option in fields(job.options_type) if option.metadata == AFFECTS_FILES_ONLY]
    # The run's value of an option does not matter to inputs that have their own.
    exempt += [name for name in new if earlier.inputs and all(name in e.options for e in earlier.inputs)]
    changed = [name for name in new if old[name] != new[name] and name not in (*exempt, *PER_INPUT_OPTIONS)]
    return " and ".join(f"{name} {old[name]}, not {new[name]}" for name in changed) or None


def _apply_manifest_rows(requested: list[Entry], listed: dict[str, Entry]) -> Iterator[Entry]:
    """Replace a file that is named without options by its rows of an earlier manifest, if it has any."""
    rows: dict[str | None, list[Entry]] = {}
    for entry in listed.values():
        if entry.is_from_manifest:
            rows.setdefault(entry.path, []).append(replace(entry, name="", error=None, fingerprint=None))
    for entry in requested:
        yield from [entry] if entry.options else rows.get(entry.path, [entry])


def _exists(entry: Entry) -> bool:
    return entry.path is None or Path(entry.path).exists()


def _find_common_options(run: Run) -> dict[str, Any]:
    values = {name: {e.options.get(name) for e in run.inputs} for name in run.options.keys() & PER_INPUT_OPTIONS}
    return {name: distinct.pop() if len(distinct) == 1 else None for name, distinct in values.items()}


def _require_distinct_fields(run: Run) -> None:
    """Reject two images that their names assign to one field of a plate, or to one scan of a dataset."""
    paths: dict[tuple[Any, ...], str | None] = {}
    for entry in run.inputs:
        if entry.columns and not entry.is_from_manifest:
            key = entry.patient, *entry.columns.items(), None if run.name_pattern else entry.image
            if (other := paths.setdefault(key, entry.path)) != entry.path:
                fields_text = ", ".join(f"{name} {value}" for name, value in entry.columns.items())
                raise InputError(
                    f"{other} and {entry.path} are both {fields_text}, so wells or subjects would mix; "
                    "run each plate or dataset into its own output directory"
                )


def _require_inputs_outside_outputs(run: Run, requested: list[Entry]) -> None:
    """Reject an input that this run or a later one would replace or remove."""
    directory = Path(run.directory).resolve()
    paths = {path for entry in requested for path in entry.paths}
    paths |= {Path(entry.options[name]) for entry in requested for name in entry.options.keys() & FILE_OPTIONS}
    top_level = {name.casefold() for name in (RUN_FILE, *run.files, *run.list_table_files())}
    for path in sorted(paths | ({Path(run.manifest)} if run.manifest else set())):
        if (real := path.resolve()).is_relative_to(directory):
            parts = real.relative_to(directory).parts
            is_result_file = len(parts) > 1 and parts[1] in list_owned_files(directory / parts[0])
            if is_result_file or "/".join(parts).casefold() in top_level:
                raise InputError(
                    f"{path}: is an input, and a run into {run.directory} would replace it; "
                    "choose another output directory"
                )


def _require_free_names(run: Run, names: set[str]) -> None:
    for name in run.list_table_files():
        if name in names and name not in run.files:
            raise InputError(
                f"{Path(run.directory) / name}: is in the way, and histomode did not write it; "
                "rename it or choose another output directory"
            )
