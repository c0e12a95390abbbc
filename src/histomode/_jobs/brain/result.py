"""The result of the brain job."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from histomode._core.arrays import Array
from histomode._core.errors import InputError
from histomode._core.files import resolve_path
from histomode._core.image import Image
from histomode._core.notes import Note
from histomode._core.options import format_option_name
from histomode._core.threads import map_threads
from histomode._io.write import write_image
from histomode._jobs.brain.bids import get_named_contrast
from histomode._jobs.brain.classes import FIVE_CLASSES, LABEL_CLASSES, LESION_LABEL, TISSUES, format_bids_lookup_table
from histomode._jobs.brain.options import BrainOptions
from histomode._jobs.brain.pipeline import segment_scan
from histomode._jobs.brain.plots import describe_methods, draw_overlay, make_model_chart
from histomode._jobs.brain.statistics import (
    TISSUE_KEYS,
    BrainDetails,
    BrainSummary,
    format_summary_line,
    summarise_segmentation,
)
from histomode._output.job import Job
from histomode._output.record import Record
from histomode._results.masks import open_mask
from histomode._results.result import Result, make_label_image, make_record, read_label_image
from histomode._results.sources import Source, open_image

_FRACTION_SUFFIXES = tuple(f"label-{tissue.abbreviation}_probseg" for tissue in TISSUES.values())
# The part of an input name that a BIDS derivative drops, as in sub-01[_desc-brain_T1w.nii.gz].
_DROPPED_NAME_PATTERN = re.compile(
    r"(_desc-[^_.]+)?(_(T1w|T2w|PDw|FLAIR))?(\.ome)?(\.[a-z]\w{1,4})?(\.gz)?$", re.IGNORECASE
)
_MAX_BRAIN_ML = 2500
_MAX_STEM_BYTES = 180  # Keeps a file name with its suffix below the usual limit of 255 bytes.


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class BrainResult(Result[BrainOptions, BrainSummary, BrainDetails]):
    """The segmentation of one scan.

    The labels are 1 for CSF, 2 for grey matter and 3 for white matter. If the scan does not separate those
    tissues, as in FLAIR and most T2, the labels are 4 for brain and 5 for lesion, and everything that
    describes the three tissues is None.

    Attributes
    ----------
    five_class_labels : ndarray or None
        1 CSF, 2 CSF/GM, 3 GM, 4 GM/WM and 5 WM.
    bias_field : ndarray of float32
        Divide the scan by this to correct it. It is 1 outside the brain.
    """

    has_plane_overlay = False

    build_probabilities: Callable[[], Array] | None = None
    five_class_labels: Array | None = None
    bias_field: Array

    @cached_property
    def probabilities(self) -> Array | None:
        """The expected fractions of CSF, GM and WM in each voxel, as float32 of shape ``(3, *labels.shape)``.

        They sum to 1 inside the brain and are 0 outside. The labelled tissue has the largest fraction.
        """
        return None if self.build_probabilities is None else self.build_probabilities()

    @property
    def contrast(self) -> str:
        """The contrast that was used: "T1", "T2", "PD" or "FLAIR"."""
        return self.summary.get("contrast") or self.options.contrast.replace("auto", "T1")

    @property
    def brain_mask(self) -> Array:
        """The brain and its CSF, as booleans."""
        return self.label_image.data > 0

    @property
    def lesion_mask(self) -> Array | None:
        """The hyperintense lesions and tumours, as booleans. None unless the scan is FLAIR."""
        return self.label_image.data == LESION_LABEL if self.contrast == "FLAIR" else None

    @property
    def volumes_ml(self) -> dict[str, float] | None:
        """The volume of the voxels labelled "csf", "gm" and "wm". None without a voxel size."""
        return self._get_tissue_values("ml")

    @property
    def partial_volumes_ml(self) -> dict[str, float] | None:
        """Like `volumes_ml`, but summed from `probabilities`, so a mixed voxel counts towards two tissues."""
        return self._get_tissue_values("partial_ml")

    @property
    def areas_mm2(self) -> dict[str, float] | None:
        """The area of each label in a slice. None for a volume, and without a pixel size."""
        return self._get_tissue_values("mm2")

    @property
    def fractions(self) -> dict[str, float] | None:
        """The fraction of the brain that has each label, from 0 to 1."""
        return self._get_tissue_values("fraction")

    def _get_tissue_values(self, suffix: str) -> dict[str, float] | None:
        values: dict[str, Any] = {key: self.summary.get(f"{key}_{suffix}") for key in TISSUE_KEYS}
        return None if None in values.values() else values

    @property
    def _stem(self) -> str:
        name = _DROPPED_NAME_PATTERN.sub("", Path(self.record.path or "").name) or "scan"
        return os.fsencode(name)[:_MAX_STEM_BYTES].decode(errors="ignore")

    def write_labels(self, directory: Path) -> Path:
        return write_image(directory, f"{self._stem}_dseg", self.label_image)

    def write_extras(self, directory: Path) -> None:
        maps = {"biasfield": self.bias_field, "desc-brain_mask": self.brain_mask.view(np.uint8)}
        lookup_tables = {"dseg": LABEL_CLASSES}
        if (lesion_mask := self.lesion_mask) is not None:
            maps["label-lesion_mask"] = lesion_mask.view(np.uint8)
        if self.probabilities is not None and self.five_class_labels is not None:
            maps |= dict(zip(_FRACTION_SUFFIXES, self.probabilities, strict=True), pveseg=self.five_class_labels)
            lookup_tables = {"dseg": TISSUES, "pveseg": FIVE_CLASSES}

        def write_map(suffix: str) -> None:
            write_image(directory, f"{self._stem}_{suffix}", replace(self.label_image, data=maps[suffix]))

        map_threads(write_map, maps)
        for suffix, classes in lookup_tables.items():
            text = format_bids_lookup_table(classes)
            (directory / f"{self._stem}_{suffix}.tsv").write_text(text, encoding="utf-8")

    @classmethod
    def read_extras(cls, directory: Path, record: Record, options: BrainOptions) -> dict[str, Any]:
        stem = record.files[0].rpartition("_dseg")[0]

        def read_map(suffix: str) -> Array:
            name = next(file for file in record.files if file.startswith(f"{stem}_{suffix}.") and file[-4:] != ".tsv")
            return read_label_image(directory / name, record).data

        if record.summary["gm_fraction"] is None:
            return {"bias_field": read_map("biasfield")}
        five_classes, field, *fractions = map_threads(read_map, ("pveseg", "biasfield", *_FRACTION_SUFFIXES))
        build_probabilities = partial(np.asarray, np.stack(fractions))
        return {"five_class_labels": five_classes, "bias_field": field, "build_probabilities": build_probabilities}


def compute_result(job: Job[BrainOptions], source: Source, options: BrainOptions, mask: Source | None) -> BrainResult:
    """Segment the scan `source`, inside `mask` if there is one."""
    image = open_scan(source, options)
    brain_mask = None if mask is None else open_mask(mask, image, options.size_limit_gb).squeeze().T
    scan, scan_spacing_mm = get_voxels(image)
    path, shape, spacing_mm = resolve_path(source), image.data.shape, _get_spacing_mm(image)
    segmentation = segment_scan(
        scan, brain_mask, scan_spacing_mm, options.contrast, get_named_contrast(path) if path else None
    )
    tissues, bias_field = segmentation.tissues, segmentation.bias_field.T.reshape(shape)

    label_image = replace(make_label_image(image, segmentation.labels.T.reshape(shape)), inverted=False)
    summary = summarise_segmentation(
        segmentation, _compute_voxel_mm3(image, options), spacing_mm if len(shape) == 2 else None
    )
    details = BrainDetails()
    if tissues:
        details = BrainDetails(means=tissues.means, thresholds=tissues.thresholds, noise=tissues.noise_sd)
    notes = list(segmentation.notes)
    if summary["total_ml"] is None:
        missing = "The voxel size" if spacing_mm is None else "The slice's thickness"
        text = f"{missing} is unknown, so there are no volumes; specify {format_option_name('spacing_mm')}."
        notes.append(Note("unknown_voxel_size", text))
    elif summary["total_ml"] > _MAX_BRAIN_ML:
        text = "The volume exceeds that of any human brain; check the voxel size and the mask."
        notes.append(Note("implausible_volume", text))
    record = make_record(
        job,
        source,
        options,
        label_image,
        summary_line=format_summary_line(summary),
        summary=summary,
        notes=notes,
        methods=describe_methods(segmentation),
        details=details,
        charts=[make_model_chart(tissues)] if tissues else [],
    )
    return BrainResult(
        job=job,
        options=options,
        record=record,
        label_image=label_image,
        draw=partial(draw_overlay, image, label_image.data, bias_field),
        build_probabilities=partial(_build_probabilities, tissues.build_fractions, shape) if tissues else None,
        five_class_labels=tissues.five_classes.T.reshape(shape) if tissues else None,
        bias_field=bias_field,
    )


def _build_probabilities(build_fractions: Callable[[], Array], shape: tuple[int, ...]) -> Array:
    return np.moveaxis(build_fractions().T, -1, 0).reshape(3, *shape)


def get_voxels(image: Image) -> tuple[Array, Array | None]:
    """Return the voxels and their size in mm, without axes of length 1 and with the axes reversed.

    NIfTI arrays are Fortran-ordered, so the transpose is C-contiguous. Masked voxels are NaN.
    """
    scan = image.data if image.mask is None else np.where(image.mask, image.data, np.nan)
    spacing_mm = _get_spacing_mm(image)
    return scan.squeeze().T, None if spacing_mm is None else spacing_mm[np.array(scan.shape) > 1][::-1]


def open_scan(source: Source, options: BrainOptions) -> Image:
    """Read the selected channel of a single time point, and apply ``options.spacing_mm``."""
    if isinstance(source, np.ndarray) and source.ndim > 3:  # nibabel keeps a time axis of length 1.
        if source.size != np.prod(source.shape[:3]):
            raise InputError(f"the scan has the shape {source.shape}; pass one slice or one volume")
        source = source.reshape(source.shape[:3])
    image = open_image(source, options).select_channel(options.channel)
    if "T" in image.axes:
        frame_count = image.sizes["T"]
        raise InputError(f"the scan is a series of {frame_count} volumes; pass one structural volume")
    if options.spacing_mm is None:
        return image
    spacing, ndim = options.spacing_mm, image.data.ndim
    if 1 < len(spacing) < ndim:
        raise InputError(f"{format_option_name('spacing_mm')} is {spacing}; specify one number or {ndim} numbers")
    spacing = spacing * ndim if len(spacing) == 1 else spacing
    spacing_um = {axis: 1000 * size for axis, size in zip(image.spatial_axes, spacing, strict=False)}
    image = image.with_spacing(spacing_um, "spacing_mm")
    is_bare_volume = ndim == 3 and image.format is None and image.affine is None
    return replace(image, affine=np.diag([*spacing, 1.0])) if is_bare_volume else image


def _get_spacing_mm(image: Image) -> Array | None:
    return np.divide(image.known_spacing_um, 1000) if image.known_spacing_um else None


def _compute_voxel_mm3(image: Image, options: BrainOptions) -> float | None:
    """Return the voxel volume: from the affine's determinant (for shear), unless the user set the spacing."""
    spacing, affine = _get_spacing_mm(image), image.affine
    if spacing is None:
        return None
    if affine is not None and image.spacing_source != "given":
        return abs(float(np.linalg.det(affine[:3, :3]))) or None
    if len(spacing) == 3:
        return float(spacing.prod())
    if options.spacing_mm and len(options.spacing_mm) == 3:
        return float(np.prod(options.spacing_mm))
    return None if affine is None else float(spacing.prod() * np.linalg.norm(affine[:3, 2])) or None
