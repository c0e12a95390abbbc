"""Sort DICOM frames into a volume, and compute its affine in patient coordinates."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydicom.tag import Tag

from histomode._core.arrays import Array
from histomode._core.errors import InputError
from histomode._core.notes import Note

_SAME_POSITION_MM = 0.01
_POSITION_ROUNDING_MM = 0.11  # Some scanners round positions to 0.1 mm.
_SPACING_TOLERANCE = 0.05  # Fraction of the median slice spacing.
_LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
_FRAME_TIME_TAGS = (0x00181063, 0x00181065)

_get_tag = functools.cache(Tag)


@dataclass(frozen=True)
class Frame:
    """One plane: a single-frame file, or one frame of a multi-frame file."""

    dataset: Any
    index: int
    sources: tuple[Any, ...]
    """The datasets to search for an attribute: per-frame groups, shared groups, then the file."""

    def get(self, keyword: str | int) -> Any:
        tag = _get_tag(keyword)
        for source in self.sources:
            if tag in source and (value := source[tag].value) is not None and value != "":
                return value
        return None

    def get_numbers(self, keyword: str, count: int) -> Array | None:
        """Return an attribute as `count` finite numbers, or None if it is absent or malformed."""
        if (value := self.get(keyword)) is None:
            return None
        try:
            values = np.array(value, float).ravel()
        except TypeError, ValueError:
            return None
        return values if len(values) == count and np.isfinite(values).all() else None

    def get_number(self, keyword: str) -> float | None:
        values = self.get_numbers(keyword, 1)
        return None if values is None else float(values[0])

    @functools.cached_property
    def rescaling(self) -> tuple[float, float]:
        """The slope and intercept of the modality transform. It is the identity for RGB and with a LUT."""
        if self.get("SamplesPerPixel") == 3 or "ModalityLUTSequence" in self.dataset:
            return 1, 0
        return self.get_number("RescaleSlope") or 1, self.get_number("RescaleIntercept") or 0

    @functools.cached_property
    def directions(self) -> Array | None:
        """The unit vectors of X, Y and the slice normal, as rows."""
        cosines = self.get_numbers("ImageOrientationPatient", 6)
        if cosines is None:
            return None
        (a, b, c), (d, e, f) = x, y = cosines.reshape(2, 3)
        normal = np.array([b * f - c * e, c * d - a * f, a * e - b * d])
        return np.array([x, y, normal / length]) if (length := np.linalg.norm(normal)) > 0.5 else None


@dataclass(frozen=True)
class VolumeLayout:
    """Frames in row-major (T, Z) order, with their geometry."""

    frames: Sequence[Frame]
    time_count: int
    slice_count: int
    spacing_mm: dict[str, float]
    spacing_source: str
    affine_xyz: Array | None
    notes: tuple[Note, ...] = ()


def list_frames(dataset: Any, max_count: int | None = None) -> list[Frame]:
    count = max_count or int(dataset.get("NumberOfFrames") or 1)
    shared = [
        item for groups in dataset.get("SharedFunctionalGroupsSequence") or () for item in _list_group_items(groups)
    ]
    per_frame = dataset.get("PerFrameFunctionalGroupsSequence") or ()
    return [
        Frame(dataset, i, (*(_list_group_items(per_frame[i]) if i < len(per_frame) else ()), *shared, dataset))
        for i in range(count)
    ]


def _list_group_items(groups: Any) -> list[Any]:
    return [group.value[0] for group in groups if group.VR == "SQ" and group.value and not group.is_private]


def compute_layout(frames: Sequence[Frame]) -> VolumeLayout:
    """Sort parallel frames along their normal. Repeated positions form a time series."""
    first = frames[0]
    spacing_mm, source = _get_pixel_spacing(first)
    directions = first.directions
    positions = [frame.get_numbers("ImagePositionPatient", 3) for frame in frames]
    shares_one_position = frames[-1].index > 0 and "PerFrameFunctionalGroupsSequence" not in first.dataset
    is_single_projection = directions is None and len(frames) == 1
    if any(position is None for position in positions) or shares_one_position or is_single_projection:
        return _compute_layout_by_number(frames, spacing_mm, source)
    notes: tuple[Note, ...] = ()
    if directions is None:
        directions = np.eye(3)
        notes = (Note("orientation_assumed", "The slices have no orientation and were read as axial."),)
    origins = np.array(positions)
    depths = origins @ directions[2]
    order = np.argsort(depths, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(depths[order]) > _SAME_POSITION_MM) + 1)
    first_indices = [group[0] for group in groups]
    _validate_slice_spacing(depths[first_indices], [frames[index] for index in first_indices])
    if len(counts := {len(group) for group in groups}) > 1:
        sparsest_index = min(groups, key=len)[0]
        raise InputError(
            f"slice positions have {min(counts)} to {max(counts)} images each (minimum at "
            f"{depths[sparsest_index]:g} mm), so slices are missing or duplicated; export the series again"
        )
    frame_order = np.array([sorted(group, key=lambda index: _get_time_key(frames[index])) for group in groups]).T
    if len(groups) > 1:
        slice_vector = (origins[first_indices[-1]] - origins[first_indices[0]]) / (len(groups) - 1)
        spacing_mm["Z"] = float(slice_vector @ directions[2])
        source += " and slice positions"
    else:
        slice_vector = directions[2] * abs(
            first.get_number("SliceThickness") or first.get_number("SpacingBetweenSlices") or 1
        )
    affine = _build_affine(directions, spacing_mm, slice_vector, origins[first_indices[0]])
    return VolumeLayout(
        [frames[i] for i in frame_order.flat], len(frame_order), len(groups), spacing_mm, source, affine, notes
    )


def _get_pixel_spacing(frame: Frame) -> tuple[dict[str, float], str]:
    for keyword in ("PixelSpacing", "ImagerPixelSpacing", "NominalScannedPixelSpacing"):
        if (spacings := frame.get_numbers(keyword, 2)) is not None and (spacings > 0).all():
            return {"Y": float(spacings[0]), "X": float(spacings[1])}, f"DICOM {keyword}"
    return {}, "DICOM header"


def _build_affine(directions: Array, spacing_mm: dict[str, float], slice_vector: Array, origin: Array) -> Array | None:
    if "X" not in spacing_mm:
        return None
    columns = np.column_stack([directions[0] * spacing_mm["X"], directions[1] * spacing_mm["Y"], slice_vector, origin])
    return _LPS_TO_RAS @ np.vstack([columns, [0, 0, 0, 1]])


def _get_time_key(frame: Frame) -> tuple[float, ...]:
    keywords = ("TemporalPositionIndex", "TemporalPositionIdentifier", "AcquisitionNumber", "InstanceNumber")
    return (*(frame.get_number(keyword) or 0 for keyword in (*keywords, "InConcatenationNumber")), frame.index)


def _validate_slice_spacing(depths: Array, frames: Sequence[Frame]) -> None:
    spacings = np.diff(depths)
    if not len(spacings):
        return
    median_mm = np.sort(spacings)[(len(spacings) - 1) // 2]
    numbers = [frame.get_number("InstanceNumber") or 0 for frame in frames]
    nominal_mm = abs(frames[0].get_number("SpacingBetweenSlices") or frames[0].get_number("SliceThickness") or 0)
    if len(spacings) == 1 and np.isclose(nominal_mm * abs(numbers[1] - numbers[0]), median_mm, rtol=_SPACING_TOLERANCE):
        median_mm = nominal_mm or median_mm  # With two slices, only the instance numbers reveal a gap.
    uneven_indices = np.flatnonzero(
        np.abs(spacings - median_mm) > max(median_mm * _SPACING_TOLERANCE, min(_POSITION_ROUNDING_MM, median_mm / 4))
    )
    if len(uneven_indices):
        index = uneven_indices[0]
        missing_count = spacings[index] / median_mm - 1
        is_missing = missing_count > 0.5 and abs(missing_count - round(missing_count)) < 0.2
        cause = f"{round(missing_count)} slice(s) missing" if is_missing else "uneven spacing"
        raise InputError(
            f"the series has a gap of {spacings[index]:g} mm between the slices at {depths[index]:g} and "
            f"{depths[index + 1]:g} mm (instances {numbers[index]:g} and {numbers[index + 1]:g}), but the "
            f"median spacing is {median_mm:g} mm: {cause}; export it again, or resample it to NIfTI"
        )


def _compute_layout_by_number(frames: Sequence[Frame], spacing_mm: dict[str, float], source: str) -> VolumeLayout:
    first = frames[0]
    if len(frames) == 1:
        return VolumeLayout(frames, 1, 1, spacing_mm, source, None)
    pointers = np.ravel(first.get("FrameIncrementPointer") or 0)
    if np.isin(pointers, _FRAME_TIME_TAGS).any() or first.get("FrameTime"):
        return VolumeLayout(frames, len(frames), 1, spacing_mm, source, None)
    if first.dataset is not frames[1].dataset and not first.get("ConcatenationUID"):
        frames = sorted(frames, key=lambda frame: frame.get_number("InstanceNumber") or 0)
        numbers = np.array([frame.get_number("InstanceNumber") or 0 for frame in frames])
        if len(gaps := np.flatnonzero(np.diff(numbers) > max(np.diff(numbers).min(), 1))):
            raise InputError(
                f"the series has a gap between instances {numbers[gaps[0]]:g} and {numbers[gaps[0] + 1]:g}: "
                "slices are missing; export the complete series again"
            )
    slice_spacing, affine = first.get_number("SpacingBetweenSlices"), None
    offsets = first.get_numbers("GridFrameOffsetVector", len(frames))
    if offsets is not None and np.allclose(np.diff(offsets), offsets[1] - offsets[0], rtol=_SPACING_TOLERANCE):
        slice_spacing = float(offsets[1] - offsets[0])
    if slice_spacing:
        spacing_mm["Z"] = abs(slice_spacing)
        directions, origin = first.directions, first.get_numbers("ImagePositionPatient", 3)
        if directions is not None and origin is not None:
            affine = _build_affine(directions, spacing_mm, directions[2] * slice_spacing, origin)
    note = Note("slice_order_assumed", "The frames have no positions and were read as slices in number order.")
    return VolumeLayout(frames, 1, len(frames), spacing_mm, source, affine, (note,))
