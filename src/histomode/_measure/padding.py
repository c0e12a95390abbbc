"""The zeros with which a mosaic is padded where nothing was scanned. They are neither background nor sample."""

import functools
from dataclasses import replace

import numpy as np

from histomode._core.arrays import Array
from histomode._core.image import Image
from histomode._ndimage.morphology import dilate, erode
from histomode._ndimage.resample import reduce_blocks, repeat_pixels

_BLOCK_PX = 8
_SCANNED_RADIUS_BLOCKS = 7  # A scanned area is over 100 pixels wide.
_MIN_WIDE_FRACTION = 0.5  # Fraction of the blocks that have any signal.
_STRAIGHT_EDGE_PX, _MIN_STRAIGHT_FRACTION = 16, 0.7  # The fraction is of the edges between zeros and other values.


def exclude_padding(image: Image, *, is_tile: bool = False) -> Image:
    """Return one time point with its padding marked as invalid. Padding is 0 in every channel and plane.

    An image of zeros is an empty field, but with `is_tile` it lies inside the padding.
    """
    axes = image.label_axes
    if not {"Y", "X"} <= set(axes) or image.data.all():
        return image
    other_axes = tuple(index for index, axis in enumerate(axes) if axis not in "YX")
    has_signal = functools.reduce(np.logical_or, (data.any(axis=other_axes) for data in image.channels().values()))
    padding = ~has_signal if is_tile and not has_signal.any() else _detect_padding(~has_signal)
    if padding is None:
        return image
    valid_mask = np.broadcast_to(np.expand_dims(~padding, other_axes), [image.sizes[axis] for axis in axes])
    return replace(image, mask=valid_mask & (True if image.mask is None else image.mask))


def _detect_padding(is_zero: Array) -> Array | None:
    """Return the solid areas of `is_zero`, or None if they are a background of 0 around narrow or curved objects."""
    is_zero_block = reduce_blocks(is_zero, _BLOCK_PX, np.logical_and)
    if not is_zero_block.any() or _measure_straight_fraction(is_zero) < _MIN_STRAIGHT_FRACTION:
        return None
    is_wide = dilate(erode(~is_zero_block, _SCANNED_RADIUS_BLOCKS), _SCANNED_RADIUS_BLOCKS)
    if np.count_nonzero(is_wide) <= _MIN_WIDE_FRACTION * np.count_nonzero(~is_zero_block):
        return None
    return is_zero & repeat_pixels(dilate(is_zero_block, 2), _BLOCK_PX, is_zero.shape)


def _measure_straight_fraction(mask: Array) -> float:
    """Return the fraction of the outline of `mask` that runs straight along a row or a column."""
    straight_count = edge_count = 0
    for plane in mask, mask.T:
        edges = np.diff(plane[: len(plane) - len(plane) % _STRAIGHT_EDGE_PX], axis=1)
        segments = edges.reshape(len(edges) // _STRAIGHT_EDGE_PX, _STRAIGHT_EDGE_PX, edges.shape[1])
        straight_count += _STRAIGHT_EDGE_PX * int(np.count_nonzero(segments.all(axis=1)))
        edge_count += int(np.count_nonzero(edges))
    return straight_count / max(edge_count, 1)
