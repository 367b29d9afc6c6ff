"""Which columns and rows of a table are kept: `data.columns`, the exclusion of IDs, and `data.missing`."""

import re
import shlex

import numpy as np
import pandas as pd
import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from numpy.testing import assert_array_equal
from omegaconf import OmegaConf

from ifsgen.errors import IfsgenError
from tests.helpers.table_files import CSV, CSV_ROWS, CSV_WITH_NAMES, POINTS, replace_line, save_to_bytes

IDENTIFIER_COLUMNS = {
    "id": np.arange(60) * 7,
    "userId": np.arange(60) // 6,
    "n": np.random.default_rng(0).permutation(60) + 1,
    "who": [f"Person {i}" for i in range(60)],
    "surname": [f"Smith{i % 10}" for i in range(60)],
    "contact": [f"p{i % 10}@example.org" for i in range(60)],
    "phone": 5550100 + np.arange(60) ** 2,
    "ticket": [f"A/{i}" if i % 4 == 0 else str(i * i) for i in range(60)],
    "code": [f"{i * i:05}" for i in range(60)],
}


def serialize_frame(frame, suffix, index):
    return frame.to_csv(index=index) if suffix == "csv" else frame.to_parquet(index=index)


def test_columns_are_selected_by_normalized_name_with_notes(load_table):
    dataset = load_table("Title\n" + CSV_WITH_NAMES + "Total,1,2\n", columns=[" Y", "x"])
    assert_array_equal(dataset.values, POINTS[:, ::-1])
    assert dataset.columns == ["y", "x"]
    assert re.search(r"line 1\).*name.*summary row", " ".join(dataset.notes))


def test_exact_name_takes_precedence_over_normalized_name(load_table):
    assert_array_equal(load_table("x,X\n" + CSV_ROWS, columns=["X"]).values[:, 0], POINTS[:, 1])


def test_duplicate_names_get_their_index_as_a_suffix(load_table):
    assert load_table("x,x\n" + CSV_ROWS).columns == ["x.0", "x.1"]


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize("name", IDENTIFIER_COLUMNS)
def test_ids_and_free_text_are_excluded_with_a_note(load_table, name, suffix):
    frame = pd.DataFrame({name: IDENTIFIER_COLUMNS[name], "x": POINTS[:, 0], "y": POINTS[:, 1]})
    dataset = load_table(serialize_frame(frame, suffix, index=False), f"table.{suffix}")
    assert_array_equal(dataset.values, POINTS)
    assert dataset.notes[-1].startswith(f"Excluded '{name}'")


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_stored_pandas_index_is_excluded(load_table, suffix):
    frame = pd.DataFrame(POINTS, columns=["x", "y"], index=np.arange(60) ** 2)
    assert_array_equal(load_table(serialize_frame(frame, suffix, index=True), f"table.{suffix}").values, POINTS)


def test_row_counter_in_an_array_file_is_excluded(load_table):
    assert_array_equal(load_table(save_to_bytes(np.save, np.c_[np.arange(60), POINTS]), "a.npy").values, POINTS)


def test_requested_id_column_is_kept(load_table):
    assert_array_equal(load_table("id,y\n" + CSV_ROWS, columns=["id", "y"]).values, POINTS)


@pytest.mark.parametrize("name", ["${oc.env:HOME}", "x", "1", "é (1)", "run no"])
def test_suggested_override_keeps_an_excluded_column_with_any_name(load_table, name):
    values = np.c_[POINTS, np.arange(60)]
    content = pd.DataFrame(values, columns=["x", "y", name]).to_csv(index=False)
    dataset = load_table(content)
    assert_array_equal(dataset.values, POINTS)

    arguments = shlex.split(dataset.notes[-1].split(" as in ")[-1].removesuffix("."))
    types = dict(OmegaConf.create(OverridesParser.create().parse_overrides(arguments)[0].value()))
    assert_array_equal(load_table(content, types=types).values, values)


def create_csv_with_cell(cell):
    """Return a table that has `cell` at the indices [0, 0] and [38, 1], which are on lines 4 and 42."""
    return "Title\n\n" + replace_line(replace_line(CSV, 40, f"1,{cell}"), 2, f"{cell},1")


@pytest.mark.parametrize("cell", ["", "NaN", "n/a", "#DIV/0!"])
def test_missing_values_are_kept_by_default(load_table, cell):
    assert np.argwhere(np.isnan(load_table(create_csv_with_cell(cell)).values)).tolist() == [[0, 0], [38, 1]]


@pytest.mark.parametrize("cell", ["", "NaN", "n/a", "#DIV/0!", "inf"])
def test_nonfinite_values_are_rejected_by_line_or_dropped(load_table, cell):
    content = create_csv_with_cell(cell)
    with pytest.raises(IfsgenError, match=r"2 rows with missing.*line 4, 42.*data.missing=drop"):
        load_table(content, missing="error")

    dataset = load_table(content, missing="drop")
    assert_array_equal(dataset.values, np.delete(POINTS, [0, 38], axis=0))
    assert "Dropped 2 rows" in dataset.notes[-1]


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_row_with_a_missing_boolean_is_dropped(load_table, suffix):
    frame = pd.DataFrame({"x": [1.5, 2.5, 4], "flag": [True, None, False]})
    dataset = load_table(serialize_frame(frame, suffix, index=False), f"table.{suffix}", missing="drop")
    assert dataset.values.tolist() == [[1.5, 1], [4, 0]]
