"""Reading of a table file in any supported format."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from ifsgen.config import DataConfig
from ifsgen.data.tabular.delimited.parsing import parse_table
from ifsgen.data.tabular.delimited.records import DelimitedText
from ifsgen.data.tabular.delimited.separators import detect_separator, resolve_separator
from ifsgen.data.tabular.delimited.text_files import COMPRESSED_SUFFIXES, read_text_file
from ifsgen.data.tabular.parquet import read_parquet
from ifsgen.data.tabular.table_source import TableSource
from ifsgen.data.tabular.workbooks import convert_workbook_to_csv
from ifsgen.errors import IfsgenError

if TYPE_CHECKING:
    import pandas as pd

TEXT_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".dat", ".data", ".xyz", *COMPRESSED_SUFFIXES)
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
PARQUET_SUFFIXES = (".parquet", ".pq")


def read_table(path: Path, config: DataConfig) -> tuple[pd.DataFrame, TableSource]:
    """Read the columns that `config` selects from a text file, a workbook or a Parquet file.

    Returns:
        A DataFrame, and the `TableSource` that holds its column names and the notes for the user. The DataFrame's
        columns are labeled by their index in the file, because names may be duplicated. Its index is the line number
        of each row, or for Parquet the row index. Totals and averages are removed, and missing values are kept.
        The columns of text files and workbooks are float64, booleans, or strings as written.

    Raises:
        IfsgenError: If the format is unsupported, an option does not apply to it, or the file is invalid or ambiguous.
    """
    suffix = path.suffix.lower()
    if suffix in TEXT_SUFFIXES:
        return _read_delimited_text(path, config)
    if suffix in WORKBOOK_SUFFIXES:
        return _read_workbook(path, config)
    if suffix in PARQUET_SUFFIXES:
        reject_text_options(path, config)
        return read_parquet(path, config)
    raise IfsgenError(
        f"{path} is not in a supported format for points; save it as .csv, .xlsx, .parquet, .npy or .ply."
    )


def reject_text_options(path: Path, config: DataConfig) -> None:
    """Raise `IfsgenError` if `config` sets an option that applies only to text files."""
    if config.separator or config.decimal:
        raise IfsgenError(f"data.separator and data.decimal apply only to text files; remove them to read {path}.")


def _read_delimited_text(path: Path, config: DataConfig) -> tuple[pd.DataFrame, TableSource]:
    stated_separator = resolve_separator(config.separator)
    content = read_text_file(path)
    return parse_table(DelimitedText(content, str(path), stated_separator or detect_separator(content)), config)


def _read_workbook(path: Path, config: DataConfig) -> tuple[pd.DataFrame, TableSource]:
    """Read a sheet as CSV, because sheets have the same titles, footnotes and numbers in text as text files do."""
    if config.separator:
        raise IfsgenError(f"data.separator applies only to text files; remove it to read {path}.")
    content, notes = convert_workbook_to_csv(path)
    frame, source = parse_table(DelimitedText(content, str(path), ",", is_sheet=True), config)
    source.notes = notes + source.notes
    return frame, source
