import importlib.util

import numpy as np
import pytest
import tifffile

# Not "napari": without the extra, this directory would be found as a namespace package of that name.
collect_ignore = [] if importlib.util.find_spec("npe2") else ["test_reader.py", "test_widgets.py"]


@pytest.fixture(scope="session", autouse=True)
def _isolate_napari_settings(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NAPARI_CONFIG", str(tmp_path_factory.mktemp("napari") / "settings.yaml"))
        yield


@pytest.fixture
def cells():
    """Two channels: three nuclei, and a marker in the first of them."""
    y, x = np.mgrid[:80, :140]
    discs = [np.hypot(y - 30, x - centre) < 12 for centre in (25, 70, 115)]
    noise = np.random.default_rng(0).normal(100, 5, (2, 80, 140))
    return (noise + 2000 * np.array([sum(discs), discs[0]])).astype(np.uint16)


@pytest.fixture
def cells_path(cells, tmp_path):
    sizes = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}
    metadata = {"axes": "CYX", "Channel": {"Name": ["DAPI", "GFP"]}, **sizes}
    tifffile.imwrite(path := tmp_path / "cells.ome.tif", cells, metadata=metadata)
    return path
