"""The lower bound on the Wasserstein distance."""

import pytest
import torch
from scipy import stats

from ifsgen.evaluation.bounds.witness import build_witnesses, compute_lower_bound


def test_every_witness_has_lipschitz_constant_1():
    evaluate_witnesses = build_witnesses(torch.randn(50, 3), 2 * torch.rand(50, 3))
    points = 2 * torch.randn(2000, 3).double()
    offsets = 0.01 * torch.randn(2000, 3).double()
    differences = evaluate_witnesses(points + offsets) - evaluate_witnesses(points)
    max_slopes = (differences.abs() / offsets.norm(dim=1, keepdim=True)).amax(0)

    assert max_slopes.max() <= 1 + 1e-6
    assert max_slopes.min() > 0.9


@pytest.mark.parametrize(
    ("std", "shift", "true_distance"), [(1, 0, 0), (1, 0.25, 2**0.5), (0.8, 0, 0.2 * stats.chi(32).mean())]
)
def test_lower_bound_is_tight_in_32_dimensions(std, shift, true_distance):
    train, held_out = torch.randn(2, 2000, 32)
    lower_bound = compute_lower_bound(train, held_out, lambda count: std * torch.randn(count, 32) + shift, alpha=0.05)

    assert 0.75 * true_distance <= lower_bound <= true_distance
