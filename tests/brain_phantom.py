"""A synthetic brain with known tissues, and simulated scans of it."""

import functools

import numpy as np
from scipy import ndimage

# The mean intensities of CSF, GM and WM.
INTENSITIES = {"T1": (30, 75, 105), "T2": (220, 110, 80), "PD": (200, 180, 145), "FLAIR": (15, 120, 100)}
SHAPE = (72, 84, 64)


def make_coordinates(shape=SHAPE):
    return np.meshgrid(*(np.linspace(-1, 1, length) for length in shape), indexing="ij", sparse=True)


@functools.cache
def make_brain(shape=SHAPE):
    """Return the labels and the tissue fractions of a brain with gyri, ventricles and surrounding CSF."""
    fine_shape = tuple(2 * length for length in shape)
    axes = make_coordinates(fine_shape)
    radius = np.sqrt(sum(axis**2 for axis in axes))
    folds = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=fine_shape), np.divide(fine_shape, 40))
    folded_radius = radius + 0.07 * folds / folds.std()
    is_ventricle = (np.abs(np.abs(axes[0]) - 0.14) < 0.07) & (radius < 0.33)
    tissues = np.select([is_ventricle, folded_radius < 0.58, folded_radius < 0.74], [0, 2, 1], 0)
    block_shape = [n for length in shape for n in (length, 2)]
    fractions = np.array(
        [
            (tissues == tissue).reshape(block_shape).mean(axis=tuple(range(1, len(block_shape), 2)))
            for tissue in range(3)
        ]
    )
    brain_mask = sum(axis**2 for axis in make_coordinates(shape)) < 0.8**2
    return ((fractions.argmax(axis=0) + 1) * brain_mask).astype(np.uint8), fractions * brain_mask


def make_scan(contrast="T1", noise=3.0, field=1.0, shape=SHAPE):
    """Return a skull-stripped scan with background 0, multiplied by the bias `field`."""
    labels, fractions = make_brain(shape)
    clean = np.tensordot(INTENSITIES[contrast], fractions, 1) * field
    return (np.abs(clean + np.random.default_rng(1).normal(0, noise, shape)) * (labels > 0)).astype(np.float32)


def add_skull(scan):
    """Return `scan` surrounded by dark bone and bright scalp."""
    radius = np.sqrt(sum(axis**2 for axis in make_coordinates(scan.shape)))
    level = np.median(scan[scan > 0])
    return np.select([radius < 0.8, radius < 0.88, radius < 0.97], [scan, 0.15 * level, 1.4 * level])


HEAD_SPACING_MM = 2.5
# The mean intensities of bone, fat and muscle, as multiples of white matter's.
_HEAD_INTENSITIES = {
    "T1": (0.08, 1.8, 0.65),
    "T2": (0.12, 2.0, 0.6),
    "PD": (0.12, 1.4, 0.85),
    "FLAIR": (0.08, 1.5, 0.6),
}


def make_head(contrast="T1", neck_length=16):
    """Return a noisy head and its brain mask. A cord leaves the skull through a foramen, into a neck."""
    padding = ((4, 4), (4, 4), (neck_length, 4))
    labels, fractions = make_brain()
    brain = np.pad(np.tensordot(INTENSITIES[contrast], fractions, 1), padding)
    brain_mask = np.pad(labels > 0, padding)
    distance = ndimage.distance_transform_edt(~brain_mask) * HEAD_SPACING_MM
    x, y, z = np.indices(brain.shape, sparse=True)
    axis_distance = np.hypot(x - 39.5, y - 45.5) * HEAD_SPACING_MM
    is_low = z < neck_length + 32
    wm = INTENSITIES[contrast][2]
    bone, fat, muscle = np.multiply(_HEAD_INTENSITIES[contrast], wm)
    regions = [
        (brain_mask, brain),
        (is_low & (axis_distance < 6), wm),
        (distance < 6, bone),
        (is_low & (axis_distance < 50), np.where((x + y) % 7 == 0, fat, muscle)),
        ((distance < 13) | is_low & (axis_distance < 56), fat),
    ]
    head = np.select(*zip(*regions, strict=True))
    real, imaginary = np.random.default_rng(2).normal(0, 3, (2, *head.shape))
    return np.hypot(head + real, imaginary).astype(np.float32), brain_mask


def make_ball(shape, center, radius):
    offsets = [index - position for index, position in zip(np.indices(shape, sparse=True), center, strict=True)]
    return sum(offset**2 for offset in offsets) < radius**2


def compute_mask_dice(mask, truth):
    return 2 * np.sum(mask & truth) / (mask.sum() + truth.sum())


def compute_dice(labels, truth):
    """Return the Dice coefficients of CSF, GM and WM."""
    return np.array(
        [
            2 * np.sum((labels == label) & (truth == label)) / np.sum([labels == label, truth == label])
            for label in (1, 2, 3)
        ]
    )
