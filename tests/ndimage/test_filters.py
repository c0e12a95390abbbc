import numpy as np
import pytest
from scipy import ndimage

from histomode._ndimage.filters import (
    apply_maximum_filter,
    apply_minimum_filter,
    blur_gaussian,
    compute_distance_transform,
)
from histomode._ndimage.morphology import dilate, erode
from histomode._ndimage.resample import downsample, fill_invalid, repeat_pixels, upsample
from histomode._ndimage.watershed import label_basins

SHAPES = [(1, 1), (1, 9), (9, 1), (3, 2), (37, 70), (5, 19, 33), (4, 6, 1)]


def make_noise(shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize("shape", SHAPES)
def test_filters_match_scipy(shape):
    image, sigma, radius = (make_noise(shape), (0.0, 2.2, 0.7)[-len(shape) :], np.array((1, 0, 4)[-len(shape) :]))
    expected = ndimage.gaussian_filter(image, sigma, truncate=3)
    np.testing.assert_allclose(blur_gaussian(image, sigma), expected, atol=1e-5)
    np.testing.assert_array_equal(apply_minimum_filter(image, radius), ndimage.minimum_filter(image, 2 * radius + 1))
    np.testing.assert_array_equal(apply_maximum_filter(image, radius), ndimage.maximum_filter(image, 2 * radius + 1))


def test_blur_is_independent_of_thread_count(set_threads):
    image = make_noise((900, 1001))
    set_threads(1)
    expected = blur_gaussian(image, 1.5)
    set_threads(3)
    np.testing.assert_array_equal(blur_gaussian(image, 1.5), expected)


@pytest.mark.parametrize("spacing", [(1, 1), (2.5, 1, 0.8)])
def test_distance_is_exact_below_the_limit(spacing):
    mask = make_noise((9, 40, 50)[-len(spacing) :]) < 2.6
    expected = np.minimum(ndimage.distance_transform_edt(mask, spacing), 6.5)
    np.testing.assert_allclose(compute_distance_transform(mask, 6.5, spacing), expected, rtol=1e-5)


def test_downsample_returns_block_means():
    image = make_noise((6, 8))
    np.testing.assert_allclose(downsample(image, (3, 2)), image.reshape(2, 3, 4, 2).mean((1, 3)), atol=1e-6)


def test_upsample_restores_linear_ramp():
    ramp = np.add.outer(np.arange(12.0), 2 * np.arange(20.0))
    restored = upsample(downsample(ramp, 4), 4, ramp.shape)
    np.testing.assert_allclose(restored[2:-2, 2:-2], ramp[2:-2, 2:-2], atol=1e-4)


def test_fill_invalid_uses_nearest_valid_pixels():
    image = np.repeat(np.float32([[1, 9]]), 32, axis=1).repeat(31, axis=0)
    incomplete = image.copy()
    incomplete[5:9, 5:9] = incomplete[20, 50] = np.nan
    np.testing.assert_allclose(fill_invalid(incomplete, np.isfinite(incomplete)), image, rtol=1e-5)


@pytest.mark.parametrize("shape", SHAPES)
def test_basin_labels_match_steepest_ascent(shape):
    height = make_noise(shape)
    mask = height > -1
    labels, maxima = label_basins(height, mask)
    assert not labels[~mask].any()
    for start in np.argwhere(mask):
        position, previous = start, None
        while not np.array_equal(position, previous):
            corner = np.maximum(position - 1, 0)
            window = height[tuple(map(slice, corner, position + 2, strict=False))]
            position, previous = corner + np.unravel_index(window.argmax(), window.shape), position
        assert maxima[labels[tuple(start)] - 1] == np.ravel_multi_index(position, shape)


def test_constant_image_is_one_basin():
    assert len(label_basins(np.zeros((7, 9)), np.ones((7, 9), bool))[1]) == 1


@pytest.mark.parametrize("radius", [1, 2, 3, 4, 7, 12])
def test_dilate_and_erode_use_centred_octagon(radius):
    impulse = np.zeros((2 * radius + 1,) * 2, bool)
    impulse[radius, radius] = True
    octagon = dilate(impulse, radius)
    np.testing.assert_array_equal(octagon, np.rot90(octagon))
    distance = np.hypot(*np.indices(impulse.shape) - radius)
    assert octagon[distance <= radius - 0.5].all()
    assert not octagon[distance > 1.1 * radius + 1].any()
    image = np.random.default_rng(0).integers(0, 256, (19, 31), np.uint8)
    for actual_filter, reference_filter in ((dilate, ndimage.maximum_filter), (erode, ndimage.minimum_filter)):
        np.testing.assert_array_equal(
            actual_filter(image, radius), reference_filter(image, footprint=octagon, mode="nearest")
        )


@pytest.mark.parametrize("shape", [(10, 13), (7, 9, 3)])
def test_uint8_downsample_rounds_block_means(shape):
    image = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    planes = np.atleast_3d(downsample(image, (4, 4, 1)[: image.ndim], np.uint8)).transpose(2, 0, 1)
    means = np.dstack([repeat_pixels(plane, 4, shape) for plane in planes])
    for y, x in np.ndindex(shape[:2]):
        block = image[y // 4 * 4 :, x // 4 * 4 :][:4, :4]
        assert np.abs(means[y, x] - block.mean((0, 1))).max() <= 0.5


@pytest.mark.parametrize("sigma", [0, 0.6, 1.1, 1.7])
def test_uint8_blur_approximates_gaussian(sigma):
    image = np.random.default_rng(0).integers(0, 256, (8, 8), np.uint8).repeat(5, 0).repeat(5, 1)
    expected = ndimage.gaussian_filter(image.astype(float), sigma, mode="reflect")
    assert np.abs(blur_gaussian(image, sigma, np.uint8) - expected).mean() < 2.5
