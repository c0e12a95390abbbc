"""The public function of the segment job."""

from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import Literal

from histomode._jobs.segment.compute import compute_result
from histomode._jobs.segment.job import SegmentJob
from histomode._jobs.segment.options import SegmentOptions
from histomode._jobs.segment.result import SegmentResult
from histomode._results.arguments import ImageArgument, expand_arguments, extract_options
from histomode._results.sources import Source


@dataclass(frozen=True, kw_only=True)
class _Arguments(SegmentOptions, ImageArgument):
    classes: int | Literal["auto"] = field(default="auto", kw_only=False)
    mask: Source | None = None  # type: ignore[assignment]
    channel_axis: int | None = None
    executor: Executor | None = None


@expand_arguments(_Arguments)
def segment(arguments: _Arguments) -> SegmentResult:
    """Segment an image into intensity classes, in one channel or several, and optionally measure objects.

    Parameters
    ----------
    image : path, array_like or Image
        A plane, a stack or a time series. A bare array is YX or ZYX.
    classes : int or "auto"
        From 1 to 256. ``"auto"`` counts the clusters in the histogram, and finds one in plain noise.
    mask : path, array_like or Image, optional
        Pixels where it is 0 are excluded and get the label 0. A 2-D mask applies to every plane of a stack.
    channel_axis : int, optional
        The channel axis of a bare array.
    executor : concurrent.futures.Executor, optional
        Runs the tiles of a file that is too large to load. The default is the thread pool.

    Returns
    -------
    SegmentResult
        With ``objects=True``, its subclass `SegmentObjectResult`.

    References
    ----------
    Wang, Adalı and Lo (1997). ``docs/methods/thresholds.md`` says where we depart from it.

    Examples
    --------
    >>> import numpy as np
    >>> import histomode as hm
    >>> truth = np.repeat([1, 2, 3], 3000).reshape(90, 100)
    >>> result = hm.segment(np.random.default_rng(0).normal(50 * truth, 5))
    >>> result.classes, result.thresholds.round().tolist(), bool((result.labels == truth).all())
    (3, [75.0, 125.0], True)
    """
    options = extract_options(arguments, SegmentOptions)
    return compute_result(
        SegmentJob().specialise(vars(options)),
        arguments.image,
        options,
        arguments.executor,
        arguments.mask,
        arguments.channel_axis,
    )
