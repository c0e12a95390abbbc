"""Each dtype compiles its own kernels, so the cases share a few."""

import functools
import itertools
import operator

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.cluster.vq import kmeans2
from scipy.stats import multivariate_normal
from skimage import data

import histomode as hm
from histomode._methods.vector_quantization.joint_histogram import JointHistogram
from histomode._methods.vector_quantization.mixture import fit_channel_mixture
from histomode._methods.vector_quantization.pixels import flatten_pixels

MEANS = np.array([[20, 30, 25, 20], [90, 20, 30, 20], [25, 100, 40, 30], [80, 90, 95, 100]])


def make_clusters(channel_count, size=5003):
    random = np.random.default_rng(0)
    truth = random.integers(0, len(MEANS), size)
    return random.normal(MEANS[truth, :channel_count], 4).round(), truth + 1


def count_pixels(pixels, max_bin_count):
    return JointHistogram.from_pixels(flatten_pixels(pixels, None, -1)[0], max_bin_count).sort()


def compute_squared_distances(pixels, centers):
    return np.square(pixels[..., None, :] - centers).sum(axis=-1)


@pytest.mark.parametrize("channel_count", [2, 3, 4])
@pytest.mark.parametrize(("dtype", "scale", "offset"), [("u1", 1, 0), (">i2", 200, -9000), ("f8", 1e-3, 1e6)])
def test_clusters_are_recovered_in_any_dtype_and_layout(channel_count, dtype, scale, offset):
    pixels, truth = make_clusters(channel_count)
    pixels = (pixels * scale + offset).astype(dtype)
    for image, axis in ((pixels, -1), (np.ascontiguousarray(pixels.T), 0), (pixels.repeat(2, 0)[::2], 1)):
        quantization = hm.quantize_channels(image, 4, channel_axis=axis)
        np.testing.assert_array_equal(quantization.apply(image), truth)
        np.testing.assert_allclose((quantization.centers - offset) / scale, MEANS[:, :channel_count], atol=0.5)


def test_labels_and_mse_match_nearest_centre_reference():
    image = data.immunohistochemistry()[:201, :203]
    quantization = hm.quantize_channels(image, 6)
    distances = compute_squared_distances(image, quantization.centers)
    np.testing.assert_array_equal(quantization.apply(image), distances.argmin(axis=-1) + 1)
    assert quantization.mse == pytest.approx(distances.min(axis=-1).mean(), rel=1e-6)


@pytest.mark.parametrize("classes", [2, 3, 5, 8])
@pytest.mark.parametrize("load", [data.immunohistochemistry, data.astronaut])
def test_mse_is_within_half_a_percent_of_k_means(load, classes):
    pixels = load()[::4, ::4].reshape(-1, 3)
    runs = (kmeans2(pixels.astype(float), classes, 40, minit="++", rng=seed)[0] for seed in range(3))
    expected = min(compute_squared_distances(pixels, centers).min(axis=-1).mean() for centers in runs)
    assert hm.quantize_channels(pixels, classes).mse < 1.005 * expected


@pytest.mark.parametrize("dtype", ["i2", "f8"])
def test_joint_histogram_matches_reference_with_narrowest_bins(dtype):
    pixels = np.random.default_rng(0).normal(0, 300, (20_000, 3)).astype(dtype)
    pixels[0] = 30_000
    histogram = count_pixels(pixels, 1000)
    _, indices = np.unique(np.floor(pixels / histogram.bin_widths) + 0, axis=0, return_inverse=True)
    sums = np.transpose([np.bincount(indices, weights) for weights in (None, *pixels.T)])
    np.testing.assert_allclose(histogram.sums, sums[np.lexsort((sums[:, 1:] / sums[:, :1]).T)])
    narrower = 2.0 ** ((histogram.exponent - 1 + np.arange(3)) // 3)
    assert len(histogram) <= 1000 < len(np.unique(np.floor(pixels / narrower) + 0, axis=0))


@pytest.mark.parametrize("dtype", ["i2", "f8"])
def test_lattice_points_have_distinct_hashes(dtype):
    lattice = np.array(list(itertools.product(range(-150, 150), repeat=2)), dtype)
    assert len(count_pixels(lattice, len(lattice))) == len(lattice)


def test_tile_histograms_sum_to_image_histogram():
    image = data.astronaut()
    total = functools.reduce(operator.add, (count_pixels(tile, 2000) for tile in np.split(image, [1, 300])))
    np.testing.assert_array_equal(total.sort().sums, count_pixels(image, 2000).sums)


def test_result_is_independent_of_thread_count(set_threads):
    image = np.random.default_rng(0).normal(size=(1_100_000, 2))
    results = []
    for count in (1, 3):
        set_threads(count)
        quantization = hm.quantize_channels(image, 3)
        results.append((quantization.centers.tolist(), quantization.mse))
    assert results[0] == results[1]


def test_masked_and_non_finite_pixels_are_excluded():
    pixels, truth = make_clusters(2)
    pixels[:10], pixels[10, 1], pixels[11, 0], truth[:13] = 1e9, np.nan, np.inf, 0
    image, mask = np.ma.masked_array(pixels), np.arange(len(pixels)) >= 10
    image[12, 1] = np.ma.masked
    np.testing.assert_array_equal(hm.quantize_channels(image, 4, mask=mask).apply(image, mask), truth)


def test_far_outlier_costs_no_resolution():
    pixels, truth = make_clusters(3)
    pixels[0], truth[0] = 1e12, 5
    np.testing.assert_array_equal(hm.quantize_channels(pixels, 5).apply(pixels), truth)


@given(
    arrays(float, st.tuples(st.integers(0, 40), st.integers(2, 4)), elements=st.integers(-3, 3) | st.just(np.nan)),
    st.integers(1, 9),
)
def test_classes_are_nonempty_and_as_many_as_distinct_pixels_allow(pixels, classes):
    quantization = hm.quantize_channels(pixels, classes)
    expected = min(classes, len(np.unique(pixels[np.isfinite(pixels).all(axis=1)], axis=0)))
    assert set(quantization.apply(pixels).tolist()) - {0} == set(range(1, expected + 1))
    assert bool(quantization.notes) == (expected < classes)


def test_256_classes_do_not_overflow_labels():
    pixels = np.column_stack([np.arange(256), np.zeros(256)]).astype(np.uint8)
    assert hm.quantize_channels(pixels, 256).apply(pixels).tolist() == list(range(1, 257))


def test_mixture_recovers_covariances_and_labels_by_posterior():
    random = np.random.default_rng(0)
    means, covariances = [[0, 0], [3, 1]], [[[1, 0.8], [0.8, 1]], [[0.5, -0.3], [-0.3, 2]]]
    pixels = np.vstack(list(map(random.multivariate_normal, means, covariances, (70_000, 30_000), strict=True)))
    histogram = count_pixels(pixels, 4096)
    mixture = fit_channel_mixture(histogram, histogram.means[:, 0] > 1)
    np.testing.assert_allclose(mixture.means, means, atol=0.03)
    np.testing.assert_allclose(mixture.covariances, covariances, atol=0.05)
    components = zip(mixture.weights, mixture.means, mixture.covariances, strict=True)
    expected = np.argmax([w * multivariate_normal(m, c).pdf(pixels) for w, m, c in components], axis=0) + 1
    np.testing.assert_array_equal(mixture.classify(flatten_pixels(pixels, None, -1)[0])[0], expected)


@pytest.mark.parametrize(
    "call",
    [
        lambda: hm.quantize_channels(np.zeros((9, 9))),
        lambda: hm.quantize_channels(np.zeros((9, 1))),
        lambda: hm.quantize_channels(np.zeros((9, 3)), channel_axis=2),
        lambda: hm.quantize_channels(np.zeros((9, 3)), 257),
        lambda: hm.quantize_channels(np.zeros((9, 3)), None),
        lambda: hm.quantize_channels(np.zeros((9, 3)), mask=np.ones((9, 3))),
        lambda: hm.quantize_channels(np.full((9, 3), 1e200)),
        lambda: hm.quantize_channels(np.eye(3)).apply(np.eye(2)),
    ],
)
def test_invalid_input_raises_input_error(call):
    with pytest.raises(hm.InputError):
        call()
