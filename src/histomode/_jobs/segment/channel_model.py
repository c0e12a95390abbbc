"""Fitting and applying a model of several channels. Pixel arrays have the channels on their first axis."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from histomode._core.arrays import Array
from histomode._core.notes import Note
from histomode._jobs.segment import model as intensity
from histomode._jobs.segment.channel_clusters import find_cluster_means
from histomode._jobs.segment.options import SegmentOptions
from histomode._methods.relaxation import relax_scores
from histomode._methods.thresholds.find import note_missing_classes
from histomode._methods.thresholds.outliers import get_max_outlier_count
from histomode._methods.thresholds.texture import Patch
from histomode._methods.vector_quantization.joint_histogram import JointHistogram
from histomode._methods.vector_quantization.mixture import ChannelMixture, fit_channel_mixture
from histomode._methods.vector_quantization.nearest import label_nearest
from histomode._methods.vector_quantization.pixels import flatten_pixels
from histomode._methods.vector_quantization.quantize import get_bin_count, order_classes, quantize_histogram

_AUTO_BIN_CLASSES = 6  # With classes="auto", the histogram is as fine as for this many.
_NOISE_SAMPLE_ROWS = 64


@dataclass(frozen=True, eq=False)
class ChannelModel:
    """Class centres, and an optional mixture that replaces them, in the coordinates of `histogram`."""

    histogram: JointHistogram
    centers: Array
    mixture: ChannelMixture | None = None
    notes: tuple[Note, ...] = ()

    @property
    def classes(self) -> int:
        return len(self.centers)

    def label(self, pixels: Array, mask: Array | None) -> Array:
        """Label each pixel independently."""
        flat, shape = flatten_pixels(pixels, mask, 0, self.histogram.scales)
        return (self.mixture.classify(flat) if self.mixture else label_nearest(flat, self.centers))[0].reshape(shape)

    def label_points(self, points: Array) -> Array:
        """Label coordinates whose last axis is the channels."""
        return self.label(np.moveaxis(points / self.histogram.scales, -1, 0), None)

    def relax(self, pixels: Array, mask: Array | None, spacing: Sequence[float] | None, strength: float) -> Array:
        assert self.mixture
        flat, shape = flatten_pixels(pixels, mask, 0, self.histogram.scales)
        labels, scores = self.mixture.classify(flat, with_scores=True)
        rows = np.arange(labels.size, dtype=np.int32).reshape(shape)
        return relax_scores(scores, labels.reshape(shape), rows=rows, spacing=spacing, strength=strength).labels


def estimate_scales(patches: Iterable[Patch]) -> Array:
    """Return a power of two per channel that brings its noise within a factor of 2 of the largest.

    Otherwise the channel with the highest gain alone would decide the classes. Noise is the median nonzero
    difference between adjacent pixels.
    """
    samples = []
    for pixels, mask in patches:
        rows = np.unique(np.linspace(0, pixels[0, ..., 0].size - 1, _NOISE_SAMPLE_ROWS).astype(np.intp))
        values = pixels.reshape(len(pixels), -1, pixels.shape[-1])[:, rows].astype(np.float64)
        is_valid = np.isfinite(values) & (True if mask is None else mask.reshape(-1, mask.shape[-1])[rows])
        samples.append(np.abs(np.diff(np.where(is_valid, values, np.nan))).reshape(len(pixels), -1))
    noise = np.array([np.median(row[row > 0]) if (row > 0).any() else np.nan for row in np.hstack(samples)])
    return 2 ** np.floor(np.nan_to_num(np.log2(np.nanmax([0, *noise]) / noise)))


def count_channels(pixels: Array, mask: Array | None, scales: Array, options: SegmentOptions) -> JointHistogram:
    """Return the joint histogram of `pixels`."""
    bin_count = get_bin_count(options.fixed_classes or _AUTO_BIN_CLASSES)
    return JointHistogram.from_pixels(flatten_pixels(pixels, mask, 0, scales)[0], bin_count)


def fit_channel_model(histogram: JointHistogram, patches: Iterable[Patch], options: SegmentOptions) -> ChannelModel:
    """Fit the classes of `histogram`. `patches` are as for `fit_model`."""
    patches = list(patches)
    bounds = _find_inlier_bounds(histogram, patches, options)
    is_inlier = ((histogram.means >= bounds[0]) & (histogram.means <= bounds[1])).all(axis=1)
    notes: tuple[Note, ...] = ()
    # The patches may be a sample that missed a class, whose pixels are not outliers.
    if 0 < (count := histogram.counts[~is_inlier].sum()) <= bounds.size * get_max_outlier_count(histogram.counts.sum()):
        histogram, notes = histogram[is_inlier], intensity.note_hot_pixels(count)
    histogram = histogram.sort()

    cluster_means = (
        np.zeros(0) if options.fixed_classes else find_cluster_means(patches, histogram.scales, bounds, options)
    )
    classes = options.fixed_classes or max(len(cluster_means), 1)
    model = ChannelModel(histogram, quantize_histogram(histogram, classes))
    notes += note_missing_classes(model.classes, classes)
    if not options.fixed_classes and model.classes == 1:
        notes += (intensity.ONE_CLUSTER_NOTE,)
    if 1 < model.classes == len(cluster_means):
        at_clusters = ChannelModel(histogram, cluster_means[order_classes(cluster_means)])
        if _compute_min_iou(model, at_clusters) < intensity.MIN_EQUIVALENT_IOU:
            text = "The optimal centres would split a large cluster, so the cluster means are used instead."
            model, notes = at_clusters, (*notes, Note("cluster_centers", text))
    if options.refine == "none" or not model.classes:
        return replace(model, notes=notes)
    mixture = fit_channel_mixture(histogram, model.label_points(histogram.means))
    refined = ChannelModel(histogram, mixture.means, mixture)
    if _compute_min_iou(model, refined) < intensity.MIN_REFINED_IOU:
        notes += (intensity.MIXTURE_MOVED_NOTE,)
    if not mixture.converged:
        notes += (Note("mixture_not_converged", "The mixture did not converge; it may have too many classes."),)
    return replace(refined, notes=notes)


def _find_inlier_bounds(histogram: JointHistogram, patches: Sequence[Patch], options: SegmentOptions) -> Array:
    """Return the rows of minimum and maximum coordinates that exclude each channel's hot pixels."""
    bounds = np.repeat([[-np.inf], [np.inf]], histogram.scales.size, axis=1)
    for channel, scale in enumerate(histogram.scales):
        planes = [(pixels[channel], mask) for pixels, mask in patches]
        marginal = intensity.count_patches(planes)
        fitted, _ = intensity.remove_hot_pixels(marginal, planes, options.fixed_classes, options)
        if len(fitted) < len(marginal):
            bounds[:, channel] = scale * np.array([fitted.lows[0], fitted.levels[-1]])
    return bounds + np.outer([-1, 1], histogram.bin_widths)


def _compute_min_iou(first: ChannelModel, second: ChannelModel) -> float:
    """Return the minimum, over the classes of `first`, of the best intersection over union in `second`."""
    histogram, overlaps = first.histogram, np.zeros((first.classes, second.classes))
    np.add.at(overlaps, tuple(model.label_points(histogram.means) - 1 for model in (first, second)), histogram.counts)
    unions = overlaps.sum(axis=0) + overlaps.sum(axis=1, keepdims=True) - overlaps
    return float((overlaps / unions.clip(1)).max(axis=1).min())
