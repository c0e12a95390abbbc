"""The list of readable formats, and format detection by content."""

from pathlib import Path

from histomode._core.errors import InputError
from histomode._io.directories import read_head
from histomode._io.file_format import FileFormat
from histomode._io.formats import bmp, czi, dicom, jpeg, lif, mgz, nd2, nifti, ome_zarr, png, slide, tiff

# The first match wins. A DICOM slide can also be a valid TIFF, and a MIRAX index is a valid JPEG.
FORMATS: tuple[FileFormat, ...] = (
    ome_zarr.FORMAT,
    nifti.FORMAT,
    dicom.FORMAT,
    slide.FORMAT,
    png.FORMAT,
    jpeg.FORMAT,
    tiff.FORMAT,
    czi.FORMAT,
    nd2.FORMAT,
    bmp.FORMAT,
    lif.FORMAT,
    mgz.FORMAT,
)


def detect_format(path: Path) -> FileFormat | None:
    """Return the format of a file or directory, or None if no format matches."""
    if path.is_dir():
        return next((candidate for candidate in FORMATS if candidate.matches_directory(path)), None)
    if not path.is_file() or not (head := read_head(path)):
        return None
    return next((candidate for candidate in FORMATS if candidate.matches_file(path, head)), None)


def require_format(path: Path) -> FileFormat:
    """Return the format of a file or directory, or raise an InputError that says why it has none."""
    if file_format := detect_format(path):
        return file_format
    if path.is_dir():
        raise InputError("directory is neither a DICOM series nor an OME-Zarr image; specify one file in it")
    if not path.is_file():
        raise InputError("not a regular file" if path.exists() else "no such file; check the path")
    if not path.stat().st_size:
        raise InputError("file is empty; copy or export it again")
    names = ", ".join(sorted((file_format.name for file_format in FORMATS), key=str.lower))
    raise InputError(f"content is in no supported format ({names}); export the image as OME-TIFF or NIfTI")
