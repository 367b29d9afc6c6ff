"""The kernel distance and its bounds, against closed forms and scikit-learn's kernel."""

import numpy as np
import pytest
import torch
from sklearn.metrics.pairwise import rbf_kernel

from ifsgen.evaluation.bounds.kernel import GaussianKernel, compute_gram_statistics

MAX_GROUP_SIZE = "ifsgen.evaluation.bounds.kernel.MAX_GROUP_SIZE"


def compute_gaussian_mmd(scale, dim, shift):
    """Return the kernel distance between two standard Gaussians whose means are `shift` apart."""
    return (2 * (1 + 2 / scale**2) ** (-dim / 2) * (1 - np.exp(-(shift**2) / 2 / (scale**2 + 2)))) ** 0.5


@pytest.mark.parametrize("outlier", [0, 1e4])
def test_gram_matrix_and_statistics_match_dense_computation(outlier):
    count = 250
    rows = torch.randn(count, 5)
    samples = torch.randn(count, 3, 5) + 0.3
    rows[0] += outlier
    kernel = GaussianKernel(rows)

    weights = np.kron(np.eye(count), [1, -1 / 3, -1 / 3, -1 / 3])
    all_points = torch.cat([rows[:, None], samples], 1).flatten(0, 1).double()
    expected = weights @ rbf_kernel(all_points, gamma=0.5 / kernel.scale**2) @ weights.T
    gram = kernel.compute_gram_matrix(rows, samples)
    np.testing.assert_allclose(gram, expected, atol=1e-5)

    statistics = compute_gram_statistics(gram)
    centering = np.eye(count) - 1 / count
    max_variance = np.linalg.eigvalsh(centering @ expected @ centering)[-1] / (count - 1)
    assert statistics.mean_norm == pytest.approx(expected.mean() ** 0.5, rel=1e-4)
    assert statistics.eigenvalue_bound >= np.linalg.eigvalsh(expected)[-1] / count
    assert statistics.off_diagonal_mean == pytest.approx(expected[~np.eye(count, dtype=bool)].mean(), abs=1e-6)
    assert statistics.max_variance == pytest.approx(max_variance, rel=1e-3)


@pytest.mark.parametrize("dim", [2, 256])
def test_bounds_are_tight_in_any_dimension(dim, monkeypatch):
    monkeypatch.setattr(MAX_GROUP_SIZE, 500)
    rows = torch.randn(1500, dim)
    shift = torch.full((dim,), 0.5)
    kernel = GaussianKernel(torch.randn(500, dim))
    true_distance = compute_gaussian_mmd(kernel.scale, dim, float(shift.norm()))

    bounds = kernel.compute_bounds(rows, torch.randn(1500, 4, dim) + shift, 0.05)
    assert bounds.estimate == pytest.approx(true_distance, rel=0.15)
    assert true_distance <= bounds.asymptotic <= bounds.finite_sample < true_distance + 0.09

    to_gaussian = kernel.estimate_distance_to_gaussian(rows, shift, torch.eye(dim), kernel.compute_mean_within(rows))
    assert to_gaussian == pytest.approx(true_distance, rel=0.15)


def test_gaussian_baseline_uses_every_group_of_rows(monkeypatch):
    """On Gaussian data the baseline's distance is 0. An estimate above the floor would be falsely informative."""
    monkeypatch.setattr(MAX_GROUP_SIZE, 50)
    kernel = GaussianKernel(torch.randn(500, 8))
    datasets = torch.randn(100, 400, 8)
    floor = kernel.compute_bounds(datasets[0], torch.randn(400, 4, 8), 0.05).floor

    estimates = [
        kernel.estimate_distance_to_gaussian(rows, torch.zeros(8), torch.eye(8), kernel.compute_mean_within(rows))
        for rows in datasets
    ]
    assert np.mean(np.array(estimates) > floor) <= 0.05

    off_diagonals = [rbf_kernel(group, gamma=0.5 / kernel.scale**2) - np.eye(50) for group in datasets[0].split(50)]
    assert kernel.compute_mean_within(datasets[0]) == pytest.approx(np.mean(off_diagonals) * 50 / 49, rel=1e-4)


@pytest.mark.parametrize("shift", [0.0, 0.3, 3.0])
def test_asymptotic_bound_has_nominal_coverage_at_small_and_large_distances(shift):
    kernel = GaussianKernel(torch.randn(500, 1))
    true_distance = compute_gaussian_mmd(kernel.scale, 1, shift)
    trials = [kernel.compute_bounds(torch.randn(100, 1), torch.randn(100, 2, 1) + shift, alpha=0.2) for _ in range(150)]

    assert np.mean([bounds.asymptotic >= true_distance for bounds in trials]) >= 0.8
