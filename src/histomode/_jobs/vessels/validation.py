"""Recognition of the modality, and the checks that an image can be measured."""

import re

import numpy as np

from histomode._core.arrays import Array
from histomode._core.errors import InputError
from histomode._core.image import Image
from histomode._core.options import format_option_name
from histomode._jobs.vessels.options import VesselOptions
from histomode._tiling.overview import resolve_channel_index

_PUBLISHED_METHODS_HINT = "--method recursive, graph or otsu, which work on grey levels and in pixels"
_MARKER_NAME = re.compile(r"cd[ -]?3[14]|pecam|lectin|ib4|endomucin|emcn|dextran|vessel|vascul", re.IGNORECASE)
_PIXEL_LIMITS_UM = (0.02, 20.0)  # From a tenth of the optical resolution to more than a capillary's width.


def is_fluorescence(image: Image, options: VesselOptions) -> bool:
    """Return whether `image`, or its overview, shows bright structures on a dark background."""
    if options.method != "auto" or options.modality != "auto":
        return options.modality == "fluorescence"
    samples = _sample_channels(image)
    if options.channel is not None or len(samples) not in (1, 3):
        return True
    if not samples.size:
        return len(samples) == 1
    low, median, high = np.quantile(samples.sum(axis=0), [0.001, 0.5, 0.999])
    if len(samples) == 1:
        # Noise alone is symmetric, and must count as an empty field.
        return bool(median - low <= 1.5 * (high - median))
    if high - median <= 1.5 * (median - low):
        return False
    is_grey = (samples == samples[0]).all()
    # A dark surround also skews a brightfield image, but its glass is bright in all three channels.
    has_glass = np.quantile(samples.min(axis=0), 0.9) > np.quantile(samples.max(axis=0), 0.999) / 3
    return bool(is_grey or "C" in image.axes or not has_glass)


def _sample_channels(image: Image) -> Array:
    """Return about 5,000 valid pixels, with one row per channel."""
    planes = list(image.channels().values())
    indices = np.unravel_index(np.arange(0, planes[0].size, (planes[0].size // 5_000) | 1), planes[0].shape)
    samples = np.array([plane[indices] for plane in planes], np.float64)
    is_valid = np.isfinite(samples).all(axis=0)
    return samples[:, is_valid if image.mask is None else is_valid & image.mask[indices]]


def select_named_channel(image: Image, channel: int | str | None) -> int | str | None:
    """Return `channel`, or else the index of the only channel that is named after a vessel marker."""
    named = [index for index, name in enumerate(image.channels()) if _MARKER_NAME.search(name)]
    return named[0] if channel is None and len(named) == 1 else channel


def find_marker_channel(image: Image, channel: int | str | None) -> int:
    """Return the index of `channel`, or else of the channel that is named after a vessel marker or in use."""
    channel = select_named_channel(image, channel)
    if channel is None and "S" in image.axes and "C" not in image.axes and (samples := _sample_channels(image)).size:
        # In an RGB export of one channel, all colours that are not nearly empty show the same image.
        deviations = samples.std(axis=1)
        used = samples[deviations > deviations.max() / 5]
        if len(used) < 2 or np.corrcoef(used).min() > 0.95:
            return int(deviations.argmax())
    return resolve_channel_index(image, channel)


def require_colour(image: Image) -> Array:
    """Return the (Y, X, 3) pixels of an RGB or three-channel image, or raise `InputError`."""
    colour_axes = [axis for axis, letter in enumerate(image.axes) if letter in "CS"]
    if len(colour_axes) == 1 and image.data.shape[colour_axes[0]] == 3 and image.data.dtype != bool:
        rgb = np.moveaxis(image.data, colour_axes[0], -1)
        # Blank glass is also grey, but has a valid count. A subsample decides most images.
        if any(np.diff(pixels, axis=2).any() for pixels in (rgb[::16, ::16], rgb)) or _is_blank(rgb[..., 0]):
            return rgb
    channel_count = len(image.channels())
    raise InputError(
        f"the image is {'grey' if channel_count in (1, 3) else f'composed of {channel_count} channels'}, so "
        "nuclei cannot be distinguished from vessels in brightfield; pass an RGB image, or set "
        f"{format_option_name('modality')} to fluorescence for bright vessels, or use {_PUBLISHED_METHODS_HINT}"
    )


def _is_blank(grey: Array) -> bool:
    darkest, brightest = np.quantile(grey, [0.001, 0.9])
    return bool(darkest >= 0.75 * brightest)


def require_pixel_size(spacing_um: tuple[float, ...] | None) -> float:
    """Return the pixel size, or raise `InputError` if it is unknown, not square or out of range."""
    hint = f"specify {format_option_name('pixel_size_um')}, about 0.5 at 20× and 0.25 at 40× on a scanner"
    if spacing_um is None:
        raise InputError(
            f"the pixel size is unknown, and the count depends on it; {hint}. To measure it for a camera, "
            "photograph a stage micrometer with the same objective, or use a scale bar, and divide its "
            f"length in µm by its length in pixels. Or use {_PUBLISHED_METHODS_HINT}"
        )
    if max(spacing_um) > 1.1 * min(spacing_um):
        raise InputError(
            f"the pixels measure {spacing_um[0]:g} by {spacing_um[1]:g} µm and must be square; "
            f"resample the image, or if they are square {hint}"
        )
    size, (low, high) = float(np.sqrt(spacing_um[0] * spacing_um[1])), _PIXEL_LIMITS_UM
    if not low <= size <= high:
        raise InputError(f"a pixel of {size:g} µm is outside {low:g} to {high:g} µm; {hint}")
    return size
