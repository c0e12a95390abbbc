"""Fitting a labelling model to a histogram, and applying it to pixels.

The two steps are separate so that one model, fitted to the summed histograms of tiles, can label each tile.
"""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from histomode._core.arrays import Array
from histomode._core.notes import Note
from histomode._jobs.segment.options import SegmentOptions
from histomode._methods.mixture.fit import Mixture, fit_mixture
from histomode._methods.mixture.relax import relax_labels
from histomode._methods.thresholds.class_count import find_class_boundaries, refine_thresholds
from histomode._methods.thresholds.find import find_thresholds
from histomode._methods.thresholds.histogram import Histogram
from histomode._methods.thresholds.iterative import find_splits
from histomode._methods.thresholds.names import MAX_CLASSES, TWO_CLASS_METHODS
from histomode._methods.thresholds.outliers import remove_outliers
from histomode._methods.thresholds.quantization import Quantization, quantize
from histomode._methods.thresholds.texture import Patch, measure_texture
lazy from histomode._ndimage.filters import blur_gaussian

_BLUR_SIGMA_PX = 1.0  # Reduces white noise to below a third, and leaves most of a small region unmixed.
MIN_EQUIVALENT_IOU = 0.75  # Two partitions whose classes all overlap this much are equivalent.
MIN_REFINED_IOU = 0.5  # Below this overlap, a refined class no longer represents its cluster.
ONE_CLUSTER_NOTE = Note("one_cluster", "The histogram has one cluster; specify a class count to split it.")
MIXTURE_MOVED_NOTE = Note(
    "mixture_moved_classes", "The mixture moved the classes far from their start; a closer fit can segment worse."
)


@dataclass(frozen=True, eq=False)
class Model:
    """The parameters that label pixels. The histogram in them excludes hot pixels."""

    quantization: Quantization
    mixture: Mixture | None
    notes: tuple[Note, ...]

    @property
    def classes(self) -> int:
        return self.quantization.classes

    def label(self, pixels: Array, mask: Array | None) -> Array:
        """Label each pixel independently."""
        return self.quantization.apply(pixels, mask)

    def relax(self, pixels: Array, mask: Array | None, spacing: Sequence[float] | None, strength: float) -> Array:
        assert self.mixture
        return relax_labels(pixels, self.mixture, mask=mask, spacing=spacing, strength=strength)


def fit_model(histogram: Histogram, patches: Iterable[Patch], options: SegmentOptions) -> Model:
    """Fit the classes of `histogram`.

    `patches` are (pixels, mask) pairs: the counted pixels or a representative sample, before any mean shift.
    They are read only to count classes and to distinguish hot pixels from small objects.
    """
    classes = options.fixed_classes or (2 if options.method in TWO_CLASS_METHODS else None)
    fitted, valleys = remove_hot_pixels(histogram, patches, classes, options)
    quantization = find_thresholds(fitted, classes or min(valleys.size + 1, MAX_CLASSES), options.method)
    notes = note_hot_pixels(histogram.total - fitted.total)
    if classes is None and quantization.classes == 1:
        notes += (ONE_CLUSTER_NOTE,)
    if classes is None and 1 < quantization.classes == valleys.size + 1 and options.method == "optimal":
        thresholds = refine_thresholds(fitted, valleys) - fitted.lows[0]
        at_valleys = quantize(fitted, find_splits(fitted, thresholds), "valleys", thresholds)
        if _compute_min_iou(quantization, at_valleys) < MIN_EQUIVALENT_IOU:
            quantization = at_valleys
            text = "The optimal thresholds would split a large cluster, so the valleys are used instead."
            notes += (Note("valley_thresholds", text),)
    notes += quantization.notes
    if options.refine == "none" or quantization.classes == 0:
        return Model(quantization, None, notes)
    mixture = fit_mixture(fitted, start=quantization)
    refined = mixture.quantize()
    if _compute_min_iou(quantization, refined) < MIN_REFINED_IOU:
        notes += (MIXTURE_MOVED_NOTE,)
    return Model(refined, mixture, notes + mixture.notes)


def separate_clusters(
    histogram: Histogram, patches: Sequence[Patch], options: SegmentOptions, *, with_tail: bool = True
) -> Array:
    """Return the values that separate the clusters.

    Mean shift turns a histogram into spikes, so the unfiltered pixels are used. If denoising is requested and
    noise has merged all clusters, they are searched for again after a Gaussian blur, which creates no spikes.
    """
    if options.mean_shift_radius:
        histogram = count_patches(patches)
    valleys, inliers = _find_valleys(histogram, patches, with_tail), remove_outliers(histogram)
    is_denoised = options.mean_shift_radius or options.refine == "relax"
    if valleys.size or len(inliers) < 2 or not is_denoised or patches[0][0].ndim < 2:
        return valleys
    low, span = inliers.centres[0], inliers.offsets[-1]
    blurred: list[Patch] = []
    for pixels, mask in patches:
        scaled = (np.clip(pixels, low, low + span) - low) / span
        masked = scaled if mask is None else np.where(mask, scaled, np.nan)
        blurred.append((blur_gaussian(masked, _BLUR_SIGMA_PX), None))
    return low + span * _find_valleys(count_patches(blurred), blurred, with_tail)


def count_patches(patches: Sequence[Patch]) -> Histogram:
    return functools.reduce(Histogram.__add__, (Histogram.of(*patch) for patch in patches))


def _find_valleys(histogram: Histogram, patches: Sequence[Patch], with_tail: bool) -> Array:
    inliers = remove_outliers(histogram)
    if len(inliers) < 2:
        return np.zeros(0)
    has_outliers = len(inliers) < len(histogram)
    texture = measure_texture(patches, inliers.lows[0], inliers.levels[-1], has_outliers=has_outliers)
    return find_class_boundaries(histogram, texture, with_tail=with_tail)


def remove_hot_pixels(
    histogram: Histogram, patches: Iterable[Patch], classes: int | None, options: SegmentOptions
) -> tuple[Histogram, Array]:
    """Remove outliers, but keep a small extreme object unless the larger clusters need all the classes.

    Also returns the values that separate the clusters, if there are outliers or `classes` is None.
    """
    inliers = remove_outliers(histogram)
    needs_valleys = classes is None or len(inliers) < len(histogram)
    valleys = separate_clusters(histogram, list(patches), options) if needs_valleys else np.zeros(0)
    if len(inliers) == len(histogram) or len(inliers) < (classes or 0):
        return histogram, valleys
    low, high = inliers.lows[0], inliers.levels[-1]
    bounds = np.r_[-np.inf, valleys, np.inf]
    keep_low, keep_high = (_has_outliers(histogram, inliers, *ends) for ends in (bounds[:2], bounds[-2:]))
    if classes and valleys.size + 1 - keep_low - keep_high >= classes:
        return inliers, valleys
    return histogram[(keep_low | (histogram.levels >= low)) & (keep_high | (histogram.levels <= high))], valleys


def _has_outliers(histogram: Histogram, inliers: Histogram, start: float, stop: float) -> bool:
    total, inlier_count = (h[(h.centres > start) & (h.centres <= stop)].total for h in (histogram, inliers))
    return bool(inlier_count < 0.9 * total)


def _compute_min_iou(first: Quantization, second: Quantization) -> float:
    """Return the minimum intersection over union of corresponding classes in two partitions."""
    bounds = np.array([np.r_[0, np.cumsum(one.weights)] for one in (first, second)])
    inner, outer = bounds.min(axis=0), bounds.max(axis=0)
    return float(((inner[1:] - outer[:-1]) / (outer[1:] - inner[:-1])).min())


def note_hot_pixels(count: float) -> tuple[Note, ...]:
    pixels = "1 pixel lies" if count == 1 else f"{count:.0f} pixels lie"
    text = f"{pixels} far outside the range of the rest, possibly hot pixels. They are labelled, but not fitted."
    return (Note("hot_pixels", text),) if count else ()
