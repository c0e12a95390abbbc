import json

import numpy as np
import zarr
from image_files import make_sample, write_zarr

from histomode._cli.main import main


def test_info_shows_axes_channels_and_where_the_size_came_from(tmp_path, capsys):
    for kind in ("ome.tif", "png", "series"):
        make_sample(kind, tmp_path)
    assert main(["info", str(tmp_path), str(tmp_path / "gone.tif")]) == 1
    shown = capsys.readouterr()
    for text in ("TCYX, 5 × 2 × 48 × 64", "0 DAPI, 1 GFP", "X 0.25 µm (from OME metadata)", "Z 2.5 mm", "unknown"):
        assert text in shown.out
    assert "gone.tif" in shown.err


def test_info_describes_an_image_past_the_size_limit(tmp_path, capsys):
    path = write_zarr(tmp_path / "a.zarr", np.ones((2, 2)), "yx", [0.5, 0.5])
    zarr.create_array(path / "0", shape=(10**6, 10**6), dtype=np.uint8, overwrite=True)
    assert main(["info", "--json", str(path)]) == 0
    assert json.loads(capsys.readouterr().out)["size_gb"] == 1000
