"""The calibration of a fluorescence image, and the preparation of its pixels for the network."""

from dataclasses import dataclass

from histomode._core.arrays import Array
from histomode._jobs.nuclei.detection import Calibration
from histomode._jobs.nuclei.features import compute_fluorescence_features, subtract_background
from histomode._jobs.nuclei.normalization import make_valid_mask, normalize_intensity, remove_hot_pixels
from histomode._ndimage.filters import blur_gaussian
from histomode._ndimage.resample import fill_invalid, rescale

# The network splits more readily at a larger scale. That suits packed tissue, but fragments lobed nuclei.
PACKED_WORKING_DIAMETER_PX, _SPARSE_WORKING_DIAMETER_PX = 13.7, 12.0

_MIN_RESOLVED_PX, _UNRESOLVED_WORKING_DIAMETER_PX = 5.0, 16.0  # A smaller nucleus is a spot, with a narrower core.
_UNRESOLVED_SIGMA_PX = 0.6  # Enlarged that much, unsmoothed pixel noise looks like granular debris.
_MIN_SOFT_EDGE = 0.45  # In diameters. Spots with so wide an edge lose nothing by that smoothing.
_MIN_NATIVE_PX = 9.0  # Sparse nuclei of this size gain nothing from being enlarged.


@dataclass(frozen=True)
class FluorescenceCalibration(Calibration):
    """The calibration of bright nuclei on a darker background.

    Attributes
    ----------
    offset, contrast : float
        The median grey level, and the height of a typical nucleus above its background.
    noise, nuclear_noise : float
        The per-pixel standard deviation in the background and inside nuclei, as a fraction of that height.
    """

    modality = "fluorescence"

    offset: float
    contrast: float
    noise: float
    nuclear_noise: float

    def resample(self, pixels: Array) -> Array:
        values = fill_invalid(normalize_intensity(pixels, self.offset, self.contrast), make_valid_mask(pixels))
        values = remove_hot_pixels(values)
        is_soft = (self.edge_width or 0) > _MIN_SOFT_EDGE
        if self.diameter_px[-1] < (_MIN_NATIVE_PX if is_soft else _MIN_RESOLVED_PX):
            values = blur_gaussian(values, (0, _UNRESOLVED_SIGMA_PX, _UNRESOLVED_SIGMA_PX))
        return rescale(values, self.pixel_sizes)

    def compute_features(self, plane: Array) -> tuple[Array, Array]:
        signal = subtract_background(plane)
        return signal, compute_fluorescence_features(signal)


def choose_sparse_working_diameter(diameter_px: float) -> float:
    """Return the diameter to which nuclei of `diameter_px` are resampled, outside packed tissue."""
    if diameter_px < _MIN_RESOLVED_PX:
        return _UNRESOLVED_WORKING_DIAMETER_PX
    return diameter_px if _MIN_NATIVE_PX <= diameter_px < _SPARSE_WORKING_DIAMETER_PX else _SPARSE_WORKING_DIAMETER_PX
