"""The samplers of the model and of the Gaussian baseline, and the remainder of finite chains."""

import pytest
import torch

from ifsgen.evaluation.bounds.samplers import ChainSampler, GaussianBaseline, bound_remainder
from ifsgen.systems.contexts import Contexts
from tests.helpers.affine_blocks import make_affine_block


def test_baseline_has_the_covariance_of_fewer_rows_than_dimensions(generator):
    rows = torch.randn(5, 12)
    root = GaussianBaseline(rows, generator).root

    assert torch.allclose(root.T @ root, rows.double().T.cov())
    assert torch.allclose(root @ root.T, root.square().sum(1).diag())


def test_single_points_come_from_every_position_of_a_context(generator):
    block = make_affine_block(torch.zeros(1, 2, 2), [[0.0, 1.0]])  # Every context is the two points 0 and 1.
    points = ChainSampler(block, Contexts(1, 2), 1, generator).sample_points(2000)

    assert points.shape == (2000, 1)
    assert float(points.mean()) == pytest.approx(0.5, abs=0.05)


def test_remainder_of_unconfined_chains_exceeds_the_true_distance(generator):
    # After t steps, the chains are Gaussian with a standard deviation of 0.9ᵗ, at 10 · 0.9ᵗ from the fixed point 10.
    block = make_affine_block([[[0.9]]], [[1.0]])
    remainder = bound_remainder(block, block.certificate(), tolerance=1e-3, alpha=1e-3, generator=generator)
    true_distance = 101**0.5 * 0.9**remainder.steps

    assert not remainder.proved
    assert true_distance <= remainder.distance <= 1e-3
