import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from skimage import measure

import histomode as hm
from histomode._measure.object_set import ObjectSet, gather_objects, join_time_points
from histomode._measure.outlines import trace_outlines
from histomode._ndimage.run_length import Runs


def make_label_strategy(ndim):
    shapes = array_shapes(min_dims=ndim, max_dims=ndim, max_side=9)
    return arrays(np.uint8, shapes, elements=st.integers(0, 3), fill=st.nothing())


def make_pixel_union(mask):
    ys, xs = np.nonzero(mask)
    return shapely.union_all(shapely.box(xs, ys, xs + 1, ys + 1))


@given(make_label_strategy(2))
def test_2d_measurements_match_skimage_and_shapely(labels):
    values = np.random.default_rng(0).normal(size=labels.shape)
    table = hm.measure_objects(labels, intensities={"dab": values})
    regions = measure.regionprops(labels, values)
    assert table["label"].tolist() == [region.label for region in regions]
    for row, region in zip(table, regions, strict=True):
        hull = make_pixel_union(labels == region.label).convex_hull
        vertices = shapely.get_coordinates(hull)
        assert row["area_px"] == region.area
        assert (row["y_px"], row["x_px"]) == pytest.approx(region.centroid)
        assert (row["y_start_px"], row["x_start_px"], row["y_stop_px"], row["x_stop_px"]) == region.bbox
        assert row["perimeter_px"] == pytest.approx(region.perimeter_crofton)
        assert row["major_axis_px"] ** 2 == pytest.approx(region.axis_major_length**2 + 16 / 12)
        assert row["solidity"] == pytest.approx(region.area / hull.area)
        assert row["max_feret_diameter_px"] == pytest.approx(np.linalg.norm(vertices[:, None] - vertices, axis=2).max())
        angles = np.linspace(0, np.pi, 20000)
        widths = np.ptp(vertices @ [np.cos(angles), np.sin(angles)], axis=0)
        assert row["min_feret_diameter_px"] == pytest.approx(widths.min(), abs=0.01)
        assert (row["mean_dab"], row["max_dab"]) == pytest.approx((region.intensity_mean, region.intensity_max))


@given(make_label_strategy(3))
def test_measurements_are_translation_invariant(labels):
    original, translated = hm.measure_objects(labels), hm.measure_objects(np.pad(labels, 2))
    for name in ("volume_px", "surface_area_px", "major_axis_px"):
        assert original[name].tolist() == translated[name].tolist()
    assert translated["z_px"] == pytest.approx(original["z_px"] + 2)
    assert not translated["touches_border"].any()


@pytest.mark.parametrize("spacing", [(0.5, 0.5, 0.5), (1.5, 0.4, 0.4), (0.25, 0.5)])
def test_sphere_measurements_match_analytic_values(spacing):
    grid = np.meshgrid(*(np.arange(-12, 12, step) for step in spacing), indexing="ij")
    (ball,) = hm.measure_objects(sum(axis**2 for axis in grid) <= 100, spacing_um=spacing)
    assert ball["equivalent_diameter_um"] == pytest.approx(20, rel=0.01)
    assert ball["minor_axis_um"] == pytest.approx(20, rel=0.02)
    if len(spacing) == 3:
        assert ball["surface_area_um2"] == pytest.approx(400 * np.pi, rel=0.03)
    else:
        assert ball["perimeter_um"] == pytest.approx(20 * np.pi, rel=0.02)


def test_physical_columns_are_nan_without_spacing():
    (row,) = hm.measure_objects(np.array([[0, 2**40]]))
    assert row["label"] == 2**40
    assert np.isnan(row["area_um2"])


@pytest.mark.parametrize("labels", [np.ones(3), [[0.5]], [[-1]], [[np.nan]], np.ones((0, 3)), [["a"]]])
def test_invalid_labels_raise_input_error(labels):
    with pytest.raises(hm.InputError):
        hm.measure_objects(labels)


@pytest.mark.parametrize("density", [0, 0.3, 0.5, 0.7, 0.9, 1])
def test_outlines_are_valid_and_equal_the_union_of_pixels(density):
    random = np.random.default_rng(0)
    for object_count in (1, 1, 1, 2, 3):
        labels = (random.random((17, 19)) < density) * random.integers(1, object_count + 1, (17, 19))
        outlines = trace_outlines(Runs.from_labels(labels))
        for label, outline in zip(np.unique(labels[labels > 0]), outlines, strict=True):
            assert outline.is_valid
            assert outline.equals(make_pixel_union(labels == label))


def test_diagonally_connected_squares_form_one_multipolygon():
    (outline,) = trace_outlines(Runs.from_labels(np.kron(np.eye(2, dtype=int), np.ones((3, 3), int))))
    assert (outline.geom_type, outline.is_valid, outline.area) == ("MultiPolygon", True, 18)


@pytest.mark.parametrize("length", [1, 7, 100])
def test_measurements_are_independent_of_chunk_size(monkeypatch, length):
    labels, values = np.random.default_rng(0).integers(0, 30, (2, 25, 25))
    expected = hm.measure_objects(labels, spacing_um=0.5, intensities={"dna": values})
    monkeypatch.setattr("histomode._measure.objects._RUNS_PER_CHUNK", length)
    np.testing.assert_array_equal(hm.measure_objects(labels, spacing_um=0.5, intensities={"dna": values}), expected)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_time_points_are_stacked_and_labelled_consecutively(axis):
    labels = np.array([[1, 0, 2], [1, 0, 0]])
    series = join_time_points([ObjectSet(Runs.from_labels(labels), hm.measure_objects(labels))] * 2, axis)
    np.testing.assert_array_equal(series.runs.to_labels(), np.stack([labels, labels + 2 * (labels > 0)], axis))
    assert series.table[["label", "frame"]].tolist() == [(1, 0), (2, 0), (3, 1), (4, 1)]


def test_gathered_objects_keep_their_pixels_as_int32():
    labels = np.array([[0, 1, 0, 2], [3, 0, 0, 2]])
    objects = ObjectSet(Runs.from_labels(labels), hm.measure_objects(labels))
    parts = [objects.take(np.array(indices, int)).pack().copy_to_mappings() for indices in ([2, 1], [], [0])]
    gathered = gather_objects(parts, np.ones(3, bool), np.int32)
    assert {column.dtype for column in gathered.runs.columns} == {np.dtype(np.int32)}
    np.testing.assert_array_equal(gathered.runs.to_labels(), labels)
    assert gathered.table[["label", "area_px"]].tolist() == [(1, 1), (2, 2), (3, 1)]


def test_boolean_mask_is_measured_by_connected_component():
    mask = np.array([[1, 0, 0, 1], [0, 1, 0, 1]], bool)
    assert hm.measure_objects(mask)[["label", "area_px", "x_px"]].tolist() == [(1, 2, 0.5), (2, 2, 3.0)]
