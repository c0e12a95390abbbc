"""CSV files in which users' text stays text."""

import csv
import functools
import io
import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from histomode._core.arrays import Array
from histomode._core.errors import InputError
from histomode._core.files import write_atomically
from histomode._core.processes import map_workers
from histomode._core.tables import get_columns

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NEGATIVE_NUMBER = re.compile(r"-\d+([.,]\d+)?")
_NUMBER = re.compile(r"(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")
_MISSING_VALUES = ("", "na", "n/a", "#n/a", "nan", "-")
_FLOAT_FORMAT = "%.8g"
_ROWS_PER_CHUNK = 2000
_MAX_CACHED_LINES = 2048  # Saving results in a loop writes the earlier rows again each time.


def list_column_names(rows: Iterable[Mapping[str, Any]]) -> list[str]:
    """Return every column that some row has, with ``notes`` last."""
    return sorted(dict.fromkeys(itertools.chain.from_iterable(rows)), key=lambda name: name == "notes")


def write_rows(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    """Write rows of text and numbers. Missing keys, None and NaN are empty cells."""
    names = list_column_names(rows)
    with write_atomically(path) as temporary, _open_for_writing(temporary) as file:
        for values in (names, *(map(row.get, names) for row in rows)):
            file.write(_format_line(*(tuple(value) if type(value) is list else value for value in values)))


def write_table(path: Path, table: Array) -> None:
    """Write a structured array of numbers and text, in chunks so that it can be long."""
    chunks = (table[start : start + _ROWS_PER_CHUNK] for start in range(0, len(table), _ROWS_PER_CHUNK))
    with write_atomically(path) as temporary, _open_for_writing(temporary) as file:
        file.write(_format_line(*table.dtype.names or ()))
        file.writelines(map_workers(_format_table, chunks))


def _format_table(table: Array) -> str:
    columns = get_columns(table).values()
    line = ",".join({"f": _FLOAT_FORMAT, "U": "%s"}.get(column.dtype.kind, "%d") for column in columns) + "\r\n"
    text = "".join(line % row for row in zip(*map(_list_cells, columns), strict=True))
    return text.replace("nan", "").replace("\0", "")


def parse_number(text: str, description: str) -> float | None:
    """Parse a non-negative number with a decimal point or comma. A missing value is None."""
    if text.casefold() in _MISSING_VALUES:
        return None
    if not _NUMBER.fullmatch(text):
        raise InputError(f"{description} is {text!r}; enter a number alone, or leave the cell empty")
    return float(text.replace(",", "."))


def _open_for_writing(path: Path) -> io.TextIOWrapper:
    return path.open("w", encoding="utf-8", errors="replace", newline="")


def _list_cells(column: Array) -> list[Any]:
    if column.dtype.kind != "U":
        return column.tolist()
    texts, indices = np.unique(column, return_inverse=True)
    # NUL keeps "nan" in users' text from being removed with the NaN of the numbers.
    cells = [_format_line(text, "").removesuffix(",\r\n").replace("n", "n\0") for text in texts.tolist()]
    return [cells[index] for index in indices.tolist()]


@functools.lru_cache(_MAX_CACHED_LINES, typed=True)
def _format_line(*values: Any) -> str:
    line = io.StringIO()
    csv.writer(line).writerow(map(_format_cell, values))
    return line.getvalue()


def _format_cell(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, float):
        return _FLOAT_FORMAT % value if math.isfinite(value) else ""
    if isinstance(value, str):
        return f"'{value}" if _FORMULA.match(value) and not _NEGATIVE_NUMBER.fullmatch(value) else value
    return " ".join(map(_format_cell, value)) if isinstance(value, tuple) else str(value)
