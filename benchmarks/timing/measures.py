"""Measuring and comparing objects against scikit-image."""

from functools import partial

import numpy as np
from harness import Case, compare_timings
from nucleus_phantom import make_nuclei
from skimage import measure, metrics

import histomode as hm

PROPERTIES_3D = ("area", "centroid", "bbox", "axis_major_length", "intensity_mean", "intensity_max")
PROPERTIES_2D = (*PROPERTIES_3D, "perimeter_crofton", "solidity", "eccentricity")


def generate_cases():
    plane = make_nuclei((601, 777), 400, 20)
    inputs = {
        "601×777": plane,
        "3606×3885": [np.tile(array, (6, 5)) for array in plane],
        "32×400×400": make_nuclei((32, 400, 400), 300, (9, 20, 20)),
    }
    for name, (image, labels) in inputs.items():
        labels = measure.label(labels)
        name = f"{name}, {labels.max():,} objects"
        ours = partial(hm.measure_objects, labels, intensities={"dna": image})
        peer = partial(measure.regionprops_table, labels, image, PROPERTIES_2D if image.ndim == 2 else PROPERTIES_3D)
        yield Case(f"`measure_objects`, {name}", ours, "scikit-image", peer)
        shifted = np.roll(labels, 2, axis=-1)
        ours, peer = (partial(function, shifted, labels) for function in (hm.compare_labels, metrics.contingency_table))
        yield Case(f"`compare_labels`, {name}", ours, "scikit-image, overlaps only", peer)


def measures():
    compare_timings("Objects", generate_cases())
