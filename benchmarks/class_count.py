"""How many classes ``classes="auto"`` finds in real images, and where it errs on generated ones."""

from collections import Counter

import numpy as np
from harness import DATA, print_table
from scipy.ndimage import gaussian_filter

import histomode as hm

SEEDS = range(50, 70)
SHAPE = (256, 256)


def format_counts(counts):
    return ", ".join(f"{classes} in {image_count}" for classes, image_count in sorted(Counter(counts).items()))


def measure_real_images():
    for name, pattern in {
        "BBBC039 nuclei": "nuclei-bbbc039/images/*",
        "Coelho nuclei": "nuclei-coelho2009/*/images/*",
        "MRBrainS heads": "mri-mrbrains/*_t1.tif",
        "IBSR brains on 0": "mri-ibsr/IBSR_??.nii.gz",
    }.items():
        yield name, format_counts(hm.segment(path).classes for path in DATA.glob(pattern))


def make_cluster_generator(fraction, distance):
    return lambda random: random.normal(distance * (np.indices(SHAPE)[0] < fraction * SHAPE[0]))


def make_field_generator(sigma, white_fraction):
    def generate(random):
        smooth = gaussian_filter(random.normal(size=SHAPE), sigma)
        return random.normal(smooth, white_fraction * smooth.std())

    return generate


def measure_generated_images():
    generators = {
        "White noise": make_cluster_generator(0, 0),
        "Log-normal noise": lambda random: random.lognormal(size=SHAPE),
        **{f"Noise smoothed over {sigma} px": make_field_generator(sigma, 0) for sigma in (2, 8, 16)},
        **{f"Noise smoothed over {sigma} px, plus 30% white": make_field_generator(sigma, 0.3) for sigma in (8, 16)},
        **{
            f"A cluster of {fraction:.0%}, {distance} deviations away": make_cluster_generator(fraction, distance)
            for fraction, distance in ((0.5, 2.5), (0.5, 2.8), (0.1, 3), (0.01, 4), (0.01, 5))
        },
    }
    for name, generate in generators.items():
        yield name, format_counts(hm.segment(generate(np.random.default_rng(seed))).classes for seed in SEEDS)


if __name__ == "__main__":
    print_table("Classes found", ("Images", "Classes"), [*measure_real_images(), *measure_generated_images()])
