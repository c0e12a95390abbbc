"""Detect DICOM files without importing pydicom."""

import re
from collections.abc import Iterable
from pathlib import Path

from histomode._io.directories import list_entries, read_head

_SLIDE_CLASS_PATTERN = re.compile(rb"1\.2\.840\.10008\.5\.1\.4\.1\.1\.77\.1\.6(?![.\d])")


def has_dicom_signature(head: bytes) -> bool:
    """Test for the DICM prefix or, in old files without a preamble, an early element of group 2 or 8."""
    if head[128:132] == b"DICM":
        return True
    has_short_value = head[4:6] in (b"UL", b"CS", b"UI", b"OB") or head[5:8] == b"\0\0\0"
    return head[:2] in (b"\x02\0", b"\x08\0") and head[2:4] < b"\x20" and head[3:4] == b"\0" and has_short_value


def contains_slide(path: Path) -> bool:
    """Test whether a file, or any file in a directory, has the SOP class of a whole-slide image."""
    files = select_dicom_files(list_entries(path)) if path.is_dir() else [path]
    return any(_SLIDE_CLASS_PATTERN.search(read_head(file)) for file in files)


def is_dicom_directory(directory: Path) -> bool:
    return any(map(_is_dicom_file, list_entries(directory)))


def select_dicom_files(paths: Iterable[Path]) -> list[Path]:
    """Return the DICOM files among `paths`, including corrupt ones.

    A file with no signature is included if it has a DICOM suffix, or if its name differs from that of a
    DICOM file only in its digits.
    """
    patterns = {path: re.sub("[0-9]+", "0", path.name) for path in paths if path.is_file()}
    dicom_patterns = {pattern for path, pattern in patterns.items() if _is_dicom_file(path)}
    return [p for p in patterns if patterns[p] in dicom_patterns or p.suffix.lower() in (".dcm", ".ima")]


def _is_dicom_file(path: Path) -> bool:
    try:
        return path.is_file() and has_dicom_signature(read_head(path))
    except OSError:
        return False
