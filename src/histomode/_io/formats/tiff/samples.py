"""Interpret the samples of a TIFF pixel as grey, colour, alpha or channels."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from histomode._core.arrays import Array
from histomode._core.errors import InputError
from histomode._io.colour import CMYK_NOTE, convert_cmyk_to_rgb, make_inverted_note
from histomode._io.header import Header

_JPEG_COMPRESSIONS = (6, 7, 33003, 33005, 33007, 34712, 34892)  # Their decoders convert YCbCr.
_GREY_PHOTOMETRICS = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.PALETTE, PHOTOMETRIC.MASK)


def interpret_samples(header: Header, page: Any, *, ignore_palette: bool) -> Header:
    """Return a header whose S axis, if it has one, is RGB, RGB with alpha, or grey with alpha.

    Pass `ignore_palette` for dialects in which a colour table is only a display setting.
    """
    photometric, sample_count = page.photometric, page.samplesperpixel
    if photometric == PHOTOMETRIC.PALETTE and sample_count == 1 and not ignore_palette and page.bitspersample <= 8:
        return _apply_palette(header, page.colormap)
    if photometric == PHOTOMETRIC.MINISWHITE:
        header = replace(header, inverted=True).add_note(make_inverted_note("MinIsWhite"))
    if photometric == PHOTOMETRIC.SEPARATED and sample_count >= 4:
        return _convert_to_rgb(header.add_note(CMYK_NOTE), convert_cmyk_to_rgb)
    if photometric == PHOTOMETRIC.YCBCR and page.compression not in _JPEG_COMPRESSIONS and sample_count == 3:
        return _convert_to_rgb(header, _convert_ycbcr_to_rgb)
    if photometric not in (*_GREY_PHOTOMETRICS, PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR):
        name = getattr(photometric, "name", photometric)
        raise InputError(f"photometric interpretation {name} is unsupported; export as RGB or greyscale")
    if "S" not in header.stored_axes:
        return header
    colour_count = 1 if photometric in _GREY_PHOTOMETRICS else 3
    # Old writers leave the fourth sample of RGBA undeclared.
    may_be_alpha = page.extrasamples[0] != EXTRASAMPLE.UNSPECIFIED if page.extrasamples else colour_count == 3
    if sample_count == colour_count + 1 and may_be_alpha:
        return replace(header, has_alpha=True)
    return header if sample_count == colour_count else _convert_samples_to_channels(header)


def _apply_palette(header: Header, colormap: Array | None) -> Header:
    if colormap is None:
        return header
    # The specification requires 16-bit entries, but some writers store 8-bit values.
    palette = (colormap.T >> (8 if colormap.max() > 255 else 0)).astype(np.uint8)
    if len(palette) == 256 and (palette == np.arange(256)[:, None]).all():
        return header
    return replace(
        header,
        stored_shape=(*header.stored_shape, 3),
        stored_axes=header.stored_axes + "S",
        load_pixels=lambda: palette.take(header.load_pixels(), axis=0),
        load_indices=header.load_pixels,
    )


def _convert_to_rgb(header: Header, convert: Callable[[Array], Array]) -> Header:
    axis = header.stored_axes.index("S")
    return replace(
        header,
        stored_shape=(*header.stored_shape[:axis], *header.stored_shape[axis + 1 :], 3),
        stored_axes=header.stored_axes.replace("S", "") + "S",
        load_pixels=lambda: convert(np.moveaxis(header.load_pixels(), axis, -1)),
    )


def _convert_ycbcr_to_rgb(pixels: Array) -> Array:
    max_value = np.iinfo(pixels.dtype).max
    centred = pixels - np.array([0, 1, 1], np.float32) * ((max_value + 1) // 2)
    matrix = np.array([[1, 1, 1], [0, -0.344136, 1.772], [1.402, -0.714136, 0]], np.float32)  # ITU-R BT.601
    return np.rint(centred @ matrix).clip(0, max_value).astype(pixels.dtype)


def _convert_samples_to_channels(header: Header) -> Header:
    axes = header.stored_axes
    if "C" not in axes:
        return replace(header, stored_axes=axes.replace("S", "C"))
    sizes = header.stored_sizes
    sizes["C"] *= sizes.pop("S")
    target_axis = axes.replace("S", "").index("C") + 1
    return replace(
        header,
        stored_shape=tuple(sizes.values()),
        stored_axes="".join(sizes),
        channel_names=(),
        load_pixels=lambda: np.moveaxis(header.load_pixels(), axes.index("S"), target_axis),
    )
