"""Nucleus detection against people's labels. Optional arguments: accuracy, positivity, negative_fields, robustness."""

from functools import partial

import numpy as np
from harness import DATA, print_table, run_selected
from labelled import NUCLEUS_DATASETS, read_nuclei
from peers import label_nuclei
from scipy import ndimage
from skimage import filters, transform

import histomode as hm

THRESHOLDS = {"Otsu": filters.threshold_otsu, "Li": filters.threshold_li, "triangle": filters.threshold_triangle}
CULTURES = ("BBBC039", "gnf", "ic100")
MIN_AREA_PX = 25  # For the cultures, whose labels have stray pixels. The other sets have no size filter.
HELD_OUT = slice(2, None, 3)  # The images of BBBC039 and DSB 2018 that fitting/nuclei does not read.


def measure_true_diameter(pairs):
    sizes = np.concatenate([np.bincount(truth.ravel())[1:] for _, truth in pairs])
    return 2 * np.sqrt(np.median(sizes[sizes > 0]) / np.pi)


def predict_labels(image):
    return hm.count_nuclei(image).labels


def remove_small_objects(labels, min_area):
    return labels * (np.bincount(labels.ravel()) >= min_area)[labels]


def compute_scores(method, pairs, min_area=MIN_AREA_PX):
    """Return F1 and the count over the true count, at an IoU of 0.5, pooled over `pairs`."""
    matches = [
        hm.compare_labels(remove_small_objects(method(image), min_area), remove_small_objects(truth, min_area))
        for image, truth in pairs
    ]
    matched, spurious, missed = np.sum(
        [(match.true_positives, match.false_positives, match.false_negatives) for match in matches], 0
    )
    return [
        f"{score:.3f}"
        for score in (2 * matched / (2 * matched + spurious + missed), (matched + spurious) / (matched + missed))
    ]


def accuracy():
    rows = []
    for name in NUCLEUS_DATASETS:
        pairs, min_area = read_nuclei(name), MIN_AREA_PX if name in CULTURES else 1
        subsets = {name: pairs}
        if name in ("BBBC039", "DSB 2018"):
            fitted = [*pairs]
            del fitted[HELD_OUT]
            subsets = {f"{name}, held out": pairs[HELD_OUT], f"{name}, fitted on": fitted}
        for title, subset in subsets.items():
            baseline = partial(label_nuclei, diameter=measure_true_diameter(subset))
            best = max(
                (compute_scores(partial(baseline, threshold=threshold), subset, min_area)[0], key)
                for key, threshold in THRESHOLDS.items()
            )
            rows.append(
                [title, len(subset), *compute_scores(predict_labels, subset, min_area), "{} ({})".format(*best)]
            )
        if pairs[0][0].ndim == 3:
            grey = [(np.rint(image @ [0.299, 0.587, 0.114]).astype(np.uint8), truth) for image, truth in pairs]
            rows.append([f"{name}, grey", len(grey), *compute_scores(predict_labels, grey, min_area), ""])
    print_table("Accuracy", ["Set", "Images", "F1", "Count over true count", "scikit-image F1"], rows)


def positivity():
    rows = []
    for marker, dataset, classes, positive_classes in (
        ("EdU", "nuclei-intestine", "edu-classes", (1, 2)),
        ("DAB", "nuclei-deepliif", "classes", (2,)),
    ):
        expected, actual = [], []
        for path in sorted((DATA / dataset / classes).iterdir()):
            image, truth = (hm.read_image(DATA / dataset / kind / path.name) for kind in ("images", "labels"))
            if marker == "EdU":
                channels = [image.data, hm.read_image(DATA / dataset / "edu" / path.name).data]
                image = hm.Image(np.stack(channels), "CYX", channel_names=("DAPI", "EdU"))
            result = hm.count_nuclei(image, marker=marker)
            labels, class_map = result.objects["label"], hm.read_image(path).data
            nearest = ndimage.median(truth.data, result.labels, labels).astype(int)
            overlaps = ndimage.sum(truth.data == np.append(-1, nearest)[result.labels], result.labels, labels)
            unions = result.objects["area_px"] + np.bincount(truth.data.ravel())[nearest] - overlaps
            is_match = (nearest > 0) & (2 * overlaps > unions)
            expected.append(np.isin(ndimage.median(class_map, result.labels, labels), positive_classes)[is_match])
            actual.append(result.objects["is_positive"][is_match])
        expected, actual = np.concatenate(expected), np.concatenate(actual)
        rates = actual[expected].mean(), 1 - actual[~expected].mean()
        rows.append([marker, len(expected), *(f"{rate:.3f}" for rate in (*rates, np.mean(rates)))])
    print_table("Positivity", ["Marker", "Matched nuclei", "Sensitivity", "Specificity", "Balanced accuracy"], rows)


def generate_negative_windows(classes):
    """Yield the square windows with the most EdU-negative nuclei and no positive one, each with a different centre."""
    is_unused = np.ones(classes.shape, bool)
    for size in (200, 160, 128, 128, 112, 96, 96):
        is_clear = ~ndimage.maximum_filter(np.isin(classes, (1, 2)), size + 8) & is_unused
        coverage = (ndimage.uniform_filter((classes == 3).astype("f4"), size) * is_clear)[
            size // 2 : -size // 2, size // 2 : -size // 2
        ]
        if coverage.max() >= 0.15:
            y, x = np.unravel_index(coverage.argmax(), coverage.shape)
            is_unused[y : y + size, x : x + size] = False
            yield np.s_[..., y : y + size, x : x + size]


def negative_fields():
    directory, fractions = DATA / "nuclei-intestine", {"confocal": [], "widefield": []}
    for path in sorted((directory / "edu-classes").iterdir()):
        channels = np.stack([hm.read_image(directory / kind / path.name).data for kind in ("images", "edu")])
        for window in generate_negative_windows(hm.read_image(path).data):
            result = hm.count_nuclei(channels[window], channel_axis=0, marker=1)
            if result.count >= 4:
                fractions[path.name.partition("_")[0]].append(result.summary["positive_fraction"])
    rows = [[name, len(values), f"{min(values):.0%}", f"{max(values):.0%}"] for name, values in fractions.items()]
    print_table("Positive fraction of negative crops", ["Microscope", "Crops", "Lowest", "Highest"], rows)


def resize_pair(image, truth, factor):
    resized = transform.rescale(image, factor, preserve_range=True).round().astype(image.dtype)
    return resized, transform.resize(truth, resized.shape, order=0, anti_aliasing=False)


def robustness():
    rng = np.random.default_rng(0)

    def measure_contrast(image, truth):
        return np.median(image[truth > 0]) - np.median(image[truth == 0])

    def add_shot_noise(image, truth):
        signal = np.maximum(image - np.percentile(image, 1), 0) / measure_contrast(image, truth)
        return rng.poisson(0.5 + 5 * signal), truth

    perturbations = {
        "Halved in size": partial(resize_pair, factor=0.5),
        "Doubled in size": partial(resize_pair, factor=2),
        "Offset by 10,000": lambda image, truth: (image.astype(np.uint16) + 10_000, truth),
        "Contrast reduced to 4 grey levels": lambda image, truth: (
            np.rint(image * (4 / measure_contrast(image, truth))),
            truth,
        ),
        "Noise of a quarter of the contrast": lambda image, truth: (
            image + rng.normal(0, measure_contrast(image, truth) / 4, image.shape),
            truth,
        ),
        "5 photons per nuclear pixel": add_shot_noise,
        "Illumination falling to a fifth across the field": lambda image, truth: (
            image * np.linspace(1, 0.2, image.shape[1]),
            truth,
        ),
    }
    datasets, rows = [read_nuclei(name) for name in CULTURES], []
    for title, perturb in perturbations.items():
        min_area = MIN_AREA_PX * getattr(perturb, "keywords", {}).get("factor", 1) ** 2
        rows.append(
            [
                title,
                *(
                    compute_scores(predict_labels, (perturb(*pair) for pair in pairs), min_area)[0]
                    for pairs in datasets
                ),
            ]
        )
    print_table("F1 on perturbed images", ["Perturbation", *CULTURES], rows)


if __name__ == "__main__":
    run_selected([accuracy, positivity, negative_fields, robustness])
