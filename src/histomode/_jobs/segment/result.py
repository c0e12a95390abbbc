"""The result of the segment job."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
lazy from matplotlib import pyplot
lazy from matplotlib.figure import Figure

from histomode._core.arrays import Array
from histomode._core.errors import InputError
from histomode._io.read import read_image
from histomode._io.write import write_png
from histomode._jobs.segment.options import SegmentOptions
from histomode._jobs.segment.statistics import SegmentDetails, SegmentSummary
from histomode._output.csv_files import write_rows
from histomode._output.record import Record
from histomode._results.result import Result

METHODS_FILE = "methods.png"


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class SegmentResult(Result[SegmentOptions, SegmentSummary, SegmentDetails]):
    """The classes of one image. Labels run from 1 by ascending intensity; 0 is masked or not finite."""

    draw_methods: Callable[[], Array] | None = None

    @property
    def classes(self) -> int:
        """The number of classes; the maximum, if frames or slices differ."""
        return self.summary["classes"]

    @property
    def thresholds(self) -> Array:
        """The K − 1 thresholds. If frames or slices have their own, one row for each, padded with NaN.

        It is empty with `channels`, whose classes have `centers` instead.
        """
        rows = [subvolume.get("thresholds", []) for subvolume in self.record.details["parts"]]
        if len(rows) == 1 or self.options.channels:
            return np.array(rows[0])
        return np.array([row + [math.nan] * (self.classes - 1 - len(row)) for row in rows])

    @property
    def centers(self) -> Array:
        """With `channels`, the class centres, as (classes, channels); with frames or slices, a stack of those."""
        if not self.options.channels:
            raise AttributeError("centers requires channels=; one channel has thresholds")
        centers = np.full((len(self.record.details["parts"]), self.classes, len(self.options.channels)), np.nan)
        for rows, subvolume in zip(centers, self.record.details["parts"], strict=True):
            rows[: len(subvolume["centers"])] = np.reshape(subvolume["centers"], (-1, rows.shape[1]))
        return centers[0] if len(centers) == 1 else centers

    @property
    def objects(self) -> Array:
        """With ``objects=True``, the object table. See `SegmentObjectResult`."""
        raise AttributeError("this result has no objects; run segment with objects=True")

    @property
    def table(self) -> list[dict[str, Any]]:
        """The rows of ``classes.csv``: each class's bounds, mean, variance and size. None is unknown."""
        return self.record.details["classes"]

    def plot_methods(self) -> Figure:
        """Draw the result of every method side by side, on a new Matplotlib figure."""
        if self.draw_methods is None:
            raise InputError("this result has no methods.png; run again with try_all=True and one channel")
        rendering = self.draw_methods()
        figure = pyplot.figure(figsize=(rendering.shape[1] / 100, rendering.shape[0] / 100), dpi=100)
        axes = figure.add_axes((0, 0, 1, 1))
        axes.imshow(rendering)
        axes.set_axis_off()
        return figure

    def write_extras(self, directory: Path) -> None:
        write_rows(directory / "classes.csv", self.table)
        if self.options.try_all and self.draw_methods:
            write_png(directory / METHODS_FILE, self.draw_methods())

    @classmethod
    def read_extras(cls, directory: Path, record: Record, options: SegmentOptions) -> dict[str, Any]:
        if METHODS_FILE not in record.files:
            return {}
        return {"draw_methods": partial(np.array, read_image(directory / METHODS_FILE).data)}
