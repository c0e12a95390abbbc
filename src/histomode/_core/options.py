"""Base classes and validation for the options of every job.

Options are frozen dataclasses, defined once for Python, the command line and ``run.json``. A field's
docstring is its help text. Modules that define options import no heavy library, so ``--help`` is quick.
"""

import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Self

from histomode._core.errors import InputError
from histomode._core.files import resolve_path

FILE_OPTIONS = ("roi", "mask")
"""The options whose value is the path of an additional input file."""

PER_INPUT_OPTIONS = ("series", *FILE_OPTIONS)
"""The options that are part of a result's identity, and so may differ within an output directory."""

# Field metadata. An option without it changes the measurements, so one output directory has one value of it.
AFFECTS_NO_OUTPUT = {"effect": "none"}
AFFECTS_FILES_ONLY = {"effect": "files"}


class UnknownOptionError(InputError, TypeError):
    """A keyword argument that the job does not have."""


def format_option_name(name: str) -> str:
    """Return the command-line and Python spellings of the option `name`, for messages."""
    python_name = "set_thread_count" if name == "workers" else f"{name}="
    return f"--{name.replace('_', '-')} ({python_name} in Python)"


def require_number(
    name: str,
    value: Any,
    *,
    greater_than: float | None = None,
    min_value: float | None = None,
    max_value: float | None = None,
    integer: bool = False,
) -> None:
    """Raise InputError unless `value`, of the option `name`, is None or a finite number within the bounds."""
    if value is None:
        return
    if (
        isinstance(value, Integral if integer else Real)
        and not isinstance(value, bool)
        and math.isfinite(value)
        and (greater_than is None or float(value) > greater_than)
        and (min_value is None or float(value) >= min_value)
        and (max_value is None or float(value) <= max_value)
    ):
        return
    bounds = {"above": greater_than, "at least": min_value, "at most": max_value}
    limits = " and ".join(f"{word} {bound:g}" for word, bound in bounds.items() if bound is not None)
    expected = f"{'an integer' if integer else 'a number'} {limits}".strip()
    raise InputError(f"{format_option_name(name)} is {value!r}; it must be {expected}")


def require_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    """Raise InputError unless `value`, of the option `name`, is one of `choices`."""
    if value not in choices:
        raise InputError(f"{format_option_name(name)} is {value!r}; it must be one of {', '.join(choices)}")


@dataclass(frozen=True, kw_only=True)
class InputOptions:
    """How an input is read."""

    pixel_size_um: float | None = None
    """Width of a pixel in µm. It overrides the size in the file."""
    series: int | None = None
    """Zero-based index of the image to read, if a file contains several."""
    size_limit_gb: float = field(default=16.0, metadata=AFFECTS_NO_OUTPUT)
    """Maximum memory for the pixels of an image that is loaded whole, in GB."""

    def __post_init__(self) -> None:
        require_number("pixel_size_um", self.pixel_size_um, greater_than=0)
        require_number("series", self.series, min_value=0, integer=True)
        require_number("size_limit_gb", self.size_limit_gb, greater_than=0)
        for name in FILE_OPTIONS:
            if path := resolve_path(getattr(self, name, None)):
                object.__setattr__(self, name, os.fspath(path))

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> Self:
        """Build the options from stored values or keyword arguments."""
        cls.require_known_names(values)
        return cls(**values)

    @classmethod
    def require_known_names(cls, names: Iterable[str]) -> None:
        """Raise UnknownOptionError for the first of `names` that is not a field."""
        known = [option.name for option in fields(cls)]
        for name in names:
            if name not in known:
                raise UnknownOptionError(f"there is no option {name!r}; the options are {', '.join(known)}")


@dataclass(frozen=True, kw_only=True)
class ObjectOptions(InputOptions):
    """Options of the jobs that count objects."""

    imagej_rois: bool = field(default=False, metadata=AFFECTS_FILES_ONLY)
    """Also write the outlines as rois.zip, for ImageJ's ROI Manager."""


@dataclass(frozen=True, kw_only=True)
class RegionOptions(ObjectOptions):
    """Options of the jobs that count in regions of interest."""

    roi: str | Path | None = None
    """A QuPath GeoJSON file of regions to count in. Regions whose class, or name if they have no class,
    says Exclude, Ignore or Artefact are left out instead, as are QuPath's ignored classes such as Fold*."""
    roi_exclude: str | None = None
    """Comma-separated classes or names of additional regions to leave out, such as Necrosis."""
    uncropped: bool = False
    """GeoJSON coordinates start at the corner of the whole slide. By default they start at its scanned
    bounds, as in QuPath, which crops Leica SCN and MIRAX slides."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.roi, str | None):
            name, actual = format_option_name("roi"), type(self.roi).__name__
            raise InputError(f"{name} is a {actual}; pass the path of a GeoJSON file")
        if not isinstance(self.roi_exclude, str | None):
            name = format_option_name("roi_exclude")
            raise InputError(f"{name} is {self.roi_exclude!r}; pass one string, such as 'Fold,Fat'")
