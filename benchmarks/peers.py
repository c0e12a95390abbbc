"""Baselines written with other libraries. This module must not import histomode: it is timed as a process."""

import contextlib
import os
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from scipy import ndimage
from skimage import color, feature, filters, measure, morphology, segmentation
lazy import cv2
lazy import nibabel
lazy import openslide
lazy from brainextractor import BrainExtractor

# antspyx requires an older NumPy, so it needs a separate environment.
ANTS_PYTHON = os.environ.get("HISTOMODE_ANTS_PYTHON")
ATROPOS = """
import os, sys, time
os.environ["ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS"] = "2"
import ants, numpy as np
inputs = np.load(sys.argv[1])
spacing = inputs["spacing"].tolist()
scan, mask = (ants.from_numpy(inputs[name].astype("f4"), spacing=spacing) for name in ("scan", "mask"))
start = time.perf_counter()
result = ants.atropos(scan, mask, i="kmeans[3]", m=f"[0.2,{'x'.join('1' * scan.dimension)}]", c="[5,0]")
seconds = time.perf_counter() - start
np.savez(sys.argv[1], labels=result["segmentation"].numpy(), seconds=seconds)
"""


def label_vessels(rgb):
    """Unmix, blur, apply Otsu's threshold, close, fill holes and remove objects under 39 pixels."""
    stain = filters.gaussian(color.rgb2hed(rgb)[..., 2], 1.5)
    mask = morphology.closing(stain > filters.threshold_otsu(stain), morphology.disk(2))
    mask = morphology.remove_small_objects(ndimage.binary_fill_holes(mask), max_size=38)
    return measure.label(mask)


def threshold_vessels(image):
    """Fluorescent vessels, per plane: blur, a local threshold, and removal of objects under 30 pixels."""
    smooth = ndimage.gaussian_filter(image.astype(np.float32), 1, axes=(-2, -1))
    mask = smooth > ndimage.gaussian_filter(smooth, 20, axes=(-2, -1)) + 2
    return morphology.remove_small_objects(mask, max_size=29)


def measure_network(image):
    """Return the table of `threshold_vessels`, its skeleton, and the distance to the nearest vessel."""
    mask = threshold_vessels(image)
    table = measure.regionprops_table(measure.label(mask), properties=("area", "centroid"))
    return table, morphology.skeletonize(mask), ndimage.distance_transform_edt(~mask)


def count_slide(path, tile_size=1024):
    """Count the vessels in each tile that has tissue, without merging across seams or writing files."""
    count = 0
    with openslide.OpenSlide(path) as slide:
        last_level, (width, height) = slide.level_count - 1, slide.dimensions
        scale = slide.level_downsamples[last_level]
        tissue = (
            np.asarray(slide.read_region((0, 0), last_level, slide.level_dimensions[last_level]).convert("L")) < 235
        )
        for y, x in np.mgrid[:height:tile_size, :width:tile_size].reshape(2, -1).T.tolist():
            if tissue[tuple(slice(int(n / scale), int((n + tile_size) / scale)) for n in (y, x))].mean() < 0.02:
                continue
            size = min(tile_size, width - x), min(tile_size, height - y)
            dab = color.rgb2hed(np.asarray(slide.read_region((x, y), 0, size).convert("RGB")))[..., 2]
            labels = measure.label(ndimage.binary_fill_holes(filters.gaussian(dab, 1.5) > 0.04))
            table = measure.regionprops_table(labels, properties=("area", "centroid"))
            count += np.count_nonzero(table["area"] >= 39)
    return count


def label_nuclei(image, diameter, threshold=filters.threshold_otsu):
    """Blur, apply one threshold, and run a watershed from the peaks of the distance transform.

    Of an RGB image it takes the haematoxylin channel.
    """
    if image.shape[2:] == (3,):
        image = color.rgb2hed(image)[..., 0]
    smoothed = filters.gaussian(image.astype(np.float32), diameter / 20)
    mask = ndimage.binary_fill_holes(smoothed > threshold(smoothed))
    distance = ndimage.distance_transform_edt(mask)
    peaks = feature.peak_local_max(distance, min_distance=max(round(diameter / 3), 1), exclude_border=False)
    markers = np.zeros(mask.shape, np.int32)
    markers[tuple(peaks.T)] = np.arange(1, len(peaks) + 1)
    return segmentation.watershed(-distance, markers, mask=mask)


def run_opencv_mean_shift(image, radius):
    """Run OpenCV's mean shift. On a grey image repeated in three channels, a range of 26 equals 15."""
    colour = image if image.ndim == 3 else cv2.cvtColor(image, cv2.COLOR_GRAY2BGR)
    return cv2.pyrMeanShiftFiltering(colour, radius, 26, maxLevel=0)


def run_atropos(scan, mask, spacing_mm):
    """Return the labels and the run time of ANTs Atropos, on two threads and without bias correction."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "scan.npz")
        np.savez(path, scan=scan, mask=mask, spacing=spacing_mm)
        subprocess.run([ANTS_PYTHON, "-c", ATROPOS, path], check=True)
        with np.load(path) as result:
            return result["labels"], float(result["seconds"])


def run_brainextractor(path):
    """Return the seconds in which brainextractor, a port of FSL's BET, strips the head at `path`."""
    head = nibabel.load(path)
    with contextlib.redirect_stdout(None):
        BrainExtractor(head).run(iterations=1)  # It compiles on first use.
        start = time.perf_counter()
        extractor = BrainExtractor(head)
        extractor.run()
        extractor.compute_mask()
    return time.perf_counter() - start
