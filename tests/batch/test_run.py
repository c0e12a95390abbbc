import errno
import json
import os
import shutil
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest
from cohort import read_counts, read_rows, write_field

import histomode as hm
from histomode._jobs.vessels.result import VesselResult


@pytest.fixture
def images(tmp_path):
    for name, count in (("a.png", 1), ("b.png", 3)):
        write_field(tmp_path / "in" / name, count)
    return tmp_path / "in"


def read_modification_times(output):
    return {path.parent.name: path.stat().st_mtime_ns for path in output.glob("*/result.json")}


def test_unreadable_files_are_failed_rows(images, output, run_vessels):
    (images / "empty.png").touch()
    (images / "truncated.png").write_bytes((images / "a.png").read_bytes()[:300])
    run_vessels(images, images / "missing.png")
    table = {row["image"]: row for row in read_rows(output / "summary.csv")}
    assert [table[name]["count"] for name in ("a.png", "b.png")] == ["1", "3"]
    for name in ("empty.png", "truncated.png", "missing.png"):
        assert (table[name]["status"], table[name]["count"]) == ("failed", "")
        assert table[name]["notes"]
    assert str(images) not in (output / "report.html").read_text()


def test_rerun_recomputes_only_changed_inputs(images, output, run_vessels):
    run_vessels(images)
    before = read_modification_times(output)
    (images / "a.png").touch()
    old = (images / "b.png").stat()
    write_field(images / "b.png", 2)
    os.utime(images / "b.png", ns=(old.st_atime_ns, old.st_mtime_ns))
    run_vessels(images)
    assert read_counts(output) == {"a.png": "1", "b.png": "2"}
    assert read_modification_times(output)["a"] == before["a"]


def test_result_with_missing_file_is_recomputed(images, output, run_vessels):
    run_vessels(images)
    (output / "a" / "objects.csv").unlink()
    run_vessels(images)
    assert len(read_rows(output / "a" / "objects.csv")) == 1


def test_other_options_require_overwrite(images, output, run_vessels):
    run_vessels(images)
    (output / "b" / "mine.txt").write_text("mine")
    with pytest.raises(hm.InputError, match=r"pixel_size_um 0.5, not 0.6.*--overwrite"):
        run_vessels(images, pixel_size_um=0.6)
    assert read_counts(output) == {"a.png": "1", "b.png": "3"}
    with pytest.raises(hm.InputError, match="nothing was overwritten"):
        run_vessels(images / "typo.png", pixel_size_um=0.6, overwrite=True)
    run_vessels(images / "a.png", pixel_size_um=0.6, overwrite=True)
    assert read_counts(output) == {"a.png": "1"}
    assert [path.name for path in (output / "b").iterdir()] == ["mine.txt"]
    run_vessels(images, pixel_size_um=0.6)
    assert (output / "b" / "result.json").exists()


def test_options_can_change_if_no_input_finished(images, output, run_vessels):
    assert {row["status"] for row in run_vessels(images, pixel_size_um=None).summary} == {"failed"}
    assert {row["status"] for row in run_vessels(images).summary} == {"ok"}


def test_runs_add_inputs_and_drop_deleted_ones(images, output, run_vessels):
    run_vessels(images / "a.png")
    run_vessels(images / "b.png")
    assert read_counts(output) == {"a.png": "1", "b.png": "3"}
    (images / "a.png").unlink()
    run_vessels(images)
    assert read_counts(output) == {"b.png": "3"}


def test_inputs_with_equal_names_have_separate_results(tmp_path, output, run_vessels):
    for count, name in enumerate(["x/é 1.PNG", "y/é 1.PNG", "y/É 1.tif", "y/summary.csv.png"], 1):
        write_field(tmp_path / "in" / name, count)
    run_vessels(tmp_path / "in")
    assert read_counts(output) == {"x/é 1.PNG": "1", "y/é 1.PNG": "2", "É 1.tif": "3", "summary.csv.png": "4"}
    for row in read_rows(output / "summary.csv"):
        assert hm.load_result(output / row["folder"]).count == int(row["count"])


def test_moved_images_keep_their_results(images, output, tmp_path, run_vessels):
    run_vessels(images)
    before = read_modification_times(output)
    run_vessels(shutil.copytree(images, tmp_path / "elsewhere"))
    assert (read_modification_times(output), read_counts(output)) == (before, {"a.png": "1", "b.png": "3"})


def test_results_beside_their_images_are_not_inputs(images, run_vessels):
    (images / "a").mkdir()
    (images / "a" / "objects.csv").write_text("mine")
    for _ in range(2):
        run_vessels(images, output=images)
        assert read_counts(images) == {"a.png": "1", "b.png": "3"}
    assert (images / "a" / "objects.csv").read_text() == "mine"


def test_rerun_after_full_disk_matches_uninterrupted_run(images, output, tmp_path, monkeypatch, run_vessels):
    def fail(self, directory):
        (directory / "objects.csv").write_text("half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(VesselResult, "write_extras", fail)
        assert "No space" in run_vessels(images).summary[0]["notes"]
    assert not list(output.glob(".partial*"))
    assert run_vessels(images).summary == run_vessels(images, output=tmp_path / "uninterrupted").summary


def test_worker_processes_produce_equal_tables(images, output, tmp_path, run_vessels):
    fractions = []
    with ProcessPoolExecutor(2, get_context("spawn")) as executor:
        tables = run_vessels(images, executor=executor, progress=fractions.append)
    assert tables.summary == run_vessels(images, output=tmp_path / "threads").summary
    assert fractions[-1] == 1


@pytest.mark.parametrize(
    ("change", "message"), [({"format_version": 99}, "upgrade"), ({"files": ["../../in"]}, "corrupt")]
)
def test_newer_or_corrupt_record_is_rejected(images, output, change, message, run_vessels):
    run_vessels(images / "a.png")
    path = output / "a" / "result.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(hm.InputError, match=message):
        hm.load_result(output)
