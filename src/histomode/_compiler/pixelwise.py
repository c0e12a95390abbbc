"""Fused pixel-by-pixel operations on uint8 images, which read and write each image once."""

from collections.abc import Callable, Sequence

import numpy as np

from histomode._compiler.simd import Code, Memory, Value, simd_intrinsic
from histomode._core.arrays import Array

LANES = 32


def pixel_intrinsic(function: Callable[[tuple[Value, ...], list[Value]], tuple[Value, ...]]) -> Callable[..., int]:
    """Make an intrinsic of ``function(scalars, vectors)``, which returns one vector per output image.

    A kernel calls it as ``intrinsic(scalars, planes, outputs, index)`` for every `LANES`-th flat index.
    """

    @simd_intrinsic
    def apply(
        code: Code, scalars: tuple[Value, ...], planes: tuple[Memory, ...], outputs: Memory, index: Value
    ) -> None:
        size = planes[0].size
        start = index.minimum(size - LANES)  # The last vector overlaps the previous one.
        for plane_index, vector in enumerate(function(scalars, [plane.vector(start, LANES) for plane in planes])):
            outputs[start + size * plane_index] = vector

    return apply


def map_pixels(kernel: Callable[..., None], scalars: tuple[float, ...], images: Sequence[Array], count: int) -> Array:
    """Run the `kernel` of a `pixel_intrinsic` on uint8 or boolean `images`, and return its `count` uint8 images."""
    size = images[0].size
    planes = [(image if size >= LANES else np.resize(image, LANES)).ravel().view(np.uint8) for image in images]
    outputs = np.empty((count, len(planes[0])), np.uint8)
    kernel(scalars, tuple(planes), outputs)
    return outputs[:, :size].reshape(count, *images[0].shape)
