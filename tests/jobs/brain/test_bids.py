import csv
import json
import shutil
import subprocess

import nibabel
import numpy as np
import pytest
from brain_phantom import SHAPE, make_ball, make_brain, make_scan

import histomode as hm
from histomode._jobs.brain.bids import list_dataset_inputs

AFFINE = np.diag([2.5, 2.5, 2.5, 1])
SMALL = np.ones((4, 5, 6), np.uint8)


def write_dataset(root, arrays):
    root.mkdir(exist_ok=True)
    (root / "dataset_description.json").write_text('{"Name": "Phantoms", "BIDSVersion": "1.10.0"}')
    for name, array in arrays.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        nibabel.save(nibabel.Nifti1Image(array, AFFINE), root / name)
    return root


def read_rows(path):
    with path.open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    flair = np.where(make_ball(SHAPE, (48, 42, 32), 3), np.float32(200), make_scan("FLAIR"))
    half_mask = np.uint8((make_brain()[0] > 0) & (np.arange(64) < 32))
    root = write_dataset(
        tmp_path_factory.mktemp("bids"),
        {
            "sub-01/ses-a/anat/sub-01_ses-a_T1w.nii.gz": make_scan(),
            "sub-01/ses-a/anat/sub-01_ses-a_T2w.nii.gz": make_scan("T2"),
            "sub-01/ses-a/anat/sub-01_ses-a_FLAIR.nii.gz": flair,
            "sub-01/ses-b/anat/sub-01_ses-b_acq-fast_run-1_T1w.nii": make_scan(),
            "sub-01/ses-b/func/sub-01_ses-b_task-rest_bold.nii.gz": SMALL,
            "derivatives/bet/sub-01/ses-b/anat/sub-01_ses-b_desc-brain_mask.nii.gz": half_mask,
        },
    )
    hm.run_batch("brain", root, output=root / "derivatives/histomode")
    return root / "derivatives/histomode"


def test_summary_has_subject_session_and_contrast(output_directory):
    rows = read_rows(output_directory / "summary.csv")
    assert [(row["subject"], row["session"], row["contrast"], row["status"]) for row in rows] == [
        ("01", "a", "FLAIR", "ok"),
        ("01", "a", "T1", "ok"),
        ("01", "a", "T2", "ok"),
        ("01", "b", "T1", "ok"),
    ]


def test_sessions_and_contrasts_are_not_pooled(output_directory):
    rows = read_rows(output_directory / "patients.csv")
    expected = [row["total_ml"] for row in read_rows(output_directory / "summary.csv")]
    assert [row["mean_total_ml"] for row in rows] == expected


def test_mask_from_derivatives_is_applied(output_directory):
    rows = read_rows(output_directory / "summary.csv")
    assert float(rows[3]["total_ml"]) == pytest.approx(float(rows[1]["total_ml"]) / 2, rel=0.01)


def test_contrasts_have_distinct_derivative_names(output_directory):
    names = {path.name for path in output_directory.glob("sub-01/ses-a/anat/*.nii.gz")}
    endings = ["dseg", "desc-brain_mask", "label-GM_probseg", "desc-T2w_dseg", "label-lesion_desc-FLAIR_mask"]
    assert names >= {f"sub-01_ses-a_{ending}.nii.gz" for ending in endings}


def test_rerun_does_not_use_own_masks(output_directory):
    expected = read_rows(output_directory / "summary.csv")
    hm.run_batch("brain", output_directory.parents[1], output=output_directory)
    assert read_rows(output_directory / "summary.csv") == expected


@pytest.mark.skipif(not shutil.which("bids-validator-deno"), reason="needs the BIDS validator")
def test_validator_accepts_derivative_dataset(output_directory):
    command = ["bids-validator-deno", "--format", "json", output_directory]
    report = json.loads(subprocess.run(command, capture_output=True, check=False).stdout)
    assert report["summary"]["subjects"] == ["01"]
    assert [issue for issue in report["issues"]["issues"] if issue["severity"] == "error"] == []


def test_raw_dataset_is_refused_as_output_directory(tmp_path):
    root = write_dataset(tmp_path, {"sub-1/anat/sub-1_T1w.nii": SMALL})
    expected = sorted(root.rglob("[!.]*"))
    with pytest.raises(hm.InputError, match="another dataset"):
        hm.run_batch("brain", root, output=root, overwrite=True)
    assert sorted(root.rglob("[!.]*")) == expected


def test_two_datasets_with_one_subject_label_are_refused(tmp_path):
    roots = [write_dataset(tmp_path / name, {"sub-1/anat/sub-1_T1w.nii": SMALL}) for name in "ab"]
    with pytest.raises(hm.InputError, match="subjects would mix"):
        hm.run_batch("brain", roots, output=tmp_path / "out")


def test_only_native_magnitude_scans_are_listed(tmp_path):
    endings = ["T1w", "part-phase_T1w", "space-MNI152NLin6Asym_T1w", "defacemask", "T1map"]
    root = write_dataset(tmp_path, {f"sub-1/anat/sub-1_{ending}.nii": SMALL for ending in endings})
    assert [entry["image"] for entry in list_dataset_inputs(root)] == ["sub-1/anat/sub-1_T1w.nii"]


def test_subject_directory_selects_that_subject(tmp_path):
    root = write_dataset(tmp_path, {f"sub-{n}/anat/sub-{n}_T1w.nii": SMALL for n in (1, 10)})
    assert [entry["patient"] for entry in list_dataset_inputs(root / "sub-1")] == ["sub-1"]


def test_dataset_without_structural_scan_is_refused(tmp_path):
    with pytest.raises(hm.InputError, match="has no T1w"):
        list_dataset_inputs(write_dataset(tmp_path, {"sub-1/func/sub-1_task-a_bold.nii": SMALL}))


@pytest.mark.parametrize(
    ("name", "array", "is_used"),
    [
        ("run-1_desc-brain_mask", SMALL, True),
        ("label-brain_mask", SMALL, True),
        ("T1w_brainmask", SMALL, True),
        ("run-2_desc-brain_mask", SMALL, False),
        ("label-lesion_mask", SMALL, False),
        ("space-MNI152NLin6Asym_desc-brain_mask", SMALL, False),
        ("space-T2w_desc-brain_mask", SMALL, False),
        ("desc-brain_mask", SMALL[1:], False),
    ],
)
def test_mask_is_matched_by_entities_and_grid(name, array, is_used, tmp_path):
    arrays = {"sub-1/anat/sub-1_run-1_T1w.nii": SMALL, f"derivatives/a/sub-1/anat/sub-1_{name}.nii.gz": array}
    (entry,) = list_dataset_inputs(write_dataset(tmp_path, arrays))
    assert ("mask" in entry["options"]) == is_used
