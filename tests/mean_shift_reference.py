"""A reference implementation of the mean-shift filter, in arbitrary-precision integers."""

from fractions import Fraction

import numpy as np


def trace_path(start, positions, values, radii, range_radius):
    """Return the points of a path, and the index of its fixed point or of the start of its cycle."""
    path = [start]
    while True:
        position, level = np.split(np.array(path[-1], object), [len(radii)])
        offsets = positions - position.astype(int)
        scaled = np.divide(offsets, radii, out=np.where(offsets == 0, 0.0, 2.0), where=np.greater(radii, 0))
        (in_window,) = np.nonzero((scaled**2).sum(axis=1) <= 1 + 1e-12)
        in_window = in_window[((values[in_window] - level) ** 2).sum(axis=1) <= Fraction(range_radius) ** 2]
        sums = [*positions[in_window].sum(axis=0).tolist(), *values[in_window].sum(axis=0)]
        point = (
            tuple((2 * total + len(in_window)) // (2 * len(in_window)) for total in sums)
            if len(in_window)
            else path[-1]
        )
        if point in path:
            return path, path.index(point)
        path.append(point)


def trace_paths(image, spatial_radius, range_radius, channel_axis=None):
    """Return the path from each pixel, in raster order."""
    pixels = image[..., None] if channel_axis is None else np.moveaxis(image, channel_axis, -1)
    positions = np.argwhere(np.ones(pixels.shape[:-1]))
    values = np.array([[int(value) for value in pixel] for pixel in pixels.reshape(len(positions), -1)], object)
    radii = np.broadcast_to(np.asarray(spatial_radius, float), pixels.ndim - 1)
    return [
        trace_path((*position.tolist(), *value), positions, values, radii, range_radius)
        for position, value in zip(positions, values, strict=True)
    ]


def filter_reference(image, spatial_radius, range_radius, channel_axis=None):
    filtered = np.empty_like(image)
    pixels = filtered[..., None] if channel_axis is None else np.moveaxis(filtered, channel_axis, -1)
    paths = trace_paths(image, spatial_radius, range_radius, channel_axis)
    modes = [min(point[pixels.ndim - 1 :] for point in path[end:]) for path, end in paths]
    pixels[...] = np.array(modes, object).reshape(pixels.shape)
    return filtered
