"""The default vessel method, on geometric phantoms and on synthetic fields."""

import dataclasses
import pickle

import numpy as np
import PIL.Image
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

import histomode as hm
from histomode._core.boxes import Box
from histomode._histology.deconvolution import (
    COUNTERSTAINS,
    DAB,
    compute_optical_density,
    make_unmixing_matrix,
    normalize_vector,
)
from histomode._io.pyramid import open_pyramid
from histomode._jobs.vessels.options import VesselOptions
from histomode._jobs.vessels.pipeline import find_vessels
from histomode._jobs.vessels.synthetic import Staining, compress_as_jpeg, make_stained_field, vary_staining
from histomode._jobs.vessels.walls import SUPPORT_RADIUS_UM, detect_walls

Y, X = np.mgrid[:240, :240] * 0.5
NUCLEI = np.hypot(Y % 15 - 7, X % 15 - 7) < 3
HAEMATOXYLIN = COUNTERSTAINS["haematoxylin"]


def detect(rgb, pixel_um=0.5, mask=None, **options):
    return find_vessels(hm.Image(rgb, "YXS", (pixel_um, pixel_um), mask=mask), VesselOptions(**options))


def make_disc(y, x, radius):
    return np.hypot(Y - y, X - x) < radius


def make_ring(y, x, radius):
    return make_disc(y, x, radius) & ~make_disc(y, x, radius - 2)


def render_section(amount, colour=DAB, nuclei=NUCLEI):
    """Render a 120 µm section with the stain concentration `amount` among nuclei."""
    counter = 0.08 + 0.4 * (nuclei & (amount == 0))
    density = np.multiply.outer(amount, normalize_vector(colour)) + np.multiply.outer(counter, HAEMATOXYLIN)
    return np.rint(245 * 10**-density).astype(np.uint8)


@pytest.fixture(scope="module")
def synthetic_field():
    return make_stained_field(3, (512, 640), staining=Staining(vessels_per_mm2=400))


@pytest.mark.parametrize("counterstain", COUNTERSTAINS.values())
def test_pure_dab_of_density_one_unmixes_to_one(counterstain):
    density = compute_optical_density(255 * 10 ** -normalize_vector(DAB), (255, 255, 255))
    np.testing.assert_allclose(density @ make_unmixing_matrix(DAB, counterstain), [1, 0, 0], atol=1e-9)


def test_stain_od_matches_rendered_density():
    (vessel,) = detect(render_section(1.0 * make_disc(60, 60, 20))).vessels.table
    assert vessel["stain_od"] == pytest.approx(1, abs=0.07)


def test_ring_area_includes_lumen():
    (vessel,) = detect(render_section(0.7 * make_ring(50, 70, 20))).vessels.table
    assert (vessel["y_um"], vessel["x_um"]) == pytest.approx((50, 70), abs=0.3)
    assert vessel["area_um2"] == pytest.approx(np.pi * 20**2, rel=0.05)
    assert vessel["lumen_area_um2"] == pytest.approx(np.pi * 18**2, rel=0.05)
    assert vessel["confidence"] > 0.9


@pytest.mark.parametrize(("radius", "gap"), [(6, 3), (12, 6), (25, 10), (45, 20)])
def test_wall_with_two_gaps_is_one_vessel(radius, gap):
    detection = detect(render_section(0.7 * (make_ring(60, 60, radius) & (np.abs(X - Y) > gap / 2**0.5))))
    assert hm.compare_labels(detection.vessels.runs.to_labels(), make_disc(60, 60, radius), min_iou=0.75).f1 == 1


def test_only_collinear_fragments_are_joined():
    assert (
        len(detect(render_section(0.7 * ((abs(Y - 60) < 1) & (abs(X - 60) < 30) & (abs(X - 60) > 2)))).vessels.table)
        == 1
    )
    assert len(detect(render_section(0.7 * ((abs(abs(Y - 60) - 5) < 1) & (abs(X - 60) < 4)))).vessels.table) == 2


def test_touching_rings_are_split_without_filling_interstitium():
    detection = detect(
        render_section(0.7 * (make_ring(40, 40, 20.5) | make_ring(40, 80, 20.5) | make_ring(74.6, 60, 20.5)))
    )
    assert len(detection.vessels.table) == 3
    assert detection.vessels.runs.to_labels()[103, 120] == 0
    assert ndimage.label(detection.vessels.runs.to_labels(), np.ones((3, 3)))[1] == 3


def test_strand_across_lumen_does_not_split_vessel():
    assert (
        len(
            detect(
                render_section(0.7 * (make_ring(60, 60, 25) | (make_disc(60, 60, 25) & (abs(X - 60) < 1))))
            ).vessels.table
        )
        == 1
    )


def test_lumen_clipped_by_border_is_filled():
    assert (
        hm.compare_labels(
            detect(render_section(0.7 * make_ring(8, 60, 25))).vessels.runs.to_labels(),
            make_disc(8, 60, 25),
            min_iou=0.9,
        ).f1
        == 1
    )


@pytest.mark.parametrize("density", [0.4, 1.3])
def test_min_size_is_independent_of_stain_density(density):
    rgb = render_section(density * (make_disc(30, 30, 1.45) | make_disc(30, 90, 2.2) | make_ring(85, 60, 15)))
    assert len(detect(rgb).vessels.table) == 2
    assert len(detect(rgb, min_size_um=6).vessels.table) == 1
    assert len(detect(rgb, min_size_um=2).vessels.table) == 3


def test_faint_and_small_vessels_have_low_confidence():
    rgb = render_section(0.9 * (make_ring(30, 30, 15) | make_disc(60, 90, 2.1)) + 0.42 * make_disc(90, 30, 6))
    strong, small, faint = detect(rgb).vessels.table["confidence"]
    assert max(small, faint) < 0.6 < strong


@pytest.mark.parametrize("white", [(255, 255, 255), (235, 220, 200), (0, 0, 0)])
@pytest.mark.parametrize("shading", [0, 0.3])
def test_blank_glass_has_no_tissue(white, shading):
    light = np.multiply.outer(1 - shading * X / X.max(), white)
    noise = np.random.default_rng(0).normal(0, 10 * shading, light.shape)
    detection = detect((light + noise).clip(0, 255).astype(np.uint8), modality="brightfield")
    assert (len(detection.vessels.table), detection.tissue.counts.any()) == (0, False)
    assert detection.notes[0].code == "no_tissue"


@pytest.mark.parametrize("seed", range(6))
def test_negative_control_has_no_vessels(seed):
    staining = dataclasses.replace(vary_staining(seed), vessels_per_mm2=0)
    detection = detect(make_stained_field(seed, (384, 384), staining=staining).image.data)
    assert len(detection.vessels.table) == 0
    assert detection.tissue.counts.mean() > 0.99


def test_dust_bubbles_and_debris_on_glass_are_not_vessels():
    assert (
        len(
            detect(render_section(1.2 * (make_disc(30, 30, 5) | make_ring(80, 80, 20)), colour=(1, 1, 1))).vessels.table
        )
        == 0
    )
    rgb = render_section(0.7 * (make_disc(85, 60, 3) | make_disc(20, 20, 3)), nuclei=NUCLEI & (Y < 30))
    rgb[(Y > 30) & ~make_disc(85, 60, 3)] = 245
    detection = detect(rgb)
    assert detection.vessels.table["y_um"] == pytest.approx([20], abs=0.5)
    assert detection.tissue.counts.mean() == pytest.approx(0.25, abs=0.05)


@pytest.mark.parametrize("name", COUNTERSTAINS)
def test_the_counterstain_is_recognised_and_can_be_overridden(name):
    rgb = make_stained_field(0, (256, 256), staining=Staining(counterstain=COUNTERSTAINS[name])).image.data
    calibration = detect(rgb).calibration
    assert calibration.counterstain == name
    assert calibration.palette.counterstain == pytest.approx(COUNTERSTAINS[name], abs=0.06)
    assert pickle.loads(pickle.dumps(calibration)) == calibration
    assert detect(rgb, counterstain="haematoxylin").calibration.counterstain == "haematoxylin"


def test_f1_on_varied_synthetic_fields():
    fields = [make_stained_field(seed, (512, 512), staining=vary_staining(seed)) for seed in range(100, 110)]
    scores = [hm.compare_labels(detect(field.image.data).vessels.runs.to_labels(), field.labels) for field in fields]
    true_positives = sum(score.true_positives for score in scores)
    errors = sum(score.false_positives + score.false_negatives for score in scores)
    assert true_positives > 100
    assert 2 * true_positives / (2 * true_positives + errors) >= 0.98


def resize_rgb(rgb, factor):
    return np.array(PIL.Image.fromarray(rgb).resize([round(factor * side) for side in rgb.shape[1::-1]]))


@pytest.mark.parametrize(
    "transform",
    [
        lambda rgb: (np.rot90(rgb), 0.5),
        lambda rgb: (np.array(PIL.Image.fromarray(rgb).rotate(30, PIL.Image.BICUBIC, expand=True)), 0.5),
        lambda rgb: ((rgb * [0.8, 0.78, 0.68]).astype(np.uint8), 0.5),
        lambda rgb: (compress_as_jpeg(rgb, 70), 0.5),
        lambda rgb: (resize_rgb(rgb, 1.5), 0.5 / 1.5),
        lambda rgb: (resize_rgb(rgb, 2)[:-1, :-1], 0.25),
    ],
    ids=["quarter turn", "turn with black corners", "dim and yellow", "JPEG", "finer", "40x"],
)
def test_count_and_areas_are_independent_of_acquisition(synthetic_field, transform):
    rgb, pixel_um = transform(synthetic_field.image.data)
    detection = detect(rgb, pixel_um)
    assert len(detection.vessels.table) == pytest.approx(synthetic_field.count, rel=0.05)
    assert detection.tissue.counts.sum() * pixel_um**2 == pytest.approx(synthetic_field.labels.size / 4, rel=0.06)
    assert detection.vessels.table["area_um2"].sum() == pytest.approx((synthetic_field.labels > 0).sum() / 4, rel=0.08)
    assert (
        detection.vessels.table["area_px"].tolist()
        == np.bincount(detection.vessels.runs.to_labels().ravel())[1:].tolist()
    )


@pytest.mark.parametrize(("dtype", "scale"), [("u2", 65535), (">u2", 4095), ("f4", 1), ("f8", 255), ("i8", 255)])
def test_labels_are_independent_of_dtype(synthetic_field, dtype, scale):
    stored = (synthetic_field.image.data * (scale / 255)).astype(dtype)
    np.testing.assert_array_equal(
        detect(stored).vessels.runs.to_labels(), detect(synthetic_field.image.data).vessels.runs.to_labels()
    )


def test_find_vessels_accepts_cyx_image_as_rgb(synthetic_field):
    rgb = synthetic_field.image.data
    planar = find_vessels(hm.Image(np.moveaxis(rgb, 2, 0), "CYX"), VesselOptions(pixel_size_um=0.5))
    np.testing.assert_array_equal(planar.vessels.runs.to_labels(), detect(rgb).vessels.runs.to_labels())


def test_vessel_labels_are_independent_of_thread_count(synthetic_field, set_threads):
    set_threads(1)
    expected = detect(synthetic_field.image.data).vessels.runs.to_labels()
    set_threads(3)
    np.testing.assert_array_equal(detect(synthetic_field.image.data).vessels.runs.to_labels(), expected)


def test_masked_and_nan_pixels_are_excluded():
    rgb = render_section(0.7 * (make_ring(30, 30, 15) | make_ring(90, 90, 15)))
    valid_mask = (Y < 60) & ~make_disc(30, 30, 3)
    for detection in detect(rgb, mask=valid_mask), detect(np.where(valid_mask[..., None], rgb / 255, np.nan)):
        assert len(detection.vessels.table) == 1
        assert not (detection.tissue.counts | (detection.vessels.runs.to_labels() > 0))[~valid_mask].any()


def test_tile_maps_match_whole_image_beyond_support_radius(synthetic_field):
    rgb = synthetic_field.image.data
    calibration = detect(rgb).calibration
    left, halo = 20 * calibration.alignment_px, round(SUPPORT_RADIUS_UM / 0.5)
    expected, tile = (detect_walls((rgb, None), calibration), detect_walls((rgb[:, left:], None), calibration))
    for name in ("stain", "walls", "cores", "tissue"):
        np.testing.assert_array_equal(getattr(tile, name)[:, halo:], getattr(expected, name)[:, left + halo :])


@given(st.integers(1, 70), st.integers(1, 70), st.sampled_from([0.02, 0.2, 0.5, 3, 20]), st.integers(1, 9))
def test_small_images_give_consistent_results(height, width, pixel_um, block_px):
    colours = np.array([(240, 238, 235), (130, 80, 40), (90, 80, 160), (0, 0, 1)], np.uint8)
    rgb = np.random.default_rng(block_px).choice(colours, (70, 70), p=[0.5, 0.35, 0.1, 0.05])
    detection = detect(rgb.repeat(block_px, 0).repeat(block_px, 1)[:height, :width], pixel_um)
    assert detection.vessels.runs.to_labels().shape == detection.tissue.counts.shape == (height, width)
    assert (
        detection.vessels.table["area_px"].tolist()
        == np.bincount(detection.vessels.runs.to_labels().ravel())[1:].tolist()
    )
    assert detection.tissue.counts[detection.vessels.runs.to_labels() > 0].all()


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (hm.Image(render_section(0 * X)[..., 0], "YX", (0.5, 0.5)), "grey.*--method"),
        (hm.Image(render_section(0 * X)[..., [0, 0, 0]], "YXS", (0.5, 0.5)), "grey.*--method"),
        (hm.Image(render_section(0 * X), "YXS"), "--pixel-size-um.*0.5 at 20×.*--method"),
        (hm.Image(render_section(0 * X), "YXS", (0.5, 1.0)), "square"),
        (hm.Image(render_section(0 * X), "YXS", (500.0, 500.0)), "outside"),
        (hm.Image(render_section(0 * X)[None], "ZYXS"), "one 2-D section"),
    ],
)
def test_unsupported_images_raise_input_error(image, message):
    with pytest.raises(hm.InputError, match=message):
        find_vessels(image, VesselOptions())


@pytest.mark.parametrize(
    "options",
    [
        {"method": "best"},
        {"counterstain": "eosin"},
        {"stain_vector": (1, 2)},
        {"stain_vector": (0, 0, 0)},
        {"stain_vector": "DAB"},
        {"counterstain_vector": DAB},
        {"cut_od": 0},
        {"range_radius": 15},
        {"min_size_um": float("nan")},
    ],
)
def test_invalid_option_error_names_option(options):
    with pytest.raises(hm.InputError, match=next(iter(options))):
        detect(render_section(0 * X), **options)


def test_real_avascular_tissue_has_no_vessels(real_data):
    kidney = hm.read_image(real_data / "cd34-kidney/fields/L15_x13888_y3200.png").data
    assert len(detect(kidney[560:950, 250:630], 0.526).vessels.table) == 0


def test_real_field_count_matches_at_20x_and_40x(real_data):
    rgb = hm.read_image(real_data / "cd34-kidney/fields-40x/L16_x36352_y6944.png").data
    assert len(detect(resize_rgb(rgb, 0.5), 0.526).vessels.table) == pytest.approx(
        len(detect(rgb, 0.263).vessels.table), rel=0.08
    )


def test_threshold_is_independent_of_glass_area():
    stroma = 0.1 * (np.sin(X / 2) * np.sin(Y / 2) > 0.5)
    rgb = render_section(0.6 * make_ring(60, 60, 20) + stroma)
    on_glass = np.pad(rgb, ((0, 720), (0, 720), (0, 0)), constant_values=245)
    assert detect(on_glass).calibration.cut_od == pytest.approx(detect(rgb).calibration.cut_od, abs=0.02)


@pytest.mark.parametrize(("tint", "vessel_count"), [((250, 250, 250), 0), ((235, 220, 200), 0), ((205, 200, 230), 2)])
def test_small_brown_objects_count_only_on_counterstain(tint, vessel_count):
    granules = np.pad(0.5 * (make_disc(30, 30, 4) | make_disc(90, 80, 5)), 300)
    actual = detect(np.rint(tint * 10 ** -np.multiply.outer(granules, normalize_vector(DAB))).astype(np.uint8))
    assert (len(actual.vessels.table), actual.tissue.counts.any()) == (vessel_count, vessel_count > 0)


def test_real_dusty_glass_has_no_vessels(real_data):
    glass = open_pyramid(real_data / "cd34-kidney/slide.tif").read(0, Box(0, 0, 1000, 27_000)).data
    assert [len(detect(field, 0.526).vessels.table) for field in np.split(glass, 27, axis=1)] == [0] * 27
