"""One pass of the mean-shift filter."""

from collections.abc import Sequence

from numpy.typing import ArrayLike

from histomode._core.arrays import Array
from histomode._methods.mean_shift.filter_input import FilterInput
from histomode._methods.mean_shift.levels import convert_from_levels, convert_to_levels
from histomode._methods.mean_shift.passes import iterate_passes
from histomode._methods.mean_shift.window import resolve_spatial_radii


def filter_mean_shift(
    image: ArrayLike,
    spatial_radius: float | Sequence[float] = 12,
    range_radius: float | None = None,
    *,
    channel_axis: int | None = None,
) -> Array:
    """Smooth an image and keep its edges, by assigning each pixel the level of its mode.

    A point starts at a pixel's position and level. It moves to the mean of the pixels that lie within both
    radii of it, rounded to integer positions and levels (halves up), until it converges. A point that
    enters a cycle takes the cycle's lowest level.

    Parameters
    ----------
    image : array_like
        2-D or 3-D, of integers or floats. Pixels that are not finite or are masked (in a masked array) are
        excluded from all windows and keep their values.
    spatial_radius : float or sequence of float
        In pixels; one number, or one for each spatial axis.
    range_radius : float, optional
        In the image's own units; across channels it is a Euclidean distance. The default is 15 for 8-bit
        images, and for others 15/255 of the range of their values, excluding outliers.
    channel_axis : int, optional
        The axis of colours or channels. Without it, every axis is spatial.

    Returns
    -------
    ndarray
        The filtered image, with the same shape and dtype.

    References
    ----------
    Rodríguez (2008), Algorithm 1, with the uniform kernel of equation 8.

    Examples
    --------
    >>> import numpy as np
    >>> import histomode as hm
    >>> hm.filter_mean_shift(np.array([[10, 14, 12, 90, 94, 92]], np.uint8))
    array([[12, 12, 12, 92, 92, 92]], dtype=uint8)
    """
    source = FilterInput.from_array(image, channel_axis).require_plane_or_stack()
    radii = resolve_spatial_radii(spatial_radius, source.spatial_ndim)
    levels = convert_to_levels(source, source.resolve_range_radius(range_radius))
    return convert_from_levels(next(iterate_passes(levels, radii)), levels, source)
