"""Every constant that a Lipschitz certificate states is a true upper bound."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import ifsgen
from ifsgen import systems
from ifsgen.systems.custom import ACTIVATION_LIPSCHITZ_BOUNDS
from tests.helpers.affine_blocks import make_affine_block
from tests.helpers.blocks import BLOCK_NAMES, compute_exact_wasserstein, enumerate_step_distribution, make_block

# The blocks that have no certificate, with a part of the reason that each must give.
UNCERTIFIABLE_REASONS = {
    "resnet": "skip weight",
    "resnet_no_bias": "skip weight",
    "resnet_softplus": "skip weight",
    "transformer": "bounded sets",
    "transformer_points": "bounded sets",
    "mixed_cascade": "bounded sets",
    "resnet_stream": "no Lipschitz bound",
    "softplus_stream": "no Lipschitz bound",
    "transformer_stream": "no Lipschitz bound",
}
# The scale of the first input and the distance to the second: near and far pairs, inside and outside the data's range.
SEARCH_SCALES_AND_DISTANCES = [(0.3, 1e-3), (1, 1e-3), (1, 1), (3, 3), (100, 1), (100, 100)]
SEARCH_STEP_COUNT = 12


def search_max_expansion_ratio(block, order):
    """Maximize `W_order(T*δ_x, T*δ_y) / ‖x − y‖` over pairs of inputs by gradient ascent."""
    block = copy.deepcopy(block).double().eval().requires_grad_(False)
    max_ratio = 0.0
    for scale, distance in SEARCH_SCALES_AND_DISTANCES:
        position = torch.randn(block.dim, dtype=torch.float64, requires_grad=True)
        direction = torch.randn(block.dim, dtype=torch.float64, requires_grad=True)
        optimizer = torch.optim.Adam([position, direction], 0.25, maximize=True)
        for _ in range(SEARCH_STEP_COUNT):
            x = scale * position
            y = x + distance * direction / direction.norm()
            distributions = [enumerate_step_distribution(block, state) for state in (x, y)]
            ratio = compute_exact_wasserstein(*distributions, order) / distance
            max_ratio = max(max_ratio, ratio.item())
            optimizer.zero_grad()
            ratio.backward()
            optimizer.step()
    return max_ratio


def enumerate_chain_distribution(block, initial_states, step_count):
    """Return the atoms and weights after `step_count` steps from the uniform distribution on `initial_states`."""
    if step_count == 0:
        return initial_states, initial_states.new_ones(len(initial_states))
    chain = systems.Cascade([block for _ in range(step_count)])
    atoms, weights = zip(*(enumerate_step_distribution(chain, state) for state in initial_states), strict=True)
    return torch.cat(atoms), torch.cat(weights)


@pytest.mark.parametrize("name", [name for name in BLOCK_NAMES if name not in UNCERTIFIABLE_REASONS])
def test_no_pair_of_inputs_exceeds_the_certified_constant(name):
    block = make_block(name)
    assert block.project(0.9) <= 0.9
    for order in block.orders:
        assert 0 < search_max_expansion_ratio(block, order) <= block.certificate(order).constant


@pytest.mark.parametrize(
    "model_config",
    [
        {"name": "moe", "experts": 4},
        {"name": "gated_moe", "experts": 4, "bare": True},
        {"layers": ["gated_moe", "gated_moe"], "experts": 3},
        {"name": "resnet_softplus", "skip": 0.3},
        {"name": "transformer", "radius": 2.0, "skip": 0.5, "tokens": 2, "heads": 1},
    ],
)
def test_no_pair_of_inputs_exceeds_the_certified_constant_after_training(model_config, moons):
    model = ifsgen.fit(moons, model_config, train={"steps": 60, "start": "random", "batch": 128})
    certificate = model.certificate
    assert certificate.constant <= 0.9
    assert 0 < search_max_expansion_ratio(model.system, certificate.order) <= certificate.constant


@pytest.mark.parametrize(("name", "expected_reason"), UNCERTIFIABLE_REASONS.items())
def test_uncertifiable_block_reports_the_reason(name, expected_reason):
    certificate = make_block(name).certificate()
    assert not certificate.certified
    assert expected_reason in certificate.reason


def test_eigenvalue_bound_is_tight_when_every_expert_expands():
    block = make_affine_block([[[1.2, 0], [0, 0]], [[0, 0], [0, 1.2]]], [[0.0, 9], [9, 0]])
    assert block.experts.compute_lipschitz_bounds().min() > 1
    assert block.certificate().constant == pytest.approx(1.2 / 2**0.5)
    assert search_max_expansion_ratio(block, 2) == pytest.approx(1.2 / 2**0.5, rel=1e-4)


def test_steep_gate_is_not_certified_although_its_experts_contract():
    gate = systems.LinearGate(1, 2)
    gate.weight.data = torch.tensor([[5.0], [-5.0]])
    block = make_affine_block([[[0.1]], [[0.1]]], [[1.0], [-1.0]], gate, radius=2.0)
    constant = block.constant(1).item()

    assert "not below 1" in block.certificate().reason
    assert constant == pytest.approx(0.1 + 10 / 4 * 2)
    assert 1 < search_max_expansion_ratio(block, 1) <= constant
    assert "order 1" in block.certificate(2).reason


def test_state_dependent_gate_is_not_certified_without_a_radius():
    block = make_affine_block([[[0.1]], [[0.2]]], [[1.0], [-1.0]], systems.LinearGate(1, 2))
    assert "model.radius" in block.certificate().reason


def test_custom_module_is_certified_only_with_a_known_lipschitz_bound():
    class Sine(nn.Module):
        def forward(self, x):
            return 0.5 * x.sin()

    class BoundedSine(Sine):
        def lipschitz(self):
            return 0.5

    def certify_module(module):
        return systems.MixtureOfExperts(2, systems.ModuleExperts([module])).certificate()

    assert "Sine" in certify_module(Sine()).reason
    assert certify_module(BoundedSine()).constant == pytest.approx(0.5)
    assert not certify_module(nn.Sequential(BoundedSine(), nn.LayerNorm(2))).certified


@pytest.mark.parametrize(("activation_type", "bound"), ACTIVATION_LIPSCHITZ_BOUNDS.items())
def test_activation_lipschitz_bounds_are_tight_upper_bounds(activation_type, bound):
    x = torch.linspace(-10, 10, 200_001, dtype=torch.float64, requires_grad=True)
    (slopes,) = torch.autograd.grad(activation_type()(x).sum(), x)
    assert 0.998 * bound < slopes.abs().max() <= bound


@given(st.integers(0, 10**6), st.sampled_from(["affine", "moe", "gated_affine"]), st.floats(0.3, 0.95))
@torch.no_grad()
def test_distance_between_distributions_decays_with_the_powers_of_the_constant(seed, name, target):
    torch.manual_seed(seed)
    block = make_block(name).double()
    constant = block.project(target)
    first_states, second_states = 3 * torch.randn(2, 2, block.dim, dtype=torch.float64)

    def compute_distance(step_count):
        first = enumerate_chain_distribution(block, first_states, step_count)
        second = enumerate_chain_distribution(block, second_states, step_count)
        return compute_exact_wasserstein(first, second, block.orders[0])

    for step_count in (1, 2, 3):
        assert compute_distance(step_count) <= constant**step_count * compute_distance(0)


def test_default_penalty_is_the_excess_of_the_constant_over_the_target():
    block = make_affine_block([[[0.5]]], [[0.0]])
    assert block.penalty(0.2).item() == pytest.approx(0.3)
    assert block.penalty(0.9).item() == 0
