import json
import pickle

import matplotlib
import numpy as np
import PIL.Image
import pytest
import shapely
from cohort import make_field, read_counts, read_rows, write_field
from matplotlib import pyplot

import histomode as hm

matplotlib.use("agg")


def test_saved_result_round_trips(tmp_path):
    result = hm.count_vessels(write_field(tmp_path / "a.png", 3), pixel_size_um=0.5, imagej_rois=True)
    directory = result.save(tmp_path / "out")
    for copy in (hm.load_result(tmp_path / "out"), hm.load_result(directory), pickle.loads(pickle.dumps(result))):
        assert (copy.summary, copy.notes, repr(copy)) == (result.summary, result.notes, repr(result))
        assert np.array_equal(copy.labels, result.labels)
        assert np.array_equal(copy.objects, result.objects)
        assert np.array_equal(copy.overlay, result.overlay)
    features = json.loads((directory / "objects.geojson").read_text())["features"]
    areas = [shapely.geometry.shape(feature["geometry"]).area for feature in features]
    assert areas == [float(row["area_px"]) for row in read_rows(directory / "objects.csv")]
    assert len(areas) == 3
    assert (directory / "rois.zip").exists()


def test_save_does_not_replace_another_result(tmp_path):
    one, two = (hm.count_vessels(make_field(count), pixel_size_um=0.5) for count in (1, 2))
    one.save(tmp_path)
    one.save(tmp_path)
    with pytest.raises(hm.InputError, match="name="):
        two.save(tmp_path)
    two.save(tmp_path, name="second")
    assert read_counts(tmp_path) == {"array": "1", "second": "2"}
    with pytest.raises(hm.InputError, match="holds 2 results"):
        hm.load_result(tmp_path)


def test_blank_glass_has_a_count_and_no_density(tmp_path):
    hm.count_vessels(np.full((90, 90, 3), (235, 220, 200), np.uint8), pixel_size_um=0.5).save(tmp_path)
    (row,) = read_rows(tmp_path / "summary.csv")
    assert (row["count"], row["density_per_mm2"]) == ("0", "")
    assert len(hm.load_result(tmp_path).objects) == 0


def test_a_time_series_is_counted_frame_by_frame(tmp_path):
    result = hm.count_vessels(hm.Image(np.stack([make_field(2), make_field(3)]), "TYXS"), pixel_size_um=0.5)
    assert result.objects["frame"].tolist() == [0, 0, 1, 1, 1]
    assert np.unique(result.labels[1]).tolist() == [0, 3, 4, 5]
    assert [row["count"] for row in read_rows(result.save(tmp_path) / "frames.csv")] == ["2", "3"]


def test_result_has_plot_and_representations():
    result = hm.count_vessels(make_field(2), pixel_size_um=0.5)
    figure = result.plot()
    figure.canvas.draw()
    pyplot.close(figure)
    assert "2 vessels" in figure.axes[0].get_title()
    assert "2 vessels" in repr(result)
    assert "data:image/jpeg" in result._repr_html_()


@pytest.mark.parametrize(
    ("axes", "shape"),
    [("XYZT", (5, 4, 3, 2)), ("ZYX", (6, 5, 1)), ("ZYX", (1, 1, 6)), ("YX", (6, 1)), ("XY", (4, 6)), ("X", (9,))],
)
def test_labels_round_trip_with_any_axes(tmp_path, axes, shape):
    result = hm.segment(hm.Image(np.random.default_rng(0).integers(0, 200, shape), axes), classes=3)
    assert np.array_equal(hm.load_result(result.save(tmp_path)).labels, result.labels)


def test_masked_elements_get_label_zero():
    image = np.ma.masked_equal(np.repeat([0, 100, 140], [900, 50, 50]).reshape(20, 50), 0)
    assert np.bincount(hm.segment(image, classes=2).labels.ravel()).tolist() == [900, 50, 50]


@pytest.mark.parametrize(
    ("options", "phrases"),
    [
        (
            {"cut_od": 0.2, "chromogen": "dab", "counterstain": "methyl-green"},
            ["threshold of 0.2 OD", "DAB from methyl green"],
        ),
        ({"method": "recursive", "logarithm": 40}, ["radius of 12 pixels", "parameter 40"]),
        ({"method": "graph", "min_region_px": 25}, ["under 25 pixels"]),
        ({"method": "otsu", "gaussian_px": 1.5, "opening_px": 2}, ["Gaussian of 1.5", "radius of 2"]),
    ],
)
def test_the_methods_paragraph_has_the_options_that_were_used(options, phrases):
    result = hm.count_vessels(np.full((64, 64, 3), 240, np.uint8), pixel_size_um=0.5, **options)
    assert [phrase for phrase in phrases if phrase not in result.record.methods] == []


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "L"])
def test_pillow_image_is_one_plane(mode):
    source = PIL.Image.fromarray(make_field(2)).convert(mode)
    expected = np.asarray(source) if mode == "L" else hm.Image(np.asarray(source.convert("RGB")), "YXS")
    np.testing.assert_array_equal(hm.segment(source, classes=2).labels, hm.segment(expected, classes=2).labels)
