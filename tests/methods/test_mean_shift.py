"""Each new lane type, channel count or dimension costs a compile, so the cases share a few."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mean_shift_reference import filter_reference, trace_paths
from scipy import ndimage

import histomode as hm
from histomode._methods.mean_shift import passes

BYTES = np.random.default_rng(0).integers(0, 256, (11, 13), dtype=np.uint8)


def make_texture(shape, seed=0):
    """Blobs with noise, from 0 to 255."""
    random = np.random.default_rng(seed)
    blobs = ndimage.gaussian_filter(random.normal(size=shape), 3)
    return (128 + 70 * blobs / blobs.std() + random.normal(0, 6, shape)).clip(0, 255).astype(np.uint8)


def assert_matches_reference(image, spatial_radius, range_radius, channel_axis=None):
    actual = hm.filter_mean_shift(image, spatial_radius, range_radius, channel_axis=channel_axis)
    expected = filter_reference(image, spatial_radius, range_radius, channel_axis)
    np.testing.assert_array_equal(actual, expected, strict=True)


@given(
    st.tuples(st.integers(1, 14), st.integers(1, 14)),
    st.sampled_from([0, 1, 1.5, 2, 3.7, 12, 1e12, (1, 4), (2.5, 0)]),
    st.sampled_from([0, 1, 7.5, 15, 40, 63]),
    st.sampled_from([(0, 256), (100, 156), (0, 40), (230, 256)]),
    st.integers(0, 99),
)
def test_uint8_matches_reference(shape, spatial_radius, range_radius, limits, seed):
    assert_matches_reference(
        np.random.default_rng(seed).integers(*limits, shape, np.uint8), spatial_radius, range_radius
    )


@pytest.mark.parametrize(("shape", "spatial_radius"), [((70, 9), 12), ((5, 600), 2), ((12, 70), 7)])
def test_paths_across_tiles_and_constant_regions_match_reference(shape, spatial_radius):
    image = make_texture(shape)
    assert_matches_reference(np.where(image > 150, image, 0), spatial_radius, 15)


@pytest.mark.parametrize("dtype", ["u2", "i2", ">u2", ">i2", "i4", "u8", "i8"])
@pytest.mark.parametrize("end", ["min", "max"])
def test_16_bit_range_at_dtype_limits_matches_reference(dtype, end):
    levels = BYTES.astype(object) * 257
    levels[0, :2] = 0, 65535
    offset = np.iinfo(dtype).min if end == "min" else np.iinfo(dtype).max - 65535
    assert_matches_reference((levels + offset).astype(dtype), 4, 9000)


def test_64_bit_levels_do_not_overflow():
    assert_matches_reference(BYTES.astype(np.int64) * 2**26 - 2**59, 3, 2**31 + 0.5)


def test_int8_and_bool_match_reference():
    assert_matches_reference(BYTES.view(np.int8), 3, 40)
    assert_matches_reference(BYTES > 100, 2, 1)
    np.testing.assert_array_equal(hm.filter_mean_shift(BYTES > 100), BYTES > 100, strict=True)


def test_huge_radii_give_the_mean():
    image = np.full((150, 200), 255, np.uint8)
    image[:, :10] = 0
    assert (hm.filter_mean_shift(image, 1e300, 1e300) == round(image.mean())).all()


@pytest.mark.parametrize(("channel_axis", "range_radius"), [(-1, 26), (0, 70.7), (1, 120)])
def test_colour_uses_a_euclidean_ball(channel_axis, range_radius):
    colours = np.stack([make_texture((13, 12), seed) for seed in range(3)], channel_axis)
    assert_matches_reference(colours, 2.5, range_radius, channel_axis)


@pytest.mark.parametrize("max_level", [255, 256, 1023])
def test_colour_differences_whose_squares_overflow_are_out_of_range(max_level):
    colours = np.random.default_rng(0).choice(np.array([0, 3, max_level - 3, max_level], np.uint16), (9, 9, 3))
    assert_matches_reference(colours, 3, 26, channel_axis=-1)


@pytest.mark.parametrize("range_radius", [1, 15, 63])
def test_sums_at_the_top_of_the_range_do_not_overflow(range_radius):
    image = np.full((34, 34), range_radius, np.uint8)
    image[16, 16] = image[:, -2:] = 0
    assert_matches_reference(image, 18, range_radius)


def test_five_uint16_channels_match_reference():
    channels = np.stack([make_texture((9, 10), seed) for seed in range(5)]).astype(np.uint16) * 257
    assert_matches_reference(channels, 3, 20000, channel_axis=0)


def test_single_channel_equals_greyscale():
    actual = hm.filter_mean_shift(BYTES[..., None], channel_axis=2)
    np.testing.assert_array_equal(actual[..., 0], hm.filter_mean_shift(BYTES))


@pytest.mark.parametrize("spatial_radius", [1, 3**0.5, 3, (1, 3, 2), (0, 2, 2), 100])
def test_stack_matches_reference(spatial_radius):
    assert_matches_reference(make_texture((4, 9, 7)), spatial_radius, 20)


def test_a_cycle_ends_at_its_lowest_level():
    image = np.random.default_rng(439).integers(0, 60, (6, 6), np.uint8)
    cycles = {tuple(sorted(path[end:])) for path, end in trace_paths(image, 2, 12)}
    assert ((2, 2, 13), (3, 2, 15)) in cycles
    assert_matches_reference(image, 2, 12)


def test_result_is_independent_of_thread_count_and_graph_capacity(set_threads, monkeypatch):
    image = make_texture((300, 500))
    set_threads(1)
    expected = hm.filter_mean_shift(image)
    set_threads(5)
    monkeypatch.setattr(passes, "_VISITS_PER_PIXEL", 1)
    np.testing.assert_array_equal(hm.filter_mean_shift(image), expected)


def test_a_crop_agrees_away_from_its_edges():
    image = make_texture((150, 170))
    full, crop = hm.filter_mean_shift(image, 3), hm.filter_mean_shift(image[13:, 27:], 3)
    np.testing.assert_array_equal(crop[40:, 40:], full[53:, 67:])


def test_read_only_view_equals_copy():
    view = make_texture((30, 40)).T[::-2, ::3]
    view.flags.writeable = False
    np.testing.assert_array_equal(hm.filter_mean_shift(view), hm.filter_mean_shift(view.copy()))


def test_a_step_wider_than_the_range_radius_is_kept():
    step = np.repeat(np.array([1000, 1400], np.uint16), 200).reshape(20, 20)
    np.testing.assert_array_equal(hm.filter_mean_shift(step, 12, 100), step)
    np.testing.assert_array_equal(hm.filter_mean_shift(step / 3), step / 3)


@pytest.mark.parametrize(("dtype", "scale"), [("f4", 1 / 255), (">f8", 1e-100), ("f8", 1e100), ("f2", 1)])
def test_floats_match_finely_quantized_integers(dtype, scale):
    image = make_texture((30, 30)) // 2
    expected = hm.filter_mean_shift(image.astype(np.uint16) * 256, 5, 2048) / 256
    actual = hm.filter_mean_shift((image * float(scale)).astype(dtype), 5, 8 * scale)
    assert actual.dtype == dtype
    np.testing.assert_allclose(actual / scale, expected, atol=0.07 if dtype == "f2" else 1e-4)


@pytest.mark.parametrize("excluded_value", [np.nan, np.inf, -np.inf, -3e38])
def test_non_finite_and_huge_floats_are_excluded(excluded_value):
    image = make_texture((30, 30)).astype(np.float32)
    masked = np.zeros(image.shape, bool)
    masked[5, 5] = masked[20:] = True
    actual = hm.filter_mean_shift(np.where(masked, np.float32(excluded_value), image), 5, 15)
    np.testing.assert_array_equal(actual[masked], np.float32(excluded_value))
    expected = hm.filter_mean_shift(np.ma.masked_array(image, masked)[:20], 5, 15)
    np.testing.assert_array_equal(actual[~masked], expected[~masked[:20]])


def test_masked_pixels_are_excluded():
    image = make_texture((20, 20))
    masked = np.broadcast_to(np.arange(20) >= 12, image.shape)
    actual = hm.filter_mean_shift(np.ma.masked_array(image, masked), 4)
    np.testing.assert_array_equal(actual, np.hstack([hm.filter_mean_shift(image[:, :12], 4), image[:, 12:]]))


@pytest.mark.parametrize("value", [np.uint8(7), 0.0, 0.1, np.nan, 2**40])
def test_constant_image_is_unchanged(value):
    image = np.full((3, 4), value)
    actual = hm.filter_mean_shift_recursive(image)
    np.testing.assert_array_equal(actual.image, image)
    assert actual.entropies == (0, 0)


def test_default_range_radius_ignores_hot_pixel():
    image = make_texture((60, 60)).astype(np.uint16) * 16 + 100
    assert np.ptp(image) == 255 * 16
    image[3, 3] = 65535
    assert hm.filter_mean_shift_recursive(image, max_passes=1).range_radius == 15 * 16
    assert hm.filter_mean_shift_recursive(BYTES // 9, max_passes=1).range_radius == 15


def test_recursion_repeats_filter_until_entropy_converges():
    image = make_texture((50, 60))
    actual = hm.filter_mean_shift_recursive(image, 5, tolerance=0.01)
    for entropy in actual.entropies:
        image = hm.filter_mean_shift(image, 5)
        fractions = np.unique(image, return_counts=True)[1] / image.size
        assert entropy == pytest.approx(-np.sum(fractions * np.log2(fractions)))
    np.testing.assert_array_equal(actual.image, image)
    changes = np.abs(np.diff(actual.entropies))
    assert changes[-1] <= 0.01 < changes[:-1].min()
    assert actual.converged
    assert not actual.notes


def test_pass_limit_adds_note():
    actual = hm.filter_mean_shift_recursive(make_texture((50, 60)), max_passes=2)
    assert (len(actual.entropies), actual.converged) == (2, False)
    assert actual.notes[0].code == "entropy_not_converged"


@pytest.mark.parametrize("scale", [np.uint16(257), 1 / 255])
def test_entropy_has_256_bins_at_any_depth(scale):
    image = make_texture((60, 60))
    expected = hm.filter_mean_shift_recursive(image, 3, 0).entropies
    assert hm.filter_mean_shift_recursive(image * scale, 3, 0).entropies == pytest.approx(expected)


@pytest.mark.parametrize(
    ("image", "options", "message"),
    [
        (np.zeros(5), {}, "2 or 3 spatial axes"),
        (np.zeros((2, 2, 2, 2)), {}, "channel_axis"),
        (np.zeros((0, 4)), {}, "shape"),
        (np.zeros((4, 4), complex), {}, "real numbers"),
        (BYTES, {"channel_axis": 2}, "channel_axis"),
        (BYTES, {"spatial_radius": -1}, "spatial_radius"),
        (BYTES, {"spatial_radius": None}, "spatial_radius"),
        (BYTES, {"spatial_radius": (1, 2, 3)}, "each of the 2"),
        (BYTES, {"range_radius": np.nan}, "range_radius"),
        (BYTES, {"max_passes": 0}, "max_passes"),
        (BYTES, {"tolerance": -1}, "tolerance"),
        (np.zeros((3000, 3000), np.uint8), {"spatial_radius": 1e6}, "lower --spatial-radius"),
    ],
)
def test_invalid_input_raises_input_error(image, options, message):
    with pytest.raises(hm.InputError, match=message):
        hm.filter_mean_shift_recursive(image, **options)


@pytest.mark.parametrize("has_avx512", [False, True])
def test_generic_cpu_target_gives_same_result_in_both_block_layouts(has_avx512, tmp_path):
    image = make_texture((40, 90))
    np.save(tmp_path / "image.npy", image)
    script = (
        f"import numpy, histomode; from histomode._compiler import simd; simd.has_avx512 = lambda: {has_avx512}\n"
        "numpy.save('out', histomode.filter_mean_shift(numpy.load('image.npy')))"
    )
    environment = {
        "NUMBA_CPU_NAME": "generic",
        "NUMBA_CACHE_DIR": str(tmp_path),  # The cache key does not include the patched function.
        "PYTHONPATH": str(Path(hm.__file__).parents[1]),
    }
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=os.environ | environment, check=True)
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), hm.filter_mean_shift(image))
