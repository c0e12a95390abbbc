"""From 8-bit colour to the amounts of the stains, in 8-bit levels of optical density."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from histomode._compiler.jit import kernel
from histomode._compiler.simd import Code, Memory, Value, simd_intrinsic
from histomode._core.arrays import Array, as_read_only
from histomode._core.threads import map_threads
from histomode._histology.colours import Palette
from histomode._histology.deconvolution import (
    COLOUR_NOISE_OD,
    LUMA,
    MAX_BACKGROUND_OD,
    MIN_SEPARATION,
    Colour,
    make_unmixing_matrix,
    normalize_vector,
)
from histomode._histology.pixels import BLOCK_UM, choose_block_size, downsample_valid_mask
from histomode._ndimage.filters import blur_gaussian, compute_local_mean
from histomode._ndimage.resample import downsample

LEVELS_PER_OD = 128  # Eight bits then reach the highest density that a scanner can tell from black.
BACKGROUND_SIGMA_UM = 12.0  # Gaussian neighbourhood of a pixel's surroundings: several cells.
BLUR_SIGMA_UM = 0.55  # About the resolution that JPEG leaves of colour at 20×.

_ZERO_LEVEL = 16  # Offset of the density planes, so that noise below zero is not clipped.
_MARGIN_LEVELS = (1, 3)  # Noise of a block in each pass. The second mean is of the lower half, so it needs more.
_MIN_CHROMA_FRACTION = 0.4  # Of the unmixed stain. It is 0.6 to 1 in DAB and 0 in carbon.
_MAX_RESIDUAL_FRACTION = 0.25  # Of the unmixed stain. DAB has up to 0.16, and red or green dye over 0.3.
_LANES = 32


@dataclass(frozen=True, eq=False)
class StainContrast:
    """The stains relative to their surroundings, in `LEVELS_PER_OD` levels per unit of optical density.

    Attributes
    ----------
    stain, counterstain : ndarray of uint8
        The amount of each above the local background.
    luma : ndarray of uint8
        The optical density of the brightness, relative to the white point.
    off_hue : ndarray of bool
        True where `stain` comes from a neutral or foreign colour: pigment, dust, ink or saturated black.
    """

    stain: Array
    counterstain: Array
    luma: Array
    off_hue: Array


def measure_stain_contrast(
    rgb: Array, valid_mask: Array | None, palette: Palette, pixel_size_um: float
) -> StainContrast:
    """Unmix the difference in optical density between 8-bit RGB pixels and their surroundings.

    Two-stain deconvolution assigns part of any grey to the chromogen, so there are two tests of hue. The excess
    is the stain that remains if all counterstain is attributed to grey; it fails for chromogen over a nucleus.
    The chroma is the stain when grey is unmixed as a third dye; it fails where the counterstain is the
    chromogen's complementary colour. Pigment has neither. Dense DAB scatters light and JPEG blurs colour, so
    thin dark walls unmix too low; luma raises them, by at most their excess.
    """
    sharp = _compute_density_levels(rgb, palette.white)
    smooth = map_threads(lambda plane: blur_gaussian(plane, BLUR_SIGMA_UM / pixel_size_um, np.uint8), sharp)
    block_size = choose_block_size(pixel_size_um)
    background = _estimate_background(smooth, valid_mask, palette, block_size)
    outputs = np.empty((4, *rgb.shape[:2]), np.uint8)
    block_columns, expanded = np.arange(rgb.shape[1], dtype=np.uint32) // block_size, np.empty((3, rgb.shape[1]), "f4")
    _unmix_contrast(
        sharp, tuple(smooth), background, block_size, block_columns, expanded, _compute_weights(palette), outputs
    )
    stain, counterstain, luma, off_hue = outputs
    if valid_mask is not None:
        stain *= valid_mask
        counterstain *= valid_mask
    return StainContrast(stain, counterstain, luma, off_hue.view(bool))


def _compute_density_levels(rgb: Array, white: Colour) -> Array:
    """Return the (3, Y, X) levels of optical density of 8-bit pixels."""
    pixel_count = len(rgb) * rgb.shape[1]
    samples = np.ascontiguousarray(rgb).ravel() if pixel_count >= _LANES else np.resize(rgb, 3 * _LANES)
    planes = np.empty((3, len(samples) // 3), np.uint8)
    offsets = np.log10(np.maximum(white, 1)) * LEVELS_PER_OD + _ZERO_LEVEL
    _convert_samples(as_read_only(samples), offsets.astype(np.float32), planes)
    return np.ascontiguousarray(planes[:, :pixel_count]).reshape(3, *rgb.shape[:2])


@functools.lru_cache(8)
def _compute_weights(palette: Palette) -> Array:
    """Return the rows of weights that give stain, counterstain, residual, chroma, excess stain and darkness."""
    stain, counterstain, residual = make_unmixing_matrix(palette.stain, palette.counterstain).T
    normal = normalize_vector(np.cross(np.ones(3), palette.counterstain) + 1e-9)
    separation = normal @ palette.stain
    # A counterstain that is complementary to the chromogen leaves no separation, and would amplify the noise.
    chroma = normal * np.sign(separation) / max(abs(separation), MIN_SEPARATION)
    # If grey unmixes to no counterstain, the chromogen is itself neutral and cannot be told from pigment.
    excess = stain - stain.sum() / counterstain.sum() * counterstain if counterstain.sum() > MIN_SEPARATION else stain
    return np.array([stain, counterstain, residual, chroma, excess, LUMA / np.dot(LUMA, palette.stain)], np.float32)


def _estimate_background(planes: list[Array], valid_mask: Array | None, palette: Palette, block_size: int) -> Array:
    """Return the (3, Y, X) local mean levels of the blocks that have less stain than their neighbourhood."""
    blocks = np.array([downsample(plane, block_size, np.uint8) for plane in planes], np.float32)
    stain_weights, sigma = _compute_weights(palette)[0], BACKGROUND_SIGMA_UM / BLOCK_UM

    def unmix_stain(levels: Array) -> Array:
        return np.asarray(((levels - _ZERO_LEVEL) * stain_weights[:, None, None]).sum(axis=0))

    stain, valid_blocks = unmix_stain(blocks), downsample_valid_mask(valid_mask, block_size)
    if valid_blocks is None:
        is_background = stain <= blur_gaussian(stain, sigma) + _MARGIN_LEVELS[0]
    else:
        is_background = valid_blocks & (stain <= compute_local_mean(stain, valid_blocks, sigma) + _MARGIN_LEVELS[0])
    # A second pass drops the blocks that are partly wall.
    is_background &= stain <= compute_local_mean(stain, is_background, sigma) + _MARGIN_LEVELS[1]
    background = compute_local_mean(blocks - _ZERO_LEVEL, is_background, sigma) + _ZERO_LEVEL
    # Inside a wide stained region, the surroundings are stain too.
    excess = 1 - MAX_BACKGROUND_OD * LEVELS_PER_OD / unmix_stain(background).clip(MAX_BACKGROUND_OD * LEVELS_PER_OD)
    return np.asarray(background - excess * (background - _ZERO_LEVEL), np.float32)


@simd_intrinsic
def _convert_vector(code: Code, samples: Memory, offsets: Memory, planes: Memory, index: Value) -> None:
    """Evaluate the logarithm to 0.05 levels. Unlike a table lookup, that vectorizes."""
    interleaved = samples.vector(index * 3, 3 * _LANES)
    for channel in range(3):
        values = interleaved.shuffle(range(channel, 3 * _LANES, 3)).maximum(1).to_float()
        # The bits of a float interpolate its binary logarithm linearly, and a cubic corrects that.
        linear = values.view_as_integer().to_float(signed=True) * 2.0**-23 - 127
        mantissa = linear - linear.floor()
        logarithm = linear + (mantissa - mantissa * mantissa) * (mantissa * -0.15639 + 0.42286)
        levels = logarithm * (-math.log10(2) * LEVELS_PER_OD) + (offsets[code.constant(channel)] + 0.5)
        planes[index + planes.size // 3 * channel] = levels.resize(32).clip_signed(0, 255)


@kernel(_nrt=False)
def _convert_samples(samples: Array, offsets: Array, planes: Array) -> None:
    for index in range(0, planes.shape[1], _LANES):
        _convert_vector(samples, offsets, planes, min(index, planes.shape[1] - _LANES))


def _make_block_unmixer(lanes: int) -> Callable[..., int]:
    """Return an intrinsic that unmixes `lanes` adjacent pixels, from the flat `index` and the column `x` on."""

    @simd_intrinsic
    def unmix_block(
        code: Code,
        sharp: Memory,
        smooth: tuple[Memory, ...],
        background: Memory,
        weights: Memory,
        outputs: Memory,
        index: Value,
        x: Value,
    ) -> None:
        def combine(planes: list[Value], row: int) -> Value:
            red, green, blue = (plane * weights[code.constant(3 * row + n)] for n, plane in enumerate(planes))
            return red + green + blue

        def store(plane_index: int, levels: Value) -> None:
            outputs[index + plane_size * plane_index] = (levels + 0.5).resize(32).clip_signed(0, 255)

        plane_size = smooth[0].size
        base = [background.vector(x + background.size // 3 * n, lanes) for n in range(3)]
        levels = [sharp.vector(index + plane_size * n, lanes).to_float() for n in range(3)]
        contrast = [plane.vector(index, lanes).to_float() - base[n] for n, plane in enumerate(smooth)]
        stain, counterstain, residual, chroma, excess = (combine(contrast, row) for row in range(5))
        darkness = combine([levels[n] - base[n] for n in range(3)], 5)
        # Without the margin, luma would raise the noise in dark nuclei too.
        store(0, stain.maximum(darkness.minimum(stain + excess - COLOUR_NOISE_OD * LEVELS_PER_OD)))
        store(1, counterstain)
        red, green, blue = (level * float(weight) for level, weight in zip(levels, LUMA, strict=True))
        store(2, red + green + blue - _ZERO_LEVEL)
        is_neutral = chroma.maximum(excess) < stain * _MIN_CHROMA_FRACTION
        is_foreign = residual.maximum(residual * -1) > stain * _MAX_RESIDUAL_FRACTION
        is_black = contrast[0].minimum(contrast[1]).minimum(contrast[2]) > LEVELS_PER_OD
        outputs[index + plane_size * 3] = is_neutral | is_foreign | is_black

    return unmix_block


_unmix_vector, _unmix_scalar = _make_block_unmixer(_LANES), _make_block_unmixer(1)


@kernel(_nrt=False)
def _unmix_contrast(
    sharp: Array,
    smooth: tuple[Array, ...],
    background: Array,
    block_size: int,
    block_columns: Array,
    expanded: Array,
    weights: Array,
    outputs: Array,
) -> None:
    """Fill the four planes of `outputs`. `expanded` is a buffer for one row of the background."""
    _, height, width = sharp.shape
    for y in range(height):
        for channel in range(3 if y % block_size == 0 else 0):
            for x in range(width):
                expanded[channel, x] = background[channel, np.uint64(y // block_size), block_columns[x]]
        for x in range(0, width - _LANES + 1, _LANES):
            _unmix_vector(sharp, smooth, expanded, weights, outputs, y * width + x, x)
        for x in range(width - width % _LANES, width):
            _unmix_scalar(sharp, smooth, expanded, weights, outputs, y * width + x, x)
