"""Marker classes, their scores, and the intensity columns."""

import csv
import json

import numpy as np
import pytest
import tifffile
from nucleus_phantom import make_nuclei
from scipy import ndimage, spatial

import histomode as hm
from histomode._cli.main import main
from histomode._jobs.nuclei.positivity import compute_h_score, compute_hot_spot_fraction
from histomode._plotting.overlays import OUTLINE_COLOUR, POSITIVE_COLOUR

FIELD, TRUTH = make_nuclei((200, 260), 20)


def make_image(levels, background=100, noise=5):
    """DAPI, and a marker in which nucleus `i` has ``levels[i]``, cyclically, above `background`."""
    marker = ndimage.gaussian_filter(np.append(0.0, np.resize(levels, 20))[TRUTH], 1) + background
    channels = np.stack([FIELD, np.random.default_rng(0).normal(marker, noise)]).astype(np.float32)
    return hm.Image(channels, "CYX", channel_names=("DAPI", "EdU"))


@pytest.mark.parametrize(
    ("levels", "expected"),
    [
        pytest.param([0], 0, id="none"),
        pytest.param([18, 22], 0, id="bleed-through"),
        pytest.param([25, 40, 50, 60, 80], 0, id="autofluorescent throughout"),
        pytest.param([0, 0, 3, 13, 16, 19], 0, id="tail of the negatives"),
        pytest.param([500], 1, id="all"),
        pytest.param([70, 110, 130, 200], 1, id="all, weakly"),
        pytest.param([300, 500, 900, 1500], 1, id="all, unevenly"),
        pytest.param([0] * 19 + [400], 0.05, id="one"),
        pytest.param([0] + [400] * 19, 0.95, id="all but one"),
        pytest.param([40, 50, 60, 900], 0.25, id="autofluorescent negatives"),
    ],
)
def test_positive_fraction(levels, expected):
    assert hm.count_nuclei(make_image(levels), marker="EdU").summary["positive_fraction"] == expected


@pytest.mark.parametrize(("levels", "expected"), [([0], 0), ([0, 60], 0.5), ([60], 1)])
@pytest.mark.parametrize("dtype", [np.uint16, np.float32])
def test_positive_fraction_on_a_background_clipped_at_zero(levels, expected, dtype):
    image = make_image(levels, background=-1, noise=3)
    clipped = hm.Image(image.data.clip(0).astype(dtype), "CYX", channel_names=image.channel_names)
    assert hm.count_nuclei(clipped, marker="EdU").summary["positive_fraction"] == expected


def test_camera_offset_does_not_hide_a_positive_population():
    assert hm.count_nuclei(make_image([400], background=1000), marker="EdU").summary["positive_fraction"] == 1


def test_uneven_background_is_subtracted():
    result = hm.count_nuclei(make_image([0, 600], background=np.linspace(100, 700, 260)), marker="EdU")
    is_positive = ndimage.median(TRUTH, result.labels, result.objects["label"]) % 2 == 0
    np.testing.assert_array_equal(result.objects["is_positive"], is_positive)


def test_specified_threshold_overrides_the_estimate():
    result = hm.count_nuclei(make_image([300, 900]), marker="edu", marker_threshold=500)
    assert (result.summary["positive_count"], result.summary["marker_threshold"]) == (10, 500)


def test_the_other_channel_is_nuclear_if_names_do_not_tell():
    result = hm.count_nuclei(make_image([0, 500]).data[::-1], channel_axis=0, marker=0)
    assert (result.count, result.summary["positive_count"]) == (20, 10)


def test_stack_is_classified_in_any_axis_order():
    stack, truth = make_nuclei((16, 80, 90), 6, (6, 20, 20))
    image = hm.Image(np.stack([stack, 100 + truth % 2 * 300]).T, "XYZC", channel_names=("DAPI", "GFP"))
    assert hm.count_nuclei(image, marker="GFP", ring_width_px=2).summary["positive_count"] == 3


def test_empty_field_has_no_fraction():
    summary = hm.count_nuclei(np.zeros((2, 60, 60)), channel_axis=0, channel=0, marker=1).summary
    assert (summary["positive_count"], summary["positive_fraction"]) == (0, None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"marker": "DAB"}, r"has the channels 0 \(DAPI\), 1 \(EdU\)"),
        ({"marker_threshold": 3}, "needs --marker"),
        ({"ring_width_um": 2}, "needs the pixel size"),
        ({"modality": "brightfield"}, "one grey or RGB plane"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(hm.InputError, match=message):
        hm.count_nuclei(make_image([0]), **options)


def test_median_and_sd_match_numpy():
    image = make_image([0, 500])
    image.data[1] = np.rint(image.data[1] / 4)
    result = hm.count_nuclei(image)
    values = [image.data[1][result.labels == label].astype(float) for label in result.objects["label"]]
    np.testing.assert_allclose(result.objects["median_EdU"], list(map(np.median, values)))
    np.testing.assert_allclose(result.objects["sd_EdU"], list(map(np.std, values)))


def test_nan_in_another_channel_empties_only_its_nucleus():
    image = make_image([500])
    image.data[1][tuple(np.rint(ndimage.center_of_mass(TRUTH == 1)).astype(int))] = np.nan
    assert np.isnan(hm.count_nuclei(image, marker="EdU").objects["median_EdU"]).sum() == 1


def test_ring_has_the_nearest_background_pixels():
    image = make_image([0], background=np.linspace(100, 700, 260))
    result = hm.count_nuclei(image, ring_width_px=4)
    distance, nearest = ndimage.distance_transform_edt(result.labels == 0, return_indices=True)
    rings = result.labels[*nearest] * (distance > 0) * (distance <= 4)
    expected = ndimage.mean(image.data[1], rings, result.objects["label"])
    np.testing.assert_allclose(result.objects["ring_mean_EdU"], expected, atol=1)


def test_h_score_weights_the_three_grades():
    intensities = np.array([0.1, 0.3, 0.5, 0.9])
    assert compute_h_score(intensities, intensities > 0.2, 0.2) == 150


def test_screened_hot_spot_matches_exhaustive_search():
    rng = np.random.default_rng(0)
    points = rng.uniform(0, 1000, (8000, 2))
    is_positive = rng.random(8000) < np.where(np.hypot(*(points - 300).T) < 150, 0.6, 0.1)
    expected = is_positive[spatial.KDTree(points).query(points, 500)[1]].mean(axis=1).max()
    assert compute_hot_spot_fraction(*points.T, is_positive) == expected


def test_run_shares_one_threshold_in_tables_outlines_and_overlays(tmp_path):
    for name, levels in {"control": [90], "treated": [2000]}.items():
        metadata = {"axes": "CYX", "Channel": {"Name": ["DAPI", "EdU"]}}
        tifffile.imwrite(tmp_path / f"{name}.ome.tif", make_image(levels).data, metadata=metadata)
    inputs, output = sorted(map(str, tmp_path.iterdir())), tmp_path / "out"
    assert main(["nuclei", *inputs, "--marker", "EdU", "-o", str(output)]) == 0
    with (output / "summary.csv").open(encoding="utf-8-sig") as file:
        control, treated = csv.DictReader(file)
    assert control["marker_threshold"] == treated["marker_threshold"]
    assert (control["positive_count"], treated["positive_count"]) == ("0", "20")
    for name, expected, colour in (("control", "Negative", OUTLINE_COLOUR), ("treated", "Positive", POSITIVE_COLOUR)):
        features = json.loads((output / name / "objects.geojson").read_bytes())["features"]
        assert {feature["properties"]["classification"]["name"] for feature in features} == {expected}
        overlay = hm.read_image(output / name / "overlay.png").data
        assert set(map(tuple, overlay[overlay[..., 0] != overlay[..., 1]].tolist())) == {colour}
