"""Write label images and filtered images so that they align with their input in other tools."""

import uuid
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
lazy import tifffile
lazy from imagecodecs import PNG, png_encode

from histomode._core.arrays import Array
from histomode._core.files import write_atomically
from histomode._core.image import Image
from histomode._core.threads import get_thread_count
from histomode._io.formats.nifti import write_nifti

_BITMAP_FORMATS = ("PNG", "JPEG", "BMP")
_IMAGEJ_AXES = "TZCYXS"
_COMPRESSION_OPTIONS = {"compression": "zlib", "compressionargs": {"level": 1}}
_MIN_BIGTIFF_BYTES = 2**32 - 2**28  # Classic TIFF is limited to 4 GiB, and data may not compress.


def write_image(directory: Path, stem: str, image: Image) -> Path:
    """Write `image` to ``directory/stem`` plus a suffix that depends on its source format. Return the path.

    Booleans and 32- or 64-bit integers are stored in the smallest dtype that represents their values.
    The output bytes are deterministic.
    """
    image = replace(image, data=_narrow_dtype(image.data))
    data = image.data
    has_affine = image.affine is not None or image.nifti_geometry is not None
    if has_affine and ("S" not in image.axes or data.dtype == np.uint8):
        suffix, write = ".nii.gz", write_nifti
    elif (
        image.format in _BITMAP_FORMATS
        and image.spacing_um is None
        and image.axes in ("YX", "YXS")
        and data.dtype in (np.uint8, np.uint16)
    ):
        suffix, write = ".png", lambda path, image: write_png(path, image.data)
    elif _is_imagej_compatible(image):
        suffix, write = ".tif", _write_imagej
    else:
        suffix, write = ".ome.tif", _write_ome
    path = directory / (stem + suffix)
    with write_atomically(path) as temporary:
        write(temporary, image)
    return path


def _narrow_dtype(data: Array) -> Array:
    if data.dtype == bool:
        return data.astype(np.uint8)
    if data.dtype == np.float16:
        return data.astype(np.float32)
    if data.dtype.kind in "iu" and data.itemsize > 2:
        low, high = data.min(), data.max()
        for dtype in (np.uint8, np.uint16, np.int16, np.uint32, np.int32):
            if np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max:
                return data.astype(dtype, copy=False)
    return data.astype(data.dtype.newbyteorder("="), copy=False)


def write_png(path: Path, pixels: Array) -> None:
    """Write a PNG. A fixed filter with RLE takes half the time of the defaults, at a similar size."""
    pixels = np.ascontiguousarray(pixels)
    path.write_bytes(png_encode(pixels, level=1, filter=PNG.FILTER.UP, strategy=PNG.STRATEGY.RLE))


def _is_imagej_compatible(image: Image) -> bool:
    dtypes = (np.uint8,) if "S" in image.axes else (np.uint8, np.uint16, np.float32)
    is_ordered = list(image.axes) == sorted(image.axes, key=_IMAGEJ_AXES.index)
    return is_ordered and image.data.dtype in dtypes and image.data.nbytes < _MIN_BIGTIFF_BYTES


def _write_imagej(path: Path, image: Image) -> None:
    spacing_um = _get_axis_spacing(image)
    metadata: dict[str, Any] = {"unit": "micron"} if spacing_um else {}
    if "Z" in spacing_um:
        metadata["spacing"] = spacing_um["Z"]
    metadata |= {f"{axis.lower()}origin": -offset for axis, offset in _get_translation(image).items()}
    if "C" in image.axes and image.channel_names:
        metadata["Labels"] = list(image.channel_names) * image.sizes.get("T", 1) * image.sizes.get("Z", 1)
    # A resolution of 0 keeps an unknown pixel size from being read as 1 µm.
    resolution = _compute_resolution(spacing_um, 1.0) or ((0, 0) if spacing_um else None)
    # ImageJ reads plane labels only from uncompressed stacks.
    options = {} if "Labels" in metadata else _COMPRESSION_OPTIONS
    _write_tiff(path, image, metadata, imagej=True, resolution=resolution, resolutionunit="NONE", **options)


def _write_ome(path: Path, image: Image) -> None:
    spacing_um = _get_axis_spacing(image)
    metadata: dict[str, Any] = {f"PhysicalSize{axis}": size for axis, size in spacing_um.items()}
    # tifffile's default UUID depends on the clock and the MAC address.
    checksum = zlib.crc32(np.ascontiguousarray(image.data).data)
    metadata["UUID"] = str(uuid.uuid5(uuid.NAMESPACE_OID, f"{image.data.shape} {checksum}"))
    if "C" in image.axes and image.channel_names:
        metadata["Channel"] = {"Name": list(image.channel_names)}
    if positions := _compute_plane_positions(image):
        metadata["Plane"] = positions
    if image.data.itemsize == 8 and image.data.dtype.kind != "f":  # OME has no 64-bit integers.
        image = replace(image, data=image.data.astype(np.float64))
    resolution = _compute_resolution(spacing_um, 1e4)  # For programs that do not read OME metadata.
    _write_tiff(
        path,
        image,
        metadata,
        ome=True,
        bigtiff=image.data.nbytes >= _MIN_BIGTIFF_BYTES,
        resolution=resolution,
        resolutionunit="CENTIMETER" if resolution else "NONE",
        **_COMPRESSION_OPTIONS,
    )


def _get_translation(image: Image) -> dict[str, float]:
    return {axis: offset for axis, offset in image.translation_px.items() if axis in image.axes}


def _compute_plane_positions(image: Image) -> dict[str, list[Any]]:
    """Return the OME Plane attributes for the image's translation, with one value per page."""
    spacing_um = _get_axis_spacing(image)
    page_sizes = {axis: size for axis, size in image.sizes.items() if axis in "TZC"}
    indices = dict(zip(page_sizes, np.indices(tuple(page_sizes.values())), strict=True))
    zeros = np.zeros(tuple(page_sizes.values()))
    attributes: dict[str, list[Any]] = {}
    for axis, offset in _get_translation(image).items():
        positions = (indices.get(axis, zeros) + offset) * spacing_um.get(axis, 1)
        attributes[f"Position{axis}"] = np.ravel(positions).tolist()
        attributes[f"Position{axis}Unit"] = ["µm" if axis in spacing_um else "pixel"] * zeros.size
    return attributes


def _get_axis_spacing(image: Image) -> dict[str, float]:
    return {axis: size for axis, size in zip(image.spatial_axes, image.spacing_um or (), strict=False) if size}


def _compute_resolution(spacing_um: dict[str, float], um_per_unit: float) -> tuple[float, float] | None:
    if "X" not in spacing_um:
        return None
    return um_per_unit / spacing_um["X"], um_per_unit / spacing_um.get("Y", spacing_um["X"])


def _write_tiff(path: Path, image: Image, metadata: dict[str, Any], **options: Any) -> None:
    # A page always has axes YX, so a ZX image gets a Y axis of length 1.
    padded_axes = "".join(dict.fromkeys(image.axes + "YX"))
    axes = "".join(axis for axis in padded_axes if axis in "TZC") + ("YXS" if "S" in padded_axes else "YX")
    data = image.data.reshape(image.data.shape + (1,) * (len(padded_axes) - len(image.axes)))
    data = data.transpose([padded_axes.index(axis) for axis in axes])
    if np.size(data, -1) == 1:  # tifffile would interpret a trailing X of length 1 as S.
        data, axes = data[..., None], axes + "S"
    tifffile.imwrite(
        path,
        data,
        photometric="rgb" if "S" in padded_axes else "minisblack",
        metadata=metadata | {"axes": axes},
        maxworkers=get_thread_count(),
        **options,
    )
