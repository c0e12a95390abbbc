"""The chart of a joint histogram with its class boundaries."""

from collections.abc import Sequence

import numpy as np

from histomode._jobs.segment.channel_model import ChannelModel
from histomode._methods.vector_quantization.lloyd import find_principal_axes
from histomode._plotting.charts import Chart, Raster, Series
from histomode._plotting.overlays import make_class_colours

_WIDTH_PX, _HEIGHT_PX = 200, 120
_CLASS_OPACITY = 0.3
_MAX_DARKENING = 0.8  # Of the fullest bin.
_BOUNDARY_COLOUR = (200, 40, 40)
_SAMPLE_OFFSETS = 24  # Each bin is drawn as this many points across its width.


def make_joint_chart(title: str, model: ChannelModel, names: Sequence[str]) -> Chart:
    """Chart the log density, shaded by class, in the plane of two channels or two principal components."""
    histogram, labels = model.histogram, list(names)
    # A point has the chart position (point - origin) @ axes.T, and a position the point origin + position @ basis.
    origin, axes, basis = np.zeros(2), np.diag(1 / histogram.scales), np.diag(histogram.scales)
    if len(names) > 2:
        origin, labels = histogram.centroid, ["Principal component 1", "Principal component 2"]
        axes = basis = find_principal_axes(histogram.means, histogram.counts)[:2]
    offsets = np.random.default_rng(0).uniform(-0.5, 0.5, (_SAMPLE_OFFSETS, *histogram.means.shape))
    points = ((histogram.means - origin + offsets * histogram.bin_widths) @ axes.T).reshape(-1, 2)
    low, high = points.min(axis=0), points.max(axis=0)
    margin = (high - low) / 25 + 1e-9 * np.abs(high) + (high == low)
    ranges = np.column_stack([low - margin, high + margin])
    weights = np.tile(histogram.counts, _SAMPLE_OFFSETS)
    counts, x, y = np.histogram2d(points[:, 0], points[:, 1], (_WIDTH_PX, _HEIGHT_PX), ranges, weights=weights)

    positions = np.stack(np.meshgrid((x[1:] + x[:-1]) / 2, (y[1:] + y[:-1]) / 2), axis=-1)
    classes = model.label_points(origin + positions @ basis)
    rgb = 255 + _CLASS_OPACITY * (make_class_colours(model.classes)[classes] - 255.0)
    density = np.log1p(counts.T / _SAMPLE_OFFSETS)
    rgb *= 1 - _MAX_DARKENING * np.round(15 * density / density.max())[..., None] / 15  # Few shades compress well.
    rgb[1:][classes[1:] != classes[:-1]] = rgb[:, 1:][classes[:, 1:] != classes[:, :-1]] = _BOUNDARY_COLOUR
    positions = (model.centers - origin) @ axes.T
    centers = Series.from_arrays("points", positions[:, 0], positions[:, 1], "class centre")
    return Chart(
        title, labels[0], labels[1], [centers], raster=Raster.from_rgb(rgb[::-1].astype(np.uint8), *ranges.ravel())
    )
