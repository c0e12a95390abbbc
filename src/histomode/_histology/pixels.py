"""Conversion of RGB pixels to 8 bits, and the coarse grids of the brightfield steps."""

from collections.abc import Sequence

import numpy as np

from histomode._core.arrays import Array
from histomode._histology.deconvolution import Colour, compute_optical_density
from histomode._ndimage.resample import downsample

type Patch = tuple[Array, Array | None]
"""(Y, X, 3) pixels, and a mask that is false at invalid pixels, or None if all are valid."""

BLOCK_UM = 4.0  # Block size of the background and tissue grids. One nucleus still darkens a block.
BLACK_LEVEL = 12  # Pixels up to this level in every channel are padding. JPEG leaves about this much.

_SAMPLE_COUNT = 12_000  # Pixels in a colour sample: a stain that covers 0.2% still gives 24.


def choose_coarse_factor(pixel_size_um: float) -> int:
    """Return the binning factor that gives pixels of about 1 µm."""
    return max(1, round(1 / pixel_size_um))


def choose_block_size(pixel_size_um: float) -> int:
    """Return the size in pixels of a block of about `BLOCK_UM`, a multiple of the coarse factor."""
    factor = choose_coarse_factor(pixel_size_um)
    return factor * max(1, round(BLOCK_UM / (factor * pixel_size_um)))


def compute_sampling_stride(images: Sequence[Array]) -> int:
    """Return the stride along Y and X that leaves a colour sample's worth of pixels in `images`."""
    return max(1, round((sum(len(rgb) * rgb.shape[1] for rgb in images) / _SAMPLE_COUNT) ** 0.5))


def estimate_full_scale(images: Sequence[Array]) -> float:
    """Return the smallest standard range that contains the pixels: cameras store 10 to 14 bits in 16."""
    if images[0].dtype == np.uint8:
        return 255.0
    stride = compute_sampling_stride(images)
    values = np.concatenate([rgb[::stride, ::stride].ravel() for rgb in images]).astype(np.float64)
    top = float(np.quantile(np.nan_to_num(values, posinf=0, neginf=0), 0.99))
    scales = [2**bits - 1 for bits in (1, 8, 10, 12, 14, 16)]
    matching = [scale for scale in scales if scale / 4 <= top <= 1.1 * scale]
    return float(matching[0]) if matching else top if top > 0 else 1.0


def reduce_pixels(rgb: Array, valid_mask: Array | None, full_scale: float, factor: int) -> Patch:
    """Convert to 8 bits, with `full_scale` as 255, and average blocks of `factor` by `factor` pixels.

    Non-finite pixels are invalid, and so is a block that contains an invalid pixel.
    """
    if rgb.dtype != np.uint8:
        scaled = np.multiply(rgb, 255 / full_scale, dtype=np.float32)
        if rgb.dtype.kind == "f" and not np.isfinite(scaled).all():
            finite = np.asarray(np.isfinite(scaled).all(axis=2))
            valid_mask = finite if valid_mask is None else valid_mask & finite
            scaled[~finite] = 0
        rgb = np.rint(scaled.clip(0, 255, out=scaled), out=scaled).astype(np.uint8)
    return downsample_rgb(rgb, factor), downsample_valid_mask(valid_mask, factor)


def downsample_rgb(rgb: Array, factor: int) -> Array:
    """Return the rounded means of `factor` by `factor` blocks of 8-bit (Y, X, 3) pixels."""
    return downsample(rgb, (factor, factor, 1), np.uint8)


def compute_block_densities(blocks: Array, white: Colour) -> Array:
    """Return the (3, Y, X) float32 optical densities of 8-bit (Y, X, 3) block means."""
    table = compute_optical_density(np.arange(256)[:, None], white).astype(np.float32)
    return np.array([table[:, channel].take(blocks[..., channel]) for channel in range(3)])


def downsample_valid_mask(valid_mask: Array | None, factor: int) -> Array | None:
    """Return the mask of the blocks without invalid pixels, or None if all pixels are valid."""
    if valid_mask is None or valid_mask.all():
        return None
    return np.asarray(downsample(~valid_mask * np.uint8(255), factor, np.uint8) == 0)
