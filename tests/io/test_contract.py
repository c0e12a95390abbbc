"""The contract that every reader satisfies."""

import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from image_files import PATIENT_NAME, Sample, make_sample

import histomode as hm
from histomode._io.describe import describe_file
from histomode._io.discover import find_inputs, list_input_files
from histomode._io.write import write_image

SAMPLE_FORMATS = (
    *("png", "jpg", "bmp", "tif plain", "tif pages", "tif imagej", "ome.tif", "svs", "zarr 2", "zarr 3"),
    *("nii", "nii.gz", "nii 2", "mgz", "mgh", "dcm", "series", "lif", "czi", "nd2"),
)
HEAVY_LIBRARIES = "tifffile imagecodecs PIL openslide zarr nibabel pydicom liffile nd2 czifile numba scipy shapely dask"


@pytest.fixture(scope="module", params=SAMPLE_FORMATS)
def sample(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("sample")
    if request.param != "nd2":
        return make_sample(request.param, directory)
    nd2 = pytest.importorskip("nd2")  # No open library writes ND2.
    real_path = request.getfixturevalue("real_data") / "formats/nd2/example-multichannel.nd2"
    path = shutil.copyfile(real_path, directory / "rén al.ND2")
    return Sample(path, nd2.imread(real_path), "CYX", (0.32339034,) * 2, ("Mono", "DAPI", "FITC BP", "TRITC BP"), "nd2")


def test_read_image_returns_values_axes_and_metadata(sample, capfd):
    image = hm.read_image(str(sample.path))
    np.testing.assert_array_equal(image.data, sample.data, strict=True)
    assert image.data.flags.writeable
    assert (image.axes, image.channel_names, image.mask) == (sample.axes, sample.channel_names, None)
    assert image.spacing_um == pytest.approx(sample.spacing_um)
    assert bool(image.spacing_source) == bool(sample.spacing_um)
    assert capfd.readouterr() == ("", "")


def test_describe_file_matches_read_image(sample):
    image, (description,) = hm.read_image(sample.path), describe_file(sample.path)
    assert (description["axes"], description["shape"], description["dtype"]) == (
        image.axes,
        image.data.shape,
        image.data.dtype,
    )
    assert (description["spacing_um"], description["channels"]) == (image.spacing_um, image.channel_names)


def test_sample_is_one_input_with_all_its_files(sample):
    assert find_inputs([sample.path.parent]) == [sample.path]
    assert set(list_input_files(sample.path)) == {path for path in sample.path.parent.rglob("*") if path.is_file()}


def test_size_limit_error_names_file_and_option(sample):
    with pytest.raises(hm.InputError, match=r"rén al.*--size-limit-gb"):
        hm.read_image(sample.path, size_limit_gb=1e-6)


def test_series_out_of_range_raises(sample):
    with pytest.raises(hm.InputError, match=r"no series 1.*--series"):
        hm.read_image(sample.path, series=1)


@pytest.mark.parametrize("fraction", [0, 0.01, 0.3, 0.6, 0.9])
def test_truncated_file_raises_one_line_error(sample, fraction, tmp_path, capfd, caplog):
    path = shutil.copytree(sample.path.parent, tmp_path / "copy") / sample.path.name
    largest_file = max(list_input_files(path), key=lambda file: file.stat().st_size)
    largest_file.write_bytes(largest_file.read_bytes()[: int(largest_file.stat().st_size * fraction)])
    with pytest.raises(hm.InputError, match="rén al") as error_info:
        hm.read_image(path)
    assert "\n" not in str(error_info.value)
    assert (capfd.readouterr(), caplog.messages) == (("", ""), [])


@pytest.mark.parametrize("max_label", [1, 256, 65_536])
def test_written_labels_round_trip_with_input_geometry(sample, max_label, tmp_path):
    image = hm.read_image(sample.path)
    label_shape = next(iter(image.channels().values())).shape
    labels = np.random.default_rng(0).integers(0, 2, label_shape, np.int32) * max_label
    label_image = replace(image, data=labels, axes=image.label_axes)
    first, second = (write_image(tmp_path, stem, label_image) for stem in "ab")
    actual = hm.read_image(first)
    np.testing.assert_array_equal(actual.data, labels)
    assert (actual.axes, actual.spacing_um) == (image.label_axes, pytest.approx(image.spacing_um))
    assert actual.data.dtype.kind == "u"
    assert first.read_bytes() == second.read_bytes()
    assert PATIENT_NAME[:6] not in repr(image) + first.read_text("latin-1")


def test_reader_imports_only_its_library(sample):
    code = "import sys, histomode as hm; hm.read_image(sys.argv[1]); print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code, sample.path], text=True).split()
    assert set(imported) & set(HEAVY_LIBRARIES.split()) <= set(sample.libraries.split())
