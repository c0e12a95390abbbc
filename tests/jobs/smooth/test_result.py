import csv

import numpy as np
import PIL.Image
import pytest

import histomode as hm
from histomode._cli.main import main


def make_noise(*shape):
    return np.random.default_rng(0).integers(90, 130, shape, np.uint8)


def test_colours_are_filtered_together():
    pixels = make_noise(20, 24, 3)
    expected = hm.filter_mean_shift(pixels, 3, 30, channel_axis=-1)
    result = hm.smooth(hm.Image(pixels, "YXS"), spatial_radius=3, range_radius=30)
    np.testing.assert_array_equal(result.image, expected)
    np.testing.assert_array_equal(result.overlay, np.hstack([pixels, expected]))
    joined = hm.smooth(pixels, channel_axis=-1, join_channels=True, spatial_radius=3, range_radius=30)
    np.testing.assert_array_equal(joined.image, expected)


def test_each_channel_and_frame_is_filtered_with_physical_radii():
    pixels = make_noise(2, 5, 3, 12, 14)
    image = hm.Image(pixels, "TZCYX", spacing_um=(1.0, 0.5, 0.5), channel_names=("a", "b", "c"))
    result = hm.smooth(image, spatial_radius=4)
    for part in result.parts:
        index = np.s_[part["frame"], :, "abc".index(part["channel"])]
        np.testing.assert_array_equal(result.image[index], hm.filter_mean_shift(pixels[index], (2, 4, 4)))
    assert len(result.parts) == 6
    slices = hm.smooth(image, spatial_radius=4, per_slice=True, channel="B").image
    np.testing.assert_array_equal(slices[1, 2], hm.filter_mean_shift(pixels[1, 2, 1], 4))


def test_each_channel_has_its_own_range_for_all_its_frames():
    pixels = make_noise(2, 2, 20, 20).astype(np.uint16)
    pixels[:, 1] *= 2
    pixels[1] += 12
    radii = [part["range_radius"] for part in hm.smooth(hm.Image(pixels, "TCYX")).parts]
    assert radii == pytest.approx([3, 3, 90 / 17, 90 / 17])


def test_transparent_pixels_are_excluded():
    pixels = make_noise(20, 20)
    result = hm.smooth(hm.Image(pixels, "YX", mask=np.tile(np.arange(20) < 9, (20, 1))))
    np.testing.assert_array_equal(result.image, np.hstack([hm.filter_mean_shift(pixels[:, :9]), pixels[:, 9:]]))
    assert result.notes[0].code == "transparent_pixels"


@pytest.mark.parametrize("axes", ["X", "ZX", "XS", "CYX", "TZYXS"])
def test_any_axes_round_trip(axes, tmp_path):
    result = hm.smooth(hm.Image(make_noise(*[3] * len(axes)), axes))
    np.testing.assert_array_equal(hm.load_result(result.save(tmp_path)).image, result.image, strict=True)


def test_constant_image_gets_note():
    assert hm.smooth(np.zeros((5, 5), np.uint8)).notes[0].code == "unchanged"


def test_the_command_writes_the_image_and_its_passes(tmp_path):
    pixels, output_directory = make_noise(30, 30), tmp_path / "out"
    PIL.Image.fromarray(pixels).save(tmp_path / "noise.png")
    assert main(["smooth", str(tmp_path / "noise.png"), "--recursive", "-o", str(output_directory)]) == 0
    expected, result = hm.filter_mean_shift_recursive(pixels), hm.load_result(output_directory)
    np.testing.assert_array_equal(PIL.Image.open(next(output_directory.glob("*/smoothed.png"))), expected.image)
    assert result.entropies == list(expected.entropies)
    (row,) = csv.DictReader((output_directory / "summary.csv").read_text("utf-8-sig").splitlines())
    assert (row["status"], int(row["passes"])) == ("ok", len(expected.entropies))
    assert "Entropy by pass" in (output_directory / "report.html").read_text()
