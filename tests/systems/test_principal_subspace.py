"""The certificates of `PrincipalSubspaceBlock` cover the whole state."""

import copy
import math

import pytest
import torch

from ifsgen import systems
from tests.helpers.blocks import DIM, compute_exact_wasserstein, enumerate_step_distribution, make_block


def enumerate_whole_state_distribution(block, x):
    """Enumerate one step of the whole state for fixed noise of the factor model, which coupled chains share."""
    factor_model = block.factor_model
    leading, weights = enumerate_step_distribution(block.block, x[:DIM])
    component_indices = torch.arange(len(leading)) % factor_model.component_count
    trailing = factor_model(leading, component_indices, leading.new_ones(len(leading), factor_model.noise_dim))
    return torch.cat([leading, trailing], 1), weights


@pytest.mark.parametrize("name", ["cascade", "moe", "gated_moe"])
def test_no_pair_of_whole_states_exceeds_the_certified_constant(name):
    block = systems.PrincipalSubspaceBlock(make_block(name), 7, rank=1, span=3)
    block.factor_model.means.normal_()
    block.factor_model.loadings.normal_(std=2)
    assert block.project(0.9) <= 0.9
    float64_block = copy.deepcopy(block).double().requires_grad_(False)

    def compute_expansion_ratio(x, y, order):
        distributions = [enumerate_whole_state_distribution(float64_block, state) for state in (x, y)]
        return compute_exact_wasserstein(*distributions, order) / (x - y).norm()

    pairs = [(x, x + 0.01 * torch.randn(7).double()) for x in 0.3 * torch.randn(20, 7).double()]
    for order in block.orders:
        max_ratio = max(compute_expansion_ratio(x, y, order) for x, y in pairs)
        assert 0 < max_ratio <= block.certificate(order).constant

    max_slope = float(torch.linalg.matrix_norm(float64_block.factor_model.loadings[:, :DIM], 2).max())
    assert block.certificate().constant == pytest.approx(block.block.certificate().constant * math.hypot(1, max_slope))


def test_noise_certificate_uses_the_output_radius_of_the_whole_state(generator):
    cascade = systems.Cascade([systems.NoiseInjection(DIM, 0, 0.1, 3.0), make_block("gated_moe")], output_radius=3.0)
    block = systems.PrincipalSubspaceBlock(cascade, 10, rank=1, span=6)
    block.factor_model.radius.fill_(4)
    block.factor_model.means.normal_(std=100)
    whole_radius = math.hypot(3, 4)

    assert block(torch.randn(500, 10), generator).state.norm(dim=1).max() <= whole_radius + 1e-5
    certificate = block.certificate()
    assert certificate.method == "noise"
    assert certificate.constant == pytest.approx(2 * whole_radius * 0.1 / math.sqrt(0.99 * 2 * math.pi))
