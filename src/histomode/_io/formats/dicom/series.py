"""Classify DICOM files, and group them into series and slides."""

import contextlib
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pydicom
from pydicom import uid
from pydicom.filereader import read_partial

from histomode._core.errors import InputError
from histomode._io.directories import list_entries
from histomode._io.formats.dicom.detection import select_dicom_files

# Each image of these modalities is independent, even if several share a series.
_PROJECTION_MODALITIES = ("CR", "DX", "MG", "IO", "PX", "US", "XA", "RF", "XC", "ES", "GM", "OP")
_PER_FRAME_GROUPS_TAG = 0x52009230


def read_dataset(path: Path, defer_bytes: int = 4096) -> Any:
    """Read a DICOM file. Values longer than `defer_bytes`, such as the pixel data, are read on access."""
    dataset = pydicom.dcmread(path, defer_size=defer_bytes, force=True)
    if "TransferSyntaxUID" not in dataset.file_meta:
        is_implicit = dataset.original_encoding[0]
        syntax = uid.ImplicitVRLittleEndian if is_implicit else uid.ExplicitVRLittleEndian
        dataset.file_meta.TransferSyntaxUID = syntax
    return dataset


def read_attributes(path: Path) -> Any:
    """Read a DICOM file up to its per-frame groups, which are slow to parse in a slide."""
    with path.open("rb") as file:
        return read_partial(file, lambda tag, vr, length: tag >= _PER_FRAME_GROUPS_TAG, force=True)


def has_pixels(dataset: Any) -> bool:
    return any(keyword in dataset for keyword in ("PixelData", "FloatPixelData", "DoubleFloatPixelData"))


def is_non_image(dataset: Any) -> bool:
    """Test for a report, plan or other non-image object, as opposed to a truncated image."""
    sop_class = dataset.get("SOPClassUID") or dataset.file_meta.get("MediaStorageSOPClassUID")
    is_valid_class = bool(sop_class) and (sop_class.is_private or bool(sop_class.keyword))
    return is_valid_class and "Image" not in sop_class.name and "Rows" not in dataset


def is_slide(dataset: Any) -> bool:
    return dataset.get("SOPClassUID") == uid.VLWholeSlideMicroscopyImageStorage


def is_slice(dataset: Any) -> bool:
    """Test whether a file is a single plane that can belong to a volume."""
    is_single_frame = int(dataset.get("NumberOfFrames") or 1) == 1
    return is_single_frame and dataset.get("Modality") not in _PROJECTION_MODALITIES and not is_slide(dataset)


def is_volume_part(dataset: Any) -> bool:
    """Test for a slice, or one file of a concatenation: a multi-frame image that is split into files."""
    return is_slice(dataset) or bool(dataset.get("ConcatenationUID"))


def sort_concatenation(parts: Sequence[Any]) -> list[Any]:
    """Sort the files of a concatenation, and check that none is missing. Other files pass through."""
    if not parts[0].get("ConcatenationUID"):
        return list(parts)
    numbers = {int(part.InConcatenationNumber) for part in parts}
    expected_count = max(int(parts[0].get("InConcatenationTotalNumber") or 2), *numbers)
    if missing := sorted(set(range(1, expected_count + 1)) - numbers):
        raise InputError(f"part {missing[0]} of the concatenation is missing; put all parts in one directory")
    return sorted(parts, key=lambda part: int(part.InConcatenationNumber))


def get_series_key(dataset: Any) -> tuple[str, ...]:
    """Return the attributes that all slices of a volume, or all levels of a slide, share."""
    keywords = () if is_slide(dataset) else ("ConcatenationUID", "Rows", "Columns", "PhotometricInterpretation")
    return tuple(str(dataset.get(keyword)) for keyword in ("SeriesInstanceUID", *keywords))


def group_files(directory: Path, paths: Sequence[Path]) -> tuple[set[Path], set[Path]]:
    """Return the DICOM files among `paths`, and their inputs: independent files and the series directory."""
    files = select_dicom_files(paths)
    inputs, unreadable = set(), set()
    series = defaultdict(list)
    for path in files:
        try:
            dataset = read_dataset(path)
            if is_non_image(dataset):
                continue
            if not has_pixels(dataset):
                unreadable.add(path)
            elif is_slide(dataset) or is_volume_part(dataset):
                is_level = "VOLUME" in dataset.get("ImageType", ())
                width = int(dataset.get("TotalPixelMatrixColumns") or 0) if is_level else 0
                series[is_slide(dataset), get_series_key(dataset)].append((width, path))
            else:
                inputs.add(path)
        except Exception:  # Reading it as an input reports the cause.
            unreadable.add(path)
    for (is_slide_series, _), members in series.items():
        # A slide is represented by its widest level.
        inputs.add(max(members)[1] if is_slide_series or len(members) == 1 else directory)
    # An unreadable file may be a slice, in which case reading the directory reports it.
    return set(files), inputs if directory in inputs else inputs | unreadable


def list_files(path: Path) -> list[Path]:
    """Return the DICOM files in a directory, the files of a slide or concatenation, or else ``[path]``."""
    if path.is_dir():
        return select_dicom_files(list_entries(path))
    dataset = read_attributes(path)
    keyword = "SeriesInstanceUID" if is_slide(dataset) else "ConcatenationUID"
    files = [path]
    if identifier := dataset.get(keyword):
        for sibling in list_files(path.parent):
            with contextlib.suppress(Exception):  # An unreadable file is reported as a separate input.
                if sibling != path and read_attributes(sibling).get(keyword) == identifier:
                    files.append(sibling)
    return files
