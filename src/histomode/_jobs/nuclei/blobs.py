"""Detection of blobs at one scale of a plane, with measures of their resemblance to a nucleus."""

import functools
import math

import numpy as np

from histomode._compiler.jit import kernel
from histomode._core.arrays import Array
from histomode._ndimage.filters import apply_maximum_filter, blur_gaussian

BLOB_RADIUS_PX = 2.6  # The radius at which the difference of Gaussians (DoG) responds most.
_FINE_SIGMA_PX, _COARSE_SIGMA_PX = 1.3, 2.2  # Applied in sequence, they span one octave.
_RADIUS_RANGE = (0.72, 2.0)  # In blob radii. Other sizes are traced better in another octave.
_MAX_BLOB_COUNT = 500  # Per octave and plane; more would not change the selected scale.
_PIXELS_PER_BLOB = 40  # The densest packing of nuclei. Excess peaks are dropped, weakest first.
_MIN_PEAK_RATIO = 1e-4  # Relative to the highest peak. Lower peaks are float32 rounding error.

_RAY_COUNT, _SAMPLES_PER_RAY = 16, 20
_RAY_SPACING_PX = 0.338  # A ray spans 2.6 radii, enough to exit a nucleus along its major axis.
_CORE_SAMPLE_COUNT = 4  # Samples at the start of a ray that are assumed to be inside the blob.
_PADDING_PX = 16  # At least the length of a ray.

# The largest values that blobs in white or smooth noise reach, in median slopes and in standard deviations.
_MAX_NOISE_SLOPE, _MAX_NOISE_HEIGHT_SD = 6.0, 7.0
# A Gaussian spot has no sharper outline than noise. It gets this quality if it is round, clearly stronger than
# noise, and small enough (in blob radii) for its rays to reach the background.
_SPOT_QUALITY, _MIN_SPOT_ROUNDNESS, _MIN_SPOT_STRENGTH, _MAX_SPOT_RADIUS = 0.5, 0.85, 1.4, 1.5
_BORDER_STRENGTH_FACTOR = 0.6  # Reflection at the image border exaggerates noise blobs.
_DOG_SD_PER_SLOPE = 0.7  # In white noise, the SD of the DoG divided by the median slope along a ray.
# In grey levels: the noise that rounding to integers can hide.
_QUANTIZATION_SLOPE, _QUANTIZATION_SD = 0.25, 0.09
_MAD_TO_SD = 1.4826
_SAMPLE_COUNT = 2048
_EPSILON = 1e-30

_FIELDS = (
    "y",
    "x",
    "diameter",  # In pixels, as are y and x.
    "contrast",
    # Roundness times the fraction of the contrast that is lost at the outline, from 0 to 1.
    "quality",
    "edge_width",  # In pixels.
    "strength",  # Significance. Noise stays below 1.
    "visible_fraction",  # Fraction of the width inside the image; the rest is reflected padding.
    "sign",  # 1 for a bright blob, -1 for a dark one.
    "plane_index",
)
BLOB_DTYPE = np.dtype([(name, float) for name in _FIELDS])


def find_blobs(pyramid: list[Array], valid_mask: Array, octave: int, quantum: float) -> Array:
    """Find the bright and dark blobs with a radius of about ``BLOB_RADIUS_PX * 2**octave`` pixels.

    Parameters
    ----------
    pyramid : list of ndarray
        A plane and its successive downsamplings by 2.
    valid_mask : ndarray of bool
        In the shape of ``pyramid[octave]``.
    octave : int
    quantum : float
        The difference between adjacent grey levels.

    Returns
    -------
    ndarray of BLOB_DTYPE
        Coordinates and lengths are in pixels of ``pyramid[0]``.
    """
    fine = blur_gaussian(pyramid[octave], _FINE_SIGMA_PX)
    dog = fine - blur_gaussian(fine, _COARSE_SIGMA_PX)
    y, x = _find_peaks(np.abs(dog), valid_mask)

    # Outlines are traced one octave finer than the octave of detection.
    tracing_plane, zoom = (pyramid[octave - 1], 2) if octave else (pyramid[0], 1)
    plane = np.pad(tracing_plane, _PADDING_PX, "symmetric")
    width, (corners, weights) = plane.shape[1], _build_ray_tables(zoom)
    centres, signs = (y * zoom + _PADDING_PX) * width + x * zoom + _PADDING_PX, np.sign(dog[y, x])
    measurements = np.zeros((6, len(centres)))
    _trace_outlines(plane.ravel(), width, centres, signs, corners[0] * width + corners[1], weights, measurements)
    radius, contrast, sharpness, slope, outer_slope, roundness = measurements

    # A blob is significant if its outline is steep relative to the background or, in white noise, if its DoG
    # response is high.
    background_slope = (
        max(_estimate_median_slope(tracing_plane, valid_mask), _QUANTIZATION_SLOPE * quantum) * _RAY_SPACING_PX * zoom
    )
    dog_sd = _MAD_TO_SD * _compute_positive_median(np.abs(dog[valid_mask][:: dog.size // _SAMPLE_COUNT | 1]))
    dog_sd = max(dog_sd, _QUANTIZATION_SD * quantum / 2**octave)
    relative_slope = slope / np.maximum(background_slope, outer_slope) / _MAX_NOISE_SLOPE
    height = np.abs(dog[y, x]) / np.maximum(dog_sd, _DOG_SD_PER_SLOPE * outer_slope / zoom) / _MAX_NOISE_HEIGHT_SD
    border_distance = np.min([y, x, dog.shape[0] - 1 - y, dog.shape[1] - 1 - x], axis=0)

    sample_spacing = _RAY_SPACING_PX * 2**octave
    blobs = np.zeros(len(centres), BLOB_DTYPE)
    blobs["y"], blobs["x"] = (y + 0.5) * 2**octave - 0.5, (x + 0.5) * 2**octave - 0.5
    blobs["diameter"], blobs["edge_width"] = (
        2 * radius * sample_spacing,
        sample_spacing * contrast / (slope + _EPSILON),
    )
    blobs["contrast"], blobs["sign"] = contrast, signs
    blobs["strength"] = np.maximum(relative_slope, height) * np.where(
        border_distance < BLOB_RADIUS_PX, _BORDER_STRENGTH_FACTOR, 1
    )
    blobs["visible_fraction"] = np.minimum(
        0.5 + (border_distance + 0.5) * 2**octave / (blobs["diameter"] + _EPSILON), 1
    )
    relative_radius = radius * _RAY_SPACING_PX / BLOB_RADIUS_PX
    is_spot = (roundness > _MIN_SPOT_ROUNDNESS) & (blobs["strength"] > _MIN_SPOT_STRENGTH)
    is_spot &= relative_radius < _MAX_SPOT_RADIUS
    blobs["quality"] = np.maximum(roundness * sharpness, _SPOT_QUALITY * is_spot)
    return blobs[(relative_radius > _RADIUS_RANGE[0]) & (relative_radius < _RADIUS_RANGE[1])]


def _find_peaks(height: Array, valid_mask: Array) -> tuple[Array, Array]:
    """Return the rows and columns of the highest local maxima of `height`."""
    is_peak = (height == apply_maximum_filter(height, 1)) & (height > _MIN_PEAK_RATIO * height.max()) & valid_mask
    peaks = np.flatnonzero(is_peak)
    max_count = min(_MAX_BLOB_COUNT, 32 + height.size // _PIXELS_PER_BLOB)
    return np.divmod(peaks[np.argsort(-height.ravel()[peaks])[:max_count]], height.shape[1])


def _estimate_median_slope(plane: Array, valid_mask: Array) -> float:
    """Return the median absolute difference of adjacent pixels. `valid_mask` may have half the resolution."""
    stride = 2 * (math.isqrt(plane.size // _SAMPLE_COUNT) // 2) + 2
    mask_stride = stride if valid_mask.shape == plane.shape else stride // 2
    samples = plane[:-1:stride, :-1:stride]
    sample_mask = valid_mask[::mask_stride, ::mask_stride][: samples.shape[0], : samples.shape[1]]
    return _compute_positive_median(
        np.abs([plane[1::stride, :-1:stride] - samples, plane[:-1:stride, 1::stride] - samples])[:, sample_mask]
    )


def _compute_positive_median(values: Array) -> float:
    """Return the median plus `_EPSILON`. Empty `values` give infinity, so that no blob is significant."""
    return float(np.sort(values, axis=None)[values.size // 2]) + _EPSILON if values.size else math.inf


@functools.cache
def _build_ray_tables(zoom: int) -> tuple[Array, Array]:
    """Return the top-left pixel offsets and the four bilinear weights of each sample of each ray."""
    angles = np.arange(_RAY_COUNT) * 2 * np.pi / _RAY_COUNT
    lengths = np.arange(1, _SAMPLES_PER_RAY + 1) * _RAY_SPACING_PX * zoom
    positions = np.array([np.sin(angles), np.cos(angles)])[..., None] * lengths + (zoom - 1) / 2
    corners = np.floor(positions).astype(np.intp)
    y, x = positions - corners
    return corners, np.stack([(1 - y) * (1 - x), (1 - y) * x, y * (1 - x), y * x], axis=-1).astype(np.float32)


@kernel
def _trace_outlines(
    plane: Array, width: int, centres: Array, signs: Array, offsets: Array, weights: Array, out: Array
) -> None:
    """Trace the half-contrast outline around each of `centres` along radial rays, and measure it.

    Parameters
    ----------
    plane : ndarray
        A flattened, padded plane with rows of `width` pixels.
    centres, signs : ndarray
        The flat index and the polarity of each blob.
    offsets, weights : ndarray
        The flat offset and the bilinear weights of each ray sample.
    out : ndarray of shape (6, blob_count)
        Receives radius, contrast, sharpness, the slopes at and beyond the outline, and roundness. Lengths are in
        samples.
    """
    profiles = np.empty((_RAY_COUNT, _SAMPLES_PER_RAY), np.float32)
    radii, end_slopes = np.empty(_RAY_COUNT), np.empty(_RAY_COUNT)
    ray_angle = 2 * math.pi / _RAY_COUNT
    for blob in range(len(centres)):
        core = base = 0.0
        for ray in range(_RAY_COUNT):
            min_value = np.float32(np.inf)
            for i in range(_SAMPLES_PER_RAY):
                index, value = centres[blob] + offsets[ray, i], np.float32(0)
                for corner in range(4):
                    value += weights[ray, i, corner] * plane[np.uint64(index + corner // 2 * width + corner % 2)]
                profiles[ray, i] = value = signs[blob] * value
                min_value = min(min_value, value)
            for i in range(_CORE_SAMPLE_COUNT):
                core += profiles[ray, i] / (_RAY_COUNT * _CORE_SAMPLE_COUNT)
            base += float(min_value) / _RAY_COUNT
            end_slopes[ray] = abs(profiles[ray, -1] - profiles[ray, -3]) / 2
        contrast, half_level = core - base, (core + base) / 2
        if contrast <= 0:
            continue
        edge_drop = slope = 0.0
        closed_ray_count = 0
        for ray in range(_RAY_COUNT):
            i = _CORE_SAMPLE_COUNT - 1
            while i < _SAMPLES_PER_RAY and profiles[ray, i] > half_level:
                i += 1
            radii[ray] = i + 0.5
            if i < _SAMPLES_PER_RAY:
                closed_ray_count += 1
                span = 1 + (i + 2) // 5
                drop = profiles[ray, i - span] - profiles[ray, min(i + span - 1, _SAMPLES_PER_RAY - 1)]
                edge_drop += min(max(drop / contrast, 0.0), 1.0) / _RAY_COUNT
                slope += profiles[ray, i - 1] - profiles[ray, i]
        area = perimeter = 0.0
        for ray in range(_RAY_COUNT):
            a, b = radii[ray - 1], radii[ray]
            area += a * b * ray_angle / 2
            perimeter += math.sqrt((a - b) ** 2 + a * b * ray_angle**2)
        if slope > 0:
            out[0, blob] = math.sqrt(area / math.pi)
            out[1, blob] = contrast
            out[2, blob] = edge_drop
            out[5, blob] = 4 * math.pi * area / perimeter**2
            out[3, blob] = slope / closed_ray_count
            for ray in range(_RAY_COUNT):  # The median end slope is robust to adjacent nuclei.
                rank = 0
                for other in range(_RAY_COUNT):
                    rank += end_slopes[other] < end_slopes[ray]
                if rank <= _RAY_COUNT // 2:
                    out[4, blob] = max(out[4, blob], end_slopes[ray])
