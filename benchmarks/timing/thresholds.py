"""Thresholds, mixtures and relaxation against the fastest peers."""

from functools import partial

import ckwrap
import cv2
import numpy as np
from harness import KIDNEY, Case, compare_timings
from skimage import data, filters
from sklearn.cluster import KMeans
from sklearn.mixture import GaussianMixture

import histomode as hm

TRUE_MEANS = (40, 100, 140)


def find_and_apply(image, method="optimal"):
    return hm.find_thresholds(image, 2, method).apply(image)


def apply_peer_threshold(threshold, image):
    return image > threshold(image)


def list_two_class_cases(random):
    clusters = random.standard_normal((4096, 4096), np.float32) * 4000 + 20_000
    clusters[1000:3000] += 25_000
    image_16_bit = clusters.clip(0, 65_535).astype(np.uint16)
    images = {
        "uint8 photograph, 4096²": np.tile(data.camera(), (8, 8)),
        "uint8 noise, 4096²": (image_16_bit >> 8).astype(np.uint8),
        "uint16, 4096²": image_16_bit,
        "10 bits in uint16, 4096²": image_16_bit >> 6,
        "uint16, every second column": image_16_bit[:, ::2],
        "uint8, 512²": data.camera(),
    }
    for name, image in images.items():
        peer = partial(cv2.threshold, image, 0, 255, cv2.THRESH_BINARY + cv2.THRESH_OTSU)
        yield Case(f"2 classes found and applied, {name}", partial(find_and_apply, image), "OpenCV", peer)
    for name, image, method, threshold in (
        ("float32, 4096²", clusters, "optimal", filters.threshold_otsu),
        ("uint16, 4096², Li", image_16_bit, "li", filters.threshold_li),
        ("uint16, 4096², triangle", image_16_bit, "triangle", filters.threshold_triangle),
    ):
        ours, peer = partial(find_and_apply, image, method), partial(apply_peer_threshold, threshold, image)
        yield Case(f"2 classes found and applied, {name}", ours, "scikit-image", peer)


def list_multilevel_cases(random):
    camera = data.camera()
    peer, ours = partial(filters.threshold_multiotsu, camera, 5), partial(hm.find_thresholds, camera, 5)
    yield Case("5 classes, uint8, 512²", ours, "scikit-image", peer)

    levels = np.arange(65_536.0)
    peaks = sum(300 * np.exp(-(((levels - mean) / 4000) ** 2)) for mean in (1e4, 3e4, 5.5e4))
    shapes = {"rough": random.integers(1, 200, levels.size), "peaks": 1 + random.poisson(peaks)}
    for name, counts in shapes.items():
        peer = partial(ckwrap.ckmeans, levels, 8, weights=counts.astype(float))

        def ours(counts=counts):
            return hm.find_thresholds(hm.Histogram.from_counts(counts), 8)

        np.testing.assert_allclose(ours().means, peer().centers)
        yield Case(f"8 classes, 65,536 levels, {name}", ours, "ckwrap", peer)


def list_mixture_cases(random):
    voxels = random.normal(np.sort(random.choice(TRUE_MEANS, 2_000_000, p=(0.2, 0.45, 0.35))), 12)
    for name, values in (("float64", voxels), ("int16", voxels.round().astype(np.int16))):
        ours = partial(hm.fit_mixture, values, 3)
        np.testing.assert_allclose(ours().means, TRUE_MEANS, atol=0.1)
        peer = partial(GaussianMixture(3, random_state=0).fit, values[:, None])
        yield Case(f"`fit_mixture`, 3 normals, 2 million {name}", ours, "scikit-learn", peer)
    for shape in ((1000, 2000), (100, 100, 200)):
        relax = partial(hm.relax_labels, values.reshape(shape), ours())
        yield Case(f"`relax_labels`, {'×'.join(map(str, shape))}", relax)


def quantize_and_apply(image, classes):
    return hm.quantize_channels(image, classes).apply(image)


def list_channel_cases():
    field = hm.read_image(min((KIDNEY / "fields").glob("*.png"))).data
    for classes in (2, 3, 5, 8):
        peer = partial(KMeans(classes, random_state=0).fit, field.reshape(-1, 3).astype(np.float32))
        ours = partial(quantize_and_apply, field, classes)
        yield Case(f"`quantize_channels` and labels, {classes} classes, RGB, 1024²", ours, "scikit-learn", peer)


def thresholds():
    cv2.setNumThreads(2)
    random = np.random.default_rng(0)
    compare_timings(
        "Thresholds and mixtures",
        [
            *list_two_class_cases(random),
            *list_multilevel_cases(random),
            *list_mixture_cases(random),
            *list_channel_cases(),
        ],
    )
