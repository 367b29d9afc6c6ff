"""Conversion of one column of a text table to numbers, with checks for invalid cells and mixed units."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from ifsgen.data.tabular.cells import (
    BOOLEAN_UNIT,
    MISSING_VALUES,
    PERCENT_UNIT,
    THOUSANDS_MARKS,
    is_number,
    parse_cell,
)
from ifsgen.data.tabular.schema import format_cell, quote_cell
from ifsgen.data.tabular.table_source import TableSource
from ifsgen.errors import IfsgenError

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa


class NumericColumnParser:
    """Parses a column chunk by chunk. Call `append` for each chunk, and then `build_array`.

    Validation is deferred to `build_array`, because an aggregate row may have its label in a numeric column, and
    aggregate rows can be detected only from the parsed values.

    Attributes:
        invalid_cells: The text of the cells that are not numbers, by row index. Their values are NaN.
    """

    def __init__(self, source: TableSource, column_index: int, decimal_mark: str) -> None:
        self.source = source
        self.column_index = column_index
        self.decimal_mark = decimal_mark
        self.row_count = 0
        self.invalid_cells: dict[int, str] = {}
        self._value_chunks: list[np.ndarray] = []
        self._unit_masks: dict[str, dict[int, np.ndarray]] = {}  # by unit, and then by the first row of the chunk

    def append(self, cells: pa.Array) -> None:
        """Parse the next chunk of the column, an Arrow array of strings."""
        values = _parse_plain_numbers(cells, self.decimal_mark)
        if values is None:
            values = self._parse_formatted_numbers(cells)
        self._value_chunks.append(values)
        self.row_count += len(cells)

    def get_values(self) -> np.ndarray:
        """Return the values of all rows, of shape `(row_count,)`."""
        if len(self._value_chunks) > 1:
            self._value_chunks = [np.concatenate(self._value_chunks)]
        return self._value_chunks[0]

    def get_invalid_text(self) -> pd.Series:
        """Return `invalid_cells` as a Series of `row_count` strings, in which the other rows are missing."""
        import pandas as pd

        return pd.Series(self.invalid_cells, dtype="string[pyarrow]").reindex(range(self.row_count))

    def build_array(self, is_data: np.ndarray, line_numbers: np.ndarray) -> Any:
        """Validate the data rows and return them as float64, as pandas booleans, or as strings if they are text.

        Args:
            is_data: The mask of the rows that are not aggregates, of shape `(row_count,)`.
            line_numbers: The line number of each row, for messages.

        Raises:
            IfsgenError: If a data row has an invalid cell, or the data rows have different units.
        """
        import pandas as pd

        values = self.get_values()
        # A text column is taken for a numeric one if its first rows are all empty.
        starts_empty = not any(self.source.raw_cells[self.column_index])
        if starts_empty and len(self.invalid_cells) > np.isfinite(values).sum():
            numbers_as_text = pd.Series(values).dropna().map(format_cell).astype("string[pyarrow]")
            return self.get_invalid_text().fillna(numbers_as_text).array[is_data]

        self._validate_cells(is_data, line_numbers)
        first_rows = self._find_first_row_of_each_unit(is_data)
        self._validate_units(first_rows, line_numbers)

        if not is_data.all():
            values = values[is_data]
        return pd.array(values, dtype="boolean") if BOOLEAN_UNIT in first_rows else values

    def _parse_formatted_numbers(self, cells: pa.Array) -> np.ndarray:
        """Apply `parse_cell` to each distinct cell, and record the invalid cells and the units."""
        dictionary_array = cells.dictionary_encode()
        indices = dictionary_array.indices.to_numpy()
        distinct_cells = dictionary_array.dictionary.to_pylist()
        values, units = zip(*(parse_cell(cell, self.decimal_mark) for cell in distinct_cells), strict=True)

        is_invalid = np.array([value is None for value in values])[indices]
        for row in np.flatnonzero(is_invalid).tolist():
            self.invalid_cells[self.row_count + row] = distinct_cells[indices[row]]
        for unit in set(units) - {""}:
            self._unit_masks.setdefault(unit, {})[self.row_count] = (np.array(units) == unit)[indices]
        return np.array(values, np.float64)[indices]

    def _validate_cells(self, is_data: np.ndarray, line_numbers: np.ndarray) -> None:
        row = next((row for row in self.invalid_cells if is_data[row]), None)
        if row is None:
            return

        cell = self.invalid_cells[row]
        if is_number(cell):
            remedy = f"the decimal mark was taken to be {self.decimal_mark!r}: use only one, or set data.decimal"
        else:
            remedy = f"correct it, clear it, or add {self.source.format_type_option(self.column_index, 'category')}"
        raise IfsgenError(
            f"{self.source.name}, line {line_numbers[row]}: {quote_cell(cell)} in column "
            f"{self.source.get_column_name(self.column_index)!r} is not a number; {remedy}."
        )

    def _find_first_row_of_each_unit(self, is_data: np.ndarray) -> dict[str, int]:
        """Return the first data row that has each unit, and the first plain number if that conflicts with a unit."""
        first_rows = {}
        is_plain = is_data.copy()
        for unit, chunk_masks in self._unit_masks.items():
            has_unit = np.zeros(self.row_count, bool)
            for start, mask in chunk_masks.items():
                has_unit[start : start + len(mask)] = mask
            has_unit &= is_data
            is_plain &= ~has_unit
            if has_unit.any():
                first_rows[unit] = int(has_unit.argmax())

        # Accounts often give the currency only once, but 13 below 12.5% may mean 13% or 1300%.
        if PERCENT_UNIT in first_rows or BOOLEAN_UNIT in first_rows:
            values = self.get_values()
            unambiguous_values = [0] if PERCENT_UNIT in first_rows else [0, 1]
            is_conflicting = is_plain & ~np.isnan(values) & ~np.isin(values, unambiguous_values)
            if is_conflicting.any():
                first_rows["a plain number"] = int(is_conflicting.argmax())
        return first_rows

    def _validate_units(self, first_rows: dict[str, int], line_numbers: np.ndarray) -> None:
        if len(first_rows) <= 1:
            return
        first_unit, second_unit = sorted(first_rows, key=first_rows.__getitem__)[:2]
        raise IfsgenError(
            f"{self.source.name}, line {line_numbers[first_rows[second_unit]]}: column "
            f"{self.source.get_column_name(self.column_index)!r} has {second_unit} here and {first_unit} on line "
            f"{line_numbers[first_rows[first_unit]]}; use one unit in the whole column."
        )


def _parse_plain_numbers(cells: pa.Array, decimal_mark: str) -> np.ndarray | None:
    """Parse `cells` with Arrow, which is much faster than `parse_cell`. Return None unless all are plain or missing."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if decimal_mark == ",":
        if pc.any(pc.match_substring(cells, THOUSANDS_MARKS[decimal_mark])).as_py():
            return None
        cells = pc.replace_substring(cells, ",", ".")

    cells = pc.ascii_rtrim_whitespace(cells)
    is_missing = pc.is_in(cells, _get_missing_value_set())
    if is_missing.true_count:
        cells = pc.if_else(is_missing, None, cells)
    try:
        return cells.cast(pa.float64()).to_numpy(zero_copy_only=False, writable=True)
    except pa.ArrowInvalid:
        return None


@cache
def _get_missing_value_set() -> pa.Array:
    """Return the common spellings of missing values. Other capitalizations are left to `parse_cell`."""
    import pyarrow as pa

    return pa.array({*MISSING_VALUES, *(value.upper() for value in MISSING_VALUES), "None"}, pa.large_string())
