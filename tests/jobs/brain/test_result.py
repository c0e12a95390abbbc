import csv
import pickle

import nibabel
import numpy as np
import pytest
import tifffile
from brain_phantom import SHAPE, add_skull, compute_dice, make_ball, make_brain, make_scan

import histomode as hm
from histomode._cli.main import main

AFFINE = np.array([[-2, 0.05, 0, 70], [0, 2, 0.1, -80], [0, 0, 2.5, -75], [0, 0, 0, 1]])


def save_nifti(path, array, affine=AFFINE, **options):
    nibabel.save(nibabel.Nifti1Image(array, affine, **options), path)
    return path


@pytest.fixture(scope="module")
def saved_result(tmp_path_factory):
    directory = tmp_path_factory.mktemp("brain")
    result = hm.segment_brain(save_nifti(directory / "sub-01_desc-brain_T1w.nii.gz", make_scan(), dtype=np.int16))
    return result, result.save(directory / "results")


def test_volumes_use_affine_determinant(saved_result):
    result, _ = saved_result
    counts = np.bincount(result.labels.ravel())[1:]
    assert list(result.volumes_ml) == ["csf", "gm", "wm"]
    assert list(result.volumes_ml.values()) == pytest.approx(counts * 0.01, rel=1e-6)
    assert sum(result.partial_volumes_ml.values()) == pytest.approx(counts.sum() * 0.01)
    assert sum(result.fractions.values()) == pytest.approx(1)
    assert compute_dice(result.labels, make_brain()[0]).min() > 0.95


def test_output_files_follow_bids_and_keep_affine(saved_result):
    result, directory = saved_result
    labels = nibabel.load(directory / "sub-01_dseg.nii.gz")
    assert np.array_equal(labels.get_fdata(), result.labels)
    assert labels.get_data_dtype() == np.uint8
    assert labels.affine == pytest.approx(AFFINE)
    with (directory / "sub-01_dseg.tsv").open() as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    assert [(row["index"], row["abbreviation"]) for row in rows] == [("1", "CSF"), ("2", "GM"), ("3", "WM")]
    for row, fractions in zip(rows, result.probabilities, strict=True):
        path = directory / f"sub-01_label-{row['abbreviation']}_probseg.nii.gz"
        assert np.array_equal(nibabel.load(path).get_fdata(), fractions)


def assert_results_equal(first, second):
    for name in ("labels", "brain_mask", "lesion_mask", "probabilities", "five_class_labels", "bias_field", "overlay"):
        assert np.array_equal(getattr(first, name), getattr(second, name))
    assert (first.volumes_ml, first.areas_mm2, first.notes) == (second.volumes_ml, second.areas_mm2, second.notes)


def test_result_round_trips_through_files_and_pickle(saved_result):
    result, directory = saved_result
    assert_results_equal(result, hm.load_result(directory))
    assert_results_equal(result, pickle.loads(pickle.dumps(result)))


@pytest.mark.parametrize("index", [np.s_[:], np.s_[..., 32], np.s_[..., 32:33], np.s_[:, 40:41]])
@pytest.mark.parametrize("spacing_mm", [None, 2])
def test_result_of_array_input_round_trips(index, spacing_mm, tmp_path):
    scan = make_scan()[index]
    result = hm.segment_brain(scan, spacing_mm=spacing_mm)
    assert result.labels.shape == scan.shape
    assert_results_equal(result, hm.load_result(result.save(tmp_path)))


def test_overlay_is_independent_of_file_orientation(saved_result, tmp_path):
    scan = nibabel.Nifti1Image(make_scan(), AFFINE).as_reoriented([[2, -1], [0, 1], [1, -1]])
    nibabel.save(scan, tmp_path / "turned.nii")
    label_panels = [result.overlay[400:] for result in (saved_result[0], hm.segment_brain(tmp_path / "turned.nii"))]
    assert np.array_equal(*label_panels)


def test_overlay_shows_patient_right_on_the_left(tmp_path):
    scan = np.where(make_ball(SHAPE, (48, 42, 32), 4), 200, make_scan("FLAIR"))
    overlay = hm.segment_brain(save_nifti(tmp_path / "a.nii", scan, np.diag([2.5, 2.5, 2.5, 1]))).overlay
    is_lesion = (overlay[400:800, 800:] == (240, 50, 160)).all(axis=-1)
    assert is_lesion.nonzero()[1].max() < 200


def test_brain_mask_is_saved(saved_result):
    result, directory = saved_result
    assert np.array_equal(nibabel.load(directory / "sub-01_desc-brain_mask.nii.gz").get_fdata(), result.brain_mask)


def test_flair_result_round_trips(tmp_path):
    result = hm.segment_brain(np.where(make_ball(SHAPE, (48, 42, 32), 4), 200, make_scan("FLAIR")), spacing_mm=2.5)
    assert_results_equal(result, hm.load_result(result.save(tmp_path)))


def test_volumes_require_voxel_size(tmp_path):
    plane = make_scan()[..., 32]
    pixel_count = np.count_nonzero(plane)
    no_spacing, in_plane, with_thickness = (
        hm.segment_brain(plane, spacing_mm=distance_mm) for distance_mm in (None, (2, 2), (2, 2, 5))
    )
    assert (no_spacing.volumes_ml, no_spacing.areas_mm2, in_plane.volumes_ml) == (None, None, None)
    assert no_spacing.notes[0].code == "unknown_voxel_size"
    assert sum(in_plane.areas_mm2.values()) == pytest.approx(4 * pixel_count)
    assert sum(with_thickness.volumes_ml.values()) == pytest.approx(0.02 * pixel_count)
    from_file = hm.segment_brain(save_nifti(tmp_path / "slice.nii", plane[..., None]))
    assert sum(from_file.volumes_ml.values()) == pytest.approx(0.01 * pixel_count)


def test_spacing_option_overrides_file(saved_result):
    result = hm.segment_brain(saved_result[0].record.path, spacing_mm=(4, 4, 5))
    assert sum(result.volumes_ml.values()) == pytest.approx(8 * sum(saved_result[0].volumes_ml.values()))
    assert result.notes[-1].code == "implausible_volume"


def test_mask_must_match_scan_geometry(tmp_path):
    head, brain_mask = (save_nifti(tmp_path / "head.nii", add_skull(make_scan())), np.uint8(make_brain()[0] > 0))

    def save_shifted_mask(distance_mm):
        return save_nifti(tmp_path / "mask.nii", brain_mask, AFFINE + np.outer([distance_mm, 0, 0, 0], [0, 0, 0, 1]))

    assert np.array_equal(hm.segment_brain(head, save_shifted_mask(1e-4)).labels > 0, brain_mask)
    assert np.array_equal(hm.segment_brain(head, np.where(brain_mask, 0.9, 0.1)).labels > 0, brain_mask)
    for mask in (
        save_shifted_mask(2),
        brain_mask[1:],
        save_nifti(tmp_path / "flipped.nii", brain_mask, AFFINE * [-1, 1, 1, 1]),
    ):
        with pytest.raises(hm.InputError, match="resample the mask"):
            hm.segment_brain(head, mask)
    with pytest.raises(hm.InputError, match="mask is empty"):
        hm.segment_brain(head, 0 * brain_mask)


@pytest.mark.parametrize(
    "options",
    [
        {"contrast": "DWI"},
        {"spacing_mm": 0},
        {"spacing_mm": (1, 1)},
        {"spacing_mm": "1"},
        {"spacing_mm": (0.01, 1, 50)},
    ],
)
def test_error_names_invalid_option(options):
    with pytest.raises(hm.InputError, match=f"{next(iter(options))}="):
        hm.segment_brain(make_scan(), **options)


def test_single_time_point_is_accepted():
    assert hm.segment_brain(make_scan()[..., None]).fractions == hm.segment_brain(make_scan()).fractions


def test_time_series_is_rejected(tmp_path):
    with pytest.raises(hm.InputError, match="series of 2 volumes"):
        hm.segment_brain(save_nifti(tmp_path / "bold.nii", np.stack([make_scan()] * 2, axis=-1)))


def test_manifest_assigns_mask_per_scan(tmp_path):
    for name in "ab":
        save_nifti(tmp_path / f"{name}.nii", add_skull(make_scan("T2")))
    save_nifti(tmp_path / "mask.nii", make_brain()[0] * (np.arange(64) < 32))
    (tmp_path / "scans.csv").write_text("image,patient,mask\na.nii,P1,mask.nii\nb.nii,P2,\n")
    arguments = f"brain --manifest {tmp_path}/scans.csv --spacing-mm 2 2 2 --contrast t2 -o {tmp_path}/out"
    assert main(arguments.split()) == 0
    with (tmp_path / "out/summary.csv").open(encoding="utf-8-sig") as file:
        actual = [float(row["wm_ml"]) for row in csv.DictReader(file)]
    is_wm = make_brain()[0] == 3
    assert actual == pytest.approx([0.008 * is_wm[..., :32].sum(), 0.008 * is_wm.sum()], rel=0.03)


def test_ibsr_accuracy(real_data):
    scores = []
    for path in sorted(real_data.glob("mri-ibsr/IBSR_??.nii.gz")):
        truth = hm.read_image(str(path).replace(".nii", "_seg.nii")).data
        result = hm.segment_brain(path)
        assert result.notes == []
        scores.append(compute_dice(result.labels[truth > 0], truth[truth > 0]))
    assert (np.mean(scores, axis=0)[1:] >= [0.80, 0.88]).all()


def test_mrbrains_accuracy(real_data):
    predictions, truths = [], []
    for path in sorted(real_data.glob("mri-mrbrains/*_t1.tif")):
        truth = np.array([0, 0, 3, 2, 1, 3, 0, 2, 1])[tifffile.imread(str(path).replace("_t1", "_gt"))]
        predictions.append(hm.segment_brain(path, truth > 0).labels)
        truths.append(truth)
    scores = compute_dice(np.array(predictions), np.array(truths))
    assert scores[0] >= 0.86
    assert scores.mean() >= 0.87
