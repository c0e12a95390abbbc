"""Build headers from DICOM files, and decode their pixel data."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from pydicom.pixels.processing import apply_color_lut, apply_modality_lut
from pydicom.pixels.utils import pixel_array

from histomode._core.arrays import Array
from histomode._core.errors import InputError
from histomode._core.notes import Note
from histomode._core.threads import map_threads
from histomode._io.colour import make_inverted_note
from histomode._io.error_translation import make_corrupt_file_error, translate_read_errors
from histomode._io.formats.dicom.codecs import select_plugin
from histomode._io.formats.dicom.detection import contains_slide
from histomode._io.formats.dicom.geometry import Frame, compute_layout, list_frames
from histomode._io.formats.dicom.series import (
    get_series_key,
    has_pixels,
    is_non_image,
    is_volume_part,
    list_files,
    read_attributes,
    read_dataset,
    sort_concatenation,
)
from histomode._io.header import Header
lazy from histomode._io.formats.dicom.slides import open_slide_headers

_MIN_DEFERRED_BYTES = 2**24  # For smaller pixel data, a deferred read costs more than an immediate one.
_PARALLEL_COSINE_TOLERANCE = 1e-3
# Frames that differ in one of these belong to different images of the same anatomy.
_CONTRAST_KEYWORDS = ("EchoNumbers", "EffectiveEchoTime", "ComplexImageComponent")
# These can also vary between the slices of one volume, so they separate only frames at the same position.
# The private tag is GE's code for magnitude, phase, real or imaginary.
_SAME_POSITION_CONTRAST_KEYWORDS = ("EchoTime", "ImageType", "FrameType", 0x0043102F)
_COMPONENT_NAMES = {
    "P": "phase",
    "PHASE": "phase",
    "R": "real",
    "REAL": "real",
    "I": "imaginary",
    "IMAGINARY": "imaginary",
}


@contextlib.contextmanager
def open_headers(path: Path) -> Iterator[list[Header]]:
    if contains_slide(path):
        paths = list_files(path)
        images = [dataset for dataset in map(read_attributes, paths) if not is_non_image(dataset)]
        if len(set(map(get_series_key, images))) > 1:
            raise InputError("directory contains a slide and other images; specify one file of the slide")
        with open_slide_headers(paths) as headers:
            yield headers
        return
    if path.is_dir():
        datasets = _read_datasets(list_files(path))
    else:
        datasets = [_validate_dataset(read_dataset(path, _MIN_DEFERRED_BYTES))]
        if datasets[0].get("ConcatenationUID"):
            datasets = _read_datasets(list_files(path))
    groups: dict[object, list[Any]] = defaultdict(list)
    for dataset in datasets:
        groups[get_series_key(dataset) if is_volume_part(dataset) else dataset.filename].append(dataset)
    # Independent images in a series directory are separate inputs.
    series = [group for group in groups.values() if len(group) > 1] or list(groups.values())
    series.sort(key=lambda group: int(group[0].get("SeriesNumber") or 0))
    stacks = [
        stack
        for group in series
        for stack in _split_stacks([frame for part in sort_concatenation(group) for frame in list_frames(part)])
    ]
    headers = [_build_header(frames, is_only_stack=len(stacks) == 1) for frames in stacks]
    if skipped_count := len(datasets) - len({id(frame.dataset) for frames in stacks for frame in frames}):
        text = f"{skipped_count} DICOM file(s) in the directory are not slices of a volume and were skipped."
        headers = [header.add_note(Note("dicom_files_skipped", text)) for header in headers]
    yield headers


def _validate_dataset(dataset: Any) -> Any:
    if is_non_image(dataset):
        raise InputError("DICOM file is an index, report or plan; specify the images' directory")
    if not has_pixels(dataset):
        raise make_corrupt_file_error("no pixel data")
    if "NumberOfFrames" in dataset and int(dataset.NumberOfFrames or 1) > Path(dataset.filename).stat().st_size:
        raise make_corrupt_file_error(f"too short for {dataset.NumberOfFrames} frames")
    return dataset


def _read_datasets(paths: list[Path]) -> list[Any]:
    datasets = []
    for path in paths:
        with translate_read_errors(path):
            dataset = read_dataset(path)
            if not is_non_image(dataset):
                datasets.append(_validate_dataset(dataset))
    if not datasets:
        raise InputError("directory contains DICOM files but no DICOM image; specify one image in it")
    # Remove duplicate copies of a slice.
    unique = {_get_instance_key(dataset): dataset for dataset in reversed(datasets)}
    return list(unique.values())[::-1]


def _get_instance_key(dataset: Any) -> tuple[str, ...]:
    keywords = ("InstanceNumber", "ImagePositionPatient", "SeriesInstanceUID")
    return str(dataset.get("SOPInstanceUID") or dataset.filename), *(str(dataset.get(name)) for name in keywords)


def _split_stacks(frames: Sequence[Frame]) -> list[Sequence[Frame]]:
    """Split a series by orientation and contrast. Scouts (single frames beside a stack) are dropped."""
    if len(frames) == 1:
        return [frames]
    keywords = [*_CONTRAST_KEYWORDS, *_find_same_position_differences(frames)]
    orientations: list[Array] = []
    groups = defaultdict(list)
    for frame in frames:
        cosines = frame.get_numbers("ImageOrientationPatient", 6)
        cosines = np.zeros(6) if cosines is None else cosines
        matches = (i for i, other in enumerate(orientations) if abs(cosines - other).max() < _PARALLEL_COSINE_TOLERANCE)
        if (orientation := next(matches, len(orientations))) == len(orientations):
            orientations.append(cosines)
        groups[orientation, *(str(frame.get(keyword)) for keyword in keywords)].append(frame)
    return [group for group in groups.values() if len(group) > 1] or list(groups.values())


def _find_same_position_differences(frames: Sequence[Frame]) -> set[Any]:
    """Return the contrast attributes that differ between two frames at the same position."""
    first_frames: dict[bytes, Frame] = {}
    keywords = set()
    for frame in frames:
        if (position := frame.get_numbers("ImagePositionPatient", 3)) is not None:
            first = first_frames.setdefault((position.round(2) + 0).tobytes(), frame)
            if first is not frame:
                keywords |= {key for key in _SAME_POSITION_CONTRAST_KEYWORDS if frame.get(key) != first.get(key)}
    return keywords


def _build_header(frames: Sequence[Frame], *, is_only_stack: bool) -> Header:
    first, dataset = frames[0], frames[0].dataset
    photometric = dataset.get("PhotometricInterpretation")
    is_palette = photometric == "PALETTE COLOR"
    plane_shape = (
        int(dataset.Rows),
        int(dataset.Columns),
        3 if is_palette else int(dataset.get("SamplesPerPixel") or 1),
    )
    dtype = _select_dtype(frames)
    load = functools.cache(lambda: _load_frames(layout.frames, plane_shape, dtype))
    header = Header(
        format="DICOM",
        stored_shape=(1, len(frames), *plane_shape),
        stored_axes="TZYXS",
        dtype=dtype,
        load_pixels=lambda: load()[0],
        name=_format_series_name(first, is_only_stack=is_only_stack),
        inverted=photometric == "MONOCHROME1",
    )
    try:
        layout = compute_layout(frames)
    except InputError as error:
        if is_only_stack:
            raise
        # Defer the error, so that the other series in the directory can be listed and read.
        header = header.add_note(Note("invalid_series", f"{error}."))
        return replace(header, load_pixels=lambda: _load_frames(compute_layout(frames).frames, plane_shape, dtype)[0])
    notes = list(layout.notes)
    if header.inverted:
        notes.append(make_inverted_note("MONOCHROME1"))
    if "ModalityLUTSequence" in dataset or any(frame.rescaling != (1, 0) for frame in frames):
        notes.append(Note("values_rescaled", "The header's modality transform was applied to the stored values."))
    if "MOSAIC" in (dataset.get("ImageType") or ()):
        text = "The image is a mosaic of slices and was read as one plane; dcm2niix converts it to a volume."
        notes.append(Note("mosaic_not_split", text))
    return replace(
        header,
        stored_shape=(layout.time_count, layout.slice_count, *plane_shape),
        load_mask=lambda: None if load()[1] is None else load()[1].reshape(layout.time_count, -1, *plane_shape[:2]),
        load_indices=(lambda: np.stack([_decode_pixels(f.dataset) for f in layout.frames if not f.index]))
        if is_palette
        else None,
        axis_spacing_um={axis: size * 1000 for axis, size in layout.spacing_mm.items()},
        spacing_source=layout.spacing_source,
        affine_xyz=layout.affine_xyz,
        notes=tuple(notes),
    )


def _format_series_name(frame: Frame, *, is_only_stack: bool) -> str:
    """Name a series without free-text attributes, which can identify the patient in an error message."""
    words = [str(frame.get("Modality") or "")[:8], f"series number {frame.get_number('SeriesNumber') or 0:g}"]
    if not is_only_stack and (directions := frame.directions) is not None:
        nearest = np.abs(directions[2]).argmax()
        tilt = np.degrees(np.arccos(min(abs(directions[2, nearest]), 1)))
        words.append(("sagittal", "coronal", "axial")[nearest] + (f" tilted {tilt:.0f}°" if tilt >= 1 else ""))
    if not is_only_stack and (echo := frame.get_number("EchoNumbers") or 1) > 1:
        words.append(f"echo {echo:g}")
    if not is_only_stack:
        if echo_time_ms := frame.get_number("EffectiveEchoTime") or frame.get_number("EchoTime"):
            words.append(f"TE {echo_time_ms:g} ms")
        codes = [frame.get("ComplexImageComponent"), *(frame.get("ImageType") or ())]
        words += [_COMPONENT_NAMES[code] for code in codes if code in _COMPONENT_NAMES][:1]
    return " ".join(words).strip()


def _select_dtype(frames: Sequence[Frame]) -> np.dtype[Any]:
    """Return the smallest dtype that can represent every output of the modality transform."""
    dataset = frames[0].dataset
    if dataset.get("PhotometricInterpretation") == "PALETTE COLOR":
        return np.dtype(np.uint16 if dataset.RedPaletteColorLookupTableDescriptor[2] > 8 else np.uint8)
    if "ModalityLUTSequence" in dataset:
        return np.dtype(np.uint16)
    rescalings = {frame.rescaling for frame in frames}
    is_signed = dataset.get("PixelRepresentation") == 1
    dtype_kind = "f" if "PixelData" not in dataset else "i" if is_signed else "u"
    if rescalings == {(1, 0)} and len({frame.dataset.get("PixelRepresentation") for frame in frames}) == 1:
        return np.dtype(f"{dtype_kind}{max(dataset.BitsAllocated // 8, 1)}")
    if dtype_kind == "f" or any(number % 1 for pair in rescalings for number in pair):
        return np.dtype(np.float64)
    level_count = 2 ** (
        dataset.BitsAllocated if dataset.file_meta.TransferSyntaxUID.is_compressed else dataset.BitsStored
    )
    # This bound covers both signs, and the intermediate product before the intercept is added.
    max_magnitude = max(level_count * abs(slope) + abs(intercept) for slope, intercept in rescalings)
    return np.dtype(np.int16 if max_magnitude < 2**15 else np.int32 if max_magnitude < 2**31 else np.float64)


def _load_frames(frames: Sequence[Frame], plane_shape: tuple[int, int, int], dtype: np.dtype[Any]) -> tuple[Array, Any]:
    """Return the values of `frames`, and the mask of pixels that are not padding, or None without padding."""
    indices_by_file = defaultdict(list)
    for index, frame in enumerate(frames):
        indices_by_file[id(frame.dataset)].append(index)
    if len(indices_by_file) == 1:
        return _load_file_frames(frames, plane_shape, dtype)
    values = np.empty((len(frames), *plane_shape), dtype)
    has_padding = any(_get_padding_range(frame.dataset) for frame in frames)
    mask = np.ones(values.shape[:-1], bool) if has_padding else None

    def load_file(indices: list[int]) -> None:
        with translate_read_errors(Path(frames[indices[0]].dataset.filename)):
            values[indices], file_mask = _load_file_frames([frames[i] for i in indices], plane_shape, dtype)
        if mask is not None and file_mask is not None:
            mask[indices] = file_mask

    is_compressed = frames[0].dataset.file_meta.TransferSyntaxUID.is_compressed  # Only codecs release the GIL.
    list((map_threads if is_compressed else map)(load_file, indices_by_file.values()))
    return values, mask


def _load_file_frames(
    frames: Sequence[Frame], plane_shape: tuple[int, int, int], dtype: np.dtype[Any]
) -> tuple[Array, Array | None]:
    """Like `_load_frames`, for frames of one file."""
    dataset = frames[0].dataset
    stored = _decode_pixels(dataset)
    dataset.pop("PixelData", None)  # Otherwise the series would be in memory twice.
    stored = stored.reshape(-1, *plane_shape[: 3 if dataset.get("SamplesPerPixel") == 3 else 2])
    if (indices := [frame.index for frame in frames]) != list(range(len(stored))):
        stored = stored[indices]
    padding = _get_padding_range(dataset)
    mask = (stored < padding[0]) | (stored > padding[1]) if padding else None
    if dataset.get("PhotometricInterpretation") == "PALETTE COLOR":
        stored = apply_color_lut(stored, dataset)[..., :3]
    elif "ModalityLUTSequence" in dataset:
        stored = apply_modality_lut(stored, dataset)
    values = stored.reshape(-1, *plane_shape).astype(dtype, copy=False)
    for frame, frame_values in zip(frames, values, strict=True):
        if frame.rescaling != (1, 0):
            frame_values *= dtype.type(frame.rescaling[0])
            frame_values += dtype.type(frame.rescaling[1])
    return values, mask


def _get_padding_range(dataset: Any) -> tuple[float, float] | None:
    """Return the inclusive range of stored values that mark pixels outside the image (PS3.3 C.7.5.1.1.2)."""
    prefix = next((name for name in ("Float", "DoubleFloat") if f"{name}PixelData" in dataset), "")
    limits = [dataset.get(f"{prefix}PixelPadding{name}") for name in ("Value", "RangeLimit")]
    if limits[0] is None or dataset.get("SamplesPerPixel") == 3:
        return None
    # Writers confuse the value representations US and SS, so the sign comes from the pixel representation.
    is_signed = dataset.get("PixelRepresentation") == 1
    numbers = [int.from_bytes(v, "little") if isinstance(v, bytes) else v for v in limits if v is not None]
    if not prefix:
        numbers = np.array(numbers).astype(np.int16 if is_signed else np.uint16).tolist()
    return min(numbers), max(numbers)


def _decode_pixels(dataset: Any) -> Array:
    return pixel_array(dataset, decoding_plugin=select_plugin(dataset.file_meta.TransferSyntaxUID))
