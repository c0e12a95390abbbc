"""The base class of results that count objects."""

import contextlib
import itertools
import json
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import numpy as np
lazy import shapely

from histomode._core.arrays import Array
from histomode._core.boxes import Box
from histomode._core.image import Image
from histomode._core.notes import Note
from histomode._core.options import ObjectOptions
from histomode._core.tables import get_columns, make_table
from histomode._io.error_translation import translate_read_errors
from histomode._ndimage.lazy_labels import LazyLabels
from histomode._ndimage.run_length import Runs
from histomode._output.csv_files import write_rows, write_table
from histomode._output.job import Job
from histomode._output.json_files import to_json_value
from histomode._output.record import ZARR_LABELS, Record
from histomode._plotting.charts import Chart
from histomode._results.object_statistics import ObjectStatistics
from histomode._results.result import Result, make_record, wrap_labels
from histomode._results.sources import Source
lazy from histomode._edits.axes import choose_edit_axes, transpose_runs
lazy from histomode._edits.edit import Edit
lazy from histomode._edits.overlay import draw_edit_overlay, trace_edit_outlines
lazy from histomode._edits.replay import Replay
lazy from histomode._edits.state import EditState
lazy from histomode._io.geojson import Features, format_features, write_geojson
lazy from histomode._io.label_zarr import write_label_zarr
lazy from histomode._io.pyramid import Pyramid
lazy from histomode._measure.objects import measure_runs
lazy from histomode._output.edit_log import EditLog
lazy from histomode._results.outlines import format_outlines, make_outline_features, write_rois
lazy from histomode._results.remeasurement import ObjectMeasurer, open_recorded_source
lazy from histomode._results.roi import Roi

OBJECTS_FILE = "objects.npz"
_ROI_FILE = "roi.json"


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class ObjectResult[Options: ObjectOptions = Any, Summary: Mapping[str, Any] = Any, Details: Mapping[str, Any] = Any](
    Result[Options, Summary, Details]
):
    """A result with a table of objects. The labels of a tiled image are rasterized as they are sliced."""

    statistics: ObjectStatistics[Summary]

    @property
    def objects(self) -> Array:
        """A structured array with one row per object, in ascending order of label."""
        return self.statistics.objects

    @property
    def runs(self) -> Runs:
        return self.statistics.runs

    @property
    def count(self) -> int:
        """The number of objects."""
        return len(self.objects)

    @property
    def regions(self) -> list[dict[str, Any]]:
        """One dict per ROI class, with its name as ``region`` and its own statistics. Empty without `roi`."""
        return [{"region": one["region"], **one["summary"]} for one in self.record.details.get("regions", ())]

    @cached_property
    def corrected(self) -> Self:
        """This result with the edits of ``histomode review`` applied. Without edits, it is this result."""
        edits = EditLog.read(self.directory).edits if self.directory else ()
        return self.apply_edits(edits) if edits else self

    def counts_in(self, box: Box) -> bool:
        """Return whether an object with this bounding box would lie in the regions of interest."""
        return self.statistics.overlaps_sample(box)

    @property
    def measurement_halo_px(self) -> int:
        """The margin that `measure_pixels` needs around an object."""
        return 0

    def measure_pixels(self, window: Image, runs: Runs, frame: int) -> dict[str, Array]:
        """Return the columns that need pixels for a manual object, whose `runs` are in a `window` of `frame`."""
        intensities = {name or "intensity": values for name, values in window.channels().items()}
        columns = measure_runs(runs, None, intensities)
        return {
            name: columns[name]
            for name in get_columns(self.objects)
            if name.partition("_")[2] in intensities and name in columns
        }

    def start_replay(
        self, edits: Sequence[Edit] = (), open_source: Callable[[], Pyramid | None] | None = None
    ) -> Replay:
        """Return an empty replay whose axes suit `edits`. By default, the source is opened at its recorded path."""
        record, spacing_um = self.record, self.label_image.known_spacing_um
        open_source = open_source or partial(open_recorded_source, self.directory, record, self.options)
        measurer = ObjectMeasurer(record, spacing_um, self.measure_pixels, self.measurement_halo_px, open_source)
        axes, spatial_axes = choose_edit_axes(record.axes, edits), self.label_image.spatial_axes
        spacing_um = spacing_um and tuple(spacing_um[spatial_axes.index(axis)] for axis in axes if axis != "T")
        is_sampled = self._is_sampled if axes == record.axes else lambda *_: True
        has_classes = self.summary.get("positive_count") is not None
        runs = transpose_runs(self.runs, record.axes, axes)
        return Replay(self.job.name, EditState(runs, self.objects, axes, spacing_um, is_sampled, has_classes), measurer)

    def _is_sampled(self, box: Box, centroid: tuple[float, float, int]) -> bool:
        (x, y, frame), roi = centroid, self.statistics.roi
        return self.counts_in(box) and (not roi or shapely.intersects_xy(roi.get_included(frame), x, y))

    def apply_edits(self, edits: Sequence[Edit]) -> Self:
        replay = self.start_replay(edits)
        replay.sync_edits(edits)
        edited = self.replace_objects(*replay.collect_objects(), replay.state.excluded)
        is_transposed = bool(replay.edit_axes) and self.record.axes.index("X") < self.record.axes.index("Y")
        outlines = trace_edit_outlines(replay.state, is_transposed)
        return replace(
            edited,
            record=replace(edited.record, notes=[*edited.record.notes, *replay.list_notes()]),
            draw=partial(draw_edit_overlay, self.draw, outlines, self._plane_shape),
            directory=None,
        )

    def replace_objects(self, runs: Runs, objects: Array, excluded: Any = None) -> Self:
        """Return this result with other objects, and without the Shapely region `excluded`."""
        columns = {name: column for name, column in get_columns(objects).items() if name != "region"}
        statistics = replace(self.statistics, runs=runs, objects=make_table(columns), excluded=excluded)
        notes = [note for note in self.record.notes if note.code not in statistics.note_codes]
        record = replace(
            self.record,
            summary_line=statistics.summary_line,
            summary=to_json_value(statistics.summary),
            details=to_json_value({**self.record.details, **statistics.collect_details()}),
            notes=[*notes, *statistics.notes],
            charts=[*statistics.charts, *self.record.charts[len(self.statistics.charts) :]],
        )
        labels: Any = LazyLabels(runs)
        label_image = replace(self.label_image, data=labels if self._is_tiled else labels[...])
        return replace(self, record=record, label_image=label_image, statistics=statistics)

    @property
    def _is_tiled(self) -> bool:
        return isinstance(self.labels, LazyLabels)

    def write_labels(self, directory: Path) -> Path:
        if not self._is_tiled:
            return super().write_labels(directory)
        dtype = np.uint16 if self.labels.max() < 2**16 else np.uint32
        write_label_zarr(directory / ZARR_LABELS, self.label_image, dtype, self._list_occupied_chunks)
        return directory / ZARR_LABELS

    def _list_occupied_chunks(self, chunk_size: int) -> list[tuple[int, int]]:
        first = [self.objects[f"{axis}_start_px"] // chunk_size for axis in "yx"]
        last = [(self.objects[f"{axis}_stop_px"] - 1) // chunk_size for axis in "yx"]
        boxes = set(zip(*(column.tolist() for column in (*first, *last)), strict=True))
        ranges = ((range(top, bottom + 1), range(left, right + 1)) for top, left, bottom, right in boxes)
        return sorted({chunk for rows, columns in ranges for chunk in itertools.product(rows, columns)})

    def write_extras(self, directory: Path) -> None:
        write_table(directory / "objects.csv", self.objects)
        if frames := self.record.details.get("frames"):
            write_rows(directory / "frames.csv", frames)
        classification = (self.job.object_nouns or ("object",))[0].capitalize()
        arguments, origin_px = (self.runs, self.objects, self.record.axes, classification), self.record.qupath_origin_px
        annotations = format_features(self.make_annotations())
        write_geojson(
            directory / "objects.geojson", itertools.chain(format_outlines(*arguments, origin_px), [annotations])
        )
        if self.options.imagej_rois:
            write_rois(directory / "rois.zip", list(make_outline_features(*arguments)))

    def make_annotations(self) -> Iterable[Features]:
        """Return the features that ``objects.geojson`` contains besides the objects."""
        return ()

    def write_state(self, directory: Path) -> None:
        # objects.csv is rounded, and users may change it.
        np.savez(directory / OBJECTS_FILE, objects=self.objects)
        _append_runs(directory / OBJECTS_FILE, self.runs)
        if roi := self.statistics.roi:
            (directory / _ROI_FILE).write_text(json.dumps(roi.to_json()), encoding="utf-8")

    @classmethod
    def read_extras(cls, directory: Path, record: Record[Summary, Details], options: Options) -> dict[str, Any]:
        with open_arrays(directory / OBJECTS_FILE) as stored:
            runs, objects = Runs(tuple(record.shape), *stored["runs"].astype(np.int64)), stored["objects"]
        statistics = cls.read_statistics(directory, record, options, runs, objects)
        if _ROI_FILE in record.files:
            with translate_read_errors(directory / _ROI_FILE):
                statistics = replace(statistics, roi=Roi.from_json(json.loads((directory / _ROI_FILE).read_bytes())))
        extras: dict[str, Any] = {"statistics": statistics}
        if record.files[0] == ZARR_LABELS:
            extras["label_image"] = wrap_labels(LazyLabels(runs), record)
        return extras

    @classmethod
    def read_statistics(
        cls, directory: Path, record: Record[Summary, Details], options: Options, runs: Runs, objects: Array
    ) -> ObjectStatistics[Summary]:
        """Return the statistics of a saved result, whose `runs` and `objects` have been read."""
        raise NotImplementedError


def make_object_record[Summary: Mapping[str, Any]](
    job: Job,
    source: Source,
    options: ObjectOptions,
    label_image: Image,
    statistics: ObjectStatistics[Summary],
    *,
    details: Mapping[str, Any],
    notes: Iterable[Note],
    methods: str,
    charts: Iterable[Chart] = (),
) -> Record[Summary, Any]:
    """Build the record of a new count. `details`, `notes` and `charts` are those that edits do not change."""
    roi = statistics.roi
    return make_record(
        job,
        source,
        options,
        label_image,
        summary_line=statistics.summary_line,
        summary=statistics.summary,
        details={**details, **statistics.collect_details()},
        notes=[*notes, *(roi.notes if roi else ()), *statistics.notes],
        methods=methods,
        charts=[*statistics.charts, *charts],
        roi_line=roi.describe() if roi else None,
    )


def _append_runs(path: Path, runs: Runs) -> None:
    """Add the array ``runs`` to an ``.npz`` file one row at a time, since a slide's is too large to copy."""
    header = {"descr": "<u4", "fortran_order": False, "shape": (len(runs.columns), len(runs.label))}
    with zipfile.ZipFile(path, "a") as archive, archive.open("runs.npy", "w", force_zip64=True) as file:
        np.lib.format.write_array_header_1_0(file, header)
        for column in runs.columns:
            file.write(column.astype("<u4").data)


@contextlib.contextmanager
def open_arrays(path: Path) -> Iterator[Any]:
    """Open an ``.npz`` file. A corrupt file raises an InputError that names it."""
    with translate_read_errors(path), path.open("rb") as file, np.load(file) as stored:
        yield stored
