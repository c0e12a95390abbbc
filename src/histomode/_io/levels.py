"""The windowed read access that a format provides for each resolution level."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from histomode._core.boxes import Box
from histomode._core.image import Image

type Planes = Mapping[str, slice]
"""The slices to read along T and Z. An omitted axis is read completely."""


@dataclass(frozen=True)
class Level:
    """One resolution level: its height and width, and a thread-safe function that reads a window of it."""

    shape: tuple[int, int]
    read_window: Callable[[Box, Planes], Image]


def make_window_index(axes: str, box: Box, planes: Planes | None = None) -> tuple[slice, ...]:
    """Return the index that selects `box` along Y and X, and `planes` along the other axes."""
    slices = dict(zip("YX", box.slices, strict=True), **planes or {})
    return tuple(slices.get(axis, slice(None)) for axis in axes)
