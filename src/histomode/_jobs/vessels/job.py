"""The registry entry of the vessels job."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
lazy from concurrent.futures import Executor

from histomode._core.notes import Note
from histomode._jobs.vessels.options import VesselOptions
from histomode._jobs.vessels.summary import SIZE_COLUMNS, NetworkColumns
from histomode._output.job import RGB_CHANNEL, Job
from histomode._results.references import RODRIGUEZ, WANG
lazy from histomode._core.image import Image
lazy from histomode._jobs.vessels.protocol import compare_staining, pool_statistics
lazy from histomode._jobs.vessels.result import VesselResult, compute_result
lazy from histomode._jobs.vessels.validation import select_named_channel
lazy from histomode._output.record import Record


class VesselJob(Job[VesselOptions]):
    """Count vessels in CD34 or CD31 fields and slides, or in fluorescence."""

    name = "vessels"
    options_type = VesselOptions
    references = (RODRIGUEZ, WANG)
    cohort_column = "density_per_mm2"
    corrected_columns = (
        "count",
        "density_per_mm2",
        "tissue_area_mm2",
        "vessel_area_mm2",
        "area_fraction",
        "stained_area_fraction",
        "density_per_mm3",
        "tissue_volume_mm3",
        "vessel_volume_mm3",
        "hot_spot_count",
        "hot_spot_density_per_mm2",
        "hot_spot_protocol",
        "chalkley_count",
        "chalkley_protocol",
        "median_diameter_um",
        *SIZE_COLUMNS,
        *NetworkColumns.__annotations__,
    )
    object_nouns = ("vessel", "vessels")
    max_concurrent_input_bytes = 64_000_000  # A camera field does not use all cores, and slides are tiled.

    def compute(self, source: Path | Image, options: VesselOptions, executor: Executor | None) -> VesselResult:
        return compute_result(self, source, options, executor)

    def load(self, directory: Path, record: Record) -> VesselResult:
        return VesselResult.load(self, directory, record)

    def pool_records(self, records: Sequence[Record], options: VesselOptions) -> Mapping[str, Any]:
        return pool_statistics(records, options)

    def compare_inputs(self, records: Sequence[Record]) -> list[list[Note]]:
        return compare_staining(records)

    def select_display_channel(self, image: Image, options: VesselOptions) -> int | str | None:
        channel = select_named_channel(image, options.channel)
        return RGB_CHANNEL if channel is None and len(image.channels()) == 3 else channel
