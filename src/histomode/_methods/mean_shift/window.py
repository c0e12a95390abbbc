"""The spatial window: a disc, a ball or an ellipsoid of pixels."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from histomode._core.arrays import Array
from histomode._core.errors import InputError
from histomode._core.options import format_option_name, require_number

# In pixels. This radius covers any image, and its square is still exact.
_MAX_RADIUS = 2.0**26
# In pixels. Within these limits the sums cannot overflow, and one pass at the limit takes hours.
_MAX_EXTENT, _MAX_WINDOW_PIXELS = 2**18, 2**24
# Includes pixels exactly on the boundary, as with a radius of sqrt(3).
_ROUNDING_TOLERANCE = 1e-14


def resolve_spatial_radii(spatial_radius: float | Sequence[float], spatial_ndim: int) -> tuple[float, ...]:
    """Validate `spatial_radius`, and return it along Z, Y and X."""
    is_per_axis = isinstance(spatial_radius, Sequence | np.ndarray) and np.ndim(spatial_radius) > 0
    radii = list(spatial_radius) if is_per_axis else [spatial_radius] * spatial_ndim  # type: ignore[arg-type]
    if len(radii) != spatial_ndim or any(radius is None for radius in radii):
        raise InputError(
            f"{format_option_name('spatial_radius')} is {spatial_radius!r}; pass one number, "
            f"or one for each of the {spatial_ndim} spatial axes"
        )
    for radius in radii:
        require_number("spatial_radius", radius, min_value=0)
    return (0.0,) * (3 - spatial_ndim) + tuple(min(float(radius), _MAX_RADIUS) for radius in radii)  # type: ignore[arg-type]


def compute_axis_radii(radius: float, spacing: Sequence[float | None]) -> list[float]:
    """Return per-axis radii of a physically round window. The finest axis and unknown ones get `radius`."""
    min_spacing = min(filter(None, spacing), default=1.0)
    return [radius * (min_spacing / distance) if distance else radius for distance in spacing]


@dataclass(frozen=True, eq=False)
class Window:
    """The pixel offsets in a point's window."""

    rows: Array
    """Each row's dz, dy and half-width."""
    extent: tuple[int, ...]
    """The maximum offset along Z, Y and X."""
    size: int
    """In pixels."""

    @property
    def spatial_ndim(self) -> int:
        return 3 if self.extent[0] else 2


def make_window(radii: tuple[float, ...], shape: tuple[int, ...]) -> Window:
    """Build the window for `radii`, clipped to the extent of an image of `shape`."""
    extent = tuple(min(int(radius), length - 1) for radius, length in zip(radii, shape, strict=True))
    if max(extent) > _MAX_EXTENT or math.prod(2 * half + 1 for half in extent) > _MAX_WINDOW_PIXELS:
        size = "×".join(str(2 * half + 1) for half in extent if half)
        raise InputError(
            f"the window would be {size} pixels, but the limits are {_MAX_WINDOW_PIXELS:,} in total and "
            f"a radius of {_MAX_EXTENT:,}; lower {format_option_name('spatial_radius')}"
        )
    return _build_window(radii, extent)


@functools.lru_cache(maxsize=4)
def _build_window(radii: tuple[float, ...], extent: tuple[int, ...]) -> Window:
    # Scaled to the maximum radius, a round window is tested in exact integers.
    max_radius = max(radii)
    along_z, along_y, along_x = (
        (np.arange(-half, half + 1) * (max_radius / radius if half else 0)) ** 2
        for half, radius in zip(extent, radii, strict=True)
    )
    max_squared_dx = max_radius**2 * (1 + _ROUNDING_TOLERANCE) - np.add.outer(along_z, along_y)
    half_widths = np.searchsorted(along_x[extent[2] :], max_squared_dx, side="right") - 1
    z, y = np.nonzero(half_widths >= 0)
    rows = np.column_stack([z - extent[0], y - extent[1], half_widths[z, y]])
    return Window(rows, extent, size=int(np.sum(2 * rows[:, 2] + 1)))
