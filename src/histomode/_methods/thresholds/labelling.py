"""Application of thresholds to an image."""

import math

import numpy as np
from numpy.typing import ArrayLike

from histomode._compiler.jit import kernel
from histomode._core.arrays import Array
from histomode._methods.thresholds.blocks import Blocks, get_kernel_dtype, map_blocks, validate_pixels

_RUN_PIXELS = 4096  # A run stays in the L1 cache while it is compared with each threshold.


def get_label_dtype(classes: int) -> np.dtype[np.unsignedinteger]:
    """Return the smallest dtype for the labels 0 to `classes`."""
    return np.min_scalar_type(classes)


@kernel(_nrt=False)
def _label_block(values: Array, mask: Array | None, bounds: Array, first_label: int, labels: Array) -> None:
    for start in range(0, values.size, _RUN_PIXELS):
        run, out = values[start : start + _RUN_PIXELS], labels[start : start + _RUN_PIXELS]
        bound = bounds[0]
        for index in range(run.size):
            out[index] = first_label + (run[index] > bound)
        for bound_index in range(1, bounds.size):
            bound = bounds[bound_index]
            for index in range(run.size):
                out[index] += run[index] > bound
        for index in range(run.size):  # Optimized out for integers, which are always finite.
            out[index] *= run[index] - run[index] == 0
    if mask is not None:
        for index in range(values.size):
            labels[index] *= mask[index]


def apply_thresholds(image: ArrayLike, thresholds: Array, mask: ArrayLike | None = None) -> Array:
    """Label pixels 1 to K by ascending `thresholds`, and 0 where they are masked or not finite."""
    pixels, valid_mask = validate_pixels(image, mask)
    dtype = get_kernel_dtype(pixels.dtype)
    # Rounding the thresholds down to the pixel dtype changes no comparison and maximizes the lane count.
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            bounds = np.append(thresholds, np.inf).astype(dtype)
            bounds[:-1] = np.where(bounds[:-1] > thresholds, np.nextafter(bounds[:-1], -np.inf), bounds[:-1])
        first_label = 1
    else:
        limits = np.iinfo(dtype)
        floored = [min(math.floor(bound), limits.max) for bound in thresholds.tolist()]
        bounds = np.array([bound for bound in floored if bound >= limits.min] + [limits.max], dtype)
        first_label = 1 + sum(bound < limits.min for bound in floored)
    # The final sentinel is needed only if there is no other bound.
    bounds = bounds[: max(bounds.size - 1, 1)]
    labels = np.empty_like(pixels, get_label_dtype(len(thresholds) + 1))

    def label_blocks(blocks: Blocks) -> None:
        for values, block_mask, out in blocks:
            _label_block(values, block_mask, bounds, first_label, out)

    map_blocks(label_blocks, pixels, valid_mask, labels)
    return labels
