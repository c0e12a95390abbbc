"""Run-length encoded objects, against SciPy on label images."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

import histomode as hm
from histomode._ndimage.components import fill_holes, find_components, label_components
from histomode._ndimage.lazy_labels import LazyLabels
from histomode._ndimage.moments import compute_moments, fit_ellipses
from histomode._ndimage.run_length import Runs, concatenate_runs
from histomode._ndimage.run_sets import compute_union, count_overlap, find_holes, group_touching_objects


@st.composite
def masks(draw, dimensions=(2, 3)):
    shape = [draw(st.integers(1, 14)) for _ in range(draw(st.sampled_from(dimensions)))]
    density = draw(st.sampled_from([0, 0.15, 0.4, 0.7, 1]))
    return np.random.default_rng(draw(st.integers(0, 999))).random(shape) < density


@pytest.mark.parametrize("diagonal", [False, True])
@given(masks())
def test_component_labels_match_scipy(diagonal, mask):
    structure = ndimage.generate_binary_structure(mask.ndim, mask.ndim if diagonal else 1)
    expected, expected_count = ndimage.label(mask, structure)
    labels, count = label_components(mask, diagonal=diagonal)
    assert count == expected_count
    np.testing.assert_array_equal(labels, expected)


@pytest.mark.parametrize("width", [1, 63, 64, 65, 128, 200])
@pytest.mark.parametrize("density", [0.03, 0.5, 0.99])
def test_runs_cross_simd_vector_boundaries(width, density):
    mask, other_mask = np.random.default_rng(width).random((2, 9, width)) < density
    labels, count = ndimage.label(mask)
    runs = find_components((mask * np.uint8(255)).view(bool), diagonal=False)  # Pillow stores True as 255.
    np.testing.assert_array_equal(runs.to_labels(), labels)
    expected = ndimage.sum_labels(other_mask, labels, range(1, count + 1))
    np.testing.assert_array_equal(runs.count_true(other_mask), expected)


@given(masks())
def test_fill_holes_matches_scipy(mask):
    np.testing.assert_array_equal(fill_holes(mask), ndimage.binary_fill_holes(mask))


@given(masks())
def test_sum_and_max_match_numpy(mask):
    runs, image = (find_components(mask, diagonal=False), np.random.default_rng(0).integers(0, 256, mask.shape, "u1"))
    values = [image[runs.to_labels() == index + 1] for index in range(runs.count)]
    assert runs.compute_sum_and_max(image).T.tolist() == [[each.sum(), each.max()] for each in values]


@given(masks())
def test_boxes_match_scipy(mask):
    runs = find_components(mask, diagonal=False)
    boxes = ndimage.find_objects(runs.to_labels())
    assert runs.boxes.T.tolist() == [[s.start for s in box] + [s.stop for s in box] for box in boxes]


@given(masks())
def test_take_selects_objects_by_mask(mask):
    runs = find_components(mask, diagonal=False)
    is_large = runs.areas() > 2
    np.testing.assert_array_equal(runs.take(is_large).to_mask(), np.r_[False, is_large][runs.to_labels()])


@given(masks(dimensions=(2,)), st.integers(1, 3))
def test_upscale_matches_pixel_repetition(mask, factor):
    runs = find_components(mask, diagonal=True)
    shape = tuple((length - 1) * factor + 1 for length in mask.shape)
    expected = runs.to_labels().repeat(factor, 0).repeat(factor, 1)[: shape[0], : shape[1]]
    np.testing.assert_array_equal(runs.upscale(factor, shape).columns, Runs.from_labels(expected).columns)


@given(masks())
def test_moments_match_numpy(mask):
    runs = find_components(mask, diagonal=True)
    for index, (centroid, covariance) in enumerate(zip(*compute_moments(runs), strict=True)):
        coordinates = np.nonzero(runs.to_labels() == index + 1)
        np.testing.assert_allclose(centroid, np.mean(coordinates, axis=1))
        expected = np.cov(coordinates, bias=True) + np.eye(mask.ndim) / 12
        np.testing.assert_allclose(covariance, expected, atol=1e-9)


@given(masks(dimensions=(2,)))
def test_ellipses_match_covariance_of_pixels(mask):
    runs = find_components(mask, diagonal=True)
    for label, (major, minor, direction) in enumerate(zip(*fit_ellipses(runs), strict=True), 1):
        covariance = np.cov(np.nonzero(runs.to_labels() == label), bias=True) + np.eye(2) / 12
        np.testing.assert_allclose([minor, major], 2 * np.sqrt(np.linalg.eigvalsh(covariance)))
        assert 2 * np.sqrt(direction @ covariance @ direction) == pytest.approx(major)


@given(masks(dimensions=(2,)).filter(np.any))
def test_find_holes_matches_scipy(mask):
    expected = ndimage.label(ndimage.binary_fill_holes(mask) & ~mask)[0]
    np.testing.assert_array_equal(find_holes(Runs.from_labels(mask)).to_labels(), expected)


@given(masks(dimensions=(2,)))
def test_union_matches_logical_or(mask):
    union = compute_union(concatenate_runs([Runs.from_labels(mask), Runs.from_labels(mask[::-1])]))
    np.testing.assert_array_equal(union.columns, Runs.from_labels(mask | mask[::-1]).columns)


@given(masks(dimensions=(2,)))
def test_count_overlap_matches_mask_count(mask):
    runs = find_components(mask, diagonal=False)
    np.testing.assert_array_equal(count_overlap(runs, Runs.from_labels(mask[::-1])), runs.count_true(mask[::-1]))


def test_touching_objects_are_grouped_transitively():
    labels = np.array([[4, 2, 0, 0, 0, 3], [0, 0, 5, 0, 0, 0], [1, 0, 0, 0, 0, 5]])
    assert group_touching_objects(Runs.from_labels(labels)).tolist() == [0, 1, 2, 1, 1]


@given(st.tuples(st.slices(4) | st.integers(-4, 3), st.slices(9), st.slices(13) | st.integers(-13, 12)))
def test_lazy_label_indexing_matches_numpy(index):
    labels = np.random.default_rng(0).integers(0, 4, (4, 9, 13), np.uint32)
    lazy_labels = LazyLabels(Runs.from_labels(labels))
    for key in (index, index[0], (..., index[2])):
        np.testing.assert_array_equal(lazy_labels[key], labels[key], strict=True)


def test_oversized_lazy_label_window_raises_input_error():
    with pytest.raises(hm.InputError, match="smaller slice"):
        np.asarray(LazyLabels(Runs((10**5, 10**5), *np.zeros((4, 0), np.int64))))
