"""The statistics of a set of objects: one implementation per job serves the result, its edits and the page."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
lazy import shapely

from histomode._core.arrays import Array
from histomode._core.boxes import Box
from histomode._core.notes import Note
from histomode._core.tables import get_columns, make_table
from histomode._ndimage.run_length import Runs
from histomode._plotting.charts import Chart
from histomode._plotting.density import DensityMap
from histomode._results.arithmetic import divide_or_none
lazy from histomode._results.roi import Roi


@dataclass(frozen=True, kw_only=True, eq=False)
class ObjectStatistics[Summary: Mapping[str, Any] = Any](ABC):
    """Statistics that are computed on first use. `dataclasses.replace` gives those of other objects.

    Attributes
    ----------
    runs : Runs
        The pixels of the objects.
    objects : ndarray
        One row per object, in ascending order of label.
    excluded : shapely.Geometry or None
        A region in pixel coordinates. Its area, and the objects whose centre it contains, are left out.
    roi : Roi or None
        The regions of interest. The job has already restricted `objects` and the sampled area to them.
    selection : ndarray of bool or None
        The rows of `objects` to count, in place of those outside `excluded`.
    """

    note_codes: ClassVar[tuple[str, ...]] = ()  # The codes that `notes` can contain.
    has_density_map: ClassVar[bool] = False

    runs: Runs
    objects: Array
    excluded: Any = None
    roi: Roi | None = None
    selection: Array | None = None

    def __post_init__(self) -> None:
        if self.roi and "label" in (columns := get_columns(self.objects)) and "region" not in columns:
            table = make_table(columns | {"region": self.roi.classify_objects(self.objects)})
            object.__setattr__(self, "objects", table)

    @cached_property
    def is_counted(self) -> Array:
        """For each row of `objects`, whether its centre is outside the excluded region."""
        if self.selection is not None:
            return self.selection
        if self.excluded is None or self.excluded.is_empty:
            return np.ones(len(self.objects), bool)
        shapely.prepare(self.excluded)
        return ~shapely.intersects_xy(self.excluded, self.objects["x_px"] + 0.5, self.objects["y_px"] + 0.5)

    def collect_details(self) -> dict[str, Any]:
        """Return `details` and, as ``regions``, the summary and details of each ROI class."""
        if not (roi := self.roi):
            return dict(self.details)
        regions = []
        for name in roi.names:
            outside = roi.get_excluded(name=name)
            excluded = outside if self.excluded is None else outside | self.excluded
            selection = self.is_counted & roi.contains(self.objects, name)
            # The only class of a file has the statistics of the image.
            one = replace(self, excluded=excluded, selection=selection) if len(roi.names) > 1 else self
            regions.append({"region": name, "summary": one.summary, "details": one.details})
        return {**self.details, "regions": regions}

    def get_column(self, name: str) -> Array:
        """Return the column `name` of the counted objects."""
        return self.objects[name][self.is_counted]

    def compute_density(self, object_count: int) -> float | None:
        """Return the density of `object_count` objects in `extent`."""
        return divide_or_none(object_count, self.extent)

    def overlaps_sample(self, box: Box) -> bool:
        """Return whether an object with the bounding `box` could lie in the sampled area."""
        return True

    @property
    @abstractmethod
    def extent(self) -> float | None:
        """The sampled area in mm², or volume in mm³. None without a pixel size."""

    @property
    @abstractmethod
    def density_unit(self) -> str:
        """The unit of `compute_density`, such as "per mm²"."""

    @property
    @abstractmethod
    def summary(self) -> Summary:
        """The job's columns of ``summary.csv``."""

    @property
    @abstractmethod
    def summary_line(self) -> str:
        """The main statistics in a few words."""

    @property
    @abstractmethod
    def details(self) -> Mapping[str, Any]:
        """The entries of `Record.details` that depend on the objects."""

    @property
    @abstractmethod
    def charts(self) -> list[Chart]:
        """The non-empty charts that depend on the objects. They come first in `Record.charts`."""

    def compute_density_map(self) -> DensityMap | None:
        """Return the local density, if the job has one. It needs only the columns ``x_px`` and ``y_px``."""
        return None

    @property
    def notes(self) -> list[Note]:
        """The notes that depend on the objects."""
        return []
