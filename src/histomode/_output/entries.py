"""The inputs of a run, their names in the tables, and the names of their result directories."""

import itertools
import ntpath
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any, Self

from histomode._core.options import PER_INPUT_OPTIONS
from histomode._output.fingerprint import Fingerprint

_MAX_NAME_BYTES = 120  # Leaves 135 of the 255 bytes that file systems allow for prefixes and suffixes.
_SUFFIX = re.compile(r"(\.ome)?\.(?!\d+$)\w{1,7}(?<!\.gz)(\.gz)?$", re.IGNORECASE)


@dataclass(kw_only=True)
class Entry:
    """One input."""

    image: str
    """Its name in the tables."""
    path: str | None
    """None for an array."""
    channel_paths: dict[str, str] = field(default_factory=dict)
    """The file of each channel, if there is one per channel. `path` is the first."""
    name: str = ""
    """The name of its result directory."""
    is_named: bool = False
    """Whether `image` is the name that was passed to `Result.save`."""
    is_from_manifest: bool = False
    fingerprint: Fingerprint | None = None
    patient: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    """The options of this input alone."""
    columns: dict[str, str] = field(default_factory=dict)
    """The manifest's other cells, or the fields of its file name."""
    rejection: str | None = None
    """Why it cannot be processed, if that was known when the inputs were listed."""
    error: str | None = None
    """Why its last attempt failed."""

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """Build an entry from `to_json`'s output."""
        fingerprint = stored.pop("fingerprint")
        return cls(**stored, fingerprint=fingerprint and Fingerprint(**fingerprint))

    def to_json(self) -> dict[str, Any]:
        """Return the entry as JSON values."""
        return vars(self) | {"fingerprint": self.fingerprint and vars(self.fingerprint)}

    @property
    def paths(self) -> list[Path]:
        """The files or directories of the image."""
        return [Path(path) for path in self.channel_paths.values() or [self.path] if path]

    @property
    def location(self) -> tuple[Any, ...]:
        """A key that no two inputs of a run share. An image can be listed once per series, region and mask."""
        if self.is_named:
            return (self.image,)
        return self.path, *map(self.options.get, PER_INPUT_OPTIONS)

    @property
    def well(self) -> str | None:
        """The well of a plate that the image shows."""
        return self.columns.get("well")


def disambiguate_images(entries: Sequence[Entry]) -> None:
    """Extend each file name that several entries share with parent directories, then with its options."""
    entries = [entry for entry in entries if entry.path and not (entry.is_named or entry.is_from_manifest)]
    for entry in entries:
        if not entry.columns:
            entry.image = PurePath(entry.path or "").name
    for depth in itertools.count(2):
        counts = Counter(image for image, _ in {(entry.image, entry.path) for entry in entries})
        ambiguous = [(entry, PurePath(entry.path or "").parts) for entry in entries if counts[entry.image] > 1]
        if all(len(parts) < depth for _, parts in ambiguous):
            break
        for entry, parts in ambiguous:
            entry.image = PurePath(*parts[-depth:]).as_posix()
    counts = Counter(entry.image for entry in entries)
    for entry in entries:
        names = [name for name in PER_INPUT_OPTIONS if name in entry.options]
        if counts[entry.image] > 1 and names and not entry.columns:
            values = (f"{name} {ntpath.basename(str(entry.options[name]))}" for name in names)
            entry.image += f" ({', '.join(values)})"


def assign_directory_names(entries: Sequence[Entry], reserved: set[str]) -> None:
    """Set the `name` of each entry to one that is not in `reserved`, in any letter case."""
    reserved = {name.casefold() for name in reserved}
    candidates: dict[str, Iterator[str]] = {}
    for entry in entries:
        stem = entry.name or _make_stem(entry.image)
        names = candidates.setdefault(stem, _iterate_names(stem))
        entry.name = next(name for name in names if name.casefold() not in reserved)
        reserved.add(entry.name.casefold())


def _make_stem(image: str) -> str:
    # Output directories are copied between systems, so the name must be valid on all of them.
    stem = re.sub(r'[<>:"/\\|?*\x00-\x1f]', "_", _SUFFIX.sub("", PurePath(image.replace("\\", "/")).name))
    return stem.encode(errors="replace")[:_MAX_NAME_BYTES].decode(errors="ignore").strip(". ") or "image"


def _iterate_names(stem: str) -> Iterator[str]:
    yield stem
    yield from (f"{stem}-{number}" for number in itertools.count(2))
