"""The intensities of a head relative to those of its brain, for any contrast and coil."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from histomode._core.arrays import Array
from histomode._core.errors import InputError
from histomode._jobs.brain.slabs import map_slabs
from histomode._ndimage.ball_morphology import erode_by_ball
from histomode._ndimage.filters import blur_gaussian
from histomode._ndimage.resample import downsample, resize, upsample

_BIAS_SIGMA_MM = 25.0  # Coil sensitivity varies over longer distances, and anatomy over shorter ones.
_BLOCKS_PER_SIGMA = 4  # A local mean is computed on blocks this much smaller than its Gaussian.
_TISSUE_RANGE = (0.5, 1.5)  # Ratios to the local mean that include GM and WM in every contrast.
_VENTRICLE_DEPTH_MM = 12.0  # Deeper voxels are brain or CSF, even inside an inaccurate mask.
_VENTRICLE_QUANTILES = (0.007, 0.99)  # Pure ventricular CSF is about 1% of a young adult's deep voxels.
_MIN_BRIGHT_CSF_RATIO = 1.45  # Multiple of the upper quartile. In T2, ventricles exceed it.
_MIN_T2_DARKEST_RATIO = 0.45  # Multiple of the lower quartile. Darker voxels are the CSF around a tumour.
_MAX_DARK_CSF_RATIO = 0.65  # Multiple of the lower quartile. In T1 and FLAIR, ventricles are below it.
_FAT_RATIO = 1.3  # Multiple of the brightest normal content of the skull.
_FAT_RAMP = 0.4  # Multiple of the upper quartile: the range over which the likelihood falls from 1 to 0.
_CORTEX_FRACTION = 0.65  # From CSF (0) to the lower quartile (1). Dura and marrow mostly lie below it.
_CORTEX_RATIO = 0.78  # The same threshold as a multiple of the lower quartile, where CSF is not dark.
_BONE_RATIO = 0.25  # Multiple of the lower quartile, for scans without dark ventricles to compare with.
_SAMPLE_SPACING_MM = 3.0  # About 50,000 samples in an adult brain.
_MIN_SAMPLED_LENGTH = 32  # Voxels. A thinner slab needs all of its planes.
_MIN_SAMPLE_COUNT = 8


@dataclass(frozen=True)
class HeadIntensities:
    """A head divided by the local mean of its brain tissue, and the thresholds of that ratio.

    Attributes
    ----------
    ratio : ndarray of float32
    lower_quartile, upper_quartile : float
        The quartiles of `ratio` in GM and WM.
    bone_threshold, tissue_threshold, fat_threshold : float
        Bone and air are below the first, dark CSF is below the second, and fat is above the third.
    has_dark_csf, has_bright_csf : bool
        The appearance of the ventricles. Both are false in PD, and in a slice that misses them.
    """

    ratio: Array
    lower_quartile: float
    upper_quartile: float
    bone_threshold: float
    tissue_threshold: float
    fat_threshold: float
    has_dark_csf: bool
    has_bright_csf: bool

    @classmethod
    def from_mask(cls, head: Array, brain_mask: Array, voxel_mm: float) -> Self:
        """Normalize `head`, whose voxels are cubes of `voxel_mm`, by the tissue in a rough `brain_mask`."""
        is_thick_volume = head.ndim == 3 and min(head.shape) >= _MIN_SAMPLED_LENGTH
        step = max(int(_SAMPLE_SPACING_MM / voxel_mm), 1) if is_thick_volume else 1
        sample, brain_mask = (np.ascontiguousarray(array[(np.s_[::step],) * head.ndim]) for array in (head, brain_mask))
        values = np.sort(require_voxels(sample[brain_mask]))
        values = require_voxels(values[values > values.mean() / 2])
        field = np.full(sample.shape, values[len(values) // 2])
        ratio = sample / field
        for _ in range(2):  # The second pass includes tissue that a strong field put out of range.
            is_tissue = brain_mask & (ratio > _TISSUE_RANGE[0]) & (ratio < _TISSUE_RANGE[1])
            field *= compute_local_mean(ratio, is_tissue, np.full(head.ndim, _BIAS_SIGMA_MM / voxel_mm / step))
            ratio = sample / field
        lower, upper = compute_quantiles(ratio[is_tissue], (0.25, 0.75))
        is_deep = erode_by_ball(brain_mask, _VENTRICLE_DEPTH_MM / voxel_mm / step)
        darkest, brightest = compute_quantiles(ratio[is_deep if is_deep.any() else brain_mask], _VENTRICLE_QUANTILES)
        if step > 1:
            field = upsample(field, (step, 1, 1), (len(head), *field.shape[1:]))
            ratio = map_slabs(lambda slab, coarse: slab / resize(coarse, slab.shape), head, field, dtype=np.float32)
        has_bright_csf = brightest > _MIN_BRIGHT_CSF_RATIO * upper and darkest > _MIN_T2_DARKEST_RATIO * lower
        has_dark_csf = not has_bright_csf and darkest < _MAX_DARK_CSF_RATIO * lower
        return cls(
            ratio,
            lower,
            upper,
            darkest if has_dark_csf else _BONE_RATIO * lower,
            darkest + _CORTEX_FRACTION * (lower - darkest) if has_dark_csf else _CORTEX_RATIO * lower,
            _FAT_RATIO * (brightest if has_bright_csf else upper),
            has_dark_csf,
            has_bright_csf,
        )

    @property
    def has_ventricles(self) -> bool:
        """Whether the brain contains CSF that differs from tissue."""
        return self.has_dark_csf or self.has_bright_csf

    def compute_likelihood(self, floor: float = 0.0) -> Array:
        """Return 1 for the brain's intensities, falling to 0 towards fat and at `floor` times the lower quartile."""

        def compute_slab(ratio: Array) -> Array:
            not_fat = 1 - (ratio - self.fat_threshold) / (_FAT_RAMP * self.upper_quartile)
            return np.minimum((ratio / self.lower_quartile - floor) / (1 - floor), not_fat).clip(0, 1)

        return map_slabs(compute_slab, self.ratio, dtype=np.float32)


def compute_local_mean(ratio: Array, mask: Array, sigma: Array) -> Array:
    """Return the Gaussian-weighted mean of `ratio` in `mask`, which tends to 1 far from the mask."""
    block_sizes = np.maximum(np.rint(sigma / _BLOCKS_PER_SIGMA), 1).astype(int)
    weights, sums = (
        blur_gaussian(downsample(array, block_sizes), sigma / block_sizes) for array in (mask, ratio * mask)
    )
    prior = 1e-3 * weights.max() + np.float32(1e-9)
    return upsample((sums + prior) / (weights + prior), block_sizes, ratio.shape)


def compute_quantiles(values: Array, fractions: Sequence[float]) -> list[float]:
    """Return the nearest-rank quantiles of `values`. NumPy vectorizes a sort, but not `numpy.quantile`."""
    ranks = np.rint(np.multiply(fractions, len(values) - 1)).astype(np.intp)
    return np.sort(values)[ranks].tolist()


def require_voxels(values: Array) -> Array:
    """Return `values`, or raise `InputError` if they are too few to be a brain."""
    if len(values) < _MIN_SAMPLE_COUNT:
        raise InputError("no brain was found in the scan; check the scan, its voxel size and its mask")
    return values
