"""Reading of Parquet files."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ifsgen.config import DataConfig
from ifsgen.data.formatting import format_error
from ifsgen.data.limits import validate_point_limits
from ifsgen.data.tabular.aggregate_rows import select_data_rows
from ifsgen.data.tabular.schema import Column
from ifsgen.data.tabular.table_source import TableSource
from ifsgen.errors import IfsgenError

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa


def read_parquet(path: Path, config: DataConfig) -> tuple[pd.DataFrame, TableSource]:
    """Read the columns that `config` selects, without aggregate rows. See `table_files.read_table` for the result."""
    import pandas as pd
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path) as file:
            header = file.schema_arrow.names
            source = TableSource(str(path), len(header), header, config.columns, config.types)
            selected = source.select_columns()
            validate_point_limits(file.metadata.num_rows, len(selected), source.name)
            arrow_table = file.read([header[index] for index in selected])
        # Columns are converted one by one, so that a stored pandas index remains a column, subject to ID detection.
        frame = pd.DataFrame({index: _to_series(arrow_table.column(header[index])) for index in selected}, copy=False)
    except (pa.ArrowException, KeyError) as error:
        raise IfsgenError(f"{path} cannot be read as Parquet ({format_error(error)}); export it again.") from None
    return _drop_aggregate_rows(frame, source), source


def _to_series(cells: pa.ChunkedArray) -> pd.Series:
    """Convert an Arrow column. Integers with nulls get a nullable dtype, where pandas would convert them to floats."""
    import pandas as pd
    import pyarrow as pa

    if cells.null_count and pa.types.is_integer(cells.type):
        nullable_name = str(cells.type).replace("uint", "UInt").replace("int", "Int")
        return cells.to_pandas(types_mapper=lambda _: pd.api.types.pandas_dtype(nullable_name))
    return cells.to_pandas()


def _drop_aggregate_rows(frame: pd.DataFrame, source: TableSource) -> pd.DataFrame:
    import pandas as pd

    numeric_columns: list[np.ndarray] = []
    label_columns = []
    for _, cells in frame.items():
        cell_type = pd.api.types.infer_dtype(cells)
        if cell_type in ("integer", "floating", "decimal"):
            numeric_columns.append(Column("").encode(cells))
        elif cell_type == "string":
            label_columns.append(cells.astype("string[pyarrow]"))

    is_data = select_data_rows(numeric_columns, label_columns, frame.index.to_numpy(), source)
    return frame if is_data.all() else frame[is_data]
