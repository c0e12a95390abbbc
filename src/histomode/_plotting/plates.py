"""Heat maps of multiwell plates."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from histomode._plotting.density import colourize_density

_WELL_NAME = re.compile(r"([A-Z]{1,2})[-_ ]?(\d{1,2})|R(\d{1,2})C(\d{1,2})", re.IGNORECASE)
_PLATE_SHAPES = ((2, 3), (3, 4), (4, 6), (6, 8), (8, 12), (16, 24), (32, 48))


class Well(NamedTuple):
    """One well's name, value, and colour as ``#rrggbb``."""

    name: str
    value: float
    colour: str


class PlateMap(NamedTuple):
    """One column of ``wells.csv`` on one plate. `wells` is indexed by zero-based (row, column)."""

    plate: str
    column: str
    shape: tuple[int, int]
    wells: dict[tuple[int, int], Well]
    max_value: float
    ramp: list[str]


def make_plate_maps(rows: Sequence[Mapping[str, Any]], columns: Sequence[str]) -> list[PlateMap]:
    """Return a map for each plate and each of `columns` that has values. Plates share a colour scale."""
    return [plate_map for column in columns for plate_map in _make_column_maps(rows, column)]


def _make_column_maps(rows: Sequence[Mapping[str, Any]], column: str) -> Iterator[PlateMap]:
    values = [(row, row.get(f"corrected_{column}", row.get(column))) for row in rows]
    located = [(row, index, v) for row, v in values if v is not None and (index := _parse_well(row["well"]))]
    max_value = max((value for *_, value in located), default=0) or 1
    plates: dict[str, dict[tuple[int, int], Well]] = {}
    for row, index, value in located:
        (colour,) = _format_colours([value / max_value])
        plates.setdefault(row.get("plate", ""), {})[index] = Well(row["well"], value, colour)
    for plate, wells in plates.items():
        height, width = (max(indices) + 1 for indices in zip(*wells, strict=True))
        shape = next((s for s in _PLATE_SHAPES if s[0] >= height and s[1] >= width), (height, width))
        yield PlateMap(plate, column, shape, wells, max_value, _format_colours(np.linspace(0, 1, 5).tolist()))


def _parse_well(name: str) -> tuple[int, int] | None:
    """Return the zero-based row and column of a name such as B07, AA12 or r02c07."""
    if not (match := _WELL_NAME.fullmatch(name)):
        return None
    letters, number, row, column = match.groups()
    if letters:
        row, column = sum((ord(c) - 64) * 26**n for n, c in enumerate(letters.upper()[::-1])), number
    index = int(row) - 1, int(column) - 1
    return index if 0 <= index[0] < _PLATE_SHAPES[-1][0] and index[1] >= 0 else None


def _format_colours(fractions: list[float]) -> list[str]:
    return [f"#{colour.tobytes().hex()}" for colour in colourize_density(np.array(fractions))]
