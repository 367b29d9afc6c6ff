"""Parsing of delimited text into a DataFrame whose index is the line number of each row.

The rows are split once, by the `csv` module. `pandas.read_csv` cannot do this: it does not report the line of a row,
and it silently pads a row that is too short.
"""

from __future__ import annotations

from array import array
from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ifsgen.config import DataConfig
from ifsgen.data.formatting import format_count, format_list
from ifsgen.data.limits import validate_point_limits
from ifsgen.data.tabular.aggregate_rows import MAX_COMPARED_COLUMNS, select_data_rows
from ifsgen.data.tabular.cells import is_number
from ifsgen.data.tabular.delimited.layout import Layout, detect_layout, is_comment
from ifsgen.data.tabular.delimited.numeric_columns import NumericColumnParser
from ifsgen.data.tabular.delimited.records import DelimitedText, Record, is_empty
from ifsgen.data.tabular.delimited.separators import detect_decimal_mark, resolve_decimal_mark
from ifsgen.data.tabular.schema import NUMERIC_KINDS, quote_cell
from ifsgen.data.tabular.table_source import TableSource
from ifsgen.data.tabular.type_inference import is_label_column
from ifsgen.errors import IfsgenError

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa

MAX_LAYOUT_RECORDS = 200  # the layout is detected from the first records
# The size of the sample that determines the numeric columns and the decimal mark.
MAX_SAMPLE_CELLS = 50_000
MIN_SAMPLE_ROWS = 50
CHUNK_CELLS = 500_000  # limits the number of cells that are Python strings at one time


class _Chunk(NamedTuple):
    """Consecutive data rows: their line numbers, and all their cells in row-major order."""

    line_numbers: array[int]
    cells: list[str]


def parse_table(text: DelimitedText, config: DataConfig) -> tuple[pd.DataFrame, TableSource]:
    """Parse the columns that `config` selects, without aggregate rows. See `table_files.read_table` for the result.

    Raises:
        IfsgenError: If the text is empty or ambiguous, or has a malformed row or an invalid cell.
    """
    stated_decimal_mark = resolve_decimal_mark(config.decimal)
    head = list(islice(text.iter_records(), MAX_LAYOUT_RECORDS))
    if not head:
        raise IfsgenError(f"{text.name} is empty; give a file that has data rows.")

    layout = detect_layout(head, config.columns, text.name)
    is_comma_detected = text.separator == "," and config.separator is None and not text.is_sheet
    if is_comma_detected and layout.header is None:
        _reject_ambiguous_commas(head, layout, stated_decimal_mark, text.name)

    source = TableSource(
        text.name, layout.column_count, layout.header, config.columns, config.types, is_text=True, notes=layout.notes
    )
    selected = source.select_columns()
    validate_point_limits(0, len(selected), text.name)
    # Columns that are not selected also help to detect aggregate rows.
    parsed_indices = list(dict.fromkeys([*selected, *range(min(source.column_count, MAX_COMPARED_COLUMNS))]))

    # A sample determines which columns are numeric, and their decimal mark.
    sample = _sample_data_records(text, layout, len(parsed_indices))
    source.raw_cells = _find_numeric_columns(sample, parsed_indices, source.resolve_types(selected))
    selected_numeric = [index for index in selected if index in source.raw_cells]
    numeric_cells = ((line_number, cells[index]) for index in selected_numeric for line_number, cells in sample)
    decimal_mark = stated_decimal_mark or detect_decimal_mark(numeric_cells, text.separator, text.name)

    parsers = {index: NumericColumnParser(source, index, decimal_mark) for index in source.raw_cells}
    text_indices = [index for index in parsed_indices if index not in parsers]
    chunks = _iter_data_chunks(text, head[layout.data_start].line_number, source, len(selected))
    line_numbers, text_columns = _parse_chunks(chunks, source.column_count, parsers, text_indices)
    return _build_frame(parsers, text_columns, line_numbers, source, selected), source


def _reject_ambiguous_commas(head: list[Record], layout: Layout, stated_decimal_mark: str | None, name: str) -> None:
    """Reject `x` above `1,5`, which is either a header above one column or a title above two."""
    if layout.data_start == 0 and stated_decimal_mark != ",":
        return
    records = head[layout.data_start :]
    split_lines = [record.line_number for record in records if len(record.cells) > 1]
    has_decimal_point = any("." in cell and is_number(cell) for record in records for cell in record.cells)
    if split_lines and not has_decimal_point:
        raise IfsgenError(
            f"{name}, line {split_lines[0]}: the commas may be decimal marks, because no header has that many columns; "
            "add data.separator=comma if they all separate columns, or else save the file with semicolons between "
            "columns and add data.separator=semicolon."
        )


def _sample_data_records(text: DelimitedText, layout: Layout, parsed_column_count: int) -> list[Record]:
    """Return the first data rows that have all their cells."""
    row_count = max(MIN_SAMPLE_ROWS, MAX_SAMPLE_CELLS // parsed_column_count)
    records = islice(text.iter_records(), layout.data_start, layout.data_start + row_count)
    return [record for record in records if len(record.cells) >= layout.column_count]


def _find_numeric_columns(
    sample: list[Record], column_indices: list[int], stated_types: dict[int, str]
) -> dict[int, list[str]]:
    """Return the cells in `sample` of each column that is numeric by its stated type, or else by its content."""
    numeric_columns = {}
    for index in column_indices:
        cells = [record.cells[index].strip() for record in sample]
        is_numeric = stated_types[index] in NUMERIC_KINDS if index in stated_types else not is_label_column(cells)
        if is_numeric:
            numeric_columns[index] = cells
    return numeric_columns


def _iter_data_chunks(
    text: DelimitedText, first_line_number: int, source: TableSource, selected_column_count: int
) -> Iterator[_Chunk]:
    """Yield the data rows in chunks, each row with exactly `source.column_count` cells.

    Empty rows are skipped, and comments are skipped with a note.
    """
    column_count = source.column_count
    comment_lines = []
    row_count = 0
    chunk = _Chunk(array("q"), [])
    for line_number, cells in text.iter_rows():
        if line_number < first_line_number:
            continue
        # Most rows are complete, and need none of these slower checks.
        if len(cells) != column_count or not cells[-1].strip():
            if is_empty(cells):
                continue
            if is_comment(cells, column_count):
                comment_lines.append(line_number)
                continue
            _validate_row_length(cells, line_number, source)
            del cells[column_count:]

        if len(chunk.cells) >= CHUNK_CELLS:
            row_count += len(chunk.line_numbers)
            validate_point_limits(row_count, selected_column_count, source.name)
            yield chunk
            chunk = _Chunk(array("q"), [])
        chunk.line_numbers.append(line_number)
        chunk.cells.extend(cells)

    validate_point_limits(row_count + len(chunk.line_numbers), selected_column_count, source.name)
    if not chunk.cells:
        raise IfsgenError(f"{source.name} has no data rows, only comments; check its content, and data.separator.")
    if comment_lines:
        source.notes.append(
            f"Skipped {format_count(len(comment_lines), 'comment')} in {source.name} "
            f"(line {format_list(comment_lines)})."
        )
    yield chunk


def _validate_row_length(cells: list[str], line_number: int, source: TableSource) -> None:
    """Reject a row that has too few cells, or too many unless the extra ones are empty."""
    if len(cells) < source.column_count or not is_empty(cells[source.column_count :]):
        raise IfsgenError(
            f"{source.name}, line {line_number}: {format_count(len(cells), 'cell')} starting with "
            f"{quote_cell(cells[0])}, but the table has {format_count(source.column_count, 'column')}; "
            "correct or remove that line, or check data.separator."
        )


def _parse_chunks(
    chunks: Iterator[_Chunk], column_count: int, parsers: dict[int, NumericColumnParser], text_indices: list[int]
) -> tuple[np.ndarray, dict[int, pd.Series]]:
    """Feed the numeric columns to their `parsers`, and return the line numbers and the columns at `text_indices`."""
    import pyarrow as pa

    line_numbers = array("q")
    text_chunks: dict[int, list[pa.Array]] = {index: [] for index in text_indices}
    for chunk in chunks:
        line_numbers.extend(chunk.line_numbers)
        cells = pa.array(chunk.cells, pa.large_string())
        row_starts = np.arange(0, len(cells), column_count)
        for index, parser in parsers.items():
            parser.append(cells.take(row_starts + index))
        for index, arrays in text_chunks.items():
            arrays.append(cells.take(row_starts + index))
    return np.array(line_numbers), {index: _to_string_series(arrays) for index, arrays in text_chunks.items()}


def _to_string_series(arrays: list[pa.Array]) -> pd.Series:
    """Join the chunks of a text column. Only an empty cell is missing, because `NA` or `None` may be a label."""
    import pandas as pd
    import pyarrow as pa

    cells = pd.Series(pa.chunked_array(arrays), dtype="string[pyarrow]")
    return cells.mask(cells == "")


def _build_frame(
    parsers: dict[int, NumericColumnParser],
    text_columns: dict[int, pd.Series],
    line_numbers: np.ndarray,
    source: TableSource,
    selected: list[int],
) -> pd.DataFrame:
    """Remove the aggregate rows, and assemble the `selected` columns."""
    import pandas as pd

    numeric_columns = [parser.get_values() for parser in parsers.values()]
    label_columns = list(text_columns.values())
    label_columns += [parser.get_invalid_text() for parser in parsers.values() if parser.invalid_cells]
    is_data = select_data_rows(numeric_columns, label_columns, line_numbers, source)

    columns = {}
    for index in selected:
        if index in parsers:
            columns[index] = parsers[index].build_array(is_data, line_numbers)
        else:
            columns[index] = text_columns[index].array[is_data]
    if source.requested_columns is None:
        columns = _drop_padding_columns(columns, source.header)
    return pd.DataFrame(columns, index=pd.Index(line_numbers[is_data], name="line"), copy=False)


def _drop_padding_columns(columns: dict[int, Any], header: list[str] | None) -> dict[int, Any]:
    """Drop the columns with no name and no values, which a separator at the start or the end of every line creates."""
    import pandas as pd

    remaining = {
        index: cells
        for index, cells in columns.items()
        if (header and header[index].strip()) or not pd.isna(cells).all()
    }
    return remaining or columns
