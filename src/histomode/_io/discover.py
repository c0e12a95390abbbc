"""Expand the files and directories that a user specifies into a list of inputs."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from histomode._core.errors import InputError
from histomode._io.directories import list_entries
from histomode._io.error_translation import translate_read_errors
from histomode._io.file_format import FileFormat
from histomode._io.registry import FORMATS, detect_format

# Images in an unsupported format are inputs too, so that they are reported as failed instead of skipped.
_IMAGE_SUFFIXES = (
    *(suffix for file_format in FORMATS for suffix in file_format.suffixes),
    *(".gif", ".webp", ".jp2", ".heic", ".nrrd", ".mha", ".mhd", ".mnc", ".mrc"),
    *(".vsi", ".oib", ".oif", ".oir", ".ims", ".zvi", ".dv", ".isyntax"),
)
_MULTI_FILE_MARKERS = [marker for file_format in FORMATS for marker in file_format.multi_file_markers]


def find_inputs(
    paths: Iterable[str | os.PathLike[str]], *, skip_directory: Callable[[Path], bool] = lambda _: False
) -> list[Path]:
    """List the images in `paths`, in natural order. An image that consists of several files is listed once.

    Parameters
    ----------
    paths : iterable of path
        Directories are searched recursively. A file is listed whatever it contains, so that reading it
        reports the cause of the failure.
    skip_directory : callable
        Returns True for a directory that must not be searched.
    """
    inputs: dict[Path, Path] = {}
    companions: set[Path] = set()
    visited: set[Path] = set()
    for root in map(Path, paths):
        is_directory = os.path.isdir(root)  # noqa: PTH112 (never raises)
        for path in _walk_directory(root, visited, skip_directory) if is_directory else [root]:
            if (absolute := path.absolute()) in companions or absolute in inputs:
                continue
            inputs[absolute] = path
            if any(marker in path.name.lower() for marker in _MULTI_FILE_MARKERS) and not os.path.isdir(path):  # noqa: PTH112
                companions |= {file.absolute() for file in list_input_files(path)} - {absolute}
    return [path for absolute, path in inputs.items() if absolute not in companions]


def list_input_files(path: Path) -> list[Path]:
    """Return every file that the input at `path` consists of, or ``[path]`` if it is unreadable."""
    with contextlib.suppress(InputError), translate_read_errors(path):
        if file_format := detect_format(path):
            return file_format.list_files(path)
    return [path]


def _walk_directory(directory: Path, visited: set[Path], skip: Callable[[Path], bool]) -> Iterator[Path]:
    try:
        if (resolved := directory.resolve()) in visited or skip(directory):
            return
        visited.add(resolved)
        directory_format = detect_format(directory)
        is_one_image = directory_format is not None and directory_format.group_files is None
        entries = [] if is_one_image else list_entries(directory)
    except OSError:
        is_one_image = True  # Reading it as an input reports the error.
    if is_one_image:
        yield directory
        return
    formats = {entry: _detect_or_none(entry) for entry in entries if not entry.is_dir()}
    inputs = {path for path in formats if formats[path] or path.name.lower().endswith(_IMAGE_SUFFIXES)}
    if directory_format and directory_format.group_files:
        candidates = [path for path in formats if formats[path] in (directory_format, None)]
        with translate_read_errors(directory):
            members, grouped_inputs = directory_format.group_files(directory, candidates)
        inputs = inputs - members | grouped_inputs
    for entry in (directory, *entries):
        if entry in inputs:
            yield entry
        elif entry != directory and entry not in formats:
            yield from _walk_directory(entry, visited, skip)


def _detect_or_none(path: Path) -> FileFormat | None:
    try:
        return detect_format(path)
    except OSError:
        return None
