"""The split into training and held-out rows, and its treatment of duplicates and ties."""

import numpy as np
import pytest
import torch

from ifsgen import IfsgenError
from ifsgen.data import compute_default_held_out_fraction, split_rows
from ifsgen.data.splitting import drop_duplicate_rows
from ifsgen.evaluation.duplicates import find_independent_rows

RNG = np.random.default_rng(0)
DATA_WITH_DUPLICATES = {
    "each row 50 times": RNG.normal(size=(100, 4)).repeat(50, 0),
    "one column": RNG.normal(size=(100, 1)).repeat(5, 0),
    "rounded table, twice": np.tile(RNG.normal(size=(1000, 6)).round(1), (2, 1)),
    "uneven counts": RNG.normal(size=(400, 3)).repeat(RNG.geometric(0.1, 400), 0),
    "images": np.tile(RNG.integers(256, size=(60, 4, 4, 1), dtype=np.uint8), (3, 1, 1, 1)),
}
DATA_WITHOUT_DUPLICATES = {
    "dice": RNG.integers(6, size=(3000, 2)).astype(float),
    "counts": RNG.poisson(30, (3000, 1)).astype(float),
    "log counts in three equal columns": np.log(RNG.poisson(30, (3000, 1))).repeat(3, 1),
    "bits": RNG.integers(2, size=(3000, 10)).astype(float),
    "half zeros": RNG.normal(size=(3000, 3)) * (RNG.random((3000, 1)) < 0.5),
    "distinct rows": RNG.normal(size=(3000, 2)),
    "dependent counts": RNG.poisson(RNG.lognormal(1, 1.5, (3000, 1)), (3000, 6)).astype(float),
}


def create_distinct_rows(row_count):
    return np.arange(row_count, dtype=float)[:, None]


def find_shared_rows(values, train, held_out):
    """Return the distinct rows that occur in both sets."""
    return {row.tobytes() for row in values[train]} & {row.tobytes() for row in values[held_out]}


def test_split_partitions_the_rows():
    train, held_out = split_rows(create_distinct_rows(1000), 0.1, 3)
    assert len(held_out) == 100
    assert sorted([*train, *held_out]) == list(range(1000))


def test_seed_determines_the_split():
    values = create_distinct_rows(1000)
    held_out = split_rows(values, 0.1, 3)[1].tolist()
    assert split_rows(values, 0.1, 3)[1].tolist() == held_out
    assert split_rows(values, 0.1, 4)[1].tolist() != held_out


def test_at_least_16_rows_are_held_out():
    _, held_out = split_rows(create_distinct_rows(50), 0.1, 0)
    assert len(held_out) == 16


@pytest.mark.parametrize(
    ("row_count", "fraction", "message"), [(49, 0.1, "too few points"), (100, 10, "data.held_out")]
)
def test_invalid_row_count_or_fraction_is_rejected(row_count, fraction, message):
    with pytest.raises(IfsgenError, match=message):
        split_rows(create_distinct_rows(row_count), fraction, 0)


@pytest.mark.parametrize(("row_count", "expected"), [(100, 0.3), (2000, 0.25), (60_000, 0.1)])
def test_default_fraction_is_larger_for_a_small_dataset(row_count, expected):
    assert compute_default_held_out_fraction(row_count) == expected


@pytest.mark.parametrize("name", DATA_WITH_DUPLICATES)
def test_duplicates_stay_in_one_set(name):
    values = DATA_WITH_DUPLICATES[name]
    train, held_out = split_rows(values, 0.3, 0)
    assert sorted([*train, *held_out]) == list(range(len(values)))
    assert not find_shared_rows(values, train, held_out)
    assert len(held_out) / len(values) == pytest.approx(0.3, abs=0.05)
    assert find_shared_rows(values, *split_rows(values, 0.3, 0, group_duplicates=False))


@pytest.mark.parametrize("name", DATA_WITHOUT_DUPLICATES)
def test_ties_are_split_like_distinct_rows(name):
    order = np.random.default_rng(7).permutation(3000)
    train, held_out = split_rows(DATA_WITHOUT_DUPLICATES[name], 0.1, 7)
    np.testing.assert_array_equal(held_out, order[:300])
    np.testing.assert_array_equal(train, order[300:])


def test_atom_among_duplicates_keeps_its_probability_in_both_sets():
    values = np.tile(DATA_WITHOUT_DUPLICATES["half zeros"], (2, 1))
    train, held_out = split_rows(values, 0.2, 0)
    assert len(find_shared_rows(np.abs(values), train, held_out)) == 1  # np.abs turns −0.0 into 0.0

    independent = find_independent_rows(torch.tensor(values[held_out]), torch.tensor(values[train]))
    independent_rows = values[held_out][independent.numpy()]
    assert len(independent_rows) == pytest.approx(600, abs=2)
    assert (independent_rows == 0).mean() == pytest.approx((values == 0).mean(), abs=0.01)


def test_many_heavily_oversampled_rows_are_duplicates_and_not_atoms():
    repeat_counts = np.where(np.arange(1000) < 25, 40, 1)
    values = np.random.default_rng(1).normal(size=(1000, 3)).repeat(repeat_counts, 0)
    assert not find_shared_rows(values, *split_rows(values, 0.3, 0))


def test_ties_keep_their_probability_when_duplicates_are_dropped():
    rng = np.random.default_rng(1)
    amounts = rng.lognormal(size=(6000, 4)).round(2) * (rng.random((6000, 1)) < 0.5)
    observations = np.c_[rng.integers(80, size=6000), amounts]
    values = np.r_[observations, observations[:2000]]
    with pytest.warns(UserWarning, match="are duplicates"):
        kept_rows = values[drop_duplicate_rows(values, rng.permutation(len(values)), remedy="")]

    nonzero_rows = kept_rows[kept_rows[:, -1] > 0]
    assert len(np.unique(nonzero_rows, axis=0)) == len(nonzero_rows)
    assert len(nonzero_rows) == pytest.approx(len(kept_rows) / 2, rel=0.06)
