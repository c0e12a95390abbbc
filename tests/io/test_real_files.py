"""Compare the readers with other libraries on third-party files."""

import numpy as np
import PIL.Image
import pytest

import histomode as hm
from histomode._io.describe import describe_file
from histomode._io.discover import find_inputs


def test_every_image_matches_its_description(real_data):
    for library in ("nd2", "liffile", "czifile"):
        pytest.importorskip(library)
    paths = find_inputs([real_data / "formats"])
    assert len(paths) > 200
    for path in paths:
        for description in describe_file(path):
            image = hm.read_image(path, series=description["series"])
            assert (image.data.shape, image.data.dtype) == (description["shape"], description["dtype"]), path


def test_png_upper_byte_matches_pillow(real_data):
    for path in (real_data / "formats/pngsuite").glob("*.png"):
        image = hm.read_image(path)
        with PIL.Image.open(path) as pil_image:
            if pil_image.mode == "I;16":
                np.testing.assert_array_equal(image.data, pil_image, str(path))
                continue
            expected = np.asarray(pil_image.convert("RGBA"))[..., :3]
        upper = np.atleast_3d(image.data >> (8 * image.data.itemsize - 8))
        assert (upper == expected).all(), path


@pytest.mark.parametrize(
    "name",
    [
        *("dicom/JPEG-LL.dcm", "dicom/MR2_J2KR.dcm", "dicom/emri_small_jpeg_ls_lossless.dcm", "dicom/CT_small.dcm"),
        *("dicom/SC_ybr_full_uncompressed.dcm", "nifti/example4d.nii.gz", "nifti/functional.nii"),
    ],
)
def test_medical_files_match_simpleitk(real_data, name):
    sitk = pytest.importorskip("SimpleITK")
    path = real_data / "formats" / name
    expected = sitk.GetArrayFromImage(sitk.ReadImage(str(path))).squeeze()
    np.testing.assert_allclose(hm.read_image(path).data, expected.T if "nii" in name else expected, rtol=1e-6)
