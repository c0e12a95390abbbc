import numpy as np
import pytest
from brain_phantom import (
    INTENSITIES,
    SHAPE,
    add_skull,
    compute_dice,
    make_ball,
    make_brain,
    make_coordinates,
    make_scan,
)
from scipy.ndimage import binary_dilation, gaussian_filter

from histomode import InputError
from histomode._jobs.brain import bias_estimation, model, pipeline

X, Y, Z = make_coordinates()
BIAS_FIELDS = {
    "ramp": 1 + 0.3 * X / 0.8,
    "bowl": 1.25 - 0.7 * (X**2 + Y**2 + Z**2),
    "wave": 1 + 0.2 * np.sin(2 * X + Y),
}
RADIUS = np.linalg.norm(np.indices((48, 48, 48)) - 23.5, axis=0)


def segment_scan(scan, mask=None, contrast="auto"):
    return pipeline.segment_scan(scan, mask, None, contrast).tissues


@pytest.fixture(scope="module")
def baseline():
    return segment_scan(make_scan())


def compute_label_agreement(first, second):
    return np.mean((first.labels == second.labels)[first.labels > 0])


@pytest.mark.parametrize("contrast", ["T1", "T2", "PD"])
def test_labels_match_ground_truth_in_every_contrast(contrast):
    actual = segment_scan(make_scan(contrast))
    assert compute_dice(actual.labels, make_brain()[0]).min() > 0.93
    assert actual.means == pytest.approx(INTENSITIES[contrast], abs=2)
    assert actual.noise_sd == pytest.approx(3, rel=0.2)
    assert actual.notes == ()


def test_fractions_match_ground_truth(baseline):
    truth, fractions = make_brain()
    assert np.abs(baseline.build_fractions() - fractions)[:, truth > 0].mean() < 0.03
    assert baseline.partial_voxel_counts == pytest.approx(fractions.sum(axis=(1, 2, 3)), rel=0.05)


def test_fractions_are_consistent_with_labels_and_counts(baseline):
    brain_mask = make_brain()[0] > 0
    assert np.array_equal(baseline.build_fractions().sum(axis=0), brain_mask)
    assert np.array_equal((baseline.build_fractions().argmax(axis=0) + 1) * brain_mask, baseline.labels)
    assert baseline.partial_voxel_counts == pytest.approx(baseline.build_fractions().sum(axis=(1, 2, 3), dtype=float))
    assert baseline.voxel_counts.tolist() == np.bincount(baseline.labels.ravel())[1:].tolist()


def test_five_class_labels_are_consistent_with_labels(baseline):
    pairs = set(zip(baseline.five_classes.flat, baseline.labels.flat, strict=True))
    assert pairs == {(0, 0), (1, 1), (2, 1), (2, 2), (3, 2), (4, 2), (4, 3), (5, 3)}


@pytest.mark.parametrize("name", BIAS_FIELDS)
def test_bias_field_is_recovered(name, baseline):
    actual = segment_scan(make_scan(field=BIAS_FIELDS[name]))
    assert np.std(np.log(actual.bias_field / BIAS_FIELDS[name].clip(0.1))[baseline.labels > 0]) < 0.016
    assert compute_label_agreement(baseline, actual) > 0.98


def test_unbiased_scan_gives_unit_field(baseline):
    assert np.abs(baseline.bias_field - 1).max() < 0.02


@pytest.mark.parametrize(("noise", "blur"), [(10, 0), (3, 1)])
def test_bias_field_does_not_absorb_contrast_of_concentric_tissues(noise, blur):
    truth = np.select([RADIUS < 12, RADIUS < 18, RADIUS < 22], [3, 2, 1])
    field = 1.2 - 0.4 * (RADIUS / 22) ** 2
    scan = gaussian_filter(np.array([30.0, 30, 80, 120])[truth], blur) * field
    scan += np.random.default_rng(0).normal(0, noise, scan.shape)
    assert compute_dice(segment_scan(scan * (truth > 0)).labels, truth).min() > 0.92


def test_heavy_noise_is_filtered():
    assert compute_dice(segment_scan(make_scan(noise=12)).labels, make_brain()[0]).min() > 0.9


def test_noise_free_scan_is_labelled_exactly():
    truth = np.select([RADIUS < 12, RADIUS < 18, RADIUS < 22], [3, 2, 1])
    actual = segment_scan(np.array([0, 30, 80, 120], np.uint8)[truth])
    assert np.array_equal(actual.labels, truth)
    assert np.isfinite([actual.build_fractions(), [actual.bias_field] * 3]).all()


def test_gm_is_not_split_without_csf():
    truth = np.select([RADIUS < 16, RADIUS < 22], [3, 2])
    scan = np.array([0, 0, 80, 120])[truth] + np.random.default_rng(0).normal(0, 4, truth.shape)
    assert np.mean(segment_scan(scan * (truth > 0)).labels == truth) > 0.998


def test_labels_are_robust_to_bright_outliers(baseline):
    scan = make_scan()
    scan[(scan > 0) & (np.random.default_rng(2).random(SHAPE) < 0.001)] = 4 * scan.max()
    assert compute_label_agreement(baseline, segment_scan(scan)) > 0.995


@pytest.mark.parametrize(
    "change",
    [
        lambda scan: np.where(scan > 0, scan, np.nan),
        lambda scan: np.where(scan > 0, scan, -1000),
        lambda scan: np.where(scan > 0, scan / 80, -1),
        lambda scan: (scan - scan.mean()) / scan.std(),
        lambda scan: scan.astype(np.float64) * 1e100,
        lambda scan: np.rint(scan * 100).astype(">i2"),
        lambda scan: np.rint(scan * 100).astype(np.int64) + 10**12,
    ],
)
def test_labels_are_invariant_to_dtype_scale_and_fill_value(change, baseline):
    actual = segment_scan(change(make_scan()))
    assert np.array_equal(actual.labels > 0, baseline.labels > 0)
    assert compute_label_agreement(baseline, actual) > 0.999


@pytest.mark.parametrize("strength", [0.15, 0.3])
def test_z_scores_on_zero_background_do_not_change_labels_under_bias(strength):
    scan = make_scan(field=1 + strength * X / 0.8)
    z_scores = np.where(scan > 0, (scan - scan[scan > 0].mean()) / scan[scan > 0].std(), 0)
    assert compute_label_agreement(segment_scan(scan), segment_scan(z_scores)) > 0.99


@pytest.mark.parametrize(("axes", "flipped"), [((0, 1, 2), (0, 1)), ((2, 0, 1), (0,)), ((1, 2, 0), (0, 1, 2))])
def test_maps_are_identical_for_any_storage_order(axes, flipped, baseline):
    actual = segment_scan(np.flip(make_scan(), flipped).transpose(axes))
    for name in ("labels", "five_classes", "bias_field"):
        assert np.array_equal(getattr(actual, name), np.flip(getattr(baseline, name), flipped).transpose(axes))


def test_result_is_independent_of_thread_count_and_memory_order(set_threads, baseline):
    for count in (1, 3):
        set_threads(count)
        actual = segment_scan(np.asfortranarray(make_scan()))
        for name in ("labels", "five_classes", "bias_field"):
            assert np.array_equal(getattr(actual, name), getattr(baseline, name))
        assert np.array_equal(actual.build_fractions(), baseline.build_fractions())


def test_non_finite_voxels_are_excluded():
    scan = make_scan()
    scan[36, 20, 32], scan[36, 22, 32] = np.nan, np.inf
    for mask in (None, make_brain()[0] > 0):
        assert np.array_equal(segment_scan(scan, mask).labels > 0, np.isfinite(scan) & (scan > 0))


def test_noisy_air_is_excluded():
    actual = segment_scan(make_scan() + np.random.default_rng(3).normal(0, 2, SHAPE))
    assert compute_dice(actual.labels, make_brain()[0]).min() > 0.95


def test_oversized_mask_adds_no_csf(baseline):
    actual = pipeline.segment_scan(make_scan(), np.ones(SHAPE, bool), None)
    assert np.array_equal(actual.labels, baseline.labels)
    assert actual.notes[0].code == "mask_covers_background"


@pytest.mark.parametrize("slices", [32, slice(31, 33), slice(28, 36)])
def test_slice_or_slab_is_segmented(slices):
    assert compute_dice(segment_scan(make_scan()[..., slices]).labels, make_brain()[0][..., slices]).min() > 0.89


def test_membranes_and_ventricle_walls_are_not_gm():
    radius = np.linalg.norm(np.indices((180, 180)) - 89.5, axis=0)
    rings = [radius < edge for edge in (20, 21, 55, 70, 78, 79.5, 85)]
    scan = np.select(rings, [30, 80, 110, 75, 30, 75, 30]) + np.random.default_rng(0).normal(0, 2, radius.shape)
    scan[:120][(rings[5] & ~rings[4])[:120]] = 30
    labels = segment_scan(scan * rings[-1]).labels
    assert np.mean(labels[rings[1] & ~rings[0]] == 3) > 0.7
    assert (labels[rings[3] & ~rings[2]] == 2).all()
    assert (labels[rings[-1] & ~rings[3]] == 1).all()


@pytest.mark.parametrize("contrast", ["T1", "T2", "PD"])
@pytest.mark.parametrize("index", [np.s_[:], np.s_[..., 32], np.s_[..., 30:34], np.s_[:, :50]])
@pytest.mark.parametrize("air_noise", [0, 3])
def test_head_gives_tissues_of_stripped_scan(contrast, index, air_noise):
    head = add_skull(make_scan(contrast)) + np.abs(np.random.default_rng(4).normal(0, air_noise, SHAPE))
    labels = segment_scan(head[index], contrast=contrast).labels
    assert compute_dice(labels, make_brain()[0][index])[1:].min() > 0.88


def test_masked_head_matches_stripped_scan(baseline):
    head = add_skull(make_scan())
    assert compute_label_agreement(baseline, segment_scan(head, baseline.labels > 0)) > 0.996


def test_gm_and_wm_are_not_merged_in_low_contrast_scan_with_dark_mask_border():
    labels, fractions = make_brain()
    scan = np.tensordot((40, 88, 100), fractions, 1) + np.random.default_rng(0).normal(0, 4, SHAPE)
    scan = add_skull(np.abs(scan) * (labels > 0))
    assert compute_dice(segment_scan(scan, binary_dilation(labels > 0)).labels, labels)[1:].min() > 0.85


def test_enhancing_tumour_does_not_capture_wm_class():
    is_tumour = make_ball(SHAPE, (48, 42, 32), 10)
    labels = segment_scan(np.where(is_tumour, make_scan() + 130, make_scan())).labels
    assert compute_dice(labels[~is_tumour], make_brain()[0][~is_tumour])[1:].min() > 0.93


@pytest.mark.parametrize(
    ("scan", "message"),
    [
        (np.zeros((9, 9, 9)), "no brain"),
        (np.full((20, 20), np.nan), "no brain"),
        (RADIUS < 20, "one value"),
        ((RADIUS < 20) * 10 + (RADIUS < 15) * 10, "fewer than three"),
        (make_brain()[0], "label map"),
        (np.array([0, 24, 42, 41], np.float32)[make_brain()[0]], "label map"),
        (np.pad([[5.0, 6, 7]], 5), "only 3 voxels"),
        (np.random.default_rng(0).random((30, 30, 30)), "no brain was found"),
        (np.arange(500), "one slice or one volume"),
    ],
)
def test_non_brain_input_is_rejected(scan, message):
    with pytest.raises(InputError, match=message):
        segment_scan(scan)


def test_tissue_model_recovers_mixture_parameters():
    truth = model.TissueModel(
        np.array([50.0, 130, 200]), np.array([64.0, 64, 64]), np.array([0.1, 0.15, 0.3, 0.2, 0.25]), 0.5
    )
    counts = 1e5 * truth.compute_densities().sum(axis=1)
    fitted = model.TissueModel.from_histogram(counts, 0.5).run_em(counts, 300)
    assert fitted.means == pytest.approx(truth.means, abs=0.3)
    assert fitted.variances == pytest.approx(truth.variances, rel=0.03)
    assert fitted.weights == pytest.approx(truth.weights, abs=0.005)


def test_low_contrast_model_resolves_gm_and_wm():
    truth = model.TissueModel(
        np.array([70.0, 180, 200]), np.array([49.0, 49, 49]), np.array([0.02, 0.18, 0.25, 0.25, 0.3]), 0.6
    )
    counts = 1e5 * truth.compute_densities().sum(axis=1)
    fitted = model.TissueModel.from_histogram(counts, 0.6).refine_low_contrast(counts)
    assert fitted.means[1:] == pytest.approx(truth.means[1:], abs=1)


def test_sum_products_matches_weighted_normal_equations():
    rng = np.random.default_rng(0)
    basis, surface_decay = rng.random((3, 500), np.float32), rng.random(500, np.float32)
    levels, tissues = rng.integers(256, size=500, dtype=np.uint8), rng.integers(2, size=256)
    weights, residuals = rng.random((2, 256))
    sums = np.zeros((8, 8))
    bias_estimation._sum_products(basis, surface_decay, levels, tissues, weights, residuals, 100, 400, sums)
    surface = [(tissues[levels] == tissue) * term for tissue in (0, 1) for term in (1, surface_decay)]
    rows = np.vstack([*surface, basis, residuals[levels]])[:, 100:400]
    assert sums == pytest.approx(rows * weights[levels[100:400]] @ rows.T, rel=1e-4)


def test_uncropped_brain_is_independent_of_memory_order():
    scan = make_scan()[tuple(slice(length // 4, -length // 4) for length in SHAPE)]
    brain_mask = np.ones(scan.shape, bool)
    c_order, fortran_order = (segment_scan(*(np.array(a, order=order) for a in (scan, brain_mask))) for order in "CF")
    np.testing.assert_array_equal(c_order.labels, fortran_order.labels)
