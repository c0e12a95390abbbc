"""Measuring manually edited objects from the source image, with the job's own code."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from histomode._core.arrays import Array
from histomode._core.boxes import Box
from histomode._core.errors import InputError
from histomode._core.image import Image
from histomode._core.options import InputOptions
from histomode._edits.edit import Measurements
from histomode._edits.patches import Patch
from histomode._io.pyramid import Pyramid, open_pyramid
from histomode._io.read import read_image
from histomode._measure.objects import measure_runs
from histomode._ndimage.run_length import Runs
from histomode._output.json_files import to_json_value
from histomode._output.record import Record
from histomode._output.source_search import find_verified_source
from histomode._results.sources import read_channel_files


class ObjectMeasurer:
    """Implements `Measurer` for one result.

    Parameters
    ----------
    record : Record
    spacing_um : tuple of float or None
    measure_window : callable
        `ObjectResult.measure_pixels`.
    halo_px : int
        The margin that `measure_window` needs around an object.
    open_source : callable
        Returns the source image, or None if it is unavailable. It is called at most once.
    """

    def __init__(
        self,
        record: Record,
        spacing_um: tuple[float, ...] | None,
        measure_window: Callable[[Image, Runs, int], dict[str, Array]],
        halo_px: int,
        open_source: Callable[[], Pyramid | None],
    ) -> None:
        self.axes, self._record, self._spacing_um = record.axes, record, spacing_um
        self._measure_window, self._halo_px, self._open_source = measure_window, halo_px, cache(open_source)
        basis = record.summary, record.details, record.fingerprint and record.fingerprint.sha256
        self.digest = hashlib.sha256(json.dumps(basis).encode()).hexdigest()

    def measure_shapes(self, runs: Runs) -> dict[str, Array]:
        """Return the columns that need no pixels."""
        if "T" not in self.axes:
            return measure_runs(runs, self._spacing_um)
        time_axis, columns = self.axes.index("T"), []
        for index in range(runs.count):
            patch = self._crop_object(runs.take(np.array([index])), 0)
            shape = tuple(np.delete(runs.shape, time_axis).tolist())
            frame = Patch(np.delete(patch.origin, time_axis), patch.mask.squeeze(time_axis)).to_runs(shape, 1)
            columns.append(measure_runs(frame, self._spacing_um) | {"frame": patch.origin[[time_axis]]})
        return {name: np.concatenate([row[name] for row in columns]) for name in columns[0]}

    def measure_pixels(self, runs: Runs) -> Measurements | None:
        """Return the job's pixel measurements of one object, or None without the source image."""
        if (source := self._open_source()) is None:
            return None
        patch = self._crop_object(runs, self._halo_px)
        starts, stops = patch.origin.tolist(), (patch.origin + patch.mask.shape).tolist()
        planes = dict(zip(self.axes, map(slice, starts, stops, strict=True), strict=True))
        rows, columns = planes.pop("Y"), planes.pop("X")
        window = next(source.read(0, Box(rows.start, columns.start, rows.stop, columns.stop), planes).frames())
        window = replace(window, spacing_um=tuple(self._record.spacing_um or ()) or None)
        mask = patch.mask.squeeze(self.axes.index("T")) if "T" in planes else patch.mask
        values = self._measure_window(window, Runs.from_labels(mask), planes["T"].start if "T" in planes else 0)
        return {name: to_json_value(column[0]) for name, column in values.items()}

    def _crop_object(self, runs: Runs, halo_px: int) -> Patch:
        start, stop = np.split(runs.boxes[:, 0], 2)
        halo = np.array([0 if axis == "T" else halo_px for axis in self.axes])
        start, stop = np.maximum(start - halo, 0), np.minimum(stop + halo, runs.shape)
        return Patch(start, Patch(start, np.zeros(stop - start, bool)).rasterize(runs))


def open_recorded_source(directory: Path | None, record: Record, options: InputOptions) -> Pyramid | None:
    """Open the source image of the result in `directory`, unless it is missing or has changed."""
    try:
        location = find_verified_source(directory, record)
        if not location or not location.path:
            return None
        if location.channel_paths:
            return Pyramid.from_image(read_channel_files(location.channel_paths, options))
        return open_pyramid(location.path, options.series) or Pyramid.from_image(
            read_image(location.path, series=options.series, size_limit_gb=options.size_limit_gb)
        )
    except InputError:
        return None
