"""Validation of label images."""

import numpy as np
from numpy.typing import ArrayLike

from histomode._core.arrays import Array
from histomode._core.errors import InputError


def as_labels(labels: ArrayLike, name: str = "labels") -> Array:
    """Return `labels` as a 2-D or 3-D array of non-negative integers, or raise `InputError`."""
    array = np.asarray(labels)
    if array.ndim not in (2, 3) or array.size == 0:
        raise InputError(f"{name} has shape {array.shape}; expected a 2-D or 3-D label image")
    if array.dtype.kind == "f" and np.isfinite(array).all() and (array == np.floor(array)).all():
        array = array.astype(np.int64)
    if array.dtype.kind not in "biu" or (array.dtype.kind == "i" and array.min() < 0):
        raise InputError(f"{name} must contain only non-negative integers, with 0 for background")
    return array
