"""The blind count, and its statistics."""

import json

import numpy as np
import pytest
import shapely
import tifffile
from cohort import make_field, read_rows
from reviewing import count_field, draw_nuclei, run_job, run_server, wait_until, write_regions

import histomode as hm
from histomode._cli.main import main
from histomode._measure.matching import match_pairs
from histomode._measure.reliability import compute_icc
from histomode._output.agreement import measure_agreement
from histomode._output.validation_file import Study
from histomode._review.blind_count import prepare_study, update_study
from histomode._review.table_updater import update_tables

SHAPE = (300, 400)
GRID = np.mgrid[20:290:32, 20:390:32].reshape(2, -1).T
CENTRES = GRID[np.random.default_rng(0).random(len(GRID)) < 0.6]


@pytest.fixture
def nuclei(tmp_path):
    return run_job(tmp_path, "nuclei", draw_nuclei(SHAPE, CENTRES), "YX")


def select_centres(box):
    """Return the (x, y) of the nuclei whose centre is in `box`."""
    points = CENTRES[:, ::-1] + 0.5
    return points[((points > box[:2]) & (points < box[2:])).all(axis=1)].tolist()


def count_fields(output, observer, select_marks):
    for index, sampled in enumerate(Study.read(output).fields):
        command = {"observer": observer, "field": index}
        for point in select_marks(sampled.box):
            update_study(output, command | {"action": "add", "point": point})
        update_study(output, command | {"action": "complete"})
    update_tables(output)
    return read_rows(output / "validation.csv")


def test_icc_matches_shrout_and_fleiss():
    """Table 2 of Shrout and Fleiss (1979), who give 0.29. The interval is that of Stata's ``icc``."""
    ratings = np.array([[9, 2, 5, 8], [6, 1, 3, 2], [8, 4, 6, 8], [7, 1, 2, 6], [10, 5, 6, 9], [6, 2, 4, 7]])
    assert compute_icc(ratings) == pytest.approx((0.2897638, 0.0187865, 0.7610844), abs=1e-6)


def test_limits_of_agreement_match_bland_and_altman():
    """The peak flow data of Bland and Altman (1986), with a mean difference of -2.1 and an SD of 38.8."""
    large = [494, 395, 516, 434, 476, 557, 413, 442, 650, 433, 417, 656, 267, 478, 178, 423, 427]
    mini = [512, 430, 520, 428, 500, 600, 364, 380, 658, 445, 432, 626, 260, 477, 259, 350, 451]
    agreement, _ = measure_agreement(list(zip(large, mini, strict=True)))
    assert agreement.mean_difference == pytest.approx(-2.1, abs=0.05)
    assert (agreement.upper_limit - agreement.lower_limit) / 3.92 == pytest.approx(38.8, abs=0.05)


@pytest.mark.parametrize(
    ("ratings", "expected"), [([[1, 1], [2, 2], [5, 5]], (1, 1, 1)), ([[2, 2]] * 3, None), ([[2, 3]] * 3, (0, 0, 0))]
)
def test_icc_of_degenerate_ratings(ratings, expected):
    assert compute_icc(np.array(ratings)) == expected


def test_matching_prefers_more_pairs_and_then_lower_cost():
    pairs = np.array([0, 0, 1, 2, 2]), np.array([0, 1, 0, 2, 3]), np.array([0, 5, 5, 2, 1.0])
    assert match_pairs(pairs, 4).tolist() == [1, 0, 3, -1]


def test_large_matching_has_most_pairs():
    indices = np.arange(5000).repeat(2)
    matches = match_pairs((indices, (indices - np.arange(10000) % 2).clip(0), np.ones(10000)), 5001)
    assert matches.tolist() == [*range(5000), -1]


def test_fields_are_disjoint_and_depend_only_on_seed(nuclei):
    samples = []
    for seed in (1, 2, 1):
        prepare_study(nuclei, 6, seed)
        samples.append([sampled.box for sampled in Study.read(nuclei).fields])
    boxes = shapely.box(*np.transpose(samples[0]))
    assert samples[0] == samples[2] != samples[1]
    assert shapely.union_all(boxes).area == shapely.area(boxes).sum()


def test_fields_are_in_regions_of_interest(tmp_path):
    roi = write_regions(tmp_path / "roi.geojson", Tumor=shapely.box(150, 0, 260, 120))
    prepare_study(output := count_field(tmp_path, roi=roi), 20, 0)
    assert all(sampled.box[0] + sampled.box[2] > 2 * 150 for sampled in Study.read(output).fields)


def test_fields_of_large_image_avoid_glass(tmp_path):
    pixels = make_field(5, width=4000)
    pixels[:, 1000:] = 240
    prepare_study(output := run_job(tmp_path, "vessels", pixels, "YXS", pixel_size_um=0.5), 20, 0)
    assert all(sampled.box[0] + sampled.box[2] < 2 * 1000 for sampled in Study.read(output).fields)


def test_marks_beyond_frame_cause_no_disagreement(nuclei):
    prepare_study(nuclei, 6, 0)
    (row,) = count_fields(nuclei, "A", lambda box: select_centres(np.add(box, [-9, -9, 9, 9])))
    assert (row["f1"], row["icc"], row["mean_difference"]) == ("1", "1", "0")


def test_errors_are_scored_for_method_and_between_observers(nuclei):
    prepare_study(nuclei, 6, 0)
    count_fields(nuclei, "<b>A", select_centres)
    table = count_fields(
        nuclei, "B", lambda box: [*select_centres(box)[2:], [box[0] // 32 * 32 + 36, box[1] // 32 * 32 + 36]]
    )
    field_count, count = int(table[0]["fields"]), int(table[0]["count"])
    names = "rater", "reference", "false_positives", "false_negatives"
    errors = [str(2 * field_count), str(field_count)]
    assert [[row[name] for name in names] for row in table] == [
        ["automatic", "<b>A", "0", "0"],
        ["automatic", "B", *errors],
        ["<b>A", "B", *errors],
    ]
    assert float(table[1]["false_positive_percent"]) == pytest.approx(200 * field_count / (count + field_count))
    report = (nuclei / "report.html").read_text(encoding="utf-8")
    assert "Bland-Altman plot: automatic − &lt;b&gt;A" in report
    assert "marks of observer B" in report


def test_marks_survive_rerun_and_are_omitted_for_changed_image(nuclei, tmp_path):
    prepare_study(nuclei, 6, 0)
    table = count_fields(nuclei, "A", select_centres)
    run_job(tmp_path, "nuclei", draw_nuclei(SHAPE, CENTRES), "YX", diameter_px=18, overwrite=True)
    assert read_rows(nuclei / "validation.csv") == table
    run_job(tmp_path, "nuclei", draw_nuclei(SHAPE, CENTRES[1:]), "YX", diameter_px=18)
    assert not (nuclei / "validation.csv").exists()
    assert "counted fields are omitted" in (nuclei / "report.html").read_text(encoding="utf-8")


def test_stack_is_scored_in_sampled_slices(tmp_path):
    centres = [(z, y, x) for z in (5, 16) for y, x in GRID[:5]]
    output = run_job(tmp_path, "nuclei", draw_nuclei((22, 40, 170), centres, (4, 9, 9)), "ZYX")
    prepare_study(output, 4, 0)
    labels = hm.load_result(output).labels
    for index, sampled in enumerate(Study.read(output).fields):
        for row in hm.measure_objects(labels[sampled.position["Z"]]):
            update_study(
                output, {"observer": "A", "field": index, "action": "add", "point": [row["x_px"], row["y_px"]]}
            )
        update_study(output, {"observer": "A", "field": index, "action": "complete"})
    update_tables(output)
    (row,) = read_rows(output / "validation.csv")
    assert row["true_positives"] == row["count"] == row["reference_count"] != "0"


def test_existing_marks_are_never_replaced(nuclei, capsys):
    prepare_study(nuclei, 6, 0)
    update_study(nuclei, {"observer": "A", "field": 0, "action": "complete"})
    assert main(["review", str(nuclei), "--validate", "--seed", "1", "--no-browser"]) == 2
    assert "has marks" in capsys.readouterr().err
    (nuclei / "validation.json").write_text("{")
    assert main(["review", str(nuclei), "--validate", "--no-browser"]) == 2
    update_tables(nuclei)
    assert (nuclei / "validation.json").read_text() == "{"


def test_blind_server_reveals_no_result_and_no_other_marks(nuclei, tmp_path):
    with run_server(nuclei, validate=True) as client:
        command = {"observer": "A", "field": 0, "action": "add", "point": [5, 5]}
        image = f"images/{client.post('validation', json=command).json()['fields'][0]['image_id']}"
        assert client.get("validation?observer=B").json()["fields"][0]["marks"] == []
        assert client.get("validation?observer=a").json()["fields"][0]["marks"] == [[5, 5]]
        for path in ("run", f"{image}/metadata", f"{image}/state", f"{image}/objects"):
            assert client.get(path).status_code == 404
        for change in ({"observer": ""}, {"field": 99}, {"point": [1]}, {"point": [float("nan"), 1]}, {"action": 1}):
            assert client.post("validation", content=json.dumps(command | change)).status_code == 422
        (tmp_path / "image.tif").unlink()
        assert client.get(f"{image}/image/0/0/0?channel=-1").status_code == 422


@pytest.mark.parametrize("open_tab", ["chromium", "firefox"], indirect=True)
def test_observer_counts_field_in_browser(open_tab, nuclei):
    with run_server(nuclei, validate=True, field_count=6) as client:
        tab = open_tab(client.address)
        tab.expect_text("#observer-dialog", "nucleus")
        tab.press("A", "Enter")
        tab.wait_until_open()
        box = Study.read(nuclei).fields[0].box
        tab.box = np.add(box, 0.1 * (box[2] - box[0]) * np.array([-1, -1, 1, 1])).tolist()
        first, *others = select_centres(box)
        for point in (first, *others, first):
            tab.click(*point)
        wait_until(lambda: tab.query("#mark-count", "e.value") == str(len(others)))
        tab.press("Enter")
        tab.expect_text("#name", "Field 2")
    (row,) = read_rows(nuclei / "validation.csv")
    assert (row["true_positives"], row["false_positives"], row["false_negatives"]) == (str(len(others)), "1", "0")


def test_area_that_was_shaded_for_the_observer_is_not_scored_after_a_rerun(tmp_path):
    roi = write_regions(tmp_path / "left.geojson", Tumor=shapely.box(0, 0, 195, 300))
    output = run_job(tmp_path, "nuclei", draw_nuclei(SHAPE, CENTRES), "YX", roi=roi)
    prepare_study(output, 1, 0)
    (expected,) = count_fields(output, "A", lambda box: [point for point in select_centres(box) if point[0] < 195])
    assert Study.read(output).fields[0].box[2] > 230
    hm.run_batch("nuclei", tmp_path / "image.tif", output=output, overwrite=True)
    assert read_rows(output / "validation.csv") == [expected]


def test_marks_are_not_scored_against_another_series_of_the_file(tmp_path):
    path, output = tmp_path / "two.ome.tif", tmp_path / "out"
    with tifffile.TiffWriter(path) as writer:
        for centres in (CENTRES, CENTRES[::2]):
            writer.write(draw_nuclei(SHAPE, centres))
    hm.run_batch("nuclei", path, output=output, series=0)
    prepare_study(output, 1, 0)
    count_fields(output, "A", select_centres)
    hm.run_batch("nuclei", path, output=output, series=1, overwrite=True)
    assert not (output / "validation.csv").exists()
    assert "1 counted fields are omitted" in (output / "report.html").read_text()
