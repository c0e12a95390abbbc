"""Tiled processing, tested on small images by lowering the in-memory limit."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tifffile
import zarr
from nucleus_phantom import make_nuclei

import histomode as hm
from histomode._jobs.nuclei import result as nuclei_job
from histomode._jobs.nuclei import tiled as nuclei
from histomode._jobs.segment import compute as segment_job
from histomode._jobs.segment import tiled as classes


@pytest.fixture
def run_tiled(monkeypatch):
    def run_job(job, *arguments, **options):
        with monkeypatch.context() as patch:
            patch.setattr(nuclei_job, "_MAX_IN_MEMORY_VOXELS", 0)
            patch.setattr(segment_job, "_MAX_IN_MEMORY_VOXELS", 0)
            result = job(*arguments, **options)
        assert not isinstance(result.labels, np.ndarray)
        return result

    monkeypatch.setattr(nuclei, "_TILE_VOXELS", 300**2)
    monkeypatch.setattr(classes, "CHUNK_PX", 64)
    monkeypatch.setattr(classes, "SLAB_PLANES", 4)
    return run_job


def write_ome_tiff(directory, data, axes, **layout):
    metadata = {"axes": axes, "PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5, "PhysicalSizeZ": 1.0}
    tifffile.imwrite(directory / "a.ome.tif", data, metadata=metadata, photometric="minisblack", **layout)
    return directory / "a.ome.tif"


def make_three_class_image(shape, dtype=np.uint16):
    *_, y, x = np.indices(shape)
    return np.random.default_rng(0).normal(1000 + 1000 * ((y // 37 + x // 29) % 3), 150).astype(dtype)


@pytest.mark.parametrize("exclude_border", [False, True])
def test_tiled_nuclei_match_in_memory_result(tmp_path, run_tiled, exclude_border):
    image = make_nuclei((700, 900), 400, 18)[0]
    path = write_ome_tiff(tmp_path, np.stack([0 * image, image]), "CYX", tile=(128, 128))
    in_memory = hm.count_nuclei(path, exclude_border=exclude_border)
    with ThreadPoolExecutor(2) as executor:
        tiled = run_tiled(hm.count_nuclei, path, exclude_border=exclude_border, executor=executor)
    assert tiled.count == pytest.approx(in_memory.count, rel=0.005)
    assert hm.compare_labels(tiled.labels[...], in_memory.labels, min_iou=0.9).f1 > 0.99
    assert tiled.summary["area_mm2"] == in_memory.summary["area_mm2"]
    assert tiled.objects.dtype == in_memory.objects.dtype
    assert tiled.objects["touches_border"].sum() == in_memory.objects["touches_border"].sum()
    np.testing.assert_allclose(
        np.sort(tiled.objects["x_um"])[[5, -5]], np.sort(in_memory.objects["x_um"])[[5, -5]], atol=0.5
    )


def test_tiled_nuclei_of_stack_series_match_in_memory_result(tmp_path, run_tiled):
    stack = make_nuclei((14, 200, 260), 40, 12)[0]
    path = write_ome_tiff(tmp_path, np.stack([stack, stack[:, ::-1]]), "TZYX")
    in_memory, tiled = hm.count_nuclei(path), run_tiled(hm.count_nuclei, path)
    assert [row["count"] for row in tiled.record.details["frames"]] == pytest.approx(
        [row["count"] for row in in_memory.record.details["frames"]], abs=1
    )
    assert ((tiled.labels[...] > 0) == (in_memory.labels > 0)).mean() > 0.995
    result_directory = tiled.save(tmp_path / "out")
    np.testing.assert_array_equal(hm.read_image(result_directory / "labels.ome.zarr").data, tiled.labels)
    np.testing.assert_array_equal(hm.load_result(result_directory).labels[1, 7], tiled.labels[1, 7])


@pytest.mark.parametrize(
    ("axes", "shape", "options"),
    [
        ("YX", (150, 1100), {}),
        ("YX", (150, 200), {"classes": 3, "mask": np.tri(150, 200, dtype=bool)}),
        ("ZYX", (9, 100, 130), {"refine": "mixture"}),
        ("TZYX", (2, 3, 100, 130), {"per_slice": True, "classes": 3}),
        ("TCYX", (2, 2, 100, 130), {"channel": 1}),
        ("YX", (150, 200), {"classes": 3, "mean_shift_radius": 3, "range_radius": 300}),
        ("ZYX", (9, 100, 130), {"classes": 3, "refine": "relax"}),
    ],
)
def test_tiled_classes_match_in_memory_result(tmp_path, run_tiled, axes, shape, options):
    path = write_ome_tiff(tmp_path, make_three_class_image(shape), axes, compression="zlib")
    in_memory, tiled = hm.segment(path, **options), run_tiled(hm.segment, path, **options)
    np.testing.assert_array_equal(tiled.thresholds, in_memory.thresholds)
    np.testing.assert_array_equal(tiled.labels, in_memory.labels)
    np.testing.assert_array_equal(tiled.labels[..., 90:5:-3, 17], in_memory.labels[..., 90:5:-3, 17])
    assert tiled.summary == in_memory.summary
    result_directory = tiled.save(tmp_path / "out")
    for copy in (hm.load_result(result_directory), pickle.loads(pickle.dumps(tiled))):
        np.testing.assert_array_equal(copy.labels, in_memory.labels)
    if shape[-1] > 1024:
        np.testing.assert_array_equal(
            zarr.open_array(result_directory / "labels.ome.zarr" / "1"), in_memory.labels[::2, ::2]
        )


def test_tiled_classes_of_float_rgb_match_in_memory_result(tmp_path, run_tiled):
    grey = make_three_class_image((150, 200), np.float32)
    grey[3, 4] = np.nan
    tifffile.imwrite(tmp_path / "a.tif", np.stack([grey, grey / 2, grey / 3], -1), photometric="rgb")
    in_memory = hm.segment(tmp_path / "a.tif", 3, mean_shift_radius=2)
    tiled = run_tiled(hm.segment, tmp_path / "a.tif", 3, mean_shift_radius=2)
    assert (tiled.labels == in_memory.labels).mean() > 0.999
    assert tiled.notes == in_memory.notes
