"""The public functions that viewers use. These tests run without the extra."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from image_files import make_noise, make_sample
from scanner import make_slide, write_slide

import histomode as hm
from histomode._io import multiscale


def test_library_imports_neither_napari_nor_qt():
    code = (
        "import sys, histomode as hm, histomode._cli.main; [getattr(hm, name) for name in hm.__all__];"
        "print([name for name in sys.modules if 'napari' in name or name.startswith(('qtpy', 'PySide'))])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


@pytest.mark.parametrize("sample_format", ["png", "tif imagej", "ome.tif", "svs", "zarr 3", "nii"])
def test_open_multiscale_reads_the_stored_pixels(sample_format, tmp_path):
    sample = make_sample(sample_format, tmp_path)
    np.testing.assert_array_equal(hm.open_multiscale(sample.path)[0].data[...], sample.data)


def test_open_multiscale_gives_each_level_its_spacing(tmp_path):
    levels = hm.open_multiscale(write_slide(tmp_path / "a.tif", make_noise((512, 768, 3), np.uint8)))
    actual = [(level.data.shape, level.spacing_um) for level in levels]
    assert actual == [((512, 768, 3), (0.5, 0.5)), ((128, 192, 3), (2.0, 2.0))]


def test_level_indexing_matches_numpy(tmp_path, monkeypatch):
    monkeypatch.setattr(multiscale, "_TILE_PX", 20)
    sample = make_sample("ome.tif", tmp_path)
    data = hm.open_multiscale(sample.path)[0].data

    @given(st.tuples(*(st.slices(size) | st.integers(0, size - 1) for size in data.shape)))
    def check_index(index):
        np.testing.assert_array_equal(data[index], sample.data[index])

    check_index()


def test_list_series_describes_each_image(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif", ome=True) as writer:
        writer.write(make_noise((8, 9)), metadata={"Name": "left"})
        writer.write(make_noise((6, 7)), metadata={"Name": "right"})
    assert hm.list_series(tmp_path / "a.tif") == ["left YX 8×9", "right YX 6×7"]


def test_describe_result_has_one_legend_entry_per_class(cells):
    description = hm.describe_result(hm.segment(cells[0], 2))
    assert (description.job_name, len(description.class_names), len(description.class_colours)) == ("segment", 2, 2)


def test_demo_field_has_labels_on_its_grid():
    image, labels = hm.make_demo_field()
    assert (*labels.shape, 3) == image.data.shape


def test_find_source_files_follows_a_moved_study(cells_path, tmp_path):
    (study := tmp_path / "study").mkdir()
    hm.segment(shutil.move(cells_path, study), 2, channel=0).save(study / "out")
    moved = study.rename(tmp_path / "moved")
    assert hm.find_source_files(hm.load_result(moved / "out")) == [moved / cells_path.name]


def test_find_source_files_rejects_a_changed_file(cells_path, cells, tmp_path):
    hm.segment(cells_path, 2, channel=0).save(tmp_path / "out")
    tifffile.imwrite(cells_path, cells[1])
    assert hm.find_source_files(hm.load_result(tmp_path / "out")) == []


def test_exception_in_progress_listener_stops_a_tiled_job(tmp_path):
    path = write_slide(tmp_path / "a.tif", make_slide((4200, 4200), np.s_[:500, :500]))

    def raise_timeout(fraction):
        raise TimeoutError

    with pytest.raises(TimeoutError), hm.subscribe_to_progress(raise_timeout):
        hm.segment(path, 2, size_limit_gb=0.05)
