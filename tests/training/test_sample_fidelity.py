"""Samples have the variance and the structure of the data, and do not reproduce its rows."""

import numpy as np
import pytest
from scipy.spatial import KDTree

import ifsgen
from tests.helpers.scores import select_training_rows

SAMPLE_COUNT = 50_000


def make_correlated_gaussian_rows(row_count, column_count):
    """Sample correlated columns in which a few directions have most of the variance."""
    rng = np.random.default_rng(row_count)
    factors = rng.normal(size=(row_count, column_count))
    loadings = rng.normal(size=(column_count, column_count)) / np.arange(1, column_count + 1)[:, None]
    return factors @ loadings


@pytest.mark.parametrize(
    ("name", "row_count", "column_count", "step_count"),
    [
        ("cascade", 300, 50, 0),
        ("cascade", 300, 50, 600),
        ("cascade", 5000, 50, 60),
        ("cascade", 1500, 200, 10),
        ("moe", 300, 50, 40),
        ("moe", 3000, 12, 40),
        ("gated_moe", 300, 50, 40),
        ("resnet", 300, 50, 40),
        ("transformer", 1000, 8, 40),
    ],
)
def test_samples_have_the_total_variance_of_the_data(name, row_count, column_count, step_count):
    data = make_correlated_gaussian_rows(row_count, column_count)
    model = ifsgen.fit(data, name, train={"steps": step_count})

    samples = model.sample(20_000 if name == "cascade" else 8000, seed=0, tolerance=0.02)

    assert samples.var(0).sum() == pytest.approx(select_training_rows(model, data).var(0).sum(), rel=0.03)
    assert model.encode(samples).var(0).sum() == pytest.approx(model.data.latents.var(0).sum(), rel=0.03)


@pytest.mark.parametrize(
    ("name", "row_count", "degrees_of_freedom", "step_count"),
    [("cascade", 5000, 2, None), ("cascade", 5000, 1, 0), ("cascade", 300, 2, 1500), ("gated_moe", 5000, 2, 20)],
)
def test_no_row_of_heavy_tailed_data_is_reproduced(name, row_count, degrees_of_freedom, step_count):
    data = np.random.default_rng(degrees_of_freedom).standard_t(degrees_of_freedom, (row_count, 8))
    model = ifsgen.fit(data, name, train={"steps": step_count})
    train = select_training_rows(model, data)

    samples = model.sample(SAMPLE_COUNT, seed=0)

    neighbor_distances = KDTree(train).query(train, k=2)[0][:, 1]
    sample_distances = KDTree(samples).query(train)[0]
    assert (sample_distances > np.minimum(0.02 * neighbor_distances, 0.1)).all()

    # Smoothing must not truncate the tails.
    tail_threshold = np.quantile(np.abs(train).max(1), 0.98)
    assert 0.01 < (np.abs(samples).max(1) > tail_threshold).mean() < 0.05


@pytest.mark.parametrize("outlier_count", [1, 2, 3])
def test_outlier_is_smoothed_in_all_columns_and_a_distant_cluster_keeps_its_probability(outlier_count):
    rng = np.random.default_rng(0)
    outlier = 50 * rng.choice([-1, 1], 8) * rng.uniform(1, 2, 8)
    cluster_mean = -60
    cluster = rng.normal(cluster_mean, 1, (12, 8))
    data = np.r_[rng.normal(size=(3000, 8)), outlier + 0.1 * rng.normal(size=(outlier_count, 8)), cluster]
    model = ifsgen.fit(data)
    train = select_training_rows(model, data)

    samples = model.sample(SAMPLE_COUNT, seed=0)

    def compute_cluster_fraction(points):
        return (np.abs(points - cluster_mean).max(1) < 6).mean()

    assert KDTree(train).query(outlier)[0] < 1
    assert KDTree(samples).query(outlier)[0] > 0.1 * np.linalg.norm(outlier)
    assert compute_cluster_fraction(samples) == pytest.approx(compute_cluster_fraction(train), rel=0.25)


@pytest.mark.parametrize("extra_column_count", [0, 4])
@pytest.mark.parametrize("mean_duration", [10, 1e-3])
def test_difference_between_nearly_equal_timestamps_keeps_its_mean_and_std(mean_duration, extra_column_count):
    rng = np.random.default_rng(0)
    start_times = 1.7e9 + 365 * 86_400 * rng.random(4000)
    end_times = start_times + rng.exponential(mean_duration, 4000)
    data = np.c_[start_times, end_times, rng.normal(size=(4000, extra_column_count))]

    samples = ifsgen.fit(data, train={"steps": 20}).sample(20_000, seed=0)

    durations = samples[:, 1] - samples[:, 0]
    expected_durations = end_times - start_times
    assert durations.mean() == pytest.approx(expected_durations.mean(), rel=0.05)
    assert durations.std() == pytest.approx(expected_durations.std(), rel=0.05)


def test_column_that_is_linearly_dependent_up_to_rounding_is_dropped_from_the_latents():
    independent_columns = np.random.default_rng(0).normal([1e9, 0, 0], [1e3, 1, 1e-3], (2000, 3))
    data = np.c_[independent_columns, independent_columns @ [0.1, 7, 1e4]]
    assert ifsgen.fit(data, train={"steps": 0}).system.dim == 3


@pytest.mark.parametrize("name", ["resnet", "transformer"])
def test_distillation_gives_each_cluster_its_own_covariance(name):
    """The clusters are elongated in different directions, which a component's mean and scale cannot represent."""
    rng = np.random.default_rng(0)
    cluster_stds = np.array([[3, 1, 1, 0.3], [0.3, 1, 1, 3]])
    cluster_means = np.array([[0, 0, 0, 0], [0, 20, 0, 0]])
    cluster_indices = (rng.random(3000) < 0.3).astype(int)
    data = rng.normal(size=(3000, 4)) * cluster_stds[cluster_indices] + cluster_means[cluster_indices]
    model = ifsgen.fit(data, {"name": name, "anchors": 2, "depth": 2}, train={"steps": 0})

    samples = model.sample(8000, seed=0)

    is_in_second_cluster = samples[:, 1] > 10
    assert is_in_second_cluster.mean() == pytest.approx(0.3, abs=0.03)
    np.testing.assert_allclose(samples[~is_in_second_cluster].std(0), cluster_stds[0], rtol=0.15)
    np.testing.assert_allclose(samples[is_in_second_cluster].std(0), cluster_stds[1], rtol=0.15)
