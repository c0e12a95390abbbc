"""A mask that is passed with an image."""

import contextlib
import itertools
from typing import Any

import numpy as np
lazy import nibabel
lazy from nibabel.affines import apply_affine
lazy from nibabel.spatialimages import HeaderDataError

from histomode._core.arrays import Array
from histomode._core.errors import InputError
from histomode._core.files import resolve_path
from histomode._core.image import Image
from histomode._io.header import get_affine_columns
from histomode._io.read import read_image
from histomode._results.sources import Source

_GRID_TOLERANCE_VOXELS = 0.05  # Headers store 32-bit numbers, and tools round them differently.
_RESAMPLE_ADVICE = (
    "resample the mask onto the image with nearest-neighbour interpolation, for example by "
    "nibabel.processing.resample_from_to(mask, image, order=0)"
)


def open_mask(source: Source, image: Image, size_limit_gb: float, *, repeat: bool = False) -> Array:
    """Read a mask, as booleans of the shape of the image's labels. A mask on another grid is refused.

    Values above 0 are inside. In a JPEG or a map of probabilities, those above one half are. With `repeat`,
    the mask of one time point, or of one plane, serves for all.
    """
    if path := resolve_path(source):
        source = read_image(path, size_limit_gb=size_limit_gb)
    if isinstance(source, Image):
        planes = list(source.channels().values())
        values = planes[0] if len(planes) == 1 else np.max(planes, axis=0)
    else:
        values = np.asarray(source)
    if values.dtype.kind not in "biuf":
        raise InputError(f"the mask has {values.dtype} values; pass a path, or booleans or numbers")

    threshold = 0.5 if values.dtype.kind == "f" and not (values > 1.001).any() else 0
    if isinstance(source, Image) and source.format == "JPEG":  # Compression adds faint values around edges.
        threshold = values.max() / 2
    inside = values > threshold
    if isinstance(source, Image) and source.affine is not None and image.affine is not None:
        inside = _align_axes(inside, source, image)

    shape = tuple(image.sizes[axis] for axis in image.label_axes)
    layouts = [
        tuple(1 if axis in repeated else length for axis, length in zip(image.label_axes, shape, strict=True))
        for repeated in (("", "T", "TZ") if repeat else ("",))
    ]
    matching_shapes = [layout for layout in layouts if inside.squeeze().shape == tuple(n for n in layout if n > 1)]
    if not matching_shapes:
        raise InputError(f"the mask has the shape {values.shape} and the image {shape}; {_RESAMPLE_ADVICE}")
    inside = inside.reshape(matching_shapes[0])
    return inside if inside.shape == shape else np.broadcast_to(inside, shape)


def _align_axes(inside: Array, mask: Image, image: Image) -> Array:
    """Reorder and reverse the spatial axes of `inside`, which has those of `mask`, to match `image`.

    A tool may have kept either of a NIfTI file's two affines, so both are tried, first without reordering.
    """
    image_affines, mask_affines = _list_affines(image), _list_affines(mask)
    if len(image_affines) > 1:
        mask_affines = mask_affines[:1]
    mask_shape, image_shape = (
        np.array([*(one.sizes[axis] for axis in one.spatial_axes), 1, 1][:3]) for one in (mask, image)
    )
    if mask_shape.prod() != image_shape.prod():
        return inside  # Either one plane that serves for all, or a shape that the caller refuses.
    corners = np.array(list(itertools.product(*[(0, length - 1) for length in image_shape])))
    distances_mm = []
    orders = itertools.permutations(range(3)) if mask.label_axes == mask.spatial_axes else [(0, 1, 2)]
    for order, signs in itertools.product(orders, itertools.product((1, -1), repeat=3)):
        if (mask_shape[list(order)] != image_shape).any():
            continue
        mask_corners = np.where(np.less(signs, 0), image_shape - 1 - corners, corners)[:, np.argsort(order)]
        for image_affine, mask_affine in itertools.product(image_affines, mask_affines):
            offsets = apply_affine(image_affine, corners) - apply_affine(mask_affine, mask_corners)
            distances_mm.append(np.linalg.norm(offsets, axis=1).max())
            if distances_mm[-1] <= _GRID_TOLERANCE_VOXELS * np.linalg.norm(image_affine[:3, :2], axis=0).min():
                if order == (0, 1, 2) and -1 not in signs:
                    return inside
                return np.flip(inside.reshape(mask_shape).transpose(order), tuple(np.flatnonzero(np.less(signs, 0))))
    if not distances_mm:
        return inside
    raise InputError(
        f"the mask is on another grid, up to {min(distances_mm):.3g} mm from the image's; {_RESAMPLE_ADVICE}"
    )


def _list_affines(image: Image) -> list[Any]:
    """Return `image.affine`, followed by the qform and the sform of a NIfTI file where they differ from it."""
    affines: list[Any] = [image.affine]
    if geometry := image.nifti_geometry:
        header, columns = nibabel.Nifti1Header(), get_affine_columns(image.axes)
        for name in geometry.keys() - {"sizeof_hdr", "dimensions"}:
            header[name] = geometry[name]
        with contextlib.suppress(HeaderDataError, ValueError):  # An invalid qform places nothing.
            for affine, code in (header.get_sform(coded=True), header.get_qform(coded=True)):
                if code and not np.allclose(affine := affine[:, columns], affines[0], atol=1e-3):
                    affines.append(affine)
    return affines
