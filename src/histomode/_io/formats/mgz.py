"""FreeSurfer's MGH format, and its gzipped form MGZ."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
lazy from nibabel.arrayproxy import ArrayProxy
lazy from nibabel.freesurfer.mghformat import MGHHeader

from histomode._io.file_format import FileFormat
from histomode._io.formats.nifti import decompress_head, open_stream, read_voxels
from histomode._io.header import Header

_HEADER_BYTES = 90
# Big-endian integers: the version 1, four lengths, and the code of the data type.
_SIGNATURE = rb"\0\0\0\x01(\0...){4}\0\0\0[\0\x01\x03\x04\x0a]"


def _matches_file(path: Path, head: bytes) -> bool:
    return re.match(_SIGNATURE, decompress_head(head, _HEADER_BYTES), re.DOTALL) is not None


@contextlib.contextmanager
def open_headers(path: Path) -> Iterator[list[Header]]:
    with open_stream(path) as file:
        fields: Any = MGHHeader(file.read(_HEADER_BYTES))
        voxels = ArrayProxy(file, fields, mmap=False)
        shape = tuple(fields["dims"].tolist())
        yield [
            Header(
                format="MGZ",
                stored_shape=shape,
                stored_axes="XYZT",
                dtype=voxels.dtype,
                load_pixels=lambda: read_voxels(voxels, file, path.stat().st_size).reshape(shape, order="F"),
                axis_spacing_um={
                    axis: 1000 * float(str(size)) for axis, size in zip("XYZ", fields["delta"], strict=True)
                },
                spacing_source="MGH header",
                affine_xyz=fields.get_affine().astype(np.float64),
            )
        ]


FORMAT = FileFormat("MGZ", (".mgz", ".mgh"), open_headers, _matches_file)
