import csv

import matplotlib
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from matplotlib import pyplot
from scipy.ndimage import gaussian_filter

import histomode as hm
from histomode._cli.main import main
from histomode._jobs.segment import compute, tiled

TRUTH = np.kron([[1, 2, 1], [3, 1, 4]], np.ones((60, 50), int))
POPULATIONS = [[100, 100], [300, 100], [100, 400], [300, 400]]


def make_image(means=POPULATIONS, deviation=15, truth=TRUTH, seed=0):
    pixels = np.random.default_rng(seed).normal(np.array(means)[truth - 1], deviation)
    names = ("DAPI", "GFP", "RFP", "Cy5")[: pixels.shape[-1]]
    data = np.moveaxis(pixels.round().clip(0).astype(np.uint16), -1, 0)
    return hm.Image(data, "C" + "ZYX"[-truth.ndim :], channel_names=names)


def segment(image, *arguments, **options):
    return hm.segment(image, *arguments, channels=image.channel_names, **options)


@pytest.mark.parametrize("options", [{}, {"classes": 4}, {"refine": "mixture"}, {"refine": "relax"}])
def test_two_channels_are_segmented_into_their_populations(options):
    result = segment(make_image(), **options)
    np.testing.assert_array_equal(result.labels, TRUTH)
    np.testing.assert_allclose(result.centers, POPULATIONS, atol=1)
    assert result.summary["mse"] == pytest.approx(2 * 15**2, rel=0.03)


def test_table_has_statistics_of_each_channel():
    image = make_image()
    row = segment(image, 4, refine="mixture", pixel_size_um=2).table[2]
    values = image.data[1][TRUTH == 3]
    assert (row["pixels"], row["area_um2"], row["fraction"]) == (3000, 12_000, 1 / 6)
    assert [row["mean_GFP"], row["variance_GFP"]] == pytest.approx([values.mean(), values.var()])
    assert [row["mixture_mean_GFP"], row["mixture_variance_GFP"]] == pytest.approx(
        [values.mean(), values.var()], rel=0.01
    )


def test_labels_are_independent_of_channel_gain():
    image = make_image()
    amplified = hm.Image(image.data * np.array([100, 1], np.uint16)[:, None, None], "CYX")
    result = hm.segment(amplified, 4, channels=[0, 1])
    assert len(np.unique(result.labels * 4 + TRUTH)) == 4
    assert result.centers[-1] == pytest.approx([30_000, 400], rel=0.01)


def make_oblique_clusters():
    """Two parallel elongated clusters, whose marginal histograms have one mode."""
    random = np.random.default_rng(0)
    along, across = random.normal(0, 60, TRUTH.shape), random.normal(30 * (TRUTH == 1), 4)
    return hm.Image(np.stack([500 + along + across, 500 + along - across]), "CYX", channel_names=("a", "b"))


def make_nuclei_and_spots():
    image, random = make_image(truth=np.minimum(TRUTH, 2), deviation=5), np.random.default_rng(1)
    peaks = (random.random(TRUTH.shape) < 0.002) * (TRUTH == 1) * random.lognormal(8, 0.7, TRUTH.shape)
    image.data[1] += gaussian_filter(peaks, 1.5).astype(np.uint16)
    return image


def make_smooth_noise():
    noise = gaussian_filter(np.random.default_rng(0).normal(size=(3, 256, 256)), (0, 3, 3))
    return hm.Image(noise + noise[0], "CYX", channel_names=("a", "b", "c"))


CLASS_COUNTS = {
    "noise": (1, lambda: make_image([[100, 100, 100]] * 4)),
    "coarsely rounded noise": (1, lambda: make_image([[100, 100]] * 4, 1.5)),
    "noise clipped at 0": (1, lambda: make_image([[5, 5]] * 4)),
    "correlated smooth noise": (1, make_smooth_noise),
    "one channel of noise": (3, lambda: make_image([[100, 50], [200, 50], [300, 50], [100, 50]])),
    "one constant channel": (2, lambda: make_image([[100, 0], [200, 0]] * 2, [15, 0])),
    "constant regions": (4, lambda: make_image(deviation=0)),
    "four channels": (4, lambda: make_image(100 + 90 * np.eye(4))),
    "oblique clusters": (2, make_oblique_clusters),
    "nuclei and spots": (3, make_nuclei_and_spots),
}


@pytest.mark.parametrize("name", CLASS_COUNTS)
def test_automatic_class_count(name):
    expected, make = CLASS_COUNTS[name]
    assert segment(make()).classes == expected


def test_small_population_does_not_lose_its_class_to_a_large_one():
    truth = np.ones((200, 200), int)
    truth[:10, :10] = 2
    assert (segment(make_image([[100, 100], [200, 160]], 12, truth)).labels == truth).mean() > 0.999


@pytest.mark.parametrize("options", [{"refine": "relax"}, {"mean_shift_radius": 4, "range_radius": 200}])
def test_relaxation_and_mean_shift_remove_noise(options):
    image = make_image(np.add(POPULATIONS, 300), 70)
    assert (segment(image, 4).labels == TRUTH).mean() < 0.92
    assert (segment(image, 4, **options).labels == TRUTH).mean() > 0.98


@pytest.mark.parametrize("classes", [4, "auto"])
def test_hot_pixels_get_no_separate_class(classes):
    image = make_image()
    image.data[0, 5, ::50] = 65_535
    result = segment(image, classes)
    assert (result.labels != TRUTH).sum() <= 3
    assert [note.code for note in result.notes] == ["hot_pixels"]


def test_mask_excludes_pixels():
    np.testing.assert_array_equal(segment(make_image(), mask=TRUTH < 4).labels, TRUTH * (TRUTH < 4))


def test_each_frame_of_an_rgb_series_has_its_own_centres():
    rgb = np.moveaxis(make_image([[20, 20, 20], [90, 20, 20], [20, 60, 90], [99, 99, 99]], 3).data, 0, -1)
    result = hm.segment(hm.Image(np.stack([rgb, rgb + 50]), "TYXS"), 4, channels="red,green,blue")
    np.testing.assert_array_equal(result.labels, [TRUTH, TRUTH])
    np.testing.assert_allclose(result.centers[1] - result.centers[0], 50)


@pytest.mark.parametrize("options", [{}, {"refine": "relax"}, {"classes": 4, "mean_shift_radius": 2}])
def test_tiled_stack_matches_in_memory_result(options, tmp_path, monkeypatch):
    path, image = tmp_path / "stack.ome.tif", make_image(truth=np.stack([TRUTH, TRUTH[::-1]] * 3))
    tifffile.imwrite(path, image.data, metadata={"axes": "CZYX"}, photometric="minisblack", tile=(32, 32))
    expected = hm.segment(path, channels=[0, 1], **options)
    monkeypatch.setattr(compute, "_MAX_IN_MEMORY_VOXELS", 0)
    monkeypatch.setattr(tiled, "CHUNK_PX", 64)
    actual = hm.segment(path, channels=[0, 1], **options)
    assert not isinstance(actual.labels, np.ndarray)
    np.testing.assert_array_equal(actual.labels[...], expected.labels)
    np.testing.assert_allclose(actual.centers, expected.centers, atol=0.1)
    assert [row["pixels"] for row in actual.table] == [row["pixels"] for row in expected.table]


@pytest.mark.parametrize("refine", ["none", "relax"])
@given(
    arrays(float, st.tuples(st.integers(2, 3), st.integers(1, 7), st.integers(1, 7)), elements=st.floats(width=32)),
    st.sampled_from(["auto", 1, 3]),
)
def test_any_array_is_labelled_and_drawn(refine, pixels, classes):
    result = hm.segment(pixels, classes, channels=range(len(pixels)), channel_axis=0, refine=refine)
    np.testing.assert_array_equal(result.labels > 0, np.isfinite(pixels).all(axis=0))
    assert sum(row["pixels"] for row in result.table) == np.count_nonzero(result.labels)
    assert result.overlay.shape == (*pixels.shape[1:], 3)


@pytest.mark.parametrize("channels", ["DAPI gfp", "0,1"])
def test_command_writes_table_and_joint_histogram(channels, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tifffile.imwrite("a.ome.tif", make_image().data, metadata={"axes": "CYX", "Channel": {"Name": ["DAPI", "GFP"]}})
    assert main(f"segment a.ome.tif --channels {channels} -o out") == 0
    assert main("segment --config out/run.json -o repeated") == 0
    result = hm.load_result("repeated")
    np.testing.assert_array_equal(result.labels, TRUTH)
    rows = csv.DictReader(next(tmp_path.glob("out/*/classes.csv")).read_text("utf-8-sig").splitlines())
    assert [round(float(row["mean_DAPI"]), -1) for row in rows] == [100, 300, 100, 300]
    assert '<image href="data:image/png' in (tmp_path / "out" / "report.html").read_text("utf-8")
    matplotlib.use("agg")
    axes = result.plot().axes[1]
    assert (axes.get_xlabel(), axes.get_ylabel(), len(axes.images)) == ("DAPI", "GFP", 1)
    pyplot.close("all")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"channels": ["DAPI"]}, "2 to 4"),
        ({"channels": 2}, "2 to 4"),
        ({"channels": ["DAPI", 0]}, "repeats"),
        ({"channels": ["DAPI", "RFP"]}, "no channel 'RFP'"),
        ({"channels": [0, 1], "channel": 0}, "cannot be combined"),
        ({"channels": [0, 1], "method": "otsu"}, "cannot be combined"),
    ],
)
def test_invalid_options_raise_input_error(options, message):
    with pytest.raises(hm.InputError, match=message):
        hm.segment(make_image(), **options)
