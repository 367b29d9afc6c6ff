"""The layout, the separator and the number formats of a text table do not change the values that are read."""

import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from ifsgen.config import DataConfig
from ifsgen.data import limits
from ifsgen.data.tabular.delimited import parsing
from ifsgen.data.tabular.delimited.separators import detect_separator
from ifsgen.data.tabular.table_files import read_table
from ifsgen.errors import IfsgenError
from tests.helpers.table_files import CSV, CSV_ROWS, DECIMAL_COMMA_CSV, POINTS, save_to_bytes

EQUIVALENT_FILES = {
    "plain": CSV,
    "byte-order mark": "\ufeff" + CSV,
    "CRLF": CSV.replace("\n", "\r\n"),
    "CR": CSV.replace("\n", "\r"),
    "semicolons": CSV.replace(",", ";"),
    "decimal commas": DECIMAL_COMMA_CSV,
    "quoted decimal commas": re.sub(r"[^;\n]+", r'"\g<0>"', DECIMAL_COMMA_CSV).replace(";", ","),
    "spaces and decimal commas": DECIMAL_COMMA_CSV.replace(";", " "),
    "tabs": CSV.replace(",", "\t"),
    "aligned columns": CSV.replace(",", "    ").replace("\n", "\n  "),
    "space after comma": CSV.replace(",", ", "),
    "space before comma": CSV.replace(",", " ,"),
    "title": "Survey of 2024, final\n\n" + CSV,
    "padded title": "Survey,\n,\n" + CSV,
    "metadata": "Source,lab\nYear,2024\n\n" + CSV,
    "sep= line": "sep=;\n" + DECIMAL_COMMA_CSV,
    "units": "x,y\n(m),(s)\n" + CSV_ROWS,
    "dashes for units": "x,y\n-,-\n" + CSV_ROWS,
    "one unit": "x,y\n,[s]\n" + CSV_ROWS,
    "full-width digits": CSV.replace("1", "１").replace(".", "．"),
    "Markdown code fence": "```csv\n" + CSV + "```\n",
    "empty rows": CSV.replace("\n", "\n\n,\n"),
    "trailing separator": CSV.replace("\n", ",\n"),
    "leading separator": "," + CSV.replace("\n", "\n,"),
    "trailing separators on some lines": CSV.replace("\n", ",,\n", 2),
    "Unicode minus": CSV.replace("-", "−"),
    "footnotes": CSV + "\nSource: our survey\n* provisional figures,\n",
    "dollars": re.sub(r"(-?)([\d.]+)", r"\1$\2", CSV),
    "accounting parentheses": re.sub(r"-([\d.]+)", r"($\1)", CSV),
    "euros": re.sub(r"[\d,]+", r"\g<0> €", DECIMAL_COMMA_CSV),
    "trailing minus": re.sub(r"-([\d.]+)", r"\1-", CSV),
    "numpy.savetxt": save_to_bytes(np.savetxt, POINTS, header="x y"),
}


@pytest.mark.parametrize("variant", EQUIVALENT_FILES)
def test_equivalent_files_give_the_same_dataset(load_table, variant):
    dataset = load_table(EQUIVALENT_FILES[variant])
    assert_array_equal(dataset.values, POINTS)
    assert dataset.columns == ["x", "y"]
    assert dataset.kind == "table"


@pytest.mark.parametrize("decimal_mark", [".", ","])
def test_all_digits_of_a_float64_are_read_exactly(load_table, decimal_mark):
    values = np.random.default_rng(0).normal(size=(200, 2))
    content = pd.DataFrame(values, columns=["x", "y"]).to_csv(index=False, sep=";", decimal=decimal_mark)
    assert_array_equal(load_table(content).values, values)


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        pytest.param("1,5;2,5\n", ";", id="decimal commas"),
        pytest.param("a,b\nc; 1,d\n", ",", id="semicolon in some cells"),
        pytest.param('"a;b";c,1\n', ";", id="comma in every row"),
        pytest.param('c,1\t"a\nb, c"\nc,1\td\nc,2\te\n', "\t", id="multiline cells"),
        pytest.param("2024-01-31 12:00,1.5\n", ",", id="space in a timestamp"),
        pytest.param("New York\n", ",", id="single column"),
    ],
)
def test_separator_is_detected_among_other_punctuation(rows, expected):
    assert detect_separator((rows * 20).encode()) == expected


def test_separator_may_be_outside_ascii(load_table):
    assert_array_equal(load_table(CSV.replace(",", "§"), separator="§").values, POINTS)


@pytest.mark.parametrize(
    "content",
    [CSV_ROWS, DECIMAL_COMMA_CSV.removeprefix("x;y\n"), save_to_bytes(np.savetxt, POINTS)],
    ids=["commas", "semicolons", "spaces"],
)
def test_first_row_is_data_if_there_is_no_header(load_table, content):
    assert load_table(content).columns is None
    assert_array_equal(load_table(content, columns=["1", "0"]).values, POINTS[:, ::-1])


def test_numeric_header_is_recognized_if_default_or_requested_or_named(load_table):
    assert_array_equal(load_table(pd.DataFrame(POINTS).to_csv(index=False)).values, POINTS)
    assert_array_equal(load_table("400,410\n" + CSV_ROWS, columns=["400", "410"]).values, POINTS)
    assert_array_equal(load_table("x,2020\n" + CSV_ROWS).values, POINTS)


@pytest.mark.parametrize(
    "header",
    ["2019,2020,2021", "2020,2019", "1990,2000,2015", "400.5,401.0,401.5", "443,490,560,665", "5%,95%", "(1),(2)"],
)
def test_years_and_wavelengths_are_headers(load_table, header):
    names = header.split(",")
    values = np.random.default_rng(0).random((60, len(names))).round(3)
    content = header + "\n" + pd.DataFrame(values).to_csv(header=False, index=False)

    dataset = load_table(content)
    assert dataset.columns == names
    assert_array_equal(dataset.values, values)
    assert load_table(content, columns=["1"]).columns == [names[1]]


def test_years_below_a_row_of_names_are_the_header(load_table):
    dataset = load_table("Yield,Yield\n2019,2020\n" + CSV_ROWS)
    assert_array_equal(dataset.values, POINTS)
    assert dataset.columns == ["2019", "2020"]


def test_years_above_values_of_the_same_magnitude_are_the_header(load_table):
    values = np.random.default_rng(0).integers(0, 5000, (60, 3))
    content = save_to_bytes(np.savetxt, [[2019, 2020, 2021], *values], "%d")
    assert load_table(content).columns == ["2019", "2020", "2021"]


@pytest.mark.parametrize(
    "rows",
    [
        [[1, 2, 3], *np.c_[POINTS, POINTS[::-1, 0]] * 2],
        [[40.5, 95.1], *POINTS],
        [[2019, 2020], *np.sort(np.rint(2000 + 9 * POINTS))],
        [[1990, 2000, 2010], *np.add(np.rint(2000 + 9 * POINTS[:, :1]), [0, 7, 11])],
        [[10, 20, 30], *np.random.default_rng(0).integers(0, 100, (60, 3))],
        [[1, 2, 3, 4, 5], *np.random.default_rng(0).integers(1, 6, (60, 5))],
    ],
)
def test_first_row_that_is_monotonic_by_chance_is_data(load_table, rows):
    np.testing.assert_allclose(load_table(save_to_bytes(np.savetxt, rows, "%g")).values, rows)


@pytest.mark.parametrize(
    ("preamble", "expected_columns"),
    [("city;ok\n", ["city", "ok"]), ("A survey\n\ncity;ok\n", ["city", "ok"]), ("", None)],
)
def test_table_without_numbers_is_read_as_categories(load_table, preamble, expected_columns):
    dataset = load_table(preamble + "New York;yes\nOslo ;no\n" * 30 + "oslo.;yes\n")
    last_rows = dataset.schema.decode(dataset.values[-3:]).to_numpy().tolist()
    assert dataset.columns == expected_columns
    assert last_rows == [["New York", "yes"], ["Oslo", "no"], ["Oslo", "yes"]]


def test_single_column_is_not_split_at_spaces(load_table):
    assert load_table("Sepal length\n1.5\n2.5\n4\n").columns == ["Sepal length"]
    assert load_table("city\n" + "New York\nOslo\n" * 30).schema.columns[0].levels == ["New York", "Oslo"]


def test_single_column_with_decimal_commas_requires_a_separator(load_table):
    content = "x\n1,5\n2,25\n3,5\n"
    with pytest.raises(IfsgenError, match="commas may be decimal"):
        load_table(content)
    assert load_table(content, separator="semicolon").values.tolist() == [[1.5], [2.25], [3.5]]


def test_other_cells_determine_the_thousands_separator(load_table):
    assert load_table('x,y\n"1,234",0.5\n"12,345",2\n').values[0, 0] == 1234
    assert load_table("x;y\n1.234;0,5\n12.345;2\n").values[0, 0] == 1234


def test_ambiguous_thousands_separator_requires_a_decimal_mark(load_table):
    content = "x;y\n1,234;5\n12,345;2\n"
    with pytest.raises(IfsgenError, match=r"line 2: '1,234'.*data.decimal"):
        load_table(content)
    assert load_table(content, decimal="comma").values[0, 0] == 1.234
    assert load_table(content, decimal="point").values[0, 0] == 1234


def test_percentages_amounts_and_booleans_become_numbers(load_table):
    content = 'a,b,c,d\n12.5%,"$1,203.20",(314.70),True\n-0.7 %,$ -,2,FALSE\n0,$(4),1e3,true\n'
    assert load_table(content).values.tolist() == [[0.125, 1203.2, -314.7, 1], [-0.007, 0, 2, 0], [0, -4, 1000, 1]]


def test_read_table_keeps_text_missing_values_and_line_numbers(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text('code,day,x,ok\n007,2020-01-02,1.5,True\n\n"two\nlines",3/4/21,,False\nNA,,$2,\nb,,4,True\n')
    frame, source = read_table(path, DataConfig())

    assert source.header == ["code", "day", "x", "ok"]
    assert frame.index.tolist() == [2, 4, 6, 7]
    assert frame[0].tolist() == ["007", "two\nlines", "NA", "b"]
    assert frame[1].dropna().tolist() == ["2020-01-02", "3/4/21"]
    assert_array_equal(frame[2], [1.5, np.nan, 2, 4])
    assert frame[3].tolist() == [True, False, pd.NA, True]


@pytest.fixture
def small_chunks(monkeypatch):
    """Make a file of a few hundred rows longer than both the type sample and one chunk."""
    monkeypatch.setattr(parsing, "MAX_SAMPLE_CELLS", 100)
    monkeypatch.setattr(parsing, "CHUNK_CELLS", 200)


@pytest.mark.usefixtures("small_chunks")
def test_text_column_may_start_after_the_sample(load_table):
    dataset = load_table("x,y,z\n" + CSV_ROWS.replace("\n", ",\n") + CSV_ROWS.replace("\n", ",late\n"))
    assert dataset.schema.columns[2].levels == ["late"]
    assert np.isnan(dataset.values[:, 2]).sum() == 60


@pytest.mark.usefixtures("small_chunks")
def test_values_and_line_numbers_continue_across_chunks(load_table):
    content = CSV + CSV_ROWS * 30
    assert_array_equal(load_table(content).values, np.tile(POINTS, (31, 1)))
    with pytest.raises(IfsgenError, match="line 1862: 'x'"):
        load_table(content + CSV)
    with pytest.raises(IfsgenError, match="line 1862: column 'y' has % here and a plain number on line 2"):
        load_table(content + "1,5%\n")


def test_number_of_cells_is_limited(load_table, monkeypatch):
    monkeypatch.setattr(limits, "MAX_NUMBERS", 100)
    with pytest.raises(IfsgenError, match="limit of 100 numbers"):
        load_table(CSV)
