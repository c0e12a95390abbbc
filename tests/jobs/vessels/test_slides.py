import csv
import json
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import shapely
import tifffile
import zarr
from scanner import BROWN, GLASS, draw_on, make_slide, write_regions, write_slide

import histomode as hm
from histomode._core.progress import subscribe_to_progress
from histomode._core.tables import get_columns, make_table
from histomode._io.geojson import read_geojson
from histomode._jobs.vessels import detection, tile_detection
from histomode._jobs.vessels import tiled as tiled_module
from histomode._jobs.vessels.measurement import merge_vessel_fragments
from histomode._jobs.vessels.synthetic_artefacts import add_eyepiece_surround
from histomode._measure.object_set import ObjectSet


def assert_same_objects(actual, expected):
    assert actual.objects.tobytes() == expected.objects.tobytes()
    assert actual.summary == expected.summary


def test_tiled_result_matches_in_memory_result(slide, pixels):
    tiled, in_memory = hm.count_vessels(slide), hm.count_vessels(pixels, pixel_size_um=0.5)
    assert "slide" in tiled.record.details
    assert tiled.count == in_memory.count > 80
    np.testing.assert_array_equal(tiled.labels, in_memory.labels)
    for name in in_memory.objects.dtype.names:
        np.testing.assert_allclose(tiled.objects[name], in_memory.objects[name], err_msg=name)
    assert tiled.tissue_area_mm2 == pytest.approx(in_memory.tissue_area_mm2, rel=0.001)
    assert tiled.tissue_area_mm2 == pytest.approx(1100 * 1600 * 0.25e-6, rel=0.05)


def test_objects_do_not_depend_on_workers_or_storage(slide, pixels, tmp_path, set_threads):
    expected = hm.count_vessels(slide)
    set_threads(1)
    assert_same_objects(hm.count_vessels(write_slide(tmp_path / "a.tif", pixels, tile=112)), expected)
    strips = write_slide(tmp_path / "b.tif", pixels, tile=None, rowsperstrip=50, compression="zstd")
    with ThreadPoolExecutor(3) as executor:
        assert_same_objects(hm.count_vessels(strips, executor=executor), expected)


def test_dask_workers_count_the_tiles(slide):
    distributed = pytest.importorskip("distributed")
    from histomode._batch.cluster import connect_to_scheduler

    expected = hm.count_vessels(slide)
    local = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard": False}}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, processes=True, **local) as cluster,
        connect_to_scheduler(cluster.scheduler_address, print) as executor,
    ):
        assert_same_objects(hm.count_vessels(slide, executor=executor), expected)
        assert cluster.scheduler.n_tasks > 4


@pytest.mark.parametrize(("max_window_pixels", "tolerance"), [(20_000_000, 0.002), (3_200_000, 0.15)])
def test_vessel_across_many_seams_is_one_object(tmp_path, monkeypatch, max_window_pixels, tolerance):
    monkeypatch.setattr(tiled_module, "_MAX_WINDOW_PIXELS", max_window_pixels)
    image, draw = draw_on(make_slide((2000, 2600), np.s_[:, :], vessels_per_mm2=0))
    draw.line([(50, 50), (2550, 150), (2500, 1950)], BROWN, 7)
    draw.polygon([(100, 300), (140, 260), (1500, 1880), (1460, 1920)], GLASS, BROWN, 6)
    draw.circle((1750, 800), 550, GLASS, BROWN, 8)
    draw.circle((1750, 800), 12, BROWN)
    tiled = hm.count_vessels(write_slide(tmp_path / "a.tif", image))
    in_memory = hm.count_vessels(np.asarray(image), pixel_size_um=0.5)
    assert tiled.count == in_memory.count == 3
    for name in ("area_px", "lumen_area_px"):
        np.testing.assert_allclose(tiled.objects[name], in_memory.objects[name], rtol=tolerance)
    assert tiled.labels[800, 1600] == tiled.labels[800, 1750] > 0
    assert tiled.tissue_area_mm2 == pytest.approx(in_memory.tissue_area_mm2, rel=0.005)


@pytest.mark.parametrize("radius", [130, 200, 330])
@pytest.mark.parametrize("shift", [0, 170, 340])
def test_lumen_of_oversized_vessel_is_filled(tmp_path, monkeypatch, radius, shift):
    monkeypatch.setattr(tiled_module, "_MAX_WINDOW_PIXELS", 1_600_000)
    image, draw = draw_on(make_slide((1500, 2000), np.s_[:, :], vessels_per_mm2=0))
    draw.line([(40, 1460), (40, 40), (1960, 40)], BROWN, 7)
    centre = (700 + shift, 600 + shift)
    draw.line([(centre[0], 40), centre], BROWN, 7)
    draw.circle(centre, radius, GLASS, BROWN, 8)
    tiled = hm.count_vessels(write_slide(tmp_path / "a.tif", image))
    in_memory = hm.count_vessels(np.asarray(image), pixel_size_um=0.5)
    assert any(note.code == "oversized_vessel" for note in tiled.record.notes)
    assert in_memory.labels[centre[::-1]] == 1
    assert np.mean(np.asarray(tiled.labels) != in_memory.labels) < 1e-4


@pytest.mark.parametrize(("downsamples", "level"), [((1, 2, 8), 1), ((1, 4), 0)])
def test_fine_slide_is_read_at_coarsest_sufficient_level(tmp_path, pixels, downsamples, level):
    crop = pixels[100:900, 200:1400]
    path = write_slide(tmp_path / "a.tif", crop.repeat(2, 0).repeat(2, 1), 0.25, downsamples)
    fine, coarse = hm.count_vessels(path), hm.count_vessels(crop, pixel_size_um=0.5)
    assert fine.record.details["slide"]["level"] == level
    assert fine.labels.shape == (1600, 2400)
    np.testing.assert_array_equal(fine.labels[1::2, 1::2], coarse.labels)
    np.testing.assert_allclose(fine.objects["area_um2"], coarse.objects["area_um2"])
    assert fine.tissue_area_mm2 == pytest.approx(coarse.tissue_area_mm2, rel=0.001)


def test_a_large_flat_image_is_calibrated_on_patches(pixels, monkeypatch):
    in_memory = hm.count_vessels(pixels, pixel_size_um=0.5)
    for module in (tiled_module, detection):
        monkeypatch.setattr(module, "MAX_FIELD_PIXEL_COUNT", 1_000_000)
    for image in (pixels, pixels * np.uint16(257)):
        tiled = hm.count_vessels(image, pixel_size_um=0.5)
        assert "slide" in tiled.record.details
        assert tiled.count == in_memory.count
    with pytest.raises(hm.InputError, match="works on a whole field"):
        hm.count_vessels(pixels, method="recursive")


@pytest.mark.parametrize("ink", [(30, 60, 180), (40, 150, 90), (35, 35, 40), (200, 30, 40), (20, 20, 90)])
def test_pen_marks_are_neither_tissue_nor_vessel(tmp_path, ink):
    clean = make_slide((900, 1800), np.s_[:, :1100])
    inked = clean.copy()
    inked[:, 800:1400] = clean[:, 800:1400] * 0.15 + np.multiply(ink, 0.85)
    result = hm.count_vessels(write_slide(tmp_path / "a.tif", inked))
    assert any(note.code == "pen_marks" for note in result.notes)
    assert not result.labels[:, 800:].any()
    assert result.tissue_area_mm2 == pytest.approx(900 * (800 - 64) * 0.25e-6, rel=0.03)
    assert result.count == pytest.approx(hm.count_vessels(clean[:, :736], pixel_size_um=0.5).count, abs=2)


def test_unscanned_tiles_are_excluded(tmp_path):
    section = make_slide((768, 1024), np.s_[:, :])
    with tifffile.TiffWriter(tmp_path / "a.tif") as writer:
        stored = (
            section[y : y + 256, x : x + 256] if x < 1024 else None for y in (0, 256, 512) for x in range(0, 2048, 256)
        )
        writer.write(stored, shape=(768, 2048, 3), dtype=np.uint8, tile=(256, 256), metadata=None)
        writer.write(np.pad(section[::4, ::4], [(0, 0), (0, 256), (0, 0)]), subfiletype=1, metadata=None)
    result, scanned = (hm.count_vessels(image, pixel_size_um=0.5) for image in (tmp_path / "a.tif", section))
    assert "slide" in result.record.details
    assert result.count == scanned.count
    assert result.tissue_area_mm2 == pytest.approx(scanned.tissue_area_mm2, rel=0.02)


def test_a_blank_slide_has_no_tissue_and_can_be_saved(tmp_path):
    result = hm.count_vessels(write_slide(tmp_path / "a.tif", np.full((900, 900, 3), GLASS, np.uint8)))
    assert (result.count, result.density_per_mm2, result.tissue_area_mm2) == (0, None, 0)
    assert not hm.load_result(result.save(tmp_path / "out")).labels[...].any()


def test_invalid_slides_raise_input_error(tmp_path, pixels):
    with pytest.raises(hm.InputError, match="pixel size is unknown"):
        hm.count_vessels(write_slide(tmp_path / "a.tif", pixels, pixel_size_um=1e4 / 72 * 2.54))
    with pytest.raises(hm.InputError, match="grey"):
        hm.count_vessels(write_slide(tmp_path / "b.tif", pixels[..., 1]))


@pytest.mark.parametrize("source_type", ["slide", "field"])
def test_regions_partition_vessels_and_tissue(source_type, slide, pixels, tmp_path):
    image = slide if source_type == "slide" else pixels
    left, fold = (shapely.Polygon([(-50, -50), (700, -50), (1000, 1600), (-50, 1600)]), shapely.box(400, 500, 700, 900))

    def count_in_regions(**regions):
        roi = write_regions(tmp_path / "roi.geojson", **regions) if regions else None
        return hm.count_vessels(image, pixel_size_um=0.5, roi=roi, roi_exclude="fold" if "Fold" in regions else None)

    unrestricted, inside, outside = (
        count_in_regions(),
        count_in_regions(Tumor=left),
        count_in_regions(**{"Ignore*": left}),
    )
    assert inside.count + outside.count == unrestricted.count
    assert inside.tissue_area_mm2 + outside.tissue_area_mm2 == pytest.approx(unrestricted.tissue_area_mm2)
    assert shapely.intersects_xy(left, inside.objects["x_px"] + 0.5, inside.objects["y_px"] + 0.5).all()
    assert np.unique(inside.labels).tolist() == [0, *inside.objects["label"]]
    without_fold = count_in_regions(Tumor=left, Fold=fold)
    assert inside.tissue_area_mm2 - without_fold.tissue_area_mm2 == pytest.approx(fold.area * 0.25e-6, rel=0.01)
    with pytest.raises(hm.InputError, match="outside the image"):
        count_in_regions(Tumor=shapely.box(5000, 5000, 6000, 6000))


def test_hot_spots_are_listed_per_region(pixels, tmp_path):
    roi = write_regions(
        tmp_path / "roi.geojson", Tumor=shapely.box(0, 0, 1100, 1501), Stroma=shapely.box(1100, 0, 2203, 1501)
    )
    result = hm.count_vessels(pixels, pixel_size_um=0.5, roi=roi, hot_spot_area_mm2=0.05)
    rows = csv.DictReader((result.save(tmp_path / "out") / "hot_spots.csv").read_text("utf-8-sig").splitlines())
    counts = {row["region"]: int(row["count"]) for row in rows if (row["kind"], row["rank"]) == ("hot_spot", "1")}
    assert counts == {"": result.summary["hot_spot_count"]} | {
        row["region"]: row["hot_spot_count"] for row in result.regions
    }


def test_saved_slide_files_match_result(slide, tmp_path):
    result = hm.count_vessels(slide, hot_spot_area_mm2=0.05)
    directory = result.save(tmp_path)
    labels = np.asarray(result.labels)
    np.testing.assert_array_equal(hm.read_image(directory / "labels.ome.zarr").data, labels)
    assert hm.read_image(directory / "labels.ome.zarr").spacing_um == (0.5, 0.5)
    np.testing.assert_array_equal(zarr.open_array(directory / "labels.ome.zarr" / "2")[...], labels[::4, ::4])
    assert not (directory / "labels.ome.zarr" / "0" / "0" / "2").exists()
    assert json.loads((directory / "labels.ome.zarr" / ".zattrs").read_text())["multiscales"][0]["version"] == "0.4"

    features = read_geojson(directory / "objects.geojson")
    assert [f.geometry.area for f in features if f.object_type == "detection"] == result.objects["area_px"].tolist()
    annotations = [f for f in features if f.object_type == "annotation"]
    assert [f.measurements["count"] for f in annotations] == [hot_spot.count for hot_spot in result.hot_spots]
    assert len(annotations) == 3

    for copy in (hm.load_result(directory), pickle.loads(pickle.dumps(result))):
        assert_same_objects(copy, result)
        assert copy.figures.summary == result.summary
        np.testing.assert_array_equal(copy.labels[500:900, 700:], labels[500:900, 700:])
        np.testing.assert_array_equal(copy.overlay, result.overlay)


def test_progress_is_monotonic(slide, set_threads):
    set_threads(1)
    reports = []
    with subscribe_to_progress(reports.append):
        hm.count_vessels(slide)
    assert len(reports) > 6
    assert reports == sorted(reports)


def test_keyboard_interrupt_cancels_pending_tiles(slide, monkeypatch, set_threads):
    set_threads(2)
    started, detect_tile = [], tile_detection.TileDetector.detect_tile

    def interrupt(counter, tile):
        started.append(tile)
        if threading.current_thread() is threading.main_thread():
            raise KeyboardInterrupt
        time.sleep(0.2)
        return detect_tile(counter, tile)

    monkeypatch.setattr(tile_detection.TileDetector, "detect_tile", interrupt)
    with pytest.raises(KeyboardInterrupt):
        hm.count_vessels(slide)
    assert len(started) <= 3


def test_cohort_pools_regions_of_one_slide(slide, tmp_path):
    write_regions(tmp_path / "left.geojson", Tumor=shapely.box(0, 0, 1000, 1501))
    write_regions(tmp_path / "right.geojson", Ignore=shapely.box(0, 0, 1000, 1501))
    rows = [f"{slide},1,", f"{slide},2,left.geojson", f"{slide},2,right.geojson"]
    (tmp_path / "cohort.csv").write_text("\n".join(["image,patient,roi", *rows]))
    tables = hm.run_batch("vessels", manifest=tmp_path / "cohort.csv", output=tmp_path / "out")
    in_memory, halves = tables.patients
    assert halves["count"] == in_memory["count"] > 80
    assert halves["density_per_mm2"] == pytest.approx(in_memory["density_per_mm2"])


def test_merging_fragments_requires_a_rule_for_every_column(pixels):
    result = hm.count_vessels(pixels[200:600, 300:700], pixel_size_um=0.5)
    table = make_table(get_columns(result.objects) | {"new_column": np.zeros(result.count)})
    with pytest.raises(KeyError, match="new_column"):
        merge_vessel_fragments(ObjectSet(result.runs, table), result.runs.take(np.arange(0)), (0.5, 0.5))


@pytest.mark.parametrize("has_surround", [False, True])
def test_large_field_in_tiles_matches_the_whole_field(monkeypatch, has_surround):
    rgb = make_slide((1024, 1280), np.s_[:, :])
    rgb = add_eyepiece_surround(rgb) if has_surround else rgb
    expected = hm.count_vessels(rgb, pixel_size_um=0.5)
    monkeypatch.setattr("histomode._jobs.vessels.detection._MIN_TILED_PIXEL_COUNT", 1)
    monkeypatch.setattr("histomode._jobs.vessels.tiled._FIELD_TILE_PX", 700)
    monkeypatch.setattr("histomode._jobs.vessels.detection.find_vessels", None)
    result = hm.count_vessels(rgb, pixel_size_um=0.5)
    assert isinstance(result.labels, np.ndarray)
    assert hm.compare_labels(result.labels, expected.labels).f1 >= 0.99
    assert result.tissue_area_mm2 == pytest.approx(expected.tissue_area_mm2, rel=0.005)
