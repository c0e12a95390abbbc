"""The content of an input, as SHA-256 digests."""

import functools
import hashlib
import os
import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from histomode._core.options import FILE_OPTIONS
from histomode._io.discover import list_input_files

type _Stat = tuple[int, int, int, int]


@dataclass(frozen=True)
class Fingerprint:
    """The digests of an input.

    Attributes
    ----------
    sha256 : str
        Of the image's files followed by its region and mask files.
    image_sha256 : str or None
        Of the image's files alone. None for a format-1 result with a region or mask file.
    stat_signature : str
        Of the inodes, sizes and times of all those files. While it is unchanged, they are not read again.
    """

    sha256: str
    image_sha256: str | None
    stat_signature: str


def compute_fingerprint(
    paths: Iterable[Path], options: Mapping[str, Any], known: Fingerprint | None = None
) -> Fingerprint:
    """Fingerprint the image in `paths` and the files that `options` name, or return `known` if it is current."""
    image_files, region_files = _stat_input(paths, options)
    signature = _compute_stat_signature(image_files + region_files)
    if known and known.image_sha256 and known.stat_signature == signature:
        return known
    image_digest = _get_image_hasher(image_files).compute_digest()
    digest = _hash_files(region_files, image_digest.copy())
    return Fingerprint(digest.hexdigest(), image_digest.hexdigest(), signature)


def is_fingerprint_current(known: Fingerprint, paths: Iterable[Path], options: Mapping[str, Any]) -> bool:
    """Return whether `known` describes these files, judging by their metadata alone."""
    image_files, region_files = _stat_input(paths, options)
    return known.stat_signature == _compute_stat_signature(image_files + region_files)


type _Files = tuple[tuple[str, _Stat], ...]


def _stat_input(paths: Iterable[Path], options: Mapping[str, Any]) -> tuple[_Files, _Files]:
    region_paths = (Path(options[name]) for name in FILE_OPTIONS if options.get(name))
    return _stat_files(paths), _stat_files(region_paths)


def _stat_files(paths: Iterable[Path]) -> _Files:
    stats = ((file, file.stat()) for path in paths for file in list_input_files(path))
    return tuple((os.fspath(file), (s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns)) for file, s in stats)


def _compute_stat_signature(files: _Files) -> str:
    return hashlib.sha256(repr([stat for _, stat in files]).encode()).hexdigest()[:16]


def _hash_files(files: _Files, digest: Any) -> Any:
    for path, _ in files:
        with Path(path).open("rb") as stream:
            hashlib.file_digest(stream, lambda: digest)
    return digest


class _ImageHasher:
    """Reads an image once, however many rows or threads ask for its digest."""

    def __init__(self, files: _Files) -> None:
        self._files, self._lock, self._digest = files, threading.Lock(), None

    def compute_digest(self) -> Any:
        with self._lock:
            self._digest = self._digest or _hash_files(self._files, hashlib.sha256())
            return self._digest


_get_image_hasher = functools.lru_cache(maxsize=256)(_ImageHasher)
