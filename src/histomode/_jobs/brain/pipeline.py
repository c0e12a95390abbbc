"""The brain pipeline: from a head or a stripped brain to its mask, and its tissues or lesions."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from histomode._core.arrays import Array
from histomode._core.notes import Note
from histomode._jobs.brain.bias_estimation import JointFit
from histomode._jobs.brain.classes import LESION_LABEL, UNDIVIDED_LABEL
from histomode._jobs.brain.contrast import resolve_contrast
from histomode._jobs.brain.initial_bias import estimate_local_field
from histomode._jobs.brain.lesions import segment_lesions
from histomode._jobs.brain.localization import locate_brain
from histomode._jobs.brain.maps import embed_map, round_field
from histomode._jobs.brain.region import crop_to_brain
from histomode._jobs.brain.slabs import run_concurrently
from histomode._jobs.brain.tissues import TissueSegmentation, segment_tissues


@dataclass(frozen=True)
class BrainSegmentation:
    """The segmentation of a scan. The arrays have its shape.

    Attributes
    ----------
    labels, bias_field : ndarray
    contrast : str
    is_extracted : bool
        Whether the brain mask is the result of skull stripping.
    tissues : TissueSegmentation or None
        None if the scan does not separate GM from WM.
    """

    labels: Array
    bias_field: Array
    contrast: str
    is_extracted: bool
    tissues: TissueSegmentation | None
    notes: tuple[Note, ...]


def segment_scan(
    scan: Array, mask: Array | None, spacing_mm: Array | None, contrast: str = "auto", named_contrast: str | None = None
) -> BrainSegmentation:
    """Segment a slice or a volume. See `locate_brain` and `resolve_contrast` for the parameters."""
    location = locate_brain(scan, mask, spacing_mm)
    region = crop_to_brain(location)
    resolved, fit = run_concurrently(
        partial(resolve_contrast, region, contrast, named_contrast), partial(JointFit, region, region.signal)
    )
    contrast, contrast_notes = resolved
    notes = (*location.notes, *contrast_notes)
    tissues = None if contrast == "FLAIR" else segment_tissues(region, fit, location.orientation, contrast)
    if tissues is not None:
        notes += tissues.notes
        return BrainSegmentation(tissues.labels, tissues.bias_field, contrast, location.is_extracted, tissues, notes)

    field = estimate_local_field(region, location.spacing)
    labels = region.brain * np.uint8(UNDIVIDED_LABEL)
    if contrast == "FLAIR":
        labels[segment_lesions(region, field, location.spacing)] = LESION_LABEL
    field = np.where(region.brain, round_field(field / field.ravel()[region.sample_indices].mean()), 1)
    unpadded = (slice(1, -1),) * scan.ndim
    text = f"This {contrast} scan does not separate grey from white matter, so it has no tissue volumes."
    return BrainSegmentation(
        embed_map(labels[unpadded], 0, location.orientation, region.box),
        embed_map(field[unpadded], 1, location.orientation, region.box),
        contrast,
        location.is_extracted,
        None,
        (*notes, Note("tissues_not_separated", f"{text} Use a T1 scan for those.")),
    )
