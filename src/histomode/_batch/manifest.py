"""The spreadsheet that lists a cohort's images."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from histomode._batch.spreadsheets import Sheet, read_sheets
from histomode._core.errors import InputError
from histomode._core.files import resolve_path
from histomode._core.options import FILE_OPTIONS, format_option_name
from histomode._output.csv_files import parse_number
from histomode._output.entries import Entry

_RESERVED_COLUMNS = ("image", "patient", "pixel_size_um", "series", *FILE_OPTIONS)
_PATH_COLUMN = re.compile(r"(?:brain_)?(image|roi|mask)s?(?:_(?:file|path|file_?name|file_?path|geojson))?")
_MICROMETRE = r"(?:um|microns?|micromet(?:er|re)s?)"
_PIXEL = r"(?:px|pix|pixels?)"
_PIXEL_SIZE = rf"(?:{_PIXEL}_?(?:size|width|spacing)|resolution|calibration|spacing|scale)"
_PIXEL_SIZE_UM_COLUMN = re.compile(
    rf"(?:{_PIXEL_SIZE}_)?(?:in_)?(?:mpp|{_MICROMETRE}_?(?:per_?)?{_PIXEL})|{_PIXEL_SIZE}_(?:in_)?{_MICROMETRE}"
)
_PIXEL_SIZE_LIKE_COLUMN = re.compile(
    rf".*(?:{_PIXEL}_?(?:size|width|height|spacing)|(?:[num]m|{_MICROMETRE})_(?:per_)?{_PIXEL}).*"
    rf"|(?:\w+_)?mpp(?:_\w+)?|{_PIXEL}_(?:per_)?{_MICROMETRE}|resolution|calibration"
)
_GEOJSON_SUFFIXES = (".geojson", ".geojson.gz", ".geojson.zip")


def read_manifest(path: Path, option_names: Collection[str]) -> list[Entry]:
    """Return one entry per row of the manifest at `path`, for a job with the options `option_names`."""
    (header_line, header), *rows = _find_table(path)
    names = _name_columns(header, rows, option_names, f"{path}, line {header_line}")
    entries = []
    lines: dict[Any, int] = {}
    patients: dict[str, str] = {}
    for line, cells in rows:
        where = f"{path}, line {line}"
        if list(map(_normalise_name, cells)) == list(map(_normalise_name, header)):
            continue  # The header again, where two lists were concatenated.
        if any(cells[len(names) :]):
            raise InputError(f"{where}: has more cells than the header; quote a value that has the separator")
        cells += [""] * len(names)
        row = {name or f"column_{n + 1}": cells[n] for n, name in enumerate(names) if name or cells[n]}
        entry = _make_entry(row, path.parent, option_names, where)
        if (first := lines.setdefault(entry.location, line)) != line:
            raise InputError(f"{where}: lists {entry.image} again after line {first}; remove one of the rows")
        patient = entry.patient or ""
        if (other := patients.setdefault(patient.casefold(), patient)) != patient:
            raise InputError(f"{where}: {patient!r} and {other!r} differ only in case; use one spelling")
        entries.append(entry)
    if not entries:
        raise InputError(f"{path}: has no rows under its header; add one for each image")
    return entries


def find_column(entries: Sequence[Entry], name: str, option: str | None = None) -> str | None:
    """Return the carried column that matches `name`, ignoring case, punctuation and a plural.

    If there is none and `name` is the value of `option`, raise InputError.
    """
    columns = dict.fromkeys(column for entry in entries for column in entry.columns)
    folded = {_normalise_name(column).replace("_", "").removesuffix("s"): column for column in columns}
    column = name if name in columns else folded.get(_normalise_name(name).replace("_", "").removesuffix("s"))
    if column is None and option:
        listed = ", ".join(columns) or "none"
        raise InputError(f"{format_option_name(option)} has {name!r}, but the manifest's other columns are: {listed}")
    return column


def _normalise_name(cell: str) -> str:
    return re.sub(r"[\W_]+", "_", cell.casefold().replace("μ", "u")).strip("_")


def _recognise_column(cell: str) -> str | None:
    """Return the reserved column that the header `cell` means, if any."""
    name = _normalise_name(cell)
    if match := _PATH_COLUMN.fullmatch(name):
        return match[1]
    if _PIXEL_SIZE_UM_COLUMN.fullmatch(name):
        return "pixel_size_um"
    return name if name in _RESERVED_COLUMNS else None


def _find_table(path: Path) -> Sheet:
    """Return the header and the non-empty rows under it."""
    tables = []
    sheets, is_workbook = read_sheets(path)
    for sheet in sheets:
        # A title above the header may be the word "Images", so the exact name has priority.
        for is_image in (_normalise_name, _recognise_column):
            headers = (n for n, (_, cells) in enumerate(sheet) if "image" in map(is_image, cells))
            if (index := next(headers, None)) is not None:
                tables.append(sheet[index:])
                break
    if not tables:
        raise InputError(f"{path}: has no column named image; add a header row such as image,patient")
    if is_workbook and len(tables) > 1:
        raise InputError(f"{path}: {len(tables)} sheets have a column named image; save one as its own file")
    return max(tables, key=lambda table: len(table[0][1]))


def _name_columns(header: list[str], rows: Sheet, option_names: Collection[str], where: str) -> list[str]:
    """Return each column's reserved name, or its own if it is carried. Reject one that looks like a setting."""
    exact = {_normalise_name(cell) for cell in header} & set(_RESERVED_COLUMNS)
    names = []
    for index, cell in enumerate(header):
        normalised, name = _normalise_name(cell), _recognise_column(cell)
        values = [cells[index].casefold() for _, cells in rows if any(cells[index : index + 1])]
        if not name and values and all(value.endswith(_GEOJSON_SUFFIXES) for value in values):
            name = "roi"
        names.append(name if name and (name == normalised or name not in exact) else cell)
        if not name and "_" in normalised and normalised in option_names:
            raise InputError(
                f"{where}: the column {cell!r} cannot set that option per image; pass "
                f"{format_option_name(normalised)}, or rename the column to carry it as text"
            )
    for name in filter(None, names):
        if names.count(name) > 1:
            raise InputError(f"{where}: the column {name!r} appears twice; rename one")
        if "pixel_size_um" not in names and _PIXEL_SIZE_LIKE_COLUMN.fullmatch(_normalise_name(name)):
            raise InputError(
                f"{where}: the column {name!r} looks like a pixel size, but not clearly in µm per pixel; "
                "name it pixel_size_um with values in µm, or rename it to carry it as text"
            )
    return names


def _make_entry(row: dict[str, str], base: Path, option_names: Collection[str], where: str) -> Entry:
    def resolve_cell(text: str) -> str:
        return str(resolve_path(base / Path(text.replace("\\", "/")).expanduser()))

    for name in ("image", "patient"):
        if row.get(name) == "":
            raise InputError(f"{where}: the {name} cell is empty; fill it in or remove the row")
    image, patient = row.pop("image"), row.pop("patient", None)
    options: dict[str, Any] = {}
    if (size := parse_number(row.pop("pixel_size_um", ""), f"{where}: pixel_size_um")) is not None:
        options["pixel_size_um"] = size
    if series := row.pop("series", ""):
        if not series.isdecimal():
            raise InputError(f"{where}: series is {series!r}, not the index of an image; rename the column")
        options["series"] = int(series)
    for name in FILE_OPTIONS:
        if name in option_names and (text := row.pop(name, "")):
            options[name] = resolve_cell(text)
        elif row.get(name):
            raise InputError(f"{where}: this job cannot apply a {name}; remove or rename the column")
    return Entry(
        image=image, path=resolve_cell(image), is_from_manifest=True, patient=patient, options=options, columns=row
    )
