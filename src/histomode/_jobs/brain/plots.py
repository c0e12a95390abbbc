"""The overlay, chart and methods text of a brain result."""

from dataclasses import replace

import numpy as np
import PIL.Image
import PIL.ImageDraw
lazy from nibabel.orientations import apply_orientation, io_orientation

from histomode._core.arrays import Array
from histomode._core.image import Image
from histomode._jobs.brain.background import find_bounding_box
from histomode._jobs.brain.classes import FIVE_CLASSES, LABEL_CLASSES, LESION_LABEL
from histomode._jobs.brain.pipeline import BrainSegmentation
from histomode._jobs.brain.tissues import TissueSegmentation
from histomode._ndimage.morphology import erode
from histomode._plotting.charts import Chart, ReferenceLine, Series
from histomode._plotting.overlays import OUTLINE_COLOUR, compute_display_range, to_display_rgb
from histomode._plotting.scale_bar import draw_scale_bar

_PANEL_PX = 400
_LEGEND_PX = 40
_LETTER_PX = 32  # Still legible in the report, which shrinks the overlay.
_MARGIN_FRACTION = 0.12  # Of the brain's size, on each side. It shows the skull.
_SAGITTAL_POSITION = 0.55  # Fraction of the width. The midline would show only the fissure.


def draw_overlay(image: Image, labels: Array, field: Array) -> Array:
    """Draw the corrected scan with the brain's outline above its labels, in three planes or in one slice."""
    arrays = [np.atleast_3d(array) for array in (image.data, labels, field)]
    spacing = np.array([*(image.known_spacing_um or np.ones(labels.ndim)), 1.0][:3])
    is_oriented = image.affine is not None and image.format is not None and min(arrays[0].shape) > 1
    if is_oriented:
        orientation = io_orientation(image.affine)
        if is_oriented := bool(np.isfinite(orientation).all()):
            # Radiological convention, as on the review page: the patient's right is on the left.
            arrays = [apply_orientation(array, orientation)[::-1] for array in arrays]
            spacing = spacing[np.argsort(orientation[:, 0])]

    box = find_bounding_box(arrays[1] > 0)
    margins = [round(_MARGIN_FRACTION * (span.stop - span.start)) for span in box]
    crop = [slice(max(span.start - n, 0), span.stop + n) for span, n in zip(box, margins, strict=True)]
    scan, labels, field = (array[*crop] for array in arrays)
    axes = [axis for axis in range(3) if labels.shape[axis] == 1][-1:] or [0, 1, 2]
    extents = labels.shape * spacing
    zoom = 0.95 * _PANEL_PX / max(np.delete(extents, axis).max() for axis in axes)
    limits = compute_display_range(scan[::2, ::2, ::2][labels[::2, ::2, ::2] > 0])
    palette = np.array([(0, 0, 0), *(entry.colour for entry in LABEL_CLASSES.values())], np.uint8)

    rendering = PIL.Image.new("RGB", (len(axes) * _PANEL_PX, 2 * _PANEL_PX + _LEGEND_PX))
    drawing = PIL.ImageDraw.Draw(rendering)
    for column, axis in enumerate(axes):
        position = int(labels.shape[axis] * (_SAGITTAL_POSITION if is_oriented and axis == 0 else 0.5))
        if (lesion_counts := (labels == LESION_LABEL).sum(axis=tuple({0, 1, 2} - {axis}))).any():
            position = int(lesion_counts.argmax())
        plane_index = (slice(None),) * axis + (position,)
        planes = [to_display_rgb(scan[plane_index] / field[plane_index], limits), labels[plane_index]]
        height, width = np.delete(extents, axis) * zoom
        if is_oriented:
            planes, width, height = [np.rot90(plane) for plane in planes], height, width
        size = max(round(width), 1), max(round(height), 1)
        scan_panel, label_panel = (
            np.array(PIL.Image.fromarray(plane).resize(size, PIL.Image.Resampling.NEAREST)) for plane in planes
        )
        scan_panel[(label_panel > 0) & (erode(label_panel, 2) == 0)] = OUTLINE_COLOUR
        left, top = column * _PANEL_PX + (_PANEL_PX - size[0]) // 2, (_PANEL_PX - size[1]) // 2
        rendering.paste(PIL.Image.fromarray(scan_panel), (left, top))
        rendering.paste(PIL.Image.fromarray(palette[label_panel]), (left, top + _PANEL_PX))
        if is_oriented:
            for letter, x in zip("PA" if axis == 0 else "RL", (8, _PANEL_PX - _LETTER_PX), strict=True):
                drawing.text((column * _PANEL_PX + x, _PANEL_PX), letter, font_size=_LETTER_PX)

    entries = [entry for label, entry in LABEL_CLASSES.items() if (labels == label).any()]
    legend = [(entry.abbreviation, entry.colour) for entry in entries] + [("Mask", OUTLINE_COLOUR)]
    for index, (text, colour) in enumerate(legend):
        drawing.text((20 + 90 * index, 2 * _PANEL_PX), text, colour, font_size=24)
    if is_oriented:
        drawing.text((_PANEL_PX, 2 * _PANEL_PX), "The patient's right is on the left", font_size=24)
    rgb = np.array(rendering)
    if image.known_spacing_um:
        draw_scale_bar(rgb[: 2 * _PANEL_PX, -_PANEL_PX:], 1 / zoom)
    return rgb


def make_model_chart(tissues: TissueSegmentation) -> Chart:
    """Return a chart of the bias-corrected histogram and the five fitted classes."""
    order = np.argsort(tissues.intensities)

    def rebin_levels(values: Array) -> Array:
        return values[order].reshape(-1, 4).sum(axis=1)

    centres = rebin_levels(tissues.intensities) / 4
    curves = zip(FIVE_CLASSES.values(), tissues.class_densities, strict=True)
    series = [Series.from_arrays("bars", centres, rebin_levels(tissues.histogram))]
    series += [
        replace(
            Series.from_arrays("line", centres, rebin_levels(curve), tissue_class.abbreviation),
            colour=f"#{bytes(tissue_class.colour).hex()}",
        )
        for tissue_class, curve in curves
    ]
    reference_lines = [ReferenceLine(float(level), "boundary", dashed=True) for level in tissues.thresholds]
    return Chart("Five-class model", "Bias-corrected intensity", "Fraction of the brain", series, reference_lines)


def describe_methods(segmentation: BrainSegmentation) -> str:
    """Return a methods paragraph for a publication."""
    extraction = (
        "The brain was extracted from the head without an atlas, as the smooth closed surface of least cost "
        "at which rays from its centre leave brain-like intensities, refined by morphology. "
    ) * segmentation.is_extracted
    if segmentation.contrast == "FLAIR":
        return extraction + (
            "Each FLAIR scan was divided by the local mean of its normal tissue. Lesions were the deep or "
            "thick regions whose peak exceeded the intensity of cortex, outlined at about half of that peak. "
            "Regions that touched at a corner were counted as one lesion."
        )
    if segmentation.tissues is None:
        return f"{extraction}The brain's volume in each {segmentation.contrast} scan is that of its mask."
    return extraction + (
        f"The brain in each {segmentation.contrast}-weighted scan was divided into cerebrospinal fluid "
        "(CSF), grey matter (GM) and white matter (WM) without an atlas. Optimal histogram thresholds "
        "initialized a mixture of five classes (CSF, CSF/GM, GM, GM/WM and WM; Wang et al., 1997), with each "
        "mixed class tied to its two tissues. It was fitted by expectation-maximisation together with a "
        "multiplicative bias field, whose logarithm was a cubic polynomial. Scans with high measured "
        "noise were filtered by mean shift and fitted again. Labels were relaxed under a Potts "
        "prior, and layers too thin to be cortex were removed from the grey matter. Volumes are counts of "
        "labelled voxels; partial volumes are sums of the expected tissue fractions."
    )
