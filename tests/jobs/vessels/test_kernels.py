"""The vectorized unmixing and wall kernels, against NumPy."""

import numpy as np
import pytest

from histomode._compiler.pixelwise import map_pixels
from histomode._histology import unmixing
from histomode._histology.colours import Palette
from histomode._histology.deconvolution import COLOUR_NOISE_OD, COUNTERSTAINS, DAB, LUMA, compute_optical_density
from histomode._histology.unmixing import _ZERO_LEVEL, LEVELS_PER_OD, _compute_density_levels
from histomode._jobs.vessels import walls

SHAPES = [(1, 1), (3, 5), (4, 8), (37, 41)]


@pytest.mark.parametrize("shape", SHAPES)
def test_density_levels_match_the_logarithm(shape):
    rgb, white = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8), (240.0, 221.5, 180.0)
    expected = (compute_optical_density(rgb, white) * LEVELS_PER_OD + _ZERO_LEVEL).clip(0, 255)
    np.testing.assert_allclose(_compute_density_levels(rgb, white), np.moveaxis(expected, 2, 0), atol=0.55)


@pytest.mark.parametrize("shape", SHAPES)
def test_unmixed_contrast_matches_matrix_product(shape):
    random, block_size = np.random.default_rng(0), 4
    sharp, smooth = random.integers(0, 200, (2, 3, *shape), np.uint8)
    blocks = random.uniform(10, 40, (3, *(-(-length // block_size) for length in shape))).astype(np.float32)
    weights = unmixing._compute_weights(Palette((255, 255, 255), DAB, COUNTERSTAINS["haematoxylin"], "dab", True))
    outputs, columns = np.empty((4, *shape), np.uint8), np.arange(shape[1], dtype=np.uint32) // block_size
    buffer = np.empty((3, shape[1]), np.float32)
    unmixing._unmix_contrast(sharp, tuple(smooth), blocks, block_size, columns, buffer, weights, outputs)

    background = blocks.repeat(block_size, 1).repeat(block_size, 2)[:, : shape[0], : shape[1]]
    stain, counterstain, residual, chroma, excess, _ = np.tensordot(weights, smooth - background, 1)
    darkness = np.tensordot(weights[5], sharp - background, 1)
    raised = np.maximum(stain, np.minimum(darkness, stain + excess - COLOUR_NOISE_OD * LEVELS_PER_OD))
    expected = np.clip([raised, counterstain, np.tensordot(LUMA, sharp, 1) - _ZERO_LEVEL], 0, 255)
    np.testing.assert_allclose(outputs[:3], expected, atol=0.501)
    off_hue = np.maximum(chroma, excess) < unmixing._MIN_CHROMA_FRACTION * stain
    off_hue |= abs(residual) > unmixing._MAX_RESIDUAL_FRACTION * stain
    np.testing.assert_array_equal(outputs[3], off_hue | ((smooth - background).min(axis=0) > LEVELS_PER_OD))


@pytest.mark.parametrize("shape", SHAPES)
def test_ridges_match_numpy(shape):
    threshold, saturation, wall_level = 29.7, 48, 60
    planes = np.random.default_rng(0).integers(0, 80, (5, *shape), np.uint8)
    planes[2] %= 2
    outputs = map_pixels(walls._sharpen_ridges, (threshold, saturation, wall_level), planes, 3)

    stain, crowding, off_hue, blurred, peak = planes.astype(int)
    ridge = ((1 + walls._RIDGE_GAIN) * stain.clip(max=saturation) - walls._RIDGE_GAIN * blurred).clip(0, 255)
    is_ridge = (ridge > peak.clip(max=saturation) // 2) & (stain > peak.clip(max=wall_level) // 2)
    is_faint = stain >= np.rint((walls._FAINT_FRACTION + crowding / 255) * threshold)
    np.testing.assert_array_equal(outputs, [is_faint & is_ridge, is_faint & off_hue, ridge])


@pytest.mark.parametrize("shape", SHAPES)
def test_traced_walls_match_numpy(shape):
    threshold = 29.7
    planes = np.random.default_rng(0).integers(0, 80, (5, *shape), np.uint8)
    planes[2] %= 2
    outputs = map_pixels(walls._trace_walls, (threshold,), planes, 4)

    stain, crowding, stained, ridge, flank = planes.astype(int)
    mean = crowding / 255 * threshold
    is_trace = stain >= np.rint(walls._BRIDGE_MARGIN * mean).clip(walls._MIN_TRACE_LEVEL)
    fraction = walls._MAX_BRIDGE_FRACTION * (crowding / 255 / walls._CROWDED_MEAN).clip(max=1) ** 2
    min_ridge = np.floor(fraction * np.minimum(flank, walls._SATURATION * threshold))
    is_wall = (stained > 0) | (is_trace & (flank > 0) & (ridge >= min_ridge))
    excess = (stain - np.rint(walls._SUPPORT_FRACTION * (threshold + mean))).clip(0) * is_wall
    is_core = is_wall & (stain >= np.rint(threshold + mean))
    np.testing.assert_array_equal(outputs, [is_wall, is_core, is_trace, excess])
