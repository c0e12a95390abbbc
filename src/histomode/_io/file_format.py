"""The interface between the format registry and the module of each format."""

import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from histomode._io.header import Header


@dataclass(frozen=True)
class FileFormat:
    """How to detect, list and open the files of one format. Detection must import no library."""

    name: str
    suffixes: tuple[str, ...]
    """A file with one of these lower-case suffixes is an input even if it is corrupt."""
    open_headers: Callable[[Path], AbstractContextManager[list[Header]]]
    """Opens a path and yields one header per image."""
    matches_file: Callable[[Path, bytes], bool] = lambda path, head: False
    """Tests a file, given its path and its first bytes."""
    matches_directory: Callable[[Path], bool] = lambda path: False
    supports_windows: Callable[[Path], bool] = lambda path: False
    """Tests whether `Header.open_levels` can return any level, without parsing the headers."""
    list_files: Callable[[Path], list[Path]] = lambda path: [path]
    multi_file_markers: tuple[str, ...] = ()
    """Lower-case substrings of the names of files for which discovery calls `list_files`."""
    group_files: Callable[[Path, Sequence[Path]], tuple[set[Path], set[Path]]] | None = None
    """For a format whose directories can contain other inputs. Given a directory and its files of this or
    no known format, it returns the files of this format and the inputs that they form."""
    optional_library: str | None = None
    """The library that the ``microscopy`` extra installs for this format."""


def match_signature(pattern: bytes) -> Callable[[Path, bytes], bool]:
    """Return a `FileFormat.matches_file` that matches a regular expression at the start of the file."""
    return lambda path, head: re.match(pattern, head, re.DOTALL) is not None
