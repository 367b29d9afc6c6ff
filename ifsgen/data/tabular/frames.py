"""Conversion of a DataFrame, from the user or from a file, to a `Dataset` of encoded values with a `Schema`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ifsgen.data.dataset import Dataset
from ifsgen.data.formatting import format_count, format_list
from ifsgen.data.limits import MIN_ROWS, validate_point_limits
from ifsgen.data.tabular.dates import MAX_SECOND_DECIMALS, SECONDS_PER_DAY
from ifsgen.data.tabular.rounding import infer_decimals
from ifsgen.data.tabular.schema import COLUMN_KINDS, Column, Schema, make_unique_names, quote_cell, to_supported_dtype
from ifsgen.data.tabular.table_source import IGNORE_TYPE, MAX_LISTED_COLUMNS, TableSource
from ifsgen.data.tabular.type_inference import Exclusion, infer_column
from ifsgen.errors import IfsgenError

if TYPE_CHECKING:
    import pandas as pd

MAX_MAGNITUDE = 1e100  # the variance of such numbers still fits in float64
MAX_LISTED_COLUMNS_PER_KIND = 8  # keeps the note about the types on one line


def convert_user_frame(frame: pd.DataFrame, name: str, types: Mapping[Any, str] | None) -> Dataset:
    """Convert a DataFrame that was passed in Python. Its index is ignored, and all its rows are kept.

    Args:
        frame: The table.
        name: A description of the table, for messages.
        types: A kind, a date format or `"ignore"` for any of the columns, by name or index.
    """
    import pandas as pd

    validate_point_limits(len(frame), len(frame.columns), name)
    labels = frame.columns.tolist()
    source = TableSource(name, len(labels), [str(label) for label in labels], types=types, from_file=False)
    frame = frame.set_axis(range(len(labels)), axis=1).reset_index(drop=True)
    frame = pd.DataFrame({index: to_supported_dtype(cells) for index, cells in frame.items()}, copy=False)
    return build_dataset(frame, source, missing=None, column_labels=labels)


def build_dataset(
    frame: pd.DataFrame,
    source: TableSource,
    missing: str | None,
    column_labels: list[Any] | None = None,
    *,
    report_types: bool = True,
) -> Dataset:
    """Infer the type of each column of `frame`, exclude IDs and free text, and encode the other columns.

    Args:
        frame: The table, as `read_table` returns it: its columns are labeled by their index in `source`, and its
            index holds the row numbers for messages.
        source: The table's header and options. Its `notes` become the notes of the result.
        missing: The value of `data.missing`. None keeps missing values, `"drop"` drops the rows that have missing or
            infinite values, and `"error"` rejects them.
        column_labels: The original labels of a user's DataFrame, which need not be strings.
        report_types: Whether to add a note that lists the types of the columns.

    Raises:
        IfsgenError: If there is no row or column to model, or a cell is invalid, infinite or above `MAX_MAGNITUDE`.
    """
    if frame.empty:
        raise IfsgenError(f"{source.name} contains no points; give at least one row and one column.")
    if source.is_text:
        frame = frame.apply(_strip_whitespace)

    columns = _infer_columns(frame, source)
    _assign_names(columns, source.header, column_labels)
    if report_types and len(frame) >= MIN_ROWS and any(column.kind != "number" for column in columns.values()):
        source.notes.insert(0, _format_types_note(columns, source))

    values = np.empty((len(frame), len(columns)))
    for position, (index, column) in enumerate(columns.items()):
        values[:, position] = _encode_column(frame[index], column, source, index)
        if column.kind == "date":
            _set_date_resolution(column, values[:, position])

    dropped_rows = _find_rows_to_drop(values, list(columns), frame.index.to_numpy(), source, missing)
    if dropped_rows:
        values = np.delete(values, dropped_rows, axis=0)
    _validate_magnitude(values, source)

    schema = Schema(list(columns.values()))
    schema.is_frame = bool(source.header) or not schema.is_numeric
    names = schema.names if source.header else None
    return Dataset(values, names, source.notes, schema=schema, dropped_rows=dropped_rows, kind="table")


def _strip_whitespace(cells: pd.Series) -> pd.Series:
    """Remove the whitespace around the strings of a file. A cell that has only whitespace is missing."""
    if cells.dtype != "string":
        return cells
    stripped = cells.str.strip()
    return stripped.mask(stripped == "")


def _infer_columns(frame: pd.DataFrame, source: TableSource) -> dict[int, Column]:
    """Return the columns to model by their index in `source`, and add a note that lists the excluded ones."""
    stated_types = source.resolve_types(list(frame))
    columns = {}
    exclusions = {}
    for index, cells in frame.items():
        if stated_types.get(index) == IGNORE_TYPE:
            continue
        result = infer_column(cells, source, index, stated_types.get(index))
        if isinstance(result, Exclusion):
            exclusions[index] = f"{source.get_column_name(index)!r} ({result.reason})"
        else:
            columns[index] = result

    excluded_list = format_list(list(exclusions.values()), MAX_LISTED_COLUMNS)
    if not columns:
        detail = f", only {excluded_list}" if exclusions else ""
        separator_hint = "check data.separator, or " if source.is_text else ""
        raise IfsgenError(
            f"{source.name} has no column to model{detail}; {separator_hint}specify a type, as in "
            f"{source.format_type_option(next(iter(frame)), 'number')}."
        )
    if exclusions:
        first_index = next(iter(exclusions))
        example = source.format_type_option(
            first_index, "number" if frame[first_index].dtype.kind in "iuf" else "category"
        )
        source.notes.append(f"Excluded {excluded_list}. To keep a column, specify its type, as in {example}.")
    return columns


def _assign_names(columns: dict[int, Column], header: list[str] | None, column_labels: list[Any] | None) -> None:
    names = make_unique_names(header, list(columns)) if header else Schema.from_names(None, len(columns)).names
    for name, (index, column) in zip(names, columns.items(), strict=True):
        column.name = name
        # A label is kept only if JSON can store it.
        if column_labels and isinstance(column_labels[index], str | int | float) and column_labels[index] != name:
            column.label = column_labels[index]


def _format_types_note(columns: dict[int, Column], source: TableSource) -> str:
    groups = []
    for kind in COLUMN_KINDS:
        indices = [index for index, column in columns.items() if column.kind == kind]
        if indices:
            groups.append(f"{kind}: {source.format_column_names(indices, MAX_LISTED_COLUMNS_PER_KIND)}")
    option = "data.types" if source.from_file else "types="
    return f"Types of the columns ({option} overrides them) are {'; '.join(groups)}."


def _encode_column(cells: pd.Series, column: Column, source: TableSource, index: int) -> np.ndarray:
    values = column.encode(cells)
    invalid_rows = column.find_invalid_cells(cells, values)
    if len(invalid_rows):
        descriptions = {"date": f"a date in the format {column.date_format}", "boolean": "true or false"}
        raise IfsgenError(
            f"{source.name}, {source.format_rows(cells.index.to_numpy()[invalid_rows[:1]])}: "
            f"{quote_cell(cells.iloc[invalid_rows[0]])} in column {source.get_column_name(index)!r} is not "
            f"{descriptions.get(column.kind, 'a number')}; correct it, or add "
            f"{source.format_type_option(index, 'category')}."
        )
    return values.round() if column.kind == "integer" else values


def _set_date_resolution(column: Column, seconds: np.ndarray) -> None:
    """Record how many decimals the seconds of a date column have, and whether any date has a time of day."""
    seconds = seconds[np.isfinite(seconds)]
    column.decimals = infer_decimals((seconds % 1).round(MAX_SECOND_DECIMALS))
    column.padded = bool((seconds % SECONDS_PER_DAY).any())


def _find_rows_to_drop(
    values: np.ndarray, column_indices: list[int], row_numbers: np.ndarray, source: TableSource, missing: str | None
) -> list[int]:
    """Apply `data.missing` to `values`. Missing values are valid if `missing` is None; infinite values never are."""
    is_finite = np.isfinite(values)
    if is_finite.all():
        return []

    allows_missing = missing is None
    is_empty_column = ~is_finite.any(axis=0)
    if is_empty_column.all() or (is_empty_column.any() and not allows_missing):
        names = [source.get_column_name(column_indices[position]) for position in np.flatnonzero(is_empty_column)]
        raise IfsgenError(
            f"{source.name} has only missing or infinite values in column {format_list(names)}; select other columns."
        )

    is_invalid = np.isinf(values) if allows_missing else ~is_finite
    invalid_rows = np.flatnonzero(is_invalid.any(axis=1))
    if not len(invalid_rows):
        return []

    cause = "infinite values" if allows_missing else "missing (NaN) or infinite values"
    description = (
        f"{format_count(len(invalid_rows), 'row')} with {cause} ({source.format_rows(row_numbers[invalid_rows])})"
    )
    if missing != "drop":
        replace_hint = "replace them with missing values" if allows_missing else "replace them with finite values"
        drop_hint = "add data.missing=drop" if source.from_file else "drop those rows"
        raise IfsgenError(f"{source.name} has {description}; {replace_hint}, or {drop_hint}.")
    if len(invalid_rows) == len(values):
        raise IfsgenError(f"every row of {source.name} has a missing value; select other columns.")
    source.notes.append(f"Dropped {description} from {source.name}.")
    return invalid_rows.tolist()


def _validate_magnitude(values: np.ndarray, source: TableSource) -> None:
    max_magnitude = max(np.nanmax(values), -np.nanmin(values))
    if max_magnitude > MAX_MAGNITUDE:
        raise IfsgenError(
            f"{source.name} contains a number of magnitude {max_magnitude:.3g}, and the limit is {MAX_MAGNITUDE:g}; "
            "rescale its column."
        )
