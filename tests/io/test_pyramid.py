import pickle

import numpy as np
import pytest
import tifffile
import zarr

import histomode as hm
from histomode._core.boxes import Box
from histomode._core.threads import map_threads
from histomode._io.levels import make_window_index
from histomode._io.pyramid import Pyramid, open_pyramid

RGB = np.random.default_rng(0).integers(0, 256, (150, 210, 3), np.uint8)


def assert_windows_match(pyramid, image):
    assert (pyramid.axes, pyramid.shape, pyramid.spacing_um) == (image.axes, image.data.shape, image.spacing_um)
    height, width = pyramid.levels[0]
    boxes = [Box(0, 0, height, width), Box(height // 3, width // 5, height // 2 + 1, width), Box(0, 0, 1, 1)]
    for box, window in zip(boxes, map_threads(lambda box: pyramid.read(0, box), boxes), strict=True):
        assert window.axes == image.axes
        np.testing.assert_array_equal(window.data, image.data[make_window_index(image.axes, box)])


@pytest.mark.parametrize(
    ("data", "layout"),
    [
        (RGB, {}),
        (RGB, {"tile": (32, 48), "compression": "zlib"}),
        (RGB, {"tile": (64, 64), "compression": "jpeg"}),
        (RGB, {"rowsperstrip": 7, "compression": "lzw", "predictor": True}),
        (RGB.transpose(2, 0, 1), {"photometric": "rgb", "planarconfig": "separate", "tile": (32, 32)}),
        (RGB.transpose(2, 0, 1), {"photometric": "rgb", "planarconfig": "separate"}),
        (RGB[..., 0].astype(">u2") * np.uint16(257), {"byteorder": ">"}),
        (RGB[..., 0], {"colormap": np.tile(np.arange(256, dtype=np.uint16)[::-1] * 257, (3, 1))}),
        (RGB.reshape(3, 2, 75, 210), {"ome": True, "metadata": {"axes": "ZCYX"}, "tile": (16, 16)}),
    ],
)
def test_tiff_window_equals_crop_of_complete_image(tmp_path, data, layout):
    tifffile.imwrite(tmp_path / "a.tif", data, **layout)
    assert_windows_match(open_pyramid(tmp_path / "a.tif"), hm.read_image(tmp_path / "a.tif"))


@pytest.mark.parametrize(
    "layout", [{"imagej": True}, {"imagej": True, "truncate": True}, {"ome": True, "tile": (16, 16)}]
)
def test_select_planes_reads_single_planes(tmp_path, layout):
    data = RGB.reshape(3, 5, 2, 45, 70)
    tifffile.imwrite(tmp_path / "a.tif", data, metadata={"axes": "TZCYX"}, **layout)
    for pyramid in (open_pyramid(tmp_path / "a.tif"), Pyramid.from_image(hm.read_image(tmp_path / "a.tif"))):
        frame = pickle.loads(pickle.dumps(pyramid.select_planes(T=2)))
        assert (frame.axes, frame.shape) == ("ZCYX", data.shape[1:])
        np.testing.assert_array_equal(
            frame.read(0, Box(3, 4, 40, 50), {"Z": slice(1, 3)}).data, data[2, 1:3, :, 3:40, 4:50]
        )
        np.testing.assert_array_equal(frame.select_planes(Z=4).read(0, Box(0, 0, 45, 70)).data, data[2, 4])


def test_levels_have_integer_downsamples_after_pickling(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as writer:
        writer.write(RGB, subifds=2, tile=(32, 32), metadata={"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5})
        for stride in (2, 4):
            writer.write(RGB[::stride, ::stride], subfiletype=1, tile=(32, 32))
    pickled = pickle.dumps(open_pyramid(tmp_path / "a.ome.tif"))
    pyramid = pickle.loads(pickled)
    assert len(pickled) < 1000
    assert pyramid.downsamples == (1, 2, 4)
    assert [pyramid.find_level(scale) for scale in (0.5, 1.9, 2, 100)] == [0, 0, 1, 2]
    window = pyramid.read(2, Box(3, 5, 38, 53))
    assert window.spacing_um == (2, 2)
    np.testing.assert_array_equal(window.data, RGB[12::4, 20::4])


def test_missing_tiles_are_masked(tmp_path):
    tiles = [RGB[:32, :32], None, RGB[:32, :32], RGB[:32, :32]]
    tifffile.imwrite(tmp_path / "a.tif", iter(tiles), shape=(64, 64, 3), dtype=np.uint8, tile=(32, 32))
    mask = open_pyramid(tmp_path / "a.tif").read(0, Box(30, 30, 34, 34)).mask
    assert mask.tolist() == [[True, True, False, False]] * 2 + [[True] * 4] * 2


def test_truncated_tile_raises(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", RGB, tile=(32, 32), compression="jpeg")
    (tmp_path / "a.tif").write_bytes((tmp_path / "a.tif").read_bytes()[:-200])
    with pytest.raises(hm.InputError, match="corrupt or incomplete"):
        open_pyramid(tmp_path / "a.tif").read(0, Box(0, 0, 150, 210))


def test_zarr_and_memory_windows_equal_crops(tmp_path):
    group = zarr.open_group(tmp_path / "a.zarr", mode="w")
    for name, stride in (("0", 1), ("1", 2)):
        group.create_array(name, data=RGB.transpose(2, 0, 1)[:, ::stride, ::stride], chunks=(1, 64, 64))
    axes = [{"name": name} for name in "cyx"]
    group.attrs["ome"] = {"multiscales": [{"axes": axes, "datasets": [{"path": "0"}, {"path": "1"}]}]}
    image, pyramid = hm.read_image(tmp_path / "a.zarr"), open_pyramid(tmp_path / "a.zarr")
    assert pyramid.downsamples == (1, 2)
    assert_windows_match(pyramid, image)
    assert_windows_match(Pyramid.from_image(image), image)


def test_real_file_windows_equal_crops(real_data):
    opened_count = 0
    for directory in ("wsi", "tiff", "imagej", "ome-tiff"):
        for path in sorted((real_data / "formats" / directory).rglob("*.*")):
            if pyramid := open_pyramid(path, series=0):
                assert_windows_match(pyramid, hm.read_image(path, series=0))
                opened_count += 1
    assert opened_count > 40
