"""Training examples at the working scale, from the generators and from the two CC0 data sets."""

import math

import fluorescence
import histology
import numba
import numpy as np
from PIL import Image
from skimage import measure

import histomode as hm
from histomode._jobs.nuclei import features
from histomode._jobs.nuclei.detection import WORKING_DIAMETER_PX
from histomode._ndimage.resample import rescale

CROP_PX = 80
# An example is (channel, Y, X): the image's channels, and then these two.
COVERAGE, LABELS = -2, -1
HELD_OUT = slice(2, None, 3)  # Of each CC0 set's sorted files. No fit sees them.
GENERATED_SHRINKAGE = 0.88  # The median diameter of generated nuclei over the nominal one.


def sample_working_diameter(rng):
    """Around the working diameter, with room for the error of the size estimate."""
    return WORKING_DIAMETER_PX * math.exp(rng.triangular(-0.5, 0, 0.35))


def rescale_labels(labels, pixel_size):
    """The coverage and the nearest label of each pixel of `pixel_size` pixels."""
    coverage = rescale(labels > 0, (pixel_size, pixel_size))
    rows, columns = (((np.arange(length) + 0.5) * pixel_size).astype(int) for length in coverage.shape)
    return coverage, labels.take(rows, 0, mode="clip").take(columns, 1, mode="clip")


def make_fluorescence_example(image, labels, pixel_size):
    coverage, labels = rescale_labels(labels, pixel_size)
    signal = features.subtract_background(rescale(image, (pixel_size, pixel_size)))
    if labels.any():
        signal /= max(np.quantile(signal[labels > 0], 0.6), 0.3 * signal.std())
    return np.array([signal.clip(-100, 100), coverage, labels], "f2")


def make_brightfield_example(rgb, labels, white, pixel_size):
    absorbance = features.compute_absorbance(rescale(np.moveaxis(rgb, 2, 0), (1, pixel_size, pixel_size)), white)
    level = np.full_like(absorbance[0], features.measure_stain_level(features.isolate_haematoxylin(absorbance)))
    return np.array([*absorbance, level, *rescale_labels(labels, pixel_size)], "f2")


def generate_example(modality, rng):
    diameter = rng.uniform(21, 27)
    pixel_size = diameter * GENERATED_SHRINKAGE / sample_working_diameter(rng)
    pixel_size = min(pixel_size, fluorescence.SIZE_PX / CROP_PX)
    if modality == "fluorescence":
        return make_fluorescence_example(*fluorescence.make_field(rng, diameter), pixel_size)
    return make_brightfield_example(*histology.make_field(rng, diameter), pixel_size)


def read_real_examples(data_directory, rng):
    """Several randomly scaled versions of each image of BBBC039 and DSB 2018 that is not held out."""
    examples = []
    for name, version_count in (("nuclei-bbbc039", 6), ("nuclei-dsb2018", 10)):
        paths = sorted((data_directory / name / "images").iterdir())
        del paths[HELD_OUT]
        for path in paths:
            if name == "nuclei-bbbc039":
                labels = measure.label(np.array(Image.open(path.parents[1] / "masks" / f"{path.stem}.png"))[..., 0])
            else:
                labels = np.array(Image.open(path.parents[1] / "labels" / path.name))
            if not labels.any():
                continue
            image = hm.read_image(path).data.astype("f4")
            image -= np.median(image[labels == 0])
            image /= np.median(image[labels > 0])
            diameter = 2 * math.sqrt(np.median(np.unique_counts(labels[labels > 0]).counts) / math.pi)
            for _ in range(version_count):
                version = fluorescence.add_camera_noise(rng, image) if rng.random() < 0.4 else image
                pixel_size = np.clip(diameter / sample_working_diameter(rng), 0.65, min(image.shape) / CROP_PX)
                examples.append(make_fluorescence_example(version, labels, pixel_size))
    return examples


def compute_features(example, rng):
    """The network's input for a float32 example, with the calibration off by a random factor."""
    if len(example) == 3:
        return features.compute_fluorescence_features(example[0] * math.exp(rng.normal(0, 0.3)))
    gain = math.exp(rng.normal(0, 0.12))
    absorbance = example[:3] * gain
    if (absorbance[0] != absorbance[2]).any():  # A grey image has no colour cast.
        absorbance = absorbance * np.exp(rng.normal(0, 0.05, (3, 1, 1))) + rng.normal(0, 0.012, (3, 1, 1))
    level = float(example[3, 0, 0]) * gain * math.exp(rng.normal(0, 0.3))
    return features.compute_brightfield_features(absorbance.astype("f4"), level)


def sample_crop(examples, size, rng, attempt_count=1):
    """The features and targets of a random, randomly turned crop. Further attempts avoid empty crops."""
    example = examples[rng.integers(len(examples))]
    for _ in range(attempt_count):
        y, x = (rng.integers(length - size + 1) for length in example.shape[1:])
        crop = example[:, y : y + size, x : x + size]
        if np.count_nonzero(crop[LABELS, ::4, ::4]) > 20:
            break
    crop = np.rot90(crop[:, :: rng.choice([-1, 1])], rng.integers(4), (1, 2)).astype("f4", order="C")
    return compute_features(crop, rng), compute_targets(crop[COVERAGE], crop[LABELS].astype("i4"))


@numba.njit(cache=True)
def compute_targets(coverage, labels):
    """For each pixel: coverage, the (y, x) offset to the centre of its nucleus's visible part, the three entries
    of the symmetric matrix that maps that nucleus to the unit disc, and a weight that favours small nuclei."""
    sums = np.zeros((labels.max() + 1, 6))
    for y, x in np.ndindex(labels.shape):
        for index, value in enumerate((1, y, x, y * y, y * x, x * x)):
            sums[labels[y, x], index] += value * (coverage[y, x] + 0.01)
    targets = np.zeros((7, *labels.shape), np.float32)
    targets[0] = coverage
    for y, x in np.ndindex(labels.shape):
        if labels[y, x]:
            area, sum_y, sum_x, sum_yy, sum_yx, sum_xx = sums[labels[y, x]]
            mean_y, mean_x = sum_y / area, sum_x / area
            yy, yx, xx = (sum_yy / area - mean_y**2 + 1, sum_yx / area - mean_y * mean_x, sum_xx / area - mean_x**2 + 1)
            root = math.sqrt(yy * xx - yx * yx)
            norm = 2 * root * math.sqrt(yy + xx + 2 * root)
            weight = min(max(math.sqrt(130 / area), 0.6), 3.0)
            values = (mean_y - y, mean_x - x, (xx + root) / norm, -yx / norm, (yy + root) / norm, weight)
            for index, value in enumerate(values):
                targets[index + 1, y, x] = value
    return targets
