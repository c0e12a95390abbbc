"""The public function of the smooth job."""

from dataclasses import dataclass

from histomode._jobs.smooth.job import SmoothJob
from histomode._jobs.smooth.options import SmoothOptions
from histomode._jobs.smooth.result import SmoothResult, compute_result
from histomode._results.arguments import ImageArgument, expand_arguments, extract_options


@dataclass(frozen=True, kw_only=True)
class _Arguments(SmoothOptions, ImageArgument):
    channel_axis: int | None = None


@expand_arguments(_Arguments)
def smooth(arguments: _Arguments) -> SmoothResult:
    """Smooth an image by mean shift, which preserves its edges.

    Parameters
    ----------
    image : path, array_like or Image
        A plane, a stack or a time series, with any channels. A bare array is YX or ZYX.
    channel_axis : int, optional
        The channel axis of a bare array. For red, green and blue, add ``join_channels=True``.

    Returns
    -------
    SmoothResult

    References
    ----------
    Rodríguez (2008). ``docs/methods/mean-shift.md`` says where we depart from it.

    Examples
    --------
    >>> import numpy as np
    >>> import histomode as hm
    >>> result = hm.smooth(np.array([[10, 14, 12, 90, 94, 92]], np.uint8), recursive=True)
    >>> result.image.tolist(), result.summary["converged"]
    ([[12, 12, 12, 92, 92, 92]], True)
    """
    options = extract_options(arguments, SmoothOptions)
    return compute_result(SmoothJob(), arguments.image, options, arguments.channel_axis)
