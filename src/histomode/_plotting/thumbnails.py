"""Thumbnails of overlays, in which outlines stay visible."""

import imagecodecs
import numpy as np
import PIL.Image

from histomode._core.arrays import Array
from histomode._plotting.overlays import LINE_COLOURS

_THUMBNAIL_PX = 360
_MAX_LINE_GAIN = 6  # More would merge the outlines of a large, crowded image into one colour.


def make_thumbnail(rgb: Array) -> bytes:
    """Encode `rgb` as a JPEG of at most 360 pixels square, with its lines still about one pixel wide."""
    image = PIL.Image.fromarray(rgb)
    thumbnail = image.copy()
    thumbnail.thumbnail((_THUMBNAIL_PX, _THUMBNAIL_PX), PIL.Image.Resampling.BOX)
    if (gain := min(image.width / thumbnail.width, _MAX_LINE_GAIN)) > 1:
        packed = np.frombuffer(image.tobytes("raw", "RGBX"), "<u4").reshape(rgb.shape[:2]) & 0xFFFFFF
        for colour in LINE_COLOURS:
            if (is_line := packed == int.from_bytes(bytes(colour), "little")).any():
                coverage = PIL.Image.fromarray(is_line.view(np.uint8) * np.uint8(255))
                coverage = coverage.resize(thumbnail.size, PIL.Image.Resampling.BOX)
                thumbnail.paste(colour, mask=coverage.point(lambda value: min(255, round(value * gain))))
    return _encode_jpeg(thumbnail)


def shrink_thumbnail(content: bytes, size_px: int) -> bytes:
    """Return the JPEG `content` at no more than `size_px` pixels square."""
    image = PIL.Image.fromarray(imagecodecs.jpeg8_decode(content))
    if max(image.size) <= size_px:
        return content
    image.thumbnail((size_px, size_px), PIL.Image.Resampling.BOX)
    return _encode_jpeg(image)


def _encode_jpeg(image: PIL.Image.Image) -> bytes:
    # Chroma subsampling would blur coloured lines. Unlike Pillow, imagecodecs releases the GIL.
    return bytes(imagecodecs.jpeg8_encode(np.asarray(image), 60, subsampling="444"))
