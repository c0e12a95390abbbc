"""Nuclei in drawn H&E and IHC sections, as fields and as slides."""

import json

import numpy as np
import pytest
import tifffile
from nucleus_phantom import make_nuclei, make_section
from reviewing import open_editor
from scipy import ndimage

import histomode as hm
from histomode._histology.deconvolution import DAB
from histomode._histology.ink import H_AND_E_COLOURS, remove_ink
from histomode._jobs.nuclei import result as result_module
from histomode._jobs.nuclei import tiled

IHC, TRUTH = make_section(dab=(0, 0, 0.35, 0.9))
HE, _ = make_section(eosin=0.25)


def compute_f1(image, truth=TRUTH, **options):
    return hm.compare_labels(hm.count_nuclei(image, **options).labels, truth).f1


@pytest.mark.parametrize(
    "image",
    [
        pytest.param(HE, id="H&E"),
        pytest.param(IHC, id="IHC"),
        pytest.param(make_section(eosin=0.2, is_vesicular=True)[0], id="vesicular"),
        pytest.param(HE @ [0.3, 0.59, 0.11], id="grey"),
        pytest.param(np.dstack([IHC[..., 1]] * 3), id="grey stored as RGB"),
        pytest.param((HE * 0.4).astype(np.uint8), id="underexposed"),
        pytest.param(IHC.astype(np.uint16) * 16, id="12 bits"),
        pytest.param(hm.Image(HE.transpose(2, 0, 1), "SYX"), id="planar"),
    ],
)
def test_nuclei_are_found_with_no_option(image):
    assert compute_f1(image) >= 0.95


@pytest.mark.parametrize("diameter", [9, 30, 60])
def test_size_is_estimated(diameter):
    image, _ = make_section((10 * diameter,) * 2, 30, diameter, eosin=0.25)
    assert hm.count_nuclei(image).diameter_px == pytest.approx(diameter, rel=0.2)


def test_pale_nuclei_are_found_beside_dark_vessel_walls():
    y, x = np.mgrid[:300, :400]
    walls = (np.abs(np.hypot(y % 100 - 50, (x % 130 - 65) / 1.5) - 25) < 2) & (TRUTH == 0)
    pale = 240 * (make_section()[0] / 240) ** 0.22
    image = pale * 10 ** (-ndimage.gaussian_filter(1.0 * walls, 0.8)[..., None] * (0.27, 0.57, 0.78))
    assert compute_f1(image.astype(np.uint8)) >= 0.95


@pytest.mark.parametrize("min_noise", [-0.1, -9], ids=["granular", "solid"])
def test_carbon_is_not_counted(min_noise):
    y, x = np.mgrid[:300, :400]
    granules = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=TRUTH.shape), 0.9) > min_noise
    carbon = granules & (np.hypot(y % 50 - 25, x % 50 - 25) < 8) & ~ndimage.binary_dilation(TRUTH, iterations=2)
    image = HE * np.exp(-4 * ndimage.gaussian_filter(1.0 * carbon, 0.5))[..., None]
    assert compute_f1(image.astype(np.uint8)) >= 0.95


def test_a_colour_channel_does_not_turn_a_section_into_fluorescence():
    assert compute_f1(HE, channel="red") >= 0.95


def test_bright_merge_of_three_markers_is_fluorescence():
    merged = np.dstack([TRUTH % 3 == 1, TRUTH % 2 == 1, ndimage.binary_dilation(TRUTH > 0)]) * 200 + 12
    assert hm.count_nuclei(merged.astype(np.uint8), channel="blue").summary["modality"] == "fluorescence"


def test_dark_rgb_image_is_fluorescence():
    blue = np.dstack([0 * TRUTH, 0 * TRUTH, 200 * (TRUTH > 0)]).astype(np.uint8)
    assert hm.count_nuclei(blue).summary["modality"] == "fluorescence"


@pytest.mark.parametrize("colour", [(255, 255, 255), (240, 240, 240), (235, 220, 200)])
def test_glass_has_no_nuclei_and_no_tissue(colour):
    glass = np.random.default_rng(0).normal(colour, 2, (200, 200, 3)).clip(0, 255).astype(np.uint8)
    summary = hm.count_nuclei(glass, pixel_size_um=0.5).summary
    assert (summary["count"], summary["density_per_mm2"]) == (0, None)


@pytest.mark.parametrize("eosin", [0.1, 0.4])
def test_collagen_counts_nothing(eosin):
    collagen = make_section(count=0, eosin=eosin)[0]
    assert hm.count_nuclei(collagen).count == 0
    assert hm.count_nuclei(np.rint(collagen @ [0.3, 0.59, 0.11]).astype(np.uint8)).count == 0


def test_faded_counterstain_is_recoloured_for_detection_only():
    negative = make_section()[0].mean(axis=2, keepdims=True) / 240
    faded = ndimage.gaussian_filter(200 * negative**0.12, (1.3, 1.3, 0)) * 0.8
    is_positive = (TRUTH % 10 == 1)[..., None]
    image = np.pad(
        faded * 10 ** (-0.7 * is_positive * (0.27, 0.57, 0.78)), ((20, 20), (0, 0), (0, 0)), constant_values=200
    )
    result = hm.count_nuclei(np.random.default_rng(0).normal(image, 1.5).astype(np.uint8), marker="DAB")
    assert result.record.details["calibration"]["recolouring"]
    assert hm.compare_labels(result.labels[20:-20], TRUTH).f1 >= 0.9
    assert result.summary["positive_fraction"] == pytest.approx(0.1, abs=0.02)


@pytest.mark.parametrize("image", [HE, IHC, 240 * (IHC / 240) ** 0.4], ids=["H&E", "IHC", "pale IHC"])
def test_counterstain_with_a_hue_is_not_recoloured(image):
    assert hm.count_nuclei(image.astype(np.uint8)).record.details["calibration"]["recolouring"] is None


@pytest.mark.parametrize(("dataset", "min_f1"), [("nuclei-monuseg", 0.77), ("nuclei-tnbc", 0.65)])
def test_grey_sections_against_manual_annotations(real_data, dataset, min_f1):
    scores = []
    for path in sorted((real_data / dataset / "images").iterdir()):
        grey = np.rint(hm.read_image(path).data @ [0.3, 0.59, 0.11]).astype(np.uint8)
        scores.append(compute_f1(grey, hm.read_image(path.parents[1] / "labels" / path.name).data))
    assert np.median(scores) >= min_f1


def test_dense_grey_tissue_is_not_masked_as_ink():
    grey = 240 * (HE @ [0.3, 0.59, 0.11] / 240) ** 3
    assert compute_f1(grey.astype(np.uint8), modality="brightfield") >= 0.9


def test_dense_h_and_e_is_not_ink():
    dense = (HE * 10 ** (-0.6 * np.array([0.5, 0.8, 0.33]))).astype(np.uint8), None
    assert remove_ink(dense, (240, 240, 240), [DAB], 0.5)[1].any()
    assert remove_ink(dense, (240, 240, 240), [DAB, *H_AND_E_COLOURS], 0.5)[1] is None


def test_fat_cells_in_a_grey_section_are_not_fluorescent_nuclei():
    fat = make_nuclei(TRUTH.shape, 60, 44, overlap=0.05)[1]
    grey = np.where(ndimage.minimum_filter(fat, 3) > 0, 240, HE @ [0.3, 0.59, 0.11])
    assert hm.count_nuclei(grey.astype(np.uint8)).summary["modality"] == "brightfield"


def test_density_refers_to_the_tissue():
    image = np.pad(HE, ((0, 0), (0, 400), (0, 0)), constant_values=240)
    assert hm.count_nuclei(image, pixel_size_um=0.5).summary["area_mm2"] == pytest.approx(TRUTH.size / 4e6, rel=0.1)


@pytest.mark.parametrize(
    ("dab", "fraction", "h_score"), [((0,), 0, 0), ((0, 0, 0.35, 0.9), 0.5, 100), ((0.9,), 1, 300)]
)
def test_dab_scores(dab, fraction, h_score):
    summary = hm.count_nuclei(make_section(dab=dab)[0], marker="DAB").summary
    assert summary["positive_fraction"] == pytest.approx(fraction, abs=0.02)
    assert summary["h_score"] == pytest.approx(h_score, abs=10)


@pytest.mark.parametrize(("image", "message"), [(HE, "haematoxylin and eosin"), (IHC[..., 1], "grey")])
def test_dab_needs_a_colour_ihc_image(image, message):
    with pytest.raises(hm.InputError, match=message):
        hm.count_nuclei(image, marker="DAB")


def test_negative_control_with_a_red_speck_is_scored_for_dab():
    image = make_section()[0]
    image[100:130, 100:130][TRUTH[100:130, 100:130] == 0] = 200, 60, 110
    assert "mean_red" in hm.count_nuclei(image).objects.dtype.names
    assert hm.count_nuclei(image, marker="DAB").summary["positive_fraction"] < 0.02


def write_regions(path, **extents):
    features = [
        {
            "type": "Feature",
            "geometry": {"type": "Polygon", "coordinates": [[[a, 0], [b, 0], [b, 999], [a, 999], [a, 0]]]},
            "properties": {"objectType": "annotation", "classification": {"name": name}},
        }
        for name, (a, b) in extents.items()
    ]
    path.write_text(json.dumps(features))
    return path


def test_regions_have_their_own_counts_and_areas(tmp_path):
    roi = write_regions(tmp_path / "roi.geojson", Tumor=(0, 100), Stroma=(100, 300))
    everything = hm.count_nuclei(IHC, marker="DAB", pixel_size_um=0.5).objects
    tumour, stroma = hm.count_nuclei(IHC, marker="DAB", pixel_size_um=0.5, roi=roi).regions
    assert tumour["positive_count"] == everything["is_positive"][everything["x_px"] < 99.5].sum()
    assert stroma["area_mm2"] == pytest.approx(2 * tumour["area_mm2"], rel=0.05)


def test_slide_in_tiles_matches_the_field_and_loads_again(tmp_path, monkeypatch):
    slide = np.pad(np.tile(IHC, (2, 2, 1)), ((200, 200), (600, 100), (0, 0)), constant_values=240)
    tifffile.imwrite(tmp_path / "slide.tif", slide, tile=(256, 256), photometric="rgb")
    options = {"marker": "DAB", "pixel_size_um": 0.5, "roi": write_regions(tmp_path / "roi.geojson", Tumor=(0, 1200))}
    expected = hm.count_nuclei(slide, **options)
    monkeypatch.setattr(result_module, "MAX_FIELD_PIXEL_COUNT", 1000)
    monkeypatch.setattr(tiled, "_TILE_VOXELS", 300**2)
    hm.count_nuclei(tmp_path / "slide.tif", **options).save(tmp_path / "out")
    result = hm.load_result(tmp_path / "out")
    assert hm.compare_labels(result.labels[...], expected.labels).f1 > 0.99
    for column in ("positive_fraction", "area_mm2"):
        assert result.summary[column] == pytest.approx(expected.summary[column], rel=0.02)


def test_nucleus_drawn_in_review_is_unmixed_and_classified(tmp_path):
    tifffile.imwrite(tmp_path / "ihc.tif", IHC)
    hm.count_nuclei(tmp_path / "ihc.tif", marker="DAB").save(tmp_path / "out")
    y, x = np.argwhere(TRUTH == 4).mean(axis=0)
    editor = open_editor(tmp_path / "out" / "ihc")
    editor.add_edit("reject", [(x, y)])
    editor.add_edit("draw", [(x - 3, y - 3), (x + 3, y - 3), (x + 3, y + 3), (x - 3, y + 3)])
    drawn = hm.load_result(tmp_path / "out").corrected.objects[-1]
    assert drawn["is_positive"]
    assert drawn["median_DAB"] == pytest.approx(0.9, abs=0.15)
