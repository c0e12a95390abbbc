"""Paths, and atomic file writes."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

TEMPORARY_PREFIX = ".partial-"

type PathLike = str | os.PathLike[str]


def resolve_path(value: object) -> Path | None:
    """Return `value` as an absolute path, or None if it is not a path.

    Symbolic links are not resolved, because the tables show the names that the user chose.
    """
    if isinstance(value, str | os.PathLike):
        return Path(os.path.abspath(Path(value).expanduser()))  # noqa: PTH100
    return None


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path with the same suffix, and rename it to `path` if the block succeeds."""
    temporary = path.with_name(f"{TEMPORARY_PREFIX}{secrets.token_hex(4)}-{path.name[-100:]}")
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
