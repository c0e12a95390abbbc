"""PNG, decoded by imagecodecs, because Pillow reduces 16-bit colour to 8 bits."""

import contextlib
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
lazy import imagecodecs
lazy from PIL.PngImagePlugin import PngImageFile

from histomode._core.arrays import Array
from histomode._core.notes import Note
from histomode._io.error_translation import MAX_DEFLATE_RATIO, make_corrupt_file_error
from histomode._io.file_format import FileFormat, match_signature
from histomode._io.header import Header
from histomode._io.units import parse_generic_resolution

_PALETTE, _COLOUR, _ALPHA = 1, 2, 4  # The bits of the colour type.
_METRE = 1


@contextlib.contextmanager
def open_headers(path: Path) -> Iterator[list[Header]]:
    with path.open("rb") as file:
        chunks = _read_leading_chunks(file)
        width, height, bit_depth, colour_type = struct.unpack_from(">IIBB", chunks[b"IHDR"])
        has_alpha = bool(colour_type & _ALPHA) or b"tRNS" in chunks
        sample_count = (3 if colour_type & _COLOUR else 1) + has_alpha
        *resolution, unit = struct.unpack(">IIB", chunks.get(b"pHYs", bytes(9)))
        grey_scale = 255 // (2**bit_depth - 1) if bit_depth < 8 and not colour_type & _PALETTE else 0
        notes = []
        if grey_scale:
            text = f"The {bit_depth}-bit grey levels were multiplied by {grey_scale} to span 0 to 255."
            notes.append(Note("grey_levels_rescaled", text))
        if b"acTL" in chunks:
            notes.append(Note("first_frame_only", "The PNG is animated; only its first frame was read."))

        def load_pixels() -> Array:
            stream = path.read_bytes()
            if width * height * bit_depth // 8 > len(stream) * MAX_DEFLATE_RATIO:
                raise make_corrupt_file_error(f"{len(stream)} bytes cannot encode {height}×{width} pixels")
            return imagecodecs.png_decode(stream)

        def load_indices() -> Array:
            if grey_scale:
                return load_pixels().reshape(height, width, sample_count)[..., 0] // grey_scale
            file.seek(0)
            return np.array(PngImageFile(file))

        yield [
            Header(
                format="PNG",
                stored_shape=(height, width, sample_count),
                stored_axes="YXS",
                dtype=np.dtype(np.uint16 if bit_depth == 16 else np.uint8),
                load_pixels=load_pixels,
                load_indices=load_indices if grey_scale or colour_type & _PALETTE else None,
                has_alpha=has_alpha,
                axis_spacing_um=parse_generic_resolution(
                    (resolution[0], resolution[1]), "m" if unit == _METRE else None
                ),
                spacing_source="PNG resolution",
                notes=tuple(notes),
            )
        ]


def _read_leading_chunks(file: BinaryIO) -> dict[bytes, bytes]:
    """Return the chunks before the pixel data. Only IHDR and pHYs are read; the others are empty."""
    chunks: dict[bytes, bytes] = {}
    file.seek(8)
    while len(chunk_header := file.read(8)) == 8:
        length, name = struct.unpack(">I4s", chunk_header)
        if name == b"IDAT" and b"IHDR" in chunks:
            return chunks
        if name in (b"IHDR", b"pHYs"):
            chunks[name] = file.read(min(length, 13))
            if zlib.crc32(name + chunks[name]) != int.from_bytes(file.read(4)):
                raise make_corrupt_file_error(f"checksum mismatch in the {name.decode()} chunk")
        else:
            chunks[name] = b""
            file.seek(length + 4, 1)
    raise make_corrupt_file_error("no pixel data")


FORMAT = FileFormat("PNG", (".png",), open_headers, match_signature(rb"\x89PNG\r\n\x1a\n"))
