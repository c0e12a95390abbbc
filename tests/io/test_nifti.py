import gzip
from dataclasses import replace

import nibabel
import numpy as np
import pytest
from image_files import make_noise, write_nifti

import histomode as hm
from histomode._io.discover import find_inputs
from histomode._io.write import write_image

VOLUME = make_noise((6, 5, 4), np.int16)
SHEARED = np.array([[0, -0.9, 0.02, 10], [1.1, 0, 0, -20], [0.01, 0, 3, 5], [0, 0, 0, 1]])


def write_labels(path):
    image = hm.read_image(path)
    labels = (image.data > image.data.mean()).astype(np.int32) * 300
    return labels, write_image(path.parent, "labels", replace(image, data=labels))


def test_labels_of_scaled_volume_are_unscaled(tmp_path):
    path = write_nifti(tmp_path / "a.nii", VOLUME, scl_slope=0.37, scl_inter=-5)
    np.testing.assert_allclose(hm.read_image(path).data, VOLUME * 0.37 - 5, atol=1e-3)
    labels, written = write_labels(path)
    np.testing.assert_array_equal(nibabel.load(written).get_fdata(), labels)
    assert b"Secret" not in gzip.decompress(written.read_bytes())


@pytest.mark.parametrize("shape", [(6, 5, 4), (6, 1, 4), (6, 5), (6, 5, 1), (6, 5, 4, 2), (6, 5, 1, 2)])
@pytest.mark.parametrize(("qform", "sform"), [(1, 4), (2, 0), (0, 1), (0, 0)])
def test_labels_keep_input_geometry(tmp_path, shape, qform, sform):
    volume = nibabel.Nifti1Image(make_noise(shape), None)
    volume.set_qform(np.diag([-1.1, 0.9, 3, 1]), qform)
    volume.set_sform(SHEARED, sform)
    volume.to_filename(tmp_path / "a.nii")
    source, labels = nibabel.load(tmp_path / "a.nii"), nibabel.load(write_labels(tmp_path / "a.nii")[1])
    assert labels.shape == shape
    np.testing.assert_array_equal(labels.affine, source.affine)
    np.testing.assert_array_equal(labels.get_qform(), source.get_qform())
    assert (labels.header["qform_code"], labels.header["sform_code"]) == (qform, sform)


@pytest.mark.parametrize(("code", "um"), [(0, 1000), (1, 1e6), (2, 1000), (3, 1)])
def test_unit_defaults_to_millimetres(tmp_path, code, um):
    image = hm.read_image(write_nifti(tmp_path / "a.nii", VOLUME, xyzt_units=code))
    assert image.spacing_um == (0.5 * um, 0.75 * um, 2.5 * um)
    assert image.affine[0, 0] == pytest.approx(0.5 * um / 1000)


def test_zero_voxel_size_is_unknown(tmp_path):
    path = write_nifti(tmp_path / "a.nii", VOLUME)
    header = nibabel.Nifti1Header(path.read_bytes()[:348])
    header["pixdim"][1:4] = header["sform_code"] = 0
    path.write_bytes(header.binaryblock + path.read_bytes()[348:])
    image = hm.read_image(path)
    assert (image.spacing_um, image.affine) == (None, None)


def test_gzip_checksum_mismatch_raises(tmp_path):
    path = write_nifti(tmp_path / "a.nii.gz", VOLUME)
    path.write_bytes(path.read_bytes()[:-8] + bytes(8))
    with pytest.raises(hm.InputError, match="corrupt"):
        hm.read_image(path)


@pytest.mark.parametrize("image_class", [nibabel.Nifti1Pair, nibabel.AnalyzeImage])
def test_hdr_and_img_pair_is_one_input(tmp_path, image_class):
    write_nifti(tmp_path / "a.img", VOLUME, image_class=image_class)
    assert find_inputs([tmp_path]) == [tmp_path / "a.hdr"]
    for name in ("a.hdr", "a.img"):
        image = hm.read_image(tmp_path / name)
        np.testing.assert_array_equal(image.data, VOLUME)
        np.testing.assert_allclose(image.affine, nibabel.load(tmp_path / name).affine)


def test_rgb_voxels_round_trip(tmp_path):
    rgb = make_noise((6, 5, 4, 3), np.uint8)
    image = hm.read_image(write_nifti(tmp_path / "a.nii", rgb.view([(c, "u1") for c in "RGB"])[..., 0]))
    np.testing.assert_array_equal(hm.read_image(write_image(tmp_path, "b", image)).data, rgb)


def test_big_endian_voxels_are_converted_to_native_order(tmp_path):
    nibabel.Nifti1Image(VOLUME, None, nibabel.Nifti1Header(endianness=">"), dtype="i2").to_filename(tmp_path / "a.nii")
    np.testing.assert_array_equal(hm.read_image(tmp_path / "a.nii").data, VOLUME, strict=True)


def test_complex_voxels_raise(tmp_path):
    with pytest.raises(hm.InputError, match="not real numbers"):
        hm.read_image(write_nifti(tmp_path / "a.nii", VOLUME.astype(np.complex64)))


@pytest.mark.parametrize("sform_code", ["aligned", "talairach", "mni"])
@pytest.mark.parametrize("scale", [1.005, 1.12])
def test_sizes_come_from_scanner_qform_if_sform_is_scaled(tmp_path, sform_code, scale):
    qform = np.diag([0.5, 0.75, 2.5, 1])
    volume = nibabel.Nifti1Image(VOLUME, None)
    volume.header.set_qform(qform, "scanner")
    volume.header.set_sform(np.diag([scale] * 3 + [1]) @ qform, sform_code)
    volume.to_filename(tmp_path / "a.nii")
    image = hm.read_image(tmp_path / "a.nii")
    assert image.spacing_um == (500, 750, 2500)
    np.testing.assert_allclose(image.affine, qform)
