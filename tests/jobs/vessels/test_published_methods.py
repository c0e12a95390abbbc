"""The three methods of Rodríguez (2008)."""

import numpy as np
import pytest
from skimage.filters import threshold_otsu

import histomode as hm
from histomode._jobs.vessels.options import VesselOptions
from histomode._jobs.vessels.pipeline import find_vessels
from histomode._methods.region_merging import merge_regions

METHODS = ["recursive", "graph", "otsu"]
Y, X = np.mgrid[:96, :96]
TRUTH = (np.hypot(Y - 25, X - 25) < 12) | (np.hypot(Y - 70, X - 60) < 9)


def make_noisy_image(sd):
    return (np.where(TRUTH, 90, 170) + np.random.default_rng(0).normal(0, sd, Y.shape)).clip(0, 255).astype("u1")


def detect(grey, **options):
    return find_vessels(hm.Image(grey, "YX"), VesselOptions(**options))


@pytest.mark.parametrize("method", METHODS)
def test_greyscale_detection_needs_no_pixel_size(method):
    detection = detect(make_noisy_image(4), method=method)
    np.testing.assert_array_equal(detection.vessels.runs.to_labels() > 0, TRUTH)
    assert detection.pixel_size_um is None
    assert np.isnan(detection.vessels.table["area_um2"]).all()
    assert detection.vessels.table["confidence"].min() > 0.8


@pytest.mark.parametrize("method", METHODS)
def test_colour_is_read_as_grey_and_a_pixel_size_is_used(method):
    image = hm.Image(make_noisy_image(4)[..., None].repeat(3, 2), "YXS")
    detection = find_vessels(image, VesselOptions(method=method, pixel_size_um=2))
    assert detection.vessels.table["area_um2"].sum() == 4 * TRUTH.sum()


@pytest.mark.parametrize("method", METHODS)
def test_constant_image_has_no_vessels(method):
    detection = detect(np.full((20, 20), 7, np.uint8), method=method)
    assert (len(detection.vessels.table), len(detection.notes)) == (0, 1)


@pytest.mark.parametrize("method", METHODS)
def test_masked_pixels_are_excluded(method):
    masked = find_vessels(hm.Image(make_noisy_image(4) * (Y < 50), "YX", mask=Y < 50), VesselOptions(method=method))
    np.testing.assert_array_equal(masked.vessels.runs.to_labels() > 0, TRUTH & (Y < 50))


def test_recursive_stops_on_the_entropy_and_ignores_the_logarithm_from_40_to_70():
    detection = detect(make_noisy_image(8), method="recursive")
    changes = np.abs(np.diff(detection.entropies))
    assert changes[-1] <= 0.001 < changes[:-1].min()
    np.testing.assert_array_equal(
        detection.vessels.runs.to_labels(),
        detect(make_noisy_image(8), method="recursive", logarithm=40).vessels.runs.to_labels(),
    )


def test_otsu_method_matches_skimage():
    grey = make_noisy_image(16)
    unfiltered = detect(grey, method="otsu")
    np.testing.assert_array_equal(unfiltered.vessels.runs.to_labels() > 0, grey <= threshold_otsu(grey))


def test_gaussian_and_opening_remove_noise():
    grey = make_noisy_image(16)
    assert len(detect(grey, method="otsu").vessels.table) > 10
    assert len(detect(grey, method="otsu", gaussian_px=1.5).vessels.table) == 2
    assert len(detect(grey, method="otsu", opening_px=1).vessels.table) == 2


def test_graph_method_removes_regions_below_min_region_px():
    assert len(detect(make_noisy_image(4), method="graph", min_region_px=300).vessels.table) == 1


def test_regions_merge_by_their_distance_from_the_first_and_do_not_chain():
    staircase = np.repeat([[0, 10, 20, 30, 100]], 2, axis=1)
    assert merge_regions(staircase, 15, 0)[0, ::2].tolist() == [5, 5, 25, 25, 100]
    assert merge_regions(staircase, 15, 3)[0, ::2].tolist() == [5, 5, 50, 50, 50]
