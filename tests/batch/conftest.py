import pytest

import histomode as hm
from histomode._cli.main import main
from histomode._review.editor import Editor


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run_vessels(output):
    """Return a function that runs the vessel job into `output`, with 0.5 µm pixels."""
    return lambda *inputs, **options: hm.run_batch(
        "vessels", inputs, **{"output": output, "pixel_size_um": 0.5} | options
    )


@pytest.fixture
def run_command(tmp_path, monkeypatch, set_threads):
    """Return the command line's `main`, in `tmp_path`."""
    monkeypatch.chdir(tmp_path)
    return main


@pytest.fixture
def reject_first_vessel():
    """Return a function that rejects the ring at (30, 60) in a result directory."""
    return lambda directory: Editor(directory, hm.load_result(directory)).add_edit("reject", [[30, 60]])
