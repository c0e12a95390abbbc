"""Relabelling of structures that have the intensity of grey matter but are too thin to be cortex."""

import functools

import numpy as np

from histomode._core.arrays import Array
from histomode._jobs.brain.region import BrainRegion
from histomode._jobs.brain.slabs import run_concurrently
from histomode._ndimage.components import find_components

_CSF_LABEL, _GM_LABEL, _WM_LABEL = 1, 2, 3
_MIN_CORTEX_THICKNESS_MM = 1.5  # At a larger spacing, a layer one voxel thick may be real cortex.
_MIN_SLICE_COUNT = 8  # Along a shorter axis, every structure would count as thin.
# Side of a square or cube as large as the smallest component that counts as brain.
_MIN_GYRUS_SIZE_MM = 5.0


def relabel_false_cortex(region: BrainRegion, labels: Array, levels: Array, csf_wm_midpoint: float) -> None:
    """Relabel membranes and ventricle walls in `labels`, in place.

    Dura, vessels and choroid plexus are thin or small structures within CSF, and become CSF. A ventricle wall
    is a one-voxel mixture of CSF and WM. It becomes WM where `levels` exceeds `csf_wm_midpoint`, and CSF
    elsewhere.
    """
    is_fine_axis = (region.spacing_mm <= _MIN_CORTEX_THICKNESS_MM) & (np.array(labels.shape) - 2 >= _MIN_SLICE_COUNT)
    if not is_fine_axis.any():
        return
    strides, flat_labels = region.strides[is_fine_axis], labels.ravel()

    def find_membranes() -> Array:
        is_tissue = labels > _CSF_LABEL
        eroded_components = find_components(~_dilate_mask(~is_tissue, strides), diagonal=False)
        is_large = eroded_components.areas() >= np.prod(np.maximum(_MIN_GYRUS_SIZE_MM / region.spacing_mm, 1))
        brain = eroded_components.rasterize(np.zeros(labels.shape, bool), is_large)
        return np.flatnonzero(is_tissue & ~_dilate_mask(_dilate_mask(brain, strides), strides))

    def find_ventricle_walls() -> Array:
        dilated_masks = (_dilate_mask(labels == tissue, strides) for tissue in (_CSF_LABEL, _WM_LABEL))
        return np.flatnonzero(functools.reduce(np.logical_and, dilated_masks, labels == _GM_LABEL))

    membranes, walls = run_concurrently(find_membranes, find_ventricle_walls)
    flat_labels[walls] = np.where(levels.ravel()[walls] > csf_wm_midpoint, _WM_LABEL, _CSF_LABEL)
    flat_labels[membranes] = _CSF_LABEL


def _dilate_mask(mask: Array, strides: Array) -> Array:
    """Dilate `mask` by one voxel along each of `strides`. The region's padding prevents wrap-around."""
    dilated = mask.copy()
    source, target = mask.ravel(), dilated.ravel()
    for stride in strides:
        target[stride:] |= source[:-stride]
        target[:-stride] |= source[stride:]
    return dilated
