"""Inference of the `Column` that describes a pandas Series."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ifsgen.data.limits import MIN_GROUP_SIZE
from ifsgen.data.tabular import dates, identifiers
from ifsgen.data.tabular.cells import BOOLEAN_VALUES, MISSING_VALUES, guess_number, is_missing
from ifsgen.data.tabular.rounding import infer_decimals
from ifsgen.data.tabular.schema import NUMERIC_KINDS, Column, format_cell
from ifsgen.data.tabular.table_source import TableSource
from ifsgen.errors import IfsgenError

if TYPE_CHECKING:
    import pandas as pd

DECIMAL_NUMBER_PATTERN = re.compile(r"[-+]?\d+(?:[.,](?P<fraction>\d+))?")
NUMBER_WITH_UNIT_PATTERN = re.compile(r"-?(?:0|[1-9]\d*)(?:\.\d+)?(?P<unit> ?(?:[^\W\d_]|°)[^\d\s]{0,9})")
INTEGER_PATTERN = re.compile(r"0|-?[1-9]\d{0,14}")  # no leading zeros, and exact in float64

SAMPLE_SIZE = 2000  # cells that decide whether a column of strings holds labels or numbers
MAX_CODE_LEVELS = 30  # a column with so few distinct cells, such as `3+` or `4 GB`, is a category
# A column of numbers with this many distinct non-numeric cells, in this fraction of its rows, holds codes, not typos.
MIN_CODE_COUNT = 10
MIN_CODE_FRACTION = 0.05
# Integers outside these years are not read as dates.
MIN_COMPACT_DATE = 1900_01_01
MAX_COMPACT_DATE = 2100_12_31

# The `Column.dtype` of an object column, for each result of `pandas.api.types.infer_dtype`.
OBJECT_DTYPES = {
    "decimal": "decimal",
    "date": "date",
    "time": "time",
    "datetime": "datetime64[us]",
    "timedelta": "timedelta64[us]",
    "integer": "Int64",
    "floating": "float64",
    "mixed-integer-float": "float64",
}


@dataclass
class Exclusion:
    """The decision not to model a column. `reason` is a phrase for the user, such as "an ID"."""

    reason: str


def infer_column(cells: pd.Series, source: TableSource, index: int, stated_type: str | None) -> Column | Exclusion:
    """Infer the type of a column. The caller sets the `name` of the result.

    Args:
        cells: The column's cells.
        source: The table that contains the column.
        index: The column's index in `source`.
        stated_type: The kind or date format that the user gave for the column, if any.

    Raises:
        IfsgenError: If the cells cannot have `stated_type`, or their date format is ambiguous.
    """
    return _ColumnInference(cells, source, index, stated_type).infer()


def is_label_column(cells: list[str]) -> bool:
    """Return whether text `cells` are words or codes, as opposed to numbers with a few typos.

    Examples of codes are `007` with its leading zeros, `3+` among a few levels, and `A/5 21171` among ticket numbers.
    """
    present_cells = [cell.strip() for cell in cells if not is_missing(cell)]
    distinct_cells = set(present_cells)
    words = {cell for cell in distinct_cells if guess_number(cell) is None}
    if not words:
        has_leading_zeros = any(len(cell) > 2 and cell.startswith("0") for cell in distinct_cells)
        return has_leading_zeros and all(cell.isdecimal() for cell in distinct_cells)

    word_row_count = sum(cell in words for cell in present_cells)
    word_fraction = word_row_count / len(present_cells)
    has_many_codes = len(words) >= MIN_CODE_COUNT and word_fraction >= MIN_CODE_FRACTION
    has_repeated_codes = word_row_count >= MIN_GROUP_SIZE * len(words) and len(distinct_cells) <= MAX_CODE_LEVELS
    return word_fraction > 0.5 or has_many_codes or has_repeated_codes


class _ColumnInference:
    """The state that the steps of `infer_column` share."""

    def __init__(self, cells: pd.Series, source: TableSource, index: int, stated_type: str | None) -> None:
        import pandas as pd

        self.cells = cells
        self.source = source
        self.index = index
        self.stated_type = stated_type
        self.name = source.header[index].strip() if source.header else None
        self.object_type = pd.api.types.infer_dtype(cells) if cells.dtype == object else ""
        self.dtype = _get_dtype_name(cells, self.object_type)

        # A column is not excluded as an ID if the user asked for it, or if it is part of an array from Python.
        is_requested = stated_type is not None or source.requested_columns is not None
        self.detects_ids = not is_requested and (source.from_file or source.header is not None)

    def infer(self) -> Column | Exclusion:
        if self.detects_ids and (reason := identifiers.check_column_name(self.name, self.index == 0)):
            return Exclusion(reason)
        if self._has_unsupported_cells():
            return self._exclude_unsupported_column()

        stated_type = self.stated_type
        dtype_kind = self.cells.dtype.kind
        if stated_type is not None and "%" in stated_type:
            return Column("", "date", self.dtype, date_format=stated_type)
        if stated_type == "category" or (stated_type is None and self.cells.dtype == "category"):
            return self._infer_category()
        if dtype_kind in "mM" or self.object_type in ("date", "time", "datetime", "timedelta"):
            return self._infer_typed_date()
        if stated_type == "boolean" or (stated_type is None and (dtype_kind == "b" or self.object_type == "boolean")):
            return self._infer_boolean()
        if dtype_kind in "biuf":
            return self._infer_from_numbers(Column("", dtype=self.dtype))
        return self._infer_from_text()

    def _has_unsupported_cells(self) -> bool:
        if self.object_type == "mixed":  # lists, dicts and arrays are unhashable
            return any(cell.__hash__ is None for cell in self.cells)
        return self.cells.dtype.kind == "c" or self.object_type in ("complex", "bytes")

    def _exclude_unsupported_column(self) -> Exclusion:
        if self.stated_type or self.source.requested_columns:
            raise IfsgenError(
                f"{self._format_column()} contains neither numbers nor text; exclude it, or if it contains vectors, "
                "stack them into an array, as in an .npy file."
            )
        return Exclusion("neither numbers nor text")

    def _infer_typed_date(self) -> Column:
        if self.stated_type not in (None, "date"):
            raise IfsgenError(
                f"{self._format_column()} contains dates and cannot have the type {self.stated_type}; remove its type."
            )
        date_format = dates.FRACTIONAL_TIME_FORMAT if self.object_type == "time" else None
        return Column("", "date", self.dtype, date_format=date_format)

    def _infer_boolean(self) -> Column:
        raw_cells = self.source.raw_cells.get(self.index, ())
        spellings = {BOOLEAN_VALUES[cell.lower()]: cell for cell in raw_cells if cell.lower() in BOOLEAN_VALUES}

        if not self.source.is_text and (self.cells.dtype.kind == "b" or self.dtype == "object"):
            dtype = self.dtype
        else:
            dtype = "boolean" if self.cells.isna().any() else "bool"
        return Column("", "boolean", dtype, levels=[spellings.get(0, "False"), spellings.get(1, "True")])

    def _infer_category(self) -> Column | Exclusion:
        counts = self.cells.value_counts(sort=False)
        counts = counts[counts > 0]  # a categorical also lists its unused categories
        # Levels are stored as JSON.
        labels = [label if isinstance(label, str | int | float) else str(label) for label in counts.index.tolist()]

        if self.stated_type is None and labels:
            reason = identifiers.check_categorical_column(self.name, list(map(str, labels)), counts.to_numpy())
            if reason:
                return Exclusion(reason)

        # Labels with the same text, such as 3 and "3", are one level.
        common_labels = (label for label, count in zip(labels, counts, strict=True) if count >= MIN_GROUP_SIZE)
        levels = list({format_cell(label): label for label in common_labels}.values())
        if not levels:
            return Exclusion(f"no value occurs in {MIN_GROUP_SIZE} rows")
        if self.dtype == "category":
            return Column("", "category", self.dtype, levels=levels, ordered=bool(self.cells.cat.ordered))
        return self._build_unordered_category(levels)

    def _build_unordered_category(self, levels: list[Any]) -> Column:
        if not self.source.is_text:
            is_typed = self.cells.dtype.kind in "biuf" or self.cells.dtype == "string"
            dtype = self.dtype if is_typed else "object"
        elif all(INTEGER_PATTERN.fullmatch(format_cell(level)) for level in levels):
            levels = [int(level) for level in levels]
            dtype = self._get_integer_dtype(self.dtype)
        else:
            dtype = "str"
        numbers_first = sorted(levels, key=lambda level: (isinstance(level, str), level))
        return Column("", "category", dtype, levels=numbers_first)

    def _infer_from_text(self) -> Column | Exclusion:
        """Infer the type of strings or other objects, which may spell durations, dates, labels or numbers."""
        import pandas as pd

        distinct_cells = self.cells.dropna().unique().tolist()
        text = pd.Series([format_cell(cell).strip() for cell in distinct_cells], dtype=object)
        text = text[~text.str.lower().isin(MISSING_VALUES)]
        unit = _find_common_unit(text) if len(text) > MAX_CODE_LEVELS else ""

        if not unit and self.stated_type not in NUMERIC_KINDS:
            if dates.is_duration_column(text):
                return Column("", "date", "timedelta64[us]")
            if date_format := self._infer_date_format(text):
                return Column("", "date", self.dtype, date_format=date_format)
            if self.stated_type is None and self._has_labels(text):
                return self._infer_category()

        decodes_to_float = self.dtype == "category" or (self.source.is_text and not unit)
        return self._infer_from_numbers(Column("", dtype="float64" if decodes_to_float else self.dtype, unit=unit))

    def _has_labels(self, distinct_text: pd.Series) -> bool:
        if self.source.is_text:  # the parser has already converted the numeric columns
            return True
        sample = self.cells.iloc[:: max(1, len(self.cells) // SAMPLE_SIZE)].dropna().tolist()
        if is_label_column([format_cell(cell) for cell in sample]):
            return True
        return bool(distinct_text.str.lower().isin(BOOLEAN_VALUES).all())

    def _infer_date_format(self, distinct_text: pd.Series) -> str | None:
        formats = dates.infer_date_formats(distinct_text)
        if len(formats) > 1:
            options = " or ".join(self.source.format_type_option(self.index, date_format) for date_format in formats)
            raise IfsgenError(
                f"{self.source.name}: {distinct_text.iloc[0]!r} in column {self.source.get_column_name(self.index)!r} "
                f"may start with the day or the month; add {options}."
            )
        return formats[0] if formats else None

    def _infer_from_numbers(self, column: Column) -> Column | Exclusion:
        """Complete `column`, which has a `dtype` and a `unit`. Numbers may also be dates or IDs."""
        values = column.encode(self.cells)
        values = values[np.isfinite(values)]

        if (self.detects_ids or self.stated_type == "date") and _is_compact_date_column(values):
            dtype = self._get_integer_dtype(column.dtype)
            return replace(column, kind="date", date_format=dates.COMPACT_DATE_FORMAT, dtype=dtype)
        if self.stated_type == "date":
            raise IfsgenError(
                f"{self._format_column()} has no known date format; "
                f"specify it, as in {self.source.format_type_option(self.index, '%d.%m.%Y')}."
            )
        if self.detects_ids and (reason := identifiers.check_numeric_column(self.name, values)):
            return Exclusion(reason)

        if self.stated_type == "continuous":
            return replace(column, kind="continuous", dtype=column.dtype if self.cells.dtype.kind == "f" else "float64")
        return self._infer_rounding(column, values)

    def _infer_rounding(self, column: Column, values: np.ndarray) -> Column:
        """Set the `kind`, `decimals` and `padded` of a numeric `column` from its finite `values`."""
        decimals: int | None = 0
        if self.stated_type != "integer":
            decimals = infer_decimals(values.astype(np.float32) if column.is_float32 else values)
        inferred_kind = "integer" if decimals == 0 else "number"
        column = replace(column, kind=self.stated_type or inferred_kind, decimals=decimals)

        if decimals is not None and self.stated_type != "integer":
            padded_decimals = _find_fixed_decimals(self.source.raw_cells.get(self.index, []))
            if padded_decimals >= max(1, decimals):
                return replace(column, decimals=padded_decimals, padded=True)

        if decimals == 0 and not column.unit:
            column.dtype = self._get_integer_dtype(column.dtype)
        if column.dtype in ("bool", "boolean"):
            column.dtype = "float64"
        return column

    def _get_integer_dtype(self, original_dtype: str) -> str:
        """Return the dtype for a column of integers. Text has none, and gets the one that `pandas.read_csv` gives."""
        if not self.source.is_text:
            return original_dtype
        return "float64" if self.cells.isna().any() else "int64"

    def _format_column(self) -> str:
        return f"column {self.source.get_column_name(self.index)!r} of {self.source.name}"


def _get_dtype_name(cells: pd.Series, object_type: str) -> str:
    """Return a name from which `Column.decode` can rebuild the dtype of `cells`."""
    import pandas as pd

    if object_type in OBJECT_DTYPES:
        return OBJECT_DTYPES[object_type]
    try:
        pd.api.types.pandas_dtype(str(cells.dtype))
    except (TypeError, NotImplementedError):  # for example, a time zone that has no name
        return {"M": "datetime64[us]", "O": "object"}.get(cells.dtype.kind, "float64")
    return str(cells.dtype)


def _find_common_unit(cells: pd.Series) -> str:
    """Return the unit that follows a number in every cell, or the empty string if there is none."""
    units = (match["unit"] if match else "" for match in map(NUMBER_WITH_UNIT_PATTERN.fullmatch, cells))
    first_unit = next(units)
    return first_unit if first_unit and all(unit == first_unit for unit in units) else ""


def _find_fixed_decimals(raw_cells: list[str]) -> int:
    """Return the number of decimals with which all plain numbers in `raw_cells` are written, or 0 if it varies."""
    matches = map(DECIMAL_NUMBER_PATTERN.fullmatch, raw_cells)
    decimal_counts = {len(match["fraction"] or "") for match in matches if match}
    return decimal_counts.pop() if len(decimal_counts) == 1 else 0


def _is_compact_date_column(values: np.ndarray) -> bool:
    """Return whether all `values` are valid dates such as 20240131. A constant column is not evidence of dates."""
    import pandas as pd

    if not len(values) or not MIN_COMPACT_DATE <= values.min() < values.max() <= MAX_COMPACT_DATE:
        return False
    if (values % 1).any():
        return False
    distinct_text = pd.Series(np.unique(values).astype(np.int64).astype(str))
    return bool(np.isfinite(dates.parse_timestamps(distinct_text, dates.COMPACT_DATE_FORMAT)).all())
