"""Write and read label images that are too large for memory, as OME-Zarr."""

import itertools
import json
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
lazy import zarr

from histomode._core.arrays import Array, allocate_zeros
from histomode._core.boxes import Box
from histomode._core.image import Image
from histomode._core.threads import map_threads
from histomode._io.error_translation import translate_read_errors
from histomode._ndimage.lazy_labels import CHUNK_PX, SLAB_PLANES, LazyArray
lazy from histomode._io.formats.ome_zarr.store import CheckedStore

_AXIS_TYPES = {"T": "time", "Z": "space", "Y": "space", "X": "space"}
_COMPRESSOR = {"id": "blosc", "cname": "zstd", "clevel": 1, "shuffle": 0, "blocksize": 1 << 20}
_compress_chunk = partial(
    imagecodecs.blosc_encode, level=1, compressor="zstd", shuffle=0, blocksize=1 << 20, numthreads=1
)


def write_label_zarr(
    path: Path, label_image: Image, dtype: Any, find_chunks: Callable[[int], Iterable[tuple[int, int]]] | None = None
) -> None:
    """Write a label pyramid as OME-Zarr 0.4, which more viewers open than later versions.

    Levels are subsampled without interpolation, so they contain only existing labels. Empty chunks are
    not written. The chunk files are written directly, because zarr-python takes half a second to import
    and passes every chunk through one event loop.

    Parameters
    ----------
    path : Path
        The directory to create.
    label_image : Image
        The labels, with axes in TZYX order. Its data may be a `LazyArray`.
    dtype : dtype
        The stored dtype.
    find_chunks : callable, optional
        For sparse labels that are cheap to rasterize. Given a chunk size in full-resolution pixels, it
        returns the row and column of each chunk that can contain a label.
    """
    *outer_shape, height, width = label_image.data.shape
    strides = [1]
    while max(height, width) > CHUNK_PX * strides[-1]:
        strides.append(2 * strides[-1])
    _write_json(path / ".zgroup", {"zarr_format": 2})
    _write_json(path / ".zattrs", _build_metadata(label_image, strides))
    source: Any = label_image.data
    source_stride, dtype = 1, np.dtype(dtype)
    for level, stride in enumerate(strides):
        directory, plane_shape = path / str(level), (-(-height // stride), -(-width // stride))
        array_metadata = {
            "zarr_format": 2,
            "shape": [*outer_shape, *plane_shape],
            "chunks": [*[1] * len(outer_shape), CHUNK_PX, CHUNK_PX],
            "dtype": dtype.str,
            "compressor": _COMPRESSOR,
            "fill_value": 0,
            "order": "C",
            "filters": None,
            "dimension_separator": "/",
        }
        _write_json(directory / ".zarray", array_metadata)
        all_chunks = np.ndindex(*(-(-size // CHUNK_PX) for size in plane_shape))
        chunk_indices = find_chunks(CHUNK_PX * stride) if find_chunks else all_chunks
        depths = [SLAB_PLANES if axis == "Z" else 1 for axis in label_image.axes[:-2]]
        slabs = [
            [slice(n, n + depth) for n in range(0, size, depth)]
            for size, depth in zip(outer_shape, depths, strict=True)
        ]
        write_block = partial(_write_block, source, stride // source_stride, directory, dtype)
        map_threads(write_block, itertools.product(*slabs, chunk_indices))
        if not find_chunks:
            source, source_stride = zarr.open_array(directory, mode="r"), stride


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=2), encoding="utf-8")


def _write_block(source: Any, stride: int, directory: Path, dtype: Any, block: tuple[Any, ...]) -> None:
    """Write the non-empty chunks of `block`: a slice of each outer axis, then a chunk's row and column."""
    *planes, (row, column) = block
    box = Box(row, column, row + 1, column + 1).upscale(CHUNK_PX * stride)
    labels = source[(*planes, *(slice(span.start, span.stop, stride) for span in box.slices))]
    for offsets in np.ndindex(labels.shape[:-2]):
        if (plane := labels[offsets]).any():
            chunk = allocate_zeros((CHUNK_PX, CHUNK_PX), dtype)  # Chunks at the edge are stored at full size.
            chunk[: plane.shape[0], : plane.shape[1]] = plane
            indices = (*(span.start + offset for span, offset in zip(planes, offsets, strict=True)), row, column)
            path = directory.joinpath(*map(str, indices))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(_compress_chunk(chunk))


class ZarrLabels(LazyArray):
    """Lazy access to the full-resolution level written by `write_label_zarr`."""

    def __init__(self, path: Path) -> None:
        with translate_read_errors(path):
            store = CheckedStore(path)
            self._path, self._array = path, store.register_array(zarr.open_array(store, path="0", mode="r"))
        super().__init__(self._array.shape, self._array.dtype)

    def fill(self, window: Array, spans: list[range]) -> None:
        with translate_read_errors(self._path):
            window[...] = self._array[tuple(slice(span.start, span[-1] + 1, span.step) for span in spans)]


def _build_metadata(label_image: Image, strides: list[int]) -> dict[str, Any]:
    axes = label_image.axes
    spacing = dict(zip(label_image.spatial_axes, label_image.spacing_um or (), strict=False))

    pixel_size = [spacing.get(axis) or 1.0 for axis in axes]
    # Every level starts at the first full-resolution pixel, so all levels have the same translation.
    offsets = [label_image.translation_px.get(axis, 0) for axis in axes]
    translation = [float(f"{offset:.12g}") for offset in np.multiply(offsets, pixel_size)]

    def list_transforms(stride: int) -> list[dict[str, Any]]:
        scale = [size * (stride if axis in "YX" else 1) for axis, size in zip(axes, pixel_size, strict=True)]
        transforms = [{"type": "scale", "scale": scale}, {"type": "translation", "translation": translation}]
        return transforms if any(translation) else transforms[:1]

    multiscale = {
        "version": "0.4",
        "name": "labels",
        "type": "nearest",
        "axes": [
            {"name": axis.lower(), "type": _AXIS_TYPES[axis]} | ({"unit": "micrometer"} if spacing.get(axis) else {})
            for axis in axes
        ],
        "datasets": [
            {"path": str(level), "coordinateTransformations": list_transforms(stride)}
            for level, stride in enumerate(strides)
        ],
    }
    return {"multiscales": [multiscale], "image-label": {"version": "0.4"}}
