"""The base class of every job's result."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
lazy from matplotlib import pyplot
lazy from matplotlib.figure import Figure

from histomode._core.arrays import Array
from histomode._core.files import PathLike, resolve_path
from histomode._core.image import Image
from histomode._core.notes import Note
from histomode._core.options import InputOptions
from histomode._core.threads import map_threads
from histomode._io.read import read_image
from histomode._io.write import write_image, write_png
from histomode._ndimage.lazy_labels import LazyArray
from histomode._output.fingerprint import Fingerprint
from histomode._output.job import Job
from histomode._output.json_files import to_json_value
from histomode._output.ownership import compute_signatures
from histomode._output.record import OVERLAY_FILE, THUMBNAIL_FILE, ZARR_LABELS, Record
from histomode._plotting.charts import Chart
from histomode._plotting.overlays import orient_plane
from histomode._plotting.thumbnails import make_thumbnail
from histomode._results.sources import Source
lazy from histomode._edits.edit import Edit
lazy from histomode._io.label_zarr import ZarrLabels, write_label_zarr
lazy from histomode._output.report import render_card
lazy from histomode._output.saving import save_result
lazy from histomode._plotting.scale_bar import draw_scale_bar


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Result[Options: InputOptions = Any, Summary: Mapping[str, Any] = Any, Details: Mapping[str, Any] = Any]:
    """The result of a job on one input."""

    labels_stem: ClassVar[str] = "labels"
    has_plane_overlay: ClassVar[bool] = True  # Whether the overlay has the axes of a stored plane.

    job: Job[Options]
    options: Options
    record: Record[Summary, Details]
    label_image: Image  # The labels, with the input's geometry.
    draw: Callable[[], Array]  # Renders the overlay. A partial, not a closure, so that results pickle.
    directory: Path | None = None  # The result directory that it was loaded from, which has its edits.

    @property
    def labels(self) -> Array:
        """The labels, with the input's shape. 0 is background."""
        return self.label_image.data

    @property
    def notes(self) -> list[Note]:
        """What to check before using the result. Each string has a `code` attribute that identifies it."""
        return list(self.record.notes)

    @property
    def summary(self) -> Summary:
        """The statistics in this input's row of ``summary.csv``. None means unknown."""
        return self.record.summary

    @cached_property
    def overlay(self) -> Array:
        """An 8-bit RGB image for checking the result, with a scale bar if the pixel size is known."""
        return self._add_scale_bar(self.draw(), self._plane_axes)

    @property
    def _plane_axes(self) -> str:
        return "".join(axis for axis in self.record.axes if axis in "YX")

    def _add_scale_bar(self, rgb: Array, axes: str) -> Array:
        image = self.label_image
        spacing_um = dict(zip(image.spatial_axes, image.spacing_um or (), strict=False)).get(axes[-1:])
        # Other layouts, such as a slide's overview, have their own scale.
        is_plane = self.has_plane_overlay and rgb.shape[:2] == tuple(image.sizes[axis] for axis in axes)
        return draw_scale_bar(rgb, spacing_um) if is_plane and spacing_um else rgb

    def _make_thumbnail(self) -> bytes:
        """Encode the overlay, turned upright if it is stored with X before Y, as NIfTI is."""
        if self.has_plane_overlay and self._plane_axes == "XY":
            return make_thumbnail(self._add_scale_bar(orient_plane(self.draw(), self.label_image.affine), "YX"))
        return make_thumbnail(self.overlay)

    def save(self, folder: PathLike, *, name: str | None = None, overwrite: bool = False) -> Path:
        """Add this result to an output directory, and return the directory of its own files.

        A result that `load_result` read takes its edits along.

        Parameters
        ----------
        folder : path
            The output directory, created if necessary. Results in it that have the same options are kept.
        name : str, optional
            The name of this result in the tables. By default the input's file name, or "array".
        overwrite : bool
            Replace a result with this name, and remove all that have other options. Edits are kept.
        """
        return save_result(self.job, self, Path(folder), name, overwrite, self.directory)

    def plot(self) -> Figure:
        """Draw the overlay beside the job's charts, on a new Matplotlib figure."""
        charts = self.record.charts
        figure = pyplot.figure(figsize=(11 if charts else 7, 6), layout="constrained")
        grid = figure.add_gridspec(len(charts) or 1, 5 if charts else 3)
        axes = figure.add_subplot(grid[:, :3])
        axes.imshow(self.overlay)
        axes.set_title(self.record.summary_line, parse_math=False, wrap=True)
        axes.set_axis_off()
        for row, chart in enumerate(charts):
            chart.draw(figure.add_subplot(grid[row, 3:]))
        return figure

    def __repr__(self) -> str:
        notes = "".join(f"\n  note: {note}" for note in self.notes)
        return f"<{type(self).__name__}: {self.record.summary_line}{notes}>"

    def _repr_html_(self) -> str:
        return render_card(self.record, self._make_thumbnail())

    def apply_edits(self, edits: Sequence[Edit]) -> Self:
        """Return the result after `edits`. Only objects can be edited."""
        return self

    def write(self, directory: Path, fingerprint: Fingerprint | None) -> None:
        """Write this result's files into the empty `directory`."""
        writers = [self.write_labels, self._write_overlays, self.write_extras, self.write_state]
        labels_path = map_threads(lambda writer: writer(directory), writers)[0]
        signatures = compute_signatures(directory)
        files = sorted(signatures, key=lambda name: directory / name != labels_path)
        replace(self.record, fingerprint=fingerprint, files=files, signatures=signatures).write(directory)

    def write_exports(self, directory: Path) -> None:
        """Write the files that users open, without those that `load` alone needs."""
        self.write_labels(directory)
        self.write_extras(directory)
        if self.overlay.shape[:2] == self._plane_shape:  # A slide's overview does not show edits.
            self._write_overlays(directory)

    @property
    def _plane_shape(self) -> tuple[int, ...]:
        return tuple(size for axis, size in self.label_image.sizes.items() if axis in "YX")

    def write_labels(self, directory: Path) -> Path:
        """Write the labels, as OME-Zarr if they are too large to hold, and return their path."""
        if isinstance(labels := self.labels, LazyArray):
            write_label_zarr(directory / ZARR_LABELS, self.label_image, labels.dtype)
            return directory / ZARR_LABELS
        return write_image(directory, self.labels_stem, self.label_image)

    def write_extras(self, directory: Path) -> None:
        """Write the job's own tables and images."""

    def write_state(self, directory: Path) -> None:
        """Write the files that only `read_extras` reads."""

    def _write_overlays(self, directory: Path) -> None:
        write_png(directory / OVERLAY_FILE, self.overlay)
        (directory / THUMBNAIL_FILE).write_bytes(self._make_thumbnail())

    @classmethod
    def load(cls, job: Job[Options], directory: Path, record: Record[Summary, Details]) -> Self:
        """Read what `write` wrote."""
        options = job.options_type.from_mapping(record.options)
        extras = cls.read_extras(directory, record, options)
        if "label_image" not in extras:
            extras["label_image"] = read_label_image(directory / record.files[0], record)
        draw = partial(np.array, read_image(directory / OVERLAY_FILE).data)
        return cls(job=job, options=options, record=record, draw=draw, directory=directory.absolute(), **extras)

    @classmethod
    def read_extras(cls, directory: Path, record: Record[Summary, Details], options: Options) -> dict[str, Any]:
        """Return the values of the fields that a subclass adds, by name."""
        return {}


def make_record[Summary: Mapping[str, Any], Details: Mapping[str, Any]](
    job: Job,
    source: Source,
    options: InputOptions,
    label_image: Image,
    *,
    summary_line: str,
    summary: Summary,
    details: Details,
    notes: Iterable[Note],
    methods: str,
    charts: Iterable[Chart] = (),
    roi_line: str | None = None,
) -> Record[Summary, Details]:
    """Build the record of a new result. The reader's notes, from `label_image`, precede `notes`."""
    return Record(
        job=job.name,
        options=to_json_value(options),
        path=to_json_value(resolve_path(source)),
        axes=label_image.axes,
        shape=list(label_image.data.shape),
        spacing_um=to_json_value(label_image.spacing_um),
        qupath_origin_px=[0, 0] if getattr(options, "uncropped", False) else list(label_image.qupath_origin_px),
        translation_px=dict(label_image.translation_px),
        summary_line=summary_line,
        roi_line=roi_line,
        summary=to_json_value(summary),
        notes=list(dict.fromkeys([*label_image.notes, *notes])),
        methods=methods,
        details=to_json_value(details),
        charts=[chart for chart in charts if chart.has_points],
    )


def make_label_image(image: Image, labels: Any) -> Image:
    """Return `labels`, an array or a LazyArray, with the geometry of `image`."""
    return replace(image, data=labels, axes=image.label_axes, channel_names=(), mask=None)


def wrap_labels(labels: Any, record: Record) -> Image:
    """Return `labels`, an array or a LazyArray, with the geometry that `record` stores."""
    spacing_um = tuple(record.spacing_um) if record.spacing_um else None
    return Image(labels, record.axes, spacing_um, translation_px=record.translation_px)


def read_label_image(path: Path, record: Record) -> Image:
    """Read the labels, or another map of the same shape, of a saved result."""
    if path.name == ZARR_LABELS:
        return wrap_labels(ZarrLabels(path), record)
    stored = read_image(path, size_limit_gb=1 + 8e-9 * math.prod(record.shape))  # No saved map is too large.
    # A format may impose its own axis order, and drops axes of length 1.
    order = np.argsort([record.axes.find(axis) for axis in stored.axes])
    data = stored.data.transpose(order).reshape(record.shape)
    return replace(stored, data=data, axes=record.axes, spacing_um=wrap_labels(data, record).spacing_um)
