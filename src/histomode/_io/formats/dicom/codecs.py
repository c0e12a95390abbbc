"""A pydicom plug-in that decodes JPEG, JPEG-LS and JPEG 2000 with imagecodecs.

pydicom's lossless JPEG plug-ins need a GPL library, and its Pillow plug-in is limited to 8-bit colour.
"""

import contextlib
from typing import Any

import numpy as np
from pydicom import uid
from pydicom.pixels.decoders.base import get_decoder
lazy import imagecodecs

from histomode._core.errors import InputError

PLUGIN = "histomode"
SYNTAXES = (*uid.JPEGTransferSyntaxes, *uid.JPEGLSTransferSyntaxes, *uid.JPEG2000TransferSyntaxes)


def select_plugin(syntax: uid.UID) -> str:
    """Return the ``decoding_plugin`` argument for a transfer syntax."""
    try:
        get_decoder(syntax)
    except NotImplementedError:
        raise InputError(f"compression {syntax.name} is unsupported; export uncompressed") from None
    return PLUGIN if syntax in SYNTAXES else ""


def is_available(syntax: str) -> bool:
    return syntax in SYNTAXES


def decode_frame(encoded: bytes, runner: Any) -> bytes:
    if runner.transfer_syntax in uid.JPEG2000TransferSyntaxes:
        pixels = imagecodecs.jpeg2k_decode(encoded)
        if runner.photometric_interpretation in ("YBR_ICT", "YBR_RCT"):
            runner.set_option("photometric_interpretation", "RGB")
    elif runner.transfer_syntax in uid.JPEGLSTransferSyntaxes:
        pixels = imagecodecs.jpegls_decode(encoded)
    elif b"\xff\xd9" not in encoded[-64:]:
        raise ValueError("a JPEG frame is truncated")
    elif runner.samples_per_pixel == 1:
        pixels = imagecodecs.jpeg_decode(encoded)
    else:
        # Equal colour spaces disable conversion. pydicom converts according to the photometric attribute.
        pixels = imagecodecs.jpeg8_decode(encoded, colorspace="RGB", outcolorspace="RGB")
    if runner.samples_per_pixel > 1:
        runner.set_option("planar_configuration", int(pixels.shape[-1] != runner.samples_per_pixel))
    return np.asarray(pixels).astype(runner.pixel_dtype, copy=False).tobytes()


for _syntax in SYNTAXES:
    with contextlib.suppress(NotImplementedError):  # pydicom has no decoder for JPEG 2000 part 2.
        get_decoder(_syntax).add_plugin(PLUGIN, (__name__, decode_frame.__name__))
