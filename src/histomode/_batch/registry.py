"""The registry of jobs."""

from histomode._core.options import require_choice
from histomode._jobs.brain.job import BrainJob
from histomode._jobs.nuclei.job import NucleusJob
from histomode._jobs.segment.job import SegmentJob
from histomode._jobs.smooth.job import SmoothJob
from histomode._jobs.vessels.job import VesselJob
from histomode._output.job import Job

JOBS: tuple[Job, ...] = (VesselJob(), NucleusJob(), SegmentJob(), BrainJob(), SmoothJob())


def get_job(name: str) -> Job:
    """Return the job called `name`."""
    jobs = {job.name: job for job in JOBS}
    require_choice("job", name, tuple(jobs))
    return jobs[name]
