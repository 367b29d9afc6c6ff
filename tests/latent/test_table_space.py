"""Samples of a table keep each column's distribution and the exact relations among columns, and hide rare values."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import ks_2samp

import ifsgen
from ifsgen import IfsgenError

NO_TRAINING = {"steps": 0}
ROW_COUNT = 4000


def make_orders(row_count, seed):
    """Return a table of a shop's orders with exact relations among its columns.

    A city starts with its country's code, `total = net + post`, `end ≥ start`, and `pension` is missing below age 60.
    """
    rng = np.random.default_rng(seed)
    country = rng.choice(["no", "se", "dk"], row_count, p=[0.6, 0.3, 0.1])
    city = np.char.add(country, rng.choice(list("ABCD"), row_count))
    age = rng.integers(18, 80, row_count)
    net = np.round(rng.lognormal(3 + (country == "dk"), 0.7), 2)
    post = np.round(rng.uniform(2, 30, row_count), 2)
    start = pd.Timestamp("2023-01-01") + pd.to_timedelta(rng.integers(0, 365, row_count), "D")
    return pd.DataFrame(
        {
            "city": city,
            "country": country,
            "member": rng.random(row_count) < np.where(country == "se", 0.8, 0.2),
            "age": age,
            "pension": np.where(age < 60, np.nan, np.round(rng.normal(900, 100, row_count))),
            "net": net,
            "post": post,
            "total": net + post,
            "start": start,
            "end": start + pd.to_timedelta(rng.geometric(0.05, row_count) - 1, "D"),
        }
    )


def compute_ks_distance(first_values, second_values):
    return ks_2samp(first_values, second_values).statistic


@pytest.fixture(scope="module")
def orders():
    return make_orders(ROW_COUNT, seed=0)


@pytest.fixture(scope="module")
def orders_model(orders):
    return ifsgen.fit(orders)


@pytest.fixture(scope="module")
def sampled_orders(orders_model):
    return orders_model.sample(30_000, seed=0)


# The choice between the spaces of points and of tables


@pytest.mark.parametrize(
    ("expected_space", "make_data"),
    [
        pytest.param("points", lambda rng: rng.normal(size=(300, 50)).round(2), id="rounded-normal"),
        pytest.param(
            "points",
            lambda rng: rng.normal(size=(ROW_COUNT, 8)) + 9 * rng.integers(2, size=(ROW_COUNT, 1)),
            id="two-clusters",
        ),
        pytest.param("points", lambda rng: rng.random((ROW_COUNT, 3)), id="uniform-3d"),
        pytest.param("points", lambda rng: rng.integers(500, size=(ROW_COUNT, 2)), id="fine-grid"),
        pytest.param("table", lambda rng: rng.random((500, 4)), id="uniform-4d"),
        pytest.param("table", lambda rng: rng.standard_cauchy((500, 4)), id="heavy-tails"),
        pytest.param("table", lambda rng: rng.poisson(2, (500, 2)), id="counts"),
        pytest.param("table", lambda rng: np.r_[rng.normal(size=(500, 2)), [[np.nan, 1]]], id="missing-value"),
    ],
)
def test_default_space_depends_on_columns(expected_space, make_data):
    model = ifsgen.fit(make_data(np.random.default_rng(0)), train=NO_TRAINING)
    assert model.config.space.name == expected_space


def test_point_space_keeps_distances_signs_and_decimals():
    points = (np.random.default_rng(0).exponential(size=(1000, 3)) * [1, -1, 1] - [0, 0, 1]).round(3)
    model = ifsgen.fit(points, train=NO_TRAINING)
    samples = model.sample(20_000, seed=0)
    assert model.data.space.unit > 0
    assert samples[:, 0].min() >= 0
    assert samples[:, 1].max() <= 0
    assert samples[:, 2].min() < 0 < samples[:, 2].max()
    np.testing.assert_array_equal(samples, samples.round(3))


def test_point_space_rejects_categories(orders):
    with pytest.raises(IfsgenError, match="space=points takes no categories or missing values, as in 'city'"):
        ifsgen.fit(orders, space="points")


# Marginal distributions


def test_numeric_array_keeps_marginals_atoms_and_bounds():
    rng = np.random.default_rng(0)
    data = np.column_stack(
        [
            rng.poisson(3, ROW_COUNT),
            rng.integers(1, 13, ROW_COUNT),
            rng.choice([16, 20, 22, 33], ROW_COUNT),
            rng.exponential(size=ROW_COUNT) * (rng.random(ROW_COUNT) < 0.1),  # an atom at 0
            rng.lognormal(0, 3, ROW_COUNT),
            rng.random((ROW_COUNT, 2)),
            np.minimum(rng.normal(size=ROW_COUNT), 1),  # an atom at the maximum
        ]
    )
    samples = ifsgen.fit(data).sample(30_000, seed=0)

    assert samples.dtype == np.float64
    for column in range(data.shape[1]):
        assert compute_ks_distance(data[:, column], samples[:, column]) < 0.025, column
    for discrete_column in range(3):
        assert set(samples[:, discrete_column]) <= set(data[:, discrete_column])
    assert (samples.min(0) >= data.min(0)).all()
    assert (samples.max(0) <= data.max(0)).all()
    assert (samples[:, 3] == 0).mean() == pytest.approx(0.9, abs=0.015)
    assert (samples[:, 7] == 1).mean() == pytest.approx(0.16, abs=0.02)
    assert np.median(samples[:, 4]) == pytest.approx(np.median(data[:, 4]), rel=0.15)
    assert not np.isin(samples[:, 4:7], data[:, 4:7]).any()


def test_dates_keep_weekdays_and_working_hours():
    rng = np.random.default_rng(0)
    days = rng.choice(pd.bdate_range("2022-01-01", "2023-12-31"), 600)
    times = rng.permutation(days) + pd.to_timedelta(rng.integers(9 * 60, 17 * 60, 600), "m")
    samples = ifsgen.fit(pd.DataFrame({"day": days, "at": times}), train=NO_TRAINING).sample(5000, seed=0)
    is_weekday = samples.day.dt.day_of_week < 5
    is_working_hour = samples["at"].dt.hour.between(9, 16)
    assert (is_weekday & is_working_hour).mean() > 0.98


# Dependence among columns


def test_exact_relations_are_kept(orders, sampled_orders):
    assert (sampled_orders.city.str[:2] == sampled_orders.country).all()
    assert np.isclose(sampled_orders.net + sampled_orders.post, sampled_orders.total).mean() > 0.99
    assert (sampled_orders.end >= sampled_orders.start).all()
    real_durations = (orders.end - orders.start).dt.days
    sampled_durations = (sampled_orders.end - sampled_orders.start).dt.days
    assert compute_ks_distance(real_durations, sampled_durations) < 0.05


def test_missing_values_keep_their_frequency_and_dependence(orders, sampled_orders):
    is_missing = sampled_orders.pension.isna()
    assert is_missing.mean() == pytest.approx(orders.pension.isna().mean(), abs=0.02)
    assert (is_missing == (sampled_orders.age < 60)).mean() > 0.99
    assert sampled_orders.drop(columns="pension").notna().all(axis=None)


def test_correlation_is_kept_without_parents():
    rng = np.random.default_rng(0)
    data = np.exp(rng.normal(size=(2000, 1)) + 0.3 * rng.normal(size=(2000, 4)))
    model = ifsgen.fit(data, space={"name": "table", "parents": 0}, train=NO_TRAINING)
    assert all(len(conditional.parent_indices) == 0 for conditional in model.data.space.conditionals)
    assert np.corrcoef(np.log(model.sample(5000, seed=0).T))[0, 1] == pytest.approx(0.92, abs=0.02)


def test_distant_clusters_keep_their_weights_across_columns():
    centers = np.array([-60, 0, 1000])
    data = np.random.default_rng(0).normal(size=(1500, 4)) + np.repeat(centers, [15, 1335, 150])[:, None]
    model = ifsgen.fit(data.round(2), space="table", train=NO_TRAINING)

    def measure_cluster_weights(rows):
        return [(np.abs(rows - center).max(1) < 7).mean() for center in centers]

    training_rows = data[model.data.split[: len(model.data.latents)]]
    sampled_weights = measure_cluster_weights(model.sample(20_000, seed=0))
    assert sampled_weights == pytest.approx(measure_cluster_weights(training_rows), rel=0.25)
    assert sum(sampled_weights) > 0.999


def test_ipf_correction_keeps_effect_that_tree_does_not_split_on():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {"side": rng.choice(["l", "r"], ROW_COUNT), "town": rng.integers(50, size=ROW_COUNT).astype(str)}
    )
    is_in_group = table.town == "7"
    table.loc[is_in_group, "side"] = np.where(rng.random(is_in_group.sum()) < 0.8, "l", "r")
    model = ifsgen.fit(table, types={"town": "category"}, train=NO_TRAINING)
    assert model.data.space.conditionals[1].tree.leaf_count == 1

    # Independent latents leave all dependence to the space.
    decoded = model.decode(rng.normal(size=(50_000, 2)))
    assert (decoded.side[decoded.town == "7"] == "l").mean() > 0.68


# Rare values, duplicates and ties


@pytest.mark.parametrize("copy_count", [1, 6])
@pytest.mark.filterwarnings("ignore:.*are duplicates")
def test_rare_categories_and_extreme_values_are_not_sampled(copy_count):
    table = make_orders(600, seed=1)[["city", "age", "net", "post"]]
    table.loc[:3, "city"] = "Svalbard"
    table.loc[4:7, "age"] = 117
    table.loc[8, "net"] = 9e6
    samples = ifsgen.fit(pd.concat([table] * copy_count), train=NO_TRAINING).sample(30_000, seed=0)
    assert "Svalbard" not in set(samples.city)
    assert samples.age.max() < 80
    assert samples.net.max() < table.net.nlargest(5).min()
    assert len(samples.merge(table)) <= 3


def test_copies_option_keeps_weight_of_oversampled_class():
    table = make_orders(600, seed=1)[["country", "net", "post"]]
    oversampled = pd.concat([table, *[table[table.country == "dk"]] * 3])
    model = ifsgen.fit(oversampled, space={"name": "table", "copies": True}, train=NO_TRAINING)
    sampled_fraction = (model.sample(5000, seed=0).country == "dk").mean()
    assert sampled_fraction == pytest.approx((oversampled.country == "dk").mean(), abs=0.06)


@pytest.mark.parametrize("copy_count", [5, 40])
def test_oversampled_rows_are_not_reproduced(copy_count):
    table = make_orders(600, seed=1)[["country", "age", "net", "post"]]
    oversampled = pd.concat([table, *[table[table.country == "dk"]] * copy_count])
    with pytest.warns(UserWarning, match="are duplicates and were not counted.*copies:true"):
        model = ifsgen.fit(oversampled, train=NO_TRAINING)
    assert len(model.sample(2000, seed=0, given={"country": "dk"}).merge(table)) <= 2


def test_ties_keep_their_weights_and_count_in_bound():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.choice(list("abc"), (2000, 3), p=[0.7, 0.2, 0.1]))
    unseen_table = pd.DataFrame(rng.choice(list("abc"), (200, 3), p=[0.7, 0.2, 0.1]))
    model = ifsgen.fit(table, train=NO_TRAINING)
    assert (model.sample(20_000, seed=0) == "a").all(axis=1).mean() == pytest.approx(0.7**3, abs=0.03)
    assert model.bound(unseen_table, blocks=2).rows == 200


# Encoding and decoding


@pytest.fixture
def training_orders(orders, orders_model):
    """The first 1,000 training rows, in the order of their latents."""
    return orders.iloc[orders_model.data.split[:1000]].reset_index(drop=True)


def test_training_rows_decode_to_themselves(orders_model, training_orders):
    np.testing.assert_allclose(orders_model.encode(training_orders), orders_model.data.latents[:1000], atol=1e-5)
    decoded = orders_model.decode(orders_model.encode(training_orders.iloc[:, ::-1]))  # Columns are matched by name.
    for name in training_orders.drop(columns="total"):
        is_equal = (decoded[name] == training_orders[name]) | (decoded[name].isna() & training_orders[name].isna())
        assert is_equal.mean() > 0.98, name


def test_unseen_category_is_imputed_and_invalid_cell_is_rejected(orders, orders_model, training_orders):
    decoded = orders_model.decode(orders_model.encode(training_orders.assign(city="Paris")))
    assert set(decoded.city) <= set(orders.city)
    assert (decoded.age == training_orders.age).mean() > 0.9
    with pytest.raises(IfsgenError, match="'old' is not a valid value of the integer column 'age'"):
        orders_model.encode(training_orders.assign(age="old"))


def test_extreme_latents_decode_to_valid_rows(orders, orders_model):
    decoded = orders_model.decode(30 * np.random.default_rng(0).normal(size=(2000, orders_model.system.dim)))
    assert (decoded.city.str[:2] == decoded.country).all()
    assert decoded.age.between(18, 79).all()
    assert decoded.net.between(orders.net.min(), orders.net.max()).all()


# Models of tables


def test_bound_accepts_unseen_rows_and_rejects_training_rows(orders, orders_model):
    unseen_orders = make_orders(400, seed=2)
    column_bounds = orders_model.bound(unseen_orders, blocks=2).columns
    assert list(column_bounds) == list(orders)
    for name, column_bound in column_bounds.items():
        assert column_bound.estimate < 0.12, name
        assert column_bound.bound < 0.25, name

    column_bounds = orders_model.bound(unseen_orders.assign(country="fi"), blocks=2).columns
    assert column_bounds["country"].estimate == pytest.approx(1)
    with pytest.raises(IfsgenError, match="was trained on"):
        orders_model.bound(orders)


def test_conditional_samples_match_real_rows_with_given_values(orders_model):
    given = {"country": "dk", "member": True}
    samples = orders_model.sample(3000, seed=0, given=given)
    assert len(samples) == 3000
    assert set(samples.country) == {"dk"}
    assert samples.member.all()
    assert samples.equals(pd.concat(orders_model.chunks(3000, 0, given=given), ignore_index=True))

    real_rows = make_orders(40_000, seed=3).query("country == 'dk' and member")
    assert compute_ks_distance(real_rows.net, samples.net) < 0.2
    assert compute_ks_distance(real_rows.net, orders_model.sample(3000, seed=0).net) > 0.2


def test_condition_accepts_lists_arrays_and_missing_values(orders_model):
    samples = orders_model.sample(200, seed=0, given={"Age": [20, 21], "pension": None})
    assert set(samples.age) == {20, 21}
    assert samples.pension.isna().all()
    assert samples.equals(orders_model.sample(200, seed=0, given={"Age": np.arange(20, 22), "pension": None}))


@pytest.mark.parametrize(
    ("sample_count", "given", "message"),
    [
        (1, {"country": "fi"}, "country='fi' was never seen.*choose among no, se, dk"),
        (1, {"age": 30.5}, "never seen"),
        (1, {"age": None}, "never seen"),
        (1, {"net": 1.234}, "never seen"),
        (1, {"country": "dk", "city": "noA"}, "too rare; relax the condition"),
        (10**7, {"country": "dk", "age": range(30, 34)}, "too rare for 10,000,000 samples"),
        (1, {"town": "x"}, "no column of the model"),
        (1, "country=dk", "give names and values"),
        (1, pd.Series({"country": "dk"}), "^given is country dk.*give names and values"),
    ],
)
def test_unsatisfiable_condition_is_rejected(orders_model, sample_count, given, message):
    with pytest.raises(IfsgenError, match=message):
        next(orders_model.chunks(sample_count, given=given))


@pytest.mark.parametrize("architecture", ["moe", "gated_moe", "affine", "resnet", "resnet_softplus", "transformer"])
def test_every_architecture_fits_table(orders, architecture):
    table = orders[["country", "city", "age", "net"]][:400]
    samples = ifsgen.fit(table, architecture, train={"steps": 2}).sample(50, seed=0, steps=3, given={"country": "no"})
    assert samples.dtypes.equals(table.dtypes)
    assert (samples.city.str[:2] == "no").all()


def test_saved_model_gives_same_samples_and_can_be_trained_further(orders_model, sampled_orders, tmp_path):
    run_directory = tmp_path / "run"
    orders_model.save(run_directory, store_data=True)
    assert ifsgen.load(run_directory).sample(30_000, seed=0).equals(sampled_orders)

    continued_model = ifsgen.fit(None, train={"from_run": run_directory, "steps": 2})
    assert continued_model.sample(5).dtypes.equals(sampled_orders.dtypes)

    (run_directory / "model.safetensors").unlink()
    assert ifsgen.resume(run_directory).sample(30_000, seed=0).equals(sampled_orders)
