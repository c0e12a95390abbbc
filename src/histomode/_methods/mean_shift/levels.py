"""Conversion between pixels of any dtype and the unsigned integer levels that the kernels sum exactly."""

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from histomode._core.arrays import Array
from histomode._core.threads import map_threads
from histomode._methods.mean_shift.filter_input import FilterInput

# Fine enough to approximate continuous values, while 16 bits span 30 range radii.
_FLOAT_LEVELS_PER_RADIUS = 2048
# Levels, and their differences, must fit in 64 bits.
_MAX_LEVEL = 2**60
# Floats are converted in chunks that fit in the cache.
_CHUNK_PIXELS = 2**16


class FloatScale(NamedTuple):
    """The quantization of floats to levels."""

    level_width: float
    lows: Array
    highs: Array
    """Each channel's minimum and maximum, to which converted values are clipped."""


@dataclass(frozen=True, eq=False)
class Levels:
    """An image as integer levels, relative to each channel's `origin`."""

    values: Array
    """Contiguous, with axes C, Z, Y, X, in the narrowest dtype that the kernels support."""
    max_level: int
    """Excluded pixels have a value above this, out of range of every level."""
    radius: int
    squared_radius: int
    origin: Array
    scale: FloatScale | None
    """None if the levels are the image's own integers."""


def convert_to_levels(source: FilterInput, range_radius: float) -> Levels:
    """Convert integers by an offset, and floats by fine quantization anchored at zero."""
    planes = source.view_as_czyx(source.image)
    mask = None if source.valid_mask is None else np.asarray(source.view_as_czyx(source.valid_mask).all(0))
    if planes.dtype.kind == "f":
        return _quantize_floats(planes, mask, range_radius)

    lows, highs = _find_extremes(planes, None)
    max_level = max(int(high) - int(low) for low, high in zip(lows, highs, strict=True))
    radius = min(range_radius, _get_diagonal(max_level, len(planes)))
    max_squared_distance = radius**2 if len(planes) == 1 else len(planes) * (radius + 1) ** 2
    if max_level > _MAX_LEVEL or max_squared_distance >= 2**64:
        return _quantize_floats(planes, mask, range_radius)
    values = planes.astype(_select_dtype(len(planes), max_level, math.floor(radius), mask), order="C")
    if lows.any():
        values -= lows.astype(values.dtype).reshape(-1, 1, 1, 1)  # The difference is exact modulo the dtype.
    return _make_levels(values, mask, max_level, radius, lows, None)


def _find_extremes(planes: Array, mask: Array | None) -> tuple[Array, Array]:
    """Return each channel's minimum and maximum."""
    valid_values = [plane if mask is None else plane[mask] for plane in planes]
    valid_values = [values if values.size else np.zeros(1, planes.dtype) for values in valid_values]
    return np.array([v.min() for v in valid_values]), np.array([v.max() for v in valid_values])


def _get_diagonal(span: float, channels: int) -> float:
    """Return a radius that includes every pair of values; all larger radii are equivalent."""
    return span * math.ceil(math.sqrt(channels))


def _select_dtype(channels: int, max_level: int, radius: int, mask: Array | None) -> np.dtype[np.unsignedinteger]:
    max_with_margin = max_level + 2 * radius + 1
    if channels > 1:
        return np.min_scalar_type(max(max_with_margin, channels * (radius + 1) ** 2))
    # Two clipped copies can replace the margin: see `BandLayout.split_level`.
    return np.min_scalar_type(max(max_level if mask is None else max_with_margin, 4 * radius + 3))


def _make_levels(
    values: Array, mask: Array | None, max_level: int, radius: float, origin: Array, scale: FloatScale | None
) -> Levels:
    integer_radius = math.floor(radius)
    if mask is not None:
        np.copyto(values, max_level + integer_radius + 1, where=~mask)
    squared_radius = integer_radius**2 if integer_radius == radius else math.floor(radius**2)
    return Levels(values, max_level, integer_radius, squared_radius, origin, scale)


def _quantize_floats(planes: Array, mask: Array | None, range_radius: float) -> Levels:
    # A float too large to quantize has a precision coarser than the radius, so it is excluded like NaN.
    max_magnitude = np.float64(min(_MAX_LEVEL * (range_radius or 1) / _FLOAT_LEVELS_PER_RADIUS, 1e307))
    lows, highs = _find_extremes(planes, mask)
    if not ((lows > -max_magnitude) & (highs < max_magnitude)).all():
        usable = np.asarray(((planes > -max_magnitude) & (planes < max_magnitude)).all(axis=0))
        mask = usable if mask is None else usable & mask
        lows, highs = _find_extremes(planes, mask)

    diagonal = _get_diagonal(float(np.max(highs.astype(float) - lows.astype(float))), len(planes))
    min_level_width = max(float(np.abs([lows, highs], dtype=float).max()) / _MAX_LEVEL, math.ulp(0))
    level_width = max(min(range_radius or math.inf, diagonal) / _FLOAT_LEVELS_PER_RADIUS, min_level_width)
    radius = _FLOAT_LEVELS_PER_RADIUS if range_radius else 0
    if range_radius > diagonal:
        radius += len(planes)  # Rounding must not put any pair of pixels out of range.
    origin, last = (np.rint(ends.astype(float) / level_width).astype(np.int64) for ends in (lows, highs))
    max_level = int(np.max(last - origin))
    values = np.empty(planes.shape, _select_dtype(len(planes), max_level, radius, mask))

    def convert_chunk(chunk: tuple[int, slice, slice]) -> None:
        with np.errstate(all="ignore"):  # Excluded pixels are overwritten later.
            scaled = np.divide(planes[chunk], level_width, dtype=float)
            rounded = np.rint(scaled, out=scaled).astype(np.int64)
        np.subtract(rounded, origin[chunk[0]], out=values[chunk], casting="unsafe")

    map_threads(convert_chunk, _list_chunks(planes.shape))
    return _make_levels(values, mask, max_level, radius, origin, FloatScale(level_width, lows, highs))


def _list_chunks(shape: tuple[int, ...]) -> list[tuple[int, slice, slice]]:
    channels, depth, height, width = shape
    slices, lines = 1 + _CHUNK_PIXELS // (height * width), 1 + _CHUNK_PIXELS // width
    starts = itertools.product(range(channels), range(0, depth, slices), range(0, height, lines))
    return [(channel, slice(z, z + slices), slice(y, y + lines)) for channel, z, y in starts]


def convert_from_levels(filtered: Array, levels: Levels, source: FilterInput) -> Array:
    """Convert filtered levels to the source's dtype and shape. Unchanged levels keep their exact values."""
    output = np.empty(source.image.shape, source.image.dtype)
    planes, originals, scale = source.view_as_czyx(output), source.view_as_czyx(source.image), levels.scale
    if scale is None:
        origin = levels.origin.astype(f"u{output.itemsize}").reshape(-1, 1, 1, 1)
        np.add(filtered, origin, out=planes, casting="unsafe")
        if source.valid_mask is not None:
            np.copyto(planes, originals, where=filtered > levels.max_level)
        return output

    def convert_chunk(chunk: tuple[int, slice, slice]) -> None:
        low, high = float(scale.lows[chunk[0]]), float(scale.highs[chunk[0]])
        values = (filtered[chunk] + float(levels.origin[chunk[0]])) * scale.level_width
        if output.dtype.kind != "f":
            # As a float, the maximum 64-bit integer rounds up out of range.
            values, high = np.rint(values), min(high, math.nextafter(np.iinfo(output.dtype).max + 1, 0))
        planes[chunk] = values.clip(low, high, out=values)
        np.copyto(planes[chunk], originals[chunk], where=filtered[chunk] == levels.values[chunk])

    map_threads(convert_chunk, _list_chunks(planes.shape))
    return output
