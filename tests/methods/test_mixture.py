import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm
from skimage import data

import histomode as hm
from histomode._methods.relaxation import relax_scores


def sample_mixture(weights, means, deviations, size=200_000):
    random = np.random.default_rng(0)
    classes = random.choice(len(weights), size, p=weights)
    return random.normal(np.take(means, classes), np.take(deviations, classes))


def compute_joint_densities(mixture, values):
    return mixture.weights * norm.pdf(values[:, None], mixture.means, np.sqrt(mixture.variances))


def test_overlapping_classes_are_recovered():
    mixture = hm.fit_mixture(sample_mixture([0.2, 0.5, 0.3], [60, 100, 130], [15, 12, 8]), 3)
    assert mixture.converged
    np.testing.assert_allclose(mixture.means, [60, 100, 130], atol=0.5)
    np.testing.assert_allclose(mixture.weights, [0.2, 0.5, 0.3], atol=0.01)
    np.testing.assert_allclose(np.sqrt(mixture.variances), [15, 12, 8], atol=0.3)
    assert mixture.relative_entropy < 0.002


@pytest.mark.parametrize("rounding", [np.round, np.asarray])
def test_the_fit_is_a_fixed_point_of_em_on_the_pixels(rounding):
    values = rounding(sample_mixture([0.7, 0.3], [100, 125], [10, 7], 20_000))
    mixture = hm.fit_mixture(values, 2)
    joint = compute_joint_densities(mixture, values)
    fractions = joint / joint.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(fractions.mean(axis=0), mixture.weights, atol=1e-5)
    np.testing.assert_allclose(values @ fractions / fractions.sum(axis=0), mixture.means, atol=1e-3)
    assert mixture.log_likelihood == pytest.approx(np.log(joint.sum(axis=1)).sum(), abs=0.5)
    assert mixture.aic == pytest.approx(-2 * mixture.log_likelihood + 10)
    assert mixture.mdl == pytest.approx(-mixture.log_likelihood + 2.5 * np.log(values.size))


def test_relative_entropy_is_in_bits_between_histogram_and_mixture():
    image = data.coins()
    mixture = hm.fit_mixture(image, 3)
    fractions = np.bincount(image.ravel())[image.min() :] / image.size
    edges = np.r_[-np.inf, np.arange(image.min(), image.max()) + 0.5, np.inf]
    masses = np.diff(norm.cdf(edges[:, None], mixture.means, np.sqrt(mixture.variances)) @ mixture.weights)
    used = fractions > 0
    assert mixture.relative_entropy == pytest.approx(fractions[used] @ np.log2(fractions[used] / masses[used]))


def test_mdl_is_minimal_at_true_class_count():
    values = sample_mixture([0.3, 0.3, 0.4], [0, 4, 9], [1, 1, 1], 5000)
    assert np.argmin([hm.fit_mixture(values, classes).mdl for classes in (1, 2, 3, 4)]) == 2


@pytest.mark.parametrize(("scale", "shift"), [(1 / 65_535, 0), (1, 10**12)])
def test_fit_is_equivariant_to_scale_and_offset(scale, shift):
    values = sample_mixture([0.5, 0.3, 0.2], [12_000, 25_000, 40_000], [2500, 4000, 3000]).astype(np.uint16)
    original, transformed = hm.fit_mixture(values), hm.fit_mixture(values.astype(np.int64) * scale + shift)
    np.testing.assert_allclose((transformed.means - shift) / scale, original.means, rtol=1e-5)
    np.testing.assert_allclose(transformed.variances / scale**2, original.variances, rtol=1e-4)
    np.testing.assert_allclose(transformed.weights, original.weights, rtol=1e-4)
    assert transformed.relative_entropy == pytest.approx(original.relative_entropy, abs=1e-4)


@pytest.mark.parametrize("upper_mean", [235, 255, 265])
def test_clipped_cluster_parameters_are_recovered(upper_mean):
    values = sample_mixture([0.5, 0.5], [100, upper_mean], [15, 20]).round().clip(0, 255).astype(np.uint8)
    mixture = hm.fit_mixture(values, 2)
    np.testing.assert_allclose(mixture.means, [100, upper_mean], atol=0.5)
    np.testing.assert_allclose(np.sqrt(mixture.variances), [15, 20], atol=0.5)


def test_a_saturated_class_and_a_two_valued_image_keep_their_spikes():
    saturated = sample_mixture([0.8, 0.2], [100, 400], [15, 1]).round().clip(0, 255)
    assert hm.fit_mixture(saturated, 2).means[1] == pytest.approx(255)
    mixture = hm.fit_mixture(np.repeat([0, 255], [70, 30]), 3)
    np.testing.assert_allclose([mixture.means, mixture.weights], [[0, 255], [0.7, 0.3]], atol=1e-9)
    assert mixture.notes[0].code == "too_few_values"


def test_iteration_limit_adds_note():
    mixture = hm.fit_mixture(data.coins(), 5, max_iterations=6)
    assert (mixture.converged, mixture.iterations) == (False, 6)
    assert mixture.notes[0].code == "mixture_not_converged"


def test_mixture_threshold_is_bayes_threshold():
    threshold = hm.fit_mixture(sample_mixture([0.9, 0.1], [0, 3], [1, 1]), 2).quantize().thresholds[0]
    assert threshold == pytest.approx(1.5 + np.log(9) / 3, abs=0.05)


@given(st.lists(st.integers(0, 9) | st.floats(-1e9, 1e9) | st.just(np.nan), max_size=30), st.integers(1, 4))
def test_any_values_give_a_finite_fit_and_labels(values, classes):
    mixture = hm.fit_mixture(values, classes, max_iterations=300)
    assert np.isfinite([*mixture.means, *mixture.variances, mixture.relative_entropy, mixture.mdl]).all()
    assert mixture.quantize().classes == mixture.classes
    np.testing.assert_array_equal(hm.relax_labels(values, mixture) > 0, np.isfinite(values))


@pytest.mark.parametrize(("shape", "spacing"), [((30,), (1,)), ((9, 11), (1, 2)), ((5, 6, 7), (3, 1, 1))])
def test_relaxation_converges_to_local_optimum(shape, spacing):
    random = np.random.default_rng(0)
    mask, scores = random.random(shape) < 0.9, 2 * random.normal(size=(*shape, 3)).astype(np.float32)
    start = (scores.argmax(axis=-1) + 1) * mask
    labels, sweeps = relax_scores(scores[mask], start, spacing=spacing, strength=6)
    shifts = [shift for shift in itertools.product((-1, 0, 1), repeat=len(shape)) if any(shift)]
    weights = 1 / (np.multiply(shifts, spacing) ** 2).sum(axis=1)
    padded = np.pad(labels, 1)
    for index in np.argwhere(mask):
        neighbours = [padded[tuple(index + 1 + shift)] for shift in shifts]
        totals = scores[tuple(index)] + np.bincount(neighbours, 6 * weights / weights.sum(), 4)[1:]
        assert totals[labels[tuple(index)] - 1] > totals.max() - 1e-4
    assert sweeps > 0
    np.testing.assert_array_equal(labels > 0, mask)


@pytest.mark.parametrize("shape", [(24, 24), (5, 5, 5)])
def test_relaxation_removes_noise_for_any_thread_count(shape, set_threads):
    random = np.random.default_rng(0)
    truth = np.kron(random.integers(1, 4, shape), np.ones((16,) * len(shape), int))
    image = random.normal(truth, 0.4)
    mixture = hm.fit_mixture(image, 3)
    set_threads(1)
    labels = hm.relax_labels(image, mixture)
    assert (labels == truth).mean() > 0.99 > 0.9 > (mixture.quantize().apply(image) == truth).mean()
    set_threads(3)
    np.testing.assert_array_equal(hm.relax_labels(image, mixture), labels)


def test_relaxation_preserves_single_thick_slice_given_spacing():
    truth = np.ones((9, 40, 40), int)
    truth[4] = 2
    image = np.random.default_rng(0).normal(truth, 0.33)
    mixture = hm.fit_mixture(image, 2)
    assert (hm.relax_labels(image, mixture, spacing=(5, 1, 1))[4] == 2).mean() > 0.99
    assert (hm.relax_labels(image, mixture)[4] == 2).mean() < 0.95


def test_relaxed_classes_are_monotone_in_intensity():
    image = sample_mixture([0.5, 0.5], [100, 160], [2, 30], 10_000).reshape(100, 100)
    image[:10] = 60
    assert (hm.relax_labels(image, hm.fit_mixture(image[10:], 2))[:9] == 1).all()


@pytest.mark.parametrize("options", [{"spacing": (1,)}, {"spacing": (1, 0)}, {"strength": -1}, {"mask": [1]}])
def test_invalid_relaxation_options_raise_input_error(options):
    with pytest.raises(hm.InputError):
        hm.relax_labels(np.eye(3), hm.fit_mixture(np.eye(3), 2), **options)
