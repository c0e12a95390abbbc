"""Colour and display conventions that several formats share."""

import numpy as np

from histomode._core.arrays import Array
from histomode._core.notes import Note

CMYK_NOTE = Note("cmyk_converted", "CMYK values were converted to RGB without a colour profile.")

_EXIF_TRANSFORMS = {
    2: "mirrored horizontally",
    3: "rotated by 180°",
    4: "mirrored vertically",
    5: "transposed",
    6: "rotated 90° clockwise",
    7: "transposed about the anti-diagonal",
    8: "rotated 90° anticlockwise",
}


def make_orientation_notes(orientation: int | None) -> tuple[Note, ...]:
    """Describe the transform that an EXIF or TIFF orientation tag specifies. Readers do not apply it."""
    if orientation not in _EXIF_TRANSFORMS:
        return ()
    text = (
        f"The EXIF orientation tag makes viewers show the image {_EXIF_TRANSFORMS[orientation]}; "
        "pixels and labels keep the stored orientation."
    )
    return (Note("orientation_not_applied", text),)


def make_inverted_note(photometric: str) -> Note:
    text = f"The file is {photometric}: low values are white. Values are as stored, and are displayed inverted."
    return Note("inverted_display", text)


def get_white_value(dtype: np.dtype[np.generic]) -> int:
    """Return the maximum of an unsigned dtype, and 1 for any other."""
    return 256**dtype.itemsize - 1 if dtype.kind == "u" else 1


def convert_cmyk_to_rgb(cmyk: Array) -> Array:
    """Convert the first four samples of the last axis."""
    white = get_white_value(cmyk.dtype)
    rgb = (white - cmyk[..., :3]).astype(np.float32) * (white - cmyk[..., 3:4]) / white
    return (np.rint(rgb) if cmyk.dtype.kind == "u" else rgb).astype(cmyk.dtype)
