"""DICOM: single-frame and multi-frame files, series directories and whole slides."""

from histomode._io.file_format import FileFormat
from histomode._io.formats.dicom.detection import contains_slide, has_dicom_signature, is_dicom_directory
lazy from histomode._io.formats.dicom.reader import open_headers
lazy from histomode._io.formats.dicom.series import group_files, list_files

FORMAT = FileFormat(
    name="DICOM",
    suffixes=(".dcm", ".dicom", ".ima"),
    matches_file=lambda _, head: has_dicom_signature(head),
    matches_directory=is_dicom_directory,
    open_headers=lambda path: open_headers(path),
    supports_windows=contains_slide,
    list_files=lambda path: list_files(path),
    multi_file_markers=(".dcm",),
    group_files=lambda directory, files: group_files(directory, files),
)
