"""The report's thumbnails, charts and printing, and the overlay's scale bar."""

import base64
import io
import re
import shutil

import nibabel
import numpy as np
import PIL.Image
import pytest
from cohort import make_field, write_field
from playwright.sync_api import sync_playwright

import histomode as hm
from histomode._plotting.charts import make_distribution_chart
from histomode._plotting.overlays import OUTLINE_COLOUR, REJECTED_COLOUR
from histomode._plotting.scale_bar import draw_scale_bar
from histomode._plotting.thumbnails import make_thumbnail


def decode_image(content):
    return np.asarray(PIL.Image.open(io.BytesIO(content))).astype(int)


def read_thumbnails(output):
    encoded = re.findall(r"jpeg;base64,([^\"]+)", (output / "report.html").read_text())
    return [decode_image(base64.b64decode(text)) for text in encoded]


def count_pixels_near(rgb, colour):
    return np.count_nonzero(np.abs(rgb - colour).max(axis=-1) < 70)


def test_thumbnail_keeps_thin_outline():
    rgb = np.full((1440, 1440, 3), 230, np.uint8)
    rgb[700] = OUTLINE_COLOUR
    assert count_pixels_near(decode_image(make_thumbnail(rgb)), OUTLINE_COLOUR) >= 360


def test_small_thumbnails_are_not_shrunk_in_large_report(tmp_path, output):
    (tmp_path / "in").mkdir()
    for index in range(101):
        PIL.Image.fromarray(np.eye(160, dtype=np.uint8) * (index + 1)).save(tmp_path / "in" / f"{index}.png")
    hm.run_batch("segment", tmp_path / "in", output=output, classes=2)
    assert {thumbnail.shape for thumbnail in read_thumbnails(output)} == {(160, 160, 3)}


def test_nifti_thumbnail_is_upright(tmp_path, output):
    volume = np.zeros((40, 60, 3), np.uint8)
    volume[30:, 50:] = 200  # Right and anterior.
    nibabel.save(nibabel.Nifti1Image(volume, np.eye(4)), tmp_path / "a.nii")
    hm.run_batch("segment", tmp_path / "a.nii", output=output, classes=2)
    brightness = read_thumbnails(output)[0].sum(axis=-1)
    assert brightness.shape == (60, 40)
    assert brightness[:8, :8].min() > brightness[20:].max()


@pytest.fixture
def edited_output(tmp_path, output, run_vessels, reject_first_vessel):
    run_vessels(write_field(tmp_path / "a.png", 3))
    reject_first_vessel(output / "a")
    run_vessels(tmp_path / "a.png")
    return output


def test_report_shows_edits_in_thumbnail(edited_output):
    assert count_pixels_near(read_thumbnails(edited_output)[0], REJECTED_COLOUR) > 50


def test_report_says_that_it_describes_corrected_result(edited_output):
    report = (edited_output / "report.html").read_text()
    assert "corrected by hand" in report
    assert "charts show the corrected objects" in report


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_every_table_cell_fits_a4_paper(edited_output):
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.set_viewport_size({"width": 718, "height": 1000})
        page.emulate_media(media="print")
        page.goto((edited_output / "report.html").as_uri())
        edges = page.locator("th, td").evaluate_all("cells => cells.map(cell => cell.getBoundingClientRect().right)")
    assert 600 < max(edges) <= 718


@pytest.mark.parametrize("values", [[0, 1], [1e12, 1e12 + 500], [100_000, 3_500_000], [1.00001e-7, 1.00002e-7]])
def test_tick_labels_are_distinct_and_fit_the_axis(values):
    scale = make_distribution_chart("", "", "", values).make_scale("x", 0, 292)
    labels = [label for _, label in scale.list_ticks(46)]
    assert len(set(labels)) == len(labels) > 0
    assert sum(map(len, labels)) <= 46


@pytest.mark.parametrize(("pixel_size_um", "expected_px"), [(0.5, 200), (0.3, 167), (1000, 200)])
def test_scale_bar_has_round_length(pixel_size_um, expected_px):
    rgb = draw_scale_bar(np.full((400, 1000, 3), 128, np.uint8), pixel_size_um)
    assert (rgb == 0).all(axis=-1).sum(axis=1).max() == expected_px


def test_overlay_has_scale_bar_only_with_pixel_size():
    image = np.tile(make_field(2)[..., 0], (2, 1))
    calibrated, uncalibrated = (hm.segment(image, classes=2, pixel_size_um=size).overlay for size in (0.5, None))
    rows, columns = np.nonzero((calibrated != uncalibrated).any(axis=-1))
    assert (rows.min() > 200, columns.min() > 180) == (True, True)
