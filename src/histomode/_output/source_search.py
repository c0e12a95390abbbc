"""Locating the source image of a result, and the inputs of a run whose directory has moved."""

import contextlib
import glob
import operator
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from histomode._core.errors import InputError
from histomode._core.options import FILE_OPTIONS
from histomode._core.threads import map_threads
from histomode._output.entries import Entry
from histomode._output.fingerprint import Fingerprint, compute_fingerprint
from histomode._output.record import Record
from histomode._output.run_file import RUN_FILE, Run

_HINT = "restart the review with --images and the file or its directory."


class SourceLocation(NamedTuple):
    """The source file, if it was found, and a warning if it is missing or unverified."""

    path: Path | None
    warning: str | None = None
    roi_path: Path | None = None
    channel_paths: dict[str, Path] | None = None  # If there is one file per channel.


class SourceFinder:
    """Searches relative to the output directory, at the recorded path, and in `search_paths`."""

    def __init__(self, directory: Path, search_paths: Sequence[Path]) -> None:
        self._directory, self._search_paths = directory, search_paths

    def find_source(self, run: Run, entry: Entry, record: Record) -> SourceLocation:
        """Find the input by its digest or, with a warning, by its basename."""
        option_paths = {
            option: next(iter([*self._find_recorded(run, path), *self._find_by_basename(path)]), None)
            for option in FILE_OPTIONS
            if (path := entry.options.get(option) or record.options.get(option))
        }
        path, warning, *_ = self._find_image(run, entry, record, option_paths)
        channel_paths = {name: _rebase_path(p, entry.path, path) for name, p in entry.channel_paths.items() if path}
        return SourceLocation(path, warning, option_paths.get("roi"), channel_paths)

    def _find_image(
        self, run: Run, entry: Entry, record: Record, option_paths: dict[str, Path | None]
    ) -> SourceLocation:
        files = [path for path in self._search_paths if path.is_file()]
        if entry.path is None:
            if matches := [*self._find_by_basename(entry.image), *(f for f in files if f.stem == entry.image)]:
                return SourceLocation(matches[0])
            warning = f"This result was saved from an array. If a file is named {entry.image}, {_HINT}"
            return SourceLocation(None, warning)
        matches, recorded = self._find_by_basename(entry.path), self._find_recorded(run, entry.path)
        known = record.fingerprint or entry.fingerprint
        # The digest of format 1 also covers the mask and the ROI file.
        hashed_paths = {} if known and known.image_sha256 else option_paths
        if None in hashed_paths.values():
            cause, unverified = "it cannot be verified without its mask or ROI file", recorded or matches
        else:
            expected = known and (known.image_sha256 or known.sha256)
            for path in dict.fromkeys([*recorded, *matches, *files]):
                paths = [_rebase_path(channel, entry.path, path) for channel in entry.paths[1:]]
                if self._compute_digest([path, *paths], hashed_paths, known) == expected:
                    return SourceLocation(path)
            # Several files with one basename probably belong to different patients.
            cause, unverified = "it differs from the analysed file", matches if len(matches) == 1 else []
        if unverified:
            return SourceLocation(unverified[0], f"{unverified[0]} is shown, but {cause}.")
        if recorded:
            warning = f"The source image {' or its '.join([str(recorded[0]), *hashed_paths])} has changed."
            return SourceLocation(None, f"{warning} Run the job again or, to use the original, {_HINT}")
        return SourceLocation(None, f"The source image {entry.path} is missing. To locate it, {_HINT}")

    def _find_by_basename(self, path: str) -> list[Path]:
        """Return the matches in the search paths, starting with the one whose parent names agree most."""
        name, components = Path(path).name, Path(path).parts[::-1]
        matches = {root for root in self._search_paths if root.name == name}
        matches.update(*(root.rglob(glob.escape(name)) for root in self._search_paths))
        return sorted(matches, key=lambda m: (-sum(map(operator.eq, components, m.parts[::-1], strict=False)), m))

    def _find_recorded(self, run: Run, path: str) -> list[Path]:
        """Return those that exist of `path` moved with the output directory, and `path` itself."""
        paths = [_rebase_path(path, run.directory, self._directory), Path(path)]
        return list(filter(os.path.exists, dict.fromkeys(paths)))

    def _compute_digest(
        self, paths: list[Path], option_paths: dict[str, Path | None], known: Fingerprint | None
    ) -> str:
        try:
            fingerprint = compute_fingerprint(paths, option_paths, known)
        except OSError, InputError:
            return ""
        return fingerprint.sha256 if option_paths else fingerprint.image_sha256 or ""


def find_verified_source(directory: Path | None, record: Record) -> SourceLocation | None:
    """Return the source of the result in `directory`, unless it is missing, has changed or was an array."""
    if directory is None or not (directory.parent / RUN_FILE).exists():
        return None
    run = Run.read(directory.parent / RUN_FILE)
    entry = next((entry for entry in (*run.inputs, *run.unlisted) if entry.name == directory.name), None)
    location = entry and SourceFinder(directory.parent, ()).find_source(run, entry, record)
    return location if location and location.path and not location.warning else None


def relocate_run(run: Run, directory: Path) -> Run:
    """Return `run`, which is now in `directory`, with the new paths of the files that have moved with it."""
    if Path(run.directory) == directory:
        return run

    def relocate_path(path: str) -> str:
        moved = _rebase_path(path, run.directory, directory)
        return str(moved) if moved.exists() and not Path(path).exists() else path

    def relocate_options(options: dict[str, Any]) -> dict[str, Any]:
        return options | {name: relocate_path(options[name]) for name in FILE_OPTIONS if options.get(name)}

    def relocate_entry(entry: Entry) -> Entry:
        moved = replace(
            entry,
            path=entry.path and relocate_path(entry.path),
            channel_paths={name: relocate_path(path) for name, path in entry.channel_paths.items()},
            options=relocate_options(entry.options),
        )
        if moved == entry or not (old := entry.fingerprint):
            return moved
        # An unrelated image at the same relative path must not be given this one's patient.
        with contextlib.suppress(OSError, InputError):
            new = compute_fingerprint(moved.paths, moved.options, old)
            if new.sha256 == old.sha256:
                return replace(moved, fingerprint=new)
            if new.image_sha256 == old.image_sha256:
                return moved
        return entry

    return replace(
        run,
        directory=str(directory),
        manifest=run.manifest and relocate_path(run.manifest),
        options=relocate_options(run.options),
        inputs=map_threads(relocate_entry, run.inputs),
        unlisted=map_threads(relocate_entry, run.unlisted),
    )


def _rebase_path(path: str | Path, old_base: str | None, new_base: Path) -> Path:
    """Return where `path` is if it has moved with `old_base`, which is now at `new_base`."""
    try:
        return Path(os.path.normpath(new_base / os.path.relpath(path, old_base)))
    except ValueError:  # There is no relative path between two drives.
        return Path(path)
