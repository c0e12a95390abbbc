"""The accuracy of `quantize_channels`, of the class count with several channels, and of object splitting."""

from collections import Counter

import numpy as np
from harness import DATA, KIDNEY, print_table
from scipy import ndimage
from skimage import feature, measure, segmentation
from sklearn.cluster import KMeans

import histomode as hm


def print_squared_errors():
    fields = [hm.read_image(path).data.reshape(-1, 3) for path in sorted((KIDNEY / "fields").glob("*.png"))]
    rows = []
    for classes in (2, 3, 5, 8):
        excess = [
            hm.quantize_channels(pixels, classes).mse
            * len(pixels)
            / KMeans(classes, random_state=0).fit(pixels).inertia_
            - 1
            for pixels in fields
        ]
        rows.append((classes, *(f"{value:+.2%}" for value in np.quantile(excess, [0, 0.5, 1]))))
    print_table("Squared error relative to KMeans", ("Classes", "Best", "Median", "Worst"), rows)


def measure_count_error(separation, seed):
    """Draw 1 to 6 normal clusters in 2 to 4 channels, at least `separation` deviations apart."""
    random = np.random.default_rng(seed)
    classes, channel_count = random.integers(1, 7), random.integers(2, 5)
    means = np.zeros((classes, channel_count))
    while (np.linalg.norm(means[:, None] - means, axis=2)[np.triu_indices(classes, 1)] < separation).any():
        means = random.uniform(0, 2.2 * separation, means.shape)
    weights = random.uniform(0.15, 1, classes)
    truth = np.kron(random.choice(classes, (16, 16), p=weights / weights.sum()), np.ones((12, 12), int))
    image = (100 + 10 * random.normal(means[truth])).astype(np.uint16)
    return hm.segment(image, channels=range(channel_count), channel_axis=-1).classes - int(classes)


def print_class_counts():
    rows = []
    for separation in (3, 4, 6, 10):
        signs = Counter(np.sign(measure_count_error(separation, seed)) for seed in range(1000, 1030))
        rows.append((separation, signs[0], signs[-1], signs[1]))
    print_table("Class count with several channels", ("Separation", "Correct", "Too few", "Too many"), rows)


def split_with_scikit_image(mask, min_distance):
    distance = ndimage.distance_transform_edt(mask)
    peaks = feature.peak_local_max(ndimage.gaussian_filter(distance, 1), min_distance, exclude_border=False)
    markers = np.zeros(mask.shape, int)
    markers[tuple(peaks.T)] = np.arange(1, len(peaks) + 1)
    return segmentation.watershed(-distance, markers, mask=mask)


def print_splitting():
    scores = {}
    for path in sorted((DATA / "nuclei-bbbc039" / "images").iterdir()):
        truth = measure.label(hm.read_image(path.parents[1] / "masks" / f"{path.stem}.png").data[..., 0])
        unsplit = hm.segment(path, objects=True, min_size_px=25).labels
        results = {
            "objects=True": unsplit,
            "split_touching=True": hm.segment(path, objects=True, min_size_px=25, split_touching=True).labels,
            **{f"scikit-image, min_distance={d}": split_with_scikit_image(unsplit > 0, d) for d in (5, 10, 15)},
        }
        for name, labels in results.items():
            scores.setdefault(name, []).append(hm.compare_labels(labels, truth).f1)
    print_table("BBBC039 nuclei", ("Method", "Mean F1"), [(name, np.mean(f1)) for name, f1 in scores.items()])


if __name__ == "__main__":
    print_splitting()
    print_class_counts()
    print_squared_errors()
