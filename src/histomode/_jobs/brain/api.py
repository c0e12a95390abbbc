"""The public functions of the brain job."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from histomode._core.arrays import Array
from histomode._jobs.brain.job import BrainJob
from histomode._jobs.brain.localization import locate_brain
from histomode._jobs.brain.maps import embed_map
from histomode._jobs.brain.options import BrainOptions
from histomode._jobs.brain.result import BrainResult, compute_result, get_voxels, open_scan
from histomode._results.arguments import ImageArgument, expand_arguments, extract_options
from histomode._results.sources import Source


@dataclass(frozen=True, kw_only=True)
class _Arguments(BrainOptions, ImageArgument):
    mask: Source | None = field(default=None, kw_only=False)  # type: ignore[assignment]


@expand_arguments(_Arguments)
def segment_brain(arguments: _Arguments) -> BrainResult:
    """Find the brain in an MR scan, and measure its tissues or, in FLAIR, its lesions.

    Parameters
    ----------
    image : path, array_like or Image
        A volume or one slice, of a whole head or of a stripped brain.
    mask : path, array_like or Image, optional
        A mask of the brain and its CSF, in the scan's space. Any skull or scalp in it is excluded.

    Returns
    -------
    BrainResult

    Raises
    ------
    InputError
        If there is no brain, if the contrast is uncertain, or if the mask is on another grid.

    References
    ----------
    Wang, Adalı and Lo (1997). ``docs/methods/brain.md`` describes the additions to their five classes.

    Examples
    --------
    >>> import numpy as np
    >>> import histomode as hm
    >>> radius = np.linalg.norm(np.indices((48, 48, 48)) - 23.5, axis=0)
    >>> scan = np.select([radius < 14, radius < 19, radius < 22], [110, 80, 30])
    >>> result = hm.segment_brain(scan, spacing_mm=3)
    >>> {tissue: round(volume) for tissue, volume in result.volumes_ml.items()}
    {'csf': 431, 'gm': 465, 'wm': 311}
    """
    options = extract_options(arguments, BrainOptions)
    return compute_result(BrainJob(), arguments.image, options, arguments.mask)


def extract_brain(
    image: Source, *, spacing_mm: float | Sequence[float] | None = None, channel: int | str | None = None
) -> Array:
    """Strip the skull from an MR scan of any contrast, without an atlas.

    Parameters
    ----------
    image : path, array_like or Image
        A volume or one slice.
    spacing_mm : float or sequence of float, optional
        The voxel size: one number, or one for each axis of the array. It overrides the size in the file.
    channel : int or str, optional
        The channel to use, by name or by index from 0, if the file has several.

    Returns
    -------
    ndarray of bool
        The brain and its CSF, in the shape of the scan. It equals `BrainResult.brain_mask`.

    Raises
    ------
    InputError
        If the scan contains no brain.

    Examples
    --------
    >>> import numpy as np
    >>> import histomode as hm
    >>> radius = np.linalg.norm(np.indices((64, 64, 64)) - 31.5, axis=0)
    >>> head = np.select([radius < 5, radius < 22, radius < 25, radius < 28], [30, 100, 5, 180])
    >>> mask = hm.extract_brain(head, spacing_mm=3)
    >>> bool(mask[radius < 21].all()), bool(mask[radius > 24].any())
    (True, False)
    """
    scan_image = open_scan(image, BrainOptions(spacing_mm=spacing_mm, channel=channel))  # type: ignore[arg-type]
    scan, scan_spacing_mm = get_voxels(scan_image)
    location = locate_brain(scan, None, scan_spacing_mm)
    box = tuple(slice(0, length) for length in location.brain.shape)
    return embed_map(location.brain, 0, location.orientation, box).T.reshape(scan_image.data.shape)
