"""The registry entry of the segment job."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
lazy from concurrent.futures import Executor

from histomode._core.notes import Note
from histomode._jobs.segment.options import SegmentOptions
from histomode._output.job import Job, LabelClass
from histomode._results.references import RODRIGUEZ, WANG
lazy from histomode._core.image import Image
lazy from histomode._jobs.segment.compute import compute_result
lazy from histomode._jobs.segment.object_result import SegmentObjectResult
lazy from histomode._jobs.segment.object_statistics import pool_counts
lazy from histomode._jobs.segment.result import SegmentResult
lazy from histomode._jobs.segment.statistics import (
    compare_class_counts,
    list_classes,
    pool_statistics,
    select_subvolume,
)
lazy from histomode._output.record import Record


class SegmentJob(Job[SegmentOptions]):
    """Threshold any image or stack into intensity classes, and optionally measure the objects of one."""

    name = "segment"
    options_type = SegmentOptions
    references = (WANG, RODRIGUEZ)
    cohort_column = "top_class_fraction"

    def compute(self, source: Path | Image, options: SegmentOptions, executor: Executor | None) -> SegmentResult:
        return compute_result(self.specialise(vars(options)), source, options, executor, options.mask)

    def load(self, directory: Path, record: Record) -> SegmentResult:
        result_type = SegmentObjectResult if record.options.get("objects") else SegmentResult
        return result_type.load(self.specialise(record.options), directory, record)

    def specialise(self, options: Mapping[str, Any]) -> SegmentJob:
        return _SegmentObjectJob() if options.get("objects") else SegmentJob()

    def pool_records(self, records: Sequence[Record], options: SegmentOptions) -> Mapping[str, Any]:
        return (pool_counts(records) if options.objects else {}) | pool_statistics(records)

    def compare_inputs(self, records: Sequence[Record]) -> list[list[Note]]:
        return compare_class_counts(records)

    def select_plane(self, record: Record, position: Mapping[str, int]) -> Record:
        return select_subvolume(record, position)

    def list_classes(self, record: Record) -> list[LabelClass]:
        return list_classes(record.summary)

    def select_display_channel(self, image: Image, options: SegmentOptions) -> int | str | None:
        is_rgb = "S" in image.axes and "C" not in image.axes
        return (
            options.channels[0] if options.channels and not is_rgb else super().select_display_channel(image, options)
        )


class _SegmentObjectJob(SegmentJob):
    """The job with ``objects=True``."""

    cohort_column = "count"
    corrected_columns = (
        "count",
        "density_per_mm2",
        "area_mm2",
        "density_per_mm3",
        "volume_mm3",
        "object_fraction",
        "median_diameter_um",
        "median_diameter_px",
    )
    object_nouns = ("object", "objects")
