"""The public interface of count_nuclei: options, channels, units, time series and files."""

import csv

import numpy as np
import pytest
import tifffile
from nucleus_phantom import make_nuclei

import histomode as hm
from histomode._cli.main import main
from histomode._jobs.nuclei import result as result_module
from histomode._jobs.nuclei import tiled

FIELD, TRUTH = make_nuclei((160, 200), 12)
MARKER = (TRUTH % 2 * 50).astype(np.float32)


def test_dna_channel_is_selected_and_all_channels_are_measured():
    image = hm.Image(np.stack([MARKER, FIELD]), "CYX", spacing_um=(0.5, 0.5), channel_names=("GFP", "DAPI"))
    result = hm.count_nuclei(image)
    assert result.count == 12
    assert "DAPI" in result.notes[0]
    assert np.count_nonzero(result.objects["mean_GFP"] > 25) == 6
    assert result.objects["total_DAPI"][0] == pytest.approx(FIELD[result.labels == 1].sum())
    assert result.summary["density_per_mm2"] == pytest.approx(12 / (0.08 * 0.1))
    assert result.summary["median_diameter_um"] == pytest.approx(12, rel=0.1)


def test_array_channels_require_channel_axis_and_channel():
    two_channels = np.dstack([MARKER, FIELD])
    assert hm.count_nuclei(two_channels, channel_axis=-1, channel=1).count == 12
    with pytest.raises(hm.InputError, match="several channels"):
        hm.count_nuclei(two_channels, channel_axis=-1)
    with pytest.raises(hm.InputError, match="channel_axis"):
        hm.count_nuclei(two_channels)


def test_diameter_option_overrides_estimate():
    assert hm.count_nuclei(FIELD).diameter_px == pytest.approx(24, rel=0.1)
    result = hm.count_nuclei(FIELD, diameter_um=10, pixel_size_um=0.5)
    assert (result.diameter_px, result.count) == (20, 12)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"diameter_um": 10}, "needs the pixel size"),
        ({"diameter_um": 1, "pixel_size_um": 2}, "at least 3"),
        ({"diameter_um": 10, "diameter_px": 20}, "not both"),
        ({"diameter_px": 1e9}, "specify a smaller one"),
        ({"min_confidence": 2}, "at most 1"),
        ({"channel": "DAPI"}, "no channel"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(hm.InputError, match=message):
        hm.count_nuclei(FIELD, **options)


def test_exclude_border_removes_clipped_nuclei():
    crop = FIELD[20:140, 30:170]
    all_nuclei, interior = hm.count_nuclei(crop), hm.count_nuclei(crop, exclude_border=True)
    expected = all_nuclei.objects[~all_nuclei.objects["touches_border"]]
    assert 0 < interior.count == len(expected) == interior.labels.max() < all_nuclei.count
    np.testing.assert_array_equal(interior.objects["confidence"], expected["confidence"])


def test_min_confidence_selects_objects_down_to_zero():
    image = np.pad(FIELD, ((0, 0), (0, 40)), constant_values=200)
    image[76:85, 216:225] = 1100
    confidence = hm.count_nuclei(image, min_confidence=0).objects["confidence"]
    assert len(confidence) == 13
    assert hm.count_nuclei(image, min_confidence=confidence.min() + 1e-9).count == 12


def test_note_names_the_empty_frames():
    empty = np.full_like(FIELD, 200)
    (note,) = hm.count_nuclei(hm.Image(np.stack([empty, FIELD, empty]), "TYX")).notes
    assert note.startswith("Frames 0, 2 (from 0): Nothing")


def test_deep_stack_is_read_in_slabs_and_matches_the_count_in_memory(tmp_path, monkeypatch):
    stack, _ = make_nuclei((200, 64, 64), 80, (5, 16, 16))
    tifffile.imwrite(tmp_path / "deep.tif", stack, imagej=True, metadata={"axes": "ZYX"})
    expected = hm.count_nuclei(stack)
    depths, detect = [], tiled.detect_nuclei

    def record_depth(image, *arguments, **keywords):
        depths.append(image.sizes["Z"])
        return detect(image, *arguments, **keywords)

    monkeypatch.setattr(tiled, "detect_nuclei", record_depth)
    monkeypatch.setattr(result_module, "_MAX_IN_MEMORY_VOXELS", 1000)
    result = hm.count_nuclei(tmp_path / "deep.tif")
    assert max(depths) < 70
    assert hm.compare_labels(result.labels[...], expected.labels).f1 == 1
    np.testing.assert_allclose(result.objects["z_px"], hm.measure_objects(result.labels[...])["z_px"])


def test_saturation_adds_note():
    assert not hm.count_nuclei(FIELD).notes
    assert hm.count_nuclei(FIELD.clip(0, 1100)).notes[0].code == "saturation"


def test_stack_has_physical_volumes_in_any_axis_order():
    stack, truth = make_nuclei((16, 80, 90), 6, (6, 20, 20))
    result = hm.count_nuclei(stack, pixel_size_um=0.5, z_step_um=2)
    assert result.objects["volume_um3"].sum() == pytest.approx(np.count_nonzero(truth) * 0.5, rel=0.2)
    transposed = hm.count_nuclei(hm.Image(stack.T, "XYZ", spacing_um=(0.5, 0.5, 2)))
    np.testing.assert_array_equal(transposed.labels.T, result.labels)


def test_cli_counts_each_frame_of_time_series(tmp_path):
    series = np.stack([FIELD, np.full_like(FIELD, 200), FIELD[::-1] / 3])
    tifffile.imwrite(tmp_path / "cells.tif", series, imagej=True, metadata={"axes": "TYX"})
    assert main(["nuclei", str(tmp_path / "cells.tif"), "-o", str(tmp_path / "out")]) == 0
    with (tmp_path / "out" / "cells" / "frames.csv").open(encoding="utf-8-sig") as file:
        assert [row["count"] for row in csv.DictReader(file)] == ["12", "0", "12"]
    loaded = hm.load_result(tmp_path / "out")
    np.testing.assert_array_equal(loaded.labels, hm.count_nuclei(tmp_path / "cells.tif").labels)
    assert loaded.objects["frame"].tolist() == [0] * 12 + [2] * 12
