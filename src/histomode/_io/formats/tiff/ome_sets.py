"""OME-TIFF images that are stored in a set of several files."""

import contextlib
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import tifffile

from histomode._core.errors import InputError

_XML_SUFFIXES = (".ome", ".xml")


def open_tiff(path: Path) -> Any:
    """Open a TIFF file. A member of an OME set is opened with the metadata of the complete set."""
    with contextlib.ExitStack() as stack:
        tiff = stack.enter_context(tifffile.TiffFile(path))
        metadata_path = _find_metadata_file(path, tiff.ome_metadata if tiff.pages else None)
        if metadata_path is None:
            stack.pop_all()
            return tiff
    if metadata_path.suffix.lower() in _XML_SUFFIXES:
        return tifffile.TiffFile(path, omexml=_read_xml(metadata_path))
    return tifffile.TiffFile(metadata_path)


def list_set_files(path: Path) -> list[Path]:
    """Return `path` and the other existing files of its set."""
    metadata_path = _find_metadata_file(path, xml := _read_xml(path))
    if metadata_path:
        xml = _read_xml(metadata_path)
    members = [path.parent / name for name in _list_other_members(xml)] if xml else []
    return list(dict.fromkeys([path, metadata_path or path, *filter(Path.is_file, members)]))


def require_set_files(path: Path, xml: str) -> None:
    """Raise an InputError if a file that `xml` references is missing from the directory of `path`."""
    for name in _list_other_members(xml):
        _require_member(path.parent, name)


def _find_metadata_file(path: Path, xml: str | None) -> Path | None:
    """Return the file that the BinaryOnly element of `xml` references, if there is one."""
    if not xml or "BinaryOnly" not in xml:
        return None
    reference = ElementTree.fromstring(xml).find("{*}BinaryOnly")
    if reference is None or not (name := reference.get("MetadataFile")) or name == path.name:
        return None
    return _require_member(path.parent, name)


def _require_member(directory: Path, name: str) -> Path:
    if not (directory / name).is_file():
        raise InputError(f"the OME set needs {name}, which is missing; put it in the same directory")
    return directory / name


def _read_xml(path: Path) -> str | None:
    if path.suffix.lower() in _XML_SUFFIXES:
        return path.read_text(encoding="utf-8")
    with tifffile.TiffFile(path) as tiff:
        return tiff.ome_metadata


def _list_other_members(xml: str) -> list[str]:
    root = ElementTree.fromstring(xml)
    # A renamed file still lists its old name, so the file itself is recognized by its UUID.
    names = {uuid.get("FileName") for uuid in root.iterfind(".//{*}UUID") if uuid.text != root.get("UUID")}
    return [] if len(names) == 1 and not root.get("UUID") else sorted(filter(None, names))
