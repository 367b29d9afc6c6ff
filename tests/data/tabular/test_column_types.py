"""The types and formats of a table's columns are preserved in Python, in sample files and in the report."""

import datetime
import json
import re
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

import ifsgen
from ifsgen.data import from_array, write_samples
from ifsgen.data.tabular.dates import infer_date_formats
from ifsgen.data.tabular.schema import Column, Schema

RNG = np.random.default_rng(0)
ROW_COUNT = 120
INTEGERS = RNG.integers(0, 40, ROW_COUNT)
IS_MISSING = RNG.random(ROW_COUNT) < 0.2
WORDS = pd.Series(RNG.choice(["b", "a", 'ç, "d"'], ROW_COUNT))
DAYS = pd.Series(pd.Timestamp("2021-03-01") + pd.to_timedelta(RNG.integers(0, 400, ROW_COUNT), "D"))
TIMESTAMPS = DAYS + pd.to_timedelta(RNG.integers(4 * 3600, 86_400, ROW_COUNT), "s")
TYPED_FRAME = pd.DataFrame(
    {
        "text": WORDS.mask(IS_MISSING),
        "objects": WORDS.astype(object),
        "ordered": pd.Categorical(WORDS, ['ç, "d"', "b", "a"], ordered=True),
        "integer_category": pd.Categorical(INTEGERS % 3),
        "flag": IS_MISSING,
        "nullable_flag": pd.Series(INTEGERS > 9, dtype="boolean").mask(IS_MISSING),
        "uint8": INTEGERS.astype(np.uint8),
        "nullable_int32": pd.Series(INTEGERS, dtype="Int32").mask(IS_MISSING),
        "arrow_int64": pd.Series(INTEGERS, dtype="int64[pyarrow]"),
        "float32": (INTEGERS / 10).astype(np.float32),
        "decimal": [Decimal(int(value)) / 4 for value in INTEGERS],
        "day": DAYS.mask(IS_MISSING),
        "localized": TIMESTAMPS.dt.tz_localize("Europe/Oslo"),
        "duration": TIMESTAMPS - DAYS,
        "date_object": DAYS.dt.date,
        "time_object": TIMESTAMPS.dt.time,
        7: RNG.normal(size=ROW_COUNT),
    }
)


def test_encoding_and_decoding_preserves_every_dtype():
    dataset = from_array(TYPED_FRAME)
    pd.testing.assert_frame_equal(dataset.schema.decode(dataset.values), TYPED_FRAME, check_exact=True)


def test_date_format_is_stored_under_the_key_form():
    schema = Schema([Column("day", "date", date_format="%d/%m/%Y")])
    stored = schema.to_json()
    assert stored["columns"][0]["form"] == "%d/%m/%Y"
    assert Schema.from_json(stored) == schema


@pytest.fixture(scope="module")
def typed_run_directory(tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("typed") / "run"
    ifsgen.fit(TYPED_FRAME, train={"steps": 0}, out=run_directory)
    return run_directory


def test_samples_have_the_labels_and_dtypes_of_the_frame(typed_run_directory):
    samples = ifsgen.load(typed_run_directory).sample(50, seed=0)
    assert samples.dtypes.equals(TYPED_FRAME.dtypes)
    assert isinstance(samples["decimal"][0], Decimal)
    assert isinstance(samples["time_object"][0], datetime.time)

    days = samples["day"].dropna()
    assert (days.dt.normalize() == days).all()


SAMPLE_OPTIONS = ("n=40", "seed=1", "steps=1")
CONDITION_OPTION = "given={objects:a,flag:false}"


@pytest.mark.parametrize(
    ("suffix", "read_file"),
    [("csv", pd.read_csv), ("tsv", pd.read_table), ("parquet", pd.read_parquet), ("npy", np.load)],
)
def test_sample_file_contains_the_samples(command, typed_run_directory, tmp_path, suffix, read_file):
    status, _, _ = command("sample", f"run={typed_run_directory}", f"out=a.{suffix}", *SAMPLE_OPTIONS, CONDITION_OPTION)
    assert status == 0

    written = pd.DataFrame(read_file(tmp_path / f"a.{suffix}"))
    expected = ifsgen.load(typed_run_directory).sample(40, seed=1, steps=1, given={"objects": "a", "flag": False})
    assert list(written) == list(map(str, TYPED_FRAME))
    assert written["ordered"].tolist() == expected["ordered"].tolist()
    assert written["uint8"].tolist() == expected["uint8"].tolist()
    assert pd.to_datetime(written["day"]).tolist() == expected["day"].tolist()


@pytest.mark.parametrize(("file_name", "options"), [("a.png", [CONDITION_OPTION]), ("a.gif", [])])
def test_samples_of_every_dtype_can_be_plotted(command, typed_run_directory, tmp_path, file_name, options):
    status, _, _ = command("sample", f"run={typed_run_directory}", f"out={file_name}", *SAMPLE_OPTIONS, *options)
    assert status == 0
    assert (tmp_path / file_name).is_file()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("given={text:<1H}", """inner quotes: 'given={text:"<1H"}'"""),
        ("given={größe:1}", "by its index"),
        ("given={1:z}", "objects='z' was never seen"),
    ],
)
def test_invalid_condition_gives_a_one_line_error(command, typed_run_directory, tmp_path, override, message):
    status, _, stderr = command("sample", f"run={typed_run_directory}", "out=a.csv", override)
    assert status != 0
    assert stderr.count("\n") == 1
    assert message in stderr
    assert not list(tmp_path.glob("*.csv"))


DATE_FORMATS = ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%d-%b-%Y", "%Y-%m"]
TIMESTAMP_FORMATS = ["%Y-%m-%dT%H:%M:%SZ", "%d/%m/%Y %H:%M", "%H:%M", "%I:%M %p"]
# The expected kind and the cells of each column of a text file.
TEXT_COLUMNS = {
    "count": ("integer", INTEGERS.astype(str)),
    "incomplete": ("integer", np.where(IS_MISSING, "", INTEGERS.astype(str))),
    "padded": ("integer", [f"{value}.0" for value in INTEGERS]),
    "price": ("number", [f"{value / 4:.2f}" for value in INTEGERS]),
    "length": ("number", [f"{value / 2:.1f} mm" for value in INTEGERS]),
    "zip": ("category", [f"{value % 4:05}" for value in INTEGERS]),
    "children": ("category", [("0", "1", "2", "3+")[value % 4] for value in INTEGERS]),
    "ok": ("boolean", np.where(IS_MISSING, "TRUE", "FALSE")),
    "score": ("category", [f"{value % 3}:{value % 2}" for value in INTEGERS]),
    "compact": ("date", DAYS.dt.strftime("%Y%m%d")),
    **{date_format: ("date", DAYS.dt.strftime(date_format)) for date_format in DATE_FORMATS},
    **{date_format: ("date", TIMESTAMPS.dt.strftime(date_format)) for date_format in TIMESTAMP_FORMATS},
    "milliseconds": ("date", TIMESTAMPS.dt.strftime("%Y-%m-%d %H:%M:%S.125+02:00")),
}


def test_reading_and_writing_reproduces_a_text_file(load_table, tmp_path):
    frame = pd.DataFrame({name: cells for name, (_, cells) in TEXT_COLUMNS.items()})
    content = frame.to_csv(index=False, lineterminator="\n")
    dataset = load_table(content)
    assert [column.kind for column in dataset.schema.columns] == [kind for kind, _ in TEXT_COLUMNS.values()]
    assert len(dataset.notes) == 1

    write_samples(tmp_path / "out.csv", np.array_split(dataset.values, 3), ROW_COUNT, dataset.schema)
    assert (tmp_path / "out.csv").read_text() == content


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        pytest.param(["01/02/24", "03/04/24"], ["%m/%d/%y", "%d/%m/%y"], id="ambiguous"),
        pytest.param(["01/02/2024", "03/04/2024", "13/04/2024"], ["%d/%m/%Y"], id="one cell decides"),
        pytest.param(["01/01/2024", "02/02/2024"], ["%m/%d/%Y"], id="both orders agree"),
        pytest.param(["01.02.2024", "03.04.2024"], ["%d.%m.%Y"], id="periods are day-first"),
        pytest.param(["Monday, 01 March 2021", "Friday, 02 April 2021"], ["%A, %d %B %Y"], id="guessed by pandas"),
        pytest.param(["1.2.3", "4.5.6"], [], id="not dates"),
    ],
)
def test_date_format_is_inferred_from_all_cells(cells, expected):
    assert infer_date_formats(pd.Series(cells)) == expected


@pytest.mark.parametrize(
    "format_duration",
    [
        pytest.param(str, id="pandas"),
        pytest.param(lambda duration: str(duration.to_pytimedelta()), id="datetime"),
        pytest.param(lambda duration: f"{duration // pd.Timedelta('1h')}:00:00", id="hours"),
    ],
)
def test_durations_in_text_are_parsed(format_duration):
    durations = pd.to_timedelta(INTEGERS, "h")
    dataset = from_array(pd.DataFrame({"duration": list(map(format_duration, durations))}))
    assert (dataset.schema.decode_frame(dataset.values)["duration"] == durations).all()


def test_time_of_day_is_accepted_in_any_time_format():
    column = Column("time", "date", date_format="%H:%M:%S")
    assert column.encode(pd.Series(["08:15", "08:15:00", "8:15 AM"])).std() == 0


def test_requested_column_of_vectors_gives_a_remedy():
    frame = pd.DataFrame({"x": INTEGERS, "vector": list(np.ones((ROW_COUNT, 3)))})
    with pytest.raises(ifsgen.IfsgenError, match=r"'vector'.*stack them into an array"):
        ifsgen.fit(frame, types={"vector": "number"})


def test_stated_types_override_inference():
    frame = pd.DataFrame(
        {"id": INTEGERS % 4, "stars": INTEGERS % 5, "x": INTEGERS / 3, "y": INTEGERS, "day": "01/02/2024"}
    )
    types = {"id": "category", "stars": "continuous", 2: "integer", "y": "ignore", "day": "%d/%m/%Y"}
    samples = ifsgen.fit(frame, types=types, train={"steps": 0}).sample(500, seed=0)

    assert list(samples) == ["id", "stars", "x", "day"]
    assert set(samples["id"]) == {0, 1, 2, 3}
    assert samples["stars"].nunique() > 400
    assert (samples["x"] % 1 == 0).all()
    assert set(samples["day"]) == {"01/02/2024"}


def test_cells_that_look_like_formulas_are_escaped(tmp_path):
    dataset = from_array(pd.DataFrame({"a": ["=1+1", "@a", "-", "-5", "A+"] * 5}))
    write_samples(tmp_path / "a.csv", [dataset.values[:5]], 5, dataset.schema)
    assert (tmp_path / "a.csv").read_text().split() == ["a", "'=1+1", "'@a", "-", "-5", "A+"]


def test_report_scores_the_table_and_omits_rare_values(command, tmp_path):
    pay = np.random.default_rng(0).integers(100, 900, 300)
    frame = pd.DataFrame({"<b>kind": np.tile(["$a^$", "b"], 150), "pay": pay, "store_id": 3})
    frame.loc[:2, "<b>kind"] = "Svalbard"
    frame.loc[3, "pay"] = 987_654_321
    frame.to_csv(tmp_path / "a.csv", index=False)

    overrides = ["data=points", "data.path=a.csv", "data.types={store_id:category}", "train.steps=0", "out=run"]
    status, stdout, stderr = command("train", *overrides)
    assert status == 0
    assert "A classifier separates decoded samples" in stdout
    assert "category: <b>kind, store_id; integer: pay" in stderr

    results = json.loads((tmp_path / "run/bound.json").read_text())
    assert list(results["columns"]) == list(frame)
    assert 0.3 < results["table"]["auc"] < 0.7

    page = (tmp_path / "run/report.html").read_text()
    assert "&lt;b&gt;kind and pay" in page
    assert "<b>kind" not in page
    for file_name in ("report.html", "bound.json", "data.json"):
        assert not re.search("Svalbard|987654321", (tmp_path / "run" / file_name).read_text())
