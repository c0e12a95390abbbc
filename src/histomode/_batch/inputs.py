"""Listing the inputs of a run: from paths, a manifest or an earlier run."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from histomode._core.errors import InputError
from histomode._core.files import PathLike, resolve_path
from histomode._core.options import PER_INPUT_OPTIONS
from histomode._io.discover import find_inputs
from histomode._output.entries import Entry
from histomode._output.job import Job
from histomode._output.result_directory import is_result_directory
from histomode._output.run_file import RUN_FILE, Run
from histomode._output.source_search import relocate_run
lazy from histomode._batch.manifest import read_manifest
lazy from histomode._batch.plates import expand_zarr_plate, group_by_pattern


def list_paths(inputs: PathLike | Iterable[PathLike]) -> list[Path]:
    """Return `inputs`, one path or several, as absolute paths."""
    named = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    return [resolve_path(path) or Path(path) for path in named]


def list_path_entries(job: Job, paths: Sequence[Path], options: dict[str, Any], pattern: str | None) -> list[Entry]:
    """Return the entries of the images in `paths`, with data sets and plates expanded."""
    datasets = {path: job.expand_input(path) if path.is_dir() else None for path in paths}
    entries = [Entry(**values) for dataset in datasets.values() for values in dataset or ()]
    others = (path for path, dataset in datasets.items() if dataset is None)
    files = list(dict.fromkeys(find_inputs(others, skip_directory=is_result_directory)))
    if pattern and files:
        entries += group_by_pattern(files, pattern)
    else:
        for path in files:
            plate = expand_zarr_plate(path) if options["series"] is None and path.is_dir() else None
            entries += plate or [Entry(image=path.name, path=str(path))]
    if not entries:
        raise InputError(f"{paths[0]}: contains no images; pass image files or a directory of them")
    return [replace(entry, options=entry.options | _select_per_input(options)) for entry in entries]


def list_manifest_entries(job: Job, manifest: Path, options: dict[str, Any]) -> list[Entry]:
    """Return the entries of `manifest`. A row's own options override the run's."""
    entries = read_manifest(manifest, [option.name for option in fields(job.options_type)])
    return [replace(entry, options=_select_per_input(options) | entry.options) for entry in entries]


def list_repeated_entries(config: Run, options: dict[str, Any]) -> list[Entry]:
    """Return the entries of an earlier run. Each keeps its own options, unless `options` overrides one."""
    overrides = {name: value for name, value in _select_per_input(options).items() if value != config.options[name]}
    return [replace(entry, options=entry.options | overrides, error=None) for entry in config.inputs]


def read_config(path: Path, job_name: str) -> tuple[Run, Path]:
    """Return the run in `path`, a ``run.json`` or its directory, and that directory."""
    file = path / RUN_FILE if path.is_dir() else path
    run = Run.read(file)
    if run.job != job_name:
        raise InputError(f"{path}: is from the job {run.job}; run histomode {run.job} with it")
    directory = list_paths(file)[0].parent
    return relocate_run(run, directory), directory


def _select_per_input(options: dict[str, Any]) -> dict[str, Any]:
    return {name: options[name] for name in PER_INPUT_OPTIONS if options.get(name) is not None}
