"""QuPath's GeoJSON and its coordinate origin."""

import gzip
import json
import zipfile

import pytest
import shapely
from image_files import make_noise
from scanner import write_leica_slide, write_slide, write_sparse_slide

import histomode as hm
from histomode._io.geojson import read_geojson
from histomode._io.pyramid import open_pyramid

SQUARE = shapely.box(2, 3, 7, 9)


def make_feature(plane=None, **properties):
    geometry = shapely.geometry.mapping(SQUARE) | ({"plane": plane} if plane else {})
    return {"type": "Feature", "geometry": geometry, "properties": properties}


@pytest.fixture
def parse(tmp_path):
    def write_and_read(content):
        (tmp_path / "a.geojson").write_text(json.dumps(content))
        return read_geojson(tmp_path / "a.geojson")

    return write_and_read


@pytest.mark.parametrize(
    ("classification", "expected"),
    [
        (None, ()),
        ({"color": [1, 2, 3]}, ()),
        ({"name": "Fold*"}, ("Fold*",)),
        ({"names": ["Tumor", "Necrosis"]}, ("Tumor", "Necrosis")),
        ({"name": "Tumor: Necrosis"}, ("Tumor", "Necrosis")),
        ({"name": "Necrosis", "parentClass": {"name": "Tumor"}}, ("Tumor", "Necrosis")),
        ("Tumor: Necrosis", ("Tumor", "Necrosis")),
        (["Tumor", "Necrosis"], ("Tumor", "Necrosis")),
    ],
)
def test_class_names_list_base_class_first(parse, classification, expected):
    assert parse(make_feature(classification=classification))[0].class_names == expected


@pytest.mark.parametrize("key", ["children", "childObjects"])
def test_nested_objects_are_read(parse, key):
    parent = make_feature(name="a", **{key: [make_feature(name="b", **{key: [make_feature(name="c")]})]})
    hierarchy = {"root": make_feature(objectType="root", **{key: [parent]})}
    assert [feature.name for feature in parse(hierarchy)] == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("feature", "expected"),
    [
        (make_feature(), "annotation"),
        (make_feature(objectType="unknown"), "annotation"),
        (make_feature(objectType="cell"), "cell"),
        (make_feature(object_type="tma_core"), "tmaCore"),
        (make_feature(type="detection"), "detection"),
        (make_feature() | {"id": "PathCellObject"}, "cell"),
    ],
)
def test_object_type_follows_qupath(parse, feature, expected):
    assert parse(feature)[0].object_type == expected


def test_missing_tma_core_is_flagged(parse):
    cores = [make_feature(objectType="tmaCore", isMissing=is_missing) for is_missing in (True, False)]
    assert [core.is_missing for core in parse(cores)] == [True, False]


def test_plane_is_none_unless_stated(parse):
    features = parse([make_feature(), make_feature({"c": -1, "z": 0, "t": 1})])
    assert [(feature.z, feature.t) for feature in features] == [(None, None), (0, 1)]


@pytest.mark.parametrize("write", [write_leica_slide, write_sparse_slide])
def test_qupath_origin_is_first_scanned_pixel(tmp_path, write):
    pixels = make_noise((100, 130, 3), "u1")
    path = write(tmp_path / "a.tif", pixels, (64, 32), tile=32)
    image = hm.read_image(path)
    assert image.qupath_origin_px == open_pyramid(path).metadata.qupath_origin_px == (64, 32)
    assert (image.data[32:132, 64:194] == pixels).all()


def test_qupath_origin_is_zero_without_bounds(tmp_path):
    path = write_slide(tmp_path / "a.tif", make_noise((100, 130, 3), "u1"), tile=32)
    assert hm.read_image(path).qupath_origin_px == (0, 0)


def test_every_qupath_export_form_is_read(tmp_path):
    geometry = shapely.geometry.mapping(SQUARE)
    properties = {"classification": {"names": ["Tumor", "Core"]}, "measurements": [{"name": "a", "value": "NaN"}]}
    legacy = {"type": "Feature", "id": "PathAnnotationObject", "geometry": geometry, "properties": properties}
    root = {"type": "Feature", "geometry": None, "properties": {"objectType": "root", "childObjects": [legacy]}}
    for form in (geometry, legacy, [legacy], {"type": "FeatureCollection", "features": [root]}):
        (tmp_path / "a.json").write_text(text := json.dumps(form), "utf-8-sig")
        (tmp_path / "a.geojson.gz").write_bytes(gzip.compress(text.encode()))
        with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
            archive.writestr("a.geojson", text)
        for path in tmp_path.iterdir():
            (feature,) = read_geojson(path)
            assert feature.geometry == SQUARE
    assert (feature.object_type, feature.classification) == ("annotation", "Tumor: Core")


def test_self_intersecting_polygon_is_repaired(tmp_path):
    (tmp_path / "a").write_text(shapely.to_geojson(shapely.Polygon([(0, 0), (2, 2), (2, 0), (0, 2)])))
    assert read_geojson(tmp_path / "a")[0].geometry.area == 2


@pytest.mark.parametrize("text", ["", "{", "3", "{}", '{"type": "Polygon", "coordinates": [[[0, 0], [1]]]}'])
def test_invalid_geojson_error_names_file(tmp_path, text):
    (tmp_path / "a.geojson").write_text(text)
    with pytest.raises(hm.InputError, match=r"a\.geojson: invalid GeoJSON"):
        read_geojson(tmp_path / "a.geojson")
