import itertools

import numpy as np
import pytest
from brain_phantom import HEAD_SPACING_MM, compute_mask_dice, make_ball, make_brain, make_head
from scipy import ndimage

import histomode as hm
from histomode._jobs.brain import envelope, skull_stripping
from histomode._jobs.brain.slabs import make_contiguous
from histomode._jobs.brain.surface import Surface, minimize_total_variation


def extract_brain(head, spacing_mm=HEAD_SPACING_MM):
    return hm.extract_brain(head, spacing_mm=spacing_mm)


@pytest.fixture(scope="module")
def baseline():
    return hm.segment_brain(make_head()[0], spacing_mm=HEAD_SPACING_MM)


@pytest.mark.parametrize("contrast", ["T1", "T2", "PD", "FLAIR"])
def test_brain_is_extracted_in_every_contrast(contrast):
    head, truth = make_head(contrast)
    assert compute_mask_dice(extract_brain(head), truth) > 0.92


def test_extract_brain_equals_brain_mask_of_result(baseline):
    assert np.array_equal(extract_brain(make_head()[0]), baseline.brain_mask)


def test_long_neck_does_not_change_mask(baseline):
    assert compute_mask_dice(extract_brain(make_head(neck_length=76)[0])[..., 60:], baseline.brain_mask) > 0.98


@pytest.mark.parametrize(
    "change",
    [
        lambda head: head * np.exp(np.linspace(-0.5, 0.5, head.shape[1]))[:, None],
        lambda head: np.abs(head + np.random.default_rng(0).normal(0, 9, head.shape)),
        lambda head: head * (np.add.outer(np.arange(head.shape[1]), -np.arange(head.shape[2])) < 48),
        lambda head: head * (head > 20),
        lambda head: (head - head.mean()) / head.std(),
        lambda head: head + 1000,
    ],
    ids=["bias", "noise", "defaced", "zeroed air", "z-scores", "offset"],
)
def test_mask_is_robust_to_preprocessing(change, baseline):
    assert compute_mask_dice(extract_brain(change(make_head()[0])), baseline.brain_mask) > 0.95


def test_cropped_head_is_stripped(baseline):
    crop = np.s_[15:, :70, 30:62]
    assert compute_mask_dice(extract_brain(make_head()[0][crop]), baseline.brain_mask[crop]) > 0.97


def test_thick_slices_are_stripped(baseline):
    head = make_head()[0]
    mask = extract_brain((head[..., ::2] + head[..., 1::2]) / 2, (2.5, 2.5, 5))
    assert compute_mask_dice(mask.repeat(2, axis=2), baseline.brain_mask) > 0.95


def test_unknown_voxel_size_is_estimated(baseline):
    assert compute_mask_dice(extract_brain(make_head()[0], None), baseline.brain_mask) > 0.98


def test_bright_tumour_at_surface_is_inside_mask():
    head, truth = make_head("FLAIR")
    is_tumour = make_ball(head.shape, (60, 46, 48), 9) & ndimage.binary_erosion(truth)
    assert extract_brain(np.where(is_tumour, 210, head))[is_tumour].mean() > 0.97


@pytest.mark.parametrize("iterations", [1, 3, 6])
def test_gm_and_wm_volumes_are_independent_of_mask_width(iterations, baseline):
    head, truth = make_head()
    mask = ndimage.binary_dilation(truth, iterations=iterations)
    volumes = hm.segment_brain(head, mask, spacing_mm=HEAD_SPACING_MM).volumes_ml
    for tissue in ("gm", "wm"):
        assert volumes[tissue] == pytest.approx(baseline.volumes_ml[tissue], rel=0.01)


def test_skull_and_scalp_are_excluded_from_mask_with_note():
    head, truth = make_head()
    result = hm.segment_brain(head, ndimage.binary_dilation(truth, iterations=4), spacing_mm=HEAD_SPACING_MM)
    assert compute_mask_dice(result.brain_mask, truth) > 0.92
    assert [note.code for note in result.notes] == ["skull_in_mask"]


def test_accurate_mask_is_used_unchanged():
    head, truth = make_head()
    assert np.array_equal(hm.segment_brain(head, truth, spacing_mm=HEAD_SPACING_MM).brain_mask, truth)


def test_gyrus_that_is_separate_in_slice_is_kept():
    radius = np.linalg.norm(np.indices((200, 200)) - 99.5, axis=0)
    head = np.select([radius < edge for edge in (10, 58, 66, 79, 85, 92)], [30, 105, 75, 30, 8, 190])
    is_gyrus = make_ball(head.shape, (100, 164), 9)
    head = np.select([is_gyrus, make_ball(head.shape, (100, 164), 11) & (radius < 75)], [100, 30], head)
    assert extract_brain(head + np.random.default_rng(0).normal(0, 2, head.shape), 1)[is_gyrus].mean() > 0.9


def test_stripped_scan_needs_no_surface(monkeypatch):
    head = make_head()[0]
    truth = ndimage.binary_fill_holes(np.pad(make_brain()[0] > 1, ((4, 4), (4, 4), (16, 4))))
    monkeypatch.delattr(skull_stripping, "find_surface")
    assert np.array_equal(extract_brain(head * truth), truth)


@pytest.mark.parametrize("contrast", ["T1", "T2", "FLAIR"])
def test_cropped_head_with_zeroed_air_and_bone_is_stripped(contrast):
    head, truth = (array[:, :, 36:60] for array in make_head(contrast))
    mask = extract_brain(head * (truth | (head > 30)))
    assert not mask[~ndimage.binary_dilation(truth, iterations=2)].any()


@pytest.mark.parametrize("axes", list(itertools.permutations(range(3))))
def test_make_contiguous_matches_numpy(axes):
    view = np.arange(70 * 60 * 80).reshape(70, 60, 80)[::-1, 3:].transpose(axes)
    actual = make_contiguous(view)
    assert actual.flags.c_contiguous
    assert np.array_equal(actual, view)


@pytest.mark.parametrize("shape", [(9, 11), (7, 9, 11)])
def test_level_voxels_match_numpy_gradient(shape):
    ratio = np.random.default_rng(0).random(shape, np.float32)
    expected = np.linalg.norm(np.gradient(np.minimum(ratio, 0.7), envelope.VOXEL_MM), axis=0) < 0.15
    inner = (slice(1, -1),) * len(shape)
    assert np.array_equal(envelope._find_level_voxels(ratio, 0.7, 0.15)[inner], expected[inner])


@pytest.mark.parametrize("seed", range(5))
def test_total_variation_solver_is_close_to_brute_force(seed):
    costs = np.random.default_rng(seed).random((2, 4, 3), np.float32)

    def compute_energy(indices):
        differences = np.abs(indices - np.roll(indices, 1, -1)).sum((-2, -1))
        unary = costs[*np.indices((2, 4)), indices].sum((-2, -1))
        return unary + 0.1 * differences + 0.2 * np.abs(np.diff(indices, axis=-2)).sum((-2, -1))

    candidates = np.array(list(itertools.product(range(3), repeat=8))).reshape(-1, 2, 4)
    actual = minimize_total_variation(costs, np.float32([0.2, 0]), np.float32(0.1), 20)
    assert compute_energy(actual) == pytest.approx(compute_energy(candidates).min(), rel=0.02)


def test_surface_rasterizes_ellipsoid():
    polar, azimuth = (np.arange(40)[:, None] + 0.5) * np.pi / 40, np.arange(80) * np.pi / 40
    semi_axes, center = np.array([10, 14, 18]), np.array([19.3, 20.1, 22.0])
    direction = np.cos(polar), np.sin(polar) * np.cos(azimuth), np.sin(polar) * np.sin(azimuth)
    radii = sum((part / length) ** 2 for part, length in zip(direction, semi_axes, strict=True)) ** -0.5
    expected = np.linalg.norm((np.indices((44,) * 3).T - center) / semi_axes, axis=-1).T < 1
    assert compute_mask_dice(Surface(center, radii, 0).rasterize((44,) * 3), expected) > 0.998


def test_clinical_t1_heads_match_reference_masks(real_data):
    for study in (1, 2):
        path = real_data / f"mri-heads/p01_study{study}_T1W.nii.gz"
        truth = hm.read_image(str(path).replace(".nii", "_mask.nii")).data > 0
        assert compute_mask_dice(hm.extract_brain(path), truth) > 0.955
