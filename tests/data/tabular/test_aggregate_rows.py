"""Totals and averages are detected by their values, and data rows are not mistaken for them."""

import itertools

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

RNG = np.random.default_rng(0)
DATA = np.c_[RNG.normal(170, 9, 60).round(1), RNG.normal(0, 3000, 60).round(2), RNG.poisson(2, 60)]
TOTAL = DATA.sum(axis=0).round(2)
MEAN = DATA.mean(axis=0).round(2)
GROUPS = np.split(DATA, [7, 8, 10, 30, 41])


@pytest.fixture
def load_rows(load_table):
    """Return a function that saves and loads a DataFrame or a list of row blocks, with columns `c0`, `c1`, ….

    Unless `columns` is given, it selects the float columns, so that none is excluded as an ID.
    """

    def load(rows, suffix="csv", columns=None):
        frame = rows if isinstance(rows, pd.DataFrame) else pd.DataFrame(np.vstack(rows))
        frame = frame.add_prefix("c")
        content = frame.to_csv(index=False) if suffix == "csv" else frame.to_parquet(index=False)
        float_columns = [name for name in frame if frame[name].dtype == float]
        return load_table(content, f"table.{suffix}", columns=columns or float_columns)

    return load


def append_aggregates(groups, aggregate=np.sum):
    """Return the row blocks of `groups`, each followed by its aggregate."""
    return [block for group in groups for block in (group, aggregate(group, axis=0).round(2))]


def prepend_subtotals(groups):
    return [block for group in groups for block in (group.sum(axis=0).round(2), group)]


def append_nested_subtotals(group):
    return [*append_aggregates(np.split(group, 3)), group.sum(axis=0).round(2)]


TABLES_WITH_AGGREGATES = {
    "total": [DATA, TOTAL],
    "average": [DATA, MEAN],
    "total first": [TOTAL, DATA],
    "both last": [DATA, MEAN, TOTAL],
    "one at each end": [TOTAL, DATA, MEAN],
    "total in the middle": [DATA[:20], TOTAL, DATA[20:]],
    "both in the middle": [DATA[:20], TOTAL, DATA[20:45], MEAN, DATA[45:]],
    "rounded to integers": [DATA, TOTAL.round()],
    "three significant digits": [DATA, [float(f"{value:.2e}") for value in TOTAL]],
    "total of unrounded values": [DATA, TOTAL + np.array([0.3, -0.02, 0])],
    "sums and a mean": [DATA, [MEAN[0], *TOTAL[1:]]],
    "one column": [DATA, [TOTAL[0], np.nan, np.nan]],
    "sums and a ratio": [DATA, [*TOTAL[:2], 0.37]],
    "other statistics": [DATA, DATA.min(axis=0), DATA.max(axis=0), MEAN, DATA.std(axis=0, ddof=1).round(3)],
    "subtotals": append_aggregates(GROUPS),
    "subtotals and a total": [*append_aggregates(GROUPS), TOTAL, MEAN],
    "subtotals above": [TOTAL, *prepend_subtotals(GROUPS)],
    "group averages": append_aggregates(np.split(DATA, 5), np.mean),
    "two levels": [*append_nested_subtotals(DATA[:30]), *append_nested_subtotals(DATA[30:]), TOTAL],
}


@pytest.mark.parametrize("case", TABLES_WITH_AGGREGATES)
def test_unlabeled_aggregates_are_removed(load_rows, case):
    dataset = load_rows(TABLES_WITH_AGGREGATES[case])
    assert_array_equal(dataset.values, DATA)
    assert "summary row" in dataset.notes[-1]


@pytest.mark.parametrize(
    ("suffix", "expected"), [("csv", "(line 62, 63)"), ("parquet", "(row 60, 61, counting from 0)")]
)
def test_note_gives_line_numbers_or_row_indices(load_rows, suffix, expected):
    assert expected in load_rows([DATA, MEAN, TOTAL], suffix).notes[-1]


def test_unselected_columns_contribute_evidence(load_rows):
    assert_array_equal(load_rows([DATA, MEAN], columns=["c2"]).values, DATA[:, 2:])


def test_aggregate_may_have_its_label_in_a_numeric_column(load_rows):
    frame = pd.DataFrame(np.vstack([DATA, TOTAL])).astype(object)
    frame.iloc[-1, 0] = "合計"
    assert_array_equal(load_rows(frame, columns=["c0", "c1", "c2"]).values, DATA)


def test_label_strengthens_a_weak_match(load_rows):
    frame = pd.DataFrame({0: ["Moyenne", *["a", "b"] * 30], 1: [MEAN[0], *DATA[:, 0]]})
    assert_array_equal(load_rows(frame).values[:, 0], DATA[:, 0])


def test_label_alone_does_not_remove_an_interior_row(load_rows):
    firms = [f"firm {index}" for index in range(30)]
    frame = pd.DataFrame({0: [*firms, "Total", *firms[:29]], 1: DATA[:, 0]})
    assert_array_equal(load_rows(frame).values[:, 0], DATA[:, 0])


def test_total_of_one_column_of_small_counts_is_removed(load_rows):
    counts = np.random.default_rng(1).poisson(3, (200, 1)).astype(float)
    assert_array_equal(load_rows([counts, counts.sum(axis=0)]).values, counts)


def test_row_of_zeros_next_to_a_total_is_kept(load_rows):
    assert_array_equal(load_rows([DATA, np.zeros(3), TOTAL]).values, np.vstack([DATA, np.zeros(3)]))


TIMES = np.linspace(-1, 1, 101)
TABLES_WITHOUT_AGGREGATES = {
    "grid": np.array(list(itertools.product([0.11, 0.22, 0.33], repeat=5))),
    "odd functions": np.c_[TIMES, TIMES**3, np.sin(7 * TIMES), np.sin(19 * TIMES)] + [1.234, 5.678, 9.1, 3.3],
    "arithmetic sequences": np.arange(1, 100)[:, None] * [np.pi, np.e, 2**0.5],
    "geometric sequences": 2.0 ** np.arange(50)[:, None] * [1.1, 2.3],
    "each row twice": DATA.repeat(2, axis=0),
    "runs of equal rows": DATA.repeat(5, axis=0),
    "random walk": (100 + RNG.normal(0, 0.01, (500, 6)).cumsum(axis=0)).round(2),
    "ratings": RNG.integers(1, 6, (400, 3)),
    "sparse counts": RNG.poisson(0.1, (400, 5)),
    "heavy tails": np.rint(RNG.pareto(0.5, (400, 2))),
    "centered, with the origin": np.vstack([DATA - DATA.mean(axis=0), np.zeros(3)]),
    "rows imputed with the mean": np.vstack([DATA[:9], MEAN, DATA[9:30], MEAN, DATA[30:]]),
    "row partly imputed with the mean": np.vstack([DATA, [*MEAN[:2], 5]]),
    "outlier near the total": np.vstack([DATA, TOTAL * [1.1, 0.8, 1.3]]),
}


@pytest.mark.parametrize("case", TABLES_WITHOUT_AGGREGATES)
def test_data_rows_are_kept(load_rows, case):
    values = TABLES_WITHOUT_AGGREGATES[case].astype(float)
    assert_array_equal(load_rows([values]).values, values)
