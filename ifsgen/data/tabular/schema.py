"""The types of a table's columns, and the conversion between their cells and float64 values.

The rest of the library sees only the encoded values, with NaN for missing ones. `encode` converts cells to values,
and `decode` converts values to cells of the original type.
"""

from __future__ import annotations

import unicodedata
from dataclasses import asdict, dataclass, field
from decimal import Decimal
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from ifsgen.data.tabular import dates
from ifsgen.data.tabular.cells import is_missing
from ifsgen.errors import IfsgenError

if TYPE_CHECKING:
    import pandas as pd

NUMERIC_KINDS = ("boolean", "integer", "number", "continuous")
COLUMN_KINDS = ("category", *NUMERIC_KINDS, "date")
RARE_CATEGORY = -1.0  # the encoded value of every category that is not among a column's levels
MAX_QUOTED_LENGTH = 40  # characters of a cell in an error message, which must fit on one line
# The fields of `Column` that have a different key in `data.json`.
STORED_KEYS = {"date_format": "form"}


@dataclass
class Column:
    """The type of one column, which determines how its cells are encoded and decoded.

    Attributes:
        name: The column's name in files and reports.
        kind: One of `COLUMN_KINDS`. A category is encoded as its index in `levels`, and a date as seconds.
        dtype: The name of its pandas dtype, or `decimal`, `date` or `time` for Python objects of those classes.
        label: Its label in the user's DataFrame, if that differs from `name`.
        levels: The values of a category that are not rare, or the spellings of false and true of a boolean.
        ordered: Whether a pandas categorical is ordered.
        decimals: The number of decimals of its numbers, or of its dates' seconds. None if they are unrounded.
        padded: Whether text output includes trailing zeros, as in `3.20`, or, for a date, the time of day.
        date_format: The `strftime` format of dates that were given as text.
        unit: The suffix of numbers that were given as text, such as `" mm"` in `3.5 mm`.
    """

    name: str
    kind: str = "number"
    dtype: str = "float64"
    label: str | int | float | None = None
    levels: list[Any] = field(default_factory=list)
    ordered: bool = False
    decimals: int | None = None
    padded: bool = False
    date_format: str | None = None
    unit: str = ""

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """Create a column from the result of `to_json`."""
        field_names = {key: field_name for field_name, key in STORED_KEYS.items()}
        return cls(**{field_names.get(key, key): value for key, value in stored.items()})

    def to_json(self) -> dict[str, Any]:
        """Return the column as it is stored in `data.json`."""
        return {STORED_KEYS.get(field_name, field_name): value for field_name, value in asdict(self).items()}

    @property
    def is_category(self) -> bool:
        """Whether the encoded values are indices into `levels`."""
        return self.kind in ("category", "boolean")

    @property
    def is_duration(self) -> bool:
        """Whether the cells are time differences, not points in time."""
        return self.dtype.startswith(("timedelta", "duration"))

    @property
    def is_float32(self) -> bool:
        """Whether the dtype is NumPy's, pandas' or Arrow's float32."""
        return self.dtype.lower().startswith("float32")

    @property
    def is_numeric(self) -> bool:
        """Whether a numeric array can hold the decoded cells."""
        if self.kind == "category":
            return not any(isinstance(level, str) for level in self.levels)
        return self.kind != "date"

    def encode(self, cells: pd.Series) -> np.ndarray:
        """Convert `cells` to float64 values, of shape `(row_count,)`.

        Both missing and invalid cells become NaN; `find_invalid_cells` distinguishes them. A category that is not in
        `levels` becomes `RARE_CATEGORY`.
        """
        import pandas as pd

        if self.kind == "date" and cells.dtype.kind in "mM":
            return dates.to_seconds(cells)
        if self.kind in NUMERIC_KINDS and cells.dtype.kind in "biuf":
            values = cells.to_numpy(np.float64, na_value=np.nan)
            if self.is_float32 and self.decimals is not None:
                return values.round(self.decimals)  # float32's 0.1 is 0.10000000149 in float64
            return values

        # Each distinct cell is parsed once.
        indices, distinct_cells = pd.factorize(cells)
        text = pd.Series([format_cell(cell) for cell in distinct_cells.tolist()], dtype=object)
        if self.kind == "category":
            distinct_values = self._encode_categories(text)
        elif self.kind == "date":
            distinct_values = self._encode_dates(text.str.strip())
        else:
            distinct_values = self._encode_numbers(text)
        # A missing cell has the index -1, which selects the appended NaN.
        return np.append(distinct_values, np.nan)[indices]

    def find_invalid_cells(self, cells: pd.Series, values: np.ndarray) -> np.ndarray:
        """Return the indices of the `cells` that are neither missing nor valid, given `values = encode(cells)`."""
        is_invalid = np.isnan(values) & cells.notna().to_numpy()
        is_invalid[is_invalid] = [not is_missing(str(cell)) for cell in cells[is_invalid]]
        if self.kind == "boolean":
            is_invalid |= (values != 0) & (values != 1) & ~np.isnan(values)
        return np.flatnonzero(is_invalid)

    def decode(self, values: np.ndarray) -> pd.Series:
        """Convert `values`, of shape `(row_count,)`, to a Series of the column's `dtype`."""
        import pandas as pd

        if self.kind == "category":
            return self._decode_categories(values)
        if self.kind == "date":
            return self._decode_dates(values)
        if self.kind == "boolean" and self.dtype == "object":
            return pd.Series(np.where(np.isnan(values), np.array(None), values == 1), dtype=object)
        return self._decode_numbers(values)

    def _encode_categories(self, text: pd.Series) -> np.ndarray:
        # An exact spelling takes precedence over a normalized one.
        spellings = [format_cell(level) for level in self.levels]
        level_indices = {_normalize_category(spelling): index for index, spelling in enumerate(spellings)}
        level_indices |= {spelling: index for index, spelling in enumerate(spellings)}

        keys = (cell if cell in level_indices else _normalize_category(cell) for cell in text)
        return np.array([level_indices.get(key, RARE_CATEGORY) for key in keys], np.float64)

    def _encode_dates(self, text: pd.Series) -> np.ndarray:
        """Parse `text` in `date_format`. ISO 8601 is always accepted, and a time of day may have any time format."""
        import pandas as pd

        if self.is_duration:
            return dates.to_seconds(pd.to_timedelta(text, errors="coerce"))

        formats = [self.date_format] if self.date_format else []
        if self.date_format in dates.TIME_FORMATS:
            formats += dates.TIME_FORMATS

        seconds = np.full(len(text), np.nan)
        for date_format in formats:
            is_unparsed = np.isnan(seconds)
            if is_unparsed.any():
                seconds[is_unparsed] = dates.parse_timestamps(text[is_unparsed], date_format)

        is_unparsed = np.isnan(seconds)
        if is_unparsed.any():
            timestamps = pd.to_datetime(text[is_unparsed], format="ISO8601", errors="coerce", utc=True)
            seconds[is_unparsed] = dates.to_seconds(timestamps)
        return seconds

    def _encode_numbers(self, text: pd.Series) -> np.ndarray:
        boolean_digits = {"false": "0", "true": "1"}
        boolean_digits |= {spelling.lower(): str(index) for index, spelling in enumerate(self.levels)}
        numbers = (boolean_digits.get(cell.strip().lower(), cell.removesuffix(self.unit)) for cell in text)
        return np.array([_parse_float(number) for number in numbers], np.float64)

    def _decode_categories(self, values: np.ndarray) -> pd.Series:
        import pandas as pd

        indices = np.where(np.isnan(values), -1, values).astype(np.intp)  # pandas reads -1 as missing
        if self.dtype == "category":
            return pd.Series(pd.Categorical.from_codes(indices, self.levels, self.ordered))
        cells = pd.Series(self.levels, dtype=self.dtype).array.take(indices, allow_fill=True)
        return pd.Series(cells, dtype=object if self.dtype == "object" else None)

    def _decode_dates(self, seconds: np.ndarray) -> pd.Series:
        import pandas as pd

        seconds = seconds.round(dates.MAX_SECOND_DECIMALS if self.decimals is None else self.decimals)
        if self.dtype in ("date", "time"):
            timestamps = dates.to_timestamps(seconds)
            objects = timestamps.date if self.dtype == "date" else timestamps.time
            return pd.Series(np.where(np.isnan(seconds), np.array(None), objects))

        dtype = pd.api.types.pandas_dtype(self.dtype)
        if self.date_format:
            text = pd.Series(dates.format_timestamps(seconds, self.date_format, self.decimals), dtype=object)
            cells = pd.to_numeric(text) if dtype.kind in "iuf" else text  # a date such as 20240131 is a number
            return cells.astype(dtype)
        if dtype.kind == "m":
            return pd.Series(dates.to_timedeltas(seconds)).astype(dtype)

        # A sampled local time may occur twice, or not at all, on a day when daylight saving time changes.
        is_daylight_saving = np.ones(len(seconds), bool)
        timestamps = dates.to_timestamps(seconds).tz_localize(
            dates.get_time_zone(dtype), ambiguous=is_daylight_saving, nonexistent="shift_forward"
        )
        return pd.Series(timestamps).astype(dtype)

    def _decode_numbers(self, values: np.ndarray) -> pd.Series:
        import pandas as pd

        if self.decimals is not None:
            values = values.round(self.decimals) + 0.0  # adding zero converts -0.0 to 0.0
        if self.dtype not in ("decimal", "object", "str", "string"):
            return pd.Series(_clip_to_integer_dtype(values, self.dtype)).astype(self.dtype)

        format_spec = "" if self.decimals is None else f".{self.decimals}f"
        text = [None if np.isnan(value) else format(value, format_spec) + self.unit for value in values.tolist()]
        if self.dtype == "decimal":
            return pd.Series([None if cell is None else Decimal(cell) for cell in text], dtype=object)
        return pd.Series(text, dtype=self.dtype)


@dataclass
class Schema:
    """The columns of a table.

    Attributes:
        columns: One `Column` for each column of the encoded array.
        is_frame: Whether `decode` returns a DataFrame instead of an array.
    """

    columns: list[Column]
    is_frame: bool = False

    @classmethod
    def from_names(cls, names: list[str] | None, column_count: int) -> Self:
        """Create a schema of unrounded numbers. Without `names`, there are `column_count` columns `x0`, `x1`, …."""
        return cls([Column(name) for name in names or [f"x{index}" for index in range(column_count)]])

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """Create a schema from the result of `to_json`."""
        return cls([Column.from_json(column) for column in stored["columns"]], stored["is_frame"])

    def to_json(self) -> dict[str, Any]:
        """Return the schema as it is stored in `data.json`."""
        return {"columns": [column.to_json() for column in self.columns], "is_frame": self.is_frame}

    @property
    def names(self) -> list[str]:
        """The names of the columns."""
        return [column.name for column in self.columns]

    @property
    def is_numeric(self) -> bool:
        """Whether a numeric array can hold the decoded table."""
        return all(column.is_numeric for column in self.columns)

    def encode(self, frame: pd.DataFrame, by_name: bool) -> np.ndarray:
        """Convert `frame` to float64 values, of shape `(row_count, column_count)`.

        Args:
            frame: A table that has this schema's columns.
            by_name: Whether to match columns by name, ignoring additional ones, instead of by position.

        Raises:
            IfsgenError: If a column is absent, or a cell is infinite or invalid for its column.
        """
        if by_name:
            frame = self._select_columns_by_name(frame)
        elif frame.shape[1] != len(self.columns):
            raise IfsgenError(
                f"the model takes rows of shape {(len(self.columns),)}, got {frame.shape[1:]}; reshape the data."
            )

        values = np.empty(frame.shape)
        for index, column in enumerate(self.columns):
            cells = to_supported_dtype(frame.iloc[:, index])
            column_values = column.encode(cells)
            invalid_rows = [*column.find_invalid_cells(cells, column_values), *np.flatnonzero(np.isinf(column_values))]
            if invalid_rows:
                raise IfsgenError(
                    f"row {invalid_rows[0]} (counting from 0): {quote_cell(cells.iloc[invalid_rows[0]])} is not "
                    f"a valid value of the {column.kind} column {column.name!r}; correct it."
                )
            values[:, index] = column_values
        return values

    def decode(self, values: np.ndarray) -> Any:
        """Convert `values`, of shape `(row_count, column_count)`, to a DataFrame if `is_frame`, or else an array."""
        return self.decode_frame(values) if self.is_frame else self.decode_array(values)

    def decode_frame(self, values: np.ndarray) -> pd.DataFrame:
        """Convert `values` to a DataFrame with the original labels and dtypes."""
        import pandas as pd

        cells = {index: column.decode(values[:, index]) for index, column in enumerate(self.columns)}
        frame = pd.DataFrame(cells, copy=False)
        frame.columns = [column.name if column.label is None else column.label for column in self.columns]
        return frame

    def decode_array(self, values: np.ndarray) -> np.ndarray:
        """Replace the category indices in `values` by their levels. The schema must satisfy `is_numeric`."""
        category_indices = [index for index, column in enumerate(self.columns) if column.kind == "category"]
        if not category_indices:
            return values
        decoded = np.array(values, np.float64, order="C")
        for index in category_indices:
            decoded[:, index] = self.columns[index].decode(values[:, index]).to_numpy(np.float64, na_value=np.nan)
        return decoded

    def _select_columns_by_name(self, frame: pd.DataFrame) -> pd.DataFrame:
        frame_names = make_unique_names([str(label) for label in frame.columns])
        for name in self.names:
            if name not in frame_names:
                raise IfsgenError(f"the table has no column {name!r}; the model was fitted to {self.names}.")
        return frame.iloc[:, [frame_names.index(name) for name in self.names]]


def make_unique_names(header: list[str], indices: list[int] | None = None) -> list[str]:
    """Return distinct names for the columns of `header` at `indices` (default: all), as Parquet readers require.

    >>> make_unique_names(["x", "", "x"])
    ['x.0', '1', 'x.2']
    """
    if indices is None:
        indices = list(range(len(header)))
    names = [header[index].strip() or str(index) for index in indices]
    return [name if names.count(name) == 1 else f"{name}.{index}" for name, index in zip(names, indices, strict=True)]


def to_supported_dtype(cells: pd.Series) -> pd.Series:
    """Convert a sparse column to a dense one, and an Arrow column that pandas cannot compute with to Python objects."""
    import pandas as pd
    import pyarrow as pa

    if isinstance(cells.dtype, pd.SparseDtype):
        return cells.sparse.to_dense()
    if not isinstance(cells.dtype, pd.ArrowDtype):
        return cells

    arrow_type = cells.dtype.pyarrow_dtype
    is_supported = cells.dtype.kind in "biuf" or pa.types.is_temporal(arrow_type)
    return cells if is_supported else pd.Series(pa.array(cells).to_pylist(), cells.index, dtype=object)


def format_cell(value: Any) -> str:
    """Convert a cell to text, such that 3 and 3.0 give the same string."""
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


def quote_cell(value: Any) -> str:
    """Truncate and quote a cell for an error message."""
    return repr(str(value)[:MAX_QUOTED_LENGTH])


def _normalize_category(spelling: str) -> str:
    """Remove differences in case, spacing, Unicode form and final periods, so that `oslo.` matches `Oslo`."""
    return " ".join(unicodedata.normalize("NFKC", spelling).casefold().split()).rstrip(".")


def _parse_float(text: str) -> float:
    if "_" in text:  # float() accepts underscores, and would read the label 2020_01 as 202001
        return np.nan
    try:
        return float(text)
    except ValueError:
        return np.nan


def _clip_to_integer_dtype(values: np.ndarray, dtype: str) -> np.ndarray:
    """Clip `values` to the range of `dtype` and round them down, if `dtype` is an integer type."""
    try:
        limits = np.iinfo(dtype.lower().removesuffix("[pyarrow]"))
    except (ValueError, TypeError):
        return values
    # As a float64, the maximum of a 64-bit type would round up and overflow.
    return values.clip(limits.min, np.nextafter(limits.max + 1, 0)).astype(np.float64) // 1
