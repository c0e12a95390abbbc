"""BMP, decoded by Pillow."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
lazy from PIL.BmpImagePlugin import BmpImageFile

from histomode._io.file_format import FileFormat, match_signature
from histomode._io.header import Header
from histomode._io.units import parse_generic_resolution

_SIGNATURE = rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0"  # The class lists the valid info header sizes.


@contextlib.contextmanager
def open_headers(path: Path) -> Iterator[list[Header]]:
    with path.open("rb") as file:
        bitmap = BmpImageFile(file)
        mode = {"1": "L", "P": "RGB"}.get(bitmap.mode, bitmap.mode)
        yield [
            Header(
                format="BMP",
                stored_shape=(bitmap.height, bitmap.width, len(mode)),
                stored_axes="YXS",
                dtype=np.dtype(np.uint8),
                load_pixels=lambda: np.array(bitmap if mode == bitmap.mode else bitmap.convert(mode)),
                load_indices=None if mode == bitmap.mode else lambda: np.array(bitmap),
                has_alpha=mode == "RGBA",
                axis_spacing_um=parse_generic_resolution(bitmap.info.get("dpi", (0, 0)), "inch"),
                spacing_source="BMP resolution",
            )
        ]


FORMAT = FileFormat("BMP", (".bmp",), open_headers, match_signature(_SIGNATURE))
