"""Other stains, other tissues and artefacts in brightfield."""

import csv
from dataclasses import replace

import numpy as np
import PIL.Image
import pytest
from scipy import ndimage

import histomode as hm
from histomode._cli.main import main
from histomode._edits.edit import Edit
from histomode._histology.deconvolution import COUNTERSTAINS, DAB, FAST_RED, normalize_vector
from histomode._jobs.vessels.synthetic import Staining, compress_as_jpeg, make_stained_field, vary_staining
from histomode._jobs.vessels.synthetic_artefacts import (
    INK_TRANSMITTANCES,
    add_carbon,
    add_eyepiece_surround,
    add_ink_stroke,
)

Y, X = np.mgrid[:480, :480] * 0.5
# The distance in µm to the nearest of 9 centres, 70 µm apart.
RADIUS = np.hypot((Y - 15).clip(0, 209) % 70 - 35, (X - 15).clip(0, 209) % 70 - 35)
NUCLEI = np.hypot(Y % 13 - 6, X % 13 - 6) < 3
H_AND_E = Staining(eosin_od=0.25, vessels_per_mm2=0, stain_od=0, background_od=0)


def render_rings(wall_od=0.8, stain=DAB, wall_um=2.5):
    is_wall = (RADIUS < 15) & (15 - wall_um <= RADIUS)
    counterstain = np.where(RADIUS < 15, 0, 0.15 + 0.4 * NUCLEI)
    density = np.multiply.outer(wall_od * is_wall, normalize_vector(stain))
    density += np.multiply.outer(counterstain, COUNTERSTAINS["haematoxylin"])
    return np.rint(245 * 10**-density).astype(np.uint8)


def count(rgb, pixel_size_um=0.5, **options):
    return hm.count_vessels(rgb, pixel_size_um=pixel_size_um, **options)


def score_fields(**changes):
    fields = [make_stained_field(seed, (512, 512), staining=Staining(**changes)) for seed in range(3)]
    scores = [hm.compare_labels(count(field.image.data).labels, field.labels) for field in fields]
    return np.mean([score.f1 for score in scores])


def test_carbon_is_not_counted():
    assert count(add_carbon(render_rings(), 0.5, per_mm2=700)).count == 9


@pytest.mark.parametrize("width_um", [15, 40])
@pytest.mark.parametrize("colour", INK_TRANSMITTANCES)
def test_pen_stroke_leaves_count_unchanged(colour, width_um):
    assert count(add_ink_stroke(render_rings(), 0.5, INK_TRANSMITTANCES[colour], width_um)).count == 9


@pytest.mark.parametrize("transmittance", [(0.35, 0.2, 0.5), (0.75, 0.25, 0.55)], ids=["purple", "pink"])
def test_pen_stroke_in_a_colour_of_h_and_e_leaves_count_unchanged(transmittance):
    assert count(add_ink_stroke(render_rings(), 0.5, transmittance, 40)).count == 9


@pytest.mark.parametrize("colour", [(10, 10, 10), (20, 120, 50), (20, 40, 170), (200, 25, 35)])
def test_opaque_pen_stroke_between_vessels_leaves_count_unchanged(colour):
    rgb = render_rings()
    rgb[abs(Y - 85) < 10] = colour
    assert count(rgb).count == 9


@pytest.mark.parametrize("transmittance", [0, 0.15, 0.35])
def test_eyepiece_surround_is_not_tissue(transmittance):
    result = count(compress_as_jpeg(add_eyepiece_surround(render_rings(), transmittance), 90))
    assert result.tissue_area_mm2 == pytest.approx(np.pi * 0.12**2, rel=0.06)


@pytest.mark.parametrize("wall_od", [3, 10, np.where(X % 70 > 55, 10, 0.8)], ids=["dense", "black", "partly black"])
def test_black_stain_is_wall(wall_od):
    result = count(render_rings(wall_od, wall_um=6))
    assert result.objects["area_um2"] == pytest.approx([np.pi * 15**2] * 9, rel=0.1)
    assert result.objects["lumen_area_um2"] == pytest.approx([np.pi * 9**2] * 9, rel=0.2)


def test_unevenly_stained_walls_do_not_fragment():
    assert score_fields(unevenness=0.85, broken_fraction=0) >= 0.95


def test_tissue_inside_a_sinusoid_is_not_lumen():
    assert score_fields(trabeculae_per_mm2=60, counterstain_od=0.7) >= 0.9


def test_lumen_with_leucocytes_is_filled():
    assert score_fields(leucocytes_per_mm2=20_000) >= 0.95


@pytest.mark.parametrize("seed", range(4))
def test_diffuse_stain_in_uneven_light_has_no_vessels(seed):
    staining = replace(vary_staining(seed), vessels_per_mm2=0, background_od=0.15, shading=0.3)
    assert count(make_stained_field(seed, (384, 384), staining=staining).image.data).count == 0


@pytest.mark.parametrize(("stain", "chromogen"), [(DAB, "dab"), (FAST_RED, "red"), ((0.2, 0.75, 0.63), "red")])
def test_chromogen_is_recognized(stain, chromogen):
    result = count(render_rings(stain=stain))
    assert (result.count, result.summary["chromogen"]) == (9, chromogen)


def test_chromogen_option_selects_the_stain():
    assert count(render_rings(stain=FAST_RED), chromogen="dab").count == 0


def test_reported_threshold_reproduces_the_labels():
    rgb = make_stained_field(1, (384, 384)).image.data
    automatic = count(rgb)
    np.testing.assert_array_equal(count(rgb, cut_od=automatic.summary["threshold_od"]).labels, automatic.labels)


def test_mean_shift_runs_only_with_a_radius():
    entropies = [
        count(render_rings(), **options).record.details["entropies"] for options in ({}, {"range_radius": 0.05})
    ]
    assert list(map(len, entropies)) == [0, 2]


@pytest.mark.parametrize("chromogen", ["auto", "dab", "red"])
def test_h_and_e_is_refused(chromogen):
    with pytest.raises(hm.InputError, match="H&E"):
        count(make_stained_field(0, (256, 256), staining=H_AND_E).image.data, chromogen=chromogen)


def test_h_and_e_is_a_failed_row_and_is_not_pooled(tmp_path):
    PIL.Image.fromarray(render_rings()).save(tmp_path / "dab.png")
    PIL.Image.fromarray(make_stained_field(0, (256, 256), staining=H_AND_E).image.data).save(tmp_path / "he.png")
    (tmp_path / "study.csv").write_text("image,patient\ndab.png,a\nhe.png,a\n")
    main(["vessels", "--manifest", str(tmp_path / "study.csv"), "--pixel-size-um", "0.5", "-o", str(tmp_path / "out")])
    images, patients = (
        list(csv.DictReader((tmp_path / "out" / name).read_text("utf-8-sig").splitlines()))
        for name in ("summary.csv", "patients.csv")
    )
    assert [row["status"] for row in images] == ["ok", "failed"]
    assert patients[0]["density_per_mm2"] == images[0]["density_per_mm2"]


@pytest.mark.parametrize(("pixel_size_um", "is_noted"), [(0.22, True), (0.5, False), (1.1, True)])
def test_pixel_size_that_contradicts_the_nuclei_is_noted(pixel_size_um, is_noted):
    notes = count(make_stained_field(0, (640, 640)).image.data, pixel_size_um).notes
    assert any(note.code == "implausible_pixel_size" for note in notes) == is_noted


def test_missing_pixel_size_error_says_how_to_measure_it():
    with pytest.raises(hm.InputError, match="stage micrometer"):
        hm.count_vessels(render_rings())


@pytest.mark.parametrize("name", ["he_carbon", "he_brown_pigment"])
def test_real_h_and_e_is_refused(real_data, name):
    with pytest.raises(hm.InputError, match="H&E"):
        count(real_data / f"vessels-no-marker/{name}.jpg", 0.52)


def test_small_fields_of_real_h_and_e_with_blood_are_refused(real_data):
    rgb = hm.read_image(real_data / "vessels-no-marker/he_carbon.jpg").data
    for y, x in np.ndindex(5, 5):
        with pytest.raises(hm.InputError, match="H&E"):
            count(rgb[160 * y :, 160 * x :][:384, :384], 0.52)


def test_purple_h_and_e_with_dense_blood_is_refused():
    eosin_od = np.where(RADIUS < 15, 0.9, 0.1) * (Y > 20)
    density = np.multiply.outer(eosin_od, (0.1, 0.9, 0.4)) + np.multiply.outer(
        0.5 * NUCLEI * (Y > 20), (0.55, 0.76, 0.34)
    )
    with pytest.raises(hm.InputError, match="H&E"):
        count(np.rint(245 * 10 ** -(density + 0.06 * (Y > 20)[..., None] * (0.55, 0.76, 0.34))).astype(np.uint8))


def test_real_background_stain_gives_at_most_two_objects(real_data):
    assert count(real_data / "vessels-no-marker/ihc_faint_background.jpg", 0.52).count <= 2


@pytest.mark.parametrize("pixel_size_um", [0.23, 0.29, 0.32])
def test_real_liver_trabeculae_are_not_lumens(real_data, pixel_size_um):
    objects = count(real_data / "vessels-other-labs/cd34_liver_tumour.jpg", pixel_size_um).objects
    assert objects["lumen_area_px"].max() < 15_000


def test_stained_area_fraction_leaves_out_lumens():
    expected = 9 * np.pi * (15**2 - 12.5**2) / 240**2
    assert count(render_rings()).summary["stained_area_fraction"] == pytest.approx(expected, rel=0.12)


def test_distance_to_stained_vessels_is_that_of_the_drawing():
    expected = ndimage.distance_transform_edt(RADIUS >= 15, 0.5)[RADIUS >= 15].mean()
    assert count(render_rings()).summary["mean_distance_um"] == pytest.approx(expected, abs=1)


@pytest.mark.parametrize("modality", ["brightfield", "fluorescence"])
def test_split_vessel_keeps_its_lumen_area(tmp_path, modality):
    rings = render_rings()
    PIL.Image.fromarray(
        rings if modality == "brightfield" else 20 + 100 * (abs(RADIUS - 13) < 2).astype(np.uint8)
    ).save(tmp_path / "a.png")
    automatic = hm.load_result(count(tmp_path / "a.png").save(tmp_path / "out"))
    split = automatic.apply_edits([Edit("split", ((100.5, 60), (100.5, 140)), "vessels", rings.shape[:2], None)])
    assert split.count == 10
    assert split.objects["lumen_area_px"].sum() == pytest.approx(automatic.objects["lumen_area_px"].sum(), rel=0.005)


def test_noise_in_purple_nuclei_is_not_a_red_chromogen():
    staining = Staining(counterstain=(0.6, 0.74, 0.3), counterstain_od=0.85, noise_levels=12, vessels_per_mm2=80)
    assert count(make_stained_field(0, (512, 512), staining=staining).image.data).summary["chromogen"] == "dab"


@pytest.mark.parametrize("counterstain_od", [0.5, 0.8])
def test_wall_with_as_much_counterstain_as_chromogen_is_not_pigment(counterstain_od):
    is_wall = (RADIUS < 15) & (RADIUS >= 12.5)
    transmittance = 10 ** -np.multiply.outer(counterstain_od * is_wall, COUNTERSTAINS["haematoxylin"])
    assert count(np.rint(render_rings(0.5) * transmittance).astype(np.uint8)).count == 9


@pytest.mark.parametrize("counterstain", [(0.83, 0.52, 0.18), (0.88, 0.42, 0.2)])
def test_counterstain_that_is_complementary_to_dab_separates_walls_from_carbon(counterstain):
    field = make_stained_field(0, (512, 512), staining=Staining(counterstain=counterstain))
    assert count(add_carbon(field.image.data, 0.5)).count == pytest.approx(field.labels.max(), abs=1)


@pytest.mark.parametrize("stain", [DAB, FAST_RED])
@pytest.mark.parametrize("wall_od", [0, 0.8])
def test_magenta_colour_cast_does_not_refuse_a_section(stain, wall_od):
    assert count((render_rings(wall_od, stain) * [1, 0.8, 1]).astype(np.uint8)).count == (9 if wall_od else 0)


def render_diffuse_dye(dye, dye_od):
    transmittance = 10 ** -np.multiply.outer(dye_od * (RADIUS >= 15), normalize_vector(dye))
    nuclei = 10 ** -np.multiply.outer(0.4 * NUCLEI * (RADIUS >= 15), COUNTERSTAINS["haematoxylin"])
    return np.rint(245 * transmittance * nuclei).astype(np.uint8)


def test_pale_saffron_collagen_is_refused():
    with pytest.raises(hm.InputError, match="H&E"):
        count(render_diffuse_dye((0.25, 0.66, 0.7), 0.12))


def test_diffuse_dab_is_not_saffron():
    assert count(render_diffuse_dye(DAB, 0.12)).count == 0


def test_sparse_red_vessels_under_purple_counterstain_are_not_eosin():
    staining = replace(vary_staining(1022), stain=(0.27, 0.68, 0.68))
    assert count(make_stained_field(1022, (448, 448), staining=staining).image.data).summary["chromogen"] == "red"
