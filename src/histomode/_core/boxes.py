"""Rectangles of pixels."""

from typing import NamedTuple

from histomode._core.arrays import Array


class Box(NamedTuple):
    """A half-open rectangle: rows ``top:bottom`` and columns ``left:right``."""

    top: int
    left: int
    bottom: int
    right: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.bottom - self.top, self.right - self.left

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.top, self.bottom), slice(self.left, self.right)

    def grow(self, margin: int) -> Box:
        return Box(self.top - margin, self.left - margin, self.bottom + margin, self.right + margin)

    def clip(self, other: Box) -> Box:
        """Return the intersection with `other`, which may be empty."""
        top, left = max(self.top, other.top), max(self.left, other.left)
        return Box(top, left, max(top, min(self.bottom, other.bottom)), max(left, min(self.right, other.right)))

    def contains(self, boxes: Array) -> Array:
        """Return which of `boxes`, an array with the rows top, left, bottom and right, are inside this box."""
        top, left, bottom, right = boxes
        return (top >= self.top) & (left >= self.left) & (bottom <= self.bottom) & (right <= self.right)

    def relative_to(self, other: Box) -> Box:
        """Return this box with the top left corner of `other` as the origin."""
        return Box(self.top - other.top, self.left - other.left, self.bottom - other.top, self.right - other.left)

    def upscale(self, factor: int) -> Box:
        return Box(*(edge * factor for edge in self))

    def downscale(self, factor: int) -> Box:
        """Return the box of the `factor` × `factor` blocks that this box intersects."""
        return Box(self.top // factor, self.left // factor, -(-self.bottom // factor), -(-self.right // factor))
