"""The public function of the nuclei job."""

from concurrent.futures import Executor
from dataclasses import dataclass

from histomode._jobs.nuclei.job import NucleusJob
from histomode._jobs.nuclei.options import NucleusOptions
from histomode._jobs.nuclei.result import NucleusResult, compute_result
from histomode._results.arguments import ImageArgument, expand_arguments, extract_options


@dataclass(frozen=True, kw_only=True)
class _Arguments(NucleusOptions, ImageArgument):
    channel_axis: int | None = None
    executor: Executor | None = None


@expand_arguments(_Arguments)
def count_nuclei(arguments: _Arguments) -> NucleusResult:
    """Count and measure the nuclei of a fluorescence, H&E or IHC image, and classify them by a marker.

    Parameters
    ----------
    image : path, array_like or Image
        A plane, a slide, a fluorescence stack or a time series. A bare array is (Y, X) or (Z, Y, X), or RGB if
        its last axis is 3 or 4 long.
    channel_axis : int, optional
        The axis of a bare array along which its channels lie.
    executor : concurrent.futures.Executor, optional
        Processes the tiles of a file that is too large to load. The default is a thread pool.

    Returns
    -------
    NucleusResult

    References
    ----------
    Wang, Adalı and Lo (1997) name the application. ``docs/methods/nuclei.md`` describes the method.

    Examples
    --------
    >>> import numpy as np
    >>> import histomode as hm
    >>> y, x = np.mgrid[:80, :120]
    >>> touching = (np.hypot(y - 40, x - 30) < 12) | (np.hypot(y - 40, x - 52) < 12)
    >>> dim = np.hypot(y - 40, x - 95) < 12
    >>> hm.count_nuclei(100 + 2000 * touching + 100 * dim).count
    3
    """
    options = extract_options(arguments, NucleusOptions)
    return compute_result(NucleusJob(), arguments.image, options, arguments.executor, arguments.channel_axis)
