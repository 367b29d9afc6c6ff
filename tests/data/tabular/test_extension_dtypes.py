"""Sparse and Arrow-backed columns are read, decoded and written."""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from ifsgen.data import from_array, write_samples

ROW_COUNT = 60
INTEGERS = np.random.default_rng(0).integers(0, 40, ROW_COUNT).tolist()
DAYS = [datetime.date(2021, 3, 1) + datetime.timedelta(value) for value in INTEGERS]


def create_arrow_column(values, arrow_type):
    """Return a Series of `values` whose last cell is missing."""
    return pd.Series(pd.arrays.ArrowExtensionArray(pa.array([*values[:-1], None], arrow_type)))


COLUMNS = {
    "date32": create_arrow_column(DAYS, pa.date32()),
    "date64": create_arrow_column(DAYS, pa.date64()),
    "string_view": create_arrow_column(["abc"[value % 3] for value in INTEGERS], pa.string_view()),
    "decimal128": create_arrow_column([Decimal(f"{value}.25") for value in INTEGERS], pa.decimal128(10, 2)),
    "sparse_integer": pd.Series(INTEGERS, dtype="Sparse[int64]"),
    "sparse_float": pd.Series([value / 4 if value > 9 else np.nan for value in INTEGERS], dtype="Sparse[float64]"),
    "sparse_boolean": pd.Series([value > 9 for value in INTEGERS], dtype="Sparse[bool]"),
}


def list_cells(cells):
    return [None if pd.isna(cell) else cell for cell in cells.tolist()]


@pytest.mark.parametrize("name", COLUMNS)
def test_cells_survive_decoding_and_every_table_format(name, tmp_path):
    frame = pd.DataFrame({"value": COLUMNS[name]})
    dataset = from_array(frame)
    expected = list_cells(COLUMNS[name])
    assert list_cells(dataset.schema.decode(dataset.values)["value"]) == expected
    np.testing.assert_array_equal(dataset.schema.encode(frame, by_name=True), dataset.values)

    for suffix in "csv", "parquet", "npy":
        write_samples(tmp_path / f"a.{suffix}", [dataset.values], ROW_COUNT, dataset.schema)
    assert list_cells(pd.read_parquet(tmp_path / "a.parquet")["value"]) == expected
    assert (tmp_path / "a.csv").read_text().splitlines()[1] == str(expected[0])
    assert len(np.load(tmp_path / "a.npy")) == ROW_COUNT


@pytest.mark.parametrize(("cell", "arrow_type"), [([1, 2], pa.list_(pa.int64())), (b"a", pa.binary())])
def test_arrow_column_of_neither_numbers_nor_text_is_excluded(cell, arrow_type):
    dataset = from_array(pd.DataFrame({"x": INTEGERS, "value": create_arrow_column([cell] * ROW_COUNT, arrow_type)}))
    assert dataset.columns == ["x"]
    assert "neither numbers nor text" in dataset.notes[-1]
