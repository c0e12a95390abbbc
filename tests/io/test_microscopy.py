"""CZI, LIF and ND2, beyond the contract."""

import sys

import numpy as np
import pytest
from image_files import make_noise, write_czi, write_lif

import histomode as hm

RGB = make_noise((20, 30, 3), np.uint8)


def test_czi_mosaic_gaps_are_white_and_masked(tmp_path):
    tiles = [(RGB, {"X": x, "Y": y}) for x, y in ((-5, 7), (25, 27))]
    image = hm.read_image(write_czi(tmp_path / "a.czi", tiles))
    np.testing.assert_array_equal(image.data[20:, 30:], RGB)
    assert (image.data[~image.mask] == 255).all()
    assert image.mask.mean() == 0.5


def test_czi_scenes_are_series(tmp_path):
    tiles = [(RGB[..., index], {"X": 100 * index, "S": index}) for index in range(2)]
    np.testing.assert_array_equal(hm.read_image(write_czi(tmp_path / "a.czi", tiles), series=1).data, RGB[..., 1])


def test_missing_czi_time_points_are_masked(tmp_path):
    image = hm.read_image(write_czi(tmp_path / "a.czi", [(RGB[..., 0], {"T": t}) for t in (0, 2)]))
    assert image.mask.mean(axis=(1, 2)).tolist() == [1, 0, 1]


def test_later_czi_tiles_overwrite_earlier_tiles(tmp_path):
    tiles = [(np.full((4, 4), index + 1, np.uint8), {"X": 2 * index}) for index in range(3)]
    assert hm.read_image(write_czi(tmp_path / "a.czi", tiles)).data[0].tolist() == [1, 1, 2, 2, 3, 3, 3, 3]


def test_lif_tiles_are_series(tmp_path):
    pytest.importorskip("liffile")
    path = write_lif(tmp_path / "a.lif", tiles := make_noise((3, 2, 8, 9)), outer_dimension=10)
    np.testing.assert_array_equal(hm.read_image(path, series=2).data, tiles[2])


@pytest.mark.parametrize(
    ("library", "signature"),
    [("nd2", b"\xda\xce\xbe\x0a"), ("liffile", b"p\0\0\0\0\0\0\0*"), ("czifile", b"ZISRAWFILE")],
)
def test_missing_library_error_includes_install_command(tmp_path, monkeypatch, library, signature):
    monkeypatch.setitem(sys.modules, library, None)
    (tmp_path / "a").write_bytes(signature)
    with pytest.raises(hm.InputError, match=r'pip install "histomode\[microscopy\]"'):
        hm.read_image(tmp_path / "a")
