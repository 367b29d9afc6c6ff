"""Training recovers known systems, enforces contraction, and is reproducible and robust."""

import numpy as np
import pytest
import torch
from scipy.spatial import KDTree
from scipy.special import expit
from scipy.stats import wasserstein_distance

import ifsgen
from ifsgen import IfsgenError
from ifsgen.architectures import resolve_model_config, resolve_training_config
from ifsgen.config import Config, parse_config
from ifsgen.constructor import indicator, resolve
from ifsgen.evaluation.check import check
from ifsgen.runtime.loop import Session, train_stage
from ifsgen.systems.shape import Shape
from ifsgen.training import CollageStage
from tests.helpers.affine_blocks import make_affine_block
from tests.helpers.scores import compute_outlier_fraction

CANTOR_SAMPLE_COUNT = 10_000


def sample_cantor_set(compute_right_probability):
    """Sample the chain that maps `x` to `x/3 + 2/3` with `compute_right_probability(x)`, and otherwise to `x/3`."""
    rng = np.random.default_rng(0)
    x = rng.random(CANTOR_SAMPLE_COUNT)
    for _ in range(30):
        takes_right_map = rng.random(CANTOR_SAMPLE_COUNT) < compute_right_probability(x)
        x = x / 3 + 2 / 3 * takes_right_map
    return x[:, None]


def compute_learned_right_probability(model, points):
    """Return the probability, at `points`, of the expert that maps to the right half of the Cantor set."""
    right_index = model.system.experts.apply_each(torch.zeros(2, 1, 1)).argmax()
    states = torch.from_numpy(model.encode(points))
    return model.system.compute_probabilities(states)[:, right_index].detach().numpy()


def make_ill_conditioned_datasets():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(4000, 3))
    return {
        "constant column": np.c_[x[:, :2], np.full(4000, 7.25)],
        "duplicated column": np.c_[x[:, :2], x[:, 0]],
        "scales a million apart": x * [1e-3, 1, 1e3] + [0, 1e6, 0],
        "repeated rows": x[rng.integers(12, size=4000)],
        "outliers": np.r_[x[:-3], [[1e5, 0, 0], [0, -1e6, 0], [3e4, 1, 1]]],
        "one dimension": np.abs(x[:, :1]),
        "distant clusters": x + 1e3 * (rng.random((4000, 1)) < 0.1),
        "distant clusters in ten dimensions": rng.normal(size=(4000, 10)) + 1e3 * (rng.random((4000, 1)) < 0.1),
    }


ILL_CONDITIONED_DATASETS = make_ill_conditioned_datasets()


@pytest.mark.parametrize("loss", ["debiased", "sinkhorn"])
def test_score_function_gradient_recovers_unequal_probabilities(loss):
    """The maps are correct and frozen, so only the gradient through the dual potentials can change the model."""
    block = make_affine_block([[[1 / 3]], [[1 / 3]]], [[0.0], [2.0]])
    block.experts.requires_grad_(False)
    data = 3 * torch.tensor(sample_cantor_set(lambda _: 0.25)).float()
    settings = {"model": "affine", "loss": loss, "train": {"start": "random", "batch": 128, "rate": 0.03}}
    shape = Shape(1, len(data))
    config = resolve_training_config(resolve_model_config(parse_config(Config, settings), shape), block, shape)

    train_stage(CollageStage(block, data, config), Session(0, data.device), 300)

    assert block.compute_probabilities(data)[0].tolist() == pytest.approx([0.75, 0.25], abs=0.025)


def test_fit_recovers_unequal_probabilities_from_samples():
    data = sample_cantor_set(lambda _: 0.25)
    model = ifsgen.fit(data, {"name": "affine", "experts": 2})
    assert compute_learned_right_probability(model, data[:1]) == pytest.approx(0.25, abs=0.02)


def test_fit_recovers_a_state_dependent_gate():
    def compute_right_probability(x):
        return expit(2.4 * (x - 0.5))

    data = sample_cantor_set(compute_right_probability)
    expected = compute_right_probability(data[:, 0])
    assert np.abs(expected - np.median(expected)).mean() > 0.15  # Every constant gate has a large error.

    model = ifsgen.fit(data, {"name": "gated_moe", "experts": 2, "hidden": 0, "bare": True}, train={"steps": 300})

    assert np.abs(compute_learned_right_probability(model, data) - expected).mean() < 0.05
    assert model.certificate.constant <= 0.9


def test_collage_objective_fits_the_data_from_random_weights(moons):
    def train_and_sample(step_count):
        return ifsgen.fit(moons, train={"start": "random", "steps": step_count}).sample(4000, seed=0)

    untrained_samples = train_and_sample(0)
    trained_samples = train_and_sample(400)

    assert compute_outlier_fraction(untrained_samples, moons) > 0.5
    assert compute_outlier_fraction(trained_samples, moons) < 0.08
    assert compute_outlier_fraction(moons, trained_samples) < 0.05


@pytest.mark.parametrize("batch_size", [None, 64], ids=["all experts", "round robin"])
def test_training_improves_on_moment_matching(batch_size):
    # The data has the lower bound −1, which a Gaussian violates. It has both signs, so it is not treated as positive.
    data = np.random.default_rng(0).exponential(size=(5000, 4)) - 1

    def train_and_sample(step_count):
        model = ifsgen.fit(data, {"experts": 2}, space="points", train={"steps": step_count, "batch": batch_size})
        return model.sample(5000, seed=0)

    initial_samples = train_and_sample(0)
    trained_samples = train_and_sample(500)

    np.testing.assert_allclose(np.cov(initial_samples.T), np.cov(data.T), atol=0.15)
    assert (trained_samples < -1).mean() < 0.6 * (initial_samples < -1).mean()


def test_affine_model_recovers_a_fractal_that_the_constructor_accepts():
    system = resolve("cantor")
    model = ifsgen.fit(5 + 2 * system.sample(5000, 0), {"name": "affine", "experts": 2})
    assert check((model.sample(5000, seed=0) - 5) / 2, system).passed

    learned_system = model.affine_system()
    np.testing.assert_allclose(np.abs(learned_system.linear).ravel(), 1 / 3, atol=2e-3)
    indicator_values = indicator(learned_system, k=3)(torch.from_numpy(model.sample(1000, seed=0)))
    assert (indicator_values >= 0).float().mean() > 0.95


@pytest.mark.parametrize(("mode", "should_meet_target"), [("project", True), ("none", False)])
def test_contraction_target_is_met_only_with_projection(mode, should_meet_target, moons):
    contraction = {"mode": mode, "target": 0.2}
    model = ifsgen.fit(moons, {"name": "moe", "experts": 2}, contraction=contraction, train={"steps": 20})
    assert (model.system.constant(2) <= 0.2) == should_meet_target


def test_penalty_lowers_the_contraction_constant(moons):
    def compute_trained_constant(penalty_weight):
        contraction = {"mode": "penalty", "target": 0.2, "weight": penalty_weight, "every": 1}
        model = ifsgen.fit(moons, {"name": "moe", "experts": 2}, contraction=contraction, train={"steps": 150})
        return model.system.constant(2)

    assert compute_trained_constant(10) < 0.25
    assert compute_trained_constant(0) > 0.4


def test_seed_determines_the_samples_and_the_global_generator_is_unchanged(digits):
    rng_state = torch.get_rng_state()
    settings = {"autoencoder": {"steps": 10}, "train": {"steps": 10}}
    with torch.no_grad():  # `fit` must enable gradients itself.
        model = ifsgen.fit(digits, seed=1, **settings)
        same_seed_model = ifsgen.fit(digits, seed=1, **settings)
        other_seed_model = ifsgen.fit(digits, seed=2, **settings)

    samples = model.sample(50, seed=0)
    assert np.array_equal(samples, same_seed_model.sample(50, seed=0))
    assert not np.array_equal(samples, other_seed_model.sample(50, seed=0))
    assert not np.array_equal(samples, model.sample(50, seed=5))
    assert not np.array_equal(model.sample(50), model.sample(50))
    assert torch.equal(rng_state, torch.get_rng_state())


@pytest.mark.parametrize("model_config", ["cascade", "moe", {"name": "resnet", "bare": True}])
def test_diverging_loss_raises_an_error_that_names_the_learning_rate(model_config, moons):
    with pytest.raises(IfsgenError, match=r"diverged.*lower train\.rate"):
        ifsgen.fit(moons, model_config, train={"rate": 1e8, "steps": 50})


@pytest.mark.parametrize("name", ILL_CONDITIONED_DATASETS)
def test_samples_match_ill_conditioned_data(name):
    data = ILL_CONDITIONED_DATASETS[name]
    model = ifsgen.fit(data, train={"steps": 50})
    samples = model.sample(4000, seed=0)

    low, median, high = np.quantile(data, [0.15, 0.5, 0.85], axis=0)
    scales = np.where(high > low, high - low, 1e-12)

    def standardize_columns(points):
        return np.clip((points - median) / scales, -3, 3).T

    for data_column, sample_column in zip(standardize_columns(data), standardize_columns(samples), strict=True):
        assert wasserstein_distance(data_column, sample_column) < 0.1
    nearest_distances = KDTree(data / scales).query(samples / scales)[0]
    assert np.mean(nearest_distances > 2.5) < 0.005
    assert model.certificate.certified
    if name == "duplicated column":
        np.testing.assert_allclose(samples[:, 0], samples[:, 2], atol=1e-9)
