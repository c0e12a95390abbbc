"""The result of the segment job with ``objects=True``."""

import itertools
import math
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from histomode._core.arrays import Array
from histomode._core.image import Image
from histomode._io.pyramid import Pyramid
from histomode._jobs.segment.object_statistics import SegmentObjectStatistics
from histomode._jobs.segment.objects import detect_objects
from histomode._jobs.segment.options import SegmentOptions
from histomode._jobs.segment.pipeline import Segmentation
from histomode._jobs.segment.result import SegmentResult
from histomode._measure.tissue_map import TissueMap
from histomode._ndimage.lazy_labels import LazyLabels
from histomode._ndimage.run_length import Runs
from histomode._output.json_files import to_json_value
from histomode._output.record import Record
from histomode._plotting.overlays import draw_objects
from histomode._results.object_result import ObjectResult, open_arrays

_SAMPLE_FILE = "sample.npz"


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class SegmentObjectResult(ObjectResult, SegmentResult):
    """A `SegmentResult` whose labels are the objects of one class. `table` still describes the classes."""

    statistics: SegmentObjectStatistics

    def write_extras(self, directory: Path) -> None:
        ObjectResult.write_extras(self, directory)
        SegmentResult.write_extras(self, directory)

    def write_state(self, directory: Path) -> None:
        super().write_state(directory)
        tissue = self.statistics.tissue
        np.savez_compressed(
            directory / _SAMPLE_FILE, counts=tissue.counts, block_px=tissue.block_px, shape=tissue.shape
        )

    @classmethod
    def read_extras(cls, directory: Path, record: Record, options: SegmentOptions) -> dict[str, Any]:
        return super().read_extras(directory, record, options) | SegmentResult.read_extras(directory, record, options)

    @classmethod
    def read_statistics(
        cls, directory: Path, record: Record, options: SegmentOptions, runs: Runs, objects: Array
    ) -> SegmentObjectStatistics:
        with open_arrays(directory / _SAMPLE_FILE) as stored:
            tissue = TissueMap(stored["counts"], int(stored["block_px"]), tuple(stored["shape"].tolist()))
        return _make_statistics(record, runs, objects, tissue)


def add_objects(
    result: SegmentResult, image: Image, pyramid: Pyramid | None, segmentation: Segmentation
) -> SegmentObjectResult:
    """Return `result` with the objects of one class as its labels."""
    objects, tissue, notes = detect_objects(image, pyramid, segmentation, result.options)
    statistics, record = _make_statistics(result.record, objects.runs, objects.table, tissue), result.record
    record = replace(
        record,
        summary_line=statistics.summary_line,
        summary=to_json_value(statistics.summary),
        details=to_json_value({**record.details, **statistics.details}),
        notes=[*record.notes, *notes],
        charts=[*statistics.charts, *record.charts],
    )
    labels: Any = LazyLabels(objects.runs) if pyramid else objects.runs.to_labels()
    return SegmentObjectResult(
        job=result.job,
        options=result.options,
        record=record,
        label_image=replace(result.label_image, data=labels),
        draw=result.draw if pyramid else partial(draw_objects, segmentation.channel, labels),
        draw_methods=result.draw_methods,
        statistics=statistics,
    )


def _make_statistics(record: Record, runs: Runs, objects: Array, tissue: TissueMap) -> SegmentObjectStatistics:
    spacing: list[Any] = record.spacing_um or [None]
    return SegmentObjectStatistics(
        runs=runs,
        objects=objects,
        tissue=tissue,
        axes=record.axes,
        pixel_extent=None if None in spacing else math.prod(distance / 1000 for distance in spacing),
        class_summary=dict(itertools.dropwhile(lambda item: item[0] != "classes", record.summary.items())),
        class_rows=record.details["classes"],
    )
