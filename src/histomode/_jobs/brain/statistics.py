"""The statistics of a brain scan, and their means over a patient."""

from collections.abc import Mapping, Sequence
from typing import Any, NotRequired, TypedDict, cast

import numpy as np
from numpy.typing import ArrayLike

from histomode._core.arrays import Array
from histomode._jobs.brain.classes import LABEL_CLASSES, LESION_LABEL
from histomode._jobs.brain.pipeline import BrainSegmentation
from histomode._ndimage.components import find_components
from histomode._output.job import LabelClass
from histomode._output.record import Record
from histomode._results.arithmetic import divide_or_none, sum_column

TISSUE_KEYS = ("csf", "gm", "wm")


class BrainSummary(TypedDict):
    """The job's columns of ``summary.csv``. Only a slice has areas, and only FLAIR has lesions."""

    csf_ml: float | None
    gm_ml: float | None
    wm_ml: float | None
    total_ml: float | None
    csf_fraction: float | None
    gm_fraction: float | None
    wm_fraction: float | None
    csf_partial_ml: float | None
    gm_partial_ml: float | None
    wm_partial_ml: float | None
    csf_mm2: NotRequired[float | None]
    gm_mm2: NotRequired[float | None]
    wm_mm2: NotRequired[float | None]
    contrast: str
    lesion_ml: NotRequired[float | None]
    lesion_count: NotRequired[int]


class BrainDetails(TypedDict, total=False):
    means: ArrayLike
    thresholds: ArrayLike
    noise: float


def summarise_segmentation(
    segmentation: BrainSegmentation, voxel_mm3: float | None, pixel_mm: Array | None
) -> BrainSummary:
    def make_columns(suffix: str, counts: Array | None, factor: float | None) -> dict[str, Any]:
        return {
            f"{key}_{suffix}": None if counts is None else factor and counts[index] * factor
            for index, key in enumerate(TISSUE_KEYS)
        }

    tissues = segmentation.tissues
    counts, partial_counts = (tissues.voxel_counts, tissues.partial_voxel_counts) if tissues else (None, None)
    voxel_ml, brain_voxel_count = voxel_mm3 and voxel_mm3 / 1000, np.count_nonzero(segmentation.labels)
    summary = {
        **make_columns("ml", counts, voxel_ml),
        "total_ml": voxel_ml and brain_voxel_count * voxel_ml,
        **make_columns("fraction", counts, 1 / brain_voxel_count),
        **make_columns("partial_ml", partial_counts, voxel_ml),
        **({} if pixel_mm is None else make_columns("mm2", counts, float(pixel_mm.prod()))),
        "contrast": segmentation.contrast,
    }
    if segmentation.contrast == "FLAIR":
        lesions = find_components(segmentation.labels == LESION_LABEL, diagonal=True)
        summary["lesion_ml"] = voxel_ml and float(lesions.areas().sum()) * voxel_ml
        summary["lesion_count"] = lesions.count
    return cast(BrainSummary, summary)


def format_summary_line(summary: Mapping[str, Any]) -> str:
    if summary["gm_ml"] is not None:
        return ", ".join(f"{key.upper()} {summary[f'{key}_ml']:.4g} mL" for key in TISSUE_KEYS)
    if summary["gm_fraction"] is not None:
        return ", ".join(f"{key.upper()} {summary[f'{key}_fraction']:.1%}" for key in TISSUE_KEYS)
    parts = [summary["contrast"]]
    if summary["total_ml"]:
        parts.append(f"brain {summary['total_ml']:.4g} mL")
    if (count := summary.get("lesion_count")) is not None:
        volume = f" of {summary['lesion_ml']:.3g} mL" if summary["lesion_ml"] else ""
        parts.append(f"{count} lesion{'s' * (count != 1)}{volume}")
    return ", ".join(parts)


def pool_statistics(records: Sequence[Record]) -> dict[str, float | None]:
    """Average the scans of one patient, session and contrast, since they show one brain."""
    names = [f"{key}_ml" for key in (*TISSUE_KEYS, "total")] + [f"{key}_fraction" for key in TISSUE_KEYS]
    if any("lesion_count" in record.summary for record in records):
        names += ["lesion_ml", "lesion_count"]
    return {f"mean_{name}": divide_or_none(sum_column(records, name), len(records)) for name in names}


def list_classes(summary: Mapping[str, Any]) -> list[LabelClass]:
    """Return each label's name, colour and volume, or its fraction if the volume is unknown."""

    def format_size(key: str) -> str:
        if (volume := summary.get(f"{key}_ml")) is not None:
            return f"{volume:.{0 if volume >= 10 else 1}f} mL"
        return "" if (fraction := summary.get(f"{key}_fraction")) is None else f"{fraction:.1%}"

    names = ("Fluid", "Grey matter", "White matter", "Brain", "Lesion")
    rows = zip(names, LABEL_CLASSES.values(), (*TISSUE_KEYS, "total", "lesion"), strict=True)
    classes = [LabelClass(name, list(entry.colour), format_size(key)) for name, entry, key in rows]
    return classes[: 3 if summary["gm_fraction"] is not None else 4 + ("lesion_count" in summary)]
