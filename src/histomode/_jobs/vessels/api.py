"""The public function of the vessels job."""

from concurrent.futures import Executor
from dataclasses import dataclass

from histomode._jobs.vessels.job import VesselJob
from histomode._jobs.vessels.options import VesselOptions
from histomode._jobs.vessels.result import VesselResult, compute_result
from histomode._results.arguments import ImageArgument, expand_arguments, extract_options


@dataclass(frozen=True, kw_only=True)
class _Arguments(VesselOptions, ImageArgument):
    executor: Executor | None = None


@expand_arguments(_Arguments)
def count_vessels(arguments: _Arguments) -> VesselResult:
    """Count and measure the vessels in an immunostained or fluorescent field, stack or whole slide.

    Parameters
    ----------
    image : path, array_like or Image
        An RGB brightfield image, or a fluorescence plane or stack. A slide is read in tiles.
    executor : concurrent.futures.Executor, optional
        Runs the tiles of a slide file, which its workers must be able to read. The default is threads.

    Returns
    -------
    VesselResult

    References
    ----------
    Rodríguez (2008). ``docs/methods/vessels.md`` says where the default method departs from it.

    Examples
    --------
    >>> import numpy as np
    >>> import histomode as hm
    >>> glass = np.full((200, 200, 3), 240, np.uint8)
    >>> hm.count_vessels(glass, pixel_size_um=0.5).count
    0
    """
    options = extract_options(arguments, VesselOptions)
    return compute_result(VesselJob(), arguments.image, options, arguments.executor)
