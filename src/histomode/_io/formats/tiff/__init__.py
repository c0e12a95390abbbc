"""TIFF and its dialects: ImageJ, OME, LSM, MetaMorph and the TIFF-based slide formats."""

from histomode._io.file_format import FileFormat, match_signature
lazy from histomode._io.formats.tiff.ome_sets import list_set_files
lazy from histomode._io.formats.tiff.reader import open_headers

FORMAT = FileFormat(
    name="TIFF",
    suffixes=(".tif", ".tiff", ".btf", ".tf2", ".tf8", ".lsm", ".stk", ".qptiff"),
    matches_file=match_signature(rb"II[*+]\0|MM\0[*+]"),
    open_headers=lambda path: open_headers(path),
    supports_windows=lambda _: True,
    list_files=lambda path: list_set_files(path),
    multi_file_markers=(".ome",),
)
