"""The registry entry of the nuclei job."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any
lazy from concurrent.futures import Executor

from histomode._jobs.nuclei.options import NucleusOptions
from histomode._output.job import RGB_CHANNEL, Job, JobResult
lazy from histomode._core.image import Image
lazy from histomode._jobs.nuclei.pipeline import select_nuclear_channel
lazy from histomode._jobs.nuclei.positivity import estimate_threshold
lazy from histomode._jobs.nuclei.result import NucleusResult, compute_result
lazy from histomode._jobs.nuclei.statistics import pool_statistics
lazy from histomode._output.record import Record


class NucleusJob(Job[NucleusOptions]):
    """Count and measure nuclei in fluorescence, H&E and IHC images, and those positive for a marker."""

    name = "nuclei"
    options_type = NucleusOptions
    cohort_column = "count"
    corrected_columns = (
        "count",
        "density_per_mm2",
        "area_mm2",
        "density_per_mm3",
        "volume_mm3",
        "median_diameter_um",
        "positive_count",
        "positive_fraction",
        "h_score",
        "hot_spot_positive_fraction",
    )
    object_nouns = ("nucleus", "nuclei")

    def compute(self, source: Path | Image, options: NucleusOptions, executor: Executor | None) -> NucleusResult:
        return compute_result(self, source, options, executor)

    def load(self, directory: Path, record: Record) -> NucleusResult:
        return NucleusResult.load(self, directory, record)

    def pool_records(self, records: Sequence[Record], options: NucleusOptions) -> Mapping[str, Any]:
        return pool_statistics(records, has_marker=options.marker is not None)

    def shares_estimates(self, options: NucleusOptions) -> bool:
        return options.marker is not None and options.marker_threshold is None

    def harmonise_results(
        self, records: Sequence[Record], options: NucleusOptions
    ) -> list[Callable[[Any], JobResult] | None]:
        histograms = [record.details.get("marker_histogram") for record in records]
        threshold, is_bimodal = estimate_threshold(list(filter(None, histograms)))
        update = partial(NucleusResult.reclassify, threshold=threshold, is_bimodal=is_bimodal)
        return [
            update if histogram and record.summary["marker_threshold"] != threshold else None
            for record, histogram in zip(records, histograms, strict=True)
        ]

    def select_display_channel(self, image: Image, options: NucleusOptions) -> int | str | None:
        if "S" in image.axes and options.channel is None:
            return RGB_CHANNEL
        return select_nuclear_channel(image, options)[0]
