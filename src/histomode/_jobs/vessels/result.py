"""The result of the vessel job."""

from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
lazy import shapely

from histomode._core.arrays import Array
from histomode._core.image import Image
from histomode._jobs.vessels.detection import detect_vessels, make_statistics
from histomode._jobs.vessels.methods_text import describe_methods
from histomode._jobs.vessels.options import VesselOptions
from histomode._jobs.vessels.pipeline import measure_edited_vessel
from histomode._jobs.vessels.plots import HOT_SPOT_COLOUR, draw_field, draw_slide
from histomode._jobs.vessels.protocol import describe_protocol
from histomode._jobs.vessels.statistics import VesselStatistics
from histomode._jobs.vessels.summary import DetectionColumns, VesselDetails, VesselSummary
from histomode._measure.hot_spots import HotSpot
from histomode._measure.tissue_map import TissueMap
from histomode._ndimage.lazy_labels import LazyLabels
from histomode._ndimage.run_length import Runs
from histomode._output.csv_files import write_rows
from histomode._output.job import Job
from histomode._output.record import Record
from histomode._plotting.charts import make_entropy_chart
from histomode._results.object_result import ObjectResult, make_object_record, open_arrays
from histomode._results.result import make_label_image, wrap_labels
from histomode._results.sources import Source
lazy from histomode._io.geojson import Features
lazy from histomode._results.roi import HOT_SPOT_CLASS

_TISSUE_FILE = "tissue.npz"
_MEASUREMENT_HALO_PX = 160  # Working pixels. The local background has nearly converged at this distance.


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class VesselResult(ObjectResult[VesselOptions, VesselSummary, VesselDetails]):
    """The vessels of one image. Their labels include their lumens.

    A slide's `labels` are computed on indexing: ``result.labels[2000:3000, 5000:6000]`` is an array.
    """

    statistics: VesselStatistics

    @property
    def density_per_mm2(self) -> float | None:
        """Vessels per mm² of tissue. None without tissue or without a pixel size."""
        return self.summary["density_per_mm2"]

    @property
    def tissue_area_mm2(self) -> float | None:
        """The area of the tissue. None without a pixel size."""
        return self.summary["tissue_area_mm2"]

    @property
    def area_fraction(self) -> float | None:
        """The fraction of the tissue that vessels cover, from 0 to 1. None without tissue."""
        return self.summary["area_fraction"]

    @property
    def hot_spots(self) -> list[HotSpot]:
        """The densest circular fields, the densest first. An image smaller than a field has none."""
        return [HotSpot(**hot_spot) for hot_spot in self.record.details["hot_spots"]]

    @property
    def figures(self) -> VesselStatistics:
        """The statistics that the summary was computed from, with the `density_map`."""
        return self.statistics

    @property
    def measurement_halo_px(self) -> int:
        return _MEASUREMENT_HALO_PX * int((self.record.details["calibration"] or {}).get("binning", 0))

    def measure_pixels(self, window: Image, runs: Runs, frame: int) -> dict[str, Array]:
        # Format 1 and the published methods store no calibration that the default method could use.
        if self.summary.keys().isdisjoint({"threshold_od", "threshold_intensity"}):
            return {}
        return measure_edited_vessel(window, runs, self.record.details["calibration"] or {})

    def write_state(self, directory: Path) -> None:
        super().write_state(directory)
        tissue = self.statistics.tissue
        np.savez_compressed(directory / _TISSUE_FILE, counts=tissue.counts, cell_px=tissue.block_px)

    def write_extras(self, directory: Path) -> None:
        super().write_extras(directory)
        kinds = (
            ("hot_spot", self.options.hot_spot_area_mm2, "hot_spots"),
            ("chalkley", self.options.chalkley_area_mm2, "chalkley"),
        )
        regions = self.record.details.get("regions", ())
        # The rows of the whole image have an empty region.
        groups: list[tuple[dict[str, str], Any]] = [({"region": ""} if regions else {}, self.record.details)]
        groups += [({"region": region["region"]}, region["details"]) for region in regions if len(regions) > 1]
        rows = [
            {"kind": kind, "rank": rank, "area_mm2": area_mm2} | hot_spot | region_column
            for region_column, details in groups
            for kind, area_mm2, key in kinds
            for rank, hot_spot in enumerate(details[key], 1)
        ]
        if rows:
            write_rows(directory / "hot_spots.csv", rows)

    def make_annotations(self) -> Iterator[Features]:
        area_mm2 = self.options.hot_spot_area_mm2
        for rank, hot_spot in enumerate(self.hot_spots, 1):
            values = asdict(hot_spot) | {"area_mm2": area_mm2, "density_per_mm2": hot_spot.count / area_mm2}
            column_names = ("count", "density_per_mm2", "area_mm2", "tissue_share")
            yield Features(
                [
                    shapely.to_geojson(
                        shapely.transform(hot_spot.outline(), lambda xy: xy - self.record.qupath_origin_px)
                    )
                ],
                object_type="annotation",
                classification=HOT_SPOT_CLASS,
                colour=HOT_SPOT_COLOUR,
                measurements={name: np.array([values[name]]) for name in column_names},
                names=[f"Hot spot {rank}"],
            )

    @classmethod
    def read_statistics(
        cls, directory: Path, record: Record, options: VesselOptions, runs: Runs, objects: Array
    ) -> VesselStatistics:
        height, width = [size for axis, size in zip(record.axes, record.shape, strict=True) if axis != "T"][-2:]
        with open_arrays(directory / _TISSUE_FILE) as stored:
            tissue = TissueMap(stored["counts"], int(stored["cell_px"]), (height, width))
        return VesselStatistics(
            runs=runs,
            objects=objects,
            whole_tissue=tissue,
            pixel_size_um=record.summary["pixel_size_um"],
            axes=record.axes,
            spacing_um=wrap_labels(LazyLabels(runs), record).known_spacing_um,
            detection_columns=cast(
                DetectionColumns,
                {name: record.summary[name] for name in DetectionColumns.__annotations__ if name in record.summary},
            ),
            options=options,
            frame_tissue_px=record.details.get("tissue_px_by_frame", ()),
        )


def compute_result(
    job: Job[VesselOptions], source: Source, options: VesselOptions, executor: Executor | None
) -> VesselResult:
    """Count the vessels of `source`."""
    image, detection = detect_vessels(source, options, executor)
    statistics = make_statistics(image, detection, options)
    details: dict[str, Any] = {"calibration": detection.calibration, "entropies": detection.entropies}
    region = detection.roi.get_included(0) if detection.roi else None
    labels: Array | LazyLabels
    if detection.overview:
        labels, details["slide"] = LazyLabels(statistics.runs), {"level": detection.overview.level}
        draw = partial(draw_slide, detection.overview, statistics, region)
    else:
        labels = statistics.runs.to_labels()
        draw = partial(draw_field, image, labels, statistics, region)
        if detection.frame_tissue_px:
            labels, details["tissue_px_by_frame"] = labels.view(np.uint32), detection.frame_tissue_px
    label_image = make_label_image(image, labels)
    is_fluorescence = statistics.detection_columns["modality"] == "fluorescence"
    methods = (describe(options, is_fluorescence=is_fluorescence) for describe in (describe_methods, describe_protocol))
    record = make_object_record(
        job,
        source,
        options,
        label_image,
        statistics,
        details=details,
        notes=detection.notes,
        methods=" ".join(methods),
        charts=[make_entropy_chart(detection.entropies)],
    )
    return VesselResult(
        job=job, options=options, record=record, label_image=label_image, draw=draw, statistics=statistics
    )
