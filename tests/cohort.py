"""Small stained fields with a known vessel count, and readers of an output directory."""

import csv
import json

import numpy as np
from PIL import Image


def make_field(count, width=260):
    """Return counterstained tissue with `count` brown rings at x = 30, 80, ... and y = 60, for 0.5 µm pixels."""
    y, x = np.mgrid[:120, :width]
    density = np.zeros((120, width, 3)) + 0.25 * np.array([0.65, 0.70, 0.29])
    for index in range(count):
        ring = abs(np.hypot(y - 60, x - 30 - 50 * index) - 10) < 3
        density[ring] += 0.9 * np.array([0.27, 0.57, 0.78])
    noise = np.random.default_rng(0).normal(0, 1.5, density.shape)
    return (240 * 10**-density + noise).clip(0, 255).astype(np.uint8)


def write_field(path, count, width=260):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(make_field(count, width)).save(path)
    return path


def make_region(left, right, classification=None, *, top=0, bottom=120, plane=None, **properties):
    """Return a rectangular annotation as QuPath exports it. A list is a derived class."""
    corners = [[left, top], [right, top], [right, bottom], [left, bottom], [left, top]]
    geometry = {"type": "Polygon", "coordinates": [corners]} | ({"plane": plane} if plane else {})
    if classification:
        key = "names" if isinstance(classification, list) else "name"
        properties["classification"] = {key: classification, "color": [200, 0, 0]}
    return {"type": "Feature", "geometry": geometry, "properties": {"objectType": "annotation"} | properties}


def write_regions(path, *features):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    return path


def read_rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def read_counts(directory, column="count"):
    return {row["image"]: row[column] for row in read_rows(directory / "summary.csv")}


def read_tree(directory):
    """Return the content of every file, and None for every directory, by relative path."""
    return {p.relative_to(directory): p.read_bytes() if p.is_file() else None for p in directory.rglob("*")}
