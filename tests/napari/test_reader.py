"""The reader and the sample data, through napari's plugin manager. No display is needed."""

import fnmatch
import shutil
from pathlib import Path

import nibabel
import npe2
import numpy as np
import pytest
import tifffile
from image_files import make_noise, make_sample, write_nifti
from napari.components import ViewerModel
from scanner import make_stained_section, write_slide

import histomode as hm
from histomode._io.registry import FORMATS
from histomode._napari import reader, views

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture
def open_layers():
    npe2.PluginManager.instance().discover()
    return lambda path: ViewerModel().open(path, plugin="histomode")


@pytest.fixture
def messages(monkeypatch):
    shown = []
    for name in ("show_info", "show_warning"):
        monkeypatch.setattr(reader, name, shown.append)
    return shown


def test_manifest_lists_every_suffix():
    patterns = npe2.PluginManifest.from_distribution("histomode").contributions.readers[0].filename_patterns
    suffixes = [suffix for file_format in FORMATS for suffix in file_format.suffixes]
    assert [s for s in suffixes if not any(fnmatch.fnmatch(f"a{s}", pattern) for pattern in patterns)] == []


@pytest.mark.parametrize("max_in_memory_bytes", [0, 10**9])
@pytest.mark.parametrize("sample_format", ["tif imagej", "zarr 3"])
def test_channels_become_named_layers(sample_format, max_in_memory_bytes, open_layers, tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "_MAX_IN_MEMORY_BYTES", max_in_memory_bytes)
    sample = make_sample(sample_format, tmp_path)
    path = sample.path.rename(sample.path.with_suffix(".tif")) if sample.path.is_file() else sample.path
    actual = {layer.name: np.asarray(layer.data) for layer in open_layers(path)}
    expected = np.moveaxis(sample.data, sample.axes.index("C"), 0)
    np.testing.assert_equal(actual, {f"DAPI ({path.name})": expected[0], f"GFP ({path.name})": expected[1]})


def test_layers_have_the_spacing_of_the_file(open_layers, tmp_path):
    layer = open_layers(make_sample("ome.tif", tmp_path).path)[0]
    assert (list(layer.scale), list(map(str, layer.units))) == ([1, 0.5, 0.25], ["pixel", *["micrometer"] * 2])


def test_stack_of_width_three_is_not_rgb(open_layers, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", make_noise((40, 40, 3)), photometric="minisblack")
    assert not open_layers(tmp_path / "a.tif")[0].rgb


@pytest.mark.parametrize("codes", ["RAS", "LPS", "PIL"])
def test_scan_is_shown_radiologically_in_any_stored_orientation(codes, open_layers, tmp_path):
    scan = nibabel.load(write_nifti(tmp_path / "ras.nii", volume := make_noise((5, 6, 7))))
    scan.as_reoriented(
        nibabel.orientations.ornt_transform(*map(nibabel.orientations.axcodes2ornt, ("RAS", codes)))
    ).to_filename(tmp_path / "a.nii")
    np.testing.assert_array_equal(open_layers(tmp_path / "a.nii")[0].data, volume.T[::-1, ::-1, ::-1])


def test_slide_is_multiscale_and_read_on_demand(open_layers, tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "_MAX_IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(views, "_MAX_CACHED_LEVEL_SIZE", 10**6)
    levels = open_layers(write_slide(tmp_path / "a.tif", make_stained_section()))[0].data
    assert [(type(level), level.shape) for level in levels] == [
        (views.ArrayView, (700, 900, 3)),
        (np.ndarray, (175, 225, 3)),
    ]


def test_file_with_several_series_opens_the_first_with_a_message(open_layers, messages, tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif", ome=True) as writer:
        for shape in [(8, 9), (6, 7)]:
            writer.write(make_noise(shape))
    assert open_layers(tmp_path / "a.tif")[0].data.shape == (8, 9)
    assert "contains 2 images" in messages[0]


def test_corrupt_file_raises_the_cause(open_layers, tmp_path):
    (tmp_path / "a.tif").write_bytes(b"II*\0" + bytes(20))
    with pytest.raises(hm.InputError, match=r"a\.tif"):
        open_layers(tmp_path / "a.tif")


def test_result_is_shown_above_its_input_with_the_given_pixel_size(open_layers, cells_path, tmp_path):
    hm.count_nuclei(cells_path, pixel_size_um=2).save(tmp_path / "out")
    actual = [(layer.name, *layer.scale) for layer in open_layers(tmp_path / "out")]
    assert actual == [(f"{name} (cells.ome.tif)", 2, 2) for name in ("DAPI", "GFP", "nuclei")]


def test_feature_row_index_is_the_label(open_layers, cells_path, tmp_path):
    labels = open_layers(hm.count_nuclei(cells_path).save(tmp_path / "out"))[-1]
    assert labels.features["area_px"][1:].tolist() == np.bincount(labels.data.ravel())[1:].tolist()


def test_result_without_objects_opens(open_layers, messages, tmp_path):
    directory = hm.count_nuclei(np.zeros((40, 40))).save(tmp_path / "out")
    assert not open_layers(directory)[-1].data.any()


def test_missing_input_gives_a_warning(open_layers, messages, cells_path, tmp_path):
    directory = hm.segment(cells_path, 2, channel=0).save(tmp_path / "out")
    cells_path.unlink()
    assert len(open_layers(directory)) == 1
    assert "only the result is shown" in messages[0]


@pytest.mark.parametrize("job", ["vessels", "nuclei", "segment", "brain", "smooth"])
def test_stored_results_open_with_their_edits(job, open_layers, messages, tmp_path):
    directory = shutil.copytree(STORED / "format-1" / job, tmp_path / job)
    result = hm.load_result(directory)
    expected = getattr(result, "corrected", result).labels
    layer = next(layer for layer in open_layers(directory) if layer.name.startswith(job))
    np.testing.assert_array_equal(np.sort(layer.data, None), np.sort(expected, None))


def test_large_labels_are_multiscale(open_layers, messages, tmp_path, monkeypatch):
    monkeypatch.setattr(views, "_MAX_SINGLE_SCALE_PX", 1000)
    result = hm.segment(make_noise((40, 2000)), 2)
    np.testing.assert_array_equal(open_layers(result.save(tmp_path / "out"))[0].data[1], result.labels[::2, ::2])
