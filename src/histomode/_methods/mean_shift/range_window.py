"""The range window: the count and the sums of the pixels whose levels are close enough to a point's.

AVX2 has no unsigned comparison and no mask registers, so the tests use saturating subtraction instead.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from histomode._compiler import simd
from histomode._compiler.simd import Value, Variable
from histomode._methods.mean_shift.levels import Levels


class RangeWindow(NamedTuple):
    """The range test's parameters. In intrinsics the fields are `Value`."""

    offset: Any
    """The range radius plus 1. Sums are relative to ``level - offset``, so that every term is positive."""
    clamped_channels: Any
    """The channels whose squared differences could overflow. Kernels are specialized on this length."""


def make_range_window(levels: Levels) -> RangeWindow:
    """Return the parameters for `levels`. Channel 0 is always clamped, to reject the margin."""
    squares_fit = levels.max_level**2 <= np.iinfo(levels.values.dtype).max
    return RangeWindow(levels.radius + 1, tuple(range(1 if squares_fit else len(levels.values))))


def get_range_limits(levels: Levels) -> tuple[int, int]:
    """Return the `limit` of `RangeSums.add` for lanes outside and inside the spatial window."""
    return (~0, ~(2 * levels.radius + 1)) if len(levels.values) == 1 else (0, levels.squared_radius + 1)


class RangeSums:
    """Lane-wise accumulators for the pixels in range of `levels`, given as one vector per channel.

    Successive additions rotate among `group_size` accumulators per channel, which delays their overflow.
    """

    def __init__(self, window: RangeWindow, levels: Sequence[Value], group_size: int = 1) -> None:
        self._window, self._levels = window, levels
        self.count = Variable(levels[0].like(0))
        self._groups = [[Variable(level.like(0)) for _ in range(group_size)] for level in levels]

    def add(self, pixels: Sequence[Value], limit: Value) -> Value:
        """Add one vector of pixels per channel, and return the lanes in range."""
        in_range = self._add_grey(pixels[0], limit) if len(pixels) == 1 else self._add_colour(pixels, limit)
        self.count.add_where(in_range, limit.code.make_opaque_one(self._window.offset))
        self._groups = [[*others, first] for first, *others in self._groups]
        return in_range

    def get_sums(self) -> list[list[Value]]:
        """Return each channel's partial sums of ``pixel - (level - offset)``."""
        bias = self.count.value * self._window.offset if len(self._groups) > 1 else 0
        return [[total.value + bias for total in group] for group in self._groups]

    def _add_grey(self, pixels: Value, limit: Value) -> Value:
        """Rotate the range to the top of the dtype, so that one comparison tests both of its ends."""
        level, total = self._levels[0], self._groups[0][0]
        if simd.has_avx512():
            negated = level - self._window.offset - pixels
            total.value = (negated > limit).select(total.value - negated, total.value)
            return negated > limit
        terms = (pixels + ~(level + (self._window.offset - 1))).subtract_saturating(limit)
        total.value += terms
        return terms.greater_signed(0)

    def _add_colour(self, pixels: Sequence[Value], limit: Value) -> Value:
        """Subtract the squared differences from `limit`. The first is clamped, so it compares as signed."""
        differences = [level - channel for channel, level in zip(pixels, self._levels, strict=True)]
        clamped_count = len(self._window.clamped_channels)
        first, *others = (
            abs(difference).minimum(self._window.offset) if channel < clamped_count else difference
            for channel, difference in enumerate(differences)
        )
        for distance in others:
            limit = limit.subtract_saturating(distance * distance)
        in_range = limit.greater_signed(first * first)
        for (total,), difference in zip(self._groups, differences, strict=True):
            total.value = in_range.select(total.value - difference, total.value)
        return in_range
