import json
import re
import subprocess
import sys

import numpy as np
import pytest
from cohort import read_counts, read_rows, write_field
from PIL import Image

import histomode as hm
from histomode._cli.main import main


@pytest.fixture(autouse=True)
def _use_directory_with_field(tmp_path, monkeypatch, set_threads):
    monkeypatch.chdir(tmp_path)
    write_field(tmp_path / "a.png", 2)


def test_demo_prints_detected_and_true_count(tmp_path, capsys):
    for _ in range(2):
        assert main("demo -o out") == 0
    detected, true_count = map(int, re.findall(r"found (\d+) vessels, true count (\d+)", capsys.readouterr().out)[0])
    assert detected == pytest.approx(true_count, rel=0.05)
    assert read_counts(tmp_path / "out") == {"synthetic.tif": str(detected)}


def test_results_go_to_stdout_and_failures_to_stderr(capsys):
    assert main("vessels a.png gone.png --pixel-size-um 0.5 -o out") == 1
    printed = capsys.readouterr()
    assert re.fullmatch(r"a.png: 2 vessels, [\d.]+ per mm² of tissue\n", printed.out)
    assert "error: gone.png" in printed.err


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("vessels a.png -o out --pixel-size-um -1", "above 0"),
        ("vessels a.png -o out --pixel-size-um nan", "above 0"),
        ("vessels a.png -o out --method best", "best"),
        ("vessels a.png -o out --workers 0", "workers"),
        ("vessels a.png -o a.png", "cannot be an output directory"),
        ("vessels a.png", "--output"),
        ("vessels -o out", "--manifest"),
        ("vessels -o out --manifest gone.csv", "gone.csv"),
        ("vessels a.png -o out --config a.png", "not written by histomode"),
        ("compare a.png gone.png", "a.png|gone.png"),
    ],
)
def test_invalid_command_prints_one_error_line(command, cause, capsys):
    assert main(command) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert re.search(cause, line)


def test_command_line_overrides_config(tmp_path):
    assert main("vessels a.png -o one --pixel-size-um 0.5 --stain-vector 0.27 0.57 0.78 --imagej-rois") == 0
    assert main("vessels --config one/run.json -o two") == 0
    assert main("vessels a.png --config one/run.json -o three --pixel-size-um 0.4") == 0
    one, two, three = (json.loads((tmp_path / n / "run.json").read_text()) for n in ("one", "two", "three"))
    assert (two["options"], two["inputs"]) == (one["options"], one["inputs"])
    assert three["options"] == one["options"] | {"pixel_size_um": 0.4}


def test_compare_scores_a_result_and_draws_the_xor(tmp_path, capsys):
    result = hm.count_vessels("a.png", pixel_size_um=0.5)
    result.save("out")
    Image.fromarray(result.labels == 1).save("truth.png")
    assert main("compare out truth.png -o scores") == 0
    assert "FP 50.0%" in capsys.readouterr().out
    assert read_rows(tmp_path / "scores" / "comparison.csv")[0]["precision"] == "0.5"
    assert np.array_equal(hm.read_image("scores/xor.png").data == 0, result.labels == 2)
    assert main("compare out truth.png -o scores") == 2


@pytest.mark.parametrize("arguments", [["--help"], ["vessels", "--help"]])
def test_help_loads_no_heavy_library(arguments):
    code = f"import sys; from histomode._cli.main import main; main({arguments}); print(*sys.modules)"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "Usage" in printed
    assert not {"numpy", "numba", "scipy", "matplotlib"} & set(printed.splitlines()[-1].split())


def test_a_second_count_loads_no_library_that_it_does_not_need(tmp_path):
    code = "import sys; from histomode._cli.main import main; main(sys.argv[1:]); print(*sys.modules)"
    for directory in ("compiling", "warm"):
        command = [sys.executable, "-c", code, "demo", "-o", tmp_path / directory]
        printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert not {"scipy.linalg", "scipy.ndimage", "matplotlib", "zarr"} & set(printed.splitlines()[-1].split())
