"""Opening a job's input: a path, an array or an Image."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
lazy import PIL.Image

from histomode._core.arrays import Array
from histomode._core.errors import InputError
from histomode._core.files import PathLike, resolve_path
from histomode._core.image import Image
from histomode._core.options import InputOptions
from histomode._io.read import read_image

type Source = PathLike | Image | ArrayLike | PIL.Image.Image


def open_image(
    source: Source, options: InputOptions, *, colour: bool = False, channel_axis: int | None = None
) -> Image:
    """Read or wrap `source`, and apply ``options.pixel_size_um``.

    Parameters
    ----------
    source : path, array_like or Image
        A bare array is YX or ZYX. The masked elements of a masked array are outside `Image.mask`.
    options : InputOptions
    colour : bool
        Whether a bare array's last axis of length 3 or 4 is RGB or RGBA.
    channel_axis : int, optional
        The channel axis of a bare array.
    """
    if path := resolve_path(source):
        image = read_image(path, series=options.series, size_limit_gb=options.size_limit_gb)
    elif isinstance(source, Image):
        image = source
    elif isinstance(source, PIL.Image.Image):
        image = _wrap_pillow_image(source)
    else:
        image = _wrap_array(np.asarray(source), colour, channel_axis)
        if isinstance(source, np.ma.MaskedArray) and np.ma.is_masked(source):
            sample_axes = tuple(index for index, axis in enumerate(image.axes) if axis in "CS")
            valid_mask = np.asarray(~np.ma.getmaskarray(source).any(axis=sample_axes))
            image = replace(image, mask=valid_mask if image.mask is None else valid_mask & image.mask)
    return image.with_pixel_size(options.pixel_size_um)


def read_channel_files(channel_paths: Mapping[str, str | Path], options: InputOptions) -> Image:
    """Read one file per channel as one image, whose channel names are the keys of `channel_paths`."""
    limit_gb = options.size_limit_gb / len(channel_paths)
    images = [read_image(path, series=options.series, size_limit_gb=limit_gb) for path in channel_paths.values()]
    planes = []
    for path, image in zip(channel_paths.values(), images, strict=True):
        try:
            planes.append(image.select_channel(None))
        except InputError as error:
            raise InputError(f"{Path(path).name}: has several channels, but its name says it is one") from error
        if planes[-1].sizes != planes[0].sizes:
            raise InputError(f"{Path(path).name}: has the size {planes[-1].sizes}, not {planes[0].sizes}")
    data = np.stack([plane.data for plane in planes])
    return replace(planes[0], data=data, axes=f"C{planes[0].axes}", channel_names=tuple(channel_paths))


def _wrap_pillow_image(source: PIL.Image.Image) -> Image:
    """Wrap a Pillow image as grey or RGB, with its transparency as the mask."""
    is_colour = PIL.Image.getmodebase(source.mode) != "L"
    mask = np.asarray(source.convert("RGBA").getchannel("A")) > 0 if source.has_transparency_data else None
    if is_colour:
        return Image(np.asarray(source.convert("RGBA"))[..., :3], "YXS", mask=mask)
    return Image(np.asarray(source.getchannel(0) if len(source.getbands()) > 1 else source), "YX", mask=mask)


def _wrap_array(array: Array, colour: bool, channel_axis: int | None) -> Image:
    if array.dtype.kind not in "biuf" or array.size == 0:
        raise InputError(f"the array is {array.dtype} of shape {array.shape}; pass an image of real numbers")
    if colour and array.ndim >= 3 and array.shape[-1] in (3, 4) and channel_axis is None:
        mask = array[..., 3] > 0 if array.shape[-1] == 4 else None
        return Image(array[..., :3], _name_spatial_axes(array.ndim - 1) + "S", mask=mask)
    if channel_axis is None:
        return Image(array, _name_spatial_axes(array.ndim))
    if channel_axis not in range(-array.ndim, array.ndim):
        raise InputError(f"channel_axis is {channel_axis!r}, but the array has {array.ndim} axes")
    axes, index = _name_spatial_axes(array.ndim - 1), channel_axis % array.ndim
    return Image(array, f"{axes[:index]}C{axes[index:]}")


def _name_spatial_axes(axis_count: int) -> str:
    if axis_count not in (1, 2, 3):
        raise InputError(
            f"the array has {axis_count} spatial axes; pass a plane or a stack, "
            "or name the axes with histomode.Image(array, axes='TZYX')"
        )
    return "ZYX"[-axis_count:]
