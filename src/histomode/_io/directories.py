"""File system helpers for format detection and input discovery."""

import re
from pathlib import Path

_HEAD_BYTES = 1024
_IGNORED_NAMES = ("__macosx", "@eadir", "$recycle.bin", "system volume information", "thumbs.db", "dicomdir")


def read_head(path: Path) -> bytes:
    """Return the first bytes of a file, which contain its signature."""
    with path.open("rb", buffering=0) as file:
        return file.read(_HEAD_BYTES)


def list_entries(directory: Path) -> list[Path]:
    """Return the entries of `directory` in natural order, without hidden and system files."""
    entries = (entry for entry in directory.iterdir() if not entry.name.startswith("."))
    return sorted((e for e in entries if e.name.lower() not in _IGNORED_NAMES), key=_make_natural_sort_key)


def list_files_recursively(directory: Path) -> list[Path]:
    return sorted(path for path in directory.rglob("*") if path.is_file() and path.name != ".DS_Store")


def _make_natural_sort_key(path: Path) -> tuple[list[str | int], str]:
    tokens = re.split(r"([0-9]+)", path.name.casefold())
    return [int(token) if index % 2 else token for index, token in enumerate(tokens)], path.name
