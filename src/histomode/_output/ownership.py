"""Replacing and removing only the files that histomode wrote.

Whatever writes into an output directory records a signature of each file. A file with no signature, or with
other content than its signature, belongs to the user: it is never removed, and is renamed if its name is needed.
"""

import contextlib
import itertools
import secrets
import shutil
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path

from histomode._core.files import TEMPORARY_PREFIX

UNKNOWN_SIGNATURE = ""
"""Format 1 recorded file names only. This signature matches any content."""

_PRESERVED_PREFIX = "modified"
_READ_BYTES = 1 << 20


def compute_signature(path: Path) -> str:
    """Return the size and CRC-32 of a file, or the total size of a directory such as OME-Zarr labels."""
    checksum = 0
    if not path.is_dir():
        with path.open("rb") as stream:
            while block := stream.read(_READ_BYTES):
                checksum = zlib.crc32(block, checksum)
    return f"{_measure_size(path)}:{checksum:08x}"


def compute_signatures(directory: Path) -> dict[str, str]:
    """Return the signature of each entry of `directory`, by name."""
    return {path.name: compute_signature(path) for path in sorted(directory.iterdir())}


def is_complete(directory: Path, signatures: Mapping[str, str]) -> bool:
    """Return whether no recorded file is missing or truncated."""
    try:
        sizes = ((name, int(signature.partition(":")[0] or 1)) for name, signature in signatures.items())
        return all(_measure_size(directory / name) >= size for name, size in sizes)
    except FileNotFoundError:
        return False


def remove_owned_files(directory: Path, signatures: Mapping[str, str]) -> None:
    """Remove the recorded files that the user has not modified, and the subdirectories that become empty."""
    for name, signature in signatures.items():
        if _is_owned(directory / name, signature):
            _remove_path(directory / name)
            with contextlib.suppress(OSError):
                for parent in Path(name).parents[:-1]:
                    (directory / parent).rmdir()


def publish_file(source: Path, target: Path, signature: str | None) -> None:
    """Rename `source` to `target`, whose recorded `signature` is None if histomode did not write it."""
    target.parent.mkdir(parents=True, exist_ok=True)
    # An interrupted run leaves unrecorded files, which equal the new ones.
    if target.exists() and not (_is_owned(target, signature) or _is_owned(target, compute_signature(source))):
        prefixes = (f"{_PRESERVED_PREFIX}{n if n > 1 else ''}_" for n in itertools.count(1))
        candidates = (target.with_name(prefix + target.name) for prefix in prefixes)
        target.rename(next(path for path in candidates if not path.exists()))
    elif source.is_dir() or target.is_dir():
        _remove_path(target)
    source.replace(target)


def make_staging_directory(output_directory: Path) -> Path:
    """Create a hidden directory in which files are written until all of them are complete."""
    staging = output_directory / f"{TEMPORARY_PREFIX}{secrets.token_hex(8)}"
    staging.mkdir()
    return staging


@contextlib.contextmanager
def open_staging_directory(output_directory: Path) -> Iterator[Path]:
    """Yield a staging directory, and remove what is left of it."""
    staging = make_staging_directory(output_directory)
    try:
        yield staging
    finally:
        _remove_path(staging)


def remove_temporary_files(output_directory: Path) -> None:
    """Remove what interrupted attempts left in `output_directory`."""
    for path in output_directory.glob(f"{TEMPORARY_PREFIX}*"):
        with contextlib.suppress(OSError):  # A worker of a killed run may still be writing there.
            _remove_path(path)


def _is_owned(path: Path, signature: str | None) -> bool:
    if signature is None or not path.exists():
        return False
    is_empty = path.is_file() and not path.stat().st_size
    return signature == UNKNOWN_SIGNATURE or is_empty or compute_signature(path) == signature


def _measure_size(path: Path) -> int:
    if not path.is_dir():
        return path.stat().st_size
    files = (root / name for root, _, names in path.walk() for name in names if name != ".DS_Store")
    return sum(file.stat().st_size for file in files)


def _remove_path(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
