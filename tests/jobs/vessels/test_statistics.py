import math
from dataclasses import replace

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from scanner import make_slide

import histomode as hm
from histomode._core.boxes import Box
from histomode._jobs.vessels.job import VesselJob
from histomode._jobs.vessels.synthetic import make_stained_field
from histomode._measure.hot_spots import HotSpot, find_hot_spots, make_graticule, rotate_graticule
from histomode._measure.rasterize import rasterize_region
from histomode._measure.tissue_map import TissueMap, count_in_blocks
from histomode._ndimage.lazy_labels import LazyLabels
from histomode._ndimage.resample import reduce_blocks
from histomode._ndimage.run_length import Runs

seeds = st.integers(0, 2**32 - 1)


def make_full_tissue_map(shape, block_px=1):
    return TissueMap(reduce_blocks(np.ones(shape, bool), block_px, np.add, int), block_px, shape)


@given(seeds, st.sampled_from([1, 4, 16]), st.floats(20, 80))
def test_hot_spots_match_brute_force_search(seed, block_px, radius):
    y, x = np.random.default_rng(seed).uniform(0, (220, 300), (60, 2)).T.copy()
    rows, columns = np.mgrid[:220, :300]
    counts = sum((rows - a) ** 2 + (columns - b) ** 2 <= radius**2 for a, b in zip(y, x, strict=True))
    is_free = (np.minimum(np.minimum(rows, 219 - rows), np.minimum(columns, 299 - columns)) + 0.5) >= radius
    hot_spots = find_hot_spots(y, x, make_full_tissue_map((220, 300), block_px), radius, 4, 0.1)
    for hot_spot in hot_spots:
        assert is_free[int(hot_spot.y_px), int(hot_spot.x_px)]
        assert hot_spot.count == counts[int(hot_spot.y_px), int(hot_spot.x_px)] == counts[is_free].max()
        is_free &= np.hypot(rows - hot_spot.y_px, columns - hot_spot.x_px) >= 2 * radius
    assert len(hot_spots) == 4 or not is_free.any()


def test_hot_spot_needs_min_tissue_and_is_centred_on_cluster():
    tissue = np.zeros((600, 1200), bool)
    tissue[:, :600] = tissue[280:320, 900:940] = True
    random = np.random.default_rng(0)
    y, x = np.concatenate([random.normal((300, 920), 4, (50, 2)), random.normal((250, 300), 4, (20, 2))]).T.copy()
    (hot_spot,) = find_hot_spots(y, x, TissueMap.from_mask(tissue), 100, 1, 0.5)
    assert (hot_spot.count, hot_spot.tissue_share) == (20, 1)
    assert math.dist((hot_spot.y_px, hot_spot.x_px), (250, 300)) < 4
    assert find_hot_spots(y, x, TissueMap.from_mask(tissue), 100, 1, 0)[0].count == 50
    assert find_hot_spots(y, x, TissueMap.from_mask(tissue), 301, 1, 0) == []


def test_graticule_rotation_maximizes_hits():
    hot_spot, mask = HotSpot(300, 300, 290, 0, 1), np.zeros((601, 601), bool)
    assert rotate_graticule(hot_spot, 25, LazyLabels(Runs.from_labels(~mask)), np.array([1])) == 25
    for point in make_graticule(25)[10:17] * 290 * np.exp(1j * np.radians(77)) + 300 + 300j:
        mask[round(point.imag), round(point.real)] = True
    labels = LazyLabels(Runs.from_labels(mask))
    assert rotate_graticule(hot_spot, 25, labels, np.array([1])) == 7
    assert rotate_graticule(hot_spot, 25, labels, np.array([2])) == 0


@given(seeds, st.sampled_from([1, 3]))
def test_rasterize_region_matches_point_in_polygon(seed, block_px):
    vertices = np.random.default_rng(seed).uniform(-20, 120, (9, 2))
    region = shapely.make_valid(shapely.Polygon(vertices)).difference(shapely.Point(40, 40).buffer(9.3))
    y, x = (np.mgrid[5:40, -3:50] + 0.5) * block_px
    np.testing.assert_array_equal(
        rasterize_region(region, Box(5, -3, 40, 50), block_px), shapely.contains_xy(region, x, y)
    )


@given(seeds, st.sampled_from([1, 2, 16]))
def test_count_in_blocks_matches_block_sums(seed, block_px):
    mask = np.random.default_rng(seed).random((37, 50)) < 0.9
    box, counts = count_in_blocks(Runs.from_labels(mask), block_px, (5, 21))
    np.testing.assert_array_equal(
        counts, reduce_blocks(np.pad(mask, [(5, 0), (21, 0)]), block_px, np.add, int)[box.slices]
    )


@pytest.fixture(scope="module")
def results():
    options = {"pixel_size_um": 0.5, "hot_spot_area_mm2": 0.02, "chalkley_area_mm2": 0.02}
    dense, sparse = make_slide((700, 900), np.s_[:, :]), make_slide((700, 1800), np.s_[:, :], 60)
    return [hm.count_vessels(image, hot_spot_statistic="mean", **options) for image in (dense, sparse)]


def test_an_image_smaller_than_the_field_has_no_hot_spot():
    result = hm.count_vessels(make_slide((700, 900), np.s_[:, :]), pixel_size_um=0.5)
    assert not any(value for name, value in result.summary.items() if name.startswith(("hot_spot", "chalkley")))
    assert result.hot_spots == []


def test_summary_states_hot_spot_protocol(results):
    summary = results[0].summary
    assert summary["hot_spot_count"] == np.mean([hot_spot.count for hot_spot in results[0].hot_spots])
    assert summary["hot_spot_density_per_mm2"] == summary["hot_spot_count"] / 0.02
    assert summary["hot_spot_protocol"] == "mean of the 3 densest circles of 0.02 mm2, at least 50% tissue"
    assert 1 <= summary["chalkley_count"] <= 25
    assert sum(value for name, value in summary.items() if name.startswith("vessels_")) == summary["count"]
    assert "3 circular fields of 0.02 mm²" in results[0].record.methods


def test_patient_statistics_pool_counts_and_areas(results):
    pooled = VesselJob().pool_records([result.record for result in results], results[0].options)
    assert pooled["density_per_mm2"] == sum(r.count for r in results) / sum(r.tissue_area_mm2 for r in results)
    densest = sorted(hot_spot.count for result in results for hot_spot in result.hot_spots)[-3:]
    assert pooled["hot_spot_count"] == np.mean(densest)
    assert list(VesselJob().pool_records([], results[0].options)) == list(pooled)


def test_replace_objects_recomputes_statistics(results):
    result = results[0]
    assert result.replace_objects(result.runs, result.objects, shapely.Polygon()).record == result.record
    revised = result.replace_objects(result.runs, result.objects, shapely.box(0, 0, 450, 700))
    assert revised.summary["count"] == np.count_nonzero(result.objects["x_px"] + 0.5 > 450)
    assert revised.tissue_area_mm2 == pytest.approx(result.tissue_area_mm2 / 2, rel=0.02)
    assert all(hot_spot.x_px > 440 for hot_spot in revised.hot_spots)
    assert np.nanmean(result.figures.density_map) == pytest.approx(result.density_per_mm2, rel=0.15)


def test_outlier_staining_adds_note(results):
    record = results[0].record

    def make_record(stain_od, counterstain=(0.65, 0.70, 0.29)):
        return replace(
            record, details={"calibration": {"stain_od": stain_od, "palette": {"counterstain": counterstain}}}
        )

    cohort = [
        make_record(0.5),
        make_record(0.6),
        make_record(0.55),
        make_record(0.2),
        make_record(0.52, (0.98, 0.14, 0.13)),
    ]
    notes = VesselJob().compare_inputs(cohort)
    assert notes[:3] == [[], [], []]
    assert "weaker" in notes[3][0]
    assert notes[4][0].code == "unusual_counterstain"
    assert VesselJob().compare_inputs(cohort[2:4]) == [[], []]


def test_pooling_leaves_columns_empty_that_a_record_lacks():
    field = make_stained_field(0, (256, 256)).image
    result = hm.count_vessels(field)
    old_summary = {
        name: value for name, value in result.summary.items() if "skeleton" not in name and "stained" not in name
    }
    pooled = VesselJob().pool_records([result.record, replace(result.record, summary=old_summary)], result.options)
    assert (pooled["count"], pooled["skeleton_length_mm"], pooled["stained_area_fraction"]) == (
        2 * result.count,
        None,
        None,
    )


def test_pooled_stained_area_fraction_is_weighted_by_tissue_area():
    small, large = (hm.count_vessels(make_stained_field(size, (size, size)).image) for size in (256, 512))
    pooled = VesselJob().pool_records([small.record, large.record], small.options)
    expected = (small.summary["stained_area_fraction"] + 4 * large.summary["stained_area_fraction"]) / 5
    assert pooled["stained_area_fraction"] == pytest.approx(expected, rel=0.01)
