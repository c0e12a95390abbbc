import nibabel
import numpy as np
import pytest
from brain_phantom import SHAPE, compute_mask_dice, make_ball, make_brain, make_coordinates, make_head, make_scan
from scipy import ndimage

import histomode as hm

LESION_CENTERS = [(48, 42, 32), (24, 36, 34), (36, 58, 36)]


def segment_scan(scan, **options):
    return hm.segment_brain(scan, spacing_mm=2.5, **options)


def save_scan(path, scan):
    nibabel.save(nibabel.Nifti1Image(scan, np.diag([2.5, 2.5, 2.5, 1])), path)
    return path


@pytest.mark.parametrize("contrast", ["T1", "T2", "PD", "FLAIR"])
def test_contrast_of_stripped_brain_is_detected(contrast):
    assert segment_scan(make_scan(contrast)).contrast == contrast


@pytest.mark.parametrize("contrast", ["T1", "T2", "FLAIR"])
def test_contrast_of_head_is_detected(contrast):
    assert segment_scan(make_head(contrast)[0]).contrast == contrast


def test_scan_without_gm_wm_contrast_needs_contrast_option():
    labels, fractions = make_brain()
    scan = np.tensordot((30, 100, 100), fractions, 1) + np.random.default_rng(0).normal(0, 2, SHAPE)
    with pytest.raises(hm.InputError, match="contrast cannot be detected"):
        segment_scan(scan * (labels > 0))


def test_bids_name_decides_between_similar_contrasts(tmp_path):
    assert hm.segment_brain(save_scan(tmp_path / "sub-1_T2w.nii", make_scan("PD"))).contrast == "T2"


def test_bids_name_that_contradicts_image_is_refused(tmp_path):
    with pytest.raises(hm.InputError, match="name says T1, but the scan looks like FLAIR"):
        hm.segment_brain(save_scan(tmp_path / "sub-1_T1w.nii", make_scan("FLAIR")))


def test_option_that_contradicts_image_is_used_with_note():
    result = segment_scan(make_scan("T1"), contrast="T2")
    assert (result.contrast, result.notes[0].code) == ("T2", "wrong_contrast")


@pytest.mark.parametrize(("contrast", "intensities"), [("FLAIR", (15, 120, 100)), ("T2", (260, 108, 100))])
def test_tissue_volumes_are_withheld_where_gm_and_wm_are_not_separated(contrast, intensities):
    labels, fractions = make_brain()
    variation = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=SHAPE), 1.5)
    scan = np.tensordot(intensities, fractions, 1) * (1 + 0.06 * variation / variation.std())
    result = segment_scan(scan, contrast=contrast)
    assert (result.volumes_ml, result.fractions, result.probabilities) == (None, None, None)
    assert np.array_equal(result.labels >= 4, labels > 0)


@pytest.mark.parametrize("field", [1, 1 + 0.3 * make_coordinates()[1]], ids=["uniform", "ramp"])
def test_lesions_are_outlined_counted_and_measured(field):
    truth = np.any([make_ball(SHAPE, center, 2.4) for center in LESION_CENTERS], axis=0)
    result = segment_scan(np.where(truth, 190, make_scan("FLAIR")) * field)
    assert compute_mask_dice(result.lesion_mask, truth) > 0.95
    assert result.summary["lesion_count"] == 3
    assert result.summary["lesion_ml"] == pytest.approx(truth.sum() * 2.5**3 / 1000, rel=0.05)


def test_faint_lesions_within_wm_are_found():
    truth = np.any([make_ball(SHAPE, center, 1.5) for center in LESION_CENTERS], axis=0)
    result = segment_scan(np.where(truth, 135, make_scan("FLAIR")))
    assert compute_mask_dice(result.lesion_mask, truth) > 0.9


def test_tumour_includes_cortex_and_necrotic_centre():
    tumour = make_ball(SHAPE, (52, 42, 32), 10) & (make_brain()[0] > 0)
    scan = np.select([make_ball(SHAPE, (52, 42, 32), 3), tumour], [60, 200], make_scan("FLAIR"))
    assert compute_mask_dice(segment_scan(scan).lesion_mask, tumour) > 0.95


@pytest.mark.parametrize("noise", [0, 3, 10])
def test_healthy_brain_has_almost_no_lesion(noise):
    assert segment_scan(make_scan("FLAIR", noise)).summary["lesion_ml"] < 0.1


def test_t1_scan_has_no_lesion_mask():
    assert segment_scan(make_scan()).lesion_mask is None


@pytest.mark.parametrize(("name", "min_dice"), [("p19", 0.7), ("tumour1", 0.8)])
def test_real_lesions_match_reference(name, min_dice, real_data):
    truth = hm.read_image(real_data / f"mri-lesions/{name}_lesions.nii.gz").data > 0
    result = hm.segment_brain(real_data / f"mri-lesions/{name}_FLAIR.nii.gz")
    assert compute_mask_dice(result.lesion_mask, truth) > min_dice
