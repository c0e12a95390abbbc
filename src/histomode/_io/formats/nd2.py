"""Nikon ND2."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
lazy import nd2

from histomode._core.arrays import Array
from histomode._io.error_translation import make_corrupt_file_error
from histomode._io.file_format import FileFormat
from histomode._io.header import Header, split_extra_axes


@contextlib.contextmanager
def open_headers(path: Path) -> Iterator[list[Header]]:
    with nd2.ND2File(path) as file:
        yield _build_headers(file, path.stat().st_size)


def _build_headers(file: Any, file_bytes: int) -> list[Header]:
    sizes = dict(file.sizes)
    # nd2 omits axes of length 1, such as the Y axis of a line scan.
    loop_sizes = {axis: size for axis, size in sizes.items() if axis not in "CYXS"}
    frame_sizes = {axis: sizes.get(axis, 1) for axis in "CYXS"}
    channels = file.metadata.channels or ()
    is_calibrated = channels[0].volume.axesCalibrated if channels else (False,) * 3
    axis_spacing_um = {
        axis: size for axis, size, is_known in zip("XYZ", file.voxel_size(), is_calibrated, strict=True) if is_known
    }
    for loop in file.experiment:
        if loop.type == "ZStackLoop" and loop.parameters.stepUm:
            axis_spacing_um.setdefault("Z", loop.parameters.stepUm)

    def load_subarray(index: tuple[Any, ...]) -> Array:
        # nd2 returns zeros for missing frames.
        frame_count = math.prod(loop_sizes.values())
        if not file.is_legacy and (file.attributes.sequenceCount < frame_count or is_truncated):
            raise make_corrupt_file_error("frames listed in the header are missing")
        frame_indices = np.ravel(np.arange(frame_count).reshape(tuple(loop_sizes.values()))[index[: len(loop_sizes)]])
        pixels = np.empty((len(frame_indices), *frame_sizes.values()), file.dtype)
        for target, frame_index in zip(pixels, frame_indices, strict=True):
            target[...] = file.read_frame(frame_index).reshape(target.shape)
        # Samples are in BGR order, except in legacy files.
        return pixels[..., 2::-1] if file.is_rgb and not file.is_legacy else pixels[..., :3]

    is_truncated = file.attributes.compressionType is None and file.nbytes > file_bytes
    header = Header(
        format="ND2",
        stored_shape=(*loop_sizes.values(), *list(frame_sizes.values())[:3], min(frame_sizes["S"], 3)),
        stored_axes="".join(loop_sizes) + "CYXS",
        dtype=file.dtype,
        load_pixels=lambda: load_subarray(()),
        axis_spacing_um=axis_spacing_um,
        spacing_source="ND2 metadata",
        channel_names=tuple(channel.channel.name for channel in channels),
    )
    headers = split_extra_axes(header, load_subarray)
    names = [p.name for loop in file.experiment if loop.type == "XYPosLoop" for p in loop.parameters.points]
    if len(names) != len(headers):
        return headers
    return [replace(header, name=name or header.name) for header, name in zip(headers, names, strict=True)]


def _matches_file(path: Path, head: bytes) -> bool:
    # Legacy ND2 files are JPEG 2000 containers.
    return head.startswith(b"\xda\xce\xbe\x0a") or (path.suffix.lower() == ".nd2" and head[4:8] == b"jP  ")


FORMAT = FileFormat("ND2", (".nd2",), open_headers, _matches_file, optional_library="nd2")
