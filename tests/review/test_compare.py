"""``histomode compare`` with annotations from QuPath as the truth."""

import numpy as np
import pytest
import shapely
from cohort import read_rows
from PIL import Image
from reviewing import draw_nuclei, run_job, write_regions

from histomode._cli.main import main


def compare(found, truth, *options):
    scores = truth.with_name("scores")
    assert main(["compare", str(found), str(truth), "-o", str(scores), *options]) == 0
    row = read_rows(scores / "comparison.csv")[0]
    return [int(row[name]) for name in ("true_positives", "false_positives", "false_negatives")], row["dice"]


def make_disc(x):
    return shapely.Point(x + 0.5, 60.5).buffer(13)


def test_points_match_one_to_one(output, tmp_path):
    points = shapely.MultiPoint([(30, 60), (33, 60), (80, 75), (130, 60), (130, 10)])
    assert compare(output, write_regions(tmp_path / "truth.geojson", Vessel=points)) == ([3, 2, 2], "")


def test_polygons_match_by_iou(output, tmp_path):
    truth = write_regions(tmp_path / "truth.geojson", a=make_disc(30), b=make_disc(80), c=make_disc(145))
    assert compare(output, truth)[0] == [2, 3, 1]
    assert compare(output, truth, "--min-iou", "0", "--overwrite")[0] == [3, 2, 0]
    assert np.array(Image.open(tmp_path / "scores" / "xor.png"))[60, [30, 180]].tolist() == [255, 0]


def test_enclosing_annotation_limits_comparison(output, tmp_path):
    regions = {"Frame": shapely.box(0, 0, 150, 120), "Vessel": shapely.MultiPoint([(30, 60), (80, 60)])}
    assert compare(output, write_regions(tmp_path / "truth.geojson", **regions))[0] == [2, 1, 0]


def test_own_export_matches_exactly(output):
    assert compare(output, output / "field" / "objects.geojson") == ([5, 0, 0], "1")


def test_point_in_hole_of_mask_matches(tmp_path):
    mask = np.zeros((50, 50), bool)
    mask[5:45, 5:45], mask[7:43, 7:43] = True, False
    Image.fromarray(mask).save(tmp_path / "mask.png")
    truth = write_regions(tmp_path / "truth.geojson", Vessel=shapely.Point(25, 25))
    assert compare(tmp_path / "mask.png", truth)[0] == [1, 0, 0]


def test_point_in_any_slice_matches_3d_object(tmp_path):
    output = run_job(tmp_path, "nuclei", draw_nuclei((15, 60, 90), [(7, 30, 20), (7, 30, 60)], (4, 9, 9)), "ZYX")
    (tmp_path / "truth.geojson").write_text('{"type": "Point", "coordinates": [20, 30], "plane": {"z": 5, "t": 0}}')
    assert compare(output, tmp_path / "truth.geojson")[0] == [1, 1, 0]


@pytest.mark.parametrize(
    ("geometry", "message"), [(shapely.Point(900, 60), "outside"), (shapely.LineString([(0, 0), (9, 9)]), "lines")]
)
def test_unusable_annotations_are_rejected(output, tmp_path, capsys, geometry, message):
    assert main(["compare", str(output), str(write_regions(tmp_path / "truth.geojson", a=geometry))]) == 2
    assert message in capsys.readouterr().err


def test_input_is_never_overwritten(tmp_path, capsys):
    Image.new("1", (9, 9)).save(path := tmp_path / "xor.png")
    assert main(["compare", str(path), str(path), "-o", str(tmp_path), "--overwrite"]) == 2
    assert "is an input" in capsys.readouterr().err
