import csv
import json
import pickle

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis.extra.numpy import array_shapes, arrays
from reviewing import open_editor
from scipy import ndimage

import histomode as hm
from histomode._cli.main import main
from histomode._jobs.segment import compute, objects, splitting, tiled
from histomode._review.table_updater import update_tables


def draw_discs(centres, radius, shape=(120, 160), spacing=1):
    offsets = np.moveaxis(np.indices(shape), 0, -1)[..., None, :] - centres
    return (np.linalg.norm(offsets * spacing, axis=-1) <= radius).any(axis=-1)


def add_noise(mask):
    return np.random.default_rng(0).normal(200 + 600 * mask, 30).astype(np.uint16)


def label_reference(mask):
    return ndimage.label(mask, np.ones((3,) * mask.ndim))[0]


def assert_tables_equal(actual, expected):
    assert actual.dtype.names == expected.dtype.names
    for name in expected.dtype.names:
        np.testing.assert_allclose(actual[name], expected[name], err_msg=name)


def read_rows(path):
    return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))


# Two isolated discs, one on the border, and a touching pair.
MASK = draw_discs([(25, 25), (25, 90), (60, 155), (85, 50), (85, 68)], 11)
IMAGE = add_noise(MASK)


def test_objects_are_the_measured_components_of_the_brightest_class():
    result = hm.segment(IMAGE, objects=True, pixel_size_um=0.5)
    np.testing.assert_array_equal(result.labels, label_reference(MASK))
    assert_tables_equal(result.objects, hm.measure_objects(MASK, spacing_um=0.5, intensities={"intensity": IMAGE}))
    assert (result.count, result.classes, result.table[1]["pixels"]) == (4, 2, MASK.sum())


def test_density_is_per_unmasked_area():
    mask = np.indices(MASK.shape)[0] < 45
    summary = hm.segment(IMAGE, objects=True, pixel_size_um=2, mask=mask).summary
    assert summary["density_per_mm2"] == pytest.approx(2 / (mask.sum() * 4e-6))
    assert summary["object_fraction"] == pytest.approx(MASK[mask].mean())


def test_object_class_selects_dark_objects():
    result = hm.segment(1000 - IMAGE, objects=True, object_class=1)
    np.testing.assert_array_equal(result.labels, label_reference(MASK))


def test_objects_of_several_channels_have_each_channels_intensity():
    other = draw_discs([(60, 110), (25, 25)], 11)
    image = hm.Image(np.stack([IMAGE, add_noise(other)]), "CYX", channel_names=("DAPI", "GFP"))
    (row,) = hm.segment(image, 4, channels=["DAPI", "GFP"], objects=True).objects
    assert (row["x_px"], row["y_px"]) == (25, 25)
    assert [row["mean_DAPI"], row["mean_GFP"]] == pytest.approx([800, 800], abs=5)


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({}, 4),
        ({"min_size_px": 1}, 5),
        ({"min_size_px": 400}, 1),
        ({"min_diameter_um": 10, "pixel_size_um": 0.5}, 3),
        ({"exclude_border": True}, 3),
        ({"split_touching": True}, 5),
        ({"split_touching": True, "min_size_px": 400}, 0),
    ],
)
def test_object_options_change_count(options, count):
    image = IMAGE.copy()
    image[110, 110] = 800
    assert hm.segment(image, objects=True, **options).count == count


def test_noise_has_no_objects_and_a_note():
    result = hm.segment(add_noise(MASK & False), objects=True, split_touching=True, exclude_border=True)
    assert (result.count, result.labels.max(), result.notes[-1].code) == (0, 0, "no_object_class")


@pytest.mark.parametrize("radius", [4, 10, 40])
@pytest.mark.parametrize("angle", [0, 0.4, 0.8])
def test_splitting_separates_discs_and_keeps_ellipses(radius, angle):
    shape, direction = (6 * radius,) * 2, np.array([np.sin(angle), np.cos(angle)])
    pair = draw_discs(3 * radius + np.outer([-0.8, 0.8], radius * direction), radius, shape)
    result = hm.segment(pair, objects=True, split_touching=True)
    np.testing.assert_allclose(result.objects["area_px"], [pair.sum() / 2] * 2, rtol=0.2)
    y, x = np.indices(shape) - 3 * radius
    along, across = y * direction[0] + x * direction[1], y * direction[1] - x * direction[0]
    assert hm.segment(np.hypot(along / 2.5, across) < radius, objects=True, split_touching=True).count == 1


def test_z_step_sets_volume_and_splitting_distances():
    mask = draw_discs([(6, 30, 30), (12, 30, 30)], 11, (19, 60, 60), spacing=(3, 1, 1))
    result = hm.segment(add_noise(mask), objects=True, split_touching=True, pixel_size_um=1, z_step_um=3)
    assert result.objects["volume_um3"].sum() == result.table[1]["volume_um3"] == 3 * mask.sum()
    assert result.summary["density_per_mm3"] == pytest.approx(2 / (3e-9 * mask.size))


@pytest.mark.parametrize("axes", ["TYX", "YXT"])
def test_each_frame_is_counted_separately(axes, tmp_path):
    frames = np.stack([IMAGE, add_noise(MASK & False), IMAGE // 2], axes.index("T"))
    result = hm.segment(hm.Image(frames, axes), objects=True)
    assert result.objects["frame"].tolist() == [0] * 4 + [2] * 4
    assert [row["count"] for row in read_rows(result.save(tmp_path) / "frames.csv")] == ["4", "0", "4"]


def test_per_slice_objects_connect_across_slices():
    stack = np.stack([IMAGE, IMAGE // 4, add_noise(MASK & False)])
    result = hm.segment(stack, objects=True, per_slice=True)
    np.testing.assert_array_equal(result.labels, label_reference(np.stack([MASK, MASK, MASK & False])))


@pytest.mark.parametrize("split", [False, True])
@given(arrays(bool, array_shapes(min_dims=2, max_dims=3, max_side=12)))
def test_objects_partition_the_foreground_of_any_mask(split, mask):
    result = hm.segment(mask, objects=True, min_size_px=1, split_touching=split)
    foreground = mask & ~mask.all()
    np.testing.assert_array_equal(result.labels > 0, foreground)
    assert result.count == result.labels.max() >= label_reference(foreground).max()


@pytest.mark.parametrize(("axes", "shape"), [("YX", (150, 170)), ("TZYX", (2, 9, 70, 40))])
def test_tiled_objects_match_in_memory_objects(axes, shape, tmp_path, monkeypatch):
    noise = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=shape), 2)
    path, options = tmp_path / "a.ome.tif", {"objects": True, "split_touching": True, "classes": 2}
    tifffile.imwrite(path, add_noise(noise > noise.std()), metadata={"axes": axes}, tile=(32, 32))
    expected = hm.segment(path, **options)
    monkeypatch.setattr(compute, "_MAX_IN_MEMORY_VOXELS", 0)
    for module in (tiled, objects):
        monkeypatch.setattr(module, "CHUNK_PX", 32)
        monkeypatch.setattr(module, "SLAB_PLANES", 4)
    actual = hm.load_result(hm.segment(path, **options).save(tmp_path / "out"))
    assert not isinstance(actual.labels, np.ndarray)
    np.testing.assert_array_equal(actual.labels[...], expected.labels)
    assert_tables_equal(actual.objects, expected.objects)
    assert actual.summary == expected.summary


def test_object_too_large_to_split_is_kept_with_a_note(monkeypatch):
    for module in (splitting, objects):
        monkeypatch.setattr(module, "MAX_SPLIT_BOX_PIXELS", 600)
    result = hm.segment(IMAGE, objects=True, split_touching=True)
    assert (result.count, result.notes[-1].code) == (4, "too_large_to_split")


def test_result_pickles():
    result = hm.segment(IMAGE, objects=True)
    assert_tables_equal(pickle.loads(pickle.dumps(result)).objects, result.objects)


@pytest.fixture
def output_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tifffile.imwrite("a.tif", IMAGE)
    tifffile.imwrite("b.tif", IMAGE[:45])
    (tmp_path / "study.csv").write_text("image,patient\na.tif,P1\nb.tif,P1\n")
    assert main("segment --manifest study.csv --objects --imagej-rois --pixel-size-um 2 -o out") == 0
    return tmp_path / "out"


def test_command_writes_tables_and_exports(output_directory):
    (patient,) = read_rows(output_directory / "patients.csv")
    assert float(patient["density_per_mm2"]) == pytest.approx(6 / (165 * 160 * 4e-6), rel=1e-5)
    features = json.loads((output_directory / "a" / "objects.geojson").read_text())["features"]
    assert len(features) == len(read_rows(output_directory / "a" / "objects.csv")) == 4
    assert {"rois.zip", "classes.csv"} <= {path.name for path in (output_directory / "a").iterdir()}
    assert len(hm.load_objects(output_directory)) == 6


def test_review_edits_reach_the_tables(output_directory):
    editor = open_editor(output_directory / "a")
    editor.add_edit("reject", [(90, 25)])
    editor.add_edit("exclude", [(0, 0), (40, 0), (40, 120), (0, 120)])
    update_tables(output_directory)
    row = read_rows(output_directory / "summary.csv")[0]
    assert (row["count"], row["corrected_count"]) == ("4", "2")
    assert float(row["corrected_area_mm2"]) == pytest.approx(float(row["area_mm2"]) * 3 / 4)


@pytest.mark.parametrize(
    ("image", "options", "message"),
    [
        (IMAGE, {"split_touching": True}, "requires --objects"),
        (IMAGE, {"objects": True, "classes": 2, "object_class": 3}, "object_class"),
        (IMAGE, {"objects": True, "min_diameter_um": 3}, "requires the spacing"),
        (IMAGE, {"z_step_um": 0}, "z_step_um"),
        (IMAGE[25], {"objects": True}, "spatial axes"),
    ],
)
def test_invalid_options_raise_input_error(image, options, message):
    with pytest.raises(hm.InputError, match=message):
        hm.segment(image, **options)
