"""Calibration on packed tissue, in which blobs do not give the size of the nuclei."""

import numpy as np
import pytest
import tifffile
from nucleus_phantom import make_nuclei
from scipy import ndimage

import histomode as hm
from histomode._jobs.nuclei import calibration, tiled
from histomode._jobs.nuclei import result as result_module


def make_packed_field(diameter, spot_gain, seed, side_count=4):
    """A field `side_count` nuclei wide, with faint borders and with chromocentres of height `spot_gain`."""
    shape, rng = (side_count * diameter,) * 2, np.random.default_rng(seed)
    _, truth = make_nuclei(shape, 4 * side_count**2 + 136, diameter, overlap=0.25, elongation=2, seed=seed)
    distance, nearest = ndimage.distance_transform_edt(truth == 0, return_indices=True)
    truth = truth[*nearest] * (distance < diameter / 8)
    is_inside = (
        ndimage.maximum_filter(truth, diameter // 8) == ndimage.minimum_filter(truth, diameter // 8)
    ) * truth > 0
    spots = ndimage.binary_dilation(is_inside * (rng.random(shape) < 2.5 / diameter**2), iterations=diameter // 9)
    light = np.where(is_inside, 1 + spot_gain * spots, 0.65)
    return rng.normal(ndimage.gaussian_filter(light, diameter / 20), 0.015), truth


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("diameter", "spot_gain"), [(18, 0), (24, 0.3), (30, 0.8), (48, 0.3)])
def test_field_that_is_packed_throughout_is_counted(diameter, spot_gain, seed):
    image, truth = make_packed_field(diameter, spot_gain, seed)
    assert hm.compare_labels(hm.count_nuclei(image, modality="fluorescence").labels, truth).f1 > 0.7


def test_cluster_of_nuclei_is_not_one_nucleus():
    image, truth = make_packed_field(18, 0, 0, side_count=10)
    is_cluster = np.hypot(*(np.indices(image.shape) - 90)) < 85
    cluster = np.random.default_rng(0).normal(np.pad(np.where(is_cluster, image, 0.1), 60, constant_values=0.1), 0.01)
    assert hm.count_nuclei(cluster).count == pytest.approx(len(np.unique(truth[is_cluster])), rel=0.25)


def test_padding_of_a_mosaic_is_neither_background_nor_area():
    image, truth = make_packed_field(18, 0, 0, side_count=10)
    result = hm.count_nuclei(np.pad(image, ((0, 100), (150, 30))), pixel_size_um=1)
    assert hm.compare_labels(result.labels[:180, 150:330], truth).f1 > 0.8
    assert result.summary["area_mm2"] == pytest.approx(0.18**2)


def test_padded_mosaic_in_tiles(tmp_path, monkeypatch):
    image, truth = make_nuclei((384, 384), 60)
    tifffile.imwrite(tmp_path / "mosaic.tif", np.pad(image, ((0, 0), (0, 2000))), tile=(256, 256))
    monkeypatch.setattr(result_module, "_MAX_IN_MEMORY_VOXELS", 1000)
    monkeypatch.setattr(tiled, "_TILE_VOXELS", 300**2)
    result = hm.count_nuclei(tmp_path / "mosaic.tif", pixel_size_um=1)
    assert result.count == truth.max()
    assert result.summary["area_mm2"] == pytest.approx(0.384**2, rel=0.02)


def test_large_nuclei_on_a_background_of_zero_are_not_a_mosaic():
    labels = make_nuclei((600, 600), 4, 160)[1]
    result = hm.count_nuclei(100 * (labels > 0), pixel_size_um=1)
    assert (result.count, result.summary["area_mm2"]) == (4, pytest.approx(0.36))


def test_packed_stack_is_counted_without_blobs(monkeypatch):
    monkeypatch.setattr(calibration, "select_blob_scale", lambda *_: ([], []))
    image, truth = make_packed_field(18, 0, 0)
    stack = 0.65 + (image - 0.65) * np.exp(-(np.linspace(-2, 2, 11) ** 4))[:, None, None]
    assert hm.count_nuclei(stack).count == pytest.approx(truth.max(), rel=0.25)


@pytest.mark.parametrize("sigma", [2, 3, 4, 6, 10])
def test_smooth_noise_is_not_packed_tissue(sigma):
    fields = ndimage.gaussian_filter(np.random.default_rng(sigma).normal(200, 20, (6, 160, 160)), sigma, axes=(1, 2))
    assert [hm.count_nuclei(field).count for field in fields] == [0] * 6


def test_small_fields_of_real_tissue_are_counted(real_data):
    matches = []
    for path in sorted((real_data / "nuclei-intestine/images").iterdir()):
        image, truth = (hm.read_image(file).data[:160, :160] for file in (path, path.parents[1] / "labels" / path.name))
        matches.append(hm.compare_labels(hm.count_nuclei(image).labels, truth))
    assert np.mean([match.f1 for match in matches]) > 0.6
