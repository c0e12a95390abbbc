"""OME-Zarr: single images, bioformats2raw collections and plates."""

import contextlib
from pathlib import Path

from histomode._io.directories import list_files_recursively
from histomode._io.file_format import FileFormat
lazy from histomode._io.formats.ome_zarr.reader import read_headers

_METADATA_NAMES = (".zgroup", ".zarray", "zarr.json")


def _matches_directory(path: Path) -> bool:
    return path.suffix.lower() == ".zarr" or any((path / name).is_file() for name in _METADATA_NAMES)


FORMAT = FileFormat(
    name="OME-Zarr",
    suffixes=(),
    matches_directory=_matches_directory,
    open_headers=lambda path: contextlib.nullcontext(read_headers(path)),
    supports_windows=lambda _: True,
    list_files=list_files_recursively,
)
