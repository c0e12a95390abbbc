"""The registry entry of the smooth job."""

from pathlib import Path
lazy from concurrent.futures import Executor

from histomode._jobs.smooth.options import SmoothOptions
from histomode._output.job import Job
from histomode._results.references import RODRIGUEZ
lazy from histomode._core.image import Image
lazy from histomode._jobs.smooth.result import SmoothResult, compute_result
lazy from histomode._output.record import Record


class SmoothJob(Job[SmoothOptions]):
    """Smooth images by mean shift, which preserves their edges."""

    name = "smooth"
    options_type = SmoothOptions
    references = (RODRIGUEZ,)
    outputs_intensities = True

    def compute(self, source: Path | Image, options: SmoothOptions, executor: Executor | None) -> SmoothResult:
        return compute_result(self, source, options)

    def load(self, directory: Path, record: Record) -> SmoothResult:
        return SmoothResult.load(self, directory, record)
