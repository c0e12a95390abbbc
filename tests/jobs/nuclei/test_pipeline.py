"""Nucleus detection on synthetic and real images."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from nucleus_phantom import make_nuclei
from scipy import ndimage

import histomode as hm
from histomode._jobs.nuclei import decoding
from histomode._jobs.nuclei.calibration import calibrate_on_samples
from histomode._jobs.nuclei.detection import detect_in_window
from histomode._jobs.nuclei.windows import detect_in_windows

FIELD, TRUTH = make_nuclei((256, 320), 30, overlap=0.02)
ROWS, COLUMNS = np.mgrid[:256, :320]
ILLUMINATION = np.exp(-((ROWS - 100) ** 2 + (COLUMNS - 190) ** 2) / 20_000)


def compute_f1(image, truth, **options):
    return hm.compare_labels(hm.count_nuclei(image, **options).labels, truth).f1


@pytest.mark.parametrize(
    ("parameters", "min_f1"),
    [
        pytest.param({"shape": (150, 200), "count": 120, "diameter": 6, "blur": 0.13}, 0.97, id="tiny"),
        pytest.param({"shape": (700, 800), "count": 6, "diameter": 150, "texture": 0.25}, 1, id="huge"),
        pytest.param({"count": 1}, 1, id="single"),
        pytest.param({"count": 2, "diameter": 12, "noise": 150}, 1, id="sparse and noisy"),
        pytest.param({"shape": (60, 60), "count": 1, "diameter": 40}, 1, id="close crop"),
        pytest.param({"count": 90, "brightness": (4000, 200), "noise": 8}, 0.98, id="twenty times dimmer"),
        pytest.param({"shape": (240, 240), "count": 150, "diameter": 20, "overlap": 0.08}, 0.95, id="packed"),
        pytest.param({"count": 40, "elongation": 5}, 1, id="long"),
        pytest.param({"noise": 1000}, 0.95, id="noise equal to contrast"),
        pytest.param({"count": 25, "diameter": 50, "texture": 0.45, "blur": 0.015}, 0.95, id="coarse"),
        pytest.param({"count": 40, "blur": 0.2}, 0.97, id="out of focus"),
        pytest.param({"count": 100, "overlap": 0.08, "texture": 0, "blur": 0, "noise": 0}, 0.97, id="flat"),
        pytest.param({"shape": (30, 96, 96), "count": 25, "diameter": (9, 20, 20), "overlap": 0.02}, 0.95, id="stack"),
        pytest.param({"shape": (3, 160, 160), "count": 20, "diameter": (12, 24, 24)}, 1, id="thin stack"),
    ],
)
def test_default_options_detect_synthetic_nuclei(parameters, min_f1):
    assert compute_f1(*make_nuclei(**parameters, seed=7)) >= min_f1


def make_spots(density, sigma):
    seeds = np.random.default_rng(1).random(FIELD.shape) < density
    return ndimage.gaussian_filter(seeds * 2 * np.pi * sigma**2, sigma) * ndimage.binary_erosion(TRUTH, iterations=3)


@pytest.mark.parametrize(
    "image",
    [
        pytest.param(FIELD * (0.3 + ILLUMINATION) + 3000 * ILLUMINATION, id="uneven illumination"),
        pytest.param(np.minimum(FIELD, 600), id="saturated"),
        pytest.param(np.rint(FIELD / 400), id="four grey levels"),
        pytest.param(np.random.default_rng(0).poisson((FIELD - 200).clip(0) / 700), id="single photons"),
        pytest.param(np.where(np.random.default_rng(0).random(FIELD.shape) < 0.001, 65535, FIELD), id="hot pixels"),
        pytest.param(FIELD + 2500 * make_spots(0.01, 1), id="chromocentres"),
        pytest.param(200 + (FIELD - 200) * (1 - make_spots(0.004, 2).clip(0, 0.9)), id="nucleoli"),
    ],
)
def test_detection_is_robust_to_imaging_artefacts(image):
    assert compute_f1(image, TRUTH) >= 0.96


def test_outlines_are_independent_of_nucleus_intensity():
    image, truth = make_nuclei(count=30, brightness=(4000, 200), noise=5)
    assert hm.compare_labels(hm.count_nuclei(image).labels, truth, min_iou=0.85).f1 == 1


def test_small_and_blurred_debris_is_excluded():
    image, truth = make_nuclei((256, 256), 20)
    debris = np.zeros((256, 128))
    debris[20:240:30, 30] = 10_000
    blurred = np.zeros_like(debris)
    blurred[60:200:120, 85] = 700_000
    debris_image = 200 + ndimage.gaussian_filter(debris, 1.2) + ndimage.gaussian_filter(blurred, 11)
    assert hm.count_nuclei(np.hstack([image, debris_image])).count == truth.max()


def test_zero_padding_is_not_a_nucleus():
    assert compute_f1(np.pad(FIELD + 5000, 41), np.pad(TRUTH, 41)) >= 0.96


def test_single_nucleus_is_detected_outside_highest_contrast_windows():
    image = np.random.default_rng(0).normal(200, 15, (1600, 2600)).astype(np.float32)
    image[:, :1700] += np.linspace(3000, 0, 1700)
    image[700:760, 2300:2360] = make_nuclei((60, 60), 1)[0]
    assert hm.count_nuclei(image).count == 1


def generate_empty_fields():
    rng = np.random.default_rng(0)
    noise = rng.normal(size=ILLUMINATION.shape)
    yield from (200 + 20 * ndimage.gaussian_filter(noise, sigma) for sigma in (0, 1, 2, 6, 20))
    yield from (rng.poisson(mean, ILLUMINATION.shape) for mean in (0.02, 0.3, 5 + 500 * ILLUMINATION))
    yield from (200 + 500 * ILLUMINATION, np.rint(20 + 100 * ILLUMINATION), (200 + 10 * noise) * (COLUMNS > 150))
    yield 200 + 3 * noise + 3000 * (rng.random(ILLUMINATION.shape) < 0.0005)
    yield from (np.zeros((50, 50)), np.full((50, 50), np.nan), rng.normal(size=(12, 80, 80)))


@pytest.mark.parametrize("image", list(generate_empty_fields()))
@pytest.mark.parametrize("diameter_px", [None, 20])
def test_empty_field_has_zero_count(image, diameter_px):
    result = hm.count_nuclei(image, diameter_px=diameter_px)
    assert result.count == 0
    assert result.notes[0].code == "no_nuclei"


def test_labels_are_invariant_to_dtype_offset_and_layout():
    integers = np.rint(FIELD).astype(np.uint16)
    read_only = integers.copy()
    read_only.flags.writeable = False
    expected = hm.count_nuclei(integers).labels
    offset_images = [integers + 30_000, integers.astype(np.int16) - 9000, integers.astype(np.int64) + 10**12]
    for image in (*offset_images, integers.astype(">u2"), integers / 65536, np.asfortranarray(integers), read_only):
        np.testing.assert_array_equal(hm.count_nuclei(image).labels, expected)
    np.testing.assert_array_equal(hm.count_nuclei(integers[None]).labels[0], expected)


def test_masked_and_non_finite_pixels_are_background():
    invalid_mask = (COLUMNS > 200) | (np.random.default_rng(0).random(FIELD.shape) < 0.01)
    masked = hm.count_nuclei(hm.Image(np.where(invalid_mask, 60_000, FIELD), "YX", mask=~invalid_mask)).labels
    assert not masked[invalid_mask].any()
    assert hm.compare_labels(masked, TRUTH * ~invalid_mask).f1 > 0.9
    for value in (np.nan, np.inf):
        np.testing.assert_array_equal(hm.count_nuclei(np.where(invalid_mask, value, FIELD)).labels, masked)


@pytest.mark.parametrize(
    "parameters", [((400, 1900), 900, 16), ((120, 64, 64), 60, (5, 16, 16))], ids=["plane", "stack"]
)
def test_windowed_detection_matches_single_window_for_any_thread_count(set_threads, parameters):
    image, _ = make_nuclei(*parameters, overlap=0.03)
    calibration = pickle.loads(pickle.dumps(calibrate_on_samples([image[..., :400]])))
    pixels = image.reshape(-1, *image.shape[-2:])
    set_threads(1)
    labels, _ = detect_in_windows(pixels, calibration, 0.5)
    assert hm.compare_labels(labels, detect_in_window(pixels, calibration, 0.5).labels, min_iou=0.95).f1 == 1
    set_threads(3)
    np.testing.assert_array_equal(detect_in_windows(pixels, calibration, 0.5)[0], labels)


def test_calibration_measures_size_depth_and_noise():
    image, _ = make_nuclei((24, 128, 128), 25, (8, 24, 24), elongation=1, brightness=[1000], noise=50)
    calibration = calibrate_on_samples([image])
    np.testing.assert_allclose(calibration.diameter_px, (8, 24, 24), rtol=0.2)
    assert calibration.contrast == pytest.approx(1000, rel=0.15)
    assert calibration.noise == pytest.approx(0.05, rel=0.25)


@pytest.mark.parametrize(("height", "sigma"), [(15, 2), (40, 6), (300, 30)])
def test_large_patches_of_dim_background_are_not_nuclei(height, sigma):
    y, x = np.mgrid[:600, :800]
    patches = (np.hypot(y - 200, x - 200) < 125) | (np.hypot((y - 400) * 1.2, x - 560) < 140)
    image = np.random.default_rng(0).normal(100 + height * ndimage.gaussian_filter(1.0 * patches, sigma), 5)
    assert hm.count_nuclei(image).count == 0


@pytest.mark.parametrize(("sigma", "noise"), [(2.5, 80), (4, 80), (7, 10)])
def test_field_that_is_out_of_focus_throughout_is_counted(sigma, noise):
    points = np.zeros((280, 280))
    points[20::60, 30::60] = 2000 * np.pi * sigma**2
    assert (
        hm.count_nuclei(np.random.default_rng(0).normal(160 + ndimage.gaussian_filter(points, sigma), noise)).count
        == 25
    )


@pytest.mark.parametrize("sigma", [2, 3, 4, 5, 8, 16])
@pytest.mark.parametrize("noise", [0, 0.02])
@pytest.mark.parametrize("side_count", [1, 3])
def test_gaussian_spots_are_counted(sigma, noise, side_count):
    positions = np.arange(9 * sigma * (side_count + 1))
    profile = sum(np.exp(-0.5 * (positions / sigma - 9.1 * (index + 1)) ** 2) for index in range(side_count))
    assert hm.count_nuclei(np.random.default_rng(0).normal(np.outer(profile, profile), noise)).count == side_count**2


@pytest.mark.parametrize(("line_level", "expected_parent"), [(0.9, 1), (0.5, 2)])
def test_lobe_joins_its_neighbour_unless_a_dark_line_separates_them(line_level, expected_parent):
    labels = np.repeat(np.int32([[1] * 8 + [2] * 3 + [0] + [3] * 3]), 6, axis=0)
    signal = np.where(np.arange(15) == 8, line_level, 1.0) * (labels > 0)
    sections = np.zeros((4, decoding.BORDER_AREA + 1))
    sections[:, decoding.AREA] = np.bincount(labels.ravel())
    sections[:, decoding.SUM_SIGNAL] = np.bincount(labels.ravel(), signal.ravel())
    parents = decoding.find_lobe_parents(labels, signal, sections, np.arange(4) > 1, np.arange(4) == 1)
    assert parents.tolist() == [0, 1, expected_parent, 3]


def test_packed_nuclei_with_faint_borders_are_split():
    _, truth = make_nuclei((200, 200), 400, 16, overlap=0.25, elongation=2)
    distance, nearest = ndimage.distance_transform_edt(truth == 0, return_indices=True)
    truth = truth[*nearest] * (distance < 3)
    is_border = ndimage.maximum_filter(truth, 2) != ndimage.minimum_filter(truth, 2)
    light = ndimage.gaussian_filter(np.where(is_border | (truth == 0), 600.0, 1000.0), 1)
    image = np.pad(np.random.default_rng(0).normal(light, 15), 30, constant_values=100)
    assert compute_f1(image, np.pad(truth, 30)) > 0.8


@given(
    arrays.arrays(
        st.sampled_from([bool, np.uint8, np.int64, np.float16, np.float32]), st.tuples(*[st.integers(1, 9)] * 2)
    ),
    st.integers(1, 12),
    st.sampled_from([None, 1, 4]),
)
def test_labels_match_object_table_for_any_image(blocks, zoom, planes):
    image = blocks.repeat(zoom, 0).repeat(zoom, 1)
    result = hm.count_nuclei(image if planes is None else np.stack([image] * planes))
    np.testing.assert_array_equal(np.union1d(result.labels, 0), np.arange(result.count + 1))
    assert ((result.objects["confidence"] >= 0.5) & (result.objects["confidence"] <= 1)).all()


@pytest.mark.parametrize(
    ("dataset", "min_f1"),
    [
        ("nuclei-bbbc039", 0.95),
        ("nuclei-coelho2009/gnf", 0.945),
        ("nuclei-coelho2009/ic100", 0.94),
        ("nuclei-dsb2018", 0.9),
        ("nuclei-intestine", 0.68),
        ("nuclei-polyps", 0.65),
        ("nuclei-monuseg", 0.77),
        ("nuclei-tnbc", 0.68),
    ],
)
def test_f1_against_manual_annotations(real_data, dataset, min_f1):
    from skimage.measure import label

    match_count = error_count = 0
    for path in sorted((real_data / dataset / "images").iterdir()):
        if "bbbc" in dataset:
            truth = label(hm.read_image(path.parents[1] / "masks" / f"{path.stem}.png").data[..., 0])
        else:
            truth = hm.read_image(path.parents[1] / "labels" / path.name).data
        pair = (
            labels * (np.bincount(labels.ravel()) >= 25)[labels] for labels in (hm.count_nuclei(path).labels, truth)
        )
        match = hm.compare_labels(*pair)
        match_count += match.true_positives
        error_count += match.false_positives + match.false_negatives
    assert 2 * match_count / (2 * match_count + error_count) >= min_f1


def test_puncta_are_counted_only_with_explicit_diameter():
    puncta = np.zeros((256, 256))
    puncta[20::50, 30::50] = 600
    image = np.random.default_rng(0).normal(160 + ndimage.gaussian_filter(puncta, 1.3), 4)
    assert hm.count_nuclei(image).count == 0
    assert hm.count_nuclei(image, diameter_px=4).labels[20::50, 30::50].all()
