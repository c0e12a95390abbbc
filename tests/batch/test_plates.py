"""Plates: one file per channel, OME-Zarr plates, and the table of all objects."""

import numpy as np
import pytest
import tifffile
import zarr
from cohort import read_rows, read_tree, write_field
from image_files import write_zarr

import histomode as hm

PATTERN = "{well}_s{site}_w{channel}.tif"


def draw_nuclei(count):
    y, x = np.mgrid[:60, :200]
    is_nucleus = (np.hypot(y - 30, x % 40 - 20) < 12) & (x < 40 * count)
    return np.random.default_rng(count).poisson(100 + 900 * is_nucleus).astype(np.uint16)


@pytest.fixture
def plate(tmp_path):
    (tmp_path / "plate").mkdir()
    for name, count in (("A01_s1", 2), ("A01_s2", 3), ("B12_s1", 4)):
        tifffile.imwrite(tmp_path / "plate" / f"{name}_w2.tif", draw_nuclei(count))
        tifffile.imwrite(tmp_path / "plate" / f"{name}_w10.tif", np.full((60, 200), count, np.uint16))
    return tmp_path / "plate"


def run_plate(plate, output, pattern=PATTERN):
    return hm.run_batch("nuclei", plate, output=output, name_pattern=pattern, channel=0)


def test_wells_pool_their_sites(plate, output):
    run_plate(plate, output)
    wells = [(row["well"], row["images"], row["count"]) for row in read_rows(output / "wells.csv")]
    assert wells == [("A01", "2", "5"), ("B12", "1", "4")]
    assert "<title>B12: 4</title>" in (output / "report.html").read_text()


def test_loaded_objects_have_fields_and_channels(plate, output):
    run_plate(plate, output)
    objects = hm.load_objects(output)
    assert objects["site"].tolist() == ["1"] * 2 + ["2"] * 3 + ["1"] * 4
    assert objects["mean_w10"].tolist() == [2] * 2 + [3] * 3 + [4] * 4


def test_changed_channel_file_is_recomputed(plate, output):
    run_plate(plate, output)
    tifffile.imwrite(plate / "B12_s1_w10.tif", np.full((60, 200), 9, np.uint16))
    run_plate(plate, output)
    assert hm.load_objects(output)["mean_w10"][-1] == 9


def test_config_repeats_plate(plate, output, tmp_path):
    (plate / "B12_s1_w2.tif").unlink()
    expected = run_plate(plate, output)
    repeated = hm.run_batch("nuclei", config=output, output=tmp_path / "again")
    assert (repeated.summary, repeated.wells) == (expected.summary, expected.wells)


def test_missing_channel_and_unmatched_file_are_failed_rows(plate, output):
    (plate / "B12_s1_w2.tif").rename(plate / "overview.tif")
    notes = {row["image"]: row["notes"] for row in run_plate(plate, output).summary if row["status"] == "failed"}
    assert list(notes) == ["B12_1", "overview.tif"]
    assert "channel w2" in notes["B12_1"]


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [("{well}.png", "no file name matches"), ("{well}_*.tif", "same fields"), ("{}.tif", "write a name")],
)
def test_unusable_pattern_is_refused(plate, output, pattern, cause):
    with pytest.raises(hm.InputError, match=cause):
        run_plate(plate, output, pattern)


def test_zarr_plate_needs_no_pattern(tmp_path, output):
    plate = zarr.open_group(tmp_path / "p1.ome.zarr", mode="w")
    plate.attrs["ome"] = {"version": "0.5", "plate": {"wells": [{"path": "A/1"}, {"path": "B/2"}]}}
    for count, well in enumerate(("A/1", "B/2"), 2):
        plate.require_group(well).attrs["ome"] = {"well": {"images": [{"path": "0"}]}}
        write_zarr(tmp_path / "p1.ome.zarr" / well / "0", draw_nuclei(count), "yx", [0.5, 0.5])
    wells = hm.run_batch("nuclei", tmp_path / "p1.ome.zarr", output=output).wells
    assert [(row["plate"], row["well"], row["count"]) for row in wells] == [("p1", "A1", 2), ("p1", "B2", 3)]


def test_loaded_objects_have_manifest_columns_and_edits(tmp_path, output, run_vessels, reject_first_vessel):
    write_field(tmp_path / "a.png", 2)
    write_field(tmp_path / "b.png", 1)
    (tmp_path / "cohort.csv").write_text("image,patient,label\na.png,007,x\ngone.png,8,y\nb.png,8,z\n")
    run_vessels(manifest=tmp_path / "cohort.csv")
    reject_first_vessel(output / "a")
    objects = hm.load_objects(output)
    assert objects[["patient", "manifest_label"]].tolist() == [("007", "x"), ("007", "x"), ("8", "z")]
    assert hm.load_objects(output, corrected=True)["edited"].tolist() == [False, False]


def test_config_applies_the_name_pattern_to_other_inputs(plate, output, tmp_path):
    run_plate(plate, output)
    tables = hm.run_batch("nuclei", plate.glob("B12*"), config=output, output=tmp_path / "more")
    assert [(row["well"], row["count"]) for row in tables.wells] == [("B12", 4)]


def test_second_plate_is_not_pooled_into_the_wells_of_the_first(plate, output, tmp_path):
    run_plate(plate, output)
    before, second = read_tree(output), plate.copy(tmp_path / "second")
    tifffile.imwrite(second / "B12_s1_w2.tif", draw_nuclei(1))
    with pytest.raises(hm.InputError, match="both well B12, site 1"):
        run_plate(second, output)
    assert read_tree(output) == before
