import numpy as np
import pytest
from scipy import ndimage

from histomode._ndimage.ball_morphology import (
    close_and_fill,
    dilate_by_ball,
    erode_by_ball,
    select_connected,
    select_largest,
)
from histomode._ndimage.resample import resize

MASK = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(20, 24, 28)), 2) > 0.02


@pytest.mark.parametrize("radius", [1, 2, 2.7])
@pytest.mark.parametrize("spacing", [1.0, np.array([2, 1, 0.5])])
def test_erosion_and_dilation_match_distance_transform(radius, spacing):
    assert np.array_equal(erode_by_ball(MASK, radius, spacing), ndimage.distance_transform_edt(MASK, spacing) > radius)
    assert np.array_equal(
        dilate_by_ball(MASK, radius, spacing), ndimage.distance_transform_edt(~MASK, spacing) <= radius
    )


@pytest.mark.parametrize("radius", [0.5, 11.5, 15.9, 16])
@pytest.mark.parametrize("shape", [(50, 70), (3, 40, 50), (40, 30, 2)])
def test_dilation_of_isolated_pixels_matches_distance_transform(radius, shape):
    mask = np.zeros(shape, bool)
    mask.flat[[0, mask.size // 3, -1]] = True
    assert np.array_equal(dilate_by_ball(mask, radius), ndimage.distance_transform_edt(~mask) <= radius)


def test_select_largest_matches_labelling():
    labels = ndimage.label(MASK)[0]
    assert np.array_equal(select_largest(MASK), labels == np.bincount(labels[MASK]).argmax())
    assert not select_largest(np.zeros((4, 4), bool)).any()


def test_closing_fills_cavity_behind_narrow_opening():
    square = np.pad(np.ones((20, 20), bool), 2)
    mask = square.copy()
    mask[5:19, 5:19] = mask[11, :5] = False
    assert np.array_equal(close_and_fill(mask, 2)[:, 3:], square[:, 3:])


def test_select_connected_matches_propagation():
    seeds = MASK & (np.random.default_rng(1).random(MASK.shape) < 0.002)
    assert np.array_equal(select_connected(MASK, seeds), ndimage.binary_propagation(seeds, mask=MASK))


def test_resize_shrinks_by_area_means():
    array = np.random.default_rng(0).random((9, 12))
    expected = array.repeat(2, 0).reshape(6, 3, 4, 3).mean(axis=(1, 3))
    assert resize(array, (6, 4)) == pytest.approx(expected, abs=1e-6)


def test_resize_enlarges_linearly():
    array = np.random.default_rng(0).random((9, 12))
    expected = ndimage.zoom(array, (20 / 9, 2.5), order=1, mode="nearest", grid_mode=True)
    assert resize(array, (20, 30)) == pytest.approx(expected, abs=1e-6)
