import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

import histomode as hm
from histomode._core.boxes import Box
from histomode._measure.object_set import ObjectSet
from histomode._ndimage.lazy_labels import LazyLabels
from histomode._ndimage.run_length import Runs
from histomode._ndimage.run_sets import compute_union
from histomode._tiling.plan import Tiling
from histomode._tiling.seams import partition_objects, stitch_tiles
from histomode._tiling.tasks import TaskRunner

seeds = st.integers(0, 2**32 - 1)
FULL_CONNECTIVITY = np.ones((3, 3))


def make_object_set(labels):
    return ObjectSet(Runs.from_labels(labels), hm.measure_objects(labels))


@given(seeds, st.floats(0.1, 0.55), st.sampled_from([0, 1500, 10**6]))
def test_stitched_tiles_match_whole_image_labels(seed, density, max_window_pixels):
    mask = np.random.default_rng(seed).random((50, 70)) < density
    tiling = Tiling(Box(0, 0, 50, 70), tile_size=20, halo=4, alignment=2)

    def detect(window):
        return make_object_set(ndimage.label(mask[window.slices], FULL_CONNECTIVITY)[0]).translate(
            window, tiling.bounds, None
        )

    def assemble(fragments, _holes):
        return make_object_set(compute_union(fragments.runs).to_labels())

    detections = [partition_objects(detect(tile.window), tile, tiling) for tile in tiling.cover_mask(mask, 1)]
    actual = stitch_tiles(detections, tiling, detect, assemble, max_window_pixels, TaskRunner())
    expected = ndimage.label(mask, FULL_CONNECTIVITY)[0]
    np.testing.assert_array_equal(LazyLabels(actual.runs), expected)
    for name in ("x_px", "y_start_px", "area_px", "touches_border"):
        np.testing.assert_allclose(actual.table[name], hm.measure_objects(expected)[name])


@given(seeds, st.sampled_from([1, 4, 6]), st.sampled_from([1, 4, 16]))
def test_cores_cover_mask_exactly_once(seed, alignment, block_px):
    mask = ndimage.binary_dilation(np.random.default_rng(seed).random((20, 40)) < 0.01, iterations=2)
    bounds = Box(0, 0, 20 * block_px - block_px // 2, 40 * block_px)
    covered = np.zeros(bounds.shape, int)
    for tile in Tiling(bounds, tile_size=24, halo=12, alignment=alignment).cover_mask(mask, block_px):
        covered[tile.core.slices] += 1
        assert tile.core.clip(tile.window) == tile.core
        assert tile.window.top % alignment == tile.window.left % alignment == 0
        assert np.prod(tile.core.shape) <= 24**2
    assert covered.max() <= 1
    assert covered[mask.repeat(block_px, 0).repeat(block_px, 1)[bounds.slices]].all()


@given(st.integers(1, 9), st.integers(1, 4), st.integers(0, 3), st.sampled_from([None, (0, 1), (2, 3)]))
def test_cores_partition_a_stack(depth, tile_depth, z_halo, counts):
    stack = np.arange(depth * 21 * 30).reshape(depth, 21, 30)
    tiling = Tiling(Box(0, 0, 21, 30), 8, 4, 2, depth=depth, tile_depth=tile_depth, z_halo=z_halo)
    total = np.zeros_like(stack)
    for tile in tiling.tiles(counts):
        total[tile.core_slices] += stack[tile.window_slices][tile.core_in_window]
    np.testing.assert_array_equal(total, stack)
