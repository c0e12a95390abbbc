"""The overlay, the histogram chart and the method comparison of the segment job."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
lazy from matplotlib.backends.backend_agg import FigureCanvasAgg
lazy from matplotlib.figure import Figure

from histomode._core.arrays import Array
from histomode._core.image import Image
from histomode._jobs.segment.model import Model, fit_model
from histomode._jobs.segment.options import SegmentOptions
from histomode._jobs.segment.pipeline import Classifier, Subvolume, format_position, get_subvolume_spacing
from histomode._methods.thresholds.histogram import Histogram
from histomode._methods.thresholds.names import METHODS, MULTILEVEL_METHODS
from histomode._methods.thresholds.uniform_bins import rebin_uniformly
from histomode._plotting.charts import Chart, ReferenceLine, Series
from histomode._plotting.overlays import get_middle_plane, make_class_colours, render_image
lazy from histomode._jobs.segment.joint_chart import make_joint_chart

_MAX_BAR_COUNT = 128
_MAX_MARKED_CLASSES = 32  # More reference lines would hide the histogram.
_MAX_BAR_RATIO = 3  # Relative to the second tallest bar, so that a constant background does not dominate.
_LABEL_OPACITY = 0.6
_PANELS_PER_ROW = 5
_PANEL_INCHES = 3.0


def draw_classes(channel: Image, labels: Array, classes: int) -> Array:
    """Render the middle plane, tinted by class. Unlabelled pixels stay grey."""
    rendering, plane = render_image(channel), get_middle_plane(labels, channel.label_axes)
    grey = rendering.mean(axis=-1).astype(np.uint8) if "C" in channel.axes else rendering[..., 0]
    greys = np.arange(256)[:, None]
    blends = (1 - _LABEL_OPACITY) * greys + _LABEL_OPACITY * make_class_colours(classes)[:, None]
    blends[0] = greys
    table = blends.round().astype(np.uint8).reshape(-1, 3)
    return table.take(plane * np.int32(256) + grey, axis=0)


def make_histogram_chart(subvolume: Subvolume, channel_names: Sequence[str] = ()) -> Chart:
    """Chart the histogram, thresholds, means and any mixture, as in figure 5 of Wang et al. (1997)."""
    title = f"Histogram, {format_position(subvolume.position)}" if subvolume.position else "Histogram"
    if not subvolume.model.classes:
        return Chart(title, "Value", "Pixels", [])
    if not isinstance(subvolume.model, Model):
        return make_joint_chart(title.replace("Histogram", "Joint histogram"), subvolume.model, channel_names)
    fit, mixture = subvolume.model.quantization, subvolume.model.mixture
    binned = rebin_uniformly(fit.histogram, _MAX_BAR_COUNT)
    centres = fit.histogram.lows[0] + binned.edges[:-1] + binned.width / 2
    max_height = _MAX_BAR_RATIO * np.sort(binned.counts)[-2:][0] or binned.counts.max()
    series = [Series.from_arrays("bars", centres, np.minimum(binned.counts, max_height))]
    if mixture and len(fit.histogram) > mixture.classes:
        heights = (np.exp(mixture.log_densities(centres)) * mixture.weights).sum(axis=1)
        expected = heights * fit.histogram.total * binned.width
        series.append(Series.from_arrays("line", centres, np.minimum(expected, max_height), "mixture"))
    lines = []
    if fit.classes <= _MAX_MARKED_CLASSES:
        lines += [ReferenceLine(float(threshold), "threshold") for threshold in fit.thresholds]
        lines += [ReferenceLine(float(mean), "mean", dashed=True) for mean in (mixture or fit).means]
    y_label = "Pixels (tallest bar truncated)" if binned.counts.max() > max_height else "Pixels"
    return Chart(title, "Value", y_label, series, lines)


def draw_all_methods(channel: Image, classes: int, options: SegmentOptions) -> Array:
    """Render the middle plane as labelled by each method. Multilevel methods use `classes` classes."""
    channel = next(channel.frames())
    pixels, mask, axes = channel.data, channel.mask, channel.axes
    if options.per_slice:
        pixels, mask = get_middle_plane(pixels, axes), None if mask is None else get_middle_plane(mask, axes)
        axes = axes.replace("Z", "")
    patches = [(pixels, mask)]
    pixels = Classifier(options, get_subvolume_spacing(channel, "Z" * options.per_slice)).smooth(pixels, mask)
    histogram = Histogram.of(pixels, mask)

    plane, plane_mask = get_middle_plane(pixels, axes), None if mask is None else get_middle_plane(mask, axes)
    panels = {"image": render_image(channel)}
    for method in METHODS:
        count = max(classes, 2) if method in MULTILEVEL_METHODS else 2
        method_options = replace(options, refine="none", method=method, classes=count)  # type: ignore[arg-type]
        model = fit_model(histogram, patches, method_options)
        thresholds = model.quantization.thresholds
        listed = ", ".join(f"{threshold:.5g}" for threshold in thresholds[:3])
        title = f"{method}: {listed}{', …' * (thresholds.size > 3)}"
        colours = make_class_colours(model.quantization.classes)
        panels[title] = colours[model.label(plane, plane_mask)]

    rows = math.ceil(len(panels) / _PANELS_PER_ROW)
    height = _PANEL_INCHES * np.clip(plane.shape[0] / plane.shape[1], 0.3, 1.5) + 0.3
    figure = Figure((_PANELS_PER_ROW * _PANEL_INCHES, rows * height), dpi=100)
    figure.subplots_adjust(0.005, 0.005, 0.995, 1 - 0.3 / (rows * height), 0.02, 0.3 / (height - 0.3))
    stride = max(max(plane.shape) // int(200 * _PANEL_INCHES), 1)
    for number, (title, rendering) in enumerate(panels.items(), 1):
        panel = figure.add_subplot(rows, _PANELS_PER_ROW, number)
        panel.imshow(rendering[::stride, ::stride])
        panel.set_title(title, fontsize=11)
        panel.set_axis_off()
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.array(canvas.buffer_rgba())[..., :3]
