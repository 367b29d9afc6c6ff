"""Conversion of one sheet of an Excel or OpenDocument workbook to CSV.

This module calls python-calamine directly, because `pandas.read_excel` reports neither hidden sheets nor merged cells.
"""

from __future__ import annotations

import csv
import io
import zipfile
from datetime import date, datetime, time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ifsgen.data.formatting import format_error, format_list
from ifsgen.data.limits import MIN_ROWS
from ifsgen.data.tabular.delimited.text_files import encode_lines, validate_text_size
from ifsgen.errors import IfsgenError

if TYPE_CHECKING:
    from python_calamine import CalamineWorkbook

type SheetRows = list[list[Any]]


def convert_workbook_to_csv(path: Path) -> tuple[bytes, list[str]]:
    """Convert the first visible sheet that has `MIN_ROWS` nonempty rows, or else the longest visible sheet.

    Returns:
        The sheet as UTF-8 CSV with one record for each row, and the notes for the user.

    Raises:
        IfsgenError: If the file is too large, damaged or encrypted.
    """
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        _validate_workbook_size(path)
        # Given a file object, calamine detects the format from the content, so a wrong suffix does no harm.
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as workbook:
            sheet_names = _list_visible_sheets(workbook)
            selected_name, rows = _select_sheet(workbook, sheet_names)
    except (CalamineError, zipfile.BadZipFile) as error:
        raise IfsgenError(
            f"{path} cannot be read as a workbook ({format_error(error)}); save it without a password, or as .csv."
        ) from None

    other_names = [repr(name) for name in sheet_names if name != selected_name]
    notes = [f"Read the sheet {selected_name!r} of {path}, and not {format_list(other_names)}."] if other_names else []

    text = io.StringIO()
    columns = [_normalize_column(cells) for cells in zip(*rows, strict=True)]
    csv.writer(text).writerows(zip(*columns, strict=True))
    return encode_lines(text.getvalue()), notes


def _validate_workbook_size(path: Path) -> None:
    validate_text_size(path.stat().st_size, path)
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            validate_text_size(sum(member.file_size for member in archive.infolist()), path)


def _list_visible_sheets(workbook: CalamineWorkbook) -> list[str]:
    from python_calamine import SheetTypeEnum, SheetVisibleEnum

    return [
        sheet.name
        for sheet in workbook.sheets_metadata
        if sheet.typ == SheetTypeEnum.WorkSheet and sheet.visible == SheetVisibleEnum.Visible
    ]


def _select_sheet(workbook: CalamineWorkbook, sheet_names: list[str]) -> tuple[str, SheetRows]:
    longest_name = ""
    longest_rows: SheetRows = []
    for name in sheet_names:
        rows = _read_sheet(workbook, name)
        if sum(any(cell != "" for cell in row) for row in rows) >= MIN_ROWS:
            return name, rows
        if len(rows) > len(longest_rows):
            longest_name = name
            longest_rows = rows
    return longest_name, longest_rows


def _read_sheet(workbook: CalamineWorkbook, name: str) -> SheetRows:
    """Read a sheet from cell A1. A cell that is merged down a column is stored once, and copied to all its rows."""
    from python_calamine import MergedCellsNotSupported

    try:
        sheet = workbook.get_sheet_by_name(name, load_merged_cells=True)
        merged_ranges = sheet.merged_cell_ranges
    except MergedCellsNotSupported:  # OpenDocument
        sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
        merged_ranges = []

    rows: SheetRows = sheet.to_python(skip_empty_area=False)
    for (top, left), (bottom, right) in merged_ranges:
        for row in rows[top + 1 : bottom + 1]:
            if left == right and left < len(row):
                row[left] = rows[top][left]
    return rows


def _normalize_column(cells: tuple[Any, ...]) -> list[Any]:
    """Convert whole floats to integers, and give all dates one format: with a time of day only if any has one."""
    has_times = any(isinstance(cell, datetime) and cell.time() != time() for cell in cells)
    return [_normalize_cell(cell, has_times) for cell in cells]


def _normalize_cell(cell: Any, has_times: bool) -> Any:
    if isinstance(cell, float):
        return int(cell) if cell.is_integer() else cell
    if isinstance(cell, datetime):
        return cell if has_times else cell.date()
    if isinstance(cell, date) and has_times:
        return datetime.combine(cell, time())
    return cell
