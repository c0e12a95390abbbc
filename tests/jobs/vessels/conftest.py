import numpy as np
import pytest
from scanner import make_slide, write_slide

from histomode._jobs.vessels import tiled


@pytest.fixture(autouse=True)
def use_small_tiles(monkeypatch):
    """Produce many seams in a small slide."""
    monkeypatch.setattr(tiled, "_TILE_PX", 512)


@pytest.fixture(scope="session")
def pixels():
    return make_slide((1501, 2203), np.s_[200:1300, 300:1900])


@pytest.fixture(scope="session")
def slide(tmp_path_factory, pixels):
    return write_slide(tmp_path_factory.mktemp("slide") / "slide.tif", pixels)
