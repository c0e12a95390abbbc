"""The registry entry of the brain job."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any
lazy from concurrent.futures import Executor

from histomode._jobs.brain.options import BrainOptions
from histomode._output.job import Job, LabelClass
from histomode._results.references import WANG
lazy from histomode._core.image import Image
lazy from histomode._jobs.brain.bids import list_dataset_inputs, list_derivative_files
lazy from histomode._jobs.brain.result import BrainResult, compute_result
lazy from histomode._jobs.brain.statistics import list_classes, pool_statistics
lazy from histomode._output.record import Record


class BrainJob(Job[BrainOptions]):
    """Strip the skull from MR scans or a BIDS dataset, and measure brain tissues or FLAIR lesions."""

    name = "brain"
    options_type = BrainOptions
    references = (WANG,)
    cohort_column = "gm_fraction"
    group_columns = ("session", "contrast")
    mask_names = ("brain_mask", "lesion_mask")
    exclusive_names = ("dataset_description.json",)

    def compute(self, source: Path | Image, options: BrainOptions, executor: Executor | None) -> BrainResult:
        return compute_result(self, source, options, options.mask)

    def load(self, directory: Path, record: Record) -> BrainResult:
        return BrainResult.load(self, directory, record)

    def pool_records(self, records: Sequence[Record], options: BrainOptions) -> Mapping[str, Any]:
        return pool_statistics(records)

    def expand_input(self, directory: Path) -> list[dict[str, Any]] | None:
        return list_dataset_inputs(directory)

    def list_derived_files(
        self, results: Iterable[tuple[Path, Path]], other_names: Iterable[str]
    ) -> Mapping[str, Path | str]:
        return list_derivative_files(results, other_names)

    def list_classes(self, record: Record) -> list[LabelClass]:
        return list_classes(record.summary)
