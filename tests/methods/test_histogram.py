import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import histomode as hm
from histomode._methods.thresholds import blocks, counting
from histomode._methods.thresholds.labelling import apply_thresholds

RANDOM = np.random.default_rng(0)


def assert_exact_counts(histogram, values):
    levels, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    assert histogram.levels.tolist() == levels.tolist()
    assert histogram.counts.tolist() == counts.tolist()


def assert_histograms_equal(first, second):
    assert first.bin_width == second.bin_width
    for name in ("levels", "lows", "counts"):
        np.testing.assert_array_equal(getattr(first, name), getattr(second, name))


@pytest.mark.parametrize("dtype", ["?", "u1", "i1", "u2", ">i2", "i4", "u8", "f2", ">f4", "f8"])
def test_histogram_is_exact_for_any_dtype_and_layout(dtype):
    image = RANDOM.integers(0 if "u" in dtype else -100, 100, (41, 53, 3)).astype(dtype)
    mask = RANDOM.random(image.shape) < 0.7
    mask[:10], mask[10:20] = True, False
    for view in (np.s_[...], np.s_[::-1, ::2, 1]):
        assert_exact_counts(hm.Histogram.of(image[view].T), image[view])
        assert_exact_counts(hm.Histogram.of(image[view], mask[view]), image[view][mask[view]])


@pytest.mark.parametrize(("dtype", "stop"), [("u1", 256), ("i1", 3), ("u2", 65_536), ("u2", 40), ("f8", 900)])
def test_large_histogram_is_exact_for_any_thread_count(dtype, stop, set_threads):
    image = RANDOM.integers(0, stop, 4_300_001).astype(dtype)
    image[1000:900_000] = 1
    image[-400_000::2] = 2
    for count in (1, 3):
        set_threads(count)
        histogram = hm.Histogram.of(image[1:] if count == 1 else image[:0:-1])
        np.testing.assert_array_equal(
            histogram.counts, np.bincount(image[1:].astype(int))[histogram.levels.astype(int)]
        )
    assert hm.Histogram.of(image).total == image.size


@pytest.mark.parametrize("dtype", ["u1", "u2"])
@pytest.mark.parametrize("block_count", [4, 5])
def test_histogram_is_exact_when_counters_are_flushed(dtype, block_count, set_threads, monkeypatch):
    set_threads(1)
    monkeypatch.setattr(blocks, "_BLOCK_BYTES", 50_001)
    monkeypatch.setattr(counting, "_BLOCKS_PER_TABLE", 2)
    image = RANDOM.integers(0, 256, block_count * (50_001 // np.dtype(dtype).itemsize), dtype)
    assert_exact_counts(hm.Histogram.of(image), image)


def test_histogram_excludes_masked_array_elements():
    assert hm.Histogram.of(np.ma.masked_equal([1, 2, 9], 9)).levels.tolist() == [1, 2]


@pytest.mark.parametrize("dtype", ["f4", "f8", "i8"])
def test_binned_tile_histograms_sum_to_image_histogram(dtype):
    values = (RANDOM.normal(size=1_200_000) * 1e6).astype(dtype)
    values[:3] = 1e15, 2e15, -1e14
    full = hm.Histogram.of(values)
    assert 32_768 <= len(full) <= 65_536
    assert full.bin_width <= 256  # Outliers cost no resolution.
    assert_histograms_equal(full, sum(map(hm.Histogram.of, np.split(values, [5, 40_000, 700_000]))))
    ends = np.searchsorted(np.sort(values), full.levels, "right")
    np.testing.assert_array_equal(np.cumsum(full.counts), ends)


@given(st.lists(st.floats(-1e9, 1e9), min_size=1, max_size=200), st.integers(2, 20))
def test_bins_contain_their_values_and_have_minimum_width(values, limit):
    values = np.round(values, 6)
    histogram = hm.Histogram.of(values, max_levels=limit)
    assert len(histogram) <= limit
    mask = (values >= histogram.lows[:, None]) & (values <= histogram.levels[:, None])
    assert mask.sum(axis=1).tolist() == histogram.counts.tolist()
    if histogram.bin_width:
        assert np.unique(np.floor(2 * values / histogram.bin_width)).size > limit


def test_from_counts_accepts_unsorted_levels_and_frequencies():
    histogram = hm.Histogram.from_counts([0.25, 0, 0.5, 0.25], [9, 4, 1, 9])
    assert (histogram.levels.tolist(), histogram.counts.tolist()) == ([1, 9], [0.5, 0.5])


@pytest.mark.parametrize(
    "call",
    [
        lambda: hm.Histogram.of(["a"]),
        lambda: hm.Histogram.of([1j]),
        lambda: hm.Histogram.of([[1], [1, 2]]),
        lambda: hm.Histogram.of([0, 1e300]),
        lambda: hm.Histogram.of([1, 2], mask=[True]),
        lambda: hm.Histogram.of([1, 2], max_levels=0),
        lambda: hm.Histogram.from_counts([1, -1]),
        lambda: hm.Histogram.from_counts([1, 1], [0, 1, 2]),
    ],
)
def test_invalid_input_raises_input_error(call):
    with pytest.raises(hm.InputError):
        call()


@given(st.sampled_from(["u1", "i2", ">u2", "f4"]), st.lists(st.floats(-7e4, 7e4), max_size=5))
def test_apply_thresholds_matches_searchsorted_for_any_dtype(dtype, thresholds):
    thresholds = np.sort(thresholds)
    with np.errstate(invalid="ignore"):
        image = np.r_[RANDOM.uniform(-300, 300, 5000), thresholds].astype(dtype)
    mask = RANDOM.random(image.size) < 0.9
    expected = (np.searchsorted(thresholds, image.astype(float)) + 1) * mask
    np.testing.assert_array_equal(apply_thresholds(image, thresholds, mask), expected)


def test_thresholding_allocates_no_image_sized_temporary(set_threads):
    set_threads(2)
    image = np.zeros((4096, 8192), ">u2")[:, ::2]
    image[::3] = 9
    hm.find_thresholds(image, 2).apply(image[:9])
    tracemalloc.start()
    labels = hm.find_thresholds(image, 2).apply(image)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * labels.nbytes
    np.testing.assert_array_equal(labels, 1 + (image > 0))
