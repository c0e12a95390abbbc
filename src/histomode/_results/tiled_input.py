"""Choosing between loading an image and processing it in tiles."""

import math

from histomode._core.files import resolve_path
from histomode._core.options import InputOptions
from histomode._io.pyramid import Pyramid, open_pyramid
from histomode._results.sources import Source

COMPUTE_PROGRESS_FRACTION = 0.8  # Fraction of a tiled image's run time; writing its files takes the rest.

_MIN_TILE_GB = 0.05  # A lower size_limit_gb cannot hold a tile either.


def open_if_large(source: Source, options: InputOptions, max_voxel_count: int) -> Pyramid | None:
    """Open a file that supports windowed reads and exceeds `max_voxel_count` or ``options.size_limit_gb``."""
    path = resolve_path(source)
    pyramid = open_pyramid(path, options.series) if path else None
    if not pyramid or pyramid.metadata.label_axes not in ("YX", "ZYX", "TYX", "TZYX"):
        return None
    image = pyramid.metadata
    voxel_count = math.prod(image.sizes[axis] for axis in image.label_axes)
    is_large = voxel_count > max_voxel_count or image.data.nbytes / 1e9 > options.size_limit_gb
    return pyramid if is_large and options.size_limit_gb >= _MIN_TILE_GB else None
