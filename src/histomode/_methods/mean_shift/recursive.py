"""The mean-shift filter, repeated until the image's entropy converges."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from histomode._core.arrays import Array
from histomode._core.notes import Note
from histomode._core.options import format_option_name, require_number
from histomode._methods.mean_shift.filter_input import BYTE_RANGE, FilterInput
from histomode._methods.mean_shift.levels import Levels, convert_from_levels, convert_to_levels
from histomode._methods.mean_shift.passes import iterate_passes
from histomode._methods.mean_shift.window import resolve_spatial_radii
from histomode._methods.thresholds.histogram import Histogram


@dataclass(frozen=True, eq=False)
class RecursiveMeanShift:
    """The result of `filter_mean_shift_recursive`.

    Attributes
    ----------
    image : ndarray
        The image after the last pass, with the input's shape and dtype.
    entropies : tuple of float
        The entropy after each pass, in bits.
    converged : bool
        Whether the entropy converged within `max_passes`.
    range_radius : float
        The range radius that every pass used.
    notes : tuple of str
        Messages about the result.
    """

    image: Array = field(repr=False)
    entropies: tuple[float, ...]
    converged: bool
    range_radius: float
    notes: tuple[Note, ...]


def filter_mean_shift_recursive(
    image: ArrayLike,
    spatial_radius: float | Sequence[float] = 12,
    range_radius: float | None = None,
    *,
    tolerance: float = 0.001,
    max_passes: int = 500,
    channel_axis: int | None = None,
) -> RecursiveMeanShift:
    """Repeat `filter_mean_shift` on its own output until the entropy stops changing.

    The entropy is that of 256 bins: the levels of an 8-bit image, or for other types uniform bins across the
    range of the input's values, excluding outliers. With channels it is the mean of their entropies.

    Parameters
    ----------
    image, spatial_radius, range_radius, channel_axis
        As for `filter_mean_shift`. A default range radius is chosen once, from the input.
    tolerance : float
        Stop when two consecutive passes differ in entropy by at most this, in bits.
    max_passes : int
        Stop after this many passes in any case, with a note.

    Returns
    -------
    RecursiveMeanShift
        With `image`, `entropies`, `converged`, `range_radius` and `notes`.

    References
    ----------
    Rodríguez (2008), steps 1 and 2 of Algorithm 2.

    Examples
    --------
    >>> import numpy as np
    >>> import histomode as hm
    >>> smoothed = hm.filter_mean_shift_recursive(np.array([[10, 14, 12, 90, 94, 92]], np.uint8))
    >>> smoothed.image
    array([[12, 12, 12, 92, 92, 92]], dtype=uint8)
    >>> smoothed.entropies
    (1.0, 1.0)
    """
    require_number("tolerance", tolerance, min_value=0)
    require_number("max_passes", max_passes, min_value=1, integer=True)
    source = FilterInput.from_array(image, channel_axis).require_plane_or_stack()
    radii = resolve_spatial_radii(spatial_radius, source.spatial_ndim)
    range_radius = source.resolve_range_radius(range_radius)
    levels = convert_to_levels(source, range_radius)
    first_bins, bins_per_level = _map_levels_to_bins(source, levels)

    entropies: list[float] = []
    for filtered in iterate_passes(levels, radii):
        entropies.append(_compute_entropy(filtered, levels.max_level, first_bins, bins_per_level))
        converged = len(entropies) > 1 and bool(abs(entropies[-1] - entropies[-2]) <= tolerance)
        if converged or len(entropies) == max_passes:
            break

    text = f"The entropy had not converged after pass {max_passes}; raise {format_option_name('max_passes')}."
    notes = () if converged else (Note("entropy_not_converged", text),)
    smoothed = convert_from_levels(filtered, levels, source)
    return RecursiveMeanShift(smoothed, tuple(entropies), converged, range_radius, notes)


def _map_levels_to_bins(source: FilterInput, levels: Levels) -> tuple[Array, float]:
    """Return the bin coordinate of level 0 in each channel, and the number of bins per level."""
    lows, span = source.intensity_range
    level_width = levels.scale.level_width if levels.scale else 1.0
    if not span:
        return np.zeros(len(lows)), 0.0
    return (levels.origin * level_width - lows) / span * BYTE_RANGE, level_width / span * BYTE_RANGE


def _compute_entropy(filtered: Array, max_level: int, first_bins: Array, bins_per_level: float) -> float:
    bits = 0.0
    for plane, first_bin in zip(filtered, first_bins, strict=True):
        histogram = Histogram.of(plane)
        histogram = histogram[histogram.levels <= max_level]
        bins = np.floor(first_bin + histogram.levels * bins_per_level + 0.5).clip(0, BYTE_RANGE)
        counts = np.bincount(bins.astype(int), histogram.counts)
        probabilities = counts[counts > 0] / histogram.total
        bits -= float(probabilities @ np.log2(probabilities))
    return bits / len(filtered)
