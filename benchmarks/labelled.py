"""Readers for the labelled vessel and nucleus data, and the matching of vessels to bounding boxes."""

import csv
from itertools import groupby

import numpy as np
from harness import DATA, KIDNEY
from scipy import sparse
from skimage import measure

import histomode as hm

NUCLEUS_DATASETS = {
    "BBBC039": "nuclei-bbbc039",
    "gnf": "nuclei-coelho2009/gnf",
    "ic100": "nuclei-coelho2009/ic100",
    "DSB 2018": "nuclei-dsb2018",
    "Intestine": "nuclei-intestine",
    "Polyps": "nuclei-polyps",
    "MoNuSeg": "nuclei-monuseg",
    "TNBC": "nuclei-tnbc",
}


def read_nuclei(name):
    """Return the (grey or RGB image, true labels) pairs of the data set `name`."""
    pairs = []
    for path in sorted((DATA / NUCLEUS_DATASETS[name] / "images").iterdir()):
        image = hm.read_image(path)
        image = (image if name in ("MoNuSeg", "TNBC") else image.select_channel(None)).data
        if name == "BBBC039":
            truth = measure.label(hm.read_image(path.parents[1] / "masks" / f"{path.stem}.png").data[..., 0])
        else:
            truth = hm.read_image(path.parents[1] / "labels" / path.name).data
        pairs.append((np.ascontiguousarray(image), truth))
    return pairs


def read_windows(directory=KIDNEY):
    """Yield each labelled window as its field's pixels, its slices, and its boxes by category."""
    with (directory / "vessel-boxes.csv").open() as file:
        rows = list(csv.DictReader(file))
    for name, group in groupby(rows, lambda row: row["image"]):
        boxes = {"vessel": [], "unsure": []}
        for row in group:
            boxes[row["kind"]].append([int(row[key]) for key in ("x0", "y0", "x1", "y1")])
        x, y = int(row["window_x"]), int(row["window_y"])
        width, height = (int(row.get("window_size") or row[f"window_{key}"]) for key in ("width", "height"))
        yield hm.read_image(next(directory.rglob(name))).data, np.s_[y : y + height, x : x + width], boxes


def match_boxes(labels, boxes):
    """Return the numbers of true positives, false positives and false negatives in a window.

    A detection can match a box if half of it lies in the box expanded by 3 pixels. An unmatched detection is
    ignored if half of it lies in boxes of the category "unsure".
    """
    sizes = np.bincount(labels.ravel())
    detected_labels = np.flatnonzero(sizes[1:]) + 1

    def is_half_inside(selected_boxes, margin):
        inside = np.zeros(labels.shape, bool)
        for x0, y0, x1, y1 in selected_boxes:
            inside[max(y0 - margin, 0) : y1 + margin, max(x0 - margin, 0) : x1 + margin] = True
        return 2 * np.bincount(labels[inside], minlength=len(sizes))[detected_labels] >= sizes[detected_labels]

    pairs = sparse.csr_array(np.array([is_half_inside([box], 3) for box in boxes["vessel"]]))
    matched = sparse.csgraph.maximum_bipartite_matching(pairs) >= 0
    spurious = ~matched & ~is_half_inside(boxes["unsure"], 0)
    return np.array([matched.sum(), spurious.sum(), len(boxes["vessel"]) - matched.sum()])
