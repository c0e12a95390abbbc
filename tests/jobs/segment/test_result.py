import csv
import pickle

import matplotlib
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from matplotlib import pyplot

import histomode as hm
from histomode._cli.main import main
from histomode._jobs.segment.model import fit_model
from histomode._jobs.segment.options import SegmentOptions

TRUTH = np.repeat([1, 2], [6000, 4000]).reshape(100, 100)


def make_two_clusters(deviation=4, truth=TRUTH):
    return np.random.default_rng(0).normal(60 + 40 * truth, deviation).round().astype(np.uint16)


def read_rows(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("options", [{}, {"classes": 2}, {"refine": "relax"}, {"method": "triangle"}])
@pytest.mark.parametrize("where", [np.s_[99, 5], np.s_[99, :10], np.s_[90:93, :3]])
def test_hot_pixels_get_no_separate_class(options, where):
    image = make_two_clusters()
    image[where] = 65_535
    result = hm.segment(image, **options)
    assert (result.labels == TRUTH).mean() > 0.99
    assert "hot_pixels" in [note.code for note in result.notes]
    assert sum(row["pixels"] for row in result.table) == image.size


def test_a_small_saturated_object_keeps_its_class_unless_the_clusters_need_them_all():
    truth = np.kron(TRUTH, np.ones((3, 3), int))
    image = make_two_clusters(truth=truth)
    image[-8:, :8] = 4095
    assert (hm.segment(image, 2).labels == truth).all()
    for classes in (3, "auto"):
        np.testing.assert_array_equal(hm.segment(image, classes).labels == 3, image == 4095)
    np.testing.assert_array_equal(hm.segment(image[-100:], 2).labels == 2, image[-100:] == 4095)


def test_a_clean_image_gets_the_exact_thresholds():
    image = make_two_clusters(12)
    assert hm.segment(image, 4).thresholds.tolist() == hm.find_thresholds(image, 4).thresholds.tolist()


@pytest.mark.parametrize("options", [{"refine": "relax"}, {"mean_shift_radius": 3, "range_radius": 40}])
def test_relaxation_and_mean_shift_remove_noise(options):
    image = make_two_clusters(13)
    assert (hm.segment(image, 2).labels == TRUTH).mean() < 0.95
    for classes in (2, "auto"):
        assert (hm.segment(image, classes, **options).labels == TRUTH).mean() > 0.985


@pytest.mark.parametrize("options", [{"refine": "relax"}, {"mean_shift_radius": 6, "range_radius": 40}])
def test_denoising_recovers_class_count_under_heavy_noise(options):
    assert hm.segment(make_two_clusters(22, TRUTH + 2), **options).classes == 2
    assert hm.segment(make_two_clusters(22, TRUTH * 0 + 3), **options).classes == 1


def test_masked_pixels_are_excluded_from_mean_shift():
    image, mask = np.full((20, 20), 100, np.uint8), np.tri(20, dtype=bool)
    image[~mask] = 110
    assert [row["mean"] for row in hm.segment(image, mask=mask, mean_shift_radius=3).table] == [100]


def test_sizes_are_physical_only_when_the_spacing_is_known():
    assert hm.segment(make_two_clusters()).table[1]["area_um2"] is None
    assert hm.segment(make_two_clusters(), pixel_size_um=0.5).table[1]["area_um2"] == 1000
    stack = hm.Image(np.stack([make_two_clusters()] * 3), "ZYX", spacing_um=(2, 0.5, 0.5))
    assert hm.segment(stack).summary["class_2_volume_um3"] == 6000


@pytest.mark.parametrize(("axes", "per_slice"), [("ZYX", True), ("TYX", False), ("YXT", False)])
def test_frames_and_slices_get_their_own_thresholds(axes, per_slice):
    axis_index = axes.index(axes.strip("YX"))
    fading = np.stack([make_two_clusters() + offset for offset in (80, 40, 0)], axis_index)
    result = hm.segment(hm.Image(fading, axes), 2, per_slice=per_slice, mask=TRUTH > 0)
    np.testing.assert_array_equal(result.labels, np.stack([TRUTH] * 3, axis_index))
    np.testing.assert_allclose(result.thresholds, [[200], [160], [120]], atol=1)


def test_an_empty_slice_has_one_class_and_a_note():
    result = hm.segment(np.stack([make_two_clusters(), make_two_clusters(truth=TRUTH * 0 + 1)]), per_slice=True)
    assert np.isnan(result.thresholds).tolist() == [[False], [True]]
    assert result.notes[-1].code == "varying_class_count"


def test_a_channel_is_chosen_by_name_or_index():
    image = hm.Image(np.stack([make_two_clusters().T, make_two_clusters()]), "CYX", channel_names=("DAPI", "GFP"))
    for result in (hm.segment(image, channel="gfp"), hm.segment(image.data, channel=1, channel_axis=0)):
        np.testing.assert_array_equal(result.labels, TRUTH)
    with pytest.raises(hm.InputError, match="DAPI"):
        hm.segment(image)


def test_rgb_image_is_segmented_by_luma():
    colours = np.array([[0, 0, 0], [255, 0, 0], [0, 255, 0]], np.uint8)
    result = hm.segment(hm.Image(colours[TRUTH], "YXS"))
    assert [row["mean"] for row in result.table] == [77, 149]
    assert result.notes[0].code == "rgb_brightness"


def test_a_mask_file_and_transparency_both_give_label_0(tmp_path):
    mask, opaque = np.ones((2, 100, 100), bool)
    mask[:10], opaque[-10:] = False, False
    tifffile.imwrite(tmp_path / "mask.tif", mask.astype(np.uint8))
    image = hm.Image(np.where(mask & opaque, make_two_clusters(), 9000), "YX", mask=opaque)
    np.testing.assert_array_equal(hm.segment(image, mask=tmp_path / "mask.tif").labels, TRUTH * mask * opaque)


def test_model_from_tile_histograms_matches_in_memory_labels():
    image, options = make_two_clusters(7), SegmentOptions(refine="mixture")
    image[3, 3] = 65_535
    tiles = np.split(image, [30, 70])
    model = fit_model(sum(map(hm.Histogram.of, tiles)), ((tile, None) for tile in tiles), options)
    labels = np.vstack([model.label(tile, None) for tile in tiles])
    np.testing.assert_array_equal(labels, hm.segment(image, refine="mixture").labels)


@pytest.mark.parametrize("refine", ["none", "relax"])
@given(
    arrays(float, array_shapes(max_dims=3, max_side=9), elements=st.floats(width=32) | st.just(np.nan)),
    st.sampled_from(["auto", 1, 3]),
)
def test_any_array_is_labelled_and_drawn(refine, image, classes):
    result = hm.segment(image, classes, refine=refine)
    np.testing.assert_array_equal(result.labels > 0, np.isfinite(image))
    assert [row["pixels"] for row in result.table] == np.bincount(result.labels.ravel())[1:].tolist() + [0] * (
        result.classes - int(result.labels.max())
    )
    assert result.overlay.shape[-1] == 3


def test_256_classes_round_trip(tmp_path):
    result = hm.segment(np.arange(256, dtype=np.uint8).reshape(16, 16), 256)
    for copy in (hm.load_result(result.save(tmp_path)), pickle.loads(pickle.dumps(result))):
        assert copy.labels.ravel().tolist() == list(range(1, 257))
        assert (copy.thresholds.tolist(), copy.table) == (result.thresholds.tolist(), result.table)


def test_command_handles_constant_image_and_draws_all_methods(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    tifffile.imwrite("cells.tif", make_two_clusters())
    tifffile.imwrite("flat.tif", np.zeros((20, 20), np.uint8))
    assert main("segment flat.tif cells.tif --classes 2 --refine mixture --try-all -o out") == 0
    assert "cells.tif: 2 classes, thresholded at 120" in capsys.readouterr().out
    rows = {row["image"]: row for row in read_rows(tmp_path / "out" / "summary.csv")}
    assert (rows["cells.tif"]["class_2_pixels"], rows["flat.tif"]["classes"]) == ("4000", "1")
    assert "same value" in rows["flat.tif"]["notes"]
    assert [row["pixels"] for row in read_rows(tmp_path / "out" / "cells" / "classes.csv")] == ["6000", "4000"]

    matplotlib.use("agg")
    result = hm.load_result("out/cells")
    legend = result.plot().axes[1].get_legend()
    assert {text.get_text() for text in legend.get_texts()} == {"mixture", "threshold", "mean"}
    assert result.plot_methods().axes[0].images
    pyplot.close("all")


@pytest.mark.parametrize(
    "options",
    [
        {"classes": "many"},
        {"classes": 0},
        {"classes": 3, "method": "yen"},
        {"refine": "yes"},
        {"range_radius": 5},
        {"mask": np.ones((3, 3))},
        {"colour": 1},
    ],
)
def test_invalid_options_raise_input_error(options):
    with pytest.raises(hm.InputError):
        hm.segment(TRUTH, **options)
