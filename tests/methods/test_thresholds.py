import itertools
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from skimage import data, filters

import histomode as hm
from histomode._methods.thresholds.names import METHODS, MULTILEVEL_METHODS, TWO_CLASS_METHODS

PHOTOGRAPHS = [data.camera(), data.coins(), data.cell(), data.page(), data.clock()]
parametrize_methods = pytest.mark.parametrize("method", METHODS)


def make_clusters(means, deviation, size=10_000):
    return np.random.default_rng(0).normal(np.repeat(means, size), deviation)


def compute_squared_error(groups):
    return sum(sum(v * v for v in group) - Fraction(sum(group) ** 2, len(group)) for group in groups)


def find_min_squared_error(values, classes):
    values = sorted(values)
    return min(
        compute_squared_error(values[a:b] for a, b in itertools.pairwise((0, *thresholds, len(values))))
        for thresholds in itertools.combinations(range(1, len(values)), classes - 1)
    )


near_or_far = st.builds(lambda a, b: a + b, st.integers(0, 30), st.sampled_from([0, 0, 10**9, -(10**18)]))


@pytest.mark.parametrize("classes", [2, 3, 4, 5])
@given(st.lists(near_or_far, min_size=7, max_size=13))
def test_optimal_equals_brute_force(classes, values):
    actual = hm.find_thresholds(values, classes)
    labels = actual.apply(values)
    error = compute_squared_error(np.array(values)[labels == k].tolist() for k in set(labels))
    assert float(error) == pytest.approx(float(find_min_squared_error(values, classes)), rel=1e-9)
    assert actual.mse * len(values) == pytest.approx(float(error), rel=1e-9)


def test_optimal_equals_reference_dynamic_programme_for_many_classes():
    counts = np.random.default_rng(0).integers(1, 1000, 300)
    w, s, q = (np.r_[0, np.cumsum(counts * np.arange(300.0) ** power)] for power in range(3))
    with np.errstate(invalid="ignore"):
        costs = (q - q[:, None]) - (s - s[:, None]) ** 2 / (w - w[:, None])
    costs[np.tril_indices(301)] = np.inf
    best = costs[0]
    for classes in range(2, 257):
        best = (best[:, None] + costs).min(axis=0)
        if classes in (6, 17, 100, 256):
            actual = hm.find_thresholds(hm.Histogram.from_counts(counts), classes)
            assert actual.mse * counts.sum() == pytest.approx(best[-1], rel=1e-7)


def test_binned_error_is_within_bin_width_of_optimum():
    values = make_clusters([0, 3, 7], 1, 30_000)
    actual = hm.find_thresholds(values, 4)
    exact = hm.find_thresholds(hm.Histogram.of(values, max_levels=values.size), 4)
    labels = actual.apply(values)
    true_mse = sum(values[labels == k].var() * (labels == k).mean() for k in range(1, 5))
    assert exact.mse**0.5 - 1e-12 <= true_mse**0.5 <= exact.mse**0.5 + actual.histogram.bin_width
    assert actual.mse == pytest.approx(true_mse, rel=1e-6)


def test_quantization_statistics_match_pixels():
    image = data.cell()
    actual = hm.find_thresholds(image, 4)
    groups = [image[actual.apply(image) == k] for k in range(1, 5)]
    np.testing.assert_allclose(actual.means, [group.mean() for group in groups])
    np.testing.assert_allclose(actual.variances, [group.var() for group in groups])
    np.testing.assert_allclose(actual.weights, [group.size / image.size for group in groups])
    np.testing.assert_array_equal(actual.thresholds, (actual.means[1:] + actual.means[:-1]) // 2)
    assert hm.find_thresholds(np.arange(256), 4).compression_ratio == pytest.approx(4)


@pytest.mark.parametrize("method", MULTILEVEL_METHODS)
def test_16_bit_clusters_get_one_threshold_per_gap(method):
    low, high = hm.find_thresholds(make_clusters([10_000, 30_000, 55_000], 2000).astype("u2"), 3, method).thresholds
    assert 17_000 < low < 23_000
    assert 37_000 < high < 48_000


def test_optimal_handles_dominant_first_level():
    actual = hm.find_thresholds(np.repeat(np.arange(5), [60, 10, 10, 10, 10]), 2)
    assert (actual.thresholds.tolist(), round(100 * actual.mse, 2)) == ([1], 28.57)


@pytest.mark.parametrize(
    "values", [[0, 1e-3, 1.0], np.repeat([10, 20, 30], 4), np.int32([0, 5, 2_000_000_000]), [1, 1 + 2e-16, 2]]
)
def test_three_values_give_three_classes(values):
    labels = hm.find_thresholds(values, 3).apply(values)
    assert labels.tolist() == np.repeat([1, 2, 3], len(values) // 3).tolist()


@parametrize_methods
def test_labels_are_independent_of_dtype_and_offset(method):
    values = make_clusters([100, 400, 900], 80, 1000).clip(0).astype(np.int64)
    copies = [values.astype(dtype) for dtype in ("u2", "i2", ">u2", "f4")] + [values + 10**12, values + 1e12]
    expected = hm.find_thresholds(values, method=method).apply(values)
    for copy in copies:
        np.testing.assert_array_equal(hm.find_thresholds(copy, method=method).apply(copy), expected)


@parametrize_methods
@pytest.mark.parametrize("pair", [(40, 41), (0, 255), (False, True)])
def test_every_method_separates_two_values(method, pair):
    values = np.repeat(pair, [30, 5])
    assert hm.find_thresholds(values, 2, method).apply(values).tolist() == [1] * 30 + [2] * 5


@parametrize_methods
@given(st.lists(st.integers(-5, 5) | st.floats(-1e12, 1e12, width=64), min_size=1, max_size=30), st.integers(2, 6))
def test_every_method_gives_nonempty_classes_that_match_its_labels(method, values, classes):
    classes = 2 if method in TWO_CLASS_METHODS else classes
    actual = hm.find_thresholds(values, classes, method)
    assert actual.classes == min(classes, len(set(values)))
    np.testing.assert_allclose(np.bincount(actual.apply(values))[1:], actual.weights * len(values))


@pytest.mark.parametrize(("values", "classes"), [([3, 3, 8], 2), ([7.5, 7.5], 1), ([np.nan], 0), ([], 0)])
def test_too_few_values_give_fewer_classes_and_a_note(values, classes):
    actual = hm.find_thresholds(values, 3)
    assert (actual.classes, len(actual.notes), actual.apply(values).max(initial=0)) == (classes, 1, classes)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_non_finite_value_is_excluded_with_label_0(bad):
    values = make_clusters([0, 5], 1, 100)
    labels = hm.find_thresholds(np.r_[bad, values], 2).apply(np.r_[bad, values])
    assert labels.tolist() == [0, *hm.find_thresholds(values, 2).apply(values)]


def test_mask_excludes_pixels():
    values = np.repeat([0, 100, 140], [900, 50, 50])
    assert hm.find_thresholds(values, 2, mask=values > 0).thresholds.tolist() == [120]


def test_find_thresholds_keeps_outliers():
    values = np.r_[make_clusters([100, 140], 5), 65_535].astype("u2")
    assert hm.find_thresholds(values, 2).apply(values).tolist().count(2) == 1


def test_256_classes_do_not_overflow_labels():
    values = np.arange(256, dtype=np.uint8)
    assert hm.find_thresholds(values, 256).apply(values).tolist() == list(range(1, 257))


def test_slmhq_converges_near_the_optimum_on_real_images():
    pairs = [
        (hm.find_thresholds(image, classes, "slmhq"), hm.find_thresholds(image, classes))
        for image in PHOTOGRAPHS
        for classes in (3, 4, 5)
    ]
    assert all(actual.converged for actual, _ in pairs)
    assert np.median([actual.mse / best.mse for actual, best in pairs]) < 1.02


def test_slmhq_uses_alpha_and_epsilon_and_terminates():
    run = lambda **options: hm.find_thresholds(data.coins(), 3, "slmhq", **options)  # noqa: E731
    assert run(alpha=0.005).iterations > run().iterations > run(epsilon=10).iterations
    assert run(alpha=1e6).mse == pytest.approx(run().mse, rel=0.01)
    unreachable = hm.find_thresholds(data.coins(), 7, "slmhq", epsilon=1e-300)
    assert not unreachable.converged
    assert unreachable.notes


def test_cm_threshold_has_equal_class_likelihoods():
    random = np.random.default_rng(0)
    actual = hm.find_thresholds(np.r_[random.normal(0, 1, 9000), random.normal(12, 3, 9000)], 2, "cm")
    lower, upper = (actual.thresholds - actual.means) ** 2 / actual.variances + np.log(actual.variances)
    assert lower == pytest.approx(upper, abs=0.01)


@pytest.mark.parametrize("method", ["otsu", "li", "yen", "triangle", "isodata", "mean", "minimum"])
def test_named_methods_agree_with_scikit_image(method):
    for image in PHOTOGRAPHS:
        expected = int(getattr(filters, f"threshold_{method}")(image))
        assert hm.find_thresholds(image, method=method).thresholds.tolist() == [expected]


@pytest.mark.parametrize(
    ("method", "name", "tolerance"),
    [
        ("otsu", "Otsu", 0),
        ("yen", "Yen", 0),
        ("triangle", "Triangle", 1),
        ("intermodes", "Intermodes", 0),
        ("max_entropy", "MaximumEntropy", 0),
        ("renyi", "RenyiEntropy", 0),
        ("moments", "Moments", 0),
        ("shanbhag", "Shanbhag", 0),
        ("huang", "Huang", 7),  # ITK rounds the class means, and the criterion is flat near its minimum.
    ],
)
def test_named_methods_agree_with_simpleitk(method, name, tolerance):
    sitk = pytest.importorskip("SimpleITK")
    for image in PHOTOGRAPHS:
        peer = getattr(sitk, f"{name}ThresholdImageFilter")()
        peer.SetNumberOfHistogramBins(256)
        peer.Execute(sitk.GetImageFromArray(image))
        assert abs(hm.find_thresholds(image, method=method).thresholds[0] - peer.GetThreshold()) <= tolerance


def test_min_error_finds_the_bayes_threshold_and_percentile_the_median():
    values = np.random.default_rng(0).normal(np.repeat([0, 6], [90_000, 10_000]))
    assert hm.find_thresholds(values, method="min_error").thresholds[0] == pytest.approx(3 + np.log(9) / 6, abs=0.05)
    assert hm.find_thresholds(values, method="percentile").weights[0] == pytest.approx(0.5, abs=1e-3)


@pytest.mark.parametrize("method", TWO_CLASS_METHODS)
def test_classes_are_invariant_to_scaling_of_values_and_counts(method):
    image = data.coins()
    expected = hm.find_thresholds(image, method=method)
    for stretched in (image * np.uint16(257), image / np.float32(255)):
        np.testing.assert_allclose(hm.find_thresholds(stretched, method=method).weights, expected.weights)
    slide = hm.Histogram.from_counts(expected.histogram.counts * 2**20, expected.histogram.levels)
    assert hm.find_thresholds(slide, method=method).thresholds == expected.thresholds


@pytest.mark.parametrize(
    "options",
    [
        {"classes": 0},
        {"classes": 257},
        {"classes": 2.5},
        {"classes": "auto"},
        {"method": "best"},
        {"method": "li", "classes": 3},
        {"alpha": 0.1},
        {"method": "slmhq", "epsilon": 0},
    ],
)
def test_invalid_options_raise_input_error(options):
    with pytest.raises(hm.InputError):
        hm.find_thresholds([1, 2, 3], **options)
