"""Classification of a first row of numbers, such as years or wavelengths, as a header or as data.

A numeric header increases or decreases along the row, and differs from the rows below it.
"""

from typing import Literal, NamedTuple

import numpy as np

from ifsgen.data.tabular.cells import BOOLEAN_UNIT, PERCENT_UNIT, guess_number, parse_cell

type RowRole = Literal["header", "data", "ambiguous"]

# Integers in this range may be years.
MIN_YEAR = 1700
MAX_YEAR = 2200
MIN_WAVELENGTH = 100  # in nanometers or as a wavenumber; data rows of smaller numbers are often monotonic by chance
MIN_COMPARED_ROWS = 5  # the range of fewer rows is too narrow to show that a row is an outlier

# The steps of a long row may vary, as the rounded wavelengths of an instrument do. Those of a short row must be equal.
MIN_LONG_ROW_LENGTH = 8
LONG_ROW_STEP_TOLERANCE = 0.25
SHORT_ROW_STEP_TOLERANCE = 1e-6


class _RowFeatures(NamedTuple):
    """The evidence that a monotonic row of numbers is a header.

    Attributes:
        length: The number of its numeric cells.
        is_outlier: Whether each cell is outside its column's range by more than the width of that range.
        has_years: Whether its cells are years, and it is an outlier or no row below consists of years.
        is_evenly_spaced: Whether its steps are equal, and it is an outlier or no row below has equal steps.
        is_consecutive: Whether its largest step is 1.
        has_wavelengths: Whether all cells are at least `MIN_WAVELENGTH`.
        has_name: Whether its first cell is a word, as in `wavelength,400.5,401.0`.
        has_only_repeated_cells: Whether each cell also occurs below in its column.
    """

    length: int
    is_outlier: bool
    has_years: bool
    is_evenly_spaced: bool
    is_consecutive: bool
    has_wavelengths: bool
    has_name: bool
    has_only_repeated_cells: bool


def classify_first_row(cells: list[str], rows_below: list[list[str]]) -> RowRole:
    """Classify the first row of a table that has no header of words.

    Args:
        cells: The row's cells in the numeric columns.
        rows_below: The cells of the following rows in the same columns.
    """
    if _has_number_like_names(cells, rows_below):
        return "header"
    row = _compute_features(cells, rows_below)
    if row is None:
        return "data"

    # The fewer cells a row has, the more kinds of evidence it needs.
    is_named_axis = row.has_name and (row.has_years or row.is_evenly_spaced)
    is_year_axis = row.length >= 2 and row.has_years and (row.is_outlier or row.is_evenly_spaced or row.is_consecutive)
    is_outlying_axis = row.length >= 3 and row.is_outlier and (row.is_evenly_spaced or row.has_wavelengths)
    is_wavelength_axis = row.length >= 4 and row.has_wavelengths and row.is_evenly_spaced
    if is_named_axis or is_year_axis or is_outlying_axis or is_wavelength_axis:
        return "header"

    # A row of ratings may be 1, 2, 3, 4, 5 by chance, but then its cells occur again below.
    if row.length >= 5 and row.is_evenly_spaced and not row.has_only_repeated_cells:
        return "ambiguous"
    if row.is_outlier and (row.has_years or (row.has_wavelengths and row.length >= 2)):
        return "ambiguous"
    return "data"


def is_second_header(cells: list[str], rows_below: list[list[str]]) -> bool:
    """Return whether the row below a header of words is also a header, which requires stronger evidence.

    The arguments are those of `classify_first_row`.
    """
    row = _compute_features(cells, rows_below)
    if row is None or not row.is_outlier or row.length < 2 or len(rows_below) < MIN_COMPARED_ROWS:
        return False
    return row.has_years or (row.is_evenly_spaced and row.has_wavelengths)


def _compute_features(cells: list[str], rows_below: list[list[str]]) -> _RowFeatures | None:
    """Return None if the row is not monotonic, or there are no rows to compare it with."""
    values = _parse_row(cells)
    if not rows_below or not _is_monotonic(values):
        return None

    values_below = np.array([_parse_row(row) for row in rows_below])
    minima = np.fmin.reduce(values_below)
    maxima = np.fmax.reduce(values_below)
    widths = maxima - minima
    is_outlier = bool(((values > maxima + widths) | (values < minima - widths)).all())

    values_below = values_below[:, np.isfinite(values)]
    values = values[np.isfinite(values)]
    return _RowFeatures(
        length=len(values),
        is_outlier=is_outlier,
        has_years=_has_only_years(values) and (is_outlier or not any(map(_has_only_years, values_below))),
        is_evenly_spaced=_is_evenly_spaced(values) and (is_outlier or not any(map(_is_evenly_spaced, values_below))),
        is_consecutive=bool(np.abs(np.diff(values)).max(initial=0) == 1),
        has_wavelengths=bool(values.min() >= MIN_WAVELENGTH),
        has_name=any(guess_number(cell) is None for cell in cells),
        has_only_repeated_cells=bool((values_below == values).any(axis=0).all()),
    )


def _has_number_like_names(cells: list[str], rows_below: list[list[str]]) -> bool:
    """Detect names that parse as numbers: `(1),(2)`, or `5%,95%` or `True,False` above plain numbers."""
    if cells == [f"({index + 1})" for index in range(len(cells))]:
        return True
    if not rows_below:
        return False
    return any(
        unit in (PERCENT_UNIT, BOOLEAN_UNIT) and all(_guess_unit(row[index]) != unit for row in rows_below)
        for index, unit in enumerate(map(_guess_unit, cells))
    )


def _guess_unit(cell: str) -> str:
    return parse_cell(cell, ".").unit or parse_cell(cell, ",").unit


def _parse_row(cells: list[str]) -> np.ndarray:
    """Parse `cells`, with NaN for words and for missing and infinite values."""
    values = np.array([guess_number(cell) for cell in cells], dtype=np.float64)
    return np.where(np.isfinite(values), values, np.nan)


def _is_monotonic(values: np.ndarray) -> bool:
    """Test for strict monotonicity. Only the first of several values may be NaN: it is above the row labels."""
    if np.isnan(values[1:]).any() or np.isnan(values[-1]):
        return False
    steps = np.diff(values[np.isfinite(values)])
    return bool((steps > 0).all() or (steps < 0).all())


def _has_only_years(values: np.ndarray) -> bool:
    return bool(((values >= MIN_YEAR) & (values <= MAX_YEAR) & (values == np.rint(values))).all())


def _is_evenly_spaced(values: np.ndarray) -> bool:
    steps = np.diff(values)
    if len(steps) < 2 or steps[0] == 0:
        return False
    tolerance = LONG_ROW_STEP_TOLERANCE if len(values) >= MIN_LONG_ROW_LENGTH else SHORT_ROW_STEP_TOLERANCE
    return bool((np.abs(steps - steps.mean()) <= tolerance * abs(steps.mean())).all())
