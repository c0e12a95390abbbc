"""BIDS: the scans and masks of a dataset, and the files of a derivative dataset."""

import itertools
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
lazy import nibabel
lazy from nibabel.affines import apply_affine
lazy from nibabel.filebasedimages import ImageFileError

from histomode._core.errors import InputError
from histomode._core.version import VERSION
from histomode._jobs.brain.classes import LABEL_CLASSES, format_bids_lookup_table

DESCRIPTION_FILE = "dataset_description.json"
_BIDS_VERSION = "1.10.0"
_CONTRASTS = {"T1w": "T1", "T2w": "T2", "PDw": "PD", "FLAIR": "FLAIR"}
_SUFFIX_PATTERN = re.compile(rf"_({'|'.join(_CONTRASTS)})(\.\w+)*$")
_NATIVE_SPACES = {None, "orig", "native", "individual", "scanner", *_CONTRASTS}
_DERIVATIVE_ENTITIES = ("space", "res", "label", "desc")  # They do not identify an acquisition.
_GRID_TOLERANCE_MM = 0.02
_RESULT_FILE_PATTERN = re.compile(r"(?:_(label|desc)-([a-zA-Z]+))?_(dseg|probseg|mask)\.nii\.gz$")
_README = (
    "Brain masks, tissue labels and FLAIR lesions from histomode, a research tool.\n\n"
    "The maps of each scan are in sub-*/anat or sub-*/ses-*/anat, on the scan's own grid, and dseg.tsv names "
    "their labels. summary.csv has the volumes, and report.html shows every scan.\n"
)


def get_named_contrast(path: Path) -> str | None:
    """Return the contrast that the BIDS suffix of `path` states, if it has one."""
    match = _SUFFIX_PATTERN.search(path.name)
    return _CONTRASTS[match[1]] if match else None


def list_dataset_inputs(directory: Path) -> list[dict[str, Any]] | None:
    """Implement `Job.expand_input` for a BIDS dataset, or for a subject or session of one."""
    root = _find_root(directory)
    if root is None:
        return None
    patterns = ("sub-*/anat/sub-*.nii*", "sub-*/ses-*/anat/sub-*.nii*")
    paths = sorted(path for pattern in patterns for path in root.glob(pattern) if _is_structural_scan(path))
    sessions: dict[str, set[str | None]] = {}
    for entities in map(_parse_entities, paths):
        sessions.setdefault(entities["sub"], set()).add(entities.get("ses"))
    has_sessions = any(names != {None} for names in sessions.values())
    # A derivative dataset has its masks beside its scans.
    pipelines = [root, *sorted(root.glob("derivatives")), *sorted(root.glob("derivatives/*/"))]
    pipelines = [pipeline for pipeline in pipelines if not _is_histomode_output(pipeline)]

    inputs = []
    for path in (path for path in paths if path.is_relative_to(directory)):
        entities = _parse_entities(path)
        subject = entities["sub"]
        mask = _find_mask(path, pipelines, has_one_session=len(sessions[subject]) == 1)
        inputs.append(
            {
                "image": path.relative_to(root).as_posix(),
                "path": str(path),
                "patient": f"sub-{subject}",
                "options": {"mask": str(mask)} if mask else {},
                "columns": {"subject": subject} | ({"session": entities.get("ses", "")} if has_sessions else {}),
            }
        )
    if not inputs:
        raise InputError(f"{directory}: the BIDS dataset has no {', '.join(_CONTRASTS)} scan in an anat directory")
    return inputs


def list_derivative_files(results: Iterable[tuple[Path, Path]], other_names: Iterable[str]) -> dict[str, Path | str]:
    """Implement `Job.list_derived_files`: make the output directory a BIDS derivative dataset."""
    files: dict[str, Path | str] = {}
    for scan, result_directory in results:
        root = _find_root(scan.parent)
        if root is None or not _is_structural_scan(scan):
            continue
        source = scan.relative_to(root)
        for path in sorted(result_directory.glob("sub-*.nii.gz")):
            if match := _RESULT_FILE_PATTERN.search(path.name):
                stem = (source.parent / _format_derivative_stem(scan, *match.groups())).as_posix()
                sidecar: dict[str, Any] = {"Sources": [f"bids:raw:{source.as_posix()}"], "SkullStripped": True}
                if match[3] == "mask":
                    sidecar["Type"] = "Lesion" if match[2] == "lesion" else "Brain"
                files |= {f"{stem}.nii.gz": path, f"{stem}.json": json.dumps(sidecar, indent=2) + "\n"}
                raw_uri = root.as_uri()
    if not files:
        return files
    description = {
        "Name": "histomode brain segmentation",
        "BIDSVersion": _BIDS_VERSION,
        "DatasetType": "derivative",
        "GeneratedBy": [{"Name": "histomode", "Version": VERSION}],
        "DatasetLinks": {"raw": raw_uri},
    }
    ignored = ["/" + re.sub(r"([\[\]*?\\])", r"\\\1", name) for name in sorted(other_names)]
    return files | {
        DESCRIPTION_FILE: json.dumps(description, indent=2) + "\n",
        "README": _README,
        "dseg.tsv": format_bids_lookup_table(LABEL_CLASSES),
        ".bidsignore": "\n".join([*ignored, "/validation.*", "modified*", ""]),
    }


def _find_root(directory: Path) -> Path | None:
    """Return the dataset whose root, subject, session or anat directory is `directory`."""
    while re.fullmatch(r"(sub|ses)-\w+|anat", directory.name) and not (directory / DESCRIPTION_FILE).is_file():
        directory = directory.parent
    return directory if (directory / DESCRIPTION_FILE).is_file() else None


def _parse_entities(path: Path) -> dict[str, str]:
    return dict(re.findall(r"(?:^|_)([a-z]+)-([^_.]+)", path.name))


def _is_structural_scan(path: Path) -> bool:
    """Return whether `path` names a magnitude image in the subject's space, where volumes have a meaning."""
    entities = _parse_entities(path)
    return (
        get_named_contrast(path) is not None
        and path.name.endswith((".nii", ".nii.gz"))
        and "sub" in entities
        and entities.get("part", "mag") == "mag"
        and entities.get("space") in _NATIVE_SPACES
    )


def _is_histomode_output(directory: Path) -> bool:
    try:
        return json.loads((directory / DESCRIPTION_FILE).read_bytes())["GeneratedBy"][0]["Name"] == "histomode"
    except OSError, ValueError, LookupError, TypeError:
        return False


def _find_mask(scan: Path, pipelines: Iterable[Path], *, has_one_session: bool) -> Path | None:
    """Return the brain mask on the grid of `scan` whose name is most specific to it."""
    scan_entities = _parse_entities(scan)
    pattern = f"sub-{scan_entities['sub']}/**/anat/sub-*mask.nii*"
    candidates = []
    for path in (path for pipeline in pipelines for path in sorted(pipeline.glob(pattern))):
        entities = _parse_entities(path)
        space, _, label, description = (entities.pop(key, None) for key in _DERIVATIVE_ENTITIES)
        contrasts = {_CONTRASTS[part] for part in re.split(r"[-_.]", path.name) if part in _CONTRASTS}
        if (
            space in _NATIVE_SPACES
            and all(value is None or value.lower() == "brain" for value in (label, description))
            and re.search(r"_(brain)?mask\.nii(\.gz)?$", path.name)
            and "lesion" not in path.name.lower()
            and contrasts <= {get_named_contrast(scan)}
            and entities.items() <= scan_entities.items()
            and (has_one_session or "ses" in entities)  # The head lies differently in each session.
            and _has_same_grid(path, scan)
        ):
            candidates.append((len(entities) + len(contrasts), path))
    return max(candidates, key=lambda candidate: candidate[0])[1] if candidates else None


def _has_same_grid(mask: Path, scan: Path) -> bool:
    """Return whether two NIfTI files have the same voxels, in any axis order."""
    try:
        volumes: list[Any] = [nibabel.load(path) for path in (mask, scan)]
    except OSError, EOFError, ImageFileError:
        return True  # The scan's row then fails with the cause.
    shapes = [(*volume.shape, 1)[:3] for volume in volumes]
    mask_corners, scan_corners = (
        apply_affine(volume.affine, list(itertools.product(*[(0, length - 1) for length in shape])))
        for volume, shape in zip(volumes, shapes, strict=True)
    )
    distances = np.linalg.norm(mask_corners[:, None] - scan_corners, axis=-1).min(axis=0)
    return sorted(shapes[0]) == sorted(shapes[1]) and bool(distances.max() < _GRID_TOLERANCE_MM)


def _format_derivative_stem(scan: Path, key: str | None, value: str | None, suffix: str) -> str:
    """Return a map's name. Derivative names have no place for a contrast, so ``desc`` has any but T1w."""
    entities = _parse_entities(scan)
    scan_suffix = scan.name.partition(".")[0].rpartition("_")[2]
    description = entities.pop("desc", "") + scan_suffix.replace("T1w", "")
    entities["label"] = value or "" if key == "label" else ""
    entities["desc"] = (value or "" if key == "desc" else "") + description
    return "_".join([*(f"{name}-{text}" for name, text in entities.items() if text), suffix])
