import json

import numpy as np
import PIL.Image
import pytest
import roifile
import shapely
import tifffile
from image_files import make_noise

import histomode as hm
from histomode._io.geojson import Features, format_features, read_geojson, write_geojson
from histomode._io.geojson_polygons import format_polygons
from histomode._io.imagej_rois import write_imagej_rois
from histomode._io.write import write_image
from histomode._measure.outlines import trace_outlines, trace_polygons
from histomode._ndimage.run_length import Runs

SQUARE = shapely.box(2, 3, 7, 9)
SHAPES = [
    SQUARE,
    SQUARE - shapely.box(3, 4, 5, 5),
    shapely.MultiPolygon([SQUARE, shapely.box(7, 9, 8, 10)]),
    shapely.box(100_000, 40_000, 100_005, 40_007),
    shapely.box(0.5, 0.25, 3, 4),
]


@pytest.mark.parametrize(
    ("source_format", "dtype", "spacing", "name"),
    [
        ("JPEG", np.uint16, None, "a.png"),
        ("JPEG", np.uint16, (0.5, 0.5), "a.tif"),
        ("PNG", np.float32, None, "a.tif"),
        (None, np.uint8, None, "a.tif"),
        ("TIFF", np.float64, (0.5, 0.25), "a.ome.tif"),
        ("TIFF", np.int16, None, "a.ome.tif"),
    ],
)
def test_output_format_depends_on_input_format_and_dtype(tmp_path, source_format, dtype, spacing, name):
    image = hm.Image(make_noise((4, 5)).astype(dtype), "YX", spacing, format=source_format)
    assert write_image(tmp_path, "a", image) == tmp_path / name
    assert list(tmp_path.iterdir()) == [tmp_path / name]
    np.testing.assert_array_equal(hm.read_image(tmp_path / name).data, image.data, strict=True)


@pytest.mark.parametrize("axes", ["ZYX", "TYX", "TZYX", "ZTYX", "CZYX", "ZX", "TZX", "YXS", "ZYXS"])
@pytest.mark.parametrize("known_axes", ["", "Z", "YX", "ZYX"])
@pytest.mark.parametrize("dtype", [np.uint8, np.int16])
def test_axes_and_partial_spacing_round_trip(tmp_path, axes, known_axes, dtype):
    axis_spacing = {"Z": 2.0, "Y": 0.3, "X": 0.526}
    spacing = tuple(axis_spacing[axis] if axis in known_axes else None for axis in axes if axis in axis_spacing)
    image = hm.Image(make_noise((3,) * len(axes), dtype), axes, spacing if any(spacing) else None)
    actual = hm.read_image(write_image(tmp_path, "a", image))
    np.testing.assert_array_equal(actual.data, image.data, strict=True)
    assert (actual.axes, actual.spacing_um) == (axes, image.spacing_um)


def test_calibration_is_readable_by_pillow_and_tifffile(tmp_path):
    image = hm.Image(make_noise((3, 4, 5)), "ZYX", (2.0, 0.5, 0.25))
    path = write_image(tmp_path, "a", image)
    with PIL.Image.open(path) as pil_image, tifffile.TiffFile(path) as tiff:
        assert (pil_image.n_frames, pil_image.tag_v2[282], pil_image.tag_v2[283]) == (3, 4, 2)
        assert {"unit": "micron", "spacing": 2.0, "slices": 3}.items() <= tiff.imagej_metadata.items()


def test_geojson_round_trips_as_strict_json(tmp_path):
    columns = {'µ "x"': np.array([1.5, np.nan, np.inf, 4, 5]), "label": np.arange(5), "text": np.array([*"abcde"])}
    groups = [
        Features(shapely.to_geojson(SHAPES), classification="Vessel", measurements=columns, z=np.arange(5)),
        Features([]),
        Features([shapely.to_geojson(SQUARE)], "annotation", names=["</script>\n"]),
    ]
    write_geojson(path := tmp_path / "a.geojson", [format_features([group]) for group in groups])
    json.loads(path.read_text(), parse_constant=pytest.fail)
    assert len(path.read_text().splitlines()) == 6 + 2
    *detections, region = read_geojson(path)
    assert [feature.geometry for feature in detections] == SHAPES
    assert [feature.measurements for feature in detections[:2]] == [{'µ "x"': 1.5, "label": 0}, {"label": 1}]
    assert (detections[4].z, detections[4].classification, detections[4].object_type) == (4, "Vessel", "detection")
    assert (region.name, region.object_type) == ("</script>\n", "annotation")
    write_geojson(path, [])
    assert read_geojson(path) == []


@pytest.mark.parametrize("offset", [0, -11, -1005, 99_990, 2**31])
@pytest.mark.parametrize("density", [0.2, 0.9, 1])
def test_polygon_text_matches_geos(density, offset):
    random = np.random.default_rng(0)
    labels = (random.random((17, 19)) < density) * (1 + np.arange(19) // 7)
    runs = Runs.from_labels(labels)
    vertices, offsets = trace_polygons(runs)
    expected = shapely.to_geojson(shapely.transform(trace_outlines(runs), lambda xy: xy + offset))
    assert list(map(json.loads, format_polygons(vertices + offset, offsets))) == list(map(json.loads, expected))


def test_imagej_rois_enclose_the_same_pixels(tmp_path):
    write_imagej_rois(tmp_path / "a.zip", SHAPES, list("abcdd"), z=range(5))
    rois = roifile.roiread(tmp_path / "a.zip")
    assert [(roi.name, roi.position) for roi in rois] == list(zip("abcdd", range(1, 6), strict=True))
    for roi, shape in zip(rois, SHAPES, strict=True):
        filled = shapely.Polygon()
        for ring in roi.coordinates(multi=True):
            filled ^= shapely.Polygon(ring)
        assert filled.equals(shape)
