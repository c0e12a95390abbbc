"""Fluorescent vessels and the network measures, on drawings whose answer is known."""

import json

import numpy as np
import pytest
import shapely
import tifffile
from scipy import ndimage

import histomode as hm
from histomode._jobs.vessels import detection

Y, X = np.mgrid[:256, :256]
# Three rows and three columns of tubes, 7 pixels wide, that cross at 9 points.
GRID = (abs(Y % 80 - 45) < 4) | (abs(X % 80 - 45) < 4)


def photograph(mask, contrast=60, noise=4, seed=0):
    """Blur the mask, and add an uneven background and noise."""
    signal = ndimage.gaussian_filter(contrast * mask.astype(float), 0.8, axes=(-2, -1))
    background = 30 + 20 * np.linspace(0, 1, mask.shape[-1])
    return np.rint(signal + background + np.random.default_rng(seed).normal(0, noise, mask.shape)).astype(np.uint16)


def compute_dice(result, mask):
    predicted = np.asarray(result.labels) > 0
    return 2 * (predicted & mask).sum() / (predicted.sum() + mask.sum())


def make_stack():
    """Return two tubes along X, in different planes, and one along Z."""
    z, y, x = np.mgrid[:12, :128, :128]
    return (np.hypot(3 * (z - 3), y - 30) < 5) | (np.hypot(3 * (z - 8), y - 60) < 5) | (np.hypot(y - 100, x - 64) < 5)


@pytest.fixture(scope="module")
def grid_result():
    return hm.count_vessels(photograph(GRID), pixel_size_um=2.0)


@pytest.mark.parametrize(("zoom", "contrast"), [(1, 60), (1, 15), (5, 60)])
def test_network_is_segmented_at_any_scale_and_contrast(zoom, contrast):
    mask = GRID.repeat(zoom, 0).repeat(zoom, 1)
    assert compute_dice(hm.count_vessels(photograph(mask, contrast)), mask) > 0.85


def test_labels_do_not_depend_on_intensity_units(grid_result):
    scaled = hm.count_vessels(photograph(GRID) / 1024, pixel_size_um=2.0)
    np.testing.assert_array_equal(scaled.labels, grid_result.labels)


@pytest.mark.parametrize("noise", [0, 4])
def test_background_has_no_vessels(noise):
    assert hm.count_vessels(photograph(np.zeros((256, 256), bool), noise=noise), modality="fluorescence").count == 0


def test_uneven_light_is_not_a_vessel():
    glow = 60 * np.exp(-((Y - 128) ** 2 + (X - 128) ** 2) / (2 * 100**2))
    assert hm.count_vessels(photograph(np.zeros((256, 256), bool)) + glow, modality="fluorescence").count == 0


@pytest.mark.parametrize("plane_count", [None, 3])
def test_padding_of_a_mosaic_is_neither_background_nor_area(grid_result, plane_count):
    mosaic, mask = (np.pad(plane, ((0, 203), (150, 61))) for plane in (photograph(GRID), GRID))
    result = hm.count_vessels(np.stack([mosaic] * plane_count) if plane_count else mosaic, pixel_size_um=2.0)
    assert compute_dice(result, np.broadcast_to(mask, result.labels.shape)) > 0.85
    assert result.summary["area_fraction"] == pytest.approx(grid_result.summary["area_fraction"], rel=0.05)


def test_padded_mosaic_in_tiles(tmp_path, monkeypatch):
    mask = np.tile(GRID[:240, :240], (3, 3))
    tifffile.imwrite(tmp_path / "slide.tif", np.pad(photograph(mask), ((0, 0), (0, 5200))), tile=(256, 256))
    monkeypatch.setattr(detection, "MAX_FIELD_PIXEL_COUNT", 1000)
    result = hm.count_vessels(tmp_path / "slide.tif", pixel_size_um=2.0)
    assert compute_dice(result, np.pad(mask, ((0, 0), (0, 5200)))) > 0.85
    assert result.summary["tissue_area_mm2"] == pytest.approx(mask.size * 4e-6, rel=0.02)


@pytest.mark.parametrize("noise", [0, 4])
def test_background_of_zero_is_not_padding(grid_result, noise):
    image = np.random.default_rng(0).normal(80 * GRID - 10, noise).clip(0).round()
    result = hm.count_vessels(image, pixel_size_um=2.0)
    assert result.summary["tissue_area_mm2"] == grid_result.summary["tissue_area_mm2"]
    assert compute_dice(result, GRID) > 0.8


def test_non_finite_pixels_are_outside():
    labels = hm.count_vessels(np.where(X < 100, np.nan, photograph(GRID))).labels
    assert (labels[:, :100].any(), labels[45, 150]) == (False, 1)


def test_inside_of_a_ring_is_lumen():
    (vessel,) = hm.count_vessels(photograph(abs(np.hypot(Y - 128, X - 128) - 30) < 3)).objects
    assert vessel["lumen_area_px"] == pytest.approx(np.pi * 27**2, rel=0.1)


def test_physical_columns_are_empty_without_a_pixel_size():
    summary = hm.count_vessels(photograph(GRID)).summary
    physical = [name for name in summary if name.endswith(("_um", "_mm", "_mm2"))]
    assert {summary[name] for name in physical} == {None}


def test_grid_has_its_length_and_branch_points(grid_result):
    assert grid_result.summary["skeleton_length_mm"] == pytest.approx(6 * 0.512, rel=0.05)
    assert grid_result.summary["branch_point_count"] == 9


@pytest.mark.parametrize("degrees", [0, 22, 45])
def test_length_does_not_depend_on_direction(degrees):
    along, across = (
        function((X - 128 + 1j * (Y - 128)) * np.exp(1j * np.radians(degrees))) for function in (np.real, np.imag)
    )
    summary = hm.count_vessels(photograph((abs(along) < 110) & (abs(across) < 3))).summary
    assert summary["skeleton_length_px"] == pytest.approx(218, rel=0.03)


def test_distances_equal_scipy(grid_result):
    distances = ndimage.distance_transform_edt(grid_result.labels == 0, 2.0)[grid_result.labels == 0]
    actual = grid_result.summary["mean_distance_um"], grid_result.summary["p95_distance_um"]
    assert actual == pytest.approx((distances.mean(), np.quantile(distances, 0.95)), rel=0.01)


def test_channel_is_selected_by_marker_name():
    channels = np.stack([photograph(np.hypot(Y % 32 - 16, X % 32 - 16) < 5), photograph(GRID)])
    assert hm.count_vessels(hm.Image(channels, "CYX", channel_names=("DAPI", "CD31"))).count == 1


def test_ambiguous_channels_are_refused():
    with pytest.raises(hm.InputError, match="--channel"):
        hm.count_vessels(hm.Image(np.stack([photograph(GRID), photograph(GRID.T, seed=1)]), "CYX"))


def test_green_rgb_export_is_fluorescence():
    result = hm.count_vessels(np.multiply.outer(photograph(GRID), [0, 2, 0]).clip(0, 255).astype(np.uint8))
    assert (result.summary["modality"], result.count) == ("fluorescence", 1)


def test_stack_is_measured_in_three_dimensions():
    result = hm.count_vessels(photograph(make_stack()), pixel_size_um=1.0, z_step_um=3.0)
    assert result.summary["density_per_mm3"] == pytest.approx(3 / (0.128**2 * 0.036))
    assert result.summary["skeleton_length_mm"] == pytest.approx(2 * 0.128 + 0.036, rel=0.12)


@pytest.mark.parametrize("axes", ["ZYX", "TYX", "XYZ"])
def test_saved_stack_or_series_loads_with_equal_statistics(tmp_path, axes):
    stack = photograph(make_stack())
    result = hm.count_vessels(hm.Image(stack.T if axes == "XYZ" else stack, axes), pixel_size_um=1.0)
    assert hm.load_result(result.save(tmp_path)).figures.summary == result.summary


def test_rejecting_a_vessel_of_a_stack_removes_its_length(tmp_path):
    automatic = hm.load_result(hm.count_vessels(photograph(make_stack())).save(tmp_path))
    others = automatic.objects["y_px"] > 40
    edited = automatic.replace_objects(automatic.runs.take(others), automatic.objects[others])
    removed_length = automatic.summary["skeleton_length_px"] - edited.summary["skeleton_length_px"]
    assert removed_length == pytest.approx(128, rel=0.1)


def test_network_is_divided_between_regions(tmp_path, grid_result):
    boxes = {"Tumor": shapely.box(0, 0, 80, 256), "Stroma": shapely.box(80, 0, 256, 256)}
    features = [
        {
            "type": "Feature",
            "geometry": shapely.geometry.mapping(box),
            "properties": {"objectType": "annotation", "classification": {"name": name}},
        }
        for name, box in boxes.items()
    ]
    (tmp_path / "roi.geojson").write_text(json.dumps(features))
    tumour, stroma = hm.count_vessels(photograph(GRID), pixel_size_um=2.0, roi=tmp_path / "roi.geojson").regions
    assert (tumour["branch_point_count"], stroma["branch_point_count"]) == (3, 6)
    assert tumour["area_fraction"] == pytest.approx((grid_result.labels[:, :80] > 0).mean())


def test_tiled_image_equals_image_in_memory(tmp_path, monkeypatch):
    mask = np.tile(np.pad(GRID[:240, :240], 30), (3, 4))
    tifffile.imwrite(tmp_path / "slide.tif", photograph(mask), tile=(256, 256))
    in_memory = hm.count_vessels(photograph(mask))
    monkeypatch.setattr(detection, "MAX_FIELD_PIXEL_COUNT", 1000)
    tiled = hm.count_vessels(tmp_path / "slide.tif")
    tiled.save(tmp_path / "out")
    assert (tiled.count, "slide" in tiled.record.details) == (12, True)
    assert compute_dice(tiled, in_memory.labels > 0) > 0.99
