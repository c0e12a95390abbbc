"""One edit: an action at positions in the image."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Self, TypedDict

from histomode._core.errors import InputError

MIN_POINT_COUNTS = {
    "reject": 1,
    "restore": 1,
    "classify": 1,
    "add": 1,
    "draw": 3,
    "merge": 2,
    "split": 2,
    "exclude": 3,
    "include": 1,
}
_MAX_POINT_COUNT = 5000
_MAX_COORDINATE_PX = 1e8  # Larger than any image, and small enough for exact pixel arithmetic.

type Point = tuple[float, ...]
type Measurements = dict[str, Any]


class Target(TypedDict):
    """An object as it was when it was edited. `box` is its left, top, right and bottom."""

    size_px: int
    box: list[int]


@dataclass(frozen=True)
class Edit:
    """One correction.

    Attributes
    ----------
    action : str
        A key of `MIN_POINT_COUNTS`.
    points : tuple of tuple of float
        Coordinates in the reverse order of the axes: (x, y) or (x, y, z, t). Pixel 0 spans 0 to 1.
    job : str
        The job of the edited result.
    shape : tuple of int
        The shape of the edited result's labels, along the axes.
    axes : str or None
        The order of the axes, if it is not the labels' own.
    radius_px, z_radius_px : float or None
        The radii of the object that "add" creates. By default, the Z radius follows from the voxel size.
    is_positive : bool or None
        The class that "classify" assigns.
    targets : sequence of Target or None
        The objects that the edit changed. Format 1 has none.
    measurements : dict or None
        The pixel measurements of each created object by its digest, for when the image is unavailable.
    """

    action: str
    points: tuple[Point, ...]
    job: str
    shape: tuple[int, ...]
    radius_px: float | None = None
    z_radius_px: float | None = None
    axes: str | None = None
    is_positive: bool | None = None
    targets: Sequence[Target] | None = None
    measurements: dict[str, Measurements] | None = None

    @classmethod
    def from_json(cls, stored: Any) -> Self:
        """Validate and convert an edit from a file or a request."""
        try:
            points = tuple(tuple(point) for point in stored["points"])
            edit = cls(**stored | {"points": points, "shape": tuple(stored["shape"])})
            if edit._is_valid():
                return edit
        except KeyError, TypeError, AttributeError:
            pass
        raise InputError("an edit needs a known action and enough points, with one finite value per axis")

    def _is_valid(self) -> bool:
        radii = (self.radius_px or 0, self.z_radius_px or 1) if self.action == "add" else ()
        boxes = [target["box"] for target in self.targets or ()]
        return (
            MIN_POINT_COUNTS[self.action] <= len(self.points) <= _MAX_POINT_COUNT
            and all(len(point) == len(self.shape) for point in self.points)
            and all(abs(value) < _MAX_COORDINATE_PX for row in (*self.points, *boxes) for value in row)
            and all(0 < radius < _MAX_COORDINATE_PX for radius in radii)
            and (self.action == "classify") == isinstance(self.is_positive, bool)
            and all(target["size_px"] > 0 and len(target["box"]) == 4 for target in self.targets or ())
            and all(isinstance(values, dict) for values in (self.measurements or {}).values())
        )

    @cached_property
    def text(self) -> str:
        """The edit as one line of JSON."""
        return json.dumps({f.name: value for f in fields(self) if (value := getattr(self, f.name)) is not None})

    def compute_box(self) -> list[float]:
        """Return the left, top, right and bottom of the points and the targets."""
        radius = self.radius_px or 0
        boxes = [[x - radius, y - radius, x + radius, y + radius] for x, y, *_ in self.points]
        left, top, right, bottom = zip(*boxes, *(target["box"] for target in self.targets or ()), strict=True)
        return [min(left), min(top), max(right), max(bottom)]
