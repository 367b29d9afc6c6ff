"""Encodings, compression, workbooks and array files give the same values, and invalid files give one-line errors."""

import bz2
import gzip
import lzma

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from ifsgen.data.tabular.delimited import text_files
from ifsgen.errors import IfsgenError
from tests.helpers.table_files import (
    CSV,
    CSV_ROWS,
    CSV_WITH_NAMES,
    DECIMAL_COMMA_CSV,
    POINTS,
    create_workbook,
    create_zip,
    replace_line,
    save_to_bytes,
)

COMPRESSORS = {
    "a.csv.gz": gzip.compress,
    "a.tsv.BZ2": bz2.compress,
    "a.txt.xz": lzma.compress,
    "a.zip": lambda content: create_zip({"in/a.csv": content, "__MACOSX/in/._a.csv": "metadata"}),
    "a.data": bytes,
}
SHEET_ROWS = [["A title\non two lines", None], [None, None], ["x", "y"], *POINTS.tolist(), POINTS.sum(axis=0).tolist()]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16"])
@pytest.mark.parametrize("names", [["é", "b"], ["Größe °C", "año"], ["m²", "€ ± ½"]])
def test_column_names_are_decoded_in_each_encoding(load_table, encoding, names):
    text = "\t".join(names) + "\r\n1\t2\r\n3\t5\r\n"
    dataset = load_table(text.encode(encoding), "table.txt")
    assert dataset.columns == names
    assert dataset.values.tolist() == [[1, 2], [3, 5]]


@pytest.mark.parametrize("file_name", COMPRESSORS)
def test_compressed_files_are_read_up_to_the_size_limit(load_table, monkeypatch, file_name):
    compress = COMPRESSORS[file_name]
    assert_array_equal(load_table(compress(CSV.encode()), file_name).values, POINTS)

    monkeypatch.setattr(text_files, "MAX_TEXT_BYTES", 5000)
    with pytest.raises(IfsgenError, match="more than the limit"):
        load_table(compress((CSV + "1,2\n" * 5000).encode()), file_name)


@pytest.mark.filterwarnings("error")
def test_first_long_visible_sheet_is_read_without_warnings(load_table):
    sheets = {"cover": [["Year", 2024]], "draft": (2 * POINTS).tolist(), "data": SHEET_ROWS}
    dataset = load_table(create_workbook(sheets, hidden=["draft"]), "a.xlsx")

    assert_array_equal(dataset.values, POINTS)
    assert dataset.columns == ["x", "y"]
    assert "'data'" in dataset.notes[0]
    assert "line 64" in dataset.notes[-1]


def test_opendocument_sheet_is_read_without_merged_cells(load_table):
    cell = '<table:table-cell office:value-type="float" office:value="{}"/>'
    rows = "".join(f"<table:table-row>{cell.format(x)}{cell.format(y)}</table:table-row>" for x, y in POINTS)
    members = {
        "mimetype": "application/vnd.oasis.opendocument.spreadsheet",
        "META-INF/manifest.xml": "<manifest:manifest/>",
        "content.xml": f'<office:spreadsheet><table:table table:name="a">{rows}</table:table></office:spreadsheet>',
    }
    assert_array_equal(load_table(create_zip(members), "a.ods").values, POINTS)


def test_workbook_errors_give_the_row_of_the_sheet(load_table):
    rows = SHEET_ROWS.copy()
    rows[9] = [1, "oops"]
    with pytest.raises(IfsgenError, match="line 10: 'oops'"):
        load_table(create_workbook({"data": rows}), "a.xlsx")


def test_decompressed_size_of_a_workbook_is_limited(load_table, monkeypatch):
    content = create_workbook({"data": SHEET_ROWS})
    monkeypatch.setattr(text_files, "MAX_TEXT_BYTES", len(content) + 1)
    with pytest.raises(IfsgenError, match="more than the limit"):
        load_table(content, "a.xlsx")


def test_workbook_fills_merged_cells_and_omits_midnight_from_dates(load_table):
    days = pd.date_range("2021-03-01", periods=60)
    frame = pd.DataFrame({"site": np.repeat(list("abcdef"), 10), "x": POINTS[:, 0], "day": days})
    frame["timestamp"] = days + pd.to_timedelta(np.arange(60) % 3, "h")
    # pandas merges the repeated cells of a MultiIndex.
    dataset = load_table(save_to_bytes(frame.set_index(["site", "x"]).to_excel, engine="openpyxl"), "a.xlsx")

    decoded = dataset.schema.decode_frame(dataset.values)
    assert decoded["site"].tolist() == frame["site"].tolist()
    assert decoded["day"][0] == "2021-03-01"
    assert decoded["timestamp"][0] == "2021-03-01 00:00:00"


def test_array_files_are_read_as_tables(load_table):
    assert_array_equal(load_table(save_to_bytes(np.save, POINTS), "a.NPY", columns=["1"]).values, POINTS[:, 1:])
    assert_array_equal(load_table(save_to_bytes(np.savez, POINTS), "a.npz").values, POINTS)
    assert "labels" in load_table(save_to_bytes(np.savez, points=POINTS, labels=[1]), "b.npz").notes[0]


NPY = save_to_bytes(np.save, POINTS)
OBJECT_ARRAY = np.array([{}])
# Each case has the file's content, the arguments of `load_table`, and a pattern for the error message.
INVALID_FILES = {
    "text among numbers": (replace_line(CSV, 30, "1,about 3"), {}, "line 30: 'about 3' in column 'y'"),
    "text in the first row": (replace_line(CSV, 2, "oops,3"), {}, "line 2: 'oops'"),
    "text in the second row": ("x\n1\noops\n2.5\n3\n4\n5\n", {}, "line 3: 'oops'"),
    "text in the first row without a header": ("oops,0.5\n" + CSV_ROWS, {}, "line 1: 'oops'"),
    "comma as separator and decimal mark": (CSV_WITH_NAMES.replace(".", ","), {}, "commas may be decimal"),
    "rows of different lengths": ("0.5,3\n# ,\t3,5\n1", {}, "line 3"),
    "underscore": (replace_line(CSV, 9, "1_0,3"), {}, "line 9: '1_0'"),
    "mixed decimal marks": (replace_line(DECIMAL_COMMA_CSV, 9, "0.5;1"), {}, "line 9.*data.decimal"),
    "long row": (replace_line(CSV, 9, "1,2,3"), {}, "line 9: 3 cells"),
    "short row": (replace_line(CSV, 61, "1"), {}, "line 61: 1 cell"),
    "unclosed quote": (replace_line(CSV_WITH_NAMES, 61, '"a,1,2'), {"columns": ["x"]}, "line 61.*quotes"),
    "empty": ("", {}, "is empty"),
    "header only": ("x,y\n", {}, "no rows below line 1"),
    "empty column": ("x,y,z\n" + CSV_ROWS.replace("\n", ",\n"), {"missing": "drop"}, "only missing.*column z"),
    "binary": (NPY, {}, "does not contain plain text"),
    "truncated gzip": (gzip.compress(CSV.encode())[:200], {"file_name": "table.csv.gz"}, "cannot be decompressed"),
    "two files in a zip": (create_zip({"a.csv": CSV, "b.csv": CSV}), {"file_name": "table.zip"}, "contains 2 files"),
    "two currencies": ("x\n$1\n$2\n€3\n", {}, "line 4.*€ here and . on line 2"),
    "number among percentages": ("x\n1%\n2%\n3\n", {}, "line 4.*a plain number here and % on line 2"),
    "boolean among numbers": (replace_line(CSV, 9, "True,1"), {}, "line 9.*true or false"),
    "header or data": ("400,410\n" + CSV_ROWS, {}, "line 1: 400, 410 may be a header or"),
    "unknown suffix": (CSV, {"file_name": "table.docx"}, "save it as .csv"),
    "unknown column": (CSV, {"columns": ["z"]}, "no column 'z'.*x, y"),
    "name without header": (CSV_ROWS, {"columns": ["x"]}, "by index, 0 to 1"),
    "ambiguous column": ("x,x\n" + CSV_ROWS, {"columns": ["x"]}, "2 columns named 'x'"),
    "column selected twice": (CSV, {"columns": ["x", "X"]}, "twice"),
    "only free text selected": (CSV_WITH_NAMES, {"columns": ["name"]}, "no column to model, only 'name'"),
    "infinity": (replace_line(CSV, 9, "inf,1"), {}, "1 row with infinite values .line 9"),
    "unknown type": (CSV, {"types": {"x": "float"}}, "choose among category"),
    "type of unknown column": (CSV, {"types": {"z": "number"}}, "no column 'z'; choose data.types among x, y"),
    "numbers as dates": (CSV, {"types": {"x": "date"}}, "no known date format"),
    "numbers as booleans": (CSV, {"types": {"x": "boolean"}}, "line 2.*not true or false"),
    "day or month": ("x,d\n" + "1.5,01/02/2024\n2.5,03/04/2024\n" * 30, {}, "day or the month.*%m/%d/%Y.*%d/%m/%Y"),
    "invalid date": ("x,d\n" + "".join(f"1.5,2024-01-{day:02}\n" for day in range(1, 33)), {}, "line 33.*'2024-01-32'"),
    "excessive magnitude": (replace_line(CSV, 9, "1e200,1"), {}, "rescale"),
    "too many columns": (save_to_bytes(np.savetxt, np.full((5, 4097), 0.5)), {}, "4097 columns and the limit is 4096"),
    "invalid separator": (CSV, {"separator": "::"}, "data.separator"),
    "invalid decimal mark": (CSV, {"decimal": "x"}, "data.decimal"),
    "text as workbook": (CSV, {"file_name": "table.xlsx"}, "cannot be read as a workbook"),
    "text as Parquet": (CSV, {"file_name": "table.parquet"}, "cannot be read as Parquet"),
    "text as npy": (CSV, {"file_name": "table.npy"}, "damaged"),
    "truncated npy": (NPY[:300], {"file_name": "table.npy"}, "damaged"),
    "pickled npy": (save_to_bytes(np.save, OBJECT_ARRAY), {"file_name": "table.npy"}, "pickled"),
    "pickled npz": (save_to_bytes(np.savez, OBJECT_ARRAY), {"file_name": "table.npz"}, "pickled"),
    "two arrays": (save_to_bytes(np.savez, a=POINTS, b=POINTS), {"file_name": "table.npz"}, "only: a, b"),
    "images": (save_to_bytes(np.save, np.zeros((5, 8, 8))), {"file_name": "table.npy"}, "data=images"),
    "separator for npy": (NPY, {"file_name": "table.npy", "separator": "tab"}, "only to text"),
}


@pytest.mark.parametrize("case", INVALID_FILES)
def test_invalid_file_raises_a_one_line_error(load_table, case):
    content, arguments, message = INVALID_FILES[case]
    with pytest.raises(IfsgenError, match=message) as error_info:
        load_table(content, **arguments)
    assert "\n" not in str(error_info.value)
