import nibabel
import numpy as np
import PIL.Image
import pytest
import SimpleITK
from image_files import write_dicom_series

import histomode as hm
from histomode._results.masks import open_mask

AFFINE = np.array([[-2, 0.05, 0, 70], [0, 2, 0.1, -80], [0, 0, 2.5, -75], [0, 0, 0, 1]])
MASK = np.uint8(np.random.default_rng(0).random((6, 6, 5)) < 0.5)


def save_nifti(path, volume):
    nibabel.save(volume, path)
    return path


@pytest.mark.parametrize("orientation", [[[0, -1], [1, -1], [2, 1]], [[1, 1], [2, -1], [0, -1]]])
def test_reoriented_mask_is_aligned_by_affines(orientation, tmp_path):
    volume = nibabel.Nifti1Image(MASK, AFFINE)
    image = hm.read_image(save_nifti(tmp_path / "scan.nii", volume))
    path = save_nifti(tmp_path / "mask.nii", volume.as_reoriented(orientation))
    assert np.array_equal(open_mask(path, image, 1), MASK)


def test_nifti_mask_is_aligned_to_dicom_series(tmp_path):
    directory = write_dicom_series(tmp_path / "series", MASK.astype(np.uint16))
    names = SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(str(directory))
    SimpleITK.WriteImage(SimpleITK.DICOMOrient(SimpleITK.ReadImage(names), "RAS"), tmp_path / "mask.nii")
    image = hm.read_image(directory)
    assert np.array_equal(open_mask(tmp_path / "mask.nii", image, 1), image.data)


def test_mask_may_have_qform_of_scan_with_another_sform(tmp_path):
    qform = np.diag([2, 2, 2.5, 1])
    volume = nibabel.Nifti1Image(MASK, qform + np.outer([35, 0, 0, 0], [0, 0, 0, 1]))
    volume.set_qform(qform, "scanner")
    image = hm.read_image(save_nifti(tmp_path / "scan.nii", volume))
    path = save_nifti(tmp_path / "mask.nii", nibabel.Nifti1Image(MASK, qform))
    assert np.array_equal(open_mask(path, image, 1), MASK)


def test_jpeg_mask_is_thresholded_at_half(tmp_path):
    disc = np.hypot(*np.indices((64, 64)) - 31.5) < 20
    PIL.Image.fromarray(np.uint8(255 * disc)).save(tmp_path / "mask.jpg")
    assert np.array_equal(open_mask(tmp_path / "mask.jpg", hm.Image(disc, "YX"), 1), disc)
