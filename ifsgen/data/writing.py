"""Writing of samples to .npy, CSV, TSV, Parquet and point cloud files, one chunk at a time."""

from __future__ import annotations

import csv
import io
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from ifsgen.data.formatting import format_count, format_error
from ifsgen.data.limits import MAX_NPY_HEADER_BYTES
from ifsgen.data.tabular import dates
from ifsgen.data.tabular.cells import is_number
from ifsgen.data.tabular.rounding import MAX_EXACT_INTEGER
from ifsgen.data.tabular.schema import Column, Schema, format_cell, to_supported_dtype
from ifsgen.errors import IfsgenError

if TYPE_CHECKING:
    import pyarrow as pa

POINT_CLOUD_SUFFIXES = (".ply", ".xyz")
TEXT_SEPARATORS = {".csv": ",", ".tsv": "\t"}
SAMPLE_SUFFIXES = (".npy", *TEXT_SEPARATORS, ".parquet", *POINT_CLOUD_SUFFIXES)

NPY_LENGTH_BYTES = 2  # version 1.0 of the format stores the length of its header as a uint16
NPY_ALIGNMENT_BYTES = 64  # the data starts at a multiple of this

FORMULA_PREFIXES = ("=", "+", "-", "@")  # spreadsheets evaluate a cell that starts with one of these
# Any separator requires quotes, not only the file's own, because a spreadsheet may split at another one.
CELL_QUOTING_CHARACTERS = set(',;\t\r\n"')
HEADER_QUOTING_CHARACTERS = set(",;\t\r")  # `csv.writer` itself handles quotes and line feeds

MAX_PADDED_DECIMALS = 6  # with more decimals, Arrow prints small numbers with an exponent
DECIMAL_PRECISION = 38  # the maximum for Arrow's decimal128
DEFAULT_DECIMAL_SCALE = 12  # for `Decimal` columns whose `decimals` is 0 or None
INT64_LIMIT = 2**63


def write_samples(path: Path, chunks: Iterable[np.ndarray], sample_count: int, schema: Schema | None) -> None:
    """Write samples in the format that the suffix of `path` selects, holding only one chunk in memory at a time.

    Args:
        path: The output file, whose suffix is one of `SAMPLE_SUFFIXES`.
        chunks: Images of shape `(chunk_size, height, width, channels)`, or encoded rows of shape
            `(chunk_size, column_count)`.
        sample_count: The total number of samples in `chunks`, which the headers of .npy and .ply files contain.
        schema: The schema that decodes the rows, or None for images and plain points.

    Raises:
        IfsgenError: If the format cannot hold the samples, or the file cannot be written.
    """
    suffix = path.suffix.lower()
    if suffix not in SAMPLE_SUFFIXES:
        raise IfsgenError(
            f"samples cannot be written as {suffix!r}; use one of the suffixes {', '.join(SAMPLE_SUFFIXES)}."
        )

    remaining_chunks = iter(chunks)
    first_chunk = next(remaining_chunks, None)
    if first_chunk is None:
        raise IfsgenError("there are no samples to write; request at least one.")
    if first_chunk.ndim != 2 and suffix != ".npy":
        raise IfsgenError(f"a {suffix} file holds points, but these samples are images; use the suffix .npy.")
    if schema is None and first_chunk.ndim == 2:
        schema = Schema.from_names(None, first_chunk.shape[1])

    chunks = _validate_chunks(chain([first_chunk], remaining_chunks), first_chunk.dtype, sample_count)
    try:
        with path.open("wb") as file:
            if schema is None:
                _write_npy(file, chunks, sample_count)
            elif suffix == ".npy":
                _write_npy(file, (_decode_for_npy(chunk, schema) for chunk in chunks), sample_count)
            elif suffix == ".ply":
                _write_ply(file, (_decode_3d_points(chunk, schema, suffix) for chunk in chunks), sample_count)
            elif suffix == ".xyz":
                _write_xyz(file, (_decode_3d_points(chunk, schema, suffix) for chunk in chunks))
            elif suffix == ".parquet":
                _write_parquet(file, chunks, schema)
            else:
                _write_delimited_text(file, chunks, schema, TEXT_SEPARATORS[suffix])
    except OSError as error:
        raise IfsgenError(
            f"cannot write the samples in {path.parent} ({format_error(error)}); "
            "check the directory and the free disk space."
        ) from None


def _validate_chunks(chunks: Iterable[np.ndarray], dtype: np.dtype, sample_count: int) -> Iterator[np.ndarray]:
    """Make the chunks agree with a file header that has already declared their `dtype` and `sample_count`."""
    actual_count = 0
    for chunk in chunks:
        actual_count += len(chunk)
        yield chunk.astype(dtype, copy=False)
    if actual_count != sample_count:
        raise ValueError(f"expected {sample_count} samples, got {actual_count}")


def _write_npy(file: BinaryIO, chunks: Iterable[np.ndarray], sample_count: int) -> None:
    for index, chunk in enumerate(chunks):
        if index == 0:
            file.write(_format_npy_header(chunk.dtype, (int(sample_count), *chunk.shape[1:])))
        file.write(chunk.tobytes())


def _format_npy_header(dtype: np.dtype, shape: tuple[int, ...]) -> bytes:
    """Format a version 1.0 header. NumPy's public header writers reject field names outside Latin-1."""
    magic = np.lib.format.magic(1, 0)
    header = ascii({"descr": np.lib.format.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}).encode()
    unpadded_size = len(magic) + NPY_LENGTH_BYTES + len(header) + len(b"\n")
    header += b" " * (-unpadded_size % NPY_ALIGNMENT_BYTES) + b"\n"
    if len(header) > MAX_NPY_HEADER_BYTES:
        raise IfsgenError(
            f"the column names need an .npy header of {len(header):,} bytes, and numpy.load refuses one over "
            f"{MAX_NPY_HEADER_BYTES:,}; use the suffix .parquet or .csv."
        )
    return magic + len(header).to_bytes(NPY_LENGTH_BYTES, "little") + header


def _decode_for_npy(values: np.ndarray, schema: Schema) -> np.ndarray:
    """Decode to a plain array, or to a structured array if there are strings or dates. Neither needs pickle."""
    if schema.is_numeric:
        return schema.decode_array(values)
    fields = [_decode_npy_field(column, values[:, index]) for index, column in enumerate(schema.columns)]
    dtype = [(name, field.dtype) for name, field in zip(schema.names, fields, strict=True)]
    return np.rec.fromarrays(fields, dtype=dtype)


def _decode_npy_field(column: Column, values: np.ndarray) -> np.ndarray:
    if column.kind == "date":
        seconds = values.round(column.decimals or 0)
        cells = dates.to_timedeltas(seconds) if column.is_duration else dates.to_timestamps(seconds)
        return cells.to_numpy()
    if column.is_numeric:
        return Schema([column]).decode_array(values[:, None])[:, 0]
    # A missing value gets the index -1, which selects the appended empty string.
    levels = np.array([*map(format_cell, column.levels), ""])
    return levels[np.nan_to_num(values, nan=-1).astype(np.intp)]


def _decode_3d_points(values: np.ndarray, schema: Schema, suffix: str) -> np.ndarray:
    """Decode to little-endian float64 of shape `(chunk_size, 3)`. 2-D points get z = 0, which viewers require."""
    column_count = values.shape[1]
    if column_count not in (2, 3):
        cause = format_count(column_count, "column")
    elif not schema.is_numeric or np.isnan(values).any():
        cause = "text, dates or missing values"
    else:
        return np.pad(schema.decode_array(values), ((0, 0), (0, 3 - column_count))).astype("<f8", copy=False)
    raise IfsgenError(
        f"a {suffix} file holds points in 2-D or 3-D, but these samples have {cause}; use the suffix .csv."
    )


def _write_ply(file: BinaryIO, chunks: Iterable[np.ndarray], sample_count: int) -> None:
    """Write binary PLY. trimesh would hold all points and round them to float32: half a meter in map coordinates."""
    header_lines = [
        "ply",
        "format binary_little_endian 1.0",
        f"element vertex {sample_count}",
        *(f"property double {axis}" for axis in "xyz"),
        "end_header",
    ]
    file.writelines(f"{line}\n".encode() for line in header_lines)
    file.writelines(chunk.tobytes() for chunk in chunks)


def _write_xyz(file: BinaryIO, chunks: Iterable[np.ndarray]) -> None:
    import pyarrow as pa
    from pyarrow import csv as arrow_csv

    options = arrow_csv.WriteOptions(include_header=False, delimiter=" ")
    for chunk in chunks:
        arrow_csv.write_csv(pa.Table.from_arrays(list(chunk.T), ["x", "y", "z"]), file, options)


def _write_parquet(file: BinaryIO, chunks: Iterable[np.ndarray], schema: Schema) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    # The types come from a row without missing values, because a chunk may have only missing values in a column.
    arrow_schema = pa.schema(
        [(column.name, _decode_for_parquet(column, np.zeros(1)).type) for column in schema.columns]
    )
    category_names = [column.name for column in schema.columns if column.is_category]
    with pq.ParquetWriter(file, arrow_schema, use_dictionary=category_names) as writer:
        for chunk in chunks:
            arrays = [_decode_for_parquet(column, chunk[:, index]) for index, column in enumerate(schema.columns)]
            writer.write_table(pa.Table.from_arrays(arrays, schema=arrow_schema))


def _decode_for_parquet(column: Column, values: np.ndarray) -> pa.Array:
    import pyarrow as pa

    # A Parquet column has one type, so levels that mix strings and numbers all become strings.
    if column.kind == "category" and len({isinstance(level, str) for level in column.levels}) > 1:
        return _format_categories(column, values, format_cell)
    cells = pa.array(to_supported_dtype(column.decode(values)), from_pandas=True)
    if column.dtype == "decimal":
        return cells.cast(pa.decimal128(DECIMAL_PRECISION, column.decimals or DEFAULT_DECIMAL_SCALE), safe=False)
    return cells


def _write_delimited_text(file: BinaryIO, chunks: Iterable[np.ndarray], schema: Schema, separator: str) -> None:
    import pyarrow as pa
    from pyarrow import csv as arrow_csv

    file.write(_format_header(schema.names, separator))
    # Arrow's "needed" style quotes every string, so it is used only if some cell requires quotes.
    quoting_style = "needed" if any(map(_requires_quotes, schema.columns)) else "none"
    options = arrow_csv.WriteOptions(include_header=False, delimiter=separator, quoting_style=quoting_style)
    for chunk in chunks:
        arrays = [_decode_for_text(column, chunk[:, index]) for index, column in enumerate(schema.columns)]
        arrow_csv.write_csv(pa.Table.from_arrays(arrays, schema.names), file, options)


def _format_header(names: list[str], separator: str) -> bytes:
    line = io.StringIO()
    quoting: Any = csv.QUOTE_ALL if HEADER_QUOTING_CHARACTERS & set("".join(names)) else csv.QUOTE_MINIMAL
    csv.writer(line, delimiter=separator, lineterminator="\n", quoting=quoting).writerow(map(_escape_formula, names))
    return line.getvalue().encode()


def _requires_quotes(column: Column) -> bool:
    text = "".join([*map(str, column.levels), column.date_format or "", column.unit])
    return not CELL_QUOTING_CHARACTERS.isdisjoint(text)


def _decode_for_text(column: Column, values: np.ndarray) -> pa.Array:
    """Decode to an Arrow array that prints in the column's original format."""
    if column.is_category:
        return _format_categories(column, values, _escape_formula)
    if column.kind == "date" or column.unit:
        return _format_dates_or_units(column, values)
    return _cast_numbers_for_text(column, values)


def _format_categories(column: Column, values: np.ndarray, format_level: Callable[[Any], str]) -> pa.Array:
    import pyarrow as pa

    is_missing = np.isnan(values)
    indices = pa.array(np.where(is_missing, 0, values).astype(np.int64), mask=is_missing)
    return pa.array([format_level(level) for level in column.levels], pa.string()).take(indices)


def _format_dates_or_units(column: Column, values: np.ndarray) -> pa.Array:
    import pyarrow as pa

    cells = column.decode(values)
    is_naive_timestamp = column.date_format is None and cells.dtype.kind == "M" and not dates.get_time_zone(cells.dtype)
    if not is_naive_timestamp:
        return pa.array(cells.map(format_cell, na_action="ignore").to_numpy(object), pa.string(), mask=np.isnan(values))

    # The format is explicit, because pandas would choose a different one for each chunk.
    date_format = "%Y-%m-%d %H:%M:%S" if column.padded else "%Y-%m-%d"
    if column.decimals:
        date_format += ".%f"
    seconds = values.round(column.decimals or 0)
    return pa.array(dates.format_timestamps(seconds, date_format, column.decimals), pa.string())


def _cast_numbers_for_text(column: Column, values: np.ndarray) -> pa.Array:
    """Choose the Arrow type that prints `values` as integers, with trailing zeros, or in their shortest form."""
    import pyarrow as pa

    is_missing = np.isnan(values)
    if column.decimals is not None:
        values = values.round(column.decimals)
    values = np.where(is_missing, 0, values) + 0.0  # adding zero converts -0.0 to 0.0
    max_magnitude = np.abs(values).max(initial=0)

    if (column.decimals == 0 or "int" in column.dtype.lower()) and max_magnitude < INT64_LIMIT:
        return pa.array(values.astype(np.int64), mask=is_missing)
    if column.padded and (column.decimals or 0) <= MAX_PADDED_DECIMALS and max_magnitude < MAX_EXACT_INTEGER:
        return pa.array(values, mask=is_missing).cast(pa.decimal128(DECIMAL_PRECISION, column.decimals))
    return pa.array(values, mask=is_missing)


def _escape_formula(value: Any) -> str:
    """Prefix an apostrophe to text that a spreadsheet would evaluate. Numbers and single signs are not formulas."""
    text = format_cell(value)
    is_formula = text.lstrip().startswith(FORMULA_PREFIXES) and len(text.strip()) > 1 and not is_number(text)
    return "'" + text if is_formula else text
