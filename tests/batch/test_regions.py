"""QuPath's regions, on a field with five vessels of which the first lies in x < 55."""

import json

import numpy as np
import pytest
import shapely
from cohort import make_field, make_region, read_rows, write_field, write_regions
from scanner import write_leica_slide, write_sparse_slide

import histomode as hm


def write_slide(directory, write=write_leica_slide, name="a.scn"):
    """Write the field at (512, 256) of a slide with bounds."""
    write(directory / name, np.pad(make_field(5), [(0, 392), (0, 252), (0, 0)], constant_values=240), (512, 256))
    return directory / name


@pytest.fixture
def count_in(tmp_path):
    def count(*features, image=None, **options):
        roi = write_regions(tmp_path / "roi.geojson", *features)
        return hm.count_vessels(make_field(5) if image is None else image, pixel_size_um=0.5, roi=roi, **options)

    return count


@pytest.mark.parametrize(
    ("classification", "name", "expected"),
    [
        (None, "fold_artefact", 4),
        (None, "to_exclude", 4),
        (None, "FoldArtifact2", 4),
        (None, "exclusive to tumour", 1),
        ("Tumor", "tumour excluding necrosis", 1),
        ("Ignore*", "tumour", 4),
        ("Fold*", None, 4),
        (["Tumor", "Fold*"], None, 4),
        (["Tumor", "Artefact"], None, 4),
        ("Region*", None, 1),
    ],
)
def test_class_decides_and_name_only_without_class(count_in, classification, name, expected):
    assert count_in(make_region(0, 55, classification, name=name)).count == expected


@pytest.mark.parametrize("roi_exclude", ["Necrosis", " necrosis,", "Tumor: Necrosis", "tumor:necrosis", "core 1"])
def test_roi_exclude_matches_derived_class_or_name(count_in, roi_exclude):
    assert count_in(make_region(0, 55, ["Tumor", "Necrosis"], name="core 1"), roi_exclude=roi_exclude).count == 4


def test_unknown_roi_exclude_lists_the_classes(count_in):
    with pytest.raises(hm.InputError, match=r"'necrosi'.* Necrosis, Tumor"):
        count_in(make_region(0, 260, "Tumor"), make_region(0, 55, "Necrosis"), roi_exclude="Necrosi")


def test_roi_exclude_needs_a_match_in_only_one_input(tmp_path, run_vessels):
    write_field(tmp_path / "a.png", 5)
    write_regions(tmp_path / "1.geojson", make_region(0, 55, "Necrosis"))
    write_regions(tmp_path / "2.geojson", make_region(0, 55, "Tumor"))
    (tmp_path / "cohort.csv").write_text("image,roi\na.png,1.geojson\na.png,2.geojson\n")
    tables = run_vessels(manifest=tmp_path / "cohort.csv", roi_exclude="Necrosis")
    assert [row["count"] for row in tables.summary] == [4, 1]


@pytest.mark.parametrize("key", ["children", "childObjects"])
def test_nested_region_is_read(count_in, key):
    assert count_in(make_region(0, 260, "Tumor", **{key: [make_region(0, 55, "Ignore*")]})).count == 4


@pytest.mark.parametrize(
    "skipped",
    [make_region(55, 260, "Hot spot"), make_region(55, 260, objectType="tmaCore", isMissing=True)],
    ids=["hot spot", "missing core"],
)
def test_objects_that_are_not_regions_are_skipped(count_in, skipped):
    assert count_in(make_region(0, 55, "Tumor"), skipped).count == 1


def test_annotation_in_a_missing_core_is_skipped(count_in):
    core = make_region(55, 260, objectType="tmaCore", isMissing=True)
    assert count_in(make_region(0, 55, "Tumor"), core, make_region(60, 160, "Tumor")).count == 1


@pytest.mark.parametrize(
    ("features", "expected"),
    [
        ([make_region(0, 55, plane={"z": 0, "t": 1})], [0, 1]),
        ([make_region(0, 55, "Ignore*", plane={"z": 0, "t": 1})], [5, 4]),
        ([make_region(0, 105), make_region(0, 55, plane={"z": 0, "t": 1})], [2, 1]),
        ([make_region(0, 55)], [1, 1]),
    ],
)
def test_region_applies_to_its_frame(count_in, features, expected):
    frames = count_in(*features, image=hm.Image(np.stack([make_field(5)] * 2), "TYXS")).record.details["frames"]
    assert [frame["count"] for frame in frames] == expected
    assert [frame["tissue_area_mm2"] > 0 for frame in frames] == [count > 0 for count in expected]


@pytest.mark.parametrize("classification", ["Tumor", "Ignore*"])
def test_regions_outside_the_image_are_refused(count_in, classification):
    with pytest.raises(hm.InputError, match="outside the image"):
        count_in(make_region(1000, 2000, classification))


@pytest.mark.parametrize(("write", "name"), [(write_leica_slide, "a.scn"), (write_sparse_slide, "a.tif")])
def test_geojson_uses_qupaths_origin_on_slide_with_bounds(count_in, tmp_path, output, write, name):
    result = count_in(make_region(0, 105), image=write_slide(tmp_path, write, name))
    assert result.objects["x_px"].round().tolist() == [542, 592]
    features = json.loads((result.save(output) / "objects.geojson").read_text())["features"]
    centres = [shapely.geometry.shape(feature["geometry"]).centroid.coords[0] for feature in features]
    np.testing.assert_allclose(centres, [(30.5, 60.5), (80.5, 60.5)], atol=1)


def test_uncropped_coordinates_start_at_the_slides_corner(count_in, tmp_path):
    result = count_in(make_region(512, 617, top=256, bottom=376), image=write_slide(tmp_path), uncropped=True)
    assert (result.count, result.record.qupath_origin_px) == (2, [0, 0])


def test_each_class_has_its_own_statistics(count_in):
    result = count_in(make_region(0, 55, "Tumor"), make_region(55, 260, "Stroma"), make_region(205, 260, "Ignore*"))
    assert [(region["region"], region["count"]) for region in result.regions] == [("Tumor", 1), ("Stroma", 3)]
    assert result.objects["region"][np.argsort(result.objects["x_px"])].tolist() == ["Tumor", *["Stroma"] * 3]
    assert sum(region["tissue_area_mm2"] for region in result.regions) == pytest.approx(result.tissue_area_mm2)


def test_object_in_nested_classes_counts_in_both_and_is_named_by_the_smaller(count_in):
    result = count_in(make_region(0, 260, "Tumor"), make_region(0, 55, "Margin"))
    assert [region["count"] for region in result.regions] == [5, 1]
    assert result.objects["region"][result.objects["x_px"].argmin()] == "Margin"


def test_region_tables_pool_patients_and_follow_edits(tmp_path, output, run_vessels, reject_first_vessel):
    write_field(tmp_path / "a.png", 5)
    write_field(tmp_path / "b.png", 2)
    write_regions(tmp_path / "r.geojson", make_region(0, 55, "=Tumor, nan"), make_region(55, 260, "Stroma"))
    (tmp_path / "cohort.csv").write_text("image,patient,roi\na.png,007,r.geojson\nb.png,007,r.geojson\n")
    run_vessels(manifest=tmp_path / "cohort.csv")
    reject_first_vessel(output / "a")
    run_vessels(manifest=tmp_path / "cohort.csv")
    assert [row["count"] for row in read_rows(output / "regions.csv")] == ["1", "4", "1", "1"]
    pooled = [
        (r["patient"], r["region"], r["count"], r["corrected_count"]) for r in read_rows(output / "patient_regions.csv")
    ]
    assert pooled == [("007", "'=Tumor, nan", "2", "1"), ("007", "Stroma", "5", "5")]
    assert {row["region"] for row in read_rows(output / "b" / "objects.csv")} == {"'=Tumor, nan", "Stroma"}


def test_terminal_and_report_list_the_regions(tmp_path, output, run_command, capsys):
    write_field(tmp_path / "a.png", 5)
    write_regions(tmp_path / "r.geojson", make_region(0, 260, "Tumor"), make_region(0, 55, name="fold_artefact"))
    run_command("vessels a.png --roi r.geojson --pixel-size-um 0.5 -o out")
    for text in (capsys.readouterr().err, (output / "report.html").read_text()):
        assert "included Tumor (1); excluded fold_artefact (1)" in text
