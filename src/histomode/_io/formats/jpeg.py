"""JPEG, decoded by Pillow, because imagecodecs accepts a truncated file."""

import contextlib
import io
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
lazy import PIL.Image
lazy from PIL.JpegImagePlugin import JpegImageFile

from histomode._core.arrays import Array
from histomode._io.colour import CMYK_NOTE, make_orientation_notes
from histomode._io.error_translation import make_corrupt_file_error
from histomode._io.file_format import FileFormat, match_signature
from histomode._io.header import Header
from histomode._io.units import parse_generic_resolution

_EXIF_ORIENTATION = 274
_MAX_PIXELS_PER_BYTE = 512  # Each 8×8 block takes at least one bit.
_END_OF_IMAGE = b"\xff\xd9"

_limit_lock = threading.Lock()


@contextlib.contextmanager
def open_headers(path: Path) -> Iterator[list[Header]]:
    with path.open("rb") as file:
        jpeg = _open_jpeg(file)

        def load_pixels() -> Array:
            if jpeg.height * jpeg.width > path.stat().st_size * _MAX_PIXELS_PER_BYTE:
                raise make_corrupt_file_error(f"too short for {jpeg.height}×{jpeg.width} pixels")
            pixels = np.array(jpeg.convert("RGB") if jpeg.mode == "CMYK" else jpeg)
            last_pixel = np.asarray(jpeg.getpixel((-1, -1)))
            if set(last_pixel.flat) <= {127, 128} and _is_scan_truncated(path.read_bytes()):
                raise make_corrupt_file_error()
            return pixels

        notes = make_orientation_notes(jpeg.getexif().get(_EXIF_ORIENTATION))
        yield [
            Header(
                format="JPEG",
                stored_shape=(jpeg.height, jpeg.width, 1 if jpeg.mode == "L" else 3),
                stored_axes="YXS",
                dtype=np.dtype(np.uint8),
                load_pixels=load_pixels,
                axis_spacing_um=parse_generic_resolution(jpeg.info.get("dpi", (0, 0)), "inch"),
                spacing_source="JPEG resolution",
                notes=(*notes, CMYK_NOTE) if jpeg.mode == "CMYK" else notes,
            )
        ]


def _open_jpeg(file: BinaryIO) -> JpegImageFile:
    """Parse the header with Pillow's process-wide pixel limit disabled, because `size_limit_gb` applies."""
    with _limit_lock:
        limit, PIL.Image.MAX_IMAGE_PIXELS = PIL.Image.MAX_IMAGE_PIXELS, None
        try:
            return JpegImageFile(file)
        finally:
            PIL.Image.MAX_IMAGE_PIXELS = limit


def _is_scan_truncated(stream: bytes) -> bool:
    """Test for a truncated scan followed by an end-of-image marker, which the decoder fills with grey.

    Padding inserted before the marker changes the decoded pixels only if the scan is truncated.
    """
    body = stream.removesuffix(_END_OF_IMAGE)
    original, padded = (
        _open_jpeg(io.BytesIO(body + padding + _END_OF_IMAGE)).tobytes() for padding in (b"", b"\xa5" * 256)
    )
    return original != padded


FORMAT = FileFormat("JPEG", (".jpg", ".jpeg"), open_headers, match_signature(rb"\xff\xd8\xff"))
