"""The scale bar of an overlay."""

import functools
import importlib.util
import math
from pathlib import Path

import numpy as np
import PIL.Image
from PIL import ImageDraw, ImageFont

from histomode._core.arrays import Array

_MIN_IMAGE_PX = 128  # On a smaller image the bar would hide much of the result.
_MAX_WIDTH_FRACTION = 0.2


def draw_scale_bar(rgb: Array, pixel_size_um: float) -> Array:
    """Draw a bar of 1, 2 or 5 times a power of ten in the bottom right corner of `rgb`, in place."""
    height, width = rgb.shape[:2]
    if min(height, width) < _MIN_IMAGE_PX:
        return rgb
    max_um = _MAX_WIDTH_FRACTION * width * pixel_size_um
    power = 10.0 ** math.floor(math.log10(max_um))
    length_um = max(factor * power for factor in (1, 2, 5) if factor * power <= max_um)
    text = f"{length_um / 1000:g} mm" if length_um >= 1000 else f"{length_um:g} µm"
    font_px = max(10, min(width // 40, height // 12))
    font, margin, bar_px = _load_font(font_px), font_px // 3, round(length_um / pixel_size_um)
    size = max(bar_px, math.ceil(font.getlength(text))) + 2 * margin, font_px + 4 * margin
    label = PIL.Image.new("RGB", size, "white")
    draw, left = ImageDraw.Draw(label), (size[0] - bar_px) // 2
    draw.text((size[0] / 2, margin + font_px / 2), text, "black", font, "mm")
    draw.rectangle((left, size[1] - 2 * margin, left + bar_px - 1, size[1] - margin - 1), "black")
    rgb[-size[1] :, -size[0] :] = np.asarray(label)
    return rgb


@functools.cache
def _load_font(size_px: int) -> ImageFont.FreeTypeFont:
    """Load Matplotlib's font without importing Matplotlib. Pillow's own has no µ."""
    package = Path(getattr(importlib.util.find_spec("matplotlib"), "origin", "")).parent
    return ImageFont.truetype(package / "mpl-data" / "fonts" / "ttf" / "DejaVuSans.ttf", size_px)
