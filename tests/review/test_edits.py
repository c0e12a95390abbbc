import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import shapely
import tifffile
from cohort import read_rows, write_field
from hypothesis import given
from hypothesis import strategies as st
from reviewing import SHAPE, count_field, open_editor, read_actions, read_summary

import histomode as hm
from histomode._edits.edit import MIN_POINT_COUNTS, Edit
from histomode._edits.patches import Patch, split_patch
from histomode._io.geojson import read_geojson
from histomode._ndimage.run_length import Runs
from histomode._output.locking import lock_directory
from histomode._review.editor import ConflictError
from histomode._review.table_updater import update_tables

LEFT_REGION = [(-5, -5), (104, -5), (104, 125), (-5, 125)]


@pytest.fixture(scope="module")
def automatic(tmp_path_factory):
    return hm.load_result(count_field(tmp_path_factory.mktemp("field")))


def make_edit(result, action, *points):
    return Edit(action, points, result.job.name, result.labels.shape, 6.0 if action == "add" else None)


def apply_edits(result, *edits):
    return result.apply_edits([make_edit(result, *edit) for edit in edits])


def test_reject_removes_object_and_restore_reverts_it(automatic):
    rejected = apply_edits(automatic, ("reject", (80, 60)))
    assert rejected.objects["label"].tolist() == [n for n in range(1, 6) if n != automatic.labels[60, 80]]
    assert (rejected.labels == np.where(automatic.labels == automatic.labels[60, 80], 0, automatic.labels)).all()
    assert rejected.density_per_mm2 == pytest.approx(0.8 * automatic.density_per_mm2)
    assert apply_edits(automatic, ("reject", (80, 60)), ("restore", (80, 60))).summary == automatic.summary


def test_added_objects_are_measured_and_do_not_overlap(automatic):
    added = apply_edits(automatic, ("add", (46, 60)), ("draw", (100, 10), (120, 10), (120, 25), (100, 25)))
    assert (added.labels == automatic.labels)[automatic.labels > 0].all()
    assert added.objects["edited"].tolist() == [False] * 5 + [True] * 2
    assert added.objects["area_um2"][-1] == 20 * 15 / 4
    assert np.array_equal(added.objects["area_px"], np.bincount(added.labels.ravel())[1:])


def test_drawn_outline_replaces_enclosed_objects(automatic):
    drawn = apply_edits(automatic, ("draw", (10, 40), (100, 40), (100, 80), (10, 80)))
    assert drawn.count == 4
    assert drawn.objects["area_px"][-1] == 90 * 40


def test_merge_and_split_preserve_pixels(automatic):
    merged = apply_edits(automatic, ("merge", (30, 60), (80, 60)))
    assert merged.count == 4
    assert merged.labels[60, 30] == merged.labels[60, 80] == 6
    resplit = apply_edits(automatic, ("merge", (30, 60), (80, 60)), ("split", (55, 30), (55, 90)))
    assert hm.compare_labels(resplit.labels, automatic.labels, min_iou=1).f1 == 1
    split = apply_edits(automatic, ("split", (130.5, 30), (130.5, 90)))
    assert split.objects["area_px"][-2:] == pytest.approx(split.objects["area_px"][0] / 2, rel=0.1)
    assert ((split.labels > 0) == (automatic.labels > 0)).all()


def test_concave_object_splits_only_at_stroke():
    cup = np.ones((20, 20), bool)
    cup[:15, 5:15] = False
    halves = split_patch(Patch(np.array([0, 0]), cup), shapely.LineString([(-2, 6.5), (8, 6.5)]))
    tip = min((half.mask for half in halves), key=np.sum)
    assert tip[:6, :5].all()
    assert not tip[:, 5:].any()


def test_exclusion_removes_objects_and_tissue_area(automatic):
    excluded = apply_edits(automatic, ("exclude", *LEFT_REGION))
    assert excluded.count == 3
    assert excluded.tissue_area_mm2 == pytest.approx(0.6 * automatic.tissue_area_mm2)
    assert apply_edits(automatic, ("exclude", *LEFT_REGION), ("include", (9, 9))).summary == automatic.summary


@pytest.mark.parametrize(
    ("edits", "error"),
    [
        ([("reject", (5, 5))], "no object is counted"),
        ([("add", (30, 60))], "already counted"),
        ([("add", (-3, 60))], "outside the image"),
        ([("exclude", *LEFT_REGION), ("add", (9, 9))], "excluded region"),
        ([("merge", (30, 60), (32, 60))], "same object"),
        ([("split", (30, 30), (30, 60))], "does not cross"),
        ([("exclude", (1, 1), (5, 5), (9, 9))], "encloses no area"),
        ([("reject", (30, 60)), ("add", (30, 60)), ("restore", (39, 60))], "added later"),
    ],
)
def test_inapplicable_edit_adds_note_and_changes_nothing(automatic, edits, error):
    result = apply_edits(automatic, *edits)
    assert error in result.notes[-1]
    assert np.array_equal(result.labels, apply_edits(automatic, *edits[:-1]).labels)


@st.composite
def generate_edit(draw):
    action = draw(st.sampled_from(sorted(MIN_POINT_COUNTS)))
    point = st.tuples(st.sampled_from([-9, 25, 30, 55, 80, 133, 300]), st.sampled_from([-9, 30, 57, 60, 90, 119]))
    return action, *(draw(point) for _ in range(MIN_POINT_COUNTS[action]))


@given(st.lists(generate_edit(), min_size=8, max_size=25), st.integers(0, 8))
def test_random_edits_keep_objects_disjoint_and_undo_exactly(automatic, edits, prefix_length):
    replay = automatic.start_replay()
    replay.sync_edits([make_edit(automatic, *edit) for edit in edits])
    result = apply_edits(automatic, *edits)
    assert result.count == replay.state.count
    assert np.array_equal(hm.measure_objects(result.labels)["area_px"], result.objects["area_px"])
    replay.sync_edits(replay.edits[:prefix_length])
    fresh = automatic.start_replay()
    fresh.sync_edits(replay.edits)
    assert (replay.errors, replay.state.excluded_regions) == (fresh.errors, fresh.state.excluded_regions)
    assert np.array_equal(replay.state.status, fresh.state.status)


def test_edits_apply_to_time_series_of_stacks(tmp_path):
    z, y, x = np.mgrid[:16, :48, :90]
    balls = sum((2 * (z - 8)) ** 2 + (y - 24) ** 2 + (x - centre) ** 2 < 81 for centre in (20, 50))
    frames = np.random.default_rng(0).normal(100 + 1000 * np.stack([balls, balls]), 5).astype(np.uint16)
    metadata = {"axes": "TZYX", "spacing": 1.0, "unit": "um"}
    tifffile.imwrite(tmp_path / "stack.tif", frames, imagej=True, resolution=(2, 2), metadata=metadata)
    hm.run_batch("nuclei", tmp_path / "stack.tif", output=tmp_path / "out")
    editor = open_editor(tmp_path / "out" / "stack")
    editor.add_edit("reject", [(20, 24, 5, 0)])
    editor.add_edit("split", [(50.5, 5, 10, 1), (50.5, 45, 10, 1)])
    editor.add_edit("add", [(78, 24, 8, 1)])
    with pytest.raises(hm.InputError, match="different time points"):
        editor.add_edit("merge", [(50, 24, 8, 0), (20, 24, 8, 1)])
    editor.add_edit("exclude", [(0, 0, 0, 0), (9, 0, 0, 0), (9, 48, 0, 0), (0, 48, 0, 0)])

    automatic = hm.load_result(tmp_path / "out")
    corrected = automatic.corrected
    assert [frame["count"] for frame in corrected.record.details["frames"]] == [1, 4]
    assert corrected.summary["volume_mm3"] == pytest.approx(0.9 * automatic.summary["volume_mm3"])
    assert not corrected.labels[0, :, :, :35].any()
    assert corrected.labels[1, 6, 24, 47] == corrected.labels[1, 10, 24, 47] != corrected.labels[1, 6, 24, 54]
    assert corrected.objects["volume_um3"][-1] == pytest.approx(automatic.objects["volume_um3"][0], rel=0.15)
    assert np.array_equal(Runs.from_labels(corrected.labels).row, corrected.runs.row)


def test_undo_history_persists_across_editors(output):
    editor = open_editor(output / "field")
    editor.add_edit("reject", [(30, 60)])
    editor.add_edit("add", [(55, 20)])
    editor.undo_edit(2)
    assert read_actions(output / "field") == ["reject"]
    editor = open_editor(output / "field")
    editor.redo_edit(3)
    assert (read_actions(output / "field"), editor.replay.state.count) == (["reject", "add"], 5)


def test_click_is_stored_as_innermost_point(output):
    editor = open_editor(output / "field")
    editor.add_edit("reject", [(46, 60)], tolerance_px=6)
    assert editor.log.edits[0].points[0] == pytest.approx((30.5, 60.5), abs=1)


def test_log_is_synced_before_rename(output, monkeypatch):
    existed_at_sync = []
    monkeypatch.setattr(os, "fsync", lambda _: existed_at_sync.append((output / "field" / "edits.json").exists()))
    open_editor(output / "field").add_edit("reject", [(30, 60)])
    assert existed_at_sync == [False, True][: 1 + (os.name == "posix")]


def test_failed_write_rolls_back_edit(output, monkeypatch):
    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    editor = open_editor(output / "field")
    editor.add_edit("reject", [(30, 60)])
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        editor.add_edit("reject", [(80, 60)])
    assert (read_actions(output / "field"), editor.replay.state.count) == (["reject"], 4)


def test_concurrent_editors_lose_no_edits(output):
    editors = [open_editor(output / "field") for _ in range(2)]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda n: [editors[n].add_edit("add", [(x, 15 + 90 * n)]) for x in range(15, 250, 30)], (0, 1)))
    assert hm.load_result(output).corrected.count == 5 + 16
    with pytest.raises(ConflictError):
        editors[0].undo_edit(3)


def test_tables_and_exports_have_automatic_and_corrected_values(tmp_path):
    for name, count in (("a", 5), ("b", 3), ("c", 2)):
        write_field(tmp_path / f"{name}.png", count)
    (tmp_path / "cohort.csv").write_text("image,patient\na.png,1\nb.png,1\nc.png,2\nlost.png,2\n")
    output, protocol = tmp_path / "out", {"hot_spot_area_mm2": 0.0026, "hot_spot_number": 1}
    hm.run_batch("vessels", manifest=tmp_path / "cohort.csv", output=output, pixel_size_um=0.5, **protocol)
    before = {file.name: file.read_bytes() for file in (output / "a").iterdir()}
    editor = open_editor(output / "a")
    for x in (30, 80, 180, 230):
        editor.add_edit("reject", [(x, 60)])
    editor.set_reviewed(True)
    open_editor(output / "c").set_reviewed(True)
    update_tables(output)

    def read_cells(table, *names):
        return [[row[name] for name in names] for row in read_rows(output / table)]

    names = "count", "corrected_count", "edits", "reviewed"
    assert read_cells("summary.csv", *names) == [
        ["5", "1", "4", "True"],
        ["3", "3", "0", "False"],
        ["2", "2", "0", "True"],
        ["", "", "", ""],
    ]
    assert read_cells("patients.csv", *names) == [["8", "4", "4", "False"], ["2", "2", "0", "True"]]
    assert read_cells("summary.csv", "hot_spot_count", "corrected_hot_spot_count")[0] == ["3", "1"]
    density, corrected = map(float, read_cells("patients.csv", "density_per_mm2", "corrected_density_per_mm2")[0])
    assert corrected == pytest.approx(density / 2)
    assert "after 4 edits: 1 vessel" in (output / "report.html").read_text(encoding="utf-8")

    assert all((output / "a" / name).read_bytes() == content for name, content in before.items())
    assert len(read_rows(output / "a" / "corrected_objects.csv")) == 1
    object_types = [feature.object_type for feature in read_geojson(output / "a" / "corrected_objects.geojson")]
    assert object_types == ["detection", "annotation"]
    labels = hm.read_image(next((output / "a").glob("corrected_labels.*"))).data
    assert np.array_equal(labels, hm.load_result(output / "a").corrected.labels)

    (output / "a" / "edits.json").unlink()
    update_tables(output)
    assert {file.name for file in (output / "a").iterdir()} == set(before)


def test_large_exports_are_deferred(output):
    open_editor(output / "field").add_edit("reject", [(30, 60)])
    assert not update_tables(output, export_limit=2)
    assert read_summary(output)["corrected_count"] == "4"
    assert not (output / "field" / "corrected_objects.csv").exists()
    assert update_tables(output)
    assert len(read_rows(output / "field" / "corrected_objects.csv")) == 4


def test_rerun_reapplies_edits_and_lists_failures(output, tmp_path):
    editor = open_editor(output / "field")
    editor.add_edit("reject", [(30, 60)])
    editor.add_edit("reject", [(230, 60)])
    editor.set_reviewed(True)
    stored = (output / "field" / "edits.json").read_bytes()
    count_field(tmp_path)
    assert [read_summary(output)[name] for name in ("corrected_count", "reviewed")] == ["3", "True"]

    (tmp_path / "roi.geojson").write_text(shapely.to_geojson(shapely.Polygon(LEFT_REGION)))
    count_field(tmp_path, roi=tmp_path / "roi.geojson", overwrite=True)
    row = read_summary(output)
    assert [row[name] for name in ("count", "corrected_count", "edits", "reviewed")] == ["2", "1", "2", "False"]
    assert "1 of 2 edits no longer applies: reject at x 230" in row["notes"]
    assert "changed since it was marked as reviewed" in row["notes"]
    assert (output / "field" / "edits.json").read_bytes() == stored

    editor = open_editor(output / "field")
    with pytest.raises(hm.InputError, match="no longer applies"):
        editor.discard_edit(3, 0)
    editor.discard_edit(3, 1)
    assert editor.replay.errors == [None]


def test_edits_do_not_apply_to_other_shape(output, tmp_path):
    open_editor(output / "field").add_edit("add", [(55, 20)])
    write_field(tmp_path / "images" / "field.png", 5, width=SHAPE[1] + 10)
    count_field(tmp_path)
    assert read_summary(output)["corrected_count"] == "5"
    assert "another size" in read_summary(output)["notes"]
    assert "input has changed" in read_summary(output)["notes"]


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda text: text[:-20], "edits.json"),
        (lambda text: text.replace("reject", "paint"), "corrupt"),
        (lambda text: json.dumps(json.loads(text) | {"edits": 7}), "corrupt"),
        (lambda text: text.replace('"format_version": 2', '"format_version": 99'), "later histomode"),
    ],
)
def test_corrupt_or_newer_log_is_reported_and_not_overwritten(output, tmp_path, corrupt, message):
    editor, path = open_editor(output / "field"), output / "field" / "edits.json"
    editor.add_edit("reject", [(30, 60)])
    path.write_text(corrupted := corrupt(path.read_text()))
    with pytest.raises(hm.InputError, match=message):
        editor.add_edit("reject", [(80, 60)])
    count_field(tmp_path, overwrite=True)
    row = read_summary(output)
    assert (row["status"], row["count"], row["corrected_count"], row["edits"]) == ("ok", "5", "", "")
    assert message in row["notes"]
    assert str(tmp_path) not in row["notes"]
    assert hm.load_result(output).count == 5
    assert path.read_text() == corrupted


def test_corrupt_result_has_empty_corrected_columns(output):
    open_editor(output / "field").add_edit("reject", [(30, 60)])
    (output / "field" / "objects.npz").write_bytes(b"PK\x03\x04 truncated")
    update_tables(output)
    assert (read_summary(output)["count"], read_summary(output)["corrected_count"]) == ("5", "")


def test_run_waits_for_table_update(output, tmp_path):
    with ThreadPoolExecutor(1) as pool:
        with lock_directory(output, briefly=True):
            rerun = pool.submit(count_field, tmp_path)
            with pytest.raises(TimeoutError):
                rerun.result(0.3)
        assert rerun.result() == output


def test_run_without_edits_imports_no_review_code(output, tmp_path):
    code = (
        "import sys, histomode as hm; hm.run_batch('vessels', 'images', output='out', pixel_size_um=0.5);"
        "print([name for name in sys.modules if 'edits' in name or 'review' in name])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).strip() == "[]"
