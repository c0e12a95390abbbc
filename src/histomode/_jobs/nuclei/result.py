"""The result of the nucleus job."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from histomode._core.arrays import Array
from histomode._core.image import Image
from histomode._core.notes import Note
from histomode._core.options import format_option_name
from histomode._core.threads import map_threads
from histomode._jobs.nuclei import positivity
from histomode._jobs.nuclei.brightfield import BrightfieldCalibration, guess_modality
from histomode._jobs.nuclei.measurement import measure_nuclei
from histomode._jobs.nuclei.methods_text import describe_methods
from histomode._jobs.nuclei.options import NucleusOptions, get_pixel_size_um, resolve_length_px
from histomode._jobs.nuclei.overlay import draw_nuclei
from histomode._jobs.nuclei.pipeline import (
    Nuclei,
    calibrate_nuclei,
    find_nuclei,
    make_calibration_notes,
    select_nuclear_channel,
)
from histomode._jobs.nuclei.statistics import NucleusDetails, NucleusStatistics, NucleusSummary, SampleExtent
from histomode._measure.object_set import join_time_points
from histomode._measure.padding import exclude_padding
from histomode._measure.tissue_map import TissueMap
from histomode._ndimage.lazy_labels import LazyLabels
from histomode._ndimage.run_length import Runs
from histomode._output.job import Job
from histomode._output.record import Record
from histomode._plotting.overlays import render_image
from histomode._results.object_result import ObjectResult, make_object_record, open_arrays
from histomode._results.result import make_label_image
from histomode._results.sources import Source, open_image
from histomode._results.tiled_input import open_if_large
from histomode._tiling.plan import MAX_FIELD_PIXEL_COUNT
lazy from histomode._jobs.nuclei.tiled import count_in_tiles
lazy from histomode._results.roi import read_roi

_MAX_IN_MEMORY_VOXELS = 100_000_000  # Processing this many voxels in memory takes about 1 GB.
_PIXEL_COLUMN_PREFIXES = ("mean_", "max_", "total_", "median_", "sd_", "ring_", "marker_", "is_positive")
_SAMPLE_FILE = "tissue.npz"
_ONE_POPULATION = Note(
    "one_marker_population",
    "The marker shows one population of nuclei, so its threshold comes from the background. Count a control "
    f"in the same run, or specify {format_option_name('marker_threshold')}.",
)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class NucleusResult(ObjectResult[NucleusOptions, NucleusSummary, NucleusDetails]):
    """The nuclei of one image. Each frame of a time series is counted separately."""

    statistics: NucleusStatistics

    @property
    def diameter_px(self) -> float | None:
        """The typical diameter used for detection, specified or estimated. None for an empty field."""
        return self.summary["typical_diameter_px"]

    def reclassify(self, threshold: float | None, *, is_bimodal: bool = True) -> Self:
        """Return this result with the marker's `threshold` that its run shares."""
        objects = self.objects.copy()
        _classify(objects, threshold)
        notes = [note for note in self.record.notes if note.code != _ONE_POPULATION.code]
        result = replace(
            self,
            statistics=replace(self.statistics, sample={**self.statistics.sample, "marker_threshold": threshold}),
            record=replace(self.record, notes=notes if is_bimodal else [*notes, _ONE_POPULATION]),
            draw=partial(draw_nuclei, self.draw, self.labels, self.record.axes, objects),
        )
        return replace(result.replace_objects(self.runs, objects), label_image=self.label_image)

    @property
    def measurement_halo_px(self) -> int:
        ring_px = resolve_length_px(self.options, "ring_width", self.label_image)
        return math.ceil(max(2 * (self.diameter_px or 0), ring_px or 0))

    def measure_pixels(self, window: Image, runs: Runs, frame: int) -> dict[str, Array]:
        stains = None
        if self.summary.get("modality") == "brightfield":
            calibration = BrightfieldCalibration(**self.record.details["calibration"])
            stains = calibration.unmix(calibration.convert_pixels(window)[0])
            stains = {name: amounts.reshape(runs.shape) for name, amounts in stains.items()}
        valid_mask = np.ones(runs.shape, bool) if window.mask is None else window.mask
        columns = measure_nuclei(window, runs.to_labels(), runs, valid_mask, stains, self.options)
        if self.options.marker is not None:
            _classify(columns, self.summary["marker_threshold"])
        return {
            name: column
            for name, column in columns.items()
            if name.startswith(_PIXEL_COLUMN_PREFIXES) and "feret" not in name
        }

    def write_state(self, directory: Path) -> None:
        super().write_state(directory)
        if sample_map := self.statistics.sample_map:
            np.savez_compressed(directory / _SAMPLE_FILE, counts=sample_map.counts, cell_px=sample_map.block_px)

    @classmethod
    def read_statistics(
        cls, directory: Path, record: Record, options: NucleusOptions, runs: Runs, objects: Array
    ) -> NucleusStatistics:
        sample_map = None
        if _SAMPLE_FILE in record.files:
            height, width = (record.shape[record.axes.index(axis)] for axis in "YX")
            with open_arrays(directory / _SAMPLE_FILE) as stored:
                sample_map = TissueMap(stored["counts"], int(stored["cell_px"]), (height, width))
        return NucleusStatistics(
            runs=runs,
            objects=objects,
            sample=record.summary,
            frame_samples=record.details.get("frames", []),
            sample_map=sample_map,
            axes=record.axes,
        )


def compute_result(
    job: Job[NucleusOptions],
    source: Source,
    options: NucleusOptions,
    executor: Executor | None,
    channel_axis: int | None = None,
) -> NucleusResult:
    """Count the nuclei of `source`."""
    pyramid = open_if_large(source, options, min(MAX_FIELD_PIXEL_COUNT, _MAX_IN_MEMORY_VOXELS))
    if pyramid and "S" not in pyramid.axes:  # RGB takes more memory, and a slide's glass need not be read.
        pyramid = open_if_large(source, options, _MAX_IN_MEMORY_VOXELS)
    image = open_image(pyramid.metadata if pyramid else source, options, colour=True, channel_axis=channel_axis)
    image = image.with_spacing({"Z": options.z_step_um}, "z_step_um")
    roi = read_roi(options, image) if options.roi else None
    regions = [roi and roi.get_included(index) for index in range(image.sizes.get("T", 1))]
    frames, render, notes = (
        count_in_tiles(pyramid, image, options, regions, executor)
        if pyramid
        else _count_in_memory(image, options, regions)
    )
    objects, dtype = frames[0].objects, np.dtype(np.uint32 if "T" in image.axes else np.int32)
    if "T" in image.axes:
        objects = join_time_points([frame.objects for frame in frames], image.label_axes.index("T"))
    if roi:
        objects = objects.take(roi.contains(objects.table))

    sample, details = _measure_sample(image, frames), NucleusDetails(calibration=frames[0].calibration)
    notes += _collect_frame_notes(frames)
    if options.marker is not None:
        threshold = options.marker_threshold
        if threshold is None and sample["modality"] == "brightfield":
            threshold = positivity.CHROMOGEN_THRESHOLD_OD
        elif threshold is None:
            details["marker_histogram"] = positivity.make_marker_histogram(objects.table)
            threshold, is_bimodal = positivity.estimate_threshold([details["marker_histogram"]])
            notes += [] if is_bimodal else [_ONE_POPULATION]
        sample["marker_threshold"] = threshold
        _classify(objects.table, threshold)

    labels: Any = LazyLabels(objects.runs) if pyramid else objects.runs.to_labels().view(dtype)
    label_image = make_label_image(image, labels)
    statistics = NucleusStatistics(
        runs=objects.runs,
        objects=objects.table,
        sample=sample,
        frame_samples=[_measure_sample(image, [frame]) for frame in frames if "T" in image.axes],
        sample_map=_sum_sample_maps(frames),
        axes=label_image.axes,
        roi=roi,
    )
    methods = describe_methods(options, sample["modality"])
    record = make_object_record(
        job, source, options, label_image, statistics, details=details, notes=notes, methods=methods
    )
    draw = partial(draw_nuclei, render, labels, label_image.axes, statistics.objects)
    return NucleusResult(
        job=job, options=options, record=record, label_image=label_image, draw=draw, statistics=statistics
    )


def _count_in_memory(
    image: Image, options: NucleusOptions, regions: Sequence[Any]
) -> tuple[list[Nuclei], Callable[[], Array], list[Note]]:
    """The first frame decides the modality, and the colours and the size in brightfield."""
    images, notes = list(map(exclude_padding, image.frames())), list[Note]()
    if options.modality == "fluorescence" or (
        options.modality == "auto" and guess_modality(images[0]) != "brightfield"
    ):
        channel, notes = select_nuclear_channel(image, options)
        options = replace(options, channel=channel)
    first = calibrate_nuclei(images[:1], options)
    is_brightfield, later_options = (
        isinstance(first, BrightfieldCalibration),
        replace(options, modality="fluorescence"),
    )

    def count_frame(index: int) -> Nuclei:
        calibration = first if is_brightfield or not index else calibrate_nuclei([images[index]], later_options)
        return find_nuclei(images[index], calibration, options, regions[index])

    frames = map_threads(count_frame, range(len(images)))
    return (frames, partial(render_image, image if is_brightfield else image.select_channel(options.channel)), notes)


def _classify(objects: Array | dict[str, Array], threshold: float | None) -> None:
    objects["is_positive"] = objects["marker_intensity"] > (math.inf if threshold is None else threshold)


def _measure_sample(image: Image, frames: Sequence[Nuclei]) -> SampleExtent:
    spacing, is_plane = image.known_spacing_um, len(image.spatial_axes) == 2
    pixel_count = sum(frame.sample_count for frame in frames)
    extent = pixel_count * math.prod(size / 1000 for size in spacing) if spacing else None
    diameters = [frame.calibration.diameter_px[-1] for frame in frames if frame.calibration and len(frame.objects)]
    return SampleExtent(
        area_mm2=extent if is_plane else None,
        volume_mm3=None if is_plane else extent,
        typical_diameter_px=float(np.median(diameters)) if diameters else None,
        pixel_size_um=get_pixel_size_um(image),
        modality=frames[0].modality,
    )


def _sum_sample_maps(frames: Sequence[Nuclei]) -> TissueMap | None:
    first = next((frame.sample_map for frame in frames if frame.sample_map), None)
    if first is None or len(frames) == 1:
        return first
    counts = sum(
        frame.sample_map.counts if frame.sample_map else frame.sample_count // first.counts.size for frame in frames
    )
    return replace(first, counts=np.asarray(counts, np.uint32))


def _collect_frame_notes(frames: Sequence[Nuclei]) -> list[Note]:
    """Return each note once. In a time series it names the frames that it applies to."""
    indices = defaultdict[Note, list[int]](list)
    for index, frame in enumerate(frames):
        for note in (*make_calibration_notes(frame), *frame.notes):
            indices[note].append(index)
    return [
        note
        if len(frames) == 1
        else Note(
            note.code, f"Frame{'s' * (len(frame_indices) > 1)} {', '.join(map(str, frame_indices))} (from 0): {note}"
        )
        for note, frame_indices in indices.items()
    ]
