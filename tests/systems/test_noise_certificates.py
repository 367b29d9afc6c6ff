"""The certificate from Gaussian noise holds for any network, and is tight for a discontinuous one."""

import numpy as np
import pytest
import torch
from scipy.stats import norm
from torch import nn

import ifsgen
from ifsgen import systems
from ifsgen.systems.norms import project_onto_ball
from ifsgen.systems.sampling import compute_burn_in

INPUT_RADIUS = 3.0
OUTPUT_RADIUS = 4.0

# The scale of the first input and the distance to the second.
SEARCH_SCALES_AND_DISTANCES = [(0.1, 0.5), (2, 0.5), (1, 4)]
SEARCH_STEP_COUNT = 12
SEARCH_CHAIN_COUNT = 2048


class HardGate(systems.Block):
    """A block that maps the half-spaces `x₁ > 0` and `x₁ ≤ 0` to two distant points. It has no Lipschitz bound."""

    def noise(self, n, generator):
        return None

    def step(self, x, noise):
        first_coordinate = torch.where(x[:, :1] > 0, 1e3, -1e3).to(x)
        return systems.Step(first_coordinate * torch.eye(self.dim).to(x)[0], None, x.new_zeros(len(x)))


def make_hard_gate_cascade(autoregressive_coefficient, output_radius=OUTPUT_RADIUS):
    """Build the cascade whose output is `(±output_radius, 0)`, with the sign of the noisy first coordinate."""
    noise_layer = systems.NoiseInjection(2, 0, autoregressive_coefficient, INPUT_RADIUS)
    return systems.Cascade([noise_layer, HardGate(2)], output_radius)


def compute_signal_to_noise_ratio(autoregressive_coefficient):
    return autoregressive_coefficient / (1 - autoregressive_coefficient**2) ** 0.5


def estimate_positive_probability(block, x, generator):
    """Estimate the probability that a step of a hard gate cascade from the state `x` gives the positive output."""
    outputs = block(x.expand(200_000, -1), generator).state
    return (outputs[:, 0] == OUTPUT_RADIUS).double().mean().item()


def search_max_expansion_ratio(block):
    """Maximize a lower bound on `W₁(T*δ_x, T*δ_y) / ‖x − y‖` over pairs of inputs by gradient ascent.

    `W₁` is at least the difference between the means of any 1-Lipschitz function. The search uses linear functions and
    the distance to a learned center. Both inputs get the same noise, which makes the estimate precise.
    """
    generator = torch.Generator().manual_seed(0)
    max_ratio = 0.0
    for scale, distance in SEARCH_SCALES_AND_DISTANCES:
        position, direction, center = (torch.randn(block.dim, generator=generator).requires_grad_() for _ in range(3))
        optimizer = torch.optim.Adam([position, direction, center], 0.3, maximize=True)
        for _ in range(SEARCH_STEP_COUNT):
            noise = block.noise(SEARCH_CHAIN_COUNT, generator)
            x = scale * position
            y = x + distance * direction / direction.norm()
            x_outputs = block.step(x.expand(SEARCH_CHAIN_COUNT, -1), noise).state
            y_outputs = block.step(y.expand(SEARCH_CHAIN_COUNT, -1), noise).state

            linear_difference = (x_outputs - y_outputs).mean(0).norm()
            radial_difference = ((x_outputs - center).norm(dim=1) - (y_outputs - center).norm(dim=1)).mean().abs()
            ratio = torch.maximum(linear_difference, radial_difference) / distance
            max_ratio = max(max_ratio, ratio.item())
            optimizer.zero_grad()
            ratio.backward()
            optimizer.step()
    return max_ratio


def test_wasserstein_constant_is_tight_for_a_hard_gate(generator):
    block = make_hard_gate_cascade(0.2)
    certificate = block.certificate()
    assert certificate.method == "noise"
    assert certificate.metric == "wasserstein"
    assert certificate.order == 1

    # A step from x gives the positive output with the probability Φ(ρ P(x)₁ / σ), so W₁ has a closed form.
    x, y = 4 * torch.randn(2, 20_000, 2, dtype=torch.float64) * torch.rand(20_000, 1)
    x_probabilities, y_probabilities = (
        norm.cdf(compute_signal_to_noise_ratio(0.2) * project_onto_ball(states, INPUT_RADIUS)[:, 0])
        for states in (x, y)
    )
    ratios = 2 * OUTPUT_RADIUS * np.abs(x_probabilities - y_probabilities) / (x - y).norm(dim=1).numpy()

    assert 0.999 * certificate.constant < ratios.max() <= certificate.constant
    assert estimate_positive_probability(block, x[0].float(), generator) == pytest.approx(x_probabilities[0], abs=0.005)


def test_total_variation_constant_certifies_a_larger_coefficient_and_is_tight(generator):
    block = make_hard_gate_cascade(0.4)
    certificate = block.certificate()
    assert certificate.metric == "total variation"
    assert block.certificate(2).constant == certificate.constant

    max_probability = estimate_positive_probability(block, torch.tensor([9.0, 0.0]), generator)
    min_probability = estimate_positive_probability(block, torch.tensor([-9.0, 0.0]), generator)
    assert max_probability - min_probability == pytest.approx(certificate.constant, abs=0.004)


@pytest.mark.parametrize("coefficient", [0.1, 0.4])
@pytest.mark.parametrize("order", [1, 2])
def test_distance_bound_holds_from_the_worst_initial_state(coefficient, order):
    """The chain has two states, and by symmetry the invariant distribution gives each the probability ½."""
    block = make_hard_gate_cascade(coefficient)
    certificate = block.certificate(order)
    total_variation = 2 * norm.cdf(INPUT_RADIUS * compute_signal_to_noise_ratio(coefficient)) - 1
    for step_count in (1, 2, 5, 20):
        true_distance = 2 * OUTPUT_RADIUS * (total_variation**step_count / 2) ** (1 / order)
        assert true_distance <= certificate.compute_distance_bound(step_count) <= 2.01 * true_distance

    burn_in = compute_burn_in(block, certificate, 1e-3, generator=None)  # A proved burn-in runs no pilot chains.
    assert certificate.compute_distance_bound(burn_in) <= 1e-3 * 2**0.5
    assert certificate.compute_distance_bound(burn_in - 1) > 1e-3 * 2**0.5


@pytest.mark.parametrize("target", [0.05, 0.5, 0.9])
def test_projection_keeps_the_largest_coefficient_that_meets_the_target(target):
    block = make_hard_gate_cascade(0.9, output_radius=100.0)
    constant = block.project(target)
    assert constant == block.certificate().constant
    assert 0.999 * target < constant <= target


def test_noise_from_a_codebook_gives_no_certificate():
    block = systems.Cascade([systems.NoiseInjection(2, 64, 0.1, INPUT_RADIUS), HardGate(2)], OUTPUT_RADIUS)
    assert not block.certificate().certified


def test_noise_gives_no_certificate_without_an_output_radius():
    assert not make_hard_gate_cascade(0.1, output_radius=None).certificate().certified


def test_noise_gives_no_certificate_for_a_layer_that_uses_batch_statistics():
    class BatchCentering(HardGate):
        def step(self, x, noise):
            return super().step(x, noise)._replace(state=x - x.mean(0))

    block = systems.Cascade([systems.NoiseInjection(2, 0, 0.1, INPUT_RADIUS), BatchCentering(2)], OUTPUT_RADIUS)
    assert not block.certificate().certified


def test_discontinuous_layer_before_the_noise_is_certified_only_in_total_variation():
    block = systems.Cascade([HardGate(2), systems.NoiseInjection(2, 0, 0.1, INPUT_RADIUS)], OUTPUT_RADIUS)
    assert block.certificate().metric == "total variation"


@pytest.mark.parametrize("name", ["resnet", "resnet_softplus", "transformer", "gated_moe"])
@pytest.mark.parametrize("start", ["auto", "random"])
def test_no_pair_of_inputs_exceeds_the_noise_constant_after_training(name, start, moons):
    model = ifsgen.fit(moons, name, train={"steps": 40, "batch": 256, "start": start})
    certificate = model.certificate

    assert certificate.metric == "wasserstein"
    assert certificate.constant <= 0.9
    assert model.system.get_autoregressive_coefficient() == pytest.approx(0.1)
    assert 0.002 < search_max_expansion_ratio(model.system) <= certificate.constant


def test_noise_certifies_a_custom_module_without_lowering_the_coefficient(moons, registries):
    def build_normalized_mixture(dim):
        modules = [nn.Sequential(nn.Linear(dim, 8), nn.LayerNorm(8), nn.Linear(8, dim)) for _ in range(2)]
        return systems.MixtureOfExperts(dim, systems.ModuleExperts(modules))

    ifsgen.register("normalized", build_normalized_mixture)
    assert not ifsgen.fit(moons, "normalized", train={"steps": 2}).certificate.certified

    model = ifsgen.fit(moons, {"layers": ["mixing", "normalized"]}, train={"steps": 2})
    assert model.certificate.method == "noise"
    assert model.system.get_autoregressive_coefficient() == pytest.approx(0.1)


@pytest.mark.parametrize(("codebook_size", "expect_decrease"), [(0, False), (64, True)])
def test_deep_cascade_keeps_its_coefficient_or_reports_the_decrease(codebook_size, expect_decrease, moons):
    notes = []
    callback = ifsgen.Callback()
    callback.on_note = notes.append
    transformers = [{"name": "transformer", "context": "pieces", "tokens": 2} for _ in range(3)]
    layers = [{"name": "mixing", "codes": codebook_size}, *transformers]

    model = ifsgen.fit(moons, {"layers": layers, "radius": 3.0}, train={"steps": 2}, callbacks=[callback])

    assert model.certificate.certified
    assert (model.system.get_autoregressive_coefficient() < 0.05) == expect_decrease
    assert any("memory fell" in note for note in notes) == expect_decrease
