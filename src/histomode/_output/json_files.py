"""The JSON files of an output directory, and their format version."""

import json
import math
import os
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np

from histomode._core.errors import InputError
from histomode._core.files import write_atomically
from histomode._core.version import VERSION

FORMAT_VERSION = 2

type Json = dict[str, Any]


def to_json_value(value: Any) -> Any:
    """Return `value` as it is after a round trip through JSON. Non-finite numbers become None."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, list | tuple):
        return [to_json_value(element) for element in value]
    if isinstance(value, dict):
        return {key: to_json_value(element) for key, element in value.items()}
    if is_dataclass(value):
        return {field.name: to_json_value(getattr(value, field.name)) for field in fields(value)}
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def write_stored(path: Path, content: Json, *, indent: int | None = 2) -> None:
    """Write the format and product versions and then `content`, whose values are JSON values."""
    versions = {"format_version": FORMAT_VERSION, "histomode_version": VERSION}
    with write_atomically(path) as temporary:
        temporary.write_text(json.dumps(versions | content, indent=indent) + "\n", encoding="utf-8")


def read_stored(path: Path, migrate: Callable[[Json], Json] | None = None) -> Json:
    """Read what `write_stored` wrote, without the format version. `migrate` upgrades format 1."""
    try:
        content = dict(json.loads(path.read_bytes()))
        version = content.pop("format_version")
        if version <= FORMAT_VERSION:
            return migrate(content) if migrate and version == 1 else content
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror})") from error
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path}: is corrupt, or was not written by histomode") from error
    raise InputError(f"{path}: was written by a later histomode than {VERSION}; upgrade to open it")


def require_relative_name(name: str, stored_in: Path) -> None:
    """Reject a stored `name` that leads out of its directory, since files are deleted by these names."""
    if name.isidentifier():
        return
    windows_path = PureWindowsPath(name)
    if not PurePosixPath(name).parts or windows_path.anchor or ".." in windows_path.parts:
        raise InputError(f"{stored_in}: is corrupt; {name!r} is not a file name")
