"""The tables, summary line and methods text of the segment job."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypedDict

import numpy as np

from histomode._core.arrays import Array
from histomode._core.image import Image
from histomode._core.notes import Note
from histomode._jobs.segment.model import Model
from histomode._jobs.segment.options import SegmentOptions
from histomode._jobs.segment.pipeline import Subvolume
from histomode._methods.thresholds.names import MULTILEVEL_METHODS
from histomode._methods.thresholds.quantization import quantize
from histomode._output.job import LabelClass
from histomode._output.record import Record
from histomode._plotting.overlays import make_class_colours
from histomode._results.arithmetic import divide_or_none
lazy from histomode._output.report import format_value

_SIZE_COLUMNS = ("pixels", "area_um2", "volume_um3")
_MAX_LISTED_THRESHOLDS = 7


class SegmentSummary(TypedDict, extra_items=float | None):  # type: ignore[call-arg]
    """The job's columns of ``summary.csv``. The extra items, such as ``class_1_fraction``, are per class."""

    classes: int
    thresholds: list[float] | None
    top_class_fraction: float | None


class SegmentDetails(TypedDict):
    classes: list[dict[str, Any]]
    parts: list[dict[str, Any]]


def _get_pixel_sizes(label_image: Image) -> dict[str, float | None]:
    """Return the size of one pixel for each size column. The determinant accounts for shear."""
    spacing = label_image.known_spacing_um
    size = math.prod(spacing) if spacing and len(spacing) > 1 else None
    if "Z" not in label_image.axes:
        return {"pixels": 1, "area_um2": size}
    if size and label_image.affine is not None and label_image.spacing_source != "given":
        size = abs(float(np.linalg.det(1000 * label_image.affine[:3, :3])))
    return {"pixels": 1, "volume_um3": size}


def compute_statistics(
    subvolumes: Sequence[Subvolume], channel_names: Sequence[str], label_image: Image
) -> tuple[SegmentSummary, SegmentDetails]:
    """Compute the statistics from the models and histograms. `channel_names` is empty for a single channel."""
    rows = [row for subvolume in subvolumes for row in _make_class_rows(subvolume, channel_names, label_image)]
    fits = [_get_fit_statistics(subvolume) for subvolume in subvolumes]
    summary: Any = {"classes": 0, "thresholds": None} | (fits[0] if len(fits) == 1 else {}) | sum_class_sizes(rows)
    parts = [
        subvolume.position | fit | _get_centers(subvolume) for subvolume, fit in zip(subvolumes, fits, strict=True)
    ]
    return summary, {"classes": rows, "parts": parts}


def _make_class_rows(subvolume: Subvolume, channel_names: Sequence[str], label_image: Image) -> list[dict[str, Any]]:
    model, suffixes = subvolume.model, [f"_{name}" for name in channel_names] or [""]
    total = sum(histogram.total for histogram in subvolume.class_histograms[:: len(suffixes)])
    sizes, rows = _get_pixel_sizes(label_image), []
    for k, histograms in enumerate(itertools.batched(subvolume.class_histograms, len(suffixes), strict=True)):
        row: dict[str, Any] = subvolume.position | {"class": k + 1}
        if isinstance(model, Model):
            row["above"], row["up_to"] = [None, *model.quantization.thresholds.tolist(), None][k : k + 2]
        for suffix, histogram in zip(suffixes, histograms, strict=True):
            moments = quantize(histogram, np.zeros(0), "")
            row[f"mean{suffix}"], row[f"variance{suffix}"] = [*moments.means, *moments.variances] or (None, None)
        row |= {name: size and size * histograms[0].total for name, size in sizes.items()}
        row["fraction"] = histograms[0].total / total
        if model.mixture:
            row["mixture_weight"] = model.mixture.weights[k]
            for suffix, mean, variance in zip(suffixes, *_get_mixture_moments(model, k), strict=True):
                row |= {f"mixture_mean{suffix}": mean, f"mixture_variance{suffix}": variance}
        rows.append(row | ({"notes": " ".join(model.notes)} if subvolume.position else {}))
    return rows


def _get_mixture_moments(model: Any, k: int) -> tuple[Array, Array]:
    """Return the mean and variance of class `k` in each channel, in the image's units."""
    if isinstance(model, Model):
        assert model.mixture
        return model.mixture.means[[k]], model.mixture.variances[[k]]
    scales = model.histogram.scales
    return model.mixture.means[k] / scales, model.mixture.covariances[k].diagonal() / scales**2


def _get_centers(subvolume: Subvolume) -> dict[str, Array]:
    if isinstance(model := subvolume.model, Model):
        return {}
    return {"centers": model.centers / model.histogram.scales, "channel_scales": model.histogram.scales}


def sum_class_sizes(rows: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Sum each class's sizes over `rows`, and compute its fraction."""
    total = sum(row["pixels"] for row in rows)
    columns: dict[str, Any] = {}
    label = 0
    for label in sorted({row["class"] for row in rows}):
        class_rows = [row for row in rows if row["class"] == label]
        columns[f"class_{label}_fraction"] = divide_or_none(sum(row["pixels"] for row in class_rows), total)
        for name in (name for name in _SIZE_COLUMNS if name in class_rows[0]):
            sizes: list[Any] = [row.get(name) for row in class_rows]
            columns[f"class_{label}_{name}"] = None if None in sizes else sum(sizes)
    top = columns[f"class_{label}_fraction"] if label > 1 else None
    return {"classes": label, "top_class_fraction": top} | columns


def pool_statistics(records: Sequence[Record]) -> dict[str, Any]:
    """Sum the classes of one patient's images, if all have the same class count."""
    if len({record.summary["classes"] for record in records}) != 1:
        return {}
    return sum_class_sizes([row for record in records for row in record.details["classes"]])


def compare_class_counts(records: Sequence[Record]) -> list[list[Note]]:
    """Return a note for each record whose class count is not the most frequent one."""
    counts = [record.summary["classes"] for record in records]
    mode = max(sorted(set(counts)), key=counts.count, default=0)
    text = f"The usual number of classes here is {mode}. This image differs, so its labels do too."
    return [[Note("unusual_class_count", text)] if count != mode else [] for count in counts]


def select_subvolume(record: Record, position: Mapping[str, int]) -> Record:
    """Return `record` with the thresholds and class sizes of the subvolume that contains `position`."""

    def select_rows(rows: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
        indices = {"frame": position.get("T", 0), "slice": position.get("Z", 0)}
        return [row for row in rows if all(row.get(name, index) == index for name, index in indices.items())]

    if len(parts := record.details["parts"]) < 2:
        return record
    sizes = dict.fromkeys(record.summary) | sum_class_sizes(select_rows(record.details["classes"]))
    thresholds = next((part.get("thresholds") for part in select_rows(parts)), None)
    return replace(record, summary=sizes | {"classes": record.summary["classes"], "thresholds": thresholds})


def list_classes(summary: Mapping[str, Any]) -> list[LabelClass]:
    """Return each class's name with its bound, its colour and its fraction."""
    thresholds = [format_value(threshold) for threshold in summary["thresholds"] or ()]
    bounds = [f", up to {value}" for value in thresholds] + [f", above {value}" for value in thresholds[-1:]]
    return [
        LabelClass(f"Class {n}{''.join(bounds[n - 1 : n])}", colour, f"{summary[f'class_{n}_fraction'] or 0:.1%}")
        for n, colour in enumerate(make_class_colours(summary["classes"])[1:].tolist(), 1)
    ]


def _get_fit_statistics(subvolume: Subvolume) -> dict[str, Any]:
    if not isinstance(subvolume.model, Model):
        histograms, channel_count = subvolume.class_histograms, subvolume.model.histogram.scales.size
        error = sum(quantize(histogram, np.zeros(0), "").mse * histogram.total for histogram in histograms)
        return {"mse": divide_or_none(error * channel_count, sum(histogram.total for histogram in histograms))}
    quantization, mixture = subvolume.model.quantization, subvolume.model.mixture
    fit = {"thresholds": quantization.thresholds.tolist(), "mse": quantization.mse}
    fit["compression_ratio"] = quantization.compression_ratio
    if mixture:
        fit |= {"relative_entropy_bits": mixture.relative_entropy, "aic": mixture.aic, "mdl": mixture.mdl}
    return fit


def format_summary_line(summary: SegmentSummary, subvolumes: Sequence[Subvolume]) -> str:
    classes, thresholds = summary["classes"], summary["thresholds"]
    line = f"{classes} class{'' if classes == 1 else 'es'}"
    if len(subvolumes) > 1:
        is_uneven = any(subvolume.model.classes != classes for subvolume in subvolumes)
        axis_name = list(subvolumes[0].position)[-1]
        return f"{'up to ' * is_uneven}{line} in each of {len(subvolumes)} {axis_name}s"
    if not thresholds or len(thresholds) > _MAX_LISTED_THRESHOLDS:
        return line
    listed = ", ".join(str(value) if isinstance(value, int) else f"{value:.6g}" for value in thresholds)
    return f"{line}, thresholded at {listed}"


def describe_methods(options: SegmentOptions) -> str:
    sentences = []
    if options.mean_shift_radius:
        radius = f"{options.range_radius:g}" if options.range_radius else "15/255 of the intensity range"
        sentences.append(
            f"Images were smoothed by one mean-shift pass (Rodríguez 2008) of spatial radius "
            f"{options.mean_shift_radius:g} pixels and range radius {radius}."
        )
    is_multilevel = options.method in MULTILEVEL_METHODS
    classes = options.fixed_classes or ("one class for each of its clusters" if is_multilevel else 2)
    rule = f"the method {options.method!r}"
    if options.method == "optimal":
        rule = "the thresholds of minimum mean squared error (Wang, Adalı and Lo 1997), found exactly"
    histogram = "histogram"
    if options.channels:
        histogram = f"joint histogram of the channels {', '.join(map(str, options.channels))}"
        rule = "Lloyd–Max quantization (Wang, Adalı and Lo 1997), with the channels scaled to similar noise"
    sentences.append(
        f"The {histogram} of each {'slice' if options.per_slice else 'image or volume'}, excluding hot pixels, "
        f"was partitioned into {classes}{' classes' * isinstance(classes, int)} by {rule}."
    )
    if options.method == "optimal" and not options.fixed_classes:
        fallback = "their means" if options.channels else "the valleys between them"
        sentences.append(f"Where that did not separate the clusters, {fallback} were used.")
    if options.refine != "none":
        sentences.append(
            "A normal mixture was then fitted by expectation-maximization, and each pixel was assigned "
            "to its most probable class."
        )
    if options.refine == "relax":
        sentences.append(
            "Labels were relaxed by iterated conditional modes under a Potts prior of strength "
            f"{options.relax_strength:g} until none changed."
        )
    if options.objects:
        name = f"class {options.object_class}" if options.object_class else "the brightest class"
        diameter = f" and {options.min_diameter_um:g} µm across" if options.min_diameter_um else ""
        sentences.append(
            f"The connected components of {name}"
            f"{', split at their necks by a watershed of the distance transform,' * options.split_touching} "
            f"were measured if they were at least {options.min_size_px} pixels in size{diameter}. "
            f"Objects that touch the image border were {'excluded' if options.exclude_border else 'counted'}."
        )
    return " ".join(sentences)
