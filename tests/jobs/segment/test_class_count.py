"""Tests of classes="auto" on images with a known number of classes."""

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter
from skimage import data

import histomode as hm

SHAPE = (256, 256)


def to_bytes(image):
    return image.round().clip(0, 255).astype(np.uint8)


def make_mixture(random, fractions, means, deviations):
    classes = np.searchsorted(np.cumsum(fractions) / sum(fractions), np.linspace(0, 0.99999, np.prod(SHAPE)))
    deviations = np.broadcast_to(deviations, len(means))
    return random.normal(np.take(means, classes), deviations[classes]).reshape(SHAPE)


def make_disc(random, radius, height, blur=0):
    mask = np.hypot(*(np.indices((512, 512)) - 99)) < radius
    return random.normal(100 + gaussian_filter(height * mask * 1.0, blur), 5)


def add_hot_pixels(random, image, count, value=65_535):
    image = image.round().astype(np.uint16)
    image.flat[random.choice(image.size, count)] = value
    return image


def make_smooth_noise(random, sigma, shape=SHAPE):
    return gaussian_filter(random.normal(size=shape), sigma)


def make_spots(random):
    """The intensities vary so much that they form a tail, not a mode."""
    peaks = (random.random(SHAPE) < 0.001) * random.lognormal(8, 1, SHAPE)
    return random.normal(100 + gaussian_filter(peaks, 2), 3)


CASES = {
    "white noise": (1, lambda r: r.normal(size=SHAPE)),
    "a tiny field of noise": (1, lambda r: r.normal(size=(12, 12))),
    "coarsely rounded noise": (1, lambda r: to_bytes(r.normal(100, 0.6, SHAPE))),
    "uniform noise": (1, lambda r: r.integers(0, 256, SHAPE)),
    "skewed noise": (1, lambda r: r.gamma(2, size=SHAPE)),
    "log-normal noise": (1, lambda r: r.lognormal(size=SHAPE)),
    "heavy tails": (1, lambda r: r.standard_t(2, SHAPE)),
    "few photons": (1, lambda r: r.poisson(0.2, SHAPE)),
    "smooth noise": (1, lambda r: 200 + 20 * make_smooth_noise(r, 2)),
    "smooth noise in bytes": (1, lambda r: to_bytes(200 + 20 * make_smooth_noise(r, 4))),
    "very smooth noise": (1, lambda r: make_smooth_noise(r, 16)),
    "a smooth volume": (1, lambda r: make_smooth_noise(r, 4, (48, 48, 48))),
    "uneven light": (1, lambda r: r.normal(1000 - ((np.indices(SHAPE) - 128) ** 2).sum(axis=0) / 200, 5)),
    "a stretched histogram": (1, lambda r: to_bytes(to_bytes(r.normal(100, 15, SHAPE)) * 1.3)),
    "noise clipped at 0": (1, lambda r: to_bytes(r.normal(0, 20, SHAPE))),
    "noise and hot pixels": (1, lambda r: add_hot_pixels(r, r.normal(100, 5, SHAPE), 50)),
    "overlapping clusters": (2, lambda r: to_bytes(make_mixture(r, [1, 1], [100, 115], 5))),
    "a shoulder": (2, lambda r: make_mixture(r, [9, 1], [0, 3.2], 1)),
    "a foreground of 1%": (2, lambda r: make_mixture(r, [99, 1], [0, 6], 1)),
    "unequal widths": (2, lambda r: make_mixture(r, [9, 1], [100, 600], [5, 150])),
    "tight clusters": (2, lambda r: to_bytes(make_mixture(r, [1, 1], [50, 200], 0.5))),
    "one bead": (2, lambda r: make_disc(r, 4, 100)),
    "one faint cell": (2, lambda r: make_disc(r, 10, 35)),
    "one blurred cell": (2, lambda r: make_disc(r, 30, 200, 4)),
    "spots of any brightness": (2, make_spots),
    "a clipped tail": (2, lambda r: to_bytes(make_mixture(r, [1, 1], [80, 240], 15))),
    "a mostly clipped cluster": (2, lambda r: to_bytes(make_mixture(r, [1, 1], [80, 270], 15))),
    "both ends clipped": (2, lambda r: to_bytes(make_mixture(r, [1, 1], [10, 245], 20))),
    "clusters and a hot pixel": (2, lambda r: add_hot_pixels(r, make_mixture(r, [1, 1], [100, 140], 5), 1)),
    "clusters and white outliers": (2, lambda r: add_hot_pixels(r, make_mixture(r, [1, 1], [60, 180], 10), 30, 255)),
    "only 0 and 255": (2, lambda r: 255 * (r.random(SHAPE) < 0.01)),
    "two flat values and an outlier": (2, lambda r: add_hot_pixels(r, make_mixture(r, [1, 1], [60, 180], 0), 1, 255)),
    "flat values and a far square": (
        3,
        lambda r: make_mixture(r, [1, 1], [0, 9], 0) + np.pad(np.full((6, 6), 999), (0, 250)),
    ),
    "only 40 and 41": (2, lambda r: r.integers(40, 42, SHAPE)),
    "a saturated foreground": (3, lambda r: to_bytes(make_mixture(r, [5, 3, 1], [50, 130, 400], 10))),
    "a background of 0": (3, lambda r: make_mixture(r, [5, 3, 1], [0, 100, 150], [0, 10, 10])),
    "near and far clusters": (3, lambda r: make_mixture(r, [1, 1, 1], [100, 140, 30_000], 5)),
    "three flat values": (3, lambda r: r.choice([0, 100, 200], SHAPE, p=[0.9, 0.09, 0.01])),
    "five unequal clusters": (5, lambda r: make_mixture(r, [5, 1, 3, 2, 1], 4 * np.arange(5), 1)),
    "eight clusters": (8, lambda r: to_bytes(make_mixture(r, [1] * 8, 28 * np.arange(8) + 20, 4))),
    "a label image": (12, lambda r: np.kron(r.permutation(144).reshape(12, 12) % 12, np.ones((20, 20)))),
}


@pytest.mark.parametrize("name", CASES)
def test_class_count_of_generated_image(name):
    classes, make = CASES[name]
    for seed in (0, 1):
        result = hm.segment(make(np.random.default_rng(seed)))
        assert (result.classes, result.labels.max()) == (classes, classes)


def test_small_foreground_is_thresholded_at_valley():
    result = hm.segment(make_mixture(np.random.default_rng(0), [995, 5], [0, 8], 1))
    assert (result.labels == 2).mean() == pytest.approx(0.005, rel=0.05)


def test_fields_of_nuclei_have_two_classes(real_data):
    paths = sorted((real_data / "nuclei-bbbc039" / "images").iterdir())[::3]
    assert {hm.segment(path).classes for path in paths} == {2}


def test_heads_have_three_classes(real_data):
    assert {hm.segment(path).classes for path in (real_data / "mri-mrbrains").glob("*_t1.tif")} == {3}


def test_the_shades_of_a_photograph_are_not_classes():
    assert hm.segment(data.camera()).classes == 3
