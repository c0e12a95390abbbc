"""Which objects an edit changes, and how the objects that it creates are measured."""

import json
import shutil

import nibabel
import numpy as np
import pytest
import shapely
from cohort import read_rows
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from reviewing import count_field, count_marked_nuclei, draw_nuclei, open_editor, read_summary, run_job, write_regions

import histomode as hm
from histomode._edits.axes import transpose_runs
from histomode._ndimage.run_length import Runs
from histomode._plotting.overlays import OUTLINE_COLOUR, REJECTED_COLOUR
from histomode._review.table_updater import update_tables

CENTRES = [(30, 20), (30, 55), (30, 90)]


def write_format_1_edit(directory, action, *points):
    record = hm.load_result(directory).record
    edit = {"action": action, "points": points, "job": record.job, "shape": record.shape}
    content = {"format_version": 1, "histomode_version": "0.1.0", "revision": 1, "edits": [edit], "undone": []}
    (directory / "edits.json").write_text(json.dumps(content))


def make_square(x, y, radius, *plane):
    return [(x + dx * radius, y + dy * radius, *plane) for dx, dy in ((-1, -1), (1, -1), (1, 1), (-1, 1))]


def test_reject_does_not_pass_to_larger_object_of_rerun(tmp_path):
    pixels = draw_nuclei((60, 110), [(30, 20), (30, 90)])
    editor = open_editor(run_job(tmp_path, "nuclei", pixels, "YX") / "image")
    for x in (20, 90):
        editor.add_edit("reject", [(x, 30)])
    row = read_summary(run_job(tmp_path, "nuclei", np.maximum(pixels, draw_nuclei((60, 110), [(30, 24)], 14)), "YX"))
    assert (row["count"], row["corrected_count"]) == ("2", "1")
    assert "1 of 2 edits no longer applies" in row["notes"]
    assert "the object has changed" in row["notes"]


def test_repeated_reject_does_not_move_to_neighbour(output):
    editor = open_editor(output / "field")
    editor.add_edit("reject", [(40, 60)], tolerance_px=40)
    with pytest.raises(hm.InputError, match="no longer counted"):
        editor.add_edit("reject", [(40, 60)], tolerance_px=40)


def test_add_with_centre_outside_roi_is_rejected(tmp_path):
    output = count_field(tmp_path, roi=write_regions(tmp_path / "roi.geojson", Tumor=shapely.box(0, 0, 200, 120)))
    editor = open_editor(output / "field")
    with pytest.raises(hm.InputError, match="outside the regions"):
        editor.add_edit("add", [(203, 20)])
    editor.add_edit("add", [(197, 20)])


def test_outline_in_one_slice_replaces_that_section(tmp_path):
    output = run_job(tmp_path, "nuclei", draw_nuclei((15, 60, 110), [(7, *c) for c in CENTRES], (4, 9, 9)), "ZYX")
    open_editor(output / "image").add_edit("draw", make_square(55, 30, 12, 7))
    result = hm.load_result(output)
    expected = result.labels == result.labels[7, 30, 55]
    expected[7, 18:42, 43:67] = True
    assert result.corrected.count == 3
    assert np.array_equal(result.corrected.labels == 4, expected)


def test_added_object_has_shape_of_neighbours_without_voxel_size(tmp_path):
    output = run_job(tmp_path, "nuclei", draw_nuclei((15, 90, 110), [(7, *c) for c in CENTRES], (3, 9, 9)), "ZYX")
    open_editor(output / "image").add_edit("add", [(55, 65, 7)])
    objects = hm.load_result(output).corrected.objects
    for axis in "zyx":
        extents = objects[f"{axis}_stop_px"] - objects[f"{axis}_start_px"]
        assert extents[-1] == pytest.approx(extents[0], abs=1)


@pytest.mark.parametrize("axes", ["CYX", "TCYX"])
def test_manual_objects_are_measured_from_image(tmp_path, axes):
    channels = np.stack([draw_nuclei((60, 110), CENTRES), np.arange(6600, dtype=np.uint16).reshape(60, 110)])
    frame = (1,) * ("T" in axes)
    output = run_job(tmp_path, "nuclei", np.stack([channels // 2, channels]) if frame else channels, axes, channel=0)
    editor = open_editor(output / "image")
    editor.add_edit("merge", [(20, 30, *frame), (55, 30, *frame)])
    editor.add_edit("split", [(90, 10, *frame), (90, 50, *frame)])
    editor.add_edit("add", [(100, 5, *frame)])
    corrected = hm.load_result(output).corrected
    expected = hm.measure_objects(corrected.labels[frame], intensities={"channel 1": channels[1]})
    for name in ("x_px", "mean_channel 1", "max_channel 1", "total_channel 1"):
        assert corrected.objects[name][-4:] == pytest.approx(expected[name])


def test_format_1_edit_is_measured_after_directory_moves(tmp_path):
    (tmp_path / "old").mkdir()
    output = run_job(tmp_path / "old", "nuclei", draw_nuclei((60, 110), CENTRES), "YX")
    write_format_1_edit(output / "image", "merge", (20, 30), (55, 30))
    shutil.move(tmp_path / "old", tmp_path / "new")
    update_tables(tmp_path / "new" / "out")
    merged = read_rows(tmp_path / "new" / "out" / "image" / "corrected_objects.csv")[-1]
    assert float(merged["mean_intensity"]) == pytest.approx(1100, rel=0.1)


def test_measurements_outlast_source_image(tmp_path):
    output = run_job(tmp_path, "nuclei", draw_nuclei((60, 110), CENTRES), "YX")
    open_editor(output / "image").add_edit("merge", [(20, 30), (55, 30)])
    (tmp_path / "image.tif").unlink()
    assert hm.load_result(output).corrected.objects["mean_intensity"][-1] == pytest.approx(1100, rel=0.1)


def test_unmeasurable_object_has_note(tmp_path):
    hm.count_nuclei(draw_nuclei((60, 110), CENTRES)).save(tmp_path, name="array")
    open_editor(tmp_path / "array").add_edit("merge", [(20, 30), (55, 30)])
    corrected = hm.load_result(tmp_path).corrected
    assert np.isnan(corrected.objects["mean_intensity"][-1])
    assert corrected.notes[-1].code == "unmeasured_objects"


def count_nifti(tmp_path, voxels):
    nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4)), tmp_path / "scan.nii")
    hm.run_batch("nuclei", tmp_path / "scan.nii", output=tmp_path / "out")
    return tmp_path / "out" / "scan"


@pytest.mark.parametrize("frame", [(), (1,)])
def test_nifti_is_edited_along_its_slices(tmp_path, frame):
    voxels = draw_nuclei((70, 40, 24), [(20, 20, 12), (50, 20, 12)], 7)
    directory = count_nifti(tmp_path, np.stack([voxels, voxels], -1) if frame else voxels)
    open_editor(directory).add_edit("split", [(50.5, 5, 12, *frame), (50.5, 35, 12, *frame)])
    corrected = hm.load_result(directory).corrected
    labels = corrected.labels[..., *frame]
    assert 0 < labels[47, 20, 9] == labels[47, 20, 15] != labels[53, 20, 12] > 0
    assert corrected.objects["mean_intensity"][-1] == pytest.approx(voxels[labels == labels.max()].mean())


def test_corrected_overlay_of_nifti_marks_rejected_object(tmp_path):
    directory = count_nifti(tmp_path, draw_nuclei((70, 40, 24), [(15, 25, 12)], 7))
    open_editor(directory).add_edit("reject", [(15, 25, 12)])
    update_tables(directory.parent)
    centres = [
        np.argwhere((hm.read_image(directory / name).data == colour).all(axis=-1)).mean(axis=0)
        for name, colour in (("overlay.png", OUTLINE_COLOUR), ("corrected_overlay.png", REJECTED_COLOUR))
    ]
    assert centres[1] == pytest.approx(centres[0], abs=1.5)


def test_format_1_edit_of_nifti_keeps_its_axes(tmp_path):
    directory = count_nifti(tmp_path, draw_nuclei((70, 40, 24), [(20, 20, 12), (50, 20, 12)], 7))
    write_format_1_edit(directory, "reject", (12, 20, 50))
    assert (hm.load_result(directory).corrected.labels[[20, 50], 20, 12] > 0).tolist() == [True, False]


@given(arrays(np.uint8, (3, 4, 5), elements=st.integers(0, 3)), st.permutations(range(3)))
def test_transposed_runs_equal_runs_of_transposed_labels(labels, order):
    actual = transpose_runs(Runs.from_labels(labels), "ZYX", "".join("ZYX"[axis] for axis in order))
    assert np.array_equal(actual.columns, Runs.from_labels(labels.transpose(order)).columns)


def test_split_object_of_segment_is_measured_and_tabulated(tmp_path):
    output = run_job(tmp_path, "segment", draw_nuclei((60, 110), CENTRES), "YX", objects=True)
    open_editor(output / "image").add_edit("split", [(90, 10), (90, 50)])
    update_tables(output)
    assert read_summary(output)["corrected_count"] == "4"
    half = read_rows(output / "image" / "corrected_objects.csv")[-1]
    assert float(half["mean_intensity"]) == pytest.approx(1100, rel=0.01)


@pytest.mark.parametrize("job", ["vessels", "nuclei"])
def test_every_statistic_that_edits_change_has_corrected_column(tmp_path, job):
    if job == "vessels":
        output, name = count_field(tmp_path, hot_spot_area_mm2=0.001, chalkley_area_mm2=0.001), "field"
    else:
        output, name = (run_job(tmp_path, job, draw_nuclei((120, 260), [(60, 30)]), "YX", pixel_size_um=0.5), "image")
    editor = open_editor(output / name)
    editor.add_edit("draw", make_square(30, 60, 28))
    editor.add_edit("exclude", make_square(200, 60, 130))
    result = hm.load_result(output)
    changed = {name for name, value in result.summary.items() if result.corrected.summary[name] != value}
    assert changed <= set(result.job.corrected_columns)


def test_manual_nucleus_gets_class_from_its_marker(tmp_path):
    editor = open_editor(count_marked_nuclei(tmp_path) / "image")
    for x in (20, 55):
        editor.add_edit("split", [(x, 10), (x, 50)])
    assert hm.load_result(tmp_path / "out").corrected.objects["is_positive"][-4:].tolist() == [True, True, False, False]
