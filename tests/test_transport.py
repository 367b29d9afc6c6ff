"""The transport solvers agree with independent references, and avoid the pitfalls of POT and geomloss."""

import numpy as np
import ot
import pytest
import torch

from ifsgen import IfsgenError, transport


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("scale", [1e-8, 1, 1e6])
def test_exact_cost_on_a_line_pairs_sorted_points(order, scale):
    x, y = scale * np.random.default_rng(0).normal(size=(2, 200, 1))
    expected = np.mean(np.abs(np.sort(x, 0) - np.sort(y, 0)) ** order)
    assert transport.compute_exact_cost(x, y, order) == pytest.approx(expected, rel=1e-6, abs=0)


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("dim", [1, 8])
def test_equal_size_solvers_match_network_simplex(dim, order):
    """Repeating each point leaves the distribution unchanged, but sets of unequal size use the general solver."""
    source, target = np.random.default_rng(0).normal(size=(2, 60, dim))
    expected = transport.compute_exact_cost(source, target.repeat(2, 0), order)
    assert transport.compute_exact_cost(source, target, order) == pytest.approx(expected, rel=1e-9)


@pytest.mark.filterwarnings("ignore:numItermax")
def test_exact_cost_raises_if_the_solver_stops_early():
    x, y = np.random.default_rng(0).normal(size=(2, 200, 2))
    with pytest.raises(IfsgenError, match="did not finish"):
        transport.compute_exact_cost(x, y, order=2, max_iterations=10)


def test_sinkhorn_agrees_with_pot():
    sources, targets = torch.randn(2, 40, 3, dtype=torch.float64)
    weights = torch.full((40,), 1 / 40, dtype=torch.float64)
    cost = torch.cdist(sources, targets) ** 2
    expected_plan, log = ot.sinkhorn(weights, weights, cost, 1.0, method="sinkhorn_log", log=True)

    plan = transport.run_sinkhorn(sources[None], targets[None], epsilon=1.0, iterations=500)
    torch.testing.assert_close(plan.barycenters[0], 40 * expected_plan @ targets, atol=1e-5, rtol=0)
    # Dual potentials are unique only up to a constant.
    potential_difference = plan.potential[0] + sources.square().sum(1) - log["log_u"]
    assert potential_difference.std() < 1e-5


def test_sinkhorn_stays_finite_with_a_tiny_epsilon_and_an_outlier():
    sources, targets = torch.randn(2, 1, 64, 2)
    sources[0, 0] = 1e6
    plan = transport.run_sinkhorn(sources, targets, epsilon=1e-6, iterations=50)
    assert plan.barycenters.isfinite().all()
    assert plan.potential.isfinite().all()
    assert plan.value.isfinite().all()


def test_sinkhorn_divergence_accepts_identical_points_and_leaves_autograd_disabled():
    points = torch.ones(16, 2)
    with torch.no_grad():
        divergence = transport.compute_sinkhorn_divergence(points, points, 0.05, torch.full((16,), 1 / 16))
        assert not torch.is_grad_enabled()
    assert divergence == pytest.approx(0, abs=1e-6)


def test_sinkhorn_divergence_of_a_shift_is_half_its_squared_norm():
    points = torch.randn(64, 2)
    shifted_points = points + torch.tensor([3.0, 0])
    divergence = transport.compute_sinkhorn_divergence(shifted_points, points, 0.05, torch.full((64,), 1 / 64))
    assert divergence == pytest.approx(4.5, rel=0.02)
