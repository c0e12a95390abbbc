"""Conversion of pixels of any dtype to float32, independent of the camera's offset and gain."""

import numpy as np

from histomode._core.arrays import Array

_MIN_HOT_PIXEL_HEIGHT = 6.0  # In nucleus contrasts. Smoothing suppresses weaker ones.
_MAX_MAGNITUDE = 1e6  # After normalization. Clipping keeps squares and sums within float32.


def make_valid_mask(pixels: Array) -> Array:
    """Return a mask of the pixels that are finite and not masked."""
    data = np.ma.getdata(pixels)
    valid_mask = np.isfinite(data) if data.dtype.kind == "f" else np.ones(data.shape, bool)
    return valid_mask & ~np.ma.getmaskarray(pixels) if np.ma.isMaskedArray(pixels) else valid_mask


def normalize_intensity(pixels: Array, offset: float, scale: float) -> Array:
    """Return ``(pixels - offset) / scale`` as float32. The subtraction is exact for integers."""
    data = np.ma.getdata(pixels)
    if data.dtype.kind != "f" and data.itemsize <= 2:
        values = np.subtract(data, offset, dtype=np.float32, order="C")
        values *= np.float32(1 / scale)
        return values
    values = np.subtract(data, offset, dtype=np.float64, order="C")
    limit = _MAX_MAGNITUDE * abs(scale)
    return np.divide(values.clip(-limit, limit, out=values), scale, out=values).astype(np.float32)


def remove_hot_pixels(values: Array) -> Array:
    """Replace, in place, pixels far above their four neighbours. `values` are in nucleus contrasts."""
    flat_values, width = values.ravel(), values.shape[-1]
    bright_indices = np.flatnonzero(flat_values > _MIN_HOT_PIXEL_HEIGHT)
    neighbour_max = flat_values.take(bright_indices + np.array([[-1], [1], [-width], [width]]), mode="wrap").max(axis=0)
    is_hot = flat_values[bright_indices] > _MIN_HOT_PIXEL_HEIGHT + 2 * np.abs(neighbour_max)
    flat_values[bright_indices[is_hot]] = neighbour_max[is_hot]
    return values


def compute_mean_absolute_deviation(pixels: Array) -> float:
    """Return the mean absolute deviation of the valid pixels, or 0 if there are none."""
    values = np.ma.getdata(pixels)[make_valid_mask(pixels)].astype(float)
    return float(np.abs(values - values.mean()).mean()) if len(values) else 0.0
