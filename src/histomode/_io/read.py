"""Read an image or a label image from a file of any supported format."""

import contextlib
import importlib.util
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from histomode._core.arrays import Array
from histomode._core.errors import InputError
from histomode._core.image import Image
from histomode._core.options import InputOptions, format_option_name
from histomode._io.error_translation import make_corrupt_file_error, translate_read_errors
from histomode._io.header import Header
from histomode._io.registry import require_format

_MAX_LISTED_SERIES = 12
# Labels that were stored with a scale factor differ from integers by up to this much.
_MAX_LABEL_ROUNDING_ERROR = 0.01


def read_image(
    path: str | os.PathLike[str], *, series: int | None = None, size_limit_gb: float = InputOptions.size_limit_gb
) -> Image:
    """Read an image with its axes, channel names and pixel size.

    Parameters
    ----------
    path : path
        A PNG, JPEG, BMP, TIFF, slide, NIfTI, DICOM, ND2, LIF or CZI file, or the directory of an OME-Zarr
        image or a DICOM series. The format is detected from the content.
    series : int, optional
        The zero-based index of the image to read, if the file contains several.
    size_limit_gb : float
        The maximum size of the pixel array. It is checked before any pixel is loaded.

    Returns
    -------
    Image
        The full resolution, in the stored axis order and units.

    Raises
    ------
    InputError
        If the file is missing, corrupt, too large or in an unsupported format, or if `series` does not
        identify one of its images.

    Examples
    --------
    >>> import pathlib, tempfile, numpy as np, tifffile
    >>> import histomode as hm
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = pathlib.Path(directory, "stack.ome.tif")
    ...     metadata = {"axes": "ZYX", "PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}
    ...     _ = tifffile.imwrite(path, np.zeros((5, 8, 8), np.uint16), metadata=metadata)
    ...     image = hm.read_image(path)
    >>> image.axes, image.spacing_um
    ('ZYX', (None, 0.5, 0.5))
    """
    InputOptions(series=series, size_limit_gb=size_limit_gb)
    with open_headers(path) as headers:
        return _load_image(select_series(headers, series), size_limit_gb)


def read_labels(
    path: str | os.PathLike[str], *, series: int | None = None, size_limit_gb: float = InputOptions.size_limit_gb
) -> Image:
    """Read a label image or a mask as integers, with no C or S axis. The parameters are `read_image`'s.

    A palette image yields its indices. An RGB image yields its only distinct non-empty channel, or else one
    label per colour. Transparent pixels are 0.
    """
    InputOptions(series=series, size_limit_gb=size_limit_gb)
    with open_headers(path) as headers:
        header = select_series(headers, series)
        if header.load_indices:
            sizes = {axis: size for axis, size in header.stored_sizes.items() if axis != "S"}
            header = replace(
                header,
                stored_axes="".join(sizes),
                stored_shape=tuple(sizes.values()),
                load_pixels=header.load_indices,
                has_alpha=False,
                notes=(),
            )
        image = _load_image(header, size_limit_gb)
        labels = _convert_to_integers(_merge_channels(image))
    if image.mask is not None:
        # If every opaque pixel is black, the alpha channel is the mask.
        labels = labels * image.mask if labels[image.mask].any() else image.mask.astype(np.uint8)
    return replace(image, data=labels, axes=image.label_axes, channel_names=(), mask=None, inverted=False)


@contextlib.contextmanager
def open_headers(path: str | os.PathLike[str]) -> Iterator[list[Header]]:
    """Yield one header per image at `path`. Any failure in the block is re-raised as an InputError."""
    path = Path(path)
    with translate_read_errors(path), open_file(path) as headers:
        yield headers


@contextlib.contextmanager
def open_file(path: Path) -> Iterator[list[Header]]:
    """Like `open_headers` without the error translation, for a file that stays open across calls."""
    file_format = require_format(path)
    if file_format.optional_library and not importlib.util.find_spec(file_format.optional_library):
        raise InputError(f'{file_format.name} files need the microscopy extra; run pip install "histomode[microscopy]"')
    with file_format.open_headers(path) as headers:
        if not headers:
            raise InputError("file contains no image; specify a file with pixel data")
        yield headers


def select_series(headers: list[Header], series: int | None) -> Header:
    """Return the header at index `series`, or raise an InputError that lists the choices."""
    if (series is not None or len(headers) == 1) and (series or 0) < len(headers):
        header = headers[series or 0]
        if min(header.stored_shape) < 1:
            raise make_corrupt_file_error(f"header specifies the shape {header.stored_shape}")
        return header
    choices = [
        f"{index} ({header.name + ', ' if header.name else ''}{header.axes} {header.shape_text})"
        for index, header in enumerate(headers[:_MAX_LISTED_SERIES])
    ]
    if len(headers) > _MAX_LISTED_SERIES:
        choices.append(f"... {len(headers) - 1} (histomode info lists them all)")
    problem = f"contains {len(headers)} images" if series is None else f"has no series {series}"
    raise InputError(f"input {problem}; choose from {', '.join(choices)} with {format_option_name('series')}")


def _load_image(header: Header, size_limit_gb: float) -> Image:
    if header.size_gb > size_limit_gb:
        raise InputError(
            f"image of shape {header.shape_text} needs {header.size_gb:.3g} GB, over the size limit of "
            f"{size_limit_gb:g} GB; if the shape is correct, increase {format_option_name('size_limit_gb')}"
        )
    if header.dtype.kind not in "buif":
        raise InputError(f"pixels are {header.dtype}, not real numbers; export their magnitude")
    pixels = header.load_pixels().reshape(header.stored_shape)
    return header.make_image(pixels, header.load_mask() if header.load_mask else None)


def _merge_channels(image: Image) -> Array:
    with contextlib.suppress(InputError):
        return image.select_channel(None).data
    if "C" in image.axes or image.data.dtype.kind != "u" or image.data.itemsize > 2:
        raise InputError("channels differ, but a label image needs one value per pixel; save one channel")
    red, green, blue = (plane.astype(np.uint64) for plane in image.channels().values())
    colours, labels = np.unique(red << 32 | green << 16 | blue, return_inverse=True)
    has_black = colours[0] == 0
    labels += not has_black
    max_value = int(np.iinfo(image.data.dtype).max)
    if not has_black and colours[-1] == max_value << 32 | max_value << 16 | max_value:
        labels[labels == len(colours)] = 0  # Without black, white is the background.
    return labels.astype(np.min_scalar_type(len(colours)))


def _convert_to_integers(values: Array) -> Array:
    if values.dtype.kind == "f":
        values = np.where(np.isfinite(values), values, 0)
        rounded = np.rint(values)
        if np.abs(values - rounded).max() > _MAX_LABEL_ROUNDING_ERROR:
            raise InputError("image has fractional values, but labels are integers; threshold or round it")
        values = rounded.astype(np.int32 if np.abs(rounded).max() < 2**31 else np.int64)
    if values.dtype.kind == "i" and values.min() < 0:
        raise InputError("image has negative values; labels must be 0 for background and otherwise positive")
    return values
