"""Neighbour differences of sampled pixels: the spatial information that a histogram lacks."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from histomode._core.arrays import Array
from histomode._methods.thresholds.blocks import make_golden_ratio_sequence

type Patch = tuple[Array, Array | None]  # Pixels and their mask.

_SAMPLE_COUNT = 1 << 15  # Per patch. The smallest admissible class still gets dozens of samples.
_NEIGHBOUR_OFFSETS = ((-1, 1), (4,), (8,))  # Along each axis, in pixels.
# Growth rate of the differences from 4 to 8 px over that from 1 to 4 px: 2.4 in a smooth field, 1 at edges.
_MIN_SMOOTH_GROWTH_RATIO = 1.6
_MIN_OBJECT_PIXELS = 16  # A smaller group of outliers is treated as defective pixels.
_MAX_SOLID_ROUGHNESS = 0.3  # Over the squared height: 0.25 for a 4×4 square, 0.5 for a line, 1 for a pixel.


class Texture(NamedTuple):
    """Sampled values, and the mean squared difference of each from the pixels at distances 1, 4 and 8."""

    values: Array
    differences: Array  # One row per distance. The last two are NaN where there is no such pixel.
    dimensions: int

    @property
    def roughness(self) -> Array:
        return self.differences[0]

    def count_features(self, pixel_count: float, low: float, high: float) -> float:
        """Estimate the number of independent features in a value range; `pixel_count` for white noise."""
        in_range = (self.values >= low) & (self.values <= high)
        if self.dimensions < 2 or not in_range.any() or not (variance := self.values[in_range].var()):
            return pixel_count
        roughness = self.roughness[in_range].mean()
        complete = self.differences[:, in_range & np.isfinite(self.differences).all(axis=0)]
        if complete.size:  # With white noise on a smooth field, only the field has features.
            first, second = np.diff(complete, axis=0) / [[3], [4]]
            excess = second - _MIN_SMOOTH_GROWTH_RATIO * first
            if excess.mean() > 3 * excess.std() / np.sqrt(excess.size):
                roughness = min(roughness, abs(second.mean()) / (8 + 4))
        return max(pixel_count * (roughness / variance) ** (self.dimensions / 2), 1)


def is_solid(sample_counts: Array, roughness: Array, height: Array | float) -> Array:
    """Return whether pixels with this count, mean roughness and height above background form objects."""
    return (sample_counts >= _MIN_OBJECT_PIXELS) & (roughness < _MAX_SOLID_ROUGHNESS * np.square(height))


def _measure_patch(pixels: Array, mask: Array | None, selection: Array | None, low: float, high: float) -> Texture:
    """Measure a sample of the pixels in `selection` against neighbours with values from `low` to `high`."""
    candidates = None if selection is None else np.flatnonzero(selection)
    count = pixels.size if candidates is None else candidates.size
    fractions = np.sort(make_golden_ratio_sequence(_SAMPLE_COUNT)) if count > _SAMPLE_COUNT else None
    indices = np.arange(count) if fractions is None else (fractions * count).astype(np.intp)
    coordinates = np.unravel_index(indices if candidates is None else candidates[indices], pixels.shape)

    def read_neighbours(axis: int, offset: int) -> Array:
        shifted = (coordinates[axis] + offset).clip(0, pixels.shape[axis] - 1)
        index = (*coordinates[:axis], shifted, *coordinates[axis + 1 :])
        values = pixels[index].astype(np.float64)
        usable = (shifted == coordinates[axis] + offset) & np.isfinite(values)
        usable &= (values >= low) & (values <= high)
        return np.where(usable if mask is None else usable & mask[index], values, np.nan)

    values, differences = read_neighbours(0, 0), np.empty((len(_NEIGHBOUR_OFFSETS), indices.size))
    for row, offsets in zip(differences, _NEIGHBOUR_OFFSETS, strict=True):
        squares = np.square([read_neighbours(a, d) - values for a in range(pixels.ndim) for d in offsets])
        with np.errstate(invalid="ignore"):
            row[:] = np.nansum(squares, axis=0) / np.isfinite(squares).sum(axis=0)
    keep_mask = np.isfinite(differences[0])
    return Texture(values[keep_mask], differences[:, keep_mask], sum(length > 1 for length in pixels.shape))


def measure_texture(patches: Iterable[Patch], low: float, high: float, *, has_outliers: bool) -> Texture:
    """Sample the inliers (`low` to `high`) against each other, and any outliers against all pixels."""
    textures = [Texture(np.zeros(0), np.zeros((len(_NEIGHBOUR_OFFSETS), 0)), 0)]
    for pixels, mask in patches:
        textures.append(_measure_patch(pixels, mask, mask, low, high))
        if has_outliers:
            out_of_range = (pixels < low) | (pixels > high)
            outlier_mask = out_of_range if mask is None else out_of_range & mask
            textures.append(_measure_patch(pixels, mask, outlier_mask, -np.inf, np.inf))
    values, differences, dimensions = zip(*textures, strict=True)
    return Texture(np.concatenate(values), np.hstack(differences), max(dimensions))
