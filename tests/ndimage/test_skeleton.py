"""Thinning, the distance map and the closing along lines, against slow references."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from skimage.measure import euler_number

from histomode._ndimage.distance import compute_distance_map
from histomode._ndimage.filters import compute_local_mean
from histomode._ndimage.morphology import close_along_lines
from histomode._ndimage.skeleton import thin_labels

seeds = st.integers(0, 10_000)


def make_blobs(seed, shape):
    return np.pad(ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), 1.5) > 0.02, 1)


def describe_topology(mask):
    return (ndimage.label(mask, np.ones((3,) * mask.ndim))[1], ndimage.label(~mask)[1], euler_number(mask, mask.ndim))


@given(seeds, st.sampled_from([(40, 50), (12, 14, 16)]))
def test_thinning_preserves_topology(seed, shape):
    mask = make_blobs(seed, shape)
    labels = mask.astype(np.int32)
    thin_labels(labels)
    assert describe_topology(labels > 0) == describe_topology(mask)


@pytest.mark.parametrize("shape", [(9, 60), (9, 9, 60)])
def test_bar_thins_to_its_axis(shape):
    labels = np.pad(np.ones(shape, np.int32), 1)
    *across, along = np.unravel_index(thin_labels(labels), labels.shape)
    assert (np.array(across)[:, (along > 10) & (along < 50)] == 5).all()
    assert set(range(10, 50)) <= set(along.tolist())


def test_touching_objects_are_thinned_separately():
    labels = np.pad(np.repeat([1, 2], 5)[:, None] * np.ones(40, int), 1).astype(np.int32)
    thin_labels(labels)
    assert np.flatnonzero(labels[:, 20]).tolist() == [3, 8]


@given(seeds, st.sampled_from([(1.0, 1.0), (0.5, 2.0), (5.0, 1.0, 1.0)]))
def test_distance_map_equals_scipy(seed, spacing):
    mask = np.random.default_rng(seed).random((7, 11, 13)[: len(spacing)]) > 0.02
    mask.flat[seed % mask.size] = False
    expected = ndimage.distance_transform_edt(mask, spacing)
    np.testing.assert_allclose(compute_distance_map(mask, spacing), expected, atol=1e-4)


@given(seeds, st.integers(1, 7))
def test_closing_along_lines_equals_direct_search(seed, radius):
    image = np.random.default_rng(seed).integers(0, 255, (6, 9), np.uint8)
    padded, expected = np.pad(image, radius), np.zeros_like(image)
    for dy, dx in ((0, 1), (1, 0), (1, 1), (1, -1)):
        steps = range(1, 1 + (max(1, round(radius / 2**0.5)) if dy and dx else radius))
        sides = [
            np.max([np.roll(padded, (sign * n * dy, sign * n * dx), (0, 1)) for n in steps], axis=0) for sign in (1, -1)
        ]
        expected = np.maximum(expected, np.minimum(*sides)[radius:-radius, radius:-radius])
    np.testing.assert_array_equal(close_along_lines(image, radius), expected)


def test_local_mean_ignores_pixels_without_weight():
    weights = np.random.default_rng(0).random((30, 30)) > 0.5
    np.testing.assert_allclose(compute_local_mean(np.where(weights, 3.0, 100.0), weights, 2), 3, rtol=1e-5)
