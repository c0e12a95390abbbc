"""The validated input of the filter, and its intensity range."""

import functools
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from histomode._core.arrays import Array
from histomode._core.errors import InputError
from histomode._core.options import require_number
from histomode._methods.thresholds.blocks import validate_pixels
from histomode._methods.thresholds.histogram import Histogram
from histomode._methods.thresholds.outliers import remove_outliers

# The paper's range radius is 15 of an 8-bit image's 255 levels.
_PAPER_RANGE_RADIUS = 15
BYTE_RANGE = 255
# Enough to detect outliers. The extremes remain exact.
_RANGE_BIN_COUNT = 1024


@dataclass(frozen=True, eq=False)
class FilterInput:
    """An image and its channel axis."""

    image: Array
    channel_axis: int | None
    valid_mask: Array | None
    """False where a masked array is masked."""

    @classmethod
    def from_array(cls, image: ArrayLike, channel_axis: int | None) -> Self:
        pixels, valid_mask = validate_pixels(image, None)
        require_number("channel_axis", channel_axis, min_value=-pixels.ndim, max_value=pixels.ndim - 1, integer=True)
        return cls(pixels, channel_axis, None if valid_mask is None or valid_mask.all() else valid_mask)

    @property
    def spatial_ndim(self) -> int:
        """The number of spatial axes."""
        return self.image.ndim - (self.channel_axis is not None)

    def require_plane_or_stack(self) -> Self:
        if self.spatial_ndim not in (2, 3) or not self.image.size:
            raise InputError(
                f"the image has the shape {self.image.shape}; mean shift needs pixels along 2 or 3 spatial "
                "axes, and channel_axis= for an axis of channels"
            )
        return self

    def view_as_czyx(self, array: Array) -> Array:
        """View an array of the image's shape with the axes C, Z, Y, X."""
        planes = array[None] if self.channel_axis is None else np.moveaxis(array, self.channel_axis, 0)
        return planes[:, None] if self.spatial_ndim == 2 else planes

    @functools.cached_property
    def intensity_range(self) -> tuple[Array, float]:
        """Each channel's minimum and the largest span: of the dtype for 8 bits, otherwise of the inliers."""
        planes = self.view_as_czyx(self.image)
        if planes.dtype.kind != "b" and planes.itemsize == 1:
            return np.full(len(planes), float(np.iinfo(planes.dtype).min)), BYTE_RANGE
        masks = [None] * len(planes) if self.valid_mask is None else self.view_as_czyx(self.valid_mask)
        extremes = []
        for plane, mask in zip(planes, masks, strict=True):
            inliers = remove_outliers(Histogram.of(plane, mask, max_levels=_RANGE_BIN_COUNT))
            extremes.append((inliers.lows[0].item(), inliers.levels[-1].item()) if len(inliers) else (0, 0))
        return np.array([low for low, _ in extremes], float), max(high - low for low, high in extremes)

    def resolve_range_radius(self, requested: float | None) -> float:
        """Return `requested`, or by default the paper's fraction of the intensity range."""
        require_number("range_radius", requested, min_value=0)
        if requested is not None:
            return float(requested)
        return self.intensity_range[1] / (BYTE_RANGE / _PAPER_RANGE_RADIUS)
