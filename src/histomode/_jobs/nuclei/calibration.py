"""Estimation of the typical size and contrast of fluorescent nuclei, and of the image's noise."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from histomode._core.arrays import Array
from histomode._core.threads import map_threads
from histomode._jobs.nuclei.blobs import BLOB_DTYPE
from histomode._jobs.nuclei.decoding import CROWDING_COVERAGES
from histomode._jobs.nuclei.fluorescence import FluorescenceCalibration, choose_sparse_working_diameter
from histomode._jobs.nuclei.normalization import (
    compute_mean_absolute_deviation,
    make_valid_mask,
    normalize_intensity,
)
from histomode._jobs.nuclei.packed_tissue import (
    find_typical_surroundings,
    is_better_scale,
    measure_significance,
    search_packed_scale,
    try_as_packed,
)
from histomode._jobs.nuclei.scale_selection import compute_weighted_median, select_blob_scale
from histomode._ndimage.resample import downsample, fill_invalid

_PLANES_PER_STACK = 5
_MIN_PLANE_PX = 5  # A smaller plane cannot contain a blob.
_LEVEL_SAMPLE_COUNT = 4096
_DEPTH_SAMPLE_COUNT = 64
_NOISE_PIXELS_PER_DIAMETER = 16  # Noise is measured at this resolution, to include correlated noise.
_NOISE_BLOCK_PX, _NOISE_BLOCKS_PER_AXIS = 5, 20
_BACKGROUND_NOISE_QUANTILE = 0.4  # Even in a crowded field, this fraction of the blocks contains no edge.
# Fraction of the contrast, between nuclei along Z, where blur fills most of the gap.
_MIN_VALLEY_DEPTH = 0.15
# A few large blobs may be glands, organoids or fragments of tissue. Many similar ones are nuclei, beside which
# granular debris would pass for packed tissue.
_MIN_CLUSTER_PX, _MAX_CLUSTER_COUNT = 60, 3
# Limits of a trial's quality. Above the first, the blobs are nuclei. Under the second, even packed objects may be
# chromocentres.
_SUFFICIENT_QUALITY, _MAX_CHROMOCENTRE_QUALITY = 0.6, 0.54
_SUFFICIENT_SIGNIFICANCE, _MAX_TEXTURE_SIGNIFICANCE = 1.0, 0.3  # Limits of `measure_significance`, for packed objects.
_MAX_PIXEL_ASPECT = 10  # A larger aspect ratio probably comes from wrong metadata.
_MAX_Z_ELONGATION = 2.5  # Upper limit of the axial elongation of a nucleus by the optics.
# A few huge blobs are patches of background if their noise exceeds this fraction of their contrast, or their
# edge this fraction of their diameter. At such a magnification a nucleus is bright and sharp.
_MIN_PATCH_PX, _MAX_PATCH_COUNT, _MAX_PATCH_NOISE, _MAX_PATCH_EDGE = 170, 4, 0.1, 0.2


@dataclass(frozen=True)
class _Planes:
    """The planes that are calibrated on. `origins` has the sample of each, and its Z index if that is a stack."""

    origins: list[tuple[Array, int | None]]
    valid_masks: list[Array]
    pyramids: list[list[Array]]  # Pyramids of ``(pixels - offset) / scale``.
    offset: float
    scale: float
    spacing: Sequence[float | None]

    @property
    def aspect(self) -> float:
        """The width of a pixel over its height."""
        y, x = self.spacing[-2:]
        return min(max(x / y, 1 / _MAX_PIXEL_ASPECT), _MAX_PIXEL_ASPECT) if x and y else 1.0


def calibrate_on_samples(
    samples: Sequence[Array],
    *,
    spacing: Sequence[float | None] | None = None,
    diameter_px: float | None = None,
    needs_quality: bool = False,
) -> FluorescenceCalibration | None:
    """Estimate the calibration from the round, sharp-edged blobs of the dominant size.

    Parameters
    ----------
    samples : sequence of ndarray
        (Y, X) or (Z, Y, X) windows of one image. Invalid pixels are NaN or masked.
    spacing : sequence of float or None, optional
        The pixel size along each axis.
    diameter_px : float, optional
        The diameter along X. If specified, it is not estimated.
    needs_quality : bool
        Whether to make the trial detection that gives ``quality`` even if the nuclei are clearly sparse.

    Returns
    -------
    FluorescenceCalibration or None
        None if neither a blob nor a trial detection resembles a nucleus.
    """
    samples = [sample for sample in samples if min(sample.shape[-2:]) >= _MIN_PLANE_PX]
    origins = [(sample, z) for sample in samples for z in _select_planes(sample)]
    planes = [sample if z is None else sample[z] for sample, z in origins]
    valid_masks = [make_valid_mask(plane) for plane in planes]
    if not any(valid_mask.any() for valid_mask in valid_masks):
        return None
    offset, scale, quantum = _estimate_intensity_scale(planes, valid_masks)
    pyramids = map_threads(
        lambda index: _build_pyramid(
            fill_invalid(normalize_intensity(planes[index], offset, scale), valid_masks[index])
        ),
        range(len(planes)),
    )
    sampled = _Planes(origins, valid_masks, pyramids, offset, scale, spacing or (None,) * samples[0].ndim)
    blobs, weights = select_blob_scale(pyramids, valid_masks, quantum / scale, diameter_px)
    if not len(blobs):
        return _calibrate_on_network(sampled, diameter_px)
    diameter = diameter_px or compute_weighted_median(blobs["diameter"], weights)
    may_be_clusters = diameter > _MIN_CLUSTER_PX and _count_separate_blobs(blobs, diameter) <= _MAX_CLUSTER_COUNT
    if may_be_clusters and not diameter_px and (searched := _calibrate_on_network(sampled, None, diameter)):
        return searched
    calibration = _calibrate_on_blobs(sampled, blobs, weights, diameter_px)
    if calibration is None:
        return None
    index = int(np.bincount(blobs["plane_index"].astype(int), weights).argmax())
    centre, coverage = find_typical_surroundings(
        pyramids[index][0], blobs[blobs["plane_index"] == index], diameter, calibration.contrast / scale
    )
    if not needs_quality and coverage < CROWDING_COVERAGES[0]:
        return calibration
    trial = try_as_packed(calibration, planes[index], centre, is_size_fixed=bool(diameter_px))
    calibration = trial.calibration if trial.is_packed else replace(calibration, quality=trial.probe.quality)
    if diameter_px or calibration.quality >= _SUFFICIENT_QUALITY:
        return calibration
    # NaN passes neither limit: only packed objects have a meaningful significance.
    significance = measure_significance(trial, planes[index], centre) if trial.is_packed else math.nan
    if calibration.quality >= _MAX_CHROMOCENTRE_QUALITY and significance > _SUFFICIENT_SIGNIFICANCE:
        return calibration
    if searched := _calibrate_on_network(sampled, None):
        return searched if is_better_scale(searched, calibration) else calibration
    return None if significance < _MAX_TEXTURE_SIGNIFICANCE else calibration


def _calibrate_on_blobs(
    planes: _Planes, blobs: Array, weights: Array, diameter_px: float | None
) -> FluorescenceCalibration | None:
    """Return the calibration for sparse nuclei that resemble `blobs`, or None if those are patches of background."""
    diameter = diameter_px or compute_weighted_median(blobs["diameter"], weights)
    contrast = compute_weighted_median(blobs["contrast"], weights)
    width = diameter_px or diameter / math.sqrt(planes.aspect)
    diameters = [max(width * planes.aspect, 1.0), width]
    *z_spacing, _, x_spacing = planes.spacing
    if z_spacing:
        depth = _measure_depth(planes.origins, blobs, weights, planes.scale)
        if z_spacing[0] and x_spacing:
            depth = min(depth, _MAX_Z_ELONGATION * width * x_spacing / z_spacing[0])
        diameters.insert(0, max(depth, 1.0))
    noise, nuclear_noise = _measure_noise(planes, blobs, diameter)
    edge_width = compute_weighted_median(blobs["edge_width"], weights) / diameter
    if (
        not diameter_px
        and diameter > _MIN_PATCH_PX
        and _count_separate_blobs(blobs, diameter) <= _MAX_PATCH_COUNT
        and (edge_width > _MAX_PATCH_EDGE or _measure_noise(planes, blobs, 1)[1] > _MAX_PATCH_NOISE * contrast)
    ):
        return None
    return FluorescenceCalibration(
        diameter_px=tuple(diameters),
        working_diameter_px=choose_sparse_working_diameter(width),
        quality=0,
        edge_width=edge_width,
        offset=planes.offset,
        contrast=contrast * planes.scale,
        noise=noise / contrast,
        nuclear_noise=max(noise, nuclear_noise) / contrast,
    )


def _calibrate_on_network(
    planes: _Planes, diameter_px: float | None, cluster_px: float | None = None
) -> FluorescenceCalibration | None:
    """Return the calibration for packed tissue, with the nuclei of the best trial detection in place of blobs."""
    index = int(np.argmax([pyramid[0][::4, ::4].std() for pyramid in planes.pyramids]))
    if not (trial := search_packed_scale(planes.pyramids[index][0], planes.aspect, diameter_px, cluster_px)):
        return None
    packed, blobs = trial.calibration, np.zeros(trial.probe.count, BLOB_DTYPE)
    blobs["y"], blobs["x"] = trial.probe.centres.T
    blobs["diameter"], blobs["contrast"], blobs["plane_index"] = packed.diameter_px[-1], packed.contrast, index
    measured = _calibrate_on_blobs(planes, blobs, np.ones(len(blobs)), packed.diameter_px[-1])
    return measured and replace(
        measured, working_diameter_px=packed.working_diameter_px, quality=packed.quality, edge_width=None
    )


def _count_separate_blobs(blobs: Array, diameter: float) -> int:
    """A flat region gives several blobs. Count those that are not nearer to an earlier one than nuclei can be."""
    distances = np.hypot(*(blobs[axis] - blobs[axis][:, None] for axis in "yx"))
    is_repeat = (distances < 0.8 * diameter) & (blobs["plane_index"] == blobs["plane_index"][:, None])
    return int(np.count_nonzero(~np.tril(is_repeat, -1).any(axis=1)))


def _select_planes(sample: Array) -> list[int | None]:
    """Return the index of the highest-contrast plane in each chunk of a stack, or [None] for a plane."""
    if sample.ndim == 2:
        return [None]
    deviations = np.array([compute_mean_absolute_deviation(plane[::4, ::4]) for plane in sample])
    chunks = np.array_split(np.arange(len(sample)), min(len(sample), _PLANES_PER_STACK))
    return [int(chunk[deviations[chunk].argmax()]) for chunk in chunks]


def _estimate_intensity_scale(planes: list[Array], valid_masks: list[Array]) -> tuple[float, float, float]:
    """Return the median grey level, the 99th percentile of deviations from it, and the quantization step."""
    stride = math.isqrt(sum(map(np.count_nonzero, valid_masks)) // _LEVEL_SAMPLE_COUNT) | 1
    subsample_index = (slice(None, None, stride),) * 2
    samples = [
        np.ma.getdata(plane)[subsample_index][mask[subsample_index]]
        for plane, mask in zip(planes, valid_masks, strict=True)
    ]
    levels = np.sort(np.concatenate(samples).astype(float))
    offset = levels[len(levels) // 2].item() if len(levels) else 0.0
    deviations, gaps = np.sort(np.abs(levels[levels != offset] - offset)), np.diff(levels)
    if not gaps.any():
        return offset, 1.0, float(planes[0].dtype.kind != "f")
    return offset, deviations[len(deviations) * 99 // 100].item(), gaps[gaps > 0].min(initial=1).item()


def _build_pyramid(plane: Array) -> list[Array]:
    pyramid = [plane]
    while min(pyramid[-1].shape) >= 2 * _MIN_PLANE_PX:
        pyramid.append(downsample(pyramid[-1], 2))
    return pyramid


def _measure_depth(origins: list[tuple[Array, int | None]], blobs: Array, weights: Array, scale: float) -> float:
    """Return the number of planes that a typical nucleus spans at half its contrast.

    `origins` has the stack and the Z index of each plane that `blobs` refer to.
    """
    best_indices = np.argsort(-weights)[:_DEPTH_SAMPLE_COUNT]
    depths = []
    for blob in blobs[best_indices]:
        stack, z = origins[int(blob["plane_index"])]
        assert z is not None
        y, x, radius = round(blob["y"]), round(blob["x"]), max(round(blob["diameter"] / 6), 1)
        column = stack[:, max(y - radius, 0) : y + radius + 1, max(x - radius, 0) : x + radius + 1]
        profile = np.where(make_valid_mask(column), np.ma.getdata(column).astype(float), np.nan).mean(axis=(1, 2))
        up, down = (
            _count_nucleus_planes(half_profile / (scale * blob["contrast"]))
            for half_profile in (profile[z::-1], profile[z:])
        )
        depth = up + down - 1
        # A nucleus that spans the stack is a cylinder, with the volume of an ellipsoid 1.5 times as deep.
        depths.append(depth * (1.5 if depth == len(stack) else 1))
    return compute_weighted_median(np.array(depths), weights[best_indices])


def _count_nucleus_planes(profile: Array) -> int:
    """Count the planes until `profile` (in contrasts) drops by 0.5 or reaches a valley."""
    # A plane with invalid pixels is NaN, and ends the nucleus.
    drop = np.maximum.accumulate(profile) - profile
    is_ascending = np.append(np.diff(profile) > 0, False)
    return int(np.append(~(drop <= 0.5) | (is_ascending & (drop > _MIN_VALLEY_DEPTH)), True).argmax())


def _measure_noise(planes: _Planes, blobs: Array, diameter: float) -> tuple[float, float]:
    """Return the noise SD of the background and of the blob centres, from mixed second differences."""
    block_variances: list[Array] = []
    centre_variances: list[Array] = []
    for index, (pyramid, valid_mask) in enumerate(zip(planes.pyramids, planes.valid_masks, strict=True)):
        octave = int(np.clip(math.log2(diameter / _NOISE_PIXELS_PER_DIAMETER), 0, len(pyramid) - 1))
        plane, valid_mask = pyramid[octave], valid_mask[:: 2**octave, :: 2**octave]
        lattice = np.meshgrid(*(np.linspace(0, length, _NOISE_BLOCKS_PER_AXIS).astype(int) for length in plane.shape))
        centres = [blobs[name][blobs["plane_index"] == index].astype(int) >> octave for name in "yx"]
        for variances, coordinates in ((block_variances, lattice), (centre_variances, centres)):
            y, x = (
                np.clip(coordinate.ravel() - 2, 0, length - _NOISE_BLOCK_PX)
                for coordinate, length in zip(coordinates, plane.shape, strict=True)
            )
            patches = sliding_window_view(plane, (_NOISE_BLOCK_PX,) * 2)[y, x]
            mixed_difference = np.diff(np.diff(patches, axis=1), axis=2) * (2**octave / 2)
            variances.append((mixed_difference**2).mean(axis=(1, 2))[valid_mask[y + 2, x + 2]])
    background_sd = _compute_sd_quantile(block_variances, _BACKGROUND_NOISE_QUANTILE)
    return background_sd, _compute_sd_quantile(centre_variances, 0.5)


def _compute_sd_quantile(chunks: list[Array], quantile: float) -> float:
    variances = np.sort(np.concatenate(chunks))
    return math.sqrt(variances[int(quantile * len(variances))]) if len(variances) else 0.0
