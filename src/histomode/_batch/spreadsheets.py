"""Reading the cells of a CSV file or a workbook as text."""

import csv
import io
from collections.abc import Iterable
from pathlib import Path

lazy from python_calamine import CalamineError, CalamineWorkbook

from histomode._core.errors import InputError

type Sheet = list[tuple[int, list[str]]]
"""The non-empty rows, each with its line number."""

_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_SEPARATORS = ",;\t|"


def read_sheets(path: Path) -> tuple[list[Sheet], bool]:
    """Return the sheets of a workbook and True, or a text file's reading with each separator and False."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror})") from error
    if path.suffix.lower() in _WORKBOOK_SUFFIXES:
        try:
            workbook, has_merges = (CalamineWorkbook.from_filelike(io.BytesIO(content)), path.suffix.lower() != ".ods")
            return [_read_worksheet(workbook, name, has_merges) for name in workbook.sheet_names], True
        except CalamineError as error:
            raise InputError(f"{path}: is not a readable workbook ({error}); save it again") from error
    try:
        text = content.decode("utf-8-sig")
        readers = (csv.reader(io.StringIO(text, None), delimiter=one, skipinitialspace=True) for one in _SEPARATORS)
        return [_clean_rows((reader.line_num, cells) for cells in reader) for reader in readers], False
    except (UnicodeDecodeError, csv.Error) as error:
        raise InputError(f'{path}: is not UTF-8 text; save the manifest as "CSV UTF-8"') from error


def _read_worksheet(workbook: CalamineWorkbook, name: str, has_merges: bool) -> Sheet:
    sheet = workbook.get_sheet_by_name(name, load_merged_cells=has_merges)
    rows = sheet.to_python(skip_empty_area=False)
    # A cell that is merged down a column stores its value in the first row only.
    for (top, left), (bottom, _) in sheet.merged_cell_ranges if has_merges else ():
        for row in rows[top + 1 : bottom + 1]:
            row[left : left + 1] = rows[top][left : left + 1]
    return _clean_rows(enumerate(rows, 1))


def _clean_rows(rows: Iterable[tuple[int, Iterable[object]]]) -> Sheet:
    texts = ((line, list(map(_format_cell, cells))) for line, cells in rows)
    return [(line, cells) for line, cells in texts if any(cells)]


def _format_cell(value: object) -> str:
    return f"{value:.15g}" if isinstance(value, float) else str(value).strip()
